//! Commands about the connection itself.

use super::{
    Acl, Args, Arity::*, Command, Family, Flags, Next, Outcome, Session, database::db_argument,
};
use crate::{engine::Tx, resp::Reply};

const ANY_TIME: &[Flags] = &[Flags::LOADING, Flags::STALE, Flags::FAST];

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("connection", Acl::CONNECTION, &[
    Command::new("echo", Exactly(2), echo).flags(ANY_TIME)
        .docs("1.0.0", "O(1)", "message", "Answers with the message."),
    Command::session("ping", AtLeast(1), ping).fast()
        .docs("1.0.0", "O(1)", "[message]", "Answers PONG, or with the message."),
    Command::session("quit", AtLeast(1), quit).flags(ANY_TIME)
        .flags(&[Flags::NOSCRIPT, Flags::NO_AUTH, Flags::ALLOW_BUSY])
        .docs("1.0.0", "O(1)", "", "Closes the connection."),
    Command::session("select", Exactly(2), select).flags(ANY_TIME)
        .docs("1.0.0", "O(1)", "index", "Chooses the database for later commands."),
]);

fn echo(_: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply.bulk(args.bytes()?);
    Ok(())
}

fn ping(_: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    match args.rest() {
        [] => reply.status("PONG"),
        [message] => reply.bulk(message),
        _ => return Err(args.wrong_arity()),
    }
    Ok(())
}

fn quit(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    session.next = Some(Next::Close);
    reply.ok();
    Ok(())
}

fn select(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    session.db = db_argument(tx, &mut args)?;
    tx.db = session.db;
    reply.ok();
    Ok(())
}
