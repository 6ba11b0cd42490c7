//! Redis's replication protocol, in both roles.
//!
//! A primary turns the engine's log into one stream of commands, which every replica reads from one
//! backlog. A replica keeps the bytes that it was sent in the same backlog, so it can pass them on,
//! and after a promotion the other replicas can continue from it.
//!
//! Roles change only in a transaction that has quiesced the others. Lock order: shards, `primary`,
//! `recorder`, `history`.

mod applier;
mod backlog;
mod downstream;
mod failover;
mod full_sync;
mod history;
mod import;
mod link;
mod members;
mod recorder;
mod report;
mod resume;
mod translate;
mod upstream;

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use backlog::Home;
pub(crate) use backlog::Offset;
pub(crate) use downstream::{Downstream, Introduction, Refusal, SyncRequest};
use failover::Failover;
pub(crate) use failover::FailoverRequest;
pub(crate) use full_sync::resume_load;
pub(crate) use history::{Address, Purpose, random_id};
use history::{Bounds, History};
pub(crate) use import::SlotImport;
use recorder::Recorder;
use upstream::{Primary, PrimaryLink};

use crate::{
    base::Error,
    config::{ClusterMode, Config},
    engine::{Engine, Mode, Tx, TxError},
    keyspace::Db,
    rdb::Executor,
};

/// Full synchronisations that may run at once. A replica that is refused tries again.
const MAX_SNAPSHOTS: usize = 4;
/// A replica may lag by this many times the data, beyond which a full synchronisation is quicker,
/// and at least by the minimum. The backlog takes no more than its share of the free disk space.
const LAG_PER_DATA_BYTE: u64 = 4;
const MIN_LAG_BYTES: u64 = 2 << 30;
const DISK_SHARE: u64 = 4;
/// Without files, a replica may hold back at most this share of the memory limit.
const MEMORY_SHARE: u64 = 4;
const MIN_LAG_IN_MEMORY_BYTES: u64 = 32 << 20;
/// How long a primary that is stopping waits for a replica to have every write.
const LAST_DELIVERY: Duration = Duration::from_secs(3);
/// For so long after the stop no key expires, since no replica would hear of it.
const CLOSING_MILLIS: u64 = 10_000;

const PING: &[u8] = b"*1\r\n$4\r\nPING\r\n";
const GETACK: &[u8] = b"*3\r\n$8\r\nREPLCONF\r\n$6\r\nGETACK\r\n$1\r\n*\r\n";

/// The server around this layer.
pub(crate) trait Host: Send + Sync {
    fn config(&self) -> Arc<Config>;
    fn replication(&self) -> &Replication;
    fn executor(self: Arc<Self>) -> Box<dyn Executor>;
    /// Called in the transaction that changes the role.
    fn role_changed(&self, primary: Option<Address>);
    /// Has clients' writes wait, or go on, apart from any `CLIENT PAUSE`.
    fn hold_writes(&self, held: bool);
    /// In a cluster, what proves to a primary that it is the one which this node is to follow.
    fn pairing(&self) -> Option<String>;
}

pub(crate) struct Replication {
    engine: Arc<Engine>,
    history: Mutex<History>,
    recorder: Mutex<Option<Recorder>>,
    failover: Mutex<Option<Failover>>,
    primary: Mutex<Option<Arc<Primary>>>,
    /// A replica acknowledged something or left, or the role changed.
    news: Notify,
    snapshots: Arc<Semaphore>,
    /// Why the latest snapshots for some replicas could not be made, and when.
    refusals: Mutex<HashMap<Address, (String, Instant)>>,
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
    /// `None` if only moves of slots have needed the backlog.
    had_replicas: Option<Instant>,
}

/// How safe a change must be on a replica, for it to count.
#[derive(Clone, Copy)]
pub(crate) enum Safety {
    Received,
    OnDisk,
}

fn good_replicas(history: &History, config: &Config) -> usize {
    let recent = |heard_at: Instant| heard_at.elapsed().as_secs() <= config.min_replicas_max_lag;
    history.full_replicas().filter(|replica| replica.online && recent(replica.heard_at)).count()
}

impl Replication {
    pub(crate) fn new(engine: Arc<Engine>, config: &Config) -> Self {
        let home = match engine.folder() {
            Some(store) => Home::Lasting(store.join("backlog")),
            None => Home::Temporary(config.dir.clone()),
        };
        let (primary, recorder, failover, refusals) = Default::default();
        let (news, receiving, counts, tasks, shutdown) = Default::default();
        Self {
            history: History::new(home, engine.opening()).into(),
            engine,
            recorder,
            failover,
            primary,
            news,
            snapshots: Arc::new(Semaphore::new(MAX_SNAPSHOTS)),
            refusals,
            receiving,
            counts,
            clocks: Clocks { pinged: Instant::now(), had_replicas: None }.into(),
            tasks,
            shutdown,
        }
    }

    /// Takes up the stored history and the configured role. No client may be served before this.
    pub(crate) async fn start(host: Arc<dyn Host>) -> Result<(), Error> {
        let engine = host.replication().engine.clone();
        let start = move |engine: &Arc<Engine>| {
            let (this, config) = (host.replication(), host.config());
            this.measure_bounds(&config);
            this.resume(config.replicaof.is_some())?;
            let was_recording = this.history.lock().recording;
            this.clocks.lock().had_replicas = was_recording.then(Instant::now);
            engine.role.set_mode(Mode::FOLLOWING, config.replicaof.is_some());
            engine.run_blocking(Db::FIRST, |tx| {
                Self::set_primary(host.clone(), tx, config.replicaof.clone())
            })?;
            this.refresh(&config);
            let (host, engine) = (Arc::downgrade(&host), engine.clone());
            let recorder = std::thread::Builder::new().name("seawall-recorder".into());
            let started = recorder.spawn(move || recorder::run(&host, &engine));
            started.map(drop).map_err(|cause| Error::io("cannot start a thread", cause))
        };
        engine.off_thread(start).await
    }

    fn primary(&self) -> Option<Arc<Primary>> {
        self.primary.lock().clone()
    }

    /// Follows `primary`, or with `None` becomes one. Says whether that is a change.
    pub(crate) fn set_primary(
        host: Arc<dyn Host>,
        tx: &mut Tx<'_>,
        primary: Option<Address>,
    ) -> Result<bool, TxError> {
        tx.quiesce()?;
        // Earlier commands of a MULTI belong to the earlier role.
        tx.commit_so_far();
        let this = host.replication();
        let mut followed = this.primary.lock();
        let is_suspended = followed.as_ref().is_some_and(|old| old.unwanted.is_cancelled());
        if followed.as_ref().map(|old| (old.host.clone(), old.port)) == primary && !is_suspended {
            return Ok(false);
        }
        followed.take().inspect(|old| old.unwanted.cancel());
        this.engine.role.set_mode(Mode::FOLLOWING, primary.is_some());
        if let Some((name, port)) = primary.clone() {
            tracing::info!("Now a replica of {name}:{port}");
            this.step_down();
            let (host, new) = (host.clone(), Primary::new(name, port, this.shutdown.child_token()));
            *followed = Some(new.clone());
            this.tasks.spawn_blocking(move || PrimaryLink::run(host, new));
        } else {
            tracing::info!("Now a primary");
            this.step_up();
        }
        drop(followed);
        this.replicas_changed(&host.config());
        host.role_changed(primary);
        Ok(true)
    }

    /// Ends our own stream, at an offset that a primary may continue from.
    fn step_down(&self) {
        let selected = self.stop_recording();
        let history = &mut *self.history.lock();
        history.disconnect(|_| true);
        let anchored = selected.and_then(|db| {
            history.db = db.unwrap_or(history.db);
            self.anchor_followed(history)
        });
        if anchored.is_err() {
            self.abandon(history);
        }
    }

    fn step_up(&self) {
        self.engine.log_no_position();
        let (end, mut history) = (self.engine.log_end(), self.history.lock());
        history.rename(random_id());
        self.clocks.lock().had_replicas = Some(Instant::now());
        match end {
            Ok(end) if history.recording => {
                drop(history);
                self.record_from(end);
            }
            _ => self.abandon(&mut history),
        }
    }

    /// Closes the link to the primary, which is then made again. Says whether there was one.
    pub(crate) fn interrupt_link(&self) -> bool {
        self.primary().is_some_and(|primary| primary.interrupt())
    }

    fn replicas_changed(&self, config: &Config) {
        self.refresh(config);
        self.news.notify_waiters();
    }

    /// Works out how much the backlog may hold.
    fn measure_bounds(&self, config: &Config) {
        let memory = self.engine.memory.report();
        let stored = self.engine.storage_report().map_or(0, |report| report.live_bytes);
        let worthwhile = (memory.used_bytes.max(stored) * LAG_PER_DATA_BYTE).max(MIN_LAG_BYTES);
        // Some network file systems report no size at all.
        let disk = rustix::fs::statvfs(&config.dir).ok().filter(|disk| disk.f_blocks > 0);
        let free = disk.map_or(u64::MAX / 2, |disk| disk.f_bavail * disk.f_frsize);
        let affordable = (memory.limit_bytes / MEMORY_SHARE).max(MIN_LAG_IN_MEMORY_BYTES);
        let in_memory = match config.client_output_buffer_limit.replica.hard {
            0 => affordable,
            hard => hard.min(affordable),
        };
        let mut history = self.history.lock();
        let room = (free + history.end() - history.backlog.start()) / DISK_SHARE;
        history.bounds = Bounds {
            kept_bytes: config.repl_backlog_size,
            lag_bytes: worthwhile.min(room).max(MIN_LAG_IN_MEMORY_BYTES),
            lag_in_memory_bytes: in_memory,
        };
    }

    /// Works out the restrictions that follow from the settings and the links.
    pub(crate) fn refresh(&self, config: &Config) {
        let primary = self.primary.lock();
        let history = self.history.lock();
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
        if !self.history.lock().recording {
            return;
        }
        self.measure_bounds(config);
        if self.tend_replicas(config) {
            let give_up = |tx: &mut Tx<'_>| {
                tx.quiesce()?;
                if self.history.lock().replicas.is_empty() && !self.engine.role.is_following() {
                    let _of_no_more_use = self.stop_recording();
                    self.abandon(&mut self.history.lock());
                }
                Ok(())
            };
            let _tried_again_at_the_next_tick = self.engine.run(Db::FIRST, give_up).await;
        }
    }

    /// Says whether the backlog has outlived its use.
    fn tend_replicas(&self, config: &Config) -> bool {
        let is_failing_over = self.is_failing_over();
        let (mut history, mut clocks) = (self.history.lock(), self.clocks.lock());
        history.drop_silent_replicas(Duration::from_secs(config.repl_timeout));
        history.trim();
        if history.is_followed {
            return false;
        }
        if history.replicas.is_empty() {
            let ttl = config.repl_backlog_ttl;
            let is_over = |at: Instant| ttl > 0 && at.elapsed().as_secs() > ttl;
            return config.cluster_enabled == ClusterMode::Yes && clocks.had_replicas.is_none()
                || is_over(*clocks.had_replicas.get_or_insert_with(Instant::now));
        }
        if history.full_replicas().next().is_some() {
            clocks.had_replicas = Some(Instant::now());
        }
        if clocks.pinged.elapsed().as_secs() >= config.repl_ping_replica_period && !is_failing_over
        {
            clocks.pinged = Instant::now();
            drop((history, clocks));
            let _reported_by_the_engine = self.catch_up_and_add(PING);
        }
        false
    }

    /// Where the stream has every change so far. While the journal fails, that is nowhere.
    pub(crate) fn last_change(&self) -> Offset {
        self.catch_up().map_or(Offset::MAX, |()| self.history.lock().last_change)
    }

    /// How many replicas have confirmed the stream up to `offset`.
    pub(crate) fn confirmations(&self, offset: Offset, safety: Safety) -> usize {
        self.history.lock().confirmations(offset, safety)
    }

    /// Resolves when `wanted` replicas have confirmed `offset`, or this is no longer a primary.
    pub(crate) async fn until_confirmed(&self, offset: Offset, safety: Safety, wanted: usize) {
        self.until_acknowledged(|| self.confirmations(offset, safety) >= wanted).await;
    }

    /// Asks replicas how far they are, and resolves when `suffices` or this is no longer a primary.
    async fn until_acknowledged(&self, suffices: impl Fn() -> bool) {
        let mut asked = false;
        loop {
            let mut news = pin!(self.news.notified());
            news.as_mut().enable();
            if suffices() || self.engine.role.is_following() {
                return;
            }
            if !std::mem::replace(&mut asked, true) {
                let _reported_by_the_engine = self.catch_up_and_add(GETACK);
            }
            news.await;
        }
    }

    /// For a primary that is stopping: resolves when this replica has every write, or in a while.
    pub(crate) async fn deliver_rest(&self, client: u64) {
        let deliver = async {
            loop {
                let mut news = pin!(self.news.notified());
                news.as_mut().enable();
                let wanted = self.last_change();
                let confirmed = self.history.lock().replica(client).and_then(|it| it.acknowledged);
                if confirmed.is_none_or(|confirmed| confirmed >= wanted) {
                    return;
                }
                let _reported_by_the_engine = self.catch_up_and_add(GETACK);
                news.await;
            }
        };
        let _given_up = tokio::time::timeout(LAST_DELIVERY, deliver).await;
    }

    /// Ends the threads that use the engine, and leaves the history for the next start.
    pub(crate) async fn stop(&self) {
        self.shutdown.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        if self.history.lock().recording {
            self.engine.role.pause_until(self.engine.now() + CLOSING_MILLIS);
            let stop = |tx: &mut Tx<'_>| tx.quiesce().map(|()| self.stop_recording());
            let _made_up_for_at_the_next_start = self.engine.run(Db::FIRST, stop).await;
        }
    }
}

impl Drop for Replication {
    /// A cache that was served from inside another program goes on, and nobody reads its log.
    fn drop(&mut self) {
        self.engine.role.set_mode(Mode::FEEDING, false);
    }
}
