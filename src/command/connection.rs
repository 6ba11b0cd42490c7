//! Commands about the connection itself.

use super::{
    admin::{REDIS_VERSION, client},
    database::db_argument,
};
use crate::{
    engine::Tx,
    resp::{Protocol, Reply},
    session::{
        Acl, Args, Arity::*, Command, CommandError, Family, Flags, Next, Outcome, Session, acl,
    },
};

const ANY_TIME: &[Flags] = &[Flags::LOADING, Flags::STALE, Flags::FAST];
const BEFORE_LOGIN: &[Flags] = &[Flags::NOSCRIPT, Flags::NO_AUTH, Flags::ALLOW_BUSY];

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("connection", Acl::CONNECTION, &[
    Command::session("auth", AtLeast(2), auth).flags(ANY_TIME).flags(BEFORE_LOGIN)
        .docs("1.0.0", "O(1)", "[username] password", "Logs in."),
    client::ROW,
    Command::new("echo", Exactly(2), echo).flags(ANY_TIME)
        .docs("1.0.0", "O(1)", "message", "Answers with the message."),
    Command::session("hello", AtLeast(1), hello).flags(ANY_TIME).flags(BEFORE_LOGIN)
        .docs("6.0.0", "O(1)", "[protover [AUTH username password] [SETNAME clientname]]",
            "Chooses the protocol, and describes the server."),
    Command::session("ping", AtLeast(1), ping).fast()
        .docs("1.0.0", "O(1)", "[message]", "Answers PONG, or with the message."),
    Command::session("quit", AtLeast(1), quit).flags(ANY_TIME).flags(BEFORE_LOGIN).flags(&[Flags::NOT_QUEUED])
        .docs("1.0.0", "O(1)", "", "Closes the connection."),
    Command::session("reset", Exactly(1), reset).flags(ANY_TIME).flags(BEFORE_LOGIN).flags(&[Flags::NOT_QUEUED])
        .docs("6.2.0", "O(1)", "", "Makes the connection as good as new."),
    Command::session("select", Exactly(2), select).flags(ANY_TIME)
        .docs("1.0.0", "O(1)", "index", "Chooses the database for later commands."),
]);

fn auth(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    match args.rest() {
        [_] if !session.shared.users.default.needs_password() => {
            return Err(CommandError::err(
                "AUTH <password> called without any password configured for the default user. Are you sure your \
                 configuration is correct?",
            ));
        }
        [password] => acl::log_in(session, b"default", password)?,
        [name, password] => acl::log_in(session, name, password)?,
        _ => return Err(CommandError::Syntax),
    }
    reply.ok();
    Ok(())
}

fn hello(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let mut protocol = reply.protocol;
    if !args.is_empty() {
        protocol = match args.int_in(.., "Protocol version is not an integer or out of range")? {
            2 => Protocol::Resp2,
            3 => Protocol::Resp3,
            _ => return Err(CommandError::coded("NOPROTO unsupported protocol version")),
        };
    }
    let (mut login, mut name) = (None, None);
    while let Some(option) = args.peek() {
        if args.len() >= 3 && args.eat("auth") {
            login = Some((args.bytes()?, args.bytes()?));
        } else if args.len() >= 2 && args.eat("setname") {
            name = Some(client::label(args.bytes()?, "Client names")?);
        } else {
            let option = String::from_utf8_lossy(option);
            return Err(CommandError::err(format!("Syntax error in HELLO option '{option}'")));
        }
    }
    if let Some((user, password)) = login {
        acl::log_in(session, user, password)?;
    }
    if !session.authenticated {
        return Err(CommandError::coded(
            "NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO <proto> AUTH \
             <user> <pass> option can be used to authenticate the client and select the RESP protocol version at \
             the same time",
        ));
    }
    let mut state = session.client.state.lock();
    if let Some(name) = name {
        state.name = name;
    }
    (state.protocol, reply.protocol) = (protocol, protocol);
    drop(state);
    reply.map(7);
    reply.field("server").bulk("redis");
    reply.field("version").bulk(REDIS_VERSION);
    reply.field("proto").int(if protocol == Protocol::Resp3 { 3 } else { 2 });
    reply.field("id").int(session.client.id as i64);
    reply.field("mode").bulk(super::cluster::mode(&session.shared));
    reply.field("role").bulk(if session.shared.engine.role.is_following() {
        "replica"
    } else {
        "master"
    });
    super::json::list_as_module(reply.field("modules"));
    Ok(())
}

fn reset(session: &mut Session, tx: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    session.reset();
    session.take_pushes(reply);
    (tx.origin, reply.protocol) = (session.origin(), Protocol::Resp2);
    reply.status("RESET");
    Ok(())
}

fn echo(_: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply.bulk(args.bytes()?);
    Ok(())
}

fn ping(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let as_message = session.subscriptions.any() && !reply.is_resp3() && !tx.is_nested();
    match args.rest() {
        message @ ([] | [_]) if as_message => {
            reply.bulks([b"pong", message.first().copied().unwrap_or_default()])
        }
        [] => reply.status("PONG"),
        [message] => reply.bulk(message),
        _ => return Err(args.wrong_arity()),
    }
    Ok(())
}

fn quit(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    session.client.mailbox.close();
    session.next = Some(Next::Close);
    reply.ok();
    Ok(())
}

fn select(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    if args.peek().and_then(crate::base::number::parse_int).is_some_and(|number| number != 0) {
        super::cluster::refuse(tx, "SELECT is not allowed in cluster mode")?;
    }
    session.db = db_argument(tx, &mut args)?;
    tx.db = session.db;
    reply.ok();
    Ok(())
}
