//! A stream: an append-only log of entries, and the consumer groups that read it.
//!
//! Entries lie in blocks, the pages of a tree. Deleting closes the gap at once. Blocks are stored
//! as they are, because an approximate trim removes whole ones and must not depend on a spill.

mod block;
mod entries;
mod group;
mod group_edit;
mod history;
mod id;
mod producers;
mod replay;
#[cfg(test)]
mod tests;
mod trim;

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
};

use super::{
    Object,
    Operand::{Bytes, Int},
    Operation, Patch, Trees,
    paging::{Pages, Rank},
};
use crate::base::{
    codec::{Corrupt, Reader, Write},
    prefetch_whole,
};
pub(crate) use block::{Entry, Field};
pub(crate) use entries::Entries;
pub(crate) use group::{Group, Pending};
pub(crate) use group_edit::{Delivery, GroupEdit};
pub(crate) use history::History;
pub(crate) use id::StreamId;
pub(crate) use producers::{Producers, TokenLimits};
use replay::Op;
pub(crate) use trim::{References, Threshold, Trim};

#[derive(Clone)]
pub(crate) struct Stream(Box<State>);

#[derive(Clone)]
struct State {
    entries: Entries,
    history: History,
    groups: BTreeMap<Box<[u8]>, Group>,
    group_bytes: usize,
    producers: Producers,
    /// How many entries a block takes, which is the step of approximate trimming.
    block_entries: u32,
}

/// What a new stream starts with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StreamSettings {
    /// 0 leaves only the bound on a block's bytes.
    pub(crate) block_entries: u32,
    pub(crate) token_limits: TokenLimits,
}

impl Default for StreamSettings {
    fn default() -> Self {
        Self { block_entries: 100, token_limits: TokenLimits::default() }
    }
}

impl Default for Stream {
    fn default() -> Self {
        Self::new(StreamSettings::default())
    }
}

impl Stream {
    pub(crate) fn new(StreamSettings { block_entries, token_limits }: StreamSettings) -> Self {
        let block_entries = if block_entries == 0 { u32::MAX } else { block_entries };
        let mut producers = Producers::default();
        producers.reset(token_limits);
        let (entries, history, groups) = Default::default();
        Self(Box::new(State { entries, history, groups, group_bytes: 0, producers, block_entries }))
    }

    pub(crate) fn entries(&self) -> &Entries {
        &self.0.entries
    }

    pub(crate) fn block_entries(&self) -> usize {
        self.0.block_entries as usize
    }

    pub(crate) fn history(&self) -> History {
        self.0.history
    }

    pub(crate) fn groups(&self) -> &BTreeMap<Box<[u8]>, Group> {
        &self.0.groups
    }

    pub(crate) fn producers(&self) -> &Producers {
        &self.0.producers
    }

    /// How many entries `group` has yet to read, where that can be told without counting.
    pub(crate) fn lag(&self, group: &Group) -> Option<i64> {
        self.0.history.lag(group, &self.0.entries)
    }

    /// How many of all entries ever added come up to `id`, where that can be told without counting.
    pub(crate) fn entries_up_to(&self, id: StreamId) -> Option<u64> {
        self.0.history.entries_up_to(id, &self.0.entries)
    }

    /// `id` must be greater than the history's last.
    pub(crate) fn append<'f>(
        &mut self,
        id: StreamId,
        fields: impl Iterator<Item = Field<'f>> + Clone,
        patch: &mut Patch<'_>,
    ) {
        let state = &mut *self.0;
        assert!(id > state.history.last_id, "a stream's ids only grow");
        state.entries.push(id, fields.clone(), state.block_entries);
        state.history.last_id = id;
        state.history.entries_added = state.history.entries_added.saturating_add(1);
        state.producers.sweep(id.ms);
        let id = id.text();
        let fields = fields.flat_map(|(name, value)| [Bytes(name), Bytes(value)]);
        patch.record(Op::Append as u8, [Bytes(&id)].into_iter().chain(fields));
    }

    /// For building a stream: the next entry begins a block. This is not recorded.
    pub(crate) fn end_block(&mut self) {
        let tree = &mut self.0.entries.tree;
        if tree.len() > 0 {
            tree.edit(Rank(tree.len()), |block, _, _| block.fill());
        }
    }

    pub(crate) fn delete(&mut self, id: StreamId, patch: &mut Patch<'_>) -> bool {
        let existed = self.0.entries.remove(id);
        if existed {
            self.0.history.max_deleted_id = self.0.history.max_deleted_id.max(id);
            patch.record(Op::Delete as u8, [Bytes(&id.text())]);
        }
        existed
    }

    /// Refuses a last id below that of an entry.
    pub(crate) fn set_history(
        &mut self,
        history: History,
        patch: &mut Patch<'_>,
    ) -> Result<(), Corrupt> {
        if self.0.entries.last_id() > Some(history.last_id) {
            return Err(Corrupt("a stream has an entry beyond its last id"));
        }
        self.0.history = history;
        let (last, deleted) = (history.last_id.text(), history.max_deleted_id.text());
        let added = Int(history.entries_added.try_into().unwrap_or(i64::MAX));
        patch.record(
            Op::SetHistory as u8,
            [Bytes(&last), Bytes(b"ENTRIESADDED"), added, Bytes(b"MAXDELETEDID"), Bytes(&deleted)],
        );
        Ok(())
    }

    /// Returns false if the name is taken.
    pub(crate) fn create_group(
        &mut self,
        name: &[u8],
        last_delivered: StreamId,
        entries_read: Option<u64>,
        patch: &mut Patch<'_>,
    ) -> bool {
        if self.0.groups.contains_key(name) {
            return false;
        }
        let mut group = Group::default();
        (group.last_delivered, group.entries_read) = (last_delivered, entries_read);
        self.add_group(name, group);
        self.edit_group(name, patch, |edit| edit.record_position(Op::CreateGroup));
        true
    }

    fn add_group(&mut self, name: &[u8], group: Group) {
        self.0.group_bytes += name.len() + group.heap_bytes();
        self.0.groups.insert(name.into(), group);
    }

    pub(crate) fn destroy_group(&mut self, name: &[u8], patch: &mut Patch<'_>) -> bool {
        let Some(group) = self.0.groups.remove(name) else { return false };
        self.0.group_bytes -= name.len() + group.heap_bytes();
        patch.record(Op::DestroyGroup as u8, [Bytes(name)]);
        true
    }

    /// Returns `None` if there is no such group.
    pub(crate) fn edit_group<R>(
        &mut self,
        name: &[u8],
        patch: &mut Patch<'_>,
        edit: impl FnOnce(&mut GroupEdit<'_, '_>) -> R,
    ) -> Option<R> {
        let State { entries, history, groups, group_bytes, .. } = &mut *self.0;
        let group = groups.get_mut(name)?;
        let before = group.heap_bytes();
        // Reading an entry may fault, and the sum must stay right then too.
        let result = catch_unwind(AssertUnwindSafe(|| {
            edit(&mut GroupEdit { entries, history, name, group, patch })
        }));
        *group_bytes = *group_bytes - before + group.heap_bytes();
        Some(result.unwrap_or_else(|fault| resume_unwind(fault)))
    }

    /// Takes `ids` off the pending list of every group.
    pub(crate) fn acknowledge_everywhere(&mut self, ids: &[StreamId], patch: &mut Patch<'_>) {
        if ids.is_empty() {
            return;
        }
        let State { entries, history, groups, group_bytes, .. } = &mut *self.0;
        for (name, group) in groups {
            *group_bytes -= group.heap_bytes();
            let mut edit = GroupEdit { entries, history, name, group, patch };
            ids.iter().for_each(|id| _ = edit.acknowledge(*id));
            *group_bytes += group.heap_bytes();
        }
    }

    /// Remembers that `producer` added the entry `id` under `token`.
    pub(crate) fn note_token(
        &mut self,
        producer: &[u8],
        token: &[u8],
        id: StreamId,
        patch: &mut Patch<'_>,
    ) {
        self.0.producers.note(producer, token, id);
        patch.record(Op::NoteToken as u8, [producer, token, &id.text()].map(Bytes));
    }

    pub(crate) fn count_duplicate(&mut self, patch: &mut Patch<'_>) {
        self.0.producers.duplicates = self.0.producers.duplicates.saturating_add(1);
        patch.record(Op::CountDuplicate as u8, [Bytes(b"MINID"), Int(0)]);
    }

    /// For building a stream, after [`Self::note_token`]: this is not recorded.
    pub(crate) fn restore_token_counts(&mut self, added: u64, duplicates: u64) {
        (self.0.producers.added, self.0.producers.duplicates) = (added, duplicates);
    }

    /// Changing the limits forgets every token.
    pub(crate) fn set_token_limits(&mut self, limits: TokenLimits, patch: &mut Patch<'_>) {
        if limits != self.0.producers.limits {
            self.0.producers.reset(limits);
            let (seconds, tokens) = (Int(limits.seconds.into()), Int(limits.tokens.into()));
            let operands = [Bytes(b"IDMP-DURATION"), seconds, Bytes(b"IDMP-MAXSIZE"), tokens];
            patch.record(Op::SetTokenLimits as u8, operands);
        }
    }
}

impl Object for Stream {
    const TYPE_NAME: &'static str = "stream";
    const OPERATIONS: &'static [&'static str] = replay::COMMANDS;

    fn encode(&self, out: &mut Vec<u8>) {
        let state = &*self.0;
        out.varint(state.block_entries.into());
        state.entries.encode(out);
        state.history.last_id.encode(out);
        state.history.max_deleted_id.encode(out);
        out.varint(state.history.entries_added);
        out.varint(state.groups.len() as u64);
        for (name, group) in &state.groups {
            out.counted(name);
            group.encode(out);
        }
        state.producers.encode(out);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let mut stream = Self::default();
        stream.0.block_entries = input.narrow()?;
        stream.0.entries = Entries::decode(input)?;
        let (last_id, max_deleted_id) = (StreamId::decode(input)?, StreamId::decode(input)?);
        let history = History { last_id, max_deleted_id, entries_added: input.varint()? };
        // A paged stream's entries cannot be read yet.
        if stream.0.entries.tree.is_paged() {
            stream.0.history = history;
        } else {
            stream.set_history(history, &mut Patch::discarding())?;
        }
        for _ in 0..input.count()? {
            stream.add_group(input.counted()?, Group::decode(input)?);
        }
        stream.0.producers = Producers::decode(input)?;
        Ok(stream)
    }

    fn replay(&mut self, operation: Operation<'_>) -> Result<(), Corrupt> {
        replay::replay(self, operation)
    }

    fn prefetch(&self) -> bool {
        prefetch_whole(&*self.0);
        true
    }

    fn heap_bytes(&self) -> usize {
        let state = &*self.0;
        size_of::<State>()
            + state.entries.tree.heap_bytes()
            + state.group_bytes
            + state.producers.heap_bytes()
    }

    fn ends_key(&self) -> bool {
        false
    }

    fn encoding(&self) -> &'static str {
        "stream"
    }

    fn trees(&self) -> Trees<&dyn Pages> {
        [Some(&self.0.entries.tree), None]
    }

    fn trees_mut(&mut self) -> Trees<&mut dyn Pages> {
        [Some(&mut self.0.entries.tree), None]
    }
}
