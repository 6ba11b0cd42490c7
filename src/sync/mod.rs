//! The locks and atomics of all code that loom models.
//!
//! Both sides have the same poison-free signatures, so the models run production code.

#[cfg_attr(all(test, feature = "loom"), path = "modelled.rs")]
#[cfg_attr(not(all(test, feature = "loom")), path = "native.rs")]
mod primitives;

pub(crate) use primitives::{
    AtomicBool, AtomicU64, Condvar, Mutex, MutexGuard, lock_unless, yield_now,
};
pub(crate) use std::sync::atomic::Ordering;
