//! Disk space held back in a file of no other use, so that on a full disk the journal can still
//! take deletes and sled can still be opened.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use super::{Folder, folder::at};
use crate::base::{Error, ErrorKind};

pub(crate) const RESERVE_BYTES: u64 = 24 << 20;
/// The part of the reserve that only the journal may use.
const JOURNAL_SHARE_BYTES: u64 = 6 << 20;
/// The journal takes it in steps, since whatever filled the disk may take what is set free.
const JOURNAL_STEP_BYTES: u64 = 256 << 10;

impl Folder {
    pub(super) fn free_bytes(&self) -> Result<u64, Error> {
        let measure = |space: fn(&Path) -> io::Result<u64>| {
            space(self.path()).map_err(at("measure", self.path()))
        };
        match measure(|path| fs2::available_space(path))? {
            // Some network file systems report no size at all.
            0 if measure(|path| fs2::total_space(path))? == 0 => Ok(u64::MAX / 2),
            free => Ok(free),
        }
    }

    fn reserved_bytes(&self) -> u64 {
        fs::metadata(self.reserve()).map_or(0, |file| file.len())
    }

    /// The free space and the reserve together.
    pub(crate) fn room(&self) -> Result<u64, Error> {
        Ok(self.free_bytes()? + self.reserved_bytes())
    }

    pub(crate) fn fill_reserve(&self) -> Result<(), Error> {
        if self.reserved_bytes() >= RESERVE_BYTES {
            return Ok(());
        }
        let path = self.reserve();
        let file = File::options().create(true).truncate(false).write(true).open(&path);
        let file = file.map_err(at("create", &path))?;
        #[cfg(unix)]
        let reserved =
            rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, RESERVE_BYTES);
        // On Windows a file that is not marked sparse takes its whole length.
        #[cfg(not(unix))]
        let reserved = file.set_len(RESERVE_BYTES);
        match reserved.map_err(io::Error::from) {
            Err(cause) if cause.kind() == io::ErrorKind::Unsupported => Ok(()),
            reserved => reserved.map_err(at("reserve space in", &path)),
        }
    }

    /// Sets up to `bytes` free but leaves `kept`, and says whether there was any to give.
    pub(super) fn release(&self, bytes: u64, kept: u64) -> bool {
        let reserved = self.reserved_bytes();
        let shrink = |file: File| file.set_len(reserved.saturating_sub(bytes).max(kept));
        reserved > kept && File::options().write(true).open(self.reserve()).and_then(shrink).is_ok()
    }

    pub(super) fn release_step(&self, bytes: u64) -> bool {
        self.release(bytes + JOURNAL_STEP_BYTES, 0)
    }

    /// Sees to it that `bytes` are free, from the reserve if need be. A write that sled cannot
    /// finish disables it, so it is only asked for those that will fit.
    pub(crate) fn claim(&self, bytes: u64) -> Result<(), Error> {
        let missing = bytes.saturating_sub(self.free_bytes()?);
        if missing == 0 {
            return Ok(());
        }
        if missing + JOURNAL_SHARE_BYTES <= self.reserved_bytes()
            && self.release(missing, JOURNAL_SHARE_BYTES)
        {
            return Ok(());
        }
        Err(self.full())
    }

    pub(crate) fn full(&self) -> Error {
        let path = self.path().display();
        Error::new(ErrorKind::Full, format!("the disk that holds {path} is full; free some space"))
    }
}
