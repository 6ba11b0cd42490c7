//! EVAL, FCALL and the commands that manage scripts and functions.
//!
//! A script runs on its client's thread, in one exclusive transaction. The Lua states are locked
//! only inside such a transaction, so no thread ever waits for them.

mod busy;
mod eval;
mod function;
mod run;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

pub(super) use busy::Busy;

use super::{
    Access, Acl, Args, Arity::*, Command, CommandError, Family, Flags, Keys, Session, Shared,
    dispatch::Call, help, row::SessionHandler,
};
use crate::{
    engine::Tx,
    script::{self, Failure, Libraries, ScriptCache, Sha},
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

const fn manager(name: &'static str, arity: super::Arity, handler: SessionHandler) -> Command {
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
        manager("kill", Exactly(2), busy::kill_function).flags(&[Flags::ALLOW_BUSY])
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
        manager("kill", Exactly(2), busy::kill_script).flags(&[Flags::ALLOW_BUSY])
            .docs("2.6.0", "O(1)", "", "Stops the running script, unless it has written."),
        manager("load", Exactly(3), eval::load).flags(&[Flags::STALE])
            .docs("2.6.0", "O(N)", "script", "Caches a script, and returns its SHA-1 digest."),
        manager("show", Exactly(3), eval::show)
            .docs("8.0.0", "O(1)", "sha1", "Returns a cached script."),
    ]).docs("2.6.0", "That of the subcommand", "", "Manages the cache of Lua scripts."),
]);

#[derive(Default)]
pub(crate) struct Scripting {
    cache: Mutex<ScriptCache>,
    /// Compiled from the stored libraries when first needed.
    libraries: Mutex<Option<Libraries>>,
    pub(crate) busy: Busy,
    pub(crate) figures: Figures,
}

/// For INFO, which a script may call while its state is locked.
#[derive(Default)]
pub(crate) struct Figures {
    pub(crate) scripts: AtomicUsize,
    pub(crate) script_bytes: AtomicUsize,
    pub(crate) libraries: AtomicUsize,
    pub(crate) functions: AtomicUsize,
    pub(crate) function_bytes: AtomicUsize,
}

impl Figures {
    pub(crate) fn bytes(&self) -> u64 {
        (self.script_bytes.load(Relaxed) + self.function_bytes.load(Relaxed)) as u64
    }

    fn note_cache(&self, cache: &ScriptCache) {
        self.scripts.store(cache.len(), Relaxed);
        self.script_bytes.store(cache.used_bytes(), Relaxed);
    }

    fn note_libraries(&self, libraries: &Libraries) {
        self.libraries.store(libraries.iter().len(), Relaxed);
        self.functions.store(libraries.function_count(), Relaxed);
        self.function_bytes.store(libraries.used_bytes(), Relaxed);
    }
}

impl From<Failure> for CommandError {
    fn from(failure: Failure) -> Self {
        let text = String::from_utf8_lossy(&failure.text).into_owned();
        if failure.is_relayed { Self::Relayed(text) } else { Self::coded(text) }
    }
}

/// Whether the script that a request names is known, and has the flag `no-writes`. The transaction
/// must be exclusive.
pub(super) fn declares_no_writes(shared: &Shared, tx: &mut Tx, call: Call<'_>) -> bool {
    let subject = call.words[1];
    let flags = match &*call.spec.name {
        "eval" => script::Flags::declared_by(subject),
        "evalsha" => {
            Sha::parse(subject).and_then(|sha| shared.scripting.cache.lock().find(&sha)?.flags)
        }
        _ => function::with_libraries(shared, tx, |libraries, _| {
            Ok(libraries.find(subject).and_then(|function| function.flags))
        })
        .unwrap_or_default(),
    };
    flags.is_some_and(|flags| flags.contains(script::Flags::NO_WRITES))
}

fn memory_limit(session: &Session) -> usize {
    session.shared.config.load().script_memory_limit as usize
}

/// Whether the arguments are nothing but an optional SYNC or ASYNC, which make no difference here.
fn is_flush_mode(mut args: Args) -> bool {
    args.choice(&[("sync", ()), ("async", ())]);
    args.is_empty()
}
