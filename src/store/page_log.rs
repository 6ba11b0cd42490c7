//! The files in `pages/` that hold the nodes of paged values. Together they are one log: any thread
//! appends to its end, and whole files go from its start.
//!
//! An address is a file's number, and in the low 32 bits an offset in it. The files have no format
//! of their own, since a node's parent holds its place and its checksum.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use parking_lot::{Mutex, RwLock};

use super::{
    Folder,
    folder::{at, numbered},
};
use crate::{
    base::{Error, FileExt, codec::Corrupt, read_if_cached},
    value::paging::{Address, Extent},
};

const OFFSET_BITS: u32 = 32;
/// A file takes this share of the log, within these bounds. So there are few, yet space comes back
/// in small steps.
const FILE_SHARE: u64 = 16;
const MIN_FILE_BYTES: u64 = 2 << 20;
const MAX_FILE_BYTES: u64 = 1 << 30;
const MISSING: Corrupt = Corrupt("a file of pages is missing or cut short; see `seawall check`");

pub(crate) struct PageLog {
    folder: Arc<Folder>,
    /// By their first address.
    segments: RwLock<BTreeMap<Address, Arc<Segment>>>,
    /// Held while appending. A start begins a new file, whatever a crash has left in the last.
    tail: Mutex<Option<Arc<Segment>>>,
    syncing: Mutex<()>,
    end: AtomicU64,
    synced: AtomicU64,
    /// What all files hold, and what has been appended since the start.
    bytes: AtomicU64,
    appended_bytes: AtomicU64,
}

struct Segment {
    start: Address,
    file: File,
    bytes: AtomicU64,
}

impl Segment {
    fn end(&self) -> Address {
        self.start + self.bytes.load(Acquire)
    }
}

/// The first address of a file after all that could hold `address`.
fn next_start(address: Address) -> Address {
    ((address >> OFFSET_BITS) + 1) << OFFSET_BITS
}

impl PageLog {
    /// Nothing is appended before `known_end`, even if the files up to there are gone.
    pub(crate) fn open(folder: Arc<Folder>, known_end: Address) -> Result<Self, Error> {
        let (mut segments, pages) = (BTreeMap::new(), folder.pages());
        for number in if pages.exists() { numbered(&pages, "")? } else { Vec::new() } {
            let start = number << OFFSET_BITS;
            let path = path_of(&folder, start);
            let file = File::open(&path).map_err(at("open", &path))?;
            let bytes = file.metadata().map_err(at("measure", &path))?.len().into();
            segments.insert(start, Arc::new(Segment { start, file, bytes }));
        }
        let end = next_start(segments.values().map(|it| it.end()).fold(known_end, Address::max));
        Ok(Self {
            folder,
            bytes: segments.values().map(|it| it.bytes.load(Relaxed)).sum::<u64>().into(),
            segments: RwLock::new(segments),
            tail: Mutex::new(None),
            syncing: Mutex::new(()),
            end: end.into(),
            synced: end.into(),
            appended_bytes: AtomicU64::new(0),
        })
    }

    pub(crate) fn end(&self) -> Address {
        self.end.load(Acquire)
    }

    pub(crate) fn synced(&self) -> Address {
        self.synced.load(Acquire)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub(crate) fn appended_bytes(&self) -> u64 {
        self.appended_bytes.load(Relaxed)
    }

    /// Where each file ends, and its size, oldest first.
    pub(crate) fn files(&self) -> Vec<(Address, u64)> {
        self.segments.read().values().map(|it| (it.end(), it.bytes.load(Acquire))).collect()
    }

    /// `None` if that would wait for the device, and it may not.
    pub(crate) fn read(&self, extent: Extent, may_block: bool) -> Result<Option<Vec<u8>>, Error> {
        let segment =
            self.segments.read().range(..=extent.address).next_back().map(|it| it.1.clone());
        let segment = segment
            .filter(|it| extent.address.saturating_add(extent.length) <= it.end())
            .ok_or(MISSING)?;
        let (mut bytes, offset) = (vec![0; extent.length as usize], extent.address - segment.start);
        if !may_block && let Some(is_read) = read_if_cached(&segment.file, &mut bytes, offset) {
            return Ok(is_read.then_some(bytes));
        }
        match segment.file.read_exact_at(&mut bytes, offset) {
            Ok(()) => Ok(Some(bytes)),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(MISSING.into()),
            Err(cause) => Err(at("read", &path_of(&self.folder, segment.start))(cause)),
        }
    }

    pub(crate) fn append(&self, nodes: &[u8]) -> Result<Address, Error> {
        self.folder.check()?;
        let (mut tail, length) = (self.tail.lock(), nodes.len() as u64);
        let file_bytes = (self.bytes() / FILE_SHARE).clamp(MIN_FILE_BYTES, MAX_FILE_BYTES);
        let segment = match &mut *tail {
            Some(segment) if segment.bytes.load(Relaxed) < file_bytes => segment,
            tail => tail.insert(self.add_segment()?),
        };
        let address = segment.end();
        self.folder.write_with_reserve(nodes.len(), || {
            (segment.file.write_all_at(nodes, address - segment.start))
                .map_err(|cause| at("write", &path_of(&self.folder, segment.start))(cause))
        })?;
        segment.bytes.fetch_add(length, Release);
        self.bytes.fetch_add(length, Relaxed);
        self.appended_bytes.fetch_add(length, Relaxed);
        self.end.store(address + length, Release);
        Ok(address)
    }

    fn add_segment(&self) -> Result<Arc<Segment>, Error> {
        let start = next_start(self.end());
        let path = path_of(&self.folder, start);
        let file = File::options().read(true).write(true).create_new(true).open(&path);
        let file = file.map_err(at("create", &path))?;
        let segment = Arc::new(Segment { start, file, bytes: AtomicU64::new(0) });
        self.segments.write().insert(start, segment.clone());
        self.end.store(start, Release);
        Ok(segment)
    }

    pub(crate) fn sync(&self) -> Result<(), Error> {
        let _one_at_a_time = self.syncing.lock();
        let (synced, end) = (self.synced(), self.end());
        let unsynced: Vec<_> =
            self.segments.read().values().filter(|it| it.end() > synced).cloned().collect();
        for segment in &unsynced {
            self.folder.sync(&path_of(&self.folder, segment.start), || segment.file.sync_data())?;
        }
        if unsynced.last().is_some_and(|last| last.start >= synced) {
            self.folder.sync_path(&self.folder.pages())?;
        }
        self.synced.store(end, Release);
        Ok(())
    }

    /// Deletes the files that have nothing from `floor` on.
    pub(crate) fn trim(&self, floor: Address) -> Result<(), Error> {
        let mut tail = self.tail.lock();
        tail.take_if(|tail| tail.end() <= floor);
        let unneeded: Vec<_> =
            self.segments.write().extract_if(.., |_, it| it.end() <= floor).collect();
        drop(tail);
        unneeded.into_iter().try_for_each(|(start, segment)| {
            self.bytes.fetch_sub(segment.bytes.load(Relaxed), Relaxed);
            let path = path_of(&self.folder, start);
            fs::remove_file(&path).map_err(at("delete", &path))
        })
    }
}

fn path_of(folder: &Folder, start: Address) -> PathBuf {
    folder.pages().join(format!("{:016x}", start >> OFFSET_BITS))
}
