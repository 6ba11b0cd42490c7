//! `MONITOR`.

use super::ADMIN;
use crate::{
    engine::Tx,
    resp::Reply,
    session::{Args, Arity, Command, CommandError, Outcome, Session},
};

pub(in crate::command) const ROW: Command = Command::session("monitor", Arity::Exactly(1), monitor)
    .flags(ADMIN)
    .docs("1.0.0", "", "", "Streams every command that the server runs.");

fn monitor(session: &mut Session, tx: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    if tx.is_nested() {
        return Err(CommandError::err("MONITOR isn't allowed for DENY BLOCKING client"));
    }
    if session.start_monitoring() {
        reply.ok();
    }
    Ok(())
}
