//! A short sequence of byte strings in one allocation: the small form of the collections.
//!
//! Each element starts with a tag:
//!
//! | Tag | Element |
//! |---|---|
//! | 0 to 127 | that integer |
//! | 128 to 246 | the next `tag - 128` bytes |
//! | 247 to 254 | the little-endian integer in the next `tag - 246` bytes |
//! | 255 | a varint length, then the bytes |
//!
//! Text that is an integer in its canonical spelling is always held as the shortest integer, so
//! equal elements have equal encodings. A two-way sequence follows each element with its encoded
//! length, as a varint that reads backwards. The layout is never stored.

use std::ops::{Deref, Range};

use crate::base::{
    allocation_size,
    codec::{Reader, Write, varint_bytes},
    number::parse_int,
    same_bytes,
};

const SHORT: u8 = 128;
const INTEGER: u8 = 247;
const LONG: u8 = 255;
const MAX_SHORT_BYTES: usize = (INTEGER - SHORT - 1) as usize;
const MAX_DIGITS: usize = 20;
/// A buffer of up to twice this is not worth shrinking.
const MIN_SHRUNK_BYTES: usize = 96;

/// The bytes of one element of a collection, which may have been held as an integer.
#[derive(Clone, Copy)]
pub(crate) enum Element<'a> {
    Bytes(&'a [u8]),
    Digits { text: [u8; MAX_DIGITS], length: u8 },
}

impl From<i64> for Element<'_> {
    #[inline]
    fn from(value: i64) -> Self {
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(value).as_bytes();
        let mut text = [0; MAX_DIGITS];
        text[..digits.len()].copy_from_slice(digits);
        Self::Digits { text, length: digits.len() as u8 }
    }
}

impl Deref for Element<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Digits { text, length } => &text[..usize::from(*length)],
        }
    }
}

impl AsRef<[u8]> for Element<'_> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// Where an element starts, or the end. A change leaves only the positions up to its own valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position(usize);

impl Position {
    pub(crate) const START: Self = Self(0);
}

/// Searches and changes take linear time, so owners keep it to some hundreds of elements.
/// `TWO_WAY` adds walking backwards, for a byte an element.
#[derive(Clone, Default)]
pub(crate) struct Packed<const TWO_WAY: bool = false> {
    /// The elements, then the rest of what the allocator would have handed out anyway.
    buffer: Box<[u8]>,
    used: u32,
    count: u16,
    /// One bit for the owner, in what would be padding.
    pub(crate) marked: bool,
}

impl<const TWO_WAY: bool> Packed<TWO_WAY> {
    #[inline]
    pub(crate) fn prefetch(&self) {
        crate::base::prefetch_start(&self.buffer[..self.used_bytes()]);
    }

    pub(crate) fn with_capacity(bytes: usize) -> Self {
        Self { buffer: vec![0; allocation_size(bytes)].into(), ..Self::default() }
    }

    /// The number of elements, and their bytes.
    #[inline]
    pub(super) fn parts(&self) -> (usize, &[u8]) {
        (self.len(), &self.buffer[..self.used_bytes()])
    }

    /// The reverse of [`parts`](Self::parts), with room to grow by `more_bytes`.
    #[inline]
    pub(super) fn from_parts(count: u8, elements: &[u8], more_bytes: usize) -> Self {
        let size = allocation_size(elements.len() + more_bytes);
        let mut buffer = Vec::with_capacity(size);
        buffer.extend_from_slice(elements);
        buffer.resize(size, 0);
        Self {
            buffer: buffer.into(),
            used: elements.len() as u32,
            count: count.into(),
            marked: false,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        usize::from(self.count)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline]
    pub(crate) fn used_bytes(&self) -> usize {
        self.used as usize
    }

    #[inline]
    pub(crate) fn heap_bytes(&self) -> usize {
        self.buffer.len()
    }

    #[inline]
    pub(crate) fn end(&self) -> Position {
        Position(self.used_bytes())
    }

    /// The element at `at`, which is not the end.
    #[inline(always)]
    pub(crate) fn get(&self, at: Position) -> Element<'_> {
        let body = &self.buffer[at.0 + 1..];
        match self.buffer[at.0] {
            tag @ SHORT..INTEGER => Element::Bytes(&body[..usize::from(tag - SHORT)]),
            LONG => Element::Bytes(read_long(body).0),
            _ => self.digits(at),
        }
    }

    #[inline(never)]
    fn digits(&self, at: Position) -> Element<'_> {
        self.integer(at).unwrap_or_default().into()
    }

    /// The element at `at`, if it is an integer.
    #[inline]
    pub(crate) fn integer(&self, at: Position) -> Option<i64> {
        match self.buffer[at.0] {
            tag @ ..SHORT => Some(tag.into()),
            tag @ INTEGER..LONG => {
                Some(read_integer(&self.buffer[at.0 + 1..][..=usize::from(tag - INTEGER)]))
            }
            SHORT..INTEGER | LONG => None,
        }
    }

    /// The position after the element at `at`.
    #[inline(always)]
    pub(crate) fn after(&self, at: Position) -> Position {
        let length = match self.buffer[at.0] {
            // Its trailer, if any, is one byte.
            tag @ SHORT..INTEGER => {
                return Position(at.0 + usize::from(tag - SHORT) + 1 + usize::from(TWO_WAY));
            }
            ..SHORT => 1,
            tag @ INTEGER..LONG => 2 + usize::from(tag - INTEGER),
            LONG => 1 + read_long(&self.buffer[at.0 + 1..]).1,
        };
        Position(at.0 + Self::with_trailer(length))
    }

    /// The position `count` elements after `at`.
    #[inline]
    pub(crate) fn skip(&self, at: Position, count: usize) -> Position {
        (0..count).fold(at, |at, _| self.after(at))
    }

    /// The position of element `index`, or the end for `len()`.
    pub(crate) fn position(&self, index: usize) -> Position {
        if TWO_WAY && index > self.len() / 2 {
            (index..self.len()).fold(self.end(), |at, _| self.back_from(at))
        } else {
            self.skip(Position::START, index)
        }
    }

    /// The first element equal to `wanted`, among the first of every `stride` elements.
    #[inline]
    pub(crate) fn find(&self, wanted: &[u8], stride: usize) -> Option<Position> {
        let wanted = Encoded::of(wanted);
        let mut at = Position::START;
        while at < self.end() {
            if wanted.starts(&self.buffer[at.0..]) {
                return Some(at);
            }
            at = self.skip(at, stride);
        }
        None
    }

    #[inline]
    pub(crate) fn iter(&self) -> Elements<'_, TWO_WAY> {
        Elements { packed: self, front: Position::START, back: self.end(), left: self.len() }
    }

    /// Twice as fast as an iterator, which has to move each element.
    #[inline]
    pub(crate) fn for_each(&self, indexes: Range<usize>, mut visit: impl FnMut(&[u8])) {
        let mut at = self.position(indexes.start);
        for _ in indexes {
            visit(&self.get(at));
            at = self.after(at);
        }
    }

    /// The elements two at a time.
    pub(crate) fn pairs(&self) -> impl Iterator<Item = (Element<'_>, Element<'_>)> {
        let mut elements = self.iter();
        std::iter::from_fn(move || Some((elements.next()?, elements.next()?)))
    }

    #[inline]
    pub(crate) fn push(&mut self, element: &[u8]) {
        self.splice(self.end(), 0, [element]);
    }

    /// Removes `count` elements from `at` on.
    pub(crate) fn remove(&mut self, at: Position, count: usize) {
        self.splice(at, count, []);
    }

    /// Puts `added` in the place of `removed` elements from `at` on.
    #[inline]
    pub(crate) fn splice<const N: usize>(
        &mut self,
        at: Position,
        removed: usize,
        added: [&[u8]; N],
    ) {
        let added = added.map(Encoded::of);
        let added_bytes: usize = added.iter().map(|one| Self::with_trailer(one.len())).sum();
        let tail = self.skip(at, removed).0..self.used_bytes();
        let used = at.0 + added_bytes + tail.len();
        if used > self.buffer.len() {
            self.reallocate(used);
        }
        if !tail.is_empty() && tail.start != at.0 + added_bytes {
            self.buffer.copy_within(tail, at.0 + added_bytes);
        }
        let mut next = at.0;
        for element in &added {
            let slot = &mut self.buffer[next..next + Self::with_trailer(element.len())];
            next += slot.len();
            element.write(slot);
        }
        self.used = u32::try_from(used).expect("owners keep a packed sequence short");
        self.count = (self.len() + N - removed) as u16;
        if removed > 0 && used.max(MIN_SHRUNK_BYTES) < self.buffer.len() / 2 {
            self.reallocate(used);
        }
    }

    /// Moves the elements from `index` on to a sequence of their own.
    pub(crate) fn split_off(&mut self, index: usize) -> Self {
        let at = self.position(index).0;
        let mut tail = Self::default();
        tail.extend_encoded(&self.buffer[at..self.used_bytes()], self.len() - index);
        (self.used, self.count) = (at as u32, index as u16);
        self.reallocate(at);
        tail
    }

    pub(crate) fn append(&mut self, other: &Self) {
        self.extend_encoded(&other.buffer[..other.used_bytes()], other.len());
    }

    fn extend_encoded(&mut self, encoded: &[u8], count: usize) {
        let (start, end) = (self.used_bytes(), self.used_bytes() + encoded.len());
        self.reallocate(end);
        self.buffer[start..end].copy_from_slice(encoded);
        (self.used, self.count) = (end as u32, self.count + count as u16);
    }

    fn reallocate(&mut self, needed: usize) {
        let size = allocation_size(needed);
        let mut buffer = Vec::from(std::mem::take(&mut self.buffer));
        buffer.reserve_exact(size.saturating_sub(buffer.len()));
        buffer.resize(size, 0);
        self.buffer = buffer.into_boxed_slice();
    }

    #[inline]
    fn with_trailer(length: usize) -> usize {
        if TWO_WAY { length + varint_bytes(length) } else { length }
    }

    #[inline]
    fn back_from(&self, at: Position) -> Position {
        let (mut length, mut read) = (0, 0);
        loop {
            let byte = self.buffer[at.0 - read - 1];
            length |= usize::from(byte & 0x7f) << (7 * read);
            read += 1;
            if byte < 0x80 {
                return Position(at.0 - read - length);
            }
        }
    }
}

/// How many little-endian bytes `value` needs.
#[inline]
pub(super) fn integer_bytes(value: i64) -> usize {
    (64 - (value ^ (value >> 63)).leading_zeros()) as usize / 8 + 1
}

#[inline]
pub(super) fn read_integer(bytes: &[u8]) -> i64 {
    let unused_bits = 64 - 8 * bytes.len();
    let unsigned = bytes.iter().rfold(0, |value, &byte| value << 8 | i64::from(byte));
    unsigned << unused_bits >> unused_bits
}

/// A long element's bytes, and how much of `body` they and their length take.
#[inline(never)]
fn read_long(body: &[u8]) -> (&[u8], usize) {
    let mut input = Reader::new(body);
    let bytes = input.counted().expect("`Encoded` wrote this element");
    (bytes, body.len() - input.rest().len())
}

/// An element on its way in: the tag with any integer or length, then any bytes.
struct Encoded<'a> {
    head: [u8; 9],
    head_bytes: usize,
    body: &'a [u8],
}

impl<'a> Encoded<'a> {
    #[inline(always)]
    fn of(element: &'a [u8]) -> Self {
        let mut head = [0; 9];
        let (head_bytes, body) = match parse_int(element) {
            Some(value @ 0..128) => {
                head[0] = value as u8;
                (1, &[][..])
            }
            Some(value) => {
                let width = integer_bytes(value);
                head[0] = INTEGER + (width - 1) as u8;
                head[1..].copy_from_slice(&value.to_le_bytes());
                (1 + width, &[][..])
            }
            None if element.len() <= MAX_SHORT_BYTES => {
                head[0] = SHORT + element.len() as u8;
                (1, element)
            }
            None => {
                head[0] = LONG;
                let length_bytes = varint_bytes(element.len());
                write_varint(element.len(), head[1..=length_bytes].iter_mut());
                (1 + length_bytes, element)
            }
        };
        Self { head, head_bytes, body }
    }

    #[inline]
    fn len(&self) -> usize {
        self.head_bytes + self.body.len()
    }

    /// Whether `encoded` starts with this element.
    #[inline]
    fn starts(&self, encoded: &[u8]) -> bool {
        // Neighbours tend to share a prefix, so the last byte tells most of them apart.
        let last = self.body.last().unwrap_or(&self.head[self.head_bytes - 1]);
        encoded[0] == self.head[0]
            && encoded.get(self.len() - 1) == Some(last)
            && (1..self.head_bytes).all(|at| encoded[at] == self.head[at])
            && same_bytes(&encoded[self.head_bytes..self.len()], self.body)
    }

    /// Fills `slot`, giving what the element leaves of it to the trailer.
    #[inline]
    fn write(&self, slot: &mut [u8]) {
        let (element, trailer) = slot.split_at_mut(self.len());
        let (head, body) = element.split_at_mut(self.head_bytes);
        head.iter_mut().zip(self.head).for_each(|(slot, byte)| *slot = byte);
        body.copy_from_slice(self.body);
        write_varint(self.len(), trailer.iter_mut().rev());
    }
}

#[inline]
fn write_varint<'a>(mut value: usize, slots: impl Iterator<Item = &'a mut u8>) {
    for slot in slots {
        *slot = if value < 0x80 { value as u8 } else { value as u8 | 0x80 };
        value >>= 7;
    }
}

/// The elements of a [`Packed`]. `nth` skips without decoding.
#[derive(Clone)]
pub(crate) struct Elements<'a, const TWO_WAY: bool = false> {
    packed: &'a Packed<TWO_WAY>,
    front: Position,
    back: Position,
    left: usize,
}

impl<'a, const TWO_WAY: bool> Iterator for Elements<'a, TWO_WAY> {
    type Item = Element<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Element<'a>> {
        self.left = self.left.checked_sub(1)?;
        let after = self.packed.after(self.front);
        Some(self.packed.get(std::mem::replace(&mut self.front, after)))
    }

    fn nth(&mut self, skipped: usize) -> Option<Element<'a>> {
        let skipped = skipped.min(self.left);
        self.front = self.packed.skip(self.front, skipped);
        self.left -= skipped;
        self.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl<const TWO_WAY: bool> ExactSizeIterator for Elements<'_, TWO_WAY> {}

impl DoubleEndedIterator for Elements<'_, true> {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        self.back = self.packed.back_from(self.back);
        Some(self.packed.get(self.back))
    }
}

/// Appends the number of `elements`, then each with its length: how collections are stored.
pub(crate) fn encode_elements<'a>(
    out: &mut Vec<u8>,
    count: usize,
    elements: impl Iterator<Item = Element<'a>>,
) {
    out.varint(count as u64);
    elements.for_each(|element| out.counted(&element));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::testing::{element, seeded};

    fn follows_a_vector<const TWO_WAY: bool>(check: impl Fn(&Packed<TWO_WAY>, &[Vec<u8>])) {
        let mut random = seeded();
        let (mut packed, mut model) = (Packed::<TWO_WAY>::default(), Vec::<Vec<u8>>::new());
        for _ in 0..1500 {
            let index = random.usize(..=model.len());
            let removed = random.usize(..=(model.len() - index).min(4));
            let added = [element(&mut random), element(&mut random)];
            packed.splice(packed.position(index), removed, [&added[0], &added[1]]);
            model.splice(index..index + removed, added);
            let tail = packed.split_off(index);
            packed.append(&tail);

            assert!(packed.iter().map(|element| element.to_vec()).eq(model.iter().cloned()));
            let wanted = element(&mut random);
            let found = model.iter().position(|element| *element == wanted);
            assert_eq!(packed.find(&wanted, 1), found.map(|index| packed.position(index)));
            check(&packed, &model);
        }
    }

    #[test]
    fn one_way_follows_a_vector() {
        follows_a_vector::<false>(|packed, model| assert_eq!(packed.len(), model.len()));
    }

    #[test]
    fn two_way_follows_a_vector() {
        follows_a_vector::<true>(|packed, model| {
            assert!(packed.iter().rev().map(|one| one.to_vec()).eq(model.iter().rev().cloned()));
        });
    }
}
