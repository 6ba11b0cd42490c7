//! Where each slot is served, as clients are told.
//!
//! A connection holds the routing while it runs a batch of commands, and never while it waits. So
//! once nobody holds a replaced routing, every command that it admitted has finished.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::{self, watch};

use super::map::{Id, Map, Node};
use crate::base::slots::{HashSlot, SlotSet};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Standing {
    Primary,
    /// The shard's primary in an earlier run, which waits to learn whether it still is.
    Restarted,
    Replica {
        /// Its data is its shard's, and its map no older than its primary's.
        is_readable: bool,
    },
    /// Not in the map.
    #[default]
    Outside,
}

#[derive(Clone, Default)]
pub(crate) struct Routing {
    pub(crate) map: Arc<Map>,
    pub(crate) standing: Standing,
    /// Those of this node's shard.
    pub(crate) slots: SlotSet,
    /// Slots whose commands wait for a change of owner, and since when.
    pub(crate) frozen: Option<(SlotSet, Instant)>,
}

impl Routing {
    /// The primary that has the slot.
    pub(crate) fn owner(&self, slot: HashSlot) -> Option<&Node> {
        let shard = self.map.shards.values().find(|shard| shard.slots.contains(slot))?;
        self.map.nodes.get(&shard.primary)
    }
}

pub(crate) struct Router {
    current: ArcSwap<Routing>,
    replaced: Mutex<Vec<Weak<Routing>>>,
    changed: watch::Sender<()>,
    freezing: sync::Mutex<()>,
}

/// Dropping it lets the held commands go on.
pub(super) struct Freeze<'a> {
    router: &'a Router,
    _one_at_a_time: sync::MutexGuard<'a, ()>,
}

impl Router {
    pub(super) fn new() -> Self {
        let (current, replaced, changed, freezing) = Default::default();
        Self { current, replaced, changed, freezing }
    }

    /// Do not hold it across a wait.
    #[inline]
    pub(crate) fn current(&self) -> Arc<Routing> {
        self.current.load_full()
    }

    /// Resolves once the routing satisfies `wanted`.
    pub(crate) async fn until(&self, wanted: impl Fn(&Routing) -> bool) {
        let mut changes = self.changed.subscribe();
        let _the_sender_is_ours = changes.wait_for(|()| wanted(&self.current.load())).await;
    }

    fn update(&self, change: impl FnOnce(&mut Routing)) {
        let mut replaced = self.replaced.lock();
        let mut next = Routing::clone(&self.current.load());
        change(&mut next);
        replaced.retain(|old| old.strong_count() > 0);
        replaced.push(Arc::downgrade(&self.current.swap(next.into())));
        drop(replaced);
        self.changed.send_replace(());
    }

    pub(super) fn install(&self, map: &Arc<Map>, node: &Id, standing: Standing) {
        let slots = map.shard_of(node).map(|(_, shard)| shard.slots.clone()).unwrap_or_default();
        self.update(|routing| {
            (routing.map, routing.standing, routing.slots) = (map.clone(), standing, slots)
        });
    }

    /// Resolves when all commands that an earlier routing admitted have finished.
    pub(super) async fn drain(&self) {
        while self.replaced.lock().iter().any(|old| old.strong_count() > 0) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Resolves when no command runs on these slots, and none will until the result is dropped.
    pub(super) async fn freeze(&self, slots: &SlotSet) -> Freeze<'_> {
        let freeze = Freeze { router: self, _one_at_a_time: self.freezing.lock().await };
        self.update(|routing| routing.frozen = Some((slots.clone(), Instant::now())));
        self.drain().await;
        freeze
    }
}

impl Drop for Freeze<'_> {
    fn drop(&mut self) {
        self.router.update(|routing| routing.frozen = None);
    }
}
