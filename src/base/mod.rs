//! Small pieces that every layer shares and that know nothing of the cache.

mod allocation;
pub(crate) mod codec;
mod compare;
mod error;
mod files;
pub(crate) mod glob;
mod hash;
pub(crate) mod number;
mod prefetch;
mod rate_limit;
pub(crate) mod slots;
mod tasks;
mod throttle;
mod time;
#[cfg(feature = "tls")]
pub(crate) mod tls;
pub(crate) mod words;

pub(crate) use allocation::{allocation_size, fills};
pub(crate) use compare::same_bytes;
pub use error::{BoxError, Error, ErrorKind};
pub(crate) use files::{
    FileExt, open_to_sync, read_if_cached, replace_by_draft, sync_handle, sync_parent,
};
pub(crate) use hash::KeyHasher;
pub(crate) use prefetch::{
    LINE_BYTES, prefetch, prefetch_pair, prefetch_start, prefetch_to_write, prefetch_whole,
};
pub(crate) use rate_limit::RateLimit;
pub(crate) use tasks::{keep_running, own_runtime, runtime};
pub(crate) use throttle::Throttle;
pub(crate) use time::{Clock, Millis};

/// The version of Redis whose behaviour clients may count on.
#[cfg(feature = "server")]
pub(crate) const REDIS_VERSION: &str = "8.8.0";
