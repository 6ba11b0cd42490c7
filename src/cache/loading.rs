//! `get_or_load`: the lease protocol, with a task of ours as the lease's holder.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::task::JoinHandle;

use super::{Cache, bytes_of};
use crate::{
    base::{BoxError, Error, ErrorKind},
    engine::{Engine, Fill, FillOptions, Intent, LEASE_MILLIS, Lease, Leased},
    flight::Outcome,
    keyspace::Db,
};

impl Cache {
    /// The key's value, from `loader` if the cache has none.
    ///
    /// - However many callers ask at once, one loader runs, and all get its value or its error.
    /// - The value is a copy: fresh for a minute, then for another served at once while one loader
    ///   runs in the background. `None` is remembered for 30 s. A [`Namespace`](crate::Namespace)
    ///   changes those times.
    /// - The loader runs in a task of its own, so a caller who gives up does not stop it. If it
    ///   takes over 10 s, a waiting caller's loader starts too.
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
        let (key, engine) = (key.as_ref(), self.engine());
        let mut awaited = None;
        loop {
            // A lease must not be lost to a cancellation, so nothing is awaited while one is in hand.
            let (leased, value) = engine
                .run_in_background(self.db, |tx| {
                    tx.begin(Intent::Read, &[key]).and_then(|()| {
                        tx.shield().lease_get(key, LEASE_MILLIS, |entry| {
                            bytes_of(entry, Bytes::copy_from_slice)
                        })
                    })
                })
                .await?;
            drop(awaited.take());
            match leased {
                Leased::Hit | Leased::Null | Leased::Stale(None) => {}
                Leased::Stale(Some(lease)) => {
                    drop(spawn_load(engine.clone(), self.db, key, lease, loader()))
                }
                Leased::Miss(lease) => {
                    let loaded = spawn_load(engine.clone(), self.db, key, lease, loader()).await;
                    return loaded.map_err(|cause| {
                        Error::caused(ErrorKind::Unavailable, "the loader failed", cause)
                    })?;
                }
                Leased::Pending(flight, until) => {
                    let patience = Duration::from_millis((until + 1).saturating_sub(engine.now()));
                    if let Ok(Outcome::Failed(error)) =
                        tokio::time::timeout(patience, flight.completed()).await
                    {
                        return Err(error);
                    }
                    awaited = Some(flight);
                    continue;
                }
            }
            engine.await_durable().await?;
            return Ok(value.transpose()?);
        }
    }
}

fn spawn_load(
    engine: Arc<Engine>,
    db: Db,
    key: &[u8],
    lease: Lease,
    loading: impl Future<Output = Result<Option<Bytes>, BoxError>> + Send + 'static,
) -> JoinHandle<Result<Option<Bytes>, Error>> {
    let key = key.to_vec();
    tokio::spawn(async move {
        let loaded = loading
            .await
            .map_err(|cause| Error::caused(ErrorKind::Unavailable, "the loader failed", cause));
        let fill = match &loaded {
            Ok(Some(value)) => Fill::Value(value),
            Ok(None) => Fill::Absent,
            Err(error) => Fill::Error(error),
        };
        let hash = engine.hash(&key);
        let filled = engine.run(db, |tx| {
            tx.shield().begin_copy(&key, hash)?;
            tx.shield().fill(&key, lease.token, fill, FillOptions::default())
        });
        let filled = filled.await;
        lease.pass_on();
        filled.and(loaded)
    })
}
