//! The statements that give a namespace its feed, and never make the application's writes fail.
//!
//! The server refuses UPDATE and DELETE on a published table that has no replica identity, or whose
//! identity has a column that some publication leaves out. A column list leaves columns out, and
//! from version 18 so does a publication without the generated ones.

use tokio_postgres::{Client, Row, types::Type};

use super::coverage::Part;
use crate::source::{
    Script,
    advice::Stage,
    sql::{
        Fault,
        watch::{Effect, Watch},
    },
};

const SERVER: &str = "
    SELECT quote_ident($1) AS publication,
        current_setting('wal_level') = 'logical' AS is_logical,
        current_setting('max_wal_senders') = '0' AS lacks_senders,
        current_setting('max_replication_slots') = '0' AS lacks_slots,
        current_setting('synchronous_standby_names') LIKE '%*%' AS any_standby_counts,
        current_setting('server_version_num')::int >= 180000 AS checks_generated,
        (to_jsonb(p.*)->>'pubgencols' = 's') IS TRUE AS publishes_generated,
        p.oid IS NOT NULL AS exists,
        puballtables IS TRUE AS has_all_tables,
        pubviaroot IS TRUE AS via_root,
        (pubinsert AND pubupdate AND pubdelete AND pubtruncate) IS FALSE AS omits_actions
    FROM (SELECT) always LEFT JOIN pg_publication p ON pubname = $1";

/// Takes the publication. Whether it is sure that all its tables could publish their UPDATEs.
const MAY_PUBLISH_ALL: &str = "
    SELECT NOT EXISTS (SELECT FROM pg_publication_tables t
        JOIN pg_namespace n ON nspname = schemaname
        JOIN pg_class c ON (relname, relnamespace) = (tablename, n.oid)
        WHERE pubname = $1 AND (
            relreplident <> 'f' AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate
                AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
            OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> '')
            OR EXISTS (SELECT FROM pg_publication_rel r WHERE prrelid = c.oid
                AND coalesce(to_jsonb(r.*)->>'prattrs', to_jsonb(r.*)->>'prqual') IS NOT NULL)))";

/// Takes the publication, a table, the watched columns, and whether the table is to be published anew.
const IDENTITY: &str = "
    WITH family AS (SELECT pg_partition_ancestors($2)::oid AS oid UNION SELECT $2),
    others AS MATERIALIZED (
        SELECT pubname, to_jsonb(t.*)->'attnames' AS columns, to_jsonb(p.*)->>'pubgencols' AS generated
        FROM pg_publication_tables t JOIN pg_publication p USING (pubname)
        JOIN pg_namespace n ON nspname = schemaname
        JOIN pg_class c ON (relname, relnamespace) = (tablename, n.oid)
        WHERE c.oid IN (TABLE family) AND (pubupdate OR pubdelete) AND NOT (pubname = $1 AND $4)),
    columns AS (
        SELECT attname::text AS name, attnotnull, attgenerated, EXISTS (
            SELECT FROM pg_index JOIN pg_class c ON c.oid = indrelid
            WHERE indrelid = $2 AND attnum = ANY(indkey[0:indnkeyatts - 1]) AND indimmediate
              AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
        ) AS in_identity, (SELECT relreplident = 'f' FROM pg_class WHERE oid = $2) AS is_full
        FROM pg_attribute WHERE attrelid = $2 AND attnum > 0 AND NOT attisdropped),
    indexed AS (SELECT * FROM columns WHERE in_identity OR name = ANY($3))
    SELECT EXISTS (SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
            WHERE prrelid IN (TABLE family) AND to_jsonb(r.*)->>'prattrs' IS NOT NULL
              AND NOT (pubname = $1 AND $4)) AS has_column_list,
        EXISTS (SELECT FROM columns WHERE attgenerated = 's') AS has_stored,
        EXISTS (SELECT FROM columns WHERE attgenerated = 'v') AS has_virtual,
        EXISTS (SELECT FROM columns WHERE is_full) AS is_full,
        EXISTS (SELECT FROM others WHERE pubname <> $1 AND generated = 'n') AS others_omit_stored,
        ARRAY(SELECT quote_ident(name) FROM indexed) AS index_columns,
        (SELECT bool_or(in_identity) AND bool_and(attnotnull AND attgenerated = ''
            AND NOT EXISTS (SELECT FROM others WHERE NOT others.columns ? name)) FROM indexed
        ) IS TRUE AS may_index";

pub(super) struct Cures<'a> {
    client: &'a Client,
    name: &'a str,
    /// The start of a statement.
    alter_publication: String,
    server: Row,
    flaw: Option<String>,
    needed: Script,
    /// These only make a namespace less coarse.
    helpful: Script,
}

impl<'a> Cures<'a> {
    pub async fn new(client: &'a Client, name: &'a str) -> Result<Self, Fault> {
        let server = client.query_typed_one(SERVER, &[(&name, Type::TEXT)]).await?;
        let quoted: String = server.try_get("publication")?;
        let alter_publication = format!("ALTER PUBLICATION {quoted}");
        let (mut needed, holds) = (Script::default(), |fact: &str| server.get::<_, bool>(fact));
        for (is_needed, setting) in [
            (!holds("is_logical"), "wal_level = logical"),
            (holds("lacks_senders"), "max_wal_senders = 10"),
            (holds("lacks_slots"), "max_replication_slots = 10"),
        ] {
            if is_needed {
                needed.add(Stage::Server, format!("ALTER SYSTEM SET {setting}"));
                needed.add(Stage::ByHand, "then restart the server");
            }
        }
        if holds("any_standby_counts") {
            let danger = "with *, the feed would count as a synchronous standby";
            needed.add(
                Stage::ByHand,
                format!("name the standbys in synchronous_standby_names: {danger}"),
            );
        }
        if !holds("exists") {
            needed.add(Stage::CreatePublication, format!("CREATE PUBLICATION {quoted}"));
        } else if holds("omits_actions") {
            let setting = "publish = 'insert, update, delete, truncate'";
            match client.query_typed_one(MAY_PUBLISH_ALL, &[(&name, Type::TEXT)]).await?.try_get(0)? {
                true => needed.add(Stage::AlterPublication, format!("{alter_publication} SET ({setting})")),
                false => needed.add(Stage::ByHand, format!(
                    "name a new `publication`: {quoted} lacks {setting}, with which some of its tables \
                     might refuse writes"
                )),
            }
        }
        Ok(Self {
            client,
            name,
            alter_publication,
            server,
            flaw: None,
            needed,
            helpful: Script::default(),
        })
    }

    fn holds(&self, fact: &str) -> bool {
        self.server.get(fact)
    }

    fn refuse(&mut self, table: &str, flaw: &str) {
        self.flaw.get_or_insert(format!("{table} {flaw}, so it can have no change feed"));
    }

    /// `parts` are a table, and then its partitions or heirs.
    pub async fn consider(&mut self, parts: &[Part], watch: &Watch) -> Result<(), Fault> {
        let is_own = matches!(watch.effect, Effect::Rows { .. });
        let (root, alter) = (&parts[0], self.alter_publication.clone());
        for part in parts {
            let generated =
                (is_own && part.is_generated).then_some("has a generated column in its key");
            if let Some(flaw) = part.flaw.as_deref().or(generated) {
                self.refuse(&part.name, flaw);
                return Ok(());
            }
        }
        if self.holds("via_root") && parts.iter().any(|part| part.is_partition) {
            // It would hide the TRUNCATE of a partition.
            let setting = "publish_via_partition_root = false";
            self.needed.add(Stage::AlterPublication, format!("{alter} SET ({setting})"));
        }
        let has_heirs = root.holds_rows && parts.len() > 1;
        let only = if has_heirs { "ONLY " } else { "" };
        let mut missing = Vec::new();
        for part in parts.iter().filter(|part| part.holds_rows) {
            let is_missing = part.restricted || !part.published;
            let wants_columns =
                !watch.columns.0.is_empty() && !part.logs_columns && !part.is_generated;
            let needs_identity = (is_own && wants_columns) || (is_missing && !part.has_identity);
            if is_missing || wants_columns {
                let wants_identity = wants_columns || needs_identity;
                match self.identity(part, watch, wants_identity).await? {
                    Ok(script) if needs_identity || is_missing => self.needed.merge(script),
                    Ok(script) => self.helpful.merge(script),
                    Err(cause) if needs_identity || !wants_identity => {
                        self.refuse(&part.name, cause);
                        return Ok(());
                    }
                    Err(_) => {}
                }
            }
            if part.restricted {
                self.needed
                    .add(Stage::Unpublish, format!("{alter} DROP TABLE {only}{}", part.name));
                let why = format!("{} was published with a row filter or a column list", part.name);
                self.needed.add(Stage::ByHand, why);
            }
            missing.extend(is_missing.then_some(&part.name));
        }
        // Later partitions are then published too, and get their identity from its primary key.
        if !root.holds_rows
            && root.has_identity
            && !missing.is_empty()
            && !parts.iter().any(|it| it.restricted)
        {
            missing = vec![&root.name];
        }
        for name in missing {
            self.needed.add(Stage::Publish, format!("{alter} ADD TABLE {only}{name}"));
        }
        Ok(())
    }

    /// What makes `part` safe to publish, and if `is_wanted`, has it log the watched columns. The
    /// error is why nothing would be safe.
    async fn identity(
        &self,
        part: &Part,
        watch: &Watch,
        is_wanted: bool,
    ) -> Result<Result<Script, &'static str>, Fault> {
        let columns: Vec<&str> = watch.columns.names().collect();
        let facts = self
            .client
            .query_typed_one(
                IDENTITY,
                &[
                    (&self.name, Type::TEXT),
                    (&part.oid, Type::OID),
                    (&columns, Type::TEXT_ARRAY),
                    (&part.restricted, Type::BOOL),
                ],
            )
            .await?;
        let (holds, mut script) = (|fact: &str| facts.get::<_, bool>(fact), Script::default());
        let checks_generated = self.holds("checks_generated");
        let has_stored = checks_generated && holds("has_stored");
        let obstacle = if holds("has_virtual") && (is_wanted || holds("is_full")) {
            Some(
                "has a virtual generated column, with which a full replica identity would make its UPDATEs fail",
            )
        } else if is_wanted && holds("has_column_list") {
            Some(
                "is published with a column list, with which a full replica identity would make its UPDATEs fail",
            )
        } else if is_wanted && has_stored && holds("others_omit_stored") {
            Some(
                "is published without its generated columns, so a full replica identity would make its UPDATEs fail",
            )
        } else {
            None
        };
        match obstacle {
            Some(_) if is_wanted && holds("may_index") => {
                script.add_identity_index(
                    &part.name,
                    facts.try_get::<_, Vec<String>>("index_columns")?,
                );
                return Ok(Ok(script));
            }
            Some(cause) => return Ok(Err(cause)),
            None if is_wanted => {
                script.add(
                    Stage::Identity,
                    format!("ALTER TABLE {} REPLICA IDENTITY FULL", part.name),
                );
            }
            None => {}
        }
        if has_stored && !self.holds("publishes_generated") {
            let setting = "publish_generated_columns = stored";
            script.add(
                Stage::AlterPublication,
                format!("{} SET ({setting})", self.alter_publication),
            );
        }
        Ok(Ok(script))
    }

    /// For a query that calls the `opaque` functions. Publishing all tables is not ours to advise,
    /// since any that has no primary key would refuse its UPDATEs.
    pub fn consider_all_tables(&mut self, opaque: &[String]) {
        if !self.holds("has_all_tables") {
            self.flaw.get_or_insert(format!(
                "{} may read any table, and the publication does not have them all; declare it \
                 IMMUTABLE if it reads none, or write what it does in the query or in a view",
                opaque.join(", ")
            ));
        }
    }

    /// Why there is no feed, if so, and all the statements.
    pub fn finish(mut self) -> (Option<String>, Script) {
        if self.flaw.is_some() {
            return (self.flaw, Script::default());
        }
        let lack = (!self.needed.is_empty())
            .then(|| format!("a change feed needs: {}", self.needed.inline()));
        self.needed.merge(self.helpful);
        (lack, self.needed)
    }
}

/// Advice only, since hosted servers grant replication in ways of their own.
pub(super) async fn role(client: &Client) -> Result<Script, Fault> {
    const LACKING: &str =
        "SELECT CASE WHEN rds IS NULL THEN format('ALTER ROLE %I REPLICATION', rolname)
            ELSE format('GRANT rds_replication TO %I', rolname) END
        FROM pg_roles, to_regrole('rds_replication') rds
        WHERE rolname = session_user AND NOT (rolreplication OR rolsuper)
          AND pg_has_role(rds::oid, 'MEMBER') IS NOT TRUE";
    let mut script = Script::default();
    if let Some(row) = client.query_typed_opt(LACKING, &[]).await? {
        script.add(Stage::Server, row.try_get::<_, String>(0)?);
    }
    Ok(script)
}
