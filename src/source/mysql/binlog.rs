//! Turns the events of a binary log into notices. No I/O happens here.

use std::{
    collections::HashMap,
    io,
    sync::LazyLock,
    time::{Duration, UNIX_EPOCH},
};

use mysql_async::{
    Value,
    binlog::{
        EventType,
        events::{Event, EventData, RowsEventData, TableMapEvent},
        row::BinlogRow,
        value::BinlogValue,
    },
};
use regex::Regex;

use super::{coverage::same_name, plan::Declared, text};
use crate::source::sql::{
    feed::{Batch, LogEvent, Position, SubscriberId},
    key::{Key, KeyKind, wrap_integer},
};

/// Ids held for one transaction until it commits. Past this, it is reported as a reset.
const MAX_HELD_BYTES: usize = 16 << 20;

/// A table whose changes are wanted.
pub(super) struct Followed {
    pub schema: String,
    pub name: String,
    pub ignores_case: bool,
    pub key: Key,
    /// One for each column of the key.
    pub readers: Vec<KeyReader>,
    pub unique: bool,
}

/// How to get from a key column's value in the log to the text that a query would give.
pub(super) enum KeyReader {
    /// The driver's idea of the sign is not to be trusted.
    Integer {
        bits: u32,
        signed: bool,
    },
    Bytes,
    /// Text in a character set that agrees with UTF-8 on ASCII only.
    Ascii,
    /// The log leaves out trailing zeros.
    Padded(usize),
    Uuid,
    Enum(Vec<String>),
    Temporal {
        decimals: Option<u8>,
    },
    /// Seconds since 1970, in decimal.
    Epoch {
        decimals: u8,
    },
}

impl KeyReader {
    pub fn new(column: &Declared) -> Option<Self> {
        let decimals = column.size().unwrap_or(0) as u8;
        Some(match (column.base_type.as_str(), column.kind()) {
            (_, KeyKind::Integer { bits, signed }) => Self::Integer { bits, signed },
            ("binary", _) => Self::Padded(column.size()?),
            (_, KeyKind::Binary | KeyKind::Decimal) => Self::Bytes,
            ("uuid", _) => Self::Uuid,
            ("date", _) => Self::Temporal { decimals: None },
            ("datetime", _) => Self::Temporal { decimals: Some(decimals) },
            ("timestamp", _) => Self::Epoch { decimals },
            ("enum", _)
                if !column.detail.contains(['\\', '?']) && !column.detail.contains("''") =>
            {
                Self::Enum(column.detail.trim_matches('\'').split("','").map(Into::into).collect())
            }
            ("enum" | "set", _) => return None,
            _ => match column.charset()? {
                "utf8" | "utf8mb3" | "utf8mb4" | "ascii" => Self::Bytes,
                charset if charset.starts_with("latin") || charset.starts_with("cp12") => {
                    Self::Ascii
                }
                _ => return None,
            },
        })
    }

    /// `None` if the value cannot be told.
    fn text(&self, value: &Value) -> Option<Vec<u8>> {
        let padded = |bytes: &[u8], size: usize| {
            [bytes, &vec![0; size.saturating_sub(bytes.len())]].concat()
        };
        let text = match (self, value) {
            (&Self::Integer { bits, signed }, &Value::Int(number)) => {
                wrap_integer(number.into(), bits, signed).to_string()
            }
            (&Self::Integer { bits, signed }, &Value::UInt(number)) => {
                wrap_integer(number.into(), bits, signed).to_string()
            }
            (Self::Bytes, Value::Bytes(bytes)) => return Some(bytes.clone()),
            (Self::Ascii, Value::Bytes(bytes)) if bytes.is_ascii() => return Some(bytes.clone()),
            (&Self::Padded(size), Value::Bytes(bytes)) => return Some(padded(bytes, size)),
            (Self::Uuid, Value::Bytes(bytes)) => uuid(&padded(bytes, 16)),
            (Self::Enum(labels), &Value::Int(place)) => {
                labels.get(usize::try_from(place).ok()?.checked_sub(1)?)?.clone()
            }
            (&Self::Temporal { decimals }, _) => text::temporal(value, decimals)?,
            (&Self::Epoch { decimals }, Value::Bytes(bytes)) => {
                let text = str::from_utf8(bytes).ok()?;
                let (seconds, micros) = text.split_once('.').unwrap_or((text, "000000"));
                let since = Duration::from_secs(seconds.parse::<u32>().ok()?.into());
                let moment = humantime::format_rfc3339_seconds(UNIX_EPOCH + since).to_string();
                let point = if decimals == 0 { "" } else { "." };
                let fraction = micros.get(..decimals.into())?;
                format!("{}{point}{fraction}", moment.replace('T', " ").trim_end_matches('Z'))
            }
            _ => return None,
        };
        Some(text.into_bytes())
    }
}

/// Sixteen bytes in the usual form.
fn uuid(bytes: &[u8]) -> String {
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&bytes[group])).join("-")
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
    /// Rows are logged before their transaction's outcome.
    held: Vec<(SubscriberId, LogEvent)>,
    held_bytes: usize,
    /// Followers for which the transaction's rows are not known.
    reset: Vec<SubscriberId>,
}

impl Decoder {
    /// `table_map` finds the description that the log gave for a table's number.
    pub fn decode<'a>(
        &mut self,
        event: &Event,
        table_map: impl Fn(u64) -> Option<&'a TableMapEvent<'static>>,
        batch: &mut Batch,
    ) -> io::Result<()> {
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
            Some(EventData::RowsEvent(rows)) => {
                let map = table_map(rows.table_id());
                self.note_rows(&rows, map.ok_or_else(|| io::Error::other("rows of no table"))?);
                return Ok(());
            }
            Some(EventData::QueryEvent(query)) => self.note_statement(&query.query(), batch),
            Some(EventData::XidEvent(_)) => self.commit(batch),
            // Its rows are reported as a reset at XA COMMIT, if that comes.
            Some(EventData::XaPrepareLogEvent(flags)) if flags.first() == Some(&0) => {
                (self.held, self.reset) = Default::default();
                self.commit(batch);
            }
            Some(EventData::XaPrepareLogEvent(_)) => self.commit(batch),
            Some(EventData::ExecuteLoadQueryEvent(_)) => self.reset_where(|_| true),
            Some(EventData::IncidentEvent(_)) => {
                return Err(io::Error::other("the server lost events"));
            }
            Some(_) => {}
            // MariaDB's annotations, checkpoints, GTIDs and start of encryption.
            None if matches!(header.event_type_raw(), 160..=164) => {}
            None => {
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

    /// Notes a follower that is new in `tables`. It has missed any rows of a half-read transaction.
    pub fn join(&mut self, id: SubscriberId) {
        if self.in_transaction {
            self.reset.push(id);
        }
    }

    fn commit(&mut self, batch: &mut Batch) {
        let reset = std::mem::take(&mut self.reset);
        batch.notices.extend(self.held.drain(..).filter(|(id, _)| !reset.contains(id)));
        batch.notices.extend(reset.into_iter().map(|id| (id, LogEvent::Reset)));
        batch.reached = batch.reached.max(self.read_to);
        self.ended_gtids.extend(self.gtid.take());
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

    fn note_statement(&mut self, statement: &str, batch: &mut Batch) {
        match classify(statement) {
            Statement::Harmless => return,
            Statement::End => {}
            Statement::Unknown => return self.reset_where(|_| true),
            Statement::UnknownEnd => self.reset_where(|_| true),
            Statement::Definition => {
                let statement = statement.to_lowercase();
                let drops_schema = ["database", "schema"].iter().any(|it| has_word(&statement, it));
                self.reset_where(|table| {
                    has_word(&statement, &table.name.to_lowercase().replace('`', "``"))
                        || (drops_schema && has_word(&statement, &table.schema.to_lowercase()))
                });
                self.saw_statement |= !self.reset.is_empty();
            }
        }
        self.commit(batch);
    }

    fn note_rows(&mut self, rows: &RowsEventData<'_>, map: &TableMapEvent<'_>) {
        self.in_transaction = true;
        for (id, table) in &self.tables {
            if !same_name(&map.table_name(), &table.name, table.ignores_case)
                || !same_name(&map.database_name(), &table.schema, table.ignores_case)
                || self.reset.contains(id)
            {
                continue;
            }
            let understood = rows.rows(map).try_for_each(|row| {
                let (old, new) = row.ok()?;
                let id_of = |row: &Option<BinlogRow>| match row {
                    Some(row) => row_id(table, row, old.as_ref()),
                    None => Some(None),
                };
                let (old, new) = (id_of(&old)?, id_of(&new)?);
                let cost = |id: &Vec<u8>| id.len() + size_of::<(SubscriberId, LogEvent)>();
                self.held_bytes += old.iter().chain(&new).map(cost).sum::<usize>();
                self.held.extend(LogEvent::of_row(old, new, table.unique).map(|it| (*id, it)));
                (self.held_bytes <= MAX_HELD_BYTES).then_some(())
            });
            if understood.is_none() {
                self.reset.push(*id);
            }
        }
    }
}

/// `None` if the log does not tell, and `Some(None)` for a key with a NULL. A session with
/// `binlog_row_image = MINIMAL` leaves out of an updated row what is as it was in `old`.
fn row_id(table: &Followed, row: &BinlogRow, old: Option<&BinlogRow>) -> Option<Option<Vec<u8>>> {
    let texts = table.key.names().zip(&table.readers).map(|(name, reader)| {
        let value = std::iter::once(row).chain(old).find_map(|row| {
            row.as_ref(row.columns_ref().iter().position(|it| it.name_ref() == name.as_bytes())?)
        });
        match value? {
            BinlogValue::Value(Value::NULL) => Some(None),
            BinlogValue::Value(value) => reader.text(value).map(Some),
            BinlogValue::Jsonb(_) | BinlogValue::JsonDiff(_) => None,
        }
    });
    Some(table.key.id(texts.collect::<Option<Vec<_>>>()?))
}

/// What a statement that was logged as text means for the rows we follow.
#[derive(Debug, PartialEq)]
enum Statement {
    /// Changes no row, and its transaction goes on.
    Harmless,
    /// Changes no row, and ends its transaction.
    End,
    /// Changes at most the tables that it names.
    Definition,
    /// Through a view, a trigger or a function, it may change any table.
    Unknown,
    /// The same, and ends its transaction.
    UnknownEnd,
}

fn classify(statement: &str) -> Statement {
    // Skips comments, but enters those like `/*!40000 ALTER ... */`, which the server runs.
    static OPENING: LazyLock<Regex> = LazyLock::new(|| {
        let skipped = r"\s|/\*M?!\d*|/\*.*?\*/|(?:--|#)[^\n]*\n";
        Regex::new(&format!(r"(?s)^(?:{skipped})*([A-Za-z]+)\s*([A-Za-z]*)"))
            .expect("a valid pattern")
    });
    let Some(words) = OPENING.captures(statement) else { return Statement::UnknownEnd };
    match (words[1].to_ascii_uppercase().as_str(), words[2].to_ascii_uppercase().as_str()) {
        ("BEGIN" | "SAVEPOINT" | "RELEASE", _) | ("XA", "START" | "END") => Statement::Harmless,
        ("COMMIT" | "GRANT" | "REVOKE" | "FLUSH" | "ANALYZE" | "OPTIMIZE", _)
        | ("XA", "ROLLBACK")
        | ("SET", "PASSWORD" | "DEFAULT") => Statement::End,
        ("CREATE" | "ALTER" | "DROP" | "RENAME" | "TRUNCATE" | "REPAIR", _) => {
            Statement::Definition
        }
        ("INSERT" | "UPDATE" | "DELETE" | "REPLACE" | "SELECT" | "WITH" | "DO", _)
        | ("ROLLBACK", "TO") => Statement::Unknown,
        _ => Statement::UnknownEnd,
    }
}

fn has_word(text: &str, word: &str) -> bool {
    let in_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    text.match_indices(word).any(|(start, _)| {
        !text[..start].ends_with(in_word) && !text[start + word.len()..].starts_with(in_word)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statements_are_judged_by_their_first_words_outside_comments() {
        for (statement, expected) in [
            ("BEGIN", Statement::Harmless),
            ("/* commit */ -- begin\n truncate users", Statement::Definition),
            ("/*!40000 ALTER TABLE `users` DISABLE KEYS */", Statement::Definition),
            ("# create\nInsert into audit values (1)", Statement::Unknown),
            ("ROLLBACK TO `a`", Statement::Unknown),
            ("XA COMMIT X'61',X'',1", Statement::UnknownEnd),
            ("SET STATEMENT x = 1 FOR TRUNCATE users", Statement::UnknownEnd),
            ("", Statement::UnknownEnd),
        ] {
            assert_eq!(classify(statement), expected, "{statement}");
        }
        assert!(has_word("drop table users_old, `users`", "users"));
        assert!(!has_word("drop table users_old, superusers", "users"));
    }
}
