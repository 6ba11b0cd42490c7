//! EVAL, FCALL and the commands that manage scripts and functions.
//!
//! A script runs on its client's thread, in one exclusive transaction. The Lua states are locked
//! only inside such a transaction, so no thread ever waits for them.

mod eval;
mod function;
mod run;

use super::help;
use crate::session::{
    Access, Acl, Args, Arity,
    Arity::*,
    Command, Family, Flags, Keys, Session,
    row::SessionHandler,
    scripting::busy::{Kind, kill},
};

const fn runner(name: &'static str, handler: SessionHandler, access: Access) -> Command {
    let effect =
        if matches!(access, Access::Read) { Flags::READONLY } else { Flags::MAY_REPLICATE };
    Command::session(name, AtLeast(3), handler)
        .keys(Keys::Counted { at: 2, step: 1 }, access)
        .flags(&[
            effect,
            Flags::NOSCRIPT,
            Flags::STALE,
            Flags::SKIP_MONITOR,
            Flags::NO_MANDATORY_KEYS,
        ])
}

const fn manager(name: &'static str, arity: Arity, handler: SessionHandler) -> Command {
    Command::session(name, arity, handler).flags(&[Flags::NOSCRIPT])
}

const ITS_OWN: &str = "That of the script";

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("scripting", Acl::SCRIPTING, &[
    runner("eval", eval::eval, Access::ReadUpdate)
        .docs("2.6.0", ITS_OWN, "script numkeys [key [key ...]] [arg [arg ...]]", "Runs a Lua script."),
    runner("eval_ro", eval::eval, Access::Read)
        .docs("7.0.0", ITS_OWN, "script numkeys [key [key ...]] [arg [arg ...]]", "Runs a Lua script that may only read."),
    runner("evalsha", eval::evalsha, Access::ReadUpdate)
        .docs("2.6.0", ITS_OWN, "sha1 numkeys [key [key ...]] [arg [arg ...]]", "Runs a cached script."),
    runner("evalsha_ro", eval::evalsha, Access::Read)
        .docs("7.0.0", ITS_OWN, "sha1 numkeys [key [key ...]] [arg [arg ...]]", "Runs a cached script that may only read."),
    runner("fcall", function::fcall, Access::ReadUpdate)
        .docs("7.0.0", ITS_OWN, "function numkeys [key [key ...]] [arg [arg ...]]", "Runs a function."),
    runner("fcall_ro", function::fcall, Access::Read)
        .docs("7.0.0", ITS_OWN, "function numkeys [key [key ...]] [arg [arg ...]]", "Runs a function that declares no-writes."),
    Command::container("function", &[
        manager("delete", Exactly(3), function::delete).writes()
            .docs("7.0.0", "O(N)", "library-name", "Removes a library and its functions."),
        manager("dump", Exactly(2), function::dump)
            .docs("7.0.0", "O(N)", "", "Returns all libraries as a payload for FUNCTION RESTORE."),
        manager("flush", AtLeast(2), function::flush).writes()
            .docs("7.0.0", "O(N)", "[ASYNC|SYNC]", "Removes all libraries."),
        help::ROW,
        manager("kill", Exactly(2), |session, tx, _, reply| kill(Kind::Function, session, tx, reply)).flags(&[Flags::ALLOW_BUSY])
            .docs("7.0.0", "O(1)", "", "Stops the running function, unless it has written."),
        manager("list", AtLeast(2), function::list)
            .docs("7.0.0", "O(N)", "[LIBRARYNAME library-name-pattern] [WITHCODE]", "Describes the libraries and their functions."),
        manager("load", AtLeast(3), function::load).grows()
            .docs("7.0.0", "O(N)", "[REPLACE] function-code", "Adds a library."),
        manager("restore", AtLeast(3), function::restore).grows()
            .docs("7.0.0", "O(N)", "serialized-value [FLUSH|APPEND|REPLACE]", "Adds the libraries of a FUNCTION DUMP payload."),
        manager("stats", Exactly(2), function::stats).flags(&[Flags::ALLOW_BUSY])
            .docs("7.0.0", "O(1)", "", "Describes the running function, and counts the libraries."),
    ]).docs("7.0.0", "That of the subcommand", "", "Manages libraries of Lua functions."),
    Command::container("script", &[
        manager("debug", Exactly(3), eval::debug)
            .docs("3.2.0", "O(1)", "<YES|SYNC|NO>", "Accepts NO; there is no debugger."),
        manager("exists", AtLeast(3), eval::exists)
            .docs("2.6.0", "O(N)", "sha1 [sha1 ...]", "Says which scripts are cached."),
        manager("flush", AtLeast(2), eval::flush)
            .docs("2.6.0", "O(N)", "[ASYNC|SYNC]", "Empties the script cache."),
        help::ROW,
        manager("kill", Exactly(2), |session, tx, _, reply| kill(Kind::Script, session, tx, reply)).flags(&[Flags::ALLOW_BUSY])
            .docs("2.6.0", "O(1)", "", "Stops the running script, unless it has written."),
        manager("load", Exactly(3), eval::load).flags(&[Flags::STALE])
            .docs("2.6.0", "O(N)", "script", "Caches a script, and returns its SHA-1 digest."),
        manager("show", Exactly(3), eval::show)
            .docs("8.0.0", "O(1)", "sha1", "Returns a cached script."),
    ]).docs("2.6.0", "That of the subcommand", "", "Manages the cache of Lua scripts."),
]);

fn memory_limit(session: &Session) -> usize {
    session.shared.config.load().script_memory_limit as usize
}

/// Whether the arguments are nothing but an optional SYNC or ASYNC, which make no difference here.
fn is_flush_mode(mut args: Args) -> bool {
    args.choice(&[("sync", ()), ("async", ())]);
    args.is_empty()
}
