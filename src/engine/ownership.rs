//! Which hash slots this node of a cluster holds.
//!
//! Keys are laid out by their own hash, whatever their slot, so a huge hash tag is as fast as any
//! other keys. In return, listing or dropping slots takes a pass over all keys.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Counter, Engine, Event, Intent, Origin, Sharing, Tx, TxError};
use crate::{
    base::{
        Error, Throttle,
        slots::{HashSlot, SLOTS, SlotSet, slot_of},
    },
    keyspace::{Db, DbId, Need},
};

const DROP_STEP_KEYS: usize = 1024;

pub(crate) struct Ownership {
    pub(crate) slots: SlotSet,
    /// Rises whenever slots are gained.
    pub(super) generation: u32,
    /// For each slot, the generation since which it has been held.
    held_since: Box<[u32]>,
    pub(super) sharing: Option<Sharing>,
    /// Tools ask for the count of each slot in turn, which must not take a pass each.
    census: Mutex<Option<Census>>,
}

struct Census {
    /// The numbers of changes and of keys before it was taken.
    as_of: (u64, u64),
    keys_by_slot: Vec<u32>,
}

#[derive(Default)]
pub(super) struct OwnershipCell {
    current: ArcSwapOption<Ownership>,
    /// This is a node that has had no slots since its start.
    is_awaited: watch::Sender<bool>,
}

impl Ownership {
    pub(super) fn has_held_since(&self, key: &[u8], generation: u32) -> bool {
        let slot = slot_of(key);
        self.slots.contains(slot) && self.held_since[usize::from(slot)] <= generation
    }
}

impl Engine {
    /// `None` outside a cluster.
    pub(crate) fn ownership(&self) -> Option<Arc<Ownership>> {
        self.ownership.current.load_full()
    }

    /// Puts off pins, warm-up and scans of ids until there are slots, as they are only for those.
    pub(crate) fn expect_slots(&self) {
        self.ownership.is_awaited.send_replace(true);
    }

    pub(super) fn awaits_slots(&self) -> bool {
        *self.ownership.is_awaited.borrow()
    }

    pub(super) async fn until_slots(&self) {
        let mut is_awaited = self.ownership.is_awaited.subscribe();
        let _the_sender_is_ours = is_awaited.wait_for(|it| !it).await;
    }

    pub(crate) fn is_clustered(&self) -> bool {
        self.ownership.current.load().is_some()
    }

    pub(crate) fn owns(&self, key: &[u8]) -> bool {
        self.ownership.current.load().as_ref().is_none_or(|it| it.slots.has_key(key))
    }

    /// Whether its slot has been ours throughout, since that generation of the ownership.
    pub(super) fn has_owned_since(&self, key: &[u8], generation: u32) -> bool {
        self.ownership.current.load().as_ref().is_none_or(|it| it.has_held_since(key, generation))
    }

    /// Call it before gained slots are served.
    pub(crate) fn set_ownership(&self, slots: &SlotSet, sharing: Option<Sharing>) {
        let old = self.ownership();
        let (old_slots, mut generation, mut held_since) = match &old {
            Some(old) => (old.slots.clone(), old.generation, old.held_since.clone()),
            None => (SlotSet::default(), 0, vec![0; SLOTS].into()),
        };
        let (gained, lost) = (slots.without(&old_slots), old_slots.without(slots));
        generation += u32::from(!gained.is_empty());
        gained.iter().for_each(|slot| held_since[usize::from(slot)] = generation);
        let new = Ownership {
            slots: slots.clone(),
            generation,
            held_since,
            sharing,
            census: None.into(),
        };
        self.ownership.current.store(Some(Arc::new(new)));
        if !gained.is_empty() {
            self.shield_gained_slots();
            self.ownership.is_awaited.send_replace(false);
        }
        if !lost.is_empty() {
            // Nothing here will tell tracking clients when those keys change.
            self.observer.get().inspect(|observer| observer.replaced(&[Db::FIRST]));
        }
    }

    /// Deletes the keys of `slots` without a notification, and returns how many. It blocks, and
    /// fails once `is_wanted`, which is asked under the locks, says no.
    pub(crate) fn drop_slots(
        &self,
        slots: &SlotSet,
        is_wanted: impl Fn() -> bool,
    ) -> Result<u64, Error> {
        let (mut cursor, mut dropped, mut throttle) = (0, 0, Throttle::new());
        let mut keys = Vec::<Box<[u8]>>::new();
        loop {
            cursor = self.run_blocking(Db::FIRST, |tx| {
                tx.scan(cursor, DROP_STEP_KEYS, |listed| {
                    keys.extend(slots.has_key(listed.key).then(|| listed.key.into()));
                })
            })?;
            self.run_blocking(Db::FIRST, |tx| {
                tx.origin = Origin::Replay;
                while let Some(key) = keys.last() {
                    tx.begin_wanted(Intent::Write, [(&key[..], Need::Summary)].into_iter())?;
                    if !is_wanted() {
                        break;
                    }
                    dropped += u64::from(tx.delete(key, Event::SILENT)?);
                    tx.finish();
                    keys.pop();
                }
                Ok(())
            })?;
            if !keys.is_empty() || !is_wanted() {
                return Err(super::closed());
            } else if cursor == 0 {
                return self.write_journal().map(|()| dropped);
            }
            throttle.yield_now();
        }
    }
}

impl Tx<'_> {
    /// 0 for a slot that is not ours.
    pub(crate) fn count_in_slot(&mut self, slot: HashSlot) -> Result<u32, TxError> {
        let Some(ownership) = self.engine.ownership().filter(|it| it.slots.contains(slot)) else {
            return Ok(0);
        };
        self.let_reservations_end()?;
        let keys = self.counts(self.db)?.keys;
        let as_of = (self.engine.shards.statistics().counters[Counter::Changes], keys);
        self.finish();
        if let Some(census) = ownership.census.lock().as_ref().filter(|it| it.as_of == as_of) {
            return Ok(census.keys_by_slot[usize::from(slot)]);
        }
        let mut keys_by_slot = vec![0; SLOTS];
        self.list_all(|listed| keys_by_slot[usize::from(slot_of(listed.key))] += 1)?;
        let count = keys_by_slot[usize::from(slot)];
        *ownership.census.lock() = Some(Census { as_of, keys_by_slot });
        Ok(count)
    }

    /// Changes when the database is flushed.
    pub(crate) fn database_id(&mut self) -> Result<DbId, TxError> {
        let db = self.db;
        let id = self.lock_only(0)?.db_shards[db.index()].id;
        self.finish();
        Ok(id)
    }
}
