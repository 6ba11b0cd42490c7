//! MySQL 8 and MariaDB 10.5, and later.

mod binlog;
mod coverage;
mod feed;
#[cfg(any(feature = "fuzzing", all(test, feature = "default")))]
pub(crate) mod fuzzing;
mod plan;
mod text;

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use mysql_async::{
    ClientIdentity, Conn, DriverError, IoError, Opts, OptsBuilder, SslOpts, prelude::Queryable,
};

use super::{
    Endpoint, Lookup, Row, TlsMode,
    backend::Found,
    sql::{Dialect, Fault, Plan, Purpose, key::Tuple},
    tls::explain,
};
use crate::base::Error;

/// A server's own defaults could otherwise freeze our view of a table, or cut a scan short.
const SESSION: [&str; 2] = [
    "SET NAMES utf8mb4, time_zone = '+00:00', autocommit = 1, sql_select_limit = 18446744073709551615",
    "SET SESSION TRANSACTION READ ONLY",
];

pub(super) struct MySql {
    options: Opts,
    tls: Option<SslOpts>,
    allows_plain: bool,
    /// Remembered, since a server blocks a host that breaks off too many handshakes.
    lacks_tls: AtomicBool,
}

impl MySql {
    pub(super) fn new(endpoint: &Endpoint) -> Result<Self, Error> {
        // Names a mistake in the TLS files now, not at the first connection.
        endpoint.tls.client_config()?;
        let url = format!("mysql{}", &endpoint.url[url::Position::AfterScheme..]);
        let options = Opts::from_url(&url).map_err(|it| Error::config(format!("`url`: {it}")))?;
        if options.ssl_opts().is_some() {
            return Err(Error::config(
                "set `tls = \"require\"` in place of `require_ssl` in `url`",
            ));
        }
        let options = OptsBuilder::from_opts(options)
            .prefer_socket(false)
            .tcp_keepalive(Some(Duration::from_secs(30)))
            .init(SESSION.to_vec());
        let authorities = endpoint.tls.authorities()?.into_iter().map(|der| der.to_vec().into());
        let identity = endpoint.tls.identity.clone();
        let tls = SslOpts::default()
            .with_root_certs(authorities.collect())
            .with_disable_built_in_roots(endpoint.tls.ca_file.is_some())
            .with_client_identity(identity.map(|it| ClientIdentity::new(it.0.into(), it.1.into())));
        Ok(Self {
            options: options.into(),
            tls: (endpoint.tls.mode != TlsMode::Off).then_some(tls),
            allows_plain: endpoint.tls.mode != TlsMode::Require,
            lacks_tls: AtomicBool::new(false),
        })
    }
}

impl Dialect for MySql {
    type Connection = Conn;
    type Statements = plan::Statements;
    type Log = feed::Binlog;

    async fn connect(&self, _: Purpose) -> Result<Conn, Fault> {
        if self.tls.is_some() && !self.lacks_tls.load(Relaxed) {
            let options = OptsBuilder::from_opts(self.options.clone()).ssl_opts(self.tls.clone());
            match Conn::new(options).await {
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                    if self.allows_plain => {}
                result => return Ok(result?),
            }
        }
        let result = Conn::new(self.options.clone()).await;
        self.lacks_tls.store(result.is_ok(), Relaxed);
        Ok(result?)
    }

    async fn cancel(&self, connection: &Conn) -> Result<(), Fault> {
        let mut other = self.connect(Purpose::LongWork).await?;
        Ok(other.query_drop(format!("KILL {}", connection.id())).await?)
    }

    async fn plan(connection: &mut Conn, lookup: &Lookup) -> Result<Plan<Self>, Fault> {
        plan::plan(connection, lookup).await
    }

    async fn fetch(
        connection: &mut Conn,
        plan: &Plan<Self>,
        tuples: &[Tuple<'_>],
        found: &mut (dyn FnMut(&[u8], Row) + Send),
    ) -> Result<(), Fault> {
        /// The server could not convert a string to a column's character set.
        const UNCONVERTIBLE: [u16; 5] = [1267, 1300, 1366, 3854, 3988];
        match (plan::fetch(connection, plan, tuples, found).await, tuples) {
            (Err(mysql_async::Error::Server(error)), [only])
                if UNCONVERTIBLE.contains(&error.code) && !only[0].is_ascii() =>
            {
                Ok(())
            }
            (result, _) => Ok(result?),
        }
    }

    async fn list(connection: &mut Conn, query: &str, found: Found<'_>) -> Result<(), Fault> {
        plan::list(connection, query, found).await
    }
}

impl From<mysql_async::Error> for Fault {
    fn from(error: mysql_async::Error) -> Self {
        match error {
            mysql_async::Error::Server(error) => match (error.code, error.state.get(..2)) {
                // Shutting down, killed, or closed for being idle.
                (1053 | 1927 | 4031, _) | (_, Some("08")) => Self::Lost(error.message),
                // Read-only, authorisation, no database, syntax or access.
                (_, Some("25" | "28" | "3D" | "42")) => Self::Mistake(error.message),
                _ => Self::Failed(error.message),
            },
            mysql_async::Error::Io(IoError::Io(error)) => Self::Lost(explain(&error)),
            mysql_async::Error::Driver(error) => Self::Lost(explain(&error)),
            other => Self::Lost(explain(&other)),
        }
    }
}
