//! The nodes of a tree, and the links that lead to them in memory or on disk.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use xxhash_rust::xxh3::xxh3_64;

use super::{
    Address, Disk, Extent, Fence, Page,
    fault::{self, Fault},
};
use crate::base::{
    Error, allocation_size,
    codec::{Corrupt, Reader, Write},
};

const STORED: u8 = 0;
const LEAF: u8 = 1;
const BRANCH: u8 = 2;

/// No tree is so tall, even of the narrowest branches.
const MAX_DEPTH: usize = 48;
const MALFORMED: Corrupt = Corrupt("a tree of pages is malformed");

/// Unlike the standard one, it tells without a locked instruction that it is not shared.
type Shared<T> = triomphe::Arc<T>;

/// A node on disk, and what lies under it.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub(super) extent: Extent,
    pub(super) checksum: u64,
    /// The lowest address, the bytes and the leaves of the whole subtree.
    pub(super) oldest: Address,
    pub(super) bytes: u64,
    pub(super) pages: usize,
}

/// Tells every tree that has this version of a node where one of them has written it.
pub(super) type Receipt = Arc<OnceLock<Stored>>;

/// It has at least one of the two.
#[derive(Clone)]
pub(super) struct Link<P: Page> {
    pub(super) node: OnceLock<Shared<Node<P>>>,
    pub(super) stored: Option<Stored>,
}

pub(super) struct Node<P: Page> {
    pub(super) body: Body<P>,
    /// Since the clock last came by.
    pub(super) is_used: AtomicBool,
    pub(super) receipt: OnceLock<Receipt>,
    /// The memory that it is counted for, and by whom.
    pub(super) bytes: usize,
    pub(super) disk: Option<Arc<dyn Disk>>,
}

#[derive(Clone)]
pub(super) enum Body<P: Page> {
    Leaf(P),
    Branch(Branch<P>),
}

/// Separate arrays keep a search, and a sum of ranks, within few cache lines. No child is empty.
#[derive(Clone)]
pub(super) struct Branch<P: Page> {
    /// `fences[n]` is greater than all under child `n`, and no greater than any under `n + 1`.
    pub(super) fences: Vec<P::Fence>,
    pub(super) lens: Vec<usize>,
    pub(super) links: Vec<Link<P>>,
}

/// What the nodes of one tree have in common.
#[derive(Clone, Default)]
pub(super) struct Home {
    pub(super) disk: Option<Arc<dyn Disk>>,
    /// Of all nodes, while there is no disk to count them.
    pub(super) heap_bytes: usize,
    pub(super) pages: usize,
}

pub(super) fn charge(disk: &dyn Disk, bytes: isize) {
    disk.charge(bytes);
    fault::note_growth(bytes.max(0) as usize);
}

impl<P: Page> Node<P> {
    fn new(body: Body<P>, disk: Option<&Arc<dyn Disk>>) -> Self {
        let bytes = body.heap_bytes();
        disk.inspect(|disk| charge(&***disk, bytes as isize));
        Self { body, is_used: false.into(), receipt: OnceLock::new(), bytes, disk: disk.cloned() }
    }

    #[inline(always)]
    pub(super) fn mark_used(&self) {
        if !self.is_used.load(Relaxed) {
            self.is_used.store(true, Relaxed);
        }
    }

    /// Follows a change of its body. The link must forget the place on disk too.
    #[inline(always)]
    pub(super) fn changed(&mut self, home: &mut Home) {
        self.receipt.take();
        let bytes = self.body.heap_bytes();
        let growth = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes)) as isize;
        match &self.disk {
            _ if growth == 0 => {}
            Some(disk) => charge(&**disk, growth),
            None => home.heap_bytes = home.heap_bytes.wrapping_add_signed(growth),
        }
    }

    pub(super) fn children(&self) -> &[Link<P>] {
        if let Body::Branch(branch) = &self.body { &branch.links } else { &[] }
    }

    /// Whatever is on disk before `durable` is only referred to.
    pub(super) fn encode(&self, home: &Home, durable: Address, out: &mut Vec<u8>) {
        match &self.body {
            Body::Leaf(page) => {
                out.push(LEAF);
                page.encode(out);
            }
            Body::Branch(Branch { fences, lens, links }) => {
                out.push(BRANCH);
                out.varint(links.len() as u64);
                fences.iter().for_each(|fence| fence.encode(out));
                for (link, &len) in links.iter().zip(lens) {
                    out.varint(len as u64);
                    link.encode(home, durable, out);
                }
            }
        }
    }
}

impl<P: Page> Clone for Node<P> {
    fn clone(&self) -> Self {
        self.disk.as_ref().inspect(|disk| charge(&***disk, self.bytes as isize));
        Self {
            body: self.body.clone(),
            is_used: self.is_used.load(Relaxed).into(),
            receipt: self.receipt.clone(),
            bytes: self.bytes,
            disk: self.disk.clone(),
        }
    }
}

impl<P: Page> Drop for Node<P> {
    fn drop(&mut self) {
        self.disk.as_ref().inspect(|disk| disk.charge(-(self.bytes as isize)));
    }
}

impl<P: Page> Body<P> {
    #[inline(always)]
    fn heap_bytes(&self) -> usize {
        allocation_size(size_of::<usize>() + size_of::<Node<P>>())
            + match self {
                Self::Leaf(page) => page.heap_bytes(),
                Self::Branch(branch) => {
                    branch.links.capacity() * size_of::<(P::Fence, usize, Link<P>)>()
                }
            }
    }

    fn decode(input: &mut Reader<'_>, depth: usize) -> Result<Self, Corrupt> {
        Ok(match input.byte()? {
            LEAF => Self::Leaf(P::decode(input)?),
            BRANCH if depth < MAX_DEPTH => {
                let width = input.count()?;
                let mut fences = Vec::with_capacity(width);
                for _ in 0..width.checked_sub(1).ok_or(MALFORMED)? {
                    fences.push(P::Fence::decode(input)?);
                }
                let (mut lens, mut links) = (Vec::with_capacity(width), Vec::with_capacity(width));
                for _ in 0..width {
                    let len = Some(input.narrow()?).filter(|&len| len > 0).ok_or(MALFORMED)?;
                    lens.push(len);
                    links.push(Link::decode(input, len, depth + 1)?);
                }
                Self::Branch(Branch { fences, lens, links })
            }
            _ => return Err(MALFORMED),
        })
    }

    /// `None` if that overflows.
    fn len(&self) -> Option<usize> {
        match self {
            Self::Leaf(page) => Some(page.len()),
            Self::Branch(branch) => branch.lens.iter().try_fold(0, |sum, len| len.checked_add(sum)),
        }
    }
}

impl<P: Page> Link<P> {
    pub(super) fn new(body: Body<P>, home: &mut Home) -> Self {
        home.pages += usize::from(matches!(body, Body::Leaf(_)));
        let node = Node::new(body, home.disk.as_ref());
        home.heap_bytes += if home.disk.is_none() { node.bytes } else { 0 };
        Self { node: Shared::new(node).into(), stored: None }
    }

    /// Follows its removal from the tree, with all under it.
    pub(super) fn discard(self, home: &mut Home) {
        home.pages -= self.pages();
        home.heap_bytes -= if home.disk.is_none() { self.resident_bytes() } else { 0 };
    }

    /// Where this version of the node is on disk, if anyone has written it.
    #[inline]
    pub(super) fn stored(&self) -> Option<Stored> {
        self.stored.or_else(|| self.node.get()?.receipt.get()?.get().copied())
    }

    /// The node, which stays in memory.
    #[inline(always)]
    pub(super) fn get(&self, home: &Home) -> &Node<P> {
        match self.node.get() {
            Some(node) => {
                node.mark_used();
                node
            }
            None => self.load(home),
        }
    }

    #[cold]
    fn load(&self, home: &Home) -> &Node<P> {
        self.node.get_or_init(|| Shared::new(Node::new(self.read(home), home.disk.as_ref())))
    }

    /// The node as this tree's own, but still the same version.
    #[inline(always)]
    pub(super) fn get_mut(&mut self, home: &Home) -> &mut Node<P> {
        self.get(home);
        self.resident_mut().expect("it was just loaded")
    }

    #[inline(always)]
    pub(super) fn resident_mut(&mut self) -> Option<&mut Node<P>> {
        self.node.get_mut().map(Shared::make_mut)
    }

    /// Shows `visit` the node without keeping it in memory.
    #[inline]
    pub(super) fn peek<R>(&self, home: &Home, visit: impl FnOnce(&Body<P>) -> R) -> R {
        match self.node.get() {
            Some(node) => visit(&node.body),
            None => visit(&self.read(home)),
        }
    }

    #[cold]
    fn read(&self, home: &Home) -> Body<P> {
        let stored = self.stored.expect("a link leads somewhere");
        let read = || -> Result<_, Error> {
            let disk = home.disk.as_ref().ok_or(Corrupt("a value's pages are in another store"))?;
            let Some(bytes) = disk.read(stored.extent, fault::may_block())? else {
                return Ok(None);
            };
            if xxh3_64(&bytes) != stored.checksum {
                return Err(Corrupt("a page's checksum is wrong; see `seawall check`").into());
            }
            Ok(Some(Body::decode(&mut Reader::new(&bytes), 0)?))
        };
        match read() {
            Ok(Some(body)) => body,
            Ok(None) => fault::raise(Fault::Miss(stored.extent)),
            Err(error) => fault::raise(Fault::Failed(error)),
        }
    }

    /// Adds up `stored` over the subtrees that are on disk, and `unsaved` over the other nodes.
    pub(super) fn fold<T>(
        &self,
        start: T,
        stored: &impl Fn(T, Stored) -> T,
        unsaved: &impl Fn(T, &Node<P>) -> T,
    ) -> T {
        match (self.stored(), self.node.get()) {
            (Some(place), _) => stored(start, place),
            (None, None) => start,
            (None, Some(node)) => (node.children().iter())
                .fold(unsaved(start, node), |sum, link| link.fold(sum, stored, unsaved)),
        }
    }

    pub(super) fn pages(&self) -> usize {
        self.fold(0, &|sum: usize, stored| sum.saturating_add(stored.pages), &|sum, node| {
            sum.saturating_add(matches!(node.body, Body::Leaf(_)).into())
        })
    }

    pub(super) fn resident_bytes(&self) -> usize {
        self.node.get().map_or(0, |node| {
            node.bytes + node.children().iter().map(Self::resident_bytes).sum::<usize>()
        })
    }

    pub(super) fn encode(&self, home: &Home, durable: Address, out: &mut Vec<u8>) {
        match (self.stored().filter(|it| it.extent.address < durable), self.node.get()) {
            (Some(Stored { extent, checksum, oldest, bytes, pages }), _) => {
                out.push(STORED);
                [extent.address, extent.length].into_iter().for_each(|it| out.varint(it));
                out.word(checksum);
                let subtree = [extent.address - oldest, bytes, pages as u64];
                subtree.into_iter().for_each(|it| out.varint(it));
            }
            (None, Some(node)) => node.encode(home, durable, out),
            (None, None) => Node::new(self.read(home), None).encode(home, durable, out),
        }
    }

    pub(super) fn decode(
        input: &mut Reader<'_>,
        len: usize,
        depth: usize,
    ) -> Result<Self, Corrupt> {
        if input.rest().first() != Some(&STORED) {
            let body = Some(Body::decode(input, depth)?).filter(|body| body.len() == Some(len));
            let node = Node::new(body.ok_or(MALFORMED)?, None);
            return Ok(Self { node: Shared::new(node).into(), stored: None });
        }
        input.byte()?;
        let extent = Extent { address: input.varint()?, length: input.varint()? };
        let checksum = input.word()?;
        let oldest = extent.address.checked_sub(input.varint()?).ok_or(MALFORMED)?;
        let stored =
            Stored { extent, checksum, oldest, bytes: input.varint()?, pages: input.narrow()? };
        Ok(Self { node: OnceLock::new(), stored: Some(stored) })
    }
}
