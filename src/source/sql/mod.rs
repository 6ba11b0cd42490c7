//! What the PostgreSQL and MySQL drivers share: pools, plans, batches and the change feed's loop.

pub(super) mod feed;
pub(super) mod key;
mod pool;
mod rows;

use std::{sync::Arc, time::Duration};

use self::{
    feed::{ChangeLog, Hub},
    key::{Key, Tuple},
    pool::Pool,
};
use super::{Backend, Lookup, Row, backend::Found, connector::Driver};
use crate::base::{Error, ErrorKind};

/// Key scans that may run at once. They have connections of their own, beside the lookups'.
const MAX_SCANS: usize = 2;

/// One kind of SQL server.
pub(super) trait Dialect: Send + Sync + Sized + 'static {
    type Connection: Send + Sync;
    /// The SQL of one namespace.
    type Statements: Send + Sync;
    type Log: ChangeLog<Self>;

    fn connect(&self, purpose: Purpose) -> impl Answer<Self::Connection>;

    /// Stops whatever the server is doing for `connection`.
    fn cancel(&self, connection: &Self::Connection) -> impl Answer<()>;

    /// Checks `lookup` against the server's catalogue.
    fn plan(connection: &mut Self::Connection, lookup: &Lookup) -> impl Answer<Plan<Self>>;

    /// Passes on each row that the server finds equal to one of `tuples`, with its true id.
    fn fetch(
        connection: &mut Self::Connection,
        plan: &Plan<Self>,
        tuples: &[Tuple<'_>],
        found: &mut (dyn FnMut(&[u8], Row) + Send),
    ) -> impl Answer<()>;

    /// Passes on each row of `query` as an id.
    fn list(connection: &mut Self::Connection, query: &str, found: Found<'_>) -> impl Answer<()>;
}

/// The future of a request to a server.
pub(super) trait Answer<T>: Future<Output = Result<T, Fault>> + Send {}

impl<T, F: Future<Output = Result<T, Fault>> + Send> Answer<T> for F {}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Lookups,
    /// A scan or a feed, which the source's timeout does not bind.
    LongWork,
}

/// How to ask for one namespace's rows.
pub(super) struct Plan<D: Dialect> {
    /// For a `query`, its parameter.
    pub key: Key,
    /// The query for every id of a `table`.
    pub scan: Option<String>,
    pub statements: D::Statements,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(super) enum Fault {
    /// The server does not know a name, or refuses us. Someone has to change something.
    #[error("{0}")]
    Mistake(String),
    /// The request failed, and the connection is still good.
    #[error("{0}")]
    Failed(String),
    /// The connection is gone, or there never was one.
    #[error("{0}")]
    Lost(String),
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Mistake(message) => Self::config(message),
            Fault::Failed(message) | Fault::Lost(message) => {
                Self::new(ErrorKind::Unavailable, message)
            }
        }
    }
}

pub(super) async fn within<T>(limit: Duration, request: impl Answer<T>) -> Result<T, Fault> {
    let late = |_| Fault::Lost(format!("no answer within {}", humantime::format_duration(limit)));
    tokio::time::timeout(limit, request).await.map_err(late)?
}

pub(super) struct SqlSource<D: Dialect> {
    lookups: Pool<D>,
    scans: Pool<D>,
    hub: Hub<D>,
    timeout: Duration,
}

impl<D: Dialect> SqlSource<D> {
    pub(super) fn new(dialect: D, max_concurrency: usize, timeout: Duration) -> Self {
        // The drivers build some TLS configurations themselves, from the process's provider, and
        // panic if two are linked and none was chosen. An application's earlier choice stands.
        let _ = crate::base::tls::provider().install_default();
        let dialect = Arc::new(dialect);
        Self {
            lookups: Pool::new(dialect.clone(), Purpose::Lookups, max_concurrency, timeout),
            scans: Pool::new(dialect.clone(), Purpose::LongWork, MAX_SCANS, timeout),
            hub: Hub::new(dialect),
            timeout,
        }
    }
}

impl<D: Dialect> Driver for SqlSource<D> {
    fn backend(self: Arc<Self>, lookup: &Lookup) -> Arc<dyn Backend> {
        Arc::new(rows::Rows::new(self, lookup.clone()))
    }
}

/// `name` as an identifier between `mark`s.
pub(super) fn quote(name: &str, mark: char) -> String {
    format!("{mark}{}{mark}", name.replace(mark, &format!("{mark}{mark}")))
}

/// The names in `users`, `shop.users` or `"my.shop".users`. Quotes are needed only around a dot.
pub(super) fn name_parts(table: &str, mark: char) -> Vec<String> {
    let mut quoted = false;
    let parts = table.split(|letter| {
        quoted ^= letter == mark;
        letter == '.' && !quoted
    });
    let unquote = |part: &str| match part.strip_prefix(mark).and_then(|it| it.strip_suffix(mark)) {
        Some(inner) => inner.replace(&format!("{mark}{mark}"), &mark.to_string()),
        None => part.to_owned(),
    };
    parts.map(unquote).collect()
}

pub(super) fn quote_table(table: &str, mark: char) -> String {
    let parts: Vec<_> = name_parts(table, mark).iter().map(|part| quote(part, mark)).collect();
    parts.join(".")
}

pub(super) fn comma_list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// The error for a column that a table or a query does not have.
pub(super) fn no_such_column<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Fault {
    let known = comma_list(known.map(str::to_owned));
    Fault::Mistake(format!("there is no column {name:?}; the columns are {known}"))
}

/// The columns of a table's ids: those configured, or else its primary key.
pub(super) fn key_names(lookup: &Lookup, primary: Vec<String>) -> Result<Vec<String>, Fault> {
    match (&lookup.key.0[..], &lookup.table) {
        ([], Some(table)) if primary.is_empty() => Err(Fault::Mistake(format!(
            "{table} has no primary key: name the columns of its ids in `key`"
        ))),
        ([], _) => Ok(primary),
        (configured, _) => Ok(configured.to_vec()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_name_stays_a_name() {
        for (written, quoted) in [
            ("Users", r#""Users""#),
            ("shop.order", r#""shop"."order""#),
            (r#""a.b"."c""d""#, r#""a.b"."c""d""#),
            (r#"x"; DROP TABLE y; --"#, r#""x""; DROP TABLE y; --""#),
        ] {
            assert_eq!(quote_table(written, '"'), quoted);
        }
    }
}
