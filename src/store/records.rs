//! All stored keys. Any thread may read them, and takes no lock for it. One thread writes.

use std::{
    fs,
    ops::{ControlFlow, RangeInclusive},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::{
    Applied, Batch, DbShardId, Folder, Loaded, Manifest, Record,
    cursor::Source,
    data_file::DataFile,
    folder::at,
    index::{Allowance, BLOCK_BYTES},
    memory::MemoryShares,
    partition::Partition,
    record::Payload,
    tree::{Tree, WORKING_BYTES},
};
use crate::{
    base::{Error, ErrorKind},
    keyspace::{DbId, Need, ShardLayout},
};

/// Each takes a sync or two in every checkpoint, and is written again whole to give space back.
const PARTITION_BITS: u32 = 5;
/// The most files of values that are open, but for those being replaced.
#[cfg(feature = "server")]
pub(crate) const OPEN_FILES: u64 = 2 << PARTITION_BITS;
/// Ids of one opening. No process lives long enough to use them up.
const OPENING_SHIFT: u32 = 40;

/// How the shards divide among the partitions.
pub(super) fn partition_layout(shards: ShardLayout) -> ShardLayout {
    ShardLayout { shard_bits: shards.shard_bits.min(PARTITION_BITS) }
}

/// How much is stored.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Volume {
    pub(crate) live_bytes: u64,
    pub(crate) file_bytes: u64,
    /// The live bytes that the files can go on holding without growing.
    pub(crate) capacity_bytes: u64,
    pub(crate) pages: u64,
    /// Indexes, sled and the writer's buffers.
    pub(crate) memory_bytes: u64,
}

pub(super) struct Slot {
    pub(super) current: ArcSwap<Partition>,
    /// Held to build its first indexes, and by the writer to change one that may lack them.
    pub(super) indexing: Mutex<()>,
}

pub(crate) struct Records {
    pub(super) folder: Arc<Folder>,
    pub(super) shards: ShardLayout,
    pub(super) slots: Box<[Slot]>,
    pub(super) memory: Mutex<MemoryShares>,
    next_id: AtomicU64,
}

fn out_of_date(folder: &Folder) -> Error {
    let path = folder.path().display();
    let message = format!("{path} is damaged: sled has lost saved changes; see `seawall check`");
    Error::new(ErrorKind::Corrupt, message)
}

impl Records {
    /// Opens the manifest's records, for use in the opening after the manifest's.
    pub(crate) fn open(folder: Arc<Folder>, manifest: &Manifest) -> Result<Self, Error> {
        let records = Self::open_despite_damage(folder, manifest);
        records.partitions().find_map(|partition| partition.damage.clone()).map_or(Ok(()), Err)?;
        let values = records.folder.values();
        fs::create_dir_all(&values).map_err(at("create", &values))?;
        records.folder.sync_names()?;
        Ok(records)
    }

    /// What is damaged fails when it is read.
    pub(crate) fn open_despite_damage(folder: Arc<Folder>, manifest: &Manifest) -> Self {
        let open = |generation| {
            let tree = Tree::new(folder.clone(), generation);
            let exists = if manifest.openings > 0 { tree.check_exists() } else { Ok(()) };
            (exists.and_then(|()| tree.open()), tree)
        };
        let trees: Vec<_> = manifest.generations().map(open).collect();
        let hasher = Arc::new(manifest.hasher.clone());
        let slot = |number| {
            let (opened, tree) = &trees[usize::from(number < manifest.moved_partitions)];
            let mut partition = Partition::empty(number, tree.clone(), hasher.clone());
            partition.damage = opened.clone().and_then(|()| partition.read_root(&folder)).err();
            // sled silently drops what follows damage in its log, and so can come back with an old root.
            if manifest.revisions.get(number).is_some_and(|&saved| partition.revision < saved) {
                partition.damage.get_or_insert_with(|| out_of_date(&folder));
            }
            Slot { current: ArcSwap::from_pointee(partition), indexing: Mutex::new(()) }
        };
        Self {
            slots: (0..partition_layout(manifest.layout).shards()).map(slot).collect(),
            folder,
            shards: manifest.layout,
            memory: Mutex::default(),
            next_id: Self::first_id(manifest).into(),
        }
    }

    /// Lets go of all files. Every later read fails.
    pub(crate) fn close(&self) {
        for (slot, old) in self.slots.iter().zip(self.partitions()) {
            old.tree.close();
            let damage = Some(Error::new(ErrorKind::Closed, "the store is not open"));
            let empty = Partition::empty(old.number, old.tree.clone(), old.hasher.clone());
            slot.current.store(Arc::new(Partition { damage, ..empty }));
        }
    }

    pub(super) fn partitions(&self) -> impl Iterator<Item = Arc<Partition>> {
        self.slots.iter().map(|slot| slot.current.load_full())
    }

    pub(super) fn number_of(&self, hash: u64) -> usize {
        partition_layout(self.shards).shard(hash)
    }

    /// The changes of shards that share a partition are best [written](Self::write) together.
    pub(crate) fn ends_partition(&self, shard: usize) -> bool {
        (shard + 1).is_multiple_of(self.shards.shards() / self.slots.len())
    }

    pub(super) fn partition_of(&self, shard: usize) -> usize {
        self.number_of(*self.shards.hashes(shard).start())
    }

    pub(super) fn allowance(&self) -> Allowance {
        self.memory.lock().of_partition(self.slots.len())
    }

    /// A partition that is ready for use. The first to need it reads its keys from sled.
    pub(super) fn indexed(&self, number: usize) -> Result<Arc<Partition>, Error> {
        let slot = &self.slots[number];
        let is_ready = |partition: &Partition| partition.damage.is_some() || partition.is_indexed();
        let mut partition = slot.current.load_full();
        if !is_ready(&partition) {
            let _one_at_a_time = slot.indexing.lock();
            partition = slot.current.load_full();
            if !is_ready(&partition) {
                partition = match partition.reindexed(self.allowance()) {
                    Err(error) if error.kind() == ErrorKind::Corrupt => {
                        Arc::new(Partition { damage: Some(error), ..Partition::clone(&partition) })
                    }
                    indexed => indexed?.map_or(partition, Arc::new),
                };
                slot.current.store(partition.clone());
            }
        }
        partition.damage.clone().map_or(Ok(partition), Err)
    }

    /// False if the store certainly lacks every key with this hash. It reads nothing.
    #[inline]
    pub(crate) fn may_hold(&self, db_id: DbId, hash: u64) -> bool {
        self.slots[self.number_of(hash)].current.load().may_hold(db_id, hash)
    }

    /// For a summary it reads no long value, and succeeds even if the value is damaged.
    pub(crate) fn read(
        &self,
        db_id: DbId,
        hash: u64,
        key: &[u8],
        need: Need,
    ) -> Result<Option<Loaded>, Error> {
        let partition = self.indexed(self.number_of(hash))?;
        partition.find(db_id, (hash, key), Source::Blocks, |record| match (need, record.payload) {
            (Need::Value, _) => partition.load(record, &[]),
            (Need::Summary, Payload::Inline(_)) => {
                Ok(partition.load(record, &[]).unwrap_or_else(|_| record.stub()))
            }
            (Need::Summary, _) => Ok(record.stub()),
        })
    }

    /// What [`read`](Self::read) would give, if that is quick: it needs neither the device nor sled,
    /// meets no damage, and has no patches to apply.
    pub(crate) fn read_cached(
        &self,
        db_id: DbId,
        hash: u64,
        key: &[u8],
        need: Need,
    ) -> Option<Option<Loaded>> {
        let partition = self.slots[self.number_of(hash)].current.load();
        if partition.damage.is_some() || !partition.is_indexed() {
            return None;
        }
        let load = |record: &Record<'_>| {
            Ok(match record.payload {
                Payload::Chain(_) if need == Need::Summary => Some(record.stub()),
                Payload::Chain(chain) if chain.has_patches() => None,
                _ => partition.load_by(DataFile::read_cached, record, &[]).ok(),
            })
        };
        let found = partition.find(db_id, (hash, key), Source::CachedBlocks, load).ok()?;
        found.map_or(Some(None), |loaded| loaded.map(Some))
    }

    /// Visits, in hash order, the records within `hashes`, which lie in one shard. The visitor
    /// also gets a way to load the record's value.
    pub(crate) fn scan(
        &self,
        db_id: DbId,
        hashes: &RangeInclusive<u64>,
        mut visit: impl FnMut(&Record<'_>, &dyn Fn() -> Result<Loaded, Error>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let partition = self.indexed(self.number_of(*hashes.start()))?;
        partition.scan((db_id, hashes), Source::Blocks, |record| {
            visit(record, &|| partition.load(record, &[]))
        })
    }

    /// Like [`scan`](Self::scan), but from sled, and so without reading any value.
    pub(crate) fn scan_keys(
        &self,
        db_id: DbId,
        hashes: &RangeInclusive<u64>,
        visit: impl FnMut(&Record<'_>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let partition = self.indexed(self.number_of(*hashes.start()))?;
        partition.scan((db_id, hashes), Source::Directory, visit)
    }

    /// The database shards that may have records, in the order in which those lie.
    pub(crate) fn db_shards(&self) -> Vec<DbShardId> {
        let mut ids = Vec::new();
        for shard in 0..self.shards.shards() {
            let partition = self.slots[self.partition_of(shard)].current.load();
            ids.extend(partition.usage.keys().map(|&db_id| DbShardId { db_id, shard }));
        }
        ids.sort_unstable_by_key(|&id| (self.partition_of(id.shard), id));
        ids
    }

    /// How often each partition has been written.
    pub(crate) fn revisions(&self) -> Vec<u64> {
        self.partitions().map(|partition| partition.revision).collect()
    }

    pub(super) fn first_id(manifest: &Manifest) -> u64 {
        (manifest.openings + 1) << OPENING_SHIFT
    }

    /// For a file of that partition. Its low bits say whose it is, which a salvage needs to know.
    pub(super) fn new_id(&self, partition: usize) -> u64 {
        self.next_id.fetch_add(1 << PARTITION_BITS, Relaxed) | partition as u64
    }

    pub(super) fn owner_of(file_id: u64) -> usize {
        (file_id % (1 << PARTITION_BITS)) as usize
    }

    /// Stores `batches` durably, and says what each changed, in the order that it leaves them in.
    /// After an error readers see none of them. A crash keeps each partition's whole or not at all.
    pub(crate) fn write(&self, batches: &mut [Batch]) -> Result<Vec<Applied>, Error> {
        self.folder.claim(WORKING_BYTES + batches.iter().map(Batch::disk_bytes).sum::<u64>())?;
        batches.iter_mut().for_each(Batch::sort);
        let number = |batch: &Batch| self.partition_of(batch.id.shard);
        batches.sort_unstable_by_key(|batch| (number(batch), batch.id));
        let (mut written, mut outcomes) = (Vec::new(), Vec::new());
        for batches in batches.chunk_by(|first, second| number(first) == number(second)) {
            let old = self.indexed(number(&batches[0]))?;
            written.push(self.with_changes(&old, batches, &mut outcomes)?);
        }
        self.commit(written)?;
        Ok(outcomes)
    }

    /// Switches sled to `partitions`, and then the readers.
    pub(super) fn commit(&self, partitions: Vec<Partition>) -> Result<(), Error> {
        let written = (partitions.iter().try_for_each(Partition::write_root))
            .and_then(|()| partitions.iter().try_for_each(|partition| partition.tree.flush()));
        // sled may have roots that readers lack, until a repair puts the old ones back.
        written.inspect_err(|_| partitions.iter().for_each(|it| it.tree.set_broken()))?;
        partitions.into_iter().for_each(|partition| self.publish(partition));
        Ok(())
    }

    pub(super) fn publish(&self, partition: Partition) {
        self.slots[partition.number].current.store(Arc::new(partition));
    }

    /// The one generation, or during a compaction the new one and the old.
    pub(super) fn trees(&self) -> Vec<Arc<Tree>> {
        let mut trees: Vec<_> = self.partitions().map(|partition| partition.tree.clone()).collect();
        trees.dedup_by(|first, second| Arc::ptr_eq(first, second));
        trees
    }

    /// Only `databases`, which are sorted, count as live.
    pub(crate) fn volume(&self, databases: &[DbId]) -> Result<Volume, Error> {
        let mut volume =
            Volume { memory_bytes: self.memory.lock().writer_bytes(), ..Volume::default() };
        for partition in self.partitions() {
            let live =
                partition.usage.iter().filter(|(db_id, _)| databases.binary_search(db_id).is_ok());
            volume.live_bytes += live.map(|(_, it)| it.block_bytes + it.chain_bytes).sum::<u64>();
            volume.file_bytes += partition.files().map(|file| file.bytes()).sum::<u64>();
            let pages = partition.layers.iter().map(|it| it.blocks.bytes.div_ceil(BLOCK_BYTES));
            volume.pages += pages.sum::<u64>();
            volume.memory_bytes += partition.index_bytes();
        }
        // On a tight disk a file is written again well before a quarter of it is dead.
        volume.capacity_bytes = volume.file_bytes / 4 * 3;
        for tree in self.trees() {
            volume.file_bytes += tree.file_bytes()?;
            volume.memory_bytes += tree.memory_bytes();
        }
        Ok(volume)
    }
}
