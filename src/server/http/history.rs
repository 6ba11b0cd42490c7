//! The latest minutes of each namespace, a second at a time.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::AddAssign,
    time::{Duration, Instant},
};

use super::{
    layers::{Answers, Splitter, reads},
    ranking::Ranking,
    verdict::{self, Evidence, Finding, Pattern},
};
use crate::{
    engine::{BreakerState, Counter, Counters, Engine, NamespaceReport, Sample, Statistics},
    keyspace::Db,
};

pub(super) const MAX_TICKS: usize = 120;
/// The ticks that "now" means.
pub(super) const RECENT_TICKS: usize = 5;
/// How long a finding is remembered after it has ended.
const FINDING_LIFE: Duration = Duration::from_secs(600);
/// Missed keys that are looked for again a tick later.
const MAX_RECHECKS: usize = 256;

/// A namespace, or with no `db` all keys that are in none.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Scope {
    pub(super) prefix: String,
    pub(super) db: Option<u16>,
}

/// A report for each namespace, and one for the keys outside them.
pub(super) fn scopes(engine: &Engine, totals: &Statistics) -> BTreeMap<Scope, NamespaceReport> {
    let reports = engine.namespace_reports();
    let rest = |total: u64, part: fn(&NamespaceReport) -> u64| {
        total.saturating_sub(reports.iter().map(part).sum())
    };
    let outside = NamespaceReport {
        counters: totals.outside_namespaces,
        memory_bytes: rest(engine.memory.report().used_bytes, |it| it.memory_bytes),
        null_entries: rest(totals.null_entries, |it| it.null_entries),
        null_bytes: rest(totals.null_bytes, |it| it.null_bytes),
        ..NamespaceReport::default()
    };
    let named = |it: NamespaceReport| (Scope { prefix: it.prefix.clone(), db: Some(it.db) }, it);
    let none = Scope { prefix: "(none)".into(), db: None };
    reports.into_iter().map(named).chain([(none, outside)]).collect()
}

/// What happened in a period.
#[derive(Clone, Copy, Default)]
pub(super) struct Tick {
    pub(super) seconds: f64,
    pub(super) counts: Counters,
    pub(super) answers: Answers,
    pub(super) queries: u64,
    pub(super) query_seconds: f64,
    /// Sampled misses that were looked for again, and those of them that had been filled.
    rechecks: u64,
    fills: u64,
}

/// Adds all but `seconds`.
impl AddAssign<&Self> for Tick {
    fn add_assign(&mut self, other: &Self) {
        self.counts += &other.counts;
        self.answers.iter_mut().zip(other.answers).for_each(|(sum, count)| *sum += count);
        self.queries += other.queries;
        self.query_seconds += other.query_seconds;
        self.rechecks += other.rechecks;
        self.fills += other.fills;
    }
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Ticks(pub(super) VecDeque<Tick>);

impl Ticks {
    fn push(&mut self, tick: Tick) {
        if self.0.len() == MAX_TICKS {
            self.0.pop_front();
        }
        self.0.push_back(tick);
    }

    pub(super) fn recent(&self) -> Tick {
        self.0.iter().rev().take(RECENT_TICKS).fold(Tick::default(), |mut sum, tick| {
            sum += tick;
            Tick { seconds: sum.seconds + tick.seconds, ..sum }
        })
    }

    /// The median rate of refills in the earlier ticks that had reads, if there are enough.
    fn usual_refills(&self) -> Option<f64> {
        let earlier = self.0.iter().rev().skip(RECENT_TICKS).filter(|it| reads(&it.counts) > 0);
        let mut rates: Vec<_> =
            earlier.map(|tick| verdict::refills(&tick.counts) as f64 / tick.seconds).collect();
        rates.sort_by(f64::total_cmp);
        (rates.len() >= RECENT_TICKS).then(|| rates[rates.len() / 2])
    }
}

#[derive(Default)]
pub(super) struct Trail {
    pub(super) latest: NamespaceReport,
    pub(super) ticks: Ticks,
    /// Since the namespace appeared.
    pub(super) total: Tick,
    /// Each with when it was last true.
    pub(super) findings: BTreeMap<Pattern, (Finding, Instant)>,
    /// Those of the latest tick alone.
    pub(super) bursts: Vec<Finding>,
    /// When a load last failed, and why.
    pub(super) last_failure: Option<(Instant, Option<String>)>,
    /// Its feed has come back since then, which shows that the source has, though no read asked it.
    pub(super) has_recovered: bool,
    /// Its feed came back during the latest tick, which may also hold the outage's last failures.
    feed_just_returned: bool,
    splitter: Splitter,
}

/// What one tick takes from the engine. That needs shard locks, so the history is not locked meanwhile.
pub(super) struct Reading {
    at: Instant,
    totals: Statistics,
    reports: BTreeMap<Scope, NamespaceReport>,
    keys: u64,
    hits: Vec<Sample>,
    misses: Vec<Sample>,
    /// Misses of the tick before, each with whether its key exists now.
    rechecked: Vec<(Sample, bool)>,
}

impl Reading {
    pub(super) fn take(engine: &Engine, earlier_misses: Vec<Sample>) -> Self {
        let totals = engine.shards.statistics();
        let (reports, samples, at) =
            (scopes(engine, &totals), engine.shards.take_samples(), Instant::now());
        let recheck = |miss: Sample| {
            let exists = engine.shards.may_exist(Db::numbered(miss.db), &miss.key);
            (miss, exists)
        };
        Self {
            at,
            totals,
            reports,
            keys: engine.shards.key_count(),
            hits: samples.hits,
            misses: samples.misses,
            rechecked: earlier_misses.into_iter().map(recheck).collect(),
        }
    }
}

impl Trail {
    pub(super) fn failed_within(&self, period: Duration) -> bool {
        self.last_failure.as_ref().is_some_and(|(at, _)| at.elapsed() < period)
    }

    /// The latest query failed, and nothing shows that the source is back.
    pub(super) fn is_failing(&self) -> bool {
        let source = self.latest.source.as_ref();
        source.is_some_and(|it| it.failure.is_some())
            && self.last_failure.is_some()
            && !self.has_recovered
    }

    fn note_failures(&mut self, before: &NamespaceReport, counts: &Counters, now: Instant) {
        let Some(source) = &self.latest.source else { return };
        let is_spared =
            source.breaker != BreakerState::Closed && counts[Counter::UnavailableReads] > 0;
        let was_broken = before.source.as_ref().is_some_and(|it| it.feed != "live");
        let is_live = source.feed == "live";
        let had_returned = std::mem::replace(&mut self.feed_just_returned, was_broken && is_live);
        if counts[Counter::SourceErrors] > 0 || is_spared {
            self.has_recovered = false;
            // A query may have succeeded since, so the reason of an earlier tick may be all there is.
            let earlier = self.last_failure.take().and_then(|(_, reason)| reason);
            self.last_failure =
                Some((now, source.failure.as_ref().map(ToString::to_string).or(earlier)));
        } else if is_live && (was_broken || had_returned) {
            self.has_recovered = true;
        }
    }

    /// `start` has the tick's seconds, rechecks and fills.
    fn advance(&mut self, report: NamespaceReport, start: Tick, now: Instant) -> Tick {
        let before = std::mem::replace(&mut self.latest, report);
        // `CONFIG RESETSTAT` and a new definition start counts again.
        let growth = |now: u64, before: u64| now.checked_sub(before).unwrap_or(now);
        let grown = |&it: &Counter| (it, growth(self.latest.counters[it], before.counters[it]));
        let counts = Counter::ALL.iter().map(grown).collect();
        let [queries, earlier] = [&self.latest, &before]
            .map(|it| it.source.as_ref().map(|it| it.timings.query).unwrap_or_default());
        let tick = Tick {
            answers: self.splitter.split(&counts),
            counts,
            queries: growth(queries.count, earlier.count),
            query_seconds: (queries.seconds - earlier.seconds).max(0.0),
            ..start
        };
        self.note_failures(&before, &counts, now);
        self.total += &tick;
        self.ticks.push(tick);

        let (recent, source) = (self.ticks.recent(), self.latest.source.as_ref());
        let evidence = Evidence {
            counts: recent.counts,
            seconds: recent.seconds,
            usual_refills: self.ticks.usual_refills(),
            filled_share: if recent.rechecks > 0 {
                recent.fills as f64 / recent.rechecks as f64
            } else {
                1.0
            },
            has_source: source.is_some(),
            breaker_is_open: source.is_some_and(|it| it.breaker != BreakerState::Closed),
        };
        let findings = verdict::judge(&evidence);
        self.bursts =
            verdict::judge(&Evidence { counts, seconds: tick.seconds, ..evidence }).collect();
        self.findings
            .retain(|_, (finding, seen)| !finding.is_routine && now - *seen < FINDING_LIFE);
        self.findings.extend(findings.map(|finding| (finding.pattern, (finding, now))));
        tick
    }
}

pub(super) struct History {
    pub(super) taken_at: Instant,
    pub(super) trails: BTreeMap<Scope, Trail>,
    /// Of all scopes together.
    pub(super) ticks: Ticks,
    pub(super) keys: u64,
    pub(super) resident_keys: u64,
    pub(super) backup_failed: bool,
    /// Some of the latest misses, for the next [`Reading`].
    pub(super) to_recheck: Vec<Sample>,
    pub(super) hottest: Ranking,
    pub(super) most_missed: Ranking,
}

impl History {
    pub(super) fn begin(engine: &Engine) -> Self {
        engine.shards.take_samples();
        let (totals, trail) =
            (engine.shards.statistics(), |latest| Trail { latest, ..Trail::default() });
        let reports = scopes(engine, &totals).into_iter();
        Self {
            taken_at: Instant::now(),
            trails: reports.map(|(scope, report)| (scope, trail(report))).collect(),
            ticks: Ticks::default(),
            keys: engine.shards.key_count(),
            resident_keys: totals.resident_keys,
            backup_failed: false,
            to_recheck: Vec::new(),
            hottest: Ranking::default(),
            most_missed: Ranking::default(),
        }
    }

    pub(super) fn advance(&mut self, reading: Reading) {
        let Reading { at: now, totals, reports, keys, hits, misses, rechecked } = reading;
        let seconds = (now - self.taken_at).as_secs_f64();
        (self.taken_at, self.keys, self.resident_keys) = (now, keys, totals.resident_keys);
        let whole = misses.iter().filter(|miss| !miss.is_cut);
        self.to_recheck = whole.step_by(misses.len() / MAX_RECHECKS + 1).cloned().collect();
        let mut starts = BTreeMap::<Option<Scope>, Tick>::new();
        for (miss, exists) in rechecked {
            let covers =
                |it: &&Scope| it.db == Some(miss.db) && miss.key.starts_with(it.prefix.as_bytes());
            let scope = reports.keys().filter(covers).max_by_key(|it| it.prefix.len());
            let start = starts.entry(scope.cloned()).or_default();
            start.rechecks += miss.reads;
            start.fills += if exists { miss.reads } else { 0 };
        }
        self.hottest.advance(hits, seconds);
        self.most_missed.advance(misses, seconds);

        let gone = self.trails.extract_if(.., |scope, _| !reports.contains_key(scope));
        let mut inherited = Counters::default();
        gone.for_each(|(_, trail)| inherited += &trail.latest.counters);
        let mut sum = Tick { seconds, ..Tick::default() };
        for (scope, report) in reports {
            let is_outside = scope.db.is_none();
            let start = starts.remove(&(!is_outside).then(|| scope.clone())).unwrap_or_default();
            let trail = self.trails.entry(scope).or_default();
            // The counts of a removed namespace pass to the keys outside, and are no new traffic.
            if is_outside {
                trail.latest.counters += &inherited;
            }
            sum += &trail.advance(report, Tick { seconds, ..start }, now);
        }
        self.ticks.push(sum);
    }
}
