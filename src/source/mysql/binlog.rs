//! Turns the events of a binary log into notices. No I/O happens here.

use std::{borrow::Cow, collections::HashMap, io};

use mysql_async::{
    Value,
    binlog::{
        BinlogVersion, EventType,
        events::{Event, EventData, FormatDescriptionEvent, RowsEventData, TableMapEvent},
        row::BinlogRow,
        value::BinlogValue,
    },
    consts::ColumnType,
};

use super::{
    coverage::same_name,
    key_reader::{KeyReader, uuid},
    reads::Name,
    statement::{Statement, classify, may_name},
};
use crate::source::sql::{
    feed::{Batch, Position, SubscriberId},
    watch::{Effect, LogEvent, Texts, Watch},
};

/// Notices held for one transaction until it commits. Past this, it voids everything.
const MAX_HELD_BYTES: usize = 16 << 20;

/// All that one namespace follows.
#[derive(Default)]
pub(super) struct Followed {
    pub tables: Vec<(Name, Interest)>,
    /// Views and functions, whose definitions matter.
    pub others: Vec<Name>,
    /// Whether a change to any table at all voids everything.
    pub watches_all: bool,
    pub ignores_case: bool,
}

pub(super) enum Interest {
    /// With a reader for each of its columns.
    Watch(Watch, Vec<KeyReader>),
    /// The table is the parent of a foreign key, and the log leaves out what that cascades.
    Cascade {
        on_delete: bool,
        /// The columns whose change cascades.
        on_update: Vec<String>,
        /// What such a change means. It may give rows new ids.
        update_means: LogEvent,
    },
}

/// `name` is like `binlog.000042`.
pub(super) fn position(name: &str, offset: u64) -> Option<Position> {
    let number: u32 = name.rsplit_once('.')?.1.parse().ok()?;
    Some(u64::from(number) << 32 | offset.min(u32::MAX.into()))
}

#[derive(Default)]
pub(super) struct Decoder {
    pub tables: HashMap<SubscriberId, Followed>,
    /// Whether a statement may have altered a followed table since this was last cleared.
    pub saw_statement: bool,
    /// MySQL's names of the transactions that ended since this was last emptied.
    pub ended_gtids: Vec<String>,
    /// Where the last transaction ended.
    pub ended_at: Position,
    read_to: Position,
    gtid: Option<String>,
    /// Whether anything that changes rows was read since the last transaction ended.
    in_transaction: bool,
    /// The transaction's tables, by their numbers.
    maps: HashMap<u64, TableMapEvent<'static>>,
    /// Rows are logged before their transaction's outcome.
    held: Vec<(SubscriberId, LogEvent)>,
    held_bytes: usize,
    /// Followers for which the transaction's rows are not known.
    reset: Vec<SubscriberId>,
    /// Followers for which it voids every answer.
    purged: Vec<SubscriberId>,
}

impl Decoder {
    pub fn decode(&mut self, event: &Event, batch: &mut Batch) -> io::Result<()> {
        let header = event.header();
        let offset = u64::from(header.log_pos());
        // The first events of a stream describe the file, and lie before where we start.
        self.read_to = self.read_to.max(self.read_to & !u64::from(u32::MAX) | offset);
        match event.read_data()? {
            Some(EventData::RotateEvent(next)) => {
                let unnumbered = || io::Error::other("a log file has no number");
                self.read_to = position(&next.name(), next.position()).ok_or_else(unnumbered)?;
            }
            Some(EventData::GtidEvent(gtid)) => {
                let tag = gtid.tag().map(|tag| format!(":{}", tag.as_str())).unwrap_or_default();
                self.gtid = Some(format!("{}{tag}:{}", uuid(&gtid.sid()), gtid.gno()));
            }
            Some(EventData::TableMapEvent(map)) => {
                let map = without_compression(event, &map).unwrap_or_else(|| map.into_owned());
                self.maps.insert(map.table_id(), map);
            }
            Some(EventData::RowsEvent(rows)) => return self.note_rows(&rows),
            Some(EventData::QueryEvent(query)) => {
                self.note_statement(&query.query(), &query.schema(), batch);
            }
            Some(EventData::XidEvent(_)) => self.commit(batch),
            // Its rows are reported as a reset at XA COMMIT, if that comes.
            Some(EventData::XaPrepareLogEvent(flags)) if flags.first() == Some(&0) => {
                (self.held, self.reset, self.purged) = Default::default();
                self.commit(batch);
            }
            Some(EventData::XaPrepareLogEvent(_)) => self.commit(batch),
            Some(EventData::ExecuteLoadQueryEvent(_)) => self.reset_where(|_| true),
            // These describe the log, or the statement or the events that come next.
            Some(
                EventData::FormatDescriptionEvent(_)
                | EventData::PreviousGtidsEvent(_)
                | EventData::HeartbeatEvent
                | EventData::StopEvent
                | EventData::RowsQueryEvent(_)
                | EventData::IgnorableEvent(_)
                | EventData::IntvarEvent(_)
                | EventData::RandEvent(_)
                | EventData::UserVarEvent(_)
                | EventData::BeginLoadQueryEvent(_)
                | EventData::AppendBlockEvent(_)
                | EventData::DeleteFileEvent(_)
                | EventData::TransactionContextEvent(_)
                | EventData::ViewChangeEvent(_)
                | EventData::TransactionPayloadEvent(_),
            ) => {}
            Some(EventData::IncidentEvent(_)) => {
                return Err(io::Error::other("the server lost events"));
            }
            // MariaDB's annotations, checkpoints, GTIDs and start of encryption.
            None if matches!(header.event_type_raw(), 160..=164) => {}
            _ => {
                let cure = "if it is compressed: SET GLOBAL log_bin_compress = OFF;";
                let number = header.event_type_raw();
                return Err(io::Error::other(format!("unknown event {number} ({cure})")));
            }
        }
        // A compressed transaction comes whole, with the place of its end, and then event by
        // event, with no place at all.
        if offset != 0 && header.event_type_raw() != EventType::TRANSACTION_PAYLOAD_EVENT as u8 {
            batch.reached = batch.reached.max(self.read_to);
        }
        Ok(())
    }

    pub fn start_at(&mut self, start: Position) {
        self.read_to = start;
    }

    /// Notes a follower whose tables have changed. It has missed any rows of a half-read transaction.
    pub fn join(&mut self, id: SubscriberId) {
        if self.in_transaction {
            self.reset.push(id);
        }
    }

    fn commit(&mut self, batch: &mut Batch) {
        let (reset, purged) = (std::mem::take(&mut self.reset), std::mem::take(&mut self.purged));
        let held = self.held.drain(..).filter(|(id, _)| !reset.contains(id));
        held.for_each(|(id, notice)| batch.add(id, notice));
        purged
            .into_iter()
            .filter(|id| !reset.contains(id))
            .for_each(|id| batch.add(id, LogEvent::PurgedAll));
        reset.into_iter().for_each(|id| batch.add(id, LogEvent::Reset));
        batch.reached = batch.reached.max(self.read_to);
        self.ended_gtids.extend(self.gtid.take());
        self.maps.clear();
        (self.ended_at, self.held_bytes, self.in_transaction) = (self.read_to, 0, false);
    }

    fn reset_where(&mut self, touches: impl Fn(&Followed) -> bool) {
        self.in_transaction = true;
        for (id, table) in &self.tables {
            if touches(table) && !self.reset.contains(id) {
                self.reset.push(*id);
            }
        }
    }

    fn note_statement(&mut self, statement: &str, database: &str, batch: &mut Batch) {
        match classify(statement, database) {
            Statement::Harmless => return,
            Statement::End => {}
            Statement::Unknown => return self.reset_where(|_| true),
            Statement::UnknownEnd => {
                self.reset_where(|_| true);
                self.saw_statement = true;
            }
            Statement::Definition => {
                let is_of_schema = may_name(statement, "database") || may_name(statement, "schema");
                let names = |it: &Name| {
                    may_name(statement, &it.name)
                        || (is_of_schema && may_name(statement, &it.schema))
                };
                self.reset_where(|followed| {
                    let mut all =
                        followed.tables.iter().map(|(name, _)| name).chain(&followed.others);
                    followed.watches_all || all.any(names)
                });
                self.saw_statement |= !self.reset.is_empty();
            }
        }
        self.commit(batch);
    }

    fn note_rows(&mut self, rows: &RowsEventData<'_>) -> io::Result<()> {
        let map =
            self.maps.get(&rows.table_id()).ok_or_else(|| io::Error::other("rows of no table"))?;
        self.in_transaction = true;
        for (&id, followed) in self.tables.iter() {
            let is_this = |(table, _): &&(Name, Interest)| {
                same_name(&map.table_name(), &table.name, followed.ignores_case)
                    && same_name(&map.database_name(), &table.schema, followed.ignores_case)
            };
            let mut coarse = Vec::from_iter(followed.watches_all.then_some(LogEvent::PurgedAll));
            for (_, interest) in
                followed.tables.iter().filter(is_this).filter(|_| !self.reset.contains(&id))
            {
                coarse.extend(interest.read(rows, map, |notice| {
                    let id_bytes =
                        if let LogEvent::Changed(_, id) = &notice { id.len() } else { 0 };
                    self.held_bytes += id_bytes + size_of::<(SubscriberId, LogEvent)>();
                    let has_room = self.held_bytes <= MAX_HELD_BYTES;
                    self.held.extend(has_room.then_some((id, notice)));
                    has_room
                }));
            }
            for notice in coarse {
                let those =
                    if notice == LogEvent::Reset { &mut self.reset } else { &mut self.purged };
                those.extend(Some(id).filter(|id| !those.contains(id)));
            }
        }
        Ok(())
    }
}

impl Interest {
    /// Passes notices to `hold`, for as long as that has room. Gives what to tell of the rows for
    /// which there was none, or that could not be read.
    fn read(
        &self,
        rows: &RowsEventData<'_>,
        map: &TableMapEvent<'_>,
        mut hold: impl FnMut(LogEvent) -> bool,
    ) -> Option<LogEvent> {
        match self {
            Self::Watch(Watch { effect: Effect::Everything, .. }, _) => Some(LogEvent::PurgedAll),
            Self::Watch(watch, readers) => {
                let understood = rows.rows(map).try_for_each(|row| {
                    let (old, new) = row.ok()?;
                    let texts = |row: &Option<BinlogRow>| match row {
                        Some(row) => texts(watch, readers, row, old.as_ref()),
                        None => Some(None),
                    };
                    let mut has_room = true;
                    watch.notice(texts(&old)?, texts(&new)?, |notice| has_room &= hold(notice));
                    has_room.then_some(())
                });
                understood.is_none().then(|| watch.unknown())
            }
            Self::Cascade { on_delete, on_update, update_means } => {
                match (rows.columns_before_image(), rows.columns_after_image()) {
                    (None, _) => None,
                    (_, None) => on_delete.then_some(LogEvent::PurgedAll),
                    _ if on_update.is_empty() => None,
                    _ => {
                        let is_harmless = rows.rows(map).all(|row| {
                            let Ok((Some(old), Some(new))) = row else { return false };
                            let stays = |name: &String| match (cell(&old, name), cell(&new, name)) {
                                (Some(old), new) => new.is_none_or(|new| old == new),
                                (None, _) => false,
                            };
                            on_update.iter().all(stays)
                        });
                        (!is_harmless).then(|| update_means.clone())
                    }
                }
            }
        }
    }
}

fn cell<'a>(row: &'a BinlogRow, name: &str) -> Option<&'a BinlogValue<'a>> {
    row.as_ref(row.columns_ref().iter().position(|it| it.name_ref() == name.as_bytes())?)
}

/// `None` if the log does not tell. A session with `binlog_row_image = MINIMAL` leaves out of an
/// updated row what is as it was in `old`.
fn texts(
    watch: &Watch,
    readers: &[KeyReader],
    row: &BinlogRow,
    old: Option<&BinlogRow>,
) -> Option<Texts<'static>> {
    let texts = watch.columns.names().zip(readers).map(|(name, reader)| {
        match cell(row, name).or_else(|| cell(old?, name))? {
            BinlogValue::Value(Value::NULL) => Some(None),
            BinlogValue::Value(value) => reader.text(value).map(|text| Some(Cow::Owned(text))),
            BinlogValue::Jsonb(_) | BinlogValue::JsonDiff(_) => None,
        }
    });
    Some(texts.collect::<Option<Vec<_>>>()?.into_iter().collect())
}

/// The driver does not know MariaDB's types for `COMPRESSED` columns, which are laid out as the
/// plain ones are. `None` if `map` has none.
fn without_compression(event: &Event, map: &TableMapEvent<'_>) -> Option<TableMapEvent<'static>> {
    let count = map.columns_count() as usize;
    (0..count).find(|&place| map.get_raw_column_type(place).is_err())?;
    // The table's number and flags, two names with a length and a NUL each, and the count.
    let names = map.database_name_raw().len() + map.table_name_raw().len() + 4;
    let start = 8 + names + if count < 251 { 1 } else { 3 };
    let mut body = event.data().to_vec();
    for kind in body.get_mut(start..start + count)? {
        match *kind {
            140 => *kind = ColumnType::MYSQL_TYPE_BLOB as u8,
            141 => *kind = ColumnType::MYSQL_TYPE_VARCHAR as u8,
            _ => {}
        }
    }
    let event = plain_event(EventType::TABLE_MAP_EVENT, &body, 0).ok()?;
    Some(event.read_event::<TableMapEvent<'_>>().ok()?.into_owned())
}

/// An event without a checksum, which ends at `offset`.
pub(super) fn plain_event(kind: EventType, body: &[u8], offset: u32) -> io::Result<Event> {
    let size = (19 + body.len() as u32).to_le_bytes();
    let bytes = [&[0; 4][..], &[kind as u8], &[0; 4], &size, &offset.to_le_bytes(), &[0; 2], body];
    Event::read(&FormatDescriptionEvent::new(BinlogVersion::Version4), &bytes.concat()[..])
}
