//! `/metrics`, in Prometheus's text format. Everything is read when it is asked for.

use std::{fmt, sync::Arc, time::Duration};

use axum::{Extension, http::header::CONTENT_TYPE, response::IntoResponse};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text},
    metrics::MetricType,
    registry::Registry,
};

use super::{
    Failure, Watch,
    cluster::Picture,
    history::{Scope, scopes},
    layers::{LAYERS, reads},
    unavailable,
    verdict::Pattern,
};
use crate::{
    base::slots::SLOTS,
    engine::{BreakerState, Counter, Histogram, NamespaceReport, Statistics, Timings},
    session::{Event, SPECS, Shared},
};

/// A finding stays in the metrics for this long, so that no scrape misses a short one.
const FINDING_LINGERS: Duration = Duration::from_secs(60);

pub(super) async fn scrape(
    Extension(watch): Extension<Arc<Watch>>,
) -> Result<impl IntoResponse, Failure> {
    let encoded = watch.report(|watch| {
        let (mut registry, mut text) = (Registry::with_prefix("seawall"), String::new());
        registry.register_collector(Box::new(Scrape(watch.clone())));
        prometheus_text::encode(&mut text, &registry).map(|()| text)
    });
    let text = encoded.await?.map_err(|_| unavailable("cannot encode the metrics"))?;
    Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text))
}

struct Scrape(Arc<Watch>);

impl fmt::Debug for Scrape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Scrape")
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (out, shared) = (&mut Output(encoder), &self.0.shared);
        let totals = shared.engine.shards.statistics();
        let reports = scopes(&shared.engine, &totals);
        let reports: Vec<_> = reports.iter().map(|(scope, it)| (labels(scope), it)).collect();
        namespaces(out, &reports, shared.engine.memory.report().used_bytes)?;
        sources(out, &reports)?;
        traffic(out, &self.0)?;
        server(out, shared, &totals)?;
        cluster(out, &self.0)?;
        commands(out, shared)
    }
}

type Labels = Vec<(&'static str, String)>;

fn labels(scope: &Scope) -> Labels {
    let db = scope.db.map_or("all".into(), |db| db.to_string());
    let db = (scope.db != Some(0)).then_some(("db", db));
    [("namespace", scope.prefix.clone())].into_iter().chain(db).collect()
}

fn and(mut labels: Labels, name: &'static str, value: &str) -> Labels {
    labels.push((name, value.into()));
    labels
}

/// The value of one series.
trait Figure {
    const TYPE: MetricType;
    fn encode(&self, encoder: &mut MetricEncoder) -> fmt::Result;
}

struct Count(u64);

struct Distribution {
    seconds: f64,
    count: u64,
    buckets: Vec<(f64, u64)>,
}

impl Figure for f64 {
    const TYPE: MetricType = MetricType::Gauge;
    fn encode(&self, encoder: &mut MetricEncoder) -> fmt::Result {
        encoder.encode_gauge(self)
    }
}

impl Figure for Count {
    const TYPE: MetricType = MetricType::Counter;
    fn encode(&self, encoder: &mut MetricEncoder) -> fmt::Result {
        encoder.encode_counter::<NoLabelSet, _, u64>(&self.0, None)
    }
}

impl Figure for Distribution {
    const TYPE: MetricType = MetricType::Histogram;
    fn encode(&self, encoder: &mut MetricEncoder) -> fmt::Result {
        encoder.encode_histogram::<NoLabelSet>(self.seconds, self.count, &self.buckets, None)
    }
}

struct Output<'a>(DescriptorEncoder<'a>);

type Reports<'a> = [(Labels, &'a NamespaceReport)];

impl Output<'_> {
    fn family<F: Figure>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, F)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, F::TYPE)?;
        series
            .into_iter()
            .try_for_each(|(labels, it)| it.encode(&mut family.encode_family(&labels)?))
    }

    fn one<F: Figure>(&mut self, name: &str, help: &str, figure: F) -> fmt::Result {
        figure.encode(&mut self.0.encode_descriptor(name, help, None, F::TYPE)?)
    }

    /// A series for each namespace that has the figure.
    fn each<F: Figure>(
        &mut self,
        reports: &Reports,
        name: &str,
        help: &str,
        figure: impl Fn(&NamespaceReport) -> Option<F>,
    ) -> fmt::Result {
        let series = reports.iter().filter_map(|(labels, it)| Some((labels.clone(), figure(it)?)));
        self.family(name, help, series)
    }
}

fn ratio(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

fn flag(is_set: bool) -> f64 {
    f64::from(u8::from(is_set))
}

#[rustfmt::skip]
fn namespaces(out: &mut Output, reports: &Reports, used_bytes: u64) -> fmt::Result {
    for &counter in Counter::ALL {
        out.each(reports, counter.name(), counter.help(), |it| Some(Count(it.counters[counter])))?;
    }
    out.each(reports, "hit_ratio", "The share of reads that found their key, since the start.",
        |it| Some(ratio(it.counters[Counter::Hits], reads(&it.counters))))?;
    out.each(reports, "namespace_memory_bytes", "Memory that the namespace takes.",
        |it| Some(it.memory_bytes as f64))?;
    out.each(reports, "null_entries", "Absences that are remembered.", |it| Some(it.null_entries as f64))?;
    out.each(reports, "null_bytes", "Memory that null entries take.", |it| Some(it.null_bytes as f64))?;
    out.each(reports, "null_memory_ratio", "Null entries' share of all the memory in use.",
        |it| Some(ratio(it.null_bytes, used_bytes)))
}

#[rustfmt::skip]
fn sources(out: &mut Output, reports: &Reports) -> fmt::Result {
    let mut timing = |name, help, pick: fn(&Timings) -> Histogram| {
        out.each(reports, name, help, |it| {
            let times = pick(&it.source.as_ref()?.timings);
            Some(Distribution { seconds: times.seconds, count: times.count, buckets: times.buckets() })
        })
    };
    timing("source_query_seconds", "Queries to the source, each for one key or many.", |it| it.query)?;
    timing("load_wait_seconds", "How long the first reader of a key waited for its load.", |it| it.load_wait)?;
    timing("refresh_lag_seconds", "From finding that a copy is due to the end of its reload.", |it| it.refresh_lag)?;
    out.each(reports, "source_queued_loads", "Loads that wait for the source, of all its namespaces.",
        |it| Some(it.source.as_ref()?.queued_loads as f64))?;
    out.each(reports, "breaker_state", "The circuit breaker: 0 closed, 1 half-open, 2 open.", |it| {
        Some(match it.source.as_ref()?.breaker {
            BreakerState::Closed => 0.0,
            BreakerState::HalfOpen => 1.0,
            BreakerState::Open => 2.0,
        })
    })?;
    out.each(reports, "feed_up", "Whether the change feed is live, where there is one.",
        |it| it.source.as_ref().filter(|it| it.feed != "none").map(|it| flag(it.feed_lag.is_some())))?;
    out.each(reports, "feed_lag_seconds", "The age of the moment up to which all changes are applied.",
        |it| Some(it.source.as_ref()?.feed_lag?.as_secs_f64()))?;
    out.each(reports, "filter_answering", "Whether the filter may answer that a key is absent.",
        |it| Some(flag(it.source.as_ref()?.filter_trusted)))?;
    out.each(reports, "filter_fill_ratio", "Ids in the filter, as a share of its capacity.",
        |it| it.source.as_ref()?.filter.map(|filter| ratio(filter.ids, filter.capacity)))?;
    out.each(reports, "filter_false_positive_ratio", "The measured share of absent keys that got past the filter.", |it| {
        let passed = it.counters[Counter::FilterFalsePositives];
        match &it.source {
            Some(source) => source.filter.map(|filter| filter.false_positive_rate),
            None => Some(ratio(passed, passed + it.counters[Counter::FilterRejects])),
        }
    })
}

/// What only the history knows.
fn traffic(out: &mut Output, watch: &Watch) -> fmt::Result {
    let history = watch.history.lock();
    let answers = history.trails.iter().flat_map(|(scope, trail)| {
        let layers = LAYERS.iter().zip(trail.total.answers);
        layers.map(|(layer, count)| (and(labels(scope), "layer", layer), Count(count)))
    });
    out.family("answers", "Reads, by the layer that answered them.", answers)?;
    let patterns = history.trails.iter().flat_map(|(scope, trail)| {
        Pattern::ALL.map(|pattern| {
            let seen = trail.findings.get(&pattern).map(|(_, seen)| seen.elapsed());
            let is_recent = seen.is_some_and(|ago| ago < FINDING_LINGERS);
            (and(labels(scope), "pattern", pattern.name()), flag(is_recent))
        })
    });
    out.family("traffic_pattern", "Whether traffic looked like this in the last minute.", patterns)
}

#[rustfmt::skip]
fn server(out: &mut Output, shared: &Shared, totals: &Statistics) -> fmt::Result {
    let version = and(Labels::new(), "version", env!("CARGO_PKG_VERSION"));
    out.family("build_info", "The release that is running.", [(version, 1.0)])?;
    out.one("uptime_seconds", "Time since the start.", shared.vitals.started.elapsed().as_secs_f64())?;
    out.one("connected_clients", "Open connections.", shared.clients.all().len() as f64)?;

    let memory = shared.engine.memory.report();
    out.one("memory_used_bytes", "Memory of keys, tables, filters and null entries.", memory.used_bytes as f64)?;
    out.one("memory_limit_bytes", "maxmemory, or its default.", memory.limit_bytes as f64)?;
    out.one("memory_dirty_bytes", "Memory of changes that only the journal has.", memory.dirty_bytes as f64)?;
    out.one("keys", "Keys in memory and on disk.", shared.engine.shards.key_count() as f64)?;
    out.one("resident_keys", "Keys in memory.", totals.resident_keys as f64)?;

    if let Some(store) = shared.engine.storage_report() {
        out.one("store_live_bytes", "The size of what the store holds.", store.live_bytes as f64)?;
        out.one("store_file_bytes", "The size of the store's files.", store.file_bytes as f64)?;
        if let Some(limit) = store.max_disk_bytes {
            out.one("store_limit_bytes", "maxdisk, or its default.", limit as f64)?;
        }
        out.one("store_filter_fill_ratio", "Keys in the store's filter, as a share of its capacity.",
            ratio(totals.filter_keys, totals.filter_capacity))?;
        out.one("store_refusing_writes", "Whether writes that add data are refused.", flag(store.refusal.is_some()))?;
        out.one("store_damaged", "Whether damage was found in the store.", flag(store.damage.is_some()))?;
        out.one("store_checkpoints", "Checkpoints that ended.", Count(store.checkpoints))?;
        out.one("store_compactions", "Compactions that ended.", Count(store.compactions))?;
        out.one("journal_bytes", "What a recovery would replay.", store.journal_bytes as f64)?;
        out.one("journal_unsynced_bytes", "What a power cut now could cost.", store.unsynced_bytes as f64)?;
    }

    let replication = shared.replication.standing();
    if let Some(is_up) = replication.link_up {
        out.one("replication_link_up", "Whether this replica is following its primary.", flag(is_up))?;
    }
    out.one("replication_offset_bytes", "The position in the replication stream.", replication.offset as f64)?;
    out.one("replication_replicas", "Connected replicas.", replication.replicas as f64)?;
    out.one("replication_lag_bytes", "What the slowest replica has not acknowledged.", replication.lag_bytes as f64)
}

/// Only this node has series of its own, so that a cluster's series grow in step with its nodes.
#[rustfmt::skip]
fn cluster(out: &mut Output, watch: &Watch) -> fmt::Result {
    let Some(picture) = watch.shared.cluster.get().map(|cluster| Picture::of(cluster)) else { return Ok(()) };
    let label = |name, value: &str| and(Labels::new(), name, value);
    let role = |is_primary| label("role", if is_primary { "primary" } else { "replica" });
    let own = picture.own();
    out.family("cluster_node_info", "This node's id, shard and role.",
        own.map(|it| (and(and(role(it.is_primary), "node", &it.id), "shard", &it.shard), 1.0)))?;
    out.one("cluster_serving", "Whether this node answers for its shard's slots.", flag(picture.hindrance.is_none()))?;
    out.one("cluster_shard_slots", "The slots of this node's shard.", own.map_or(0, |it| it.slots) as f64)?;
    out.one("cluster_shard_successors", "The replicas of this node's shard that could take over.",
        own.map_or(0, |it| picture.successors(&it.shard)) as f64)?;
    out.family("cluster_etcd_up", "Whether etcd answers this node.", picture.etcd_is_up.map(|it| (Labels::new(), flag(it))))?;
    out.one("cluster_epoch", "The changes in this node's map.", picture.epoch as f64)?;

    let nodes = [true, false].into_iter().flat_map(|is_primary| [(is_primary, true, "up"), (is_primary, false, "down")]);
    out.family("cluster_nodes", "The cluster's nodes, as this one sees them.", nodes.map(|(is_primary, is_up, state)| {
        let such = picture.members.iter().filter(|it| (it.is_primary, it.is_up) == (is_primary, is_up));
        (and(role(is_primary), "state", state), such.count() as f64)
    }))?;
    let (down, unassigned) = (picture.lost_primaries().map(|it| it.slots).sum(), picture.unassigned_slots);
    let slots = [("up", SLOTS - down - unassigned), ("down", down), ("unassigned", unassigned)];
    out.family("cluster_slots", "The cluster's slots, by the state of their primary.",
        slots.map(|(state, count)| (label("state", state), count as f64)))?;

    out.one("cluster_moves", "Moves of slots that are running in the cluster.", picture.moves.len() as f64)?;
    let progress = |pick: fn((u64, u64)) -> u64| picture.moves.iter().filter_map(move |it| {
        Some((and(and(label("move", &it.id), "from", &it.from), "to", &it.to), pick(it.progress?) as f64))
    });
    out.family("cluster_move_keys", "Keys that a running move has copied.", progress(|(keys, _)| keys))?;
    out.family("cluster_move_expected_keys", "An estimate of all that it has to copy.", progress(|(_, all)| all))?;
    out.one("cluster_failed_moves", "Moves of slots that this node has seen fail.", Count(watch.judge.lock().failed_moves.count))
}

fn commands(out: &mut Output, shared: &Shared) -> fmt::Result {
    let totals = shared.observed.statistics.totals();
    for (name, help, event) in [
        ("connections", "Connections that were accepted.", Event::Connection),
        ("rejected_connections", "Connections that were turned away.", Event::RejectedConnection),
        ("received_bytes", "Bytes from clients.", Event::InputByte),
        ("sent_bytes", "Bytes to clients.", Event::OutputByte),
        ("error_replies", "Replies that were errors.", Event::ErrorReply),
        ("failed_logins", "Wrong names or passwords.", Event::DeniedAuth),
    ] {
        out.one(name, help, Count(totals.of(event)))?;
    }
    // Every fourfold step from about a microsecond to about a second.
    let is_bound = |nanos: u64| (10..=30).step_by(2).any(|power| nanos == 1 << power);
    let series = totals.commands.iter().map(|(id, command)| {
        let bounds = command.cumulative().filter(|(nanos, _)| is_bound(*nanos));
        let buckets = bounds.scan(0, |before, (nanos, calls)| {
            Some((nanos as f64 / 1e9, calls - std::mem::replace(before, calls)))
        });
        let (seconds, count) = (command.nanos as f64 / 1e9, command.calls());
        let labels = and(Labels::new(), "command", &SPECS[*id].name);
        (labels, Distribution { seconds, count, buckets: buckets.collect() })
    });
    out.family("command_seconds", "The time that commands ran, without their waits.", series)
}
