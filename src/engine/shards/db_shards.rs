//! A shard's database shard for each database, by [`Db::index`].

use std::ops::{Index, IndexMut};

use crate::keyspace::{Db, DbShard};

/// Most traffic is in the first database, so its database shard lies beside the shard's lock. The hot parts
/// of all shards then share a few pages, and a lookup follows one pointer fewer.
#[repr(C)]
pub(in crate::engine) struct DbShards {
    first: DbShard,
    system: Box<DbShard>,
    later: Vec<DbShard>,
}

const SYSTEM: usize = Db::SYSTEM.0 as usize;
const FIRST: usize = Db::FIRST.0 as usize;

impl DbShards {
    /// `db_shards` has at least the hidden database and the first.
    pub(in crate::engine) fn new(mut db_shards: impl Iterator<Item = DbShard>) -> Self {
        let [system, first] =
            [(); 2].map(|()| db_shards.next().expect("there is a first database"));
        Self { first, system: Box::new(system), later: db_shards.collect() }
    }

    pub(in crate::engine) fn len(&self) -> usize {
        FIRST + 1 + self.later.len()
    }

    pub(in crate::engine) fn iter(&self) -> impl Iterator<Item = &DbShard> {
        [&*self.system, &self.first].into_iter().chain(&self.later)
    }

    pub(in crate::engine) fn iter_mut(&mut self) -> impl Iterator<Item = &mut DbShard> {
        [&mut *self.system, &mut self.first].into_iter().chain(&mut self.later)
    }

    pub(in crate::engine) fn extend(&mut self, db_shards: impl Iterator<Item = DbShard>) {
        self.later.extend(db_shards);
    }

    pub(in crate::engine) fn swap(&mut self, one: usize, other: usize) {
        let mut both =
            self.iter_mut().enumerate().filter(|(index, _)| [one, other].contains(index));
        if let (Some((_, one)), Some((_, other))) = (both.next(), both.next()) {
            std::mem::swap(one, other);
        }
    }
}

impl Index<usize> for DbShards {
    type Output = DbShard;

    #[inline(always)]
    fn index(&self, index: usize) -> &DbShard {
        match index {
            FIRST => &self.first,
            SYSTEM => &self.system,
            later => &self.later[later - FIRST - 1],
        }
    }
}

impl IndexMut<usize> for DbShards {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut DbShard {
        match index {
            FIRST => &mut self.first,
            SYSTEM => &mut self.system,
            later => &mut self.later[later - FIRST - 1],
        }
    }
}
