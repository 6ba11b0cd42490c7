//! The queue in front of one source. A task takes loads off it in batches, as fast as the
//! source's bounds allow and the most deserving first, and runs each batch in a task of its own.

use std::{
    collections::VecDeque,
    panic::AssertUnwindSafe,
    pin::pin,
    sync::{Arc, Once},
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    ActiveNamespace,
    breaker::{Breaker, BreakerState},
};
use crate::{
    base::{Error, ErrorKind, RateLimit, keep_running},
    engine::{Counter, Engine},
    flight::{Flight, LoadGuard, Outcome},
    namespace::SourceServer,
    source::Row,
};

/// Loads of one priority that may wait. More are shed.
const MAX_QUEUED: usize = 32 * 1024;
/// Unknown keys go first in one turn of this many, so that a backlog of refreshes cannot starve them.
const TURNS_PER_UNKNOWN: usize = 8;
/// This part of a second's queries may go at once.
const BURST_DIVISOR: u32 = 50;
/// How often waiting loads are checked for their deadline.
const PATROL: Duration = Duration::from_millis(20);
const IDLE_CHECK: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum Priority {
    /// Somebody waits, and the filter knows the id.
    Known,
    /// Nobody waits.
    Background,
    Unknown,
}

pub(in crate::engine) struct Load {
    pub(in crate::engine) namespace: Arc<ActiveNamespace>,
    pub(in crate::engine) key: Bytes,
    pub(in crate::engine) hash: u64,
    /// The namespace's, from before the query began.
    pub(in crate::engine) definition: u64,
    /// The filter said that the id exists.
    pub(in crate::engine) expected: bool,
    pub(in crate::engine) priority: Priority,
    pub(in crate::engine) queued: Instant,
    pub(in crate::engine) guard: LoadGuard,
}

impl Load {
    fn fail(&self, reason: impl Into<crate::base::BoxError>) {
        self.guard.flight().complete(|| Outcome::Failed(self.namespace.unavailable(reason)));
    }

    /// A write or an invalidation has displaced it, or it ran out of time.
    fn is_over(&self) -> bool {
        self.guard.flight().outcome().is_some()
    }
}

pub(in crate::engine) struct LoadQueue {
    pub(super) server: Arc<SourceServer>,
    state: Mutex<State>,
    arrived: Notify,
    started: Once,
}

#[derive(Default)]
struct State {
    /// By priority.
    queues: [VecDeque<Load>; 3],
    breaker: Breaker,
    /// Why the latest query failed, if it did.
    failure: Option<Error>,
    turn: usize,
}

impl State {
    fn breaker_is_open(&self) -> String {
        let cause = self.failure.as_ref().map(Error::to_string).unwrap_or_default();
        format!("the circuit breaker is open, after: {cause}")
    }
}

/// No second has more than `max_qps` queries: a burst is paid for by a lower steady rate.
fn pace(max_qps: u32, now: Instant) -> RateLimit {
    let burst = (max_qps / BURST_DIVISOR).max(1);
    RateLimit::new(max_qps - burst + 1, burst, now)
}

/// The loads of one query. If their runtime shuts down under them, their readers ask again.
struct Batch(Vec<Load>);

impl Drop for Batch {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.iter().for_each(|load| load.guard.flight().complete(|| Outcome::LookAgain));
        }
    }
}

impl LoadQueue {
    pub(super) fn new(server: Arc<SourceServer>) -> Arc<Self> {
        Arc::new(Self {
            server,
            state: Mutex::default(),
            arrived: Notify::new(),
            started: Once::new(),
        })
    }

    pub(super) fn start(self: &Arc<Self>, engine: &Arc<Engine>, runtime: &Handle) {
        self.started.call_once(|| {
            let (load_queue, engine) = (self.clone(), engine.clone());
            keep_running(runtime, CancellationToken::new(), move || {
                let (load_queue, engine) = (load_queue.clone(), engine.clone());
                async move {
                    engine.stop.token.run_until_cancelled(load_queue.dispatch(&engine)).await;
                    load_queue.state.lock().queues.iter_mut().for_each(VecDeque::clear);
                }
            });
        });
    }

    /// Queues the load that `make` gives, or says why it is shed.
    pub(in crate::engine) fn submit<R>(
        &self,
        priority: Priority,
        make: impl FnOnce(Instant) -> (Load, R),
    ) -> Result<R, String> {
        let (now, mut state) = (Instant::now(), self.state.lock());
        if state.queues[priority as usize].len() >= MAX_QUEUED {
            return Err("too many loads are waiting for the source".into());
        }
        if !state.breaker.admits(now, &self.server.bounds) {
            return Err(state.breaker_is_open());
        }
        let (load, made) = make(now);
        state.queues[priority as usize].push_back(load);
        drop(state);
        self.arrived.notify_one();
        Ok(made)
    }

    /// A reader now waits for `flight`. If its load is queued as background work, it moves up and
    /// gets a deadline, as if that reader had caused it.
    pub(in crate::engine) fn hasten(&self, flight: &Arc<Flight>) {
        if !flight.join() {
            return;
        }
        let queues = &mut self.state.lock().queues;
        let background = &mut queues[Priority::Background as usize];
        let place = background.iter().position(|load| Arc::ptr_eq(load.guard.flight(), flight));
        if let Some(load) = place.and_then(|place| background.remove(place)) {
            let (priority, queued) = (Priority::Known, Instant::now());
            queues[priority as usize].push_back(Load { priority, queued, ..load });
        }
    }

    /// The breaker's state, the loads that wait, and why the latest query failed.
    pub(super) fn status(&self) -> (BreakerState, usize, Option<Error>) {
        let state = self.state.lock();
        (
            state.breaker.state(Instant::now()),
            state.queues.iter().map(VecDeque::len).sum(),
            state.failure.clone(),
        )
    }

    async fn dispatch(self: &Arc<Self>, engine: &Arc<Engine>) {
        let bounds = self.server.bounds;
        let slots = Arc::new(Semaphore::new(bounds.max_concurrency));
        let mut limiter = pace(bounds.max_qps, Instant::now());
        // It ends when the last namespace of its source has gone, and only the task holds it.
        while Arc::strong_count(self) > 2 {
            if !self.shed_late_loads(engine) {
                let _checks_again = timeout(IDLE_CHECK, self.arrived.notified()).await;
            } else if let Ok(Ok(slot)) = timeout(PATROL, slots.clone().acquire_owned()).await {
                match limiter.check(Instant::now()) {
                    Ok(()) => drop(tokio::spawn(self.clone().query(
                        engine.clone(),
                        Batch(self.take_batch()),
                        slot,
                    ))),
                    Err(early) => sleep(early.min(PATROL)).await,
                }
            }
        }
    }

    /// Says whether any load is left.
    fn shed_late_loads(&self, engine: &Engine) -> bool {
        let (now, mut late, mut state) = (Instant::now(), Vec::new(), self.state.lock());
        for priority in [Priority::Known, Priority::Unknown] {
            let is_late = |load: &mut Load| {
                now - load.queued + PATROL > self.server.bounds.timeout.max(PATROL * 2)
            };
            late.extend(std::iter::from_fn(|| {
                state.queues[priority as usize].pop_front_if(is_late)
            }));
        }
        let any_left = state.queues.iter().any(|queue| !queue.is_empty());
        drop(state);
        for load in late.iter().filter(|load| !load.is_over()) {
            load.fail("the source is at its bounds, so the load was shed");
            let mut shard = engine.shards.of(load.hash).lock();
            let namespace = shard.namespace_of(load.namespace.db, &load.key);
            shard.counters_of(namespace).add(Counter::LimiterSheds);
        }
        any_left
    }

    /// The most deserving load, and as many others of its namespace as fit in one query.
    fn take_batch(&self) -> Vec<Load> {
        let state = &mut *self.state.lock();
        state.turn += 1;
        let order =
            if state.turn.is_multiple_of(TURNS_PER_UNKNOWN) { [2, 0, 1] } else { [0, 1, 2] };
        let mut batch: Vec<Load> = Vec::new();
        for queue in order {
            let (queue, mut passed_over) = (&mut state.queues[queue], Vec::new());
            while batch.first().is_none_or(|first| {
                batch.len() < first.namespace.max_batch().min(4096) && passed_over.len() < 1024
            }) && let Some(load) = queue.pop_front()
            {
                match batch.first() {
                    _ if load.is_over() => {}
                    Some(first) if !Arc::ptr_eq(&first.namespace, &load.namespace) => {
                        passed_over.push(load)
                    }
                    _ => batch.push(load),
                }
            }
            passed_over.into_iter().rev().for_each(|load| queue.push_front(load));
        }
        batch
    }

    async fn query(
        self: Arc<Self>,
        engine: Arc<Engine>,
        mut batch: Batch,
        slot: OwnedSemaphorePermit,
    ) {
        let batch = &mut batch.0;
        let Some(namespace) = batch.first().map(|load| load.namespace.clone()) else { return };
        batch.sort_by_key(|load| load.queued);
        let started = Instant::now();
        let answer = self.ask(&namespace, batch).await;
        namespace.timings.lock().query.record(started.elapsed());
        drop(slot);
        let only_pins = batch.iter().all(|load| namespace.pins(&load.key));
        self.record(&namespace, answer.as_ref().err(), only_pins);
        if let Err(error) = &answer {
            batch.iter().for_each(|load| load.fail(error.clone()));
        }
        engine.complete_loads(batch, answer.ok()).await;
    }

    /// Those who waited in the queue are told sooner than the query is given up.
    async fn ask(
        &self,
        namespace: &ActiveNamespace,
        batch: &[Load],
    ) -> Result<Vec<Option<Row>>, Error> {
        let failed = |reason: String| Error::new(ErrorKind::Unavailable, reason);
        let Some(source) = &namespace.policy.source else {
            return Err(failed("there is no source".into()));
        };
        let (patience, started) = (self.server.bounds.timeout, Instant::now());
        let too_slow = || failed(format!("the source did not answer within {patience:?}"));
        let ids: Vec<Bytes> =
            batch.iter().map(|load| load.key.slice(namespace.policy.prefix.len()..)).collect();
        let mut answer =
            pin!(AssertUnwindSafe(async { source.backend.load(&ids).await }).catch_unwind());
        let awaited = batch.iter().filter(|load| load.priority != Priority::Background);
        for load in awaited.map(Some).chain([None]) {
            let deadline = load.map_or(started, |load| load.queued) + patience;
            match timeout_at(deadline, &mut answer).await {
                Ok(Ok(Ok(rows))) if rows.len() != ids.len() => {
                    return Err(failed(format!(
                        "the source gave {} answers for {} ids",
                        rows.len(),
                        ids.len()
                    )));
                }
                Ok(Ok(answer)) => {
                    return answer
                        .map(|all| all.into_iter().map(|it| it.row).collect())
                        .map_err(|it| it.error);
                }
                Ok(Err(_)) => return Err(failed("the source panicked".into())),
                Err(_) => load.into_iter().for_each(|load| load.fail(too_slow())),
            }
        }
        Err(too_slow())
    }

    fn record(&self, namespace: &ActiveNamespace, failure: Option<&Error>, only_pins: bool) {
        let (name, mut state) = (&self.server.name, self.state.lock());
        if let Some(error) = failure.filter(|_| state.failure.is_none()) {
            tracing::warn!(
                "namespace {:?}: a load from source {name} failed: {error}",
                namespace.policy.name()
            );
        }
        state.failure = failure.cloned();
        // The source did answer. One namespace's wrong table must not cut off the others.
        let is_unwell = failure.is_some_and(|error| error.kind() != ErrorKind::Config);
        // Nor must one bad pin, which we keep asking for even when nobody else asks for anything.
        if is_unwell && only_pins {
            return;
        }
        match state.breaker.record(is_unwell, Instant::now(), &self.server.bounds) {
            Some(BreakerState::Closed) => {
                tracing::info!("source {name} answers again; its circuit breaker is closed")
            }
            Some(_) => {
                let (reason, queues) = (state.breaker_is_open(), std::mem::take(&mut state.queues));
                drop(state);
                tracing::warn!("source {name}: {reason}");
                queues.iter().flatten().for_each(|load| load.fail(reason.as_str()));
            }
            None => {}
        }
    }
}

impl ActiveNamespace {
    fn max_batch(&self) -> usize {
        self.policy.source.as_ref().map_or(1, |source| source.backend.max_batch())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_second_has_more_than_max_qps_even_after_a_lull() {
        for max_qps in [1, 7, 99, 100, 2000] {
            let mut now = Instant::now();
            let mut limiter = pace(max_qps, now);
            for _lull in 0..2 {
                let mut sent = 0;
                for _ in 0..10_000 {
                    sent += std::iter::from_fn(|| limiter.check(now).ok()).count() as u32;
                    now += Duration::from_micros(100);
                }
                assert!((max_qps * 99 / 100..=max_qps).contains(&sent), "{sent} of {max_qps}");
                now += Duration::from_secs(5);
            }
        }
    }
}
