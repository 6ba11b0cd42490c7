//! The thread that keeps memory tidy: it expires keys that nobody asks for, evicts, and frees
//! values too large to free under a lock.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use crossbeam::channel::{self, Receiver, Sender};

use super::{Engine, Tx, TxError};
use crate::{
    base::Throttle,
    keyspace::{Db, DbShard, Entry},
    value::{Kind, Value},
};

const TICK: Duration = Duration::from_millis(100);
const TICKS_PER_TIDY: usize = 10;
/// Keys expired under one hold of a shard's lock.
const EXPIRY_STEP_KEYS: usize = 128;
/// A collection this large is freed by the maintenance thread.
const MIN_DEFERRED_BYTES: usize = 64 << 10;
/// When this many wait to be freed, the next is freed on the spot.
const MAX_DEFERRED: usize = 1024;

pub(super) struct Inbox(Sender<Box<dyn Send>>, Receiver<Box<dyn Send>>);

impl Inbox {
    pub(super) fn new() -> Self {
        let (sender, receiver) =
            channel::bounded(if cfg!(feature = "loom") { 1 } else { MAX_DEFERRED });
        Self(sender, receiver)
    }
}

impl Engine {
    #[inline]
    pub(super) fn discard(&self, entry: Entry) {
        let slow_to_free = |value: &Value| {
            value.kind() != Kind::String && value.heap_bytes() >= MIN_DEFERRED_BYTES
        };
        if entry.object().is_some_and(slow_to_free) {
            let _freed_here_if_full = self.maintenance.0.try_send(Box::new(entry));
        }
    }

    pub(super) fn discard_db_shards(&self, db_shards: Vec<DbShard>) {
        if !db_shards.is_empty() {
            let _freed_here_if_full = self.maintenance.0.try_send(Box::new(db_shards));
            self.storage.as_ref().inspect(|storage| storage.note_flush());
        }
    }

    pub(super) fn run_maintenance(&self) {
        for tick in 0.. {
            let next_tick = Instant::now() + TICK;
            self.tick(tick);
            loop {
                channel::select_biased! {
                    recv(self.stop.receiver) -> _ => return,
                    recv(self.maintenance.1) -> garbage => drop(garbage),
                    default(next_tick.saturating_duration_since(Instant::now())) => {},
                }
                if Instant::now() >= next_tick {
                    break;
                }
            }
        }
    }

    pub(super) fn tick(&self, tick: usize) {
        let now = self.now();
        self.seconds.store((now / 1000) as u32, Relaxed);
        let (started, mut throttle) = (Instant::now(), Throttle::new());
        // What is due on a replica mostly stays so, until its primary speaks.
        while self.expire_some(&mut throttle) && !self.is_following() && started.elapsed() < TICK {}
        self.update_hints();
        for shard in self.shards.iter().skip(tick % TICKS_PER_TIDY).step_by(TICKS_PER_TIDY) {
            shard.lock().db_shards.iter_mut().for_each(|db_shard| db_shard.tidy(now));
            throttle.yield_now();
        }
        self.enforce_quotas();
        match &self.storage {
            Some(storage) => {
                // For reads behind a very long one, or whose caller left before it began to wait.
                self.cold_reads.wake_another_reader();
                self.review_disk();
                self.spill(self.shards.len());
                let stuck = self.memory.is_over() && self.memory.totals.dirty_bytes() > 0;
                if stuck || self.memory.wants_checkpoint() {
                    storage.request_checkpoint();
                }
            }
            None => self.make_room(),
        }
    }

    /// Takes one step in every shard, and says whether more is due.
    fn expire_some(&self, throttle: &mut Throttle) -> bool {
        let mut more = false;
        for shard in 0..self.shards.len() {
            more |= self.run_blocking(Db::FIRST, |tx| expire_step(tx, shard)).unwrap_or(false);
            throttle.yield_now();
        }
        more
    }
}

fn expire_step(tx: &mut Tx<'_>, shard: usize) -> Result<bool, TxError> {
    let now = tx.now();
    let db_shards = tx.lock_only(shard)?.db_shards.iter_mut().enumerate();
    let due = db_shards.map(|(db, db_shard)| (Db(db as u16), db_shard.due(now, EXPIRY_STEP_KEYS)));
    let due: Vec<_> = due.filter(|(_, keys)| !keys.is_empty()).collect();
    for (db, keys) in &due {
        match tx.in_db(*db, |tx| keys.iter().try_for_each(|key| tx.expire_if_due(key))) {
            // A hash has more fields due. The other shards come first.
            Err(TxError::Wait) => return Ok(true),
            outcome => outcome?,
        }
    }
    Ok(due.iter().any(|(_, keys)| keys.len() >= EXPIRY_STEP_KEYS))
}
