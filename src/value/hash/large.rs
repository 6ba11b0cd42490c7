//! The table form of a hash.

use std::collections::BTreeSet;

use super::Field;
use crate::{
    base::Millis,
    value::{
        Element,
        table::{Blob, Keyed, Table},
    },
};

/// What a deadline costs in a B-tree whose nodes are two thirds full.
const INDEXED_DEADLINE_BYTES: usize = 28;

#[derive(Clone, Default)]
pub(super) struct Large {
    pub(super) table: Table<Record>,
    /// Each deadline, with the index of its field.
    deadlines: BTreeSet<(Millis, usize)>,
    /// The first of `deadlines`, which every access to the key asks for.
    soonest: Option<(Millis, usize)>,
}

impl Large {
    #[inline]
    pub(super) fn heap_bytes(&self) -> usize {
        size_of::<Self>() + self.table.heap_bytes() + self.deadlines.len() * INDEXED_DEADLINE_BYTES
    }

    #[inline]
    pub(super) fn soonest(&self) -> Option<(Millis, usize)> {
        self.soonest
    }

    /// Writes a value, keeping any deadline. Gives that deadline if the field was there.
    #[inline]
    pub(super) fn set_value(&mut self, name: &[u8], value: &[u8]) -> Option<Option<Millis>> {
        match self.table.find(name) {
            Ok(index) => Some(self.table.edit(index, |record| record.set_value(value))),
            Err(vacancy) => {
                self.table.insert(vacancy, Record::new(name, value, None));
                None
            }
        }
    }

    pub(super) fn set_deadline(&mut self, name: &[u8], deadline: Option<Millis>) {
        let Ok(index) = self.table.find(name) else { return };
        let old = self.table.edit(index, |record| {
            let (_, old, value) = record.parts();
            *record = Record::new(name, value, deadline);
            old
        });
        self.reindex(old.map(|old| (old, index)), deadline.map(|new| (new, index)));
    }

    pub(super) fn remove(&mut self, index: usize) {
        let removed = self.table.swap_remove(index);
        if self.deadlines.is_empty() {
            return;
        }
        self.reindex(removed.parts().1.map(|deadline| (deadline, index)), None);
        let last = self.table.len();
        if index < last
            && let Some(moved) = self.table[index].parts().1
        {
            self.reindex(Some((moved, last)), Some((moved, index)));
        }
    }

    fn reindex(&mut self, old: Option<(Millis, usize)>, new: Option<(Millis, usize)>) {
        if let Some(old) = old {
            self.deadlines.remove(&old);
        }
        self.deadlines.extend(new);
        self.soonest = self.deadlines.first().copied();
    }
}

const HAS_DEADLINE: u8 = 0x80;
const LONG_NAME: u8 = 0x7f;

/// A byte with `HAS_DEADLINE` and the name's length (`LONG_NAME`: the length follows in a word),
/// then the name, any deadline, and the value.
#[derive(Clone)]
pub(super) struct Record(Blob);

impl Record {
    #[inline]
    fn new(name: &[u8], value: &[u8], deadline: Option<Millis>) -> Self {
        let short_length = name.len().min(LONG_NAME.into()) as u8;
        let head = [short_length | if deadline.is_some() { HAS_DEADLINE } else { 0 }];
        let long_length = &name.len().to_le_bytes()[..];
        let long_length = if short_length == LONG_NAME { long_length } else { &[] };
        let deadline = deadline.map(Millis::to_le_bytes);
        Self(Blob::concat(&[&head, long_length, name, deadline.as_slice().as_flattened(), value]))
    }

    #[inline]
    fn parts(&self) -> (&[u8], Option<Millis>, &[u8]) {
        let (head, rest) = (self.0[0], &self.0[1..]);
        let (name, rest) = match (head & LONG_NAME, rest.split_first_chunk()) {
            (LONG_NAME, Some((length, rest))) => rest.split_at(usize::from_le_bytes(*length)),
            (length, _) => rest.split_at(length.into()),
        };
        match rest.split_first_chunk().filter(|_| head & HAS_DEADLINE != 0) {
            Some((deadline, value)) => (name, Some(Millis::from_le_bytes(*deadline)), value),
            None => (name, None, rest),
        }
    }

    #[inline]
    pub(super) fn field(&self) -> Field<'_> {
        let (name, deadline, value) = self.parts();
        Field { name: Element::Bytes(name), value: Element::Bytes(value), deadline }
    }

    #[inline]
    fn set_value(&mut self, value: &[u8]) -> Option<Millis> {
        let (name, deadline, old) = self.parts();
        if old.len() == value.len() {
            let start = self.0.len() - value.len();
            self.0[start..].copy_from_slice(value);
        } else {
            *self = Self::new(name, value, deadline);
        }
        deadline
    }
}

impl Keyed for Record {
    #[inline]
    fn key(&self) -> &[u8] {
        self.parts().0
    }

    #[inline]
    fn heap_bytes(&self) -> usize {
        self.0.heap_bytes()
    }
}
