//! Reading and writing parts of strings. A very long one becomes a [`Rope`] when it is first edited.

use super::{
    Tx, TxError,
    lookup::{Place, Purpose},
};
use crate::{
    engine::Event,
    keyspace::{Body, Entry, Need},
    value::{Kind, LongString, Rope, Text, Value, paging::fault},
};

impl Tx<'_> {
    /// The key's string, of which a command can read parts without having all of it in memory.
    #[inline]
    pub(crate) fn text(&mut self, key: &[u8]) -> Result<Option<Text<'_>>, TxError> {
        let Some(entry) = self.get_as_it_is(key)? else { return Ok(None) };
        match entry.object() {
            Some(Value::Rope(rope)) => Ok(Some(Text::Rope(rope))),
            _ => entry.text().map(|text| Some(Text::Flat(text))).ok_or(TxError::WrongType),
        }
    }

    /// Like [`get`](Self::get), but a rope stays one.
    #[inline(always)]
    pub(crate) fn get_as_it_is(&mut self, key: &[u8]) -> Result<Option<&Entry>, TxError> {
        let place = self.locate_to_read(key)?;
        Ok(self.use_entry(key, place, self.origin.touches()))
    }

    #[inline(always)]
    pub(super) fn locate_to_read(&mut self, key: &[u8]) -> Result<Place, TxError> {
        let place = self.locate_needing(key, Purpose::Use, Need::Value)?;
        // A transaction that keeps its shards cannot turn the clock, so its values make room.
        if let Some(slot) = place.live()
            && let Some(bytes) = fault::take_excess_growth()
            && let Some(value) = self.db_shard(place.lock).entry_mut(slot).object_mut()
        {
            value.trees_mut().for_each(|tree| tree.give_back(bytes));
        }
        Ok(place)
    }

    /// Like [`use_entry`](Self::use_entry), but a rope is given as a plain string.
    #[inline(always)]
    pub(in crate::engine) fn use_whole(
        &mut self,
        key: &[u8],
        place: Place,
    ) -> Result<Option<&Entry>, TxError> {
        let is_rope = |entry: &Entry| matches!(entry.object(), Some(Value::Rope(_)));
        if place.live().is_some_and(|slot| is_rope(self.db_shard(place.lock).entry(slot))) {
            return self.flatten(key, place);
        }
        Ok(self.use_entry(key, place, self.origin.touches()))
    }

    /// The copy lasts until the end of the command.
    #[cold]
    fn flatten(&mut self, key: &[u8], place: Place) -> Result<Option<&Entry>, TxError> {
        let is_known = !self.changed && self.flattened(key).is_some();
        let entry = self.use_entry(key, place, self.origin.touches()).filter(|_| !is_known);
        if let Some((Some(Value::Rope(rope)), meta)) = entry.map(|it| (it.object(), it.meta())) {
            let text = fault::blocking(|| Text::Rope(rope).part(0..rope.len()).into_owned())?;
            let entry = Entry::new(key, Body::Object(LongString::from(text).into()), meta);
            self.flattened.push((self.db, entry));
        }
        Ok(self.flattened(key))
    }

    pub(super) fn flattened(&self, key: &[u8]) -> Option<&Entry> {
        let found = self.flattened.iter().rfind(|(db, it)| *db == self.db && it.key() == key);
        found.map(|(_, entry)| entry)
    }

    /// Whether a write that ends at `end` goes to a rope, which this makes if need be.
    #[inline]
    pub(super) fn becomes_rope(&mut self, key: &[u8], place: Place, end: usize) -> bool {
        let (engine, db_shard) = (self.engine, self.db_shard(place.lock));
        let entry = place.live().map(|slot| db_shard.entry(slot));
        let Some(old) = entry.map_or(Some(&[][..]), Entry::text) else {
            return entry.is_some_and(|entry| entry.kind() == Kind::Rope);
        };
        if !engine.is_rope_length(old.len().max(end)) || place.namespace.is_some() {
            return false;
        }
        let (rope, meta) = (Rope::copy_of(old), entry.map(Entry::meta).unwrap_or_default());
        self.put_at(key, place, Body::Object(rope.into()), meta, Event::SILENT);
        true
    }
}
