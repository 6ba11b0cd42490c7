//! Redis's file formats: RDB files, `DUMP` payloads and append-only files.
//!
//! They are the way in and out, and never our own storage. All input is treated as hostile.

mod aof;
mod backups;
mod claim;
mod commands;
mod decode;
mod encode;
mod error;
pub(crate) mod export;
mod feature;
mod format;
#[cfg(any(feature = "fuzzing", all(test, feature = "default")))]
pub(crate) mod fuzzing;
mod image;
mod import;
mod input;
mod json;
pub(crate) mod libraries;
mod load;
mod output;
mod packed;
mod payload;
mod reader;
mod remains;
mod stream;
mod template;
mod writer;

pub(crate) use backups::Backups;
pub(crate) use claim::{Claim, store_for, stores_in};
pub(crate) use commands::{Executor, Replayer};
pub(crate) use encode::is_ours_alone;
pub(crate) use error::ReadError;
pub(crate) use feature::Feature;
pub(crate) use format::Dialect;
pub(crate) use image::{Image, LIBRARIES_KEY, Scope};
pub(crate) use import::Import;
pub(crate) use load::{Expired, STREAM_DB, check, load, load_slots};
pub(crate) use payload::{dump, dump_libraries, restore, restore_libraries};
use reader::{FileReader, Item};
use writer::{FileWriter, encode_key};
