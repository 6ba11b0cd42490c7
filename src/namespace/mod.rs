//! What users say about a key prefix: in code through [`Namespace`], or in the namespaces file.

mod custom;
#[cfg_attr(not(feature = "namespaces-file"), path = "no_file.rs")]
mod file;
mod ids;
#[cfg(feature = "server")]
pub(crate) mod trial;

use std::{fmt, ops::RangeInclusive, sync::Arc, time::Duration};

use bytes::Bytes;
use serde::Deserialize;

pub use custom::Source;
pub(crate) use file::NamespacesFile;
pub(crate) use ids::IdRules;

use crate::{
    base::Error,
    source::{Backend, Retention, Row, Shape},
};

pub(crate) const DEFAULT_LIFETIMES: Lifetimes = Lifetimes {
    fresh_for: Duration::from_secs(60),
    stale_for: Duration::from_secs(60),
    stale_if_error: Duration::ZERO,
    null_for: Duration::from_secs(30),
    jitter: 0.2,
};
/// Deadlines are sums of lifetimes, and must not overflow.
pub(crate) const MAX_LIFETIME: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A key prefix with a policy. The rest of a key is its *id*; the longest prefix wins.
///
/// ```
/// # use std::time::Duration;
/// let users = seawall::Namespace::new("user:")
///     .fresh_for(Duration::from_secs(10))
///     .id_range(1..=1_000_000);
/// ```
#[derive(Clone)]
#[must_use]
pub struct Namespace {
    pub(crate) prefix: Bytes,
    pub(crate) db: u16,
    pub(crate) source: Option<Binding>,
    pub(crate) lifetimes: Lifetimes,
    /// `fresh_for` was given, so owned keys are re-read from the store.
    pub(crate) rereads: bool,
    /// `stale_for` and `jitter` were given, so a default TTL or a time to idle leaves them alone.
    states_stale_for: bool,
    states_jitter: bool,
    pub(crate) default_ttl: Option<Duration>,
    pub(crate) time_to_idle: Option<Duration>,
    pub(crate) ttl_jitter: f64,
    pub(crate) false_positive: f64,
    pub(crate) filter_sync: FilterSync,
    pub(crate) consistency: Consistency,
    /// Answers are checked against the source, where there is a feed.
    pub(crate) audits: bool,
    /// Its source only deletes keys, which the application sets.
    pub(crate) is_filled_by_application: bool,
    pub(crate) ids: IdRules,
    pub(crate) client_miss_rate: Option<u32>,
    pub(crate) pins: hashbrown::HashSet<Bytes>,
    pub(crate) warm_ids: Vec<Bytes>,
    pub(crate) warm_query: Option<String>,
    pub(crate) max_memory: Option<u64>,
    pub(crate) max_null_memory: Amount,
    pub(crate) fallback: Option<Row>,
    /// The first setting that was wrong, which `open` reports.
    mistake: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Lifetimes {
    pub(crate) fresh_for: Duration,
    pub(crate) stale_for: Duration,
    pub(crate) stale_if_error: Duration,
    pub(crate) null_for: Duration,
    pub(crate) jitter: f64,
}

/// Bytes, or a share of the memory budget.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Amount {
    Bytes(u64),
    Share(f64),
}

impl Amount {
    pub(crate) const DEFAULT_FOR_NULLS: Self = Self::Share(0.05);

    pub(crate) fn of(self, budget: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Share(share) => (budget as f64 * share) as u64,
        }
    }
}

/// A namespace's tie to an outside source.
#[derive(Clone)]
pub(crate) struct Binding {
    /// Namespaces that hold the same one share its bounds and its breaker.
    pub(crate) server: Arc<SourceServer>,
    pub(crate) backend: Arc<dyn Backend>,
    /// What is loaded, from where, in words that stay the same from one run to the next.
    pub(crate) definition: String,
    pub(crate) shape: Shape,
}

pub(crate) struct SourceServer {
    pub(crate) name: String,
    pub(crate) bounds: SourceBounds,
}

/// When the filter of a namespace's ids may answer "absent" by itself.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum FilterSync {
    /// While a change feed is live. Without one it only decides which loads go first.
    #[default]
    Auto,
    /// The same, but while the feed is broken nothing is loaded.
    Feed,
    /// For `null_for` after each scan of the ids, so a new row can be denied for that long.
    Rescan,
    /// Always, because the application sets or deletes the key of every id that it creates.
    Announced,
    /// Never: no filter is built.
    Off,
}

/// How old a value from a namespace's source may be.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Consistency {
    /// As old as the change feed's lag, or without a feed `fresh_for` and `stale_for` together.
    #[default]
    Eventual,
    /// It was true at some moment after the read began, or else the read fails. A live change feed
    /// proves that of copies; without one, each read asks the source.
    Strong,
}

/// The most that is asked of a source.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SourceBounds {
    /// How long a caller waits for a load, its time in the queue included. Default 2 s.
    pub timeout: Duration,
    /// Queries at once. Default 16.
    pub max_concurrency: usize,
    /// Queries a second; one may load many ids. Default 2000.
    pub max_qps: u32,
    /// The share of recent queries that must fail for the breaker to open. Default 0.5.
    pub breaker_failures: f64,
    /// How long an open breaker waits before it lets a probe through. Default 2 s.
    pub breaker_cooldown: Duration,
}

impl Default for SourceBounds {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(2),
            max_concurrency: 16,
            max_qps: 2000,
            breaker_failures: 0.5,
            breaker_cooldown: Duration::from_secs(2),
        }
    }
}

impl SourceBounds {
    fn mistake(&self) -> Option<&'static str> {
        let sane = Duration::from_millis(1)..=MAX_LIFETIME;
        first_broken([
            (sane.contains(&self.timeout), "`timeout` must be from 1 ms to 100 years"),
            (
                (1..=100_000).contains(&self.max_concurrency),
                "`max_concurrency` must be from 1 to 100000",
            ),
            (self.max_qps > 0, "`max_qps` must be at least 1"),
            (
                self.breaker_failures > 0.0 && self.breaker_failures <= 1.0,
                "`breaker_failures` must be above 0 and at most 1",
            ),
            (self.breaker_cooldown <= MAX_LIFETIME, "`breaker_cooldown` must be at most 100 years"),
        ])
    }
}

fn first_broken<const N: usize>(rules: [(bool, &'static str); N]) -> Option<&'static str> {
    rules.into_iter().find(|(holds, _)| !holds).map(|(_, rule)| rule)
}

fn owned<I: AsRef<[u8]>>(ids: impl IntoIterator<Item = I>) -> impl Iterator<Item = Bytes> {
    ids.into_iter().map(|id| Bytes::copy_from_slice(id.as_ref()))
}

impl Namespace {
    /// A namespace with the default policy, whose keys live in the cache's own store.
    pub fn new(prefix: impl AsRef<[u8]>) -> Self {
        Self {
            prefix: Bytes::copy_from_slice(prefix.as_ref()),
            db: 0,
            source: None,
            lifetimes: DEFAULT_LIFETIMES,
            rereads: false,
            states_stale_for: false,
            states_jitter: false,
            default_ttl: None,
            time_to_idle: None,
            ttl_jitter: 0.0,
            false_positive: 0.0002,
            filter_sync: FilterSync::Auto,
            consistency: Consistency::Eventual,
            audits: true,
            is_filled_by_application: false,
            ids: IdRules::default(),
            client_miss_rate: None,
            pins: Default::default(),
            warm_ids: Vec::new(),
            warm_query: None,
            max_memory: None,
            max_null_memory: Amount::DEFAULT_FOR_NULLS,
            fallback: None,
            mistake: None,
        }
    }

    /// Makes its keys copies of what `source` holds, loaded within the default [`SourceBounds`].
    pub fn source(self, source: impl Source) -> Self {
        self.source_within(source, SourceBounds::default())
    }

    /// Like [`source`](Self::source), within other bounds.
    pub fn source_within(mut self, source: impl Source, bounds: SourceBounds) -> Self {
        let server = Arc::new(SourceServer { name: self.name(), bounds });
        let definition = format!("custom {}", source.version());
        let backend = Arc::new(custom::Custom(source));
        self.source = Some(Binding { server, backend, definition, shape: Shape::Json });
        self
    }

    /// The database that it is in. Default 0.
    pub fn db(mut self, db: u16) -> Self {
        self.db = db;
        self
    }

    /// How long a copy is served without asking again. Default 60 s.
    pub fn fresh_for(mut self, duration: Duration) -> Self {
        (self.lifetimes.fresh_for, self.rereads) = (duration, true);
        self.with_unstated_lifetimes()
    }

    /// How much longer it is served at once, while one background task reloads it. Default 60 s.
    pub fn stale_for(mut self, duration: Duration) -> Self {
        (self.lifetimes.stale_for, self.states_stale_for) = (duration, true);
        self
    }

    /// How much longer again it is served if its reload fails. Default none.
    pub fn stale_if_error(mut self, duration: Duration) -> Self {
        self.lifetimes.stale_if_error = duration;
        self
    }

    /// How long "not found" is remembered. Default 30 s.
    pub fn null_for(mut self, duration: Duration) -> Self {
        self.lifetimes.null_for = duration;
        self
    }

    /// The share by which `fresh_for` and `null_for` are shortened at random. Default 0.2.
    pub fn jitter(mut self, share: f64) -> Self {
        (self.lifetimes.jitter, self.states_jitter) = (share, true);
        self
    }

    /// The TTL of a key that is written without one. Unless [`fresh_for`](Self::fresh_for) is given,
    /// a loaded value lives for as long. Default none.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let sessions = seawall::Namespace::new("session:")
    ///     .default_ttl(Duration::from_secs(12 * 3600))
    ///     .time_to_idle(Duration::from_secs(30 * 60));
    /// ```
    pub fn default_ttl(mut self, ttl: Duration) -> Self {
        self.default_ttl = Some(ttl);
        self.with_unstated_lifetimes()
    }

    /// A key goes when it has not been read or written for this long, or at its TTL if that comes
    /// first. A durable cache may keep it a 64th longer. A loaded value is never served stale, and
    /// without `fresh_for` or `default_ttl` lives for as long as it is used. Default none.
    pub fn time_to_idle(mut self, duration: Duration) -> Self {
        self.time_to_idle = Some(duration);
        self.with_unstated_lifetimes()
    }

    /// Whoever thinks in TTLs expects a loaded value to live for just that long.
    fn with_unstated_lifetimes(mut self) -> Self {
        let ttl = self.default_ttl.or(self.time_to_idle.map(|_| MAX_LIFETIME));
        let ttl = ttl.filter(|_| !self.rereads);
        let lifetimes = &mut self.lifetimes;
        lifetimes.fresh_for = ttl.unwrap_or(lifetimes.fresh_for);
        if !self.states_stale_for {
            let is_never_stale = ttl.is_some() || self.time_to_idle.is_some();
            lifetimes.stale_for =
                if is_never_stale { Duration::ZERO } else { DEFAULT_LIFETIMES.stale_for };
        }
        if !self.states_jitter {
            lifetimes.jitter = if ttl.is_some() { 0.0 } else { DEFAULT_LIFETIMES.jitter };
        }
        self
    }

    /// The share by which callers' own TTLs are shortened at random. Default 0.
    pub fn ttl_jitter(mut self, share: f64) -> Self {
        self.ttl_jitter = share;
        self
    }

    /// The share of absent ids that the filter may let through. Default 0.0002.
    pub fn false_positive(mut self, rate: f64) -> Self {
        self.false_positive = rate;
        self
    }

    /// When the filter is believed. Default [`FilterSync::Auto`].
    pub fn filter_sync(mut self, sync: FilterSync) -> Self {
        self.filter_sync = sync;
        self
    }

    /// How old a value may be. Default [`Consistency::Eventual`].
    pub fn consistency(mut self, consistency: Consistency) -> Self {
        self.consistency = consistency;
        self
    }

    /// A regular expression that the whole id must match. An id that breaks this or any of the
    /// next three rules is absent without a lookup, and cannot be written.
    pub fn id_pattern(mut self, pattern: &str) -> Self {
        match IdRules::compile(pattern) {
            Ok(pattern) => self.ids.pattern = Some(pattern),
            Err(error) => self.mistake = Some(format!("`id_pattern` is not valid: {error}")),
        }
        self
    }

    /// Ids must be integers in this range.
    pub fn id_range(mut self, range: RangeInclusive<i64>) -> Self {
        self.ids.range = Some(range);
        self
    }

    /// The longest id, in bytes.
    pub fn id_max_len(mut self, bytes: usize) -> Self {
        self.ids.max_len = Some(bytes);
        self
    }

    /// Ids that are always absent.
    pub fn deny(mut self, ids: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        self.ids.denied.extend(owned(ids));
        self
    }

    /// Loads a second that one network client's address or ACL user may cause. Default no bound.
    pub fn client_miss_rate(mut self, loads_per_second: u32) -> Self {
        self.client_miss_rate = Some(loads_per_second);
        self
    }

    /// Ids that never leave memory. Their copies never expire, and are reloaded on a timer.
    pub fn pin(mut self, ids: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        self.pins.extend(owned(ids));
        self
    }

    /// Ids to load at start.
    pub fn warm(mut self, ids: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        self.warm_ids.extend(owned(ids));
        self
    }

    /// The most memory that its keys may take. By default it shares the cache's budget.
    pub fn max_memory(mut self, bytes: u64) -> Self {
        self.max_memory = Some(bytes);
        self
    }

    /// The most memory that its null entries may take. Default 5% of its budget.
    pub fn max_null_memory(mut self, bytes: u64) -> Self {
        self.max_null_memory = Amount::Bytes(bytes);
        self
    }

    /// The answer when the source is unavailable and there is no usable copy. It is never stored.
    pub fn fallback(mut self, value: impl AsRef<[u8]>) -> Self {
        self.fallback = Some(Row::Value(Bytes::copy_from_slice(value.as_ref())));
        self
    }

    #[inline]
    pub(crate) fn is_strong(&self) -> bool {
        self.consistency == Consistency::Strong
    }

    /// The lifetimes of an answer, given what its source says. A stated `fresh_for` beats that.
    pub(crate) fn lifetimes_under(&self, retention: Retention) -> Lifetimes {
        let own = self.lifetimes;
        let given = |life: Duration| Lifetimes {
            fresh_for: life.min(MAX_LIFETIME),
            null_for: own.null_for.min(life),
            ..own
        };
        match retention {
            Retention::FreshFor(life) if !self.rereads => given(life),
            Retention::ValidFor(life) if !self.rereads => Lifetimes {
                stale_for: Duration::ZERO,
                stale_if_error: Duration::ZERO,
                ..given(life)
            },
            _ => own,
        }
    }

    /// The prefix as text, for messages and labels.
    pub(crate) fn name(&self) -> String {
        String::from_utf8_lossy(&self.prefix).into_owned()
    }

    /// Checks namespaces that are to be in force together, in a cache with so many `databases`.
    pub(crate) fn validate_together(all: &[Arc<Self>], databases: usize) -> Result<(), Error> {
        let mut seen = hashbrown::HashSet::new();
        all.iter().try_for_each(|namespace| {
            namespace.validate()?;
            let mistake = first_broken([
                (usize::from(namespace.db) < databases, "names a `db` beyond `databases`"),
                (seen.insert((namespace.db, &namespace.prefix)), "is defined twice"),
            ]);
            let named = |mistake| format!("namespace {:?} {mistake}", namespace.name());
            mistake.map_or(Ok(()), |mistake| Err(Error::config(named(mistake))))
        })
    }

    fn validate(&self) -> Result<(), Error> {
        let Lifetimes { fresh_for, stale_for, stale_if_error, null_for, jitter } = self.lifetimes;
        let is_share = |share| (0.0..=1.0).contains(&share);
        let lists = self.source.as_ref().is_some_and(|source| source.backend.can_list());
        let needs_source =
            self.fallback.is_some() || self.warm_query.is_some() || self.client_miss_rate.is_some();
        let lifespans = [self.default_ttl, self.time_to_idle];
        let broken = first_broken([
            (
                lifespans
                    .iter()
                    .flatten()
                    .all(|it| (Duration::from_millis(1)..=MAX_LIFETIME).contains(it)),
                "`default_ttl` and `time_to_idle` must be from 1 ms to 100 years",
            ),
            (
                self.source.is_none() || lifespans == [None; 2],
                "with a `source`, give `fresh_for` in place of `default_ttl` and `time_to_idle`",
            ),
            (
                self.time_to_idle.is_none() || stale_for.max(stale_if_error).is_zero(),
                "`time_to_idle` rules out `stale_for` and `stale_if_error`",
            ),
            (
                fresh_for.max(stale_for).max(stale_if_error).max(null_for) <= MAX_LIFETIME,
                "no lifetime may be above 100 years",
            ),
            (
                is_share(jitter) && is_share(self.ttl_jitter),
                "`jitter` and `ttl_jitter` must be from 0 to 1",
            ),
            (
                (1e-9..=0.5).contains(&self.false_positive),
                "`false_positive` must be from 0.000000001 to 0.5",
            ),
            (
                self.ids.range.as_ref().is_none_or(|range| !range.is_empty()),
                "`id_range` ends before it starts",
            ),
            (self.client_miss_rate != Some(0), "`client_miss_rate` must be at least 1"),
            (
                self.source.is_some() || !needs_source,
                "`fallback`, `client_miss_rate` and a `warm` query need a `source`",
            ),
            (!self.is_strong() || self.source.is_some(), "strong `consistency` needs a `source`"),
            (
                !self.is_strong()
                    || (self.fallback.is_none()
                        && !matches!(self.filter_sync, FilterSync::Rescan | FilterSync::Announced)),
                "strong `consistency` rules out a `fallback`, and a `filter_sync` that needs no feed",
            ),
            (
                !self.is_filled_by_application
                    || self.source.as_ref().is_some_and(|it| it.backend.has_feed()),
                "`fill = \"application\"` needs a SQL `source`, with `table` or `depends_on`",
            ),
            (
                !self.is_filled_by_application
                    || !(needs_source || !self.pins.is_empty() || !self.warm_ids.is_empty()),
                "`fill = \"application\"` loads nothing, so `fallback`, `client_miss_rate`, `pin` and `warm` mean nothing",
            ),
            (
                lists || matches!(self.filter_sync, FilterSync::Auto | FilterSync::Off),
                "this `filter_sync` needs a source whose ids can be listed: give `table` or `keys`",
            ),
        ]);
        let bounds = self.source.as_ref().and_then(|source| source.server.bounds.mistake());
        match self.mistake.as_deref().or(broken).or(bounds) {
            Some(mistake) => Err(Error::config(format!("namespace {:?}: {mistake}", self.name()))),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Namespace")
            .field("prefix", &self.prefix)
            .field("db", &self.db)
            .finish_non_exhaustive()
    }
}
