//! The hash table of large collections.
//!
//! Entries lie densely in pages, so that a random index is a fair random entry. They are found
//! through buckets of one cache line, which split and merge one at a time (linear hashing): no
//! insertion ever rehashes more than one bucket, and none reads an entry to do so.
//!
//! The hash is keyed by a secret of the process. A scan cursor is a bit-reversed hash: in that order
//! each bucket is one range, at any size of the table.

mod blob;
mod paged;

use std::{ops::Index, sync::LazyLock};

use super::Depth;
use crate::base::{KeyHasher, prefetch, same_bytes};
pub(crate) use blob::Blob;
use paged::Paged;

const INLINE_SLOTS: usize = 7;
/// The table grows above this average, and shrinks below half of it.
const ENTRIES_PER_BUCKET: usize = 4;

static HASHER: LazyLock<KeyHasher> =
    LazyLock::new(|| KeyHasher::random().expect("the keyspace has read this source already"));

/// An entry of a [`Table`].
pub(crate) trait Keyed {
    fn key(&self) -> &[u8];
    fn heap_bytes(&self) -> usize;
}

/// Where a key that was not found belongs.
pub(crate) struct Vacancy(u32);

#[derive(Clone)]
pub(crate) struct Table<T> {
    entries: Paged<T>,
    /// Never empty.
    buckets: Paged<Bucket>,
    entry_heap_bytes: usize,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        let mut buckets = Paged::new();
        buckets.push(Bucket::EMPTY);
        Self { entries: Paged::new(), buckets, entry_heap_bytes: 0 }
    }
}

impl<T: Keyed> Table<T> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(crate) fn heap_bytes(&self) -> usize {
        // Overfull buckets hold about two bytes for each entry of the table.
        self.entries.heap_bytes()
            + self.buckets.heap_bytes()
            + self.entry_heap_bytes
            + 2 * self.len()
    }

    /// The index of the entry with `key`.
    #[inline]
    pub(crate) fn find(&self, key: &[u8]) -> Result<usize, Vacancy> {
        let hash = hash_of(key);
        let mut slots = self.buckets[self.bucket_of(hash)].slots().iter();
        slots
            .find(|slot| {
                slot.hash == hash && same_bytes(self.entries[slot.index as usize].key(), key)
            })
            .map(|slot| slot.index as usize)
            .ok_or(Vacancy(hash))
    }

    /// First the bucket of `key`, and then its entry.
    #[inline]
    pub(crate) fn prefetch(&self, key: &[u8], depth: Depth) {
        let hash = hash_of(key);
        let bucket = &self.buckets[self.bucket_of(hash)];
        if depth == Depth::First {
            prefetch(std::ptr::from_ref(bucket).addr());
        } else if let Some(slot) = bucket.slots().iter().find(|slot| slot.hash == hash) {
            let entry = std::ptr::from_ref(&self.entries[slot.index as usize]).addr();
            [entry, entry + size_of::<T>() - 1].into_iter().for_each(prefetch);
        }
    }

    /// Adds the entry that `find` missed, at the last index.
    #[inline]
    pub(crate) fn insert(&mut self, Vacancy(hash): Vacancy, entry: T) {
        let index = self.len().try_into().expect("no machine's budget holds 2^32 entries");
        self.entry_heap_bytes += entry.heap_bytes();
        self.entries.push(entry);
        self.place(Slot { hash, index });
        if self.len() > self.buckets.len() * ENTRIES_PER_BUCKET {
            let parent = self.buckets.len() - (1 << self.buckets.len().ilog2());
            let crowded = std::mem::replace(&mut self.buckets[parent], Bucket::EMPTY);
            self.buckets.push(Bucket::EMPTY);
            crowded.slots().iter().for_each(|&slot| self.place(slot));
        }
    }

    /// Changes an entry, but not its key.
    #[inline]
    pub(crate) fn edit<R>(&mut self, index: usize, change: impl FnOnce(&mut T) -> R) -> R {
        let entry = &mut self.entries[index];
        self.entry_heap_bytes -= entry.heap_bytes();
        let outcome = change(entry);
        self.entry_heap_bytes += entry.heap_bytes();
        outcome
    }

    /// Removes an entry. The last one takes its index.
    pub(crate) fn swap_remove(&mut self, index: usize) -> T {
        let (bucket, at) = self.slot_of(index);
        bucket.swap_remove(at);
        let last = self.len() - 1;
        if index != last {
            let (bucket, at) = self.slot_of(last);
            bucket.slots_mut()[at].index = index as u32;
        }
        let mut entry = self.entries.pop().expect("`index` was in range");
        if index != last {
            std::mem::swap(&mut entry, &mut self.entries[index]);
        }
        self.entry_heap_bytes -= entry.heap_bytes();
        if self.len() < (self.buckets.len() - 1) * ENTRIES_PER_BUCKET / 2 {
            let merged = self.buckets.pop().expect("there were several");
            merged.slots().iter().for_each(|&slot| self.place(slot));
        }
        entry
    }

    /// Visits about `count` entries from `cursor` on, and gives the next cursor, or 0 at the end.
    ///
    /// A cursor is a hash with its bits reversed. In that order every bucket is one range whatever
    /// the table's size, so an entry that stays throughout a scan is visited exactly once.
    pub(crate) fn scan<'a>(
        &'a self,
        cursor: u64,
        count: usize,
        mut visit: impl FnMut(&'a T),
    ) -> u64 {
        let Ok(mut from) = u32::try_from(cursor) else { return 0 };
        let mut visited = 0;
        loop {
            let bucket = self.bucket_of(from.reverse_bits());
            for slot in self.buckets[bucket].slots() {
                if slot.hash.reverse_bits() >= from {
                    visit(&self.entries[slot.index as usize]);
                    visited += 1;
                }
            }
            let level = self.buckets.len().ilog2();
            let is_split = bucket % (1 << level) + (1 << level) < self.buckets.len();
            from = (from | u32::MAX >> (level + u32::from(is_split))).wrapping_add(1);
            if from == 0 || visited >= count {
                return from.into();
            }
        }
    }

    #[inline]
    fn bucket_of(&self, hash: u32) -> usize {
        let unsplit = 1 << self.buckets.len().ilog2();
        let split = hash as usize & (2 * unsplit - 1);
        if split < self.buckets.len() { split } else { split - unsplit }
    }

    #[inline]
    fn place(&mut self, slot: Slot) {
        let bucket = self.bucket_of(slot.hash);
        self.buckets[bucket].push(slot);
    }

    fn slot_of(&mut self, index: usize) -> (&mut Bucket, usize) {
        let bucket = self.bucket_of(hash_of(self.entries[index].key()));
        let bucket = &mut self.buckets[bucket];
        let at = bucket.slots().iter().position(|slot| slot.index as usize == index);
        (bucket, at.expect("every entry has a slot"))
    }
}

impl<T> Index<usize> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: usize) -> &T {
        &self.entries[index]
    }
}

#[inline]
fn hash_of(key: &[u8]) -> u32 {
    HASHER.hash(key) as u32
}

#[derive(Clone, Copy)]
struct Slot {
    hash: u32,
    index: u32,
}

#[derive(Clone)]
#[repr(align(64))]
enum Bucket {
    Inline { used: u8, slots: [Slot; INLINE_SLOTS] },
    Overfull(Vec<Slot>),
}

const _: () = assert!(size_of::<Bucket>() == 64);

impl Bucket {
    const EMPTY: Self = Self::Inline { used: 0, slots: [Slot { hash: 0, index: 0 }; INLINE_SLOTS] };

    #[inline]
    fn slots(&self) -> &[Slot] {
        match self {
            Self::Inline { used, slots } => &slots[..usize::from(*used)],
            Self::Overfull(slots) => slots,
        }
    }

    fn slots_mut(&mut self) -> &mut [Slot] {
        match self {
            Self::Inline { used, slots } => &mut slots[..usize::from(*used)],
            Self::Overfull(slots) => slots,
        }
    }

    #[inline]
    fn push(&mut self, slot: Slot) {
        match self {
            Self::Inline { used, slots } if usize::from(*used) < INLINE_SLOTS => {
                slots[usize::from(*used)] = slot;
                *used += 1;
            }
            Self::Inline { slots, .. } => {
                let mut more = Vec::with_capacity(12);
                more.extend_from_slice(slots);
                more.push(slot);
                *self = Self::Overfull(more);
            }
            Self::Overfull(slots) => slots.push(slot),
        }
    }

    fn swap_remove(&mut self, at: usize) {
        match self {
            Self::Inline { used, slots } => {
                *used -= 1;
                slots[at] = slots[usize::from(*used)];
            }
            Self::Overfull(slots) => _ = slots.swap_remove(at),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(table: &mut Table<Blob>, number: u32) {
        let key = number.to_le_bytes();
        let vacancy = table.find(&key).unwrap_err();
        table.insert(vacancy, Blob::concat(&[&key]));
    }

    #[test]
    fn a_scan_sees_lasting_entries_once_while_the_table_grows_and_shrinks() {
        const LASTING: u32 = 300;
        let mut table = Table::default();
        (0..LASTING).for_each(|number| add(&mut table, number));
        let (mut seen, mut cursor) = (Vec::new(), 0);
        for round in 0.. {
            cursor = table.scan(cursor, 30, |entry| {
                seen.push(u32::from_le_bytes(entry[..].try_into().unwrap()));
            });
            if cursor == 0 {
                break;
            }
            for number in LASTING..3000 {
                if round % 2 == 0 {
                    add(&mut table, number);
                } else {
                    table.swap_remove(table.find(&number.to_le_bytes()).ok().unwrap());
                }
            }
        }
        seen.retain(|&number| number < LASTING);
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..LASTING));
    }

    #[test]
    fn an_emptied_table_gives_its_memory_back() {
        let mut table = Table::default();
        (0..20_000).for_each(|number| add(&mut table, number));
        let full = table.heap_bytes();
        assert!(full < 20_000 * 48, "{full}");
        while table.len() > 0 {
            table.swap_remove(0);
        }
        assert!(table.heap_bytes() < full / 10);
    }
}
