//! One stored key, and its encoding in a block.
//!
//! A record leaves out what it shares with the one before it, so a block is read from its start.
//! Its hash is left out too, and worked out again from the key.

use std::ops::Range;

use super::{Lsn, chain::Chain};
use crate::{
    base::{
        KeyHasher, Millis,
        codec::{Corrupt, Reader, Write},
    },
    keyspace::{Body, DbId, Entry, Meta, Summary},
    value::{Kind, Value},
};

/// A record's first byte is its payload's form, plus a flag for each field that it has.
const FORM: u8 = 3;
const INLINE: u8 = 0;
const CHAIN: u8 = 1;
const DELETION: u8 = 2;
const HAS_DB: u8 = 4;
const HAS_HASH: u8 = 8;
const HAS_META: u8 = 16;
const HAS_KIND: u8 = 32;
const HAS_STAMP: u8 = 64;
const HAS_PART_EXPIRY: u8 = 128;

/// A longer value lies apart, where merges need not copy it, and takes a second read.
pub(super) const MAX_INLINE_BYTES: usize = 1280;
/// What a key counts for beside its own bytes and its value's.
const OVERHEAD_BYTES: u64 = 12;

/// Records lie in this order: by database, and then by hash.
pub(super) type Position = u128;

pub(super) fn position(db_id: DbId, hash: u64) -> Position {
    Position::from(db_id.0) << u64::BITS | Position::from(hash)
}

#[derive(Clone, Copy)]
pub(crate) struct Record<'a> {
    pub(crate) db_id: DbId,
    pub(crate) hash: u64,
    pub(crate) key: &'a [u8],
    pub(crate) meta: Meta,
    pub(crate) kind: Kind,
    /// See [`Entry::next_expiry`].
    pub(crate) next_expiry: Option<Millis>,
    /// Of a string. It is only stored beside a chain.
    pub(super) length: Option<u64>,
    /// The record has every effect on its key before this, and none from it on.
    pub(crate) stamp: Lsn,
    pub(super) payload: Payload<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Payload<'a> {
    Inline(&'a [u8]),
    /// An inline value as a directory has it: only its length.
    Unread(usize),
    Chain(Chain),
    /// Hides the key's records in older layers.
    Deletion,
    /// Only in a batch.
    Patches(&'a [u8]),
}

/// A key read back from the store.
pub(crate) struct Loaded {
    pub(crate) entry: Entry,
    pub(crate) stamp: Lsn,
}

impl Record<'_> {
    pub(super) fn position(&self) -> Position {
        position(self.db_id, self.hash)
    }

    pub(super) fn is_deletion(&self) -> bool {
        matches!(self.payload, Payload::Deletion)
    }

    /// What it adds to the live bytes of the store.
    pub(crate) fn stored_bytes(&self) -> u64 {
        self.block_bytes() + self.chain_bytes()
    }

    /// About what it takes in a block.
    pub(super) fn block_bytes(&self) -> u64 {
        let value_bytes = match self.payload {
            Payload::Inline(bytes) => bytes.len(),
            Payload::Unread(bytes) => bytes,
            Payload::Chain(_) | Payload::Deletion | Payload::Patches(_) => 0,
        };
        OVERHEAD_BYTES + (self.key.len() + value_bytes) as u64
    }

    pub(super) fn chain_bytes(&self) -> u64 {
        if let Payload::Chain(chain) = self.payload { chain.bytes } else { 0 }
    }

    /// All that is known of the key without its value.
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

/// Writes one block, and beside it the same records without their inline values.
#[derive(Default)]
pub(super) struct BlockWriter {
    pub(super) block: Vec<u8>,
    pub(super) directory: Vec<u8>,
    key: Vec<u8>,
    db_id: u64,
    stamp: Lsn,
}

impl BlockWriter {
    pub(super) fn clear(&mut self) {
        [&mut self.block, &mut self.directory, &mut self.key].into_iter().for_each(Vec::clear);
        (self.db_id, self.stamp) = (0, 0);
    }

    pub(super) fn push(&mut self, record: &Record<'_>, hasher: &KeyHasher) {
        let (out, mut flags) = (&mut self.directory, 0);
        let start = out.len();
        out.push(0);
        let shared = self.key.iter().zip(record.key).take_while(|(old, new)| old == new).count();
        out.varint(shared as u64);
        out.counted(&record.key[shared..]);
        self.key.truncate(shared);
        self.key.extend_from_slice(&record.key[shared..]);
        if std::mem::replace(&mut self.db_id, record.db_id.0) != record.db_id.0 {
            flags |= HAS_DB;
            out.varint(record.db_id.0);
        }
        if record.hash != hasher.hash(record.key) {
            flags |= HAS_HASH;
            out.word(record.hash);
        }
        let meta_at = out.len();
        record.meta.encode(out);
        if out[meta_at..] == [0] {
            out.pop();
        } else {
            flags |= HAS_META;
        }
        if record.kind != Kind::String {
            flags |= HAS_KIND;
            out.push(record.kind as u8);
        }
        if std::mem::replace(&mut self.stamp, record.stamp) != record.stamp {
            flags |= HAS_STAMP;
            out.varint(record.stamp);
        }
        if let Some(at) = record.next_expiry.filter(|&at| Some(at) != record.meta.deadline) {
            flags |= HAS_PART_EXPIRY;
            out.varint(at);
        }
        let (form, value): (_, &[u8]) = match record.payload {
            Payload::Inline(value) => {
                out.varint(value.len() as u64);
                (INLINE, value)
            }
            Payload::Chain(chain) => {
                chain.encode(out);
                out.varint(record.length.map_or(0, |length| length + 1));
                (CHAIN, &[])
            }
            Payload::Deletion => (DELETION, &[]),
            Payload::Unread(_) | Payload::Patches(_) => unreachable!("the writer resolves these"),
        };
        out[start] = flags | form;
        self.block.extend_from_slice(&out[start..]);
        self.block.extend_from_slice(value);
    }
}

/// Reads the records of one block in turn. The caller keeps the bytes.
pub(super) struct BlockReader {
    /// The latest record, but for its key and its inline value.
    record: Record<'static>,
    key: Vec<u8>,
    value: Range<usize>,
    /// The bytes that are still to be read.
    rest: Range<usize>,
    /// It is reading a block, and not a directory's copy of one.
    has_values: bool,
}

impl BlockReader {
    pub(super) fn new() -> Self {
        let record = Record {
            db_id: DbId(0),
            hash: 0,
            key: &[],
            meta: Meta::default(),
            kind: Kind::String,
            next_expiry: None,
            length: None,
            stamp: 0,
            payload: Payload::Deletion,
        };
        Self { record, key: Vec::new(), value: 0..0, rest: 0..0, has_values: false }
    }

    pub(super) fn start(&mut self, block: Range<usize>, has_values: bool) {
        self.key.clear();
        (self.record.db_id, self.record.stamp) = (DbId(0), 0);
        (self.rest, self.has_values) = (block, has_values);
    }

    pub(super) fn is_at_end(&self) -> bool {
        self.rest.is_empty()
    }

    /// Moves to the next record, and returns its position.
    #[inline]
    pub(super) fn advance(
        &mut self,
        bytes: &[u8],
        hasher: &KeyHasher,
    ) -> Result<Position, Corrupt> {
        let (input, record) = (&mut Reader::new(&bytes[self.rest.clone()]), &mut self.record);
        let flags = input.byte()?;
        let has = |field| flags & field != 0;
        self.key.truncate(input.narrow()?);
        self.key.extend_from_slice(input.counted()?);
        if has(HAS_DB) {
            record.db_id = DbId(input.varint()?);
        }
        record.hash = if has(HAS_HASH) { input.word()? } else { hasher.hash(&self.key) };
        record.meta = if has(HAS_META) { Meta::decode(input)? } else { Meta::default() };
        record.kind = if has(HAS_KIND) { Kind::from_code(input.byte()?)? } else { Kind::String };
        if has(HAS_STAMP) {
            record.stamp = input.varint()?;
        }
        record.next_expiry =
            if has(HAS_PART_EXPIRY) { Some(input.varint()?) } else { record.meta.deadline };
        let mut value_bytes = 0;
        record.payload = match flags & FORM {
            INLINE if self.has_values => {
                value_bytes = input.counted()?.len();
                Payload::Inline(&[])
            }
            INLINE => Payload::Unread(input.narrow::<u32>()? as usize),
            CHAIN => Payload::Chain(Chain::decode(input)?),
            DELETION => Payload::Deletion,
            _ => return Err(Corrupt("a record has an unknown form")),
        };
        record.length = match record.payload {
            Payload::Chain(_) => input.varint()?.checked_sub(1),
            _ => None,
        };
        self.rest.start = self.rest.end - input.rest().len();
        self.value = self.rest.start - value_bytes..self.rest.start;
        Ok(record.position())
    }

    pub(super) fn key(&self) -> &[u8] {
        &self.key
    }

    #[inline]
    pub(super) fn record<'a>(&'a self, bytes: &'a [u8]) -> Record<'a> {
        let payload = match self.record.payload {
            Payload::Inline(_) => Payload::Inline(&bytes[self.value.clone()]),
            other => other,
        };
        Record { key: &self.key, payload, ..self.record }
    }
}
