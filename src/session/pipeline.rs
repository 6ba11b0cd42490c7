//! Runs the requests that one read brought, a window at a time: parse them all in place, prefetch
//! all their keys, then execute. Cache misses, and waits for cold keys, overlap that way.

use std::ops::Range;

use bytes::Bytes;

use super::{
    CommandError, Flags, Next, Session, Shared, acl, dispatch, dispatch::Call, row::Handler,
    table::Spec, transaction,
};
use crate::{
    base::same_bytes,
    engine::{Engine, Tx, Waits},
    resp::{Limits, Parser, ProtocolError, Reply, Request},
    value::Aim,
};

/// Enough requests to hide the latency of memory, and few enough that what was prefetched for the
/// first is still there for the last.
const WINDOW: usize = 32;
const MAX_PREFETCHED: usize = 4 * WINDOW;
/// More than what comes with the prefetch of an entry.
const LONG_VALUE_BYTES: usize = 128;
const KEPT_WORDS: usize = 8 * WINDOW;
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
    pub(crate) parser: Parser,
    window: Window,
    /// Empty between runs, and kept for its memory.
    words: Vec<&'static [u8]>,
    /// The latest window moved many bytes a key, so the next probably will.
    had_long_values: bool,
    pub(crate) waits: Waits,
}

/// Requests that are parsed and not yet run.
#[derive(Default)]
struct Window {
    requests: Vec<Parsed>,
    /// Of their keys.
    hashes: Vec<u64>,
    /// For each hash, the word that may name a member of its collection, and [`Aim::goes_further`].
    members: Vec<(usize, bool)>,
    /// Their values are worth prefetching too.
    opens_values: bool,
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
    /// Runs complete requests from the start of `input`, and advances it past them. If `input`
    /// lies in `buffer`, a value may be kept there.
    pub(crate) fn run(
        &mut self,
        (shared, session): (&Shared, &mut Session),
        (buffer, input): (Option<&Bytes>, &mut &[u8]),
        reply: &mut Reply,
    ) -> Stop {
        let max_bulk_bytes = shared.config.load().proto_max_bulk_len as usize;
        let tx = &mut Tx::new(&shared.engine, session.db, &mut self.waits);
        tx.input = buffer;
        session.take_routing();
        let mut words = std::mem::take(&mut self.words);
        let stop = loop {
            let limits = Limits { max_bulk_bytes, authenticated: session.authenticated };
            words.clear();
            self.window.clear(self.had_long_values);
            let ending = self.window.fill(&mut self.parser, input, limits, shared, &mut words);
            let (unread, unsent) = (input.len(), reply.len());
            // What ended the window is read again after it has run: an AUTH may change the limits.
            let stop = match ending.filter(|_| self.window.requests.is_empty()) {
                None | Some(Ok(Some(Request::InPlace { .. }))) => {
                    self.parser.rewind();
                    execute(&self.window, &words, session, tx, input, reply)
                }
                Some(Ok(Some(Request::Inline { wire_bytes, words }))) => {
                    let words: Vec<&[u8]> = words.iter().map(Vec::as_slice).collect();
                    let spec = words.first().and_then(|name| shared.table.named(name));
                    self.window.add(&shared.engine, spec, &words, 0, wire_bytes);
                    execute(&self.window, &words, session, tx, input, reply)
                }
                Some(Ok(None)) => Some(Stop::NeedsInput),
                Some(Err(error)) => Some(refuse(error, session, reply)),
            };
            session.end_window();
            if let keys @ 1.. = self.window.hashes.len() {
                let moved = (unread - input.len()).max(reply.len().saturating_sub(unsent));
                self.had_long_values = moved > keys * LONG_VALUE_BYTES;
            }
            if stop != Some(Stop::Waiting) {
                tx.release_flights();
            }
            match stop {
                Some(stop) => break stop,
                None if input.is_empty() => break Stop::NeedsInput,
                None => tx.forget_time(),
            }
        };
        if stop == Stop::NeedsInput || input.is_empty() {
            tx.note_arrival();
        }
        session.route.routing = None;
        words.clear();
        words.shrink_to(KEPT_WORDS);
        // Collecting in place keeps the allocation, and forgets what the words borrowed.
        self.words = words.into_iter().map(|_| &[][..]).collect();
        stop
    }
}

#[cold]
fn refuse(error: ProtocolError, session: &Session, reply: &mut Reply) -> Stop {
    reply.error(session.reject(None, CommandError::coded(error.to_string())).to_string());
    Stop::Malformed
}

impl Window {
    fn clear(&mut self, opens_values: bool) {
        self.requests.clear();
        self.hashes.clear();
        self.members.clear();
        self.opens_values = opens_values;
    }

    /// Adds requests until it is full, or else says what came instead.
    #[inline(never)]
    fn fill<'a>(
        &mut self,
        parser: &mut Parser,
        mut input: &'a [u8],
        limits: Limits,
        shared: &Shared,
        words: &mut Vec<&'a [u8]>,
    ) -> Option<Result<Option<Request>, ProtocolError>> {
        let (mut name, mut spec) = (&[][..], None);
        for _ in 0..WINDOW {
            let first = words.len();
            if input.is_empty() {
                return Some(Ok(None));
            }
            let wire_bytes = match parser.parse(input, limits, words) {
                Ok(Some(Request::InPlace { wire_bytes })) => wire_bytes,
                ending => return Some(ending),
            };
            input = &input[wire_bytes..];
            let next_name = words.get(first).copied().unwrap_or_default();
            if !same_bytes(name, next_name) {
                (name, spec) = (next_name, shared.table.named(next_name));
            }
            self.add(&shared.engine, spec, words, first, wire_bytes);
        }
        None
    }

    /// Adds the request whose words start at `first`, and name `spec`.
    #[inline(always)]
    fn add(
        &mut self,
        engine: &Engine,
        spec: Option<&'static Spec>,
        all: &[&[u8]],
        first: usize,
        wire_bytes: usize,
    ) {
        let (words, mut hash) = (&all[first..], 0);
        let spec = spec.and_then(|spec| spec.resolve(words).ok());
        if let Some(spec) = spec {
            self.opens_values |= spec.opens_value;
            if let Some(key) = spec.only_key(words) {
                hash = engine.hash(key);
                self.hashes.push(hash);
                let member = if spec.ends_in_member { all.len() - 1 } else { first + 2 };
                self.members.push((member, spec.goes_further));
            } else if spec.row.keys[0].is_some() {
                self.add_keys(engine, spec, words);
            }
        }
        self.requests.push(Parsed { words: first..all.len(), wire_bytes, spec, hash });
    }

    #[inline(never)]
    fn add_keys(&mut self, engine: &Engine, spec: &Spec, words: &[&[u8]]) {
        if words.len() + self.hashes.len() < MAX_PREFETCHED {
            self.hashes.extend(spec.row.keys_in(words).iter().map(|key| engine.hash(key)));
            self.members.resize(self.hashes.len(), (usize::MAX, false));
        }
    }
}

fn execute(
    Window { requests: window, hashes, members, opens_values }: &Window,
    words: &[&[u8]],
    session: &mut Session,
    tx: &mut Tx<'_>,
    input: &mut &[u8],
    reply: &mut Reply,
) -> Option<Stop> {
    match hashes[..] {
        [] => {}
        [hash] => tx.engine().shards.prefetch_bucket(session.db, hash),
        _ => tx.engine().shards.prefetch(session.db, hashes),
    }
    if *opens_values && hashes.len() > 1 {
        let aim = |&(at, goes_further): &(usize, bool)| Aim {
            member: words.get(at).copied().unwrap_or_default(),
            goes_further,
        };
        let wanted = hashes.iter().copied().zip(members.iter().map(aim));
        tx.engine().shards.prefetch_values(session.db, wanted);
    }
    session.begin_window(window.len());
    for (at, parsed) in window.iter().enumerate() {
        (tx.db, tx.origin) = (session.db, session.origin());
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
        if session.view.tracks_hotkeys
            && let Some(call) = parsed.call(words)
        {
            session.track_reply(call, reply.len_since(start));
        }
        if session.replies != Replies::On {
            // What a subscription answers counts as a message, and not as a reply.
            if !parsed.spec.is_some_and(|spec| spec.row.flags.contains(Flags::PUSHES)) {
                reply.rewind(start);
                session.next = session.next.take().map(Next::without_reply);
            }
            session.replies = session.replies.advance();
        }
        // What a command sends its own client comes before the next reply, as in Redis.
        session.take_pushes(reply);
        if !parsed.spec.is_some_and(|spec| spec.is_quick) {
            tx.forget_time();
        }
        *input = &input[parsed.wire_bytes..];
        if session.shared.blocking.has_rounds()
            && let Some(round) = session.shared.blocking.round_caused_by(session.client.id)
        {
            session.next.get_or_insert(Next::GiveWay(round));
        }
        if session.next.is_some() || reply.len() >= MAX_UNSENT_BYTES {
            return Some(Stop::Interrupted);
        }
    }
    None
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
            let _joins_the_wait = tx.fetch_wanted(call.spec.intent, call.spec.wanted(call.words));
        }
    }
}

/// What `CLIENT REPLY` asked for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Replies {
    #[default]
    On,
    Off,
    /// The current command is `CLIENT REPLY SKIP` itself.
    SkipNext,
    Skip,
}

impl Replies {
    /// The state for the command after one whose reply was dropped.
    pub(crate) fn advance(self) -> Self {
        match self {
            Self::SkipNext => Self::Skip,
            Self::On | Self::Skip => Self::On,
            Self::Off => Self::Off,
        }
    }
}
