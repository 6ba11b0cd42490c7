//! Ties each store in a `dir` to the Redis files that it stands for.
//!
//! Redis instances can share a `dir`, each with its own `dbfilename`. So a store keeps a claim to
//! that name. The first store is `seawall-data`, and later ones are named after their file.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    base::{Error, replace_by_draft, sync_parent},
    config::Config,
    engine::{Engine, STORE_FOLDER},
};

const FILE: &str = "claim.json";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Claim {
    /// Also those given by `CONFIG SET`, since the next start may have either. The latest is last.
    dbfilenames: Vec<String>,
    appenddirname: String,
    appendfilename: String,
    appendonly: bool,
    /// Redis had the data before, so others may count on its `dbfilename`.
    pub(super) took_over: bool,
    /// The fingerprint of Redis's last RDB file, which stays until our first takes its place.
    pub(super) inherited_dump: Option<u64>,
}

/// The stores in `dir`, in the order of their names.
pub(crate) fn stores_in(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let is_store = |entry: &fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        // A copy that someone has set aside, such as `seawall-data.old`, is none.
        let dbfilename = name.strip_prefix(STORE_FOLDER).and_then(|it| it.strip_prefix('@'));
        (name == STORE_FOLDER || dbfilename.is_some()) && entry.path().is_dir()
    };
    let mut stores: Vec<_> = entries.filter(is_store).map(|entry| entry.path()).collect();
    stores.sort();
    stores
}

/// The store of the server with this configuration. It may not exist yet.
pub(crate) fn store_for(config: &Config) -> Result<PathBuf, Error> {
    if let Some(store) = claimant(&config.dir, &config.dbfilename)? {
        return Ok(store);
    }
    // A store without a claim, from the library or an earlier version, goes to whoever comes first.
    let first = config.dir.join(STORE_FOLDER);
    Ok(match Claim::read(&first)? {
        None => first,
        Some(_) => config.dir.join(format!("{STORE_FOLDER}@{}", config.dbfilename)),
    })
}

fn claimant(dir: &Path, dbfilename: &str) -> Result<Option<PathBuf>, Error> {
    for store in stores_in(dir) {
        if Claim::read(&store)?.is_some_and(|it| it.dbfilenames.iter().any(|it| it == dbfilename)) {
            return Ok(Some(store));
        }
    }
    Ok(None)
}

/// While the lock is held, no other server chooses a store in `dir`.
pub(super) fn lock_dir(dir: &Path) -> Result<File, Error> {
    let locked = File::open(dir).and_then(|handle| handle.lock().map(|()| handle));
    locked.map_err(|cause| Error::io(format!("cannot lock {}", dir.display()), cause))
}

impl Claim {
    pub(crate) fn read(store: &Path) -> Result<Option<Self>, Error> {
        let path = store.join(FILE);
        match fs::read(&path).and_then(|text| Ok(serde_json::from_slice(&text)?)) {
            Ok(claim) => Ok(Some(claim)),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::io(format!("cannot read {}", path.display()), cause)),
        }
    }

    /// An unchanged claim is not written, so that a server starts on a full disk.
    pub(super) fn write(&self, store: &Path) -> Result<(), Error> {
        if Self::read(store)?.as_ref() == Some(self) {
            return Ok(());
        }
        let path = store.join(FILE);
        replace_by_draft(&path, |file| file.write_all(&serde_json::to_vec_pretty(self)?))
            .and_then(|()| sync_parent(&path))
            .map_err(|cause| Error::io(format!("cannot write {}", path.display()), cause))
    }

    /// Under `appendonly yes` Redis tells instances apart by their append-only files alone.
    pub(super) fn refuse_other_instance(&self, config: &Config, store: &Path) -> Result<(), Error> {
        let (folder, file) = (&self.appenddirname, &self.appendfilename);
        let differs = *folder != config.appenddirname || *file != config.appendfilename;
        if self.appendonly && config.appendonly && differs {
            return Err(Error::config(format!(
                "{} belongs to the instance with `appenddirname {folder}` and `appendfilename {file}`; \
                 keep those names, or give this instance a `dbfilename` of its own",
                store.display()
            )));
        }
        Ok(())
    }

    pub(super) fn take_names(&mut self, config: &Config) {
        self.dbfilenames.retain(|name| *name != config.dbfilename);
        self.dbfilenames.push(config.dbfilename.clone());
        self.appenddirname.clone_from(&config.appenddirname);
        self.appendfilename.clone_from(&config.appendfilename);
        self.appendonly = config.appendonly;
    }

    /// Gives `config` the names that the store's server last had.
    pub(crate) fn give_names(&self, config: &mut Config) {
        self.dbfilenames.last().inspect(|name| config.dbfilename.clone_from(name));
        config.appenddirname.clone_from(&self.appenddirname);
        config.appendfilename.clone_from(&self.appendfilename);
        config.appendonly = self.appendonly;
    }

    /// Follows a `CONFIG SET` of the names. A server inside another program has no claim.
    pub(crate) fn renew(engine: &Engine, config: &Config) -> Result<(), Error> {
        let Some(store) = engine.folder() else { return Ok(()) };
        let Some(mut claim) = Self::read(store)? else { return Ok(()) };
        let other = claimant(&config.dir, &config.dbfilename)?;
        if let Some(other) = other.filter(|other| other.canonicalize().is_ok_and(|it| it != store))
        {
            return Err(Error::config(format!("that file belongs to {}", other.display())));
        }
        claim.take_names(config);
        claim.write(store)
    }
}
