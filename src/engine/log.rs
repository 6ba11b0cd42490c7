//! The one log: every transaction's effects, in order.
//!
//! With a store it is the journal. Without one it exists only while replicas need it, as a short
//! queue in memory. A commit appends to it and does nothing else for replicas: a [`LogReader`]
//! follows it on another thread.

use std::{
    sync::atomic::{
        AtomicBool,
        Ordering::{Relaxed, SeqCst},
    },
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use super::{Engine, Mode, threads::Bell};
use crate::{
    base::Error,
    store::{Bookmark, Effect, Lsn, Tail},
};

/// With this much in the queue, its reader does not wait for the end of a client's pipeline.
const PROMPT_QUEUE_BYTES: usize = 256 << 10;
/// With this much, each commit waits for the reader, for up to [`MAX_WAIT`].
const MAX_QUEUE_BYTES: usize = 1 << 20;
const MAX_WAIT: Duration = Duration::from_millis(100);

pub(super) struct Log {
    queue: Mutex<Vec<u8>>,
    emptied: Condvar,
    has_unread: AtomicBool,
    reader_bell: Bell,
}

impl Log {
    pub(super) fn new() -> Self {
        let (queue, emptied, has_unread) = Default::default();
        Self { queue, emptied, has_unread, reader_bell: Bell::new() }
    }

    fn enqueue(&self, effects: &[u8]) {
        let mut queue = self.queue.lock();
        if queue.len() > PROMPT_QUEUE_BYTES {
            self.reader_bell.ring();
        }
        if queue.len() > MAX_QUEUE_BYTES {
            self.emptied.wait_for(&mut queue, MAX_WAIT);
        }
        queue.extend_from_slice(effects);
    }

    /// Called once for many commits, when they are about to be answered.
    #[inline]
    pub(super) fn announce(&self) {
        if self.has_unread.load(Relaxed) {
            self.reader_bell.ring();
        }
    }
}

impl Engine {
    /// Gives one transaction's effects their place in history, and clears them. Called under its
    /// locks.
    #[inline]
    pub(super) fn log(&self, effects: &mut Vec<u8>) {
        let is_read = self.role.mode().contains(Mode::FEEDING);
        if is_read {
            Effect::Commit.encode(effects);
        }
        match &self.storage {
            Some(storage) => {
                storage.journal.append(effects);
                if storage.is_review_due() {
                    // The next write sees to it, however long the pipeline that it is in.
                    self.memory.disk_is_tight.store(true, Relaxed);
                }
            }
            None if is_read => self.log.enqueue(effects),
            None => {}
        }
        if is_read && !self.log.has_unread.load(Relaxed) {
            self.log.has_unread.store(true, Relaxed);
        }
        effects.clear();
    }

    /// Writes the journal, and says where it then ends.
    pub(crate) fn log_end(&self) -> Result<Bookmark, Error> {
        self.write_journal()?;
        Ok(self.storage.as_ref().map(|storage| storage.journal.bookmark()).unwrap_or_default())
    }

    /// Voids the positions that a replica has journalled so far.
    pub(crate) fn log_no_position(&self) {
        let mut effect = Vec::new();
        Effect::Position(b"").encode(&mut effect);
        self.storage.as_ref().inspect(|storage| storage.journal.append(&effect));
    }

    /// Counts the openings of the store. Any program that opens it may add to the log.
    pub(crate) fn opening(&self) -> u64 {
        self.storage.as_ref().map_or(0, |storage| storage.journal.opening())
    }

    /// Has checkpoints keep the journal from `lsn` on, for a reader that has yet to come there.
    pub(crate) fn keep_log_from(&self, lsn: Option<Lsn>) {
        self.storage.as_ref().inspect(|storage| storage.journal.keep_from(lsn));
    }

    /// Sleeps until there is something to read or the timeout, and says whether the engine runs on.
    pub(crate) fn await_log(&self, timeout: Duration) -> bool {
        self.log.reader_bell.sleep(timeout, &self.stop)
    }
}

/// There is at most one.
pub(crate) struct LogReader {
    tail: Tail,
    /// Takes the place of the queue in memory.
    spare: Vec<u8>,
}

/// What a [`LogReader`] meets next.
pub(crate) enum Passage<'a> {
    /// Whole effects, which need not be whole transactions.
    Effects(&'a [u8]),
    /// All effects so far are whole transactions, and a reader could start here.
    Boundary(Bookmark),
}

impl LogReader {
    pub(crate) fn new(from: Bookmark) -> Self {
        Self { tail: Tail::new(from), spare: Vec::new() }
    }

    /// Reads on to the end of what has been written. After an error it is of no more use.
    pub(crate) fn read(
        &mut self,
        engine: &Engine,
        mut visit: impl FnMut(Passage<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        engine.log.has_unread.store(false, SeqCst);
        let Some(storage) = &engine.storage else {
            std::mem::swap(&mut self.spare, &mut engine.log.queue.lock());
            engine.log.emptied.notify_all();
            if !self.spare.is_empty() {
                visit(Passage::Effects(&self.spare))?;
                self.spare.clear();
                self.spare.shrink_to(2 * MAX_QUEUE_BYTES);
                visit(Passage::Boundary(Bookmark::default()))?;
            }
            return Ok(());
        };
        let (journal, end) = (&storage.journal, storage.journal.written());
        while self.tail.bookmark().lsn < end {
            self.tail.read_frame(journal, |effects| visit(Passage::Effects(effects)))?;
            visit(Passage::Boundary(self.tail.bookmark()))?;
        }
        if journal.appended() > end {
            engine.log.has_unread.store(true, Relaxed);
        }
        Ok(())
    }
}
