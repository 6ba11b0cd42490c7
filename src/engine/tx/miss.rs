//! A key that is not in memory: the filter, a null entry or a load in flight answers for the
//! store whenever one of them can.

use super::{
    Tx, TxError,
    lookup::{Place, Purpose},
};
use crate::{
    engine::{Counter, cold::ColdRead},
    flight::{Origin, Outcome},
    keyspace::Slot,
};

impl Tx<'_> {
    /// Whether the command can still be sent away to wait.
    pub(super) fn can_wait(&self) -> bool {
        !(self.changed || self.nested || self.may_block)
    }

    /// Brings the key into memory if the store has it.
    #[inline]
    pub(super) fn find_on_disk(
        &mut self,
        key: &[u8],
        place: Place,
        purpose: Purpose,
    ) -> Result<Option<Slot>, TxError> {
        if self.space(place.lock).may_be_stored(place.hash) {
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
        let space = self.space(place.lock);
        let flight = space.flights.get(key).cloned();
        match flight.as_ref().map(|flight| (flight.origin, flight.outcome())) {
            Some((Origin::Store, None)) if can_wait => {
                self.count(place, Counter::CoalescedWaits);
                self.waits.flights.extend(flight);
                return Err(TxError::Wait);
            }
            Some((Origin::Store, Some(Outcome::Failed(error)))) => return Err(error.into()),
            // Any other load only began because the store did not have the key.
            Some(
                (Origin::Store, Some(Outcome::Absent)) | (Origin::Source | Origin::Lease { .. }, _),
            ) => {
                return Ok(None);
            }
            _ => {}
        }
        if space.nulls().get(key).is_some_and(|null| null.until >= now) {
            self.count_store_answer(place, purpose, Counter::NullHits);
            return Ok(None);
        }
        let id = space.id;
        if can_wait {
            let (flight, pilot) = space.flights.start(key, Origin::Store);
            let read = ColdRead { space: id, hash: place.hash, key: key.into(), pilot };
            if self.engine.cold_reads.offer(read) {
                self.waits.flights.push(flight);
                return Err(TxError::Wait);
            }
        }
        // The command cannot start again, or the readers' queue is full.
        let engine = self.engine;
        self.space(place.lock).flights.void(key);
        let found = engine.read_stored(id, place.hash, key)?;
        Ok(engine.keep_stored(self.shard(place.lock), id, (place.hash, key), found))
    }
}
