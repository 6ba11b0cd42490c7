//! Starting and stopping an engine.

use std::{
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use arc_swap::ArcSwap;

use super::{
    Engine, Mode, Options, memory,
    memory::{Memory, maintenance},
    shards::Shards,
    storage::{
        Storage, checkpointer::Checkpointer, cold_reads, durability::run_syncer, pager::Pager,
        replay::Replay,
    },
    threads::Stop,
};
use crate::{
    base::{Error, KeyHasher},
    keyspace::{Db, DbId, ShardLayout},
    store::{Folder, Journal, Manifest, Records, StoredDb},
};

/// The store's folder, under the user's `dir`.
pub(crate) const STORE_FOLDER: &str = "seawall-data";
const SHARD_BITS: u32 = 8;
/// A cache bounded in entries gets shards of about this many, since each evicts for itself.
const ENTRIES_PER_SHARD: u64 = 2048;
/// Enough to keep a disk busy; reads from the page cache only need one.
const READER_THREADS: usize = 4;

impl Engine {
    pub(crate) fn holds_store(folder: &Path) -> bool {
        Folder::holds_store(folder)
    }

    /// Opens the store, replays its journal and starts the background threads. This blocks.
    /// The threads keep the engine alive until [`close`](Self::close).
    pub(crate) fn open(options: Options) -> Result<Arc<Self>, Error> {
        Self::open_in_mode(options, Mode::empty())
    }

    /// A replica must be one from the start, or it would expire keys that its primary keeps.
    pub(crate) fn open_in_mode(options: Options, mode: Mode) -> Result<Arc<Self>, Error> {
        let (engine, manifest) = match &options.folder {
            Some(path) => Self::recover(&options, Arc::new(Folder::lock(path)?))?,
            None => {
                let shards =
                    options.limits.max_entries.map_or(u64::MAX, |max| max / ENTRIES_PER_SHARD);
                let manifest =
                    new_manifest(shards.max(1).ilog2().min(SHARD_BITS), options.databases)?;
                (Self::empty(&options, &manifest, memory::default_limit()?), manifest)
            }
        };
        engine.role.set_mode(mode, true);
        engine.update_budget();
        engine.review_disk();
        let engine = Arc::new(engine);
        let started = engine.start_threads(manifest);
        started.inspect_err(|_| engine.stop_threads())?;
        Ok(engine)
    }

    fn start_threads(self: &Arc<Self>, manifest: Manifest) -> Result<(), Error> {
        self.spawn("memory", maintenance::run)?;
        if self.storage.is_some() {
            self.spawn("syncer", run_syncer)?;
            self.spawn("checkpointer", move |engine| Checkpointer::run(engine, manifest.clone()))?;
            (0..READER_THREADS).try_for_each(|_| self.spawn("reader", Self::serve_cold_reads))?;
        }
        Ok(())
    }

    fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl Fn(&Self) + Send + 'static,
    ) -> Result<(), Error> {
        let engine = self.clone();
        self.threads.spawn(name, self.stop.clone(), move || work(&engine))
    }

    /// An engine with the manifest's counts and nothing in memory.
    pub(super) fn empty(options: &Options, manifest: &Manifest, default_limit: u64) -> Self {
        let memory = Memory::new(options, default_limit);
        Self {
            shards: Shards::new(manifest, options.folder.is_some(), memory.totals.clone()),
            memory,
            storage: None,
            pager: None,
            role: Default::default(),
            ownership: Default::default(),
            log: super::log::Log::new(),
            observer: Default::default(),
            listeners: Default::default(),
            cold_reads: cold_reads::Queue::new(),
            shield: super::shield::Shield::new(),
            clock: options.clock.clone(),
            seconds: ((options.clock.now() / 1000) as u32).into(),
            databases: options.databases,
            limits: ArcSwap::from_pointee(options.limits),
            stop: Arc::new(Stop::new()),
            threads: Default::default(),
            closing: Default::default(),
        }
    }

    pub(super) fn recover(
        options: &Options,
        folder: Arc<Folder>,
    ) -> Result<(Self, Manifest), Error> {
        let mut manifest = match Manifest::read_migrating(&folder)? {
            Some(manifest) => manifest,
            None => {
                let manifest = new_manifest(SHARD_BITS, options.databases)?;
                manifest.write(&folder)?;
                manifest
            }
        };
        let mut engine = Self::empty(options, &manifest, memory::default_limit()?);
        engine.pager = Some(Pager::open(&folder, engine.memory.totals.clone())?);
        engine.update_budget();
        engine.memory.totals.set_tolerance(u64::MAX);
        let records = Records::open(folder.clone(), &manifest)?;
        let mut replay = Replay::new(&engine, &records);
        let journal =
            Journal::recover(folder.clone(), &manifest, |effects| replay.apply_all(effects))?;
        drop(replay);
        engine.fit_databases(&mut manifest)?;
        manifest.openings += 1;
        manifest.write(&folder)?;
        records.repair(&manifest)?;
        engine.storage = Some(Storage::new(folder, journal, records, manifest.checkpoint));
        Ok((engine, manifest))
    }

    /// Gives a store that had fewer databases the rest, and refuses to hide keys of one that had more.
    fn fit_databases(&mut self, manifest: &mut Manifest) -> Result<(), Error> {
        let (stored, wanted) = (manifest.databases.len(), Db::numbered(self.databases).index());
        manifest.next_db_id = self.shards.next_db_id.load(Relaxed);
        add_databases(manifest, self.databases);
        self.shards.next_db_id.store(manifest.next_db_id, Relaxed);
        self.shards
            .databases
            .ids
            .write()
            .extend(manifest.databases[stored..].iter().map(|db| db.db_id));
        for shard in self.shards.iter() {
            let db_shards = &mut shard.lock().db_shards;
            let with_keys = db_shards.numbered().filter(|(_, db_shard)| db_shard.counts.keys > 0);
            if let Some(hidden) =
                with_keys.map(|(db, _)| db.index()).max().filter(|&it| it >= wanted)
            {
                let number = hidden - 1;
                return Err(Error::config(format!(
                    "the store has keys in database {number}; set `databases` to at least {hidden}"
                )));
            }
            db_shards.iter_mut().for_each(|db_shard| db_shard.tidy(0));
        }
        Ok(())
    }

    /// Stops the threads, after a last checkpoint so that the next start has nothing to replay.
    /// This blocks. Transactions then end in `Closed`, and another engine may open the store.
    pub(crate) fn close(&self) -> Result<(), Error> {
        let _one_at_a_time = self.closing.lock();
        if self.shards.gate.is_sealed() {
            return Ok(());
        }
        self.remember_hot_sets();
        self.stop_threads();
        self.shards.gate.seal();
        // Whoever passed the gate before it closed is done once we have had each lock.
        self.shards.iter().for_each(|shard| drop(shard.lock()));
        let Some(storage) = &self.storage else { return Ok(()) };
        let synced = storage.close_journal();
        storage.records.close();
        storage.folder.unlock().and(synced)
    }

    fn stop_threads(&self) {
        self.stop.signal();
        self.threads.join();
    }
}

pub(super) fn new_manifest(shard_bits: u32, databases: u16) -> Result<Manifest, Error> {
    let mut manifest = Manifest::new(KeyHasher::random()?, ShardLayout { shard_bits });
    add_databases(&mut manifest, databases);
    Ok(manifest)
}

fn add_databases(manifest: &mut Manifest, selectable: u16) {
    while manifest.databases.len() < Db::numbered(selectable).index() {
        manifest.databases.push(StoredDb::empty(DbId(manifest.next_db_id)));
        manifest.next_db_id += 1;
    }
}
