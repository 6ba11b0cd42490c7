use std::time::{SystemTime, UNIX_EPOCH};

/// A moment, in milliseconds since the Unix epoch. Deadlines are absolute, as in Redis.
pub(crate) type Millis = u64;

/// Where the engine reads the time.
#[derive(Clone, Default)]
pub(crate) enum Clock {
    #[default]
    System,
    #[cfg(any(test, feature = "fuzzing"))]
    Manual(std::sync::Arc<std::sync::atomic::AtomicU64>),
}

impl Clock {
    /// A moment that is certainly still to come, for a fraction of the price of [`now`](Self::now).
    #[inline]
    pub(crate) fn soon(&self) -> Millis {
        /// The kernel's coarse clock is behind by one of its ticks, which is 10 ms at most.
        const MARGIN_SECONDS: u64 = 2;
        match self {
            #[cfg(target_os = "linux")]
            Self::System => {
                let coarse = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
                (coarse.tv_sec.max(0) as u64 + MARGIN_SECONDS) * 1000
            }
            #[cfg(any(test, feature = "fuzzing", not(target_os = "linux")))]
            _ => self.now() + MARGIN_SECONDS * 1000,
        }
    }

    pub(crate) fn now(&self) -> Millis {
        match self {
            Self::System => SystemTime::now()
                .duration_since(UNIX_EPOCH)
                .map_or(0, |since| since.as_secs() * 1000 + u64::from(since.subsec_millis())),
            #[cfg(any(test, feature = "fuzzing"))]
            Self::Manual(now) => now.load(std::sync::atomic::Ordering::SeqCst),
        }
    }
}
