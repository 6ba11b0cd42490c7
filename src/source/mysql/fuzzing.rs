//! The fuzzer's target for MySQL's change feed. The driver cuts the log into events, so the events
//! here are well formed, and what they say is arbitrary.

use mysql_async::{
    binlog::{
        BinlogVersion,
        EventType::{self, *},
        events::{Event, FormatDescriptionEvent, TableMapEvent},
    },
    consts::ColumnType::*,
};

use super::binlog::{Decoder, Followed, KeyReader};
use crate::source::sql::{
    feed::{Batch, LogEvent},
    key::{Key, KeyColumn, KeyKind},
};

/// The table's number, and flags.
const TABLE: [u8; 8] = [7, 0, 0, 0, 0, 0, 0, 0];
const OPENINGS: [&str; 6] = ["", "BEGIN", "/*!1 DROP t", "XA ", "-- \nUPDATE ", "COMMIT"];

fn event(kind: EventType, body: &[u8], offset: u32) -> Event {
    let size = 19 + body.len() as u32;
    let header =
        [&[0; 4][..], &[kind as u8], &[0; 4], &size.to_le_bytes(), &offset.to_le_bytes(), &[0; 2]];
    let bytes = [&header.concat(), body].concat();
    Event::read(&FormatDescriptionEvent::new(BinlogVersion::Version4), &bytes[..]).unwrap()
}

fn reader(choice: u8, detail: u8) -> KeyReader {
    match choice % 8 {
        0 => KeyReader::Integer { bits: 8 << (detail % 4), signed: detail < 128 },
        1 => KeyReader::Bytes,
        2 => KeyReader::Ascii,
        3 => KeyReader::Padded(detail.into()),
        4 => KeyReader::Uuid,
        5 => KeyReader::Enum(vec!["a".into(), "b".into()]),
        6 => KeyReader::Temporal { decimals: (detail < 128).then_some(detail % 7) },
        _ => KeyReader::Epoch { decimals: detail % 7 },
    }
}

pub(crate) fn check(data: &[u8]) {
    let [column, reading, detail, steps @ ..] = data else { return };
    // A type, its metadata, and the size of a value unless it has a length in front.
    let (kind, metadata, size): (u8, &[u8], _) = [
        (MYSQL_TYPE_VARCHAR as u8, &[255, 0][..], None),
        (MYSQL_TYPE_TINY as u8, &[], Some(1)),
        (MYSQL_TYPE_INT24 as u8, &[], Some(3)),
        (MYSQL_TYPE_LONGLONG as u8, &[], Some(8)),
        (MYSQL_TYPE_NEWDATE as u8, &[], Some(3)),
        (MYSQL_TYPE_TIMESTAMP2 as u8, &[0], Some(4)),
        (MYSQL_TYPE_STRING as u8, &[MYSQL_TYPE_ENUM as u8, 1], Some(1)),
    ][usize::from(column % 7)];
    let columns = [1, kind, metadata.len() as u8];
    let description = [&TABLE[..], b"\x01s\0\x01t\0", &columns, metadata, b"\0\x04\x03\x02id"];
    let description = event(TABLE_MAP_EVENT, &description.concat(), 0);
    let map = description.read_event::<TableMapEvent<'_>>().unwrap().into_owned();

    let key = Key(vec![KeyColumn { name: "id".into(), kind: KeyKind::Binary }]);
    let (schema, name, readers) = ("s".into(), "t".into(), vec![reader(*reading, *detail)]);
    let is_verbatim = size.is_none() && matches!(readers[0], KeyReader::Bytes);
    let mut decoder = Decoder::default();
    decoder
        .tables
        .insert(0, Followed { schema, name, ignores_case: false, key, readers, unique: true });

    let (mut steps, mut uncommitted, mut offset) = (steps, Vec::new(), 0);
    while let Some(&[step, length]) = steps.split_off(..2) {
        let length = size.filter(|_| step % 4 < 2).unwrap_or(usize::from(length % 24));
        let Some(bytes) = steps.split_off(..length) else { return };
        let (kind, body) = match step % 4 {
            0 | 1 => {
                uncommitted.push(bytes);
                let prefix = if size.is_none() { &[length as u8][..] } else { &[] };
                let kind = if step % 4 == 0 { WRITE_ROWS_EVENT_V1 } else { DELETE_ROWS_EVENT_V1 };
                (kind, [&TABLE[..], &[1, 1, 0], prefix, bytes].concat())
            }
            2 => (
                QUERY_EVENT,
                [&[0; 14], OPENINGS[usize::from(step / 4 % 6)].as_bytes(), bytes].concat(),
            ),
            _ => (XID_EVENT, vec![0; 8]),
        };
        offset += 1;
        let mut batch = Batch::default();
        decoder.decode(&event(kind, &body, offset), |_| Some(&map), &mut batch).unwrap();
        if decoder.ended_at != u64::from(offset) {
            assert!(kind != XID_EVENT && batch.notices.is_empty());
            continue;
        }
        assert_eq!(batch.reached, decoder.ended_at);
        let rows = std::mem::take(&mut uncommitted);
        if batch.notices != [(0, LogEvent::Reset)] {
            assert_eq!(batch.notices.len(), rows.len());
            for ((_, notice), row) in batch.notices.iter().zip(rows) {
                assert!(matches!(notice, LogEvent::Changed(_, id) if !is_verbatim || id == row));
            }
        }
    }
}
