//! Lists: one packed page while short, then a tree of them.
//!
//! Stored: a varint count, then each element, counted. A paged list has a count of 0 and its tree,
//! whose pages are their packed size and then the same.

use std::ops::{ControlFlow, Range};

use super::{
    Element, Object, Operand, Operation, Patch, Trees,
    packed::{Packed, Position, encode_elements},
    paging::{Edit, PAGE_BYTES, Page, Pages, Rank, Tree},
};
use crate::base::codec::{Corrupt, Reader, Write};

const PUSH_LEFT: u8 = 0;
const PUSH_RIGHT: u8 = 1;
const POP_LEFT: u8 = 2;
const POP_RIGHT: u8 = 3;
const SET: u8 = 4;
const INSERT: u8 = 5;
const REMOVE: u8 = 6;

/// The most that packing adds to an element that shares its page.
const ELEMENT_OVERHEAD_BYTES: usize = 5;
/// Up to here Redis calls a list a listpack.
const LISTPACK_BYTES: usize = 8192;

const IMPOSSIBLE: Corrupt = Corrupt("a list has an impossible patch");

/// An element that is longer than a page has one to itself.
type Elements = Packed<true>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Left,
    Right,
}

#[derive(Clone)]
pub(crate) struct List(Form);

#[derive(Clone)]
enum Form {
    One(Elements),
    Many(Box<Tree<Elements>>),
}

impl Default for List {
    fn default() -> Self {
        Self(Form::One(Elements::default()))
    }
}

impl List {
    #[inline]
    pub(super) fn packed(&self) -> Option<&Elements> {
        if let Form::One(page) = &self.0 { Some(page) } else { None }
    }

    #[inline]
    pub(super) fn from_packed(page: Elements) -> Self {
        Self(Form::One(page))
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match &self.0 {
            Form::One(page) => page.len(),
            Form::Many(tree) => tree.len(),
        }
    }

    /// Visits the elements at the indexes in `range`, which lies within the list.
    #[inline]
    pub(crate) fn for_each(&self, range: Range<usize>, mut visit: impl FnMut(&[u8])) {
        let _ = self.walk(range, End::Left, |page, indexes| {
            page.for_each(indexes, &mut visit);
            ControlFlow::<()>::Continue(())
        });
    }

    /// Visits up to `count` elements, `from` one end towards the other.
    #[inline]
    pub(crate) fn try_for_each<B>(
        &self,
        from: End,
        count: usize,
        mut visit: impl FnMut(&[u8]) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        self.walk(self.at_most(from, count), from, |page, indexes| match from {
            End::Left => page.iter().take(indexes.len()).try_for_each(|it| visit(&it)),
            End::Right => page.iter().rev().take(indexes.len()).try_for_each(|it| visit(&it)),
        })
    }

    /// The element at `index`, which is within the list.
    #[inline]
    pub(crate) fn at(&self, index: usize) -> Element<'_> {
        let (page, offset) = match &self.0 {
            Form::One(page) => (page, index),
            Form::Many(tree) => tree.page_at(index),
        };
        page.get(page.position(offset))
    }

    /// The first or last element of a list that has any.
    #[inline]
    pub(crate) fn at_end(&self, end: End) -> Element<'_> {
        self.at(self.at_most(end, 1).start)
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
        let range = self.at_most(end, count);
        let count = range.len();
        if count > 0 {
            self.remove_range(range);
            let code = if end == End::Left { POP_LEFT } else { POP_RIGHT };
            patch.record(code, [Operand::Int(count as i64)]);
        }
    }

    /// Replaces the element at `index`, which is within the list.
    pub(crate) fn set(&mut self, index: usize, element: &[u8], patch: &mut Patch<'_>) {
        let is_replaced = self.edit(index, |page, offset, _| {
            let fits = page.len() == 1 || has_room(page, element);
            fits.then(|| page.splice(page.position(offset), 1, [element])).is_some()
        });
        if !is_replaced {
            self.insert_at(index, element);
            self.remove_range(index + 1..index + 2);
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
        let mut index = 0;
        let search = self.try_for_each(End::Left, usize::MAX, |other| {
            index += usize::from(other != pivot);
            if other == pivot { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        if search.is_continue() {
            return false;
        }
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
        // So many elements at that end are known to stay.
        let (mut passed, mut removed) = (0, 0);
        while removed < limit {
            let len = self.len();
            let rest = if from == End::Left { passed..len } else { 0..len - passed };
            let search = self.walk(rest, from, |page, indexes| {
                if page.find(element, 1).is_some() {
                    return ControlFlow::Break(indexes.len());
                }
                passed += indexes.len();
                ControlFlow::Continue(())
            });
            let ControlFlow::Break(searched) = search else { break };
            let index = if from == End::Left { passed } else { len - passed - 1 };
            let count =
                self.edit(index, |page, _, _| remove_from(page, from, limit - removed, element));
            (passed, removed) = (passed + searched - count, removed + count);
        }
        if removed > 0 {
            self.tidy();
            let signed = if from == End::Left { removed as i64 } else { -(removed as i64) };
            patch.record(REMOVE, [Operand::Int(signed), Operand::Bytes(element)]);
        }
        removed
    }

    /// The indexes of up to `count` elements at one end.
    #[inline]
    fn at_most(&self, end: End, count: usize) -> Range<usize> {
        let len = self.len();
        if end == End::Left { 0..count.min(len) } else { len.saturating_sub(count)..len }
    }

    #[inline]
    fn walk<B>(
        &self,
        range: Range<usize>,
        from: End,
        mut visit: impl FnMut(&Elements, Range<usize>) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        match &self.0 {
            _ if range.is_empty() => ControlFlow::Continue(()),
            Form::One(page) => visit(page, range),
            Form::Many(tree) => tree.walk(range, from == End::Right, visit),
        }
    }

    /// Changes the page that has `index`. Only in a tree may that add a page.
    #[inline(always)]
    fn edit<R>(
        &mut self,
        index: usize,
        change: impl FnOnce(&mut Elements, usize, &mut Edit<Elements>) -> R,
    ) -> R {
        match &mut self.0 {
            Form::One(page) => change(page, index, &mut Edit { is_unchanged: false, next: None }),
            Form::Many(tree) => tree.edit(Rank(index), |page, at, edit| change(page, at.0, edit)),
        }
    }

    #[inline]
    fn remove_range(&mut self, range: Range<usize>) {
        let remove = |page: &mut Elements, range: Range<usize>| match range.len() {
            count if count == page.len() => *page = Elements::default(),
            count => page.remove(page.position(range.start), count),
        };
        match &mut self.0 {
            Form::One(page) => return remove(page, range),
            Form::Many(tree) if range.len() == 1 => {
                tree.edit(Rank(range.start), |page, at, _| remove(page, at.0..at.0 + 1));
            }
            Form::Many(tree) => tree.cut(range, remove),
        }
        self.tidy();
    }

    #[inline]
    fn tidy(&mut self) {
        if let Form::Many(tree) = &mut self.0
            && let Some(page) = tree.take_only_page()
        {
            self.0 = Form::One(page);
        }
    }

    #[inline]
    fn insert_at(&mut self, index: usize, element: &[u8]) {
        let is_inserted = self.edit(index, |page, offset, edit| {
            edit.is_unchanged = !has_room(page, element);
            if !edit.is_unchanged {
                page.splice(page.position(offset), 0, [element]);
            }
            !edit.is_unchanged
        });
        if !is_inserted {
            self.insert_with_new_page(index, element);
        }
    }

    #[cold]
    fn insert_with_new_page(&mut self, index: usize, element: &[u8]) {
        if let Form::One(page) = &mut self.0 {
            self.0 = Form::Many(Box::new(Tree::of(std::mem::take(page))));
        }
        let (is_short, is_at_end) =
            (element.len() < PAGE_BYTES / 4, index.is_multiple_of(self.len()));
        // A long list that grows at an end will fill the page, so spare it the steps.
        let will_fill =
            is_short && is_at_end && matches!(&self.0, Form::Many(tree) if tree.page_count() > 4);
        let is_inserted = self.edit(index, |page, offset, edit| {
            let is_at_edge = offset.is_multiple_of(page.len());
            if !is_at_edge || (is_short && !is_at_end && page.len() > 1) {
                let kept = if is_short { page.len() / 2 } else { offset };
                edit.next = Some(((), page.split_off(kept)));
                return false;
            }
            let mut new = Elements::with_capacity(if will_fill { PAGE_BYTES } else { 0 });
            new.push(element);
            edit.next = Some(((), if offset == 0 { std::mem::replace(page, new) } else { new }));
            true
        });
        if !is_inserted {
            self.insert_at(index, element);
        }
    }
}

#[inline]
fn has_room(page: &Elements, element: &[u8]) -> bool {
    page.is_empty() || page.used_bytes() + element.len() + ELEMENT_OVERHEAD_BYTES <= PAGE_BYTES
}

impl Page for Elements {
    type Fence = ();

    #[inline(always)]
    fn len(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn heap_bytes(&self) -> usize {
        self.heap_bytes()
    }

    #[inline(always)]
    fn weight(&self) -> usize {
        self.used_bytes()
    }

    fn join(&mut self, next: &Self) {
        self.append(next);
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.varint(self.used_bytes() as u64);
        encode_elements(out, self.len(), self.iter());
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let (bytes, count) = (input.narrow::<usize>()?, input.count()?);
        if count > PAGE_BYTES {
            return Err(Corrupt("a list has an overfull page"));
        }
        let mut page = Self::with_capacity(bytes.min(PAGE_BYTES));
        for _ in 0..count {
            page.push(input.counted()?);
        }
        Ok(page)
    }
}

fn remove_from(page: &mut Elements, from: End, limit: usize, element: &[u8]) -> usize {
    let mut spared = match from {
        End::Left => 0,
        End::Right => page.iter().filter(|other| **other == *element).count().saturating_sub(limit),
    };
    let (mut at, mut removed) = (Position::START, 0);
    while at < page.end() && removed < limit {
        let is_copy = *page.get(at) == *element;
        if is_copy && spared == 0 {
            page.remove(at, 1);
            removed += 1;
        } else {
            spared -= usize::from(is_copy);
            at = page.after(at);
        }
    }
    removed
}

impl Object for List {
    const TYPE_NAME: &'static str = "list";
    const OPERATIONS: &'static [&'static str] =
        &["LPUSH", "RPUSH", "LPOP", "RPOP", "LSET", "LINSERT", "LREM"];

    fn encode(&self, out: &mut Vec<u8>) {
        match &self.0 {
            Form::Many(tree) if tree.is_paged() => {
                out.varint(0);
                tree.encode(out);
            }
            _ => {
                out.varint(self.len() as u64);
                self.for_each(0..self.len(), |element| out.counted(element));
            }
        }
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let (mut list, count) = (Self::default(), input.count()?);
        if count == 0 && !input.is_empty() {
            return Ok(Self(Form::Many(Box::new(Tree::decode(input)?))));
        }
        for _ in 0..count {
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

    fn prefetch(&self) -> bool {
        if let Form::One(packed) = &self.0 {
            packed.prefetch();
        }
        false
    }

    #[inline]
    fn heap_bytes(&self) -> usize {
        match &self.0 {
            Form::One(page) => page.heap_bytes(),
            Form::Many(tree) => size_of::<Tree<Elements>>() + tree.heap_bytes(),
        }
    }

    #[inline]
    fn ends_key(&self) -> bool {
        self.len() == 0
    }

    fn encoding(&self) -> &'static str {
        let mut bytes = 0;
        let sum = self.walk(0..self.len(), End::Left, |page, _| {
            bytes += page.used_bytes();
            if bytes > LISTPACK_BYTES { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        if sum.is_continue() { "listpack" } else { "quicklist" }
    }

    fn trees(&self) -> Trees<&dyn Pages> {
        [if let Form::Many(tree) = &self.0 { Some(&**tree) } else { None }, None]
    }

    fn trees_mut(&mut self) -> Trees<&mut dyn Pages> {
        [if let Form::Many(tree) = &mut self.0 { Some(&mut **tree) } else { None }, None]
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
                    let count = if random.u8(..60) == 0 { 150 } else { random.usize(..6) };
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
        let mut rest = model.iter();
        let _ = list.try_for_each(End::Right, usize::MAX, |element| {
            assert_eq!(Some(element), rest.next_back().map(Vec::as_slice));
            ControlFlow::<()>::Continue(())
        });
        assert_eq!(rest.len(), 0);
        assert!(list.heap_bytes() < model.concat().len() * 3 / 2);
    }
}
