//! One key as a page holds it, and a batch of them on the way there.

use std::ops::Range;

use super::{Lsn, blob::Blob, value_log::Chain};
use crate::{
    base::{
        Millis,
        codec::{Corrupt, Reader, Write},
    },
    keyspace::{Body, Entry, Meta, State, Summary, Unsaved},
    value::{Kind, Value},
};

const INLINE: u8 = 0;
const IN_BLOB: u8 = 1;
const PATCHES: u8 = 2;
const DELETION: u8 = 3;
const IN_FILE: u8 = 8;
/// Added to one of those if the record wakes before its deadline.
const PART_EXPIRY: u8 = 4;
/// Added if the length of a long string follows.
const LENGTH: u8 = 16;

/// A longer value goes to the partition's file. For a shorter one, its index entry and its second record
/// would cost too much.
pub(super) const MAX_INLINE_BYTES: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    pub(crate) hash: u64,
    pub(crate) key: &'a [u8],
    pub(crate) meta: Meta,
    pub(crate) kind: Kind,
    /// See [`Entry::next_expiry`].
    pub(crate) next_expiry: Option<Millis>,
    /// Of a string that is too long for a page.
    pub(super) length: Option<u64>,
    /// The record has every effect on its key before this, and none from it on.
    pub(crate) stamp: Lsn,
    pub(super) payload: Payload<'a>,
}

#[derive(Clone, Copy)]
pub(super) enum Payload<'a> {
    Inline(&'a [u8]),
    InFile(Chain),
    /// From formats 1 and 2. The first `base_bytes` are the value, and the rest are patches to it.
    InBlob {
        blob: Blob,
        base_bytes: u64,
    },
    /// Only in a batch, or as a log record of a chain.
    Patches(&'a [u8]),
    /// Only in a batch.
    Deletion,
}

/// A key read back from the store.
pub(crate) struct Loaded {
    pub(crate) entry: Entry,
    pub(crate) stamp: Lsn,
}

/// A record that has only been read as far as its hash.
#[derive(Clone, Copy)]
pub(super) struct Raw<'a> {
    pub(super) hash: u64,
    pub(super) bytes: &'a [u8],
}

const PREFIX_BYTES: usize = 12;
const USUAL_OVERHEAD_BYTES: usize = 20;
const USUAL_CHAIN_BYTES: usize = 7;

/// The records of a page, in hash order.
pub(super) fn raw_records(mut page: &[u8]) -> impl Iterator<Item = Result<Raw<'_>, Corrupt>> {
    std::iter::from_fn(move || {
        (!page.is_empty()).then(|| {
            let mut input = Reader::new(std::mem::take(&mut page));
            let start = input.rest();
            let (hash, length) = (input.word()?, u32::from_le_bytes(input.array()?) as usize);
            input.take(length)?;
            page = input.rest();
            Ok(Raw { hash, bytes: &start[..PREFIX_BYTES + length] })
        })
    })
}

pub(super) fn find_record<'a>(
    page: &'a [u8],
    hash: u64,
    key: &[u8],
) -> Result<Option<Record<'a>>, Corrupt> {
    for raw in raw_records(page) {
        let raw = raw?;
        if raw.hash == hash && raw.parse()?.key == key {
            return raw.parse().map(Some);
        }
    }
    Ok(None)
}

impl<'a> Raw<'a> {
    /// What follows the hash and the length.
    pub(super) fn body(self) -> &'a [u8] {
        &self.bytes[PREFIX_BYTES..]
    }

    #[inline]
    pub(super) fn parse(self) -> Result<Record<'a>, Corrupt> {
        Record::decode(self.hash, self.body())
    }
}

impl<'a> Record<'a> {
    #[inline]
    pub(super) fn decode(hash: u64, body: &'a [u8]) -> Result<Self, Corrupt> {
        let input = &mut Reader::new(body);
        let key = input.counted()?;
        let meta = Meta::decode(input)?;
        let [kind, form] = input.array()?;
        let stamp = input.varint()?;
        let next_expiry =
            if form & PART_EXPIRY == 0 { meta.deadline } else { Some(input.varint()?) };
        let length = (form & LENGTH != 0).then(|| input.varint()).transpose()?;
        let payload = match form & !(PART_EXPIRY | LENGTH) {
            INLINE => Payload::Inline(input.rest()),
            IN_FILE => Payload::InFile(Chain::decode(input)?),
            IN_BLOB => Payload::InBlob { blob: Blob::decode(input)?, base_bytes: input.varint()? },
            PATCHES => Payload::Patches(input.rest()),
            DELETION => Payload::Deletion,
            _ => return Err(Corrupt("a record has an unknown form")),
        };
        let kind = Kind::from_code(kind)?;
        Ok(Self { hash, key, meta, kind, next_expiry, length, stamp, payload })
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        self.encode_with(out, |_| ());
    }

    /// Encodes the record, with whatever `rest` appends as the end of its payload.
    #[inline]
    pub(super) fn encode_with(&self, out: &mut Vec<u8>, rest: impl FnOnce(&mut Vec<u8>)) {
        out.word(self.hash);
        out.extend_from_slice(&[0; 4]);
        let body = out.len();
        out.counted(self.key);
        self.meta.encode(out);
        let form = match self.payload {
            Payload::Inline(_) => INLINE,
            Payload::InFile(_) => IN_FILE,
            Payload::InBlob { .. } => IN_BLOB,
            Payload::Patches(_) => PATCHES,
            Payload::Deletion => DELETION,
        };
        let part_expiry = self.next_expiry.filter(|_| self.next_expiry != self.meta.deadline);
        let extras = part_expiry.map_or(0, |_| PART_EXPIRY) | self.length.map_or(0, |_| LENGTH);
        out.extend_from_slice(&[self.kind as u8, form | extras]);
        out.varint(self.stamp);
        part_expiry.inspect(|&next_expiry| out.varint(next_expiry));
        self.length.inspect(|&length| out.varint(length));
        match self.payload {
            Payload::Inline(bytes) | Payload::Patches(bytes) => out.extend_from_slice(bytes),
            Payload::InFile(chain) => chain.encode(out),
            Payload::InBlob { blob, base_bytes } => {
                blob.encode(out);
                out.varint(base_bytes);
            }
            Payload::Deletion => {}
        }
        rest(out);
        // Only a record in a page needs this, and none there is so long that it overflows.
        let length = (out.len() - body) as u32;
        out[body - 4..body].copy_from_slice(&length.to_le_bytes());
    }

    /// About what it adds to the live bytes of the store.
    pub(crate) fn stored_bytes(&self) -> u64 {
        let value_bytes = match self.payload {
            Payload::Inline(bytes) | Payload::Patches(bytes) => bytes.len() as u64,
            Payload::InFile(chain) => chain.bytes + USUAL_CHAIN_BYTES as u64,
            Payload::InBlob { blob, .. } => blob.bytes,
            Payload::Deletion => 0,
        };
        (USUAL_OVERHEAD_BYTES + self.key.len()) as u64 + value_bytes
    }

    pub(super) fn chain(&self) -> Option<Chain> {
        if let Payload::InFile(chain) = self.payload { Some(chain) } else { None }
    }

    pub(super) fn blob(&self) -> Option<Blob> {
        if let Payload::InBlob { blob, .. } = self.payload { Some(blob) } else { None }
    }

    pub(crate) fn stub(&self) -> Loaded {
        let Self { kind, meta, next_expiry, length, stamp, .. } = *self;
        Loaded { entry: Entry::stub(self.key, Summary { kind, meta, next_expiry, length }), stamp }
    }

    /// The entry for this record, given its value and any patches to it.
    pub(super) fn entry(&self, value: &[u8], patches: &[u8]) -> Result<Entry, Corrupt> {
        if self.kind == Kind::String && patches.is_empty() {
            return Ok(Entry::new(self.key, Body::Text(value), self.meta));
        }
        let mut value = Value::decode(self.kind, value)?;
        value.replay(patches)?;
        Ok(Entry::new(self.key, Body::Object(value), self.meta))
    }
}

/// The unsaved changes of one database in one shard, copied out from under its lock.
#[derive(Default)]
pub(crate) struct Batch {
    encoded: Vec<u8>,
    /// Of keys that the store has never been given, and of the others.
    new: Vec<Located>,
    changed: Vec<Located>,
    deletions: Vec<Located>,
    /// The page bytes that all its records will take, and that those of new keys will.
    pub(super) page_bytes: u64,
    pub(super) new_page_bytes: u64,
}

/// A record's hash, and its place in a batch.
type Located = (u64, Range<usize>);

impl Batch {
    pub(crate) fn with_capacity(bytes: usize) -> Self {
        Self { encoded: Vec::with_capacity(bytes), ..Self::default() }
    }

    #[inline]
    pub(crate) fn push(&mut self, hash: u64, entry: &Entry, unsaved: Unsaved<'_>, stamp: Lsn) {
        let start = self.encoded.len();
        let payload = match unsaved {
            Unsaved::Whole => Payload::Inline(&[]),
            Unsaved::Patches(patches) => Payload::Patches(patches),
            Unsaved::Deletion => Payload::Deletion,
        };
        let (key, Summary { meta, kind, next_expiry, length }) = (entry.key(), entry.summary());
        let length = length.filter(|&length| length > MAX_INLINE_BYTES as u64);
        let mut is_inline = false;
        Record { hash, key, meta, kind, next_expiry, length, stamp, payload }.encode_with(
            &mut self.encoded,
            |out| {
                if matches!(unsaved, Unsaved::Whole) {
                    let value_at = out.len();
                    entry.encode_value(out);
                    is_inline = out.len() - value_at <= MAX_INLINE_BYTES;
                }
            },
        );
        let place = start..self.encoded.len();
        if matches!(unsaved, Unsaved::Deletion) {
            self.deletions.push((hash, place.clone()));
        } else {
            let without_value = USUAL_OVERHEAD_BYTES + key.len() + USUAL_CHAIN_BYTES;
            let in_page = if is_inline { place.len() } else { without_value };
            self.page_bytes += in_page as u64;
            self.new_page_bytes += if entry.is(State::NEW) { in_page as u64 } else { 0 };
        }
        if entry.is(State::NEW) { &mut self.new } else { &mut self.changed }.push((hash, place));
    }

    pub(crate) fn bytes(&self) -> usize {
        self.encoded.len()
    }

    fn raw<'a>(&'a self, records: &'a [Located]) -> impl Iterator<Item = Raw<'a>> {
        records.iter().map(|(hash, place)| Raw { hash: *hash, bytes: &self.encoded[place.clone()] })
    }

    /// The records of new keys and those of the others, each in hash order.
    pub(super) fn sorted(&self) -> [Vec<Raw<'_>>; 2] {
        [&self.new, &self.changed].map(|records| {
            let mut sorted: Vec<_> = self.raw(records).collect();
            sorted.sort_unstable_by_key(|raw| raw.hash);
            sorted
        })
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.raw(&self.new).chain(self.raw(&self.changed)).flat_map(Raw::parse)
    }

    pub(crate) fn deletions(&self) -> impl Iterator<Item = Record<'_>> {
        self.raw(&self.deletions).flat_map(Raw::parse)
    }
}
