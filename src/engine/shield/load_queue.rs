//! The queue in front of one source, with a lane for each of its namespaces. A task takes loads off
//! it in batches, as fast as the source's bounds allow and the most deserving first.
//!
//! A failure reaches no further than its cause. A lane has a breaker of its own beside the source's,
//! and leaves connections free for the other lanes, so a locked table holds up only its readers.

use std::{
    collections::VecDeque,
    sync::{Arc, Once},
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::Notify,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    ActiveNamespace,
    breaker::{Breaker, BreakerState},
    query::Query,
};
use crate::{
    base::{Error, ErrorKind, RateLimit, keep_running},
    engine::{Counter, Engine},
    flight::{Flight, LoadGuard, Outcome},
    keyspace::NullGroup,
    namespace::SourceServer,
    source::{Failure, Scope},
};

/// Loads of one priority and namespace that may wait. More are shed.
const MAX_QUEUED: usize = 32 * 1024;
const MAX_BATCH: usize = 4096;
/// Unknown keys go first in one turn of this many, so that a backlog of refreshes cannot starve them.
const TURNS_PER_UNKNOWN: usize = 8;
/// This part of a second's queries may go at once.
const BURST_DIVISOR: u32 = 50;
/// How often waiting loads are checked for their deadline.
const PATROL: Duration = Duration::from_millis(20);
const IDLE_CHECK: Duration = Duration::from_secs(5);
/// The longest that a source's `Retry-After` is obeyed.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Priority {
    /// Somebody waits, and the filter knows the id.
    Known,
    /// Nobody waits.
    Background,
    Unknown,
}

pub(super) struct Load {
    pub(super) namespace: Arc<ActiveNamespace>,
    pub(super) key: Bytes,
    pub(super) hash: u64,
    /// The namespace's, from before the query began.
    pub(super) definition: u64,
    /// The filter said that the id exists.
    pub(super) expected: bool,
    /// It is the audit's, and so is neither stored nor counted as a load.
    pub(super) is_check: bool,
    pub(super) priority: Priority,
    pub(super) queued: Instant,
    /// The largest batch that it may be in. It halves each time that some id fails its batch.
    pub(super) max_batch: usize,
    pub(super) guard: LoadGuard,
}

impl Load {
    pub(super) fn new(
        namespace: &Arc<ActiveNamespace>,
        key: Bytes,
        hash: u64,
        priority: Priority,
        guard: LoadGuard,
    ) -> Self {
        let (definition, queued) = (namespace.definition(), Instant::now());
        let (namespace, max_batch) = (namespace.clone(), MAX_BATCH);
        Self {
            namespace,
            key,
            hash,
            definition,
            expected: false,
            is_check: false,
            priority,
            queued,
            max_batch,
            guard,
        }
    }

    pub(super) fn fail(&self, reason: impl Into<crate::base::BoxError>) {
        self.guard.flight().complete(|| Outcome::Failed(self.namespace.unavailable(reason)));
    }

    /// A write has displaced it, or it ran out of time.
    fn is_over(&self) -> bool {
        self.guard.flight().outcome().is_some()
    }
}

pub(in crate::engine) struct LoadQueue {
    pub(super) server: Arc<SourceServer>,
    state: Mutex<State>,
    /// A load has arrived, or a query has ended.
    changed: Notify,
    started: Once,
}

#[derive(Default)]
struct State {
    /// The next to be served comes first.
    lanes: VecDeque<Lane>,
    health: Health,
    turn: usize,
}

struct Lane {
    /// Of its namespace, and only of that.
    id: NullGroup,
    stop: CancellationToken,
    /// By priority.
    queues: [VecDeque<Load>; 3],
    running: usize,
    health: Health,
}

#[derive(Default)]
struct Health {
    breaker: Breaker,
    /// Why the latest query failed, if it did.
    failure: Option<Error>,
}

impl Health {
    fn breaker_is_open(&self) -> String {
        let cause = self.failure.as_ref().map(Error::to_string).unwrap_or_default();
        format!("the circuit breaker is open, after: {cause}")
    }
}

impl Lane {
    fn len(&self) -> usize {
        self.queues.iter().map(VecDeque::len).sum()
    }

    /// As many loads as fit in one query, from the queues in this order.
    fn take_batch(&mut self, order: [usize; 3]) -> Vec<Load> {
        let (mut batch, mut most) = (Vec::new(), MAX_BATCH);
        for queue in order {
            while let Some(load) =
                self.queues[queue].pop_front_if(|it| batch.len() < most.min(it.max_batch))
            {
                if batch.is_empty() {
                    most = load
                        .namespace
                        .policy
                        .source
                        .as_ref()
                        .map_or(1, |it| it.backend.max_batch());
                }
                if !load.is_over() {
                    most = most.min(load.max_batch);
                    batch.push(load);
                }
            }
        }
        batch
    }
}

impl State {
    fn lane(&mut self, namespace: &ActiveNamespace) -> usize {
        let id = namespace.null_group;
        self.lanes.iter().position(|lane| lane.id == id).unwrap_or_else(|| {
            let (queues, health) = Default::default();
            self.lanes.push_back(Lane {
                id,
                stop: namespace.stop.clone(),
                queues,
                running: 0,
                health,
            });
            self.lanes.len() - 1
        })
    }

    /// The lane whose turn it is, if any may start a query, and the order of its queues.
    fn next(&self, max_concurrency: usize) -> Option<(usize, [usize; 3])> {
        let free = max_concurrency.saturating_sub(self.lanes.iter().map(|lane| lane.running).sum());
        let idle = self.lanes.iter().filter(|lane| lane.running == 0).count();
        let may_start =
            |lane: &Lane| free > if lane.running == 0 { 0 } else { idle.min(max_concurrency / 2) };
        let order =
            if (self.turn + 1).is_multiple_of(TURNS_PER_UNKNOWN) { [2, 0, 1] } else { [0, 1, 2] };
        let waiting = |queue: usize| {
            self.lanes.iter().position(|it| !it.queues[queue].is_empty() && may_start(it))
        };
        Some((order.into_iter().find_map(waiting)?, order))
    }
}

/// No second has more than `max_qps` queries: a burst is paid for by a lower steady rate.
fn pace(max_qps: u32, now: Instant) -> RateLimit {
    let burst = (max_qps / BURST_DIVISOR).max(1);
    RateLimit::new(max_qps - burst + 1, burst, now)
}

impl ActiveNamespace {
    /// Queues the load that `make` gives, unless it is shed.
    pub(super) fn submit(
        &self,
        priority: Priority,
        make: impl FnOnce() -> Load,
    ) -> Result<Arc<Flight>, Error> {
        let load_queue = self.load_queue.as_ref().expect("the namespace has a source");
        let (now, bounds, mut guard) =
            (Instant::now(), &load_queue.server.bounds, load_queue.state.lock());
        let (at, state) = (guard.lane(self), &mut *guard);
        let lane = &mut state.lanes[at];
        if lane.queues[priority as usize].len() >= MAX_QUEUED {
            return Err(self.unavailable("too many loads are waiting for the source"));
        }
        for health in [&mut lane.health, &mut state.health] {
            if !health.breaker.admits(now, bounds) {
                return Err(self.unavailable(health.breaker_is_open()));
            }
        }
        let load = make();
        let flight = load.guard.flight().clone();
        lane.queues[priority as usize].push_back(load);
        drop(guard);
        load_queue.changed.notify_one();
        Ok(flight)
    }
}

impl LoadQueue {
    pub(super) fn new(server: Arc<SourceServer>) -> Arc<Self> {
        Arc::new(Self {
            server,
            state: Mutex::default(),
            changed: Notify::new(),
            started: Once::new(),
        })
    }

    /// Call it for each of its namespaces.
    pub(super) fn start(
        self: &Arc<Self>,
        namespace: &ActiveNamespace,
        engine: &Arc<Engine>,
        runtime: &Handle,
    ) {
        self.state.lock().lane(namespace);
        self.started.call_once(|| {
            let (load_queue, engine) = (self.clone(), engine.clone());
            keep_running(runtime, CancellationToken::new(), move || {
                let (load_queue, engine) = (load_queue.clone(), engine.clone());
                async move {
                    engine.stop.token.run_until_cancelled(load_queue.dispatch(&engine)).await;
                    load_queue.state.lock().lanes.clear();
                }
            });
        });
    }

    /// A reader now waits for `flight`. If its load is queued as background work, it moves up and
    /// gets a deadline, as if that reader had caused it.
    pub(super) fn hasten(&self, namespace: &ActiveNamespace, flight: &Arc<Flight>) {
        if !flight.join() {
            return;
        }
        let state = &mut *self.state.lock();
        let at = state.lane(namespace);
        let queues = &mut state.lanes[at].queues;
        let background = &mut queues[Priority::Background as usize];
        let place = background.iter().position(|load| Arc::ptr_eq(load.guard.flight(), flight));
        if let Some(load) = place.and_then(|place| background.remove(place)) {
            let (priority, queued) = (Priority::Known, Instant::now());
            queues[priority as usize].push_back(Load { priority, queued, ..load });
        }
    }

    /// For one namespace: the state of the breaker that holds it up, its loads that wait, and why
    /// its latest query failed.
    pub(super) fn status(
        &self,
        namespace: &ActiveNamespace,
    ) -> (BreakerState, usize, Option<Error>) {
        let (now, state) = (Instant::now(), &mut *self.state.lock());
        let at = state.lane(namespace);
        let (lane, source) = (&state.lanes[at], &state.health);
        let breaker = match source.breaker.state(now) {
            BreakerState::Closed => lane.health.breaker.state(now),
            open => open,
        };
        (breaker, lane.len(), source.failure.clone().or(lane.health.failure.clone()))
    }

    async fn dispatch(self: &Arc<Self>, engine: &Arc<Engine>) {
        let bounds = self.server.bounds;
        let (mut max_qps, mut next_turn) = (bounds.max_qps, None);
        let mut limiter = pace(max_qps, Instant::now());
        // It ends when the last namespace of its source has gone, and only the task holds it.
        while Arc::strong_count(self) > 2 {
            let any_wait = self.shed_late_loads(engine);
            let ownership = engine.ownership();
            let sharing = ownership.as_ref().and_then(|it| it.sharing.as_ref());
            let part = |bound| sharing.map_or(bound, |it| it.part_of(bound));
            let (own_qps, max_concurrency) =
                (part(bounds.max_qps as usize) as u32, part(bounds.max_concurrency));
            if std::mem::replace(&mut max_qps, own_qps) != own_qps {
                limiter = pace(own_qps, Instant::now());
            }
            if self.state.lock().next(max_concurrency).is_none() {
                next_turn = None;
                let pause = if any_wait { PATROL } else { IDLE_CHECK };
                let _checks_again = timeout(pause, self.changed.notified()).await;
                continue;
            } else if let Err(early) = { limiter }.check(Instant::now()) {
                sleep(early.min(PATROL)).await;
                continue;
            }
            // A turn is asked for only when it can be used at once.
            next_turn = next_turn.or_else(|| sharing?.turn_for(&self.server));
            let turn = match &mut next_turn {
                Some(awaited) => match timeout(PATROL, awaited).await {
                    Ok(turn) => next_turn.take().map(|_| turn),
                    Err(_) => continue,
                },
                None => None,
            };
            let batch = self.next_batch(max_concurrency);
            if !batch.is_empty() {
                let _found_free_above = limiter.check(Instant::now());
                let query = Query::new(self.clone(), batch).run(engine.clone());
                tokio::spawn(query.map(|()| drop(turn)));
            }
        }
    }

    /// Empty if no lane may start a query.
    fn next_batch(&self, max_concurrency: usize) -> Vec<Load> {
        let state = &mut *self.state.lock();
        let Some((at, order)) = state.next(max_concurrency) else { return Vec::new() };
        state.turn += 1;
        let mut lane = state.lanes.remove(at).expect("it was just found");
        let batch = lane.take_batch(order);
        lane.running += usize::from(!batch.is_empty());
        state.lanes.push_back(lane);
        batch
    }

    /// Says whether any load is left.
    fn shed_late_loads(&self, engine: &Engine) -> bool {
        let (now, mut late, mut state) = (Instant::now(), Vec::new(), self.state.lock());
        state.lanes.retain(|lane| lane.running + lane.len() > 0 || !lane.stop.is_cancelled());
        let is_late = |load: &mut Load| {
            now - load.queued + PATROL > self.server.bounds.timeout.max(PATROL * 2)
        };
        for lane in &mut state.lanes {
            for priority in [Priority::Known, Priority::Unknown] {
                late.extend(std::iter::from_fn(|| {
                    lane.queues[priority as usize].pop_front_if(is_late)
                }));
            }
        }
        let any_left = state.lanes.iter().any(|lane| lane.len() > 0);
        drop(state);
        for load in late.iter().filter(|load| !load.is_over()) {
            load.fail("the source is at its bounds, so the load was shed");
            engine.count_in(&load.namespace, &load.key, Counter::LimiterSheds);
        }
        any_left
    }

    /// A query has ended. Some id of `again` failed it, so they go back to be asked for in halves.
    pub(super) fn release(&self, namespace: &ActiveNamespace, again: Vec<Load>) {
        let (max_batch, mut state) = (again.len().div_ceil(2), self.state.lock());
        let at = state.lane(namespace);
        let lane = &mut state.lanes[at];
        lane.running = lane.running.saturating_sub(1);
        for load in again.into_iter().rev() {
            lane.queues[load.priority as usize].push_front(Load { max_batch, ..load });
        }
        drop(state);
        self.changed.notify_one();
    }

    /// Tells the breakers how a query went. Unless it `counts`, a failure is only noted.
    pub(super) fn record(
        &self,
        namespace: &ActiveNamespace,
        failure: Option<&Failure>,
        counts: bool,
    ) {
        let (now, name, mut guard) = (Instant::now(), &self.server.name, self.state.lock());
        let (at, state) = (guard.lane(namespace), &mut *guard);
        let (own, scope) = (&mut state.lanes[at].health, failure.map(|failure| failure.scope));
        let error = failure.map(|failure| failure.error.clone());
        let is_news = own.failure.is_none() && state.health.failure.is_none();
        if let Some(error) = error.as_ref().filter(|_| is_news && scope != Some(Scope::Id)) {
            tracing::warn!(
                "namespace {:?}: a load from source {name} failed: {error}",
                namespace.policy.name()
            );
        }
        // A wrong table or password is an answer, and waiting does not cure it.
        let is_unwell = scope != Some(Scope::Id)
            && error.as_ref().is_some_and(|it| it.kind() != ErrorKind::Config);
        let is_servers = scope == Some(Scope::Server);
        state.health.failure = error.clone().filter(|_| is_servers);
        own.failure = error.filter(|_| !is_servers);
        if !is_unwell {
            let closed = [own, &mut state.health]
                .map(|it| it.breaker.record(false, now, &self.server.bounds));
            if closed.contains(&Some(BreakerState::Closed)) {
                tracing::info!("source {name} answers again; its circuit breaker is closed");
            }
            return;
        }
        let health = if is_servers { &mut state.health } else { own };
        let retry_after = failure.and_then(|failure| failure.retry_after);
        let has_opened = counts && health.breaker.record(true, now, &self.server.bounds).is_some();
        retry_after.inspect(|&pause| health.breaker.open_until(now + pause.min(MAX_RETRY_AFTER)));
        if has_opened || retry_after.is_some() {
            let reason = health.breaker_is_open();
            let lanes =
                state.lanes.iter_mut().filter(|lane| is_servers || lane.id == namespace.null_group);
            let shed: Vec<_> =
                lanes.flat_map(|lane| std::mem::take(&mut lane.queues)).flatten().collect();
            drop(guard);
            match is_servers {
                true => tracing::warn!("source {name}: {reason}"),
                false => tracing::warn!("namespace {:?}: {reason}", namespace.policy.name()),
            }
            shed.iter().for_each(|load| load.fail(reason.as_str()));
        }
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
