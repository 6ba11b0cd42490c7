//! `MONITOR`: shows every command to the clients that asked.

use std::{
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use parking_lot::RwLock;

use super::redacted;
use crate::{
    command::{
        Acl, Args, Arity, Client, Command, CommandError, Flags, Outcome, Session, admin::ADMIN,
        dispatch::Call, push::Push,
    },
    engine::Tx,
    resp::Reply,
};

pub(in crate::command) const ROW: Command = Command::session("monitor", Arity::Exactly(1), monitor)
    .flags(ADMIN)
    .docs("1.0.0", "", "", "Streams every command that the server runs.");

#[derive(Default)]
pub(in crate::command) struct Monitors(RwLock<Vec<Arc<Client>>>);

impl Monitors {
    pub(in crate::command) fn any(&self) -> bool {
        !self.0.read().is_empty()
    }

    fn show(&self, line: &[u8]) {
        let line = Push::Raw(Bytes::copy_from_slice(line));
        for client in self.0.read().iter() {
            client.push(line.clone());
        }
    }
}

fn monitor(session: &mut Session, tx: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    if tx.is_nested() {
        return Err(CommandError::err("MONITOR isn't allowed for DENY BLOCKING client"));
    }
    if !std::mem::replace(&mut session.client.state.lock().is_monitor, true) {
        reply.ok();
        session.shared.observed.monitors.0.write().push(session.client.clone());
        session.shared.touch();
    }
    Ok(())
}

impl Session {
    pub(in crate::command) fn stop_monitoring(&self) {
        if std::mem::take(&mut self.client.state.lock().is_monitor) {
            self.shared.observed.monitors.0.write().retain(|client| client.id != self.client.id);
            self.shared.touch();
        }
    }
}

/// A script is shown before the commands that it calls, but only once it is sure to run.
#[derive(Default)]
pub(super) struct Script {
    is_running: bool,
    unshown: Vec<u8>,
}

fn is_script(call: Call<'_>) -> bool {
    call.spec.acl.contains(Acl::SCRIPTING)
}

#[cold]
pub(super) fn before(session: &mut Session, call: Call<'_>) {
    if is_script(call) {
        session.trace.script = Script::default();
        session.trace.script = Script { is_running: true, unshown: line(session, call) };
    }
}

pub(super) fn after(session: &mut Session, call: Call<'_>) {
    let mut lines = std::mem::take(&mut session.trace.script.unshown);
    if is_script(call) {
        session.trace.script.is_running = false;
    } else if !call.spec.row.flags.intersects(Flags::ADMIN | Flags::SKIP_MONITOR) {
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
        _ if session.trace.script.is_running => "lua".into(),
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
