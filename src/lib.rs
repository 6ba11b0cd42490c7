//! A durable, Redis-compatible cache that shields the database behind it.

// Without the server, what only its commands use is still compiled: a store may hold any type.
#![cfg_attr(not(feature = "server"), allow(unused))]

mod base;
mod bloom;
mod cache;
#[cfg(feature = "server")]
mod command;
#[cfg(feature = "server")]
mod config;
mod engine;
mod flight;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod keyspace;
mod namespace;
#[cfg(feature = "server")]
mod rdb;
#[cfg(any(feature = "server", feature = "fuzzing"))]
mod replication;
#[cfg(feature = "server")]
mod resp;
#[cfg(feature = "server")]
mod script;
#[cfg(feature = "server")]
pub mod server;
mod source;
mod store;
mod sync;
mod value;

pub use base::{BoxError, Error, ErrorKind};
pub use bytes::Bytes;
pub use cache::{Builder, Cache, Statistics, TimeToLive};
pub use engine::{EvictionPolicy, Fsync};
pub use namespace::{FilterSync, Namespace, Source, SourceBounds};
