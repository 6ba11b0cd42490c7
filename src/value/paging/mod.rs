//! Large values as trees of pages, any of which may be on disk.
//!
//! A [`Tree`] is a copy-on-write B+ tree that counts its items, so a clone takes constant time. It
//! lives in memory until the engine *binds* it to a [`Disk`]. From then on the value is *paged*:
//! its nodes count against the disk's memory instead of its entry, a clock writes them out and
//! drops them, and whoever reaches one that is gone reads it back. See [`fault`] for how that waits
//! and fails.
//!
//! A node on disk never changes, and its parent holds its checksum. So what is stored under the key
//! is only a *head*, which names the root.
//!
//! ```text
//! tree   = varint(items) link
//! link   = 0 stored | node
//! node   = 1 page | 2 varint(children) fence* (varint(items) link)*
//! stored = varint(address) varint(length) checksum varint(address - oldest) varint(bytes) varint(pages)
//! ```

pub(crate) mod fault;
mod node;
mod residence;
mod slotted;
#[cfg(test)]
pub(crate) mod tests;
mod tree;

use std::sync::{Arc, atomic::AtomicU64};

use crate::base::{
    Error,
    codec::{Corrupt, Reader},
};
pub(crate) use residence::{Pages, Sweep};
pub(super) use slotted::{Record, Slotted, SortKey};
pub(super) use tree::{After, Batch, Edit, Rank, Seek, Tree};

/// A page is split beyond this weight, unless it holds one item.
pub(super) const PAGE_BYTES: usize = 4096;

/// A place in the log of pages. What is written later has a greater one.
pub(crate) type Address = u64;

/// While one is held, the disk keeps everything from this address on.
pub(crate) type Pin = Arc<AtomicU64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) address: Address,
    pub(crate) length: u64,
}

/// Where nodes go when they leave memory, and who counts them while they are there.
pub(crate) trait Disk: Send + Sync {
    /// `None` if that would wait for the device, and it may not.
    fn read(&self, extent: Extent, may_block: bool) -> Result<Option<Vec<u8>>, Error>;

    fn append(&self, nodes: &[u8]) -> Result<Address, Error>;

    /// Nothing is appended before this.
    fn end(&self) -> Address;

    /// Everything before this outlasts a power cut.
    fn synced(&self) -> Address;

    fn pin(&self, from: Address) -> Pin;

    /// Counts a change in the memory that nodes take.
    fn charge(&self, bytes: isize);

    fn is_memory_short(&self) -> bool;

    /// Each tree that is being saved holds a clone of this.
    fn saves(&self) -> &Arc<()>;

    fn is_saving(&self) -> bool {
        Arc::strong_count(self.saves()) > 1
    }
}

/// A leaf of a [`Tree`].
pub(super) trait Page: Clone + Default + Send + Sync {
    /// What tells a page from the one before it.
    type Fence: Fence;

    fn len(&self) -> usize;

    fn heap_bytes(&self) -> usize;

    /// Starts loading what a search of it reads.
    fn prefetch(&self) {}

    /// How full it is, out of [`PAGE_BYTES`]. Neighbours that are light enough are joined.
    fn weight(&self) -> usize;

    fn join(&mut self, next: &Self);

    fn encode(&self, out: &mut Vec<u8>);

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt>;
}

pub(super) trait Fence: Clone + Send + Sync {
    fn encode(&self, out: &mut Vec<u8>);

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt>;
}

/// For pages that are only ever found by rank.
impl Fence for () {
    fn encode(&self, _: &mut Vec<u8>) {}

    fn decode(_: &mut Reader<'_>) -> Result<Self, Corrupt> {
        Ok(())
    }
}
