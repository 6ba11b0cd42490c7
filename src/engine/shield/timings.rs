//! How long a namespace's loads take.

use std::time::Duration;

/// The upper bounds of the buckets, in seconds.
const BOUNDS: [f64; 13] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timings {
    /// Of each query, which may ask for many keys.
    pub(crate) query: Histogram,
    /// From the miss that began a load to its end: the longest that anyone waited for it.
    pub(crate) load_wait: Histogram,
    /// From when a copy was found to be due to the end of its reload.
    pub(crate) refresh_lag: Histogram,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Histogram {
    pub(crate) count: u64,
    pub(crate) seconds: f64,
    counts: [u64; BOUNDS.len()],
}

impl Histogram {
    pub(in crate::engine) fn record(&mut self, duration: Duration) {
        let seconds = duration.as_secs_f64();
        self.count += 1;
        self.seconds += seconds;
        if let Some(bucket) = BOUNDS.iter().position(|bound| seconds <= *bound) {
            self.counts[bucket] += 1;
        }
    }

    /// Each bucket's upper bound and its own count.
    pub(crate) fn buckets(&self) -> Vec<(f64, u64)> {
        BOUNDS.into_iter().zip(self.counts).collect()
    }
}
