//! The cache itself, shared by the server and the library.
//!
//! An [`Engine`] is its parts, and each owns its work:
//!
//! - `shards`: the locks, the gate and all that they protect.
//! - `tx`: a [`Tx`] locks, finds and commits. All access to keys goes through one.
//! - `memory`: the budget, eviction and expiry.
//! - `storage`: durability, cold reads, checkpoints and what the disk can take.
//! - `shield`: namespaces, their sources and their defences.
//! - `log`: the order of all effects, and its reader.
//! - `role`: whether this is a primary or a replica.
//! - `ownership`: which hash slots it holds in a cluster.
//!
//! Lock order: the gate, shards in ascending order, then any one leaf (the journal's buffer, a
//! flight, a watcher's own lock). No lock is held across an `.await`.

mod hit;
mod log;
#[cfg(all(test, feature = "loom"))]
mod log_models;
mod memory;
#[cfg(all(test, feature = "loom"))]
mod models;
mod open;
mod options;
mod ownership;
mod role;
mod run;
mod shards;
#[cfg(all(test, not(feature = "loom")))]
mod sharing_tests;
mod shield;
mod snapshot;
mod spool;
mod storage;
#[cfg(all(test, not(feature = "loom")))]
mod tests;
mod threads;
mod tx;

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use arc_swap::ArcSwap;

pub(crate) use log::{LogReader, Passage};
pub(crate) use open::STORE_FOLDER;
pub use options::{EvictionPolicy, Fsync};
pub(crate) use options::{Limits, Options};
pub(crate) use role::Mode;
pub(crate) use run::{Waits, closed};
pub(crate) use shards::{
    sample::Sample,
    stats::{Counter, Counters, Statistics},
    watch::{Event, EventClass, Notice, Observer, Watcher},
};
pub(crate) use shield::{
    BreakerState, Fill, FillOptions, Histogram, LEASE_MILLIS, Lease, Leased, NamespaceReport,
    Sharing, Timings, Turn, TurnRequest, Turns, Verified,
};
pub(crate) use snapshot::Snapshot;
#[cfg(feature = "server")]
pub(crate) use storage::check::check;
pub(crate) use tx::{Intent, Listed, Listener, Origin, Ttl, Tx, TxError, Wanted};
pub use tx::{Removal, RemovalCause};

use crate::{
    base::{Clock, Millis},
    keyspace::Db,
};

pub(crate) struct Engine {
    pub(crate) shards: shards::Shards,
    pub(crate) memory: memory::Memory,
    pub(crate) storage: Option<storage::Storage>,
    /// There is one with a store, and it is there while the journal is replayed.
    pager: Option<Arc<storage::pager::Pager>>,
    pub(crate) role: role::Role,
    ownership: ownership::OwnershipCell,
    pub(crate) observer: shards::watch::ObserverSlot,
    pub(crate) listeners: tx::Listeners,
    log: log::Log,
    cold_reads: storage::cold_reads::Queue,
    shield: shield::Shield,
    clock: Clock,
    /// The time to the second, for access clocks. Memory maintenance keeps it.
    seconds: AtomicU32,
    /// How many databases clients can select.
    databases: u16,
    limits: ArcSwap<Limits>,
    stop: Arc<threads::Stop>,
    threads: threads::Threads,
    closing: parking_lot::Mutex<()>,
}

impl Engine {
    #[inline(always)]
    pub(crate) fn hash(&self, key: &[u8]) -> u64 {
        self.shards.hasher.hash(key)
    }

    pub(crate) fn now(&self) -> Millis {
        self.clock.now()
    }

    #[inline]
    pub(crate) fn seconds(&self) -> u32 {
        self.seconds.load(Relaxed)
    }

    /// Whether anything takes effects. Ask with the key's lock held.
    #[inline(always)]
    fn is_logging(&self) -> bool {
        self.storage.is_some() || self.role.mode().contains(Mode::FEEDING)
    }

    pub(crate) fn is_durable(&self) -> bool {
        self.shards.durable
    }

    /// The database that clients know by `number`, if there is one.
    pub(crate) fn db(&self, number: i64) -> Option<Db> {
        u16::try_from(number).ok().filter(|&number| number < self.databases).map(Db::numbered)
    }

    /// The databases that clients can select.
    pub(crate) fn databases(&self) -> impl Iterator<Item = Db> + use<> {
        (0..self.databases).map(Db::numbered)
    }

    pub(crate) fn limits(&self) -> Limits {
        **self.limits.load()
    }

    pub(crate) fn set_limits(&self, limits: Limits) {
        self.limits.store(Arc::new(limits));
        self.update_budget();
        self.review_disk();
    }
}
