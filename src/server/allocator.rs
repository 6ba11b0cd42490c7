//! The program's allocator: mimalloc, with what its crate does not offer.
//!
//! Safety argument: every block comes from mimalloc and goes back to it. `mi_malloc` aligns a block
//! to at least a word, and larger alignments are left to the crate.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout},
    ffi::{c_int, c_long, c_void},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use mimalloc::MiMalloc;

#[cfg(target_os = "linux")]
use crate::base::LINE_BYTES;

/// `mi_option_purge_delay`, `mi_option_page_max_reclaim` and `mi_option_allow_thp`, as mimalloc 3 numbers them.
const PURGE_DELAY: c_int = 15;
const PAGE_MAX_RECLAIM: c_int = 41;
#[cfg(target_os = "linux")]
const ALLOW_THP: c_int = 43;

static IS_THRIFTY: AtomicBool = AtomicBool::new(false);

// SAFETY: these are their declarations in `mimalloc.h`, and they accept any arguments.
unsafe extern "C" {
    safe fn mi_malloc(size: usize) -> *mut c_void;
    safe fn mi_collect(force: bool);
    safe fn mi_option_set(option: c_int, value: c_long);
}

/// `MiMalloc` asks for an aligned block every time, and mimalloc 3.3 then pads the request. A block
/// that would just fill its size class lands in the next, by a slow path: 16 more bytes a key.
pub struct Allocator;

// SAFETY: see the head of this file.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.align() <= size_of::<usize>() {
            return mi_malloc(layout.size()).cast();
        }
        // SAFETY: the caller's promises are the same.
        unsafe { MiMalloc.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        unsafe { MiMalloc.realloc(block, layout, size) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        #[cfg(target_os = "linux")]
        if layout.align() == LINE_BYTES && IS_THRIFTY.load(Relaxed) {
            // SAFETY: the caller has done with the block.
            unsafe { discard_pages(block, layout.size()) };
        }
        // SAFETY: as above.
        unsafe { MiMalloc.dealloc(block, layout) }
    }
}

/// For tables and filters, which are aligned to cache lines. All shards outgrow a size together, and
/// mimalloc would keep what they leave resident inside pages of other sizes.
///
/// # Safety
///
/// The block is the caller's, and its contents are of no more use.
#[cfg(target_os = "linux")]
#[cold]
unsafe fn discard_pages(block: *mut u8, bytes: usize) {
    use rustix::mm::{Advice, madvise};
    let page = rustix::param::page_size();
    let start = block.map_addr(|address| address.next_multiple_of(page));
    if let whole @ 1.. = (block.addr() + bytes).saturating_sub(start.addr()) / page * page {
        // SAFETY: those pages lie within the block.
        let _only_a_saving = unsafe { madvise(start.cast(), whole, Advice::LinuxDontNeed) };
    }
}

/// Gives the system the pages that have been free for a while, which mimalloc otherwise does only
/// when it next frees one.
pub(super) fn return_unused_memory() {
    mi_collect(false);
}

/// By default freed pages stay resident for a second. With no delay at all, a checkpoint would spend
/// a third of its time on page faults.
pub(super) fn return_freed_memory_soon() {
    const MILLISECONDS: c_long = 20;
    mi_option_set(PURGE_DELAY, MILLISECONDS);
    IS_THRIFTY.store(true, Relaxed);
}

/// By default a thread that frees a block takes back its page, for itself alone. Readers then
/// spill the entries on a worker's pages and cannot put theirs there, which doubles the memory.
pub(super) fn share_sparse_pages() {
    const KEPT_PAGES_PER_SIZE: c_long = 8;
    mi_option_set(PAGE_MAX_RECLAIM, KEPT_PAGES_PER_SIZE);
}

/// Huge pages make lookups faster, but mimalloc's half-used ones take some 50 MB. It has asked for
/// them over its first gigabyte of addresses before `main` begins. Slabs ask for their own either way.
#[cfg(target_os = "linux")]
pub(super) fn allow_huge_pages(allowed: bool) {
    use rustix::mm::{Advice, madvise};
    let advice = if allowed { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
    let advise = || {
        let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
        let range = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
        };
        let arena = maps.lines().filter_map(range).find(|it| it.contains(&maps.as_ptr().addr()))?;
        let start = std::ptr::without_provenance_mut(arena.start);
        // SAFETY: this advice changes no contents.
        unsafe { madvise(start, arena.len(), advice) }.ok()
    };
    mi_option_set(ALLOW_THP, allowed.into());
    if advise().is_none() {
        let _only_a_saving = rustix::thread::disable_transparent_huge_pages(!allowed);
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn allow_huge_pages(_: bool) {}
