//! The only file that names sled: one generation of its ordered map, made really durable.

use std::{
    fs,
    ops::{Deref, RangeInclusive},
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{Folder, folder::at};
use crate::base::{Error, ErrorKind, codec::Corrupt};

/// A leaf above a quarter of this goes to a file of its own that sled never syncs. With values
/// of at most [`MAX_VALUE_BYTES`], none comes close.
const SEGMENT_BYTES: usize = 8 << 20;
pub(super) const MAX_VALUE_BYTES: usize = 32 << 10;
/// Hot data is in our own memory, and sled holds several times what it is allowed.
const CACHE_BYTES: u64 = 4 << 20;
/// The free space that sled needs for anything at all: a segment, and some to spare.
pub(super) const WORKING_BYTES: u64 = 10 << 20;
const DATA_FILE: &str = "db";
const LOCK_ATTEMPTS: usize = 100;
const LOCK_PAUSE: Duration = Duration::from_millis(50);

/// A class letter, an id and an index, so that related values lie together and in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TreeKey([u8; 13]);

impl TreeKey {
    pub(super) fn new(class: u8, id: u64, index: u32) -> Self {
        let mut key = [class; 13];
        key[1..9].copy_from_slice(&id.to_be_bytes());
        key[9..].copy_from_slice(&index.to_be_bytes());
        Self(key)
    }

    pub(super) fn id(self) -> u64 {
        u64::from_be_bytes(std::array::from_fn(|at| self.0[1 + at]))
    }

    pub(super) fn index(self) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|at| self.0[9 + at]))
    }
}

pub(super) struct Stored(sled::IVec);

impl Deref for Stored {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

pub(super) struct Tree {
    db: sled::Db,
    folder: Arc<Folder>,
    path: PathBuf,
    /// After a failed write sled takes no more until it is opened again.
    broken: AtomicBool,
}

/// Runs `work`, which reads stored bytes. sled meets some kinds of damage with a panic.
pub(super) fn guarded<R>(work: impl FnOnce() -> Result<R, Error>) -> Result<R, Error> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Corrupt("reading it ended in a panic").into()))
}

fn ask<R>(path: &Path, request: impl FnOnce() -> sled::Result<R>) -> Result<R, Error> {
    guarded(|| {
        request().map_err(|cause| match cause {
            sled::Error::Io(cause) => {
                Error::io(format_args!("the store in {} failed", path.display()), cause)
            }
            other => {
                let context = format!("{} is damaged; see `seawall check`", path.display());
                Error::caused(ErrorKind::Corrupt, context, other.to_string())
            }
        })
    })
}

/// sled reuses a segment once it has written the survivors elsewhere, and takes `sync_file_range`
/// to have made that durable. It has not, and a power cut would cost data saved long ago. This
/// attribute has the file system sync each write. Elsewhere than on Linux sled does so itself.
#[cfg(target_os = "linux")]
fn sync_every_write(path: &Path) -> std::io::Result<()> {
    use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
    let file = fs::File::options().create(true).append(true).open(path)?;
    Ok(ioctl_setflags(&file, ioctl_getflags(&file)? | IFlags::SYNC)?)
}

impl Tree {
    pub(super) fn open(folder: Arc<Folder>, generation: u64) -> Result<Self, Error> {
        let path = folder.generation(generation);
        // sled blanks the rest of its last segment, and writes a snapshot.
        if folder.claim(WORKING_BYTES).is_err() {
            folder.release(WORKING_BYTES, 0);
        }
        let config = sled::Config::new()
            .path(&path)
            .segment_size(SEGMENT_BYTES)
            .cache_capacity(CACHE_BYTES)
            .flush_every_ms(None);
        let open = || ask(&path, || config.open());
        let mut db = open();
        // sled's own threads let go of its file a moment after it is closed.
        for _ in 0..LOCK_ATTEMPTS {
            if db.as_ref().is_err_and(|error| error.to_string().contains("acquire lock")) {
                std::thread::sleep(LOCK_PAUSE);
                db = open();
            }
        }
        let db = db?;
        #[cfg(target_os = "linux")]
        if let Err(cause) = sync_every_write(&path.join(DATA_FILE)) {
            tracing::warn!(
                "{} cannot have its writes synced ({cause}), so a power cut during a checkpoint \
                 may damage it; ext4 and XFS can",
                path.display()
            );
        }
        Ok(Self { db, folder, path, broken: AtomicBool::new(false) })
    }

    pub(super) fn exists(folder: &Folder, generation: u64) -> bool {
        folder.generation(generation).join(DATA_FILE).exists()
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken.load(Relaxed)
    }

    fn change<R>(&self, request: impl FnOnce() -> sled::Result<R>) -> Result<(), Error> {
        ask(&self.path, request).map(drop).map_err(|error| {
            self.broken.store(true, Relaxed);
            // sled syncs as it writes, so this may be a failed sync.
            if error.kind() == ErrorKind::Io { self.folder.fail(error) } else { error }
        })
    }

    pub(super) fn get(&self, key: TreeKey) -> Result<Option<Stored>, Error> {
        Ok(ask(&self.path, || self.db.get(key.0))?.map(Stored))
    }

    pub(super) fn insert(&self, key: TreeKey, value: &[u8]) -> Result<(), Error> {
        debug_assert!(value.len() <= MAX_VALUE_BYTES);
        self.change(|| self.db.insert(key.0, value))
    }

    pub(super) fn remove(&self, key: TreeKey) -> Result<(), Error> {
        self.change(|| self.db.remove(key.0))
    }

    pub(super) fn range(
        &self,
        keys: RangeInclusive<TreeKey>,
    ) -> impl Iterator<Item = Result<(TreeKey, Stored), Error>> {
        let mut pairs = self.db.range(keys.start().0..=keys.end().0);
        let next = move || ask(&self.path, || pairs.next().transpose()).transpose();
        std::iter::from_fn(next).map(|pair| {
            let (key, value) = pair?;
            let foreign = |_| Corrupt("sled holds a key that is not ours");
            Ok((TreeKey(key.as_ref().try_into().map_err(foreign)?), Stored(value)))
        })
    }

    /// Hands all changes to the kernel, so that they outlive this process and a failed write.
    pub(super) fn flush(&self) -> Result<(), Error> {
        self.change(|| self.db.flush())
    }

    /// Makes all changes survive a power cut, which sled's own flush does not.
    pub(super) fn sync(&self) -> Result<(), Error> {
        self.flush()?;
        for file in fs::read_dir(&self.path).map_err(at("list", &self.path))? {
            self.folder.sync_path(&file.map_err(at("list", &self.path))?.path())?;
        }
        self.folder.sync_path(&self.path)
    }

    pub(super) fn file_bytes(&self) -> Result<u64, Error> {
        let path = self.path.join(DATA_FILE);
        Ok(fs::metadata(&path).map_err(at("measure", &path))?.len())
    }
}
