//! Everything on disk: the journal, the manifest, sled and the files of values. `DESIGN.md`
//! gives the formats and the crash argument.
//!
//! Any thread may append to the journal and read records. Only one changes records.

mod batch;
mod chain;
mod cursor;
mod data_file;
mod effect;
mod folder;
#[cfg(any(feature = "fuzzing", all(test, feature = "default")))]
pub(crate) mod fuzzing;
mod index;
mod journal;
mod layer;
mod maintenance;
mod manifest;
mod memory;
mod migration;
mod page_log;
mod page_owners;
mod partition;
mod record;
mod records;
#[cfg(test)]
mod records_tests;
mod recovery;
mod reserve;
mod salvage;
mod segment;
#[cfg(target_os = "linux")]
mod synchronous;
mod tail;
#[cfg(test)]
mod tests;
mod tree;
mod writer;

pub(crate) use batch::{Batch, DbShardId};
pub(crate) use effect::{Effect, KeyChange, effects};
pub(crate) use folder::Folder;
pub(crate) use journal::{Journal, Lsn};
pub(crate) use maintenance::Upkeep;
pub(crate) use manifest::{Manifest, StoredDb};
pub(crate) use memory::MemoryShares;
pub(crate) use migration::{migrate, needs_migration};
pub(crate) use page_log::PageLog;
pub(crate) use page_owners::{Holding, PageOwners};
pub(crate) use record::{Loaded, Record};
#[cfg(feature = "server")]
pub(crate) use records::OPEN_FILES;
pub(crate) use records::{Records, Volume};
pub(crate) use reserve::RESERVE_BYTES;
pub(crate) use tail::{Bookmark, Tail};
pub(crate) use writer::Applied;
