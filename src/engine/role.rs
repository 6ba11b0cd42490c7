//! What replication asks of the engine: a stream of its effects, and a replica's deference.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU8, Ordering::Relaxed},
};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Mode: u8 {
        /// Effects go to the [`EffectSink`].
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

pub(crate) trait EffectSink: Send + Sync {
    /// Takes the effects of one transaction, under its locks and after the journal has.
    fn take(&self, effects: &[u8]);
}

#[derive(Default)]
pub(crate) struct Role {
    /// The bits of a [`Mode`].
    mode: AtomicU8,
    sink: OnceLock<Arc<dyn EffectSink>>,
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

    /// Installs the one sink. It gets nothing outside [`Mode::FEEDING`].
    pub(crate) fn set_sink(&self, sink: Arc<dyn EffectSink>) {
        self.sink.get_or_init(|| sink);
    }

    #[inline(always)]
    pub(super) fn sink(&self) -> Option<&dyn EffectSink> {
        if self.mode().contains(Mode::FEEDING) { self.sink.get().map(Arc::as_ref) } else { None }
    }
}
