//! Prefetches the pages that a pipeline's commands will reach in large collections. It takes each
//! step for all commands before the next, so that their cache misses overlap.

use super::{
    Value,
    order::Order,
    paging::{Batch, Page, Rank, Tree},
    table::Table,
};

/// What a command wants of its collection.
#[derive(Clone, Copy)]
pub(crate) struct Aim<'a> {
    pub(crate) member: &'a [u8],
    /// It goes on to the order of a sorted set, or adds to the end of a stream.
    pub(crate) goes_further: bool,
}

/// For values whose own [`prefetch`](super::Object::prefetch) asked for it.
pub(crate) fn prefetch_pages(wanted: &[(&Value, Aim<'_>)]) {
    let (mut tables, mut orders, mut streams) = (Batch::new(), Batch::new(), Batch::new());
    for &(value, Aim { member, goes_further }) in wanted {
        let (table, order) = match value {
            Value::Hash(hash) => (hash.table(), None),
            Value::Set(set) => (set.table(), None),
            Value::SortedSet(set) => (set.table(), set.order().filter(|_| goes_further)),
            Value::Stream(stream) => {
                let tree = &stream.entries().tree;
                streams.push((tree, Rank(if goes_further { tree.len() } else { 0 })));
                continue;
            }
            _ => continue,
        };
        if let Some(table) = table {
            tables.push((table, member));
            orders.push(order);
        }
    }
    Tree::resident_pages(&mut streams).iter().for_each(|(_, block)| block.prefetch());
    let records = Table::prefetch_all(&tables);
    let scored = records.into_iter().filter_map(|(at, page, index)| {
        let (order, record) = (orders[at]?, page.record(index));
        Some((order, f64::from_bits(record.word?), record.name))
    });
    Order::prefetch_all(&scored.collect::<Batch<_>>());
}
