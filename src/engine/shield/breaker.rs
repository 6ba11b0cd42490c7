//! Stops asking a source that keeps failing, and finds out by single probes when it is back.

use tokio::time::Instant;

use crate::namespace::SourceBounds;

/// How many of the latest queries count.
const WINDOW: u32 = 20;
/// Fewer say too little.
const MIN_QUERIES: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BreakerState {
    Closed,
    Open,
    /// A probe is on its way, or the next load will be one.
    HalfOpen,
}

#[derive(Default)]
pub(super) struct Breaker {
    /// A bit for each recent query, set if it failed.
    failures: u32,
    queries: u32,
    next_probe: Option<Instant>,
    probing: bool,
    /// Until then not even the success of an earlier query closes it.
    spared_until: Option<Instant>,
}

impl Breaker {
    pub(super) fn state(&self, now: Instant) -> BreakerState {
        match self.next_probe {
            None => BreakerState::Closed,
            Some(next) if self.probing || now >= next => BreakerState::HalfOpen,
            Some(_) => BreakerState::Open,
        }
    }

    pub(super) fn admits(&mut self, now: Instant, bounds: &SourceBounds) -> bool {
        match self.next_probe {
            Some(next) if now < next => false,
            Some(_) => {
                // If the probe is voided before it is sent, another follows.
                (self.next_probe, self.probing) =
                    (Some(now + bounds.timeout.min(bounds.breaker_cooldown * 2)), true);
                true
            }
            None => true,
        }
    }

    /// Opens it for at least as long as the source has asked.
    pub(super) fn open_until(&mut self, moment: Instant) {
        (self.next_probe, self.probing) = (self.next_probe.max(Some(moment)), false);
        self.spared_until = self.spared_until.max(Some(moment));
    }

    /// Returns the new state, if this opened or closed it.
    pub(super) fn record(
        &mut self,
        failed: bool,
        now: Instant,
        bounds: &SourceBounds,
    ) -> Option<BreakerState> {
        if self.spared_until.is_some_and(|until| now < until) {
            return None;
        }
        let was_open = self.next_probe.is_some();
        if was_open && !failed {
            *self = Self::default();
            return Some(BreakerState::Closed);
        }
        self.failures = (self.failures << 1 | u32::from(failed)) & ((1 << WINDOW) - 1);
        self.queries = (self.queries + 1).min(WINDOW);
        let share = f64::from(self.failures.count_ones()) / f64::from(self.queries);
        if was_open || (failed && self.queries >= MIN_QUERIES && share >= bounds.breaker_failures) {
            (self.next_probe, self.probing) = (Some(now + bounds.breaker_cooldown), false);
            return (!was_open).then_some(BreakerState::Open);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn opens_on_failures_probes_one_at_a_time_and_closes_on_success() {
        let (bounds, start, mut breaker) =
            (SourceBounds::default(), Instant::now(), Breaker::default());
        (0..20).for_each(|_| assert_eq!(breaker.record(false, start, &bounds), None));
        (0..9).for_each(|_| assert_eq!(breaker.record(true, start, &bounds), None));
        assert_eq!(breaker.record(true, start, &bounds), Some(BreakerState::Open));
        assert!(!breaker.admits(start, &bounds));

        let later = start + bounds.breaker_cooldown;
        assert!(breaker.admits(later, &bounds) && !breaker.admits(later, &bounds));
        assert_eq!(breaker.record(true, later, &bounds), None);
        assert_eq!(breaker.state(later), BreakerState::Open);

        let last = later + bounds.breaker_cooldown;
        assert!(breaker.admits(last, &bounds));
        assert_eq!(breaker.record(false, last, &bounds), Some(BreakerState::Closed));
        assert!(breaker.admits(last, &bounds) && breaker.admits(last, &bounds));
    }
}
