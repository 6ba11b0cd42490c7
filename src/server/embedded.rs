//! Serves RESP from a [`Cache`] inside another program.

use std::pin::pin;

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::{Listeners, Transport, continuity};
use crate::{
    base::Error,
    cache::Cache,
    command::FAMILIES,
    config::{AppendFsync, Config, MaxmemoryPolicy},
    engine::{Engine, EvictionPolicy, Fsync},
    session::Shared,
};

/// Directives for what the cache's builder, the listener or the program itself decides.
const NOT_OURS: &str = "appendfsync appendonly daemonize databases durable http-bind http-hosts http-port logfile loglevel maxdisk \
    maxmemory maxmemory-policy namespaces pidfile port replicaof slaveof supervised syslog-enabled worker-threads";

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
        if engine.observer.is_installed() {
            return Err(Error::config("this cache has been served before"));
        }
        let mut config = Config::from_directives(&self.directives)?;
        mirror(engine, &mut config);
        config.port = 0;
        let mut listeners = Listeners::bind(&config).await?;
        config.port =
            listener.local_addr().map_err(|cause| Error::io("the listener", cause))?.port();
        listeners.tcp.push((listener, Transport::Plain));

        let shared = Shared::new(FAMILIES, engine.clone(), config, CancellationToken::new())?;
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
