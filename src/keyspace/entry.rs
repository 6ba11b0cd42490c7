//! A key, its value and its bookkeeping in one allocation behind a thin pointer.
//!
//! ```text
//! header 8 | deadline 8? | freshness 40? | key length 8? | Value 32? | key | inline string or collection
//! ```
//!
//! The safe equivalent takes two allocations and two cache misses a lookup, and some 50 more
//! bytes a key.
//!
//! Safety argument: `Entry::allocate` is the only constructor. It sizes the allocation from `Shape`
//! and the two lengths and initialises every byte. Those three never change afterwards (mutable
//! bits live in `State`), and every offset is computed from them. The entry owns its allocation
//! as a `Box` would, and hands out references only under borrows of itself.
#![allow(unsafe_code)]

use std::{borrow::Cow, ptr::NonNull, slice};

use super::{Counts, Evacuation, Freshness, Meta, slab};
use crate::{
    base::{Millis, prefetch_start},
    value::{
        Kind, LongString, Value,
        inline::{self, Inline},
    },
};

/// Longer strings are a [`LongString`], which readers share instead of copying.
const MAX_INLINE_BYTES: usize = 4096;

bitflags::bitflags! {
    /// Which optional words follow the header, in this order.
    #[derive(Clone, Copy, PartialEq, Eq)]
    struct Shape: u8 {
        const DEADLINE = 1;
        const FRESHNESS = 2;
        const LONG_KEY = 4;
        const OBJECT = 8;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct State: u16 {
        /// The key is deleted, but the store may still have it.
        const TOMBSTONE = 1;
        /// The store has not been given this version.
        const DIRTY = 2;
        /// All that the store lacks is in the database shard's pending patches.
        const PATCHED = 4;
        /// The store has never been given this key, so deleting it needs no tombstone.
        const NEW = 8;
        /// In the eviction policy's queue of newcomers.
        const PROBATION = 16;
        /// Never evicted.
        const PINNED = 32;
        const USES = 64 | 128;
        /// The value is on disk only, and the entry holds its summary instead.
        const STUB = 256;
        /// See [`Class::Transient`].
        const TRANSIENT = 512;
        const FREQUENCY = 63 << 10;
    }
}

/// Set in the inline length if those bytes are an [`Inline`] collection.
const COLLECTION: u16 = 1 << 15;
const USES_SHIFT: u32 = 6;
/// The access clock counts seconds in 20 bits, so idle times wrap after 12 days.
const CLOCK_MASK: u32 = (1 << 20) - 1;

#[repr(C, align(8))]
struct Header {
    key_length: u8,
    /// The shape in the low half, the top of the access clock in the high half.
    shape_and_clock: u8,
    inline_length: u16,
    state: State,
    clock: u16,
}

const _: () = assert!(size_of::<Header>() == 8 && align_of::<Value>() <= 8);

impl Shape {
    /// Where the words of these flags end.
    #[inline(always)]
    fn end(self) -> usize {
        const ENDS: [u8; 16] = {
            let mut ends = [0; 16];
            let mut bits = 0;
            while bits < 16 {
                let words =
                    1 + (bits & 1) + (bits >> 1 & 1) * size_of::<Freshness>() / 8 + (bits >> 2 & 1);
                ends[bits] = (8 * words + (bits >> 3) * size_of::<Value>()) as u8;
                bits += 1;
            }
            ends
        };
        ENDS[usize::from(self.bits() & 15)].into()
    }

    #[inline(always)]
    fn offset_of(self, part: Self) -> Option<usize> {
        self.contains(part).then(|| Self::from_bits_retain(self.bits() & (part.bits() - 1)).end())
    }
}

/// Who answers for a key's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// We do.
    Owned,
    /// A source or the holder of a lease does, so any server may drop it at any time.
    Copy,
    /// A copy that a durable replica loaded by itself. Neither its journal nor its store has it.
    Transient,
}

/// What a new entry holds.
pub(crate) enum Body<'a> {
    Text(&'a [u8]),
    Object(Value),
}

pub(crate) struct Entry(NonNull<Header>);

// SAFETY: an entry owns its allocation alone, and the `Value` in it is `Send`.
unsafe impl Send for Entry {}

impl Entry {
    #[inline]
    pub(crate) fn new(key: &[u8], body: Body<'_>, meta: Meta) -> Self {
        match body {
            Body::Text(text) if text.len() <= MAX_INLINE_BYTES => {
                Self::allocate(key, text, None, meta)
            }
            Body::Text(text) => Self::of_value(key, LongString::copy_of(text).into(), meta),
            Body::Object(value) => Self::of_value(key, value, meta),
        }
    }

    fn of_value(key: &[u8], value: Value, meta: Meta) -> Self {
        let Some(collection) = Inline::of(&value) else {
            return Self::allocate(key, &[], Some(value), meta);
        };
        // It may grow into what the block has to spare.
        let bytes = Self::shape_for(meta).end() + key.len() + collection.bytes();
        let place =
            &mut [0; inline::MAX_BYTES][..collection.bytes() + bytes.next_multiple_of(8) - bytes];
        collection.write(place);
        let mut entry = Self::allocate(key, place, None, meta);
        entry.header_mut().inline_length |= COLLECTION;
        entry
    }

    /// `inline` has at most [`MAX_INLINE_BYTES`].
    #[inline]
    fn allocate(key: &[u8], inline: &[u8], object: Option<Value>, meta: Meta) -> Self {
        let mut shape = Self::shape_for(meta);
        shape.set(Shape::LONG_KEY, key.len() > u8::MAX.into());
        shape.set(Shape::OBJECT, object.is_some());
        let start = slab::allocate(shape.end() + key.len() + inline.len(), stripe_of(key));
        // SAFETY: the block has room for the header, the words of `shape`, the key and the inline
        // string, at the offsets written here; all words are at multiples of 8.
        let mut entry = unsafe {
            start.cast().write(Header {
                key_length: key.len() as u8,
                inline_length: inline.len() as u16,
                shape_and_clock: shape.bits(),
                state: State::empty(),
                clock: 0,
            });
            if let Some(offset) = shape.offset_of(Shape::LONG_KEY) {
                start.add(offset).cast().write(key.len());
            }
            if let (Some(offset), Some(object)) = (shape.offset_of(Shape::OBJECT), object) {
                start.add(offset).cast::<Value>().write(object);
            }
            let key_start = start.add(shape.end()).as_ptr();
            key_start.copy_from_nonoverlapping(key.as_ptr(), key.len());
            key_start.add(key.len()).copy_from_nonoverlapping(inline.as_ptr(), inline.len());
            Self(start.cast())
        };
        entry.write_meta(meta);
        entry
    }

    #[inline]
    fn shape_for(meta: Meta) -> Shape {
        let mut shape = Shape::empty();
        shape.set(Shape::DEADLINE, meta.deadline.is_some());
        shape.set(Shape::FRESHNESS, meta.freshness.is_some());
        shape
    }

    /// Moves to another block, if its slab is being evacuated.
    #[inline]
    pub(super) fn leave(&mut self, evacuation: &Evacuation) {
        if evacuation.covers(self.address()) {
            let bytes = self.allocated_bytes();
            let moved = slab::allocate(bytes, stripe_of(self.key()));
            // SAFETY: both blocks hold `bytes`, nothing points into an entry that is borrowed
            // exclusively, and the old block is freed without dropping what has moved.
            unsafe {
                moved.copy_from_nonoverlapping(self.0.cast(), bytes);
                slab::free(std::mem::replace(&mut self.0, moved.cast()).cast(), bytes);
            }
        }
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: the header is initialised and lives as long as `self`.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    fn header_mut(&mut self) -> &mut Header {
        // SAFETY: as in `header`, and `self` is borrowed exclusively.
        unsafe { self.0.as_mut() }
    }

    #[inline(always)]
    fn shape(&self) -> Shape {
        Shape::from_bits_truncate(self.header().shape_and_clock)
    }

    #[inline(always)]
    fn at<T>(&self, offset: usize) -> *mut T {
        self.0.as_ptr().cast::<u8>().wrapping_add(offset).cast()
    }

    #[inline(always)]
    fn part<T>(&self, part: Shape) -> Option<*mut T> {
        self.shape().offset_of(part).map(|offset| self.at(offset))
    }

    #[inline(always)]
    pub(crate) fn key(&self) -> &[u8] {
        // SAFETY: `allocate` wrote the length, and that many bytes after the words.
        unsafe {
            let short = self.header().key_length.into();
            let length = self.part::<usize>(Shape::LONG_KEY).map_or(short, |long| *long);
            slice::from_raw_parts(self.at(self.shape().end()), length)
        }
    }

    #[inline(always)]
    fn inline_place(&self) -> (usize, usize) {
        (self.shape().end() + self.key().len(), (self.header().inline_length & !COLLECTION).into())
    }

    #[inline(always)]
    pub(crate) fn has_inline_collection(&self) -> bool {
        self.header().inline_length & COLLECTION != 0
    }

    /// A copy of the collection that lies inside it.
    #[inline]
    pub(crate) fn inline_collection(&self) -> Option<Value> {
        self.has_inline_collection().then(|| Inline::read(self.inline()).to_value())
    }

    /// The value, unless it is a string that lies inside it.
    pub(crate) fn value(&self) -> Option<Cow<'_, Value>> {
        self.object().map(Cow::Borrowed).or_else(|| self.inline_collection().map(Cow::Owned))
    }

    /// Starts loading the value, and says whether it has pages that could be prefetched too.
    #[inline]
    pub(crate) fn prefetch_value(&self) -> bool {
        match self.object() {
            Some(Value::String(text)) => prefetch_start(text),
            Some(value) => return value.prefetch(),
            None => prefetch_start(self.inline()),
        }
        false
    }

    /// The value, unless it lies inside the entry, as short strings and collections do.
    #[inline(always)]
    pub(crate) fn object(&self) -> Option<&Value> {
        // SAFETY: `allocate` wrote a `Value` there.
        self.part::<Value>(Shape::OBJECT).map(|object| unsafe { &*object })
    }

    #[inline(always)]
    /// In a table, only for what leaves its footprint as it is.
    pub(crate) fn object_mut(&mut self) -> Option<&mut Value> {
        // SAFETY: as in `object`, and `self` is borrowed exclusively.
        self.part::<Value>(Shape::OBJECT).map(|object| unsafe { &mut *object })
    }

    /// The value, if it is a string.
    #[inline(always)]
    pub(crate) fn text(&self) -> Option<&[u8]> {
        debug_assert!(!self.is(State::STUB));
        match self.object() {
            Some(Value::String(text)) => Some(text),
            Some(_) => None,
            None => (!self.has_inline_collection()).then(|| self.inline()),
        }
    }

    /// Empty if the value is an object.
    #[inline(always)]
    pub(super) fn inline(&self) -> &[u8] {
        let (offset, length) = self.inline_place();
        // SAFETY: `allocate` wrote that many bytes after the key.
        unsafe { slice::from_raw_parts(self.at(offset), length) }
    }

    #[inline(always)]
    pub(crate) fn deadline(&self) -> Option<Millis> {
        // SAFETY: `write_meta` initialised every word that the shape has.
        self.part(Shape::DEADLINE).map(|deadline| unsafe { *deadline })
    }

    #[inline(always)]
    pub(crate) fn meta(&self) -> Meta {
        // SAFETY: as in `deadline`.
        let freshness = self.part(Shape::FRESHNESS).map(|freshness| unsafe { *freshness });
        Meta { deadline: self.deadline(), freshness }
    }

    #[inline(always)]
    fn has_room_for(&self, meta: Meta) -> bool {
        self.shape() & (Shape::DEADLINE | Shape::FRESHNESS) == Self::shape_for(meta)
    }

    /// Callers pass a meta that the entry [has room for](Self::has_room_for).
    #[inline(always)]
    fn write_meta(&mut self, meta: Meta) {
        if let (Some(place), Some(deadline)) = (self.part(Shape::DEADLINE), meta.deadline) {
            // SAFETY: the shape reserves an aligned word there.
            unsafe { *place = deadline }
        }
        if let (Some(place), Some(freshness)) = (self.part(Shape::FRESHNESS), meta.freshness) {
            // SAFETY: the shape reserves aligned room for it there.
            unsafe { std::ptr::write::<Freshness>(place, freshness) }
        }
    }

    /// Empty if the value is an object.
    #[inline(always)]
    pub(super) fn inline_mut(&mut self) -> &mut [u8] {
        let (offset, length) = self.inline_place();
        // SAFETY: as in `inline`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.at(offset), length) }
    }

    /// Replaces an inline string and the meta without allocating, if they fit exactly.
    #[inline(always)]
    pub(super) fn overwrite(&mut self, text: &[u8], meta: Meta) -> bool {
        let fits = self.inline_place().1 == text.len()
            && self.object().is_none()
            && !self.has_inline_collection()
            && self.has_room_for(meta);
        if fits {
            self.inline_mut().copy_from_slice(text);
            self.write_meta(meta);
        }
        fits
    }

    pub(crate) fn set_meta(&mut self, meta: Meta) {
        if self.has_room_for(meta) { self.write_meta(meta) } else { self.rebuild(meta, false) }
    }

    /// Runs `edit` on the value, first making an inline string an object.
    #[inline]
    pub(super) fn edit<R>(&mut self, edit: impl FnOnce(&mut Value) -> R) -> R {
        let mut copy = self.inline_collection();
        let result = edit(copy.as_mut().unwrap_or_else(|| {
            self.make_object();
            self.object_mut().expect("the entry was just made an object")
        }));
        if let Some(value) = copy {
            self.set_collection(value);
        }
        result
    }

    fn set_collection(&mut self, value: Value) {
        if !Inline::of(&value).is_some_and(|collection| collection.write(self.inline_mut())) {
            self.replace_with(Self::of_value(self.key(), value, self.meta()));
        }
    }

    /// Keeps its state and its clock.
    fn replace_with(&mut self, mut other: Self) {
        other.header_mut().state = self.state();
        other.set_clock(self.clock());
        *self = other;
    }

    #[inline]
    fn make_object(&mut self) {
        assert!(!self.is(State::STUB), "a stub has no value to edit");
        if self.object().is_none() {
            self.rebuild(self.meta(), true);
        }
    }

    fn rebuild(&mut self, meta: Meta, as_object: bool) {
        let body = match self.take_object() {
            Some(object) => Body::Object(object),
            None => match self.inline() {
                text if as_object => Body::Object(LongString::copy_of(text).into()),
                text => Body::Text(text),
            },
        };
        self.replace_with(Self::new(self.key(), body, meta));
    }

    /// What to make another entry of. An object is moved out.
    pub(crate) fn take_body(&mut self) -> Body<'_> {
        self.take_object().map_or_else(|| Body::Text(self.text().unwrap_or_default()), Body::Object)
    }

    /// Moves the object out, leaving an empty string, or copies an inline collection.
    pub(crate) fn take_object(&mut self) -> Option<Value> {
        let take = |object| std::mem::replace(object, LongString::default().into());
        self.object_mut().map(take).or_else(|| self.inline_collection())
    }

    #[inline(always)]
    pub(crate) fn state(&self) -> State {
        self.header().state
    }

    #[inline(always)]
    pub(crate) fn state_mut(&mut self) -> &mut State {
        &mut self.header_mut().state
    }

    /// Whether it is live, whole and no copy, and nothing of it expires before `moment`.
    #[inline(always)]
    pub(crate) fn needs_no_care_before(&self, moment: Millis) -> bool {
        if self.shape().is_empty() {
            return !self.is(State::TOMBSTONE | State::STUB);
        }
        !self.is(State::TOMBSTONE | State::STUB)
            && !self.shape().contains(Shape::FRESHNESS)
            && self.next_expiry().unwrap_or(Millis::MAX) >= moment
    }

    /// What it adds to the counts if it is live.
    #[inline(always)]
    pub(crate) fn counts(&self) -> Counts {
        Counts { keys: 1, expiring: self.shape().contains(Shape::DEADLINE).into() }
    }

    #[inline(always)]
    fn clock(&self) -> u32 {
        u32::from(self.header().shape_and_clock >> 4) << 16 | u32::from(self.header().clock)
    }

    #[inline(always)]
    pub(crate) fn set_clock(&mut self, seconds: u32) {
        let shape = self.shape().bits();
        let header = self.header_mut();
        header.shape_and_clock = shape | ((seconds >> 16) as u8) << 4;
        header.clock = seconds as u16;
    }

    #[inline(always)]
    fn allocated_bytes(&self) -> usize {
        let (offset, length) = self.inline_place();
        offset + length
    }

    /// For prefetching. Asking does not touch the entry.
    #[inline(always)]
    pub(crate) fn address(&self) -> usize {
        self.0.addr().get()
    }
}

impl Entry {
    #[inline(always)]
    pub(crate) fn is(&self, state: State) -> bool {
        self.state().intersects(state)
    }

    pub(crate) fn kind(&self) -> Kind {
        match self.object() {
            Some(object) => object.kind(),
            None if self.is(State::STUB) => self.summary().kind,
            None if self.has_inline_collection() => Inline::read(self.inline()).kind(),
            None => Kind::String,
        }
    }

    #[inline(always)]
    pub(crate) fn class(&self) -> Class {
        match self.meta().copy() {
            None => Class::Owned,
            Some(_) if self.is(State::TRANSIENT) => Class::Transient,
            Some(_) => Class::Copy,
        }
    }

    /// Appends the value in its stored format.
    #[inline]
    pub(crate) fn encode_value(&self, out: &mut Vec<u8>) {
        assert!(!self.is(State::STUB), "a stub has no value to encode");
        match self.text() {
            Some(text) => out.extend_from_slice(text),
            None => self.value().iter().for_each(|value| value.encode(out)),
        }
    }

    /// The earliest moment after which the key, or a part of its value, has expired.
    #[inline(always)]
    pub(crate) fn next_expiry(&self) -> Option<Millis> {
        if self.is(State::STUB) {
            return self.summary().next_expiry;
        }
        if !self.shape().intersects(Shape::DEADLINE | Shape::OBJECT) {
            return None;
        }
        let parts = self.object().and_then(Value::next_deadline);
        self.deadline().map_or(parts, |own| Some(parts.map_or(own, |parts| parts.min(own))))
    }

    /// The memory it takes, with the allocator's rounding.
    #[inline]
    pub(crate) fn footprint(&self) -> usize {
        slab::block_bytes(self.allocated_bytes()) + self.object().map_or(0, Value::heap_bytes)
    }

    /// Recent uses, from 0 to 3.
    #[inline(always)]
    pub(crate) fn uses(&self) -> u8 {
        ((self.state() & State::USES).bits() >> USES_SHIFT) as u8
    }

    #[inline(always)]
    pub(super) fn set_uses(&mut self, uses: u8) {
        let state = self.state_mut();
        *state = (*state - State::USES) | State::from_bits_retain(u16::from(uses) << USES_SHIFT);
    }

    /// Records a use. A hot entry is seldom written to, so other cores keep their copy of it.
    #[inline(always)]
    pub(crate) fn touch(&mut self, seconds: u32) {
        let (uses, clock) = (self.uses(), self.clock());
        if uses < 3 {
            self.set_uses(uses + 1);
        }
        if clock != seconds & CLOCK_MASK {
            self.age_frequency(seconds);
            self.set_clock(seconds);
        }
        self.count_use();
    }

    pub(crate) fn idle_seconds(&self, seconds: u32) -> u32 {
        seconds.wrapping_sub(self.clock()) & CLOCK_MASK
    }
}

/// Keys tend to differ in their last byte.
#[inline(always)]
fn stripe_of(key: &[u8]) -> u8 {
    key.last().copied().unwrap_or(0)
}

impl Drop for Entry {
    #[inline]
    fn drop(&mut self) {
        let bytes = self.allocated_bytes();
        // SAFETY: the object is dropped once, and the size is the one that `allocate` asked for.
        unsafe {
            if let Some(object) = self.part::<Value>(Shape::OBJECT) {
                object.drop_in_place();
            }
            slab::free(self.0.cast(), bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shape_keeps_its_contents_through_every_other() {
        let freshness = Some(Freshness { until: 5, definition: 6, ..Freshness::default() });
        let metas = [(None, None), (Some(7), None), (None, freshness), (Some(8), freshness)]
            .map(|(deadline, freshness)| Meta { deadline, freshness });
        for key in [vec![], vec![b'k'; 5], vec![b'k'; 70_000]] {
            for text in [vec![], vec![b'v'; 9], vec![b'v'; MAX_INLINE_BYTES + 1]] {
                let mut entry = Entry::new(&key, Body::Text(&text), metas[3]);
                entry.touch(0xF_1234);
                for (round, &meta) in metas.iter().chain(&metas).enumerate() {
                    entry.set_meta(meta);
                    if round == 4 {
                        entry.make_object();
                    }
                    assert_eq!((entry.key(), entry.text()), (&key[..], Some(&text[..])));
                    assert_eq!((entry.meta(), entry.uses()), (meta, 1));
                    assert_eq!(entry.idle_seconds(0x10_0000), 0x10_0000 - 0xF_1234);
                }
            }
        }
    }

    #[test]
    fn a_collection_stays_inline_while_it_is_short_and_keeps_its_elements() {
        use crate::value::{End, List, Patch, Variant};
        let (meta, mut model) = (Meta { deadline: Some(7), freshness: None }, List::default());
        model.push(End::Right, b"first", &mut Patch::discarding());
        let mut entry = Entry::new(b"key", Body::Object(model.clone().into()), Meta::default());
        entry.set_meta(meta);
        for step in 0..100 {
            assert!(entry.has_inline_collection() || step > 30);
            let change = |list: &mut List| match step % 3 {
                2 => list.discard(End::Left, 1, &mut Patch::discarding()),
                _ => list.push(End::Right, &[step; 20], &mut Patch::discarding()),
            };
            change(&mut model);
            entry.edit(|value| change(List::of_mut(value).unwrap()));
            let (mut expected, mut found) = (Vec::new(), Vec::new());
            Value::from(model.clone()).encode(&mut expected);
            entry.encode_value(&mut found);
            assert_eq!((found, entry.kind(), entry.meta()), (expected, Kind::List, meta));
            assert!(
                entry.text().is_none() && !entry.overwrite(&vec![0; entry.inline().len()], meta)
            );
        }
        assert!(!entry.has_inline_collection());
    }

    #[test]
    fn only_an_exact_fit_is_overwritten() {
        let mut entry = Entry::new(b"k", Body::Text(b"abc"), Meta::default());
        assert!(!entry.overwrite(b"abcd", Meta::default()));
        assert!(!entry.overwrite(b"xyz", Meta { deadline: Some(1), freshness: None }));
        assert!(entry.overwrite(b"xyz", Meta::default()));
        assert_eq!(entry.text(), Some(&b"xyz"[..]));
    }
}
