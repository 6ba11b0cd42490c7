//! The library's values that are large beside the budget. Eviction alone would drop such a value
//! soon after its write was acknowledged, and many others before it.

use crate::{
    base::{Error, ErrorKind},
    engine::{Tx, TxError},
    flight::{Loader, Outcome},
};

/// Below this length nothing is checked.
const MIN_LARGE_BYTES: usize = 4096;
/// Tables and other overhead need up to one part in this many of a bound.
const OVERHEAD_SHARE: u64 = 8;

impl Tx<'_> {
    /// Runs `put`, which stores a value of so many `bytes` and is the last thing that the command
    /// does. A value that cannot fit is refused first, and others make way for one that can.
    #[inline(always)]
    pub(crate) fn with_room_for(
        &mut self,
        key: &[u8],
        bytes: usize,
        put: impl FnOnce(&mut Self) -> Result<(), TxError>,
    ) -> Result<(), TxError> {
        let is_large = bytes >= MIN_LARGE_BYTES && bytes as u64 > self.smallest_bound(key) >> 10;
        if is_large {
            self.check_fit(key, bytes)?;
        }
        put(self)?;
        if is_large {
            self.make_room_around(key);
        }
        Ok(())
    }

    /// Of those that one key must fit in. With a store, memory is not among them.
    fn smallest_bound(&mut self, key: &[u8]) -> u64 {
        let (engine, place) = (self.engine, self.place_in_memory(key, self.hash(key)));
        if engine.is_durable() {
            return engine.max_disk();
        }
        let own = self.namespace(place).and_then(|namespace| namespace.policy.max_memory);
        let whole = engine.limits().max_memory.map(|_| engine.memory.budget());
        own.into_iter().chain(whole).min().unwrap_or(u64::MAX)
    }

    #[cold]
    fn check_fit(&mut self, key: &[u8], bytes: usize) -> Result<(), Error> {
        let bound = self.smallest_bound(key);
        let most = bound - bound / OVERHEAD_SHARE;
        if bytes as u64 <= most {
            return Ok(());
        }
        let name = if self.engine.is_durable() { "max_disk" } else { "max_memory" };
        let message = format!("the value has {bytes} bytes, and `{name}` leaves room for {most}");
        Err(Error::new(ErrorKind::Full, message))
    }

    #[cold]
    fn make_room_around(&mut self, key: &[u8]) {
        let (engine, lock) = (self.engine, self.lock_of(self.hash(key)));
        let flights = &mut self.db_shard(lock).flights;
        if engine.is_durable() || flights.get(key).is_some() {
            return;
        }
        // No key is evicted while somebody holds its flight.
        let (_held, guard) = flights.start(key, Loader::Store);
        guard.complete(Outcome::LookAgain);
        self.finish();
        engine.make_room();
        engine.enforce_quotas();
    }
}
