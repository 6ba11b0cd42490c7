//! A decoded reply, and the one-line notation that tests compare it with.

use std::{
    fmt,
    io::{self, BufRead, Read},
};

/// Displays as `+OK`, `-ERR text`, `5`, `"bulk"`, `nil`, `[a, b]`, and so on; see each variant.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Value {
    /// `+OK`
    Simple(String),
    /// `-ERR text`
    Error(String),
    /// `5`
    Int(i64),
    /// `"text\x00"`
    Bulk(Vec<u8>),
    /// `nil`: RESP2's null string, and RESP3's null.
    Nil,
    /// `nil-array`: RESP2's null array.
    NilArray,
    /// `[a, b]`
    Array(Vec<Value>),
    /// `{k: v, k: v}`
    Map(Vec<(Value, Value)>),
    /// `set[a, b]`
    Set(Vec<Value>),
    /// `push[a, b]`
    Push(Vec<Value>),
    /// `double(1.5)`, with the server's own digits.
    Double(String),
    /// `true`
    Bool(bool),
    /// `big(123)`
    Big(String),
    /// `verbatim"txt:text"`
    Verbatim(Vec<u8>),
}

impl Value {
    /// Decodes one reply. Attributes are dropped.
    pub fn read(input: &mut impl BufRead) -> io::Result<Self> {
        let mut line = Vec::new();
        input.read_until(b'\n', &mut line)?;
        let invalid = || io::Error::other(format!("not RESP: {}", line.escape_ascii()));
        let [kind, rest @ .., b'\r', b'\n'] = &line[..] else {
            let cut_short = !line.ends_with(b"\n");
            return Err(if cut_short { io::ErrorKind::UnexpectedEof.into() } else { invalid() });
        };
        let text = String::from_utf8_lossy(rest);
        let length = || text.parse::<usize>().map_err(|_| invalid());
        Ok(match (kind, rest) {
            (b'+', _) => Self::Simple(text.into_owned()),
            (b'-', _) => Self::Error(text.into_owned()),
            (b':', _) => Self::Int(text.parse().map_err(|_| invalid())?),
            (b',', _) => Self::Double(text.into_owned()),
            (b'(', _) => Self::Big(text.into_owned()),
            (b'#', b"t" | b"f") => Self::Bool(rest == b"t"),
            (b'_', b"") | (b'$', b"-1") => Self::Nil,
            (b'*', b"-1") => Self::NilArray,
            (b'$', _) => Self::Bulk(read_bulk(input, length()?)?),
            (b'=', _) => Self::Verbatim(read_bulk(input, length()?)?),
            (b'*', _) => Self::Array(read_many(input, length()?)?),
            (b'~', _) => Self::Set(read_many(input, length()?)?),
            (b'>', _) => Self::Push(read_many(input, length()?)?),
            (b'%', _) => Self::Map(Self::Array(read_many(input, 2 * length()?)?).pairs()),
            (b'|', _) => {
                read_many(input, 2 * length()?)?;
                Self::read(input)?
            }
            _ => return Err(invalid()),
        })
    }

    pub fn bulk(bytes: impl AsRef<[u8]>) -> Self {
        Self::Bulk(bytes.as_ref().to_vec())
    }

    pub fn is_nil(&self) -> bool {
        matches!(self, Self::Nil | Self::NilArray)
    }

    /// Whether this is an error that starts with `prefix`; `""` stands for any.
    pub fn is_error(&self, prefix: &str) -> bool {
        matches!(self, Self::Error(text) if text.starts_with(prefix))
    }

    /// An integer, or a string that holds one.
    #[track_caller]
    pub fn int(&self) -> i64 {
        match self {
            Self::Int(number) => *number,
            _ => self.text().parse().unwrap_or_else(|_| panic!("not an integer: {self}")),
        }
    }

    /// The contents of any kind of string.
    #[track_caller]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Bulk(bytes) => bytes,
            Self::Verbatim(bytes) => &bytes["txt:".len()..],
            Self::Simple(text) | Self::Double(text) | Self::Big(text) => text.as_bytes(),
            _ => panic!("not a string: {self}"),
        }
    }

    #[track_caller]
    pub fn text(&self) -> &str {
        str::from_utf8(self.bytes()).expect("UTF-8")
    }

    /// The elements of an array, a set or a push.
    #[track_caller]
    pub fn items(&self) -> &[Self] {
        match self {
            Self::Array(items) | Self::Set(items) | Self::Push(items) => items,
            _ => panic!("not an array: {self}"),
        }
    }

    /// The entries of a map, or of the flat array that RESP2 has in its place.
    #[track_caller]
    pub fn pairs(&self) -> Vec<(Self, Self)> {
        match self {
            Self::Map(pairs) => pairs.clone(),
            _ => self.items().chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect(),
        }
    }

    /// The value under `name` among its [`pairs`](Self::pairs).
    #[track_caller]
    pub fn field(&self, name: &str) -> Self {
        let found = self.pairs().into_iter().find(|(key, _)| *key == name);
        found.unwrap_or_else(|| panic!("no {name} in {self}")).1
    }

    /// With every collection in it sorted, for replies in no set order.
    pub fn sorted(mut self) -> Self {
        self.sort_in_groups(1);
        self
    }

    /// As [`sorted`](Self::sorted), but flat arrays of fields and values keep their pairs.
    pub fn sorted_pairs(mut self) -> Self {
        self.sort_in_groups(2);
        self
    }

    fn sort_in_groups(&mut self, size: usize) {
        match self {
            Self::Array(items) | Self::Set(items) => {
                items.iter_mut().for_each(|item| item.sort_in_groups(size));
                let nested = items.iter().any(|item| matches!(item, Self::Array(_)));
                let mut groups: Vec<_> = items.chunks(if nested { 1 } else { size }).collect();
                groups.sort();
                *items = groups.concat();
            }
            Self::Map(pairs) => pairs.sort(),
            _ => {}
        }
    }
}

fn read_bulk(input: &mut impl BufRead, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length + 2];
    Read::read_exact(input, &mut bytes)?;
    if bytes.split_off(length) != b"\r\n" {
        return Err(io::Error::other("a bulk string does not end where its length says"));
    }
    Ok(bytes)
}

fn read_many(input: &mut impl BufRead, count: usize) -> io::Result<Vec<Value>> {
    (0..count).map(|_| Value::read(input)).collect()
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Simple(text) => write!(f, "+{text}"),
            Self::Error(text) => write!(f, "-{text}"),
            Self::Int(number) => write!(f, "{number}"),
            Self::Bulk(bytes) => write!(f, "\"{}\"", bytes.escape_ascii()),
            Self::Nil => f.write_str("nil"),
            Self::NilArray => f.write_str("nil-array"),
            Self::Array(items) => write!(f, "{items:?}"),
            Self::Map(pairs) => f.debug_map().entries(pairs.iter().map(|(k, v)| (k, v))).finish(),
            Self::Set(items) => write!(f, "set{items:?}"),
            Self::Push(items) => write!(f, "push{items:?}"),
            Self::Double(digits) => write!(f, "double({digits})"),
            Self::Bool(truth) => write!(f, "{truth}"),
            Self::Big(digits) => write!(f, "big({digits})"),
            Self::Verbatim(bytes) => write!(f, "verbatim\"{}\"", bytes.escape_ascii()),
        }
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Equal to a bulk or simple string with that text.
impl PartialEq<&str> for Value {
    fn eq(&self, text: &&str) -> bool {
        matches!(self, Self::Bulk(_) | Self::Simple(_)) && self.bytes() == text.as_bytes()
    }
}

impl PartialEq<i64> for Value {
    fn eq(&self, number: &i64) -> bool {
        *self == Self::Int(*number)
    }
}
