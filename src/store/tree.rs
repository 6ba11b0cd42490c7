//! The only file that names sled: one generation of its ordered map, made really durable.

use std::{
    fs,
    ops::{Deref, RangeInclusive},
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::{Folder, folder::at};
use crate::base::{Error, ErrorKind, Throttle, codec::Corrupt};

/// A leaf above a quarter of this goes to a file of its own that sled never syncs. With values
/// of at most [`MAX_VALUE_BYTES`], none comes close.
const SEGMENT_BYTES: usize = 1 << 20;
pub(super) const MAX_VALUE_BYTES: usize = 10 << 10;
/// A generation keeps the size that it began with, and format 1 had this one.
const FORMAT_1_SEGMENT_BYTES: usize = 8 << 20;
/// sled takes writes without limit while the disk is behind, each about four times over.
const MAX_UNFLUSHED_BYTES: u64 = 3 << 20;
/// Hot data is in our own memory, and sled holds several times what it is allowed.
const CACHE_BYTES: u64 = 2 << 20;
/// The free space that sled needs for anything at all: a segment, and some to spare.
pub(super) const WORKING_BYTES: u64 = 10 << 20;
/// About so many lookups wait for the cache to notice them, and their leaves stay meanwhile.
const UNNOTICED_LOOKUPS: usize = 5000;
pub(crate) const MIN_CACHED_BYTES: u64 = 16 << 20;
const ACCESSES_PER_EVICTION: usize = 64;
const USUAL_VALUES_PER_LEAF: usize = 9;
const DATA_FILE: &str = "db";
const SETTINGS_FILE: &str = "conf";
/// With much of its file free, sled can move the same leaves for ever.
const MAX_CLEANED_BYTES: usize = 16 << 20;
const SCRATCH_TREE: &str = "scratch";
/// sled rewrites a leaf at every tenth write to it.
const CLEANING_WRITES: usize = 256;
const BYTES_PER_IDLE_WRITE: usize = 100;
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
    pub(super) folder: Arc<Folder>,
    path: PathBuf,
    /// After a failed write sled takes no more until it is opened again.
    broken: AtomicBool,
    /// The length of its file after the last cleaning.
    cleaned_file_bytes: AtomicU64,
    unflushed_bytes: AtomicU64,
    /// The writer's, towards whoever shares its core.
    throttle: Mutex<Throttle>,
    /// About how much the cache is let hold in fact.
    pub(super) cached_bytes: AtomicU64,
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
                let context = format!("{} is damaged (see `seawall check`)", path.display());
                let cause = other.to_string();
                Error::caused(ErrorKind::Corrupt, context, cause.trim_end_matches(" backtrace ()"))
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

/// sled writes a snapshot as it opens. If it is killed meanwhile, it takes the draft for the real
/// one ever after, and fails. Nothing depends on a draft until it has been renamed.
fn delete_unfinished_snapshots(path: &Path) -> Result<(), Error> {
    let files = fs::read_dir(path).into_iter().flatten().flatten().map(|file| file.path());
    files
        .filter(|file| file.extension().is_some_and(|extension| extension == "generating"))
        .try_for_each(|draft| fs::remove_file(&draft).map_err(at("delete", &draft)))
}

fn segment_bytes(path: &Path) -> usize {
    let old = format!("segment_size: {FORMAT_1_SEGMENT_BYTES}\n");
    let is_old = fs::read(path.join(SETTINGS_FILE)).is_ok_and(|it| it.starts_with(old.as_bytes()));
    if is_old { FORMAT_1_SEGMENT_BYTES } else { SEGMENT_BYTES }
}

impl Tree {
    pub(super) fn open(folder: Arc<Folder>, generation: u64) -> Result<Self, Error> {
        let path = folder.generation(generation);
        // sled blanks the rest of its last segment, and writes a snapshot.
        if folder.claim(WORKING_BYTES).is_err() {
            folder.release(WORKING_BYTES, 0);
        }
        delete_unfinished_snapshots(&path)?;
        let config = sled::Config::new()
            .path(&path)
            .segment_size(segment_bytes(&path))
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
        Ok(Self {
            db,
            folder,
            path,
            broken: AtomicBool::new(false),
            cleaned_file_bytes: AtomicU64::new(0),
            unflushed_bytes: AtomicU64::new(0),
            throttle: Mutex::new(Throttle::new()),
            cached_bytes: AtomicU64::new(MIN_CACHED_BYTES),
        })
    }

    pub(super) fn exists(folder: &Folder, generation: u64) -> bool {
        folder.generation(generation).join(DATA_FILE).exists()
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken.load(Relaxed)
    }

    fn change<R>(&self, request: impl FnOnce() -> sled::Result<R>) -> Result<R, Error> {
        ask(&self.path, request).map_err(|error| {
            self.broken.store(true, Relaxed);
            // sled syncs as it writes, so this may be a failed sync.
            if error.kind() == ErrorKind::Io { self.folder.fail(error) } else { error }
        })
    }

    pub(super) fn get(&self, key: TreeKey) -> Result<Option<Stored>, Error> {
        let found = ask(&self.path, || self.db.get(key.0))?;
        let leaf_bytes = found.as_ref().map_or(0, |value| value.len() * USUAL_VALUES_PER_LEAF);
        self.weigh(key, leaf_bytes.saturating_sub(self.bytes_per_lookup()));
        Ok(found.map(Stored))
    }

    fn bytes_per_lookup(&self) -> usize {
        self.cached_bytes.load(Relaxed) as usize / UNNOTICED_LOOKUPS
    }

    /// sled's cache lets go of leaves only after every 64 accesses to one of its 256 parts, whatever
    /// their size, and so would hold hundreds of megabytes. Looking a key up again, in proportion
    /// to the bytes that it brought in, bounds that.
    fn weigh(&self, key: TreeKey, bytes: usize) {
        let share = self.bytes_per_lookup();
        let accesses = (bytes + fastrand::usize(..share)) / share;
        for _ in 0..accesses.min(ACCESSES_PER_EVICTION) {
            let _only_the_access_counts = ask(&self.path, || self.db.contains_key(key.0));
        }
    }

    pub(super) fn insert(&self, key: TreeKey, value: &[u8]) -> Result<(), Error> {
        debug_assert!(value.len() <= MAX_VALUE_BYTES);
        self.change(|| self.db.insert(key.0, value))?;
        self.weigh(key, value.len());
        self.count_change(value.len())
    }

    pub(super) fn remove(&self, key: TreeKey) -> Result<(), Error> {
        let removed = self.change(|| self.db.remove(key.0))?;
        let bytes = removed.map_or(0, |value| value.len());
        self.weigh(key, bytes);
        self.count_change(bytes)
    }

    fn count_change(&self, bytes: usize) -> Result<(), Error> {
        self.throttle.lock().yield_now();
        let unflushed = self.unflushed_bytes.fetch_add(bytes as u64, Relaxed);
        if unflushed < MAX_UNFLUSHED_BYTES { Ok(()) } else { self.flush() }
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
            let key = TreeKey(key.as_ref().try_into().map_err(foreign)?);
            // In a scan the lookups pass through few inner nodes, whose accesses count for little.
            self.weigh(key, 2 * value.len());
            Ok((key, Stored(value)))
        })
    }

    /// Hands all changes to the kernel, so that they outlive this process and a failed write.
    pub(super) fn flush(&self) -> Result<(), Error> {
        self.unflushed_bytes.store(0, Relaxed);
        self.change(|| self.db.flush()).map(drop)
    }

    /// If sled's file has grown, has it clean out some sparse segments, to use those instead.
    ///
    /// Without its timer thread, whose failures nobody would hear of, it only moves one leaf for
    /// each that it rewrites. So we have it rewrite a tiny one, until a flush shows no more than that.
    pub(super) fn clean(&self) -> Result<(), Error> {
        let file_bytes = self.file_bytes()?;
        if file_bytes <= self.cleaned_file_bytes.swap(file_bytes, Relaxed) {
            return Ok(());
        }
        let (scratch, mut moved_bytes) = (self.change(|| self.db.open_tree(SCRATCH_TREE))?, 0);
        while moved_bytes < MAX_CLEANED_BYTES {
            self.folder.claim(WORKING_BYTES)?;
            for number in 0..CLEANING_WRITES {
                self.change(|| scratch.insert([], &number.to_le_bytes()))?;
            }
            match self.change(|| self.db.flush())? {
                bytes if bytes < CLEANING_WRITES * BYTES_PER_IDLE_WRITE => break,
                bytes => moved_bytes += bytes,
            }
        }
        self.cleaned_file_bytes.store(self.file_bytes()?, Relaxed);
        Ok(())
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
