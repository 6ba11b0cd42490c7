//! The table form of a hash.

use crate::{
    base::{
        Millis,
        codec::{Corrupt, Reader, Write},
    },
    value::{Blob, order::Order, table::Table},
};

#[derive(Clone, Default)]
pub(super) struct Large {
    pub(super) table: Table,
    /// Once a field has had one.
    pub(super) deadlines: Option<Box<Order<Millis>>>,
    /// The first of those, which every access to the key asks for.
    pub(super) soonest: Option<Millis>,
}

impl Large {
    #[inline]
    pub(super) fn heap_bytes(&self) -> usize {
        let order = self.deadlines.as_deref();
        size_of::<Self>()
            + self.table.heap_bytes()
            + order.map_or(0, |order| size_of_val(order) + order.tree.heap_bytes())
    }

    /// The field with the soonest deadline, of a hash that has one.
    pub(super) fn soonest_name(&self) -> Blob {
        Blob::concat(&[self.deadlines.as_ref().map_or(&[], |order| order.at(0).0)])
    }

    /// Writes a value, keeping any deadline. Gives that deadline if the field was there.
    #[inline]
    pub(super) fn set_value(&mut self, name: &[u8], value: &[u8]) -> Option<Option<Millis>> {
        self.table.edit(name, |row| {
            let deadline = row.get().map(|record| record.word);
            row.set(deadline.flatten(), value);
            deadline
        })
    }

    pub(super) fn set_deadline(&mut self, name: &[u8], deadline: Option<Millis>) {
        let Self { table, deadlines, soonest } = self;
        table.edit(name, |row| {
            let Some(old) = row.get().filter(|old| old.word != deadline) else { return };
            let value = Blob::concat(&[old.value]);
            reorder(deadlines.get_or_insert_default(), soonest, name, [old.word, deadline]);
            row.set(deadline, &value);
        });
    }

    pub(super) fn remove(&mut self, name: &[u8]) -> bool {
        let Self { table, deadlines, soonest } = self;
        table.edit(name, |row| {
            if let (Some(order), old @ Some(_)) = (deadlines, row.get().and_then(|old| old.word)) {
                reorder(order, soonest, name, [old, None]);
            }
            row.remove()
        })
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        self.table.encode(out);
        if let Some(order) = &self.deadlines {
            out.varint(self.soonest.unwrap_or(0));
            order.tree.encode(out);
        }
    }

    pub(super) fn decode(input: &mut Reader<'_>, has_deadlines: bool) -> Result<Self, Corrupt> {
        let mut large = Self { table: Table::decode(input)?, deadlines: None, soonest: None };
        if has_deadlines {
            large.soonest = Some(input.varint()?).filter(|&soonest| soonest != 0);
            let order = large.deadlines.insert(Box::new(Order::decode(input)?));
            if large.soonest.is_some() != (order.tree.len() > 0) {
                return Err(Corrupt("a hash's deadlines contradict each other"));
            }
        }
        Ok(large)
    }
}

fn reorder(
    order: &mut Order<Millis>,
    soonest: &mut Option<Millis>,
    name: &[u8],
    [old, new]: [Option<Millis>; 2],
) {
    // It is worked out first, since that may fault.
    let others = match old {
        Some(_) if old == *soonest && order.at(0).0 == name => {
            (order.tree.len() > 1).then(|| order.at(1).1)
        }
        _ => *soonest,
    };
    order.shift(name, old, new);
    *soonest = others.into_iter().chain(new).min();
}
