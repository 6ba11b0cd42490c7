//! The same calls for a thread that may block, with no runtime.

use std::{
    borrow::Borrow,
    future::ready,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::Duration,
};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{Cache, Codec, Entries, LoadError, Loaded, MessagePack, TimeToLive, Typed};
use crate::base::Error;

/// A [`Cache`] or a [`Typed`] handle whose calls block, and need no async runtime. It shares its
/// keys and its loads with the async handles of the same cache.
///
/// A call that waits holds up its thread, so async code should use those.
///
/// ```
/// # fn main() -> Result<(), seawall::Error> {
/// let cache = seawall::Cache::builder().max_entries(10_000).open_blocking()?;
/// cache.set("greeting", "hello")?;
///
/// let squares = cache.typed::<u64, u64>("square:");
/// assert_eq!(squares.get_or_insert_with(&12, || Ok::<_, seawall::Error>(12 * 12))?, 144);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Blocking<H = Cache>(H);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Unlike a runtime's, this works inside another call of it, and costs nothing until it has to wait.
#[inline]
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        return output;
    }
    // Within a runtime's task, that task's budget would run out and never be renewed.
    let mut future = pin!(tokio::task::unconstrained(future));
    let waker = Arc::new(Unpark(thread::current())).into();
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park_timeout(POLL),
        }
    }
}

/// Within a runtime's task, tokio puts off the wake-up after a yield until that task ends its turn.
const POLL: Duration = Duration::from_millis(10);

impl Cache {
    /// This handle for a thread that may block. See [`Blocking`].
    pub fn blocking(&self) -> Blocking {
        Blocking(self.clone())
    }
}

impl<K, V, C> Typed<K, V, C> {
    /// This handle for a thread that may block. See [`Blocking`].
    pub fn blocking(&self) -> Blocking<Self> {
        Blocking(self.clone())
    }
}

impl<H> Blocking<H> {
    /// The async handle. It also has the calls that never wait, such as `statistics` and `on_removal`.
    pub fn as_async(&self) -> &H {
        &self.0
    }
}

/// Methods that wait for those of the same name on `$handle`.
macro_rules! waiting {
    ($handle:ident: $($name:ident $([$($generics:tt)+])? ($($argument:ident: $type:ty),*) -> $output:ty $(where [$($bounds:tt)+])?;)+) => {$(
        #[doc = concat!("See [`", stringify!($handle), "::", stringify!($name), "`].")]
        #[inline]
        pub fn $name $(<$($generics)+>)? (&self, $($argument: $type),*) -> Result<$output, Error> $(where $($bounds)+)? {
            block_on(self.0.$name($($argument),*))
        }
    )+};
}

fn iterate<K, V>(mut entries: Entries<K, V>) -> impl Iterator<Item = Result<(K, V), Error>> {
    std::iter::from_fn(move || block_on(entries.next()))
}

impl Blocking {
    waiting! { Cache:
        get(key: impl AsRef<[u8]>) -> Option<Bytes>;
        read[R](key: impl AsRef<[u8]>, read: impl FnOnce(&[u8]) -> R) -> Option<R>;
        get_many(keys: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<Option<Bytes>>;
        contains(key: impl AsRef<[u8]>) -> bool;
        set(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> ();
        set_with_ttl(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>, ttl: Duration) -> ();
        compute(key: impl AsRef<[u8]>, change: impl FnOnce(Option<&[u8]>) -> Option<Bytes>) -> Option<Bytes>;
        increment(key: impl AsRef<[u8]>, amount: i64) -> i64;
        increment_with_ttl(key: impl AsRef<[u8]>, amount: i64, ttl: Duration) -> i64;
        delete(key: impl AsRef<[u8]>) -> bool;
        expire(key: impl AsRef<[u8]>, ttl: Duration) -> bool;
        persist(key: impl AsRef<[u8]>) -> bool;
        ttl(key: impl AsRef<[u8]>) -> Option<TimeToLive>;
        key_count() -> u64;
        clear() -> ();
        invalidate_namespace(prefix: impl AsRef<[u8]>) -> ();
        invalidate_prefix(prefix: impl AsRef<[u8]>) -> u64;
        invalidate_tags(tags: impl IntoIterator<Item: AsRef<[u8]>>) -> ();
        sync_sources(timeout: Duration) -> ();
        sync() -> ();
        close() -> ();
    }

    /// See [`Cache::entries`].
    pub fn entries<P: AsRef<[u8]>>(
        &self,
        prefix: P,
    ) -> impl Iterator<Item = Result<(Bytes, Bytes), Error>> + use<P> {
        iterate(self.0.entries(prefix))
    }

    /// See [`Cache::typed`]. For a version or a codec, make the async handle and call its `blocking`.
    pub fn typed<K, V>(&self, prefix: impl AsRef<[u8]>) -> Blocking<Typed<K, V, MessagePack>> {
        Blocking(self.0.typed(prefix))
    }
}

impl<K, V, C: Codec<V>> Blocking<Typed<K, V, C>> {
    waiting! { Typed:
        get[Q: Serialize + ?Sized](key: &Q) -> Option<V> where [K: Borrow<Q>];
        get_many['k, Q: Serialize + ?Sized + 'k](keys: impl IntoIterator<Item = &'k Q>) -> Vec<Option<V>> where [K: Borrow<Q>];
        insert[Q: Serialize + ?Sized](key: &Q, value: &V) -> () where [K: Borrow<Q>];
        insert_with_ttl[Q: Serialize + ?Sized](key: &Q, value: &V, ttl: Duration) -> () where [K: Borrow<Q>];
        insert_loaded[Q: Serialize + ?Sized](key: &Q, loaded: Loaded<V>) -> () where [K: Borrow<Q>];
        compute[Q: Serialize + ?Sized](key: &Q, change: impl FnOnce(Option<V>) -> Option<V>) -> Option<V> where [K: Borrow<Q>];
        remove[Q: Serialize + ?Sized](key: &Q) -> bool where [K: Borrow<Q>];
        ttl[Q: Serialize + ?Sized](key: &Q) -> Option<TimeToLive> where [K: Borrow<Q>];
        invalidate_all() -> u64;
    }

    /// See [`Typed::get_or_load`].
    pub fn get_or_load<Q: Serialize + ?Sized, E: LoadError>(
        &self,
        key: &Q,
        loader: impl FnOnce() -> Result<Option<V>, E>,
    ) -> Result<Option<V>, E>
    where
        K: Borrow<Q>,
    {
        block_on(self.0.get_or_load(key, || ready(loader())))
    }

    /// See [`Typed::get_or_insert_with`].
    pub fn get_or_insert_with<Q: Serialize + ?Sized, E: LoadError>(
        &self,
        key: &Q,
        loader: impl FnOnce() -> Result<V, E>,
    ) -> Result<V, E>
    where
        K: Borrow<Q>,
    {
        block_on(self.0.get_or_insert_with(key, || ready(loader())))
    }

    /// See [`Typed::get_or_load_with`].
    pub fn get_or_load_with<Q: Serialize + ?Sized, E: LoadError>(
        &self,
        key: &Q,
        loader: impl FnOnce() -> Result<Loaded<V>, E>,
    ) -> Result<Option<V>, E>
    where
        K: Borrow<Q>,
    {
        block_on(self.0.get_or_load_with(key, || ready(loader())))
    }

    /// See [`Typed::get_many_or_load`].
    pub fn get_many_or_load<E: LoadError, I: IntoIterator<Item = (K, L)>, L: Into<Loaded<V>>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        mut loader: impl FnMut(Vec<K>) -> Result<I, E>,
    ) -> Result<Vec<Option<V>>, E>
    where
        K: Serialize,
    {
        block_on(self.0.get_many_or_load(keys, |missing| ready(loader(missing))))
    }

    /// See [`Typed::entries`].
    pub fn entries(&self) -> impl Iterator<Item = Result<(K, V), Error>> + use<K, V, C>
    where
        K: DeserializeOwned + Send + 'static,
        V: Send + 'static,
    {
        iterate(self.0.entries())
    }
}
