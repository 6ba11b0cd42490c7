//! How a transaction comes by its shards, or by the gate that gives it all of them.

use smallvec::SmallVec;

use super::{Scope, Tx, TxError};
use crate::{
    base::{Error, ErrorKind},
    engine::shards::shard::Shard,
    sync::lock_unless,
};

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

    #[inline]
    pub(super) fn lock_shards_of(&mut self, hashes: &[u64]) -> Result<(), TxError> {
        let layout = self.engine.shards.layout;
        let mut shards: SmallVec<[usize; 16]> = hashes.iter().map(|&it| layout.shard(it)).collect();
        shards.sort_unstable();
        shards.dedup();
        self.lock_shards(&shards)
    }

    #[inline(never)]
    fn lock_shards(&mut self, ascending: &[usize]) -> Result<(), TxError> {
        let (shards, may_block, mut has_waited) = (&self.engine.shards, self.may_block, false);
        let gate = &shards.gate;
        // The second try is for a gate that opened soon. If it has closed again, queue up.
        for _ in 0..2 {
            // An exclusive transaction locks in any order, so we must not wait for it while
            // holding what it may want next.
            let lock = |&shard: &usize| {
                let give_up =
                    || gate.is_closed() || (!may_block && shards.reservations.covers(shard));
                let waited = || lock_unless(&shards[shard], give_up).inspect(|_| has_waited = true);
                shards[shard].try_lock().or_else(waited).map(|guard| (shard, guard))
            };
            ascending.iter().map_while(lock).for_each(|held| self.locks.push(held));
            let busy = ascending.get(self.locks.len()).copied();
            if busy.is_none() && (ascending.is_empty() || !gate.is_closed()) {
                if has_waited {
                    self.forget_time();
                }
                return Ok(());
            }
            self.locks.clear();
            if !may_block && busy.is_some_and(|shard| shards.reservations.covers(shard)) {
                self.waits.reserved_shard = busy;
                return Err(TxError::Wait);
            }
            if !gate.opens_soon() {
                break;
            }
        }
        self.waits.gate = true;
        Err(TxError::Wait)
    }

    /// Holds the shards of these keys until the transaction finishes, so that it can
    /// [`nest`](Self::nest) commands on them while others go on with the other shards.
    pub(crate) fn reserve(&mut self, hashes: &[u64]) -> Result<(), TxError> {
        if self.scope == Scope::Command {
            self.commit();
            self.lock_shards_of(hashes)?;
            self.engine.shards.reservations.begin(self.locks.shards());
            self.scope = Scope::Reserved;
        }
        Ok(())
    }

    /// Lets others in again, once the effects are in the journal.
    #[inline(never)]
    pub(super) fn end_scope(&mut self) {
        match std::mem::replace(&mut self.scope, Scope::Command) {
            Scope::Command => {}
            Scope::Reserved => {
                self.engine.shards.reservations.end(self.locks.shards());
                self.locks.clear();
            }
            Scope::Exclusive => self.engine.shards.gate.open(),
        }
    }

    /// Makes the rest of the command atomic over every key, declared or not. Call it before
    /// changing anything, and look keys up afterwards.
    pub(crate) fn exclusive(&mut self) -> Result<(), TxError> {
        match self.scope {
            Scope::Command => debug_assert!(!self.changed),
            Scope::Reserved => return Err(beyond_reservation()),
            Scope::Exclusive => return Ok(()),
        }
        self.commit();
        let gate = &self.engine.shards.gate;
        if self.may_block {
            self.let_reservations_end()?;
        }
        gate.give_back(self.waits.pass.take());
        for _ in 0..2 {
            if gate.has_passes_out(&self.engine.clock) {
                self.waits.turn = true;
                return Err(TxError::Wait);
            }
            if gate.try_close() {
                self.scope = Scope::Exclusive;
                return Ok(());
            }
            if !gate.opens_soon() {
                break;
            }
        }
        self.waits.gate = true;
        Err(TxError::Wait)
    }

    /// For work that is about to close the gate and visit every shard. Everybody would wait at the
    /// gate while it waited for a long `EXEC`.
    pub(crate) fn let_reservations_end(&mut self) -> Result<(), TxError> {
        let (shards, may_block) = (&self.engine.shards, self.may_block);
        if self.scope == Scope::Command {
            self.commit();
            let mut reserved = (0..shards.len()).filter(|&shard| shards.reservations.covers(shard));
            self.waits.reserved_shard =
                reserved.find(|&shard| lock_unless(&shards[shard], || !may_block).is_none());
        }
        self.waits.reserved_shard.map_or(Ok(()), |_| Err(TxError::Wait))
    }

    /// For an exclusive transaction: lets a command on `key` that began before it finish.
    pub(crate) fn await_writers_of(&mut self, key: &[u8]) {
        self.lock_of(self.hash(key));
        self.release();
    }

    /// Moves on to holding just `shard`, and returns it.
    pub(in crate::engine) fn lock_only(&mut self, shard: usize) -> Result<&mut Shard, TxError> {
        self.pause();
        match self.scope {
            Scope::Command => self.lock_shard(shard)?,
            Scope::Reserved => return Err(beyond_reservation()),
            Scope::Exclusive => self.locks.push((shard, self.engine.shards[shard].lock())),
        }
        Ok(&mut self.locks[0].1)
    }

    /// [`lock_only`](Self::lock_only) for long work, which would never end if each script made it
    /// start again. A thread that may block waits for the gate instead.
    pub(super) fn lock_patiently(&mut self, shard: usize) -> Result<&mut Shard, TxError> {
        let gate = &self.engine.shards.gate;
        loop {
            let outcome = self.lock_only(shard).map(drop);
            gate.give_back(self.waits.pass.take());
            match outcome {
                Err(TxError::Wait) if self.may_block && !gate.is_sealed() => {
                    self.waits.pass = gate.block_until_passed();
                }
                outcome => return outcome.map(|()| self.shard(0)),
            }
        }
    }

    /// The place in `locks` of the shard of `hash`, valid until another shard is locked.
    #[inline(always)]
    pub(in crate::engine) fn lock_of(&mut self, hash: u64) -> usize {
        let shard = self.engine.shards.layout.shard(hash);
        self.locks.find(shard).unwrap_or_else(|place| self.lock_undeclared(shard, place))
    }

    #[inline(never)]
    fn lock_undeclared(&mut self, shard: usize, place: usize) -> usize {
        assert!(
            self.scope == Scope::Exclusive,
            "a command used a key that its row does not declare"
        );
        self.locks.insert(place, (shard, self.engine.shards[shard].lock()));
        place
    }

    /// Becomes exclusive, and waits for the transactions that had already begun.
    pub(crate) fn quiesce(&mut self) -> Result<(), TxError> {
        self.exclusive()?;
        (0..self.engine().shards.len()).try_for_each(|shard| self.lock_only(shard).map(drop))
    }
}

#[cold]
fn beyond_reservation() -> TxError {
    Error::new(ErrorKind::Refused, "the command needs more than the keys that it declares").into()
}
