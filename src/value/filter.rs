//! Users' filters: a chain of Bloom filters that gains a larger, stricter layer when it is full.
//!
//! The rates of the layers form a geometric series, so the chain keeps its promised rate however
//! far it grows. With counters in place of bits, items can also be deleted.
//!
//! Layer n gets the share (1 - r) r^n of that rate, with r = 0.5 for bits and 0.8 for counters. All
//! copies of an item go to one layer, and a delete lowers counters only when exactly one layer
//! matches, so it never denies another item.
//!
//! Stored: the settings, the counts and each layer's length, then the counters. Layer sizes follow
//! from the settings, so the sizing, the probes and the hash (unseeded xxh3) are part of the format.

use xxhash_rust::xxh3::xxh3_64;

use super::{
    Object,
    Operand::{Bytes, Int},
    Operation, Patch,
};
use crate::{
    base::codec::{Corrupt, Reader, Write},
    bloom::Filter,
};

/// No filter grows beyond this.
pub(crate) const MAX_BYTES: usize = 512 << 20;
const MAX_LAYERS: usize = 512;
const BLOCK_BYTES: usize = 64;

const ADD: u8 = 0;
const LOAD_CHUNK: u8 = 1;
const DELETE: u8 = 2;
const COMPACT: u8 = 3;

const DAMAGED: Corrupt = Corrupt("a filter is damaged");

/// What the `BF` commands work on.
pub(crate) type BloomFilter = ScalingFilter<1>;
/// What the `CF` commands work on.
pub(crate) type DeletableFilter = ScalingFilter<4>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct FilterSettings {
    pub(crate) false_positive: f64,
    /// Of the first layer.
    pub(crate) capacity: u64,
    /// How many times larger each layer is than the last. 0 allows only one.
    pub(crate) expansion: u16,
    /// The bucket size and the most iterations that a cuckoo filter was asked for. They are only
    /// reported.
    pub(crate) cuckoo_tuning: (u8, u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// It is full and may not grow.
    Full,
    /// It would take more memory than it may.
    TooLarge,
}

#[derive(Clone)]
pub(crate) struct ScalingFilter<const COUNTER_BITS: u32>(Box<State<COUNTER_BITS>>);

#[derive(Clone)]
struct State<const COUNTER_BITS: u32> {
    settings: FilterSettings,
    layers: Vec<Filter<COUNTER_BITS>>,
    bytes: usize,
    items: u64,
    deletions: u64,
}

impl<const COUNTER_BITS: u32> ScalingFilter<COUNTER_BITS> {
    pub(crate) const DELETES: bool = COUNTER_BITS > 1;

    pub(crate) fn new(settings: FilterSettings, max_bytes: usize) -> Result<Self, Refusal> {
        let state = State { settings, layers: Vec::new(), bytes: 0, items: 0, deletions: 0 };
        let mut filter = Self(Box::new(state));
        filter.grow(max_bytes).map(|()| filter)
    }

    fn grow(&mut self, max_bytes: usize) -> Result<(), Refusal> {
        let State { settings, layers, bytes, .. } = &mut *self.0;
        // Counters are dear, so their layers tighten gently. A cuckoo filter's usual expansion of
        // 1 would make every lookup slower with each few items.
        let (tightening, least_growth) = if Self::DELETES { (0.8, 2) } else { (0.5, 1) };
        let share = match settings.expansion {
            0 if layers.is_empty() => 1.0,
            0 => return Err(Refusal::Full),
            _ => layers.iter().fold(1.0 - tightening, |share, _| share * tightening),
        };
        let growth = u64::from(settings.expansion.max(least_growth));
        let capacity = layers.last().map_or(settings.capacity, |last| last.capacity() * growth);
        let rate = settings.false_positive * share;
        let needed = bytes.saturating_add(Filter::<COUNTER_BITS>::bytes_for(capacity, rate));
        if needed > max_bytes.min(MAX_BYTES) || layers.len() == MAX_LAYERS {
            return Err(Refusal::TooLarge);
        }
        layers.push(Filter::new(capacity, rate));
        *bytes = needed;
        Ok(())
    }

    pub(crate) fn settings(&self) -> FilterSettings {
        self.0.settings
    }

    pub(crate) fn layers(&self) -> &[Filter<COUNTER_BITS>] {
        &self.0.layers
    }

    pub(crate) fn items(&self) -> u64 {
        self.0.items
    }

    pub(crate) fn deletions(&self) -> u64 {
        self.0.deletions
    }

    pub(crate) fn may_contain(&self, item: &[u8]) -> bool {
        self.layer_with(xxh3_64(item)).is_some()
    }

    fn layer_with(&self, hash: u64) -> Option<usize> {
        self.0.layers.iter().rposition(|layer| layer.may_contain(hash))
    }

    /// Returns whether it was added. An item that seems to be there is only added `again`.
    pub(crate) fn add(
        &mut self,
        item: &[u8],
        again: bool,
        max_bytes: usize,
        patch: &mut Patch<'_>,
    ) -> Result<bool, Refusal> {
        let hash = xxh3_64(item);
        let holder = self.layer_with(hash);
        if holder.is_some() && !again {
            return Ok(false);
        }
        // All copies of an item go to one layer, or deleting could not tell where they are.
        let with_room = || self.0.layers.iter().rposition(|layer| layer.len() < layer.capacity());
        let layer = match holder.filter(|_| self.0.settings.expansion > 0).or_else(with_room) {
            Some(layer) => layer,
            None => self.grow(max_bytes).map(|()| self.0.layers.len() - 1)?,
        };
        self.0.layers[layer].add(hash);
        self.0.items += 1;
        patch.record(ADD, [Bytes(item)]);
        Ok(true)
    }

    /// All but the counters, from which [`Self::from_header`] makes a filter ready for them.
    pub(crate) fn encode_header(&self, out: &mut Vec<u8>) {
        let State { settings, layers, items, deletions, .. } = &*self.0;
        let (bucket_size, iterations) = settings.cuckoo_tuning;
        out.extend([COUNTER_BITS as u8, bucket_size]);
        out.float(settings.false_positive);
        let counts = [settings.capacity, settings.expansion.into(), iterations.into()];
        let counts = counts.into_iter().chain([*items, *deletions, layers.len() as u64]);
        counts.chain(layers.iter().map(Filter::len)).for_each(|count| out.varint(count));
    }

    pub(crate) fn from_header(input: &mut Reader<'_>, max_bytes: usize) -> Result<Self, Corrupt> {
        let ([bits, bucket_size], false_positive) = (input.array()?, input.float()?);
        let (capacity, expansion) = (input.narrow::<u32>()?.into(), input.narrow()?);
        let cuckoo_tuning = (bucket_size, input.narrow()?);
        let is_rate = false_positive > 0.0 && false_positive <= 0.25;
        if u32::from(bits) != COUNTER_BITS || !is_rate || capacity == 0 || bucket_size == 0 {
            return Err(DAMAGED);
        }
        let settings = FilterSettings { false_positive, capacity, expansion, cuckoo_tuning };
        let mut filter = Self::new(settings, max_bytes).or(Err(DAMAGED))?;
        let count = |input: &mut Reader<'_>| input.narrow::<i64>().map(i64::unsigned_abs);
        (filter.0.items, filter.0.deletions) = (count(input)?, count(input)?);
        for layer in 0..input.count()? {
            if layer > 0 {
                filter.grow(max_bytes).or(Err(DAMAGED))?;
            }
            filter.0.layers[layer].set_len(count(input)?);
        }
        Ok(filter)
    }

    /// Appends the counters from byte `offset` on, to about `limit` bytes.
    pub(crate) fn dump_chunk(&self, offset: usize, limit: usize, out: &mut Vec<u8>) {
        let blocks = self.0.layers.iter().flat_map(Filter::blocks).skip(offset / BLOCK_BYTES);
        blocks.take(limit / BLOCK_BYTES).for_each(|block| out.extend_from_slice(block));
    }

    /// Puts back a chunk that ends before byte `end`.
    pub(crate) fn load_chunk(
        &mut self,
        end: usize,
        chunk: &[u8],
        patch: &mut Patch<'_>,
    ) -> Result<(), Corrupt> {
        let offset = end.checked_sub(chunk.len()).ok_or(DAMAGED)?;
        let (source, []) = chunk.as_chunks::<BLOCK_BYTES>() else { return Err(DAMAGED) };
        if !offset.is_multiple_of(BLOCK_BYTES) || end > self.0.bytes {
            return Err(DAMAGED);
        }
        let blocks = self.0.layers.iter_mut().flat_map(Filter::blocks_mut);
        blocks.skip(offset / BLOCK_BYTES).zip(source).for_each(|(block, source)| *block = *source);
        // The command's position is one more than the end: 1 stands for the header.
        patch.record(LOAD_CHUNK, [Int(end as i64 + 1), Bytes(chunk)]);
        Ok(())
    }

    /// No fewer than the copies of `item` that are there, up to 15.
    pub(crate) fn count(&self, item: &[u8]) -> usize {
        let hash = xxh3_64(item);
        self.0.layers.iter().map(|layer| usize::from(layer.count(hash))).sum()
    }

    /// Takes out one copy of an item that was added. Returns false if none seems to be there.
    pub(crate) fn delete(&mut self, item: &[u8], patch: &mut Patch<'_>) -> bool {
        let hash = xxh3_64(item);
        let mut holders = self.0.layers.iter_mut().filter(|layer| layer.may_contain(hash));
        match (holders.next(), holders.next()) {
            (None, _) => return false,
            (Some(layer), None) => layer.remove(hash),
            // It is a false positive in one of them, where removing it would deny other items.
            (Some(_), Some(_)) => {}
        }
        self.0.items = self.0.items.saturating_sub(1);
        self.0.deletions += 1;
        patch.record(DELETE, [Bytes(item)]);
        true
    }

    /// Frees the last layers, if they are empty.
    pub(crate) fn compact(&mut self, patch: &mut Patch<'_>) {
        while self.0.layers.len() > 1
            && let Some(layer) = self.0.layers.pop_if(|layer| layer.len() == 0)
        {
            self.0.bytes -= layer.bytes();
            patch.record(COMPACT, []);
        }
    }
}

impl<const COUNTER_BITS: u32> Object for ScalingFilter<COUNTER_BITS> {
    const TYPE_NAME: &'static str = if Self::DELETES { "MBbloomCF" } else { "MBbloom--" };
    const OPERATIONS: &'static [&'static str] = if Self::DELETES {
        &["CF.ADD", "CF.LOADCHUNK", "CF.DEL", "CF.COMPACT"]
    } else {
        &["BF.ADD", "BF.LOADCHUNK"]
    };

    fn encode(&self, out: &mut Vec<u8>) {
        self.encode_header(out);
        out.reserve(self.0.bytes);
        self.dump_chunk(0, usize::MAX, out);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let mut filter = Self::from_header(input, input.rest().len())?;
        filter.load_chunk(filter.0.bytes, input.take(filter.0.bytes)?, &mut Patch::discarding())?;
        Ok(filter)
    }

    fn replay(&mut self, Operation { code, mut operands }: Operation<'_>) -> Result<(), Corrupt> {
        let patch = &mut Patch::discarding();
        match code {
            ADD => {
                _ = self.add(operands.bytes()?, Self::DELETES, MAX_BYTES, patch).or(Err(DAMAGED))?
            }
            LOAD_CHUNK => {
                let end = operands.int::<usize>()?.wrapping_sub(1);
                self.load_chunk(end, operands.bytes()?, patch)?;
            }
            DELETE if Self::DELETES => _ = self.delete(operands.bytes()?, patch),
            COMPACT if Self::DELETES => self.compact(patch),
            _ => return Err(DAMAGED),
        }
        Ok(())
    }

    fn heap_bytes(&self) -> usize {
        size_of::<State<COUNTER_BITS>>() + size_of_val(self.layers()) + self.0.bytes
    }

    fn ends_key(&self) -> bool {
        false
    }

    fn encoding(&self) -> &'static str {
        "raw"
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::operations;

    const SETTINGS: FilterSettings = FilterSettings {
        false_positive: 0.01,
        capacity: 100,
        expansion: 2,
        cuckoo_tuning: (2, 20),
    };

    fn filled<const BITS: u32>(items: u32, patch: &mut Patch<'_>) -> ScalingFilter<BITS> {
        let mut filter = ScalingFilter::new(SETTINGS, MAX_BYTES).unwrap();
        for item in 0..items {
            filter.add(&item.to_le_bytes(), BITS > 1, MAX_BYTES, patch).unwrap();
        }
        filter
    }

    fn passing<const BITS: u32>(
        filter: &ScalingFilter<BITS>,
        items: impl Iterator<Item = u32>,
    ) -> usize {
        items.filter(|item| filter.may_contain(&item.to_le_bytes())).count()
    }

    #[test]
    fn a_filter_grown_a_hundredfold_keeps_its_rate() {
        let filter = filled::<1>(12_000, &mut Patch::discarding());
        assert_eq!(passing(&filter, 0..12_000), 12_000);
        assert!(passing(&filter, 12_000..42_000) < 300);
        assert!(filter.heap_bytes() < 12_000 * 3);
    }

    #[test]
    fn deleting_across_layers_denies_nothing_that_stays_and_replays_alike() {
        let mut recorded = Vec::new();
        let patch = &mut Patch::writing_to(&mut recorded);
        let mut filter = filled::<4>(8000, patch);
        assert!((0..8000u32).step_by(2).all(|item| filter.delete(&item.to_le_bytes(), patch)));
        assert_eq!(passing(&filter, (1..8000).step_by(2)), 4000);
        assert!(passing(&filter, (0..8000).step_by(2)) < 60);

        let mut replica = filled::<4>(0, &mut Patch::discarding());
        operations(&recorded).for_each(|operation| replica.replay(operation.unwrap()).unwrap());
        let [mut ours, mut theirs] = [Vec::new(), Vec::new()];
        replica.encode(&mut theirs);
        DeletableFilter::decode(&mut Reader::new(&std::mem::take(&mut theirs)))
            .unwrap()
            .encode(&mut theirs);
        filter.encode(&mut ours);
        assert_eq!(ours, theirs);
        assert!(DeletableFilter::decode(&mut Reader::new(&ours[..ours.len() - 1])).is_err());
    }
}
