//! A lookup inside a namespace: validation, then the age of a copy or, on a miss, the null entry,
//! the filter and at last the source.

use std::sync::Arc;

use bytes::Bytes;

use super::{ActiveNamespace, Age, Load, Priority, copy_meta};
use crate::{
    base::{Error, ErrorKind, Millis},
    engine::{
        Counter, Event,
        storage::cold_reads::{ColdRead, jittered},
        tx::{
            Intent, Tx, TxError,
            lookup::{Place, Purpose},
        },
    },
    flight::{Flight, Loader, Outcome},
    keyspace::{Body, Entry, Freshness, Meta, Slot, State},
    source::{Row, Shape},
    value::{Hash, Patch},
};

/// A copy with this many recent uses is reloaded before it goes stale.
const HOT_USES: u8 = 3;

pub(in crate::engine) fn body_of(row: &Row) -> Body<'_> {
    match row {
        Row::Value(bytes) => Body::Text(bytes),
        Row::Fields(fields) => hash_of(fields),
    }
}

fn hash_of(fields: &[(Bytes, Bytes)]) -> Body<'static> {
    let mut hash = Hash::default();
    fields.iter().for_each(|(name, value)| _ = hash.set(name, value, &mut Patch::discarding()));
    Body::Object(hash.into())
}

impl ActiveNamespace {
    /// With `by_source`, also an id that the source is known to have no row for.
    #[inline]
    pub(in crate::engine) fn rule_broken_by(
        &self,
        key: &[u8],
        by_source: bool,
    ) -> Option<&'static str> {
        let id = self.id(key);
        self.policy.ids.broken_by(id).or_else(|| {
            let source = self.policy.source.as_ref().filter(|_| by_source)?;
            (!source.backend.may_name_a_row(id)).then_some("the source's type of key")
        })
    }

    #[cold]
    pub(in crate::engine) fn refuse(&self, reason: std::fmt::Arguments<'_>) -> TxError {
        Error::new(ErrorKind::Refused, format!("namespace {:?} {reason}", self.policy.name()))
            .into()
    }

    #[cold]
    pub(in crate::engine) fn refuse_change(&self) -> TxError {
        self.refuse(format_args!(
            "holds copies from an outside source, so its keys can be read, SET outright or deleted, \
             but not changed or moved: change the source instead"
        ))
    }

    pub(in crate::engine) fn check_writable(&self, key: &[u8]) -> Result<(), TxError> {
        match self.rule_broken_by(key, false) {
            Some(rule) => {
                Err(self.refuse(format_args!("cannot hold this key: its id breaks `{rule}`")))
            }
            None => Ok(()),
        }
    }
}

impl Tx<'_> {
    #[inline(always)]
    pub(in crate::engine) fn namespace(&self, place: Place) -> Option<&Arc<ActiveNamespace>> {
        place.namespace.map(|at| &self.locks[place.lock].1.namespaces[usize::from(at)].active)
    }

    /// `place` is where memory has the key, if it does.
    #[inline(always)]
    pub(in crate::engine) fn locate_in_namespace(
        &mut self,
        key: &[u8],
        place: Place,
        purpose: Purpose,
    ) -> Result<Place, TxError> {
        let uses = matches!(purpose, Purpose::Use | Purpose::Prepare);
        let reads = uses && self.intent == Intent::Read;
        let Some(namespace) = self.namespace(place).filter(|_| !self.origin.is_replay()) else {
            return self.resolve(key, place, purpose);
        };
        let (has_source, has_pins) =
            (namespace.load_queue.is_some(), !namespace.policy.pins.is_empty());
        if reads {
            if namespace.rule_broken_by(key, false).is_some() {
                self.count_read(place, purpose, Counter::ValidationRejects);
                return Ok(Place { exists: false, ..place });
            }
        } else if purpose == Purpose::Use && has_source {
            return Err(namespace.refuse_change());
        } else if matches!(purpose, Purpose::Use | Purpose::Overwrite) {
            namespace.check_writable(key)?;
            // Of several keys, only the caller knows which grow.
            if self.intent == Intent::Grow && self.has_one_key() {
                self.heed_room(self.engine.room_in(namespace))?;
            }
        }
        let place = self.resolve(key, place, purpose)?;
        if has_pins && let Some(slot) = place.live() {
            self.apply_pin(key, place, slot);
        }
        match place.live() {
            Some(slot) if reads => self.check_age(key, place, slot, purpose),
            None if reads && has_source => self.miss_in_source(key, place, purpose),
            _ => Ok(place),
        }
    }

    pub(in crate::engine) fn apply_pin(&mut self, key: &[u8], place: Place, slot: Slot) {
        let pinned = self.namespace(place).is_some_and(|namespace| namespace.pins(key));
        self.db_shard(place.lock).set_pinned(slot, pinned);
    }

    #[inline]
    fn check_age(
        &mut self,
        key: &[u8],
        place: Place,
        slot: Slot,
        purpose: Purpose,
    ) -> Result<Place, TxError> {
        let entry = self.db_shard(place.lock).entry(slot);
        let (copy, hot) = (entry.meta().copy(), entry.uses() >= HOT_USES);
        let Some(copy) = copy else {
            if self.engine.is_durable() && self.namespace(place).is_some_and(|it| it.policy.rereads)
            {
                self.reread_if_due(key, place, slot, purpose);
            }
            return Ok(place);
        };
        let now = self.now();
        let sourced = self.namespace(place).filter(|namespace| namespace.load_queue.is_some());
        match sourced.map_or(Age::Fresh, |namespace| namespace.age(copy, now)) {
            Age::Fresh => Ok(place),
            Age::Ageing if !hot => Ok(place),
            age => self.reload(key, place, purpose, age),
        }
    }

    /// Has an old copy loaded again, and serves it meanwhile if it may be.
    #[cold]
    fn reload(
        &mut self,
        key: &[u8],
        place: Place,
        purpose: Purpose,
        age: Age,
    ) -> Result<Place, TxError> {
        let pinned = self.namespace(place).is_some_and(|namespace| namespace.pins(key));
        let must_wait = age == Age::LastResort && !pinned && self.can_wait();
        let flight = match self.db_shard(place.lock).flights.get(key).cloned() {
            Some(flight) => Some(flight),
            None => {
                let priority = if must_wait { Priority::Known } else { Priority::Background };
                let started = self.start_load(key, place, priority, false).ok();
                started.inspect(|_| self.count(place, Counter::Refreshes))
            }
        };
        if let Some(flight) = flight.filter(|flight| must_wait && flight.outcome().is_none()) {
            self.hasten(place, &flight);
            self.waits.flights.push(flight);
            return Err(TxError::Wait);
        }
        if age != Age::Ageing {
            self.count_read(place, purpose, Counter::StaleServed);
        }
        Ok(place)
    }

    /// Logical expiry for an owned key, whose source is the built-in store.
    fn reread_if_due(&mut self, key: &[u8], place: Place, slot: Slot, purpose: Purpose) {
        let (now, engine) = (self.now(), self.engine);
        let Some(lifetimes) = self.namespace(place).map(|it| it.policy.lifetimes) else { return };
        let db_shard = self.db_shard(place.lock);
        let meta = db_shard.entry(slot).meta();
        if meta.freshness.is_some_and(|freshness| now <= freshness.until) {
            return;
        }
        let until = now + jittered(lifetimes.fresh_for.as_millis() as Millis, lifetimes.jitter);
        db_shard.set_meta(
            slot,
            Meta { freshness: Some(Freshness { until, definition: Freshness::OWNED }), ..meta },
        );
        let is_saved = !db_shard.entry(slot).is(State::DIRTY) && !db_shard.is_saving();
        if meta.freshness.is_some() && is_saved && db_shard.flights.get(key).is_none() {
            let (_, guard) = db_shard.flights.start(key, Loader::Store);
            if engine.cold_reads.offer(ColdRead {
                db_id: db_shard.id,
                hash: place.hash,
                key: key.into(),
                need: crate::keyspace::Need::Value,
                guard,
            }) {
                engine.cold_reads.wake_reader();
                self.count(place, Counter::Refreshes);
            }
            self.count_read(place, purpose, Counter::StaleServed);
        }
    }

    /// Neither memory nor the store has the key.
    fn miss_in_source(
        &mut self,
        key: &[u8],
        place: Place,
        purpose: Purpose,
    ) -> Result<Place, TxError> {
        let (now, counted) = (self.now(), purpose == Purpose::Use);
        let db_shard = self.db_shard(place.lock);
        if let Some(flight) =
            db_shard.flights.get(key).filter(|it| it.loader == Loader::Source).cloned()
        {
            match flight.outcome() {
                None => return self.await_load(key, place, purpose, flight, true),
                Some(Outcome::Absent) => return Ok(place),
                Some(Outcome::Failed(error)) => return self.degrade(key, place, purpose, error),
                Some(Outcome::LookAgain) => {}
            }
        }
        if db_shard.nulls().declares_absent(key, now) {
            self.count_read(place, purpose, Counter::NullHits);
            return Ok(place);
        }
        let Some(namespace) = self.namespace(place) else { return Ok(place) };
        if namespace.rule_broken_by(key, true).is_some() {
            self.count_read(place, purpose, Counter::ValidationRejects);
            return Ok(place);
        }
        // Trust is read first: it only ever vouches for a filter that is in service by then.
        let trusted = namespace.trusts_filter();
        let listed = namespace.filter.may_contain(place.hash, counted);
        if trusted && listed == Some(false) {
            self.count_read(place, purpose, Counter::FilterRejects);
            return Ok(place);
        }
        let priority = if listed == Some(true) { Priority::Known } else { Priority::Unknown };
        let started = match namespace.allows_miss_by(self.origin.requester()) {
            true => self.start_load(key, place, priority, listed == Some(true)),
            false => Err(namespace.unavailable("this client is over `client_miss_rate`")),
        };
        match started {
            Ok(flight) => self.await_load(key, place, purpose, flight, false),
            Err(error) => {
                self.count_read(place, purpose, Counter::LimiterSheds);
                self.degrade(key, place, purpose, error)
            }
        }
    }

    fn await_load(
        &mut self,
        key: &[u8],
        place: Place,
        purpose: Purpose,
        flight: Arc<Flight>,
        joins: bool,
    ) -> Result<Place, TxError> {
        if self.can_wait() {
            if joins && !self.waits.holds(&flight) {
                self.count(place, Counter::CoalescedWaits);
                self.hasten(place, &flight);
            }
            self.waits.flights.push(flight);
            return Err(TxError::Wait);
        }
        let reason =
            "the key is not loaded, and a script or a transaction cannot wait for it halfway";
        match self.namespace(place).map(|namespace| namespace.unavailable(reason)) {
            Some(error) => self.degrade(key, place, purpose, error),
            None => Ok(place),
        }
    }

    fn hasten(&self, place: Place, flight: &Arc<Flight>) {
        self.namespace(place).and_then(|it| it.load_queue.as_ref()).inspect(|it| it.hasten(flight));
    }

    /// The namespace's fallback if it has one, or else the error.
    fn degrade(
        &mut self,
        key: &[u8],
        place: Place,
        purpose: Purpose,
        error: Error,
    ) -> Result<Place, TxError> {
        let Some(fallback) = self.namespace(place).and_then(|it| it.policy.fallback.as_ref())
        else {
            self.count_read(place, purpose, Counter::UnavailableReads);
            return Err(error.into());
        };
        self.stand_in = Some(Entry::new(key, body_of(fallback), Meta::default()));
        self.count_read(place, purpose, Counter::FallbacksServed);
        Ok(Place { stands_in: true, ..place })
    }

    /// Makes a load from the source the owner of the key, unless it is shed.
    pub(in crate::engine) fn start_load(
        &mut self,
        key: &[u8],
        place: Place,
        priority: Priority,
        expected: bool,
    ) -> Result<Arc<Flight>, Error> {
        let sourced =
            self.namespace(place).and_then(|it| Some((it.clone(), it.load_queue.as_ref()?)));
        let (namespace, load_queue) = sourced
            .map(|(it, load_queue)| (it, load_queue.clone()))
            .expect("the namespace has a source");
        if let Some(reason) = namespace.lacks_required_feed() {
            return Err(namespace.unavailable(reason));
        }
        let flights = &mut self.db_shard(place.lock).flights;
        let submitted = load_queue.submit(priority, |queued| {
            let (flight, guard) = flights.start(key, Loader::Source);
            let (key, definition) = (Bytes::copy_from_slice(key), namespace.definition());
            (
                Load {
                    namespace: namespace.clone(),
                    key,
                    hash: place.hash,
                    definition,
                    expected,
                    priority,
                    queued,
                    guard,
                },
                flight,
            )
        });
        submitted.map_err(|reason| namespace.unavailable(reason))
    }

    /// What a client's value is kept as. Where copies are hashes, a JSON object becomes one, and
    /// any other text gives `None`: it only tells that the row has changed.
    pub(in crate::engine) fn as_source_would_give<'b>(
        &self,
        place: Place,
        body: Body<'b>,
    ) -> Result<Option<Body<'b>>, TxError> {
        let namespace = self.namespace(place).filter(|_| !self.origin.is_replay());
        let Some((namespace, source)) =
            namespace.and_then(|it| Some((it, it.policy.source.as_ref()?)))
        else {
            return Ok(Some(body));
        };
        match (body, source.shape) {
            (Body::Object(_), _) => Err(namespace.refuse_change()),
            (Body::Text(json), Shape::Hash) => {
                Ok(Row::fields_of(json).filter(|it| !it.is_empty()).map(|it| hash_of(&it)))
            }
            (text, Shape::Json) => Ok(Some(text)),
        }
    }

    /// The meta that a client's write gives a key of a namespace.
    pub(in crate::engine) fn meta_in_namespace(
        &mut self,
        key: &[u8],
        place: Place,
        asked: Option<Millis>,
        is_new_ttl: bool,
    ) -> Meta {
        let now = self.now();
        let Some(namespace) = self.namespace(place) else {
            return Meta { deadline: asked, freshness: None };
        };
        if self.origin.is_replay() {
            // If it is a copy, the primary says so next.
            namespace.announce(place.hash, true);
            return Meta { deadline: asked, freshness: None };
        }
        let jitter = if is_new_ttl { namespace.policy.ttl_jitter } else { 0.0 };
        let asked =
            asked.map(|at| if at > now { now + jittered(at - now, jitter).max(1) } else { at });
        if namespace.load_queue.is_none() {
            return Meta { deadline: asked, freshness: None };
        }
        namespace.filter.admit(place.hash);
        let meta = copy_meta(
            &namespace.policy.lifetimes,
            namespace.definition(),
            namespace.pins(key),
            now,
        );
        Meta { deadline: meta.deadline.into_iter().chain(asked).min(), ..meta }
    }

    /// Whoever holds the key's value, or its absence, holds something out of date.
    pub(in crate::engine) fn invalidate_absent(&mut self, key: &[u8], place: Place) {
        self.db_shard(place.lock).void_loads(key);
        if self.namespace(place).is_some_and(|namespace| namespace.load_queue.is_some()) {
            self.note(place.lock, key, Event::SILENT, true);
            // A replica may hold a copy or a null entry of its own.
            self.relay(&[b"UNLINK", key]);
        }
    }

    /// Fails if a namespace of these keys is at its `max_memory`. A script or a transaction asks
    /// before it begins, since it is not stopped halfway.
    pub(crate) fn check_room_for<'k>(
        &mut self,
        keys: impl Iterator<Item = &'k [u8]>,
    ) -> Result<(), TxError> {
        if !self.engine.shield.is_in_use() || self.engine.is_durable() {
            return Ok(());
        }
        self.heed_room(self.engine.room_for(self.db, keys))
    }

    #[inline]
    fn heed_room(&mut self, room: Result<(), TxError>) -> Result<(), TxError> {
        let room = if self.can_wait() && !self.origin.is_replay() { room } else { Ok(()) };
        self.waits.quotas |= matches!(room, Err(TxError::Wait));
        room
    }

    /// Refuses the whole of a write before it has changed its first key.
    pub(in crate::engine) fn check_all_writable<'k>(
        &mut self,
        keys: impl Iterator<Item = (&'k [u8], u64)>,
    ) -> Result<(), TxError> {
        for (key, hash) in keys.take(if self.origin.is_replay() { 0 } else { usize::MAX }) {
            let lock = self.lock_of(hash);
            let shard = &self.locks[lock].1;
            if let Some(at) = shard.namespace_of(self.db, key) {
                shard.namespaces[at].active.check_writable(key)?;
            }
        }
        Ok(())
    }
}
