//! What the journal makes of files that are not as it left them.

use std::{fs, sync::Arc};

use tempfile::TempDir;

use super::{Effect, Folder, Journal, Manifest};
use crate::{
    base::{Error, ErrorKind, KeyHasher},
    keyspace::{Db, ShardLayout},
};

pub(super) fn new_store() -> (TempDir, Arc<Folder>, Manifest) {
    let (dir, layout) = (TempDir::new().unwrap(), ShardLayout { shard_bits: 0 });
    let folder = Arc::new(Folder::lock(dir.path()).unwrap());
    (dir, folder, Manifest::new(KeyHasher::random().unwrap(), layout))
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
