//! What the server says of tables.

use mysql_async::{Conn, Value, prelude::Queryable};

use crate::source::sql::{
    Fault,
    key::{Key, KeyColumn, KeyKind},
    no_such_column, quote,
};

/// A column as the catalogue describes it.
#[derive(Clone, Debug)]
pub(super) struct Declared {
    pub name: String,
    /// Such as `int` or `varchar`.
    pub base_type: String,
    /// What stands in brackets after it: a length, a precision or an ENUM's labels.
    pub detail: String,
    pub unsigned: bool,
    pub zerofill: bool,
    /// MariaDB logs such a value as it stores it.
    pub compressed: bool,
    pub collation: Option<String>,
}

impl Declared {
    pub fn size(&self) -> Option<usize> {
        self.detail.parse().ok()
    }

    pub fn charset(&self) -> Option<&str> {
        self.collation.as_ref()?.split('_').next()
    }

    pub fn as_key(&self) -> KeyColumn {
        KeyColumn { name: self.name.clone(), kind: self.kind() }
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
            "binary" => KeyKind::Binary { exact_bytes: self.size() },
            "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => KeyKind::BYTES,
            name if self.collation.is_some() => KeyKind::Text {
                max_chars: self.size().unwrap_or(usize::MAX),
                padded: name == "char",
            },
            _ => KeyKind::Opaque,
        }
    }

    /// Text travels in hex and is converted by the query. That way a character that the column
    /// cannot hold fails no query, and the comparison has the collation of the index.
    pub fn placeholder(&self) -> String {
        match (self.charset(), &self.collation) {
            (Some(charset), Some(collation)) => {
                let (charset, collation) = (quote(charset, '`'), quote(collation, '`'));
                format!(
                    "CONVERT(CONVERT(UNHEX(?) USING utf8mb4) USING {charset}) COLLATE {collation}"
                )
            }
            _ if matches!(self.kind(), KeyKind::Binary { .. }) => "UNHEX(?)".into(),
            _ => "?".into(),
        }
    }
}

/// A table as the catalogue describes it.
pub(super) struct Table {
    /// The statement that would create it.
    pub definition: String,
    pub columns: Vec<Declared>,
    pub primary_key: Vec<String>,
    unique_keys: Vec<Vec<String>>,
}

impl Table {
    /// `SHOW` is used since `information_schema` hides some facts from a user who may only read.
    pub async fn describe(connection: &mut Conn, table: &str) -> Result<Self, Fault> {
        let columns = declared_columns(connection, table).await?;
        let indexes = show(connection, &format!("SHOW INDEX FROM {table}")).await?;
        let unique: Vec<_> = indexes.iter().filter(|part| part[1] == "0").collect();
        let parts_of = |index: &str| -> Vec<String> {
            unique.iter().filter(|part| part[2] == index).map(|part| part[4].clone()).collect()
        };
        let mut primary_key = parts_of("PRIMARY");
        // That of a system-versioned table ends with a hidden column.
        primary_key.retain(|name| columns.iter().any(|column| column.name == *name));
        let unique_keys = unique.iter().map(|part| parts_of(&part[2])).collect();
        Ok(Self {
            definition: definition(connection, table).await?,
            columns,
            primary_key,
            unique_keys,
        })
    }

    pub fn column(&self, name: &str) -> Result<&Declared, Fault> {
        let found = self.columns.iter().find(|it| it.name.to_lowercase() == name.to_lowercase());
        found.ok_or_else(|| no_such_column(name, self.columns.iter().map(|it| it.name.as_str())))
    }

    pub fn is_unique(&self, key: &Key) -> bool {
        let in_key = |name: &String| key.names().any(|other| other == name);
        self.unique_keys.iter().any(|parts| parts.iter().all(in_key))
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
            zerofill: modifiers.contains("zerofill"),
            compressed: modifiers.contains("COMPRESSED"),
            collation: Some(row[2].clone()).filter(|name| !matches!(name.as_str(), "" | "binary")),
        }
    });
    Ok(declared.collect())
}

/// Empty for a view whose text we may not see.
pub(super) async fn definition(connection: &mut Conn, table: &str) -> Result<String, Fault> {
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
