//! The shards: their locks, the gate, and all that a shard's lock protects.

pub(super) mod db_shards;
pub(super) mod gate;
mod prefetch;
mod reservations;
pub(super) mod sample;
pub(super) mod shard;
pub(super) mod stats;
pub(super) mod watch;

use self::{
    db_shards::{Databases, DbShards},
    gate::Gate,
    prefetch::Hint,
    shard::Shard,
};
use crate::{
    base::KeyHasher,
    keyspace::{Db, DbId, ShardLayout, Totals},
    store::Manifest,
    sync::Mutex,
};
use crossbeam::utils::CachePadded;
use std::{
    ops::Deref,
    sync::{Arc, atomic::AtomicU64},
};

pub(crate) struct Shards {
    locks: Box<[CachePadded<Mutex<Shard>>]>,
    pub(super) layout: ShardLayout,
    hints: Box<[Hint]>,
    pub(super) hasher: Arc<KeyHasher>,
    pub(super) gate: CachePadded<Gate>,
    pub(super) reservations: reservations::Reservations,
    /// Changes must reach a store.
    pub(super) durable: bool,
    pub(super) next_db_id: AtomicU64,
    pub(super) databases: Arc<Databases>,
}

impl Shards {
    /// With the manifest's counts, and nothing in memory.
    pub(super) fn new(manifest: &Manifest, durable: bool, totals: Arc<Totals>) -> Self {
        let hasher = Arc::new(manifest.hasher.clone());
        let ids = manifest.databases.iter().map(|db| db.db_id).collect::<Vec<_>>().into();
        let databases = Arc::new(Databases {
            ids,
            durable,
            layout: manifest.layout,
            hasher: hasher.clone(),
            totals,
        });
        let shard = |index| {
            let mut db_shards = DbShards::new(databases.clone());
            for (db, stored) in manifest.databases.iter().enumerate() {
                if stored.counts(index).keys > 0 {
                    db_shards[db].counts = stored.counts(index);
                }
            }
            Mutex::new(Shard::new(db_shards)).into()
        };
        Self {
            locks: (0..manifest.layout.shards()).map(shard).collect(),
            layout: manifest.layout,
            hints: Hint::for_all(manifest.layout),
            hasher,
            gate: CachePadded::default(),
            reservations: reservations::Reservations::new(manifest.layout.shards()),
            durable,
            next_db_id: manifest.next_db_id.into(),
            databases,
        }
    }

    /// The name of each database, the hidden one first.
    pub(super) fn db_ids(&self) -> Vec<DbId> {
        self.databases.ids.read().clone()
    }

    /// Voids the loads and null entries of the keys under `prefix`. The caller must hold no shard lock.
    pub(crate) fn void_loads_under(&self, db: Db, prefix: &[u8]) {
        for shard in &self.locks {
            let db_shard = &mut shard.lock().db_shards[db.index()];
            db_shard.flights.void_if(|key, _| key.starts_with(prefix));
            db_shard.change_nulls(|nulls| nulls.remove_if(|key, _| key.starts_with(prefix)));
        }
    }

    /// The shard that holds the keys with this hash.
    #[inline(always)]
    pub(super) fn of(&self, hash: u64) -> &Mutex<Shard> {
        &self.locks[self.layout.shard(hash)]
    }
}

impl Deref for Shards {
    type Target = [CachePadded<Mutex<Shard>>];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.locks
    }
}
