//! The one thread that changes the store. Because checkpoints, filter rebuilds, expiry on disk,
//! eviction and compaction take turns on it, each sees the stored records stand still.

mod checkpoint;
mod eviction;
mod scan;

use std::{
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{
    Storage,
    plan::{DISK_PER_SAVED_BYTE, NEW_KEYS_JOURNAL_BYTES, Plan},
};
use crate::{
    base::{Error, ErrorKind, Millis},
    engine::Engine,
    keyspace::DbId,
    store::{Lsn, Manifest, PartitionId, RESERVE_BYTES, Volume},
};

const POLL: Duration = Duration::from_millis(100);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// Damage does not go away, and each attempt may open sled again.
const RETRY_AFTER_DAMAGE: Duration = Duration::from_secs(30);
/// The data moves to a new file when the old exceeds this many times its size, plus the slack.
const MAX_FILE_PER_LIVE_BYTE: f64 = 3.0;
const FILE_SLACK_BYTES: u64 = 32 << 20;
const MIN_COMPACTION_STEP: Duration = Duration::from_millis(50);

pub(in crate::engine) struct Checkpointer<'e> {
    engine: &'e Engine,
    storage: &'e Storage,
    manifest: Manifest,
    /// The journal's end at the last step.
    journal_end: Lsn,
    /// Partitions whose filter is still to be built.
    unscanned: Vec<PartitionId>,
    /// For each partition, a moment before which nothing in it expires.
    next_expiries: HashMap<PartitionId, Millis>,
    next_sweep: Instant,
    next_eviction: Instant,
    /// Where the search for keys to evict goes on.
    eviction_shard: usize,
    timeline: eviction::Timeline,
    next_compaction: Instant,
}

impl<'e> Checkpointer<'e> {
    pub(in crate::engine) fn new(
        engine: &'e Engine,
        storage: &'e Storage,
        manifest: Manifest,
    ) -> Self {
        let now = Instant::now();
        Self {
            engine,
            storage,
            manifest,
            journal_end: 0,
            unscanned: storage.records.partitions(),
            next_expiries: HashMap::new(),
            next_sweep: now,
            next_eviction: now,
            eviction_shard: 0,
            timeline: eviction::Timeline::default(),
            next_compaction: now,
        }
    }

    pub(in crate::engine) fn run(engine: &'e Engine, manifest: Manifest) {
        let Some(storage) = &engine.storage else { return };
        let mut checkpointer = Self::new(engine, storage, manifest);
        // Entries may now look saved that are not, so the journal must never be trimmed again.
        if catch_unwind(AssertUnwindSafe(|| checkpointer.run_until_stopped())).is_err() {
            storage.folder.fail(Error::new(ErrorKind::Io, "the thread that saves keys panicked"));
        }
    }

    fn run_until_stopped(&mut self) {
        let (engine, storage) = (self.engine, self.storage);
        let mut pause = Duration::ZERO;
        while storage.checkpointer_bell.sleep(pause, &engine.stop) {
            pause = match self.step() {
                Ok(true) => Duration::ZERO,
                Ok(false) => POLL,
                Err(error) => {
                    let is_damage = error.kind() == ErrorKind::Corrupt;
                    self.after_failure(error);
                    engine.stop.sleep(if is_damage {
                        RETRY_AFTER_DAMAGE
                    } else {
                        RETRY_AFTER_FAILURE
                    });
                    Duration::ZERO
                }
            };
        }
        if self.journal_bytes() > 0
            && let Err(error) = self.checkpoint()
        {
            tracing::error!(
                "the last checkpoint failed, so the next start replays the journal: {error}"
            );
        }
    }

    /// Writes that add data are refused until a checkpoint has succeeded.
    fn after_failure(&mut self, error: Error) {
        let mut status = self.storage.status.lock();
        status.progress.checkpoint_failed = true;
        let is_first = status.checkpoint_failure.replace(error.clone()).is_none();
        drop(status);
        if is_first {
            tracing::error!("keys cannot be saved: {error}");
        }
        self.engine.review_disk();
        // At once, for the readers. If it fails, the next step tries again and reports that.
        let _ = self.storage.records.reopen_if_broken(&self.manifest);
    }

    /// Does a little of everything that is due, and says whether more is.
    pub(in crate::engine) fn step(&mut self) -> Result<bool, Error> {
        self.storage.records.reopen_if_broken(&self.manifest)?;
        self.storage.records.allow_cache(self.engine.store_cache_bytes())?;
        self.observe()?;
        let compaction_was_wanted = self.storage.compaction_wanted.load(Relaxed);
        let due = self.plan().checkpoint_due || self.is_checkpoint_wanted();
        if due {
            self.checkpoint()?;
        }
        // Whoever asked meanwhile wants their own changes in it.
        if !compaction_was_wanted && self.storage.compaction_wanted.load(Relaxed) {
            self.storage.request_checkpoint();
            return Ok(true);
        }
        // At other times the store does not know of the latest deletions.
        let settled = due || self.journal_bytes() == 0;
        if settled {
            self.evict_to_fit()?;
        }
        let compacting = self.compact(settled)?;
        if self.storage.filter_rebuild_wanted.swap(false, Relaxed) {
            self.unscanned = self.storage.records.partitions();
        }
        if let Some(partition) = self.unscanned.pop() {
            self.rebuild_filter(partition).inspect_err(|_| self.unscanned.insert(0, partition))?;
            // The scan has built the partition's value index too, which take memory.
            self.measure()?;
        }
        self.expire_on_disk()?;
        Ok(compacting || !self.unscanned.is_empty())
    }

    fn plan(&self) -> Plan {
        self.engine.plan_for(self.storage)
    }

    fn journal_bytes(&self) -> u64 {
        self.storage.journal.appended() - self.manifest.checkpoint
    }

    fn volume(&self) -> Volume {
        self.storage.status.lock().progress.volume
    }

    /// Brings the status up to date with what clients have done.
    fn observe(&mut self) -> Result<(), Error> {
        let (storage, end) = (self.storage, self.storage.journal.appended());
        self.timeline.note(self.engine.seconds(), end);
        let flushes = storage.unmeasured_flushes.load(Relaxed);
        if flushes > 0 || self.volume().file_bytes == 0 {
            self.measure()?;
            storage.unmeasured_flushes.fetch_sub(flushes, Relaxed);
        }
        let new_key_bytes = self.new_key_bytes();
        let mut status = storage.status.lock();
        status.progress.has_flushed |= flushes > 0;
        status.progress.new_key_bytes = new_key_bytes;
        if std::mem::replace(&mut self.journal_end, end) != end {
            status.written_at = Instant::now();
        }
        Ok(())
    }

    /// A compaction that has to wait for room is tried again after a checkpoint.
    fn is_checkpoint_wanted(&self) -> bool {
        self.storage.checkpoint_wanted.load(Relaxed)
            || (self.storage.compaction_wanted.load(Relaxed)
                && self.storage.status.lock().checkpointed_at.elapsed() > RETRY_AFTER_FAILURE)
    }

    /// They are only counted once the journal is long enough for that to matter.
    fn new_key_bytes(&self) -> u64 {
        if self.journal_bytes() < NEW_KEYS_JOURNAL_BYTES {
            return 0;
        }
        let totals = &self.engine.memory.totals;
        let saved = self.manifest.databases.iter().flat_map(|db| &db.counts).map(|it| it.keys);
        let in_shard = |shard: usize| -> u64 {
            self.engine.shards[shard]
                .lock()
                .db_shards
                .iter()
                .map(|db_shard| db_shard.counts.keys)
                .sum()
        };
        let keys: u64 = (0..self.engine.shards.len()).map(in_shard).sum();
        let mean_bytes = totals.bytes() / totals.entries().max(1);
        keys.saturating_sub(saved.sum()).saturating_mul(mean_bytes)
    }

    /// The database shards that the databases have now.
    fn current_db_ids(&self) -> Vec<DbId> {
        self.engine.shards[0].lock().db_shards.iter().map(|db_shard| db_shard.id).collect()
    }

    /// Those, and flushed ones that a recovery would start from or that a snapshot still reads.
    fn needed_db_ids(&self) -> Vec<DbId> {
        let mut needed = self.current_db_ids();
        needed.extend(self.manifest.databases.iter().map(|db| db.db_id));
        needed.extend(self.engine.db_ids_in_snapshots());
        needed.sort_unstable();
        needed.dedup();
        needed
    }

    fn measure(&self) -> Result<(), Error> {
        let volume = self.storage.records.volume(&self.current_db_ids())?;
        self.storage.status.lock().progress.volume = volume;
        self.engine.update_budget();
        self.engine.review_disk();
        Ok(())
    }

    /// Takes one step of a compaction, if one is under way or `may_start` and worth it. The step is
    /// as long as a checkpoint, so that under load each gets half of the time.
    fn compact(&mut self, may_start: bool) -> Result<bool, Error> {
        let under_way = self.manifest.moved_shards > 0;
        let is_wanted = || {
            self.storage.compaction_wanted.load(Relaxed)
                || is_worth_compacting(self.volume(), self.plan().spare_bytes)
        };
        if Instant::now() < self.next_compaction || !(under_way || (may_start && is_wanted())) {
            return Ok(false);
        }
        let checkpoint_time = self.storage.status.lock().progress.checkpoint_time;
        self.compact_for(checkpoint_time.max(MIN_COMPACTION_STEP))
    }

    pub(in crate::engine) fn compact_for(&mut self, duration: Duration) -> Result<bool, Error> {
        let in_use = self.needed_db_ids();
        self.storage.status.lock().compaction_running = true;
        self.storage.compaction_wanted.store(false, Relaxed);
        let outcome = self.storage.records.compact_some(&mut self.manifest, &in_use, duration);
        let under_way = self.manifest.moved_shards > 0;
        let mut status = self.storage.status.lock();
        status.compaction_running = under_way;
        status.compactions += u64::from(outcome.is_ok() && !under_way);
        drop(status);
        if let Err(error) = outcome {
            // Nothing is lost by it, so writes go on.
            tracing::warn!("disk space cannot be given back for now: {error}");
            let is_full = error.kind() == ErrorKind::Full;
            self.next_compaction =
                Instant::now() + if is_full { RETRY_AFTER_FAILURE } else { RETRY_AFTER_DAMAGE };
            let _noted_if_damage = self.tolerate_damage::<()>(Err(error));
            self.storage.records.reopen_if_broken(&self.manifest)?;
            self.storage.records.delete_unused_files(&self.manifest)?;
        }
        self.measure()?;
        Ok(under_way)
    }

    /// Damage fails the commands that need the damaged part, and only those. Here it is reported.
    fn tolerate_damage<R>(&self, outcome: Result<R, Error>) -> Result<Option<R>, Error> {
        match outcome {
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                tracing::error!("{error}");
                self.storage.status.lock().damage.get_or_insert(error);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}

fn is_worth_compacting(volume: Volume, spare_bytes: u64) -> bool {
    let allowed = (volume.live_bytes as f64 * MAX_FILE_PER_LIVE_BYTE) as u64;
    // Short of space, the slack is worth having too, and the reserve helps to get it.
    let short = spare_bytes < 2 * FILE_SLACK_BYTES;
    let slack = if short { FILE_SLACK_BYTES / 2 } else { FILE_SLACK_BYTES };
    let room = spare_bytes.max(RESERVE_BYTES / 2);
    volume.file_bytes > allowed + slack && volume.sled_bytes * DISK_PER_SAVED_BYTE < room
}
