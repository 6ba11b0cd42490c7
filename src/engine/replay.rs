//! Rebuilds memory from the journal at start.
//!
//! A checkpoint may have been cut short, so the store can be ahead of the journal's start for
//! some keys. A put or a delete does not care. Any other effect is skipped when the stored
//! record's stamp shows that it is in there already.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::{Engine, shard::Shard};
use crate::{
    base::{Error, codec::Corrupt},
    keyspace::{Body, Db, Meta, Space, SpaceId, State},
    store::{Effect, KeyChange, Lsn, Records},
    value::{Kind, Value},
};

pub(super) struct Replay<'a> {
    engine: &'a Engine,
    records: &'a Records,
    /// How many the store has, which may differ from the number configured.
    databases: usize,
    /// Of the keys that are in memory as they were read from the store.
    stamps: HashMap<(SpaceId, Box<[u8]>), Lsn>,
}

fn space_of(shard: &mut Shard, db: Db) -> Result<&mut Space, Corrupt> {
    (db.index() < shard.spaces.len())
        .then(|| &mut shard.spaces[db.index()])
        .ok_or(Corrupt("the journal names an unknown database"))
}

impl<'a> Replay<'a> {
    pub(super) fn new(engine: &'a Engine, records: &'a Records) -> Self {
        let databases = engine.shards[0].lock().spaces.len();
        Self { engine, records, databases, stamps: HashMap::new() }
    }

    /// Overlaps the cache misses of those in the first one's database.
    pub(super) fn apply_all(&mut self, effects: &[(Lsn, Effect<'_>)]) -> Result<(), Error> {
        let keys = effects.iter().filter_map(|(_, effect)| match *effect {
            Effect::Key { db, key, .. } => Some((db, key)),
            _ => None,
        });
        if let Some((db, _)) = keys.clone().next().filter(|(db, _)| db.index() < self.databases) {
            let hashes: SmallVec<[u64; 32]> = keys.map(|(_, key)| self.engine.hash(key)).collect();
            self.engine.prefetch(db, &hashes);
        }
        effects.iter().try_for_each(|&(lsn, effect)| self.apply(lsn, effect))
    }

    pub(super) fn apply(&mut self, lsn: Lsn, effect: Effect<'_>) -> Result<(), Error> {
        let engine = self.engine;
        match effect {
            Effect::Key { db, key, before, after, change } => {
                let hash = engine.hash(key);
                let mut shard = engine.shards[engine.spread.shard(hash)].lock();
                let space = space_of(&mut shard, db)?;
                space.counts.replace(before, after);
                let mut slot = space.find(hash, key);
                if matches!(change, KeyChange::SetMeta(_) | KeyChange::Patch { .. }) {
                    if slot.is_none()
                        && let Some(loaded) = self.records.read(space.id, hash, key)?
                    {
                        slot = Some(space.install(hash, loaded.entry));
                        self.stamps.insert((space.id, key.into()), loaded.stamp);
                    }
                    if self.stamps.get(&(space.id, key.into())).is_some_and(|&stamp| lsn < stamp) {
                        return Ok(());
                    }
                } else if !self.stamps.is_empty() {
                    self.stamps.remove(&(space.id, key.into()));
                }
                // A key that the store lacks is deleted or flushed further on in the journal.
                let live = slot.filter(|&slot| !space.entry(slot).is(State::TOMBSTONE));
                match (change, live) {
                    (KeyChange::Put { meta, kind, value }, _) => {
                        let body = match kind {
                            Kind::String => Body::Text(value),
                            _ => Body::Object(Value::decode(kind, value)?),
                        };
                        let (slot, _) = space.put((hash, key, slot), body, meta, true);
                        space.entry_mut(slot).set_clock(engine.seconds());
                    }
                    (KeyChange::Delete, _) => {
                        let stand_in = || Body::Text(b"");
                        let slot = slot.unwrap_or_else(|| {
                            space.put((hash, key, None), stand_in(), Meta::default(), true).0
                        });
                        space.delete(hash, slot);
                    }
                    (KeyChange::SetMeta(meta), Some(slot)) => {
                        space.set_meta(slot, meta);
                        space.record_patch(slot, &[]);
                    }
                    (KeyChange::Patch { kind, patch }, Some(slot)) => {
                        if space.entry(slot).kind() != kind {
                            return Err(
                                Corrupt("the journal patches a value of another type").into()
                            );
                        }
                        space.edit(slot, |value| value.replay(patch))?;
                        space.record_patch(slot, patch);
                    }
                    (_, None) => {}
                }
            }
            Effect::Flush { db, space: id } => {
                engine
                    .next_space
                    .fetch_max(id.0.saturating_add(1), std::sync::atomic::Ordering::Relaxed);
                for shard in &engine.shards {
                    std::mem::replace(space_of(&mut shard.lock(), db)?, engine.new_space(id))
                        .retire();
                }
            }
            Effect::Relay { .. } => {}
            Effect::Swap(first, second) => {
                for shard in &engine.shards {
                    let mut shard = shard.lock();
                    space_of(&mut shard, first.max(second))?;
                    shard.spaces.swap(first.index(), second.index());
                }
            }
        }
        Ok(())
    }
}
