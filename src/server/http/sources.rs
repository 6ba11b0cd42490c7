//! The health of each source, over all the namespaces that use it.

use std::{collections::BTreeMap, time::Duration};

use super::{
    history::History,
    layers::reads,
    notices::{Notice, Tone, sentence_list},
};
use crate::engine::{BreakerState, Counter::*, Counters};

/// Without reads nobody asks a source, so its latest failure is believed for this long.
const FAILURE_HOLDS: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Health {
    prefixes: Vec<String>,
    counts: Counters,
    seconds: f64,
    /// Its latest query failed, so long ago.
    down_for: Option<Duration>,
    is_spared: bool,
    failure: Option<String>,
    feed_problem: Option<String>,
}

/// One for each source that is in trouble.
pub(super) fn notices(history: &History) -> Vec<Notice> {
    let mut sources = BTreeMap::<&str, Health>::new();
    for (scope, trail) in &history.trails {
        let Some(source) = &trail.latest.source else { continue };
        let (health, recent) = (sources.entry(&source.name).or_default(), trail.ticks.recent());
        health.prefixes.push(scope.prefix.clone());
        health.counts += &recent.counts;
        health.seconds = recent.seconds;
        if let Some((at, failure)) = &trail.last_failure {
            let age = at.elapsed();
            if trail.is_failing() && age < FAILURE_HOLDS {
                health.down_for = Some(health.down_for.map_or(age, |other| other.min(age)));
            }
            health.failure = failure.clone().or(health.failure.take());
        }
        health.is_spared |= source.breaker != BreakerState::Closed;
        health.feed_problem = health.feed_problem.take().or(source.feed_problem.clone());
    }
    sources.into_iter().filter_map(|(name, health)| health.notice(name)).collect()
}

impl Health {
    fn notice(self, name: &str) -> Option<Notice> {
        let counts = &self.counts;
        let is_failing = counts[SourceErrors] > 0 || self.down_for.is_some();
        let (title, tone, text, advice) = if is_failing {
            let mut text = match (counts[SourceErrors], self.down_for) {
                (0, Some(age)) => format!("Its latest query failed, {} s ago.", age.as_secs()),
                (failed, _) => format!(
                    "{failed} of {} loads failed in {:.0} s.",
                    counts[SourceLoads].max(failed),
                    self.seconds
                ),
            };
            if self.is_spared {
                text += " The circuit breaker keeps loads away from it.";
            }
            let got = [
                (UnavailableReads, "an error"),
                (StaleServed, "a stale copy"),
                (FallbacksServed, "the fallback"),
            ];
            let got = got.iter().filter(|(counter, _)| counts[*counter] > 0);
            let got: Vec<_> = got.map(|(it, what)| format!("{} got {what}", counts[*it])).collect();
            if !got.is_empty() {
                text += &format!(" Of {} reads, {}.", reads(counts), sentence_list(&got));
            }
            let is_felt = counts[UnavailableReads] > 0 || self.down_for.is_some();
            let advice = "Check that it is running, and its address and password.";
            ("is failing", if is_felt { Tone::Bad } else { Tone::Warn }, text, advice)
        } else {
            self.feed_problem.as_ref()?;
            let text = "Changes in it do not reach the cache, so copies may be out of date.";
            (
                "has no working change feed",
                Tone::Warn,
                text.into(),
                "Seawall keeps trying to reconnect.",
            )
        };
        let failure = self.failure.filter(|_| is_failing);
        Some(Notice {
            subject: name.into(),
            prefixes: self.prefixes,
            cause: failure.or(self.feed_problem),
            weight: (u64::from(is_failing) + counts[SourceErrors] + counts[UnavailableReads])
                as f64,
            ..Notice::new("source", tone, title, text, advice)
        })
    }
}
