//! A connection's input buffer: small while the client is quiet, and made to measure for a large
//! value, which can then be stored where it arrived.

use std::{
    collections::VecDeque,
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
    /// What follows, if it came while no request could run. One buffer that doubled would take
    /// three times the memory, and leave holes that fit nothing else.
    backlog: VecDeque<BytesMut>,
    backlog_bytes: usize,
    /// Of `unread`, which forgets this as it is read.
    allocated_bytes: usize,
    read_bytes: usize,
    /// The room that the first request takes if it is little but one large value, or else 0.
    expected_bytes: usize,
}

impl Input {
    pub(super) fn len(&self) -> usize {
        self.unread.len() + self.backlog_bytes
    }

    pub(super) fn allocated_bytes(&self) -> usize {
        self.allocated_bytes + self.backlog.len() * MAX_READ_BYTES
    }

    /// Shows `read` the input, and the buffer if that may be kept. What it advances past is dropped.
    #[inline]
    pub(super) fn lend<R>(&mut self, read: impl FnOnce((Option<&Bytes>, &mut &[u8])) -> R) -> R {
        let may_keep = self.unread.len() >= LARGE_VALUE_BYTES
            && fills(self.unread.len(), self.allocated_bytes);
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
        self.unread.advance(self.unread.len() - left);
        outcome
    }

    /// Takes what [`Parser::arriving`](crate::resp::Parser::arriving) says.
    #[inline]
    pub(super) fn expect(&mut self, (before, value_bytes): (usize, usize)) {
        let all = before + value_bytes + FRAMING_BYTES;
        let is_large = value_bytes >= LARGE_VALUE_BYTES && fills(value_bytes, all);
        self.expected_bytes = if is_large { all } else { 0 };
    }

    /// Adds some of the backlog to what is lent, and says whether there was any.
    #[inline]
    pub(super) fn take_from_backlog(&mut self) -> bool {
        let Some(chunk) = self.backlog.pop_front() else { return false };
        self.backlog_bytes -= chunk.len();
        self.make_room(chunk.len());
        self.unread.extend_from_slice(&chunk);
        self.allocated_bytes = self.allocated_bytes.max(self.unread.capacity());
        true
    }

    /// Like [`poll_fill`](Self::poll_fill), for input that has to wait.
    pub(super) fn poll_fill_ahead(
        &mut self,
        stream: Pin<&mut impl AsyncRead>,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        if self.backlog.is_empty() && self.unread.len() < MAX_READ_BYTES.max(self.expected_bytes) {
            return self.poll_fill(stream, context);
        }
        let last = self.backlog.pop_back_if(|chunk| chunk.len() < MAX_READ_BYTES);
        let mut chunk = last.unwrap_or_else(|| BytesMut::with_capacity(MAX_READ_BYTES));
        let read = tokio_util::io::poll_read_buf(stream, context, &mut chunk);
        self.backlog.extend(Some(chunk).filter(|chunk| !chunk.is_empty()));
        read.map_ok(|read| {
            self.backlog_bytes += read;
            read
        })
    }

    /// Reads once, and says how many bytes. The backlog must be empty.
    #[inline]
    pub(super) fn poll_fill(
        &mut self,
        stream: Pin<&mut impl AsyncRead>,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        self.read_bytes = self.read_bytes.max(MIN_READ_BYTES);
        self.make_room(self.read_bytes);
        let read = ready!(tokio_util::io::poll_read_buf(stream, context, &mut self.unread))?;
        if read >= self.read_bytes {
            self.read_bytes = (self.read_bytes * 2).min(MAX_READ_BYTES);
        }
        Poll::Ready(Ok(read))
    }

    #[inline]
    fn make_room(&mut self, bytes: usize) {
        let credit = self.expected_bytes.min(self.unread.len() * MAX_CREDIT);
        if self.unread.len() >= self.expected_bytes {
            self.unread.reserve(bytes);
        } else if self.unread.capacity() < credit.min(self.unread.len() + bytes) {
            let mut larger = BytesMut::with_capacity(credit);
            larger.extend_from_slice(&self.unread);
            (self.unread, self.allocated_bytes) = (larger, 0);
        }
        self.allocated_bytes = self.allocated_bytes.max(self.unread.capacity());
    }

    /// Gives the buffer back unless much is waiting in it, and says whether it did.
    pub(super) fn shrink(&mut self) -> bool {
        let is_nearly_empty = self.unread.len() < MIN_READ_BYTES && self.backlog.is_empty();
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
    fn input_that_waits_takes_no_more_than_its_size_and_comes_out_in_order() {
        let (mut rng, mut input) = (fastrand::Rng::with_seed(1), Input::default());
        let sent: Vec<u8> = (0..3 << 20).map(|_| rng.u8(..)).collect();
        let (mut stream, mut taken) = (&sent[..], Vec::new());
        while taken.len() < sent.len() {
            for _ in 0..rng.u8(..30) {
                let mut some = &stream[..rng.usize(..100_000).min(stream.len())];
                let context = &mut Context::from_waker(Waker::noop());
                let read = input.poll_fill_ahead(Pin::new(&mut some), context);
                let Poll::Ready(Ok(read)) = read else { panic!("a slice is always ready") };
                stream = &stream[read..];
            }
            assert_eq!(taken.len() + input.len() + stream.len(), sent.len());
            assert!(input.allocated_bytes() <= input.len() + 5 * MAX_READ_BYTES);
            input.lend(|(_, rest)| taken.extend_from_slice(std::mem::take(rest)));
            input.take_from_backlog();
        }
        assert!(taken == sent);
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
