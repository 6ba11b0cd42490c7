//! All the keys under a prefix: listing them, and deleting them.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};

use super::{Cache, bytes_of};
use crate::{
    base::Error,
    engine::{Event, Intent},
    value::Kind,
};

/// Keys looked at in one step, which is also about the most that a listing holds.
const SCAN_STEP_KEYS: usize = 4096;

/// The keys and values that [`Cache::entries`] and [`Typed::entries`](crate::Typed::entries) list.
#[must_use]
pub struct Entries<K, V>(pub(super) BoxStream<'static, Result<(K, V), Error>>);

impl<K, V> Entries<K, V> {
    /// The next entry, for a caller who has no `StreamExt` at hand.
    pub async fn next(&mut self) -> Option<Result<(K, V), Error>> {
        self.0.next().await
    }
}

impl<K, V> Stream for Entries<K, V> {
    type Item = Result<(K, V), Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

impl<K, V> fmt::Debug for Entries<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entries").finish_non_exhaustive()
    }
}

impl Cache {
    /// The keys that start with `prefix` and their values, from memory and disk, in no order. A key
    /// that exists throughout is listed once. It asks no source, counts as no use of a key, leaves
    /// collections out, and takes time in proportion to the whole database.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// cache.set("fruit:1", "apple").await?;
    /// let mut fruit = cache.entries("fruit:");
    /// assert_eq!(fruit.next().await.transpose()?, Some(("fruit:1".into(), "apple".into())));
    /// assert!(fruit.next().await.is_none());
    /// # Ok(()) }
    /// ```
    pub fn entries(&self, prefix: impl AsRef<[u8]>) -> Entries<Bytes, Bytes> {
        let cache = self.clone();
        let with_value = move |key: Bytes| {
            let cache = cache.clone();
            async move {
                let value = cache.on_key(Intent::Read, &key, |tx| {
                    Ok(tx.inspect(&key)?.and_then(|it| bytes_of(it, Bytes::copy_from_slice).ok()))
                });
                let value = value.await?;
                Ok(value.map(|value| (key, value)))
            }
        };
        let keys = self.keys(prefix.as_ref(), |kind| kind == Kind::String);
        Entries(keys.try_filter_map(with_value).boxed())
    }

    /// Deletes every key that starts with `prefix`, forgets which of them were not found, and voids
    /// their loads. It takes time in proportion to the whole database; a tag takes none.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// cache.set("cart:7:apples", "3").await?;
    /// cache.set("cart:8:pears", "1").await?;
    /// assert_eq!(cache.invalidate_prefix("cart:7:").await?, 1);
    /// # Ok(()) }
    /// ```
    pub async fn invalidate_prefix(&self, prefix: impl AsRef<[u8]>) -> Result<u64, Error> {
        // Loads go first: what one stores before that, the scan finds.
        self.engine().shards.void_loads_under(self.db, prefix.as_ref());
        let (mut keys, mut deleted) = (self.keys(prefix.as_ref(), |_| true), 0);
        while let Some(key) = keys.try_next().await? {
            let existed = self.on_key(Intent::Write, &key, |tx| tx.delete(&key, Event::DEL));
            deleted += u64::from(existed.await?);
        }
        Ok(deleted)
    }

    fn keys(
        &self,
        prefix: &[u8],
        wanted: fn(Kind) -> bool,
    ) -> BoxStream<'static, Result<Bytes, Error>> {
        let (cache, prefix) = (self.clone(), Bytes::copy_from_slice(prefix));
        let step = move |cursor: Option<u64>| {
            let (cache, prefix, db) = (cache.clone(), prefix.clone(), cache.db);
            async move {
                let Some(cursor) = cursor else { return Ok(None) };
                let scanned = cache.engine().off_thread(move |engine| {
                    Ok(engine.run_blocking(db, |tx| {
                        let mut keys = Vec::new();
                        let next = tx.scan(cursor, SCAN_STEP_KEYS, |listed| {
                            if listed.key.starts_with(&prefix) && wanted(listed.kind) {
                                keys.push(Ok(Bytes::copy_from_slice(listed.key)));
                            }
                        })?;
                        Ok((stream::iter(keys), (next != 0).then_some(next)))
                    })?)
                });
                scanned.await.map(Some)
            }
        };
        stream::try_unfold(Some(0), step).try_flatten().boxed()
    }
}
