//! Waiting, which a transaction never does itself: it says what for, and is run again.

use std::{sync::Arc, time::Duration};

use super::{Engine, Tx, TxError, shards::gate::Pass, shield::Progress};
use crate::{
    base::{Error, ErrorKind, Millis, runtime},
    flight::{Flight, Outcome},
    keyspace::Db,
    sync::yield_now,
};

const MAX_TIMED_LEASE: Duration = Duration::from_secs(365 * 86_400);

/// What an attempt that ended in [`TxError::Wait`] needs.
///
/// Keep it until the command has run: holding a flight keeps its key in memory.
#[derive(Default)]
pub(crate) struct Waits {
    pub(super) flights: Vec<Arc<Flight>>,
    /// How many of them have completed.
    completed: usize,
    pub(super) gate: bool,
    pub(super) reserved_shard: Option<usize>,
    /// Only for others who are ready to run.
    pub(super) turn: bool,
    /// From waiting at the gate. The next attempt gives it back.
    pub(super) pass: Option<Pass>,
    pub(super) room: bool,
    /// A namespace is over its `max_memory`.
    pub(super) quotas: bool,
    /// From the first read that depends on when its request arrived.
    pub(super) progress: Option<Box<Progress>>,
    /// Reading or saving pages, for a thread that may block.
    pub(super) chore: Option<Box<dyn FnOnce() + Send + Sync>>,
    /// How many of those the command has had, and the hash of the key that the last saved.
    pub(super) page_waits: usize,
    pub(super) saved: Option<u64>,
}

impl Waits {
    /// Whether `flight` is among the latest few that are waited for.
    pub(super) fn holds(&self, flight: &Arc<Flight>) -> bool {
        self.flights.iter().rev().take(64).any(|held| Arc::ptr_eq(held, flight))
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.flights.clear();
        (self.completed, self.page_waits, self.saved) = (0, 0, None);
        if let Some(progress) = &mut self.progress {
            progress.release_loads();
        }
    }

    /// Call before running requests that arrived after the ones so far.
    #[inline]
    pub(crate) fn note_arrival(&mut self) {
        self.progress = None;
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the cache is closed")
}

impl Engine {
    /// May be cancelled and called again.
    pub(crate) async fn wait(&self, waits: &mut Waits) {
        self.cold_reads.wake_reader();
        // They mostly land in order, so waiting for the last one first takes a single wake-up.
        for flight in waits.flights[waits.completed..].iter().rev() {
            flight.completed().await;
        }
        waits.completed = waits.flights.len();
        if let Some(progress) = &mut waits.progress {
            progress.wait().await;
        }
        if let Some(chore) = waits.chore.take() {
            let _seen_by_the_next_attempt = tokio::task::spawn_blocking(chore).await;
        }
        if std::mem::take(&mut waits.room) {
            self.evictor().wait_for_room().await;
        }
        if std::mem::take(&mut waits.quotas) {
            self.enforce_quotas();
        }
        if let Some(shard) = waits.reserved_shard.take() {
            self.shards.reservations.passed(shard).await;
        }
        if std::mem::take(&mut waits.gate) {
            waits.pass = self.shards.gate.passed().await;
        } else if std::mem::take(&mut waits.turn) {
            tokio::task::yield_now().await;
        }
    }

    /// Runs `body` as one transaction, again after each wait, and settles what it saw.
    #[inline(always)]
    pub(crate) async fn run<R>(
        &self,
        db: Db,
        mut body: impl FnMut(&mut Tx<'_>) -> Result<R, TxError>,
    ) -> Result<R, Error> {
        // Boxed, so that the future of a call that never waits stays small.
        let unfinished = {
            let mut waits = Waits::default();
            let outcome = body(&mut Tx::new(self, db, &mut waits));
            if self.is_durable_so_far() && !matches!(outcome, Err(TxError::Wait)) {
                return outcome.map_err(Error::from);
            }
            Box::pin(async move {
                let outcome = self.run_again(db, body, waits, outcome).await;
                self.await_durable().await.and(outcome)
            })
        };
        unfinished.await
    }

    /// For work that tells nobody of its outcome.
    pub(crate) async fn run_in_background<R>(
        &self,
        db: Db,
        mut body: impl FnMut(&mut Tx<'_>) -> Result<R, TxError>,
    ) -> Result<R, Error> {
        let mut waits = Waits::default();
        let outcome = body(&mut Tx::new(self, db, &mut waits));
        self.run_again(db, body, waits, outcome).await
    }

    /// Runs `body` for as long as its `outcome` is to wait.
    async fn run_again<R>(
        &self,
        db: Db,
        mut body: impl FnMut(&mut Tx<'_>) -> Result<R, TxError>,
        mut waits: Waits,
        mut outcome: Result<R, TxError>,
    ) -> Result<R, Error> {
        while let Err(TxError::Wait) = outcome {
            self.stop.token.run_until_cancelled(self.wait(&mut waits)).await.ok_or_else(closed)?;
            outcome = body(&mut Tx::new(self, db, &mut waits));
        }
        outcome.map_err(Error::from)
    }

    /// [`run`](Self::run) for a thread that may block. It reads cold keys itself, never asks an
    /// outside source, and leaves settling to the caller.
    pub(crate) fn run_blocking<R>(
        &self,
        db: Db,
        mut body: impl FnMut(&mut Tx<'_>) -> Result<R, TxError>,
    ) -> Result<R, TxError> {
        let mut waits = Waits::default();
        loop {
            let outcome = body(&mut Tx::new(self, db, &mut waits).blocking());
            match outcome {
                Err(TxError::Wait) if std::mem::take(&mut waits.room) => {
                    self.evictor().block_for_room()
                }
                Err(TxError::Wait) if self.shards.gate.is_sealed() => return Err(closed().into()),
                Err(TxError::Wait) if std::mem::take(&mut waits.turn) => yield_now(),
                Err(TxError::Wait) => waits.pass = self.shards.gate.block_until_passed(),
                outcome => return outcome,
            }
        }
    }

    /// What came of another's lease, or `LookAgain` once it has lapsed.
    pub(crate) async fn await_lease(
        &self,
        flight: &Flight,
        until: Millis,
    ) -> Result<Outcome, Error> {
        let patience = Duration::from_millis((until + 1).saturating_sub(self.now()));
        let waiting = async {
            // A paused clock would leap to a timer that only stands for "never".
            if patience > MAX_TIMED_LEASE {
                return flight.completed().await;
            }
            let timed = {
                let runtime = runtime();
                let _has_timers = runtime.enter();
                tokio::time::timeout(patience, flight.completed())
            };
            timed.await.unwrap_or(Outcome::LookAgain)
        };
        let outcome = self.stop.token.run_until_cancelled(waiting).await.ok_or_else(closed)?;
        self.await_durable().await.map(|()| outcome)
    }

    /// Runs `work` on a thread that may block.
    pub(crate) async fn off_thread<R: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<R, Error> + Send + 'static,
    ) -> Result<R, Error> {
        let engine = self.clone();
        let done = runtime().spawn_blocking(move || work(&engine)).await;
        done.map_err(|cause| {
            Error::caused(ErrorKind::Closed, "a background task ended early", cause)
        })?
    }

    /// Like [`await_durable`](Self::await_durable), for news that a transaction of many commands may have queued
    /// before it journalled its effects.
    pub(crate) async fn await_durable_pushes(&self) -> Result<(), Error> {
        self.shards.gate.give_back(self.shards.gate.passed().await);
        for shard in (0..self.shards.len()).filter(|&shard| self.shards.reservations.covers(shard))
        {
            self.shards.reservations.passed(shard).await;
        }
        self.await_durable().await
    }
}
