//! An RDB file of the engine's contents at one moment, yet to be written.

use std::{
    io::{self, Write},
    path::Path,
};

use super::{Dialect, Feature, FileWriter, encode_key, libraries};
use crate::{
    base::slots::SlotSet,
    engine::{Engine, Intent, Snapshot, Tx, TxError},
    keyspace::{Db, Entry},
};

/// The key in the hidden database that holds the function libraries.
pub(crate) const LIBRARIES_KEY: &[u8] = b"functions";

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Scope {
    /// Owned keys and functions.
    Backup,
    /// Copies too.
    Replica,
    /// What another node needs to take these slots over.
    Slots(SlotSet),
    Functions,
}

pub(crate) struct Image {
    snapshot: Option<Snapshot>,
    libraries: Vec<Vec<u8>>,
    dialect: Dialect,
    /// Auxiliary fields.
    pub(crate) facts: Vec<(&'static str, String)>,
}

impl Image {
    /// Fixes the moment. Afterwards `tx` has [quiesced](Tx::quiesce) the others.
    pub(crate) fn take(
        tx: &mut Tx<'_>,
        scope: Scope,
        dialect: Dialect,
        spool_folder: &Path,
    ) -> Result<Self, TxError> {
        tx.quiesce()?;
        let libraries = tx.nest(|tx| {
            tx.db = Db::SYSTEM;
            tx.begin(Intent::Write, &[LIBRARIES_KEY])?;
            let libraries = tx.string(LIBRARIES_KEY)?.and_then(|all| libraries::sources(all).ok());
            tx.finish();
            Ok::<_, TxError>(libraries.unwrap_or_default())
        })?;
        let (is_purged, is_servable) = (tx.engine().purge_test(), tx.engine().servable_test());
        let has_keys = scope != Scope::Functions;
        let slots = match &scope {
            Scope::Slots(slots) => Some(slots.clone()),
            Scope::Backup => tx.engine().ownership().map(|ownership| ownership.slots.clone()),
            Scope::Replica | Scope::Functions => None,
        };
        let encode =
            move |entry: &Entry, out: &mut Vec<u8>, drain: &mut dyn FnMut(&mut Vec<u8>)| {
                let meta = entry.meta();
                let is_wanted = match scope {
                    _ if meta.copy().is_none() => true,
                    Scope::Replica => !is_purged(&meta),
                    Scope::Slots(_) => is_servable(entry.key(), &meta),
                    Scope::Backup | Scope::Functions => false,
                };
                if is_wanted {
                    if let Some(feature) = Feature::of(entry).filter(|it| !it.is_in(dialect)) {
                        return Err(format!(
                            "the key \"{}\" has {feature}",
                            entry.key().escape_ascii()
                        ));
                    }
                    encode_key(out, entry, dialect, drain);
                }
                Ok(())
            };
        let folder = spool_folder.to_owned();
        let create_file = Box::new(move || tempfile::tempfile_in(&folder));
        let snapshot = has_keys.then(|| tx.snapshot(create_file, slots, encode)).transpose()?;
        Ok(Self {
            snapshot,
            libraries,
            dialect,
            facts: vec![("ctime", (tx.now() / 1000).to_string())],
        })
    }

    /// This blocks.
    pub(crate) fn write<W: Write>(self, engine: &Engine, out: W) -> io::Result<W> {
        // Nothing is shown that the death of the process could take back.
        engine.write_journal().map_err(io::Error::other)?;
        let mut writer = FileWriter::start(out, self.dialect, &self.facts)?;
        self.libraries.iter().try_for_each(|source| writer.library(source))?;
        if let Some(snapshot) = self.snapshot {
            snapshot.read(engine, |db, keys| writer.keys(db.number().unwrap_or(0), keys))?;
        }
        writer.finish()
    }
}
