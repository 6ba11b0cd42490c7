//! The program's allocator: mimalloc, with what its crate does not offer.
//!
//! Safety argument: every block comes from mimalloc and goes back to it. `mi_malloc` aligns a block
//! to at least a word, and larger alignments are left to the crate.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout},
    ffi::{c_int, c_long, c_void},
};

use mimalloc::MiMalloc;

/// `mi_option_purge_delay` and `mi_option_page_max_reclaim`, as mimalloc 3 numbers them.
const PURGE_DELAY: c_int = 15;
const PAGE_MAX_RECLAIM: c_int = 41;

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
        // SAFETY: as above.
        unsafe { MiMalloc.dealloc(block, layout) }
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
}

/// By default a thread that frees a block takes back its page, for itself alone. Readers then
/// spill the entries on a worker's pages and cannot put theirs there, which doubles the memory.
pub(super) fn share_sparse_pages() {
    const KEPT_PAGES_PER_SIZE: c_long = 8;
    mi_option_set(PAGE_MAX_RECLAIM, KEPT_PAGES_PER_SIZE);
}
