//! The promise that nothing is shown before it is journalled, and the thread that syncs the journal.

use std::time::{Duration, Instant};

use super::Storage;
use crate::{
    base::{Error, ErrorKind},
    engine::{Engine, Fsync, closed},
    store::Lsn,
};

const SYNC_INTERVAL: Duration = Duration::from_secs(1);

impl Storage {
    /// Whether [`await_durable`](Self::await_durable) would find nothing to do.
    #[inline]
    pub(super) fn is_durable_so_far(&self, fsync: impl FnOnce() -> Fsync) -> bool {
        let end = self.journal.appended();
        self.journal.synced() >= end || self.journal.written() >= end && fsync() != Fsync::Always
    }

    #[inline]
    pub(super) async fn await_durable(&self, fsync: impl FnOnce() -> Fsync) -> Result<(), Error> {
        let end = self.journal.appended();
        if self.journal.synced() >= end {
            return Ok(());
        }
        if fsync() == Fsync::Always {
            return self.sync_through(end).await;
        }
        self.journal.write_through(end)
    }

    pub(super) async fn sync_through(&self, end: Lsn) -> Result<(), Error> {
        let mut last_sync = self.last_sync.subscribe();
        // An earlier failure may pass, but after the close no sync will come.
        let mut failure =
            last_sync.borrow().clone().err().filter(|it| it.kind() == ErrorKind::Closed);
        while self.journal.synced() < end {
            failure.map_or(Ok(()), Err)?;
            self.syncer_bell.ring();
            // The sender lives as long as `self`.
            let _ = last_sync.changed().await;
            failure = last_sync.borrow_and_update().clone().err();
        }
        Ok(())
    }

    /// The last sync, for the transactions that committed after the syncer had stopped.
    pub(in crate::engine) fn close_journal(&self) -> Result<(), Error> {
        let synced = self.journal.sync().and_then(|()| self.journal.write_sync_marker());
        let _previous = self.last_sync.send_replace(Err(closed()));
        synced
    }
}

pub(in crate::engine) fn run_syncer(engine: &Engine) {
    let Some(storage) = &engine.storage else { return };
    let sync = || {
        let outcome = storage.journal.sync();
        if outcome.is_err() {
            engine.review_disk();
        }
        let _previous = storage.last_sync.send_replace(outcome);
    };
    let mut due = Instant::now() + SYNC_INTERVAL;
    while storage.syncer_bell.sleep(due.saturating_duration_since(Instant::now()), &engine.stop) {
        let started = Instant::now();
        if engine.limits().fsync != Fsync::Never || storage.last_sync.receiver_count() > 0 {
            sync();
        }
        if started >= due {
            due = started + SYNC_INTERVAL;
            // The journal keeps a failure, for the next review.
            let _ = storage.journal.write_sync_marker();
        }
    }
    sync();
}
