//! Whether this is a primary or a replica, and what follows for owned keys.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use super::Engine;
use crate::base::Millis;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Mode: u8 {
        /// The log is read for replicas.
        const FEEDING = 1;
        /// A primary decides when owned keys expire or are evicted.
        const FOLLOWING = 1 << 1;
        const READ_ONLY = 1 << 2;
        /// The data is being replaced, and is incomplete meanwhile.
        const LOADING = 1 << 3;
        /// The link to the primary is down, and stale data is not to be served.
        const CUT_OFF = 1 << 4;
        const TOO_FEW_REPLICAS = 1 << 5;
    }
}

impl Mode {
    /// The modes in which some commands are refused.
    pub(crate) const RESTRICTING: Self =
        Self::READ_ONLY.union(Self::LOADING).union(Self::CUT_OFF).union(Self::TOO_FEW_REPLICAS);
}

#[derive(Default)]
pub(crate) struct Role {
    /// The bits of a [`Mode`].
    mode: AtomicU8,
    /// 0 while writes are not paused.
    paused_until: AtomicU64,
}

impl Role {
    #[inline(always)]
    pub(crate) fn mode(&self) -> Mode {
        Mode::from_bits_retain(self.mode.load(Relaxed))
    }

    #[inline(always)]
    pub(crate) fn is_following(&self) -> bool {
        self.mode().contains(Mode::FOLLOWING)
    }

    /// Transactions that are running may or may not see the change, unless the caller has
    /// quiesced them.
    pub(crate) fn set_mode(&self, mode: Mode, on: bool) {
        if on {
            self.mode.fetch_or(mode.bits(), Relaxed);
        } else {
            self.mode.fetch_and(!mode.bits(), Relaxed);
        }
    }

    /// Until then no owned key expires or is evicted, so that replicas can reach the same offset.
    pub(crate) fn pause_until(&self, end: Millis) {
        self.paused_until.store(end, Relaxed);
    }
}

impl Engine {
    /// Whether owned keys stay although they have expired or memory is short.
    #[inline(always)]
    pub(super) fn keeps_owned_keys(&self) -> bool {
        let paused_until = self.role.paused_until.load(Relaxed);
        self.role.is_following() || (paused_until != 0 && self.now() < paused_until)
    }
}
