//! Changes that depend on a key's value, each as one step.

use std::time::Duration;

use bytes::Bytes;

use super::{Cache, deadline_after};
use crate::{
    base::{Error, ErrorKind, number::parse_int},
    engine::{Event, EventClass, Intent, Ttl, Tx, TxError},
};

const INCREMENT: Event = EventClass::String.event("incrby");

impl Cache {
    /// Replaces a key's value with what `change` makes of it, and returns that. `None` is an absent
    /// key, both ways. No other write comes between, and the key keeps its TTL.
    ///
    /// `change` runs once, under a lock, so it must be brief and must not use the cache.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// cache.set("path", "/a").await?;
    /// let path = cache.compute("path", |old| Some([old?, b"/b"].concat().into())).await?;
    /// assert_eq!(path.unwrap(), "/a/b");
    /// # Ok(()) }
    /// ```
    pub async fn compute(
        &self,
        key: impl AsRef<[u8]>,
        change: impl FnOnce(Option<&[u8]>) -> Option<Bytes>,
    ) -> Result<Option<Bytes>, Error> {
        let key = key.as_ref();
        let change = |old: Option<&[u8]>| {
            let new = change(old);
            Ok((new.clone(), new))
        };
        self.update(key, change, |tx, new| tx.put_string(key, new, Ttl::Clear, Event::SET)).await
    }

    /// `change` gives the new value and the result. `create` stores the value of a key that had none.
    pub(super) async fn update<R>(
        &self,
        key: &[u8],
        change: impl FnOnce(Option<&[u8]>) -> Result<(Option<Bytes>, R), Error>,
        create: impl Fn(&mut Tx<'_>, &[u8]) -> Result<(), TxError>,
    ) -> Result<R, Error> {
        let mut change = Some(change);
        self.on_key(Intent::Grow, key, |tx| {
            let old = tx.string(key)?;
            let change = change.take().expect("only the first lookup of a key can have to wait");
            let (new, result) = change(old)?;
            let stored = match (old, new) {
                (old, new) if old == new.as_deref() => Ok(()),
                (_, None) => tx.delete(key, Event::DEL).map(drop),
                (old, Some(new)) => {
                    let exists = old.is_some();
                    tx.with_room_for(key, new.len(), |tx| {
                        if exists { tx.replace_string(key, &new) } else { create(tx, &new) }
                    })
                }
            };
            // Others may have filled the namespace meanwhile, and `change` cannot run again.
            stored.map_err(|error| match error {
                TxError::Wait => TxError::Failed(Error::new(
                    ErrorKind::Full,
                    "the namespace is at its max_memory",
                )),
                error => error,
            })?;
            Ok(result)
        })
        .await
    }

    /// Adds to a counter, which starts at 0, and returns the sum. It is kept in decimal, as Redis's
    /// `INCRBY` keeps it.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// assert_eq!(cache.increment("stock", 5).await?, 5);
    /// assert_eq!(cache.increment("stock", -2).await?, 3);
    /// # Ok(()) }
    /// ```
    pub async fn increment(&self, key: impl AsRef<[u8]>, amount: i64) -> Result<i64, Error> {
        self.add(key.as_ref(), amount, None).await
    }

    /// Like [`increment`](Self::increment), but a counter that this creates is gone after `ttl`.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let tries = cache.increment_with_ttl("logins:ada", 1, Duration::from_secs(60)).await?;
    /// assert!(tries <= 5, "too many this minute");
    /// # Ok(()) }
    /// ```
    pub async fn increment_with_ttl(
        &self,
        key: impl AsRef<[u8]>,
        amount: i64,
        ttl: Duration,
    ) -> Result<i64, Error> {
        self.add(key.as_ref(), amount, Some(ttl)).await
    }

    async fn add(&self, key: &[u8], amount: i64, ttl: Option<Duration>) -> Result<i64, Error> {
        let no_integer = || Error::new(ErrorKind::WrongType, "the key's value is not an integer");
        let overflow = || Error::new(ErrorKind::Refused, "the counter would overflow");
        self.on_key(Intent::Grow, key, |tx| {
            let old =
                tx.string(key)?.map(|text| parse_int(text).ok_or_else(no_integer)).transpose()?;
            let sum = old.unwrap_or(0).checked_add(amount).ok_or_else(overflow)?;
            let ttl = match ttl.filter(|_| old.is_none()) {
                Some(ttl) => Ttl::At(deadline_after(tx, ttl)),
                None => Ttl::Keep,
            };
            tx.put_string(key, itoa::Buffer::new().format(sum).as_bytes(), ttl, INCREMENT)?;
            Ok(sum)
        })
        .await
    }
}
