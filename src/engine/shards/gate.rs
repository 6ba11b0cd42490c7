//! Makes one transaction atomic over the whole keyspace, for the price of one compare-and-swap.
//!
//! An ordinary transaction locks its shards and *then* checks that the gate is open. If it is,
//! the exclusive one has touched none of those shards yet, and will wait for their locks: the
//! ordinary one comes first in history. If not, it lets go and waits.
//!
//! Whoever has waited gets a [`Pass`] when the gate opens, and gives it back after the next attempt.
//! Until then nobody closes the gate, so exclusive transactions cannot keep others out by following
//! each other closely. Passes serve only fairness: atomicity does not rest on them.

use std::{
    future::poll_fn,
    task::{Poll, Waker},
};

use crate::{
    base::{Clock, Millis},
    sync::{AtomicBool, Condvar, Mutex, Ordering},
};

/// Most exclusive transactions end sooner than a task could be put to sleep and woken.
const SPINS: usize = if cfg!(feature = "loom") { 0 } else { 200 };
/// How long passes may hold up others. A library's caller need never poll its future again.
const PASS_MILLIS: Millis = 10;

#[derive(Default)]
pub(in crate::engine) struct Gate {
    closed: AtomicBool,
    /// It will never open again.
    sealed: AtomicBool,
    has_passes_out: AtomicBool,
    queue: Mutex<Queue>,
    opened: Condvar,
}

#[derive(Default)]
struct Queue {
    wakers: Vec<Waker>,
    openings: u64,
    /// The tasks and threads that wait for the next opening.
    waiting: usize,
    /// Those of the latest opening that have yet to have their turn.
    passes_out: usize,
    /// When they first held somebody up.
    passes_since: Option<Millis>,
}

/// A turn that is owed after the opening with this number.
pub(in crate::engine) struct Pass(u64);

impl Queue {
    fn join(&mut self) -> Pass {
        self.waiting += 1;
        Pass(self.openings + 1)
    }
}

/// Gives up a task's place if its wait is cancelled.
struct Waiter<'a>(&'a Gate, Option<Pass>);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.give_back(self.1.take());
    }
}

impl Gate {
    #[inline(always)]
    pub(in crate::engine) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    pub(in crate::engine) fn try_close(&self) -> bool {
        self.closed.compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    pub(in crate::engine) fn open(&self) {
        let mut queue = self.queue.lock();
        let (openings, passes_out) = (queue.openings + 1, queue.waiting);
        let woken =
            std::mem::replace(&mut *queue, Queue { openings, passes_out, ..Queue::default() });
        self.has_passes_out.store(passes_out > 0, Ordering::Relaxed);
        self.closed.store(false, Ordering::Release);
        drop(queue);
        self.opened.notify_all();
        woken.wakers.into_iter().for_each(Waker::wake);
    }

    /// Whether an exclusive transaction should let others go first.
    #[inline]
    pub(in crate::engine) fn has_passes_out(&self, clock: &Clock) -> bool {
        self.has_passes_out.load(Ordering::Relaxed) && {
            let now = clock.now();
            now.abs_diff(*self.queue.lock().passes_since.get_or_insert(now)) < PASS_MILLIS
        }
    }

    #[inline(always)]
    pub(in crate::engine) fn give_back(&self, pass: Option<Pass>) {
        if let Some(pass) = pass {
            self.cancel(pass);
        }
    }

    #[cold]
    fn cancel(&self, Pass(opening): Pass) {
        let mut queue = self.queue.lock();
        if opening > queue.openings {
            queue.waiting -= 1;
        } else if opening == queue.openings {
            queue.passes_out -= 1;
            self.has_passes_out.store(queue.passes_out > 0, Ordering::Relaxed);
        }
    }

    pub(in crate::engine) fn opens_soon(&self) -> bool {
        (0..SPINS).any(|_| {
            std::hint::spin_loop();
            !self.is_closed()
        })
    }

    /// Resolves once whoever held the gate at the call has let go.
    pub(in crate::engine) async fn passed(&self) -> Option<Pass> {
        if !self.is_closed() {
            return None;
        }
        let mut waiter = Waiter(self, None);
        poll_fn(|context| {
            let mut queue = self.queue.lock();
            if !self.is_closed() || waiter.1.get_or_insert_with(|| queue.join()).0 <= queue.openings
            {
                return Poll::Ready(waiter.1.take());
            }
            if !queue.wakers.iter().any(|waker| waker.will_wake(context.waker())) {
                queue.wakers.push(context.waker().clone());
            }
            Poll::Pending
        })
        .await
    }

    /// The same for a thread. It also returns once the gate is sealed.
    pub(in crate::engine) fn block_until_passed(&self) -> Option<Pass> {
        let mut queue = self.queue.lock();
        let pass = self.is_closed().then(|| queue.join())?;
        while queue.openings < pass.0 && !self.is_sealed() {
            queue = self.opened.wait(queue);
        }
        Some(pass)
    }

    pub(in crate::engine) fn is_sealed(&self) -> bool {
        self.sealed.load(Ordering::Acquire)
    }

    /// Closes it for good, once no exclusive transaction is running.
    pub(in crate::engine) fn seal(&self) {
        while !self.try_close() && !self.is_sealed() {
            self.give_back(self.block_until_passed());
        }
        let _queue = self.queue.lock();
        self.sealed.store(true, Ordering::Release);
        self.opened.notify_all();
    }
}
