//! One database's part of one shard. Every change to an entry passes through here, so the
//! memory meter, the dirty marks and the expiry zones cannot fall out of step.

mod saving;
mod victims;

use std::{
    ops::{Range, RangeInclusive},
    sync::Arc,
};

pub(crate) use saving::Unsaved;

use super::{
    Body, Counts, DbId, Entry, Evacuation, KeyMap, Meta, ShardLayout, Slot, State, Totals,
    eviction::Policy,
    flights::Flights,
    meter::{Meter, Usage},
    nulls::Nulls,
    quota::Shares,
    table::Table,
};
use crate::{
    base::{KeyHasher, LINE_BYTES, Millis, prefetch, same_bytes},
    bloom::CountingFilter,
    value::Value,
};

/// A patched value cannot leave memory, so many of them must bring on a checkpoint. One huge
/// one must not, and so counts for no more than this.
const MAX_PATCHED_DIRTY_BYTES: i64 = 256 * 1024;

/// What every command reads comes first.
#[repr(C)]
pub(crate) struct DbShard {
    table: Table,
    /// Set by the engine, from the same numbers that it journals.
    pub(crate) counts: Counts,
    /// Live keys that are in the table.
    resident: u64,
    /// How many of those are stubs.
    stubs: u64,
    /// Changes must reach a store.
    durable: bool,
    /// Between `begin_saving` and `end_saving` an entry can look saved before it is.
    saving: bool,
    pub(crate) flights: Flights,
    nulls: Nulls,
    meter: Meter,
    shares: Shares,
    policy: Policy,
    pub(crate) id: DbId,
    /// Counts the keys that the store holds. `None` until it is built, and then anything may be.
    filter: Option<CountingFilter>,
    /// For each `PATCHED` entry, what changed since it was last saved.
    patches: KeyMap<Vec<u8>>,
    /// The part of `counts` that is [transient](Self::put_transient).
    transient: Counts,
    /// No entry with at most so many uses could be spilled, and none has been saved or loaded since.
    unspillable_uses: Option<u8>,
}

/// An entry's part in the database shard's sums.
#[inline(always)]
fn usage(entry: &Entry) -> Usage {
    let bytes = entry.footprint() as i64;
    let dirty_bytes = match entry.state() {
        state if state.contains(State::PATCHED) => bytes.min(MAX_PATCHED_DIRTY_BYTES),
        state if state.contains(State::DIRTY) => bytes,
        _ => 0,
    };
    let entries = (!entry.is(State::TOMBSTONE)).into();
    Usage { bytes, dirty_bytes, entries, stubs: entry.is_stub().into() }
}

impl DbShard {
    pub(crate) fn new(
        id: DbId,
        durable: bool,
        layout: ShardLayout,
        hasher: Arc<KeyHasher>,
        totals: Arc<Totals>,
    ) -> Self {
        Self {
            table: Table::new(layout, hasher),
            counts: Counts::default(),
            resident: 0,
            stubs: 0,
            durable,
            saving: false,
            flights: Flights::default(),
            nulls: Nulls::default(),
            meter: Meter::new(totals),
            shares: Shares::default(),
            policy: Policy::default(),
            id,
            filter: None,
            patches: KeyMap::default(),
            transient: Counts::default(),
            unspillable_uses: None,
        }
    }

    /// The entry or tombstone of `key`.
    #[inline(always)]
    pub(crate) fn find(&self, hash: u64, key: &[u8]) -> Option<Slot> {
        self.find_entry(hash, key).map(|(slot, _)| slot)
    }

    #[inline(always)]
    pub(crate) fn find_entry(&self, hash: u64, key: &[u8]) -> Option<(Slot, &Entry)> {
        self.table.find(
            hash,
            #[inline(always)]
            |entry| {
                prefetch(entry.address() + LINE_BYTES);
                same_bytes(entry.key(), key)
            },
        )
    }

    /// Most likely the entry of the key with this hash, found without touching it.
    #[inline(always)]
    pub(crate) fn candidate(&self, hash: u64) -> Option<&Entry> {
        self.table.find(hash, |_| true).map(|(_, entry)| entry)
    }

    #[inline(always)]
    pub(crate) fn entry(&self, slot: Slot) -> &Entry {
        self.table.get(slot)
    }

    /// For access bookkeeping; every other way to change an entry is private to this folder.
    #[inline(always)]
    pub(crate) fn entry_mut(&mut self, slot: Slot) -> &mut Entry {
        self.table.get_mut(slot)
    }

    #[inline(always)]
    pub(crate) fn table_address(&self) -> super::TableAddress {
        self.table.address()
    }

    pub(crate) fn resident(&self) -> u64 {
        self.resident
    }

    /// Whether some value is on disk only.
    #[inline]
    pub(crate) fn has_cold_keys(&self) -> bool {
        self.counts.keys + self.stubs > self.resident
    }

    /// False if the store certainly lacks a key that is not in memory.
    #[inline]
    pub(crate) fn may_be_stored(&self, hash: u64) -> bool {
        self.has_cold_keys() && self.filter.as_ref().is_none_or(|filter| filter.may_contain(hash))
    }

    #[inline]
    pub(crate) fn prefetch_filter(&self, hash: u64) {
        if self.has_cold_keys() {
            self.filter().inspect(|filter| filter.prefetch(hash));
        }
    }

    pub(crate) fn filter(&self) -> Option<&CountingFilter> {
        self.filter.as_ref()
    }

    pub(crate) fn change_filter(&mut self, change: impl FnOnce(&mut Option<CountingFilter>)) {
        let bytes = |db_shard: &Self| db_shard.filter().map_or(0, CountingFilter::bytes);
        let before = bytes(self);
        change(&mut self.filter);
        self.meter.replace_overhead(before, bytes(self));
    }

    pub(crate) fn nulls(&self) -> &Nulls {
        &self.nulls
    }

    pub(crate) fn change_nulls(&mut self, change: impl FnOnce(&mut Nulls)) {
        let before = self.nulls.bytes();
        change(&mut self.nulls);
        self.meter.replace_overhead(before, self.nulls.bytes());
    }

    /// A write or an invalidation: whatever a load found or will find for `key` is out of date.
    #[inline(always)]
    pub(crate) fn void_loads(&mut self, key: &[u8]) {
        if !self.flights.is_empty() {
            self.flights.void(key);
        }
        if !self.nulls.is_empty() {
            self.change_nulls(|nulls| nulls.remove(key));
        }
    }

    /// Adds an entry, as the store has it, for a key that is not in the table.
    pub(crate) fn install(&mut self, hash: u64, mut entry: Entry) -> Slot {
        let overhead = self.overhead();
        if self.durable && !entry.is(State::DIRTY) {
            self.unspillable_uses = None;
        }
        self.policy.admit(hash, &mut entry, &mut self.table);
        self.shares.charge(entry.key(), usage(&entry).bytes);
        self.account(Usage::default(), usage(&entry));
        let slot = self.table.insert(hash, entry);
        self.meter.replace_overhead(overhead, self.overhead());
        slot
    }

    /// Keeps what was read from the store. An entry that is there already takes only its value.
    pub(crate) fn keep_stored(&mut self, hash: u64, mut stored: Entry) -> Slot {
        let Some(slot) = self.find(hash, stored.key()) else { return self.install(hash, stored) };
        if !stored.is_stub() {
            self.change(slot, |entry| {
                *stored.state_mut() = entry.state() - State::STUB;
                stored.set_meta(entry.meta());
                *entry = stored;
            });
        }
        slot
    }

    /// Sets the whole value of a key, whose entry or tombstone is at `slot` if it has one.
    /// `stored` says whether, lacking both, it could be in the store. Returns what it replaced.
    #[inline(always)]
    pub(crate) fn put(
        &mut self,
        (hash, key, slot): (u64, &[u8], Option<Slot>),
        body: Body<'_>,
        meta: Meta,
        stored: bool,
    ) -> (Slot, Option<Entry>) {
        let Some(slot) = slot else {
            let mut entry = Entry::new(key, body, meta);
            entry.state_mut().set(State::DIRTY, self.durable);
            entry.state_mut().set(State::NEW, !stored);
            return (self.install(hash, entry), None);
        };
        let entry = self.table.get_mut(slot);
        let dirt = if self.durable { State::DIRTY } else { State::empty() };
        let state = entry.state();
        if let Body::Text(text) = body
            && state & (State::DIRTY | State::TOMBSTONE | State::PATCHED | State::STUB) == dirt
            && entry.overwrite(text, meta)
        {
            self.table.note_expiry(slot);
            return (slot, None);
        }
        self.drop_patches(slot);
        let replaced = self.change(slot, |entry| {
            let overwritten = matches!(body, Body::Text(text) if entry.overwrite(text, meta));
            let replaced =
                (!overwritten).then(|| std::mem::replace(entry, Entry::new(key, body, meta)));
            *entry.state_mut() = (state - State::TOMBSTONE - State::PATCHED - State::STUB) | dirt;
            replaced
        });
        (slot, replaced)
    }

    /// Adds a copy that neither the journal nor the store gets, for a key that is in neither. It
    /// stops existing when it leaves memory.
    pub(crate) fn put_transient(&mut self, hash: u64, mut entry: Entry) -> Slot {
        entry.state_mut().insert(State::NEW | State::TRANSIENT);
        for counts in [&mut self.counts, &mut self.transient] {
            counts.replace(Counts::default(), Counts::of(Some(entry.meta())));
        }
        self.install(hash, entry)
    }

    #[inline(always)]
    pub(crate) fn is_transient(&self, slot: Slot) -> bool {
        self.entry(slot).is(State::TRANSIENT)
    }

    /// Makes a transient entry an ordinary one. The caller journals it.
    pub(crate) fn make_lasting(&mut self, slot: Slot) {
        self.transient.replace(Counts::of(Some(self.entry(slot).meta())), Counts::default());
        self.change(slot, |entry| {
            *entry.state_mut() = (entry.state() - State::TRANSIENT) | State::DIRTY
        });
    }

    /// The counts that a recovery arrives at.
    pub(crate) fn journalled_counts(&self) -> Counts {
        let mut counts = self.counts;
        counts.replace(self.transient, Counts::default());
        counts
    }

    /// Deletes the key at `slot`, leaving a tombstone if the store may have it.
    pub(crate) fn delete(&mut self, hash: u64, slot: Slot) -> Entry {
        self.drop_patches(slot);
        if !self.durable || self.entry(slot).is(State::NEW) {
            return self.evict(hash, slot);
        }
        self.change(slot, |entry| {
            let mut tombstone = Entry::new(entry.key(), Body::Text(b""), Meta::default());
            *tombstone.state_mut() = State::TOMBSTONE | State::DIRTY;
            std::mem::replace(entry, tombstone)
        })
    }

    /// Takes an entry out of memory.
    pub(crate) fn evict(&mut self, hash: u64, slot: Slot) -> Entry {
        if self.is_transient(slot) {
            let own = Counts::of(Some(self.entry(slot).meta()));
            for counts in [&mut self.counts, &mut self.transient] {
                counts.replace(own, Counts::default());
            }
        }
        let entry = self.table.remove(hash, slot);
        self.shares.charge(entry.key(), -usage(&entry).bytes);
        self.account(usage(&entry), Usage::default());
        entry
    }

    /// Runs `edit` on the value, first making an inline string an object. If it changed anything,
    /// the caller follows with [`record_patch`](Self::record_patch).
    #[inline]
    pub(crate) fn edit<R>(&mut self, slot: Slot, edit: impl FnOnce(&mut Value) -> R) -> R {
        self.change(slot, |entry| entry.edit(edit))
    }

    /// Overwrites bytes within an inline string. The caller follows with a patch.
    pub(crate) fn write_inline(&mut self, slot: Slot, offset: usize, bytes: &[u8]) {
        self.table.get_mut(slot).inline_mut()[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Changes the meta. If the store is to know, the caller follows with an empty patch.
    pub(crate) fn set_meta(&mut self, slot: Slot, meta: Meta) {
        self.change(slot, |entry| entry.set_meta(meta));
    }

    pub(crate) fn set_pinned(&mut self, slot: Slot, pinned: bool) {
        self.table.get_mut(slot).state_mut().set(State::PINNED, pinned);
    }

    #[inline(always)]
    fn change<R>(&mut self, slot: Slot, change: impl FnOnce(&mut Entry) -> R) -> R {
        let entry = self.table.get_mut(slot);
        let before = usage(entry);
        let result = change(entry);
        let after = usage(entry);
        if !self.shares.is_empty() {
            self.shares.charge(entry.key(), after.bytes - before.bytes);
        }
        self.account(before, after);
        self.table.note_expiry(slot);
        result
    }

    #[inline(always)]
    fn account(&mut self, before: Usage, after: Usage) {
        self.resident = self.resident.wrapping_add_signed(after.entries - before.entries);
        self.stubs = self.stubs.wrapping_add_signed(after.stubs - before.stubs);
        self.meter.replace(before, after);
    }

    /// For a key that takes the place of another: the totals hear only of the difference.
    #[inline]
    pub(crate) fn pause_meter(&mut self, is_paused: bool) {
        self.meter.pause(is_paused);
    }

    fn overhead(&self) -> usize {
        self.table.bytes() + self.policy.bytes()
    }

    /// See [`Table::due`].
    pub(crate) fn due(&mut self, now: Millis, limit: usize) -> Vec<Box<[u8]>> {
        self.table.due(now, limit)
    }

    /// Visits the entries and tombstones whose hash is in `hashes`, in no order.
    pub(crate) fn visit(&self, hashes: &RangeInclusive<u64>, visit: impl FnMut(u64, &Entry)) {
        self.table.visit(hashes, visit);
    }

    /// Moves the entries of these buckets out of sparse slabs. Returns how many buckets there are.
    pub(crate) fn evacuate(&mut self, evacuation: &Evacuation, buckets: Range<usize>) -> usize {
        self.table.entries_mut(buckets).for_each(|entry| entry.leave(evacuation));
        self.table.bucket_count()
    }

    /// Gives back memory that is no longer needed.
    pub(crate) fn tidy(&mut self, now: Millis) {
        let overhead = self.overhead();
        self.table.shrink_if_sparse();
        if self.table.len() == 0 {
            self.policy = Policy::default();
        }
        self.meter.replace_overhead(overhead, self.overhead());
        self.change_nulls(|nulls| nulls.drop_expired(now));
        self.flights.purge();
        self.unspillable_uses = None;
        self.meter.publish();
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.meter.usage.bytes.max(0) as u64
    }

    /// Panics unless the running sums agree with a count of the entries.
    #[cfg(any(feature = "fuzzing", all(test, feature = "default")))]
    pub(crate) fn assert_sums(&self) {
        let (mut bytes, mut counts) = (self.overhead() + self.nulls.bytes(), Counts::default());
        for entry in self.table.entries() {
            bytes += entry.footprint();
            counts.replace(Counts::default(), Counts::of(Some(entry.meta())));
        }
        assert!(!self.durable, "a store has keys that the table lacks");
        assert_eq!((self.bytes(), self.counts, self.resident), (bytes as u64, counts, counts.keys));
    }

    /// Ends a flushed database shard's part in the totals and sends its waiters to look again.
    pub(crate) fn retire(&mut self) {
        self.meter.clear();
        self.shares = Shares::default();
        self.flights.void_if(|_, _| true);
    }
}
