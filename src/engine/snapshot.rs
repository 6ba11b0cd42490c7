//! A view of every key as of one moment, read while writes go on.
//!
//! Each database has a cursor in each shard, which moves through the keys in hash order, in memory
//! and on disk. A writer that is about to change a key ahead of the cursor first hands over its
//! old image and marks the key as done. So every key is given exactly once, as it was.
//!
//! A step reads memory first and marks what it saw, then reads sled with no lock, then drops
//! whatever was marked meanwhile. A key that was never marked was not in memory and has not changed,
//! so its stored record is the right one.
//!
//! Images go to a [`Spool`]. The cursors keep pace with its reader, unless marks or a flushed
//! database are taking memory: then they run ahead, which frees it. A paged value goes there as a
//! clone with no node in memory, and its image is made as it is read.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    ops::ControlFlow,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Engine, Tx, TxError,
    shards::shard::Shard,
    spool::{CreateFile, Spool},
};
use crate::{
    base::{Error, Throttle, slots::SlotSet},
    keyspace::{Db, DbId, DbShard, Entry, Meta, State},
    value::{Value, paging::fault},
};

/// About how much is read under one hold of a shard's lock, or from the disk at once.
const STEP_BYTES: usize = 256 << 10;
const STEP_KEYS: u64 = 1024;
/// With more marks than this, of about 32 bytes each, the cursors no longer wait for the reader.
const MANY_MARKS: usize = 64 << 10;

/// Appends an entry's image, or nothing to leave it out. An error ends the snapshot.
type Encode = Box<dyn Fn(&Entry, &mut Vec<u8>, Drain<'_>) -> Result<(), String> + Send + Sync>;

/// Is offered a long image now and then, and may take what there is so far.
type Drain<'a> = &'a mut dyn FnMut(&mut Vec<u8>);

/// Dropping it ends the snapshot.
pub(crate) struct Snapshot(Arc<Shared>);

struct Shared {
    encode: Encode,
    /// Keys of other slots are left out.
    slots: Option<SlotSet>,
    /// The stored names of the databases that had keys at that moment.
    db_ids: BTreeSet<DbId>,
    spool: Spool,
    marks: AtomicUsize,
    /// Clones of paged entries that still share nodes in memory with their originals.
    clones: Mutex<Vec<(Db, Entry)>>,
    /// What was flushed before its cursor had ended, by shard. Nothing changes it any more.
    flushed: Mutex<HashMap<(usize, DbId), Flushed>>,
}

/// Several snapshots may share it.
type Flushed = Arc<Mutex<DbShard>>;

/// How far one snapshot has come in one database of one shard.
pub(super) struct Cursor {
    snapshot: Weak<Shared>,
    db_id: DbId,
    /// The database's number at the snapshot's moment.
    db: Db,
    /// Every key with a lower hash is done.
    next: u64,
    done: BTreeSet<Mark>,
}

enum Image {
    Encoded(Vec<u8>),
    Paged(Entry),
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

    /// Marks a key as done, and says whether that is news.
    fn claim(&mut self, shared: &Shared, mark: Mark) -> bool {
        let is_new = self.done.insert(mark);
        shared.marks.fetch_add(is_new.into(), Relaxed);
        is_new
    }
}

impl Shared {
    fn wants(&self, key: &[u8]) -> bool {
        self.slots.as_ref().is_none_or(|slots| slots.has_key(key))
    }

    fn encode(&self, db: Db, entry: &Entry, images: &mut Vec<u8>) {
        if let Some(clone) = entry.clone_if_paged() {
            self.clones.lock().push((db, clone));
        } else if entry.is_stub() {
            // A writer could not load it, and goes on to remove or replace it.
            let key = entry.key().escape_ascii();
            tracing::error!("the key \"{key}\" cannot be read, and is left out of a snapshot");
        } else if !entry.is(State::TOMBSTONE)
            && let Err(reason) = (self.encode)(entry, images, &mut |_| {})
        {
            self.spool.end(Err(reason));
        }
    }

    /// Lets the clones' nodes leave memory. Those that cannot be written stay.
    fn spool_clones(&self) {
        let clones = std::mem::take(&mut *self.clones.lock());
        for (db, mut entry) in clones {
            for tree in entry.object_mut().into_iter().flat_map(Value::trees_mut) {
                let _read_from_memory_if_not = tree.save();
            }
            self.spool.push_paged(db, entry);
        }
    }

    /// Gives `write` the image of a paged entry, in pieces.
    fn stream(
        &self,
        entry: &Entry,
        mut write: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut image, mut throttle) = (Vec::new(), Throttle::new());
        let mut drain = |image: &mut Vec<u8>| {
            if image.len() >= STEP_BYTES {
                write(image)
                    .unwrap_or_else(|cause| fault::fail(Error::io("cannot write it", cause)));
                image.clear();
                throttle.yield_now();
            }
        };
        let encoded = fault::blocking(|| (self.encode)(entry, &mut image, &mut drain));
        let key = entry.key().escape_ascii();
        encoded
            .map_err(|cause| io::Error::other(format!("at the key \"{key}\": {cause}")))?
            .map_err(io::Error::other)?;
        write(&image)
    }

    fn is_urgent(&self) -> bool {
        !self.clones.lock().is_empty()
            || self.marks.load(Relaxed) > MANY_MARKS
            || !self.flushed.lock().is_empty()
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
            let Some(shared) = cursor.snapshot.upgrade() else { return false };
            if shared.wants(key)
                && cursor.claim(&shared, mark(hash, key))
                && let Some(slot) = db_shard.find(hash, key)
            {
                let mut image = Vec::new();
                shared.encode(cursor.db, db_shard.entry(slot), &mut image);
                shared.spool.push(cursor.db, &image);
            }
            true
        });
    }

    /// Leaves a flushed database's part of shard `index` to the snapshots that still need it, or
    /// returns it if none does.
    pub(super) fn leave_to_snapshots(&self, index: usize, flushed: DbShard) -> Option<DbShard> {
        let (id, flushed) = (flushed.id, Arc::new(Mutex::new(flushed)));
        let cursors = self.cursors.iter().filter(|cursor| cursor.db_id == id);
        for shared in cursors.filter_map(|cursor| cursor.snapshot.upgrade()) {
            shared.flushed.lock().insert((index, id), flushed.clone());
        }
        Arc::into_inner(flushed).map(Mutex::into_inner)
    }
}

impl Engine {
    /// The databases whose stored records a snapshot has yet to read, although they may be flushed.
    pub(super) fn db_ids_in_snapshots(&self) -> BTreeSet<DbId> {
        let mut db_ids = BTreeSet::new();
        for shard in self.shards.iter() {
            let cursors = &mut shard.lock().cursors;
            cursors.retain(|cursor| cursor.snapshot.strong_count() > 0);
            db_ids.extend(cursors.iter().map(|cursor| cursor.db_id));
        }
        db_ids
    }
}

impl Tx<'_> {
    /// Fixes the moment. The transaction becomes exclusive, so what else it reads is of that moment.
    /// Images wait in a file from `create_file` while they come faster than they are read.
    pub(crate) fn snapshot(
        &mut self,
        create_file: CreateFile,
        slots: Option<SlotSet>,
        encode: impl Fn(&Entry, &mut Vec<u8>, Drain<'_>) -> Result<(), String> + Send + Sync + 'static,
    ) -> Result<Snapshot, TxError> {
        self.exclusive()?;
        let (engine, mut parts) = (self.engine(), Vec::new());
        for index in 0..engine.shards.len() {
            let db_shards = self.lock_only(index)?.db_shards.numbered();
            let with_keys = db_shards.filter(|&(db, it)| db != Db::SYSTEM && it.counts.keys > 0);
            parts.extend(with_keys.map(|(db, db_shard)| (index, db, db_shard.id)));
        }
        let shared = Arc::new(Shared {
            encode: Box::new(encode),
            slots,
            db_ids: parts.iter().map(|&(_, _, db_id)| db_id).collect(),
            spool: Spool::new(create_file),
            marks: AtomicUsize::new(0),
            clones: Mutex::default(),
            flushed: Mutex::default(),
        });
        for (index, db, db_id) in parts {
            let (snapshot, next) =
                (Arc::downgrade(&shared), *engine.shards.layout.hashes(index).start());
            let cursor = Cursor { snapshot, db_id, db, next, done: BTreeSet::new() };
            self.lock_only(index)?.cursors.push(cursor);
        }
        Ok(Snapshot(shared))
    }
}

impl Snapshot {
    /// Gives `write` the images of all keys, a few at a time or a long one in pieces. This blocks.
    pub(crate) fn read(
        self,
        engine: &Engine,
        write: impl FnMut(Db, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        thread::scope(|scope| {
            let scanner = thread::Builder::new().name("seawall-snapshot".into());
            scanner.spawn_scoped(scope, || self.scan(engine))?;
            let outcome = catch_unwind(AssertUnwindSafe(|| self.drain(write)));
            self.0.spool.end(Err("nobody reads the snapshot any more".into()));
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    pub(super) fn drain(
        &self,
        mut write: impl FnMut(Db, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        loop {
            let (mut records, are_last) = self.0.spool.take()?;
            let paged = std::mem::take(&mut records.paged);
            records.read(&mut write)?;
            for (db, entry) in paged {
                self.0.stream(&entry, |piece| write(db, piece))?;
            }
            if are_last {
                return Ok(());
            }
        }
    }

    /// Moves every cursor to its end, and ends the spool.
    pub(super) fn scan(&self, engine: &Engine) {
        let (shared, mut throttle) = (&self.0, Throttle::new());
        let scan = || {
            for index in 0..engine.shards.len() {
                for &db_id in &shared.db_ids {
                    while self.step(engine, index, db_id).map_err(|error| error.to_string())? {
                        shared.spool_clones();
                        throttle.yield_now();
                        let wanted = shared.spool.await_demand(|| shared.is_urgent());
                        if !wanted || engine.stop.is_signalled() {
                            return Err("the server is stopping".into());
                        }
                    }
                }
            }
            shared.spool_clones();
            Ok(())
        };
        let outcome = catch_unwind(AssertUnwindSafe(scan));
        shared.spool.end(outcome.unwrap_or_else(|_| Err("the snapshot's thread panicked".into())));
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
        let flushed = shared.flushed.lock().get(&(index, id)).cloned();
        let frozen = flushed.as_deref().map(Mutex::lock);
        let db_shard = (frozen.as_deref())
            .or_else(|| db_shards.iter().find(|db_shard| db_shard.id == id))
            .expect("a flush leaves its keys to the snapshot");
        let cursor = &mut cursors[at];
        let (db, first) = (cursor.db, cursor.next);
        let keys =
            (STEP_BYTES as u64 * db_shard.resident() / db_shard.bytes().max(1)).clamp(1, STEP_KEYS);
        let keys = if db_shard.resident() == 0 { STEP_KEYS } else { keys };
        let span =
            ((hashes.end() - hashes.start()) / db_shard.counts.keys.max(1)).saturating_mul(keys);
        let mut last = first.saturating_add(span).min(*hashes.end());
        let (has_cold_keys, mut images) = (db_shard.has_cold_keys(), Vec::new());
        // The store has a stub's value, but perhaps not its latest meta.
        let mut stubs = HashMap::new();
        db_shard.visit(&(first..=last), |hash, entry| {
            if !shared.wants(entry.key()) {
                return;
            } else if entry.is_stub() {
                stubs.insert(mark(hash, entry.key()), entry.meta());
                return;
            }
            // With nothing on disk, the cursor passes these keys before the lock is let go.
            let is_due = match has_cold_keys {
                true => cursor.claim(shared, mark(hash, entry.key())),
                false => cursor.done.is_empty() || !cursor.done.contains(&mark(hash, entry.key())),
            };
            if is_due {
                shared.encode(db, entry, &mut images);
            }
        });
        drop(frozen);
        let mut stored = Vec::new();
        if has_cold_keys {
            let done = cursor.done.range((first, 0)..=(last, u64::MAX)).copied().collect();
            drop(shard);
            stored = self.read_stored(engine, (db, id), first, &mut last, (&done, &stubs))?;
            shard = engine.shards[index].lock();
            at = find(&shard).expect("only its own snapshot ends a cursor");
            stored.retain(|(mark, _)| !shard.cursors[at].done.contains(mark));
        }
        let has_ended = last == *hashes.end();
        let passed = if has_ended {
            shard.cursors.swap_remove(at).done
        } else {
            let cursor = &mut shard.cursors[at];
            cursor.next = last + 1;
            let ahead = cursor.done.split_off(&(cursor.next, 0));
            std::mem::replace(&mut cursor.done, ahead)
        };
        drop(shard);
        shared.marks.fetch_sub(passed.len(), Relaxed);
        let _freed_with_no_lock = has_ended.then(|| shared.flushed.lock().remove(&(index, id)));
        shared.spool.push(db, &images);
        for (_, image) in stored {
            match image {
                Image::Encoded(bytes) => shared.spool.push(db, &bytes),
                Image::Paged(entry) => shared.spool.push_paged(db, entry),
            }
        }
        Ok(true)
    }

    /// The images of the stored keys from `first` to `last`, which is lowered if they are large.
    fn read_stored(
        &self,
        engine: &Engine,
        (db, db_id): (Db, DbId),
        first: u64,
        last: &mut u64,
        (done, stubs): (&BTreeSet<Mark>, &HashMap<Mark, Meta>),
    ) -> Result<Vec<(Mark, Image)>, Error> {
        let (mut images, mut bytes, mut outcome) = (Vec::<(Mark, _)>::new(), 0, Ok(()));
        let Some(storage) = &engine.storage else { return Ok(images) };
        storage.records.scan(db_id, &(first..=*last), |record, load| {
            if bytes > STEP_BYTES && images.last().is_some_and(|((hash, _), _)| *hash < record.hash)
            {
                *last = record.hash - 1;
                return ControlFlow::Break(());
            }
            let mark = mark(record.hash, record.key);
            if self.0.wants(record.key) && !done.contains(&mark) {
                outcome =
                    load().map_err(|cause| unreadable(db, record.key, cause)).map(|mut loaded| {
                        stubs.get(&mark).inspect(|&&meta| loaded.entry.set_meta(meta));
                        let (mut entry, mut image) = (loaded.entry, Vec::new());
                        if let Some(value) = entry.object_mut().filter(|value| value.is_paged()) {
                            engine.bind_pages(value);
                            return images.push((mark, Image::Paged(entry)));
                        }
                        self.0.encode(db, &entry, &mut image);
                        bytes += image.len();
                        images.push((mark, Image::Encoded(image)));
                    });
            }
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        outcome.map(|()| images)
    }
}

/// A snapshot that left a key out would pass for whole, so it fails, and says what to do.
fn unreadable(db: Db, key: &[u8], cause: Error) -> Error {
    let (key, db) = (key.escape_ascii(), db.number().unwrap_or(0));
    let context = format!("cannot read the key \"{key}\" of database {db} (delete or replace it)");
    Error::caused(cause.kind(), context, cause)
}
