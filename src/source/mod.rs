//! Outside sources: where a namespace's rows come from, and how their changes reach us.
//!
//! A driver knows its server and nothing of the cache. Bounds, batching, the breaker and the
//! filter belong to the engine, which sees every driver as a [`Backend`].

mod backend;
mod connector;
mod endpoint;
mod lookup;
mod settings;

pub(crate) use backend::{Backend, Change, Feed, FeedEvent, Row};
pub(crate) use connector::Connector;
pub(crate) use endpoint::Endpoint;
pub(crate) use lookup::{Lookup, Names, Shape};
pub(crate) use settings::{Period, Share, SourceTable, TlsMode};
