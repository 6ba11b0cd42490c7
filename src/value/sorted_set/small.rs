//! A small sorted set: members and scores in turn, in order, in one allocation.
//!
//! A score is held as its big-endian bytes without trailing zeros, so round numbers are short.

use std::ops::Range;

use crate::value::{
    Element,
    packed::{Packed, Position},
};

#[derive(Clone, Default)]
pub(super) struct Small(pub(super) Packed);

impl Small {
    pub(super) fn len(&self) -> usize {
        self.0.len() / 2
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.0.heap_bytes()
    }

    /// Where `member` is, and its score.
    #[inline]
    pub(super) fn find(&self, member: &[u8]) -> Option<(Position, f64)> {
        let at = self.0.find(member, 2)?;
        Some((at, self.score_at(at)))
    }

    #[inline(always)]
    fn score_at(&self, member_at: Position) -> f64 {
        let bytes = self.0.get(self.0.after(member_at));
        let leading = bytes.iter().fold(0, |bits, byte| bits << 8 | u64::from(*byte));
        f64::from_bits(leading.unbounded_shl(64 - 8 * bytes.len() as u32))
    }

    #[inline(always)]
    pub(super) fn get(&self, at: Position) -> (Element<'_>, f64) {
        (self.0.get(at), self.score_at(at))
    }

    /// Where the members of these ranks are.
    #[inline]
    pub(super) fn positions(&self, ranks: Range<usize>) -> impl Iterator<Item = Position> {
        let mut next = self.0.position(2 * ranks.start);
        ranks.map(move |_| {
            let at = next;
            next = self.0.skip(at, 2);
            at
        })
    }

    pub(super) fn count_scores(&self, is_before: impl Fn(f64) -> bool) -> usize {
        self.positions(0..self.len()).take_while(|at| is_before(self.score_at(*at))).count()
    }

    /// Adds a member that is not there.
    pub(super) fn insert(&mut self, member: &[u8], score: f64) {
        let comes_later = |at: &Position| {
            let other = self.score_at(*at);
            other > score || (other == score && *self.0.get(*at) > *member)
        };
        let at = self.positions(0..self.len()).find(comes_later).unwrap_or(self.0.end());
        self.insert_at(at, member, score);
    }

    /// Adds a member that comes after all others.
    pub(super) fn push(&mut self, member: &[u8], score: f64) {
        self.insert_at(self.0.end(), member, score);
    }

    fn insert_at(&mut self, at: Position, member: &[u8], score: f64) {
        // Redis's small form drops the sign of zero too.
        let bits = (score + 0.0).to_bits();
        let length = 8 - bits.trailing_zeros() as usize / 8;
        self.0.splice(at, 0, [member, &bits.to_be_bytes()[..length]]);
    }

    pub(super) fn remove(&mut self, at: Position) {
        self.0.remove(at, 2);
    }

    pub(super) fn remove_ranks(&mut self, ranks: Range<usize>) {
        self.0.remove(self.0.position(2 * ranks.start), 2 * ranks.len());
    }
}
