//! Takes over the files that Redis left in `dir`, at the first start.
//!
//! A marker in the store's folder makes that safe against a crash: while `importing` is there the
//! store's contents count for nothing, and while `imported` is there only the renaming is left.

use std::{
    fs::{self, File},
    io::{BufReader, Seek},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use tokio::runtime::Handle;

use super::{
    Claim, Executor, Expired, ReadError, Replayer, aof,
    claim::lock_dir,
    load,
    remains::{AppendOnly, Remains, cannot, duplicate, fingerprint, is_ours, rename, unreadable},
    store_for,
};
use crate::{
    base::{Error, sync_parent},
    config::Config,
    engine::{Engine, Mode},
    keyspace::Db,
};

const UNDER_WAY: &str = "importing";
const DONE: &str = "imported";
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// What the start has to do about the files in `dir`.
#[derive(Default)]
pub(crate) struct Import {
    /// `None` for a memory-only server, which like Redis loads its file at every start.
    store: Option<PathBuf>,
    claim: Claim,
    /// Held until a store that has no claim has ours.
    dir_lock: Option<File>,
    source: Option<Source>,
    /// To be renamed afterwards.
    originals: Vec<PathBuf>,
    /// Stays for backup jobs and for a return to Redis, until the first save point.
    inherited_dump: Option<PathBuf>,
    /// Of an export that Redis has not used. They would go stale.
    exported: Option<AppendOnly>,
    forgives_cut_tail: bool,
}

enum Source {
    Rdb(PathBuf),
    AppendOnly(Vec<PathBuf>),
}

pub(super) fn is_unfinished(store: &Path) -> bool {
    store.join(UNDER_WAY).exists() || store.join(DONE).exists()
}

impl Import {
    pub(crate) fn nothing() -> Self {
        Self::default()
    }

    /// The folder of the store, unless the server is memory-only.
    pub(crate) fn store(&self) -> Option<&Path> {
        self.store.as_deref()
    }

    /// Chooses the store, and gives `config` Redis's save points if that store takes Redis's place.
    pub(crate) fn plan(config: &mut Config) -> Result<Self, Error> {
        let mut plan = Self { forgives_cut_tail: config.aof_load_truncated, ..Self::nothing() };
        if !config.is_durable() {
            let dump = Some(config.dir.join(&config.dbfilename)).filter(|path| path.exists());
            return Ok(Self { source: dump.map(Source::Rdb), ..plan });
        }
        let dir_lock = lock_dir(&config.dir)?;
        let store = store_for(config)?;
        let claim = Claim::read(&store)?;
        plan.dir_lock = claim.is_none().then_some(dir_lock);
        plan.claim = claim.unwrap_or_default();
        plan.claim.refuse_other_instance(config, &store)?;
        plan.claim.take_names(config);
        let remains = Remains::find(config, &store)?;
        if Engine::holds_store(&store) && !is_unfinished(&store) {
            remains.refuse_newer(&store, &plan.claim)?;
            plan.exported = remains.log;
            // An earlier version left no claim, but it left these.
            let kept = |name: &str| config.dir.join(name).with_added_extension(DONE);
            let dump = kept(&config.dbfilename);
            plan.claim.took_over |= plan.dir_lock.is_some()
                && (dump.exists() && !is_ours(&dump) || kept(&config.appenddirname).exists());
        } else {
            plan.take_over(config, remains, &store)?;
        }
        if plan.claim.took_over {
            config.default_to_redis_save_points();
        }
        Ok(Self { store: Some(store), ..plan })
    }

    fn take_over(
        &mut self,
        config: &mut Config,
        remains: Remains,
        store: &Path,
    ) -> Result<(), Error> {
        let Remains { dump, log } = remains;
        let is_foreign = dump.as_deref().is_some_and(|dump| !is_ours(dump));
        if !store.join(DONE).exists() {
            self.claim.took_over = is_foreign || log.is_some();
        }
        if self.claim.took_over {
            config.default_to_redis_save_points();
        }
        self.originals.extend(log.iter().flat_map(|log| log.paths()));
        self.claim.inherited_dump = None;
        match &dump {
            Some(dump) if !config.save.is_empty() => {
                self.claim.inherited_dump = Some(fingerprint(dump).map_err(cannot("read", dump))?);
                self.inherited_dump = Some(dump.clone());
            }
            dump => self.originals.extend(dump.clone()),
        }
        if store.join(DONE).exists() {
            return Ok(());
        }
        let modified = |path: &PathBuf| path.metadata().and_then(|facts| facts.modified()).ok();
        self.source = match (dump, log) {
            (Some(dump), Some(log))
                if !config.appendonly
                    && modified(&dump) >= log.files.iter().filter_map(modified).max() =>
            {
                Some(Source::Rdb(dump))
            }
            (_, Some(log)) => Some(Source::AppendOnly(log.files)),
            (dump, None) => dump.map(Source::Rdb),
        };
        if self.source.is_some() {
            let marker = store.join(UNDER_WAY);
            let marked = fs::create_dir_all(store)
                .and_then(|()| File::create(&marker))
                .and_then(|_| sync_parent(&marker));
            marked.map_err(cannot("create", &marker))?;
        }
        Ok(())
    }

    /// This blocks, and must be called inside a tokio runtime before any client is served.
    pub(crate) fn run(mut self, engine: &Engine, executor: &mut dyn Executor) -> Result<(), Error> {
        let Some(folder) = &self.store else { return self.read(engine, executor) };
        self.claim.write(folder)?;
        self.dir_lock = None;
        self.exported.iter().try_for_each(|exported| exported.delete())?;
        let (under_way, done) = (folder.join(UNDER_WAY), folder.join(DONE));
        if under_way.exists() {
            engine
                .run_blocking(Db::FIRST, |tx| tx.flush(&engine.databases().collect::<Vec<_>>()))?;
            self.read(engine, executor)?;
            Handle::current().block_on(engine.sync())?;
            rename(&under_way, &done)?;
        }
        if done.exists() {
            self.originals.iter().try_for_each(|original| set_aside(original))?;
            self.inherited_dump.iter().try_for_each(|dump| duplicate(dump, &spare_name(dump)))?;
            fs::remove_file(&done)
                .and_then(|()| sync_parent(&done))
                .map_err(cannot("delete", &done))?;
        }
        Ok(())
    }

    fn read(&self, engine: &Engine, executor: &mut dyn Executor) -> Result<(), Error> {
        match &self.source {
            None => return Ok(()),
            Some(Source::Rdb(path)) => {
                let image = |mut input: Input| input.image(engine, executor, Expired::LeftOut);
                Input::open(path).and_then(image).map_err(|cause| unreadable(path, cause))?;
            }
            Some(Source::AppendOnly(files)) => {
                // Like a primary's commands, these say themselves when keys expired.
                engine.role.set_mode(Mode::FOLLOWING, true);
                for path in files {
                    let may_be_cut = self.forgives_cut_tail && Some(path) == files.last();
                    let log = |mut input: Input| input.log(engine, executor, may_be_cut);
                    Input::open(path).and_then(log).map_err(|cause| unreadable(path, cause))?;
                }
                engine.role.set_mode(Mode::FOLLOWING, false);
            }
        }
        engine.check_for_hidden_keys()
    }
}

fn spare_name(original: &Path) -> PathBuf {
    let mut kept = original.with_added_extension(DONE);
    let mut earlier = 1;
    while kept.exists() {
        earlier += 1;
        kept = original.with_added_extension(format!("{DONE}-{earlier}"));
    }
    kept
}

/// Keeps a file under a new name, so that no backup job goes on copying it.
fn set_aside(original: &Path) -> Result<(), Error> {
    let kept = spare_name(original);
    rename(original, &kept)?;
    tracing::info!(
        "{} is now {}; Seawall will not read it again",
        original.display(),
        kept.display()
    );
    Ok(())
}

struct Input {
    reader: BufReader<File>,
    progress: Progress,
}

struct Progress {
    name: String,
    /// Shares its position with the reader's.
    file: File,
    reported: Instant,
}

impl Progress {
    fn report(&mut self) -> Result<(), ReadError> {
        if self.reported.elapsed() >= PROGRESS_INTERVAL {
            self.reported = Instant::now();
            let percent = self.file.stream_position()? * 100 / self.file.metadata()?.len().max(1);
            tracing::info!("Importing {}: {percent}%", self.name);
        }
        Ok(())
    }
}

impl Input {
    fn open(path: &Path) -> Result<Self, ReadError> {
        let (file, name) = (File::open(path)?, path.display().to_string());
        tracing::info!("Importing {name}");
        let progress = Progress { name, file: file.try_clone()?, reported: Instant::now() };
        Ok(Self { reader: BufReader::with_capacity(256 << 10, file), progress })
    }

    fn image(
        &mut self,
        engine: &Engine,
        executor: &mut dyn Executor,
        expired: Expired,
    ) -> Result<(), ReadError> {
        let loaded = load(engine, executor, &mut self.reader, expired, || self.progress.report())?;
        tracing::info!(
            "Imported {} keys, and left out {} that had expired",
            loaded.keys,
            loaded.expired
        );
        Ok(())
    }

    fn log(
        &mut self,
        engine: &Engine,
        executor: &mut dyn Executor,
        may_be_cut: bool,
    ) -> Result<(), ReadError> {
        if aof::has_preamble(&mut self.reader)? {
            self.image(engine, executor, Expired::Kept)?;
        }
        let mut replayer = Replayer::new(0);
        while replayer.fill(&mut self.reader)? {
            let mut failure = None;
            Handle::current().block_on(engine.run(Db::FIRST, |tx| {
                replayer.prepare(tx, executor)?;
                while replayer.lock_step(tx, executor)? {
                    replayer.run_step(tx, executor, |error| _ = failure.get_or_insert(error));
                }
                Ok(())
            }))?;
            failure.map_or_else(|| self.progress.report(), Err)?;
        }
        match replayer.pending_bytes() {
            0 => {}
            bytes if may_be_cut => tracing::warn!(
                "{} ends inside a command or a transaction; as Redis would, Seawall left out its last {bytes} bytes",
                self.progress.name
            ),
            _ => return Err(ReadError::Truncated),
        }
        Ok(())
    }
}
