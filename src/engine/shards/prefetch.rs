//! Warms the processor's cache for keys that are about to be used, so that their misses overlap
//! instead of following one another: first every bucket, then every entry, then every value.
//!
//! The pace matters. Among other work each prefetch waits for its address to be translated, and
//! back to back with nothing between them, some are dropped.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use smallvec::SmallVec;

use super::{Shards, shard::Shard};
use crate::{
    base::{prefetch, prefetch_pair, prefetch_to_write},
    keyspace::{Db, DbShard, Entry, ShardLayout, TableAddress},
    sync::MutexGuard,
    value::{Aim, prefetch_pages},
};

/// Databases that have hints of their own. Others share them, and only prefetch less well.
const HINTED_DATABASES: usize = 4;
/// From a shard's lock, which takes a word.
const FIRST_TABLE_OFFSET: usize = size_of::<usize>() + std::mem::offset_of!(Shard, db_shards);

/// Where a table was when it was last seen, which spares the first step its lock. A hint that is
/// out of date costs one useless prefetch.
#[derive(Default)]
pub(in crate::engine) struct Hint {
    buckets: AtomicUsize,
    bucket_count: AtomicUsize,
}

impl Hint {
    pub(in crate::engine) fn for_all(layout: ShardLayout) -> Box<[Self]> {
        (0..layout.shards() * HINTED_DATABASES).map(|_| Self::default()).collect()
    }

    #[inline(always)]
    fn update(&self, db_shard: &DbShard) {
        let TableAddress { buckets, bucket_count } = db_shard.table_address();
        if self.buckets.load(Relaxed) != buckets {
            self.buckets.store(buckets, Relaxed);
            self.bucket_count.store(bucket_count, Relaxed);
        }
    }
}

impl Shards {
    #[inline(always)]
    fn hint(&self, db: Db, shard: usize) -> &Hint {
        &self.hints[(db.index() % HINTED_DATABASES) << self.layout.shard_bits | shard]
    }

    /// For callers that only ever take the first step.
    pub(in crate::engine) fn update_hints(&self) {
        for (index, shard) in self.locks.iter().enumerate() {
            let Some(shard) = shard.try_lock() else { continue };
            let selectable = shard.db_shards.numbered().filter(|&(db, _)| db != Db::SYSTEM);
            for (db, db_shard) in selectable.take(HINTED_DATABASES) {
                self.hint(db, index).update(db_shard);
            }
        }
    }

    /// The first step alone, which is all that helps a single key.
    #[inline(always)]
    pub(crate) fn prefetch_bucket(&self, db: Db, hash: u64) {
        let index = self.layout.shard(hash);
        let Hint { buckets, bucket_count } = self.hint(db, index);
        let (buckets, bucket_count) = (buckets.load(Relaxed), bucket_count.load(Relaxed));
        prefetch_pair(TableAddress { buckets, bucket_count }.of_bucket(self.layout, hash));
        let shard = self.locks.as_ptr().wrapping_add(index).addr();
        prefetch_to_write(shard);
        prefetch(shard + FIRST_TABLE_OFFSET);
    }

    /// The buckets, and then the entries.
    pub(crate) fn prefetch(&self, db: Db, hashes: &[u64]) {
        hashes.iter().for_each(|&hash| self.prefetch_bucket(db, hash));
        for &hash in hashes {
            self.in_db_shard(db, hash, |db_shard| {
                self.hint(db, self.layout.shard(hash)).update(db_shard);
                match db_shard.candidate(hash) {
                    Some(entry) => prefetch_pair(entry.address()),
                    None => db_shard.prefetch_filter(hash),
                }
            });
        }
    }

    /// Follows [`prefetch`](Self::prefetch). The shards of large collections are held until their
    /// pages have been reached too. None is waited for, so their order does not matter.
    pub(crate) fn prefetch_values<'a>(&self, db: Db, wanted: impl Iterator<Item = (u64, Aim<'a>)>) {
        let mut held = SmallVec::<[(usize, MutexGuard<'_, Shard>); 32]>::new();
        let mut large = SmallVec::<[_; 32]>::new();
        for (hash, aim) in wanted {
            let number = self.layout.shard(hash);
            let at = held.iter().position(|(other, _)| *other == number);
            let guard = if at.is_none() { self.locks[number].try_lock() } else { None };
            let Some(shard) = guard.as_ref().or(at.map(|at| &held[at].1)) else { continue };
            if shard.db_shards[db.index()].candidate(hash).is_some_and(Entry::prefetch_value) {
                large.push((at.unwrap_or(held.len()), hash, aim));
                held.extend(guard.map(|guard| (number, guard)));
            }
        }
        if !large.is_empty() {
            let values = large.iter().filter_map(|&(at, hash, aim)| {
                Some((held[at].1.db_shards[db.index()].candidate(hash)?.object()?, aim))
            });
            prefetch_pages(&values.collect::<SmallVec<[_; 32]>>());
        }
    }

    /// Skips a shard that is busy.
    #[inline(always)]
    fn in_db_shard(&self, db: Db, hash: u64, step: impl FnOnce(&DbShard)) {
        if let Some(shard) = self.locks[self.layout.shard(hash)].try_lock() {
            step(&shard.db_shards[db.index()]);
        }
    }
}
