//! Makes a primary's stream: it reads the engine's log, translates it, and fills the backlog.
//!
//! A thread does that soon after each commit. Whoever needs the exact offset does the rest itself.

use std::{
    sync::Weak,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    Host, Replication,
    history::{History, random_id},
    translate::Translator,
};
use crate::{
    base::Error,
    engine::{Engine, LogReader, Mode, Passage},
    store::Bookmark,
};

/// Commands go to the backlog about this many at a time.
const BATCH_BYTES: usize = 256 << 10;
/// A paged value is sent if it takes no more than this, or than an eighth of `maxmemory`.
const MIN_SENT_PAGED_BYTES: u64 = 8 << 20;
/// Changes that no client waits for, such as expiry, reach the stream within this time.
const POLL: Duration = Duration::from_millis(20);
const IDLE_POLL: Duration = Duration::from_secs(1);

/// Exists while this is a primary whose history is recorded.
pub(super) struct Recorder {
    reader: LogReader,
    pub(super) translator: Translator,
}

impl Recorder {
    fn catch_up(&mut self, engine: &Engine, history: &Mutex<History>) -> Result<(), Error> {
        let (translator, mut boundary) = (&mut self.translator, None);
        let most_paged_bytes = (engine.memory.report().limit_bytes / 8).max(MIN_SENT_PAGED_BYTES);
        translator.pages = engine.page_disk().map(|disk| (disk, most_paged_bytes));
        let publish = |translator: &mut Translator, boundary: Option<Bookmark>| {
            let history = &mut *history.lock();
            translator.hand_over(|commands, features| {
                history.backlog.append(commands);
                history.last_change = history.end();
                features.iter().for_each(|&feature| history.require(feature));
            });
            boundary.inspect(|&bookmark| history.anchor = (history.end(), bookmark));
            history.publish();
            engine.keep_log_from(Some(history.anchor.1.lsn));
        };
        self.reader.read(engine, |passage| {
            match passage {
                Passage::Effects(mut effects) => {
                    boundary = None;
                    translator.translate(&mut effects, BATCH_BYTES)?;
                    // A long frame does not wait for its end.
                    while !effects.is_empty() {
                        publish(translator, None);
                        translator.translate(&mut effects, BATCH_BYTES)?;
                    }
                }
                Passage::Boundary(bookmark) => {
                    translator.end_transaction();
                    boundary = Some(bookmark);
                    if translator.len() >= BATCH_BYTES {
                        publish(translator, boundary.take());
                    }
                }
            }
            Ok(())
        })?;
        if boundary.is_some() {
            publish(translator, boundary);
        }
        Ok(())
    }
}

impl Replication {
    /// Has the stream go on with the log's effects from `bookmark`. The caller has quiesced others.
    pub(super) fn record_from(&self, bookmark: Bookmark) {
        let mut recorder = self.recorder.lock();
        *recorder =
            Some(Recorder { reader: LogReader::new(bookmark), translator: Translator::default() });
        self.engine.role.set_mode(Mode::FEEDING, true);
        self.engine.keep_log_from(Some(bookmark.lsn));
        let history = &mut *self.history.lock();
        (history.recording, history.is_followed) = (true, false);
        (history.anchor, history.last_change) = ((history.end(), bookmark), history.end());
        history.publish();
    }

    /// Brings the stream to the data's present state, and has it select its database anew. The
    /// caller has quiesced others.
    pub(super) fn record_for_newcomer(&self) -> Result<(), Error> {
        self.catch_up()?;
        let selected = self.recorder.lock().as_mut().map(|it| it.translator.db = None);
        if selected.is_none() {
            self.record_from(self.engine.log_end()?);
        }
        Ok(())
    }

    /// The caller has quiesced others. Returns the database that the stream has selected.
    pub(super) fn stop_recording(&self) -> Result<Option<i64>, Error> {
        let outcome = self.catch_up();
        self.engine.role.set_mode(Mode::FEEDING, false);
        let recorder = self.recorder.lock().take();
        outcome.map(|()| recorder.and_then(|recorder| recorder.translator.db))
    }

    /// Gives up the history, so that only a full synchronisation can follow. Nothing is recording.
    pub(super) fn abandon(&self, history: &mut History) {
        history.restart(random_id(), history.end());
        history.recording = false;
        // A power cut may bring the backlog's files back.
        self.engine.log_no_position();
        self.engine.keep_log_from(None);
    }

    /// Brings every change so far into the stream. That fails while the journal cannot be written.
    pub(crate) fn catch_up(&self) -> Result<(), Error> {
        self.catch_up_and_add(b"")
    }

    /// The same, and then adds a command that changes nothing.
    pub(super) fn catch_up_and_add(&self, command: &[u8]) -> Result<(), Error> {
        if !self.engine.role.mode().contains(Mode::FEEDING) {
            return Ok(());
        }
        let written = self.engine.write_journal();
        self.record_written(command).and(written)
    }

    /// Takes in as much of the log as has been written, and then adds `command`.
    fn record_written(&self, command: &[u8]) -> Result<(), Error> {
        let Some(recorder) = &mut *self.recorder.lock() else { return Ok(()) };
        if let Err(error) = recorder.catch_up(&self.engine, &self.history) {
            tracing::warn!("Replicas must synchronise afresh: {error}");
            let end = self.engine.log_end();
            let history = &mut *self.history.lock();
            history.restart(random_id(), history.end());
            let bookmark = end?;
            history.anchor = (history.end(), bookmark);
            (recorder.reader, recorder.translator) = (LogReader::new(bookmark), Default::default());
        } else if !command.is_empty() {
            let history = &mut *self.history.lock();
            history.backlog.append(command);
            history.anchor.0 = history.end();
            history.publish();
        }
        Ok(())
    }
}

/// The body of the thread, which ends with the server or its engine.
pub(super) fn run(host: &Weak<dyn Host>, engine: &Engine) {
    let (mut pause, mut written_at) = (POLL, Instant::now());
    while engine.await_log(pause)
        && let Some(host) = host.upgrade()
    {
        // Clients write the journal before their replies. Doing it for them would split their batches.
        let _reported_by_the_engine = if written_at.elapsed() < POLL {
            host.replication().record_written(b"")
        } else {
            written_at = Instant::now();
            host.replication().catch_up()
        };
        pause = if engine.role.mode().contains(Mode::FEEDING) { POLL } else { IDLE_POLL };
    }
}
