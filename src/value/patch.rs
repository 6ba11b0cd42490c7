//! What changed in a value, as a list of operations.
//!
//! An operation is a Redis command without its key: a code from [`Object::OPERATIONS`], then the
//! command's remaining arguments. It states an outcome (the member popped, the absolute deadline),
//! so the same bytes serve the journal, the store's deltas and a Redis replica.
//!
//! [`Object::OPERATIONS`]: super::Object::OPERATIONS

use super::paging::fault;
use crate::base::codec::{Corrupt, Reader, Write};

const END: u64 = 0;
const INT: u64 = 1;
const FLOAT: u64 = 2;
/// Bytes are tagged with this plus their length.
const BYTES: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operand<'a> {
    Bytes(&'a [u8]),
    Int(i64),
    Float(f64),
}

/// Collects the operations of one change. When nobody needs them it only notes that there were any.
pub(crate) struct Patch<'a> {
    encoded: Option<&'a mut Vec<u8>>,
    changed: bool,
}

impl<'a> Patch<'a> {
    pub(crate) fn writing_to(encoded: &'a mut Vec<u8>) -> Self {
        Self { encoded: Some(encoded), changed: false }
    }

    /// For building a new value, or replaying.
    pub(crate) fn discarding() -> Self {
        Self { encoded: None, changed: false }
    }

    pub(crate) fn changed(&self) -> bool {
        self.changed
    }

    #[inline]
    pub(crate) fn record<'o>(&mut self, code: u8, operands: impl IntoIterator<Item = Operand<'o>>) {
        self.changed = true;
        fault::note_recorded_change();
        let Some(out) = &mut self.encoded else { return };
        out.push(code);
        for operand in operands {
            match operand {
                Operand::Bytes(bytes) => {
                    out.varint(BYTES + bytes.len() as u64);
                    out.extend_from_slice(bytes);
                }
                Operand::Int(value) => {
                    out.varint(INT);
                    out.signed(value);
                }
                Operand::Float(value) => {
                    out.varint(FLOAT);
                    out.float(value);
                }
            }
        }
        out.varint(END);
    }
}

pub(crate) struct Operation<'a> {
    pub(crate) code: u8,
    pub(crate) operands: Operands<'a>,
}

/// The operands of one [`Operation`], in the order they were recorded.
#[derive(Clone)]
pub(crate) struct Operands<'a>(Reader<'a>);

const WRONG_OPERAND: Corrupt = Corrupt("a patch has a wrong operand");

impl<'a> Operands<'a> {
    pub(crate) fn bytes(&mut self) -> Result<&'a [u8], Corrupt> {
        if let Some(Operand::Bytes(bytes)) = self.next() { Ok(bytes) } else { Err(WRONG_OPERAND) }
    }

    /// An integer that must fit `T`.
    pub(crate) fn int<T: TryFrom<i64>>(&mut self) -> Result<T, Corrupt> {
        let Some(Operand::Int(value)) = self.next() else { return Err(WRONG_OPERAND) };
        value.try_into().map_err(|_| WRONG_OPERAND)
    }

    pub(crate) fn float(&mut self) -> Result<f64, Corrupt> {
        if let Some(Operand::Float(value)) = self.next() { Ok(value) } else { Err(WRONG_OPERAND) }
    }
}

impl<'a> Iterator for Operands<'a> {
    type Item = Operand<'a>;

    fn next(&mut self) -> Option<Operand<'a>> {
        // `operations` has checked these bytes, so an error here is only their end.
        read_operand(&mut self.0).ok().flatten()
    }
}

fn read_operand<'a>(input: &mut Reader<'a>) -> Result<Option<Operand<'a>>, Corrupt> {
    Ok(match input.varint()? {
        END => None,
        INT => Some(Operand::Int(input.signed()?)),
        FLOAT => Some(Operand::Float(input.float()?)),
        tag => {
            let length = usize::try_from(tag - BYTES).map_err(|_| WRONG_OPERAND)?;
            Some(Operand::Bytes(input.take(length)?))
        }
    })
}

/// Reads back what a [`Patch`] recorded.
pub(crate) fn operations(patch: &[u8]) -> impl Iterator<Item = Result<Operation<'_>, Corrupt>> {
    let mut input = Reader::new(patch);
    std::iter::from_fn(move || {
        let code = input.byte().ok()?;
        let start = input.rest();
        loop {
            match read_operand(&mut input) {
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(corrupt) => return Some(Err(corrupt)),
            }
        }
        let operands = Reader::new(&start[..start.len() - input.rest().len()]);
        Some(Ok(Operation { code, operands: Operands(operands) }))
    })
}
