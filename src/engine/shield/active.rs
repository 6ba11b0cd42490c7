//! A namespace at run time, and the life of its copies.
//!
//! A copy's `definition` word holds its namespace's fingerprint and the *epoch* in which its load
//! began. A new epoch makes every earlier copy stale or void at once, wherever it is stored.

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
use xxhash_rust::xxh3::xxh3_64;

use super::{Timings, follow::FeedState, load_queue::LoadQueue};
use crate::{
    base::{Error, ErrorKind, Millis, RateLimit},
    bloom::LiveFilter,
    engine::storage::cold_reads::jittered,
    keyspace::{Db, Freshness, Meta, Null, NullGroup, Quota},
    namespace::{Lifetimes, Namespace},
};

/// The definition of a copy that was filled under a lease, outside any namespace.
pub(in crate::engine) const LEASED_DEFINITION: u64 = 1;
/// A hot copy is reloaded in this last part of its fresh life.
const REFRESH_AHEAD_DIVISOR: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::engine) enum Age {
    Fresh,
    /// Fresh, but worth reloading now if it is hot.
    Ageing,
    /// Served at once, and reloaded in the background.
    Stale,
    /// Served only if loading it again fails.
    LastResort,
    Void,
}

/// What is kept in the hidden database for a namespace.
#[derive(Clone, Copy, Default)]
pub(in crate::engine) struct Epochs {
    current: u32,
    void_before: u32,
}

impl Epochs {
    pub(super) fn key(policy: &Namespace) -> Vec<u8> {
        [format!("shield:eras:{}:", policy.db).as_bytes(), &policy.prefix].concat()
    }

    pub(super) fn encode(self) -> [u8; 8] {
        (u64::from(self.current) << 32 | u64::from(self.void_before)).to_le_bytes()
    }

    pub(super) fn decode(stored: Option<&[u8]>) -> Self {
        let both = stored.and_then(|bytes| bytes.try_into().ok()).map_or(0, u64::from_le_bytes);
        Self { current: (both >> 32) as u32, void_before: both as u32 }
    }
}

pub(in crate::engine) struct ActiveNamespace {
    pub(in crate::engine) policy: Arc<Namespace>,
    pub(in crate::engine) db: Db,
    pub(in crate::engine) load_queue: Option<Arc<LoadQueue>>,
    /// Never 0, so that no copy's definition is that of an owned key or a plain lease.
    pub(super) fingerprint: u32,
    epoch: AtomicU32,
    void_before: AtomicU32,
    stale_before: AtomicU32,
    ahead_millis: u64,
    pub(in crate::engine) null_group: NullGroup,
    pub(in crate::engine) quota: Arc<Quota>,
    pub(in crate::engine) filter: LiveFilter,
    /// Milliseconds after `started` until which the filter may answer "absent".
    trusted_until: AtomicU64,
    started: Instant,
    pub(super) feed: Mutex<FeedState>,
    pub(in crate::engine) timings: Mutex<Timings>,
    pub(super) rebuild_wanted: Notify,
    pub(super) purge_wanted: Notify,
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
    pub(super) fn new(
        policy: Arc<Namespace>,
        db: Db,
        load_queue: Option<Arc<LoadQueue>>,
        epochs: Epochs,
        stop: CancellationToken,
    ) -> Self {
        static NULL_GROUPS: AtomicUsize = AtomicUsize::new(1);
        let definition = policy.source.as_ref().map_or("", |source| &source.definition);
        Self {
            db,
            load_queue,
            fingerprint: (xxh3_64(&[&Epochs::key(&policy), definition.as_bytes()].concat()) as u32)
                .max(1),
            epoch: epochs.current.into(),
            void_before: epochs.void_before.into(),
            stale_before: 0.into(),
            ahead_millis: millis(policy.lifetimes.fresh_for) / REFRESH_AHEAD_DIVISOR,
            null_group: NullGroup(NULL_GROUPS.fetch_add(1, Relaxed)),
            quota: Arc::new(Quota::new(policy.prefix.clone())),
            filter: LiveFilter::default(),
            trusted_until: 0.into(),
            started: Instant::now(),
            feed: Mutex::new(FeedState::None),
            timings: Mutex::default(),
            rebuild_wanted: Notify::new(),
            purge_wanted: Notify::new(),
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

    pub(super) fn epochs(&self) -> Epochs {
        Epochs { current: self.epoch.load(SeqCst), void_before: self.void_before.load(SeqCst) }
    }

    /// Takes over the epochs that the namespace it replaces has begun meanwhile.
    pub(in crate::engine) fn succeed(&self, replaced: &Self) {
        self.epoch.fetch_max(replaced.epoch.load(SeqCst), SeqCst);
        self.void_before.fetch_max(replaced.void_before.load(SeqCst), SeqCst);
    }

    /// Epochs follow the clock where they can, so that a replica's compare with its primary's.
    pub(super) fn begin_epoch(&self, earlier_ones: Age, seconds: u32) {
        self.epoch.fetch_max(seconds, SeqCst);
        let epoch = self.epoch.fetch_add(1, SeqCst) + 1;
        let bound = if earlier_ones == Age::Void { &self.void_before } else { &self.stale_before };
        bound.fetch_max(epoch, SeqCst);
    }

    /// The age of a valid copy.
    #[inline]
    pub(in crate::engine) fn age(&self, copy: Freshness, now: Millis) -> Age {
        if now > copy.until {
            let stale = now - copy.until <= millis(self.policy.lifetimes.stale_for);
            if stale { Age::Stale } else { Age::LastResort }
        } else if (copy.definition as u32) < self.stale_before.load(Relaxed) {
            Age::Stale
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
pub(in crate::engine) fn is_valid_copy(
    namespace: Option<&ActiveNamespace>,
    key: &[u8],
    meta: Meta,
) -> bool {
    let definition = meta.freshness.map_or(0, |freshness| freshness.definition);
    namespace.map_or(definition == LEASED_DEFINITION, |namespace| {
        (definition >> 32) as u32 == namespace.fingerprint
            && definition as u32 >= namespace.void_before.load(Relaxed)
            && (meta.deadline.is_some() || namespace.pins(key))
    })
}

/// The meta of a copy made at `now`.
pub(in crate::engine) fn copy_meta(
    lifetimes: &Lifetimes,
    definition: u64,
    pinned: bool,
    now: Millis,
) -> Meta {
    let until = now + jittered(millis(lifetimes.fresh_for), lifetimes.jitter);
    let deadline = until + millis(lifetimes.stale_for) + millis(lifetimes.stale_if_error);
    Meta {
        deadline: (!pinned).then_some(deadline),
        freshness: Some(Freshness { until, definition }),
    }
}

/// A null entry made at `now`.
pub(in crate::engine) fn null_entry(lifetimes: &Lifetimes, declared: bool, now: Millis) -> Null {
    Null {
        until: (now + jittered(millis(lifetimes.null_for), lifetimes.jitter)).saturating_sub(1),
        declared,
    }
}
