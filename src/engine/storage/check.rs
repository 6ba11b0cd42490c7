//! Reads all of a stopped store as a start would find it, and can copy what is sound to a new one.

use std::{path::Path, sync::Arc};

use super::{pager::Pager, replay::Replay};
use crate::{
    base::Error,
    engine::{Engine, Event, Intent, Options, Ttl},
    keyspace::{Body, Db, DbShard, Entry, KeyMap, State},
    store::{DbShardId, Folder, Journal, Manifest, Records, migrate, needs_migration},
    value::paging::fault,
};

/// Beyond this many different problems, they are only counted.
const MAX_LISTED_PROBLEMS: usize = 20;

#[derive(Debug, Default)]
pub(crate) struct Findings {
    /// Keys whose value could be read.
    pub(crate) readable_keys: u64,
    /// Keys that the manifest and the journal account for.
    pub(crate) expected_keys: u64,
    pub(crate) journal_effects: u64,
    /// An unfinished write ends the journal, as is usual after a crash.
    pub(crate) torn_tail: bool,
    pub(crate) problem_count: u64,
    pub(crate) problems: Vec<String>,
}

impl Findings {
    fn note(&mut self, problem: impl ToString) {
        let problem = problem.to_string();
        self.problem_count += 1;
        if self.problems.len() < MAX_LISTED_PROBLEMS && !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }
}

/// Checks the store in `path`, and with `salvage` makes a new one there of every readable key.
pub(crate) fn check(path: &Path, salvage: Option<&Path>) -> Result<Findings, Error> {
    let no_store = || Error::config(format!("{} holds no store", path.display()));
    if !path.is_dir() {
        return Err(no_store());
    }
    let folder = Arc::new(Folder::lock(path)?);
    // An older store is migrated to a copy, so that the release that wrote it can still open it.
    let no_copy = |cause| Error::io(format_args!("cannot write in {}", path.display()), cause);
    let copy = needs_migration(&folder)?.then(|| tempfile::tempdir_in(path)).transpose();
    let (copy, mut records_folder) = (copy.map_err(no_copy)?, folder.clone());
    if let Some(copy) = &copy {
        records_folder = Arc::new(Folder::lock(copy.path())?);
        migrate(&folder, &records_folder)?;
    }
    let manifest = Manifest::read(&records_folder)?.ok_or_else(no_store)?;
    let databases = manifest.databases.len().saturating_sub(Db::FIRST.index()) as u16;
    let options =
        |path: &Path| Options { folder: Some(path.to_owned()), databases, ..Options::default() };
    if let Some(taken) = salvage.filter(|path| Folder::holds_store(path)) {
        let message = format!("{} holds a store already; name a new folder", taken.display());
        return Err(Error::config(message));
    }
    let target = salvage.map(|path| Engine::open(options(path))).transpose()?;
    let mut engine = Engine::empty(&options(path), &manifest, u64::MAX);
    engine.pager = Some(Pager::open(&folder, engine.memory.totals.clone())?);
    let keep = |db, entry| target.as_ref().map_or(Ok(()), |target| adopt(target, db, entry));
    let records = Records::open_despite_damage(records_folder, &manifest);
    records.find_lost_layers();
    let findings = examine(&engine, (&folder, &records), &manifest, keep);
    target.map(|target| target.close()).transpose()?;
    findings
}

fn examine(
    engine: &Engine,
    (folder, records): (&Folder, &Records),
    manifest: &Manifest,
    mut keep: impl FnMut(Db, Entry) -> Result<(), Error>,
) -> Result<Findings, Error> {
    let mut findings = Findings::default();
    let mut replay = Replay::new(engine, records);
    let ending = Journal::read(folder, manifest, |effects| {
        for &(lsn, effect) in effects {
            findings.journal_effects += 1;
            replay.apply(lsn, effect).unwrap_or_else(|error| findings.note(error));
        }
        Ok(())
    });
    match ending {
        Ok(ending) => findings.torn_tail = ending.is_torn(),
        Err(error) => findings.note(format_args!("{error}; later changes are left out")),
    }
    for (shard, locked) in engine.shards.iter().enumerate() {
        for (db, db_shard) in locked.lock().db_shards.numbered_mut() {
            let id = DbShardId { db_id: db_shard.id, shard };
            let (expected, before) = (db_shard.counts.keys, findings.readable_keys);
            let mut outcome = Ok(());
            let mut found =
                |entry: Result<Entry, Error>| match entry.and_then(|it| verify(engine, it)) {
                    Ok(entry) if entry.is(State::TOMBSTONE) => {}
                    Ok(entry) => {
                        findings.readable_keys += 1;
                        outcome = outcome.clone().and_then(|()| keep(db, entry));
                    }
                    Err(error) => findings.note(error),
                };
            let mut replayed = KeyMap::default();
            for entry in take_entries(engine, db_shard, shard) {
                let meta = entry.meta();
                // A stub has only a new meta for what the store holds.
                replayed.insert(entry.key().into(), entry.is_stub().then_some(meta));
                if !entry.is_stub() {
                    found(Ok(entry));
                }
            }
            records.salvage(id, |loaded| match loaded.map(|loaded| loaded.entry) {
                Ok(mut entry) => match replayed.get(entry.key()) {
                    Some(None) => {}
                    stub => {
                        stub.copied().flatten().inspect(|&meta| entry.set_meta(meta));
                        found(Ok(entry));
                    }
                },
                failure => found(failure),
            });
            outcome?;
            findings.expected_keys += expected;
            if findings.readable_keys - before != expected {
                let number = db.number().map_or("of functions".into(), |it| it.to_string());
                findings.note(format_args!("database {number} lacks keys, or has too many"));
            }
        }
    }
    Ok(findings)
}

/// Reads all pages of the entry's value.
fn verify(engine: &Engine, mut entry: Entry) -> Result<Entry, Error> {
    if let Some(value) = entry.object_mut() {
        engine.bind_pages(value);
        fault::blocking(|| value.trees().for_each(|tree| tree.verify()))?;
    }
    Ok(entry)
}

fn take_entries(engine: &Engine, db_shard: &mut DbShard, shard: usize) -> Vec<Entry> {
    let mut keys: Vec<(u64, Box<[u8]>)> = Vec::new();
    db_shard.visit(&engine.shards.layout.hashes(shard), |hash, entry| {
        keys.push((hash, entry.key().into()))
    });
    let take =
        |(hash, key): (u64, Box<[u8]>)| Some(db_shard.evict(hash, db_shard.find(hash, &key)?));
    keys.into_iter().filter_map(take).collect()
}

/// Adds a key from another store. A copy is left to be loaded again.
fn adopt(engine: &Engine, db: Db, mut entry: Entry) -> Result<(), Error> {
    if entry.meta().copy().is_some() {
        return Ok(());
    }
    let (mut object, ttl) = (entry.take_object(), Ttl::from(entry.deadline()));
    if let (Some(value), Some(disk)) =
        (object.as_mut().filter(|it| it.is_paged()), engine.page_disk())
    {
        fault::blocking(|| value.trees_mut().try_for_each(|tree| tree.transplant(&disk)))??;
        engine.persist_pages(value)?;
    }
    engine.run_blocking(db, |tx| {
        tx.begin(Intent::Grow, &[entry.key()])?;
        let text = || Body::Text(entry.text().unwrap_or_default());
        tx.put_body(entry.key(), object.clone().map_or_else(text, Body::Object), ttl, Event::SILENT)
    })?;
    Ok(())
}
