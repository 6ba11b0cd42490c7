//! Small counters in cache-line blocks. A counter that reaches its greatest value stays there, so
//! an overflow can cost a false positive but never a false denial.

use std::f64::consts::LN_2;

use crate::base::prefetch;

/// More probes than this in one block crowd it and raise the false-positive rate.
const MAX_PROBES_PER_BLOCK: u32 = 6;
/// What blocking costs in counters over an ideal Bloom filter at the same rate.
const BLOCKING_OVERHEAD: f64 = 1.14;

#[derive(Clone)]
#[repr(align(64))]
struct Block([u8; 64]);

/// Four-bit counters, which let keys be removed.
pub(crate) type CountingFilter = Filter<4>;

/// With one-bit counters, which stick at once, this is a plain Bloom filter.
#[derive(Clone)]
pub(crate) struct Filter<const COUNTER_BITS: u32> {
    blocks: Vec<Block>,
    blocks_per_key: u32,
    probes_per_block: u32,
    capacity: u64,
    len: u64,
}

impl<const COUNTER_BITS: u32> Filter<COUNTER_BITS> {
    const COUNTERS_PER_BLOCK: u32 = 512 / COUNTER_BITS;
    const STUCK: u8 = (1 << COUNTER_BITS) - 1;

    /// A filter that stays under `false_positive` while it holds up to `capacity` keys.
    pub(crate) fn new(capacity: u64, false_positive: f64) -> Self {
        let probes = (-false_positive.log2()).round().max(1.0) as u32;
        let blocks_per_key = probes.div_ceil(MAX_PROBES_PER_BLOCK);
        let blocks = Self::bytes_for(capacity, false_positive) / size_of::<Block>();
        Self {
            blocks: vec![Block([0; 64]); blocks],
            blocks_per_key,
            probes_per_block: probes.div_ceil(blocks_per_key),
            capacity,
            len: 0,
        }
    }

    /// The memory that [`new`](Self::new) would take.
    pub(crate) fn bytes_for(capacity: u64, false_positive: f64) -> usize {
        let counters = -false_positive.ln() / (LN_2 * LN_2) * BLOCKING_OVERHEAD * capacity as f64;
        let blocks = (counters / f64::from(Self::COUNTERS_PER_BLOCK)).ceil().max(1.0) as usize;
        blocks.saturating_mul(size_of::<Block>())
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of_val(self.blocks.as_slice())
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.capacity
    }

    #[inline]
    pub(crate) fn may_contain(&self, hash: u64) -> bool {
        self.probes(hash).all(|(block, mut counters)| {
            let block = &self.blocks[block].0;
            counters.all(|(byte, shift)| (block[byte] >> shift) & Self::STUCK != 0)
        })
    }

    /// Starts loading the block that rules out nearly every absent key.
    #[inline]
    pub(crate) fn prefetch(&self, hash: u64) {
        let first = self.probes(hash).take(1);
        first.for_each(|(block, _)| prefetch((&raw const self.blocks[block]).addr()));
    }

    /// No fewer than the times `hash` was added, unless its counters are stuck.
    pub(crate) fn count(&self, hash: u64) -> u8 {
        let counts = self.probes(hash).flat_map(|(block, counters)| {
            counters.map(move |(byte, shift)| (self.blocks[block].0[byte] >> shift) & Self::STUCK)
        });
        counts.min().unwrap_or(0)
    }

    /// The counters, a block at a time. Users' filters store these, so the probes are a format.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = &[u8; 64]> {
        self.blocks.iter().map(|block| &block.0)
    }

    /// For restoring a filter, with [`set_len`](Self::set_len).
    pub(crate) fn blocks_mut(&mut self) -> impl Iterator<Item = &mut [u8; 64]> {
        self.blocks.iter_mut().map(|block| &mut block.0)
    }

    pub(crate) fn set_len(&mut self, len: u64) {
        self.len = len;
    }

    pub(crate) fn add(&mut self, hash: u64) {
        self.len += 1;
        self.change(hash, |count| count + 1);
    }

    /// Only for a hash that was added: removing any other would deny keys that are there.
    pub(crate) fn remove(&mut self, hash: u64) {
        self.len = self.len.saturating_sub(1);
        self.change(hash, |count| count.saturating_sub(1));
    }

    fn change(&mut self, hash: u64, next: impl Fn(u8) -> u8) {
        for (block, counters) in self.probes(hash) {
            let block = &mut self.blocks[block].0;
            for (byte, shift) in counters {
                let count = (block[byte] >> shift) & Self::STUCK;
                if count != Self::STUCK {
                    block[byte] ^= (count ^ next(count)) << shift;
                }
            }
        }
    }

    /// The blocks of `hash`, each with the byte and bit offset of its counters there.
    #[inline]
    fn probes(
        &self,
        hash: u64,
    ) -> impl Iterator<Item = (usize, impl Iterator<Item = (usize, u8)> + use<COUNTER_BITS>)>
    + use<COUNTER_BITS> {
        let (blocks, probes_per_block) = (self.blocks.len() as u128, self.probes_per_block);
        (0..u64::from(self.blocks_per_key)).map(move |round| {
            // All keys of a shard share their top bits, so the hash is mixed again first.
            let block = (u128::from(mix(hash, 2 * round)) * blocks) >> 64;
            let bits = mix(hash, 2 * round + 1);
            let counters = (0..probes_per_block).map(move |probe| {
                let counter = (bits >> (Self::COUNTERS_PER_BLOCK.ilog2() * probe)) as u32;
                let bit = counter % Self::COUNTERS_PER_BLOCK * COUNTER_BITS;
                (bit as usize / 8, bit as u8 % 8)
            });
            (block as usize, counters)
        })
    }
}

#[inline]
fn mix(hash: u64, round: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&hash.to_le_bytes(), round)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_filter_keeps_its_promised_rate() {
        for promised in [0.01, 0.001, 0.0002] {
            let mut filter = CountingFilter::new(50_000, promised);
            (0..50_000).for_each(|key| filter.add(key));
            assert!((0..50_000).all(|key| filter.may_contain(key)));
            let passed = (50_000..550_000).filter(|&key| filter.may_contain(key)).count();
            assert!(passed as f64 / 500_000.0 <= promised, "{passed} passed at {promised}");
        }
    }

    #[test]
    fn removal_forgets_a_key_and_never_its_neighbours_even_when_counters_stick() {
        let mut filter = CountingFilter::new(100, 0.001);
        filter.add(1);
        filter.remove(1);
        assert!(!filter.may_contain(1));
        (0..5000).for_each(|key| filter.add(key));
        (100..5000).for_each(|key| filter.remove(key));
        assert!((0..100).all(|key| filter.may_contain(key)));
    }
}
