//! Commands on whole databases. Each makes its transaction exclusive.

use std::sync::atomic::Ordering::Relaxed;

use super::{Tx, TxError};
use crate::{
    base::Millis,
    engine::{Counter, Event},
    flight::Origin,
    keyspace::{Counts, Db, Space, SpaceId, State},
    store::Effect,
};

impl Tx<'_> {
    /// The exact counts of a database, in time that does not depend on them.
    pub(crate) fn counts(&mut self, db: Db) -> Result<Counts, TxError> {
        self.exclusive()?;
        let mut sum = Counts::default();
        for shard in 0..self.engine.shards.len() {
            sum.replace(Counts::default(), self.turn_to(shard)?.spaces[db.index()].counts);
        }
        self.pause();
        Ok(sum)
    }

    /// The mean of the TTLs that are left, from a sample of the keys in memory. 0 if it has none.
    pub(crate) fn average_ttl(&mut self, db: Db) -> Result<Millis, TxError> {
        const SAMPLES_PER_SHARD: u64 = 16;
        let (now, mut sum, mut count) = (self.now(), 0_u128, 0);
        for shard in 0..self.engine.shards.len() {
            let (first, last) = self.engine.spread.hashes(shard).into_inner();
            let space = &self.turn_to(shard)?.spaces[db.index()];
            let span = (last - first) / space.resident().div_ceil(SAMPLES_PER_SHARD).max(1);
            if space.counts.expiring > 0 {
                space.visit(&(first..=first + span), |_, entry| {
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
        let (engine, mut retired) = (self.engine, Vec::new());
        for &db in databases {
            let id = SpaceId(engine.next_space.fetch_add(1, Relaxed));
            for shard in 0..engine.shards.len() {
                self.turn_to(shard)?;
                self.note_watched_keys(db, &[db]);
                self.shard(0).preserve_all(db, engine.spread.hashes(shard));
                let mut old =
                    std::mem::replace(&mut self.shard(0).spaces[db.index()], engine.new_space(id));
                old.retire();
                self.shard(0).recount_quotas(db);
                retired.extend((old.counts.keys > 0).then_some(old));
            }
            self.log_keyless(Effect::Flush { db, space: id });
        }
        self.after_replacing(databases);
        engine.reload_pins_in(databases);
        engine.discard_spaces(retired);
        Ok(())
    }

    pub(crate) fn swap(&mut self, first: Db, second: Db) -> Result<(), TxError> {
        self.exclusive()?;
        if first == second {
            return Ok(());
        }
        let both = [first, second];
        let is_ours_to_refuse = !self.obeying;
        let namespaces = self
            .turn_to(0)?
            .namespaces
            .iter()
            .filter(|_| is_ours_to_refuse)
            .map(|held| &held.active);
        let mut sourced = namespaces.filter(|it| it.upstream.is_some() && both.contains(&it.db));
        sourced.next().map_or(Ok(()), |namespace| Err(namespace.refuse_change()))?;
        for shard in 0..self.engine.shards.len() {
            self.turn_to(shard)?;
            both.into_iter().for_each(|db| self.note_watched_keys(db, &both));
            let shard = self.shard(0);
            shard.spaces.swap(first.index(), second.index());
            for db in both {
                shard.spaces[db.index()]
                    .flights
                    .void_if(|_, flight| flight.origin != Origin::Store);
                shard.recount_quotas(db);
            }
        }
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
        self.engine.observer().inspect(|observer| observer.replaced(databases));
    }

    /// Tells the held shard's watchers in `db` whose key exists, or may, in any of `among`.
    fn note_watched_keys(&mut self, db: Db, among: &[Db]) {
        let (engine, client, shard) = (self.engine, self.client, self.shard(0));
        for key in shard.watchers.keys_in(db) {
            let hash = engine.hash(key);
            let may_exist = |space: &Space| match space.find(hash, key) {
                Some(slot) => !space.entry(slot).is(State::TOMBSTONE),
                None => space.may_be_stored(hash),
            };
            if among.iter().any(|db| may_exist(&shard.spaces[db.index()])) {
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
