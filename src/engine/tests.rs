//! The crash argument, case by case. The engine runs without its threads, so that each test
//! decides how far the checkpointer gets.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use tempfile::TempDir;

use super::{
    Engine, Event, Limits, Options, Ttl, Tx, TxError, memory::maintenance,
    storage::checkpointer::Checkpointer,
};
use crate::{
    base::{Clock, Millis},
    keyspace::Db,
    store::Folder,
    value::{End, Hash, List, Patch},
};

const START: Millis = 1_000_000_000_000;
const DAY: Millis = 24 * 3600 * 1000;

struct Store {
    dir: TempDir,
    clock: Arc<AtomicU64>,
}

impl Store {
    fn new() -> Self {
        Self { dir: TempDir::new().unwrap(), clock: Arc::new(START.into()) }
    }

    fn path(&self) -> &Path {
        self.dir.path()
    }

    /// Recovers, runs `life`, and ends as `kill -9` would. No entry stays in memory once saved.
    fn live<R>(&self, life: impl FnOnce(&Engine, &mut Checkpointer<'_>) -> R) -> R {
        let options = Options {
            folder: Some(self.path().to_owned()),
            databases: 2,
            limits: Limits { max_memory: Some(1), ..Limits::default() },
            clock: Clock::Manual(self.clock.clone()),
            ..Options::default()
        };
        let folder = Arc::new(Folder::lock(self.path()).unwrap());
        let (engine, manifest) = Engine::recover(&options, folder).unwrap();
        engine.update_budget();
        engine.review_disk();
        let storage = engine.storage.as_ref().unwrap();
        let result = life(&engine, &mut Checkpointer::new(&engine, storage, manifest));
        storage.journal.write_through(storage.journal.appended()).unwrap();
        result
    }
}

fn run<R>(engine: &Engine, db: Db, mut body: impl FnMut(&mut Tx<'_>) -> Result<R, TxError>) -> R {
    engine.run_blocking(db, |tx| tx.exclusive().and_then(|()| body(tx))).unwrap()
}

fn push(tx: &mut Tx<'_>, key: &[u8], element: &[u8]) -> Result<(), TxError> {
    tx.upsert(key, Event::SILENT, |list: &mut List, patch| {
        list.push(End::Right, element, patch);
    })
}

fn list(engine: &Engine, db: Db, key: &[u8]) -> Vec<Vec<u8>> {
    run(engine, db, |tx| {
        let Some(list) = tx.read::<List>(key)? else { return Ok(Vec::new()) };
        Ok((0..list.len()).map(|index| list.at(index).to_vec()).collect())
    })
}

fn key_count(engine: &Engine, db: Db) -> u64 {
    run(engine, db, |tx| tx.counts(db)).keys
}

#[test]
fn a_flush_during_a_checkpoint_leaves_no_patch_for_a_stale_record() {
    let store = Store::new();
    store.live(|engine, checkpointer| {
        run(engine, Db::FIRST, |tx| tx.put_string(b"k", b"saved", Ttl::Clear, Event::SILENT));
        checkpointer.checkpoint().unwrap();
        run(engine, Db::FIRST, |tx| {
            tx.delete(b"k", Event::DEL).and(push(tx, b"k", b"never saved"))
        });
        let next = checkpointer.open_checkpoint().unwrap();
        run(engine, Db::FIRST, |tx| push(tx, b"k", b"patch"));
        run(engine, Db::FIRST, |tx| tx.flush(&[Db::FIRST]).and(push(tx, b"after", b"kept")));
        checkpointer.complete_checkpoint(next).unwrap();
    });
    store.live(|engine, _| {
        assert_eq!(key_count(engine, Db::FIRST), 1);
        assert_eq!(list(engine, Db::FIRST, b"after"), [b"kept"]);
    });
}

type Model = [BTreeMap<Vec<u8>, Vec<Vec<u8>>>; 2];
const KEYS: u8 = 40;

fn change_at_random(engine: &Engine, model: &mut Model, rng: &mut fastrand::Rng) {
    for _ in 0..rng.usize(..60) {
        let (number, key) = (rng.u16(..2), vec![rng.u8(..KEYS)]);
        let (db, lists) = (Db::numbered(number), &mut model[usize::from(number)]);
        match rng.u8(..200) {
            0 => {
                run(engine, db, |tx| tx.flush(&[db]));
                lists.clear();
            }
            1..4 => {
                run(engine, db, |tx| tx.swap(Db::numbered(0), Db::numbered(1)));
                model.swap(0, 1);
            }
            4..20 => {
                let existed = run(engine, db, |tx| tx.delete(&key, Event::DEL));
                assert_eq!(existed, lists.remove(&key).is_some());
            }
            20..35 => {
                let deadline = rng.bool().then_some(START + DAY);
                run(engine, db, |tx| tx.set_deadline(&key, deadline, Event::SILENT));
            }
            // A push shows a patch applied twice or not at all. Long ones lead to blobs and folds.
            _ => {
                let element = vec![rng.u8(..); if rng.bool() { 5 } else { rng.usize(..9000) }];
                run(engine, db, |tx| push(tx, &key, &element));
                lists.entry(key).or_default().push(element);
            }
        }
    }
}

#[test]
fn a_crash_at_any_stage_of_checkpoints_and_compactions_keeps_every_change() {
    let seed = std::env::var("SEAWALL_SEED").map_or(fastrand::u64(..), |it| it.parse().unwrap());
    println!("SEAWALL_SEED={seed}");
    let (store, mut model, rng) =
        (Store::new(), Model::default(), &mut fastrand::Rng::with_seed(seed));
    for life in 0..25 {
        store.live(|engine, checkpointer| {
            for (db, lists) in engine.databases().zip(&model) {
                assert_eq!(key_count(engine, db), lists.len() as u64, "life {life}");
                for key in (0..KEYS).map(|key| vec![key]) {
                    let expected = lists.get(&key).cloned().unwrap_or_default();
                    assert!(list(engine, db, &key) == expected, "life {life}, {db:?}, {key:?}");
                }
            }
            loop {
                change_at_random(engine, &mut model, rng);
                for _ in 0..rng.u8(..3) {
                    checkpointer.maintain(true, Duration::from_millis(rng.u64(..4))).unwrap();
                }
                let next = checkpointer.open_checkpoint().unwrap();
                change_at_random(engine, &mut model, rng);
                if rng.bool() {
                    // The store is ahead of the manifest, as when a checkpoint is cut short.
                    checkpointer.save_changes(next.next_db_id).unwrap();
                    return change_at_random(engine, &mut model, rng);
                }
                checkpointer.complete_checkpoint(next).unwrap();
                if rng.u8(..3) == 0 {
                    return;
                }
            }
        });
        let findings = super::check(store.path(), None).unwrap();
        assert_eq!(findings.problems, [""; 0], "life {life}");
    }
}

#[test]
fn a_panic_in_the_middle_of_an_edit_leaves_memory_and_journal_in_agreement() {
    let store = Store::new();
    let in_memory = store.live(|engine, checkpointer| {
        run(engine, Db::FIRST, |tx| push(tx, b"k", &[1; 20_000]));
        checkpointer.checkpoint().unwrap();
        let broken = |list: &mut List, _: &mut Patch<'_>| {
            list.push(End::Right, b"in no patch", &mut Patch::discarding());
            panic!("a bug");
        };
        let command = || run(engine, Db::FIRST, |tx| tx.update(b"k", Event::SILENT, broken));
        assert!(catch_unwind(AssertUnwindSafe(command)).is_err());
        run(engine, Db::FIRST, |tx| push(tx, b"k", b"next"));
        list(engine, Db::FIRST, b"k")
    });
    assert_eq!(in_memory.len(), 3);
    for _from_the_journal_and_then_the_store in 0..2 {
        store.live(|engine, checkpointer| {
            assert!(list(engine, Db::FIRST, b"k") == in_memory);
            checkpointer.checkpoint().unwrap();
        });
    }
}

#[test]
fn the_clock_can_jump_either_way() {
    let store = Store::new();
    let set = |engine: &Engine, key: &[u8], ttl| {
        run(engine, Db::FIRST, |tx| tx.put_string(key, b"v", ttl, Event::SILENT));
    };
    let state = |engine: &Engine| {
        let keys: [&[u8]; 4] = [b"cold", b"hot", b"later", b"lasting"];
        let exist = keys.map(|key| run(engine, Db::FIRST, |tx| tx.exists(key)));
        let fields = run(engine, Db::FIRST, |tx| Ok(tx.read::<Hash>(b"hash")?.map(Hash::len)));
        (exist, fields, key_count(engine, Db::FIRST))
    };
    store.live(|engine, checkpointer| {
        set(engine, b"cold", Ttl::At(START + 1000));
        set(engine, b"later", Ttl::At(START + 900 * DAY));
        set(engine, b"lasting", Ttl::Clear);
        run(engine, Db::FIRST, |tx| {
            tx.upsert(b"hash", Event::SILENT, |hash: &mut Hash, patch| {
                hash.set(b"stays", b"v", patch);
                hash.set(b"goes", b"v", patch);
                hash.set_deadline(b"goes", Some(START + 1000), patch);
            })
        });
        checkpointer.checkpoint().unwrap();
        set(engine, b"hot", Ttl::At(START + 1000));

        store.clock.store(START - 400 * DAY, SeqCst);
        maintenance::tick(engine, 0);
        checkpointer.step().unwrap();
        assert_eq!(state(engine), ([true; 4], Some(2), 5));

        checkpointer.checkpoint().unwrap();
        store.clock.store(START + 400 * DAY, SeqCst);
        // Nobody reads them: the maintenance thread and the checkpointer must find them.
        for tick in 0..5000 {
            if key_count(engine, Db::FIRST) > 3 {
                maintenance::tick(engine, tick);
                checkpointer.step().unwrap();
            }
        }
        assert_eq!(key_count(engine, Db::FIRST), 3);
        assert_eq!(state(engine), ([false, false, true, true], Some(1), 3));
        store.clock.store(START, SeqCst);
    });
    // What has expired stays so, although its deadline lies ahead again.
    store.live(|engine, _| assert_eq!(state(engine), ([false, false, true, true], Some(1), 3)));
}
