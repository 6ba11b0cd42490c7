//! Reads the frames of one file of the journal. A frame of any size takes little memory.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::{
    Lsn,
    effect::whole_effects,
    folder::at,
    journal::{FrameHeader, HEADER_BYTES, MAGIC},
};
use crate::base::{Error, codec::Corrupt};

pub(super) const READ_BUFFER_BYTES: usize = 256 << 10;
/// A longer frame is read twice, in parts: for its checksum, and then for its effects.
const PART_BYTES: u64 = 1 << 20;

pub(super) struct Segment {
    path: PathBuf,
    file: BufReader<File>,
    seed: u64,
    /// The latest frame's header, and its effects if they are short.
    frame: Vec<u8>,
}

impl Segment {
    pub(super) fn open(path: PathBuf, seed: u64) -> Result<Self, Error> {
        let file = File::open(&path).map_err(at("read", &path))?;
        Ok(Self {
            path,
            file: BufReader::with_capacity(READ_BUFFER_BYTES, file),
            seed,
            frame: vec![],
        })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn bytes(&self) -> Result<u64, Error> {
        Ok(self.file.get_ref().metadata().map_err(at("read", &self.path))?.len())
    }

    /// Also forgets what was read ahead.
    pub(super) fn seek(&mut self, offset: u64) -> Result<(), Error> {
        self.file.seek(SeekFrom::Start(offset)).map(drop).map_err(at("read", &self.path))
    }

    /// Reads the next frame, if a sound one is there. Its [`effects`](Self::effects) must follow.
    pub(super) fn next_frame(&mut self) -> Result<Option<FrameHeader>, Error> {
        match self.verify_frame() {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            outcome => outcome.map_err(at("read", &self.path)),
        }
    }

    fn verify_frame(&mut self) -> io::Result<Option<FrameHeader>> {
        self.frame.clear();
        self.read_more(HEADER_BYTES as u64)?;
        let words = self.frame.as_chunks::<8>().0;
        let [checksum, start, length, synced] =
            [1, 2, 3, 4].map(|at| u64::from_le_bytes(words[at]));
        if words[0] != MAGIC {
            return Ok(None);
        }
        let found = if length <= PART_BYTES {
            self.read_more(length)?;
            xxh3_64_with_seed(&self.frame[16..], self.seed)
        } else {
            let (mut hasher, mut left) = (Xxh3::with_seed(self.seed), length);
            hasher.update(&self.frame[16..]);
            while left > 0 {
                self.frame.clear();
                self.read_more(left.min(PART_BYTES))?;
                hasher.update(&self.frame);
                left -= self.frame.len() as u64;
            }
            self.file.seek_relative(-length.cast_signed())?;
            hasher.digest()
        };
        Ok((found == checksum).then_some(FrameHeader { start, length, synced }))
    }

    fn read_more(&mut self, bytes: u64) -> io::Result<()> {
        let filled = self.frame.len();
        self.frame.resize(filled + bytes as usize, 0);
        self.file.read_exact(&mut self.frame[filled..])
    }

    /// Gives `visit` the effects of the frame just read, in parts of whole effects.
    pub(super) fn effects(
        &mut self,
        frame: &FrameHeader,
        mut visit: impl FnMut(Lsn, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if frame.length <= PART_BYTES {
            return visit(frame.start, &self.frame[HEADER_BYTES..]);
        }
        self.frame.clear();
        let (mut lsn, mut unread) = (frame.start, frame.length);
        while unread > 0 {
            let bytes = unread.min(PART_BYTES);
            self.read_more(bytes).map_err(at("read", &self.path))?;
            unread -= bytes;
            let whole = whole_effects(&self.frame);
            if whole > 0 {
                visit(lsn, &self.frame[..whole])?;
                self.frame.drain(..whole);
                lsn += whole as u64;
            }
        }
        let is_used_up = std::mem::take(&mut self.frame).is_empty();
        if is_used_up { Ok(()) } else { Err(Corrupt("the journal has a malformed effect").into()) }
    }

    /// Whether any sound frame from `offset` on was written after a sync beyond `end`.
    pub(super) fn proves_synced_beyond(&mut self, from: u64, end: Lsn) -> Result<bool, Error> {
        let mut window = Vec::new();
        for offset in (from..self.bytes()?).step_by(READ_BUFFER_BYTES) {
            window.clear();
            self.seek(offset)?;
            let span = (READ_BUFFER_BYTES + HEADER_BYTES) as u64;
            (&mut self.file).take(span).read_to_end(&mut window).map_err(at("read", &self.path))?;
            for found in memchr::memmem::find_iter(&window, &MAGIC) {
                let claim =
                    window[found..].first_chunk::<HEADER_BYTES>().and_then(|h| h.last_chunk());
                if claim.is_some_and(|synced| u64::from_le_bytes(*synced) > end) {
                    self.seek(offset + found as u64)?;
                    if self.next_frame()?.is_some_and(|frame| frame.synced > end) {
                        return Ok(true);
                    }
                }
            }
        }
        Ok(false)
    }
}
