//! A connection's queue for EXEC, and the keys that it watches.
//!
//! EXEC reserves the shards of its keys. If a command may need others, it closes the gate instead.
//!
//! WATCH registers a flag with each key's shard. Expiry is judged by the earliest deadline seen at
//! WATCH, so it does not matter when an expired key is really removed.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use hashbrown::HashSet;
use smallvec::SmallVec;

use super::{
    Args, CommandError, Flags, Outcome, Session, acl, dispatch, dispatch::Call, pause, route,
    scripting::declares_no_writes, table::Spec,
};
use crate::{
    base::{Millis, number::parse_int},
    engine::{Engine, EventClass, Intent, Notice, Tx, Watcher},
    keyspace::{Db, Need},
    resp::Reply,
};

/// A queue that grew beyond this gives its memory back.
const KEPT_QUEUE_BYTES: usize = 16 << 10;

/// Roughly what it takes to remember a word or a watched key, beside its bytes.
const OVERHEAD_BYTES: usize = 32;

#[derive(Default)]
pub(crate) struct Transaction {
    is_open: bool,
    /// A command was refused while queueing.
    is_spoilt: bool,
    queue: Queue,
    watch: Option<Watch>,
    /// During EXEC, why there was no room for writes when it began.
    no_room: Option<CommandError>,
}

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    word_lengths: Vec<usize>,
    /// Each command's row, number of words and hash.
    commands: Vec<(&'static Spec, usize, u64)>,
    flags: Flags,
}

struct Watch {
    touched: Arc<Touched>,
    keys: HashSet<(Db, Box<[u8]>)>,
    bytes: usize,
    /// When the first of the keys expires.
    deadline: Millis,
}

#[derive(Default)]
struct Touched(AtomicBool);

impl Watcher for Touched {
    /// Expiry goes by the deadline instead: a key may be removed long after it ceased to exist.
    fn changed(&self, notice: &Notice<'_>) {
        if notice.event.class != EventClass::Expired {
            self.0.store(true, Relaxed);
        }
    }
}

impl Queue {
    fn size(&self) -> usize {
        self.bytes.len() + self.word_lengths.len() * OVERHEAD_BYTES
    }

    fn words(&self) -> SmallVec<[&[u8]; 32]> {
        let mut rest = &self.bytes[..];
        self.word_lengths.iter().map_while(|&length| rest.split_off(..length)).collect()
    }

    fn calls<'a>(&self, mut words: &'a [&'a [u8]]) -> impl Iterator<Item = Call<'a>> {
        self.commands.iter().map_while(move |&(spec, count, hash)| {
            Some(Call { spec, words: words.split_off(..count)?, hash })
        })
    }

    fn clear(&mut self) {
        if self.size() > KEPT_QUEUE_BYTES {
            *self = Self::default();
        }
        self.bytes.clear();
        self.word_lengths.clear();
        self.commands.clear();
        self.flags = Flags::empty();
    }
}

impl Transaction {
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.is_open
    }

    /// How many commands are queued, if there is a queue.
    pub(crate) fn queued(&self) -> Option<usize> {
        self.is_open.then_some(self.queue.commands.len())
    }

    pub(crate) fn watched_keys(&self) -> usize {
        self.watch.as_ref().map_or(0, |watch| watch.keys.len())
    }

    pub(crate) fn end(&mut self, engine: &Engine) {
        (self.is_open, self.is_spoilt, self.no_room) = (false, false, None);
        self.queue.clear();
        self.unwatch(engine);
    }

    fn unwatch(&mut self, engine: &Engine) {
        if let Some(watch) = self.watch.take() {
            let watcher: Arc<dyn Watcher> = watch.touched;
            watch.keys.iter().for_each(|(db, key)| engine.shards.unwatch(*db, key, &watcher));
        }
    }
}

/// Notes that a request was refused before it could run or be queued, and gives the error to send.
#[cold]
pub(crate) fn refuse(
    session: &mut Session,
    spec: Option<&Spec>,
    error: CommandError,
) -> CommandError {
    if matches!(error, CommandError::Wait) {
        return error;
    }
    if spec.is_none_or(|spec| spec.name != "exec") {
        session.transaction.is_spoilt = session.transaction.is_open;
        return error;
    }
    session.transaction.end(&session.shared.engine);
    let reason = error.to_string();
    let reason = reason.strip_prefix("ERR ").unwrap_or(&reason);
    CommandError::coded(format!("EXECABORT Transaction discarded because of: {reason}"))
}

pub(crate) fn enqueue(
    session: &mut Session,
    tx: &mut Tx,
    call: Call<'_>,
    reply: &mut Reply,
) -> Outcome {
    let Call { spec, words, hash } = call;
    if spec.row.flags.contains(Flags::NO_MULTI) {
        return Err(CommandError::err("Command not allowed inside a transaction"));
    }
    if spec.intent == Intent::Grow
        && let Some(error) =
            lack_of_room(session, tx, &spec.growing_keys(words).collect::<SmallVec<[_; 8]>>())?
    {
        return Err(error);
    }
    let queue = &mut session.transaction.queue;
    if !session.transaction.is_spoilt {
        for word in words {
            queue.bytes.extend_from_slice(word);
            queue.word_lengths.push(word.len());
        }
        queue.commands.push((spec, words.len(), hash));
        queue.flags |= spec.row.flags;
    }
    if queue.size() > KEPT_QUEUE_BYTES
        && queue.size() as u64 > session.shared.config.load().client_query_buffer_limit
    {
        return Err(CommandError::err("the transaction is larger than client-query-buffer-limit"));
    }
    reply.raw(b"+QUEUED\r\n");
    Ok(())
}

/// Why commands that add data to `keys` would be refused now. An exclusive transaction is not stopped
/// halfway for lack of room, so it asks before it begins.
pub(crate) fn lack_of_room(
    session: &Session,
    tx: &mut Tx,
    keys: &[&[u8]],
) -> Result<Option<CommandError>, CommandError> {
    if tx.is_nested() {
        return Ok(session.transaction.no_room.clone());
    }
    match tx
        .begin(Intent::Grow, &[])
        .and_then(|()| tx.shield().check_room_for(keys.iter().copied()))
        .map_err(CommandError::from)
    {
        Err(CommandError::Wait) => Err(CommandError::Wait),
        outcome => Ok(outcome.err()),
    }
}

pub(crate) fn multi(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    if std::mem::replace(&mut session.transaction.is_open, true) {
        return Err(CommandError::err("MULTI calls can not be nested"));
    }
    reply.ok();
    Ok(())
}

pub(crate) fn discard(session: &mut Session, tx: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    if !session.transaction.is_open {
        return Err(CommandError::err("DISCARD without MULTI"));
    }
    session.transaction.end(tx.engine());
    reply.ok();
    Ok(())
}

pub(crate) fn exec(session: &mut Session, tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    if !session.transaction.is_open {
        return Err(CommandError::err("EXEC without MULTI"));
    }
    if session.transaction.is_spoilt {
        session.transaction.end(tx.engine());
        return Err(CommandError::coded(
            "EXECABORT Transaction discarded because of previous errors.",
        ));
    }
    let queue = std::mem::take(&mut session.transaction.queue);
    if session.route.routing.is_some() {
        let admitted = route::admit_all(session, queue.calls(&queue.words()));
        if let Err(error) = admitted {
            session.transaction.queue = queue;
            // A redirection is sent as it is, so that clients follow it.
            if !matches!(error, CommandError::Wait) {
                session.transaction.end(tx.engine());
            }
            return Err(error);
        }
    }
    let outcome = run_queue(session, tx, &queue, reply);
    session.transaction.queue = queue;
    // Taking the watch down locks its keys' shards.
    tx.finish();
    outcome.map_err(|error| refuse(session, Some(args.spec()), error))?;
    session.transaction.end(tx.engine());
    Ok(())
}

fn run_queue(session: &mut Session, tx: &mut Tx, queue: &Queue, reply: &mut Reply) -> Outcome {
    let words = queue.words();
    for call in queue.calls(&words) {
        dispatch::check_state(tx, call.spec.row.flags)?;
    }
    if queue.flags.contains(Flags::DENYOOM) {
        tx.check_disk_for(queue.size())?;
    }
    if queue.flags.intersects(Flags::DENYOOM | Flags::MAY_REPLICATE) {
        match lack_of_room(session, tx, &[])? {
            Some(error) if queue.flags.contains(Flags::DENYOOM) => return Err(error),
            no_room => session.transaction.no_room = no_room,
        }
    }
    if tx.engine().has_cold_tier() {
        let (mut db, mut must_wait) = (tx.db, false);
        for Call { spec, words, .. } in queue.calls(&words) {
            if spec.name == "select" {
                db = parse_int(words[1]).and_then(|number| tx.engine().db(number)).unwrap_or(db);
            }
            must_wait |=
                tx.in_db(db, |tx| tx.fetch_wanted(spec.intent, spec.wanted(words))).is_err();
        }
        if must_wait {
            return Err(CommandError::Wait);
        }
    }
    if queue.commands.iter().all(|(spec, ..)| spec.is_confined) {
        let (engine, mut hashes) = (tx.engine(), SmallVec::<[u64; 16]>::new());
        for Call { spec, words, hash } in queue.calls(&words) {
            match spec.only_key(words) {
                Some(_) => hashes.push(hash),
                None => hashes.extend(spec.row.keys_in(words).iter().map(|key| engine.hash(key))),
            }
        }
        let watched = session.transaction.watch.iter().flat_map(|watch| &watch.keys);
        hashes.extend(watched.map(|(_, key)| engine.hash(key)));
        tx.reserve(&hashes)?;
        if queue.size() > KEPT_QUEUE_BYTES || queue.commands.iter().any(|(spec, ..)| !spec.is_quick)
        {
            session.shared.wake_a_worker_soon();
        }
    } else {
        tx.exclusive()?;
    }
    if session.view.is_paused {
        let may_write = queue.calls(&words).any(|call| {
            pause::may_write(call.spec)
                && !(call.spec.runs_script() && declares_no_writes(&session.shared, tx, call))
        });
        pause::hold_if(session, may_write)?;
    }
    for (_, key) in session.transaction.watch.iter().flat_map(|watch| &watch.keys) {
        tx.await_writers_of(key);
    }
    tx.forget_time();
    if let Some(watch) = &session.transaction.watch
        && (watch.touched.0.load(Relaxed) || watch.deadline < tx.now())
    {
        reply.null_array();
        return Ok(());
    }
    reply.array(queue.commands.len());
    tx.nest(|tx| {
        for call in queue.calls(&words) {
            let admitted = acl::check(session, call, acl::Context::Multi);
            if let Err(error) =
                admitted.and_then(|()| dispatch::run_nested(session, tx, call, reply))
            {
                reply.error(error.to_string());
            }
        }
    });
    Ok(())
}

pub(crate) fn watch(
    session: &mut Session,
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    if session.transaction.is_open {
        return Err(CommandError::err("WATCH inside MULTI is not allowed"));
    }
    let keys = args.rest();
    tx.begin_wanted(Intent::Read, keys.iter().map(|&key| (key, Need::Summary)))?;
    let mut deadline = Millis::MAX;
    for key in keys {
        deadline =
            deadline.min(tx.summary(key)?.and_then(|it| it.meta.deadline).unwrap_or(Millis::MAX));
    }
    let new = || Watch { touched: Arc::default(), keys: HashSet::new(), bytes: 0, deadline };
    let watch = session.transaction.watch.get_or_insert_with(new);
    watch.deadline = watch.deadline.min(deadline);
    let limit = session.shared.config.load().client_query_buffer_limit;
    for &key in keys {
        if watch.bytes as u64 > limit {
            watch.touched.0.store(true, Relaxed);
            return Err(CommandError::err(
                "the watched keys are larger than client-query-buffer-limit",
            ));
        }
        if watch.keys.insert((tx.db, key.into())) {
            watch.bytes += 2 * (key.len() + OVERHEAD_BYTES);
            tx.watch(key, watch.touched.clone());
        }
    }
    reply.ok();
    Ok(())
}

pub(crate) fn unwatch(session: &mut Session, tx: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    session.transaction.unwatch(tx.engine());
    reply.ok();
    Ok(())
}
