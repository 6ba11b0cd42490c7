//! A partition: the stored keys of all databases in some neighbouring shards.
//!
//! It is a stack of layers, and a key's record in the newest layer that has one is the one that
//! counts. A `Partition` never changes. The writer makes the next one, and one insert of its root
//! into sled switches to that.

use std::{
    collections::BTreeMap,
    ops::{ControlFlow, RangeInclusive},
    sync::Arc,
};

use super::{
    Folder,
    cursor::{Cursor, Source, merge},
    data_file::{DataFile, Extent, ReadFile, WRONG_CHECKSUM, decode_size},
    index::{Allowance, Index, Size, Sizing},
    layer::Layer,
    record::{Loaded, Payload, Record, position},
    tree::{Tree, guarded},
};
use crate::{
    base::{
        Error, KeyHasher, Throttle,
        codec::{Reader, Write},
    },
    keyspace::DbId,
};

/// The live bytes of one database.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Usage {
    pub(super) block_bytes: u64,
    pub(super) chain_bytes: u64,
}

impl Usage {
    pub(super) fn add(&mut self, record: &Record<'_>) {
        self.block_bytes += record.block_bytes();
        self.chain_bytes += record.chain_bytes();
    }

    pub(super) fn remove(&mut self, record: &Record<'_>) {
        self.block_bytes = self.block_bytes.saturating_sub(record.block_bytes());
        self.chain_bytes = self.chain_bytes.saturating_sub(record.chain_bytes());
    }
}

#[derive(Clone)]
pub(super) struct Partition {
    pub(super) number: usize,
    pub(super) tree: Arc<Tree>,
    pub(super) hasher: Arc<KeyHasher>,
    /// Why none of it can be used.
    pub(super) damage: Option<Error>,
    /// How often it has been written.
    pub(super) revision: u64,
    /// The files of its layers' blocks, and of its long values.
    pub(super) blocks: Option<Arc<DataFile>>,
    pub(super) chains: Option<Arc<DataFile>>,
    /// The oldest first.
    pub(super) layers: Vec<Layer>,
    /// The records of a database that is not here are dead.
    pub(super) usage: BTreeMap<DbId, Usage>,
}

impl Partition {
    pub(super) fn empty(number: usize, tree: Arc<Tree>, hasher: Arc<KeyHasher>) -> Self {
        let (layers, usage) = Default::default();
        let (damage, blocks, chains) = (None, None, None);
        Self { number, tree, hasher, damage, revision: 0, blocks, chains, layers, usage }
    }

    /// Fills an empty one from sled, and opens its files. Its indexes are still to be built.
    pub(super) fn read_root(&mut self, folder: &Folder) -> Result<(), Error> {
        let (Some(root), mut bytes) = (self.tree.root(self.number)?, Vec::new()) else {
            return Ok(());
        };
        self.tree.read(root, Extent { offset: 0, bytes: root.bytes }, &mut bytes)?;
        let input = &mut Reader::new(&bytes);
        self.revision = input.varint()?;
        let file_ids = [input.varint()?, input.varint()?];
        self.layers =
            (0..input.count()?).map(|_| Layer::decode(input)).collect::<Result<_, _>>()?;
        while !input.is_empty() {
            let (db_id, block_bytes) = (DbId(input.varint()?), decode_size(input)?);
            self.usage.insert(db_id, Usage { block_bytes, chain_bytes: decode_size(input)? });
        }
        for (file, id) in [&mut self.blocks, &mut self.chains].into_iter().zip(file_ids) {
            *file = (id != 0).then(|| DataFile::open(folder, id)).transpose()?;
        }
        Ok(())
    }

    /// Makes this the partition that sled has, once sled is flushed.
    pub(super) fn write_root(&self) -> Result<(), Error> {
        let mut out = Vec::new();
        out.varint(self.revision);
        for file in [&self.blocks, &self.chains] {
            out.varint(file.as_ref().map_or(0, |file| file.id));
        }
        out.varint(self.layers.len() as u64);
        self.layers.iter().for_each(|layer| layer.encode(&mut out));
        for (db_id, usage) in &self.usage {
            [db_id.0, usage.block_bytes, usage.chain_bytes]
                .into_iter()
                .for_each(|it| out.varint(it));
        }
        let mut blob = self.tree.write();
        blob.push(&out)?;
        self.tree.set_root(self.number, blob.finish()?)
    }

    pub(super) fn files(&self) -> impl Iterator<Item = &Arc<DataFile>> {
        self.blocks.iter().chain(&self.chains)
    }

    /// Of all its databases.
    pub(super) fn live(&self) -> Usage {
        self.usage.values().fold(Usage::default(), |sum, usage| Usage {
            block_bytes: sum.block_bytes + usage.block_bytes,
            chain_bytes: sum.chain_bytes + usage.chain_bytes,
        })
    }

    pub(super) fn directory_bytes(&self) -> u64 {
        self.layers.iter().map(|layer| layer.directory.bytes).sum()
    }

    pub(super) fn sizes(&self) -> Vec<Size> {
        self.layers.iter().map(Layer::size).collect()
    }

    pub(super) fn index_bytes(&self) -> u64 {
        self.layers.iter().flat_map(|layer| &layer.index).map(|index| index.bytes()).sum()
    }

    pub(super) fn is_indexed(&self) -> bool {
        self.layers.iter().all(|layer| layer.index.is_some())
    }

    /// The same partition with indexes that suit `allowance`, or `None` if those it has will do.
    pub(super) fn reindexed(&self, allowance: Allowance) -> Result<Option<Self>, Error> {
        let must_shrink = self.index_bytes() > allowance.bytes || !allowance.has_filters;
        let mut next = None;
        for (at, wanted) in allowance.divide(&self.sizes()).into_iter().enumerate() {
            let suits = self.layers[at].index.as_ref().is_some_and(|index| {
                !(index.sizing.is_far_coarser_than(wanted)
                    || (must_shrink && index.sizing.is_finer_than(wanted)))
            });
            if !suits {
                let index = self.build_index(&self.layers[at], wanted)?;
                next.get_or_insert_with(|| self.clone()).layers[at].index = Some(Arc::new(index));
            }
        }
        Ok(next)
    }

    fn build_index(&self, layer: &Layer, sizing: Sizing) -> Result<Index, Error> {
        let (mut index, mut throttle) = (Index::new(sizing, layer.records), Throttle::new());
        let (mut cursor, mut block) = (Cursor::new(self, layer, Source::Directory), None);
        let mut chains_end = 0;
        for _ in 0..layer.records {
            let position = cursor.advance()?;
            if let Payload::Chain(chain) = cursor.record().payload {
                chains_end = chain.last.end().max(chains_end);
            }
            if block.replace(cursor.place.block) != Some(cursor.place.block) {
                index.add_block(position, cursor.place);
                throttle.yield_now();
            }
            index.add_record(position);
        }
        // A partition is indexed before it is written.
        self.blocks.iter().for_each(|file| file.claim_up_to(layer.blocks.end()));
        self.chains.iter().for_each(|file| file.claim_up_to(chains_end));
        index.fences.shrink_to_fit();
        Ok(index)
    }

    /// False if it certainly lacks every key with this hash.
    #[inline]
    pub(super) fn may_hold(&self, db_id: DbId, hash: u64) -> bool {
        self.damage.is_some() || self.layers.iter().any(|it| it.may_hold(position(db_id, hash)))
    }

    /// Shows `visit` the record of `key`, if it has one.
    pub(super) fn find<R>(
        &self,
        db_id: DbId,
        (hash, key): (u64, &[u8]),
        source: Source,
        visit: impl FnOnce(&Record<'_>) -> Result<R, Error>,
    ) -> Result<Option<R>, Error> {
        if !self.usage.contains_key(&db_id) {
            return Ok(None);
        }
        let position = position(db_id, hash);
        for layer in self.layers.iter().rev().filter(|layer| layer.may_hold(position)) {
            let mut cursor = Cursor::new(self, layer, source);
            if cursor.find(position, key)? {
                let record = cursor.record();
                return (!record.is_deletion()).then(|| visit(&record)).transpose();
            }
        }
        Ok(None)
    }

    /// Visits in order the keys of one database within `hashes`.
    pub(super) fn scan(
        &self,
        (db_id, hashes): (DbId, &RangeInclusive<u64>),
        source: Source,
        mut visit: impl FnMut(&Record<'_>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        if !self.usage.contains_key(&db_id) {
            return Ok(());
        }
        let positions = position(db_id, *hashes.start())..=position(db_id, *hashes.end());
        merge(self, &self.layers, source, positions, |record| {
            Ok(if record.is_deletion() { ControlFlow::Continue(()) } else { visit(record) })
        })
    }

    /// Builds the entry of one of its records, with `more_patches` applied after its own.
    pub(super) fn load(&self, record: &Record<'_>, more_patches: &[u8]) -> Result<Loaded, Error> {
        self.load_by(DataFile::read, record, more_patches)
    }

    pub(super) fn load_by(
        &self,
        read: ReadFile,
        record: &Record<'_>,
        more_patches: &[u8],
    ) -> Result<Loaded, Error> {
        let entry = guarded(|| match record.payload {
            Payload::Inline(value) => Ok(record.entry(value, more_patches)?),
            Payload::Chain(chain) => {
                let (value, links) = chain.read(self.chains.as_deref(), read)?;
                let mut patches = Vec::new();
                links.into_iter().for_each(|link| patches.extend_from_slice(link.bytes()));
                patches.extend_from_slice(more_patches);
                Ok(record.entry(value.bytes(), &patches)?)
            }
            _ => Err(WRONG_CHECKSUM.into()),
        })?;
        Ok(Loaded { entry, stamp: record.stamp })
    }
}
