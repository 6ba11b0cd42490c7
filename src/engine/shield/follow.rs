//! Keeps one namespace in step with its source: applies the change feed, and scans ids for the filter.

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

use super::{
    ActiveNamespace, Earlier, FilterState, epochs::save_epochs, policy::Filler, watch::FeedState,
};
use crate::{
    base::{Error, ErrorKind},
    bloom::CountingFilter,
    engine::{Engine, Mode},
    keyspace::{Db, Tag},
    namespace::FilterSync,
    source::{Backend, Change, Feed, FeedEvent},
};

/// How often it is put on record that the feed still watches, for the stale windows after a crash.
const RECORD_EVERY: Duration = Duration::from_secs(10);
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

enum Message {
    Began,
    Changed(Change, Bytes),
    Purged(Tag),
    PurgedAll,
    Reset,
    Heartbeat(std::time::Instant),
    /// `Broken` or `Missing`.
    Lost(FeedState),
}

struct FeedConsumer {
    engine: Arc<Engine>,
    namespace: Arc<ActiveNamespace>,
    backend: Arc<dyn Backend>,
    feed: Option<Arc<dyn Feed>>,
    filter: FilterState,
    scan: Fuse<BoxFuture<'static, Result<CountingFilter, Error>>>,
    scan_began: Instant,
    /// Of the slots whose ids the latest scan was for.
    scan_generation: u32,
    /// How many slots that ownership had.
    scan_slots: usize,
    next_scan: Option<Instant>,
    rested: Instant,
    retry: Duration,
    recorded: Instant,
    /// When the values that the application set under a feed that is now lost are to be voided.
    void_at: Option<Instant>,
}

pub(super) async fn keep_in_step(engine: Arc<Engine>, namespace: Arc<ActiveNamespace>) {
    let Some(backend) = namespace.policy.source.as_ref().map(|source| source.backend.clone())
    else {
        return;
    };
    // The sender outlives the loop below, so that the channel never closes under it.
    let (sender, mut receiver) = mpsc::channel(MAX_QUEUED_CHANGES);
    let overflowed = Arc::new(AtomicBool::new(false));
    let feed =
        backend.follow(Arc::new(forward(sender.clone(), overflowed.clone(), namespace.clone())));
    if feed.is_some() {
        namespace.set_feed_state(FeedState::Starting);
    } else if namespace.policy.filter_sync == FilterSync::Auto {
        tracing::info!(
            "namespace {:?}: only a SQL source has a change feed, so no filter answers \"absent\" \
             here and changes show within `fresh_for`; see `filter_sync` for other ways",
            namespace.policy.name()
        );
    }
    let now = Instant::now();
    let mut consumer = FeedConsumer {
        // With a feed the first scan waits for it to begin or break, or it would be wasted.
        next_scan: Some(now + feed.as_ref().map_or(Duration::ZERO, |_| MIN_SCAN_REST)),
        feed: feed.map(Arc::from),
        filter: FilterState::new(namespace.clone()),
        engine,
        namespace,
        backend,
        scan: Fuse::terminated(),
        scan_began: now,
        scan_generation: 0,
        scan_slots: 0,
        rested: now,
        retry: FIRST_RETRY,
        recorded: now,
        void_at: None,
    };
    consumer.filter.on_gap();
    let mut messages = Vec::new();
    let mut poll = tokio::time::interval(POLL);
    poll.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        consumer.start_scan_if_due();
        tokio::select! {
            () = consumer.namespace.reset_wanted.notified() => consumer.apply(Message::Reset).await,
            scanned = &mut consumer.scan => consumer.finish_scan(scanned),
            () = consumer.namespace.rebuild_wanted.notified() => consumer.next_scan = Some(Instant::now()),
            _ = poll.tick() => {
                consumer.watch_for_drift();
                consumer.void_if_due();
            }
            _ = receiver.recv_many(&mut messages, CHANGES_PER_STEP) => {
                if overflowed.load(SeqCst) {
                    // What was lost is unknown, so nothing that is queued can vouch for the filter.
                    overflowed.store(false, SeqCst);
                    messages.extend(std::iter::from_fn(|| receiver.try_recv().ok()).take(MAX_QUEUED_CHANGES));
                    messages.retain(|message| matches!(message, Message::Began | Message::Lost(_)));
                    messages.push(Message::Reset);
                }
                // `SW.VERIFY` takes the next heartbeat to mean that its reset is done.
                if consumer.namespace.reset_wanted.notified().now_or_never().is_some() {
                    consumer.apply(Message::Reset).await;
                }
                for message in messages.drain(..) {
                    consumer.apply(message).await;
                }
            }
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
            FeedEvent::Purged(tag) => Message::Purged(namespace.scoped(tag)),
            FeedEvent::PurgedAll => Message::PurgedAll,
            FeedEvent::Reset => Message::Reset,
            FeedEvent::Heartbeat(at) => Message::Heartbeat(at),
            FeedEvent::Broken(reason) => Message::Lost(FeedState::Broken(reason.into())),
            FeedEvent::Missing(reason) => Message::Lost(FeedState::Missing(reason.into())),
        };
        // The others leave room for the messages that say whether there is a feed at all.
        let crowded = !matches!(message, Message::Began | Message::Lost(_))
            && sender.capacity() < CHANGES_PER_STEP;
        if crowded || sender.try_send(message).is_err() {
            overflowed.store(true, SeqCst);
        }
    }
}

impl FeedConsumer {
    async fn apply(&mut self, message: Message) {
        let (engine, namespace) = (self.engine.clone(), self.namespace.clone());
        match message {
            Message::Changed(change, key) => {
                let hash = engine.hash(&key);
                let is_counted = match change {
                    Change::Deleted => namespace.filters(&engine, &key),
                    Change::Inserted | Change::Updated => engine.owns(&key),
                };
                if is_counted {
                    self.filter.on_change(change, hash);
                }
                let invalidated = engine.run_in_background(namespace.db, |tx| {
                    tx.shield().invalidate(&namespace, &key, hash)
                });
                if let Err(error) = invalidated.await {
                    tracing::error!(
                        "namespace {:?}: cannot apply a change: {error}",
                        namespace.policy.name()
                    );
                    engine.forget_earlier(&namespace, Earlier::Void);
                }
            }
            Message::Purged(tag) => self.purge(Some(tag)),
            Message::PurgedAll => {
                namespace.void_earlier_keys();
                if namespace.purge_all(engine.shield.tags.tick(engine.now())) {
                    // Until now there was no need to note which keys clients track.
                    engine.observer.get().inspect(|observer| observer.replaced(&[namespace.db]));
                }
                self.purge(namespace.tracked_tag());
            }
            Message::Heartbeat(at) => self.note_heartbeat(at).await,
            Message::Began => {
                self.void_at = None;
                self.start_over(Earlier::Unwatched).await;
                namespace.set_feed_state(FeedState::Live(Instant::now()));
                namespace.barrier.set_feed(self.feed.as_ref());
                tracing::info!("namespace {:?}: the change feed is live", namespace.policy.name());
            }
            Message::Reset => {
                self.start_over(Earlier::Void).await;
                namespace
                    .barrier
                    .set_feed(self.feed.as_ref().filter(|_| namespace.has_live_feed()));
                engine.shield.sweep_wanted.notify_one();
            }
            Message::Lost(state) => self.note_lost(state),
        }
    }

    fn purge(&self, tag: Option<Tag>) {
        self.engine.stamp_tags(tag.as_slice(), None);
        self.namespace.reload_pins();
        // A Redis that follows this server learns of a purge only by deletes.
        if self.engine.role.mode().contains(Mode::FEEDING) {
            self.engine.shield.sweep_wanted.notify_one();
        }
    }

    async fn note_heartbeat(&mut self, at: std::time::Instant) {
        let (engine, namespace) = (&self.engine, &self.namespace);
        {
            let watch = &mut *namespace.watch.lock();
            let FeedState::Live(applied) = &mut watch.state else { return };
            *applied = at.into();
            watch.latest.until = engine.now().saturating_sub(at.elapsed().as_millis() as u64);
        }
        if !engine.role.is_following() {
            // The deletes that a former primary owed will never come.
            namespace.doubt_adopted_copies(engine, false);
        }
        self.filter.on_heartbeat(at.into());
        namespace.barrier.advance(at);
        if engine.is_durable() && self.recorded.elapsed() > RECORD_EVERY {
            self.recorded = Instant::now();
            let _only_shortens_stale_windows =
                engine.run_in_background(Db::SYSTEM, |tx| save_epochs(tx, namespace)).await;
        }
    }

    fn note_lost(&mut self, state: FeedState) {
        let namespace = self.namespace.clone();
        let before = namespace.set_feed_state(state.clone());
        namespace.barrier.set_feed(None);
        if matches!(before, FeedState::Live(_)) {
            self.filter.on_gap();
            self.engine.forget_absences(&namespace);
        } else if before == FeedState::Starting {
            self.next_scan = self.next_scan.map(|_| Instant::now());
        }
        if namespace.filler == Filler::Application {
            // A database that is down needs the values most, so a broken feed is given some time.
            let is_missing = matches!(state, FeedState::Missing(_));
            let grace =
                if is_missing { Duration::ZERO } else { namespace.policy.lifetimes.fresh_for };
            if matches!(before, FeedState::Live(_)) || (is_missing && self.void_at.is_some()) {
                self.void_at = Some(Instant::now() + grace.min(FOREVER));
            }
        }
        if let Some(reason) =
            state.problem().filter(|_| before != state && self.filter.relies_on_feed())
        {
            let consequence = match namespace.policy.filter_sync {
                FilterSync::Feed => "nothing is loaded, as `filter_sync` insists on one",
                _ => "the filter only orders loads and changes show within `fresh_for`",
            };
            tracing::warn!(
                "namespace {:?} has no change feed, so {consequence}: {reason}",
                namespace.policy.name()
            );
        }
    }

    /// Such values have no deadline, and nothing deletes them any more.
    fn void_if_due(&mut self) {
        if self.void_at.take_if(|due| *due <= Instant::now()).is_some() {
            self.engine.forget_earlier(&self.namespace, Earlier::Unwatched);
        }
    }

    /// Changes were missed, so any scan so far is out of date, and so may any copy be.
    async fn start_over(&mut self, earlier: Earlier) {
        let (engine, namespace) = (&self.engine, &self.namespace);
        self.filter.on_gap();
        (self.scan, self.next_scan, self.retry) =
            (Fuse::terminated(), Some(Instant::now()), FIRST_RETRY);
        namespace.note_gap(engine.forget_earlier(namespace, earlier), engine.now());
        if let Err(error) = engine.record_epoch(namespace, earlier).await {
            tracing::debug!(
                "namespace {:?}: cannot save its epoch: {error}",
                namespace.policy.name()
            );
        }
    }

    fn start_scan_if_due(&mut self) {
        if !self.scan.is_terminated()
            || self.engine.awaits_slots()
            || self.next_scan.take_if(|due| *due <= Instant::now()).is_none()
        {
            return;
        }
        let (engine, backend, policy) =
            (self.engine.clone(), self.backend.clone(), self.namespace.policy.clone());
        let wants_filter = backend.can_list()
            && policy.filter_sync != FilterSync::Off
            && self.namespace.load_queue.is_some();
        self.scan_began = Instant::now();
        let ownership = engine.ownership();
        self.scan_generation = ownership.as_ref().map_or(0, |it| it.generation);
        self.scan_slots = ownership.as_ref().map_or(0, |it| it.slots.len());
        if wants_filter {
            self.filter.begin_scan();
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
                let is_ours = ownership.as_ref().is_none_or(|it| it.slots.has_key(&key));
                hashes.extend((is_ours && hashes.len() <= most).then(|| engine.hash(&key)));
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
        let is_followed = namespace.has_live_feed() && self.backend.reports_new_ids();
        if !self.filter.finish_scan(filter, is_followed, now) {
            self.next_scan = later(self.rested);
            return;
        }
        namespace.filter_generation.store(self.scan_generation, SeqCst);
        tracing::debug!("namespace {:?}: the filter holds {ids} ids", namespace.policy.name());
        self.retry = FIRST_RETRY;
        self.engine.update_budget();
        match (namespace.policy.filter_sync, self.feed.clone()) {
            (FilterSync::Rescan, _) => {
                let null_for = namespace.policy.lifetimes.null_for;
                namespace.trust_filter_until(Some(self.scan_began + null_for));
                self.next_scan = later(self.scan_began + (null_for / 2).max(POLL));
            }
            (FilterSync::Announced, _) => namespace.trust_filter_until(Some(now + FOREVER)),
            (_, Some(feed)) if is_followed => feed.request_heartbeat(),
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
        // The ids of lost slots only take room, so a few are not worth a scan of the source.
        let has_other_slots = self.engine.ownership().is_some_and(|it| {
            it.generation > self.scan_generation || self.scan_slots >= (2 * it.slots.len()).max(1)
        });
        if (drifted || has_other_slots || filter.ids > filter.capacity) && self.retry == FIRST_RETRY
        {
            self.next_scan = Some(self.next_scan.map_or(self.rested, |due| due.min(self.rested)));
        }
    }
}
