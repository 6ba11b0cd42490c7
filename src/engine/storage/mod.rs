//! The engine's hold on its store, and the promise that nothing is shown before it is journalled.

pub(super) mod admission;
pub(super) mod check;
pub(super) mod checkpointer;
pub(super) mod cold_reads;
pub(super) mod replay;

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use self::admission::Pressure;
use super::{Engine, Fsync, threads::Bell};
use crate::{
    base::{Error, ErrorKind},
    store::{Folder, Journal, Lsn, Records},
};

const SYNC_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Storage {
    pub(super) folder: Arc<Folder>,
    pub(super) journal: Journal,
    pub(super) records: Records,
    pub(super) report: Mutex<StorageReport>,
    pub(super) checkpointer_bell: Bell,
    pub(super) checkpoint_wanted: AtomicBool,
    pub(super) compaction_wanted: AtomicBool,
    /// Flushes of databases that the report still counts as live.
    pub(super) unmeasured_flushes: AtomicU64,
    /// The disk is reviewed when the journal has passed this.
    pub(super) review_at: AtomicU64,
    pub(super) reviewing: Mutex<()>,
    pub(super) filter_rebuild_wanted: AtomicBool,
    syncer_bell: Bell,
    /// How the latest sync went.
    last_sync: watch::Sender<Result<(), Error>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct StorageReport {
    pub(crate) live_bytes: u64,
    pub(crate) file_bytes: u64,
    /// What a recovery would replay.
    pub(crate) journal_bytes: u64,
    /// What a power cut now could cost.
    pub(crate) unsynced_bytes: u64,
    pub(crate) pages: u64,
    pub(crate) checkpoints: u64,
    pub(crate) compactions: u64,
    pub(crate) checkpoint_running: bool,
    pub(crate) compaction_running: bool,
    /// `maxdisk`, or its default.
    pub(crate) max_disk_bytes: Option<u64>,
    /// Why writes that add data are refused.
    pub(crate) refusal: Option<Error>,
    /// The first damage that the checkpointer came across.
    pub(crate) damage: Option<Error>,
    /// sled's parts of `live_bytes` and `file_bytes`.
    pub(super) sled_live_bytes: u64,
    pub(super) sled_file_bytes: u64,
    pub(super) index_bytes: u64,
    pub(super) checkpoint: Lsn,
    pub(super) pressure: Pressure,
    pub(super) checkpoint_failure: Option<Error>,
    /// On its way to the store: no longer dirty, and not yet in `live_bytes`.
    pub(super) saving_bytes: u64,
    /// The part of `live_bytes` that has been dropped since the last checkpoint.
    pub(super) evicted_bytes: u64,
    /// The store is at its bound, and the policy allows no more to be dropped.
    pub(super) nothing_to_evict: bool,
}

impl StorageReport {
    pub(super) fn kept_bytes(&self) -> u64 {
        self.live_bytes.saturating_sub(self.evicted_bytes)
    }
}

impl Storage {
    pub(super) fn new(folder: Arc<Folder>, journal: Journal, records: Records) -> Self {
        Self {
            folder,
            journal,
            records,
            report: Mutex::default(),
            checkpointer_bell: Bell::new(),
            checkpoint_wanted: AtomicBool::new(false),
            compaction_wanted: AtomicBool::new(false),
            unmeasured_flushes: AtomicU64::new(0),
            review_at: AtomicU64::new(0),
            reviewing: Mutex::new(()),
            filter_rebuild_wanted: AtomicBool::new(false),
            syncer_bell: Bell::new(),
            last_sync: watch::Sender::new(Ok(())),
        }
    }

    pub(super) fn report(&self) -> StorageReport {
        let report = self.report.lock().clone();
        let (synced, end) = (self.journal.synced(), self.journal.appended());
        let (journal_bytes, unsynced_bytes) = (end - report.checkpoint, end - synced);
        let compaction_running = report.compaction_running || self.compaction_wanted.load(Relaxed);
        StorageReport { journal_bytes, unsynced_bytes, compaction_running, ..report }
    }

    #[inline]
    pub(super) fn is_review_due(&self) -> bool {
        self.journal.appended() >= self.review_at.load(Relaxed)
    }

    pub(super) fn request_checkpoint(&self) {
        if !self.checkpoint_wanted.swap(true, Relaxed) {
            self.checkpointer_bell.ring();
        }
    }

    pub(super) fn request_filter_rebuild(&self) {
        self.filter_rebuild_wanted.store(true, Relaxed);
    }

    pub(super) fn note_flush(&self) {
        self.unmeasured_flushes.fetch_add(1, Relaxed);
        self.review_at.store(0, Relaxed);
    }

    async fn sync_through(&self, end: Lsn) -> Result<(), Error> {
        let mut last_sync = self.last_sync.subscribe();
        // An earlier failure may pass, but after the close no sync will come.
        let mut failure =
            last_sync.borrow().clone().err().filter(|it| it.kind() == ErrorKind::Closed);
        while self.journal.synced() < end {
            failure.map_or(Ok(()), Err)?;
            self.syncer_bell.ring();
            // The sender lives as long as `self`.
            let _ = last_sync.changed().await;
            failure = last_sync.borrow_and_update().clone().err();
        }
        Ok(())
    }

    /// The last sync, for the transactions that committed after the syncer had stopped.
    pub(super) fn close_journal(&self) -> Result<(), Error> {
        let synced = self.journal.sync().and_then(|()| self.journal.write_sync_marker());
        let _previous = self.last_sync.send_replace(Err(super::closed()));
        synced
    }
}

impl Engine {
    pub(crate) fn storage_report(&self) -> Option<StorageReport> {
        self.storage.as_ref().map(Storage::report)
    }

    /// Has the journal emptied into the store and the store compacted, in the background.
    pub(crate) fn request_compaction(&self) {
        if let Some(storage) = &self.storage {
            storage.compaction_wanted.store(true, Relaxed);
            storage.request_checkpoint();
        }
    }

    /// Gives one transaction's effects their place in history. Called under its locks.
    #[inline]
    pub(super) fn log(&self, effects: &[u8]) {
        if let Some(storage) = &self.storage {
            storage.journal.append(effects);
            if storage.is_review_due() {
                // The next write sees to it, however long the pipeline that it is in.
                self.memory.disk_is_tight.store(true, Relaxed);
            }
        }
        if let Some(sink) = self.role.sink() {
            sink.take(effects);
        }
    }

    /// Whether [`await_durable`](Self::await_durable) would have to write.
    #[inline]
    pub(crate) fn has_unwritten_changes(&self) -> bool {
        self.storage
            .as_ref()
            .is_some_and(|storage| storage.journal.written() < storage.journal.appended())
    }

    /// Whether [`await_durable`](Self::await_durable) would find nothing to do.
    #[inline]
    pub(super) fn is_durable_so_far(&self) -> bool {
        self.storage.as_ref().is_none_or(|storage| {
            let (journal, end) = (&storage.journal, storage.journal.appended());
            journal.synced() >= end
                || journal.written() >= end && self.limits.load().fsync != Fsync::Always
        })
    }

    /// Makes every change so far, whoever made it, as safe as `appendfsync` promises. Nothing may
    /// be told to a client or a replica before this.
    #[inline]
    pub(crate) async fn await_durable(&self) -> Result<(), Error> {
        let Some(storage) = &self.storage else { return Ok(()) };
        let end = storage.journal.appended();
        if storage.journal.synced() >= end {
            return Ok(());
        }
        if self.limits.load().fsync == Fsync::Always {
            return storage.sync_through(end).await;
        }
        storage.journal.write_through(end)
    }

    /// Makes every change so far survive a power cut.
    pub(crate) async fn sync(&self) -> Result<(), Error> {
        let Some(storage) = &self.storage else { return Ok(()) };
        storage.sync_through(storage.journal.appended()).await
    }

    pub(super) fn run_syncer(&self) {
        let Some(storage) = &self.storage else { return };
        let sync = || {
            let outcome = storage.journal.sync();
            if outcome.is_err() {
                self.review_disk();
            }
            let _previous = storage.last_sync.send_replace(outcome);
        };
        let mut due = Instant::now() + SYNC_INTERVAL;
        while storage.syncer_bell.sleep(due.saturating_duration_since(Instant::now()), &self.stop) {
            let started = Instant::now();
            if self.limits().fsync != Fsync::Never || storage.last_sync.receiver_count() > 0 {
                sync();
            }
            if started >= due {
                due = started + SYNC_INTERVAL;
                // The journal keeps a failure, for the next review.
                let _ = storage.journal.write_sync_marker();
            }
        }
        sync();
    }
}

/// What backups and replicas need to know of the store.
impl Engine {
    pub(crate) fn folder(&self) -> Option<&Path> {
        self.storage.as_ref().map(|storage| storage.folder.path())
    }

    /// How far the journal is appended, and how far synced.
    pub(crate) fn journal_positions(&self) -> Option<(Lsn, Lsn)> {
        self.storage.as_ref().map(|storage| (storage.journal.appended(), storage.journal.synced()))
    }

    /// Makes every change so far survive the death of the process. This blocks.
    pub(crate) fn write_journal(&self) -> Result<(), Error> {
        self.storage
            .iter()
            .try_for_each(|storage| storage.journal.write_through(storage.journal.appended()))
    }
}
