use std::{fmt, io, sync::Arc};

/// Any error of a loader or a [`Source`](crate::Source).
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a cache operation failed. An absent key is `Ok(None)`, never an error.
///
/// It is cheap to clone, so that one failed load can reach every caller that waited for it.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    cause: Option<BoxError>,
}

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is wrong; the message names it.
    Config,
    /// The source or loader failed, timed out, or is being spared. Trying later may work.
    Unavailable,
    /// The operation is not allowed on this key, for example an id that fails validation.
    Refused,
    /// The key holds another type than the operation works on.
    WrongType,
    /// Memory or disk is at its bound, and the eviction policy forbids dropping keys.
    Full,
    /// The file system reported an error.
    Io,
    /// Stored data is damaged, or comes from a newer version.
    Corrupt,
    /// Another process has the store open.
    Locked,
    /// The cache was closed.
    Closed,
    /// A typed key or value could not be encoded or decoded.
    Codec,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), cause: None }))
    }

    /// An error whose message is `context: cause`, and which keeps `cause` for downcasting.
    pub(crate) fn caused(
        kind: ErrorKind,
        context: impl fmt::Display,
        cause: impl Into<BoxError>,
    ) -> Self {
        let cause = cause.into();
        Self(Arc::new(Details { kind, message: format!("{context}: {cause}"), cause: Some(cause) }))
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn io(context: impl fmt::Display, cause: io::Error) -> Self {
        let kind = match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::Full,
            _ => ErrorKind::Io,
        };
        Self::caused(kind, context, cause)
    }

    /// The class of this failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.cause.as_deref().map(|cause| cause as _)
    }
}
