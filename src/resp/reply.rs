//! Writes replies straight into a connection's output, in RESP2 or RESP3.

use bytes::Bytes;

use crate::base::number::write_float;

/// From this size on, a value is sent from where it is stored instead of being copied.
const MIN_SHARED_BYTES: usize = 16 * 1024;
const SHORT_REPLY_BYTES: usize = 64;

/// A reply is past its limit.
pub(crate) struct TooLarge;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Protocol {
    #[default]
    Resp2,
    Resp3,
}

/// Encoded replies. Aggregates are written as a header followed by their elements.
pub(crate) struct Reply {
    encoded: Vec<u8>,
    /// Large values, each with the offset in `encoded` at which it belongs.
    shared: Vec<(usize, Bytes)>,
    shared_bytes: usize,
    /// Where a double is written until its length is known.
    digits: Vec<u8>,
    /// Past this length the buffer drops what it would have to grow for. So nothing is missing from
    /// one that [is within it](Self::is_over_limit), even after a rewind.
    limit_bytes: usize,
    /// Earlier commands of a transaction have used up the limit.
    is_spent: bool,
    pub(crate) protocol: Protocol,
}

impl Default for Reply {
    fn default() -> Self {
        Self::new(Protocol::default())
    }
}

/// A position in a [`Reply`], to go back to or to put a header at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Mark(usize);

impl Reply {
    pub(crate) fn new(protocol: Protocol) -> Self {
        let (encoded, shared, digits) = Default::default();
        Self {
            encoded,
            shared,
            shared_bytes: 0,
            digits,
            limit_bytes: usize::MAX,
            is_spent: false,
            protocol,
        }
    }

    /// Lets the next command's reply reach `end`, and be a short one in any case.
    #[inline(always)]
    pub(crate) fn limit_to(&mut self, end: usize) {
        (self.limit_bytes, self.is_spent) =
            (end.max(self.len() + SHORT_REPLY_BYTES), self.len() > end);
    }

    #[inline(always)]
    pub(crate) fn end_limit(&mut self) {
        self.limit_bytes = usize::MAX;
    }

    pub(crate) fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    /// For a command about to change what it answers with: it is refused now, or not at all.
    #[inline]
    pub(crate) fn waive_limit(&mut self) -> Result<(), TooLarge> {
        (!self.is_spent).then(|| self.end_limit()).ok_or(TooLarge)
    }

    #[inline(always)]
    pub(crate) fn check_limit(&self) -> Result<(), TooLarge> {
        if self.is_over_limit() { Err(TooLarge) } else { Ok(()) }
    }

    #[inline(always)]
    fn is_over_limit(&self) -> bool {
        self.len() > self.limit_bytes
    }

    pub(crate) fn is_resp3(&self) -> bool {
        self.protocol == Protocol::Resp3
    }

    #[inline]
    pub(crate) fn ok(&mut self) {
        self.raw(b"+OK\r\n");
    }

    pub(crate) fn status(&mut self, text: impl AsRef<[u8]>) {
        self.line(b'+', text.as_ref());
    }

    /// `text` starts with the error's code, such as `ERR`.
    pub(crate) fn error(&mut self, text: impl AsRef<[u8]>) {
        self.line(b'-', text.as_ref());
    }

    #[inline]
    pub(crate) fn int(&mut self, value: i64) {
        if let Ok(count) = value.try_into() {
            return self.count(count);
        }
        self.raw(b":");
        self.raw(itoa::Buffer::new().format(value).as_bytes());
        self.raw(b"\r\n");
    }

    /// An integer that counts something.
    #[inline]
    pub(crate) fn count(&mut self, count: usize) {
        self.header(b':', count);
    }

    /// The integer 1 or 0, in both protocols.
    #[inline]
    pub(crate) fn flag(&mut self, value: bool) {
        self.count(value.into());
    }

    /// A RESP3 boolean, or 1 or 0.
    pub(crate) fn boolean(&mut self, value: bool) {
        match self.protocol {
            Protocol::Resp2 => self.flag(value),
            Protocol::Resp3 => self.raw(if value { b"#t\r\n" } else { b"#f\r\n" }),
        }
    }

    #[inline(always)]
    pub(crate) fn bulk(&mut self, bytes: impl AsRef<[u8]>) {
        self.bulk_of(bytes.as_ref());
    }

    /// Out of line, so that the loops that call it are small enough to be inlined.
    #[inline(never)]
    fn bulk_of(&mut self, bytes: &[u8]) {
        self.header(b'$', bytes.len());
        self.raw(bytes);
        self.raw(b"\r\n");
    }

    /// A bulk string that, if large, is not copied.
    pub(crate) fn bulk_shared(&mut self, bytes: &Bytes) {
        self.header(b'$', bytes.len());
        self.raw_shared(bytes);
        self.raw(b"\r\n");
    }

    /// The encoded rest of a reply whose header has been written. If large, it is not copied.
    #[inline]
    pub(crate) fn raw_shared(&mut self, encoded: &Bytes) {
        if encoded.len() < MIN_SHARED_BYTES {
            return self.raw(encoded);
        }
        if !self.is_over_limit() {
            self.shared.push((self.encoded.len(), encoded.clone()));
            self.shared_bytes += encoded.len();
        }
    }

    #[inline]
    pub(crate) fn bulk_or_null(&mut self, bytes: Option<impl AsRef<[u8]>>) {
        match bytes {
            Some(bytes) => self.bulk(bytes),
            None => self.null(),
        }
    }

    /// A RESP3 double, or its text as a bulk string.
    pub(crate) fn double(&mut self, value: f64) {
        let mut text = std::mem::take(&mut self.digits);
        text.clear();
        write_float(&mut text, value);
        match self.protocol {
            Protocol::Resp2 => self.header(b'$', text.len()),
            Protocol::Resp3 => self.raw(b","),
        }
        self.raw(&text);
        self.digits = text;
        self.raw(b"\r\n");
    }

    /// Text for people: a RESP3 verbatim string, or a bulk string.
    pub(crate) fn text(&mut self, text: impl AsRef<[u8]>) {
        self.verbatim(*b"txt", text.as_ref());
    }

    pub(crate) fn verbatim(&mut self, format: [u8; 3], text: &[u8]) {
        if !self.is_resp3() {
            return self.bulk(text);
        }
        self.header(b'=', text.len() + 4);
        [&format, &b":"[..], text, b"\r\n"].into_iter().for_each(|part| self.raw(part));
    }

    /// A RESP3 big number, or its digits as a bulk string.
    pub(crate) fn big_number(&mut self, digits: &[u8]) {
        if self.is_resp3() {
            return self.line(b'(', digits);
        }
        self.bulk(unbroken(digits).collect::<Vec<_>>());
    }

    #[inline]
    pub(crate) fn null(&mut self) {
        self.raw(if self.is_resp3() { b"_\r\n" } else { b"$-1\r\n" });
    }

    pub(crate) fn null_array(&mut self) {
        self.raw(if self.is_resp3() { b"_\r\n" } else { b"*-1\r\n" });
    }

    #[inline]
    pub(crate) fn array(&mut self, length: usize) {
        self.header(b'*', length);
    }

    /// An array of bulk strings.
    pub(crate) fn bulks<I>(&mut self, items: I)
    where
        I: IntoIterator<Item: AsRef<[u8]>, IntoIter: ExactSizeIterator>,
    {
        let items = items.into_iter();
        self.array(items.len());
        items.for_each(|item| self.bulk(item));
    }

    /// A RESP3 map, or a flat array of keys and values.
    pub(crate) fn map(&mut self, pairs: usize) {
        if self.is_resp3() { self.header(b'%', pairs) } else { self.array(pairs * 2) }
    }

    /// Writes a key of a map, whose value is to follow.
    pub(crate) fn field(&mut self, name: &str) -> &mut Self {
        self.bulk(name);
        self
    }

    pub(crate) fn set(&mut self, length: usize) {
        self.header(if self.is_resp3() { b'~' } else { b'*' }, length);
    }

    pub(crate) fn push(&mut self, length: usize) {
        self.header(if self.is_resp3() { b'>' } else { b'*' }, length);
    }

    /// Bytes that are already encoded.
    #[inline(always)]
    pub(crate) fn raw(&mut self, encoded: &[u8]) {
        if encoded.len() <= self.encoded.capacity() - self.encoded.len() {
            self.encoded.extend_from_slice(encoded);
        } else {
            self.grow_with(encoded);
        }
    }

    #[cold]
    fn grow_with(&mut self, encoded: &[u8]) {
        if self.is_over_limit() {
            return;
        }
        if self.encoded.capacity() > self.limit_bytes / 2 {
            // Doubling would make room far past the limit.
            self.encoded.reserve_exact(encoded.len() + (self.limit_bytes - self.len()) + 1);
        }
        self.encoded.extend_from_slice(encoded);
    }

    #[inline]
    pub(crate) fn mark(&self) -> Mark {
        Mark(self.encoded.len())
    }

    pub(crate) fn len_since(&self, mark: Mark) -> usize {
        let shared = self.shared.iter().rev().take_while(|(offset, _)| *offset > mark.0);
        self.encoded.len() - mark.0 + shared.map(|(_, bytes)| bytes.len()).sum::<usize>()
    }

    /// Takes back everything written since `mark`.
    pub(crate) fn rewind(&mut self, mark: Mark) {
        self.encoded.truncate(mark.0);
        while let Some((_, bytes)) = self.shared.pop_if(|(offset, _)| *offset > mark.0) {
            self.shared_bytes -= bytes.len();
        }
    }

    /// Puts what `header` writes at `mark`, for an aggregate whose length was not known there.
    pub(crate) fn insert_at(&mut self, mark: Mark, header: impl FnOnce(&mut Self)) {
        let end = self.encoded.len();
        header(self);
        let added = self.encoded.len() - end;
        self.encoded[mark.0..].rotate_right(added);
        let moved = self.shared.iter_mut().rev().take_while(|(offset, _)| *offset > mark.0);
        moved.for_each(|(offset, _)| *offset += added);
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.encoded.len() + self.shared_bytes
    }

    /// The memory that it holds, apart from shared values.
    pub(crate) fn capacity(&self) -> usize {
        self.encoded.capacity()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.encoded.is_empty()
    }

    /// The encoded replies, in order.
    pub(crate) fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        let mut sent = 0;
        let last = self.shared.last().map_or(0, |(offset, _)| *offset);
        let leading = self.shared.iter().flat_map(move |(offset, bytes)| {
            [&self.encoded[std::mem::replace(&mut sent, *offset)..*offset], &bytes[..]]
        });
        leading.chain([&self.encoded[last..]])
    }

    /// The encoded replies, unless they have shared values.
    #[inline]
    pub(crate) fn only_chunk(&self) -> Option<&[u8]> {
        self.shared.is_empty().then_some(&self.encoded)
    }

    /// The encoded replies in one piece, which copies any shared values in.
    pub(crate) fn contiguous(&mut self) -> &[u8] {
        if !self.shared.is_empty() {
            self.encoded = self.chunks().collect::<Vec<_>>().concat();
            self.shared.clear();
            self.shared_bytes = 0;
        }
        &self.encoded
    }

    /// Empties the buffer into bytes that several receivers can share.
    pub(crate) fn take_bytes(&mut self) -> Bytes {
        let bytes = Bytes::copy_from_slice(self.contiguous());
        self.clear(MIN_SHARED_BYTES);
        bytes
    }

    /// Empties the buffer, keeping at most `keep_bytes` of its memory.
    pub(crate) fn clear(&mut self, keep_bytes: usize) {
        self.rewind(Mark(0));
        self.encoded.shrink_to(keep_bytes);
    }

    #[inline(always)]
    fn header(&mut self, kind: u8, length: usize) {
        // Put together in a register: copying bytes that were just stored one by one would stall.
        let line = |digits: u64, count: usize| {
            (u64::from(kind) | digits << 8 | 0x0a0d << (8 + 8 * count)).to_le_bytes()
        };
        let digit = |value: usize| u64::from(b'0') + value as u64;
        match length {
            0..10 => self.raw(&line(digit(length), 1)[..4]),
            10..100 => self.raw(&line(digit(length / 10) | digit(length % 10) << 8, 2)[..5]),
            _ => self.long_header(kind, length),
        }
    }

    #[inline(never)]
    fn long_header(&mut self, kind: u8, length: usize) {
        self.raw(&[kind]);
        self.raw(itoa::Buffer::new().format(length).as_bytes());
        self.raw(b"\r\n");
    }

    fn line(&mut self, kind: u8, text: &[u8]) {
        if self.is_over_limit() {
            return;
        }
        self.encoded.push(kind);
        self.encoded.extend(unbroken(text));
        self.raw(b"\r\n");
    }
}

/// A line break in a client's text would otherwise start a reply of its own.
fn unbroken(text: &[u8]) -> impl Iterator<Item = u8> {
    text.iter().map(|&byte| if b"\r\n".contains(&byte) { b' ' } else { byte })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_values_keep_their_place_through_late_headers_and_rewinds() {
        let large = Bytes::from(vec![b'x'; MIN_SHARED_BYTES]);
        let mut reply = Reply::default();
        let start = reply.mark();
        reply.bulk_shared(&large);
        reply.double(1.5);
        reply.insert_at(start, |reply| reply.array(2));
        let end = reply.mark();
        reply.bulk_shared(&large);
        reply.rewind(end);
        let expected = format!("*2\r\n$16384\r\n{}\r\n$3\r\n1.5\r\n", "x".repeat(16384));
        assert_eq!(reply.len(), expected.len());
        assert_eq!(reply.contiguous(), expected.as_bytes());
    }

    #[test]
    fn no_kind_of_element_makes_a_buffer_grow_far_past_its_limit() {
        let large = Bytes::from(vec![b'x'; MIN_SHARED_BYTES]);
        let writers: [&dyn Fn(&mut Reply); 5] = [
            &|reply| reply.bulk(&large[..300]),
            &|reply| reply.bulk_shared(&large),
            &|reply| reply.int(-1),
            &|reply| reply.double(0.1),
            &|reply| reply.error("ERR no"),
        ];
        for write in writers {
            let mut reply = Reply { limit_bytes: 20_000, ..Reply::default() };
            (0..20_000).for_each(|_| write(&mut reply));
            assert!(reply.is_over_limit() && reply.len() < 60_000, "{}", reply.len());
        }
    }

    #[test]
    fn an_error_stays_one_line() {
        let mut reply = Reply::default();
        reply.error("ERR a\r\n+OK");
        assert_eq!(reply.contiguous(), b"-ERR a  +OK\r\n");
    }
}
