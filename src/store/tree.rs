//! One generation of sled, and all that it takes to use sled safely.
//!
//! It holds *blobs*, which are written once, and for each partition a *root* that names a blob.
//! Nothing is deleted: a compaction copies what is live to the next generation.

use std::{
    collections::HashSet,
    fs,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};

use super::{
    Folder,
    data_file::{Extent, decode_size},
    folder::at,
};
use crate::base::{
    Error, ErrorKind, Throttle,
    codec::{Corrupt, Reader, Write},
};

/// A leaf above a quarter of this goes to a file of its own that sled never syncs. None comes close.
const SEGMENT_BYTES: usize = 256 << 10;
const CHUNK_BYTES: u64 = 4 << 10;
/// So many values stay in a leaf when sled splits it.
const VALUES_PER_LEAF: u64 = 9;
const LEAF_BYTES: u64 = VALUES_PER_LEAF * CHUNK_BYTES;
/// sled writes a leaf again whenever it splits it, which comes to four times each value. So a key
/// is first inserted empty, this far ahead, and gets its chunk once its leaf is final.
const KEYS_PLACED_AHEAD: u64 = 24;
/// sled takes writes without limit while the disk is behind.
const MAX_UNFLUSHED_BYTES: u64 = 512 << 10;
/// The free space that sled needs for anything at all: some segments, and some to spare.
pub(super) const WORKING_BYTES: u64 = 4 << 20;
/// sled's cache has so many parts. Each keeps the leaf that it saw last, and lets go of the others
/// only after so many accesses, whatever their size.
const CACHE_PARTS: u64 = 256;
const ACCESSES_PER_EVICTION: u64 = 65;
/// Enough leaves of empty values that each part of the cache has one.
const DECOYS: u64 = (CACHE_PARTS + 16) * VALUES_PER_LEAF;
/// What sled keeps in memory for each leaf that it has, cached or not.
const TABLE_BYTES_PER_LEAF: u64 = 900;
const DATA_FILE: &str = "db";
const LOCK_ATTEMPTS: usize = 100;
const LOCK_PAUSE: Duration = Duration::from_millis(50);

/// The first byte of a key. A number follows it.
#[derive(Clone, Copy)]
enum Class {
    Decoy,
    Root,
    Chunk,
}

fn key(class: Class, number: u64) -> [u8; 9] {
    let mut key = [class as u8; 9];
    key[1..].copy_from_slice(&number.to_be_bytes());
    key
}

/// Bytes in consecutive chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Blob {
    first_chunk: u64,
    pub(super) bytes: u64,
}

impl Blob {
    pub(super) fn encode(self, out: &mut Vec<u8>) {
        [self.first_chunk, self.bytes].into_iter().for_each(|number| out.varint(number));
    }

    pub(super) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        Ok(Self { first_chunk: decode_size(input)?, bytes: decode_size(input)? })
    }
}

/// Runs `work`, which reads stored bytes. sled meets some kinds of damage with a panic.
pub(super) fn guarded<R>(work: impl FnOnce() -> Result<R, Error>) -> Result<R, Error> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Corrupt("reading it ended in a panic").into()))
}

pub(super) fn ask<R>(path: &Path, request: impl FnOnce() -> sled::Result<R>) -> Result<R, Error> {
    guarded(|| {
        request().map_err(|cause| match cause {
            sled::Error::Io(cause) => {
                Error::io(format_args!("the store in {} failed", path.display()), cause)
            }
            other => {
                let context = format!("{} is damaged (see `seawall check`)", path.display());
                let cause = other.to_string();
                Error::caused(ErrorKind::Corrupt, context, cause.trim_end_matches(" backtrace ()"))
            }
        })
    })
}

/// Opens sled with the least cache that it allows, and with synchronous writes.
pub(super) fn open_sled(path: &Path, segment_bytes: usize) -> Result<sled::Db, Error> {
    // sled writes a snapshot as it opens. If it is killed meanwhile, it takes the draft for the
    // real one ever after, and fails.
    let files = fs::read_dir(path).into_iter().flatten().flatten().map(|file| file.path());
    files
        .filter(|file| file.extension().is_some_and(|extension| extension == "generating"))
        .try_for_each(|draft| fs::remove_file(&draft).map_err(at("delete", &draft)))?;
    let config = sled::Config::new().path(path).segment_size(segment_bytes);
    let config = config.cache_capacity(CACHE_PARTS).flush_every_ms(None);
    let mut db = ask(path, || config.open());
    // sled's own threads let go of its file a moment after it is closed.
    for _ in 0..LOCK_ATTEMPTS {
        if db.as_ref().is_err_and(|error| error.to_string().contains("acquire lock")) {
            std::thread::sleep(LOCK_PAUSE);
            db = ask(path, || config.open());
        }
    }
    let db = db?;
    #[cfg(target_os = "linux")]
    super::synchronous::sync_every_write(&db, &path.join(DATA_FILE))
        .map_err(at("have each write synced in", path))?;
    Ok(db)
}

pub(super) struct Tree {
    /// An error while it is closed, or if it would not open.
    db: RwLock<Result<sled::Db, Error>>,
    folder: Arc<Folder>,
    path: PathBuf,
    /// After a failed write sled takes no more until it is opened again.
    broken: AtomicBool,
    /// The first chunk that is not written, and the first whose key is not inserted either.
    next_chunk: AtomicU64,
    next_key: AtomicU64,
    unflushed_bytes: AtomicU64,
    /// The leaves that have been in use since the cache was emptied.
    cached: Mutex<HashSet<u64>>,
    max_cached_bytes: AtomicU64,
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the store is not open")
}

impl Tree {
    /// It is closed until [`open`](Self::open).
    pub(super) fn new(folder: Arc<Folder>, generation: u64) -> Arc<Self> {
        Arc::new(Self {
            db: RwLock::new(Err(closed())),
            path: folder.generation(generation),
            folder,
            broken: AtomicBool::new(true),
            next_chunk: AtomicU64::new(0),
            next_key: AtomicU64::new(0),
            unflushed_bytes: AtomicU64::new(0),
            cached: Mutex::default(),
            max_cached_bytes: AtomicU64::new(1 << 20),
        })
    }

    pub(super) fn check_exists(&self) -> Result<(), Error> {
        if self.path.join(DATA_FILE).exists() { Ok(()) } else { Err(Folder::missing(&self.path)) }
    }

    /// Opens it, or opens it again. It then has all that was flushed, and some prefix of the rest.
    pub(super) fn open(&self) -> Result<(), Error> {
        // sled blanks the rest of its last segment, and writes a snapshot.
        if self.folder.claim(WORKING_BYTES).is_err() {
            self.folder.release(WORKING_BYTES, 0);
        }
        let mut db = self.db.write();
        *db = Err(closed());
        *db = open_sled(&self.path, SEGMENT_BYTES);
        drop(db);
        let last = self.ask(|db| db.last())?.map(|(key, _)| key);
        let last = last.and_then(|it| it.strip_prefix(&[Class::Chunk as u8])?.try_into().ok());
        let end = last.map_or(0, |number| u64::from_be_bytes(number).saturating_add(1));
        [&self.next_chunk, &self.next_key].into_iter().for_each(|next| next.store(end, Relaxed));
        if !self.ask(|db| db.contains_key(key(Class::Decoy, DECOYS)))? {
            (0..=DECOYS).try_for_each(|number| self.insert(key(Class::Decoy, number), &[]))?;
            self.flush()?;
        }
        for file in fs::read_dir(&self.path).map_err(at("list", &self.path))? {
            self.folder.sync_path(&file.map_err(at("list", &self.path))?.path())?;
        }
        self.folder.sync_path(&self.path)?;
        self.folder.sync_names()?;
        self.broken.store(false, Relaxed);
        Ok(())
    }

    pub(super) fn close(&self) {
        *self.db.write() = Err(closed());
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken.load(Relaxed)
    }

    pub(super) fn set_broken(&self) {
        self.broken.store(true, Relaxed);
    }

    fn ask<R>(&self, request: impl FnOnce(&sled::Db) -> sled::Result<R>) -> Result<R, Error> {
        let db = self.db.read();
        let db = db.as_ref().map_err(Error::clone)?;
        ask(&self.path, || request(db))
    }

    fn change<R>(&self, request: impl FnOnce(&sled::Db) -> sled::Result<R>) -> Result<R, Error> {
        self.ask(request).map_err(|error| {
            self.set_broken();
            // sled syncs as it writes, so this may be a failed sync.
            if error.kind() == ErrorKind::Io { self.folder.fail(error) } else { error }
        })
    }

    fn insert(&self, key: [u8; 9], value: &[u8]) -> Result<(), Error> {
        self.change(|db| db.insert(key, value))?;
        let unflushed = self.unflushed_bytes.fetch_add(value.len() as u64, Relaxed);
        if unflushed < MAX_UNFLUSHED_BYTES { Ok(()) } else { self.flush() }
    }

    /// Makes all changes durable.
    pub(super) fn flush(&self) -> Result<(), Error> {
        self.folder.check()?;
        self.unflushed_bytes.store(0, Relaxed);
        self.change(|db| db.flush()).map(drop)
    }

    pub(super) fn root(&self, partition: usize) -> Result<Option<Blob>, Error> {
        let root = self.ask(|db| db.get(key(Class::Root, partition as u64)))?;
        Ok(root.map(|root| Blob::decode(&mut Reader::new(&root))).transpose()?)
    }

    /// sled recovers a prefix of its inserts, so a root never outlives the blobs written before it.
    pub(super) fn set_root(&self, partition: usize, blob: Blob) -> Result<(), Error> {
        let mut root = Vec::new();
        blob.encode(&mut root);
        self.insert(key(Class::Root, partition as u64), &root)
    }

    /// Replaces the contents of `out` with a part of `blob`.
    pub(super) fn read(&self, blob: Blob, part: Extent, out: &mut Vec<u8>) -> Result<(), Error> {
        const MISSING: Corrupt = Corrupt("sled has lost some keys; see `seawall check`");
        out.clear();
        while let offset = part.offset + out.len() as u64
            && offset < part.end()
        {
            let number = blob.first_chunk + offset / CHUNK_BYTES;
            let chunk = self.ask(|db| db.get(key(Class::Chunk, number)))?.unwrap_or_default();
            self.note_cached(number);
            let start = offset % CHUNK_BYTES;
            let wanted = start as usize..CHUNK_BYTES.min(start + part.end() - offset) as usize;
            out.extend_from_slice(chunk.get(wanted).ok_or(MISSING)?);
        }
        Ok(())
    }

    /// Starts a blob. Only one may be written at a time.
    pub(super) fn write(&self) -> BlobWriter<'_> {
        let blob = Blob { first_chunk: self.next_chunk.load(Relaxed), bytes: 0 };
        BlobWriter { tree: self, blob, chunk: Vec::new() }
    }

    pub(super) fn copy_from(&self, source: &Self, blob: Blob) -> Result<Blob, Error> {
        let (mut writer, mut chunk, mut throttle) = (self.write(), Vec::new(), Throttle::new());
        for offset in (0..blob.bytes).step_by(CHUNK_BYTES as usize) {
            let bytes = CHUNK_BYTES.min(blob.bytes - offset);
            source.read(blob, Extent { offset, bytes }, &mut chunk)?;
            writer.push(&chunk)?;
            throttle.yield_now();
        }
        writer.finish()
    }

    fn write_chunk(&self, chunk: &[u8]) -> Result<(), Error> {
        let number = self.next_chunk.fetch_add(1, Relaxed);
        while self.next_key.load(Relaxed) <= number + KEYS_PLACED_AHEAD {
            self.insert(key(Class::Chunk, self.next_key.fetch_add(1, Relaxed)), &[])?;
        }
        self.insert(key(Class::Chunk, number), chunk)?;
        self.note_cached(number);
        Ok(())
    }

    pub(super) fn allow_cache(&self, bytes: u64) {
        self.max_cached_bytes.store(bytes, Relaxed);
    }

    fn note_cached(&self, chunk: u64) {
        let mut cached = self.cached.lock();
        cached.insert(chunk / VALUES_PER_LEAF);
        if cached.len() as u64 * LEAF_BYTES > self.max_cached_bytes.load(Relaxed) {
            cached.clear();
            drop(cached);
            self.empty_cache();
        }
    }

    /// Left alone, sled's cache would keep thousands of leaves. Looking up a decoy in each of its
    /// parts, often enough to be noticed, pushes out all the rest.
    fn empty_cache(&self) {
        let mut throttle = Throttle::new();
        for decoy in (0..DECOYS).step_by(VALUES_PER_LEAF as usize) {
            let look_up = |db: &sled::Db| {
                (0..ACCESSES_PER_EVICTION)
                    .try_for_each(|_| db.get(key(Class::Decoy, decoy)).map(drop))
            };
            let _only_the_accesses_count = self.ask(look_up);
            throttle.yield_now();
        }
    }

    /// Its cache, its table of leaves and its buffers.
    pub(super) fn memory_bytes(&self) -> u64 {
        let chunks = self.next_chunk.load(Relaxed);
        self.max_cached_bytes.load(Relaxed).min(chunks * CHUNK_BYTES)
            + chunks / VALUES_PER_LEAF * TABLE_BYTES_PER_LEAF
            + MAX_UNFLUSHED_BYTES
    }

    pub(super) fn file_bytes(&self) -> Result<u64, Error> {
        let path = self.path.join(DATA_FILE);
        Ok(fs::metadata(&path).map_err(at("measure", &path))?.len())
    }
}

pub(super) struct BlobWriter<'a> {
    tree: &'a Tree,
    blob: Blob,
    chunk: Vec<u8>,
}

impl BlobWriter<'_> {
    pub(super) fn end(&self) -> u64 {
        self.blob.bytes
    }

    pub(super) fn push(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        self.blob.bytes += bytes.len() as u64;
        while let Some(part) = bytes.split_off(..CHUNK_BYTES as usize - self.chunk.len()) {
            self.chunk.extend_from_slice(part);
            self.tree.write_chunk(&self.chunk)?;
            self.chunk.clear();
        }
        self.chunk.extend_from_slice(bytes);
        Ok(())
    }

    pub(super) fn finish(self) -> Result<Blob, Error> {
        if !self.chunk.is_empty() {
            self.tree.write_chunk(&self.chunk)?;
        }
        Ok(self.blob)
    }
}
