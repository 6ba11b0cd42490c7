//! The shield on a replica, which follows each source itself and is sent its primary's copies.

use super::{ActiveNamespace, Earlier, Shielded, epochs::save_epochs, purge::PURGE_NOTE};
use crate::{
    engine::{Engine, TxError, tx::lookup::Place},
    keyspace::{Db, Freshness},
    namespace::FilterSync,
};

/// Starts the message of a `PING` that voids the namespace whose prefix follows.
pub(super) const VOID_NOTE: &[u8] = b"seawall-void:";

/// A primary's copy may arrive after this server's own feed has passed the change that outdates it.
/// The primary's delete follows, so the copy will do for a read that promises no more than that.
#[derive(Default)]
pub(super) struct Adoption {
    /// Some such copies count as watched.
    has_any: bool,
    /// A client relies on `SW.SYNC` here, so no more may.
    is_closed: bool,
}

impl ActiveNamespace {
    /// Epochs are each server's own, so a copy that has just been loaded elsewhere joins this one's.
    fn adopt(&self, copy: Freshness) -> Freshness {
        if (copy.definition >> 32) as u32 != self.fingerprint {
            return copy;
        }
        // The primary sends no delete for what its feed purges.
        let may_be_purged =
            copy.provenance.is_tagged() || (self.load_queue.is_some() && self.purged_at().0 > 0);
        let mut adoption = self.adoption.lock();
        if self.expects_feed() && (adoption.is_closed || self.policy.is_strong() || may_be_purged) {
            return Freshness { definition: self.unwatched_definition(), ..copy };
        }
        adoption.has_any |= self.expects_feed();
        Freshness { definition: self.definition(), ..copy }
    }

    pub(super) fn has_adopted_copies(&self) -> bool {
        self.adoption.lock().has_any
    }

    /// Makes a primary's copies unwatched, and with `for_good` those still to come too.
    pub(super) fn doubt_adopted_copies(&self, engine: &Engine, for_good: bool) {
        let mut adoption = self.adoption.lock();
        adoption.is_closed |= for_good;
        if std::mem::take(&mut adoption.has_any) {
            self.note_gap(self.begin_epoch(Earlier::Unwatched, engine.seconds()), engine.now());
        }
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
        self.shield.tags.lose_groups();
        for namespace in self.shield.active.load().iter() {
            if namespace.expects_feed() {
                namespace.note_gap(
                    namespace.begin_epoch(Earlier::Unwatched, self.seconds()),
                    self.now(),
                );
            }
            if namespace.policy.filter_sync == FilterSync::Announced {
                namespace.trust_filter_until(None);
                namespace.rebuild_wanted.notify_one();
            }
        }
    }
}

impl Shielded<'_, '_> {
    /// What a copy from a primary or from another node is kept as.
    pub(in crate::engine) fn adopt(&self, place: Place, copy: Freshness) -> Freshness {
        self.engine.shield.tags.adopt(&copy.provenance);
        let namespace = self.namespace(place).map(|namespace| &**namespace);
        match &*self.engine.shield.arrival.load() {
            Some(arrival) => arrival.adopt(namespace, place.hash, copy),
            None => namespace.map_or(copy, |namespace| namespace.adopt(copy)),
        }
    }

    /// Applies the message of a primary's `PING`, if it is the shield's. Call it inside `Tx::nest`.
    pub(crate) fn apply_note(&mut self, message: &[u8]) -> Result<(), TxError> {
        if let Some(purge) = message.strip_prefix(PURGE_NOTE) {
            return self.repeat_purge(purge);
        }
        let (engine, prefix) = (self.engine, message.strip_prefix(VOID_NOTE));
        let active = engine.shield.active.load();
        let named =
            active.iter().find(|it| it.db == self.db && Some(&it.policy.prefix[..]) == prefix);
        let Some(namespace) = named else { return Ok(()) };
        engine.forget_earlier(namespace, Earlier::Void);
        engine.shield.sweep_wanted.notify_one();
        self.in_db(Db::SYSTEM, |tx| save_epochs(tx, namespace))
    }
}
