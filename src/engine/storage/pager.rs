//! Gives large values a disk for their pages, and keeps those that are in memory within the budget.
//!
//! One clock goes through the nodes of all paged values, and whoever needs room turns it. It writes
//! unsaved nodes as it drops them, so nobody waits for a checkpoint on their account.

use std::{
    collections::BTreeSet,
    ops::Bound,
    sync::{
        Arc, Weak,
        atomic::{AtomicI64, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::Storage;
use crate::{
    base::Error,
    engine::Engine,
    keyspace::{Body, DbId, DbShard, Entry, Slot, Totals},
    store::{Folder, PageLog, PageOwners},
    value::{
        Value,
        paging::{Address, Disk, Extent, Pin, Sweep, fault},
    },
};

/// A smaller value is read whole about as fast as a page of it, and is saved by its patches.
const MIN_PAGED_BYTES: u64 = 32 << 10;
/// But none takes more than this share of a tiny budget.
const MAX_UNPAGED_SHARE: u64 = 64;
/// The bounds of that share for a string, which is read whole fastest while it is in one piece.
const MIN_ROPE_BYTES: u64 = 64 << 10;
const MAX_FLAT_BYTES: u64 = 1 << 20;
/// One step of the clock visits so many bytes of nodes, in at most so many values.
const STEP_BYTES: usize = 128 << 10;
const STEP_VALUES: usize = 256;
/// While a step frees this share of what it visits, no key has to leave memory.
const FRUITFUL_SHARE: usize = 4;
/// Nodes that take less than this share of the memory in use are left alone.
const NEGLIGIBLE_SHARE: u64 = 32;
/// Nodes come and go in many sizes, and so are billed this share more for the allocator's slack.
const SLACK_SHARE: i64 = 4;

type Name = (DbId, Arc<[u8]>);

pub(crate) struct Pager {
    pub(super) log: PageLog,
    totals: Arc<Totals>,
    /// The part of those that is nodes, without their slack.
    resident_bytes: AtomicI64,
    budget: AtomicU64,
    pins: Mutex<Vec<Weak<AtomicU64>>>,
    saves: Arc<()>,
    clock: Mutex<Clock>,
    /// How many keys are to leave memory before the clock moves again.
    keys_owed: AtomicI64,
    /// The log's appended bytes when the last checkpoint began.
    pub(super) checkpointed_bytes: AtomicU64,
    /// Why the clock last failed to write.
    pub(super) failure: Mutex<Option<Error>>,
}

#[derive(Default)]
struct Clock {
    /// Every paged value in memory, and some that have left.
    names: BTreeSet<Name>,
    /// The value that it is in, and which of its trees.
    hand: Option<(Name, usize)>,
}

impl Clock {
    fn advance(&mut self) {
        let after = self.hand.take().map_or(Bound::Unbounded, |(name, _)| Bound::Excluded(name));
        let next = self.names.range((after, Bound::Unbounded)).next().or(self.names.first());
        self.hand = next.map(|name| (name.clone(), 0));
    }
}

impl Disk for Pager {
    fn read(&self, extent: Extent, may_block: bool) -> Result<Option<Vec<u8>>, Error> {
        self.log.read(extent, may_block)
    }

    fn append(&self, nodes: &[u8]) -> Result<Address, Error> {
        self.log.append(nodes)
    }

    fn end(&self) -> Address {
        self.log.end()
    }

    fn synced(&self) -> Address {
        self.log.synced()
    }

    fn pin(&self, from: Address) -> Pin {
        let pin = Arc::new(from.into());
        self.pins.lock().push(Arc::downgrade(&pin));
        pin
    }

    fn charge(&self, bytes: isize) {
        let billed = |bytes: i64| bytes + bytes / SLACK_SHARE;
        let before = self.resident_bytes.fetch_add(bytes as i64, Relaxed);
        self.totals.charge(billed(before + bytes as i64) - billed(before));
    }

    fn is_memory_short(&self) -> bool {
        self.totals.bytes() > self.budget.load(Relaxed)
    }

    fn saves(&self) -> &Arc<()> {
        &self.saves
    }
}

impl Pager {
    pub(in crate::engine) fn open(
        folder: &Arc<Folder>,
        totals: Arc<Totals>,
    ) -> Result<Arc<Self>, Error> {
        let known_end = PageOwners::read(folder)?.map_or(0, |owners| owners.end);
        Ok(Arc::new(Self {
            log: PageLog::open(folder.clone(), known_end)?,
            totals,
            resident_bytes: AtomicI64::new(0),
            budget: AtomicU64::new(u64::MAX),
            pins: Mutex::default(),
            saves: Arc::default(),
            clock: Mutex::default(),
            keys_owed: AtomicI64::new(0),
            checkpointed_bytes: AtomicU64::new(0),
            failure: Mutex::default(),
        }))
    }

    fn resident_bytes(&self) -> u64 {
        self.resident_bytes.load(Relaxed).max(0) as u64
    }

    /// No value in memory needs anything before this.
    pub(super) fn lowest_pin(&self) -> Address {
        let (mut lowest, mut pins) = (self.log.end(), self.pins.lock());
        pins.retain(|pin| {
            pin.upgrade().map(|pin| lowest = lowest.min(pin.load(Relaxed))).is_some()
        });
        lowest
    }

    /// Has the kernel read a node into its cache. This blocks.
    pub(in crate::engine) fn read_ahead(&self, extent: Extent) {
        let _reported_by_the_real_read = self.log.read(extent, true);
    }

    /// Writes what is unsaved of `value` and its clones, and makes that durable. This blocks.
    pub(crate) fn persist(&self, value: &mut Value) -> Result<(), Error> {
        value.trees_mut().try_for_each(|tree| tree.save())?;
        self.log.sync()
    }
}

impl Entry {
    /// Whether taking it out of memory would take nodes along, whose turn is the clock's to say.
    pub(in crate::engine) fn holds_nodes(&self) -> bool {
        let mut trees = self.object().into_iter().flat_map(Value::trees);
        trees.any(|tree| tree.is_bound() && tree.has_nodes_in_memory())
    }

    /// A copy of a paged entry, which takes next to no time or memory.
    pub(in crate::engine) fn clone_if_paged(&self) -> Option<Self> {
        let value = self.object().filter(|value| value.is_paged())?;
        Some(Self::new(self.key(), Body::Object(value.clone()), self.meta()))
    }
}

impl Engine {
    /// Where values put their pages, if there is a store.
    pub(crate) fn page_disk(&self) -> Option<Arc<dyn Disk>> {
        let pager = self.pager.clone()?;
        pager.budget.store(self.memory.budget(), Relaxed);
        Some(pager)
    }

    /// Lets a value that was decoded outside the keyspace read its pages.
    pub(crate) fn bind_pages(&self, value: &mut Value) {
        if let Some(disk) = self.page_disk().filter(|_| value.is_paged()) {
            value.trees_mut().for_each(|tree| tree.bind(&disk));
        }
    }

    /// For a value that is about to be given to a key, so that only its head is journalled. This blocks.
    pub(crate) fn persist_pages(&self, value: &mut Value) -> Result<(), Error> {
        self.pager.as_ref().filter(|_| value.is_paged()).map_or(Ok(()), |it| it.persist(value))
    }

    /// Puts in memory an entry that the store gave. It is the only way, since a head is of no use
    /// until it is adopted.
    pub(in crate::engine) fn keep_loaded(
        &self,
        db_shard: &mut DbShard,
        hash: u64,
        entry: Entry,
    ) -> Slot {
        let slot = db_shard.keep_stored(hash, entry);
        self.adopt(db_shard, slot);
        slot
    }

    /// Follows the arrival of a value at `slot`: pages it if it is large, or was paged before.
    #[inline]
    pub(in crate::engine) fn adopt(&self, db_shard: &mut DbShard, slot: Slot) {
        let is_due = |value: &Value| {
            self.is_large(value) || value.is_paged() || matches!(value, Value::Rope(_))
        };
        if db_shard.entry(slot).object().is_some_and(is_due) {
            self.page(db_shard, slot);
        }
    }

    /// Follows an edit of the value at `slot`.
    #[inline]
    pub(in crate::engine) fn page_if_large(&self, db_shard: &mut DbShard, slot: Slot) {
        let is_due = |value: &Value| self.is_large(value) && value.trees().any(|it| !it.is_bound());
        if db_shard.entry(slot).object().is_some_and(is_due) {
            self.page(db_shard, slot);
        }
    }

    /// Whether a string is so long that an edit should make it a rope.
    #[inline]
    pub(in crate::engine) fn is_rope_length(&self, length: usize) -> bool {
        let least =
            (self.memory.budget() / MAX_UNPAGED_SHARE).clamp(MIN_ROPE_BYTES, MAX_FLAT_BYTES);
        length as u64 >= least && self.pager.is_some()
    }

    #[inline]
    fn is_large(&self, value: &Value) -> bool {
        value.heap_bytes() as u64 >= MIN_PAGED_BYTES.min(self.memory.budget() / MAX_UNPAGED_SHARE)
    }

    #[cold]
    fn page(&self, db_shard: &mut DbShard, slot: Slot) {
        let entry = db_shard.entry(slot);
        // A copy's edits are journalled whole, and some copies never reach the store.
        if entry.meta().copy().is_some() && !entry.object().is_some_and(Value::is_paged) {
            return;
        }
        let Some(value) = entry.object().filter(|value| value.trees().next().is_some()) else {
            return;
        };
        let (Some(pager), Some(disk)) = (&self.pager, self.page_disk()) else { return };
        let (was_paged, key) = (value.is_paged(), Arc::<[u8]>::from(entry.key()));
        db_shard.edit(slot, |value| value.trees_mut().for_each(|tree| tree.bind(&disk)));
        if !was_paged {
            db_shard.mark_unsaved(self.hash(&key), &key);
        }
        pager.clock.lock().names.insert((db_shard.id, key));
    }

    /// About what a checkpoint would add to the live bytes by saving nodes.
    pub(super) fn unsaved_node_bytes(&self, storage: &Storage) -> u64 {
        let Some(pager) = &self.pager else { return 0 };
        let appended =
            pager.log.appended_bytes().saturating_sub(pager.checkpointed_bytes.load(Relaxed));
        let journal_bytes =
            storage.journal.appended().saturating_sub(storage.status.lock().checkpoint);
        journal_bytes.min(pager.resident_bytes() + appended)
    }

    pub(in crate::engine) fn has_many_nodes(&self) -> bool {
        let resident_bytes = self.pager.as_deref().map_or(0, Pager::resident_bytes);
        resident_bytes > self.memory.totals.bytes() / NEGLIGIBLE_SHARE
    }

    /// For a recovery, in which no key can leave memory. No lock may be held.
    pub(super) fn keep_nodes_within(&self, bytes: u64) {
        let Some(pager) = &self.pager else { return };
        while pager.resident_bytes() > bytes && self.turn_clock(pager).visited > 0 {}
        fault::forget_growth();
    }

    /// Takes one step of the clock if it is the turn of nodes to leave memory, and says whether it
    /// did. Otherwise it is the turn of so many `keys`. No lock may be held.
    pub(in crate::engine) fn shed_nodes(&self, keys: usize) -> bool {
        let Some(pager) = &self.pager else { return false };
        let (totals, resident_bytes) = (&self.memory.totals, pager.resident_bytes());
        pager.budget.store(self.memory.budget(), Relaxed);
        if !pager.is_memory_short() || !self.has_many_nodes() {
            return false;
        }
        if pager.keys_owed.load(Relaxed) > 0 {
            pager.keys_owed.fetch_sub(keys as i64, Relaxed);
            return false;
        }
        let sweep = self.turn_clock(pager);
        self.after_eviction(sweep.freed);
        if sweep.freed == 0 && pager.is_saving() {
            // Only the thread that saves can release more, and it may need this core.
            std::thread::yield_now();
        } else if sweep.freed < sweep.visited / FRUITFUL_SHARE {
            // Nodes are in demand, so the keys' clock turns as far as theirs has.
            let owed =
                totals.entries() as f64 * sweep.visited as f64 / resident_bytes.max(1) as f64;
            pager.keys_owed.fetch_add((owed + fastrand::f64()) as i64, Relaxed);
        }
        sweep.visited > 0
    }

    fn turn_clock(&self, pager: &Pager) -> Sweep {
        let mut sweep = Sweep::over(STEP_BYTES);
        let values = pager.clock.lock().names.len().min(STEP_VALUES);
        // A value has up to two trees, and the hand may be at the end of one.
        for _ in 0..3 * (values + 1) {
            let hand = pager.clock.lock().hand.clone();
            let Some((name, tree)) = hand else {
                pager.clock.lock().advance();
                continue;
            };
            let hash = self.hash(&name.1);
            let mut shard = self.shards.of(hash).lock();
            let value = shard.db_shard_named(name.0).and_then(|db_shard| {
                let entry = db_shard.entry_mut(db_shard.find(hash, &name.1)?);
                entry.object_mut().filter(|value| value.is_paged())
            });
            let swept =
                value.map(|value| value.trees_mut().nth(tree).map(|it| it.sweep(&mut sweep)));
            let mut clock = pager.clock.lock();
            match swept {
                None => {
                    clock.names.remove(&name);
                    clock.advance();
                }
                Some(None) => clock.advance(),
                Some(Some(Ok(true))) => clock.hand = Some((name, tree + 1)),
                Some(Some(Ok(false))) => {}
                Some(Some(Err(error))) => {
                    *pager.failure.lock() = Some(error);
                    return Sweep::default();
                }
            }
            if sweep.is_done() {
                break;
            }
        }
        sweep
    }

    /// Forgets the values that have left memory, while the clock has no cause to move.
    pub(super) fn tidy_clock(&self, pager: &Pager) {
        let names: Vec<_> = pager.clock.lock().names.iter().cloned().collect();
        for name in names {
            let hash = self.hash(&name.1);
            let mut shard = self.shards.of(hash).lock();
            let is_paged = shard.db_shard_named(name.0).and_then(|db_shard| {
                db_shard.find_entry(hash, &name.1)?.1.object().map(Value::is_paged)
            });
            if is_paged != Some(true) {
                pager.clock.lock().names.remove(&name);
            }
        }
    }
}
