//! `FAILOVER`: a primary holds its writes until a replica has them all, and then follows it.
//!
//! Its `PSYNC ... FAILOVER` is what promotes that replica, so at no moment do both take writes.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;

use super::{
    GETACK, Host, Replication,
    history::{Address, History, Replica},
};
use crate::{
    engine::{Tx, TxError},
    keyspace::Db,
};

/// Sending makes no news, so the replicas are looked at this often.
const POLL: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(crate) struct FailoverRequest {
    /// Without one, the first replica that has everything takes over.
    pub(crate) target: Option<Address>,
    pub(crate) timeout: Option<Duration>,
    /// At the timeout the target takes over, whatever it lacks.
    pub(crate) force: bool,
}

pub(super) struct Failover {
    /// This server is a replica by now, and has yet to hear that its primary is one.
    pub(super) has_stepped_down: bool,
    ended: CancellationToken,
}

impl FailoverRequest {
    /// The target, or any replica, if it has every change and has been sent all else.
    fn successor(&self, history: &History) -> Option<Address> {
        let is_ready = |replica: &&Replica| {
            self.target.as_ref().is_none_or(|target| *target == replica.address)
                && replica.acknowledged >= Some(history.last_change)
                && replica.sent == history.end()
        };
        history.replicas.iter().find(is_ready).map(|replica| replica.address.clone())
    }
}

impl Replication {
    /// The errors are Redis's. The caller's transaction is exclusive.
    pub(crate) fn start_failover(
        host: Arc<dyn Host>,
        request: FailoverRequest,
    ) -> Result<(), &'static str> {
        let this = host.replication();
        if this.is_failing_over() {
            return Err("FAILOVER already in progress.");
        }
        if this.engine.role.is_following() {
            return Err("FAILOVER is not valid when server is a replica.");
        }
        let history = this.history.lock();
        if history.replicas.is_empty() {
            return Err("FAILOVER requires connected replicas.");
        }
        if request.force && (request.timeout.is_none() || request.target.is_none()) {
            return Err(
                "FAILOVER with force option requires both a timeout and target HOST and IP.",
            );
        }
        if let Some(target) = &request.target {
            match history.replicas.iter().find(|replica| replica.address == *target) {
                None => return Err("FAILOVER target HOST and PORT is not a replica."),
                Some(replica) if !replica.online => {
                    return Err("FAILOVER target replica is not online.");
                }
                Some(_) => {}
            }
        }
        drop(history);
        tracing::info!("Failing over: writes are held until a replica has them all");
        let ended = this.shutdown.child_token();
        *this.failover.lock() = Some(Failover { has_stepped_down: false, ended: ended.clone() });
        host.hold_writes(true);
        let work = step_down(host.clone(), request, ended.clone());
        this.tasks.spawn(ended.run_until_cancelled_owned(work));
        Ok(())
    }

    pub(crate) fn is_failing_over(&self) -> bool {
        self.failover.lock().is_some()
    }

    /// Stays or becomes the primary again. Says whether a failover was in progress.
    pub(crate) fn abort_failover(
        host: &Arc<dyn Host>,
        tx: &mut Tx<'_>,
        reason: &str,
    ) -> Result<bool, TxError> {
        tx.exclusive()?;
        if !host.replication().is_failing_over() {
            return Ok(false);
        }
        tracing::warn!("The failover is aborted: {reason}");
        Self::set_primary(host.clone(), tx, None)?;
        end(&**host);
        Ok(true)
    }

    /// Takes over at the word of our primary. The errors are Redis's.
    pub(crate) fn take_over(
        host: Arc<dyn Host>,
        tx: &mut Tx<'_>,
        id: &[u8],
    ) -> Result<Result<(), &'static str>, TxError> {
        tx.exclusive()?;
        let this = host.replication();
        if !this.engine.role.is_following() {
            return Ok(Err("PSYNC FAILOVER can't be sent to a master."));
        }
        if this.history.lock().id.as_bytes() != id {
            return Ok(Err("PSYNC FAILOVER replid must match my replid."));
        }
        Self::set_primary(host.clone(), tx, None).map(|_| Ok(()))
    }
}

/// Lets writers go on, to be served or to learn that this is a replica.
pub(super) fn end(host: &dyn Host) {
    let failover = host.replication().failover.lock().take();
    if let Some(failover) = failover {
        failover.ended.cancel();
        host.hold_writes(false);
    }
}

async fn step_down(host: Arc<dyn Host>, request: FailoverRequest, ended: CancellationToken) {
    let (this, started, mut asked_at) = (host.replication(), Instant::now(), None);
    while !ended.is_cancelled() {
        let mut news = pin!(this.news.notified());
        news.as_mut().enable();
        let last_change = this.last_change();
        if asked_at.replace(last_change) != Some(last_change) {
            let _found_out_below = this.catch_up_and_add(GETACK);
        }
        let is_late = request.timeout.is_some_and(|timeout| started.elapsed() >= timeout);
        if is_late || request.successor(&this.history.lock()).is_some() {
            let attempt = |tx: &mut Tx<'_>| {
                // A write that was admitted before the pause may still have come in.
                tx.quiesce()?;
                let successor =
                    this.catch_up().ok().and_then(|()| request.successor(&this.history.lock()));
                let forced = request.target.clone().filter(|_| is_late && request.force);
                match successor.or(forced) {
                    _ if ended.is_cancelled() => Ok(true),
                    Some(successor) => {
                        this.failover.lock().iter_mut().for_each(|it| it.has_stepped_down = true);
                        Replication::set_primary(host.clone(), tx, Some(successor))
                    }
                    None if is_late => {
                        Replication::abort_failover(&host, tx, "no replica caught up in time")
                    }
                    None => Ok(false),
                }
            };
            if this.engine.run_in_background(Db::FIRST, attempt).await.unwrap_or(true) {
                return;
            }
        }
        let _timed_out = tokio::time::timeout(POLL, news).await;
    }
}
