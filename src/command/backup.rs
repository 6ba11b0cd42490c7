//! `SAVE` and its relatives.

use futures_util::FutureExt;

use crate::{
    engine::Tx,
    resp::Reply,
    session::{Acl, Args, Arity::*, Command, CommandError, Family, Flags, Next, Outcome, Session},
};

const ADMIN: Flags = Flags::ADMIN.union(Flags::NOSCRIPT);

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("server", Acl::empty(), &[
    Command::session("bgsave", AtLeast(1), bgsave).flags(&[ADMIN])
        .docs("1.0.0", "O(1)", "[SCHEDULE]", "Starts writing an RDB file of this moment."),
    Command::session("lastsave", Exactly(1), lastsave).flags(&[Flags::LOADING, Flags::STALE]).fast().acl(Acl::ADMIN.union(Acl::DANGEROUS))
        .docs("1.0.0", "O(1)", "", "Gives the Unix time at which the last RDB file was written."),
    Command::session("save", Exactly(1), save).flags(&[ADMIN, Flags::NO_MULTI])
        .docs("1.0.0", "O(N) in the number of keys", "", "Writes an RDB file of this moment. Other clients are served meanwhile."),
]);

fn already_running() -> CommandError {
    CommandError::err("Background save already in progress")
}

fn save(session: &mut Session, tx: &mut Tx, _: Args, _: &mut Reply) -> Outcome {
    let shared = &session.shared;
    let writing = shared.backups.start(tx, &shared.config.load())?.ok_or_else(already_running)?;
    let answer = writing.map(|outcome| {
        let mut reply = Reply::default();
        match outcome.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(format!("ERR the save failed: {error}")),
        }
        reply
    });
    session.next = Some(Next::Await(answer.boxed()));
    Ok(())
}

fn bgsave(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (shared, may_wait) = (&session.shared, args.eat("schedule"));
    args.end()?;
    // A transaction is saved whole or not at all, so its backup starts after it.
    if !tx.is_nested() && shared.backups.start(tx, &shared.config.load())?.is_some() {
        reply.status("Background saving started");
    } else if may_wait || tx.is_nested() {
        shared.backups.schedule();
        reply.status("Background saving scheduled");
    } else {
        return Err(already_running());
    }
    Ok(())
}

fn lastsave(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.int(session.shared.backups.status().saved_at.cast_signed());
    Ok(())
}
