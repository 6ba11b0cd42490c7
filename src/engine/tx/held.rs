//! The shards that a transaction holds, in ascending order. Nearly always that is one.

use std::ops::{Index, IndexMut};

use crate::{engine::shards::shard::Shard, sync::MutexGuard};

/// A shard's number, and its lock.
type Held<'e> = (usize, MutexGuard<'e, Shard>);

#[derive(Default)]
pub(in crate::engine) struct Locks<'e> {
    first: Option<Held<'e>>,
    later: Vec<Held<'e>>,
}

impl<'e> Locks<'e> {
    pub(super) fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.later.len()
    }

    pub(super) fn shards(&self) -> impl Iterator<Item = usize> {
        self.first.iter().chain(&self.later).map(|(shard, _)| *shard)
    }

    /// The place of `shard`, or else where it belongs.
    #[inline(always)]
    pub(super) fn find(&self, shard: usize) -> Result<usize, usize> {
        match &self.first {
            Some((first, _)) if *first == shard => Ok(0),
            Some((first, _)) if *first < shard => {
                let found = self.later.binary_search_by_key(&shard, |(shard, _)| *shard);
                found.map(|at| at + 1).map_err(|at| at + 1)
            }
            _ => Err(0),
        }
    }

    /// Adds a shard that comes after all that are held.
    #[inline(always)]
    pub(super) fn push(&mut self, held: Held<'e>) {
        match &mut self.first {
            empty @ None => *empty = Some(held),
            Some(_) => self.later.push(held),
        }
    }

    pub(super) fn insert(&mut self, place: usize, held: Held<'e>) {
        let displaced = if place == 0 { self.first.replace(held) } else { Some(held) };
        if let Some(held) = displaced {
            self.later.insert(place.saturating_sub(1), held);
        }
    }

    #[inline(always)]
    pub(super) fn clear(&mut self) {
        if !self.later.is_empty() {
            self.later.clear();
        }
        self.first = None;
    }
}

impl<'e> Index<usize> for Locks<'e> {
    type Output = Held<'e>;

    #[inline(always)]
    fn index(&self, place: usize) -> &Held<'e> {
        match &self.first {
            Some(first) if place == 0 => first,
            _ => &self.later[place.wrapping_sub(1)],
        }
    }
}

impl<'e> IndexMut<usize> for Locks<'e> {
    #[inline(always)]
    fn index_mut(&mut self, place: usize) -> &mut Held<'e> {
        match &mut self.first {
            Some(first) if place == 0 => first,
            _ => &mut self.later[place.wrapping_sub(1)],
        }
    }
}
