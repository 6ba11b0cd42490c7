//! Reads requests in place. Memory is only ever spent on bytes that have arrived.

use crate::base::{number::parse_int, words};

/// The longest inline request, and the longest line that announces a length.
const MAX_LINE_BYTES: usize = 64 * 1024;
const MAX_ARGUMENTS: usize = i32::MAX as usize;
const MAX_ARGUMENTS_BEFORE_AUTH: usize = 10;
const MAX_BULK_BYTES_BEFORE_AUTH: usize = 16 * 1024;

/// The stream cannot be read any further: answer with this and close.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum ProtocolError {
    #[error("ERR Protocol error: too big inline request")]
    InlineTooBig,
    #[error("ERR Protocol error: unbalanced quotes in request")]
    UnbalancedQuotes,
    #[error("ERR Protocol error: too big mbulk count string")]
    CountLineTooBig,
    #[error("ERR Protocol error: invalid multibulk length")]
    InvalidCount,
    #[error("ERR Protocol error: unauthenticated multibulk length")]
    UnauthenticatedCount,
    #[error("ERR Protocol error: expected '$', got '{}'", char::from(*.0))]
    ExpectedBulk(u8),
    #[error("ERR Protocol error: too big bulk count string")]
    LengthLineTooBig,
    #[error("ERR Protocol error: invalid bulk length")]
    InvalidLength,
    #[error("ERR Protocol error: unauthenticated bulk length")]
    UnauthenticatedLength,
}

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) max_bulk_bytes: usize,
    pub(crate) authenticated: bool,
}

/// One complete request, which may have no arguments at all.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Request {
    /// Its arguments were appended to the caller's list.
    InPlace { wire_bytes: usize },
    /// Quoting makes the words of an inline request differ from their bytes on the wire.
    Inline { wire_bytes: usize, words: Vec<Vec<u8>> },
}

/// Remembers how far an incomplete request has been checked, so that one which arrives in many
/// pieces is still read in linear time.
#[derive(Default)]
pub(crate) struct Parser {
    checked: Option<Progress>,
}

#[derive(Clone, Copy)]
struct Progress {
    offset: usize,
    arguments_left: usize,
}

impl Parser {
    /// Reads the request at the start of `input`. After `Ok(None)`, call again with the same
    /// bytes and more behind them. `arguments` only grows when a request is complete.
    #[inline]
    pub(crate) fn parse<'a>(
        &mut self,
        input: &'a [u8],
        limits: Limits,
        arguments: &mut Vec<&'a [u8]>,
    ) -> Result<Option<Request>, ProtocolError> {
        match input.first() {
            None => return Ok(None),
            Some(b'*') => {}
            Some(_) => return parse_inline(input),
        }
        if let Some(progress) = &mut self.checked {
            if !read_bulks(input, progress, limits, |_| ())? {
                return Ok(None);
            }
            self.checked = None;
        }
        let (too_big, invalid) = (ProtocolError::CountLineTooBig, ProtocolError::InvalidCount);
        let Some((count, offset)) = read_number(input, 1, too_big, invalid)? else {
            return Ok(None);
        };
        let arguments_left = usize::try_from(count).unwrap_or(0);
        if arguments_left > MAX_ARGUMENTS {
            return Err(invalid);
        }
        if arguments_left > MAX_ARGUMENTS_BEFORE_AUTH && !limits.authenticated {
            return Err(ProtocolError::UnauthenticatedCount);
        }
        let mut progress = Progress { offset, arguments_left };
        let before = arguments.len();
        let outcome = read_bulks(input, &mut progress, limits, |bulk| arguments.push(bulk));
        if outcome == Ok(true) {
            return Ok(Some(Request::InPlace { wire_bytes: progress.offset }));
        }
        arguments.truncate(before);
        outcome?;
        self.checked = Some(progress);
        Ok(None)
    }

    /// Forgets an incomplete request, for a caller that will go back to an earlier one.
    pub(crate) fn rewind(&mut self) {
        self.checked = None;
    }
}

/// Advances over whole bulk strings, and says whether the last one was among them.
#[inline]
fn read_bulks<'a>(
    input: &'a [u8],
    progress: &mut Progress,
    limits: Limits,
    mut found: impl FnMut(&'a [u8]),
) -> Result<bool, ProtocolError> {
    let (too_big, invalid) = (ProtocolError::LengthLineTooBig, ProtocolError::InvalidLength);
    while progress.arguments_left > 0 {
        match input.get(progress.offset) {
            None => return Ok(false),
            Some(b'$') => {}
            Some(&other) => return Err(ProtocolError::ExpectedBulk(other)),
        }
        let Some((length, start)) = read_number(input, progress.offset + 1, too_big, invalid)?
        else {
            return Ok(false);
        };
        let length = usize::try_from(length).map_err(|_| invalid)?;
        if length > limits.max_bulk_bytes {
            return Err(invalid);
        }
        if length > MAX_BULK_BYTES_BEFORE_AUTH && !limits.authenticated {
            return Err(ProtocolError::UnauthenticatedLength);
        }
        // Like Redis, skip the two bytes that end a bulk string without looking at them.
        let Some([bulk @ .., _, _]) = input.get(start..start + length + 2) else {
            return Ok(false);
        };
        found(bulk);
        progress.offset = start + length + 2;
        progress.arguments_left -= 1;
    }
    Ok(true)
}

/// The number on the line at `at`, and the offset of the next line.
#[inline(always)]
fn read_number(
    input: &[u8],
    at: usize,
    too_big: ProtocolError,
    invalid: ProtocolError,
) -> Result<Option<(i64, usize)>, ProtocolError> {
    let digit = |byte: u8| i64::from(byte - b'0');
    match input[at..] {
        [ones @ b'0'..=b'9', b'\r', _, ..] => Ok(Some((digit(ones), at + 3))),
        [tens @ b'1'..=b'9', ones @ b'0'..=b'9', b'\r', _, ..] => {
            Ok(Some((digit(tens) * 10 + digit(ones), at + 4)))
        }
        ref rest => match find_within_line_limit(b'\r', rest, too_big)? {
            Some(end) if end + 1 < rest.len() => {
                Ok(Some((parse_int(&rest[..end]).ok_or(invalid)?, at + end + 2)))
            }
            _ => Ok(None),
        },
    }
}

fn find_within_line_limit(
    terminator: u8,
    input: &[u8],
    too_big: ProtocolError,
) -> Result<Option<usize>, ProtocolError> {
    match memchr::memchr(terminator, &input[..input.len().min(MAX_LINE_BYTES + 1)]) {
        None if input.len() > MAX_LINE_BYTES => Err(too_big),
        found => Ok(found),
    }
}

fn parse_inline(input: &[u8]) -> Result<Option<Request>, ProtocolError> {
    let Some(end) = find_within_line_limit(b'\n', input, ProtocolError::InlineTooBig)? else {
        return Ok(None);
    };
    let words = words::split(&input[..end]).map_err(|_| ProtocolError::UnbalancedQuotes)?;
    Ok(Some(Request::Inline { wire_bytes: end + 1, words }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { max_bulk_bytes: 1000, authenticated: true };

    #[test]
    fn a_request_fed_byte_by_byte_completes_on_its_last_byte() {
        let value = "v".repeat(123);
        let wire = format!("*3\r\n$3\r\nSET\r\n$0\r\n\r\n$123\r\n{value}\r\n").into_bytes();
        let (mut parser, mut arguments) = (Parser::default(), Vec::new());
        for cut in 0..wire.len() {
            assert_eq!(parser.parse(&wire[..cut], LIMITS, &mut arguments), Ok(None));
            assert!(arguments.is_empty());
        }
        let request = parser.parse(&wire, LIMITS, &mut arguments);
        assert_eq!(request, Ok(Some(Request::InPlace { wire_bytes: wire.len() })));
        assert_eq!(arguments, [b"SET", &b""[..], value.as_bytes()]);
    }

    #[test]
    fn malformed_requests_name_their_fault() {
        for (wire, expected) in [
            ("*x\r\n", ProtocolError::InvalidCount),
            ("*3000000000\r\n", ProtocolError::InvalidCount),
            ("*1\r\n+a\r\n", ProtocolError::ExpectedBulk(b'+')),
            ("*1\r\n$-1\r\n", ProtocolError::InvalidLength),
            ("*1\r\n$1001\r\n", ProtocolError::InvalidLength),
            ("get \"a\r\n", ProtocolError::UnbalancedQuotes),
            (&"a".repeat(MAX_LINE_BYTES + 1), ProtocolError::InlineTooBig),
        ] {
            let outcome = Parser::default().parse(wire.as_bytes(), LIMITS, &mut Vec::new());
            assert_eq!(outcome, Err(expected));
        }
    }
}
