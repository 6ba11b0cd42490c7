//! What the server says of tables and queries.
//!
//! No statement that is prepared here outlives its request, since behind a pooler the next request
//! may reach another session. That rules out the driver's own `prepare`, and results of any type
//! that is not built in.

use tokio_postgres::{
    Client, SimpleQueryMessage,
    types::{ToSql, Type},
};

use super::{literal::Literal, pgoutput::Oid};
use crate::source::sql::{
    Fault, comma_list,
    key::{KeyColumn, KeyKind},
    no_such_column,
};

/// Objects below this come with the server.
pub(super) const FIRST_USER_OID: Oid = 16384;

pub(super) struct Column {
    pub name: String,
    pub kind: KeyKind,
    pub is_bytea: bool,
    /// Quoted, with its schema. A domain counts as its base type.
    pub type_name: String,
}

impl Column {
    pub fn as_key(&self) -> KeyColumn {
        KeyColumn { name: self.name.clone(), kind: self.kind }
    }
}

pub(super) fn find<'a>(columns: &'a [Column], name: &str) -> Result<&'a Column, Fault> {
    let found = columns.iter().find(|column| column.name == name);
    found.ok_or_else(|| no_such_column(name, columns.iter().map(|column| column.name.as_str())))
}

/// `table` is quoted. It is not locked, so a lock on it delays nothing.
pub(super) async fn columns(client: &Client, table: &str) -> Result<Vec<Column>, Fault> {
    const COLUMNS: &str =
        "SELECT attnum::int8, attname::text, atttypid, atttypmod FROM pg_attribute
        WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped";
    typed(client, COLUMNS, &[(&table, Type::TEXT)]).await
}

pub(super) async fn primary_key(client: &Client, table: &str) -> Result<Vec<String>, Fault> {
    const KEY: &str = "SELECT ARRAY(SELECT a.attname::text
        FROM pg_index i, unnest(i.indkey) WITH ORDINALITY k(attnum, place), pg_attribute a
        WHERE i.indrelid = $1::regclass AND i.indisprimary AND k.place <= i.indnkeyatts
          AND (a.attrelid, a.attnum) = (i.indrelid, k.attnum)
        ORDER BY k.place)";
    Ok(client.query_typed_one(KEY, &[(&table, Type::TEXT)]).await?.try_get(0)?)
}

/// Partitions, and the tables of extensions, are left out.
pub(super) async fn tables(client: &Client) -> Result<Vec<String>, Fault> {
    let query = format!(
        "SELECT ARRAY(SELECT oid::regclass::text FROM pg_class c
            WHERE oid >= {FIRST_USER_OID} AND relkind IN ('r', 'p') AND relpersistence <> 't'
              AND NOT relispartition AND has_any_column_privilege(oid, 'SELECT')
              AND has_schema_privilege(relnamespace, 'USAGE')
              AND NOT EXISTS (SELECT FROM pg_depend
                  WHERE (classid, objid, deptype) = ('pg_class'::regclass, c.oid, 'e'))
            ORDER BY 1)"
    );
    Ok(client.query_typed_one(&query, &[]).await?.try_get(0)?)
}

/// The line break ends a trailing comment.
pub(super) fn subquery(query: &str) -> String {
    format!("({}\n)", query.trim_end().trim_end_matches(';'))
}

/// Runs `question`, which gives one column of oids, while `query` is prepared under the name that
/// `{}` stands for.
pub(super) async fn while_prepared(
    client: &Client,
    query: &str,
    question: &str,
) -> Result<Vec<Oid>, Fault> {
    let name = format!("seawall_{:016x}", fastrand::u64(..));
    let (query, question) = (subquery(query), question.replace("{}", &name));
    let script =
        format!("PREPARE {name} AS SELECT * FROM {query} t; {question}; DEALLOCATE {name}");
    let oids =
        client.simple_query(&script).await?.into_iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.get(0)?.parse().ok(),
            _ => None,
        });
    Ok(oids.collect())
}

/// The parameters of `query`, and the columns of its result.
pub(super) async fn describe(
    client: &Client,
    query: &str,
) -> Result<(Vec<Column>, Vec<Column>), Fault> {
    const PARAMETERS: &str =
        "SELECT unnest(parameter_types)::oid FROM pg_prepared_statements WHERE name = '{}'";
    let mut types = while_prepared(client, query, PARAMETERS).await?;
    let (count, no_value) = (types.len(), None::<Literal>);
    let nulls = vec![(&no_value as &(dyn ToSql + Sync), Type::UNKNOWN); count];
    // One row of NULLs, which has the names and the types of the result.
    let blank = |aliases: &str| {
        format!(
            "(SELECT) one LEFT JOIN (SELECT * FROM {} t LIMIT 0) t{aliases} ON true",
            subquery(query)
        )
    };
    let names = format!(
        "SELECT ARRAY(SELECT json_object_keys(to_json(r.*))) FROM (SELECT t.* FROM {}) r",
        blank("")
    );
    let names: Vec<String> = client.query_typed_one(&names, &nulls).await?.try_get(0)?;
    let aliases = || (0..names.len()).map(|place| format!("c{place}"));
    let of_columns = format!(
        "SELECT ARRAY[{}]::oid[] FROM {}",
        comma_list(aliases().map(|alias| format!("pg_typeof({alias})"))),
        blank(&format!("({})", comma_list(aliases())))
    );
    types.extend(client.query_typed_one(&of_columns, &nulls).await?.try_get::<_, Vec<Oid>>(0)?);

    const LISTED: &str =
        "SELECT place, name, oid, -1 FROM unnest($1, $2) WITH ORDINALITY listed(name, oid, place)";
    let names: Vec<_> = (1..=count).map(|number| format!("${number}")).chain(names).collect();
    let mut all =
        typed(client, LISTED, &[(&names, Type::TEXT_ARRAY), (&types, Type::OID_ARRAY)]).await?;
    let columns = all.split_off(count.min(all.len()));
    Ok((all, columns))
}

/// `listing` gives the place, name, type and type modifier of some columns.
async fn typed(
    client: &Client,
    listing: &str,
    parameters: &[(&(dyn ToSql + Sync), Type)],
) -> Result<Vec<Column>, Fault> {
    let query = format!(
        "WITH RECURSIVE listed(place, name, oid, modifier) AS ({listing}),
        based AS (TABLE listed
            UNION ALL SELECT place, name, typbasetype, greatest(modifier, typtypmod)
            FROM based JOIN pg_type USING (oid) WHERE typtype = 'd')
        SELECT name, oid, modifier, format('%s.%I', typnamespace::regnamespace, typname),
            typtype = 'e', typname = 'citext', current_setting('server_encoding') = 'UTF8'
        FROM based JOIN pg_type USING (oid) WHERE typtype <> 'd' ORDER BY place"
    );
    let column = |row: &tokio_postgres::Row| {
        let of = if row.try_get(5)? { Some(Type::TEXT) } else { Type::from_oid(row.try_get(1)?) };
        let modifier = row.try_get(2)?;
        let kind = match of.as_ref().map_or(KeyKind::Opaque, |of| key_kind(of, modifier)) {
            _ if row.try_get(4)? => KeyKind::Label,
            // Another encoding refuses some characters, and the whole query with them.
            KeyKind::Text { padded: false, .. } if !row.try_get::<_, bool>(6)? => KeyKind::Label,
            kind => kind,
        };
        let (name, type_name) = (row.try_get(0)?, row.try_get(3)?);
        Ok(Column { name, kind, is_bytea: of == Some(Type::BYTEA), type_name })
    };
    client.query_typed(&query, parameters).await?.iter().map(column).collect()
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
        _ => KeyKind::Opaque,
    }
}
