//! Takes up the history of an earlier process, so that links continue after a restart.
//!
//! The backlog's files note an *anchor*: an offset of the stream, and the place in the journal at
//! which the data was as of that offset. The journal after it says what happened since. On a
//! primary that is translated into more of the stream. On a replica each batch that changed
//! something has recorded its [`Position`] there, in the same transaction.
//!
//! A primary goes on under a new id, as after a promotion. So a replica that has more than was
//! recovered, as after a power cut, is never taken to be in step.

use super::{
    Replication,
    backlog::{Note, Offset},
    history::{History, random_id},
};
use crate::{
    base::{
        Error,
        codec::{Corrupt, Reader, Write},
    },
    engine::{LogReader, Passage},
    keyspace::Db,
    rdb::Feature,
    store::{Bookmark, Effect, effects},
};

/// How far a replica has applied its primary's stream.
pub(super) struct Position {
    pub(super) id: String,
    pub(super) offset: Offset,
    /// The database that the stream has selected there.
    pub(super) db: i64,
}

/// What a file of the backlog notes of the history.
pub(super) struct Saved {
    opening: u64,
    position: Position,
    bookmark: Bookmark,
    is_followed: bool,
    former: Option<(String, Offset)>,
    last_uses: [Offset; Feature::ALL.len()],
}

fn text(input: &mut Reader<'_>) -> Result<String, Corrupt> {
    Ok(String::from_utf8_lossy(input.counted()?).into_owned())
}

impl Position {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(size_of::<Note>());
        out.counted(self.id.as_bytes());
        out.varint(self.offset);
        out.signed(self.db);
        out
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, Corrupt> {
        Ok(Self { id: text(input)?, offset: input.varint()?, db: input.signed()? })
    }
}

impl Saved {
    pub(super) fn of(history: &History) -> Self {
        let History { opening, is_followed, last_uses, db, anchor: (offset, bookmark), .. } =
            *history;
        let position = Position { id: history.id.clone(), offset, db };
        Self { opening, position, bookmark, is_followed, former: history.former.clone(), last_uses }
    }

    /// Ids that are too long for it, which no server makes, give a note of no opening.
    pub(super) fn encode(&self) -> Note {
        let (mut out, Bookmark { lsn, segment, offset }) = (self.position.encode(), self.bookmark);
        let (former_id, former_end) = self.former.clone().unwrap_or_default();
        out.counted(former_id.as_bytes());
        let numbers = [former_end, self.opening, lsn, segment, offset, self.is_followed.into()];
        numbers.into_iter().chain(self.last_uses).for_each(|number| out.varint(number));
        out.resize(out.len().max(size_of::<Note>()), 0);
        out.try_into().unwrap_or([0; _])
    }

    fn decode(note: &Note) -> Result<Self, Corrupt> {
        let input = &mut Reader::new(note);
        let (position, former) = (Position::decode(input)?, (text(input)?, input.varint()?));
        let mut numbers = [0; 5 + Feature::ALL.len()];
        numbers.iter_mut().try_for_each(|number| input.varint().map(|read| *number = read))?;
        let [opening, lsn, segment, offset, is_followed, last_uses @ ..] = numbers;
        Ok(Self {
            opening,
            position,
            bookmark: Bookmark { lsn, segment, offset },
            is_followed: is_followed != 0,
            former: Some(former).filter(|(id, _)| !id.is_empty()),
            last_uses,
        })
    }
}

impl Replication {
    /// This blocks. Without a history that fits the store, it starts with none.
    pub(super) fn resume(&self, will_follow: bool) -> Result<(), Error> {
        let Some(note) = self.history.lock().backlog.recover() else { return Ok(()) };
        let saved = match self.bring_up_to_date(&note) {
            Ok(saved) => saved,
            Err(reason) => {
                tracing::info!("Replication cannot continue where it stopped: {reason}");
                self.abandon(&mut self.history.lock());
                return Ok(());
            }
        };
        let Saved { position: Position { id, offset, db }, former, bookmark, .. } = saved;
        let mut history = self.history.lock();
        history.backlog.resume_at(offset);
        (history.id, history.former, history.db) = (id.clone(), former.clone(), db);
        (history.recording, history.last_uses) = (true, saved.last_uses);
        let start = history.backlog.start();
        history.expect(Default::default(), start);
        if saved.is_followed && will_follow {
            return self.anchor_followed(&mut history);
        }
        history.rename(random_id());
        drop(history);
        self.engine
            .run_blocking(Db::FIRST, |tx| tx.quiesce().map(|()| self.record_from(bookmark)))?;
        self.catch_up()?;
        let mut history = self.history.lock();
        // Its successor knows it by its old id, if it has added nothing to that history.
        if will_follow && history.former == Some((id.clone(), history.end())) {
            (history.id, history.former) = (id, former);
        }
        Ok(())
    }

    /// The note, with the last position that a replica's journal has after it.
    fn bring_up_to_date(&self, note: &Note) -> Result<Saved, Error> {
        let mut saved = Saved::decode(note)?;
        if saved.opening + 1 != self.engine.opening() {
            return Err(Error::config("the store has been used without it"));
        }
        if saved.bookmark.lsn > self.engine.log_end()?.lsn {
            return Err(Error::config("the journal has lost its latest writes"));
        }
        let mut has_moved = false;
        if saved.is_followed {
            LogReader::new(saved.bookmark).read(&self.engine, |passage| {
                match passage {
                    Passage::Boundary(bookmark) if std::mem::take(&mut has_moved) => {
                        saved.bookmark = bookmark
                    }
                    Passage::Boundary(_) => {}
                    Passage::Effects(encoded) => {
                        for effect in effects(encoded) {
                            if let (_, Effect::Position(position)) = effect? {
                                let position = Position::decode(&mut Reader::new(position)).ok();
                                let position = position.filter(|it| it.id == saved.position.id);
                                saved.position = position
                                    .ok_or_else(|| Error::config("its history has changed"))?;
                                has_moved = true;
                            }
                        }
                    }
                }
                Ok(())
            })?;
        }
        Ok(saved)
    }

    /// Notes that the data is as of the end of the followed stream. No batch may be running.
    pub(super) fn anchor_followed(&self, history: &mut History) -> Result<(), Error> {
        let bookmark = self.engine.log_end()?;
        (history.is_followed, history.anchor) = (true, (history.end(), bookmark));
        history.publish();
        self.engine.keep_log_from(history.recording.then_some(bookmark.lsn));
        Ok(())
    }
}
