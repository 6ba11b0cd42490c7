//! What a stream remembers of entries that may be gone, from which a group's lag is worked out.

use super::{Entries, Group, StreamId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct History {
    /// New entries must come after this.
    pub(crate) last_id: StreamId,
    /// The greatest id that was deleted rather than trimmed.
    pub(crate) max_deleted_id: StreamId,
    pub(crate) entries_added: u64,
}

impl History {
    /// Whether an entry at or after `id` was deleted.
    pub(super) fn has_gap_from(&self, id: StreamId, entries: &Entries) -> bool {
        !entries.is_empty() && self.max_deleted_id != StreamId::ZERO && id <= self.max_deleted_id
    }

    /// How many of all entries ever added come up to `id`, where that can be told without counting.
    pub(super) fn entries_up_to(&self, id: StreamId, entries: &Entries) -> Option<u64> {
        if self.entries_added == 0 || (entries.is_empty() && id <= self.last_id) {
            return Some(self.entries_added);
        }
        if id == self.last_id {
            return Some(self.entries_added);
        }
        let first = entries.first_id()?;
        let gap_follows = id != StreamId::ZERO && id < self.max_deleted_id;
        let trimmed = self.entries_added.saturating_sub(entries.len() as u64);
        let is_known = id <= first && self.max_deleted_id < first && !gap_follows;
        is_known.then(|| trimmed + u64::from(id == first))
    }

    /// How many entries `group` has yet to read, where that can be told without counting.
    pub(super) fn lag(&self, group: &Group, entries: &Entries) -> Option<i64> {
        let Some(first) = entries.first_id() else { return Some(0) };
        let position = group.last_delivered;
        if position < first && self.max_deleted_id < first {
            return Some(entries.len() as i64);
        }
        let counted = group.entries_read.filter(|_| !self.has_gap_from(position, entries));
        let read = counted.or_else(|| self.entries_up_to(position, entries))?;
        Some(self.entries_added.wrapping_sub(read) as i64)
    }
}
