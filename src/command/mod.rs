//! Redis's commands. Each family's file holds its rows and handlers; `dispatch` does what they share.

mod acl;
mod admin;
mod args;
mod backup;
mod bitmap;
mod blocking;
mod clients;
mod collection;
mod connection;
mod database;
mod dispatch;
mod dump;
mod error;
mod expire;
mod filter;
mod geo;
mod hash;
mod help;
mod hyperloglog;
mod key;
mod list;
mod observe;
mod pipeline;
mod push;
#[cfg(test)]
mod reference;
mod replay;
mod replication;
mod row;
mod scan;
mod scripting;
mod session;
mod set;
mod shield;
mod sort;
mod sorted_set;
mod stream;
mod string;
mod table;
mod transaction;

pub(crate) use acl::{Refusal, Visitor};
pub(crate) use admin::engine_limits;
#[cfg(any(feature = "fuzzing", all(test, feature = "default")))]
pub(crate) use admin::syntax;
pub(crate) use args::Args;
pub(crate) use clients::{Peer, Role, Traffic, Unblock};
pub(crate) use error::CommandError;
pub(crate) use observe::Event;
pub(crate) use pipeline::{Pipeline, Stop};
use row::{Access, Acl, Arity, Command, Family, Flags, Keys};
pub(crate) use session::{Client, Next, Session, Shared};
pub(crate) use table::SPECS;

static FAMILIES: &[&Family] = &[
    &acl::FAMILY,
    &admin::CLUSTER,
    &admin::FAMILY,
    &admin::INTROSPECTION,
    &bitmap::FAMILY,
    &backup::FAMILY,
    &connection::FAMILY,
    &database::FAMILY,
    &dump::FAMILY,
    &expire::FAMILY,
    &filter::BLOOM,
    &filter::CUCKOO,
    &geo::FAMILY,
    &hash::FAMILY,
    &hyperloglog::FAMILY,
    &key::FAMILY,
    &list::FAMILY,
    &push::pubsub::FAMILY,
    &replication::FAMILY,
    &replication::WAITS,
    &scripting::FAMILY,
    &set::FAMILY,
    &shield::FAMILY,
    &sort::FAMILY,
    &sorted_set::FAMILY,
    &stream::FAMILY,
    &string::FAMILY,
    &transaction::FAMILY,
];

/// What a handler returns. On an error, whatever it wrote to the reply is taken back.
type Outcome = Result<(), CommandError>;
