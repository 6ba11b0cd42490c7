//! `ACL LOG`: recent refusals, with like ones counted together.

use std::collections::VecDeque;

use crate::{base::Millis, resp::Reply};

/// A refusal joins an entry like it that is this recent, and among this many of the newest.
const JOIN_WITHIN_MS: Millis = 60_000;
const JOIN_AMONG: usize = 10;

/// Anyone can cause an entry, with a name of any length.
const MAX_NAME_BYTES: usize = 512;

#[derive(PartialEq)]
pub(crate) struct Refusal {
    pub(crate) reason: &'static str,
    pub(crate) context: &'static str,
    pub(crate) object: Vec<u8>,
    pub(crate) user: Vec<u8>,
}

struct Entry {
    id: usize,
    refusal: Refusal,
    count: usize,
    client: String,
    created: Millis,
    updated: Millis,
}

#[derive(Default)]
pub(crate) struct Log {
    /// The newest first.
    entries: VecDeque<Entry>,
    next_id: usize,
}

impl Log {
    pub(crate) fn add(&mut self, mut refusal: Refusal, client: String, now: Millis, limit: usize) {
        for name in [&mut refusal.object, &mut refusal.user] {
            name.truncate(MAX_NAME_BYTES);
            name.shrink_to_fit();
        }
        let alike = self.entries.iter().take(JOIN_AMONG).position(|entry| {
            entry.refusal == refusal && now.abs_diff(entry.updated) <= JOIN_WITHIN_MS
        });
        let entry = match alike.and_then(|at| self.entries.remove(at)) {
            Some(entry) => Entry { count: entry.count + 1, client, updated: now, ..entry },
            None => {
                self.next_id += 1;
                Entry {
                    id: self.next_id - 1,
                    refusal,
                    count: 1,
                    client,
                    created: now,
                    updated: now,
                }
            }
        };
        self.entries.push_front(entry);
        self.entries.truncate(limit);
    }

    pub(crate) fn clear(&mut self) {
        self.entries.clear();
    }

    pub(crate) fn write(&self, count: usize, now: Millis, reply: &mut Reply) {
        reply.array(count.min(self.entries.len()));
        for entry in self.entries.iter().take(count) {
            reply.map(10);
            reply.field("count").count(entry.count);
            reply.field("reason").bulk(entry.refusal.reason);
            reply.field("context").bulk(entry.refusal.context);
            reply.field("object").bulk(&entry.refusal.object);
            reply.field("username").bulk(&entry.refusal.user);
            reply.field("age-seconds").double(now.saturating_sub(entry.updated) as f64 / 1000.0);
            reply.field("client-info").bulk(&entry.client);
            reply.field("entry-id").count(entry.id);
            reply.field("timestamp-created").int(entry.created as i64);
            reply.field("timestamp-last-updated").int(entry.updated as i64);
        }
    }
}
