//! Lists: one packed chunk while short, then a queue of them.
//!
//! Stored: a varint count, then each element, counted.

use std::{collections::VecDeque, ops::Range};

use super::{
    Depth, Element, Object, Operand, Operation, Patch,
    packed::{Packed, Position, encode_elements},
};
use crate::base::codec::{Corrupt, Reader};

const PUSH_LEFT: u8 = 0;
const PUSH_RIGHT: u8 = 1;
const POP_LEFT: u8 = 2;
const POP_RIGHT: u8 = 3;
const SET: u8 = 4;
const INSERT: u8 = 5;
const REMOVE: u8 = 6;

/// A longer element has a chunk to itself.
const CHUNK_BYTES: usize = 4096;
/// The most that packing adds to an element that shares its chunk.
const ELEMENT_OVERHEAD_BYTES: usize = 5;
/// Up to here Redis calls a list a listpack.
const LISTPACK_BYTES: usize = 8192;

const IMPOSSIBLE: Corrupt = Corrupt("a list has an impossible patch");

type Chunk = Packed<true>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Left,
    Right,
}

#[derive(Clone)]
pub(crate) struct List(Form);

#[derive(Clone)]
enum Form {
    One(Chunk),
    Many(Box<Chunks>),
}

/// Between changes there are at least two, and none is empty.
#[derive(Clone)]
struct Chunks {
    queue: VecDeque<Chunk>,
    elements: usize,
    heap_bytes: usize,
}

impl Default for List {
    fn default() -> Self {
        Self(Form::One(Chunk::default()))
    }
}

impl List {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match &self.0 {
            Form::One(chunk) => chunk.len(),
            Form::Many(chunks) => chunks.elements,
        }
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = Element<'_>> {
        (0..self.chunk_count()).flat_map(|chunk| self.chunk(chunk).iter())
    }

    /// Visits the elements at the indexes in `range`, which lies within the list.
    #[inline]
    pub(crate) fn for_each(&self, range: Range<usize>, mut visit: impl FnMut(&[u8])) {
        let ((mut chunk, mut start), mut left) = (self.locate(range.start), range.len());
        while left > 0 {
            let end = self.chunk(chunk).len().min(start + left);
            self.chunk(chunk).for_each(start..end, &mut visit);
            (left, chunk, start) = (left - (end - start), chunk + 1, 0);
        }
    }

    /// The element at `index`, which is within the list.
    #[inline]
    pub(crate) fn at(&self, index: usize) -> Element<'_> {
        let (chunk, offset) = self.locate(index);
        self.chunk(chunk).get(self.chunk(chunk).position(offset))
    }

    /// The first or last element of a list that has any.
    #[inline]
    pub(crate) fn at_end(&self, end: End) -> Element<'_> {
        self.at(if end == End::Left { 0 } else { self.len() - 1 })
    }

    #[inline]
    pub(crate) fn push(&mut self, end: End, element: &[u8], patch: &mut Patch<'_>) {
        let (index, code) =
            if end == End::Left { (0, PUSH_LEFT) } else { (self.len(), PUSH_RIGHT) };
        self.insert_at(index, element);
        patch.record(code, [Operand::Bytes(element)]);
    }

    /// Drops `count` elements, or all there are.
    #[inline]
    pub(crate) fn discard(&mut self, end: End, count: usize, patch: &mut Patch<'_>) {
        let count = count.min(self.len());
        let mut left = count;
        while left > 0 {
            let index = if end == End::Left { 0 } else { self.chunk_count() - 1 };
            left -= self.edit(index, |chunk| {
                let dropped = left.min(chunk.len());
                if dropped == chunk.len() {
                    *chunk = Chunk::default();
                } else {
                    let first = if end == End::Left { 0 } else { chunk.len() - dropped };
                    chunk.remove(chunk.position(first), dropped);
                }
                dropped
            });
            if self.chunk(index).is_empty() {
                self.take_chunk(index);
            }
        }
        if count > 0 {
            let code = if end == End::Left { POP_LEFT } else { POP_RIGHT };
            patch.record(code, [Operand::Int(count as i64)]);
        }
    }

    /// Replaces the element at `index`, which is within the list.
    pub(crate) fn set(&mut self, index: usize, element: &[u8], patch: &mut Patch<'_>) {
        let (chunk, offset) = self.locate(index);
        if has_room(self.chunk(chunk), element) {
            self.edit(chunk, |chunk| chunk.splice(chunk.position(offset), 1, [element]));
        } else {
            self.edit(chunk, |chunk| chunk.remove(chunk.position(offset), 1));
            self.insert_in(chunk, offset, element);
        }
        patch.record(SET, [Operand::Int(index as i64), Operand::Bytes(element)]);
    }

    /// Puts `element` on one `side` of the first `pivot`. Says whether there was one.
    pub(crate) fn insert(
        &mut self,
        side: End,
        pivot: &[u8],
        element: &[u8],
        patch: &mut Patch<'_>,
    ) -> bool {
        let Some(index) = self.iter().position(|other| *other == *pivot) else { return false };
        self.insert_at(index + usize::from(side == End::Right), element);
        let side: &[u8] = if side == End::Left { b"BEFORE" } else { b"AFTER" };
        patch.record(INSERT, [side, pivot, element].map(Operand::Bytes));
        true
    }

    /// Removes the first `limit` copies of `element`, counting `from` one end. Says how many went.
    pub(crate) fn remove(
        &mut self,
        from: End,
        limit: usize,
        element: &[u8],
        patch: &mut Patch<'_>,
    ) -> usize {
        let (count, mut removed) = (self.chunk_count(), 0);
        let mut touched = Vec::new();
        for step in 0..count {
            let index = if from == End::Left { step } else { count - 1 - step };
            if removed == limit {
                break;
            }
            if self.chunk(index).find(element, 1).is_some() {
                removed +=
                    self.edit(index, |chunk| remove_from(chunk, from, limit - removed, element));
                touched.push(index);
            }
        }
        match touched[..] {
            [] => return 0,
            [only] => self.tidy(only),
            _ => self.tidy_all(),
        }
        let signed = if from == End::Left { removed as i64 } else { -(removed as i64) };
        patch.record(REMOVE, [Operand::Int(signed), Operand::Bytes(element)]);
        removed
    }

    #[inline]
    fn chunk_count(&self) -> usize {
        if let Form::Many(chunks) = &self.0 { chunks.queue.len() } else { 1 }
    }

    #[inline]
    fn chunk(&self, index: usize) -> &Chunk {
        match &self.0 {
            Form::One(chunk) => chunk,
            Form::Many(chunks) => &chunks.queue[index],
        }
    }

    /// The chunk and the offset in it of element `index`, or of the end for `len()`.
    #[inline]
    fn locate(&self, index: usize) -> (usize, usize) {
        let Form::Many(chunks) = &self.0 else { return (0, index) };
        if index < chunks.elements / 2 {
            let (mut chunk, mut offset) = (0, index);
            while offset >= chunks.queue[chunk].len() {
                offset -= chunks.queue[chunk].len();
                chunk += 1;
            }
            return (chunk, offset);
        }
        let (mut chunk, mut start) = (chunks.queue.len(), chunks.elements);
        loop {
            chunk -= 1;
            start -= chunks.queue[chunk].len();
            if start <= index {
                return (chunk, index - start);
            }
        }
    }

    #[inline]
    fn edit<R>(&mut self, index: usize, change: impl FnOnce(&mut Chunk) -> R) -> R {
        let chunks = match &mut self.0 {
            Form::One(chunk) => return change(chunk),
            Form::Many(chunks) => &mut **chunks,
        };
        let chunk = &mut chunks.queue[index];
        chunks.elements -= chunk.len();
        chunks.heap_bytes -= chunk.heap_bytes();
        let outcome = change(chunk);
        chunks.elements += chunk.len();
        chunks.heap_bytes += chunk.heap_bytes();
        outcome
    }

    fn add_chunk(&mut self, index: usize, chunk: Chunk) {
        if let Form::One(only) = &mut self.0 {
            let (elements, heap_bytes) = (only.len(), only.heap_bytes());
            let queue = [std::mem::take(only)].into();
            self.0 = Form::Many(Box::new(Chunks { queue, elements, heap_bytes }));
        }
        if let Form::Many(chunks) = &mut self.0 {
            chunks.elements += chunk.len();
            chunks.heap_bytes += chunk.heap_bytes();
            chunks.queue.insert(index, chunk);
        }
    }

    fn take_chunk(&mut self, index: usize) -> Chunk {
        let chunk = self.edit(index, std::mem::take);
        if let Form::Many(chunks) = &mut self.0 {
            chunks.queue.remove(index);
            if chunks.queue.len() == 1 {
                self.0 = Form::One(std::mem::take(&mut chunks.queue[0]));
            } else if chunks.queue.len() < chunks.queue.capacity() / 4 {
                chunks.queue.shrink_to(chunks.queue.len() * 2);
            }
        }
        chunk
    }

    #[inline]
    fn insert_at(&mut self, index: usize, element: &[u8]) {
        let (chunk, offset) = self.locate(index);
        self.insert_in(chunk, offset, element);
    }

    #[inline]
    fn insert_in(&mut self, index: usize, offset: usize, element: &[u8]) {
        if has_room(self.chunk(index), element) {
            self.edit(index, |chunk| chunk.splice(chunk.position(offset), 0, [element]));
        } else {
            self.insert_in_new_chunk(index, offset, element);
        }
    }

    #[cold]
    fn insert_in_new_chunk(&mut self, index: usize, offset: usize, element: &[u8]) {
        if (1..self.chunk(index).len()).contains(&offset) {
            let tail = self.edit(index, |chunk| chunk.split_off(offset));
            self.add_chunk(index + 1, tail);
        }
        let place = index + usize::from(offset > 0);
        let is_inner = (1..self.chunk_count()).contains(&place);
        // A long list that grows at an end will fill the chunk, so spare it the steps.
        let will_fill = !is_inner && self.chunk_count() > 4 && element.len() < CHUNK_BYTES / 4;
        let mut chunk = Chunk::with_capacity(if will_fill { CHUNK_BYTES } else { 0 });
        chunk.push(element);
        self.add_chunk(place, chunk);
        if is_inner {
            self.tidy(place + 1);
            self.tidy(place - 1);
        }
    }

    /// Joins a chunk with those of its neighbours that fit.
    fn tidy(&mut self, index: usize) {
        for later in [index + 1, index] {
            if (1..self.chunk_count()).contains(&later)
                && can_join(self.chunk(later - 1), self.chunk(later))
            {
                let tail = self.take_chunk(later);
                self.edit(later - 1, |chunk| join(chunk, tail));
            }
        }
    }

    fn tidy_all(&mut self) {
        let Form::Many(chunks) = &mut self.0 else { return };
        let queue = std::mem::take(&mut chunks.queue);
        *self = Self::default();
        for chunk in queue {
            let count = self.chunk_count();
            if can_join(self.chunk(count - 1), &chunk) {
                self.edit(count - 1, |last| join(last, chunk));
            } else {
                self.add_chunk(count, chunk);
            }
        }
    }
}

#[inline]
fn has_room(chunk: &Chunk, element: &[u8]) -> bool {
    chunk.is_empty() || chunk.used_bytes() + element.len() + ELEMENT_OVERHEAD_BYTES <= CHUNK_BYTES
}

fn can_join(head: &Chunk, tail: &Chunk) -> bool {
    head.is_empty() || tail.is_empty() || head.used_bytes() + tail.used_bytes() <= CHUNK_BYTES
}

fn join(head: &mut Chunk, tail: Chunk) {
    if head.is_empty() {
        *head = tail;
    } else if !tail.is_empty() {
        head.append(&tail);
    }
}

fn remove_from(chunk: &mut Chunk, from: End, limit: usize, element: &[u8]) -> usize {
    let mut spared = match from {
        End::Left => 0,
        End::Right => {
            chunk.iter().filter(|other| **other == *element).count().saturating_sub(limit)
        }
    };
    let (mut at, mut removed) = (Position::START, 0);
    while at < chunk.end() && removed < limit {
        let is_copy = *chunk.get(at) == *element;
        if is_copy && spared == 0 {
            chunk.remove(at, 1);
            removed += 1;
        } else {
            spared -= usize::from(is_copy);
            at = chunk.after(at);
        }
    }
    removed
}

impl Object for List {
    const TYPE_NAME: &'static str = "list";
    const OPERATIONS: &'static [&'static str] =
        &["LPUSH", "RPUSH", "LPOP", "RPOP", "LSET", "LINSERT", "LREM"];

    fn encode(&self, out: &mut Vec<u8>) {
        encode_elements(out, self.len(), self.iter());
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let mut list = Self::default();
        for _ in 0..input.count()? {
            list.insert_at(list.len(), input.counted()?);
        }
        Ok(list)
    }

    fn replay(&mut self, Operation { code, mut operands }: Operation<'_>) -> Result<(), Corrupt> {
        let patch = &mut Patch::discarding();
        let left_if = |is_left| if is_left { End::Left } else { End::Right };
        match code {
            PUSH_LEFT | PUSH_RIGHT => {
                self.push(left_if(code == PUSH_LEFT), operands.bytes()?, patch)
            }
            POP_LEFT | POP_RIGHT => self.discard(left_if(code == POP_LEFT), operands.int()?, patch),
            SET => match operands.int()? {
                index if index < self.len() => self.set(index, operands.bytes()?, patch),
                _ => return Err(IMPOSSIBLE),
            },
            INSERT => {
                let side = left_if(operands.bytes()? == b"BEFORE");
                self.insert(side, operands.bytes()?, operands.bytes()?, patch);
            }
            REMOVE => {
                let count: isize = operands.int()?;
                self.remove(left_if(count > 0), count.unsigned_abs(), operands.bytes()?, patch);
            }
            _ => return Err(IMPOSSIBLE),
        }
        Ok(())
    }

    fn prefetch(&self, _: &[u8], _: Depth) -> bool {
        if let Form::One(packed) = &self.0 {
            packed.prefetch();
        }
        false
    }

    #[inline]
    fn heap_bytes(&self) -> usize {
        match &self.0 {
            Form::One(chunk) => chunk.heap_bytes(),
            Form::Many(chunks) => {
                size_of::<Chunks>()
                    + chunks.queue.capacity() * size_of::<Chunk>()
                    + chunks.heap_bytes
            }
        }
    }

    #[inline]
    fn ends_key(&self) -> bool {
        self.len() == 0
    }

    fn encoding(&self) -> &'static str {
        let mut sizes = (0..self.chunk_count()).map(|chunk| self.chunk(chunk).used_bytes());
        let room = sizes.try_fold(LISTPACK_BYTES, usize::checked_sub);
        if room.is_some() { "listpack" } else { "quicklist" }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::testing::{check_changes, element};

    #[test]
    fn follows_a_vector_and_stays_compact() {
        let mut model = Vec::<Vec<u8>>::new();
        let list = check_changes(5000, |list: &mut List, random, patch| {
            let item = if random.u8(..40) == 0 { vec![b'x'; 5000] } else { element(random) };
            let end = random.choice([End::Left, End::Right]).unwrap();
            let index = random.usize(..model.len().max(1));
            // The model is turned so that `end` is its left.
            let turn = |model: &mut Vec<_>| (end == End::Right).then(|| model.reverse());
            match random.u8(..16) {
                0 => {
                    let count = random.usize(..6);
                    list.discard(end, count, patch);
                    turn(&mut model);
                    model.drain(..count.min(model.len()));
                    turn(&mut model);
                }
                1 => {
                    let limit = random.usize(1..6);
                    turn(&mut model);
                    let removed = model.extract_if(.., |other| *other == item).take(limit).count();
                    turn(&mut model);
                    assert_eq!(list.remove(end, limit, &item, patch), removed);
                }
                2..5 if !model.is_empty() => {
                    list.set(index, &item, patch);
                    model[index] = item;
                }
                5..8 if !model.is_empty() => {
                    assert!(list.insert(end, &model[index], &item, patch));
                    let first = model.iter().position(|other| *other == model[index]).unwrap();
                    model.insert(first + usize::from(end == End::Right), item);
                }
                _ => {
                    list.push(end, &item, patch);
                    model.insert(if end == End::Left { 0 } else { model.len() }, item);
                }
            }
            let window = index.min(model.len())..(index + 3).min(model.len());
            let mut seen = Vec::new();
            list.for_each(window.clone(), |element| seen.push(element.to_vec()));
            assert_eq!(seen, model[window]);
        });
        assert!(list.iter().rev().map(|one| one.to_vec()).eq(model.iter().rev().cloned()));
        assert!(list.heap_bytes() < model.concat().len() * 3 / 2);
    }
}
