//! Loaders that run in their caller's task, and so may borrow from it.

use std::{any::Any, borrow::Borrow, fmt};

use futures_util::TryFutureExt;
use serde::Serialize;

use super::{Codec, ErrorCloner, KeyBuffer, Loaded, Typed};
use crate::{
    base::Error,
    cache::lease::{Claim, Step, loader_failed},
    engine::Lease,
};

/// What a loader may fail with: any error of the caller's that an [`Error`] converts to, such as
/// `anyhow::Error`, [`BoxError`](crate::BoxError), `io::Error` or an enum with a variant for it.
pub trait LoadError: From<Error> + fmt::Display + 'static {}

impl<E: From<Error> + fmt::Display + 'static> LoadError for E {}

/// A loader's error on its way to those who waited.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct SharedError {
    message: String,
    original: Option<(Box<dyn Any + Send + Sync>, ErrorCloner)>,
}

/// The loader's own error if it was shared as an `E`, and otherwise one made of `error`.
#[cold]
fn own_error<E: LoadError>(error: Error) -> E {
    let shared = std::error::Error::source(&error).and_then(|it| it.downcast_ref::<SharedError>());
    let original = shared.and_then(|it| it.original.as_ref());
    let clone = original.and_then(|(original, clone)| clone(&**original)?.downcast().ok());
    clone.map_or_else(|| error.into(), |clone| *clone)
}

impl<K, V, C: Codec<V>> Typed<K, V, C> {
    /// The key's value, from `loader` if the cache has none.
    ///
    /// - However many callers ask at once, one loader runs, and all get its answer.
    /// - It runs in its caller's task, so it may borrow, and sees task-locals and the current span.
    ///   If that caller is cancelled, a waiting one's loader takes over.
    /// - Its caller gets its error as it is. The others get one with its message, or with
    ///   [`share_errors`](Self::share_errors) a clone.
    /// - A value is fresh for a minute. For another, one caller loads it again while the others get
    ///   the old one, as that caller does if its loader fails. `None` is remembered for 30 s. A
    ///   [`Namespace`](crate::Namespace) changes those times.
    /// - A write or an invalidation meanwhile wins: the value is then returned but not stored.
    /// - A stored value that cannot be decoded is loaded again.
    ///
    /// ```
    /// # struct Database;
    /// # impl Database { async fn name(&self, _: u64) -> std::io::Result<Option<String>> { Ok(Some("Ada".into())) } }
    /// # #[tokio::main] async fn main() -> std::io::Result<()> {
    /// # let (cache, database) = (seawall::Cache::in_memory().await?, Database);
    /// let names = cache.typed::<u64, String>("name:");
    /// let name = names.get_or_load(&7, || database.name(7)).await?;
    /// assert_eq!(name.unwrap(), "Ada");
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn get_or_load<Q, E, F>(
        &self,
        key: &Q,
        loader: impl FnOnce() -> F,
    ) -> impl Future<Output = Result<Option<V>, E>>
    where
        K: Borrow<Q>,
        Q: Serialize + ?Sized,
        E: LoadError,
        F: Future<Output = Result<Option<V>, E>>,
    {
        self.get_or_load_with(key, || loader().map_ok(Loaded::maybe))
    }

    /// [`get_or_load`](Self::get_or_load) for a value that always exists.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let (lengths, text) = (cache.typed::<String, usize>("length:"), "a long text");
    /// let count = async || Ok::<_, seawall::Error>(text.chars().count());
    /// assert_eq!(lengths.get_or_insert_with(text, count).await?, 11);
    /// # Ok(()) }
    /// ```
    pub async fn get_or_insert_with<Q, E, F>(
        &self,
        key: &Q,
        loader: impl FnOnce() -> F,
    ) -> Result<V, E>
    where
        K: Borrow<Q>,
        Q: Serialize + ?Sized,
        E: LoadError,
        F: Future<Output = Result<V, E>>,
    {
        let mut loader = Some(loader);
        let mut load = || loader.take().expect("a loader that has run gave a value")();
        if let Some(value) = self.get_or_load_with(key, || load().map_ok(Loaded::new)).await? {
            return Ok(value);
        }
        // Another loader has found nothing, or the id breaks a rule of its namespace.
        load().await
    }

    /// [`get_or_load`](Self::get_or_load) with a loader that sets its value's lifetimes and tags,
    /// or declines to store it.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use seawall::{BoxError, Loaded};
    /// # async fn log_in() -> Result<(String, Duration), BoxError> { Ok(("t0ken".into(), Duration::from_secs(9))) }
    /// # #[tokio::main] async fn main() -> Result<(), BoxError> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let tokens = cache.typed::<String, String>("token:");
    /// let token = tokens.get_or_load_with("billing", async || {
    ///     let (token, expires_in) = log_in().await?;
    ///     Ok::<_, BoxError>(Loaded::new(token).ttl(expires_in).tag("tokens"))
    /// });
    /// assert_eq!(token.await?.unwrap(), "t0ken");
    /// # Ok(()) }
    /// ```
    #[inline]
    pub async fn get_or_load_with<Q, E, F>(
        &self,
        key: &Q,
        loader: impl FnOnce() -> F,
    ) -> Result<Option<V>, E>
    where
        K: Borrow<Q>,
        Q: Serialize + ?Sized,
        E: LoadError,
        F: Future<Output = Result<Loaded<V>, E>>,
    {
        let key = self.write_key(key)?;
        if let Some(Ok(Some(value))) = self.hit(&key).map(|found| found.decode(self)) {
            return Ok(Some(value));
        }
        let (lease, old) = match self.cache.claim(&key, self).await.map_err(own_error::<E>)? {
            Claim::Answer(value) => return Ok(value),
            Claim::Refresh(lease, old) => (lease, Some(old)),
            Claim::Load(lease, old) => (lease, old),
        };
        match loader().await {
            Ok(loaded) => Ok(self.keep(&key, lease, loaded).await?),
            Err(error) => {
                self.cache.fail(&key, lease, &self.share(&error)).await;
                old.map(Some).ok_or(error)
            }
        }
    }

    /// The values of several keys, in order. `loader` is given only those that the cache lacks and
    /// that nobody else is loading, each once, and answers with pairs in any order. A key that it
    /// leaves out is absent, and a value may be a [`Loaded`].
    ///
    /// All that [`get_or_load`](Self::get_or_load) says holds for each key. `loader` is called
    /// again only for keys whose other loader was cancelled or voided.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let squares = cache.typed::<u64, u64>("square:");
    /// squares.insert(&2, &4).await?;
    /// let values = squares.get_many_or_load([1, 2, 3], async |missing| {
    ///     assert_eq!(missing, [1, 3]);
    ///     Ok::<_, seawall::Error>(missing.into_iter().map(|n| (n, n * n)))
    /// });
    /// assert_eq!(values.await?, [Some(1), Some(4), Some(9)]);
    /// # Ok(()) }
    /// ```
    pub async fn get_many_or_load<E, F, I, L>(
        &self,
        keys: impl IntoIterator<Item = K>,
        mut loader: impl FnMut(Vec<K>) -> F,
    ) -> Result<Vec<Option<V>>, E>
    where
        K: Serialize,
        E: LoadError,
        F: Future<Output = Result<I, E>>,
        I: IntoIterator<Item = (K, L)>,
        L: Into<Loaded<V>>,
    {
        let mut open = Vec::new();
        for (at, id) in Vec::from_iter(keys).into_iter().enumerate() {
            open.push(Wanted { at, key: self.write_key(&id)?, id });
        }
        let mut values = Vec::from_iter(open.iter().map(|_| None));
        self.cache.fetch_ahead(&Vec::from_iter(open.iter().map(|it| &it.key[..]))).await?;
        while !open.is_empty() {
            let (mut ids, mut leased, mut awaited) = (Vec::new(), Vec::new(), Vec::new());
            for Wanted { at, key, id } in std::mem::take(&mut open) {
                let (lease, old) = match self.cache.try_claim(&key, self).await? {
                    Step::Claimed(Claim::Answer(value)) => {
                        values[at] = value;
                        continue;
                    }
                    Step::Wait(pending) => {
                        awaited.push((Wanted { at, key, id }, pending));
                        continue;
                    }
                    Step::Claimed(Claim::Refresh(lease, old)) => (lease, Some(old)),
                    Step::Claimed(Claim::Load(lease, old)) => (lease, old),
                };
                values[at] = old;
                ids.push(id);
                leased.push((at, key, lease));
            }
            // Our own leases end before we wait, so callers with the same keys cannot deadlock.
            if !ids.is_empty() {
                let answers = loader(ids).await.map(|pairs| self.by_key(pairs));
                self.keep_all(leased, answers, &mut values).await?;
            }
            for (wanted, pending) in awaited {
                match self.cache.await_load(pending, self).await.map_err(own_error::<E>)? {
                    Some(value) => values[wanted.at] = value,
                    None => open.push(wanted),
                }
            }
        }
        Ok(values)
    }

    fn by_key(&self, pairs: impl IntoIterator<Item = (K, impl Into<Loaded<V>>)>) -> Answers<V>
    where
        K: Serialize,
    {
        // A key that cannot be written is none of those that were asked for.
        let keyed = |(id, value): (K, _)| Some((self.write_key(&id).ok()?, Into::into(value)));
        pairs.into_iter().filter_map(keyed).collect()
    }

    /// `values` has what the keys held before, which stands if the loader failed.
    async fn keep_all<E: LoadError>(
        &self,
        leased: Vec<(usize, KeyBuffer, Lease)>,
        answers: Result<Answers<V>, E>,
        values: &mut [Option<V>],
    ) -> Result<(), E> {
        match answers {
            Ok(mut answers) => {
                for (at, key, lease) in leased {
                    let loaded = answers.remove(&key).unwrap_or_else(Loaded::absent);
                    values[at] = self.keep(&key, lease, loaded).await?;
                }
                Ok(())
            }
            Err(error) => {
                let (shared, mut all_are_held) = (self.share(&error), true);
                for (at, key, lease) in leased {
                    self.cache.fail(&key, lease, &shared).await;
                    all_are_held &= values[at].is_some();
                }
                if all_are_held { Ok(()) } else { Err(error) }
            }
        }
    }

    #[inline]
    async fn keep(&self, key: &[u8], lease: Lease, loaded: Loaded<V>) -> Result<Option<V>, Error> {
        let Loaded { value, terms } = loaded;
        let encoded = value.as_ref().map(|value| self.encode(value)).transpose();
        match &encoded {
            Ok(encoded) => self.cache.fill(key, lease, encoded.as_deref(), &terms).await?,
            Err(error) => self.cache.fail(key, lease, error).await,
        }
        encoded.map(drop)?;
        Ok(value)
    }

    #[cold]
    fn share<E: LoadError>(&self, error: &E) -> Error {
        let original = self.clone_error.and_then(|clone| Some((clone(error)?, clone)));
        loader_failed(SharedError { message: error.to_string(), original }.into())
    }
}

type Answers<V> = std::collections::HashMap<KeyBuffer, Loaded<V>>;

/// A key of a bulk load, and its place among the results.
struct Wanted<K> {
    at: usize,
    key: KeyBuffer,
    id: K,
}
