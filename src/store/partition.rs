//! A partition: the stored keys of one database in one shard, each in exactly one of its layers.
//!
//! A key is changed and deleted where it lies. New keys would land on a different page each, so a
//! checkpoint writes them together as a new layer, and layers are merged when there are many.
//! One insert switches a partition to layers that have been written whole.

use std::ops::{ControlFlow, Range, RangeInclusive};

use super::{
    layer::{Layer, LayerWriter, filter_of, visit_in_order},
    record::{Loaded, Payload, Raw, Record, find_record, raw_records},
    tree::{Tree, guarded},
    value_index::{IndexEntry, ValueIndex},
    values::{Mover, Values},
};
use crate::{
    base::{
        Error,
        codec::{Corrupt, Reader, Write},
    },
    keyspace::{Need, ShardLayout},
};

/// The most layers that a partition keeps. It varies with the shard, so that they do not all merge in
/// the same checkpoint.
/// A summary is taken from a log record of up to this size, and otherwise from a page.
const MAX_BYTES_CHEAPER_THAN_A_PAGE: u64 = 4096;
const MAX_LAYERS: Range<usize> = 12..20;

/// The bits of a partition's flags.
const CHANGING: u64 = 1;
const HAS_VALUES: u64 = 2;

/// Every hash of whichever shard a layer is in.
pub(super) const ALL_HASHES: RangeInclusive<u64> = 0..=u64::MAX;

#[derive(Clone, Default)]
pub(super) struct Partition {
    /// The oldest first. Only that one ever gains keys, and so it has no filter.
    pub(super) layers: Vec<Layer>,
    /// How often it has been written.
    pub(super) revision: u64,
    /// Its pages are being changed in place, so its sums and those of its layers lag behind them.
    pub(super) changing: bool,
    pub(super) blob_bytes: u64,
    pub(super) values: Values,
}

impl Partition {
    pub(super) fn encode(&self) -> Vec<u8> {
        let (mut out, none) = (Vec::new(), Layer::default());
        let (first, later) = self.layers.split_first().unwrap_or((&none, &[]));
        let Self { revision, changing, blob_bytes, .. } = *self;
        let Layer { id, pages, page_bytes, digest, .. } = *first;
        let flags = HAS_VALUES | if changing { CHANGING } else { 0 };
        for number in [id, pages.into(), revision, flags, page_bytes, blob_bytes] {
            out.varint(number);
        }
        out.word(digest);
        [self.values.file.id, self.values.live_bytes].into_iter().for_each(|it| out.varint(it));
        for &Layer { id, pages, page_bytes, digest, .. } in later {
            [id, pages.into(), page_bytes].into_iter().for_each(|number| out.varint(number));
            out.word(digest);
        }
        out
    }

    pub(super) fn decode(encoded: &[u8]) -> Result<Self, Corrupt> {
        let input = &mut Reader::new(encoded);
        let (id, pages) = (input.varint()?, input.narrow()?);
        let (revision, flags) = (input.varint()?, input.varint()?);
        let (page_bytes, blob_bytes, digest) = (input.varint()?, input.varint()?, input.word()?);
        let mut layers = vec![Layer { id, pages, page_bytes, digest, members: None }];
        let values = match flags & HAS_VALUES {
            0 => Values::default(),
            _ => Values::new(input.varint()?, input.varint()?),
        };
        while !input.is_empty() {
            let (id, pages, page_bytes) = (input.varint()?, input.narrow()?, input.varint()?);
            layers.push(Layer { id, pages, page_bytes, digest: input.word()?, members: None });
        }
        layers.retain(|layer| layer.pages > 0);
        Ok(Self { layers, revision, changing: flags & CHANGING != 0, blob_bytes, values })
    }

    pub(super) fn pages(&self) -> u64 {
        self.layers.iter().map(|layer| u64::from(layer.pages)).sum()
    }

    pub(super) fn page_bytes(&self, layers: Range<usize>) -> u64 {
        self.layers[layers].iter().map(|layer| layer.page_bytes).sum()
    }

    pub(super) fn all_layers(&self) -> Range<usize> {
        0..self.layers.len()
    }

    /// What it has in sled.
    pub(super) fn sled_bytes(&self) -> u64 {
        self.page_bytes(self.all_layers()) + self.blob_bytes
    }

    pub(super) fn drop_empty_layers(&mut self) {
        self.layers.retain(|layer| layer.page_bytes > 0);
        self.layers.iter_mut().take(1).for_each(|first| first.members = None);
    }

    /// Layers that should be written again as one.
    pub(super) fn misshapen(&self, shard: usize) -> Option<Range<usize>> {
        let count = self.layers.len();
        if count > MAX_LAYERS.start + shard % MAX_LAYERS.len() {
            // The newest ones, back to the layer that grows most by it: then few are merged often.
            let growth = |&first: &usize| {
                self.page_bytes(first..count) * 256 / self.layers[first].page_bytes.max(1)
            };
            return (0..count - 1).max_by_key(growth).map(|first| first..count);
        }
        self.layers.iter().position(|layer| !layer.suits(layer.page_bytes)).map(|at| at..at + 1)
    }

    pub(super) fn read(
        &self,
        tree: &Tree,
        layout: ShardLayout,
        (hash, key): (u64, &[u8]),
        need: Need,
    ) -> Result<Option<Loaded>, Error> {
        // What is wrong with another key's value is no concern of this one.
        if let Some(place) = self.values.index.find(hash)
            && (need == Need::Value || place.bytes <= MAX_BYTES_CHEAPER_THAN_A_PAGE)
            && let Ok(loaded) = guarded(|| match need {
                Need::Summary => self.values.stub(&tree.folder, place, (hash, key)),
                Need::Value => self.values.load(&tree.folder, place, (hash, key), &[]),
            })
        {
            return Ok(Some(loaded));
        }
        for layer in self.layers.iter().rev().filter(|layer| layer.may_hold(hash)) {
            if let Some(page) = layer.page(tree, layer.index(layout, hash))?
                && let Some(record) = find_record(&page, hash, key)?
            {
                if need == Need::Summary && record.chain().is_some() {
                    return Ok(Some(record.stub()));
                }
                return guarded(|| self.load(tree, &record, &[])).map(Some);
            }
        }
        Ok(None)
    }

    /// Visits every record, and returns the partition with its filters and value index built and its sums
    /// right. Fails unless those were.
    pub(super) fn scan_all(
        &self,
        tree: &Tree,
        mut visit: impl FnMut(&Record<'_>),
    ) -> Result<Self, Error> {
        let mut counted = Self { changing: false, blob_bytes: 0, ..self.clone() };
        let (mut as_stated, mut hashes) = (true, Vec::new());
        let (mut value_bytes, mut entries) = (0, Vec::new());
        // The writer keeps them right, unless it was cut short.
        let lacks_index = self.changing || self.values.index.bytes() == 0;
        for (at, layer) in counted.layers.iter_mut().enumerate() {
            let stated = (std::mem::take(&mut layer.page_bytes), std::mem::take(&mut layer.digest));
            let lacks_filter = at > 0 && layer.members.is_none();
            for found in layer.pages_in(tree, 0..=u32::MAX) {
                let (index, page) = found?;
                layer.count_page(index, &page);
                for raw in raw_records(&page) {
                    let record = raw?.parse()?;
                    counted.blob_bytes += record.blob().map_or(0, |blob| blob.bytes);
                    if let Some(chain) = record.chain() {
                        self.values.file.check(chain.last)?;
                        value_bytes += chain.bytes;
                        let entry = || IndexEntry::new(record.hash, Some(chain.last));
                        entries.extend(lacks_index.then(entry));
                    }
                    hashes.extend(lacks_filter.then_some(record.hash));
                    visit(&record);
                }
            }
            as_stated &= stated == (layer.page_bytes, layer.digest);
            if lacks_filter {
                layer.members = Some(filter_of(&std::mem::take(&mut hashes)));
            }
        }
        as_stated &= (counted.blob_bytes, value_bytes) == (self.blob_bytes, self.values.live_bytes);
        if self.changing || as_stated {
            counted.values.live_bytes = value_bytes;
            if lacks_index {
                counted.values.index = ValueIndex::default().changed(entries);
            }
            return Ok(counted);
        }
        Err(Corrupt("pages are missing or out of date; see `seawall check`").into())
    }

    /// Copies the partition as one new layer, within its generation or into another. With `move_values`
    /// its long values go to a new file, which then holds nothing else.
    pub(super) fn copy(
        &self,
        (from, to): (&Tree, &Tree),
        layout: ShardLayout,
        new_id: &dyn Fn() -> u64,
        move_values: bool,
    ) -> Result<Self, Error> {
        let mut writer = LayerWriter::new(to, layout, new_id, self.page_bytes(self.all_layers()));
        let mut mover = move_values.then(|| Mover::new(&to.folder, &self.values, new_id()));
        let mut moved = Vec::new();
        visit_in_order(&self.layers, from, layout, &ALL_HASHES, |raw| {
            let (record, mut raw) = (raw.parse()?, raw);
            if let (Some(chain), Some(mover)) = (record.chain(), &mut mover) {
                let payload = Payload::InFile(mover.take(record.hash, chain)?);
                moved.clear();
                Record { payload, ..record }.encode(&mut moved);
                raw = Raw { bytes: &moved, ..raw };
            } else if let Some(blob) = record.blob().filter(|_| !std::ptr::eq(from, to)) {
                blob.copy(from, to)?;
            }
            writer.push(raw).map(ControlFlow::Continue)
        })?;
        let values = mover.map_or_else(|| Ok(self.values.clone()), Mover::finish)?;
        Ok(Self { layers: vec![writer.finish()?.0], values, ..*self })
    }

    /// Builds the entry of one of its records, with `more_patches` applied after its own.
    pub(super) fn load(
        &self,
        tree: &Tree,
        record: &Record<'_>,
        more_patches: &[u8],
    ) -> Result<Loaded, Error> {
        let entry = match record.payload {
            Payload::Inline(value) => record.entry(value, more_patches)?,
            Payload::InFile(chain) => {
                let key = (record.hash, record.key);
                return self.values.load(&tree.folder, chain.last, key, more_patches);
            }
            Payload::InBlob { blob, base_bytes } => {
                let mut bytes = blob.read(tree)?;
                bytes.extend_from_slice(more_patches);
                let parts = bytes.split_at_checked(base_bytes as usize);
                let (value, patches) = parts.ok_or(Corrupt("a value is longer than its blob"))?;
                record.entry(value, patches)?
            }
            Payload::Patches(_) | Payload::Deletion => {
                return Err(Corrupt("a page holds a change instead of a value").into());
            }
        };
        Ok(Loaded { entry, stamp: record.stamp })
    }
}
