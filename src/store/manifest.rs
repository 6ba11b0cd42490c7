//! The root of a store: its format version, its hash secret, and where the last checkpoint stood.

use std::{fs, io, ops::RangeInclusive, sync::Arc};

use xxhash_rust::xxh3::xxh3_64;

use super::{Folder, Lsn, folder::at, migrate, needs_migration, records::partition_layout};
use crate::{
    base::{
        Error, ErrorKind, KeyHasher,
        codec::{Corrupt, Reader, Write},
    },
    keyspace::{Counts, DbId, ShardLayout},
};

const MAGIC: &[u8] = b"seawall\n";
/// Older stores are [migrated](super::migration).
pub(super) const FORMAT_VERSION: u64 = 4;

#[derive(Clone)]
pub(crate) struct Manifest {
    pub(crate) hasher: KeyHasher,
    pub(crate) layout: ShardLayout,
    /// How often the store has been opened. Ids start from it, and so never repeat.
    pub(crate) openings: u64,
    /// Which sled folder holds the records.
    pub(crate) generation: u64,
    /// During a compaction, the partitions below this are in the next generation.
    pub(crate) moved_partitions: usize,
    /// For each partition, the revision that it has at least.
    pub(crate) revisions: Vec<u64>,
    /// sled has every effect before this. What follows describes the same moment.
    pub(crate) checkpoint: Lsn,
    pub(crate) next_db_id: u64,
    pub(crate) databases: Vec<StoredDb>,
}

#[derive(Clone)]
pub(crate) struct StoredDb {
    pub(crate) db_id: DbId,
    /// For each shard, up to the last that has keys.
    counts: Vec<Counts>,
}

impl StoredDb {
    pub(crate) fn empty(db_id: DbId) -> Self {
        Self { db_id, counts: Vec::new() }
    }

    pub(crate) fn keys(&self) -> u64 {
        self.counts.iter().map(|counts| counts.keys).sum()
    }

    pub(crate) fn counts(&self, shard: usize) -> Counts {
        self.counts.get(shard).copied().unwrap_or_default()
    }

    /// Shards come in ascending order.
    pub(crate) fn add_counts(&mut self, shard: usize, counts: Counts) {
        if counts.keys > 0 {
            self.counts.resize(shard, Counts::default());
            self.counts.push(counts);
        }
    }
}

pub(super) fn unusable(folder: &Folder, cause: Corrupt) -> Error {
    let context =
        format!("{} cannot be used, and nothing was changed", folder.manifest().display());
    Error::caused(ErrorKind::Corrupt, context, cause)
}

/// The version of the manifest in `folder` and what follows that, or `None` if there has never been one.
pub(super) fn read_verified(folder: &Folder) -> Result<Option<(u64, Vec<u8>)>, Error> {
    let verify = |bytes: &[u8]| {
        let input = &mut Reader::new(bytes);
        if input.take(MAGIC.len())? != MAGIC {
            return Err(Corrupt("it is not a Seawall manifest"));
        }
        let version = input.word()?;
        if version > FORMAT_VERSION {
            return Err(Corrupt("a newer Seawall wrote this store; open it with that version"));
        }
        if bytes.split_last_chunk().is_none_or(|(body, sum)| xxh3_64(body).to_le_bytes() != *sum) {
            return Err(Corrupt("its checksum is wrong"));
        }
        Ok(Some((version, input.rest().to_vec())))
    };
    let path = folder.manifest();
    let verified = match fs::read(&path) {
        Ok(bytes) => verify(&bytes),
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(at("read", &path)(cause))?,
        Err(_) if folder.segments()?.is_empty() && folder.generations()?.is_empty() => Ok(None),
        Err(_) => Err(Corrupt("it is missing, but the store's other files are there")),
    };
    verified.map_err(|cause| unusable(folder, cause))
}

impl Manifest {
    /// Of a store with no databases.
    pub(crate) fn new(hasher: KeyHasher, layout: ShardLayout) -> Self {
        Self {
            hasher,
            layout,
            openings: 0,
            generation: 0,
            moved_partitions: 0,
            revisions: Vec::new(),
            checkpoint: 0,
            next_db_id: 0,
            databases: Vec::new(),
        }
    }

    pub(crate) fn is_compacting(&self) -> bool {
        self.moved_partitions > 0
    }

    pub(super) fn generations(&self) -> RangeInclusive<u64> {
        self.generation..=self.generation + u64::from(self.is_compacting())
    }

    /// The manifest of the store in `folder`, or `None` if there has never been one.
    pub(crate) fn read(folder: &Folder) -> Result<Option<Self>, Error> {
        let decode = |(version, body): (u64, Vec<u8>)| match version {
            FORMAT_VERSION => Self::decode(&mut Reader::new(&body)),
            _ => Err(Corrupt("it has not been migrated")),
        };
        read_verified(folder)?.map(decode).transpose().map_err(|cause| unusable(folder, cause))
    }

    /// Like [`read`](Self::read), after a migration if the store needs one.
    pub(crate) fn read_migrating(folder: &Arc<Folder>) -> Result<Option<Self>, Error> {
        if needs_migration(folder)? {
            migrate(folder, folder)?;
        }
        Self::read(folder)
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
        out.varint(self.moved_partitions as u64);
        out.varint(self.revisions.len() as u64);
        self.revisions.iter().for_each(|&revision| out.varint(revision));
        out.varint(self.databases.len() as u64);
        for database in &self.databases {
            out.varint(database.db_id.0);
            out.varint(database.counts.len() as u64);
            for counts in &database.counts {
                [counts.keys, counts.expiring].into_iter().for_each(|it| out.varint(it));
            }
        }
        out.word(xxh3_64(&out));
        folder.replace(&folder.manifest(), &out)
    }

    /// The fields that every format starts with.
    pub(super) fn decode_start(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let hasher = KeyHasher::with_secret(input.array()?);
        let layout = ShardLayout { shard_bits: input.narrow::<u8>()?.min(16).into() };
        let (openings, generation) = (input.varint()?, input.varint()?);
        let (checkpoint, next_db_id) = (input.varint()?, input.varint()?);
        Ok(Self { openings, generation, checkpoint, next_db_id, ..Self::new(hasher, layout) })
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let mut manifest = Self::decode_start(input)?;
        let partitions = partition_layout(manifest.layout).shards();
        manifest.moved_partitions = input.narrow::<usize>()?.min(partitions - 1);
        manifest.revisions =
            (0..input.count()?).map(|_| input.varint()).collect::<Result<_, _>>()?;
        for _ in 0..input.count()? {
            let mut database = StoredDb::empty(DbId(input.varint()?));
            for shard in 0..input.count()? {
                database
                    .add_counts(shard, Counts { keys: input.varint()?, expiring: input.varint()? });
            }
            manifest.databases.push(database);
        }
        Ok(manifest)
    }
}
