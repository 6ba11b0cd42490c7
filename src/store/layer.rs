//! A layer: records in order, written once.
//!
//! Its *directory*, in sled, has every key with its type, its deadline and the place of its value.
//! Its *blocks*, in a file, repeat that with the short values, so that a key is read without sled.
//! The directory is a series of entries, one for each block: the length of the block's frame, the
//! length of the entry's records, and those.

use std::sync::Arc;

use super::{
    data_file::{Appender, Extent, decode_size},
    index::{BLOCK_BYTES, Index, Place, Size},
    record::{BlockWriter, Position, Record},
    tree::{Blob, BlobWriter, Tree},
};
use crate::base::{
    Error, KeyHasher, Throttle,
    codec::{Corrupt, Reader, Write},
};

#[derive(Clone, Default)]
pub(super) struct Layer {
    pub(super) directory: Blob,
    pub(super) blocks: Extent,
    pub(super) records: u64,
    /// The sum of their [`Record::block_bytes`].
    pub(super) record_bytes: u64,
    /// Until it is built, the layer can only be read from its start.
    pub(super) index: Option<Arc<Index>>,
}

impl Layer {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        self.directory.encode(out);
        self.blocks.encode(out);
        [self.records, self.record_bytes].into_iter().for_each(|number| out.varint(number));
    }

    pub(super) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let (directory, blocks) = (Blob::decode(input)?, Extent::decode(input)?);
        let (records, record_bytes) = (decode_size(input)?, decode_size(input)?);
        Ok(Self { directory, blocks, records, record_bytes, index: None })
    }

    pub(super) fn size(&self) -> Size {
        Size { records: self.records, bytes: self.blocks.bytes }
    }

    #[inline]
    pub(super) fn may_hold(&self, position: Position) -> bool {
        self.index.as_ref().is_none_or(|index| index.may_hold(position))
    }
}

/// Writes a new layer from records in order.
pub(super) struct LayerWriter<'a> {
    hasher: &'a KeyHasher,
    pub(super) blocks: Appender<'a>,
    directory: BlobWriter<'a>,
    block: BlockWriter,
    last: Position,
    layer: Layer,
    index: Index,
    throttle: Throttle,
}

impl<'a> LayerWriter<'a> {
    pub(super) fn new(
        tree: &'a Tree,
        hasher: &'a KeyHasher,
        blocks: Appender<'a>,
        index: Index,
    ) -> Self {
        Self {
            hasher,
            layer: Layer { blocks: Extent { offset: blocks.end(), bytes: 0 }, ..Layer::default() },
            blocks,
            directory: tree.write(),
            block: BlockWriter::default(),
            last: 0,
            index,
            throttle: Throttle::new(),
        }
    }

    pub(super) fn push(&mut self, record: &Record<'_>) -> Result<(), Error> {
        let position = record.position();
        // Keys that share a hash stay in one block.
        if self.block.block.len() as u64 >= BLOCK_BYTES && position != self.last {
            self.end_block()?;
        }
        if self.block.block.is_empty() {
            let place = Place { block: self.blocks.end(), directory: self.directory.end() };
            self.index.add_block(position, place);
        }
        self.block.push(record, self.hasher);
        self.index.add_record(position);
        self.last = position;
        self.layer.records += 1;
        self.layer.record_bytes += record.block_bytes();
        Ok(())
    }

    fn end_block(&mut self) -> Result<(), Error> {
        let (frame, mut lengths) = (self.blocks.append(&[], &self.block.block)?, Vec::new());
        lengths.varint(frame.bytes);
        lengths.varint(self.block.directory.len() as u64);
        self.directory.push(&lengths)?;
        self.directory.push(&self.block.directory)?;
        self.layer.blocks.bytes += frame.bytes;
        self.block.clear();
        self.throttle.yield_now();
        Ok(())
    }

    /// The layer unless it is empty, and its blocks, which are still to be synced.
    pub(super) fn finish(mut self) -> Result<(Option<Layer>, Appender<'a>), Error> {
        if self.layer.records == 0 {
            return Ok((None, self.blocks));
        }
        self.end_block()?;
        self.index.fences.shrink_to_fit();
        let (directory, index) = (self.directory.finish()?, Some(Arc::new(self.index)));
        Ok((Some(Layer { directory, index, ..self.layer }), self.blocks))
    }
}
