use std::time::{Duration, Instant};

/// Work this long holds up a command no more than the network does.
const STEP: Duration = Duration::from_micros(100);
/// Others get up to this many times the time that the work itself has had.
const GENEROSITY: f64 = 3.0;

/// Lets background work share a core with commands. The kernel alone would have a command wait
/// for the rest of a time slice; a low priority would starve the work under load.
pub(crate) struct Throttle {
    resumed: Instant,
    /// Seconds that others are owed, or if negative have had in advance.
    owed: f64,
}

impl Throttle {
    pub(crate) fn new() -> Self {
        Self { resumed: Instant::now(), owed: 0.0 }
    }

    /// Call between short steps, with no lock held.
    pub(crate) fn yield_now(&mut self) {
        let paused = Instant::now();
        let worked = paused - self.resumed;
        if worked < STEP {
            return;
        }
        self.owed = self.owed.min(0.01) + worked.as_secs_f64() * GENEROSITY;
        if self.owed > 0.0 {
            std::thread::yield_now();
        }
        self.resumed = Instant::now();
        self.owed -= (self.resumed - paused).as_secs_f64();
    }
}
