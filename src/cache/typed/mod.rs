//! A handle on one prefix, whose keys and values are Rust types.

mod codec;
mod key_reader;
mod key_writer;
mod loaded;
mod loading;

use std::{
    any::Any,
    borrow::{Borrow, Cow},
    fmt,
    marker::PhantomData,
    sync::Arc,
    time::Duration,
};

use bytes::{Buf, Bytes};
use futures_util::{StreamExt, TryStreamExt};
use serde::{Serialize, de::DeserializeOwned};
use smallvec::SmallVec;

pub use codec::{Codec, Json, MessagePack, Raw};
pub use loaded::Loaded;
pub use loading::LoadError;

use super::{
    Cache, Entries, TimeToLive,
    decoding::{Decoder, Found},
};
use crate::{
    base::{BoxError, Error, ErrorKind},
    engine::{Event, FillOptions, Intent, RemovalCause, Ttl, Tx, TxError},
};

type KeyBuffer = SmallVec<[u8; 64]>;
/// Clones a loader's error, if it is of the type that [`Typed::share_errors`] was given.
type ErrorCloner = fn(&dyn Any) -> Option<Box<dyn Any + Send + Sync>>;

/// The keys under one prefix, as a map from `K` to `V`. [`Cache::typed`] makes one, and clones are
/// cheap.
///
/// A key is stored as text, with its parts between colons: `(7, "en")` under `page:` is `page:7:en`.
/// A value is stored by the codec `C`, so it can go to disk, and each read gives the caller its own.
///
/// ```
/// # use std::time::Duration;
/// # use seawall::{Cache, Namespace};
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct User { name: String }
///
/// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
/// let policy = Namespace::new("user:").default_ttl(Duration::from_secs(600));
/// let cache = Cache::builder().max_memory(64 << 20).namespace(policy).open().await?;
/// let users = cache.typed::<u64, User>("user:").version(1);
///
/// users.insert(&7, &User { name: "Ada".into() }).await?;
/// assert_eq!(users.get(&7).await?.unwrap().name, "Ada");
/// # Ok(()) }
/// ```
pub struct Typed<K, V, C = MessagePack> {
    cache: Cache,
    prefix: Bytes,
    version: u32,
    codec: Arc<C>,
    clone_error: Option<ErrorCloner>,
    types: PhantomData<fn(K) -> V>,
}

impl Cache {
    /// A typed handle on the keys that start with `prefix`. See [`Typed`].
    pub fn typed<K, V>(&self, prefix: impl AsRef<[u8]>) -> Typed<K, V> {
        Typed {
            cache: self.clone(),
            prefix: Bytes::copy_from_slice(prefix.as_ref()),
            version: 0,
            codec: Arc::new(MessagePack),
            clone_error: None,
            types: PhantomData,
        }
    }
}

impl<K, V, C> Typed<K, V, C> {
    /// The version of the values' schema. Default 0. Raise it when `V` or the codec changes: values
    /// of any other version then count as absent, and are replaced as they are loaded.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let euros = cache.typed::<u64, u32>("price:").version(1);
    /// let cents = cache.typed::<u64, u32>("price:").version(2);
    /// euros.insert(&7, &5).await?;
    /// assert_eq!(cents.get(&7).await?, None);
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn version(self, version: u32) -> Self {
        Self { version, ..self }
    }

    /// Stores values by another [`Codec`] than [`MessagePack`].
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let sizes = cache.typed::<String, Vec<u32>>("sizes:").codec(seawall::Json);
    /// sizes.insert("shoes", &vec![41, 42]).await?;
    /// assert_eq!(cache.get("sizes:shoes").await?.unwrap(), "[41,42]");
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn codec<D: Codec<V>>(self, codec: D) -> Typed<K, V, D> {
        let Self { cache, prefix, version, clone_error, types, .. } = self;
        Typed { cache, prefix, version, codec: Arc::new(codec), clone_error, types }
    }

    /// Gives those who waited for a loader a clone of its error, if that is an `E`. Otherwise they
    /// get one made from an [`Error`] with its message.
    ///
    /// ```
    /// #[derive(Clone)]
    /// enum ApiError { Forbidden, Cache(seawall::Error) }
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let pages = cache.typed::<String, String>("page:").share_errors::<ApiError>();
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn share_errors<E: Clone + Send + Sync + 'static>(self) -> Self {
        let clone: ErrorCloner = |error| Some(Box::new(error.downcast_ref::<E>()?.clone()));
        Self { clone_error: Some(clone), ..self }
    }

    /// The cache that this is a handle on.
    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    /// The key as [`Cache`] and Redis clients know it.
    pub fn key<Q: Serialize + ?Sized>(&self, key: &Q) -> Result<Vec<u8>, Error>
    where
        K: Borrow<Q>,
    {
        self.write_key(key).map(SmallVec::into_vec)
    }

    #[inline]
    fn write_key(&self, key: &(impl Serialize + ?Sized)) -> Result<KeyBuffer, Error> {
        let mut out = KeyBuffer::from_slice(&self.prefix);
        match key.serialize(&mut key_writer::KeyWriter::new(&mut out)) {
            Ok(()) => Ok(out),
            Err(cause) => Err(self.codec_error("cannot encode a key", cause.into())),
        }
    }

    #[cold]
    fn codec_error(&self, what: &str, cause: BoxError) -> Error {
        let context = format!("\"{}\": {what}", self.prefix.escape_ascii());
        Error::caused(ErrorKind::Codec, context, cause)
    }

    /// Deletes a key, of whatever version, and voids any load of it. Says whether it was there.
    pub async fn remove<Q: Serialize + ?Sized>(&self, key: &Q) -> Result<bool, Error>
    where
        K: Borrow<Q>,
    {
        self.cache.delete(self.write_key(key)?).await
    }

    /// How long the key has left, if it exists.
    pub async fn ttl<Q: Serialize + ?Sized>(&self, key: &Q) -> Result<Option<TimeToLive>, Error>
    where
        K: Borrow<Q>,
    {
        self.cache.ttl(self.write_key(key)?).await
    }

    /// Deletes all its keys, as [`Cache::invalidate_prefix`] does, and says how many.
    pub async fn invalidate_all(&self) -> Result<u64, Error> {
        self.cache.invalidate_prefix(&self.prefix).await
    }
}

impl<K, V, C: Codec<V>> Typed<K, V, C> {
    #[inline]
    fn encode<'v>(&self, value: &'v V) -> Result<Cow<'v, [u8]>, Error> {
        codec::encode(&*self.codec, self.version, value)
            .map_err(|cause| self.codec_error("cannot encode a value", cause))
    }

    #[inline(always)]
    fn hit(&self, key: &[u8]) -> Option<Found<V>> {
        self.cache.engine().hit(self.cache.db, key, |entry| Found::in_entry(entry, self).ok())?
    }

    /// The key's value: from memory, from disk, or from its namespace's source.
    #[inline]
    pub async fn get<Q: Serialize + ?Sized>(&self, key: &Q) -> Result<Option<V>, Error>
    where
        K: Borrow<Q>,
    {
        let key = self.write_key(key)?;
        if let Some(found) = self.hit(&key) {
            return found.decode(self);
        }
        let found = self.cache.on_key(Intent::Read, &key, |tx| {
            tx.get(&key)?.map(|entry| Found::in_entry(entry, self)).transpose()
        });
        found.await?.map_or(Ok(None), |found| found.decode(self))
    }

    /// The values of several keys, in order, as [`Cache::get_many`] reads them.
    pub async fn get_many<'k, Q: Serialize + ?Sized + 'k>(
        &self,
        keys: impl IntoIterator<Item = &'k Q>,
    ) -> Result<Vec<Option<V>>, Error>
    where
        K: Borrow<Q>,
    {
        let keys =
            keys.into_iter().map(|key| self.write_key(key)).collect::<Result<Vec<_>, _>>()?;
        let values = self.cache.get_many(keys).await?;
        values.into_iter().map(|value| value.map_or(Ok(None), |it| self.decode(&it))).collect()
    }

    /// Stores a value, and voids any load of the key.
    ///
    /// It lives as a loaded one does, by the lifetimes of its [`Namespace`](crate::Namespace).
    /// Outside any namespace it has no TTL, unless it takes the place of a loaded value.
    #[inline]
    pub async fn insert<Q: Serialize + ?Sized>(&self, key: &Q, value: &V) -> Result<(), Error>
    where
        K: Borrow<Q>,
    {
        let (key, value) = (self.write_key(key)?, self.encode(value)?);
        self.cache
            .on_key(Intent::Grow, &key, |tx| {
                tx.with_room_for(&key, value.len(), |tx| insert(tx, &key, &value))
            })
            .await
    }

    /// Stores a value that is gone after `ttl`.
    #[inline]
    pub async fn insert_with_ttl<Q: Serialize + ?Sized>(
        &self,
        key: &Q,
        value: &V,
        ttl: Duration,
    ) -> Result<(), Error>
    where
        K: Borrow<Q>,
    {
        self.cache.set_with_ttl(self.write_key(key)?, self.encode(value)?, ttl).await
    }

    /// Stores a value as if a loader had given it, with its tags and lifetimes. One that is absent,
    /// or not to be stored, deletes the key.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let titles = cache.typed::<u64, String>("title:");
    /// titles.insert_loaded(&1, seawall::Loaded::new("Notes".into()).tag("author:ada")).await?;
    /// cache.invalidate_tags(["author:ada"]).await?;
    /// assert_eq!(titles.get(&1).await?, None);
    /// # Ok(()) }
    /// ```
    pub async fn insert_loaded<Q: Serialize + ?Sized>(
        &self,
        key: &Q,
        loaded: Loaded<V>,
    ) -> Result<(), Error>
    where
        K: Borrow<Q>,
    {
        let (key, Loaded { value, terms }) = (self.write_key(key)?, loaded);
        let value =
            value.as_ref().filter(|_| terms.is_stored).map(|it| self.encode(it)).transpose()?;
        let Some(value) = value else { return self.cache.delete(key).await.map(drop) };
        let put = |tx: &mut Tx<'_>| tx.shield().put_copy(&key, &value, terms.options());
        self.cache.on_key(Intent::Grow, &key, |tx| tx.with_room_for(&key, value.len(), put)).await
    }

    /// Replaces a key's value with what `change` makes of it, and returns that. `None` is an absent
    /// key, both ways. No other write comes between. A key keeps its lifetimes and tags, and a new
    /// one is stored as by [`insert`](Self::insert).
    ///
    /// `change` runs once, under a lock, so it must be brief and must not use the cache.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let carts = cache.typed::<u64, Vec<String>>("cart:");
    /// let add_pears = |cart: Option<Vec<String>>| Some([cart.unwrap_or_default(), vec!["pears".into()]].concat());
    /// assert_eq!(carts.compute(&7, add_pears).await?.unwrap(), ["pears"]);
    /// # Ok(()) }
    /// ```
    pub async fn compute<Q: Serialize + ?Sized>(
        &self,
        key: &Q,
        change: impl FnOnce(Option<V>) -> Option<V>,
    ) -> Result<Option<V>, Error>
    where
        K: Borrow<Q>,
    {
        let key = self.write_key(key)?;
        let change = |old: Option<&[u8]>| {
            let new = change(old.map_or(Ok(None), |old| self.decode(old))?);
            let encoded = new.as_ref().map(|new| self.encode(new)).transpose()?;
            Ok((encoded.map(|it| it.into_owned().into()), new))
        };
        self.cache.update(&key, change, |tx, new| insert(tx, &key, new)).await
    }
}

impl<K: DeserializeOwned + Send + 'static, V: Send + 'static, C: Codec<V>> Typed<K, V, C> {
    /// Its keys and values, as [`Cache::entries`] lists them. Keys that are no `K`, and values of
    /// another version, are left out.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let stock = cache.typed::<(u32, String), u64>("stock:");
    /// stock.insert(&(7, "pears".into()), &12).await?;
    /// let mut entries = stock.entries();
    /// while let Some(((shop, fruit), count)) = entries.next().await.transpose()? {
    ///     assert_eq!((shop, &*fruit, count), (7, "pears", 12));
    /// }
    /// # Ok(()) }
    /// ```
    pub fn entries(&self) -> Entries<K, V> {
        let typed = self.clone();
        let decode = move |(key, value): (Bytes, Bytes)| {
            std::future::ready(match key_reader::read_key(&key[typed.prefix.len()..]) {
                Some(key) => typed.decode_shared(value).map(|value| Some((key, value?))),
                None => Ok(None),
            })
        };
        Entries(self.cache.entries(&self.prefix).try_filter_map(decode).boxed())
    }

    /// [`Cache::on_removal`] for its keys, where they and their values can be decoded.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let files = cache.typed::<u64, String>("upload:");
    /// let (sender, gone) = std::sync::mpsc::channel();
    /// files.on_removal(move |id, path, cause| _ = sender.send((id, path, cause)));
    /// files.insert(&1, &"/tmp/1".into()).await?;
    /// files.remove(&1).await?;
    /// assert_eq!(gone.try_recv(), Ok((1, "/tmp/1".into(), seawall::RemovalCause::Deleted)));
    /// # Ok(()) }
    /// ```
    pub fn on_removal(&self, listener: impl Fn(K, V, RemovalCause) + Send + Sync + 'static) {
        // It holds no handle, which would keep the cache open for ever.
        let (codec, version, id_start) = (self.codec.clone(), self.version, self.prefix.len());
        self.cache.on_removal(&self.prefix, move |removal| {
            let payload = removal.value.as_deref().and_then(|it| codec::payload(version, it));
            if let Some(key) = key_reader::read_key(&removal.key[id_start..])
                && let Some(Ok(value)) = payload.map(|payload| codec.decode(payload))
            {
                listener(key, value, removal.cause);
            }
        });
    }
}

#[inline]
fn insert(tx: &mut Tx<'_>, key: &[u8], value: &[u8]) -> Result<(), TxError> {
    if tx.shield().is_for_copies(key)? {
        tx.shield().put_copy(key, value, FillOptions::default())
    } else {
        tx.put_string(key, value, Ttl::Clear, Event::SET)
    }
}

impl<K, V, C: Codec<V>> Decoder for Typed<K, V, C> {
    type Value = V;

    #[inline]
    fn decode(&self, stored: &[u8]) -> Result<Option<V>, Error> {
        let payload = codec::payload(self.version, stored);
        payload.map(|it| self.codec.decode(it)).transpose().map_err(|it| self.undecodable(it))
    }

    #[inline]
    fn decode_shared(&self, mut stored: Bytes) -> Result<Option<V>, Error> {
        let Some(payload) = codec::payload(self.version, &stored) else { return Ok(None) };
        stored.advance(stored.len() - payload.len());
        self.codec.decode_shared(stored).map(Some).map_err(|it| self.undecodable(it))
    }
}

impl<K, V, C> Typed<K, V, C> {
    #[cold]
    fn undecodable(&self, cause: BoxError) -> Error {
        self.codec_error("cannot decode a value (if its type has changed, raise `version`)", cause)
    }
}

impl<K, V, C> Clone for Typed<K, V, C> {
    fn clone(&self) -> Self {
        Self {
            cache: self.cache.clone(),
            prefix: self.prefix.clone(),
            codec: self.codec.clone(),
            ..*self
        }
    }
}

impl<K, V, C> fmt::Debug for Typed<K, V, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Typed")
            .field("prefix", &self.prefix)
            .field("version", &self.version)
            .finish_non_exhaustive()
    }
}
