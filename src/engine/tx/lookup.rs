//! Finding a key, and reading it.

use super::{Intent, Tx, TxError};
use crate::{
    base::Millis,
    engine::{Counter, Event, EventClass},
    keyspace::{Entry, Slot, State},
    value::Variant,
};

const KEY_MISS: Event = EventClass::KeyMiss.event("keymiss");
const PARTS_EXPIRED: Event = EventClass::Hash.event("hexpired");

/// Why a key is looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The command depends on what the key holds.
    Use,
    /// It only needs to know what it replaces or removes.
    Replace,
    /// It will be looked up again in a moment, so nothing is counted.
    Prepare,
}

/// Where a key is, or would be. Valid until the next lookup.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) lock: usize,
    pub(super) hash: u64,
    /// Its entry or its tombstone.
    pub(super) slot: Option<Slot>,
    pub(super) exists: bool,
}

impl Place {
    #[inline(always)]
    pub(super) fn live(self) -> Option<Slot> {
        self.slot.filter(|_| self.exists)
    }
}

impl Tx<'_> {
    /// Finds a key, with everything that is due to happen to it done first.
    #[inline(always)]
    pub(super) fn locate(&mut self, key: &[u8], purpose: Purpose) -> Result<Place, TxError> {
        self.locate_hashed(key, self.hash(key), purpose)
    }

    #[inline(always)]
    fn locate_hashed(&mut self, key: &[u8], hash: u64, purpose: Purpose) -> Result<Place, TxError> {
        let lock = self.lock_of(hash);
        let space = self.space(lock);
        let slot = space.find(hash, key);
        let place = Place { lock, hash, slot, exists: true };
        if slot.is_some_and(|slot| space.entry(slot).is_plain()) {
            return Ok(place);
        }
        self.locate_with_care(key, place, purpose)
    }

    fn locate_with_care(
        &mut self,
        key: &[u8],
        mut place: Place,
        purpose: Purpose,
    ) -> Result<Place, TxError> {
        if place.slot.is_none() {
            place.slot = self.find_on_disk(key, place, purpose)?;
        }
        let Some(slot) = place.slot else { return Ok(Place { exists: false, ..place }) };
        let entry = self.space(place.lock).entry(slot);
        place.exists = !entry.is(State::TOMBSTONE);
        match entry.wake() {
            Some(wake) if wake < self.now() => Ok(self.expire(key, place, slot)),
            _ => {
                if !place.exists {
                    self.count_read(place.lock, purpose, Counter::FilterRejects);
                }
                Ok(place)
            }
        }
    }

    #[inline]
    pub(super) fn count_read(&mut self, lock: usize, purpose: Purpose, counter: Counter) {
        if purpose == Purpose::Use && self.intent == Intent::Read {
            self.shard(lock).counters.add(counter);
        }
    }

    /// Removes a key that is past its deadline, or else the parts of its value that are.
    #[cold]
    fn expire(&mut self, key: &[u8], place: Place, slot: Slot) -> Place {
        if let Some(place) = self.defer_to_primary(place, slot) {
            return place;
        }
        // Anyone's lookup would do the same, so the command can still be run again.
        let (now, changed) = (self.now(), self.changed);
        if self.space(place.lock).entry(slot).deadline().is_some_and(|deadline| deadline < now) {
            self.remove_at(key, place, slot, Event::EXPIRED);
            self.shard(place.lock).counters.add(Counter::Expired);
        } else {
            self.edit_at(key, place, slot, PARTS_EXPIRED, |value, patch| {
                value.expire_parts(now, patch)
            });
        }
        self.changed = changed;
        let space = self.space(place.lock);
        let slot = space.find(place.hash, key);
        Place {
            slot,
            exists: slot.is_some_and(|at| !space.entry(at).is(State::TOMBSTONE)),
            ..place
        }
    }

    /// Starts the loads that these keys need, all at once.
    pub(super) fn fetch_all<'k>(
        &mut self,
        keys: impl Iterator<Item = (&'k [u8], u64)>,
    ) -> Result<(), TxError> {
        let mut outcome = Ok(());
        if self.engine.has_cold_tier() && !self.nested {
            for (key, hash) in keys {
                // A failure is left for the real lookup to report.
                if let Err(TxError::Wait) = self.locate_hashed(key, hash, Purpose::Prepare) {
                    outcome = Err(TxError::Wait);
                }
            }
        }
        outcome
    }

    /// Starts the loads that a later command will need, and ends in `Wait` if there are any. It
    /// is for between commands, or for an exclusive transaction before it nests them.
    pub(crate) fn fetch_ahead(&mut self, intent: Intent, keys: &[&[u8]]) -> Result<(), TxError> {
        let own_intent = std::mem::replace(&mut self.intent, intent);
        let mut outcome = Ok(());
        for key in keys.iter().take(if self.engine.has_cold_tier() { usize::MAX } else { 0 }) {
            let hash = self.engine.hash(key);
            let fetched = self.turn_to(self.engine.spread.shard(hash)).map(drop);
            outcome =
                fetched.and_then(|()| self.fetch_all([(*key, hash)].into_iter())).and(outcome);
        }
        self.pause();
        self.intent = own_intent;
        outcome
    }

    /// The key's entry, as a use of it.
    #[inline(always)]
    pub(crate) fn get(&mut self, key: &[u8]) -> Result<Option<&Entry>, TxError> {
        self.fetch(key, self.touches)
    }

    /// The key's entry, without making it any less likely to be evicted.
    pub(crate) fn peek(&mut self, key: &[u8]) -> Result<Option<&Entry>, TxError> {
        self.fetch(key, false)
    }

    #[inline(always)]
    fn fetch(&mut self, key: &[u8], touch: bool) -> Result<Option<&Entry>, TxError> {
        let place = self.locate(key, Purpose::Use)?;
        let Some(slot) = place.live() else {
            if self.intent == Intent::Read {
                self.shard(place.lock).counters.add(Counter::Misses);
                self.note(place.lock, key, KEY_MISS, false);
            }
            return Ok(None);
        };
        self.count_read(place.lock, Purpose::Use, Counter::Hits);
        let (seconds, touch) = (self.engine.seconds(), touch && !self.no_touch);
        let entry = self.space(place.lock).entry_mut(slot);
        if touch {
            entry.touch(seconds);
        }
        Ok(Some(entry))
    }

    /// For a command that goes on to change it: the key's deadline, if the key exists.
    pub(crate) fn deadline(&mut self, key: &[u8]) -> Result<Option<Option<Millis>>, TxError> {
        let place = self.locate(key, Purpose::Replace)?;
        Ok(place.live().map(|slot| self.space(place.lock).entry(slot).deadline()))
    }

    pub(crate) fn exists(&mut self, key: &[u8]) -> Result<bool, TxError> {
        Ok(self.peek(key)?.is_some())
    }

    #[inline(always)]
    pub(crate) fn string(&mut self, key: &[u8]) -> Result<Option<&[u8]>, TxError> {
        self.get(key)?.map(|entry| entry.text().ok_or(TxError::WrongType)).transpose()
    }

    /// The key's collection. For strings use [`string`](Self::string).
    #[inline]
    pub(crate) fn read<T: Variant>(&mut self, key: &[u8]) -> Result<Option<&T>, TxError> {
        if T::KIND == crate::value::Kind::Hash && self.engine.is_following() && !self.obeying {
            return self.read_unexpired(key);
        }
        let typed = |entry| Entry::object(entry).and_then(T::of).ok_or(TxError::WrongType);
        self.get(key)?.map(typed).transpose()
    }

    /// The entry of a key that this command has already looked up. Several can be held at once.
    pub(crate) fn found(&self, key: &[u8]) -> Option<&Entry> {
        let hash = self.hash(key);
        let lock = self.find_lock(self.engine.spread.shard(hash)).ok()?;
        let space = &self.locks[lock].1.spaces[self.db.index()];
        let entry = space.entry(space.find(hash, key)?);
        (!entry.is(State::TOMBSTONE)).then_some(entry)
    }

    /// The collections of several keys at once.
    pub(crate) fn read_all<T: Variant>(
        &mut self,
        keys: &[&[u8]],
    ) -> Result<Vec<Option<&T>>, TxError> {
        keys.iter().try_for_each(|key| self.read::<T>(key).map(drop))?;
        Ok(keys.iter().map(|key| T::of(self.found(key)?.object()?)).collect())
    }
}
