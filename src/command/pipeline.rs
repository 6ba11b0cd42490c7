//! Runs the requests that one read brought, a window at a time: parse them all in place, prefetch
//! all their keys, then execute. Cache misses, and waits for cold keys, overlap that way.

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    CommandError, Flags, Next, Session, acl,
    admin::client::Replies,
    dispatch::{self, Call},
    row::Handler,
    table::Spec,
    transaction,
};
use crate::{
    base::same_bytes,
    engine::{Tx, Waits},
    resp::{Limits, Parser, ProtocolError, Reply, Request},
};

/// Enough requests to hide the latency of memory, and few enough that what was prefetched for the
/// first is still there for the last.
const WINDOW: usize = 32;
const MAX_PREFETCHED: usize = 4 * WINDOW;
/// Replies are sent before more are made once they take this much.
const MAX_UNSENT_BYTES: usize = 256 << 10;

/// Why [`Pipeline::run`] returned.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    NeedsInput,
    /// Send the replies and see to `Session::next`, then call again.
    Interrupted,
    /// Await [`Pipeline::waits`], then call again.
    Waiting,
    /// The error has been answered; send that and hang up.
    Malformed,
}

#[derive(Default)]
pub(crate) struct Pipeline {
    parser: Parser,
    window: Vec<Parsed>,
    pub(crate) waits: Waits,
}

struct Parsed {
    words: Range<usize>,
    wire_bytes: usize,
    /// `None` for an empty request, or one that names no command or has the wrong arity.
    spec: Option<&'static Spec>,
    hash: u64,
}

impl Parsed {
    #[inline(always)]
    fn call<'a>(&self, words: &'a [&'a [u8]]) -> Option<Call<'a>> {
        self.spec.map(|spec| Call { spec, words: &words[self.words.clone()], hash: self.hash })
    }
}

impl Pipeline {
    /// Runs complete requests from the start of `input`, and advances it past them.
    pub(crate) fn run(
        &mut self,
        session: &mut Session,
        input: &mut &[u8],
        reply: &mut Reply,
    ) -> Stop {
        let shared = session.shared.clone();
        let max_bulk_bytes = shared.config.load().proto_max_bulk_len as usize;
        let tx = &mut Tx::new(&shared.engine, session.db, &mut self.waits);
        tx.client = session.client.id;
        tx.no_touch = session.no_touch;
        let mut words = Vec::with_capacity((input.len() / 8).min(4 * WINDOW));
        loop {
            let limits = Limits { max_bulk_bytes, authenticated: session.authenticated };
            words.clear();
            self.window.clear();
            let mut rest = *input;
            let ending = loop {
                let first = words.len();
                match self.parser.parse(rest, limits, &mut words) {
                    Ok(Some(Request::InPlace { wire_bytes })) => {
                        rest = &rest[wire_bytes..];
                        add(&mut self.window, session, tx, &words, first, wire_bytes);
                    }
                    ending => break Some(ending),
                }
                if self.window.len() == WINDOW {
                    break None;
                }
            };
            // What ended the window is read again after it has run: an AUTH may change the limits.
            let stop = match ending.filter(|_| self.window.is_empty()) {
                None | Some(Ok(Some(Request::InPlace { .. }))) => {
                    self.parser.rewind();
                    execute(&self.window, &words, session, tx, input, reply)
                }
                Some(Ok(Some(Request::Inline { wire_bytes, words }))) => {
                    let words: Vec<&[u8]> = words.iter().map(Vec::as_slice).collect();
                    add(&mut self.window, session, tx, &words, 0, wire_bytes);
                    execute(&self.window, &words, session, tx, input, reply)
                }
                Some(Ok(None)) => Some(Stop::NeedsInput),
                Some(Err(error)) => Some(refuse(error, session, reply)),
            };
            session.end_window();
            if stop != Some(Stop::Waiting) {
                tx.release_flights();
            }
            match stop {
                Some(stop) => return stop,
                None if input.is_empty() => return Stop::NeedsInput,
                None => tx.forget_time(),
            }
        }
    }
}

#[cold]
fn refuse(error: ProtocolError, session: &Session, reply: &mut Reply) -> Stop {
    reply.error(session.reject(None, CommandError::coded(error.to_string())).to_string());
    Stop::Malformed
}

/// Adds the request whose words start at `first`.
#[inline(always)]
fn add(
    window: &mut Vec<Parsed>,
    session: &Session,
    tx: &Tx<'_>,
    all: &[&[u8]],
    first: usize,
    wire_bytes: usize,
) {
    let words = &all[first..];
    let spec = words.first().and_then(|name| {
        let previous = window.last().and_then(|last| Some((last.spec?, all[last.words.start])));
        match previous {
            Some((spec, same)) if same_bytes(same, name) && spec.depth == 1 => Some(spec),
            _ => session.shared.table.named(name),
        }
    });
    let spec = spec.and_then(|spec| spec.resolve(words).ok());
    let hash = spec.map_or(0, |spec| Call::new(tx, spec, words).hash);
    window.push(Parsed { words: first..all.len(), wire_bytes, spec, hash });
}

fn execute(
    window: &[Parsed],
    words: &[&[u8]],
    session: &mut Session,
    tx: &mut Tx<'_>,
    input: &mut &[u8],
    reply: &mut Reply,
) -> Option<Stop> {
    if window.len() > 1 {
        prefetch(window, words, session, tx);
    }
    session.begin_window(window.len());
    for (at, parsed) in window.iter().enumerate() {
        (tx.db, tx.requester) = (session.db, session.view.requester);
        let start = reply.mark();
        let outcome = match parsed.call(words) {
            Some(call) => dispatch::submit(session, tx, call, reply),
            None if parsed.words.is_empty() => Ok(()),
            None => no_such_command(session, &words[parsed.words.clone()]),
        };
        match outcome {
            Ok(()) => {}
            Err(CommandError::Wait) if session.next.is_some() => return Some(Stop::Interrupted),
            Err(CommandError::Wait) => {
                fetch_ahead(&window[at + 1..], words, session, tx);
                return Some(Stop::Waiting);
            }
            Err(error) => {
                // A blocked command can be refused when it is admitted again.
                session.blocked = None;
                reply.error(error.to_string());
            }
        }
        if session.replies != Replies::On {
            // What a subscription answers counts as a message, and not as a reply.
            if !parsed.spec.is_some_and(|spec| spec.row.flags.contains(Flags::PUSHES)) {
                reply.rewind(start);
                session.next = session.next.take().map(Next::without_reply);
            }
            session.replies = session.replies.advance();
        }
        if !parsed.spec.is_some_and(|spec| spec.is_quick) {
            tx.forget_time();
        }
        *input = &input[parsed.wire_bytes..];
        if let Some(round) = session.shared.blocking.round_caused_by(session.client.id) {
            session.next.get_or_insert(Next::GiveWay(round));
        }
        if session.next.is_some() || reply.len() >= MAX_UNSENT_BYTES {
            return Some(Stop::Interrupted);
        }
    }
    None
}

fn prefetch(window: &[Parsed], words: &[&[u8]], session: &Session, tx: &Tx<'_>) {
    let (engine, mut hashes, mut values_too) =
        (tx.engine(), SmallVec::<[u64; MAX_PREFETCHED]>::new(), false);
    for call in window.iter().filter_map(|parsed| parsed.call(words)) {
        values_too |= call.spec.opens_value;
        if call.hash != 0 {
            hashes.push(call.hash);
        } else if call.spec.row.keys[0].is_some()
            && call.words.len() + hashes.len() < MAX_PREFETCHED
        {
            hashes.extend(call.spec.row.keys_in(call.words).iter().map(|key| engine.hash(key)));
        }
    }
    engine.prefetch(session.db, &hashes, values_too);
}

/// Answers a request that names no command, or has the wrong number of words for it.
#[cold]
fn no_such_command(session: &mut Session, words: &[&[u8]]) -> Result<(), CommandError> {
    // A web page can make a browser send HTTP to this port, with commands in the body.
    if words[0].eq_ignore_ascii_case(b"post") || words[0].eq_ignore_ascii_case(b"host:") {
        tracing::debug!("closing client {}: it speaks HTTP", session.client.id);
        session.next = Some(Next::Close);
        return Ok(());
    }
    let Err(error) = session.shared.table.find(words) else { return Ok(()) };
    let (spec, error) = (session.shared.table.named(words[0]), session.reject(None, error));
    Err(transaction::refuse(session, spec, error))
}

/// Starts loading the cold keys of the requests that follow, up to one that could change the
/// database or the user.
#[cold]
fn fetch_ahead(following: &[Parsed], words: &[&[u8]], session: &Session, tx: &mut Tx<'_>) {
    let calls = following.iter().filter_map(|parsed| parsed.call(words));
    for call in calls.take_while(|call| matches!(call.spec.row.handler, Handler::Data(_))) {
        if acl::permits(session, call) {
            let _joins_the_wait =
                tx.fetch_ahead(call.spec.intent, &call.spec.row.keys_in(call.words));
        }
    }
}
