//! `SLOWLOG`: the latest commands that took long.

use std::collections::VecDeque;

use crate::{
    command::{Args, Arity::*, Client, Command, Outcome, Session, admin::SCRIPTABLE_ADMIN, help},
    config::Config,
    engine::Tx,
    resp::Reply,
};

#[rustfmt::skip]
pub(in crate::command) const ROW: Command = Command::container("slowlog", &[
    Command::session("get", AtLeast(2), get).flags(SCRIPTABLE_ADMIN)
        .docs("2.2.12", "O(N)", "[count]", "Shows the newest entries: 10 by default, all for -1."),
    Command::session("len", Exactly(2), len).flags(SCRIPTABLE_ADMIN)
        .docs("2.2.12", "O(1)", "", "Counts the entries."),
    Command::session("reset", Exactly(2), reset).flags(SCRIPTABLE_ADMIN)
        .docs("2.2.12", "O(N)", "", "Removes all entries."),
    help::ROW,
]).docs("2.2.12", "", "", "Shows commands that took long.");

pub(super) struct Entry {
    unix_seconds: u64,
    micros: u64,
    words: Vec<Vec<u8>>,
    address: String,
    client_name: String,
}

impl Entry {
    pub(super) fn new(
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
pub(super) struct SlowLog {
    /// The newest first.
    entries: VecDeque<Entry>,
    ever_added: usize,
}

impl SlowLog {
    pub(super) fn add(&mut self, entry: Entry, limit: usize) {
        self.ever_added += 1;
        self.entries.push_front(entry);
        self.entries.truncate(limit);
    }
}

fn get(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let count = match args.len() {
        0 => 10,
        1 => args.int_in(-1.., "count should be greater than or equal to -1")?,
        _ => return Err(args.unknown_subcommand()),
    };
    let log = session.shared.observed.slowlog.lock();
    let entries = log.entries.iter().take(count.try_into().unwrap_or(usize::MAX));
    reply.array(entries.len());
    for (entry, id) in entries.zip((0..log.ever_added).rev()) {
        reply.array(6);
        reply.count(id);
        reply.int(entry.unix_seconds as i64);
        reply.int(entry.micros as i64);
        reply.bulks(&entry.words);
        reply.bulk(&entry.address);
        reply.bulk(&entry.client_name);
    }
    Ok(())
}

fn len(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.count(session.shared.observed.slowlog.lock().entries.len());
    Ok(())
}

fn reset(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    session.shared.observed.slowlog.lock().entries.clear();
    reply.ok();
    Ok(())
}
