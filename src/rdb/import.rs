//! Takes over the files that Redis left in `dir`, at the first start.
//!
//! A marker in the store's folder makes that safe against a crash: while `importing` is there the
//! store's contents count for nothing, and while `imported` is there only the renaming is left.

use std::{
    fs::{self, File},
    io::{self, BufReader, Seek},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use tokio::runtime::Handle;

use super::{Executor, Expired, FileReader, ReadError, Replayer, aof, load};
use crate::{
    base::{Error, ErrorKind, sync_parent},
    config::Config,
    engine::{Engine, Mode},
    keyspace::Db,
};

const UNDER_WAY: &str = "importing";
const DONE: &str = "imported";
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// What the start has to do about the files in `dir`.
pub(crate) struct Import {
    /// `None` for a memory-only server, which like Redis loads its file at every start.
    store: Option<PathBuf>,
    source: Option<Source>,
    /// To be renamed afterwards.
    originals: Vec<PathBuf>,
    forgives_cut_tail: bool,
}

enum Source {
    Rdb(PathBuf),
    AppendOnly(Vec<PathBuf>),
}

fn failed(path: &Path, cause: impl Into<ReadError>) -> Error {
    Error::caused(ErrorKind::Corrupt, format!("cannot import {}", path.display()), cause.into())
}

fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::io(format!("cannot {action} {}", path.display()), cause)
}

/// The append-only folder or file in `dir`, and the files to replay.
fn append_only(config: &Config) -> Result<Option<(PathBuf, Vec<PathBuf>)>, Error> {
    let (folder, single) =
        (config.dir.join(&config.appenddirname), config.dir.join(&config.appendfilename));
    let manifest = folder.join(&config.appendfilename).with_added_extension("manifest");
    if manifest.exists() {
        let files = aof::listed_files(&manifest).map_err(|cause| failed(&manifest, cause))?;
        return Ok(Some((folder, files)));
    }
    if folder.read_dir().is_ok_and(|mut files| files.next().is_some()) {
        return Err(Error::config(format!(
            "{} has files, but not {}; set `appendfilename` as Redis had it, or move the folder away",
            folder.display(),
            manifest.display()
        )));
    }
    Ok(single.exists().then(|| (single.clone(), vec![single])))
}

fn is_ours(dump: &Path) -> bool {
    let reader = File::open(dump)
        .map_err(ReadError::from)
        .and_then(|file| FileReader::open(BufReader::new(file)));
    reader.and_then(FileReader::was_written_by_us).unwrap_or(false)
}

impl Import {
    /// Call this before the store in `folder` is opened.
    pub(crate) fn plan(config: &Config, folder: &Path) -> Result<Self, Error> {
        let dump = Some(config.dir.join(&config.dbfilename)).filter(|path| path.exists());
        let forgives_cut_tail = config.aof_load_truncated;
        let mut plan = Self { store: None, source: None, originals: Vec::new(), forgives_cut_tail };
        if !config.is_durable() {
            return Ok(Self { source: dump.map(Source::Rdb), ..plan });
        }
        plan.store = Some(folder.to_owned());
        let log = append_only(config)?;
        let log_path = log.as_ref().map(|(path, _)| path.clone());
        plan.originals = dump.iter().cloned().chain(log_path.clone()).collect();
        if folder.join(DONE).exists() {
            return Ok(plan);
        }
        if Engine::holds_store(folder) && !folder.join(UNDER_WAY).exists() {
            return match log_path.or(dump.filter(|dump| !is_ours(dump))) {
                None => Ok(Self { originals: Vec::new(), ..plan }),
                Some(foreign) => Err(Error::config(format!(
                    "{foreign} was not written by Seawall, and may be newer than the store in {store}. \
                     To import it, move {store} away; to keep the store, move {foreign} away",
                    foreign = foreign.display(),
                    store = folder.display()
                ))),
            };
        }
        let modified = |path: &PathBuf| path.metadata().and_then(|facts| facts.modified()).ok();
        plan.source = match (dump, log) {
            (Some(dump), Some((_, files)))
                if !config.appendonly
                    && modified(&dump) >= files.iter().filter_map(modified).max() =>
            {
                Some(Source::Rdb(dump))
            }
            (_, Some((_, files))) => Some(Source::AppendOnly(files)),
            (dump, None) => dump.map(Source::Rdb),
        };
        if plan.source.is_some() {
            let marker = folder.join(UNDER_WAY);
            let marked = fs::create_dir_all(folder)
                .and_then(|()| File::create(&marker))
                .and_then(|_| sync_parent(&marker));
            marked.map_err(cannot("create", &marker))?;
        }
        Ok(plan)
    }

    /// This blocks, and must be called inside a tokio runtime before any client is served.
    pub(crate) fn run(self, engine: &Engine, executor: &mut dyn Executor) -> Result<(), Error> {
        let Some(folder) = &self.store else { return self.read(engine, executor) };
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
                Input::open(path).and_then(image).map_err(|cause| failed(path, cause))?;
            }
            Some(Source::AppendOnly(files)) => {
                // Like a primary's commands, these say themselves when keys expired.
                engine.role.set_mode(Mode::FOLLOWING, true);
                for path in files {
                    let may_be_cut = self.forgives_cut_tail && Some(path) == files.last();
                    let log = |mut input: Input| input.log(engine, executor, may_be_cut);
                    Input::open(path).and_then(log).map_err(|cause| failed(path, cause))?;
                }
                engine.role.set_mode(Mode::FOLLOWING, false);
            }
        }
        engine.check_for_hidden_keys()
    }
}

fn rename(from: &Path, to: &Path) -> Result<(), Error> {
    fs::rename(from, to).and_then(|()| sync_parent(to)).map_err(cannot("rename", from))
}

/// Keeps a file under a new name, so that no backup job goes on copying it.
fn set_aside(original: &Path) -> Result<(), Error> {
    let mut kept = original.with_added_extension(DONE);
    let mut earlier = 1;
    while kept.exists() {
        earlier += 1;
        kept = original.with_added_extension(format!("{DONE}-{earlier}"));
    }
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
                replayer.run(tx, executor, |error| _ = failure.get_or_insert(error));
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
