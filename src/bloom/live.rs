//! The filter of an outside source, which is rebuilt from a scan while changes keep arriving.
//!
//! An id added during a scan goes into both the old filter and the new. A delete is only counted
//! off a filter that is known to have counted the id: one that came from before the scan may
//! arrive after it, so a new filter ignores deletes until its owner says that none can.

use super::CountingFilter;
use crate::sync::Mutex;

/// Ids that may be added during one scan. With more, the scan is done again.
const MAX_ADDED_DURING_SCAN: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct LiveFilter(Mutex<State>);

#[derive(Default)]
struct State {
    serving: Option<CountingFilter>,
    counts_deletes: bool,
    added_during_scan: Option<Vec<u64>>,
    /// Since the last rebuild.
    negatives: u64,
    false_positives: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FilterReport {
    pub(crate) ids: u64,
    pub(crate) capacity: u64,
    pub(crate) bytes: usize,
    pub(crate) false_positives: u64,
    /// Of the absent ids that were asked for, the share that got through.
    pub(crate) false_positive_rate: f64,
}

impl LiveFilter {
    /// `None` until a filter is built. A `counted` question goes into the measured rate.
    pub(crate) fn may_contain(&self, hash: u64, counted: bool) -> Option<bool> {
        let mut state = self.0.lock();
        let present = state.serving.as_ref()?.may_contain(hash);
        state.negatives += u64::from(counted && !present);
        Some(present)
    }

    pub(crate) fn note_false_positive(&self) {
        self.0.lock().false_positives += 1;
    }

    /// For a row that was inserted, whose delete will be counted off.
    pub(crate) fn add(&self, hash: u64) {
        self.add_unless(hash, |_| false);
    }

    /// For an id that may exist, however often that is said.
    pub(crate) fn admit(&self, hash: u64) {
        self.add_unless(hash, |filter| filter.may_contain(hash));
    }

    fn add_unless(&self, hash: u64, needless: impl FnOnce(&CountingFilter) -> bool) {
        let mut state = self.0.lock();
        if let Some(filter) = state.serving.as_mut().filter(|filter| !needless(filter)) {
            filter.add(hash);
        }
        state.added_during_scan.take_if(|added| {
            added.push(hash);
            added.len() > MAX_ADDED_DURING_SCAN
        });
    }

    pub(crate) fn remove(&self, hash: u64) {
        let state = &mut *self.0.lock();
        if let Some(filter) = state.serving.as_mut().filter(|_| state.counts_deletes) {
            filter.remove(hash);
        }
    }

    pub(crate) fn set_counts_deletes(&self, counts_deletes: bool) {
        self.0.lock().counts_deletes = counts_deletes;
    }

    pub(crate) fn begin_scan(&self) {
        self.0.lock().added_during_scan = Some(Vec::new());
    }

    pub(crate) fn abandon_scan(&self) {
        self.0.lock().added_during_scan = None;
    }

    /// Switches to a filter of what the scan found. False if the scan has to be done again.
    pub(crate) fn finish_scan(&self, mut scanned: CountingFilter) -> bool {
        let mut state = self.0.lock();
        let Some(added) = state.added_during_scan.take() else { return false };
        added.into_iter().for_each(|hash| scanned.add(hash));
        *state = State { serving: Some(scanned), ..State::default() };
        true
    }

    pub(crate) fn report(&self) -> Option<FilterReport> {
        let state = self.0.lock();
        let (filter, false_positives) = (state.serving.as_ref()?, state.false_positives);
        Some(FilterReport {
            ids: filter.len(),
            capacity: filter.capacity(),
            bytes: filter.bytes(),
            false_positives,
            false_positive_rate: false_positives as f64
                / (false_positives + state.negatives).max(1) as f64,
        })
    }
}
