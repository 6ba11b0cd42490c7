//! One change feed for each source, shared by its namespaces.
//!
//! A silent stream proves nothing, so a second connection *polls* the server several times a
//! second: where does its log end, and does the log still cover each table? Once the stream has
//! been delivered up to that end, the moment at which the poll began is a heartbeat.
//!
//! A feed never resumes: after any fault it starts afresh, and the engine rebuilds.
//!
//! | Hazard | PostgreSQL | MySQL and MariaDB |
//! |---|---|---|
//! | A commit is logged before others can see it, so a reload would fetch the old row | Changes wait until a new snapshot shows their transaction id | Until `Binlog_snapshot_position` (MariaDB) or `gtid_executed` (MySQL) has passed them |
//! | Coverage is lost with no event | The poll fingerprints the `xmin` of each catalogue row involved, so even a change that was undone shows. A new fingerprint is examined, and is a reset or a break | Settings and `SHOW CREATE TABLE` are read after any statement that names the table, and every 2 s. A write logged as text resets every table |
//! | A transaction wrote before coverage began | The table is not live until all older transactions have ended | The stream starts at the visible position; a follower that joins mid-transaction is reset at its end |
//! | Rows are logged before their outcome | Only committed transactions are sent | Ids are held until the commit, 16 MB at most, and otherwise become a reset |
//! | The log's end is not flushed, so the stream cannot reach it | The poll takes a transaction id, which has it flushed | |

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, sleep_until, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Answer, Dialect, Fault, pool::Backoff, within};
use crate::{
    base::{Error, ErrorKind},
    source::{Change, Feed, FeedEvent, Lookup, backend::Events},
};

const POLL_EVERY: Duration = Duration::from_millis(250);
/// The pause between polls while no table is covered, and the longest between reconnections.
const RETRY_EVERY: Duration = Duration::from_secs(2);
/// The limit for a poll, and for a committed change to become visible.
const PATIENCE: Duration = Duration::from_secs(10);
/// A stream that is behind and has said nothing for this long is given up.
const MAX_SILENCE: Duration = Duration::from_secs(60);
/// Changes gather for this long, so that one query tells whether they are all visible.
const GATHER_FOR: Duration = Duration::from_millis(5);
/// Messages, or changes, read before they are delivered.
const MAX_GATHERED: usize = 8192;
/// Surveys that wait for the stream. At the bound the newest replaces the one before it.
const MAX_MARKS: usize = 64;

/// A place in a server's log. Later places are greater.
pub(in crate::source) type Position = u64;
pub(in crate::source) type SubscriberId = u64;

/// One session with a server's replication log. After any fault it is dropped.
pub(in crate::source) trait ChangeLog<D>: Send + Sized {
    type Message: Send;

    /// Connects, for polls only.
    fn connect(dialect: Arc<D>) -> impl Answer<Self>;

    /// Also decides which tables [`decode`](Self::decode) reports from now on.
    fn poll(&mut self, subscribers: &[Arc<Subscriber>]) -> impl Answer<Polled>;

    /// Opens the stream.
    fn start(&mut self) -> impl Answer<()>;

    /// Loses nothing when it is cancelled.
    fn receive(&mut self) -> impl Answer<Self::Message>;

    fn decode(&mut self, message: Self::Message, into: &mut Batch) -> Result<(), Fault>;

    /// Whether a new query would see every transaction decoded so far. Both servers put a commit
    /// in their log first and show it to others afterwards.
    fn is_visible(&mut self) -> impl Answer<bool>;
}

pub(in crate::source) struct Polled {
    /// Every commit from before the poll lies at or before this place.
    pub end: Position,
    /// One for each follower, in order.
    pub coverages: Vec<Coverage>,
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::source) enum Coverage {
    /// The text changes whenever rows may have changed without a trace in the log.
    Covered(String),
    /// The cause and the cure.
    Uncovered(String),
}

/// What was decoded and is not yet delivered.
#[derive(Debug, Default, PartialEq)]
pub(in crate::source) struct Batch {
    pub notices: Vec<(SubscriberId, LogEvent)>,
    /// Every commit up to here has been decoded.
    pub reached: Position,
}

#[derive(Debug, PartialEq)]
pub(in crate::source) enum LogEvent {
    Changed(Change, Vec<u8>),
    Reset,
}

impl LogEvent {
    /// The notices for a row whose id was `old` and is now `new`. Where ids are not `unique`,
    /// another row may still have the old one, so it is not reported as gone.
    pub fn of_row(
        old: Option<Vec<u8>>,
        new: Option<Vec<u8>>,
        unique: bool,
    ) -> impl Iterator<Item = Self> {
        let same = old == new;
        let left = if unique && !same { Change::Deleted } else { Change::Updated };
        let came = new.filter(|_| !same).map(|id| Self::Changed(Change::Inserted, id));
        old.map(|id| Self::Changed(left, id)).into_iter().chain(came)
    }
}

/// A namespace that follows a table.
pub(in crate::source) struct Subscriber {
    pub id: SubscriberId,
    pub table: String,
    pub lookup: Lookup,
    events: Events,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    coverage: Option<Coverage>,
    heartbeat: Option<Instant>,
    closed: bool,
}

impl State {
    fn is_live(&self) -> bool {
        !self.closed && matches!(self.coverage, Some(Coverage::Covered(_)))
    }
}

impl Subscriber {
    fn judge(&self, coverage: Coverage) {
        let mut before = None;
        self.state.send_modify(|state| before = state.coverage.replace(coverage.clone()));
        if before.as_ref() == Some(&coverage) || self.state.borrow().closed {
            return;
        }
        (self.events)(match (&before, &coverage) {
            (_, Coverage::Uncovered(reason)) => FeedEvent::Broken(reason),
            (Some(Coverage::Covered(_)), _) => FeedEvent::Reset,
            _ => FeedEvent::Began,
        });
    }

    fn tell(&self, event: FeedEvent<'_>) {
        if self.state.borrow().is_live() {
            (self.events)(event);
        }
    }
}

/// Runs a source's feed for as long as it has a follower.
pub(super) struct Hub<D> {
    dialect: Arc<D>,
    running: Mutex<Weak<Running>>,
}

struct Running {
    roster: Arc<Roster>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Roster {
    subscribers: Mutex<Vec<Arc<Subscriber>>>,
    poll_now: Notify,
}

impl Roster {
    fn subscribers(&self) -> Vec<Arc<Subscriber>> {
        self.subscribers.lock().clone()
    }

    fn break_all(&self, reason: &str) {
        for subscriber in self.subscribers() {
            subscriber.judge(Coverage::Uncovered(reason.to_owned()));
        }
    }
}

impl<D: Dialect> Hub<D> {
    pub fn new(dialect: Arc<D>) -> Self {
        Self { dialect, running: Mutex::default() }
    }

    pub fn follow(&self, table: String, lookup: Lookup, events: Events) -> Box<dyn Feed> {
        let mut shared = self.running.lock();
        let running = shared.upgrade().unwrap_or_else(|| {
            let roster = Arc::<Roster>::default();
            let task = tokio::spawn(run(self.dialect.clone(), roster.clone()));
            Arc::new(Running { roster, _task: AbortOnDropHandle::new(task) })
        });
        *shared = Arc::downgrade(&running);
        let (id, state) = (fastrand::u64(..), watch::Sender::default());
        let subscriber = Arc::new(Subscriber { id, table, lookup, events, state });
        running.roster.subscribers.lock().push(subscriber.clone());
        running.roster.poll_now.notify_one();
        Box::new(Subscription { subscriber, running })
    }
}

struct Subscription {
    subscriber: Arc<Subscriber>,
    running: Arc<Running>,
}

impl Feed for Subscription {
    fn catch_up(&self) -> BoxFuture<'_, Result<(), Error>> {
        let called = Some(Instant::now());
        self.running.roster.poll_now.notify_one();
        Box::pin(async move {
            let mut states = self.subscriber.state.subscribe();
            match states.wait_for(|state| !state.is_live() || state.heartbeat >= called).await {
                Ok(state) if state.is_live() => Ok(()),
                _ => Err(Error::new(ErrorKind::Unavailable, "the change feed is not live")),
            }
        })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.subscriber.state.send_modify(|state| state.closed = true);
        self.running.roster.subscribers.lock().retain(|other| other.id != self.subscriber.id);
    }
}

async fn run<D: Dialect>(dialect: Arc<D>, roster: Arc<Roster>) {
    let mut backoff = Backoff::default();
    loop {
        let started = Instant::now();
        // The decoders of the drivers index into what the server sends.
        let session = std::panic::AssertUnwindSafe(session(dialect.clone(), &roster));
        match session.catch_unwind().await {
            Ok(Ok(())) => {}
            Ok(Err(fault)) => roster.break_all(&fault.to_string()),
            Err(_) => roster.break_all("the server's log could not be decoded"),
        }
        if started.elapsed() > PATIENCE {
            backoff = Backoff::default();
        }
        sleep(backoff.next(RETRY_EVERY)).await;
    }
}

/// Ends without a fault when no table is covered any more.
async fn session<D: Dialect>(dialect: Arc<D>, roster: &Roster) -> Result<(), Fault> {
    let log = within(PATIENCE, D::Log::connect(dialect)).await?;
    let mut session = Session::<D> { log, roster, batch: Batch::default(), marks: VecDeque::new() };
    session.await_coverage().await?;
    session.start().await?;
    session.stream().await
}

struct Session<'a, D: Dialect> {
    log: D::Log,
    roster: &'a Roster,
    batch: Batch,
    /// Where the log ended at each poll that the stream has yet to reach, and when.
    marks: VecDeque<(Position, Instant)>,
}

impl<D: Dialect> Session<'_, D> {
    async fn await_coverage(&mut self) -> Result<(), Fault> {
        loop {
            let subscribers = self.roster.subscribers();
            let poll = within(PATIENCE, self.log.poll(&subscribers)).await?;
            if poll.coverages.iter().any(|coverage| matches!(coverage, Coverage::Covered(_))) {
                return Ok(());
            }
            subscribers.iter().zip(poll.coverages).for_each(|(to, coverage)| to.judge(coverage));
            let _ = timeout(RETRY_EVERY, self.roster.poll_now.notified()).await;
        }
    }

    async fn start(&mut self) -> Result<(), Fault> {
        let mut start = std::pin::pin!(self.log.start());
        if let Ok(result) = timeout(RETRY_EVERY, &mut start).await {
            return result;
        }
        self.roster.break_all(WAITING_FOR_WRITERS);
        within(10 * MAX_SILENCE, start).await
    }

    async fn stream(&mut self) -> Result<(), Fault> {
        let mut heard_at = Instant::now();
        while self.poll().await? {
            let next_poll = Instant::now() + POLL_EVERY;
            while Instant::now() < next_poll {
                let message = tokio::select! {
                    () = sleep_until(next_poll.into()) => break,
                    () = self.roster.poll_now.notified() => break,
                    message = self.log.receive() => message?,
                };
                heard_at = Instant::now();
                self.gather(message, heard_at + GATHER_FOR).await?;
                self.deliver().await?;
            }
            if self.marks.is_empty() {
                heard_at = Instant::now();
            } else if heard_at.elapsed() > MAX_SILENCE {
                return Err(Fault::Lost("the replication stream has stalled".into()));
            }
        }
        Ok(())
    }

    /// False if no table is covered.
    async fn poll(&mut self) -> Result<bool, Fault> {
        let (subscribers, began) = (self.roster.subscribers(), Instant::now());
        let poll = within(PATIENCE, self.log.poll(&subscribers)).await?;
        // A follower that begins now is not told of what was decoded before.
        self.await_visibility().await?;
        subscribers.iter().zip(poll.coverages).for_each(|(to, coverage)| to.judge(coverage));
        self.marks.truncate(MAX_MARKS - 1);
        self.marks.push_back((poll.end, began));
        self.deliver().await?;
        Ok(subscribers.iter().any(|subscriber| subscriber.state.borrow().is_live()))
    }

    async fn gather(
        &mut self,
        first: <D::Log as ChangeLog<D>>::Message,
        until: Instant,
    ) -> Result<(), Fault> {
        self.log.decode(first, &mut self.batch)?;
        let mut enough = std::pin::pin!(sleep_until(until.into()));
        for _ in 1..MAX_GATHERED {
            tokio::select! {
                biased;
                () = &mut enough => break,
                message = self.log.receive() => self.log.decode(message?, &mut self.batch)?,
            }
            if self.batch.notices.len() >= MAX_GATHERED {
                break;
            }
        }
        Ok(())
    }

    async fn deliver(&mut self) -> Result<(), Fault> {
        if !self.batch.notices.is_empty() {
            self.await_visibility().await?;
        }
        let subscribers = self.roster.subscribers();
        for (id, notice) in self.batch.notices.drain(..) {
            if let Some(subscriber) = subscribers.iter().find(|subscriber| subscriber.id == id) {
                subscriber.tell(match &notice {
                    LogEvent::Changed(change, id) => FeedEvent::Changed(*change, id),
                    LogEvent::Reset => FeedEvent::Reset,
                });
            }
        }
        let passed = self.marks.iter().take_while(|(end, _)| *end <= self.batch.reached).count();
        if let Some((_, moment)) = self.marks.drain(..passed).next_back() {
            for subscriber in subscribers {
                subscriber.tell(FeedEvent::Heartbeat(moment));
                subscriber.state.send_modify(|state| state.heartbeat = Some(moment));
            }
        }
        Ok(())
    }

    async fn await_visibility(&mut self) -> Result<(), Fault> {
        let mut pause = Duration::from_millis(1);
        let poll = async {
            while !self.log.is_visible().await? {
                sleep(pause).await;
                pause = (pause * 2).min(Duration::from_millis(50));
            }
            Ok(())
        };
        let stuck = |_| Fault::Lost("a commit in the server's log did not become visible".into());
        timeout(PATIENCE, poll).await.map_err(stuck)?
    }
}

pub(in crate::source) const WAITING_FOR_WRITERS: &str =
    "the change feed starts once the write transactions that are now open on the server have ended";
