//! Finding a key, and reading it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Intent, Tx, TxError};
use crate::{
    base::{ErrorKind, Millis},
    engine::{Counter, Event, EventClass, shield::ActiveNamespace},
    flight::{Flight, Loader, Outcome},
    keyspace::{Entry, Need, Slot, State, Summary},
    value::{Kind, Value, Variant, paging::fault},
};

const KEY_MISS: Event = EventClass::KeyMiss.event("keymiss");
const PARTS_EXPIRED: Event = EventClass::Hash.event("hexpired");
/// Hash fields expired under one hold of a shard's lock.
const EXPIRY_STEP_PARTS: usize = 1024;

/// Why a key is looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum Purpose {
    /// The command depends on what the key holds.
    Use,
    /// It only needs to know what it replaces.
    Overwrite,
    /// It removes the key or changes its TTL, which is allowed for any key.
    Upkeep,
    /// It will be looked up again in a moment, so nothing is counted.
    Prepare,
}

/// A key of a command, and how much of it the command will ask for.
pub(crate) type Wanted<'k> = (&'k [u8], Need);

/// Where a key is, or would be. Valid until the next lookup.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Place {
    pub(in crate::engine) lock: usize,
    pub(in crate::engine) hash: u64,
    /// Its entry or its tombstone.
    pub(in crate::engine) slot: Option<Slot>,
    pub(in crate::engine) exists: bool,
    /// Its namespace's place in the shard's list.
    pub(in crate::engine) namespace: Option<u16>,
    /// It does not exist, but a fallback value, or an answer that was not kept, stands in for it.
    pub(in crate::engine) stands_in: bool,
    /// Unless this is the value, its entry may be a stub.
    pub(in crate::engine) need: Need,
}

impl Place {
    #[inline(always)]
    pub(super) fn new(
        lock: usize,
        hash: u64,
        found: Option<(Slot, &Entry)>,
        namespace: Option<usize>,
    ) -> Self {
        let exists = found.is_some_and(|(_, entry)| !entry.is(State::TOMBSTONE));
        let (slot, namespace) = (found.map(|(slot, _)| slot), namespace.map(|at| at as u16));
        Self { lock, hash, slot, exists, namespace, stands_in: false, need: Need::Summary }
    }

    #[inline(always)]
    pub(in crate::engine) fn live(self) -> Option<Slot> {
        self.slot.filter(|_| self.exists)
    }
}

impl Tx<'_> {
    /// Finds a key, with everything that is due to happen to it done first.
    #[inline(always)]
    pub(in crate::engine) fn locate(
        &mut self,
        key: &[u8],
        purpose: Purpose,
    ) -> Result<Place, TxError> {
        let need = if purpose == Purpose::Use { Need::Value } else { Need::Summary };
        self.locate_needing(key, purpose, need)
    }

    #[inline(always)]
    pub(in crate::engine) fn locate_needing(
        &mut self,
        key: &[u8],
        purpose: Purpose,
        need: Need,
    ) -> Result<Place, TxError> {
        self.locate_hashed((key, need), self.hash(key), purpose)
    }

    #[inline(always)]
    fn locate_hashed(
        &mut self,
        (key, need): Wanted<'_>,
        hash: u64,
        purpose: Purpose,
    ) -> Result<Place, TxError> {
        let (lock, db, soon) = (self.lock_of(hash), self.db, self.soon);
        let shard = self.shard(lock);
        let found = shard.db_shards[db.index()].find_entry(hash, key);
        let namespace = shard.namespace_of(db, key);
        if let (None, Some((slot, entry))) = (namespace, found)
            && entry.needs_no_care_before(soon)
        {
            let slot = Some(slot);
            return Ok(Place {
                lock,
                hash,
                slot,
                exists: true,
                namespace: None,
                stands_in: false,
                need,
            });
        }
        // Only this one is in memory, so that the plain case's place can stay in registers.
        let mut place = Place { need, ..Place::new(lock, hash, found, namespace) };
        self.locate_with_care(key, &mut place, purpose)?;
        let Place { slot, exists, stands_in, namespace, .. } = place;
        Ok(Place { lock, hash, slot, exists, namespace, stands_in, need })
    }

    #[inline(never)]
    fn locate_with_care(
        &mut self,
        key: &[u8],
        place: &mut Place,
        purpose: Purpose,
    ) -> Result<(), TxError> {
        *place = match place.namespace {
            Some(_) => self.shield().locate(key, *place, purpose)?,
            None => self.resolve(key, *place, purpose)?,
        };
        Ok(())
    }

    #[inline(always)]
    pub(in crate::engine) fn namespace(&self, place: Place) -> Option<&Arc<ActiveNamespace>> {
        place.namespace.map(|at| &self.locks[place.lock].1.namespaces[usize::from(at)].active)
    }

    /// What memory has for the key, whether or not it is due to go.
    pub(in crate::engine) fn place_in_memory(&mut self, key: &[u8], hash: u64) -> Place {
        let (lock, db) = (self.lock_of(hash), self.db);
        let shard = self.shard(lock);
        let found = shard.db_shards[db.index()].find_entry(hash, key);
        Place::new(lock, hash, found, shard.namespace_of(db, key))
    }

    /// Adds what the store has to a place in memory, and takes away what has expired or is void.
    #[inline(always)]
    pub(in crate::engine) fn resolve(
        &mut self,
        key: &[u8],
        mut place: Place,
        purpose: Purpose,
    ) -> Result<Place, TxError> {
        if place.slot.is_none() {
            place.slot = self.find_on_disk(key, place, purpose)?;
            place.exists = place.slot.is_some();
        } else if !place.exists {
            self.count_store_answer(place, purpose, Counter::FilterRejects);
        }
        let Some(slot) = place.live() else { return Ok(place) };
        let entry = self.db_shard(place.lock).entry(slot);
        let (meta, is_stub) = (entry.meta(), entry.is_stub());
        if meta.copy().is_some() && !self.shield().is_valid_copy(key, place, &meta) {
            return Ok(
                self.tidy_away(key, place, |tx| tx.remove_at(key, place, slot, Event::SILENT))
            );
        }
        if is_stub && self.must_load(place, slot) {
            match self.load_value(key, place, purpose) {
                // A damaged key must stay removable.
                Err(TxError::Failed(error))
                    if place.need == Need::Summary && error.kind() == ErrorKind::Corrupt =>
                {
                    return Ok(place);
                }
                loaded => loaded?,
            }
        }
        match self.db_shard(place.lock).entry(slot).next_expiry() {
            Some(next_expiry) if next_expiry < self.soon && next_expiry < self.now() => {
                match self.expire(key, place, slot) {
                    // So must one whose expired parts lie in a damaged page.
                    Err(TxError::Failed(_)) if place.need == Need::Summary => Ok(place),
                    expired => expired,
                }
            }
            _ => Ok(place),
        }
    }

    /// Whether a lookup cannot make do with the stub at `slot`.
    #[cold]
    fn must_load(&mut self, place: Place, slot: Slot) -> bool {
        // A listener is told the value that a key loses.
        if self.engine.listeners.any() {
            return true;
        }
        let Summary { meta, next_expiry, .. } = self.db_shard(place.lock).entry(slot).summary();
        let (now, is_primary) = (self.now(), !self.engine.keeps_owned_keys());
        let is_past = |moment: Option<Millis>| moment.is_some_and(|moment| moment < now);
        if is_past(meta.deadline) && is_primary && !self.origin.is_replay() && meta.copy().is_none()
        {
            return false;
        }
        // A snapshot may want the value that this command is about to replace.
        let is_preserved =
            self.intent != Intent::Read && !self.shard(place.lock).cursors.is_empty();
        place.need == Need::Value
            || is_preserved
            || (is_past(next_expiry) && !is_past(meta.deadline))
    }

    #[inline(always)]
    pub(in crate::engine) fn count(&mut self, place: Place, counter: Counter) {
        self.shard(place.lock).counters_of(place.namespace.map(usize::from)).add(counter);
    }

    #[inline(always)]
    pub(in crate::engine) fn count_read(
        &mut self,
        place: Place,
        purpose: Purpose,
        counter: Counter,
    ) {
        if purpose == Purpose::Use && self.intent == Intent::Read {
            self.count(place, counter);
        }
    }

    /// Where there is an outside source, the store's "absent" is not the answer yet.
    pub(in crate::engine) fn count_store_answer(
        &mut self,
        place: Place,
        purpose: Purpose,
        counter: Counter,
    ) {
        if self.namespace(place).is_none_or(|namespace| namespace.load_queue.is_none()) {
            self.count_read(place, purpose, counter);
        }
    }

    /// Removes a key that is past its deadline, or else the parts of its value that are. If those
    /// are many it removes some, and has the command let others use the shard before it goes on.
    #[cold]
    fn expire(&mut self, key: &[u8], place: Place, slot: Slot) -> Result<Place, TxError> {
        if let Some(place) = self.defer_to_primary(place, slot) {
            return Ok(place);
        }
        let now = self.now();
        let db_shard = self.db_shard(place.lock);
        // However short its life, a copy lasts until those who waited for it have seen it.
        let just_loaded = |flight: &Arc<Flight>| {
            flight.loader == Loader::Source && matches!(flight.outcome(), Some(Outcome::Loaded(_)))
        };
        if db_shard.flights.get(key).is_some_and(just_loaded) {
            return Ok(place);
        }
        let is_over = db_shard.entry(slot).deadline().is_some_and(|deadline| deadline < now);
        let most = if self.changed || self.nested { usize::MAX } else { EXPIRY_STEP_PARTS };
        let expire = || {
            self.tidy_away(key, place, |tx| {
                if is_over {
                    tx.remove_at(key, place, slot, Event::EXPIRED);
                    tx.count(place, Counter::Expired);
                } else {
                    tx.edit_at(key, place, slot, PARTS_EXPIRED, |value, patch| {
                        value.expire_parts(now, most, patch)
                    });
                }
            })
        };
        let place = fault::blocking(expire)?;
        let next_expiry =
            place.live().and_then(|slot| self.db_shard(place.lock).entry(slot).next_expiry());
        if next_expiry.is_some_and(|next_expiry| next_expiry < now) {
            self.waits.turn = true;
            return Err(TxError::Wait);
        }
        Ok(place)
    }

    /// Makes a change that anyone's lookup would make, so the command can still be run again.
    #[cold]
    pub(in crate::engine) fn tidy_away(
        &mut self,
        key: &[u8],
        place: Place,
        change: impl FnOnce(&mut Self),
    ) -> Place {
        let changed = self.changed;
        change(self);
        self.changed = changed;
        Place { need: place.need, ..self.place_in_memory(key, place.hash) }
    }

    /// Starts the loads that these keys need, all at once. A write fails here if one of them
    /// cannot be had, and so before it has changed another.
    pub(in crate::engine) fn fetch_all<'k>(
        &mut self,
        keys: impl Iterator<Item = (Wanted<'k>, u64)>,
    ) -> Result<(), TxError> {
        let (mut outcome, is_read) = (Ok(()), self.intent == Intent::Read);
        if self.engine.has_cold_tier() && !(self.nested && is_read) {
            for (wanted, hash) in keys {
                match self.locate_hashed(wanted, hash, Purpose::Prepare) {
                    Err(TxError::Wait) => outcome = Err(TxError::Wait),
                    Err(error) if !is_read => return Err(error),
                    _ => {}
                }
            }
        }
        outcome
    }

    /// [`fetch_wanted`](Self::fetch_wanted) for whole values.
    pub(crate) fn fetch_ahead(&mut self, intent: Intent, keys: &[&[u8]]) -> Result<(), TxError> {
        self.fetch_wanted(intent, keys.iter().map(|&key| (key, Need::Value)))
    }

    /// Starts the loads that a later command will need, and ends in `Wait` if there are any. It
    /// is for between commands, or for an exclusive transaction before it nests them.
    pub(crate) fn fetch_wanted<'k>(
        &mut self,
        intent: Intent,
        keys: impl IntoIterator<Item = Wanted<'k>>,
    ) -> Result<(), TxError> {
        let own_intent = std::mem::replace(&mut self.intent, intent);
        let mut outcome = Ok(());
        for wanted in
            keys.into_iter().take(if self.engine.has_cold_tier() { usize::MAX } else { 0 })
        {
            let hash = self.engine.hash(wanted.0);
            let locked = self.lock_only(self.engine.shards.layout.shard(hash)).map(drop);
            // A failure is left for the command to report.
            if let Err(TxError::Wait) =
                locked.and_then(|()| self.fetch_all([(wanted, hash)].into_iter()))
            {
                outcome = Err(TxError::Wait);
            }
        }
        self.pause();
        self.intent = own_intent;
        outcome
    }

    /// The key's entry, as a use of it. A string comes in one piece.
    #[inline(always)]
    pub(crate) fn get(&mut self, key: &[u8]) -> Result<Option<&Entry>, TxError> {
        let place = self.locate_needing(key, Purpose::Use, Need::Value)?;
        self.use_whole(key, place)
    }

    /// The key's entry, without making it any less likely to be evicted.
    pub(crate) fn peek(&mut self, key: &[u8]) -> Result<Option<&Entry>, TxError> {
        self.fetch((key, Need::Value), false)
    }

    /// The key's entry if memory or the store has it. It asks no source, and counts as nothing.
    pub(crate) fn inspect(&mut self, key: &[u8]) -> Result<Option<&Entry>, TxError> {
        let place = self.locate_needing(key, Purpose::Upkeep, Need::Value)?;
        Ok(place.live().map(|slot| self.db_shard(place.lock).entry(slot)))
    }

    /// [`inspect`](Self::inspect) that reads no value from the disk.
    pub(crate) fn inspect_summary(&mut self, key: &[u8]) -> Result<Option<Summary>, TxError> {
        let place = self.locate(key, Purpose::Upkeep)?;
        Ok(place.live().map(|slot| self.db_shard(place.lock).entry(slot).summary()))
    }

    /// Counts a use of the key even for a client whose reads do not. Says whether it exists.
    pub(crate) fn touch(&mut self, key: &[u8]) -> Result<bool, TxError> {
        Ok(self.fetch((key, Need::Summary), true)?.is_some())
    }

    #[inline(always)]
    fn fetch(&mut self, (key, need): Wanted<'_>, touch: bool) -> Result<Option<&Entry>, TxError> {
        let place = self.locate_needing(key, Purpose::Use, need)?;
        Ok(self.use_entry(key, place, touch))
    }

    /// The entry at `place`, counted as a hit or a miss.
    #[inline(always)]
    pub(in crate::engine) fn use_entry(
        &mut self,
        key: &[u8],
        place: Place,
        touch: bool,
    ) -> Option<&Entry> {
        let (db, is_read, seconds) = (self.db, self.intent == Intent::Read, self.engine.seconds());
        let Some(slot) = place.live() else {
            if is_read {
                self.shard(place.lock).count_read(db, key, place.namespace, false);
                self.note(place.lock, key, KEY_MISS, false);
            }
            return self.stand_ins.last().filter(|_| place.stands_in);
        };
        if touch {
            self.shield().note_use(key, place, slot);
        }
        let shard = self.shard(place.lock);
        if is_read {
            shard.count_read(db, key, place.namespace, true);
        }
        let entry = shard.db_shards[db.index()].entry_mut(slot);
        if touch {
            entry.touch(seconds);
        }
        Some(entry)
    }

    /// For a command that goes on to change it: the key's deadline, if the key exists.
    pub(crate) fn deadline(&mut self, key: &[u8]) -> Result<Option<Option<Millis>>, TxError> {
        let place = self.locate(key, Purpose::Upkeep)?;
        Ok(place.live().map(|slot| self.db_shard(place.lock).entry(slot).deadline()))
    }

    pub(crate) fn exists(&mut self, key: &[u8]) -> Result<bool, TxError> {
        Ok(self.fetch((key, Need::Summary), false)?.is_some())
    }

    /// Like [`peek`](Self::peek), but a value on disk stays there.
    #[inline]
    pub(crate) fn summary(&mut self, key: &[u8]) -> Result<Option<Summary>, TxError> {
        Ok(self.fetch((key, Need::Summary), false)?.map(Entry::summary))
    }

    pub(crate) fn string_length(&mut self, key: &[u8]) -> Result<usize, TxError> {
        match self.fetch((key, Need::Summary), self.origin.touches())?.map(Entry::summary) {
            None => Ok(0),
            Some(Summary { length: Some(length), .. }) => Ok(length as usize),
            Some(Summary { kind: Kind::String | Kind::Rope, .. }) => {
                Ok(self.text(key)?.map_or(0, |text| text.len()))
            }
            Some(_) => Err(TxError::WrongType),
        }
    }

    #[inline(always)]
    pub(crate) fn string(&mut self, key: &[u8]) -> Result<Option<&[u8]>, TxError> {
        self.get(key)?.map(|entry| entry.text().ok_or(TxError::WrongType)).transpose()
    }

    /// The key's collection. For strings use [`string`](Self::string).
    #[inline]
    pub(crate) fn read<T: Variant>(&mut self, key: &[u8]) -> Result<Option<&T>, TxError> {
        if T::KIND == Kind::Hash && self.engine.keeps_owned_keys() && !self.origin.is_replay() {
            return self.read_unexpired(key);
        }
        let place = self.locate_to_read(key)?;
        let Some(entry) = self.use_entry(key, place, self.origin.touches()) else {
            return Ok(None);
        };
        let value = match (entry.inline_collection(), place.live()) {
            (Some(copy), _) => Some(self.lend(copy)),
            (None, Some(slot)) => self.db_shard(place.lock).entry(slot).object(),
            (None, None) => self.stand_ins.last().and_then(Entry::object),
        };
        value.and_then(T::of).map(Some).ok_or(TxError::WrongType)
    }

    #[inline]
    pub(super) fn lend(&mut self, value: Value) -> &Value {
        self.lent.clear();
        self.lent.push((0, value));
        &self.lent[0].1
    }

    /// Whether this command's lookup of `key` gave a fallback, or an answer that was not kept.
    pub(crate) fn has_stand_in(&self, key: &[u8]) -> bool {
        self.stand_ins.iter().any(|entry| entry.key() == key)
    }

    /// The entry of a key that this command has already looked up. Several can be held at once.
    pub(crate) fn found(&self, key: &[u8]) -> Option<&Entry> {
        if let Some(stand_in) = self.stand_ins.iter().rfind(|entry| entry.key() == key) {
            return Some(stand_in);
        }
        let hash = self.hash(key);
        let lock = self.locks.find(self.engine.shards.layout.shard(hash)).ok()?;
        let db_shard = &self.locks[lock].1.db_shards[self.db.index()];
        let (_, entry) = db_shard.find_entry(hash, key)?;
        let entry = self.flattened(key).unwrap_or(entry);
        (!entry.is(State::TOMBSTONE | State::STUB)).then_some(entry)
    }

    /// The collections of several keys at once.
    pub(crate) fn read_all<T: Variant>(
        &mut self,
        keys: &[&[u8]],
    ) -> Result<Vec<Option<&T>>, TxError> {
        for key in keys {
            if self.get_as_it_is(key)?.is_some_and(|entry| entry.kind() != T::KIND) {
                return Err(TxError::WrongType);
            }
        }
        Ok(self.found_values(keys).map(|found| T::of(found??)).collect())
    }

    /// [`found`](Self::found) for several keys, with the value of each unless that is a short string.
    /// A key that is repeated gives the same reference.
    pub(crate) fn found_values(
        &mut self,
        keys: &[&[u8]],
    ) -> impl Iterator<Item = Option<Option<&Value>>> {
        let mut lent = std::mem::take(&mut self.lent);
        let mut inline: SmallVec<[_; 8]> = keys.iter().filter_map(|key| self.found(key)).collect();
        inline.sort_unstable_by_key(|entry| entry.address());
        inline.dedup_by_key(|entry| entry.address());
        lent.clear();
        lent.extend(
            inline.into_iter().filter_map(|it| Some((it.address(), it.inline_collection()?))),
        );
        self.lent = lent;
        let tx = &*self;
        keys.iter().map(move |key| {
            let entry = tx.found(key)?;
            let at = tx.lent.binary_search_by_key(&entry.address(), |(address, _)| *address);
            Some(at.map_or(entry.object(), |at| Some(&tx.lent[at].1)))
        })
    }
}
