//! Everything on disk: the journal, the manifest, sled and the files of long values. `DESIGN.md`
//! gives the formats and the crash argument.
//!
//! Any thread may append to the journal and read records. Only one changes records.

mod blob;
mod compaction;
mod effect;
mod folder;
#[cfg(any(feature = "fuzzing", all(test, feature = "default")))]
pub(crate) mod fuzzing;
mod journal;
mod layer;
mod manifest;
mod partition;
mod reclaim;
mod record;
mod records;
mod recovery;
mod reserve;
mod segment;
#[cfg(test)]
mod tests;
mod tree;
mod value_index;
mod value_log;
mod values;
mod writer;

pub(crate) use effect::{Effect, KeyChange, effects};
pub(crate) use folder::Folder;
pub(crate) use journal::{Journal, Lsn};
pub(crate) use manifest::{Manifest, StoredDb};
pub(crate) use record::{Batch, Loaded, Record};
pub(crate) use records::{PartitionId, Records, Volume};
pub(crate) use reserve::RESERVE_BYTES;
pub(crate) use tree::MIN_CACHED_BYTES;
#[cfg(feature = "server")]
pub(crate) use value_log::kept_files;
pub(crate) use writer::Applied;
