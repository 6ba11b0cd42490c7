//! `fill = "application"`: tells a `SET` that may stem from an old read from one that cannot.
//!
//! A cache-aside application misses, reads its database, and sets the key. The miss and the `SET`
//! may come on different connections, so nothing says which `SET` answers which miss. Each is
//! therefore judged by the oldest miss that is still open, and closes the newest: the oldest stays
//! until every miss has been answered. A `SET` that is not kept deletes the key, so one that was
//! misjudged is undone by the one whose miss it took.

use std::collections::HashMap;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::tags::Stamps;
use crate::{
    base::Millis,
    keyspace::{Stamp, Tag},
};

/// A miss that no `SET` follows, as of a row that does not exist, is open for this long.
const MISS_LIFE: Millis = 10_000;
/// A `SET` with no open miss is taken to stem from a read of this age.
const UNASKED_READ_AGE: Millis = 60_000;
/// Misses beyond these bounds are forgotten, so their `SET`s count as unasked.
const MAX_KEYS_PER_GENERATION: usize = 64 * 1024;
const MAX_MISSES_PER_KEY: usize = 256;

#[derive(Default)]
pub(super) struct CacheAside {
    /// When each key's row last changed.
    changes: Stamps,
    misses: Mutex<Misses>,
}

#[derive(Default)]
struct Misses {
    /// By the key's hash, oldest first. The young generation comes first.
    open: [HashMap<u64, SmallVec<[Stamp; 2]>>; 2],
    /// When the feed first began. What changed before then is no longer on anyone's way here.
    first_watched: Option<Stamp>,
}

impl Misses {
    fn take(&mut self, hash: u64, now: Millis) -> SmallVec<[Stamp; 2]> {
        let mut open = self.open.iter_mut().find_map(|it| it.remove(&hash)).unwrap_or_default();
        open.retain(|miss| miss.millis() + MISS_LIFE > now);
        open
    }

    fn keep(&mut self, hash: u64, open: SmallVec<[Stamp; 2]>) {
        let [young, old] = &mut self.open;
        if young.len() >= MAX_KEYS_PER_GENERATION {
            *old = std::mem::take(young);
        }
        young.extend((!open.is_empty()).then_some((hash, open)));
    }
}

impl CacheAside {
    pub(super) fn note_watched(&self, stamp: Stamp) {
        self.misses.lock().first_watched.get_or_insert(stamp);
    }

    pub(super) fn note_change(&self, hash: u64, stamp: Stamp) {
        self.changes.set(Tag::from(hash), stamp);
    }

    pub(super) fn has_changed(&self, hash: u64, since: Stamp) -> bool {
        self.changes.any_after(&[Tag::from(hash)], since)
    }

    pub(super) fn note_miss(&self, hash: u64, stamp: Stamp) {
        let mut misses = self.misses.lock();
        let mut open = misses.take(hash, stamp.millis());
        if open.len() < MAX_MISSES_PER_KEY {
            open.push(stamp);
        }
        misses.keep(hash, open);
    }

    /// Notes a `SET`, and says how old its read may be. `None` if the row has changed since then.
    pub(super) fn note_set(&self, hash: u64, now: Millis) -> Option<Stamp> {
        let mut misses = self.misses.lock();
        let mut open = misses.take(hash, now);
        let unasked = Stamp::at(now.saturating_sub(UNASKED_READ_AGE));
        let unasked = unasked.max(misses.first_watched.unwrap_or_default());
        let read = open.first().copied().unwrap_or(unasked);
        open.pop();
        misses.keep(hash, open);
        (!self.has_changed(hash, read)).then_some(read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each script has a miss (`m`), a change (`c`), 11 s passing (`.`), or a `SET` that is kept
    /// (`K`) or dropped (`D`).
    #[test]
    fn a_set_is_kept_only_if_no_read_that_it_may_stem_from_is_older_than_the_last_change() {
        for script in
            ["mK", "K", "cmK", "mcDmK", "mcmDDmK", "mmcDmDDmK", "cD", "c......K", "mc.mKD", "mc.D"]
        {
            let (aside, mut now) = (CacheAside::default(), 1_000_000);
            for step in script.chars() {
                now += if step == '.' { 11_000 } else { 1 };
                match step {
                    'm' => aside.note_miss(7, Stamp::at(now)),
                    'c' => aside.note_change(7, Stamp::at(now)),
                    '.' => {}
                    _ => assert_eq!(aside.note_set(7, now).is_some(), step == 'K', "{script}"),
                }
            }
        }
    }
}
