//! Samples of the keys that are read, to tell which are the hottest and the most missed.
//!
//! A read only counts down, under the shard lock that it holds anyway. The gaps between samples
//! are random, so that no rhythm in the traffic can hide a key, and they follow the shard's load:
//! on a quiet shard every read is a sample.

use super::{Shard, Shards};
use crate::keyspace::{Db, State};

/// What a shard aims for between two takings.
const WANTED_SAMPLES: u64 = 8;
/// After this many more, the gaps widen at once. So their number is bounded whatever the load.
const SAMPLES_PER_WIDENING: usize = 16;
const WIDENING: u64 = 8;
const MAX_KEY_BYTES: usize = 256;

#[derive(Clone)]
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
    /// In memory and on disk. Takes each shard's lock in turn, so it is of no single moment.
    pub(crate) fn key_count(&self) -> u64 {
        let count = |shard: &Shard| {
            let all: u64 = shard.db_shards.iter().map(|db_shard| db_shard.counts.keys).sum();
            all - shard.db_shards[Db::SYSTEM.index()].counts.keys
        };
        self.locks.iter().map(|shard| count(&shard.lock())).sum()
    }

    /// Whether a key is in memory, or may be on disk. It counts nothing, and takes a shard's lock.
    pub(crate) fn may_exist(&self, db: Db, key: &[u8]) -> bool {
        let hash = self.hasher.hash(key);
        let db_shard = &self.of(hash).lock().db_shards[db.index()];
        match db_shard.find(hash, key) {
            Some(slot) => !db_shard.entry(slot).is(State::TOMBSTONE),
            None => db_shard.may_be_stored(hash),
        }
    }

    /// Whether a key's value is in memory. It counts nothing, and takes a shard's lock.
    pub(crate) fn has_value(&self, db: Db, key: &[u8]) -> bool {
        let hash = self.hasher.hash(key);
        let db_shard = &self.of(hash).lock().db_shards[db.index()];
        let slot = db_shard.find(hash, key);
        slot.is_some_and(|slot| !db_shard.entry(slot).is(State::TOMBSTONE | State::STUB))
    }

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
