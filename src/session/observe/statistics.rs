//! Counts and times of commands, for `INFO` and `LATENCY HISTOGRAM`.
//!
//! Each thread writes to a tally of its own with plain stores, so commands share no cache line and
//! take no lock. Readers add the tallies up. A reset only notes the totals, to subtract them later.

use std::{
    collections::BTreeMap,
    ops::AddAssign,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crossbeam::utils::CachePadded;
use parking_lot::Mutex;
use thread_local::ThreadLocal;

/// Each power of two of nanoseconds has four buckets, so a percentile is at most 25% too high.
const BUCKETS: usize = 160;

/// Scripts can invent error codes, so codes past this many are counted only in the total.
const MAX_ERROR_CODES: usize = 128;
const MAX_ERROR_CODE_BYTES: usize = 32;
const MAX_ERROR_TEXT_BYTES: usize = 256;

/// A shorter wait is no news.
const NOTABLE_WAIT: Duration = Duration::from_millis(1);

/// Something that the server counts, apart from commands.
#[derive(Clone, Copy)]
pub(crate) enum Event {
    Connection,
    RejectedConnection,
    EvictedClient,
    QueryBufferDisconnection,
    OutputBufferDisconnection,
    Read,
    Write,
    InputByte,
    OutputByte,
    ErrorReply,
    EvictedScript,
    DeniedAuth,
    DeniedCommand,
    DeniedKey,
    DeniedChannel,
    WaitBegan,
    WaitEnded,
}

const EVENTS: usize = Event::WaitEnded as usize + 1;

/// Written by one thread only.
#[derive(Default)]
struct Counter(AtomicU64);

impl Counter {
    #[inline]
    fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

struct CommandTally {
    nanos: Counter,
    rejected: Counter,
    failed: Counter,
    buckets: [Counter; BUCKETS],
}

struct Tally {
    events: [Counter; EVENTS],
    /// By command id, and last the waits.
    commands: Box<[OnceLock<Box<CommandTally>>]>,
}

#[derive(Clone)]
pub(crate) struct CommandTotals {
    pub(crate) nanos: u64,
    pub(crate) rejected: u64,
    pub(crate) failed: u64,
    buckets: [u64; BUCKETS],
}

#[derive(Clone, Default)]
pub(crate) struct Totals {
    events: [u64; EVENTS],
    /// By command id; only those that were used.
    pub(crate) commands: BTreeMap<usize, CommandTotals>,
    /// Of connections for a source, the disk or another client. They are no part of a command's time.
    pub(crate) waits: CommandTotals,
}

/// The error replies with one code.
#[derive(Clone, Default)]
pub(crate) struct ErrorCount {
    pub(crate) count: u64,
    /// The start of the latest.
    pub(crate) latest: String,
}

/// A wait, which ends when this is dropped.
pub(crate) struct Wait<'a>(&'a Statistics, Instant);

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let Self(statistics, began) = *self;
        statistics.count(Event::WaitEnded, 1);
        if let Some(length) = Some(began.elapsed()).filter(|length| *length >= NOTABLE_WAIT) {
            statistics.ran(statistics.command_count, 1, length.as_nanos() as u64);
        }
    }
}

pub(crate) struct Statistics {
    command_count: usize,
    tallies: ThreadLocal<CachePadded<Tally>>,
    at_reset: Mutex<Totals>,
    errors: Mutex<BTreeMap<String, ErrorCount>>,
}

impl Statistics {
    pub(crate) fn new(command_count: usize) -> Self {
        Self {
            command_count,
            tallies: ThreadLocal::new(),
            at_reset: Mutex::default(),
            errors: Mutex::default(),
        }
    }

    #[inline]
    fn tally(&self) -> &Tally {
        self.tallies.get_or(|| {
            let commands = (0..=self.command_count).map(|_| OnceLock::new()).collect();
            CachePadded::new(Tally { events: Default::default(), commands })
        })
    }

    #[inline]
    fn command(&self, id: usize) -> &CommandTally {
        self.tally().commands[id].get_or_init(|| {
            Box::new(CommandTally {
                nanos: Counter::default(),
                rejected: Counter::default(),
                failed: Counter::default(),
                buckets: std::array::from_fn(|_| Counter::default()),
            })
        })
    }

    #[inline]
    pub(crate) fn count(&self, event: Event, amount: usize) {
        self.tally().events[event as usize].add(amount as u64);
    }

    /// Counts one read or write, and its bytes.
    #[inline]
    pub(crate) fn transferred(&self, operation: Event, byte: Event, bytes: usize) {
        let events = &self.tally().events;
        events[operation as usize].add(1);
        events[byte as usize].add(bytes as u64);
    }

    /// The command ran `times` times, for `nanos` each.
    #[inline]
    pub(crate) fn ran(&self, id: usize, times: u64, nanos: u64) {
        let command = self.command(id);
        command.nanos.add(times * nanos);
        command.buckets[bucket_of(nanos)].add(times);
    }

    pub(crate) fn wait(&self) -> Wait<'_> {
        self.count(Event::WaitBegan, 1);
        Wait(self, Instant::now())
    }

    /// The command was refused before it ran.
    pub(crate) fn rejected(&self, id: usize) {
        self.command(id).rejected.add(1);
    }

    /// The command ran and gave an error.
    pub(crate) fn failed(&self, id: usize) {
        self.command(id).failed.add(1);
    }

    /// `text` is an error reply, which starts with its code.
    pub(crate) fn error_reply(&self, text: &[u8]) {
        self.count(Event::ErrorReply, 1);
        let code = text.split(u8::is_ascii_whitespace).next().unwrap_or_default();
        let is_code = (1..=MAX_ERROR_CODE_BYTES).contains(&code.len())
            && code.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(byte));
        let code = str::from_utf8(code).ok().filter(|_| is_code).unwrap_or("ERR");
        let mut errors = self.errors.lock();
        if errors.len() < MAX_ERROR_CODES && !errors.contains_key(code) {
            errors.insert(code.into(), ErrorCount::default());
        }
        if let Some(error) = errors.get_mut(code) {
            error.count += 1;
            let start = &text[..text.len().min(MAX_ERROR_TEXT_BYTES)];
            error.latest.replace_range(.., &String::from_utf8_lossy(start));
        }
    }

    pub(crate) fn errors(&self) -> BTreeMap<String, ErrorCount> {
        self.errors.lock().clone()
    }

    pub(crate) fn since_start(&self) -> Totals {
        let mut totals = Totals::default();
        for tally in &self.tallies {
            totals.events.iter_mut().zip(&tally.events).for_each(|(sum, it)| *sum += it.get());
            for (id, command) in tally.commands.iter().enumerate() {
                let Some(command) = command.get() else { continue };
                let sum = match id == self.command_count {
                    true => &mut totals.waits,
                    false => totals.commands.entry(id).or_default(),
                };
                sum.nanos += command.nanos.get();
                sum.rejected += command.rejected.get();
                sum.failed += command.failed.get();
                sum.buckets.iter_mut().zip(&command.buckets).for_each(|(sum, it)| *sum += it.get());
            }
        }
        totals
    }

    /// Everything since the last reset.
    pub(crate) fn totals(&self) -> Totals {
        let before = self.at_reset.lock();
        self.since_start().since(&before)
    }

    pub(crate) fn reset(&self) {
        *self.at_reset.lock() = self.since_start();
        self.errors.lock().clear();
    }
}

impl Totals {
    /// What was added after `earlier`.
    pub(crate) fn since(mut self, earlier: &Self) -> Self {
        let subtract = |sum: &mut CommandTotals, before: &CommandTotals| {
            sum.nanos -= before.nanos;
            sum.rejected -= before.rejected;
            sum.failed -= before.failed;
            sum.buckets.iter_mut().zip(before.buckets).for_each(|(sum, before)| *sum -= before);
        };
        self.events.iter_mut().zip(earlier.events).for_each(|(sum, before)| *sum -= before);
        subtract(&mut self.waits, &earlier.waits);
        self.commands.retain(|id, sum| {
            earlier.commands.get(id).into_iter().for_each(|before| subtract(sum, before));
            sum.calls() + sum.rejected + sum.failed > 0
        });
        self
    }

    pub(crate) fn of(&self, event: Event) -> u64 {
        self.events[event as usize]
    }

    pub(crate) fn calls(&self) -> u64 {
        self.commands.values().map(CommandTotals::calls).sum()
    }
}

impl Default for CommandTotals {
    fn default() -> Self {
        Self { nanos: 0, rejected: 0, failed: 0, buckets: [0; _] }
    }
}

impl AddAssign<&Self> for CommandTotals {
    fn add_assign(&mut self, other: &Self) {
        self.nanos += other.nanos;
        self.rejected += other.rejected;
        self.failed += other.failed;
        self.buckets.iter_mut().zip(other.buckets).for_each(|(sum, count)| *sum += count);
    }
}

impl CommandTotals {
    /// Calls that surely took longer than `nanos`.
    pub(crate) fn calls_beyond(&self, nanos: u64) -> u64 {
        self.buckets[bucket_of(nanos) + 1..].iter().sum()
    }

    /// The middle of the last bucket that has a call.
    pub(crate) fn longest_nanos(&self) -> u64 {
        let last = self.buckets.iter().rposition(|count| *count > 0);
        last.map_or(0, |last| end_of(last).midpoint(end_of(last.saturating_sub(1))))
    }

    pub(crate) fn calls(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// For each bucket: the nanoseconds below which its calls ended, and the calls up to there.
    pub(crate) fn cumulative(&self) -> impl Iterator<Item = (u64, u64)> {
        self.buckets.iter().enumerate().scan(0, |calls, (bucket, count)| {
            *calls += count;
            Some((end_of(bucket), *calls))
        })
    }

    pub(crate) fn percentile_nanos(&self, percentile: f64) -> u64 {
        let rank = ((self.calls() as f64 * percentile / 100.0).ceil() as u64).max(1);
        self.cumulative().find(|(_, calls)| *calls >= rank).map_or(0, |(nanos, _)| nanos)
    }
}

#[inline]
fn bucket_of(nanos: u64) -> usize {
    let nanos = nanos.max(4);
    let power = nanos.ilog2() - 2;
    ((u64::from(power) * 4 + (nanos >> power & 3)) as usize).min(BUCKETS - 1)
}

fn end_of(bucket: usize) -> u64 {
    (5 + bucket as u64 % 4) << (bucket / 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_ends_just_above_its_times() {
        for nanos in (2..40).flat_map(|power| [0, 1, 3].map(|more| (1u64 << power) + more)) {
            let end = end_of(bucket_of(nanos));
            assert!(nanos < end && end <= nanos + nanos / 4, "{nanos} {end}");
        }
    }

    #[test]
    fn threads_add_up_and_a_reset_forgets() {
        let statistics = Statistics::new(2);
        std::thread::scope(|scope| {
            for nanos in [100, 100, 100, 9000] {
                let statistics = &statistics;
                scope.spawn(move || (0..1000).for_each(|_| statistics.ran(1, 1, nanos)));
            }
        });
        let command = &statistics.totals().commands[&1];
        assert_eq!((command.calls(), command.nanos), (4000, 9_300_000));
        assert_eq!((command.percentile_nanos(75.0), command.percentile_nanos(76.0)), (112, 10240));

        statistics.reset();
        statistics.rejected(0);
        assert_eq!(statistics.totals().commands.into_keys().collect::<Vec<_>>(), [0]);
    }
}
