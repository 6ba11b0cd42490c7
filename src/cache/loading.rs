//! Loaders of bytes, which run in a task of their own.

use std::sync::Arc;

use bytes::Bytes;
use tokio::task::JoinHandle;
use tracing::Instrument;

use super::{
    Cache,
    decoding::AsBytes,
    lease::{Claim, Terms, loader_failed},
};
use crate::{
    base::{BoxError, Error, runtime},
    engine::{Lease, closed},
};

impl Cache {
    /// The key's value, from `loader` if the cache has none.
    ///
    /// - However many callers ask at once, one loader runs, and all get its value or its error.
    /// - The value is a copy: fresh for a minute, then for another served at once while one loader
    ///   runs in the background. `None` is remembered for 30 s. A [`Namespace`](crate::Namespace)
    ///   changes those times.
    /// - The loader runs in a task of its own, so a caller who gives up does not stop it. For one
    ///   that borrows, or has its own type of error, see [`Typed::get_or_load`](crate::Typed::get_or_load).
    /// - A `set` or `delete` meanwhile wins: the loaded value is then returned but not stored.
    ///
    /// In a namespace with a source, that loads instead.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let report = cache.get_or_load("report", || async { Ok(Some("expensive".into())) }).await?;
    /// assert_eq!(report.unwrap(), "expensive");
    /// # Ok(()) }
    /// ```
    pub async fn get_or_load<F>(
        &self,
        key: impl AsRef<[u8]>,
        loader: impl FnOnce() -> F,
    ) -> Result<Option<Bytes>, Error>
    where
        F: Future<Output = Result<Option<Bytes>, BoxError>> + Send + 'static,
    {
        let key = key.as_ref();
        match self.claim(key, &AsBytes).await? {
            Claim::Answer(value) => Ok(value),
            Claim::Refresh(lease, old) => {
                drop(self.spawn_load(key, lease, loader()));
                Ok(Some(old))
            }
            Claim::Load(lease, old) => {
                let ended = self.spawn_load(key, lease, loader()).await;
                let loaded = ended.unwrap_or_else(|cause| Err(loader_failed(cause.into())));
                loaded.or_else(|error| old.map(Some).ok_or(error))
            }
        }
    }

    fn spawn_load(
        &self,
        key: &[u8],
        lease: Lease,
        loading: impl Future<Output = Result<Option<Bytes>, BoxError>> + Send + 'static,
    ) -> JoinHandle<Result<Option<Bytes>, Error>> {
        // A load in the background must not keep the cache open.
        let (owner, db, key) = (Arc::downgrade(&self.owner), self.db, key.to_vec());
        let load = async move {
            let loaded = loading.await.map_err(loader_failed);
            let cache = Self { owner: owner.upgrade().ok_or_else(closed)?, db };
            match &loaded {
                Ok(value) => cache.fill(&key, lease, value.as_deref(), &Terms::USUAL).await?,
                Err(error) => cache.fail(&key, lease, error).await,
            }
            loaded
        };
        runtime().spawn(load.in_current_span())
    }
}
