//! What operators are shown of the shield. Nothing here changes or counts anything.

use std::time::Duration;

use super::{ActiveNamespace, Age, BreakerState, Timings, is_of_definition, watch::FeedState};
use crate::{
    base::Error,
    bloom::FilterReport,
    engine::{Counters, Engine},
    flight::Loader,
    keyspace::{Db, DbShard, Entry, State},
};

#[derive(Clone, Debug, Default)]
pub(crate) struct NamespaceReport {
    pub(crate) prefix: String,
    pub(crate) db: u16,
    pub(crate) counters: Counters,
    pub(crate) memory_bytes: u64,
    pub(crate) null_entries: u64,
    pub(crate) null_bytes: u64,
    pub(crate) source: Option<SourceReport>,
}

#[derive(Clone, Debug)]
pub(crate) struct SourceReport {
    pub(crate) name: String,
    pub(crate) breaker: BreakerState,
    pub(crate) queued_loads: usize,
    /// Why the latest query failed, if it did.
    pub(crate) failure: Option<Error>,
    /// `none`, `starting`, `live` or `broken`.
    pub(crate) feed: &'static str,
    pub(crate) feed_problem: Option<String>,
    /// How old the latest moment is up to which all changes are applied.
    pub(crate) feed_lag: Option<Duration>,
    pub(crate) filter: Option<FilterReport>,
    /// The filter may answer "absent".
    pub(crate) filter_trusted: bool,
    pub(crate) timings: Timings,
}

impl BreakerState {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Open => "open",
            Self::HalfOpen => "half-open",
        }
    }
}

fn source_report(namespace: &ActiveNamespace) -> Option<SourceReport> {
    let source = namespace.policy.source.as_ref()?;
    let status = namespace.load_queue.as_ref().map(|load_queue| load_queue.status(namespace));
    let (breaker, queued_loads, failure) = status.unwrap_or((BreakerState::Closed, 0, None));
    let (feed, feed_problem, feed_lag) = match namespace.watch.lock().state.clone() {
        FeedState::None => ("none", None, None),
        FeedState::Starting => ("starting", None, None),
        FeedState::Live(applied) => ("live", None, Some(applied.elapsed())),
        FeedState::Broken(reason) | FeedState::Missing(reason) => ("broken", Some(reason), None),
    };
    let (name, filter, filter_trusted) =
        (source.server.name.clone(), namespace.filter.report(), namespace.trusts_filter());
    Some(SourceReport {
        name,
        breaker,
        queued_loads,
        failure,
        feed,
        feed_problem,
        feed_lag,
        filter,
        filter_trusted,
        timings: *namespace.timings.lock(),
    })
}

impl Engine {
    /// Takes each shard's lock in turn, so the caller must hold none.
    pub(crate) fn namespace_reports(&self) -> Vec<NamespaceReport> {
        let active = self.shield.active.load();
        let mut reports: Vec<_> = (active.iter())
            .map(|namespace| NamespaceReport {
                prefix: namespace.policy.name(),
                db: namespace.policy.db,
                counters: Counters::default(),
                memory_bytes: 0,
                null_entries: 0,
                null_bytes: 0,
                source: source_report(namespace),
            })
            .collect();
        for shard in self.shards.iter().filter(|_| !active.is_empty()) {
            let shard = shard.lock();
            for ((report, namespace), held) in
                reports.iter_mut().zip(active.iter()).zip(&shard.namespaces)
            {
                let db_shard = &shard.db_shards[namespace.db.index()];
                report.counters += &held.counters;
                report.memory_bytes += db_shard.bytes_under(&namespace.quota);
                for (_, entries, bytes) in
                    db_shard.nulls().usage().filter(|(group, ..)| *group == namespace.null_group)
                {
                    report.null_entries += entries as u64;
                    report.null_bytes += bytes as u64;
                }
            }
        }
        reports
            .sort_by(|first, second| (first.db, &first.prefix).cmp(&(second.db, &second.prefix)));
        reports
    }

    /// How many sources are being spared.
    pub(crate) fn breakers_open(&self) -> usize {
        let active = self.shield.active.load();
        let open = active.iter().filter_map(|it| {
            it.load_queue.as_ref().filter(|queue| queue.status(it).0 != BreakerState::Closed)
        });
        open.map(std::sync::Arc::as_ptr).collect::<std::collections::HashSet<_>>().len()
    }

    /// The memory of the namespaces' filters.
    pub(in crate::engine) fn shield_bytes(&self) -> u64 {
        self.shield
            .active
            .load()
            .iter()
            .filter_map(|it| it.filter.report())
            .map(|it| it.bytes as u64)
            .sum()
    }

    /// What each layer would say of a read of `key`, in the order they are asked, and last which
    /// one would answer. The caller must hold no shard lock.
    pub(crate) fn explain(&self, db: Db, key: &[u8]) -> Vec<(&'static str, String)> {
        let (hash, now) = (self.hash(key), self.now());
        let shard = self.shards.of(hash).lock();
        let namespace = shard.namespace_of(db, key).map(|at| &*shard.namespaces[at].active);
        let (db_shard, source) = (
            &shard.db_shards[db.index()],
            namespace.filter(|it| it.load_queue.is_some()).and_then(source_report),
        );
        let slot = db_shard.find(hash, key);
        let layers = [
            ("validation", explain_validation(namespace, key)),
            ("memory", explain_memory(self, slot.map(|slot| db_shard.entry(slot)), namespace, now)),
            (
                "null_entry",
                match db_shard.nulls().get(key).filter(|null| null.until >= now) {
                    Some(null) => (
                        null.declared || source.is_none(),
                        format!("absent for {} ms more", null.until - now),
                    ),
                    None => (false, "none".into()),
                },
            ),
            ("load", explain_load(db_shard, key)),
            (
                "store",
                match (self.is_durable(), slot.is_none() && self.may_be_stored(db_shard, hash)) {
                    (false, _) => (source.is_none(), "none: memory-only".into()),
                    (true, true) => (true, "may hold it, and would be read".into()),
                    (true, false) => (source.is_none(), "would not be read".into()),
                },
            ),
            (
                "filter",
                match namespace
                    .filter(|it| it.filters(self, key))
                    .and_then(|it| Some((it.filter.may_contain(hash, false)?, it.trusts_filter())))
                {
                    None => (false, "none".into()),
                    Some((true, _)) => (false, "may exist".into()),
                    Some((false, true)) => (true, "absent".into()),
                    Some((false, false)) => {
                        (false, "not listed, which only makes it wait longer".into())
                    }
                },
            ),
            (
                "source",
                match source {
                    Some(source) => (
                        true,
                        format!(
                            "{}, breaker {}, feed {}",
                            source.name,
                            source.breaker.name(),
                            source.feed
                        ),
                    ),
                    None => (false, "none".into()),
                },
            ),
        ];
        let answered_by =
            layers.iter().find(|(_, (answers, _))| *answers).map_or("store", |(layer, _)| layer);
        let name = namespace.map_or("none".into(), |namespace| namespace.policy.name());
        let findings = layers.into_iter().map(|(layer, (_, finding))| (layer, finding));
        [("namespace", name)]
            .into_iter()
            .chain(findings)
            .chain([("answered_by", answered_by.into())])
            .collect()
    }
}

/// Whether the layer would answer, and what it says.
type Finding = (bool, String);

fn explain_validation(namespace: Option<&ActiveNamespace>, key: &[u8]) -> Finding {
    match namespace.and_then(|namespace| namespace.rule_broken_by(key, true)) {
        Some(rule) => (true, format!("absent: the id breaks {rule}")),
        None => (false, "passes".into()),
    }
}

fn explain_memory(
    engine: &Engine,
    entry: Option<&Entry>,
    namespace: Option<&ActiveNamespace>,
    now: u64,
) -> Finding {
    let live =
        |entry: &&Entry| !entry.is(State::TOMBSTONE) && entry.deadline().is_none_or(|at| at >= now);
    let Some(entry) = entry.filter(live) else { return (false, "not there".into()) };
    let Some(copy) = entry.meta().copy() else { return (true, "an owned key".into()) };
    let plain_age = if now > copy.until { Age::Stale } else { Age::Fresh };
    let meta = entry.meta();
    if !is_of_definition(namespace, entry.key(), &meta)
        || engine.is_purged(&meta)
        || namespace.is_some_and(|it| copy.provenance.began < it.purged_at())
    {
        return (false, "a void copy".into());
    }
    match namespace.map_or(plain_age, |it| it.age(&meta, now)) {
        Age::Fresh if copy.until == u64::MAX => {
            (true, "a copy that the application has set".into())
        }
        Age::Fresh | Age::Ageing => {
            (true, format!("a copy, fresh for {} ms more", copy.until - now))
        }
        Age::Stale => (true, "a stale copy, which would be served and reloaded".into()),
        Age::LastResort => {
            (false, "an old copy, which would be served only if its reload failed".into())
        }
        Age::Unwatched => {
            (false, "a copy from before a gap in the feed, which would be reloaded first".into())
        }
    }
}

fn explain_load(db_shard: &DbShard, key: &[u8]) -> Finding {
    match db_shard
        .flights
        .get(key)
        .filter(|flight| flight.outcome().is_none())
        .map(|flight| flight.loader)
    {
        Some(Loader::Store) => (true, "in flight from the store".into()),
        Some(Loader::Source) => (true, "in flight from the source".into()),
        Some(Loader::Lease { .. }) => (false, "leased to a client".into()),
        None => (false, "none".into()),
    }
}
