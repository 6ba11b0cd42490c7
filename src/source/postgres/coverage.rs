//! Whether logical replication reports every change that concerns a namespace. When it does not,
//! the server gives no event and no error, so only its catalogue can tell.

use tokio_postgres::{Client, types::Type};

use super::{
    Connection, Postgres,
    catalog::FIRST_USER_OID,
    cures::Cures,
    fingerprint::Objects,
    pgoutput::Oid,
    reads::{self, Reads, Relation},
};
use crate::source::{
    Advice, Lookup,
    sql::{
        Fault, Plan, quote_table,
        watch::{self, Effect, Watch},
    },
};

pub(super) struct Examined {
    /// Each with the tables that hold the rows which it is about.
    pub watches: Vec<(Vec<Oid>, Watch)>,
    /// Whether a change to any table at all voids everything.
    pub watches_all: bool,
    pub is_repeatable: bool,
    pub objects: Objects,
    /// Why there can be no feed as things are.
    pub lack: Option<String>,
    pub advice: Advice,
}

/// The transaction must have locked nothing yet.
pub(super) async fn examine(
    connection: &mut Connection,
    publication: &str,
    lookup: &Lookup,
) -> Result<Examined, Fault> {
    let Reads { tables, views, calls, hazards } = match watch::free_sql(lookup, '"') {
        Some(query) => reads::of_query(&connection.client, &query).await?,
        None => Reads::default(),
    };
    let plan = Plan::<Postgres>::new(connection, lookup).await?;
    let client = &connection.client;
    let mut objects = Objects { functions: calls.into_iter().collect(), ..Objects::default() };
    let mut wanted = Vec::new();
    for (name, watch) in plan.named_watches(lookup) {
        let name = quote_table(name, '"');
        let found =
            client.query_typed_one("SELECT $1::regclass::oid", &[(&name, Type::TEXT)]).await?;
        wanted.push((Relation { oid: found.try_get(0)?, name }, watch));
    }
    let is_named = |table: &Relation| wanted.iter().any(|(named, _)| named.oid == table.oid);
    let unnamed: Vec<_> = tables.into_iter().filter(|table| !is_named(table)).collect();
    wanted.extend(unnamed.into_iter().map(|table| (table, Watch::EVERYTHING)));

    let mut cures = Cures::new(client, publication).await?;
    let (mut watches, mut coarse, mut notes) = (Vec::new(), Vec::new(), Vec::new());
    for (table, mut watch) in wanted {
        let parts = parts(client, publication, table.oid, &watch).await?;
        let Some(root) = parts.first() else {
            return Err(Fault::Failed(format!("{} is gone", table.name)));
        };
        cures.consider(&parts, &watch).await?;
        match &mut watch.effect {
            Effect::Rows { unique } => {
                *unique = root.unique && parts[1..].iter().all(|part| part.is_partition);
            }
            Effect::Everything => coarse.push(root.name.clone()),
            _ if parts.iter().all(|part| part.logs_columns || !part.holds_rows) => {}
            _ => notes.push(format!(
                "the log lacks the old value of {}.{}, so an UPDATE or a DELETE there voids everything",
                root.name, watch.columns.0[0].name
            )),
        }
        objects.names.insert(table.name);
        objects
            .relations
            .extend(parts.iter().flat_map(|part| part.ancestors.iter().chain([&part.oid])));
        watches.push((parts.iter().filter(|it| it.holds_rows).map(|it| it.oid).collect(), watch));
    }
    for view in views {
        objects.relations.insert(view.oid);
        objects.names.insert(view.name);
    }
    add_types(client, &mut objects).await?;
    let watches_all = !hazards.opaque.is_empty();
    if watches_all {
        objects.is_unbounded = true;
        cures.consider_all_tables(&hazards.opaque);
    }
    let (lack, script) = cures.finish();
    let advice = Advice { notes: [hazards.notes(coarse), notes].concat(), script };
    Ok(Examined {
        watches,
        watches_all,
        is_repeatable: hazards.volatile.is_empty(),
        objects,
        lack,
        advice,
    })
}

/// Adds the types that the relations' values are made of, since renaming a label or an attribute
/// changes how those are written.
async fn add_types(client: &Client, objects: &mut Objects) -> Result<(), Fault> {
    let query = format!(
        "WITH RECURSIVE used(oid) AS (
            SELECT atttypid FROM pg_attribute WHERE attrelid = ANY($1) AND attnum > 0
            UNION SELECT part FROM used JOIN pg_type t USING (oid), LATERAL (
                VALUES (typbasetype), (typelem)
                UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
                UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)
            ) parts(part))
        SELECT oid, typrelid FROM used JOIN pg_type USING (oid)
        WHERE oid >= {FIRST_USER_OID} OR typname IN ('regclass', 'regproc', 'regprocedure')"
    );
    let relations = Vec::from_iter(objects.relations.iter().copied());
    for row in client.query_typed(&query, &[(&relations, Type::OID_ARRAY)]).await? {
        let (oid, relation): (Oid, Oid) = (row.try_get(0)?, row.try_get(1)?);
        // The values of these types are the names of other objects.
        objects.is_unbounded |= oid < FIRST_USER_OID;
        objects.types.insert(oid);
        objects.relations.extend(Some(relation).filter(|oid| *oid != 0));
    }
    Ok(())
}

/// A table, or one of its partitions or heirs.
pub(super) struct Part {
    pub oid: Oid,
    pub name: String,
    ancestors: Vec<Oid>,
    /// What rules out a feed.
    pub flaw: Option<String>,
    pub holds_rows: bool,
    pub is_partition: bool,
    pub has_identity: bool,
    /// Whether the replica identity has the watched columns, so that their old values are logged.
    pub logs_columns: bool,
    /// Whether one of them is generated, and so is never logged.
    pub is_generated: bool,
    unique: bool,
    pub published: bool,
    /// Published without some rows, or without a watched column.
    pub restricted: bool,
}

/// The table itself comes first.
async fn parts(
    client: &Client,
    publication: &str,
    table: Oid,
    watch: &Watch,
) -> Result<Vec<Part>, Fault> {
    // `to_jsonb` reads the columns that PostgreSQL 14 does not have.
    let query = format!(
        "WITH RECURSIVE tree(oid) AS (
            SELECT $2 UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid),
        published AS MATERIALIZED (
            SELECT c.oid, to_jsonb(t.*) AS facts FROM pg_publication_tables t
            JOIN pg_namespace n ON nspname = schemaname
            JOIN pg_class c ON (relname, relnamespace) = (tablename, n.oid) WHERE pubname = $1)
        SELECT c.oid, c.oid::regclass::text AS name, ancestors, relkind = 'r' AS holds_rows, relispartition,
            CASE WHEN relkind = 'v' THEN 'is a view (a `query` on it would follow its tables)'
                WHEN relkind = 'm' THEN 'is a materialized view'
                WHEN c.oid < {FIRST_USER_OID} THEN 'is a system table'
                WHEN relkind NOT IN ('r', 'p') THEN 'is not a table that is stored in this database'
                WHEN relpersistence <> 'p'
                    THEN format('is unlogged (ALTER TABLE %s SET LOGGED;)', c.oid::regclass)
                WHEN row_security_active(c.oid)
                    THEN format('has row security (ALTER ROLE %I BYPASSRLS;)', current_user)
            END AS flaw,
            EXISTS (SELECT FROM pg_attribute
                WHERE attrelid = c.oid AND attname = ANY($3) AND attgenerated <> '') AS is_generated,
            relreplident = 'f' OR indexes.has_identity IS TRUE AS has_identity,
            relreplident = 'f' OR indexes.has_key_in_identity IS TRUE AS logs_columns,
            indexes.has_unique_key IS TRUE AS unique,
            facts IS NOT NULL AS published,
            (facts->>'rowfilter' IS NOT NULL OR NOT facts->'attnames' ?& ARRAY(
                SELECT attname::text FROM pg_attribute
                WHERE attrelid = c.oid AND attname = ANY($3) AND attgenerated = '')) IS TRUE AS restricted
        FROM tree JOIN pg_class c USING (oid)
        CROSS JOIN LATERAL (SELECT ARRAY(SELECT pg_partition_ancestors(c.oid)::oid)) a(ancestors)
        LEFT JOIN LATERAL (
            SELECT facts FROM published p WHERE p.oid = ANY(ancestors || c.oid) LIMIT 1) p ON true,
        LATERAL (
            SELECT bool_or(columns <@ $3 AND indpred IS NULL AND indexprs IS NULL) AS has_unique_key,
                bool_or(is_identity) AS has_identity,
                bool_or(is_identity AND columns @> $3) AS has_key_in_identity
            FROM pg_index, LATERAL (
                SELECT array_agg(attname::text),
                    CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
                FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY(indkey[0:indnkeyatts - 1])
            ) k(columns, is_identity)
            WHERE indrelid = c.oid AND indisunique AND indisvalid AND indimmediate) indexes
        ORDER BY c.oid <> $2, c.oid"
    );
    let names: Vec<&str> = watch.columns.names().collect();
    let rows = client
        .query_typed(
            &query,
            &[(&publication, Type::TEXT), (&table, Type::OID), (&names, Type::TEXT_ARRAY)],
        )
        .await?;
    let part = |row: &tokio_postgres::Row| {
        let is_generated: bool = row.try_get("is_generated")?;
        Ok(Part {
            oid: row.try_get("oid")?,
            name: row.try_get("name")?,
            ancestors: row.try_get("ancestors")?,
            flaw: row.try_get("flaw")?,
            holds_rows: row.try_get("holds_rows")?,
            is_partition: row.try_get("relispartition")?,
            has_identity: row.try_get("has_identity")?,
            logs_columns: row.try_get::<_, bool>("logs_columns")? && !is_generated,
            is_generated,
            unique: row.try_get("unique")?,
            published: row.try_get("published")?,
            restricted: row.try_get("restricted")?,
        })
    };
    rows.iter().map(part).collect()
}
