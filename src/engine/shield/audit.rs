//! Checks what a namespace answers against its source, which finds the changes that no log shows.
//!
//! A check notes the cached answer and watches its key, asks the source, and then waits for the
//! feed to catch up. If the key was left alone until then, the feed has nothing to say about it, so
//! a difference is no race.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{ActiveNamespace, Age, Load, Priority, Shielded, namespace_of};
use crate::{
    base::{Error, ErrorKind, Millis},
    engine::{Counter, Engine, Notice, TxError, Watcher, tx::lookup::Purpose},
    flight::{Flight, Loader, Outcome},
    keyspace::{Db, Entry, Need, Provenance},
    source::Row,
    value::{Hash, Variant},
};

const AUDIT_EVERY: Duration = Duration::from_secs(1);
/// Copies that are checked in one round, and as many denied ids.
const SAMPLES_PER_KIND: u8 = 4;
/// How often `SW.VERIFY` tries for a moment in which the key does not change.
const MAX_ATTEMPTS: usize = 3;

/// Keys that were lately read, as many as the audit has asked for.
#[derive(Default)]
pub(super) struct Samples {
    /// Of denied ids, and of served copies.
    wanted: [AtomicU8; 2],
    keys: Mutex<Vec<Bytes>>,
}

impl Samples {
    #[inline]
    pub(super) fn offer(&self, key: &[u8], was_served: bool) {
        let wanted = &self.wanted[usize::from(was_served)];
        if wanted.load(Relaxed) > 0 {
            self.consider(key, wanted);
        }
    }

    #[cold]
    fn consider(&self, key: &[u8], wanted: &AtomicU8) {
        // Leaving some out keeps a client that repeats itself from always offering the same few.
        let Some(mut keys) = self.keys.try_lock() else { return };
        if wanted.load(Relaxed) > 0 && (keys.is_empty() || fastrand::bool()) {
            wanted.fetch_sub(1, Relaxed);
            if !keys.iter().any(|taken| taken == key) {
                keys.push(Bytes::copy_from_slice(key));
            }
        }
    }

    fn take(&self) -> Vec<Bytes> {
        let mut keys = self.keys.lock();
        self.wanted.iter().for_each(|wanted| wanted.store(SAMPLES_PER_KIND, Relaxed));
        std::mem::take(&mut keys)
    }
}

/// What the cache would answer without asking the source.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Cached {
    /// `copy`, `null_entry` or `filter`.
    pub(crate) layer: &'static str,
    pub(crate) row: Option<Row>,
    provenance: Option<Provenance>,
    /// The feed has watched it since the source gave it, so a difference is the feed's fault.
    is_watched: bool,
    definition: u64,
}

impl Cached {
    pub(crate) fn loaded_at(&self) -> Option<Millis> {
        self.provenance.map(|it| it.began.millis()).filter(|&at| at > 0)
    }
}

pub(crate) struct Verified {
    /// `None` if a read would ask the source.
    pub(crate) cached: Option<Cached>,
    pub(crate) source: Option<Row>,
    pub(crate) agrees: bool,
}

/// A hash's fields have no order.
fn in_order(mut row: Row) -> Row {
    if let Row::Fields(fields) = &mut row {
        fields.sort();
    }
    row
}

fn row_of(entry: &Entry) -> Row {
    let copy = Bytes::copy_from_slice;
    let value = entry.value();
    let Some(hash) = value.as_deref().and_then(Hash::of) else {
        return Row::Value(copy(entry.text().unwrap_or_default()));
    };
    let mut fields = Vec::new();
    hash.for_each(|name, value| fields.push((copy(name), copy(value))));
    in_order(Row::Fields(fields))
}

impl Shielded<'_, '_> {
    fn cached(
        &mut self,
        namespace: &ActiveNamespace,
        key: &[u8],
    ) -> Result<Option<Cached>, TxError> {
        let (place, now) = (self.locate_needing(key, Purpose::Upkeep, Need::Value)?, self.now());
        let definition = namespace.definition();
        let denied = |layer, provenance| Cached {
            layer,
            row: None,
            provenance,
            is_watched: true,
            definition,
        };
        if let Some(slot) = place.live() {
            let entry = self.db_shard(place.lock).entry(slot);
            let (meta, row) = (entry.meta(), Some(row_of(entry)));
            let provenance = meta.copy().map(|copy| copy.provenance);
            let is_watched = provenance.is_some_and(|it| !it.is_written())
                && namespace.age(&meta, now) != Age::Unwatched
                && !namespace.has_adopted_copies();
            return Ok(Some(Cached { layer: "copy", row, provenance, is_watched, definition }));
        }
        if self.has_null_entry(key, place) {
            let null = self.db_shard(place.lock).nulls().get(key);
            return Ok(Some(denied("null_entry", null.map(|null| null.provenance))));
        }
        let is_denied = namespace.filters(self.engine, key)
            && namespace.trusts_filter()
            && namespace.filter.may_contain(place.hash, false) == Some(false);
        Ok(is_denied.then(|| denied("filter", None)))
    }
}

/// Notes any change to a key, until it is dropped.
struct KeyWatch<'a> {
    engine: &'a Engine,
    db: Db,
    key: &'a [u8],
    changed: Arc<Changed>,
}

#[derive(Default)]
struct Changed(AtomicBool);

impl Watcher for Changed {
    fn changed(&self, _: &Notice<'_>) {
        self.0.store(true, Relaxed);
    }
}

impl Drop for KeyWatch<'_> {
    fn drop(&mut self) {
        self.engine.shards.unwatch(self.db, self.key, &(self.changed.clone() as Arc<dyn Watcher>));
    }
}

pub(super) async fn keep_auditing(engine: Arc<Engine>, namespace: Arc<ActiveNamespace>) {
    let has_feed = namespace.policy.source.as_ref().is_some_and(|it| it.backend.has_feed());
    while has_feed && namespace.policy.audits && namespace.load_queue.is_some() {
        let keys = namespace.samples.take();
        if namespace.barrier.can_prove() {
            join_all(keys.iter().map(|key| engine.check(&namespace, key, Priority::Background)))
                .await;
        }
        sleep(AUDIT_EVERY).await;
    }
}

impl Engine {
    /// Compares the cached answer for `key` with the source's.
    pub(crate) async fn verify(&self, db: Db, key: Bytes) -> Result<Verified, Error> {
        let active = self.shield.active.load_full();
        let namespace = namespace_of(&active, db, &key).filter(|it| it.load_queue.is_some());
        let unsourced = || Error::new(ErrorKind::Refused, "this key is not loaded from a source");
        let namespace = namespace.ok_or_else(unsourced)?;
        for _ in 0..MAX_ATTEMPTS {
            if let Some(verified) = self.check(namespace, &key, Priority::Known).await? {
                return Ok(verified);
            }
        }
        Err(namespace.unavailable("the row keeps changing, or the change feed is behind"))
    }

    /// `None` if a change may explain a difference.
    async fn check(
        &self,
        namespace: &Arc<ActiveNamespace>,
        key: &Bytes,
        priority: Priority,
    ) -> Result<Option<Verified>, Error> {
        let (db, hash) = (namespace.db, self.hash(key));
        let watch = KeyWatch { engine: self, db, key, changed: Arc::default() };
        let look = |watches: bool| {
            let changed = &watch.changed;
            self.run_in_background(db, move |tx| {
                tx.shield().begin_upkeep(key, hash)?;
                let cached = tx.shield().cached(namespace, key)?;
                if watches {
                    tx.watch(key, changed.clone());
                }
                Ok(cached)
            })
        };
        let cached = look(true).await?;
        let source = self.ask_source(namespace, key, priority).await?;
        let agrees = cached.as_ref().is_none_or(|cached| cached.row == source);
        self.count_in(namespace, key, Counter::AuditChecks);
        if !agrees && namespace.barrier.can_prove() {
            // A query that answers differently each time says nothing against the feed.
            let is_steady = self.ask_source(namespace, key, priority).await? == source;
            let has_caught_up = timeout(namespace.timeout(), namespace.barrier.pass_now()).await;
            if has_caught_up != Ok(true)
                || look(false).await? != cached
                || watch.changed.0.load(Relaxed)
            {
                return Ok(None);
            }
            if let Some(cached) = cached.as_ref().filter(|it| it.is_watched && is_steady) {
                self.count_in(namespace, key, Counter::AuditMismatches);
                tracing::error!(
                    "namespace {:?}: the {} for \"{}\" differs from the source, and the change feed \
                     did not report it; the namespace is reset",
                    namespace.policy.name(),
                    cached.layer.replace('_', " "),
                    key.escape_ascii()
                );
                namespace.reset_wanted.notify_one();
                let _shows_soon_anyway =
                    timeout(namespace.timeout(), namespace.barrier.pass_now()).await;
            }
        }
        Ok(Some(Verified { cached, source, agrees }))
    }

    /// Loads a key within the source's bounds, and stores nothing.
    async fn ask_source(
        &self,
        namespace: &Arc<ActiveNamespace>,
        key: &Bytes,
        priority: Priority,
    ) -> Result<Option<Row>, Error> {
        if namespace.rule_broken_by(key, false).is_some() {
            return Ok(None);
        }
        let flight = namespace.submit(priority, || {
            let (_, guard) = Flight::start(Loader::Source);
            Load {
                is_check: true,
                ..Load::new(namespace, key.clone(), self.hash(key), priority, guard)
            }
        })?;
        match flight.completed().await {
            Outcome::Loaded(answer) => Ok(answer.row.map(in_order)),
            Outcome::Failed(error) => Err(error),
            _ => Err(namespace.unavailable("the query was abandoned")),
        }
    }

    /// The caller must hold no shard lock.
    pub(super) fn count_in(&self, namespace: &ActiveNamespace, key: &[u8], counter: Counter) {
        let mut shard = self.shards.of(self.hash(key)).lock();
        let at = shard.namespace_of(namespace.db, key);
        shard.counters_of(at).add(counter);
    }
}
