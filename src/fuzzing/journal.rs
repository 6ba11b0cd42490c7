use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{Target, noise};
use crate::{
    base::{Error, ErrorKind, KeyHasher},
    keyspace::{Db, ShardLayout},
    store::{Effect, Folder, Journal, KeyChange, Manifest},
};

type Files = BTreeMap<PathBuf, Vec<u8>>;

/// Recovery keeps what was promised, or refuses and changes nothing.
pub const JOURNAL: Target = Target { check, generate: noise };

/// Writes a journal, harms it and recovers it, for up to three lives.
///
/// Recovery must give a prefix of whole transactions. That prefix holds all that was written if
/// only the process died, and all that was synced after a power cut. Other damage may also be
/// refused, and then no file may change.
fn check(data: &[u8]) {
    let temporary = tempfile::tempdir().unwrap();
    let path = temporary.path();
    let mut choices = data.iter().copied();
    let mut choose = || usize::from(choices.next().unwrap_or(0));
    let folder = Arc::new(Folder::lock(path).unwrap());
    let manifest = Manifest::new(KeyHasher::random().unwrap(), ShardLayout { shard_bits: 0 });
    let (mut journal, mut history) = recover(&folder, &manifest).unwrap();

    for _life in 0..3 {
        let mut boundaries = vec![0, history.len()];
        let (mut synced_files, inherited) = (read_files(path), history.len());
        for _step in 0..choose() % 24 {
            match choose() % 8 {
                0 => {
                    journal.sync().unwrap();
                    synced_files = read_files(path);
                }
                1 => journal.rotate().unwrap(),
                2..4 => journal.write_through(journal.appended()).unwrap(),
                _ => {
                    let start = history.len();
                    for _effect in 0..=choose() % 3 {
                        let key = &vec![choose() as u8; choose()];
                        let (before, after) = Default::default();
                        Effect::Key { db: Db(0), key, before, after, change: KeyChange::Delete }
                            .encode(&mut history);
                    }
                    journal.append(&history[start..]);
                    boundaries.push(history.len());
                }
            }
        }
        let (written, synced) = (journal.written() as usize, journal.synced() as usize);
        drop(journal);

        let fate = [Fate::Killed, Fate::PowerCut, Fate::Damaged][choose() % 3];
        for (file, contents) in read_files(path) {
            match fate {
                Fate::Killed => {}
                Fate::PowerCut => harm(&file, contents, synced_files.get(&file), &mut choose),
                Fate::Damaged => harm(&file, contents, None, &mut choose),
            }
        }
        let harmed = read_files(path);
        let recovered;
        (journal, recovered) = match recover(&folder, &manifest) {
            Ok(outcome) => outcome,
            Err(error) => {
                assert!(fate == Fate::Damaged && error.kind() == ErrorKind::Corrupt, "{error}");
                assert!(read_files(path) == harmed, "a refused recovery changed files");
                return;
            }
        };
        assert!(history.starts_with(&recovered));
        assert!(recovered.len() < inherited || boundaries.contains(&recovered.len()));
        match fate {
            Fate::Killed => assert_eq!(recovered.len(), written),
            Fate::PowerCut => assert!(recovered.len() >= synced),
            Fate::Damaged => {}
        }
        history = recovered;
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Killed,
    PowerCut,
    Damaged,
}

/// The journal, and all the effects that it replayed.
fn recover(folder: &Arc<Folder>, manifest: &Manifest) -> Result<(Journal, Vec<u8>), Error> {
    let mut history = Vec::new();
    let journal = Journal::recover(folder.clone(), manifest, |effects| {
        for (lsn, effect) in effects {
            assert_eq!(*lsn, history.len() as u64);
            effect.encode(&mut history);
        }
        Ok(())
    })?;
    assert_eq!(journal.appended(), history.len() as u64);
    Ok((journal, history))
}

fn read_files(path: &Path) -> Files {
    let files = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
    files.map(|file| (file.clone(), fs::read(file).unwrap())).collect()
}

/// Loses, cuts, garbles or pads a file, but leaves its `safe` beginning alone.
fn harm(
    file: &Path,
    mut bytes: Vec<u8>,
    safe: Option<&Vec<u8>>,
    mut choose: impl FnMut() -> usize,
) {
    let safe_bytes = safe.map_or(0, Vec::len);
    let at = safe_bytes + (choose() << 8 | choose()) % (bytes.len() - safe_bytes + 1);
    match choose() % 6 {
        1 => bytes.truncate(at),
        2 => bytes[at..].iter_mut().take(choose()).for_each(|byte| *byte = 0),
        3 => bytes[at..].iter_mut().take(8).for_each(|byte| *byte ^= choose() as u8),
        4 => bytes.extend_from_within(at..),
        5 if safe.is_none() => return fs::remove_file(file).unwrap(),
        _ => {}
    }
    fs::write(file, bytes).unwrap();
}
