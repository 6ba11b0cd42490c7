//! Ids and keys. An id is exactly its row's key as text, with the parts joined by `:`.
//!
//! A part may hold a `:` itself, so in a key with several texts, two rows can have one *plain* id.
//! Such a row has a *quoted* id too, in which those parts stand in double quotes, as in CSV.

use std::{borrow::Cow, sync::LazyLock};

use regex::bytes::Regex;
use smallvec::SmallVec;

/// Well above what either server can keep in an index.
const MAX_ID_BYTES: usize = 8192;
/// Colons inside the parts of a composite key. Each one multiplies the ways to read its id.
const MAX_INNER_COLONS: usize = 16;

/// One value for each column of a key.
pub(in crate::source) type Tuple<'a> = SmallVec<[Cow<'a, [u8]>; 2]>;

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
    Binary {
        exact_bytes: Option<usize>,
    },
    /// Like `Opaque`, but each value has one spelling, as in an enum.
    Label,
    /// Only the server knows which texts are valid, so each is sent in a query of its own.
    Opaque,
}

impl KeyKind {
    pub const BYTES: Self = Self::Binary { exact_bytes: None };

    pub fn only_server_validates(self) -> bool {
        matches!(self, Self::Label | Self::Opaque)
    }

    /// Whether nothing but the next colon tells where a value ends.
    fn is_free(self) -> bool {
        matches!(self, Self::Text { .. } | Self::BYTES | Self::Label | Self::Opaque)
    }

    /// Whether some value of this kind is written as `text`.
    fn holds(self, text: &[u8]) -> bool {
        static DECIMAL: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"-?(0|[1-9]\d*)(\.\d+)?|NaN|-?Infinity"));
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
            Self::Date => is_date(text.strip_suffix(b" BC").unwrap_or(text)),
            Self::Timestamp { zone } => (text.strip_suffix(b" BC").unwrap_or(text))
                .strip_suffix(zone.as_bytes())
                .and_then(|text| text.split_at_checked(memchr::memchr(b' ', text)?))
                .is_some_and(|(date, time)| is_date(date) && TIME.is_match(time)),
            Self::Text { max_chars, padded } => string().is_some_and(|it| {
                it.chars().count() <= max_chars && !(padded && it.ends_with(' '))
            }),
            Self::Binary { exact_bytes } => exact_bytes.is_none_or(|size| size == text.len()),
            Self::Label | Self::Opaque => string().is_some(),
        }
    }

    /// The part of an id for a value that the server writes as `text`.
    pub fn id_part(self, text: &[u8]) -> &[u8] {
        match (self, text) {
            (Self::Boolean, b"t") => b"true",
            (Self::Boolean, b"f") => b"false",
            // MySQL's ZEROFILL pads a query's answer, and not the log.
            (Self::Decimal, [b'0', b'0'..=b'9', ..]) => self.id_part(&text[1..]),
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

/// MySQL also has dates with zeros for what is unknown, and PostgreSQL longer years.
fn is_date(text: &[u8]) -> bool {
    static DATE: LazyLock<Regex> = LazyLock::new(|| pattern(r"(\d{4}|[1-9]\d{4,6})-\d\d-\d\d"));
    if !DATE.is_match(text) {
        return false;
    }
    let number = |digits: &[u8]| digits.iter().fold(0, |n, digit| n * 10 + u32::from(digit - b'0'));
    let (year, rest) = text.split_at(text.len() - "-01-01".len());
    let (year, month, day) = (number(year), number(&rest[1..3]), number(&rest[4..]));
    let days = match month {
        2 if year % 4 == 0 && (year % 100 != 0 || year % 400 == 0) => 29,
        2 => 28,
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    };
    month <= 12 && day <= days
}

/// An id that more than one tuple has.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "the id could mean several rows; put each part that holds a colon in double quotes, as in \
     a:\"b:c\""
)]
pub(in crate::source) struct Ambiguous;

impl Key {
    /// The tuple that `id` names, if the key's types can hold any.
    pub fn read<'a>(&self, id: &'a [u8]) -> Result<Option<Tuple<'a>>, Ambiguous> {
        let colons = || memchr::memchr_iter(b':', id).count();
        if id.len() > MAX_ID_BYTES || self.0.is_empty() {
            return Ok(id.is_empty().then(Tuple::new));
        }
        if let Some(tuple) = self.unquote(id) {
            let fits = self.0.iter().zip(&tuple).all(|(column, part)| column.kind.holds(part));
            return Ok(fits.then_some(tuple));
        }
        if self.0.len() > 1 && colons() >= self.0.len() + MAX_INNER_COLONS {
            return if self.has_quoted_ids() { Err(Ambiguous) } else { Ok(None) };
        }
        let mut readings = Vec::new();
        read(&self.0, id, &mut Tuple::new(), &mut readings);
        if readings.len() > 1 { Err(Ambiguous) } else { Ok(readings.pop()) }
    }

    /// A row's tuple, from the server's text for each key column. A NULL leaves it without one.
    pub fn tuple(
        &self,
        texts: impl IntoIterator<Item = Option<impl AsRef<[u8]>>>,
    ) -> Option<Tuple<'static>> {
        let parts = self.0.iter().zip(texts);
        parts
            .map(|(column, text)| Some(column.kind.id_part(text?.as_ref()).to_vec().into()))
            .collect()
    }

    /// The plain id of `tuple`, and then its quoted id if it has one. A filter holds both, so that
    /// an ambiguous id gets its error, and not a nil.
    pub fn ids(&self, tuple: &Tuple<'_>) -> SmallVec<[Vec<u8>; 2]> {
        std::iter::once(tuple.join(&b':')).chain(self.quote(tuple)).collect()
    }

    fn has_quoted_ids(&self) -> bool {
        self.0.iter().filter(|column| column.kind.is_free()).count() > 1
    }

    fn quote(&self, tuple: &Tuple<'_>) -> Option<Vec<u8>> {
        let needs_quotes = |part: &[u8]| part.contains(&b':') || part.starts_with(b"\"");
        if !self.has_quoted_ids() || !tuple.iter().any(|part| part.contains(&b':')) {
            return None;
        }
        let parts = tuple.iter().map(|part| match needs_quotes(part) {
            true => {
                let doubled =
                    part.split(|&byte| byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..]);
                [b"\"", &doubled[..], b"\""].concat()
            }
            false => part.to_vec(),
        });
        Some(parts.collect::<Vec<_>>().join(&b':'))
    }

    /// The tuple whose quoted id is exactly `id`.
    fn unquote<'a>(&self, id: &[u8]) -> Option<Tuple<'a>> {
        if !self.has_quoted_ids() || !id.contains(&b'"') {
            return None;
        }
        let (mut parts, mut in_quotes, mut bytes) = (vec![Vec::new()], false, id.iter().peekable());
        while let Some(&byte) = bytes.next() {
            let part = parts.last_mut()?;
            match byte {
                b'"' if in_quotes && bytes.next_if_eq(&&b'"').is_some() => part.push(byte),
                b'"' if in_quotes || part.is_empty() => in_quotes = !in_quotes,
                b':' if !in_quotes => parts.push(Vec::new()),
                _ => part.push(byte),
            }
        }
        let tuple: Tuple<'a> = parts.into_iter().map(Cow::Owned).collect();
        (tuple.len() == self.0.len() && self.quote(&tuple)? == id).then_some(tuple)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|column| column.name.as_str())
    }
}

/// Stops at the second reading.
fn read<'a>(
    columns: &[KeyColumn],
    rest: &'a [u8],
    before: &mut Tuple<'a>,
    readings: &mut Vec<Tuple<'a>>,
) {
    match columns {
        [last] if last.kind.holds(rest) => {
            readings.push(before.iter().cloned().chain([rest.into()]).collect());
        }
        [] | [_] => {}
        [first, others @ ..] => {
            for colon in memchr::memchr_iter(b':', rest) {
                if readings.len() < 2 && first.kind.holds(&rest[..colon]) {
                    before.push(rest[..colon].into());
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
            (Decimal, &["0", "-1.50", "-Infinity"], &["01.5", "1.", ".5", "1e3", "1\n"]),
            (Uuid, &[uuid], &[&uuid.to_uppercase(), &uuid.replace('-', "")]),
            (
                Date,
                &["2024-02-29", "2000-02-29", "0000-00-00", "12345-01-01", "0044-03-15 BC"],
                &["1900-02-29", "2024-13-01", "02024-01-01", "today"],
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
            let names_a_row = |id: &&str| key(&[kind]).read(id.as_bytes()) != Ok(None);
            assert!(valid.iter().all(names_a_row), "{kind:?}");
            assert_eq!(invalid.iter().copied().find(names_a_row), None, "{kind:?}");
        }
    }

    #[test]
    fn a_composite_id_names_one_tuple_or_is_ambiguous() {
        let small = Integer { bits: 8, signed: true };
        let read = |kinds: &[KeyKind], id: &str| {
            let tuple = key(kinds).read(id.as_bytes())?;
            Ok(tuple.map(|parts| String::from_utf8(parts.join(&b'|')).unwrap()).unwrap_or_default())
        };
        assert_eq!(read(&[TEXT, TEXT], "a:b:c"), Err(Ambiguous));
        assert_eq!(read(&[TEXT; 8], &":".repeat(5000)), Err(Ambiguous));
        assert_eq!(read(&[TEXT, TEXT], r#"a:"b:c""#).unwrap(), "a|b:c");
        assert_eq!(read(&[TEXT, TEXT], r#""a":b"#).unwrap(), r#""a"|b"#);
        assert_eq!(read(&[TEXT, small], "a:b:1").unwrap(), "a:b|1");
        assert_eq!(read(&[Binary { exact_bytes: Some(2) }; 2], ":::::").unwrap(), "::|::");
        assert_eq!(read(&[small, small], "1").unwrap(), "");
        let tuple = key(&[Boolean, Decimal]).tuple([Some("t"), Some("0000.50")]).unwrap();
        assert_eq!(tuple.join(&b':'), b"true:0.50");
        assert_eq!(key(&[TEXT, TEXT]).tuple([Some("a"), None]), None);
    }

    #[test]
    fn the_last_id_of_a_tuple_names_it_and_no_other() {
        let (key, mut rng) = (key(&[TEXT; 3]), fastrand::Rng::with_seed(1));
        for _ in 0..2000 {
            let mut part = || (0..rng.u8(..4)).map(|_| rng.choice(*b"a:\"").unwrap()).collect();
            let tuple: Tuple<'_> = (0..3).map(|_| Cow::Owned(part())).collect();
            let id = key.ids(&tuple).pop().unwrap();
            assert_eq!(key.read(&id).unwrap().unwrap()[..], tuple[..]);
        }
    }
}
