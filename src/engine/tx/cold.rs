//! A key that is not in memory: the filter, a null entry or a load in flight answers for the
//! store whenever one of them can.

use super::{
    Tx, TxError,
    lookup::{Place, Purpose},
};
use crate::{
    engine::{Counter, storage::cold_reads::ColdRead},
    flight::{Loader, Outcome},
    keyspace::Slot,
};

impl Tx<'_> {
    /// Whether the command can still be sent away to wait.
    pub(in crate::engine) fn can_wait(&self) -> bool {
        !(self.changed || self.nested || self.may_block)
    }

    /// Brings the key into memory if the store has it.
    #[inline]
    pub(in crate::engine) fn find_on_disk(
        &mut self,
        key: &[u8],
        place: Place,
        purpose: Purpose,
    ) -> Result<Option<Slot>, TxError> {
        if self.db_shard(place.lock).may_be_stored(place.hash) {
            return self.ask_store(key, place, purpose);
        }
        if self.engine.is_durable() {
            self.count_store_answer(place, purpose, Counter::FilterRejects);
        }
        Ok(None)
    }

    #[cold]
    fn ask_store(
        &mut self,
        key: &[u8],
        place: Place,
        purpose: Purpose,
    ) -> Result<Option<Slot>, TxError> {
        let (now, can_wait) = (self.now(), self.can_wait());
        let db_shard = self.db_shard(place.lock);
        let flight = db_shard.flights.get(key).cloned();
        match flight.as_ref().map(|flight| (flight.loader, flight.outcome())) {
            Some((Loader::Store, None)) if can_wait => {
                self.count(place, Counter::CoalescedWaits);
                self.waits.flights.extend(flight);
                return Err(TxError::Wait);
            }
            Some((Loader::Store, Some(Outcome::Failed(error)))) => return Err(error.into()),
            // Any other load only began because the store did not have the key.
            Some(
                (Loader::Store, Some(Outcome::Absent)) | (Loader::Source | Loader::Lease { .. }, _),
            ) => {
                return Ok(None);
            }
            _ => {}
        }
        if db_shard.nulls().get(key).is_some_and(|null| null.until >= now) {
            self.count_store_answer(place, purpose, Counter::NullHits);
            return Ok(None);
        }
        let id = db_shard.id;
        if can_wait {
            let (flight, guard) = db_shard.flights.start(key, Loader::Store);
            let read = ColdRead { db_id: id, hash: place.hash, key: key.into(), guard };
            if self.engine.cold_reads.offer(read) {
                self.waits.flights.push(flight);
                return Err(TxError::Wait);
            }
        }
        // The command cannot start again, or the readers' queue is full.
        let engine = self.engine;
        self.db_shard(place.lock).flights.void(key);
        let found = engine.read_stored(id, place.hash, key)?;
        Ok(engine.keep_stored(self.shard(place.lock), id, (place.hash, key), found))
    }
}
