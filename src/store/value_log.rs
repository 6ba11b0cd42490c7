//! The file in which a partition keeps its long values, since sled reads, copies and caches any value
//! together with its neighbours.
//!
//! It only grows. A value is a chain of log records: the whole of it, and then patches. Each log record is a
//! checksum, the place of the log record before, and the record as of then. A log record is synced before a
//! page refers to it.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write as _},
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::{Semaphore, SemaphorePermit};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Folder, folder::at};
use crate::base::{
    Error, FileExt,
    codec::{Corrupt, Reader, Write},
};

/// Far more than a file holds, and little enough that sums of lengths cannot overflow.
const MAX_BYTES: u64 = 1 << 44;
const BUFFER_BYTES: usize = 256 << 10;
const MAX_KEPT_FILES: u64 = 1024;
const KEPT_FILES_SHARE: u64 = 4;
const REST_AFTER_FAILED_MOVE: Duration = Duration::from_secs(30);
const CUT_SHORT: Corrupt = Corrupt("a file of values is cut short; see `seawall check`");

/// How many files stay open, in a process that may open `limit`. Others are opened for each read.
pub(crate) fn kept_files(limit: u64) -> u64 {
    (limit / KEPT_FILES_SHARE).min(MAX_KEPT_FILES)
}

static KEPT_FILES: LazyLock<Semaphore> = LazyLock::new(|| {
    #[cfg(unix)]
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    #[cfg(not(unix))]
    let limit = None;
    Semaphore::new(kept_files(limit.unwrap_or(u64::MAX)) as usize)
});

/// Of a log record. The default is nowhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Extent {
    pub(super) offset: u64,
    pub(super) bytes: u64,
}

fn decode_size(input: &mut Reader<'_>) -> Result<u64, Corrupt> {
    let size = input.varint()?;
    if size <= MAX_BYTES { Ok(size) } else { Err(Corrupt("a value is impossibly long")) }
}

impl Extent {
    pub(super) fn end(self) -> u64 {
        self.offset + self.bytes
    }

    fn encode(self, out: &mut Vec<u8>) {
        [self.offset, self.bytes].into_iter().for_each(|number| out.varint(number));
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        Ok(Self { offset: decode_size(input)?, bytes: decode_size(input)? })
    }
}

/// All that a page knows of a long value. The default has no log records, and cannot be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Chain {
    pub(super) last: Extent,
    /// The log records after the first, and their bytes.
    pub(super) patches: u64,
    pub(super) patch_bytes: u64,
    /// Of all log records.
    pub(super) bytes: u64,
}

impl Chain {
    pub(super) fn encode(self, out: &mut Vec<u8>) {
        self.last.encode(out);
        out.varint(self.patches);
        if self.patches > 0 {
            [self.patch_bytes, self.bytes].into_iter().for_each(|number| out.varint(number));
        }
    }

    pub(super) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let (last, patches) = (Extent::decode(input)?, decode_size(input)?);
        let (patch_bytes, bytes) =
            if patches > 0 { (decode_size(input)?, decode_size(input)?) } else { (0, last.bytes) };
        Ok(Self { last, patches, patch_bytes, bytes })
    }
}

pub(super) struct LogRecord {
    bytes: Vec<u8>,
    record_at: usize,
}

impl LogRecord {
    pub(super) fn record(&self) -> &[u8] {
        &self.bytes[self.record_at..]
    }
}

#[derive(Default)]
pub(super) struct ValueLog {
    /// Zero until the partition is first written in format 3.
    pub(super) id: u64,
    /// No page refers to anything beyond this.
    bytes: AtomicU64,
    is_name_synced: AtomicBool,
    move_failed_at: Mutex<Option<Instant>>,
    kept: OnceLock<(File, SemaphorePermit<'static>)>,
}

impl ValueLog {
    /// It need not exist until it is written.
    pub(super) fn new(id: u64) -> Arc<Self> {
        Arc::new(Self { id, ..Self::default() })
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes.load(Acquire)
    }

    pub(super) fn measure(&self, folder: &Folder) -> Result<(), Error> {
        let path = folder.value_file(self.id);
        match fs::metadata(&path) {
            Ok(file) => self.bytes.store(file.len(), Release),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(at("measure", &path)(cause)),
        }
        Ok(())
    }

    /// Notes that its values could not be moved.
    pub(super) fn rest(&self) {
        *self.move_failed_at.lock() = Some(Instant::now());
    }

    pub(super) fn is_resting(&self) -> bool {
        self.move_failed_at.lock().is_some_and(|at| at.elapsed() < REST_AFTER_FAILED_MOVE)
    }

    pub(super) fn check(&self, place: Extent) -> Result<(), Corrupt> {
        if place.end() <= self.bytes() { Ok(()) } else { Err(CUT_SHORT) }
    }

    /// Bound to its place, so that no log record passes for another.
    fn checksum(&self, offset: u64, link: &[u8], record: &[u8]) -> u64 {
        xxh3_64_with_seed(record, xxh3_64_with_seed(link, offset ^ self.id.reverse_bits()))
    }

    fn read_exactly(&self, folder: &Folder, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        if let Some((file, _)) = self.kept.get() {
            return file.read_exact_at(bytes, offset);
        }
        let file = File::open(folder.value_file(self.id))?;
        file.read_exact_at(bytes, offset)?;
        if let Ok(permit) = KEPT_FILES.try_acquire() {
            let _unless_another_reader_has = self.kept.set((file, permit));
        }
        Ok(())
    }

    /// A chain's log records, from the last to the first.
    pub(super) fn read(
        &self,
        folder: &Folder,
        last: Extent,
    ) -> Result<SmallVec<[LogRecord; 1]>, Error> {
        let (mut log_records, mut place) = (SmallVec::new(), last);
        while place.bytes > 0 {
            let (log_record, previous) = self.read_one(folder, place)?;
            log_records.push(log_record);
            place = previous;
        }
        Ok(log_records)
    }

    /// One log record, and the place of the one before it.
    pub(super) fn read_one(
        &self,
        folder: &Folder,
        place: Extent,
    ) -> Result<(LogRecord, Extent), Error> {
        self.check(place)?;
        let mut bytes = vec![0; place.bytes as usize];
        match self.read_exactly(folder, &mut bytes, place.offset) {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(CUT_SHORT)?,
            Err(cause) => Err(at("read", &folder.value_file(self.id))(cause))?,
            Ok(()) => {}
        }
        let input = &mut Reader::new(&bytes);
        let (checksum, link, previous) = (input.word()?, input.rest(), Extent::decode(input)?);
        let (link, record) = link.split_at(link.len() - input.rest().len());
        if checksum != self.checksum(place.offset, link, record) {
            return Err(Corrupt("a value's checksum is wrong; see `seawall check`").into());
        }
        Ok((LogRecord { record_at: bytes.len() - record.len(), bytes }, previous))
    }
}

/// Adds log records to a file, which may be read once they are synced.
pub(super) struct Appender<'a> {
    folder: &'a Folder,
    file: Arc<ValueLog>,
    /// While there are log records to sync: the open file, and its end.
    open: Option<(BufWriter<File>, u64)>,
    header: Vec<u8>,
}

impl<'a> Appender<'a> {
    pub(super) fn new(folder: &'a Folder, file: Arc<ValueLog>) -> Self {
        Self { folder, file, open: None, header: Vec::new() }
    }

    pub(super) fn is_synced(&self) -> bool {
        self.open.is_none()
    }

    /// Returns `chain` with `record` as its last log record.
    pub(super) fn append(&mut self, chain: Chain, record: &[u8]) -> Result<Chain, Error> {
        let last = self
            .write(chain.last, record)
            .map_err(|cause| at("write", &self.folder.value_file(self.file.id))(cause))?;
        let is_patch = u64::from(chain.bytes > 0);
        Ok(Chain {
            last,
            patches: chain.patches + is_patch,
            patch_bytes: chain.patch_bytes + is_patch * last.bytes,
            bytes: chain.bytes + last.bytes,
        })
    }

    fn write(&mut self, previous: Extent, record: &[u8]) -> io::Result<Extent> {
        let (out, end) = match &mut self.open {
            Some(open) => open,
            closed => {
                let path = self.folder.value_file(self.file.id);
                let file = File::options().create(true).append(true).open(path)?;
                // After whatever a crash has left.
                let end = file.metadata()?.len();
                closed.insert((BufWriter::with_capacity(BUFFER_BYTES, file), end))
            }
        };
        self.header.clear();
        previous.encode(&mut self.header);
        let checksum = self.file.checksum(*end, &self.header, record).to_le_bytes();
        let parts = [&checksum, &self.header[..], record];
        let place = Extent { offset: *end, bytes: parts.iter().map(|it| it.len() as u64).sum() };
        parts.into_iter().try_for_each(|part| out.write_all(part))?;
        *end = place.end();
        Ok(place)
    }

    pub(super) fn sync(&mut self) -> Result<(), Error> {
        let Some((out, end)) = &mut self.open else { return Ok(()) };
        let path = self.folder.value_file(self.file.id);
        out.flush().map_err(at("write", &path))?;
        self.folder.sync(&path, || out.get_ref().sync_data())?;
        if !self.file.is_name_synced.load(Relaxed) {
            self.folder.sync_path(&self.folder.values())?;
            self.file.is_name_synced.store(true, Relaxed);
        }
        self.file.bytes.store(*end, Release);
        self.open = None;
        Ok(())
    }
}

impl Drop for Appender<'_> {
    /// What is not synced by now has failed, perhaps for lack of the room that it takes.
    fn drop(&mut self) {
        if let Some((out, _)) = self.open.take() {
            let _dead_if_it_stays = out.into_parts().0.set_len(self.file.bytes());
        }
    }
}
