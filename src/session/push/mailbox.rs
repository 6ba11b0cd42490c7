//! One client's queue of pushes, and the bound on it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::{resp::Reply, session::Client};

/// Waiting pushes are held against the output limits each time they grow by this much.
const LIMIT_CHECK_BYTES: usize = 16 << 10;

/// A push is encoded once for all its receivers. Only its start depends on their protocol, and that
/// is written when it is sent, so it is right whenever they switch.
#[derive(Clone)]
pub(crate) enum Push {
    /// A number of encoded elements.
    Message(u8, Bytes),
    /// An encoded array of keys. `None` stands for all.
    Invalidation(Option<Bytes>),
    /// The client that invalidations are redirected to, with this id, is gone.
    RedirectBroken(u64),
    Raw(Bytes),
    /// Its shard channels may be another shard's by now.
    SlotsLost,
}

impl Push {
    fn size(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Message(_, bytes) | Self::Invalidation(Some(bytes)) | Self::Raw(bytes) => {
                    bytes.len()
                }
                Self::Invalidation(None) | Self::RedirectBroken(_) | Self::SlotsLost => 0,
            }
    }

    fn write(&self, is_subscriber: bool, reply: &mut Reply) {
        match self {
            Self::Message(length, elements) => {
                reply.push((*length).into());
                reply.raw_shared(elements);
            }
            Self::Invalidation(keys) if reply.is_resp3() || is_subscriber => {
                let heading: &[&str] = if reply.is_resp3() {
                    &["invalidate"]
                } else {
                    &["message", "__redis__:invalidate"]
                };
                reply.push(heading.len() + 1);
                heading.iter().for_each(|word| reply.bulk(word));
                match keys {
                    Some(keys) => reply.raw_shared(keys),
                    None => reply.null(),
                }
            }
            Self::RedirectBroken(id) if reply.is_resp3() => {
                reply.push(2);
                reply.bulk("tracking-redir-broken");
                reply.int(*id as i64);
            }
            // RESP2 has no way to say these.
            Self::Invalidation(_) | Self::RedirectBroken(_) => {}
            Self::Raw(encoded) => reply.raw(encoded),
            Self::SlotsLost => {}
        }
    }
}

#[derive(Default)]
pub(crate) struct Mailbox {
    queue: Mutex<Queue>,
    has_pushes: AtomicBool,
}

#[derive(Default)]
struct Queue {
    pushes: Vec<Push>,
    bytes: usize,
    /// The same, with each push divided among all who hold it.
    own_bytes: usize,
    is_closed: bool,
}

impl Mailbox {
    #[inline]
    pub(crate) fn has_pushes(&self) -> bool {
        self.has_pushes.load(Relaxed)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.queue.lock().bytes
    }

    /// Its part of the memory that pushes take.
    pub(crate) fn own_bytes(&self) -> usize {
        self.queue.lock().own_bytes
    }

    /// Says whether [`Push::SlotsLost`] was among them.
    pub(crate) fn take(&self, is_subscriber: bool, reply: &mut Reply) -> bool {
        let mut queue = self.queue.lock();
        self.has_pushes.store(false, Relaxed);
        (queue.bytes, queue.own_bytes) = (0, 0);
        // The next batch is likely to be like this one.
        let next = Vec::with_capacity(queue.pushes.len().min(256));
        let pushes = std::mem::replace(&mut queue.pushes, next);
        drop(queue);
        pushes.iter().for_each(|push| push.write(is_subscriber, reply));
        pushes.iter().any(|push| matches!(push, Push::SlotsLost))
    }

    /// Nothing more is accepted.
    pub(crate) fn close(&self) {
        self.queue.lock().is_closed = true;
    }
}

impl Client {
    pub(crate) fn push(&self, push: Push) -> bool {
        self.push_shared(push, 1)
    }

    /// Queues a push that goes to so many `receivers`, and says whether the client is still there.
    /// One that lets more wait than `client-output-buffer-limit` allows is closed.
    pub(crate) fn push_shared(&self, push: Push, receivers: usize) -> bool {
        let (mailbox, size) = (&self.mailbox, push.size());
        let mut queue = mailbox.queue.lock();
        if queue.is_closed || self.is_killed() {
            return false;
        }
        queue.pushes.push(push);
        queue.bytes += size;
        queue.own_bytes += size_of::<Push>() + (size - size_of::<Push>()) / receivers;
        let (waiting, was_empty) = (queue.bytes, !mailbox.has_pushes());
        mailbox.has_pushes.store(true, Relaxed);
        drop(queue);
        if was_empty {
            self.attention.wake();
        }
        if waiting / LIMIT_CHECK_BYTES != (waiting - size) / LIMIT_CHECK_BYTES
            && let Some(shared) = self.server.upgrade()
        {
            shared.count_buffer_growth(size.max(LIMIT_CHECK_BYTES) / receivers);
            let unsent = self.state.lock().traffic.unsent;
            return self.check_output(unsent + waiting, &shared);
        }
        true
    }
}
