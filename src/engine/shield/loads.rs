//! What the shield's own tasks do to keys: store what a source answered, invalidate, preload.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;

use super::{
    ActiveNamespace, Age, Load, Priority, Shielded, copy_meta, null_entry, writes::body_of,
};
use crate::{
    base::Error,
    engine::{
        Counter, Engine, Event,
        tx::{
            Intent, TxError,
            lookup::{Place, Purpose},
        },
    },
    flight::{Answer, Flight, Loader, Outcome},
    keyspace::{Body, Need, Null, Provenance, Stamp},
    namespace::Lifetimes,
    source::{Loaded, Retention},
};

impl Engine {
    /// Stores the source's answer to each load, or with none only counts the failure. `asked` is
    /// when the query was sent.
    pub(super) async fn complete_loads(
        &self,
        loads: &[Load],
        asked: (Instant, Stamp),
        answers: Option<Vec<Loaded>>,
    ) {
        let Some(db) = loads.first().map(|load| load.namespace.db) else { return };
        let mut completed = 0;
        let loads = self.run_in_background(db, |tx| {
            for load in &loads[completed..] {
                tx.shield().begin_copy(&load.key, load.hash)?;
                tx.shield().complete(load, asked, answers.as_ref().map(|all| &all[completed]));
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

impl Shielded<'_, '_> {
    /// The stamp of a load that begins now.
    #[inline]
    pub(super) fn stamp(&mut self) -> Stamp {
        let now = self.now();
        self.engine.shield.tags.stamp(now)
    }

    /// Like a growing write, except that neither lack of room nor a failed disk refuses it: copies
    /// can be dropped, and need not be saved.
    pub(crate) fn begin_copy(&mut self, key: &[u8], hash: u64) -> Result<(), TxError> {
        match self.begin_one(Intent::Grow, key, hash) {
            Err(TxError::Failed(_)) => self.begin_upkeep(key, hash),
            outcome => outcome,
        }
    }

    /// Like a write that a failed disk does not refuse.
    pub(super) fn begin_upkeep(&mut self, key: &[u8], hash: u64) -> Result<(), TxError> {
        self.begin_one(Intent::Read, key, hash)?;
        self.intent = Intent::Write;
        Ok(())
    }

    /// Makes a load from the source the owner of the key, unless it is shed.
    pub(super) fn start_load(
        &mut self,
        key: &[u8],
        place: Place,
        priority: Priority,
        expected: bool,
    ) -> Result<Arc<Flight>, Error> {
        let namespace = self.namespace(place).cloned().expect("the key is in a namespace");
        if let Some(reason) = namespace.lacks_required_feed() {
            return Err(namespace.unavailable(reason));
        }
        let flights = &mut self.db_shard(place.lock).flights;
        namespace.submit(priority, || {
            let (_, guard) = flights.start(key, Loader::Source);
            let key = Bytes::copy_from_slice(key);
            Load { expected, ..Load::new(&namespace, key, place.hash, priority, guard) }
        })
    }

    /// `loaded` is `None` if the query failed.
    fn complete(&mut self, load: &Load, (asked, began): (Instant, Stamp), loaded: Option<&Loaded>) {
        let (key, namespace, flight) = (&load.key[..], &load.namespace, load.guard.flight());
        // While a flight owns a key, the store has nothing for it that memory lacks.
        let (place, now) = (self.place_in_memory(key, load.hash), self.now());
        if !load.is_check {
            self.count_load(load, place, loaded.is_some());
        }
        let Some(loaded) = loaded else { return };
        let row = loaded.row.as_ref().filter(|row| row.exists());
        let answer = |is_kept| Outcome::Loaded(Answer { asked, row: row.cloned(), is_kept });
        let is_current = load.definition == namespace.definition()
            && self.namespace(place).is_some_and(|current| Arc::ptr_eq(current, namespace));
        if !is_current || !self.db_shard(place.lock).flights.is_owned_by(key, &load.guard) {
            return flight.complete(|| answer(false));
        }
        let tags: Vec<_> = loaded.tags.iter().map(|&tag| namespace.scoped(tag)).collect();
        let provenance = (self.engine.shield.tags.provenance(&tags, began, now)).filter(|it| {
            loaded.retention != Retention::NoStore && self.is_unpurged(key, place, it)
        });
        // Waiters need this shard's lock, so they see all that follows.
        flight.complete(|| answer(provenance.is_some()));
        if row.is_some() && !load.expected && !namespace.trusts_filter() {
            namespace.filter.admit(load.hash);
        } else if row.is_none() && load.expected {
            namespace.filter.note_false_positive();
            self.count(place, Counter::FilterFalsePositives);
        }
        let Some(provenance) = provenance else { return self.drop_copy(key, place) };
        let lifetimes = namespace.policy.lifetimes_under(loaded.retention);
        match row {
            Some(row) => {
                self.keep_copy(key, place, body_of(row), &lifetimes, (load.definition, provenance))
            }
            None => self.keep_absence(key, place, &lifetimes, provenance),
        }
        self.db_shard(place.lock).flights.hold(key, flight);
    }

    fn count_load(&mut self, load: &Load, place: Place, has_succeeded: bool) {
        self.count(place, Counter::SourceLoads);
        if place.exists {
            self.count(place, Counter::SourceReloads);
            load.namespace.timings.lock().refresh_lag.record(load.queued.elapsed());
        } else {
            load.namespace.timings.lock().load_wait.record(load.queued.elapsed());
        }
        if !has_succeeded {
            self.note_failure(place, true);
        }
    }

    /// Counts a failed load. If it `pauses`, the key's copy is not refreshed again for a while.
    pub(super) fn note_failure(&mut self, place: Place, pauses: bool) {
        self.count(place, Counter::SourceErrors);
        let copy =
            place.live().and_then(|slot| self.db_shard(place.lock).entry(slot).meta().copy());
        if let Some(copy) = copy {
            let now = self.now();
            self.engine.shield.backoffs.note_failure(place.hash, &copy, now, pauses);
        }
    }

    pub(super) fn keep_copy(
        &mut self,
        key: &[u8],
        place: Place,
        body: Body<'_>,
        lifetimes: &Lifetimes,
        origin: (u64, Provenance),
    ) {
        let pinned =
            self.namespace(place).is_some_and(|it| it.load_queue.is_some() && it.pins(key));
        let meta = copy_meta(lifetimes, origin, pinned, self.now());
        if self.loads_transiently(place) {
            self.put_transient(key, place, body, meta);
        } else {
            self.put_at(key, place, body, meta, Event::SILENT);
        }
    }

    /// Removes any copy, null entry and load.
    pub(super) fn drop_copy(&mut self, key: &[u8], place: Place) {
        match place.live() {
            Some(slot) => self.remove_at(key, place, slot, Event::SILENT),
            None => self.db_shard(place.lock).void_loads(key),
        }
    }

    /// Removes any copy, and leaves a null entry.
    pub(super) fn keep_absence(
        &mut self,
        key: &[u8],
        place: Place,
        lifetimes: &Lifetimes,
        provenance: Provenance,
    ) {
        self.count(place, Counter::SourceAbsences);
        self.drop_copy(key, place);
        let null = Null { provenance, ..null_entry(lifetimes, true, self.now()) };
        let (engine, db) = (self.engine, self.db);
        engine.keep_null(self.shard(place.lock), db, key, null);
    }

    /// The source's row has changed.
    pub(super) fn invalidate(
        &mut self,
        namespace: &Arc<ActiveNamespace>,
        key: &[u8],
        hash: u64,
    ) -> Result<(), TxError> {
        self.begin_upkeep(key, hash)?;
        let place = self.0.locate(key, Purpose::Upkeep)?;
        // A longer prefix may own the key.
        if self.namespace(place).is_some_and(|owner| Arc::ptr_eq(owner, namespace)) {
            namespace.reload_if_pinned(key);
            namespace.note_change(self.engine, hash);
            self.db_shard(place.lock).flights.disown(key);
            match place.live() {
                Some(slot) => self.remove_at(key, place, slot, Event::DEL),
                None => self.invalidate_absent(key, place),
            }
        }
        Ok(())
    }

    /// Brings a key into memory, and starts a background load unless it is fresh and not wanted `again`.
    pub(super) fn preload(
        &mut self,
        namespace: &Arc<ActiveNamespace>,
        key: &[u8],
        again: bool,
    ) -> Result<Option<Arc<Flight>>, TxError> {
        let hash = self.engine.hash(key);
        self.begin_upkeep(key, hash)?;
        let (place, now) = (self.locate_needing(key, Purpose::Upkeep, Need::Value)?, self.now());
        let owns_key = self.namespace(place).is_some_and(|owner| Arc::ptr_eq(owner, namespace));
        if !owns_key
            || !self.engine.owns(key)
            || namespace.load_queue.is_none()
            || namespace.rule_broken_by(key, true).is_some()
        {
            return Ok(None);
        }
        let needs_load = match place.live().map(|slot| self.db_shard(place.lock).entry(slot).meta())
        {
            Some(meta) => {
                meta.copy().is_some() && (again || namespace.age(&meta, now) >= Age::Stale)
            }
            None => again || !self.has_null_entry(key, place),
        };
        match self.db_shard(place.lock).flights.get(key).filter(|flight| flight.outcome().is_none())
        {
            _ if !needs_load => Ok(None),
            Some(flight) => Ok(Some(flight.clone())),
            None => Ok(Some(self.start_load(key, place, Priority::Background, false)?)),
        }
    }
}
