//! Writes `dbfilename`: on request, at `save` points, and on stopping.

use std::{
    io::{self, BufWriter, Write},
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;

use super::{Dialect, Image, Scope};
use crate::{
    base::{replace_by_draft, sync_parent},
    config::Config,
    engine::{Counter, Engine, Mode, Tx, TxError},
    keyspace::Db,
};

const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(5);

pub(crate) struct Backups {
    engine: Arc<Engine>,
    status: Mutex<Status>,
    writers: TaskTracker,
}

#[derive(Clone, Default)]
pub(crate) struct Status {
    /// Unix seconds of the last success, or else of the start.
    pub(crate) saved_at: u64,
    saves: u64,
    running_since: Option<Instant>,
    last_duration: Option<Duration>,
    failed_at: Option<Instant>,
    scheduled: bool,
    changes_saved: u64,
}

impl Backups {
    pub(crate) fn new(engine: Arc<Engine>) -> Arc<Self> {
        let status = Status { saved_at: engine.now() / 1000, ..Status::default() };
        Arc::new(Self { engine, status: status.into(), writers: TaskTracker::new() })
    }

    pub(crate) fn status(&self) -> Status {
        self.status.lock().clone()
    }

    /// The caller must hold no shard lock.
    fn unsaved_changes(&self) -> u64 {
        // CONFIG RESETSTAT starts the count again.
        let changes = self.changes();
        changes.checked_sub(self.status.lock().changes_saved).unwrap_or(changes)
    }

    fn changes(&self) -> u64 {
        self.engine.shards.statistics().counters[Counter::Changes]
    }

    /// Has a backup start soon, once no other is running.
    pub(crate) fn schedule(&self) {
        self.status.lock().scheduled = true;
    }

    /// Its fields of `INFO persistence`. The caller must hold no shard lock.
    pub(crate) fn describe(&self, field: &mut dyn FnMut(&str, &dyn std::fmt::Display)) {
        let status = self.status();
        let seconds =
            |duration: Option<Duration>| duration.map_or(-1, |duration| duration.as_secs() as i64);
        field("rdb_changes_since_last_save", &self.unsaved_changes());
        field("rdb_bgsave_in_progress", &u8::from(status.running_since.is_some()));
        field("rdb_last_save_time", &status.saved_at);
        field("rdb_last_bgsave_status", &if status.failed_at.is_some() { "err" } else { "ok" });
        field("rdb_last_bgsave_time_sec", &seconds(status.last_duration));
        field(
            "rdb_current_bgsave_time_sec",
            &seconds(status.running_since.map(|since| since.elapsed())),
        );
        field("rdb_saves", &status.saves);
    }

    /// Starts a backup of this moment, unless one is running.
    pub(crate) fn start(
        self: &Arc<Self>,
        tx: &mut Tx<'_>,
        config: &Config,
    ) -> Result<Option<JoinHandle<io::Result<()>>>, TxError> {
        tx.exclusive()?;
        if self.status.lock().running_since.is_some()
            || self.engine.role.mode().contains(Mode::LOADING)
        {
            return Ok(None);
        }
        let changes = self.changes();
        let (image, started) =
            (Image::take(tx, Scope::Backup, Dialect::Redis, &config.dir)?, Instant::now());
        let mut status = self.status.lock();
        (status.running_since, status.scheduled) = (Some(started), false);
        let (this, path) = (self.clone(), config.dir.join(&config.dbfilename));
        Ok(Some(self.writers.spawn_blocking(move || {
            let outcome = write(&this.engine, image, &path);
            let mut status = this.status.lock();
            (status.running_since, status.last_duration) = (None, Some(started.elapsed()));
            status.failed_at = outcome.is_err().then(Instant::now);
            match &outcome {
                Ok(()) => {
                    (status.saved_at, status.changes_saved) = (this.engine.now() / 1000, changes);
                    status.saves += 1;
                    tracing::info!("DB saved on disk, in {}", path.display());
                }
                Err(error) => tracing::error!("cannot save {}: {error}", path.display()),
            }
            outcome
        })))
    }

    /// Starts a backup if one is due.
    pub(crate) async fn tick(self: &Arc<Self>, config: &Config) {
        let status = self.status();
        let age = (self.engine.now() / 1000).saturating_sub(status.saved_at);
        let least_changes = config
            .save
            .iter()
            .filter(|point| age >= point.seconds)
            .map(|point| point.changes)
            .min();
        let resting = status.failed_at.is_some_and(|at| at.elapsed() < RETRY_AFTER_FAILURE);
        let wanted = status.scheduled || (!resting && least_changes.is_some());
        if !wanted || status.running_since.is_some() {
            return;
        }
        if status.scheduled
            || least_changes.is_some_and(|least| self.unsaved_changes() >= least.max(1))
        {
            self.start_on_its_own(config).await;
        }
    }

    async fn start_on_its_own(self: &Arc<Self>, config: &Config) {
        if let Err(error) = self.engine.run(Db::FIRST, |tx| self.start(tx, config)).await {
            tracing::error!("cannot start a backup: {error}");
            self.status.lock().failed_at = Some(Instant::now());
        }
    }

    /// Lets a running backup end, and takes a last one if `save` points or `SHUTDOWN SAVE` ask.
    pub(crate) async fn stop(self: &Arc<Self>, config: &Config, asked_for: Option<bool>) {
        self.writers.close();
        self.writers.wait().await;
        if asked_for.unwrap_or(!config.save.is_empty()) {
            self.start_on_its_own(config).await;
            self.writers.wait().await;
        }
    }
}

/// The old file stays until the new one is whole.
fn write(engine: &Engine, image: Image, path: &Path) -> io::Result<()> {
    replace_by_draft(path, |file| {
        image.write(engine, BufWriter::with_capacity(1 << 20, file))?.flush()
    })?;
    sync_parent(path)
}
