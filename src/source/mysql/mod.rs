//! MySQL 8 and MariaDB 10.5, and later.

mod binlog;
mod catalog;
mod coverage;
mod feed;
#[cfg(any(feature = "fuzzing", all(test, feature = "default")))]
pub(crate) mod fuzzing;
mod key_reader;
mod plan;
mod reads;
mod settings;
mod statement;
mod template;
mod text;
mod words;

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use mysql_async::{
    ClientIdentity, Conn, DriverError, IoError, Opts, OptsBuilder, SslOpts, prelude::Queryable,
};

use self::{
    catalog::{Table, show},
    reads::Name,
    settings::Settings,
};
use super::{
    Advice, Endpoint, Lookup, TlsMode,
    connector::Outline,
    endpoint::Address,
    sql::{
        Dialect, Fault, Progress, Purpose, Record, Selection, Standing,
        key::{KeyColumn, KeyKind, Tuple},
        quote, quote_table,
    },
    tls::explain,
};
use crate::base::Error;

/// A server's own defaults could otherwise show us uncommitted rows, freeze our view of a table, or
/// cut a scan short.
const SESSION: [&str; 2] = [
    "SET NAMES utf8mb4, time_zone = '+00:00', autocommit = 1, sql_auto_is_null = 0, \
     sql_quote_show_create = 1, sql_select_limit = 18446744073709551615",
    "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY",
];
/// The protocol's limit. An event can be larger than the server's own `max_allowed_packet`.
const MAX_PACKET_BYTES: usize = 1 << 30;
/// The server could not convert a string to a column's character set.
const UNCONVERTIBLE: [u16; 5] = [1267, 1300, 1366, 3854, 3988];
/// Nor to a date or a time.
const NO_SUCH_MOMENT: u16 = 1525;
const SERVER: &str = "concat_ws(' ', @@server_id, @@hostname, @@port, @@datadir)";

pub(super) struct MySql {
    address: Address,
    options: Opts,
    tls: Option<SslOpts>,
    /// Remembered, since a server blocks a host that breaks off too many handshakes.
    lacks_tls: AtomicBool,
}

pub(super) struct Connection {
    link: Conn,
    /// A lock that only this session holds. Its number alone is no proof of who it is: after a
    /// restart or a failover, it may be that of an application's session.
    badge: String,
}

impl MySql {
    async fn open(&self) -> Result<Conn, Fault> {
        let mut options = OptsBuilder::from_opts(self.options.clone());
        if let Some(password) = self.address.password().map_err(Fault::Refused)? {
            options = options.pass(Some(password));
        }
        if self.tls.is_some() && !self.lacks_tls.load(Relaxed) {
            match Conn::new(options.clone().ssl_opts(self.tls.clone())).await {
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                    if self.address.tls.mode == TlsMode::Prefer => {}
                result => return Ok(result?),
            }
        }
        let result = Conn::new(options).await;
        self.lacks_tls.store(result.is_ok(), Relaxed);
        Ok(result?)
    }
}

fn tls_options(address: &Address) -> Result<Option<SslOpts>, Error> {
    let tls = &address.tls;
    // Names a mistake in the TLS files now, not at the first connection.
    tls.client_config()?;
    if tls.mode == TlsMode::Off {
        return Ok(None);
    }
    // This driver takes no provider but the process's, and panics if the application links two and
    // has chosen none. An earlier choice stands.
    let _ = crate::base::tls::provider().install_default();
    let authorities = tls.authorities()?.into_iter().map(|der| der.to_vec().into());
    let identity = tls.identity.clone().map(|it| ClientIdentity::new(it.0.into(), it.1.into()));
    let skips_name = tls.mode == TlsMode::VerifyCa;
    let options = SslOpts::default()
        .with_root_certs(authorities.collect())
        .with_disable_built_in_roots(tls.ca_file.is_some())
        .with_client_identity(identity)
        .with_danger_accept_invalid_certs(tls.mode == TlsMode::Unverified)
        .with_danger_skip_domain_validation(skips_name)
        // The driver knows a wrong name by this word in the error, which rustls no longer has. The
        // error does repeat the name that was expected, and comes only after the chain is verified.
        .with_danger_tls_hostname_override(skips_name.then_some("NotValidForName"));
    Ok(Some(options))
}

/// The first row of `query`, as text.
async fn row(connection: &mut Conn, query: &str) -> Result<[String; 5], Fault> {
    Ok(show(connection, query).await?.pop().unwrap_or_default())
}

impl Dialect for MySql {
    type Connection = Connection;
    type Statements = plan::Statements;
    type Log = feed::Binlog;
    const QUOTE: char = '`';

    fn new(address: &Address, _: &Endpoint, _: Duration) -> Result<Self, Error> {
        let url = format!("mysql{}", &address.url[url::Position::AfterScheme..]);
        let options = Opts::from_url(&url).map_err(|it| Error::config(format!("`url`: {it}")))?;
        if options.ssl_opts().is_some() {
            return Err(Error::config(
                "set `tls = \"require\"` in place of `require_ssl` in `url`",
            ));
        }
        let options = OptsBuilder::from_opts(options)
            .prefer_socket(false)
            .tcp_keepalive(Some(Duration::from_secs(30)))
            .max_allowed_packet(Some(MAX_PACKET_BYTES))
            .init(SESSION.to_vec());
        let (tls, lacks_tls) = (tls_options(address)?, AtomicBool::new(false));
        Ok(Self { address: address.clone(), options: options.into(), tls, lacks_tls })
    }

    async fn connect(&self, purpose: Purpose) -> Result<Connection, Fault> {
        let (mut link, badge) =
            (self.open().await?, format!("seawall_{:032x}", fastrand::u128(..)));
        if purpose == Purpose::Feed {
            // Some modes change how `SHOW CREATE TABLE` is written. A locked table must not hold up
            // the feed of the others.
            link.query_drop("SET sql_mode = '', lock_wait_timeout = 1").await?;
        } else if let Err(error) = link.query_drop(format!("DO GET_LOCK('{badge}', 0)")).await {
            // Galera may refuse it. A query that we abandon then runs to its end.
            tracing::debug!("queries of this connection cannot be cancelled: {error}");
        }
        Ok(Connection { link, badge })
    }

    async fn cancel(&self, connection: &Connection) -> Result<(), Fault> {
        let mut other = self.open().await?;
        let holder = format!("SELECT IS_USED_LOCK('{}')", connection.badge);
        if let Some(Some(id)) = other.query_first::<Option<u64>, _>(holder).await? {
            other.query_drop(format!("KILL {id}")).await?;
        }
        Ok(other.disconnect().await?)
    }

    async fn is_read_only(connection: &mut Connection) -> Result<bool, Fault> {
        let [setting, ..] = row(&mut connection.link, "SELECT @@GLOBAL.read_only").await?;
        Ok(!matches!(setting.as_str(), "0" | "OFF"))
    }

    /// MySQL takes a comment with `M!` for a comment, and MariaDB one with a version from 5.7 on.
    async fn progress(connection: &mut Connection) -> Result<Progress, Fault> {
        let query = format!(
            "SELECT {SERVER}, /*M! @@gtid_binlog_pos */ /*!80000 @@GLOBAL.gtid_executed */"
        );
        let [server, position, ..] = row(&mut connection.link, &query).await?;
        Ok(Progress { server, position })
    }

    async fn standing(connection: &mut Connection, primary: &Progress) -> Result<Standing, Fault> {
        let position = format!("_utf8mb4 X'{}'", hex::encode(&primary.position));
        let query = format!(
            "SELECT {SERVER}, /*M! MASTER_GTID_WAIT({position}, 0) = 0 */
                /*!80000 GTID_SUBSET({position}, @@GLOBAL.gtid_executed) */"
        );
        let [server, has_all, ..] = row(&mut connection.link, &query).await?;
        Ok(match has_all.as_str() {
            _ if server == primary.server => Standing::Same,
            "1" => Standing::CaughtUp,
            _ => Standing::Behind,
        })
    }

    async fn select(
        connection: &mut Connection,
        lookup: &Lookup,
    ) -> Result<Selection<Self>, Fault> {
        plan::select(&mut connection.link, lookup).await
    }

    async fn column(
        connection: &mut Connection,
        table: &str,
        name: &str,
    ) -> Result<KeyColumn, Fault> {
        let table = Table::describe(&mut connection.link, &quote_table(table, '`')).await?;
        let column = table.column(name)?;
        // A query prints it as `007` and the log as `7`, so like a decimal it has several spellings.
        let kind = if column.zerofill { KeyKind::Decimal } else { column.kind() };
        Ok(KeyColumn { kind, ..column.as_key() })
    }

    async fn fetch(
        connection: &mut Connection,
        selection: &Selection<Self>,
        tuples: &[Tuple<'_>],
        found: &mut (dyn FnMut(Record) + Send),
    ) -> Result<(), Fault> {
        let error = match plan::fetch(&mut connection.link, selection, tuples, found).await {
            Err(mysql_async::Error::Server(error)) => error,
            result => return Ok(result?),
        };
        // An id that no column could hold names no row.
        let is_blamed = |part: &[u8]| match error.code {
            NO_SUCH_MOMENT => {
                error.message.contains(&format!("'{}'", String::from_utf8_lossy(part)))
            }
            code => UNCONVERTIBLE.contains(&code) && !part.is_ascii(),
        };
        match tuples.iter().any(|tuple| tuple.iter().any(|part| is_blamed(part))) {
            true if tuples.len() == 1 => Ok(()),
            true => Err(Fault::BadRow(error.message)),
            false => Err(mysql_async::Error::Server(error).into()),
        }
    }

    async fn list(
        connection: &mut Connection,
        query: &str,
        found: &mut (dyn FnMut(Tuple<'_>) + Send),
    ) -> Result<(), Fault> {
        plan::list(&mut connection.link, query, found).await
    }

    async fn tables_read(connection: &mut Connection, query: &str) -> Result<Vec<String>, Fault> {
        Ok(reads::of_query(&mut connection.link, query)
            .await?
            .tables
            .iter()
            .map(Name::quoted)
            .collect())
    }

    async fn advise(&self, connection: &mut Connection, lookup: &Lookup) -> Result<Advice, Fault> {
        let settings = Settings::read(&mut connection.link).await?;
        let notes = coverage::examine(connection, &settings, lookup).await?.notes;
        let mut script = settings.cures(&settings.log_status(&mut connection.link).await?);
        let rights = ["REPLICATION SLAVE", "REPLICATION REPLICA", "ALL PRIVILEGES ON *.*"];
        let grants = show(&mut connection.link, "SHOW GRANTS").await?;
        if !grants.iter().any(|[grant, ..]| rights.iter().any(|right| grant.contains(right))) {
            script.merge(settings.grant());
        }
        Ok(Advice { notes, script })
    }

    async fn tables(connection: &mut Connection) -> Result<Vec<String>, Fault> {
        let all = show(&mut connection.link, "SHOW FULL TABLES WHERE Table_type <> 'VIEW'").await?;
        let written = |[name, ..]: [String; 5]| {
            if name.contains(['.', '`']) { quote(&name, '`') } else { name }
        };
        Ok(all.into_iter().map(written).collect())
    }

    async fn outline(connection: &mut Connection, table: &str) -> Result<Outline, Fault> {
        let described = Table::describe(&mut connection.link, &quote_table(table, '`')).await?;
        let columns = described.columns.into_iter().map(|column| column.name).collect();
        Ok(Outline { table: table.into(), columns, primary_key: described.primary_key })
    }
}

impl From<mysql_async::Error> for Fault {
    fn from(error: mysql_async::Error) -> Self {
        match error {
            mysql_async::Error::Server(error) => match (error.code, error.state.get(..2)) {
                // Shutting down, killed, or closed for being idle.
                (1053 | 1927 | 4031, _) | (_, Some("08")) => Self::Lost(error.message),
                // A subquery with several rows, bad data, or a function's own error.
                (_, Some("21" | "22" | "23" | "45")) => Self::BadRow(error.message),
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
