//! All stored keys: the partitions of each shard, in the generation of sled that holds that shard.
//!
//! Readers hold their shard's lock from finding a partition until they are done with its pages and
//! values. The one writer takes that lock only to switch partitions, and deletes nothing before then.
//!
//! sled silently drops what follows damage in its log, and so can come back with old pages. A partition
//! is therefore checked against the manifest at the start, and against its digest before its
//! first use.

use std::{
    collections::HashMap,
    fs,
    ops::{ControlFlow, RangeInclusive},
    path::Path,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::RwLock;

use super::{
    Applied, Batch, Folder, Loaded, Manifest, Record,
    blob::CHUNK_BYTES,
    folder::at,
    layer::visit_in_order,
    partition::Partition,
    record::raw_records,
    tree::{Tree, TreeKey, WORKING_BYTES, guarded},
    writer::Writer,
};
use crate::{
    base::{Error, ErrorKind, codec::Corrupt},
    keyspace::{DbId, Need, ShardLayout},
};

const PARTITION_CLASS: u8 = b'R';
const SLED_BYTES_PER_PAGE: u64 = 40;
/// Ids of one opening. No process lives long enough to use them up.
const OPENING_SHIFT: u32 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PartitionId {
    pub(crate) db_id: DbId,
    pub(crate) shard: usize,
}

impl PartitionId {
    pub(super) fn key(self) -> TreeKey {
        TreeKey::new(PARTITION_CLASS, self.db_id.0, self.shard as u32)
    }
}

/// A partition as sled states it, and as its pages have been found to be.
pub(super) struct Held {
    stated: Partition,
    verified: OnceLock<Result<Partition, Error>>,
}

impl Held {
    pub(super) fn sound(partition: Partition) -> Self {
        Self { stated: partition.clone(), verified: Ok(partition).into() }
    }

    /// The best that is known of it.
    pub(super) fn partition(&self) -> &Partition {
        self.verified.get().and_then(|verified| verified.as_ref().ok()).unwrap_or(&self.stated)
    }

    fn verified(&self, tree: &Tree) -> Result<&Partition, Error> {
        match self.verified.get() {
            Some(verified) => verified.as_ref().map_err(Error::clone),
            None => self.scan_all(tree, |_| ()).map(|_| self.partition()),
        }
    }

    /// See [`Partition::scan_all`].
    fn scan_all(&self, tree: &Tree, visit: impl FnMut(&Record<'_>)) -> Result<Partition, Error> {
        self.damage().map_or(Ok(()), Err)?;
        let scanned = self.partition().scan_all(tree, visit);
        // Another error may pass.
        if !scanned.as_ref().is_err_and(|error| error.kind() != ErrorKind::Corrupt) {
            self.verified.get_or_init(|| scanned.clone());
        }
        scanned
    }

    fn damage(&self) -> Option<Error> {
        self.verified.get()?.as_ref().err().cloned()
    }
}

pub(super) struct ShardPartitions {
    /// An error if sled would not open.
    pub(super) tree: Result<Arc<Tree>, Error>,
    pub(super) partitions: HashMap<DbId, Held>,
}

impl ShardPartitions {
    fn partition(&self, db_id: DbId) -> Result<Option<(&Tree, &Partition)>, Error> {
        let tree = self.tree.as_deref().map_err(Error::clone)?;
        self.partitions.get(&db_id).map(|held| Ok((tree, held.verified(tree)?))).transpose()
    }
}

/// How much is stored.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Volume {
    pub(crate) live_bytes: u64,
    /// The part of that which is in sled.
    pub(crate) sled_bytes: u64,
    /// Those of flushed databases included.
    pub(crate) value_file_bytes: u64,
    pub(crate) sled_file_bytes: u64,
    pub(crate) file_bytes: u64,
    /// The live bytes that the files can go on holding without growing.
    pub(crate) capacity_bytes: u64,
    /// And chunks of blobs.
    pub(crate) pages: u64,
    /// The memory that it takes to find them.
    pub(crate) index_bytes: u64,
}

pub(crate) struct Records {
    pub(super) folder: Arc<Folder>,
    pub(super) layout: ShardLayout,
    pub(super) shards: Box<[RwLock<ShardPartitions>]>,
    next_id: AtomicU64,
}

fn out_of_date(folder: &Folder) -> Error {
    let path = folder.path().display();
    let message = format!("{path} is damaged: sled has lost saved changes; see `seawall check`");
    Error::new(ErrorKind::Corrupt, message)
}

fn missing(path: &Path) -> Error {
    let message = format!("{} is missing from the store; restore a backup", path.display());
    Error::new(ErrorKind::Corrupt, message)
}

/// Opens one generation, and gives it and its partitions to the shards that the manifest puts there.
fn load_generation(
    folder: &Arc<Folder>,
    manifest: &Manifest,
    generation: u64,
    shards: &mut [ShardPartitions],
) -> Result<Arc<Tree>, Error> {
    if manifest.openings > 0 && !Tree::exists(folder, generation) {
        return Err(missing(&folder.generation(generation)));
    }
    let tree = Tree::open(folder.clone(), generation)?;
    let all_partitions =
        TreeKey::new(PARTITION_CLASS, 0, 0)..=TreeKey::new(PARTITION_CLASS, u64::MAX, u32::MAX);
    for found in tree.range(all_partitions) {
        let (key, encoded) = found?;
        let number = key.index() as usize;
        let shard = shards.get_mut(number).ok_or(Corrupt("a run has no shard"))?;
        if manifest.generation_of(number) == generation {
            let stated = Partition::decode(&encoded)?;
            stated.values.file.measure(folder)?;
            shard.partitions.insert(DbId(key.id()), Held { stated, verified: OnceLock::new() });
        }
    }
    Ok(Arc::new(tree))
}

fn closed() -> ShardPartitions {
    let tree = Err(Error::new(ErrorKind::Closed, "the store is not open"));
    ShardPartitions { tree, partitions: HashMap::new() }
}

fn load_shards(folder: &Arc<Folder>, manifest: &Manifest) -> Vec<ShardPartitions> {
    let mut shards: Vec<_> = (0..manifest.layout.shards()).map(|_| closed()).collect();
    for generation in manifest.generations() {
        let tree = load_generation(folder, manifest, generation, &mut shards);
        for (number, shard) in shards.iter_mut().enumerate() {
            if manifest.generation_of(number) == generation {
                shard.tree = tree.clone();
            }
        }
    }
    for database in &manifest.databases {
        for (shard, &revision) in shards.iter_mut().zip(&database.revisions) {
            let stated = shard.partitions.get(&database.db_id).map(|held| held.stated.clone());
            let stated = stated.unwrap_or_default();
            let damage = if stated.revision < revision {
                out_of_date(folder)
            } else if stated.values.live_bytes > 0 && stated.values.file.bytes() == 0 {
                missing(&folder.value_file(stated.values.file.id))
            } else {
                continue;
            };
            shard.partitions.insert(database.db_id, Held { stated, verified: Err(damage).into() });
        }
    }
    shards
}

impl Records {
    /// Opens the manifest's records, for use in the opening after the manifest's.
    pub(crate) fn open(folder: Arc<Folder>, manifest: &Manifest) -> Result<Self, Error> {
        let records = Self::open_despite_damage(folder, manifest);
        records.known_damage().map_or(Ok(()), Err)?;
        records.sync()?;
        let values = records.folder.values();
        fs::create_dir_all(&values).map_err(at("create", &values))?;
        records.folder.sync_names()?;
        Ok(records)
    }

    /// What is damaged fails when it is read.
    pub(crate) fn open_despite_damage(folder: Arc<Folder>, manifest: &Manifest) -> Self {
        Self {
            shards: load_shards(&folder, manifest).into_iter().map(RwLock::new).collect(),
            folder,
            layout: manifest.layout,
            next_id: AtomicU64::new((manifest.openings + 1) << OPENING_SHIFT),
        }
    }

    fn known_damage(&self) -> Option<Error> {
        self.shards.iter().find_map(|shard| {
            let shard = shard.read();
            shard.tree.clone().err().or_else(|| shard.partitions.values().find_map(Held::damage))
        })
    }

    /// Lets go of sled's files. Every later read fails.
    pub(crate) fn close(&self) {
        self.shards.iter().for_each(|shard| *shard.write() = closed());
    }

    /// Opens sled again if a write has disabled it. It then has all that was flushed, and some
    /// prefix of the rest. Readers wait meanwhile.
    pub(crate) fn reopen_if_broken(&self, manifest: &Manifest) -> Result<(), Error> {
        if self.trees().is_ok_and(|trees| !trees.iter().any(|tree| tree.is_broken())) {
            return Ok(());
        }
        let mut shards: Vec<_> = self.shards.iter().map(RwLock::write).collect();
        shards.iter_mut().for_each(|shard| **shard = closed());
        let loaded = load_shards(&self.folder, manifest);
        shards.into_iter().zip(loaded).for_each(|(mut shard, loaded)| *shard = loaded);
        self.known_damage().map_or(Ok(()), Err)
    }

    /// For a summary it may give a stub, and does so whatever is wrong with the value.
    pub(crate) fn read(
        &self,
        db_id: DbId,
        hash: u64,
        key: &[u8],
        need: Need,
    ) -> Result<Option<Loaded>, Error> {
        let shard = self.shards[self.layout.shard(hash)].read();
        let Some((tree, partition)) = shard.partition(db_id)? else { return Ok(None) };
        partition.read(tree, self.layout, (hash, key), need)
    }

    /// Visits, in hash order, the records within `hashes`, which lie in one shard. The visitor
    /// also gets a way to load the record's value. It must not wait for a shard of the engine.
    pub(crate) fn scan(
        &self,
        db_id: DbId,
        hashes: &RangeInclusive<u64>,
        mut visit: impl FnMut(&Record<'_>, &dyn Fn() -> Result<Loaded, Error>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let shard = self.shards[self.layout.shard(*hashes.start())].read();
        let Some((tree, partition)) = shard.partition(db_id)? else { return Ok(()) };
        visit_in_order(&partition.layers, tree, self.layout, hashes, |raw| {
            let record = raw.parse()?;
            Ok(visit(&record, &|| partition.load(tree, &record, &[])))
        })
    }

    /// Visits every record of a partition. For the writer only.
    pub(crate) fn scan_all(
        &self,
        id: PartitionId,
        visit: impl FnMut(&Record<'_>),
    ) -> Result<(), Error> {
        let shard = self.shards[id.shard].read();
        let tree = shard.tree.as_deref().map_err(Error::clone)?;
        let Some(held) = shard.partitions.get(&id.db_id) else { return Ok(()) };
        let partition = held.scan_all(tree, visit)?;
        drop(shard);
        self.publish(id, partition);
        Ok(())
    }

    /// Reports all that is wrong with a partition, and every key that can still be read from it.
    pub(crate) fn salvage(&self, id: PartitionId, mut found: impl FnMut(Result<Loaded, Error>)) {
        let shard = self.shards[id.shard].read();
        if let Err(error) = shard.partition(id.db_id) {
            found(Err(error));
        }
        let (Ok(tree), Some(held)) = (&shard.tree, shard.partitions.get(&id.db_id)) else { return };
        let partition = held.partition();
        let places = partition
            .layers
            .iter()
            .flat_map(|layer| (0..layer.pages).map(move |index| (layer, index)));
        for page in places.filter_map(|(layer, index)| layer.page(tree, index).transpose()) {
            match page {
                Ok(page) => raw_records(&page)
                    .for_each(|raw| found(guarded(|| partition.load(tree, &raw?.parse()?, &[])))),
                Err(error) => found(Err(error)),
            }
        }
    }

    /// A partition as the writer needs it: verified, and with its sums right.
    pub(super) fn current(&self, id: PartitionId) -> Result<(Arc<Tree>, Partition), Error> {
        let shard = self.shards[id.shard].read();
        let partition =
            shard.partition(id.db_id)?.map(|(_, partition)| partition.clone()).unwrap_or_default();
        let tree = shard.tree.clone()?;
        let partition =
            if partition.changing { partition.scan_all(&tree, |_| ())? } else { partition };
        Ok((tree, partition))
    }

    fn publish(&self, id: PartitionId, partition: Partition) {
        self.shards[id.shard].write().partitions.insert(id.db_id, Held::sound(partition));
    }

    pub(super) fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub(crate) fn partitions(&self) -> Vec<PartitionId> {
        let of_shard = |(shard, partitions): (usize, &RwLock<ShardPartitions>)| {
            partitions
                .read()
                .partitions
                .keys()
                .map(|&db_id| PartitionId { db_id, shard })
                .collect::<Vec<_>>()
        };
        self.shards.iter().enumerate().flat_map(of_shard).collect()
    }

    /// How often a partition has been written.
    pub(crate) fn revision(&self, id: PartitionId) -> u64 {
        self.shards[id.shard]
            .read()
            .partitions
            .get(&id.db_id)
            .map_or(0, |held| held.stated.revision)
    }

    pub(crate) fn apply(&self, id: PartitionId, batch: &Batch) -> Result<Applied, Error> {
        self.folder.claim(WORKING_BYTES + 2 * batch.bytes() as u64)?;
        let (tree, partition) = self.current(id)?;
        let new_id = || self.new_id();
        let mut writer = Writer::new(&tree, self.layout, &new_id, partition);
        self.write_batch(id, &mut writer, batch)?;
        self.switch(id, &mut writer)?;
        while let Some(layers) = writer.partition.misshapen(id.shard)
            && self.has_room_to_rewrite(writer.partition.page_bytes(layers.clone()))?
        {
            writer.rewrite(layers.clone(), &[], writer.partition.page_bytes(layers))?;
            self.switch(id, &mut writer)?;
        }
        Ok(writer.applied)
    }

    /// Rewriting a layer only makes it faster to use, so on a full disk it waits.
    fn has_room_to_rewrite(&self, page_bytes: u64) -> Result<bool, Error> {
        Ok(self.folder.free_bytes()? >= WORKING_BYTES + 2 * page_bytes)
    }

    fn write_batch(
        &self,
        id: PartitionId,
        writer: &mut Writer<'_>,
        batch: &Batch,
    ) -> Result<(), Error> {
        let ([mut new, mut changed], layers) = (batch.sorted(), writer.partition.all_layers());
        // If most pages are written anyway, nothing is gained by keeping any keys apart.
        if changed.len() as u64 >= writer.partition.pages() {
            changed.append(&mut new);
            changed.sort_by_key(|raw| raw.hash);
            let grown_bytes = writer.partition.page_bytes(layers.clone()) + batch.new_page_bytes;
            let page_bytes = grown_bytes.max(batch.page_bytes);
            let is_in_shape =
                matches!(&writer.partition.layers[..], [only] if only.suits(page_bytes));
            if layers.is_empty() || (!is_in_shape && self.has_room_to_rewrite(page_bytes)?) {
                return writer.rewrite(layers, &changed, page_bytes);
            }
        }
        if !changed.is_empty() {
            self.record(id, writer.tree, Partition { changing: true, ..writer.partition.clone() })?;
            writer.update_in_place(changed)?;
        }
        if !new.is_empty() {
            writer.rewrite(layers.end..layers.end, &new, batch.new_page_bytes)?;
        }
        Ok(())
    }

    fn record(&self, id: PartitionId, tree: &Tree, partition: Partition) -> Result<(), Error> {
        tree.insert(id.key(), &partition.encode())?;
        self.publish(id, partition);
        Ok(())
    }

    /// Publishes the writer's partition, and then deletes what no reader can reach any more.
    pub(super) fn switch(&self, id: PartitionId, writer: &mut Writer<'_>) -> Result<(), Error> {
        writer.finish()?;
        self.record(id, writer.tree, writer.partition.clone())?;
        writer.unused_blobs.drain(..).try_for_each(|blob| blob.delete(writer.tree))?;
        writer.unused_layers.drain(..).try_for_each(|layer| layer.delete_pages(writer.tree))
    }

    /// The one generation, or during a compaction the new one and the old.
    fn trees(&self) -> Result<Vec<Arc<Tree>>, Error> {
        let ends = self.shards.first().into_iter().chain(self.shards.last());
        let mut trees =
            ends.map(|shard| shard.read().tree.clone()).collect::<Result<Vec<_>, _>>()?;
        trees.dedup_by(|first, second| Arc::ptr_eq(first, second));
        Ok(trees)
    }

    /// Lets sled keep about `bytes` of what it has read. With less, reading takes longer.
    pub(crate) fn allow_cache(&self, bytes: u64) -> Result<(), Error> {
        let trees = self.trees()?;
        trees.iter().for_each(|tree| tree.cached_bytes.store(bytes / trees.len() as u64, Relaxed));
        Ok(())
    }

    /// See [`Tree::flush`].
    pub(crate) fn flush(&self) -> Result<(), Error> {
        self.trees()?.iter().try_for_each(|tree| tree.flush())
    }

    /// [Cleans](Tree::clean) the generation that holds `shard`.
    pub(crate) fn clean(&self, shard: usize) -> Result<(), Error> {
        let tree = self.shards[shard].read().tree.clone()?;
        tree.clean()
    }

    /// See [`Tree::sync`].
    pub(crate) fn sync(&self) -> Result<(), Error> {
        self.trees()?.iter().try_for_each(|tree| tree.sync())
    }

    fn sled_file_bytes(&self) -> Result<u64, Error> {
        self.trees()?.iter().map(|tree| tree.file_bytes()).sum()
    }

    /// The volume of the spaces that are still `in_use`.
    pub(crate) fn volume(&self, in_use: &[DbId]) -> Result<Volume, Error> {
        let mut volume = Volume::default();
        for shard in self.shards.iter() {
            let shard = shard.read();
            for (db_id, held) in &shard.partitions {
                let partition = held.partition();
                volume.value_file_bytes += partition.values.file.bytes();
                if !in_use.contains(db_id) {
                    continue;
                }
                let pages = partition.pages() + partition.blob_bytes / CHUNK_BYTES as u64;
                let filters = partition.layers.iter().flat_map(|layer| &layer.members);
                volume.live_bytes += partition.sled_bytes() + partition.values.live_bytes;
                volume.sled_bytes += partition.sled_bytes();
                volume.pages += pages;
                volume.index_bytes += pages * SLED_BYTES_PER_PAGE
                    + partition.values.index.bytes()
                    + filters.map(|filter| filter.bytes() as u64).sum::<u64>();
            }
        }
        volume.sled_file_bytes = self.sled_file_bytes()?;
        volume.file_bytes = volume.sled_file_bytes + volume.value_file_bytes;
        volume.capacity_bytes = volume.sled_file_bytes / 4 + volume.value_file_bytes / 4 * 3;
        Ok(volume)
    }
}
