//! Follows the binary log as a replica would.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use mysql_async::{
    BinlogStream, BinlogStreamRequest, Sid, binlog::events::Event, prelude::Queryable,
};

use super::{
    Connection, MySql,
    binlog::{Decoder, position},
    catalog::show,
    coverage,
    settings::Settings,
};
use crate::source::sql::{
    Dialect, Fault, Purpose,
    feed::{Batch, ChangeLog, Coverage, Polled, Position, Subscriber, SubscriberId},
};

/// Most changes to settings and tables show in the log at once. This finds the rest.
const EXAMINE_EVERY: Duration = Duration::from_secs(2);
/// The same for a query, which takes many more statements.
const EXAMINE_QUERY_EVERY: Duration = Duration::from_secs(30);

pub(in crate::source) struct Binlog {
    source: Arc<MySql>,
    monitor: Connection,
    stream: Option<BinlogStream>,
    decoder: Decoder,
    settings: Settings,
    settings_read_at: Instant,
    /// Each with the moment at which it is to be examined again.
    coverages: HashMap<SubscriberId, (Coverage, Instant)>,
    /// Where the log ended when we last asked.
    end: Position,
    /// On MariaDB, how far the log is known to be visible.
    visible_to: Position,
}

impl ChangeLog<MySql> for Binlog {
    type Message = Event;

    async fn open(source: Arc<MySql>, mut monitor: Connection) -> Result<Self, Fault> {
        let settings = Settings::read(&mut monitor.link).await?;
        Ok(Self {
            source,
            monitor,
            stream: None,
            decoder: Decoder::default(),
            settings,
            settings_read_at: Instant::now(),
            coverages: HashMap::new(),
            end: 0,
            visible_to: 0,
        })
    }

    async fn poll(&mut self, subscribers: &[Arc<Subscriber>]) -> Result<Polled, Fault> {
        let doubts_all = std::mem::take(&mut self.decoder.saw_statement) || self.stream.is_none();
        if doubts_all || self.settings_read_at.elapsed() >= EXAMINE_EVERY {
            self.read_settings().await?;
        }
        let status = self.settings.log_status(&mut self.monitor.link).await?;
        let cures = self.settings.cures(&status);
        let Some(end) = self.note_end(&status.file, status.offset)?.filter(|_| cures.is_empty())
        else {
            let coverage = Coverage::Uncovered(format!("a change feed needs: {}", cures.inline()));
            return Ok(Polled { end: Position::MAX, coverages: vec![coverage; subscribers.len()] });
        };
        let is_current = |id: &SubscriberId| subscribers.iter().any(|it| it.id == *id);
        self.coverages.retain(|id, _| is_current(id));
        self.decoder.tables.retain(|id, _| is_current(id));
        for subscriber in subscribers {
            let known = self.coverages.get(&subscriber.id).filter(|_| !doubts_all);
            if known.is_none_or(|(_, due)| *due <= Instant::now()) {
                self.examine(subscriber).await?;
            }
        }
        let coverages =
            subscribers.iter().map(|subscriber| self.coverages[&subscriber.id].0.clone());
        Ok(Polled { end, coverages: coverages.collect() })
    }

    /// Whatever changes a table's definition is in the log itself.
    async fn end(&mut self) -> Result<Option<Position>, Fault> {
        let status = self.settings.log_status(&mut self.monitor.link).await?;
        Ok(self.note_end(&status.file, status.offset)?.filter(|_| !self.decoder.saw_statement))
    }

    /// A commit is streamed before others can see it.
    async fn flush(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    /// Starts after what is visible, which may be short of what is logged.
    async fn start(&mut self) -> Result<(), Fault> {
        // A server drops the older of two replicas with the same id.
        let request = BinlogStreamRequest::new(fastrand::u32(1 << 30..));
        let file;
        let request = if self.settings.is_mariadb() {
            let offset;
            (file, offset) = self.visible_place().await?;
            self.decoder.start_at(position(&file, offset).unwrap_or_default());
            request.with_filename(file.as_bytes()).with_pos(offset)
        } else {
            let executed = self.monitor.link.query_first("SELECT @@GLOBAL.gtid_executed").await?;
            let executed: String = executed.unwrap_or_default();
            request.with_gtid().with_gtid_set(gtid_set(&executed).map_err(unreadable)?)
        };
        let mut replica = self.source.connect(Purpose::Feed).await?.link;
        // Capability 4 has MariaDB send its events as they are. A heartbeat each 0.2 s tells how
        // far the server has skipped, and makes it notice when we are gone.
        let wishes = "SET @mariadb_slave_capability = 4, @master_heartbeat_period = 200000000";
        replica.query_drop(wishes).await?;
        let mut stream = replica.get_binlog_stream(request).await.map_err(|it| self.refusal(it))?;
        // A refusal comes in place of the first event, which only names the file.
        let first = stream.next().await.transpose().map_err(|it| self.refusal(it))?;
        self.stream = Some(stream);
        match first.ok_or_else(ended)? {
            // It ends with a checksum that the driver, not knowing the format yet, takes for text.
            _ if self.settings.is_mariadb() => Ok(()),
            first => self.decode(first, &mut Batch::default()),
        }
    }

    async fn receive(&mut self) -> Result<Event, Fault> {
        let stream = self.stream.as_mut().expect("the stream was started");
        Ok(stream.next().await.ok_or_else(ended)??)
    }

    fn decode(&mut self, event: Event, batch: &mut Batch) -> Result<(), Fault> {
        self.decoder.decode(&event, batch).map_err(unreadable)
    }

    async fn is_visible(&mut self) -> Result<bool, Fault> {
        if self.settings.is_mariadb() {
            let (file, offset) = self.visible_place().await?;
            self.visible_to = position(&file, offset).unwrap_or_default();
        } else {
            let query = "SELECT GTID_SUBSET(?, @@GLOBAL.gtid_executed)";
            let gtids = self.decoder.ended_gtids.join(",");
            if self.monitor.link.exec_first(query, (gtids,)).await? == Some(true) {
                self.decoder.ended_gtids.clear();
            }
        }
        Ok(self.is_known_visible())
    }

    fn is_known_visible(&self) -> bool {
        match self.settings.is_mariadb() {
            true => self.visible_to >= self.decoder.ended_at,
            false => self.decoder.ended_gtids.is_empty(),
        }
    }
}

impl Binlog {
    async fn read_settings(&mut self) -> Result<(), Fault> {
        let before =
            std::mem::replace(&mut self.settings, Settings::read(&mut self.monitor.link).await?);
        self.settings_read_at = Instant::now();
        let has_changed = |name| before.get(name) != self.settings.get(name);
        // A log that was reset may already have grown back to where it was.
        if has_changed("com_reset") {
            return Err(was_reset());
        }
        if has_changed("read_only") {
            return Err(Fault::Lost("the server's read_only has changed, as in a failover".into()));
        }
        Ok(())
    }

    /// After a reset of the log, the stream would wait for ever at the end of a deleted file.
    fn note_end(&mut self, file: &str, offset: Option<u64>) -> Result<Option<Position>, Fault> {
        let end = offset.and_then(|offset| position(file, offset));
        match end {
            Some(end) if end < std::mem::replace(&mut self.end, end) => Err(was_reset()),
            _ => Ok(end),
        }
    }

    async fn examine(&mut self, subscriber: &Subscriber) -> Result<(), Fault> {
        let Subscriber { id, lookup, .. } = subscriber;
        self.decoder.tables.remove(id);
        let mut pause = EXAMINE_EVERY;
        let coverage = match coverage::examine(&mut self.monitor, &self.settings, lookup).await {
            Ok(examined) => {
                self.decoder.tables.insert(*id, examined.followed);
                if lookup.query.is_some() || lookup.condition.is_some() {
                    pause = EXAMINE_QUERY_EVERY;
                }
                let coverage = Coverage::Covered {
                    fingerprint: examined.fingerprint,
                    is_repeatable: examined.is_repeatable,
                };
                if self.coverages.get(id).is_none_or(|(known, _)| *known != coverage) {
                    self.decoder.join(*id);
                }
                coverage
            }
            Err(fault) => Coverage::after(fault)?,
        };
        self.coverages.insert(*id, (coverage, Instant::now() + pause));
        Ok(())
    }

    /// MariaDB's place in the log that matches what a new query sees.
    async fn visible_place(&mut self) -> Result<(String, u64), Fault> {
        let rows = show(&mut self.monitor.link, "SHOW STATUS LIKE 'Binlog\\_snapshot\\_%'").await?;
        let status =
            |name| rows.iter().find(|row| row[0].eq_ignore_ascii_case(name)).map(|row| &row[1]);
        let offset = status("binlog_snapshot_position").and_then(|offset| offset.parse().ok());
        let place = status("binlog_snapshot_file").cloned().zip(offset);
        place.ok_or_else(|| Fault::Lost("the server has no Binlog_snapshot_position".into()))
    }

    fn refusal(&self, error: mysql_async::Error) -> Fault {
        match error.into() {
            Fault::Mistake(reason) => Fault::Mistake(format!(
                "{reason}; a change feed needs: {}",
                self.settings.grant().inline()
            )),
            fault => fault,
        }
    }
}

/// The driver reads only one tag for each server, and `text` may have several, as in
/// `uuid:1-5:ops:1-2:7`.
fn gtid_set(text: &str) -> std::io::Result<Vec<Sid<'static>>> {
    let mut sets = Vec::new();
    for set in text.split(',') {
        let mut parts = set.trim().split(':');
        let (server, parts) = (parts.next().unwrap_or_default(), parts.collect::<Vec<_>>());
        let is_interval = |part: &str| part.starts_with(|first: char| first.is_ascii_digit());
        for run in parts.chunk_by(|_, next| is_interval(next)) {
            sets.push(format!("{server}:{}", run.join(":")).parse()?);
        }
    }
    Ok(sets)
}

fn was_reset() -> Fault {
    Fault::Lost("the server's binary log may have been reset".into())
}

fn ended() -> Fault {
    Fault::Lost("the server ended the change feed".into())
}

fn unreadable(error: std::io::Error) -> Fault {
    Fault::Lost(format!("cannot read the binary log: {error}"))
}
