//! `CLIENT PAUSE`: holds back all commands, or those that write, for a while.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use super::{CommandError, Flags, Next, Outcome, Role, Session, Shared, table::Spec};
use crate::resp::Reply;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Paused {
    Writes,
    All,
}

#[derive(Default)]
pub(crate) struct Pause(watch::Sender<Reasons>);

#[derive(Clone, Copy, Default)]
pub(crate) struct Reasons {
    by_client: Option<(Paused, Instant)>,
    /// A `FAILOVER` holds writes until it ends.
    pub(super) for_failover: bool,
}

/// No pause is longer, so that its end can be computed.
const LONGEST: Duration = Duration::from_secs(u32::MAX as u64);

impl Reasons {
    fn by_client(&self) -> Option<(Paused, Instant)> {
        self.by_client.filter(|(_, end)| *end > Instant::now())
    }

    fn failover(&self) -> Option<(Paused, Instant)> {
        self.for_failover.then(|| (Paused::Writes, Instant::now() + LONGEST))
    }

    /// A pause in force only gets longer and stricter.
    pub(crate) fn start(&mut self, what: Paused, length: Duration) {
        let end = Instant::now() + length.min(LONGEST);
        let (earlier, earlier_end) = self.by_client().unwrap_or((what, end));
        self.by_client = Some((what.max(earlier), end.max(earlier_end)));
    }

    pub(crate) fn end(&mut self) {
        self.by_client = None;
    }
}

impl Pause {
    fn current(&self) -> Option<(Paused, Instant)> {
        let reasons = self.0.borrow();
        reasons.by_client().or_else(|| reasons.failover())
    }

    pub(crate) fn is_on(&self) -> bool {
        self.current().is_some()
    }
}

impl Shared {
    /// Changes the pause of clients, and with it that of expiry and eviction.
    pub(crate) fn change_pause(&self, change: impl FnOnce(&mut Reasons)) {
        self.pause.0.send_modify(|reasons| {
            change(reasons);
            let end = reasons.failover().or_else(|| reasons.by_client()).map(|(_, end)| end);
            let left =
                end.map(|end| end.saturating_duration_since(Instant::now()).as_millis() as u64);
            self.engine.role.pause_until(left.map_or(0, |left| self.engine.now() + left));
        });
        self.touch();
    }
}

/// Asks to wait if a pause holds this command back.
#[cold]
pub(crate) fn hold(session: &mut Session, spec: &Spec) -> Outcome {
    // A paused replica must go on promising, or its primary would stop too.
    if spec.name.starts_with("sw.node") {
        return Ok(());
    }
    // Only a script knows whether it writes, so it asks for itself, as EXEC does.
    hold_if(session, may_write(spec) && !spec.runs_script())
}

/// As far as the command's row tells.
pub(crate) fn may_write(spec: &Spec) -> bool {
    spec.row.flags.intersects(Flags::WRITE | Flags::MAY_REPLICATE) || spec.name == "pfcount"
}

/// Asks to wait if everything is paused, or if writes are and this `may_write`.
#[cold]
pub(crate) fn hold_if(session: &mut Session, may_write: bool) -> Outcome {
    let mut changes = session.shared.pause.0.subscribe();
    let Some((what, end)) = session.shared.pause.current() else {
        session.view.is_paused = false;
        return Ok(());
    };
    let is_replica = session.client.state.lock().role == Role::Replica;
    if is_replica || what == Paused::Writes && !may_write {
        return Ok(());
    }
    let held_back = Arc::new(());
    session.client.state.lock().held_back = Arc::downgrade(&held_back);
    let over = async move {
        timeout_at(end, changes.changed()).await.ok();
        drop(held_back);
        Reply::default()
    };
    session.next = Some(Next::Await(over.boxed()));
    Err(CommandError::Wait)
}
