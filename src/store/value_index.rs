//! Where a partition's long values lie, in memory, so that reading one is one system call and no page.
//!
//! A index entry always leads to the current value of some key with its tag. Of keys that share a tag
//! at most one has a index entry, and the others are found by their pages.

use std::sync::Arc;

use super::value_log::Extent;

/// Beside reading a value too long for this many bits, reading its page costs little.
const LENGTH_BITS: u32 = 16;
const ESTIMATES: usize = 3;

#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub(super) struct IndexEntry {
    tag: u32,
    /// The offset and the length, or zero for none.
    place: u64,
}

impl IndexEntry {
    /// To `place`, or else one that removes the key's index entry.
    pub(super) fn new(hash: u64, place: Option<Extent>) -> Self {
        let place = place.filter(|place| place.bytes < 1 << LENGTH_BITS).unwrap_or_default();
        Self { tag: hash as u32, place: place.offset << LENGTH_BITS | place.bytes }
    }
}

/// In the order of their tags.
#[derive(Clone, Default)]
pub(super) struct ValueIndex(Arc<[IndexEntry]>);

impl ValueIndex {
    pub(super) fn changed(&self, mut changes: Vec<IndexEntry>) -> Self {
        if changes.is_empty() {
            return self.clone();
        }
        // The sort is stable, so of equal tags a change comes first and is kept.
        changes.extend_from_slice(&self.0);
        changes.sort_by_key(|entry| entry.tag);
        changes.dedup_by_key(|entry| entry.tag);
        changes.retain(|entry| entry.place != 0);
        Self(changes.into())
    }

    pub(super) fn find(&self, hash: u64) -> Option<Extent> {
        let (wanted, last) = (hash as u32, self.0.len().checked_sub(1)?);
        // Tags are spread evenly, so a few estimates come closer than a dozen halvings.
        let (mut at, mut tag) = (0usize, 0);
        for _ in 0..ESTIMATES {
            let distance = ((i64::from(wanted) - i64::from(tag)) * last as i64) >> u32::BITS;
            at = at.saturating_add_signed(distance as isize).min(last);
            tag = self.0[at].tag;
        }
        let before = self.0[..=at].iter().rposition(|entry| entry.tag < wanted);
        let mut rest = self.0[before.unwrap_or(0)..].iter();
        let IndexEntry { tag, place } = *rest.find(|entry| entry.tag >= wanted)?;
        let (offset, bytes) = (place >> LENGTH_BITS, place % (1 << LENGTH_BITS));
        (tag == wanted).then_some(Extent { offset, bytes })
    }

    pub(super) fn bytes(&self) -> u64 {
        size_of_val(&*self.0) as u64
    }
}

#[test]
fn they_follow_a_map() {
    let (mut rng, mut index) = (fastrand::Rng::with_seed(1), ValueIndex::default());
    let mut hashes = vec![0, u64::MAX];
    let mut model = std::collections::HashMap::new();
    for _ in 0..12 {
        let mut changes = Vec::new();
        for &hash in &hashes {
            assert_eq!(index.find(hash), model.get(&hash).copied().flatten());
            if rng.bool() {
                let place = Extent { offset: rng.u64(..1 << 44), bytes: rng.u64(1..80_000) };
                let place = (rng.u8(..4) > 0).then_some(place);
                changes.push(IndexEntry::new(hash, place));
                model.insert(hash, place.filter(|place| place.bytes <= u16::MAX.into()));
            }
        }
        index = index.changed(changes);
        hashes.extend((0..hashes.len()).map(|_| rng.u64(..)));
    }
}
