//! Changing keys. Each change also voids loads, counts, journals and notifies, here and only here.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use smallvec::SmallVec;

use super::{
    Origin, RemovalCause, Tx, TxError,
    lookup::{Place, Purpose},
};
use crate::{
    base::Millis,
    engine::{Counter, Event, EventClass},
    keyspace::{Body, Class, Counts, Entry, Meta, Need, Slot, Victims},
    store::{Effect, KeyChange},
    value::{
        Kind, LongString, Patch, Rope, Value, Variant,
        paging::fault::{self, Fault},
    },
};

const NEW: Event = EventClass::New.event("new");
const OVERWRITTEN: Event = EventClass::Overwritten.event("overwritten");
const TYPE_CHANGED: Event = EventClass::TypeChanged.event("type_changed");

/// A shorter string is journalled whole when part of it changes, and so stays inside its entry.
const MIN_EDITED_BYTES: usize = 128;
/// From this length on, sharing a string is cheaper than copying it.
const MIN_SHARED_BYTES: usize = 1024;

/// The TTL that a key has after a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ttl {
    Keep,
    Clear,
    At(Millis),
}

impl From<Option<Millis>> for Ttl {
    fn from(deadline: Option<Millis>) -> Self {
        deadline.map_or(Self::Clear, Self::At)
    }
}

/// A smaller write fits into what the disk holds in reserve.
const LARGE_WRITE_BYTES: usize = 1 << 20;

impl Tx<'_> {
    /// Fails if the disk has no room for `bytes` beside what this transaction has written already.
    #[inline(always)]
    pub(crate) fn check_disk_for(&self, bytes: usize) -> Result<(), TxError> {
        let bytes = bytes + self.effects.len();
        match &self.engine.storage {
            Some(storage) if bytes >= LARGE_WRITE_BYTES && !self.origin.is_replay() => {
                Ok(storage.admit_large_write(bytes as u64)?)
            }
            _ => Ok(()),
        }
    }

    /// Sets a key to a string, whatever it held.
    #[inline(always)]
    pub(crate) fn put_string(
        &mut self,
        key: &[u8],
        text: &[u8],
        ttl: Ttl,
        event: Event,
    ) -> Result<(), TxError> {
        self.put_body(key, Body::Text(text), ttl, event)
    }

    /// Gives a key another string, and leaves it what it is: a copy or not, and with its TTL.
    pub(crate) fn replace_string(&mut self, key: &[u8], text: &[u8]) -> Result<(), TxError> {
        let place = self.locate(key, Purpose::Use)?;
        let meta = place.live().map(|slot| self.db_shard(place.lock).entry(slot).meta());
        self.put_at(key, place, Body::Text(text), meta.unwrap_or_default(), Event::SET);
        Ok(())
    }

    /// Sets a key to a collection, whatever it held. An empty one deletes the key instead.
    pub(crate) fn put(
        &mut self,
        key: &[u8],
        value: impl Into<Value>,
        ttl: Ttl,
        event: Event,
    ) -> Result<(), TxError> {
        match value.into() {
            value if value.ends_key() => self.delete(key, Event::DEL).map(drop),
            value => self.put_body(key, Body::Object(value), ttl, event),
        }
    }

    #[inline(always)]
    pub(crate) fn put_body(
        &mut self,
        key: &[u8],
        body: Body<'_>,
        ttl: Ttl,
        event: Event,
    ) -> Result<(), TxError> {
        let place = self.locate(key, Purpose::Overwrite)?;
        // A command that has begun to change keys has asked for them all.
        if !self.changed {
            self.check_disk_for(match &body {
                Body::Text(text) => text.len(),
                Body::Object(value) => value.heap_bytes(),
            })?;
        }
        let body = match place.namespace {
            None => body,
            Some(_) => match self.shield().body_to_keep(place, body)? {
                Some(body) => body,
                None => return self.delete(key, event).map(drop),
            },
        };
        let old = place
            .live()
            .filter(|_| ttl == Ttl::Keep)
            .map(|slot| self.db_shard(place.lock).entry(slot).meta());
        let deadline = match ttl {
            Ttl::At(deadline) => Some(deadline),
            Ttl::Keep => old.and_then(|old| old.fixed_deadline()),
            Ttl::Clear => self.shield().default_deadline(place),
        };
        let meta = match place.namespace {
            None => Meta { deadline, freshness: None },
            Some(_) => self.shield().meta_of_write(key, place, deadline, ttl != Ttl::Keep),
        };
        if ttl != Ttl::Keep && self.engine.observer.get().is_some() {
            self.note_overwrite(key, place, &body);
        }
        let body = match (body, self.input) {
            (Body::Text(text), Some(input)) => LongString::within(input, text)
                .map_or(Body::Text(text), |it| Body::Object(it.into())),
            (Body::Text(text), None) => self.body_of_text(text),
            (body, _) => body,
        };
        self.put_at(key, place, body, meta, event);
        Ok(())
    }

    /// The library's readers can share a string, where a client's must copy it to a socket anyway.
    #[inline(always)]
    pub(in crate::engine) fn body_of_text<'b>(&self, text: &'b [u8]) -> Body<'b> {
        match text.len() >= MIN_SHARED_BYTES && self.origin == Origin::Local {
            true => Body::Object(LongString::copy_of(text).into()),
            false => Body::Text(text),
        }
    }

    #[cold]
    fn note_overwrite(&mut self, key: &[u8], place: Place, body: &Body<'_>) {
        let Some(slot) = place.live() else { return };
        let kind = if let Body::Object(value) = body { value.kind() } else { Kind::String };
        self.note(place.lock, key, OVERWRITTEN, false);
        if self.db_shard(place.lock).entry(slot).kind().type_name() != kind.type_name() {
            self.note(place.lock, key, TYPE_CHANGED, false);
        }
    }

    #[inline(always)]
    pub(in crate::engine) fn put_at(
        &mut self,
        key: &[u8],
        place: Place,
        body: Body<'_>,
        meta: Meta,
        event: Event,
    ) {
        self.note_removal(place, RemovalCause::Replaced);
        let meta = if place.namespace.is_some() {
            let meta = self.shield().meta_of_value(key, place, meta);
            self.shield().with_lifespan(place, meta)
        } else {
            meta
        };
        self.before_change(key, place);
        fault::note_recorded_change();
        let (db, seconds, logging) = (self.db, self.engine.seconds(), self.engine.is_logging());
        let db_shard = &mut self.locks[place.lock].1.db_shards[db.index()];
        let before = match place.live() {
            Some(slot) => db_shard.entry(slot).counts(),
            None => Counts::default(),
        };
        let (slot, replaced) = db_shard.put((place.hash, key, place.slot), body, meta, false);
        db_shard.counts.replace(before, Counts::of(Some(meta)));
        let entry = db_shard.entry_mut(slot);
        if place.exists {
            entry.touch(seconds)
        } else {
            entry.set_clock(seconds)
        }
        if logging {
            Effect::encode_put(db, entry, before, &mut self.effects);
        }
        self.engine.adopt(db_shard, slot);
        let is_load = event == Event::SILENT && meta.copy().is_some();
        if !place.exists && !is_load {
            self.note(place.lock, key, NEW, false);
        }
        if place.namespace.is_some() {
            self.shield().apply_pin(key, place, slot);
        }
        self.after_change(key, place, event);
        if let Some(replaced) = replaced {
            self.engine.memory.discard(replaced);
        }
    }

    #[inline(always)]
    fn before_change(&mut self, key: &[u8], place: Place) {
        let (db, shard) = (self.db, self.shard(place.lock));
        if !shard.cursors.is_empty() {
            self.preserve(key, place);
        }
        let shard = self.shard(place.lock);
        if let Some(slot) = place.live().filter(|&it| shard.db_shards[db.index()].is_transient(it))
        {
            self.journal_transient(place, slot);
        }
    }

    /// Hands a key that is about to change to the snapshots that have yet to reach it.
    #[cold]
    fn preserve(&mut self, key: &[u8], place: Place) {
        let (db, engine, db_shard) = (self.db, self.engine, self.db_shard(place.lock));
        // Eviction and expiry come here without a lookup that would have loaded the value.
        if place.live().is_some_and(|slot| db_shard.entry(slot).is_stub())
            && let Ok(Some(stored)) = engine.read_stored(db_shard.id, place.hash, key, Need::Value)
        {
            engine.keep_loaded(db_shard, place.hash, stored);
        }
        self.shard(place.lock).preserve(db, place.hash, key);
    }

    #[inline(always)]
    pub(in crate::engine) fn after_change(&mut self, key: &[u8], place: Place, event: Event) {
        self.changed = true;
        fault::note_recorded_change();
        let (db, shard) = (self.db, self.shard(place.lock));
        shard.counters_of(place.namespace.map(usize::from)).add(Counter::Changes);
        shard.db_shards[db.index()].void_loads(key);
        self.note(place.lock, key, event, true);
    }

    #[inline]
    fn log(&mut self, key: &[u8], before: Counts, after: Counts, change: KeyChange<'_>) {
        if self.engine.is_logging() {
            Effect::Key { db: self.db, key, before, after, change }.encode(&mut self.effects);
        }
    }

    #[cold]
    pub(super) fn log_whole(&mut self, place: Place, slot: Slot, before: Counts) {
        if self.engine.is_logging() {
            let entry = self.locks[place.lock].1.db_shards[self.db.index()].entry(slot);
            Effect::encode_put(self.db, entry, before, &mut self.effects);
        }
    }

    /// Says whether the key existed.
    pub(crate) fn delete(&mut self, key: &[u8], event: Event) -> Result<bool, TxError> {
        let removed = self.take_needing(key, Need::Summary, event)?;
        Ok(removed.map(|entry| self.engine.memory.discard(entry)).is_some())
    }

    /// Deletes a key and hands over its entry.
    pub(crate) fn take(&mut self, key: &[u8], event: Event) -> Result<Option<Entry>, TxError> {
        // It is about to be journalled under another name.
        let place = self.locate_needing(key, Purpose::Upkeep, Need::Value)?;
        let bytes = place.live().map(|slot| self.db_shard(place.lock).entry(slot).footprint());
        self.check_disk_for(bytes.unwrap_or(0))?;
        self.take_needing(key, Need::Value, event)
    }

    fn take_needing(
        &mut self,
        key: &[u8],
        need: Need,
        event: Event,
    ) -> Result<Option<Entry>, TxError> {
        let place = self.locate_needing(key, Purpose::Upkeep, need)?;
        if place.namespace.is_some() {
            self.shield().note_delete(key, place);
        }
        if !place.exists {
            self.shield().invalidate_absent(key, place);
        }
        Ok(place.live().map(|slot| self.take_at(key, place, slot, event)))
    }

    pub(in crate::engine) fn remove_at(
        &mut self,
        key: &[u8],
        place: Place,
        slot: Slot,
        event: Event,
    ) {
        let removed = self.take_at(key, place, slot, event);
        self.engine.memory.discard(removed);
    }

    fn take_at(&mut self, key: &[u8], place: Place, slot: Slot, event: Event) -> Entry {
        self.note_removal(place, RemovalCause::of_deletion(event));
        if self.db_shard(place.lock).is_transient(slot) {
            return self.take_transient(key, place, slot, event);
        }
        self.before_change(key, place);
        let db_shard = self.db_shard(place.lock);
        let removed = db_shard.delete(place.hash, slot);
        let before = Counts::of(Some(removed.meta()));
        db_shard.counts.replace(before, Counts::default());
        self.log(key, before, Counts::default(), KeyChange::Delete);
        self.after_change(key, place, event);
        removed
    }

    /// Drops the entry at `slot` of the one shard that is held, to make room.
    pub(in crate::engine) fn evict(&mut self, hash: u64, slot: Slot) {
        let (db, shard) = (self.db, self.shard(0));
        let entry = shard.db_shards[db.index()].entry(slot);
        let key = SmallVec::<[u8; 64]>::from_slice(entry.key());
        let place = Place::new(0, hash, Some((slot, entry)), shard.namespace_of(db, &key));
        self.remove_at(&key, place, slot, Event::EVICTED);
        self.count(place, Counter::Evicted);
    }

    /// [`evict`](Self::evict), except that a key which the store has only leaves memory. Returns
    /// the bytes that it took.
    pub(in crate::engine) fn evict_or_spill(&mut self, hash: u64, slot: Slot) -> usize {
        let db_shard = self.db_shard(0);
        let bytes = db_shard.entry(slot).footprint();
        if db_shard.is_saved(slot) {
            let spilled = db_shard.evict(hash, slot);
            self.shard(0).counters.add(Counter::Spilled);
            self.engine.memory.discard(spilled);
        } else {
            self.evict(hash, slot);
        }
        bytes
    }

    /// Drops a key of the one shard that is held, if it is in memory and among `victims`.
    pub(in crate::engine) fn evict_if(&mut self, hash: u64, key: &[u8], victims: Victims) -> bool {
        let db_shard = self.db_shard(0);
        let slot = db_shard.find(hash, key).filter(|&slot| victims.include(db_shard.entry(slot)));
        slot.map(|slot| self.evict(hash, slot)).is_some()
    }

    /// Does whatever is due for a key of a shard that is held.
    pub(in crate::engine) fn expire_if_due(&mut self, key: &[u8]) -> Result<(), TxError> {
        self.locate(key, Purpose::Upkeep).map(drop)
    }

    /// Gives a key a TTL, or takes it away, which makes a leased copy an owned key. Says whether the key existed.
    pub(crate) fn set_deadline(
        &mut self,
        key: &[u8],
        deadline: Option<Millis>,
        event: Event,
    ) -> Result<bool, TxError> {
        let purpose = if deadline.is_some() { Purpose::Upkeep } else { Purpose::Use };
        let place = self.locate_needing(key, purpose, Need::Summary)?;
        let Some(slot) = place.live() else { return Ok(false) };
        let entry = self.db_shard(place.lock).entry(slot);
        let old = entry.meta();
        if entry.is_stub() && entry.class() != Class::Owned && deadline.is_none() {
            self.load_value(key, place, purpose)?;
        }
        let meta = self.shield().meta_with_deadline(key, place, old, deadline);
        let meta = self.shield().with_new_ttl(place, meta, deadline);
        self.set_meta_at(key, place, slot, meta, event);
        Ok(true)
    }

    pub(in crate::engine) fn set_meta_at(
        &mut self,
        key: &[u8],
        place: Place,
        slot: Slot,
        meta: Meta,
        event: Event,
    ) {
        self.change_meta(key, place, slot, meta);
        self.after_change(key, place, event);
    }

    /// Journals a new meta, but voids no load and tells nobody.
    pub(in crate::engine) fn change_meta(
        &mut self,
        key: &[u8],
        place: Place,
        slot: Slot,
        meta: Meta,
    ) {
        self.before_change(key, place);
        let db_shard = self.db_shard(place.lock);
        let old = db_shard.entry(slot).meta();
        let [before, after] = [old, meta].map(|meta| Counts::of(Some(meta)));
        db_shard.set_meta(slot, meta);
        db_shard.record_patch(slot, &[]);
        db_shard.counts.replace(before, after);
        // A replica may have dropped the copy that now becomes an owned key.
        if old.copy().is_some() && meta.copy().is_none() && !db_shard.entry(slot).is_stub() {
            self.log_whole(place, slot, before);
        } else {
            self.log(key, before, after, KeyChange::SetMeta(meta));
        }
    }

    /// Changes the key's collection, if it has one. Nothing else happens unless `change` records
    /// something in its patch; a collection left empty ends its key.
    #[inline]
    pub(crate) fn update<T: Variant, R>(
        &mut self,
        key: &[u8],
        event: Event,
        change: impl FnOnce(&mut T, &mut Patch<'_>) -> R,
    ) -> Result<Option<R>, TxError> {
        let place = self.locate(key, Purpose::Use)?;
        place.live().map(|slot| self.update_at(key, place, slot, event, change)).transpose()
    }

    /// Like [`update`](Self::update), but an absent key starts as an empty collection.
    #[inline]
    pub(crate) fn upsert<T: Variant + Default, R>(
        &mut self,
        key: &[u8],
        event: Event,
        change: impl FnOnce(&mut T, &mut Patch<'_>) -> R,
    ) -> Result<R, TxError> {
        let place = self.locate(key, Purpose::Use)?;
        if let Some(slot) = place.live() {
            return self.update_at(key, place, slot, event, change);
        }
        self.patch.clear();
        let mut patch = if self.notes_patch(event) {
            Patch::writing_to(&mut self.patch)
        } else {
            Patch::discarding()
        };
        let mut object = T::default();
        let result = change(&mut object, &mut patch);
        if patch.changed() && !object.ends_key() {
            self.put_at(key, place, Body::Object(object.into()), Meta::default(), event);
        }
        Ok(result)
    }

    #[inline]
    fn update_at<T: Variant, R>(
        &mut self,
        key: &[u8],
        place: Place,
        slot: Slot,
        event: Event,
        change: impl FnOnce(&mut T, &mut Patch<'_>) -> R,
    ) -> Result<R, TxError> {
        let seconds = self.engine.seconds();
        let entry = self.db_shard(place.lock).entry_mut(slot);
        if entry.kind() != T::KIND {
            return Err(TxError::WrongType);
        }
        entry.touch(seconds);
        self.shield().note_use(key, place, slot);
        Ok(self.edit_at(key, place, slot, event, |value, patch| {
            change(T::of_mut(value).expect("the kind was checked"), patch)
        }))
    }

    #[inline]
    pub(in crate::engine) fn edit_at<R>(
        &mut self,
        key: &[u8],
        place: Place,
        slot: Slot,
        event: Event,
        change: impl FnOnce(&mut Value, &mut Patch<'_>) -> R,
    ) -> R {
        self.before_change(key, place);
        self.patch.clear();
        let mut patch = if self.engine.is_logging() || self.notes_patch(event) {
            Patch::writing_to(&mut self.patch)
        } else {
            Patch::discarding()
        };
        let db_shard = &mut self.locks[place.lock].1.db_shards[self.db.index()];
        let result = db_shard
            .edit(slot, |value| catch_unwind(AssertUnwindSafe(|| change(value, &mut patch))));
        let changed = patch.changed();
        let result = result.unwrap_or_else(|panic| {
            // A fault comes between two steps of a change, or before them all.
            if !panic.is::<Fault>() || fault::has_unrecorded_change() {
                self.after_broken_edit(key, place, slot, event);
            } else if changed {
                self.after_edit(key, place, slot, event);
            }
            resume_unwind(panic)
        });
        if changed {
            self.after_edit(key, place, slot, event);
        }
        result
    }

    /// After a panic the patch may not say what became of the value, and the value may break its
    /// own rules. It is rebuilt from its encoding and journalled whole, or failing that deleted.
    #[cold]
    fn after_broken_edit(&mut self, key: &[u8], place: Place, slot: Slot, event: Event) {
        let entry = self.db_shard(place.lock).entry(slot);
        let rebuilt = catch_unwind(AssertUnwindSafe(|| {
            if let Some(paged) = entry.object().filter(|value| value.is_paged()) {
                return Ok(paged.clone());
            }
            let mut encoded = Vec::new();
            entry.encode_value(&mut encoded);
            Value::decode(entry.kind(), &encoded)
        }));
        match (rebuilt, entry.meta()) {
            (Ok(Ok(value)), _) if value.ends_key() => self.remove_at(key, place, slot, Event::DEL),
            (Ok(Ok(value)), meta) => self.put_at(key, place, Body::Object(value), meta, event),
            _ => {
                tracing::error!("a panic left \"{}\" unusable; it is deleted", key.escape_ascii());
                self.remove_at(key, place, slot, Event::DEL);
            }
        }
    }

    fn after_edit(&mut self, key: &[u8], place: Place, slot: Slot, event: Event) {
        let db_shard = &mut self.locks[place.lock].1.db_shards[self.db.index()];
        let entry = db_shard.entry(slot);
        if entry.object().is_some_and(Value::ends_key) {
            self.note(place.lock, key, event, false);
            return self.remove_at(key, place, slot, Event::DEL);
        }
        let counts = entry.counts();
        if self.engine.is_logging() && entry.class() != Class::Owned {
            // A replica may have dropped the copy, and then could not patch it.
            Effect::encode_put(self.db, entry, counts, &mut self.effects);
        } else if self.engine.is_logging() {
            let change = KeyChange::Patch { kind: entry.kind(), patch: &self.patch };
            Effect::Key { db: self.db, key, before: counts, after: counts, change }
                .encode(&mut self.effects);
        }
        db_shard.record_patch(slot, &self.patch);
        self.engine.page_if_large(db_shard, slot);
        self.after_change(key, place, event);
    }

    /// Overwrites part of a string, creating it or padding it with zeros as needed. Returns its
    /// new length.
    pub(crate) fn write_string_at(
        &mut self,
        key: &[u8],
        offset: usize,
        bytes: &[u8],
        event: Event,
    ) -> Result<usize, TxError> {
        let place = self.locate(key, Purpose::Use)?;
        let db_shard = self.db_shard(place.lock);
        let old_length = place.live().map_or(0, |slot| match db_shard.entry(slot).object() {
            Some(Value::Rope(rope)) => rope.len(),
            _ => db_shard.entry(slot).text().map_or(0, <[u8]>::len),
        });
        // The padding is not among the command's arguments.
        self.check_disk_for(offset.saturating_sub(old_length))?;
        if self.becomes_rope(key, place, offset + bytes.len()) {
            return self.upsert(key, event, |rope: &mut Rope, patch| {
                rope.write_at(offset, bytes, patch);
                rope.len()
            });
        }
        let db_shard = self.db_shard(place.lock);
        let entry = place.live().map(|slot| db_shard.entry(slot));
        let old = entry.map_or(Some(&[][..]), Entry::text).ok_or(TxError::WrongType)?;
        let end = offset + bytes.len();
        let length = old.len().max(end);
        let fits_inside_entry =
            end <= old.len() && entry.is_some_and(|entry| entry.object().is_none());
        if length < MIN_EDITED_BYTES {
            let mut text = [0; MIN_EDITED_BYTES];
            text[..old.len()].copy_from_slice(old);
            text[offset..end].copy_from_slice(bytes);
            let meta = entry.map(Entry::meta).unwrap_or_default();
            self.put_at(key, place, Body::Text(&text[..length]), meta, event);
        } else if let Some(slot) = place.live().filter(|_| fits_inside_entry) {
            self.before_change(key, place);
            self.patch.clear();
            LongString::record_write(offset, bytes, &mut Patch::writing_to(&mut self.patch));
            self.db_shard(place.lock).write_inline(slot, offset, bytes);
            self.after_edit(key, place, slot, event);
        } else {
            self.upsert(key, event, |text: &mut LongString, patch| {
                text.write_at(offset, bytes, patch)
            })?;
        }
        Ok(length)
    }
}
