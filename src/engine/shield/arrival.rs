//! The shield while slots arrive from another node, whose copies stay good if they can.
//!
//! The arrival begins here, and then the other node catches up with its feeds before it sends
//! anything. So its copies show every change from before the beginning, and our own feed reports
//! each later one: either before the copy arrives, which is noted, or after, which deletes it.

use std::sync::Arc;

use super::{ActiveNamespace, Age, is_of_definition, namespace_of};
use crate::{
    base::slots::SlotSet,
    engine::Engine,
    keyspace::{Db, Freshness, Meta, NullGroup, Stamp},
};

pub(super) struct Arrival {
    slots: SlotSet,
    began: Stamp,
    /// Each namespace's definition at the beginning. None if the other node could not catch up.
    definitions: Vec<(NullGroup, u64)>,
}

impl Arrival {
    /// What a copy from the other node is kept as. Call it under the key's lock.
    pub(super) fn adopt(
        &self,
        namespace: Option<&ActiveNamespace>,
        hash: u64,
        mut copy: Freshness,
    ) -> Freshness {
        // The other clock may be ahead, and no purge from now on may spare the copy.
        copy.provenance.began = copy.provenance.began.min(self.began);
        let is_same = |it: &&ActiveNamespace| (copy.definition >> 32) as u32 == it.fingerprint;
        let Some(namespace) = namespace.filter(is_same) else { return copy };
        if !namespace.expects_feed() {
            return Freshness { definition: namespace.definition(), ..copy };
        }
        copy.provenance.began = self.began;
        let watched = self.definitions.iter().find(|(id, _)| *id == namespace.null_group);
        let watched = watched.filter(|_| {
            !namespace.cache_aside.has_changed(hash, self.began)
                && !super::tags::is_grouped(&copy.provenance)
        });
        let definition = watched.map_or(namespace.unwatched_definition(), |(_, it)| *it);
        Freshness { definition, ..copy }
    }
}

/// Dropping it ends the arrival.
pub(crate) struct Arriving<'e>(&'e Engine);

impl Arriving<'_> {
    /// The other node could not catch up with its feeds.
    pub(crate) fn doubt_copies(&self) {
        self.0.shield.arrival.rcu(|arrival| {
            let Arrival { slots, began, .. } = arrival.as_deref()?;
            Some(Arc::new(Arrival { slots: slots.clone(), began: *began, definitions: Vec::new() }))
        });
    }
}

impl Drop for Arriving<'_> {
    fn drop(&mut self) {
        self.0.shield.arrival.store(None);
    }
}

impl Engine {
    pub(crate) fn begin_arrival(&self, slots: &SlotSet) -> Arriving<'_> {
        let (shield, began) = (&self.shield, self.shield.tags.tick(self.now()));
        let active = shield.active.load();
        let definitions = active.iter().map(|it| (it.null_group, it.definition())).collect();
        shield.arrival.store(Some(Arc::new(Arrival { slots: slots.clone(), began, definitions })));
        Arriving(self)
    }

    pub(in crate::engine) fn has_arrival(&self) -> bool {
        self.shield.arrival.load().is_some()
    }

    /// The other node still decides when such a key expires.
    pub(in crate::engine) fn is_arriving(&self, key: &[u8]) -> bool {
        self.shield.arrival.load().as_ref().is_some_and(|arrival| arrival.slots.has_key(key))
    }

    /// Tells the copies that could be served now without a load, which alone are worth moving.
    pub(crate) fn servable_test(&self) -> impl Fn(&[u8], &Meta) -> bool + Send + Sync + use<> {
        let (active, tags, now) =
            (self.shield.active.load_full(), self.shield.tags.clone(), self.now());
        move |key, meta| {
            let namespace = namespace_of(&active, Db::FIRST, key).map(Arc::as_ref);
            let provenance = meta.copy().unwrap_or_default().provenance;
            is_of_definition(namespace, key, meta)
                && !tags.is_purged(&provenance)
                && namespace.is_none_or(|it| {
                    provenance.began >= it.purged_at() && it.age(meta, now) != Age::Unwatched
                })
        }
    }

    /// What was found absent when these slots were last ours may have been written since.
    pub(in crate::engine) fn shield_gained_slots(&self) {
        for namespace in self.shield.active.load().iter() {
            self.forget_absences(namespace);
            namespace.reload_pins();
        }
    }
}
