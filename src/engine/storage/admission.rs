//! Measures the disk, and holds writers to the [plan](super::plan) that follows from it.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    Storage,
    plan::{Admission, Cause, Demand, FULL_BELOW_BYTES, Measurements, Plan, plan},
};
use crate::base::{Error, ErrorKind};

impl Admission<Error> {
    pub(super) fn refusal(&self) -> Option<&Error> {
        match self {
            Self::RefuseGrowth(error) | Self::RefuseAll(error) => Some(error),
            Self::Open | Self::Wait => None,
        }
    }
}

impl Storage {
    /// What the latest review decided.
    pub(in crate::engine) fn admission(&self) -> Admission<Error> {
        self.admission.lock().clone()
    }

    #[inline]
    pub(in crate::engine) fn is_review_due(&self) -> bool {
        self.journal.appended() >= self.review_at.load(Relaxed)
    }

    /// Refuses a write of `bytes` that the journal and then the store would have no room for. Were
    /// it taken, nobody could be answered until there was room.
    #[cold]
    pub(in crate::engine) fn admit_large_write(&self, bytes: u64) -> Result<(), Error> {
        let unwritten_bytes = self.journal.appended().saturating_sub(self.journal.written());
        let needed_bytes = 2 * bytes + unwritten_bytes;
        // Far from the limit, the latest review is recent enough.
        if needed_bytes < self.spare_bytes.load(Relaxed) / 4
            || self.folder.room().is_ok_and(|room| room >= FULL_BELOW_BYTES + needed_bytes)
        {
            return Ok(());
        }
        let path = self.folder.path().display();
        let message =
            format!("the disk that holds {path} has no room for a write of {bytes} bytes");
        Err(Error::new(ErrorKind::Full, message))
    }

    /// Decides anew, and tells `on_admission` whether all writers may simply go on.
    pub(super) fn review(
        &self,
        demand: impl FnOnce() -> Demand,
        on_admission: impl FnOnce(bool),
    ) -> Plan {
        let _one_at_a_time = self.reviewing.lock();
        // In this order, bytes on their way to the store may be counted twice but are not missed.
        let (demand, status) = (demand(), self.status.lock().clone());
        // If the disk cannot be measured, the writes themselves will say what is wrong.
        let room = self.folder.room().unwrap_or(u64::MAX / 2);
        let failure = self.folder.check().err().or_else(|| self.journal.write_failure());
        let end = self.journal.appended();
        let plan = plan(&Measurements {
            room,
            lacks_reserve: room >= FULL_BELOW_BYTES
                && self.folder.fill_reserve().is_err_and(|error| error.kind() == ErrorKind::Full),
            has_failed: failure.is_some(),
            journal_bytes: end - status.checkpoint,
            has_unmeasured_flush: self.unmeasured_flushes.load(Relaxed) > 0,
            demand,
            progress: status.progress,
            since_checkpoint: status.checkpointed_at.elapsed(),
            since_write: status.written_at.elapsed(),
        });
        self.review_at.store(end + plan.review_after_bytes, Relaxed);

        self.spare_bytes.store(plan.spare_bytes, Relaxed);

        let explain = |cause| match (cause, failure.or(status.checkpoint_failure)) {
            (Cause::Failure, Some(failure)) => failure,
            (Cause::MaxDisk, _) => {
                Error::new(ErrorKind::Full, "command not allowed when stored data > 'maxdisk'.")
            }
            _ => self.folder.full(),
        };
        let admission = match plan.admission {
            Admission::Open => Admission::Open,
            Admission::Wait => Admission::Wait,
            Admission::RefuseGrowth(cause) => Admission::RefuseGrowth(explain(cause)),
            Admission::RefuseAll(cause) => Admission::RefuseAll(explain(cause)),
        };
        let before = std::mem::replace(&mut *self.admission.lock(), admission.clone());
        on_admission(plan.admission == Admission::Open);
        match (before.refusal(), admission.refusal()) {
            (None, Some(refusal)) => tracing::warn!("refusing writes: {refusal}"),
            (Some(_), None) => tracing::info!("taking writes again"),
            _ => {}
        }
        plan
    }
}
