//! The cache itself, shared by the server and the library.
//!
//! All access goes through a [`Tx`], on the caller's thread. Beside the callers run a maintenance thread
//! (expiry, eviction) and, with a store, the readers, the syncer and the checkpointer (checkpoints).
//!
//! Lock order: the gate, shards in ascending order, then any one leaf (the journal's buffer, a
//! flight, a watcher's own lock). No lock is held across an `.await`.

mod check;
mod checkpointer;
mod cold;
mod db_shards;
mod disk;
mod gate;
mod maintenance;
mod memory;
#[cfg(all(test, feature = "loom"))]
mod models;
mod open;
mod options;
mod prefetch;
mod replay;
mod role;
mod sample;
mod shard;
#[cfg(all(test, not(feature = "loom")))]
mod sharing_tests;
mod shield;
mod snapshot;
mod stats;
mod storage;
#[cfg(all(test, not(feature = "loom")))]
mod tests;
mod tx;
mod wait;
mod watch;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    thread::JoinHandle,
};

use arc_swap::ArcSwap;
use crossbeam::utils::CachePadded;

pub(crate) use open::STORE_FOLDER;
pub use options::{EvictionPolicy, Fsync};
pub(crate) use options::{Limits, Options};
pub(crate) use role::{EffectSink, Mode};
pub(crate) use sample::Sample;
pub(crate) use shield::{BreakerState, Histogram, NamespaceReport, Timings, VOID_NOTE};
pub(crate) use snapshot::Snapshot;
pub(crate) use stats::{Counter, Counters, Statistics};
pub(crate) use storage::StorageReport;
pub(crate) use tx::{
    Fill, FillLifetimes, Intent, LEASE_MILLIS, Lease, Leased, Listed, Ttl, Tx, TxError,
};
pub(crate) use wait::{Waits, closed};
pub(crate) use watch::{Event, EventClass, Notice, Observer, Watcher};

use crate::{
    base::{Clock, KeyHasher, Millis},
    keyspace::{Db, ShardLayout},
    sync::Mutex,
};

pub(crate) struct Engine {
    shards: Box<[CachePadded<Mutex<shard::Shard>>]>,
    layout: ShardLayout,
    hints: Box<[prefetch::Hint]>,
    hasher: Arc<KeyHasher>,
    gate: CachePadded<gate::Gate>,
    clock: Clock,
    /// The time to the second, for access clocks. The maintenance thread keeps it.
    seconds: AtomicU32,
    /// How many databases clients can select.
    databases: u16,
    durable: bool,
    next_db_id: AtomicU64,
    limits: ArcSwap<Limits>,
    memory: memory::Memory,
    storage: Option<storage::Storage>,
    cold_reads: cold::Queue,
    shield: shield::Shield,
    maintenance: maintenance::Inbox,
    observer: OnceLock<Box<dyn Observer>>,
    observed: AtomicBool,
    /// The bits of a [`Mode`].
    mode: std::sync::atomic::AtomicU8,
    sink: OnceLock<Arc<dyn EffectSink>>,
    stop: wait::Stop,
    threads: parking_lot::Mutex<Vec<JoinHandle<()>>>,
    closing: parking_lot::Mutex<()>,
}

impl Engine {
    #[inline(always)]
    pub(crate) fn hash(&self, key: &[u8]) -> u64 {
        self.hasher.hash(key)
    }

    pub(crate) fn now(&self) -> Millis {
        self.clock.now()
    }

    #[inline]
    pub(crate) fn seconds(&self) -> u32 {
        self.seconds.load(Relaxed)
    }

    pub(crate) fn is_durable(&self) -> bool {
        self.durable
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
