//! The `CLIENT` command.

use std::{sync::Arc, time::Duration};

use super::{ADMIN, UNSCRIPTED, tracking};
use crate::{
    command::help,
    engine::Tx,
    resp::Reply,
    session::{
        Args, Arity::*, Client, Command, CommandError, Outcome, Role, Session, Unblock,
        pause::Paused, pipeline::Replies,
    },
};

/// Names are copied into every line of `CLIENT LIST` and into the logs.
const MAX_LABEL_BYTES: usize = 4096;

#[rustfmt::skip]
pub(in crate::command) const ROW: Command = Command::container("client", &[
    Command::session("getname", Exactly(2), getname).flags(UNSCRIPTED)
        .docs("2.6.9", "O(1)", "", "Tells the connection's name."),
    Command::session("id", Exactly(2), id).flags(UNSCRIPTED)
        .docs("5.0.0", "O(1)", "", "Tells the connection's id."),
    Command::session("info", Exactly(2), info).flags(UNSCRIPTED)
        .docs("6.2.0", "O(1)", "", "Describes the connection."),
    Command::session("kill", AtLeast(3), kill).flags(ADMIN)
        .docs("2.4.0", "O(N)",
            "<ip:port|[ID client-id] [TYPE <NORMAL|MASTER|REPLICA|PUBSUB>] [USER username] [ADDR ip:port] \
             [LADDR ip:port] [SKIPME <YES|NO>] [MAXAGE seconds]>",
            "Closes the connections that match."),
    Command::session("list", AtLeast(2), list).flags(ADMIN)
        .docs("2.4.0", "O(N)", "[TYPE <NORMAL|MASTER|REPLICA|PUBSUB>] [ID client-id [client-id ...]]",
            "Describes the connections."),
    Command::session("no-evict", Exactly(3), no_evict).flags(ADMIN)
        .docs("7.0.0", "O(1)", "<ON|OFF>", "Exempts the connection from maxmemory-clients."),
    Command::session("no-touch", Exactly(3), no_touch).flags(UNSCRIPTED)
        .docs("7.2.0", "O(1)", "<ON|OFF>", "Keeps the connection's reads from counting as uses of keys."),
    Command::session("pause", AtLeast(3), pause).flags(ADMIN)
        .docs("3.0.0", "O(1)", "timeout [WRITE|ALL]", "Holds clients' commands back for some milliseconds."),
    Command::session("reply", Exactly(3), set_replies).flags(UNSCRIPTED)
        .docs("3.2.0", "O(1)", "<ON|OFF|SKIP>", "Turns the connection's replies on or off."),
    Command::session("setinfo", Exactly(4), setinfo).flags(UNSCRIPTED)
        .docs("7.2.0", "O(1)", "<LIB-NAME libname|LIB-VER libver>", "Notes which client library connected."),
    Command::session("setname", Exactly(3), setname).flags(UNSCRIPTED)
        .docs("2.6.9", "O(1)", "connection-name", "Names the connection."),
    Command::session("unblock", AtLeast(3), unblock).flags(ADMIN)
        .docs("5.0.0", "O(log N)", "client-id [TIMEOUT|ERROR]", "Ends another client's blocking command."),
    Command::session("unpause", Exactly(2), unpause).flags(ADMIN)
        .docs("6.2.0", "O(1)", "", "Ends a pause."),
    tracking::CACHING,
    tracking::GETREDIR,
    tracking::TRACKING,
    tracking::TRACKINGINFO,
    help::ROW,
]).docs("2.4.0", "", "", "Inspects and controls connections.");

/// Text that can stand as one field of `CLIENT LIST`. `subject` starts the error.
pub(in crate::command) fn label(text: &[u8], subject: &str) -> Result<String, CommandError> {
    if !text.iter().all(u8::is_ascii_graphic) {
        return Err(CommandError::err(format!(
            "{subject} cannot contain spaces, newlines or special characters."
        )));
    }
    if text.len() > MAX_LABEL_BYTES {
        return Err(CommandError::err(format!(
            "{subject} cannot be longer than {MAX_LABEL_BYTES} bytes."
        )));
    }
    Ok(String::from_utf8_lossy(text).into())
}

fn id(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.int(session.client.id as i64);
    Ok(())
}

fn getname(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.bulk_or_null(Some(&session.client.state.lock().name).filter(|name| !name.is_empty()));
    Ok(())
}

fn setname(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    session.client.state.lock().name = label(args.bytes()?, "Client names")?;
    reply.ok();
    Ok(())
}

fn setinfo(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (option, mut state) = (String::from_utf8_lossy(args.bytes()?), session.client.state.lock());
    let field = match option.to_ascii_lowercase().as_str() {
        "lib-name" => &mut state.library_name,
        "lib-ver" => &mut state.library_version,
        _ => return Err(CommandError::err(format!("Unrecognized option '{option}'"))),
    };
    *field = label(args.bytes()?, &option)?;
    reply.ok();
    Ok(())
}

fn info(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.text(session.describe() + "\n");
    Ok(())
}

fn role(args: &mut Args) -> Result<Role, CommandError> {
    let roles = [
        ("normal", Role::Normal),
        ("pubsub", Role::Pubsub),
        ("replica", Role::Replica),
        ("slave", Role::Replica),
        ("master", Role::Primary),
        ("primary", Role::Primary),
    ];
    match args.choice(&roles) {
        Some(role) => Ok(role),
        None => Err(CommandError::err(format!(
            "Unknown client type '{}'",
            String::from_utf8_lossy(args.bytes()?)
        ))),
    }
}

fn list(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    drop(session.publish_commands());
    let mut clients = session.shared.clients.all();
    if args.len() == 2 && args.eat("type") {
        let role = role(&mut args)?;
        clients.retain(|client| client.state.lock().class() == role);
    } else if args.len() > 1 && args.eat("id") {
        clients.clear();
        while !args.is_empty() {
            clients
                .extend(session.shared.clients.get(args.int_in(.., "Invalid client ID")? as u64));
        }
    }
    args.end()?;
    reply.text(
        clients.iter().map(|client| client.describe(&session.shared) + "\n").collect::<String>(),
    );
    Ok(())
}

fn kill(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let mut clients = session.shared.clients.all();
    if args.len() == 1 {
        let address = args.bytes()?;
        clients.retain(|client| client.peer.address.as_bytes() == address);
        if clients.is_empty() {
            return Err(CommandError::err("No such client"));
        }
        reply.ok();
    } else {
        narrow(&mut clients, session, args)?;
        // The link to a primary is no client here.
        let names_primary =
            args.len() == 2 && args.eat("type") && role(&mut args)? == Role::Primary;
        reply.count(
            clients.len()
                + usize::from(names_primary && session.shared.replication.interrupt_link()),
        );
    }
    session.disconnect(&clients);
    Ok(())
}

/// Keeps the clients that pass all the filters of `CLIENT KILL`.
fn narrow(clients: &mut Vec<Arc<Client>>, session: &Session, mut args: Args) -> Outcome {
    let mut skips_self = true;
    while let Some(filter) = args.optional() {
        match &filter.to_ascii_lowercase()[..] {
            b"id" => {
                let id = args.int_in(1.., "client-id should be greater than 0")?;
                clients.retain(|client| client.id == id as u64);
            }
            b"type" => {
                let role = role(&mut args)?;
                clients.retain(|client| client.state.lock().class() == role);
            }
            b"user" => {
                let name = args.bytes()?;
                let unknown = || {
                    CommandError::err(format!("No such user '{}'", String::from_utf8_lossy(name)))
                };
                session.shared.users.get(name).ok_or_else(unknown)?;
                clients.retain(|client| {
                    client.state.lock().user.as_ref().is_some_and(|user| user.name == name)
                });
            }
            b"addr" => {
                let address = args.bytes()?;
                clients.retain(|client| client.peer.address.as_bytes() == address);
            }
            b"laddr" => {
                let address = args.bytes()?;
                clients.retain(|client| client.peer.local_address.as_bytes() == address);
            }
            b"maxage" => match args.int_in(.., "maxage is not an integer or out of range")? {
                ..=0 => return Err(CommandError::err("maxage should be greater than 0")),
                seconds => {
                    clients.retain(|client| client.age(&session.shared).as_secs() >= seconds as u64)
                }
            },
            b"skipme" => {
                skips_self =
                    args.choice(&[("yes", true), ("no", false)]).ok_or(CommandError::Syntax)?
            }
            _ => return Err(CommandError::Syntax),
        }
    }
    clients.retain(|client| !skips_self || client.id != session.client.id);
    Ok(())
}

fn switch(mut args: Args) -> Result<bool, CommandError> {
    args.choice(&[("on", true), ("off", false)]).ok_or(CommandError::Syntax)
}

fn no_evict(session: &mut Session, _: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    session.client.state.lock().no_evict = switch(args)?;
    reply.ok();
    Ok(())
}

fn no_touch(session: &mut Session, tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    session.no_touch = switch(args)?;
    (tx.origin, session.client.state.lock().no_touch) = (session.origin(), session.no_touch);
    reply.ok();
    Ok(())
}

fn set_replies(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    if tx.is_nested() {
        return Err(CommandError::err("CLIENT REPLY is not allowed inside a transaction"));
    }
    let skip = if session.replies == Replies::Off { Replies::Off } else { Replies::SkipNext };
    session.replies = args
        .choice(&[("on", Replies::On), ("off", Replies::Off), ("skip", skip)])
        .ok_or(CommandError::Syntax)?;
    reply.ok();
    Ok(())
}

fn pause(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let ms = args.int_in(.., "timeout is not an integer or out of range")?;
    let ms = ms.try_into().or(Err(CommandError::err("timeout is negative")))?;
    let what =
        args.choice(&[("write", Paused::Writes), ("all", Paused::All)]).unwrap_or(Paused::All);
    args.end().or(Err(CommandError::err("CLIENT PAUSE mode must be WRITE or ALL")))?;
    session.shared.change_pause(|pause| pause.start(what, Duration::from_millis(ms)));
    reply.ok();
    Ok(())
}

fn unpause(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    session.shared.change_pause(|pause| pause.end());
    reply.ok();
    Ok(())
}

fn unblock(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let id = args.int()?;
    let how = args
        .choice(&[("timeout", Unblock::Timeout), ("error", Unblock::Error)])
        .unwrap_or(Unblock::Timeout);
    args.end().or(Err(CommandError::err("CLIENT UNBLOCK reason should be TIMEOUT or ERROR")))?;
    reply.flag(session.shared.clients.get(id as u64).is_some_and(|client| client.unblock(how)));
    Ok(())
}
