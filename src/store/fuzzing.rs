//! The fuzzer's target for what lies behind the store's checksums.

use fastrand::Rng;

use super::{
    Batch,
    record::{Payload, raw_records},
    run::Run,
};
use crate::{
    fuzzing::{Model, Target, encoded, sample_effects},
    keyspace::{Entry, Unsaved},
    value::Value,
};

/// By its first byte, a page or the effects of a journal. Each is refused, or else it is written
/// back as it was read and gives values that can be stored again.
pub const PAGES: Target = Target { check, generate };

fn generate(random: &mut Rng) -> Vec<u8> {
    let effects = sample_effects(random);
    if random.bool() {
        return [&[1], &effects[..]].concat();
    }
    let (mut model, mut batch) = (Model::default(), Batch::default());
    model.apply(&effects).unwrap();
    model.entries().for_each(|entry| batch.push(random.u64(..), &entry, Unsaved::Whole, 7));
    [0].into_iter().chain(batch.sorted().iter().flat_map(|raw| raw.bytes).copied()).collect()
}

fn check(data: &[u8]) {
    let [kind, bytes @ ..] = data else { return };
    if kind % 2 == 1 {
        let mut model = Model::default();
        if model.apply(bytes).is_ok() {
            model.entries().for_each(|entry| check_storable(&entry));
        }
        return;
    }
    if let Ok(run) = Run::decode(bytes) {
        assert_eq!(Run::decode(&run.encode()), Ok(run));
    }
    for record in raw_records(bytes).flatten().flat_map(|raw| raw.parse()) {
        let mut page = Vec::new();
        record.encode(&mut page);
        let again = raw_records(&page).next().unwrap().unwrap().parse().unwrap();
        let [before, after] = [record, again].map(|it| {
            (it.hash, it.key, it.meta.copy(), it.kind, it.wake, it.stamp, it.stored_bytes())
        });
        assert_eq!(before, after);
        if let Payload::Inline(value) = record.payload
            && let Ok(entry) = record.entry(value, &[])
        {
            check_storable(&entry);
        }
    }
}

fn check_storable(entry: &Entry) {
    let (stored, mut again) = (encoded(entry), Vec::new());
    if let Ok(value) = Value::decode(entry.kind(), &stored) {
        value.encode(&mut again);
        assert_eq!(again.len(), stored.len());
    }
}
