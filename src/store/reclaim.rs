//! Gives back the space of long values that are dead, a partition or a flushed database at a time.

use std::{collections::HashSet, fs, ops::Range};

use super::{
    PartitionId, Records,
    folder::at,
    partition::Partition,
    tree::{Tree, WORKING_BYTES},
    writer::Writer,
};
use crate::{base::Error, keyspace::DbId};

/// A partition is written again when its dead values are so many sixteenths of what that would copy. The
/// usual number varies with the shard, so that they are not all due in the same checkpoint.
const USUAL_DEAD_SIXTEENTHS: Range<u64> = 9..17;
pub(super) const THRIFTY_DEAD_SIXTEENTHS: u64 = 2;
/// Less than this is not worth the syncs, and is left to a compaction.
const MIN_DEAD_BYTES: u64 = 32 << 10;

impl Records {
    /// Moves a partition's long values to a new file, if that is worth it and can be done.
    pub(crate) fn reclaim_values(&self, id: PartitionId, thrifty: bool) -> Result<(), Error> {
        let Range { start, end } = USUAL_DEAD_SIXTEENTHS;
        let usual = start + id.shard as u64 % (end - start);
        let sixteenths = if thrifty { THRIFTY_DEAD_SIXTEENTHS } else { usual };
        let (tree, partition) = self.current(id)?;
        let tolerated = (partition.values.live_bytes + partition.sled_bytes()) / 16 * sixteenths;
        if partition.values.dead_bytes() <= tolerated.max(MIN_DEAD_BYTES) {
            return Ok(());
        }
        let Some(copy) = self.copy_with_values(&partition, (&tree, &tree))? else { return Ok(()) };
        let new_id = || self.new_id();
        let mut writer = Writer::new(&tree, self.layout, &new_id, copy);
        writer.unused_layers = partition.layers;
        self.switch(id, &mut writer)?;
        self.delete_unused_value_files()
    }

    /// A [copy](Partition::copy) with its values moved. Nothing depends on that, so it is `None` for a
    /// lack of room, and for a while after a failure that sled has survived.
    pub(super) fn copy_with_values(
        &self,
        partition: &Partition,
        (from, to): (&Tree, &Tree),
    ) -> Result<Option<Partition>, Error> {
        let bytes = WORKING_BYTES + 2 * partition.sled_bytes() + partition.values.live_bytes;
        if partition.values.file.is_resting() || self.folder.claim(bytes).is_err() {
            return Ok(None);
        }
        match partition.copy((from, to), self.layout, &|| self.new_id(), true) {
            Err(error) if !to.is_broken() => {
                tracing::warn!("disk space cannot be given back for now: {error}");
                partition.values.file.rest();
                Ok(None)
            }
            copy => copy.map(Some),
        }
    }

    /// Deletes the long values of all spaces but those `in_use`. Their pages wait for a compaction.
    pub(crate) fn retain_databases(&self, in_use: &[DbId]) -> Result<(), Error> {
        for id in self.partitions().into_iter().filter(|id| !in_use.contains(&id.db_id)) {
            let _closed_after_the_lock = self.shards[id.shard].write().partitions.remove(&id.db_id);
        }
        self.delete_unused_value_files()
    }

    /// Not for the middle of a compaction's step, whose new files no partition has yet.
    pub(super) fn delete_unused_value_files(&self) -> Result<(), Error> {
        let mut unused: HashSet<u64> = self.folder.value_files()?.into_iter().collect();
        for shard in self.shards.iter() {
            let shard = shard.read();
            shard.tree.as_ref().map_err(Error::clone)?;
            shard
                .partitions
                .values()
                .for_each(|held| _ = unused.remove(&held.partition().values.file.id));
        }
        if !unused.is_empty() {
            // Until then a power cut could bring back a partition that refers to one.
            self.sync()?;
        }
        let mut paths = unused.into_iter().map(|id| self.folder.value_file(id));
        paths.try_for_each(|path| fs::remove_file(&path).map_err(at("delete", &path)))
    }
}
