//! Decides what the disk can take: whether writers go on, wait for the checkpointer, or are refused.

use std::sync::atomic::Ordering::Relaxed;

use crate::{
    base::{Error, ErrorKind},
    engine::{Engine, EvictionPolicy, StorageReport},
    store::RESERVE_BYTES,
};

/// With less room than this, the reserve included, writes that add data are refused.
const FULL_BELOW_BYTES: u64 = RESERVE_BYTES + (4 << 20);
/// With less than this, deletes are too: the rest is for the journal to record expiry.
const EXHAUSTED_BELOW_BYTES: u64 = 2 << 20;
/// With less to spare than this plus a share of the store's files, those must not grow. sled's need
/// not while it is so many times its live data, and those of long values shrink once they are a
/// quarter dead. So that becomes the bound.
const CRAMPED_BELOW_BYTES: u64 = 32 << 20;
const CRAMPED_SHARE: u64 = 16;
const ROOMY_SLED_FILE_PER_LIVE_BYTE: u64 = 4;
/// What saving a byte may take on disk.
pub(in crate::engine) const DISK_PER_SAVED_BYTE: u64 = 3;
/// `maxdisk` under an eviction policy, in multiples of `maxmemory`.
const DEFAULT_DISK_PER_MEMORY_BYTE: u64 = 10;
/// Writers may be ahead of the bound by one part in this many while the checkpointer catches up.
const OVERSHOOT_SHARE: u64 = 16;
/// The disk is looked at again when one part in this many of what is left has been journalled.
const REVIEW_SHARE: u64 = 16;
const MIN_REVIEW_BYTES: u64 = 16 << 10;
const MAX_REVIEW_BYTES: u64 = 8 << 20;
/// A checkpoint rewrites at worst all live data, so the journal may grow to several times that
/// first. The upper bound keeps recovery short.
const JOURNAL_PER_LIVE_BYTE: u64 = 8;
const MIN_JOURNAL_BYTES: u64 = 64 << 20;
const MAX_JOURNAL_BYTES: u64 = 1 << 30;

/// What the latest review found.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::engine) struct Pressure {
    /// Live bytes beyond this are evicted, or else refused.
    pub(in crate::engine) bound: u64,
    /// The free space beyond what counts as full.
    pub(in crate::engine) spare_bytes: u64,
    /// The journal is at its bound, or the disk will soon have no room for a checkpoint.
    pub(in crate::engine) journal_due: bool,
    /// Only a checkpoint can tell which side of the bound we are on.
    pub(in crate::engine) near_bound: bool,
    /// Writers wait for the checkpointer.
    pub(in crate::engine) behind: bool,
    /// The refusal covers writes that add nothing, too.
    pub(in crate::engine) read_only: bool,
}

impl Engine {
    /// Called ten times a second, after every so many journalled bytes, and by the checkpointer.
    #[cold]
    pub(in crate::engine) fn review_disk(&self) {
        let Some(storage) = &self.storage else { return };
        let _one_at_a_time = storage.reviewing.lock();
        // In this order, bytes on their way to the store may be counted twice but are not missed.
        let (dirty_bytes, report) = (self.memory.totals.dirty_bytes(), storage.report());
        let (dirty_bytes, folder) = (dirty_bytes + report.saving_bytes, &storage.folder);
        // If the disk cannot be measured, the writes themselves will say what is wrong.
        let room = folder.room().unwrap_or(u64::MAX / 2);
        let full = match room >= FULL_BELOW_BYTES {
            true => folder.fill_reserve().is_err_and(|error| error.kind() == ErrorKind::Full),
            false => true,
        };
        let spare_bytes = if full { 0 } else { room - FULL_BELOW_BYTES };
        let max_disk = self.max_disk();
        // Dropping keys is no use on a disk that is altogether full.
        let cramped = !full
            && spare_bytes + report.journal_bytes
                < CRAMPED_BELOW_BYTES + report.file_bytes / CRAMPED_SHARE;
        let roomy = report.sled_file_bytes / ROOMY_SLED_FILE_PER_LIVE_BYTE
            + (report.file_bytes - report.sled_file_bytes) / 4 * 3;
        let roomy = if cramped { roomy } else { u64::MAX };
        // A replica holds what its primary does, for as long as the disk can take it.
        let bound = if self.role.is_following() { u64::MAX } else { max_disk.min(roomy) };
        let at_bound = report.kept_bytes() >= bound
            && report.nothing_to_evict
            && storage.unmeasured_flushes.load(Relaxed) == 0;

        let stoppage = (folder.check().err())
            .or_else(|| storage.journal.write_failure())
            .or_else(|| (room < EXHAUSTED_BELOW_BYTES).then(|| folder.full()));
        let read_only = stoppage.is_some();
        let refusal = stoppage.or_else(|| match () {
            () if full || (at_bound && bound < max_disk) => Some(folder.full()),
            () if at_bound => {
                let message = "command not allowed when stored data > 'maxdisk'.";
                Some(Error::new(ErrorKind::Full, message))
            }
            () => report.checkpoint_failure.clone(),
        });

        let expected_bytes = report.kept_bytes() + dirty_bytes;
        let (journal_bound, saving_bytes) =
            (self.journal_bound(&report), dirty_bytes * DISK_PER_SAVED_BYTE);
        let pressure = Pressure {
            bound,
            spare_bytes,
            journal_due: report.journal_bytes > journal_bound / 2
                || report.journal_bytes + saving_bytes > spare_bytes.max(RESERVE_BYTES) / 2,
            near_bound: expected_bytes >= bound,
            behind: expected_bytes > bound.saturating_add(bound / OVERSHOOT_SHARE)
                || report.journal_bytes > journal_bound
                || saving_bytes > spare_bytes.max(RESERVE_BYTES / 2),
            read_only,
        };
        let left = spare_bytes.min(bound.saturating_sub(expected_bytes));
        let stride = (left / REVIEW_SHARE).clamp(MIN_REVIEW_BYTES, MAX_REVIEW_BYTES);
        storage.review_at.store(storage.journal.appended() + stride, Relaxed);

        match (&report.refusal, &refusal) {
            (None, Some(refusal)) => tracing::warn!("refusing writes: {refusal}"),
            (Some(_), None) => tracing::info!("taking writes again"),
            _ => {}
        }
        let mut report = storage.report.lock();
        self.memory.disk_is_tight.store(refusal.is_some() || pressure.behind, Relaxed);
        (report.refusal, report.pressure) = (refusal, pressure);
        report.max_disk_bytes = (max_disk < u64::MAX).then_some(max_disk);
    }

    /// `maxdisk`, or its default.
    pub(in crate::engine) fn max_disk(&self) -> u64 {
        let limits = self.limits();
        limits.max_disk.unwrap_or_else(|| match limits.eviction {
            EvictionPolicy::NoEviction => u64::MAX,
            _ => self.memory.report().limit_bytes.saturating_mul(DEFAULT_DISK_PER_MEMORY_BYTE),
        })
    }

    /// A checkpoint starts at half of this, and writers wait at all of it.
    fn journal_bound(&self, report: &StorageReport) -> u64 {
        let live_bytes = report.live_bytes.max(self.memory.totals.bytes());
        2 * (live_bytes * JOURNAL_PER_LIVE_BYTE).clamp(MIN_JOURNAL_BYTES, MAX_JOURNAL_BYTES)
    }
}
