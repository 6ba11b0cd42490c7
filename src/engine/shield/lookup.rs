//! A lookup inside a namespace. It gathers the facts about the key, lets `policy` decide, and acts.

use std::sync::Arc;

use super::{
    ActiveNamespace, Age, Priority, Progress, Shielded,
    policy::{self, Decision, Denial, Filler, Hit, LoadState, Proof, Write, WriteDecision},
    writes::body_of,
};
use crate::{
    base::{Error, Millis},
    engine::{
        Counter, Event,
        storage::cold_reads::{ColdRead, jittered},
        tx::{
            Intent, TxError,
            lookup::{Place, Purpose},
        },
    },
    flight::{Answer, Flight, Loader, Outcome},
    keyspace::{Entry, Freshness, Meta, Need, Provenance, Slot, State},
    source::Row,
};

/// A copy with this many recent uses is reloaded before it goes stale.
const HOT_USES: u8 = 3;

/// One read of a key whose namespace loads from a source.
#[derive(Clone, Copy)]
struct Read<'k> {
    key: &'k [u8],
    place: Place,
    purpose: Purpose,
}

/// The load that a read can look to.
#[derive(Default)]
enum Loading {
    #[default]
    None,
    Running(Arc<Flight>),
    Answered(Answer),
    Failed(Error),
}

impl Loading {
    fn state(&self) -> LoadState {
        match self {
            Self::None => LoadState::None,
            Self::Running(_) => LoadState::Running,
            Self::Answered(answer) => LoadState::Answered { is_kept: answer.is_kept },
            Self::Failed(_) => LoadState::Failed,
        }
    }
}

impl Shielded<'_, '_> {
    /// `place` is where memory has the key, if it does.
    #[inline(always)]
    pub(in crate::engine) fn locate(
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
        let (filler, has_pins) = (namespace.filler, !namespace.policy.pins.is_empty());
        if reads {
            if namespace.rule_broken_by(key, false).is_some() {
                self.count_read(place, purpose, Counter::ValidationRejects);
                return Ok(Place { exists: false, ..place });
            }
        } else if purpose == Purpose::Use
            && policy::on_write(filler, Write::Edit) == WriteDecision::Refuse
        {
            return Err(namespace.refuse_change());
        } else if matches!(purpose, Purpose::Use | Purpose::Overwrite) {
            namespace.check_writable(key)?;
            // Of several keys, only the caller knows which grow.
            if self.intent == Intent::Grow && self.has_one_key() {
                let room = self.engine.room_in(namespace);
                self.heed_room(room)?;
            }
        }
        let place = self.resolve(key, place, purpose)?;
        if has_pins && let Some(slot) = place.live() {
            self.apply_pin(key, place, slot);
        }
        let read = Read { key, place, purpose };
        match (filler, place.live()) {
            (Filler::Application, _) => self.find_filled(read, reads),
            (Filler::Source { .. }, Some(slot)) if reads => self.hit(read, slot),
            (Filler::Source { .. }, None) if reads => self.miss(read),
            // Only a caller whose load has failed may have it, and plain reads load nothing.
            (Filler::Clients, Some(_)) if reads && self.holds_last_resort(key, place) => {
                Ok(Place { exists: false, ..place })
            }
            (Filler::Clients, Some(slot)) if reads && self.engine.is_durable() => {
                self.reread_if_due(read, slot);
                Ok(place)
            }
            _ => Ok(place),
        }
    }

    /// Whether a place, hidden or not, has a value that was filled under a lease and is by now
    /// within `stale_if_error`.
    #[inline]
    pub(super) fn holds_last_resort(&mut self, key: &[u8], place: Place) -> bool {
        let may_have = |it: &Arc<ActiveNamespace>| {
            it.filler == Filler::Clients
                && !it.policy.lifetimes.stale_if_error.is_zero()
                && it.rule_broken_by(key, false).is_none()
        };
        let Some(slot) = place.slot else { return false };
        if !self.namespace(place).is_some_and(may_have) {
            return false;
        }
        let now = self.now();
        let meta = self.db_shard(place.lock).entry(slot).meta();
        meta.copy().is_some() && self.owner(place).age(&meta, now) == Age::LastResort
    }

    /// Whether a copy or a null entry that `provenance` describes has been spared by every purge.
    /// Tracking clients will hear of the next one.
    #[inline]
    pub(super) fn is_unpurged(&self, key: &[u8], place: Place, provenance: &Provenance) -> bool {
        let namespace = self.namespace(place);
        if self.engine.observer.get().is_some() {
            self.track(key, place, provenance);
        }
        !self.engine.shield.tags.is_purged(provenance)
            && namespace.is_none_or(|namespace| provenance.began >= namespace.purged_at())
    }

    #[cold]
    fn track(&self, key: &[u8], place: Place, provenance: &Provenance) {
        let whole = self.namespace(place).and_then(|namespace| namespace.tracked_tag());
        if provenance.is_tagged() || whole.is_some() {
            let (engine, tags) = (self.engine, provenance.tags().iter().copied().chain(whole));
            if !engine.shield.tags.track(tags, self.db, key, place.hash) {
                engine.observer.get().inspect(|observer| observer.replaced(&[self.db]));
            }
        }
    }

    /// Whether a copy was made under the definition now in force, and not purged since.
    #[inline]
    pub(in crate::engine) fn is_valid_copy(&self, key: &[u8], place: Place, meta: &Meta) -> bool {
        super::is_of_definition(self.namespace(place).map(Arc::as_ref), key, meta)
            && meta
                .freshness
                .as_ref()
                .is_some_and(|it| self.is_unpurged(key, place, &it.provenance))
    }

    /// Whether a source or a fill has lately found the key absent.
    pub(super) fn has_null_entry(&mut self, key: &[u8], place: Place) -> bool {
        let now = self.now();
        let null = self.db_shard(place.lock).nulls().get(key);
        null.is_some_and(|null| {
            null.declared && null.until >= now && self.is_unpurged(key, place, &null.provenance)
        })
    }

    /// The namespace of a place that has one.
    #[inline(always)]
    fn owner(&self, place: Place) -> &Arc<ActiveNamespace> {
        self.namespace(place).expect("the key is in a namespace")
    }

    /// The request's progress, which dates its arrival if nothing has yet, and the key's namespace.
    #[inline]
    fn progress(&mut self, place: Place) -> (&mut Progress, &Arc<ActiveNamespace>) {
        let tx = &mut *self.0;
        let at = usize::from(place.namespace.expect("the key is in a namespace"));
        let namespace = &tx.locks[place.lock].1.namespaces[at].active;
        (tx.waits.progress.get_or_insert_with(Progress::new), namespace)
    }

    /// Take it before the facts that it vouches for.
    #[inline]
    fn proof(&mut self, place: Place) -> Proof {
        let (progress, namespace) = self.progress(place);
        match progress.proof(namespace) {
            Proof::Pending if !self.can_wait() => Proof::Lacking,
            proof => proof,
        }
    }

    /// The proof for the copy at `slot`.
    #[inline]
    fn proof_of_copy(&mut self, Read { key, place, .. }: Read<'_>, slot: Slot) -> Proof {
        if !self.owner(place).policy.is_strong() {
            return Proof::Given;
        }
        let (proof, meta) = (self.proof(place), self.db_shard(place.lock).entry(slot).meta());
        // A purge takes no lock, so one may have come between the lookup and the proof.
        if meta.copy().is_none() || self.is_valid_copy(key, place, &meta) {
            proof
        } else {
            Proof::Lacking
        }
    }

    /// The load that this request waited for, or else the one that owns the key.
    fn loading(&mut self, Read { key, place, .. }: Read<'_>) -> Loading {
        let progress = self.waits.progress.as_deref();
        let own = progress.and_then(|it| Some((it.loads.get(&(self.db, place.hash))?, it.arrived)));
        match own.map(|(flight, arrived)| (flight, arrived, flight.outcome())) {
            Some((flight, _, None)) => return Loading::Running(flight.clone()),
            Some((_, arrived, Some(Outcome::Loaded(answer)))) if answer.asked >= arrived => {
                return Loading::Answered(answer);
            }
            Some((_, _, Some(Outcome::Failed(error)))) => return Loading::Failed(error),
            _ => {}
        }
        let owner =
            self.db_shard(place.lock).flights.get(key).filter(|it| it.loader == Loader::Source);
        match owner.map(|flight| (flight, flight.outcome())) {
            Some((flight, None)) => Loading::Running(flight.clone()),
            Some((_, Some(Outcome::Failed(error)))) => Loading::Failed(error),
            _ => Loading::None,
        }
    }

    #[inline]
    fn hit(&mut self, read: Read<'_>, slot: Slot) -> Result<Place, TxError> {
        let (Read { key, place, .. }, now) = (read, self.now());
        let proof = self.proof_of_copy(read, slot);
        let entry = self.db_shard(place.lock).entry(slot);
        let (meta, is_hot) = (entry.meta(), entry.uses() >= HOT_USES);
        let Some(copy) = meta.copy() else { return Ok(place) };
        let namespace = self.owner(place);
        namespace.samples.offer(key, true);
        let age = namespace.age(&meta, now);
        let load = LoadState::None;
        let hit = Hit { age, is_hot, is_pinned: false, may_outlast_failure: false, proof, load };
        match policy::on_hit(hit) {
            Decision::Serve => Ok(place),
            _ => self.hit_in_doubt(read, hit, &copy),
        }
    }

    /// Decides again with the facts that a fresh copy does without.
    #[inline(never)]
    fn hit_in_doubt(
        &mut self,
        read: Read<'_>,
        hit: Hit,
        copy: &Freshness,
    ) -> Result<Place, TxError> {
        let (Read { key, place, purpose }, now) = (read, self.now());
        let namespace = self.owner(place);
        let is_pinned = namespace.pins(key);
        let may_outlast_failure = !namespace.policy.is_strong()
            && (hit.age != Age::Unwatched
                || (!namespace.is_before_sync(copy)
                    && (is_pinned || namespace.is_soon_after_gap(copy, now))));
        let mut loading = self.loading(read);
        loop {
            match policy::on_hit(Hit {
                is_pinned,
                may_outlast_failure,
                load: loading.state(),
                ..hit
            }) {
                Decision::AwaitLoad => {
                    loading =
                        Loading::Failed(self.await_load(read, loading, Priority::Known, false)?)
                }
                Decision::ServeAndRefresh => {
                    let retry_at = || self.engine.shield.backoffs.retry_at(place.hash, copy);
                    if retry_at().is_none_or(|at| at <= now)
                        && self.db_shard(place.lock).flights.get(key).is_none()
                        && self.start_load(key, place, Priority::Background, false).is_ok()
                    {
                        self.count(place, Counter::Refreshes);
                    }
                    if hit.age != Age::Ageing {
                        self.count_read(place, purpose, Counter::StaleServed);
                    }
                    return Ok(place);
                }
                decision => return self.carry_out(decision, read, loading),
            }
        }
    }

    /// Neither memory nor the store has the key.
    fn miss(&mut self, read: Read<'_>) -> Result<Place, TxError> {
        let Read { key, place, purpose } = read;
        let proves = self.owner(place).proves_absence();
        let proof = if proves { self.proof(place) } else { Proof::Given };
        // Those who waited for a load all get its answer, even if no null entry is kept.
        let flight = self.db_shard(place.lock).flights.get(key).filter(|_| !proves);
        let was_just_absent = matches!(flight.and_then(|it| it.outcome()), Some(Outcome::Loaded(it)) if it.is_kept && it.row.is_none());
        let is_null = was_just_absent || self.has_null_entry(key, place);
        let (namespace, mut listed) = (self.owner(place), None);
        let denial = if is_null {
            Some(Denial::NullEntry)
        } else if namespace.rule_broken_by(key, true).is_some() {
            Some(Denial::KeyType)
        } else if !namespace.filters(self.engine, key) {
            None
        } else {
            // Trust is read first: it only ever vouches for a filter that is in service by then.
            let trusted = namespace.trusts_filter();
            let is_counted = purpose == Purpose::Use && proof != Proof::Pending;
            listed = namespace.filter.may_contain(place.hash, is_counted);
            (trusted && listed == Some(false)).then_some(Denial::Filter)
        };
        let mut loading = self.loading(read);
        loop {
            match policy::on_miss(denial, proof, loading.state()) {
                Decision::AwaitLoad => {
                    let expected = listed == Some(true);
                    let priority = if expected { Priority::Known } else { Priority::Unknown };
                    loading = Loading::Failed(self.await_load(read, loading, priority, expected)?);
                }
                decision => return self.carry_out(decision, read, loading),
            }
        }
    }

    /// The decisions that mean the same for a hit and for a miss.
    fn carry_out(
        &mut self,
        decision: Decision,
        read: Read<'_>,
        loading: Loading,
    ) -> Result<Place, TxError> {
        let Read { key, place, purpose } = read;
        match (decision, loading) {
            (Decision::AwaitFeed, _) => {
                let (progress, namespace) = self.progress(place);
                progress.ask(namespace);
                return Err(TxError::Wait);
            }
            (Decision::Deny(denial), _) => {
                self.owner(place).samples.offer(key, false);
                let counter = match denial {
                    Denial::NullEntry => Counter::NullHits,
                    Denial::KeyType => Counter::ValidationRejects,
                    Denial::Filter => Counter::FilterRejects,
                };
                self.count_read(place, purpose, counter);
            }
            (Decision::ServeOld, _) => self.count_read(place, purpose, Counter::StaleServed),
            (Decision::ServeAnswer, Loading::Answered(answer)) => {
                if purpose == Purpose::Use && !answer.is_kept {
                    // Nothing here would tell a tracking client when this answer goes out of date.
                    self.note(place.lock, key, Event::SILENT, true);
                }
                return Ok(self.stand_in(read, answer.row.as_ref()));
            }
            (Decision::Fail, Loading::Failed(error)) => {
                let Some(fallback) = self.owner(place).policy.fallback.clone() else {
                    self.count_read(place, purpose, Counter::UnavailableReads);
                    return Err(error.into());
                };
                self.count_read(place, purpose, Counter::FallbacksServed);
                return Ok(self.stand_in(read, Some(&fallback)));
            }
            _ => {}
        }
        Ok(place)
    }

    /// Answers a read with something that memory does not hold.
    fn stand_in(&mut self, Read { key, place, purpose }: Read<'_>, row: Option<&Row>) -> Place {
        let used = row.filter(|_| purpose == Purpose::Use);
        self.stand_ins.extend(used.map(|row| Entry::new(key, body_of(row), Meta::default())));
        Place { exists: false, stands_in: row.is_some(), ..place }
    }

    /// Ends in `Wait` for a load of the key, or else gives the reason why there is none to wait for.
    fn await_load(
        &mut self,
        Read { key, place, purpose }: Read<'_>,
        loading: Loading,
        priority: Priority,
        expected: bool,
    ) -> Result<Error, TxError> {
        // The arrival is dated first, so that a load which starts now counts for this request.
        self.progress(place);
        let flight = match loading {
            Loading::Running(flight) => {
                if self.can_wait() && !self.waits.holds(&flight) {
                    self.count(place, Counter::CoalescedWaits);
                    let namespace = self.owner(place);
                    namespace.load_queue.as_ref().inspect(|it| it.hasten(namespace, &flight));
                }
                Ok(flight)
            }
            _ if !place.exists && !self.owner(place).allows_miss_by(self.origin.requester()) => {
                Err(self.owner(place).unavailable("this client is over `client_miss_rate`"))
            }
            _ => self.start_load(key, place, priority, expected).inspect(|_| {
                place.live().inspect(|_| self.count(place, Counter::Refreshes));
            }),
        };
        match flight {
            Ok(flight) if self.can_wait() => {
                let db = self.db;
                self.progress(place).0.loads.insert((db, place.hash), flight.clone());
                self.waits.flights.push(flight);
                Err(TxError::Wait)
            }
            Ok(_) => Ok(self.owner(place).unavailable(
                "the key is not loaded, and a script or a transaction cannot wait for it halfway",
            )),
            Err(error) => {
                self.count_read(place, purpose, Counter::LimiterSheds);
                Ok(error)
            }
        }
    }

    /// A lookup where the application fills the namespace, so that all doubt ends in a miss.
    fn find_filled(&mut self, read: Read<'_>, reads: bool) -> Result<Place, TxError> {
        let Read { key, mut place, purpose } = read;
        if let Some(slot) = place.live() {
            let is_owned = self.db_shard(place.lock).entry(slot).meta().copy().is_none();
            let proof = if reads { self.proof_of_copy(read, slot) } else { Proof::Given };
            if proof == Proof::Pending {
                return self.carry_out(Decision::AwaitFeed, read, Loading::None);
            } else if is_owned && self.owner(place).has_voided_earlier_keys() {
                place =
                    self.tidy_away(key, place, |tx| tx.remove_at(key, place, slot, Event::SILENT));
            } else if proof == Proof::Lacking {
                place.exists = false;
            }
        }
        if reads && purpose == Purpose::Use && !place.exists {
            let stamp = self.stamp();
            self.owner(place).cache_aside.note_miss(place.hash, stamp);
        }
        Ok(place)
    }

    /// Logical expiry for an owned key, whose source is the built-in store.
    #[inline]
    fn reread_if_due(&mut self, Read { key, place, purpose }: Read<'_>, slot: Slot) {
        let policy = &self.owner(place).policy;
        if !policy.rereads || policy.time_to_idle.is_some() {
            return;
        }
        let (lifetimes, now, engine) = (policy.lifetimes, self.now(), self.engine);
        let db_shard = self.db_shard(place.lock);
        let meta = db_shard.entry(slot).meta();
        if meta.copy().is_some() || meta.freshness.is_some_and(|freshness| now <= freshness.until) {
            return;
        }
        let until = now + jittered(lifetimes.fresh_for.as_millis() as Millis, lifetimes.jitter);
        let freshness = Freshness { until, definition: Freshness::OWNED, ..Freshness::default() };
        db_shard.set_meta(slot, Meta { freshness: Some(freshness), ..meta });
        let is_saved = !db_shard.entry(slot).is(State::DIRTY) && !db_shard.is_saving();
        if meta.freshness.is_some() && is_saved && db_shard.flights.get(key).is_none() {
            let (_, guard) = db_shard.flights.start(key, Loader::Store);
            let (db_id, hash) = (db_shard.id, place.hash);
            let read = ColdRead { db_id, hash, key: key.into(), need: Need::Value, guard };
            if engine.cold_reads.offer(read) {
                engine.cold_reads.wake_reader();
                self.count(place, Counter::Refreshes);
            }
            self.count_read(place, purpose, Counter::StaleServed);
        }
    }
}
