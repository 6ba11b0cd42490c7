//! Moves unsaved changes into the store, so that they can leave memory and the journal.
//!
//! Writers go on meanwhile, so each shard is saved as of a later moment than the checkpoint's
//! own. Records carry that moment as their stamp, and recovery skips what they already have.

use std::{sync::atomic::Ordering::Relaxed, time::Instant};

use super::Checkpointer;
use crate::{
    base::{Error, Throttle},
    engine::{Tx, TxError},
    keyspace::{Db, DbId, DbShard},
    store::{Applied, Batch, Manifest, PartitionId, StoredDb, Volume},
};

/// Batches are gathered up to this size, to share one sync of the journal and one flush of sled.
const GROUP_BYTES: usize = 6 << 20;
/// sled is made to reuse its file once that is this many times the live data, plus the slack, or
/// the disk could not take half as much again.
const CLEAN_FROM_FILE_PER_LIVE_BYTE: f64 = 2.25;
const CLEAN_SLACK_BYTES: u64 = 16 << 20;

fn is_worth_cleaning(volume: Volume, spare_bytes: u64) -> bool {
    let usual = (volume.sled_bytes as f64 * CLEAN_FROM_FILE_PER_LIVE_BYTE) as u64;
    volume.sled_file_bytes > CLEAN_SLACK_BYTES + usual.min(2 * spare_bytes)
}

impl Checkpointer<'_> {
    pub(in crate::engine) fn checkpoint(&mut self) -> Result<(), Error> {
        let started = Instant::now();
        self.storage.status.lock().checkpoint_running = true;
        let outcome = self.open_checkpoint().and_then(|next| self.complete_checkpoint(next));
        self.storage.checkpoint_wanted.store(false, Relaxed);
        let mut status = self.storage.status.lock();
        (status.checkpointed_at, status.progress.checkpoint_time) =
            (Instant::now(), started.elapsed());
        (status.checkpoint, status.checkpoint_running) = (self.manifest.checkpoint, false);
        outcome?;
        status.checkpoints += 1;
        status.checkpoint_failure = None;
        let progress = &mut status.progress;
        (progress.checkpoint_failed, progress.has_flushed) = (false, false);
        (progress.evicted_bytes, progress.new_key_bytes) = (0, 0);
        drop(status);
        self.measure()?;
        self.engine.memory.freed.notify_waiters();
        Ok(())
    }

    /// Picks the checkpoint's moment, and returns the manifest that will describe it.
    pub(in crate::engine) fn open_checkpoint(&self) -> Result<Manifest, Error> {
        self.storage.folder.check()?;
        self.storage.journal.rotate()?;
        Ok(self.engine.run_blocking(Db::SYSTEM, |tx| self.describe_this_moment(tx))?)
    }

    pub(in crate::engine) fn complete_checkpoint(
        &mut self,
        mut next: Manifest,
    ) -> Result<(), Error> {
        let (engine, storage) = (self.engine, self.storage);
        self.save_changes(next.next_db_id)?;
        let current: Vec<DbId> = engine.run_blocking(Db::SYSTEM, |tx| {
            Ok(tx.lock_only(0)?.db_shards.iter().map(|db_shard| db_shard.id).collect())
        })?;
        for database in &mut next.databases {
            // A database shard flushed since the moment was not saved, so the journal's patches may not fit
            // its records. Recovery can do without it, since it goes on to the flush.
            if !current.contains(&database.db_id) {
                database.db_id = DbId::VOID;
            }
            for (shard, revision) in database.revisions.iter_mut().enumerate() {
                *revision = storage.records.revision(PartitionId { db_id: database.db_id, shard });
            }
        }
        // A key deleted or flushed since the moment was not saved, so its end must be durable.
        storage.journal.sync()?;
        storage.records.sync()?;
        next.write(&storage.folder)?;
        self.manifest = next;
        storage.journal.trim(self.manifest.checkpoint)?;
        storage.records.retain_databases(&self.needed_db_ids())
    }

    /// A database shard from `next_db_id` on is left to the checkpoint whose manifest names it.
    pub(in crate::engine) fn save_changes(&mut self, next_db_id: u64) -> Result<(), Error> {
        let (engine, storage) = (self.engine, self.storage);
        let mut group: Vec<(PartitionId, Batch)> = Vec::new();
        let mut throttle = Throttle::new();
        for shard in 0..engine.shards.len() {
            throttle.yield_now();
            engine.run_blocking(Db::SYSTEM, |tx| {
                let db_shards = tx.lock_only(shard)?.db_shards.iter_mut();
                let stamp = storage.journal.appended();
                for db_shard in db_shards
                    .filter(|db_shard| db_shard.dirty_bytes() > 0 && db_shard.id.0 < next_db_id)
                {
                    let mut batch = Batch::with_capacity(db_shard.dirty_bytes());
                    db_shard.begin_saving(|hash, entry, unsaved| {
                        batch.push(hash, entry, unsaved, stamp)
                    });
                    group.push((PartitionId { db_id: db_shard.id, shard }, batch));
                }
                Ok(())
            })?;
            let group_bytes: usize = group.iter().map(|(_, batch)| batch.bytes()).sum();
            storage.status.lock().progress.saving_bytes = group_bytes as u64;
            if group_bytes >= GROUP_BYTES {
                self.save_group(std::mem::take(&mut group))?;
            }
        }
        self.save_group(group)
    }

    fn describe_this_moment(&self, tx: &mut Tx<'_>) -> Result<Manifest, TxError> {
        tx.exclusive()?;
        let mut databases: Vec<StoredDb> = Vec::new();
        for shard in 0..self.engine.shards.len() {
            let db_shards = &tx.lock_only(shard)?.db_shards;
            if shard == 0 {
                let empty =
                    |db_shard: &DbShard| StoredDb::empty(db_shard.id, self.engine.shards.layout);
                databases.extend(db_shards.iter().map(empty));
            }
            databases
                .iter_mut()
                .zip(db_shards.iter())
                .for_each(|(db, db_shard)| db.counts[shard] = db_shard.journalled_counts());
        }
        // Having held every shard behind the closed gate, we know that nobody is still writing.
        let (checkpoint, next_db_id) =
            (self.storage.journal.appended(), self.engine.shards.next_db_id.load(Relaxed));
        Ok(Manifest { checkpoint, next_db_id, databases, ..self.manifest.clone() })
    }

    fn save_group(&mut self, group: Vec<(PartitionId, Batch)>) -> Result<(), Error> {
        if group.is_empty() {
            return Ok(());
        }
        let first_time: Vec<bool> = group
            .iter()
            .map(|(partition, _)| self.storage.records.revision(*partition) == 0)
            .collect();
        let applied = self.write_group(&group).inspect_err(|_| self.take_back(&group))?;
        let mut outgrown = Vec::new();
        for (((partition, batch), applied), first_time) in
            group.into_iter().zip(applied).zip(first_time)
        {
            let new_filter = first_time
                .then(|| self.new_filter(applied.added.len() as u64, batch.bytes() as u64));
            self.with_db_shard(partition, |db_shard| {
                db_shard.change_filter(|filter| {
                    *filter = new_filter.or(filter.take());
                    if let Some(filter) = filter {
                        applied.added.iter().for_each(|&hash| filter.add(hash));
                        applied.removed.iter().for_each(|&hash| filter.remove(hash));
                    }
                });
                batch
                    .deletions()
                    .for_each(|record| db_shard.forget_deleted(record.hash, record.key));
                db_shard.end_saving();
                outgrown.extend(
                    db_shard.filter().is_some_and(super::scan::is_ill_sized).then_some(partition),
                );
            });
            applied.next_expiry.inspect(|&next_expiry| self.note_expiry(partition, next_expiry));
        }
        let measured = self.measure();
        self.storage.status.lock().progress.saving_bytes = 0;
        measured?;
        self.engine.review_disk();
        self.engine.spill(self.engine.shards.len());
        self.engine.memory.freed.notify_waiters();
        outgrown.into_iter().try_for_each(|partition| self.rebuild_filter(partition))
    }

    fn write_group(&self, group: &[(PartitionId, Batch)]) -> Result<Vec<Applied>, Error> {
        // After a power cut sled must not know of an effect that the journal has lost.
        self.storage.journal.sync()?;
        let (records, volume) = (&self.storage.records, self.volume());
        let spare_bytes = self.plan().spare_bytes;
        let (mut applied, cleaning) = (Vec::new(), is_worth_cleaning(volume, spare_bytes));
        let thrifty = spare_bytes < volume.live_bytes;
        for (partition, batch) in group {
            applied.push(records.apply(*partition, batch)?);
            records.reclaim_values(*partition, thrifty)?;
            if cleaning {
                records.clean(partition.shard)?;
            }
        }
        records.flush()?;
        Ok(applied)
    }

    /// Any part of the group may or may not be in the store, so all of it is unsaved again.
    fn take_back(&mut self, group: &[(PartitionId, Batch)]) {
        self.storage.status.lock().progress.saving_bytes = 0;
        for (partition, batch) in group {
            self.with_db_shard(*partition, |db_shard| {
                batch.records().for_each(|record| db_shard.mark_unsaved(record.hash, record.key));
                db_shard.change_filter(|filter| *filter = None);
                db_shard.end_saving();
            });
            if !self.unscanned.contains(partition) {
                self.unscanned.push(*partition);
            }
        }
    }

    /// Does nothing if the partition's database has been flushed.
    pub(super) fn with_db_shard<R>(
        &self,
        partition: PartitionId,
        work: impl FnOnce(&mut DbShard) -> R,
    ) -> Option<R> {
        self.engine.shards[partition.shard].lock().db_shard_named(partition.db_id).map(work)
    }
}
