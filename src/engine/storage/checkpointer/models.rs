//! A loom model of the checkpointer against a writer that also spills, on a real store.

use std::sync::{Arc, Mutex};

use tempfile::TempDir;

use super::Checkpointer;
use crate::{
    base::{Clock, KeyHasher},
    engine::{
        Engine, Intent, Limits, Options,
        models::{model, on_keys, set, spawn},
        open::new_manifest,
        storage::{Storage, pager::Pager},
    },
    keyspace::{Db, DbId},
    store::{Folder, Journal, Records, StoredDb},
};

const KEY: &[u8] = b"key";

#[test]
fn loom_only_what_a_checkpoint_has_stored_leaves_memory() {
    let (dir, mut manifest) = (TempDir::new().unwrap(), new_manifest(0, 1).unwrap());
    manifest.hasher = KeyHasher::with_secret(std::array::from_fn(|at| (at * 37) as u8));
    let folder = Arc::new(Folder::lock(dir.path()).unwrap());
    // sled takes long to open, so all runs share it, each under a new name for its database.
    let kept = Mutex::new(Some((Records::open(folder.clone(), &manifest).unwrap(), manifest)));
    model(move || {
        let (records, mut manifest) = kept.lock().unwrap().take().unwrap();
        manifest.databases[Db::FIRST.index()] = StoredDb::empty(DbId(manifest.next_db_id));
        manifest.next_db_id += 1;
        let options = Options {
            folder: Some(dir.path().to_owned()),
            databases: 1,
            limits: Limits { max_memory: Some(1), ..Limits::default() },
            clock: Clock::Manual(Arc::new(1_000_000.into())),
            ..Options::default()
        };
        let mut engine = Engine::empty(&options, &manifest, 1 << 30);
        let journal = Journal::recover(folder.clone(), &manifest, |_| Ok(())).unwrap();
        manifest.checkpoint = journal.appended();
        let totals = engine.memory.totals.clone();
        engine.pager = Some(crate::engine::storage::pager::Pager::open(&folder, totals).unwrap());
        engine.storage = Some(Storage::new(folder.clone(), journal, records, manifest.checkpoint));
        engine.pager = Some(Pager::open(&folder, engine.memory.totals.clone()).unwrap());
        engine.set_limits(options.limits);
        set(&engine, KEY, b"first");

        let shared = Arc::new((engine, manifest));
        let checkpointer = spawn(&shared, |(engine, manifest)| {
            let storage = engine.storage.as_ref().unwrap();
            let mut checkpointer = Checkpointer::new(engine, storage, manifest.clone());
            checkpointer.save_changes(manifest.next_db_id).unwrap();
        });
        let engine = &shared.0;
        let get = || on_keys(engine, Intent::Read, &[KEY], |tx| Ok(tx.string(KEY)?.map(Vec::from)));
        engine.spill(1);
        assert_eq!(get().unwrap(), b"first");
        set(engine, KEY, b"second");
        checkpointer.join().unwrap();
        engine.spill(1);
        assert_eq!(get().unwrap(), b"second");

        let (engine, manifest) = Arc::into_inner(shared).unwrap();
        *kept.lock().unwrap() = Some((engine.storage.unwrap().records, manifest));
    });
}
