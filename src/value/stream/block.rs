//! A run of neighbouring entries in one allocation.
//!
//! ```text
//! block  = counted(names) record*          the names of the first entry ever added
//! record = varint(ms - base) varint(seq) counted(names, or nothing if the block's) counted(values)
//! names  = varint(count) counted(name)*
//! values = counted(value)*
//! ```

use super::StreamId;
use crate::{
    base::{
        codec::{Corrupt, Reader, Write, varint_bytes},
        prefetch_pair,
    },
    value::paging::{Fence, PAGE_BYTES, Page},
};

/// A block takes no entry that would bring it to this size, which bounds every scan and move.
const MAX_BYTES: usize = 4096;

/// A field's name and its value.
pub(crate) type Field<'a> = (&'a [u8], &'a [u8]);

#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub(crate) id: StreamId,
    names: &'a [u8],
    values: &'a [u8],
}

impl<'a> Entry<'a> {
    pub(crate) fn fields(&self) -> impl ExactSizeIterator<Item = Field<'a>> + Clone + use<'a> {
        // These bytes were checked when they were written or decoded.
        let (mut names, mut values) = (Reader::new(self.names), Reader::new(self.values));
        (0..names.count().unwrap_or(0)).map(move |_| {
            (names.counted().unwrap_or_default(), values.counted().unwrap_or_default())
        })
    }
}

#[derive(Clone, Default)]
pub(in crate::value) struct Block {
    bytes: Vec<u8>,
    base_ms: u64,
    last: StreamId,
    len: u32,
    /// Removed entries count too, so that blocks end where Redis's nodes do and approximate
    /// trimming removes what it would.
    ever_added: u32,
}

#[derive(Clone)]
pub(super) struct Records<'a> {
    input: Reader<'a>,
    base_ms: u64,
    shared_names: &'a [u8],
}

impl<'a> Iterator for Records<'a> {
    type Item = Entry<'a>;

    #[inline]
    fn next(&mut self) -> Option<Entry<'a>> {
        let ms = self.base_ms.checked_add(self.input.varint().ok()?)?;
        let id = StreamId { ms, seq: self.input.varint().ok()? };
        let (names, values) = (self.input.counted().ok()?, self.input.counted().ok()?);
        Some(Entry { id, names: if names.is_empty() { self.shared_names } else { names }, values })
    }
}

impl Block {
    pub(super) fn starting_with<'f>(
        id: StreamId,
        fields: impl Iterator<Item = Field<'f>> + Clone,
        capacity: usize,
    ) -> Self {
        let mut bytes = Vec::with_capacity(capacity.min(MAX_BYTES));
        write_names(&mut bytes, fields.clone());
        let mut block = Self { bytes, base_ms: id.ms, last: id, len: 0, ever_added: 0 };
        block.push(id, fields);
        block
    }

    pub(super) fn last(&self) -> StreamId {
        self.last
    }

    pub(super) fn entries(&self) -> Records<'_> {
        let mut input = Reader::new(&self.bytes);
        let shared_names = input.counted().unwrap_or_default();
        Records { input, base_ms: self.base_ms, shared_names }
    }

    pub(super) fn has_room<'f>(
        &self,
        fields: impl Iterator<Item = Field<'f>>,
        max_entries: u32,
    ) -> bool {
        let bytes: usize = fields.map(|(name, value)| name.len() + value.len()).sum();
        self.ever_added < max_entries && self.bytes.len() + bytes < MAX_BYTES
    }

    pub(super) fn push<'f>(
        &mut self,
        id: StreamId,
        fields: impl Iterator<Item = Field<'f>> + Clone,
    ) {
        let shared = Entry { id, names: self.entries().shared_names, values: &[] };
        let shares_names = shared.fields().map(|field| field.0).eq(fields.clone().map(|f| f.0));
        StreamId { ms: id.ms - self.base_ms, seq: id.seq }.encode(&mut self.bytes);
        if shares_names {
            self.bytes.counted(&[]);
        } else {
            write_names(&mut self.bytes, fields.clone());
        }
        let values_bytes: usize = fields.clone().map(|(_, value)| counted_bytes(value)).sum();
        self.bytes.reserve(varint_bytes(values_bytes) + values_bytes);
        self.bytes.varint(values_bytes as u64);
        fields.for_each(|(_, value)| self.bytes.counted(value));
        self.last = id;
        self.len += 1;
        self.ever_added += 1;
    }

    /// Gives back the room that was kept for more entries.
    pub(super) fn close(&mut self) {
        self.bytes.shrink_to_fit();
    }

    /// Makes it take no more entries.
    pub(super) fn fill(&mut self) {
        self.ever_added = u32::MAX;
    }

    /// Removes the entries for which `judge` answers true, until it answers `None`.
    pub(super) fn remove_while(&mut self, mut judge: impl FnMut(StreamId) -> Option<bool>) {
        let mut read = self.bytes.len() - self.entries().input.rest().len();
        let (mut kept_end, mut last_kept) = (read, self.last);
        loop {
            let mut records = Records { input: Reader::new(&self.bytes[read..]), ..self.entries() };
            let Some(Entry { id, .. }) = records.next() else {
                self.last = last_kept;
                break;
            };
            let end = self.bytes.len() - records.input.rest().len();
            match judge(id) {
                None => break,
                Some(true) => self.len -= 1,
                Some(false) => {
                    if kept_end < read {
                        self.bytes.copy_within(read..end, kept_end);
                    }
                    (kept_end, last_kept) = (kept_end + end - read, id);
                }
            }
            read = end;
        }
        self.bytes.drain(kept_end..read);
        if self.len == 0 {
            *self = Self::default();
        }
    }

    /// The id of its first entry.
    pub(super) fn first(&self) -> Option<StreamId> {
        Some(self.entries().next()?.id)
    }
}

impl Page for Block {
    type Fence = StreamId;

    #[inline]
    fn len(&self) -> usize {
        self.len as usize
    }

    #[inline]
    fn heap_bytes(&self) -> usize {
        self.bytes.capacity()
    }

    /// The shared names and first entries, and the place for the next.
    #[inline]
    fn prefetch(&self) {
        let range = self.bytes.as_ptr_range();
        [range.start.addr(), range.end.addr()].into_iter().for_each(prefetch_pair);
    }

    /// Blocks end where Redis's nodes do, and so none is ever light enough to be joined.
    fn weight(&self) -> usize {
        PAGE_BYTES
    }

    fn join(&mut self, _: &Self) {
        unreachable!("no block is light");
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.varint(self.base_ms);
        out.varint(self.ever_added.into());
        out.counted(&self.bytes);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let (base_ms, ever_added) = (input.varint()?, input.narrow()?);
        let bytes = input.counted()?.to_vec();
        let block = Self { bytes, base_ms, ever_added, ..Self::default() };
        let (mut records, mut last, mut len) = (block.entries(), StreamId::ZERO, 0);
        while !records.input.is_empty() {
            let entry = records.next().filter(|entry| entry.id > last);
            (last, len) = (entry.ok_or(Corrupt("a stream has a damaged block"))?.id, len + 1);
        }
        Ok(Self { last, len, ..block })
    }
}

impl Fence for StreamId {
    fn encode(&self, out: &mut Vec<u8>) {
        Self::encode(*self, out);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        Self::decode(input)
    }
}

fn write_names<'f>(out: &mut Vec<u8>, fields: impl Iterator<Item = Field<'f>> + Clone) {
    let count = fields.clone().count();
    let names_bytes: usize = fields.clone().map(|(name, _)| counted_bytes(name)).sum();
    out.varint((varint_bytes(count) + names_bytes) as u64);
    out.varint(count as u64);
    fields.for_each(|(name, _)| out.counted(name));
}

fn counted_bytes(bytes: &[u8]) -> usize {
    varint_bytes(bytes.len()) + bytes.len()
}
