//! Notices of what a transaction did, for watchers and the observer. They go out before its locks do.

use std::sync::Arc;

use super::Tx;
use crate::{
    engine::{Event, EventClass, Notice, Watcher},
    keyspace::Db,
};

pub(in crate::engine) struct PendingNotice {
    shard: usize,
    db: Db,
    key: Box<[u8]>,
    event: Event,
    changed: bool,
    /// Empty, but for a change to a hash.
    patch: Box<[u8]>,
}

impl Tx<'_> {
    /// Has `watcher` told of every later change to a key of this command.
    pub(crate) fn watch(&mut self, key: &[u8], watcher: Arc<dyn Watcher>) {
        let (db, lock) = (self.db, self.lock_of(self.hash(key)));
        self.shard(lock).watchers.add(db, key, watcher);
    }

    /// Announces one more event for a key of this command, beside the one that came with a change.
    pub(crate) fn announce(&mut self, key: &[u8], event: Event) {
        let lock = self.lock_of(self.hash(key));
        self.note(lock, key, event, false);
    }

    /// Whether the notice of this event has the patch, which must then be written.
    #[inline(always)]
    pub(super) fn notes_patch(&self, event: Event) -> bool {
        event.class == EventClass::Hash && self.engine.observer.get().is_some()
    }

    #[inline(always)]
    pub(in crate::engine) fn note(&mut self, lock: usize, key: &[u8], event: Event, changed: bool) {
        let (shard, guard) = &self.locks[lock];
        if self.engine.observer.get().is_some() || (changed && guard.watchers.cover(key)) {
            let (shard, db, key) = (*shard, self.db, key.into());
            let patch =
                if self.notes_patch(event) { self.patch[..].into() } else { Box::default() };
            self.notices.push(PendingNotice { shard, db, key, event, changed, patch });
        }
    }

    #[cold]
    pub(in crate::engine) fn deliver_notices(&mut self) {
        for PendingNotice { shard, db, key, event, changed, patch } in
            std::mem::take(&mut self.notices)
        {
            let notice = Notice { db, key: &key, event, changed, client: self.origin.client() };
            if changed && let Ok(lock) = self.locks.find(shard) {
                self.locks[lock].1.watchers.tell(&notice);
            }
            if let Some(observer) = self.engine.observer.get().filter(|_| db != Db::SYSTEM) {
                observer.notice(&notice);
                if !patch.is_empty() {
                    observer.fields_changed(&notice, &patch);
                }
            }
        }
    }
}
