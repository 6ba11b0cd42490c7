//! The memory of entries: slabs of equal blocks, in finer sizes than a general allocator has.
//!
//! A general allocator rounds an entry up by an eighth on average, and cannot say which blocks keep
//! a nearly empty page in memory. So when the sizes of values shift, the process grows past any
//! budget. Here an [`Evacuation`] names the sparsest slabs, the engine moves their entries, and an
//! empty slab goes back to the system. All engines of a process share the slabs.
//!
//! Safety argument: regions are never freed. A slab is aligned to its size and begins with its
//! `Header`. `pool` is written while the slab has no blocks out, and `blocks` is touched
//! only under that pool's lock. A block is either out or on its slab's free list, never both.
#![allow(unsafe_code)]

use std::{
    alloc::{self, Layout},
    cell::Cell,
    cmp::Reverse,
    collections::BTreeSet,
    ops::Range,
    ptr::NonNull,
    sync::atomic::{
        AtomicBool, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use crossbeam::utils::CachePadded;
use parking_lot::Mutex;

use crate::base::allocation_size;

const SLAB_BYTES: usize = 64 << 10;
const ROOM_BYTES: usize = SLAB_BYTES - size_of::<Header>();
const REGION_BYTES: usize = 64 << 20;
/// The size of a huge page, which saves a lookup one miss of the TLB.
const SPAN_BYTES: usize = 2 << 20;
/// With fewer slabs in use the TLB covers them. With more, advice could use up the kernel's mappings.
const HUGE_SLABS: Range<usize> = 64..1 << 17;
/// A larger entry comes from the global allocator.
const MAX_BLOCK_BYTES: usize = ROOM_BYTES / 15 / 8 * 8;
/// A size has one more pool for each so many slabs in use, so that threads seldom meet at a lock.
const SLABS_PER_STRIPE: usize = 2048;
const STRIPES: usize = 8;
/// So many empty slabs stay in memory, which spares a steady churn its page faults.
const WARM_SLABS: usize = 8;

/// The block for `bytes`: the next multiple of 8, or of 16, widened to share out the slab's end.
const fn block_for(bytes: usize) -> usize {
    let bytes = bytes.next_multiple_of(if bytes <= 256 { 8 } else { 16 });
    if bytes <= 1024 || bytes > MAX_BLOCK_BYTES {
        bytes
    } else {
        ROOM_BYTES / (ROOM_BYTES / bytes) / 8 * 8
    }
}

/// By a size in words, its class and the bytes of that class's blocks.
static CLASSES: [(u16, u16); MAX_BLOCK_BYTES / 8 + 1] = {
    let (mut classes, mut words) = ([(0, 8); MAX_BLOCK_BYTES / 8 + 1], 1);
    while words < classes.len() {
        let (class, block) = classes[words - 1];
        classes[words] = match block as usize >= words * 8 {
            true => (class, block),
            false => (class + 1, block_for(words * 8) as u16),
        };
        words += 1;
    }
    classes
};
const CLASS_COUNT: usize = CLASSES[MAX_BLOCK_BYTES / 8].0 as usize + 1;

static POOLS: [CachePadded<Mutex<Pool>>; CLASS_COUNT * STRIPES] =
    [const { CachePadded::new(Mutex::new(Pool::EMPTY)) }; CLASS_COUNT * STRIPES];
static SPARE: Mutex<Spare> = Mutex::new(Spare { warm: Vec::new(), cold: BTreeSet::new() });
static SLABS_IN_USE: AtomicUsize = AtomicUsize::new(0);
static IS_EVACUATING: AtomicBool = AtomicBool::new(false);

thread_local!(static LAST_FREED: LastFreed = const { LastFreed(Cell::new(None)) });

/// A block that is still out as far as its slab knows, with its class. An entry often takes the place
/// of one of its size, and then neither needs the pool's lock.
struct LastFreed(Cell<Option<(NonNull<u8>, u16)>>);

impl Drop for LastFreed {
    fn drop(&mut self) {
        // SAFETY: `free` was given the block, and nobody has had it since.
        self.0.take().inspect(|&(block, _)| unsafe { give_to_pool(block) });
    }
}

#[repr(C, align(32))]
struct Header {
    pool: usize,
    blocks: Blocks,
}

struct Blocks {
    /// Each free block begins with the address of the next.
    free: Option<NonNull<u8>>,
    /// Where the blocks that were never handed out begin.
    fresh: u32,
    used: u32,
    /// Its list in the pool, and its place there. A full slab is in none.
    list: Option<List>,
    place: u32,
}

#[derive(Clone, Copy)]
enum List {
    Open,
    Evacuated,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Slab(NonNull<Header>);

// SAFETY: a slab is plain memory, and its header is used only under its pool's lock.
unsafe impl Send for Slab {}

enum Advice {
    HugePage,
    /// Otherwise the kernel would fill the gaps in the slab's span again.
    SmallPages,
    /// Only for a slab that nobody has.
    Discard,
}

impl Slab {
    fn span(self) -> usize {
        self.0.addr().get() / SPAN_BYTES
    }

    #[cfg(all(target_os = "linux", not(miri)))]
    fn advise(self, advice: Advice) {
        use rustix::mm::Advice::{LinuxDontNeed, LinuxHugepage, LinuxNoHugepage};
        let (slab, span) = (self.0.as_ptr(), self.0.as_ptr().with_addr(self.span() * SPAN_BYTES));
        let (start, bytes, advice) = match advice {
            Advice::HugePage => (span, SPAN_BYTES, LinuxHugepage),
            Advice::SmallPages => (span, SPAN_BYTES, LinuxNoHugepage),
            Advice::Discard => (slab, SLAB_BYTES, LinuxDontNeed),
        };
        // SAFETY: a region is made of whole spans, whose contents the size of pages does not change.
        // Nothing reads a discarded slab before writing it again.
        let _only_a_saving = unsafe { rustix::mm::madvise(start.cast(), bytes, advice) };
    }

    #[cfg(not(all(target_os = "linux", not(miri))))]
    fn advise(self, _: Advice) {}
}

/// The slabs of one size of block.
struct Pool {
    /// By [`List`]. Blocks come from the last open slab.
    lists: [Vec<Slab>; 2],
    blocks_per_slab: u32,
    /// In all its slabs.
    free_blocks: usize,
}

impl Pool {
    const EMPTY: Self =
        Self { lists: [Vec::new(), Vec::new()], blocks_per_slab: 0, free_blocks: 0 };

    #[inline(always)]
    fn blocks(&mut self, slab: Slab) -> &mut Blocks {
        // SAFETY: callers pass a slab of this pool, whose lock they hold.
        unsafe { &mut (*slab.0.as_ptr()).blocks }
    }

    #[inline]
    fn move_to(&mut self, slab: Slab, list: Option<List>) {
        let Blocks { list: old, place, .. } = *self.blocks(slab);
        if let Some(old) = old {
            self.lists[old as usize].swap_remove(place as usize);
            if let Some(&moved) = self.lists[old as usize].get(place as usize) {
                self.blocks(moved).place = place;
            }
        }
        self.blocks(slab).list = list;
        if let Some(list) = list {
            self.blocks(slab).place = self.lists[list as usize].len() as u32;
            self.lists[list as usize].push(slab);
        }
    }

    #[cold]
    fn grow(&mut self, pool: usize, block_bytes: usize) -> Slab {
        let (slab, fresh) = (SPARE.lock().take(), size_of::<Header>() as u32);
        let blocks = Blocks { free: None, fresh, used: 0, list: None, place: 0 };
        // SAFETY: nobody else has the slab, and it is aligned for a header.
        unsafe { slab.0.write(Header { pool, blocks }) };
        self.blocks_per_slab = (ROOM_BYTES / block_bytes) as u32;
        self.free_blocks += self.blocks_per_slab as usize;
        self.move_to(slab, Some(List::Open));
        slab
    }

    fn free_bytes(&self) -> usize {
        self.free_blocks * ROOM_BYTES / self.blocks_per_slab.max(1) as usize
    }
}

/// Slabs that belong to no pool.
struct Spare {
    warm: Vec<Slab>,
    /// These take no memory. The lowest is used first, which keeps huge pages whole.
    cold: BTreeSet<Slab>,
}

impl Spare {
    fn take(&mut self) -> Slab {
        SLABS_IN_USE.fetch_add(1, Relaxed);
        if self.warm.is_empty() && self.cold.is_empty() {
            let layout = Layout::new::<[u8; REGION_BYTES + SPAN_BYTES]>();
            // SAFETY: the layout is not empty.
            let region = NonNull::new(unsafe { alloc::alloc(layout) });
            let region = region.unwrap_or_else(|| alloc::handle_alloc_error(layout));
            let starts = (0..REGION_BYTES)
                .step_by(SLAB_BYTES)
                .map(|it| it + region.align_offset(SPAN_BYTES));
            // SAFETY: each slab lies within the region.
            self.cold.extend(starts.map(|start| Slab(unsafe { region.add(start) }.cast())));
        }
        self.warm.pop().unwrap_or_else(|| {
            let slab = self.cold.pop_first().expect("a region holds slabs");
            // A huge page wastes nothing where all slabs are in use, or are about to be.
            let cold = self.cold.iter().take_while(|it| it.span() == slab.span()).count();
            let is_worthwhile = HUGE_SLABS.contains(&SLABS_IN_USE.load(Relaxed));
            if is_worthwhile && (cold == 0 || cold == SPAN_BYTES / SLAB_BYTES - 1) {
                slab.advise(Advice::HugePage);
            }
            slab
        })
    }

    fn give_back(&mut self, slab: Slab) {
        SLABS_IN_USE.fetch_sub(1, Relaxed);
        if self.warm.len() < WARM_SLABS {
            return self.warm.push(slab);
        }
        if SLABS_IN_USE.load(Relaxed) < HUGE_SLABS.end {
            slab.advise(Advice::SmallPages);
        }
        slab.advise(Advice::Discard);
        self.cold.insert(slab);
    }
}

fn layout(bytes: usize) -> Layout {
    Layout::from_size_align(bytes, 8).expect("a key that is in memory has a valid size")
}

/// What a block for `bytes` takes.
#[inline(always)]
pub(super) fn block_bytes(bytes: usize) -> usize {
    CLASSES.get(bytes.div_ceil(8)).map_or_else(|| allocation_size(bytes), |class| class.1.into())
}

/// A block of at least `bytes`, aligned to 8. Any well-spread `stripe` will do.
#[inline]
pub(super) fn allocate(bytes: usize, stripe: u8) -> NonNull<u8> {
    let Some(&(class, block_bytes)) = CLASSES.get(bytes.div_ceil(8)) else {
        // SAFETY: the layout is not empty.
        let block = NonNull::new(unsafe { alloc::alloc(layout(bytes)) });
        return block.unwrap_or_else(|| alloc::handle_alloc_error(layout(bytes)));
    };
    let take = |last: &LastFreed| {
        let (block, _) = last.0.get().filter(|it| it.1 == class && !IS_EVACUATING.load(Relaxed))?;
        last.0.set(None);
        Some(block)
    };
    if let Ok(Some(block)) = LAST_FREED.try_with(take) {
        return block;
    }
    let stripes = (SLABS_IN_USE.load(Relaxed) / SLABS_PER_STRIPE).clamp(1, STRIPES);
    let number = usize::from(class) + CLASS_COUNT * usize::from(stripe % stripes as u8);
    let mut pool = POOLS[number].lock();
    let open = pool.lists[List::Open as usize].last().copied();
    let slab = open.unwrap_or_else(|| pool.grow(number, block_bytes.into()));
    pool.free_blocks -= 1;
    let (capacity, blocks) = (pool.blocks_per_slab, pool.blocks(slab));
    // SAFETY: a free block holds the next one's address. An open slab with none has a fresh block.
    let block = unsafe {
        match blocks.free {
            Some(block) => {
                blocks.free = block.cast().read();
                block
            }
            None => {
                let start = blocks.fresh;
                blocks.fresh += u32::from(block_bytes);
                slab.0.cast().add(start as usize)
            }
        }
    };
    blocks.used += 1;
    if blocks.used == capacity {
        pool.move_to(slab, None);
    }
    block
}

/// # Safety
///
/// `block` came from [`allocate`] for `bytes`, and is not used again.
#[inline]
pub(super) unsafe fn free(block: NonNull<u8>, bytes: usize) {
    let Some(&(class, _)) = CLASSES.get(bytes.div_ceil(8)) else {
        // SAFETY: such a block came from the global allocator, with this layout.
        return unsafe { alloc::dealloc(block.as_ptr(), layout(bytes)) };
    };
    let keep = |last: &LastFreed| last.0.replace(Some((block, class))).map(|(block, _)| block);
    if let Some(block) = LAST_FREED.try_with(keep).unwrap_or(Some(block)) {
        // SAFETY: it is this block, or one that an earlier call was given.
        unsafe { give_to_pool(block) }
    }
}

/// # Safety
///
/// `block` is out of a slab, and is not used again.
#[inline]
unsafe fn give_to_pool(block: NonNull<u8>) {
    // SAFETY: the block lies in a slab, whose `pool` stays as it is while the block is out.
    let (slab, number) = unsafe {
        let header = block.sub(block.addr().get() % SLAB_BYTES).cast::<Header>();
        (Slab(header), (&raw const (*header.as_ptr()).pool).read())
    };
    let mut pool = POOLS[number].lock();
    pool.free_blocks += 1;
    let blocks = pool.blocks(slab);
    // SAFETY: the block is ours again, and has room for an address.
    unsafe { block.cast().write(blocks.free.replace(block)) };
    blocks.used -= 1;
    if blocks.used == 0 {
        pool.move_to(slab, None);
        pool.free_blocks -= pool.blocks_per_slab as usize;
        drop(pool);
        SPARE.lock().give_back(slab);
    } else if blocks.list.is_none() {
        pool.move_to(slab, Some(List::Open));
    }
}

/// The bytes of free blocks that an evacuation could give back.
pub(crate) fn reclaimable_bytes() -> u64 {
    POOLS.iter().map(|pool| (pool.lock().free_bytes() / SLAB_BYTES * SLAB_BYTES) as u64).sum()
}

/// The sparsest slabs, from which nothing is allocated for as long as this lives.
pub(crate) struct Evacuation {
    /// By address divided by their size, so that asking about an entry does not touch it.
    slabs: hashbrown::HashSet<usize>,
}

impl Evacuation {
    /// `None` while there is another.
    pub(crate) fn begin() -> Option<Self> {
        if IS_EVACUATING.swap(true, Acquire) {
            return None;
        }
        let mut slabs = hashbrown::HashSet::new();
        for pool in &POOLS {
            let mut pool = pool.lock();
            // The others' free blocks can take all that so many hold.
            let count = pool.free_blocks / pool.blocks_per_slab.max(1) as usize;
            let mut open = pool.lists[List::Open as usize].clone();
            open.sort_by_cached_key(|&slab| (pool.blocks(slab).used, Reverse(slab)));
            for &slab in open.iter().take(count) {
                pool.move_to(slab, Some(List::Evacuated));
                slabs.insert(slab.0.addr().get() / SLAB_BYTES);
            }
        }
        Some(Self { slabs })
    }

    /// Of its slabs that are not empty yet.
    pub(crate) fn left_bytes(&self) -> u64 {
        let left = POOLS.iter().map(|pool| pool.lock().lists[List::Evacuated as usize].len());
        (left.sum::<usize>() * SLAB_BYTES) as u64
    }

    #[inline]
    pub(super) fn covers(&self, address: usize) -> bool {
        self.slabs.contains(&(address / SLAB_BYTES))
    }
}

impl Drop for Evacuation {
    fn drop(&mut self) {
        for pool in &POOLS {
            let mut pool = pool.lock();
            while let Some(&slab) = pool.lists[List::Evacuated as usize].last() {
                pool.move_to(slab, Some(List::Open));
            }
        }
        IS_EVACUATING.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keyspace::{Body, Entry, Meta};

    #[test]
    fn every_size_has_a_block_that_holds_it_with_little_waste() {
        for bytes in 8..=MAX_BLOCK_BYTES {
            let block = block_bytes(bytes);
            assert!(
                block >= bytes && block.is_multiple_of(8) && block <= MAX_BLOCK_BYTES,
                "{bytes}: {block}"
            );
            assert!(block - bytes <= 8.max(bytes / 14), "{bytes}: {block}");
        }
    }

    #[test]
    fn an_evacuation_packs_what_is_left_into_few_slabs() {
        // No other test makes entries of this size.
        let text = |number: u32| number.to_le_bytes().repeat(333);
        let new = |number: u32| Entry::new(b"key", Body::Text(&text(number)), Meta::default());
        let mut entries: Vec<_> = (0..5000).map(|number| (number, new(number))).collect();
        entries.retain(|(number, _)| number % 10 == 0);
        let slabs = |entries: &[(u32, Entry)]| {
            entries.iter().map(|it| it.1.address() / SLAB_BYTES).collect::<BTreeSet<_>>().len()
        };
        assert!(slabs(&entries) > 100);
        let evacuation = std::iter::repeat_with(Evacuation::begin).flatten().next().unwrap();
        entries.iter_mut().for_each(|(_, entry)| entry.leave(&evacuation));
        assert!(slabs(&entries) <= 12, "{}", slabs(&entries));
        assert!(entries.iter().all(|(number, entry)| entry.text() == Some(&text(*number)[..])));
    }
}
