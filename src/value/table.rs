//! Finds the records of a large hash, set or sorted set by their names.
//!
//! It is a tree in the order of the names' hashes. So no insertion rehashes anything, a random rank
//! is a fair random record, and a scan's cursor is a hash, which means the same at any size.
//!
//! Stored: the seed of its hashes `w`, then the tree.

use std::{ops::ControlFlow, sync::LazyLock};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Blob,
    paging::{After, Batch, Edit, Fence, Page, Rank, Record, Slotted, SortKey, Tree},
};
use crate::base::{
    codec::{Corrupt, Reader, Write},
    same_bytes,
};

/// A secret, so that clients cannot aim names at one page. All new tables have it, so that a value
/// which is made again from its patches has the same order.
static SEED: LazyLock<u64> =
    LazyLock::new(|| getrandom::u64().expect("the keyspace has read this source already"));

type Records = Slotted<u32>;

impl Fence for u32 {
    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.to_le_bytes());
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        input.array().map(Self::from_le_bytes)
    }
}

impl SortKey for u32 {
    type Fence = Self;

    fn fence((lower, _): (Self, &[u8]), (upper, _): (Self, &[u8])) -> Option<Self> {
        (lower < upper).then_some(upper)
    }
}

#[derive(Clone)]
pub(super) struct Table {
    pub(super) tree: Tree<Records>,
    seed: u64,
}

/// A name's record, or the place for it.
pub(super) struct Row<'a> {
    page: &'a mut Records,
    edit: &'a mut Edit<Records>,
    name: &'a [u8],
    hash: u32,
    found: Result<usize, usize>,
}

impl Row<'_> {
    #[inline(always)]
    pub(super) fn get(&self) -> Option<Record<'_>> {
        self.found.ok().map(|index| self.page.record(index))
    }

    #[inline(always)]
    pub(super) fn set(self, word: Option<u64>, value: &[u8]) {
        let record = Record { name: self.name, word, value };
        match self.found {
            Ok(index) => self.page.replace(index, record),
            Err(index) => self.page.insert(index, self.hash, record),
        }
        self.edit.is_unchanged = false;
        self.page.split_if_full(self.edit);
    }

    /// Says whether there was a record.
    #[inline(always)]
    pub(super) fn remove(self) -> bool {
        self.edit.is_unchanged = self.found.is_err();
        self.found.map(|index| self.page.remove(index)).is_ok()
    }
}

impl Default for Table {
    fn default() -> Self {
        Self { tree: Tree::default(), seed: *SEED }
    }
}

#[inline(always)]
fn page_of(hash: u32) -> After<impl Fn(&u32) -> bool> {
    After(move |fence: &u32| *fence <= hash)
}

/// Where the record of `name` is, or else where it belongs.
#[inline(always)]
fn find(page: &Records, hash: u32, name: &[u8]) -> Result<usize, usize> {
    let mut index = page.count_keys(|other| other < hash);
    while index < page.len() && page.key(index) == hash {
        if same_bytes(page.record(index).name, name) {
            return Ok(index);
        }
        index += 1;
    }
    Err(index)
}

impl Table {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.tree.len()
    }

    #[inline(always)]
    pub(super) fn heap_bytes(&self) -> usize {
        self.tree.heap_bytes()
    }

    #[inline(always)]
    fn hash_of(&self, name: &[u8]) -> u32 {
        (xxh3_64_with_seed(name, self.seed) >> 32) as u32
    }

    #[inline]
    pub(super) fn get(&self, name: &[u8]) -> Option<Record<'_>> {
        let hash = self.hash_of(name);
        let page = self.tree.page(&mut page_of(hash));
        find(page, hash, name).ok().map(|index| page.record(index))
    }

    #[inline]
    pub(super) fn at(&self, rank: usize) -> Record<'_> {
        let (page, index) = self.tree.page_at(rank);
        page.record(index)
    }

    /// Prefetches the records of these names. Gives the page and index of each that is likely to be
    /// there, with its place among `wanted`.
    pub(super) fn prefetch_all<'t>(
        wanted: &[(&'t Self, &[u8])],
    ) -> Batch<(usize, &'t Records, usize)> {
        let hashes = Batch::from_iter(wanted.iter().map(|(table, name)| table.hash_of(name)));
        let seeks = wanted.iter().zip(&hashes).map(|((it, _), &hash)| (&it.tree, page_of(hash)));
        let pages = Tree::resident_pages(&mut Batch::from_iter(seeks));
        pages.iter().for_each(|(_, page)| page.prefetch());
        let found = pages.iter().filter_map(|&(at, page)| {
            let index = page.count_keys(|other| other < hashes[at]);
            page.prefetch_record(index);
            (index < page.len() && page.key(index) == hashes[at]).then_some((at, page, index))
        });
        found.collect()
    }

    #[inline(always)]
    pub(super) fn edit<R>(&mut self, name: &[u8], change: impl FnOnce(Row<'_>) -> R) -> R {
        let hash = self.hash_of(name);
        self.tree.edit(page_of(hash), |page, _, edit| {
            edit.is_unchanged = true;
            change(Row { found: find(page, hash, name), page, edit, name, hash })
        })
    }

    /// Removes the record of `rank`, and gives its name.
    pub(super) fn take(&mut self, rank: usize) -> Blob {
        self.tree.edit(Rank(rank), |page, &Rank(index), _| {
            let name = Blob::concat(&[page.record(index).name]);
            page.remove(index);
            name
        })
    }

    #[inline]
    pub(super) fn try_for_each(
        &self,
        mut visit: impl FnMut(Record<'_>) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        self.tree.walk(0..self.len(), false, |page, mut indexes| {
            indexes.try_for_each(|index| visit(page.record(index)))
        })
    }

    #[inline]
    pub(super) fn for_each(&self, mut visit: impl FnMut(Record<'_>)) {
        let _ = self.try_for_each(|record| {
            visit(record);
            ControlFlow::Continue(())
        });
    }

    /// Visits about `count` records from `cursor` on, and gives the next cursor, or 0 at the end. A
    /// record that stays throughout a scan is visited exactly once.
    pub(super) fn scan(&self, cursor: u64, count: usize, mut visit: impl FnMut(Record<'_>)) -> u64 {
        let Ok(from) = u32::try_from(cursor) else { return 0 };
        let (page, rank) = self.tree.page_after(|fence| *fence <= from);
        let first = rank + page.count_keys(|hash| hash < from);
        let (mut visited, mut last) = (0, from);
        let walked = self.tree.walk(first..self.len(), false, |page, mut indexes| {
            indexes.try_for_each(|index| {
                if visited >= count && page.key(index) > last {
                    return ControlFlow::Break(page.key(index));
                }
                visit(page.record(index));
                (visited, last) = (visited + 1, page.key(index));
                ControlFlow::Continue(())
            })
        });
        walked.break_value().map_or(0, u64::from)
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.word(self.seed);
        self.tree.encode(out);
    }

    pub(super) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        Ok(Self { seed: input.word()?, tree: Tree::decode(input)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(table: &mut Table, number: u32) {
        table.edit(&number.to_le_bytes(), |row| row.set(None, &[]));
    }

    #[test]
    fn a_scan_sees_lasting_entries_once_while_the_table_grows_and_shrinks() {
        const LASTING: u32 = 300;
        let mut table = Table::default();
        (0..LASTING).for_each(|number| add(&mut table, number));
        let (mut seen, mut cursor) = (Vec::new(), 0);
        for round in 0.. {
            cursor = table.scan(cursor, 30, |record| {
                seen.push(u32::from_le_bytes(record.name.try_into().unwrap()));
            });
            if cursor == 0 {
                break;
            }
            for number in LASTING..3000 {
                if round % 2 == 0 {
                    add(&mut table, number);
                } else {
                    assert!(table.edit(&number.to_le_bytes(), |row| row.remove()));
                }
            }
        }
        seen.retain(|&number| number < LASTING);
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..LASTING));
    }

    #[test]
    fn an_emptied_table_gives_its_memory_back() {
        let mut table = Table::default();
        (0..20_000).for_each(|number| add(&mut table, number));
        let full = table.heap_bytes();
        assert!(full < 20_000 * 48, "{full}");
        while table.len() > 0 {
            table.take(0);
        }
        assert!(table.heap_bytes() < full / 10);
    }
}
