//! The messages of `pgoutput`, protocol version 1, with values as text.

use bytes::Buf;

pub(super) type Oid = u32;

#[derive(Debug, PartialEq)]
pub(super) enum Message<'a> {
    /// Only committed transactions are sent.
    Begin {
        xid: u32,
    },
    Commit {
        end: u64,
    },
    /// Comes before a table's first row, and again after it was altered.
    Relation {
        oid: Oid,
        columns: Vec<Column<'a>>,
    },
    /// An insert has only `new`, and a delete only `old`.
    Row {
        oid: Oid,
        old: Image<'a>,
        new: Image<'a>,
    },
    Truncate(Vec<Oid>),
    /// A type or an origin.
    Other,
}

#[derive(Debug, PartialEq)]
pub(super) struct Column<'a> {
    pub name: &'a [u8],
    /// Only such columns have their old values logged.
    pub in_identity: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Image<'a> {
    Missing,
    /// The old row of an update that left the replica identity as it was.
    SameIdentity,
    Cells(Vec<Cell<'a>>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cell<'a> {
    Null,
    /// A large value that an update did not touch.
    Unchanged,
    Text(&'a [u8]),
}

/// `None` if the message is malformed.
pub(super) fn decode(mut input: &[u8]) -> Option<Message<'_>> {
    let input = &mut input;
    Some(match input.try_get_u8().ok()? {
        b'B' => {
            let _commit_place_and_time = input.try_get_u128().ok()?;
            Message::Begin { xid: input.try_get_u32().ok()? }
        }
        b'C' => {
            let _flags_and_start = input.split_off(..9)?;
            Message::Commit { end: input.try_get_u64().ok()? }
        }
        b'R' => {
            let oid = input.try_get_u32().ok()?;
            let (_schema, _table) = (string(input)?, string(input)?);
            let _identity_setting = input.try_get_u8().ok()?;
            let columns = (0..input.try_get_u16().ok()?).map(|_| {
                let in_identity = input.try_get_u8().ok()? & 1 == 1;
                let name = string(input)?;
                let _type_and_modifier = input.try_get_u64().ok()?;
                Some(Column { name, in_identity })
            });
            Message::Relation { oid, columns: columns.collect::<Option<_>>()? }
        }
        action @ (b'I' | b'U' | b'D') => {
            let oid = input.try_get_u32().ok()?;
            let (old, new) = match (action, image(input)?) {
                (b'I', (b'N', new)) => (Image::Missing, new),
                (b'U', (b'N', new)) => (Image::SameIdentity, new),
                (b'U', (b'K' | b'O', old)) => (old, image(input).filter(|it| it.0 == b'N')?.1),
                (b'D', (b'K' | b'O', old)) => (old, Image::Missing),
                _ => return None,
            };
            Message::Row { oid, old, new }
        }
        b'T' => {
            let (count, _options) = (input.try_get_u32().ok()?, input.try_get_u8().ok()?);
            Message::Truncate((0..count).map(|_| input.try_get_u32().ok()).collect::<Option<_>>()?)
        }
        b'Y' | b'O' => Message::Other,
        _ => return None,
    })
}

fn image<'a>(input: &mut &'a [u8]) -> Option<(u8, Image<'a>)> {
    let tag = input.try_get_u8().ok()?;
    let cells = (0..input.try_get_u16().ok()?).map(|_| match input.try_get_u8().ok()? {
        b'n' => Some(Cell::Null),
        b'u' => Some(Cell::Unchanged),
        b't' => {
            let length = input.try_get_u32().ok()? as usize;
            input.split_off(..length).map(Cell::Text)
        }
        _ => None,
    });
    Some((tag, Image::Cells(cells.collect::<Option<_>>()?)))
}

fn string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let end = memchr::memchr(0, input)?;
    Some(&input.split_off(..=end)?[..end])
}

#[cfg(test)]
mod tests {
    use super::*;

    const UPDATE: &[u8] = b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x0242u";
    const RELATION: &[u8] = b"R\0\0\0\x07public\0users\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff";
    const TRUNCATE: &[u8] = b"T\0\0\0\x02\0\0\0\0\x07\0\0\0\x08";

    #[test]
    fn messages_are_decoded() {
        let old = Image::Cells(vec![Cell::Text(b"1"), Cell::Null]);
        let new = Image::Cells(vec![Cell::Text(b"42"), Cell::Unchanged]);
        assert_eq!(decode(UPDATE), Some(Message::Row { oid: 7, old, new }));
        let columns = vec![Column { name: b"id", in_identity: true }];
        assert_eq!(decode(RELATION), Some(Message::Relation { oid: 7, columns }));
        assert_eq!(decode(TRUNCATE), Some(Message::Truncate(vec![7, 8])));
    }

    #[test]
    fn a_cut_message_is_refused_and_a_damaged_one_does_not_panic() {
        for message in [UPDATE, RELATION, TRUNCATE] {
            for place in 0..message.len() {
                assert_eq!(decode(&message[..place]), None);
                let mut damaged = message.to_vec();
                for byte in 0..=u8::MAX {
                    damaged[place] = byte;
                    decode(&damaged);
                }
            }
        }
    }
}
