//! `MONITOR`: shows every command to the clients that asked.

use std::{
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use parking_lot::RwLock;

use super::redacted;
use crate::session::{Acl, Client, Flags, Session, dispatch::Call, push::Push};

#[derive(Default)]
pub(crate) struct Monitors(RwLock<Vec<Arc<Client>>>);

impl Monitors {
    pub(crate) fn any(&self) -> bool {
        !self.0.read().is_empty()
    }

    fn show(&self, line: &[u8]) {
        let line = Push::Raw(Bytes::copy_from_slice(line));
        for client in self.0.read().iter() {
            client.push(line.clone());
        }
    }
}

impl Session {
    /// Says whether the client was no monitor yet.
    pub(crate) fn start_monitoring(&self) -> bool {
        let is_new = !std::mem::replace(&mut self.client.state.lock().is_monitor, true);
        if is_new {
            self.shared.observed.monitors.0.write().push(self.client.clone());
            self.shared.touch();
        }
        is_new
    }

    pub(crate) fn stop_monitoring(&self) {
        if std::mem::take(&mut self.client.state.lock().is_monitor) {
            self.shared.observed.monitors.0.write().retain(|client| client.id != self.client.id);
            self.shared.touch();
        }
    }
}

/// What monitors have been told of the command in hand.
#[derive(Default)]
pub(crate) struct Progress {
    in_script: bool,
    /// A script is shown before the commands that it calls, but only once it is sure to run.
    unshown: Vec<u8>,
    /// A blocking command is shown when it blocks, and not again when it ends.
    was_blocked: bool,
}

fn is_script(call: Call<'_>) -> bool {
    call.spec.acl.contains(Acl::SCRIPTING)
}

#[cold]
pub(super) fn before(session: &mut Session, call: Call<'_>) {
    session.trace.monitored.was_blocked = session.blocked.is_some();
    if is_script(call) {
        session.trace.monitored.unshown = line(session, call);
        session.trace.monitored.in_script = true;
    }
}

/// The command will be run again.
#[cold]
pub(super) fn postponed(session: &mut Session, call: Call<'_>) {
    if session.view.is_monitored && session.blocked.is_some() {
        after(session, call);
    }
    session.trace.monitored = Progress::default();
}

pub(super) fn after(session: &mut Session, call: Call<'_>) {
    let progress = &mut session.trace.monitored;
    let mut lines = std::mem::take(&mut progress.unshown);
    if is_script(call) {
        progress.in_script = false;
    } else if !progress.was_blocked
        && !call.spec.row.flags.intersects(Flags::ADMIN | Flags::SKIP_MONITOR)
    {
        lines.extend(line(session, call));
    }
    if !lines.is_empty() {
        session.shared.observed.monitors.show(&lines);
    }
}

fn line(session: &Session, call: Call<'_>) -> Vec<u8> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let peer = &session.client.peer;
    let origin = match peer.address.strip_suffix(":0") {
        _ if session.trace.monitored.in_script => "lua".into(),
        Some(path) if peer.ip.is_none() => format!("unix:{path}"),
        _ => peer.address.clone(),
    };
    let mut line = format!(
        "+{}.{:06} [{} {origin}]",
        now.as_secs(),
        now.subsec_micros(),
        session.db.number().unwrap_or_default()
    )
    .into_bytes();
    for word in redacted(call).iter() {
        line.extend(b" \"");
        for &byte in *word {
            match byte {
                b'\'' => line.push(byte),
                0x07 => line.extend(b"\\a"),
                0x08 => line.extend(b"\\b"),
                _ => line.extend(byte.escape_ascii()),
            }
        }
        line.push(b'"');
    }
    line.extend(b"\r\n");
    line
}
