//! A connection's input buffer: small while the client is quiet, and made to measure for a large
//! value, which can then be stored where it arrived.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::AsyncRead;

use crate::base::fills;

const MIN_READ_BYTES: usize = 4 << 10;
/// Reads grow towards this for as long as they fill their room.
const MAX_READ_BYTES: usize = 64 << 10;
/// A buffer that grew beyond this is given back once it is empty.
const KEPT_BYTES: usize = 2 << 20;
/// From this size on, copying a value costs more than a new buffer does.
const LARGE_VALUE_BYTES: usize = 256 << 10;
/// For the line before a large value, and a few options after it.
const FRAMING_BYTES: usize = 256;
/// An announced length is trusted up to this many times what has really arrived.
const MAX_CREDIT: usize = 32;

#[derive(Default)]
pub(super) struct Input {
    unread: BytesMut,
    /// `BytesMut` forgets this as it is read.
    allocated_bytes: usize,
    read_bytes: usize,
    /// The room that the first request takes if it is little but one large value, or else 0.
    expected_bytes: usize,
}

impl Input {
    pub(super) fn len(&self) -> usize {
        self.unread.len()
    }

    pub(super) fn allocated_bytes(&self) -> usize {
        self.allocated_bytes
    }

    /// Shows `read` the input, and the buffer if that may be kept. What it advances past is dropped.
    #[inline]
    pub(super) fn lend<R>(&mut self, read: impl FnOnce((Option<&Bytes>, &mut &[u8])) -> R) -> R {
        let may_keep = self.len() >= LARGE_VALUE_BYTES && fills(self.len(), self.allocated_bytes);
        let buffer = may_keep.then(|| std::mem::take(&mut self.unread).freeze());
        let mut rest = buffer.as_deref().unwrap_or(&self.unread);
        let outcome = read((buffer.as_ref(), &mut rest));
        let left = rest.len();
        match buffer {
            Some(buffer) if buffer.is_unique() => self.unread = buffer.into(),
            Some(kept) => {
                (self.unread, self.allocated_bytes) = (kept[kept.len() - left..].into(), left)
            }
            None => {}
        }
        self.unread.advance(self.len() - left);
        outcome
    }

    /// Takes what [`Parser::arriving`](crate::resp::Parser::arriving) says.
    #[inline]
    pub(super) fn expect(&mut self, (before, value_bytes): (usize, usize)) {
        let all = before + value_bytes + FRAMING_BYTES;
        let is_large = value_bytes >= LARGE_VALUE_BYTES && fills(value_bytes, all);
        self.expected_bytes = if is_large { all } else { 0 };
    }

    /// Reads once, and says how many bytes.
    #[inline]
    pub(super) fn poll_fill(
        &mut self,
        stream: Pin<&mut impl AsyncRead>,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        self.make_room();
        let read = ready!(tokio_util::io::poll_read_buf(stream, context, &mut self.unread))?;
        if read >= self.read_bytes {
            self.read_bytes = (self.read_bytes * 2).min(MAX_READ_BYTES);
        }
        Poll::Ready(Ok(read))
    }

    #[inline]
    fn make_room(&mut self) {
        self.read_bytes = self.read_bytes.max(MIN_READ_BYTES);
        let credit = self.expected_bytes.min(self.len() * MAX_CREDIT);
        if self.len() >= self.expected_bytes {
            self.unread.reserve(self.read_bytes);
        } else if self.unread.capacity() < credit.min(self.len() + self.read_bytes) {
            let mut larger = BytesMut::with_capacity(credit);
            larger.extend_from_slice(&self.unread);
            (self.unread, self.allocated_bytes) = (larger, 0);
        }
        self.allocated_bytes = self.allocated_bytes.max(self.unread.capacity());
    }

    /// Gives the buffer back unless much is waiting in it, and says whether it did.
    pub(super) fn shrink(&mut self) -> bool {
        let is_nearly_empty = self.len() < MIN_READ_BYTES;
        if is_nearly_empty {
            *self = Self { unread: self.unread[..].into(), ..Self::default() };
        }
        is_nearly_empty
    }

    #[inline]
    pub(super) fn shrink_if_huge(&mut self) -> bool {
        self.allocated_bytes > KEPT_BYTES && self.shrink()
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    fn fill(input: &mut Input, stream: &mut &[u8]) {
        let read = input.poll_fill(Pin::new(stream), &mut Context::from_waker(Waker::noop()));
        assert!(matches!(read, Poll::Ready(Ok(1..))));
    }

    #[test]
    fn a_large_value_gets_room_as_it_arrives_and_may_then_be_kept() {
        let (request, mut input) = (vec![7; 5 << 20], Input::default());
        let mut stream = &request[..];
        while !stream.is_empty() {
            fill(&mut input, &mut stream);
            input.expect((0, request.len()));
            assert!(input.allocated_bytes() <= input.len() * MAX_CREDIT);
        }
        let kept = input.lend(|(buffer, rest)| {
            *rest = &rest[request.len() - 3..];
            buffer.cloned()
        });
        assert!(kept.is_some_and(|kept| kept == request));
        assert_eq!((input.len(), input.allocated_bytes()), (3, 3));
    }
}
