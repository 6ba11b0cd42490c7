//! Keeps memory within its budget: by spilling to the store, or without one by dropping keys.

pub(super) mod maintenance;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use crossbeam::utils::CachePadded;
use smallvec::SmallVec;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::{Counter, Engine, Limits, Tx, TxError, Waits, storage::Admission};
use crate::{
    base::{Error, ErrorKind, own_runtime},
    keyspace::{Db, DbShard, Entry, Slot, Totals, Victims},
    store::MIN_CACHED_BYTES,
    value::Kind,
};

/// What a process with a store needs beyond its entries and sled's cache: sled's buffers, a
/// checkpoint's batches, the journal's buffers and its own code.
const STORE_RESERVE_BYTES: u64 = 104 << 20;
/// sled's cache gets one part in this many of `maxmemory`, up to what it has use for.
const STORE_CACHE_SHARE: u64 = 20;
const MAX_STORE_CACHE_BYTES: u64 = 256 << 20;
/// Its leaves come and go in all sizes, which leaves as much again in half-used pages.
const RESIDENT_PER_CACHED_BYTE: u64 = 2;
/// One part in this many of `maxmemory` is left for the allocator's slack.
const SLACK_SHARE: u64 = 16;
/// Entries keep this share of `maxmemory` even where the reserve would take it all.
const MIN_ENTRY_SHARE: u64 = 4;
/// Below this much unsaved data, slowing a writer down would free nothing worth having.
const MIN_DIRTY_BYTES_TO_WAIT: u64 = 1 << 20;
/// Shards that a command or a reader tries in vain before leaving the rest to the maintenance thread.
const INLINE_ATTEMPTS: usize = 4;
/// A writer tries more, since the shards that the checkpointer is about to reach have nothing to give.
const WRITER_ATTEMPTS: usize = 16;
/// Odd, so that it visits every shard, and large, so that neighbours are not tried in a row.
const SHARD_STRIDE: usize = 97;
/// While much is unsaved, writers wait rather than push out a key with more uses than this.
const MAX_USES_SPILLED_FOR_WRITERS: u8 = 1;
/// So many entries are spilled under one lock, while they are a small share of their database shard.
const SPILL_BATCH: usize = 8;
const SPILL_BATCH_SHARE: u64 = 64;
const ROOM_POLL: Duration = Duration::from_millis(20);
/// A collection this large a share of the budget stays for as long as it is in use.
const HUGE_SHARE: u64 = 8;
const MIN_HUGE_BYTES: u64 = 1 << 20;
const IN_USE_SECONDS: u32 = 5;

pub(crate) struct Memory {
    pub(super) totals: Arc<Totals>,
    /// For entries, tables, filters and null entries.
    budget: AtomicU64,
    max_entries: AtomicU64,
    /// Writers are refused or must wait, for the reason in the storage's admission.
    pub(super) disk_is_tight: AtomicBool,
    /// What the engine's user holds, such as the buffers of connections.
    outside_bytes: AtomicU64,
    /// `maxmemory`, or its default.
    limit: AtomicU64,
    half_of_machine: u64,
    garbage: maintenance::Garbage,
    next_shard: CachePadded<AtomicUsize>,
    pub(super) freed: tokio::sync::Notify,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct MemoryReport {
    /// Entries, tables, filters and null entries.
    pub(crate) used_bytes: u64,
    pub(crate) dirty_bytes: u64,
    /// What `used_bytes` is kept within.
    pub(crate) budget_bytes: u64,
    /// `maxmemory`, or its default.
    pub(crate) limit_bytes: u64,
}

impl Memory {
    pub(super) fn new(limits: &Limits, half_of_machine: u64) -> Self {
        Self {
            totals: Arc::default(),
            budget: AtomicU64::new(u64::MAX),
            max_entries: AtomicU64::new(u64::MAX),
            disk_is_tight: AtomicBool::new(false),
            outside_bytes: AtomicU64::new(0),
            limit: limits.max_memory.unwrap_or(half_of_machine).into(),
            half_of_machine,
            garbage: maintenance::Garbage::new(),
            next_shard: CachePadded::default(),
            freed: tokio::sync::Notify::new(),
        }
    }

    /// Half of the memory of the machine, or of the container if that is less.
    pub(super) fn half_of_machine() -> Result<u64, Error> {
        let ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(ram)
            .map_err(|cause| Error::caused(ErrorKind::Io, "cannot read the memory size", cause))?;
        Ok(system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory) / 2)
    }

    pub(crate) fn report(&self) -> MemoryReport {
        MemoryReport {
            used_bytes: self.totals.bytes(),
            dirty_bytes: self.totals.dirty_bytes(),
            budget_bytes: self.budget(),
            limit_bytes: self.limit.load(Relaxed),
        }
    }

    /// The bytes that entries are kept within.
    pub(crate) fn budget(&self) -> u64 {
        self.budget.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn is_over(&self) -> bool {
        self.totals.bytes() > self.budget.load(Relaxed)
            || self.totals.entries() > self.max_entries.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn is_tight(&self) -> bool {
        self.is_over() || self.disk_is_tight.load(Relaxed)
    }

    /// Whether so much is unsaved that a checkpoint should start.
    pub(super) fn wants_checkpoint(&self) -> bool {
        self.totals.dirty_bytes() > self.budget() / 2
    }

    fn must_slow_writers(&self) -> bool {
        self.is_over() && self.is_much_unsaved()
    }

    fn is_much_unsaved(&self) -> bool {
        self.is_unsaved_over(self.budget() / 4)
    }

    fn is_unsaved_over(&self, bytes: u64) -> bool {
        self.totals.dirty_bytes() > bytes.max(MIN_DIRTY_BYTES_TO_WAIT)
    }
}

impl Engine {
    /// Counts memory held outside the engine against `maxmemory`, so that entries spill for it.
    pub(crate) fn set_outside_bytes(&self, bytes: u64) {
        if self.memory.outside_bytes.swap(bytes, Relaxed) != bytes {
            self.update_budget();
        }
    }

    pub(super) fn store_cache_bytes(&self) -> u64 {
        let share = self.memory.report().limit_bytes / STORE_CACHE_SHARE;
        share.clamp(MIN_CACHED_BYTES, MAX_STORE_CACHE_BYTES)
    }

    pub(super) fn update_budget(&self) {
        let limit = self.limits().max_memory.unwrap_or(self.memory.half_of_machine);
        self.memory.limit.store(limit, Relaxed);
        let budget = self.storage.as_ref().map_or(limit, |storage| {
            let reserve = STORE_RESERVE_BYTES
                + self.store_cache_bytes() * RESIDENT_PER_CACHED_BYTE
                + limit / SLACK_SHARE
                + storage.memory_bytes()
                + self.memory.outside_bytes.load(Relaxed);
            limit.saturating_sub(reserve).max(limit / MIN_ENTRY_SHARE)
        });
        let budget = budget.saturating_sub(self.shield_bytes()).max(budget / 2);
        self.memory.budget.store(budget, Relaxed);
        let max_entries = self.limits().max_entries;
        self.memory.max_entries.store(max_entries.unwrap_or(u64::MAX), Relaxed);
        // Together the shards then drift by under a hundredth of either bound.
        let tolerance =
            (budget.min(self.max_disk()) / 128 / self.shards.len() as u64).min(16 << 10);
        self.memory.totals.set_tolerance(max_entries.map_or(tolerance, |_| 0));
    }

    /// Called, with no lock held, before a command that may add data.
    #[cold]
    pub(super) fn make_room_for_write(&self, waits: &mut Waits) -> Result<(), TxError> {
        let Some(storage) = &self.storage else {
            return self.drop_keys_to_fit(&mut Tx::new(self, Db::FIRST, waits));
        };
        let behind = match storage.admission() {
            Admission::RefuseGrowth(error) | Admission::RefuseAll(error) => {
                return Err(error.into());
            }
            admission => matches!(admission, Admission::Wait),
        };
        // Spilling for a writer that is far ahead would only empty memory of the keys in use.
        let far_ahead = self.memory.is_unsaved_over(self.memory.budget() / 4 * 3);
        if !far_ahead {
            self.spill(WRITER_ATTEMPTS);
        }
        if behind || far_ahead || self.memory.must_slow_writers() {
            storage.request_checkpoint();
            waits.room = true;
            return Err(TxError::Wait);
        }
        Ok(())
    }

    /// Fails if the journal could not record a change, even one that adds no data.
    #[cold]
    pub(super) fn admit_any_write(&self) -> Result<(), Error> {
        let Some(storage) = &self.storage else { return Ok(()) };
        if storage.is_review_due() {
            self.review_disk();
        }
        if let Admission::RefuseAll(error) = storage.admission() { Err(error) } else { Ok(()) }
    }

    pub(super) async fn wait_for_room(&self) {
        // The disk works in real time, and the caller's runtime may be paused, or absent.
        let waiting = {
            let _real_time = own_runtime().enter();
            tokio::time::timeout(ROOM_POLL, self.memory.freed.notified())
        };
        let _polled_again_anyway = waiting.await;
    }

    pub(super) fn block_for_room(&self) {
        std::thread::sleep(ROOM_POLL);
    }

    /// Called, with no lock held, after something was loaded.
    pub(super) fn make_room(&self) {
        if self.storage.is_some() {
            self.spill_up_to(u8::MAX, INLINE_ATTEMPTS);
        } else if self.memory.is_over() {
            let _left_to_the_next_write =
                self.drop_keys_to_fit(&mut Tx::new(self, Db::FIRST, &mut Waits::default()));
        }
    }

    fn next_shard(&self) -> usize {
        self.memory.next_shard.fetch_add(SHARD_STRIDE, Relaxed) % self.shards.len()
    }

    /// Takes saved entries out of memory until it fits, or `attempts` shards in a row had none.
    pub(super) fn spill(&self, attempts: usize) {
        let for_writers = self.memory.is_much_unsaved();
        self.spill_up_to(
            if for_writers { MAX_USES_SPILLED_FOR_WRITERS } else { u8::MAX },
            attempts,
        );
    }

    fn spill_up_to(&self, max_uses: u8, attempts: usize) {
        let huge_bytes = (self.memory.budget() / HUGE_SHARE).max(MIN_HUGE_BYTES) as usize;
        let seconds = self.seconds();
        let may_leave = |entry: &Entry| {
            entry.kind() == Kind::String
                || entry.footprint() < huge_bytes
                || entry.idle_seconds(seconds) > IN_USE_SECONDS
        };
        let victim = |db_shard: &mut DbShard| db_shard.victim_to_spill(max_uses, may_leave);
        let mut failures = 0;
        while self.memory.is_over() && failures < attempts {
            let mut spilled = SmallVec::<[Entry; SPILL_BATCH]>::new();
            // A shard that is busy may be so for long, and any other will do.
            if let Some(mut shard) = self.shards[self.next_shard()].try_lock()
                && let Some((db, hash, slot)) =
                    choose(&mut shard.db_shards, |_, db_shard| victim(db_shard))
            {
                let db_shard = &mut shard.db_shards[db.index()];
                let kept_bytes = db_shard.bytes() - db_shard.bytes() / SPILL_BATCH_SHARE;
                spilled.push(db_shard.evict(hash, slot));
                while spilled.len() < SPILL_BATCH
                    && db_shard.bytes() > kept_bytes
                    && self.memory.is_over()
                    && let Some((hash, slot)) = victim(db_shard)
                {
                    spilled.push(db_shard.evict(hash, slot));
                }
                spilled.iter().for_each(|_| shard.counters.add(Counter::Spilled));
            }
            failures = if spilled.is_empty() { failures + 1 } else { 0 };
            spilled.into_iter().for_each(|entry| self.memory.discard(entry));
        }
    }

    fn drop_keys_to_fit(&self, tx: &mut Tx<'_>) -> Result<(), TxError> {
        let limits = self.limits();
        // As in Redis, a cache without a store and without a stated bound keeps all that it owns.
        // So does a replica, whose primary evicts for it.
        let bounded = (limits.max_memory.is_some() || limits.max_entries.is_some())
            && !self.role.is_following();
        let victims = if bounded { limits.eviction.victims() } else { Victims::Copies };
        let droppable = |db, db_shard: &mut DbShard| db_shard.victim(victims, |_| db != Db::SYSTEM);
        let attempts = if bounded { self.shards.len() } else { INLINE_ATTEMPTS };
        let mut failures = 0;
        while self.memory.is_over() && failures < attempts {
            let shard = tx.lock_only(self.next_shard())?;
            failures += 1;
            if let Some((db, hash, slot)) = choose(&mut shard.db_shards, droppable) {
                tx.in_db(db, |tx| tx.evict(hash, slot));
                failures = 0;
            }
        }
        if bounded && self.memory.is_over() {
            let message = "command not allowed when used memory > 'maxmemory'.";
            return Err(Error::new(ErrorKind::Full, message).into());
        }
        Ok(())
    }
}

/// A victim from one of a shard's database shards, each as likely as it has entries.
fn choose(
    db_shards: &mut crate::engine::shards::db_shards::DbShards,
    victim: impl Fn(Db, &mut DbShard) -> Option<(u64, Slot)>,
) -> Option<(Db, u64, Slot)> {
    let mut ticket = fastrand::u64(0..=db_shards.iter().map(DbShard::resident).sum::<u64>());
    let first = db_shards.iter().position(|db_shard| {
        ticket = ticket.saturating_sub(db_shard.resident());
        ticket == 0 && db_shard.resident() > 0
    })?;
    (first..db_shards.len()).chain(0..first).find_map(|index| {
        let db = Db(index as u16);
        victim(db, &mut db_shards[index]).map(|(hash, slot)| (db, hash, slot))
    })
}
