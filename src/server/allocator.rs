//! The one option of mimalloc that we set, which its crate does not offer.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_long};

// Links the function below into programs that use another allocator, too.
use mimalloc as _;

/// `mi_option_purge_delay`, whose number is the same in mimalloc 2 and 3.
const PURGE_DELAY: c_int = 15;

// SAFETY: this is its declaration in `mimalloc.h`. It checks the option's number and stores one word.
unsafe extern "C" {
    safe fn mi_option_set(option: c_int, value: c_long);
}

/// By default freed pages stay resident for a second, in which a checkpoint frees some 70 MB.
pub(super) fn return_freed_memory_at_once() {
    mi_option_set(PURGE_DELAY, 0);
}
