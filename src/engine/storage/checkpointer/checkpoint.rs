//! Moves unsaved changes into the store, so that they can leave memory and the journal.
//!
//! Writers go on meanwhile, so each shard is saved as of a later moment than the checkpoint's
//! own. Records carry that moment as their stamp, and recovery skips what they already have.

use std::{sync::atomic::Ordering::Relaxed, time::Instant};

use super::Checkpointer;
use crate::{
    base::{Error, Throttle},
    engine::{Tx, TxError},
    keyspace::{Db, DbId, DbShard, Unsaved},
    store::{Batch, DbShardId, Manifest, StoredDb},
};

/// Small partitions are gathered up to this size, to share one sync of the journal and one of sled.
const GROUP_BYTES: u64 = 4 << 20;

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
    pub(in crate::engine) fn open_checkpoint(&mut self) -> Result<Manifest, Error> {
        self.storage.folder.check()?;
        self.open_heads()?;
        self.storage.journal.rotate()?;
        Ok(self.engine.run_blocking(Db::SYSTEM, |tx| self.describe_this_moment(tx))?)
    }

    pub(in crate::engine) fn complete_checkpoint(
        &mut self,
        mut next: Manifest,
    ) -> Result<(), Error> {
        let (engine, storage) = (self.engine, self.storage);
        self.save_changes(next.next_db_id)?;
        let mut current: Vec<DbId> = engine.run_blocking(Db::SYSTEM, |tx| {
            tx.lock_only(0).map(|_while_no_flush_runs| engine.shards.db_ids())
        })?;
        current.sort_unstable();
        for database in &mut next.databases {
            // A database shard flushed since the moment was not saved, so the journal's patches may not fit
            // its records. Recovery can do without it, since it goes on to the flush.
            if current.binary_search(&database.db_id).is_err() {
                database.db_id = DbId::VOID;
            }
        }
        next.revisions = storage.records.revisions();
        // A key deleted or flushed since the moment was not saved, so its end must be durable.
        storage.journal.sync()?;
        next.write(&storage.folder)?;
        self.manifest = next;
        storage.journal.trim(self.manifest.checkpoint)?;
        self.commit_heads(&self.needed_db_ids())
    }

    /// A database shard from `next_db_id` on is left to the checkpoint whose manifest names it.
    pub(in crate::engine) fn save_changes(&mut self, next_db_id: u64) -> Result<(), Error> {
        let (engine, storage) = (self.engine, self.storage);
        let mut group: Vec<Batch> = Vec::new();
        let mut throttle = Throttle::new();
        for shard in 0..engine.shards.len() {
            throttle.yield_now();
            let mut paged = Vec::new();
            engine.run_blocking(Db::SYSTEM, |tx| {
                let db_shards = tx.lock_only(shard)?.db_shards.iter_mut();
                let stamp = storage.journal.appended();
                for db_shard in db_shards
                    .filter(|db_shard| db_shard.dirty_bytes() > 0 && db_shard.id.0 < next_db_id)
                {
                    let id = DbShardId { db_id: db_shard.id, shard };
                    let mut batch = Batch::new(id, db_shard.dirty_bytes());
                    db_shard.begin_saving(|hash, entry, unsaved| {
                        match self.heads.freeze(id.db_id, hash, entry, &unsaved) {
                            Some(frozen) => paged.push((frozen, group.len(), stamp)),
                            None => batch.push(hash, entry, unsaved, stamp),
                        }
                    });
                    group.push(batch);
                }
                Ok(())
            })?;
            for (frozen, at, stamp) in paged {
                let push = |hash, head: &_| group[at].push(hash, head, Unsaved::Whole, stamp);
                self.heads.write(engine, frozen, push);
            }
            storage.status.lock().progress.saving_bytes =
                group.iter().map(Batch::record_bytes).sum();
            let (bytes, limit) =
                (group.iter().map(Batch::bytes).sum::<usize>() as u64, self.memory.batch_bytes());
            if bytes >= limit
                || (storage.records.ends_partition(shard) && bytes >= GROUP_BYTES.min(limit / 3))
            {
                self.save_group(std::mem::take(&mut group))?;
            }
        }
        self.save_group(group)
    }

    fn describe_this_moment(&self, tx: &mut Tx<'_>) -> Result<Manifest, TxError> {
        tx.exclusive()?;
        let mut databases: Vec<_> =
            self.engine.shards.db_ids().into_iter().map(StoredDb::empty).collect();
        for shard in 0..self.engine.shards.len() {
            for (db, db_shard) in tx.lock_only(shard)?.db_shards.numbered() {
                databases[db.index()].add_counts(shard, db_shard.journalled_counts());
            }
        }
        // Having held every shard behind the closed gate, we know that nobody is still writing.
        let (checkpoint, next_db_id) =
            (self.storage.journal.appended(), self.engine.shards.next_db_id.load(Relaxed));
        Ok(Manifest { checkpoint, next_db_id, databases, ..self.manifest.clone() })
    }

    fn save_group(&mut self, mut group: Vec<Batch>) -> Result<(), Error> {
        if group.is_empty() {
            return Ok(());
        }
        // After a power cut sled must not know of an effect that the journal has lost.
        let written = (self.heads.prepare(&self.storage.folder))
            .and_then(|()| self.storage.journal.sync())
            .and_then(|()| self.storage.records.write(&mut group));
        let outcomes = written.inspect_err(|_| self.take_back(&group))?;
        let mut unfiltered = Vec::new();
        for (batch, applied) in group.into_iter().zip(outcomes) {
            self.with_db_shard(batch.id, |db_shard| {
                db_shard.change_filter(|filter| {
                    if let Some(filter) = filter {
                        applied.added.iter().for_each(|&hash| filter.add(hash));
                        applied.removed.iter().for_each(|&hash| filter.remove(hash));
                    }
                });
                batch.deletions().for_each(|(hash, key)| db_shard.forget_deleted(hash, key));
                db_shard.end_saving();
                unfiltered.extend(self.lacks_good_filter(db_shard.filter()).then_some(batch.id));
            });
            applied.next_expiry.inspect(|&next_expiry| self.note_expiry(batch.id, next_expiry));
        }
        let measured = self.measure();
        self.storage.status.lock().progress.saving_bytes = 0;
        measured?;
        self.engine.review_disk();
        self.engine.spill(self.engine.shards.len());
        self.engine.memory.freed.notify_waiters();
        unfiltered.into_iter().try_for_each(|id| self.scan(id))
    }

    /// The store has not taken the group, so all of it is unsaved again.
    fn take_back(&self, group: &[Batch]) {
        self.storage.status.lock().progress.saving_bytes = 0;
        for batch in group {
            self.with_db_shard(batch.id, |db_shard| {
                batch.records().for_each(|record| db_shard.mark_unsaved(record.hash, record.key));
                db_shard.end_saving();
            });
        }
    }

    /// Does nothing if its database has been flushed.
    pub(super) fn with_db_shard<R>(
        &self,
        id: DbShardId,
        work: impl FnOnce(&mut DbShard) -> R,
    ) -> Option<R> {
        self.engine.shards[id.shard].lock().db_shard_named(id.db_id).map(work)
    }
}
