//! Changes the pages of a run.

use super::{
    blob::{Blob, CHUNK_BYTES},
    record::{MAX_INLINE_BYTES, Payload, Raw, Record, raw_records},
    run::{PAGE_IN_BLOB, Page, Run, WHOLE_PAGE, load},
    tree::{MAX_VALUE_BYTES, Tree},
};
use crate::{
    base::{Error, Millis, codec::Corrupt},
    keyspace::Spread,
};

/// sled costs much the same for any value up to 2 KB, and keeps some memory for each.
const NEW_PAGE_BYTES: u64 = 1536;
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
            self.run.discount_page(index(&changes[0]), old.as_deref().unwrap_or_default());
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
        self.run = Run { id: (self.new_id)(), pages, page_bytes: 0, digest: 0, ..old };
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
        self.run.count_page(index, records);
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
