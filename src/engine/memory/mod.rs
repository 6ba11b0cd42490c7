//! Keeps memory within its budget.
//!
//! `budget` says how much entries may take, `eviction` makes room, `defrag` gives sparse slabs back,
//! and `maintenance` is the thread that does what no command gets to.

mod budget;
mod defrag;
mod eviction;
mod large;
pub(super) mod maintenance;

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use crossbeam::utils::CachePadded;
use parking_lot::Mutex;

pub(super) use budget::default_limit;
use eviction::Evictor;

use super::{Engine, EvictionPolicy, Options, storage::Admission};
use crate::{base::Error, keyspace::Totals};

/// The buffers of the journal.
const STORE_BUFFER_BYTES: u64 = 4 << 20;
/// Below this much unsaved data, slowing a writer down would free nothing worth having.
const MIN_DIRTY_BYTES_TO_WAIT: u64 = 1 << 20;
/// The process is measured this often while all entries are replaced, but not for fewer bytes.
const REVIEWS_PER_TURNOVER: u64 = 256;
const MIN_REVIEW_BYTES: u64 = 256 << 10;
/// When eviction begins, the overhead rises by up to one part in this many of the budget.
const RISE_SHARE: u64 = 24;
/// Memory is barely over its budget by less than one part in this many.
const BARELY_SHARE: u64 = 256;

pub(crate) struct Memory {
    pub(super) totals: Arc<Totals>,
    /// For entries, tables, filters and null entries.
    budget: AtomicU64,
    max_entries: AtomicU64,
    /// Writers are refused or must wait, for the reason in the storage's admission.
    pub(super) disk_is_tight: AtomicBool,
    /// The user has stated a bound.
    is_bounded: AtomicBool,
    inputs: Mutex<budget::Inputs>,
    default_limit: u64,
    resident_bytes: Option<fn() -> u64>,
    /// What the process took before it had any key. A quick fill would outrun the next measurement.
    base_bytes: u64,
    defragmenter: defrag::Defragmenter,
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
    pub(super) fn new(options: &Options, default_limit: u64) -> Self {
        let limit = options.limits.max_memory.unwrap_or(default_limit);
        Self {
            totals: Arc::default(),
            budget: AtomicU64::new(u64::MAX),
            max_entries: AtomicU64::new(u64::MAX),
            disk_is_tight: AtomicBool::new(false),
            is_bounded: AtomicBool::new(false),
            inputs: Mutex::new(budget::Inputs { limit, ..Default::default() }),
            default_limit,
            resident_bytes: options.resident_bytes,
            base_bytes: options.resident_bytes.map_or(0, |measure| measure()),
            defragmenter: Default::default(),
            garbage: maintenance::Garbage::new(),
            next_shard: CachePadded::default(),
            freed: tokio::sync::Notify::new(),
        }
    }

    /// Measures what the process holds beside entries, and has sparse slabs given back.
    #[cold]
    fn review(&self) {
        let used_bytes = self.totals.bytes();
        self.defragmenter.review(used_bytes, self.budget());
        // Far from the bound, the overhead is mostly memory that was just freed.
        if let Some(resident_bytes) = self.resident_bytes.filter(|_| used_bytes > self.budget() / 2)
        {
            // What eviction first frees is slow to be reused, so the overhead rises when it begins.
            let rise = self.budget() / RISE_SHARE;
            let is_to_come = used_bytes + 2 * rise < self.budget();
            let overhead =
                resident_bytes().saturating_sub(used_bytes) + if is_to_come { rise } else { 0 };
            let mut inputs = self.inputs.lock();
            inputs.measured_overhead = inputs.measured_overhead.max(overhead);
            self.budget.store(inputs.budget(), Relaxed);
        }
    }

    pub(crate) fn report(&self) -> MemoryReport {
        MemoryReport {
            used_bytes: self.totals.bytes(),
            dirty_bytes: self.totals.dirty_bytes(),
            budget_bytes: self.budget(),
            limit_bytes: self.inputs.lock().limit,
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

    /// Whether one key less may well be enough.
    #[inline]
    pub(super) fn is_barely_over(&self) -> bool {
        self.totals.bytes().saturating_sub(self.budget()) <= self.budget() / BARELY_SHARE
            && self.totals.entries().saturating_sub(1) <= self.max_entries.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn is_tight(&self) -> bool {
        self.is_over() || self.disk_is_tight.load(Relaxed)
    }

    /// Whether so much is unsaved that a checkpoint should start.
    pub(super) fn wants_checkpoint(&self) -> bool {
        self.totals.dirty_bytes() > self.budget() / 2
    }

    fn is_much_unsaved(&self) -> bool {
        self.is_unsaved_over(self.budget() / 4)
    }

    fn is_unsaved_over(&self, bytes: u64) -> bool {
        self.totals.dirty_bytes() > bytes.max(MIN_DIRTY_BYTES_TO_WAIT)
    }
}

impl Engine {
    pub(super) fn update_budget(&self) {
        let (memory, limits) = (&self.memory, self.limits());
        let is_bounded = limits.max_memory.is_some() || limits.max_entries.is_some();
        memory.is_bounded.store(is_bounded, Relaxed);
        memory.max_entries.store(limits.max_entries.unwrap_or(u64::MAX), Relaxed);
        // A cache that can only refuse writes takes as many as Redis would.
        let can_shrink = self.is_durable() || limits.eviction != EvictionPolicy::NoEviction;
        let store_bytes =
            self.storage.as_ref().map_or(0, |it| it.memory_bytes() + STORE_BUFFER_BYTES);
        let shield_bytes = self.shield_bytes();
        let mut inputs = memory.inputs.lock();
        inputs.limit = limits.max_memory.unwrap_or(memory.default_limit);
        inputs.expected_overhead = can_shrink.then_some(memory.base_bytes + store_bytes);
        inputs.shield_bytes = shield_bytes;
        memory.budget.store(inputs.budget(), Relaxed);
        drop(inputs);
        // Together the shards then drift by under a hundredth of either bound.
        let tolerance = memory.budget().min(self.max_disk()) / 128 / self.shards.len() as u64;
        memory.totals.set_tolerance(limits.max_entries.map_or(tolerance.min(16 << 10), |_| 0));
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

    pub(super) fn make_room(&self) {
        self.evictor().make_room();
    }

    pub(super) fn spill(&self, attempts: usize) {
        self.evictor().spill(attempts);
    }

    #[inline(always)]
    pub(super) fn evictor(&self) -> Evictor<'_> {
        Evictor(self)
    }

    /// Whoever evicts also keeps the process within its bound, so that cannot fall behind.
    #[inline]
    pub(super) fn after_eviction(&self, bytes: usize) {
        let memory = &self.memory;
        let interval = (memory.budget() / REVIEWS_PER_TURNOVER).max(MIN_REVIEW_BYTES);
        // By chance, so that threads share no counter.
        if fastrand::u64(..interval) < bytes as u64 {
            memory.review();
        }
        if memory.defragmenter.is_running() {
            memory.defragmenter.step(&self.shards);
        }
    }
}
