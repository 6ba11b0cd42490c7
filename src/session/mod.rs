//! The machinery that runs commands: rows, dispatch, permissions, pushes and observation.
//!
//! It knows no handler. A server registers its commands' rows when it starts. This file has what a
//! command knows of its own connection.

pub(crate) mod acl;
pub(crate) mod args;
pub(crate) mod blocking;
pub(crate) mod clients;
pub(crate) mod dispatch;
mod error;
mod leases;
pub(crate) mod observe;
pub(crate) mod pause;
pub(crate) mod pipeline;
pub(crate) mod push;
mod replay;
pub(crate) mod route;
pub(crate) mod row;
pub(crate) mod scripting;
mod shared;
pub(crate) mod table;
pub(crate) mod transaction;
pub(crate) mod vitals;

use std::sync::{
    Arc, Weak,
    atomic::{
        AtomicBool,
        Ordering::{Acquire, Relaxed},
    },
};

use futures_util::{FutureExt, future::BoxFuture, task::AtomicWaker};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use acl::{Permissions, User};
use blocking::Blocked;
use clients::ClientState;
use observe::Trace;
use pipeline::Replies;
use push::{Mailbox, Subscriptions, Tracking, subscriptions, tracking};
use transaction::Transaction;

pub(crate) use acl::{Refusal, Visitor};
pub(crate) use args::Args;
pub(crate) use clients::{Peer, Role, Traffic, Unblock};
pub(crate) use error::{CommandError, Outcome};
pub(crate) use observe::Event;
pub(crate) use pipeline::{Pipeline, Stop};
pub(crate) use row::{Access, Acl, Arity, Command, Family, Flags, Keys};
pub(crate) use shared::Shared;
pub(crate) use table::SPECS;

use crate::{
    engine::Origin,
    keyspace::Db,
    replication::{Downstream, Introduction},
    resp::Reply,
};

/// The part of a connection that other threads can reach.
#[derive(Default)]
pub(crate) struct Client {
    pub(crate) id: u64,
    pub(crate) peer: Peer,
    /// A leaf lock: never push while holding it.
    pub(crate) state: Mutex<ClientState>,
    pub(crate) server: Weak<Shared>,
    pub(crate) mailbox: Mailbox,
    killed: AtomicBool,
    should_shrink: AtomicBool,
    /// Wakes the connection, to look at the flags.
    pub(crate) attention: AtomicWaker,
}

impl Client {
    /// Closes the connection without sending what is still unsent.
    pub(crate) fn kill(&self) {
        self.killed.store(true, Relaxed);
        self.attention.wake();
    }

    pub(crate) fn ask_to_shrink(&self) {
        self.should_shrink.store(true, Relaxed);
        self.attention.wake();
    }

    /// Whether the connection was asked to give back its buffers since the last call.
    #[inline]
    pub(crate) fn should_shrink(&self) -> bool {
        self.should_shrink.load(Relaxed) && self.should_shrink.swap(false, Relaxed)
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
    /// The same for work that soon ends by itself, and so is done even if the client has gone.
    Finish(BoxFuture<'static, Reply>),
    /// Send the replies so far, and be a replica's link from then on.
    Replicate(Box<Downstream>),
    /// Send the replies so far, wait until [`Session::blocked`] wakes, and run the command again.
    Block,
    /// Let blocked clients have their turns until this is cancelled, and send nothing meanwhile.
    GiveWay(CancellationToken),
}

impl Next {
    pub(crate) fn without_reply(self) -> Self {
        let silenced = |answer: BoxFuture<'static, Reply>| answer.map(|_| Reply::default()).boxed();
        match self {
            Self::Await(answer) => Self::Await(silenced(answer)),
            Self::Finish(answer) => Self::Finish(silenced(answer)),
            other => other,
        }
    }

    /// Answers `OK`, or the task's error, once it has ended.
    pub(crate) fn ok_after<E: Into<CommandError> + Send + 'static>(
        task: JoinHandle<Result<(), E>>,
    ) -> Self {
        Self::Await(Box::pin(async move {
            let mut reply = Reply::default();
            match task.await {
                Ok(Ok(())) => reply.ok(),
                Ok(Err(error)) => reply.error(error.into().to_string()),
                Err(cause) => reply.error(format!("ERR {cause}")),
            }
            reply
        }))
    }
}

pub(crate) struct Session {
    pub(crate) shared: Arc<Shared>,
    pub(crate) client: Arc<Client>,
    pub(crate) db: Db,
    pub(crate) authenticated: bool,
    pub(crate) next: Option<Next>,
    pub(crate) blocked: Option<Blocked>,
    /// The blocking command that is next has let earlier clients go first already.
    pub(crate) gave_way: bool,
    pub(crate) user: Arc<User>,
    pub(crate) view: View,
    pub(crate) trace: Trace,
    pub(crate) replies: Replies,
    /// How far the reply to the current command, with all that it nests, may reach.
    pub(crate) reply_end: usize,
    pub(crate) no_touch: bool,
    pub(crate) transaction: Transaction,
    pub(crate) subscriptions: Subscriptions,
    pub(crate) tracking: Option<Tracking>,
    pub(crate) leases: leases::Leases,
    /// There are pushes among the unsent replies.
    pub(crate) took_pushes: bool,
    pub(crate) introduction: Option<Box<Introduction>>,
    pub(crate) route: route::Route,
}

/// A session's copy of what rarely changes, so that a command reads one shared word: the revision.
pub(crate) struct View {
    revision: u64,
    pub(crate) permissions: Arc<Permissions>,
    pub(crate) is_unrestricted: bool,
    pub(crate) is_paused: bool,
    pub(crate) is_monitored: bool,
    pub(crate) tracks_hotkeys: bool,
    pub(crate) notable_nanos: u64,
    pub(crate) reply_limit_bytes: usize,
    /// Whose misses the session's are: its ACL user's, or for the default user its address's.
    pub(crate) requester: u64,
}

impl View {
    #[cold]
    fn of(shared: &Shared, user: &User, peer: &Peer) -> Self {
        let is_default = std::ptr::eq(user, &*shared.users.default);
        let who = if is_default { format!("{:?}", peer.ip) } else { format!("{:?}", user.name) };
        let revision = shared.revision.load(Acquire);
        let (permissions, is_monitored) =
            (user.permissions.load_full(), shared.observed.monitors.any());
        let tracks_hotkeys = shared.observed.tracks_hotkeys();
        Self {
            revision,
            tracks_hotkeys,
            is_unrestricted: permissions.is_unrestricted(),
            permissions,
            is_paused: shared.pause.is_on(),
            is_monitored,
            requester: shared.engine.hash(who.as_bytes()).max(1),
            notable_nanos: observe::notable_nanos(
                &shared.config.load(),
                is_monitored || tracks_hotkeys,
            ),
            reply_limit_bytes: shared.config.load().client_reply_limit as usize,
        }
    }
}

pub(crate) const PROTECTED_MODE: &str = "DENIED Seawall is running in protected mode because protected mode is enabled and no \
    password is set for the default user. In this mode only local clients are served. Set `requirepass`, or, if the \
    network is one that you trust, `protected-mode no`.";

impl Session {
    /// A session for the server's own use, which may do anything and is not listed.
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self::with(shared, Peer::default(), User::superuser(), true)
    }

    /// A session for a new connection, or the error to turn it away with.
    pub(crate) fn accept(shared: Arc<Shared>, peer: Peer) -> Result<Self, &'static str> {
        let (config, session) = (shared.config.load(), Self::unlisted(shared.clone(), peer));
        let refusal = if session.is_exposed() {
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

    /// As the default user, which is logged in if it needs no password.
    pub(crate) fn unlisted(shared: Arc<Shared>, peer: Peer) -> Self {
        let user = shared.users.default.clone();
        Self::with(shared, peer, user.clone(), user.is_open())
    }

    /// Whether protected mode turns this peer away.
    pub(crate) fn is_exposed(&self) -> bool {
        self.shared.config.load().protected_mode
            && !self.client.peer.is_local()
            && !self.shared.users.default.needs_password()
    }

    fn with(shared: Arc<Shared>, peer: Peer, user: Arc<User>, authenticated: bool) -> Self {
        let id = shared.next_client_id.fetch_add(1, Relaxed);
        let client =
            Arc::new(Client { id, peer, server: Arc::downgrade(&shared), ..Client::default() });
        client.state.lock().user = Some(user.clone());
        let mut session = Self {
            view: View::of(&shared, &user, &client.peer),
            shared,
            client,
            db: Db::FIRST,
            authenticated,
            next: None,
            blocked: None,
            gave_way: false,
            user,
            trace: Trace::default(),
            replies: Replies::On,
            reply_end: usize::MAX,
            no_touch: false,
            transaction: Transaction::default(),
            subscriptions: Subscriptions::default(),
            tracking: None,
            leases: Default::default(),
            took_pushes: false,
            introduction: None,
            route: Default::default(),
        };
        session.start_timing();
        session
    }

    #[inline(always)]
    pub(crate) fn origin(&self) -> Origin {
        Origin::Client {
            id: self.client.id,
            requester: self.view.requester,
            touches: !self.no_touch,
        }
    }

    #[inline(always)]
    pub(crate) fn refresh(&mut self) {
        if self.view.revision != self.shared.revision.load(Acquire) {
            self.view = View::of(&self.shared, &self.user, &self.client.peer);
            // The last monitor may leave in the middle of a script.
            if !self.view.is_monitored {
                self.trace.monitored = Default::default();
            }
        }
    }

    pub(crate) fn become_user(&mut self, user: Arc<User>, authenticated: bool) {
        self.client.state.lock().user = Some(user.clone());
        self.view = View::of(&self.shared, &user, &self.client.peer);
        (self.user, self.authenticated) = (user, authenticated);
    }

    /// Moves the client's queued pushes to `reply`.
    #[inline]
    pub(crate) fn take_pushes(&mut self, reply: &mut Reply) {
        if self.client.mailbox.has_pushes() {
            if self.client.mailbox.take(self.subscriptions.any(), reply) {
                self.leave_moved_channels(reply);
            }
            self.took_pushes = true;
        }
    }

    /// Ends any transaction, watch, subscription, tracking, monitoring and lease.
    fn leave_modes(&mut self) {
        self.transaction.end(&self.shared.engine);
        subscriptions::remove_all(self);
        tracking::stop(self);
        self.stop_monitoring();
        self.leases = Default::default();
    }

    /// Makes the session as it was when it connected, for `RESET`.
    pub(crate) fn reset(&mut self) {
        self.leave_modes();
        (self.route.reads_replicas, self.route.is_node) = (false, false);
        let user = self.shared.users.default.clone();
        self.become_user(user.clone(), user.is_open());
        (self.db, self.replies, self.no_touch) = (Db::FIRST, Replies::On, false);
        let mut state = self.client.state.lock();
        (state.name, state.protocol, state.no_evict, state.no_touch) = Default::default();
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.client.mailbox.close();
        self.shared.hub.broadcast();
        self.leave_modes();
        self.shared.clients.remove(self.client.id);
    }
}
