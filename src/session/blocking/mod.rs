//! What all blocking commands share.
//!
//! A handler that finds nothing ends with [`Block::on`]. Its request then stays first in its
//! connection's input, and is admitted and run again whenever it is the client's turn. A client
//! whose write woke others goes on only when they have had theirs, as it would in Redis.
//!
//! It joins its keys' queues under the shard locks of its last look, so no write slips between. A
//! client whose socket is full steps aside, so a turn never waits on the network.

mod queues;

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use queues::Awaited;
use tokio::{sync::oneshot, time::Sleep};

use super::{
    Args, CommandError, Next, Outcome, Session, Shared, Unblock, dispatch, dispatch::Call,
    row::DataHandler,
};
use crate::{
    base::number::{parse_float, parse_int},
    engine::Tx,
    resp::Reply,
    value::Kind,
};

pub(crate) use queues::Blocking;

/// How long a command may block. `None` is for ever.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeout(Option<Duration>);

impl Timeout {
    /// Seconds with a fraction, as the list and sorted-set commands take.
    pub(crate) fn seconds(text: &[u8], tx: &mut Tx<'_>) -> Result<Self, CommandError> {
        let seconds =
            parse_float(text).ok_or(CommandError::err("timeout is not a float or out of range"))?;
        Self::checked((seconds * 1000.0).ceil() as i64, tx)
    }

    /// Whole milliseconds, as the stream commands take.
    pub(crate) fn millis(text: &[u8], tx: &mut Tx<'_>) -> Result<Self, CommandError> {
        Self::checked(
            parse_int(text)
                .ok_or(CommandError::err("timeout is not an integer or out of range"))?,
            tx,
        )
    }

    fn checked(millis: i64, tx: &mut Tx<'_>) -> Result<Self, CommandError> {
        match millis {
            ..0 => Err(CommandError::err("timeout is negative")),
            0 => Ok(Self(None)),
            _ if millis.checked_add_unsigned(tx.now()).is_none() => {
                Err(CommandError::err("timeout is out of range"))
            }
            _ => Ok(Self(Some(Duration::from_millis(millis.cast_unsigned())))),
        }
    }
}

/// What a command waits for.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    kind: Kind,
    keys: Vec<Box<[u8]>>,
    timeout: Timeout,
    retry: Retry,
}

/// How a blocked command is run again.
#[derive(Clone, Debug, Default)]
pub(crate) struct Retry {
    /// Arguments to use instead of the client's, each with how many others follow it.
    pub(crate) replacements: Vec<(usize, Vec<u8>)>,
    /// Also run it when a key is deleted or gets another type.
    pub(crate) on_loss: bool,
    /// Also run it after this long, though nothing has changed.
    pub(crate) after: Option<Duration>,
}

fn alarm(after: Option<Duration>) -> Option<Pin<Box<Sleep>>> {
    after.map(|after| Box::pin(tokio::time::sleep(after)))
}

impl Block {
    /// Ends a handler that has changed nothing and wants a value of `kind` in one of `keys`. A timeout
    /// is answered with a null array, and so is a command in a script or `MULTI`, at once.
    pub(crate) fn on(
        tx: &Tx<'_>,
        kind: Kind,
        keys: &[&[u8]],
        timeout: Timeout,
        reply: &mut Reply,
    ) -> Outcome {
        Self::with_retry(tx, kind, keys, timeout, Retry::default(), reply)
    }

    pub(crate) fn with_retry(
        tx: &Tx<'_>,
        kind: Kind,
        keys: &[&[u8]],
        timeout: Timeout,
        retry: Retry,
        reply: &mut Reply,
    ) -> Outcome {
        if tx.is_nested() {
            reply.null_array();
            return Ok(());
        }
        let keys = keys.iter().map(|&key| key.into()).collect();
        Err(CommandError::Block(Box::new(Self { kind, keys, timeout, retry })))
    }
}

/// A client's place in the queues, which it leaves when this is dropped.
pub(crate) struct Blocked {
    shared: Arc<Shared>,
    client: u64,
    kind: Kind,
    retry: Retry,
    timeout: Option<Pin<Box<Sleep>>>,
    retry_alarm: Option<Pin<Box<Sleep>>>,
    unblocked: oneshot::Receiver<Unblock>,
    /// In a cluster, resolves when its keys are another node's.
    moved: Option<BoxFuture<'static, ()>>,
    /// Why the command is being run again.
    wake: Option<Wake>,
}

enum Wake {
    /// For a round of this key.
    Turn(Arc<Awaited>),
    /// For [`Retry::after`], or to be redirected.
    Alarm,
    Ended(Unblock),
}

impl Blocked {
    /// Ready when the command is to be run again.
    pub(crate) fn poll_wake(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.wake = Some(if let Poll::Ready(how) = self.unblocked.poll_unpin(context) {
            Wake::Ended(how.unwrap_or(Unblock::Timeout))
        } else if let Poll::Ready(awaited) = self.shared.blocking.poll_turn(self.client, context) {
            Wake::Turn(awaited)
        } else if self.timeout.as_mut().is_some_and(|sleep| sleep.poll_unpin(context).is_ready()) {
            Wake::Ended(Unblock::Timeout)
        } else if self.retry_alarm.take_if(|sleep| sleep.poll_unpin(context).is_ready()).is_some()
            || self.moved.take_if(|moved| moved.poll_unpin(context).is_ready()).is_some()
        {
            Wake::Alarm
        } else {
            return Poll::Pending;
        });
        Poll::Ready(())
    }

    /// For a connection that cannot take a turn until its client reads.
    pub(crate) fn step_aside(&self) {
        self.shared.blocking.step_aside(self.client);
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        self.shared.blocking.leave(&self.shared.engine, self.client);
    }
}

/// Runs a command that may block, for the first time or again. If it has to wait it sets
/// `session.next` and ends in `Wait`.
pub(crate) fn run(
    session: &mut Session,
    handler: DataHandler,
    tx: &mut Tx<'_>,
    call: Call<'_>,
    reply: &mut Reply,
) -> Outcome {
    let outcome = match &session.blocked {
        Some(_) if session.client.is_dismissed() => {
            Err(CommandError::coded(Unblock::Demotion.error().unwrap_or_default()))
        }
        Some(blocked) => run_again(blocked, handler, tx, call, reply),
        None => {
            // Those who came earlier go first, but only once, or a busy key could starve this client.
            if !std::mem::take(&mut session.gave_way)
                && let Some(round) =
                    session.shared.blocking.round_for(tx.db, || call.spec.row.keys_in(call.words))
            {
                (session.gave_way, session.next) = (true, Some(Next::GiveWay(round)));
                return Err(CommandError::Wait);
            }
            dispatch::run_on_keys(handler, tx, call, reply)
        }
    };
    let blocking = &session.shared.blocking;
    match outcome {
        Err(CommandError::Wait) => return outcome,
        Err(CommandError::Block(block)) if let Some(blocked) = &mut session.blocked => {
            blocked.retry_alarm = alarm(block.retry.after);
            blocking.pass(tx.origin.client());
        }
        Err(CommandError::Block(block)) => {
            let Block { kind, keys, timeout, retry } = *block;
            blocking.join(tx, kind, keys, retry.on_loss);
            session.blocked = Some(Blocked {
                shared: session.shared.clone(),
                client: tx.origin.client(),
                kind,
                retry_alarm: alarm(retry.after),
                retry,
                timeout: alarm(timeout.0),
                unblocked: session.client.block(),
                moved: session.until_moved(call),
                wake: None,
            });
        }
        outcome => {
            // What it changed is noticed while it still has the turn.
            tx.finish();
            if session.blocked.take().is_some() && session.client.is_dismissed() {
                session.next = Some(Next::Close);
            }
            return outcome;
        }
    }
    session.next = Some(Next::Block);
    Err(CommandError::Wait)
}

fn run_again(
    blocked: &Blocked,
    handler: DataHandler,
    tx: &mut Tx<'_>,
    call: Call<'_>,
    reply: &mut Reply,
) -> Outcome {
    let Blocked { kind, retry, .. } = blocked;
    let awaited = match &blocked.wake {
        Some(Wake::Turn(awaited)) => Some(awaited),
        Some(Wake::Alarm) => None,
        Some(Wake::Ended(how)) if let Some(error) = how.error() => {
            return Err(CommandError::coded(error));
        }
        Some(Wake::Ended(_)) | None => {
            reply.null_array();
            return Ok(());
        }
    };
    dispatch::lock_keys(tx, call)?;
    if let Some(awaited) = awaited.filter(|_| !retry.on_loss)
        && tx.summary(&awaited.key)?.is_none_or(|it| it.kind != *kind)
    {
        return Block::on(tx, *kind, &[], Timeout(None), reply);
    }
    let mut words = smallvec::SmallVec::<[&[u8]; 8]>::from_slice(call.words);
    for (following, replacement) in &retry.replacements {
        words[call.words.len() - 1 - following] = replacement;
    }
    handler(tx, Args::new(call.spec, &words), reply)
}
