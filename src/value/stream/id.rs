use std::ops::Deref;

use crate::base::codec::{Corrupt, Reader, Write};

/// Names an entry of a stream, and orders it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct StreamId {
    pub(crate) ms: u64,
    pub(crate) seq: u64,
}

/// An id as `ms-seq`, on the stack.
pub(crate) struct IdText {
    bytes: [u8; 41],
    length: usize,
}

impl StreamId {
    /// No entry has this id.
    pub(crate) const ZERO: Self = Self { ms: 0, seq: 0 };
    pub(crate) const MAX: Self = Self { ms: u64::MAX, seq: u64::MAX };

    /// Reads `ms-seq`, or `ms` alone, which then takes `missing_seq`.
    pub(crate) fn parse(text: &[u8], missing_seq: u64) -> Option<Self> {
        let number = |digits| str::from_utf8(digits).ok()?.trim_ascii_start().parse().ok();
        match text.iter().position(|&byte| byte == b'-') {
            Some(dash) => {
                Some(Self { ms: number(&text[..dash])?, seq: number(&text[dash + 1..])? })
            }
            None => Some(Self { ms: number(text)?, seq: missing_seq }),
        }
    }

    pub(crate) fn next(self) -> Option<Self> {
        self.wide().checked_add(1).map(Self::from_wide)
    }

    pub(crate) fn previous(self) -> Option<Self> {
        self.wide().checked_sub(1).map(Self::from_wide)
    }

    pub(crate) fn text(self) -> IdText {
        let mut text = IdText { bytes: [b'-'; 41], length: 0 };
        for (number, gap) in [(self.ms, 0), (self.seq, 1)] {
            let mut buffer = itoa::Buffer::new();
            let digits = buffer.format(number).as_bytes();
            text.bytes[text.length + gap..][..digits.len()].copy_from_slice(digits);
            text.length += gap + digits.len();
        }
        text
    }

    pub(super) fn encode(self, out: &mut Vec<u8>) {
        out.varint(self.ms);
        out.varint(self.seq);
    }

    pub(super) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        Ok(Self { ms: input.varint()?, seq: input.varint()? })
    }

    fn wide(self) -> u128 {
        u128::from(self.ms) << 64 | u128::from(self.seq)
    }

    fn from_wide(wide: u128) -> Self {
        Self { ms: (wide >> 64) as u64, seq: wide as u64 }
    }
}

impl Deref for IdText {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}
