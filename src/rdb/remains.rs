//! The files of Redis that lie in `dir`, and who wrote them.

use std::{
    fs::{self, File},
    io::{self, BufReader, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use super::{Claim, FileReader, ReadError, aof, stores_in};
use crate::{
    base::{Error, ErrorKind, replace_by_draft, sync_parent},
    config::Config,
    engine::Engine,
};

/// Those of one instance, by the names in its configuration.
pub(super) struct Remains {
    pub(super) dump: Option<PathBuf>,
    pub(super) log: Option<AppendOnly>,
}

pub(super) struct AppendOnly {
    /// `None` for the single file of Redis 6.
    manifest: Option<PathBuf>,
    /// In the order in which they are replayed.
    pub(super) files: Vec<PathBuf>,
}

pub(super) fn unreadable(path: &Path, cause: impl Into<ReadError>) -> Error {
    Error::caused(ErrorKind::Corrupt, format!("cannot import {}", path.display()), cause.into())
}

pub(super) fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::io(format!("cannot {action} {}", path.display()), cause)
}

pub(super) fn is_ours(dump: &Path) -> bool {
    let reader = File::open(dump)
        .map_err(ReadError::from)
        .and_then(|file| FileReader::open(BufReader::new(file)));
    reader.and_then(FileReader::was_written_by_us).unwrap_or(false)
}

/// A hash of an RDB file's two ends, which have the time of its writing and its checksum.
pub(super) fn fingerprint(dump: &Path) -> io::Result<u64> {
    const END_BYTES: u64 = 4096;
    let mut file = File::open(dump)?;
    let (length, mut ends) = (file.metadata()?.len(), Vec::new());
    (&file).take(END_BYTES).read_to_end(&mut ends)?;
    file.seek(SeekFrom::Start(length.saturating_sub(END_BYTES)))?;
    file.read_to_end(&mut ends)?;
    Ok(xxhash_rust::xxh3::xxh3_64_with_seed(&ends, length))
}

/// Gives a file a second name, by a copy where the file system has no links.
pub(super) fn duplicate(from: &Path, to: &Path) -> Result<(), Error> {
    let copy = |_| replace_by_draft(to, |file| io::copy(&mut File::open(from)?, file).map(drop));
    let made = fs::hard_link(from, to).or_else(copy).and_then(|()| sync_parent(to));
    made.map_err(cannot("create", to))
}

pub(super) fn rename(from: &Path, to: &Path) -> Result<(), Error> {
    fs::rename(from, to).and_then(|()| sync_parent(to)).map_err(cannot("rename", from))
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub(super) fn manifest_path(config: &Config) -> PathBuf {
    let folder = config.dir.join(&config.appenddirname);
    folder.join(&config.appendfilename).with_added_extension("manifest")
}

/// Whether another instance seems to use the same `dir`.
pub(super) fn is_shared(config: &Config, store: &Path) -> bool {
    let is_other_dump = |path: PathBuf| {
        path.extension().is_some_and(|it| it == "rdb") && !path.ends_with(&config.dbfilename)
    };
    stores_in(&config.dir).iter().any(|other| other != store)
        || (config.dbfilename != Config::default().dbfilename
            && entries(&config.dir).any(is_other_dump))
}

impl Remains {
    pub(super) fn find(config: &Config, store: &Path) -> Result<Self, Error> {
        let dump = Some(config.dir.join(&config.dbfilename)).filter(|path| path.exists());
        let (manifest, single) = (manifest_path(config), config.dir.join(&config.appendfilename));
        let (folder, is_shared) =
            (config.dir.join(&config.appenddirname), is_shared(config, store));
        let log = if is_shared && !config.appendonly {
            // Append-only files under the default names are then a neighbour's.
            None
        } else if manifest.exists() {
            let files = aof::listed_files(&manifest).map_err(|it| unreadable(&manifest, it))?;
            Some(AppendOnly { manifest: Some(manifest), files })
        } else if entries(&folder).next().is_some() && !is_shared && !Engine::holds_store(store) {
            return Err(Error::config(format!(
                "{} has files, but not {}; set `appendfilename` as Redis had it, or move the folder away",
                folder.display(),
                manifest.display()
            )));
        } else {
            single.exists().then(|| AppendOnly { manifest: None, files: vec![single] })
        };
        Ok(Self { dump, log })
    }

    /// Fails if Redis has written any of them since the store took its place.
    pub(super) fn refuse_newer(&self, store: &Path, claim: &Claim) -> Result<(), Error> {
        let is_known = |dump: &&PathBuf| {
            is_ours(dump) || fingerprint(dump).is_ok_and(|it| Some(it) == claim.inherited_dump)
        };
        let log = self.log.as_ref().filter(|log| !log.is_an_export()).map(AppendOnly::path);
        let Some(foreign) = log.or(self.dump.as_ref().filter(|it| !is_known(it)).map(|it| &**it))
        else {
            return Ok(());
        };
        Err(Error::config(format!(
            "{foreign} was not written by Seawall, and may be newer than the store in {store}. \
             To import it, move {store} away; to keep the store, move {foreign} away",
            foreign = foreign.display(),
            store = store.display()
        )))
    }
}

impl AppendOnly {
    /// The folder, unless it has a neighbour's files too.
    fn path(&self) -> &Path {
        let Some(manifest) = &self.manifest else { return &self.files[0] };
        let is_other_manifest = |path: PathBuf| {
            path.extension().is_some_and(|it| it == "manifest") && path != *manifest
        };
        manifest.parent().filter(|it| !entries(it).any(is_other_manifest)).unwrap_or(manifest)
    }

    /// What to move to take them all away. Once the first has gone, the rest count for nothing.
    pub(super) fn paths(&self) -> Vec<PathBuf> {
        let is_mixed = self.manifest.as_deref() == Some(self.path());
        let files = self.files.iter().filter(|_| is_mixed).cloned();
        std::iter::once(self.path().to_owned()).chain(files).collect()
    }

    /// Whether we wrote them, and Redis has added nothing.
    pub(super) fn is_an_export(&self) -> bool {
        let is_empty = |file: &PathBuf| file.metadata().is_ok_and(|facts| facts.len() == 0);
        matches!(&self.files[..], [base, rest @ ..] if is_ours(base) && rest.iter().all(is_empty))
    }

    pub(super) fn delete(&self) -> Result<(), Error> {
        for path in self.manifest.iter().chain(&self.files) {
            fs::remove_file(path)
                .and_then(|()| sync_parent(path))
                .map_err(cannot("delete", path))?;
        }
        let _unless_shared = self.manifest.as_deref().and_then(Path::parent).map(fs::remove_dir);
        Ok(())
    }
}
