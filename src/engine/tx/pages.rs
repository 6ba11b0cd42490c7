//! What a transaction does about values whose pages may be on disk.

use super::{Tx, TxError, lookup::Purpose};
use crate::{
    keyspace::{DbShard, Need, Slot},
    value::{
        Value,
        paging::fault::{self, Fault},
    },
};

/// A command that has been sent away so often for nodes reads the rest itself, since each attempt
/// begins again.
const MAX_PAGE_WAITS: usize = 12;
/// A value that is journalled whole takes along whatever of it is not durable. If that could be more
/// than this, the command waits for it to be saved.
const MAX_CARRIED_BYTES: u64 = 1 << 20;
/// And if the command cannot wait, it saves the value itself from here on.
const MAX_CARRIED_BYTES_WITHOUT_WAITING: u64 = 8 << 20;

impl Tx<'_> {
    /// Runs a handler, which may reach nodes that are on disk.
    #[inline(always)]
    pub(crate) fn catch_faults(&mut self, handler: impl FnOnce(&mut Self)) -> Result<(), TxError> {
        let may_wait = self.can_wait() && self.waits.page_waits < MAX_PAGE_WAITS;
        fault::catch(may_wait, || handler(self)).map_err(|fault| self.after_fault(fault))?;
        self.waits.page_waits = 0;
        Ok(())
    }

    #[cold]
    fn after_fault(&mut self, fault: Fault) -> TxError {
        match (fault, self.engine.pager.clone()) {
            // The next attempt finds it in the kernel's cache, or reports what is wrong.
            (Fault::Miss(extent), Some(pager)) => self.wait_for(move || pager.read_ahead(extent)),
            (Fault::Miss(_), None) => unreachable!("only a pager's nodes are missed"),
            (Fault::Failed(error), _) => error.into(),
        }
    }

    fn wait_for(&mut self, chore: impl FnOnce() + Send + Sync + 'static) -> TxError {
        self.waits.page_waits += 1;
        self.waits.chore = Some(Box::new(chore));
        TxError::Wait
    }

    /// Follows a command, unless its transaction keeps its shards.
    #[inline(always)]
    pub(super) fn make_room_for_nodes(&mut self) {
        if fault::growth() > 0 && self.locks.len() == 0 {
            fault::forget_growth();
            self.engine.evictor().spill_loaded();
        }
    }

    /// Comes before a command's first change if it will put a key's value under another key. Then
    /// only the head of a paged value has to be journalled.
    pub(crate) fn prepare_to_copy(&mut self, key: &[u8]) -> Result<(), TxError> {
        let (engine, can_wait, hash) = (self.engine, self.can_wait(), self.hash(key));
        let has_waited = self.waits.saved.take() == Some(hash);
        let (Some(pager), Some((db_shard, slot))) = (&engine.pager, self.find_paged(key)?) else {
            return Ok(());
        };
        let Some(value) = db_shard.entry(slot).object().filter(|_| !has_waited) else {
            return Ok(());
        };
        let most = if can_wait { MAX_CARRIED_BYTES } else { MAX_CARRIED_BYTES_WITHOUT_WAITING };
        if value.paged_bytes() <= most {
            return Ok(());
        }
        let (pager, mut clone) = (pager.clone(), value.clone());
        if !can_wait {
            return Ok(pager.persist(&mut clone)?);
        }
        self.waits.saved = Some(hash);
        Err(self.wait_for(move || _ = pager.persist(&mut clone)))
    }

    /// Where the key's entry is, if its value is paged.
    pub(in crate::engine) fn find_paged(
        &mut self,
        key: &[u8],
    ) -> Result<Option<(&mut DbShard, Slot)>, TxError> {
        let place = self.locate_needing(key, Purpose::Prepare, Need::Value)?;
        let db_shard = self.db_shard(place.lock);
        let is_paged = |&slot: &Slot| db_shard.entry(slot).object().is_some_and(Value::is_paged);
        Ok(place.live().filter(is_paged).map(|slot| (db_shard, slot)))
    }
}
