//! The library's commonest read, which needs no transaction.

use super::Engine;
use crate::keyspace::{Db, Entry};

impl Engine {
    /// Shows `read` a string that is in memory and in no namespace, if nothing is due to happen to
    /// it and nothing has to be waited for. Otherwise nothing is done or counted.
    #[inline(always)]
    pub(crate) fn hit<R>(&self, db: Db, key: &[u8], read: impl FnOnce(&Entry) -> R) -> Option<R> {
        let hash = self.hash(key);
        self.shards.prefetch_bucket(db, hash);
        let soon = self.clock.soon();
        let mut shard = self.shards.of(hash).try_lock()?;
        // The journal has been given every change of a shard whose lock is free.
        let is_settled = !self.shards.gate.is_closed() && self.is_durable_so_far();
        if !is_settled || shard.namespace_of(db, key).is_some() {
            return None;
        }
        let is_plain = |(_, entry): &(_, &Entry)| {
            (entry.needs_no_care_before(soon) || self.is_fresh_lease(entry, soon))
                && entry.text().is_some()
        };
        let (slot, _) = shard.db_shards[db.index()].find_entry(hash, key).filter(is_plain)?;
        shard.count_read(db, key, None, true);
        let entry = shard.db_shards[db.index()].entry_mut(slot);
        entry.touch(self.seconds());
        Some(read(entry))
    }
}
