//! The primary's side of one link: a snapshot if the replica needs one, then the stream.

use std::{
    future::poll_fn,
    io::{self, BufWriter, Read, Seek, Write},
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Poll,
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::{Notify, OwnedSemaphorePermit, mpsc},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{
    Host,
    backlog::{Offset, Stretch},
    history::{Address, Purpose, Replica, random_id},
};
use crate::{
    base::{number::parse_int, slots::SlotSet},
    engine::{Tx, TxError},
    rdb::{Dialect, Image, STREAM_DB, Scope},
    resp::{Limits, Parser, Request},
};

const SEND_BYTES: usize = 256 << 10;
const MAX_INPUT_BYTES: usize = 4 << 10;
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// After a snapshot could not be made for a replica, it is told why for this long.
const REFUSAL: Duration = Duration::from_secs(10);

/// What a replica has said of itself with `REPLCONF`.
#[derive(Clone, Default)]
pub(crate) struct Introduction {
    pub(crate) host: Option<String>,
    pub(crate) port: u16,
    /// It takes a snapshot whose length is not known beforehand.
    pub(crate) takes_end_mark: bool,
    /// It is a server, which any since Redis 4 says. Tools take whatever they are sent.
    pub(crate) speaks_psync2: bool,
    pub(crate) is_valkey_9: bool,
    /// It is a Seawall, or has a capability that came with Redis 8.
    pub(crate) reads_all: bool,
    /// It wants a backup, and no stream.
    pub(crate) only: Option<Scope>,
    pub(crate) purpose: Purpose,
    /// Those of its move.
    pub(crate) slots: Option<SlotSet>,
}

impl Introduction {
    fn address(&self) -> Address {
        (self.host.clone().unwrap_or_default(), self.port)
    }

    /// Redis never says its version, so one that shows no sign of being newer counts as 7.0.
    fn dialect(&self) -> Dialect {
        match self {
            Self { reads_all: true, .. } => Dialect::Redis,
            Self { is_valkey_9: true, .. } => Dialect::Valkey,
            Self { speaks_psync2: true, .. } => Dialect::Redis7,
            _ => Dialect::Redis,
        }
    }
}

pub(crate) enum SyncRequest<'a> {
    /// `SYNC`.
    Whole,
    /// `PSYNC`, with the number of the first byte that it lacks.
    From { id: &'a [u8], next_byte: i64 },
}

pub(crate) enum Refusal {
    NoPrimary,
    FailingOver,
    TooManySnapshots,
    /// Why its latest snapshot could not be made.
    NoSnapshot(String),
}

/// A connection's future as a replica. Dropping it drops the replica.
pub(crate) struct Downstream {
    host: Arc<dyn Host>,
    client: u64,
    introduction: Introduction,
    greeting: String,
    image: Option<(Image, OwnedSemaphorePermit)>,
    dropped: CancellationToken,
}

impl Downstream {
    pub(crate) fn accept(
        host: Arc<dyn Host>,
        tx: &mut Tx<'_>,
        introduction: Introduction,
        request: SyncRequest<'_>,
    ) -> Result<Result<Self, Refusal>, TxError> {
        tx.quiesce()?;
        let (replication, dropped) = (host.replication(), CancellationToken::new());
        let primary = replication.primary();
        if replication.is_failing_over() {
            return Ok(Err(Refusal::FailingOver));
        }
        if primary.as_ref().is_some_and(|primary| !primary.is_up()) {
            return Ok(Err(Refusal::NoPrimary));
        }
        replication.catch_up()?;
        let (address, dialect) = (introduction.address(), introduction.dialect());
        let (client, counts) = (tx.origin.client(), &replication.counts);
        let who = (address.clone(), dialect, introduction.purpose.clone());
        let replica = |offset| Replica::new(client, who, offset, dropped.clone());
        let mut greeting = String::new();
        if let SyncRequest::From { id, next_byte } = request {
            let mut history = replication.history.lock();
            let offset = Offset::try_from(next_byte.saturating_sub(1)).ok();
            if let Some(offset) = offset.filter(|&offset| history.continues(id, offset, dialect)) {
                history.admit(replica(offset));
                counts.continued.fetch_add(1, Relaxed);
                greeting = format!("+CONTINUE {}\r\n", history.id);
                drop(history);
                return Ok(Ok(Self { host, client, introduction, greeting, image: None, dropped }));
            }
            counts.not_continued.fetch_add((id != b"?").into(), Relaxed);
        }
        let mut refusals = replication.refusals.lock();
        refusals.retain(|_, (_, since)| since.elapsed() < REFUSAL);
        if let Some((reason, _)) = refusals.get(&address) {
            return Ok(Err(Refusal::NoSnapshot(reason.clone())));
        }
        drop(refusals);
        let Ok(permit) = replication.snapshots.clone().try_acquire_owned() else {
            return Ok(Err(Refusal::TooManySnapshots));
        };
        let scope = introduction.only.clone().or(introduction.slots.clone().map(Scope::Slots));
        let (scope, config) = (scope.unwrap_or(Scope::Replica), host.config());
        let mut image = Image::take(tx, scope, dialect, &config.dir)?;
        if introduction.only.is_none() && primary.is_none() {
            tx.commit_so_far();
            replication.measure_bounds(&config);
            replication.record_for_newcomer()?;
        }
        counts.full.fetch_add(introduction.slots.is_none().into(), Relaxed);
        let mut history = replication.history.lock();
        if introduction.only.is_none() {
            let db = if history.is_followed { history.db } else { 0 };
            image.facts.push((STREAM_DB, db.to_string()));
            let newcomer = replica(history.end());
            history.admit(newcomer);
        }
        if matches!(request, SyncRequest::From { .. }) {
            greeting = format!("+FULLRESYNC {} {}\r\n", history.id, history.end());
        }
        drop(history);
        Ok(Ok(Self { host, client, introduction, greeting, image: Some((image, permit)), dropped }))
    }

    /// Runs the link until it ends.
    pub(crate) async fn serve(mut self, stream: impl AsyncRead + AsyncWrite) {
        let (input, output) = tokio::io::split(stream);
        let (image, first_ack) = (self.image.take(), Notify::new());
        let name = format!(
            "{}:{}",
            self.introduction.host.as_deref().unwrap_or("?"),
            self.introduction.port
        );
        let what =
            if image.is_some() { "a full synchronisation" } else { "the rest of the stream" };
        let is_replica = self.introduction.slots.is_none();
        if is_replica {
            tracing::info!("The replica {name} gets {what}");
        }
        let outcome = tokio::select! {
            outcome = self.listen(input, &first_ack) => outcome,
            outcome = self.speak(output, image, &first_ack) => outcome,
            () = self.dropped.cancelled() => Ok(()),
        };
        if let Some(error) = outcome.err().filter(|_| is_replica) {
            tracing::warn!("Lost the replica {name}: {error}");
        }
    }

    fn update(&self, change: impl FnOnce(&mut Replica)) {
        self.host.replication().history.lock().replica(self.client).map(change);
    }

    /// Reads `REPLCONF ACK offset [FACK offset]`, and the empty lines of a replica that is loading.
    async fn listen(
        &self,
        mut input: impl AsyncRead + Unpin,
        first_ack: &Notify,
    ) -> io::Result<()> {
        let (mut buffer, limits) =
            (Vec::new(), Limits { max_bulk_bytes: MAX_INPUT_BYTES, authenticated: true });
        let offset = |word: &[u8]| Offset::try_from(parse_int(word)?).ok();
        while input.read_buf(&mut buffer).await? > 0 {
            self.update(|replica| replica.heard_at = Instant::now());
            let mut rest = &buffer[..];
            loop {
                let mut words = Vec::new();
                match Parser::default().parse(rest, limits, &mut words).map_err(io::Error::other)? {
                    Some(Request::InPlace { wire_bytes } | Request::Inline { wire_bytes, .. }) => {
                        rest = &rest[wire_bytes..]
                    }
                    None if rest.len() > MAX_INPUT_BYTES => {
                        return Err(io::Error::other("it sent a long request"));
                    }
                    None => break,
                }
                if let [_, ack, acknowledged, ref more @ ..] = words[..]
                    && ack.eq_ignore_ascii_case(b"ACK")
                {
                    self.update(|replica| {
                        replica.acknowledged = replica.acknowledged.max(offset(acknowledged));
                        let synced = more.get(1).and_then(|word| offset(word));
                        replica.synced_to_disk = replica.synced_to_disk.max(synced);
                    });
                    first_ack.notify_one();
                    self.host.replication().replicas_changed(&self.host.config());
                }
            }
            buffer.drain(..buffer.len() - rest.len());
        }
        Err(io::Error::other("it closed the connection"))
    }

    async fn send(&self, output: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
        let patience = Duration::from_secs(self.host.config().repl_timeout);
        timeout(patience, async { output.write_all(bytes).await.and(output.flush().await) }).await?
    }

    async fn speak(
        &self,
        mut output: impl AsyncWrite + Unpin,
        image: Option<(Image, OwnedSemaphorePermit)>,
        first_ack: &Notify,
    ) -> io::Result<()> {
        self.send(&mut output, self.greeting.as_bytes()).await?;
        let sends_image = image.is_some();
        if let Some((image, permit)) = image {
            self.send_image(&mut output, image, permit).await?;
        }
        if self.introduction.only.is_some() {
            return output.shutdown().await;
        }
        self.update(|replica| (replica.online, replica.heard_at) = (true, Instant::now()));
        if sends_image && self.introduction.takes_end_mark {
            // Redis finds the end mark only at the end of what it has read.
            first_ack.notified().await;
        }
        let (replication, mut bytes) = (self.host.replication(), Vec::new());
        loop {
            poll_fn(|context| {
                let mut history = replication.history.lock();
                let end = history.sendable();
                match history.replica(self.client) {
                    Some(replica) if replica.sent < end => return Poll::Ready(()),
                    Some(idle) => idle.waker = Some(context.waker().clone()),
                    // It has been dropped, which ends the link.
                    None => {}
                }
                Poll::Pending
            })
            .await;
            while let Some(on_disk) = self.unsent(&mut bytes) {
                if let Some(stretch) = on_disk {
                    bytes = replication.tasks.spawn_blocking(|| stretch.read()).await??;
                }
                replication.engine.await_durable().await.map_err(io::Error::other)?;
                self.send(&mut output, &bytes).await?;
                self.update(|replica| replica.sent += bytes.len() as u64);
            }
        }
    }

    /// The next part of the stream, in `bytes` or else on disk. `None` if there is no more.
    fn unsent(&self, bytes: &mut Vec<u8>) -> Option<Option<Stretch>> {
        let history = &mut *self.host.replication().history.lock();
        let sent = history.replica(self.client)?.sent;
        bytes.clear();
        let most = history.sendable().saturating_sub(sent).min(SEND_BYTES as u64) as usize;
        let on_disk = (most > 0).then(|| history.backlog.read(sent, most, bytes));
        bytes.truncate(most);
        on_disk
    }

    async fn send_image(
        &self,
        output: &mut (impl AsyncWrite + Unpin),
        image: Image,
        permit: OwnedSemaphorePermit,
    ) -> io::Result<()> {
        let (sender, mut pieces) = mpsc::channel(4);
        let (host, with_mark) = (self.host.clone(), self.introduction.takes_end_mark);
        let mut writer = pin!(self.host.replication().tasks.spawn_blocking(move || {
            let _one_of_few = permit;
            let mut out = BufWriter::with_capacity(SEND_BYTES, Pieces(sender));
            write_image(&*host, image, with_mark, &mut out).and_then(|()| out.flush())
        }));
        let mut begun = false;
        loop {
            match timeout(KEEPALIVE_INTERVAL, pieces.recv()).await {
                Ok(None) => {
                    return (&mut writer).await?.inspect_err(|error| self.refuse_for_now(error));
                }
                Ok(Some(piece)) => {
                    begun = true;
                    self.send(output, &piece).await?;
                }
                Err(_) if begun => {}
                Err(_) => self.send(output, b"\n").await?,
            }
        }
    }

    /// A replica loads only a snapshot that has arrived whole, so it has kept its data. Its next
    /// attempts get the reason, for its own log.
    fn refuse_for_now(&self, error: &io::Error) {
        if self.introduction.port != 0 {
            let refusal = (error.to_string(), Instant::now());
            self.host.replication().refusals.lock().insert(self.introduction.address(), refusal);
        }
    }
}

impl Drop for Downstream {
    fn drop(&mut self) {
        let replication = self.host.replication();
        replication.history.lock().disconnect(|replica| replica.client == self.client);
        replication.replicas_changed(&self.host.config());
    }
}

fn write_image(
    host: &dyn Host,
    image: Image,
    with_mark: bool,
    out: &mut impl Write,
) -> io::Result<()> {
    let engine = &host.replication().engine;
    if with_mark {
        let mark = random_id();
        write!(out, "$EOF:{mark}\r\n")?;
        return image.write(engine, out)?.write_all(mark.as_bytes());
    }
    let spool = BufWriter::new(tempfile::tempfile_in(&host.config().dir)?);
    let mut file = image.write(engine, spool)?.into_inner()?;
    let length = file.stream_position()?;
    write!(out, "${length}\r\n")?;
    file.rewind()?;
    io::copy(&mut file.take(length), out).map(drop)
}

/// Hands what a blocking thread writes to the connection's task.
struct Pieces(mpsc::Sender<Vec<u8>>);

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(SEND_BYTES)];
        self.0.blocking_send(piece.to_vec()).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
