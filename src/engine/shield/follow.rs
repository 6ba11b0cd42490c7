//! Keeps one namespace in step with its source: applies the change feed, builds the filter, and
//! decides when the filter may be believed.
//!
//! With a feed, it is believed only if it was scanned after the feed began, and only for a second
//! after the latest heartbeat whose changes have all been applied.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Fuse, FusedFuture},
};
use tokio::{sync::mpsc, time::Instant};

use super::{ActiveNamespace, Age};
use crate::{
    base::{Error, ErrorKind},
    bloom::CountingFilter,
    engine::{Engine, Intent},
    namespace::FilterSync,
    source::{Backend, Change, Feed, FeedEvent},
};

const HEARTBEAT_LIFE: Duration = Duration::from_secs(1);
/// Changes that may wait to be applied. Beyond it the feed counts as reset.
const MAX_QUEUED_CHANGES: usize = 256 * 1024;
const CHANGES_PER_STEP: usize = 512;
const POLL: Duration = Duration::from_millis(250);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const MAX_RETRY: Duration = Duration::from_secs(30);
/// How often a filter that only orders loads is scanned again.
const ADVISORY_RESCAN: Duration = Duration::from_secs(600);
/// A filter has drifted when this many ids, and this multiple of its promised rate, got through.
const DRIFT_FALSE_POSITIVES: u64 = 20;
const DRIFT_FACTOR: f64 = 3.0;
/// Scans that nobody asked for take at most one part in this many of the time.
const SCAN_REST_FACTOR: u32 = 20;
const MIN_SCAN_REST: Duration = Duration::from_secs(2);
const MIN_FILTER_IDS: u64 = 1024;
const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum FeedState {
    /// This kind of lookup has none.
    None,
    Starting,
    /// With the moment up to which every change is applied.
    Live(Instant),
    Broken(String),
}

enum Message {
    Began,
    Changed(Change, Bytes),
    Reset,
    Heartbeat(Instant),
    Broken(String),
}

struct FeedConsumer {
    engine: Arc<Engine>,
    namespace: Arc<ActiveNamespace>,
    backend: Arc<dyn Backend>,
    feed: Option<Arc<dyn Feed>>,
    scan: Fuse<BoxFuture<'static, Result<CountingFilter, Error>>>,
    scan_ended: Instant,
    scan_began: Instant,
    next_scan: Option<Instant>,
    rested: Instant,
    retry: Duration,
    /// The filter in service was scanned since the feed began, and has had all its changes.
    in_step: bool,
}

pub(super) async fn keep_in_step(engine: Arc<Engine>, namespace: Arc<ActiveNamespace>) {
    let Some(backend) = namespace.policy.source.as_ref().map(|source| source.backend.clone())
    else {
        return;
    };
    let (sender, mut receiver) = mpsc::channel(MAX_QUEUED_CHANGES);
    let overflowed = Arc::new(AtomicBool::new(false));
    let feed =
        backend.follow(Arc::new(forward(sender.clone(), overflowed.clone(), namespace.clone())));
    if feed.is_some() {
        *namespace.feed.lock() = FeedState::Starting;
    } else if namespace.policy.filter_sync == FilterSync::Auto {
        tracing::info!(
            "namespace {:?}: only a `table` in a SQL source has a change feed, so no filter answers \"absent\" \
             here and changes show within `fresh_for`; see `filter_sync` for other ways",
            namespace.policy.name()
        );
    }
    let now = Instant::now();
    let mut consumer = FeedConsumer {
        // With a feed the first scan waits for it to begin or break, or it would be wasted.
        next_scan: Some(now + feed.as_ref().map_or(Duration::ZERO, |_| MIN_SCAN_REST)),
        feed: feed.map(Arc::from),
        engine,
        namespace,
        backend,
        scan: Fuse::terminated(),
        scan_ended: now,
        scan_began: now,
        rested: now,
        retry: FIRST_RETRY,
        in_step: false,
    };
    let mut messages = Vec::new();
    let mut poll = tokio::time::interval(POLL);
    loop {
        consumer.start_scan_if_due();
        tokio::select! {
            _ = receiver.recv_many(&mut messages, CHANGES_PER_STEP) => {
                if overflowed.load(SeqCst) {
                    // What was lost is unknown, so nothing that is queued can vouch for the filter.
                    overflowed.store(false, SeqCst);
                    messages.extend(std::iter::from_fn(|| receiver.try_recv().ok()).take(MAX_QUEUED_CHANGES));
                    messages.retain(|message| matches!(message, Message::Began | Message::Broken(_)));
                    messages.push(Message::Reset);
                }
                for message in messages.drain(..) {
                    consumer.apply(message).await;
                }
            }
            scanned = &mut consumer.scan => consumer.finish_scan(scanned),
            () = consumer.namespace.rebuild_wanted.notified() => consumer.next_scan = Some(Instant::now()),
            _ = poll.tick() => consumer.watch_for_drift(),
        }
    }
}

fn forward(
    sender: mpsc::Sender<Message>,
    overflowed: Arc<AtomicBool>,
    namespace: Arc<ActiveNamespace>,
) -> impl Fn(FeedEvent<'_>) + Send + Sync {
    move |event| {
        let message = match event {
            FeedEvent::Began => Message::Began,
            FeedEvent::Changed(change, id) => Message::Changed(change, namespace.key(id).into()),
            FeedEvent::Reset | FeedEvent::Purged(_) | FeedEvent::PurgedAll => Message::Reset,
            FeedEvent::Heartbeat(at) => Message::Heartbeat(at.into()),
            FeedEvent::Broken(reason) | FeedEvent::Missing(reason) => {
                Message::Broken(reason.into())
            }
        };
        // Changes leave room for the messages that say whether there is a feed at all.
        let crowded =
            matches!(message, Message::Changed(..)) && sender.capacity() < CHANGES_PER_STEP;
        if crowded || sender.try_send(message).is_err() {
            overflowed.store(true, SeqCst);
        }
    }
}

impl FeedConsumer {
    fn relies_on_feed(&self) -> bool {
        matches!(self.namespace.policy.filter_sync, FilterSync::Auto | FilterSync::Feed)
    }

    async fn apply(&mut self, message: Message) {
        let (engine, namespace) = (self.engine.clone(), self.namespace.clone());
        let name = || namespace.policy.name();
        let outcome = match message {
            Message::Changed(change, key) => self.apply_change(change, &key).await,
            Message::Heartbeat(at) => {
                if let FeedState::Live(applied) = &mut *namespace.feed.lock() {
                    *applied = at;
                }
                self.trust_feed();
                if at > self.scan_ended && self.in_step {
                    namespace.filter.set_counts_deletes(true);
                }
                Ok(())
            }
            Message::Began => {
                tracing::info!("namespace {:?}: the change feed is live", name());
                *namespace.feed.lock() = FeedState::Live(Instant::now());
                self.start_over();
                engine.begin_epoch(&namespace, Age::Stale).await
            }
            Message::Reset => {
                self.start_over();
                let outcome = engine.begin_epoch(&namespace, Age::Void).await;
                namespace.purge_wanted.notify_one();
                outcome
            }
            Message::Broken(reason) => {
                self.note_broken(reason);
                Ok(())
            }
        };
        if let Err(error) = outcome {
            tracing::error!("namespace {:?}: cannot apply a change: {error}", name());
            namespace.begin_epoch(Age::Void, self.engine.seconds());
            self.engine.forget_absences(&namespace);
        }
    }

    async fn apply_change(&mut self, change: Change, key: &[u8]) -> Result<(), Error> {
        let (namespace, hash) = (&self.namespace, self.engine.hash(key));
        match change {
            Change::Inserted => namespace.filter.add(hash),
            Change::Deleted => namespace.filter.remove(hash),
            Change::Updated => {}
        }
        let invalidated = self.engine.run_in_background(namespace.db, |tx| {
            tx.begin_one(Intent::Write, key, hash)?;
            tx.invalidate(namespace, key)
        });
        invalidated.await
    }

    fn note_broken(&mut self, reason: String) {
        let before =
            std::mem::replace(&mut *self.namespace.feed.lock(), FeedState::Broken(reason.clone()));
        if matches!(before, FeedState::Live(_)) {
            self.distrust();
            self.engine.forget_absences(&self.namespace);
        } else if before == FeedState::Starting {
            self.next_scan = self.next_scan.map(|_| Instant::now());
        }
        if before != FeedState::Broken(reason.clone()) && self.relies_on_feed() {
            let consequence = match self.namespace.policy.filter_sync {
                FilterSync::Feed => "nothing is loaded, as `filter_sync` insists on one",
                _ => "the filter only orders loads and changes show within `fresh_for`",
            };
            tracing::warn!(
                "namespace {:?} has no change feed, so {consequence}: {reason}",
                self.namespace.policy.name()
            );
        }
    }

    fn distrust(&mut self) {
        self.in_step = false;
        self.namespace.filter.set_counts_deletes(false);
        if self.relies_on_feed() {
            self.namespace.trust_filter_until(None);
        }
    }

    /// Changes were missed, so any scan so far is out of date.
    fn start_over(&mut self) {
        self.distrust();
        (self.scan, self.next_scan, self.retry) =
            (Fuse::terminated(), Some(Instant::now()), FIRST_RETRY);
    }

    fn trust_feed(&self) {
        if let FeedState::Live(applied) = *self.namespace.feed.lock()
            && self.in_step
        {
            self.namespace.trust_filter_until(Some(applied + HEARTBEAT_LIFE));
        }
    }

    fn start_scan_if_due(&mut self) {
        if !self.scan.is_terminated()
            || self.next_scan.take_if(|due| *due <= Instant::now()).is_none()
        {
            return;
        }
        let (engine, backend, policy) =
            (self.engine.clone(), self.backend.clone(), self.namespace.policy.clone());
        let wants_filter = backend.can_list() && policy.filter_sync != FilterSync::Off;
        self.scan_began = Instant::now();
        if wants_filter {
            self.namespace.filter.begin_scan();
        }
        let scan = async move {
            backend.check().await?;
            if !wants_filter {
                return Err(Error::new(ErrorKind::Refused, "no filter is wanted"));
            }
            // The filter and the hashes that it is built from must fit in half of the budget.
            let bytes_per_id = 8 + CountingFilter::bytes_for(1500, policy.false_positive) / 1000;
            let most = (engine.memory.budget() / 2).max(32 << 20) as usize / bytes_per_id;
            let (mut hashes, mut key) = (Vec::new(), policy.prefix.to_vec());
            let found = &mut |id: &[u8]| {
                key.truncate(policy.prefix.len());
                key.extend_from_slice(id);
                hashes.extend((hashes.len() <= most).then(|| engine.hash(&key)));
            };
            backend.list(None, found).await?;
            if hashes.len() > most {
                return Err(Error::new(
                    ErrorKind::Full,
                    format!("a filter of over {most} ids needs a larger `maxmemory`"),
                ));
            }
            let built = engine.off_thread(move |_| {
                let mut filter = CountingFilter::new(
                    hashes.len() as u64 * 3 / 2 + MIN_FILTER_IDS,
                    policy.false_positive,
                );
                hashes.into_iter().for_each(|hash| filter.add(hash));
                Ok(filter)
            });
            built.await
        };
        self.scan = scan.boxed().fuse();
    }

    fn finish_scan(&mut self, scanned: Result<CountingFilter, Error>) {
        let (now, namespace) = (Instant::now(), self.namespace.clone());
        self.rested = now + ((now - self.scan_began) * SCAN_REST_FACTOR).max(MIN_SCAN_REST);
        let later = |due: Instant| Some(self.next_scan.map_or(due, |asked| asked.min(due)));
        let filter = match scanned {
            Ok(filter) => filter,
            Err(error) if error.kind() == ErrorKind::Refused => {
                return namespace.filter.abandon_scan();
            }
            Err(error) => {
                if self.retry == FIRST_RETRY {
                    tracing::warn!("namespace {:?}: {error}", namespace.policy.name());
                }
                let wait =
                    if error.kind() == ErrorKind::Full { ADVISORY_RESCAN } else { self.retry };
                (self.next_scan, self.retry) = (later(now + wait), (self.retry * 2).min(MAX_RETRY));
                return namespace.filter.abandon_scan();
            }
        };
        let ids = filter.len();
        if !namespace.filter.finish_scan(filter) {
            self.next_scan = later(self.rested);
            return;
        }
        tracing::debug!("namespace {:?}: the filter holds {ids} ids", namespace.policy.name());
        self.retry = FIRST_RETRY;
        self.engine.update_budget();
        let is_live = matches!(*namespace.feed.lock(), FeedState::Live(_));
        match (namespace.policy.filter_sync, self.feed.clone()) {
            (FilterSync::Rescan, _) => {
                let null_for = namespace.policy.lifetimes.null_for;
                namespace.trust_filter_until(Some(self.scan_began + null_for));
                self.next_scan = later(self.scan_began + (null_for / 2).max(POLL));
            }
            (FilterSync::Announced, _) => namespace.trust_filter_until(Some(now + FOREVER)),
            (_, Some(feed)) if is_live && self.backend.reports_new_ids() => {
                self.in_step = true;
                self.trust_feed();
                self.scan_ended = now;
                feed.request_heartbeat();
            }
            _ => self.next_scan = later(self.rested.max(now + ADVISORY_RESCAN)),
        }
    }

    fn watch_for_drift(&mut self) {
        let now = Instant::now();
        self.namespace.client_limits.lock().retain(|_, limit| !limit.is_idle(now));
        let Some(filter) = self.namespace.filter.report().filter(|_| self.scan.is_terminated())
        else {
            return;
        };
        let drifted = filter.false_positives >= DRIFT_FALSE_POSITIVES
            && filter.false_positive_rate > self.namespace.policy.false_positive * DRIFT_FACTOR;
        if (drifted || filter.ids > filter.capacity) && self.retry == FIRST_RETRY {
            self.next_scan = Some(self.next_scan.map_or(self.rested, |due| due.min(self.rested)));
        }
    }
}

impl ActiveNamespace {
    /// Why nothing may be loaded, for a namespace that insists on a feed and has none.
    pub(in crate::engine) fn lacks_required_feed(&self) -> Option<String> {
        if self.policy.filter_sync != FilterSync::Feed {
            return None;
        }
        let FeedState::Broken(reason) = &*self.feed.lock() else { return None };
        Some(format!("`filter_sync` insists on a change feed: {reason}"))
    }
}
