//! Samples of the keys that are read, to tell which are the hottest and the most missed.
//!
//! A read only counts down, under the shard lock that it holds anyway. The gaps between samples
//! are random, so that no rhythm in the traffic can hide a key, and they follow the shard's load:
//! on a quiet shard every read is a sample.

use super::Shards;
use crate::keyspace::Db;

/// What a shard aims for between two takings.
const WANTED_SAMPLES: u64 = 8;
/// After this many more, the gaps widen at once. So their number is bounded whatever the load.
const SAMPLES_PER_WIDENING: usize = 16;
const WIDENING: u64 = 8;
const MAX_KEY_BYTES: usize = 256;

pub(crate) struct Sample {
    pub(crate) db: u16,
    pub(crate) key: Box<[u8]>,
    /// `key` is only the start of the key.
    pub(crate) is_cut: bool,
    /// How many reads it stands for.
    pub(crate) reads: u64,
}

#[derive(Default)]
pub(crate) struct Samples {
    pub(crate) hits: Vec<Sample>,
    pub(crate) misses: Vec<Sample>,
}

#[derive(Default)]
pub(in crate::engine) struct Samplers {
    hits: Sampler,
    misses: Sampler,
}

impl Samplers {
    #[inline(always)]
    pub(in crate::engine) fn offer(&mut self, db: Db, key: &[u8], found: bool) {
        let sampler = if found { &mut self.hits } else { &mut self.misses };
        match sampler.to_skip.checked_sub(1) {
            Some(left) => sampler.to_skip = left,
            None => sampler.keep(db, key),
        }
    }
}

#[derive(Default)]
struct Sampler {
    to_skip: u64,
    mean_skip: u64,
    kept: Vec<Sample>,
}

impl Sampler {
    #[cold]
    fn keep(&mut self, db: Db, key: &[u8]) {
        let Some(db) = db.number() else { return };
        let (start, reads) = (&key[..key.len().min(MAX_KEY_BYTES)], self.mean_skip + 1);
        self.kept.push(Sample { db, key: start.into(), is_cut: start.len() < key.len(), reads });
        let widens = self.kept.len().is_multiple_of(SAMPLES_PER_WIDENING);
        self.sample_one_in(if widens { reads * WIDENING } else { reads });
    }

    fn sample_one_in(&mut self, reads: u64) {
        self.mean_skip = reads.saturating_sub(1);
        self.to_skip = fastrand::u64(..=self.mean_skip * 2);
    }

    fn take(&mut self, into: &mut Vec<Sample>) {
        self.sample_one_in(self.kept.iter().map(|it| it.reads).sum::<u64>() / WANTED_SAMPLES);
        into.append(&mut self.kept);
    }
}

impl Shards {
    /// The samples since the last call. The first call turns sampling on. Takes each shard's lock
    /// in turn, so the caller must hold none.
    pub(crate) fn take_samples(&self) -> Samples {
        let mut samples = Samples::default();
        for shard in &self.locks {
            let mut shard = shard.lock();
            let samplers = shard.samplers.get_or_insert_default();
            samplers.hits.take(&mut samples.hits);
            samplers.misses.take(&mut samples.misses);
        }
        samples
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_samples_estimate_a_rhythmic_load() {
        fastrand::seed(1);
        let (mut samplers, mut samples) = (Samplers::default(), Vec::new());
        for _second in 0..200 {
            for key in [b"hot", b"hot", b"hot", b"low"].iter().cycle().take(4000) {
                samplers.offer(Db::FIRST, *key, true);
            }
            assert!(samplers.hits.kept.len() < 100 && samplers.misses.kept.is_empty());
            samplers.hits.take(&mut samples);
        }
        let reads = |key: &[u8]| -> u64 {
            samples.iter().filter(|it| *it.key == *key).map(|it| it.reads).sum()
        };
        assert!(reads(b"hot").abs_diff(600_000) < 90_000, "{}", reads(b"hot"));
        assert!(reads(b"low").abs_diff(200_000) < 40_000, "{}", reads(b"low"));
    }
}
