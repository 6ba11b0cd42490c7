//! All stored keys: the runs in the current generation of sled.
//!
//! Readers hold their shard's lock from finding a run until they are done with its pages and
//! blobs. The one writer takes that lock only to switch runs, and deletes nothing before then.

use std::{
    collections::HashMap,
    fs,
    ops::{ControlFlow, RangeInclusive},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::RwLock;

use super::{
    Applied, Batch, Folder, Loaded, Manifest, Record,
    folder::{self, at},
    record::raw_records,
    run::{self, Run, Writer},
    tree::{Tree, TreeKey},
};
use crate::{
    base::{Error, ErrorKind, codec::Corrupt},
    keyspace::{SpaceId, Spread},
};

const RUN_CLASS: u8 = b'R';
/// Ids of one epoch. No process lives long enough to use them up.
const EPOCH_SHIFT: u32 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RunId {
    pub(crate) space: SpaceId,
    pub(crate) shard: usize,
}

impl RunId {
    fn key(self) -> TreeKey {
        TreeKey::new(RUN_CLASS, self.space.0, self.shard as u32)
    }
}

#[derive(Clone)]
struct ShardRuns {
    tree: Arc<Tree>,
    runs: HashMap<SpaceId, Run>,
}

/// How much is stored.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Volume {
    pub(crate) live_bytes: u64,
    /// Values in sled, each of which costs it some memory.
    pub(crate) pages: u64,
}

pub(crate) struct Records {
    folder: Arc<Folder>,
    spread: Spread,
    shards: Box<[RwLock<ShardRuns>]>,
    next_id: AtomicU64,
}

impl Records {
    /// Opens the manifest's generation, for use in the epoch after the manifest's.
    pub(crate) fn open(folder: Arc<Folder>, manifest: &Manifest) -> Result<Self, Error> {
        let path = folder.generation(manifest.generation);
        if manifest.epoch > 0 && !path.join("db").exists() {
            let message = format!("{} is missing from the store; restore a backup", path.display());
            return Err(Error::new(ErrorKind::Corrupt, message));
        }
        let tree = Arc::new(Tree::open(path)?);
        tree.sync()?;
        let empty = ShardRuns { tree: tree.clone(), runs: HashMap::new() };
        let mut shards = vec![empty; manifest.spread.shards()];
        let all_runs = TreeKey::new(RUN_CLASS, 0, 0)..=TreeKey::new(RUN_CLASS, u64::MAX, u32::MAX);
        for found in tree.range(all_runs) {
            let (key, encoded) = found?;
            let shard =
                shards.get_mut(key.index() as usize).ok_or(Corrupt("a run has no shard"))?;
            shard.runs.insert(SpaceId(key.id()), Run::decode(&encoded)?);
        }
        Ok(Self {
            folder,
            spread: manifest.spread,
            shards: shards.into_iter().map(RwLock::new).collect(),
            next_id: AtomicU64::new((manifest.epoch + 1) << EPOCH_SHIFT),
        })
    }

    pub(crate) fn read(
        &self,
        space: SpaceId,
        hash: u64,
        key: &[u8],
    ) -> Result<Option<Loaded>, Error> {
        let shard = self.shards[self.spread.shard(hash)].read();
        let Some(run) = shard.runs.get(&space) else { return Ok(None) };
        let Some(page) = run.page(&shard.tree, run.index(self.spread, hash))? else {
            return Ok(None);
        };
        for raw in raw_records(&page) {
            let raw = raw?;
            if raw.hash == hash && raw.parse()?.key == key {
                return run::load(&shard.tree, &raw.parse()?, &[]).map(Some);
            }
        }
        Ok(None)
    }

    /// Visits, in hash order, the records within `hashes`, which lie in one shard. The visitor
    /// also gets a way to load the record's value.
    pub(crate) fn scan(
        &self,
        space: SpaceId,
        hashes: &RangeInclusive<u64>,
        mut visit: impl FnMut(&Record<'_>, &dyn Fn() -> Result<Loaded, Error>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let shard = self.shards[self.spread.shard(*hashes.start())].read();
        let Some(run) = shard.runs.get(&space) else { return Ok(()) };
        let [first, last] =
            [hashes.start(), hashes.end()].map(|&hash| run.index(self.spread, hash));
        for found in run.pages_in(&shard.tree, first..=last) {
            for raw in raw_records(&found?.1) {
                let raw = raw?;
                if hashes.contains(&raw.hash) {
                    let record = raw.parse()?;
                    if visit(&record, &|| run::load(&shard.tree, &record, &[])).is_break() {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    /// Visits every record of a run, and corrects its sums on the way. For the writer only.
    pub(crate) fn survey(
        &self,
        id: RunId,
        mut visit: impl FnMut(&Record<'_>),
    ) -> Result<(), Error> {
        let (tree, mut run) = self.current(id);
        if run.pages == 0 {
            return Ok(());
        }
        (run.records, run.page_bytes, run.blob_bytes) = (0, 0, 0);
        for found in run.pages_in(&tree, 0..=u32::MAX) {
            let (_, page) = found?;
            run.page_bytes += page.len() as u64;
            for raw in raw_records(&page) {
                let record = raw?.parse()?;
                run.records += 1;
                run.blob_bytes += record.blob().map_or(0, |blob| blob.bytes);
                visit(&record);
            }
        }
        self.shards[id.shard].write().runs.insert(id.space, run);
        Ok(())
    }

    fn current(&self, id: RunId) -> (Arc<Tree>, Run) {
        let shard = self.shards[id.shard].read();
        (shard.tree.clone(), shard.runs.get(&id.space).copied().unwrap_or_default())
    }

    pub(crate) fn runs(&self) -> Vec<RunId> {
        let of_shard = |(shard, runs): (usize, &RwLock<ShardRuns>)| {
            runs.read().runs.keys().map(|&space| RunId { space, shard }).collect::<Vec<_>>()
        };
        self.shards.iter().enumerate().flat_map(of_shard).collect()
    }

    /// Whether a run has never been written.
    pub(crate) fn lacks(&self, id: RunId) -> bool {
        self.current(id).1.pages == 0
    }

    pub(crate) fn apply(&self, id: RunId, batch: &Batch) -> Result<Applied, Error> {
        let (tree, run) = self.current(id);
        let new_id = &|| self.next_id.fetch_add(1, Relaxed);
        let (applied, garbage) = Default::default();
        let mut writer = Writer { tree: &tree, spread: self.spread, new_id, run, applied, garbage };
        let expected_bytes = (run.page_bytes + batch.new_page_bytes).max(batch.page_bytes);
        if run.suits(expected_bytes) {
            writer.update_in_place(&batch.sorted())?;
            self.switch(id, &mut writer, None)?;
        } else {
            writer.rewrite(&batch.sorted(), expected_bytes)?;
            self.switch(id, &mut writer, Some(run))?;
        }
        let run = writer.run;
        if !run.suits(run.page_bytes) {
            writer.rewrite(&[], run.page_bytes)?;
            self.switch(id, &mut writer, Some(run))?;
        }
        Ok(writer.applied)
    }

    /// Publishes the writer's run, and then deletes what no reader can reach any more.
    fn switch(
        &self,
        id: RunId,
        writer: &mut Writer<'_>,
        replaced: Option<Run>,
    ) -> Result<(), Error> {
        writer.tree.insert(id.key(), &writer.run.encode())?;
        self.shards[id.shard].write().runs.insert(id.space, writer.run);
        writer.garbage.drain(..).try_for_each(|blob| blob.delete(writer.tree))?;
        replaced.filter(|run| run.pages > 0).map_or(Ok(()), |run| run.delete_pages(writer.tree))
    }

    fn tree(&self) -> Arc<Tree> {
        self.shards[0].read().tree.clone()
    }

    /// See [`Tree::flush`].
    pub(crate) fn flush(&self) -> Result<(), Error> {
        self.tree().flush()
    }

    /// See [`Tree::sync`].
    pub(crate) fn sync(&self) -> Result<(), Error> {
        self.tree().sync()
    }

    pub(crate) fn file_bytes(&self) -> Result<u64, Error> {
        self.tree().file_bytes()
    }

    /// The volume of the spaces that are still `in_use`.
    pub(crate) fn volume(&self, in_use: &[SpaceId]) -> Volume {
        let mut volume = Volume::default();
        for shard in &self.shards {
            for (_, run) in shard.read().runs.iter().filter(|(space, _)| in_use.contains(space)) {
                volume.live_bytes += run.page_bytes + run.blob_bytes;
                volume.pages += u64::from(run.pages) + run.blob_bytes / (16 << 10);
            }
        }
        volume
    }

    /// Copies the manifest's spaces into a new generation and switches to it. sled's file never
    /// shrinks, so this is the only way to give disk space back.
    pub(crate) fn compact(&self, manifest: &mut Manifest) -> Result<(), Error> {
        self.delete_generations_but(manifest.generation)?;
        let next = Manifest { generation: manifest.generation + 1, ..manifest.clone() };
        let tree = Arc::new(Tree::open(self.folder.generation(next.generation))?);
        let in_use = |space: &SpaceId| next.databases.iter().any(|db| db.space == *space);
        // A space newer than the manifest has no run yet: only a checkpoint writes one.
        for (shard, runs) in self.shards.iter().enumerate() {
            let old = runs.read().clone();
            for (&space, run) in old.runs.iter().filter(|(space, _)| in_use(space)) {
                run.copy(&old.tree, &tree)?;
                tree.insert(RunId { space, shard }.key(), &run.encode())?;
            }
        }
        tree.sync()?;
        folder::sync(self.folder.path())?;
        next.write(&self.folder)?;
        for shard in &self.shards {
            let mut shard = shard.write();
            shard.tree = tree.clone();
            shard.runs.retain(|space, _| in_use(space));
        }
        *manifest = next;
        self.delete_generations_but(manifest.generation)
    }

    pub(crate) fn delete_generations_but(&self, kept: u64) -> Result<(), Error> {
        for generation in self.folder.generations()?.into_iter().filter(|&other| other != kept) {
            let path = self.folder.generation(generation);
            fs::remove_dir_all(&path).map_err(at("delete", &path))?;
        }
        Ok(())
    }
}
