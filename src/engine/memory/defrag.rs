//! Moves entries out of sparse slabs, so that memory which one size of value has left serves another.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::{
    engine::shards::Shards,
    keyspace::{Evacuation, reclaimable_bytes},
};

/// A pass begins when it can give back one part in this many of the entries' bytes, and the minimum.
const SLACK_SHARE: u64 = 48;
/// With half of the budget to spare, more slabs are left to empty by themselves.
const ROOMY_SLACK_SHARE: u64 = 4;
const MIN_SLACK_BYTES: u64 = 2 << 20;
/// Buckets that are visited under one hold of a shard's lock.
const STEP_BUCKETS: usize = 512;

#[derive(Default)]
pub(super) struct Defragmenter {
    is_running: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    pass: Option<Pass>,
    /// What the last pass left. Another engine of the process may be holding it.
    left_bytes: u64,
}

struct Pass {
    evacuation: Evacuation,
    shard: usize,
    /// Counted through the tables of all databases in turn.
    bucket: usize,
    reclaimable_bytes: u64,
}

impl Defragmenter {
    #[inline]
    pub(super) fn is_running(&self) -> bool {
        self.is_running.load(Relaxed)
    }

    /// Begins a pass if one is worth it.
    pub(super) fn review(&self, used_bytes: u64, budget: u64) {
        let share = if used_bytes > budget / 2 { SLACK_SHARE } else { ROOMY_SLACK_SHARE };
        let Some(mut state) = self.state.try_lock().filter(|it| it.pass.is_none()) else { return };
        let reclaimable_bytes = reclaimable_bytes();
        state.left_bytes = state.left_bytes.min(reclaimable_bytes);
        if reclaimable_bytes > state.left_bytes + (used_bytes / share).max(MIN_SLACK_BYTES) {
            let pass = |evacuation| Pass { evacuation, shard: 0, bucket: 0, reclaimable_bytes };
            state.pass = Evacuation::begin().map(pass);
            self.is_running.store(state.pass.is_some(), Relaxed);
        }
    }

    /// Takes a running pass a little further, unless that would mean waiting.
    #[cold]
    pub(super) fn step(&self, shards: &Shards) {
        let Some(mut state) = self.state.try_lock() else { return };
        let Some(pass) = &mut state.pass else { return };
        let Some(mut shard) = shards[pass.shard].try_lock() else { return };
        let (mut first, mut total) = (pass.bucket, 0);
        pass.bucket += STEP_BUCKETS;
        for db_shard in shard.db_shards.iter_mut() {
            let buckets = first - total..pass.bucket.saturating_sub(total);
            total += db_shard.evacuate(&pass.evacuation, buckets);
            first = first.max(total);
        }
        drop(shard);
        if pass.bucket >= total {
            (pass.shard, pass.bucket) = (pass.shard + 1, 0);
        }
        if pass.shard == shards.len() {
            // A pass that did its work leaves no mark, however much was freed meanwhile.
            let was_futile = pass.evacuation.left_bytes() > pass.reclaimable_bytes / 2;
            state.left_bytes = if was_futile { pass.reclaimable_bytes } else { 0 };
            state.pass = None;
            self.is_running.store(false, Relaxed);
        }
    }
}
