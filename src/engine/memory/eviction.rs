//! Makes room: by spilling entries that the store has, or by dropping keys where the policy allows.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use smallvec::SmallVec;

use crate::{
    base::{Error, ErrorKind, own_runtime},
    engine::{
        Counter, Engine, Origin, Tx, TxError, Waits,
        shards::db_shards::DbShards,
        storage::{Admission, Storage},
    },
    keyspace::{Db, DbShard, Entry, Slot, Victims},
    value::Kind,
};

/// Shards that a command or a reader tries in vain before leaving the rest to the maintenance thread.
const INLINE_ATTEMPTS: usize = 4;
/// A writer tries more, since the shards that the checkpointer is about to reach have nothing to give.
const WRITER_ATTEMPTS: usize = 16;
/// Odd, so that it visits every shard, and large, so that neighbours are not tried in a row.
const SHARD_STRIDE: usize = 97;
/// While much is unsaved, writers do not push out a key with more uses than this.
const MAX_USES_SPILLED_FOR_WRITERS: u8 = 1;
/// So many entries leave under one lock, while they are a small share of their database shard.
const BATCH: usize = 8;
const BATCH_SHARE: u64 = 64;
const ROOM_POLL: Duration = Duration::from_millis(20);
/// A collection this large a share of the budget stays for as long as it is in use.
const HUGE_SHARE: u64 = 8;
const MIN_HUGE_BYTES: u64 = 1 << 20;
const IN_USE_SECONDS: u32 = 5;

/// The engine as far as making room goes. Call it with no shard locked, unless a method says otherwise.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Evictor<'e>(pub(in crate::engine) &'e Engine);

impl Evictor<'_> {
    /// Before a command that may add data.
    #[cold]
    pub(in crate::engine) fn make_room_for_write(
        self,
        origin: Origin,
        waits: &mut Waits,
    ) -> Result<(), TxError> {
        match &self.0.storage {
            Some(storage) => self.make_room_beside(storage, origin, waits),
            None if self.drop_to_fit(waits)? || !self.is_bounded() => Ok(()),
            None => {
                let message = "command not allowed when used memory > 'maxmemory'.";
                Err(Error::new(ErrorKind::Full, message).into())
            }
        }
    }

    fn make_room_beside(
        self,
        storage: &Storage,
        origin: Origin,
        waits: &mut Waits,
    ) -> Result<(), TxError> {
        let memory = &self.0.memory;
        let mut must_wait = match storage.admission() {
            Admission::RefuseGrowth(error) | Admission::RefuseAll(error) => {
                return Err(error.into());
            }
            admission => matches!(admission, Admission::Wait),
        };
        // Spilling for a writer that is far ahead would only empty memory of the keys in use.
        let is_far_ahead = memory.is_unsaved_over(memory.budget() / 4 * 3);
        if !is_far_ahead {
            self.spill(WRITER_ATTEMPTS);
        }
        if memory.is_over() && memory.is_much_unsaved() {
            // An import or a primary's stream can be held up, and must arrive whole.
            must_wait |= origin.is_replay() || !self.drop_to_fit(waits)?;
            storage.request_checkpoint();
        } else if must_wait || memory.wants_checkpoint() {
            storage.request_checkpoint();
        }
        waits.room |= must_wait;
        if must_wait { Err(TxError::Wait) } else { Ok(()) }
    }

    /// After something was loaded.
    pub(in crate::engine) fn make_room(self) {
        if self.0.storage.is_some() {
            self.spill_loaded();
        } else if self.0.memory.is_over() {
            let _left_to_the_next_write = self.drop_to_fit(&mut Waits::default());
        }
    }

    pub(in crate::engine) fn spill_loaded(self) {
        self.spill_up_to(u8::MAX, if self.0.is_durable() { INLINE_ATTEMPTS } else { 0 });
    }

    pub(in crate::engine) async fn wait_for_room(self) {
        // The disk works in real time, and the caller's runtime may be paused, or absent.
        let waiting = {
            let _real_time = own_runtime().enter();
            tokio::time::timeout(ROOM_POLL, self.0.memory.freed.notified())
        };
        let _polled_again_anyway = waiting.await;
    }

    pub(in crate::engine) fn block_for_room(self) {
        std::thread::sleep(ROOM_POLL);
    }

    /// Every shard in turn, for ever. Each caller has its own order, and so misses none.
    fn shards(self) -> impl Iterator<Item = usize> {
        let count = self.0.shards.len();
        let first = self.0.memory.next_shard.fetch_add(SHARD_STRIDE, Relaxed) % count;
        std::iter::successors(Some(first), move |shard| Some((shard + SHARD_STRIDE) % count))
    }

    /// Takes saved entries out of memory until it fits, or `attempts` shards in a row had none.
    pub(in crate::engine) fn spill(self, attempts: usize) {
        let for_writers = self.0.memory.is_much_unsaved();
        self.spill_up_to(
            if for_writers { MAX_USES_SPILLED_FOR_WRITERS } else { u8::MAX },
            attempts,
        );
    }

    fn spill_up_to(self, max_uses: u8, attempts: usize) {
        let Self(engine @ Engine { memory, .. }) = self;
        if !memory.is_over() {
            return;
        }
        let huge_bytes = (memory.budget() / HUGE_SHARE).max(MIN_HUGE_BYTES) as usize;
        let seconds = engine.seconds();
        let may_leave = |entry: &Entry| match entry.kind() {
            Kind::String => true,
            _ if engine.has_many_nodes() && entry.holds_nodes() => false,
            _ => entry.footprint() < huge_bytes || entry.idle_seconds(seconds) > IN_USE_SECONDS,
        };
        let victim = |db_shard: &mut DbShard| db_shard.victim_to_spill(max_uses, may_leave);
        let mut failures = 0;
        for shard in self.shards() {
            if !memory.is_over() || failures == attempts {
                return;
            }
            if engine.shed_nodes(BATCH) {
                continue;
            }
            let mut spilled = SmallVec::<[Entry; BATCH]>::new();
            // A shard that is busy may be so for long, and any other will do.
            if let Some(mut shard) = engine.shards[shard].try_lock()
                && let Some((db, hash, slot)) =
                    choose(&mut shard.db_shards, |_, db_shard| victim(db_shard))
            {
                let db_shard = &mut shard.db_shards[db.index()];
                let kept_bytes = db_shard.bytes() - db_shard.bytes() / BATCH_SHARE;
                spilled.push(db_shard.evict(hash, slot));
                while spilled.len() < BATCH
                    && db_shard.bytes() > kept_bytes
                    && memory.is_over()
                    && let Some((hash, slot)) = victim(db_shard)
                {
                    spilled.push(db_shard.evict(hash, slot));
                }
                spilled.iter().for_each(|_| shard.counters.add(Counter::Spilled));
            }
            failures = if spilled.is_empty() { failures + 1 } else { 0 };
            let bytes = spilled.iter().map(Entry::footprint).sum();
            spilled.into_iter().for_each(|entry| memory.discard(entry));
            engine.after_eviction(bytes);
        }
    }

    /// As in Redis, a cache without a stated bound keeps all that it owns. So does a replica, whose
    /// primary evicts for it.
    #[inline]
    fn is_bounded(self) -> bool {
        self.0.memory.is_bounded.load(Relaxed) && !self.0.keeps_owned_keys()
    }

    #[inline]
    fn victims(self) -> Victims {
        if self.is_bounded() { self.0.limits().eviction.victims() } else { Victims::Copies }
    }

    /// Drops keys until memory fits, and says whether there were enough.
    fn drop_to_fit(self, waits: &mut Waits) -> Result<bool, TxError> {
        let Self(engine @ Engine { memory, shards, .. }) = self;
        let victims = self.victims();
        // With a store, a copy is worth a wait: dropping it costs its source a query.
        if engine.is_durable() && victims == Victims::Copies {
            return Ok(false);
        }
        let is_last_resort = self.is_bounded() && !engine.is_durable();
        let attempts = if is_last_resort { shards.len() } else { WRITER_ATTEMPTS };
        let (mut failures, mut skipped) = (0, 0);
        for shard in self.shards() {
            if !memory.is_over() {
                break;
            } else if failures == attempts {
                return Ok(false);
            } else if skipped < shards.len() && shards.reservations.covers(shard) {
                skipped += 1;
                continue;
            }
            let mut tx = Tx::new(engine, Db::FIRST, waits);
            let droppable = |db, db_shard: &mut DbShard| {
                db_shard.victim_to_drop(victims).filter(|_| db != Db::SYSTEM)
            };
            let victim = choose(&mut tx.lock_only(shard)?.db_shards, droppable);
            let bytes =
                victim.map(|(db, hash, slot)| tx.in_db(db, |tx| tx.evict_or_spill(hash, slot)));
            drop(tx);
            failures = if bytes.is_none() { failures + 1 } else { 0 };
            engine.after_eviction(bytes.unwrap_or(0));
        }
        Ok(true)
    }

    /// In a full cache with no store, each new key takes the place of one in its own shard, whose
    /// lock the writer holds anyway. This says which, unless the others should give way first.
    #[inline]
    pub(in crate::engine) fn victim_in_place(self, db_shard: &mut DbShard) -> Option<(u64, Slot)> {
        let fair_share = self.0.memory.totals.entries() >> self.0.shards.layout.shard_bits;
        (db_shard.resident() > fair_share - fair_share / 8)
            .then(|| db_shard.victim_to_drop(self.victims()))?
    }
}

/// A victim from one of a shard's database shards, each as likely as it has entries.
fn choose(
    db_shards: &mut DbShards,
    victim: impl Fn(Db, &mut DbShard) -> Option<(u64, Slot)>,
) -> Option<(Db, u64, Slot)> {
    let mut ticket = fastrand::u64(0..=db_shards.iter().map(DbShard::resident).sum::<u64>());
    let first = db_shards.iter().position(|db_shard| {
        ticket = ticket.saturating_sub(db_shard.resident());
        ticket == 0 && db_shard.resident() > 0
    })?;
    [(first, usize::MAX), (0, first)].into_iter().find_map(|(skipped, taken)| {
        let mut stretch = db_shards.numbered_mut().skip(skipped).take(taken);
        stretch.find_map(|(db, db_shard)| victim(db, db_shard).map(|(hash, slot)| (db, hash, slot)))
    })
}
