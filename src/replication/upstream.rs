//! The replica's side: a thread that connects to the primary, catches up and then follows it.
//!
//! Each step of the stream is run, and added to our own history, under the locks of its keys.
//! Promotions and snapshots quiesce all others, so they always find data and offset in agreement.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::{
    Host, Replication,
    applier::ReplicaApplier,
    backlog::Offset,
    failover, full_sync,
    link::{Link, is_timeout},
    resume::Position,
};
use crate::{
    base::Error,
    engine::{Tx, TxError},
    keyspace::Db,
    rdb::{ReadError, Replayer},
    store::Lsn,
};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(1);
/// After a snapshot that was of no use. Each attempt costs the primary a fork.
const RETRY_AFTER_REFUSING: Duration = Duration::from_secs(30);
const ACK_INTERVAL: Duration = Duration::from_secs(1);
/// Valkey sends its own RDB version, which has field expiry, only to a replica that says this.
const VALKEY_VERSION: &str = "9.1.0";
/// Parts of the errors that `PSYNC ... FAILOVER` gets from a server that has taken over.
const ERRORS_OF_A_PRIMARY: [&str; 4] =
    ["can't be sent to a master", "too many snapshots", "no snapshot can be made", "-IOERR"];

/// The primary that this server is to follow.
pub(super) struct Primary {
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) unwanted: CancellationToken,
    status: Mutex<Status>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Connecting,
    Synchronising,
    Following,
}

#[derive(Clone)]
pub(super) struct Status {
    pub(super) phase: Phase,
    pub(super) heard_at: Instant,
    pub(super) lost_at: Option<Instant>,
    pub(super) last_error: Option<String>,
    /// The connection is to be closed and made again.
    interrupted: bool,
}

impl Primary {
    pub(super) fn new(host: String, port: u16, unwanted: CancellationToken) -> Arc<Self> {
        let (phase, heard_at) = (Phase::Connecting, Instant::now());
        let status =
            Status { phase, heard_at, lost_at: None, last_error: None, interrupted: false };
        Arc::new(Self { host, port, unwanted, status: status.into() })
    }

    pub(super) fn status(&self) -> Status {
        self.status.lock().clone()
    }

    pub(super) fn is_up(&self) -> bool {
        self.status.lock().phase == Phase::Following && !self.unwanted.is_cancelled()
    }

    pub(super) fn hear(&self) {
        self.status.lock().heard_at = Instant::now();
    }

    /// Says whether there was a link to close.
    pub(super) fn interrupt(&self) -> bool {
        let mut status = self.status.lock();
        status.interrupted = status.phase == Phase::Following;
        status.interrupted
    }

    pub(super) fn check_wanted(&self) -> io::Result<()> {
        if self.unwanted.is_cancelled() || std::mem::take(&mut self.status.lock().interrupted) {
            return Err(io::Error::other("the link was closed on request"));
        }
        Ok(())
    }
}

pub(super) struct PrimaryLink {
    pub(super) host: Arc<dyn Host>,
    pub(super) primary: Arc<Primary>,
    pub(super) executor: ReplicaApplier,
    /// `PSYNC ... FAILOVER` has been sent before, and may have been obeyed.
    has_handed_over: bool,
}

impl PrimaryLink {
    pub(super) fn replication(&self) -> &Replication {
        self.host.replication()
    }

    /// Follows the primary for as long as it is wanted. This blocks.
    pub(super) fn run(host: Arc<dyn Host>, primary: Arc<Primary>) {
        let executor = ReplicaApplier::new(host.clone());
        let (mut this, mut pause) = (
            Self { host, primary: primary.clone(), executor, has_handed_over: false },
            FIRST_RETRY,
        );
        loop {
            let Err(error) = this.follow_once();
            if primary.unwanted.is_cancelled() {
                return;
            }
            let (was_up, message) = (primary.is_up(), error.to_string());
            let mut status = primary.status.lock();
            if status.last_error.as_ref() != Some(&message) {
                tracing::warn!(
                    "Cannot follow the primary {}:{}: {message}",
                    primary.host,
                    primary.port
                );
            }
            status.last_error = Some(message);
            status.lost_at = was_up.then(Instant::now).or(status.lost_at);
            drop(status);
            this.enter(Phase::Connecting);
            this.anchor();
            pause = match error {
                ReadError::AtKey { ref cause, .. }
                    if matches!(**cause, ReadError::Unsupported(_)) =>
                {
                    RETRY_AFTER_REFUSING
                }
                ReadError::Unsupported(_) | ReadError::Command { .. } => RETRY_AFTER_REFUSING,
                _ if was_up => FIRST_RETRY,
                _ => (pause * 2).min(LAST_RETRY),
            };
            if Handle::current()
                .block_on(tokio::time::timeout(pause, primary.unwanted.cancelled()))
                .is_ok()
            {
                return;
            }
        }
    }

    fn enter(&self, phase: Phase) {
        self.primary.status.lock().phase = phase;
        self.replication().refresh(&self.host.config());
    }

    fn follow_once(&mut self) -> Result<std::convert::Infallible, ReadError> {
        let mut link = Link::connect(self.primary.clone(), &self.host.config())?;
        self.introduce(&mut link)?;
        let history = self.replication().history.lock();
        let (id, next_byte) = match history.recording {
            true => (history.id.clone(), (history.end() + 1).to_string()),
            false => ("?".into(), "-1".into()),
        };
        drop(history);
        let answer = match self.replication().is_failing_over() {
            true => self.hand_over(&mut link, &id, &next_byte)?,
            false => link.ask(&["PSYNC", &id, &next_byte])?,
        };
        match answer.split(' ').collect::<Vec<_>>()[..] {
            ["+CONTINUE"] if id != "?" => {}
            ["+CONTINUE", new_id] if id != "?" => self.while_wanted(|_| {
                if new_id != id {
                    self.replication().history.lock().rename(new_id.to_owned());
                }
                Ok(())
            })?,
            ["+FULLRESYNC", id, offset] if let Ok(offset @ ..MAX_OFFSET) = offset.parse() => {
                self.enter(Phase::Synchronising);
                full_sync::receive(self, &mut link, id, offset)?;
            }
            _ => return Err(io::Error::other(format!("it answers PSYNC with {answer}")).into()),
        }
        tracing::info!("Following the primary {}:{}", self.primary.host, self.primary.port);
        self.primary.status.lock().last_error = None;
        self.anchor();
        self.enter(Phase::Following);
        self.stream(&mut link)
    }

    /// The last step of a `FAILOVER`. We become the primary again only if the successor is certain
    /// not to be one, which is when it refuses our first request.
    fn hand_over(
        &mut self,
        link: &mut Link,
        id: &str,
        next_byte: &str,
    ) -> Result<String, ReadError> {
        let is_first = !std::mem::replace(&mut self.has_handed_over, true);
        let answer = link.ask(&["PSYNC", id, next_byte, "FAILOVER"])?;
        let is_primary = !answer.starts_with('-')
            || ERRORS_OF_A_PRIMARY.iter().any(|text| answer.contains(*text));
        self.while_wanted(|tx| {
            if is_primary {
                failover::end(&*self.host);
            } else if is_first {
                Replication::abort_failover(&self.host, tx, &answer)?;
            }
            Ok(())
        })?;
        Ok(answer)
    }

    /// Saves the backlog and passes it on. Called between batches.
    fn anchor(&self) {
        let history = &mut *self.replication().history.lock();
        if !self.primary.unwanted.is_cancelled() {
            let _the_journal_has_the_position = self.replication().anchor_followed(history);
        }
    }

    /// Runs `step` in an exclusive transaction, unless this server has been given another role.
    pub(super) fn while_wanted(
        &self,
        mut step: impl FnMut(&mut Tx<'_>) -> Result<(), TxError>,
    ) -> Result<(), ReadError> {
        let outcome = self.replication().engine.run_blocking(Db::FIRST, |tx| {
            tx.quiesce()?;
            if self.primary.unwanted.is_cancelled() { Ok(()) } else { step(tx) }
        });
        outcome.map_err(Error::from)?;
        Ok(self.primary.check_wanted()?)
    }

    fn introduce(&self, link: &mut Link) -> io::Result<()> {
        let config = self.host.config();
        if let Some(pairing) = self.host.pairing() {
            link.insist(&["REPLCONF", "cluster", &pairing])?;
        }
        let own_port = if config.replicates_over_tls() && config.tls_port != 0 {
            config.tls_port
        } else {
            config.port
        };
        let port = Some(config.replica_announce_port).filter(|&port| port != 0).unwrap_or(own_port);
        // A primary may refuse any of these; what matters shows in its answer to PSYNC.
        link.ask(&["REPLCONF", "listening-port", &port.to_string()])?;
        if let Some(address) = &config.replica_announce_ip {
            link.ask(&["REPLCONF", "ip-address", address])?;
        }
        link.ask(&["REPLCONF", "capa", "eof", "capa", "psync2", "capa", "seawall"])?;
        link.ask(&["REPLCONF", "version", VALKEY_VERSION]).map(drop)
    }

    fn stream(&mut self, link: &mut Link) -> Result<std::convert::Infallible, ReadError> {
        let host = self.host.clone();
        let replication = host.replication();
        let mut replayer = Replayer::new(replication.history.lock().db);
        let (mut on_disk, mut acknowledged_at) = (OnDisk::default(), None::<Instant>);
        link.stop_waiting_in_reads();
        loop {
            let offset = replication.history.lock().end();
            let asked = std::mem::take(&mut self.executor.asked_to_acknowledge);
            let advanced = on_disk.update(replication, offset);
            if asked || advanced || acknowledged_at.is_none_or(|at| at.elapsed() >= ACK_INTERVAL) {
                let (offset, synced) =
                    (offset.to_string(), on_disk.offset.map(|offset| offset.to_string()));
                let synced = synced.iter().flat_map(|synced| ["FACK", synced]);
                link.send(
                    &["REPLCONF", "ACK", &offset].into_iter().chain(synced).collect::<Vec<_>>(),
                )?;
                acknowledged_at = Some(Instant::now());
            }
            match replayer.fill(&mut link.0) {
                Ok(true) if !replayer.is_ready() => {}
                Ok(true) => self.apply(&mut replayer)?,
                Ok(false) => return Err(io::Error::other("it closed the connection").into()),
                Err(ReadError::Io(error)) if is_timeout(&error) => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn apply(&mut self, replayer: &mut Replayer) -> Result<(), ReadError> {
        let (replication, mut fatal) = (self.host.replication(), None);
        let is_wanted = || !self.primary.unwanted.is_cancelled();
        Handle::current().block_on(replication.engine.run(Db::FIRST, |tx| {
            replayer.prepare(tx, &self.executor)?;
            while fatal.is_none() && replayer.lock_step(tx, &self.executor)? && is_wanted() {
                let (wire, db) =
                    replayer.run_step(tx, &mut self.executor, |failure| match failure {
                        ReadError::Command { .. } => replication.note_failed_command(&failure),
                        failure => fatal = Some(failure),
                    });
                let history = &mut *replication.history.lock();
                // A step with no keys holds no lock, so the role may have changed meanwhile.
                if !is_wanted() {
                    break;
                } else if fatal.is_some() {
                    replication.abandon(history);
                } else {
                    history.backlog.append(wire);
                    history.db = db;
                    let offset = history.end();
                    tx.record_position(|| Position { id: history.id.clone(), offset, db }.encode());
                }
            }
            Ok(())
        }))?;
        self.anchor();
        fatal.map_or(Ok(self.primary.check_wanted()?), Err)
    }
}

impl Replication {
    /// As in Redis, the rest still runs. The log has the first, and then ever fewer.
    fn note_failed_command(&self, failure: &ReadError) {
        let count = self.counts.failed_commands.fetch_add(1, Relaxed) + 1;
        if count.is_power_of_two() {
            tracing::error!(
                "This replica now differs from its primary ({count} so far): {failure}"
            );
        }
    }
}

const MAX_OFFSET: Offset = i64::MAX as Offset;

/// How much of the stream would survive a power cut, for `WAITAOF`.
#[derive(Default)]
struct OnDisk {
    offset: Option<Offset>,
    /// A later offset, and the place in the journal that it waits for.
    next: Option<(Offset, Lsn)>,
}

impl OnDisk {
    /// Says whether it advanced.
    fn update(&mut self, replication: &Replication, applied: Offset) -> bool {
        let Some((appended, synced)) = replication.engine.journal_positions() else { return false };
        let (offset, needed) = *self.next.get_or_insert((applied, appended));
        let reached = if appended <= synced {
            applied
        } else if needed <= synced {
            offset
        } else {
            return false;
        };
        self.next = None;
        self.offset.replace(reached) != Some(reached)
    }
}
