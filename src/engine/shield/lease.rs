//! Leases: single-flight and logical expiry for values that the application loads itself.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{Age, LEASED_DEFINITION, Shielded, backoff::AT_ONCE};
use crate::{
    base::{Error, Millis},
    engine::{
        Counter, Engine, Event, Ttl,
        tx::{
            Intent, TxError,
            lookup::{Place, Purpose},
        },
    },
    flight::{Answer, Flight, LoadGuard, Loader, Outcome},
    keyspace::{Entry, Freshness, Meta, Stamp, Tag},
    namespace::{DEFAULT_LIFETIMES, Lifetimes},
    source::Row,
};

pub(crate) const LEASE_MILLIS: Millis = 10_000;

/// The right and the duty to fill a key. If it is dropped, the next caller gets a lease; if that is
/// by a panic, waiters fail.
pub(crate) struct Lease {
    pub(crate) token: u64,
    guard: LoadGuard,
}

impl Lease {
    /// Lets the next caller have a go.
    pub(crate) fn pass_on(&self) {
        self.guard.flight().complete(|| Outcome::LookAgain);
    }

    /// Whether it was filled, voided or taken over. One that has only run out can still be filled.
    pub(crate) fn is_over(&self) -> bool {
        self.guard.flight().outcome().is_some()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.pass_on();
        }
    }
}

/// What a read under the lease protocol found. A value that comes with `Miss` or `Pending` is inside
/// `stale_if_error`, and may be used only if the load fails.
pub(crate) enum Leased {
    Hit,
    Null,
    Stale(Option<Lease>),
    Miss(Lease),
    /// Another holds the lease, until this moment at the latest.
    Pending(Arc<Flight>, Millis),
}

#[derive(Clone, Copy)]
pub(crate) enum Fill<'a> {
    Value(&'a [u8]),
    /// Those who wait get the value, and nothing is kept.
    Unstored(&'a [u8]),
    Absent,
    /// The next caller gets a lease.
    Failed,
    /// Every waiter gets the error, and an old value is not reloaded for a while.
    Error(&'a Error),
}

/// Lifetimes for one value, in place of its namespace's, and its tags.
#[derive(Clone, Copy, Default)]
pub(crate) struct FillOptions<'a> {
    pub(crate) fresh_for: Option<Duration>,
    pub(crate) stale_for: Option<Duration>,
    pub(crate) tags: &'a [Tag],
}

impl Engine {
    /// For a key in no namespace: whether it holds a loaded value that is fresh until `moment`, and
    /// whose reading nobody has to hear of.
    #[inline]
    pub(in crate::engine) fn is_fresh_lease(&self, entry: &Entry, moment: Millis) -> bool {
        let meta = entry.meta();
        let is_fresh =
            |copy: Freshness| copy.until >= moment && !self.shield.tags.is_purged(&copy.provenance);
        !entry.is_stub()
            && meta.copy().is_some_and(is_fresh)
            && meta.deadline.is_none_or(|deadline| deadline >= moment)
            && super::is_of_definition(None, entry.key(), &meta)
            && self.observer.get().is_none()
    }
}

impl Shielded<'_, '_> {
    /// Reads a string, and gives one caller a lease of `lease_for` if it is absent or stale.
    /// `found` sees the entry.
    #[inline]
    pub(crate) fn lease_get<R>(
        &mut self,
        key: &[u8],
        lease_for: Millis,
        found: impl FnOnce(&Entry) -> R,
    ) -> Result<(Leased, Option<R>), TxError> {
        let mut place = self.0.locate(key, Purpose::Use)?;
        // Plain reads are not shown it.
        place.exists = place.exists || self.holds_last_resort(key, place);
        let Some(entry) = self.use_whole(key, place)? else {
            return Ok((self.lease_absent(key, place, lease_for), None));
        };
        if entry.text().is_none() {
            return Err(TxError::WrongType);
        }
        let (meta, value) = (entry.meta(), Some(found(entry)));
        let is_fresh = meta.copy().is_none_or(|copy| !self.has_passed(copy.until));
        Ok((
            if is_fresh { Leased::Hit } else { self.lease_old(key, place, &meta, lease_for) },
            value,
        ))
    }

    /// The prefix of the namespace that holds a key of this command.
    pub(crate) fn namespace_name(&mut self, key: &[u8]) -> Option<String> {
        let hash = self.hash(key);
        let place = self.place_in_memory(key, hash);
        self.namespace(place).map(|namespace| namespace.policy.name())
    }

    fn lease_old(&mut self, key: &[u8], place: Place, meta: &Meta, lease_for: Millis) -> Leased {
        let now = self.now();
        let namespace = self.namespace(place);
        if namespace.is_some_and(|namespace| namespace.load_queue.is_some()) {
            return Leased::Stale(None);
        }
        let is_last_resort = namespace.is_some_and(|it| it.age(meta, now) == Age::LastResort);
        let retry_at =
            meta.copy().and_then(|it| self.engine.shield.backoffs.retry_at(place.hash, &it));
        let may_load = retry_at.is_none_or(|at| at <= now);
        // A client that has said `FAILED` can come by the old value in no other way.
        if is_last_resort && may_load && retry_at != Some(AT_ONCE) {
            return self.lease_or_wait(key, place, lease_for);
        }
        self.count(place, Counter::StaleServed);
        let lease = may_load.then(|| self.grant(key, place, lease_for).ok());
        Leased::Stale(lease.flatten().inspect(|_| self.count(place, Counter::Refreshes)))
    }

    fn lease_absent(&mut self, key: &[u8], place: Place, lease_for: Millis) -> Leased {
        if self
            .namespace(place)
            .is_some_and(|it| it.load_queue.is_some() || it.rule_broken_by(key, false).is_some())
        {
            return Leased::Null;
        }
        if self.has_null_entry(key, place) {
            self.count(place, Counter::NullHits);
            return Leased::Null;
        }
        self.lease_or_wait(key, place, lease_for)
    }

    fn lease_or_wait(&mut self, key: &[u8], place: Place, lease_for: Millis) -> Leased {
        self.grant(key, place, lease_for).map(Leased::Miss).unwrap_or_else(|(flight, until)| {
            self.count(place, Counter::CoalescedWaits);
            flight.join();
            Leased::Pending(flight, until)
        })
    }

    /// A new lease, or the one that is still running and its end.
    fn grant(
        &mut self,
        key: &[u8],
        place: Place,
        lease_for: Millis,
    ) -> Result<Lease, (Arc<Flight>, Millis)> {
        let (now, began, tokens) = (self.now(), self.stamp().0, &self.engine.shield.next_token);
        let flights = &mut self.db_shard(place.lock).flights;
        if let Some(flight) = flights.get(key)
            && let Loader::Lease { until, .. } = flight.loader
            && until >= now
            && flight.outcome().is_none()
        {
            return Err((flight.clone(), until));
        }
        let (token, until) = (tokens.fetch_add(1, Relaxed), now.saturating_add(lease_for));
        let (_, guard) = flights.start(key, Loader::Lease { token, until, began });
        self.count(place, Counter::SourceLoads);
        Ok(Lease { token, guard })
    }

    /// Ends a lease, however late. False if another has taken it over, or a write, a delete or a
    /// purge has voided it. Otherwise its flight gives those who waited the value, or `Absent`.
    pub(crate) fn fill(
        &mut self,
        key: &[u8],
        token: u64,
        fill: Fill<'_>,
        options: FillOptions<'_>,
    ) -> Result<bool, TxError> {
        debug_assert!(self.intent != Intent::Read);
        let hash = self.hash(key);
        let place = self.place_in_memory(key, hash);
        let flight = self.db_shard(place.lock).flights.get(key).cloned();
        let Some((flight, Loader::Lease { began, .. })) = flight
            .filter(|it| matches!(it.loader, Loader::Lease { token: held, .. } if held == token))
            .filter(|it| it.outcome().is_none())
            .map(|it| (it.clone(), it.loader))
        else {
            return Ok(false);
        };
        if let Fill::Failed | Fill::Error(_) = fill {
            let error = if let Fill::Error(error) = fill { Some(error.clone()) } else { None };
            self.note_failure(place, error.is_some());
            flight.complete(|| error.map_or(Outcome::LookAgain, Outcome::Failed));
            return Ok(true);
        }
        // Storing would complete the flight with no answer.
        self.db_shard(place.lock).flights.take(key);
        let is_valid = self.store(key, place, fill, options, Stamp(began));
        flight.complete(|| match fill {
            Fill::Value(value) | Fill::Unstored(value) if is_valid && flight.is_joined() => {
                let row = Some(Row::Value(Bytes::copy_from_slice(value)));
                let is_kept = matches!(fill, Fill::Value(_));
                Outcome::Loaded(Answer { asked: Instant::now(), row, is_kept })
            }
            Fill::Absent if is_valid => Outcome::Absent,
            _ => Outcome::LookAgain,
        });
        Ok(is_valid)
    }

    /// Whether the key is in a namespace, or has a loaded value or a load, so that a value for it is
    /// to live as a loaded one does.
    #[inline]
    pub(crate) fn is_for_copies(&mut self, key: &[u8]) -> Result<bool, TxError> {
        let place = self.0.locate(key, Purpose::Overwrite)?;
        let db_shard = self.db_shard(place.lock);
        Ok(place.namespace.is_some()
            || place.live().is_some_and(|slot| db_shard.entry(slot).meta().copy().is_some())
            || db_shard.flights.get(key).is_some_and(|flight| flight.loader != Loader::Store))
    }

    /// Stores a copy with no lease, whatever the key held.
    pub(crate) fn put_copy(
        &mut self,
        key: &[u8],
        value: &[u8],
        options: FillOptions<'_>,
    ) -> Result<(), TxError> {
        let (place, began) = (self.0.locate(key, Purpose::Overwrite)?, self.stamp());
        if self.namespace(place).is_some_and(|namespace| namespace.policy.source.is_some()) {
            return self.put_string(key, value, Ttl::Clear, Event::SET);
        }
        if !self.store(key, place, Fill::Value(value), options, began) {
            self.drop_copy(key, place);
        }
        Ok(())
    }

    /// False if a purge has voided the load that `began`.
    fn store(
        &mut self,
        key: &[u8],
        place: Place,
        fill: Fill<'_>,
        own: FillOptions<'_>,
        began: Stamp,
    ) -> bool {
        let now = self.now();
        let provenance = self.engine.shield.tags.provenance(own.tags, began, now);
        let Some(provenance) = provenance.filter(|it| self.is_unpurged(key, place, it)) else {
            return false;
        };
        let namespace = self.namespace(place);
        let usual = namespace.map_or(DEFAULT_LIFETIMES, |namespace| namespace.policy.lifetimes);
        let definition = namespace.map_or(LEASED_DEFINITION, |namespace| namespace.definition());
        let lifetimes = Lifetimes {
            fresh_for: own.fresh_for.unwrap_or(usual.fresh_for),
            stale_for: own.stale_for.unwrap_or(usual.stale_for),
            null_for: own.fresh_for.unwrap_or(usual.null_for),
            ..usual
        };
        match fill {
            Fill::Value(value) => {
                let body = self.body_of_text(value);
                self.keep_copy(key, place, body, &lifetimes, (definition, provenance))
            }
            Fill::Absent => self.keep_absence(key, place, &lifetimes, provenance),
            _ => self.drop_copy(key, place),
        }
        true
    }
}
