//! Follows the journal's files as they grow, for the reader that turns them into a stream.

use super::{Journal, Lsn, journal::HEADER_BYTES, segment::Segment};
use crate::base::{Error, codec::Corrupt};

/// The place between two frames of the journal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Bookmark {
    pub(crate) lsn: Lsn,
    /// Where the segment starts in history, and the offset in its file.
    pub(crate) segment: Lsn,
    pub(crate) offset: u64,
}

pub(crate) struct Tail {
    bookmark: Bookmark,
    segment: Option<Segment>,
    /// How far the journal was written before the segment last read ahead. Bytes beyond that may
    /// be of a write that failed, and have been replaced since.
    trusted: Lsn,
}

impl Tail {
    pub(crate) fn new(bookmark: Bookmark) -> Self {
        Self { bookmark, segment: None, trusted: 0 }
    }

    pub(crate) fn bookmark(&self) -> Bookmark {
        self.bookmark
    }

    /// Gives `visit` the effects of the next frame, in parts. The journal must be written beyond
    /// the bookmark.
    pub(crate) fn read_frame(
        &mut self,
        journal: &Journal,
        mut visit: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let lsn = self.bookmark.lsn;
        loop {
            let segment = match &mut self.segment {
                Some(segment) => segment,
                None => {
                    // A segment that starts here has taken the place of the bookmark's.
                    if journal.folder.segment(lsn).exists() {
                        self.bookmark = Bookmark { lsn, segment: lsn, offset: 0 };
                    }
                    let path = journal.folder.segment(self.bookmark.segment);
                    self.trusted = 0;
                    self.segment.insert(Segment::open(path, journal.seed)?)
                }
            };
            if lsn >= self.trusted {
                self.trusted = journal.written();
                segment.seek(self.bookmark.offset)?;
            }
            if let Some(frame) = segment.next_frame()?.filter(|frame| frame.start == lsn) {
                segment.effects(&frame, |_, effects| visit(effects))?;
                self.bookmark.lsn += frame.length;
                self.bookmark.offset += HEADER_BYTES as u64 + frame.length;
                return Ok(());
            }
            if self.bookmark.segment == lsn || !journal.folder.segment(lsn).exists() {
                return Err(Corrupt("the journal does not go on where its reader is").into());
            }
            self.segment = None;
        }
    }
}
