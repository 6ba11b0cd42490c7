//! The barrier behind exact nils, strong reads and `SW.SYNC`.
//!
//! A request notes when it arrived, and asks the feed for a heartbeat. Once a heartbeat for a later
//! moment has been applied, memory holds every change that was committed before the request. All
//! requests that arrived before the server was asked share the question, as in Raft's ReadIndex.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::{sync::Notify, time};

use super::{ActiveNamespace, policy::Proof};
use crate::{base::Error, engine::Engine, flight::Flight, keyspace::Db, source::Feed};

/// A reader gives the feed this part of its source's `timeout`, and then looks its id up instead.
const PATIENCE_DIVISOR: u32 = 10;
const MAX_PATIENCE: Duration = Duration::from_secs(1);
const MAX_SYNC_TIMEOUT: Duration = Duration::from_secs(365 * 86_400);

pub(super) struct Barrier {
    origin: Instant,
    /// Nanoseconds after `origin`: every change committed before then has been applied.
    reached: AtomicU64,
    state: Mutex<State>,
    moved: Notify,
    is_repeatable: AtomicBool,
}

#[derive(Default)]
struct State {
    /// Only while the feed is live.
    feed: Option<Weak<dyn Feed>>,
    /// When the oldest request that is still unanswered was made.
    asked: Option<Instant>,
}

impl Barrier {
    pub(super) fn new() -> Self {
        let (reached, state, moved) = Default::default();
        Self { origin: Instant::now(), reached, state, moved, is_repeatable: true.into() }
    }

    fn nanos(&self, moment: Instant) -> u64 {
        moment.saturating_duration_since(self.origin).as_nanos() as u64
    }

    #[inline]
    pub(super) fn has_passed(&self, moment: Instant) -> bool {
        self.reached.load(SeqCst) > self.nanos(moment)
    }

    /// Call once every change from before `heartbeat` has been applied.
    pub(super) fn advance(&self, heartbeat: Instant) {
        self.reached.fetch_max(self.nanos(heartbeat), SeqCst);
        self.state.lock().asked.take_if(|asked| *asked < heartbeat);
        self.moved.notify_waiters();
    }

    pub(super) fn set_feed(&self, feed: Option<&Arc<dyn Feed>>) {
        feed.inspect(|feed| self.is_repeatable.store(feed.is_repeatable(), SeqCst));
        *self.state.lock() = State { feed: feed.map(Arc::downgrade), asked: None };
        self.moved.notify_waiters();
    }

    /// Whether it vouches for answers: the feed is live, and only changes to tables can change them.
    pub(super) fn can_prove(&self) -> bool {
        self.is_repeatable.load(SeqCst) && self.state.lock().feed.is_some()
    }

    /// Asks for a heartbeat, and says for how long one has been overdue. `None` without a live feed.
    fn ask(&self) -> Option<Duration> {
        let (now, mut state) = (Instant::now(), self.state.lock());
        let feed = state.feed.as_ref()?.upgrade()?;
        let asked = *state.asked.get_or_insert(now);
        drop(state);
        feed.request_heartbeat();
        Some(now - asked)
    }

    /// Waits until it has passed `moment`, or `gives_up` holds.
    async fn wait(&self, moment: Instant, mut gives_up: impl FnMut() -> bool) {
        loop {
            let mut moved = pin!(self.moved.notified());
            moved.as_mut().enable();
            if self.has_passed(moment) || gives_up() {
                return;
            }
            moved.await;
        }
    }

    /// Whether it passes this moment while the feed stays live.
    pub(super) async fn pass_now(&self) -> bool {
        let now = Instant::now();
        self.wait(now, || self.ask().is_none()).await;
        self.has_passed(now)
    }
}

/// What the requests that arrived together have learnt from sources so far.
pub(in crate::engine) struct Progress {
    /// No earlier than the last of them truly arrived.
    pub(super) arrived: Instant,
    /// The barriers that they asked, each with the moment at which they give up on it.
    asked: SmallVec<[(Arc<ActiveNamespace>, time::Instant); 1]>,
    /// The loads that they waited for, by their keys' hashes.
    pub(super) loads: HashMap<(Db, u64), Arc<Flight>>,
    /// Some of `asked` are still to be awaited.
    must_wait: bool,
}

impl Progress {
    pub(super) fn new() -> Box<Self> {
        let (asked, loads) = Default::default();
        Box::new(Self { arrived: Instant::now(), asked, loads, must_wait: false })
    }

    /// What the barrier can prove without being asked.
    #[inline]
    pub(super) fn proof(&self, namespace: &Arc<ActiveNamespace>) -> Proof {
        if namespace.barrier.has_passed(self.arrived)
            && namespace.barrier.is_repeatable.load(SeqCst)
        {
            return Proof::Given;
        }
        let asked = self.asked.iter().find(|(asked, _)| Arc::ptr_eq(asked, namespace));
        let is_late = asked.is_some_and(|(_, deadline)| *deadline <= time::Instant::now());
        if !is_late && namespace.barrier.can_prove() { Proof::Pending } else { Proof::Lacking }
    }

    /// Has the next [`wait`](Self::wait) cover the barrier of `namespace`.
    pub(super) fn ask(&mut self, namespace: &Arc<ActiveNamespace>) {
        self.must_wait = true;
        if self.asked.iter().any(|(asked, _)| Arc::ptr_eq(asked, namespace)) {
            return;
        }
        let patience = (namespace.timeout() / PATIENCE_DIVISOR).min(MAX_PATIENCE);
        // A feed that has kept others waiting is behind, so later readers do not wait as long again.
        let overdue = namespace.barrier.ask().unwrap_or(patience);
        self.asked
            .push((namespace.clone(), time::Instant::now() + patience.saturating_sub(overdue)));
    }

    /// May be cancelled and called again.
    pub(in crate::engine) async fn wait(&mut self) {
        for (namespace, deadline) in self.asked.iter().filter(|_| self.must_wait) {
            let barrier = &namespace.barrier;
            let passed = barrier.wait(self.arrived, || barrier.state.lock().feed.is_none());
            let _looked_up_instead = timeout_at(*deadline, passed).await;
        }
        self.must_wait = false;
    }

    pub(in crate::engine) fn release_loads(&mut self) {
        self.loads.clear();
    }
}

/// The caller may be a thread with no runtime.
fn timeout_at<F: Future>(deadline: time::Instant, work: F) -> time::Timeout<F> {
    let runtime = crate::base::runtime();
    let _entered = runtime.enter();
    time::timeout_at(deadline, work)
}

impl Engine {
    /// Resolves once all that any source with a feed had committed before this call is applied.
    pub(crate) fn sync_sources(
        self: &Arc<Self>,
        timeout: Duration,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let (engine, arrived) = (self.clone(), Instant::now());
        async move {
            let deadline = time::Instant::now() + timeout.min(MAX_SYNC_TIMEOUT);
            let active = engine.shield.active.load_full();
            active.iter().for_each(|namespace| _ = namespace.barrier.ask());
            for namespace in active.iter() {
                let mut namespace = namespace.clone();
                while !timeout_at(deadline, namespace.catch_up(arrived))
                    .await
                    .map_err(|_| namespace.unavailable(namespace.why_behind()))?
                {
                    // A reload has replaced it.
                    let active = engine.shield.active.load();
                    let successor = active.iter().find(|it| it.has_name_of(&namespace));
                    match successor.filter(|it| !Arc::ptr_eq(it, &namespace)) {
                        Some(successor) => namespace = successor.clone(),
                        None if engine.stop.is_signalled() => return Err(crate::engine::closed()),
                        None => break,
                    }
                }
                namespace.doubt_adopted_copies(&engine, true);
                if namespace.barrier.has_passed(arrived) {
                    namespace.note_synced();
                }
            }
            Ok(())
        }
    }
}

impl ActiveNamespace {
    /// False if the namespace goes out of force first.
    async fn catch_up(&self, arrived: Instant) -> bool {
        // A feed that is starting or broken may be live again in time.
        let passed = self.barrier.wait(arrived, || {
            self.barrier.ask().is_none() && !self.expects_feed() && !self.watch.lock().was_live
        });
        self.stop.run_until_cancelled(passed).await.is_some()
    }
}
