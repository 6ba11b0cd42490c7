//! Warms the processor's cache for keys that are about to be used, so that their misses overlap
//! instead of following one another: first every bucket, then every entry, then every value.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Engine;
use crate::{
    base::prefetch,
    keyspace::{Db, Space, Spread, TableAddress},
};

/// Databases that have hints of their own. Others share them, and only prefetch less well.
const HINTED_DATABASES: usize = 4;

/// Where each table was when it was last seen, which spares the first step its locks. A hint that
/// is out of date costs one useless prefetch.
pub(super) struct Hints(Box<[[AtomicUsize; 3]]>);

impl Hints {
    pub(super) fn new(spread: Spread) -> Self {
        Self((0..spread.shards() * HINTED_DATABASES).map(|_| Default::default()).collect())
    }
}

impl Engine {
    #[inline]
    pub(crate) fn prefetch(&self, db: Db, hashes: &[u64], values_too: bool) {
        let hints = &self.hints.0[db.index() % HINTED_DATABASES * self.shards.len()..];
        for &hash in hashes {
            let shard = self.spread.shard(hash);
            let [table, buckets, bucket_count] =
                hints[shard].each_ref().map(|word| word.load(Relaxed));
            TableAddress { table, buckets, bucket_count }.prefetch_bucket(self.spread, hash);
            prefetch(table);
            prefetch((&raw const self.shards[shard]).addr());
        }
        self.in_each_space(db, hashes, |space, hash| {
            space.prefetch_entry(hash);
            let TableAddress { table, buckets, bucket_count } = space.table_address();
            for (hint, word) in
                hints[self.spread.shard(hash)].iter().zip([table, buckets, bucket_count])
            {
                if hint.load(Relaxed) != word {
                    hint.store(word, Relaxed);
                }
            }
        });
        if values_too {
            self.in_each_space(db, hashes, Space::prefetch_value);
        }
    }

    /// Skips a shard that is busy.
    #[inline(always)]
    fn in_each_space(&self, db: Db, hashes: &[u64], step: impl Fn(&Space, u64)) {
        for &hash in hashes {
            if let Some(shard) = self.shards[self.spread.shard(hash)].try_lock() {
                step(&shard.spaces[db.index()], hash);
            }
        }
    }
}
