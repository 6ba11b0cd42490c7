//! When a copy's load began, and which tags a purge can find it by.

use xxhash_rust::xxh3::xxh3_64;

use crate::base::{
    Millis,
    codec::{Corrupt, Reader, Write},
};

const MAX_TAGS: usize = 4;
/// The bits of a stamp that order what happens within one millisecond.
const TICK_BITS: u32 = 20;
/// In place of tags: a client gave the value, and no source.
const WRITTEN: [Tag; MAX_TAGS] = [Tag(0), Tag(0), Tag(0), Tag(1)];

/// A moment on a clock that follows the time, but never goes back and can always be moved on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp(pub(crate) u64);

impl Stamp {
    #[inline]
    pub(crate) fn at(moment: Millis) -> Self {
        Self(moment << TICK_BITS)
    }

    pub(crate) fn millis(self) -> Millis {
        self.0 >> TICK_BITS
    }
}

/// The hash of a tag, which is the same on every server. 0 is no tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tag(pub(crate) u32);

impl Tag {
    pub(crate) fn of(name: impl AsRef<[u8]>) -> Self {
        xxh3_64(name.as_ref()).into()
    }
}

impl From<u64> for Tag {
    fn from(hash: u64) -> Self {
        Self(((hash >> 32 ^ hash) as u32).max(1))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Provenance {
    pub(crate) began: Stamp,
    tags: [Tag; MAX_TAGS],
}

impl Provenance {
    /// `None` if there are too many tags.
    #[inline]
    pub(crate) fn new(began: Stamp, tags: &[Tag]) -> Option<Self> {
        let mut provenance = Self { began, ..Self::default() };
        provenance.tags.get_mut(..tags.len())?.copy_from_slice(tags);
        Some(provenance)
    }

    /// Of a value that a client has set, where a source's would be.
    pub(crate) fn written(began: Stamp) -> Self {
        Self { began, tags: WRITTEN }
    }

    pub(crate) fn is_written(&self) -> bool {
        self.tags == WRITTEN
    }

    #[inline]
    pub(crate) fn is_tagged(&self) -> bool {
        self.tags[0] != Tag(0)
    }

    #[inline]
    pub(crate) fn tags(&self) -> &[Tag] {
        &self.tags[..self.tags.iter().take_while(|tag| **tag != Tag(0)).count()]
    }

    /// The stamp as a word, then each of the four tags as a varint.
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.word(self.began.0);
        self.tags.iter().for_each(|tag| out.varint(tag.0.into()));
    }

    pub(crate) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let mut provenance = Self { began: Stamp(input.word()?), ..Self::default() };
        for tag in &mut provenance.tags {
            *tag = Tag(input.varint()? as u32);
        }
        Ok(provenance)
    }
}
