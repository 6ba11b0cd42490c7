//! Blocks for the fuzzer, without the checksums that guard them.

use fastrand::Rng;

use super::{
    Batch, DbShardId,
    chain::Chain,
    data_file::Extent,
    record::{BlockReader, BlockWriter, Payload, Record},
};
use crate::{
    base::KeyHasher,
    keyspace::{DbId, Entry, Unsaved},
};

fn hasher() -> KeyHasher {
    KeyHasher::with_secret(std::array::from_fn(|at| (at * 37) as u8))
}

pub(crate) fn page_of(random: &mut Rng, entries: &[Entry]) -> Vec<u8> {
    let mut batch = Batch::new(DbShardId { db_id: DbId(random.u64(..3)), shard: 0 }, 0);
    entries.iter().for_each(|entry| batch.push(random.u64(..), entry, Unsaved::Whole, 7));
    let mut writer = BlockWriter::default();
    for record in batch.records() {
        let last = Extent { offset: random.u64(..1 << 30), bytes: random.u64(..1000) };
        let chain = Chain { last, patches: random.u64(..2), patch_bytes: 9, bytes: 2000 };
        let payload = if random.u8(..4) == 0 { Payload::Chain(chain) } else { record.payload };
        writer.push(&Record { payload, ..record }, &hasher());
    }
    writer.block
}

/// Checks that each record is written back as it was read, also to a directory, and shows its value.
pub(crate) fn read_page(bytes: &[u8], visit: fn(&Entry)) {
    let (mut reader, hasher) = (BlockReader::new(), hasher());
    reader.start(0..bytes.len(), true);
    while !reader.is_at_end() && reader.advance(bytes, &hasher).is_ok() {
        let (record, mut writer) = (reader.record(bytes), BlockWriter::default());
        writer.push(&record, &hasher);
        for (written, has_values) in [(&writer.block, true), (&writer.directory, false)] {
            let mut again = BlockReader::new();
            again.start(0..written.len(), has_values);
            assert_eq!(again.advance(written, &hasher), Ok(record.position()));
            let [before, after] = [record, again.record(written)].map(|it| {
                (it.key, it.meta.copy(), it.kind, it.next_expiry, it.stamp, it.stored_bytes())
            });
            assert_eq!(before, after);
        }
        if let Payload::Inline(value) = record.payload
            && let Ok(entry) = record.entry(value, &[])
        {
            visit(&entry);
        }
    }
}
