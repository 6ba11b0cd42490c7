//! Redis's replication protocol, in both roles.
//!
//! A primary turns its effects into one stream of commands, which every replica reads from one
//! backlog. A replica keeps the bytes that it was sent in the same backlog, so it can pass them on,
//! and after a promotion the other replicas can continue from it.
//!
//! Roles change only in a transaction that has quiesced the others. Lock order: shards, `primary`, `history`.

mod backlog;
mod downstream;
mod full_sync;
mod history;
mod link;
mod report;
mod translate;
mod upstream;

use std::{
    pin::pin,
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub(crate) use backlog::Offset;
pub(crate) use downstream::{Downstream, Introduction, Refusal, SyncRequest};
pub(crate) use full_sync::resume_load;
use history::History;
pub(crate) use history::random_id;
use upstream::{Primary, PrimaryLink};

use crate::{
    config::{Config, OutputLimit},
    engine::{Engine, Mode, Tx, TxError},
    keyspace::Db,
    rdb::Executor,
};

/// Full synchronisations that may run at once. A replica that is refused tries again.
const MAX_SNAPSHOTS: usize = 4;
/// Whatever its output limit, a replica may hold back at most this share of the memory limit.
const MEMORY_SHARE: u64 = 4;
const MIN_LAG_BYTES: u64 = 32 << 20;

/// The server around this layer.
pub(crate) trait Host: Send + Sync {
    fn config(&self) -> Arc<Config>;
    fn replication(&self) -> &Replication;
    fn executor(self: Arc<Self>) -> Box<dyn Executor>;
}

pub(crate) struct Replication {
    engine: Arc<Engine>,
    history: Arc<Mutex<History>>,
    primary: Mutex<Option<Arc<Primary>>>,
    /// A replica acknowledged something or left, or the role changed.
    news: Notify,
    snapshots: Arc<Semaphore>,
    receiving: Mutex<()>,
    counts: Counts,
    clocks: Mutex<Clocks>,
    tasks: TaskTracker,
    shutdown: CancellationToken,
}

#[derive(Default)]
struct Counts {
    full: AtomicU64,
    continued: AtomicU64,
    not_continued: AtomicU64,
    failed_commands: AtomicU64,
}

struct Clocks {
    pinged: Instant,
    had_replicas: Instant,
}

/// How safe a change must be on a replica, for it to count.
#[derive(Clone, Copy)]
pub(crate) enum Safety {
    Received,
    OnDisk,
}

fn good_replicas(history: &History, config: &Config) -> usize {
    let recent = |heard_at: Instant| heard_at.elapsed().as_secs() <= config.min_replicas_max_lag;
    history.replicas.iter().filter(|replica| replica.online && recent(replica.heard_at)).count()
}

impl Replication {
    pub(crate) fn new(engine: Arc<Engine>) -> Self {
        let history = Arc::new(Mutex::new(History::new()));
        engine.role.set_sink(history.clone());
        let (primary, news, receiving, counts, tasks, shutdown) = Default::default();
        let clocks = Clocks { pinged: Instant::now(), had_replicas: Instant::now() }.into();
        let snapshots = Arc::new(Semaphore::new(MAX_SNAPSHOTS));
        Self {
            engine,
            history,
            primary,
            news,
            snapshots,
            receiving,
            counts,
            clocks,
            tasks,
            shutdown,
        }
    }

    fn primary(&self) -> Option<Arc<Primary>> {
        self.primary.lock().clone()
    }

    /// Follows `primary`, or with `None` becomes one. Says whether that is a change.
    pub(crate) fn set_primary(
        host: Arc<dyn Host>,
        tx: &mut Tx<'_>,
        primary: Option<(String, u16)>,
    ) -> Result<bool, TxError> {
        tx.quiesce()?;
        // Earlier commands of a MULTI belong to the earlier role.
        tx.commit_so_far();
        let this = host.replication();
        let mut followed = this.primary.lock();
        if followed.as_ref().map(|old| (old.host.clone(), old.port)) == primary {
            return Ok(false);
        }
        followed.take().inspect(|old| old.unwanted.cancel());
        let mut history = this.history.lock();
        this.engine.role.set_mode(Mode::FOLLOWING, primary.is_some());
        this.engine.role.set_mode(Mode::FEEDING, primary.is_none() && history.recording);
        if let Some((name, port)) = primary {
            tracing::info!("Now a replica of {name}:{port}");
            history.replicas.clear();
            let (host, new) = (host.clone(), Primary::new(name, port, this.shutdown.child_token()));
            *followed = Some(new.clone());
            this.tasks.spawn_blocking(move || PrimaryLink::run(host, new));
        } else {
            tracing::info!("Now a primary");
            history.rename(random_id());
            (history.translator.db, history.last_change) = (None, history.end());
            this.clocks.lock().had_replicas = Instant::now();
        }
        drop((history, followed));
        this.replicas_changed(&host.config());
        Ok(true)
    }

    /// Closes the link to the primary, which is then made again. Says whether there was one.
    pub(crate) fn interrupt_link(&self) -> bool {
        self.primary().is_some_and(|primary| primary.interrupt())
    }

    fn replicas_changed(&self, config: &Config) {
        self.refresh(config);
        self.news.notify_waiters();
    }

    /// Works out the limits and restrictions that follow from the settings and the links.
    pub(crate) fn refresh(&self, config: &Config) {
        let primary = self.primary.lock();
        let mut history = self.history.lock();
        let OutputLimit { hard, soft, soft_seconds } = config.client_output_buffer_limit.replica;
        let affordable =
            (self.engine.memory.report().limit_bytes / MEMORY_SHARE).max(MIN_LAG_BYTES);
        let hard = if hard == 0 { affordable } else { hard.min(affordable) };
        history.kept_bytes = config.repl_backlog_size;
        history.limit =
            OutputLimit { hard: hard.max(config.repl_backlog_size), soft, soft_seconds };
        let is_down = primary.as_ref().is_some_and(|primary| !primary.is_up());
        let wanted = if config.min_replicas_max_lag == 0 || primary.is_some() {
            0
        } else {
            config.min_replicas_to_write
        };
        self.engine.role.set_mode(Mode::READ_ONLY, primary.is_some() && config.replica_read_only);
        self.engine.role.set_mode(Mode::CUT_OFF, is_down && !config.replica_serve_stale_data);
        self.engine.role.set_mode(Mode::TOO_FEW_REPLICAS, good_replicas(&history, config) < wanted);
    }

    /// The periodic work: pings, timeouts, and giving up a backlog that nobody came back for.
    pub(crate) async fn tick(&self, config: &Config) {
        self.refresh(config);
        if self.tend_replicas(config) {
            let _tried_again_at_the_next_tick = self
                .engine
                .run(Db::FIRST, |tx| {
                    tx.quiesce()?;
                    let mut history = self.history.lock();
                    if history.replicas.is_empty() && !self.engine.role.is_following() {
                        history.abandon();
                        self.engine.role.set_mode(Mode::FEEDING, false);
                    }
                    Ok(())
                })
                .await;
        }
    }

    /// Says whether the backlog has outlived its use.
    fn tend_replicas(&self, config: &Config) -> bool {
        let (mut history, mut clocks) = (self.history.lock(), self.clocks.lock());
        history.drop_silent_replicas(Duration::from_secs(config.repl_timeout));
        history.trim();
        if !self.engine.role.mode().contains(Mode::FEEDING) {
            return false;
        }
        if !history.replicas.is_empty() {
            clocks.had_replicas = Instant::now();
            if clocks.pinged.elapsed().as_secs() >= config.repl_ping_replica_period {
                clocks.pinged = Instant::now();
                history.append(b"*1\r\n$4\r\nPING\r\n");
            }
        }
        config.repl_backlog_ttl > 0
            && clocks.had_replicas.elapsed().as_secs() > config.repl_backlog_ttl
    }

    /// Where the stream has every change so far.
    pub(crate) fn last_change(&self) -> Offset {
        self.history.lock().last_change
    }

    /// How many replicas have confirmed the stream up to `offset`.
    pub(crate) fn confirmations(&self, offset: Offset, safety: Safety) -> usize {
        let history = self.history.lock();
        let confirmed = history.replicas.iter().map(|replica| match safety {
            Safety::Received => replica.acknowledged,
            Safety::OnDisk => replica.synced_to_disk,
        });
        confirmed.filter(|&confirmed| confirmed >= Some(offset)).count()
    }

    /// Resolves when `wanted` replicas have confirmed `offset`, or this is no longer a primary.
    pub(crate) async fn until_confirmed(&self, offset: Offset, safety: Safety, wanted: usize) {
        let mut asked = false;
        loop {
            let mut news = pin!(self.news.notified());
            news.as_mut().enable();
            if self.confirmations(offset, safety) >= wanted || self.engine.role.is_following() {
                return;
            }
            if !std::mem::replace(&mut asked, true) {
                let mut history = self.history.lock();
                if self.engine.role.mode().contains(Mode::FEEDING) {
                    history.append(b"*3\r\n$8\r\nREPLCONF\r\n$6\r\nGETACK\r\n$1\r\n*\r\n");
                }
            }
            news.await;
        }
    }

    /// Ends the threads that use the engine.
    pub(crate) async fn stop(&self) {
        self.shutdown.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
