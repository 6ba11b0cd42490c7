use std::borrow::Cow;

use crate::{
    base::{Error, ErrorKind},
    engine::TxError,
    resp::TooLarge,
};

/// Why a command gave no answer, in Redis's words. The connection carries on.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum CommandError {
    /// Never shown: dispatch waits, and runs the command again.
    #[error("ERR the command would have to wait")]
    Wait,
    /// Never shown: dispatch runs the command again on a thread that may block.
    #[error("ERR the command would have to read the disk")]
    WouldBlock,
    /// Never shown: the client waits for these keys, and the command is run again.
    #[error("ERR the command would have to block")]
    Block(Box<super::blocking::Block>),
    #[error("WRONGTYPE Operation against a key holding the wrong kind of value")]
    WrongType,
    #[error("ERR syntax error")]
    Syntax,
    #[error("ERR wrong number of arguments for '{0}' command")]
    Arity(&'static str),
    #[error("ERR value is not an integer or out of range")]
    NotInteger,
    #[error("ERR value is not a valid float")]
    NotFloat,
    #[error("ERR increment or decrement would overflow")]
    Overflow,
    #[error("ERR no such key")]
    NoSuchKey,
    #[error("ERR DB index is out of range")]
    NoSuchDb,
    #[error("ERR invalid expire time in '{0}' command")]
    InvalidExpire(&'static str),
    #[error("ERR string exceeds maximum allowed size (proto-max-bulk-len)")]
    StringTooLong,
    #[error("ERR the reply would be larger than client-reply-limit")]
    ReplyTooLarge,
    #[error("ERR {0}")]
    Err(Cow<'static, str>),
    /// A message that starts with its own code, such as `NOGROUP`.
    #[error("{0}")]
    Coded(Cow<'static, str>),
    /// A script passes on the error of a command that it called, which has been counted already.
    #[error("{0}")]
    Relayed(String),
    #[error("{code} {0}", code = code_for(.0.kind()))]
    Engine(Error),
}

fn code_for(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Unavailable => "UNAVAILABLE",
        ErrorKind::Full => "OOM",
        ErrorKind::Io | ErrorKind::Corrupt => "IOERR",
        _ => "ERR",
    }
}

impl CommandError {
    /// An error with the code `ERR`.
    pub(crate) fn err(message: impl Into<Cow<'static, str>>) -> Self {
        Self::Err(message.into())
    }

    pub(crate) fn coded(message: impl Into<Cow<'static, str>>) -> Self {
        Self::Coded(message.into())
    }

    /// `full_name` is like `config|get`.
    pub(crate) fn misused_subcommand(full_name: &str) -> Self {
        let (parent, name) = full_name.split_once('|').unwrap_or_default();
        let parent = parent.to_uppercase();
        Self::err(format!(
            "unknown subcommand or wrong number of arguments for '{name}'. Try {parent} HELP."
        ))
    }
}

impl From<TxError> for CommandError {
    fn from(error: TxError) -> Self {
        match error {
            TxError::Wait => Self::Wait,
            TxError::WouldBlock => Self::WouldBlock,
            TxError::WrongType => Self::WrongType,
            TxError::Failed(error) => Self::Engine(error),
        }
    }
}

impl From<Error> for CommandError {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

impl From<TooLarge> for CommandError {
    fn from(_: TooLarge) -> Self {
        Self::ReplyTooLarge
    }
}

/// What a handler returns. On an error, whatever it wrote to the reply is taken back.
pub(crate) type Outcome = Result<(), CommandError>;
