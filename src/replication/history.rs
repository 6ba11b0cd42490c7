//! The stream of changes that this server has made or followed, and the replicas that read it.

use std::{
    task::Waker,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    backlog::{Backlog, Offset},
    translate::Translator,
};
use crate::{config::OutputLimit, engine::EffectSink};

pub(super) struct History {
    /// Two servers with the same id and offset hold the same owned keys.
    pub(super) id: String,
    /// The id that it went by before a promotion, and the offset up to which that holds.
    pub(super) former: Option<(String, Offset)>,
    /// Until a first replica comes nothing is recorded, and the id promises nothing.
    pub(super) recording: bool,
    pub(super) backlog: Backlog,
    /// Where the last change ends. Pings may follow it.
    pub(super) last_change: Offset,
    pub(super) translator: Translator,
    pub(super) replicas: Vec<Replica>,
    /// How much is kept for replicas that may come back.
    pub(super) kept_bytes: u64,
    /// How far a replica may fall behind.
    pub(super) limit: OutputLimit,
}

pub(super) struct Replica {
    pub(super) client: u64,
    pub(super) address: (String, u16),
    /// It has all of its snapshot.
    pub(super) online: bool,
    pub(super) sent: Offset,
    pub(super) acknowledged: Option<Offset>,
    pub(super) synced_to_disk: Option<Offset>,
    pub(super) heard_at: Instant,
    over_soft_limit_since: Option<Instant>,
    /// Its sender, while that has nothing to send.
    pub(super) waker: Option<Waker>,
    dropped: CancellationToken,
}

impl Replica {
    pub(super) fn new(
        client: u64,
        address: (String, u16),
        sent: Offset,
        dropped: CancellationToken,
    ) -> Self {
        let (acknowledged, synced_to_disk, over_soft_limit_since, waker) = Default::default();
        let (online, heard_at) = (false, Instant::now());
        Self {
            client,
            address,
            online,
            sent,
            acknowledged,
            synced_to_disk,
            heard_at,
            over_soft_limit_since,
            waker,
            dropped,
        }
    }

    fn give_up(&self, reason: &str) {
        tracing::warn!("Dropping the replica {}:{}: {reason}", self.address.0, self.address.1);
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}

/// Forty hexadecimal digits, as Redis names a history or a run.
pub(crate) fn random_id() -> String {
    std::iter::repeat_with(|| fastrand::digit(16)).take(40).collect()
}

impl History {
    pub(super) fn new() -> Self {
        let (former, backlog, translator, replicas, limit) = Default::default();
        Self {
            id: random_id(),
            former,
            recording: false,
            backlog,
            last_change: 0,
            translator,
            replicas,
            kept_bytes: 0,
            limit,
        }
    }

    pub(super) fn end(&self) -> Offset {
        self.backlog.end()
    }

    pub(super) fn replica(&mut self, client: u64) -> Option<&mut Replica> {
        self.replicas.iter_mut().find(|replica| replica.client == client)
    }

    /// Whether a replica that has `id` up to `offset` can go on from there.
    pub(super) fn continues(&self, id: &[u8], offset: Offset) -> bool {
        let was_ours = self
            .former
            .as_ref()
            .is_some_and(|(former, end)| id == former.as_bytes() && offset <= *end);
        self.recording
            && (id == self.id.as_bytes() || was_ours)
            && (self.backlog.start()..=self.end()).contains(&offset)
    }

    /// Goes on under a new id. Replicas learn it by reconnecting, and then continue.
    pub(super) fn rename(&mut self, id: String) {
        let former = std::mem::replace(&mut self.id, id);
        self.former = self.recording.then_some((former, self.end()));
        self.replicas.clear();
    }

    /// Breaks with all that came before.
    pub(super) fn restart(&mut self, id: String, offset: Offset) {
        (self.id, self.former, self.last_change) = (id, None, offset);
        self.backlog = Backlog::starting_at(offset);
        self.translator.db = None;
        self.replicas.clear();
    }

    /// Stops recording, so that only a full synchronisation can follow.
    pub(super) fn abandon(&mut self) {
        self.restart(random_id(), self.end());
        self.recording = false;
    }

    pub(super) fn append(&mut self, bytes: &[u8]) {
        let grew = self.backlog.append(bytes);
        self.after_appending(grew);
    }

    #[inline]
    fn after_appending(&mut self, grew: bool) {
        if grew {
            self.trim();
        }
        self.replicas.iter_mut().filter_map(|replica| replica.waker.take()).for_each(Waker::wake);
    }

    /// Drops the replicas that are too far behind, and frees what no other needs.
    pub(super) fn trim(&mut self) {
        let (end, limit) = (self.end(), self.limit);
        self.replicas.retain_mut(|replica| {
            let behind = end - replica.sent;
            let since = &mut replica.over_soft_limit_since;
            *since = (limit.soft > 0 && behind > limit.soft).then(|| since.unwrap_or_else(Instant::now));
            let too_long = since.is_some_and(|since| since.elapsed().as_secs() > limit.soft_seconds);
            if behind > limit.hard || too_long {
                replica.give_up(&format!(
                    "it is {behind} bytes behind; see client-output-buffer-limit and repl-backlog-size"
                ));
            }
            behind <= limit.hard && !too_long
        });
        let needed = self.replicas.iter().map(|replica| replica.sent).min().unwrap_or(end);
        self.backlog.discard_before(needed.min(end.saturating_sub(self.kept_bytes)));
    }

    pub(super) fn drop_silent_replicas(&mut self, timeout: Duration) {
        // One that came with SYNC never acknowledges anything.
        let silent = |replica: &mut Replica| {
            replica.acknowledged.is_some() && replica.heard_at.elapsed() > timeout
        };
        self.replicas.extract_if(.., silent).for_each(|replica| replica.give_up("it timed out"));
    }
}

impl EffectSink for Mutex<History> {
    fn take(&self, effects: &[u8]) {
        let history = &mut *self.lock();
        let backlog = &mut history.backlog;
        let grew = match history.translator.translate(effects) {
            Ok((commands, false)) => backlog.append(commands),
            Ok((commands, true)) => {
                backlog.append(b"*1\r\n$5\r\nMULTI\r\n")
                    | backlog.append(commands)
                    | backlog.append(b"*1\r\n$4\r\nEXEC\r\n")
            }
            Err(reason) => {
                tracing::warn!("Replicas must synchronise afresh: {reason}");
                return history.restart(random_id(), history.end());
            }
        };
        history.last_change = history.end();
        history.after_appending(grew);
    }
}
