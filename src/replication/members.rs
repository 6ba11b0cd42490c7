//! What a cluster needs of replication: how far its members and moves are, and a replica at rest.

use std::sync::Arc;

use super::{Host, Offset, Purpose, Replication, Safety, history::History};
use crate::engine::{Mode, Tx, TxError};

impl Replication {
    /// From now on only the replicas with these runs count for `WAIT`.
    pub(crate) fn set_successors(&self, runs: Vec<String>) {
        if self.history.lock().successors.replace(runs.clone()) != Some(runs) {
            self.news.notify_waiters();
        }
    }

    /// How far the link with this purpose has confirmed the stream, once it has its snapshot.
    pub(crate) fn acknowledged(&self, purpose: &Purpose) -> Option<Offset> {
        let history = self.history.lock();
        history.replicas.iter().find(|replica| replica.purpose == *purpose)?.acknowledged
    }

    /// Resolves when that link has confirmed every change so far, or with false when it is gone.
    pub(crate) async fn deliver_to(&self, purpose: &Purpose) -> bool {
        let offset = self.last_change();
        self.until_acknowledged(|| self.acknowledged(purpose).is_none_or(|it| it >= offset)).await;
        self.acknowledged(purpose) >= Some(offset)
    }

    /// Resolves when a failover could lose no change so far, or this is no longer a primary.
    pub(crate) async fn deliver_to_successors(&self) {
        if self.history.lock().successors.as_ref().is_some_and(|runs| !runs.is_empty()) {
            let offset = self.last_change();
            let has_all = |history: &History| {
                history.confirmations(offset, Safety::Received)
                    >= history.successors.as_ref().map_or(0, Vec::len)
            };
            self.until_acknowledged(|| has_all(&self.history.lock())).await;
        }
    }

    /// Ends the links of the moves that are over. They are sent nothing that is changed after this.
    pub(crate) fn end_moves(&self, is_running: impl Fn(&str) -> bool) {
        let is_over = |purpose: &Purpose| matches!(purpose, Purpose::Move(id) if !is_running(id));
        self.history.lock().disconnect(|replica| is_over(&replica.purpose));
    }

    /// How far the data is in its history: 0 without one, and `None` while it is incomplete.
    pub(crate) fn position(&self) -> Option<Offset> {
        let history = self.history.lock();
        let is_whole = !self.engine.role.mode().contains(Mode::LOADING);
        is_whole.then(|| if history.recording { history.end() + 1 } else { 0 })
    }

    /// Has a replica take and confirm nothing more, until [`set_primary`](Self::set_primary). One
    /// that is loading a snapshot goes on, and the answer is false.
    pub(crate) fn suspend(host: &Arc<dyn Host>, tx: &mut Tx<'_>) -> Result<bool, TxError> {
        tx.quiesce()?;
        if tx.engine().role.mode().contains(Mode::LOADING) {
            return Ok(false);
        }
        host.replication().primary().inspect(|primary| primary.unwanted.cancel());
        host.replication().refresh(&host.config());
        Ok(true)
    }
}
