//! The primitives of every stored format: varints, little-endian words and counted bytes.

use super::{Error, ErrorKind};

/// Bytes that are not what their format says. The text names what was wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Corrupt(pub(crate) &'static str);

impl From<Corrupt> for Error {
    fn from(corrupt: Corrupt) -> Self {
        Self::caused(ErrorKind::Corrupt, "stored data is damaged", corrupt)
    }
}

/// Appends what [`Reader`] reads back.
pub(crate) trait Write {
    fn varint(&mut self, value: u64);
    fn signed(&mut self, value: i64);
    fn word(&mut self, value: u64);
    fn float(&mut self, value: f64);
    /// The length, then the bytes.
    fn counted(&mut self, bytes: &[u8]);
}

impl Write for Vec<u8> {
    #[inline]
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    #[inline]
    fn signed(&mut self, value: i64) {
        self.varint(((value << 1) ^ (value >> 63)) as u64);
    }

    #[inline]
    fn word(&mut self, value: u64) {
        self.extend_from_slice(&value.to_le_bytes());
    }

    #[inline]
    fn float(&mut self, value: f64) {
        self.word(value.to_bits());
    }

    #[inline]
    fn counted(&mut self, bytes: &[u8]) {
        self.varint(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }
}

/// A cursor over untrusted bytes. It never panics and never allocates.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(&'a [u8]);

const ENDS_EARLY: Corrupt = Corrupt("a record ends early");

impl<'a> Reader<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The bytes not yet read.
    pub(crate) fn rest(&self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub(crate) fn take(&mut self, length: usize) -> Result<&'a [u8], Corrupt> {
        self.0.split_off(..length).ok_or(ENDS_EARLY)
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N], Corrupt> {
        let (array, rest) = self.0.split_first_chunk().ok_or(ENDS_EARLY)?;
        self.0 = rest;
        Ok(*array)
    }

    #[inline]
    pub(crate) fn byte(&mut self) -> Result<u8, Corrupt> {
        self.0.split_off_first().copied().ok_or(ENDS_EARLY)
    }

    #[inline(always)]
    pub(crate) fn varint(&mut self) -> Result<u64, Corrupt> {
        match self.0 {
            [short @ ..0x80, rest @ ..] => {
                self.0 = rest;
                Ok((*short).into())
            }
            _ => self.long_varint(),
        }
    }

    #[inline]
    fn long_varint(&mut self) -> Result<u64, Corrupt> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Corrupt("a number is too long"))
    }

    /// A varint that must fit `T`.
    #[inline]
    pub(crate) fn narrow<T: TryFrom<u64>>(&mut self) -> Result<T, Corrupt> {
        T::try_from(self.varint()?).map_err(|_| Corrupt("a number is out of range"))
    }

    /// A count of items that each take at least a byte, and so is safe to reserve memory for.
    pub(crate) fn count(&mut self) -> Result<usize, Corrupt> {
        let count = self.narrow()?;
        if count <= self.0.len() { Ok(count) } else { Err(ENDS_EARLY) }
    }

    #[inline]
    pub(crate) fn signed(&mut self) -> Result<i64, Corrupt> {
        let zigzag = self.varint()?;
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    #[inline]
    pub(crate) fn word(&mut self) -> Result<u64, Corrupt> {
        self.array().map(u64::from_le_bytes)
    }

    #[inline]
    pub(crate) fn float(&mut self) -> Result<f64, Corrupt> {
        self.word().map(f64::from_bits)
    }

    #[inline]
    pub(crate) fn counted(&mut self) -> Result<&'a [u8], Corrupt> {
        let length = self.narrow()?;
        self.take(length)
    }
}

#[inline]
pub(crate) fn varint_bytes(value: usize) -> usize {
    if value < 0x80 { 1 } else { value.ilog2() as usize / 7 + 1 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extremes_round_trip_and_every_cut_is_an_error() {
        let mut bytes = Vec::new();
        bytes.varint(u64::MAX);
        bytes.signed(i64::MIN);
        bytes.float(-0.5);
        bytes.counted(b"abc");
        let read = |bytes| {
            let mut input = Reader::new(bytes);
            Ok::<_, Corrupt>((input.varint()?, input.signed()?, input.float()?, input.counted()?))
        };
        assert_eq!(read(&bytes), Ok((u64::MAX, i64::MIN, -0.5, &b"abc"[..])));
        assert!((0..bytes.len()).all(|cut| read(&bytes[..cut]).is_err()));
    }
}
