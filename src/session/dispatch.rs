//! Runs one command: the work that every handler would otherwise repeat.

use futures_util::FutureExt;

use super::{
    Args, CommandError, Flags, Next, Outcome, Session, acl, blocking, pause,
    push::{subscriptions, tracking},
    route,
    row::{DataHandler, Handler},
    table::Spec,
    transaction,
};
use crate::{
    engine::{Intent, Mode, Tx, TxError},
    resp::Reply,
};

/// A request whose row has been found.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(crate) spec: &'static Spec,
    pub(crate) words: &'a [&'a [u8]],
    /// The hash of the key, if the row has [only one](Spec::only_key).
    pub(crate) hash: u64,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub(crate) fn new(tx: &Tx<'_>, spec: &'static Spec, words: &'a [&'a [u8]]) -> Self {
        let key = spec.only_key(words);
        let hash = if let Some(key) = key { tx.engine().hash(key) } else { 0 };
        Self { spec, words, hash }
    }
}

/// Whether this client may run the command now. `Wait` comes with `Session::next` set.
#[inline(always)]
fn admit(session: &mut Session, tx: &Tx<'_>, call: Call<'_>) -> Outcome {
    if !session.authenticated && !call.spec.row.flags.contains(Flags::NO_AUTH) {
        let error = CommandError::coded("NOAUTH Authentication required.");
        return Err(session.reject(Some(call.spec), error));
    }
    acl::check(session, call, acl::Context::TopLevel)?;
    // A client that was blocked when this became a replica has an error of its own coming.
    if session.route.routing.is_some() {
        match route::admit(session, call) {
            Ok(()) => {}
            Err(CommandError::Wait) => return Err(CommandError::Wait),
            Err(_) if session.client.is_dismissed() => {}
            Err(error) => return Err(session.reject(Some(call.spec), error)),
        }
    }
    if let Err(error) = check_state(tx, call.spec.row.flags)
        && !session.client.is_dismissed()
    {
        return Err(session.reject(Some(call.spec), error));
    }
    if session.view.is_paused && session.blocked.is_none() {
        pause::hold(session, call.spec)?;
    }
    Ok(())
}

/// Whether the server's state allows a command with these flags. Transactions and scripts ask up
/// front, so as not to be refused halfway.
#[inline]
pub(crate) fn check_state(tx: &Tx<'_>, flags: Flags) -> Outcome {
    let mode = tx.engine().role.mode();
    if mode.intersects(Mode::RESTRICTING) && !tx.origin.is_replay() {
        check_mode(mode, flags)
    } else {
        Ok(())
    }
}

/// Takes a client's own request: refuses it, queues it for EXEC, or runs it.
#[inline]
pub(crate) fn submit(
    session: &mut Session,
    tx: &mut Tx<'_>,
    call: Call<'_>,
    reply: &mut Reply,
) -> Outcome {
    if let Err(error) = admit(session, tx, call) {
        return Err(transaction::refuse(session, Some(call.spec), error));
    }
    let is_plain = !session.transaction.is_open()
        & !session.subscriptions.any()
        & session.tracking.is_none()
        & !session.shared.scripting.busy.is_set();
    if is_plain {
        run(session, tx, call, reply)?;
    } else {
        submit_in_mode(session, tx, call, reply)?;
    }
    Ok(())
}

#[inline(never)]
fn submit_in_mode(
    session: &mut Session,
    tx: &mut Tx<'_>,
    call: Call<'_>,
    reply: &mut Reply,
) -> Outcome {
    let is_busy = session.shared.scripting.busy.is_set() && session.blocked.is_none();
    let is_queued =
        session.transaction.is_open() && !call.spec.row.flags.contains(Flags::NOT_QUEUED);
    let mut accept = || {
        if session.subscriptions.any() && !reply.is_resp3() {
            subscriptions::admit_subscriber(call)?;
        }
        if is_busy {
            session.shared.scripting.busy.admit(call, is_queued)?;
        }
        if is_queued { transaction::enqueue(session, tx, call, reply) } else { Ok(()) }
    };
    match accept() {
        Ok(()) => {}
        Err(CommandError::Wait) => return Err(CommandError::Wait),
        Err(error) => {
            let error = session.reject(Some(call.spec), error);
            return Err(transaction::refuse(session, Some(call.spec), error));
        }
    }
    if is_queued {
        return Ok(());
    }
    match run_tracked(session, tx, call, reply) {
        Err(CommandError::Wait) if is_busy => {
            Err(session.shared.scripting.busy.instead_of_waiting())
        }
        Err(CommandError::Wait) => Err(CommandError::Wait),
        outcome => {
            if let Some(tracking) =
                session.tracking.as_mut().filter(|_| !session.transaction.is_open())
            {
                tracking.after(call);
            }
            outcome
        }
    }
}

#[inline]
fn run_tracked(
    session: &mut Session,
    tx: &mut Tx<'_>,
    call: Call<'_>,
    reply: &mut Reply,
) -> Outcome {
    if let Some(tracking) = session.tracking {
        tracking::before_run(session, tracking, call);
    }
    run(session, tx, call, reply)
}

/// Runs a command of a transaction or a script, which must be answered on the spot.
#[inline]
pub(crate) fn run_nested(
    session: &mut Session,
    tx: &mut Tx<'_>,
    call: Call<'_>,
    reply: &mut Reply,
) -> Outcome {
    run_tracked(session, tx, call, reply)?;
    match session.next.take_if(|next| matches!(next, Next::Await(_))) {
        Some(_) => {
            Err(CommandError::err("this command cannot wait inside a transaction or a script"))
        }
        None => Ok(()),
    }
}

/// Runs a command that has been admitted, for a client or inside [`Tx::nest`]. On an error it has
/// written no reply. After `Wait` it has done nothing at all.
#[inline(always)]
pub(crate) fn run(
    session: &mut Session,
    tx: &mut Tx<'_>,
    call: Call<'_>,
    reply: &mut Reply,
) -> Outcome {
    let (start, started) = (reply.mark(), session.observe_start(&call, tx.is_nested()));
    if let Err(error) = handle(session, tx, call, reply) {
        tx.finish();
        reply.end_limit();
        reply.rewind(start);
        return fail(session, call, started, error, reply);
    }
    tx.finish();
    reply.end_limit();
    session.observe_end(&call, started);
    Ok(())
}

/// Each `?` looks at the outcome where the handler left it. Moving it as a whole would stall.
#[inline(always)]
fn handle(session: &mut Session, tx: &mut Tx<'_>, call: Call<'_>, reply: &mut Reply) -> Outcome {
    if !tx.is_nested() || tx.origin.is_replay() {
        // A primary has already applied what it sends.
        let limit = if tx.origin.is_replay() { usize::MAX } else { session.view.reply_limit_bytes };
        session.reply_end = reply.len().saturating_add(limit);
    }
    reply.limit_to(session.reply_end);
    if call.spec.pops {
        reply.waive_limit()?;
    }
    match call.spec.row.handler {
        Handler::Data(handler)
            if call.spec.row.flags.contains(Flags::BLOCKING) && !tx.is_nested() =>
        {
            blocking::run(session, handler, tx, call, reply)?;
        }
        Handler::Data(handler) => run_on_keys(handler, tx, call, reply)?,
        Handler::Session(handler) => handler(session, tx, Args::new(call.spec, call.words), reply)?,
        Handler::Container => return Err(CommandError::Arity(&call.spec.name)),
    }
    Ok(reply.check_limit()?)
}

#[cold]
fn fail(
    session: &mut Session,
    call: Call<'_>,
    started: Option<u64>,
    error: CommandError,
    reply: &Reply,
) -> Outcome {
    session.observe_failure(call, started, &error);
    let (CommandError::WouldBlock, Handler::Data(handler)) = (&error, call.spec.row.handler) else {
        return Err(error);
    };
    session.next = Some(run_elsewhere(session, handler, call, reply));
    Ok(())
}

/// Locks the row's keys and runs its handler. The caller finishes the transaction.
#[inline(always)]
pub(crate) fn run_on_keys(
    handler: DataHandler,
    tx: &mut Tx<'_>,
    call: Call<'_>,
    reply: &mut Reply,
) -> Outcome {
    lock_keys(tx, call)?;
    // The role may have changed since the command was admitted. Now that it has its locks, it cannot.
    let mode = tx.engine().role.mode();
    if mode.intersects(Mode::READ_ONLY | Mode::LOADING) && !tx.origin.is_replay() {
        check_mode(mode, call.spec.row.flags)?;
    }
    if call.spec.intent == Intent::Grow {
        tx.check_disk_for(call.words.iter().map(|word| word.len()).sum())?;
    }
    let mut failure = None;
    tx.catch_faults(|tx| {
        if let Err(error) = handler(tx, Args::new(call.spec, call.words), reply) {
            failure = Some(error);
        }
    })?;
    failure.map_or(Ok(()), Err)
}

#[inline(always)]
pub(crate) fn lock_keys(
    tx: &mut Tx<'_>,
    Call { spec, words, hash }: Call<'_>,
) -> Result<(), TxError> {
    match spec.only_key(words) {
        Some(key) => tx.begin_one(spec.intent, key, hash),
        None => {
            tx.begin_wanted(spec.intent, spec.wanted(words).iter().copied())?;
            tx.shield().check_room_for(spec.growing_keys(words))
        }
    }
}

/// Runs a command that scans the disk on a thread that may wait for it.
#[cold]
fn run_elsewhere(session: &Session, handler: DataHandler, call: Call<'_>, reply: &Reply) -> Next {
    let (engine, db, protocol, spec) =
        (session.shared.engine.clone(), session.db, reply.protocol, call.spec);
    let words: Vec<Box<[u8]>> = call.words.iter().map(|&word| word.into()).collect();
    let limit = session.view.reply_limit_bytes;
    let work = move || {
        let words: Vec<&[u8]> = words.iter().map(|word| &**word).collect();
        let outcome = engine.run_blocking(db, |tx| {
            let mut reply = Reply::new(protocol);
            reply.limit_to(limit);
            match run_on_keys(handler, tx, Call::new(tx, spec, &words), &mut reply) {
                Err(CommandError::Wait) => Err(TxError::Wait),
                outcome => Ok(outcome.and_then(|()| Ok(reply.check_limit()?)).map(|()| reply)),
            }
        });
        outcome.unwrap_or_else(|error| Err(error.into()))
    };
    let answer = async move {
        let outcome = tokio::task::spawn_blocking(work).await;
        let outcome = outcome.unwrap_or_else(|_| Err(CommandError::err("the command panicked")));
        outcome.unwrap_or_else(|error| {
            let mut reply = Reply::new(protocol);
            reply.error(error.to_string());
            reply
        })
    };
    Next::Finish(answer.boxed())
}

/// Whether a command with these flags may run in this mode.
#[cold]
pub(crate) fn check_mode(mode: Mode, flags: Flags) -> Outcome {
    let writes = flags.contains(Flags::WRITE);
    Err(CommandError::coded(if writes && mode.contains(Mode::TOO_FEW_REPLICAS) {
        "NOREPLICAS Not enough good replicas to write."
    } else if writes && mode.contains(Mode::READ_ONLY) {
        "READONLY You can't write against a read only replica."
    } else if mode.contains(Mode::CUT_OFF) && !flags.contains(Flags::STALE) {
        "MASTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'."
    } else if mode.contains(Mode::LOADING) && !flags.contains(Flags::LOADING) {
        "LOADING Redis is loading the dataset in memory"
    } else {
        return Ok(());
    }))
}
