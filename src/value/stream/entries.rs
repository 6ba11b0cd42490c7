//! The entries of a stream, in order, as a tree of blocks.
//!
//! Stored: a varint count and the blocks, or for a paged stream `PAGED` and the tree.

use std::ops::ControlFlow;

use super::{
    StreamId,
    block::{Block, Entry, Field},
};
use crate::{
    base::codec::{Corrupt, Reader, Write},
    value::paging::{After, Page, Pages, Rank, Seek, Tree},
};

/// Stands for the count of blocks where a tree follows instead.
const PAGED: u64 = u64::MAX;

#[derive(Clone, Default)]
pub(crate) struct Entries {
    pub(in crate::value) tree: Tree<Block>,
}

impl Entries {
    pub(crate) fn len(&self) -> usize {
        self.tree.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn block_count(&self) -> usize {
        self.tree.page_count()
    }

    pub(crate) fn first_id(&self) -> Option<StreamId> {
        self.tree.page_at(0).0.first()
    }

    pub(crate) fn last_id(&self) -> Option<StreamId> {
        (!self.is_empty()).then(|| self.tree.page_at(self.len()).0.last())
    }

    pub(crate) fn get(&self, id: StreamId) -> Option<Entry<'_>> {
        let block = self.tree.page(&mut After(|fence: &StreamId| *fence <= id));
        block.entries().find(|entry| entry.id >= id).filter(|entry| entry.id == id)
    }

    /// The entries from `start` on, oldest first.
    pub(crate) fn since(&self, start: StreamId) -> impl Iterator<Item = Entry<'_>> {
        let (first, rank) = self.tree.page_after(|fence| *fence <= start);
        let later = self.tree.pages(rank + first.len()..self.len());
        let blocks = Some(first).filter(|first| first.last() >= start).into_iter().chain(later);
        blocks.flat_map(Block::entries).skip_while(move |entry| entry.id < start)
    }

    /// The entries up to `end`, newest first.
    pub(crate) fn back_from(&self, end: StreamId) -> impl Iterator<Item = Entry<'_>> {
        let (last, rank) = self.tree.page_after(|fence| *fence <= end);
        std::iter::once(last).chain(self.tree.pages(0..rank).rev()).flat_map(move |block| {
            let mut entries = Vec::with_capacity(block.len());
            entries.extend(block.entries().take_while(|entry| entry.id <= end));
            entries.into_iter().rev()
        })
    }

    /// Visits all entries, a block at a time, without keeping them in memory.
    pub(crate) fn for_each_block(&self, mut visit: impl FnMut(&[Entry<'_>])) {
        self.walk(|block| visit(&block.entries().collect::<Vec<_>>()));
    }

    fn walk(&self, mut visit: impl FnMut(&Block)) {
        let _ = self.tree.walk(0..self.len(), false, |block, _| {
            visit(block);
            ControlFlow::<()>::Continue(())
        });
    }

    pub(super) fn count_before(&self, id: StreamId) -> usize {
        let (block, rank) = self.tree.page_after(|fence| *fence <= id);
        rank + block.entries().take_while(|entry| entry.id < id).count()
    }

    /// `id` is greater than all that are here.
    pub(super) fn push<'f>(
        &mut self,
        id: StreamId,
        fields: impl Iterator<Item = Field<'f>> + Clone,
        block_entries: u32,
    ) {
        self.tree.edit(Rank(self.len()), |block, _, edit| {
            if block.len() == 0 {
                *block = Block::starting_with(id, fields, 0);
            } else if block.has_room(fields.clone(), block_entries) {
                block.push(id, fields);
            } else {
                block.close();
                let capacity = block.heap_bytes() + block.heap_bytes() / 16;
                edit.next = Some((id, Block::starting_with(id, fields, capacity)));
            }
        });
    }

    pub(super) fn remove(&mut self, id: StreamId) -> bool {
        let seek = After(|fence: &StreamId| *fence <= id);
        self.remove_in_block(seek, |other| (other <= id).then_some(other == id)) > 0
    }

    /// Returns how many entries went. See [`Block::remove_while`] for `judge`.
    pub(super) fn remove_in_block(
        &mut self,
        seek: impl Seek<StreamId>,
        judge: impl FnMut(StreamId) -> Option<bool>,
    ) -> usize {
        self.tree.edit(seek, |block, _, edit| {
            let before = block.len();
            block.remove_while(judge);
            edit.is_unchanged = block.len() == before;
            before - block.len()
        })
    }

    pub(super) fn remove_first(&mut self, count: usize) {
        self.tree
            .cut(0..count, |block, mut ranks| block.remove_while(|_| ranks.next().map(|_| true)));
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        if self.tree.is_paged() {
            out.varint(PAGED);
            return self.tree.encode(out);
        }
        out.varint(self.block_count() as u64);
        self.walk(|block| block.encode(out));
    }

    pub(super) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let (mut entries, count) = (Self::default(), input.varint()?);
        if count == PAGED {
            return Ok(Self { tree: Tree::decode(input)? });
        }
        for _ in 0..count {
            let block = Block::decode(input)?;
            let first = block.first().filter(|&first| Some(first) > entries.last_id());
            let first = first.ok_or(Corrupt("a stream's blocks are out of order"))?;
            entries.tree.edit(Rank(entries.len()), |last, _, edit| match last.len() {
                0 => *last = block,
                _ => edit.next = Some((first, block)),
            });
        }
        Ok(entries)
    }
}
