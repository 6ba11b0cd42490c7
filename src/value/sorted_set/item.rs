use std::{cmp::Ordering, sync::Arc};

use crate::{base::allocation_size, value::table::Keyed};

const MAX_INLINE_BYTES: usize = 22;

/// A member of a large sorted set with its score. The table and the order each hold a copy.
#[derive(Clone)]
pub(super) struct Item {
    pub(super) score: f64,
    member: Member,
}

#[derive(Clone)]
enum Member {
    Inline { length: u8, bytes: [u8; MAX_INLINE_BYTES] },
    Shared(Arc<[u8]>),
}

impl Item {
    pub(super) fn new(score: f64, member: &[u8]) -> Self {
        let mut bytes = [0; MAX_INLINE_BYTES];
        let Some(used) = bytes.get_mut(..member.len()) else {
            return Self { score, member: Member::Shared(member.into()) };
        };
        used.copy_from_slice(member);
        Self { score, member: Member::Inline { length: member.len() as u8, bytes } }
    }

    #[inline]
    pub(super) fn member(&self) -> &[u8] {
        match &self.member {
            Member::Inline { length, bytes } => &bytes[..usize::from(*length)],
            Member::Shared(bytes) => bytes,
        }
    }

    /// By score, then by member.
    #[inline]
    pub(super) fn compare(&self, score: f64, member: &[u8]) -> Ordering {
        if self.score == score {
            self.member().cmp(member)
        } else if self.score < score {
            Ordering::Less
        } else {
            Ordering::Greater
        }
    }
}

impl Keyed for Item {
    #[inline]
    fn key(&self) -> &[u8] {
        self.member()
    }

    #[inline]
    fn heap_bytes(&self) -> usize {
        match &self.member {
            Member::Inline { .. } => 0,
            Member::Shared(bytes) => allocation_size(2 * size_of::<usize>() + bytes.len()),
        }
    }
}
