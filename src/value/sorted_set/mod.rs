//! A sorted set: members in the order of their scores, and of their bytes where those are equal.
//!
//! Every kind of range is first turned into ranks, and then read or removed by rank. No score is NaN.
//!
//! Up to 128 members of at most 64 bytes lie in one packed allocation, in order. Beyond that a table
//! gives each member's score, and an order gives ranks.
//!
//! Stored: the form, and then for 0 (small) and 1 (to be put in a table) a count, and in order each
//! member, counted, and its score as a varint of its byte-swapped bits; for 2 a table and an order.

mod small;
#[cfg(test)]
mod tests;

use std::ops::{ControlFlow, Range};

use super::{
    Blob, Object,
    Operand::{Bytes, Float, Int},
    Operation, Patch, Trees,
    order::Order,
    packed::Packed,
    paging::{Pages, Record},
    table::Table,
};
use crate::base::{
    codec::{Corrupt, Reader, Write},
    prefetch_whole,
};
use small::Small;

const MAX_SMALL_MEMBERS: usize = 128;
const MAX_SMALL_MEMBER_BYTES: usize = 64;

const ADD: u8 = 0;
const REMOVE: u8 = 1;
const REMOVE_RANKS: u8 = 2;

#[derive(Clone)]
pub(crate) struct SortedSet(Form);

#[derive(Clone)]
enum Form {
    Small(Small),
    Large(Box<Large>),
}

#[derive(Clone, Default)]
struct Large {
    table: Table,
    order: Order<f64>,
}

#[inline(always)]
fn score_of(record: Record<'_>) -> f64 {
    f64::from_bits(record.word.unwrap_or(0))
}

impl Large {
    /// Returns the old score, and the new one if it differs.
    #[inline]
    fn update(
        &mut self,
        member: &[u8],
        decide: impl FnOnce(Option<f64>) -> Option<f64>,
    ) -> (Option<f64>, Option<f64>) {
        self.table.edit(member, |row| {
            let old = row.get().map(score_of);
            let new = decide(old).filter(|new| Some(*new) != old);
            if let Some(score) = new {
                self.order.shift(member, old, new);
                row.set(Some(score.to_bits()), &[]);
            }
            (old, new)
        })
    }

    fn add_if_new(&mut self, member: &[u8], score: f64) {
        self.update(member, |old| old.or(Some(score)));
    }

    fn remove(&mut self, member: &[u8]) -> bool {
        self.table.edit(member, |row| {
            self.order.shift(member, row.get().map(score_of), None);
            row.remove()
        })
    }
}

impl Default for SortedSet {
    fn default() -> Self {
        Self(Form::Small(Small::default()))
    }
}

impl SortedSet {
    #[inline]
    pub(super) fn packed(&self) -> Option<&Packed> {
        if let Form::Small(Small(packed)) = &self.0 { Some(packed) } else { None }
    }

    #[inline]
    pub(super) fn from_packed(packed: Packed) -> Self {
        Self(Form::Small(Small(packed)))
    }

    pub(super) fn order(&self) -> Option<&Order<f64>> {
        if let Form::Large(large) = &self.0 { Some(&large.order) } else { None }
    }

    pub(super) fn table(&self) -> Option<&Table> {
        if let Form::Large(large) = &self.0 { Some(&large.table) } else { None }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match &self.0 {
            Form::Small(small) => small.len(),
            Form::Large(large) => large.table.len(),
        }
    }

    #[inline]
    pub(crate) fn score(&self, member: &[u8]) -> Option<f64> {
        match &self.0 {
            Form::Small(small) => Some(small.find(member)?.1),
            Form::Large(large) => large.table.get(member).map(score_of),
        }
    }

    /// How many members come before `member`, and its score.
    pub(crate) fn rank(&self, member: &[u8]) -> Option<(usize, f64)> {
        match &self.0 {
            Form::Small(small) => {
                let (at, score) = small.find(member)?;
                Some((small.positions(0..small.len()).position(|other| other == at)?, score))
            }
            Form::Large(large) => {
                let score = self.score(member)?;
                Some((large.order.rank(score, member), score))
            }
        }
    }

    /// How many members have a score that `is_before` holds for. Those must be the lowest.
    pub(crate) fn count_scores(&self, is_before: impl Fn(f64) -> bool) -> usize {
        match &self.0 {
            Form::Small(small) => small.count_scores(is_before),
            Form::Large(large) => large.order.count_keys(is_before),
        }
    }

    /// How many members `is_before` holds for. Those must be the first.
    pub(crate) fn count_members(&self, is_before: impl Fn(&[u8]) -> bool) -> usize {
        match &self.0 {
            Form::Small(small) => {
                let positions = small.positions(0..small.len());
                positions.take_while(|at| is_before(&small.get(*at).0)).count()
            }
            Form::Large(large) => large.order.count_names(is_before),
        }
    }

    /// Shows `visit` the members of these ranks, which must exist.
    pub(crate) fn for_each(
        &self,
        ranks: Range<usize>,
        descending: bool,
        mut visit: impl FnMut(&[u8], f64),
    ) {
        let _ = self.try_for_each(ranks, descending, |member, score| {
            visit(member, score);
            ControlFlow::Continue(())
        });
    }

    pub(crate) fn try_for_each(
        &self,
        ranks: Range<usize>,
        descending: bool,
        mut visit: impl FnMut(&[u8], f64) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        match &self.0 {
            Form::Small(small) => {
                let visit = |at| {
                    let (member, score) = small.get(at);
                    visit(&member, score)
                };
                if !descending {
                    return small.positions(ranks).try_for_each(visit);
                }
                let positions: smallvec::SmallVec<[_; 32]> = small.positions(ranks).collect();
                positions.into_iter().rev().try_for_each(visit)
            }
            Form::Large(large) => large.order.walk(ranks, descending, visit),
        }
    }

    /// Shows `visit` the member of this rank, which must exist.
    pub(crate) fn pick(&self, rank: usize, visit: impl FnMut(&[u8], f64)) {
        self.for_each(rank..rank + 1, false, visit);
    }

    /// Visits about `count` members from `cursor` on, and gives the next cursor, or 0 at the end.
    pub(crate) fn scan(&self, cursor: u64, count: usize, mut visit: impl FnMut(&[u8], f64)) -> u64 {
        let Form::Large(large) = &self.0 else {
            self.for_each(0..self.len(), false, visit);
            return 0;
        };
        large.table.scan(cursor, count, |record| visit(record.name, score_of(record)))
    }

    /// Returns the score that `member` had.
    pub(crate) fn insert(
        &mut self,
        member: &[u8],
        score: f64,
        patch: &mut Patch<'_>,
    ) -> Option<f64> {
        self.update(member, |_| Some(score), patch)
    }

    /// Gives `member` the score that `decide` makes of the one it has, if any. Returns the old one.
    #[inline]
    pub(crate) fn update(
        &mut self,
        member: &[u8],
        decide: impl FnOnce(Option<f64>) -> Option<f64>,
        patch: &mut Patch<'_>,
    ) -> Option<f64> {
        let (old, new);
        match &mut self.0 {
            Form::Small(small) => {
                let found = small.find(member);
                old = found.map(|(_, score)| score);
                let Some(score) = decide(old).filter(|new| Some(*new) != old) else { return old };
                new = score;
                if let Some((at, _)) = found {
                    small.remove(at);
                }
                if small.len() < MAX_SMALL_MEMBERS && member.len() <= MAX_SMALL_MEMBER_BYTES {
                    small.insert(member, new);
                } else {
                    self.enlarge().add_if_new(member, new);
                }
            }
            Form::Large(large) => match large.update(member, decide) {
                (before, Some(score)) => (old, new) = (before, score),
                (before, None) => return before,
            },
        }
        patch.record(ADD, [Float(new), Bytes(member)]);
        old
    }

    /// Builds a new set faster than [`Self::insert`]: `member` must come after all others.
    pub(crate) fn push(&mut self, member: &[u8], score: f64) {
        match &mut self.0 {
            Form::Small(small)
                if small.len() < MAX_SMALL_MEMBERS && member.len() <= MAX_SMALL_MEMBER_BYTES =>
            {
                small.push(member, score);
            }
            _ => self.enlarge().add_if_new(member, score),
        }
    }

    /// An empty set in the form that so many members need. The small one drops the sign of zero.
    pub(crate) fn in_form_for(members: u64) -> Self {
        let is_large = members > MAX_SMALL_MEMBERS as u64;
        if is_large { Self(Form::Large(Box::default())) } else { Self::default() }
    }

    fn enlarge(&mut self) -> &mut Large {
        if let Form::Small(_) = self.0 {
            let mut large = Box::<Large>::default();
            self.for_each(0..self.len(), false, |member, score| large.add_if_new(member, score));
            self.0 = Form::Large(large);
        }
        let Form::Large(large) = &mut self.0 else { unreachable!("it was just enlarged") };
        large
    }

    pub(crate) fn remove(&mut self, member: &[u8], patch: &mut Patch<'_>) -> bool {
        match &mut self.0 {
            Form::Small(small) => {
                let Some((at, _)) = small.find(member) else { return false };
                small.remove(at);
            }
            Form::Large(large) => {
                if !large.remove(member) {
                    return false;
                }
            }
        }
        patch.record(REMOVE, [Bytes(member)]);
        true
    }

    /// Removes the members of these ranks, which must exist.
    pub(crate) fn remove_ranks(&mut self, ranks: Range<usize>, patch: &mut Patch<'_>) {
        if ranks.is_empty() {
            return;
        }
        let operands = [Int(ranks.start as i64), Int(ranks.end as i64 - 1)];
        match &mut self.0 {
            Form::Small(small) => small.remove_ranks(ranks),
            Form::Large(large) if ranks.len() == large.table.len() => **large = Large::default(),
            Form::Large(large) => {
                for rank in ranks.rev() {
                    large.remove(&Blob::concat(&[large.order.at(rank).0]));
                }
            }
        }
        patch.record(REMOVE_RANKS, operands);
    }
}

impl Object for SortedSet {
    const TYPE_NAME: &'static str = "zset";
    const OPERATIONS: &'static [&'static str] = &["ZADD", "ZREM", "ZREMRANGEBYRANK"];

    fn encode(&self, out: &mut Vec<u8>) {
        if let Form::Large(large) = &self.0 {
            out.push(2);
            large.table.encode(out);
            return large.order.tree.encode(out);
        }
        out.push(0);
        out.varint(self.len() as u64);
        self.for_each(0..self.len(), false, |member, score| {
            out.counted(member);
            // Round numbers end in zero bytes, which a varint leaves out when they lead.
            out.varint(score.to_bits().swap_bytes());
        });
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let mut set = Self::default();
        match input.byte()? {
            0 => {}
            1 => _ = set.enlarge(),
            _ => {
                let large = Large { table: Table::decode(input)?, order: Order::decode(input)? };
                if large.table.len() != large.order.tree.len() {
                    return Err(Corrupt("a sorted set's table and order differ"));
                }
                return Ok(Self(Form::Large(Box::new(large))));
            }
        }
        let mut last = None;
        for _ in 0..input.count()? {
            let (member, score) = (input.counted()?, f64::from_bits(input.varint()?.swap_bytes()));
            if score.is_nan() || last.replace((score, member)) >= Some((score, member)) {
                return Err(Corrupt("a sorted set is out of order"));
            }
            set.push(member, score);
        }
        Ok(set)
    }

    fn replay(&mut self, Operation { code, mut operands }: Operation<'_>) -> Result<(), Corrupt> {
        let patch = &mut Patch::discarding();
        match code {
            ADD if let score = operands.float()?
                && !score.is_nan() =>
            {
                self.insert(operands.bytes()?, score, patch);
            }
            REMOVE => _ = self.remove(operands.bytes()?, patch),
            REMOVE_RANKS
                if let (first, last) = (operands.int()?, operands.int::<usize>()?)
                    && last < self.len() =>
            {
                self.remove_ranks(first..last + 1, patch);
            }
            _ => return Err(Corrupt("a sorted set has an impossible patch")),
        }
        Ok(())
    }

    fn prefetch(&self) -> bool {
        match &self.0 {
            Form::Small(Small(packed)) => packed.prefetch(),
            Form::Large(large) => prefetch_whole(&**large),
        }
        matches!(self.0, Form::Large(_))
    }

    fn heap_bytes(&self) -> usize {
        match &self.0 {
            Form::Small(small) => small.heap_bytes(),
            Form::Large(large) => {
                size_of::<Large>() + large.table.heap_bytes() + large.order.tree.heap_bytes()
            }
        }
    }

    fn ends_key(&self) -> bool {
        self.len() == 0
    }

    fn encoding(&self) -> &'static str {
        match self.0 {
            Form::Small(_) => "listpack",
            Form::Large(_) => "skiplist",
        }
    }

    fn trees(&self) -> Trees<&dyn Pages> {
        let Form::Large(large) = &self.0 else { return [None, None] };
        [Some(&large.table.tree), Some(&large.order.tree)]
    }

    fn trees_mut(&mut self) -> Trees<&mut dyn Pages> {
        let Form::Large(large) = &mut self.0 else { return [None, None] };
        [Some(&mut large.table.tree), Some(&mut large.order.tree)]
    }
}
