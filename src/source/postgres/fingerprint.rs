//! Notices changes that logical replication does not report, by the catalogue rows that they write.
//!
//! A row's `xmin` changes with each write, so even a change that was undone shows.

use std::collections::BTreeSet;

use tokio_postgres::{Client, Statement, types::PgLsn};

use super::{catalog::FIRST_USER_OID, pgoutput::Oid};
use crate::source::sql::{Fault, feed::Position};

/// All that decides which rows a namespace serves, how they are written, and whether they are logged.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Objects {
    /// Another relation can come to have one of these, without a write to the one that had it.
    pub names: BTreeSet<String>,
    /// Tables with their partitions and parents, views, and composite types.
    pub relations: BTreeSet<Oid>,
    pub types: BTreeSet<Oid>,
    pub functions: BTreeSet<String>,
    /// Any object of the user's may matter.
    pub is_unbounded: bool,
}

impl Objects {
    pub fn union<'a>(all: impl Iterator<Item = &'a Self>) -> Self {
        all.cloned().fold(Self::default(), |mut union, one| {
            union.names.extend(one.names);
            union.relations.extend(one.relations);
            union.types.extend(one.types);
            union.functions.extend(one.functions);
            union.is_unbounded |= one.is_unbounded;
            union
        })
    }
}

pub(super) struct Fingerprint {
    pub text: String,
    /// Of the settings that new sessions of our role get, such as `search_path`.
    pub role_settings: String,
    pub log_end: Position,
}

pub(super) struct Fingerprinter {
    statement: Statement,
    publication: String,
}

impl Fingerprinter {
    pub async fn prepare(client: &Client, publication: &str, version: i32) -> Result<Self, Fault> {
        let digest =
            |rows: &str| format!("(SELECT count(*) || ':' || sum(xmin::text::int8) FROM {rows})");
        let digests =
            |all: &[&str]| all.iter().map(|rows| digest(rows)).collect::<Vec<_>>().join(", ");
        let of_objects = digests(&[
            "pg_class WHERE oid = ANY($3)",
            "pg_attribute WHERE attrelid = ANY($3) AND attnum > 0",
            "pg_attrdef WHERE adrelid = ANY($3)",
            "pg_inherits WHERE inhrelid = ANY($3)",
            "pg_inherits WHERE inhparent = ANY($3)",
            "pg_index WHERE indrelid = ANY($3) AND indisunique",
            "pg_publication_rel WHERE prrelid = ANY($3) AND prpubid = p.oid",
            "pg_rewrite WHERE ev_class = ANY($3)",
            "pg_policy WHERE polrelid = ANY($3)",
            "pg_type WHERE oid = ANY($4)",
            "pg_enum WHERE enumtypid = ANY($4)",
            "pg_cast WHERE castsource = ANY($4)",
            "pg_proc WHERE oid = ANY(ARRAY(SELECT castfunc FROM pg_cast WHERE castsource = ANY($4)))",
            "pg_proc WHERE proname = ANY($5::name[])",
        ]);
        let schemas = match version {
            ..150_000 => "NULL".into(),
            _ => digest("pg_publication_namespace WHERE pnpubid = p.oid"),
        };
        // Temporary tables come and go, and no other session can read them.
        let of_all = digests(&[
            &format!("pg_class WHERE oid >= {FIRST_USER_OID} AND relpersistence <> 't'"),
            &format!("pg_proc WHERE oid >= {FIRST_USER_OID}"),
            &format!("pg_rewrite WHERE oid >= {FIRST_USER_OID}"),
            &format!("pg_enum WHERE oid >= {FIRST_USER_OID}"),
        ]);
        let role_settings = digest(
            "pg_db_role_setting WHERE setrole IN (0, to_regrole(quote_ident(session_user))::oid)",
        );
        let query = format!(
            "SELECT concat_ws(' ', current_setting('synchronous_standby_names') LIKE '%*%', p.xmin,
                (SELECT string_agg(concat(to_regclass(name)::oid, row_security_active(to_regclass(name))), ',')
                    FROM unnest($2::text[]) name),
                {schemas}, {of_objects}, CASE WHEN $6 THEN concat_ws(' ', {of_all}) END),
                concat({role_settings}), pg_current_wal_insert_lsn()
            FROM (SELECT) always LEFT JOIN pg_publication p ON pubname = $1::text"
        );
        Ok(Self { statement: client.prepare(&query).await?, publication: publication.into() })
    }

    pub async fn take(&self, client: &Client, objects: &Objects) -> Result<Fingerprint, Fault> {
        let Objects { names, relations, types, functions, is_unbounded } = objects;
        let (names, functions) = (Vec::from_iter(names), Vec::from_iter(functions));
        let (relations, types) = (Vec::from_iter(relations), Vec::from_iter(types));
        let row = client
            .query_one(
                &self.statement,
                &[&self.publication, &names, &relations, &types, &functions, is_unbounded],
            )
            .await?;
        let log_end = row.try_get::<_, PgLsn>(2)?.into();
        Ok(Fingerprint { text: row.try_get(0)?, role_settings: row.try_get(1)?, log_end })
    }
}
