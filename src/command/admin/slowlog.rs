//! `SLOWLOG`: the latest commands that took long.

use super::SCRIPTABLE_ADMIN;
use crate::{
    command::help,
    engine::Tx,
    resp::Reply,
    session::{Args, Arity::*, Command, Outcome, Session},
};

#[rustfmt::skip]
pub(in crate::command) const ROW: Command = Command::container("slowlog", &[
    Command::session("get", AtLeast(2), get).flags(SCRIPTABLE_ADMIN)
        .docs("2.2.12", "O(N)", "[count]", "Shows the newest entries: 10 by default, all for -1."),
    Command::session("len", Exactly(2), len).flags(SCRIPTABLE_ADMIN)
        .docs("2.2.12", "O(1)", "", "Counts the entries."),
    Command::session("reset", Exactly(2), reset).flags(SCRIPTABLE_ADMIN)
        .docs("2.2.12", "O(N)", "", "Removes all entries."),
    help::ROW,
]).docs("2.2.12", "", "", "Shows commands that took long.");

fn get(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let count = match args.len() {
        0 => 10,
        1 => args.int_in(-1.., "count should be greater than or equal to -1")?,
        _ => return Err(args.unknown_subcommand()),
    };
    let log = session.shared.observed.slowlog.lock();
    let entries = log.entries.iter().take(count.try_into().unwrap_or(usize::MAX));
    reply.array(entries.len());
    for (entry, id) in entries.zip((0..log.ever_added).rev()) {
        reply.array(6);
        reply.count(id);
        reply.int(entry.unix_seconds as i64);
        reply.int(entry.micros as i64);
        reply.bulks(&entry.words);
        reply.bulk(&entry.address);
        reply.bulk(&entry.client_name);
    }
    Ok(())
}

fn len(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.count(session.shared.observed.slowlog.lock().entries.len());
    Ok(())
}

fn reset(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    session.shared.observed.slowlog.lock().entries.clear();
    reply.ok();
    Ok(())
}
