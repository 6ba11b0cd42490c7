//! The SQL of lookups and scans.

use bytes::Bytes;
use mysql_async::{Column, Conn, Params, Value, prelude::*};

use super::{
    MySql,
    catalog::{Declared, Table, definition},
    template::Template,
    text,
};
use crate::source::{
    Lookup, Row, Shape,
    sql::{
        Fault, Record, Selection, alias, and_where, comma_list,
        key::{Key, KeyColumn, KeyKind, Tuple},
        key_names, no_such_column, owned, quote, quote_table,
    },
};

pub(in crate::source) struct Statements {
    request: Request,
    payload: Payload,
}

enum Request {
    Table {
        /// It lacks its condition, and its rows begin with their key.
        select: String,
        /// For each key column, its name and the expression that takes one value.
        key: Vec<(String, String)>,
        and_where: String,
    },
    Query {
        template: Template,
        /// The places of the linked columns.
        links: Vec<usize>,
    },
}

enum Payload {
    Json { json_columns: Vec<String> },
    Hash,
    Column(String),
}

pub(super) async fn select(
    connection: &mut Conn,
    lookup: &Lookup,
) -> Result<Selection<MySql>, Fault> {
    match &lookup.table {
        Some(table) => select_table(connection, lookup, table).await,
        None => select_query(connection, lookup, lookup.query.as_deref().unwrap_or_default()).await,
    }
}

async fn select_table(
    connection: &mut Conn,
    lookup: &Lookup,
    name: &str,
) -> Result<Selection<MySql>, Fault> {
    let (row, name) = (alias(name, '`'), quote_table(name, '`'));
    let of_row = |column: &&Declared| format!("{row}.{}", quote(&column.name, '`'));
    let table = Table::describe(connection, &name).await?;
    let key = key_names(lookup, table.primary_key.clone())?;
    let key: Vec<_> = key.iter().map(|name| table.column(name)).collect::<Result<_, _>>()?;
    let wanted = lookup.value.iter().chain(&lookup.columns.0);
    let mut chosen: Vec<_> = wanted.map(|name| table.column(name)).collect::<Result<_, _>>()?;
    let mut payload_columns = comma_list(chosen.iter().map(of_row));
    if chosen.is_empty() {
        (chosen, payload_columns) = (table.columns.iter().collect(), format!("{row}.*"));
    }
    let payload = match (&lookup.value, lookup.shape) {
        (Some(_), _) => Payload::Column(chosen[0].name.clone()),
        (None, Shape::Hash) => Payload::Hash,
        (None, Shape::Json | Shape::Rows) => {
            chosen.retain(|column| holds_json(&table.definition, &column.name));
            Payload::Json { json_columns: chosen.iter().map(|it| it.name.clone()).collect() }
        }
    };
    let key_columns = comma_list(key.iter().map(of_row));
    let request = Request::Table {
        select: format!("SELECT {key_columns}, {payload_columns} FROM {name}"),
        key: key.iter().map(|column| (of_row(column), column.placeholder())).collect(),
        and_where: and_where(lookup),
    };
    // Rows that fail `where` are listed too, so that an UPDATE never brings a new id.
    let scan = Some(format!("SELECT {key_columns} FROM {name}"));
    let key = Key(key.into_iter().map(Declared::as_key).collect());
    Ok(Selection { key, is_exact: true, scan, statements: Statements { request, payload } })
}

async fn select_query(
    connection: &mut Conn,
    lookup: &Lookup,
    query: &str,
) -> Result<Selection<MySql>, Fault> {
    let (described, template) = (connection.prep(query).await?, Template::new(query));
    let (columns, parameters) = (described.columns().to_vec(), usize::from(described.num_params()));
    // The driver would otherwise remember its columns through an ALTER TABLE.
    connection.close(described).await?;
    if columns.is_empty() || parameters != template.counts().count() {
        return Err(Fault::Mistake(
            "`query` must be one SELECT, with a ? for each part of the id".into(),
        ));
    }
    let names: Vec<String> = columns.iter().map(|column| column.name_str().into()).collect();
    let place_of = |name: &str| {
        let found = names.iter().position(|known| known.eq_ignore_ascii_case(name));
        found.ok_or_else(|| no_such_column(name, names.iter().map(String::as_str)))
    };
    let payload = match (&lookup.value, lookup.shape) {
        (Some(name), _) => Payload::Column(names[place_of(name)?].clone()),
        (None, Shape::Hash) => Payload::Hash,
        (None, Shape::Json | Shape::Rows) => {
            let mut json_columns = Vec::new();
            for column in columns.iter().filter(|it| it.column_length() == u32::MAX) {
                let (schema, table) = (column.schema_str(), column.org_table_str());
                let table = format!("{}.{}", quote(&schema, '`'), quote(&table, '`'));
                if holds_json(&definition(connection, &table).await?, &column.org_name_str()) {
                    json_columns.push(column.name_str().into_owned());
                }
            }
            Payload::Json { json_columns }
        }
    };
    let links = lookup.linked_columns().map(place_of).collect::<Result<_, _>>()?;
    let parameter = |is_count| KeyColumn {
        name: "?".into(),
        kind: if is_count { KeyKind::Integer { bits: 32, signed: false } } else { KeyKind::BYTES },
    };
    let (key, is_exact) = (Key(template.counts().map(parameter).collect()), template.is_exact());
    let statements = Statements { request: Request::Query { template, links }, payload };
    Ok(Selection { key, is_exact, scan: None, statements })
}

pub(super) async fn fetch(
    connection: &mut Conn,
    selection: &Selection<MySql>,
    tuples: &[Tuple<'_>],
    found: &mut (dyn FnMut(Record) + Send),
) -> mysql_async::Result<()> {
    let Statements { request, payload } = &selection.statements;
    match request {
        Request::Table { select, key, and_where } => {
            // Repeating ids up to a power of two keeps the prepared statements few.
            let count = tuples.len().next_power_of_two();
            let parts =
                tuples.iter().cycle().take(count).flat_map(|it| it.iter().zip(&selection.key.0));
            let values: Vec<_> = parts.map(|(part, column)| parameter(part, column.kind)).collect();
            let condition = if tuples.is_empty() { "false".into() } else { condition(key, count) };
            let statement = format!("{select} WHERE ({condition}){and_where}");
            let rows = connection.exec_iter(statement, Params::from(values)).await?;
            rows.for_each_and_drop(|row| {
                if let Some(tuple) = tuple(&selection.key, &row) {
                    found(Record {
                        tuple,
                        row: payload.of(cells(&row).skip(key.len())),
                        links: Vec::new(),
                    });
                }
            })
            .await
        }
        Request::Query { .. } if tuples.is_empty() => Ok(()),
        Request::Query { template, links } => {
            let statements: Vec<_> = tuples.iter().map(|tuple| template.fill(tuple)).collect();
            let mut results = connection.query_iter(statements.join(";")).await?;
            for tuple in tuples {
                let record = |row: mysql_async::Row| {
                    let columns = row.columns();
                    let typed =
                        row.unwrap().into_iter().zip(&*columns).map(|(it, of)| text::typed(it, of));
                    let values: Vec<_> = typed.collect();
                    let link = |place: usize| {
                        Some(text::text(values.get(place)?, columns.get(place)?)?.into_owned())
                    };
                    let links = links.iter().copied().map(link).collect();
                    found(Record {
                        tuple: owned(tuple),
                        row: payload.of(values.iter().zip(&*columns)),
                        links,
                    });
                };
                results.for_each(record).await?;
            }
            results.drop_result().await
        }
    }
}

impl Payload {
    fn of<'a>(&self, mut cells: impl Iterator<Item = (&'a Value, &'a Column)>) -> Option<Row> {
        let bytes = |(value, column)| Some(Bytes::from(text::text(value, column)?.into_owned()));
        match self {
            Self::Json { json_columns } => {
                Some(Row::Value(text::json_object(cells, json_columns).into()))
            }
            Self::Hash => {
                let name = |column: &Column| Bytes::copy_from_slice(column.name_ref());
                Some(Row::Fields(cells.filter_map(|it| Some((name(it.1), bytes(it)?))).collect()))
            }
            Self::Column(name) => {
                cells.find(|(_, column)| column.name_str() == *name).and_then(bytes).map(Row::Value)
            }
        }
    }
}

/// Not every version uses an index for `(a, b) IN (...)`, so a composite key is spelt out.
fn condition(columns: &[(String, String)], count: usize) -> String {
    if let [(name, placeholder)] = columns {
        return format!("{name} IN ({})", vec![placeholder.as_str(); count].join(", "));
    }
    let equal: Vec<_> = columns.iter().map(|(name, value)| format!("{name} = {value}")).collect();
    vec![equal.join(" AND "); count].join(" OR ")
}

fn parameter(part: &[u8], kind: KeyKind) -> Value {
    let text = String::from_utf8_lossy(part);
    match kind {
        // As text, a large integer would be compared as a floating-point number.
        KeyKind::Integer { signed: true, .. } => text.parse().map_or(Value::NULL, Value::Int),
        KeyKind::Integer { signed: false, .. } => text.parse().map_or(Value::NULL, Value::UInt),
        KeyKind::Binary { .. } | KeyKind::Text { .. } => hex::encode(part).into(),
        // Only PostgreSQL has dates that are infinite, BC, or past the year 9999.
        KeyKind::Date | KeyKind::Timestamp { .. }
            if part.get(4) != Some(&b'-') || text.ends_with("BC") =>
        {
            Value::NULL
        }
        _ => part.into(),
    }
}

pub(super) async fn list(
    connection: &mut Conn,
    query: &str,
    found: &mut (dyn FnMut(Tuple<'_>) + Send),
) -> Result<(), Fault> {
    let mut rows = connection.exec_iter(query, ()).await?;
    let part = KeyColumn { name: String::new(), kind: KeyKind::Opaque };
    let key = Key(vec![part; rows.columns_ref().len()]);
    while let Some(row) = rows.next().await? {
        if let Some(tuple) = tuple(&key, &row) {
            found(tuple);
        }
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}

fn cells(row: &mysql_async::Row) -> impl Iterator<Item = (&Value, &Column)> {
    let values = (0..row.len()).map(|place| row.as_ref(place).unwrap_or(&Value::NULL));
    values.zip(row.columns_ref())
}

fn tuple(key: &Key, row: &mysql_async::Row) -> Option<Tuple<'static>> {
    key.tuple(cells(row).map(|(value, column)| text::text(value, column)))
}

/// MariaDB's JSON is LONGTEXT with this constraint.
fn holds_json(definition: &str, column: &str) -> bool {
    definition.contains(&format!("CHECK (json_valid({}))", quote(column, '`')))
}
