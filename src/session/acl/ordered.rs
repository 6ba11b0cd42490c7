//! A map that lists its entries in the order of their arrival, and still removes one quickly.

use std::collections::BTreeMap;

#[derive(Clone, Default)]
pub(super) struct Ordered<V> {
    entries: BTreeMap<Vec<u8>, (u64, V)>,
    arrivals: u64,
}

impl<V> Ordered<V> {
    /// A key that is there stays as it is.
    pub(super) fn add(&mut self, key: Vec<u8>, value: V) {
        self.arrivals += 1;
        self.entries.entry(key).or_insert((self.arrivals, value));
    }

    pub(super) fn remove(&mut self, key: &[u8]) -> Option<V> {
        self.entries.remove(key).map(|(_, value)| value)
    }

    pub(super) fn remove_starting_with(&mut self, prefix: &[u8]) {
        let later = self.entries.range(prefix.to_vec()..).map(|(key, _)| key);
        let keys: Vec<_> = later.take_while(|key| key.starts_with(prefix)).cloned().collect();
        keys.iter().for_each(|key| _ = self.entries.remove(key));
    }

    /// In no particular order.
    pub(super) fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.entries.keys().map(Vec::as_slice)
    }

    pub(super) fn in_order(&self) -> impl ExactSizeIterator<Item = (&[u8], &V)> {
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_unstable_by_key(|(_, (arrival, _))| arrival);
        entries.into_iter().map(|(key, (_, value))| (&key[..], value))
    }
}
