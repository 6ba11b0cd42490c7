//! The one log of effects.
//!
//! A transaction is *appended* to a buffer under its shard locks, *written* to the file before
//! anyone hears of it (which survives the death of the process), and *synced* later (which
//! survives a power cut). One write is one checksummed frame of whole transactions.
//!
//! Lock order: `syncing`, `writer`, `pending`.

use std::{
    fs::{self, File},
    sync::Arc,
};

use crossbeam::utils::CachePadded;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Bookmark, Folder, folder::at};
use crate::{
    base::{Error, FileExt, KeyHasher},
    sync::{AtomicU64, Mutex, Ordering},
};

/// A position in the history of effects, in bytes.
pub(crate) type Lsn = u64;

pub(super) const MAGIC: [u8; 8] = *b"\xf5seawall";
/// The magic, the checksum of all that follows it, and then the words of a [`FrameHeader`].
pub(super) const HEADER_BYTES: usize = 40;
/// A buffer that grew beyond this for one large write is not kept.
const KEPT_BUFFER_BYTES: usize = 4 << 20;
/// A smaller segment is not worth replacing.
const MIN_SEGMENT_BYTES: u64 = 64 << 10;
/// A reader that is further behind a checkpoint than this loses its place.
const MAX_KEPT_BYTES: u64 = 1 << 30;

pub(super) struct FrameHeader {
    pub(super) start: Lsn,
    pub(super) length: u64,
    /// How far the journal was synced when this frame was written. Recovery tells damage from a
    /// torn tail by it.
    pub(super) synced: Lsn,
}

/// Checksums are keyed, so that a frame inside a client's value is never taken for a real one.
pub(super) fn checksum_seed(hasher: &KeyHasher) -> u64 {
    hasher.hash(&MAGIC)
}

pub(crate) struct Journal {
    pub(super) folder: Arc<Folder>,
    pub(super) seed: u64,
    opening: u64,
    /// Where a reader of the files is.
    kept_from: AtomicU64,
    /// Room for a header, then the effects not yet written.
    pending: CachePadded<Mutex<Vec<u8>>>,
    appended: CachePadded<AtomicU64>,
    written: AtomicU64,
    synced: AtomicU64,
    writer: Mutex<Writer>,
    syncing: Mutex<()>,
    /// Why the latest write failed, if it did.
    write_failure: Mutex<Option<Error>>,
}

struct Writer {
    segment: Arc<File>,
    segment_start: Lsn,
    offset: u64,
    /// What the latest frame said of how far the journal was synced.
    marked_synced: Lsn,
    /// Room for a header, then any effects that a failed write left behind.
    frame: Vec<u8>,
    /// Earlier segments that are not yet synced.
    retired: Vec<Arc<File>>,
}

impl Journal {
    /// Continues a history that is synced up to `end`.
    pub(super) fn resume(
        folder: Arc<Folder>,
        seed: u64,
        opening: u64,
        end: Lsn,
    ) -> Result<Self, Error> {
        let segment = create_segment(&folder, end)?;
        folder.sync_names()?;
        let frame = vec![0; HEADER_BYTES];
        Ok(Self {
            folder,
            seed,
            opening,
            kept_from: AtomicU64::new(Lsn::MAX),
            pending: Mutex::new(frame.clone()).into(),
            appended: AtomicU64::new(end).into(),
            written: AtomicU64::new(end),
            synced: AtomicU64::new(end),
            writer: Mutex::new(Writer {
                segment,
                segment_start: end,
                offset: 0,
                marked_synced: 0,
                frame,
                retired: Vec::new(),
            }),
            syncing: Mutex::new(()),
            write_failure: Mutex::new(None),
        })
    }

    /// Gives a whole transaction its place in history.
    #[inline]
    pub(crate) fn append(&self, effects: &[u8]) {
        let mut pending = self.pending.lock();
        pending.extend_from_slice(effects);
        let end = self.appended.load(Ordering::Relaxed) + effects.len() as u64;
        self.appended.store(end, Ordering::Release);
    }

    #[inline]
    pub(crate) fn appended(&self) -> Lsn {
        self.appended.load(Ordering::Acquire)
    }

    #[inline]
    pub(crate) fn written(&self) -> Lsn {
        self.written.load(Ordering::Acquire)
    }

    pub(crate) fn synced(&self) -> Lsn {
        self.synced.load(Ordering::Acquire)
    }

    /// Hands everything before `end` to the kernel. After an error it can be tried again.
    #[inline]
    pub(crate) fn write_through(&self, end: Lsn) -> Result<(), Error> {
        if self.written() >= end {
            return Ok(());
        }
        let mut writer = self.writer.lock();
        if self.written() >= end { Ok(()) } else { self.write_pending(&mut writer) }
    }

    fn write_pending(&self, writer: &mut Writer) -> Result<(), Error> {
        let frame = &mut writer.frame;
        if frame.len() == HEADER_BYTES {
            std::mem::swap(frame, &mut self.pending.lock());
        } else {
            frame.extend(self.pending.lock().drain(HEADER_BYTES..));
        }
        if frame.len() == HEADER_BYTES { Ok(()) } else { self.write_frame(writer) }
    }

    fn write_frame(&self, writer: &mut Writer) -> Result<(), Error> {
        let (frame, synced) = (&mut writer.frame, self.synced());
        let (start, length) = (self.written(), (frame.len() - HEADER_BYTES) as u64);
        let words = [start, length, synced].map(u64::to_le_bytes);
        frame[16..HEADER_BYTES].copy_from_slice(words.as_flattened());
        let checksum = xxh3_64_with_seed(&frame[16..], self.seed);
        frame[..16].copy_from_slice([MAGIC, checksum.to_le_bytes()].as_flattened());
        // A retry starts at the same offset and is no shorter, so it covers any torn attempt.
        let write = || {
            let written = writer.segment.write_all_at(frame, writer.offset);
            written.map_err(at("write the journal in", self.folder.path()))
        };
        let written = self.folder.write_with_reserve(frame.len(), write);
        *self.write_failure.lock() = written.clone().err();
        written?;
        writer.marked_synced = synced;
        writer.offset += frame.len() as u64;
        frame.truncate(HEADER_BYTES);
        frame.shrink_to(KEPT_BUFFER_BYTES);
        self.written.store(start + length, Ordering::Release);
        Ok(())
    }

    pub(crate) fn write_failure(&self) -> Option<Error> {
        self.write_failure.lock().clone()
    }

    /// Puts on record how far the journal is synced, in an empty frame if need be. Without that,
    /// damage to the last writes before a lull would pass for a torn tail.
    pub(crate) fn write_sync_marker(&self) -> Result<(), Error> {
        let mut writer = self.writer.lock();
        self.write_pending(&mut writer)?;
        if writer.marked_synced < self.synced() { self.write_frame(&mut writer) } else { Ok(()) }
    }

    /// Makes everything appended so far durable. Writers are not held up meanwhile.
    pub(crate) fn sync(&self) -> Result<(), Error> {
        let wanted = self.appended();
        let _one_at_a_time = self.syncing.lock();
        self.folder.check()?;
        if self.synced() >= wanted {
            return Ok(());
        }
        let mut writer = self.writer.lock();
        self.write_pending(&mut writer)?;
        let (end, current) = (self.written(), writer.segment.clone());
        let retired = std::mem::take(&mut writer.retired);
        drop(writer);
        for segment in retired.iter().chain([&current]) {
            self.folder.sync(self.folder.path(), || segment.sync_data())?;
        }
        if !retired.is_empty() {
            self.folder.sync_names()?;
        }
        self.synced.store(end, Ordering::Release);
        Ok(())
    }

    /// Starts a new segment, so that a checkpoint can delete the earlier ones.
    pub(crate) fn rotate(&self) -> Result<(), Error> {
        let mut writer = self.writer.lock();
        self.write_pending(&mut writer)?;
        if writer.offset >= MIN_SEGMENT_BYTES {
            let fresh = create_segment(&self.folder, self.written())?;
            let full = std::mem::replace(&mut writer.segment, fresh);
            writer.retired.push(full);
            (writer.segment_start, writer.offset) = (self.written(), 0);
        }
        Ok(())
    }

    /// How often the store has been opened, this time included.
    pub(crate) fn opening(&self) -> u64 {
        self.opening
    }

    /// The end of what is written.
    pub(crate) fn bookmark(&self) -> Bookmark {
        let writer = self.writer.lock();
        Bookmark { lsn: self.written(), segment: writer.segment_start, offset: writer.offset }
    }

    pub(crate) fn keep_from(&self, lsn: Option<Lsn>) {
        self.kept_from.store(lsn.unwrap_or(Lsn::MAX), Ordering::Relaxed);
    }

    /// Deletes the segments that hold nothing from `checkpoint` on, and nothing that is to be kept.
    pub(crate) fn trim(&self, checkpoint: Lsn) -> Result<(), Error> {
        let kept = self.kept_from.load(Ordering::Relaxed).min(checkpoint);
        let first = if checkpoint - kept <= MAX_KEPT_BYTES { kept } else { checkpoint };
        for pair in self.folder.segments()?.windows(2).take_while(|pair| pair[1] <= first) {
            let path = self.folder.segment(pair[0]);
            fs::remove_file(&path).map_err(at("delete", &path))?;
        }
        Ok(())
    }
}

fn create_segment(folder: &Folder, start: Lsn) -> Result<Arc<File>, Error> {
    let path = folder.segment(start);
    folder.write_with_reserve(0, || File::create(&path).map(Arc::new).map_err(at("create", &path)))
}
