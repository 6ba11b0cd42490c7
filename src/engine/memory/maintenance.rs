//! The thread that keeps memory tidy: it expires keys that nobody asks for, evicts, and frees
//! values too large to free under a lock.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use crossbeam::{
    channel,
    channel::{Receiver, Sender},
};

use super::Memory;
use crate::{
    base::Throttle,
    engine::{Engine, Tx, TxError},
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

pub(in crate::engine) struct Garbage(Sender<Box<dyn Send>>, Receiver<Box<dyn Send>>);

impl Garbage {
    pub(in crate::engine) fn new() -> Self {
        let (sender, receiver) =
            channel::bounded(if cfg!(feature = "loom") { 1 } else { MAX_DEFERRED });
        Self(sender, receiver)
    }
}

impl Memory {
    #[inline]
    pub(in crate::engine) fn discard(&self, entry: Entry) {
        let slow_to_free = |value: &Value| {
            value.kind() != Kind::String && value.heap_bytes() >= MIN_DEFERRED_BYTES
        };
        if entry.object().is_some_and(slow_to_free) || entry.holds_nodes() {
            let _freed_here_if_full = self.garbage.0.try_send(Box::new(entry));
        }
    }

    pub(in crate::engine) fn discard_db_shards(&self, db_shards: Vec<DbShard>) {
        let _freed_here_if_full = self.garbage.0.try_send(Box::new(db_shards));
    }
}

pub(in crate::engine) fn run(engine: &Engine) {
    for number in 0.. {
        let next_tick = Instant::now() + TICK;
        tick(engine, number);
        loop {
            channel::select_biased! {
                recv(engine.stop.receiver) -> _ => return,
                recv(engine.memory.garbage.1) -> garbage => drop(garbage),
                default(next_tick.saturating_duration_since(Instant::now())) => {},
            }
            if Instant::now() >= next_tick {
                break;
            }
        }
    }
}

pub(in crate::engine) fn tick(engine: &Engine, number: usize) {
    let now = engine.now();
    engine.seconds.store((now / 1000) as u32, Relaxed);
    let (started, mut throttle) = (Instant::now(), Throttle::new());
    // What is due on a replica mostly stays so, until its primary speaks.
    while expire_some(engine, &mut throttle)
        && !engine.keeps_owned_keys()
        && started.elapsed() < TICK
    {}
    engine.shards.update_hints();
    for shard in engine.shards.iter().skip(number % TICKS_PER_TIDY).step_by(TICKS_PER_TIDY) {
        shard.lock().db_shards.iter_mut().for_each(|db_shard| db_shard.tidy(now));
        throttle.yield_now();
    }
    engine.enforce_quotas();
    engine.memory.inputs.lock().tick();
    engine.memory.review();
    engine.update_budget();
    while engine.memory.defragmenter.is_running() && started.elapsed() < TICK {
        engine.memory.defragmenter.step(&engine.shards);
        throttle.yield_now();
    }
    match &engine.storage {
        Some(storage) => {
            // For reads behind a very long one, or whose caller left before it began to wait.
            engine.cold_reads.wake_another_reader();
            engine.review_disk();
            engine.spill(engine.shards.len());
            let stuck = engine.memory.is_over() && engine.memory.totals.dirty_bytes() > 0;
            if stuck || engine.memory.wants_checkpoint() {
                storage.request_checkpoint();
            }
        }
        None => engine.make_room(),
    }
}

/// Takes one step in every shard, and says whether more is due.
fn expire_some(engine: &Engine, throttle: &mut Throttle) -> bool {
    let mut more = false;
    for shard in 0..engine.shards.len() {
        more |= engine.run_blocking(Db::FIRST, |tx| expire_step(tx, shard)).unwrap_or(false);
        throttle.yield_now();
    }
    more
}

fn expire_step(tx: &mut Tx<'_>, shard: usize) -> Result<bool, TxError> {
    let now = tx.now();
    let db_shards = tx.lock_only(shard)?.db_shards.numbered_mut();
    let due = db_shards.map(|(db, db_shard)| (db, db_shard.due(now, EXPIRY_STEP_KEYS)));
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
