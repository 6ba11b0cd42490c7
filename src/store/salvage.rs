//! Reads what is left of a damaged store, for `seawall check`.
//!
//! A file of blocks has its layers in the order in which they were written, and each repeats its
//! keys. So where sled has lost a partition, its layers can be found again from its files alone.

use std::{ops::ControlFlow, sync::Arc};

use super::{
    DbShardId, Loaded, Records,
    chain::Chain,
    cursor::Source,
    data_file::{DataFile, Extent, HEADER_BYTES},
    layer::Layer,
    partition::Partition,
    record::{BlockReader, Payload},
};
use crate::base::Error;

/// Reads the frame at `offset` into `frame`, and returns its length if it is sound.
fn read_frame(file: &DataFile, offset: u64, frame: &mut Vec<u8>) -> Option<u64> {
    file.read(Extent { offset, bytes: HEADER_BYTES as u64 }, frame).ok()?;
    let bytes = DataFile::frame_bytes(frame).ok()?;
    file.read(Extent { offset, bytes }, frame).ok()?;
    file.verify(offset, frame).is_ok().then_some(bytes)
}

/// A chain starts with an empty extent, and a block with the flag of its first stamp.
fn holds_chains(file: &DataFile) -> bool {
    let mut start = Vec::new();
    let read = file.read(Extent { offset: HEADER_BYTES as u64, bytes: 1 }, &mut start);
    read.is_ok() && start == [0]
}

impl Records {
    /// Gives each damaged partition the layers that its files have. It still counts as damaged.
    pub(crate) fn find_lost_layers(&self) {
        let damage: Vec<_> =
            (0..self.slots.len()).map(|number| self.indexed(number).err()).collect();
        if damage.iter().all(Option::is_none) {
            return;
        }
        let ids = self.folder.value_files().unwrap_or_default();
        let files = ids.into_iter().filter_map(|id| DataFile::open(&self.folder, id).ok());
        // A block can pass for a long value of its length, so the two kinds are kept apart.
        let (chains, blocks): (Vec<_>, Vec<_>) = files.partition(|file| holds_chains(file));
        // Of two files the newer may be an unfinished merge, so the older has the last word.
        for file in blocks.iter().rev() {
            if let Some(found) = self.partition_in(file, &chains)
                && let Some(damage) = &damage[found.number]
            {
                self.publish(Partition { damage: Some(damage.clone()), ..found });
            }
        }
    }

    /// The partition whose blocks are in `file`, as far as those are sound.
    fn partition_in(&self, file: &Arc<DataFile>, chains: &[Arc<DataFile>]) -> Option<Partition> {
        let any = self.slots[0].current.load_full();
        let mut found = Partition::empty(0, any.tree.clone(), any.hasher.clone());
        let (mut frame, mut reader) = (Vec::new(), BlockReader::new());
        let (mut offset, mut last, mut is_in_doubt) = (0, None, false);
        while let Some(bytes) = read_frame(file, offset, &mut frame) {
            reader.start(HEADER_BYTES..frame.len(), true);
            let mut is_first = true;
            while !reader.is_at_end() {
                let position = reader.advance(&frame, &any.hasher).ok()?;
                if std::mem::take(&mut is_first) && last.is_none_or(|last| position <= last) {
                    let blocks = Extent { offset, bytes: 0 };
                    found.layers.push(Layer { blocks, ..Layer::default() });
                }
                last = Some(position);
                let record = reader.record(&frame);
                found.number = self.number_of(record.hash);
                found.usage.entry(record.db_id).or_default();
                if let Payload::Chain(chain) = record.payload
                    && chain != Chain::LOST
                    && found.chains.is_none()
                    && !is_in_doubt
                {
                    // Any file may have a sound frame at that place, so a doubt leaves it unread.
                    let mut candidates = chains.iter().filter(|file| {
                        Self::owner_of(file.id) == found.number
                            && chain.read(Some(file), DataFile::read).is_ok()
                    });
                    match (candidates.next(), candidates.next()) {
                        (_, Some(_)) => is_in_doubt = true,
                        (only, None) => found.chains = only.cloned(),
                    }
                }
            }
            found.layers.last_mut()?.blocks.bytes += bytes;
            offset += bytes;
        }
        found.blocks = Some(file.clone());
        last.map(|_| found)
    }

    /// Reports all that is wrong with some keys, and every one of them that can still be read.
    pub(crate) fn salvage(&self, id: DbShardId, mut found: impl FnMut(Result<Loaded, Error>)) {
        let number = self.partition_of(id.shard);
        let partition = self.indexed(number).unwrap_or_else(|error| {
            found(Err(error));
            self.slots[number].current.load_full()
        });
        let hashes = self.shards.hashes(id.shard);
        let scanned = partition.scan((id.db_id, &hashes), Source::Blocks, |record| {
            found(partition.load(record, &[]));
            ControlFlow::Continue(())
        });
        scanned.unwrap_or_else(|error| found(Err(error)));
    }
}
