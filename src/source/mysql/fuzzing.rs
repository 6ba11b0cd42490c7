//! The fuzzer's target for MySQL's change feed. The driver cuts the log into events, so the events
//! here are well formed, and what they say is arbitrary.

use mysql_async::{
    binlog::{
        EventType::{self, *},
        events::Event,
    },
    consts::ColumnType::*,
};

use super::{
    binlog::{Decoder, Followed, Interest, plain_event},
    key_reader::KeyReader,
    reads::Name,
};
use crate::source::sql::{
    feed::Batch,
    key::{Key, KeyColumn, KeyKind},
    watch::{Effect, LogEvent, Watch},
};

/// The table's number, and flags.
const TABLE: [u8; 8] = [7, 0, 0, 0, 0, 0, 0, 0];
const OPENINGS: [&str; 6] = ["", "BEGIN", "/*!1 DROP t", "XA ", "-- \nUPDATE ", "COMMIT"];

fn event(kind: EventType, body: &[u8], offset: u32) -> Event {
    plain_event(kind, body, offset).unwrap()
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

    let key = Key(vec![KeyColumn { name: "id".into(), kind: KeyKind::BYTES }]);
    let (schema, name, readers) = ("s".into(), "t".into(), vec![reader(*reading, *detail)]);
    let is_verbatim = size.is_none() && matches!(readers[0], KeyReader::Bytes);
    let mut decoder = Decoder::default();
    let watch = Watch { columns: key, effect: Effect::Rows { unique: true } };
    let tables = vec![(Name { schema, name }, Interest::Watch(watch, readers))];
    decoder.tables.insert(0, Followed { tables, ..Followed::default() });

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
        decoder.decode(&description, &mut batch).unwrap();
        decoder.decode(&event(kind, &body, offset), &mut batch).unwrap();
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
