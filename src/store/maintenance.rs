//! All that the store does for itself: merging layers, giving space back, fitting its indexes to
//! the memory, and getting over a failed write.

use std::{
    collections::HashSet,
    fs,
    time::{Duration, Instant},
};

use super::{
    Manifest, MemoryShares, Records,
    folder::at,
    index::Allowance,
    partition::Partition,
    tree::{Tree, WORKING_BYTES},
    writer::Merge,
};
use crate::{
    base::{Error, ErrorKind},
    keyspace::DbId,
};

/// A file is written again when its dead bytes are so many sixteenths of what that would copy. The
/// usual number varies with the partition, so that they are not all due at once.
const USUAL_DEAD_SIXTEENTHS: u64 = 9;
const STAGGERED_SIXTEENTHS: u64 = 8;
const THRIFTY_DEAD_SIXTEENTHS: u64 = 2;
/// Less than this is not worth the syncs, and is left to a compaction.
const MIN_DEAD_BYTES: u64 = 64 << 10;
/// Layers are merged when there are more than two for each bit that their filters have for a key.
/// Without good filters each costs a read, and merging often costs writes.
const MIN_LAYERS: usize = 5;
const MAX_LAYERS: usize = 24;
const STAGGERED_LAYERS: usize = 4;
/// sled moves to a new file when the old exceeds this many times its live data, plus the slack.
const MAX_SLED_FILE_PER_LIVE_BYTE: u64 = 3;
const SLED_SLACK_BYTES: u64 = 16 << 20;

/// What the engine knows, and the store needs for its maintenance.
pub(crate) struct Upkeep<'a> {
    /// The databases whose records may still be read, sorted.
    pub(crate) databases: &'a [DbId],
    /// The disk has less free space than the live data takes.
    pub(crate) is_disk_tight: bool,
    /// Give back all dead space, and move sled to a new file.
    pub(crate) compact: bool,
    /// After this long, only what cannot wait is done.
    pub(crate) duration: Duration,
}

/// How much waste a partition may keep.
#[derive(Clone, Copy)]
struct Tolerance {
    dead_sixteenths: u64,
    min_dead_bytes: u64,
    layers: usize,
}

impl Tolerance {
    const NONE: Self = Self { dead_sixteenths: 1, min_dead_bytes: 0, layers: MAX_LAYERS };

    fn usual(partition: &Partition, allowance: Allowance, is_disk_tight: bool) -> Self {
        let usual = USUAL_DEAD_SIXTEENTHS + partition.number as u64 % STAGGERED_SIXTEENTHS;
        let layers = (2.0 * allowance.filter_bits(&partition.sizes())) as usize;
        Self {
            dead_sixteenths: if is_disk_tight { THRIFTY_DEAD_SIXTEENTHS } else { usual },
            min_dead_bytes: MIN_DEAD_BYTES,
            layers: layers.clamp(MIN_LAYERS, MAX_LAYERS) + partition.number % STAGGERED_LAYERS,
        }
    }

    /// Beyond this, checkpoints wait for the merge, or they would outrun it for ever.
    fn utmost(self) -> Self {
        Self { dead_sixteenths: self.dead_sixteenths * 3 / 2, layers: self.layers * 3 / 2, ..self }
    }

    /// The merge that is due, and about how many bytes it writes.
    fn merge_for(self, partition: &Partition) -> Option<(Merge, u64)> {
        let (live, layers) = (partition.live(), &partition.layers);
        let [block_file, chain_file] =
            [&partition.blocks, &partition.chains].map(|it| it.as_ref().map_or(0, |it| it.bytes()));
        let in_layers: u64 = layers.iter().map(|layer| layer.blocks.bytes).sum();
        let bytes_from =
            |first: usize| layers[first..].iter().map(|it| it.record_bytes).sum::<u64>();
        let hidden = bytes_from(0).saturating_sub(live.block_bytes);
        let is_wasteful = |dead: u64, copied: u64| {
            let min_dead_bytes = if copied == 0 { 0 } else { self.min_dead_bytes };
            dead > (copied / 16 * self.dead_sixteenths).max(min_dead_bytes)
        };
        let all_bytes = live.block_bytes + live.chain_bytes;
        if is_wasteful(chain_file.saturating_sub(live.chain_bytes), all_bytes) {
            return Some((Merge::LayersAndChains, all_bytes));
        }
        if is_wasteful(block_file.saturating_sub(in_layers) + hidden, live.block_bytes) {
            return Some((Merge::Layers, live.block_bytes));
        }
        if layers.len() <= self.layers {
            return None;
        }
        // The newest ones, back to the layer that grows most by it: then few are merged often.
        let growth = |&first: &usize| bytes_from(first) * 256 / layers[first].record_bytes.max(1);
        match (0..layers.len() - 1).max_by_key(growth)? {
            0 => Some((Merge::Layers, live.block_bytes)),
            first => Some((Merge::Newest(first), bytes_from(first))),
        }
    }
}

impl Records {
    /// Does what is due, and says whether more is. An error loses nothing; call
    /// [`repair`](Self::repair) after it.
    pub(crate) fn maintain(
        &self,
        manifest: &mut Manifest,
        upkeep: &Upkeep<'_>,
    ) -> Result<bool, Error> {
        let (started, mut is_behind) = (Instant::now(), false);
        let has_time = || started.elapsed() < upkeep.duration;
        // From a different one each time, so that none is always left for later.
        let first = fastrand::usize(..self.slots.len());
        for number in (first..self.slots.len()).chain(0..first) {
            self.forget_databases(number, upkeep.databases);
            let partition = self.slots[number].current.load_full();
            if partition.damage.is_some() {
                continue;
            }
            let usual = Tolerance::usual(&partition, self.allowance(), upkeep.is_disk_tight);
            if has_time() {
                self.merge(number, usual)?;
                let reindexed = self.indexed(number)?.reindexed(self.allowance())?;
                reindexed.into_iter().for_each(|partition| self.publish(partition));
            } else {
                is_behind = true;
                self.merge(number, usual.utmost())?;
            }
        }
        if manifest.is_compacting() || upkeep.compact || self.is_sled_wasteful()? {
            self.compact_some(manifest, upkeep)?;
        }
        Ok(is_behind || manifest.is_compacting())
    }

    pub(crate) fn set_memory(&self, mut shares: MemoryShares) {
        for tree in self.trees() {
            tree.allow_cache(shares.sled_cache_bytes());
            shares.spent_bytes += tree.memory_bytes();
        }
        *self.memory.lock() = shares;
    }

    /// Makes the records of all but `databases` dead. sled hears of it with the next change.
    fn forget_databases(&self, number: usize, databases: &[DbId]) {
        let _not_while_a_reader_does = self.slots[number].indexing.lock();
        let partition = self.slots[number].current.load_full();
        let is_kept = |db_id: &DbId| databases.binary_search(db_id).is_ok();
        if !partition.usage.keys().all(is_kept) {
            let mut next = Partition::clone(&partition);
            next.usage.retain(|db_id, _| is_kept(db_id));
            self.publish(next);
        }
    }

    /// Only the merges, and all that are due.
    pub(super) fn merge_all(&self) -> Result<(), Error> {
        self.partitions().try_for_each(|partition| {
            self.merge(partition.number, Tolerance::usual(&partition, self.allowance(), false))
        })
    }

    /// Nothing depends on a merge, so without room for it, it waits.
    fn merge(&self, number: usize, tolerance: Tolerance) -> Result<(), Error> {
        let due = tolerance.merge_for(&self.slots[number].current.load());
        let Some((merge, bytes)) = due else { return Ok(()) };
        let old = self.indexed(number)?;
        if self.folder.claim(WORKING_BYTES + bytes + old.directory_bytes().min(bytes)).is_err() {
            return Ok(());
        }
        let next = self.with_merge(&old, merge)?;
        let kept: Vec<_> = next.files().map(|file| file.id).collect();
        self.commit(vec![next])?;
        old.files().filter(|file| !kept.contains(&file.id)).try_for_each(|file| file.delete())
    }

    fn is_sled_wasteful(&self) -> Result<bool, Error> {
        let root_bytes = |partition: &Partition| size_of::<[u64; 2]>() * partition.usage.len();
        let live_bytes: u64 =
            self.partitions().map(|it| it.directory_bytes() + root_bytes(&it) as u64).sum();
        let file_bytes = self.slots[0].current.load().tree.file_bytes()?;
        Ok(file_bytes > live_bytes * MAX_SLED_FILE_PER_LIVE_BYTE + SLED_SLACK_BYTES
            && self.folder.room()? > 2 * live_bytes + SLED_SLACK_BYTES)
    }

    /// Moves at least one partition to the next generation of sled, whose file hardly ever shrinks.
    /// The manifest says how many have moved, so checkpoints go on between the steps, and after a
    /// crash the move continues.
    fn compact_some(&self, manifest: &mut Manifest, upkeep: &Upkeep<'_>) -> Result<(), Error> {
        let (started, mut moved) = (Instant::now(), Vec::new());
        let target = if manifest.is_compacting() {
            self.slots[0].current.load().tree.clone()
        } else {
            self.delete_unused_files(manifest)?;
            let target = Tree::new(self.folder.clone(), manifest.generation + 1);
            target.open()?;
            target
        };
        for number in manifest.moved_partitions..self.slots.len() {
            if upkeep.compact {
                self.merge(number, Tolerance::NONE)?;
            }
            let old = self.indexed(number)?;
            self.folder.claim(WORKING_BYTES + 2 * old.directory_bytes())?;
            let mut copy = Partition { tree: target.clone(), ..Partition::clone(&old) };
            for layer in &mut copy.layers {
                layer.directory = target.copy_from(&old.tree, layer.directory)?;
            }
            copy.write_root()?;
            moved.push(copy);
            if started.elapsed() >= upkeep.duration {
                break;
            }
        }
        target.flush()?;
        let mut next = manifest.clone();
        next.moved_partitions += moved.len();
        if next.moved_partitions == self.slots.len() {
            (next.generation, next.moved_partitions) = (next.generation + 1, 0);
        }
        next.write(&self.folder)?;
        *manifest = next;
        moved.into_iter().for_each(|partition| self.publish(partition));
        self.delete_unused_files(manifest)
    }

    /// Gets over a failure: opens sled again if that has disabled it, and deletes what was left
    /// half written. Readers go on meanwhile.
    pub(crate) fn repair(&self, manifest: &Manifest) -> Result<(), Error> {
        self.folder.check()?;
        for tree in self.trees().into_iter().filter(|tree| tree.is_broken()) {
            tree.open()?;
            let own = self.partitions().filter(|it| std::sync::Arc::ptr_eq(&it.tree, &tree));
            let mut sound = own.filter(|partition| partition.damage.is_none());
            let restored = sound.try_for_each(|it| it.write_root()).and_then(|()| tree.flush());
            restored.inspect_err(|_| tree.set_broken())?;
        }
        self.delete_unused_files(manifest)
    }

    fn delete_unused_files(&self, manifest: &Manifest) -> Result<(), Error> {
        // After a failed sync we cannot know which manifest the disk has.
        self.folder.check()?;
        for generation in self.folder.generations()? {
            if !manifest.generations().contains(&generation) {
                let path = self.folder.generation(generation);
                fs::remove_dir_all(&path).map_err(at("delete", &path))?;
            }
        }
        let mut unused: HashSet<u64> = self.folder.value_files()?.into_iter().collect();
        for partition in self.partitions() {
            if partition.damage.as_ref().is_some_and(|it| it.kind() != ErrorKind::Corrupt) {
                return Ok(());
            }
            partition.files().for_each(|file| _ = unused.remove(&file.id));
        }
        let mut paths = unused.into_iter().map(|id| self.folder.value_file(id));
        paths.try_for_each(|path| fs::remove_file(&path).map_err(at("delete", &path)))
    }
}
