//! One change feed for each source, shared by its namespaces.
//!
//! A silent stream proves nothing, so a second connection *polls* the server several times a
//! second: where does its log end, and does the log still cover each table? Once the stream has
//! been delivered up to that end, the moment at which the poll began is a heartbeat.
//!
//! Readers ask for heartbeats too. One question serves all who asked before it, and all questions
//! share one rate limit, so the server's load does not grow with traffic.
//!
//! A feed never resumes: after any fault it starts afresh, and the engine rebuilds.
//!
//! | Hazard | PostgreSQL | MySQL and MariaDB |
//! |---|---|---|
//! | A commit is logged before others can see it, so a reload would fetch the old row | Changes wait until a new snapshot shows their transaction id | Until `Binlog_snapshot_position` (MariaDB) or `gtid_executed` (MySQL) has passed them |
//! | Coverage is lost with no event | The poll fingerprints the `xmin` of each catalogue row involved, so even a change that was undone shows. A new fingerprint is examined, and is a reset or a break | Settings and `SHOW CREATE TABLE` are read after any statement that names the table, and every 2 s. A write logged as text resets every table |
//! | A transaction wrote before coverage began | The table is not live until all older transactions have ended | The stream starts at the visible position; a follower that joins mid-transaction is reset at its end |
//! | Rows are logged before their outcome | Only committed transactions are sent | Ids are held until the commit, 16 MB at most, and otherwise become a reset |
//! | The log's end is not flushed, so the stream cannot reach it | If the stream stays short of it, we take a transaction id, which has it flushed | |

use std::{
    collections::{HashSet, VecDeque},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{sleep, sleep_until, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Answer, Dialect, Fault, Purpose, pool::Backoff, servers::Servers, watch::LogEvent, within,
};
use crate::{
    base::RateLimit,
    source::{Feed, FeedEvent, Lookup, backend::Events},
};

const POLL_EVERY: Duration = Duration::from_millis(250);
/// The pause between polls while no table is covered, and the longest between reconnections.
const RETRY_EVERY: Duration = Duration::from_secs(2);
/// The limit for a poll, and for a committed change to become visible.
const PATIENCE: Duration = Duration::from_secs(10);
/// A stream that is behind and has said nothing for this long is given up.
const MAX_SILENCE: Duration = Duration::from_secs(60);
/// Statements a second on the polling connection, and how many of them may go at once.
const MAX_STATEMENTS: u32 = 1900;
const BURST_STATEMENTS: u32 = 50;
/// The log is flushed if the stream has been silent and short of its end for this long.
const FLUSH_AFTER: Duration = Duration::from_millis(5);
/// A commit mostly becomes visible within so many round trips, which are shorter than any timer.
const EAGER_CHECKS: usize = 4;
/// Messages, or changes, read before they are delivered.
const MAX_GATHERED: usize = 8192;
/// Polls that wait for the stream. At the bound the newest replaces the one before it.
const MAX_MARKS: usize = 64;

/// A place in a server's log. Later places are greater.
pub(in crate::source) type Position = u64;
pub(in crate::source) type SubscriberId = u64;

/// One session with a server's replication log. After any fault it is dropped.
pub(in crate::source) trait ChangeLog<D: Dialect>: Send + Sized {
    type Message: Send;

    /// `monitor` is for polls only.
    fn open(server: Arc<D>, monitor: D::Connection) -> impl Answer<Self>;

    /// Also decides which tables [`decode`](Self::decode) reports from now on.
    fn poll(&mut self, subscribers: &[Arc<Subscriber>]) -> impl Answer<Polled>;

    /// [`Polled::end`] by one cheap statement, or `None` if coverage may have changed, so that only
    /// a poll can tell.
    fn end(&mut self) -> impl Answer<Option<Position>>;

    /// Has the server write out the end of its log, if it streams only what it has written.
    fn flush(&mut self) -> impl Answer<()>;

    /// Opens the stream.
    fn start(&mut self) -> impl Answer<()>;

    /// Loses nothing when it is cancelled.
    fn receive(&mut self) -> impl Answer<Self::Message>;

    fn decode(&mut self, message: Self::Message, into: &mut Batch) -> Result<(), Fault>;

    /// Whether a new query would see every transaction decoded so far. Both servers put a commit
    /// in their log first and show it to others afterwards.
    fn is_visible(&mut self) -> impl Answer<bool>;

    /// Whether [`is_visible`](Self::is_visible) holds by what the server has already said.
    fn is_known_visible(&self) -> bool;
}

pub(in crate::source) struct Polled {
    /// Every commit from before the poll lies at or before this place.
    pub end: Position,
    /// One for each follower, in order.
    pub coverages: Vec<Coverage>,
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::source) enum Coverage {
    Covered {
        /// It changes whenever rows may have changed without a trace in the log.
        fingerprint: String,
        is_repeatable: bool,
    },
    /// The cause and the cure.
    Uncovered(String),
    /// A cause that may pass by itself.
    Interrupted(String),
}

impl Coverage {
    /// That of a namespace whose examination failed, unless the whole session has.
    pub fn after(fault: Fault) -> Result<Self, Fault> {
        match fault {
            Fault::Mistake(reason) => Ok(Self::Uncovered(reason)),
            Fault::Failed(reason) | Fault::BadRow(reason) => Ok(Self::Interrupted(reason)),
            Fault::Lost(_) | Fault::Refused(_) => Err(fault),
        }
    }
}

/// What was decoded and is not yet delivered.
#[derive(Debug, Default, PartialEq)]
pub(in crate::source) struct Batch {
    pub notices: Vec<(SubscriberId, LogEvent)>,
    /// Every commit up to here has been decoded.
    pub reached: Position,
    /// The tags among `notices`, with `None` for all, since purging twice is no better than once.
    purged: HashSet<(SubscriberId, Option<u64>)>,
}

impl Batch {
    pub fn add(&mut self, to: SubscriberId, notice: LogEvent) {
        let is_new = match notice {
            LogEvent::Changed(..) => true,
            LogEvent::Purged(tag) => self.purged.insert((to, Some(tag))),
            LogEvent::PurgedAll => self.purged.insert((to, None)),
            LogEvent::Reset => self.notices.last() != Some(&(to, LogEvent::Reset)),
        };
        if is_new {
            self.notices.push((to, notice));
        }
    }
}

/// A namespace that follows the log.
pub(in crate::source) struct Subscriber {
    pub id: SubscriberId,
    pub lookup: Lookup,
    events: Events,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    coverage: Option<Coverage>,
    closed: bool,
}

impl State {
    fn is_live(&self) -> bool {
        !self.closed && matches!(self.coverage, Some(Coverage::Covered { .. }))
    }
}

impl Subscriber {
    fn judge(&self, coverage: Coverage) {
        let before = self.state.lock().coverage.replace(coverage.clone());
        if before.as_ref() == Some(&coverage) || self.state.lock().closed {
            return;
        }
        (self.events)(match (&before, &coverage) {
            (_, Coverage::Interrupted(reason)) => FeedEvent::Broken(reason),
            (_, Coverage::Uncovered(reason)) => FeedEvent::Missing(reason),
            (Some(Coverage::Covered { .. }), _) => FeedEvent::Reset,
            _ => FeedEvent::Began,
        });
    }

    fn tell(&self, event: FeedEvent<'_>) {
        if self.state.lock().is_live() {
            (self.events)(event);
        }
    }
}

/// Runs a source's feed for as long as it has a follower.
pub(super) struct Hub<D> {
    servers: Arc<Servers<D>>,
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
    heartbeat_wanted: Notify,
}

impl Roster {
    fn subscribers(&self) -> Vec<Arc<Subscriber>> {
        self.subscribers.lock().clone()
    }

    fn judge_all(&self, coverage: Coverage) {
        for subscriber in self.subscribers() {
            subscriber.judge(coverage.clone());
        }
    }
}

impl<D: Dialect> Hub<D> {
    pub fn new(servers: Arc<Servers<D>>) -> Self {
        Self { servers, running: Mutex::default() }
    }

    pub fn follow(&self, lookup: Lookup, events: Events) -> Box<dyn Feed> {
        let mut shared = self.running.lock();
        let running = shared.upgrade().unwrap_or_else(|| {
            let roster = Arc::<Roster>::default();
            let task = tokio::spawn(run(self.servers.clone(), roster.clone()));
            Arc::new(Running { roster, _task: AbortOnDropHandle::new(task) })
        });
        *shared = Arc::downgrade(&running);
        let (id, state) = (fastrand::u64(..), Mutex::default());
        let subscriber = Arc::new(Subscriber { id, lookup, events, state });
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
    fn request_heartbeat(&self) {
        self.running.roster.heartbeat_wanted.notify_one();
    }

    fn is_repeatable(&self) -> bool {
        let state = self.subscriber.state.lock();
        !matches!(state.coverage, Some(Coverage::Covered { is_repeatable: false, .. }))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.subscriber.state.lock().closed = true;
        self.running.roster.subscribers.lock().retain(|other| other.id != self.subscriber.id);
    }
}

async fn run<D: Dialect>(servers: Arc<Servers<D>>, roster: Arc<Roster>) {
    let mut backoff = Backoff::default();
    loop {
        let started = Instant::now();
        // The decoders of the drivers index into what the server sends.
        let session = std::panic::AssertUnwindSafe(session(servers.clone(), &roster));
        match session.catch_unwind().await {
            Ok(Ok(())) => {}
            Ok(Err(Fault::Mistake(reason) | Fault::Refused(reason))) => {
                roster.judge_all(Coverage::Uncovered(reason))
            }
            Ok(Err(fault)) => roster.judge_all(Coverage::Interrupted(fault.to_string())),
            Err(_) => roster
                .judge_all(Coverage::Interrupted("the server's log could not be decoded".into())),
        }
        if started.elapsed() > PATIENCE {
            backoff = Backoff::default();
        }
        sleep(backoff.next(RETRY_EVERY)).await;
    }
}

/// Ends without a fault when no table is covered any more.
async fn session<D: Dialect>(servers: Arc<Servers<D>>, roster: &Roster) -> Result<(), Fault> {
    let (server, monitor) = servers.connect(Purpose::Feed).await?;
    let log = within(PATIENCE, D::Log::open(server, monitor)).await?;
    let pace = RateLimit::new(MAX_STATEMENTS, BURST_STATEMENTS, tokio::time::Instant::now());
    let mut session =
        Session::<D> { log, roster, pace, batch: Batch::default(), marks: VecDeque::new() };
    session.await_coverage().await?;
    session.start().await?;
    session.stream().await
}

struct Session<'a, D: Dialect> {
    log: D::Log,
    roster: &'a Roster,
    pace: RateLimit,
    batch: Batch,
    /// Where the log ended at each poll that the stream has yet to reach, and when.
    marks: VecDeque<(Position, Instant)>,
}

impl<D: Dialect> Session<'_, D> {
    async fn await_coverage(&mut self) -> Result<(), Fault> {
        loop {
            let subscribers = self.roster.subscribers();
            let poll = within(PATIENCE, self.log.poll(&subscribers)).await?;
            if poll.coverages.iter().any(|coverage| matches!(coverage, Coverage::Covered { .. })) {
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
        self.roster.judge_all(Coverage::Interrupted(WAITING_FOR_WRITERS.into()));
        within(10 * MAX_SILENCE, start).await
    }

    async fn stream(&mut self) -> Result<(), Fault> {
        let (mut heard_at, mut next_poll, mut may_flush) = (Instant::now(), Instant::now(), true);
        loop {
            let flush_at = self
                .marks
                .front()
                .filter(|_| may_flush)
                .map(|(_, asked)| *asked.max(&heard_at) + FLUSH_AFTER);
            let is_due = tokio::select! {
                () = sleep_until(next_poll.into()) => true,
                () = self.roster.poll_now.notified() => true,
                () = self.roster.heartbeat_wanted.notified() => false,
                () = sleep_until(flush_at.unwrap_or(next_poll).into()), if flush_at.is_some() => {
                    may_flush = false;
                    self.take_turn().await?;
                    within(PATIENCE, self.log.flush()).await?;
                    self.deliver().await?;
                    continue;
                }
                message = self.log.receive() => {
                    heard_at = Instant::now();
                    self.log.decode(message?, &mut self.batch)?;
                    self.gather()?;
                    self.deliver().await?;
                    continue;
                }
            };
            if self.marks.is_empty() {
                heard_at = Instant::now();
            } else if heard_at.elapsed() > MAX_SILENCE {
                return Err(Fault::Lost("the replication stream has stalled".into()));
            }
            if !self.mark(is_due).await? {
                return Ok(());
            }
            if is_due {
                (next_poll, may_flush) = (Instant::now() + POLL_EVERY, true);
            }
        }
    }

    /// Waits until the rate limit allows another statement. Changes gather meanwhile.
    async fn take_turn(&mut self) -> Result<(), Fault> {
        while let Err(early) = self.pace.check(tokio::time::Instant::now()) {
            let has_room = self.batch.notices.len() < MAX_GATHERED;
            tokio::select! {
                () = sleep(early) => {}
                message = self.log.receive(), if has_room => self.log.decode(message?, &mut self.batch)?,
            }
        }
        Ok(())
    }

    /// Notes where the log ends now, and polls if that is due or needed. False if no table is covered.
    async fn mark(&mut self, is_due: bool) -> Result<bool, Fault> {
        self.take_turn().await?;
        // This question answers every request so far.
        let _was_wanted = self.roster.heartbeat_wanted.notified().now_or_never();
        let (subscribers, began) = (self.roster.subscribers(), Instant::now());
        let end = match within(PATIENCE, self.log.end()).await? {
            Some(end) if !is_due => end,
            _ => {
                self.take_turn().await?;
                let poll = within(PATIENCE, self.log.poll(&subscribers)).await?;
                // A follower that begins now is not told of what was decoded before.
                self.await_visibility().await?;
                subscribers
                    .iter()
                    .zip(poll.coverages)
                    .for_each(|(to, coverage)| to.judge(coverage));
                poll.end
            }
        };
        self.marks.truncate(MAX_MARKS - 1);
        self.marks.push_back((end, began));
        self.deliver().await?;
        Ok(subscribers.iter().any(|subscriber| subscriber.state.lock().is_live()))
    }

    /// Decodes what has arrived already, so that one query tells whether it is all visible.
    fn gather(&mut self) -> Result<(), Fault> {
        for _ in 0..MAX_GATHERED {
            let has_room = self.batch.notices.len() < MAX_GATHERED;
            let Some(message) = has_room.then(|| self.log.receive().now_or_never()).flatten()
            else {
                break;
            };
            self.log.decode(message?, &mut self.batch)?;
        }
        Ok(())
    }

    async fn deliver(&mut self) -> Result<(), Fault> {
        if !self.batch.notices.is_empty() {
            self.await_visibility().await?;
        }
        let subscribers = self.roster.subscribers();
        self.batch.purged.clear();
        for (id, notice) in self.batch.notices.drain(..) {
            if let Some(subscriber) = subscribers.iter().find(|subscriber| subscriber.id == id) {
                subscriber.tell(match &notice {
                    LogEvent::Changed(change, id) => FeedEvent::Changed(*change, id),
                    LogEvent::Purged(tag) => FeedEvent::Purged(*tag),
                    LogEvent::PurgedAll => FeedEvent::PurgedAll,
                    LogEvent::Reset => FeedEvent::Reset,
                });
            }
        }
        let passed = self.marks.iter().take_while(|(end, _)| *end <= self.batch.reached).count();
        if let Some((_, moment)) = self.marks.drain(..passed).next_back() {
            subscribers.iter().for_each(|subscriber| subscriber.tell(FeedEvent::Heartbeat(moment)));
        }
        Ok(())
    }

    async fn await_visibility(&mut self) -> Result<(), Fault> {
        let poll = async {
            if self.log.is_known_visible() {
                return Ok(());
            }
            self.take_turn().await?;
            // Nothing more is decoded from here on, or a busy server might never catch up.
            let (mut checks, mut pause) = (0, Duration::from_millis(1));
            while !self.log.is_visible().await? {
                checks += 1;
                if checks >= EAGER_CHECKS {
                    sleep(pause).await;
                    pause = (pause * 2).min(Duration::from_millis(50));
                }
                while let Err(early) = self.pace.check(tokio::time::Instant::now()) {
                    sleep(early).await;
                }
            }
            Ok(())
        };
        let stuck = |_| Fault::Lost("a commit in the server's log did not become visible".into());
        timeout(PATIENCE, poll).await.map_err(stuck)?
    }
}

pub(in crate::source) const WAITING_FOR_WRITERS: &str =
    "the change feed starts once the write transactions that are now open on the server have ended";
