//! Reads the primitives of the RDB format. Memory is only spent on bytes that have arrived.

use std::io::Read;

use super::{
    error::{ReadError, Result},
    format::prefix,
};
use crate::base::{Millis, codec::Corrupt};

/// Up to this much is reserved for a string before its bytes arrive.
const TRUSTED_BYTES: u64 = 64 * 1024;
/// LZF's longest back-reference takes 3 bytes and yields 264.
const MAX_LZF_RATIO: u64 = 88;
const MAX_STRING_BYTES: u64 = i32::MAX as u64;

pub(super) trait Input: Read + Sized {
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn byte(&mut self) -> Result<u8> {
        self.array().map(|[byte]| byte)
    }

    /// A count, a length or any other unsigned number.
    fn number(&mut self) -> Result<u64> {
        let first = self.byte()?;
        number_from(first, self)
    }

    /// A moment. Redis writes -1 for "never", and negative moments are long past: both read as 0.
    fn moment(&mut self) -> Result<Millis> {
        Ok(i64::from_le_bytes(self.array()?).try_into().unwrap_or(0))
    }

    fn exactly(&mut self, length: u64) -> Result<Vec<u8>> {
        if length > MAX_STRING_BYTES {
            return Err(ReadError::Unsupported(format!("a string of {length} bytes")));
        }
        let mut bytes = vec![0; length.min(TRUSTED_BYTES) as usize];
        self.read_exact(&mut bytes)?;
        if length > TRUSTED_BYTES {
            self.take(length - TRUSTED_BYTES).read_to_end(&mut bytes)?;
        }
        if bytes.len() as u64 == length { Ok(bytes) } else { Err(ReadError::Truncated) }
    }

    fn string(&mut self) -> Result<Vec<u8>> {
        let int = match self.byte()? {
            prefix::INT_8 => i8::from_le_bytes(self.array()?).into(),
            prefix::INT_16 => i16::from_le_bytes(self.array()?).into(),
            prefix::INT_32 => i32::from_le_bytes(self.array()?),
            prefix::LZF => return decompress(self),
            first => {
                let length = number_from(first, self)?;
                return self.exactly(length);
            }
        };
        Ok(itoa::Buffer::new().format(int).into())
    }
}

impl<R: Read> Input for R {}

fn number_from(first: u8, input: &mut impl Input) -> Result<u64> {
    Ok(match first {
        ..prefix::LENGTH_14 => first.into(),
        prefix::LENGTH_14..prefix::LENGTH_32 => {
            u16::from_be_bytes([first - prefix::LENGTH_14, input.byte()?]).into()
        }
        prefix::LENGTH_32 => u32::from_be_bytes(input.array()?).into(),
        prefix::LENGTH_64 => u64::from_be_bytes(input.array()?),
        _ => return Err(Corrupt("a length has an unknown encoding").into()),
    })
}

fn decompress(input: &mut impl Input) -> Result<Vec<u8>> {
    const DAMAGED: Corrupt = Corrupt("a compressed string does not unpack");
    let (packed_length, length) = (input.number()?, input.number()?);
    let packed = input.exactly(packed_length)?;
    if length > (packed_length * MAX_LZF_RATIO).min(MAX_STRING_BYTES) {
        return Err(DAMAGED.into());
    }
    let bytes = lzf::decompress(&packed, length as usize).ok();
    Ok(bytes.filter(|bytes| bytes.len() as u64 == length).ok_or(DAMAGED)?)
}
