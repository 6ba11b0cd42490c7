//! A namespace's default TTL and its time to idle.
//!
//! Under a time to idle, a key's deadline moves with each use, so the usual expiry removes it from
//! memory and from disk. How far it may move is in its freshness: for a copy the end of its fresh
//! life, and for an owned key its TTL.

use std::time::Duration;

use super::Shielded;
use crate::{
    base::Millis,
    engine::{storage::cold_reads::jittered, tx::lookup::Place},
    keyspace::{Freshness, Meta, Slot},
};

/// Where a move of a deadline is journalled, it goes this share of the time to idle further, so
/// that the uses which follow soon need none.
const SLACK_DIVISOR: Millis = 64;

fn millis(duration: Duration) -> Millis {
    duration.as_millis() as Millis
}

impl Shielded<'_, '_> {
    /// The deadline of a key that is set with no TTL.
    pub(in crate::engine) fn default_deadline(&mut self, place: Place) -> Option<Millis> {
        let ttl = self.namespace(place).filter(|_| !self.origin.is_replay())?.policy.default_ttl?;
        Some(self.now() + millis(ttl))
    }

    /// The meta with which a value is put in a namespace.
    pub(in crate::engine) fn with_lifespan(&mut self, place: Place, mut meta: Meta) -> Meta {
        if !place.exists
            && meta == Meta::default()
            && let Some(deadline) = self.default_deadline(place)
        {
            let jitter = self.namespace(place).map_or(0.0, |it| it.policy.ttl_jitter);
            meta.deadline = Some(self.now() + jittered(deadline - self.now(), jitter));
        }
        self.as_just_used(place, meta)
    }

    /// The meta of a key whose TTL a client has just set to `asked`.
    pub(in crate::engine) fn with_new_ttl(
        &mut self,
        place: Place,
        mut meta: Meta,
        asked: Option<Millis>,
    ) -> Meta {
        if self.time_to_idle(place).is_some()
            && let Some((copy, asked)) = meta.copy().zip(asked)
        {
            meta.freshness = Some(Freshness { until: copy.until.min(asked), ..copy });
        }
        self.as_just_used(place, meta)
    }

    /// Counts a use of the key against its time to idle, if it has one.
    #[inline(always)]
    pub(in crate::engine) fn note_use(&mut self, key: &[u8], place: Place, slot: Slot) {
        if let Some(idle) = self.time_to_idle(place) {
            self.prolong(key, place, slot, idle);
        }
    }

    #[inline(never)]
    fn prolong(&mut self, key: &[u8], place: Place, slot: Slot, idle: Millis) {
        let old = self.db_shard(place.lock).entry(slot).meta();
        let (meta, needed) = (self.as_just_used(place, old), self.now() + idle);
        if meta != old && (old.freshness.is_none() || old.deadline < Some(needed)) {
            self.change_meta(key, place, slot, meta);
        }
    }

    /// A replica takes its deadlines from its primary.
    #[inline(always)]
    fn time_to_idle(&self, place: Place) -> Option<Millis> {
        let idle = self.namespace(place)?.policy.time_to_idle?;
        (!self.origin.is_replay() && !self.engine.role.is_following()).then(|| millis(idle))
    }

    fn as_just_used(&mut self, place: Place, meta: Meta) -> Meta {
        let Some(idle) = self.time_to_idle(place) else { return meta };
        let slack = if self.engine.is_logging() { idle / SLACK_DIVISOR } else { 0 };
        let freshness = meta.copy().unwrap_or_else(|| Freshness {
            until: meta.fixed_deadline().unwrap_or(Millis::MAX),
            definition: Freshness::IDLING,
            ..Freshness::default()
        });
        Meta {
            deadline: Some(freshness.until.min(self.now() + idle + slack)),
            freshness: Some(freshness),
        }
    }
}
