//! A long value: a frame with the whole of it, and then one of patches for each checkpoint that
//! changed it. Each frame starts with the extent of the one before.

use smallvec::SmallVec;

use super::data_file::{Appender, DataFile, Extent, ReadFile, decode_size};
use crate::base::{
    Error,
    codec::{Corrupt, Reader, Write},
};

/// Patches are folded into their value when they outgrow it, or are more than this many and one
/// for every so many of its bytes.
const FEW_PATCHES: u64 = 64;
const VALUE_BYTES_PER_PATCH: u64 = 8 << 10;

/// All that a record knows of its long value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Chain {
    pub(super) last: Extent,
    /// The frames after the first, and their bytes.
    pub(super) patches: u64,
    pub(super) patch_bytes: u64,
    /// Of all frames.
    pub(super) bytes: u64,
}

/// The value, or some patches to it.
pub(super) struct Link {
    frame: Vec<u8>,
    start: usize,
}

impl Link {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.frame[self.start..]
    }
}

impl Chain {
    /// Stands for a value that was found damaged. It has no frames, and goes on failing its readers.
    pub(super) const LOST: Self =
        Self { last: Extent { offset: 0, bytes: 0 }, patches: 0, patch_bytes: 0, bytes: 0 };

    pub(super) fn encode(self, out: &mut Vec<u8>) {
        self.last.encode(out);
        out.varint(self.patches);
        if self.patches > 0 {
            [self.patch_bytes, self.bytes].into_iter().for_each(|number| out.varint(number));
        }
    }

    pub(super) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let (last, patches) = (Extent::decode(input)?, decode_size(input)?);
        let (patch_bytes, bytes) =
            if patches > 0 { (decode_size(input)?, decode_size(input)?) } else { (0, last.bytes) };
        Ok(Self { last, patches, patch_bytes, bytes })
    }

    pub(super) fn start(file: &mut Appender<'_>, value: &[u8]) -> Result<Self, Error> {
        let last = file.append(&[0, 0], value)?;
        Ok(Self { last, bytes: last.bytes, ..Self::LOST })
    }

    pub(super) fn extend(self, file: &mut Appender<'_>, patches: &[u8]) -> Result<Self, Error> {
        let mut previous = Vec::new();
        self.last.encode(&mut previous);
        let last = file.append(&previous, patches)?;
        Ok(Self {
            last,
            patches: self.patches + 1,
            patch_bytes: self.patch_bytes + last.bytes,
            bytes: self.bytes + last.bytes,
        })
    }

    pub(super) fn has_patches(self) -> bool {
        self.patches > 0
    }

    pub(super) fn needs_fold(self, patches: &[u8]) -> bool {
        let value_bytes = self.bytes.saturating_sub(self.patch_bytes);
        self.patch_bytes + patches.len() as u64 > value_bytes
            || self.patches >= FEW_PATCHES + value_bytes / VALUE_BYTES_PER_PATCH
    }

    /// The value, and its patches from the oldest on.
    pub(super) fn read(
        self,
        file: Option<&DataFile>,
        read: ReadFile,
    ) -> Result<(Link, SmallVec<[Link; 1]>), Error> {
        let (mut patches, mut extent) = (SmallVec::<[Link; 1]>::new(), self.last);
        while let Some(file) = file.filter(|_| extent.bytes > 0) {
            let mut frame = Vec::new();
            read(file, extent, &mut frame)?;
            let input = &mut Reader::new(file.verify(extent.offset, &frame)?);
            extent = Extent::decode(input)?;
            patches.push(Link { start: frame.len() - input.rest().len(), frame });
        }
        let value = patches.pop().ok_or(Corrupt("a value could not be read, and is lost"))?;
        patches.reverse();
        Ok((value, patches))
    }
}
