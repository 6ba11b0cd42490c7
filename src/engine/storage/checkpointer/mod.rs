//! The one thread that changes the store. Because checkpoints, filter rebuilds, expiry on disk,
//! eviction and compaction take turns on it, each sees the stored records stand still.

mod checkpoint;
mod eviction;
mod expiry;
mod filters;
mod heads;
#[cfg(all(test, feature = "loom"))]
mod models;

use std::{
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{
    Storage,
    plan::{NEW_KEYS_JOURNAL_BYTES, Plan},
};
use crate::{
    base::{Error, ErrorKind, Millis},
    engine::Engine,
    keyspace::DbId,
    store::{DbShardId, Lsn, Manifest, MemoryShares, StoredDb, Upkeep, Volume},
};

const POLL: Duration = Duration::from_millis(100);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// Damage does not go away, and each attempt may open sled again.
const RETRY_AFTER_DAMAGE: Duration = Duration::from_secs(30);
/// The store's maintenance gets as long as a checkpoint takes, and at least this.
const MIN_MAINTENANCE_STEP: Duration = Duration::from_millis(50);

pub(in crate::engine) struct Checkpointer<'e> {
    engine: &'e Engine,
    storage: &'e Storage,
    manifest: Manifest,
    heads: heads::Heads,
    /// The journal's end at the last step.
    journal_end: Lsn,
    census: filters::Census,
    memory: MemoryShares,
    /// Of the counting filters, while there are any.
    filter_rate: Option<f64>,
    /// Those whose filter and next expiry are still to be read from the store.
    unscanned: Vec<DbShardId>,
    /// For each database shard, a moment before which nothing in it expires.
    next_expiries: HashMap<DbShardId, Millis>,
    next_sweep: Instant,
    next_eviction: Instant,
    /// Where the search for keys to evict goes on.
    eviction_shard: usize,
    timeline: eviction::Timeline,
    next_maintenance: Instant,
    /// A user has asked for the compaction that is under way.
    is_compacting_fully: bool,
    needs_repair: bool,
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
            heads: heads::Heads::new(engine.pager.clone().expect("a store comes with a pager")),
            journal_end: 0,
            census: filters::Census::default(),
            memory: MemoryShares::default(),
            filter_rate: None,
            unscanned: storage.records.db_shards(),
            next_expiries: HashMap::new(),
            next_sweep: now,
            next_eviction: now,
            eviction_shard: 0,
            timeline: eviction::Timeline::default(),
            next_maintenance: now,
            is_compacting_fully: false,
            needs_repair: false,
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
        self.needs_repair = true;
    }

    /// Does a little of everything that is due, and says whether more is.
    pub(in crate::engine) fn step(&mut self) -> Result<bool, Error> {
        if self.needs_repair {
            self.storage.records.repair(&self.manifest)?;
            self.needs_repair = false;
            // It may make the room that a checkpoint lacked.
            self.maintain(false, MIN_MAINTENANCE_STEP)?;
        }
        let is_moving = self.tend_pages()?;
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
        let checkpoint_time = self.storage.status.lock().progress.checkpoint_time;
        let compact = settled && compaction_was_wanted;
        let is_maintaining = self.maintain(compact, checkpoint_time.max(MIN_MAINTENANCE_STEP))?;
        let is_scanning = self.scan_some()?;
        self.expire_on_disk()?;
        Ok(is_moving || is_maintaining || is_scanning)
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
        self.memory = self.share_memory();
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
        let saved_keys = self.manifest.databases.iter().map(StoredDb::keys).sum();
        let mean_bytes = totals.bytes() / totals.entries().max(1);
        self.census.keys.saturating_sub(saved_keys).saturating_mul(mean_bytes)
    }

    /// The names that the databases have now, sorted.
    fn current_db_ids(&self) -> Vec<DbId> {
        let mut ids = self.engine.shards.db_ids();
        ids.sort_unstable();
        ids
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
        let current = self.current_db_ids();
        let mut volume = self.storage.records.volume(&current)?;
        self.heads.add_to(&mut volume, &current);
        self.storage.status.lock().progress.volume = volume;
        self.engine.update_budget();
        self.engine.review_disk();
        Ok(())
    }

    /// Lets the store see to itself for about `duration`, and says whether it has more to do.
    pub(in crate::engine) fn maintain(
        &mut self,
        compact: bool,
        duration: Duration,
    ) -> Result<bool, Error> {
        if Instant::now() < self.next_maintenance {
            return Ok(false);
        }
        let (storage, generation) = (self.storage, self.manifest.generation);
        if compact && !self.manifest.is_compacting() {
            self.is_compacting_fully = true;
            storage.status.lock().compaction_running = true;
            storage.compaction_wanted.store(false, Relaxed);
        }
        let upkeep = Upkeep {
            databases: &self.needed_db_ids(),
            is_disk_tight: self.plan().spare_bytes < self.volume().live_bytes,
            compact: self.is_compacting_fully,
            duration,
        };
        let outcome = storage.records.maintain(&mut self.manifest, &upkeep);
        self.is_compacting_fully &= self.manifest.is_compacting();
        if let Err(error) = &outcome {
            // Nothing is lost by it, so writes go on.
            tracing::warn!("disk space cannot be given back for now: {error}");
            let is_full = error.kind() == ErrorKind::Full;
            self.next_maintenance =
                Instant::now() + if is_full { RETRY_AFTER_FAILURE } else { RETRY_AFTER_DAMAGE };
            let _noted_if_damage = self.tolerate_damage(outcome.clone());
            storage.records.repair(&self.manifest)?;
        }
        self.measure()?;
        let mut status = storage.status.lock();
        status.compaction_running = self.manifest.is_compacting();
        status.compactions += self.manifest.generation - generation;
        Ok(outcome.unwrap_or(false))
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
