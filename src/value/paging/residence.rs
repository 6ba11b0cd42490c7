//! Which nodes of a tree are in memory and which on disk, whatever its pages hold.

use std::sync::{Arc, OnceLock, atomic::Ordering::Relaxed};

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Address, Disk, Extent, Page, Pin, Tree, fault,
    node::{Body, Home, Link, Stored, charge},
};
use crate::base::Error;

#[derive(Default)]
pub(super) struct Residence {
    pub(super) has_left_memory: bool,
    /// Its encoding will not be stored before the disk is synced.
    pub(super) is_sealed: bool,
    /// At or before every node on disk that the tree has, or can come to have.
    pin: Option<Pin>,
    /// The ranks that the clock and the move of old nodes have come to.
    hand: usize,
    moved: usize,
}

impl Residence {
    pub(super) fn new(has_left_memory: bool) -> Self {
        Self { has_left_memory, ..Self::default() }
    }
}

impl<P: Page> Clone for Tree<P> {
    fn clone(&self) -> Self {
        let pin =
            self.home.disk.as_ref().zip(self.pin()).map(|(it, own)| it.pin(own.load(Relaxed)));
        let residence = Residence { pin, ..Residence::new(self.residence.has_left_memory) };
        Self { root: self.root.clone(), len: self.len, home: self.home.clone(), residence }
    }
}

/// A stretch of the clock's way, in bytes of memory.
#[derive(Default)]
pub(crate) struct Sweep {
    pub(crate) wanted: usize,
    pub(crate) visited: usize,
    pub(crate) freed: usize,
}

impl Sweep {
    pub(crate) fn over(bytes: usize) -> Self {
        Self { wanted: bytes, ..Self::default() }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.visited >= self.wanted
    }
}

/// A tree as the engine sees it. Only one that is bound can be read from its disk or written to it.
pub(crate) trait Pages {
    fn is_bound(&self) -> bool;

    /// Whether it is bound, or was when it was encoded.
    fn is_paged(&self) -> bool;

    fn has_nodes_in_memory(&self) -> bool;

    fn bind(&mut self, disk: &Arc<dyn Disk>);

    /// Copies all of it to another disk, and binds it there.
    fn transplant(&mut self, disk: &Arc<dyn Disk>) -> Result<(), Error>;

    /// Moves the clock on, which drops the nodes that were not used since it last came by. Says
    /// whether it has come to the end of the tree.
    fn sweep(&mut self, sweep: &mut Sweep) -> Result<bool, Error>;

    /// If memory is short, makes up from its own nodes for `bytes` that were taken.
    fn give_back(&mut self, bytes: usize);

    /// Writes all that is unsaved, for its clones too, and drops all nodes as it goes.
    fn save(&mut self) -> Result<(), Error>;

    /// Makes its encoding a mere head, which must not be stored before the disk is synced.
    fn seal(&mut self);

    /// Once a clone of it is saved, this may be raised to the clone's oldest node, or to the disk's
    /// end at the time of cloning if that is less.
    fn pin(&self) -> Option<&Pin>;

    /// The lowest address among its nodes on disk.
    fn oldest(&self) -> Address;

    /// Makes some of the nodes before `horizon` unsaved, so that they are written anew. Says
    /// whether it has come to the end of the tree.
    fn move_old(&mut self, horizon: Address, sweep: &mut Sweep) -> bool;

    /// The bytes that it takes on disk, or will.
    fn bytes(&self) -> u64;

    /// Reads every node that is not in memory.
    fn verify(&self);
}

impl<P: Page> Tree<P> {
    /// Keeps one long command, or the building of a value, within the budget.
    #[inline(always)]
    pub(super) fn limit_growth(&mut self) {
        if let Some(bytes) = fault::take_excess_growth() {
            self.give_back(bytes);
        }
    }
}

impl<P: Page> Pages for Tree<P> {
    #[inline]
    fn is_bound(&self) -> bool {
        self.home.disk.is_some()
    }

    #[inline]
    fn is_paged(&self) -> bool {
        self.is_bound() || !self.is_whole()
    }

    fn has_nodes_in_memory(&self) -> bool {
        self.root.node.get().is_some()
    }

    fn transplant(&mut self, disk: &Arc<dyn Disk>) -> Result<(), Error> {
        let (pin, mut home) = (disk.pin(disk.end()), Home::default());
        home.disk = Some(disk.clone());
        self.root = self.root.transplant(&self.home, &mut home)?;
        (self.home, self.residence) = (home, Residence { pin: Some(pin), ..Residence::new(true) });
        Ok(())
    }

    fn bind(&mut self, disk: &Arc<dyn Disk>) {
        if !self.is_bound() {
            self.residence.pin = Some(disk.pin(self.oldest().min(disk.end())));
            (self.home.disk, self.home.heap_bytes) = (Some(disk.clone()), 0);
            self.root.bind(disk);
        }
    }

    fn sweep(&mut self, sweep: &mut Sweep) -> Result<bool, Error> {
        let (home, hand, freed) = (&self.home, &mut self.residence.hand, sweep.freed);
        if home.disk.is_none() {
            return Ok(true);
        }
        // An empty tree's page is swept too.
        let len = self.len.max(1);
        let swept = sweep_links(std::slice::from_mut(&mut self.root), &[len], 0, hand, sweep, home);
        let has_ended = *hand >= len;
        *hand = if has_ended { 0 } else { *hand };
        self.residence.has_left_memory |= sweep.freed > freed;
        swept.map(|()| has_ended)
    }

    #[cold]
    fn give_back(&mut self, bytes: usize) {
        let Some(disk) = self.home.disk.clone() else { return };
        let (owed, mut freed, mut turns) = (2 * bytes, 0, 0);
        while freed < owed && turns < 2 && disk.is_memory_short() {
            let mut sweep = Sweep::over(owed - freed);
            // A failure is for the engine's own sweeps to report.
            let Ok(has_ended) = self.sweep(&mut sweep) else { break };
            (freed, turns) = (freed + sweep.freed, turns + usize::from(has_ended));
        }
    }

    fn save(&mut self) -> Result<(), Error> {
        if !self.is_bound() {
            return Ok(());
        }
        self.residence.has_left_memory = true;
        let _saving = self.home.disk.as_ref().map(|disk| disk.saves().clone());
        evict(&mut [&mut self.root], &self.home)
    }

    fn seal(&mut self) {
        self.residence.is_sealed = true;
    }

    fn pin(&self) -> Option<&Pin> {
        self.residence.pin.as_ref()
    }

    fn oldest(&self) -> Address {
        self.root.fold(Address::MAX, &|oldest, it| it.oldest.min(oldest), &|oldest, _| oldest)
    }

    fn move_old(&mut self, horizon: Address, sweep: &mut Sweep) -> bool {
        let (len, mut moved) = (self.len.max(1), self.residence.moved);
        self.root.move_old(horizon, 0..len, &mut moved, sweep, &mut self.home);
        self.residence.moved = if moved >= len { 0 } else { moved };
        moved >= len
    }

    fn bytes(&self) -> u64 {
        self.root.fold(0, &|sum, it| sum + it.bytes, &|sum, node| sum + node.bytes as u64)
    }

    fn verify(&self) {
        self.root.verify(&self.home);
    }
}

/// Goes on from rank `hand` through siblings whose first item has rank `start`.
fn sweep_links<P: Page>(
    links: &mut [Link<P>],
    lens: &[usize],
    mut start: usize,
    hand: &mut usize,
    sweep: &mut Sweep,
    home: &Home,
) -> Result<(), Error> {
    let has_resident_child = |link: &Link<P>| {
        link.node.get().is_some_and(|it| it.children().iter().any(|it| it.node.get().is_some()))
    };
    // Dropping what a clone holds frees nothing, and one that is being saved soon lets go.
    let spares_shared = home.disk.as_ref().is_some_and(|disk| disk.is_saving());
    let mut victims = SmallVec::<[_; 32]>::new();
    for (link, &len) in links.iter_mut().zip(lens) {
        let first = start;
        start += len;
        if start <= *hand {
            continue;
        }
        if spares_shared && link.node.get().is_some_and(|node| !node.is_unique()) {
            *hand = start;
            continue;
        }
        if has_resident_child(link)
            && let Some(Body::Branch(branch)) = link.resident_mut().map(|node| &mut node.body)
        {
            sweep_links(&mut branch.links, &branch.lens, first, hand, sweep, home)?;
            if *hand < start {
                break;
            }
        }
        *hand = start;
        if let Some(node) = link.node.get() {
            sweep.visited += node.bytes;
            if !node.is_used.swap(false, Relaxed) && !has_resident_child(link) {
                sweep.freed += node.bytes;
                victims.push(link);
            }
        }
        if sweep.is_done() {
            break;
        }
    }
    evict(&mut victims, home)
}

/// Takes nodes out of memory. Those that are unsaved share a write.
fn evict<P: Page>(links: &mut [&mut Link<P>], home: &Home) -> Result<(), Error> {
    let (mut encoded, mut written) = (Vec::new(), Vec::new());
    for (at, link) in links.iter_mut().enumerate() {
        link.stored = link.stored();
        if link.stored.is_some() {
            link.node.take();
        }
        let (None, Some(node)) = (link.stored, link.node.get()) else { continue };
        let receipt = node.receipt.get_or_init(|| Arc::new(OnceLock::new())).clone();
        if !node.children().is_empty()
            && let Some(Body::Branch(branch)) = link.resident_mut().map(|node| &mut node.body)
        {
            // One branch at a time, since each that a clone shares is copied for this.
            evict(&mut branch.links.iter_mut().collect::<Vec<_>>(), home)?;
        }
        let (node, start) = (link.node.get().expect("only its children left"), encoded.len());
        node.encode(home, Address::MAX, &mut encoded);
        written.push((at, start..encoded.len(), receipt));
    }
    if let Some(disk) = home.disk.as_ref().filter(|_| !written.is_empty()) {
        let start = disk.append(&encoded)?;
        for (at, place, receipt) in written {
            let link = &mut *links[at];
            let (address, length) = (start + place.start as u64, place.len() as u64);
            let children = link.node.get().map_or(&[][..], |node| node.children());
            let own = Stored {
                extent: Extent { address, length },
                checksum: xxh3_64(&encoded[place]),
                oldest: address,
                bytes: length,
                pages: children.is_empty().into(),
            };
            let stored = children.iter().flat_map(Link::stored).fold(own, |sum, child| Stored {
                oldest: sum.oldest.min(child.oldest),
                bytes: sum.bytes + child.bytes,
                pages: sum.pages + child.pages,
                ..sum
            });
            link.stored = Some(*receipt.get_or_init(|| stored));
        }
    }
    links.iter_mut().for_each(|link| _ = link.node.take());
    Ok(())
}

impl<P: Page> Link<P> {
    fn bind(&mut self, disk: &Arc<dyn Disk>) {
        let Some(node) = self.resident_mut() else { return };
        charge(&**disk, node.bytes as isize);
        node.disk = Some(disk.clone());
        if let Body::Branch(branch) = &mut node.body {
            branch.links.iter_mut().for_each(|link| link.bind(disk));
        }
    }

    /// Goes on from rank `moved` through this subtree, whose items have `ranks`.
    fn move_old(
        &mut self,
        horizon: Address,
        ranks: std::ops::Range<usize>,
        moved: &mut usize,
        sweep: &mut Sweep,
        home: &mut Home,
    ) {
        let is_settled = match self.stored() {
            Some(stored) => stored.oldest >= horizon,
            None => self.node.get().is_some_and(|node| node.children().is_empty()),
        };
        if !is_settled {
            let node = self.get_mut(home);
            node.is_used.store(false, Relaxed);
            node.changed(home);
            sweep.visited += node.bytes;
            self.stored = None;
            if let Some(Body::Branch(branch)) = self.resident_mut().map(|node| &mut node.body) {
                let mut start = ranks.start;
                for (link, &len) in branch.links.iter_mut().zip(&branch.lens) {
                    start += len;
                    if start > *moved {
                        link.move_old(horizon, start - len..start, moved, sweep, home);
                        if sweep.is_done() {
                            return;
                        }
                    }
                }
            }
        }
        *moved = ranks.end;
    }

    fn transplant(&self, from: &Home, to: &mut Home) -> Result<Self, Error> {
        let mut body = self.peek(from, Body::clone);
        if let Body::Branch(branch) = &mut body {
            for link in &mut branch.links {
                *link = link.transplant(from, to)?;
            }
            evict(&mut branch.links.iter_mut().collect::<Vec<_>>(), to)?;
        }
        Ok(Self::new(body, to))
    }

    fn verify(&self, home: &Home) {
        self.peek(home, |body| {
            if let Body::Branch(branch) = body {
                branch.links.iter().for_each(|link| link.verify(home));
            }
        });
    }
}
