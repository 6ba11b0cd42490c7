//! What `DUMP` and `FUNCTION DUMP` answer: RDB bytes, then a version and a checksum.

use super::{
    decode, encode,
    error::ReadError,
    format::{
        CHECKSUM, COMMON_VERSION, Dialect, NEWEST_REDIS_VERSION, VALKEY_VERSION, opcode, tag,
    },
    input::Input,
    output::Output,
};
use crate::keyspace::{Entry, Meta};

/// The texts are Redis's, without the `ERR` in front.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum PayloadError {
    #[error("DUMP payload version or checksum are wrong")]
    Footer,
    #[error("Bad data format")]
    Malformed,
    #[error("Bad data format: it holds {0}, which Seawall does not support")]
    Unsupported(String),
    #[error("given type is not a function")]
    NotALibrary,
}

fn seal(mut body: Vec<u8>, version: u16) -> Vec<u8> {
    body.extend(version.to_le_bytes());
    body.extend(crc_fast::checksum(CHECKSUM, &body).to_le_bytes());
    body
}

fn unseal(payload: &[u8]) -> Option<(&[u8], Dialect)> {
    let (covered, checksum) = payload.split_last_chunk()?;
    let (body, version) = covered.split_last_chunk()?;
    let dialect = Dialect::of(u16::from_le_bytes(*version))?;
    (crc_fast::checksum(CHECKSUM, covered) == u64::from_le_bytes(*checksum))
        .then_some((body, dialect))
}

/// The payload of `DUMP`. It states the oldest version that can, so that most servers take it.
pub(crate) fn dump(entry: &Entry, dialect: Dialect) -> Vec<u8> {
    let tag = encode::tag_for(entry, dialect);
    let mut body = vec![tag];
    encode::value(&mut body, entry, tag);
    let version = match tag {
        ..=tag::ZSET => 9,
        tag::STREAM_3 => COMMON_VERSION,
        tag::VALKEY_EXPIRING_HASH => VALKEY_VERSION,
        tag::EXPIRING_HASH => 12,
        _ => NEWEST_REDIS_VERSION,
    };
    seal(body, version)
}

/// The entry that a payload of `DUMP` makes.
pub(crate) fn restore(payload: &[u8], key: &[u8], meta: Meta) -> Result<Entry, PayloadError> {
    let (mut body, dialect) = unseal(payload).ok_or(PayloadError::Footer)?;
    match body.byte().and_then(|tag| decode::entry(&mut body, (tag, dialect), key, meta)) {
        Ok(Some(entry)) => Ok(entry),
        Err(ReadError::Unsupported(what)) => Err(PayloadError::Unsupported(what)),
        Ok(None) | Err(_) => Err(PayloadError::Malformed),
    }
}

/// The payload of `FUNCTION DUMP`, from the source code of each library.
pub(crate) fn dump_libraries(sources: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<u8> {
    let mut body = Vec::new();
    for source in sources {
        body.push(opcode::LIBRARY);
        body.string(source.as_ref());
    }
    seal(body, COMMON_VERSION)
}

/// The source code of each library in a payload of `FUNCTION DUMP`.
pub(crate) fn restore_libraries(payload: &[u8]) -> Result<Vec<Vec<u8>>, PayloadError> {
    let (mut body, _) = unseal(payload).ok_or(PayloadError::Footer)?;
    let mut sources = Vec::new();
    while let Some(&first) = body.split_off_first() {
        if first != opcode::LIBRARY {
            return Err(PayloadError::NotALibrary);
        }
        sources.push(body.string().map_err(|_| PayloadError::Malformed)?);
    }
    Ok(sources)
}

#[cfg(test)]
mod tests {
    use super::*;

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

    #[test]
    fn a_damaged_payload_is_refused_or_makes_a_value_that_can_be_dumped_and_stored() {
        let restore = |payload: &[u8]| restore(payload, b"", Meta::default());
        let mut random = fastrand::Rng::with_seed(1);
        for (body, version) in REAL_BODIES {
            assert!(restore(&seal(body.to_vec(), version)).is_ok());
            assert!(
                (0..body.len()).all(|cut| restore(&seal(body[..cut].to_vec(), version)).is_err())
            );
            for _ in 0..5000 {
                let mut damaged = body.to_vec();
                for _ in 0..random.usize(1..3) {
                    damaged[random.usize(..body.len())] =
                        [0, 0x81, 0xff, random.u8(..), random.u8(..30)][random.usize(..5)];
                }
                let Ok(entry) = restore(&seal(damaged, version)) else { continue };
                assert!(restore(&dump(&entry, Dialect::Redis)).is_ok());
                let mut stored = Vec::new();
                entry.encode_value(&mut stored);
                assert!(crate::value::Value::decode(entry.kind(), &stored).is_ok());
            }
        }
    }

    #[test]
    fn an_announced_length_reserves_nothing() {
        let huge = b"\x80\x7f\xff\xff\xff";
        for body in [
            [b"\0", &huge[..]].concat(),
            [b"\x01", &huge[..]].concat(),
            [b"\0\xc3\x01", &huge[..], b"x"].concat(),
        ] {
            assert_eq!(
                restore(&seal(body, 9), b"", Meta::default()).err(),
                Some(PayloadError::Malformed)
            );
        }
    }

    #[test]
    fn libraries_dumped_by_redis_and_by_us_are_restored() {
        let source = b"#!lua name=l\nredis.register_function('f',function() end)";
        let by_redis = [b"\xf58", &source[..], b"\x0e\x00\xf16A\x85\xb8r]\x0c"].concat();
        assert_eq!(restore_libraries(&by_redis), Ok(vec![source.to_vec()]));
        assert_eq!(restore_libraries(&dump_libraries([source])), Ok(vec![source.to_vec()]));
        assert_eq!(restore_libraries(&by_redis[1..]), Err(PayloadError::Footer));
    }
}
