//! How the function libraries are stored: as one string, to which each change is appended.
//!
//! After a mark come records of a name and a source, both counted. A later record overrides an
//! earlier one, and an empty source is a deletion. Format 3 had a `FUNCTION DUMP` payload instead.

use std::collections::BTreeMap;

use super::restore_libraries;
use crate::{
    base::codec::{Corrupt, Reader, Write},
    value::operations,
};

/// No payload starts with it.
pub(crate) const MARK: &[u8] = b"L";

/// A library's name, and its source unless it is deleted.
pub(crate) type Change<'a> = (&'a [u8], Option<&'a [u8]>);

pub(crate) fn encode<'a>(changes: impl IntoIterator<Item = Change<'a>>, out: &mut Vec<u8>) {
    for (name, source) in changes {
        out.counted(name);
        out.counted(source.unwrap_or_default());
    }
}

fn decode(records: &[u8]) -> Result<Vec<Change<'_>>, Corrupt> {
    let (mut input, mut changes) = (Reader::new(records), Vec::new());
    while !input.is_empty() {
        changes.push((input.counted()?, Some(input.counted()?).filter(|it| !it.is_empty())));
    }
    Ok(changes)
}

/// The source of each library in the stored string.
pub(crate) fn sources(stored: &[u8]) -> Result<Vec<Vec<u8>>, Corrupt> {
    let Some(records) = stored.strip_prefix(MARK) else {
        return restore_libraries(stored).or(Err(Corrupt("the stored libraries are malformed")));
    };
    let mut latest = BTreeMap::new();
    latest.extend(decode(records)?);
    Ok(latest.into_values().flatten().map(Vec::from).collect())
}

/// The changes that a patch of the stored string appends, in groups that were made together.
pub(crate) fn appended(patch: &[u8]) -> impl Iterator<Item = Result<Vec<Change<'_>>, Corrupt>> {
    operations(patch).map(|operation| {
        let mut operands = operation?.operands;
        operands.int::<usize>()?;
        decode(operands.bytes()?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_records_override_and_the_form_of_format_3_is_read() {
        let mut stored = MARK.to_vec();
        let changes = [("a", Some("1")), ("b", Some("2")), ("a", Some("3")), ("b", None)];
        encode(changes.map(|(name, it)| (name.as_bytes(), it.map(str::as_bytes))), &mut stored);
        assert_eq!(sources(&stored).unwrap(), [b"3"]);
        assert_eq!(sources(&crate::rdb::dump_libraries([b"x", b"y"])).unwrap(), [b"x", b"y"]);
    }
}
