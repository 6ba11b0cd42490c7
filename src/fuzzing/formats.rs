//! The targets whose formats are private to their folders, where a `fuzzing.rs` reaches them.

use fastrand::Rng;

use super::{
    Target,
    commands::sample_effects,
    model::{Model, check_value, encoded},
    noise,
};
use crate::{
    keyspace::Entry,
    rdb,
    source::{mysql, postgres},
    store,
    value::Value,
};

/// An RDB file, or else the body of a `RESTORE` payload, is refused, or gives values that survive
/// the store and being dumped again.
pub const RDB: Target = Target {
    check: |data| rdb::fuzzing::read(data, check_value),
    generate: |random| {
        let entries = sample_entries(random);
        rdb::fuzzing::generate(random, &entries)
    },
};

/// By its first byte, a page or the effects of a journal. Each is refused, or gives values that can
/// be stored again.
pub const PAGES: Target = Target { check: check_stored, generate: stored };

/// A message is refused, or says exactly what its bytes do, and is refused when cut any shorter.
pub const PGOUTPUT: Target =
    Target { check: postgres::fuzzing::check, generate: postgres::fuzzing::generate };

/// Whatever the types of the column and of its reader, each row of a followed table is reported at
/// its commit and not before, as its id or as a reset.
pub const BINLOG: Target = Target { check: mysql::fuzzing::check, generate: noise };

fn sample_entries(random: &mut Rng) -> Vec<Entry> {
    let mut model = Model::default();
    model.apply(&sample_effects(random)).unwrap();
    model.entries().collect()
}

fn stored(random: &mut Rng) -> Vec<u8> {
    if random.bool() {
        return [vec![1], sample_effects(random)].concat();
    }
    let entries = sample_entries(random);
    [vec![0], store::fuzzing::page_of(random, &entries)].concat()
}

fn check_stored(data: &[u8]) {
    let mut model = Model::default();
    match data {
        [kind, page @ ..] if kind % 2 == 0 => store::fuzzing::read_page(page, check_storable),
        [_, effects @ ..] if model.apply(effects).is_ok() => {
            model.entries().for_each(|entry| check_storable(&entry));
        }
        _ => {}
    }
}

fn check_storable(entry: &Entry) {
    let (stored, mut again) = (encoded(entry), Vec::new());
    if let Ok(value) = Value::decode(entry.kind(), &stored) {
        value.encode(&mut again);
        assert_eq!(again.len(), stored.len());
    }
}
