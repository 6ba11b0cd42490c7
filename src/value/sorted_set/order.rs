//! A B+ tree that knows the rank of every item: the order of a large sorted set.
//!
//! Items lie in the leaves with their short members inline, so a search or a walk follows no
//! pointer per item, however many scores are equal.

use std::ops::{ControlFlow, Range};

use super::item::Item;
use crate::base::prefetch;

/// A node with more than this is split. One with a quarter of it joins a neighbour that has room.
const MAX_WIDTH: usize = if cfg!(test) { 8 } else { 48 };
/// Leaves grow by this many items, and give memory back when twice as many are unused.
const LEAF_STEP: usize = 8;

#[derive(Clone, Default)]
pub(super) struct Order {
    root: Node,
    len: usize,
}

#[derive(Clone)]
enum Node {
    Leaf(Vec<Item>),
    Branch(Box<Branch>),
}

/// Separate arrays keep a search, and a sum of ranks, within few cache lines.
#[derive(Clone, Default)]
struct Branch {
    /// `fences[n]` is greater than all under child `n`, and no greater than any under `n + 1`.
    fences: Vec<Item>,
    lens: Vec<usize>,
    children: Vec<Node>,
}

impl Default for Node {
    fn default() -> Self {
        Self::Leaf(Vec::new())
    }
}

impl Order {
    /// An estimate: leaves are two thirds full, with half a step spare and an entry in a branch.
    pub(super) fn heap_bytes(&self) -> usize {
        self.len * (size_of::<Item>() + size_of::<Item>() / 4)
    }

    pub(super) fn insert(&mut self, item: Item) {
        self.root.insert(item);
        self.len += 1;
        if self.root.width() > MAX_WIDTH {
            let children = vec![std::mem::take(&mut self.root)];
            let mut root = Branch { fences: Vec::new(), lens: vec![self.len], children };
            root.split(0);
            self.root = Node::Branch(Box::new(root));
        }
    }

    /// Takes out the item that is there with this score and member.
    pub(super) fn remove(&mut self, score: f64, member: &[u8]) -> Item {
        let locate = |node: &Node| match node {
            Node::Leaf(items) => search(items, |item| item.compare(score, member).is_lt()),
            Node::Branch(branch) => search(&branch.fences, |f| f.compare(score, member).is_le()),
        };
        self.remove_located(locate)
    }

    pub(super) fn remove_at(&mut self, mut rank: usize) -> Item {
        self.remove_located(|node| match node {
            Node::Leaf(_) => rank,
            Node::Branch(branch) => branch.child_at(&mut rank),
        })
    }

    fn remove_located(&mut self, mut locate: impl FnMut(&Node) -> usize) -> Item {
        let item = self.root.remove(&mut locate);
        self.len -= 1;
        while let Node::Branch(branch) = &mut self.root
            && branch.children.len() <= 1
        {
            self.root = branch.children.pop().unwrap_or_default();
        }
        item
    }

    /// How many items `is_before` holds for. Those must be the lowest.
    pub(super) fn count_before(&self, is_before: impl Fn(&Item) -> bool) -> usize {
        let (mut node, mut rank) = (&self.root, 0);
        loop {
            match node {
                Node::Leaf(items) => return rank + search(items, is_before),
                Node::Branch(branch) => {
                    let child = search(&branch.fences, &is_before);
                    rank += branch.lens[..child].iter().sum::<usize>();
                    node = &branch.children[child];
                }
            }
        }
    }

    pub(super) fn walk(
        &self,
        ranks: Range<usize>,
        descending: bool,
        visit: &mut impl FnMut(&Item) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        self.root.walk(ranks, descending, visit)
    }
}

/// A binary search whose cache misses overlap.
#[inline]
fn search(items: &[Item], is_before: impl Fn(&Item) -> bool) -> usize {
    items.iter().step_by(2).for_each(|item| prefetch(std::ptr::from_ref(item).addr()));
    items.partition_point(is_before)
}

impl Node {
    fn width(&self) -> usize {
        match self {
            Self::Leaf(items) => items.len(),
            Self::Branch(branch) => branch.children.len(),
        }
    }

    fn insert(&mut self, item: Item) {
        let (score, member) = (item.score, item.member());
        match self {
            Self::Leaf(items) => {
                let at = search(items, |other| other.compare(score, member).is_lt());
                if items.len() == items.capacity() {
                    items.reserve_exact(LEAF_STEP);
                }
                items.insert(at, item);
            }
            Self::Branch(branch) => {
                let at = search(&branch.fences, |fence| fence.compare(score, member).is_le());
                branch.lens[at] += 1;
                branch.children[at].insert(item);
                if branch.children[at].width() > MAX_WIDTH {
                    branch.split(at);
                }
            }
        }
    }

    fn remove(&mut self, locate: &mut impl FnMut(&Self) -> usize) -> Item {
        let at = locate(self);
        match self {
            Self::Leaf(items) => {
                if items.capacity() - items.len() > 2 * LEAF_STEP {
                    items.shrink_to_fit();
                }
                items.remove(at)
            }
            Self::Branch(branch) => {
                let item = branch.children[at].remove(locate);
                branch.lens[at] -= 1;
                branch.tidy(at);
                item
            }
        }
    }

    fn walk(
        &self,
        ranks: Range<usize>,
        descending: bool,
        visit: &mut impl FnMut(&Item) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        match self {
            Self::Leaf(items) if descending => items[ranks].iter().rev().try_for_each(visit),
            Self::Leaf(items) => items[ranks].iter().try_for_each(visit),
            Self::Branch(_) if ranks.is_empty() => ControlFlow::Continue(()),
            Self::Branch(branch) => {
                let (mut start, mut last) = (ranks.start, ranks.end - 1);
                let (low, high) = (branch.child_at(&mut start), branch.child_at(&mut last));
                let part = |at: usize| {
                    let start = if at == low { start } else { 0 };
                    let end = if at == high { last + 1 } else { branch.lens[at] };
                    branch.children[at].walk(start..end, descending, visit)
                };
                let mut children = low..high + 1;
                if descending {
                    children.rev().try_for_each(part)
                } else {
                    children.try_for_each(part)
                }
            }
        }
    }
}

impl Branch {
    /// The child that holds `rank`, which becomes the rank within it.
    #[inline]
    fn child_at(&self, rank: &mut usize) -> usize {
        let mut at = 0;
        while *rank >= self.lens[at] {
            *rank -= self.lens[at];
            at += 1;
        }
        at
    }

    fn split(&mut self, at: usize) {
        const KEPT: usize = MAX_WIDTH / 2;
        let (fence, len, upper) = match &mut self.children[at] {
            Node::Leaf(items) => {
                let upper = items.split_off(KEPT);
                items.shrink_to_fit();
                (upper[0].clone(), upper.len(), Node::Leaf(upper))
            }
            Node::Branch(lower) => {
                let upper = Self {
                    fences: lower.fences.split_off(KEPT),
                    lens: lower.lens.split_off(KEPT),
                    children: lower.children.split_off(KEPT),
                };
                let fence = lower.fences.remove(KEPT - 1);
                (fence, upper.lens.iter().sum(), Node::Branch(Box::new(upper)))
            }
        };
        self.lens[at] -= len;
        self.fences.insert(at, fence);
        self.lens.insert(at + 1, len);
        self.children.insert(at + 1, upper);
    }

    /// After a removal under child `at`, drops it if empty or joins it with a neighbour if narrow.
    fn tidy(&mut self, at: usize) {
        let left = at.saturating_sub(1);
        if self.lens[at] == 0 {
            self.lens.remove(at);
            self.children.remove(at);
            if !self.fences.is_empty() {
                self.fences.remove(left);
            }
        } else if self.children[at].width() <= MAX_WIDTH / 4
            && let Some([lower, upper]) = self.children.get(left..left + 2)
            && lower.width() + upper.width() <= MAX_WIDTH * 3 / 4
        {
            let (fence, upper) = (self.fences.remove(left), self.children.remove(left + 1));
            self.lens[left] += self.lens.remove(left + 1);
            match (&mut self.children[left], upper) {
                (Node::Leaf(lower), Node::Leaf(upper)) => lower.extend(upper),
                (Node::Branch(lower), Node::Branch(upper)) => {
                    lower.fences.push(fence);
                    lower.fences.extend(upper.fences);
                    lower.lens.extend(upper.lens);
                    lower.children.extend(upper.children);
                }
                _ => unreachable!("all leaves are equally deep"),
            }
        }
    }
}
