//! What the page asks for. It is the page's own, and no stable interface.

use std::sync::Arc;

use axum::{Extension, Json, extract::Query};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Watch,
    cluster::Picture,
    history::{Scope, Tick, Trail},
    incidents::Incident,
    layers::{LAYERS, reads},
    ranking::{Key, Ranking},
    spelling::show,
};
use crate::{config::Config, engine::Counter, session::Visitor};

const KEYS_SHOWN: usize = 8;

/// The namespace to chart. With none, or one that has gone, it is the whole server.
#[derive(Deserialize)]
pub(super) struct Focus {
    prefix: Option<String>,
    db: Option<u16>,
}

pub(super) async fn overview(
    Extension(watch): Extension<Arc<Watch>>,
    Extension(visitor): Extension<Arc<Visitor>>,
    Query(focus): Query<Focus>,
) -> Json<Value> {
    Json(describe(&watch, &visitor, focus))
}

fn describe(watch: &Watch, visitor: &Visitor, focus: Focus) -> Value {
    let (shared, history) = (&watch.shared, watch.history.lock());
    let judge = watch.judge.lock();
    let (memory, store) = (shared.engine.memory.report(), shared.engine.storage_report());
    let focus = focus.prefix.and_then(|prefix| history.trails.get(&Scope { prefix, db: focus.db }));
    let ticks = focus.map_or(&history.ticks, |trail| &trail.ticks);
    let sees_sources = visitor.may_run(&[b"sw.namespaces"]);
    let namespaces = history.trails.iter().map(|(scope, it)| namespace(scope, it, sees_sources));
    let findings = judge.incidents.0.iter().map(|it| incident(it, watch, visitor));
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "uptime": shared.vitals.started.elapsed().as_secs(),
        "topology": judge.topology,
        "cluster": shared.cluster.get().map(|cluster| Picture::of(cluster)),
        "connect": connect(&shared.config.load()),
        "needs_password": shared.users.default.needs_password(),
        "is_unused": !judge.service.has_had_commands() && history.keys == 0,
        "served": { "now": judge.service.recent().rates(), "ticks": judge.service.ticks },
        "clients": shared.clients.all().len(),
        "keys": history.keys,
        "resident_keys": history.resident_keys.min(history.keys),
        "memory": { "used": memory.used_bytes, "limit": memory.limit_bytes },
        "disk": store.map(|it| json!({
            "used": it.file_bytes + it.journal_bytes,
            "share": it.max_disk_bytes.map(|limit| it.live_bytes as f64 / limit as f64),
        })),
        "layers": LAYERS,
        "now": rates(&ticks.recent()),
        "ticks": ticks.0.iter().map(rates).collect::<Value>(),
        "findings": findings.collect::<Value>(),
        "namespaces": namespaces.collect::<Value>(),
        "hottest": keys(&history.hottest, visitor),
        "most_missed": keys(&history.most_missed, visitor),
    })
}

fn connect(config: &Config) -> Value {
    json!({ "port": config.port, "tls_port": config.tls_port, "socket": config.unixsocket.as_ref().map(|it| it.to_string_lossy()) })
}

/// As it is now, or once it has ended as it was at its worst.
fn incident(incident: &Incident, watch: &Watch, visitor: &Visitor) -> Value {
    let notice = incident.current.as_ref().unwrap_or(&incident.peak);
    let is_of_source = notice.kind == "source";
    let sees_cause =
        if is_of_source { visitor.may_run(&[b"sw.namespaces"]) } else { visitor.is_unrestricted() };
    let title = match is_of_source {
        true if sees_cause => format!("The source {} {}", notice.subject, notice.title),
        true => format!("A source {}", notice.title),
        false => notice.title.clone(),
    };
    let began = (incident.began - watch.shared.vitals.started).as_secs();
    json!({
        "id": format!("{} {began}", notice.kind),
        "pattern": notice.kind,
        "prefixes": notice.prefixes,
        "is_current": incident.current.is_some(),
        "seconds_ago": incident.seen.elapsed().as_secs(),
        "seconds": (incident.seen - incident.began).as_secs(),
        "finding": {
            "tone": notice.tone,
            "title": title,
            "text": notice.text,
            "advice": notice.advice,
            "cause": notice.cause.as_ref().filter(|_| sees_cause),
        },
    })
}

/// What has no value, such as the hit ratio of no reads, is NaN and so becomes null.
fn rates(tick: &Tick) -> Value {
    let rate = |count: u64| (count as f64 / tick.seconds * 100.0).round() / 100.0;
    json!({
        "reads": rate(reads(&tick.counts)),
        "hit_ratio": tick.counts[Counter::Hits] as f64 / reads(&tick.counts) as f64,
        "answers": tick.answers.map(rate),
        "loads": rate(tick.counts[Counter::SourceLoads]),
        "latency": tick.query_seconds / tick.queries as f64,
    })
}

fn namespace(scope: &Scope, trail: &Trail, sees_sources: bool) -> Value {
    let report = &trail.latest;
    json!({
        "prefix": scope.prefix,
        "db": scope.db,
        "now": rates(&trail.ticks.recent()),
        "memory": report.memory_bytes,
        "null_entries": report.null_entries,
        "source": report.source.as_ref().map(|source| json!({
            "name": sees_sources.then_some(&source.name),
            "problem": (source.failure.as_ref().filter(|_| !trail.has_recovered).map(ToString::to_string))
                .or(source.feed_problem.clone())
                .filter(|_| sees_sources),
            "is_failing": trail.is_failing(),
            "breaker": source.breaker.name(),
            "feed": source.feed,
            "filter": source.filter.map(|filter| json!({
                "answers": source.filter_trusted,
                "fill": filter.ids as f64 / filter.capacity as f64,
                "false_positives": filter.false_positive_rate,
            })),
        })),
    })
}

/// Null for a visitor who may not list keys, and else those that they may read.
fn keys(ranking: &Ranking, visitor: &Visitor) -> Option<Value> {
    // The start of a key may match a pattern that the whole does not.
    let may_read = |key: &Key| match key.is_cut {
        true => visitor.is_unrestricted(),
        false => visitor.may_run(&[b"get", &key.bytes]),
    };
    let shown = ranking.keys().filter(|(key, _)| may_read(key)).take(KEYS_SHOWN).map(
        |(key, rate)| json!({ "db": key.db, "key": show(&key.bytes), "cut": key.is_cut, "rate": rate }),
    );
    visitor.may_run(&[b"scan", b"0"]).then(|| shown.collect())
}
