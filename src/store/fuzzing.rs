//! Pages for the fuzzer, without the checksums that guard them.

use fastrand::Rng;

use super::{
    Batch,
    record::{Payload, raw_records},
    run::Run,
};
use crate::keyspace::{Entry, Unsaved};

pub(crate) fn page_of(random: &mut Rng, entries: &[Entry]) -> Vec<u8> {
    let mut batch = Batch::default();
    entries.iter().for_each(|entry| batch.push(random.u64(..), entry, Unsaved::Whole, 7));
    batch.sorted().iter().flatten().flat_map(|raw| raw.bytes).copied().collect()
}

/// Checks that each record is written back as it was read, and shows its value.
pub(crate) fn read_page(bytes: &[u8], visit: fn(&Entry)) {
    if let Ok(run) = Run::decode(bytes) {
        assert_eq!(Run::decode(&run.encode()).map(|again| again.encode()), Ok(run.encode()));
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
            visit(&entry);
        }
    }
}
