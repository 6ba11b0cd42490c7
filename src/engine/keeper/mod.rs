//! The one thread that changes the store. Because checkpoints, filter rebuilds, expiry on disk
//! and compaction take turns on it, each sees the stored records stand still.

mod checkpoint;
mod survey;

use std::{
    collections::HashMap,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{Engine, storage::Storage};
use crate::{
    base::{Error, Millis},
    keyspace::SpaceId,
    store::{Manifest, RunId},
};

const POLL: Duration = Duration::from_millis(100);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// A checkpoint rewrites at worst all live data, so the journal may grow to several times that
/// first. The upper bound keeps recovery short.
const JOURNAL_PER_LIVE_BYTE: u64 = 8;
const MIN_JOURNAL_BYTES: u64 = 64 << 20;
const MAX_JOURNAL_BYTES: u64 = 1 << 30;
/// However little is written, a checkpoint comes this often, and expired data is given back.
const MAX_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(300);
/// sled's file is copied afresh when it exceeds this many times the live data, plus the slack.
const MAX_FILE_PER_LIVE_BYTE: f64 = 3.5;
const FILE_SLACK_BYTES: u64 = 64 << 20;

pub(super) struct Keeper<'e> {
    engine: &'e Engine,
    storage: &'e Storage,
    manifest: Manifest,
    last_checkpoint: Instant,
    /// Runs whose filter is still to be built.
    unsurveyed: Vec<RunId>,
    /// For each run, a moment before which nothing in it expires.
    wakes: HashMap<RunId, Millis>,
    next_sweep: Instant,
}

impl<'e> Keeper<'e> {
    pub(super) fn run(engine: &'e Engine, manifest: Manifest) {
        let Some(storage) = &engine.storage else { return };
        let (now, wakes) = (Instant::now(), HashMap::new());
        let unsurveyed = storage.records.runs();
        let mut keeper = Self {
            engine,
            storage,
            manifest,
            last_checkpoint: now,
            unsurveyed,
            wakes,
            next_sweep: now,
        };
        let mut pause = Duration::ZERO;
        while storage.keeper_bell.sleep(pause, &engine.stop) {
            pause = match keeper.step() {
                Ok(()) if keeper.unsurveyed.is_empty() => POLL,
                Ok(()) => Duration::ZERO,
                Err(error) => {
                    tracing::error!("{error}");
                    keeper.set_refusal(Some(error));
                    engine.stop.sleep(RETRY_AFTER_FAILURE);
                    storage.request_checkpoint();
                    Duration::ZERO
                }
            };
        }
        if storage.report().journal_bytes > 0
            && let Err(error) = keeper.checkpoint()
        {
            tracing::error!(
                "the last checkpoint failed, so the next start replays the journal: {error}"
            );
        }
    }

    fn step(&mut self) -> Result<(), Error> {
        if self.storage.report.lock().file_bytes == 0 {
            self.measure()?;
        }
        if self.is_checkpoint_due() {
            self.checkpoint()?;
            self.measure()?;
            self.set_refusal(None);
            self.compact_if_wasteful()?;
        }
        if let Some(run) = self.unsurveyed.pop() {
            self.rebuild_filter(run).inspect_err(|_| self.unsurveyed.insert(0, run))?;
        }
        self.expire_on_disk()
    }

    fn is_checkpoint_due(&self) -> bool {
        let report = self.storage.report();
        let live_bytes = report.live_bytes.max(self.engine.memory.totals.bytes());
        let bound =
            (live_bytes * JOURNAL_PER_LIVE_BYTE).clamp(MIN_JOURNAL_BYTES, MAX_JOURNAL_BYTES);
        let flushed = self.storage.flushed.swap(false, Relaxed)
            && report.file_bytes + report.journal_bytes > FILE_SLACK_BYTES;
        let overdue =
            report.journal_bytes > 0 && self.last_checkpoint.elapsed() > MAX_CHECKPOINT_INTERVAL;
        self.storage.checkpoint_wanted.load(Relaxed)
            || report.journal_bytes > bound
            || flushed
            || overdue
    }

    fn measure(&self) -> Result<(), Error> {
        let in_use: Vec<SpaceId> = self.manifest.databases.iter().map(|db| db.space).collect();
        let (volume, file_bytes) =
            (self.storage.records.volume(&in_use), self.storage.records.file_bytes()?);
        let mut report = self.storage.report.lock();
        (report.live_bytes, report.pages, report.file_bytes) =
            (volume.live_bytes, volume.pages, file_bytes);
        drop(report);
        self.engine.update_budget();
        Ok(())
    }

    fn compact_if_wasteful(&mut self) -> Result<(), Error> {
        let report = self.storage.report();
        let allowed = (report.live_bytes as f64 * MAX_FILE_PER_LIVE_BYTE) as u64 + FILE_SLACK_BYTES;
        if report.file_bytes > allowed {
            self.storage.records.compact(&mut self.manifest)?;
            self.storage.report.lock().compactions += 1;
            self.measure()?;
        }
        Ok(())
    }

    fn set_refusal(&self, refusal: Option<Error>) {
        self.engine.memory.refusing.store(refusal.is_some(), Relaxed);
        self.storage.report.lock().refusal = refusal;
    }
}
