//! Serves RESP from a [`Cache`] inside another program.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures_util::future::join;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::{Listeners, Transport, continuity, keep_house};
use crate::{
    base::{Error, own_runtime},
    cache::Cache,
    command::{FAMILIES, apply_config},
    config::{AppendFsync, Config, MaxmemoryPolicy},
    engine::{Engine, EvictionPolicy, Fsync, closed},
    session::Shared,
};

/// Directives for what the cache's builder, the listener or the program itself decides.
const NOT_OURS: &str = "appendfsync appendonly cluster-enabled daemonize databases durable http-bind http-hosts http-port logfile loglevel maxdisk \
    maxmemory maxmemory-policy namespaces pidfile port replicaof slaveof supervised syslog-enabled worker-threads";
/// Directives that cannot be applied to sessions that are running.
const ONLY_AT_START: [&str; 4] = ["aclfile", "acl-pubsub-default", "rename-command", "user"];

/// Lets Redis clients use a [`Cache`] that the program goes on using itself.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let cache = seawall::Cache::in_memory().await?;
/// let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// let stop = tokio::signal::ctrl_c();
/// # let stop = async {};
/// seawall::server::Server::new(&cache).directive("requirepass", "secret").serve(listener, stop).await?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct Server {
    cache: Cache,
    directives: Vec<(String, String)>,
}

impl Server {
    /// A server with the default settings. A cache can be served once in its life.
    pub fn new(cache: &Cache) -> Self {
        Self { cache: cache.clone(), directives: Vec::new() }
    }

    /// Sets a directive of the configuration file, such as `requirepass`, `user`, `unixsocket` or
    /// `tls-port`. Those that the cache's builder covers, such as `maxmemory`, are refused.
    pub fn directive(mut self, name: &str, value: impl Into<String>) -> Self {
        self.directives.push((name.to_ascii_lowercase(), value.into()));
        self
    }

    /// Serves on the caller's runtime until `stop` resolves or a client sends `SHUTDOWN`, then
    /// closes every connection. The cache stays open. Long scripts can be interrupted only on a
    /// multi-threaded runtime.
    ///
    /// # Errors
    /// A directive is wrong, an address is taken, or the cache has been served before.
    pub async fn serve(self, listener: TcpListener, stop: impl Future) -> Result<(), Error> {
        let engine = self.cache.engine();
        if let Some((name, _)) =
            self.directives.iter().find(|(name, _)| NOT_OURS.split(' ').any(|it| it == name))
        {
            return Err(Error::config(format!(
                "{name} cannot be set on a server inside another program"
            )));
        }
        let mut config = Config::from_directives(&self.directives)?;
        mirror(engine, &mut config);
        config.port = 0;
        let mut listeners = Listeners::bind(&config).await?;
        config.port =
            listener.local_addr().map_err(|cause| Error::io("the listener", cause))?.port();
        listeners.tcp.push((listener, Transport::Plain));

        let shared = self.take_over(config)?;
        let _if_dropped = shared.shutdown.clone().drop_guard();
        crate::replication::Replication::start(shared.clone()).await?;
        let mut serving = pin!(listeners.serve(shared.clone()));
        tokio::select! {
            () = &mut serving => {}
            _ = stop => {
                shared.stop(None);
                serving.await;
            }
        }
        continuity::end(&shared).await;
        Ok(())
    }

    /// The cache's sessions, which commands in process may have started already.
    fn take_over(&self, config: Config) -> Result<Arc<Shared>, Error> {
        let mut unused = Some(config);
        let sessions =
            self.cache.attachment(|| Sessions::start(self.cache.engine(), unused.take()))?;
        let names = Vec::from_iter(self.directives.iter().map(|(name, _)| &**name));
        if let Some(name) =
            names.iter().find(|name| unused.is_some() && ONLY_AT_START.contains(name))
        {
            return Err(Error::config(format!(
                "{name} needs the server to start before any command in process"
            )));
        }
        if sessions.is_served.swap(true, Relaxed) {
            return Err(Error::config("this cache has been served before"));
        }
        sessions.housekeeping.cancel();
        if let Some(config) = unused {
            apply_config(&sessions.shared, config, &names).map_err(Error::config)?;
        }
        Ok(sessions.shared.clone())
    }
}

/// What all the connections of one cache share, whether they come by a listener or in process.
pub(super) struct Sessions {
    shared: Arc<Shared>,
    is_served: AtomicBool,
    /// Ends the periodic work, when a [`Server`] takes it over.
    housekeeping: CancellationToken,
}

impl Sessions {
    pub(super) fn of(cache: &Cache) -> Result<Arc<Shared>, Error> {
        Ok(cache.attachment(|| Self::start(cache.engine(), None))?.shared.clone())
    }

    /// `served` is the configuration of the [`Server`] that is starting, if one is.
    fn start(engine: &Arc<Engine>, served: Option<Config>) -> Result<Self, Error> {
        if engine.observer.is_installed() {
            return Err(closed());
        }
        let is_in_process = served.is_none();
        let mut config = served.map_or_else(|| Config::from_directives(&[]), Ok)?;
        mirror(engine, &mut config);
        let shared = Shared::new(FAMILIES, engine.clone(), config, CancellationToken::new())?;
        let housekeeping = shared.shutdown.child_token();
        if is_in_process {
            // Not on the caller's runtime, whose paused clock would race ahead to each timer.
            let work = join(keep_house(shared.clone()), continuity::keep_up(shared.clone()));
            own_runtime().spawn(housekeeping.clone().run_until_cancelled_owned(work));
        }
        Ok(Self { shared, is_served: false.into(), housekeeping })
    }
}

impl Drop for Sessions {
    fn drop(&mut self) {
        self.shared.shutdown.cancel();
    }
}

/// Makes `CONFIG` and `INFO` tell of the cache as it was built.
fn mirror(engine: &Engine, config: &mut Config) {
    let limits = engine.limits();
    config.set_durable(engine.is_durable());
    config.databases = engine.databases().count();
    config.maxmemory = limits.max_memory.unwrap_or(0);
    config.maxdisk = limits.max_disk.unwrap_or(0);
    config.maxmemory_policy = match limits.eviction {
        EvictionPolicy::NoEviction => MaxmemoryPolicy::NoEviction,
        EvictionPolicy::AllKeys => MaxmemoryPolicy::AllkeysLfu,
        EvictionPolicy::Volatile => MaxmemoryPolicy::VolatileLfu,
        EvictionPolicy::VolatileTtl => MaxmemoryPolicy::VolatileTtl,
    };
    config.appendfsync = match limits.fsync {
        Fsync::Always => AppendFsync::Always,
        Fsync::EverySecond => AppendFsync::EverySec,
        Fsync::Never => AppendFsync::No,
    };
}
