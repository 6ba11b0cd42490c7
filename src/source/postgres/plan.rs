//! The SQL of lookups and scans. The server renders every value, so every type comes out right.

use std::pin::pin;

use bytes::Bytes;
use futures_util::{TryStreamExt, future::try_join_all};
use parking_lot::Mutex;
use tokio_postgres::{Client, types::Type};

use super::{
    Postgres,
    catalog::{self, Column, find, subquery},
    literal::{Literal, array, cells},
};
use crate::source::{
    Lookup, Row, Shape,
    sql::{
        Fault, Record, Selection, alias, and_where, comma_list,
        key::{Key, KeyColumn, KeyKind, Tuple},
        key_names, owned, quote, quote_table,
    },
};

pub(in crate::source) struct Statements {
    /// For a table it takes an array for each key column, and its rows begin with their key. The
    /// rows of a query begin with their linked columns.
    lookup: String,
    leading_columns: usize,
    /// The names of a hash's fields. Without them, the last column is the value.
    fields: Option<Vec<Bytes>>,
}

pub(super) async fn select(client: &Client, lookup: &Lookup) -> Result<Selection<Postgres>, Fault> {
    match &lookup.table {
        Some(table) => select_table(client, lookup, table).await,
        None => select_query(client, lookup, lookup.query.as_deref().unwrap_or_default()).await,
    }
}

async fn select_table(
    client: &Client,
    lookup: &Lookup,
    table: &str,
) -> Result<Selection<Postgres>, Fault> {
    let (row, table) = (alias(table, '"'), quote_table(table, '"'));
    let all = catalog::columns(client, &table).await?;
    let (mut key, mut arrays) = (Key::default(), Vec::new());
    for name in key_names(lookup, catalog::primary_key(client, &table).await?)? {
        let column = find(&all, &name)?;
        key.0.push(column.as_key());
        arrays.push(format!("${}::{}[]", key.0.len(), column.type_name));
    }
    let columns = comma_list(key.names().map(|name| of(&row, name)));
    let condition = match &arrays[..] {
        [array] => format!("{columns} = ANY({array})"),
        _ => format!("({columns}) IN (SELECT * FROM unnest({}))", arrays.join(", ")),
    } + &and_where(lookup);
    let (payload, fields) = payload(lookup, &row, &all)?;
    let texts = comma_list(key.names().map(|name| log_text(&row, name)));
    let lookup = format!("SELECT {texts}, {payload} FROM {table} WHERE {condition}");
    // Rows that fail `where` are listed too, so that an UPDATE never brings a new id.
    let scan = Some(format!("SELECT {columns} FROM {table}"));
    let statements = Statements { lookup, leading_columns: key.0.len(), fields };
    Ok(Selection { key, is_exact: true, scan, statements })
}

async fn select_query(
    client: &Client,
    lookup: &Lookup,
    query: &str,
) -> Result<Selection<Postgres>, Fault> {
    let (parameters, all) = catalog::describe(client, query).await?;
    let key = Key(parameters.iter().map(Column::as_key).collect());
    let is_exact =
        key.0.iter().all(|it| matches!(it.kind, KeyKind::Integer { .. } | KeyKind::Uuid));
    let (payload, fields) = payload(lookup, "t", &all)?;
    let links = lookup.linked_columns().map(|name| Ok(log_text("t", &find(&all, name)?.name)));
    let links = links.collect::<Result<Vec<_>, Fault>>()?;
    let leading_columns = links.len();
    // The second row is for `--check-config`, which names a query that has one.
    let limit = if lookup.shape == Shape::Rows { "" } else { " LIMIT 2" };
    let columns = comma_list(links.into_iter().chain([payload]));
    let lookup = format!("SELECT {columns} FROM {} t{limit}", subquery(query));
    Ok(Selection {
        key,
        is_exact,
        scan: None,
        statements: Statements { lookup, leading_columns, fields },
    })
}

/// The expressions that make the value of `row`, and the names of a hash's fields.
fn payload(
    lookup: &Lookup,
    row: &str,
    all: &[Column],
) -> Result<(String, Option<Vec<Bytes>>), Fault> {
    let bytes_of =
        |column: &Column| of(row, &column.name) + if column.is_bytea { "" } else { "::text" };
    if let Some(name) = &lookup.value {
        return Ok((bytes_of(find(all, name)?), None));
    }
    let is_hash = lookup.shape == Shape::Hash;
    let chosen: Vec<&Column> = match &lookup.columns.0[..] {
        [] if !is_hash => return Ok((format!("row_to_json({row}.*)::text"), None)),
        [] => all.iter().collect(),
        names => names.iter().map(|name| find(all, name)).collect::<Result<_, _>>()?,
    };
    if is_hash {
        let names = chosen.iter().map(|column| column.name.clone().into()).collect();
        return Ok((comma_list(chosen.into_iter().map(bytes_of)), Some(names)));
    }
    let columns = comma_list(chosen.iter().map(|column| of(row, &column.name)));
    Ok((format!("(SELECT row_to_json(r.*)::text FROM (SELECT {columns}) r)"), None))
}

/// An unnamed statement takes one round trip, and is planned for its very ids. Those of a query,
/// one for each id, are pipelined.
pub(super) async fn fetch(
    client: &Client,
    selection: &Selection<Postgres>,
    tuples: &[Tuple<'_>],
    found: &mut (dyn FnMut(Record) + Send),
) -> Result<(), tokio_postgres::Error> {
    let (Selection { key, statements, .. }, found) = (selection, &Mutex::new(found));
    let ask = |parameters: Vec<Literal>, asked: Option<Tuple<'static>>| async move {
        let parameters = parameters.into_iter().map(unknown).collect::<Vec<_>>();
        let mut rows = pin!(client.query_typed_raw(&statements.lookup, parameters).await?);
        while let Some(row) = rows.try_next().await? {
            let cells = cells(&row)?;
            let (leading, payload) = cells.split_at(statements.leading_columns);
            let (tuple, links) = match &asked {
                Some(tuple) => {
                    (Some(tuple.clone()), leading.iter().map(|it| it.map(Vec::from)).collect())
                }
                None => (key.tuple(leading.iter().copied()), Vec::new()),
            };
            if let Some(tuple) = tuple {
                (found.lock())(Record { tuple, row: statements.row(payload), links });
            }
        }
        Ok(())
    };
    if selection.scan.is_some() {
        let arrays =
            (0..key.0.len()).map(|place| array(tuples.iter().map(|it| &*it[place]))).collect();
        return ask(arrays, None).await;
    }
    let mut queries = Vec::new();
    for tuple in tuples {
        queries.push(ask(
            tuple.iter().map(|part| Literal(part.to_vec())).collect(),
            Some(owned(tuple)),
        ));
    }
    try_join_all(queries).await.map(drop)
}

fn unknown(literal: Literal) -> (Literal, Type) {
    (literal, Type::UNKNOWN)
}

impl Statements {
    fn row(&self, payload: &[Option<&[u8]>]) -> Option<Row> {
        let mut payload = payload.iter().map(|cell| cell.map(Bytes::copy_from_slice));
        let Some(names) = &self.fields else { return payload.next().flatten().map(Row::Value) };
        let fields = names.iter().zip(payload).filter_map(|(name, it)| Some((name.clone(), it?)));
        Some(Row::Fields(fields.collect()))
    }
}

pub(super) async fn list(
    client: &Client,
    query: &str,
    found: &mut (dyn FnMut(Tuple<'_>) + Send),
) -> Result<(), Fault> {
    let columns = catalog::describe(client, query).await?.1.into_iter().enumerate();
    let key =
        Key(columns.map(|(n, it)| KeyColumn { name: format!("c{n}"), kind: it.kind }).collect());
    let texts = comma_list(key.names().map(|name| log_text("t", name)));
    let names = comma_list(key.names().map(str::to_owned));
    let scan = format!("SELECT {texts} FROM {} t({names})", subquery(query));
    let mut rows = pin!(client.query_typed_raw(&scan, Vec::<(Literal, Type)>::new()).await?);
    while let Some(row) = rows.try_next().await? {
        if let Some(tuple) = key.tuple(cells(&row)?) {
            found(tuple);
        }
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}

fn of(row: &str, column: &str) -> String {
    format!("{row}.{}", quote(column, '"'))
}

/// `concat` writes a value as the change feed does, which a cast to text does not always. `IS NOT
/// NULL` would fail a composite value that has a NULL inside.
fn log_text(row: &str, column: &str) -> String {
    format!("CASE WHEN num_nulls({0}) = 0 THEN concat({0}) END", of(row, column))
}
