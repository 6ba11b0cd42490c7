//! A partition's long values: reading one, and moving them all to a new file.

use std::sync::Arc;

use super::{
    Folder,
    record::{Loaded, Payload, Record},
    value_index::{IndexEntry, ValueIndex},
    value_log::{Appender, Chain, Extent, LogRecord, ValueLog},
};
use crate::base::{Error, ErrorKind, Throttle, codec::Corrupt};

#[derive(Clone, Default)]
pub(super) struct Values {
    pub(super) file: Arc<ValueLog>,
    /// Of the chains that the partition's pages refer to.
    pub(super) live_bytes: u64,
    /// Empty until the partition has been scanned.
    pub(super) index: ValueIndex,
}

impl Values {
    pub(super) fn new(file_id: u64, live_bytes: u64) -> Self {
        Self { file: ValueLog::new(file_id), live_bytes, index: ValueIndex::default() }
    }

    pub(super) fn dead_bytes(&self) -> u64 {
        self.file.bytes().saturating_sub(self.live_bytes)
    }

    pub(super) fn stub(
        &self,
        folder: &Folder,
        last: Extent,
        (hash, key): (u64, &[u8]),
    ) -> Result<Loaded, Error> {
        let (log_record, _) = self.file.read_one(folder, last)?;
        let record = Record::decode(hash, log_record.record())?;
        Ok((record.key == key).then(|| record.stub()).ok_or(Corrupt("a value is another key's"))?)
    }

    /// Builds the entry of `key` from the chain that ends in `last`, and then `more_patches`.
    pub(super) fn load(
        &self,
        folder: &Folder,
        last: Extent,
        (hash, key): (u64, &[u8]),
        more_patches: &[u8],
    ) -> Result<Loaded, Error> {
        let (log_records, mut patches, mut found) =
            (self.file.read(folder, last)?, Vec::new(), None);
        for log_record in log_records.iter().rev() {
            let record = Record::decode(hash, log_record.record())?;
            found = match (record.payload, found) {
                _ if record.key != key => return Err(Corrupt("a value is another key's").into()),
                (Payload::Inline(value), None) => Some((value, record)),
                (Payload::Patches(more), Some((value, _))) => {
                    patches.extend_from_slice(more);
                    Some((value, record))
                }
                _ => return Err(Corrupt("a value's pieces are out of order").into()),
            };
        }
        let (value, latest) = found.ok_or(Corrupt("a value could not be read, and is lost"))?;
        patches.extend_from_slice(more_patches);
        Ok(Loaded { entry: latest.entry(value, &patches)?, stamp: latest.stamp })
    }
}

/// Copies chains into a new file.
pub(super) struct Mover<'a> {
    folder: &'a Folder,
    from: &'a ValueLog,
    to: Values,
    appender: Appender<'a>,
    index: Vec<IndexEntry>,
    throttle: Throttle,
}

impl<'a> Mover<'a> {
    pub(super) fn new(folder: &'a Folder, from: &'a Values, file_id: u64) -> Self {
        let to = Values::new(file_id, 0);
        let (appender, throttle) = (Appender::new(folder, to.file.clone()), Throttle::new());
        Self { folder, from: &from.file, to, appender, index: Vec::new(), throttle }
    }

    /// A damaged chain becomes one that goes on failing its readers, since no later try would do better.
    pub(super) fn take(&mut self, hash: u64, chain: Chain) -> Result<Chain, Error> {
        let log_records = match self.from.read(self.folder, chain.last) {
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                tracing::error!("{error}");
                Default::default()
            }
            log_records => log_records?,
        };
        let append =
            |chain, log_record: &LogRecord| self.appender.append(chain, log_record.record());
        let moved = log_records.iter().rev().try_fold(Chain::default(), append)?;
        self.to.live_bytes += moved.bytes;
        self.index.push(IndexEntry::new(hash, Some(moved.last)));
        self.throttle.yield_now();
        Ok(moved)
    }

    pub(super) fn finish(mut self) -> Result<Values, Error> {
        self.appender.sync()?;
        Ok(Values { index: ValueIndex::default().changed(self.index), ..self.to })
    }
}
