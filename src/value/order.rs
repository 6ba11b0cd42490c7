//! Names in the order of a number, and of their bytes where that is equal, with their ranks: the
//! members of a large sorted set by score, or the fields of a large hash by deadline.

use std::ops::{ControlFlow, Range};

use super::{
    Blob,
    paging::{After, Batch, Fence, Page, Record, Slotted, SortKey, Tree},
};
use crate::base::codec::{Corrupt, Reader, Write};

/// A number of which there is no NaN.
pub(super) trait Number: SortKey<Fence = (Self, Blob)> {}

impl Number for f64 {}
impl Number for u64 {}

impl Fence for f64 {
    fn encode(&self, out: &mut Vec<u8>) {
        // Round numbers end in zero bytes, which a varint leaves out when they lead.
        out.varint(self.to_bits().swap_bytes());
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let score = Self::from_bits(input.varint()?.swap_bytes());
        if score.is_nan() { Err(Corrupt("a score is not a number")) } else { Ok(score) }
    }
}

impl Fence for u64 {
    fn encode(&self, out: &mut Vec<u8>) {
        out.varint(*self);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        input.varint()
    }
}

impl<N: Fence> Fence for (N, Blob) {
    fn encode(&self, out: &mut Vec<u8>) {
        self.0.encode(out);
        out.counted(&self.1);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        Ok((N::decode(input)?, Blob::concat(&[input.counted()?])))
    }
}

impl SortKey for f64 {
    type Fence = (Self, Blob);

    fn fence(lower: (Self, &[u8]), upper: (Self, &[u8])) -> Option<(Self, Blob)> {
        Some(shortest_fence(lower, upper))
    }
}

impl SortKey for u64 {
    type Fence = (Self, Blob);

    fn fence(lower: (Self, &[u8]), upper: (Self, &[u8])) -> Option<(Self, Blob)> {
        Some(shortest_fence(lower, upper))
    }
}

/// It takes as little of the upper name as tells the two apart.
fn shortest_fence<N: PartialEq>(lower: (N, &[u8]), (number, name): (N, &[u8])) -> (N, Blob) {
    let common = lower.1.iter().zip(name).take_while(|(lower, upper)| lower == upper).count();
    let length = if lower.0 == number { name.len().min(common + 1) } else { 0 };
    (number, Blob::concat(&[&name[..length]]))
}

#[derive(Clone)]
pub(super) struct Order<N: Number> {
    pub(super) tree: Tree<Slotted<N>>,
}

impl<N: Number> Default for Order<N> {
    fn default() -> Self {
        Self { tree: Tree::default() }
    }
}

/// Whether a fence is at or before this item.
#[inline(always)]
fn leads_to<N: Number>(number: N, name: &[u8]) -> impl Fn(&(N, Blob)) -> bool {
    #[cold]
    fn by_name(fence: &Blob, name: &[u8]) -> bool {
        **fence <= *name
    }
    move |fence| if fence.0 == number { by_name(&fence.1, name) } else { fence.0 < number }
}

impl<N: Number> Order<N> {
    /// Moves `name` from one number to another, where `None` is nowhere.
    #[inline]
    pub(super) fn shift(&mut self, name: &[u8], from: Option<N>, to: Option<N>) {
        let is_moved = from.zip(to).is_some_and(|(from, to)| self.shift_in_page(name, from, to));
        if let Some(number) = to.filter(|_| !is_moved) {
            self.tree.edit(After(leads_to(number, name)), |page, _, edit| {
                page.prefetch();
                let record = Record { name, word: None, value: &[] };
                page.insert(page.index_of(number, name), number, record);
                page.split_if_full(edit);
            });
        }
        if let Some(number) = from.filter(|_| !is_moved) {
            self.tree.edit(After(leads_to(number, name)), |page, _, _| {
                let index = page.index_of(number, name);
                if index < page.len() {
                    page.remove(index);
                }
            });
        }
    }

    /// False if the item may have to leave its page. That page is then in memory, so that the second
    /// step of a move does not fault.
    #[inline]
    fn shift_in_page(&mut self, name: &[u8], from: N, to: N) -> bool {
        self.tree.edit(After(leads_to(from, name)), |page, _, edit| {
            page.prefetch();
            let is_inside = page.len() > 0 && page.key(0) < to && to < page.key(page.len() - 1);
            let index = is_inside.then(|| page.index_of(from, name)).filter(|&at| at < page.len());
            edit.is_unchanged = index.is_none();
            index.map(|index| page.rekey(index, to, name)).is_some()
        })
    }

    /// Prefetches the pages of these items.
    pub(super) fn prefetch_all(wanted: &[(&Self, N, &[u8])]) {
        let seeks =
            wanted.iter().map(|&(it, number, name)| (&it.tree, After(leads_to(number, name))));
        let pages = Tree::resident_pages(&mut Batch::from_iter(seeks));
        pages.iter().for_each(|(_, page)| page.prefetch());
        for &(at, page) in &pages {
            page.prefetch_record(page.count_keys(|other| other < wanted[at].1));
            page.prefetch_end();
        }
    }

    pub(super) fn at(&self, rank: usize) -> (&[u8], N) {
        let (page, index) = self.tree.page_at(rank);
        (page.record(index).name, page.key(index))
    }

    pub(super) fn rank(&self, number: N, name: &[u8]) -> usize {
        let (page, rank) = self.tree.page_after(leads_to(number, name));
        rank + page.index_of(number, name)
    }

    /// How many items have a number that `is_before` holds for. Those must be the first.
    pub(super) fn count_keys(&self, is_before: impl Fn(N) -> bool) -> usize {
        let (page, rank) = self.tree.page_after(|fence| is_before(fence.0));
        rank + page.count_keys(is_before)
    }

    /// The same by name, which means something only if all numbers are equal.
    pub(super) fn count_names(&self, is_before: impl Fn(&[u8]) -> bool) -> usize {
        let (page, rank) = self.tree.page_after(|fence| is_before(&fence.1));
        rank + page.count_names(is_before)
    }

    #[inline]
    pub(super) fn walk(
        &self,
        ranks: Range<usize>,
        descending: bool,
        mut visit: impl FnMut(&[u8], N) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        self.tree.walk(ranks, descending, |page, mut indexes| {
            let item = |index| visit(page.record(index).name, page.key(index));
            if descending { indexes.rev().try_for_each(item) } else { indexes.try_for_each(item) }
        })
    }

    pub(super) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        Ok(Self { tree: Tree::decode(input)? })
    }
}
