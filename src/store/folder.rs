//! The store's folder: its lock, its file names, and making its contents really durable.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::OnceLock,
};

use super::Lsn;
use crate::base::{Error, ErrorKind, open_to_sync, replace_by_draft, sync_handle, sync_parent};

const MANIFEST: &str = "manifest";
const RESERVE: &str = "reserve";
const VALUES: &str = "values";
const SEGMENT_PREFIX: &str = "journal-";
const GENERATION_PREFIX: &str = "sled-";

/// A folder that this process alone has open.
pub(crate) struct Folder {
    path: PathBuf,
    /// The folder itself, locked.
    handle: File,
    /// After a failed sync the kernel may have dropped the data, so a later success proves nothing.
    failure: OnceLock<Error>,
}

/// Adds the path to an I/O error.
pub(super) fn at(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot {action} {}", path.display()), cause)
}

/// The numbers of the files in `path` whose names are `prefix` and a number, in order.
pub(super) fn numbered(path: &Path, prefix: &str) -> Result<Vec<u64>, Error> {
    let mut numbers = Vec::new();
    for file in fs::read_dir(path).map_err(at("list", path))? {
        let name = file.map_err(at("list", path))?.file_name();
        let digits = name.to_str().and_then(|name| name.strip_prefix(prefix));
        numbers.extend(digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

impl Folder {
    pub(crate) fn holds_store(path: &Path) -> bool {
        path.join(MANIFEST).exists()
    }

    pub(super) fn missing(path: &Path) -> Error {
        let message = format!("{} is missing from the store; restore a backup", path.display());
        Error::new(ErrorKind::Corrupt, message)
    }

    pub(crate) fn lock(path: &Path) -> Result<Self, Error> {
        let is_new = !path.exists();
        fs::create_dir_all(path).map_err(at("create", path))?;
        let path = path.canonicalize().map_err(at("open", path))?;
        if is_new {
            sync_parent(&path).map_err(at("sync the folder of", &path))?;
        }
        // Windows cannot lock a folder.
        let handle =
            if cfg!(windows) { File::create(path.join("lock")) } else { File::open(&path) };
        let handle = handle.map_err(at("open", &path))?;
        match handle.try_lock() {
            Ok(()) => Ok(Self { path, handle, failure: OnceLock::new() }),
            Err(TryLockError::Error(cause)) => Err(at("lock", &path)(cause)),
            Err(TryLockError::WouldBlock) => Err(Error::new(
                ErrorKind::Locked,
                format!("{} is in use by another Seawall; give each its own dir", path.display()),
            )),
        }
    }

    pub(crate) fn unlock(&self) -> Result<(), Error> {
        self.handle.unlock().map_err(at("unlock", &self.path))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn reserve(&self) -> PathBuf {
        self.path.join(RESERVE)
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

    pub(super) fn pages(&self) -> PathBuf {
        self.path.join("pages")
    }

    pub(super) fn values(&self) -> PathBuf {
        self.path.join(VALUES)
    }

    pub(super) fn value_file(&self, id: u64) -> PathBuf {
        self.values().join(format!("{id:016x}"))
    }

    /// Where each journal segment starts, in order.
    pub(super) fn segments(&self) -> Result<Vec<Lsn>, Error> {
        numbered(&self.path, SEGMENT_PREFIX)
    }

    pub(super) fn generations(&self) -> Result<Vec<u64>, Error> {
        numbered(&self.path, GENERATION_PREFIX)
    }

    pub(super) fn value_files(&self) -> Result<Vec<u64>, Error> {
        numbered(&self.values(), "")
    }

    /// Replaces a file so that a crash leaves either the old contents or the new.
    pub(super) fn replace(&self, path: &Path, contents: &[u8]) -> Result<(), Error> {
        self.check()?;
        let write =
            || replace_by_draft(path, |file| file.write_all(contents)).map_err(at("write", path));
        self.write_with_reserve(contents.len(), write)?;
        self.sync_names()
    }

    /// Runs a write that can be repeated, drawing on the reserve while the disk is full.
    pub(super) fn write_with_reserve<R>(
        &self,
        bytes: usize,
        mut write: impl FnMut() -> Result<R, Error>,
    ) -> Result<R, Error> {
        loop {
            match write() {
                Err(error)
                    if error.kind() == ErrorKind::Full && self.release_step(bytes as u64) => {}
                outcome => return outcome,
            }
        }
    }

    /// Fails for good once a sync has.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// From now on nothing is made durable, and so nothing old is deleted.
    pub(crate) fn fail(&self, cause: Error) -> Error {
        let record = || {
            let context = "writes are refused until the cause is mended and Seawall is restarted";
            let failure = Error::caused(ErrorKind::Io, context, cause);
            tracing::error!("{failure}");
            failure
        };
        self.failure.get_or_init(record).clone()
    }

    /// Every sync of the store's files goes through here.
    pub(super) fn sync(
        &self,
        path: &Path,
        sync: impl FnOnce() -> io::Result<()>,
    ) -> Result<(), Error> {
        self.check()?;
        sync().map_err(|cause| self.fail(at("sync", path)(cause)))
    }

    /// Makes the folder's list of files durable.
    pub(super) fn sync_names(&self) -> Result<(), Error> {
        self.sync(&self.path, || {
            // On Unix the folder is open already, so a lack of file descriptors fails no sync.
            if cfg!(windows) {
                sync_handle(&open_to_sync(&self.path)?)
            } else {
                sync_handle(&self.handle)
            }
        })
    }

    pub(super) fn sync_path(&self, path: &Path) -> Result<(), Error> {
        let file = open_to_sync(path).map_err(at("open", path))?;
        self.sync(path, || sync_handle(&file))
    }
}
