//! What commands know of their connection, and of the server around it.

use std::sync::{
    Arc, OnceLock, Weak,
    atomic::{
        AtomicBool, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use arc_swap::{ArcSwap, ArcSwapOption};
use crossbeam::utils::CachePadded;
use futures_util::{future::BoxFuture, task::AtomicWaker};
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    acl::{Permissions, User, Users},
    admin::{Vitals, client::Replies, pause::Pause},
    clients::{ClientState, Clients, Peer},
    observe::{self, Event, Observed, Trace},
    table::Table,
};
use crate::{base::Error, config::Config, engine::Engine, keyspace::Db, resp::Reply};

/// Waiting pushes are held against the output limits each time they grow by this much.
const PUSH_CHECK_BYTES: usize = 16 << 10;

/// What all connections of one server share.
pub(crate) struct Shared {
    pub(crate) engine: Arc<Engine>,
    pub(crate) config: ArcSwap<Config>,
    pub(crate) table: Table,
    /// Cancelled when the server is to stop.
    pub(crate) shutdown: CancellationToken,
    next_client_id: AtomicU64,
    /// Counts changes to what a [`View`] holds.
    revision: CachePadded<AtomicU64>,
    pub(crate) users: Users,
    pub(crate) clients: Clients,
    pub(crate) observed: Observed,
    pub(crate) pause: Pause,
    pub(crate) vitals: Vitals,
    /// What new connections to `tls-port` are served with.
    pub(crate) tls: ArcSwapOption<ServerConfig>,
    /// Held while the settings are changed or written.
    pub(crate) configuring: Mutex<()>,
    pub(crate) reconfigured: Notify,
    /// Set by `SHUTDOWN SAVE` and `SHUTDOWN NOSAVE`.
    pub(crate) final_snapshot: OnceLock<bool>,
}

impl Shared {
    pub(crate) fn new(
        engine: Arc<Engine>,
        config: Config,
        shutdown: CancellationToken,
    ) -> Result<Arc<Self>, Error> {
        let (table, users, tls) = Self::prepare(&config)?;
        Ok(Arc::new(Self {
            engine,
            config: ArcSwap::from_pointee(config),
            table,
            shutdown,
            next_client_id: 1.into(),
            revision: CachePadded::new(1.into()),
            users,
            clients: Clients::default(),
            observed: Observed::new(),
            pause: Pause::default(),
            vitals: Vitals::new(),
            tls: tls.into(),
            configuring: Mutex::new(()),
            reconfigured: Notify::new(),
            final_snapshot: OnceLock::new(),
        }))
    }

    /// Fails where [`new`](Self::new) would.
    pub(crate) fn check(config: &Config) -> Result<(), Error> {
        Self::prepare(config).map(drop)
    }

    fn prepare(config: &Config) -> Result<(Table, Users, Option<Arc<ServerConfig>>), Error> {
        let mut table = Table::new();
        for (from, to) in &config.renamed_commands {
            table
                .rename(from, to)
                .map_err(|reason| Error::config(format!("rename-command {from}: {reason}")))?;
        }
        let tls = (config.tls_port != 0).then(|| config.tls_server()).transpose()?;
        Ok((table, Users::new(config).map_err(Error::config)?, tls))
    }

    /// Has every session renew its [`View`] before its next command.
    pub(crate) fn touch(&self) {
        self.revision.fetch_add(1, Release);
    }

    /// Begins the shutdown. `snapshot` overrides whether an RDB file is written at its end.
    pub(crate) fn stop(&self, snapshot: Option<bool>) {
        snapshot.map(|wish| self.final_snapshot.set(wish));
        self.shutdown.cancel();
    }
}

/// The part of a connection that other threads can reach.
#[derive(Default)]
pub(crate) struct Client {
    pub(crate) id: u64,
    pub(crate) peer: Peer,
    /// A leaf lock: never push while holding it.
    pub(crate) state: Mutex<ClientState>,
    server: Weak<Shared>,
    /// Encoded messages that were not asked for, to be sent between replies.
    pushes: Mutex<Vec<u8>>,
    has_pushes: AtomicBool,
    killed: AtomicBool,
    /// Wakes the connection, to look at the two flags.
    pub(crate) attention: AtomicWaker,
}

impl Client {
    /// Queues an encoded message, and returns how many bytes now wait. A client that lets more
    /// wait than `client-output-buffer-limit` allows is closed.
    pub(crate) fn push(&self, encoded: &[u8]) -> usize {
        if self.is_killed() {
            return 0;
        }
        let mut pushes = self.pushes.lock();
        pushes.extend_from_slice(encoded);
        if !self.has_pushes.swap(true, Relaxed) {
            self.attention.wake();
        }
        let waiting = pushes.len();
        drop(pushes);
        if waiting / PUSH_CHECK_BYTES != (waiting - encoded.len()) / PUSH_CHECK_BYTES
            && let Some(shared) = self.server.upgrade()
        {
            let unsent = self.state.lock().traffic.unsent;
            self.check_output(unsent + waiting, &shared);
        }
        waiting
    }

    pub(super) fn pushed_bytes(&self) -> usize {
        self.pushes.lock().len()
    }

    #[inline]
    pub(crate) fn has_pushes(&self) -> bool {
        self.has_pushes.load(Relaxed)
    }

    /// Moves the queued messages to `reply`, and says whether there were any.
    #[inline]
    pub(crate) fn take_pushes(&self, reply: &mut Reply) -> bool {
        let any = self.has_pushes();
        if any {
            let mut pushes = self.pushes.lock();
            self.has_pushes.store(false, Relaxed);
            reply.raw(&std::mem::take(&mut *pushes));
        }
        any
    }

    /// Closes the connection without sending what is still unsent.
    pub(crate) fn kill(&self) {
        self.killed.store(true, Relaxed);
        self.attention.wake();
    }

    pub(crate) fn is_killed(&self) -> bool {
        self.killed.load(Relaxed)
    }
}

/// What a connection does when its current command returns, instead of reading the next.
pub(crate) enum Next {
    /// Send the replies so far, and hang up.
    Close,
    /// Send the replies so far, then the one that this resolves to. It is dropped if the client
    /// goes away first.
    Await(BoxFuture<'static, Reply>),
}

pub(crate) struct Session {
    pub(crate) shared: Arc<Shared>,
    pub(crate) client: Arc<Client>,
    pub(crate) db: Db,
    pub(crate) authenticated: bool,
    pub(crate) next: Option<Next>,
    pub(crate) user: Arc<User>,
    pub(super) view: View,
    pub(super) trace: Trace,
    pub(super) replies: Replies,
    pub(super) no_touch: bool,
}

/// A session's copy of what rarely changes, so that a command reads one shared word: the revision.
pub(super) struct View {
    revision: u64,
    pub(super) permissions: Arc<Permissions>,
    pub(super) is_unrestricted: bool,
    pub(super) is_paused: bool,
    pub(super) is_monitored: bool,
    pub(super) notable_nanos: u64,
}

impl View {
    #[cold]
    fn of(shared: &Shared, user: &User) -> Self {
        let revision = shared.revision.load(Acquire);
        let (permissions, is_monitored) =
            (user.permissions.load_full(), shared.observed.monitors.any());
        Self {
            revision,
            is_unrestricted: permissions.is_unrestricted(),
            permissions,
            is_paused: shared.pause.is_on(),
            is_monitored,
            notable_nanos: observe::notable_nanos(&shared.config.load(), is_monitored),
        }
    }
}

const PROTECTED_MODE: &str = "DENIED Seawall is running in protected mode because protected mode is enabled and no \
    password is set for the default user. In this mode only local clients are served. Set `requirepass`, or, if the \
    network is one that you trust, `protected-mode no`.";

impl Session {
    /// A session for the server's own use, which may do anything and is not listed.
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self::with(shared, Peer::default(), User::superuser(), true)
    }

    /// A session for a new connection, or the error to turn it away with.
    pub(crate) fn accept(shared: Arc<Shared>, peer: Peer) -> Result<Self, &'static str> {
        let (config, user) = (shared.config.load(), shared.users.default.clone());
        let is_exposed = config.protected_mode && !peer.is_local() && !user.needs_password();
        let session = Self::with(shared.clone(), peer, user.clone(), user.is_open());
        let refusal = if is_exposed {
            PROTECTED_MODE
        } else if !shared.clients.add(&session.client, config.maxclients, session.trace.tick) {
            "ERR max number of clients reached"
        } else {
            shared.observed.statistics.count(Event::Connection, 1);
            return Ok(session);
        };
        shared.observed.statistics.count(Event::RejectedConnection, 1);
        Err(refusal)
    }

    fn with(shared: Arc<Shared>, peer: Peer, user: Arc<User>, authenticated: bool) -> Self {
        let id = shared.next_client_id.fetch_add(1, Relaxed);
        let client =
            Arc::new(Client { id, peer, server: Arc::downgrade(&shared), ..Client::default() });
        client.state.lock().user = Some(user.clone());
        let mut session = Self {
            view: View::of(&shared, &user),
            shared,
            client,
            db: Db::FIRST,
            authenticated,
            next: None,
            user,
            trace: Trace::default(),
            replies: Replies::On,
            no_touch: false,
        };
        session.start_timing();
        session
    }

    #[inline(always)]
    pub(super) fn refresh(&mut self) {
        if self.view.revision != self.shared.revision.load(Acquire) {
            self.view = View::of(&self.shared, &self.user);
        }
    }

    pub(super) fn become_user(&mut self, user: Arc<User>, authenticated: bool) {
        self.client.state.lock().user = Some(user.clone());
        self.view = View::of(&self.shared, &user);
        (self.user, self.authenticated) = (user, authenticated);
    }

    /// Makes the session as it was when it connected, for `RESET`.
    pub(super) fn reset(&mut self) {
        self.stop_monitoring();
        let user = self.shared.users.default.clone();
        self.become_user(user.clone(), user.is_open());
        (self.db, self.replies, self.no_touch) = (Db::FIRST, Replies::On, false);
        let mut state = self.client.state.lock();
        (state.name, state.protocol, state.no_evict, state.no_touch) = Default::default();
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.stop_monitoring();
        self.shared.clients.remove(self.client.id);
    }
}
