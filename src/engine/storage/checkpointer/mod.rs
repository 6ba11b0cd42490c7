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

use super::{Storage, admission::DISK_PER_SAVED_BYTE};
use crate::{
    base::{Error, ErrorKind, Millis},
    engine::{Engine, StorageReport},
    keyspace::DbId,
    store::{Lsn, Manifest, PartitionId, RESERVE_BYTES},
};

const POLL: Duration = Duration::from_millis(100);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// Damage does not go away, and each attempt may open sled again.
const RETRY_AFTER_DAMAGE: Duration = Duration::from_secs(30);
/// However little is written, a checkpoint comes this often, and expired data is given back.
const MAX_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(300);
const EVICTIONS_SAVED_WITHIN: Duration = Duration::from_secs(1);
/// A store of some size also gets one when writes have paused this long.
const LULL: Duration = Duration::from_secs(5);
const SIZEABLE_BYTES: u64 = 16 << 20;
/// New keys cost the same whenever they are saved, and until then they lengthen a recovery. They
/// wait for this much journal, and for a share of the memory, all of which a checkpoint visits.
const NEW_KEYS_JOURNAL_BYTES: u64 = 96 << 20;
const NEW_KEYS_MEMORY_SHARE: u64 = 10;
/// The data moves to a new file when the old exceeds this many times its size, plus the slack.
const MAX_FILE_PER_LIVE_BYTE: f64 = 3.0;
const FILE_SLACK_BYTES: u64 = 32 << 20;
const MIN_COMPACTION_STEP: Duration = Duration::from_millis(50);

pub(in crate::engine) struct Checkpointer<'e> {
    engine: &'e Engine,
    storage: &'e Storage,
    manifest: Manifest,
    last_checkpoint: Instant,
    /// How long that took.
    checkpoint_time: Duration,
    /// The journal's end, and since when it has been that.
    lull: (Lsn, Instant),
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
            last_checkpoint: now,
            checkpoint_time: Duration::ZERO,
            lull: (0, now),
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
        if storage.report().journal_bytes > 0
            && let Err(error) = self.checkpoint()
        {
            tracing::error!(
                "the last checkpoint failed, so the next start replays the journal: {error}"
            );
        }
    }

    /// Writes that add data are refused until a checkpoint has succeeded.
    fn after_failure(&mut self, error: Error) {
        if self.storage.report.lock().checkpoint_failure.replace(error.clone()).is_none() {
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
        self.timeline.note(self.engine.seconds(), self.storage.journal.appended());
        let flushes = self.storage.unmeasured_flushes.load(Relaxed);
        if flushes > 0 || self.storage.report.lock().file_bytes == 0 {
            self.measure()?;
            self.storage.unmeasured_flushes.fetch_sub(flushes, Relaxed);
        }
        let compaction_was_wanted = self.storage.compaction_wanted.load(Relaxed);
        let due = self.is_checkpoint_due(flushes > 0);
        if due {
            self.checkpoint()?;
        }
        // Whoever asked meanwhile wants their own changes in it.
        if !compaction_was_wanted && self.storage.compaction_wanted.load(Relaxed) {
            self.storage.request_checkpoint();
            return Ok(true);
        }
        // At other times the store does not know of the latest deletions.
        let settled = due || self.storage.report().journal_bytes == 0;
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

    fn is_checkpoint_due(&mut self, flushed: bool) -> bool {
        let (report, end) = (self.storage.report(), self.storage.journal.appended());
        if self.lull.0 != end {
            self.lull = (end, Instant::now());
        }
        let age = self.last_checkpoint.elapsed();
        let sizeable = report.file_bytes + report.journal_bytes > SIZEABLE_BYTES;
        let pressed = report.pressure.near_bound || report.refusal.is_some();
        let worthwhile = report.pressure.journal_due
            || (sizeable && (flushed || self.lull.1.elapsed() > LULL))
            || (pressed && age > self.checkpoint_time.max(POLL))
            || (report.evicted_bytes > 0 && age > EVICTIONS_SAVED_WITHIN)
            || self.has_many_new_keys(report.journal_bytes)
            || age > MAX_CHECKPOINT_INTERVAL;
        self.storage.checkpoint_wanted.load(Relaxed)
            || (self.storage.compaction_wanted.load(Relaxed) && age > RETRY_AFTER_FAILURE)
            || report.checkpoint_failure.is_some()
            || (report.journal_bytes > 0 && worthwhile)
    }

    fn has_many_new_keys(&self, journal_bytes: u64) -> bool {
        let totals = &self.engine.memory.totals;
        if journal_bytes < NEW_KEYS_JOURNAL_BYTES.max(totals.bytes() / NEW_KEYS_MEMORY_SHARE) {
            return false;
        }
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
        keys.saturating_sub(saved.sum()).saturating_mul(mean_bytes) > journal_bytes / 2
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
        let records = &self.storage.records;
        let volume = records.volume(&self.current_db_ids());
        let sled_file_bytes = records.sled_file_bytes()?;
        let mut report = self.storage.report.lock();
        (report.live_bytes, report.pages, report.file_bytes) =
            (volume.live_bytes, volume.pages, sled_file_bytes + volume.value_file_bytes);
        (report.sled_live_bytes, report.sled_file_bytes) = (volume.sled_bytes, sled_file_bytes);
        report.index_bytes = volume.index_bytes;
        drop(report);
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
                || is_worth_compacting(&self.storage.report())
        };
        if Instant::now() < self.next_compaction || !(under_way || (may_start && is_wanted())) {
            return Ok(false);
        }
        self.compact_for(self.checkpoint_time.max(MIN_COMPACTION_STEP))
    }

    pub(in crate::engine) fn compact_for(&mut self, duration: Duration) -> Result<bool, Error> {
        let in_use = self.needed_db_ids();
        self.storage.report.lock().compaction_running = true;
        self.storage.compaction_wanted.store(false, Relaxed);
        let outcome = self.storage.records.compact_some(&mut self.manifest, &in_use, duration);
        let under_way = self.manifest.moved_shards > 0;
        let mut report = self.storage.report.lock();
        report.compaction_running = under_way;
        report.compactions += u64::from(outcome.is_ok() && !under_way);
        drop(report);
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
                self.storage.report.lock().damage.get_or_insert(error);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}

fn is_worth_compacting(report: &StorageReport) -> bool {
    let allowed = (report.live_bytes as f64 * MAX_FILE_PER_LIVE_BYTE) as u64;
    // Short of space, the slack is worth having too, and the reserve helps to get it.
    let short = report.pressure.spare_bytes < 2 * FILE_SLACK_BYTES;
    let slack = if short { FILE_SLACK_BYTES / 2 } else { FILE_SLACK_BYTES };
    let room = report.pressure.spare_bytes.max(RESERVE_BYTES / 2);
    report.file_bytes > allowed + slack && report.sled_live_bytes * DISK_PER_SAVED_BYTE < room
}
