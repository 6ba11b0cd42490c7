//! How the store divides its part of `maxmemory`, which is a sixth at most.

use super::index::Allowance;

const STORE_SHARE: u64 = 6;
/// A checkpoint writes what it has gathered when that is one part in this many of `maxmemory`.
const BATCH_SHARE: u64 = 40;
const MIN_BATCH_BYTES: u64 = 256 << 10;
const MAX_BATCH_BYTES: u64 = 64 << 20;
/// The buffers of files that are being read and written.
const BUFFER_BYTES: u64 = 512 << 10;
const SLED_CACHE_SHARE: u64 = 128;
const MIN_SLED_CACHE_BYTES: u64 = 512 << 10;
const MAX_SLED_CACHE_BYTES: u64 = 4 << 20;
const MIN_INDEX_BYTES: u64 = 512 << 10;

/// What the engine tells the store of memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MemoryShares {
    /// `maxmemory`, or its default.
    pub(crate) limit_bytes: u64,
    /// Some keys are on disk only, or soon will be.
    pub(crate) has_cold_keys: bool,
    /// The part of the sixth that is spent elsewhere: on the engine's filters, and sled's tables.
    pub(crate) spent_bytes: u64,
}

impl Default for MemoryShares {
    /// Small enough for any budget, until the engine has spoken.
    fn default() -> Self {
        Self { limit_bytes: 32 << 20, has_cold_keys: true, spent_bytes: 0 }
    }
}

impl MemoryShares {
    pub(crate) fn batch_bytes(self) -> u64 {
        (self.limit_bytes / BATCH_SHARE).clamp(MIN_BATCH_BYTES, MAX_BATCH_BYTES)
    }

    pub(super) fn writer_bytes(self) -> u64 {
        self.batch_bytes() + BUFFER_BYTES
    }

    pub(super) fn sled_cache_bytes(self) -> u64 {
        (self.limit_bytes / SLED_CACHE_SHARE).clamp(MIN_SLED_CACHE_BYTES, MAX_SLED_CACHE_BYTES)
    }

    pub(super) fn of_partition(self, partitions: usize) -> Allowance {
        let spent_bytes = self.spent_bytes + self.writer_bytes();
        let bytes =
            (self.limit_bytes / STORE_SHARE).saturating_sub(spent_bytes).max(MIN_INDEX_BYTES);
        Allowance { bytes: bytes / partitions as u64, has_filters: self.has_cold_keys }
    }
}
