//! A reply as a value, for commands in process.

use bytes::{Buf, Bytes, BytesMut};

use crate::base::number::parse_int;

/// What a Redis command answered. Doubles, booleans and maps come only after `HELLO 3`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Reply {
    /// No value.
    Nil,
    /// An integer.
    Int(i64),
    /// A string, or a status such as `OK`.
    Bytes(Bytes),
    /// An array, a set or a push.
    Array(Vec<Reply>),
    /// An error within an array, as from `EXEC`.
    Error(String),
    /// A double.
    Double(f64),
    /// A boolean.
    Bool(bool),
    /// A map, in the order in which it came.
    Map(Vec<(Reply, Reply)>),
}

impl Reply {
    /// An integer, or a string that is one.
    pub fn as_int(&self) -> Option<i64> {
        if let Self::Int(int) = self { Some(*int) } else { parse_int(self.as_bytes()?) }
    }

    /// A string.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        if let Self::Bytes(bytes) = self { Some(bytes) } else { None }
    }

    /// A string that is UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        str::from_utf8(self.as_bytes()?).ok()
    }

    /// The items of an array.
    pub fn into_array(self) -> Option<Vec<Self>> {
        if let Self::Array(items) = self { Some(items) } else { None }
    }
}

/// Reads what our own server wrote, and so trusts it. It looks at each element once, however the
/// input is cut.
#[derive(Default)]
pub(super) struct ReplyReader {
    /// The aggregates that have begun: their type, their length and the elements so far.
    open: Vec<(u8, usize, Vec<Reply>)>,
}

impl ReplyReader {
    /// The next reply, or `None` until more input has come.
    pub(super) fn read(&mut self, input: &mut BytesMut) -> Option<Reply> {
        loop {
            let whole = self.open.pop_if(|(_, length, items)| items.len() == *length);
            let element = match whole {
                Some((b'%', _, items)) => {
                    let mut items = items.into_iter();
                    Reply::Map(std::iter::from_fn(|| items.next().zip(items.next())).collect())
                }
                Some((_, _, items)) => Reply::Array(items),
                None => match self.read_line(input)? {
                    Some(element) => element,
                    None => continue,
                },
            };
            match self.open.last_mut() {
                Some((_, _, items)) => items.push(element),
                None => return Some(element),
            }
        }
    }

    /// An element, or within `Some` none for the head of an aggregate.
    fn read_line(&mut self, input: &mut BytesMut) -> Option<Option<Reply>> {
        /// A verbatim string opens with its format, such as `txt:`.
        const FORMAT_BYTES: usize = 4;
        let end = memchr::memchr(b'\n', input)? + 1;
        let (kind, line) = (input[0], &input[1..end - 2]);
        let text = || String::from_utf8_lossy(line);
        let element = match (kind, parse_int(line)) {
            (b':', Some(int)) => Some(Reply::Int(int)),
            (b'$' | b'=', Some(length @ 0..)) => {
                let length = length as usize;
                if input.len() < end + length + 2 {
                    return None;
                }
                let string = input.split_to(end + length + 2).freeze();
                let start = end + if kind == b'=' { FORMAT_BYTES } else { 0 };
                return Some(Some(Reply::Bytes(string.slice(start..end + length))));
            }
            (b'*' | b'~' | b'>' | b'%', Some(length @ 0..)) => {
                let elements = length as usize * if kind == b'%' { 2 } else { 1 };
                self.open.push((kind, elements, Vec::new()));
                None
            }
            (b'$' | b'*' | b'_', _) => Some(Reply::Nil),
            (b'-', _) => Some(Reply::Error(text().into_owned())),
            (b',', _) => Some(Reply::Double(text().parse().unwrap_or(f64::NAN))),
            (b'#', _) => Some(Reply::Bool(line == b"t")),
            _ => Some(Reply::Bytes(Bytes::copy_from_slice(line))),
        };
        input.advance(end);
        Some(element)
    }
}
