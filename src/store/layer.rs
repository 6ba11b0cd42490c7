//! A layer: some keys of a partition, in pages that split the shard's hashes evenly.
//!
//! Pages never split. When their mean size leaves its range, the layer is written again under a
//! new id. Every other change is one insert of a whole page, after the blobs that it refers to,
//! so a crash at any point leaves each key either old or new.

use std::{
    ops::{ControlFlow, Deref, RangeInclusive},
    sync::Arc,
};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    blob::Blob,
    record::{Raw, raw_records},
    tree::{MAX_VALUE_BYTES, Stored, Tree, TreeKey},
};
use crate::{
    base::{
        Error,
        codec::{Corrupt, Reader},
    },
    bloom::Filter,
    keyspace::ShardLayout,
};

const PAGE_CLASS: u8 = b'P';
/// A page is this tag and its records, or, if those are too long, the other tag and their blob.
pub(super) const WHOLE_PAGE: u8 = 0;
const PAGE_IN_BLOB: u8 = 1;

/// sled costs much the same for any value up to 2 KB, and keeps some memory for each.
const NEW_PAGE_BYTES: u64 = 1536;
const MEAN_PAGE_BYTES: RangeInclusive<u64> = 256..=3072;
/// How often a layer's page is read for a key of another layer.
const FALSE_POSITIVE_RATE: f64 = 0.004;

#[derive(Clone, Default)]
pub(super) struct Layer {
    pub(super) id: u64,
    pub(super) pages: u32,
    pub(super) page_bytes: u64,
    /// The sum of the pages' hashes.
    pub(super) digest: u64,
    /// The keys that it had when it was written or first read. Without this it may have any.
    pub(super) members: Option<Arc<Filter<1>>>,
}

pub(super) fn filter_of(hashes: &[u64]) -> Arc<Filter<1>> {
    let mut filter = Filter::new(hashes.len() as u64, FALSE_POSITIVE_RATE);
    hashes.iter().for_each(|&hash| filter.add(hash));
    Arc::new(filter)
}

fn page_hash(index: u32, records: &[u8]) -> u64 {
    if records.is_empty() { 0 } else { xxh3_64_with_seed(records, index.into()) }
}

pub(super) enum Page {
    Whole(Stored),
    InBlob(Blob, Vec<u8>),
}

impl Page {
    fn read(tree: &Tree, stored: Stored) -> Result<Self, Error> {
        match &*stored {
            [WHOLE_PAGE, ..] => Ok(Self::Whole(stored)),
            [PAGE_IN_BLOB, reference @ ..] => {
                let blob = Blob::decode(&mut Reader::new(reference))?;
                Ok(Self::InBlob(blob, blob.read(tree)?))
            }
            _ => Err(Corrupt("a page has an unknown form").into()),
        }
    }

    pub(super) fn blob(&self) -> Option<Blob> {
        if let Self::InBlob(blob, _) = self { Some(*blob) } else { None }
    }
}

impl Deref for Page {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Whole(stored) => &stored[1..],
            Self::InBlob(_, records) => records,
        }
    }
}

impl Layer {
    pub(super) fn may_hold(&self, hash: u64) -> bool {
        self.members.as_ref().is_none_or(|members| members.may_contain(hash))
    }

    pub(super) fn count_page(&mut self, index: u32, records: &[u8]) {
        self.page_bytes += records.len() as u64;
        self.digest = self.digest.wrapping_add(page_hash(index, records));
    }

    pub(super) fn discount_page(&mut self, index: u32, records: &[u8]) {
        self.page_bytes = self.page_bytes.saturating_sub(records.len() as u64);
        self.digest = self.digest.wrapping_sub(page_hash(index, records));
    }

    pub(super) fn key(&self, index: u32) -> TreeKey {
        TreeKey::new(PAGE_CLASS, self.id, index)
    }

    pub(super) fn index(&self, layout: ShardLayout, hash: u64) -> u32 {
        layout.place(hash, self.pages as usize) as u32
    }

    pub(super) fn page(&self, tree: &Tree, index: u32) -> Result<Option<Page>, Error> {
        tree.get(self.key(index))?.map(|stored| Page::read(tree, stored)).transpose()
    }

    /// The pages among `indices` that hold anything.
    pub(super) fn pages_in<'t>(
        &self,
        tree: &'t Tree,
        indices: RangeInclusive<u32>,
    ) -> impl Iterator<Item = Result<(u32, Page), Error>> + use<'t> {
        tree.range(self.key(*indices.start())..=self.key(*indices.end())).map(|found| {
            let (key, stored) = found?;
            Ok((key.index(), Page::read(tree, stored)?))
        })
    }

    /// `tagged` is [`WHOLE_PAGE`] and the records.
    pub(super) fn write_page(
        &mut self,
        tree: &Tree,
        new_id: &dyn Fn() -> u64,
        index: u32,
        tagged: &[u8],
    ) -> Result<(), Error> {
        let (key, records) = (self.key(index), &tagged[1..]);
        self.count_page(index, records);
        if records.is_empty() {
            tree.remove(key)
        } else if tagged.len() <= MAX_VALUE_BYTES {
            tree.insert(key, tagged)
        } else {
            let mut reference = vec![PAGE_IN_BLOB];
            Blob::write(tree, new_id(), records)?.encode(&mut reference);
            tree.insert(key, &reference)
        }
    }

    /// Whether `page_bytes` would be spread well over this layer's pages.
    pub(super) fn suits(&self, page_bytes: u64) -> bool {
        match u64::from(self.pages) {
            ..=1 => page_bytes <= *MEAN_PAGE_BYTES.end(),
            pages => MEAN_PAGE_BYTES.contains(&(page_bytes / pages)),
        }
    }

    /// Deletes the pages, but not the values that their records keep in blobs.
    pub(super) fn delete_pages(&self, tree: &Tree) -> Result<(), Error> {
        for found in self.pages_in(tree, 0..=u32::MAX) {
            let (index, page) = found?;
            tree.remove(self.key(index))?;
            page.blob().map_or(Ok(()), |blob| blob.delete(tree))?;
        }
        Ok(())
    }
}

/// Writes a new layer from records in hash order.
pub(super) struct LayerWriter<'a> {
    tree: &'a Tree,
    layout: ShardLayout,
    new_id: &'a dyn Fn() -> u64,
    layer: Layer,
    page: Vec<u8>,
    index: u32,
    hashes: Vec<u64>,
}

impl<'a> LayerWriter<'a> {
    /// With pages to suit `page_bytes`.
    pub(super) fn new(
        tree: &'a Tree,
        layout: ShardLayout,
        new_id: &'a dyn Fn() -> u64,
        page_bytes: u64,
    ) -> Self {
        let pages = page_bytes.div_ceil(NEW_PAGE_BYTES).clamp(1, u32::MAX.into()) as u32;
        let layer = Layer { id: new_id(), pages, ..Layer::default() };
        Self { tree, layout, new_id, layer, page: vec![WHOLE_PAGE], index: 0, hashes: Vec::new() }
    }

    pub(super) fn push(&mut self, raw: Raw<'_>) -> Result<(), Error> {
        let index = self.layer.index(self.layout, raw.hash);
        if index != self.index {
            self.end_page()?;
            self.index = index;
        }
        self.page.extend_from_slice(raw.bytes);
        self.hashes.push(raw.hash);
        Ok(())
    }

    fn end_page(&mut self) -> Result<(), Error> {
        if self.page.len() > 1 {
            self.layer.write_page(self.tree, self.new_id, self.index, &self.page)?;
            self.page.truncate(1);
        }
        Ok(())
    }

    /// The layer, and the hashes of its keys.
    pub(super) fn finish(mut self) -> Result<(Layer, Vec<u64>), Error> {
        self.end_page()?;
        Ok((self.layer, self.hashes))
    }
}

/// The next record of one layer.
struct Cursor<Pages> {
    pages: Pages,
    page: Page,
    offset: usize,
    hash: u64,
}

impl<Pages: Iterator<Item = Result<(u32, Page), Error>>> Cursor<Pages> {
    fn record(&self) -> Result<Raw<'_>, Corrupt> {
        raw_records(&self.page[self.offset..]).next().unwrap_or(Err(Corrupt("a page is empty")))
    }

    /// Moves on by `bytes`, and says whether there is a record there.
    fn advance(&mut self, bytes: usize) -> Result<bool, Error> {
        self.offset += bytes;
        if self.offset == self.page.len() {
            let Some((_, page)) = self.pages.next().transpose()? else { return Ok(false) };
            (self.page, self.offset) = (page, 0);
        }
        self.hash = self.record()?.hash;
        Ok(true)
    }
}

/// Visits, in hash order, the records of `layers` within `hashes`, which lie in one shard.
pub(super) fn visit_in_order(
    layers: &[Layer],
    tree: &Tree,
    layout: ShardLayout,
    hashes: &RangeInclusive<u64>,
    mut visit: impl FnMut(Raw<'_>) -> Result<ControlFlow<()>, Error>,
) -> Result<(), Error> {
    let mut cursors = Vec::with_capacity(layers.len());
    for layer in layers {
        let [first, last] = [hashes.start(), hashes.end()].map(|&hash| layer.index(layout, hash));
        let mut pages = layer.pages_in(tree, first..=last);
        if let Some((_, page)) = pages.next().transpose()? {
            let mut cursor = Cursor { pages, page, offset: 0, hash: 0 };
            if cursor.advance(0)? {
                cursors.push(cursor);
            }
        }
    }
    while let Some((at, cursor)) = cursors.iter_mut().enumerate().min_by_key(|(_, it)| it.hash) {
        let raw = cursor.record()?;
        let bytes = raw.bytes.len();
        if hashes.contains(&raw.hash) && visit(raw)?.is_break() {
            break;
        }
        if !cursor.advance(bytes)? {
            cursors.swap_remove(at);
        }
    }
    Ok(())
}
