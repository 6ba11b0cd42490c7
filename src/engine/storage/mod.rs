//! The engine's hold on its store.
//!
//! - `durability`: nothing is shown before it is journalled.
//! - `plan` decides what the disk can take and when a checkpoint is due, and `admission` applies that.
//! - `checkpointer`: the one thread that changes stored records.
//! - `cold_reads`: the threads that read them.
//! - `pager`: the nodes of large values, in memory and on disk.
//! - `replay` and `check`: reading the journal back, at a start or for `seawall check`.

mod admission;
#[cfg(feature = "server")]
pub(super) mod check;
pub(super) mod checkpointer;
pub(super) mod cold_reads;
pub(super) mod durability;
pub(super) mod pager;
mod plan;
pub(super) mod replay;

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::watch;

pub(super) use self::plan::Admission;
use self::plan::{Demand, Plan, Progress};
use super::{Engine, EvictionPolicy, threads::Bell};
use crate::{
    base::Error,
    keyspace::DbShard,
    store::{Folder, Journal, Lsn, Records},
};

/// `maxdisk` under an eviction policy, in multiples of `maxmemory`.
const DEFAULT_DISK_PER_MEMORY_BYTE: u64 = 10;

pub(crate) struct Storage {
    pub(super) folder: Arc<Folder>,
    pub(super) journal: Journal,
    pub(super) records: Records,
    status: Mutex<Status>,
    admission: Mutex<Admission<Error>>,
    /// The disk is reviewed when the journal has passed this.
    review_at: AtomicU64,
    /// The free space beyond what counts as full, at the latest review.
    spare_bytes: AtomicU64,
    reviewing: Mutex<()>,
    checkpointer_bell: Bell,
    checkpoint_wanted: AtomicBool,
    compaction_wanted: AtomicBool,
    filter_rebuild_wanted: AtomicBool,
    /// Flushes of databases that the status still counts as live.
    unmeasured_flushes: AtomicU64,
    syncer_bell: Bell,
    /// How the latest sync went.
    last_sync: watch::Sender<Result<(), Error>>,
}

/// What the checkpointer, and nobody else, says of its work.
#[derive(Clone)]
struct Status {
    progress: Progress,
    checkpoint: Lsn,
    checkpointed_at: Instant,
    /// When it last saw that the journal had grown.
    written_at: Instant,
    checkpoint_failure: Option<Error>,
    damage: Option<Error>,
    checkpoints: u64,
    compactions: u64,
    checkpoint_running: bool,
    compaction_running: bool,
    has_filters: bool,
}

/// For `INFO` and the metrics. No decision rests on it.
#[derive(Clone, Debug)]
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
    /// The counting filters are in use, or being built. Otherwise the layers' filters answer.
    pub(crate) has_filters: bool,
    /// The first damage that the checkpointer came across.
    pub(crate) damage: Option<Error>,
}

impl Storage {
    pub(super) fn new(
        folder: Arc<Folder>,
        journal: Journal,
        records: Records,
        checkpoint: Lsn,
    ) -> Self {
        let status = Status {
            progress: Progress::default(),
            checkpoint,
            checkpointed_at: Instant::now(),
            written_at: Instant::now(),
            checkpoint_failure: None,
            damage: None,
            checkpoints: 0,
            compactions: 0,
            checkpoint_running: false,
            compaction_running: false,
            has_filters: true,
        };
        Self {
            folder,
            journal,
            records,
            status: Mutex::new(status),
            admission: Mutex::default(),
            review_at: AtomicU64::new(0),
            spare_bytes: AtomicU64::new(0),
            reviewing: Mutex::new(()),
            checkpointer_bell: Bell::new(),
            checkpoint_wanted: AtomicBool::new(false),
            compaction_wanted: AtomicBool::new(false),
            filter_rebuild_wanted: AtomicBool::new(false),
            unmeasured_flushes: AtomicU64::new(0),
            syncer_bell: Bell::new(),
            last_sync: watch::Sender::new(Ok(())),
        }
    }

    fn report(&self, max_disk: u64) -> StorageReport {
        let status = self.status.lock().clone();
        let (synced, end) = (self.journal.synced(), self.journal.appended());
        let volume = status.progress.volume;
        StorageReport {
            live_bytes: volume.live_bytes,
            file_bytes: volume.file_bytes,
            journal_bytes: end - status.checkpoint,
            unsynced_bytes: end - synced,
            pages: volume.pages,
            checkpoints: status.checkpoints,
            compactions: status.compactions,
            checkpoint_running: status.checkpoint_running,
            compaction_running: status.compaction_running || self.compaction_wanted.load(Relaxed),
            max_disk_bytes: (max_disk < u64::MAX).then_some(max_disk),
            refusal: self.admission().refusal().cloned(),
            has_filters: status.has_filters,
            damage: status.damage,
        }
    }

    /// The memory that the store takes, beside the filters that the database shards hold.
    pub(super) fn memory_bytes(&self) -> u64 {
        self.status.lock().progress.volume.memory_bytes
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
}

/// The ways in for callers that need not care whether there is a store.
impl Engine {
    pub(crate) fn storage_report(&self) -> Option<StorageReport> {
        self.storage.as_ref().map(|storage| storage.report(self.max_disk()))
    }

    /// False if the store certainly lacks a key that `db_shard` does not have in memory.
    #[inline]
    pub(super) fn may_be_stored(&self, db_shard: &DbShard, hash: u64) -> bool {
        let in_layers = |storage: &Storage| storage.records.may_hold(db_shard.id, hash);
        db_shard.may_be_stored(hash)
            && (db_shard.filter().is_some() || self.storage.as_ref().is_none_or(in_layers))
    }

    /// `maxdisk`, or its default.
    pub(super) fn max_disk(&self) -> u64 {
        let limits = self.limits();
        limits.max_disk.unwrap_or_else(|| match limits.eviction {
            EvictionPolicy::NoEviction => u64::MAX,
            _ => self.memory.report().limit_bytes.saturating_mul(DEFAULT_DISK_PER_MEMORY_BYTE),
        })
    }

    /// Called ten times a second, after every so many journalled bytes, and by the checkpointer.
    #[cold]
    pub(super) fn review_disk(&self) {
        self.storage.as_ref().inspect(|storage| _ = self.plan_for(storage));
    }

    fn plan_for(&self, storage: &Storage) -> Plan {
        let demand = || Demand {
            max_disk: self.max_disk(),
            is_replica: self.role.is_following(),
            memory_bytes: self.memory.totals.bytes(),
            dirty_bytes: self.memory.totals.dirty_bytes() + self.unsaved_node_bytes(storage),
        };
        storage.review(demand, |is_open| self.memory.disk_is_tight.store(!is_open, Relaxed))
    }

    /// Has the journal emptied into the store and the store compacted, in the background.
    pub(crate) fn request_compaction(&self) {
        if let Some(storage) = &self.storage {
            storage.compaction_wanted.store(true, Relaxed);
            storage.request_checkpoint();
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
        self.storage.as_ref().is_none_or(|it| it.is_durable_so_far(|| self.limits.load().fsync))
    }

    /// Makes every change so far, whoever made it, as safe as `appendfsync` promises. Nothing may
    /// be told to a client or a replica before this.
    #[inline]
    pub(crate) async fn await_durable(&self) -> Result<(), Error> {
        if let Some(storage) = &self.storage {
            storage.await_durable(|| self.limits.load().fsync).await?;
        }
        self.log.announce();
        Ok(())
    }

    /// Makes every change so far survive a power cut.
    pub(crate) async fn sync(&self) -> Result<(), Error> {
        let Some(storage) = &self.storage else { return Ok(()) };
        storage.sync_through(storage.journal.appended()).await
    }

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
