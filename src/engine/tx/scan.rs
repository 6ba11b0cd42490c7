//! Listing keys, in hash order, from memory and disk together.
//!
//! A cursor is the top of a hash, so it means the same whatever grows, shrinks or spills.

use std::ops::{ControlFlow, RangeInclusive};

use super::{Tx, TxError};
use crate::{
    keyspace::{KeyMap, Meta, State},
    value::Kind,
};

/// Hash bits that a cursor leaves out, so that it fits a JavaScript number.
const CURSOR_SHIFT: u32 = 24;
/// So many keys are listed under one hold of a shard's lock, and at most so many on a network thread.
const STEP_KEYS: usize = 2048;

#[derive(Clone, Copy)]
pub(crate) struct Listed<'a> {
    pub(crate) key: &'a [u8],
    pub(crate) kind: Kind,
    pub(crate) meta: Meta,
}

impl Tx<'_> {
    /// Lists about `count` keys from `cursor` on, and returns the next cursor: 0 at the end.
    /// A key that exists throughout a scan is listed exactly once.
    pub(crate) fn scan(
        &mut self,
        cursor: u64,
        count: usize,
        mut list: impl FnMut(Listed<'_>),
    ) -> Result<u64, TxError> {
        let Some(mut next) = cursor.checked_mul(1 << CURSOR_SHIFT) else { return Ok(0) };
        let (db, layout, mut seen) = (self.db, self.engine.shards.layout, 0);
        while seen < count {
            if seen > STEP_KEYS && count > 2 * STEP_KEYS && self.can_wait() {
                return Err(TxError::WouldBlock);
            }
            let shard = layout.shard(next);
            let keys = self.lock_patiently(shard)?.db_shards[db.index()].counts.keys;
            let hashes = layout.hashes(shard);
            let hashes_per_key = (hashes.end() - hashes.start()) / keys.max(1);
            let span = hashes_per_key.saturating_mul((count - seen).min(STEP_KEYS) as u64);
            let last = (next.saturating_add(span) | ((1 << CURSOR_SHIFT) - 1)).min(*hashes.end());
            if keys > 0 {
                seen += self.list_range(&(next..=last), &mut list)?;
            }
            next = last.wrapping_add(1);
            if next == 0 {
                break;
            }
        }
        self.pause();
        Ok(next >> CURSOR_SHIFT)
    }

    /// Lists all keys. A few in memory are listed as of one moment. More are [scanned](Self::scan)
    /// on another thread beside other commands, unless this is inside a transaction or a script.
    pub(crate) fn list_all(&mut self, list: impl FnMut(Listed<'_>)) -> Result<(), TxError> {
        if !self.may_block {
            self.let_reservations_end()?;
            self.exclusive()?;
        }
        self.scan(0, usize::MAX, list).map(drop)
    }

    /// Lists a range of the held shard and lets go of it. Returns how many keys it looked at.
    ///
    /// Memory is read first. A key that was not there is on disk, and stays there until deleted.
    fn list_range(
        &mut self,
        hashes: &RangeInclusive<u64>,
        list: &mut impl FnMut(Listed<'_>),
    ) -> Result<usize, TxError> {
        let (now, may_block) = (self.now(), !self.can_wait());
        let mut seen = 0;
        let mut offer = |listed: Listed<'_>| {
            seen += 1;
            if listed.meta.deadline.is_none_or(|deadline| deadline >= now) {
                list(listed);
            }
        };
        let db_shard = self.db_shard(0);
        let (id, on_disk_too) = (db_shard.id, db_shard.has_cold_keys());
        if on_disk_too && !may_block {
            return Err(TxError::WouldBlock);
        }
        let mut in_memory = KeyMap::default();
        db_shard.visit(hashes, |_, entry| {
            if on_disk_too {
                in_memory.insert(entry.key().into(), ());
            }
            if !entry.is(State::TOMBSTONE) {
                offer(Listed { key: entry.key(), kind: entry.kind(), meta: entry.meta() });
            }
        });
        self.pause();
        if let Some(storage) = self.engine.storage.as_ref().filter(|_| on_disk_too) {
            storage.records.scan(id, hashes, |record, _| {
                if !in_memory.contains_key(record.key) {
                    offer(Listed { key: record.key, kind: record.kind, meta: record.meta });
                }
                ControlFlow::Continue(())
            })?;
        }
        Ok(seen)
    }

    pub(crate) fn random_key(&mut self) -> Result<Option<Vec<u8>>, TxError> {
        /// Choosing among several evens out the gaps between hashes.
        const CANDIDATES: usize = 8;
        let (engine, mut chosen, mut seen) = (self.engine, None, 0);
        for mut cursor in [fastrand::u64(..) >> CURSOR_SHIFT, 0] {
            loop {
                cursor = self.scan(cursor, CANDIDATES, |listed| {
                    if engine.owns(listed.key) {
                        seen += 1;
                        if fastrand::usize(..seen) == 0 {
                            chosen = Some(listed.key.to_vec());
                        }
                    }
                })?;
                if cursor == 0 || seen >= CANDIDATES {
                    break;
                }
            }
            if seen >= CANDIDATES {
                break;
            }
        }
        Ok(chosen)
    }
}
