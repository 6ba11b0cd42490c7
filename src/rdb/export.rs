//! Leaves beside a store the files from which Redis starts.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use super::{
    Claim,
    import::is_unfinished,
    remains::{Remains, cannot, duplicate, is_shared, manifest_path},
};
use crate::{
    base::{Error, replace_by_draft, sync_parent},
    config::{Config, quote},
};

/// Makes way for an export. Call it with the store open, and then write `dbfilename`.
pub(crate) fn prepare(config: &Config, store: &Path) -> Result<(), Error> {
    if is_unfinished(store) {
        let message =
            "its import has not ended; Redis's own files are still there, or end in .imported";
        return Err(Error::config(format!("{}: {message}", store.display())));
    }
    let remains = Remains::find(config, store)?;
    remains.refuse_newer(store, &Claim::read(store)?.unwrap_or_default())?;
    remains.log.map_or(Ok(()), |earlier| earlier.delete())
}

/// With `appendonly yes` Redis ignores `dbfilename`, so that file becomes the base of an append-only
/// folder too. Gives the manifest, unless these names may be a neighbour's.
pub(crate) fn add_append_only(config: &Config, store: &Path) -> Result<Option<PathBuf>, Error> {
    if !config.appendonly && is_shared(config, store) {
        return Ok(None);
    }
    let (manifest, base) = (manifest_path(config), format!("{}.1.base.rdb", config.appendfilename));
    let folder = config.dir.join(&config.appenddirname);
    fs::create_dir_all(&folder)
        .and_then(|()| sync_parent(&folder))
        .map_err(cannot("create", &folder))?;
    duplicate(&config.dir.join(&config.dbfilename), &folder.join(&base))?;
    let line = format!("file {} seq 1 type b\n", quote(base.as_bytes()));
    replace_by_draft(&manifest, |file| file.write_all(line.as_bytes()))
        .and_then(|()| sync_parent(&manifest))
        .map_err(cannot("write", &manifest))?;
    Ok(Some(manifest))
}
