//! The `seawall` program: its command line, its start, its signals and its end.

use std::{env, io::Write, path::Path, process::ExitCode, sync::Arc, time::Duration};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::{Listeners, continuity, http::Site, logging, process, process::Process};
use crate::{
    base::Error,
    command::{FAMILIES, engine_limits},
    config::{Arguments, ClusterMode, Config, DIRECTIVES, ShutdownFlag},
    engine::{Engine, Mode, Options},
    namespace::{Namespace, NamespacesFile, trial},
    rdb::{self, Import},
    session::{Shared, vitals::ProcessUsage},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// How long a stop waits for commands that are still running, such as an endless script.
const STOP_PATIENCE: Duration = Duration::from_secs(10);

const USAGE: &str = "\
Seawall: a durable, Redis-compatible cache that shields the database behind it.

Usage: seawall [FILE.conf] [--directive value ...]
       seawall check [DIR] [--salvage NEW_DIR]     verify a stopped store; copy what is readable
       seawall export [DIR]                        write the files from which Redis starts
       seawall init URL [TABLE ...]                print a namespaces file for a database

  seawall                            durable, on 127.0.0.1:6379, with its data in ./seawall-data
  seawall /etc/redis/redis.conf      a file of Redis or Valkey works as it is; - reads standard input
  seawall --port 7000 --save ''      memory-only

  --check-config  Check the configuration, its files and its sources, then exit.
  -h, --help      Show this text.
  -v, --version   Show the version.

Directives, with their defaults. Those of Redis that only tune its insides are accepted too.
";

/// Runs the program, as `main` would.
pub fn main() -> ExitCode {
    // Until the budget is known.
    super::allocator::allow_huge_pages(false);
    let arguments: Result<Vec<_>, _> =
        env::args_os().skip(1).map(|word| word.into_string()).collect();
    let arguments =
        arguments.map_err(|word| Error::config(format!("the argument {word:?} is not UTF-8")));
    arguments.and_then(run).unwrap_or_else(|error| {
        eprintln!("seawall: {error}");
        ExitCode::FAILURE
    })
}

fn run(arguments: Vec<String>) -> Result<ExitCode, Error> {
    let parsed = Arguments::parse(&arguments);
    let has = |flag: &str| parsed.as_ref().is_ok_and(|parsed| parsed.has_flag(flag));
    match arguments.first().map(String::as_str) {
        first if has("help") || first == Some("-h") => return Ok(print(&help())),
        first if has("version") || first == Some("-v") => {
            return Ok(print(&format!("seawall {VERSION}\n")));
        }
        Some("check") => return super::check::run(&arguments[1..]),
        Some("init") => return super::init::run(&arguments[1..]),
        Some("export") => return super::export::run(&arguments[1..]),
        _ => {}
    }
    let (only_checks, parsed) = (has("check-config"), parsed?);
    let mut config = Config::load(&parsed)?;
    check(&config)?;
    if only_checks {
        return try_sources(&read_namespaces(&config)?);
    }

    let mut process = Process::new(&config);
    if process.must_daemonize(&config) {
        if parsed.reads_stdin {
            return Err(Error::config(
                "daemonize needs its configuration in a file, not on standard input",
            ));
        }
        return process::daemonize(&arguments)
            .map_err(|cause| Error::io("cannot daemonize", cause));
    }
    logging::start(&config)?;
    info!("Seawall {VERSION} is starting, process {}", std::process::id());
    config.maxclients = room_for_clients(&config);
    let has_logfile = config.logfile.is_some();
    let served = start_and_serve(config, &mut process);
    match &served {
        Ok(()) => info!("Stopped"),
        Err(error) if has_logfile => error!("{error}"),
        Err(_) => {}
    }
    served.map(|()| ExitCode::SUCCESS)
}

/// A closed pipe, as after `| head`, is no reason to panic.
pub(super) fn print(text: &str) -> ExitCode {
    std::io::stdout().write_all(text.as_bytes()).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn help() -> String {
    let rows = DIRECTIVES.iter().map(|it| {
        let default = if it.default.is_empty() { "(not set)" } else { it.default };
        format!("\n  --{} {default}\n      {}\n", it.names[0], it.summary)
    });
    USAGE.to_owned() + &rows.collect::<String>()
}

/// Finds what would stop the start, before anything is changed.
fn check(config: &Config) -> Result<(), Error> {
    if config.unixsocket.is_none()
        && (config.bind.is_empty() || config.port == 0 && config.tls_port == 0)
    {
        return Err(Error::config(
            "there is nothing to listen on; set port, tls-port or unixsocket",
        ));
    }
    let folder = rdb::store_for(config)?;
    if !config.is_durable() && Engine::holds_store(&folder) {
        return Err(Error::config(format!(
            "{} holds a store, which memory-only mode would ignore; set `appendonly yes`, or use another dir",
            folder.display()
        )));
    }
    read_namespaces(config)?;
    crate::cluster::check(config)?;
    Shared::check(FAMILIES, config)
}

fn read_namespaces(config: &Config) -> Result<Vec<Arc<Namespace>>, Error> {
    let file = config.namespaces.as_ref().map(|file| NamespacesFile::read(file, u64::MAX));
    let namespaces: Vec<_> =
        file.transpose()?.iter().flat_map(NamespacesFile::namespaces).collect();
    Namespace::validate_together(&namespaces, config.databases)?;
    Ok(namespaces)
}

fn try_sources(namespaces: &[Arc<Namespace>]) -> Result<ExitCode, Error> {
    let runtime =
        tokio::runtime::Runtime::new().map_err(|cause| Error::io("cannot start", cause))?;
    let mut trial = trial::Trial::default();
    for namespace in namespaces {
        print(&runtime.block_on(trial.run(namespace)));
    }
    print(&trial.scripts());
    let failures = trial.failures;
    if failures > 0 {
        return Err(Error::config(format!("{failures} of {} namespaces failed", namespaces.len())));
    }
    Ok(print("The configuration is valid.\n"))
}

fn room_for_clients(config: &Config) -> usize {
    let room = process::make_room_for(config.maxclients);
    if room < config.maxclients {
        warn!(
            "the limit on open files (ulimit -n) leaves room for only {room} of maxclients {}",
            config.maxclients
        );
    }
    room
}

fn start_and_serve(mut config: Config, process: &mut Process) -> Result<(), Error> {
    let failed = |cause| Error::io("cannot start", cause);
    process::tune_allocator(&config);
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    // A worker takes on fewer ready sockets than it serves before it looks again. Otherwise its
    // queue overflows into the shared one, where a client waits ten times as long as the others.
    builder.event_interval(127).max_io_events_per_tick(48);
    if config.worker_threads > 0 {
        builder.worker_threads(config.worker_threads);
    }
    let runtime = builder.enable_all().thread_name("seawall-worker").build().map_err(failed)?;
    // A taken port shows at once, and not after a long recovery.
    let listeners = runtime.block_on(Listeners::bind(&config))?;
    let site = runtime.block_on(Site::start(&config))?;

    let import = Import::plan(&mut config)?;
    let folder = import.store().map(Path::to_owned);
    match &folder {
        Some(folder) => info!("Durable, with the store in {}", folder.display()),
        None => info!("Memory-only: nothing outlives the process"),
    }
    let (databases, limits) = (config.databases as u16, engine_limits(&config));
    let resident_bytes: Option<fn() -> u64> =
        Some(|| ProcessUsage::read().map_or(0, |it| it.resident_bytes));
    // A node learns its role later, and nothing may expire here if that is a replica's.
    let may_follow = config.replicaof.is_some() || config.cluster_enabled == ClusterMode::Yes;
    let mode = if may_follow { Mode::FOLLOWING } else { Mode::empty() };
    let options = Options { folder, databases, limits, resident_bytes, ..Options::default() };
    let engine = Engine::open_in_mode(options, mode)?;
    if config.cluster_enabled != ClusterMode::No {
        engine.expect_slots();
    }
    let served = runtime.block_on(async {
        let (file, runtime) = (config.namespaces.as_deref(), tokio::runtime::Handle::current());
        engine.start_shield(Vec::new(), file, &runtime)?;
        let shared = Shared::new(FAMILIES, engine.clone(), config, CancellationToken::new())?;
        continuity::begin(&shared, import).await?;
        let signals = Signals::catch().map_err(failed)?;
        site.inspect(|site| site.open(&shared));
        let serving = tokio::spawn(listeners.serve(shared.clone()));
        process.announce_ready(&shared.config.load()).map_err(failed)?;
        signals.apply(&shared).await;
        process.announce_stopping();
        let is_idle = tokio::time::timeout(STOP_PATIENCE, serving).await.is_ok();
        if is_idle {
            continuity::end(&shared).await;
        }
        Ok::<_, Error>(is_idle)
    });
    runtime.shutdown_background();
    if let Ok(false) = served {
        warn!(
            "stopping while a command still runs; the next start recovers every acknowledged write"
        );
        return Ok(());
    }
    served.and(engine.close())
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
}

impl Signals {
    fn catch() -> std::io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
        })
    }

    /// Follows signals and changed settings until the server is to stop.
    async fn apply(mut self, shared: &Arc<Shared>) {
        let stop = |name: &str, flags: &[ShutdownFlag]| {
            info!("{name} received, stopping");
            let wish =
                flags.iter().find(|flag| matches!(flag, ShutdownFlag::Save | ShutdownFlag::NoSave));
            shared.stop(wish.map(|flag| *flag == ShutdownFlag::Save));
        };
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        loop {
            tokio::select! {
                // Here, because it also walks the heap of the calling thread, and this one's is tiny.
                _ = seconds.tick() => super::allocator::return_unused_memory(),
                _ = self.terminate.recv() => stop("SIGTERM", &shared.config.load().shutdown_on_sigterm),
                _ = self.interrupt.recv() => stop("SIGINT", &shared.config.load().shutdown_on_sigint),
                _ = self.hangup.recv() => reload(shared).await,
                () = shared.reconfigured.notified() => {
                    logging::set_level(shared.config.load().loglevel);
                    room_for_clients(&shared.config.load());
                }
                () = shared.shutdown.cancelled() => return,
            }
        }
    }
}

/// Reads again the files that change under a running server. A bad one changes nothing.
async fn reload(shared: &Arc<Shared>) {
    let config = shared.config.load_full();
    if config.namespaces.is_some() {
        match shared.engine.reload_namespaces().await {
            Ok(()) => info!("Reloaded the namespaces"),
            Err(error) => warn!("keeping the old namespaces: {error}"),
        }
    }
    if config.tls_port != 0 {
        match config.tls_server() {
            Ok(tls) => {
                shared.tls.store(Some(tls));
                info!("Reloaded the TLS certificates");
            }
            Err(error) => warn!("keeping the old TLS certificates: {error}"),
        }
    }
}
