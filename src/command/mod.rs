//! Redis's commands. Each family's file holds its rows and handlers, and `session` runs them.

mod acl;
mod admin;
mod backup;
mod bitmap;
mod cluster;
mod collection;
mod connection;
mod database;
mod dump;
mod expire;
mod filter;
mod geo;
mod hash;
mod help;
mod hyperloglog;
mod json;
mod key;
mod list;
mod lmovem;
mod migrate;
mod pubsub;
#[cfg(test)]
mod reference;
mod replication;
mod scan;
mod scripting;
mod set;
mod shield;
mod sort;
mod sorted_set;
mod stream;
mod string;
#[cfg(all(test, not(feature = "loom")))]
mod tests;
mod transaction;

#[cfg(any(feature = "fuzzing", all(test, feature = "default")))]
pub(crate) use admin::syntax;
pub(crate) use admin::{apply_config, engine_limits};

use crate::session::Family;

pub(crate) static FAMILIES: &[&Family] = &[
    &acl::FAMILY,
    &admin::FAMILY,
    &admin::INTROSPECTION,
    &bitmap::FAMILY,
    &backup::FAMILY,
    &cluster::FAMILY,
    &connection::FAMILY,
    &database::FAMILY,
    &dump::FAMILY,
    &expire::FAMILY,
    &filter::BLOOM,
    &filter::CUCKOO,
    &geo::FAMILY,
    &hash::FAMILY,
    &hyperloglog::FAMILY,
    &json::FAMILY,
    &key::FAMILY,
    &list::FAMILY,
    &lmovem::FAMILY,
    &migrate::FAMILY,
    &pubsub::FAMILY,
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
