//! Keeps each namespace within its `max_memory`.

use super::Active;
use crate::{
    engine::{Counter, Engine, Tx, TxError, Waits},
    keyspace::Victims,
};

impl Engine {
    /// Called with no lock held. What a closed gate interrupts is left to the janitor.
    pub(in crate::engine) fn enforce_quotas(&self) {
        for namespace in self.shield.active.load().iter() {
            if let Some(max_bytes) =
                namespace.policy.max_memory.filter(|&max| namespace.quota.bytes() > max)
            {
                let _left_to_the_janitor = self.shrink(
                    &mut Tx::new(self, namespace.db, &mut Waits::default()),
                    namespace,
                    max_bytes,
                );
            }
        }
    }

    /// Saved keys spill. Others are dropped if they are copies, or if there is no store and the
    /// eviction policy allows it.
    fn shrink(&self, tx: &mut Tx<'_>, namespace: &Active, max_bytes: u64) -> Result<(), TxError> {
        let droppable =
            if self.is_durable() { Victims::Copies } else { self.limits().eviction.victims() };
        let (mut shard, mut failures) = (fastrand::usize(..self.shards.len()), 0);
        while namespace.quota.bytes() > max_bytes && failures < self.shards.len() {
            shard = (shard + 1) % self.shards.len();
            let held = tx.turn_to(shard)?;
            let space = &mut held.spaces[namespace.db.index()];
            if self.is_durable()
                && let Some((hash, slot)) = space.victim_under(&namespace.quota, Victims::Saved)
            {
                self.discard(space.evict(hash, slot));
                held.counters.add(Counter::Spilled);
            } else if let Some((hash, slot)) = space.victim_under(&namespace.quota, droppable) {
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
        Ok(())
    }
}
