//! What the engine sees of any source.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{Advice, Row};
use crate::base::{Error, ErrorKind};

/// One namespace's view of its source. Errors never carry a secret.
///
/// Dropping a future abandons its work, at the server too, and leaves the pool usable.
pub(crate) trait Backend: Send + Sync {
    /// The most ids that one [`load`](Self::load) takes. One load is one query.
    fn max_batch(&self) -> usize;

    /// False for an id that is known, without a query, to name no row.
    fn may_name_a_row(&self, id: &[u8]) -> bool;

    /// One answer for each id, in order.
    fn load<'a>(&'a self, ids: &'a [Bytes]) -> BoxFuture<'a, Result<Vec<Loaded>, Failure>>;

    /// Connects, and verifies all that can be verified without an id.
    fn check(&self) -> BoxFuture<'_, Result<(), Error>>;

    /// [`check`](Self::check) for a person who asks, and so may send a request that a server did
    /// not invite.
    fn probe(&self) -> BoxFuture<'_, Result<(), Error>> {
        self.check()
    }

    /// What a person should know, and what the server needs from them for a change feed.
    fn advise(&self) -> BoxFuture<'_, Advice> {
        Box::pin(async { Advice::default() })
    }

    /// Whether there is a way to list every id.
    fn can_list(&self) -> bool;

    /// Whether [`follow`](Self::follow) gives a feed.
    fn has_feed(&self) -> bool {
        false
    }

    /// Whether the feed reports every id that comes to exist as [`Change::Inserted`]. Only then may
    /// a filter that follows the feed deny an id.
    fn reports_new_ids(&self) -> bool {
        true
    }

    /// Whether the feed may void answers by their [`Loaded::tags`], which a client's value lacks.
    fn tags_answers(&self) -> bool {
        false
    }

    /// Streams every id, or those that `query` returns, to `found`.
    fn list<'a>(
        &'a self,
        query: Option<&'a str>,
        found: Found<'a>,
    ) -> BoxFuture<'a, Result<(), Error>>;

    /// Starts following changes, until the returned feed is dropped. A feed reconnects by itself,
    /// and calls `events` from one task at a time. `None` if this kind of lookup has no feed.
    fn follow(&self, events: Events) -> Option<Box<dyn Feed>>;
}

/// What a source holds for one id.
#[derive(Clone, Debug, Default)]
pub(crate) struct Loaded {
    pub row: Option<Row>,
    /// A [`FeedEvent::Purged`] with one of these voids the copy, or the null entry.
    pub tags: Vec<u64>,
    pub retention: Retention,
}

impl From<Option<Row>> for Loaded {
    fn from(row: Option<Row>) -> Self {
        Self { row, ..Self::default() }
    }
}

/// What the source says about keeping an answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Retention {
    #[default]
    Unspecified,
    /// A lifetime that the namespace states beats this one.
    FreshFor(Duration),
    /// The same, and it is never served stale.
    ValidFor(Duration),
    /// Those who wait get the answer, and nothing is kept.
    NoStore,
}

/// A load that failed, and how far the fault reaches.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub scope: Scope,
    pub error: Error,
    /// The server asks not to be called again before this has passed.
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// One of the ids. The engine asks again for halves of the batch until it has found which.
    Id,
    /// The namespace's table, query or path. A query that takes too long is of this kind.
    Table,
    /// The server, and so every namespace of the source.
    Server,
}

impl Scope {
    pub(crate) fn failure(self, error: Error) -> Failure {
        Failure { scope: self, error, retry_after: None }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        if error.kind() == ErrorKind::Config { Scope::Table } else { Scope::Server }.failure(error)
    }
}

pub(crate) type Found<'a> = &'a mut (dyn FnMut(&[u8]) + Send);
pub(crate) type Events = Arc<dyn Fn(FeedEvent<'_>) + Send + Sync>;

pub(crate) trait Feed: Send + Sync {
    /// Has a [`FeedEvent::Heartbeat`] for a moment after this call sent as soon as the server has
    /// been asked. Callers share the question, so calling more often does not burden the server.
    fn request_heartbeat(&self);

    /// False if an answer can change with no change to any table, as with the time. It is known by
    /// each `Began` and `Reset`.
    fn is_repeatable(&self) -> bool {
        true
    }
}

#[derive(Debug)]
pub(crate) enum FeedEvent<'a> {
    /// Coverage is verified: from now until `Broken`, every change is delivered once, in commit
    /// order, and only when a new query would see it. Earlier changes are visible already.
    Began,
    Changed(Change, &'a [u8]),
    /// Answers with this tag, from [`Loaded::tags`], may have changed.
    Purged(u64),
    /// Any answer may have changed, but the filter still holds every id. It is cheap, unlike `Reset`.
    PurgedAll,
    /// Any row may have changed, appeared or gone, as after a TRUNCATE. The feed goes on.
    Reset,
    /// Every change that committed before this moment has been delivered. Several come a second.
    Heartbeat(std::time::Instant),
    /// Changes may be missed from now on, for this reason. It may pass by itself.
    Broken(&'a str),
    /// Like `Broken`, but there will be no feed until someone runs the statement or changes the
    /// setting that the text gives.
    Missing(&'a str),
}

/// What happened to the row with some id. A changed key is a delete and an insert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Inserted,
    Updated,
    Deleted,
}
