//! Tells the library's listeners of the values that a transaction removed, once it holds no lock.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use bytes::Bytes;

use super::{Tx, lookup::Place};
use crate::{
    engine::{Event, EventClass},
    keyspace::{Db, Entry},
    value::Value,
};

/// What [`Cache::on_removal`](crate::Cache::on_removal) tells of.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Removal {
    /// The whole key.
    pub key: Bytes,
    /// What it held. `None` for a collection.
    pub value: Option<Bytes>,
    /// Why that is gone.
    pub cause: RemovalCause,
}

/// Why a key lost its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RemovalCause {
    /// Its TTL or its time to idle ended.
    Expired,
    /// It was dropped to make room.
    Evicted,
    /// It was deleted or invalidated.
    Deleted,
    /// A write or a load gave it another.
    Replaced,
}

impl RemovalCause {
    #[inline(always)]
    pub(super) fn of_deletion(event: Event) -> Self {
        match event.class {
            EventClass::Expired => Self::Expired,
            EventClass::Evicted => Self::Evicted,
            _ => Self::Deleted,
        }
    }
}

pub(crate) struct Listener {
    pub(crate) db: Db,
    pub(crate) prefix: Bytes,
    pub(crate) call: Box<dyn Fn(Removal) + Send + Sync>,
}

#[derive(Default)]
pub(crate) struct Listeners {
    all: ArcSwap<Vec<Arc<Listener>>>,
    /// Cheaper to read than `all`.
    any: AtomicBool,
}

impl Listeners {
    pub(crate) fn add(&self, listener: Listener) {
        let listener = Arc::new(listener);
        self.all.rcu(|all| Vec::from_iter(all.iter().chain([&listener]).cloned()));
        self.any.store(true, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn any(&self) -> bool {
        self.any.load(Relaxed)
    }

    pub(crate) fn clear(&self) {
        self.all.store(Arc::default());
    }
}

pub(super) type PendingRemoval = (Arc<Listener>, Removal);

fn string_of(entry: &Entry) -> Option<Bytes> {
    match entry.object() {
        Some(Value::String(long)) => Some(long.shared().clone()),
        _ => entry.text().map(Bytes::copy_from_slice),
    }
}

impl Tx<'_> {
    /// Call before the value at `place`, if there is one, is taken away.
    #[inline(always)]
    pub(super) fn note_removal(&mut self, place: Place, cause: RemovalCause) {
        if self.engine.listeners.any() {
            self.keep_for_listeners(place, cause);
        }
    }

    #[cold]
    fn keep_for_listeners(&mut self, place: Place, cause: RemovalCause) {
        let Some(slot) = place.live() else { return };
        let entry = self.locks[place.lock].1.db_shards[self.db.index()].entry(slot);
        for listener in self.engine.listeners.all.load().iter() {
            if listener.db == self.db && entry.key().starts_with(&listener.prefix) {
                let key = Bytes::copy_from_slice(entry.key());
                self.removals
                    .push((listener.clone(), Removal { key, value: string_of(entry), cause }));
            }
        }
    }

    #[cold]
    pub(super) fn deliver_removals(&mut self) {
        for (listener, removal) in std::mem::take(&mut self.removals) {
            if catch_unwind(AssertUnwindSafe(|| (listener.call)(removal))).is_err() {
                tracing::error!("a removal listener panicked");
            }
        }
    }
}
