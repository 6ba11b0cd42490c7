//! The only file that names sled: one generation of its ordered map, made really durable.

use std::{
    fs,
    ops::{Deref, RangeInclusive},
    path::{Path, PathBuf},
};

use super::folder::{self, at};
use crate::base::{Error, ErrorKind};

/// A leaf above a quarter of this goes to a file of its own that sled never syncs. With values
/// of at most [`MAX_VALUE_BYTES`], none comes close.
const SEGMENT_BYTES: usize = 8 << 20;
pub(super) const MAX_VALUE_BYTES: usize = 32 << 10;
/// Hot data is in our own memory, and sled holds several times what it is allowed.
const CACHE_BYTES: u64 = 4 << 20;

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
    path: PathBuf,
}

fn failed(path: &Path) -> impl Fn(sled::Error) -> Error {
    move |cause| {
        let context = format!("the store in {} failed", path.display());
        match cause {
            sled::Error::Io(cause) => Error::io(context, cause),
            other => Error::caused(ErrorKind::Corrupt, context, other.to_string()),
        }
    }
}

impl Tree {
    pub(super) fn open(path: PathBuf) -> Result<Self, Error> {
        let config = sled::Config::new()
            .path(&path)
            .segment_size(SEGMENT_BYTES)
            .cache_capacity(CACHE_BYTES)
            .flush_every_ms(None);
        let db = config.open().map_err(failed(&path))?;
        Ok(Self { db, path })
    }

    pub(super) fn get(&self, key: TreeKey) -> Result<Option<Stored>, Error> {
        Ok(self.db.get(key.0).map_err(failed(&self.path))?.map(Stored))
    }

    pub(super) fn insert(&self, key: TreeKey, value: &[u8]) -> Result<(), Error> {
        debug_assert!(value.len() <= MAX_VALUE_BYTES);
        self.db.insert(key.0, value).map(drop).map_err(failed(&self.path))
    }

    pub(super) fn remove(&self, key: TreeKey) -> Result<(), Error> {
        self.db.remove(key.0).map(drop).map_err(failed(&self.path))
    }

    pub(super) fn range(
        &self,
        keys: RangeInclusive<TreeKey>,
    ) -> impl Iterator<Item = Result<(TreeKey, Stored), Error>> {
        self.db.range(keys.start().0..=keys.end().0).map(|pair| {
            let (key, value) = pair.map_err(failed(&self.path))?;
            let foreign = |_| crate::base::codec::Corrupt("sled holds a key that is not ours");
            Ok((TreeKey(key.as_ref().try_into().map_err(foreign)?), Stored(value)))
        })
    }

    /// Hands all changes to the kernel, so that they outlive this process and a failed write.
    pub(super) fn flush(&self) -> Result<(), Error> {
        self.db.flush().map(drop).map_err(failed(&self.path))
    }

    /// Makes all changes survive a power cut, which sled's own flush does not.
    pub(super) fn sync(&self) -> Result<(), Error> {
        self.flush()?;
        for file in fs::read_dir(&self.path).map_err(at("list", &self.path))? {
            folder::sync(&file.map_err(at("list", &self.path))?.path())?;
        }
        folder::sync(&self.path)
    }

    pub(super) fn file_bytes(&self) -> Result<u64, Error> {
        self.db.size_on_disk().map_err(failed(&self.path))
    }
}
