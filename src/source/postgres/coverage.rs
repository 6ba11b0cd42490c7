//! Whether logical replication reports every change of a table. When it does not, the server gives
//! no event and no error, so only its catalogue can tell.

use tokio_postgres::{Client, types::Type};

use super::{pgoutput::Oid, plan};
use crate::source::sql::{Fault, comma_list, feed::Subscriber, key::Key, quote, quote_table};

/// The table `name`, with its partitions and heirs at every depth.
const TREE: &str = "
    WITH RECURSIVE tree(oid) AS (
        SELECT to_regclass(name)::oid
        UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)";

/// Takes the publication and the tables' names. Gives the end of the log, and for each table a text
/// that changes with any catalogue row that [`examine`] depends on, even if it was changed back.
pub(super) fn poll_query(server_version: i32) -> String {
    let published_schemas = match server_version {
        ..150_000 => "NULL",
        _ => "(SELECT sum(oid::int8) FROM pg_publication_namespace WHERE pnpubid = p.oid)",
    };
    format!(
        "SELECT pg_current_wal_insert_lsn(), ARRAY(
            SELECT concat_ws(' ', current_setting('synchronous_standby_names') LIKE '%*%',
                p.xmin, {published_schemas}, row_security_active(to_regclass(name)),
                (SELECT sum(xmin::text::int8) FROM pg_attribute WHERE attrelid = to_regclass(name)),
                (SELECT sum(oid::int8) FROM pg_publication_rel WHERE prpubid = p.oid
                    AND prrelid IN (SELECT pg_partition_ancestors(to_regclass(name)))),
                ({TREE} SELECT string_agg(concat_ws(':', oid,
                    (SELECT xmin FROM pg_class WHERE oid = tree.oid),
                    (SELECT sum(xmin::text::int8) FROM pg_inherits WHERE inhrelid = tree.oid),
                    (SELECT sum(xmin::text::int8) FROM pg_index
                        WHERE indrelid = tree.oid AND indisunique),
                    (SELECT oid FROM pg_publication_rel WHERE (prrelid, prpubid) = (tree.oid, p.oid))
                ), ',' ORDER BY oid) FROM tree))
            FROM unnest($2::text[]) WITH ORDINALITY tables(name, place)
            LEFT JOIN pg_publication p ON pubname = $1::text ORDER BY place)"
    )
}

/// What it takes to read a covered table's changes.
pub(super) struct CoveredTable {
    pub key: Key,
    /// The table itself, or those that hold its rows.
    pub parts: Vec<Oid>,
    pub unique: bool,
}

/// A table that is not covered is a [`Fault::Mistake`] with every statement that it needs.
pub(super) async fn examine(
    client: &Client,
    publication: &str,
    subscriber: &Subscriber,
) -> Result<CoveredTable, Fault> {
    let key = plan::plan(client, &subscriber.lookup).await?.key;
    let table = quote_table(&subscriber.table, '"');
    let parts = parts(client, publication, &table, &key).await?;
    let Some(root) = parts.first() else { return Err(Fault::Failed(format!("{table} is gone"))) };
    if let Some((part, flaw)) = parts.iter().find_map(|part| Some((part, part.flaw.as_ref()?))) {
        return Err(Fault::Mistake(format!("{} {flaw}, so it can have no change feed", part.name)));
    }

    let server = client.query_typed_one(SERVER, &[(&publication, Type::TEXT)]).await?;
    let holds = |fact: &str| server.try_get::<_, bool>(fact);
    let publication: String = server.try_get("publication")?;
    let holders = || parts.iter().filter(|part| part.holds_rows);
    let mut cures = Vec::new();
    if !holds("is_logical")? {
        cures.push("ALTER SYSTEM SET wal_level = logical; (then restart the server)".to_owned());
    }
    if holds("any_standby_counts")? {
        let danger = "the feed would count as a synchronous standby";
        cures.push(format!("name the standbys in synchronous_standby_names (with *, {danger});"));
    }
    // Before any publishing: a published table without an identity refuses the user's own UPDATEs.
    for part in holders().filter(|part| !part.logs_key) {
        cures.push(format!("ALTER TABLE {} REPLICA IDENTITY FULL;", part.name));
    }
    if !holds("exists")? {
        cures.push(format!("CREATE PUBLICATION {publication} FOR TABLE {};", root.name));
    } else if holds("via_root")? && parts.iter().any(|part| part.is_partition) {
        // It would hide the TRUNCATE of a partition.
        let setting = "publish_via_partition_root = false";
        cures.push(format!("ALTER PUBLICATION {publication} SET ({setting});"));
    } else {
        let restricted = comma_list(holders().filter(|it| it.restricted).map(|it| it.name.clone()));
        if !restricted.is_empty() {
            let drop = format!("ALTER PUBLICATION {publication} DROP TABLE {restricted};");
            cures.push(format!("{drop} (it has a row filter or a column list)"));
        }
        let mut missing: Vec<_> = holders().filter(|it| it.restricted || !it.published).collect();
        if !root.holds_rows && !missing.is_empty() {
            missing = vec![root];
        }
        if !missing.is_empty() {
            let names = comma_list(missing.iter().map(|part| part.name.clone()));
            cures.push(format!("ALTER PUBLICATION {publication} ADD TABLE {names};"));
        }
    }
    if holds("omits_actions")? {
        let setting = "publish = 'insert, update, delete, truncate'";
        cures.push(format!("ALTER PUBLICATION {publication} SET ({setting});"));
    }
    if cures.is_empty() {
        let unique = root.unique && parts[1..].iter().all(|part| part.is_partition);
        return Ok(CoveredTable { key, unique, parts: holders().map(|part| part.oid).collect() });
    }
    cures.extend(role_cure(client).await?);
    Err(Fault::Mistake(format!("a change feed for {} needs: {}", root.name, cures.join(" "))))
}

/// Advice only, since hosted servers grant replication in ways of their own.
pub(super) async fn role_cure(client: &Client) -> Result<Option<String>, Fault> {
    const LACKING: &str = "SELECT rolname::text FROM pg_roles
        WHERE rolname = session_user AND NOT (rolreplication OR rolsuper)";
    let role = client.query_typed_opt(LACKING, &[]).await?;
    let role = role.map(|role| role.try_get::<_, String>(0)).transpose()?;
    Ok(role.map(|role| format!("ALTER ROLE {} REPLICATION;", quote(&role, '"'))))
}

const SERVER: &str = "
    SELECT quote_ident($1) AS publication,
        current_setting('wal_level') = 'logical' AS is_logical,
        current_setting('synchronous_standby_names') LIKE '%*%' AS any_standby_counts,
        p.oid IS NOT NULL AS exists,
        pubviaroot IS TRUE AS via_root,
        (pubinsert AND pubupdate AND pubdelete AND pubtruncate) IS FALSE AS omits_actions
    FROM (SELECT) always LEFT JOIN pg_publication p ON pubname = $1";

/// A table, or one of its partitions or heirs.
struct Part {
    oid: Oid,
    name: String,
    /// What rules out a feed.
    flaw: Option<String>,
    holds_rows: bool,
    is_partition: bool,
    /// Whether the replica identity includes the key, so that old ids are logged.
    logs_key: bool,
    unique: bool,
    published: bool,
    /// Published without some rows, or without the key.
    restricted: bool,
}

/// The table itself comes first.
async fn parts(
    client: &Client,
    publication: &str,
    table: &str,
    key: &Key,
) -> Result<Vec<Part>, Fault> {
    // `to_jsonb` reads the columns that PostgreSQL 14 does not have.
    let query = format!(
        "SELECT c.oid, c.oid::regclass::text AS name, relkind = 'r' AS holds_rows, relispartition,
            CASE WHEN relkind IN ('v', 'm') THEN 'is a view'
                WHEN relkind NOT IN ('r', 'p') THEN 'is not stored in this database'
                WHEN relpersistence <> 'p'
                    THEN format('is unlogged (ALTER TABLE %s SET LOGGED;)', c.oid::regclass)
                WHEN row_security_active(c.oid)
                    THEN format('has row security (ALTER ROLE %I BYPASSRLS;)', current_user)
                WHEN EXISTS (SELECT FROM pg_attribute
                        WHERE attrelid = c.oid AND attname = ANY($3) AND attgenerated <> '')
                    THEN 'has a generated column in its key'
            END AS flaw,
            relreplident = 'f' OR indexes.has_key_in_identity IS TRUE AS logs_key,
            indexes.has_unique_key IS TRUE AS unique,
            published.facts IS NOT NULL AS published,
            (facts->>'rowfilter' IS NOT NULL OR NOT facts->'attnames' ?& $3) IS TRUE AS restricted
        FROM (SELECT $2) tables(name), LATERAL ({TREE} SELECT oid FROM tree) tree
        JOIN pg_class c USING (oid)
        JOIN pg_namespace n ON n.oid = relnamespace
        LEFT JOIN (SELECT schemaname, tablename, to_jsonb(t.*) AS facts
            FROM pg_publication_tables t WHERE pubname = $1
        ) published ON (schemaname, tablename) = (nspname, relname),
        LATERAL (
            SELECT bool_or(columns <@ $3 AND indpred IS NULL AND indexprs IS NULL) AS has_unique_key,
                bool_or(columns @> $3 AND CASE relreplident
                    WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
                ) AS has_key_in_identity
            FROM pg_index, LATERAL (
                SELECT array_agg(attname::text) FROM pg_attribute
                WHERE attrelid = indrelid AND attnum = ANY(indkey[0:indnkeyatts - 1])) k(columns)
            WHERE indrelid = c.oid AND indisunique AND indisvalid AND indimmediate) indexes
        ORDER BY c.oid <> to_regclass($2), c.oid"
    );
    let names: Vec<&str> = key.names().collect();
    let rows = client
        .query_typed(
            &query,
            &[(&publication, Type::TEXT), (&table, Type::TEXT), (&names, Type::TEXT_ARRAY)],
        )
        .await?;
    let part = |row: &tokio_postgres::Row| {
        Ok(Part {
            oid: row.try_get("oid")?,
            name: row.try_get("name")?,
            flaw: row.try_get("flaw")?,
            holds_rows: row.try_get("holds_rows")?,
            is_partition: row.try_get("relispartition")?,
            logs_key: row.try_get("logs_key")?,
            unique: row.try_get("unique")?,
            published: row.try_get("published")?,
            restricted: row.try_get("restricted")?,
        })
    };
    rows.iter().map(part).collect()
}
