//! A run: the stored keys of one database in one shard, in pages that split its hashes evenly.
//!
//! Pages never split. When their mean size leaves its range, the run is written again under a
//! new id and one insert switches to it. Every other change is one insert of a whole page, after
//! the blobs that it refers to, so a crash at any point leaves each key either old or new.

use std::ops::{Deref, RangeInclusive};

use super::{
    blob::Blob,
    record::{Loaded, MAX_INLINE_BYTES, Payload, Raw, Record, raw_records},
    tree::{MAX_VALUE_BYTES, Stored, Tree, TreeKey},
};
use crate::{
    base::{
        Error, Millis,
        codec::{Corrupt, Reader, Write},
    },
    keyspace::Spread,
};

const PAGE_CLASS: u8 = b'P';
/// A page is this tag and its records, or, if those are too long, the other tag and their blob.
const WHOLE_PAGE: u8 = 0;
const PAGE_IN_BLOB: u8 = 1;

/// sled costs much the same for any value up to 2 KB, and keeps some memory for each.
const NEW_PAGE_BYTES: u64 = 1536;
const MEAN_PAGE_BYTES: RangeInclusive<u64> = 256..=3072;
/// Patches are folded into their value when they outgrow it, or take this many more chunks.
const MAX_EXTRA_CHUNKS: u64 = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Run {
    id: u64,
    pub(super) pages: u32,
    /// These three may lag after a crash, until the next survey.
    pub(super) records: u64,
    pub(super) page_bytes: u64,
    pub(super) blob_bytes: u64,
}

/// What a batch changed in a run.
#[derive(Default)]
pub(crate) struct Applied {
    pub(crate) added: Vec<u64>,
    pub(crate) removed: Vec<u64>,
    /// The earliest moment after which a written record is due.
    pub(crate) wake: Option<Millis>,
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
        let numbers = [self.id, self.pages.into(), self.records, self.page_bytes, self.blob_bytes];
        numbers.into_iter().for_each(|number| out.varint(number));
        out
    }

    pub(super) fn decode(encoded: &[u8]) -> Result<Self, Corrupt> {
        let input = &mut Reader::new(encoded);
        Ok(Self {
            id: input.varint()?,
            pages: input.narrow()?,
            records: input.varint()?,
            page_bytes: input.varint()?,
            blob_bytes: input.varint()?,
        })
    }

    fn key(&self, index: u32) -> TreeKey {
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

    /// Copies the run and its blobs, under the same ids, into another generation.
    pub(super) fn copy(&self, from: &Tree, to: &Tree) -> Result<(), Error> {
        for found in from.range(self.key(0)..=self.key(u32::MAX)) {
            let (key, stored) = found?;
            to.insert(key, &stored)?;
            let page = Page::read(from, stored)?;
            page.blob().map_or(Ok(()), |blob| blob.copy(from, to))?;
            for raw in raw_records(&page) {
                raw?.parse()?.blob().map_or(Ok(()), |blob| blob.copy(from, to))?;
            }
        }
        Ok(())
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

/// Applies sorted changes to one run.
pub(super) struct Writer<'a> {
    pub(super) tree: &'a Tree,
    pub(super) spread: Spread,
    pub(super) new_id: &'a dyn Fn() -> u64,
    pub(super) run: Run,
    pub(super) applied: Applied,
    /// Blobs that nothing refers to any more, but that a reader may still be on its way to.
    pub(super) garbage: Vec<Blob>,
}

impl Writer<'_> {
    pub(super) fn update_in_place(&mut self, changes: &[Raw<'_>]) -> Result<(), Error> {
        let (run, spread) = (self.run, self.spread);
        let index = |raw: &Raw<'_>| run.index(spread, raw.hash);
        let mut merged = Vec::new();
        for changes in changes.chunk_by(|first, second| index(first) == index(second)) {
            let old = run.page(self.tree, index(&changes[0]))?;
            merged.clear();
            merged.push(WHOLE_PAGE);
            self.merge(old.as_deref().unwrap_or_default(), changes, &mut merged)?;
            self.write_page(index(&changes[0]), &merged)?;
            let old_bytes = old.as_deref().map_or(0, <[u8]>::len) as u64;
            self.run.page_bytes = self.run.page_bytes.saturating_sub(old_bytes);
            self.garbage.extend(old.as_ref().and_then(Page::blob));
        }
        Ok(())
    }

    /// Writes the run afresh, with pages to suit `page_bytes`. The caller switches to it.
    pub(super) fn rewrite(
        &mut self,
        mut changes: &[Raw<'_>],
        page_bytes: u64,
    ) -> Result<(), Error> {
        let (old, spread) = (self.run, self.spread);
        let pages = page_bytes.div_ceil(NEW_PAGE_BYTES).clamp(1, u32::MAX.into()) as u32;
        self.run = Run { id: (self.new_id)(), pages, page_bytes: 0, ..old };
        let (mut merged, mut page, mut page_index) = (Vec::new(), vec![WHOLE_PAGE], 0);
        let mut old_pages = old.pages_in(self.tree, 0..=u32::MAX).take(old.pages as usize);
        loop {
            let next = old_pages.next().transpose()?;
            let (index, records) =
                next.as_ref().map_or((u32::MAX, &[][..]), |(at, page)| (*at, page));
            let due = changes.partition_point(|raw| old.index(spread, raw.hash) <= index);
            merged.clear();
            self.merge(records, changes.split_off(..due).unwrap_or_default(), &mut merged)?;
            for raw in raw_records(&merged) {
                let raw = raw?;
                let index = self.run.index(spread, raw.hash);
                if index != page_index && page.len() > 1 {
                    self.write_page(page_index, &page)?;
                    page.truncate(1);
                }
                page_index = index;
                page.extend_from_slice(raw.bytes);
            }
            if next.is_none() {
                return self.write_page(page_index, &page);
            }
        }
    }

    fn write_page(&mut self, index: u32, tagged: &[u8]) -> Result<(), Error> {
        let (key, records) = (self.run.key(index), &tagged[1..]);
        self.run.page_bytes += records.len() as u64;
        if records.is_empty() {
            self.tree.remove(key)
        } else if tagged.len() <= MAX_VALUE_BYTES {
            self.tree.insert(key, tagged)
        } else {
            let mut reference = vec![PAGE_IN_BLOB];
            Blob::write(self.tree, (self.new_id)(), records)?.encode(&mut reference);
            self.tree.insert(key, &reference)
        }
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
        self.garbage.extend(unused_blob);
        self.applied.wake = self.applied.wake.into_iter().chain(change.wake).min();
        match (old.is_some(), !matches!(change.payload, Payload::Deletion)) {
            (false, true) => {
                self.run.records += 1;
                self.applied.added.push(change.hash);
            }
            (true, false) => {
                self.run.records = self.run.records.saturating_sub(1);
                self.applied.removed.push(change.hash);
            }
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
    let fewest_chunks = blob.bytes / MAX_VALUE_BYTES as u64;
    blob.bytes + patches.len() as u64 > 2 * base_bytes
        || u64::from(blob.chunks()) > 2 * fewest_chunks + MAX_EXTRA_CHUNKS
}
