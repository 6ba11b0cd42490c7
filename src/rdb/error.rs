use std::io;

use crate::base::{Error, codec::Corrupt};

/// Why an RDB file, a payload or an append-only file could not be read.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    #[error("it ends early")]
    Truncated,
    #[error("it is damaged: {0}")]
    Damaged(#[from] Corrupt),
    /// The text names the thing.
    #[error("it holds {0}, which Seawall does not support")]
    Unsupported(String),
    #[error("{0}")]
    Io(io::Error),
    /// It was read, but could not be stored.
    #[error("{0}")]
    Engine(#[from] Error),
    #[error("its command {command} fails with: {reason}")]
    Command { command: String, reason: String },
    #[error("{cause} (key \"{}\" in database {db})", key.escape_ascii())]
    AtKey { db: usize, key: Vec<u8>, cause: Box<ReadError> },
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Truncated } else { Self::Io(error) }
    }
}

pub(super) type Result<T> = std::result::Result<T, ReadError>;
