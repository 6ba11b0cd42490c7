//! Commands about the server and its clients rather than about keys.

pub(super) mod client;
mod configure;
mod hotkeys;
mod info;
mod introspection;
mod latency;
mod memory;
mod monitor;
mod slowlog;
pub(crate) mod syntax;
mod tracking;

use std::time::{SystemTime, UNIX_EPOCH};

use super::help;
use crate::{
    config::Allowed,
    engine::Tx,
    resp::Reply,
    session::{Acl, Args, Arity::*, Command, CommandError, Family, Flags, Next, Outcome, Session},
};

pub(super) use configure::write_settings;
pub(crate) use configure::{apply_config, engine_limits};
pub(super) use introspection::FAMILY as INTROSPECTION;

pub(crate) use crate::base::REDIS_VERSION;

pub(super) const ANY_STATE: &[Flags] = &[Flags::LOADING, Flags::STALE];
pub(super) const UNSCRIPTED: &[Flags] = &[Flags::LOADING, Flags::STALE, Flags::NOSCRIPT];
pub(super) const SCRIPTABLE_ADMIN: &[Flags] = &[Flags::LOADING, Flags::STALE, Flags::ADMIN];
pub(super) const ADMIN: &[Flags] = &[Flags::LOADING, Flags::STALE, Flags::ADMIN, Flags::NOSCRIPT];

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("server", Acl::empty(), &[
    configure::ROW,
    hotkeys::ROW,
    info::ROW,
    memory::ROW,
    latency::ROW,
    monitor::ROW,
    slowlog::ROW,
    Command::new("bgrewriteaof", Exactly(1), bgrewriteaof).flags(&[Flags::ADMIN, Flags::NOSCRIPT])
        .docs("1.0.0", "O(1)", "", "Empties the journal into the store and compacts that, in the background."),
    Command::session("debug", AtLeast(2), debug).flags(ADMIN)
        .docs("1.0.0", "", "<SLEEP seconds|ERROR text>", "Aids for testing clients; needs enable-debug-command."),
    Command::new("lolwut", AtLeast(1), lolwut).reads().fast()
        .docs("5.0.0", "O(1)", "[VERSION version]", "Shows a small picture and the version."),
    Command::container("module", &[
        Command::new("list", Exactly(2), modules).flags(&[Flags::ADMIN, Flags::NOSCRIPT])
            .docs("4.0.0", "O(1)", "", "Lists ReJSON, which is built in, for the clients that look for it."),
        help::ROW,
    ]).docs("4.0.0", "", "", "Seawall loads no modules."),
    Command::session("shutdown", AtLeast(1), shutdown).flags(ADMIN).flags(&[Flags::NO_MULTI, Flags::ALLOW_BUSY])
        .docs("1.0.0", "O(N)", "[NOSAVE|SAVE] [NOW] [FORCE] [ABORT]", "Stops the server."),
    Command::new("time", Exactly(1), time).flags(ANY_STATE).fast()
        .docs("2.6.0", "O(1)", "", "Tells the Unix time in seconds and microseconds."),
]);

fn bgrewriteaof(tx: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    tx.engine().request_compaction();
    reply.status("Background append only file rewriting started");
    Ok(())
}

fn modules(_: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    super::json::list_as_module(reply);
    Ok(())
}

fn debug(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    if !is_among(session, session.shared.config.load().enable_debug_command) {
        return Err(CommandError::err(
            "DEBUG command not allowed. If the enable-debug-command option is set to \"local\", you can run it \
             from a local connection, otherwise you need to set this option in the configuration file, and then \
             restart the server.",
        ));
    }
    if args.eat("error") {
        return Err(CommandError::coded(String::from_utf8_lossy(args.bytes()?).into_owned()));
    }
    if !args.eat("sleep") {
        return Err(CommandError::err("unknown subcommand. DEBUG has only SLEEP and ERROR."));
    }
    std::thread::sleep(std::time::Duration::try_from_secs_f64(args.float()?).unwrap_or_default());
    reply.ok();
    Ok(())
}

fn lolwut(_: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let version = env!("CARGO_PKG_VERSION");
    reply.text(format!(
        "~^~~^~~^~|#|\n~~^~~^~~^|#|________\nSeawall {version}, Redis ver. {REDIS_VERSION}\n"
    ));
    Ok(())
}

fn since_epoch() -> std::time::Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn time(_: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let now = since_epoch();
    reply.bulks([now.as_secs().to_string(), now.subsec_micros().to_string()]);
    Ok(())
}

fn shutdown(session: &mut Session, _: &mut Tx, mut args: Args, _: &mut Reply) -> Outcome {
    if args.len() == 1 && args.eat("abort") {
        return Err(CommandError::err("No shutdown in progress."));
    }
    let mut snapshot = None;
    while !args.is_empty() {
        match args.choice(&[
            ("save", Some(true)),
            ("nosave", Some(false)),
            ("now", None),
            ("force", None),
        ]) {
            Some(None) => {}
            Some(wish) if snapshot.is_none_or(|earlier| Some(earlier) == wish) => snapshot = wish,
            _ => return Err(CommandError::Syntax),
        }
    }
    tracing::info!("client {} asked for a shutdown", session.client.id);
    session.shared.stop(snapshot);
    session.next = Some(Next::Close);
    Ok(())
}

fn is_among(session: &Session, allowed: Allowed) -> bool {
    allowed == Allowed::Yes || allowed == Allowed::Local && session.client.peer.is_local()
}
