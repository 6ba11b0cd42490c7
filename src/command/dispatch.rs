//! Runs one command: the work that every handler would otherwise repeat.

use futures_util::FutureExt;

use super::{
    Args, CommandError, Flags, Next, Outcome, Session, acl,
    admin::pause,
    row::{DataHandler, Handler},
    table::Spec,
};
use crate::{
    engine::{Tx, TxError},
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
    #[inline]
    pub(crate) fn new(tx: &Tx<'_>, spec: &'static Spec, words: &'a [&'a [u8]]) -> Self {
        let key = spec.only_key.and_then(|at| words.get(at));
        Self { spec, words, hash: key.map_or(0, |key| tx.engine().hash(key)) }
    }
}

/// Whether this client may run the command now. `Wait` comes with `Session::next` set.
#[inline]
pub(super) fn admit(session: &mut Session, call: Call<'_>) -> Outcome {
    if !session.authenticated && !call.spec.row.flags.contains(Flags::NO_AUTH) {
        let error = CommandError::coded("NOAUTH Authentication required.");
        return Err(session.reject(Some(call.spec), error));
    }
    acl::check(session, call, acl::Context::TopLevel)?;
    if session.view.is_paused {
        pause::hold(session, call.spec)?;
    }
    Ok(())
}

/// Runs a command that has been admitted, for a client or inside [`Tx::nest`]. On an error it has
/// written no reply. After `Wait` it has done nothing at all.
#[inline]
pub(crate) fn run(
    session: &mut Session,
    tx: &mut Tx<'_>,
    call: Call<'_>,
    reply: &mut Reply,
) -> Outcome {
    let (start, started) = (reply.mark(), session.observe_start(call, tx.is_nested()));
    let outcome = match call.spec.row.handler {
        Handler::Data(handler) => run_on_keys(handler, tx, call, reply),
        Handler::Session(handler) => handler(session, tx, Args::new(call.spec, call.words), reply),
        Handler::Container => Err(CommandError::Arity(&call.spec.name)),
    };
    tx.finish();
    session.observe_end(call, started, &outcome);
    if outcome.is_err() {
        reply.rewind(start);
        if let (Err(CommandError::WouldBlock), Handler::Data(handler)) =
            (&outcome, call.spec.row.handler)
        {
            session.next = Some(run_elsewhere(session, handler, call, reply));
            return Ok(());
        }
    }
    outcome
}

/// Locks the row's keys and runs its handler. The caller finishes the transaction.
#[inline(always)]
pub(crate) fn run_on_keys(
    handler: DataHandler,
    tx: &mut Tx<'_>,
    call: Call<'_>,
    reply: &mut Reply,
) -> Outcome {
    let Call { spec, words, hash } = call;
    match spec.only_key.and_then(|at| words.get(at)) {
        Some(key) => tx.begin_one(spec.intent, key, hash)?,
        None => tx.begin(spec.intent, &spec.row.keys_in(words))?,
    }
    handler(tx, Args::new(spec, words), reply)
}

/// Runs a command that scans the disk on a thread that may wait for it.
#[cold]
fn run_elsewhere(session: &Session, handler: DataHandler, call: Call<'_>, reply: &Reply) -> Next {
    let (engine, db, protocol, spec) =
        (session.shared.engine.clone(), session.db, reply.protocol, call.spec);
    let words: Vec<Box<[u8]>> = call.words.iter().map(|&word| word.into()).collect();
    let work = move || {
        let words: Vec<&[u8]> = words.iter().map(|word| &**word).collect();
        let outcome = engine.run_blocking(db, |tx| {
            let mut reply = Reply::new(protocol);
            match run_on_keys(handler, tx, Call::new(tx, spec, &words), &mut reply) {
                Err(CommandError::Wait) => Err(TxError::Wait),
                outcome => Ok(outcome.map(|()| reply)),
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
    Next::Await(answer.boxed())
}
