//! Outside sources: where a namespace's rows come from, and how their changes reach us.
//!
//! A driver knows its server and nothing of the cache. Bounds, batching, the breaker and the
//! filter belong to the engine, which sees every driver as a [`Backend`].

// Only the SQL drivers have change feeds.
#[cfg_attr(not(all(feature = "postgres", feature = "server")), allow(dead_code))]
mod advice;
#[cfg_attr(not(any(feature = "postgres", feature = "mysql")), allow(dead_code))]
mod backend;
#[cfg(feature = "namespaces-file")]
mod connector;
#[cfg(feature = "namespaces-file")]
mod endpoint;
#[cfg(feature = "http-source")]
mod http;
#[cfg(feature = "namespaces-file")]
mod lookup;
#[cfg(feature = "mysql")]
pub(crate) mod mysql;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
mod row;
#[cfg(feature = "namespaces-file")]
mod settings;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod sql;
#[cfg(any(feature = "postgres", feature = "mysql", feature = "http-source"))]
mod tls;

#[cfg_attr(
    not(any(feature = "postgres", feature = "mysql", feature = "server")),
    allow(unused_imports)
)]
pub(crate) use advice::{Advice, Script};
pub(crate) use backend::{
    Backend, Change, Events, Failure, Feed, FeedEvent, Found, Loaded, Retention, Scope,
};
#[cfg(feature = "namespaces-file")]
pub(crate) use connector::Connector;
#[cfg(feature = "server")]
pub(crate) use connector::Outline;
#[cfg(feature = "namespaces-file")]
pub(crate) use endpoint::Endpoint;
#[cfg(feature = "namespaces-file")]
pub(crate) use lookup::{Dependency, Lookup, Names};
pub(crate) use row::{Row, Shape};
#[cfg(feature = "namespaces-file")]
pub(crate) use settings::{Period, Share, SourceTable, TlsMode};
