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
    /// The length of the argument at `offset`, if that has arrived and the argument has not.
    awaited_bytes: usize,
}

impl Parser {
    /// Reads the request at the start of `input`. After `Ok(None)`, call again with the same
    /// bytes and more behind them. `arguments` only grows when a request is complete.
    #[inline(always)]
    pub(crate) fn parse<'a>(
        &mut self,
        input: &'a [u8],
        limits: Limits,
        arguments: &mut Vec<&'a [u8]>,
    ) -> Result<Option<Request>, ProtocolError> {
        if input.first() != Some(&b'*') {
            return parse_inline(input);
        }
        if self.checked.is_some() && !self.has_completed(input, limits)? {
            return Ok(None);
        }
        let Some((count, mut rest)) = read_number(input, b'*')? else { return Ok(None) };
        if count > MAX_ARGUMENTS_BEFORE_AUTH {
            if count > MAX_ARGUMENTS {
                return Err(ProtocolError::InvalidCount);
            } else if !limits.authenticated {
                return Err(ProtocolError::UnauthenticatedCount);
            }
        }
        for read in 0..count {
            match read_bulk(&mut rest, limits) {
                Ok(Bulk::Whole(bulk)) => arguments.push(bulk),
                unfinished => {
                    arguments.truncate(arguments.len() - read);
                    self.pause(input.len() - rest.len(), count - read, unfinished?);
                    return Ok(None);
                }
            }
        }
        Ok(Some(Request::InPlace { wire_bytes: input.len() - rest.len() }))
    }

    /// Checks what has arrived of an incomplete request since the last call.
    #[cold]
    fn has_completed(&mut self, input: &[u8], limits: Limits) -> Result<bool, ProtocolError> {
        let Some(Progress { offset, arguments_left, .. }) = self.checked.take() else {
            return Ok(true);
        };
        let mut rest = &input[offset..];
        for left in (1..=arguments_left).rev() {
            if let unfinished @ Bulk::Arriving(_) = read_bulk(&mut rest, limits)? {
                self.pause(input.len() - rest.len(), left, unfinished);
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn pause(&mut self, offset: usize, arguments_left: usize, bulk: Bulk<'_>) {
        let awaited_bytes = if let Bulk::Arriving(length) = bulk { length } else { 0 };
        self.checked = Some(Progress { offset, arguments_left, awaited_bytes });
    }

    /// Of an incomplete request: the bytes before the argument that is arriving, and its length.
    pub(crate) fn arriving(&self) -> (usize, usize) {
        self.checked.map_or((0, 0), |progress| (progress.offset, progress.awaited_bytes))
    }

    /// Forgets an incomplete request, for a caller that will go back to an earlier one.
    pub(crate) fn rewind(&mut self) {
        self.checked = None;
    }
}

enum Bulk<'a> {
    Whole(&'a [u8]),
    /// Its length, or 0 if that is still to come too.
    Arriving(usize),
}

/// Advances over a bulk string if all of it is there.
#[inline(always)]
fn read_bulk<'a>(input: &mut &'a [u8], limits: Limits) -> Result<Bulk<'a>, ProtocolError> {
    let Some((length, body)) = read_number(input, b'$')? else { return Ok(Bulk::Arriving(0)) };
    if length > limits.max_bulk_bytes {
        return Err(ProtocolError::InvalidLength);
    }
    if length > MAX_BULK_BYTES_BEFORE_AUTH && !limits.authenticated {
        return Err(ProtocolError::UnauthenticatedLength);
    }
    // Like Redis, skip the two bytes that end a bulk string without looking at them.
    let Some((bulk, [_, _, rest @ ..])) = body.split_at_checked(length) else {
        return Ok(Bulk::Arriving(length));
    };
    *input = rest;
    Ok(Bulk::Whole(bulk))
}

/// The number on a line that starts with `kind`, and what follows the line.
#[inline(always)]
fn read_number(input: &[u8], kind: u8) -> Result<Option<(usize, &[u8])>, ProtocolError> {
    let digit = |byte: u8| usize::from(byte - b'0');
    match *input {
        [first, ones @ b'0'..=b'9', b'\r', _, ref rest @ ..] if first == kind => {
            Ok(Some((digit(ones), rest)))
        }
        [first, tens @ b'1'..=b'9', ones @ b'0'..=b'9', b'\r', _, ref rest @ ..]
            if first == kind =>
        {
            Ok(Some((digit(tens) * 10 + digit(ones), rest)))
        }
        _ => {
            let read = read_long_number(input, kind)?;
            Ok(read.map(|(number, line_bytes)| (number, &input[line_bytes..])))
        }
    }
}

#[inline(never)]
fn read_long_number(input: &[u8], kind: u8) -> Result<Option<(usize, usize)>, ProtocolError> {
    let is_count = kind == b'*';
    let (too_big, invalid) = if is_count {
        (ProtocolError::CountLineTooBig, ProtocolError::InvalidCount)
    } else {
        (ProtocolError::LengthLineTooBig, ProtocolError::InvalidLength)
    };
    let line = match *input {
        [] => return Ok(None),
        [first, ..] if first != kind => return Err(ProtocolError::ExpectedBulk(first)),
        [_, ref line @ ..] => line,
    };
    let end = find_within_line_limit(b'\r', line, too_big)?.filter(|end| end + 1 < line.len());
    let Some(end) = end else { return Ok(None) };
    let number = parse_int(&line[..end]).ok_or(invalid)?;
    // A negative count is an empty request.
    let number = usize::try_from(number).ok().or(is_count.then_some(0)).ok_or(invalid)?;
    Ok(Some((number, end + 3)))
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

#[cold]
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
