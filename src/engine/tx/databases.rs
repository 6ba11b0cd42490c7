//! Commands on whole databases. Each makes its transaction exclusive.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::Ordering::Relaxed,
};

use super::{Tx, TxError};
use crate::{
    base::Millis,
    engine::{Counter, Event},
    flight::Loader,
    keyspace::{Counts, Db, DbId, DbShard, State},
    store::Effect,
};

impl Tx<'_> {
    /// The databases that clients can select and that have keys, in order.
    pub(crate) fn databases_with_keys(&mut self) -> Result<BTreeSet<Db>, TxError> {
        self.exclusive()?;
        let mut found = BTreeSet::new();
        for shard in 0..self.engine.shards.len() {
            let db_shards = self.lock_only(shard)?.db_shards.numbered();
            found.extend(db_shards.filter(|(_, it)| it.counts.keys > 0).map(|(db, _)| db));
        }
        self.pause();
        found.remove(&Db::SYSTEM);
        Ok(found)
    }

    /// The exact counts of a database, in time that does not depend on them.
    pub(crate) fn counts(&mut self, db: Db) -> Result<Counts, TxError> {
        self.exclusive()?;
        let mut sum = Counts::default();
        for shard in 0..self.engine.shards.len() {
            sum.replace(Counts::default(), self.lock_only(shard)?.db_shards[db.index()].counts);
        }
        self.pause();
        Ok(sum)
    }

    /// The mean of the TTLs that are left, from a sample of the keys in memory. 0 if it has none.
    pub(crate) fn average_ttl(&mut self, db: Db) -> Result<Millis, TxError> {
        const SAMPLES_PER_SHARD: u64 = 16;
        let (now, mut sum, mut count) = (self.now(), 0_u128, 0);
        for shard in 0..self.engine.shards.len() {
            let (first, last) = self.engine.shards.layout.hashes(shard).into_inner();
            let db_shard = &self.lock_only(shard)?.db_shards[db.index()];
            let span = (last - first) / db_shard.resident().div_ceil(SAMPLES_PER_SHARD).max(1);
            if db_shard.counts.expiring > 0 {
                db_shard.visit(&(first..=first + span), |_, entry| {
                    if let Some(left) = entry.deadline().and_then(|at| at.checked_sub(now)) {
                        (sum, count) = (sum + u128::from(left), count + 1);
                    }
                });
            }
        }
        self.pause();
        Ok(sum.checked_div(count).unwrap_or(0) as Millis)
    }

    /// Empties databases. Their memory and their disk space are given back in the background.
    pub(crate) fn flush(&mut self, databases: &[Db]) -> Result<(), TxError> {
        self.exclusive()?;
        let (engine, mut retired, mut had_keys) = (self.engine, Vec::new(), false);
        let new_id = || DbId(engine.shards.next_db_id.fetch_add(1, Relaxed));
        let ids: BTreeMap<Db, DbId> = databases.iter().map(|&db| (db, new_id())).collect();
        self.lock_only(0)?;
        ids.iter().for_each(|(db, &id)| engine.shards.databases.ids.write()[db.index()] = id);
        for shard in 0..engine.shards.len() {
            let in_use = self.lock_only(shard)?.db_shards.numbered().map(|(db, _)| db);
            for db in in_use.filter(|db| ids.contains_key(db)).collect::<Vec<_>>() {
                self.note_watched_keys(db, &[db]);
                let Some(old) = self.shard(0).db_shards.flush(db) else { continue };
                self.shard(0).recount_quotas(db);
                had_keys |= old.counts.keys > 0;
                let unneeded = self.shard(0).leave_to_snapshots(shard, old);
                retired.extend(unneeded.filter(|old| old.counts.keys > 0));
            }
        }
        ids.into_iter().for_each(|(db, db_id)| self.log_keyless(Effect::Flush { db, db_id }));
        self.after_replacing(databases);
        engine.reload_pins_in(databases);
        if had_keys {
            engine.memory.discard_db_shards(retired);
            engine.storage.as_ref().inspect(|storage| storage.note_flush());
        }
        Ok(())
    }

    pub(crate) fn swap(&mut self, first: Db, second: Db) -> Result<(), TxError> {
        self.exclusive()?;
        if first == second {
            return Ok(());
        }
        let both = [first, second];
        let is_ours_to_refuse = !self.origin.is_replay();
        let namespaces = self
            .lock_only(0)?
            .namespaces
            .iter()
            .filter(|_| is_ours_to_refuse)
            .map(|held| &held.active);
        let mut sourced = namespaces.filter(|it| it.load_queue.is_some() && both.contains(&it.db));
        sourced.next().map_or(Ok(()), |namespace| Err(namespace.refuse_change()))?;
        for shard in 0..self.engine.shards.len() {
            self.lock_only(shard)?;
            both.into_iter().for_each(|db| self.note_watched_keys(db, &both));
            let shard = self.shard(0);
            shard.db_shards.swap(first, second);
            for db in both {
                shard.db_shards[db.index()]
                    .flights
                    .void_if(|_, flight| flight.loader != Loader::Store);
                shard.recount_quotas(db);
            }
        }
        self.engine.shards.databases.ids.write().swap(first.index(), second.index());
        self.log_keyless(Effect::Swap(first, second));
        self.after_replacing(&both);
        Ok(())
    }

    fn log_keyless(&mut self, effect: Effect<'_>) {
        if self.engine.is_logging() {
            effect.encode(&mut self.effects);
        }
    }

    fn after_replacing(&mut self, databases: &[Db]) {
        self.shard(0).counters.add(Counter::Changes);
        self.changed = true;
        self.pause();
        self.engine.observer.get().inspect(|observer| observer.replaced(databases));
    }

    /// Tells the held shard's watchers in `db` whose key exists, or may, in any of `among`.
    fn note_watched_keys(&mut self, db: Db, among: &[Db]) {
        let (engine, client, shard) = (self.engine, self.origin.client(), self.shard(0));
        for key in shard.watchers.keys_in(db) {
            let hash = engine.hash(key);
            let may_exist = |db_shard: &DbShard| match db_shard.find(hash, key) {
                Some(slot) => !db_shard.entry(slot).is(State::TOMBSTONE),
                None => engine.may_be_stored(db_shard, hash),
            };
            if among.iter().any(|db| may_exist(&shard.db_shards[db.index()])) {
                let event = Event::SILENT;
                shard.watchers.tell(&crate::engine::Notice {
                    db,
                    key,
                    event,
                    changed: true,
                    client,
                });
            }
        }
    }
}
