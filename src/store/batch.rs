//! Changes on their way to the store.

use std::ops::Range;

use super::{
    Lsn,
    chain::Chain,
    record::{Payload, Record},
};
use crate::{
    base::codec::{Corrupt, Reader, Write},
    keyspace::{DbId, Entry, Meta, State, Summary, Unsaved},
    value::Kind,
};

const WHOLE: u8 = 0;
const PATCHES: u8 = 1;
const DELETION: u8 = 2;
const LOST: u8 = 3;

/// The keys of one database in one shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct DbShardId {
    pub(crate) db_id: DbId,
    pub(crate) shard: usize,
}

/// The unsaved changes of one database in one shard, copied out from under its lock.
pub(crate) struct Batch {
    pub(crate) id: DbShardId,
    encoded: Vec<u8>,
    /// Each record's hash, and its place in `encoded`.
    places: Vec<(u64, Range<usize>)>,
    key_bytes: u64,
}

impl Batch {
    pub(crate) fn new(id: DbShardId, capacity: usize) -> Self {
        Self { id, encoded: Vec::with_capacity(capacity), places: Vec::new(), key_bytes: 0 }
    }

    #[inline]
    pub(crate) fn push(&mut self, hash: u64, entry: &Entry, unsaved: Unsaved<'_>, stamp: Lsn) {
        let payload = match unsaved {
            Unsaved::Whole => Payload::Inline(&[]),
            Unsaved::Patches(patches) => Payload::Patches(patches),
            Unsaved::Deletion => Payload::Deletion,
        };
        let (db_id, key) = (self.id.db_id, entry.key());
        let Summary { kind, meta, next_expiry, length } = entry.summary();
        let record = Record { db_id, hash, key, meta, kind, next_expiry, length, stamp, payload };
        self.push_record(&record, entry.is(State::NEW), |out| {
            if matches!(unsaved, Unsaved::Whole) {
                entry.encode_value(out);
            }
        });
    }

    /// `is_new` says that the store lacks the key. What `rest` appends is the end of the payload.
    #[inline]
    pub(super) fn push_record(
        &mut self,
        record: &Record<'_>,
        is_new: bool,
        rest: impl FnOnce(&mut Vec<u8>),
    ) {
        let (form, bytes): (_, &[u8]) = match record.payload {
            Payload::Inline(value) => (WHOLE, value),
            Payload::Patches(patches) => (PATCHES, patches),
            Payload::Deletion => (DELETION, &[]),
            Payload::Unread(_) | Payload::Chain(_) => (LOST, &[]),
        };
        let (start, out) = (self.encoded.len(), &mut self.encoded);
        out.extend_from_slice(&[form, is_new.into(), record.kind as u8]);
        out.counted(record.key);
        record.meta.encode(out);
        out.varint(record.stamp);
        for number in [record.next_expiry, record.length] {
            out.varint(number.map_or(0, |number| number.saturating_add(1)));
        }
        out.extend_from_slice(bytes);
        rest(out);
        self.key_bytes += record.key.len() as u64;
        self.places.push((record.hash, start..out.len()));
    }

    /// The memory that it takes.
    pub(crate) fn bytes(&self) -> usize {
        self.encoded.len() + size_of_val(&*self.places)
    }

    /// About what it adds to the store, if all its keys are new.
    pub(crate) fn record_bytes(&self) -> u64 {
        self.encoded.len() as u64
    }

    /// About what writing it takes, since sled has each key too.
    pub(super) fn disk_bytes(&self) -> u64 {
        self.record_bytes() + self.key_bytes + size_of_val(&*self.places) as u64
    }

    pub(super) fn len(&self) -> usize {
        self.places.len()
    }

    /// Puts the records in the store's order.
    pub(super) fn sort(&mut self) {
        let key =
            |place: &Range<usize>| Reader::new(&self.encoded[place.start + 3..]).counted().ok();
        self.places.sort_unstable_by(|first, second| {
            first.0.cmp(&second.0).then_with(|| key(&first.1).cmp(&key(&second.1)))
        });
    }

    /// Each record, and whether its key is new.
    pub(super) fn changes(&self) -> impl Iterator<Item = (Record<'_>, bool)> {
        let decode = |&(hash, ref place): &(u64, Range<usize>)| -> Result<_, Corrupt> {
            let input = &mut Reader::new(&self.encoded[place.clone()]);
            let ([form, is_new, kind], key) = (input.array()?, input.counted()?);
            let (meta, stamp) = (Meta::decode(input)?, input.varint()?);
            let [next_expiry, length] =
                [input.varint()?, input.varint()?].map(|it| it.checked_sub(1));
            let payload = match form {
                WHOLE => Payload::Inline(input.rest()),
                PATCHES => Payload::Patches(input.rest()),
                DELETION => Payload::Deletion,
                _ => Payload::Chain(Chain::LOST),
            };
            let (db_id, kind) = (self.id.db_id, Kind::from_code(kind)?);
            let record =
                Record { db_id, hash, key, meta, kind, next_expiry, length, stamp, payload };
            Ok((record, is_new != 0))
        };
        self.places.iter().map(move |place| decode(place).expect("the batch encoded it"))
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = Record<'_>> {
        self.changes().map(|(record, _)| record)
    }

    pub(crate) fn deletions(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let deletions =
            self.places.iter().filter(|(_, place)| self.encoded[place.start] == DELETION);
        deletions.filter_map(|(hash, place)| {
            Some((*hash, Reader::new(&self.encoded[place.start + 3..]).counted().ok()?))
        })
    }
}
