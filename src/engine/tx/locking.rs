//! How a transaction comes by its shards, or by the gate that gives it all of them.

use super::{Tx, TxError};
use crate::{engine::shards::shard::Shard, sync::lock_unless};

impl Tx<'_> {
    /// Locks one shard of an ordinary transaction.
    #[inline(always)]
    pub(in crate::engine) fn lock_shard(&mut self, shard: usize) -> Result<(), TxError> {
        let guard = self.engine.shards[shard].try_lock();
        match guard {
            Some(guard) if !self.engine.shards.gate.is_closed() => {
                self.locks.push((shard, guard));
                Ok(())
            }
            guard => {
                drop(guard);
                self.lock_shards(&[shard])
            }
        }
    }

    #[inline(never)]
    pub(super) fn lock_shards(&mut self, ascending: &[usize]) -> Result<(), TxError> {
        let (gate, mut has_waited) = (&self.engine.shards.gate, false);
        // The second try is for a gate that opened soon. If it has closed again, queue up.
        for _ in 0..2 {
            // An exclusive transaction locks in any order, so we must not wait for it while
            // holding what it may want next.
            let lock = |&shard: &usize| {
                let (mutex, give_up) = (&self.engine.shards[shard], || gate.is_closed());
                let waited = || lock_unless(mutex, give_up).inspect(|_| has_waited = true);
                mutex.try_lock().or_else(waited).map(|guard| (shard, guard))
            };
            ascending.iter().map_while(lock).for_each(|held| self.locks.push(held));
            if self.locks.len() == ascending.len() && (ascending.is_empty() || !gate.is_closed()) {
                if has_waited {
                    self.forget_time();
                }
                return Ok(());
            }
            self.locks.clear();
            if !gate.opens_soon() {
                break;
            }
        }
        self.waits.gate = true;
        Err(TxError::Wait)
    }

    /// Makes the rest of the command atomic over every key, declared or not. Call it before
    /// changing anything, and look keys up afterwards.
    pub(crate) fn exclusive(&mut self) -> Result<(), TxError> {
        if self.exclusive {
            return Ok(());
        }
        debug_assert!(!self.changed);
        self.commit();
        let gate = &self.engine.shards.gate;
        gate.give_back(self.waits.pass.take());
        for _ in 0..2 {
            if gate.has_passes_out(&self.engine.clock) {
                self.waits.turn = true;
                return Err(TxError::Wait);
            }
            self.exclusive = gate.try_close();
            if self.exclusive {
                return Ok(());
            }
            if !gate.opens_soon() {
                break;
            }
        }
        self.waits.gate = true;
        Err(TxError::Wait)
    }

    /// For an exclusive transaction: lets a command on `key` that began before it finish.
    pub(crate) fn await_writers_of(&mut self, key: &[u8]) {
        self.lock_of(self.hash(key));
        self.release();
    }

    /// Moves on to holding just `shard`, and returns it.
    pub(in crate::engine) fn lock_only(&mut self, shard: usize) -> Result<&mut Shard, TxError> {
        self.pause();
        if self.exclusive {
            self.locks.push((shard, self.engine.shards[shard].lock()));
        } else {
            self.lock_shard(shard)?;
        }
        Ok(&mut self.locks[0].1)
    }

    /// The place in `locks` of the shard of `hash`, valid until another shard is locked.
    #[inline(always)]
    pub(in crate::engine) fn lock_of(&mut self, hash: u64) -> usize {
        let shard = self.engine.shards.layout.shard(hash);
        self.locks.find(shard).unwrap_or_else(|place| self.lock_undeclared(shard, place))
    }

    #[inline(never)]
    fn lock_undeclared(&mut self, shard: usize, place: usize) -> usize {
        assert!(self.exclusive, "a command used a key that its row does not declare");
        self.locks.insert(place, (shard, self.engine.shards[shard].lock()));
        place
    }

    /// Becomes exclusive, and waits for the transactions that had already begun.
    pub(crate) fn quiesce(&mut self) -> Result<(), TxError> {
        self.exclusive()?;
        (0..self.engine().shards.len()).try_for_each(|shard| self.lock_only(shard).map(drop))
    }
}
