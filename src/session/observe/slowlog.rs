//! The latest commands that took long.

use std::collections::VecDeque;

use crate::{config::Config, session::Client};

pub(crate) struct Entry {
    pub(crate) unix_seconds: u64,
    pub(crate) micros: u64,
    pub(crate) words: Vec<Vec<u8>>,
    pub(crate) address: String,
    pub(crate) client_name: String,
}

impl Entry {
    pub(crate) fn new(
        client: &Client,
        all: &[&[u8]],
        unix_seconds: u64,
        micros: u64,
        config: &Config,
    ) -> Self {
        let (max_words, max_bytes) =
            (config.slowlog_entry_max_argc, config.slowlog_entry_max_string_len as usize);
        let shorten = |word: &&[u8]| match word.split_at_checked(max_bytes) {
            Some((start, rest @ [_, ..])) => {
                [start, format!("... ({} more bytes)", rest.len()).as_bytes()].concat()
            }
            _ => word.to_vec(),
        };
        let kept = if all.len() > max_words { max_words - 1 } else { all.len() };
        let mut words: Vec<_> = all[..kept].iter().map(shorten).collect();
        if kept < all.len() {
            words.push(format!("... ({} more arguments)", all.len() - kept).into());
        }
        let client_name = client.state.lock().name.clone();
        Self { unix_seconds, micros, words, address: client.peer.address.clone(), client_name }
    }
}

#[derive(Default)]
pub(crate) struct SlowLog {
    /// The newest first.
    pub(crate) entries: VecDeque<Entry>,
    pub(crate) ever_added: usize,
}

impl SlowLog {
    pub(crate) fn add(&mut self, entry: Entry, limit: usize) {
        self.ever_added += 1;
        self.entries.push_front(entry);
        self.entries.truncate(limit);
    }
}
