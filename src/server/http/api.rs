//! What the page asks for. It is the page's own, and no stable interface.

use std::sync::Arc;

use axum::{Extension, Json, extract::Query, http::StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Failure, Watch,
    guard::forbidden,
    history::{Scope, Tick, Trail},
    layers::{LAYERS, reads},
    ranking::{Key, Ranking},
};
use crate::{base::words, config, engine::Counter, session::Visitor};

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
) -> Result<Json<Value>, Failure> {
    watch.report(move |watch| Json(describe(watch, &visitor, focus))).await
}

fn describe(watch: &Watch, visitor: &Visitor, focus: Focus) -> Value {
    let (shared, history) = (&watch.shared, watch.history.lock());
    let (memory, store) = (shared.engine.memory.report(), shared.engine.storage_report());
    let focus = focus.prefix.and_then(|prefix| history.trails.get(&Scope { prefix, db: focus.db }));
    let ticks = focus.map_or(&history.ticks, |trail| &trail.ticks);
    let sees_sources = visitor.may_run(&[b"sw.namespaces"]);
    let namespaces = history.trails.iter().map(|(scope, it)| namespace(scope, it, sees_sources));
    let findings = history.trails.iter().flat_map(|(scope, trail)| {
        trail.findings.values().map(|(finding, seen)| {
            json!({
                "prefix": scope.db.map(|_| &scope.prefix),
                "pattern": finding.pattern.name(),
                "seconds_ago": (history.taken_at - *seen).as_secs_f64(),
                "finding": finding,
            })
        })
    });
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "uptime": shared.vitals.started.elapsed().as_secs(),
        "link_up": shared.replication.standing().link_up,
        "clients": shared.clients.all().len(),
        "resident_keys": history.resident_keys,
        "memory": { "used": memory.used_bytes, "limit": memory.limit_bytes },
        "disk": store.map(|it| json!({
            "used": it.file_bytes + it.journal_bytes,
            "share": it.max_disk_bytes.map(|limit| it.live_bytes as f64 / limit as f64),
            "refuses_writes": it.refusal.is_some(),
            "damaged": it.damage.is_some(),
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
            "problem": (source.failure.as_ref().map(ToString::to_string))
                .or(source.feed_problem.clone())
                .filter(|_| sees_sources),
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

/// A key as it is, or quoted as by redis-cli if any of it would be invisible or is not text.
fn show(key: &[u8]) -> String {
    let is_visible = |it: char| it.is_alphanumeric() || it.is_ascii_graphic();
    match str::from_utf8(key) {
        Ok(text) if text.starts_with(|it| it != '"') && text.chars().all(is_visible) => text.into(),
        _ => config::quote(key),
    }
}

/// The reverse of [`show`].
fn parse(typed: &str) -> Option<Vec<u8>> {
    if !typed.starts_with('"') {
        return Some(typed.into());
    }
    let [key] = words::split(typed.as_bytes()).ok()?.try_into().ok()?;
    Some(key)
}

#[derive(Deserialize)]
pub(super) struct Question {
    key: String,
    #[serde(default)]
    db: i64,
}

pub(super) async fn explain(
    Extension(watch): Extension<Arc<Watch>>,
    Extension(visitor): Extension<Arc<Visitor>>,
    Query(question): Query<Question>,
) -> Result<Json<Value>, Failure> {
    let wrong = |reason: &str| (StatusCode::BAD_REQUEST, format!("{reason}\n"));
    let key = parse(&question.key)
        .ok_or_else(|| wrong("a key that starts with a quote must end with one"))?;
    let db = watch.shared.engine.db(question.db).ok_or_else(|| wrong("there is no such db"))?;
    if !visitor.may_run(&[b"sw.explain", &key]) {
        return Err(forbidden("this user may not run SW.EXPLAIN on this key"));
    }
    if question.db != 0 && !visitor.may_run(&[b"select", question.db.to_string().as_bytes()]) {
        return Err(forbidden("this user may not run SELECT"));
    }
    watch.report(move |watch| Json(json!(watch.shared.engine.explain(db, &key)))).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_key_is_shown_as_text_that_names_it_again() {
        assert_eq!(show("用户:<b>\\1".as_bytes()), "用户:<b>\\1");
        assert_eq!(show("a\u{202e}\n".as_bytes()), r#""a\xe2\x80\xae\n""#);
        let pairs = (0..=u16::MAX).map(|pair| pair.to_le_bytes().to_vec());
        for key in pairs.chain([Vec::new()]) {
            assert_eq!(parse(&show(&key)), Some(key));
        }
        assert_eq!((parse("\"a"), parse("\"a\" b")), (None, None));
    }
}
