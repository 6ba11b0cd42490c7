//! What the PostgreSQL and MySQL drivers share: pools, plans, batches and the change feed's loop.

pub(super) mod feed;
pub(super) mod key;
mod names;
mod plan;
mod pool;
mod rows;
mod servers;
mod source;
mod trial;
pub(super) mod watch;

use std::time::Duration;

use self::{
    feed::ChangeLog,
    key::{KeyColumn, Tuple},
};
pub(super) use self::{
    names::{
        alias, and_where, comma_list, key_names, name_parts, no_such_column, quote, quote_table,
    },
    plan::{Plan, Record, Selection, owned},
    source::SqlSource,
};
use super::{Advice, Endpoint, Failure, Lookup, Scope, connector::Outline, endpoint::Address};
use crate::base::{Error, ErrorKind};

/// One SQL server, of some kind.
pub(super) trait Dialect: Send + Sync + Sized + 'static {
    type Connection: Send + Sync;
    /// The SQL of one namespace.
    type Statements: Send + Sync;
    type Log: ChangeLog<Self>;
    /// What stands around a name.
    const QUOTE: char;

    /// Connects to nothing.
    fn new(address: &Address, endpoint: &Endpoint, timeout: Duration) -> Result<Self, Error>;

    fn connect(&self, purpose: Purpose) -> impl Answer<Self::Connection>;

    /// Opens a unit of work, which a pooler keeps on one session. It waits for no answer.
    fn begin(&self, _: &mut Self::Connection, _: Purpose) {}

    fn end(_: &mut Self::Connection) {}

    /// Stops whatever the server is doing for `connection`.
    fn cancel(&self, connection: &Self::Connection) -> impl Answer<()>;

    fn is_read_only(connection: &mut Self::Connection) -> impl Answer<bool>;

    /// How far this server's history goes.
    fn progress(connection: &mut Self::Connection) -> impl Answer<Progress>;

    /// Has the server write out the end of its log, if it sends replicas only what it has written.
    fn flush(_: &mut Self::Connection) -> impl Answer<()> {
        async { Ok(()) }
    }

    fn standing(connection: &mut Self::Connection, primary: &Progress) -> impl Answer<Standing>;

    /// Checks the `table` or `query` of `lookup` against the server's catalogue.
    fn select(connection: &mut Self::Connection, lookup: &Lookup) -> impl Answer<Selection<Self>>;

    fn column(connection: &mut Self::Connection, table: &str, name: &str)
    -> impl Answer<KeyColumn>;

    /// Passes on the rows of all `tuples`, in one round trip.
    fn fetch(
        connection: &mut Self::Connection,
        selection: &Selection<Self>,
        tuples: &[Tuple<'_>],
        found: &mut (dyn FnMut(Record) + Send),
    ) -> impl Answer<()>;

    /// Passes on each row of `query` that has no NULL, as the parts of an id.
    fn list(
        connection: &mut Self::Connection,
        query: &str,
        found: &mut (dyn FnMut(Tuple<'_>) + Send),
    ) -> impl Answer<()>;

    /// The tables that `query` reads, as the field `table` would name them.
    fn tables_read(connection: &mut Self::Connection, query: &str) -> impl Answer<Vec<String>>;

    /// What a feed for `lookup` lacks, and where it is coarse.
    fn advise(&self, connection: &mut Self::Connection, lookup: &Lookup) -> impl Answer<Advice>;

    /// The database's tables that we may read.
    fn tables(connection: &mut Self::Connection) -> impl Answer<Vec<String>>;

    fn outline(connection: &mut Self::Connection, table: &str) -> impl Answer<Outline>;
}

/// The future of a request to a server.
pub(super) trait Answer<T>: Future<Output = Result<T, Fault>> + Send {}

impl<T, F: Future<Output = Result<T, Fault>> + Send> Answer<T> for F {}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// Only these are bound by the source's timeout.
    Lookups,
    Scans,
    /// Its session is its own, so it cannot go through a pooler.
    Feed,
}

#[derive(Clone)]
pub(super) struct Progress {
    /// Tells the server from any other.
    pub server: String,
    /// In the server's own notation.
    pub position: String,
}

/// How a server compares with some [`Progress`] of the primary.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    /// It is that server, seen through a pooler or under another name.
    Same,
    CaughtUp,
    Behind,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(super) enum Fault {
    /// The server does not know a name, or refuses a statement. Someone has to change something.
    #[error("{0}")]
    Mistake(String),
    /// The server does not let us in.
    #[error("{0}")]
    Refused(String),
    /// One of the ids, or one of their rows, is more than the statement can take.
    #[error("{0}")]
    BadRow(String),
    /// The request failed, and the connection is still good.
    #[error("{0}")]
    Failed(String),
    /// The connection is gone, or there never was one.
    #[error("{0}")]
    Lost(String),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        let (scope, kind) = match fault {
            Fault::Mistake(_) => (Scope::Table, ErrorKind::Config),
            Fault::Refused(_) => (Scope::Server, ErrorKind::Config),
            Fault::BadRow(_) => (Scope::Id, ErrorKind::Unavailable),
            Fault::Failed(_) => (Scope::Table, ErrorKind::Unavailable),
            Fault::Lost(_) => (Scope::Server, ErrorKind::Unavailable),
        };
        scope.failure(Error::new(kind, fault.to_string()))
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Failure::from(fault).error
    }
}

fn no_answer(limit: Duration) -> String {
    format!("no answer within {}", humantime::format_duration(limit))
}

pub(super) async fn within<T>(limit: Duration, request: impl Answer<T>) -> Result<T, Fault> {
    tokio::time::timeout(limit, request).await.map_err(|_| Fault::Lost(no_answer(limit)))?
}
