//! The SQL of lookups and scans.

use std::sync::LazyLock;

use bytes::Bytes;
use mysql_async::{Column, Conn, Params, Value, prelude::*};
use regex::Regex;

use super::{MySql, text};
use crate::source::{
    Lookup, Row, Shape,
    backend::Found,
    sql::{
        Fault, Plan, comma_list,
        key::{Key, KeyColumn, KeyKind, Tuple},
        key_names, no_such_column, quote, quote_table,
    },
};

pub(in crate::source) struct Statements {
    /// For a table it lacks its condition, and its rows begin with their key.
    select: String,
    filter: Filter,
    payload: Payload,
}

enum Filter {
    /// For each key column, its name and the expression that takes one value.
    Key(Vec<(String, String)>),
    /// The user's query, which takes the id this many times.
    Query { parameters: usize },
}

enum Payload {
    Json { json_columns: Vec<String> },
    Hash,
    Column(String),
}

/// A column as the catalogue describes it.
#[derive(Clone, Debug)]
pub(super) struct Declared {
    pub name: String,
    /// Such as `int` or `varchar`.
    pub base_type: String,
    /// What stands in brackets after it: a length, a precision or an ENUM's labels.
    pub detail: String,
    pub unsigned: bool,
    pub collation: Option<String>,
}

impl Declared {
    pub fn size(&self) -> Option<usize> {
        self.detail.parse().ok()
    }

    pub fn charset(&self) -> Option<&str> {
        self.collation.as_ref()?.split('_').next()
    }

    pub fn kind(&self) -> KeyKind {
        let integer = |bits| KeyKind::Integer { bits, signed: !self.unsigned };
        match self.base_type.as_str() {
            "tinyint" => integer(8),
            "smallint" => integer(16),
            "mediumint" => integer(24),
            "int" => integer(32),
            "bigint" => integer(64),
            "decimal" => KeyKind::Decimal,
            "uuid" => KeyKind::Uuid,
            "date" => KeyKind::Date,
            "datetime" | "timestamp" => KeyKind::Timestamp { zone: "" },
            "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => {
                KeyKind::Binary
            }
            name if self.collation.is_some() => KeyKind::Text {
                max_chars: self.size().unwrap_or(usize::MAX),
                padded: name == "char",
            },
            _ => KeyKind::Opaque,
        }
    }

    /// Text travels in hex and is converted by the query. That way a character that the column
    /// cannot hold fails no query, and the comparison has the collation of the index.
    fn placeholder(&self) -> String {
        match (self.charset(), &self.collation) {
            (Some(charset), Some(collation)) => {
                let (charset, collation) = (quote(charset, '`'), quote(collation, '`'));
                format!(
                    "CONVERT(CONVERT(UNHEX(?) USING utf8mb4) USING {charset}) COLLATE {collation}"
                )
            }
            _ if self.kind() == KeyKind::Binary => "UNHEX(?)".into(),
            _ => "?".into(),
        }
    }
}

/// A table as the catalogue describes it.
pub(super) struct Table {
    /// The statement that would create it.
    pub definition: String,
    pub columns: Vec<Declared>,
    pub key: Vec<Declared>,
    pub key_is_unique: bool,
}

impl Table {
    /// `SHOW` is used since `information_schema` hides some facts from a user who may only read.
    pub async fn describe(
        connection: &mut Conn,
        table: &str,
        lookup: &Lookup,
    ) -> Result<Self, Fault> {
        let columns = declared_columns(connection, table).await?;
        let indexes = show(connection, &format!("SHOW INDEX FROM {table}")).await?;
        let unique: Vec<_> = indexes.iter().filter(|part| part[1] == "0").collect();
        let parts_of = |index: &str| -> Vec<String> {
            unique.iter().filter(|part| part[2] == index).map(|part| part[4].clone()).collect()
        };
        let mut primary = parts_of("PRIMARY");
        // That of a system-versioned table ends with a hidden column.
        primary.retain(|name| columns.iter().any(|column| column.name == *name));
        let key: Vec<Declared> = key_names(lookup, primary)?
            .iter()
            .map(|name| find(&columns, name).cloned())
            .collect::<Result<_, _>>()?;
        let in_key = |name: &String| key.iter().any(|column| column.name == *name);
        let key_is_unique = unique.iter().any(|part| parts_of(&part[2]).iter().all(in_key));
        Ok(Self { definition: definition(connection, table).await?, columns, key, key_is_unique })
    }

    pub fn id_key(&self) -> Key {
        Key(self
            .key
            .iter()
            .map(|it| KeyColumn { name: it.name.clone(), kind: it.kind() })
            .collect())
    }
}

async fn declared_columns(connection: &mut Conn, table: &str) -> Result<Vec<Declared>, Fault> {
    let rows = show(connection, &format!("SHOW FULL COLUMNS FROM {table}")).await?;
    let declared = rows.iter().map(|row| {
        let (head, modifiers) = row[1].rsplit_once(')').unwrap_or((&row[1], &row[1]));
        let (base_type, detail) = head.split_once('(').unwrap_or((head, ""));
        Declared {
            name: row[0].clone(),
            base_type: base_type.split(' ').next().unwrap_or_default().to_owned(),
            detail: detail.to_owned(),
            unsigned: modifiers.contains("unsigned"),
            collation: Some(row[2].clone()).filter(|name| !matches!(name.as_str(), "" | "binary")),
        }
    });
    Ok(declared.collect())
}

/// Empty for a view whose text we may not see.
async fn definition(connection: &mut Conn, table: &str) -> Result<String, Fault> {
    match show(connection, &format!("SHOW CREATE TABLE {table}")).await {
        Err(Fault::Mistake(_)) => Ok(String::new()),
        rows => Ok(rows?.pop().map(|row| row[1].clone()).unwrap_or_default()),
    }
}

/// The rows of a statement as text, with NULL and every column that the server left out as "".
pub(super) async fn show(
    connection: &mut Conn,
    statement: &str,
) -> Result<Vec<[String; 5]>, Fault> {
    let rows: Vec<mysql_async::Row> = connection.query(statement).await?;
    let cell = |row: &mysql_async::Row, place| match row.as_ref(place) {
        Some(Value::Bytes(bytes)) => String::from_utf8_lossy(bytes).into_owned(),
        _ => String::new(),
    };
    Ok(rows.iter().map(|row| std::array::from_fn(|place| cell(row, place))).collect())
}

pub(super) async fn plan(connection: &mut Conn, lookup: &Lookup) -> Result<Plan<MySql>, Fault> {
    match &lookup.table {
        Some(table) => plan_table(connection, lookup, &quote_table(table, '`')).await,
        None => plan_query(connection, lookup, lookup.query.as_deref().unwrap_or_default()).await,
    }
}

async fn plan_table(
    connection: &mut Conn,
    lookup: &Lookup,
    name: &str,
) -> Result<Plan<MySql>, Fault> {
    let table = Table::describe(connection, name, lookup).await?;
    let wanted = lookup.value.iter().chain(&lookup.columns.0);
    let mut chosen: Vec<_> = wanted.map(|it| find(&table.columns, it)).collect::<Result<_, _>>()?;
    let mut payload_columns = comma_list(chosen.iter().map(|column| of_row(column)));
    if chosen.is_empty() {
        (chosen, payload_columns) = (table.columns.iter().collect(), "t.*".into());
    }
    let payload = match (&lookup.value, lookup.shape) {
        (Some(_), _) => Payload::Column(chosen[0].name.clone()),
        (None, Shape::Hash) => Payload::Hash,
        (None, Shape::Json) => {
            chosen.retain(|column| holds_json(&table.definition, &column.name));
            Payload::Json { json_columns: chosen.iter().map(|it| it.name.clone()).collect() }
        }
    };
    let key_columns = comma_list(table.key.iter().map(of_row));
    let select = format!("SELECT {key_columns}, {payload_columns} FROM {name} t");
    let filter = Filter::Key(table.key.iter().map(|it| (of_row(it), it.placeholder())).collect());
    let scan = Some(format!("SELECT {key_columns} FROM {name} t"));
    Ok(Plan { key: table.id_key(), scan, statements: Statements { select, filter, payload } })
}

async fn plan_query(
    connection: &mut Conn,
    lookup: &Lookup,
    query: &str,
) -> Result<Plan<MySql>, Fault> {
    let described = connection.prep(query).await?;
    let columns = described.columns();
    if described.num_params() != 1 || columns.is_empty() {
        return Err(Fault::Mistake("`query` must be a SELECT with the id as its one ?".into()));
    }
    let payload = match (&lookup.value, lookup.shape) {
        (Some(name), _) => {
            let names: Vec<_> = columns.iter().map(Column::name_str).collect();
            let found = names.iter().find(|known| known.eq_ignore_ascii_case(name));
            let missing = || no_such_column(name, names.iter().map(AsRef::as_ref));
            Payload::Column(found.ok_or_else(missing)?.to_string())
        }
        (None, Shape::Hash) => Payload::Hash,
        (None, Shape::Json) => {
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
    // What looked like the comparison may have been in a string or a comment.
    let exact = with_exact_comparison(query);
    let (select, parameters) = match connection.prep(exact.as_str()).await {
        Ok(statement) if statement.num_params() == 3 => (exact, 3),
        Err(error) if error.is_fatal() => return Err(error.into()),
        _ => (query.to_owned(), 1),
    };
    let key = Key(vec![KeyColumn { name: "?".into(), kind: KeyKind::Binary }]);
    let statements = Statements { select, filter: Filter::Query { parameters }, payload };
    Ok(Plan { key, scan: None, statements })
}

/// These servers find `'007'` and `'7up'` equal to 7, and do not tell a parameter's type. So where
/// a query says `column = ?`, it is made to compare the column's text as well.
fn with_exact_comparison(query: &str) -> String {
    static COMPARISON: LazyLock<Regex> = LazyLock::new(|| {
        let column = r"(?:(?:\w+|`[^`]+`)\.)*(?:\w+|`[^`]+`)";
        let after = r"\s*(?:$|[;)]|\b(?:AND|OR|GROUP|ORDER|LIMIT|WHERE)\b)";
        let pattern = format!(r"(?i)(\b(?:WHERE|AND|OR|ON)\b[\s(]*)({column})\s*=\s*\?({after})");
        Regex::new(&pattern).expect("a valid pattern")
    });
    let exact = "${1}($2 = ? AND (CAST($2 AS BINARY) = CAST(? AS BINARY) \
                 OR CAST(CONVERT($2 USING utf8mb4) AS BINARY) = CAST(? AS BINARY)))$3";
    COMPARISON.replace(query, exact).into_owned()
}

pub(super) async fn fetch(
    connection: &mut Conn,
    plan: &Plan<MySql>,
    tuples: &[Tuple<'_>],
    found: &mut (dyn FnMut(&[u8], Row) + Send),
) -> mysql_async::Result<()> {
    let Statements { select, filter, payload } = &plan.statements;
    let (statement, values, key_width) = match filter {
        Filter::Query { parameters } => (select.clone(), vec![tuples[0][0].into(); *parameters], 0),
        Filter::Key(_) if tuples.is_empty() => (format!("{select} LIMIT 0"), Vec::new(), 0),
        Filter::Key(columns) => {
            // Repeating ids up to a power of two keeps the prepared statements few.
            let count = tuples.len().next_power_of_two();
            let parts = tuples.iter().cycle().take(count).flat_map(|it| it.iter().zip(&plan.key.0));
            let values = parts.map(|(part, column)| parameter(part, column.kind)).collect();
            (format!("{select} WHERE {}", condition(columns, count)), values, columns.len())
        }
    };
    let rows = connection.exec_iter(statement, Params::from(values)).await?;
    rows.for_each_and_drop(|row| {
        let id = if key_width == 0 { Some(tuples[0][0].to_vec()) } else { id(&plan.key, &row) };
        let mut cells = cells(&row).skip(key_width);
        let bytes = |(value, column)| Some(Bytes::from(text::text(value, column)?.into_owned()));
        let row = match payload {
            Payload::Json { json_columns } => {
                Some(Row::Value(text::json_object(cells, json_columns).into()))
            }
            Payload::Hash => {
                let name = |column: &Column| Bytes::copy_from_slice(column.name_ref());
                Some(Row::Fields(cells.filter_map(|it| Some((name(it.1), bytes(it)?))).collect()))
            }
            Payload::Column(name) => {
                cells.find(|(_, column)| column.name_str() == *name).and_then(bytes).map(Row::Value)
            }
        };
        if let (Some(id), Some(row)) = (id, row) {
            found(&id, row);
        }
    })
    .await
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
        KeyKind::Binary | KeyKind::Text { .. } => hex::encode(part).into(),
        // PostgreSQL has these values. MySQL would refuse the whole query for them.
        KeyKind::Date | KeyKind::Timestamp { .. } if text.ends_with("infinity") => Value::NULL,
        _ => part.into(),
    }
}

pub(super) async fn list(
    connection: &mut Conn,
    query: &str,
    found: Found<'_>,
) -> Result<(), Fault> {
    let mut rows = connection.exec_iter(query, ()).await?;
    let part = KeyColumn { name: String::new(), kind: KeyKind::Opaque };
    let key = Key(vec![part; rows.columns_ref().len()]);
    while let Some(row) = rows.next().await? {
        if let Some(id) = id(&key, &row) {
            found(&id);
        }
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}

fn cells(row: &mysql_async::Row) -> impl Iterator<Item = (&Value, &Column)> {
    let values = (0..row.len()).map(|place| row.as_ref(place).unwrap_or(&Value::NULL));
    values.zip(row.columns_ref())
}

fn id(key: &Key, row: &mysql_async::Row) -> Option<Vec<u8>> {
    key.id(cells(row).map(|(value, column)| text::text(value, column)))
}

fn find<'a>(columns: &'a [Declared], name: &str) -> Result<&'a Declared, Fault> {
    let found = columns.iter().find(|column| column.name.eq_ignore_ascii_case(name));
    found.ok_or_else(|| no_such_column(name, columns.iter().map(|column| column.name.as_str())))
}

fn of_row(column: &Declared) -> String {
    format!("t.{}", quote(&column.name, '`'))
}

/// MariaDB's JSON is LONGTEXT with this constraint.
fn holds_json(definition: &str, column: &str) -> bool {
    definition.contains(&format!("CHECK (json_valid({}))", quote(column, '`')))
}
