//! Who waits for which key, and whose turn it is.
//!
//! A change to an awaited key starts a *round* of that key's queue. Rounds run one at a time, in
//! the order of their changes, and give the queue's clients a *turn* each, oldest first. On its turn
//! a client's own task runs its command again, so nothing is ever taken for one that has gone.
//!
//! Lock order: a shard, then `Blocking::state`.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
};

use hashbrown::{HashMap, HashSet, hash_map::Entry};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio_util::sync::CancellationToken;

use crate::{
    engine::{Engine, Event, EventClass, Notice, Tx, Watcher},
    keyspace::Db,
    value::Kind,
};

type ClientId = u64;

/// The blocked clients of one server.
#[derive(Default)]
pub(crate) struct Blocking {
    /// Whether there are rounds, for a look without the lock.
    busy: AtomicBool,
    state: Mutex<State>,
}

/// A key, as awaited for one type of value.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Awaited {
    db: Db,
    kind: Kind,
    pub(super) key: Box<[u8]>,
}

impl Awaited {
    /// Whether all its clients want the same thing, so that none gets what one did not find.
    fn is_contested(&self) -> bool {
        self.kind != Kind::Stream
    }

    /// Whether the event leaves nothing to take. A turn costs a client all its keys, so it is spared.
    fn is_gone_after(&self, event: Event) -> bool {
        let is_other_type = match event.class {
            EventClass::String | EventClass::Set | EventClass::Hash | EventClass::Stream => true,
            EventClass::List => self.kind != Kind::List,
            EventClass::SortedSet => self.kind != Kind::SortedSet,
            _ => false,
        };
        self.is_contested() && (is_other_type || [Event::DEL, Event::EXPIRED].contains(&event))
    }
}

#[derive(Default)]
struct State {
    queues: HashMap<Arc<Awaited>, Queue>,
    waiters: HashMap<ClientId, Waiter>,
    /// The first is under way.
    rounds: VecDeque<Round>,
    turn: Option<ClientId>,
    arrivals: u64,
}

struct Queue {
    /// With their arrivals, in that order.
    clients: VecDeque<(u64, ClientId)>,
    watcher: Arc<dyn Watcher>,
    /// It has a round that is not yet under way.
    is_due: bool,
}

impl Queue {
    fn place_of(&self, arrival: u64) -> usize {
        self.clients.partition_point(|(earlier, _)| *earlier < arrival)
    }
}

struct Waiter {
    arrival: u64,
    awaited: SmallVec<[Arc<Awaited>; 1]>,
    on_loss: bool,
    waker: Option<Waker>,
    /// It is stuck sending earlier replies, and must not hold up the others.
    is_away: bool,
}

struct Round {
    awaited: Arc<Awaited>,
    /// The arrivals that have yet to get their turn.
    left: std::ops::Range<u64>,
    /// The clients whose writes led to it, directly or through a woken `BLMOVE`.
    causes: SmallVec<[ClientId; 2]>,
    ended: CancellationToken,
}

struct KeyWatcher(Arc<Blocking>, Arc<Awaited>);

impl Watcher for KeyWatcher {
    fn changed(&self, notice: &Notice<'_>) {
        let Self(blocking, awaited) = self;
        blocking.change(|state| {
            let is_gone = awaited.is_gone_after(notice.event);
            let mut causes = SmallVec::from_elem(notice.client, 1);
            if let Some(round) = state.rounds.front_mut() {
                let is_its_turn = state.turn == Some(notice.client);
                if round.awaited == *awaited && is_gone {
                    round.left = 0..0;
                } else if round.awaited == *awaited && is_its_turn {
                    // The rest of this round will see the change.
                    return;
                } else if is_its_turn {
                    causes = round.causes.clone();
                }
            }
            if !is_gone {
                state.schedule(awaited, &causes);
            }
        });
    }
}

impl State {
    fn schedule(&mut self, awaited: &Arc<Awaited>, causes: &[ClientId]) {
        let Some(queue) = self.queues.get_mut(awaited) else { return };
        if !std::mem::replace(&mut queue.is_due, true) {
            let (awaited, ended) = (awaited.clone(), CancellationToken::new());
            self.rounds.push_back(Round {
                awaited,
                left: 0..u64::MAX,
                causes: causes.into(),
                ended,
            });
        } else if let Some(round) = self.rounds.iter_mut().rfind(|round| round.awaited == *awaited)
        {
            round.causes.retain(|cause| !causes.contains(cause));
            round.causes.extend_from_slice(causes);
        }
    }

    /// Gives the turn to whoever is next, if nobody has it.
    fn advance(&mut self) -> Option<Waker> {
        while self.turn.is_none() {
            let round = self.rounds.front_mut()?;
            if let Some(queue) = self.queues.get_mut(&round.awaited) {
                if round.left.end == u64::MAX {
                    (round.left.end, queue.is_due) = (self.arrivals, false);
                }
                let mut clients = queue
                    .clients
                    .range(queue.place_of(round.left.start)..queue.place_of(round.left.end));
                if let Some((arrival, client)) =
                    clients.find(|(_, client)| !self.waiters[client].is_away)
                {
                    (round.left.start, self.turn) = (arrival + 1, Some(*client));
                    return self.waiters.get_mut(client)?.waker.take();
                }
            }
            self.rounds.pop_front()?.ended.cancel();
        }
        None
    }
}

impl Blocking {
    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let outcome = change(&mut state);
        let next = state.advance();
        self.busy.store(!state.rounds.is_empty(), Relaxed);
        drop(state);
        next.into_iter().for_each(Waker::wake);
        outcome
    }

    /// How many keys are awaited, by any client or only by those that their loss would wake.
    pub(crate) fn awaited_keys(&self, only_on_loss: bool) -> usize {
        let state = self.state.lock();
        let waiters = state.waiters.values().filter(|waiter| waiter.on_loss || !only_on_loss);
        let keys = waiters.flat_map(|waiter| &waiter.awaited).map(|it| (it.db, &it.key));
        keys.collect::<HashSet<_>>().len()
    }

    #[inline(always)]
    pub(crate) fn has_rounds(&self) -> bool {
        self.busy.load(Relaxed)
    }

    /// The end of the last round that a client's writes have led to.
    #[inline]
    pub(crate) fn round_caused_by(&self, client: ClientId) -> Option<CancellationToken> {
        self.last_round(|round| round.causes.contains(&client))
    }

    /// The end of the last round for any of these keys.
    #[inline]
    pub(super) fn round_for<'k, K>(&self, db: Db, keys: impl Fn() -> K) -> Option<CancellationToken>
    where
        K: AsRef<[&'k [u8]]>,
    {
        let keys = std::cell::LazyCell::new(|| HashSet::<_>::from_iter(keys().as_ref().to_vec()));
        self.last_round(|Round { awaited, .. }| awaited.db == db && keys.contains(&*awaited.key))
    }

    #[inline]
    fn last_round(&self, wanted: impl Fn(&Round) -> bool) -> Option<CancellationToken> {
        if !self.has_rounds() {
            return None;
        }
        self.state
            .lock()
            .rounds
            .iter()
            .rfind(|round| wanted(round))
            .map(|round| round.ended.clone())
    }

    /// Queues the transaction's client for keys that it holds locked, and found wanting.
    pub(super) fn join(
        self: &Arc<Self>,
        tx: &mut Tx<'_>,
        kind: Kind,
        keys: Vec<Box<[u8]>>,
        on_loss: bool,
    ) {
        let mut new_watchers = SmallVec::<[_; 1]>::new();
        self.change(|state| {
            let (arrival, mut all_awaited) = (state.arrivals, SmallVec::new());
            state.arrivals += 1;
            state.queues.reserve(keys.len());
            for key in keys {
                let awaited = Arc::new(Awaited { db: tx.db, kind, key });
                let queue = state.queues.entry(awaited.clone()).or_insert_with(|| {
                    let watcher: Arc<dyn Watcher> =
                        Arc::new(KeyWatcher(self.clone(), awaited.clone()));
                    new_watchers.push((awaited.clone(), watcher.clone()));
                    Queue { clients: VecDeque::with_capacity(1), watcher, is_due: false }
                });
                if queue.clients.back().is_none_or(|(latest, _)| *latest != arrival) {
                    queue.clients.push_back((arrival, tx.origin.client()));
                    all_awaited.push(awaited);
                }
            }
            let waiter =
                Waiter { arrival, awaited: all_awaited, on_loss, waker: None, is_away: false };
            state.waiters.insert(tx.origin.client(), waiter);
        });
        for (awaited, watcher) in new_watchers {
            tx.watch(&awaited.key, watcher);
        }
    }

    /// Takes a client out of its queues. The caller holds no shard lock.
    pub(super) fn leave(&self, engine: &Engine, client: ClientId) {
        let mut emptied = SmallVec::<[_; 1]>::new();
        self.change(|state| {
            state.turn.take_if(|turn| *turn == client);
            let Some(waiter) = state.waiters.remove(&client) else { return };
            for awaited in waiter.awaited {
                let Entry::Occupied(mut queue) = state.queues.entry(awaited) else { continue };
                let place = queue.get().place_of(waiter.arrival);
                queue.get_mut().clients.remove(place);
                if queue.get().clients.is_empty() {
                    emptied.push(queue.remove_entry());
                }
            }
        });
        for (awaited, queue) in emptied {
            engine.shards.unwatch(awaited.db, &awaited.key, &queue.watcher);
        }
    }

    /// Ready when it is the client's turn, with the key whose round it is.
    pub(super) fn poll_turn(
        &self,
        client: ClientId,
        context: &mut Context<'_>,
    ) -> Poll<Arc<Awaited>> {
        self.change(|state| {
            let waiter = state.waiters.get_mut(&client).expect("only a blocked client waits");

            if let Some(round) = state.rounds.front().filter(|_| state.turn == Some(client)) {
                return Poll::Ready(round.awaited.clone());
            }
            waiter.waker = Some(context.waker().clone());
            if std::mem::take(&mut waiter.is_away) {
                waiter.awaited.clone().iter().for_each(|missed| state.schedule(missed, &[]));
            }
            Poll::Pending
        })
    }

    /// Ends a turn on which the client found nothing. It keeps its place.
    pub(super) fn pass(&self, client: ClientId) {
        self.change(|state| {
            if state.turn.take_if(|turn| *turn == client).is_some()
                && let Some(round) =
                    state.rounds.front_mut().filter(|round| round.awaited.is_contested())
            {
                round.left = 0..0;
            }
        });
    }

    /// Has rounds go past a client until it next polls.
    pub(super) fn step_aside(&self, client: ClientId) {
        self.change(|state| {
            state.turn.take_if(|turn| *turn == client);
            state.waiters.entry(client).and_modify(|waiter| waiter.is_away = true);
        });
    }
}
