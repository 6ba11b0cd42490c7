//! A namespace at run time, and the life of its copies.
//!
//! A copy's `definition` word holds its namespace's fingerprint and the *epoch* in which its load
//! began. A new epoch makes every earlier copy unwatched or void at once, wherever it is stored.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU32, AtomicU64, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::{
    Age, Timings,
    audit::Samples,
    barrier::Barrier,
    cache_aside::CacheAside,
    load_queue::LoadQueue,
    policy::Filler,
    watch::{FeedState, Span, Watch},
};
use crate::{
    base::{
        Error, ErrorKind, Millis, RateLimit,
        codec::{Reader, Write},
    },
    bloom::LiveFilter,
    engine::{Engine, storage::cold_reads::jittered},
    keyspace::{Db, Freshness, Meta, Null, NullGroup, Provenance, Quota, Stamp, Tag},
    namespace::{Lifetimes, Namespace},
};

/// The definition of a copy that was filled under a lease, outside any namespace.
pub(in crate::engine) const LEASED_DEFINITION: u64 = 1;
/// A hot copy is reloaded in this last part of its fresh life.
const REFRESH_AHEAD_DIVISOR: u64 = 10;

/// What a new epoch makes of the copies from earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Earlier {
    Unwatched,
    Void,
}

/// What is kept in the hidden database for a namespace.
#[derive(Clone, Copy, Default)]
pub(in crate::engine) struct Epochs {
    current: u32,
    void_before: u32,
    watched: Span,
}

impl Epochs {
    pub(super) fn key(policy: &Namespace) -> Vec<u8> {
        [format!("shield:eras:{}:", policy.db).as_bytes(), &policy.prefix].concat()
    }

    pub(super) fn encode(self) -> Vec<u8> {
        let both = u64::from(self.current) << 32 | u64::from(self.void_before);
        let mut out = Vec::new();
        [both, self.watched.from_epoch.into(), self.watched.until]
            .into_iter()
            .for_each(|it| out.word(it));
        out
    }

    /// Format 3 has only the first word.
    pub(super) fn decode(stored: Option<&[u8]>) -> Self {
        let mut input = Reader::new(stored.unwrap_or_default());
        let [both, from_epoch, until] = [(); 3].map(|()| input.word().unwrap_or(0));
        let watched = Span { from_epoch: from_epoch as u32, until };
        Self { current: (both >> 32) as u32, void_before: both as u32, watched }
    }
}

pub(in crate::engine) struct ActiveNamespace {
    pub(in crate::engine) policy: Arc<Namespace>,
    pub(in crate::engine) db: Db,
    pub(in crate::engine) load_queue: Option<Arc<LoadQueue>>,
    pub(super) filler: Filler,
    /// Never 0, so that no copy's definition is that of an owned key or a plain lease.
    pub(super) fingerprint: u32,
    epoch: AtomicU32,
    void_before: AtomicU32,
    watched_from: AtomicU32,
    /// Copies and null entries whose load began before this stamp are void.
    purged_at: AtomicU64,
    /// The same for the keys that were there before `fill = "application"` was.
    has_voided_earlier_keys: AtomicBool,
    ahead_millis: u64,
    pub(in crate::engine) null_group: NullGroup,
    pub(in crate::engine) quota: Arc<Quota>,
    pub(in crate::engine) filter: LiveFilter,
    /// In a cluster it has the ids of the slots that have been ours since this generation.
    pub(super) filter_generation: AtomicU32,
    /// Milliseconds after `started` until which the filter may answer "absent".
    trusted_until: AtomicU64,
    started: Instant,
    pub(super) watch: Mutex<Watch>,
    pub(super) expects_feed: AtomicBool,
    pub(super) has_exact_nils: AtomicBool,
    pub(super) barrier: Barrier,
    pub(super) adoption: Mutex<super::replica::Adoption>,
    pub(super) samples: Samples,
    pub(super) cache_aside: CacheAside,
    pub(in crate::engine) timings: Mutex<Timings>,
    pub(super) rebuild_wanted: Notify,
    pub(super) reset_wanted: Notify,
    pub(super) pins_wanted: Notify,
    /// Its keys are over `max_memory`, and none of them may be dropped.
    pub(super) is_full: AtomicBool,
    /// For `client_miss_rate`, by requester.
    pub(super) client_limits: Mutex<HashMap<u64, RateLimit>>,
    pub(super) stop: CancellationToken,
}

fn millis(duration: Duration) -> Millis {
    duration.as_millis() as Millis
}

impl ActiveNamespace {
    pub(in crate::engine) fn new(
        policy: Arc<Namespace>,
        db: Db,
        load_queue: Option<Arc<LoadQueue>>,
        epochs: Epochs,
        stop: CancellationToken,
    ) -> Self {
        static NULL_GROUPS: AtomicUsize = AtomicUsize::new(1);
        let definition = policy.source.as_ref().map_or("", |source| &source.definition);
        let fill: &[u8] = if policy.is_filled_by_application { b"application" } else { b"" };
        let has_feed = policy.source.as_ref().is_some_and(|source| source.backend.has_feed());
        let state = if has_feed { FeedState::Starting } else { FeedState::None };
        Self {
            db,
            filler: match (&policy.source, &load_queue) {
                (None, _) => Filler::Clients,
                (_, None) => Filler::Application,
                _ => Filler::Source { is_strong: policy.is_strong() },
            },
            load_queue,
            fingerprint: (xxh3_64(&[&Epochs::key(&policy), definition.as_bytes(), fill].concat())
                as u32)
                .max(1),
            epoch: epochs.current.into(),
            void_before: epochs.void_before.into(),
            watched_from: 0.into(),
            purged_at: 0.into(),
            has_voided_earlier_keys: (epochs.watched.until > 0).into(),
            ahead_millis: millis(policy.lifetimes.fresh_for) / REFRESH_AHEAD_DIVISOR,
            null_group: NullGroup(NULL_GROUPS.fetch_add(1, Relaxed)),
            quota: Arc::new(Quota::new(policy.prefix.clone())),
            filter: LiveFilter::default(),
            filter_generation: 0.into(),
            trusted_until: 0.into(),
            started: Instant::now(),
            watch: Mutex::new(Watch {
                state,
                was_live: false,
                latest: epochs.watched,
                previous: Span::default(),
                synced_epoch: 0,
            }),
            expects_feed: has_feed.into(),
            has_exact_nils: has_feed.into(),
            barrier: Barrier::new(),
            adoption: Mutex::default(),
            samples: Samples::default(),
            cache_aside: CacheAside::default(),
            timings: Mutex::default(),
            rebuild_wanted: Notify::new(),
            reset_wanted: Notify::new(),
            pins_wanted: Notify::new(),
            is_full: false.into(),
            client_limits: Mutex::default(),
            stop,
            policy,
        }
    }

    #[inline(always)]
    pub(in crate::engine) fn covers(&self, db: Db, key: &[u8]) -> bool {
        self.db == db && key.starts_with(&self.policy.prefix)
    }

    #[inline]
    pub(in crate::engine) fn id<'k>(&self, key: &'k [u8]) -> &'k [u8] {
        &key[self.policy.prefix.len()..]
    }

    pub(super) fn key(&self, id: &[u8]) -> Vec<u8> {
        [&self.policy.prefix, id].concat()
    }

    #[inline]
    pub(in crate::engine) fn pins(&self, key: &[u8]) -> bool {
        !self.policy.pins.is_empty() && self.policy.pins.contains(self.id(key))
    }

    /// Has the pins that are missing or stale loaded now, and not at their next round.
    pub(in crate::engine) fn reload_pins(&self) {
        self.pins_wanted.notify_one();
    }

    /// Call when the copy or the null entry of `key` is voided.
    pub(in crate::engine) fn reload_if_pinned(&self, key: &[u8]) {
        if self.pins(key) {
            self.reload_pins();
        }
    }

    /// What a load that begins now puts in its copy.
    pub(in crate::engine) fn definition(&self) -> u64 {
        u64::from(self.fingerprint) << 32 | u64::from(self.epoch.load(SeqCst))
    }

    /// What a copy that no feed here has watched is given.
    pub(super) fn unwatched_definition(&self) -> u64 {
        u64::from(self.fingerprint) << 32
            | u64::from(self.watched_from.load(SeqCst).saturating_sub(1))
    }

    pub(super) fn epochs(&self) -> Epochs {
        let watched = self.watch.lock().latest;
        Epochs {
            current: self.epoch.load(SeqCst),
            void_before: self.void_before.load(SeqCst),
            watched,
        }
    }

    pub(super) fn has_name_of(&self, other: &Self) -> bool {
        (self.db, &self.policy.prefix) == (other.db, &other.policy.prefix)
    }

    /// Takes over what the namespace that it replaces has learnt meanwhile.
    pub(super) fn succeed(&self, replaced: &Self) {
        self.epoch.fetch_max(replaced.epoch.load(SeqCst), SeqCst);
        self.void_before.fetch_max(replaced.void_before.load(SeqCst), SeqCst);
        self.purged_at.fetch_max(replaced.purged_at.load(SeqCst), SeqCst);
        let latest = replaced.watch.lock().latest;
        self.watch.lock().latest = latest;
        let synced_epoch = replaced.watch.lock().synced_epoch;
        self.watch.lock().synced_epoch = synced_epoch;
    }

    /// Epochs follow the clock where they can, so that a replica's compare with its primary's.
    pub(super) fn begin_epoch(&self, earlier: Earlier, seconds: u32) -> u32 {
        self.epoch.fetch_max(seconds, SeqCst);
        let epoch = self.epoch.fetch_add(1, SeqCst) + 1;
        self.watched_from.fetch_max(epoch, SeqCst);
        // What the application filled cannot be loaded again.
        if earlier == Earlier::Void || self.filler == Filler::Application {
            self.void_before.fetch_max(epoch, SeqCst);
        }
        epoch
    }

    #[inline]
    pub(super) fn purged_at(&self) -> Stamp {
        Stamp(self.purged_at.load(SeqCst))
    }

    /// Voids all that was read from the source before `stamp`. Says whether that is the first time.
    pub(super) fn purge_all(&self, stamp: Stamp) -> bool {
        self.purged_at.fetch_max(stamp.0, SeqCst) == 0
    }

    pub(super) fn void_earlier_keys(&self) {
        self.has_voided_earlier_keys.store(true, SeqCst);
    }

    pub(super) fn has_voided_earlier_keys(&self) -> bool {
        self.has_voided_earlier_keys.load(SeqCst)
    }

    /// The tag under which tracked keys hear of [`purge_all`](Self::purge_all), once there has been one.
    pub(super) fn tracked_tag(&self) -> Option<Tag> {
        (self.purged_at().0 > 0).then(|| Tag::from(u64::from(self.fingerprint) << 32))
    }

    /// A tag of its source, as one that no other namespace has.
    pub(super) fn scoped(&self, tag: u64) -> Tag {
        Tag::from(xxh3_64_with_seed(&tag.to_le_bytes(), self.fingerprint.into()))
    }

    /// Notes that the row of the key with this hash has changed.
    pub(super) fn note_change(&self, engine: &Engine, hash: u64) {
        if self.filler == Filler::Application || engine.has_arrival() {
            self.cache_aside.note_change(hash, engine.shield.tags.tick(engine.now()));
        }
    }

    /// How long a caller waits for its source.
    pub(super) fn timeout(&self) -> Duration {
        self.policy.source.as_ref().map_or(Duration::ZERO, |source| source.server.bounds.timeout)
    }

    /// The age of a valid copy.
    #[inline]
    pub(super) fn age(&self, meta: &Meta, now: Millis) -> Age {
        let Some(copy) = &meta.freshness else { return Age::Fresh };
        // A later epoch than ours is a primary's.
        let watched = self.watched_from.load(Relaxed)..=self.epoch.load(Relaxed);
        if !watched.contains(&(copy.definition as u32)) && self.expects_feed() {
            Age::Unwatched
        } else if now > copy.until {
            // A copy may have a stale window of its own, which only its deadline shows.
            let if_error = millis(self.policy.lifetimes.stale_if_error);
            let is_last =
                meta.deadline.is_some_and(|deadline| now + if_error > deadline) && if_error > 0;
            if is_last { Age::LastResort } else { Age::Stale }
        } else if copy.until - now < self.ahead_millis {
            Age::Ageing
        } else {
            Age::Fresh
        }
    }

    pub(super) fn trust_filter_until(&self, until: Option<Instant>) {
        let until = until.map_or(0, |until| millis(until.saturating_duration_since(self.started)));
        self.trusted_until.store(until, SeqCst);
    }

    pub(in crate::engine) fn trusts_filter(&self) -> bool {
        millis(self.started.elapsed()) < self.trusted_until.load(SeqCst)
    }

    /// Whether the filter counts the key's id, if that exists. Ask before the filter itself.
    pub(super) fn filters(&self, engine: &Engine, key: &[u8]) -> bool {
        engine.has_owned_since(key, self.filter_generation.load(SeqCst))
    }

    /// Whether `requester` may cause one more load. 0 is the cache itself, or a library's caller.
    pub(in crate::engine) fn allows_miss_by(&self, requester: u64) -> bool {
        self.policy.client_miss_rate.filter(|_| requester != 0).is_none_or(|rate| {
            let (now, mut limits) = (Instant::now(), self.client_limits.lock());
            let limit = limits.entry(requester).or_insert_with(|| RateLimit::new(rate, rate, now));
            limit.check(now).is_ok()
        })
    }

    pub(in crate::engine) fn unavailable(&self, reason: impl Into<crate::base::BoxError>) -> Error {
        Error::caused(ErrorKind::Unavailable, self.policy.name(), reason)
    }
}

/// Whether a copy was made under the definition now in force for its key.
#[inline]
pub(super) fn is_of_definition(
    namespace: Option<&ActiveNamespace>,
    key: &[u8],
    meta: &Meta,
) -> bool {
    let definition = meta.freshness.as_ref().map_or(0, |freshness| freshness.definition);
    namespace.map_or(definition == LEASED_DEFINITION, |namespace| {
        (definition >> 32) as u32 == namespace.fingerprint
            && definition as u32 >= namespace.void_before.load(Relaxed)
            && (meta.deadline.is_some()
                || namespace.filler == Filler::Application
                || namespace.pins(key))
    })
}

/// The meta of a copy made at `now`.
pub(in crate::engine) fn copy_meta(
    lifetimes: &Lifetimes,
    (definition, provenance): (u64, Provenance),
    pinned: bool,
    now: Millis,
) -> Meta {
    let until = now + jittered(millis(lifetimes.fresh_for), lifetimes.jitter);
    let deadline = until + millis(lifetimes.stale_for) + millis(lifetimes.stale_if_error);
    Meta {
        deadline: (!pinned).then_some(deadline),
        freshness: Some(Freshness { until, definition, provenance }),
    }
}

/// A null entry made at `now`.
pub(in crate::engine) fn null_entry(lifetimes: &Lifetimes, declared: bool, now: Millis) -> Null {
    Null {
        until: (now + jittered(millis(lifetimes.null_for), lifetimes.jitter)).saturating_sub(1),
        declared,
        provenance: Provenance::default(),
    }
}
