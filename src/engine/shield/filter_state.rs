//! Keeps a namespace's filter true to its source while scans and the feed's changes interleave.
//!
//! With a feed, the filter is believed only if it was scanned after the feed began, and only for a
//! second after the latest heartbeat. It ignores deletes until the feed has passed the end of that
//! scan: an earlier delete could be counted off a filter that never counted its id.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::ActiveNamespace;
use crate::{bloom::CountingFilter, namespace::FilterSync, source::Change};

const HEARTBEAT_LIFE: Duration = Duration::from_secs(1);

pub(in crate::engine) struct FilterState {
    namespace: Arc<ActiveNamespace>,
    /// When the scan of the filter in service ended, if that has had every change since it began.
    in_step_since: Option<Instant>,
}

impl FilterState {
    pub(in crate::engine) fn new(namespace: Arc<ActiveNamespace>) -> Self {
        Self { namespace, in_step_since: None }
    }

    pub(super) fn relies_on_feed(&self) -> bool {
        matches!(self.namespace.policy.filter_sync, FilterSync::Auto | FilterSync::Feed)
    }

    pub(in crate::engine) fn on_change(&self, change: Change, hash: u64) {
        match change {
            Change::Inserted => self.namespace.filter.add(hash),
            Change::Deleted => self.namespace.filter.remove(hash),
            Change::Updated => {}
        }
    }

    pub(in crate::engine) fn on_heartbeat(&self, moment: Instant) {
        if let Some(scan_ended) = self.in_step_since {
            self.namespace.trust_filter_until(Some(moment + HEARTBEAT_LIFE));
            if moment > scan_ended {
                self.namespace.filter.set_counts_deletes(true);
            }
        }
    }

    /// Changes were missed, or may be.
    pub(in crate::engine) fn on_gap(&mut self) {
        self.in_step_since = None;
        self.namespace.filter.set_counts_deletes(false);
        if self.relies_on_feed() {
            self.namespace.trust_filter_until(None);
        }
    }

    pub(in crate::engine) fn begin_scan(&self) {
        self.namespace.filter.begin_scan();
    }

    /// Puts a scanned filter in service. It `is_followed` if a live feed reports every new id.
    /// False if the scan has to be done again.
    pub(in crate::engine) fn finish_scan(
        &mut self,
        filter: CountingFilter,
        is_followed: bool,
        now: Instant,
    ) -> bool {
        let is_whole = self.namespace.filter.finish_scan(filter);
        if is_whole {
            self.in_step_since = (is_followed && self.relies_on_feed()).then_some(now);
        }
        is_whole
    }
}
