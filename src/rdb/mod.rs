//! Redis's file formats: RDB files, `DUMP` payloads and append-only files.
//!
//! They are the way in and out, and never our own storage. All input is treated as hostile.

mod error;
mod format;
mod input;
mod output;
mod packed;
mod payload;

pub(crate) use payload::{PayloadError, dump_libraries, restore_libraries};
