//! What a durable replica loads from a source by itself is *transient*: it stays in memory, and
//! costs the disk nothing. So is what any server loads while its disk takes no writes.
//! It is journalled only if something other than a load changes it.

use super::{Tx, lookup::Place};
use crate::{
    engine::Event,
    keyspace::{Body, Counts, Entry, Meta, Slot},
};

impl Tx<'_> {
    /// A load that replaces what the journal or the store has must be journalled too.
    pub(in crate::engine) fn loads_transiently(&mut self, place: Place) -> bool {
        self.engine.is_durable()
            && (self.engine.role.is_following()
                || (self.engine.memory.is_tight() && self.engine.admit_any_write().is_err()))
            && place.slot.is_none_or(|slot| self.db_shard(place.lock).is_transient(slot))
    }

    pub(in crate::engine) fn put_transient(
        &mut self,
        key: &[u8],
        place: Place,
        body: Body<'_>,
        meta: Meta,
    ) {
        let (mut entry, engine) = (Entry::new(key, body, meta), self.engine);
        entry.set_clock(engine.seconds());
        let db_shard = self.db_shard(place.lock);
        if let Some(slot) = place.slot {
            let replaced = db_shard.evict(place.hash, slot);
            (0..replaced.uses()).for_each(|_| entry.touch(engine.seconds()));
            engine.memory.discard(replaced);
        }
        let slot = db_shard.put_transient(place.hash, entry);
        self.shield().apply_pin(key, place, slot);
        self.after_change(key, place, Event::SILENT);
    }

    #[cold]
    pub(in crate::engine) fn take_transient(
        &mut self,
        key: &[u8],
        place: Place,
        slot: Slot,
        event: Event,
    ) -> Entry {
        let removed = self.db_shard(place.lock).evict(place.hash, slot);
        // After a promotion, replicas may hold copies of their own.
        self.relay(&[b"UNLINK", key]);
        self.after_change(key, place, event);
        removed
    }

    #[cold]
    pub(in crate::engine) fn journal_transient(&mut self, place: Place, slot: Slot) {
        self.db_shard(place.lock).make_lasting(slot);
        self.log_whole(place, slot, Counts::default());
    }
}
