//! Stored records against a model, and what becomes of them when files are not as they were left.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    ops::ControlFlow,
    sync::Arc,
    time::Duration,
};

use tempfile::TempDir;

use super::{
    Batch, DbShardId, Folder, Manifest, MemoryShares, Record, Records, Upkeep, Volume,
    partition::Partition, record::Payload, tests::new_store,
};
use crate::{
    base::ErrorKind,
    keyspace::{Body, DbId, Entry, Meta, Need, Unsaved},
    value::{Kind, LongString, Patch},
};

const DB: DbId = DbId(0);
const DATABASES: [DbId; 2] = [DB, DbId(1)];

fn string<'a>(hash: u64, key: &'a [u8], value: &'a [u8]) -> Record<'a> {
    let (meta, kind, payload) = (Meta::default(), Kind::String, Payload::Inline(value));
    Record { db_id: DB, hash, key, meta, kind, next_expiry: None, length: None, stamp: 0, payload }
}

/// One shard, and so one partition.
struct Store {
    records: Records,
    manifest: Manifest,
    folder: Arc<Folder>,
    _dir: TempDir,
}

impl Store {
    fn new() -> Self {
        let (_dir, folder, manifest) = new_store();
        Self { records: Records::open(folder.clone(), &manifest).unwrap(), manifest, folder, _dir }
    }

    fn reopen(&mut self) {
        self.records.close();
        self.manifest.openings += 1;
        self.records = Records::open(self.folder.clone(), &self.manifest).unwrap();
    }

    fn maintain(&mut self, databases: &[DbId], compact: bool) {
        let upkeep = Upkeep { databases, is_disk_tight: false, compact, duration: Duration::MAX };
        assert!(!self.records.maintain(&mut self.manifest, &upkeep).unwrap());
    }

    fn save_one(&mut self, (hash, key): (u64, &[u8]), value: &[u8], unsaved: Unsaved<'_>) {
        let mut batch = Batch::new(DbShardId { db_id: DB, shard: 0 }, 0);
        batch.push(hash, &Entry::new(key, Body::Text(value), Meta::default()), unsaved, 0);
        self.records.write(&mut [batch]).unwrap();
        self.maintain(&DATABASES, false);
    }

    /// Saves new keys with these numbers.
    fn fill(&mut self, keys: std::ops::Range<u32>, value: &[u8]) {
        let mut batch = Batch::new(DbShardId { db_id: DB, shard: 0 }, 0);
        for key in keys.map(u32::to_be_bytes) {
            batch.push_record(&string(self.manifest.hasher.hash(&key), &key, value), true, |_| ());
        }
        self.records.write(&mut [batch]).unwrap();
        self.maintain(&DATABASES, false);
    }

    fn text(&self, db_id: DbId, (hash, key): (u64, &[u8])) -> Result<Option<Vec<u8>>, ErrorKind> {
        let found = self.records.read(db_id, hash, key, Need::Value).map_err(|it| it.kind())?;
        assert!(found.is_none() || self.records.may_hold(db_id, hash));
        Ok(found.map(|found| found.entry.text().unwrap().to_vec()))
    }

    fn numbered(&self, key: u32) -> Result<Option<Vec<u8>>, ErrorKind> {
        self.text(DB, (self.manifest.hasher.hash(&key.to_be_bytes()), &key.to_be_bytes()))
    }

    fn partition(&self) -> Arc<Partition> {
        self.records.indexed(0).unwrap()
    }

    fn volume(&self) -> Volume {
        self.records.volume(&DATABASES).unwrap()
    }
}

#[test]
fn records_follow_a_model_through_merges_restarts_and_compactions() {
    const KEYS_PER_ROUND: u32 = 25;
    let (mut store, mut rng) = (Store::new(), fastrand::Rng::with_seed(1));
    let (mut model, mut most_layers) = (BTreeMap::<(DbId, u64, [u8; 4]), Vec<u8>>::new(), 0);
    // Some keys share their hash with others.
    let hasher = store.manifest.hasher.clone();
    let hash_of =
        |key: [u8; 4]| if key[3] < 16 { u64::from(key[3] % 4) << 62 } else { hasher.hash(&key) };
    for round in 1..=45 {
        let (end, mut batches) = (round * KEYS_PER_ROUND, Vec::new());
        let mut expected_changes = Vec::new();
        for db_id in DATABASES {
            let older = if round % 35 == 0 { 2000 } else { 6 };
            let keys: BTreeSet<_> =
                (0..older).map(|_| rng.u32(..end)).chain(end - KEYS_PER_ROUND..end).collect();
            let (mut batch, before) = (Batch::new(DbShardId { db_id, shard: 0 }, 0), model.len());
            for key in keys.into_iter().map(u32::to_be_bytes) {
                let bytes =
                    [0, 30, 1280, 1281, 70_000][rng.usize(..4) + usize::from(rng.u8(..80) == 0)];
                let (hash, value) = (hash_of(key), vec![rng.u8(..); bytes]);
                // After a crash, a key that the store lacks is not known to be new.
                let is_new = model.remove(&(db_id, hash, key)).is_none() && rng.bool();
                let record = string(hash, &key, &value);
                let payload = if bytes == 0 { Payload::Deletion } else { record.payload };
                batch.push_record(&Record { payload, ..record }, is_new, |_| ());
                model.extend((bytes > 0).then_some(((db_id, hash, key), value)));
            }
            expected_changes.push(model.len() as i64 - before as i64);
            batches.push(batch);
        }
        let outcomes = store.records.write(&mut batches).unwrap();
        let changes = outcomes.iter().map(|it| it.added.len() as i64 - it.removed.len() as i64);
        assert!(changes.eq(expected_changes), "round {round}");
        store.maintain(&DATABASES, round == 40);
        most_layers = store.partition().layers.len().max(most_layers);
        if round % 9 == 0 {
            store.reopen();
        }

        for key in (0..end).filter(|key| key % 3 == round % 3).map(u32::to_be_bytes) {
            let (db_id, hash) = (DATABASES[rng.usize(..2)], hash_of(key));
            let expected = model.get(&(db_id, hash, key)).cloned();
            assert!(store.text(db_id, (hash, &key)) == Ok(expected), "round {round}, {key:?}");
        }
        let (db_id, hashes) = (DATABASES[rng.usize(..2)], rng.u64(..1 << 62)..=rng.u64(1 << 63..));
        let expected = model.keys().filter(|it| it.0 == db_id && hashes.contains(&it.1));
        let expected: Vec<_> = expected.map(|(_, _, key)| key.to_vec()).collect();
        let mut listed = Vec::new();
        let mut note = |record: &Record<'_>| {
            listed.push(record.key.to_vec());
            ControlFlow::Continue(())
        };
        store.records.scan(db_id, &hashes, |record, _| note(record)).unwrap();
        store.records.scan_keys(db_id, &hashes, note).unwrap();
        assert!(listed == [&expected[..], &expected].concat(), "round {round}");
        let value_bytes: u64 = model.values().map(|value| value.len() as u64).sum();
        let overhead = (store.volume().live_bytes - value_bytes) / model.len() as u64;
        assert!((16..=34).contains(&overhead), "{overhead} bytes a key in round {round}");
    }
    assert_eq!(most_layers, 24);
    assert_eq!(store.folder.value_files().unwrap().len(), 2);
    store.maintain(&[], false);
    assert_eq!(store.folder.value_files().unwrap().len(), 0);
}

#[test]
fn every_key_is_found_with_indexes_that_fit_any_memory() {
    let mut store = Store::new();
    for first in (0..400_000).step_by(100_000) {
        store.fill(first..first + 100_000, b"value");
    }
    let mut sizes = Vec::new();
    for (limit_bytes, has_cold_keys) in [(1, true), (1 << 30, true), (1 << 30, false)] {
        store.records.set_memory(MemoryShares { limit_bytes, has_cold_keys, spent_bytes: 0 });
        store.maintain(&DATABASES, false);
        sizes.push(store.partition().index_bytes());
        assert!(sizes[sizes.len() - 1] <= store.records.allowance().bytes);
        assert!(
            (0..400_000).step_by(997).all(|key| store.numbered(key) == Ok(Some(b"value".into())))
        );
        assert_eq!(store.numbered(400_000), Ok(None));
    }
    assert!(sizes[2] < sizes[0] / 8, "{sizes:?}");
}

#[test]
fn sled_writes_each_key_about_once() {
    let mut store = Store::new();
    let empty_bytes = store.partition().tree.file_bytes().unwrap();
    (0..4).for_each(|round| store.fill(round * 100_000..(round + 1) * 100_000, b""));
    let partition = store.partition();
    let written_bytes = partition.tree.file_bytes().unwrap() - empty_bytes;
    assert!(written_bytes < partition.directory_bytes() * 3 / 2, "{written_bytes}");
}

#[test]
fn a_store_whose_sled_has_lost_its_tail_does_not_open() {
    let mut store = Store::new();
    let file = store.folder.generation(0).join("db");
    store.fill(0..200, b"old");
    let length = fs::metadata(&file).unwrap().len();
    store.fill(200..400, b"new");
    store.manifest.revisions = store.records.revisions();
    store.records.close();
    fs::File::options().write(true).open(file).unwrap().set_len(length).unwrap();
    let error = Records::open(store.folder.clone(), &store.manifest).err().unwrap();
    assert!(error.to_string().contains("lost saved changes"), "{error}");
}

#[test]
fn patches_are_appended_until_they_are_many_and_survive_a_move() {
    let mut store = Store::new();
    let (key, mut value) = ((1, &b"k"[..]), LongString::copy_of(&[0; 40_000]));
    store.save_one(key, &value, Unsaved::Whole);
    let (mut patches, mut files) = (Vec::new(), BTreeSet::new());
    for round in 0..80 {
        let mut patch = Vec::new();
        value.write_at(usize::from(round) * 600, &[round; 20], &mut Patch::writing_to(&mut patch));
        store.save_one(key, &value, Unsaved::Patches(&patch));
        store.save_one((2, b"neighbour"), &[round; 5000], Unsaved::Whole);
        assert!(store.text(DB, key) == Ok(Some(value.to_vec())), "round {round}");
        let count =
            |it: &Record<'_>| Ok(if let Payload::Chain(it) = it.payload { it.patches } else { 99 });
        patches
            .extend(store.partition().find(DB, key, super::cursor::Source::Blocks, count).unwrap());
        files.insert(store.partition().chains.as_ref().unwrap().id);
    }
    assert!(patches.into_iter().eq((1..=68).chain(0..12)) && files.len() > 4);
}

#[test]
fn a_damaged_value_fails_alone_keeps_its_key_and_goes_on_failing_after_a_move() {
    for bytes in [100, 1300] {
        let mut store = Store::new();
        let (harmed, sound) = ((1, &b"harmed"[..]), (2, &b"sound"[..]));
        store.save_one(harmed, &vec![1; bytes], Unsaved::Whole);
        let path = store.folder.value_file(store.partition().files().last().unwrap().id);
        let mut contents = fs::read(&path).unwrap();
        for at in (0..contents.len()).filter(|at| *at < 150 || at % 50 == 0) {
            contents[at] ^= 0x10;
            fs::write(&path, &contents).unwrap();
            assert_eq!(store.text(DB, harmed), Err(ErrorKind::Corrupt), "byte {at}");
            assert!(store.records.read(DB, 1, harmed.1, Need::Summary).unwrap().is_some());
            assert_eq!(store.text(DB, sound), Ok(None));
            contents[at] ^= 0x10;
        }
        for round in 0..3 {
            store.save_one(sound, &vec![round; 50_000], Unsaved::Whole);
            assert_eq!(store.text(DB, harmed), Err(ErrorKind::Corrupt));
            assert!(store.text(DB, sound) == Ok(Some(vec![round; 50_000])));
        }
        assert!(!path.exists());
        store.save_one(harmed, b"", Unsaved::Deletion);
        assert_eq!(store.text(DB, harmed), Ok(None));
    }
}

#[test]
fn a_file_that_is_cut_short_costs_only_the_values_that_it_lost() {
    let mut store = Store::new();
    store.fill(0..2000, &[1; 100]);
    let path = store.folder.value_file(store.partition().files().next().unwrap().id);
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(file.metadata().unwrap().len() / 2).unwrap();
    store.reopen();
    store.fill(2000..2100, &[1; 100]);
    let texts: Vec<_> = (0..2100).map(|key| store.numbered(key)).collect();
    let lost = texts.iter().filter(|text| **text == Err(ErrorKind::Corrupt)).count();
    let kept = texts.iter().filter(|text| **text == Ok(Some(vec![1; 100]))).count();
    assert!((950..1150).contains(&lost) && lost + kept == 2100, "{lost} lost, {kept} kept");
}

#[test]
fn a_new_value_never_passes_for_one_that_a_cut_has_lost() {
    for bytes in [100, 1300] {
        let mut store = Store::new();
        let (lost, later) = ((1, &b"lost"[..]), (2, &b"next"[..]));
        store.save_one(lost, &vec![1; bytes], Unsaved::Whole);
        let path = store.folder.value_file(store.partition().files().last().unwrap().id);
        fs::write(path, b"").unwrap();
        store.reopen();
        store.save_one(later, &vec![2; bytes], Unsaved::Whole);
        assert_eq!(store.text(DB, lost), Err(ErrorKind::Corrupt));
        assert_eq!(store.text(DB, later), Ok(Some(vec![2; bytes])));
    }
}

#[test]
fn a_merge_that_fails_takes_no_room_and_loses_nothing() {
    let mut store = Store::new();
    let key = (1, &b"k"[..]);
    (1..=2).for_each(|round| store.save_one(key, &vec![round; 50_000], Unsaved::Whole));
    let [earlier, id] = [(); 2].map(|()| store.records.new_id(0));
    let next_but_one = id + 2 * (id - earlier);
    // The blocks' file can be made, and the long values' cannot.
    fs::create_dir(store.folder.value_file(next_but_one)).unwrap();
    let upkeep = Upkeep {
        databases: &DATABASES,
        is_disk_tight: true,
        compact: true,
        duration: Duration::MAX,
    };
    assert!(store.records.maintain(&mut store.manifest, &upkeep).is_err());
    fs::remove_dir(store.folder.value_file(next_but_one)).unwrap();
    store.records.repair(&store.manifest).unwrap();
    assert_eq!(
        (store.folder.value_files().unwrap().len(), store.folder.generations().unwrap()),
        (2, vec![0])
    );
    store.maintain(&DATABASES, true);
    assert!(store.text(DB, key) == Ok(Some(vec![2; 50_000])));
    assert!(store.partition().chains.as_ref().unwrap().bytes() < 51_000);
}
