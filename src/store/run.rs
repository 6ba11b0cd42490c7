//! A run: the stored keys of one database in one shard, in pages that split its hashes evenly.
//!
//! Pages never split. When their mean size leaves its range, the run is written again under a
//! new id and one insert switches to it. Every other change is one insert of a whole page, after
//! the blobs that it refers to, so a crash at any point leaves each key either old or new.

use std::ops::{Deref, RangeInclusive};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    blob::Blob,
    record::{Loaded, Payload, Record, raw_records},
    tree::{Stored, Tree, TreeKey},
};
use crate::{
    base::{
        Error,
        codec::{Corrupt, Reader, Write},
    },
    keyspace::Spread,
};

const PAGE_CLASS: u8 = b'P';
/// A page is this tag and its records, or, if those are too long, the other tag and their blob.
pub(super) const WHOLE_PAGE: u8 = 0;
pub(super) const PAGE_IN_BLOB: u8 = 1;

const MEAN_PAGE_BYTES: RangeInclusive<u64> = 256..=3072;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Run {
    pub(super) id: u64,
    pub(super) pages: u32,
    /// How often it has been written.
    pub(super) revision: u64,
    /// Its pages are being changed in place, so the three sums that follow lag behind them.
    pub(super) changing: bool,
    pub(super) page_bytes: u64,
    pub(super) blob_bytes: u64,
    /// The sum of the pages' hashes.
    pub(super) digest: u64,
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

impl Run {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        let Self { id, pages, revision, changing, page_bytes, blob_bytes, digest } = *self;
        for number in [id, pages.into(), revision, changing.into(), page_bytes, blob_bytes] {
            out.varint(number);
        }
        out.word(digest);
        out
    }

    pub(super) fn decode(encoded: &[u8]) -> Result<Self, Corrupt> {
        let input = &mut Reader::new(encoded);
        Ok(Self {
            id: input.varint()?,
            pages: input.narrow()?,
            revision: input.varint()?,
            changing: input.varint()? != 0,
            page_bytes: input.varint()?,
            blob_bytes: input.varint()?,
            digest: input.word()?,
        })
    }

    pub(super) fn count_page(&mut self, index: u32, records: &[u8]) {
        self.page_bytes += records.len() as u64;
        self.digest = self.digest.wrapping_add(page_hash(index, records));
    }

    pub(super) fn discount_page(&mut self, index: u32, records: &[u8]) {
        self.page_bytes = self.page_bytes.saturating_sub(records.len() as u64);
        self.digest = self.digest.wrapping_sub(page_hash(index, records));
    }

    /// Visits every record, and returns the run with its sums right. Fails unless they were.
    pub(super) fn survey(
        &self,
        tree: &Tree,
        mut visit: impl FnMut(&Record<'_>),
    ) -> Result<Self, Error> {
        let mut counted =
            Self { changing: false, page_bytes: 0, blob_bytes: 0, digest: 0, ..*self };
        for found in self.pages_in(tree, 0..=u32::MAX) {
            let (index, page) = found?;
            counted.count_page(index, &page);
            for raw in raw_records(&page) {
                let record = raw?.parse()?;
                counted.blob_bytes += record.blob().map_or(0, |blob| blob.bytes);
                visit(&record);
            }
        }
        if !self.changing && counted != *self {
            return Err(Corrupt("pages are missing or out of date; see `seawall check`").into());
        }
        Ok(counted)
    }

    pub(super) fn key(&self, index: u32) -> TreeKey {
        TreeKey::new(PAGE_CLASS, self.id, index)
    }

    pub(super) fn index(&self, spread: Spread, hash: u64) -> u32 {
        spread.place(hash, self.pages as usize) as u32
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

    /// Whether `page_bytes` would be spread well over this run's pages.
    pub(super) fn suits(&self, page_bytes: u64) -> bool {
        match u64::from(self.pages) {
            0 => false,
            1 => page_bytes <= *MEAN_PAGE_BYTES.end(),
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

    /// Copies the run, under the id `id`, and its blobs into another generation.
    pub(super) fn copy(&self, from: &Tree, to: &Tree, id: u64) -> Result<Self, Error> {
        let copy = Self { id, ..*self };
        for found in from.range(self.key(0)..=self.key(u32::MAX)) {
            let (key, stored) = found?;
            to.insert(copy.key(key.index()), &stored)?;
            let page = Page::read(from, stored)?;
            page.blob().map_or(Ok(()), |blob| blob.copy(from, to))?;
            for raw in raw_records(&page) {
                raw?.parse()?.blob().map_or(Ok(()), |blob| blob.copy(from, to))?;
            }
        }
        Ok(copy)
    }
}

/// Builds the entry of a stored record, with `more_patches` applied after its own.
pub(super) fn load(tree: &Tree, record: &Record<'_>, more_patches: &[u8]) -> Result<Loaded, Error> {
    let entry = match record.payload {
        Payload::Inline(value) => record.entry(value, more_patches)?,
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
