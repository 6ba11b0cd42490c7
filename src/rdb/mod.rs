//! Redis's file formats: RDB files, `DUMP` payloads and append-only files.
//!
//! They are the way in and out, and never our own storage. All input is treated as hostile.

mod aof;
mod backups;
mod commands;
mod decode;
mod encode;
mod error;
mod format;
#[cfg(any(feature = "fuzzing", all(test, feature = "default")))]
pub(crate) mod fuzzing;
mod image;
mod import;
mod input;
mod load;
mod output;
mod packed;
mod payload;
mod reader;
mod stream;
mod writer;

use std::{fs::File, io, path::Path};

pub(crate) use backups::Backups;
pub(crate) use commands::{Executor, Replayer};
pub(crate) use encode::is_ours_alone;
pub(crate) use error::ReadError;
pub(crate) use format::Dialect;
pub(crate) use image::{Image, LIBRARIES_KEY, Scope};
pub(crate) use import::Import;
pub(crate) use load::{Expired, STREAM_DB, check, load};
pub(crate) use payload::{dump, dump_libraries, restore, restore_libraries};
use reader::{FileReader, Item};
use writer::{FileWriter, encode_key};

/// Makes it last that a file was made, renamed or deleted.
pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
