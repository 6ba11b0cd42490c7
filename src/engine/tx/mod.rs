//! A transaction: the only way to read or change keys.
//!
//! It locks shards, finds keys wherever they are, and on finishing puts its effects in the journal
//! and tells watchers, still under those locks. One `Tx` serves many commands in turn.
//!
//! Any call may end in [`TxError::Wait`], but only while the command has changed nothing. The
//! caller then takes back its reply, awaits [`Engine::wait`] and runs the command again.

mod copies;
mod databases;
mod landing;
mod lease;
mod locks;
mod lookup;
mod miss;
mod obey;
mod scan;
mod transient;
mod write;

use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

pub(crate) use lease::{Fill, FillLifetimes, LEASE_MILLIS, Lease, Leased};
pub(crate) use scan::Listed;
pub(crate) use write::Ttl;

use super::{Engine, Event, Notice, Waits, Watcher, shard::Shard};
use crate::{
    base::{Error, ErrorKind, Millis},
    keyspace::{Db, Entry, Space},
    sync::lock_unless,
};

/// For so few, prefetching again what a pipeline has prefetched costs more than it ever saves.
const MAX_KEYS_WITHOUT_PREFETCH: usize = 8;

#[derive(Debug)]
pub(crate) enum TxError {
    /// Not an error: wait, and run the command again.
    Wait,
    /// Not an error: the command scans the disk, so run it again on a thread that may block.
    WouldBlock,
    WrongType,
    Failed(Error),
}

impl From<Error> for TxError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<TxError> for Error {
    fn from(error: TxError) -> Self {
        match error {
            TxError::Failed(error) => error,
            TxError::WrongType => Self::new(ErrorKind::WrongType, "the key holds another type"),
            TxError::Wait | TxError::WouldBlock => {
                Self::new(ErrorKind::Unavailable, "the operation would have to wait")
            }
        }
    }
}

/// What a command does to its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intent {
    Read,
    /// Changes keys without adding data, and so is allowed when there is no room.
    Write,
    Grow,
}

struct PendingNotice {
    shard: usize,
    db: Db,
    key: Box<[u8]>,
    event: Event,
    changed: bool,
}

pub(crate) struct Tx<'e> {
    engine: &'e Engine,
    waits: &'e mut Waits,
    pub(crate) db: Db,
    /// Who is asking, for notices. 0 is nobody.
    pub(crate) client: u64,
    /// Whose misses these are, for `client_miss_rate`. 0 is not limited.
    pub(crate) requester: u64,
    /// Reads do not count as uses of their keys.
    pub(crate) no_touch: bool,
    /// The buffer that the commands lie in. A value that fills it is kept there, and not copied.
    pub(crate) input: Option<&'e Bytes>,
    locks: locks::Locks<'e>,
    exclusive: bool,
    /// Inside a script or a `MULTI`.
    nested: bool,
    may_block: bool,
    intent: Intent,
    /// The current command has changed something, and so cannot be run again.
    changed: bool,
    /// Read when first needed. 0 is not yet.
    now: Millis,
    /// A moment that `now` will not pass. Most deadlines are later, and so need no exact time.
    soon: Millis,
    /// The address and length of a key of the current command, and its hash.
    hashed: (usize, usize, u64),
    /// Its commands come from a primary or a file, which has already decided what expires.
    pub(crate) obeying: bool,
    /// A replica's hash without its expired fields.
    veiled: Option<Box<crate::value::Value>>,
    effects: Vec<u8>,
    patch: Vec<u8>,
    notices: Vec<PendingNotice>,
    /// The fallback value of the latest lookup that needed one.
    stand_in: Option<Entry>,
}

impl<'e> Tx<'e> {
    #[inline(always)]
    pub(crate) fn new(engine: &'e Engine, db: Db, waits: &'e mut Waits) -> Self {
        Self {
            engine,
            waits,
            db,
            client: 0,
            requester: 0,
            stand_in: None,
            no_touch: false,
            input: None,
            locks: Default::default(),
            exclusive: false,
            nested: false,
            may_block: false,
            intent: Intent::Read,
            changed: false,
            now: 0,
            soon: engine.clock.soon(),
            hashed: (0, 0, 0),
            obeying: false,
            veiled: None,
            effects: Vec::new(),
            patch: Vec::new(),
            notices: Vec::new(),
        }
    }

    pub(super) fn blocking(mut self) -> Self {
        self.may_block = true;
        self
    }

    pub(crate) fn engine(&self) -> &'e Engine {
        self.engine
    }

    /// The time, which stands still until [`forget_time`](Self::forget_time).
    #[inline]
    pub(crate) fn now(&mut self) -> Millis {
        if self.now == 0 {
            self.now = self.engine.now().min(self.soon);
        }
        self.now
    }

    #[inline]
    pub(crate) fn forget_time(&mut self) {
        (self.now, self.soon) = (0, self.engine.clock.soon());
    }

    /// Starts a command on one key, whose hash the caller has already worked out. The key's bytes
    /// must stay as they are until [`finish`](Self::finish).
    #[inline(always)]
    pub(crate) fn begin_one(
        &mut self,
        intent: Intent,
        key: &[u8],
        hash: u64,
    ) -> Result<(), TxError> {
        self.start(intent)?;
        self.hashed = (key.as_ptr().addr(), key.len(), hash);
        if self.exclusive { Ok(()) } else { self.lock_shard(self.engine.spread.shard(hash)) }
    }

    /// Starts a command on `keys`, and has all of them that are cold fetched together.
    pub(crate) fn begin(&mut self, intent: Intent, keys: &[&[u8]]) -> Result<(), TxError> {
        if let [key] = keys {
            return self.begin_one(intent, key, self.engine.hash(key));
        }
        self.start(intent)?;
        let hashes: SmallVec<[u64; 16]> = keys.iter().map(|key| self.engine.hash(key)).collect();
        if !self.exclusive {
            if keys.len() > MAX_KEYS_WITHOUT_PREFETCH {
                self.engine.prefetch(self.db, &hashes);
            }
            let spread = self.engine.spread;
            let mut shards: SmallVec<[usize; 16]> =
                hashes.iter().map(|&h| spread.shard(h)).collect();
            shards.sort_unstable();
            shards.dedup();
            self.lock_shards(&shards)?;
        }
        let hashed = keys.iter().copied().zip(hashes.iter().copied());
        if intent == Intent::Grow && self.engine.shield.is_in_use() {
            self.check_all_writable(hashed.clone())?;
        }
        self.fetch_all(hashed)
    }

    #[inline(always)]
    fn start(&mut self, intent: Intent) -> Result<(), TxError> {
        debug_assert_eq!(self.locks.len(), 0);
        self.intent = intent;
        if intent != Intent::Read && self.engine.memory.is_tight() {
            // A transaction that has begun to write is let finish.
            if self.effects.is_empty() {
                self.engine.admit_any_write()?;
            }
            if intent == Intent::Grow && !self.exclusive {
                return self.engine.make_room_for_write(self.waits);
            }
        }
        Ok(())
    }

    /// Locks one shard of an ordinary transaction.
    #[inline(always)]
    pub(super) fn lock_shard(&mut self, shard: usize) -> Result<(), TxError> {
        let guard = self.engine.shards[shard].try_lock();
        match guard {
            Some(guard) if !self.engine.gate.is_closed() => {
                self.locks.push((shard, guard));
                Ok(())
            }
            guard => {
                drop(guard);
                self.lock_shards(&[shard])
            }
        }
    }

    #[inline(never)]
    fn lock_shards(&mut self, ascending: &[usize]) -> Result<(), TxError> {
        let (gate, mut has_waited) = (&self.engine.gate, false);
        // The second try is for a gate that opened soon. If it has closed again, queue up.
        for _ in 0..2 {
            // An exclusive transaction locks in any order, so we must not wait for it while
            // holding what it may want next.
            let lock = |&shard: &usize| {
                let (mutex, give_up) = (&self.engine.shards[shard], || gate.is_closed());
                let waited = || lock_unless(mutex, give_up).inspect(|_| has_waited = true);
                mutex.try_lock().or_else(waited).map(|guard| (shard, guard))
            };
            ascending.iter().map_while(lock).for_each(|held| self.locks.push(held));
            if self.locks.len() == ascending.len() && (ascending.is_empty() || !gate.is_closed()) {
                if has_waited {
                    self.forget_time();
                }
                return Ok(());
            }
            self.locks.clear();
            if !gate.opens_soon() {
                break;
            }
        }
        self.waits.gate = true;
        Err(TxError::Wait)
    }

    /// Makes the rest of the command atomic over every key, declared or not. Call it before
    /// changing anything, and look keys up afterwards.
    pub(crate) fn exclusive(&mut self) -> Result<(), TxError> {
        if self.exclusive {
            return Ok(());
        }
        debug_assert!(!self.changed);
        self.commit();
        let gate = &self.engine.gate;
        gate.give_back(self.waits.pass.take());
        for _ in 0..2 {
            if gate.has_passes_out(&self.engine.clock) {
                self.waits.turn = true;
                return Err(TxError::Wait);
            }
            self.exclusive = gate.try_close();
            if self.exclusive {
                return Ok(());
            }
            if !gate.opens_soon() {
                break;
            }
        }
        self.waits.gate = true;
        Err(TxError::Wait)
    }

    /// For an exclusive transaction: lets a command on `key` that began before it finish.
    pub(crate) fn await_writers_of(&mut self, key: &[u8]) {
        self.lock_of(self.hash(key));
        self.release();
    }

    /// Runs commands inside an [`exclusive`](Self::exclusive) one. Each has its own `begin` and
    /// `finish`, none is asked to wait, and all are journalled together. The database is restored.
    pub(crate) fn nest<R>(&mut self, commands: impl FnOnce(&mut Self) -> R) -> R {
        assert!(self.exclusive, "only an exclusive transaction can nest commands");
        self.release();
        let outer = (self.db, self.intent, std::mem::replace(&mut self.nested, true));
        let result = commands(self);
        (self.db, self.intent, self.nested) = outer;
        self.changed = true;
        result
    }

    pub(crate) fn is_nested(&self) -> bool {
        self.nested
    }

    /// Works on another database. A key's shard is the same in all of them.
    pub(crate) fn in_db<R>(&mut self, db: Db, work: impl FnOnce(&mut Self) -> R) -> R {
        let own = std::mem::replace(&mut self.db, db);
        let result = work(self);
        self.db = own;
        result
    }

    /// Ends the command, whatever its outcome.
    #[inline(always)]
    pub(crate) fn finish(&mut self) {
        self.changed = false;
        self.hashed = (0, 0, 0);
        if self.nested {
            return self.release();
        }
        self.commit();
        if std::mem::take(&mut self.exclusive) {
            self.engine.gate.open();
        }
    }

    #[inline(always)]
    fn commit(&mut self) {
        if !self.effects.is_empty() {
            self.engine.log(&self.effects);
            self.effects.clear();
        }
        self.release();
    }

    #[inline(always)]
    fn release(&mut self) {
        if !self.notices.is_empty() {
            self.deliver_notices();
        }
        self.locks.clear();
    }

    /// Lets go of the shards between the steps of a long command. An ordinary transaction also
    /// commits what it did so far.
    fn pause(&mut self) {
        if self.exclusive { self.release() } else { self.commit() }
    }

    /// Moves on to holding just `shard`, and returns it.
    pub(super) fn turn_to(&mut self, shard: usize) -> Result<&mut Shard, TxError> {
        self.pause();
        if self.exclusive {
            self.locks.push((shard, self.engine.shards[shard].lock()));
        } else {
            self.lock_shard(shard)?;
        }
        Ok(&mut self.locks[0].1)
    }

    /// Whether the command came by [`begin_one`](Self::begin_one).
    fn has_one_key(&self) -> bool {
        self.hashed.0 != 0
    }

    #[inline(always)]
    fn hash(&self, key: &[u8]) -> u64 {
        let (address, length, hash) = self.hashed;
        if (address, length) == (key.as_ptr().addr(), key.len()) {
            hash
        } else {
            self.engine.hash(key)
        }
    }

    /// The place in `locks` of the shard of `hash`, valid until another shard is locked.
    #[inline(always)]
    fn lock_of(&mut self, hash: u64) -> usize {
        let shard = self.engine.spread.shard(hash);
        self.locks.find(shard).unwrap_or_else(|place| self.lock_undeclared(shard, place))
    }

    #[inline(never)]
    fn lock_undeclared(&mut self, shard: usize, place: usize) -> usize {
        assert!(self.exclusive, "a command used a key that its row does not declare");
        self.locks.insert(place, (shard, self.engine.shards[shard].lock()));
        place
    }

    #[inline(always)]
    fn shard(&mut self, lock: usize) -> &mut Shard {
        &mut self.locks[lock].1
    }

    #[inline(always)]
    fn space(&mut self, lock: usize) -> &mut Space {
        &mut self.locks[lock].1.spaces[self.db.index()]
    }

    /// Has `watcher` told of every later change to a key of this command.
    pub(crate) fn watch(&mut self, key: &[u8], watcher: Arc<dyn Watcher>) {
        let (db, lock) = (self.db, self.lock_of(self.hash(key)));
        self.shard(lock).watchers.add(db, key, watcher);
    }

    /// Announces one more event for a key of this command, beside the one that came with a change.
    pub(crate) fn announce(&mut self, key: &[u8], event: Event) {
        let lock = self.lock_of(self.hash(key));
        self.note(lock, key, event, false);
    }

    #[inline(always)]
    fn note(&mut self, lock: usize, key: &[u8], event: Event, changed: bool) {
        let (shard, guard) = &self.locks[lock];
        if self.engine.observer().is_some() || (changed && guard.watchers.cover(key)) {
            let (shard, db, key) = (*shard, self.db, key.into());
            self.notices.push(PendingNotice { shard, db, key, event, changed });
        }
    }

    #[cold]
    fn deliver_notices(&mut self) {
        for PendingNotice { shard, db, key, event, changed } in std::mem::take(&mut self.notices) {
            let notice = Notice { db, key: &key, event, changed, client: self.client };
            if changed && let Ok(lock) = self.locks.find(shard) {
                self.locks[lock].1.watchers.tell(&notice);
            }
            if let Some(observer) = self.engine.observer().filter(|_| db != Db::SYSTEM) {
                observer.notice(&notice);
            }
        }
    }

    /// Lets go of the flights that earlier attempts waited for.
    #[inline]
    pub(crate) fn release_flights(&mut self) {
        self.waits.clear();
    }
}

impl Drop for Tx<'_> {
    /// Also after a panic, what changed in memory must reach the journal and the gate must open.
    #[inline(always)]
    fn drop(&mut self) {
        self.nested = false;
        self.finish();
        self.engine.gate.give_back(self.waits.pass.take());
    }
}
