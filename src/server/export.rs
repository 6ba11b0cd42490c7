//! `seawall export`: writes, beside each stopped store in a folder, the files from which Redis starts.

use std::{io, path::Path, process::ExitCode, sync::Arc};

use tokio_util::sync::CancellationToken;

use super::{continuity, program::print};
use crate::{
    base::Error,
    command::FAMILIES,
    config::Config,
    engine::{Engine, Options},
    keyspace::Db,
    rdb::{self, Claim, Import},
    session::Shared,
    store::{Folder, Manifest},
};

pub(super) fn run(arguments: &[String]) -> Result<ExitCode, Error> {
    let dir = match arguments {
        [] => ".",
        [dir] if !dir.starts_with('-') => dir,
        _ => return Err(Error::config("usage: seawall export [DIR]")),
    };
    let mut dir = std::path::absolute(dir).map_err(|cause| Error::io(dir, cause))?;
    if Engine::holds_store(&dir) {
        dir.pop();
    }
    let config = Config::from_directives(&[("dir".into(), dir.display().to_string())])?;
    let mut stores = rdb::stores_in(&config.dir);
    stores.retain(|store| Engine::holds_store(store));
    if stores.is_empty() {
        return Err(Error::config(format!("{} holds no store", dir.display())));
    }
    let mut code = ExitCode::SUCCESS;
    for store in stores {
        // One that is still in use does not keep its neighbours from being exported.
        match export(config.clone(), &store) {
            Ok(summary) => _ = print(&summary),
            Err(error) => {
                eprintln!("seawall: {error}");
                code = ExitCode::FAILURE;
            }
        }
    }
    Ok(code)
}

fn export(mut config: Config, store: &Path) -> Result<String, Error> {
    Claim::read(store)?.inspect(|claim| claim.give_names(&mut config));
    let stored = Manifest::read_migrating(&Arc::new(Folder::lock(store)?))?;
    let stored = stored.map_or(0, |manifest| manifest.databases.len());
    config.databases = stored.saturating_sub(Db::FIRST.index());
    let (folder, databases) = (Some(store.to_owned()), config.databases as u16);
    let engine = Engine::open(Options { folder, databases, ..Options::default() })?;
    let written = rdb::export::prepare(&config, store)
        .and_then(|()| write_dump(&engine, &config))
        .and_then(|()| rdb::export::add_append_only(&config, store));
    let manifest = written.and_then(|manifest| engine.close().map(|()| manifest))?;
    let files = std::iter::once(config.dir.join(&config.dbfilename)).chain(manifest);
    let files: Vec<_> = files.map(|file| file.display().to_string()).collect();
    Ok(format!("Exported {} to {}\n", store.display(), files.join(" and ")))
}

fn write_dump(engine: &Arc<Engine>, config: &Config) -> Result<(), Error> {
    let failed = |cause| Error::io(format!("cannot write {}", config.dbfilename), cause);
    tokio::runtime::Runtime::new().map_err(failed)?.block_on(async {
        let shared =
            Shared::new(FAMILIES, engine.clone(), config.clone(), CancellationToken::new())?;
        continuity::begin(&shared, Import::nothing()).await?;
        let writing = engine.run(Db::FIRST, |tx| shared.backups.start(tx, config)).await?;
        let writing =
            writing.ok_or_else(|| failed(io::Error::other("the store is still loading")))?;
        writing.await.unwrap_or_else(|panic| Err(panic.into())).map_err(failed)
    })
}
