//! What `DUMP` and `FUNCTION DUMP` answer: RDB bytes, then a version and a checksum.

use super::{
    decode, encode,
    error::ReadError,
    format::{CHECKSUM, COMMON_VERSION, Dialect, VALKEY_VERSION, opcode, tag},
    input::Input,
    output::Output,
    template::Templates,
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

pub(super) fn seal(mut body: Vec<u8>, version: u16) -> Vec<u8> {
    body.extend(version.to_le_bytes());
    body.extend(crc_fast::checksum(CHECKSUM, &body).to_le_bytes());
    body
}

fn unseal(payload: &[u8]) -> Option<(&[u8], Dialect)> {
    let (covered, checksum) = payload.split_last_chunk()?;
    let (body, version) = covered.split_last_chunk()?;
    let dialect = Dialect::of(u16::from_le_bytes(*version))?;
    // Redis leaves it 0 in the `RESTORE` that it sends to replicas for an `HIMPORT`.
    let stated = u64::from_le_bytes(*checksum);
    (stated == 0 || stated == crc_fast::checksum(CHECKSUM, covered)).then_some((body, dialect))
}

/// The payload of `DUMP`. It states the oldest version that can, so that most servers take it.
pub(crate) fn dump(entry: &Entry, dialect: Dialect) -> Vec<u8> {
    let tag = encode::tag_for(entry, dialect);
    let mut body = vec![tag];
    encode::value(&mut body, entry, tag, &mut |_| {});
    let version = match tag {
        ..=tag::MODULE => 9,
        tag::STREAM_2 => COMMON_VERSION,
        tag::STREAM_3 => 11,
        tag::VALKEY_EXPIRING_HASH => VALKEY_VERSION,
        tag::EXPIRING_HASH => 12,
        _ => 14,
    };
    seal(body, version)
}

/// The entry that a payload of `DUMP` makes.
pub(crate) fn restore(payload: &[u8], key: &[u8], meta: Meta) -> Result<Entry, PayloadError> {
    let (mut body, dialect) = unseal(payload).ok_or(PayloadError::Footer)?;
    let none = &Templates::default();
    match body
        .byte()
        .and_then(|tag| decode::entry(&mut body, (tag, dialect, none), key, meta, None))
    {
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
    fn a_client_cannot_hand_in_the_stored_form_of_a_redis_type() {
        // A sorted set with the same member twice.
        let body = b"\xc8\x04\x08\0\x02\x01a\0\x01a\0";
        let outcome = restore(&seal(body.into(), 14), b"", Meta::default());
        assert_eq!(outcome.err(), Some(PayloadError::Malformed));
    }

    #[test]
    fn a_long_field_name_that_many_entries_share_is_refused() {
        use crate::rdb::packed::{Element::*, to_listpack};
        let stream_of = |entries: i64| {
            let mut elements = vec![Int(entries), Int(0), Int(1), Bytes(&[b'n'; 50_000]), Int(0)];
            // They are marked as deleted, which counts the same but takes no memory.
            elements.extend((1..=entries).flat_map(|seq| [3, 0, seq, 7, 4].map(Int)));
            let mut body = vec![tag::STREAM_1, 1];
            [&[0; 16][..], &to_listpack(&elements)].iter().for_each(|part| body.string(part));
            [0, 1, 0, 0].into_iter().for_each(|number| body.number(number));
            restore(&seal(body, 9), b"", Meta::default()).err()
        };
        assert_eq!([5000, 20_000].map(stream_of), [None, Some(PayloadError::Malformed)]);
    }

    #[test]
    fn a_large_sorted_set_keeps_the_sign_of_zero() {
        let mut body = vec![tag::ZSET];
        body.number(200);
        for member in (0..200).rev() {
            body.string(&[member]);
            body.extend((-0.0f64).to_le_bytes());
        }
        let payload = seal(body, 9);
        let entry = restore(&payload, b"", Meta::default()).unwrap();
        assert_eq!(dump(&entry, Dialect::Redis), payload);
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
