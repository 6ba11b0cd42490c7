//! Rebuilds memory from the journal at start.
//!
//! A checkpoint may have been cut short, so the store can be ahead of the journal's start for
//! some keys. A put or a delete does not care. Any other effect is skipped when the stored
//! record's stamp shows that it is in there already.

use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::{
    base::{Error, codec::Corrupt},
    engine::Engine,
    keyspace::{Body, Db, DbId, Meta, Need, State},
    store::{Effect, KeyChange, Lsn, Records},
    value::{Kind, Value, paging::fault},
};

pub(in crate::engine) struct Replay<'a> {
    engine: &'a Engine,
    records: &'a Records,
    /// How many the store has, which may differ from the number configured.
    databases: usize,
    /// Of the keys that are in memory as they were read from the store.
    stamps: HashMap<(DbId, Box<[u8]>), Lsn>,
}

impl<'a> Replay<'a> {
    pub(in crate::engine) fn new(engine: &'a Engine, records: &'a Records) -> Self {
        let databases = engine.shards.db_ids().len();
        Self { engine, records, databases, stamps: HashMap::new() }
    }

    fn known(&self, db: Db) -> Result<Db, Corrupt> {
        (db.index() < self.databases)
            .then_some(db)
            .ok_or(Corrupt("the journal names an unknown database"))
    }

    /// Overlaps the cache misses of those in the first one's database.
    pub(in crate::engine) fn apply_all(
        &mut self,
        effects: &[(Lsn, Effect<'_>)],
    ) -> Result<(), Error> {
        let keys = effects.iter().filter_map(|(_, effect)| match *effect {
            Effect::Key { db, key, .. } => Some((db, key)),
            _ => None,
        });
        if let Some((db, _)) = keys.clone().next().filter(|(db, _)| db.index() < self.databases) {
            let hashes: SmallVec<[u64; 32]> = keys.map(|(_, key)| self.engine.hash(key)).collect();
            self.engine.shards.prefetch(db, &hashes);
        }
        effects.iter().try_for_each(|&(lsn, effect)| self.apply(lsn, effect))?;
        self.engine.keep_nodes_within(self.engine.memory.budget() / 2);
        Ok(())
    }

    pub(in crate::engine) fn apply(&mut self, lsn: Lsn, effect: Effect<'_>) -> Result<(), Error> {
        let engine = self.engine;
        match effect {
            Effect::Key { db, key, before, after, change } => {
                let hash = engine.hash(key);
                let mut shard = engine.shards.of(hash).lock();
                let db_shard = &mut shard.db_shards[self.known(db)?.index()];
                db_shard.counts.replace(before, after);
                let mut slot = db_shard.find(hash, key);
                if matches!(change, KeyChange::SetMeta(_) | KeyChange::Patch { .. }) {
                    let is_patch = matches!(change, KeyChange::Patch { .. });
                    let need = if is_patch { Need::Value } else { Need::Summary };
                    if slot.is_none_or(|slot| is_patch && db_shard.entry(slot).is_stub())
                        && let Some(loaded) = self.records.read(db_shard.id, hash, key, need)?
                    {
                        slot = Some(engine.keep_loaded(db_shard, hash, loaded.entry));
                        self.stamps.insert((db_shard.id, key.into()), loaded.stamp);
                    }
                    if self.stamps.get(&(db_shard.id, key.into())).is_some_and(|&stamp| lsn < stamp)
                    {
                        return Ok(());
                    }
                } else if !self.stamps.is_empty() {
                    self.stamps.remove(&(db_shard.id, key.into()));
                }
                // A key that the store lacks is deleted or flushed further on in the journal.
                let live = slot.filter(|&slot| !db_shard.entry(slot).is(State::TOMBSTONE));
                match (change, live) {
                    (KeyChange::Put { meta, kind, value }, _) => {
                        let body = match kind {
                            Kind::String => Body::Text(value),
                            _ => Body::Object(Value::decode(kind, value)?),
                        };
                        let (slot, _) = db_shard.put((hash, key, slot), body, meta, true);
                        db_shard.entry_mut(slot).set_clock(engine.seconds());
                        engine.adopt(db_shard, slot);
                    }
                    (KeyChange::Delete, _) => {
                        let stand_in = || Body::Text(b"");
                        let slot = slot.unwrap_or_else(|| {
                            db_shard.put((hash, key, None), stand_in(), Meta::default(), true).0
                        });
                        db_shard.delete(hash, slot);
                    }
                    (KeyChange::SetMeta(meta), Some(slot)) => {
                        db_shard.set_meta(slot, meta);
                        db_shard.record_patch(slot, &[]);
                    }
                    (KeyChange::Patch { kind, patch }, Some(slot)) => {
                        if db_shard.entry(slot).kind() != kind {
                            return Err(
                                Corrupt("the journal patches a value of another type").into()
                            );
                        }
                        db_shard.edit(slot, |value| fault::blocking(|| value.replay(patch)))??;
                        db_shard.record_patch(slot, patch);
                        engine.page_if_large(db_shard, slot);
                    }
                    (_, None) => {}
                }
            }
            Effect::Flush { db, db_id: id } => {
                engine
                    .shards
                    .next_db_id
                    .fetch_max(id.0.saturating_add(1), std::sync::atomic::Ordering::Relaxed);
                engine.shards.databases.ids.write()[self.known(db)?.index()] = id;
                engine.shards.iter().for_each(|shard| drop(shard.lock().db_shards.flush(db)));
            }
            Effect::Relay { .. } | Effect::Commit | Effect::Position(_) => {}
            Effect::Swap(first, second) => {
                self.known(first.max(second))?;
                engine.shards.iter().for_each(|shard| shard.lock().db_shards.swap(first, second));
                engine.shards.databases.ids.write().swap(first.index(), second.index());
            }
        }
        Ok(())
    }
}
