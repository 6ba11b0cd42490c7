//! Tells others of changes: watchers of single keys, and one observer of everything.
//!
//! Both are called with shard locks held, so they only note the news or queue it. Whoever passes
//! it on to a client first awaits `Engine::await_durable_pushes`.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use smallvec::SmallVec;

use super::Shards;
use crate::keyspace::{Db, KeyMap};

/// The classes of keyspace notifications, by their letters in `notify-keyspace-events`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum EventClass {
    /// A change that is announced under no name.
    Silent = 0,
    Generic = b'g',
    String = b'$',
    List = b'l',
    Set = b's',
    Hash = b'h',
    SortedSet = b'z',
    Stream = b't',
    Module = b'd',
    Expired = b'x',
    Evicted = b'e',
    KeyMiss = b'm',
    New = b'n',
    Overwritten = b'o',
    TypeChanged = b'c',
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Event {
    pub(crate) class: EventClass,
    pub(crate) name: &'static str,
}

impl EventClass {
    pub(crate) const fn event(self, name: &'static str) -> Event {
        Event { class: self, name }
    }
}

impl Event {
    pub(crate) const SILENT: Self = EventClass::Silent.event("");
    pub(crate) const SET: Self = EventClass::String.event("set");
    pub(crate) const DEL: Self = EventClass::Generic.event("del");
    pub(crate) const EXPIRE: Self = EventClass::Generic.event("expire");
    pub(crate) const PERSIST: Self = EventClass::Generic.event("persist");
    pub(crate) const EXPIRED: Self = EventClass::Expired.event("expired");
    pub(crate) const EVICTED: Self = EventClass::Evicted.event("evicted");
}

pub(crate) struct Notice<'a> {
    pub(crate) db: Db,
    pub(crate) key: &'a [u8],
    pub(crate) event: Event,
    /// False for an event that only describes, such as a miss or the second name of one change.
    pub(crate) changed: bool,
    /// The client whose command it was, or 0.
    pub(crate) client: u64,
}

pub(crate) trait Watcher: Send + Sync {
    /// Also called, with [`Event::SILENT`], when a flush or a swap may have changed the key.
    fn changed(&self, notice: &Notice<'_>);
}

pub(crate) trait Observer: Send + Sync {
    fn notice(&self, notice: &Notice<'_>);
    /// Follows the notice of a change to a hash, with the patch that names its fields.
    fn fields_changed(&self, _: &Notice<'_>, _patch: &[u8]) {}
    /// Everything in these databases may have changed.
    fn replaced(&self, databases: &[Db]);
}

type Watching = SmallVec<[(Db, Arc<dyn Watcher>); 1]>;

#[derive(Default)]
pub(in crate::engine) struct Watchers(KeyMap<Watching>);

impl Watchers {
    #[inline(always)]
    pub(in crate::engine) fn cover(&self, key: &[u8]) -> bool {
        !self.0.is_empty() && self.0.contains_key(key)
    }

    pub(in crate::engine) fn add(&mut self, db: Db, key: &[u8], watcher: Arc<dyn Watcher>) {
        self.0.entry(key.into()).or_default().push((db, watcher));
    }

    pub(in crate::engine) fn keys_in(&self, db: Db) -> impl Iterator<Item = &[u8]> {
        let watched = self.0.iter().filter(move |(_, all)| all.iter().any(|(of, _)| *of == db));
        watched.map(|(key, _)| &**key)
    }

    /// Calls the key's watchers, in the order they came.
    pub(in crate::engine) fn tell(&self, notice: &Notice<'_>) {
        let watching = self.0.get(notice.key).into_iter().flatten();
        watching
            .filter(|(db, _)| *db == notice.db)
            .for_each(|(_, watcher)| watcher.changed(notice));
    }
}

impl Shards {
    /// Undoes [`Tx::watch`](crate::engine::Tx::watch). The caller must hold no shard lock.
    pub(crate) fn unwatch(&self, db: Db, key: &[u8], watcher: &Arc<dyn Watcher>) {
        let watchers = &mut self.of(self.hasher.hash(key)).lock().watchers.0;
        if let Some(watching) = watchers.get_mut(key) {
            watching.retain(|(of, other)| *of != db || !Arc::ptr_eq(other, watcher));
            if watching.is_empty() {
                watchers.remove(key);
            }
        }
    }
}

/// The one observer, which hears nothing until it is switched on.
#[derive(Default)]
pub(crate) struct ObserverSlot {
    observer: OnceLock<Box<dyn Observer>>,
    is_on: AtomicBool,
}

impl ObserverSlot {
    /// Says whether the slot was free.
    pub(crate) fn install(&self, observer: Box<dyn Observer>) -> bool {
        self.observer.set(observer).is_ok()
    }

    #[cfg(feature = "server")]
    pub(crate) fn is_installed(&self) -> bool {
        self.observer.get().is_some()
    }

    pub(crate) fn switch(&self, on: bool) {
        self.is_on.store(on, Relaxed);
    }

    #[inline(always)]
    pub(in crate::engine) fn get(&self) -> Option<&dyn Observer> {
        if self.is_on.load(Relaxed) { self.observer.get().map(Box::as_ref) } else { None }
    }
}
