//! What clients got, a second at a time: how many replies, how soon, and which errors.
//!
//! Nothing here takes a shard lock, so it goes on while a script or a stuck disk holds one.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Instant,
};

use serde::Serialize;

use super::history::{MAX_TICKS, RECENT_TICKS};
use crate::session::{
    Event, Flags, SPECS,
    observe::statistics::{CommandTotals, ErrorCount, Statistics, Totals},
};

/// Trouble is judged over more ticks than rates are, so that it shows under light traffic too.
const JUDGED_TICKS: usize = 10;
/// A command that runs or waits this long is slow.
pub(super) const SLOW_NANOS: u64 = 250_000_000;

struct Snapshot {
    at: Instant,
    totals: Totals,
    errors: BTreeMap<String, ErrorCount>,
}

/// What happened between two snapshots.
#[derive(Default)]
pub(super) struct Served {
    pub(super) seconds: f64,
    /// Also those that were refused.
    pub(super) commands: u64,
    writes: u64,
    /// By their code. `MOVED` is none: it is how a cluster's clients find their way.
    pub(super) errors: BTreeMap<String, ErrorCount>,
    /// Of commands' runs, and of their waits.
    p99_nanos: Option<u64>,
    pub(super) slow_runs: u64,
    pub(super) slowest_run: Option<(&'static str, u64)>,
    pub(super) slow_waits: u64,
    pub(super) longest_wait_nanos: u64,
    pub(super) turned_away: u64,
    pub(super) dropped: u64,
}

/// What has no value is null.
#[derive(Serialize)]
pub(super) struct Rates {
    commands: f64,
    writes: f64,
    errors: f64,
    latency: Option<f64>,
}

impl Served {
    fn between(earlier: &Snapshot, later: &Snapshot) -> Self {
        let totals = later.totals.clone().since(&earlier.totals);
        let mut served = Self {
            seconds: (later.at - earlier.at).as_secs_f64(),
            slow_waits: totals.waits.calls_beyond(SLOW_NANOS),
            longest_wait_nanos: totals.waits.longest_nanos(),
            turned_away: totals.of(Event::RejectedConnection),
            dropped: totals.of(Event::EvictedClient)
                + totals.of(Event::QueryBufferDisconnection)
                + totals.of(Event::OutputBufferDisconnection),
            ..Self::default()
        };
        let mut times: CommandTotals = totals.waits;
        for (id, command) in &totals.commands {
            served.commands += command.calls() + command.rejected;
            if SPECS[*id].row.flags.contains(Flags::WRITE) {
                served.writes += command.calls().saturating_sub(command.failed);
            }
            served.slow_runs += command.calls_beyond(SLOW_NANOS);
            if served.slowest_run.is_none_or(|(_, nanos)| command.longest_nanos() > nanos) {
                served.slowest_run = Some((&SPECS[*id].name, command.longest_nanos()));
            }
            times += command;
        }
        served.p99_nanos = (times.calls() > 0).then(|| times.percentile_nanos(99.0));
        for (code, now) in later.errors.iter().filter(|(code, _)| *code != "MOVED") {
            // `CONFIG RESETSTAT` starts these counts again.
            let before = earlier.errors.get(code).map_or(0, |it| it.count);
            if let count @ 1.. = now.count.checked_sub(before).unwrap_or(now.count) {
                served.errors.insert(code.clone(), ErrorCount { count, ..now.clone() });
            }
        }
        served
    }

    pub(super) fn rates(&self) -> Rates {
        let rate = |count: u64| (count as f64 / self.seconds * 100.0).round() / 100.0;
        Rates {
            commands: rate(self.commands),
            writes: rate(self.writes),
            errors: rate(self.errors.values().map(|it| it.count).sum()),
            latency: self.p99_nanos.map(|nanos| nanos as f64 / 1e9),
        }
    }
}

pub(super) struct Service {
    /// The latest last.
    snapshots: VecDeque<Snapshot>,
    pub(super) ticks: VecDeque<Rates>,
}

impl Snapshot {
    fn of(statistics: &Statistics) -> Self {
        Self { at: Instant::now(), totals: statistics.since_start(), errors: statistics.errors() }
    }
}

impl Service {
    pub(super) fn begin(statistics: &Statistics) -> Self {
        Self { snapshots: [Snapshot::of(statistics)].into(), ticks: VecDeque::new() }
    }

    pub(super) fn advance(&mut self, statistics: &Statistics) {
        if self.snapshots.len() > JUDGED_TICKS {
            self.snapshots.pop_front();
        }
        self.snapshots.push_back(Snapshot::of(statistics));
        if self.ticks.len() == MAX_TICKS {
            self.ticks.pop_front();
        }
        self.ticks.push_back(self.over(1).rates());
    }

    fn ago(&self, ticks: usize) -> &Snapshot {
        &self.snapshots[self.snapshots.len().saturating_sub(ticks + 1)]
    }

    fn over(&self, ticks: usize) -> Served {
        Served::between(self.ago(ticks), self.ago(0))
    }

    pub(super) fn recent(&self) -> Served {
        self.over(RECENT_TICKS)
    }

    pub(super) fn judged(&self) -> Served {
        self.over(JUDGED_TICKS)
    }

    /// Clients that began to wait over two ticks ago, and still do. Waits are timed only when they end.
    pub(super) fn stuck_clients(&self) -> u64 {
        let began = self.ago(2).totals.of(Event::WaitBegan);
        began.saturating_sub(self.ago(0).totals.of(Event::WaitEnded))
    }

    pub(super) fn has_had_commands(&self) -> bool {
        self.ago(0).totals.calls() > 0
    }
}
