//! Watches commands run: statistics, the slow log, latency events and `MONITOR`.
//!
//! Times come from the processor's cycle counter, and a command starts when the one before it
//! ended. Even one reading would be a tenth of a pipelined `GET`, so quick commands that follow one
//! another in a pipeline are timed together. If such a run is slow, the session times each command
//! for a while, so that one which keeps being slow is caught.

pub(crate) mod hotkeys;
pub(crate) mod latency;
pub(crate) mod monitor;
pub(crate) mod slowlog;
pub(crate) mod statistics;

use std::borrow::Cow;

use parking_lot::Mutex;

use super::{CommandError, Flags, SPECS, Session, dispatch::Call, table::Spec};
use crate::config::{Config, Setting, Traits};

pub(crate) use statistics::{Event, Statistics};

/// With a lower threshold than this for the slow log, every command is timed by itself.
const LEAST_SHARED_NANOS: u64 = 1_000_000;
const EXACT_WINDOWS: u8 = 64;

pub(crate) struct Observed {
    pub(crate) statistics: Statistics,
    pub(crate) clock: quanta::Clock,
    pub(crate) slowlog: Mutex<slowlog::SlowLog>,
    pub(crate) latency: Mutex<latency::Events>,
    pub(crate) monitors: monitor::Monitors,
    pub(crate) hotkeys: Mutex<Option<hotkeys::Hotkeys>>,
}

impl Observed {
    pub(crate) fn new() -> Self {
        Self {
            statistics: Statistics::new(SPECS.len()),
            clock: quanta::Clock::new(),
            slowlog: Mutex::default(),
            latency: Mutex::default(),
            monitors: Default::default(),
            hotkeys: Mutex::default(),
        }
    }

    pub(crate) fn tracks_hotkeys(&self) -> bool {
        self.hotkeys.lock().as_ref().is_some_and(hotkeys::Hotkeys::is_active)
    }
}

/// What a session remembers from one command to the next.
#[derive(Default)]
pub(crate) struct Trace {
    /// The clock's reading when the latest command ended.
    pub(crate) tick: u64,
    pub(crate) latest: Option<&'static Spec>,
    pub(crate) commands: u64,
    /// The ids of the commands that have run since `tick`.
    untimed: Vec<u16>,
    shares_time: bool,
    /// How many more windows have each of their commands timed.
    exact_windows: u8,
    pub(crate) monitored: monitor::Progress,
}

/// The time from which a command needs more than counting.
pub(crate) fn notable_nanos(config: &Config, wants_all: bool) -> u64 {
    let slow = u64::try_from(config.slowlog_log_slower_than)
        .ok()
        .map(|micros| micros.saturating_mul(1000));
    let late = Some(config.latency_monitor_threshold)
        .filter(|ms| *ms > 0)
        .map(|ms| ms.saturating_mul(1_000_000));
    [slow, late, wants_all.then_some(0)].into_iter().flatten().min().unwrap_or(u64::MAX)
}

impl Session {
    /// Starts the clock for the next command.
    #[inline]
    pub(crate) fn start_timing(&mut self) {
        self.trace.tick = self.shared.observed.clock.raw();
    }

    /// Precedes `requests` that arrived together. [`end_window`](Self::end_window) must follow.
    #[inline]
    pub(crate) fn begin_window(&mut self, requests: usize) {
        let trace = &mut self.trace;
        trace.shares_time = requests > 1 && trace.exact_windows == 0;
        trace.exact_windows = trace.exact_windows.saturating_sub(1);
        self.start_timing();
    }

    #[inline]
    pub(crate) fn end_window(&mut self) {
        self.trace.shares_time = false;
        if !self.trace.untimed.is_empty() {
            self.share_time();
        }
    }

    /// Gives each command since the last reading of the clock an equal part of the time.
    fn share_time(&mut self) {
        let (observed, trace) = (&self.shared.observed, &mut self.trace);
        let started = std::mem::replace(&mut trace.tick, observed.clock.raw());
        let nanos = observed.clock.delta_as_nanos(started, trace.tick);
        let each = nanos / trace.untimed.len() as u64;
        for same in trace.untimed.chunk_by(PartialEq::eq) {
            observed.statistics.ran(same[0].into(), same.len() as u64, each);
        }
        trace.untimed.clear();
        if nanos >= self.view.notable_nanos {
            trace.exact_windows = EXACT_WINDOWS;
        }
    }

    /// Returns when the command started, unless it is to be timed together with its neighbours.
    #[inline(always)]
    pub(crate) fn observe_start(&mut self, call: &Call<'_>, is_nested: bool) -> Option<u64> {
        if !is_nested {
            self.trace.latest = Some(call.spec);
            if self.trace.shares_time
                & call.spec.is_quick
                & (self.view.notable_nanos >= LEAST_SHARED_NANOS)
            {
                return None;
            }
        }
        if !self.trace.untimed.is_empty() {
            self.share_time();
        } else if is_nested {
            self.start_timing();
        }
        if self.view.is_monitored {
            monitor::before(self, *call);
        }
        Some(self.trace.tick)
    }

    pub(crate) fn observe_failure(
        &mut self,
        call: Call<'_>,
        started: Option<u64>,
        error: &CommandError,
    ) {
        match error {
            CommandError::Wait => return monitor::postponed(self, call),
            CommandError::WouldBlock => {}
            _ => self.count_failure(call.spec, error),
        }
        self.observe_end(&call, started);
    }

    #[inline(always)]
    pub(crate) fn observe_end(&mut self, call: &Call<'_>, started: Option<u64>) {
        self.trace.commands += 1;
        let Some(started) = started else { return self.trace.untimed.push(call.spec.id as u16) };
        self.start_timing();
        let observed = &self.shared.observed;
        let nanos = observed.clock.delta_as_nanos(started, self.trace.tick);
        observed.statistics.ran(call.spec.id, 1, nanos);
        if nanos >= self.view.notable_nanos {
            self.note(*call, nanos);
        }
    }

    #[cold]
    fn note(&mut self, call: Call<'_>, nanos: u64) {
        let micros = nanos / 1000;
        // A script's own time is that of the commands it calls, which are counted for their keys.
        if !call.spec.runs_script() && call.spec.name != "exec" {
            self.track(call, nanos, hotkeys::wire_bytes(call.words));
        }
        if self.view.is_monitored {
            monitor::after(self, call);
        }
        let (config, now) = (self.shared.config.load(), self.shared.engine.now() / 1000);
        let (observed, flags) = (&self.shared.observed, call.spec.row.flags);
        if u64::try_from(config.slowlog_log_slower_than).is_ok_and(|least| micros >= least)
            && !flags.contains(Flags::SKIP_SLOWLOG)
        {
            let entry = slowlog::Entry::new(&self.client, &redacted(call), now, micros, &config);
            observed.slowlog.lock().add(entry, config.slowlog_max_len);
        }
        if (1..=micros / 1000).contains(&config.latency_monitor_threshold) {
            let event = if flags.contains(Flags::FAST) { "fast-command" } else { "command" };
            observed.latency.lock().add(event, now, micros / 1000);
        }
        self.start_timing();
    }

    /// Counts the reply to a client's own request against its keys.
    #[cold]
    pub(crate) fn track_reply(&mut self, call: Call<'_>, bytes: usize) {
        self.track(call, 0, bytes);
    }

    fn track(&self, call: Call<'_>, nanos: u64, bytes: usize) {
        if self.view.tracks_hotkeys
            && let Some(hotkeys) = &mut *self.shared.observed.hotkeys.lock()
        {
            hotkeys.record(call, nanos, bytes as u64);
        }
    }

    #[cold]
    fn count_failure(&self, spec: &Spec, error: &CommandError) {
        self.shared.observed.statistics.failed(spec.id);
        if !matches!(error, CommandError::Relayed(_)) {
            self.shared.observed.statistics.error_reply(error.to_string().as_bytes());
        }
    }

    /// Counts a request that is refused without being run, and hands the error back.
    #[cold]
    pub(crate) fn reject(&self, spec: Option<&Spec>, error: CommandError) -> CommandError {
        let statistics = &self.shared.observed.statistics;
        let with_wrong_arity = || match error {
            CommandError::Arity(name) => Spec::by_full_name(name.as_bytes()),
            _ => None,
        };
        spec.or_else(with_wrong_arity).inspect(|spec| statistics.rejected(spec.id));
        statistics.error_reply(error.to_string().as_bytes());
        error
    }
}

/// A request's words without its passwords.
pub(crate) fn redacted<'a>(call: Call<'a>) -> Cow<'a, [&'a [u8]]> {
    let words = call.words;
    let follows = |at: usize, distance: usize, option: &str| {
        at > distance && words[at - distance].eq_ignore_ascii_case(option.as_bytes())
    };
    let is_secret: &dyn Fn(usize) -> bool = match call.spec.name.as_str() {
        "auth" => &|at| at >= 1,
        "acl|setuser" | "acl|getuser" | "acl|deluser" => &|at| at >= 2,
        "hello" => &|at| follows(at, 1, "auth") || follows(at, 2, "auth"),
        "migrate" => {
            &|at| follows(at, 1, "auth") || follows(at, 1, "auth2") || follows(at, 2, "auth2")
        }
        "config|set" => &|at| {
            at >= 3
                && at % 2 == 1
                && Setting::find(words[at - 1]).is_none_or(|it| it.is(Traits::SECRET))
        },
        _ => return words.into(),
    };
    words
        .iter()
        .enumerate()
        .map(|(at, word)| if is_secret(at) { b"(redacted)" } else { *word })
        .collect()
}
