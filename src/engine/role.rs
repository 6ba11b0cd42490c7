//! What replication asks of the engine: a feed of its effects, and a replica's deference.

use std::{
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{Engine, Tx, TxError};
use crate::{base::Error, store::Lsn};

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

impl Engine {
    #[inline(always)]
    pub(crate) fn mode(&self) -> Mode {
        Mode::from_bits_retain(self.mode.load(Relaxed))
    }

    #[inline(always)]
    pub(crate) fn is_following(&self) -> bool {
        self.mode().contains(Mode::FOLLOWING)
    }

    /// Transactions that are running may or may not see the change, unless the caller is
    /// [alone](Tx::quiesce).
    pub(crate) fn set_mode(&self, mode: Mode, on: bool) {
        if on {
            self.mode.fetch_or(mode.bits(), Relaxed);
        } else {
            self.mode.fetch_and(!mode.bits(), Relaxed);
        }
    }

    /// Installs the one feed. It gets nothing outside [`Mode::FEEDING`].
    pub(crate) fn set_sink(&self, sink: Arc<dyn EffectSink>) {
        self.sink.get_or_init(|| sink);
    }

    /// Whether anything takes effects. Ask with the key's lock held.
    #[inline(always)]
    pub(super) fn is_logging(&self) -> bool {
        self.storage.is_some() || self.mode().contains(Mode::FEEDING)
    }

    #[inline(always)]
    pub(super) fn sink(&self) -> Option<&dyn EffectSink> {
        if self.mode().contains(Mode::FEEDING) { self.sink.get().map(Arc::as_ref) } else { None }
    }
}

impl Tx<'_> {
    /// Becomes exclusive, and waits for the transactions that had already begun.
    pub(crate) fn quiesce(&mut self) -> Result<(), TxError> {
        self.exclusive()?;
        (0..self.engine().shards.len()).try_for_each(|shard| self.lock_only(shard).map(drop))
    }
}

/// What backups and replicas need to know of the store.
impl Engine {
    pub(crate) fn folder(&self) -> Option<&Path> {
        self.storage.as_ref().map(|storage| storage.folder.path())
    }

    /// How far the journal is appended, and how far synced.
    pub(crate) fn journal_positions(&self) -> Option<(Lsn, Lsn)> {
        self.storage.as_ref().map(|storage| (storage.journal.appended(), storage.journal.synced()))
    }

    /// Makes every change so far survive the death of the process. This blocks.
    pub(crate) fn write_journal(&self) -> Result<(), Error> {
        self.storage
            .iter()
            .try_for_each(|storage| storage.journal.write_through(storage.journal.appended()))
    }
}
