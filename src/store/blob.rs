//! Bytes too long for one value of sled, in chunks: a page of very long keys, or a long value that
//! format 1 or 2 wrote. Nothing refers to new chunks until one later insert does.

use super::tree::{Stored, Tree, TreeKey};
use crate::base::{
    Error,
    codec::{Corrupt, Reader, Write},
};

/// Far more than memory holds of one value, and little enough that sums of lengths cannot overflow.
const MAX_BYTES: u64 = 1 << 40;
const CLASS: u8 = b'B';
/// sled reads and caches a chunk together with some ten others.
pub(super) const CHUNK_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Blob {
    id: u64,
    chunks: u32,
    pub(super) bytes: u64,
}

impl Blob {
    pub(super) fn write(tree: &Tree, id: u64, bytes: &[u8]) -> Result<Self, Error> {
        let mut blob = Self { id, chunks: 0, bytes: bytes.len() as u64 };
        for chunk in bytes.chunks(CHUNK_BYTES) {
            tree.insert(blob.key(blob.chunks), chunk)?;
            blob.chunks += 1;
        }
        Ok(blob)
    }

    fn visit(
        self,
        tree: &Tree,
        mut visit: impl FnMut(TreeKey, Stored) -> Result<(), Error>,
    ) -> Result<(), Error> {
        // The first brings other values into sled's cache, which only `get` makes up for.
        let mut later = tree.range(self.key(1)..=self.key(u32::MAX));
        for key in (0..self.chunks).map(|index| self.key(index)) {
            let chunk = match key.index() {
                0 => tree.get(key)?,
                _ => later.next().transpose()?.filter(|it| it.0 == key).map(|it| it.1),
            };
            visit(key, chunk.ok_or(Corrupt("a chunk of a value is missing"))?)?;
        }
        Ok(())
    }

    pub(super) fn read(self, tree: &Tree) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.visit(tree, |_, chunk| {
            bytes.extend_from_slice(&chunk);
            Ok(())
        })?;
        if bytes.len() as u64 != self.bytes {
            return Err(Corrupt("a value has the wrong length").into());
        }
        Ok(bytes)
    }

    pub(super) fn delete(self, tree: &Tree) -> Result<(), Error> {
        (0..self.chunks).try_for_each(|index| tree.remove(self.key(index)))
    }

    /// Copies the blob, under the same id, into another generation.
    pub(super) fn copy(self, from: &Tree, to: &Tree) -> Result<(), Error> {
        self.visit(from, |key, chunk| to.insert(key, &chunk))
    }

    fn key(self, index: u32) -> TreeKey {
        TreeKey::new(CLASS, self.id, index)
    }

    pub(super) fn encode(self, out: &mut Vec<u8>) {
        [self.id, self.chunks.into(), self.bytes].into_iter().for_each(|number| out.varint(number));
    }

    pub(super) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let blob = Self { id: input.varint()?, chunks: input.narrow()?, bytes: input.varint()? };
        if blob.bytes <= MAX_BYTES { Ok(blob) } else { Err(Corrupt("a blob is impossibly long")) }
    }
}

#[test]
fn a_length_that_would_overflow_a_sum_is_damage() {
    for (bytes, is_sound) in [(MAX_BYTES, true), (u64::MAX, false)] {
        let (mut blob, mut encoded) = (Blob::decode(&mut Reader::new(&[0; 16])).unwrap(), vec![]);
        blob.bytes = bytes;
        blob.encode(&mut encoded);
        assert_eq!(Blob::decode(&mut Reader::new(&encoded)).is_ok(), is_sound);
    }
}
