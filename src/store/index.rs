//! What memory holds of a layer, so that a key is found with one read: where its blocks start, and
//! a Bloom filter of its keys. Both are as fine as the memory allows, and are built from sled.

use super::record::Position;
use crate::bloom::Filter;

pub(super) const BLOCK_BYTES: u64 = 4 << 10;
const MIN_FILTER_BITS: f64 = 1.5;
const MAX_FILTER_BITS: f64 = 22.0;
/// So many more bits a key make a filter's false positives rarer by a factor of e.
const BITS_PER_NAT: f64 = 2.373;
/// Fences may take one part in this many of the memory.
const FENCE_SHARE: u64 = 3;
/// Indexes are built to this share of the memory, so that some growth does not outdate them.
const BUILT_SHARE: f64 = 0.85;

/// Where a block starts: in its file, and in its layer's directory.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    pub(super) block: u64,
    pub(super) directory: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Fence {
    pub(super) first: Position,
    pub(super) place: Place,
}

/// The memory for the indexes of one partition.
#[derive(Clone, Copy, Debug)]
pub(super) struct Allowance {
    pub(super) bytes: u64,
    /// While all keys are in memory, nobody would ask a filter.
    pub(super) has_filters: bool,
}

/// How fine an index is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Sizing {
    /// The bytes of blocks from one fence to the next, at least.
    fence_gap: u64,
    /// For each key. Zero for no filter.
    filter_bits: f64,
}

/// Of one layer.
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub(super) records: u64,
    pub(super) bytes: u64,
}

impl Allowance {
    fn fence_gap(self, layers: &[Size]) -> u64 {
        let fences = self.bytes / FENCE_SHARE / size_of::<Fence>() as u64;
        (layers.iter().map(|layer| layer.bytes).sum::<u64>() / fences.max(1)).max(BLOCK_BYTES)
    }

    /// The filters' bits for each key, on average.
    pub(super) fn filter_bits(self, layers: &[Size]) -> f64 {
        let fences = layers.iter().map(|layer| layer.bytes).sum::<u64>() / self.fence_gap(layers);
        let bytes = self.bytes as f64 * BUILT_SHARE - (fences * size_of::<Fence>() as u64) as f64;
        8.0 * bytes.max(0.0) / layers.iter().map(|layer| layer.records).sum::<u64>().max(1) as f64
    }

    /// A needless read costs the same in any layer, and is cheaper to prevent in a small one. So
    /// each layer's rate of false positives is in proportion to its keys, as in Monkey.
    pub(super) fn divide(self, layers: &[Size]) -> Vec<Sizing> {
        let (mean_bits, fence_gap) = (self.filter_bits(layers), self.fence_gap(layers));
        let keys: Vec<_> = layers.iter().map(|layer| layer.records.max(1) as f64).collect();
        let mean = |of: &dyn Fn(f64) -> f64| {
            keys.iter().map(|&keys| keys * of(keys)).sum::<f64>() / keys.iter().sum::<f64>()
        };
        let mean_log = mean(&f64::ln);
        let ideal = |keys: f64| (mean_bits + BITS_PER_NAT * (mean_log - keys.ln())).max(0.0);
        let scale = mean_bits / mean(&ideal).max(f64::MIN_POSITIVE);
        let sizing = |&keys: &f64| {
            let bits = (ideal(keys) * scale).min(MAX_FILTER_BITS);
            let has_filter = self.has_filters && bits >= MIN_FILTER_BITS;
            Sizing { fence_gap, filter_bits: if has_filter { bits } else { 0.0 } }
        };
        keys.iter().map(sizing).collect()
    }
}

impl Sizing {
    pub(super) fn is_finer_than(self, other: Self) -> bool {
        self.fence_gap + self.fence_gap / 8 < other.fence_gap
            || self.filter_bits > other.filter_bits
    }

    pub(super) fn is_far_coarser_than(self, other: Self) -> bool {
        self.fence_gap > 2 * other.fence_gap
            || self.filter_bits + MIN_FILTER_BITS < other.filter_bits * 0.6
    }
}

pub(super) struct Index {
    pub(super) sizing: Sizing,
    pub(super) fences: Vec<Fence>,
    filter: Option<Filter<1>>,
}

fn fingerprint(position: Position) -> u64 {
    position as u64 ^ ((position >> u64::BITS) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Index {
    /// For up to `records`.
    pub(super) fn new(sizing: Sizing, records: u64) -> Self {
        let filter = || Filter::new(records, (-sizing.filter_bits / BITS_PER_NAT).exp());
        Self { sizing, fences: Vec::new(), filter: (sizing.filter_bits > 0.0).then(filter) }
    }

    pub(super) fn add_block(&mut self, first: Position, place: Place) {
        if self.fences.last().is_none_or(|it| place.block >= it.place.block + self.sizing.fence_gap)
        {
            self.fences.push(Fence { first, place });
        }
    }

    #[inline]
    pub(super) fn add_record(&mut self, position: Position) {
        if let Some(filter) = &mut self.filter {
            filter.add(fingerprint(position));
        }
    }

    #[inline]
    pub(super) fn may_hold(&self, position: Position) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.may_contain(fingerprint(position)))
    }

    pub(super) fn bytes(&self) -> u64 {
        (size_of_val(&*self.fences) + self.filter.as_ref().map_or(0, Filter::bytes)) as u64
    }
}

#[test]
fn indexes_stay_within_their_memory_however_much_is_stored() {
    let allowance = Allowance { bytes: 64 << 10, has_filters: true };
    for scale in [1, 10, 100, 1000, 100_000] {
        let layers =
            [900, 90, 9, 1].map(|share| Size { records: share * scale, bytes: share * scale * 50 });
        let (sizings, mut bytes) = (allowance.divide(&layers), 0);
        for (layer, &sizing) in layers.iter().zip(&sizings) {
            let mut index = Index::new(sizing, layer.records);
            for block in (0..layer.bytes).step_by(BLOCK_BYTES as usize) {
                index.add_block(0, Place { block, directory: 0 });
            }
            bytes += index.bytes();
        }
        assert!(bytes <= allowance.bytes, "{bytes} bytes at a scale of {scale}");
        assert!(sizings.is_sorted_by_key(|sizing| sizing.filter_bits));
        assert!(scale > 10 || sizings[0].filter_bits == MAX_FILTER_BITS);
    }
}
