//! The packed form of a hash.

use super::Field;
use crate::{
    base::{Millis, codec::Corrupt},
    value::packed::{Packed, Position},
};

const MAX_FIELDS: usize = 512;
/// Longer names and values are packed only while the whole hash stays within `MAX_MIXED_BYTES`.
pub(super) const MAX_SHORT_BYTES: usize = 64;
const MAX_MIXED_BYTES: usize = 2048;

/// Names and values in the order they were added. Once a field has had a deadline the sequence is
/// marked, each field has a third element (0 for none), and those with deadlines lead, soonest first.
#[derive(Clone, Default)]
pub(super) struct Small(pub(super) Packed);

impl Small {
    /// An empty hash with room for a stored one, whose encoding takes `bytes`.
    pub(super) fn sized(fields: usize, bytes: usize, has_deadlines: bool) -> Result<Self, Corrupt> {
        if fields > MAX_FIELDS || bytes > MAX_MIXED_BYTES * MAX_FIELDS {
            return Err(Corrupt("a packed hash is too large"));
        }
        let mut packed = Packed::with_capacity(bytes);
        packed.marked = has_deadlines;
        Ok(Self(packed))
    }

    #[inline]
    fn stride(&self) -> usize {
        if self.0.marked { 3 } else { 2 }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        if self.0.marked { self.0.len() / 3 } else { self.0.len() / 2 }
    }

    #[inline]
    pub(super) fn find(&self, name: &[u8]) -> Option<Position> {
        self.0.find(name, self.stride())
    }

    pub(super) fn position(&self, index: usize) -> Position {
        self.0.position(index * self.stride())
    }

    #[inline]
    pub(super) fn after(&self, at: Position) -> Position {
        let after_value = self.0.after(self.0.after(at));
        if self.0.marked { self.0.after(after_value) } else { after_value }
    }

    #[inline(always)]
    pub(super) fn field(&self, at: Position) -> Field<'_> {
        Field {
            name: self.0.get(at),
            value: self.0.get(self.0.after(at)),
            deadline: self.deadline(at),
        }
    }

    #[inline]
    pub(super) fn for_each(&self, mut visit: impl FnMut(&[u8], &[u8])) {
        let mut at = Position::START;
        while at < self.0.end() {
            visit(&self.0.get(at), &self.0.get(self.0.after(at)));
            at = self.after(at);
        }
    }

    #[inline]
    pub(super) fn deadline(&self, at: Position) -> Option<Millis> {
        if !self.0.marked || at == self.0.end() {
            return None;
        }
        self.0.integer(self.0.skip(at, 2)).filter(|&deadline| deadline != 0).map(i64::cast_unsigned)
    }

    #[inline]
    pub(super) fn fits(&self, name: &[u8], value: &[u8], is_new: bool) -> bool {
        let is_short = name.len().max(value.len()) <= MAX_SHORT_BYTES;
        self.len() + usize::from(is_new) <= MAX_FIELDS
            && (is_short || self.0.used_bytes() + name.len() + value.len() <= MAX_MIXED_BYTES)
    }

    /// Adds a field at the end, so `deadline` is not before that of any other.
    #[inline]
    pub(super) fn push(&mut self, name: &[u8], value: &[u8], deadline: Option<Millis>) {
        self.insert(self.0.end(), name, value, deadline);
    }

    #[inline]
    pub(super) fn set_value(&mut self, at: Position, value: &[u8]) {
        self.0.splice(self.0.after(at), 1, [value]);
    }

    pub(super) fn remove(&mut self, at: Position) {
        self.0.remove(at, self.stride());
    }

    pub(super) fn set_deadline(&mut self, name: &[u8], deadline: Option<Millis>) {
        if !self.0.marked {
            let room = self.0.used_bytes() + self.len() + size_of::<Millis>();
            let mut timed = Self(Packed::with_capacity(room));
            timed.0.marked = true;
            self.0.pairs().for_each(|(name, value)| timed.push(&name, &value, None));
            *self = timed;
        }
        let Some(at) = self.find(name) else { return };
        let value = smallvec::SmallVec::<[u8; MAX_SHORT_BYTES]>::from_slice(&self.field(at).value);
        self.remove(at);
        let mut place = if deadline.is_some() { Position::START } else { self.0.end() };
        while self.deadline(place).is_some_and(|other| Some(other) < deadline) {
            place = self.after(place);
        }
        self.insert(place, name, &value, deadline);
    }

    #[inline]
    fn insert(&mut self, at: Position, name: &[u8], value: &[u8], deadline: Option<Millis>) {
        if self.0.marked {
            let mut buffer = itoa::Buffer::new();
            let deadline = buffer.format(deadline.unwrap_or(0).cast_signed());
            self.0.splice(at, 0, [name, value, deadline.as_bytes()]);
        } else {
            self.0.splice(at, 0, [name, value]);
        }
    }
}
