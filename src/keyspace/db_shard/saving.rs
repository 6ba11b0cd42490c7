//! What a database shard keeps for the next checkpoint, and how it hands that over.

use super::DbShard;
use crate::keyspace::{Entry, Slot, State, meter::Usage};

/// A smaller value is saved whole, which is no dearer than keeping patches for it.
const MIN_PATCHED_BYTES: usize = 8 * 1024;

/// What a checkpoint has to give the store for one key.
pub(crate) enum Unsaved<'a> {
    Whole,
    Patches(&'a [u8]),
    Deletion,
}

fn patch_usage(patches: &[u8]) -> Usage {
    Usage { bytes: patches.len() as i64, dirty_bytes: patches.len() as i64 + 1, ..Usage::default() }
}

impl DbShard {
    /// Marks the entry dirty. For a large value it keeps `patch`, so that only that is saved.
    #[inline]
    pub(crate) fn record_patch(&mut self, slot: Slot, patch: &[u8]) {
        let entry = self.table.get(slot);
        if !self.durable || (entry.is(State::DIRTY) && !entry.is(State::PATCHED)) {
            return;
        }
        // Of a paged value only the head is stored, which patches cannot be applied to.
        let is_paged = entry.object().is_some_and(crate::value::Value::is_paged);
        let value_bytes = if is_paged { 0 } else { entry.footprint() };
        let (before, pending) = match self.patches.get_mut(entry.key()) {
            Some(pending) => (patch_usage(pending), pending),
            None => (Usage::default(), self.patches.entry(entry.key().into()).or_default()),
        };
        pending.extend_from_slice(patch);
        let worthwhile = value_bytes >= MIN_PATCHED_BYTES && pending.len() < value_bytes;
        self.meter.replace(before, patch_usage(pending));
        if !self.entry(slot).is(State::PATCHED) {
            self.change(slot, |entry| entry.state_mut().insert(State::DIRTY | State::PATCHED));
        }
        if !worthwhile {
            self.drop_patches(slot);
        }
    }

    /// Makes a patched entry one that is saved whole.
    #[inline]
    pub(super) fn drop_patches(&mut self, slot: Slot) {
        let entry = self.table.get(slot);
        if entry.is(State::PATCHED) {
            let patches = self.patches.remove(entry.key()).unwrap_or_default();
            self.meter.replace(patch_usage(&patches), Usage::default());
            self.change(slot, |entry| entry.state_mut().remove(State::PATCHED));
        }
    }

    pub(crate) fn dirty_bytes(&self) -> usize {
        self.meter.usage.dirty_bytes.max(0) as usize
    }

    /// Hands every dirty entry to `save` and marks it clean. Nothing is evicted until `end_saving`.
    pub(crate) fn begin_saving(&mut self, mut save: impl FnMut(u64, &Entry, Unsaved<'_>)) {
        self.saving = true;
        let patches = std::mem::take(&mut self.patches);
        patches.values().for_each(|patch| self.meter.replace(patch_usage(patch), Usage::default()));
        for bucket in 0..self.table.bucket_count() {
            self.table.prefetch_entries_in(bucket + 2);
            for slot in self.table.slots_in(bucket) {
                let entry = self.table.get(slot);
                if !entry.is(State::DIRTY) {
                    continue;
                }
                let unsaved = if entry.is(State::TOMBSTONE) {
                    Unsaved::Deletion
                } else if entry.is(State::PATCHED) {
                    Unsaved::Patches(&patches[entry.key()])
                } else if entry.is_stub() {
                    Unsaved::Patches(&[])
                } else {
                    Unsaved::Whole
                };
                save(self.table.hash_of(entry), entry, unsaved);
                let state = self.table.get_mut(slot).state_mut();
                state.remove(State::DIRTY | State::PATCHED | State::NEW);
            }
        }
        let before = self.meter.usage;
        self.meter.replace(before, Usage { dirty_bytes: 0, ..before });
        self.meter.publish();
    }

    /// The store has the deletion of `key`, so a tombstone that is still that one can go.
    pub(crate) fn forget_deleted(&mut self, hash: u64, key: &[u8]) {
        let saved = |entry: &Entry| entry.is(State::TOMBSTONE) && !entry.is(State::DIRTY);
        if let Some(slot) = self.find(hash, key).filter(|&slot| saved(self.entry(slot))) {
            self.evict(hash, slot);
        }
    }

    /// The store did not take `key` after all.
    pub(crate) fn mark_unsaved(&mut self, hash: u64, key: &[u8]) {
        if let Some(slot) = self.find(hash, key) {
            self.drop_patches(slot);
            self.change(slot, |entry| entry.state_mut().insert(State::DIRTY));
        }
    }

    pub(crate) fn is_saving(&self) -> bool {
        self.saving
    }

    pub(crate) fn end_saving(&mut self) {
        (self.saving, self.unspillable_uses) = (false, None);
    }
}
