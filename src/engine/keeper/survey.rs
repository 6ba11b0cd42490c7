//! What takes a read of a whole run: building its filter, and expiring keys that are only on disk.

use std::time::Instant;

use super::Keeper;
use crate::{
    base::{Error, Millis},
    bloom::CountingFilter,
    engine::{Tx, TxError},
    keyspace::Db,
    store::RunId,
};

/// The first of these that keeps the filters within half of the memory budget is used.
const FALSE_POSITIVE_RATES: [f64; 5] = [0.0008, 0.003, 0.01, 0.03, 0.1];
const MIN_FILTER_BUDGET_BYTES: u64 = 32 << 20;
const MIN_FILTER_KEYS: u64 = 32;
/// A filter is rebuilt from all records, so where those are this large it gets more room to grow.
const LARGE_RECORD_BYTES: u64 = 256;
/// Keys expired from one reading of a run.
const MAX_SWEEP_KEYS: usize = 16 * 1024;
/// Looking for expired keys takes at most one part in this many of the keeper's time.
pub(super) const SWEEP_REST_FACTOR: u32 = 10;

pub(super) fn is_ill_sized(filter: &CountingFilter) -> bool {
    filter.len() > filter.capacity() || filter.len() + MIN_FILTER_KEYS < filter.capacity() / 4
}

impl Keeper<'_> {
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
    pub(super) fn rebuild_filter(&mut self, run: RunId) -> Result<(), Error> {
        if self.with_space(run, |_| ()).is_none() {
            return Ok(());
        }
        let (mut hashes, mut bytes, mut wake) = (Vec::new(), 0, Millis::MAX);
        let surveyed = self.storage.records.survey(run, |record| {
            hashes.push(record.hash);
            bytes += record.stored_bytes();
            wake = wake.min(record.wake.unwrap_or(Millis::MAX));
        });
        let Some(()) = self.tolerate_damage(surveyed)? else { return Ok(()) };
        self.note_wake(run, wake);
        let mut rebuilt = self.new_filter(hashes.len() as u64, bytes);
        hashes.into_iter().for_each(|hash| rebuilt.add(hash));
        self.with_space(run, |space| space.change_filter(|filter| *filter = Some(rebuilt)));
        Ok(())
    }

    pub(super) fn note_wake(&mut self, run: RunId, wake: Millis) {
        if wake != Millis::MAX {
            self.wakes.entry(run).and_modify(|known| *known = wake.min(*known)).or_insert(wake);
        }
    }

    pub(super) fn expire_on_disk(&mut self) -> Result<(), Error> {
        let (now, started) = (self.engine.now(), Instant::now());
        if started < self.next_sweep {
            return Ok(());
        }
        let mut due: Vec<_> =
            self.wakes.iter().filter(|(_, wake)| **wake < now).map(|(r, w)| (*w, *r)).collect();
        due.sort_unstable_by_key(|(wake, _)| *wake);
        for (_, run) in due {
            // While all of a run's keys are in memory, the janitor sees to them.
            match self.with_space(run, |space| space.has_cold_keys()) {
                Some(true) => self.sweep(run, now)?,
                Some(false) => {}
                None => drop(self.wakes.remove(&run)),
            }
            if started.elapsed() > super::POLL {
                break;
            }
        }
        Ok(())
    }

    fn sweep(&mut self, run: RunId, now: Millis) -> Result<(), Error> {
        let started = Instant::now();
        let (mut due, mut wake) = (Vec::<Box<[u8]>>::new(), Millis::MAX);
        let surveyed = self.storage.records.survey(run, |record| match record.wake {
            Some(at) if at < now && due.len() < MAX_SWEEP_KEYS => due.push(record.key.into()),
            at => wake = wake.min(at.unwrap_or(Millis::MAX)),
        });
        self.next_sweep = self.next_sweep.max(started) + started.elapsed() * SWEEP_REST_FACTOR;
        if self.tolerate_damage(surveyed)?.is_none() {
            (due, wake) = (Vec::new(), Millis::MAX);
        }
        for key in due {
            self.on_stored_key(run, |tx| tx.expire_if_due(&key))?;
        }
        self.wakes.remove(&run);
        self.note_wake(run, wake);
        Ok(())
    }

    /// Runs `work` in the run's shard and database, unless that is flushed or the key is damaged.
    pub(super) fn on_stored_key<R>(
        &self,
        run: RunId,
        mut work: impl FnMut(&mut Tx<'_>) -> Result<R, TxError>,
    ) -> Result<Option<R>, Error> {
        let outcome = self.engine.run_blocking(Db::SYSTEM, |tx| {
            let db = tx.turn_to(run.shard)?.spaces.iter().position(|space| space.id == run.space);
            db.map(|db| tx.in_db(Db(db as u16), &mut work)).transpose()
        });
        Ok(self.tolerate_damage(outcome.map_err(Error::from))?.flatten())
    }
}
