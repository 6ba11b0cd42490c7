//! `CLIENT PAUSE`: holds back all commands, or those that write, for a while.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use super::{CommandError, Flags, Next, Outcome, Role, Session, table::Spec};
use crate::resp::Reply;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Paused {
    Writes,
    All,
}

#[derive(Default)]
pub(crate) struct Pause(watch::Sender<Option<(Paused, Instant)>>);

impl Pause {
    fn current(&self) -> Option<(Paused, Instant)> {
        self.0.borrow().filter(|(_, end)| *end > Instant::now())
    }

    pub(crate) fn is_on(&self) -> bool {
        self.current().is_some()
    }

    /// A pause in force only gets longer and stricter. Call `Shared::touch` afterwards.
    pub(crate) fn start(&self, what: Paused, length: Duration) {
        let end = Instant::now() + length.min(Duration::from_secs(u32::MAX.into()));
        let (earlier, earlier_end) = self.current().unwrap_or((what, end));
        self.0.send_replace(Some((what.max(earlier), end.max(earlier_end))));
    }

    pub(crate) fn end(&self) {
        self.0.send_replace(None);
    }
}

/// Asks to wait if a pause holds this command back.
#[cold]
pub(crate) fn hold(session: &mut Session, spec: &Spec) -> Outcome {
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
