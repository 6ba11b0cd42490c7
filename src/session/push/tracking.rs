//! One client's side of tracking: which of its reads are entered in the tracker.

use crate::{
    base::Millis,
    session::{Flags, Session, dispatch::Call},
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    AllReads,
    OptIn,
    OptOut,
    Broadcast,
}

/// What a connection needs to know of its own tracking without a lock.
#[derive(Clone, Copy)]
pub(crate) struct Tracking {
    pub(crate) mode: Mode,
    /// CLIENT CACHING has made an exception of the next command or transaction.
    pub(crate) is_excepted: bool,
    /// The id of the client that gets the invalidations, or 0.
    pub(crate) redirect: u64,
}

impl Tracking {
    pub(crate) fn is_broadcast(self) -> bool {
        self.mode == Mode::Broadcast
    }

    /// A client's own command has run, outside any queue.
    pub(crate) fn after(&mut self, call: Call<'_>) {
        self.is_excepted &= call.spec.name.starts_with("client|");
    }
}

/// Enters the keys of a command that is about to read them.
///
/// Doing so first leaves no gap for a change to slip through. A change that comes in between is
/// reported though the reply has it, but after that reply, and so costs the client only a miss.
pub(crate) fn before_run(session: &Session, tracking: Tracking, call: Call<'_>) {
    let is_wanted = match tracking.mode {
        Mode::AllReads | Mode::OptOut => !tracking.is_excepted,
        Mode::OptIn => tracking.is_excepted,
        Mode::Broadcast => false,
    };
    // Scripts are tracked by the commands that they call.
    let row = call.spec.row;
    if is_wanted && row.flags.contains(Flags::READONLY) && call.spec.group != "scripting" {
        let hub = &session.shared.hub;
        let mut tracker = hub.tracker.lock();
        for key in row.keys_in(call.words) {
            let engine = &session.shared.engine;
            let due = engine
                .answer_lifetime(session.db, key)
                .map(|it| engine.now() + it.as_millis() as Millis);
            tracker.remember(key, session.client.id, due);
        }
        tracker.trim(hub.settings.load().max_tracked_keys);
    }
}

pub(crate) fn stop(session: &mut Session) {
    if session.tracking.take().is_some() {
        let shared = &session.shared;
        shared.hub.change_tracker(&shared.engine, |tracker| tracker.unfollow(session.client.id));
    }
}
