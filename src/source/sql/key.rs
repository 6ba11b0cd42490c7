//! Ids and keys. An id is exactly its row's key as text, with the parts joined by `:`.

use std::sync::LazyLock;

use regex::bytes::Regex;
use smallvec::SmallVec;

/// Well above what either server can keep in an index.
const MAX_ID_BYTES: usize = 8192;
/// Colons inside the parts of a composite key. Each one multiplies the ways to read its id.
const MAX_INNER_COLONS: usize = 16;
const MAX_READINGS: usize = 1024;

/// One value for each column of a key.
pub(in crate::source) type Tuple<'a> = SmallVec<[&'a [u8]; 2]>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::source) struct Key(pub Vec<KeyColumn>);

#[derive(Clone, Debug, PartialEq)]
pub(in crate::source) struct KeyColumn {
    pub name: String,
    pub kind: KeyKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::source) enum KeyKind {
    Integer {
        bits: u32,
        signed: bool,
    },
    Decimal,
    Boolean,
    Uuid,
    Date,
    /// `zone` is what follows the seconds.
    Timestamp {
        zone: &'static str,
    },
    /// With `padded`, trailing spaces are no part of the value.
    Text {
        max_chars: usize,
        padded: bool,
    },
    Binary,
    /// Only the server knows which texts are valid, so each is sent in a query of its own.
    Opaque,
}

impl KeyKind {
    /// Whether some value of this kind is written as `text`.
    fn holds(self, text: &[u8]) -> bool {
        static DECIMAL: LazyLock<Regex> = LazyLock::new(|| pattern(r"-?(0|[1-9]\d*)(\.\d+)?|NaN"));
        static UUID: LazyLock<Regex> =
            LazyLock::new(|| pattern("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"));
        static TIME: LazyLock<Regex> =
            LazyLock::new(|| pattern(r" ([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?"));

        let string = || str::from_utf8(text).ok().filter(|string| !string.contains('\0'));
        match self {
            Self::Integer { bits, signed } => string().is_some_and(|string| {
                let number = string.parse().map(|number| wrap_integer(number, bits, signed));
                number.is_ok_and(|number| itoa::Buffer::new().format(number) == string)
            }),
            Self::Decimal => DECIMAL.is_match(text),
            Self::Boolean => matches!(text, b"true" | b"false"),
            Self::Uuid => UUID.is_match(text),
            Self::Date | Self::Timestamp { .. } if matches!(text, b"infinity" | b"-infinity") => {
                true
            }
            Self::Date => is_date(text),
            Self::Timestamp { zone } => text
                .strip_suffix(zone.as_bytes())
                .and_then(|text| text.split_at_checked("2000-01-01".len()))
                .is_some_and(|(date, time)| is_date(date) && TIME.is_match(time)),
            Self::Text { max_chars, padded } => string().is_some_and(|it| {
                it.chars().count() <= max_chars && !(padded && it.ends_with(' '))
            }),
            Self::Binary => true,
            Self::Opaque => string().is_some(),
        }
    }

    /// The part of an id for a value that the server writes as `text`.
    fn id_part(self, text: &[u8]) -> &[u8] {
        match (self, text) {
            (Self::Boolean, b"t") => b"true",
            (Self::Boolean, b"f") => b"false",
            (Self::Text { padded: true, .. }, _) => {
                &text[..text.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)]
            }
            _ => text,
        }
    }
}

/// The number that the low `bits` of `number` stand for.
pub(in crate::source) fn wrap_integer(number: i128, bits: u32, signed: bool) -> i128 {
    if signed { number << (128 - bits) >> (128 - bits) } else { number & ((1 << bits) - 1) }
}

fn pattern(whole: &str) -> Regex {
    Regex::new(&format!("(?-u)^(?:{whole})$")).expect("a valid pattern")
}

fn is_date(text: &[u8]) -> bool {
    static DATE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\d{4}-\d\d-\d\d"));
    if !DATE.is_match(text) {
        return false;
    }
    let number = |digits: &[u8]| digits.iter().fold(0, |n, digit| n * 10 + u32::from(digit - b'0'));
    let (year, month, day) = (number(&text[..4]), number(&text[5..7]), number(&text[8..]));
    let days = match month {
        2 if year % 4 == 0 && (year % 100 != 0 || year % 400 == 0) => 29,
        2 => 28,
        4 | 6 | 9 | 11 => 30,
        1..=12 => 31,
        _ => 0,
    };
    year > 0 && (1..=days).contains(&day)
}

impl Key {
    /// Every tuple whose id is `id`. There can be several, since a part may hold a `:` itself.
    pub fn readings<'a>(&self, id: &'a [u8]) -> Vec<Tuple<'a>> {
        let colons = || memchr::memchr_iter(b':', id).count();
        let mut readings = Vec::new();
        if (1..=MAX_ID_BYTES).contains(&id.len())
            && (self.0.len() == 1 || colons() < self.0.len() + MAX_INNER_COLONS)
        {
            read(&self.0, id, &mut Tuple::new(), &mut readings);
        }
        readings
    }

    /// The id of a row, from the server's text for each key column. A NULL leaves it without one.
    pub fn id(&self, texts: impl IntoIterator<Item = Option<impl AsRef<[u8]>>>) -> Option<Vec<u8>> {
        let mut id = Vec::new();
        for (column, text) in self.0.iter().zip(texts) {
            id.extend_from_slice(column.kind.id_part(text?.as_ref()));
            id.push(b':');
        }
        id.pop().map(|_| id)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|column| column.name.as_str())
    }
}

fn read<'a>(
    columns: &[KeyColumn],
    rest: &'a [u8],
    before: &mut Tuple<'a>,
    readings: &mut Vec<Tuple<'a>>,
) {
    match columns {
        [last] if last.kind.holds(rest) => {
            readings.push(before.iter().copied().chain([rest]).collect());
        }
        [] | [_] => {}
        [first, others @ ..] => {
            for colon in memchr::memchr_iter(b':', rest) {
                if readings.len() < MAX_READINGS && first.kind.holds(&rest[..colon]) {
                    before.push(&rest[..colon]);
                    read(others, &rest[colon + 1..], before, readings);
                    before.pop();
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{KeyKind::*, *};

    const TEXT: KeyKind = Text { max_chars: usize::MAX, padded: false };

    fn key(kinds: &[KeyKind]) -> Key {
        Key(kinds.iter().map(|&kind| KeyColumn { name: String::new(), kind }).collect())
    }

    #[test]
    fn an_id_is_only_the_exact_text_of_a_value() {
        let uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
        let cases: [(_, &[&str], &[&str]); 8] = [
            (
                Integer { bits: 16, signed: true },
                &["0", "-32768", "32767"],
                &["", "007", "+7", "-0", " 7", "7.0", "32768", "65543", "７"],
            ),
            (Integer { bits: 64, signed: false }, &["18446744073709551615"], &["-1"]),
            (Decimal, &["0", "-1.50"], &["01.5", "1.", ".5", "1e3", "1\n"]),
            (Uuid, &[uuid], &[&uuid.to_uppercase(), &uuid.replace('-', "")]),
            (
                Date,
                &["2024-02-29", "2000-02-29"],
                &["1900-02-29", "2024-13-01", "0000-01-01", "today"],
            ),
            (
                Timestamp { zone: "+00" },
                &["2024-01-31 23:59:59.5+00"],
                &["2024-01-31 24:00:00+00", "2024-01-31 23:59:59", "2024-01-31+00"],
            ),
            (Text { max_chars: 2, padded: true }, &["éé", " a"], &["abc", "a ", "a\0"]),
            (Boolean, &["true"], &["t", "1"]),
        ];
        for (kind, valid, invalid) in cases {
            let names_a_row = |id: &&str| !key(&[kind]).readings(id.as_bytes()).is_empty();
            assert!(valid.iter().all(names_a_row), "{kind:?}");
            assert_eq!(invalid.iter().copied().find(names_a_row), None, "{kind:?}");
        }
    }

    #[test]
    fn a_composite_id_is_read_in_every_way_that_its_types_allow() {
        let small = Integer { bits: 8, signed: true };
        let readings = |kinds: &[KeyKind], id: &str| -> Vec<_> {
            let readings = key(kinds).readings(id.as_bytes());
            readings.iter().map(|parts| String::from_utf8(parts.join(&b'|')).unwrap()).collect()
        };
        assert_eq!(readings(&[TEXT, TEXT], "a:b:c"), ["a|b:c", "a:b|c"]);
        assert_eq!(readings(&[TEXT, small], "a:b:1"), ["a:b|1"]);
        assert!(readings(&[small, small], "1").is_empty());
        assert!(readings(&[TEXT; 8], &":".repeat(5000)).is_empty());
        assert_eq!(key(&[Boolean, TEXT]).id([Some("t"), Some("a:b")]).unwrap(), b"true:a:b");
        assert_eq!(key(&[TEXT, TEXT]).id([Some("a"), None]), None);
    }
}
