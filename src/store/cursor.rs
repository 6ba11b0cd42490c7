//! Reading layers in order: one at a time, or several as one.

use std::ops::{ControlFlow, Range, RangeInclusive};

use super::{
    data_file::{DataFile, Extent, HEADER_BYTES, WRONG_CHECKSUM, decode_size},
    index::{BLOCK_BYTES, Fence, Place},
    layer::Layer,
    partition::Partition,
    record::{BlockReader, Position, Record},
};
use crate::base::{Error, ErrorKind, codec::Reader};

/// A cursor reads twice as much each time that it runs out, up to this.
const MAX_READ_BYTES: u64 = 32 << 10;
/// The two lengths that start an entry of a directory.
const MAX_LENGTHS_BYTES: u64 = 20;
/// The position of a cursor that has passed its last record.
const END: Position = Position::MAX;
pub(super) const EVERYTHING: RangeInclusive<Position> = 0..=END - 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// Records with their inline values. Those of a damaged block come from the directory.
    Blocks,
    /// The same, or an error if that takes the device or the directory.
    CachedBlocks,
    /// Records without them.
    Directory,
}

/// Moves only forward.
pub(super) struct Cursor<'a> {
    partition: &'a Partition,
    layer: &'a Layer,
    source: Source,
    /// Some bytes of the source, and where they start in it.
    window: Vec<u8>,
    window_offset: u64,
    read_bytes: u64,
    /// Of the current block, and of the next. Reading blocks keeps only `block` up to date.
    pub(super) place: Place,
    next: Place,
    reader: BlockReader,
    /// Of the current record. There is none before the first seek.
    position: Option<Position>,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(partition: &'a Partition, layer: &'a Layer, source: Source) -> Self {
        let place = Place { block: layer.blocks.offset, directory: 0 };
        Self {
            partition,
            layer,
            source,
            window: Vec::new(),
            window_offset: 0,
            read_bytes: BLOCK_BYTES,
            place,
            next: place,
            reader: BlockReader::new(),
            position: None,
        }
    }

    fn fences(&self) -> &'a [Fence] {
        self.layer.index.as_ref().map_or(&[], |index| &index.fences)
    }

    /// Moves to the first record at or after `wanted`, and returns its position.
    pub(super) fn seek(&mut self, wanted: Position) -> Result<Position, Error> {
        if let Some(position) = self.position.filter(|&position| position >= wanted) {
            return Ok(position);
        }
        let fences = self.fences();
        let at = fences.partition_point(|fence| fence.first <= wanted).saturating_sub(1);
        if let Some(fence) = fences.get(at).filter(|fence| fence.place.block >= self.next.block) {
            let end = fences.get(at + 1).map_or(self.layer.blocks.end(), |next| next.place.block);
            (self.next, self.read_bytes) = (fence.place, end - fence.place.block);
            self.reader.start(0..0, false);
        }
        loop {
            let position = self.advance()?;
            if position >= wanted {
                return Ok(position);
            }
        }
    }

    /// Moves to the record of `key`, and says whether there is one.
    pub(super) fn find(&mut self, wanted: Position, key: &[u8]) -> Result<bool, Error> {
        let mut position = self.seek(wanted)?;
        while position == wanted && self.reader.key() < key {
            position = self.advance()?;
        }
        Ok(position == wanted && self.reader.key() == key)
    }

    /// Moves to the next record, and returns its position.
    #[inline]
    pub(super) fn advance(&mut self) -> Result<Position, Error> {
        if self.reader.is_at_end() {
            if self.next.block >= self.layer.blocks.end() {
                return Ok(*self.position.insert(END));
            }
            self.start_block()?;
        }
        let position = self.reader.advance(&self.window, &self.partition.hasher)?;
        Ok(*self.position.insert(position))
    }

    #[inline]
    pub(super) fn record(&self) -> Record<'_> {
        self.reader.record(&self.window)
    }

    fn start_block(&mut self) -> Result<(), Error> {
        self.place = self.next;
        let (records, has_values) = match self.source {
            Source::Directory => (self.read_entry()?, false),
            Source::CachedBlocks => (self.read_block()?, true),
            Source::Blocks => match self.read_block() {
                Err(error) if error.kind() == ErrorKind::Corrupt => (self.read_instead()?, false),
                block => (block?, true),
            },
        };
        self.reader.start(records, has_values);
        Ok(())
    }

    /// Has the window cover `wanted` of the source, and returns that part of it.
    fn fetch(&mut self, wanted: Extent) -> Result<Range<usize>, Error> {
        let end = match self.source {
            Source::Blocks | Source::CachedBlocks => self.layer.blocks.end(),
            Source::Directory => self.layer.directory.bytes,
        };
        if wanted.end() > end {
            return Err(WRONG_CHECKSUM.into());
        }
        if wanted.offset < self.window_offset
            || wanted.end() > self.window_offset + self.window.len() as u64
        {
            let bytes = self.read_bytes.min(MAX_READ_BYTES).max(wanted.bytes);
            let part = Extent { bytes: bytes.min(end - wanted.offset), ..wanted };
            (self.window_offset, self.read_bytes) = (part.offset, 2 * bytes);
            let read = match (self.source, &self.partition.blocks) {
                (Source::Blocks, Some(file)) => file.read(part, &mut self.window),
                (Source::CachedBlocks, Some(file)) => file.read_cached(part, &mut self.window),
                (Source::Blocks | Source::CachedBlocks, None) => Err(WRONG_CHECKSUM.into()),
                (Source::Directory, _) => {
                    self.partition.tree.read(self.layer.directory, part, &mut self.window)
                }
            };
            read.inspect_err(|_| self.window.clear())?;
        }
        let start = (wanted.offset - self.window_offset) as usize;
        Ok(start..start + wanted.bytes as usize)
    }

    fn read_block(&mut self) -> Result<Range<usize>, Error> {
        let offset = self.place.block;
        let header = self.fetch(Extent { offset, bytes: HEADER_BYTES as u64 })?;
        let bytes = DataFile::frame_bytes(&self.window[header])?;
        let frame = self.fetch(Extent { offset, bytes })?;
        let file = self.partition.blocks.as_ref().ok_or(WRONG_CHECKSUM)?;
        file.verify(offset, &self.window[frame.clone()])?;
        self.next.block += bytes;
        Ok(frame.start + HEADER_BYTES..frame.end)
    }

    fn read_entry(&mut self) -> Result<Range<usize>, Error> {
        let offset = self.place.directory;
        let bytes = MAX_LENGTHS_BYTES.min(self.layer.directory.bytes.saturating_sub(offset));
        let lengths = self.fetch(Extent { offset, bytes })?;
        let input = &mut Reader::new(&self.window[lengths]);
        let (frame_bytes, record_bytes) = (decode_size(input)?, decode_size(input)?);
        let offset = offset + bytes - input.rest().len() as u64;
        self.next =
            Place { block: self.place.block + frame_bytes, directory: offset + record_bytes };
        self.fetch(Extent { offset, bytes: record_bytes })
    }

    /// Reads the directory's copy of a damaged block, so that only its values are lost.
    #[cold]
    fn read_instead(&mut self) -> Result<Range<usize>, Error> {
        let mut entries = Self::new(self.partition, self.layer, Source::Directory);
        let before = self.fences().iter().take_while(|it| it.place.block <= self.place.block);
        entries.next = before.last().map_or(entries.next, |fence| fence.place);
        loop {
            entries.place = entries.next;
            let records = entries.read_entry()?;
            if entries.next.block > self.place.block {
                // No offset is ever fetched from a window that starts here.
                (self.window, self.window_offset, self.next) =
                    (entries.window, u64::MAX, entries.next);
                return Ok(records);
            }
        }
    }
}

/// Visits in order the latest record of each key that `layers` have within `positions`.
pub(super) fn merge(
    partition: &Partition,
    layers: &[Layer],
    source: Source,
    positions: RangeInclusive<Position>,
    mut visit: impl FnMut(&Record<'_>) -> Result<ControlFlow<()>, Error>,
) -> Result<(), Error> {
    let mut cursors: Vec<_> =
        layers.iter().rev().map(|layer| Cursor::new(partition, layer, source)).collect();
    let heads = cursors.iter_mut().map(|cursor| cursor.seek(*positions.start()));
    let mut heads = heads.collect::<Result<Vec<_>, _>>()?;
    while let Some(&least) = heads.iter().min().filter(|&least| least <= positions.end()) {
        let mut chosen = heads.iter().position(|&head| head == least).unwrap_or_default();
        for older in chosen + 1..heads.len() {
            if heads[older] == least {
                match cursors[older].reader.key().cmp(cursors[chosen].reader.key()) {
                    std::cmp::Ordering::Less => chosen = older,
                    std::cmp::Ordering::Equal => heads[older] = cursors[older].advance()?,
                    std::cmp::Ordering::Greater => {}
                }
            }
        }
        if visit(&cursors[chosen].record())?.is_break() {
            break;
        }
        heads[chosen] = cursors[chosen].advance()?;
    }
    Ok(())
}
