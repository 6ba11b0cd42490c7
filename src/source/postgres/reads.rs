//! What a query's answers depend on.
//!
//! To prepare a query, the server locks every relation that it reads, through views and row
//! policies too. So its list of locks is the list that we need.

use std::sync::LazyLock;

use regex::Regex;
use tokio_postgres::{Client, types::Type};

use super::{
    catalog::{FIRST_USER_OID, while_prepared},
    pgoutput::Oid,
};
use crate::source::sql::{Fault, name_parts, watch::Hazards};

#[derive(Default)]
pub(super) struct Reads {
    pub tables: Vec<Relation>,
    pub views: Vec<Relation>,
    /// The names of the functions that it may call.
    pub calls: Vec<String>,
    pub hazards: Hazards,
}

pub(super) struct Relation {
    pub oid: Oid,
    pub name: String,
}

/// The transaction must have locked nothing yet.
pub(super) async fn of_query(client: &Client, query: &str) -> Result<Reads, Fault> {
    const LOCKED: &str = "SELECT DISTINCT relation FROM pg_lock_status()
        WHERE pid = pg_backend_pid() AND locktype = 'relation'";
    const RELATIONS: &str = "SELECT oid, oid::regclass::text, relkind = 'v',
            concat(CASE relkind WHEN 'v' THEN pg_get_viewdef(oid) END, ' ',
                (SELECT string_agg(pg_get_expr(polqual, polrelid), ' ') FROM pg_policy
                    WHERE polrelid = c.oid AND relrowsecurity))
        FROM pg_class c WHERE oid = ANY($1) AND relkind NOT IN ('i', 'I', 'c') ORDER BY 2";
    let locked = while_prepared(client, query, LOCKED).await?;
    let (mut reads, mut text) = (Reads::default(), query.to_owned());
    for row in client.query_typed(RELATIONS, &[(&locked, Type::OID_ARRAY)]).await? {
        let relation = Relation { oid: row.try_get(0)?, name: row.try_get(1)? };
        if row.try_get(2)? { &mut reads.views } else { &mut reads.tables }.push(relation);
        text = format!("{text}\n{}", row.try_get::<_, &str>(3)?);
    }
    reads.calls = calls(&text);
    reads.hazards = hazards(client, &reads.calls, &text).await?;
    Ok(reads)
}

/// Every name before a bracket. One too many makes a namespace coarse at worst.
fn calls(text: &str) -> Vec<String> {
    static CALL: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?s)((?:"[^"]*")+|[\w$]+)(?:\s|/\*.*?\*/|--[^\n]*)*\("#)
            .expect("a valid pattern")
    });
    let name = |written: &str| match written.starts_with('"') {
        true => name_parts(written, '"').concat(),
        false => written.to_ascii_lowercase(),
    };
    CALL.captures_iter(text).map(|call| name(&call[1])).collect()
}

/// A function that is not immutable may read any table, unless it is written in C or built in.
async fn hazards(client: &Client, calls: &[String], text: &str) -> Result<Hazards, Fault> {
    static CLOCK: LazyLock<Regex> = LazyLock::new(|| {
        let words = r"\b(?:current_(?:date|time|timestamp)|localtime|localtimestamp)\b";
        Regex::new(&format!("(?i){words}|'(?:now|today|tomorrow|yesterday)'"))
            .expect("a valid pattern")
    });
    let functions = format!(
        "SELECT proname || '()', bool_or(p.oid >= {FIRST_USER_OID} AND lanname NOT IN ('c', 'internal')
                OR proname ~ '_to_xml|^crosstab|^connectby$|^ts_(stat|rewrite)$'),
            bool_or(provolatile = 'v' OR proname ~ '^(now|age|(statement|transaction)_timestamp)$')
        FROM pg_proc p JOIN pg_language l ON l.oid = prolang
        WHERE provolatile <> 'i' AND p.oid IN (SELECT oid FROM pg_proc WHERE proname = ANY($1::name[])
            UNION SELECT oprcode FROM pg_operator
                WHERE oid >= {FIRST_USER_OID} AND strpos($2, oprname) > 0)
        GROUP BY proname ORDER BY proname"
    );
    let mut hazards = Hazards::default();
    for row in
        client.query_typed(&functions, &[(&calls, Type::TEXT_ARRAY), (&text, Type::TEXT)]).await?
    {
        if row.try_get(1)? {
            hazards.opaque.push(row.try_get(0)?);
        } else if row.try_get(2)? {
            hazards.volatile.push(row.try_get(0)?);
        }
    }
    hazards.volatile.extend(CLOCK.find(text).map(|word| word.as_str().to_owned()));
    Ok(hazards)
}
