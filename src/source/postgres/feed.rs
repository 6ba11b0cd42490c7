//! Logical replication through a temporary slot, which the server drops with its connection. A
//! permanent slot left behind would fill the user's disk.

use std::{collections::HashMap, sync::Arc, time::Duration};

use pgwire_replication::{
    PgWireError, ReplicationClient, ReplicationConfig, ReplicationEvent, TlsConfig,
};
use tokio_postgres::{Statement, config::Host, types::PgLsn};

use super::{
    Connection, Postgres,
    coverage::{self, CoveredTable},
    pgoutput::{self, Cell, Image, Message, Oid},
};
use crate::source::{
    TlsMode,
    sql::{
        Dialect, Fault, Purpose,
        feed::{
            Batch, ChangeLog, Coverage, LogEvent, Polled, Position, Subscriber, SubscriberId,
            WAITING_FOR_WRITERS,
        },
        quote, quote_table,
    },
};

/// A larger row breaks the feed, which then starts again after it.
const MAX_ROW_BYTES: usize = 256 << 20;
const MAX_UNREAD_MESSAGES: usize = 128;

pub(in crate::source) struct Wal {
    source: Arc<Postgres>,
    monitor: Connection,
    poll: Statement,
    snapshot: Statement,
    /// The latest snapshot that [`end`](ChangeLog::end) took, and where the log ended at the first
    /// poll after it. While no transaction ends, neither rows nor coverage can change.
    settled: (Snapshot, Option<Position>),
    stream: Option<Stream>,
    tables: HashMap<SubscriberId, Table>,
    /// For each table that the stream has described, its columns' names, or `None` for those
    /// outside the replica identity.
    relations: HashMap<Oid, Vec<Option<Vec<u8>>>>,
    /// Decoded transactions that other connections may not see yet.
    unseen: Vec<u32>,
}

struct Stream(ReplicationClient);

impl Drop for Stream {
    /// Left alone, the client would go on waiting for a slot.
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct Table {
    fingerprint: String,
    coverage: Result<CoveredTable, String>,
    /// A transaction that wrote before the table was covered may have those writes left out. All
    /// such transactions are older than this one. `None` once they have ended.
    horizon: Option<u32>,
}

impl ChangeLog<Postgres> for Wal {
    type Message = ReplicationEvent;

    async fn connect(source: Arc<Postgres>) -> Result<Self, Fault> {
        const SERVER: &str =
            "SELECT current_setting('server_version_num')::int, pg_is_in_recovery()";
        let monitor = source.connect(Purpose::LongWork).await?;
        let server = monitor.client.query_typed_one(SERVER, &[]).await?;
        let (version, is_standby): (i32, bool) = (server.try_get(0)?, server.try_get(1)?);
        if version < 140_000 || is_standby {
            let needed = "a change feed needs a primary server of PostgreSQL 14 or later";
            return Err(Fault::Mistake(needed.into()));
        }
        monitor.client.batch_execute("SET plan_cache_mode = force_generic_plan").await?;
        let poll = monitor.client.prepare(&coverage::poll_query(version)).await?;
        let snapshot = monitor.client.prepare(Snapshot::QUERY).await?;
        let (tables, relations, settled) = Default::default();
        Ok(Self {
            source,
            monitor,
            poll,
            snapshot,
            settled,
            stream: None,
            tables,
            relations,
            unseen: Vec::new(),
        })
    }

    async fn poll(&mut self, subscribers: &[Arc<Subscriber>]) -> Result<Polled, Fault> {
        let (client, publication) = (&self.monitor.client, &self.source.publication);
        let names: Vec<_> = subscribers.iter().map(|it| quote_table(&it.table, '"')).collect();
        let answer = client.query_one(&self.poll, &[publication, &names]).await?;
        self.tables.retain(|id, _| subscribers.iter().any(|subscriber| subscriber.id == *id));
        for (subscriber, fingerprint) in
            subscribers.iter().zip(answer.try_get::<_, Vec<String>>(1)?)
        {
            if self.tables.get(&subscriber.id).is_some_and(|known| known.fingerprint == fingerprint)
            {
                continue;
            }
            let coverage = match coverage::examine(client, publication, subscriber).await {
                Err(Fault::Mistake(reason)) => Err(reason),
                result => Ok(result?),
            };
            let mut horizon = None;
            if coverage.is_ok() && self.stream.is_some() {
                let now = client.query_typed_one("SELECT txid_current()", &[]).await?;
                horizon = Some(now.try_get::<_, i64>(0)? as u32);
            }
            let is_new = horizon.is_some();
            self.tables.insert(subscriber.id, Table { fingerprint, coverage, horizon });
            // On a busy server some transaction is always open, and most end at once.
            for pause_ms in [1, 10, 50].into_iter().filter(|_| is_new) {
                if pass_horizons(&self.monitor, &self.snapshot, &mut self.tables).await? {
                    break;
                }
                tokio::time::sleep(Duration::from_millis(pause_ms)).await;
            }
        }
        pass_horizons(&self.monitor, &self.snapshot, &mut self.tables).await?;

        let coverages = subscribers.iter().map(|subscriber| match &self.tables[&subscriber.id] {
            Table { coverage: Err(reason), .. } => Coverage::Uncovered(reason.clone()),
            Table { horizon: Some(_), .. } => Coverage::Interrupted(WAITING_FOR_WRITERS.into()),
            Table { fingerprint, .. } => Coverage::Covered(fingerprint.clone()),
        });
        let end = *self.settled.1.get_or_insert(answer.try_get::<_, PgLsn>(0)?.into());
        Ok(Polled { end, coverages: coverages.collect() })
    }

    async fn end(&mut self) -> Result<Option<Position>, Fault> {
        let snapshot = Snapshot::take(&self.monitor, &self.snapshot).await?;
        self.unseen.retain(|&xid| !snapshot.shows(xid));
        if snapshot != self.settled.0 {
            self.settled = (snapshot, None);
        }
        Ok(self.settled.1)
    }

    /// An open transaction can leave the end unflushed for many seconds. Taking a transaction id
    /// makes this query commit, which has the log flushed.
    async fn flush(&mut self) -> Result<(), Fault> {
        const FLUSH: &str =
            "SELECT CASE WHEN pg_current_wal_insert_lsn() > pg_current_wal_flush_lsn()
            THEN pg_current_xact_id() END";
        Ok(self.monitor.client.batch_execute(FLUSH).await?)
    }

    async fn start(&mut self) -> Result<(), Fault> {
        let config = self.replication_config().await?;
        let create = format!(
            "CREATE_REPLICATION_SLOT {} TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT",
            config.slot
        );
        let mut stream = Stream(ReplicationClient::connect_gated(config).await?);
        if let Err(error) = stream.0.simple_query(&create).await {
            let cure = coverage::role_cure(&self.monitor.client).await?;
            let cure = cure.map(|cure| format!("; it needs: {cure}")).unwrap_or_default();
            return Err(Fault::Lost(format!("cannot start the change feed: {error}{cure}")));
        }
        stream.0.start().await?;
        stream.0.wait_started().await?;
        self.stream = Some(stream);
        // They are examined again, to get their horizons.
        self.tables.clear();
        Ok(())
    }

    async fn receive(&mut self) -> Result<ReplicationEvent, Fault> {
        let Stream(stream) = self.stream.as_mut().expect("the stream was started");
        let event = stream.recv().await?;
        let event = event.ok_or_else(|| Fault::Lost("the server ended the change feed".into()))?;
        // Nothing is ever replayed, so the server need keep nothing that has arrived.
        if let ReplicationEvent::KeepAlive { wal_end: reached, .. }
        | ReplicationEvent::Commit { end_lsn: reached, .. } = event
        {
            stream.update_applied_lsn(reached);
        }
        Ok(event)
    }

    fn decode(&mut self, event: ReplicationEvent, batch: &mut Batch) -> Result<(), Fault> {
        match event {
            // Only committed transactions are sent, so their rows need not wait for the end.
            ReplicationEvent::Begin { xid, .. } => self.unseen.push(xid),
            ReplicationEvent::KeepAlive { wal_end: reached, .. }
            | ReplicationEvent::Commit { end_lsn: reached, .. } => {
                batch.reached = batch.reached.max(reached.as_u64());
            }
            ReplicationEvent::XLogData { data, .. } => {
                let malformed = || Fault::Lost("a replication message was malformed".into());
                self.note(pgoutput::decode(&data).ok_or_else(malformed)?, batch);
            }
            ReplicationEvent::Message { .. } | ReplicationEvent::StoppedAt { .. } => {}
        }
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
    fn note(&mut self, message: Message<'_>, batch: &mut Batch) {
        let covered =
            self.tables.iter().filter_map(|(id, it)| Some((*id, it.coverage.as_ref().ok()?)));
        match message {
            Message::Relation { oid, columns } => {
                let names = columns.iter().map(|it| it.in_identity.then(|| it.name.to_vec()));
                self.relations.insert(oid, names.collect());
            }
            Message::Row { oid, old, new } => {
                let columns = self.relations.get(&oid).map_or(&[][..], Vec::as_slice);
                for (id, table) in covered.filter(|(_, table)| table.parts.contains(&oid)) {
                    match row_notices(table, columns, &old, &new) {
                        Some(notices) => batch.notices.extend(notices.map(|notice| (id, notice))),
                        // The table was altered, as the next poll will find.
                        None if batch.notices.last() == Some(&(id, LogEvent::Reset)) => {}
                        None => batch.notices.push((id, LogEvent::Reset)),
                    }
                }
            }
            Message::Truncate(oids) => {
                let hit =
                    covered.filter(|(_, table)| oids.iter().any(|it| table.parts.contains(it)));
                batch.notices.extend(hit.map(|(id, _)| (id, LogEvent::Reset)));
            }
            Message::Other => {}
        }
    }

    async fn replication_config(&self) -> Result<ReplicationConfig, Fault> {
        const SESSION: &str = "SELECT session_user::text, current_database()::text,
            EXISTS (SELECT FROM pg_stat_ssl WHERE pid = pg_backend_pid() AND ssl)";
        let Postgres { config, tls, publication, .. } = &*self.source;
        let session = self.monitor.client.query_typed_one(SESSION, &[]).await?;
        let name = match &config.get_hosts()[0] {
            Host::Tcp(name) => name.clone(),
            Host::Unix(folder) => folder.to_string_lossy().into_owned(),
        };
        // This client's own "prefer" verifies nothing, so it does as the first connection did.
        let mut secure = TlsConfig::disabled();
        if tls.mode == TlsMode::Require || (tls.mode == TlsMode::Prefer && session.try_get(2)?) {
            let authorities = tls.ca_file.clone().or_else(|| openssl_probe::probe().cert_file);
            secure = TlsConfig::verify_full(authorities).with_sni_hostname(&name);
            (secure.client_cert_pem_path, secure.client_key_pem_path) =
                tls.identity.clone().unzip();
        }
        Ok(ReplicationConfig::new(
            config.get_hostaddrs().first().map_or(name, ToString::to_string),
            config.get_user().unwrap_or(session.try_get(0)?),
            String::from_utf8_lossy(config.get_password().unwrap_or_default()),
            session.try_get::<_, &str>(1)?,
            format!("seawall_{:016x}", fastrand::u64(..)),
            quote(publication, '"'),
        )
        .with_port(config.get_ports().first().copied().unwrap_or(5432))
        .with_tls(secure)
        .with_options(config.get_options().unwrap_or_default())
        .with_application_name("seawall feed")
        .with_status_interval(Duration::from_secs(1))
        .with_buffer_size(MAX_UNREAD_MESSAGES)
        .with_max_message_size(MAX_ROW_BYTES))
    }
}

/// `None` if the message does not say which ids it touches.
fn row_notices(
    table: &CoveredTable,
    columns: &[Option<Vec<u8>>],
    old: &Image<'_>,
    new: &Image<'_>,
) -> Option<impl Iterator<Item = LogEvent> + use<>> {
    let id_in = |cells: &[Cell<'_>]| {
        let texts = table.key.names().map(|name| {
            let place = columns.iter().position(|it| it.as_deref() == Some(name.as_bytes()))?;
            let cell = match (*cells.get(place)?, old) {
                (Cell::Unchanged, Image::Cells(old)) => *old.get(place)?,
                (cell, _) => cell,
            };
            match cell {
                Cell::Text(text) => Some(Some(text)),
                Cell::Null => Some(None),
                Cell::Unchanged => None,
            }
        });
        Some(table.key.id(texts.collect::<Option<Vec<_>>>()?))
    };
    let new = if let Image::Cells(cells) = new { id_in(cells)? } else { None };
    let old = match old {
        Image::Missing => None,
        Image::SameIdentity => new.clone(),
        Image::Cells(cells) => id_in(cells)?,
    };
    Some(LogEvent::of_row(old, new, table.unique))
}

/// Forgets the horizons that every open transaction is younger than. True if none is left.
async fn pass_horizons(
    monitor: &Connection,
    snapshot: &Statement,
    tables: &mut HashMap<SubscriberId, Table>,
) -> Result<bool, Fault> {
    if tables.values().any(|table| table.horizon.is_some()) {
        let oldest_open = Snapshot::take(monitor, snapshot).await?.oldest_open;
        for table in tables.values_mut() {
            table.horizon.take_if(|horizon| precedes(*horizon, oldest_open));
        }
    }
    Ok(tables.values().all(|table| table.horizon.is_none()))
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

impl From<PgWireError> for Fault {
    fn from(error: PgWireError) -> Self {
        Self::Lost(format!("the change feed failed: {error}"))
    }
}
