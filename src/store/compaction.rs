//! Gives disk space back.
//!
//! A run's long values move to a new file when enough of the old one is dead. sled's file hardly
//! ever shrinks, so its live data moves to a new generation, some shards at a time. The manifest
//! says which have moved, so checkpoints go on between the steps, and after a crash the move
//! continues.

use std::{
    collections::{HashMap, HashSet},
    fs,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Manifest, Records, RunId,
    folder::at,
    records::{Held, ShardRuns},
    tree::{Tree, WORKING_BYTES},
    writer::Writer,
};
use crate::{base::Error, keyspace::SpaceId};

/// A file of values is replaced when so many sixteenths of its live bytes are dead. The usual number
/// varies with the shard, so that they are not all replaced in the same checkpoint.
const USUAL_DEAD_SIXTEENTHS: Range<u64> = 9..17;
const THRIFTY_DEAD_SIXTEENTHS: u64 = 2;

impl Records {
    /// Moves a run's long values to a new file, if that is worth it and there is room.
    pub(crate) fn reclaim_values(&self, id: RunId, thrifty: bool) -> Result<(), Error> {
        let Range { start, end } = USUAL_DEAD_SIXTEENTHS;
        let usual = start + id.shard as u64 % (end - start);
        let (tree, run) = self.current(id)?;
        if !run.values.is_wasteful(if thrifty { THRIFTY_DEAD_SIXTEENTHS } else { usual })
            || self
                .folder
                .claim(WORKING_BYTES + 2 * run.sled_bytes() + run.values.live_bytes)
                .is_err()
        {
            return Ok(());
        }
        let new_id = || self.new_id();
        let copy = run.copy((&tree, &tree), self.spread, &new_id, true)?;
        let mut writer = Writer::new(&tree, self.spread, &new_id, copy);
        writer.unused_layers = run.layers;
        self.switch(id, &mut writer)?;
        self.delete_unused_value_files()
    }

    /// Forgets all spaces but those `in_use`, and deletes their long values.
    pub(crate) fn retain_spaces(&self, in_use: &[SpaceId]) -> Result<(), Error> {
        for id in self.runs().into_iter().filter(|id| !in_use.contains(&id.space)) {
            let _closed_after_the_lock = self.shards[id.shard].write().runs.remove(&id.space);
        }
        self.delete_unused_value_files()
    }

    fn delete_unused_value_files(&self) -> Result<(), Error> {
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

    /// Moves shards for about `duration`, and at least one. Only spaces `in_use` are taken along.
    pub(crate) fn compact_some(
        &self,
        manifest: &mut Manifest,
        in_use: &[SpaceId],
        duration: Duration,
    ) -> Result<(), Error> {
        let target = if manifest.moved_shards == 0 {
            self.delete_unused_files(manifest)?;
            Arc::new(Tree::open(self.folder.clone(), manifest.generation + 1)?)
        } else {
            self.shards[0].read().tree.clone()?
        };
        let (started, mut moved) = (Instant::now(), Vec::new());
        for shard in manifest.moved_shards..self.shards.len() {
            moved.push(self.copy_shard(shard, in_use, &target)?);
            if started.elapsed() >= duration {
                break;
            }
        }
        target.sync()?;
        self.folder.sync_names()?;
        let mut next = manifest.clone();
        next.moved_shards += moved.len();
        if next.moved_shards == self.shards.len() {
            (next.generation, next.moved_shards) = (next.generation + 1, 0);
        }
        next.write(&self.folder)?;
        for (shard, runs) in self.shards[manifest.moved_shards..].iter().zip(moved) {
            // Closing the old generation takes a while, and is not done under the lock.
            let _old = std::mem::replace(
                &mut *shard.write(),
                ShardRuns { tree: Ok(target.clone()), runs },
            );
        }
        *manifest = next;
        self.delete_unused_files(manifest)
    }

    fn copy_shard(
        &self,
        shard: usize,
        in_use: &[SpaceId],
        target: &Tree,
    ) -> Result<HashMap<SpaceId, Held>, Error> {
        let mut runs = HashMap::new();
        for id in in_use.iter().map(|&space| RunId { space, shard }) {
            let (source, run) = self.current(id)?;
            if run.revision > 0 {
                let move_values = run.values.is_wasteful(THRIFTY_DEAD_SIXTEENTHS);
                let value_bytes = if move_values { run.values.live_bytes } else { 0 };
                self.folder.claim(WORKING_BYTES + 2 * run.sled_bytes() + value_bytes)?;
                // Under a new id, since a step that was cut short may have left pages of the old.
                let copy =
                    run.copy((&source, target), self.spread, &|| self.new_id(), move_values)?;
                target.insert(id.key(), &copy.encode())?;
                runs.insert(id.space, Held::sound(copy));
            }
        }
        Ok(runs)
    }

    pub(crate) fn delete_unused_files(&self, manifest: &Manifest) -> Result<(), Error> {
        // After a failed sync we cannot know which manifest the disk has.
        self.folder.check()?;
        for generation in self.folder.generations()? {
            if !manifest.generations().contains(&generation) {
                let path = self.folder.generation(generation);
                fs::remove_dir_all(&path).map_err(at("delete", &path))?;
            }
        }
        self.delete_unused_value_files()
    }
}
