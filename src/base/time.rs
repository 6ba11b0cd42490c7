use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use tokio::runtime::{Builder, Handle, RuntimeFlavor};

/// A moment, in milliseconds since the Unix epoch. Deadlines are absolute, as in Redis.
pub(crate) type Millis = u64;

/// Where the engine reads the time.
#[derive(Clone, Default)]
pub(crate) enum Clock {
    #[default]
    System,
    Given(Arc<dyn Fn() -> SystemTime + Send + Sync>),
    #[cfg(any(test, feature = "fuzzing"))]
    Manual(Arc<std::sync::atomic::AtomicU64>),
}

impl Clock {
    /// The clock of `runtime` if a test can pause it, and otherwise the system's, which is cheaper.
    pub(crate) fn of(runtime: &Handle) -> Self {
        if !tokio_can_pause() || runtime.runtime_flavor() != RuntimeFlavor::CurrentThread {
            return Self::System;
        }
        let clock = Arc::new(RuntimeClock::new(runtime.clone()));
        let shutdown = Shutdown(clock.clone());
        runtime.spawn(async move {
            let _dropped_with_the_runtime = shutdown;
            std::future::pending::<()>().await;
        });
        Self::Given(Arc::new(move || clock.now()))
    }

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
            _ => self.now() + MARGIN_SECONDS * 1000,
        }
    }

    pub(crate) fn now(&self) -> Millis {
        let now = match self {
            Self::System => SystemTime::now(),
            Self::Given(now) => now(),
            #[cfg(any(test, feature = "fuzzing"))]
            Self::Manual(now) => return now.load(std::sync::atomic::Ordering::SeqCst),
        };
        now.duration_since(UNIX_EPOCH)
            .map_or(0, |since| since.as_secs() * 1000 + u64::from(since.subsec_millis()))
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Clock").field(&self.now()).finish()
    }
}

/// Whether the program has tokio's `test-util` feature, which no `cfg` of ours can see. Only then
/// has the builder a method of this name, and that takes precedence over the trait's.
#[allow(clippy::size_of_ref)]
fn tokio_can_pause() -> bool {
    #[allow(dead_code)]
    trait WithoutTestUtil {
        fn start_paused(&mut self, _: bool) {}
    }
    impl WithoutTestUtil for Builder {}
    size_of_val(&Builder::new_current_thread().start_paused(false)) > 0
}

/// A runtime's time, from any thread. After the runtime's end it goes on at the usual pace.
struct RuntimeClock {
    runtime: Handle,
    began: (SystemTime, tokio::time::Instant),
    ended: OnceLock<(SystemTime, Instant)>,
}

impl RuntimeClock {
    fn new(runtime: Handle) -> Self {
        let _entered = runtime.enter();
        let began = (SystemTime::now(), tokio::time::Instant::now());
        Self { runtime: runtime.clone(), began, ended: OnceLock::new() }
    }

    fn now(&self) -> SystemTime {
        if let Some((then, since)) = self.ended.get() {
            return *then + since.elapsed();
        }
        let _entered = self.runtime.enter();
        self.began.0 + self.began.1.elapsed()
    }
}

struct Shutdown(Arc<RuntimeClock>);

impl Drop for Shutdown {
    fn drop(&mut self) {
        self.0.ended.get_or_init(|| (self.0.now(), Instant::now()));
    }
}
