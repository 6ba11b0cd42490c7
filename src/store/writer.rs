//! Changes the pages of a partition.

use std::ops::{ControlFlow, Range};

use super::{
    blob::Blob,
    layer::{Layer, LayerWriter, Page, WHOLE_PAGE, filter_of, visit_in_order},
    partition::{ALL_HASHES, Partition},
    record::{MAX_INLINE_BYTES, Payload, Raw, Record, find_record, raw_records},
    tree::Tree,
    value_index::IndexEntry,
    value_log::{Appender, Chain},
    values::Values,
};
use crate::{
    base::{Error, ErrorKind, Millis, codec::Corrupt},
    keyspace::ShardLayout,
};

/// Old records are merged with their changes in slices of this size.
const SLICE_BYTES: usize = 16 << 10;
/// Patches are folded into their value when they outgrow it, or are more than this many and one
/// for every so many of its bytes.
const FEW_PATCHES: u64 = 64;
const VALUE_BYTES_PER_PATCH: u64 = 8 << 10;
/// Changed pages wait, up to this size, so that the values that they refer to share one sync.
const MAX_WAITING_BYTES: usize = 2 << 20;

/// What a batch changed in a partition.
#[derive(Default)]
pub(crate) struct Applied {
    pub(crate) added: Vec<u64>,
    pub(crate) removed: Vec<u64>,
    /// The earliest moment after which a written record is due.
    pub(crate) next_expiry: Option<Millis>,
}

/// Applies sorted changes to one partition.
pub(super) struct Writer<'a> {
    pub(super) tree: &'a Tree,
    layout: ShardLayout,
    new_id: &'a dyn Fn() -> u64,
    pub(super) partition: Partition,
    pub(super) applied: Applied,
    appender: Appender<'a>,
    index: Vec<IndexEntry>,
    /// Pages with their layer and index, and the bytes of them all.
    waiting: Vec<(usize, u32, Vec<u8>)>,
    waiting_bytes: usize,
    /// What nothing refers to any more, but that a reader may still be on its way to.
    pub(super) unused_blobs: Vec<Blob>,
    pub(super) unused_layers: Vec<Layer>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(
        tree: &'a Tree,
        layout: ShardLayout,
        new_id: &'a dyn Fn() -> u64,
        mut partition: Partition,
    ) -> Self {
        if partition.values.file.id == 0 {
            partition.values = Values::new(new_id(), 0);
        }
        Self {
            tree,
            layout,
            new_id,
            appender: Appender::new(&tree.folder, partition.values.file.clone()),
            partition,
            applied: Applied::default(),
            index: Vec::new(),
            waiting: Vec::new(),
            waiting_bytes: 0,
            unused_blobs: Vec::new(),
            unused_layers: Vec::new(),
        }
    }

    /// Completes `partition`, so that the caller can switch to it.
    pub(super) fn finish(&mut self) -> Result<(), Error> {
        self.write_waiting_pages()?;
        let index = &mut self.partition.values.index;
        *index = index.changed(std::mem::take(&mut self.index));
        self.partition.revision += 1;
        self.partition.drop_empty_layers();
        Ok(())
    }

    fn write_waiting_pages(&mut self) -> Result<(), Error> {
        self.appender.sync()?;
        self.waiting_bytes = 0;
        self.waiting.drain(..).try_for_each(|(at, index, page)| {
            self.partition.layers[at].write_page(self.tree, self.new_id, index, &page)
        })
    }

    /// Changes each key in the layer that has it, or else in the first.
    pub(super) fn update_in_place(&mut self, mut changes: Vec<Raw<'_>>) -> Result<(), Error> {
        for at in self.partition.all_layers().rev() {
            let layer = &self.partition.layers[at];
            let likely: Vec<_> = changes.extract_if(.., |raw| layer.may_hold(raw.hash)).collect();
            let elsewhere = self.update_layer(at, &likely)?;
            if !elsewhere.is_empty() {
                changes.extend(elsewhere);
                changes.sort_by_key(|raw| raw.hash);
            }
        }
        Ok(())
    }

    /// Returns the changes that belong to another layer.
    fn update_layer<'c>(&mut self, at: usize, changes: &[Raw<'c>]) -> Result<Vec<Raw<'c>>, Error> {
        let (pages, layout) = (self.partition.layers[at].pages as usize, self.layout);
        let index = |raw: &Raw<'_>| layout.place(raw.hash, pages) as u32;
        let (mut here, mut elsewhere) = (Vec::new(), Vec::new());
        for changes in changes.chunk_by(|first, second| index(first) == index(second)) {
            let index = index(&changes[0]);
            let page = self.partition.layers[at].page(self.tree, index)?;
            let old = page.as_deref().unwrap_or_default();
            here.clear();
            for &raw in changes {
                let belongs = at == 0 || find_record(old, raw.hash, raw.parse()?.key)?.is_some();
                if belongs { here.push(raw) } else { elsewhere.push(raw) }
            }
            if here.is_empty() {
                continue;
            }
            let mut merged = Vec::with_capacity(1 + old.len());
            merged.push(WHOLE_PAGE);
            self.merge(old, &here, &mut merged)?;
            self.partition.layers[at].discount_page(index, old);
            self.unused_blobs.extend(page.as_ref().and_then(Page::blob));
            self.waiting_bytes += merged.capacity();
            self.waiting.push((at, index, merged));
            if self.appender.is_synced() || self.waiting_bytes > MAX_WAITING_BYTES {
                self.write_waiting_pages()?;
            }
        }
        Ok(elsewhere)
    }

    /// Writes one layer in place of `layers`, with pages to suit `page_bytes`. No other layer may
    /// have a key of `changes`. The caller switches to it.
    pub(super) fn rewrite(
        &mut self,
        layers: Range<usize>,
        mut changes: &[Raw<'_>],
        page_bytes: u64,
    ) -> Result<(), Error> {
        let (tree, layout) = (self.tree, self.layout);
        let old: Vec<_> = self.partition.layers.drain(layers.clone()).collect();
        let mut writer = LayerWriter::new(tree, layout, self.new_id, page_bytes);
        let mut merged = Vec::new();
        let mut write = |slice: &[u8], last_hash: u64| {
            let due = changes.partition_point(|raw| raw.hash <= last_hash);
            merged.clear();
            self.merge(slice, changes.split_off(..due).unwrap_or_default(), &mut merged)?;
            raw_records(&merged).try_for_each(|raw| writer.push(raw?))
        };
        let (mut slice, mut last_hash) = (Vec::new(), 0);
        visit_in_order(&old, tree, layout, &ALL_HASHES, |raw| {
            if slice.len() >= SLICE_BYTES && raw.hash > last_hash {
                write(&slice, last_hash)?;
                slice.clear();
            }
            slice.extend_from_slice(raw.bytes);
            last_hash = raw.hash;
            Ok(ControlFlow::Continue(()))
        })?;
        write(&slice, u64::MAX)?;
        let (layer, hashes) = writer.finish()?;
        let members = (layers.start > 0).then(|| filter_of(&hashes));
        self.partition.layers.insert(layers.start, Layer { members, ..layer });
        self.unused_layers.extend(old);
        Ok(())
    }

    /// Appends to `out` the records of `old` with `changes` applied. Both are in hash order.
    fn merge(&mut self, old: &[u8], changes: &[Raw<'_>], out: &mut Vec<u8>) -> Result<(), Error> {
        let mut old = raw_records(old).peekable();
        let mut same_hash = Vec::new();
        for changes in changes.chunk_by(|first, second| first.hash == second.hash) {
            let hash = changes[0].hash;
            while let Some(raw) =
                old.next_if(|raw| raw.is_err() || raw.is_ok_and(|r| r.hash <= hash))
            {
                match raw? {
                    raw if raw.hash < hash => out.extend_from_slice(raw.bytes),
                    raw => same_hash.push(raw.parse()?),
                }
            }
            for raw in changes {
                let change = raw.parse()?;
                let replaced = same_hash.iter().position(|record| record.key == change.key);
                self.apply(replaced.map(|at| same_hash.swap_remove(at)), change, *raw, out)?;
            }
            same_hash.drain(..).for_each(|record| record.encode(out));
        }
        old.try_for_each(|raw| raw.map(|raw| out.extend_from_slice(raw.bytes)))?;
        Ok(())
    }

    fn apply(
        &mut self,
        old: Option<Record<'_>>,
        change: Record<'_>,
        raw: Raw<'_>,
        out: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let (old_blob, old_chain) = old.map_or((None, None), |old| (old.blob(), old.chain()));
        let chain = match (change.payload, &old, old_chain) {
            (Payload::Inline(value), ..) if value.len() <= MAX_INLINE_BYTES => {
                out.extend_from_slice(raw.bytes);
                None
            }
            (Payload::Inline(_), ..) => Some(self.appender.append(Chain::default(), raw.body())?),
            (Payload::Patches(patches), _, Some(chain)) if !needs_fold(chain, patches) => {
                Some(self.appender.append(chain, raw.body())?)
            }
            (Payload::Patches(patches), Some(old), _) => {
                match (self.fold(old, change, patches), old_chain) {
                    // Only its TTL changed, which must not fail every checkpoint. It stays as damaged as it is.
                    (Err(error), Some(chain))
                        if patches.is_empty() && error.kind() == ErrorKind::Corrupt =>
                    {
                        Some(self.appender.append(chain, raw.body())?)
                    }
                    (folded, _) => Some(folded?),
                }
            }
            (Payload::Deletion, ..) => None,
            _ => return Err(Corrupt("a patched value is missing from its page").into()),
        };
        chain.inspect(|&chain| Record { payload: Payload::InFile(chain), ..change }.encode(out));
        if chain.or(old_chain).is_some() {
            let [before, after] = [old_chain, chain].map(|it| it.map_or(0, |chain| chain.bytes));
            self.partition.values.live_bytes =
                self.partition.values.live_bytes.saturating_sub(before) + after;
            self.index.push(IndexEntry::new(change.hash, chain.map(|chain| chain.last)));
        }
        if let Some(blob) = old_blob {
            self.partition.blob_bytes = self.partition.blob_bytes.saturating_sub(blob.bytes);
            self.unused_blobs.push(blob);
        }
        self.applied.next_expiry =
            self.applied.next_expiry.into_iter().chain(change.next_expiry).min();
        match (old.is_some(), !matches!(change.payload, Payload::Deletion)) {
            (false, true) => self.applied.added.push(change.hash),
            (true, false) => self.applied.removed.push(change.hash),
            _ => {}
        }
        Ok(())
    }

    /// Writes the value of `old` anew, with `patches` applied and otherwise as `change` has it.
    fn fold(
        &mut self,
        old: &Record<'_>,
        change: Record<'_>,
        patches: &[u8],
    ) -> Result<Chain, Error> {
        let (entry, mut folded) = (self.partition.load(self.tree, old, patches)?.entry, Vec::new());
        let record = Record { payload: Payload::Inline(&[]), ..change };
        record.encode_with(&mut folded, |out| entry.encode_value(out));
        self.appender.append(Chain::default(), Raw { hash: change.hash, bytes: &folded }.body())
    }
}

fn needs_fold(chain: Chain, patches: &[u8]) -> bool {
    let base_bytes = chain.bytes.saturating_sub(chain.patch_bytes);
    chain.patch_bytes + patches.len() as u64 > base_bytes
        || chain.patches >= FEW_PATCHES + base_bytes / VALUE_BYTES_PER_PATCH
}
