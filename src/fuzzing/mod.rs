//! The bodies of the targets in `fuzz/`, which need the crate's insides. Each panics on a fault.

mod journal;
mod resp;

pub use journal::journal_recovery;
pub use resp::resp_parser;
