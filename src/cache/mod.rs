//! The library: an async handle on the engine that the server uses too.

mod blocking;
mod builder;
mod decoding;
mod entries;
mod lease;
mod loading;
mod removal;
mod statistics;
mod typed;
mod update;

use std::{any::Any, fmt, path::Path, sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use futures_util::TryFutureExt;
use parking_lot::Mutex;
use smallvec::SmallVec;

pub use blocking::Blocking;
#[cfg(feature = "server")]
pub(crate) use blocking::block_on;
pub use builder::Builder;
pub use entries::Entries;
pub use statistics::Statistics;
pub use typed::{Codec, Json, LoadError, Loaded, MessagePack, Raw, Typed};

use crate::{
    base::{Error, ErrorKind, Millis},
    engine::{Engine, Event, Intent, Ttl, Tx, TxError},
    keyspace::{Db, Entry, Tag},
    value::Value,
};

/// Keys that [`Cache::get_many`] prefetches together.
const KEYS_PER_STEP: usize = 32;
/// Its short values share allocations of up to this size.
const SHARED_BUFFER_BYTES: usize = 4096;

/// A cache of byte strings. Clones are cheap and share it.
///
/// Dropping the last clone closes it, blocking for as long as that takes; [`close`](Self::close)
/// does the same without blocking, and reports errors.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
/// let cache = seawall::Cache::in_memory().await?;
/// cache.set("greeting", "hello").await?;
/// assert_eq!(cache.get("greeting").await?.unwrap(), "hello");
/// # cache.close().await }
/// ```
#[derive(Clone)]
pub struct Cache {
    owner: Arc<Owner>,
    db: Db,
}

struct Owner {
    engine: Arc<Engine>,
    /// What a layer above keeps for as long as the cache lives: the server's sessions.
    attachment: Mutex<Option<Arc<dyn Any + Send + Sync>>>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Err(error) = self.engine.close() {
            tracing::error!("closing the cache: {error}");
        }
    }
}

/// How long a key has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeToLive {
    /// The key has no TTL.
    Unlimited,
    /// The key is gone after this.
    Left(Duration),
}

/// A long string is shared, and a short one given to `copy`.
#[inline(always)]
fn bytes_of(entry: &Entry, copy: impl FnOnce(&[u8]) -> Bytes) -> Result<Bytes, TxError> {
    match entry.object() {
        Some(Value::String(long)) => Ok(long.shared().clone()),
        _ => entry.text().map(copy).ok_or(TxError::WrongType),
    }
}

#[inline(always)]
fn value_of(
    tx: &mut Tx<'_>,
    key: &[u8],
    copy: impl FnOnce(&[u8]) -> Bytes,
) -> Result<Option<Bytes>, TxError> {
    tx.get(key)?.map(|entry| bytes_of(entry, copy)).transpose()
}

#[inline(always)]
fn put(tx: &mut Tx<'_>, key: &[u8], value: &[u8], ttl: Ttl) -> Result<(), TxError> {
    tx.with_room_for(key, value.len(), |tx| tx.put_string(key, value, ttl, Event::SET))
}

fn deadline_after(tx: &mut Tx<'_>, ttl: Duration) -> Millis {
    (u128::from(tx.now()) + ttl.as_millis()).min(i64::MAX as u128) as Millis
}

impl Cache {
    /// Starts describing a cache.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Opens the durable cache in `dir` with the default settings, creating it if need be.
    pub async fn open(dir: impl AsRef<Path>) -> Result<Self, Error> {
        Self::builder().dir(dir).open().await
    }

    /// A memory-only cache with the default settings.
    pub async fn in_memory() -> Result<Self, Error> {
        Self::builder().open().await
    }

    #[inline]
    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.owner.engine
    }

    pub(crate) fn db(&self) -> Db {
        self.db
    }

    /// The one attachment, which `make` gives if there is none yet.
    pub(crate) fn attachment<T: Any + Send + Sync>(
        &self,
        make: impl FnOnce() -> Result<T, Error>,
    ) -> Result<Arc<T>, Error> {
        let mut attachment = self.owner.attachment.lock();
        match attachment.clone().and_then(|it| it.downcast().ok()) {
            Some(made) => Ok(made),
            None => make().map(Arc::new).inspect(|made| *attachment = Some(made.clone())),
        }
    }

    /// A handle on another of the 16 databases of this cache. A new cache works on database 0.
    pub fn select(&self, db: u16) -> Result<Self, Error> {
        let db = self
            .engine()
            .db(db.into())
            .ok_or_else(|| Error::config(format!("there is no database {db}")))?;
        Ok(Self { db, ..self.clone() })
    }

    #[inline(always)]
    fn on_key<R>(
        &self,
        intent: Intent,
        key: &[u8],
        mut work: impl FnMut(&mut Tx<'_>) -> Result<R, TxError>,
    ) -> impl Future<Output = Result<R, Error>> {
        let hash = self.engine().hash(key);
        self.engine().shards.prefetch_bucket(self.db, hash);
        self.engine()
            .run(self.db, move |tx| {
                tx.begin_one(intent, key, hash)?;
                work(tx)
            })
            .map_err(|error| self.in_own_words(error))
    }

    /// The engine tells of a bound as Redis does, by a directive that our caller has never seen.
    #[cold]
    fn in_own_words(&self, error: Error) -> Error {
        let (message, limits) = (error.to_string(), self.engine().limits());
        let bound = match (limits.max_entries, limits.max_memory) {
            _ if error.kind() != ErrorKind::Full => return error,
            _ if message.contains("'maxdisk'") => "`max_disk`",
            _ if !message.contains("'maxmemory'") => return error,
            (Some(_), None) => "`max_entries`",
            (Some(_), Some(_)) => "`max_entries` or `max_memory`",
            (None, _) => "`max_memory`",
        };
        Error::new(ErrorKind::Full, format!("the cache has no room for this within its {bound}"))
    }

    /// The key's value: from memory, from disk, or from its namespace's source.
    #[inline]
    pub async fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Bytes>, Error> {
        let key = key.as_ref();
        if let Some(value) =
            self.engine().hit(self.db, key, |it| bytes_of(it, Bytes::copy_from_slice))
        {
            return Ok(Some(value?));
        }
        self.on_key(Intent::Read, key, |tx| value_of(tx, key, Bytes::copy_from_slice)).await
    }

    /// Like [`get`](Self::get), but lends the value to `read` instead of copying it. `read` runs
    /// under a lock, so it must be brief and must not use the cache.
    #[inline]
    pub async fn read<R>(
        &self,
        key: impl AsRef<[u8]>,
        read: impl FnOnce(&[u8]) -> R,
    ) -> Result<Option<R>, Error> {
        let (key, mut read) = (key.as_ref(), Some(read));
        let mut read = |text: &[u8]| Some(read.take()?(text));
        if let Some(outcome) = self.engine().hit(self.db, key, |entry| read(entry.text()?)) {
            return Ok(outcome);
        }
        self.on_key(Intent::Read, key, |tx| Ok(tx.string(key)?.and_then(&mut read))).await
    }

    /// The values of several keys, in order. It is faster than as many [`get`](Self::get)s, above
    /// all for keys that must be loaded, but is not one atomic read. Short values share buffers of
    /// 4 KB, so copy one that is to be kept for long.
    pub async fn get_many<K: AsRef<[u8]>>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> Result<Vec<Option<Bytes>>, Error> {
        let keys: Vec<K> = keys.into_iter().collect();
        let keys: SmallVec<[&[u8]; KEYS_PER_STEP]> = keys.iter().map(K::as_ref).collect();
        let mut shared = BytesMut::new();
        let mut copy = |text: &[u8]| {
            if shared.capacity() < text.len() {
                let for_all = (text.len() * keys.len()).min(SHARED_BUFFER_BYTES);
                shared = BytesMut::with_capacity(for_all.max(text.len()));
            }
            shared.extend_from_slice(text);
            shared.split().freeze()
        };
        let (engine, mut values) = (self.engine(), Vec::with_capacity(keys.len()));
        let read_the_rest = |tx: &mut Tx<'_>| {
            for step in keys[values.len()..].chunks(KEYS_PER_STEP) {
                let hashes: SmallVec<[u64; KEYS_PER_STEP]> =
                    step.iter().map(|key| engine.hash(key)).collect();
                engine.shards.prefetch(self.db, &hashes);
                for (key, hash) in step.iter().zip(hashes) {
                    let value = tx
                        .begin_one(Intent::Read, key, hash)
                        .and_then(|()| value_of(tx, key, &mut copy));
                    tx.finish();
                    if let Err(TxError::Wait) = value {
                        let rest = &keys[values.len() + 1..];
                        let _joins_the_wait = tx
                            .fetch_ahead(Intent::Read, &rest[..rest.len().min(32 * KEYS_PER_STEP)]);
                    }
                    values.push(value?);
                }
            }
            Ok(())
        };
        engine.run(self.db, read_the_rest).await?;
        Ok(values)
    }

    /// Whether the key exists. Like a read, it may load the key.
    pub async fn contains(&self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        let key = key.as_ref();
        self.on_key(Intent::Read, key, |tx| tx.exists(key)).await
    }

    /// Sets a key, with no TTL but its namespace's `default_ttl`. To write through to a loaded key,
    /// see [`Typed::insert`].
    ///
    /// In a durable cache it survives the death of the process from the
    /// moment this returns. In a namespace with a source it is a copy, like a loaded one.
    #[inline]
    pub async fn set(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<(), Error> {
        let (key, value) = (key.as_ref(), value.as_ref());
        self.on_key(Intent::Grow, key, |tx| put(tx, key, value, Ttl::Clear)).await
    }

    /// Sets a key that is gone after `ttl`.
    pub async fn set_with_ttl(
        &self,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
        ttl: Duration,
    ) -> Result<(), Error> {
        let (key, value) = (key.as_ref(), value.as_ref());
        self.on_key(Intent::Grow, key, |tx| {
            if ttl.is_zero() {
                return tx.delete(key, Event::DEL).map(drop);
            }
            let deadline = deadline_after(tx, ttl);
            put(tx, key, value, Ttl::At(deadline))
        })
        .await
    }

    /// Deletes a key and voids any load of it. Says whether the cache held it.
    pub async fn delete(&self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        let key = key.as_ref();
        self.on_key(Intent::Write, key, |tx| tx.delete(key, Event::DEL)).await
    }

    /// Gives a key a TTL, which can only shorten the life of a copy. Says whether the key existed.
    pub async fn expire(&self, key: impl AsRef<[u8]>, ttl: Duration) -> Result<bool, Error> {
        let key = key.as_ref();
        self.on_key(Intent::Write, key, |tx| {
            if ttl.is_zero() {
                return tx.delete(key, Event::DEL);
            }
            let deadline = deadline_after(tx, ttl);
            tx.set_deadline(key, Some(deadline), Event::EXPIRE)
        })
        .await
    }

    /// Takes a key's TTL away. Says whether the key existed.
    pub async fn persist(&self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        let key = key.as_ref();
        self.on_key(Intent::Write, key, |tx| tx.set_deadline(key, None, Event::PERSIST)).await
    }

    /// How long the key has left, if it exists.
    pub async fn ttl(&self, key: impl AsRef<[u8]>) -> Result<Option<TimeToLive>, Error> {
        let key = key.as_ref();
        self.on_key(Intent::Read, key, |tx| {
            let now = tx.now();
            let left = |deadline: Millis| {
                TimeToLive::Left(Duration::from_millis(deadline.saturating_sub(now)))
            };
            Ok(tx.summary(key)?.map(|it| it.meta.deadline.map_or(TimeToLive::Unlimited, left)))
        })
        .await
    }

    /// How many keys the database holds, in memory and on disk.
    pub async fn key_count(&self) -> Result<u64, Error> {
        self.engine().run(self.db, |tx| Ok(tx.counts(self.db)?.keys)).await
    }

    /// Empties the database.
    pub async fn clear(&self) -> Result<(), Error> {
        if self.engine().listeners.any() {
            // A flush drops its keys unseen.
            return self.invalidate_prefix("").await.map(drop);
        }
        self.engine().run(self.db, |tx| tx.flush(&[self.db])).await
    }

    /// Voids every copy, null entry and load of the namespace with this prefix.
    pub async fn invalidate_namespace(&self, prefix: impl AsRef<[u8]>) -> Result<(), Error> {
        self.engine().invalidate_namespace(prefix.as_ref()).await
    }

    /// Resolves once everything that a source with a change feed had committed before this call shows
    /// in later reads. Call it after a commit to read your own write. If a feed is broken or further
    /// behind than `timeout`, it fails with [`ErrorKind::Unavailable`](crate::ErrorKind::Unavailable).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// cache.sync_sources(std::time::Duration::from_secs(2)).await?;
    /// let user = cache.get("user:7").await?;
    /// # Ok(()) }
    /// ```
    pub async fn sync_sources(&self, timeout: Duration) -> Result<(), Error> {
        self.engine().sync_sources(timeout).await
    }

    /// Voids every value that was [loaded with](Loaded::tag) one of these tags, in all databases, and
    /// the loads in flight that will give one. It takes the same time however many there are.
    ///
    /// ```
    /// # use seawall::Loaded;
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let pages = cache.typed::<String, String>("page:");
    /// pages.insert_loaded("home", Loaded::new("<h1>Pears</h1>".into()).tag("product:7")).await?;
    /// cache.invalidate_tags(["product:7"]).await?;
    /// assert_eq!(pages.get("home").await?, None);
    /// # Ok(()) }
    /// ```
    pub async fn invalidate_tags(
        &self,
        tags: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<(), Error> {
        let tags = Vec::from_iter(tags.into_iter().map(|tag| Tag::of(tag.as_ref())));
        self.engine().purge_tags(&tags).await
    }

    /// Makes every write so far survive a power cut, whatever the [`Fsync`](crate::Fsync) setting.
    pub async fn sync(&self) -> Result<(), Error> {
        self.engine().sync().await
    }

    /// What the cache and each of its layers has done since it was opened.
    pub fn statistics(&self) -> Statistics {
        Statistics::of(self.engine())
    }

    /// Saves everything, stops the background work and lets go of the folder. Every clone then
    /// answers [`ErrorKind::Closed`](crate::ErrorKind::Closed).
    pub async fn close(&self) -> Result<(), Error> {
        let closed = self.engine().off_thread(|engine| engine.close()).await;
        self.engine().listeners.clear();
        self.owner.attachment.lock().take();
        closed
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("durable", &self.engine().is_durable())
            .finish_non_exhaustive()
    }
}
