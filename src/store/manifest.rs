//! The root of a store: its format version, its hash secret, and where the last checkpoint stood.

use std::{fs, io, ops::RangeInclusive};

use xxhash_rust::xxh3::xxh3_64;

use super::{Folder, Lsn, folder::at};
use crate::{
    base::{
        Error, ErrorKind, KeyHasher,
        codec::{Corrupt, Reader, Write},
    },
    keyspace::{Counts, DbId, ShardLayout},
};

const MAGIC: &[u8] = b"seawall\n";
/// Each version only adds to the one before, so all are read as they are.
const FORMAT_VERSION: u64 = 3;

#[derive(Clone)]
pub(crate) struct Manifest {
    pub(crate) hasher: KeyHasher,
    pub(crate) layout: ShardLayout,
    /// How often the store has been opened. Ids start from it, and so never repeat.
    pub(crate) openings: u64,
    /// Which sled folder holds the records.
    pub(crate) generation: u64,
    /// During a compaction, the shards below this are in the next generation.
    pub(crate) moved_shards: usize,
    /// sled has every effect before this. What follows describes the same moment.
    pub(crate) checkpoint: Lsn,
    pub(crate) next_db_id: u64,
    pub(crate) databases: Vec<StoredDb>,
}

#[derive(Clone)]
pub(crate) struct StoredDb {
    pub(crate) db_id: DbId,
    /// One for each shard.
    pub(crate) counts: Vec<Counts>,
    /// For each shard, the revision that its partition has at least.
    pub(crate) revisions: Vec<u64>,
}

impl StoredDb {
    pub(crate) fn empty(db_id: DbId, layout: ShardLayout) -> Self {
        let shards = layout.shards();
        Self { db_id, counts: vec![Counts::default(); shards], revisions: vec![0; shards] }
    }
}

impl Manifest {
    pub(super) fn generation_of(&self, shard: usize) -> u64 {
        self.generation + u64::from(shard < self.moved_shards)
    }

    pub(super) fn generations(&self) -> RangeInclusive<u64> {
        self.generation..=self.generation_of(0)
    }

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
        let shard_bits = self.layout.shard_bits.into();
        for number in [shard_bits, self.openings, self.generation, self.checkpoint, self.next_db_id]
        {
            out.varint(number);
        }
        out.varint(self.moved_shards as u64);
        out.varint(self.databases.len() as u64);
        for database in &self.databases {
            out.varint(database.db_id.0);
            for (counts, &revision) in database.counts.iter().zip(&database.revisions) {
                [counts.keys, counts.expiring, revision].into_iter().for_each(|it| out.varint(it));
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
        let layout = ShardLayout { shard_bits: input.narrow::<u8>()?.min(16).into() };
        let (openings, generation) = (input.varint()?, input.varint()?);
        let (checkpoint, next_db_id) = (input.varint()?, input.varint()?);
        let moved_shards = input.narrow::<usize>()?.min(layout.shards() - 1);
        let databases = (0..input.count()?).map(|_| {
            let mut database = StoredDb::empty(DbId(input.varint()?), layout);
            for (counts, revision) in database.counts.iter_mut().zip(&mut database.revisions) {
                *counts = Counts { keys: input.varint()?, expiring: input.varint()? };
                *revision = input.varint()?;
            }
            Ok(database)
        });
        let databases = databases.collect::<Result<_, Corrupt>>()?;
        Ok(Self {
            hasher,
            layout,
            openings,
            generation,
            moved_shards,
            checkpoint,
            next_db_id,
            databases,
        })
    }
}
