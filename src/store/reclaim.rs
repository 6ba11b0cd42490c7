//! Gives back the space of long values that are dead, a run or a flushed database at a time.

use std::{collections::HashSet, fs, ops::Range};

use super::{
    Records, RunId,
    folder::at,
    run::Run,
    tree::{Tree, WORKING_BYTES},
    writer::Writer,
};
use crate::{base::Error, keyspace::SpaceId};

/// A run is written again when its dead values are so many sixteenths of what that would copy. The
/// usual number varies with the shard, so that they are not all due in the same checkpoint.
const USUAL_DEAD_SIXTEENTHS: Range<u64> = 9..17;
pub(super) const THRIFTY_DEAD_SIXTEENTHS: u64 = 2;
/// Less than this is not worth the syncs, and is left to a compaction.
const MIN_DEAD_BYTES: u64 = 32 << 10;

impl Records {
    /// Moves a run's long values to a new file, if that is worth it and can be done.
    pub(crate) fn reclaim_values(&self, id: RunId, thrifty: bool) -> Result<(), Error> {
        let Range { start, end } = USUAL_DEAD_SIXTEENTHS;
        let usual = start + id.shard as u64 % (end - start);
        let sixteenths = if thrifty { THRIFTY_DEAD_SIXTEENTHS } else { usual };
        let (tree, run) = self.current(id)?;
        let tolerated = (run.values.live_bytes + run.sled_bytes()) / 16 * sixteenths;
        if run.values.dead_bytes() <= tolerated.max(MIN_DEAD_BYTES) {
            return Ok(());
        }
        let Some(copy) = self.copy_with_values(&run, (&tree, &tree))? else { return Ok(()) };
        let new_id = || self.new_id();
        let mut writer = Writer::new(&tree, self.spread, &new_id, copy);
        writer.unused_layers = run.layers;
        self.switch(id, &mut writer)?;
        self.delete_unused_value_files()
    }

    /// A [copy](Run::copy) with its values moved. Nothing depends on that, so it is `None` for a
    /// lack of room, and for a while after a failure that sled has survived.
    pub(super) fn copy_with_values(
        &self,
        run: &Run,
        (from, to): (&Tree, &Tree),
    ) -> Result<Option<Run>, Error> {
        let bytes = WORKING_BYTES + 2 * run.sled_bytes() + run.values.live_bytes;
        if run.values.file.is_resting() || self.folder.claim(bytes).is_err() {
            return Ok(None);
        }
        match run.copy((from, to), self.spread, &|| self.new_id(), true) {
            Err(error) if !to.is_broken() => {
                tracing::warn!("disk space cannot be given back for now: {error}");
                run.values.file.rest();
                Ok(None)
            }
            copy => copy.map(Some),
        }
    }

    /// Deletes the long values of all spaces but those `in_use`. Their pages wait for a compaction.
    pub(crate) fn retain_spaces(&self, in_use: &[SpaceId]) -> Result<(), Error> {
        for id in self.runs().into_iter().filter(|id| !in_use.contains(&id.space)) {
            let _closed_after_the_lock = self.shards[id.shard].write().runs.remove(&id.space);
        }
        self.delete_unused_value_files()
    }

    /// Not for the middle of a compaction's step, whose new files no run has yet.
    pub(super) fn delete_unused_value_files(&self) -> Result<(), Error> {
        let mut unused: HashSet<u64> = self.folder.value_files()?.into_iter().collect();
        for shard in &self.shards {
            let shard = shard.read();
            shard.tree.as_ref().map_err(Error::clone)?;
            shard.runs.values().for_each(|held| _ = unused.remove(&held.run().values.file.id));
        }
        if !unused.is_empty() {
            // Until then a power cut could bring back a run that refers to one.
            self.sync()?;
        }
        let mut paths = unused.into_iter().map(|id| self.folder.value_file(id));
        paths.try_for_each(|path| fs::remove_file(&path).map_err(at("delete", &path)))
    }
}
