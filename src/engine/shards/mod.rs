//! The shards: their locks, the gate, and all that a shard's lock protects.

pub(super) mod db_shards;
pub(super) mod gate;
mod prefetch;
mod reservations;
pub(super) mod sample;
pub(super) mod shard;
pub(super) mod stats;
pub(super) mod watch;

use self::{db_shards::DbShards, gate::Gate, prefetch::Hint, shard::Shard};
use crate::{
    base::KeyHasher,
    keyspace::{Db, DbId, DbShard, ShardLayout, Totals},
    store::{Manifest, StoredDb},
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
    totals: Arc<Totals>,
}

impl Shards {
    /// With the manifest's counts, and nothing in memory.
    pub(super) fn new(manifest: &Manifest, durable: bool, totals: Arc<Totals>) -> Self {
        let mut shards = Self {
            locks: Box::default(),
            layout: manifest.layout,
            hints: Hint::for_all(manifest.layout),
            hasher: Arc::new(manifest.hasher.clone()),
            gate: CachePadded::default(),
            reservations: reservations::Reservations::new(manifest.layout.shards()),
            durable,
            next_db_id: manifest.next_db_id.into(),
            totals,
        };
        let shard = |index| {
            let db_shard = |db: &StoredDb| {
                let mut db_shard = shards.new_db_shard(db.db_id);
                db_shard.counts = db.counts(index);
                db_shard
            };
            Mutex::new(Shard::new(DbShards::new(manifest.databases.iter().map(db_shard)))).into()
        };
        shards.locks = (0..manifest.layout.shards()).map(shard).collect();
        shards
    }

    pub(super) fn new_db_shard(&self, id: DbId) -> DbShard {
        DbShard::new(id, self.durable, self.layout, self.hasher.clone(), self.totals.clone())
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
