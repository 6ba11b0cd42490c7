//! The changes that can be made to a consumer group, each recorded as Redis replicates it.

use super::{Entries, Entry, Group, Pending, StreamId, history::History, replay::Op};
use crate::{
    base::Millis,
    value::{
        Operand::{Bytes, Int},
        Patch,
    },
};

/// A group that is being changed, beside the entries it reads.
pub(crate) struct GroupEdit<'a, 'p> {
    pub(crate) entries: &'a Entries,
    pub(super) history: &'a History,
    pub(super) name: &'a [u8],
    pub(super) group: &'a mut Group,
    pub(super) patch: &'a mut Patch<'p>,
}

/// When an entry was last delivered, and how often in all.
#[derive(Clone, Copy)]
pub(crate) struct Delivery {
    pub(crate) at: Millis,
    pub(crate) count: u64,
}

impl Delivery {
    /// The delivery that follows `count` earlier ones. Counts stop at the greatest Redis can hold.
    pub(crate) fn after(count: u64, at: Millis) -> Self {
        Self { at, count: count.saturating_add(1).min(i64::MAX as u64) }
    }
}

impl<'a> GroupEdit<'a, '_> {
    pub(crate) fn group(&self) -> &Group {
        self.group
    }

    pub(crate) fn set_position(&mut self, last_delivered: StreamId, entries_read: Option<u64>) {
        (self.group.last_delivered, self.group.entries_read) = (last_delivered, entries_read);
        self.record_position(Op::SetPosition);
    }

    pub(super) fn record_position(&mut self, op: Op) {
        let id = self.group.last_delivered.text();
        let read = Int(self.group.entries_read.map_or(-1, |read| read as i64));
        self.patch.record(op as u8, [Bytes(self.name), Bytes(&id), Bytes(b"ENTRIESREAD"), read]);
    }

    /// Notes that `consumer` asked for entries at `now`. Returns whether it is new.
    pub(crate) fn see(&mut self, consumer: &[u8], now: Millis) -> bool {
        let (state, is_new) = self.group.enrol(consumer);
        if is_new {
            self.patch.record(Op::CreateConsumer as u8, [Bytes(self.name), Bytes(consumer)]);
        }
        if std::mem::replace(&mut state.seen_at, now) != now {
            // Redis has no command for the time alone. Claiming 0-0, which is no entry, does it.
            self.record_claim(Op::See, consumer, StreamId::ZERO, Delivery { at: now, count: 0 });
        }
        is_new
    }

    /// For building a stream, after [`Self::assign`]: this is not recorded.
    pub(crate) fn restore_consumer(&mut self, name: &[u8], seen: Millis, active: Option<Millis>) {
        let (consumer, _) = self.group.enrol(name);
        (consumer.seen_at, consumer.active_at) = (seen, active);
    }

    /// Returns how many pending entries went with it, if it existed.
    pub(crate) fn remove_consumer(&mut self, consumer: &[u8]) -> Option<usize> {
        let pending = self.group.remove_consumer(consumer)?;
        self.patch.record(Op::DeleteConsumer as u8, [Bytes(self.name), Bytes(consumer)]);
        Some(pending)
    }

    /// Makes `id` pending for `consumer`, which counts as active at the time it was last seen.
    pub(crate) fn assign(&mut self, consumer: &[u8], id: StreamId, delivery: Delivery) {
        let (state, _) = self.group.enrol(consumer);
        state.active_at = Some(state.seen_at);
        self.group.set_pending(id, Some(consumer), delivery.at, delivery.count);
        self.record_claim(Op::Assign, consumer, id, delivery);
    }

    /// Notes that `consumer` read one of its own pending entries again.
    pub(crate) fn redeliver(&mut self, consumer: &[u8], id: StreamId, delivery: Delivery) {
        self.group.set_pending(id, Some(consumer), delivery.at, delivery.count);
        self.record_claim(Op::Redeliver, consumer, id, delivery);
    }

    fn record_claim(&mut self, op: Op, consumer: &[u8], id: StreamId, delivery: Delivery) {
        let (id, at, count) = (id.text(), Int(delivery.at as i64), Int(delivery.count as i64));
        let who = [Bytes(self.name), Bytes(consumer), Int(0), Bytes(&id)];
        let how =
            [Bytes(b"TIME"), at, Bytes(b"RETRYCOUNT"), count, Bytes(b"FORCE"), Bytes(b"JUSTID")];
        self.patch.record(op as u8, who.into_iter().chain(how));
    }

    /// Leaves `id` pending without an owner, first in line after those released before it.
    pub(crate) fn release(&mut self, id: StreamId, deliveries: u64) {
        self.group.set_pending(id, None, 0, deliveries);
        let (id, count) = (id.text(), Int(deliveries as i64));
        let which = [Bytes(self.name), Bytes(b"FAIL"), Bytes(b"IDS"), Int(1), Bytes(&id)];
        let how = [Bytes(b"RETRYCOUNT"), count, Bytes(b"FORCE")];
        self.patch.record(Op::Release as u8, which.into_iter().chain(how));
    }

    pub(crate) fn acknowledge(&mut self, id: StreamId) -> bool {
        let was_pending = self.group.remove_pending(id);
        if was_pending {
            self.patch.record(Op::Acknowledge as u8, [Bytes(self.name), Bytes(&id.text())]);
        }
        was_pending
    }

    /// Released entries first, then the others from the longest idle on.
    pub(crate) fn longest_idle_first(&mut self) -> impl Iterator<Item = (StreamId, &Pending)> {
        self.group.longest_idle_first()
    }

    /// Brings the next `limit` entries into memory, so that delivering them does not fault.
    pub(crate) fn fetch_new(&self, limit: usize) {
        if let Some(start) = self.group.last_delivered.next()
            && !self.entries.tree.is_whole()
        {
            self.entries.since(start).take(limit).for_each(drop);
        }
    }

    /// Shows `deliver` up to `limit` entries that the group has not read, and moves past them.
    /// They become pending for `consumer`, if there is one. Returns how many there were.
    pub(crate) fn read_new(
        &mut self,
        consumer: Option<&[u8]>,
        now: Millis,
        limit: usize,
        mut deliver: impl FnMut(Entry<'a>),
    ) -> usize {
        let Some(start) = self.group.last_delivered.next() else { return 0 };
        let (entries, mut read) = (self.entries, 0);
        let first = entries.first_id().unwrap_or_default();
        self.fetch_new(limit);
        for entry in entries.since(start).take(limit) {
            let group = &mut *self.group;
            let skips_nothing = group.last_delivered >= first
                && !self.history.has_gap_from(group.last_delivered, entries);
            group.entries_read = match group.entries_read {
                Some(read) if skips_nothing => Some(read + 1),
                _ => self.history.entries_up_to(entry.id, entries),
            };
            group.last_delivered = entry.id;
            if let Some(consumer) = consumer {
                self.assign(consumer, entry.id, Delivery { at: now, count: 1 });
            }
            deliver(entry);
            read += 1;
        }
        if read > 0 {
            self.record_position(Op::SetPosition);
        }
        read
    }
}
