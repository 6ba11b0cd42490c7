//! Logical replication through a temporary slot, which the server drops with its connection. A
//! permanent slot left behind would fill the user's disk.

use std::{
    borrow::Cow,
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio_postgres::Statement;

use super::{
    Connection, Postgres,
    coverage::{self, Examined},
    cures,
    fingerprint::{Fingerprinter, Objects},
    pgoutput::{self, Cell, Image, Message, Oid},
    replication::{Event, Replication},
};
use crate::source::{
    Lookup,
    sql::{
        Dialect, Fault, Purpose,
        feed::{
            Batch, ChangeLog, Coverage, Polled, Position, Subscriber, SubscriberId,
            WAITING_FOR_WRITERS,
        },
        quote,
        watch::{LogEvent, Texts, Watch},
    },
    tls::explain,
};

/// The pause before a namespace that could not be examined is tried again.
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub(in crate::source) struct Wal {
    source: Arc<Postgres>,
    monitor: Connection,
    fingerprinter: Fingerprinter,
    snapshot: Statement,
    /// The latest snapshot that [`end`](ChangeLog::end) took, and where the log ended at the first
    /// poll after it. While no transaction ends, neither rows nor coverage can change.
    settled: (Snapshot, Option<Position>),
    stream: Option<Replication>,
    followers: HashMap<SubscriberId, Follower>,
    /// The objects of all followers, and their fingerprint when each follower's was last checked.
    /// So a poll is one statement, however many there are.
    all: (Objects, Option<String>),
    role_settings: String,
    /// The columns of each table that the stream has described.
    relations: HashMap<Oid, Vec<Column>>,
    /// Decoded transactions that other connections may not see yet.
    unseen: Vec<u32>,
}

struct Column {
    name: Vec<u8>,
    /// Only such columns have their old values logged.
    in_identity: bool,
}

enum Follower {
    Examined {
        examined: Box<Examined>,
        fingerprint: String,
        /// A transaction that wrote before the tables were covered may have those writes left out.
        /// All such transactions are older than this one. `None` once they have ended.
        horizon: Option<u32>,
    },
    Failed {
        coverage: Coverage,
        retry_at: Instant,
    },
}

impl Follower {
    fn examined(&self) -> Option<&Examined> {
        if let Self::Examined { examined, .. } = self { Some(examined) } else { None }
    }

    fn coverage(&self) -> Coverage {
        match self {
            Self::Failed { coverage, .. } => coverage.clone(),
            Self::Examined { examined, fingerprint, horizon } => match (&examined.lack, horizon) {
                (Some(lack), _) => Coverage::Uncovered(lack.clone()),
                (_, Some(_)) => Coverage::Interrupted(WAITING_FOR_WRITERS.into()),
                _ => Coverage::Covered {
                    fingerprint: fingerprint.clone(),
                    is_repeatable: examined.is_repeatable,
                },
            },
        }
    }
}

impl ChangeLog<Postgres> for Wal {
    type Message = Event;

    async fn open(source: Arc<Postgres>, monitor: Connection) -> Result<Self, Fault> {
        const SERVER: &str =
            "SELECT current_setting('server_version_num')::int, pg_is_in_recovery()";
        // A catalogue is small enough to tempt the planner, and a locked table must not hold up the
        // feed of the others.
        const SESSION: &str = "SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off;
            SET enable_bitmapscan = off; SET lock_timeout = '200ms'";
        let client = &monitor.client;
        let server = client.query_typed_one(SERVER, &[]).await?;
        let (version, is_standby): (i32, bool) = (server.try_get(0)?, server.try_get(1)?);
        if version < 140_000 {
            return Err(Fault::Mistake("a change feed needs PostgreSQL 14 or later".into()));
        } else if is_standby {
            return Err(Fault::Mistake(
                "this server is a standby: set `feed_url` to its primary".into(),
            ));
        }
        client.batch_execute(SESSION).await?;
        let fingerprinter = Fingerprinter::prepare(client, &source.publication, version).await?;
        let role_settings = fingerprinter.take(client, &Objects::default()).await?.role_settings;
        let snapshot = client.prepare(Snapshot::QUERY).await?;
        let (settled, followers, all, relations, unseen) = Default::default();
        Ok(Self {
            source,
            monitor,
            fingerprinter,
            snapshot,
            settled,
            stream: None,
            followers,
            all,
            role_settings,
            relations,
            unseen,
        })
    }

    async fn poll(&mut self, subscribers: &[Arc<Subscriber>]) -> Result<Polled, Fault> {
        let now = self.fingerprinter.take(&self.monitor.client, &self.all.0).await?;
        if now.role_settings != self.role_settings {
            return Err(Fault::Lost("the settings of our role or database have changed".into()));
        }
        let has_changed = self.all.1.replace(now.text.clone()) != Some(now.text);
        let count = self.followers.len();
        self.followers.retain(|id, _| subscribers.iter().any(|subscriber| subscriber.id == *id));
        let mut may_differ = self.followers.len() != count;
        for subscriber in subscribers {
            let is_due = match self.followers.get(&subscriber.id) {
                None => true,
                Some(Follower::Failed { retry_at, .. }) => *retry_at <= Instant::now(),
                Some(Follower::Examined { examined, fingerprint, .. }) => {
                    has_changed
                        && self
                            .fingerprinter
                            .take(&self.monitor.client, &examined.objects)
                            .await?
                            .text
                            != *fingerprint
                }
            };
            if is_due {
                self.examine(subscriber).await?;
                may_differ = true;
            }
        }
        if may_differ {
            let examined = self.followers.values().filter_map(Follower::examined);
            self.all = (Objects::union(examined.map(|it| &it.objects)), None);
        }
        // On a busy server some transaction is always open, and most end at once.
        for pause_ms in [1, 10, 50] {
            if self.pass_horizons().await? || !may_differ {
                break;
            }
            tokio::time::sleep(Duration::from_millis(pause_ms)).await;
        }
        let coverages = subscribers.iter().map(|it| self.followers[&it.id].coverage()).collect();
        Ok(Polled { end: *self.settled.1.get_or_insert(now.log_end), coverages })
    }

    async fn end(&mut self) -> Result<Option<Position>, Fault> {
        let snapshot = Snapshot::take(&self.monitor, &self.snapshot).await?;
        self.unseen.retain(|&xid| !snapshot.shows(xid));
        if snapshot != self.settled.0 {
            self.settled = (snapshot, None);
        }
        Ok(self.settled.1)
    }

    async fn flush(&mut self) -> Result<(), Fault> {
        Postgres::flush(&mut self.monitor).await
    }

    async fn start(&mut self) -> Result<(), Fault> {
        match self.open_stream().await? {
            Ok(stream) => self.stream = Some(stream),
            Err(error) => {
                let (cure, cause) = (cures::role(&self.monitor.client).await?, explain(&error));
                return Err(match cure.is_empty() {
                    true => Fault::Lost(format!("cannot start the change feed: {cause}")),
                    false => {
                        Fault::Mistake(format!("{cause}; a change feed needs: {}", cure.inline()))
                    }
                });
            }
        }
        // They are examined again, to get their horizons.
        self.followers.clear();
        Ok(())
    }

    async fn receive(&mut self) -> Result<Event, Fault> {
        let event = self.stream.as_mut().expect("the stream was started").receive().await;
        event.map_err(|error| Fault::Lost(format!("the change feed failed: {error}")))
    }

    fn decode(&mut self, event: Event, batch: &mut Batch) -> Result<(), Fault> {
        let malformed = || Fault::Lost("a replication message was malformed".into());
        let message = match &event {
            Event::Data(data) => pgoutput::decode(data).ok_or_else(malformed)?,
            Event::Reached(end) => Message::Commit { end: *end },
        };
        self.note(message, batch);
        Ok(())
    }

    async fn is_visible(&mut self) -> Result<bool, Fault> {
        self.end().await?;
        Ok(self.is_known_visible())
    }

    fn is_known_visible(&self) -> bool {
        self.unseen.is_empty()
    }
}

impl Wal {
    async fn examine(&mut self, subscriber: &Subscriber) -> Result<(), Fault> {
        // The fingerprint is of the catalogue as it was before the examination, so that whatever
        // changes meanwhile shows at the next poll.
        self.monitor.send("BEGIN ISOLATION LEVEL REPEATABLE READ");
        let outcome = self.examine_in_snapshot(&subscriber.lookup).await;
        self.monitor.send("COMMIT");
        let follower = match outcome {
            Ok((examined, fingerprint)) => {
                let mut horizon = None;
                if examined.lack.is_none() && self.stream.is_some() {
                    let now =
                        self.monitor.client.query_typed_one("SELECT txid_current()", &[]).await?;
                    horizon = Some(now.try_get::<_, i64>(0)? as u32);
                }
                Follower::Examined { examined, fingerprint, horizon }
            }
            Err(fault) => Follower::Failed {
                coverage: Coverage::after(fault)?,
                retry_at: Instant::now() + RETRY_AFTER,
            },
        };
        self.followers.insert(subscriber.id, follower);
        Ok(())
    }

    async fn examine_in_snapshot(
        &mut self,
        lookup: &Lookup,
    ) -> Result<(Box<Examined>, String), Fault> {
        let mut examined =
            coverage::examine(&mut self.monitor, &self.source.publication, lookup).await?;
        let client = &self.monitor.client;
        if let Some(lack) = examined.lack.as_mut().filter(|_| !examined.advice.script.is_empty()) {
            *lack = format!("{lack} {}", cures::role(client).await?.inline()).trim_end().into();
        }
        let fingerprint = self.fingerprinter.take(client, &examined.objects).await?.text;
        Ok((examined.into(), fingerprint))
    }

    /// Forgets the horizons that every open transaction is younger than. True if none is left.
    async fn pass_horizons(&mut self) -> Result<bool, Fault> {
        let waiting = self.followers.values_mut().filter_map(|follower| match follower {
            Follower::Examined { horizon: horizon @ Some(_), .. } => Some(horizon),
            _ => None,
        });
        let mut waiting: Vec<_> = waiting.collect();
        if !waiting.is_empty() {
            let oldest_open = Snapshot::take(&self.monitor, &self.snapshot).await?.oldest_open;
            waiting
                .retain_mut(|horizon| horizon.take_if(|it| precedes(*it, oldest_open)).is_none());
        }
        Ok(waiting.is_empty())
    }

    /// The outer error is the monitor's.
    async fn open_stream(&self) -> Result<std::io::Result<Replication>, Fault> {
        // Text that a database takes unchecked may be no UTF-8, and must not end the stream.
        const SESSION: &str = "SELECT session_user::text, current_database()::text,
            CASE current_setting('server_encoding') WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END";
        let session = self.monitor.client.query_typed_one(SESSION, &[]).await?;
        let config = self.source.config(Some(Purpose::Feed))?;
        let user = config.get_user().unwrap_or(session.try_get(0)?);
        let parameters = [
            ("database", session.try_get(1)?),
            ("client_encoding", session.try_get(2)?),
            ("replication", "database"),
            ("application_name", "seawall feed"),
        ];
        let slot = format!("seawall_{:016x}", fastrand::u64(..));
        let publication = quote(&quote(&self.source.publication, '"'), '\'');
        let create =
            format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT");
        let start = format!(
            "START_REPLICATION SLOT {slot} LOGICAL 0/0 (proto_version '1', publication_names {publication})"
        );
        let opening = async {
            let mut stream =
                Replication::connect(&config, self.source.connector.clone(), user, &parameters)
                    .await?;
            stream.run(&create).await?;
            stream.start(&start).await?;
            Ok(stream)
        };
        Ok(opening.await)
    }

    fn note(&mut self, message: Message<'_>, batch: &mut Batch) {
        let covered = self.followers.iter().filter_map(|(id, it)| Some((*id, it.examined()?)));
        let covered = covered.filter(|(_, examined)| examined.lack.is_none());
        match message {
            // Only committed transactions are sent, so their rows need not wait for the end.
            Message::Begin { xid } => self.unseen.push(xid),
            Message::Commit { end } => {
                batch.reached = batch.reached.max(end);
                // Nothing is ever replayed, so the server need keep nothing that has arrived.
                self.stream.iter_mut().for_each(|stream| stream.acknowledge(batch.reached));
            }
            Message::Relation { oid, columns } => {
                let columns = columns
                    .iter()
                    .map(|it| Column { name: it.name.to_vec(), in_identity: it.in_identity });
                self.relations.insert(oid, columns.collect());
            }
            Message::Row { oid, old, new } => {
                let columns = self.relations.get(&oid).map_or(&[][..], Vec::as_slice);
                for (id, examined) in covered {
                    if examined.watches_all {
                        batch.add(id, LogEvent::PurgedAll);
                    }
                    for (_, watch) in
                        examined.watches.iter().filter(|(parts, _)| parts.contains(&oid))
                    {
                        match texts(watch, columns, &old, &new) {
                            Some((old, new)) => {
                                watch.notice(old, new, |notice| batch.add(id, notice))
                            }
                            None => batch.add(id, watch.unknown()),
                        }
                    }
                }
            }
            Message::Truncate(oids) => {
                for (id, examined) in covered {
                    let hit = examined
                        .watches
                        .iter()
                        .filter(|(parts, _)| oids.iter().any(|it| parts.contains(it)));
                    let notices = hit.map(|(_, watch)| watch.unknown());
                    notices
                        .chain(examined.watches_all.then_some(LogEvent::PurgedAll))
                        .for_each(|it| batch.add(id, it));
                }
            }
            Message::Other => {}
        }
    }
}

/// The watched columns before and after a change. `None` if the message does not say.
fn texts<'a>(
    watch: &Watch,
    columns: &[Column],
    old: &Image<'a>,
    new: &Image<'a>,
) -> Option<(Texts<'a>, Texts<'a>)> {
    let has_old_row = *old != Image::Missing;
    let texts_in = |cells: &[Cell<'a>]| {
        let texts = watch.columns.names().map(|name| {
            let place = columns
                .iter()
                .position(|it| it.name == name.as_bytes() && (it.in_identity || !has_old_row))?;
            let cell = match (*cells.get(place)?, old) {
                (Cell::Unchanged, Image::Cells(old)) => *old.get(place)?,
                (cell, _) => cell,
            };
            match cell {
                Cell::Text(text) => Some(Some(Cow::Borrowed(text))),
                Cell::Null => Some(None),
                Cell::Unchanged => None,
            }
        });
        Some(texts.collect::<Option<Vec<_>>>()?.into_iter().collect::<Texts<'a>>())
    };
    let new = if let Image::Cells(cells) = new { texts_in(cells)? } else { None };
    let old = match old {
        Image::Missing => None,
        Image::SameIdentity => new.clone(),
        Image::Cells(cells) => texts_in(cells)?,
    };
    Some((old, new))
}

/// What a new query sees, in the 32-bit transaction ids that the stream uses.
#[derive(Default, PartialEq)]
struct Snapshot {
    oldest_open: u32,
    first_unseen: u32,
    open: Vec<u32>,
}

impl Snapshot {
    const QUERY: &str = "SELECT txid_snapshot_xmin(s), txid_snapshot_xmax(s),
        ARRAY(SELECT txid_snapshot_xip(s)) FROM txid_current_snapshot() s";

    async fn take(monitor: &Connection, query: &Statement) -> Result<Self, Fault> {
        let row = monitor.client.query_one(query, &[]).await?;
        Ok(Self {
            oldest_open: row.try_get::<_, i64>(0)? as u32,
            first_unseen: row.try_get::<_, i64>(1)? as u32,
            open: row.try_get::<_, Vec<i64>>(2)?.into_iter().map(|xid| xid as u32).collect(),
        })
    }

    fn shows(&self, xid: u32) -> bool {
        precedes(xid, self.first_unseen) && !self.open.contains(&xid)
    }
}

/// Transaction ids wrap around.
fn precedes(xid: u32, other: u32) -> bool {
    xid.wrapping_sub(other).cast_signed() < 0
}
