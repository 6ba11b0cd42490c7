//! The network side: listeners and connections.

mod connection;

use std::sync::Arc;

use tokio::net::TcpListener;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    base::Error,
    command::{Session, Shared},
    config::{AppendFsync, Config, MaxmemoryPolicy},
    engine::{Engine, EvictionPolicy, Fsync, Limits, Options},
};

/// The store's folder, under `dir`.
const STORE_FOLDER: &str = "seawall-data";

fn limits(config: &Config) -> Limits {
    Limits {
        max_memory: Some(config.maxmemory).filter(|&bytes| bytes > 0),
        max_entries: None,
        max_disk: Some(config.maxdisk).filter(|&bytes| bytes > 0),
        eviction: match config.maxmemory_policy {
            MaxmemoryPolicy::NoEviction => EvictionPolicy::NoEviction,
            MaxmemoryPolicy::VolatileTtl => EvictionPolicy::VolatileTtl,
            policy if policy.is_volatile() => EvictionPolicy::Volatile,
            _ => EvictionPolicy::AllKeys,
        },
        fsync: match config.appendfsync {
            AppendFsync::Always => Fsync::Always,
            AppendFsync::EverySec => Fsync::EverySecond,
            AppendFsync::No => Fsync::Never,
        },
    }
}

/// Runs the server with these command-line arguments until it is told to stop.
pub fn run(arguments: &[String]) -> Result<(), Error> {
    let config = Config::from_args(arguments)?;
    let folder = config.dir.join(STORE_FOLDER);
    if !config.is_durable() && Engine::holds_store(&folder) {
        return Err(Error::config(format!(
            "{} holds a store, which memory-only mode would ignore; set `appendonly yes`, or use another dir",
            folder.display()
        )));
    }
    let engine = Engine::open(Options {
        folder: config.is_durable().then_some(folder),
        databases: config.databases as u16,
        limits: limits(&config),
        ..Options::default()
    })?;
    let runtime =
        tokio::runtime::Runtime::new().map_err(|cause| Error::io("cannot start", cause))?;
    let served =
        runtime.block_on(serve(Shared::new(engine.clone(), config, CancellationToken::new())));
    served.and(engine.close())
}

async fn serve(shared: Arc<Shared>) -> Result<(), Error> {
    use tokio::signal::unix::{SignalKind, signal};
    let failed = |cause| Error::io("cannot listen", cause);
    let listener =
        TcpListener::bind(("127.0.0.1", shared.config.load().port)).await.map_err(failed)?;
    let mut terminate = signal(SignalKind::terminate()).map_err(failed)?;
    tracing::info!("Ready to accept connections");
    let connections = TaskTracker::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                let (stream, _) = accepted.map_err(failed)?;
                stream.set_nodelay(true).map_err(failed)?;
                connections.spawn(connection::serve(stream, Session::new(shared.clone())));
            }
            _ = terminate.recv() => break,
            _ = tokio::signal::ctrl_c() => break,
        }
    }
    shared.shutdown.cancel();
    connections.close();
    connections.wait().await;
    Ok(())
}
