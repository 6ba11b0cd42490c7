//! Gives back the dead part of sled's file. That hardly ever shrinks, so the live data moves to a
//! new generation, some shards at a time. The manifest says which have moved, so checkpoints go on
//! between the steps, and after a crash the move continues.

use std::{
    collections::HashMap,
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Manifest, Records, RunId,
    folder::at,
    reclaim::THRIFTY_DEAD_SIXTEENTHS,
    records::{Held, ShardRuns},
    run::Run,
    tree::{Tree, WORKING_BYTES},
};
use crate::{base::Error, keyspace::SpaceId};

impl Records {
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
                let copy = self.copy_run(&run, (&source, target))?;
                target.insert(id.key(), &copy.encode())?;
                runs.insert(id.space, Held::sound(copy));
            }
        }
        Ok(runs)
    }

    /// Under a new id, since a step that was cut short may have left pages of the old.
    fn copy_run(&self, run: &Run, trees: (&Tree, &Tree)) -> Result<Run, Error> {
        if run.values.dead_bytes() > run.values.live_bytes / 16 * THRIFTY_DEAD_SIXTEENTHS
            && let Some(copy) = self.copy_with_values(run, trees)?
        {
            return Ok(copy);
        }
        self.folder.claim(WORKING_BYTES + 2 * run.sled_bytes())?;
        run.copy(trees, self.spread, &|| self.new_id(), false)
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
