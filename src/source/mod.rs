//! Outside sources: where a namespace's rows come from, and how their changes reach us.
//!
//! A driver knows its server and nothing of the cache. Bounds, batching, the breaker and the
//! filter belong to the engine, which sees every driver as a [`Backend`].

// Only the SQL drivers have change feeds.
#[cfg_attr(not(any(feature = "postgres", feature = "mysql")), allow(dead_code))]
mod backend;
mod connector;
mod endpoint;
#[cfg(feature = "http-source")]
mod http;
mod lookup;
#[cfg(feature = "mysql")]
pub(crate) mod mysql;
#[cfg(feature = "postgres")]
pub(crate) mod postgres;
mod row;
mod settings;
#[cfg(any(feature = "postgres", feature = "mysql"))]
mod sql;
#[cfg(any(feature = "postgres", feature = "mysql", feature = "http-source"))]
mod tls;

pub(crate) use backend::{Backend, Change, Events, Feed, FeedEvent, Found};
pub(crate) use connector::Connector;
pub(crate) use endpoint::Endpoint;
pub(crate) use lookup::{Lookup, Names, Shape};
pub(crate) use row::Row;
pub(crate) use settings::{Period, Share, SourceTable, TlsMode};
