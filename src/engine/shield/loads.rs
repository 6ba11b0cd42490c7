//! What the shield's own tasks do to keys: store what a source answered, invalidate, preload.

use std::sync::Arc;

use super::{ActiveNamespace, Age, Load, Priority, copy_meta, lookup::body_of, null_entry};
use crate::{
    engine::{
        Counter, Engine, Event,
        shards::shard::HeldNamespace,
        tx::{
            Intent, Tx, TxError,
            lookup::{Place, Purpose},
        },
    },
    flight::{Flight, Outcome},
    keyspace::Body,
    namespace::Lifetimes,
    source::Row,
};

impl Engine {
    /// Stores the source's answer to each load, or with none only counts the failure.
    pub(in crate::engine) async fn complete_loads(
        &self,
        loads: &[Load],
        rows: Option<Vec<Option<Row>>>,
    ) {
        let Some(db) = loads.first().map(|load| load.namespace.db) else { return };
        let mut completed = 0;
        let loads = self.run_in_background(db, |tx| {
            for load in &loads[completed..] {
                tx.begin_copy(&load.key, load.hash)?;
                tx.complete(load, rows.as_ref().map(|rows| rows[completed].as_ref()));
                tx.finish();
                completed += 1;
            }
            Ok(())
        });
        let _guards_fail_their_waiters = loads.await;
        self.make_room();
        self.enforce_quotas();
    }
}

impl Tx<'_> {
    /// Like a growing write, except that lack of room never refuses it: copies can be dropped.
    pub(crate) fn begin_copy(&mut self, key: &[u8], hash: u64) -> Result<(), TxError> {
        match self.begin_one(Intent::Grow, key, hash) {
            Err(TxError::Failed(_)) => self.begin_one(Intent::Write, key, hash),
            outcome => outcome,
        }
    }

    /// `answer` is `None` if the query failed.
    pub(in crate::engine) fn complete(&mut self, load: &Load, answer: Option<Option<&Row>>) {
        let (key, namespace, flight) = (&load.key[..], &load.namespace, load.guard.flight());
        // While a flight owns a key, the store has nothing for it that memory lacks.
        let place = self.place_in_memory(key, load.hash);
        self.count(place, Counter::SourceLoads);
        if place.exists {
            self.count(place, Counter::SourceReloads);
            namespace.timings.lock().refresh_lag.record(load.queued.elapsed());
        } else {
            namespace.timings.lock().load_wait.record(load.queued.elapsed());
        }
        let Some(row) = answer else { return self.count(place, Counter::SourceErrors) };
        let is_current = load.definition == namespace.definition()
            && self.namespace(place).is_some_and(|current| Arc::ptr_eq(current, namespace));
        if !is_current || !self.db_shard(place.lock).flights.is_owned_by(key, &load.guard) {
            return flight.complete(|| Outcome::LookAgain);
        }
        let lifetimes = &namespace.policy.lifetimes;
        match row.filter(|row| row.exists()) {
            Some(row) => {
                if !load.expected && !namespace.trusts_filter() {
                    namespace.filter.admit(load.hash);
                }
                self.keep_copy(key, place, body_of(row), lifetimes, load.definition);
            }
            None => {
                if load.expected {
                    namespace.filter.note_false_positive();
                    self.count(place, Counter::FilterFalsePositives);
                }
                flight.complete(|| Outcome::Absent);
                self.keep_absence(key, place, lifetimes);
            }
        }
        self.db_shard(place.lock).flights.hold(key, flight);
    }

    pub(in crate::engine) fn keep_copy(
        &mut self,
        key: &[u8],
        place: Place,
        body: Body<'_>,
        lifetimes: &Lifetimes,
        definition: u64,
    ) {
        let pinned =
            self.namespace(place).is_some_and(|it| it.load_queue.is_some() && it.pins(key));
        let meta = copy_meta(lifetimes, definition, pinned, self.now());
        if self.loads_transiently(place) {
            self.put_transient(key, place, body, meta);
        } else {
            self.put_at(key, place, body, meta, Event::SILENT);
        }
    }

    /// Removes any copy, and leaves a null entry.
    pub(in crate::engine) fn keep_absence(
        &mut self,
        key: &[u8],
        place: Place,
        lifetimes: &Lifetimes,
    ) {
        self.count(place, Counter::SourceAbsences);
        match place.live() {
            Some(slot) => self.remove_at(key, place, slot, Event::SILENT),
            None => self.db_shard(place.lock).void_loads(key),
        }
        let (null, engine, db) = (null_entry(lifetimes, true, self.now()), self.engine, self.db);
        engine.keep_null(self.shard(place.lock), db, key, null);
    }

    /// The source's row has changed.
    pub(in crate::engine) fn invalidate(
        &mut self,
        namespace: &Arc<ActiveNamespace>,
        key: &[u8],
    ) -> Result<(), TxError> {
        let place = self.locate(key, Purpose::Upkeep)?;
        // A longer prefix may own the key.
        if self.namespace(place).is_some_and(|owner| Arc::ptr_eq(owner, namespace)) {
            namespace.reload_if_pinned(key);
            match place.live() {
                Some(slot) => self.remove_at(key, place, slot, Event::DEL),
                None => self.invalidate_absent(key, place),
            }
        }
        Ok(())
    }

    /// Brings a key into memory, and starts a background load unless it is fresh and not wanted `again`.
    pub(in crate::engine) fn preload(
        &mut self,
        namespace: &Arc<ActiveNamespace>,
        key: &[u8],
        again: bool,
    ) -> Result<Option<Arc<Flight>>, TxError> {
        self.begin(Intent::Write, &[key])?;
        let (place, now) = (self.locate(key, Purpose::Upkeep)?, self.now());
        let owns_key = self.namespace(place).is_some_and(|owner| Arc::ptr_eq(owner, namespace));
        if !owns_key
            || namespace.load_queue.is_none()
            || namespace.rule_broken_by(key, true).is_some()
        {
            return Ok(None);
        }
        let db_shard = self.db_shard(place.lock);
        let needs_load = match place.live() {
            Some(slot) => (db_shard.entry(slot).meta().copy())
                .is_some_and(|copy| again || namespace.age(copy, now) >= Age::Stale),
            None => again || !db_shard.nulls().declares_absent(key, now),
        };
        match db_shard.flights.get(key).filter(|flight| flight.outcome().is_none()) {
            _ if !needs_load => Ok(None),
            Some(flight) => Ok(Some(flight.clone())),
            None => Ok(Some(self.start_load(key, place, Priority::Background, false)?)),
        }
    }

    /// Gives every shard the new namespaces, as one step.
    pub(in crate::engine) fn install_namespaces(
        &mut self,
        active: &[Arc<ActiveNamespace>],
    ) -> Result<(), TxError> {
        self.exclusive()?;
        let engine = self.engine;
        for index in 0..engine.shards.len() {
            let shard = self.lock_only(index)?;
            let mut old = std::mem::take(&mut shard.namespaces);
            for active in active {
                let same_name = |held: &HeldNamespace| {
                    (held.active.db, &held.active.policy.prefix)
                        == (active.db, &active.policy.prefix)
                };
                let counters = old.iter_mut().find(|held| same_name(held)).map(|held| {
                    active.succeed(&held.active);
                    std::mem::take(&mut held.counters)
                });
                shard.namespaces.push(HeldNamespace {
                    active: active.clone(),
                    counters: counters.unwrap_or_default(),
                });
            }
            for gone in old {
                shard.counters += &gone.counters;
                if !active.iter().any(|kept| Arc::ptr_eq(kept, &gone.active)) {
                    shard.db_shards[gone.active.db.index()]
                        .change_nulls(|nulls| nulls.clear_if(|_| true));
                }
            }
            for db in engine.databases() {
                shard.db_shards[db.index()]
                    .flights
                    .void_if(|_, flight| flight.loader != crate::flight::Loader::Store);
                shard.recount_quotas(db);
            }
        }
        engine.shield.set_in_use(!active.is_empty());
        Ok(())
    }
}
