//! The SQL of lookups and scans. The server renders every value, so every type comes out right.

use std::pin::pin;

use bytes::{Bytes, BytesMut};
use futures_util::TryStreamExt;
use tokio_postgres::{
    Client, Column,
    types::{Format, FromSql, IsNull, Kind, ToSql, Type, to_sql_checked},
};

use super::Postgres;
use crate::{
    base::BoxError,
    source::{
        Lookup, Row, Shape,
        backend::Found,
        sql::{
            Fault, Plan, comma_list,
            key::{Key, KeyColumn, KeyKind, Tuple},
            key_names, no_such_column, quote, quote_table,
        },
    },
};

pub(in crate::source) struct Statements {
    /// For a table it takes an array for each key column, and its rows begin with their key.
    lookup: String,
    /// The names of a hash's fields. Without them, the last column is the value.
    fields: Option<Vec<Bytes>>,
}

pub(super) async fn plan(client: &Client, lookup: &Lookup) -> Result<Plan<Postgres>, Fault> {
    match &lookup.table {
        Some(table) => plan_table(client, lookup, &quote_table(table, '"')).await,
        None => plan_query(client, lookup, lookup.query.as_deref().unwrap_or_default()).await,
    }
}

async fn plan_table(
    client: &Client,
    lookup: &Lookup,
    table: &str,
) -> Result<Plan<Postgres>, Fault> {
    const FACTS: &str = "
        SELECT current_setting('server_encoding') = 'UTF8', ARRAY(
            SELECT a.attname::text
            FROM pg_index i, unnest(i.indkey) WITH ORDINALITY k(attnum, place), pg_attribute a
            WHERE i.indrelid = $1::regclass AND i.indisprimary AND k.place <= i.indnkeyatts
              AND (a.attrelid, a.attnum) = (i.indrelid, k.attnum)
            ORDER BY k.place)";
    let described = client.prepare(&format!("SELECT * FROM {table}")).await?;
    let facts = client.query_typed_one(FACTS, &[(&table, Type::TEXT)]).await?;
    let is_unicode: bool = facts.try_get(0)?;

    let (mut key, mut arrays) = (Key::default(), Vec::new());
    for name in key_names(lookup, facts.try_get(1)?)? {
        let column = find(described.columns(), &name)?;
        let kind = match key_kind(column.type_(), column.type_modifier()) {
            // Another encoding refuses some characters, and the whole query with them.
            KeyKind::Text { padded: false, .. } if !is_unicode => KeyKind::Opaque,
            kind => kind,
        };
        key.0.push(KeyColumn { name, kind });
        let (schema, name) = (column.type_().schema(), column.type_().name());
        arrays.push(format!("${}::{}.{}[]", key.0.len(), quote(schema, '"'), quote(name, '"')));
    }
    let columns = comma_list(key.names().map(of_row));
    let condition = match &arrays[..] {
        [array] => format!("{columns} = ANY({array})"),
        _ => format!("({columns}) IN (SELECT * FROM unnest({}))", arrays.join(", ")),
    };
    let (payload, fields) = payload(lookup, described.columns())?;
    let texts = comma_list(key.names().map(key_text));
    let lookup = format!("SELECT {texts}, {payload} FROM {table} t WHERE {condition}");
    let scan = Some(format!("SELECT {columns} FROM {table} t"));
    Ok(Plan { key, scan, statements: Statements { lookup, fields } })
}

async fn plan_query(
    client: &Client,
    lookup: &Lookup,
    query: &str,
) -> Result<Plan<Postgres>, Fault> {
    let query = subquery(query);
    let described = client.prepare(&format!("SELECT * FROM {query} t")).await?;
    let [parameter] = described.params() else {
        return Err(Fault::Mistake("`query` must take the id as its one parameter, $1".into()));
    };
    let key = Key(vec![KeyColumn { name: "$1".into(), kind: key_kind(parameter, -1) }]);
    let (payload, fields) = payload(lookup, described.columns())?;
    let lookup = format!("SELECT {payload} FROM {query} t LIMIT 1");
    Ok(Plan { key, scan: None, statements: Statements { lookup, fields } })
}

/// The expressions that make a row's value, and the names of a hash's fields.
fn payload(lookup: &Lookup, all: &[Column]) -> Result<(String, Option<Vec<Bytes>>), Fault> {
    let bytes_of = |column: &Column| match *column.type_() {
        Type::BYTEA => of_row(column.name()),
        _ => format!("{}::text", of_row(column.name())),
    };
    if let Some(name) = &lookup.value {
        return Ok((bytes_of(find(all, name)?), None));
    }
    let chosen: Vec<&Column> = match &lookup.columns.0[..] {
        [] if lookup.shape == Shape::Json => return Ok(("row_to_json(t.*)::text".into(), None)),
        [] => all.iter().collect(),
        names => names.iter().map(|name| find(all, name)).collect::<Result<_, _>>()?,
    };
    Ok(match lookup.shape {
        Shape::Json => {
            let columns = comma_list(chosen.iter().map(|column| of_row(column.name())));
            (format!("(SELECT row_to_json(r.*)::text FROM (SELECT {columns}) r)"), None)
        }
        Shape::Hash => {
            let names = chosen.iter().map(|column| column.name().to_owned().into()).collect();
            (comma_list(chosen.into_iter().map(bytes_of)), Some(names))
        }
    })
}

pub(super) async fn fetch(
    client: &Client,
    plan: &Plan<Postgres>,
    tuples: &[Tuple<'_>],
    found: &mut (dyn FnMut(&[u8], Row) + Send),
) -> Result<(), tokio_postgres::Error> {
    let query_id = plan.scan.is_none().then(|| tuples[0][0]);
    let parameters: Vec<Literal> = match query_id {
        Some(id) => vec![Literal(id.to_vec())],
        None => (0..plan.key.0.len()).map(|n| array(tuples.iter().map(|it| it[n]))).collect(),
    };
    // An unnamed statement takes one round trip, and is planned for these very ids.
    let parameters = parameters.into_iter().map(|literal| (literal, Type::UNKNOWN));
    let mut rows = pin!(client.query_typed_raw(&plan.statements.lookup, parameters).await?);
    while let Some(row) = rows.try_next().await? {
        let cells = cells(&row)?;
        let (id, payload) = match query_id {
            Some(id) => (Some(id.to_vec()), &cells[..]),
            None => (plan.key.id(cells.iter().copied()), &cells[plan.key.0.len()..]),
        };
        let mut payload = payload.iter().map(|cell| cell.map(Bytes::copy_from_slice));
        let row = match &plan.statements.fields {
            Some(names) => {
                let fields = names.iter().zip(payload);
                Some(Row::Fields(
                    fields.filter_map(|(name, it)| Some((name.clone(), it?))).collect(),
                ))
            }
            None => payload.next().flatten().map(Row::Value),
        };
        if let (Some(id), Some(row)) = (id, row) {
            found(&id, row);
        }
    }
    Ok(())
}

pub(super) async fn list(client: &Client, query: &str, found: Found<'_>) -> Result<(), Fault> {
    let query = subquery(query);
    let described = client.prepare(&format!("SELECT * FROM {query} t")).await?;
    let key = described.columns().iter().enumerate().map(|(place, column)| KeyColumn {
        name: format!("c{place}"),
        kind: key_kind(column.type_(), column.type_modifier()),
    });
    let key = Key(key.collect());
    let (texts, names) = (key.names().map(key_text), key.names().map(str::to_owned));
    let scan = format!("SELECT {} FROM {query} t({})", comma_list(texts), comma_list(names));
    let mut rows = pin!(client.query_typed_raw(&scan, Vec::<(Literal, Type)>::new()).await?);
    while let Some(row) = rows.try_next().await? {
        if let Some(id) = key.id(cells(&row)?) {
            found(&id);
        }
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}

fn key_kind(of: &Type, modifier: i32) -> KeyKind {
    // The modifier of `varchar(n)` and `char(n)` is n + 4, or -1 without a limit.
    let max_chars = usize::try_from(modifier - 4).unwrap_or(usize::MAX);
    match *of {
        Type::INT2 => KeyKind::Integer { bits: 16, signed: true },
        Type::INT4 => KeyKind::Integer { bits: 32, signed: true },
        Type::INT8 => KeyKind::Integer { bits: 64, signed: true },
        Type::NUMERIC => KeyKind::Decimal,
        Type::BOOL => KeyKind::Boolean,
        Type::UUID => KeyKind::Uuid,
        Type::DATE => KeyKind::Date,
        Type::TIMESTAMP => KeyKind::Timestamp { zone: "" },
        Type::TIMESTAMPTZ => KeyKind::Timestamp { zone: "+00" },
        Type::TEXT | Type::VARCHAR => KeyKind::Text { max_chars, padded: false },
        Type::BPCHAR => KeyKind::Text { max_chars, padded: true },
        _ => match of.kind() {
            Kind::Domain(base) => key_kind(base, -1),
            _ if of.name() == "citext" => key_kind(&Type::TEXT, -1),
            _ => KeyKind::Opaque,
        },
    }
}

fn find<'a>(columns: &'a [Column], name: &str) -> Result<&'a Column, Fault> {
    let found = columns.iter().find(|column| column.name() == name);
    found.ok_or_else(|| no_such_column(name, columns.iter().map(Column::name)))
}

fn of_row(column: &str) -> String {
    format!("t.{}", quote(column, '"'))
}

/// `concat` writes a value as the change feed does, which a cast to text does not always.
fn key_text(column: &str) -> String {
    format!("CASE WHEN {0} IS NOT NULL THEN concat({0}) END", of_row(column))
}

/// The line break ends a trailing comment.
fn subquery(query: &str) -> String {
    format!("({}\n)", query.trim_end().trim_end_matches(';'))
}

/// A parameter in text form, which the server reads as whatever type the statement needs.
#[derive(Debug)]
struct Literal(Vec<u8>);

fn array<'a>(elements: impl Iterator<Item = &'a [u8]>) -> Literal {
    let mut text = vec![b'{'];
    for element in elements {
        text.extend_from_slice(if text.len() == 1 { b"\"" } else { b",\"" });
        for &byte in element {
            if matches!(byte, b'"' | b'\\') {
                text.push(b'\\');
            }
            text.push(byte);
        }
        text.push(b'"');
    }
    text.push(b'}');
    Literal(text)
}

impl ToSql for Literal {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, BoxError> {
        out.extend_from_slice(&self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

/// The content of a `text` or `bytea` column.
struct Cell<'a>(&'a [u8]);

impl<'a> FromSql<'a> for Cell<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, BoxError> {
        Ok(Self(raw))
    }

    fn accepts(of: &Type) -> bool {
        matches!(*of, Type::TEXT | Type::BYTEA)
    }
}

fn cells(row: &tokio_postgres::Row) -> Result<Vec<Option<&[u8]>>, tokio_postgres::Error> {
    let cell = |place| Ok(row.try_get::<_, Option<Cell<'_>>>(place)?.map(|cell| cell.0));
    (0..row.len()).map(cell).collect()
}
