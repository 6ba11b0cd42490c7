//! The root of a store: its format version, its hash secret, and where the last checkpoint stood.

use std::{fs, io};

use xxhash_rust::xxh3::xxh3_64;

use super::{Folder, Lsn, folder::at};
use crate::{
    base::{
        Error, ErrorKind, KeyHasher,
        codec::{Corrupt, Reader, Write},
    },
    keyspace::{Counts, SpaceId, Spread},
};

const MAGIC: &[u8] = b"seawall\n";
const FORMAT_VERSION: u64 = 1;

#[derive(Clone)]
pub(crate) struct Manifest {
    pub(crate) hasher: KeyHasher,
    pub(crate) spread: Spread,
    /// How often the store has been opened. Ids and lease tokens start from it, and so never repeat.
    pub(crate) epoch: u64,
    /// Which sled folder holds the records.
    pub(crate) generation: u64,
    /// sled has every effect before this. What follows describes the same moment.
    pub(crate) checkpoint: Lsn,
    pub(crate) next_space: u64,
    pub(crate) databases: Vec<StoredDb>,
}

#[derive(Clone)]
pub(crate) struct StoredDb {
    pub(crate) space: SpaceId,
    /// One for each shard.
    pub(crate) counts: Vec<Counts>,
}

impl Manifest {
    /// The manifest of the store in `folder`, or `None` if there has never been one.
    pub(crate) fn read(folder: &Folder) -> Result<Option<Self>, Error> {
        let path = folder.manifest();
        let damaged = |cause| {
            let context = format!("{} cannot be used, and nothing was changed", path.display());
            Error::caused(ErrorKind::Corrupt, context, cause)
        };
        match fs::read(&path) {
            Ok(bytes) => Self::decode(&bytes).map(Some).map_err(damaged),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(at("read", &path)(cause)),
            Err(_) if folder.segments()?.is_empty() && folder.generations()?.is_empty() => Ok(None),
            Err(_) => Err(damaged(Corrupt("it is missing, but the store's other files are there"))),
        }
    }

    pub(crate) fn write(&self, folder: &Folder) -> Result<(), Error> {
        let mut out = MAGIC.to_vec();
        out.word(FORMAT_VERSION);
        out.extend_from_slice(self.hasher.secret());
        let shard_bits = self.spread.shard_bits.into();
        for number in [shard_bits, self.epoch, self.generation, self.checkpoint, self.next_space] {
            out.varint(number);
        }
        out.varint(self.databases.len() as u64);
        for database in &self.databases {
            out.varint(database.space.0);
            for counts in &database.counts {
                out.varint(counts.keys);
                out.varint(counts.expiring);
            }
        }
        out.word(xxh3_64(&out));
        folder.replace(&folder.manifest(), &out)
    }

    fn decode(bytes: &[u8]) -> Result<Self, Corrupt> {
        let input = &mut Reader::new(bytes);
        if input.take(MAGIC.len())? != MAGIC {
            return Err(Corrupt("it is not a Seawall manifest"));
        }
        if input.word()? > FORMAT_VERSION {
            return Err(Corrupt("a newer Seawall wrote this store; open it with that version"));
        }
        if bytes.split_last_chunk().is_none_or(|(body, sum)| xxh3_64(body).to_le_bytes() != *sum) {
            return Err(Corrupt("its checksum is wrong"));
        }
        let hasher = KeyHasher::with_secret(input.array()?);
        let spread = Spread { shard_bits: input.narrow::<u8>()?.min(16).into() };
        let (epoch, generation) = (input.varint()?, input.varint()?);
        let (checkpoint, next_space) = (input.varint()?, input.varint()?);
        let databases = (0..input.count()?).map(|_| {
            let space = SpaceId(input.varint()?);
            let counts = (0..spread.shards())
                .map(|_| Ok(Counts { keys: input.varint()?, expiring: input.varint()? }));
            Ok(StoredDb { space, counts: counts.collect::<Result<_, Corrupt>>()? })
        });
        let databases = databases.collect::<Result<_, Corrupt>>()?;
        Ok(Self { hasher, spread, epoch, generation, checkpoint, next_space, databases })
    }
}
