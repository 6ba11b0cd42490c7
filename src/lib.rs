//! A durable, Redis-compatible cache that shields the database behind it.

mod base;
#[cfg(feature = "server")]
mod config;
#[cfg(feature = "server")]
mod rdb;
#[cfg(feature = "server")]
mod resp;
#[cfg(feature = "server")]
mod script;
mod source;
mod sync;
mod value;

pub use base::{BoxError, Error, ErrorKind};
