//! From measurements to decisions: whether writers go on, and which of the checkpointer's jobs are
//! due. Nothing here locks, reads a clock or touches the disk.

use std::time::Duration;

use crate::store::{RESERVE_BYTES, Volume};

/// With less room than this, the reserve included, writes that add data are refused.
pub(super) const FULL_BELOW_BYTES: u64 = RESERVE_BYTES + (4 << 20);
/// With less than this, deletes are too: the rest is for the journal to record expiry.
const EXHAUSTED_BELOW_BYTES: u64 = 2 << 20;
/// With less to spare than this plus a share of the store's files, those must not grow.
const CRAMPED_BELOW_BYTES: u64 = 32 << 20;
const CRAMPED_SHARE: u64 = 16;
/// What saving a byte may take on disk.
const DISK_PER_SAVED_BYTE: u64 = 3;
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
/// New keys cost the same whenever they are saved, and until then they lengthen a recovery. They
/// wait for this much journal, and for a share of the memory, all of which a checkpoint visits.
pub(super) const NEW_KEYS_JOURNAL_BYTES: u64 = 96 << 20;
const NEW_KEYS_MEMORY_SHARE: u64 = 10;
/// However little is written, a checkpoint comes this often, and expired data is given back.
const MAX_CHECKPOINT_INTERVAL: Duration = Duration::from_secs(300);
const MIN_CHECKPOINT_INTERVAL: Duration = Duration::from_millis(100);
const EVICTIONS_SAVED_WITHIN: Duration = Duration::from_secs(1);
/// A store of some size also gets a checkpoint after a flush, and when writes have paused this long.
const LULL: Duration = Duration::from_secs(5);
const SIZEABLE_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Measurements {
    /// The free space and the reserve together.
    pub(super) room: u64,
    /// The disk would not take the whole reserve, whatever it says of its free space.
    pub(super) lacks_reserve: bool,
    /// A sync has failed, or the latest write of the journal.
    pub(super) has_failed: bool,
    /// What a recovery would replay.
    pub(super) journal_bytes: u64,
    /// Databases have been flushed that `progress` still counts as live.
    pub(super) has_unmeasured_flush: bool,
    pub(super) demand: Demand,
    pub(super) progress: Progress,
    pub(super) since_checkpoint: Duration,
    pub(super) since_write: Duration,
}

/// What the rest of the engine asks of the disk.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::engine) struct Demand {
    /// `maxdisk`, or its default.
    pub(in crate::engine) max_disk: u64,
    pub(in crate::engine) is_replica: bool,
    pub(in crate::engine) memory_bytes: u64,
    pub(in crate::engine) dirty_bytes: u64,
}

/// How far the checkpointer has got.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Progress {
    pub(super) volume: Volume,
    /// On its way to the store: no longer dirty, and not yet in `volume`.
    pub(super) saving_bytes: u64,
    /// The part of the live bytes that has been dropped since the last checkpoint.
    pub(super) evicted_bytes: u64,
    /// About the memory of the keys that the store has never had.
    pub(super) new_key_bytes: u64,
    /// The store is at its bound, and the policy allows no more to be dropped.
    pub(super) nothing_to_evict: bool,
    /// A database has been flushed since the last checkpoint.
    pub(super) has_flushed: bool,
    pub(super) checkpoint_failed: bool,
    /// How long the last checkpoint took.
    pub(super) checkpoint_time: Duration,
}

impl Progress {
    pub(super) fn kept_bytes(&self) -> u64 {
        self.volume.live_bytes.saturating_sub(self.evicted_bytes)
    }
}

/// What happens to a write. `Why` says what it is refused for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::engine) enum Admission<Why> {
    #[default]
    Open,
    /// One that adds data waits for the checkpointer.
    Wait,
    RefuseGrowth(Why),
    RefuseAll(Why),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    DiskFull,
    MaxDisk,
    Failure,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub(super) admission: Admission<Cause>,
    pub(super) checkpoint_due: bool,
    /// Live bytes beyond this are evicted, or else refused.
    pub(super) bound: u64,
    /// The free space beyond what counts as full.
    pub(super) spare_bytes: u64,
    /// The next plan is due when this much more has been journalled.
    pub(super) review_after_bytes: u64,
}

pub(super) fn plan(measured: &Measurements) -> Plan {
    let Measurements { room, journal_bytes, demand, progress, .. } = *measured;
    let is_full = room < FULL_BELOW_BYTES || measured.lacks_reserve;
    let spare_bytes = if is_full { 0 } else { room - FULL_BELOW_BYTES };
    let (volume, unsaved_bytes) = (progress.volume, demand.dirty_bytes + progress.saving_bytes);
    // Dropping keys is no use on a disk that is altogether full.
    let is_cramped = !is_full
        && spare_bytes + journal_bytes < CRAMPED_BELOW_BYTES + volume.file_bytes / CRAMPED_SHARE;
    let bound = match () {
        // A replica holds what its primary does, for as long as the disk can take it.
        () if demand.is_replica => u64::MAX,
        () if is_cramped => demand.max_disk.min(volume.capacity_bytes),
        () => demand.max_disk,
    };
    let is_at_bound = progress.kept_bytes() >= bound
        && progress.nothing_to_evict
        && !measured.has_unmeasured_flush;
    let expected_bytes = progress.kept_bytes() + unsaved_bytes;
    let journal_limit = (volume.live_bytes.max(demand.memory_bytes) * JOURNAL_PER_LIVE_BYTE)
        .clamp(MIN_JOURNAL_BYTES, MAX_JOURNAL_BYTES);
    let bytes_to_save = unsaved_bytes * DISK_PER_SAVED_BYTE;
    let is_behind = expected_bytes > bound.saturating_add(bound / OVERSHOOT_SHARE)
        || journal_bytes > 2 * journal_limit
        || bytes_to_save > spare_bytes.max(RESERVE_BYTES / 2);

    let admission = match () {
        () if measured.has_failed => Admission::RefuseAll(Cause::Failure),
        () if room < EXHAUSTED_BELOW_BYTES => Admission::RefuseAll(Cause::DiskFull),
        () if is_full || (is_at_bound && bound < demand.max_disk) => {
            Admission::RefuseGrowth(Cause::DiskFull)
        }
        () if is_at_bound => Admission::RefuseGrowth(Cause::MaxDisk),
        () if progress.checkpoint_failed => Admission::RefuseGrowth(Cause::Failure),
        () if is_behind => Admission::Wait,
        () => Admission::Open,
    };

    let is_urgent = journal_bytes > journal_limit
        || journal_bytes + bytes_to_save > spare_bytes.max(RESERVE_BYTES) / 2
        || (journal_bytes
            >= NEW_KEYS_JOURNAL_BYTES.max(demand.memory_bytes / NEW_KEYS_MEMORY_SHARE)
            && progress.new_key_bytes > journal_bytes / 2)
        || (volume.file_bytes + journal_bytes > SIZEABLE_BYTES
            && (progress.has_flushed || measured.since_write > LULL));
    // Only a checkpoint can tell which side of the bound we are on, or end a refusal.
    let is_pressed =
        expected_bytes >= bound || !matches!(admission, Admission::Open | Admission::Wait);
    let interval = [
        (is_urgent, Duration::ZERO),
        (is_pressed, progress.checkpoint_time.max(MIN_CHECKPOINT_INTERVAL)),
        (progress.evicted_bytes > 0, EVICTIONS_SAVED_WITHIN),
    ];
    let is_due = |&(applies, interval)| applies && measured.since_checkpoint >= interval;
    let is_overdue = measured.since_checkpoint >= MAX_CHECKPOINT_INTERVAL;
    let left_bytes = spare_bytes.min(bound.saturating_sub(expected_bytes));
    Plan {
        admission,
        checkpoint_due: progress.checkpoint_failed
            || (journal_bytes > 0 && (is_overdue || interval.iter().any(is_due))),
        bound,
        spare_bytes,
        review_after_bytes: (left_bytes / REVIEW_SHARE).clamp(MIN_REVIEW_BYTES, MAX_REVIEW_BYTES),
    }
}

#[cfg(test)]
mod tests {
    use super::{Admission::*, Cause::*, *};

    const MB: u64 = 1 << 20;

    /// 100 MB are stored under a `maxdisk` of 1,000, with a little journal and plenty of room.
    fn at_ease() -> Measurements {
        let mut measured = Measurements {
            room: 100_000 * MB,
            journal_bytes: MB,
            demand: Demand { max_disk: 1000 * MB, memory_bytes: 50 * MB, ..Demand::default() },
            since_checkpoint: Duration::from_millis(500),
            ..Measurements::default()
        };
        let volume = &mut measured.progress.volume;
        (volume.live_bytes, volume.file_bytes, volume.capacity_bytes) =
            (100 * MB, 120 * MB, 90 * MB);
        measured
    }

    fn stuck_at_maxdisk(it: &mut Measurements) {
        (it.demand.max_disk, it.progress.nothing_to_evict) = (100 * MB, true);
    }

    #[test]
    fn each_state_of_the_disk_has_its_admission_and_its_checkpoint() {
        type Case = (&'static str, fn(&mut Measurements), Admission<Cause>, bool);
        #[rustfmt::skip]
        let cases: [Case; 24] = [
            ("at ease", |_| (), Open, false),
            ("a failed sync", |it| it.has_failed = true, RefuseAll(Failure), true),
            ("a failed checkpoint", |it| it.progress.checkpoint_failed = true, RefuseGrowth(Failure), true),
            ("a full disk", |it| it.room = 27 * MB, RefuseGrowth(DiskFull), true),
            ("a quota", |it| it.lacks_reserve = true, RefuseGrowth(DiskFull), true),
            ("no reserve left", |it| it.room = MB, RefuseAll(DiskFull), true),
            ("a cramped disk", |it| it.room = 50 * MB, Wait, true),
            ("cramped, and stuck", |it| (it.room, it.progress.nothing_to_evict) = (50 * MB, true), RefuseGrowth(DiskFull), true),
            ("at maxdisk", |it| it.demand.max_disk = 100 * MB, Open, true),
            ("far past it", |it| it.demand.max_disk = 90 * MB, Wait, true),
            ("stuck at it", stuck_at_maxdisk, RefuseGrowth(MaxDisk), true),
            ("but just flushed", |it| { stuck_at_maxdisk(it); it.has_unmeasured_flush = true }, Open, true),
            ("but a replica", |it| { stuck_at_maxdisk(it); it.demand.is_replica = true }, Open, false),
            ("after a long checkpoint", |it| (it.demand.max_disk, it.progress.checkpoint_time) = (100 * MB, LULL), Open, false),
            ("a long journal", |it| it.journal_bytes = 801 * MB, Open, true),
            ("twice as long", |it| it.journal_bytes = 1601 * MB, Wait, true),
            ("more unsaved than fits", |it| (it.room, it.demand.dirty_bytes) = (128 * MB, 40 * MB), Wait, true),
            ("overwrites", |it| it.journal_bytes = 100 * MB, Open, false),
            ("new keys", |it| (it.journal_bytes, it.progress.new_key_bytes) = (100 * MB, 60 * MB), Open, true),
            ("a flush", |it| it.progress.has_flushed = true, Open, true),
            ("a lull", |it| it.since_write = 2 * LULL, Open, true),
            ("evictions", |it| (it.progress.evicted_bytes, it.since_checkpoint) = (1, LULL), Open, true),
            ("a long time", |it| it.since_checkpoint = MAX_CHECKPOINT_INTERVAL, Open, true),
            ("with no change", |it| (it.since_checkpoint, it.journal_bytes) = (Duration::MAX, 0), Open, false),
        ];
        for (name, change, admission, checkpoint_due) in cases {
            let mut measured = at_ease();
            change(&mut measured);
            let plan = plan(&measured);
            assert_eq!(
                (plan.admission, plan.checkpoint_due),
                (admission, checkpoint_due),
                "{name}"
            );
        }
    }

    #[test]
    fn the_disk_is_reviewed_more_often_as_room_runs_out() {
        let strides = [1000, 116, 100].map(|max_disk| {
            let mut measured = at_ease();
            measured.demand.max_disk = max_disk * MB;
            plan(&measured).review_after_bytes
        });
        assert_eq!(strides, [MAX_REVIEW_BYTES, MB, MIN_REVIEW_BYTES]);
    }
}
