//! One client's loop: read, run all complete requests, journal once, send once.
//!
//! While a client is not reading its replies, or a command waits, no further request is run.
//! Input is still taken in, up to a bound: many clients write a whole pipeline before reading.

use std::{
    future::poll_fn,
    io,
    io::IoSlice,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use smallvec::SmallVec;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};

use super::input::Input;
use crate::{
    engine::Waits,
    resp::Reply,
    session::{Event, Next, Pipeline, Role, Session, Shared, Stop, Traffic},
};

/// Replies of this size count against the client's limits, and are not held back for more.
const LARGE_REPLY_BYTES: usize = 64 << 10;
/// A reply buffer that grew beyond this is given back once it is empty.
const KEPT_BUFFER_BYTES: usize = 2 << 20;
/// Less waiting input than this is neither published nor held against a limit.
const NOTABLE_INPUT_BYTES: usize = 64 << 10;

/// The most input that a client may have waiting before it has logged in.
const UNAUTHENTICATED_INPUT_BYTES: u64 = 1 << 20;

/// How long finished replies are held back while a later request waits for its keys.
const PATIENCE: Duration = Duration::from_millis(2);

/// How long a client that is not reading may hold on to the loads that it waits for.
const MAX_HOLD: Duration = Duration::from_millis(50);

/// The connection is over: the client left, was killed, or broke a limit.
struct Closed;

impl From<io::Error> for Closed {
    fn from(_: io::Error) -> Self {
        Self
    }
}

struct Connection<S> {
    stream: S,
    session: Session,
    input: Input,
    /// Input has come since requests were last run.
    has_new_input: bool,
    /// The client has closed its sending side; what it sent before is still answered.
    input_ended: bool,
    reply: Reply,
    /// Bytes in all.
    received: usize,
    sent: usize,
}

pub(super) async fn serve<S: AsyncRead + AsyncWrite + Unpin>(stream: S, session: Session) {
    let (client, shutdown) = (session.client.clone(), session.shared.shutdown.child_token());
    let shared = session.shared.clone();
    let mut connection = Connection {
        stream,
        session,
        input: Input::default(),
        has_new_input: false,
        input_ended: false,
        reply: Reply::default(),
        received: 0,
        sent: 0,
    };
    let mut running = pin!(connection.run());
    let mut work = pin!(poll_fn(|context| {
        client.attention.register(context.waker());
        if client.is_killed() { Poll::Ready(Err(Closed)) } else { running.as_mut().poll(context) }
    }));
    if shutdown.run_until_cancelled(&mut work).await.is_none()
        && client.state.lock().role == Role::Replica
    {
        tokio::select! {
            _ = work => {}
            () = shared.replication.deliver_rest(client.id) => {}
        }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<S> {
    async fn run(&mut self) -> Result<(), Closed> {
        let (shared, mut pipeline) = (self.session.shared.clone(), Pipeline::default());
        loop {
            if std::mem::take(&mut self.has_new_input) {
                pipeline.waits.note_arrival();
            }
            // What happened before a request was read is reported before its reply.
            self.session.take_pushes(&mut self.reply);
            let stop = self
                .input
                .lend(|input| pipeline.run((&shared, &mut self.session), input, &mut self.reply));
            self.input.expect(pipeline.parser.arriving());
            if stop == Stop::Waiting {
                Box::pin(self.wait(&shared, &mut pipeline.waits)).await?;
                continue;
            }
            if let Some(Next::GiveWay(round)) = &self.session.next {
                round.cancelled().await;
                // A woken `BLMOVE` wakes others in turn.
                while let Some(round) =
                    self.session.shared.blocking.round_caused_by(self.session.client.id)
                {
                    round.cancelled().await;
                }
                self.session.next = None;
                if self.reply.len() < LARGE_REPLY_BYTES {
                    continue;
                }
            }
            self.send().await?;
            match (stop, self.session.next.take()) {
                (_, Some(Next::Block)) => self.while_blocked().await?,
                (Stop::Malformed, _) | (_, Some(Next::Close)) => return self.close().await,
                (_, Some(Next::Await(answer))) => {
                    let mut answer = self.while_connected(answer).await?;
                    self.reply.raw(answer.contiguous());
                    if self.session.client.is_dismissed() {
                        self.send().await?;
                        return self.close().await;
                    }
                }
                (_, Some(Next::Finish(answer))) => self.reply.raw(answer.await.contiguous()),
                (_, Some(Next::Replicate(replica))) => {
                    Box::pin(replica.serve(&mut self.stream)).await;
                    return Ok(());
                }
                (Stop::NeedsInput, None) => poll_fn(|context| self.poll_work(context)).await?,
                // Let the thread's other clients have a turn.
                (_, None | Some(Next::GiveWay(_))) => tokio::task::yield_now().await,
            }
        }
    }

    /// Waits for what a request needs. If that takes a while, earlier replies go out meanwhile.
    async fn wait(&mut self, shared: &Shared, waits: &mut Waits) -> Result<(), Closed> {
        let wait = async |waits: &mut Waits| {
            tokio::select! {
                biased;
                () = shared.engine.wait(waits) => {}
                () = shared.scripting.busy.begins() => {}
            }
        };
        if !self.reply.is_empty() {
            if timeout(PATIENCE, wait(waits)).await.is_ok() {
                return Ok(());
            }
            let mut sending = pin!(self.send());
            if let Ok(sent) = timeout(MAX_HOLD, &mut sending).await {
                sent?;
            } else {
                // A held flight keeps its key as it is, for everyone. The request starts afresh.
                waits.clear();
                return sending.await;
            }
        }
        let _timed = shared.observed.statistics.wait();
        wait(waits).await;
        Ok(())
    }

    /// Ready when there is new input, or a push to send.
    fn poll_work(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Closed>> {
        if self.has_new_input
            || self.input.take_from_backlog()
            || self.session.client.mailbox.has_pushes()
        {
            return Poll::Ready(Ok(()));
        }
        if self.session.client.should_shrink() && self.input.shrink() {
            self.reply.clear(0);
            self.publish(0);
        } else if self.input.shrink_if_huge() {
            self.publish(0);
        }
        let read = ready!(self.input.poll_fill(Pin::new(&mut self.stream), context))?;
        self.note_read(read)?;
        Poll::Ready(if self.input_ended { Err(Closed) } else { Ok(()) })
    }

    fn note_read(&mut self, read: usize) -> Result<(), Closed> {
        self.input_ended = read == 0;
        self.has_new_input |= read > 0;
        self.received += read;
        let shared = &self.session.shared;
        shared.observed.statistics.transferred(Event::Read, Event::InputByte, read);
        if self.input.len() > NOTABLE_INPUT_BYTES {
            self.publish(self.reply.len());
            let limit = if self.session.authenticated {
                shared.config.load().client_query_buffer_limit
            } else {
                UNAUTHENTICATED_INPUT_BYTES
            };
            if self.input.len() as u64 > limit {
                self.session.client.expel(
                    Event::QueryBufferDisconnection,
                    "client-query-buffer-limit",
                    shared,
                );
                return Err(Closed);
            }
        }
        Ok(())
    }

    /// Takes in whatever input there is, until `bytes` are waiting.
    fn read_ahead(&mut self, context: &mut Context<'_>, bytes: usize) -> Result<(), Closed> {
        while !self.input_ended
            && self.input.len() < bytes
            && let Poll::Ready(read) =
                self.input.poll_fill_ahead(Pin::new(&mut self.stream), context)
        {
            self.note_read(read?)?;
            if self.session.client.is_killed() {
                return Err(Closed);
            }
        }
        Ok(())
    }

    /// Awaits a command's answer, sending pushes meanwhile, unless the client goes away first.
    async fn while_connected<T>(
        &mut self,
        mut answer: impl Future<Output = T> + Unpin,
    ) -> Result<T, Closed> {
        loop {
            let answered = poll_fn(|context| {
                self.read_ahead(context, usize::MAX)?;
                match Pin::new(&mut answer).poll(context) {
                    Poll::Ready(answer) => Poll::Ready(Ok(Some(answer))),
                    Poll::Pending if self.input_ended => Poll::Ready(Err(Closed)),
                    Poll::Pending if self.session.client.mailbox.has_pushes() => {
                        Poll::Ready(Ok(None))
                    }
                    Poll::Pending => Poll::Pending,
                }
            });
            match answered.await? {
                Some(answer) => return Ok(answer),
                None => self.send().await?,
            }
        }
    }

    /// Waits until a blocked command is to be run again. A client that has gone gets no turn.
    async fn while_blocked(&mut self) -> Result<(), Closed> {
        loop {
            let woken = poll_fn(|context| {
                self.read_ahead(context, usize::MAX)?;
                match &mut self.session.blocked {
                    _ if self.input_ended => Poll::Ready(Err(Closed)),
                    _ if self.session.client.mailbox.has_pushes() => Poll::Ready(Ok(false)),
                    Some(blocked) => blocked.poll_wake(context).map(|()| Ok(true)),
                    None => Poll::Ready(Ok(true)),
                }
            });
            if woken.await? {
                return Ok(());
            }
            self.send().await?;
        }
    }

    /// Sends the replies and any pushes, once the journal has all that they could reveal.
    async fn send(&mut self) -> Result<(), Closed> {
        self.session.shared.hub.broadcast();
        self.session.take_pushes(&mut self.reply);
        let pushed = std::mem::take(&mut self.session.took_pushes);
        if self.reply.is_empty() {
            self.publish(0);
            return Ok(());
        }
        let engine = &self.session.shared.engine;
        let timed =
            engine.has_unwritten_changes().then(|| self.session.shared.observed.statistics.wait());
        if timed.is_some() {
            // The thread's other clients go first, so that one write to the journal serves all.
            tokio::task::yield_now().await;
        }
        let durable =
            if pushed { engine.await_durable_pushes().await } else { engine.await_durable().await };
        drop(timed);
        if let Err(error) = durable {
            // Whether its commands will last is unknown, so the client gets no answer to them.
            self.reply.clear(KEPT_BUFFER_BYTES);
            let text = format!("IOERR the latest writes may not last: {error}");
            self.session.shared.observed.statistics.error_reply(text.as_bytes());
            self.reply.error(text);
            let _if_it_fits =
                poll_fn(|context| Poll::Ready(self.poll_write(context, &mut 0))).await;
            return Err(Closed);
        }
        // Before the write: a client that has its reply may at once be looked at by another.
        self.sent += self.reply.len();
        self.publish(0);
        let shared = &self.session.shared;
        shared.observed.statistics.transferred(Event::Write, Event::OutputByte, self.reply.len());
        let was_large = self.reply.len() > LARGE_REPLY_BYTES;
        if was_large && !self.session.client.check_output(self.reply.len(), shared) {
            return Err(Closed);
        }
        let (mut sent, mut has_stalled) = (0, false);
        poll_fn(|context| {
            let written = self.poll_write(context, &mut sent);
            if written.is_pending() {
                self.read_ahead(context, self.session.shared.read_ahead_bytes())?;
                self.publish(self.reply.len() - sent);
                has_stalled = true;
                self.session.blocked.iter().for_each(|blocked| blocked.step_aside());
            }
            written.map_err(Closed::from)
        })
        .await?;
        self.reply.clear(KEPT_BUFFER_BYTES);
        if has_stalled || was_large {
            self.publish(0);
        }
        Ok(())
    }

    fn publish(&self, unsent: usize) {
        let (received, sent, held) =
            (self.received, self.sent, self.input.allocated_bytes() + self.reply.capacity());
        self.session.publish(Traffic { unread: self.input.len(), unsent, held, received, sent });
    }

    fn poll_write(&mut self, context: &mut Context<'_>, sent: &mut usize) -> Poll<io::Result<()>> {
        let mut stream = Pin::new(&mut self.stream);
        while *sent < self.reply.len() {
            let written = match self.reply.only_chunk() {
                Some(only) => stream.as_mut().poll_write(context, &only[*sent..]),
                None => {
                    let mut chunks: SmallVec<[IoSlice<'_>; 8]> =
                        self.reply.chunks().map(IoSlice::new).collect();
                    let mut unsent = &mut chunks[..];
                    IoSlice::advance_slices(&mut unsent, *sent);
                    stream.as_mut().poll_write_vectored(context, unsent)
                }
            };
            *sent += match ready!(written)? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => written,
            };
        }
        stream.poll_flush(context)
    }

    async fn close(&mut self) -> Result<(), Closed> {
        Ok(poll_fn(|context| Pin::new(&mut self.stream).poll_shutdown(context)).await?)
    }
}
