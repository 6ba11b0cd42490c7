//! What the store makes of files that are not as it left them.

use std::{fs, sync::Arc};

use tempfile::TempDir;

use super::{Batch, Effect, Folder, Journal, Manifest, Records, RunId, StoredDb};
use crate::{
    base::{Error, ErrorKind, KeyHasher},
    keyspace::{Body, Db, Entry, Meta, SpaceId, Spread, Unsaved},
};

const RUN: RunId = RunId { space: SpaceId(0), shard: 0 };

fn new_store() -> (TempDir, Arc<Folder>, Manifest) {
    let (dir, spread) = (TempDir::new().unwrap(), Spread { shard_bits: 0 });
    let folder = Arc::new(Folder::lock(dir.path()).unwrap());
    let manifest = Manifest {
        hasher: KeyHasher::random().unwrap(),
        spread,
        epoch: 0,
        generation: 0,
        moved_shards: 0,
        checkpoint: 0,
        next_space: 1,
        databases: vec![StoredDb::empty(RUN.space, spread)],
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
    Journal::recover(folder.clone(), manifest, |_, _| {
        count += 1;
        Ok(())
    })?;
    Ok(count)
}

/// A header, and an effect of three bytes.
const FRAME_BYTES: usize = 43;

#[test]
fn a_journal_cut_anywhere_keeps_its_whole_frames() {
    let (_dir, folder, manifest) = new_store();
    write_effects(&Journal::recover(folder.clone(), &manifest, |_, _| Ok(())).unwrap(), 3);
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
fn damage_to_any_synced_byte_of_the_journal_is_reported_and_left_alone() {
    let (_dir, folder, manifest) = new_store();
    let journal = Journal::recover(folder.clone(), &manifest, |_, _| Ok(())).unwrap();
    write_effects(&journal, 3);
    journal.sync().and_then(|()| journal.attest()).unwrap();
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
    let (tree, run) = records.current(RUN).unwrap();
    let hash = manifest.hasher.hash(&[7]);
    let page = run.key(run.index(manifest.spread, hash));
    let old_page = tree.get(page).unwrap().unwrap();
    save(&records, &manifest, b"new");
    tree.insert(page, &old_page).unwrap();
    drop((tree, records));

    let records = Records::open(folder, &manifest).unwrap();
    let outcome = records.read(RUN.space, hash, &[7]);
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
