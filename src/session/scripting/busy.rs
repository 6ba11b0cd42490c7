//! Scripts that outlast `busy-reply-threshold`: others are told BUSY, and may kill them.
//!
//! A script is unknown to other threads until then, so a quick one shares nothing with them.
//!
//! Then it wakes the connections that wait at the gate, and gives its tokio worker to another thread,
//! so this works with one worker too. A kill and a first write exclude each other under one lock.
//! SHUTDOWN NOSAVE during a script that has written exits the process, because a clean stop would
//! checkpoint half of the script.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::Notify,
};

use crate::{
    engine::Tx,
    resp::Reply,
    session::{Args, CommandError, Flags, Outcome, Session, Shared, dispatch::Call},
};

/// How often, and for how long, a slow script offers its worker to another thread.
const HANDOVER_INTERVAL: Duration = Duration::from_millis(25);
const HANDOVER_PAUSE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct Busy {
    is_set: AtomicBool,
    slow: Mutex<Option<Slow>>,
    began: Notify,
}

pub(crate) struct Slow {
    kind: Kind,
    /// A function's request, in which the second word is its name.
    request: Vec<Vec<u8>>,
    started: Instant,
    has_written: bool,
    is_killed: bool,
}

impl Kind {
    fn busy_error(self) -> CommandError {
        let command = if self == Self::Script { "SCRIPT" } else { "FUNCTION" };
        CommandError::coded(format!(
            "BUSY Redis is busy running a script. You can only call {command} KILL or SHUTDOWN NOSAVE."
        ))
    }
}

impl Busy {
    #[inline]
    pub(crate) fn is_set(&self) -> bool {
        self.is_set.load(Relaxed)
    }

    /// Resolves when there is a slow script, so that whoever waits behind it can answer BUSY.
    pub(crate) async fn begins(&self) {
        let began = self.began.notified();
        if self.slow.lock().is_none() {
            began.await;
        }
    }

    /// What to tell a command that would wait: BUSY, or `Wait` if the script has just ended.
    pub(crate) fn instead_of_waiting(&self) -> CommandError {
        self.slow.lock().as_ref().map_or(CommandError::Wait, |slow| slow.kind.busy_error())
    }

    /// Whether a client that has the right to a command may run it during a slow script.
    #[cold]
    pub(crate) fn admit(&self, call: Call<'_>, is_queued: bool) -> Outcome {
        let Some(slow) = &*self.slow.lock() else { return Ok(()) };
        let is_shutdown = call.spec.name == "shutdown";
        let is_allowed = match is_shutdown {
            true => call.words.iter().any(|word| word.eq_ignore_ascii_case(b"nosave")),
            false => call.spec.row.flags.contains(Flags::ALLOW_BUSY),
        };
        if !is_allowed {
            return Err(slow.kind.busy_error());
        }
        if is_shutdown && !is_queued && slow.has_written {
            // A clean stop would store the script's first writes. The journal has none of them.
            tracing::warn!("exiting in the middle of a script, whose writes are discarded");
            std::process::exit(0);
        }
        Ok(())
    }

    pub(crate) fn describe_function(&self, reply: &mut Reply) -> Outcome {
        match &*self.slow.lock() {
            None => reply.null(),
            Some(slow) if slow.kind == Kind::Script => return Err(slow.kind.busy_error()),
            Some(slow) => {
                reply.map(3);
                [b"name", &slow.request[1][..], b"command"]
                    .into_iter()
                    .for_each(|text| reply.bulk(text));
                reply.bulks(&slow.request);
                reply.bulk("duration_ms");
                reply.count(slow.started.elapsed().as_millis() as usize);
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Script,
    Function,
}

pub(crate) fn kill(kind: Kind, session: &Session, tx: &mut Tx, reply: &mut Reply) -> Outcome {
    match &mut *session.shared.scripting.busy.slow.lock() {
        Some(slow) if slow.has_written => Err(CommandError::coded(
            "UNKILLABLE Sorry the script already executed write commands against the dataset. You can either wait the script termination or kill the server in a hard way using the SHUTDOWN NOSAVE command.",
        )),
        Some(slow) if slow.kind != kind => Err(slow.kind.busy_error()),
        Some(slow) => {
            slow.is_killed = true;
            reply.ok();
            Ok(())
        }
        None => {
            // A script that is running either ends or becomes slow while this waits.
            tx.exclusive()?;
            Err(CommandError::coded("NOTBUSY No scripts in execution right now."))
        }
    }
}

/// Times a run, from the first time that Lua asks whether to go on.
pub(crate) struct Stopwatch<'a> {
    kind: Kind,
    request: Args<'a>,
    started: Option<Instant>,
    next_check: Duration,
    has_written: bool,
    /// Set once the script is known to be slow.
    published: Option<Arc<Shared>>,
}

impl<'a> Stopwatch<'a> {
    pub(crate) fn new(kind: Kind, request: Args<'a>) -> Self {
        Self {
            kind,
            request,
            started: None,
            next_check: Duration::ZERO,
            has_written: false,
            published: None,
        }
    }

    pub(crate) fn has_started(&self) -> bool {
        self.started.is_some()
    }

    pub(crate) fn has_written(&self) -> bool {
        self.has_written
    }

    /// A kill and a first write exclude each other, whichever comes first.
    #[inline]
    pub(crate) fn before_write(&mut self) -> Outcome {
        if let Some(shared) = &self.published
            && let Some(slow) = &mut *shared.scripting.busy.slow.lock()
        {
            if slow.is_killed {
                return Err(CommandError::err("Script killed by user"));
            }
            slow.has_written = true;
        }
        self.has_written = true;
        Ok(())
    }

    pub(crate) fn must_stop(&mut self, shared: &Arc<Shared>) -> bool {
        let now = Instant::now();
        let started = *self.started.get_or_insert(now);
        let elapsed = now - started;
        if elapsed >= self.next_check {
            let threshold = Duration::from_millis(shared.config.load().busy_reply_threshold);
            if self.published.is_none() && (elapsed < threshold || threshold.is_zero()) {
                self.next_check = if threshold.is_zero() { Duration::MAX } else { threshold };
                return false;
            }
            if self.published.is_none() {
                self.publish(shared, started);
            }
            offer_worker();
            self.next_check = elapsed + HANDOVER_INTERVAL;
        }
        self.published.is_some()
            && shared.scripting.busy.slow.lock().as_ref().is_some_and(|slow| {
                slow.is_killed || (!slow.has_written && shared.shutdown.is_cancelled())
            })
    }

    fn publish(&mut self, shared: &Arc<Shared>, started: Instant) {
        let (kind, mut request) = (self.kind, self.request);
        let name = request.command();
        tracing::warn!(
            "a script has been running for {:?}, so other clients get BUSY; its command is {name}",
            started.elapsed()
        );
        let words = [name.as_bytes()].into_iter().chain(request.rest().iter().copied());
        let request = words.filter(|_| kind == Kind::Function).map(<[u8]>::to_vec).collect();
        let busy = &shared.scripting.busy;
        *busy.slow.lock() =
            Some(Slow { kind, request, started, has_written: self.has_written, is_killed: false });
        busy.is_set.store(true, Relaxed);
        busy.began.notify_waiters();
        self.published = Some(shared.clone());
    }
}

impl Drop for Stopwatch<'_> {
    fn drop(&mut self) {
        if let Some(shared) = &self.published {
            shared.scripting.busy.is_set.store(false, Relaxed);
            *shared.scripting.busy.slow.lock() = None;
        }
    }
}

/// Lets the other clients of this worker thread be served.
///
/// `block_in_place` starts a thread to take the worker over, and takes the worker back afterwards
/// only if that thread has not got to it yet. So a pause is enough, or else one of the next.
fn offer_worker() {
    if Handle::try_current()
        .is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread)
    {
        tokio::task::block_in_place(|| std::thread::sleep(HANDOVER_PAUSE));
    }
}
