//! What one lock protects.

use super::{Counters, watch::Watchers};
use crate::keyspace::{Space, SpaceId};

#[repr(C)]
pub(super) struct Shard {
    /// One for each database, the hidden one first.
    pub(super) spaces: Box<[Space]>,
    /// Of the snapshots that are running.
    pub(super) cursors: Vec<super::snapshot::Cursor>,
    pub(super) counters: Counters,
    pub(super) watchers: Watchers,
}

impl Shard {
    pub(super) fn new(spaces: Box<[Space]>) -> Self {
        Self {
            spaces,
            cursors: Vec::new(),
            counters: Counters::default(),
            watchers: Watchers::default(),
        }
    }

    /// A space by its stored name, wherever `SWAPDB` has put it. `None` once it is flushed.
    pub(super) fn space_named(&mut self, id: SpaceId) -> Option<&mut Space> {
        self.spaces.iter_mut().find(|space| space.id == id)
    }
}
