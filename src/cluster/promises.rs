//! What keeps two primaries from serving one slot.
//!
//! A primary serves only while each of its successors has promised not to take over, and a successor
//! takes over only once its last promise has run out. A primary may do without a silent successor
//! after etcd has struck that one off. So nothing rests on etcd's clock, nor on etcd being up.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{
    Cluster,
    map::{Endpoint, Id},
    node_timeout,
};
use crate::replication::{Host, Purpose};

/// A primary relies on this much of a promise, in case its clock is slower.
const RELIED_ON: f64 = 0.95;
const BEATS_PER_TIMEOUT: u32 = 10;
const MAX_BEAT: Duration = Duration::from_millis(500);
/// For a replica that is about to become a successor.
const QUICK_BEAT: Duration = Duration::from_millis(50);
const GOAL_LIFE: Duration = Duration::from_secs(1);
const FOR_EVER: u64 = u64::MAX;

/// The primary's side.
pub(super) struct Authority {
    began: Instant,
    /// Microseconds after `began`.
    until: AtomicU64,
    state: Mutex<Contacts>,
}

#[derive(Default)]
struct Contacts {
    /// The runs that may be successors in etcd by now.
    required: BTreeSet<Id>,
    by_run: BTreeMap<Id, Contact>,
}

#[derive(Clone, Copy, Default)]
struct Contact {
    promised_until: Option<Instant>,
    /// When it last both promised and followed the stream.
    well_at: Option<Instant>,
    /// Beats since then. After our own pause the time alone would prove nothing.
    missed: u32,
    has_caught_up: bool,
    /// Of the latest map that it knows us to have.
    told_epoch: u64,
}

impl Authority {
    pub(super) fn new() -> Self {
        Self { began: Instant::now(), until: FOR_EVER.into(), state: Mutex::default() }
    }

    #[inline]
    pub(super) fn is_held(&self) -> bool {
        let until = self.until.load(SeqCst);
        until == FOR_EVER || (self.began.elapsed().as_micros() as u64) < until
    }

    fn update(&self, change: impl FnOnce(&mut Contacts)) {
        let state = &mut *self.state.lock();
        change(state);
        let promise =
            |run| state.by_run.get(run).and_then(|it| it.promised_until).unwrap_or(self.began);
        let earliest = state.required.iter().map(promise).min();
        self.until
            .store(earliest.map_or(FOR_EVER, |at| (at - self.began).as_micros() as u64), SeqCst);
    }

    /// Needs the promises of these runs from now on, and keeps in touch with `replicas`.
    pub(super) fn require<'a>(
        &self,
        runs: impl Iterator<Item = &'a Id>,
        replicas: impl Fn(&Id) -> bool,
    ) {
        self.update(|state| {
            state.required = runs.cloned().collect();
            state.by_run.retain(|run, _| replicas(run));
        });
    }

    /// Whether every successor has heard that there is a map of this epoch.
    pub(super) fn has_told(&self, epoch: u64) -> bool {
        let state = self.state.lock();
        state
            .required
            .iter()
            .all(|run| state.by_run.get(run).is_some_and(|it| it.told_epoch >= epoch))
    }

    /// Whether this run of a replica should be a successor.
    pub(super) fn is_fit(&self, run: &Id, node_timeout: Duration) -> bool {
        let state = self.state.lock();
        let contact = state.by_run.get(run).copied().unwrap_or_default();
        let is_recent = contact.well_at.is_some_and(|at| at.elapsed() < node_timeout / 2);
        match state.required.contains(run) {
            true => is_recent || contact.missed < 2,
            false => is_recent && contact.missed == 0 && contact.has_caught_up,
        }
    }
}

/// Asks one run of a replica for promises, for ever.
pub(super) async fn keep_in_touch(
    cluster: Arc<Cluster>,
    host: Arc<dyn Host>,
    endpoint: Endpoint,
    run: Id,
) {
    let (replication, purpose, mut goal) = (host.replication(), Purpose::Member(run.clone()), None);
    loop {
        let (asked, period) = (Instant::now(), node_timeout(&host.config()));
        let epoch = cluster.router.current().map.head.epoch;
        let (millis, epoch_text) = (period.as_millis().to_string(), epoch.to_string());
        let request = ["SW.NODE", "PROMISE", &cluster.run, &run, &millis, &epoch_text];
        let answer = timeout(period / 5, cluster.peers.ask(&endpoint, &request)).await;
        let has_promised = matches!(answer, Ok(Ok(_)));
        let acknowledged = replication.acknowledged(&purpose);
        // Only a recent offset shows that it has caught up.
        goal = goal.filter(|(_, set_at): &(_, Instant)| set_at.elapsed() < GOAL_LIFE);
        let (offset, _) = *goal.get_or_insert_with(|| (replication.last_change(), asked));
        let has_caught_up = acknowledged >= Some(offset);
        let mut is_successor = false;
        cluster.authority.update(|state| {
            is_successor = state.required.contains(&run);
            let contact = state.by_run.entry(run.clone()).or_default();
            (contact.has_caught_up, contact.missed) = (has_caught_up, contact.missed + 1);
            if has_promised {
                contact.promised_until = Some(asked + period.mul_f64(RELIED_ON));
                contact.told_epoch = epoch;
            }
            if has_promised && acknowledged.is_some() {
                (contact.well_at, contact.missed) = (Some(asked), 0);
            }
        });
        if is_successor {
            let beat = (period / BEATS_PER_TIMEOUT).min(MAX_BEAT);
            // The replica is told at once of a map that it may lack.
            let _or_the_next_beat =
                timeout(beat, cluster.router.until(|it| it.map.head.epoch > epoch)).await;
        } else if has_promised && has_caught_up {
            cluster.attention.notify_one();
            sleep(QUICK_BEAT).await;
        } else {
            let _seen_at_the_next_beat = tokio::join!(
                timeout(QUICK_BEAT, replication.deliver_to(&purpose)),
                sleep(QUICK_BEAT)
            );
        }
    }
}

/// The replica's side.
#[derive(Default)]
pub(super) struct Promise {
    /// The run of the primary that may have one. `None` while this node stands to take over.
    pub(super) open_to: Option<Id>,
    pub(super) until: Option<Instant>,
    /// Of the latest map that the primary is known to have.
    pub(super) primary_epoch: u64,
}

impl Cluster {
    /// Says whether this node, if it is that run, promises the primary with the other.
    pub(crate) fn promise(&self, [primary, own]: [&[u8]; 2], period: Duration, epoch: u64) -> bool {
        let promise = &mut *self.promise.lock();
        let is_given = own == self.run.as_bytes()
            && promise.open_to.as_ref().is_some_and(|run| run.as_bytes() == primary);
        if is_given {
            promise.until = promise.until.max(Some(Instant::now() + period));
            if std::mem::replace(&mut promise.primary_epoch, epoch) < epoch {
                self.attention.notify_one();
            }
        }
        is_given
    }
}
