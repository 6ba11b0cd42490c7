//! Changes the pages of a run.

use std::ops::{ControlFlow, Range};

use super::{
    blob::{Blob, CHUNK_BYTES},
    layer::{Layer, LayerWriter, Page, WHOLE_PAGE, filter_of, visit_in_order},
    record::{MAX_INLINE_BYTES, Payload, Raw, Record, find_record, raw_records},
    run::{ALL_HASHES, Run, load},
    tree::Tree,
};
use crate::{
    base::{Error, Millis, codec::Corrupt},
    keyspace::Spread,
};

/// Old records are merged with their changes in pieces of this size.
const PIECE_BYTES: usize = 16 << 10;
/// Patches are folded into their value when they outgrow it, or take this many more chunks.
const MAX_EXTRA_CHUNKS: u64 = 64;

/// What a batch changed in a run.
#[derive(Default)]
pub(crate) struct Applied {
    pub(crate) added: Vec<u64>,
    pub(crate) removed: Vec<u64>,
    /// The earliest moment after which a written record is due.
    pub(crate) wake: Option<Millis>,
}

/// Applies sorted changes to one run.
pub(super) struct Writer<'a> {
    pub(super) tree: &'a Tree,
    pub(super) spread: Spread,
    pub(super) new_id: &'a dyn Fn() -> u64,
    pub(super) run: Run,
    pub(super) applied: Applied,
    /// What nothing refers to any more, but that a reader may still be on its way to.
    pub(super) unused_blobs: Vec<Blob>,
    pub(super) unused_layers: Vec<Layer>,
}

impl Writer<'_> {
    /// Changes each key in the layer that has it, or else in the first.
    pub(super) fn update_in_place(&mut self, mut changes: Vec<Raw<'_>>) -> Result<(), Error> {
        for at in self.run.all_layers().rev() {
            let layer = &self.run.layers[at];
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
        let (mut layer, spread) = (self.run.layers[at].clone(), self.spread);
        let pages = layer.pages as usize;
        let index = |raw: &Raw<'_>| spread.place(raw.hash, pages) as u32;
        let (mut merged, mut here, mut elsewhere) = (Vec::new(), Vec::new(), Vec::new());
        for changes in changes.chunk_by(|first, second| index(first) == index(second)) {
            let index = index(&changes[0]);
            let page = layer.page(self.tree, index)?;
            let old = page.as_deref().unwrap_or_default();
            here.clear();
            for &raw in changes {
                let belongs = at == 0 || find_record(old, raw.hash, raw.parse()?.key)?.is_some();
                if belongs { here.push(raw) } else { elsewhere.push(raw) }
            }
            if here.is_empty() {
                continue;
            }
            merged.clear();
            merged.push(WHOLE_PAGE);
            self.merge(old, &here, &mut merged)?;
            layer.write_page(self.tree, self.new_id, index, &merged)?;
            layer.discount_page(index, old);
            self.unused_blobs.extend(page.as_ref().and_then(Page::blob));
        }
        self.run.layers[at] = layer;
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
        let (tree, spread) = (self.tree, self.spread);
        let old: Vec<_> = self.run.layers.drain(layers.clone()).collect();
        let mut writer = LayerWriter::new(tree, spread, self.new_id, page_bytes);
        let mut merged = Vec::new();
        let mut write = |piece: &[u8], last_hash: u64| {
            let due = changes.partition_point(|raw| raw.hash <= last_hash);
            merged.clear();
            self.merge(piece, changes.split_off(..due).unwrap_or_default(), &mut merged)?;
            raw_records(&merged).try_for_each(|raw| writer.push(raw?))
        };
        let (mut piece, mut last_hash) = (Vec::new(), 0);
        visit_in_order(&old, tree, spread, &ALL_HASHES, |raw| {
            if piece.len() >= PIECE_BYTES && raw.hash > last_hash {
                write(&piece, last_hash)?;
                piece.clear();
            }
            piece.extend_from_slice(raw.bytes);
            last_hash = raw.hash;
            Ok(ControlFlow::Continue(()))
        })?;
        write(&piece, u64::MAX)?;
        let (layer, hashes) = writer.finish()?;
        let members = (layers.start > 0).then(|| filter_of(&hashes));
        self.run.layers.insert(layers.start, Layer { members, ..layer });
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
        let mut unused_blob = old.as_ref().and_then(Record::blob);
        let old_blob_bytes = unused_blob.map_or(0, |blob| blob.bytes);
        self.run.blob_bytes = self.run.blob_bytes.saturating_sub(old_blob_bytes);
        match (change.payload, &old) {
            (Payload::Inline(_), _) if raw.bytes.len() <= MAX_INLINE_BYTES => {
                out.extend_from_slice(raw.bytes);
            }
            (Payload::Inline(value), _) => self.write_in_blob(change, value, out)?,
            (Payload::Patches(patches), Some(old)) => match old.payload {
                Payload::InBlob { blob, base_bytes } if !needs_fold(blob, base_bytes, patches) => {
                    let blob = blob.extended(self.tree, patches)?;
                    self.run.blob_bytes += blob.bytes;
                    unused_blob = None;
                    Record { payload: Payload::InBlob { blob, base_bytes }, ..change }.encode(out);
                }
                _ => {
                    let mut folded = Vec::new();
                    load(self.tree, old, patches)?.entry.encode_value(&mut folded);
                    self.write_in_blob(change, &folded, out)?;
                }
            },
            (Payload::Deletion, _) => {}
            _ => return Err(Corrupt("a patched value is missing from its page").into()),
        }
        self.unused_blobs.extend(unused_blob);
        self.applied.wake = self.applied.wake.into_iter().chain(change.wake).min();
        match (old.is_some(), !matches!(change.payload, Payload::Deletion)) {
            (false, true) => self.applied.added.push(change.hash),
            (true, false) => self.applied.removed.push(change.hash),
            _ => {}
        }
        Ok(())
    }

    fn write_in_blob(
        &mut self,
        record: Record<'_>,
        value: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let blob = Blob::write(self.tree, (self.new_id)(), value)?;
        self.run.blob_bytes += blob.bytes;
        Record { payload: Payload::InBlob { blob, base_bytes: blob.bytes }, ..record }.encode(out);
        Ok(())
    }
}

fn needs_fold(blob: Blob, base_bytes: u64, patches: &[u8]) -> bool {
    let fewest_chunks = blob.bytes / CHUNK_BYTES as u64;
    blob.bytes + patches.len() as u64 > 2 * base_bytes
        || u64::from(blob.chunks()) > 2 * fewest_chunks + MAX_EXTRA_CHUNKS
}
