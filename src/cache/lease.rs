//! The lease protocol as every loader follows it: claim a key, load it, and fill it or fail.

use std::{sync::Arc, time::Duration};

use super::{
    Cache,
    decoding::{Decoder, Found},
};
use crate::{
    base::{BoxError, Error, ErrorKind, Millis},
    engine::{Event, Fill, FillOptions, Intent, Lease, Leased, Tx},
    flight::{Answer, Flight, Outcome},
    keyspace::Tag,
    source::Row,
};

/// A lease of ours ends when it is dropped, so it needs no time limit.
const LEASE_FOR: Millis = 1 << 42;
/// How often one call deletes a value that it cannot read, before it gives up.
const MAX_REPLACEMENTS: usize = 8;

/// What the caller of a loader is to do.
pub(super) enum Claim<V> {
    Answer(Option<V>),
    /// This value is stale but may be served, and the caller is to load it again.
    Refresh(Lease, V),
    /// Any value is only for when the load fails.
    Load(Lease, Option<V>),
}

pub(super) enum Step<V> {
    Claimed(Claim<V>),
    Wait(Pending<V>),
}

/// Another caller's load, and any value for when it fails.
pub(super) struct Pending<V>(Arc<Flight>, Millis, Option<V>);

/// How a loaded value is to be kept.
#[derive(Clone, Debug)]
pub(super) struct Terms {
    pub(super) fresh_for: Option<Duration>,
    pub(super) stale_for: Option<Duration>,
    pub(super) tags: Vec<Tag>,
    pub(super) is_stored: bool,
}

impl Terms {
    pub(super) const USUAL: Self =
        Self { fresh_for: None, stale_for: None, tags: Vec::new(), is_stored: true };

    pub(super) fn options(&self) -> FillOptions<'_> {
        FillOptions { fresh_for: self.fresh_for, stale_for: self.stale_for, tags: &self.tags }
    }
}

pub(super) fn loader_failed(cause: BoxError) -> Error {
    Error::caused(ErrorKind::Unavailable, "the loader failed", cause)
}

impl Cache {
    /// Waits for other callers' loads, until there is an answer or it is this caller's turn.
    #[inline(always)]
    pub(super) async fn claim<D: Decoder>(
        &self,
        key: &[u8],
        decoder: &D,
    ) -> Result<Claim<D::Value>, Error> {
        loop {
            match self.try_claim(key, decoder).await? {
                Step::Claimed(claim) => return Ok(claim),
                Step::Wait(pending) => {
                    if let Some(value) = Box::pin(self.await_load(pending, decoder)).await? {
                        return Ok(Claim::Answer(value));
                    }
                }
            }
        }
    }

    #[inline(always)]
    pub(super) async fn try_claim<D: Decoder>(
        &self,
        key: &[u8],
        decoder: &D,
    ) -> Result<Step<D::Value>, Error> {
        for _ in 0..MAX_REPLACEMENTS {
            let leased = self.on_key(Intent::Read, key, |tx| {
                tx.shield().lease_get(key, LEASE_FOR, |entry| Found::in_entry(entry, decoder))
            });
            let (leased, found) = leased.await?;
            let value = match found.transpose()?.map(|found| found.decode(decoder)) {
                None => None,
                Some(Ok(Some(value))) => Some(value),
                Some(Ok(None) | Err(_)) => {
                    drop(leased);
                    Box::pin(self.delete_if_unreadable(key, decoder)).await?;
                    continue;
                }
            };
            return Ok(Step::Claimed(match (leased, value) {
                (Leased::Pending(flight, until), old) => {
                    return Ok(Step::Wait(Pending(flight, until, old)));
                }
                (Leased::Stale(Some(lease)), Some(old)) => Claim::Refresh(lease, old),
                (Leased::Miss(lease), old) => Claim::Load(lease, old),
                (_, value) => Claim::Answer(value),
            }));
        }
        let key = key.escape_ascii();
        let message = format!("\"{key}\" keeps getting values of another version or codec");
        Err(Error::new(ErrorKind::Codec, message))
    }

    async fn delete_if_unreadable(&self, key: &[u8], decoder: &impl Decoder) -> Result<(), Error> {
        let failure = self.on_key(Intent::Write, key, |tx| {
            match tx.inspect(key)?.and_then(|entry| Some(decoder.decode(entry.text()?))) {
                None | Some(Ok(Some(_))) => Ok(None),
                Some(unreadable) => tx.delete(key, Event::DEL).map(|_| unreadable.err()),
            }
        });
        failure.await?.inspect(|error| tracing::warn!("{error}; it is loaded again"));
        Ok(())
    }

    /// The answer of another caller's load, or `None` if the key has to be claimed again.
    pub(super) async fn await_load<D: Decoder>(
        &self,
        Pending(flight, until, old): Pending<D::Value>,
        decoder: &D,
    ) -> Result<Option<Option<D::Value>>, Error> {
        match self.engine().await_lease(&flight, until).await? {
            Outcome::Absent => Ok(Some(None)),
            Outcome::Loaded(Answer { row: Some(Row::Value(value)), .. }) => {
                Ok(decoder.decode_shared(value).ok().flatten().map(Some))
            }
            Outcome::LookAgain | Outcome::Loaded(_) => Ok(None),
            Outcome::Failed(error) => old.map(|old| Some(Some(old))).ok_or(error),
        }
    }

    /// Ends a lease with a value, or with the news that there is none.
    #[inline]
    pub(super) fn fill(
        &self,
        key: &[u8],
        lease: Lease,
        value: Option<&[u8]>,
        terms: &Terms,
    ) -> impl Future<Output = Result<(), Error>> {
        let (fill, options) = match (value, terms.is_stored) {
            (Some(value), true) => (Fill::Value(value), terms.options()),
            (Some(value), false) => (Fill::Unstored(value), terms.options()),
            (None, true) => (Fill::Absent, terms.options()),
            (None, false) => {
                (Fill::Absent, FillOptions { fresh_for: Some(Duration::ZERO), ..terms.options() })
            }
        };
        self.end_lease(key, lease, fill, options)
    }

    /// Ends a lease with an error, which all who wait for it get.
    pub(super) async fn fail(&self, key: &[u8], lease: Lease, error: &Error) {
        let ended = self.end_lease(key, lease, Fill::Error(error), FillOptions::default());
        let _the_loaders_error_says_more = Box::pin(ended).await;
    }

    #[inline]
    fn end_lease(
        &self,
        key: &[u8],
        lease: Lease,
        fill: Fill<'_>,
        options: FillOptions<'_>,
    ) -> impl Future<Output = Result<(), Error>> {
        let hash = self.engine().hash(key);
        self.engine().run(self.db, move |tx| {
            let lease = &lease;
            tx.shield().begin_copy(key, hash)?;
            let end =
                |tx: &mut Tx<'_>, fill| tx.shield().fill(key, lease.token, fill, options).map(drop);
            let Fill::Value(value) = fill else { return end(tx, fill) };
            // What can never fit still goes to those who wait for it.
            tx.with_room_for(key, value.len(), |tx| end(tx, fill))
                .or_else(|_| end(tx, Fill::Unstored(value)))
        })
    }

    /// Brings those of `keys` that are on disk into memory, all at once.
    pub(super) async fn fetch_ahead(&self, keys: &[&[u8]]) -> Result<(), Error> {
        let mut is_first = true;
        self.engine()
            .run(self.db, |tx| {
                if std::mem::take(&mut is_first) {
                    tx.fetch_ahead(Intent::Read, keys)
                } else {
                    Ok(())
                }
            })
            .await
    }
}
