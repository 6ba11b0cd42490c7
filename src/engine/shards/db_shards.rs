//! A shard's part of each database, by [`Db::index`].
//!
//! Beyond the first database, a part is only made when it is first changed, so that databases that
//! nobody uses cost nothing. Until then it reads as empty, and the iterators leave it out.

use std::{
    ops::{Index, IndexMut},
    sync::Arc,
};

use parking_lot::RwLock;

use crate::{
    base::KeyHasher,
    keyspace::{Db, DbId, DbShard, ShardLayout, Totals},
};

/// What all shards share to make their parts.
pub(in crate::engine) struct Databases {
    /// The name of each. A flush changes one while it holds the first shard.
    pub(in crate::engine) ids: RwLock<Vec<DbId>>,
    pub(super) durable: bool,
    pub(super) layout: ShardLayout,
    pub(super) hasher: Arc<KeyHasher>,
    pub(super) totals: Arc<Totals>,
}

impl Databases {
    fn new_part(&self, id: DbId) -> DbShard {
        DbShard::new(id, self.durable, self.layout, self.hasher.clone(), self.totals.clone())
    }

    fn part_of(&self, index: usize) -> DbShard {
        self.new_part(self.ids.read()[index])
    }
}

/// Most traffic is in the first database, so its database shard lies beside the shard's lock. The hot parts
/// of all shards then share a few pages, and a lookup follows one pointer fewer.
#[repr(C)]
pub(in crate::engine) struct DbShards {
    first: DbShard,
    /// In order.
    others: Vec<(Db, Box<DbShard>)>,
    empty: Box<DbShard>,
    databases: Arc<Databases>,
}

const FIRST: usize = Db::FIRST.0 as usize;

impl DbShards {
    pub(in crate::engine) fn new(databases: Arc<Databases>) -> Self {
        let (first, empty) = (databases.part_of(FIRST), Box::new(databases.new_part(DbId::VOID)));
        Self { first, others: Vec::new(), empty, databases }
    }

    pub(in crate::engine) fn iter(&self) -> impl Iterator<Item = &DbShard> {
        self.numbered().map(|(_, db_shard)| db_shard)
    }

    pub(in crate::engine) fn iter_mut(&mut self) -> impl Iterator<Item = &mut DbShard> {
        self.numbered_mut().map(|(_, db_shard)| db_shard)
    }

    /// The first database comes first, and the hidden one after it.
    pub(in crate::engine) fn numbered(&self) -> impl Iterator<Item = (Db, &DbShard)> {
        let others = self.others.iter().map(|(db, db_shard)| (*db, &**db_shard));
        std::iter::once((Db::FIRST, &self.first)).chain(others)
    }

    pub(in crate::engine) fn numbered_mut(&mut self) -> impl Iterator<Item = (Db, &mut DbShard)> {
        let others = self.others.iter_mut().map(|(db, db_shard)| (*db, &mut **db_shard));
        std::iter::once((Db::FIRST, &mut self.first)).chain(others)
    }

    fn place_of(&self, index: usize) -> Result<usize, usize> {
        self.others.binary_search_by_key(&index, |(db, _)| db.index())
    }

    pub(in crate::engine) fn has_part_of(&self, db: Db) -> bool {
        db == Db::FIRST || self.place_of(db.index()).is_ok()
    }

    /// Empties a database that has just got a new name, and returns the part that it had.
    pub(in crate::engine) fn flush(&mut self, db: Db) -> Option<DbShard> {
        let mut old = match db {
            Db::FIRST => std::mem::replace(&mut self.first, self.databases.part_of(FIRST)),
            _ => *self.others.remove(self.place_of(db.index()).ok()?).1,
        };
        old.retire();
        Some(old)
    }

    /// Call it for each shard, and then swap the names.
    pub(in crate::engine) fn swap(&mut self, one: Db, other: Db) {
        [one, other].into_iter().for_each(|db| _ = self.index_mut(db.index()));
        let mut both = self.numbered_mut().filter(|(db, _)| [one, other].contains(db));
        if let (Some((_, one)), Some((_, other))) = (both.next(), both.next()) {
            std::mem::swap(one, other);
        }
    }

    #[inline(never)]
    fn other_mut(&mut self, index: usize) -> &mut DbShard {
        let place = self.place_of(index).unwrap_or_else(|place| {
            self.others.insert(place, (Db(index as u16), Box::new(self.databases.part_of(index))));
            place
        });
        &mut self.others[place].1
    }
}

impl Index<usize> for DbShards {
    type Output = DbShard;

    #[inline(always)]
    fn index(&self, index: usize) -> &DbShard {
        match index {
            FIRST => &self.first,
            _ => self.place_of(index).map_or(&self.empty, |place| &self.others[place].1),
        }
    }
}

impl IndexMut<usize> for DbShards {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut DbShard {
        if index == FIRST { &mut self.first } else { self.other_mut(index) }
    }
}
