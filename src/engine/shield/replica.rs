//! The shield on a replica, which follows each source itself and is sent its primary's copies.

use super::{ActiveNamespace, Age, epochs::save_epochs, follow::FeedState};
use crate::{
    engine::{Engine, Tx, TxError},
    keyspace::{Db, Freshness},
    namespace::FilterSync,
};

/// Starts the message of a `PING` that voids the namespace whose prefix follows.
pub(crate) const VOID_NOTE: &[u8] = b"seawall-void:";

impl ActiveNamespace {
    /// Epochs are each server's own, so a copy that has just been loaded elsewhere joins this one's.
    pub(in crate::engine) fn adopt(&self, copy: Freshness) -> Freshness {
        let is_of_this = (copy.definition >> 32) as u32 == self.fingerprint;
        if is_of_this { Freshness { definition: self.definition(), ..copy } } else { copy }
    }

    /// Notes that a key was written or deleted, and so may name a new row. A replica with a feed
    /// hears of new rows itself, and its primary also deletes the keys of rows that are gone.
    pub(in crate::engine) fn announce(&self, hash: u64, by_primary: bool) {
        let has_feed = || matches!(self.policy.filter_sync, FilterSync::Auto | FilterSync::Feed);
        if !(by_primary && has_feed()) {
            self.filter.admit(hash);
        }
    }
}

impl Engine {
    /// Call before serving a primary's snapshot. What it says of the sources is of unknown age, and
    /// the ids that were announced before it never came by.
    pub(crate) fn doubt_snapshot(&self) {
        for namespace in self.shield.active.load().iter().filter(|it| it.load_queue.is_some()) {
            if matches!(*namespace.feed.lock(), FeedState::Live(_)) {
                namespace.begin_epoch(Age::Stale, self.seconds());
            }
            if namespace.policy.filter_sync == FilterSync::Announced {
                namespace.trust_filter_until(None);
                namespace.rebuild_wanted.notify_one();
            }
        }
    }

    /// Applies a [`VOID_NOTE`], inside [`Tx::nest`].
    pub(crate) fn apply_void_note(&self, tx: &mut Tx<'_>, prefix: &[u8]) -> Result<(), TxError> {
        let active = self.shield.active.load();
        let Some(namespace) = active.iter().find(|it| it.db == tx.db && it.policy.prefix == prefix)
        else {
            return Ok(());
        };
        self.forget_earlier(namespace, Age::Void);
        namespace.purge_wanted.notify_one();
        tx.in_db(Db::SYSTEM, |tx| save_epochs(tx, namespace))
    }
}
