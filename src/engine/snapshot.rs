//! A view of every key as of one moment, read while writes go on.
//!
//! Each database has a cursor in each shard, which moves through the keys in hash order, in memory
//! and on disk. A writer that is about to change a key ahead of the cursor first hands over its
//! old image and marks the key as done. So every key is given exactly once, as it was.
//!
//! A step reads memory first and marks what it saw, then reads sled with no lock, then drops
//! whatever was marked meanwhile. A key that was never marked was not in memory and has not changed,
//! so its stored record is the right one.

use std::{
    collections::BTreeSet,
    io,
    ops::{ControlFlow, RangeInclusive},
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::{Engine, Tx, TxError, shards::shard::Shard};
use crate::{
    base::{Error, Throttle},
    keyspace::{Db, DbId, DbShard, Entry, State},
};

/// About how much is read under one hold of a shard's lock, or from the disk at once.
const STEP_BYTES: usize = 256 << 10;
const STEP_KEYS: u64 = 1024;
/// Old images and marks may take this share of the memory limit, or else the snapshot fails.
const MEMORY_SHARE: u64 = 4;
const MIN_MEMORY_BYTES: u64 = 64 << 20;
const BYTES_PER_MARK: usize = 32;

/// Appends an entry's image, or nothing to leave it out.
type Encode = Box<dyn Fn(&Entry, &mut Vec<u8>) + Send + Sync>;

/// Dropping it ends the snapshot.
pub(crate) struct Snapshot(Arc<Shared>);

struct Shared {
    encode: Encode,
    /// Every database with its stored name at that moment.
    db_ids: Vec<(Db, DbId)>,
    /// For each of those, images that are yet to be read.
    images: Mutex<Vec<Vec<u8>>>,
    held_bytes: AtomicUsize,
    max_held_bytes: usize,
    failure: OnceLock<&'static str>,
}

/// How far one snapshot has come in one database of one shard.
pub(super) struct Cursor {
    snapshot: Weak<Shared>,
    db_id: DbId,
    /// Its place in [`Shared::db_ids`].
    place: usize,
    /// Every key with a lower hash is done.
    next: u64,
    done: BTreeSet<Mark>,
}

/// Stands for a key. The second hash makes it as good as the key itself.
type Mark = (u64, u64);

fn mark(hash: u64, key: &[u8]) -> Mark {
    (hash, xxh3_64(key))
}

impl Cursor {
    fn is_of(&self, shared: &Arc<Shared>, db_id: DbId) -> bool {
        self.db_id == db_id && self.snapshot.as_ptr() == Arc::as_ptr(shared)
    }

    /// Hands over a key's `entry`, if it has one, unless the key is done.
    fn take(&mut self, shared: &Shared, mark: Mark, entry: Option<&Entry>) {
        if mark.0 >= self.next && self.done.insert(mark) {
            shared.held_bytes.fetch_add(BYTES_PER_MARK, Relaxed);
            entry.inspect(|entry| shared.keep(self.place, entry));
        }
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.snapshot.upgrade().inspect(|shared| shared.release(self.done.len() * BYTES_PER_MARK));
    }
}

impl Shared {
    fn keep(&self, place: usize, entry: &Entry) {
        if !entry.is(State::TOMBSTONE) {
            self.add(place, |images| (self.encode)(entry, images));
        }
    }

    /// Hands over the keys that are in memory and not done. The cursor must then pass them.
    fn keep_range(&self, cursor: &Cursor, db_shard: &DbShard, hashes: RangeInclusive<u64>) {
        self.add(cursor.place, |images| {
            db_shard.visit(&hashes, |hash, entry| {
                let done =
                    !cursor.done.is_empty() && cursor.done.contains(&mark(hash, entry.key()));
                if !done && !entry.is(State::TOMBSTONE) {
                    (self.encode)(entry, images);
                }
            });
        });
    }

    fn add(&self, place: usize, append: impl FnOnce(&mut Vec<u8>)) {
        let images = &mut self.images.lock()[place];
        let before = images.len();
        append(images);
        self.held_bytes.fetch_add(images.len() - before, Relaxed);
    }

    fn release(&self, bytes: usize) {
        self.held_bytes.fetch_sub(bytes, Relaxed);
    }

    /// Whether it can go on, if it must hold `more_bytes`.
    fn has_room(&self, more_bytes: usize) -> bool {
        if self.held_bytes.load(Relaxed) + more_bytes > self.max_held_bytes {
            self.fail("keys changed faster than the snapshot could be written");
        }
        self.failure.get().is_none()
    }

    fn fail(&self, reason: &'static str) {
        self.failure.get_or_init(|| reason);
    }
}

impl Shard {
    /// Called before any change to a key, while a snapshot is running.
    #[cold]
    pub(super) fn preserve(&mut self, db: Db, hash: u64, key: &[u8]) {
        let db_shard = &self.db_shards[db.index()];
        self.cursors.retain_mut(|cursor| {
            if cursor.db_id != db_shard.id || hash < cursor.next {
                return cursor.snapshot.strong_count() > 0;
            }
            let shared = cursor.snapshot.upgrade().filter(|shared| shared.has_room(0));
            let entry = db_shard.find(hash, key).map(|slot| db_shard.entry(slot));
            shared.map(|shared| cursor.take(&shared, mark(hash, key), entry)).is_some()
        });
    }

    /// Called before a database is flushed.
    pub(super) fn preserve_all(&mut self, db: Db, hashes: RangeInclusive<u64>) {
        let db_shard = &self.db_shards[db.index()];
        for cursor in self.cursors.extract_if(.., |cursor| cursor.db_id == db_shard.id) {
            let Some(shared) = cursor.snapshot.upgrade() else { continue };
            if db_shard.has_cold_keys() || !shared.has_room(db_shard.bytes() as usize) {
                shared.fail("a large database was flushed");
            } else {
                shared.keep_range(&cursor, db_shard, cursor.next..=*hashes.end());
            }
        }
    }
}

impl Tx<'_> {
    /// Fixes the moment. The transaction becomes exclusive, so what else it reads is of that moment.
    pub(crate) fn snapshot(
        &mut self,
        encode: impl Fn(&Entry, &mut Vec<u8>) + Send + Sync + 'static,
    ) -> Result<Snapshot, TxError> {
        self.exclusive()?;
        let (engine, first) = (self.engine(), self.lock_only(0)?);
        let db_ids: Vec<_> =
            engine.databases().map(|db| (db, first.db_shards[db.index()].id)).collect();
        let max_held_bytes =
            (engine.memory.report().limit_bytes / MEMORY_SHARE).max(MIN_MEMORY_BYTES);
        let shared = Arc::new(Shared {
            encode: Box::new(encode),
            images: Mutex::new(vec![Vec::new(); db_ids.len()]),
            db_ids,
            held_bytes: AtomicUsize::new(0),
            max_held_bytes: max_held_bytes as usize,
            failure: OnceLock::new(),
        });
        for index in 0..engine.shards.len() {
            let (shard, next) =
                (self.lock_only(index)?, *engine.shards.layout.hashes(index).start());
            for (place, &(db, db_id)) in shared.db_ids.iter().enumerate() {
                if shard.db_shards[db.index()].counts.keys > 0 {
                    let (snapshot, done) = (Arc::downgrade(&shared), BTreeSet::new());
                    shard.cursors.push(Cursor { snapshot, db_id, place, next, done });
                }
            }
        }
        Ok(Snapshot(shared))
    }
}

impl Snapshot {
    /// Gives `write` the images of all keys, a few at a time. This blocks.
    pub(crate) fn read(
        self,
        engine: &Engine,
        mut write: impl FnMut(Db, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut throttle = Throttle::new();
        for shard in 0..engine.shards.len() {
            for &(_, db_id) in &self.0.db_ids {
                while self.step(engine, shard, db_id).map_err(io::Error::other)? {
                    self.hand_over(engine, &mut write)?;
                    throttle.yield_now();
                }
            }
        }
        self.hand_over(engine, &mut write)
    }

    fn hand_over(
        &self,
        engine: &Engine,
        write: &mut impl FnMut(Db, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let shared = &self.0;
        if engine.stop.is_signalled() {
            shared.fail("the server is stopping");
        }
        if let Some(reason) = shared.failure.get() {
            return Err(io::Error::other(*reason));
        }
        for (place, &(db, _)) in shared.db_ids.iter().enumerate() {
            let images = std::mem::take(&mut shared.images.lock()[place]);
            shared.release(images.len());
            if !images.is_empty() {
                write(db, &images)?;
            }
        }
        Ok(())
    }

    /// Moves one cursor on. Returns false if it had already ended.
    ///
    /// Memory comes first, since the disk may hold an older version of what is there. A key that
    /// is not in memory then is on disk as it was, and stays so for as long as it is not marked.
    fn step(&self, engine: &Engine, index: usize, id: DbId) -> Result<bool, Error> {
        let (shared, hashes) = (&self.0, engine.shards.layout.hashes(index));
        let find = |shard: &Shard| shard.cursors.iter().position(|cursor| cursor.is_of(shared, id));
        let mut shard = engine.shards[index].lock();
        let Some(mut at) = find(&shard) else { return Ok(false) };
        let Shard { db_shards, cursors, .. } = &mut *shard;
        let db_shard =
            db_shards.iter().find(|db_shard| db_shard.id == id).expect("a flush ends its cursors");
        let cursor = &mut cursors[at];
        let first = cursor.next;
        let keys =
            (STEP_BYTES as u64 * db_shard.resident() / db_shard.bytes().max(1)).clamp(1, STEP_KEYS);
        let keys = if db_shard.resident() == 0 { STEP_KEYS } else { keys };
        let span =
            ((hashes.end() - hashes.start()) / db_shard.counts.keys.max(1)).saturating_mul(keys);
        let mut last = first.saturating_add(span).min(*hashes.end());
        if db_shard.has_cold_keys() {
            db_shard.visit(&(first..=last), |hash, entry| {
                cursor.take(shared, mark(hash, entry.key()), Some(entry));
            });
            let done = cursor.done.range((first, 0)..=(last, u64::MAX)).copied().collect();
            drop(shard);
            let stored = self.read_stored(engine, id, first, &mut last, &done)?;
            shard = engine.shards[index].lock();
            let Some(still_at) = find(&shard) else { return Ok(true) };
            at = still_at;
            let cursor = &shard.cursors[at];
            let unchanged = stored.iter().filter(|(mark, _)| !cursor.done.contains(mark));
            shared.add(cursor.place, |images| {
                unchanged.for_each(|(_, image)| images.extend_from_slice(image));
            });
        } else {
            shared.keep_range(cursor, db_shard, first..=last);
        }
        if last == *hashes.end() {
            shard.cursors.swap_remove(at);
        } else {
            let cursor = &mut shard.cursors[at];
            cursor.next = last + 1;
            let ahead = cursor.done.split_off(&(cursor.next, 0));
            shared.release(std::mem::replace(&mut cursor.done, ahead).len() * BYTES_PER_MARK);
        }
        Ok(true)
    }

    /// The images of the stored keys from `first` to `last`, which is lowered if they are large.
    fn read_stored(
        &self,
        engine: &Engine,
        db_id: DbId,
        first: u64,
        last: &mut u64,
        done: &BTreeSet<Mark>,
    ) -> Result<Vec<(Mark, Vec<u8>)>, Error> {
        let (mut images, mut bytes, mut outcome) = (Vec::<(Mark, _)>::new(), 0, Ok(()));
        let Some(storage) = &engine.storage else { return Ok(images) };
        storage.records.scan(db_id, &(first..=*last), |record, load| {
            if bytes > STEP_BYTES && images.last().is_some_and(|((hash, _), _)| *hash < record.hash)
            {
                *last = record.hash - 1;
                return ControlFlow::Break(());
            }
            let mark = mark(record.hash, record.key);
            if !done.contains(&mark) {
                outcome = load().map(|loaded| {
                    let mut image = Vec::new();
                    (self.0.encode)(&loaded.entry, &mut image);
                    bytes += image.len();
                    images.push((mark, image));
                });
            }
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        outcome.map(|()| images)
    }
}
