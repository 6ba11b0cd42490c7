//! The store's folder: its lock, its file names, and making its contents really durable.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
};

use super::Lsn;
use crate::base::{Error, ErrorKind};

const MANIFEST: &str = "manifest";
const SEGMENT_PREFIX: &str = "journal-";
const GENERATION_PREFIX: &str = "sled-";

/// A folder that this process alone has open.
pub(crate) struct Folder {
    path: PathBuf,
    _lock: File,
}

/// Adds the path to an I/O error.
pub(super) fn at(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot {action} {}", path.display()), cause)
}

impl Folder {
    pub(crate) fn holds_store(path: &Path) -> bool {
        path.join(MANIFEST).exists()
    }

    pub(crate) fn lock(path: &Path) -> Result<Self, Error> {
        fs::create_dir_all(path).map_err(at("create", path))?;
        let path = path.canonicalize().map_err(at("open", path))?;
        let lock = File::open(&path).map_err(at("open", &path))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, _lock: lock }),
            Err(TryLockError::Error(cause)) => Err(at("lock", &path)(cause)),
            Err(TryLockError::WouldBlock) => Err(Error::new(
                ErrorKind::Locked,
                format!("{} is in use by another Seawall; give each its own dir", path.display()),
            )),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn manifest(&self) -> PathBuf {
        self.path.join(MANIFEST)
    }

    pub(super) fn segment(&self, start: Lsn) -> PathBuf {
        self.path.join(format!("{SEGMENT_PREFIX}{start:016x}"))
    }

    pub(super) fn generation(&self, number: u64) -> PathBuf {
        self.path.join(format!("{GENERATION_PREFIX}{number:016x}"))
    }

    /// Where each journal segment starts, in order.
    pub(super) fn segments(&self) -> Result<Vec<Lsn>, Error> {
        self.numbered(SEGMENT_PREFIX)
    }

    pub(super) fn generations(&self) -> Result<Vec<u64>, Error> {
        self.numbered(GENERATION_PREFIX)
    }

    fn numbered(&self, prefix: &str) -> Result<Vec<u64>, Error> {
        let mut numbers = Vec::new();
        for file in fs::read_dir(&self.path).map_err(at("list", &self.path))? {
            let name = file.map_err(at("list", &self.path))?.file_name();
            let digits = name.to_str().and_then(|name| name.strip_prefix(prefix));
            numbers.extend(digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// Replaces a file so that a crash leaves either the old contents or the new.
    pub(super) fn replace(&self, path: &Path, contents: &[u8]) -> Result<(), Error> {
        let draft = path.with_extension("new");
        File::create(&draft)
            .and_then(|mut file| file.write_all(contents).and_then(|()| file.sync_all()))
            .and_then(|()| fs::rename(&draft, path))
            .map_err(at("write", path))?;
        sync(&self.path)
    }
}

/// Makes a file, or a folder's list of files, durable.
pub(super) fn sync(path: &Path) -> Result<(), Error> {
    File::open(path).and_then(|file| file.sync_all()).map_err(at("sync", path))
}
