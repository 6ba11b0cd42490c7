//! The load generator: one thread, many connections, one pipeline in flight on each.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use hdrhistogram::Histogram;
use mio::{Events, Interest, Poll, Token, unix::SourceFd};

use crate::{
    contender::Contender,
    plan::Workload,
    requests::Requests,
    support::{Client, PATIENCE},
};

pub trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

/// When to send.
#[derive(Clone, Copy)]
pub enum Pace {
    /// Each request once, as fast as they are answered.
    Once,
    /// As fast as they are answered, for this long.
    Flat(Duration),
    /// On a timetable. Latency counts from when a request was due, so a stall cannot hide.
    Fixed { commands_per_second: f64, length: Duration },
}

pub struct Outcome {
    pub commands: u64,
    pub elapsed: Duration,
    /// Of whole pipelines, in microseconds.
    pub latency: Histogram<u64>,
}

pub struct Load {
    poll: Poll,
    /// Those that send, then the subscribers.
    connections: Vec<Connection>,
    senders: usize,
    next_batch: usize,
    has_own_core: bool,
    buffer: Vec<u8>,
    label: String,
}

struct Connection {
    stream: Box<dyn Stream>,
    /// TLS may hold more after a short read; a plain socket is then known to be empty.
    buffered: bool,
    batch: usize,
    written: usize,
    awaited: usize,
    since: Instant,
    replies: ReplyCounter,
}

impl Load {
    pub fn connect(contender: &Contender, workload: &Workload) -> Self {
        let poll = Poll::new().expect("epoll");
        let connect = |index: usize| {
            let socket = TcpStream::connect(contender.load_addr).expect("a connection");
            socket.set_nodelay(true).expect("TCP_NODELAY");
            let handle = socket.try_clone().expect("a second handle");
            let fd = socket.as_raw_fd();
            let mut stream: Box<dyn Stream> = match &contender.tls {
                Some(tls) => Box::new(tls.connect(socket)),
                None => Box::new(socket),
            };
            let subscribes = index >= workload.connections;
            Client::over(&mut stream).ok(if subscribes { "SUBSCRIBE channel" } else { "PING" });
            handle.set_nonblocking(true).expect("a non-blocking socket");
            let both = Interest::READABLE | Interest::WRITABLE;
            poll.registry().register(&mut SourceFd(&fd), Token(index), both).expect("epoll");
            Connection {
                stream,
                buffered: contender.tls.is_some(),
                batch: 0,
                written: 0,
                awaited: 0,
                since: Instant::now(),
                replies: ReplyCounter { allows_nil: workload.misses, ..Default::default() },
            }
        };
        Self {
            connections: (0..workload.connections + workload.subscribers).map(connect).collect(),
            poll,
            senders: workload.connections,
            next_batch: 0,
            has_own_core: contender.leaves_a_core,
            buffer: vec![0; 256 << 10],
            label: format!("{:?}, {}", contender.server.kind(), workload.name),
        }
    }

    pub fn allowing_refusals(mut self, allowed: bool) -> Self {
        self.connections.iter_mut().for_each(|it| it.replies.allows_refusals = allowed);
        self
    }

    pub fn run(&mut self, requests: &Requests, pace: Pace) -> Outcome {
        self.try_run(requests, pace).unwrap_or_else(|error| panic!("{}: {error}", self.label))
    }

    fn try_run(&mut self, requests: &Requests, pace: Pace) -> io::Result<Outcome> {
        let mut events = Events::with_capacity(self.connections.len());
        let mut latency = Histogram::new(3).expect("a histogram");
        let mut idle: Vec<_> = (0..self.senders).collect();
        let (mut batches, mut commands) = (0, 0);
        let start = Instant::now();
        let mut last_event = start;
        loop {
            let now = Instant::now();
            let mut finished = false;
            while let Some(&index) = idle.last() {
                let due;
                (due, finished) = match pace {
                    Pace::Once => (now, batches == requests.batches.len()),
                    Pace::Flat(length) => (now, batches > 0 && now - start >= length),
                    Pace::Fixed { commands_per_second, length } => {
                        let offset = Duration::from_secs_f64(commands as f64 / commands_per_second);
                        (start + offset, offset >= length)
                    }
                };
                if finished || due > now {
                    break;
                }
                idle.pop();
                let batch = self.next_batch % requests.batches.len();
                let connection = &mut self.connections[index];
                (connection.batch, connection.written, connection.since) = (batch, 0, due);
                connection.awaited = requests.batches[batch].commands;
                connection.write(requests)?;
                self.next_batch = batch + 1;
                batches += 1;
                commands += connection.awaited as u64;
            }
            if finished && idle.len() == self.senders {
                return Ok(Outcome { commands, elapsed: start.elapsed(), latency });
            }

            // epoll's timeout is too coarse for a timetable, and a server that has to wake the
            // generator pays for an interrupt that a client on another machine would not cost it.
            let spins = self.has_own_core || matches!(pace, Pace::Fixed { .. });
            self.poll.poll(&mut events, Some(if spins { Duration::ZERO } else { PATIENCE }))?;
            if !events.is_empty() {
                last_event = now;
            } else if last_event.elapsed() >= PATIENCE {
                return Err(io::ErrorKind::TimedOut.into());
            }
            for event in &events {
                let Token(index) = event.token();
                let connection = &mut self.connections[index];
                let answered = connection.read(&mut self.buffer)?;
                if connection.awaited == 0 {
                    continue;
                }
                connection.awaited -= answered;
                if connection.awaited == 0 {
                    let micros = connection.since.elapsed().as_micros() as u64;
                    latency.record(micros).expect("the histogram grows");
                    idle.push(index);
                } else {
                    connection.write(requests)?;
                }
            }
        }
    }
}

impl Connection {
    /// Writes as much of its batch as the socket takes.
    fn write(&mut self, requests: &Requests) -> io::Result<()> {
        let bytes = requests.bytes(&requests.batches[self.batch]);
        while self.written < bytes.len() {
            let Some(count) = if_ready(self.stream.write(&bytes[self.written..]))? else { break };
            self.written += count;
        }
        if_ready(self.stream.flush()).map(drop)
    }

    /// Reads all that has arrived, and returns how many replies it completed.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut answered = 0;
        while let Some(count) = if_ready(self.stream.read(buffer))? {
            if count == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            answered += self.replies.feed(&buffer[..count])?;
            if count < buffer.len() && !self.buffered {
                break;
            }
        }
        Ok(answered)
    }
}

fn if_ready<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}

/// Counts RESP2 replies without keeping them, and fails on an error among them.
#[derive(Default)]
struct ReplyCounter {
    allows_nil: bool,
    allows_refusals: bool,
    /// The start of a line that the last read cut.
    line: Vec<u8>,
    /// Bytes still to come of a bulk string.
    skipping: usize,
    /// Values still to come of the current reply, at any depth.
    owed: usize,
}

impl ReplyCounter {
    fn feed(&mut self, mut input: &[u8]) -> io::Result<usize> {
        let mut replies = 0;
        while !input.is_empty() {
            if self.skipping > 0 {
                let skipped = self.skipping.min(input.len());
                self.skipping -= skipped;
                input = &input[skipped..];
            } else {
                let Some(end) = input.iter().position(|&byte| byte == b'\n') else {
                    self.line.extend_from_slice(input);
                    break;
                };
                if self.line.is_empty() {
                    self.take_line(&input[..end])?;
                } else {
                    let line = [&std::mem::take(&mut self.line), &input[..end]].concat();
                    self.take_line(&line)?;
                }
                input = &input[end + 1..];
            }
            replies += usize::from(self.skipping == 0 && self.owed == 0);
        }
        Ok(replies)
    }

    fn take_line(&mut self, line: &[u8]) -> io::Result<()> {
        let number = |digits: &[u8]| {
            digits.iter().fold(0, |number, digit| number * 10 + usize::from(digit - b'0'))
        };
        self.owed = self.owed.saturating_sub(1);
        match line {
            [b'+' | b':', ..] => {}
            [b'$' | b'*', b'-', ..] if self.allows_nil => {}
            _ if self.allows_refusals && line.starts_with(b"-OOM") => {}
            [b'$', digits @ .., b'\r'] if digits != b"-1" => self.skipping = number(digits) + 2,
            [b'*', digits @ .., b'\r'] if digits != b"-1" => self.owed += number(digits),
            _ => return Err(io::Error::other(format!("unexpected reply {}", line.escape_ascii()))),
        }
        Ok(())
    }
}
