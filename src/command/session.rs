//! What commands know of their connection, and of the server around it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use arc_swap::ArcSwap;
use futures_util::{future::BoxFuture, task::AtomicWaker};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::table::Table;
use crate::{config::Config, engine::Engine, keyspace::Db, resp::Reply};

/// What all connections of one server share.
pub(crate) struct Shared {
    pub(crate) engine: Arc<Engine>,
    pub(crate) config: ArcSwap<Config>,
    pub(crate) table: Table,
    /// Cancelled when the server is to stop.
    pub(crate) shutdown: CancellationToken,
    next_client_id: AtomicU64,
}

impl Shared {
    pub(crate) fn new(
        engine: Arc<Engine>,
        config: Config,
        shutdown: CancellationToken,
    ) -> Arc<Self> {
        let config = ArcSwap::from_pointee(config);
        Arc::new(Self { engine, config, table: Table::new(), shutdown, next_client_id: 1.into() })
    }
}

/// The part of a connection that other threads can reach.
#[derive(Default)]
pub(crate) struct Client {
    pub(crate) id: u64,
    /// Encoded messages that were not asked for, to be sent between replies.
    pushes: Mutex<Vec<u8>>,
    has_pushes: AtomicBool,
    killed: AtomicBool,
    /// Wakes the connection, to look at the two flags.
    pub(crate) attention: AtomicWaker,
}

impl Client {
    /// Queues an encoded message, and returns how many bytes now wait.
    pub(crate) fn push(&self, encoded: &[u8]) -> usize {
        let mut pushes = self.pushes.lock();
        pushes.extend_from_slice(encoded);
        if !self.has_pushes.swap(true, Relaxed) {
            self.attention.wake();
        }
        pushes.len()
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
}

impl Session {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        let client =
            Client { id: shared.next_client_id.fetch_add(1, Relaxed), ..Client::default() };
        let authenticated = shared.config.load().requirepass.is_none();
        Self { shared, client: Arc::new(client), db: Db::FIRST, authenticated, next: None }
    }
}
