//! What is in memory: the entries of each database in each shard, and what stands in for the
//! keys that are not (the filter, null entries, loads in flight).
//!
//! Nothing here locks, waits or does I/O. The engine owns the locks.

mod db_shard;
mod entry;
mod eviction;
mod flights;
mod frequency;
mod meta;
mod meter;
mod nulls;
mod provenance;
mod quota;
mod slab;
mod stub;
mod table;

pub(crate) use db_shard::{DbShard, Unsaved};
pub(crate) use entry::{Body, Class, Entry, State};
pub(crate) use eviction::Victims;
pub(crate) use meta::{Counts, Db, DbId, Freshness, Meta};
pub(crate) use meter::Totals;
pub(crate) use nulls::{Null, NullGroup};
pub(crate) use provenance::{Provenance, Stamp, Tag};
pub(crate) use quota::Quota;
pub(crate) use slab::{Evacuation, reclaimable_bytes};
pub(crate) use stub::{Need, Summary};
pub(crate) use table::{ShardLayout, Slot, TableAddress};

/// A map keyed by bytes that clients choose.
pub(crate) type KeyMap<V> = hashbrown::HashMap<Box<[u8]>, V>;
