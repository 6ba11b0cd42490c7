//! Figures about the process, and rates that are sampled over time.

use std::{fs, time::Instant};

use parking_lot::Mutex;

use super::{Shared, observe::Event};
use crate::replication::random_id;

pub(crate) struct Vitals {
    pub(crate) started: Instant,
    /// Differs for each start, which is how Sentinel notices one.
    pub(crate) run_id: String,
    latest: Mutex<Sample>,
}

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    totals: [u64; 3],
    per_second: [f64; 3],
    peak_memory: u64,
}

impl Vitals {
    pub(crate) fn new() -> Self {
        let started = Instant::now();
        let latest = Mutex::new(Sample {
            at: started,
            totals: [0; 3],
            per_second: [0.0; 3],
            peak_memory: 0,
        });
        Self { started, run_id: random_id(), latest }
    }

    /// Commands, bytes received and bytes sent, each per second.
    pub(crate) fn rates(&self) -> [f64; 3] {
        self.latest.lock().per_second
    }

    /// The most memory seen in use, counting `used` now.
    pub(crate) fn peak_memory(&self, used: u64) -> u64 {
        let mut latest = self.latest.lock();
        latest.peak_memory = latest.peak_memory.max(used);
        latest.peak_memory
    }
}

impl Shared {
    /// Rates are taken over about a second, however often this is called. It also ends a `HOTKEYS` whose time is up.
    pub(crate) fn sample_vitals(&self) {
        self.vitals.peak_memory(self.engine.memory.report().used_bytes);
        let mut hotkeys = self.observed.hotkeys.lock();
        if hotkeys.as_mut().is_some_and(|it| it.is_over() && it.stop()) {
            self.touch();
        }
        drop(hotkeys);
        if self.vitals.latest.lock().at.elapsed().as_secs() == 0 {
            return;
        }
        let totals = self.observed.statistics.totals();
        let totals = [totals.calls(), totals.of(Event::InputByte), totals.of(Event::OutputByte)];
        let mut latest = self.vitals.latest.lock();
        let seconds = latest.at.elapsed().as_secs_f64();
        latest.per_second =
            std::array::from_fn(|at| totals[at].saturating_sub(latest.totals[at]) as f64 / seconds);
        (latest.at, latest.totals) = (Instant::now(), totals);
    }
}

pub(crate) struct ProcessUsage {
    pub(crate) user_seconds: f64,
    pub(crate) system_seconds: f64,
    pub(crate) resident_bytes: u64,
}

impl ProcessUsage {
    /// `None` on a system without `/proc`.
    pub(crate) fn read() -> Option<Self> {
        let stat = fs::read_to_string("/proc/self/stat").ok()?;
        // Fields are numbered as in proc(5); the second is the program's name, in parentheses.
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let seconds =
            |number| Some(field(number)? as f64 / rustix::param::clock_ticks_per_second() as f64);
        let resident_bytes = field(24)? * rustix::param::page_size() as u64;
        Some(Self { user_seconds: seconds(14)?, system_seconds: seconds(15)?, resident_bytes })
    }
}

/// Bytes as `INFO` shows them to people, such as `1.50M`.
pub(crate) fn human(bytes: u64) -> String {
    match bytes.max(1).ilog2() / 10 {
        0 => format!("{bytes}B"),
        power => format!(
            "{:.2}{}",
            bytes as f64 / (1u64 << (10 * power)) as f64,
            char::from(b"KMGTPE"[power as usize - 1])
        ),
    }
}
