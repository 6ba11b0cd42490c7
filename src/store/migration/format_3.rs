//! Reads formats 1 to 3, each of which only added to the one before.
//!
//! Numbers are varints unless marked: `w` is 8 bytes, little-endian. A key of sled is a class
//! letter, an id of 8 bytes and an index of 4, big-endian.
//!
//! | Thing | Layout |
//! |---|---|
//! | Run (`R`, database, shard) | The first layer's id and pages, revision, flags, its page bytes, blob bytes, its digest `w`; if flagged, the id of its file of values and their bytes; then id, pages, page bytes and digest `w` of each later layer. A key is in exactly one layer. |
//! | Page (`P`, layer, index) | A tag, and then records or the blob that holds them. |
//! | Record | Hash `w`, length 4, key, meta, type, form, stamp, perhaps the earliest deadline of a part, and then the value, its chain, or its blob and the length of its base. |
//! | Piece of a chain | Checksum `w`, the extent of the piece before, and a record from its key on. |
//! | Blob (`B`, id, index) | Chunks. |

use std::{collections::BTreeMap, fs, fs::File, path::PathBuf};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{
    base::{
        Error, ErrorKind, FileExt,
        codec::{Corrupt, Reader},
    },
    keyspace::{Counts, DbId, Meta},
    store::{
        DbShardId, Folder, Manifest, Record, StoredDb,
        chain::Chain,
        data_file::{Extent, WRONG_CHECKSUM},
        folder::at,
        manifest::{read_verified, unusable},
        record::Payload,
        tree::{ask, open_sled},
    },
    value::Kind,
};

/// A run's flags. While it is changing, its digests lag behind its pages.
const CHANGING: u64 = 1;
const HAS_VALUES: u64 = 2;
/// A record's forms, and a flag.
const INLINE: u8 = 0;
const IN_BLOB: u8 = 1;
const PATCHES: u8 = 2;
const IN_FILE: u8 = 8;
const PART_EXPIRY: u8 = 4;
/// A generation keeps the size of segment that it began with.
const SEGMENT_BYTES: [usize; 2] = [8 << 20, 1 << 20];
/// sled lets go of cached leaves after so many accesses, whatever their size.
const BYTES_PER_ACCESS: usize = 256;
const OUT_OF_DATE: Corrupt =
    Corrupt("sled has lost saved changes; see `seawall check` of that release");

pub(super) struct OldStore<'a> {
    folder: &'a Folder,
    /// The shards below `moved_shards` are in the second.
    generations: Vec<Generation>,
    moved_shards: usize,
    /// By shard, and then by database.
    runs: BTreeMap<(usize, DbId), Run>,
}

#[derive(Default)]
struct Run {
    revision: u64,
    is_changing: bool,
    file_id: u64,
    /// The id and the digest of each.
    layers: Vec<(u64, u64)>,
}

impl Run {
    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let (id, pages, revision, flags) =
            (input.varint()?, input.varint()?, input.varint()?, input.varint()?);
        let (_page_bytes, _blob_bytes, digest) = (input.varint()?, input.varint()?, input.word()?);
        let mut run = Self { revision, is_changing: flags & CHANGING != 0, ..Self::default() };
        run.layers.extend((pages > 0).then_some((id, digest)));
        if flags & HAS_VALUES != 0 {
            (run.file_id, _) = (input.varint()?, input.varint()?);
        }
        while !input.is_empty() {
            let (id, _pages, _page_bytes) = (input.varint()?, input.varint()?, input.varint()?);
            run.layers.push((id, input.word()?));
        }
        Ok(run)
    }
}

struct Generation {
    db: sled::Db,
    path: PathBuf,
}

impl Generation {
    fn open(path: PathBuf) -> Result<Self, Error> {
        if !path.join("db").exists() {
            return Err(Folder::missing(&path));
        }
        let first = format!("segment_size: {}\n", SEGMENT_BYTES[0]);
        let is_first = fs::read(path.join("conf")).is_ok_and(|it| it.starts_with(first.as_bytes()));
        Ok(Self { db: open_sled(&path, SEGMENT_BYTES[usize::from(!is_first)])?, path })
    }

    /// Visits the id, the index and the value of each key of a class, or of one id in it.
    fn visit(
        &self,
        (class, id): (u8, Option<u64>),
        mut visit: impl FnMut(u64, u32, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let prefix: Vec<_> =
            [class].into_iter().chain(id.into_iter().flat_map(u64::to_be_bytes)).collect();
        let mut pairs = self.db.scan_prefix(prefix);
        while let Some((key, value)) = ask(&self.path, || pairs.next().transpose())? {
            for _ in 0..value.len() / BYTES_PER_ACCESS {
                ask(&self.path, || self.db.contains_key(&key))?;
            }
            let input = &mut Reader::new(&key[1..]);
            visit(u64::from_be_bytes(input.array()?), u32::from_be_bytes(input.array()?), &value)?;
        }
        Ok(())
    }

    /// Reads the blob that `input` names.
    fn blob(&self, input: &mut Reader<'_>) -> Result<Vec<u8>, Error> {
        let (id, chunks, length) = (input.varint()?, input.varint()?, input.varint()?);
        let mut bytes = Vec::new();
        self.visit((b'B', Some(id)), |_, index, chunk| {
            bytes.extend_from_slice(if u64::from(index) < chunks { chunk } else { &[] });
            Ok(())
        })?;
        if bytes.len() as u64 == length { Ok(bytes) } else { Err(OUT_OF_DATE.into()) }
    }
}

/// A record as far as its payload, and the form of that.
fn decode_header<'a>(
    (db_id, hash): (DbId, u64),
    input: &mut Reader<'a>,
) -> Result<(Record<'a>, u8), Corrupt> {
    let (key, meta, [kind, form]) = (input.counted()?, Meta::decode(input)?, input.array()?);
    let (kind, stamp) = (Kind::from_code(kind)?, input.varint()?);
    let next_expiry = if form & PART_EXPIRY == 0 { meta.deadline } else { Some(input.varint()?) };
    let payload = Payload::Inline(input.rest());
    Ok((
        Record { db_id, hash, key, meta, kind, next_expiry, length: None, stamp, payload },
        form & !PART_EXPIRY,
    ))
}

/// The value of the chain that ends in `extent`, and its patches.
fn read_chain(
    (file, id): (&File, u64),
    mut extent: Extent,
    folder: &Folder,
) -> Result<(Vec<u8>, Vec<u8>), Error> {
    let path = folder.value_file(id);
    let (end, mut patches) = (file.metadata().map_err(at("measure", &path))?.len(), Vec::new());
    while extent.bytes > 0 && extent.end() <= end {
        let (mut piece, offset) = (vec![0; extent.bytes as usize], extent.offset);
        file.read_exact_at(&mut piece, offset).map_err(at("read", &path))?;
        let input = &mut Reader::new(&piece);
        let (checksum, rest) = (input.word()?, input.rest());
        extent = Extent::decode(input)?;
        let (link, record) = rest.split_at(rest.len() - input.rest().len());
        if checksum
            != xxh3_64_with_seed(record, xxh3_64_with_seed(link, offset ^ id.reverse_bits()))
        {
            break;
        }
        let (_, form) = decode_header((DbId::VOID, 0), input)?;
        piece.drain(..piece.len() - input.rest().len());
        if form != PATCHES {
            return Ok((piece, patches.into_iter().rev().flatten().collect()));
        }
        patches.push(piece);
    }
    Err(WRONG_CHECKSUM.into())
}

impl<'a> OldStore<'a> {
    /// Also returns all that the new manifest takes over from the old.
    pub(super) fn open(folder: &'a Folder) -> Result<(Self, Manifest), Error> {
        let (body, mut revisions) = (read_verified(folder)?.unwrap_or_default().1, Vec::new());
        let mut decode = |input: &mut Reader<'_>| {
            let (mut manifest, moved_shards) = (Manifest::decode_start(input)?, input.narrow()?);
            for _ in 0..input.count()? {
                let mut database = StoredDb::empty(DbId(input.varint()?));
                for shard in 0..manifest.layout.shards() {
                    database.add_counts(
                        shard,
                        Counts { keys: input.varint()?, expiring: input.varint()? },
                    );
                    let revision = input.varint()?;
                    revisions.extend((revision > 0).then_some(((shard, database.db_id), revision)));
                }
                manifest.databases.push(database);
            }
            Ok((manifest, moved_shards))
        };
        let (manifest, moved_shards): (Manifest, usize) =
            decode(&mut Reader::new(&body)).map_err(|cause| unusable(folder, cause))?;
        let mut old = Self { folder, generations: Vec::new(), moved_shards, runs: BTreeMap::new() };
        let count = if manifest.openings == 0 { 0 } else { 1 + u64::from(moved_shards > 0) };
        for later in 0..count {
            let generation = Generation::open(folder.generation(manifest.generation + later))?;
            generation.visit((b'R', None), |db_id, shard, run| {
                let (db_id, shard) = (DbId(db_id), shard as usize);
                // A checkpoint that was cut short may have saved a database that only the journal names.
                let is_needed = db_id.0 >= manifest.next_db_id
                    || manifest.databases.iter().any(|database| database.db_id == db_id);
                if is_needed
                    && u64::from(shard < moved_shards) == later
                    && shard < manifest.layout.shards()
                {
                    old.runs.insert((shard, db_id), Run::decode(&mut Reader::new(run))?);
                }
                Ok(())
            })?;
            old.generations.push(generation);
        }
        let is_current =
            |(id, saved): &(_, u64)| old.runs.get(id).is_some_and(|it| it.revision >= *saved);
        if revisions.iter().all(is_current) { Ok((old, manifest)) } else { Err(OUT_OF_DATE.into()) }
    }

    /// In the order of their shards.
    pub(super) fn db_shards(&self) -> impl Iterator<Item = DbShardId> {
        self.runs.keys().map(|&(shard, db_id)| DbShardId { db_id, shard })
    }

    /// Visits each key with its whole value. One whose value is damaged stays so.
    pub(super) fn read(
        &self,
        DbShardId { db_id, shard }: DbShardId,
        mut visit: impl FnMut(&Record<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let run = &self.runs[&(shard, db_id)];
        let generation = &self.generations[usize::from(shard < self.moved_shards)];
        let path = self.folder.value_file(run.file_id);
        let file =
            path.exists().then(|| File::open(&path).map_err(at("open", &path))).transpose()?;
        let mut visit_record = |hash, input: &mut Reader<'_>| {
            let (record, form) = decode_header((db_id, hash), input)?;
            let parts = match (form, &file) {
                (INLINE, _) => return visit(&record),
                (IN_FILE, Some(file)) => {
                    read_chain((file, run.file_id), Extent::decode(input)?, self.folder)
                }
                (IN_FILE, None) => return Err(Folder::missing(&path)),
                (IN_BLOB, _) => generation.blob(input).and_then(|mut value| {
                    let patches = value.split_off(input.narrow::<usize>()?.min(value.len()));
                    Ok((value, patches))
                }),
                _ => return Err(Corrupt("a record has an unknown form").into()),
            };
            let value = parts.and_then(|(mut value, patches)| {
                if !patches.is_empty() {
                    let entry = record.entry(&std::mem::take(&mut value), &patches)?;
                    entry.encode_value(&mut value);
                }
                Ok(value)
            });
            match value {
                Ok(value) => {
                    let length = (record.kind == Kind::String).then_some(value.len() as u64);
                    visit(&Record { payload: Payload::Inline(&value), length, ..record })
                }
                Err(error) if error.kind() == ErrorKind::Corrupt => {
                    tracing::error!("{error}");
                    visit(&Record { payload: Payload::Chain(Chain::LOST), ..record })
                }
                Err(error) => Err(error),
            }
        };
        for &(layer, stated_digest) in &run.layers {
            let mut digest = 0u64;
            generation.visit((b'P', Some(layer)), |_, index, page| {
                let input = &mut Reader::new(page);
                let blob = (input.byte()? != 0).then(|| generation.blob(input)).transpose()?;
                let input = &mut Reader::new(blob.as_deref().unwrap_or(input.rest()));
                digest = digest.wrapping_add(xxh3_64_with_seed(input.rest(), index.into()));
                while !input.is_empty() {
                    let (hash, length) = (input.word()?, u32::from_le_bytes(input.array()?));
                    visit_record(hash, &mut Reader::new(input.take(length as usize)?))?;
                }
                Ok(())
            })?;
            if digest != stated_digest && !run.is_changing {
                return Err(OUT_OF_DATE.into());
            }
        }
        Ok(())
    }
}
