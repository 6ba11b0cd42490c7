//! Tags: one purge voids any number of copies, wherever they are stored, in constant time.
//!
//! A copy carries its tags and the stamp at which its load began. A purge stamps the tag, and a
//! lookup compares the two. The stamps lie in a table of fixed size, in which a tag has two slots,
//! so a collision can void too much but never too little.
//!
//! A copy has room for four tags. A longer list becomes one *group* tag, which is purged together
//! with any of its members. Only memory knows the members. Once they are lost, to a restart or to
//! the bound on them, all groups are purged at once.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;

use crate::{
    base::Millis,
    keyspace::{Db, Provenance, Stamp, Tag},
};

const SLOT_BITS: u32 = 18;
/// Slots that are saved as one key.
pub(super) const PAGE_SLOTS: usize = 16;
const MAX_GROUP_MEMBERS: usize = 1 << 20;
const MAX_TRACKED_BYTES: usize = 32 << 20;
/// What a tracked key takes beyond its name.
const TRACKED_OVERHEAD_BYTES: usize = 64;
const ALL_GROUPS: Tag = Tag(u32::MAX);

pub(super) fn is_grouped(provenance: &Provenance) -> bool {
    provenance.tags().contains(&ALL_GROUPS)
}

/// When each tag was last purged, or later. It takes 2 MB from the first purge on.
#[derive(Default)]
pub(super) struct Stamps {
    slots: OnceLock<Box<[AtomicU64]>>,
    latest: AtomicU64,
}

impl Stamps {
    pub(super) fn slots_of(Tag(hash): Tag) -> [usize; 2] {
        [hash, hash.wrapping_mul(0x9E37_79B1)].map(|hash| (hash >> (32 - SLOT_BITS)) as usize)
    }

    fn slots(&self) -> &[AtomicU64] {
        self.slots.get_or_init(|| (0..1 << SLOT_BITS).map(|_| AtomicU64::new(0)).collect())
    }

    pub(super) fn set(&self, tag: Tag, stamp: Stamp) {
        Self::slots_of(tag).into_iter().for_each(|slot| self.set_slot(slot, stamp));
    }

    pub(super) fn set_slot(&self, slot: usize, stamp: Stamp) {
        self.slots().get(slot).inspect(|slot| _ = slot.fetch_max(stamp.0, SeqCst));
        self.latest.fetch_max(stamp.0, SeqCst);
    }

    pub(super) fn page(&self, page: usize) -> impl Iterator<Item = Stamp> {
        self.slots()[page * PAGE_SLOTS..][..PAGE_SLOTS].iter().map(|it| Stamp(it.load(SeqCst)))
    }

    #[inline]
    pub(super) fn any_after(&self, tags: &[Tag], began: Stamp) -> bool {
        let Some(slots) = self.slots.get().filter(|_| self.latest.load(SeqCst) > began.0) else {
            return false;
        };
        let is_after = |slot: usize| slots[slot].load(SeqCst) > began.0;
        tags.iter().any(|&tag| Self::slots_of(tag).into_iter().all(is_after))
    }
}

/// What tracking clients must be told after a purge.
#[derive(Default)]
pub(super) struct Purged {
    pub(super) stamp: Stamp,
    /// The tags that were asked for, and their groups.
    pub(super) tags: Vec<Tag>,
    pub(super) tracked: Vec<(Db, Box<[u8]>)>,
}

pub(super) struct Tags {
    clock: AtomicU64,
    pub(super) stamps: Stamps,
    dependents: Mutex<Dependents>,
    /// Some copy may belong to a group whose members are unknown here, and no purge on record says so.
    has_lost_groups: AtomicBool,
}

#[derive(Default)]
struct Dependents {
    /// A member, and its group.
    groups: BTreeSet<(Tag, Tag)>,
    /// The keys that tracking clients may hold, by tag, database and hash.
    tracked: BTreeMap<(Tag, Db, u64), Box<[u8]>>,
    tracked_bytes: usize,
}

impl Tags {
    pub(super) fn new() -> Self {
        let (clock, stamps, dependents) = Default::default();
        Self { clock, stamps, dependents, has_lost_groups: true.into() }
    }

    /// The stamp of a load that begins `now`. Every later purge has a greater one.
    #[inline]
    pub(super) fn stamp(&self, now: Millis) -> Stamp {
        self.witness(Stamp::at(now))
    }

    /// Moves the clock up to a stamp from the store or from a primary.
    #[inline]
    pub(super) fn witness(&self, stamp: Stamp) -> Stamp {
        let clock = self.clock.load(SeqCst);
        Stamp(if stamp.0 > clock {
            self.clock.fetch_max(stamp.0, SeqCst).max(stamp.0)
        } else {
            clock
        })
    }

    /// A stamp that is greater than that of every load so far.
    pub(super) fn tick(&self, now: Millis) -> Stamp {
        self.stamp(now);
        Stamp(self.clock.fetch_add(1, SeqCst) + 1)
    }

    #[inline]
    pub(super) fn is_purged(&self, provenance: &Provenance) -> bool {
        provenance.is_tagged() && self.stamps.any_after(provenance.tags(), provenance.began)
    }

    /// What a copy with `tags` carries, unless one of them was purged since its load `began`.
    pub(super) fn provenance(&self, tags: &[Tag], began: Stamp, now: Millis) -> Option<Provenance> {
        let provenance = Provenance::new(began, tags).unwrap_or_else(|| {
            let members = BTreeSet::from_iter(tags.iter().copied());
            let few = Provenance::new(began, &Vec::from_iter(members.iter().copied()));
            few.unwrap_or_else(|| {
                let group = self.form_group(&members, now);
                Provenance::new(began, &[group, ALL_GROUPS]).expect("two tags fit")
            })
        });
        // A purge from here on finds the group, and this finds one from before.
        (!self.stamps.any_after(tags, began)).then_some(provenance)
    }

    fn form_group(&self, members: &BTreeSet<Tag>, now: Millis) -> Tag {
        let group = Tag::of(members.iter().flat_map(|tag| tag.0.to_le_bytes()).collect::<Vec<_>>());
        let groups = &mut self.dependents.lock().groups;
        if groups.len() + members.len() > MAX_GROUP_MEMBERS {
            groups.clear();
            self.stamps.set(ALL_GROUPS, self.tick(now));
            self.lose_groups();
        }
        groups.extend(members.iter().map(|&member| (member, group)));
        group
    }

    pub(super) fn lose_groups(&self) {
        self.has_lost_groups.store(true, SeqCst);
    }

    /// Notes a copy that was made on another server.
    pub(super) fn adopt(&self, provenance: &Provenance) {
        self.witness(provenance.began);
        if is_grouped(provenance) {
            self.lose_groups();
        }
    }

    /// The tag that a purge which is to go on record must add for groups that it cannot find.
    pub(super) fn take_lost_groups(&self) -> Option<Tag> {
        self.has_lost_groups.swap(false, SeqCst).then_some(ALL_GROUPS)
    }

    /// `stamp` gives the purge its place among loads.
    pub(super) fn purge(&self, tags: &[Tag], stamp: impl FnOnce() -> Stamp) -> Purged {
        let Dependents { groups, tracked, tracked_bytes } = &mut *self.dependents.lock();
        let mut purged = Purged { stamp: stamp(), tags: tags.to_vec(), tracked: Vec::new() };
        for &tag in tags {
            let of_tag = groups.extract_if((tag, Tag(0))..=(tag, Tag(u32::MAX)), |_| true);
            purged.tags.extend(of_tag.map(|(_, group)| group));
        }
        for &tag in &purged.tags {
            self.stamps.set(tag, purged.stamp);
            let of_tag = (tag, Db(0), 0)..=(tag, Db(u16::MAX), u64::MAX);
            for ((_, db, _), key) in tracked.extract_if(of_tag, |_, _| true) {
                *tracked_bytes -= key.len() + TRACKED_OVERHEAD_BYTES;
                purged.tracked.push((db, key));
            }
        }
        purged
    }

    /// Has a purge of any of `tags` name the key. False if there was no room, and all earlier keys
    /// were forgotten to make some.
    pub(super) fn track(
        &self,
        tags: impl Iterator<Item = Tag>,
        db: Db,
        key: &[u8],
        hash: u64,
    ) -> bool {
        let Dependents { tracked, tracked_bytes, .. } = &mut *self.dependents.lock();
        let has_room = *tracked_bytes <= MAX_TRACKED_BYTES;
        if !has_room {
            (*tracked, *tracked_bytes) = Default::default();
        }
        for tag in tags {
            tracked.entry((tag, db, hash)).or_insert_with(|| {
                *tracked_bytes += key.len() + TRACKED_OVERHEAD_BYTES;
                key.into()
            });
        }
        has_room
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(numbers: std::ops::Range<u32>) -> Vec<Tag> {
        numbers.map(|number| Tag::of(number.to_string())).collect()
    }

    #[test]
    fn a_purge_voids_the_earlier_copies_with_its_tag_and_hardly_any_other() {
        let (tags, all) = (Tags::new(), numbered(0..20_000));
        let copy = |of: &[Tag]| tags.provenance(of, tags.stamp(1), 1).unwrap();
        for size in [1, 4, 5, 20] {
            let copies: Vec<_> = all.chunks(size).map(copy).collect();
            let began = tags.stamp(1);
            let doomed: Vec<_> = all.chunks(size).take(500).map(|list| list[size - 1]).collect();
            tags.purge(&doomed, || tags.tick(1));
            assert!(copies[..500].iter().all(|copy| tags.is_purged(copy)));
            assert!(copies[500..].iter().filter(|copy| tags.is_purged(copy)).count() <= 2);
            assert!(tags.provenance(&all[..size], began, 1).is_none());
            assert!(!tags.is_purged(&copy(&all[..size])));
        }
    }
}
