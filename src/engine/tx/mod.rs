//! A transaction: the only way to read or change keys.
//!
//! It locks shards, finds keys wherever they are, and on finishing puts its effects in the journal
//! and tells watchers, still under those locks. One `Tx` serves many commands in turn.
//!
//! Any call may end in [`TxError::Wait`], but only while the command has changed nothing. The
//! caller then takes back its reply, awaits [`Engine::wait`] and runs the command again.

mod apply;
mod coalesce;
mod cold;
mod databases;
mod held;
mod locking;
pub(super) mod lookup;
mod notices;
mod pages;
mod removals;
mod scan;
mod strings;
mod transient;
mod write;

use bytes::Bytes;
use smallvec::SmallVec;

use super::{Engine, Waits, shards::shard::Shard};
use crate::{
    base::{Error, ErrorKind, Millis},
    keyspace::{Db, DbShard, Entry, Need},
};

pub(crate) use lookup::Wanted;
pub(crate) use removals::{Listener, Listeners};
pub use removals::{Removal, RemovalCause};
pub(crate) use scan::Listed;
pub(crate) use write::Ttl;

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

/// Who a transaction works for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The engine itself, or a library's caller.
    Local,
    Client {
        id: u64,
        /// Whose misses these are, for `client_miss_rate`.
        requester: u64,
        /// Its reads count as uses of their keys.
        touches: bool,
    },
    /// A primary or a file, which has already decided what is allowed and what expires.
    Replay,
}

impl Origin {
    #[inline(always)]
    pub(crate) fn is_replay(self) -> bool {
        matches!(self, Self::Replay)
    }

    /// The client's id, or 0 for none.
    pub(crate) fn client(self) -> u64 {
        if let Self::Client { id, .. } = self { id } else { 0 }
    }

    /// 0 is nobody, whose misses are not limited.
    pub(super) fn requester(self) -> u64 {
        if let Self::Client { requester, .. } = self { requester } else { 0 }
    }

    #[inline(always)]
    pub(super) fn touches(self) -> bool {
        !matches!(self, Self::Client { touches: false, .. })
    }
}

/// What a transaction has to itself until it finishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scope {
    /// The shards of one command's keys.
    Command,
    /// The shards that it has reserved for many commands.
    Reserved,
    /// Everything, by the gate. It locks shards as it meets them.
    Exclusive,
}

pub(crate) struct Tx<'e> {
    pub(super) engine: &'e Engine,
    pub(super) waits: &'e mut Waits,
    pub(crate) db: Db,
    pub(crate) origin: Origin,
    /// The buffer that the commands lie in. A value that fills it is kept there, and not copied.
    pub(crate) input: Option<&'e Bytes>,
    pub(super) locks: held::Locks<'e>,
    scope: Scope,
    /// Inside a script or a `MULTI`.
    nested: bool,
    may_block: bool,
    pub(super) intent: Intent,
    /// The current command has changed something, and so cannot be run again.
    changed: bool,
    /// The command has evicted in place, and paused the meter of this database in its one shard.
    paused_meter: Option<Db>,
    /// Read when first needed. 0 is not yet.
    now: Millis,
    /// A moment that `now` will not pass. Most deadlines are later, and so need no exact time.
    soon: Millis,
    /// The address and length of a key of the current command, and its hash.
    hashed: (usize, usize, u64),
    /// What the latest read lent in place of entries' own values, by the entries' addresses: inline
    /// collections, or a replica's hash without its expired fields.
    lent: Vec<(usize, crate::value::Value)>,
    /// The ropes that the current command has read whole.
    flattened: Vec<(Db, Entry)>,
    effects: Vec<u8>,
    /// When the effects are this long, those that no longer matter are dropped.
    coalesce_at: usize,
    patch: Vec<u8>,
    notices: Vec<notices::PendingNotice>,
    removals: Vec<removals::PendingRemoval>,
    /// What the lookups of the current command gave in place of entries.
    pub(super) stand_ins: Vec<Entry>,
}

impl<'e> Tx<'e> {
    #[inline(always)]
    pub(crate) fn new(engine: &'e Engine, db: Db, waits: &'e mut Waits) -> Self {
        Self {
            engine,
            waits,
            db,
            origin: Origin::Local,
            stand_ins: Vec::new(),
            input: None,
            locks: Default::default(),
            scope: Scope::Command,
            nested: false,
            may_block: false,
            intent: Intent::Read,
            changed: false,
            paused_meter: None,
            now: 0,
            soon: engine.clock.soon(),
            hashed: (0, 0, 0),
            lent: Vec::new(),
            flattened: Vec::new(),
            effects: Vec::new(),
            coalesce_at: coalesce::MIN_COALESCED_BYTES,
            patch: Vec::new(),
            notices: Vec::new(),
            removals: Vec::new(),
        }
    }

    pub(in crate::engine) fn blocking(mut self) -> Self {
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

    /// It reads the exact time only for a moment that is near.
    #[inline]
    pub(super) fn has_passed(&mut self, moment: Millis) -> bool {
        moment < self.soon && moment < self.now()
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
        self.hashed = (key.as_ptr().addr(), key.len(), hash);
        if intent == Intent::Grow && self.engine.memory.is_tight() && self.evicts_in_place(hash)? {
            return Ok(());
        }
        self.start(intent)?;
        match self.scope {
            Scope::Command => self.lock_shard(self.engine.shards.layout.shard(hash)),
            Scope::Reserved | Scope::Exclusive => Ok(()),
        }
    }

    /// Starts a command on `keys`, and has all of them that are cold fetched together.
    pub(crate) fn begin(&mut self, intent: Intent, keys: &[&[u8]]) -> Result<(), TxError> {
        self.begin_wanted(intent, keys.iter().map(|&key| (key, Need::Value)))
    }

    pub(crate) fn begin_wanted<'k>(
        &mut self,
        intent: Intent,
        mut keys: impl ExactSizeIterator<Item = Wanted<'k>> + Clone,
    ) -> Result<(), TxError> {
        if keys.len() == 1
            && let Some((key, _)) = keys.next()
        {
            return self.begin_one(intent, key, self.engine.hash(key));
        }
        self.start(intent)?;
        let hashes: SmallVec<[u64; 16]> =
            keys.clone().map(|(key, _)| self.engine.hash(key)).collect();
        if self.scope == Scope::Command {
            if keys.len() > MAX_KEYS_WITHOUT_PREFETCH {
                self.engine.shards.prefetch(self.db, &hashes);
            }
            self.lock_shards_of(&hashes)?;
        }
        let hashed = keys.zip(hashes.iter().copied());
        if intent == Intent::Grow && self.engine.shield.is_in_use() {
            self.shield().check_all_writable(hashed.clone().map(|((key, _), hash)| (key, hash)))?;
        }
        self.fetch_all(hashed)
    }

    /// Starts a command that adds a key by dropping another of its shard, if that is room enough.
    #[inline(never)]
    fn evicts_in_place(&mut self, hash: u64) -> Result<bool, TxError> {
        let engine = self.engine;
        if self.scope != Scope::Command || engine.is_durable() || !engine.memory.is_barely_over() {
            return Ok(false);
        }
        self.lock_shard(engine.shards.layout.shard(hash))?;
        let Some((hash, slot)) = engine.evictor().victim_in_place(self.db_shard(0)) else {
            self.release();
            return Ok(false);
        };
        self.db_shard(0).pause_meter(true);
        self.paused_meter = Some(self.db);
        let bytes = self.evict_or_spill(hash, slot);
        engine.after_eviction(bytes);
        (self.intent, self.changed) = (Intent::Grow, false);
        Ok(true)
    }

    #[inline(always)]
    fn start(&mut self, intent: Intent) -> Result<(), TxError> {
        debug_assert!(self.locks.len() == 0 || self.scope == Scope::Reserved);
        self.intent = intent;
        if intent != Intent::Read && self.engine.memory.is_tight() {
            // A transaction that has begun to write is let finish.
            if self.effects.is_empty() {
                self.engine.admit_any_write()?;
            }
            if intent == Intent::Grow && self.scope == Scope::Command {
                return self.engine.evictor().make_room_for_write(self.origin, self.waits);
            }
        }
        Ok(())
    }

    /// Runs commands after [`reserve`](Self::reserve) or [`exclusive`](Self::exclusive). Each has its own `begin` and
    /// `finish`, none is asked to wait, and all are journalled together. The database is restored.
    pub(crate) fn nest<R>(&mut self, commands: impl FnOnce(&mut Self) -> R) -> R {
        assert!(self.scope != Scope::Command, "nested commands need their locks first");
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
        self.flattened.clear();
        if !self.stand_ins.is_empty() {
            self.stand_ins.clear();
        }
        if self.nested {
            self.release();
            if self.effects.len() > self.coalesce_at {
                self.coalesce_effects();
            }
            self.make_room_for_nodes();
            // A script can read more than fits, and never waits for room.
            if self.engine.memory.is_over() && self.scope == Scope::Exclusive {
                self.engine.evictor().spill_loaded();
            }
            return;
        }
        self.commit();
        if self.scope != Scope::Command {
            self.end_scope();
        }
        if !self.removals.is_empty() {
            self.deliver_removals();
        }
        self.make_room_for_nodes();
    }

    #[inline(always)]
    fn commit(&mut self) {
        if !self.effects.is_empty() {
            self.engine.log(&mut self.effects);
        }
        self.release();
    }

    #[inline(always)]
    fn release(&mut self) {
        if let Some(db) = self.paused_meter {
            self.paused_meter = None;
            self.shard(0).db_shards[db.index()].pause_meter(false);
        }
        if !self.notices.is_empty() {
            self.deliver_notices();
        }
        if self.scope != Scope::Reserved {
            self.locks.clear();
        }
    }

    /// Lets go of the shards between the steps of a long command. An ordinary transaction also
    /// commits what it did so far.
    fn pause(&mut self) {
        if self.scope == Scope::Command { self.commit() } else { self.release() }
    }

    /// Whether the command came by [`begin_one`](Self::begin_one).
    pub(super) fn has_one_key(&self) -> bool {
        self.hashed.0 != 0
    }

    #[inline(always)]
    pub(super) fn hash(&self, key: &[u8]) -> u64 {
        let (address, length, hash) = self.hashed;
        if (address, length) == (key.as_ptr().addr(), key.len()) {
            hash
        } else {
            self.engine.hash(key)
        }
    }

    #[inline(always)]
    pub(super) fn shard(&mut self, lock: usize) -> &mut Shard {
        &mut self.locks[lock].1
    }

    #[inline(always)]
    pub(super) fn db_shard(&mut self, lock: usize) -> &mut DbShard {
        &mut self.locks[lock].1.db_shards[self.db.index()]
    }

    /// The commands from here on arrive after the ones so far.
    #[inline]
    pub(crate) fn note_arrival(&mut self) {
        self.waits.note_arrival();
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
        self.engine.shards.gate.give_back(self.waits.pass.take());
    }
}
