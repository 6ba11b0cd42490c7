//! A string that is too long to live inside its entry, or that is being edited in place.

use std::ops::Deref;

use bytes::{Bytes, BytesMut};

use super::{Object, Operand, Operation, Patch};
use crate::base::codec::{Corrupt, Reader};

const SET_RANGE: u8 = 0;

/// No setting lets a client make a longer string, so a patch that reaches further is damaged.
const MAX_BYTES: usize = u32::MAX as usize;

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

    pub(crate) fn shared(&self) -> &Bytes {
        &self.0.bytes
    }

    /// Overwrites from `offset` on, first padding a shorter string with zeros.
    pub(crate) fn write_at(&mut self, offset: usize, bytes: &[u8], patch: &mut Patch<'_>) {
        let mut buffer = BytesMut::from(std::mem::take(&mut self.0.bytes));
        let end = offset + bytes.len();
        if end > buffer.len() {
            buffer.resize(end, 0);
        }
        buffer[offset..end].copy_from_slice(bytes);
        *self.0 = Buffer { capacity: buffer.capacity(), bytes: buffer.freeze() };
        patch.record(SET_RANGE, [Operand::Int(offset as i64), Operand::Bytes(bytes)]);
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
    const OPERATIONS: &'static [&'static str] = &["SETRANGE"];

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        Ok(Self::copy_of(input.rest()))
    }

    fn replay(&mut self, Operation { code, mut operands }: Operation<'_>) -> Result<(), Corrupt> {
        let (offset, bytes) = (operands.int::<usize>()?, operands.bytes()?);
        if code != SET_RANGE || offset.saturating_add(bytes.len()) > MAX_BYTES {
            return Err(Corrupt("a string has an impossible patch"));
        }
        self.write_at(offset, bytes, &mut Patch::discarding());
        Ok(())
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
