//! Finding, walking and changing the pages of a tree.

use std::ops::{ControlFlow, Range};

use smallvec::SmallVec;

use super::{
    Address, PAGE_BYTES, Page, fault,
    node::{Body, Branch, Home, Link},
    residence::Residence,
};
use crate::base::{
    codec::{Corrupt, Reader, Write},
    prefetch_whole,
};

/// A branch with more children is split.
const MAX_WIDTH: usize = if cfg!(test) { 4 } else { 64 };
/// A walk leaves so many of the nodes that it reads in memory. A long one would push out all else.
const KEPT_PER_WALK: usize = 16;

/// One item for each command that is prefetched with the others.
pub(in crate::value) type Batch<T> = SmallVec<[T; 32]>;

/// It has one empty page, or else none that is empty.
pub(in crate::value) struct Tree<P: Page> {
    pub(super) root: Link<P>,
    pub(super) len: usize,
    pub(super) home: Home,
    pub(super) residence: Residence,
}

/// Chooses the way down.
pub(in crate::value) trait Seek<F> {
    /// One of the children of a branch that has `len` items.
    fn child(&mut self, fences: &[F], lens: &[usize], len: usize) -> usize;
}

/// The item of this rank, or the end. On the way down it becomes the rank within the page.
pub(in crate::value) struct Rank(pub(in crate::value) usize);

/// The page after the last fence that this holds for.
pub(in crate::value) struct After<T>(pub(in crate::value) T);

impl<F> Seek<F> for Rank {
    #[inline(always)]
    fn child(&mut self, _: &[F], lens: &[usize], len: usize) -> usize {
        if self.0 < len / 2 {
            let mut at = 0;
            while self.0 >= lens[at] {
                self.0 -= lens[at];
                at += 1;
            }
            return at;
        }
        let (mut at, mut start) = (lens.len(), len);
        loop {
            at -= 1;
            start -= lens[at];
            if start <= self.0 {
                self.0 -= start;
                return at;
            }
        }
    }
}

impl<F, T: Fn(&F) -> bool> Seek<F> for After<T> {
    #[inline(always)]
    fn child(&mut self, fences: &[F], _: &[usize], _: usize) -> usize {
        search(fences, &self.0)
    }
}

/// How many fences `is_before` holds for, found so that the cache misses overlap.
#[inline(always)]
fn search<F>(fences: &[F], is_before: &impl Fn(&F) -> bool) -> usize {
    if size_of::<F>() <= size_of::<u32>() {
        return fences.iter().map(|fence| u32::from(is_before(fence))).sum::<u32>() as usize;
    }
    prefetch_whole(fences);
    fences.partition_point(|fence| is_before(fence))
}

/// What became of a page, beyond what can be seen from it.
pub(in crate::value) struct Edit<P: Page> {
    pub(in crate::value) is_unchanged: bool,
    /// A new page that follows it.
    pub(in crate::value) next: Option<(P::Fence, P)>,
}

/// What a change under a link asks of its parent.
struct Outcome<P: Page> {
    is_unchanged: bool,
    is_light: bool,
    next: Option<(P::Fence, usize, Link<P>)>,
}

impl<P: Page> Default for Tree<P> {
    fn default() -> Self {
        Self::of(P::default())
    }
}

impl<P: Page> Tree<P> {
    pub(in crate::value) fn of(page: P) -> Self {
        let (len, mut home) = (page.len(), Home::default());
        let root = Link::new(Body::Leaf(page), &mut home);
        Self { root, len, home, residence: Residence::default() }
    }

    #[inline(always)]
    pub(in crate::value) fn len(&self) -> usize {
        self.len
    }

    pub(in crate::value) fn page_count(&self) -> usize {
        if self.len == 0 { 0 } else { self.home.pages }
    }

    /// Nothing, once it is bound.
    #[inline(always)]
    pub(in crate::value) fn heap_bytes(&self) -> usize {
        self.home.heap_bytes
    }

    /// Whether it is all in memory, and has always been.
    #[inline(always)]
    pub(in crate::value) fn is_whole(&self) -> bool {
        !self.residence.has_left_memory
    }

    #[inline(always)]
    pub(in crate::value) fn page(&self, seek: &mut impl Seek<P::Fence>) -> &P {
        let (mut link, mut len) = (&self.root, self.len);
        loop {
            match &link.get(&self.home).body {
                Body::Leaf(page) => return page,
                Body::Branch(Branch { fences, lens, links }) => {
                    let at = seek.child(fences, lens, len);
                    (link, len) = (&links[at], lens[at]);
                }
            }
        }
    }

    /// The pages that these seeks lead to, found a level at a time so that their cache misses overlap.
    /// Those that are in memory come with their place among `seeks`. It counts as no use of them.
    pub(in crate::value) fn resident_pages<'t>(
        seeks: &mut [(&'t Self, impl Seek<P::Fence>)],
    ) -> Batch<(usize, &'t P)> {
        let roots = seeks.iter().enumerate().map(|(at, (tree, _))| (at, &tree.root, &tree.len));
        let (mut ways, mut nodes, mut pages) =
            (Batch::from_iter(roots), Batch::new(), Batch::new());
        while !ways.is_empty() {
            for &(at, link, len) in &ways {
                if let Some(node) = link.node.get() {
                    prefetch_whole(&**node);
                    nodes.push((at, &node.body, len));
                }
            }
            ways.clear();
            for (_, body, _) in &nodes {
                if let Body::Branch(branch) = body {
                    prefetch_whole(&branch.fences[..]);
                }
            }
            for &(at, body, len) in &nodes {
                match body {
                    Body::Leaf(page) => pages.push((at, page)),
                    Body::Branch(Branch { fences, lens, links }) => {
                        let child = seeks[at].1.child(fences, lens, *len);
                        prefetch_whole(&links[child]);
                        prefetch_whole(&lens[child]);
                        ways.push((at, &links[child], &lens[child]));
                    }
                }
            }
            nodes.clear();
        }
        pages
    }

    /// The page that has the item of `rank`, and the item's place in it.
    #[inline(always)]
    pub(in crate::value) fn page_at(&self, rank: usize) -> (&P, usize) {
        let mut seek = Rank(rank);
        (self.page(&mut seek), seek.0)
    }

    /// The page after the last fence that `is_before` holds for, and how many items precede it.
    #[inline]
    pub(in crate::value) fn page_after(
        &self,
        is_before: impl Fn(&P::Fence) -> bool,
    ) -> (&P, usize) {
        let (mut link, mut rank) = (&self.root, 0);
        loop {
            match &link.get(&self.home).body {
                Body::Leaf(page) => return (page, rank),
                Body::Branch(Branch { fences, lens, links }) => {
                    let at = search(fences, &is_before);
                    rank += lens[..at].iter().sum::<usize>();
                    link = &links[at];
                }
            }
        }
    }

    /// The pages that make up `ranks`. All that it reaches stay in memory, unlike in a walk.
    pub(in crate::value) fn pages(&self, ranks: Range<usize>) -> PageIter<'_, P> {
        PageIter { tree: self, ranks }
    }

    /// Shows `visit` the pages that have the items of `ranks`, with their places in each.
    #[inline]
    pub(in crate::value) fn walk<B>(
        &self,
        ranks: Range<usize>,
        descending: bool,
        mut visit: impl FnMut(&P, Range<usize>) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        if ranks.is_empty() {
            return ControlFlow::Continue(());
        }
        let mut walk = Walk { home: &self.home, descending, kept: 0 };
        walk.under(&self.root, self.len, ranks, &mut visit)
    }

    /// Changes one page, which may be left empty. `change` must not fault after its first change.
    #[inline(always)]
    pub(in crate::value) fn edit<S: Seek<P::Fence>, R>(
        &mut self,
        mut seek: S,
        change: impl FnOnce(&mut P, &S, &mut Edit<P>) -> R,
    ) -> R {
        self.limit_growth();
        let mut outcome = Outcome { is_unchanged: false, is_light: false, next: None };
        let result = self.root.edit(&mut self.len, &mut self.home, &mut seek, change, &mut outcome);
        if let Some(next) = outcome.next {
            self.grow(next);
        } else if outcome.is_light {
            self.shrink();
        }
        result
    }

    /// Removes the items of `ranks`. Pages wholly among them are not read; `trim` gets the others.
    pub(in crate::value) fn cut(
        &mut self,
        ranks: Range<usize>,
        mut trim: impl FnMut(&mut P, Range<usize>),
    ) {
        if ranks.is_empty() {
            return;
        }
        let (first, at) = self.page_at(ranks.start);
        if at + ranks.len() <= first.len() {
            return self.edit(Rank(ranks.start), |page, _, _| trim(page, at..at + ranks.len()));
        }
        self.page_at(ranks.end - 1);
        fault::note_unrecorded_change();
        self.root.cut(self.len, ranks.clone(), &mut self.home, &mut trim);
        self.len -= ranks.len();
        self.shrink();
    }

    #[cold]
    fn grow(&mut self, (fence, len, link): (P::Fence, usize, Link<P>)) {
        let first =
            std::mem::replace(&mut self.root, Link { node: Default::default(), stored: None });
        let (lens, links) = (vec![self.len, len], vec![first, link]);
        self.root =
            Link::new(Body::Branch(Branch { fences: vec![fence], lens, links }), &mut self.home);
        self.len += len;
    }

    /// Replaces a root that has one child, or none.
    fn shrink(&mut self) {
        while let Some(Body::Branch(branch)) = self.root.node.get().map(|node| &node.body)
            && branch.links.len() <= 1
        {
            let home = &mut self.home;
            let root = self.root.get_mut(home);
            let Body::Branch(branch) = &mut root.body else { return };
            let child =
                branch.links.pop().unwrap_or_else(|| Link::new(Body::Leaf(P::default()), home));
            root.changed(home);
            self.root.stored = None;
            std::mem::replace(&mut self.root, child).discard(home);
        }
    }

    /// The only page of a tree that is not paged.
    pub(in crate::value) fn take_only_page(&mut self) -> Option<P> {
        if self.home.pages > 1 || self.home.disk.is_some() {
            return None;
        }
        match &mut self.root.resident_mut()?.body {
            Body::Leaf(page) => Some(std::mem::take(page)),
            Body::Branch(_) => None,
        }
    }

    /// Whatever a power cut could take from the disk is included.
    pub(in crate::value) fn encode(&self, out: &mut Vec<u8>) {
        let disk = self.home.disk.as_ref().filter(|_| !self.residence.is_sealed);
        let durable = disk.map_or(Address::MAX, |disk| disk.synced());
        out.varint(self.len as u64);
        self.root.encode(&self.home, durable, out);
    }

    /// One that refers to nodes on disk is of no use until it is bound.
    pub(in crate::value) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let len = input.narrow()?;
        let root = Link::decode(input, len, 0)?;
        let home = Home { disk: None, heap_bytes: root.resident_bytes(), pages: root.pages() };
        let has_left_memory = root.fold(false, &|_, _| true, &|has, _| has);
        Ok(Self { root, len, home, residence: Residence::new(has_left_memory) })
    }
}

pub(in crate::value) struct PageIter<'a, P: Page> {
    tree: &'a Tree<P>,
    ranks: Range<usize>,
}

impl<'a, P: Page> Iterator for PageIter<'a, P> {
    type Item = &'a P;

    #[inline]
    fn next(&mut self) -> Option<&'a P> {
        let (page, at) = self.tree.page_at(self.ranks.clone().next()?);
        self.ranks.start += page.len() - at;
        Some(page)
    }
}

impl<'a, P: Page> DoubleEndedIterator for PageIter<'a, P> {
    #[inline]
    fn next_back(&mut self) -> Option<&'a P> {
        let (page, at) = self.tree.page_at(self.ranks.clone().next_back()?);
        self.ranks.end -= at + 1;
        Some(page)
    }
}

struct Walk<'a> {
    home: &'a Home,
    descending: bool,
    kept: usize,
}

impl Walk<'_> {
    fn under<P: Page, B>(
        &mut self,
        link: &Link<P>,
        len: usize,
        ranks: Range<usize>,
        visit: &mut impl FnMut(&P, Range<usize>) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        if self.kept < KEPT_PER_WALK {
            self.kept += usize::from(link.node.get().is_none());
            link.get(self.home);
        }
        link.peek(self.home, |body| match body {
            Body::Leaf(page) => visit(page, ranks),
            Body::Branch(branch) => {
                let (descending, mut parts) = (self.descending, branch.parts(len, ranks));
                let part = |(at, ranks): (usize, _)| {
                    self.under(&branch.links[at], branch.lens[at], ranks, visit)
                };
                if descending { parts.rev().try_for_each(part) } else { parts.try_for_each(part) }
            }
        })
    }
}

impl<P: Page> Link<P> {
    #[inline]
    fn edit<S: Seek<P::Fence>, R>(
        &mut self,
        len: &mut usize,
        home: &mut Home,
        seek: &mut S,
        change: impl FnOnce(&mut P, &S, &mut Edit<P>) -> R,
        outcome: &mut Outcome<P>,
    ) -> R {
        let node = self.get_mut(home);
        let result;
        match &mut node.body {
            Body::Leaf(page) => {
                let mut edit = Edit { is_unchanged: false, next: None };
                result = change(page, seek, &mut edit);
                if edit.is_unchanged {
                    outcome.is_unchanged = true;
                    return result;
                }
                fault::note_unrecorded_change();
                outcome.is_light =
                    page.len() < *len && (page.len() == 0 || page.weight() < PAGE_BYTES / 4);
                *len = page.len();
                if let Some((fence, next)) = edit.next {
                    outcome.next = Some((fence, next.len(), Self::new(Body::Leaf(next), home)));
                }
            }
            Body::Branch(branch) => {
                let at = seek.child(&branch.fences, &branch.lens, *len);
                let others = *len - branch.lens[at];
                result = branch.links[at].edit(&mut branch.lens[at], home, seek, change, outcome);
                if outcome.is_unchanged {
                    return result;
                }
                *len = others + branch.lens[at];
                if outcome.next.is_some() || outcome.is_light {
                    branch.rebalance(at, len, home, outcome);
                }
            }
        }
        node.changed(home);
        self.stored = None;
        result
    }

    fn cut(
        &mut self,
        len: usize,
        ranks: Range<usize>,
        home: &mut Home,
        trim: &mut impl FnMut(&mut P, Range<usize>),
    ) {
        let node = self.get_mut(home);
        match &mut node.body {
            Body::Leaf(page) => trim(page, ranks),
            Body::Branch(branch) => {
                let parts: Vec<_> = branch.parts(len, ranks).collect();
                for (at, ranks) in parts.into_iter().rev() {
                    if ranks.len() == branch.lens[at] {
                        branch.remove(at).1.discard(home);
                    } else {
                        branch.links[at].cut(branch.lens[at], ranks.clone(), home, trim);
                        branch.lens[at] -= ranks.len();
                    }
                }
            }
        }
        node.changed(home);
        self.stored = None;
    }
}

impl<P: Page> Branch<P> {
    /// The children that have the items of `ranks`, which is not empty, with their ranks in each.
    fn parts(
        &self,
        len: usize,
        ranks: Range<usize>,
    ) -> impl DoubleEndedIterator<Item = (usize, Range<usize>)> {
        let (mut first, mut last) = (Rank(ranks.start), Rank(ranks.end - 1));
        let [low, high] = [&mut first, &mut last].map(|it| it.child(&self.fences, &self.lens, len));
        (low..high + 1).map(move |at| {
            let start = if at == low { first.0 } else { 0 };
            (at, start..if at == high { last.0 + 1 } else { self.lens[at] })
        })
    }

    /// Takes out a child, and the fence before it if there is one.
    fn remove(&mut self, at: usize) -> (Option<P::Fence>, Link<P>) {
        self.lens.remove(at);
        let fence = (!self.fences.is_empty()).then(|| self.fences.remove(at.saturating_sub(1)));
        (fence, self.links.remove(at))
    }

    /// Does what the change of child `at` asks for, and says in `outcome` what that asks in turn.
    #[inline(never)]
    fn rebalance(&mut self, at: usize, len: &mut usize, home: &mut Home, outcome: &mut Outcome<P>) {
        let width = self.links.len();
        if let Some((fence, next_len, link)) = outcome.next.take() {
            self.reserve(1);
            self.fences.insert(at, fence);
            self.lens.insert(at + 1, next_len);
            self.links.insert(at + 1, link);
            *len += next_len;
        } else if self.lens[at] == 0 {
            self.remove(at).1.discard(home);
        } else if !self.join(at, home) && at > 0 {
            self.join(at - 1, home);
        }
        outcome.is_light = self.links.len() < width && self.links.len() <= MAX_WIDTH / 4;
        if self.links.len() > MAX_WIDTH {
            const KEPT: usize = MAX_WIDTH / 2;
            let (fences, lens) = (self.fences.split_off(KEPT), self.lens.split_off(KEPT));
            let upper = Self { fences, lens, links: self.links.split_off(KEPT) };
            let (fence, upper_len) = (self.fences.remove(KEPT - 1), upper.lens.iter().sum());
            self.fences.shrink_to_fit();
            self.lens.shrink_to_fit();
            self.links.shrink_to_fit();
            *len -= upper_len;
            outcome.next = Some((fence, upper_len, Link::new(Body::Branch(upper), home)));
        }
    }

    /// In small steps, since doubling would take a full branch to twice its size.
    fn reserve(&mut self, more: usize) {
        if self.links.len() + more > self.links.capacity() {
            let more = more.max(self.links.len().min(8));
            self.fences.reserve_exact(more);
            self.lens.reserve_exact(more);
            self.links.reserve_exact(more);
        }
    }

    /// Joins child `at` with the next, if both are in memory and they leave room.
    fn join(&mut self, at: usize, home: &mut Home) -> bool {
        let body = |at: usize| Some(&self.links.get(at)?.node.get()?.body);
        let fits = match (body(at), body(at + 1)) {
            (Some(Body::Leaf(lower)), Some(Body::Leaf(upper))) => {
                lower.weight() + upper.weight() <= PAGE_BYTES * 3 / 4
            }
            (Some(Body::Branch(lower)), Some(Body::Branch(upper))) => {
                lower.links.len() + upper.links.len() <= MAX_WIDTH * 3 / 4
            }
            _ => false,
        };
        if !fits {
            return false;
        }
        self.lens[at] += self.lens[at + 1];
        let (fence, mut upper) = self.remove(at + 1);
        let lower = self.links[at].get_mut(home);
        let moved = upper.get_mut(home);
        match (&mut lower.body, &mut moved.body) {
            (Body::Leaf(lower), Body::Leaf(upper)) => lower.join(upper),
            (Body::Branch(lower), Body::Branch(upper)) => {
                lower.reserve(upper.links.len());
                lower.fences.extend(fence.into_iter().chain(upper.fences.drain(..)));
                lower.lens.append(&mut upper.lens);
                lower.links.append(&mut upper.links);
            }
            _ => unreachable!("they were seen to be alike"),
        }
        lower.changed(home);
        moved.changed(home);
        (self.links[at].stored, upper.stored) = (None, None);
        upper.discard(home);
        true
    }
}
