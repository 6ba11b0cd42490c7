//! Reads from the built-in store, on threads of their own so that no network thread waits.

use std::{
    num::NonZeroUsize,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::{Duration, Instant},
};

use crossbeam::{
    channel,
    channel::{Receiver, Sender},
};

use crate::{
    base::{Error, Millis},
    engine::{Counter, Engine, shards::shard::Shard, shield::null_entry, threads::Bell},
    flight::{LoadGuard, Outcome},
    keyspace::{Db, DbId, Entry, Need, Null, NullGroup, Slot},
    namespace::{Amount, DEFAULT_LIFETIMES},
};

/// Reads that may be queued. Beyond it a command reads its key itself.
const MAX_QUEUED: usize = if cfg!(feature = "loom") { 4 } else { 16 * 1024 };
/// Reads that take this long, so many in a row, are waiting for the disk.
const SLOW_READ: Duration = Duration::from_micros(60);
const SLOW_STREAK: u32 = 2;
/// After so many quick reads in a row, a reader that is not needed goes to sleep.
const QUICK_STREAK: u32 = 32;
/// Lets a shard hold a few null entries under any budget.
const MIN_NULL_BYTES_PER_SHARD: usize = 128;

pub(in crate::engine) struct ColdRead {
    pub(in crate::engine) db_id: DbId,
    pub(in crate::engine) hash: u64,
    pub(in crate::engine) key: Box<[u8]>,
    pub(in crate::engine) need: Need,
    pub(in crate::engine) guard: LoadGuard,
}

pub(in crate::engine) struct Queue {
    sender: Sender<ColdRead>,
    pub(in crate::engine) receiver: Receiver<ColdRead>,
    bell: Bell,
    awake: AtomicUsize,
    /// While reads come from the kernel's cache, more readers than this only crowd the cores.
    usual_readers: usize,
}

impl Queue {
    pub(in crate::engine) fn new() -> Self {
        let (sender, receiver) = channel::bounded(MAX_QUEUED);
        let usual_readers =
            std::thread::available_parallelism().map_or(1, NonZeroUsize::get).div_ceil(2);
        Self { sender, receiver, bell: Bell::new(), awake: AtomicUsize::new(0), usual_readers }
    }

    /// Wakes nobody, so that a pipeline's reads cost one switch of threads between them.
    pub(in crate::engine) fn offer(&self, read: ColdRead) -> bool {
        self.sender.try_send(read).is_ok()
    }

    pub(in crate::engine) fn wake_reader(&self) {
        if !self.sender.is_empty() && self.awake.load(SeqCst) < self.usual_readers {
            self.bell.ring();
        }
    }

    /// For when the readers that are awake may be held up.
    pub(in crate::engine) fn wake_another_reader(&self) {
        if !self.sender.is_empty() {
            self.bell.ring();
        }
    }
}

/// `life`, shortened at random by up to the share `jitter` of it.
pub(in crate::engine) fn jittered(life: Millis, jitter: f64) -> Millis {
    life - (life as f64 * jitter * fastrand::f64()) as Millis
}

impl Engine {
    #[inline]
    pub(crate) fn has_cold_tier(&self) -> bool {
        self.shards.durable || self.shield.is_in_use()
    }

    pub(in crate::engine) fn serve_cold_reads(&self) {
        let queue = &self.cold_reads;
        while queue.bell.sleep(Duration::MAX, &self.stop) {
            queue.awake.fetch_add(1, SeqCst);
            let served = catch_unwind(AssertUnwindSafe(|| self.read_while_needed()));
            queue.awake.fetch_sub(1, SeqCst);
            // A read may have been queued by one who still counted this reader as awake.
            queue.wake_reader();
            served.unwrap_or_else(|panic| resume_unwind(panic));
        }
        self.read_while_needed();
    }

    fn read_while_needed(&self) {
        let (queue, mut slow_reads, mut quick_reads) = (&self.cold_reads, 0, 0);
        for read in queue.receiver.try_iter() {
            let started = Instant::now();
            let found = self.read_stored(read.db_id, read.hash, &read.key, read.need);
            let was_slow = started.elapsed() > SLOW_READ;
            self.complete_cold_read(read, found);
            self.make_room();
            (slow_reads, quick_reads) =
                if was_slow { (slow_reads + 1, 0) } else { (0, QUICK_STREAK.min(quick_reads + 1)) };
            if slow_reads == SLOW_STREAK {
                slow_reads = 0;
                queue.wake_another_reader();
            } else if quick_reads == QUICK_STREAK && queue.awake.load(SeqCst) > queue.usual_readers
            {
                return;
            }
        }
    }

    pub(in crate::engine) fn read_stored(
        &self,
        db_id: DbId,
        hash: u64,
        key: &[u8],
        need: Need,
    ) -> Result<Option<Entry>, Error> {
        let Some(storage) = &self.storage else { return Ok(None) };
        Ok(storage.records.read(db_id, hash, key, need)?.map(|loaded| loaded.entry))
    }

    /// Keeps what was read, unless a write came first.
    pub(in crate::engine) fn complete_cold_read(
        &self,
        read: ColdRead,
        found: Result<Option<Entry>, Error>,
    ) {
        let ColdRead { db_id, hash, key, guard, .. } = read;
        let mut shard = self.shards.of(hash).lock();
        if !shard
            .db_shard_named(db_id)
            .is_some_and(|db_shard| db_shard.flights.is_owned_by(&key, &guard))
        {
            return guard.complete(Outcome::LookAgain);
        }
        let outcome =
            match found.map(|found| self.keep_stored(&mut shard, db_id, (hash, &key), found)) {
                Ok(Some(_)) => Outcome::LookAgain,
                Ok(None) => Outcome::Absent,
                Err(error) => Outcome::Failed(error),
            };
        drop(shard);
        guard.complete(outcome);
    }

    /// Puts the store's answer in memory: an entry, or a null entry.
    pub(in crate::engine) fn keep_stored(
        &self,
        shard: &mut Shard,
        db_id: DbId,
        (hash, key): (u64, &[u8]),
        found: Option<Entry>,
    ) -> Option<Slot> {
        let db = shard.db_named(db_id)?;
        let namespace = shard.namespace_of(db, key);
        shard.counters_of(namespace).add(Counter::StoreReads);
        let db_shard = &mut shard.db_shards[db.index()];
        if let Some(mut entry) = found {
            entry.set_clock(self.seconds());
            return Some(self.keep_loaded(db_shard, hash, entry));
        }
        let passed_filter = db_shard.filter().is_some();
        let policy = namespace.map(|at| &shard.namespaces[at].active.policy);
        let null =
            null_entry(&policy.map_or(DEFAULT_LIFETIMES, |it| it.lifetimes), false, self.now());
        if passed_filter && policy.is_none_or(|policy| policy.source.is_none()) {
            shard.counters_of(namespace).add(Counter::FilterFalsePositives);
        }
        self.keep_null(shard, db, key, null);
        None
    }

    /// Keeps a null entry, within its namespace's budget for them.
    pub(in crate::engine) fn keep_null(&self, shard: &mut Shard, db: Db, key: &[u8], null: Null) {
        let namespace = shard.namespace_of(db, key).map(|at| &shard.namespaces[at].active);
        let memory = namespace.and_then(|it| it.policy.max_memory).unwrap_or(self.memory.budget());
        let budget =
            namespace.map_or(Amount::DEFAULT_FOR_NULLS, |it| it.policy.max_null_memory).of(memory);
        let budget = (budget as usize / self.shards.len()).max(MIN_NULL_BYTES_PER_SHARD);
        let group = namespace.map_or(NullGroup(0), |namespace| namespace.null_group);
        shard.db_shards[db.index()].change_nulls(|nulls| nulls.insert(group, key, null, budget));
    }
}
