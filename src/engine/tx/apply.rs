//! Changes that were decided elsewhere, by a primary or in a file, and news for replicas.

use super::{
    Intent, Tx, TxError,
    lookup::{Place, Purpose},
};
use crate::{
    base::{
        Error, Millis,
        codec::{Corrupt, Write},
    },
    engine::{Event, Mode},
    keyspace::{Body, Entry, Meta, Need, Slot},
    store::{Effect, KeyChange},
    value::{Patch, Value, Variant, operations},
};

impl Tx<'_> {
    /// Whether a key that is given this deadline is to be deleted instead. A command that is
    /// replayed late must not do that, since the next one may extend the key's life.
    #[inline]
    pub(crate) fn is_past(&mut self, deadline: Millis) -> bool {
        deadline == 0 || (!self.origin.is_replay() && deadline <= self.now())
    }

    /// On a replica an owned key stays, hidden from clients, until the primary deletes it: a
    /// command that extends its life may be on its way. So it does while writes are paused, or
    /// its slot is arriving. `None` if it is to expire as usual.
    pub(super) fn defer_to_primary(&mut self, place: Place, slot: Slot) -> Option<Place> {
        if self.origin.is_replay() {
            return Some(place);
        }
        let (now, meta) = (self.now(), self.db_shard(place.lock).entry(slot).meta());
        let engine = self.engine;
        let is_arriving = engine.is_arriving(self.db_shard(place.lock).entry(slot).key());
        let defers = (engine.keeps_owned_keys() || is_arriving)
            && self.intent == Intent::Read
            && meta.copy().is_none();
        // With no slot, the place is only good for reading.
        let hidden = Place { slot: None, exists: false, ..place };
        defers.then_some(if meta.deadline.is_some_and(|deadline| deadline < now) {
            hidden
        } else {
            place
        })
    }

    /// [`read`](Self::read) on a replica, where expired parts of a value are hidden too.
    #[cold]
    pub(super) fn read_unexpired<T: Variant>(&mut self, key: &[u8]) -> Result<Option<&T>, TxError> {
        let now = self.now();
        let Some(entry) = self.get(key)? else { return Ok(None) };
        let value =
            entry.value().filter(|value| value.kind() == T::KIND).ok_or(TxError::WrongType)?;
        if !entry.has_inline_collection()
            && value.next_deadline().is_none_or(|deadline| deadline >= now)
        {
            return Ok(self.found(key).and_then(|entry| T::of(entry.object()?)));
        }
        let mut unexpired = value.into_owned();
        unexpired.expire_parts(now, usize::MAX, &mut Patch::discarding());
        Ok(T::of(self.lend(unexpired)).filter(|value| !value.ends_key()))
    }

    /// Makes a key that this command has just written look idle for that long.
    pub(crate) fn backdate(&mut self, key: &[u8], idle_seconds: u32) {
        let (hash, seconds) = (self.hash(key), self.engine.seconds());
        let lock = self.lock_of(hash);
        let db_shard = self.db_shard(lock);
        if let Some(slot) = db_shard.find(hash, key) {
            db_shard.entry_mut(slot).set_clock(seconds.wrapping_sub(idle_seconds));
        }
    }

    /// Gives the effects so far their place in history, although the transaction goes on.
    pub(crate) fn commit_so_far(&mut self) {
        self.commit();
    }

    /// Sets a key to what `entry` holds, with its meta. The entry is used up unless this fails.
    pub(crate) fn put_entry(
        &mut self,
        key: &[u8],
        entry: &mut Entry,
        event: Event,
    ) -> Result<(), TxError> {
        let (place, meta) = (self.locate(key, Purpose::Upkeep)?, entry.meta());
        self.put_at(key, place, entry.take_body(), meta, event);
        Ok(())
    }

    /// Does to a key of this command what the primary did to it.
    pub(crate) fn repeat(&mut self, key: &[u8], change: KeyChange<'_>) -> Result<(), TxError> {
        let need = if let KeyChange::Patch { .. } = change { Need::Value } else { Need::Summary };
        let place = self.locate_needing(key, Purpose::Upkeep, need)?;
        match (change, place.live()) {
            (KeyChange::Put { meta, kind, value }, _) => {
                let value = Value::decode(kind, value).map_err(Error::from)?;
                self.put_at(key, place, Body::Object(value), meta, Event::SILENT);
            }
            (KeyChange::Delete, _) => _ = self.delete(key, Event::DEL)?,
            (KeyChange::SetMeta(meta), Some(slot)) => {
                let freshness = meta.copy().map(|copy| self.shield().adopt(place, copy));
                self.set_meta_at(key, place, slot, Meta { freshness, ..meta }, Event::SILENT)
            }
            (KeyChange::Patch { kind, patch }, Some(slot))
                if self.db_shard(place.lock).entry(slot).kind() == kind =>
            {
                let replayed = self.edit_at(key, place, slot, Event::SILENT, |value, record| {
                    value.replay(patch)?;
                    operations(patch)
                        .flatten()
                        .for_each(|step| record.record(step.code, step.operands));
                    Ok::<_, Corrupt>(())
                });
                replayed.map_err(Error::from)?;
            }
            (KeyChange::SetMeta(_), None) => {}
            (KeyChange::Patch { .. }, _) => {
                Err(Error::from(Corrupt("a patch found no value of its type")))?
            }
        }
        Ok(())
    }

    /// Has replicas run a command that changes no key here, in order with this transaction.
    #[inline]
    pub(crate) fn relay(&mut self, words: &[&[u8]]) {
        // A journal that takes no writes must not hold up the replies to reads.
        if !self.engine.role.mode().contains(Mode::FEEDING)
            || (self.effects.is_empty()
                && self.engine.memory.is_tight()
                && self.engine.admit_any_write().is_err())
        {
            return;
        }
        let mut counted = Vec::new();
        words.iter().for_each(|word| counted.counted(word));
        Effect::Relay { db: self.db, words: &counted }.encode(&mut self.effects);
    }

    /// Journals a replica's place in its primary's stream with this transaction's changes, if it
    /// has any.
    pub(crate) fn record_position(&mut self, position: impl FnOnce() -> Vec<u8>) {
        if !self.effects.is_empty() {
            Effect::Position(&position()).encode(&mut self.effects);
        }
    }
}
