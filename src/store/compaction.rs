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
    Manifest, PartitionId, Records,
    folder::at,
    partition::Partition,
    reclaim::THRIFTY_DEAD_SIXTEENTHS,
    records::{Held, ShardPartitions},
    tree::{Tree, WORKING_BYTES},
};
use crate::{base::Error, keyspace::DbId};

impl Records {
    /// Moves shards for about `duration`, and at least one. Only spaces `in_use` are taken along.
    pub(crate) fn compact_some(
        &self,
        manifest: &mut Manifest,
        in_use: &[DbId],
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
        for (shard, partitions) in self.shards[manifest.moved_shards..].iter().zip(moved) {
            // Closing the old generation takes a while, and is not done under the lock.
            let _old = std::mem::replace(
                &mut *shard.write(),
                ShardPartitions { tree: Ok(target.clone()), partitions },
            );
        }
        *manifest = next;
        self.delete_unused_files(manifest)
    }

    fn copy_shard(
        &self,
        shard: usize,
        in_use: &[DbId],
        target: &Tree,
    ) -> Result<HashMap<DbId, Held>, Error> {
        let mut partitions = HashMap::new();
        for id in in_use.iter().map(|&db_id| PartitionId { db_id, shard }) {
            let (source, partition) = self.current(id)?;
            if partition.revision > 0 {
                let copy = self.copy_partition(&partition, (&source, target))?;
                target.insert(id.key(), &copy.encode())?;
                partitions.insert(id.db_id, Held::sound(copy));
            }
        }
        Ok(partitions)
    }

    /// Under a new id, since a step that was cut short may have left pages of the old.
    fn copy_partition(
        &self,
        partition: &Partition,
        trees: (&Tree, &Tree),
    ) -> Result<Partition, Error> {
        if partition.values.dead_bytes()
            > partition.values.live_bytes / 16 * THRIFTY_DEAD_SIXTEENTHS
            && let Some(copy) = self.copy_with_values(partition, trees)?
        {
            return Ok(copy);
        }
        self.folder.claim(WORKING_BYTES + 2 * partition.sled_bytes())?;
        partition.copy(trees, self.layout, &|| self.new_id(), false)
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
