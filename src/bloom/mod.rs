//! Counting Bloom filters over key hashes.

mod counting;

pub(crate) use counting::{CountingFilter, Filter};
