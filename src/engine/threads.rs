//! The engine's own threads: starting them, waking them and stopping them.

use crate::base::Error;
use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;
use std::{
    convert::Infallible,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};
use tokio_util::sync::CancellationToken;

const RESTART_AFTER_PANIC: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Threads(Mutex<Vec<JoinHandle<()>>>);

impl Threads {
    /// Runs `work` on a new thread, and again after a panic unless `stop` has been signalled.
    pub(super) fn spawn(
        &self,
        name: &str,
        stop: Arc<Stop>,
        work: impl Fn() + Send + 'static,
    ) -> Result<(), Error> {
        let until_done = move || {
            while catch_unwind(AssertUnwindSafe(&work)).is_err() && stop.sleep(RESTART_AFTER_PANIC)
            {
            }
        };
        let thread = thread::Builder::new().name(format!("seawall-{name}")).spawn(until_done);
        self.0.lock().push(thread.map_err(|cause| Error::io("cannot start a thread", cause))?);
        Ok(())
    }

    pub(super) fn join(&self) {
        let threads = std::mem::take(&mut *self.0.lock());
        for thread in threads {
            if thread.join().is_err() {
                tracing::error!("a background thread had panicked");
            }
        }
    }
}

/// Tells the engine's threads and tasks to end.
pub(super) struct Stop {
    /// Dropping it is the signal, which every receiver sees.
    sender: Mutex<Option<Sender<Infallible>>>,
    pub(super) receiver: Receiver<Infallible>,
    pub(super) token: CancellationToken,
}

impl Stop {
    pub(super) fn new() -> Self {
        let (sender, receiver) = channel::bounded(0);
        Self { sender: Some(sender).into(), receiver, token: CancellationToken::new() }
    }

    pub(super) fn signal(&self) {
        self.token.cancel();
        self.sender.lock().take();
    }

    pub(super) fn is_signalled(&self) -> bool {
        self.token.is_cancelled()
    }

    /// Sleeps, and says whether to go on.
    pub(super) fn sleep(&self, duration: Duration) -> bool {
        self.receiver.recv_timeout(duration) == Err(RecvTimeoutError::Timeout)
    }
}

/// Wakes a thread. Rings that come while it is busy count as one.
pub(super) struct Bell(Sender<()>, Receiver<()>);

impl Bell {
    pub(super) fn new() -> Self {
        let (sender, receiver) = channel::bounded(1);
        Self(sender, receiver)
    }

    pub(super) fn ring(&self) {
        let _already_rung = self.0.try_send(());
    }

    /// Sleeps until a ring or the timeout, and says whether to go on.
    pub(super) fn sleep(&self, timeout: Duration, stop: &Stop) -> bool {
        channel::select_biased! {
            recv(stop.receiver) -> _ => false,
            recv(self.1) -> _ => true,
            default(timeout) => true,
        }
    }
}
