//! What one lock protects.

use std::sync::Arc;

use super::{db_shards::DbShards, sample::Samplers, watch::Watchers};
use crate::{
    engine::{Counter, Counters, shield::ActiveNamespace},
    keyspace::{Db, DbId, DbShard},
};

/// What every command reads comes first, to share a cache line with the lock.
#[repr(C)]
pub(crate) struct Shard {
    /// Longest prefix first.
    pub(in crate::engine) namespaces: Vec<HeldNamespace>,
    /// Only while somebody takes the samples.
    pub(in crate::engine) samplers: Option<Box<Samplers>>,
    /// Of keys in no namespace, and of the store.
    pub(in crate::engine) counters: Counters,
    /// Of the snapshots that are running.
    pub(in crate::engine) cursors: Vec<crate::engine::snapshot::Cursor>,
    pub(in crate::engine) watchers: Watchers,
    pub(in crate::engine) db_shards: DbShards,
}

#[repr(C)]
pub(in crate::engine) struct HeldNamespace {
    pub(in crate::engine) active: Arc<ActiveNamespace>,
    pub(in crate::engine) counters: Counters,
}

impl Shard {
    pub(in crate::engine) fn new(db_shards: DbShards) -> Self {
        Self {
            db_shards,
            cursors: Vec::new(),
            namespaces: Vec::new(),
            samplers: None,
            counters: Counters::default(),
            watchers: Watchers::default(),
        }
    }

    /// The database that a stored name belongs to, wherever `SWAPDB` has put it. `None` once it is flushed.
    pub(in crate::engine) fn db_named(&self, id: DbId) -> Option<Db> {
        self.db_shards.numbered().find(|(_, db_shard)| db_shard.id == id).map(|(db, _)| db)
    }

    pub(in crate::engine) fn db_shard_named(&mut self, id: DbId) -> Option<&mut DbShard> {
        self.db_named(id).map(|db| &mut self.db_shards[db.index()])
    }

    /// The place in `namespaces` of the one that holds `key`.
    #[inline(always)]
    pub(in crate::engine) fn namespace_of(&self, db: Db, key: &[u8]) -> Option<usize> {
        if self.namespaces.is_empty() {
            return None;
        }
        self.namespaces.iter().position(|held| held.active.covers(db, key))
    }

    #[inline(always)]
    pub(in crate::engine) fn counters_of(&mut self, namespace: Option<usize>) -> &mut Counters {
        namespace.map_or(&mut self.counters, |at| &mut self.namespaces[at].counters)
    }

    #[inline(always)]
    pub(in crate::engine) fn count_read(
        &mut self,
        db: Db,
        key: &[u8],
        namespace: Option<u16>,
        found: bool,
    ) {
        let counter = if found { Counter::Hits } else { Counter::Misses };
        self.counters_of(namespace.map(usize::from)).add(counter);
        if let Some(samplers) = &mut self.samplers {
            samplers.offer(db, key, found);
        }
    }

    /// Call when a database's namespaces, or its whole contents, have changed.
    pub(in crate::engine) fn recount_quotas(&mut self, db: Db) {
        let in_db = self.namespaces.iter().filter(|held| held.active.db == db);
        if self.db_shards.has_part_of(db) || in_db.clone().next().is_some() {
            self.db_shards[db.index()].set_quotas(in_db.map(|held| held.active.quota.clone()));
        }
    }
}
