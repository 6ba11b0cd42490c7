//! Which stored keys have nodes in the log of pages, and from where on. Their heads in sled say the
//! same, and this spares a start from reading all records to find them.
//!
//! It may name too many keys, or too low an address, but never too few or too high.
//!
//! ```text
//! owners = varint(the log's end) (varint(database) counted(key) varint(oldest) varint(bytes))* checksum
//! ```

use std::{collections::HashMap, fs, io, path::PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use super::{Folder, folder::at};
use crate::{
    base::{
        Error,
        codec::{Corrupt, Reader, Write},
    },
    keyspace::{DbId, KeyMap},
    value::paging::Address,
};

/// What one key has in the log.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Holding {
    pub(crate) oldest: Address,
    pub(crate) bytes: u64,
}

#[derive(Default)]
pub(crate) struct PageOwners {
    pub(crate) end: Address,
    pub(crate) keys: HashMap<DbId, KeyMap<Holding>>,
}

fn path_in(folder: &Folder) -> PathBuf {
    folder.pages().join("owners")
}

impl PageOwners {
    /// `None` if the file is lost or damaged.
    pub(crate) fn read(folder: &Folder) -> Result<Option<Self>, Error> {
        let path = path_in(folder);
        match fs::read(&path) {
            Ok(bytes) => Ok(Self::decode(&bytes).ok()),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(at("read", &path)(cause)),
        }
    }

    fn decode(bytes: &[u8]) -> Result<Self, Corrupt> {
        let is_sound = |(covered, sum): &(&[u8], &[u8; 8])| xxh3_64(covered).to_le_bytes() == **sum;
        let (covered, _) = bytes.split_last_chunk().filter(is_sound).ok_or(Corrupt("checksum"))?;
        let input = &mut Reader::new(covered);
        let mut owners = Self { end: input.varint()?, ..Self::default() };
        while !input.is_empty() {
            let (db_id, key) = (DbId(input.varint()?), input.counted()?);
            let holding = Holding { oldest: input.varint()?, bytes: input.varint()? };
            owners.keys.entry(db_id).or_default().insert(key.into(), holding);
        }
        Ok(owners)
    }

    pub(crate) fn write(&self, folder: &Folder) -> Result<(), Error> {
        let mut bytes = Vec::new();
        bytes.varint(self.end);
        for (db_id, key, holding) in self.iter() {
            bytes.varint(db_id.0);
            bytes.counted(key);
            [holding.oldest, holding.bytes].into_iter().for_each(|number| bytes.varint(number));
        }
        bytes.word(xxh3_64(&bytes));
        fs::create_dir_all(folder.pages()).map_err(at("create", &folder.pages()))?;
        folder.replace(&path_in(folder), &bytes)?;
        folder.sync_path(&folder.pages())
    }

    pub(crate) fn get(&self, db_id: DbId, key: &[u8]) -> Option<Holding> {
        self.keys.get(&db_id)?.get(key).copied()
    }

    pub(crate) fn set(&mut self, db_id: DbId, key: Box<[u8]>, holding: Option<Holding>) {
        let keys = self.keys.entry(db_id).or_default();
        match holding {
            Some(holding) => keys.insert(key, holding),
            None => keys.remove(&key),
        };
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (DbId, &[u8], Holding)> {
        let keys = self.keys.iter();
        keys.flat_map(|(db_id, keys)| keys.iter().map(|(key, holding)| (*db_id, &**key, *holding)))
    }
}
