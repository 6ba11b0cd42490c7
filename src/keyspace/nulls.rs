//! Null entries: keys that a load recently did not find.
//!
//! They are kept apart from real entries, so no command can see one and no flood of them can
//! push a value out. Each group has two generations; when the young one fills half the budget,
//! the old one is dropped whole.

use super::{KeyMap, Provenance};
use crate::base::Millis;

/// What a null entry takes beyond its key: the map's slot at its usual load, and rounding.
const OVERHEAD_BYTES: usize = 96;

/// Null entries that share a budget: those of one namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NullGroup(pub(crate) usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Null {
    pub(crate) until: Millis,
    /// An outside source or the application said so; otherwise only the built-in store did.
    pub(crate) declared: bool,
    pub(crate) provenance: Provenance,
}

#[derive(Default)]
struct Generation {
    nulls: KeyMap<Null>,
    bytes: usize,
}

#[derive(Default)]
pub(crate) struct Nulls {
    groups: Vec<(NullGroup, [Generation; 2])>,
}

impl Nulls {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    fn generations(&self) -> impl Iterator<Item = &Generation> {
        self.groups.iter().flat_map(|(_, generations)| generations)
    }

    pub(crate) fn get(&self, key: &[u8]) -> Option<Null> {
        self.generations().find_map(|generation| generation.nulls.get(key)).copied()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.generations().map(|generation| generation.bytes).sum()
    }

    /// Each group with its number of entries and their bytes.
    pub(crate) fn usage(&self) -> impl Iterator<Item = (NullGroup, usize, usize)> {
        self.groups.iter().map(|(group, [young, old])| {
            (*group, young.nulls.len() + old.nulls.len(), young.bytes + old.bytes)
        })
    }

    pub(crate) fn insert(&mut self, group: NullGroup, key: &[u8], null: Null, budget: usize) {
        self.remove(key);
        let bytes = key.len() + OVERHEAD_BYTES;
        if bytes > budget {
            return;
        }
        let at = self.groups.iter().position(|(other, _)| *other == group).unwrap_or_else(|| {
            self.groups.push((group, Default::default()));
            self.groups.len() - 1
        });
        let [young, old] = &mut self.groups[at].1;
        if young.bytes + bytes > budget / 2 {
            *old = std::mem::take(young);
        }
        young.nulls.insert(key.into(), null);
        young.bytes += bytes;
    }

    pub(crate) fn remove(&mut self, key: &[u8]) {
        for generation in self.groups.iter_mut().flat_map(|(_, generations)| generations) {
            if generation.nulls.remove(key).is_some() {
                generation.bytes -= key.len() + OVERHEAD_BYTES;
            }
        }
    }

    pub(crate) fn clear_if(&mut self, doomed: impl Fn(NullGroup) -> bool) {
        self.groups.retain(|(group, _)| !doomed(*group));
    }

    pub(super) fn drop_expired(&mut self, now: Millis) {
        self.remove_if(|_, null| null.until < now);
    }

    pub(crate) fn remove_if(&mut self, doomed: impl Fn(&[u8], &Null) -> bool) {
        self.groups.retain_mut(|(_, generations)| {
            for generation in generations.iter_mut() {
                for (key, _) in generation.nulls.extract_if(|key, null| doomed(key, null)) {
                    generation.bytes -= key.len() + OVERHEAD_BYTES;
                }
            }
            generations.iter().any(|generation| generation.bytes > 0)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_stays_within_its_budget_and_spares_other_groups() {
        let (mut nulls, null) = (
            Nulls::default(),
            Null { until: 10, declared: true, provenance: Provenance::default() },
        );
        nulls.insert(NullGroup(1), b"quiet", null, 10_000);
        for key in 0..10_000u32 {
            nulls.insert(NullGroup(2), &key.to_le_bytes(), null, 10_000);
            assert!(nulls.bytes() <= 10_000 + 5 + OVERHEAD_BYTES);
        }
        assert!(nulls.get(b"quiet").is_some() && nulls.get(&9_999u32.to_le_bytes()).is_some());
        assert!(nulls.get(&0u32.to_le_bytes()).is_none());
        nulls.drop_expired(11);
        assert!(nulls.is_empty());
    }
}
