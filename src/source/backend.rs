//! What the engine sees of any source.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::Row;
use crate::base::Error;

/// One namespace's view of its source. Errors never carry a secret.
///
/// Dropping a future abandons its work, at the server too, and leaves the pool usable.
pub(crate) trait Backend: Send + Sync {
    /// The most ids that one [`load`](Self::load) takes. One load is one query.
    fn max_batch(&self) -> usize;

    /// False for an id that is known, without a query, to name no row.
    fn may_name_a_row(&self, id: &[u8]) -> bool;

    /// One answer for each id, in order.
    fn load<'a>(&'a self, ids: &'a [Bytes]) -> BoxFuture<'a, Result<Vec<Option<Row>>, Error>>;

    /// Connects, and verifies all that can be verified without an id.
    fn check(&self) -> BoxFuture<'_, Result<(), Error>>;

    /// [`check`](Self::check) for a person who asks, and so may send a request that a server did
    /// not invite.
    fn probe(&self) -> BoxFuture<'_, Result<(), Error>> {
        self.check()
    }

    /// Whether there is a way to list every id.
    fn can_list(&self) -> bool;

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

pub(crate) type Found<'a> = &'a mut (dyn FnMut(&[u8]) + Send);
pub(crate) type Events = Arc<dyn Fn(FeedEvent<'_>) + Send + Sync>;

pub(crate) trait Feed: Send + Sync {
    /// Resolves once every change that committed before the call has been delivered.
    fn catch_up(&self) -> BoxFuture<'_, Result<(), Error>>;
}

#[derive(Debug)]
pub(crate) enum FeedEvent<'a> {
    /// Coverage is verified: from now until `Broken`, every change is delivered once, in commit
    /// order, and only when a new query would see it. Earlier changes are visible already.
    Began,
    Changed(Change, &'a [u8]),
    /// Any row may have changed, appeared or gone, as after a TRUNCATE. The feed goes on.
    Reset,
    /// Every change that committed before this moment has been delivered. Several come a second.
    Heartbeat(std::time::Instant),
    /// Changes may be missed from now on. The text gives the cause, and the statement or setting
    /// that would cure it.
    Broken(&'a str),
}

/// What happened to the row with some id. A changed key is a delete and an insert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Inserted,
    Updated,
    Deleted,
}
