//! A durable, Redis-compatible cache that shields the database behind it.
//!
//! Start with [`Cache`], and [`Typed`] for keys and values of your own types. [`Typed::get_or_load`]
//! protects any async function from stampedes and from repeated misses; a [`Namespace`] sets
//! lifetimes, and with a [`Source`] adds batching, a filter, bounds and a breaker. [`Blocking`] is
//! for code with no runtime.
//!
//! ```
//! # async fn query_name(_: u64) -> Result<Option<String>, seawall::BoxError> { Ok(Some("Ada".into())) }
//! # #[tokio::main] async fn main() -> Result<(), seawall::BoxError> {
//! # let dir = tempfile::tempdir()?;
//! let cache = seawall::Cache::builder().dir(&dir).max_memory(256 << 20).open().await?;
//! let names = cache.typed::<u64, String>("name:");
//! assert_eq!(names.get_or_load(&7, || query_name(7)).await?.unwrap(), "Ada");
//! # Ok(cache.close().await?) }
//! ```

// Without the server, what only its commands use is still compiled: a store may hold any type.
#![cfg_attr(not(feature = "server"), allow(unused))]
#![warn(missing_docs)]

mod base;
mod bloom;
mod cache;
#[cfg(feature = "server")]
mod cluster;
#[cfg(feature = "server")]
mod command;
#[cfg(feature = "server")]
mod config;
mod engine;
mod flight;
#[cfg(any(feature = "fuzzing", all(test, feature = "default")))]
#[doc(hidden)]
pub mod fuzzing;
mod keyspace;
mod namespace;
#[cfg(feature = "server")]
mod rdb;
#[cfg(feature = "server")]
mod replication;
#[cfg(feature = "server")]
mod resp;
#[cfg(feature = "server")]
mod script;
#[cfg(feature = "server")]
pub mod server;
#[cfg(feature = "server")]
mod session;
mod source;
mod store;
mod sync;
mod value;

pub use base::{BoxError, Error, ErrorKind};
pub use bytes::Bytes;
pub use cache::{
    Blocking, Builder, Cache, Codec, Entries, Json, LoadError, Loaded, MessagePack, Raw,
    Statistics, TimeToLive, Typed,
};
pub use engine::{EvictionPolicy, Fsync, Removal, RemovalCause};
pub use namespace::{Consistency, FilterSync, Namespace, Source, SourceBounds};

/// Makes doctests of the Rust examples in the manual.
#[cfg(all(doctest, feature = "server"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/library.md")]
struct Manual;
