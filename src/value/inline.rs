//! The form in which a short collection lies inside its entry, which saves it an allocation and the
//! 32 bytes of a [`Value`]. A command works on a copy, which costs less than the cache miss it saves.
//!
//! ```text
//! form 1 | elements 1 | spare bytes 1 | packed elements | spare
//! ```
//!
//! The layout is never stored.

use super::{Hash, Kind, List, Set, SortedSet, Value, packed::Packed};

const HEAD_BYTES: usize = 3;
const MAX_ELEMENT_BYTES: usize = 320;
/// A collection that shrinks keeps its place while it leaves no more than this unused.
const MAX_SPARE_BYTES: usize = 64;
pub(crate) const MAX_BYTES: usize = HEAD_BYTES + MAX_ELEMENT_BYTES + MAX_SPARE_BYTES;

const HASH: u8 = 0;
const LIST: u8 = 1;
const SORTED_SET: u8 = 2;
const SET: u8 = 3;
const INTEGERS: u8 = 4;

/// A collection that is short enough, and has no part that expires.
#[derive(Clone, Copy)]
pub(crate) struct Inline<'a> {
    form: u8,
    count: u8,
    elements: &'a [u8],
}

impl<'a> Inline<'a> {
    #[inline]
    pub(crate) fn of(value: &'a Value) -> Option<Self> {
        let (form, (count, elements)) = match value {
            Value::Hash(hash) => (HASH, hash.packed().filter(|it| !it.marked)?.parts()),
            Value::List(list) => (LIST, list.packed()?.parts()),
            Value::SortedSet(set) => (SORTED_SET, set.packed()?.parts()),
            Value::Set(set) => match set.integers() {
                Some(integers) => (INTEGERS, (set.len(), integers)),
                None => (SET, set.packed()?.parts()),
            },
            _ => return None,
        };
        let count = u8::try_from(count).ok()?;
        (count > 0 && elements.len() <= MAX_ELEMENT_BYTES).then_some(Self { form, count, elements })
    }

    /// What [`write`](Self::write) wrote.
    #[inline]
    pub(crate) fn read(place: &'a [u8]) -> Self {
        let elements = &place[HEAD_BYTES..place.len() - usize::from(place[2])];
        Self { form: place[0], count: place[1], elements }
    }

    /// The least room that it needs.
    #[inline]
    pub(crate) fn bytes(self) -> usize {
        HEAD_BYTES + self.elements.len()
    }

    /// False if `place` is too short, or wastefully long.
    #[inline]
    pub(crate) fn write(self, place: &mut [u8]) -> bool {
        let Some(spare @ ..=MAX_SPARE_BYTES) = place.len().checked_sub(self.bytes()) else {
            return false;
        };
        place[..HEAD_BYTES].copy_from_slice(&[self.form, self.count, spare as u8]);
        place[HEAD_BYTES..self.bytes()].copy_from_slice(self.elements);
        true
    }

    #[inline]
    pub(crate) fn kind(self) -> Kind {
        match self.form {
            HASH => Kind::Hash,
            LIST => Kind::List,
            SORTED_SET => Kind::SortedSet,
            _ => Kind::Set,
        }
    }

    #[inline]
    pub(crate) fn to_value(self) -> Value {
        match self.form {
            HASH => Hash::from_packed(self.packed()).into(),
            LIST => List::from_packed(self.packed()).into(),
            SORTED_SET => SortedSet::from_packed(self.packed()).into(),
            SET => Set::from_packed(self.packed()).into(),
            _ => Set::from_integers(self.elements).into(),
        }
    }

    #[inline(always)]
    fn packed<const TWO_WAY: bool>(self) -> Packed<TWO_WAY> {
        Packed::from_parts(self.count, self.elements, MAX_SPARE_BYTES)
    }
}
