//! Files and payloads for the fuzzer, without their checksums.

use fastrand::Rng;

use super::{
    Dialect, FileReader, FileWriter, Item, dump, encode_key,
    format::{NEWEST_REDIS_VERSION, VALKEY_VERSION},
    payload::seal,
    restore, restore_libraries,
};
use crate::keyspace::{Entry, Meta};

/// Bodies that Redis 8.8 and Valkey 9.1 dumped: hashes with field expiry, a list, and a stream
/// with a group and a released entry.
const REAL_BODIES: [(&[u8], u16); 5] = [
    (b"\x19\0@\x94R\xa3\x03\0\0\x1d\x1d\0\0\0\x06\0\x81a\x02\x01\x01\xf4\0@\x94R\xa3\x03\0\0\t\x81b\x02\x02\x01\0\x01\xff", 14),
    (b"\x18\0@\x94R\xa3\x03\0\0\x03\0\xc3\t@F\x01xx\xe09\0\x01xx\xc0\x01\0\x01b\xc0\x02\x01\x01a\xc0\x01", 14),
    (b"\x16\x02\x01a\xc0\x01\0@\x94R\xa3\x03\0\0\x01b\xc0\x02\xff\xff\xff\xff\xff\xff\xff\xff", 80),
    (b"\x12\x01\x02\n\n\0\0\0\x01\0\x81a\x02\xff", 14),
    (b"\x1b\x01\x10\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x01\x1d\x1d\0\0\0\n\0\x01\x01\0\x01\x01\x01\x81a\x02\0\x01\x02\x01\0\x01\0\x01\x81b\x02\x04\x01\xff\
       \x01\x01\x01\x01\x01\0\0\x01\x01\x01g\x01\x01\x01\x01\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\0\x01\x01\x01c\
       \x01\xdfC\xd5\xa2\x01\0\0\x01\xdfC\xd5\xa2\x01\0\0\0\x01\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x01@d@d\0\0\0", 14),
];

/// The encodings that only other versions write: a zipmap, three ziplists, an intset, two
/// listpacks, and scores as text.
const OTHER_BODIES: [&[u8]; 8] = [
    b"\x09\x09\x01\x01f\x02\x01vv?\xff",
    b"\x0c\x19\x19\0\0\0\x15\0\0\0\x04\0\0\x02ab\x04\xf3\x02\xf0\0\0\x80\x05\xfe\xff\xff",
    b"\x0d\x19\x19\0\0\0\x15\0\0\0\x04\0\0\x02ab\x04\xf3\x02\xf0\0\0\x80\x05\xfe\xff\xff",
    b"\x0e\x01\x19\x19\0\0\0\x15\0\0\0\x04\0\0\x02ab\x04\xf3\x02\xf0\0\0\x80\x05\xfe\xff\xff",
    b"\x0b\x0c\x02\0\0\0\x02\0\0\0\xfe\xff\x07\0",
    b"\x11\x0f\x0f\0\0\0\x02\0\x81a\x02\x831.5\x04\xff",
    b"\x14\x0c\x0c\0\0\0\x02\0\x81a\x02\x01\x01\xff",
    b"\x03\x02\x01a\x031.5\x01b\xfe",
];

const CHECKSUM_BYTES: usize = 8;

pub(crate) fn generate(random: &mut Rng, entries: &[Entry]) -> Vec<u8> {
    let dialect = random.choice([Dialect::Redis, Dialect::Valkey]).unwrap();
    match (random.u8(..5), random.choice(entries)) {
        (0, _) => random.choice(REAL_BODIES).unwrap().0.into(),
        (1, _) | (_, None) => random.choice(OTHER_BODIES).unwrap().into(),
        (2, _) => {
            let (mut file, mut keys) =
                (FileWriter::start(Vec::new(), dialect, &[]).unwrap(), vec![]);
            entries.iter().for_each(|entry| encode_key(&mut keys, entry, dialect, &mut |_| {}));
            file.library(b"code").and(file.keys(1, &keys)).unwrap();
            let bytes = file.finish().unwrap();
            bytes[..bytes.len() - CHECKSUM_BYTES].into()
        }
        (_, Some(entry)) => {
            let payload = dump(entry, dialect);
            payload[..payload.len() - CHECKSUM_BYTES - size_of::<u16>()].into()
        }
    }
}

/// Reads `data` in every way that it could be meant, and shows each value that results.
pub(crate) fn read(data: &[u8], visit: fn(&Entry)) {
    // A checksum of zero is not checked.
    let file = [data, &[0; CHECKSUM_BYTES]].concat();
    if let Ok(mut reader) = FileReader::open(&file[..]) {
        while let Ok(Some(item)) = reader.next() {
            if let Item::Key { entry, .. } = item {
                visit(&entry);
            }
        }
    }
    for version in [NEWEST_REDIS_VERSION, VALKEY_VERSION] {
        let payload = seal(data.to_vec(), version);
        let _either = restore_libraries(&payload);
        if let Ok(entry) = restore(&payload, b"k", Meta::default()) {
            visit(&entry);
        }
    }
}

#[test]
fn real_bodies_are_restored_whole_and_refused_when_cut() {
    let others = OTHER_BODIES.map(|body| (body, NEWEST_REDIS_VERSION));
    for (body, version) in REAL_BODIES.into_iter().chain(others) {
        let is_restored =
            |body: &[u8]| restore(&seal(body.into(), version), b"", Meta::default()).is_ok();
        assert!(is_restored(body), "{}", body.escape_ascii());
        assert!(!(0..body.len()).any(|cut| is_restored(&body[..cut])));
    }
}
