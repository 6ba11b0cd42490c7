//! A run's long values: reading one, and moving them all to a new file.

use std::sync::Arc;

use super::{
    Folder,
    record::{Loaded, Payload, Record},
    shortcuts::{Shortcut, Shortcuts},
    value_file::{Appender, Chain, Piece, Place, ValueFile},
};
use crate::base::{Courtesy, Error, ErrorKind, codec::Corrupt};

#[derive(Clone, Default)]
pub(super) struct Values {
    pub(super) file: Arc<ValueFile>,
    /// Of the chains that the run's pages refer to.
    pub(super) live_bytes: u64,
    /// Empty until the run has been surveyed.
    pub(super) shortcuts: Shortcuts,
}

impl Values {
    pub(super) fn new(file_id: u64, live_bytes: u64) -> Self {
        Self { file: ValueFile::new(file_id), live_bytes, shortcuts: Shortcuts::default() }
    }

    pub(super) fn dead_bytes(&self) -> u64 {
        self.file.bytes().saturating_sub(self.live_bytes)
    }

    /// Builds the entry of `key` from the chain that ends in `last`, and then `more_patches`.
    pub(super) fn load(
        &self,
        folder: &Folder,
        last: Place,
        (hash, key): (u64, &[u8]),
        more_patches: &[u8],
    ) -> Result<Loaded, Error> {
        let (pieces, mut patches, mut found) = (self.file.read(folder, last)?, Vec::new(), None);
        for piece in pieces.iter().rev() {
            let record = Record::decode(hash, piece.record())?;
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
    from: &'a ValueFile,
    to: Values,
    appender: Appender<'a>,
    shortcuts: Vec<Shortcut>,
    courtesy: Courtesy,
}

impl<'a> Mover<'a> {
    pub(super) fn new(folder: &'a Folder, from: &'a Values, file_id: u64) -> Self {
        let to = Values::new(file_id, 0);
        let (appender, courtesy) = (Appender::new(folder, to.file.clone()), Courtesy::new());
        Self { folder, from: &from.file, to, appender, shortcuts: Vec::new(), courtesy }
    }

    /// A damaged chain becomes one that goes on failing its readers, since no later try would do better.
    pub(super) fn take(&mut self, hash: u64, chain: Chain) -> Result<Chain, Error> {
        let pieces = match self.from.read(self.folder, chain.last) {
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                tracing::error!("{error}");
                Default::default()
            }
            pieces => pieces?,
        };
        let append = |chain, piece: &Piece| self.appender.append(chain, piece.record());
        let moved = pieces.iter().rev().try_fold(Chain::default(), append)?;
        self.to.live_bytes += moved.bytes;
        self.shortcuts.push(Shortcut::new(hash, Some(moved.last)));
        self.courtesy.step_aside();
        Ok(moved)
    }

    pub(super) fn finish(mut self) -> Result<Values, Error> {
        self.appender.sync()?;
        Ok(Values { shortcuts: Shortcuts::default().changed(self.shortcuts), ..self.to })
    }
}
