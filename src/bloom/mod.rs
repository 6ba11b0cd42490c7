//! Counting Bloom filters over key hashes.

mod counting;
mod live;

pub(crate) use counting::{CountingFilter, Filter};
pub(crate) use live::{FilterReport, LiveFilter};
