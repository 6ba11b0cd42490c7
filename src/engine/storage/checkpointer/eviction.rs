//! Drops keys at the bound on stored bytes.
//!
//! A shard is a fair sample of all keys, so it is enough to rank a few shards' worth and drop the
//! least useful of those.

use std::{ops::ControlFlow, time::Instant};

use super::{Checkpointer, POLL, expiry::SWEEP_REST_FACTOR};
use crate::{
    base::Error,
    keyspace::{Db, Entry, Meta, State, Victims},
    store::{DbShardId, Lsn},
};

/// Eviction goes below the bound by one part in this many, so that it is not needed again at once.
const HEADROOM_SHARE: u64 = 16;
/// The sample holds this many times the bytes to be dropped, and a number of keys in this range.
const SAMPLE_FACTOR: u64 = 4;
const MIN_SAMPLE_KEYS: usize = 4096;
const MAX_SAMPLE_KEYS: usize = 128 * 1024;
/// The sample takes the memory of a checkpoint's batch, at about this much a key.
const BYTES_PER_CANDIDATE: usize = 192;
const MAX_TIMELINE_POINTS: usize = 4096;

/// The least is dropped first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Worth {
    /// By deadline.
    Expiring(u64),
    /// Not used lately. By where history stood when it was last written, or read in memory.
    Idle(Lsn),
    /// By recent uses, and then likewise.
    InUse(u8, Lsn),
}

/// Where history stood in some past seconds, since stored records know only the one and entries
/// only the other.
#[derive(Default)]
pub(super) struct Timeline(Vec<(u32, Lsn)>);

impl Timeline {
    pub(super) fn note(&mut self, seconds: u32, lsn: Lsn) {
        if self.0.last().is_none_or(|last| last.0 != seconds && last.1 != lsn) {
            if self.0.len() == MAX_TIMELINE_POINTS {
                self.0 = self.0.iter().copied().step_by(2).collect();
            }
            self.0.push((seconds, lsn));
        }
    }

    fn at(&self, seconds: u32) -> Lsn {
        let passed = &self.0[..self.0.partition_point(|point| point.0 <= seconds)];
        passed.last().map_or(0, |point| point.1)
    }
}

struct Candidate {
    worth: Worth,
    id: DbShardId,
    hash: u64,
    stub: Entry,
    bytes: u64,
}

impl Checkpointer<'_> {
    pub(super) fn evict_to_fit(&mut self) -> Result<(), Error> {
        let (bound, started) = (self.plan().bound, Instant::now());
        let mut kept = self.storage.status.lock().progress.kept_bytes();
        if kept < bound {
            self.storage.status.lock().progress.nothing_to_evict = false;
            return Ok(());
        }
        if started < self.next_eviction {
            return Ok(());
        }
        // A replica leaves its owned keys to its primary.
        let is_primary = !self.engine.keeps_owned_keys();
        let victims = if is_primary {
            self.engine.limits().eviction.victims()
        } else {
            crate::keyspace::Victims::Copies
        };
        let target = bound - bound / HEADROOM_SHARE;
        while kept > target && !self.engine.stop.is_signalled() {
            let freed = self.evict(victims, kept - target)?;
            if freed == 0 {
                self.next_eviction = Instant::now() + POLL + started.elapsed() * SWEEP_REST_FACTOR;
                break;
            }
            kept = kept.saturating_sub(freed);
            self.storage.status.lock().progress.evicted_bytes += freed;
        }
        self.storage.status.lock().progress.nothing_to_evict = kept >= bound;
        self.engine.review_disk();
        self.engine.memory.freed.notify_waiters();
        Ok(())
    }

    /// Drops up to about `wanted` bytes of one sample, and returns how many it did.
    fn evict(&mut self, victims: Victims, wanted: u64) -> Result<u64, Error> {
        let (shards, mut sample, mut sampled_bytes) = (self.engine.shards.len(), Vec::new(), 0);
        let max_keys = self.memory.batch_bytes() as usize / BYTES_PER_CANDIDATE;
        let max_keys = max_keys.clamp(MIN_SAMPLE_KEYS, MAX_SAMPLE_KEYS);
        for _ in 0..shards {
            self.eviction_shard = (self.eviction_shard + 1) % shards;
            let shard = self.engine.shards[self.eviction_shard].lock();
            let databases: Vec<_> = shard.db_shards.iter().map(|db_shard| db_shard.id).collect();
            drop(shard);
            for db_id in databases {
                let found = self.candidates(
                    DbShardId { db_id, shard: self.eviction_shard },
                    victims,
                    max_keys,
                );
                let found = self.tolerate_damage(found)?.unwrap_or_default();
                sampled_bytes += found.iter().map(|candidate| candidate.bytes).sum::<u64>();
                sample.extend(found);
            }
            let enough = sampled_bytes / SAMPLE_FACTOR >= wanted && sample.len() >= MIN_SAMPLE_KEYS;
            if enough || sample.len() >= max_keys {
                break;
            }
        }
        sample.sort_unstable_by_key(|candidate| candidate.worth);
        let mut left = wanted.min(sampled_bytes.div_ceil(SAMPLE_FACTOR));
        sample.retain(|candidate| {
            let chosen = left > 0;
            left = left.saturating_sub(candidate.bytes);
            chosen
        });
        let mut freed = 0;
        for Candidate { id, hash, stub, bytes, .. } in sample {
            let key = Box::<[u8]>::from(stub.key());
            let dropped =
                self.on_stored_key(id, (hash, stub), |tx| Ok(tx.evict_if(hash, &key, victims)))?;
            freed += if dropped == Some(true) { bytes } else { 0 };
        }
        Ok(freed)
    }

    fn candidates(
        &self,
        id: DbShardId,
        victims: Victims,
        max_keys: usize,
    ) -> Result<Vec<Candidate>, Error> {
        let mut found = Vec::new();
        let shard = self.engine.shards[id.shard].lock();
        // A copy has a deadline too.
        let db = shard.db_named(id.db_id).filter(|&db| db != Db::SYSTEM);
        let counts = db.map(|db| shard.db_shards[db.index()].counts);
        drop(shard);
        let Some(counts) = counts.filter(|counts| victims == Victims::Any || counts.expiring > 0)
        else {
            return Ok(found);
        };
        // Of a shard with more keys than a sample holds, any stretch of hashes will do.
        let (first, last) = self.engine.shards.layout.hashes(id.shard).into_inner();
        let eligible = if victims == Victims::Any { counts.keys } else { counts.expiring };
        let stretches = eligible.div_ceil(max_keys as u64).max(1);
        let span = (last - first) / stretches;
        let first = first + span * fastrand::u64(..stretches);
        self.storage.records.scan_keys(id.db_id, &(first..=first + span), |record| {
            if victims.include_meta(record.meta) {
                let worth = match record.meta {
                    Meta { deadline: Some(at), .. } if victims == Victims::SoonestExpiring => {
                        Worth::Expiring(at)
                    }
                    _ => Worth::Idle(record.stamp),
                };
                let (hash, stub) = (record.hash, record.stub().entry);
                let bytes = record.stored_bytes() + self.heads.bytes_of(id.db_id, record.key);
                found.push(Candidate { worth, id, hash, stub, bytes });
            }
            ControlFlow::Continue(())
        })?;
        let now = self.engine.seconds();
        self.with_db_shard(id, |db_shard| {
            found.retain_mut(|candidate| {
                let Some(slot) = db_shard.find(candidate.hash, candidate.stub.key()) else {
                    // If it has only just left memory, it may be in constant use.
                    if let Worth::Idle(stamp) = &mut candidate.worth
                        && db_shard.take_reprieve(candidate.hash)
                    {
                        *stamp = Lsn::MAX;
                    }
                    return true;
                };
                let entry = db_shard.entry(slot);
                if let Worth::Idle(stamp) = candidate.worth {
                    let used = self.timeline.at(now.saturating_sub(entry.idle_seconds(now)));
                    let latest = if entry.is(State::DIRTY) { Lsn::MAX } else { stamp.max(used) };
                    candidate.worth = match entry.uses() {
                        0 => Worth::Idle(latest),
                        uses => Worth::InUse(uses, latest),
                    };
                }
                victims.include(entry)
            });
        });
        Ok(found)
    }
}
