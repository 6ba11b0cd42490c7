//! The scripts and functions that all clients share.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use busy::Busy;

use super::{CommandError, Shared, dispatch::Call};
use crate::{
    engine::Tx,
    script,
    script::{Failure, Libraries, ScriptCache, Sha},
};

pub(crate) mod busy;
pub(crate) mod libraries;

#[derive(Default)]
pub(crate) struct Scripting {
    pub(crate) cache: Mutex<ScriptCache>,
    /// Compiled from the stored libraries when first needed.
    pub(crate) libraries: Mutex<Option<Libraries>>,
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
    pub(crate) fn note_cache(&self, cache: &ScriptCache) {
        self.scripts.store(cache.len(), Relaxed);
        self.script_bytes.store(cache.used_bytes(), Relaxed);
    }

    pub(crate) fn note_libraries(&self, libraries: &Libraries) {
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
pub(crate) fn declares_no_writes(shared: &Shared, tx: &mut Tx, call: Call<'_>) -> bool {
    let subject = call.words[1];
    let flags = match &*call.spec.name {
        "eval" => script::Flags::declared_by(subject),
        "evalsha" => {
            Sha::parse(subject).and_then(|sha| shared.scripting.cache.lock().find(&sha)?.flags)
        }
        _ => libraries::with_libraries(shared, tx, |libraries, _| {
            Ok(libraries.find(subject).and_then(|function| function.flags))
        })
        .unwrap_or_default(),
    };
    flags.is_some_and(|flags| flags.contains(script::Flags::NO_WRITES))
}
