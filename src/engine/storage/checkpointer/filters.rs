//! The counting filter of each database shard, which spares the store the keys that it lacks.
//!
//! The store has a filter for each layer. This one stands before those: it takes a single probe and
//! forgets deleted keys, at several times the memory. So it is kept only while some key is cold,
//! and while it fits its share of `maxmemory`.

use std::{
    ops::ControlFlow,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{Checkpointer, POLL};
use crate::{
    base::{Error, Millis, Throttle},
    bloom::CountingFilter,
    store::{DbShardId, MemoryShares},
};

/// The first of these that fits is used.
const FALSE_POSITIVE_RATES: [f64; 3] = [0.0008, 0.003, 0.01];
const MEMORY_SHARE: u64 = 18;
const MIN_BYTES: u64 = 1 << 20;
/// A filter has room for this many more keys than it is built with, and for a third more.
const SPARE_KEYS: u64 = 32;
/// The filters outlast the last cold key by this long, in case there is another.
const KEPT_WHILE_WARM: Duration = Duration::from_secs(10);

/// The keys of all databases, in memory and on disk.
#[derive(Clone, Copy, Default)]
pub(super) struct Census {
    pub(super) keys: u64,
    /// Those that have keys.
    db_shards: u64,
    cold_seen_at: Option<Instant>,
    /// When keys were last on disk only, or about to be.
    pressed_at: Option<Instant>,
}

fn capacity_for(keys: u64, filters: u64) -> u64 {
    keys + keys / 3 + filters * SPARE_KEYS
}

fn is_ill_sized(filter: &CountingFilter) -> bool {
    filter.len() > filter.capacity() || filter.len() + SPARE_KEYS < filter.capacity() / 2
}

impl Checkpointer<'_> {
    /// Counts the keys, and divides the store's memory to suit them.
    pub(super) fn share_memory(&mut self) -> MemoryShares {
        let census = &mut self.census;
        (census.keys, census.db_shards) = (0, 0);
        let mut has_cold_keys = false;
        for shard in self.engine.shards.iter() {
            for db_shard in shard.lock().db_shards.iter() {
                census.keys += db_shard.counts.keys;
                census.db_shards += u64::from(db_shard.counts.keys > 0);
                has_cold_keys |= db_shard.has_cold_keys();
            }
        }
        let memory = self.engine.memory.report();
        // The layers' filters should be there before the first key leaves memory.
        let is_pressed = has_cold_keys
            || memory.used_bytes > memory.budget_bytes / 8 * 7
            || memory.dirty_bytes > memory.budget_bytes / 3;
        let lately = |is_now: bool, last: &mut Option<Instant>| {
            *last = is_now.then(Instant::now).or(*last);
            last.is_some_and(|at| at.elapsed() < KEPT_WHILE_WARM)
        };
        let has_cold_keys = lately(has_cold_keys, &mut census.cold_seen_at);
        let is_pressed = lately(is_pressed, &mut census.pressed_at);

        let capacity = capacity_for(census.keys, census.db_shards);
        let bytes_at = |rate: f64| CountingFilter::bytes_for(capacity, rate) as u64;
        let fits = |&rate: &f64| {
            // A finer one must fit with some to spare, or the rate would swing at the limit.
            let is_finer = self.filter_rate.is_none_or(|current| rate < current);
            bytes_at(rate) / 8 * (8 + u64::from(is_finer))
                <= (memory.limit_bytes / MEMORY_SHARE).max(MIN_BYTES)
        };
        let rate = FALSE_POSITIVE_RATES.into_iter().find(fits).filter(|_| has_cold_keys);
        self.storage.status.lock().has_filters = rate.is_some() || !has_cold_keys;
        let is_asked = self.storage.filter_rebuild_wanted.swap(false, Relaxed);
        if std::mem::replace(&mut self.filter_rate, rate) != rate || is_asked {
            self.unscanned = self.storage.records.db_shards();
            if rate.is_none() {
                self.drop_filters();
            }
        }
        let shares = MemoryShares {
            limit_bytes: memory.limit_bytes,
            has_cold_keys: is_pressed,
            spent_bytes: rate.map_or(0, bytes_at),
        };
        self.storage.records.set_memory(shares);
        shares
    }

    fn drop_filters(&self) {
        for shard in self.engine.shards.iter() {
            let mut shard = shard.lock();
            shard.db_shards.iter_mut().for_each(|it| it.change_filter(|filter| *filter = None));
        }
    }

    pub(super) fn lacks_good_filter(&self, filter: Option<&CountingFilter>) -> bool {
        self.filter_rate.is_some() && filter.is_none_or(is_ill_sized)
    }

    /// Scans some of the database shards that wait for it, and says whether more do.
    pub(super) fn scan_some(&mut self) -> Result<bool, Error> {
        let started = Instant::now();
        while let Some(&id) = self.unscanned.last().filter(|_| started.elapsed() < POLL) {
            self.scan(id)?;
            self.unscanned.pop();
        }
        Ok(!self.unscanned.is_empty())
    }

    /// Reads its stored keys for their filter and their next expiry. The old filter serves meanwhile.
    pub(super) fn scan(&mut self, id: DbShardId) -> Result<(), Error> {
        if self.with_db_shard(id, |db_shard| db_shard.counts.keys).is_none_or(|keys| keys == 0) {
            self.with_db_shard(id, |db_shard| db_shard.change_filter(|filter| *filter = None));
            return Ok(());
        }
        let (mut hashes, mut next_expiry, mut throttle) =
            (Vec::new(), Millis::MAX, Throttle::new());
        let all = self.engine.shards.layout.hashes(id.shard);
        let scanned = self.storage.records.scan_keys(id.db_id, &all, |record| {
            hashes.extend(self.filter_rate.map(|_| record.hash));
            next_expiry = next_expiry.min(record.next_expiry.unwrap_or(Millis::MAX));
            // Reading the clock for each key would take longer than the key.
            if record.hash.is_multiple_of(256) {
                throttle.yield_now();
            }
            ControlFlow::Continue(())
        });
        let Some(()) = self.tolerate_damage(scanned)? else { return Ok(()) };
        self.note_expiry(id, next_expiry);
        if let Some(rate) = self.filter_rate {
            let mut rebuilt = CountingFilter::new(capacity_for(hashes.len() as u64, 1), rate);
            hashes.into_iter().for_each(|hash| rebuilt.add(hash));
            self.with_db_shard(id, |db_shard| db_shard.change_filter(|it| *it = Some(rebuilt)));
        }
        Ok(())
    }
}
