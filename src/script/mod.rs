//! Lua 5.1 for EVAL and FCALL: the sandbox, the `redis` API, the script cache and function libraries.
//!
//! Nothing here knows a command. A script's calls go to a [`Host`], which writes each answer into a
//! [`Reply`] that is read back as Lua values.

mod api;
mod args;
mod cache;
mod convert;
mod header;
mod libraries;
mod register;
mod sandbox;
mod stdlib;
#[cfg(test)]
mod tests;
mod vm;

pub(crate) use cache::{Retention, ScriptCache, Sha};
pub(crate) use header::Flags;
pub(crate) use libraries::{Libraries, Library, OnConflict};
pub(crate) use sandbox::Runnable;

use crate::resp::Reply;

/// The server, as a running script sees it.
pub(crate) trait Host {
    /// Runs a command, and writes its reply or its error.
    fn call(&mut self, request: &[&[u8]], reply: &mut Reply) -> Result<(), Refusal>;

    /// Whether the script's user may run a command.
    fn permits(&mut self, request: &[&[u8]]) -> Result<bool, Refusal>;

    /// Asked every few microseconds of a script's work. Once it is true, the script ends.
    fn must_stop(&mut self) -> bool;
}

/// Why a request is not one that a script can make.
#[derive(Clone, Copy)]
pub(crate) enum Refusal {
    UnknownCommand,
    WrongArity,
    NotFromScripts,
}

/// The arguments of one run.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub(crate) keys: &'a [&'a [u8]],
    pub(crate) arguments: &'a [&'a [u8]],
}

/// The error that a request ends with.
#[derive(Debug)]
pub(crate) struct Failure {
    /// It starts with the error's code.
    pub(crate) text: Vec<u8>,
    /// A command that the script called gave this error, so the statistics have it already.
    pub(crate) is_relayed: bool,
}

impl Failure {
    fn new(reason: impl AsRef<[u8]>) -> Self {
        Self { text: [b"ERR ", reason.as_ref()].concat(), is_relayed: false }
    }

    /// `reason`, followed by something that a client wrote.
    fn about(reason: &str, subject: &[u8]) -> Self {
        Self::new([reason.as_bytes(), subject].concat())
    }
}
