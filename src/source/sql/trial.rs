//! What `--check-config` finds out about a namespace, beyond whether it can load.

use std::{sync::LazyLock, time::Duration};

use regex::Regex;

use super::{
    Dialect, Fault, Purpose, SqlSource, comma_list, key::Tuple, owned, plan::Answers, quote,
    quote_table, within,
};
use crate::source::{Advice, Lookup, Shape};

const PATIENCE: Duration = Duration::from_secs(10);
/// The ids that are tried are the commonest among so many rows of each table.
const SAMPLED_ROWS: usize = 10_000;
const SAMPLED_IDS: usize = 10;

/// What goes wrong here is left to the trial of the feed and of a load, which name it.
pub(super) async fn advise<D: Dialect>(source: &SqlSource<D>, lookup: &Lookup) -> Advice {
    let of_feed = async {
        let (server, mut connection) = source.feed_servers.connect(Purpose::Feed).await?;
        server.advise(&mut connection, lookup).await
    };
    let mut advice = within(PATIENCE, of_feed).await.unwrap_or_default();
    if let Some(query) = lookup.query.as_ref().filter(|_| lookup.shape != Shape::Rows) {
        let sampling = async {
            let mut lease = source.lease(Purpose::Lookups).await?;
            let id = id_with_several_rows::<D>(lease.connection(), lookup, query).await;
            lease.finish(id)
        };
        if let Ok(Some(id)) = within(PATIENCE, sampling).await {
            advice.notes.push(format!(
                "the query returns several rows for the id {id:?}, and only the first is served; \
                 set shape = \"rows\", or add ORDER BY and LIMIT 1"
            ));
        }
    }
    advice
}

async fn id_with_several_rows<D: Dialect>(
    connection: &mut D::Connection,
    lookup: &Lookup,
    query: &str,
) -> Result<Option<String>, Fault> {
    let selection = D::select(connection, lookup).await?;
    let mut ids = vec![Vec::new()];
    let columns = compared_columns(query, selection.key.0.len());
    for table in D::tables_read(connection, query).await? {
        let known = D::outline(connection, &table).await?.columns;
        let find = |name: &String| known.iter().find(|known| known.eq_ignore_ascii_case(name));
        let names = columns.iter().map(|name| Some(quote(find(name)?, D::QUOTE)));
        let Some(names) = names.collect::<Option<Vec<_>>>().filter(|it| !it.is_empty()) else {
            continue;
        };
        let (names, table) = (comma_list(names), quote_table(&table, D::QUOTE));
        let commonest = format!(
            "SELECT {names} FROM (SELECT {names} FROM {table} LIMIT {SAMPLED_ROWS}) sample
             GROUP BY {names} ORDER BY count(*) DESC LIMIT {SAMPLED_IDS}"
        );
        let mut found = |parts: Tuple<'_>| ids.extend(selection.key.ids(&owned(&parts)).pop());
        D::list(connection, &commonest, &mut found).await?;
    }
    // The empty id comes last, since only a query without parameters is sure to take it.
    for id in ids.iter().rev() {
        let Ok(Some(tuple)) = selection.key.read(id) else { continue };
        let (tuples, mut answers) = ([tuple], Answers::new(lookup.shape));
        D::fetch(connection, &selection, &tuples, &mut |record| answers.add(record)).await?;
        if answers.records(&tuples[0]).len() > 1 {
            return Ok(Some(String::from_utf8_lossy(id).into_owned()));
        }
    }
    Ok(None)
}

/// The column that each of the `count` parameters seems to be compared with. Empty if one has none.
fn compared_columns(query: &str, count: usize) -> Vec<String> {
    static COMPARISON: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(\w+)["`)\s]*=\s*(?:\w+\s*\(\s*)*(?:\$(\d+)|\?)"#).expect("a valid pattern")
    });
    let found: Vec<_> = COMPARISON.captures_iter(query).zip(1..).collect();
    let column = |wanted: usize| {
        let mut found = found.iter();
        let number = |it: &regex::Captures<'_>| it.get(2)?.as_str().parse().ok();
        found
            .find(|(it, place)| number(it).unwrap_or(*place) == wanted)
            .map(|it| it.0[1].to_owned())
    };
    (1..=count).map(column).collect::<Option<_>>().unwrap_or_default()
}
