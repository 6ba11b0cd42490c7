//! Takes over slots from another node: it follows that node like a replica, but only for them.
//!
//! The snapshot has just their keys, and the rest of the stream is skipped here. All of it is
//! written as our own changes, so our replicas get it too. An acknowledgement says that they have.

use std::{
    cell::Cell,
    convert::Infallible,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::{
    Address, Host, Offset,
    applier::ReplicaApplier,
    full_sync::read_snapshot,
    link::{Link, is_timeout},
    upstream::Primary,
};
use crate::{
    base::{Error, slots::SlotSet},
    engine::{Engine, Intent, Tx, TxError, closed},
    keyspace::{Db, DbId},
    rdb::{self, Executor, ReadError, Replayer},
};

const ACK_INTERVAL: Duration = Duration::from_secs(1);
const SNAPSHOT_RETRY: Duration = Duration::from_millis(50);
/// How long the other node may take to catch up with its feeds.
const SYNC_MILLIS: &str = "2000";

pub(crate) struct SlotImport {
    pub(crate) id: String,
    pub(crate) slots: SlotSet,
    pub(crate) source: Address,
    pub(crate) pairing: String,
    /// Once it is cancelled, nothing is changed under any lock that is taken later.
    pub(crate) unwanted: CancellationToken,
    /// Counts the keys of the snapshot.
    pub(crate) received: Arc<AtomicU64>,
}

impl SlotImport {
    /// Blocks until it fails or is unwanted, which is also how a move that has succeeded ends.
    pub(crate) fn run(&self, host: &Arc<dyn Host>) -> Result<Infallible, ReadError> {
        let engine = &*host.replication().engine;
        // An earlier owner's keys may be left, as when a failover lost their deletes.
        engine.drop_slots(&self.slots, || !self.unwanted.is_cancelled())?;
        let database =
            engine.run_blocking(Db::FIRST, |tx| tx.database_id()).map_err(Error::from)?;
        let (name, port) = self.source.clone();
        let mut link =
            Link::connect(Primary::new(name, port, self.unwanted.clone()), &host.config())?;
        let arriving = engine.begin_arrival(&self.slots);
        let pairing = ["REPLCONF", "cluster", &self.pairing, "move", &self.id];
        link.insist(&[&pairing[..], &["capa", "eof", "capa", "seawall"]].concat())?;
        if link.ask(&["SW.SYNC", "TIMEOUT", SYNC_MILLIS])? != "+OK" {
            arriving.doubt_copies();
        }
        let mut answer = link.ask(&["PSYNC", "?", "-1"])?;
        // It sends only a few snapshots at once.
        while answer.starts_with("-LOADING") {
            std::thread::sleep(SNAPSHOT_RETRY);
            answer = link.ask(&["PSYNC", "?", "-1"])?;
        }
        let offset = answer.strip_prefix("+FULLRESYNC ").and_then(|rest| rest.split_once(' '));
        let offset = offset.and_then(|(_, offset)| offset.parse().ok());
        let offset = offset.ok_or(io::Error::other(format!("it answers PSYNC with {answer}")))?;

        let mut applier = ReplicaApplier::new(host.clone());
        read_snapshot(&mut link, |input| {
            rdb::load_slots(engine, &mut applier, input, || {
                self.received.fetch_add(1, Relaxed);
                if self.unwanted.is_cancelled() { Err(closed()) } else { Ok(()) }
            })
        })?;
        Handle::current().block_on(engine.sync())?;
        let filter = SlotFilter { applier, slots: &self.slots, rebuilt: Vec::new() };
        self.stream(host, &mut link, filter, (database, offset))
    }

    fn stream(
        &self,
        host: &Arc<dyn Host>,
        link: &mut Link,
        mut filter: SlotFilter<'_>,
        (database, offset): (DbId, Offset),
    ) -> Result<Infallible, ReadError> {
        let (replication, runtime) = (host.replication(), Handle::current());
        let (engine, offset) = (&replication.engine, Cell::new(offset));
        let (mut replayer, mut acknowledged_at) = (Replayer::new(0), None::<Instant>);
        link.stop_waiting_in_reads();
        loop {
            if std::mem::take(&mut filter.applier.asked_to_acknowledge)
                || acknowledged_at.is_none_or(|at| at.elapsed() >= ACK_INTERVAL)
            {
                let delivered =
                    self.unwanted.run_until_cancelled(replication.deliver_to_successors());
                runtime.block_on(delivered).ok_or_else(closed)?;
                if runtime.block_on(engine.run(Db::FIRST, |tx| tx.database_id()))? != database {
                    return Err(io::Error::other("the target was flushed").into());
                }
                link.send(&["REPLCONF", "ACK", &offset.get().to_string()])?;
                acknowledged_at = Some(Instant::now());
            }
            match replayer.fill(&mut link.0) {
                Ok(true) => {}
                Ok(false) => return Err(io::Error::other("it closed the connection").into()),
                Err(ReadError::Io(error)) if is_timeout(&error) => continue,
                Err(error) => return Err(error),
            }
            let mut failure = None;
            runtime.block_on(engine.run(Db::FIRST, |tx| {
                replayer.prepare(tx, &filter)?;
                while failure.is_none() && replayer.lock_step(tx, &filter)? {
                    if self.unwanted.is_cancelled() {
                        return Err(closed().into());
                    }
                    let (wire, _) = replayer.run_step(tx, &mut filter, |it| failure = Some(it));
                    offset.set(offset.get() + wire.len() as Offset);
                }
                Ok(())
            }))?;
            failure.map_or(Ok(()), Err)?;
        }
    }
}

/// Runs the commands of a stream that concern some slots.
struct SlotFilter<'a> {
    applier: ReplicaApplier,
    slots: &'a SlotSet,
    /// The key of an `UNLINK` that was the last command, after which `HSET` may build it anew.
    rebuilt: Vec<u8>,
}

impl SlotFilter<'_> {
    fn is_concerned(&self, words: &[&[u8]]) -> bool {
        match self.applier.key(words) {
            Some(key) => self.slots.has_key(key),
            None => matches!(words[0], b"REPLCONF" | b"FLUSHDB") || matches!(words, [b"PING", _]),
        }
    }
}

impl Executor for SlotFilter<'_> {
    fn fetch_ahead(&self, tx: &mut Tx<'_>, words: &[&[u8]]) -> Result<(), TxError> {
        if self.is_concerned(words) { self.applier.fetch_ahead(tx, words) } else { Ok(()) }
    }

    fn confine(&self, engine: &Engine, words: &[&[u8]], hashes: &mut Vec<u64>) -> bool {
        !self.is_concerned(words) || self.applier.confine(engine, words, hashes)
    }

    fn key<'a>(&self, words: &[&'a [u8]]) -> Option<&'a [u8]> {
        self.applier.key(words)
    }

    fn execute(&mut self, tx: &mut Tx<'_>, words: &[&[u8]]) -> Result<(), ReadError> {
        if !self.is_concerned(words) {
            return Ok(());
        } else if words[0] == b"FLUSHDB" {
            return Err(io::Error::other("the source was flushed").into());
        }
        let rebuilt = std::mem::take(&mut self.rebuilt);
        match (words[0], self.key(words)) {
            (b"UNLINK", Some(key)) => self.rebuilt = key.to_vec(),
            (b"SET" | b"RESTORE", _) | (_, None) => {}
            (b"HSET" | b"PING", Some(key)) if key == rebuilt => {}
            // We may have evicted the key, and an edit must not bring a part of it back.
            (_, Some(key)) => {
                let exists = tx.begin(Intent::Write, &[key]).and_then(|()| tx.exists(key));
                tx.finish();
                if !exists.map_err(Error::from)? {
                    return Ok(());
                }
            }
        }
        self.applier.execute(tx, words)
    }
}
