//! PostgreSQL 14 and later.

mod coverage;
mod feed;
#[cfg(any(feature = "fuzzing", all(test, feature = "default")))]
pub(crate) mod fuzzing;
mod pgoutput;
mod plan;

use std::time::Duration;

use tokio_postgres::{
    Client, Config,
    config::SslMode,
    error::{DbError, Severity},
};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Endpoint, Lookup, Row, TlsMode,
    backend::Found,
    endpoint::TlsSettings,
    sql::{Dialect, Fault, Plan, Purpose, key::Tuple},
    tls::explain,
};
use crate::base::Error;

/// Lookups, scans and the feed must all write a key the same way, whatever the role's defaults.
const TEXT_FORMATS: &str = "-c TimeZone=UTC -c DateStyle=ISO -c IntervalStyle=postgres \
                            -c bytea_output=hex -c extra_float_digits=1";

pub(super) struct Postgres {
    config: Config,
    connector: MakeRustlsConnect,
    tls: TlsSettings,
    publication: String,
    timeout: Duration,
}

pub(super) struct Connection {
    client: Client,
    _socket: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

impl Postgres {
    pub(super) fn new(endpoint: &Endpoint, timeout: Duration) -> Result<Self, Error> {
        let mut config: Config = (endpoint.url.as_str().parse())
            .map_err(|error| Error::config(format!("`url`: {}", explain(&error))))?;
        if config.get_hosts().len() != 1 {
            return Err(Error::config("`url` must name one host"));
        }
        if config.get_application_name().is_none() {
            config.application_name("seawall");
        }
        config.keepalives_idle(Duration::from_secs(30)).keepalives_interval(Duration::from_secs(5));
        config.options(format!("{} {TEXT_FORMATS}", config.get_options().unwrap_or_default()));
        config.ssl_mode(match endpoint.tls.mode {
            TlsMode::Off => SslMode::Disable,
            TlsMode::Prefer => SslMode::Prefer,
            TlsMode::Require => SslMode::Require,
        });
        Ok(Self {
            config,
            connector: MakeRustlsConnect::new(endpoint.tls.client_config()?),
            tls: endpoint.tls.clone(),
            publication: endpoint.publication.clone(),
            timeout,
        })
    }
}

impl Dialect for Postgres {
    type Connection = Connection;
    type Statements = plan::Statements;
    type Log = feed::Wal;

    async fn connect(&self, purpose: Purpose) -> Result<Connection, Fault> {
        // The server's own limit ends a query that we could not cancel.
        let limit = if purpose == Purpose::Lookups { 2 * self.timeout } else { Duration::ZERO };
        let mut config = self.config.clone();
        config.options(format!(
            "{} -c default_transaction_read_only=on -c jit=off -c statement_timeout={}",
            self.config.get_options().unwrap_or_default(),
            limit.as_millis().min(i32::MAX as u128)
        ));
        let (client, socket) = config.connect(self.connector.clone()).await?;
        Ok(Connection { client, _socket: AbortOnDropHandle::new(tokio::spawn(socket)) })
    }

    async fn cancel(&self, connection: &Connection) -> Result<(), Fault> {
        Ok(connection.client.cancel_token().cancel_query(self.connector.clone()).await?)
    }

    async fn plan(connection: &mut Connection, lookup: &Lookup) -> Result<Plan<Self>, Fault> {
        plan::plan(&connection.client, lookup).await
    }

    async fn fetch(
        connection: &mut Connection,
        plan: &Plan<Self>,
        tuples: &[Tuple<'_>],
        found: &mut (dyn FnMut(&[u8], Row) + Send),
    ) -> Result<(), Fault> {
        match plan::fetch(&connection.client, plan, tuples, found).await {
            Err(error) if tuples.len() == 1 && error.as_db_error().is_some_and(blames_id) => Ok(()),
            result => Ok(result?),
        }
    }

    async fn list(connection: &mut Connection, query: &str, found: Found<'_>) -> Result<(), Fault> {
        plan::list(&connection.client, query, found).await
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
            // Unsupported, read-only, authorisation, database, schema, syntax or access.
            Some("0A" | "25" | "28" | "3D" | "3F" | "42") => Self::Mistake(message),
            _ if fatal => Self::Lost(message),
            _ => Self::Failed(message),
        }
    }
}
