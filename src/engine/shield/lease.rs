//! Leases: single-flight and logical expiry for values that the application loads itself.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{Age, LEASED_DEFINITION};
use crate::{
    base::{Error, Millis},
    engine::{
        Counter,
        tx::{
            Intent, Tx, TxError,
            lookup::{Place, Purpose},
        },
    },
    flight::{Flight, LoadGuard, Loader, Outcome},
    keyspace::Body,
    namespace::{DEFAULT_LIFETIMES, Lifetimes},
};

pub(crate) const LEASE_MILLIS: Millis = 10_000;

/// The right and the duty to fill a key. If it is dropped, waiters fail.
pub(crate) struct Lease {
    pub(crate) token: u64,
    guard: LoadGuard,
}

impl Lease {
    /// Lets the next caller have a go.
    pub(crate) fn pass_on(&self) {
        self.guard.flight().complete(|| Outcome::LookAgain);
    }

    pub(crate) fn is_over(&self, now: Millis) -> bool {
        !is_live_lease(self.guard.flight(), now)
    }
}

fn is_live_lease(flight: &Flight, now: Millis) -> bool {
    matches!(flight.loader, Loader::Lease { until, .. } if until >= now)
        && flight.outcome().is_none()
}

/// What a read under the lease protocol found.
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
    Absent,
    /// The next caller gets a lease.
    Failed,
    /// Every waiter gets the error.
    Error(&'a Error),
}

/// Lifetimes for one fill, in place of its namespace's.
#[derive(Clone, Copy, Default)]
pub(crate) struct FillLifetimes {
    pub(crate) fresh_for: Option<std::time::Duration>,
    pub(crate) stale_for: Option<std::time::Duration>,
}

impl Tx<'_> {
    /// Reads a string, and gives one caller a lease if it is absent or stale. `found` sees the entry.
    #[inline]
    pub(crate) fn lease_get<R>(
        &mut self,
        key: &[u8],
        found: impl FnOnce(&crate::keyspace::Entry) -> R,
    ) -> Result<(Leased, Option<R>), TxError> {
        let place = self.locate(key, Purpose::Use)?;
        let Some(entry) = self.use_entry(key, place, self.origin.touches()) else {
            return Ok((self.lease_absent(key, place), None));
        };
        if entry.text().is_none() {
            return Err(TxError::WrongType);
        }
        let (copy, value) = (entry.meta().copy(), Some(found(entry)));
        let Some(copy) = copy else { return Ok((Leased::Hit, value)) };
        let now = self.now();
        let leased = match self.namespace(place).filter(|namespace| namespace.load_queue.is_some())
        {
            Some(sourced) if sourced.age(copy, now) >= Age::Stale => Leased::Stale(None),
            None if now > copy.until => {
                self.count(place, Counter::StaleServed);
                Leased::Stale(
                    self.grant(key, place).ok().inspect(|_| self.count(place, Counter::Refreshes)),
                )
            }
            _ => Leased::Hit,
        };
        Ok((leased, value))
    }

    /// The prefix of the namespace that holds a key of this command.
    pub(crate) fn namespace_name(&mut self, key: &[u8]) -> Option<String> {
        let place = self.place_in_memory(key, self.hash(key));
        self.namespace(place).map(|namespace| namespace.policy.name())
    }

    fn lease_absent(&mut self, key: &[u8], place: Place) -> Leased {
        let now = self.now();
        if self
            .namespace(place)
            .is_some_and(|it| it.load_queue.is_some() || it.rule_broken_by(key, false).is_some())
        {
            return Leased::Null;
        }
        let db_shard = self.db_shard(place.lock);
        let just_filled = db_shard.flights.get(key).is_some_and(|flight| {
            flight.loader != Loader::Store && matches!(flight.outcome(), Some(Outcome::Absent))
        });
        if just_filled || db_shard.nulls().declares_absent(key, now) {
            self.count(place, Counter::NullHits);
            return Leased::Null;
        }
        self.grant(key, place).map(Leased::Miss).unwrap_or_else(|(flight, until)| {
            self.count(place, Counter::CoalescedWaits);
            Leased::Pending(flight, until)
        })
    }

    /// A new lease, or the one that is still running and its end.
    fn grant(&mut self, key: &[u8], place: Place) -> Result<Lease, (Arc<Flight>, Millis)> {
        let (now, tokens) = (self.now(), &self.engine.shield.next_token);
        let flights = &mut self.db_shard(place.lock).flights;
        if let Some(flight) = flights.get(key).filter(|flight| is_live_lease(flight, now))
            && let Loader::Lease { until, .. } = flight.loader
        {
            return Err((flight.clone(), until));
        }
        let token = tokens.fetch_add(1, Relaxed);
        let (_, guard) = flights.start(key, Loader::Lease { token, until: now + LEASE_MILLIS });
        self.count(place, Counter::SourceLoads);
        Ok(Lease { token, guard })
    }

    /// Ends a lease. False if a write, a delete or time has voided it.
    pub(crate) fn fill(
        &mut self,
        key: &[u8],
        token: u64,
        fill: Fill<'_>,
        own: FillLifetimes,
    ) -> Result<bool, TxError> {
        debug_assert!(self.intent != Intent::Read);
        let (place, now) = (self.place_in_memory(key, self.hash(key)), self.now());
        let is_ours = |flight: &&Arc<Flight>| {
            is_live_lease(flight, now)
                && matches!(flight.loader, Loader::Lease { token: held, .. } if held == token)
        };
        let Some(flight) = self.db_shard(place.lock).flights.get(key).filter(is_ours).cloned()
        else {
            return Ok(false);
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
                self.keep_copy(key, place, Body::Text(value), &lifetimes, definition)
            }
            Fill::Absent => {
                flight.complete(|| Outcome::Absent);
                self.keep_absence(key, place, &lifetimes);
            }
            Fill::Failed => flight.complete(|| Outcome::LookAgain),
            Fill::Error(error) => flight.complete(|| Outcome::Failed(error.clone())),
        }
        if matches!(fill, Fill::Failed | Fill::Error(_)) {
            self.count(place, Counter::SourceErrors);
        }
        Ok(true)
    }
}
