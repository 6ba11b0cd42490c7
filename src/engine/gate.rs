//! Makes one transaction atomic over the whole keyspace, for the price of one compare-and-swap.
//!
//! An ordinary transaction locks its shards and *then* checks that the gate is open. If it is,
//! the exclusive one has touched none of those shards yet, and will wait for their locks: the
//! ordinary one comes first in history. If not, it lets go and waits.

use std::{
    future::poll_fn,
    task::{Poll, Waker},
};

use crate::sync::{AtomicBool, Condvar, Mutex, Ordering};

/// Most exclusive transactions end sooner than a task could be put to sleep and woken.
const SPINS: usize = if cfg!(feature = "loom") { 0 } else { 200 };

#[derive(Default)]
pub(super) struct Gate {
    closed: AtomicBool,
    /// It will never open again.
    sealed: AtomicBool,
    waiting: Mutex<Vec<Waker>>,
    opened: Condvar,
}

impl Gate {
    #[inline(always)]
    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Acquire)
    }

    pub(super) fn try_close(&self) -> bool {
        self.closed.compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    pub(super) fn open(&self) {
        let mut waiting = self.waiting.lock();
        self.closed.store(false, Ordering::Release);
        let wakers = std::mem::take(&mut *waiting);
        drop(waiting);
        self.opened.notify_all();
        wakers.into_iter().for_each(Waker::wake);
    }

    pub(super) fn opens_soon(&self) -> bool {
        (0..SPINS).any(|_| {
            std::hint::spin_loop();
            !self.is_closed()
        })
    }

    /// Resolves once whoever held the gate at the call has let go.
    pub(super) async fn passed(&self) {
        poll_fn(|context| {
            if !self.is_closed() {
                return Poll::Ready(());
            }
            let mut waiting = self.waiting.lock();
            if !self.is_closed() {
                return Poll::Ready(());
            }
            if !waiting.iter().any(|waker| waker.will_wake(context.waker())) {
                waiting.push(context.waker().clone());
            }
            Poll::Pending
        })
        .await;
    }

    /// False if it is sealed.
    pub(super) fn block_until_open(&self) -> bool {
        let mut waiting = self.waiting.lock();
        while self.is_closed() && !self.is_sealed() {
            waiting = self.opened.wait(waiting);
        }
        !self.is_sealed()
    }

    pub(super) fn is_sealed(&self) -> bool {
        self.sealed.load(Ordering::Acquire)
    }

    /// Closes it for good, once no exclusive transaction is running.
    pub(super) fn seal(&self) {
        while !self.try_close() && self.block_until_open() {}
        let _waiting = self.waiting.lock();
        self.sealed.store(true, Ordering::Release);
        self.opened.notify_all();
    }
}
