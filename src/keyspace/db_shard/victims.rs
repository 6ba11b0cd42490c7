//! Which entry leaves a database shard next, of all of them or of those under one quota.

use std::sync::Arc;

use super::{DbShard, usage};
use crate::keyspace::{
    Entry, Slot, Victims,
    quota::{Quota, Shares},
};

/// A smaller table is searched in vain quickly.
const MIN_REMEMBERED_SEARCH_ENTRIES: usize = 64;

impl DbShard {
    /// The saved entry that should leave memory next, of those with at most `max_uses`.
    pub(crate) fn victim_to_spill(
        &mut self,
        max_uses: u8,
        allowed: impl Fn(&Entry) -> bool,
    ) -> Option<(u64, Slot)> {
        if self.unspillable_uses >= Some(max_uses) {
            return None;
        }
        let found = self.victim(Victims::Saved, |entry| entry.uses() <= max_uses && allowed(entry));
        if found.is_none() && self.table.len() >= MIN_REMEMBERED_SEARCH_ENTRIES {
            self.unspillable_uses = Some(max_uses);
        }
        found
    }

    /// The key that should go next when the store, if there is one, cannot take keys fast enough.
    #[inline]
    pub(crate) fn victim_to_drop(&mut self, victims: Victims) -> Option<(u64, Slot)> {
        // What is being saved can soon leave at no loss.
        if self.saving { None } else { self.victim(victims, |_| true) }
    }

    /// Whether the entry at `slot` can leave memory at no loss.
    #[inline]
    pub(crate) fn is_saved(&self, slot: Slot) -> bool {
        self.durable && !self.saving && Victims::Saved.include(self.entry(slot))
    }

    /// The entry that should leave memory next, with its hash.
    pub(crate) fn victim(
        &mut self,
        victims: Victims,
        allowed: impl Fn(&Entry) -> bool,
    ) -> Option<(u64, Slot)> {
        let none_qualify = match victims {
            Victims::Saved => self.saving,
            Victims::Any => false,
            Victims::Expiring | Victims::SoonestExpiring | Victims::Copies => {
                self.counts.expiring == 0
            }
        };
        if none_qualify || self.resident == 0 {
            return None;
        }
        let (overhead, flights) = (self.overhead(), &self.flights);
        let allowed = |entry: &Entry| flights.get(entry.key()).is_none() && allowed(entry);
        let slot = self.policy.victim(&mut self.table, victims, allowed);
        self.meter.replace_overhead(overhead, self.overhead());
        slot.map(|slot| (self.table.hash_of(self.entry(slot)), slot))
    }

    /// See [`Policy::take_reprieve`](super::Policy::take_reprieve).
    pub(crate) fn take_reprieve(&mut self, hash: u64) -> bool {
        self.policy.take_reprieve(hash)
    }

    /// Like [`victim`](Self::victim) among the keys of one quota, which leaves the others' standing alone.
    pub(crate) fn victim_under(
        &mut self,
        quota: &Arc<Quota>,
        victims: Victims,
    ) -> Option<(u64, Slot)> {
        if self.shares.of(quota) == 0 || (victims == Victims::Saved && self.saving) {
            return None;
        }
        let allowed = |entry: &Entry| {
            victims.include(entry)
                && self.shares.is_under(quota, entry.key())
                && self.flights.get(entry.key()).is_none()
        };
        let slot = self.policy.sweep(&mut self.table, &allowed)?;
        Some((self.table.hash_of(self.entry(slot)), slot))
    }

    /// Starts accounting under these prefixes, longest first.
    pub(crate) fn set_quotas(&mut self, quotas: impl Iterator<Item = Arc<Quota>>) {
        self.shares = Shares::new(quotas);
        if !self.shares.is_empty() {
            self.table.entries().for_each(|it| self.shares.charge(it.key(), usage(it).bytes));
        }
    }

    pub(crate) fn bytes_under(&self, quota: &Arc<Quota>) -> u64 {
        self.shares.of(quota)
    }
}
