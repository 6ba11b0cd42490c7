//! Expires keys that are only on disk.

use std::{
    ops::ControlFlow,
    time::{Duration, Instant},
};

use super::{Checkpointer, POLL};
use crate::{
    base::{Error, Millis},
    engine::{Tx, TxError},
    keyspace::{Db, Entry, Need, State},
    store::{DbShardId, Record},
};

/// Looking for expired keys takes at most one part in this many of the checkpointer's time.
pub(super) const SWEEP_REST_FACTOR: u32 = 10;
const RESWEEP_MILLIS: Millis = 1000;

impl Checkpointer<'_> {
    pub(super) fn note_expiry(&mut self, id: DbShardId, next_expiry: Millis) {
        if next_expiry != Millis::MAX {
            let known = self.next_expiries.entry(id).or_insert(next_expiry);
            *known = next_expiry.min(*known);
        }
    }

    pub(super) fn expire_on_disk(&mut self) -> Result<(), Error> {
        let (now, started) = (self.engine.now(), Instant::now());
        if started < self.next_sweep {
            return Ok(());
        }
        let due = self.next_expiries.iter().filter(|(_, next_expiry)| **next_expiry < now);
        let mut due: Vec<_> = due.map(|(&id, &next_expiry)| (next_expiry, id)).collect();
        due.sort_unstable();
        for (_, id) in due {
            // While all of its keys are in memory, the maintenance thread sees to them.
            match self.with_db_shard(id, |db_shard| db_shard.has_cold_keys()) {
                Some(true) => self.sweep(id, now)?,
                Some(false) => {}
                None => drop(self.next_expiries.remove(&id)),
            }
            if started.elapsed() > POLL || self.is_memory_full_of_changes() {
                break;
            }
        }
        Ok(())
    }

    /// Each expired key leaves a tombstone in memory until the next checkpoint.
    fn is_memory_full_of_changes(&self) -> bool {
        self.engine.memory.is_over() && self.engine.memory.wants_checkpoint()
    }

    fn sweep(&mut self, id: DbShardId, now: Millis) -> Result<(), Error> {
        let (started, mut expiring_time) = (Instant::now(), Duration::ZERO);
        let (mut next_expiry, mut outcome, mut expired) = (Millis::MAX, Ok(()), 0_usize);
        let all = self.engine.shards.layout.hashes(id.shard);
        let scanned = self.storage.records.scan_keys(id.db_id, &all, |record| {
            let at = record.next_expiry.unwrap_or(Millis::MAX);
            if at >= now || (expired >= 1024 && self.is_memory_full_of_changes()) {
                next_expiry = next_expiry.min(at);
                return ControlFlow::Continue(());
            }
            let found = Instant::now();
            outcome = self.expire(id, record, now);
            (expired, expiring_time) = (expired + 1, expiring_time + found.elapsed());
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        // They may have stayed, and must be found again after a pause, a promotion or a move.
        if expired > 0 && (self.engine.keeps_owned_keys() || self.engine.has_arrival()) {
            next_expiry = next_expiry.min(now + RESWEEP_MILLIS);
        }
        let looking_time = started.elapsed().saturating_sub(expiring_time);
        self.next_sweep = self.next_sweep.max(started) + looking_time * SWEEP_REST_FACTOR;
        let is_sound = self.tolerate_damage(scanned.and(outcome))?.is_some();
        self.next_expiries.remove(&id);
        self.note_expiry(id, if is_sound { next_expiry } else { Millis::MAX });
        Ok(())
    }

    /// Only a key that is to lose some of its parts needs its value, which is read with no lock held.
    fn expire(&self, id: DbShardId, record: &Record<'_>, now: Millis) -> Result<(), Error> {
        let stored = if record.meta.deadline.is_some_and(|deadline| deadline < now) {
            Some(record.stub())
        } else {
            let read = self.storage.records.read(id.db_id, record.hash, record.key, Need::Value);
            self.tolerate_damage(read)?.flatten()
        };
        let Some(stored) = stored else { return Ok(()) };
        self.on_stored_key(id, (record.hash, stored.entry), |tx| tx.expire_if_due(record.key))
            .map(drop)
    }

    /// Runs `work` in the key's shard and database, unless that is flushed or the key is deleted.
    /// If memory lacks the key it gets `stored`, which is current, since only this thread saves keys.
    pub(super) fn on_stored_key<R>(
        &self,
        id: DbShardId,
        (hash, stored): (u64, Entry),
        mut work: impl FnMut(&mut Tx<'_>) -> Result<R, TxError>,
    ) -> Result<Option<R>, Error> {
        let (key, mut stored) = (Box::<[u8]>::from(stored.key()), Some(stored));
        let outcome = self.engine.run_blocking(Db::SYSTEM, |tx| {
            let shard = tx.lock_only(id.shard)?;
            let Some(db) = shard.db_named(id.db_id) else { return Ok(None) };
            let db_shard = &mut shard.db_shards[db.index()];
            match db_shard.find_entry(hash, &key) {
                Some((_, entry)) if entry.is(State::TOMBSTONE) => return Ok(None),
                Some((_, entry)) if !entry.is_stub() => {}
                _ => drop(stored.take().map(|it| self.engine.keep_loaded(db_shard, hash, it))),
            }
            tx.in_db(db, &mut work).map(Some)
        });
        Ok(self.tolerate_damage(outcome.map_err(Error::from))?.flatten())
    }
}
