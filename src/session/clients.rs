//! The connected clients, what others can see of them, and the limits that they are held to.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

use super::{Client, Next, Session, Shared, acl::User, observe::Event, table::Spec};
use crate::{
    config::{Config, OutputLimit, Share},
    resp::Protocol,
};

/// A connection that has been quiet for this long gives back buffers beyond `IDLE_BUFFER_BYTES`.
const SHRINK_AFTER: Duration = Duration::from_secs(2);
const IDLE_BUFFER_BYTES: usize = 16 << 10;

/// By default clients may hold one part in this many of `maxmemory`. Keys spill to make room.
const DEFAULT_CLIENT_SHARE: u64 = 4;
const LEAST_DEFAULT_CLIENT_BYTES: u64 = 64 << 20;
/// Clients are policed on a timer, and besides whenever their buffers have grown by this much.
const POLICED_GROWTH_BYTES: usize = 8 << 20;
/// A client that we have stopped reading from, and that reads nothing for this long, never will.
const DEADLOCK_AFTER: Duration = Duration::from_secs(5);

/// The two ends of a connection.
#[derive(Clone, Default)]
pub(crate) struct Peer {
    pub(crate) address: String,
    pub(crate) local_address: String,
    /// `None` on a Unix socket.
    pub(crate) ip: Option<IpAddr>,
    pub(crate) descriptor: i32,
}

impl Peer {
    pub(crate) fn is_local(&self) -> bool {
        self.ip.is_none_or(|ip| ip.to_canonical().is_loopback())
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Role {
    #[default]
    Normal,
    /// A normal client with subscriptions.
    Pubsub,
    Replica,
    Primary,
}

/// How others end a client's wait.
#[derive(Clone, Copy)]
pub(crate) enum Unblock {
    Timeout,
    Error,
    /// This server has become a replica. The client is closed, so that it looks for the primary.
    Demotion,
}

impl Unblock {
    pub(crate) fn error(self) -> Option<&'static str> {
        match self {
            Self::Timeout => None,
            Self::Error => Some("UNBLOCKED client unblocked via CLIENT UNBLOCK"),
            Self::Demotion => Some(
                "UNBLOCKED force unblock from blocking operation, instance state changed (master -> replica?)",
            ),
        }
    }
}

/// What other threads can see of a session. Its counts are published once for each batch.
#[derive(Default)]
pub(crate) struct ClientState {
    pub(crate) name: String,
    pub(crate) library_name: String,
    pub(crate) library_version: String,
    pub(crate) user: Option<Arc<User>>,
    pub(crate) role: Role,
    /// Channels, patterns and shard channels.
    pub(crate) subscriptions: [usize; 3],
    /// Commands queued, while in `MULTI`.
    pub(crate) queued: Option<usize>,
    pub(crate) watched: usize,
    /// While tracking is on: the client that gets the messages, or 0 for itself.
    pub(crate) tracking_redirect: Option<u64>,
    pub(crate) is_monitor: bool,
    pub(crate) no_evict: bool,
    pub(crate) no_touch: bool,
    pub(crate) protocol: Protocol,
    unblock: Option<oneshot::Sender<Unblock>>,
    is_dismissed: bool,
    /// Alive while `CLIENT PAUSE` holds a command back.
    pub(crate) held_back: Weak<()>,
    db: u16,
    latest: Option<&'static Spec>,
    commands: u64,
    /// Readings of the command clock.
    created_tick: u64,
    active_tick: u64,
    pub(crate) traffic: Traffic,
    over_soft_limit_since: Option<Instant>,
}

/// A connection's buffers and totals, in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Traffic {
    pub(crate) unread: usize,
    pub(crate) unsent: usize,
    /// The memory of its buffers, full or not.
    pub(crate) held: usize,
    pub(crate) received: usize,
    pub(crate) sent: usize,
}

impl ClientState {
    pub(crate) fn is_blocked(&self) -> bool {
        self.held_back.strong_count() > 0
            || self.unblock.as_ref().is_some_and(|sender| !sender.is_closed())
    }

    pub(crate) fn class(&self) -> Role {
        if self.role == Role::Normal && self.subscriptions != [0; 3] {
            Role::Pubsub
        } else {
            self.role
        }
    }

    fn output_limit(&self, config: &Config) -> OutputLimit {
        let limits = &config.client_output_buffer_limit;
        match self.class() {
            Role::Replica => limits.replica,
            Role::Pubsub => limits.pubsub,
            // Its output grows whether it reads or not, so it cannot go without a bound.
            Role::Normal
                if limits.normal.hard == 0
                    && (self.is_monitor || self.tracking_redirect.is_some()) =>
            {
                limits.replica
            }
            Role::Normal | Role::Primary => limits.normal,
        }
    }

    fn flags(&self, peer: &Peer) -> String {
        let flags = [
            (self.is_monitor, 'O'),
            (self.role == Role::Replica, 'S'),
            (self.role == Role::Primary, 'M'),
            (self.class() == Role::Pubsub, 'P'),
            (self.queued.is_some(), 'x'),
            (self.is_blocked(), 'b'),
            (self.tracking_redirect.is_some(), 't'),
            (peer.ip.is_none(), 'U'),
            (self.no_evict, 'e'),
            (self.no_touch, 'T'),
        ];
        let flags: String =
            flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).collect();
        if flags.is_empty() { "N".into() } else { flags }
    }
}

impl Client {
    /// Marks the client as blocked until the receiver is dropped. `CLIENT UNBLOCK` sends to it.
    pub(crate) fn block(&self) -> oneshot::Receiver<Unblock> {
        let (sender, receiver) = oneshot::channel();
        self.state.lock().unblock = Some(sender);
        receiver
    }

    /// Says whether the client was blocked.
    pub(crate) fn unblock(&self, how: Unblock) -> bool {
        let mut state = self.state.lock();
        let was_blocked = state.unblock.take().is_some_and(|sender| sender.send(how).is_ok());
        state.is_dismissed |= was_blocked && matches!(how, Unblock::Demotion);
        was_blocked
    }

    /// Whether its wait was ended by [`Unblock::Demotion`].
    pub(crate) fn is_dismissed(&self) -> bool {
        self.state.lock().is_dismissed
    }

    pub(crate) fn age(&self, shared: &Shared) -> Duration {
        let clock = &shared.observed.clock;
        clock.delta(self.state.lock().created_tick, clock.raw())
    }

    /// Its line in `CLIENT LIST`.
    pub(crate) fn describe(&self, shared: &Shared) -> String {
        let (pushed, age, clock) =
            (self.mailbox.bytes(), self.age(shared).as_secs(), &shared.observed.clock);
        let (state, peer) = (self.state.lock(), &self.peer);
        let ([sub, psub, ssub], Traffic { unread, unsent, held, received, sent }) =
            (state.subscriptions, state.traffic);
        format!(
            "id={} addr={} laddr={} fd={} name={} age={age} idle={} flags={} db={} sub={sub} psub={psub} \
             ssub={ssub} multi={} watch={} qbuf={unread} qbuf-free=0 argv-mem=0 multi-mem=0 rbs=0 rbp=0 obl=0 \
             oll=0 omem={} tot-mem={} events={} cmd={} user={} redir={} resp={} lib-name={} lib-ver={} \
             io-thread=0 tot-net-in={received} tot-net-out={sent} tot-cmds={}",
            self.id,
            peer.address,
            peer.local_address,
            peer.descriptor,
            state.name,
            clock.delta(state.active_tick, clock.raw()).as_secs(),
            state.flags(peer),
            state.db,
            state.queued.map_or(-1, |count| count as i64),
            state.watched,
            unsent + pushed,
            held + pushed,
            if unsent > 0 { "rw" } else { "r" },
            state.latest.map_or("NULL", |spec| &spec.name),
            String::from_utf8_lossy(state.user.as_ref().map_or(&[], |user| &user.name)),
            state.tracking_redirect.map_or(-1, |id| id as i64),
            if state.protocol == Protocol::Resp3 { 3 } else { 2 },
            state.library_name,
            state.library_version,
            state.commands,
        )
    }

    /// Closes the connection if `waiting` bytes of output are more than it may have, and says
    /// whether it is still open.
    #[cold]
    pub(crate) fn check_output(&self, waiting: usize, shared: &Shared) -> bool {
        let mut state = self.state.lock();
        let (limit, waiting) = (state.output_limit(&shared.config.load()), waiting as u64);
        let over_soft_for = if (1..=waiting).contains(&limit.soft) {
            Some(state.over_soft_limit_since.get_or_insert_with(Instant::now).elapsed())
        } else {
            state.over_soft_limit_since = None;
            None
        };
        drop(state);
        if (1..=waiting).contains(&limit.hard)
            || over_soft_for > Some(Duration::from_secs(limit.soft_seconds))
        {
            self.expel(Event::OutputBufferDisconnection, "client-output-buffer-limit", shared);
        }
        !self.is_killed()
    }

    pub(crate) fn expel(&self, event: Event, limit: &str, shared: &Shared) {
        if !self.is_killed() {
            self.kill();
            shared.observed.statistics.count(event, 1);
            tracing::warn!(
                "closing client {} at {}: it passed {limit}",
                self.id,
                self.peer.address
            );
        }
    }
}

impl Session {
    /// Shows the session's progress to `CLIENT LIST` and to the limits.
    #[inline]
    pub(crate) fn publish(&self, traffic: Traffic) {
        let mut state = self.publish_commands();
        // A slow upload or download is activity too, though no command has run.
        if traffic.unread > state.traffic.unread || traffic.unsent < state.traffic.unsent {
            state.active_tick = self.shared.observed.clock.raw();
        }
        let held_before = std::mem::replace(&mut state.traffic, traffic).held;
        drop(state);
        if traffic.held > held_before {
            self.shared.count_buffer_growth(traffic.held - held_before);
        }
    }

    #[inline]
    pub(crate) fn publish_commands(&self) -> MutexGuard<'_, ClientState> {
        let mut state = self.client.state.lock();
        state.db = self.db.number().unwrap_or_default();
        (state.latest, state.commands) = (self.trace.latest, self.trace.commands);
        state.subscriptions = self.subscriptions.counts();
        (state.queued, state.watched) =
            (self.transaction.queued(), self.transaction.watched_keys());
        state.tracking_redirect = self.tracking.map(|tracking| tracking.redirect);
        state.active_tick = state.active_tick.max(self.trace.tick);
        state
    }

    /// Closes clients. If the caller is among them, it gets its reply first.
    pub(crate) fn disconnect(&mut self, clients: &[Arc<Client>]) {
        for client in clients {
            if client.id == self.client.id {
                self.next = Some(Next::Close);
            } else {
                client.kill();
            }
        }
    }

    pub(crate) fn describe(&self) -> String {
        drop(self.publish_commands());
        self.client.describe(&self.shared)
    }
}

#[derive(Default)]
pub(crate) struct Clients {
    by_id: Mutex<BTreeMap<u64, Arc<Client>>>,
    unpoliced_bytes: AtomicUsize,
}

impl Clients {
    /// Lists the client, unless there are `limit` already.
    pub(crate) fn add(&self, client: &Arc<Client>, limit: usize, tick: u64) -> bool {
        let mut state = client.state.lock();
        (state.created_tick, state.active_tick) = (tick, tick);
        drop(state);
        let mut clients = self.by_id.lock();
        clients.len() < limit && clients.insert(client.id, client.clone()).is_none()
    }

    pub(crate) fn remove(&self, id: u64) {
        self.by_id.lock().remove(&id);
    }

    pub(crate) fn get(&self, id: u64) -> Option<Arc<Client>> {
        self.by_id.lock().get(&id).filter(|client| !client.is_killed()).cloned()
    }

    /// In the order in which they connected.
    pub(crate) fn all(&self) -> Vec<Arc<Client>> {
        self.by_id.lock().values().filter(|client| !client.is_killed()).cloned().collect()
    }
}

impl Shared {
    /// To be called with no client's lock held.
    #[cold]
    pub(crate) fn count_buffer_growth(&self, bytes: usize) {
        if self.clients.unpoliced_bytes.fetch_add(bytes, Relaxed) + bytes >= POLICED_GROWTH_BYTES {
            self.police_clients();
        }
    }

    /// How many bytes of requests are taken in from a client that is not reading its replies.
    pub(crate) fn read_ahead_bytes(&self) -> usize {
        let (shared, _) = self.client_allowance();
        shared.try_into().unwrap_or(usize::MAX)
    }

    /// What all clients may hold, and whether the largest comes on top of that.
    fn client_allowance(&self) -> (u64, bool) {
        let memory = self.engine.memory.report().limit_bytes;
        match self.config.load().maxmemory_clients {
            // Any one client is bounded by its own limits, so a lone big request is let through.
            Share::Bytes(0) | Share::Percent(0) => {
                ((memory / DEFAULT_CLIENT_SHARE).max(LEAST_DEFAULT_CLIENT_BYTES), true)
            }
            Share::Bytes(bytes) => (bytes, false),
            Share::Percent(percent) => (memory / 100 * percent, false),
        }
    }

    /// Closes clients that are idle or hold too much memory.
    pub(crate) fn police_clients(&self) {
        let (config, clock) = (self.config.load(), &self.observed.clock);
        let may_time_out = config.timeout > 0 && !self.pause.is_on();
        let (mut total, mut evictable, read_ahead) = (0, Vec::new(), self.read_ahead_bytes());
        self.clients.unpoliced_bytes.store(0, Relaxed);
        for client in self.clients.all() {
            let (pushed, own_pushed) = (client.mailbox.bytes(), client.mailbox.own_bytes());
            let state = client.state.lock();
            let (Traffic { unread, unsent, held, .. }, class) = (state.traffic, state.class());
            let idle = clock.delta(state.active_tick, clock.raw());
            let is_waiting = class != Role::Normal || state.is_blocked() || state.is_monitor;
            let is_evictable = !state.no_evict && matches!(class, Role::Normal | Role::Pubsub);
            drop(state);
            client.check_output(unsent + pushed, self);
            if may_time_out && !is_waiting && idle.as_secs() >= config.timeout {
                tracing::debug!("closing idle client {}", client.id);
                client.kill();
            } else if unsent > 0 && unread >= read_ahead && idle >= DEADLOCK_AFTER {
                client.expel(Event::EvictedClient, "maxmemory-clients", self);
            } else if idle >= SHRINK_AFTER && held > IDLE_BUFFER_BYTES {
                client.ask_to_shrink();
            }
            total += (held + own_pushed) as u64;
            evictable.extend(is_evictable.then_some(((held + own_pushed) as u64, client)));
        }
        self.evict_largest(evictable, total);
    }

    fn evict_largest(&self, mut clients: Vec<(u64, Arc<Client>)>, mut total: u64) {
        let (allowed, spares_largest) = self.client_allowance();
        let largest = clients.iter().map(|it| it.0).max().filter(|_| spares_largest);
        let allowed = allowed + largest.unwrap_or(0);
        if total > allowed {
            clients.sort_by_key(|(bytes, _)| *bytes);
        }
        while let Some((bytes, client)) =
            clients.pop_if(|it| total > allowed && it.0 > IDLE_BUFFER_BYTES as u64)
        {
            client.expel(Event::EvictedClient, "maxmemory-clients", self);
            total -= bytes;
        }
    }
}
