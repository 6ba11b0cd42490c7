//! A file of checksummed frames, which only grows. A frame is synced before sled refers to it.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::{Folder, folder::at};
use crate::base::{
    Error, ErrorKind, FileExt,
    codec::{Corrupt, Reader, Write},
    read_if_cached,
};

/// A frame's checksum, and the length of its body.
pub(super) const HEADER_BYTES: usize = 16;
const BUFFER_BYTES: usize = 128 << 10;
/// Far more than a file holds, and little enough that sums of lengths cannot overflow.
const MAX_BYTES: u64 = 1 << 48;
const CUT_SHORT: Corrupt = Corrupt("a file of values is cut short; see `seawall check`");
pub(super) const WRONG_CHECKSUM: Corrupt =
    Corrupt("a value's checksum is wrong; see `seawall check`");

pub(super) fn decode_size(input: &mut Reader<'_>) -> Result<u64, Corrupt> {
    let size = input.varint()?;
    if size <= MAX_BYTES { Ok(size) } else { Err(Corrupt("a length is impossibly great")) }
}

/// A stretch of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Extent {
    pub(super) offset: u64,
    pub(super) bytes: u64,
}

impl Extent {
    pub(super) fn end(self) -> u64 {
        self.offset + self.bytes
    }

    pub(super) fn encode(self, out: &mut Vec<u8>) {
        [self.offset, self.bytes].into_iter().for_each(|number| out.varint(number));
    }

    pub(super) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        Ok(Self { offset: decode_size(input)?, bytes: decode_size(input)? })
    }
}

/// A longer read is left to a thread that holds no lock.
const MAX_CACHED_READ_BYTES: u64 = 64 << 10;

/// [`DataFile::read`] or [`DataFile::read_cached`].
pub(super) type ReadFile = fn(&DataFile, Extent, &mut Vec<u8>) -> Result<(), Error>;

pub(super) struct DataFile {
    pub(super) id: u64,
    path: PathBuf,
    file: File,
    /// Its synced length, or what that was before it was cut short.
    bytes: AtomicU64,
}

impl DataFile {
    pub(super) fn open(folder: &Folder, id: u64) -> Result<Arc<Self>, Error> {
        let path = folder.value_file(id);
        let file = match File::options().read(true).write(true).open(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(Folder::missing(&path)),
            opened => opened.map_err(at("open", &path)),
        }?;
        let bytes = file.metadata().map_err(at("measure", &path))?.len().into();
        Ok(Arc::new(Self { id, path, file, bytes }))
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Keeps new frames beyond `end`, to which a record refers. If the file has been cut short, one
    /// could otherwise take the place of a lost frame and pass for it.
    pub(super) fn claim_up_to(&self, end: u64) {
        self.bytes.fetch_max(end, Relaxed);
    }

    /// Replaces the contents of `out`.
    pub(super) fn read(&self, extent: Extent, out: &mut Vec<u8>) -> Result<(), Error> {
        if extent.end() > self.bytes() {
            return Err(CUT_SHORT.into());
        }
        out.resize(extent.bytes as usize, 0);
        match self.file.read_exact_at(out, extent.offset) {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(CUT_SHORT.into()),
            read => read.map_err(at("read", &self.path)),
        }
    }

    /// Like [`read`](Self::read), but it fails unless the kernel has the bytes at hand.
    pub(super) fn read_cached(&self, extent: Extent, out: &mut Vec<u8>) -> Result<(), Error> {
        if extent.bytes <= MAX_CACHED_READ_BYTES && extent.end() <= self.bytes() {
            out.resize(extent.bytes as usize, 0);
            if read_if_cached(&self.file, out, extent.offset) == Some(true) {
                return Ok(());
            }
        }
        Err(Error::new(ErrorKind::Unavailable, "the read would have to wait"))
    }

    /// A checksum is bound to its place, so that no frame passes for another.
    fn seed(&self, offset: u64) -> u64 {
        offset ^ self.id.reverse_bits()
    }

    /// The length of the whole frame that starts with `header`.
    pub(super) fn frame_bytes(header: &[u8]) -> Result<u64, Corrupt> {
        let input = &mut Reader::new(header);
        let (_checksum, body_bytes) = (input.word()?, input.word()?);
        Ok(body_bytes.min(MAX_BYTES) + HEADER_BYTES as u64)
    }

    /// The body of `frame`, which was read from `offset`.
    pub(super) fn verify<'a>(&self, offset: u64, frame: &'a [u8]) -> Result<&'a [u8], Corrupt> {
        let input = &mut Reader::new(frame);
        let is_sound = input.word()? == xxh3_64_with_seed(input.rest(), self.seed(offset));
        input.word()?;
        if is_sound { Ok(input.rest()) } else { Err(WRONG_CHECKSUM) }
    }

    /// Readers that have it open can go on.
    pub(super) fn delete(&self) -> Result<(), Error> {
        fs::remove_file(&self.path).map_err(at("delete", &self.path))
    }
}

/// Adds frames to a file, which is created for the first of them if need be.
pub(super) struct Appender<'a> {
    folder: &'a Folder,
    file: Option<Arc<DataFile>>,
    new_id: u64,
    /// Where `buffer` goes.
    offset: u64,
    buffer: Vec<u8>,
}

impl<'a> Appender<'a> {
    pub(super) fn new(folder: &'a Folder, file: Option<Arc<DataFile>>, new_id: u64) -> Self {
        let offset = file.as_ref().map_or(0, |file| file.bytes());
        Self { folder, file, new_id, offset, buffer: Vec::new() }
    }

    pub(super) fn end(&self) -> u64 {
        self.offset + self.buffer.len() as u64
    }

    /// Appends one frame, whose body is `head` and then `rest`.
    pub(super) fn append(&mut self, head: &[u8], rest: &[u8]) -> Result<Extent, Error> {
        let file = match &self.file {
            Some(file) => file,
            None => {
                let path = self.folder.value_file(self.new_id);
                File::create(&path).map_err(at("create", &path))?;
                self.file.insert(DataFile::open(self.folder, self.new_id)?)
            }
        }
        .clone();
        let (offset, body_bytes) = (self.end(), (head.len() + rest.len()) as u64);
        let mut checksum = Xxh3::with_seed(file.seed(offset));
        [&body_bytes.to_le_bytes(), head, rest].into_iter().for_each(|part| checksum.update(part));
        self.buffer.word(checksum.digest());
        self.buffer.word(body_bytes);
        self.buffer.extend_from_slice(head);
        if self.buffer.len() + rest.len() < BUFFER_BYTES {
            self.buffer.extend_from_slice(rest);
        } else {
            self.write(&file, rest)?;
        }
        Ok(Extent { offset, bytes: self.end() - offset })
    }

    fn write(&mut self, file: &DataFile, rest: &[u8]) -> Result<(), Error> {
        for part in [&self.buffer, rest] {
            let offset = self.offset;
            self.offset += part.len() as u64;
            file.file.write_all_at(part, offset).map_err(at("write", &file.path))?;
        }
        self.buffer.clear();
        Ok(())
    }

    /// Syncs what was appended, and returns the file if there is one.
    pub(super) fn finish(mut self) -> Result<Option<Arc<DataFile>>, Error> {
        if let Some(file) = self.file.clone().filter(|file| file.bytes() < self.end()) {
            self.write(&file, &[])?;
            self.folder.sync(&file.path, || file.file.sync_data())?;
            if file.id == self.new_id {
                self.folder.sync_path(&self.folder.values())?;
            }
            file.bytes.store(self.offset, Relaxed);
        }
        Ok(self.file.take())
    }
}

impl Drop for Appender<'_> {
    /// What is not synced by now has failed, perhaps for lack of the room that it takes.
    fn drop(&mut self) {
        let Some(file) = &self.file else { return };
        if file.id == self.new_id {
            let _swept_later_if_it_stays = file.delete();
        } else if self.offset > file.bytes() {
            let _overwritten_if_it_stays = file.file.set_len(file.bytes());
        }
    }
}
