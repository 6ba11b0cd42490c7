//! Everything on disk: the journal, the manifest, and sled. `DESIGN.md` gives the formats and
//! the crash argument.
//!
//! Any thread may append to the journal and read records. Only one changes records.

mod blob;
mod effect;
mod folder;
mod journal;
mod manifest;
mod record;
mod records;
mod recovery;
mod run;
mod tree;

pub(crate) use effect::{Effect, KeyChange, effects};
pub(crate) use folder::Folder;
pub(crate) use journal::{Journal, Lsn};
pub(crate) use manifest::{Manifest, StoredDb};
pub(crate) use record::{Batch, Loaded, Record};
pub(crate) use records::{Records, RunId, Volume};
pub(crate) use run::Applied;
