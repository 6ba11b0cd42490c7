//! Says in words when a namespace's traffic looks like one of the three ways to get past a cache.

use super::layers::reads;
use crate::engine::{Counter::*, Counters};

/// Fewer events a second trouble no database.
const MIN_RATE: f64 = 50.0;
/// The share of reads for absent keys from which they are a penetration.
const ABSENT_SHARE: f64 = 1.0 / 3.0;
/// The readers for each load from which they are a breakdown, and their least number.
const CROWD_PER_LOAD: u64 = 10;
const MIN_CROWD: u64 = 50;
/// How many times the usual rate of refills is an avalanche.
const SURGE: f64 = 5.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Pattern {
    /// Many reads of keys that do not exist.
    Penetration,
    /// Many readers of few keys that have just expired.
    Breakdown,
    /// Many keys to load at once, or a source that is down.
    Avalanche,
}

impl Pattern {
    pub(super) const ALL: [Self; 3] = [Self::Penetration, Self::Breakdown, Self::Avalanche];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Penetration => "penetration",
            Self::Breakdown => "breakdown",
            Self::Avalanche => "avalanche",
        }
    }
}

#[derive(Debug)]
pub(super) struct Finding {
    pub(super) pattern: Pattern,
    /// Neither the source nor the readers feel much of it.
    pub(super) held: bool,
    /// It is what any start looks like, and not worth remembering.
    pub(super) is_routine: bool,
    /// Of the reads or loads that make it, a second.
    pub(super) rate: f64,
    pub(super) text: String,
}

/// The latest seconds of one namespace.
pub(super) struct Evidence {
    pub(super) counts: Counters,
    pub(super) seconds: f64,
    /// The rate of [`refills`] before that. `None` if there were hardly any reads.
    pub(super) usual_refills: Option<f64>,
    /// The share of missed keys that exist a moment later, by samples.
    pub(super) filled_share: f64,
    pub(super) has_source: bool,
    pub(super) breaker_is_open: bool,
}

/// Keys that exist and had to be fetched again: by us, or by an application after they expired.
pub(super) fn refills(counts: &Counters) -> u64 {
    let loaded = counts[SourceLoads].saturating_sub(counts[SourceAbsences]);
    loaded.max(counts[Expired].min(counts[Misses]))
}

pub(super) fn judge(evidence: &Evidence) -> impl Iterator<Item = Finding> + use<> {
    [evidence.penetration(), evidence.breakdown(), evidence.avalanche()].into_iter().flatten()
}

pub(super) fn percent(part: u64, whole: u64) -> String {
    let rounded = (100.0 * part as f64 / whole.max(1) as f64).round();
    format!("{}%", rounded.min(if part < whole { 99.0 } else { 100.0 }))
}

impl Evidence {
    fn rate(&self, count: u64) -> f64 {
        count as f64 / self.seconds
    }

    /// Nobody knows whether a shed key exists, so they are taken to be like those that were loaded.
    fn sheds_absent_keys(&self) -> bool {
        self.counts[SourceAbsences] * 2 > self.counts[SourceLoads]
    }

    fn penetration(&self) -> Option<Finding> {
        let counts = &self.counts;
        let shed = if self.sheds_absent_keys() { counts[LimiterSheds] } else { 0 };
        // An application that fills what it missed is only using its cache.
        let explained = match self.has_source {
            true => counts[FallbacksServed],
            false => {
                let filled = (counts[Misses] as f64 * self.filled_share) as u64;
                filled.min(counts[Changes]) + counts[CoalescedWaits]
            }
        };
        let absent = counts[Misses].saturating_sub(explained) + shed;
        if self.rate(absent) < MIN_RATE || (absent as f64) < reads(counts) as f64 * ABSENT_SHARE {
            return None;
        }
        let mut defences = [
            ("validation", counts[ValidationRejects]),
            ("the filter", counts[FilterRejects]),
            ("null entries", counts[NullHits]),
            ("the source's bounds", shed),
        ];
        defences.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let stopped: Vec<_> = (defences.iter().filter(|(_, count)| count * 100 >= absent))
            .map(|(defence, count)| format!("{} by {defence}", percent(*count, absent)))
            .collect();
        let stopped = match stopped.is_empty() {
            true => String::new(),
            false => format!(" Stopped: {}.", stopped.join(", ")),
        };
        let through = counts[SourceAbsences];
        let outcome = match self.has_source || through > 0 {
            true if through == 0 => "None reach the source.".into(),
            true => format!("{:.0} a second reach the source.", self.rate(through).ceil()),
            false => "If the application asks its database after each miss, that gets them all; \
                      a source or SW.GET would shield it."
                .into(),
        };
        Some(Finding {
            pattern: Pattern::Penetration,
            rate: self.rate(absent),
            is_routine: false,
            held: (self.has_source || through > 0) && (through + shed) * 10 <= absent,
            text: format!(
                "{:.0} reads a second, {} of all, ask for keys that do not exist.{stopped} {outcome}",
                self.rate(absent),
                percent(absent, reads(counts)),
            ),
        })
    }

    fn breakdown(&self) -> Option<Finding> {
        let counts = &self.counts;
        let (waited, stale) = (counts[CoalescedWaits], counts[StaleServed]);
        let loads = (counts[SourceLoads] + counts[StoreReads]).max(counts[Refreshes]).max(1);
        let is_crowd = waited + stale >= MIN_CROWD.max(loads * CROWD_PER_LOAD);
        (is_crowd && !self.breaker_is_open).then(|| Finding {
            pattern: Pattern::Breakdown,
            rate: (waited + stale) as f64,
            is_routine: false,
            held: counts[UnavailableReads] == 0,
            text: format!(
                "{} reads wanted hot keys that were expired or not loaded yet: {waited} shared a \
                 load and {stale} got the stale copy. That took {loads} load{}.",
                waited + stale,
                if loads == 1 { "" } else { "s" },
            ),
        })
    }

    fn avalanche(&self) -> Option<Finding> {
        let counts = &self.counts;
        let shed = if self.sheds_absent_keys() { 0 } else { counts[LimiterSheds] };
        let wanted = self.rate(refills(counts) + shed);
        let surge = MIN_RATE.max(self.usual_refills.unwrap_or(0.0) * SURGE);
        let is_cold = self.usual_refills.is_none()
            && self.rate(counts[Expired] + counts[SourceReloads]) < wanted / 2.0;
        let cause = if self.breaker_is_open {
            "The source is failing, and the circuit breaker keeps loads away from it.".into()
        } else if wanted < surge && self.rate(shed) < MIN_RATE {
            return None;
        } else if is_cold {
            format!("The cache is cold: {wanted:.0} keys a second need loading.")
        } else {
            let usual = self.usual_refills.map(|usual| format!(", where {usual:.0} is usual"));
            format!("{wanted:.0} keys a second need loading at once{}.", usual.unwrap_or_default())
        };
        let is_shielded = self.has_source || counts[SourceLoads] > 0;
        let outcome = match is_shielded {
            true => self.what_readers_get(),
            false => "Their TTLs ended together; ttl_jitter would spread them.".into(),
        };
        let held = is_shielded && !self.breaker_is_open && shed + counts[UnavailableReads] == 0;
        Some(Finding {
            pattern: Pattern::Avalanche,
            rate: wanted,
            held,
            is_routine: held && is_cold,
            text: format!("{cause} {outcome}"),
        })
    }

    fn what_readers_get(&self) -> String {
        let degraded = [
            (StaleServed, "a stale copy"),
            (FallbacksServed, "the fallback"),
            (UnavailableReads, "an error"),
        ];
        let parts: Vec<_> = (degraded.iter().filter(|(counter, _)| self.counts[*counter] > 0))
            .map(|(counter, what)| {
                format!("{:.0} get {what}", self.rate(self.counts[*counter]).ceil())
            })
            .collect();
        match parts.is_empty() {
            true => "Every read gets a fresh answer.".into(),
            false => format!("Of each second's reads, {}.", parts.join(" and ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Pattern::*, *};
    use crate::engine::Counter;

    fn second(counts: &[(Counter, u64)]) -> Evidence {
        Evidence {
            counts: counts.iter().copied().collect(),
            seconds: 1.0,
            usual_refills: Some(20.0),
            filled_share: 1.0,
            has_source: true,
            breaker_is_open: false,
        }
    }

    fn without_source(counts: &[(Counter, u64)]) -> Evidence {
        Evidence { has_source: false, ..second(counts) }
    }

    fn verdict(evidence: Evidence) -> Vec<(Pattern, bool)> {
        judge(&evidence).map(|finding| (finding.pattern, finding.held)).collect()
    }

    #[test]
    fn ordinary_traffic_is_no_finding() {
        let busy = second(&[(Hits, 9000), (SourceLoads, 900), (StaleServed, 900)]);
        for evidence in [
            second(&[]),
            second(&[(Misses, 20), (NullHits, 20)]),
            second(&[(Hits, 9000), (Misses, 900), (FilterRejects, 900), (SourceLoads, 30)]),
            Evidence { usual_refills: Some(800.0), ..busy },
            without_source(&[(Misses, 5000), (FilterRejects, 5000), (Changes, 5000)]),
            without_source(&[(Hits, 100), (Expired, 5000)]),
        ] {
            assert_eq!(verdict(evidence), []);
        }
    }

    #[test]
    fn penetration_names_the_layers_that_stop_it() {
        let held = second(&[
            (Hits, 1000),
            (Misses, 4000),
            (NullHits, 996),
            (FilterRejects, 3000),
            (SourceLoads, 4),
            (SourceAbsences, 4),
        ]);
        assert_eq!(
            held.penetration().unwrap().text,
            "4000 reads a second, 80% of all, ask for keys that do not exist. Stopped: 75% by the \
             filter, 25% by null entries. 4 a second reach the source."
        );
        assert_eq!(verdict(held), [(Penetration, true)]);
        let loads = [(Misses, 900), (SourceLoads, 900), (SourceAbsences, 900)];
        let shedding = [&loads[..], &[(LimiterSheds, 8000), (UnavailableReads, 8000)]].concat();
        assert_eq!(verdict(second(&shedding)), [(Penetration, false)]);
        assert_eq!(verdict(without_source(&[(Misses, 5000)])), [(Penetration, false)]);
        let beside_writes = without_source(&[(Misses, 1000), (Changes, 5000)]);
        assert_eq!(
            verdict(Evidence { filled_share: 0.0, ..beside_writes }),
            [(Penetration, false)]
        );
    }

    #[test]
    fn breakdown_is_a_crowd_on_few_loads() {
        for crowd in [CoalescedWaits, StaleServed] {
            let counts = [(Hits, 500), (crowd, 499), (SourceLoads, 1)];
            assert_eq!(verdict(second(&counts)), [(Breakdown, true)]);
        }
    }

    #[test]
    fn a_cold_start_is_named_and_routine_unless_it_hurts() {
        let first = |counts: &[_]| {
            let loads = [counts, &[(Hits, 900), (SourceLoads, 900)]].concat();
            let finding = Evidence { usual_refills: None, ..second(&loads) }.avalanche().unwrap();
            (finding.is_routine, finding.text)
        };
        let cold = "The cache is cold: 900 keys a second need loading.";
        assert_eq!(first(&[]), (true, format!("{cold} Every read gets a fresh answer.")));
        let failing = format!("{cold} Of each second's reads, 7 get an error.");
        assert_eq!(first(&[(UnavailableReads, 7)]), (false, failing));
        assert!(!first(&[(Expired, 900)]).0);
    }

    #[test]
    fn avalanche_is_a_surge_of_refills_or_a_failing_source() {
        assert_eq!(verdict(second(&[(Hits, 900), (SourceLoads, 900)])), [(Avalanche, true)]);
        let shedding = second(&[(SourceLoads, 900), (LimiterSheds, 900), (UnavailableReads, 900)]);
        assert_eq!(
            verdict(Evidence { usual_refills: Some(900.0), ..shedding }),
            [(Avalanche, false)]
        );
        let outage = second(&[(Hits, 900), (StaleServed, 900)]);
        assert_eq!(verdict(Evidence { breaker_is_open: true, ..outage }), [(Avalanche, false)]);
        let expiry = without_source(&[(Expired, 900), (Misses, 900), (Changes, 1800)]);
        assert_eq!(verdict(expiry), [(Avalanche, false)]);
    }
}
