//! The channels and patterns to which one client subscribes.

use indexmap::IndexSet;

use super::{
    Scope,
    Scope::{Channel, Pattern, Shard},
};
use crate::{
    resp::Reply,
    session::{CommandError, Flags, Outcome, Session, dispatch::Call},
};

/// Roughly what a subscription takes, beside two copies of its name.
pub(crate) const OVERHEAD_BYTES: usize = 256;

/// One client's.
#[derive(Default)]
pub(crate) struct Subscriptions {
    pub(crate) names: [IndexSet<Box<[u8]>>; 3],
    pub(crate) bytes: usize,
}

impl Subscriptions {
    #[inline]
    pub(crate) fn any(&self) -> bool {
        self.bytes > 0
    }

    /// Of channels, patterns and shard channels.
    pub(crate) fn counts(&self) -> [usize; 3] {
        self.names.each_ref().map(IndexSet::len)
    }

    fn count(&self, scope: Scope) -> usize {
        self.names[scope as usize].len()
    }

    pub(crate) fn confirm(
        &self,
        command: &str,
        scope: Scope,
        name: Option<&[u8]>,
        reply: &mut Reply,
    ) {
        reply.push(3);
        reply.bulk(command);
        reply.bulk_or_null(name);
        reply.count(if scope == Shard {
            self.count(Shard)
        } else {
            self.count(Channel) + self.count(Pattern)
        });
    }
}

pub(crate) fn size(name: &[u8]) -> usize {
    2 * name.len() + OVERHEAD_BYTES
}

/// Under RESP2 a reply could not be told from a message, so a subscriber may do little else.
pub(crate) fn admit_subscriber(call: Call<'_>) -> Outcome {
    let name = call.spec.name.as_str();
    if call.spec.row.flags.contains(Flags::PUSHES) || matches!(name, "ping" | "quit" | "reset") {
        return Ok(());
    }
    Err(CommandError::err(format!(
        "Can't execute '{name}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context"
    )))
}

pub(crate) fn remove(session: &mut Session, scope: Scope, name: &[u8]) {
    let own = &mut session.subscriptions;
    if own.names[scope as usize].swap_remove(name) {
        own.bytes -= size(name);
        let mut broker = session.shared.hub.broker.lock();
        broker.remove(scope, name, &session.client);
        broker.clients -= usize::from(!own.any());
    }
}

pub(crate) fn remove_all(session: &mut Session) {
    for scope in [Channel, Pattern, Shard] {
        while let Some(name) = session.subscriptions.names[scope as usize].last().cloned() {
            remove(session, scope, &name);
        }
    }
}
