//! The fuzzer's target for PostgreSQL's change feed.

use fastrand::Rng;

use super::pgoutput::{Cell, Image, Message, decode};

pub(crate) fn generate(random: &mut Rng) -> Vec<u8> {
    let count = random.u8(..4);
    let mut some = |pieces: &[&[u8]]| -> Vec<u8> {
        (0..count).flat_map(|_| random.choice(pieces).unwrap().to_vec()).collect()
    };
    let cells = [&b"n"[..], b"u", b"t\0\0\0\x0242", b"t\0\0\0\0"];
    let messages = [
        [&b"R\0\0\0\x07s\0t\0d\0"[..], &[count], &some(&[b"\x01id\0\0\0\0\x17\xff\xff\xff\xff"])]
            .concat(),
        [&b"I\0\0\0\x07N\0"[..], &[count], &some(&cells)].concat(),
        [&b"D\0\0\0\x07K\0"[..], &[count], &some(&cells)].concat(),
        [&b"U\0\0\0\x07O\0"[..], &[count], &some(&cells), b"N\0", &[count], &some(&cells)].concat(),
        [&b"T\0\0\0"[..], &[count, 0], &some(&[b"\0\0\0\x07"])].concat(),
    ];
    random.choice(messages).unwrap()
}

pub(crate) fn check(data: &[u8]) {
    let (start, rest) = match decode(data) {
        Some(Message::Row { oid, old, new }) => {
            assert_eq!(data[1..5], oid.to_be_bytes());
            (6, [image(&old), image(&new)].into_iter().flatten().collect::<Vec<_>>().join(&b'N'))
        }
        Some(Message::Truncate(oids)) => (6, oids.iter().flat_map(|it| it.to_be_bytes()).collect()),
        Some(Message::Relation { oid, columns }) => {
            assert_eq!(data[1..5], oid.to_be_bytes());
            let bytes: usize = columns.iter().map(|column| column.name.len() + 10).sum();
            return assert!(bytes + 10 <= data.len());
        }
        Some(Message::Begin { .. } | Message::Commit { .. } | Message::Other) | None => return,
    };
    assert!(data[start..].starts_with(&rest));
    assert_eq!(decode(&data[..start + rest.len() - 1]), None);
}

fn image(image: &Image<'_>) -> Option<Vec<u8>> {
    let Image::Cells(cells) = image else { return None };
    let cells_bytes = cells.iter().flat_map(|cell| match cell {
        Cell::Null => b"n".to_vec(),
        Cell::Unchanged => b"u".to_vec(),
        Cell::Text(text) => [&b"t"[..], &(text.len() as u32).to_be_bytes(), text].concat(),
    });
    Some((cells.len() as u16).to_be_bytes().into_iter().chain(cells_bytes).collect())
}
