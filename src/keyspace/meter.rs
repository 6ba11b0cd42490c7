//! Memory accounting without a shared counter on every write.

use std::sync::{
    Arc,
    atomic::{AtomicI64, AtomicU64, Ordering::Relaxed},
};

/// What all database shards hold, give or take each one's unpublished drift.
#[derive(Default)]
pub(crate) struct Totals {
    bytes: AtomicI64,
    dirty_bytes: AtomicI64,
    entries: AtomicI64,
    /// How many bytes a database shard may drift before it publishes.
    tolerance: AtomicU64,
}

impl Totals {
    #[inline]
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed).max(0) as u64
    }

    #[inline]
    pub(crate) fn dirty_bytes(&self) -> u64 {
        self.dirty_bytes.load(Relaxed).max(0) as u64
    }

    #[inline]
    pub(crate) fn entries(&self) -> u64 {
        self.entries.load(Relaxed).max(0) as u64
    }

    /// Counts memory that belongs to no database shard.
    pub(crate) fn charge(&self, bytes: i64) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn set_tolerance(&self, bytes: u64) {
        self.tolerance.store(bytes, Relaxed);
    }
}

#[derive(Clone, Copy, Default, Debug, PartialEq, Eq)]
pub(super) struct Usage {
    pub(super) bytes: i64,
    pub(super) dirty_bytes: i64,
    pub(super) entries: i64,
    /// Only its database shard counts these.
    pub(super) stubs: i64,
}

/// One database shard's share of the [`Totals`].
pub(super) struct Meter {
    pub(super) usage: Usage,
    published: Usage,
    /// Changes that are expected to cancel out are being made.
    is_paused: bool,
    totals: Arc<Totals>,
}

impl Meter {
    pub(super) fn new(totals: Arc<Totals>) -> Self {
        Self { usage: Usage::default(), published: Usage::default(), is_paused: false, totals }
    }

    #[inline]
    pub(super) fn replace(&mut self, before: Usage, after: Usage) {
        if before == after {
            return;
        }
        self.usage.bytes += after.bytes - before.bytes;
        self.usage.dirty_bytes += after.dirty_bytes - before.dirty_bytes;
        self.usage.entries += after.entries - before.entries;
        self.publish_if_due();
    }

    /// While it is paused nothing is published, which spares threads the totals' cache line.
    #[inline]
    pub(super) fn pause(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
        self.publish_if_due();
    }

    #[inline]
    fn publish_if_due(&mut self) {
        let drift = (self.usage.bytes.abs_diff(self.published.bytes))
            .max(self.usage.dirty_bytes.abs_diff(self.published.dirty_bytes));
        if !self.is_paused && drift >= self.totals.tolerance.load(Relaxed) {
            self.publish();
        }
    }

    /// Accounts for memory that belongs to no entry.
    #[inline]
    pub(super) fn replace_overhead(&mut self, before: usize, after: usize) {
        let usage = |bytes| Usage { bytes: bytes as i64, ..Usage::default() };
        self.replace(usage(before), usage(after));
    }

    pub(super) fn publish(&mut self) {
        let (now, before) = (self.usage, std::mem::replace(&mut self.published, self.usage));
        let Totals { bytes, dirty_bytes, entries, .. } = &*self.totals;
        for (total, change) in [
            (bytes, now.bytes - before.bytes),
            (dirty_bytes, now.dirty_bytes - before.dirty_bytes),
            (entries, now.entries - before.entries),
        ] {
            if change != 0 {
                total.fetch_add(change, Relaxed);
            }
        }
    }

    pub(super) fn clear(&mut self) {
        self.usage = Usage::default();
        self.publish();
    }
}
