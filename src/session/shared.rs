//! What all connections of one server share.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, Release},
        },
    },
    time::Duration,
};

use arc_swap::{ArcSwap, ArcSwapOption};
use crossbeam::utils::CachePadded;
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::{runtime::Handle, sync::Notify};
use tokio_util::sync::CancellationToken;

use super::{
    Family, SPECS, acl::Users, blocking::Blocking, clients::Clients, observe::Observed,
    pause::Pause, push::Hub, scripting::Scripting, table::Table, vitals::Vitals,
};
use crate::{
    base::Error, cluster::Cluster, config::Config, engine::Engine, rdb::Backups,
    replication::Replication,
};

pub(crate) struct Shared {
    pub(crate) engine: Arc<Engine>,
    pub(crate) config: Arc<ArcSwap<Config>>,
    pub(crate) table: Table,
    /// Cancelled when the server is to stop.
    pub(crate) shutdown: CancellationToken,
    pub(super) next_client_id: AtomicU64,
    /// Counts changes to what a session's `View` holds.
    pub(super) revision: CachePadded<AtomicU64>,
    pub(crate) users: Users,
    pub(crate) clients: Clients,
    pub(crate) blocking: Arc<Blocking>,
    pub(crate) observed: Observed,
    pub(crate) pause: Pause,
    pub(crate) vitals: Vitals,
    pub(crate) hub: Arc<Hub>,
    pub(crate) scripting: Scripting,
    pub(crate) backups: Arc<Backups>,
    pub(crate) replication: Replication,
    /// In cluster mode it is set before any client is served.
    pub(crate) cluster: OnceLock<Arc<Cluster>>,
    /// What new connections to `tls-port` are served with.
    pub(crate) tls: ArcSwapOption<ServerConfig>,
    /// Held while the settings are changed or written.
    pub(crate) configuring: Mutex<()>,
    is_waking_a_worker: AtomicBool,
    pub(crate) reconfigured: Notify,
    /// Set by `SHUTDOWN SAVE` and `SHUTDOWN NOSAVE`.
    pub(crate) final_snapshot: OnceLock<bool>,
}

impl Shared {
    pub(crate) fn new(
        commands: &[&Family],
        engine: Arc<Engine>,
        config: Config,
        shutdown: CancellationToken,
    ) -> Result<Arc<Self>, Error> {
        let (table, users, tls) = Self::prepare(commands, &config)?;
        let shared = Arc::new(Self {
            hub: Hub::start(&config, &engine),
            scripting: Scripting::default(),
            backups: Backups::new(engine.clone()),
            replication: Replication::new(engine.clone(), &config),
            engine,
            config: ArcSwap::from_pointee(config).into(),
            cluster: OnceLock::new(),
            table,
            shutdown,
            next_client_id: 1.into(),
            revision: CachePadded::new(1.into()),
            users,
            clients: Clients::default(),
            blocking: Arc::default(),
            observed: Observed::new(),
            pause: Pause::default(),
            vitals: Vitals::new(),
            tls: tls.into(),
            configuring: Mutex::new(()),
            is_waking_a_worker: false.into(),
            reconfigured: Notify::new(),
            final_snapshot: OnceLock::new(),
        });
        Scripting::warm_up(&shared);
        Ok(shared)
    }

    /// Fails where [`new`](Self::new) would.
    pub(crate) fn check(commands: &[&Family], config: &Config) -> Result<(), Error> {
        Self::prepare(commands, config).map(drop)
    }

    fn prepare(
        commands: &[&Family],
        config: &Config,
    ) -> Result<(Table, Users, Option<Arc<ServerConfig>>), Error> {
        SPECS.register(commands);
        let mut table = Table::new();
        for (from, to) in &config.renamed_commands {
            table
                .rename(from, to)
                .map_err(|reason| Error::config(format!("rename-command {from}: {reason}")))?;
        }
        let tls = (config.tls_port != 0).then(|| config.tls_server()).transpose()?;
        Ok((table, Users::new(config).map_err(Error::config)?, tls))
    }

    /// Has every session renew its `View` before its next command.
    pub(crate) fn touch(&self) {
        self.revision.fetch_add(1, Release);
    }

    /// For work that may keep this worker for long. If it was the one that watched the sockets,
    /// tokio lets the others sleep on until one of them is given a task.
    pub(crate) fn wake_a_worker_soon(self: &Arc<Self>) {
        if !self.is_waking_a_worker.load(Relaxed)
            && let Ok(runtime) = Handle::try_current()
            && !self.is_waking_a_worker.swap(true, Relaxed)
        {
            let shared = self.clone();
            runtime.spawn_blocking(move || {
                std::thread::sleep(Duration::from_millis(1));
                shared.is_waking_a_worker.store(false, Relaxed);
                tokio::spawn(async {});
            });
        }
    }

    /// Begins the shutdown. `snapshot` overrides whether an RDB file is written at its end.
    pub(crate) fn stop(&self, snapshot: Option<bool>) {
        snapshot.map(|wish| self.final_snapshot.set(wish));
        self.shutdown.cancel();
    }
}
