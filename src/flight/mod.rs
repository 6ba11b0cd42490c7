//! One load in flight, shared by everyone who waits for it.
//!
//! The loader puts what it found into the keyspace, provided that its flight still owns the key, and
//! waiters then look again. So a write that displaces a flight always wins. An answer from outside
//! also goes with the flight, for the waiters of a load that could not be kept.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
    task::{Poll, Waker},
    time::Instant,
};

use crate::{
    base::{Error, ErrorKind, Millis},
    source::Row,
    sync::Mutex,
};

/// Who is loading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loader {
    /// A reader thread, from sled.
    Store,
    /// A task, from the namespace's outside source.
    Source,
    /// The application, which holds this token. A purge after the stamp `began` voids it.
    Lease { token: u64, until: Millis, began: u64 },
}

#[derive(Clone, Debug)]
pub(crate) enum Outcome {
    /// The key was loaded, or written meanwhile.
    LookAgain,
    Absent,
    Loaded(Answer),
    Failed(Error),
}

/// What a source or the holder of a lease found.
#[derive(Clone, Debug)]
pub(crate) struct Answer {
    /// It was true at some moment after this one.
    pub(crate) asked: Instant,
    pub(crate) row: Option<Row>,
    /// It became the key's copy or null entry.
    pub(crate) is_kept: bool,
}

pub(crate) struct Flight {
    pub(crate) loader: Loader,
    state: Mutex<State>,
    is_joined: AtomicBool,
    /// Set under the lock. It spares a load that nobody joins most takings of it.
    is_complete: AtomicBool,
}

enum State {
    Loading(Vec<Waker>),
    Completed(Outcome),
}

/// The loader's end of a flight. Dropping it, also by a panic, fails the waiters.
pub(crate) struct LoadGuard(Arc<Flight>);

impl Flight {
    pub(crate) fn start(loader: Loader) -> (Arc<Self>, LoadGuard) {
        let flight = Arc::new(Self {
            loader,
            state: Mutex::new(State::Loading(Vec::new())),
            is_joined: false.into(),
            is_complete: false.into(),
        });
        (flight.clone(), LoadGuard(flight))
    }

    /// Notes that a caller who did not start it waits for it. Says whether that is the first.
    pub(crate) fn join(&self) -> bool {
        !self.is_joined.swap(true, Relaxed)
    }

    pub(crate) fn is_joined(&self) -> bool {
        self.is_joined.load(Relaxed)
    }

    /// `None` while it is loading.
    pub(crate) fn outcome(&self) -> Option<Outcome> {
        if !self.is_complete.load(Acquire) {
            return None;
        }
        match &*self.state.lock() {
            State::Loading(_) => None,
            State::Completed(outcome) => Some(outcome.clone()),
        }
    }

    /// Giving up this wait affects nobody else.
    pub(crate) async fn completed(&self) -> Outcome {
        let mut place = None;
        poll_fn(|context| match &mut *self.state.lock() {
            State::Completed(outcome) => Poll::Ready(outcome.clone()),
            State::Loading(wakers) => {
                let place = *place.get_or_insert_with(|| {
                    wakers.push(context.waker().clone());
                    wakers.len() - 1
                });
                wakers[place].clone_from(context.waker());
                Poll::Pending
            }
        })
        .await
    }

    /// The first outcome stands.
    pub(crate) fn complete(&self, outcome: impl FnOnce() -> Outcome) {
        if self.is_complete.load(Acquire) {
            return;
        }
        let mut state = self.state.lock();
        let State::Loading(wakers) = &mut *state else { return };
        let wakers = std::mem::take(wakers);
        *state = State::Completed(outcome());
        self.is_complete.store(true, Release);
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
    }
}

impl LoadGuard {
    pub(crate) fn flight(&self) -> &Arc<Flight> {
        &self.0
    }

    pub(crate) fn complete(self, outcome: Outcome) {
        self.0.complete(|| outcome);
    }
}

impl Drop for LoadGuard {
    fn drop(&mut self) {
        let abandoned = || Error::new(ErrorKind::Unavailable, "the load panicked or was cancelled");
        self.0.complete(|| Outcome::Failed(abandoned()));
    }
}
