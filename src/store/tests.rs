//! What the store makes of files that are not as it left them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    ops::ControlFlow,
    sync::Arc,
    time::Duration,
};

use tempfile::TempDir;

use super::{
    Batch, Effect, Folder, Journal, Manifest, PartitionId, Records, StoredDb,
    value_log::{Appender, Chain},
};
use crate::{
    base::{Error, ErrorKind, KeyHasher},
    keyspace::{Body, Db, DbId, DbShard, Entry, Meta, Need, ShardLayout, Unsaved},
    value::{LongString, Patch},
};

const RUN: PartitionId = PartitionId { db_id: DbId(0), shard: 0 };

fn new_store() -> (TempDir, Arc<Folder>, Manifest) {
    let (dir, layout) = (TempDir::new().unwrap(), ShardLayout { shard_bits: 0 });
    let folder = Arc::new(Folder::lock(dir.path()).unwrap());
    let manifest = Manifest {
        hasher: KeyHasher::random().unwrap(),
        layout,
        openings: 0,
        generation: 0,
        moved_shards: 0,
        checkpoint: 0,
        next_db_id: 1,
        databases: vec![StoredDb::empty(RUN.db_id, layout)],
    };
    (dir, folder, manifest)
}

fn write_effects(journal: &Journal, count: u16) {
    for number in 0..count {
        let mut effect = Vec::new();
        Effect::Swap(Db(number), Db(0)).encode(&mut effect);
        journal.append(&effect);
        journal.write_through(journal.appended()).unwrap();
    }
}

fn recovered_effects(folder: &Arc<Folder>, manifest: &Manifest) -> Result<usize, Error> {
    let mut count = 0;
    Journal::recover(folder.clone(), manifest, |effects| {
        count += effects.len();
        Ok(())
    })?;
    Ok(count)
}

/// A header, and an effect of three bytes.
const FRAME_BYTES: usize = 43;

#[test]
fn a_journal_cut_anywhere_keeps_its_whole_frames() {
    let (_dir, folder, manifest) = new_store();
    write_effects(&Journal::recover(folder.clone(), &manifest, |_| Ok(())).unwrap(), 3);
    let whole = fs::read(folder.segment(0)).unwrap();
    for cut in 0..=whole.len() {
        folder
            .segments()
            .unwrap()
            .iter()
            .for_each(|&it| fs::remove_file(folder.segment(it)).unwrap());
        fs::write(folder.segment(0), &whole[..cut]).unwrap();
        for _again in 0..2 {
            assert_eq!(recovered_effects(&folder, &manifest).unwrap(), cut / FRAME_BYTES);
        }
    }
}

#[test]
fn a_frame_that_is_read_in_parts_is_replayed_whole_or_not_at_all() {
    let (_dir, folder, manifest) = new_store();
    let journal = Journal::recover(folder.clone(), &manifest, |_| Ok(())).unwrap();
    let mut transaction = Vec::new();
    for bytes in [700_000, 5, 2_500_000, 700_000, 0] {
        Effect::Relay { db: Db(1), words: &vec![1; bytes] }.encode(&mut transaction);
    }
    journal.append(&transaction);
    write_effects(&journal, 2);
    let whole = fs::read(folder.segment(0)).unwrap();
    assert_eq!(recovered_effects(&folder, &manifest).unwrap(), 7);
    fs::write(folder.segment(0), &whole[..whole.len() - FRAME_BYTES - 1]).unwrap();
    assert_eq!(recovered_effects(&folder, &manifest).unwrap(), 0);
}

#[test]
fn damage_to_any_synced_byte_of_the_journal_is_reported_and_left_alone() {
    let (_dir, folder, manifest) = new_store();
    let journal = Journal::recover(folder.clone(), &manifest, |_| Ok(())).unwrap();
    write_effects(&journal, 3);
    journal.sync().and_then(|()| journal.write_sync_marker()).unwrap();
    let sound = fs::read(folder.segment(0)).unwrap();
    for at in 0..3 * FRAME_BYTES {
        let mut damaged = sound.clone();
        damaged[at] ^= 0x10;
        fs::write(folder.segment(0), &damaged).unwrap();
        assert_eq!(recovered_effects(&folder, &manifest).unwrap_err().kind(), ErrorKind::Corrupt);
        assert_eq!(fs::read(folder.segment(0)).unwrap(), damaged);
    }
}

fn save(records: &Records, manifest: &Manifest, value: &[u8]) {
    let mut batch = Batch::default();
    for key in 0..200u8 {
        let entry = Entry::new(&[key], Body::Text(value), Meta::default());
        batch.push(manifest.hasher.hash(&[key]), &entry, Unsaved::Whole, 0);
    }
    records.apply(RUN, &batch).and_then(|_| records.sync()).unwrap();
}

#[test]
fn a_page_that_sled_brings_back_old_is_never_served() {
    let (_dir, folder, manifest) = new_store();
    let records = Records::open(folder.clone(), &manifest).unwrap();
    save(&records, &manifest, b"old");
    let (tree, partition) = records.current(RUN).unwrap();
    let hash = manifest.hasher.hash(&[7]);
    let page = partition.layers[0].key(partition.layers[0].index(manifest.layout, hash));
    let old_page = tree.get(page).unwrap().unwrap();
    save(&records, &manifest, b"new");
    tree.insert(page, &old_page).unwrap();
    drop((tree, records));

    let records = Records::open(folder, &manifest).unwrap();
    let outcome = records.read(RUN.db_id, hash, &[7], Need::Value);
    assert_eq!(outcome.err().map(|error| error.kind()), Some(ErrorKind::Corrupt));
}

#[test]
fn a_store_whose_sled_has_lost_its_tail_does_not_open() {
    let (_dir, folder, mut manifest) = new_store();
    let (records, file) =
        (Records::open(folder.clone(), &manifest).unwrap(), folder.generation(0).join("db"));
    save(&records, &manifest, b"old");
    let length = fs::metadata(&file).unwrap().len();
    save(&records, &manifest, b"new");
    manifest.databases[0].revisions[0] = records.revision(RUN);
    drop(records);
    fs::File::options().write(true).open(file).unwrap().set_len(length).unwrap();
    let error = Records::open(folder, &manifest).err().unwrap();
    assert!(error.to_string().contains("lost saved changes"), "{error}");
}

/// Saves `changes` as a checkpoint would, where `None` deletes a key, and notes them in `model`.
fn save_changes(
    (records, manifest): (&Records, &Manifest),
    model: &mut BTreeMap<[u8; 4], Vec<u8>>,
    changes: BTreeMap<[u8; 4], Option<Vec<u8>>>,
) {
    let hasher = Arc::new(manifest.hasher.clone());
    let mut db_id = DbShard::new(RUN.db_id, true, manifest.layout, hasher, Arc::default());
    for (key, value) in changes {
        let (hash, stored) = (manifest.hasher.hash(&key), model.remove(&key).is_some());
        let body = Body::Text(value.as_deref().unwrap_or_default());
        // After a crash, a key that the store lacks is not known to be new.
        let may_be_stored = stored || hash.is_multiple_of(16);
        let (slot, _) = db_id.put((hash, &key, None), body, Meta::default(), may_be_stored);
        match value {
            Some(value) => drop(model.insert(key, value)),
            None => drop(db_id.delete(hash, slot)),
        }
    }
    let mut batch = Batch::default();
    db_id.begin_saving(|hash, entry, unsaved| batch.push(hash, entry, unsaved, 0));
    records.apply(RUN, &batch).unwrap();
    records.reclaim_values(RUN, true).and_then(|()| records.flush()).unwrap();
}

#[test]
fn each_key_is_in_one_layer_through_merges_restarts_and_compactions() {
    const KEYS_PER_ROUND: u32 = 40;
    let (_dir, folder, mut manifest) = new_store();
    let mut records = Records::open(folder.clone(), &manifest).unwrap();
    let (mut model, mut rng, mut most_layers) = (BTreeMap::new(), fastrand::Rng::with_seed(1), 0);
    for round in 1..=60 {
        let end = round * KEYS_PER_ROUND;
        let older = if round == 35 { 2000 } else { 8 };
        let mut keys: Vec<_> = (0..older).map(|_| rng.u32(..end)).collect();
        keys.extend(end - KEYS_PER_ROUND..end);
        let changes = keys.iter().map(|key| {
            let bytes = [0, 30, 256, 2900, 70_000][rng.usize(..4) + usize::from(rng.u8(..50) == 0)];
            (key.to_be_bytes(), (bytes > 0).then(|| vec![rng.u8(..); bytes]))
        });
        save_changes((&records, &manifest), &mut model, changes.collect());
        most_layers = records.current(RUN).unwrap().1.layers.len().max(most_layers);
        if round == 50 {
            records.compact_some(&mut manifest, &[RUN.db_id], Duration::ZERO).unwrap();
        } else if round.is_multiple_of(9) {
            drop(records);
            manifest.openings += 1;
            records = Records::open(folder.clone(), &manifest).unwrap();
        }

        for key in (0..end).map(u32::to_be_bytes) {
            let found =
                records.read(RUN.db_id, manifest.hasher.hash(&key), &key, Need::Value).unwrap();
            let text = found.as_ref().and_then(|found| found.entry.text());
            assert!(text == model.get(&key).map(Vec::as_slice), "round {round}, {key:?}");
        }
        let (mut scanned, hashes) = (Vec::new(), rng.u64(..1 << 63)..=rng.u64(1 << 63..));
        let note = |record: &super::Record<'_>, _: &dyn Fn() -> _| {
            scanned.push(record.hash);
            ControlFlow::Continue(())
        };
        records.scan(RUN.db_id, &hashes, note).unwrap();
        let mut expected: Vec<_> = model.keys().map(|key| manifest.hasher.hash(key)).collect();
        expected.retain(|hash| hashes.contains(hash));
        expected.sort_unstable();
        assert_eq!(scanned, expected, "round {round}");
    }
    assert_eq!(most_layers, 12);
    assert_eq!(folder.value_files().unwrap().len(), 1);
}

fn save_one(records: &Records, (hash, key): (u64, &[u8]), value: &[u8], unsaved: Unsaved<'_>) {
    let mut batch = Batch::default();
    batch.push(hash, &Entry::new(key, Body::Text(value), Meta::default()), unsaved, 0);
    records.apply(RUN, &batch).and_then(|_| records.reclaim_values(RUN, true)).unwrap();
}

fn text_of(records: &Records, (hash, key): (u64, &[u8])) -> Result<Option<Vec<u8>>, ErrorKind> {
    let found = records.read(RUN.db_id, hash, key, Need::Value).map_err(|error| error.kind())?;
    Ok(found.map(|found| found.entry.text().unwrap().to_vec()))
}

#[test]
fn keys_that_share_a_hash_keep_their_own_long_values() {
    let (_dir, folder, manifest) = new_store();
    let records = Records::open(folder, &manifest).unwrap();
    let (mut rng, mut model) = (fastrand::Rng::with_seed(1), [const { None }; 3]);
    for round in 0..60 {
        let (number, value) = (rng.usize(..3), vec![round; [0, 10, 1000, 9000][rng.usize(..4)]]);
        let unsaved = if value.is_empty() { Unsaved::Deletion } else { Unsaved::Whole };
        save_one(&records, (7, &[number as u8]), &value, unsaved);
        model[number] = Some(value).filter(|value| !value.is_empty());
        for (number, expected) in (0..).zip(&model) {
            assert!(text_of(&records, (7, &[number])).as_ref() == Ok(expected), "round {round}");
        }
    }
}

#[test]
fn patches_are_appended_until_they_are_many_and_survive_a_move() {
    let (_dir, folder, manifest) = new_store();
    let records = Records::open(folder, &manifest).unwrap();
    let (key, mut value) = ((1, &b"k"[..]), LongString::copy_of(&[0; 40_000]));
    save_one(&records, key, &value, Unsaved::Whole);
    let (mut chains, mut files) = (Vec::new(), BTreeSet::new());
    for round in 0..80 {
        let mut patch = Vec::new();
        value.write_at(usize::from(round) * 600, &[round; 20], &mut Patch::writing_to(&mut patch));
        save_one(&records, key, &value, Unsaved::Patches(&patch));
        save_one(&records, (2, b"neighbour"), &[round; 5000], Unsaved::Whole);
        assert!(text_of(&records, key) == Ok(Some(value.to_vec())), "round {round}");
        let note = |it: &super::Record<'_>| chains.extend(it.chain().filter(|_| it.hash == key.0));
        records.scan_all(RUN, note).unwrap();
        files.insert(records.current(RUN).unwrap().1.values.file.id);
    }
    assert!(chains.iter().map(|chain| chain.patches).eq((1..=68).chain(0..12)) && files.len() > 5);
}

#[test]
fn a_damaged_long_value_fails_alone_and_goes_on_failing_after_a_move() {
    let (_dir, folder, manifest) = new_store();
    let records = Records::open(folder.clone(), &manifest).unwrap();
    let (harmed, sound) = ((1, &b"harmed"[..]), (2, &b"sound"[..]));
    save_one(&records, harmed, &[1; 300], Unsaved::Whole);
    let path = folder.value_file(folder.value_files().unwrap()[0]);
    let mut bytes = fs::read(&path).unwrap();
    for at in 0..bytes.len() {
        bytes[at] ^= 0x10;
        fs::write(&path, &bytes).unwrap();
        assert_eq!(text_of(&records, harmed), Err(ErrorKind::Corrupt), "byte {at}");
        bytes[at] ^= 0x10;
    }
    for round in 0..2 {
        save_one(&records, sound, &[round; 50_000], Unsaved::Whole);
        assert_eq!(text_of(&records, harmed), Err(ErrorKind::Corrupt));
        assert!(text_of(&records, sound) == Ok(Some(vec![round; 50_000])));
    }
    assert!(!path.exists());
}

#[test]
fn a_move_that_fails_takes_no_room_and_holds_up_nothing() {
    let (_dir, folder, mut manifest) = new_store();
    let records = Records::open(folder.clone(), &manifest).unwrap();
    let key = (1, &b"k"[..]);
    save_one(&records, key, &[1; 50_000], Unsaved::Whole);
    let id = records.new_id();
    (id..id + 20).for_each(|taken| fs::create_dir(folder.value_file(taken)).unwrap());
    save_one(&records, key, &[2; 50_000], Unsaved::Whole);
    assert!(text_of(&records, key) == Ok(Some(vec![2; 50_000])));
    assert!(records.volume(&[RUN.db_id]).unwrap().value_file_bytes > 100_000);
    (id..id + 20).for_each(|taken| fs::remove_dir(folder.value_file(taken)).unwrap());

    let file = records.current(RUN).unwrap().1.values.file;
    Appender::new(&folder, file.clone()).append(Chain::default(), &[3; 1 << 20]).unwrap();
    assert_eq!(fs::metadata(folder.value_file(file.id)).unwrap().len(), file.bytes());
    records.compact_some(&mut manifest, &[RUN.db_id], Duration::ZERO).unwrap();
    assert!(text_of(&records, key) == Ok(Some(vec![2; 50_000])));
}

#[test]
fn a_few_dead_values_among_many_pages_are_left_to_a_compaction() {
    let (_dir, folder, mut manifest) = new_store();
    let (records, mut model) = (Records::open(folder, &manifest).unwrap(), BTreeMap::new());
    let short = (0..3000u32).map(|key| (key.to_be_bytes(), Some(vec![0; 200])));
    save_changes((&records, &manifest), &mut model, short.collect());
    for dead_bytes in [50_000, 1000] {
        save_one(&records, (1, b"k"), &vec![1; dead_bytes], Unsaved::Whole);
        save_one(&records, (1, b"k"), b"", Unsaved::Deletion);
        assert!(records.volume(&[RUN.db_id]).unwrap().value_file_bytes > dead_bytes as u64);
        records.compact_some(&mut manifest, &[RUN.db_id], Duration::ZERO).unwrap();
        assert_eq!(records.volume(&[RUN.db_id]).unwrap().value_file_bytes, 0);
    }
}

#[test]
fn a_file_of_values_that_is_cut_short_is_damage() {
    let (_dir, folder, manifest) = new_store();
    save(&Records::open(folder.clone(), &manifest).unwrap(), &manifest, &[1; 300]);
    let path = folder.value_file(folder.value_files().unwrap()[0]);
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();
    let outcome = Records::open(folder, &manifest).unwrap().scan_all(RUN, |_| ());
    assert_eq!(outcome.map_err(|error| error.kind()), Err(ErrorKind::Corrupt));
}
