//! Which shards are held by a transaction of many commands, such as an `EXEC`.
//!
//! That can take long, so a task that wants such a shard waits here and leaves its thread to others.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use tokio::sync::Notify;

pub(in crate::engine) struct Reservations {
    /// For each shard, how often a reservation began or ended. It is odd during one.
    steps: Box<[AtomicU32]>,
    ended: Notify,
}

impl Reservations {
    pub(super) fn new(shards: usize) -> Self {
        Self { steps: (0..shards).map(|_| AtomicU32::new(0)).collect(), ended: Notify::new() }
    }

    /// Call it with these shards' locks held.
    pub(in crate::engine) fn begin(&self, shards: impl Iterator<Item = usize>) {
        shards.for_each(|shard| _ = self.steps[shard].fetch_add(1, SeqCst));
    }

    /// Call it with the locks still held, and the effects in the journal.
    pub(in crate::engine) fn end(&self, shards: impl Iterator<Item = usize>) {
        self.begin(shards);
        self.ended.notify_waiters();
    }

    pub(in crate::engine) fn covers(&self, shard: usize) -> bool {
        self.steps[shard].load(SeqCst) % 2 == 1
    }

    /// Resolves once the shard's present reservation, if it has one, has ended.
    pub(in crate::engine) async fn passed(&self, shard: usize) {
        let step = self.steps[shard].load(SeqCst);
        if step.is_multiple_of(2) {
            return;
        }
        loop {
            let ended = self.ended.notified();
            if self.steps[shard].load(SeqCst) != step {
                return;
            }
            ended.await;
        }
    }
}
