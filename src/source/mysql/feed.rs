//! Follows the binary log as a replica would.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use mysql_async::{
    BinlogStream, BinlogStreamRequest, Conn, Sid, binlog::events::Event, prelude::Queryable,
};

use super::{
    MySql,
    binlog::{Decoder, position},
    coverage::{self, Settings},
    plan::show,
};
use crate::source::sql::{
    Dialect, Fault, Purpose,
    feed::{Batch, ChangeLog, Coverage, Polled, Position, Subscriber, SubscriberId},
};

/// Most changes to settings and tables show in the log at once. This finds the rest.
const EXAMINE_EVERY: Duration = Duration::from_secs(2);

pub(in crate::source) struct Binlog {
    source: Arc<MySql>,
    monitor: Conn,
    stream: Option<BinlogStream>,
    decoder: Decoder,
    settings: Settings,
    coverages: HashMap<SubscriberId, Coverage>,
    examined_at: Instant,
    /// On MariaDB, how far the log is known to be visible.
    visible_to: Position,
}

impl ChangeLog<MySql> for Binlog {
    type Message = Event;

    async fn connect(source: Arc<MySql>) -> Result<Self, Fault> {
        let mut monitor = source.connect(Purpose::LongWork).await?;
        // Some modes change how `SHOW CREATE TABLE` is written.
        monitor.query_drop("SET sql_mode = '', sql_quote_show_create = 1").await?;
        let (decoder, settings, coverages) = Default::default();
        let examined_at = Instant::now();
        Ok(Self {
            source,
            monitor,
            stream: None,
            decoder,
            settings,
            coverages,
            examined_at,
            visible_to: 0,
        })
    }

    async fn poll(&mut self, subscribers: &[Arc<Subscriber>]) -> Result<Polled, Fault> {
        let examine = std::mem::take(&mut self.decoder.saw_statement)
            || self.stream.is_none()
            || self.examined_at.elapsed() >= EXAMINE_EVERY
            || subscribers.iter().any(|subscriber| !self.coverages.contains_key(&subscriber.id));
        if examine {
            self.settings = Settings::read(&mut self.monitor).await?;
        }
        let mut cures = self.settings.cures();
        let [file, offset, logged, ignored, _] = match self.log_status().await {
            Err(Fault::Mistake(_)) => {
                cures.push(self.settings.grant());
                Default::default()
            }
            status => status?,
        };
        let end = offset.parse().ok().and_then(|offset| position(&file, offset));
        let Some(end) = end.filter(|_| cures.is_empty()) else {
            let coverage = Coverage::Uncovered(format!("a change feed needs: {}", cures.join(" ")));
            return Ok(Polled { end: Position::MAX, coverages: vec![coverage; subscribers.len()] });
        };
        if examine {
            self.examine(subscribers, [&logged, &ignored]).await?;
        }
        let coverages = subscribers.iter().map(|subscriber| self.coverages[&subscriber.id].clone());
        Ok(Polled { end, coverages: coverages.collect() })
    }

    /// Whatever changes a table's definition is in the log itself.
    async fn end(&mut self) -> Result<Option<Position>, Fault> {
        let [file, offset, ..] = match self.log_status().await {
            Err(Fault::Mistake(_)) => return Ok(None),
            status => status?,
        };
        let end = offset.parse().ok().and_then(|offset| position(&file, offset));
        Ok(end.filter(|_| !self.decoder.saw_statement))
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
            let executed = self.monitor.query_first("SELECT @@GLOBAL.gtid_executed").await?;
            let executed: String = executed.unwrap_or_default();
            let sets = executed.split(',').map(str::trim).filter(|set| !set.is_empty());
            let sets: Vec<Sid<'_>> =
                sets.map(str::parse).collect::<Result<_, _>>().map_err(unreadable)?;
            request.with_gtid().with_gtid_set(sets)
        };
        let mut replica = self.source.connect(Purpose::LongWork).await?;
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
        let stream = self.stream.as_ref().expect("the stream was started");
        self.decoder.decode(&event, |table| stream.get_tme(table), batch).map_err(unreadable)
    }

    async fn is_visible(&mut self) -> Result<bool, Fault> {
        if self.settings.is_mariadb() {
            let (file, offset) = self.visible_place().await?;
            self.visible_to = position(&file, offset).unwrap_or_default();
        } else {
            let query = "SELECT GTID_SUBSET(?, @@GLOBAL.gtid_executed)";
            let gtids = self.decoder.ended_gtids.join(",");
            if self.monitor.exec_first(query, (gtids,)).await? == Some(true) {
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
    async fn examine(
        &mut self,
        subscribers: &[Arc<Subscriber>],
        lists: [&str; 2],
    ) -> Result<(), Fault> {
        self.examined_at = Instant::now();
        let known = std::mem::take(&mut self.decoder.tables);
        self.coverages.clear();
        for subscriber in subscribers {
            let coverage =
                match coverage::examine(&mut self.monitor, &self.settings, lists, subscriber).await
                {
                    Ok((table, definition)) => {
                        self.decoder.tables.insert(subscriber.id, table);
                        if !known.contains_key(&subscriber.id) {
                            self.decoder.join(subscriber.id);
                        }
                        Coverage::Covered(definition)
                    }
                    Err(Fault::Mistake(reason) | Fault::Failed(reason)) => {
                        Coverage::Uncovered(reason)
                    }
                    Err(lost) => return Err(lost),
                };
            self.coverages.insert(subscriber.id, coverage);
        }
        Ok(())
    }

    /// The last file, its size, and the lists of databases logged and ignored. Empty without a log.
    async fn log_status(&mut self) -> Result<[String; 5], Fault> {
        let renamed = !self.settings.is_mariadb() && self.monitor.server_version() >= (8, 2, 0);
        let statement = if renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" };
        Ok(show(&mut self.monitor, statement).await?.pop().unwrap_or_default())
    }

    /// MariaDB's place in the log that matches what a new query sees.
    async fn visible_place(&mut self) -> Result<(String, u64), Fault> {
        let rows = show(&mut self.monitor, "SHOW STATUS LIKE 'Binlog\\_snapshot\\_%'").await?;
        let status =
            |name| rows.iter().find(|row| row[0].eq_ignore_ascii_case(name)).map(|row| &row[1]);
        let offset = status("binlog_snapshot_position").and_then(|offset| offset.parse().ok());
        let place = status("binlog_snapshot_file").cloned().zip(offset);
        place.ok_or_else(|| Fault::Lost("the server has no Binlog_snapshot_position".into()))
    }

    fn refusal(&self, error: mysql_async::Error) -> Fault {
        match error.into() {
            Fault::Mistake(reason) => {
                Fault::Mistake(format!("{reason}; a change feed needs: {}", self.settings.grant()))
            }
            fault => fault,
        }
    }
}

fn ended() -> Fault {
    Fault::Lost("the server ended the change feed".into())
}

fn unreadable(error: std::io::Error) -> Fault {
    Fault::Lost(format!("cannot read the binary log: {error}"))
}
