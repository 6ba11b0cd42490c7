//! Pages for the fuzzer, without the checksums that guard them.

use fastrand::Rng;

use super::{
    Batch,
    partition::Partition,
    record::{Payload, Raw, Record, raw_records},
    value_log::{Chain, Extent},
};
use crate::keyspace::{Entry, Unsaved};

pub(crate) fn page_of(random: &mut Rng, entries: &[Entry]) -> Vec<u8> {
    let mut batch = Batch::default();
    entries.iter().for_each(|entry| batch.push(random.u64(..), entry, Unsaved::Whole, 7));
    let mut page = Vec::new();
    for record in batch.sorted().into_iter().flatten().flat_map(Raw::parse) {
        let last = Extent { offset: random.u64(..1 << 30), bytes: random.u64(..1000) };
        let chain = Chain { last, patches: random.u64(..2), patch_bytes: 9, bytes: 2000 };
        let payload = if random.u8(..4) == 0 { Payload::InFile(chain) } else { record.payload };
        Record { payload, ..record }.encode(&mut page);
    }
    page
}

/// Checks that each record is written back as it was read, and shows its value.
pub(crate) fn read_page(bytes: &[u8], visit: fn(&Entry)) {
    if let Ok(partition) = Partition::decode(bytes) {
        assert_eq!(
            Partition::decode(&partition.encode()).map(|again| again.encode()),
            Ok(partition.encode())
        );
    }
    for record in raw_records(bytes).flatten().flat_map(|raw| raw.parse()) {
        let mut page = Vec::new();
        record.encode(&mut page);
        let again = raw_records(&page).next().unwrap().unwrap().parse().unwrap();
        let [before, after] = [record, again].map(|it| {
            (it.hash, it.key, it.meta.copy(), it.kind, it.next_expiry, it.stamp, it.stored_bytes())
        });
        assert_eq!(before, after);
        if let Payload::Inline(value) = record.payload
            && let Ok(entry) = record.entry(value, &[])
        {
            visit(&entry);
        }
    }
}
