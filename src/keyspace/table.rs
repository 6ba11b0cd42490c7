//! A hash table of entries whose buckets are one cache line each and lie in hash order.
//!
//! The order gives `SCAN` its cursors and matches the store's pages. A full bucket spills into
//! the next and counts what passed it, so a lookup knows when to stop and removal leaves no mark.
//! But an entry stays where it spilled to, so under churn nearly every bucket would come to have been
//! passed, and a miss would read hundreds. The table is therefore built again now and then.

use std::{
    num::NonZeroUsize,
    ops::{Range, RangeInclusive},
    sync::Arc,
};

use super::Entry;
use crate::base::{KeyHasher, Millis, prefetch_pair};

const SLOTS: usize = 7;
/// The table grows when buckets average about this many entries.
const MAX_MEAN_LOAD: usize = 6;
/// Buckets that share one earliest deadline.
const BUCKETS_PER_ZONE: usize = 16;

/// How hashes divide: the top bits choose a shard, the next ones a place within it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ShardLayout {
    pub(crate) shard_bits: u32,
}

impl ShardLayout {
    pub(crate) fn shards(self) -> usize {
        1 << self.shard_bits
    }

    #[inline(always)]
    pub(crate) fn shard(self, hash: u64) -> usize {
        (hash >> 32 >> (32 - self.shard_bits)) as usize
    }

    /// Which of `places` equal parts of its shard holds `hash`.
    #[inline(always)]
    pub(crate) fn place(self, hash: u64, places: usize) -> usize {
        (((hash << self.shard_bits >> 32) * places as u64) >> 32) as usize
    }

    pub(crate) fn hashes(self, shard: usize) -> RangeInclusive<u64> {
        let first = (shard as u64) << 32 << (32 - self.shard_bits);
        first..=first | u64::MAX >> self.shard_bits
    }
}

#[derive(Default)]
#[repr(C, align(64))]
struct Bucket {
    /// A byte of each entry's hash, zero for a free slot. The last counts entries that passed.
    tags: [u8; SLOTS + 1],
    entries: [Option<Entry>; SLOTS],
}

impl Bucket {
    /// The slots that have `tag`.
    #[inline(always)]
    fn tagged(&self, tag: u8) -> impl Iterator<Item = usize> + use<> {
        const LOW_BITS: u64 = u64::from_le_bytes([0x7f; 8]);
        let difference = u64::from_le_bytes(self.tags) ^ u64::from_le_bytes([tag; 8]);
        let mut equal = !(((difference & LOW_BITS) + LOW_BITS) | difference | LOW_BITS) << 8 >> 8;
        std::iter::from_fn(move || {
            let slot = (equal != 0).then(|| equal.trailing_zeros() as usize / 8);
            equal &= equal.wrapping_sub(1);
            slot
        })
    }

    #[inline(always)]
    fn overflowed(&self) -> bool {
        self.tags[SLOTS] != 0
    }

    fn prefetch_entries(&self) {
        self.entries.iter().flatten().for_each(|entry| prefetch_pair(entry.address()));
    }
}

#[inline(always)]
fn tag(hash: u64) -> u8 {
    (hash as u8).max(1)
}

/// Where an entry is. Valid until the table's next insertion or resize.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(NonZeroUsize);

impl Slot {
    #[inline(always)]
    fn new(bucket: usize, index: usize) -> Self {
        Self(NonZeroUsize::MIN | (bucket << 4 | index << 1))
    }

    #[inline(always)]
    fn bucket(self) -> usize {
        self.0.get() >> 4
    }

    #[inline(always)]
    fn index(self) -> usize {
        self.0.get() >> 1 & 7
    }
}

/// Where a table is in memory: enough to prefetch from it, but not to read it.
#[derive(Clone, Copy)]
pub(crate) struct TableAddress {
    pub(crate) buckets: usize,
    pub(crate) bucket_count: usize,
}

impl TableAddress {
    #[inline(always)]
    pub(crate) fn of_bucket(self, layout: ShardLayout, hash: u64) -> usize {
        self.buckets + layout.place(hash, self.bucket_count) * size_of::<Bucket>()
    }
}

/// The least size of table with so many buckets. With the one more that aligning them takes, it
/// is a power of two or three quarters of one, which allocators hand out with no waste.
fn size_for(buckets: usize) -> usize {
    let power = (buckets + 1).next_power_of_two();
    if buckets < power / 4 * 3 { power / 4 * 3 - 1 } else { power - 1 }
}

#[repr(C)]
pub(super) struct Table {
    buckets: Box<[Bucket]>,
    layout: ShardLayout,
    len: usize,
    /// The length at which it grows.
    capacity: usize,
    /// Removals from buckets that others have passed, since it was built.
    gaps: usize,
    /// For each zone, a moment before which nothing in it expires.
    next_expiries: Box<[Millis]>,
    earliest_expiry: Millis,
    hasher: Arc<KeyHasher>,
}

impl Table {
    pub(super) fn new(layout: ShardLayout, hasher: Arc<KeyHasher>) -> Self {
        let (buckets, next_expiries) = Default::default();
        Self {
            buckets,
            layout,
            len: 0,
            capacity: 0,
            gaps: 0,
            next_expiries,
            earliest_expiry: Millis::MAX,
            hasher,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn bucket_count(&self) -> usize {
        self.buckets.len()
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&*self.buckets) + size_of_val(&*self.next_expiries)
    }

    pub(super) fn hash_of(&self, entry: &Entry) -> u64 {
        self.hasher.hash(entry.key())
    }

    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        self.layout.place(hash, self.buckets.len())
    }

    #[inline(always)]
    fn after(&self, bucket: usize) -> usize {
        if bucket + 1 == self.buckets.len() { 0 } else { bucket + 1 }
    }

    /// The first entry that may have this hash and that `accept`s.
    #[inline(always)]
    pub(super) fn find(
        &self,
        hash: u64,
        accept: impl Fn(&Entry) -> bool,
    ) -> Option<(Slot, &Entry)> {
        let home = self.home(hash);
        let mut at = home;
        loop {
            let bucket = self.buckets.get(at)?;
            for index in bucket.tagged(tag(hash)) {
                if let Some(entry) = &bucket.entries[index]
                    && accept(entry)
                {
                    return Some((Slot::new(at, index), entry));
                }
            }
            at = self.after(at);
            if !bucket.overflowed() || at == home {
                return None;
            }
        }
    }

    #[inline(always)]
    pub(super) fn address(&self) -> TableAddress {
        TableAddress { buckets: self.buckets.as_ptr().addr(), bucket_count: self.buckets.len() }
    }

    #[inline(always)]
    pub(super) fn get(&self, slot: Slot) -> &Entry {
        let place = &self.buckets[slot.bucket()].entries[slot.index()];
        place.as_ref().expect("a slot holds an entry")
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, slot: Slot) -> &mut Entry {
        let place = &mut self.buckets[slot.bucket()].entries[slot.index()];
        place.as_mut().expect("a slot holds an entry")
    }

    /// Adds an entry whose key is not in the table.
    pub(super) fn insert(&mut self, hash: u64, entry: Entry) -> Slot {
        if self.len >= self.capacity {
            self.resize(self.buckets.len() + 1);
        } else if self.gaps > self.buckets.len() * SLOTS - self.len {
            // The fuller it is, the sooner gaps lengthen its searches.
            self.resize(self.buckets.len());
        }
        self.len += 1;
        self.place(hash, entry)
    }

    #[inline(always)]
    fn place(&mut self, hash: u64, entry: Entry) -> Slot {
        let mut at = self.home(hash);
        loop {
            let bucket = &mut self.buckets[at];
            if let Some(index) = bucket.tagged(0).next() {
                bucket.tags[index] = tag(hash);
                bucket.entries[index] = Some(entry);
                let slot = Slot::new(at, index);
                self.note_expiry(slot);
                return slot;
            }
            bucket.tags[SLOTS] = bucket.tags[SLOTS].saturating_add(1);
            at = self.after(at);
        }
    }

    pub(super) fn remove(&mut self, hash: u64, slot: Slot) -> Entry {
        let mut at = self.home(hash);
        while at != slot.bucket() {
            let passed = &mut self.buckets[at].tags[SLOTS];
            *passed -= u8::from(*passed != u8::MAX);
            at = self.after(at);
        }
        self.len -= 1;
        let bucket = &mut self.buckets[at];
        self.gaps += usize::from(bucket.overflowed());
        bucket.tags[slot.index()] = 0;
        bucket.entries[slot.index()].take().expect("a slot holds an entry")
    }

    pub(super) fn shrink_if_sparse(&mut self) {
        if self.len < self.buckets.len() {
            self.resize(self.len.div_ceil(MAX_MEAN_LOAD * 2 / 3));
        }
    }

    fn resize(&mut self, least_buckets: usize) {
        let buckets = size_for(least_buckets);
        let fresh = std::iter::repeat_with(Bucket::default).take(buckets).collect();
        let mut old = std::mem::replace(&mut self.buckets, fresh);
        self.next_expiries = vec![Millis::MAX; buckets.div_ceil(BUCKETS_PER_ZONE)].into();
        self.gaps = 0;
        // At random, so that shards do not all grow at once.
        self.capacity = buckets * MAX_MEAN_LOAD + fastrand::usize(..=buckets / 4);
        for at in 0..old.len() {
            old.get(at + 4).inspect(|ahead| ahead.prefetch_entries());
            for entry in std::mem::take(&mut old[at].entries).into_iter().flatten() {
                self.place(self.hash_of(&entry), entry);
            }
        }
    }

    /// Call after anything that may have brought an entry's expiry forward.
    #[inline(always)]
    pub(super) fn note_expiry(&mut self, slot: Slot) {
        if let Some(next_expiry) = self.get(slot).next_expiry() {
            let zone = &mut self.next_expiries[slot.bucket() / BUCKETS_PER_ZONE];
            *zone = next_expiry.min(*zone);
            self.earliest_expiry = next_expiry.min(self.earliest_expiry);
        }
    }

    /// The keys that are due before `now`: about `limit` of them, or all if there are fewer.
    /// They stay due until a later call finds them gone.
    pub(super) fn due(&mut self, now: Millis, limit: usize) -> Vec<Box<[u8]>> {
        let mut due = Vec::new();
        if self.earliest_expiry >= now {
            return due;
        }
        for (zone, buckets) in
            self.next_expiries.iter_mut().zip(self.buckets.chunks(BUCKETS_PER_ZONE))
        {
            if *zone < now && due.len() < limit {
                *zone = Millis::MAX;
                buckets.iter().for_each(Bucket::prefetch_entries);
                for entry in buckets.iter().flat_map(|bucket| bucket.entries.iter().flatten()) {
                    let next_expiry = entry.next_expiry().unwrap_or(Millis::MAX);
                    *zone = next_expiry.min(*zone);
                    due.extend((next_expiry < now).then(|| entry.key().into()));
                }
            }
        }
        self.earliest_expiry = self.next_expiries.iter().copied().min().unwrap_or(Millis::MAX);
        due
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.buckets.iter().flat_map(|bucket| bucket.entries.iter().flatten())
    }

    pub(super) fn entries_mut(
        &mut self,
        buckets: Range<usize>,
    ) -> impl Iterator<Item = &mut Entry> {
        let buckets = self.buckets.iter_mut().take(buckets.end).skip(buckets.start);
        buckets.flat_map(|bucket| bucket.entries.iter_mut().flatten())
    }

    /// The occupied slots of one bucket.
    pub(super) fn slots_in(&self, at: usize) -> impl Iterator<Item = Slot> + use<> {
        let tags = self.buckets[at].tags;
        (0..SLOTS).filter(move |&index| tags[index] != 0).map(move |index| Slot::new(at, index))
    }

    pub(super) fn prefetch_bucket(&self, hash: u64) {
        prefetch_pair(self.address().of_bucket(self.layout, hash));
    }

    pub(super) fn prefetch_entries_in(&self, at: usize) {
        self.buckets.get(at).inspect(|bucket| bucket.prefetch_entries());
    }

    /// Visits the entries whose hash is in `hashes`, which lies within this table's shard.
    pub(super) fn visit(&self, hashes: &RangeInclusive<u64>, mut visit: impl FnMut(u64, &Entry)) {
        let (first, last) = (self.home(*hashes.start()), self.home(*hashes.end()));
        for step in first..first + self.buckets.len() {
            let at = step % self.buckets.len();
            self.prefetch_entries_in(at + 1);
            for entry in self.buckets[at].entries.iter().flatten() {
                let hash = self.hash_of(entry);
                if hashes.contains(&hash) {
                    visit(hash, entry);
                }
            }
            if step >= last && !self.buckets[at].overflowed() {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::keyspace::{Body, Meta};

    #[test]
    #[cfg_attr(miri, ignore)]
    fn churn_in_a_full_table_leaves_searches_short() {
        const KEYS: u32 = 6000;
        let hasher = Arc::new(KeyHasher::with_secret(std::array::from_fn(|at| (at * 37) as u8)));
        let mut table = Table::new(ShardLayout { shard_bits: 0 }, hasher.clone());
        for number in 0..10 * KEYS {
            if let Some(old) = number.checked_sub(KEYS).map(u32::to_le_bytes) {
                let (slot, _) = table.find(hasher.hash(&old), |entry| entry.key() == old).unwrap();
                table.remove(hasher.hash(&old), slot);
            }
            let key = number.to_le_bytes();
            table.insert(hasher.hash(&key), Entry::new(&key, Body::Text(b""), Meta::default()));
        }
        let passed = table.buckets.iter().filter(|bucket| bucket.overflowed()).count();
        assert!(passed < table.bucket_count() * 3 / 4, "{passed} of {}", table.bucket_count());
    }

    #[test]
    fn agrees_with_a_set_through_growth_removal_and_shrinking() {
        let hasher = Arc::new(KeyHasher::with_secret(std::array::from_fn(|at| (at * 37) as u8)));
        let mut table = Table::new(ShardLayout { shard_bits: 0 }, hasher.clone());
        let (mut model, mut random) = (BTreeSet::new(), fastrand::Rng::with_seed(1));
        let rounds = if cfg!(miri) { 400 } else { 40_000 };
        for round in 0..rounds {
            let key = random.u32(..rounds / 20).to_le_bytes();
            let hash = hasher.hash(&key);
            let slot = table.find(hash, |entry| entry.key() == key).map(|(slot, _)| slot);
            assert_eq!(slot.is_some(), model.contains(&hash));
            match slot {
                Some(slot) if round > rounds / 2 || random.bool() => {
                    table.remove(hash, slot);
                    model.remove(&hash);
                    table.shrink_if_sparse();
                }
                None if round < rounds * 3 / 4 => {
                    table.insert(hash, Entry::new(&key, Body::Text(b""), Meta::default()));
                    model.insert(hash);
                }
                _ => {}
            }
            if round % 100 == 0 {
                let start = random.u64(..);
                let range = start..=random.u64(start..);
                let mut seen = Vec::new();
                table.visit(&range, |hash, _| seen.push(hash));
                seen.sort_unstable();
                assert!(seen.iter().eq(model.range(range)));
            }
        }
    }
}
