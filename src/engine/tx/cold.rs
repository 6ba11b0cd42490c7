//! A key that is not in memory: the filter, a null entry or a load in flight answers for the
//! store whenever one of them can.

use super::{
    Tx, TxError,
    lookup::{Place, Purpose},
};
use crate::{
    base::{Error, codec::Corrupt},
    engine::{Counter, storage::cold_reads::ColdRead},
    flight::{Loader, Outcome},
    keyspace::{Need, Slot},
    value::paging::fault,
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
        if self.engine.may_be_stored(self.db_shard(place.lock), place.hash) {
            return self.ask_store(key, place, purpose);
        }
        if self.engine.is_durable() {
            self.count_store_answer(place, purpose, Counter::FilterRejects);
        }
        Ok(None)
    }

    /// Gives the stub at `place` its value.
    #[cold]
    pub(super) fn load_value(
        &mut self,
        key: &[u8],
        place: Place,
        purpose: Purpose,
    ) -> Result<(), TxError> {
        let loaded = self.ask_store(key, Place { need: Need::Value, ..place }, purpose)?;
        Ok(loaded
            .map(drop)
            .ok_or_else(|| Error::from(Corrupt("a stored key has lost its value")))?)
    }

    #[cold]
    fn ask_store(
        &mut self,
        key: &[u8],
        place: Place,
        purpose: Purpose,
    ) -> Result<Option<Slot>, TxError> {
        let (now, mut can_wait) = (self.now(), self.can_wait());
        let db_shard = self.db_shard(place.lock);
        let flight = db_shard.flights.get(key).cloned();
        match flight.as_ref().map(|flight| (flight.loader, flight.outcome())) {
            Some((Loader::Store, None)) if can_wait => {
                self.count(place, Counter::CoalescedWaits);
                self.waits.flights.extend(flight);
                return Err(TxError::Wait);
            }
            // That may have been a read of a damaged value, which a summary does without.
            Some((Loader::Store, Some(Outcome::Failed(error)))) => match place.need {
                Need::Value => return Err(error.into()),
                Need::Summary => can_wait = false,
            },
            // A copy is being loaded again, and its stub is served meanwhile.
            Some((Loader::Source | Loader::Lease { .. }, _)) if place.exists => can_wait = false,
            // Any other load only began because the store did not have the key.
            Some(
                (Loader::Store, Some(Outcome::Absent)) | (Loader::Source | Loader::Lease { .. }, _),
            ) => {
                return Ok(None);
            }
            _ => {}
        }
        if !place.exists && db_shard.nulls().get(key).is_some_and(|null| null.until >= now) {
            self.count_store_answer(place, purpose, Counter::NullHits);
            return Ok(None);
        }
        let id = db_shard.id;
        let engine = self.engine;
        // Handing it to a reader would cost several times as much.
        let cached = engine
            .storage
            .as_ref()
            .and_then(|it| it.records.read_cached(id, place.hash, key, place.need));
        let db_shard = self.db_shard(place.lock);
        if can_wait && cached.is_none() {
            let (flight, guard) = db_shard.flights.start(key, Loader::Store);
            let read =
                ColdRead { db_id: id, hash: place.hash, key: key.into(), need: place.need, guard };
            if self.engine.cold_reads.offer(read) {
                self.waits.flights.push(flight);
                return Err(TxError::Wait);
            }
        }
        // It is read already, the command cannot start again, or the readers' queue is full.
        let flights = &mut self.db_shard(place.lock).flights;
        if flights.get(key).is_some_and(|flight| flight.loader == Loader::Store) {
            flights.void(key);
        }
        let found = match cached {
            Some(found) => found.map(|loaded| loaded.entry),
            None => engine.read_stored(id, place.hash, key, place.need)?,
        };
        // So that room is made once the command has let go of its shards.
        fault::note_growth(1);
        Ok(engine.keep_stored(self.shard(place.lock), id, (place.hash, key), found))
    }
}
