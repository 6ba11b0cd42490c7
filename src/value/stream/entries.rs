//! The entries of a stream, in order, as a tree of blocks.

use std::collections::BTreeMap;

use super::{
    StreamId,
    block::{Block, Entry, Field},
};
use crate::base::codec::{Corrupt, Reader, Write};

/// A block's share of the tree, whose nodes are a little over half full after appends.
const TREE_BYTES_PER_BLOCK: usize = 2 * size_of::<(StreamId, Block)>();

#[derive(Clone, Default)]
pub(crate) struct Entries {
    /// No block is empty. Each is filed under an id no greater than its first.
    blocks: BTreeMap<StreamId, Block>,
    len: usize,
    block_bytes: usize,
}

impl Entries {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn block_count(&self) -> usize {
        self.blocks.len()
    }

    pub(crate) fn first_id(&self) -> Option<StreamId> {
        Some(self.blocks.first_key_value()?.1.entries().next()?.id)
    }

    pub(crate) fn last_id(&self) -> Option<StreamId> {
        Some(self.blocks.last_key_value()?.1.last())
    }

    pub(crate) fn get(&self, id: StreamId) -> Option<Entry<'_>> {
        let (_, block) = self.block_at(id)?;
        block.entries().find(|entry| entry.id >= id).filter(|entry| entry.id == id)
    }

    /// The entries from `start` on, oldest first.
    pub(crate) fn since(&self, start: StreamId) -> impl Iterator<Item = Entry<'_>> {
        let first_block = self.block_at(start).map_or(start, |(key, _)| key);
        let blocks = self.blocks.range(first_block..).map(|(_, block)| block);
        let entries = blocks.skip_while(move |block| block.last() < start).flat_map(Block::entries);
        entries.skip_while(move |entry| entry.id < start)
    }

    /// The entries up to `end`, newest first.
    pub(crate) fn back_from(&self, end: StreamId) -> impl Iterator<Item = Entry<'_>> {
        self.blocks.range(..=end).rev().flat_map(move |(_, block)| {
            let mut entries = Vec::with_capacity(block.len());
            entries.extend(block.entries().take_while(|entry| entry.id <= end));
            entries.into_iter().rev()
        })
    }

    fn block_at(&self, id: StreamId) -> Option<(StreamId, &Block)> {
        self.blocks.range(..=id).next_back().map(|(key, block)| (*key, block))
    }

    /// The first block whose entries all come after `id`.
    pub(super) fn block_after(&self, id: StreamId) -> Option<(StreamId, &Block)> {
        self.blocks.range(id.next()?..).next().map(|(key, block)| (*key, block))
    }

    /// `id` is greater than all that are here.
    pub(super) fn push<'f>(
        &mut self,
        id: StreamId,
        fields: impl Iterator<Item = Field<'f>> + Clone,
        block_entries: u32,
    ) {
        self.len += 1;
        let mut capacity = 0;
        if let Some(block) = self.blocks.last_entry().map(|last| last.into_mut()) {
            let has_room = block.has_room(fields.clone(), block_entries);
            self.block_bytes -= block.heap_bytes();
            if has_room {
                block.push(id, fields);
                self.block_bytes += block.heap_bytes();
                return;
            }
            block.close();
            self.block_bytes += block.heap_bytes();
            capacity = block.heap_bytes() + block.heap_bytes() / 16;
        }
        self.file(id, Block::starting_with(id, fields, capacity));
    }

    fn file(&mut self, key: StreamId, block: Block) {
        self.block_bytes += block.heap_bytes();
        self.blocks.insert(key, block);
    }

    pub(super) fn remove(&mut self, id: StreamId) -> bool {
        let Some((key, _)) = self.block_at(id) else { return false };
        self.remove_in_block(key, |other| (other <= id).then_some(other == id)) > 0
    }

    /// Returns how many entries went. See [`Block::remove_while`] for `judge`.
    pub(super) fn remove_in_block(
        &mut self,
        key: StreamId,
        judge: impl FnMut(StreamId) -> Option<bool>,
    ) -> usize {
        let Some(block) = self.blocks.get_mut(&key) else { return 0 };
        let before = block.len();
        block.remove_while(judge);
        let removed = before - block.len();
        self.len -= removed;
        if removed == before {
            self.remove_block(key);
        }
        removed
    }

    pub(super) fn remove_block(&mut self, key: StreamId) -> usize {
        let Some(block) = self.blocks.remove(&key) else { return 0 };
        self.len -= block.len();
        self.block_bytes -= block.heap_bytes();
        block.len()
    }

    pub(super) fn heap_bytes(&self) -> usize {
        /// The tree's first node has room for this many.
        const FIRST_NODE_BLOCKS: usize = 6;
        self.block_bytes + self.blocks.len().max(FIRST_NODE_BLOCKS) * TREE_BYTES_PER_BLOCK
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.varint(self.blocks.len() as u64);
        self.blocks.values().for_each(|block| block.encode(out));
    }

    pub(super) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let mut entries = Self::default();
        for _ in 0..input.count()? {
            let (first, block) = Block::decode(input, entries.last_id().unwrap_or_default())?;
            entries.len += block.len();
            entries.file(first, block);
        }
        Ok(entries)
    }
}
