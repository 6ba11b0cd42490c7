//! Keeps each namespace within its `max_memory`.

use std::sync::atomic::Ordering::Relaxed;

use super::{ActiveNamespace, namespace_of};
use crate::{
    base::{Error, ErrorKind},
    engine::{Counter, Engine, EvictionPolicy, Tx, TxError, Waits},
    keyspace::{Db, Victims},
};

impl ActiveNamespace {
    /// Its `max_memory`, if its keys take more than that.
    #[inline]
    fn exceeded_bound(&self) -> Option<u64> {
        self.policy.max_memory.filter(|&max| self.quota.bytes() > max)
    }
}

impl Engine {
    /// Called with no lock held. What a closed gate interrupts is left to the maintenance thread.
    pub(in crate::engine) fn enforce_quotas(&self) {
        for namespace in self.shield.active.load().iter() {
            let is_full = namespace.exceeded_bound().is_some_and(|max_bytes| {
                let waits = &mut Waits::default();
                let shrunk =
                    self.shrink(&mut Tx::new(self, namespace.db, waits), namespace, max_bytes);
                shrunk.is_ok_and(|fits| !fits)
            });
            namespace.is_full.store(is_full, Relaxed);
        }
    }

    /// Whether a write may add data to `namespace`. Only owned keys with no store to spill to can
    /// fill one. `Wait` asks for [`enforce_quotas`](Self::enforce_quotas) first.
    #[inline]
    pub(in crate::engine) fn room_in(&self, namespace: &ActiveNamespace) -> Result<(), TxError> {
        let may_fill = !self.is_durable() && namespace.load_queue.is_none();
        if !may_fill || namespace.exceeded_bound().is_none() {
            Ok(())
        } else if namespace.is_full.load(Relaxed) {
            let message = format!("namespace {:?} is at its `max_memory`", namespace.policy.name());
            Err(Error::new(ErrorKind::Full, message).into())
        } else if self.limits().eviction == EvictionPolicy::AllKeys {
            // The maintenance thread is sure to find keys to drop.
            Ok(())
        } else {
            Err(TxError::Wait)
        }
    }

    /// [`room_in`](Self::room_in) the namespace of each key.
    pub(in crate::engine) fn room_for<'k>(
        &self,
        db: Db,
        keys: impl Iterator<Item = &'k [u8]>,
    ) -> Result<(), TxError> {
        let active = self.shield.active.load();
        keys.filter_map(|key| namespace_of(&active, db, key)).try_for_each(|it| self.room_in(it))
    }

    /// Saved keys spill. Others are dropped if they are copies, or if a primary has no store and
    /// its eviction policy allows it. Says whether that was enough.
    fn shrink(
        &self,
        tx: &mut Tx<'_>,
        namespace: &ActiveNamespace,
        max_bytes: u64,
    ) -> Result<bool, TxError> {
        let keeps_owned = self.is_durable() || self.role.is_following();
        let droppable =
            if keeps_owned { Victims::Copies } else { self.limits().eviction.victims() };
        let (mut shard, mut failures) = (fastrand::usize(..self.shards.len()), 0);
        while namespace.quota.bytes() > max_bytes && failures < self.shards.len() {
            shard = (shard + 1) % self.shards.len();
            let held = tx.lock_only(shard)?;
            let db_shard = &mut held.db_shards[namespace.db.index()];
            if self.is_durable()
                && let Some((hash, slot)) = db_shard.victim_under(&namespace.quota, Victims::Saved)
            {
                self.memory.discard(db_shard.evict(hash, slot));
                held.counters.add(Counter::Spilled);
            } else if let Some((hash, slot)) = db_shard.victim_under(&namespace.quota, droppable) {
                tx.evict(hash, slot);
            } else {
                failures += 1;
                continue;
            }
            failures = 0;
        }
        if failures > 0 && self.memory.totals.dirty_bytes() > 0 {
            self.storage.as_ref().inspect(|storage| storage.request_checkpoint());
        }
        Ok(failures < self.shards.len())
    }
}
