//! Keeps a long transaction's effects in proportion to the data that it leaves behind.
//!
//! Its effects are recovered and replicated all together, so those that a later one overwrites
//! can be dropped.

use hashbrown::{HashMap, HashSet};

use super::Tx;
use crate::{
    keyspace::{Db, State},
    store::{Effect, KeyChange, effects},
};

/// Fewer effects than this are left as they are.
pub(super) const MIN_COALESCED_BYTES: usize = 1 << 20;

impl Tx<'_> {
    /// For an exclusive transaction, between two of its commands.
    #[cold]
    pub(super) fn coalesce_effects(&mut self) {
        let mut all = std::mem::take(&mut self.effects);
        let mut edited_bytes: HashMap<(Db, &[u8]), usize> = HashMap::new();
        let decoded: Vec<_> = effects(&all).flatten().collect();
        let ends = decoded.iter().skip(1).map(|(start, _)| *start).chain([all.len()]);
        for (&(start, effect), end) in decoded.iter().zip(ends) {
            match effect {
                Effect::Key { change: KeyChange::Put { .. } | KeyChange::Delete, .. } => {}
                Effect::Key { db, key, .. } => {
                    *edited_bytes.entry((db, key)).or_default() += end - start
                }
                _ => {}
            }
        }
        // Edits that have outgrown their value give way to the value itself.
        let mut puts = Vec::new();
        for ((db, key), bytes) in edited_bytes {
            let hash = self.engine.hash(key);
            let lock = self.lock_of(hash);
            let db_shard = &self.shard(lock).db_shards[db.index()];
            if let Some((slot, entry)) = db_shard.find_entry(hash, key)
                && bytes > entry.footprint()
                && entry.object().is_none_or(|value| bytes as u64 > value.paged_bytes())
                && !entry.is(State::TOMBSTONE)
                && !entry.is_stub()
                && !db_shard.is_transient(slot)
            {
                Effect::encode_put(db, entry, entry.counts(), &mut puts);
            }
        }
        self.release();
        all.append(&mut puts);
        let kept = without_overwritten(&all);
        // The long buffer is used again, since the allocator holds freed ones for a while.
        all.clear();
        all.extend_from_slice(&kept);
        self.effects = all;
        self.coalesce_at = MIN_COALESCED_BYTES.max(2 * self.effects.len());
    }
}

fn without_overwritten(encoded: &[u8]) -> Vec<u8> {
    let all: Vec<_> = effects(encoded).flatten().map(|(_, effect)| effect).collect();
    // Going backwards: the effects that stay, and which of them replaces each key whole.
    let (mut kept, mut replacers, mut flushed) = (Vec::new(), HashMap::new(), HashSet::new());
    for effect in all.into_iter().rev() {
        match effect {
            Effect::Key { db, .. } if flushed.contains(&db) => continue,
            Effect::Key { db, key, before: earlier, change, .. } => {
                if let Some(Effect::Key { before, .. }) =
                    replacers.get(&(db, key)).and_then(|&at: &usize| kept.get_mut(at))
                {
                    *before = earlier;
                    continue;
                }
                if matches!(change, KeyChange::Put { .. } | KeyChange::Delete) {
                    replacers.insert((db, key), kept.len());
                }
            }
            Effect::Flush { db, .. } => _ = flushed.insert(db),
            Effect::Swap(..) => (replacers, flushed) = Default::default(),
            _ => {}
        }
        kept.push(effect);
    }
    let mut out = Vec::new();
    kept.iter().rev().for_each(|effect| effect.encode(&mut out));
    out
}
