//! A sorted set: members in the order of their scores, and of their bytes where those are equal.
//!
//! Every kind of range is first turned into ranks, and then read or removed by rank. No score is NaN.
//!
//! Up to 128 members of at most 64 bytes lie in one packed allocation, in order. Beyond that a table
//! gives each member's score, and a tree gives order and ranks.
//!
//! Stored: a byte for the form, a count, then in order each member, counted, and its score as a
//! varint of its byte-swapped bits.

mod item;
mod order;
mod small;
#[cfg(test)]
mod tests;

use std::ops::{ControlFlow, Range};

use super::{
    Depth, Object,
    Operand::{Bytes, Float, Int},
    Operation, Patch,
    table::{Table, Vacancy},
};
use crate::base::codec::{Corrupt, Reader, Write};
use item::Item;
use order::Order;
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
    table: Table<Item>,
    order: Order,
}

impl Large {
    fn add(&mut self, vacancy: Vacancy, item: Item) {
        self.order.insert(item.clone());
        self.table.insert(vacancy, item);
    }

    fn add_if_new(&mut self, member: &[u8], score: f64) {
        if let Err(vacancy) = self.table.find(member) {
            self.add(vacancy, Item::new(score, member));
        }
    }
}

impl Default for SortedSet {
    fn default() -> Self {
        Self(Form::Small(Small::default()))
    }
}

impl SortedSet {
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
            Form::Large(large) => Some(large.table[large.table.find(member).ok()?].score),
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
                Some((large.order.count_before(|item| item.compare(score, member).is_lt()), score))
            }
        }
    }

    /// How many members have a score that `is_before` holds for. Those must be the lowest.
    pub(crate) fn count_scores(&self, is_before: impl Fn(f64) -> bool) -> usize {
        match &self.0 {
            Form::Small(small) => small.count_scores(is_before),
            Form::Large(large) => large.order.count_before(|item| is_before(item.score)),
        }
    }

    /// How many members `is_before` holds for. Those must be the first.
    pub(crate) fn count_members(&self, is_before: impl Fn(&[u8]) -> bool) -> usize {
        match &self.0 {
            Form::Small(small) => {
                let positions = small.positions(0..small.len());
                positions.take_while(|at| is_before(&small.get(*at).0)).count()
            }
            Form::Large(large) => large.order.count_before(|item| is_before(item.member())),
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
            Form::Large(large) => {
                large.order.walk(ranks, descending, &mut |item| visit(item.member(), item.score))
            }
        }
    }

    /// Shows `visit` one member for each index below `len()`, in no particular order.
    pub(crate) fn pick(&self, index: usize, mut visit: impl FnMut(&[u8], f64)) {
        match &self.0 {
            Form::Small(_) => self.for_each(index..index + 1, false, visit),
            Form::Large(large) => visit(large.table[index].member(), large.table[index].score),
        }
    }

    /// Visits about `count` members from `cursor` on, and gives the next cursor, or 0 at the end.
    pub(crate) fn scan(&self, cursor: u64, count: usize, mut visit: impl FnMut(&[u8], f64)) -> u64 {
        let Form::Large(large) = &self.0 else {
            self.for_each(0..self.len(), false, visit);
            return 0;
        };
        large.table.scan(cursor, count, |item| visit(item.member(), item.score))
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
            Form::Large(large) => {
                let found = large.table.find(member);
                old = found.as_ref().ok().map(|index| large.table[*index].score);
                let Some(score) = decide(old).filter(|new| Some(*new) != old) else { return old };
                new = score;
                match found {
                    Ok(index) => {
                        let mut item = large.order.remove(large.table[index].score, member);
                        item.score = new;
                        large.order.insert(item);
                        large.table.edit(index, |item| item.score = new);
                    }
                    Err(vacancy) => large.add(vacancy, Item::new(new, member)),
                }
            }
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
                let Ok(index) = large.table.find(member) else { return false };
                large.order.remove(large.table.swap_remove(index).score, member);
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
        patch.record(REMOVE_RANKS, [Int(ranks.start as i64), Int(ranks.end as i64 - 1)]);
        match &mut self.0 {
            Form::Small(small) => small.remove_ranks(ranks),
            Form::Large(large) => {
                // From the top down, so that leaves lose their last item and nothing moves.
                for rank in ranks.rev() {
                    if let Ok(index) = large.table.find(large.order.remove_at(rank).member()) {
                        large.table.swap_remove(index);
                    }
                }
            }
        }
    }
}

impl Object for SortedSet {
    const TYPE_NAME: &'static str = "zset";
    const OPERATIONS: &'static [&'static str] = &["ZADD", "ZREM", "ZREMRANGEBYRANK"];

    fn encode(&self, out: &mut Vec<u8>) {
        out.push(matches!(self.0, Form::Large(_)).into());
        out.varint(self.len() as u64);
        self.for_each(0..self.len(), false, |member, score| {
            out.counted(member);
            // Round numbers end in zero bytes, which a varint leaves out when they lead.
            out.varint(score.to_bits().swap_bytes());
        });
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let mut set = Self::default();
        if input.byte()? != 0 {
            set.enlarge();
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

    fn prefetch(&self, member: &[u8], depth: Depth) -> bool {
        match &self.0 {
            Form::Small(Small(packed)) => packed.prefetch(),
            Form::Large(large) => large.table.prefetch(member, depth),
        }
        matches!(self.0, Form::Large(_))
    }

    fn heap_bytes(&self) -> usize {
        match &self.0 {
            Form::Small(small) => small.heap_bytes(),
            Form::Large(large) => {
                size_of::<Large>() + large.table.heap_bytes() + large.order.heap_bytes()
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
}
