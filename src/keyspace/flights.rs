//! Which flight owns which key.
//!
//! A flight stays registered after completion for as long as a waiter holds it. Until then its key
//! is not evicted and its "absent" stands, so a command that waited for many keys finds them all,
//! however small the memory budget.

use std::sync::Arc;

use super::KeyMap;
use crate::flight::{Flight, LoadGuard, Loader, Outcome};

#[derive(Default)]
pub(crate) struct Flights {
    by_key: KeyMap<Arc<Flight>>,
    /// Size at which to drop the flights that nobody holds.
    purge_at: usize,
}

fn is_held(flight: &Arc<Flight>) -> bool {
    Arc::strong_count(flight) > 1
}

impl Flights {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    #[inline]
    pub(crate) fn get(&self, key: &[u8]) -> Option<&Arc<Flight>> {
        if self.by_key.is_empty() {
            return None;
        }
        self.by_key.get(key).filter(|flight| is_held(flight))
    }

    /// Makes a new flight the owner of `key`.
    pub(crate) fn start(&mut self, key: &[u8], loader: Loader) -> (Arc<Flight>, LoadGuard) {
        if self.by_key.len() >= self.purge_at {
            self.purge();
        }
        let (flight, guard) = Flight::start(loader);
        if let Some(displaced) = self.by_key.insert(key.into(), flight.clone()) {
            displaced.complete(|| Outcome::LookAgain);
        }
        (flight, guard)
    }

    /// Registers a flight again that its own completion displaced, so that waiters still hold its key.
    pub(crate) fn hold(&mut self, key: &[u8], flight: &Arc<Flight>) {
        self.by_key.insert(key.into(), flight.clone());
    }

    /// Whether `guard` may still store what it loaded.
    pub(crate) fn is_owned_by(&self, key: &[u8], guard: &LoadGuard) -> bool {
        self.get(key).is_some_and(|flight| Arc::ptr_eq(flight, guard.flight()))
    }

    /// Displaces the flight of `key`, whose waiters look again at once.
    pub(crate) fn void(&mut self, key: &[u8]) {
        if let Some(flight) = self.by_key.remove(key) {
            flight.complete(|| Outcome::LookAgain);
        }
    }

    /// Removes the flight of `key`, and leaves its waiters to its loader.
    pub(crate) fn take(&mut self, key: &[u8]) {
        self.by_key.remove(key);
    }

    /// Like [`void`](Self::void), but a load from a source goes on for those who wait for it. They
    /// would never get an answer if their row changed faster than it loads.
    pub(crate) fn disown(&mut self, key: &[u8]) {
        if self.get(key).is_some_and(|flight| flight.loader == Loader::Source) {
            self.take(key);
        }
    }

    pub(crate) fn disown_if(&mut self, doomed: impl Fn(&[u8]) -> bool) {
        self.by_key.retain(|key, flight| flight.loader != Loader::Source || !doomed(key));
        self.void_if(|key, _| doomed(key));
    }

    pub(crate) fn void_if(&mut self, mut doomed: impl FnMut(&[u8], &Flight) -> bool) {
        for (_, flight) in self.by_key.extract_if(|key, flight| doomed(key, flight)) {
            flight.complete(|| Outcome::LookAgain);
        }
    }

    pub(super) fn purge(&mut self) {
        self.by_key.retain(|_, flight| is_held(flight));
        self.purge_at = (self.by_key.len() * 2).max(8);
        self.by_key.shrink_to(self.purge_at);
    }
}
