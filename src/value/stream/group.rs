//! A consumer group's state: how far it has read, and who owes an acknowledgement for what.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::StreamId;
use crate::base::{
    Millis,
    codec::{Corrupt, Reader, Write},
};

/// One pending entry's share of the group's and its owner's trees, which are about half full.
const BYTES_PER_PENDING: usize = 2 * (size_of::<(StreamId, Pending)>() + size_of::<StreamId>());
const BYTES_PER_QUEUED: usize = 2 * size_of::<QueuePlace>();
/// A consumer's share of the tree, and the first node of its own.
const BYTES_PER_CONSUMER: usize = 320;
/// The first nodes of a group's trees.
const BYTES_PER_GROUP: usize = 1024;

#[derive(Clone, Default)]
pub(crate) struct Group {
    pub(crate) last_delivered: StreamId,
    /// How many of all entries ever added come up to `last_delivered`, when that is known.
    pub(crate) entries_read: Option<u64>,
    pending: BTreeMap<StreamId, Pending>,
    consumers: BTreeMap<Arc<[u8]>, Consumer>,
    /// Pending entries, longest idle first. Only `XREADGROUP CLAIM` needs it, and builds it.
    queue: Option<BTreeSet<QueuePlace>>,
    turns: u64,
    released: usize,
    name_bytes: usize,
}

#[derive(Clone)]
pub(crate) struct Consumer {
    /// When it last asked for entries.
    pub(crate) seen_at: Millis,
    /// When it last got any.
    pub(crate) active_at: Option<Millis>,
    pub(crate) pending: BTreeSet<StreamId>,
}

/// An entry that was delivered and not yet acknowledged.
#[derive(Clone)]
pub(crate) struct Pending {
    /// `None` once it has been released with `XNACK`.
    pub(crate) owner: Option<Arc<[u8]>>,
    pub(crate) delivered_at: Millis,
    pub(crate) deliveries: u64,
    /// Orders the entries that were released, or delivered in the same millisecond.
    turn: u64,
}

/// Whether it has an owner, when it was delivered, its turn and its id.
type QueuePlace = (bool, Millis, u64, StreamId);

impl Pending {
    /// A released entry has been idle for as long as anyone asks.
    pub(crate) fn is_idle_for(&self, millis: u64, now: Millis) -> bool {
        self.owner.is_none() || now.saturating_sub(self.delivered_at) >= millis
    }

    fn place(&self, id: StreamId) -> QueuePlace {
        (self.owner.is_some(), self.delivered_at, self.turn, id)
    }
}

impl Group {
    pub(crate) fn pending(&self) -> &BTreeMap<StreamId, Pending> {
        &self.pending
    }

    pub(crate) fn consumers(&self) -> &BTreeMap<Arc<[u8]>, Consumer> {
        &self.consumers
    }

    pub(crate) fn released_count(&self) -> usize {
        self.released
    }

    /// The ids without an owner, in the order of their release.
    pub(crate) fn released(&self) -> Vec<StreamId> {
        let mut places: Vec<_> = self.places().filter(|(owned, ..)| !owned).collect();
        places.sort_unstable();
        places.into_iter().map(|(.., id)| id).collect()
    }

    /// Whether the group has yet to read or to acknowledge `id`.
    pub(crate) fn needs(&self, id: StreamId) -> bool {
        id > self.last_delivered || self.pending.contains_key(&id)
    }

    fn places(&self) -> impl Iterator<Item = QueuePlace> {
        self.pending.iter().map(|(id, pending)| pending.place(*id))
    }

    pub(super) fn longest_idle_first(&mut self) -> impl Iterator<Item = (StreamId, &Pending)> {
        if self.queue.is_none() {
            self.queue = Some(self.places().collect());
        }
        self.queue.iter().flatten().map(|(.., id)| (*id, &self.pending[id]))
    }

    /// The consumer of that name, and whether it had to be made.
    pub(super) fn enrol(&mut self, name: &[u8]) -> (&mut Consumer, bool) {
        let is_new = !self.consumers.contains_key(name);
        if is_new {
            self.name_bytes += name.len();
            let consumer = Consumer { seen_at: 0, active_at: None, pending: BTreeSet::new() };
            self.consumers.insert(name.into(), consumer);
        }
        (self.consumers.get_mut(name).expect("the consumer was just enrolled"), is_new)
    }

    /// Returns how many pending entries went with it.
    pub(super) fn remove_consumer(&mut self, name: &[u8]) -> Option<usize> {
        let consumer = self.consumers.remove(name)?;
        self.name_bytes -= name.len();
        for id in &consumer.pending {
            self.remove_pending(*id);
        }
        Some(consumer.pending.len())
    }

    /// Makes `id` pending, under `owner` if that is an enrolled consumer and otherwise released.
    pub(super) fn set_pending(
        &mut self,
        id: StreamId,
        owner: Option<&[u8]>,
        delivered_at: Millis,
        deliveries: u64,
    ) {
        self.turns += 1;
        let owner = owner.and_then(|name| Some(self.consumers.get_key_value(name)?.0.clone()));
        self.put_pending(id, Pending { owner, delivered_at, deliveries, turn: self.turns });
    }

    fn put_pending(&mut self, id: StreamId, pending: Pending) {
        self.remove_pending(id);
        match pending.owner.as_ref().and_then(|name| self.consumers.get_mut(name)) {
            Some(consumer) => _ = consumer.pending.insert(id),
            None => self.released += 1,
        }
        if let Some(queue) = &mut self.queue {
            queue.insert(pending.place(id));
        }
        self.pending.insert(id, pending);
    }

    pub(super) fn remove_pending(&mut self, id: StreamId) -> bool {
        let Some(pending) = self.pending.remove(&id) else { return false };
        if let Some(queue) = &mut self.queue {
            queue.remove(&pending.place(id));
        }
        match pending.owner {
            Some(name) => _ = self.consumers.get_mut(&name).map(|owner| owner.pending.remove(&id)),
            None => self.released -= 1,
        }
        true
    }

    pub(super) fn heap_bytes(&self) -> usize {
        BYTES_PER_GROUP
            + self.pending.len() * BYTES_PER_PENDING
            + self.queue.as_ref().map_or(0, |queue| queue.len() * BYTES_PER_QUEUED)
            + self.consumers.len() * BYTES_PER_CONSUMER
            + self.name_bytes
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        let encode_pending = |out: &mut Vec<u8>, id: &StreamId| {
            let pending = &self.pending[id];
            id.encode(out);
            out.varint(pending.delivered_at);
            out.varint(pending.deliveries);
            out.varint(pending.turn);
        };
        self.last_delivered.encode(out);
        out.signed(self.entries_read.map_or(-1, |read| read as i64));
        out.varint(self.turns);
        out.varint(self.consumers.len() as u64);
        for (name, consumer) in &self.consumers {
            out.counted(name);
            out.varint(consumer.seen_at);
            out.signed(consumer.active_at.map_or(-1, |at| at as i64));
            out.varint(consumer.pending.len() as u64);
            consumer.pending.iter().for_each(|id| encode_pending(out, id));
        }
        out.varint(self.released as u64);
        self.released().iter().for_each(|id| encode_pending(out, id));
    }

    pub(super) fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        let mut group = Self {
            last_delivered: StreamId::decode(input)?,
            entries_read: input.signed()?.try_into().ok(),
            turns: input.varint()?,
            ..Self::default()
        };
        for _ in 0..input.count()? {
            let name = input.counted()?;
            let (consumer, _) = group.enrol(name);
            consumer.seen_at = input.varint()?;
            consumer.active_at = input.signed()?.try_into().ok();
            group.decode_pending(input, Some(name.into()))?;
        }
        group.decode_pending(input, None)?;
        Ok(group)
    }

    fn decode_pending(
        &mut self,
        input: &mut Reader<'_>,
        owner: Option<Arc<[u8]>>,
    ) -> Result<(), Corrupt> {
        for _ in 0..input.count()? {
            let id = StreamId::decode(input)?;
            let (delivered_at, deliveries) = (input.varint()?, input.varint()?);
            let turn = input.varint()?;
            self.put_pending(id, Pending { owner: owner.clone(), delivered_at, deliveries, turn });
        }
        Ok(())
    }
}
