//! The `ACL` command.

use std::{path::PathBuf, sync::Arc};

use super::{
    admin::{ADMIN, UNSCRIPTED, write_settings},
    help,
};
use crate::{
    config,
    engine::Tx,
    resp::Reply,
    session::{
        Acl, Args,
        Arity::*,
        Command, CommandError, Family, Outcome, SPECS, Session,
        acl::{DEFAULT, category, category_names, read_file, selector::Selector},
        table::Spec,
    },
};

#[rustfmt::skip]
pub(in crate::command) static FAMILY: Family = Family::new("server", Acl::empty(), &[
    Command::container("acl", &[
        Command::new("cat", AtLeast(2), cat).flags(UNSCRIPTED)
            .docs("6.0.0", "O(N)", "[category]", "Lists the categories, or the commands in one."),
        Command::session("deluser", AtLeast(3), deluser).flags(ADMIN)
            .docs("6.0.0", "O(N)", "username [username ...]", "Removes users and disconnects their clients."),
        Command::session("dryrun", AtLeast(4), dryrun).flags(ADMIN)
            .docs("7.0.0", "O(1)", "username command [arg [arg ...]]", "Says whether a user could run a command."),
        Command::new("genpass", AtLeast(2), genpass).flags(UNSCRIPTED)
            .docs("6.0.0", "O(1)", "[bits]", "Makes a random password."),
        Command::session("getuser", Exactly(3), getuser).flags(ADMIN)
            .docs("6.0.0", "O(N)", "username", "Shows what a user may do."),
        Command::session("list", Exactly(2), list).flags(ADMIN)
            .docs("6.0.0", "O(N)", "", "Shows every user as rules."),
        Command::session("load", Exactly(2), load).flags(ADMIN)
            .docs("6.0.0", "O(N)", "", "Replaces all users with those of the ACL file."),
        Command::session("log", AtLeast(2), log).flags(ADMIN)
            .docs("6.0.0", "O(N)", "[count|RESET]", "Shows or clears recent refusals."),
        Command::session("save", Exactly(2), save).flags(ADMIN)
            .docs("6.0.0", "O(N)", "", "Writes all users to the ACL file."),
        Command::session("setuser", AtLeast(3), setuser).flags(ADMIN)
            .docs("6.0.0", "O(N)", "username [rule [rule ...]]", "Creates or changes a user."),
        Command::session("users", Exactly(2), users).flags(ADMIN)
            .docs("6.0.0", "O(N)", "", "Lists the users' names."),
        Command::session("whoami", Exactly(2), whoami).flags(UNSCRIPTED)
            .docs("6.0.0", "O(1)", "", "Names the connection's user."),
        help::ROW,
    ]).docs("6.0.0", "", "", "Manages users and their permissions."),
]);

fn cat(_: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    match args.rest() {
        [] => reply.bulks(category_names(Acl::all())),
        [name] => {
            let unknown = || {
                CommandError::err(format!("Unknown category '{}'", String::from_utf8_lossy(name)))
            };
            let category = category(name).ok_or_else(unknown)?;
            let members = SPECS.iter().filter(|spec| spec.acl.intersects(category));
            reply.bulks(members.map(|spec| &spec.name).collect::<Vec<_>>());
        }
        _ => return Err(args.unknown_subcommand()),
    }
    Ok(())
}

fn setuser(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let shared = &session.shared;
    shared
        .users
        .set(args.bytes()?, args.rest(), &shared.config.load())
        .map_err(CommandError::err)?;
    enforce(session);
    reply.ok();
    Ok(())
}

fn deluser(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let names = args.rest();
    if names.contains(&DEFAULT) {
        return Err(CommandError::err("The 'default' user cannot be removed"));
    }
    reply.count(names.iter().filter(|name| session.shared.users.remove(name)).count());
    enforce(session);
    Ok(())
}

/// Puts changes into effect, and disconnects clients that lost their user or a channel.
fn enforce(session: &mut Session) {
    let shared = &session.shared;
    shared.touch();
    let mut clients = shared.clients.all();
    clients.retain(|client| {
        let user = client.state.lock().user.clone();
        user.is_some_and(|user| {
            shared.users.get(&user.name).is_none_or(|it| !Arc::ptr_eq(&it, &user))
        })
    });
    clients.extend(shared.hub.forbidden_subscribers());
    session.disconnect(&clients);
}

fn dryrun(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let missing = |what, name| {
        CommandError::err(format!("{what} '{}' not found", String::from_utf8_lossy(name)))
    };
    let (name, words) = (args.bytes()?, args.rest());
    let user = session.shared.users.get(name).ok_or_else(|| missing("User", name))?;
    let command =
        session.shared.table.named(words[0]).ok_or_else(|| missing("Command", words[0]))?;
    let spec: &Spec = command.resolve(words)?;
    match user.permissions.load().denial(spec, words) {
        None => reply.ok(),
        Some(denial) => reply.bulk(denial.explain(name, spec)),
    }
    Ok(())
}

fn genpass(_: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    const BITS: &str = "ACL GENPASS argument must be the number of bits for the output password, a positive number up to 4096";
    let bits = if args.is_empty() { 256 } else { args.int_in(1..=4096, BITS)? as usize };
    args.end()?;
    let mut random = vec![0; bits.div_ceil(8)];
    getrandom::fill(&mut random).map_err(|cause| CommandError::err(cause.to_string()))?;
    reply.bulk(&hex::encode(random)[..bits.div_ceil(4)]);
    Ok(())
}

fn getuser(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let Some(user) = session.shared.users.get(args.bytes()?) else {
        reply.null();
        return Ok(());
    };
    let write_rules = |selector: &Selector, reply: &mut Reply| {
        reply.field("commands").bulk(selector.command_rules());
        reply.field("keys").bulk(selector.key_rules());
        reply.field("channels").bulk(selector.channel_rules());
    };
    let permissions = user.permissions.load();
    let flags = permissions.flags();
    reply.map(6);
    reply.field("flags").set(flags.len());
    flags.iter().for_each(|flag| reply.bulk(flag));
    reply.field("passwords").bulks(permissions.passwords());
    write_rules(&permissions.selectors[0], reply);
    reply.field("selectors").array(permissions.selectors.len() - 1);
    for selector in &permissions.selectors[1..] {
        reply.map(3);
        write_rules(selector, reply);
    }
    Ok(())
}

fn list(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.bulks(session.shared.users.by_name.lock().values().map(|user| user.describe()));
    Ok(())
}

fn users(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.bulks(session.shared.users.by_name.lock().keys());
    Ok(())
}

fn whoami(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.bulk(&session.user.name);
    Ok(())
}

fn log(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let mut log = session.shared.users.log.lock();
    match args.len() {
        0 => log.write(10, tx.now(), reply),
        1 if args.eat("reset") => {
            log.clear();
            reply.ok();
        }
        1 => log.write(args.int()?.max(0) as usize, tx.now(), reply),
        _ => return Err(args.unknown_subcommand()),
    }
    Ok(())
}

fn acl_file(session: &Session) -> Result<PathBuf, CommandError> {
    session.shared.config.load().aclfile.clone().ok_or(CommandError::err(
        "This Redis instance is not configured to use an ACL file. Set `aclfile`, or keep users in the \
         configuration file with CONFIG REWRITE.",
    ))
}

fn load(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let declared = read_file(&acl_file(session)?, &session.shared.config.load())
        .map_err(|reason| CommandError::err(format!("{reason}. No user was changed.")))?;
    session.shared.users.replace_all(declared);
    enforce(session);
    reply.ok();
    Ok(())
}

fn save(session: &mut Session, tx: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let file = acl_file(session)?;
    write_settings(session, tx, reply, move |shared| {
        let users = shared.users.by_name.lock().clone();
        let text: Vec<u8> =
            users.values().flat_map(|user| [user.describe(), b"\n".into()]).flatten().collect();
        config::replace_file(&file, &text)
            .map_err(|cause| format!("cannot write {}: {cause}", file.display()))
    })
}
