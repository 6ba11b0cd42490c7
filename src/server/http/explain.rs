//! Explains a key: what each layer would say of it, and the conclusion in plain words.

use std::sync::Arc;

use axum::{Extension, Json, extract::Query, http::StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Failure, Watch, guard::forbidden, spelling};
use crate::{
    base::Error,
    engine::{Engine, Intent},
    keyspace::{Db, Summary},
    session::Visitor,
};

#[derive(Deserialize)]
pub(super) struct Question {
    key: String,
    #[serde(default)]
    db: i64,
}

pub(super) async fn answer(
    Extension(watch): Extension<Arc<Watch>>,
    Extension(visitor): Extension<Arc<Visitor>>,
    Query(question): Query<Question>,
) -> Result<Json<Value>, Failure> {
    let wrong = |reason: &str| (StatusCode::BAD_REQUEST, format!("{reason}\n"));
    let key = spelling::parse(&question.key)
        .ok_or_else(|| wrong("a key that starts with a quote must end with one"))?;
    let db = watch.shared.engine.db(question.db).ok_or_else(|| wrong("there is no such db"))?;
    for command in ["sw.explain", "type", "pttl"] {
        if !visitor.may_run(&[command.as_bytes(), &key]) {
            let command = command.to_uppercase();
            return Err(forbidden(&format!("this user may not run {command} on this key")));
        }
    }
    if question.db != 0 && !visitor.may_run(&[b"select", question.db.to_string().as_bytes()]) {
        return Err(forbidden("this user may not run SELECT"));
    }
    // It would wait for the script, and keep a turn from the other reports meanwhile.
    if watch.shared.scripting.busy.is_set() {
        return Err(super::unavailable("a script is running; ask again when it has ended"));
    }
    watch.report(move |watch| Json(explain(&watch.shared.engine, db, &key))).await
}

fn explain(engine: &Engine, db: Db, key: &[u8]) -> Value {
    let (layers, is_in_memory) = (engine.explain(db, key), engine.shards.has_value(db, key));
    let said = |layer| layers.iter().find(|(name, _)| *name == layer).map_or("", |(_, text)| text);
    let found = engine.run_blocking(db, |tx| {
        tx.begin_one(Intent::Read, key, engine.hash(key)).and_then(|()| tx.inspect_summary(key))
    });
    let conclusion = match (found, said("answered_by")) {
        _ if !engine.owns(key) => "Elsewhere: its slot belongs to another shard.".into(),
        (Ok(Some(summary)), _) => present(summary, is_in_memory, engine.now()),
        (_, "validation") => {
            "Absent: its id breaks the namespace's rules, so it cannot exist.".into()
        }
        (Err(error), _) => format!("Unknown: {}", Error::from(error)),
        (Ok(None), "null_entry") => {
            "Absent: a recent lookup found nothing, and that is remembered.".into()
        }
        (Ok(None), "filter") => "Absent: the source has no such id.".into(),
        (Ok(None), _) if said("source") != "none" => {
            "Not in the cache. A read would ask the source, which may have it.".into()
        }
        (Ok(None), _) => "Absent: there is no such key. A read gets nil.".into(),
    };
    let plainer = |(layer, text): &(&'static str, String)| match text.as_str() {
        "would not be read" if !is_in_memory => (*layer, "does not hold it".to_owned()),
        _ => (*layer, text.clone()),
    };
    let layers: Vec<_> = layers.iter().map(plainer).collect();
    json!({ "conclusion": conclusion, "layers": layers })
}

fn present(Summary { kind, meta, .. }: Summary, is_in_memory: bool, now: u64) -> String {
    let (name, place) = (kind.type_name(), if is_in_memory { "in memory" } else { "on disk" });
    let name = if name == "zset" { "sorted set" } else { name };
    let lifetime = match (meta.copy(), meta.deadline) {
        (Some(copy), _) if copy.until >= now => {
            format!("It is a copy, fresh for {} more", span(copy.until - now))
        }
        (Some(_), _) => "It is a stale copy, which a read would have reloaded".into(),
        (None, Some(deadline)) => format!("It expires in {}", span(deadline.saturating_sub(now))),
        (None, None) => "It never expires".into(),
    };
    format!("Present: a {name}, {place}. {lifetime}.")
}

fn span(millis: u64) -> String {
    let units =
        [(86_400_000, "days"), (3_600_000, "hours"), (60_000, "minutes"), (1000, "seconds")];
    let (size, unit) = units.into_iter().find(|(size, _)| millis >= 2 * size).unwrap_or((1, "ms"));
    format!("{} {unit}", (millis + size / 2) / size)
}
