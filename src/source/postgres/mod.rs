//! PostgreSQL 14 and later.
//!
//! Our settings go to the server as start-up options. A pooler refuses or drops those, and lends
//! each session to others too, so there they are set within each transaction and nothing outlasts it.

mod catalog;
mod coverage;
mod cures;
mod feed;
mod fingerprint;
#[cfg(any(feature = "fuzzing", all(test, feature = "default")))]
pub(crate) mod fuzzing;
mod literal;
mod pgoutput;
mod plan;
mod reads;
mod replication;

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use futures_util::FutureExt;
use tokio_postgres::{
    Client, Config,
    config::SslMode,
    error::{DbError, Severity},
    types::Type,
};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Advice, Endpoint, Lookup, TlsMode,
    connector::Outline,
    endpoint::Address,
    sql::{
        Dialect, Fault, Progress, Purpose, Record, Selection, Standing,
        key::{KeyColumn, Tuple},
        quote_table,
    },
    tls::explain,
};
use crate::base::Error;

/// Lookups, scans and the feed must all write a key the same way, whatever the role's defaults.
const TEXT_FORMATS: [(&str, &str); 5] = [
    ("TimeZone", "UTC"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("bytea_output", "hex"),
    ("extra_float_digits", "1"),
];

/// A replica has the same system identifier as its primary.
const SERVER: &str = "concat_ws(' ', (pg_control_system()).system_identifier, current_database(),
    pg_postmaster_start_time())";

pub(super) struct Postgres {
    address: Address,
    config: Config,
    connector: MakeRustlsConnect,
    publication: String,
    timeout: Duration,
    refuses_options: AtomicBool,
}

pub(super) struct Connection {
    client: Client,
    /// Whether the start-up options reached the server, which shows that the session is ours alone.
    is_direct: bool,
    is_read_only: bool,
    _socket: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

impl Connection {
    /// The driver sends a request when its future is first polled, and keeps their order. If this
    /// one fails, so does the next.
    fn send(&self, statements: &str) {
        let _unanswered = self.client.batch_execute(statements).now_or_never();
    }
}

impl Postgres {
    fn settings(&self, purpose: Purpose) -> Vec<(&'static str, String)> {
        // The server's own limit ends a query that we could not cancel.
        let limit = if purpose == Purpose::Lookups { 2 * self.timeout } else { Duration::ZERO };
        let limit = limit.as_millis().min(i32::MAX as u128).to_string();
        let others = [("jit", "off"), ("statement_timeout", &limit)];
        TEXT_FORMATS.into_iter().chain(others).map(|(name, value)| (name, value.into())).collect()
    }

    /// With the password as it is now, and with start-up options if there is a `purpose`.
    fn config(&self, purpose: Option<Purpose>) -> Result<Config, Fault> {
        let mut config = self.config.clone();
        if let Some(password) = self.address.password().map_err(Fault::Refused)? {
            config.password(password);
        }
        if let Some(purpose) = purpose {
            let theirs = self.config.get_options().unwrap_or_default().to_owned();
            let settings = self.settings(purpose).into_iter();
            config.options(
                settings.fold(theirs, |all, (name, value)| format!("{all} -c {name}={value}")),
            );
        }
        Ok(config)
    }
}

impl Dialect for Postgres {
    type Connection = Connection;
    type Statements = plan::Statements;
    type Log = feed::Wal;
    const QUOTE: char = '"';

    fn new(address: &Address, endpoint: &Endpoint, timeout: Duration) -> Result<Self, Error> {
        let mut config: Config = (address.url.as_str().parse())
            .map_err(|error| Error::config(format!("`url`: {}", explain(&error))))?;
        if config.get_hosts().len() != 1 {
            return Err(Error::config(
                "`url` must name its hosts as in postgres://one:5432,two:5432/db",
            ));
        }
        if config.get_application_name().is_none() {
            config.application_name("seawall");
        }
        config.keepalives_idle(Duration::from_secs(30)).keepalives_interval(Duration::from_secs(5));
        config.ssl_mode(match address.tls.mode {
            TlsMode::Off => SslMode::Disable,
            TlsMode::Prefer => SslMode::Prefer,
            TlsMode::Require | TlsMode::VerifyCa | TlsMode::Unverified => SslMode::Require,
        });
        Ok(Self {
            address: address.clone(),
            config,
            connector: MakeRustlsConnect::new(address.tls.client_config()?),
            publication: endpoint.publication.clone(),
            timeout,
            refuses_options: AtomicBool::new(false),
        })
    }

    async fn connect(&self, purpose: Purpose) -> Result<Connection, Fault> {
        const SESSION: &str =
            "SELECT (SELECT source = 'client' FROM pg_settings WHERE name = 'jit'),
            current_setting('transaction_read_only')::bool";
        let (client, socket) = loop {
            let with_options = Some(purpose).filter(|_| !self.refuses_options.load(Relaxed));
            match self.config(with_options)?.connect(self.connector.clone()).await {
                Err(error)
                    if with_options.is_some() && explain(&error).contains("startup parameter") =>
                {
                    self.refuses_options.store(true, Relaxed);
                }
                result => break result?,
            }
        };
        let _socket = AbortOnDropHandle::new(tokio::spawn(socket));
        let session = client.query_typed_one(SESSION, &[]).await?;
        let (is_direct, is_read_only) = (session.try_get(0)?, session.try_get(1)?);
        if is_direct {
            let mode = "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL READ COMMITTED READ ONLY";
            client.batch_execute(mode).await?;
        } else if purpose == Purpose::Feed {
            let cure =
                "a change feed cannot go through a pooler: set `feed_url` to the server itself";
            return Err(Fault::Mistake(cure.into()));
        }
        Ok(Connection { client, is_direct, is_read_only, _socket })
    }

    fn begin(&self, connection: &mut Connection, purpose: Purpose) {
        if !connection.is_direct {
            let settings = self.settings(purpose).into_iter();
            let begin = "BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY".to_owned();
            connection.send(
                &settings.fold(begin, |all, (name, value)| {
                    format!("{all}; SET LOCAL {name} = '{value}'")
                }),
            );
        }
    }

    fn end(connection: &mut Connection) {
        if !connection.is_direct {
            connection.send("COMMIT");
        }
    }

    async fn cancel(&self, connection: &Connection) -> Result<(), Fault> {
        Ok(connection.client.cancel_token().cancel_query(self.connector.clone()).await?)
    }

    async fn is_read_only(connection: &mut Connection) -> Result<bool, Fault> {
        Ok(connection.is_read_only)
    }

    /// At the start of a page, the next record goes after its header, where no replay ends.
    async fn progress(connection: &mut Connection) -> Result<Progress, Fault> {
        let query = format!(
            "SELECT {SERVER}, (lsn - CASE WHEN (lsn - '0/0') % bytes_per_wal_segment = 40 THEN 40
                WHEN (lsn - '0/0') % wal_block_size = 24 THEN 24 ELSE 0 END)::text
            FROM pg_control_init(), LATERAL (SELECT CASE WHEN pg_is_in_recovery()
                THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END) log(lsn)"
        );
        let row = connection.client.query_typed_one(&query, &[]).await?;
        Ok(Progress { server: row.try_get(0)?, position: row.try_get(1)? })
    }

    /// An open transaction can leave the end unflushed for many seconds. Taking a transaction id
    /// makes this query commit, which has the log flushed.
    async fn flush(connection: &mut Connection) -> Result<(), Fault> {
        const FLUSH: &str =
            "SELECT CASE WHEN pg_current_wal_insert_lsn() > pg_current_wal_flush_lsn()
            THEN pg_current_xact_id() END";
        Ok(connection.client.batch_execute(FLUSH).await?)
    }

    async fn standing(connection: &mut Connection, primary: &Progress) -> Result<Standing, Fault> {
        let query = format!(
            "SELECT server = $1, pg_is_in_recovery() AND pg_last_wal_replay_lsn() >= $2::pg_lsn
                AND split_part(server, ' ', 1) = split_part($1, ' ', 1)
            FROM (SELECT {SERVER}) this(server)"
        );
        let Progress { server, position } = primary;
        let row = connection
            .client
            .query_typed_one(&query, &[(server, Type::TEXT), (position, Type::TEXT)])
            .await?;
        Ok(match (row.try_get(0)?, row.try_get(1)?) {
            (true, _) => Standing::Same,
            (_, Some(true)) => Standing::CaughtUp,
            _ => Standing::Behind,
        })
    }

    async fn select(
        connection: &mut Connection,
        lookup: &Lookup,
    ) -> Result<Selection<Self>, Fault> {
        plan::select(&connection.client, lookup).await
    }

    async fn column(
        connection: &mut Connection,
        table: &str,
        name: &str,
    ) -> Result<KeyColumn, Fault> {
        let columns = catalog::columns(&connection.client, &quote_table(table, '"')).await?;
        Ok(catalog::find(&columns, name)?.as_key())
    }

    async fn fetch(
        connection: &mut Connection,
        selection: &Selection<Self>,
        tuples: &[Tuple<'_>],
        found: &mut (dyn FnMut(Record) + Send),
    ) -> Result<(), Fault> {
        match plan::fetch(&connection.client, selection, tuples, found).await {
            Err(error) if tuples.len() == 1 && error.as_db_error().is_some_and(blames_id) => Ok(()),
            result => Ok(result?),
        }
    }

    async fn list(
        connection: &mut Connection,
        query: &str,
        found: &mut (dyn FnMut(Tuple<'_>) + Send),
    ) -> Result<(), Fault> {
        plan::list(&connection.client, query, found).await
    }

    async fn tables_read(connection: &mut Connection, query: &str) -> Result<Vec<String>, Fault> {
        let tables = reads::of_query(&connection.client, query).await?.tables.into_iter();
        Ok(tables.filter(|it| it.oid >= catalog::FIRST_USER_OID).map(|it| it.name).collect())
    }

    async fn advise(&self, connection: &mut Connection, lookup: &Lookup) -> Result<Advice, Fault> {
        let examined = coverage::examine(connection, &self.publication, lookup).await?;
        let mut advice = examined.advice;
        if examined.lack.is_none() || !advice.script.is_empty() {
            advice.script.merge(cures::role(&connection.client).await?);
        }
        Ok(advice)
    }

    async fn tables(connection: &mut Connection) -> Result<Vec<String>, Fault> {
        catalog::tables(&connection.client).await
    }

    async fn outline(connection: &mut Connection, table: &str) -> Result<Outline, Fault> {
        let (client, quoted) = (&connection.client, quote_table(table, '"'));
        let columns =
            catalog::columns(client, &quoted).await?.into_iter().map(|it| it.name).collect();
        Ok(Outline {
            table: table.into(),
            columns,
            primary_key: catalog::primary_key(client, &quoted).await?,
        })
    }
}

/// Whether the server could not read a parameter as its type. In any language, the outermost
/// context of such an error is like `unnamed portal parameter $1`. A failure of the query itself,
/// a division by zero say, must not pass for an absent row.
fn blames_id(error: &DbError) -> bool {
    let code = error.code().code();
    let context = error.where_().and_then(|context| context.lines().last()).unwrap_or_default();
    let names_parameter =
        context.as_bytes().windows(3).any(|it| matches!(it, [b' ', b'$', b'1'..=b'9']));
    names_parameter && (code.starts_with("22") || matches!(code, "23514" | "42601"))
}

impl From<tokio_postgres::Error> for Fault {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(reply) = error.as_db_error() else { return Self::Lost(explain(&error)) };
        let message = reply.message().to_owned();
        let fatal = matches!(reply.parsed_severity(), Some(Severity::Fatal | Severity::Panic));
        match reply.code().code().get(..2) {
            _ if blames_id(reply) => Self::BadRow(message),
            // Unsupported, read-only, authorisation, database, schema, syntax or access.
            Some("0A" | "25" | "28" | "3D" | "3F" | "42") => Self::Mistake(message),
            // PgBouncer's own errors are all of the class 08.
            class if fatal || class == Some("08") => Self::Lost(message),
            // Several rows for one, bad data, a domain's check, a limit, or a function's own error.
            Some("21" | "22" | "23" | "54" | "P0") => Self::BadRow(message),
            _ => Self::Failed(message),
        }
    }
}
