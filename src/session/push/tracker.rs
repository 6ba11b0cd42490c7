//! Which clients may hold which keys in a cache of their own. As in Redis, a key is its name alone,
//! whatever its database.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use hashbrown::HashMap;
use indexmap::IndexMap;
use smallvec::SmallVec;

use super::mailbox::Push;
use crate::{base::Millis, resp::Reply, session::Client};

/// The bound on the table's names, whatever `tracking-table-max-keys` says.
const MAX_KEY_BYTES: usize = 256 << 20;
/// Gathered keys are broadcast at once when they take this much.
const MAX_GATHERED_BYTES: usize = 64 << 10;
const SWEEPS_PER_PASS: usize = 10;
const MIN_SWEPT_KEYS: usize = 1000;

/// A client that has tracking on.
pub(crate) struct TrackingClient {
    pub(crate) client: Arc<Client>,
    /// The id of the client that gets its invalidations, and that client.
    pub(crate) redirect: Option<(u64, Weak<Client>)>,
    pub(crate) is_redirect_broken: bool,
    pub(crate) skips_own_changes: bool,
    /// Empty unless it is in broadcast mode.
    pub(crate) prefixes: Vec<Box<[u8]>>,
}

#[derive(Default)]
struct Tracked {
    /// Those who read it since its last change, in order of id. Some may have left.
    readers: SmallVec<[u64; 2]>,
    /// A source can change without a word, and a key that clients never ask for again is never
    /// refreshed. So a source's key is invalidated at this time regardless.
    due: Option<Millis>,
}

#[derive(Default)]
struct Prefix {
    tracking_clients: Vec<u64>,
    /// The changed keys, each with the client that made all its changes, or 0.
    gathered: BTreeMap<Box<[u8]>, u64>,
}

#[derive(Default)]
pub(crate) struct Tracker {
    pub(crate) tracking_clients: HashMap<u64, TrackingClient>,
    keys: IndexMap<Box<[u8]>, Tracked>,
    /// How many of them have a time at which they are due.
    timed: usize,
    /// The sweep for those goes down from here.
    sweep_cursor: usize,
    key_bytes: usize,
    items: usize,
    prefixes: BTreeMap<Box<[u8]>, Prefix>,
    gathered_bytes: usize,
}

impl TrackingClient {
    fn send(&mut self, push: Push) {
        let Some((id, target)) = &self.redirect else {
            self.client.push(push);
            return;
        };
        if !target.upgrade().is_some_and(|target| target.push(push)) {
            self.is_redirect_broken = true;
            self.client.push(Push::RedirectBroken(*id));
        }
    }
}

fn invalidation(keys: &[&[u8]]) -> Push {
    let mut encoded = Reply::default();
    encoded.bulks(keys);
    Push::Invalidation(Some(encoded.take_bytes()))
}

impl Tracker {
    pub(crate) fn clients(&self) -> usize {
        self.tracking_clients.len()
    }

    /// The numbers of keys, of pairs of a key and a reader, and of prefixes.
    pub(crate) fn totals(&self) -> [usize; 3] {
        [self.keys.len(), self.items, self.prefixes.len()]
    }

    /// Adds a follower, or replaces one. The prefixes that it had stay.
    pub(crate) fn follow(&mut self, mut tracked: TrackingClient) {
        let id = tracked.client.id;
        for prefix in &tracked.prefixes {
            self.prefixes.entry(prefix.clone()).or_default().tracking_clients.push(id);
        }
        tracked
            .prefixes
            .extend(self.tracking_clients.remove(&id).into_iter().flat_map(|old| old.prefixes));
        tracked.prefixes.sort();
        self.tracking_clients.insert(id, tracked);
    }

    pub(crate) fn unfollow(&mut self, id: u64) {
        for name in
            self.tracking_clients.remove(&id).into_iter().flat_map(|tracked| tracked.prefixes)
        {
            let Some(prefix) = self.prefixes.get_mut(&name) else { continue };
            prefix.tracking_clients.retain(|&other| other != id);
            if prefix.tracking_clients.is_empty() {
                self.prefixes.remove(&name);
            }
        }
        if self.tracking_clients.is_empty() {
            *self = Self::default();
        }
    }

    pub(crate) fn remember(&mut self, key: &[u8], reader: u64, due: Option<Millis>) {
        let index = self.keys.get_index_of(key).unwrap_or_else(|| {
            self.key_bytes += key.len();
            self.keys.insert_full(key.into(), Tracked::default()).0
        });
        let Tracked { readers, due: first_due } = &mut self.keys[index];
        if first_due.is_none() && due.is_some() {
            *first_due = due;
            self.timed += 1;
        }
        let Err(place) = readers.binary_search(&reader) else { return };
        self.items -= readers.len();
        readers.insert(place, reader);
        // A key that never changes would otherwise collect every client there ever was.
        if readers.len() > 2 * self.tracking_clients.len() {
            readers.retain(|id| self.tracking_clients.contains_key(id));
        }
        self.items += readers.len();
    }

    /// Makes clients forget random keys until the table is within its bounds. 0 is no bound.
    pub(crate) fn trim(&mut self, max_keys: usize) {
        while (max_keys > 0 && self.keys.len() > max_keys) || self.key_bytes > MAX_KEY_BYTES {
            self.invalidate_at(fastrand::usize(..self.keys.len()), 0);
        }
    }

    /// Invalidates the keys that are due in the next slice of the table.
    pub(crate) fn sweep(&mut self, now: Millis) {
        if self.timed == 0 {
            return;
        }
        let end = Some(self.sweep_cursor)
            .filter(|at| (1..self.keys.len()).contains(at))
            .unwrap_or(self.keys.len());
        self.sweep_cursor =
            end.saturating_sub(MIN_SWEPT_KEYS.max(self.keys.len() / SWEEPS_PER_PASS));
        for index in (self.sweep_cursor..end).rev() {
            if self.keys[index].due.is_some_and(|due| due <= now) {
                self.invalidate_at(index, 0);
            }
        }
    }

    /// Tells the key's readers that `author`, or else 0, has changed it.
    pub(crate) fn invalidate(&mut self, key: &[u8], author: u64) {
        if let Some(index) = self.keys.get_index_of(key) {
            self.invalidate_at(index, author);
        }
    }

    fn invalidate_at(&mut self, index: usize, author: u64) {
        let Some((key, Tracked { readers, due })) = self.keys.swap_remove_index(index) else {
            return;
        };
        self.timed -= usize::from(due.is_some());
        self.key_bytes -= key.len();
        self.items -= readers.len();
        let push = invalidation(&[&key]);
        for id in readers {
            let Some(tracked) = self.tracking_clients.get_mut(&id) else { continue };
            if tracked.prefixes.is_empty() && !(tracked.skips_own_changes && id == author) {
                tracked.send(push.clone());
            }
        }
    }

    pub(crate) fn invalidate_all(&mut self) {
        (self.keys, self.key_bytes, self.items, self.timed) = Default::default();
        for tracked in self.tracking_clients.values_mut() {
            tracked.send(Push::Invalidation(None));
        }
    }

    /// Notes a change for the next broadcast, and says whether anyone follows it.
    pub(crate) fn gather(&mut self, key: &[u8], author: u64) -> bool {
        let before = self.gathered_bytes;
        for (_, prefix) in self.prefixes.iter_mut().filter(|(name, _)| key.starts_with(name)) {
            let sole_author = prefix.gathered.entry(key.into()).or_insert(author);
            if *sole_author != author {
                *sole_author = 0;
            }
            self.gathered_bytes += key.len() + 1;
        }
        self.gathered_bytes > before
    }

    pub(crate) fn has_gathered_enough(&self) -> bool {
        self.gathered_bytes >= MAX_GATHERED_BYTES
    }

    pub(crate) fn broadcast(&mut self) {
        self.gathered_bytes = 0;
        for prefix in self.prefixes.values_mut().filter(|prefix| !prefix.gathered.is_empty()) {
            let gathered = std::mem::take(&mut prefix.gathered);
            let except_by = |excepted: Option<u64>| {
                let keys: Vec<&[u8]> = gathered
                    .iter()
                    .filter(|(_, author)| Some(**author) != excepted)
                    .map(|(key, _)| &**key)
                    .collect();
                (!keys.is_empty()).then(|| invalidation(&keys))
            };
            let all = except_by(None);
            for id in &prefix.tracking_clients {
                let Some(tracked) = self.tracking_clients.get_mut(id) else { continue };
                let push =
                    if tracked.skips_own_changes { except_by(Some(*id)) } else { all.clone() };
                push.into_iter().for_each(|push| tracked.send(push));
            }
        }
    }
}
