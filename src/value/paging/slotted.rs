//! A page of named records in the order of a number: the leaf of tables and of orders.
//!
//! ```text
//! page   = varint(count) key* counted(record*)
//! record = counted(name) varint(2 * value's length + has word) word? value
//! ```

use super::{Edit, Fence, PAGE_BYTES, Page};
use crate::base::{
    allocation_size,
    codec::{Corrupt, Reader, Write, varint_bytes},
    prefetch_pair, prefetch_whole,
};

/// A page with more is split, so that a search of its slots reads few cache lines.
const MAX_RECORDS: usize = 64;
/// Slots are added this many at a time.
const SLOT_STEP: usize = 8;

pub(in crate::value) trait SortKey: Copy + PartialOrd + Fence {
    type Fence: Fence;

    /// What parts two neighbouring records, if they may lie in different pages.
    fn fence(lower: (Self, &[u8]), upper: (Self, &[u8])) -> Option<Self::Fence>;
}

#[derive(Clone, Copy)]
pub(in crate::value) struct Record<'a> {
    pub(in crate::value) name: &'a [u8],
    /// A field's deadline, or the bits of a member's score.
    pub(in crate::value) word: Option<u64>,
    pub(in crate::value) value: &'a [u8],
}

impl<'a> Record<'a> {
    #[inline(always)]
    fn decode(input: &mut Reader<'a>) -> Result<Self, Corrupt> {
        let (name, head) = (input.counted()?, input.narrow::<usize>()?);
        let word = if head & 1 == 0 { None } else { Some(input.word()?) };
        Ok(Self { name, word, value: input.take(head / 2)? })
    }

    #[inline(always)]
    fn head(self) -> usize {
        2 * self.value.len() + usize::from(self.word.is_some())
    }

    #[inline(always)]
    fn encode(self, out: &mut Vec<u8>) {
        out.counted(self.name);
        out.varint(self.head() as u64);
        self.word.inspect(|&word| out.word(word));
        out.extend_from_slice(self.value);
    }

    #[inline(always)]
    fn bytes(self) -> usize {
        let heads = varint_bytes(self.name.len()) + varint_bytes(self.head());
        heads + self.name.len() + self.word.map_or(0, |_| 8) + self.value.len()
    }
}

#[derive(Clone, Copy)]
struct Slot<K> {
    key: K,
    at: u32,
}

#[derive(Clone)]
pub(in crate::value) struct Slotted<K> {
    slots: Vec<Slot<K>>,
    /// In the order they came, with those that were removed since it last had to grow.
    records: Vec<u8>,
    live_bytes: usize,
}

impl<K> Default for Slotted<K> {
    fn default() -> Self {
        Self { slots: Vec::new(), records: Vec::new(), live_bytes: 0 }
    }
}

impl<K: SortKey> Slotted<K> {
    #[inline(always)]
    pub(in crate::value) fn key(&self, index: usize) -> K {
        self.slots[index].key
    }

    #[inline(always)]
    pub(in crate::value) fn record(&self, index: usize) -> Record<'_> {
        self.record_in(self.slots[index])
    }

    #[inline(always)]
    fn record_in(&self, slot: Slot<K>) -> Record<'_> {
        let input = &mut Reader::new(&self.records[slot.at as usize..]);
        Record::decode(input).expect("it was checked when it was written or decoded")
    }

    #[inline(always)]
    fn encoded(&self, slot: Slot<K>) -> &[u8] {
        &self.records[slot.at as usize..][..self.record_in(slot).bytes()]
    }

    /// How many records have a key that `is_before` holds for. Those must be the first.
    #[inline(always)]
    pub(in crate::value) fn count_keys(&self, is_before: impl Fn(K) -> bool) -> usize {
        self.slots.partition_point(|slot| is_before(slot.key))
    }

    /// The same by name.
    pub(in crate::value) fn count_names(&self, is_before: impl Fn(&[u8]) -> bool) -> usize {
        self.slots.partition_point(|slot| is_before(self.record_in(*slot).name))
    }

    /// In a page that is in the order of keys and then names: where a record is, or belongs.
    #[inline(always)]
    pub(in crate::value) fn index_of(&self, key: K, name: &[u8]) -> usize {
        let first = self.count_keys(|other| other < key);
        let ties = self.slots[first..].iter().take_while(|slot| slot.key == key).count();
        let ties = &self.slots[first..first + ties];
        first + ties.partition_point(|slot| self.record_in(*slot).name < name)
    }

    /// In such a page, gives a record a key that is no other page's business, and leaves its bytes.
    #[inline]
    pub(in crate::value) fn rekey(&mut self, index: usize, key: K, name: &[u8]) {
        let slot = self.slots.remove(index);
        self.slots.insert(self.index_of(key, name), Slot { key, ..slot });
    }

    #[inline(always)]
    pub(in crate::value) fn prefetch_record(&self, index: usize) {
        let at = self.slots.get(index).map_or(self.records.len(), |slot| slot.at as usize);
        prefetch_pair(self.records.as_ptr().addr() + at);
    }

    /// Where an insertion would write.
    #[inline(always)]
    pub(in crate::value) fn prefetch_end(&self) {
        self.prefetch_record(self.slots.len());
    }

    #[inline]
    pub(in crate::value) fn insert(&mut self, index: usize, key: K, record: Record<'_>) {
        let bytes = record.bytes();
        if self.records.len() + bytes > self.records.capacity() {
            self.make_room(bytes);
        }
        if self.slots.len() == self.slots.capacity() {
            self.slots.reserve_exact(SLOT_STEP);
        }
        let at = self.records.len().try_into().expect("a page with a huge record has no other");
        self.slots.insert(index, Slot { key, at });
        record.encode(&mut self.records);
        self.live_bytes += bytes;
    }

    /// `record` has the same name.
    #[inline]
    pub(in crate::value) fn replace(&mut self, index: usize, record: Record<'_>) {
        let (Slot { key, at }, old) = (self.slots[index], self.record(index));
        if old.head() != record.head() {
            self.remove(index);
            return self.insert(index, key, record);
        }
        let value_at = at as usize + old.bytes() - old.value.len();
        let (before, after) = self.records.split_at_mut(value_at);
        after[..record.value.len()].copy_from_slice(record.value);
        if let (Some(word), Some(place)) = (record.word, before.last_chunk_mut()) {
            *place = word.to_le_bytes();
        }
    }

    #[inline]
    pub(in crate::value) fn remove(&mut self, index: usize) {
        self.live_bytes -= self.record(index).bytes();
        self.slots.remove(index);
        if self.live_bytes < self.records.capacity() / 4 {
            self.repack(0);
        }
    }

    fn make_room(&mut self, bytes: usize) {
        if self.live_bytes < self.records.len() {
            // With some to spare, or each change of a full page would come here.
            return self.repack(bytes + self.live_bytes.min(PAGE_BYTES) / 8);
        }
        self.records.reserve_exact(allocation_size(self.live_bytes + bytes) - self.live_bytes);
    }

    /// Leaves out the removed records, and room for `more_bytes`.
    fn repack(&mut self, more_bytes: usize) {
        *self = self.part(0..self.slots.len(), more_bytes);
    }

    fn part(&self, indexes: std::ops::Range<usize>, more_bytes: usize) -> Self {
        let live_bytes = match indexes.len() == self.slots.len() {
            true => self.live_bytes,
            false => indexes.clone().map(|index| self.record(index).bytes()).sum(),
        };
        let mut records = Vec::with_capacity(allocation_size(live_bytes + more_bytes));
        let mut slots = Vec::with_capacity((indexes.len() + 1).next_multiple_of(SLOT_STEP));
        for &slot in &self.slots[indexes] {
            slots.push(Slot { at: records.len() as u32, ..slot });
            records.extend_from_slice(self.encoded(slot));
        }
        Self { slots, records, live_bytes }
    }

    /// Follows an insertion.
    #[inline(always)]
    pub(in crate::value) fn split_if_full(&mut self, edit: &mut Edit<Self>) {
        if self.weight() > PAGE_BYTES && self.slots.len() > 1 {
            edit.next = self.split();
        }
    }

    #[cold]
    fn split(&mut self) -> Option<(<K as SortKey>::Fence, Self)> {
        let (len, mut bytes) = (self.slots.len(), 0);
        let is_past_half = |index: &usize| {
            bytes += self.record(index - 1).bytes();
            bytes >= self.live_bytes / 2
        };
        let middle = (1..len).find(is_past_half).unwrap_or(len - 1);
        let item = |index| (self.key(index), self.record(index).name);
        let mut nearest = (middle..len).chain((1..middle).rev());
        let (index, fence) =
            nearest.find_map(|index| Some((index, K::fence(item(index - 1), item(index))?)))?;
        let upper = self.part(index..len, 0);
        *self = self.part(0..index, 0);
        Some((fence, upper))
    }
}

impl<K: SortKey> Page for Slotted<K> {
    type Fence = <K as SortKey>::Fence;

    #[inline(always)]
    fn len(&self) -> usize {
        self.slots.len()
    }

    #[inline(always)]
    fn heap_bytes(&self) -> usize {
        self.slots.capacity() * size_of::<Slot<K>>() + self.records.capacity()
    }

    #[inline(always)]
    fn prefetch(&self) {
        prefetch_whole(&self.slots[..]);
    }

    #[inline(always)]
    fn weight(&self) -> usize {
        self.live_bytes.max(self.slots.len() * (PAGE_BYTES / MAX_RECORDS))
    }

    fn join(&mut self, next: &Self) {
        self.repack(next.live_bytes);
        (0..next.len()).for_each(|at| self.insert(self.len(), next.key(at), next.record(at)));
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.varint(self.slots.len() as u64);
        self.slots.iter().for_each(|slot| slot.key.encode(out));
        out.varint(self.live_bytes as u64);
        self.slots.iter().for_each(|slot| out.extend_from_slice(self.encoded(*slot)));
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        const MALFORMED: Corrupt = Corrupt("a page of records is malformed");
        let count = input.count()?;
        let mut slots = Vec::with_capacity(count.next_multiple_of(SLOT_STEP));
        for _ in 0..count {
            slots.push(Slot { key: K::decode(input)?, at: 0 });
        }
        let encoded = input.counted()?;
        let (input, mut live_bytes) = (&mut Reader::new(encoded), 0);
        for slot in &mut slots {
            slot.at = u32::try_from(live_bytes).map_err(|_| MALFORMED)?;
            live_bytes += Record::decode(input)?.bytes();
        }
        if live_bytes != encoded.len() || !input.is_empty() {
            return Err(MALFORMED);
        }
        let mut records = Vec::with_capacity(allocation_size(live_bytes));
        records.extend_from_slice(encoded);
        Ok(Self { slots, records, live_bytes })
    }
}
