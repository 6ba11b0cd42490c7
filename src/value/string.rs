//! A string that is too long to live inside its entry, or that is being edited in place.

use std::ops::Deref;

use bytes::{Bytes, BytesMut};

use super::{
    Object, Operand, Operation, Patch,
    hyperloglog::{self, SketchError},
};
use crate::base::{
    codec::{Corrupt, Reader},
    fills,
};

pub(super) const SET_RANGE: u8 = 0;
const ADD_TO_SKETCH: u8 = 1;
const COUNT_SKETCH: u8 = 2;

/// No setting lets a client make a longer string, so a patch that reaches further is damaged.
pub(super) const MAX_BYTES: usize = u32::MAX as usize;

/// Readers share the bytes; an edit copies them only while a reader still has them.
#[derive(Clone, Default)]
pub(crate) struct LongString(Box<Buffer>);

#[derive(Clone, Default)]
struct Buffer {
    bytes: Bytes,
    capacity: usize,
}

impl LongString {
    pub(crate) fn copy_of(bytes: &[u8]) -> Self {
        Self(Box::new(Buffer { bytes: Bytes::copy_from_slice(bytes), capacity: bytes.len() }))
    }

    /// `text` where it lies, if that is in `buffer` and wastes next to none of it.
    pub(crate) fn within(buffer: &Bytes, text: &[u8]) -> Option<Self> {
        (buffer.as_ptr_range().contains(&text.as_ptr()) && fills(text.len(), buffer.len())).then(
            || Self(Box::new(Buffer { bytes: buffer.slice_ref(text), capacity: buffer.len() })),
        )
    }

    pub(crate) fn shared(&self) -> &Bytes {
        &self.0.bytes
    }

    /// Overwrites from `offset` on, first padding a shorter string with zeros.
    pub(crate) fn write_at(&mut self, offset: usize, bytes: &[u8], patch: &mut Patch<'_>) {
        self.edit(|buffer| {
            let end = offset + bytes.len();
            if end > buffer.len() {
                buffer.resize(end, 0);
            }
            buffer[offset..end].copy_from_slice(bytes);
        });
        Self::record_write(offset, bytes, patch);
    }

    pub(crate) fn record_write(offset: usize, bytes: &[u8], patch: &mut Patch<'_>) {
        patch.record(SET_RANGE, [Operand::Int(offset as i64), Operand::Bytes(bytes)]);
    }

    /// Adds elements to the HyperLogLog sketch that this string is.
    pub(crate) fn add_to_sketch(
        &mut self,
        elements: &[&[u8]],
        patch: &mut Patch<'_>,
    ) -> Result<(), SketchError> {
        self.edit(|sketch| {
            for element in elements {
                if hyperloglog::add(sketch, element)? {
                    patch.record(ADD_TO_SKETCH, [Operand::Bytes(element)]);
                }
            }
            Ok(())
        })
    }

    /// Counts the HyperLogLog sketch that this string is, which keeps the count in its header.
    pub(crate) fn count_sketch(&mut self, patch: &mut Patch<'_>) -> Result<i64, SketchError> {
        let count = self.edit(|sketch| hyperloglog::cache_count(sketch))?;
        patch.record(COUNT_SKETCH, []);
        Ok(count)
    }

    #[inline]
    fn edit<R>(&mut self, change: impl FnOnce(&mut BytesMut) -> R) -> R {
        let mut buffer = BytesMut::from(std::mem::take(&mut self.0.bytes));
        let result = change(&mut buffer);
        *self.0 = Buffer { capacity: buffer.capacity(), bytes: buffer.freeze() };
        result
    }
}

impl From<Vec<u8>> for LongString {
    fn from(text: Vec<u8>) -> Self {
        Self(Box::new(Buffer { capacity: text.capacity(), bytes: text.into() }))
    }
}

impl Deref for LongString {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl Object for LongString {
    const TYPE_NAME: &'static str = "string";
    const OPERATIONS: &'static [&'static str] = &["SETRANGE", "PFADD", "PFCOUNT"];

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        Ok(Self::copy_of(input.rest()))
    }

    fn replay(&mut self, Operation { code, mut operands }: Operation<'_>) -> Result<(), Corrupt> {
        let patch = &mut Patch::discarding();
        let replayed = match code {
            SET_RANGE => {
                let (offset, bytes) = (operands.int::<usize>()?, operands.bytes()?);
                let fits = offset.saturating_add(bytes.len()) <= MAX_BYTES;
                fits.then(|| self.write_at(offset, bytes, patch))
            }
            ADD_TO_SKETCH => self.add_to_sketch(&[operands.bytes()?], patch).ok(),
            COUNT_SKETCH => self.count_sketch(patch).ok().map(drop),
            _ => None,
        };
        replayed.ok_or(Corrupt("a string has an impossible patch"))
    }

    fn heap_bytes(&self) -> usize {
        size_of::<Buffer>() + self.0.capacity
    }

    fn ends_key(&self) -> bool {
        false
    }

    fn encoding(&self) -> &'static str {
        "raw"
    }
}
