//! A backend that the library's user writes.

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};

use crate::{
    base::{BoxError, Error, ErrorKind},
    source::{Backend, Events, Failure, Feed, Found, Loaded, Row},
};

/// Where a [`Namespace`](crate::Namespace) loads from. The cache calls it from tasks of its own,
/// within the namespace's [`SourceBounds`](crate::SourceBounds), and never writes to it.
///
/// ```
/// use seawall::{BoxError, Bytes, Source};
///
/// struct Shouting;
///
/// impl Source for Shouting {
///     async fn load(&self, id: &[u8]) -> Result<Option<Bytes>, BoxError> {
///         Ok(Some(id.to_ascii_uppercase().into()))
///     }
/// }
/// ```
pub trait Source: Send + Sync + 'static {
    /// The value of one id. `Ok(None)` says that there is none, and is remembered.
    fn load(&self, id: &[u8]) -> impl Future<Output = Result<Option<Bytes>, BoxError>> + Send;

    /// The most ids that [`load_many`](Self::load_many) is given at once. Default 1.
    fn max_batch(&self) -> usize {
        1
    }

    /// One answer for each id, in order. It counts as one query.
    fn load_many(
        &self,
        ids: &[Bytes],
    ) -> impl Future<Output = Result<Vec<Option<Bytes>>, BoxError>> + Send {
        futures_util::future::try_join_all(ids.iter().map(|id| self.load(id)))
    }

    /// Every id that there is, for the filter. By default `None`, and then there is no filter.
    fn ids(&self) -> impl Future<Output = Result<Option<Vec<Bytes>>, BoxError>> + Send {
        async { Ok(None) }
    }

    /// Stored copies that were made under another version are void. Default 0.
    fn version(&self) -> u64 {
        0
    }
}

pub(super) struct Custom<S>(pub(super) S);

fn failed(cause: BoxError) -> Error {
    Error::caused(ErrorKind::Unavailable, "the source failed", cause)
}

impl<S: Source> Backend for Custom<S> {
    fn max_batch(&self) -> usize {
        self.0.max_batch().max(1)
    }

    fn may_name_a_row(&self, id: &[u8]) -> bool {
        !id.is_empty()
    }

    fn load<'a>(&'a self, ids: &'a [Bytes]) -> BoxFuture<'a, Result<Vec<Loaded>, Failure>> {
        let rows = |values: Vec<Option<Bytes>>| {
            values.into_iter().map(|it| it.map(Row::Value).into()).collect()
        };
        self.0.load_many(ids).map(move |values| Ok(values.map(rows).map_err(failed)?)).boxed()
    }

    fn check(&self) -> BoxFuture<'_, Result<(), Error>> {
        std::future::ready(Ok(())).boxed()
    }

    fn can_list(&self) -> bool {
        true
    }

    fn list<'a>(
        &'a self,
        _: Option<&'a str>,
        found: Found<'a>,
    ) -> BoxFuture<'a, Result<(), Error>> {
        let unlisted = || Error::new(ErrorKind::Refused, "the source does not list its ids");
        let listing = async move {
            self.0
                .ids()
                .await
                .map_err(failed)?
                .ok_or_else(unlisted)?
                .iter()
                .for_each(|id| found(id));
            Ok(())
        };
        listing.boxed()
    }

    fn follow(&self, _: Events) -> Option<Box<dyn Feed>> {
        None
    }
}
