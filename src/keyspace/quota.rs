//! How much memory the keys under each prefix take.

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering::Relaxed},
};

use bytes::Bytes;

/// The memory under one prefix, over all shards.
pub(crate) struct Quota {
    prefix: Bytes,
    bytes: AtomicI64,
}

impl Quota {
    pub(crate) fn new(prefix: Bytes) -> Self {
        Self { prefix, bytes: 0.into() }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed).max(0) as u64
    }
}

/// One database shard's part in each quota of its database, longest prefix first.
#[derive(Default)]
pub(super) struct Shares(Vec<(Arc<Quota>, i64)>);

impl Shares {
    pub(super) fn new(quotas: impl Iterator<Item = Arc<Quota>>) -> Self {
        Self(quotas.map(|quota| (quota, 0)).collect())
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn place_of(&self, key: &[u8]) -> Option<usize> {
        self.0.iter().position(|(quota, _)| key.starts_with(&quota.prefix))
    }

    pub(super) fn is_under(&self, quota: &Arc<Quota>, key: &[u8]) -> bool {
        self.place_of(key).is_some_and(|at| Arc::ptr_eq(&self.0[at].0, quota))
    }

    #[inline(always)]
    pub(super) fn charge(&mut self, key: &[u8], bytes: i64) {
        if bytes != 0
            && let Some(at) = self.place_of(key)
        {
            let (quota, share) = &mut self.0[at];
            *share += bytes;
            quota.bytes.fetch_add(bytes, Relaxed);
        }
    }

    pub(super) fn of(&self, quota: &Arc<Quota>) -> u64 {
        self.0
            .iter()
            .find(|(own, _)| Arc::ptr_eq(own, quota))
            .map_or(0, |(_, share)| (*share).max(0) as u64)
    }
}

impl Drop for Shares {
    fn drop(&mut self) {
        self.0.iter().for_each(|(quota, share)| _ = quota.bytes.fetch_sub(*share, Relaxed));
    }
}
