use std::time::Duration;

use tokio::time::Instant;

/// A steady rate with a burst, by the generic cell rate algorithm.
#[derive(Clone, Copy)]
pub(crate) struct RateLimit {
    period: Duration,
    /// How far ahead of the steady rate a burst may get.
    tolerance: Duration,
    /// When all that was let through is paid for.
    paid_at: Instant,
}

impl RateLimit {
    /// Both numbers are at least 1.
    pub(crate) fn new(per_second: u32, burst: u32, now: Instant) -> Self {
        let period = Duration::from_nanos(1_000_000_000_u64.div_ceil(per_second.into()));
        Self { period, tolerance: period * (burst - 1), paid_at: now }
    }

    /// Lets one through, or says how long that has to wait.
    pub(crate) fn check(&mut self, now: Instant) -> Result<(), Duration> {
        let ahead = self.paid_at - now;
        if ahead > self.tolerance {
            return Err(ahead - self.tolerance);
        }
        self.paid_at = now + ahead + self.period;
        Ok(())
    }

    /// Whether it is as good as new.
    pub(crate) fn is_idle(&self, now: Instant) -> bool {
        self.paid_at <= now
    }
}
