//! What takes a read of a whole partition: building its filter, and expiring keys that are only on disk.

use std::time::Instant;

use super::Checkpointer;
use crate::{
    base::{Error, Millis},
    bloom::CountingFilter,
    engine::{Tx, TxError},
    keyspace::Db,
    store::PartitionId,
};

/// The first of these that keeps the filters within half of the memory budget is used.
const FALSE_POSITIVE_RATES: [f64; 5] = [0.0008, 0.003, 0.01, 0.03, 0.1];
const MIN_FILTER_BUDGET_BYTES: u64 = 32 << 20;
const MIN_FILTER_KEYS: u64 = 32;
/// A filter is rebuilt from all records, so where those are this large it gets more room to grow.
const LARGE_RECORD_BYTES: u64 = 256;
/// Keys expired from one reading of a partition.
const MAX_SWEEP_KEYS: usize = 16 * 1024;
/// Looking for expired keys takes at most one part in this many of the checkpointer's time.
pub(super) const SWEEP_REST_FACTOR: u32 = 10;

pub(super) fn is_ill_sized(filter: &CountingFilter) -> bool {
    filter.len() > filter.capacity() || filter.len() + MIN_FILTER_KEYS < filter.capacity() / 4
}

impl Checkpointer<'_> {
    /// An empty filter for `keys` that take `bytes`, and for some growth.
    pub(super) fn new_filter(&self, keys: u64, bytes: u64) -> CountingFilter {
        let growth = if bytes > keys * LARGE_RECORD_BYTES { keys } else { keys / 3 };
        let capacity = keys + growth + MIN_FILTER_KEYS;
        let budget = (self.engine.memory.budget() / 2).max(MIN_FILTER_BUDGET_BYTES);
        let fits = |rate: &f64| {
            (CountingFilter::bytes_for(capacity, *rate) * self.engine.shards.len()) as u64 <= budget
        };
        let [.., roughest] = FALSE_POSITIVE_RATES;
        CountingFilter::new(
            capacity,
            FALSE_POSITIVE_RATES.into_iter().find(fits).unwrap_or(roughest),
        )
    }

    /// The old filter serves until the new one is whole.
    pub(super) fn rebuild_filter(&mut self, partition: PartitionId) -> Result<(), Error> {
        if self.with_db_shard(partition, |_| ()).is_none() {
            return Ok(());
        }
        let (mut hashes, mut bytes, mut next_expiry) = (Vec::new(), 0, Millis::MAX);
        let scanned = self.storage.records.scan_all(partition, |record| {
            hashes.push(record.hash);
            bytes += record.stored_bytes();
            next_expiry = next_expiry.min(record.next_expiry.unwrap_or(Millis::MAX));
        });
        let Some(()) = self.tolerate_damage(scanned)? else { return Ok(()) };
        self.note_expiry(partition, next_expiry);
        let mut rebuilt = self.new_filter(hashes.len() as u64, bytes);
        hashes.into_iter().for_each(|hash| rebuilt.add(hash));
        self.with_db_shard(partition, |db_shard| {
            db_shard.change_filter(|filter| *filter = Some(rebuilt))
        });
        Ok(())
    }

    pub(super) fn note_expiry(&mut self, partition: PartitionId, next_expiry: Millis) {
        if next_expiry != Millis::MAX {
            self.next_expiries
                .entry(partition)
                .and_modify(|known| *known = next_expiry.min(*known))
                .or_insert(next_expiry);
        }
    }

    pub(super) fn expire_on_disk(&mut self) -> Result<(), Error> {
        let (now, started) = (self.engine.now(), Instant::now());
        if started < self.next_sweep {
            return Ok(());
        }
        let mut due: Vec<_> = self
            .next_expiries
            .iter()
            .filter(|(_, next_expiry)| **next_expiry < now)
            .map(|(r, w)| (*w, *r))
            .collect();
        due.sort_unstable_by_key(|(next_expiry, _)| *next_expiry);
        for (_, partition) in due {
            // While all of a partition's keys are in memory, the maintenance thread sees to them.
            match self.with_db_shard(partition, |db_shard| db_shard.has_cold_keys()) {
                Some(true) => self.sweep(partition, now)?,
                Some(false) => {}
                None => drop(self.next_expiries.remove(&partition)),
            }
            if started.elapsed() > super::POLL {
                break;
            }
        }
        Ok(())
    }

    fn sweep(&mut self, partition: PartitionId, now: Millis) -> Result<(), Error> {
        let started = Instant::now();
        let (mut due, mut next_expiry) = (Vec::<Box<[u8]>>::new(), Millis::MAX);
        let scanned = self.storage.records.scan_all(partition, |record| match record.next_expiry {
            Some(at) if at < now && due.len() < MAX_SWEEP_KEYS => due.push(record.key.into()),
            at => next_expiry = next_expiry.min(at.unwrap_or(Millis::MAX)),
        });
        self.next_sweep = self.next_sweep.max(started) + started.elapsed() * SWEEP_REST_FACTOR;
        if self.tolerate_damage(scanned)?.is_none() {
            (due, next_expiry) = (Vec::new(), Millis::MAX);
        }
        for key in due {
            self.on_stored_key(partition, |tx| tx.expire_if_due(&key))?;
        }
        self.next_expiries.remove(&partition);
        self.note_expiry(partition, next_expiry);
        Ok(())
    }

    /// Runs `work` in the partition's shard and database, unless that is flushed or the key is damaged.
    pub(super) fn on_stored_key<R>(
        &self,
        partition: PartitionId,
        mut work: impl FnMut(&mut Tx<'_>) -> Result<R, TxError>,
    ) -> Result<Option<R>, Error> {
        let outcome = self.engine.run_blocking(Db::SYSTEM, |tx| {
            let db = tx
                .lock_only(partition.shard)?
                .db_shards
                .iter()
                .position(|db_shard| db_shard.id == partition.db_id);
            db.map(|db| tx.in_db(Db(db as u16), &mut work)).transpose()
        });
        Ok(self.tolerate_damage(outcome.map_err(Error::from))?.flatten())
    }
}
