//! Removing a stream's oldest entries.

use super::{Stream, StreamId, replay::Op};
use crate::value::{
    Operand::{Bytes, Int},
    Patch,
    paging::{Page, Rank},
};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Threshold {
    MaxLen(usize),
    MinId(StreamId),
}

/// What removing an entry does about the groups that still need it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum References {
    /// It stays in their pending lists.
    #[default]
    Keep,
    /// It leaves their pending lists too.
    Delete,
    /// It is not removed.
    Respect,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Trim {
    pub(crate) threshold: Threshold,
    pub(crate) references: References,
    /// Stops short rather than edit a block.
    pub(crate) approximate: bool,
    /// Stops before a block that could bring the entries removed above this.
    pub(crate) limit: usize,
}

impl Trim {
    pub(crate) fn exact(threshold: Threshold, references: References) -> Self {
        Self { threshold, references, approximate: false, limit: usize::MAX }
    }
}

impl Stream {
    /// Returns how many entries went.
    pub(crate) fn trim(&mut self, trim: Trim, patch: &mut Patch<'_>) -> usize {
        if trim.references == References::Keep {
            return self.cut(trim, patch);
        }
        let state = &mut *self.0;
        let before = state.entries.len();
        let respects = trim.references == References::Respect;
        let positions = state.groups.values().map(|group| group.last_delivered);
        let read_by_all = if respects { positions.min() } else { None }.unwrap_or(StreamId::MAX);
        // How many entries are known to stay.
        let (mut passed, mut last_removed) = (0, StreamId::ZERO);
        let mut orphans = Vec::new();
        while passed < state.entries.len() {
            let (mut len, (block, _)) = (state.entries.len(), state.entries.tree.page_at(passed));
            if before - len + block.len() > trim.limit || block.first() > Some(read_by_all) {
                break;
            }
            let whole_block = match trim.threshold {
                Threshold::MaxLen(max) => len - block.len() >= max,
                Threshold::MinId(min) => block.last() < min,
            };
            let judge = |id| {
                let is_excess = match trim.threshold {
                    Threshold::MaxLen(max) => len > max,
                    Threshold::MinId(min) => id < min,
                };
                if !is_excess {
                    return None;
                }
                let is_needed = state.groups.values().any(|group| group.needs(id));
                if is_needed && respects {
                    return Some(false);
                }
                orphans.extend(is_needed.then_some(id));
                (len, last_removed) = (len - 1, id);
                Some(true)
            };
            passed += block.len();
            passed -= state.entries.remove_in_block(Rank(passed - 1), judge);
            if !whole_block {
                break;
            }
        }
        let len = state.entries.len();
        if len < before && respects {
            match last_removed.next() {
                Some(next) => patch
                    .record(Op::TrimAcked as u8, [b"MINID", &next.text()[..], b"ACKED"].map(Bytes)),
                None => {
                    patch.record(Op::TrimAcked as u8, [Bytes(b"MAXLEN"), Int(0), Bytes(b"ACKED")])
                }
            }
        } else if len < before {
            patch.record(Op::Trim as u8, [Bytes(b"MAXLEN"), Int(len as i64)]);
        }
        self.acknowledge_everywhere(&orphans, patch);
        before - len
    }

    /// A trim that asks no group, and so need not read the blocks that go whole.
    fn cut(&mut self, trim: Trim, patch: &mut Patch<'_>) -> usize {
        let entries = &mut self.0.entries;
        let block_start = |rank| match rank < entries.len() {
            true => rank - entries.tree.page_at(rank).1,
            false => rank,
        };
        let excess = match trim.threshold {
            Threshold::MaxLen(max) => entries.len().saturating_sub(max),
            Threshold::MinId(min) => entries.count_before(min),
        };
        let count = match trim.approximate || excess > trim.limit {
            true if excess > 0 => block_start(excess.min(trim.limit)),
            _ => excess,
        };
        if count > 0 {
            entries.remove_first(count);
            patch.record(Op::Trim as u8, [Bytes(b"MAXLEN"), Int(entries.len() as i64)]);
        }
        count
    }
}
