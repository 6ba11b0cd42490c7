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
