//! HyperLogLog sketches, held in strings in Redis's format so that they move between the two.
//!
//! A 16-byte header (`HYLL`, the form, three spare bytes, a cached count whose top bit marks it
//! stale) comes before 16,384 registers. The dense form gives each six bits. The sparse form is a
//! list of runs: `00nnnnnn` and `01nnnnnn nnnnnnnn` are n+1 zeros, `1vvvvvnn` is n+1 of value v+1.
//! Counts use Ertl's estimator (arXiv:1702.01284).
//!
//! `PFADD` is recorded as the elements that raised a register, and a `PFCOUNT` that fills the cached
//! count as itself.

use bytes::BytesMut;
use smallvec::SmallVec;

const INDEX_BITS: u32 = 14;
const REGISTERS: usize = 1 << INDEX_BITS;
const MAX_RANK: usize = 64 - INDEX_BITS as usize + 1;
const HEADER_BYTES: usize = 16;
const DENSE_BYTES: usize = HEADER_BYTES + REGISTERS * 6 / 8;
const FORM: usize = 4;
const DENSE: u8 = 0;
const SPARSE: u8 = 1;
const STALE: u8 = 0x80;
const MAX_SPARSE_BYTES: usize = 3000;
const MAX_SPARSE_VALUE: u8 = 32;
const MAX_VALUE_RUN: usize = 4;

/// A sketch of nothing.
pub(crate) const EMPTY: &[u8] = b"HYLL\x01\0\0\0\0\0\0\0\0\0\0\x80\x7f\xff";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SketchError {
    NotASketch,
    Damaged,
}

/// A string whose header is a sketch's.
#[derive(Clone, Copy)]
pub(crate) struct Sketch<'a>(&'a [u8]);

impl<'a> Sketch<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Result<Self, SketchError> {
        let is_whole = match bytes.get(FORM) {
            Some(&DENSE) => bytes.len() == DENSE_BYTES,
            Some(&SPARSE) => bytes.len() >= HEADER_BYTES,
            _ => false,
        };
        (is_whole && bytes.starts_with(b"HYLL"))
            .then_some(Self(bytes))
            .ok_or(SketchError::NotASketch)
    }

    pub(crate) fn is_dense(self) -> bool {
        self.0[FORM] == DENSE
    }

    pub(crate) fn cached_count(self) -> Option<i64> {
        let count = i64::from_le_bytes(*self.0[8..].first_chunk()?);
        (count >= 0).then_some(count)
    }

    pub(crate) fn count(self) -> Result<i64, SketchError> {
        let mut histogram = [0; 64];
        self.for_each_run(|_, length, value| histogram[usize::from(value)] += length)?;
        Ok(estimate(&histogram))
    }

    /// Whether adding `element` would change anything.
    pub(crate) fn lacks(self, element: &[u8]) -> Result<bool, SketchError> {
        let (index, rank) = observe(element);
        let value = if self.is_dense() {
            dense_get(self.0, index)
        } else {
            self.run_at(Mark::START, index)?.0.value
        };
        Ok(value < rank)
    }

    /// Shows `visit` the first register, the length and the value of each run of equal registers.
    #[inline]
    fn for_each_run(self, mut visit: impl FnMut(usize, usize, u8)) -> Result<(), SketchError> {
        if self.is_dense() {
            for (at, bytes) in self.0[HEADER_BYTES..].as_chunks::<3>().0.iter().enumerate() {
                let four = spread_four(dense_word(bytes));
                (0..4).for_each(|n| visit(at * 4 + n, 1, four[n]));
            }
            return Ok(());
        }
        let mut covered = 0;
        for run in self.runs(Mark::START) {
            covered = run.first + run.length;
            if covered > REGISTERS {
                break;
            }
            visit(run.first, run.length, run.value);
        }
        if covered == REGISTERS { Ok(()) } else { Err(SketchError::Damaged) }
    }

    #[inline]
    fn runs(self, from: Mark) -> impl Iterator<Item = Run> {
        let after = move |run: &Run| Run::read(self.0, run.at + run.bytes, run.first + run.length);
        std::iter::successors(Run::read(self.0, from.at, from.first), after)
    }

    /// The run that holds register `index`, and where the one before it starts.
    fn run_at(self, from: Mark, index: usize) -> Result<(Run, usize), SketchError> {
        let mut previous = from.at;
        for run in self.runs(from) {
            if index < run.first + run.length {
                return Ok((run, previous));
            }
            previous = run.at;
        }
        Err(SketchError::Damaged)
    }
}

/// Where a run starts, in bytes and in registers.
#[derive(Clone, Copy)]
struct Mark {
    at: usize,
    first: usize,
}

impl Mark {
    const START: Self = Self { at: HEADER_BYTES, first: 0 };
}

/// Registers of one value in the sparse form, and the bytes that say so.
#[derive(Clone, Copy)]
struct Run {
    at: usize,
    bytes: usize,
    first: usize,
    length: usize,
    value: u8,
}

impl Run {
    #[inline]
    fn read(sketch: &[u8], at: usize, first: usize) -> Option<Self> {
        let (bytes, length, value) = match *sketch.get(at)? {
            code @ ..0x40 => (1, usize::from(code), 0),
            code @ 0x40..0x80 => {
                let low = sketch.get(at + 1).copied().unwrap_or(0);
                (2, usize::from(u16::from_be_bytes([code & 0x3f, low])), 0)
            }
            code => (1, usize::from(code & 3), (code >> 2 & 31) + 1),
        };
        Some(Self { at, bytes, first, length: length + 1, value })
    }

    fn write(length: usize, value: u8) -> SmallVec<[u8; 2]> {
        match (length, value) {
            (0, _) => SmallVec::new(),
            (..=64, 0) => SmallVec::from_slice(&[length as u8 - 1]),
            (_, 0) => (0x4000 | (length as u16 - 1)).to_be_bytes().into(),
            _ => SmallVec::from_slice(&[0x80 | (value - 1) << 2 | (length as u8 - 1)]),
        }
    }
}

/// The union of sketches.
pub(crate) struct Union {
    registers: [u8; REGISTERS],
    has_dense: bool,
}

impl Default for Union {
    fn default() -> Self {
        Self { registers: [0; REGISTERS], has_dense: false }
    }
}

impl Union {
    pub(crate) fn include(&mut self, sketch: Sketch<'_>) -> Result<(), SketchError> {
        if sketch.is_dense() {
            // Sixteen registers at a time, which the compiler turns into vector instructions.
            let packed = sketch.0[HEADER_BYTES..].as_chunks::<12>().0;
            for (registers, packed) in self.registers.as_chunks_mut::<16>().0.iter_mut().zip(packed)
            {
                let words = [0, 3, 6, 9].map(|at| spread_four(dense_word(&packed[at..])));
                let values = words.as_flattened();
                registers.iter_mut().zip(values).for_each(|(r, value)| *r = *value.max(r));
            }
            self.has_dense = true;
            return Ok(());
        }
        sketch.for_each_run(|first, length, value| {
            self.registers[first..first + length].iter_mut().for_each(|r| *r = value.max(*r));
        })
    }

    pub(crate) fn count(&self) -> i64 {
        let mut histogram = [0; 64];
        self.registers.iter().for_each(|value| histogram[usize::from(value & 63)] += 1);
        estimate(&histogram)
    }

    /// The union as a string, made from `base`, which is one of the sketches included.
    pub(crate) fn merged_into(&self, base: Sketch<'_>) -> Result<BytesMut, SketchError> {
        if self.has_dense {
            return Ok(self.dense(base));
        }
        let (mut sketch, mut mark) = (BytesMut::from(base.0), Mark::START);
        for (index, rank) in self.registers.iter().enumerate().filter(|(_, rank)| **rank > 0) {
            if sketch[FORM] == SPARSE {
                // Runs that end this far back are out of reach of any later split or join.
                let runs = Sketch(&sketch).runs(mark);
                let settled =
                    runs.take_while(|run| run.first + run.length + 3 * MAX_VALUE_RUN < index);
                mark = settled.last().map_or(mark, |Run { at, first, .. }| Mark { at, first });
            }
            raise(&mut sketch, mark, index, *rank)?;
        }
        sketch[HEADER_BYTES - 1] |= STALE;
        Ok(sketch)
    }

    fn dense(&self, header_from: Sketch<'_>) -> BytesMut {
        let mut sketch = BytesMut::with_capacity(DENSE_BYTES);
        sketch.extend_from_slice(&header_from.0[..HEADER_BYTES]);
        sketch[FORM] = DENSE;
        sketch[HEADER_BYTES - 1] |= STALE;
        for four in self.registers.as_chunks::<4>().0 {
            let packed = four.iter().rfold(0, |packed, value| packed << 6 | u32::from(*value));
            sketch.extend_from_slice(&packed.to_le_bytes()[..3]);
        }
        sketch
    }
}

/// Returns whether the sketch changed.
pub(crate) fn add(sketch: &mut BytesMut, element: &[u8]) -> Result<bool, SketchError> {
    let (index, rank) = observe(element);
    let changed = raise(sketch, Mark::START, index, rank)?;
    if changed {
        sketch[HEADER_BYTES - 1] |= STALE;
    }
    Ok(changed)
}

/// Counts, and keeps the count in the header.
pub(crate) fn cache_count(sketch: &mut [u8]) -> Result<i64, SketchError> {
    let count = Sketch::new(sketch)?.count()?;
    sketch[8..HEADER_BYTES].copy_from_slice(&count.to_le_bytes());
    Ok(count)
}

/// `from` is a run before that of register `index`, or the first.
fn raise(sketch: &mut BytesMut, from: Mark, index: usize, rank: u8) -> Result<bool, SketchError> {
    let view = Sketch::new(sketch)?;
    if view.is_dense() {
        let rises = dense_get(sketch, index) < rank;
        if rises {
            dense_set(sketch, index, rank);
        }
        return Ok(rises);
    }
    let (run, previous) = view.run_at(from, index)?;
    if run.value >= rank {
        return Ok(false);
    }
    let (before, after) = (index - run.first, run.first + run.length - index - 1);
    let parts = [(before, run.value), (1, rank.min(MAX_SPARSE_VALUE)), (after, run.value)];
    let split: SmallVec<[u8; 5]> = parts.iter().flat_map(|(n, v)| Run::write(*n, *v)).collect();
    let outgrows =
        split.len() > run.bytes && sketch.len() + split.len() - run.bytes > MAX_SPARSE_BYTES;
    if outgrows || rank > MAX_SPARSE_VALUE {
        let mut union = Union::default();
        union.include(view)?;
        union.registers[index] = rank;
        *sketch = union.dense(view);
    } else {
        splice(sketch, run.at, run.bytes, &split);
        join_runs(sketch, previous);
    }
    Ok(true)
}

/// Joins neighbouring runs of one value, as far from `at` as a split can have made any.
fn join_runs(sketch: &mut BytesMut, mut at: usize) {
    for _ in 0..5 {
        let Some(run) = Run::read(sketch, at, 0) else { return };
        let fits =
            |next: &Run| next.value == run.value && run.length + next.length <= MAX_VALUE_RUN;
        match Run::read(sketch, at + run.bytes, 0).filter(|next| run.value > 0 && fits(next)) {
            Some(next) => splice(sketch, at, 2, &Run::write(run.length + next.length, run.value)),
            None => at += run.bytes,
        }
    }
}

fn splice(sketch: &mut BytesMut, at: usize, removed: usize, added: &[u8]) {
    let tail = (at + removed).min(sketch.len())..sketch.len();
    let length = at + added.len() + tail.len();
    sketch.resize(length.max(sketch.len()), 0);
    sketch.copy_within(tail, at + added.len());
    sketch[at..at + added.len()].copy_from_slice(added);
    sketch.truncate(length);
}

/// The three bytes that hold register `index` and three others, and its shift in them.
fn dense_place(index: usize) -> (std::ops::Range<usize>, usize) {
    let at = HEADER_BYTES + index / 4 * 3;
    (at..at + 3, index % 4 * 6)
}

fn dense_word(bytes: &[u8]) -> u32 {
    u32::from_le_bytes([bytes[0], bytes[1], bytes[2], 0])
}

/// Gives each of four six-bit registers a byte.
#[inline]
fn spread_four(word: u32) -> [u8; 4] {
    let halves = word & 0xfff | (word & 0xfff_000) << 4;
    (halves & 0x003f_003f | (halves & 0x0fc0_0fc0) << 2).to_le_bytes()
}

fn dense_get(sketch: &[u8], index: usize) -> u8 {
    let (bytes, shift) = dense_place(index);
    (dense_word(&sketch[bytes]) >> shift & 63) as u8
}

fn dense_set(sketch: &mut [u8], index: usize, value: u8) {
    let (bytes, shift) = dense_place(index);
    let word = dense_word(&sketch[bytes.clone()]) & !(63 << shift) | u32::from(value) << shift;
    sketch[bytes].copy_from_slice(&word.to_le_bytes()[..3]);
}

/// The register that `element` falls in, and the value it asks for there.
fn observe(element: &[u8]) -> (usize, u8) {
    let hash = murmur64a(element, 0xadc8_3b19);
    let zeros = (hash >> INDEX_BITS).trailing_zeros().min(64 - INDEX_BITS);
    (hash as usize % REGISTERS, zeros as u8 + 1)
}

/// Austin Appleby's MurmurHash64A, which the format prescribes.
fn murmur64a(bytes: &[u8], seed: u64) -> u64 {
    let times = |word: u64| word.wrapping_mul(0xc6a4_a793_5bd1_e995);
    let fold = |word: u64| word ^ word >> 47;
    let (words, tail) = bytes.as_chunks();
    let mut hash = seed ^ times(bytes.len() as u64);
    for word in words {
        hash = times(hash ^ times(fold(times(u64::from_le_bytes(*word)))));
    }
    if !tail.is_empty() {
        hash = times(hash ^ tail.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte)));
    }
    fold(times(fold(hash)))
}

/// The count that explains how many registers have each value.
fn estimate(histogram: &[usize; 64]) -> i64 {
    const ALPHA: f64 = 0.5 / std::f64::consts::LN_2;
    let all = REGISTERS as f64;
    let saturated = all * tau((all - histogram[MAX_RANK] as f64) / all);
    let ordinary = histogram[1..MAX_RANK].iter().rfold(saturated, |sum, n| (sum + *n as f64) * 0.5);
    (ALPHA * all * all / (ordinary + all * sigma(histogram[0] as f64 / all))).round() as i64
}

/// Ertl's correction for the share `x` of registers that are still zero.
fn sigma(x: f64) -> f64 {
    if x == 1.0 {
        return f64::INFINITY;
    }
    let powers =
        std::iter::successors(Some((x * x, 1.0)), |(x, weight)| Some((x * x, weight * 2.0)));
    sum_to_convergence(x, powers.map(|(power, weight)| power * weight))
}

/// Ertl's correction for the share `1 - x` of registers that can rise no further.
fn tau(x: f64) -> f64 {
    if x == 0.0 || x == 1.0 {
        return 0.0;
    }
    let roots =
        std::iter::successors(Some((x.sqrt(), 0.5)), |(x, weight)| Some((x.sqrt(), weight / 2.0)));
    sum_to_convergence(1.0 - x, roots.map(|(root, weight)| -(1.0 - root).powi(2) * weight)) / 3.0
}

fn sum_to_convergence(mut sum: f64, terms: impl Iterator<Item = f64>) -> f64 {
    for term in terms {
        if sum + term == sum {
            break;
        }
        sum += term;
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::testing::seeded;

    #[test]
    fn both_forms_count_alike_and_within_three_percent() {
        let mut sparse = BytesMut::from(EMPTY);
        let mut dense = Union::default().dense(Sketch(EMPTY));
        for n in 1..=20_000_i64 {
            let element = n.to_string().into_bytes();
            assert_eq!(Sketch(&dense).lacks(&element), add(&mut sparse, &element));
            add(&mut dense, &element).unwrap();
            if n % 1000 == 0 {
                let count = cache_count(&mut sparse).unwrap();
                assert_eq!(Sketch(&dense).count(), Ok(count));
                assert_eq!(Sketch(&sparse).cached_count(), Some(count));
                assert_eq!(Sketch(&sparse).is_dense(), n > 1000);
                assert!((count - n).abs() * 100 < n * 3, "{count} for {n}");
            }
        }
    }

    #[test]
    fn random_runs_never_panic() {
        let mut random = seeded();
        let mut damaged = 0;
        for _ in 0..300 {
            let mut sketch = BytesMut::from(&EMPTY[..HEADER_BYTES]);
            sketch.extend((0..random.usize(..12)).map(|_| random.u8(..)));
            (0..20u8).for_each(|n| _ = add(&mut sketch, &[n]));
            damaged += usize::from(Union::default().include(Sketch(&sketch)).is_err());
        }
        assert!(damaged > 250);
    }
}
