//! Namespaces, their sources and their defences.
//!
//! - `policy`: what a read or a write leads to, as pure functions.
//! - `lookup`, `writes` and `lease`: those decisions carried out for a client.
//! - `declare` and `active`: putting namespaces in force, and a namespace at run time.
//! - `load_queue`, `query`, `breaker` and `backoff`: the queue in front of a source, and its bounds.
//! - `loads`: storing what a source answered.
//! - `follow`, `watch` and `filter_state`: the change feed, and what may be believed because of it.
//! - `barrier`: exact nils, strong reads and `SW.SYNC`.
//! - `epochs`, `tags` and `purge`: voiding many copies at once.
//! - `cache_aside`: `fill = "application"`.
//! - `audit`: checking answers against the source.
//! - `warm`: pins, warm-up and the remembered hot set.
//! - `quota`: a namespace's `max_memory`.
//! - `replica`: what differs on a replica.
//! - `sharing` and `arrival`: in a cluster, a node's part of the bounds, and copies from other nodes.
//! - `report` and `timings`: what operators are shown.

mod active;
mod arrival;
mod audit;
mod backoff;
mod barrier;
mod breaker;
mod cache_aside;
mod declare;
mod epochs;
mod filter_state;
mod follow;
mod lease;
mod lifespan;
mod load_queue;
mod loads;
mod lookup;
mod policy;
mod purge;
mod query;
mod quota;
mod replica;
mod report;
mod sharing;
mod tags;
mod timings;
mod warm;
mod watch;
mod writes;

use std::{
    hash::{BuildHasher, RandomState},
    ops::{Deref, DerefMut},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::{ArcSwap, ArcSwapOption};
use parking_lot::Mutex;

use tokio::sync::Notify;

pub(super) use active::{ActiveNamespace, Epochs, null_entry};
use active::{Earlier, LEASED_DEFINITION, copy_meta, is_of_definition};
pub(crate) use audit::Verified;
pub(super) use barrier::Progress;
pub(crate) use breaker::BreakerState;
pub(super) use filter_state::FilterState;
pub(crate) use lease::{Fill, FillOptions, LEASE_MILLIS, Lease, Leased};
use load_queue::{Load, Priority};
use policy::Age;
pub(crate) use report::NamespaceReport;
pub(crate) use sharing::{Sharing, Turn, TurnRequest, Turns};
pub(crate) use timings::{Histogram, Timings};

use super::{Engine, Event, Intent, Listed, Ttl, Tx, TxError};
use crate::{
    base::{Error, ErrorKind},
    keyspace::Db,
};

const SCAN_STEP_KEYS: usize = 1024;

pub(super) struct Shield {
    /// Longest prefix first. Each shard has its own copy for lookups.
    active: ArcSwap<Vec<Arc<ActiveNamespace>>>,
    in_use: AtomicBool,
    /// Held throughout a change of namespaces.
    declared: Mutex<declare::Declared>,
    /// Starts at random, so that no two runs give out the same lease token.
    next_token: AtomicU64,
    tags: Arc<tags::Tags>,
    backoffs: backoff::Backoffs,
    sweep_wanted: Notify,
    arrival: ArcSwapOption<arrival::Arrival>,
}

/// The shield at work inside a transaction, which locks, finds and commits for it.
pub(crate) struct Shielded<'t, 'e>(&'t mut Tx<'e>);

impl<'e> Tx<'e> {
    #[inline(always)]
    pub(crate) fn shield(&mut self) -> Shielded<'_, 'e> {
        Shielded(self)
    }
}

impl<'e> Deref for Shielded<'_, 'e> {
    type Target = Tx<'e>;

    #[inline(always)]
    fn deref(&self) -> &Tx<'e> {
        self.0
    }
}

impl<'e> DerefMut for Shielded<'_, 'e> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Tx<'e> {
        self.0
    }
}

impl Shield {
    pub(super) fn new() -> Self {
        let random_start = RandomState::new().hash_one(0) >> 2;
        Self {
            active: ArcSwap::default(),
            in_use: false.into(),
            declared: Mutex::default(),
            next_token: random_start.into(),
            tags: Arc::new(tags::Tags::new()),
            backoffs: Default::default(),
            sweep_wanted: Notify::new(),
            arrival: ArcSwapOption::empty(),
        }
    }

    #[inline]
    pub(super) fn is_in_use(&self) -> bool {
        self.in_use.load(Relaxed)
    }

    pub(super) fn set_in_use(&self, in_use: bool) {
        self.in_use.store(in_use, Relaxed);
    }
}

fn namespace_of<'a>(
    active: &'a [Arc<ActiveNamespace>],
    db: Db,
    key: &[u8],
) -> Option<&'a Arc<ActiveNamespace>> {
    active.iter().find(|namespace| namespace.covers(db, key))
}

impl Engine {
    /// Scans a database a little at a time, and calls `act` with no lock held.
    pub(super) fn for_each_key(
        &self,
        db: Db,
        wanted: impl Fn(&Listed) -> bool,
        mut act: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (mut cursor, mut keys) = (0, Vec::<Box<[u8]>>::new());
        loop {
            cursor = self.run_blocking(db, |tx| {
                tx.scan(cursor, SCAN_STEP_KEYS, |listed| {
                    keys.extend(wanted(&listed).then(|| listed.key.into()))
                })
            })?;
            keys.drain(..).try_for_each(|key| act(&key))?;
            if cursor == 0 || self.stop.is_signalled() {
                return Ok(());
            }
        }
    }

    fn read_system_key(&self, key: &[u8]) -> Result<Option<Vec<u8>>, TxError> {
        self.run_blocking(Db::SYSTEM, |tx| {
            tx.begin(Intent::Write, &[key])?;
            Ok(tx.string(key)?.map(<[u8]>::to_vec))
        })
    }

    fn write_system_key(&self, key: &[u8], value: &[u8]) -> Result<(), TxError> {
        self.run_blocking(Db::SYSTEM, |tx| {
            tx.begin(Intent::Write, &[key])?;
            tx.put_string(key, value, Ttl::Clear, Event::SILENT)
        })
    }

    /// The namespaces with exactly this prefix, or with `None` all of them.
    fn namespaces_named(&self, prefix: Option<&[u8]>) -> Result<Vec<Arc<ActiveNamespace>>, Error> {
        let active = self.shield.active.load();
        let named =
            active.iter().filter(|it| prefix.is_none_or(|prefix| it.policy.prefix == prefix));
        let named: Vec<_> = named.cloned().collect();
        match prefix {
            Some(prefix) if named.is_empty() => Err(Error::new(
                ErrorKind::Refused,
                format!("no namespace has the prefix \"{}\"", prefix.escape_ascii()),
            )),
            _ => Ok(named),
        }
    }

    /// If a key comes from an outside source, how long an answer for it is good, found or not.
    #[cfg(feature = "server")]
    pub(crate) fn answer_lifetime(&self, db: Db, key: &[u8]) -> Option<std::time::Duration> {
        let active = self.shield.is_in_use().then(|| self.shield.active.load())?;
        let policy = &namespace_of(&active, db, key)?.policy;
        policy
            .source
            .as_ref()
            .filter(|_| !policy.is_filled_by_application)
            .map(|_| policy.lifetimes.fresh_for.min(policy.lifetimes.null_for))
    }

    /// Has the filter of a namespace, or every filter, built afresh in the background.
    pub(crate) fn rebuild_filters(&self, prefix: Option<&[u8]>) -> Result<(), Error> {
        let named = self.namespaces_named(prefix)?;
        if prefix.is_none() || named.iter().any(|namespace| namespace.load_queue.is_none()) {
            self.storage.as_ref().inspect(|storage| storage.request_filter_rebuild());
        }
        named.iter().for_each(|namespace| namespace.rebuild_wanted.notify_one());
        Ok(())
    }
}
