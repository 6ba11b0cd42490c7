//! A very long string that is edited in parts, such as a bitmap or a log, as a tree of pages.
//!
//! A string that is only ever set and read whole stays in one buffer, which its readers share.
//!
//! Stored: the tree, whose items are bytes. A page is its bytes, counted, and a fence its offset.

use std::{
    borrow::Cow,
    ops::{ControlFlow, Range},
};

use super::{
    LongString, Object, Operation, Patch, Trees,
    paging::{After, PAGE_BYTES, Page, Pages, Tree},
    string::{MAX_BYTES, SET_RANGE},
};
use crate::base::codec::{Corrupt, Reader, Write};

#[derive(Clone, Default)]
pub(crate) struct Rope(Box<Tree<Piece>>);

/// All but the last are full.
#[derive(Clone, Default)]
struct Piece(Vec<u8>);

impl Page for Piece {
    type Fence = u64;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn heap_bytes(&self) -> usize {
        self.0.capacity()
    }

    /// A string never shrinks.
    fn weight(&self) -> usize {
        PAGE_BYTES
    }

    fn join(&mut self, _: &Self) {
        unreachable!("no piece is light");
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.counted(&self.0);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        Ok(Self(input.counted()?.to_vec()))
    }
}

#[inline(always)]
fn piece_of(offset: usize) -> After<impl Fn(&u64) -> bool> {
    After(move |fence: &u64| *fence <= offset as u64)
}

impl Rope {
    pub(crate) fn copy_of(text: &[u8]) -> Self {
        let mut rope = Self::default();
        rope.append(text);
        rope
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Overwrites from `offset` on, first padding a shorter string with zeros.
    pub(crate) fn write_at(&mut self, offset: usize, bytes: &[u8], patch: &mut Patch<'_>) {
        let (end, len) = (offset + bytes.len(), self.len());
        if !self.0.is_whole() && offset / PAGE_BYTES < end / PAGE_BYTES {
            // So that it does not fault half-way.
            self.0.pages(offset.min(len)..end.min(len)).for_each(drop);
        }
        while self.len() < offset {
            self.append(&[0; PAGE_BYTES][..PAGE_BYTES.min(offset - self.len())]);
        }
        let (mut at, mut rest) = (offset, bytes);
        while at < len && !rest.is_empty() {
            let count = rest.len().min(len - at).min(PAGE_BYTES - at % PAGE_BYTES);
            self.0.edit(piece_of(at), |piece, _, _| {
                piece.0[at % PAGE_BYTES..][..count].copy_from_slice(&rest[..count]);
            });
            (at, rest) = (at + count, &rest[count..]);
        }
        self.append(rest);
        LongString::record_write(offset, bytes, patch);
    }

    fn append(&mut self, mut rest: &[u8]) {
        while !rest.is_empty() {
            let len = self.len();
            let (part, later) = rest.split_at(rest.len().min(PAGE_BYTES - len % PAGE_BYTES));
            self.0.edit(piece_of(len), |last, _, edit| {
                let piece = match last.len() {
                    PAGE_BYTES => &mut edit.next.insert((len as u64, Piece::default())).1,
                    _ => last,
                };
                piece.0.reserve_exact(PAGE_BYTES - piece.len());
                piece.0.extend_from_slice(part);
            });
            rest = later;
        }
    }
}

/// A string of either form, for commands that read a part of it.
#[derive(Clone, Copy)]
pub(crate) enum Text<'a> {
    Flat(&'a [u8]),
    Rope(&'a Rope),
}

impl Default for Text<'_> {
    fn default() -> Self {
        Self::Flat(&[])
    }
}

impl<'a> Text<'a> {
    #[inline]
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Flat(text) => text.len(),
            Self::Rope(rope) => rope.len(),
        }
    }

    #[inline]
    pub(crate) fn byte(self, at: usize) -> Option<u8> {
        self.part(at..at + 1).first().copied()
    }

    /// As much of `range` as it has.
    #[inline]
    pub(crate) fn part(self, range: Range<usize>) -> Cow<'a, [u8]> {
        let range = range.start..range.end.min(self.len());
        let in_piece = range.start % PAGE_BYTES;
        match self {
            _ if range.is_empty() => Cow::Borrowed(&[]),
            Self::Flat(text) => Cow::Borrowed(&text[range]),
            Self::Rope(rope) if in_piece + range.len() <= PAGE_BYTES => {
                Cow::Borrowed(&rope.0.page(&mut piece_of(range.start)).0[in_piece..][..range.len()])
            }
            Self::Rope(_) => {
                let mut part = Vec::with_capacity(range.len());
                self.for_each(range, |_, piece| part.extend_from_slice(piece));
                Cow::Owned(part)
            }
        }
    }

    /// Visits `range`, which lies within it, in pieces that each come with their offset.
    #[inline]
    pub(crate) fn try_for_each<B>(
        self,
        range: Range<usize>,
        mut visit: impl FnMut(usize, &[u8]) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        let mut offset = range.start;
        match self {
            Self::Flat(text) => visit(offset, &text[range]),
            Self::Rope(rope) => rope.0.walk(range, false, |piece, part| {
                offset += part.len();
                visit(offset - part.len(), &piece.0[part])
            }),
        }
    }

    #[inline]
    pub(crate) fn for_each(self, range: Range<usize>, mut visit: impl FnMut(usize, &[u8])) {
        let _ = self.try_for_each(range, |offset, piece| {
            visit(offset, piece);
            ControlFlow::<()>::Continue(())
        });
    }
}

impl Object for Rope {
    const TYPE_NAME: &'static str = LongString::TYPE_NAME;
    const OPERATIONS: &'static [&'static str] = LongString::OPERATIONS;

    fn encode(&self, out: &mut Vec<u8>) {
        self.0.encode(out);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        Ok(Self(Box::new(Tree::decode(input)?)))
    }

    fn replay(&mut self, Operation { code, mut operands }: Operation<'_>) -> Result<(), Corrupt> {
        let (offset, bytes) = (operands.int::<usize>()?, operands.bytes()?);
        if code != SET_RANGE || offset.saturating_add(bytes.len()) > MAX_BYTES {
            return Err(Corrupt("a string has an impossible patch"));
        }
        self.write_at(offset, bytes, &mut Patch::discarding());
        Ok(())
    }

    fn heap_bytes(&self) -> usize {
        size_of::<Tree<Piece>>() + self.0.heap_bytes()
    }

    fn ends_key(&self) -> bool {
        false
    }

    fn encoding(&self) -> &'static str {
        "raw"
    }

    fn trees(&self) -> Trees<&dyn Pages> {
        [Some(&*self.0), None]
    }

    fn trees_mut(&mut self) -> Trees<&mut dyn Pages> {
        [Some(&mut *self.0), None]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::testing::check_changes;

    #[test]
    fn follows_a_vector() {
        let mut model = Vec::new();
        let rope = check_changes(600, |rope: &mut Rope, random, patch| {
            let mut place = || match random.usize(..model.len() + 5000) {
                at if at.is_multiple_of(3) => at.next_multiple_of(PAGE_BYTES),
                at => at,
            };
            let (offset, start) = (place(), place());
            let length = random.choice([1, 9, PAGE_BYTES, 10_000]).unwrap();
            let bytes = vec![random.u8(1..); length];
            rope.write_at(offset, &bytes, patch);
            model.resize(model.len().max(offset + length), 0);
            model[offset..][..length].copy_from_slice(&bytes);
            let range = start..start + length;
            assert!(Text::Rope(rope).part(range.clone()) == Text::Flat(&model).part(range));
        });
        assert!(*Text::Rope(&rope).part(0..usize::MAX) == *model);
    }
}
