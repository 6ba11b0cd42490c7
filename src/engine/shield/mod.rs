//! The defences of a namespace, apart from the checks on the way of a lookup (`tx/copies.rs`).
//!
//! - `active`: a namespace at run time, and what makes a copy valid, fresh or stale.
//! - `upstream` and `breaker`: the queue in front of a source, and its bounds.
//! - `follow`: the change feed and the filter.
//! - `warm`: pins, warm-up and the remembered hot set.

mod active;
mod breaker;
mod follow;
mod quota;
mod replica;
mod report;
mod timings;
mod upstream;
mod warm;

use std::{
    cmp::Reverse,
    hash::{BuildHasher, RandomState},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use xxhash_rust::xxh3::Xxh3;

pub(super) use active::{
    Active, Age, Eras, LEASED_DEFINITION, copy_meta, is_valid_copy, null_entry,
};
pub(crate) use breaker::BreakerState;
pub(crate) use replica::VOID_NOTE;
pub(crate) use report::NamespaceReport;
pub(crate) use timings::{Histogram, Timings};
use upstream::Upstream;
pub(super) use upstream::{Load, Priority};

use super::{Engine, Event, Intent, Listed, Ttl, TxError};
use crate::{
    base::{Error, ErrorKind},
    keyspace::Db,
    namespace::{Namespace, NamespacesFile},
};

/// In the hidden database: a hash of the namespaces that the stored keys are known to agree with.
const LAYOUT_KEY: &[u8] = b"shield:layout";
const SCAN_STEP_KEYS: usize = 1024;

pub(super) struct Shield {
    /// Longest prefix first. Each shard has its own copy for lookups.
    active: ArcSwap<Vec<Arc<Active>>>,
    in_use: AtomicBool,
    /// Held throughout a change of namespaces.
    declared: Mutex<Declared>,
    /// Starts at random, so that no two runs give out the same lease token.
    pub(super) next_token: AtomicU64,
}

#[derive(Clone, Default)]
struct Declared {
    in_code: Vec<Arc<Namespace>>,
    file: Option<NamespacesFile>,
}

impl Shield {
    pub(super) fn new() -> Self {
        let random_start = RandomState::new().hash_one(0) >> 2;
        Self {
            active: ArcSwap::default(),
            in_use: false.into(),
            declared: Mutex::default(),
            next_token: random_start.into(),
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

fn namespace_of<'a>(active: &'a [Arc<Active>], db: Db, key: &[u8]) -> Option<&'a Active> {
    active.iter().find(|namespace| namespace.covers(db, key)).map(Arc::as_ref)
}

impl Engine {
    /// Puts the namespaces in force, with their tasks on `runtime`. Call it once after opening,
    /// also with none. It blocks, and a failure changes nothing.
    pub(crate) fn start_shield(
        self: &Arc<Self>,
        in_code: Vec<Namespace>,
        file: Option<&Path>,
        runtime: &Handle,
    ) -> Result<(), Error> {
        let memory_limit = self.memory_report().limit_bytes;
        let file = file.map(|path| NamespacesFile::read(path, memory_limit)).transpose()?;
        let next = Declared { in_code: in_code.into_iter().map(Arc::new).collect(), file };
        self.declare(&mut self.shield.declared.lock(), next, runtime)
    }

    /// Reads the namespaces file again. A failure changes nothing.
    pub(crate) async fn reload_namespaces(self: &Arc<Self>) -> Result<(), Error> {
        let runtime = Handle::current();
        self.off_thread(move |engine| {
            let mut declared = engine.shield.declared.lock();
            let no_file = || {
                Error::config("there is no namespaces file to read: start with `namespaces FILE`")
            };
            let file = declared
                .file
                .as_ref()
                .ok_or_else(no_file)?
                .read_again(engine.memory_report().limit_bytes)?;
            let next = Declared { file: Some(file), in_code: declared.in_code.clone() };
            engine.declare(&mut declared, next, &runtime)
        })
        .await
    }

    pub(crate) async fn off_thread<R: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<R, Error> + Send + 'static,
    ) -> Result<R, Error> {
        let engine = self.clone();
        let done = tokio::task::spawn_blocking(move || work(&engine)).await;
        done.map_err(|cause| {
            Error::caused(ErrorKind::Closed, "a background task ended early", cause)
        })?
    }

    fn declare(
        self: &Arc<Self>,
        declared: &mut Declared,
        next: Declared,
        runtime: &Handle,
    ) -> Result<(), Error> {
        let before = self.shield.active.load_full();
        let from_file = next.file.iter().flat_map(NamespacesFile::namespaces);
        let active = self.activate(next.in_code.iter().cloned().chain(from_file), &before)?;
        let layout = layout(&active);
        let changed = self.read_system_key(LAYOUT_KEY)?.unwrap_or_default() != layout;
        if changed {
            self.refuse_to_hide_keys(&active)?;
        }
        let install = |active: &[Arc<Active>]| {
            self.run_blocking(Db::SYSTEM, |tx| tx.install_namespaces(active))
        };
        install(&active)?;
        // On a reload, a client may have written such a key behind the first scan.
        if changed
            && declared.file.is_some()
            && let Err(error) = self.refuse_to_hide_keys(&active)
        {
            install(&before)?;
            return Err(error);
        }
        self.shield.active.store(Arc::new(active.clone()));
        *declared = next;
        let is_among =
            |all: &[Arc<Active>], one: &Arc<Active>| all.iter().any(|it| Arc::ptr_eq(it, one));
        before.iter().filter(|old| !is_among(&active, old)).for_each(|old| old.stop.cancel());
        for fresh in active.iter().filter(|fresh| !is_among(&before, fresh)) {
            let work = futures_util::future::join(
                follow::keep_in_step(self.clone(), fresh.clone()),
                warm::keep_warm(self.clone(), fresh.clone()),
            );
            runtime.spawn(fresh.stop.clone().run_until_cancelled_owned(work));
            fresh.upstream.as_ref().inspect(|upstream| upstream.start(self, runtime));
        }
        if changed {
            self.databases().try_for_each(|db| self.purge_void_copies(db))?;
            self.write_system_key(LAYOUT_KEY, &layout)?;
        }
        Ok(())
    }

    /// The run-time state of each namespace, kept from `before` where it is the very same.
    fn activate(
        &self,
        namespaces: impl Iterator<Item = Arc<Namespace>>,
        before: &[Arc<Active>],
    ) -> Result<Vec<Arc<Active>>, Error> {
        let mut active: Vec<Arc<Active>> = Vec::new();
        for policy in namespaces {
            policy.validate()?;
            let wrong = |mistake| Error::config(format!("namespace {:?} {mistake}", policy.name()));
            let db = self
                .db(policy.db.into())
                .ok_or_else(|| wrong("names a `db` beyond `databases`"))?;
            if active.iter().any(|other| other.db == db && other.policy.prefix == policy.prefix) {
                return Err(wrong("is defined twice"));
            }
            if let Some(same) = before.iter().find(|old| Arc::ptr_eq(&old.policy, &policy)) {
                active.push(same.clone());
                continue;
            }
            let upstream = policy.source.as_ref().map(|source| {
                let mut known =
                    active.iter().chain(before).filter_map(|other| other.upstream.as_ref());
                let shared =
                    known.find(|upstream| Arc::ptr_eq(&upstream.server, &source.server)).cloned();
                shared.unwrap_or_else(|| Upstream::new(source.server.clone()))
            });
            let eras = Eras::decode(self.read_system_key(&Eras::key(&policy))?.as_deref());
            active.push(Arc::new(Active::new(
                policy,
                db,
                upstream,
                eras,
                self.stop.token.child_token(),
            )));
        }
        active.sort_by_key(|namespace| Reverse(namespace.policy.prefix.len()));
        Ok(active)
    }

    /// Fails if an owned key lies under a prefix with an outside source, or breaks its id rules. It blocks.
    pub(crate) fn check_for_hidden_keys(&self) -> Result<(), Error> {
        self.refuse_to_hide_keys(&self.shield.active.load())
    }

    fn refuse_to_hide_keys(&self, active: &[Arc<Active>]) -> Result<(), Error> {
        let may_hide = |it: &Active| it.upstream.is_some() || it.policy.ids.any();
        for db in self.databases().filter(|db| active.iter().any(|it| it.db == *db && may_hide(it)))
        {
            let hider = |key: &[u8]| {
                namespace_of(active, db, key)
                    .filter(|it| it.upstream.is_some() || it.rule_broken_by(key, false).is_some())
            };
            let hidden =
                |listed: &Listed| listed.meta.copy().is_none() && hider(listed.key).is_some();
            self.for_each_key(db, hidden, |key| {
                Err(Error::config(format!(
                    "namespace {:?} has a source or id rules that would hide keys that exist only here, such as \
                     \"{}\": delete or rename them first, or choose another prefix",
                    hider(key).map(|it| it.policy.name()).unwrap_or_default(),
                    key.escape_ascii()
                )))
            })?;
        }
        Ok(())
    }

    /// Deletes the copies that any lookup would, so that `SCAN` and `DBSIZE` agree. It blocks.
    fn purge_void_copies(&self, db: Db) -> Result<(), Error> {
        let active = self.shield.active.load_full();
        let is_void = |listed: &Listed| {
            listed.meta.copy().is_some()
                && !is_valid_copy(namespace_of(&active, db, listed.key), listed.key, listed.meta)
        };
        self.for_each_key(db, is_void, |key| {
            Ok(self.run_blocking(db, |tx| {
                tx.begin(Intent::Write, &[key]).and_then(|()| tx.expire_if_due(key))
            })?)
        })
    }

    /// Scans a database a little at a time, and calls `act` with no lock held.
    fn for_each_key(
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
    fn namespaces_named(&self, prefix: Option<&[u8]>) -> Result<Vec<Arc<Active>>, Error> {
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
        policy.source.as_ref().map(|_| policy.lifetimes.fresh_for.min(policy.lifetimes.null_for))
    }

    /// Voids every copy, null entry and load of a namespace.
    pub(crate) async fn invalidate_namespace(self: &Arc<Self>, prefix: &[u8]) -> Result<(), Error> {
        for namespace in self.namespaces_named(Some(prefix))? {
            self.begin_era(&namespace, Age::Void).await?;
            self.off_thread(move |engine| engine.purge_void_copies(namespace.db)).await?;
        }
        Ok(())
    }

    /// Makes all that was loaded so far at least `age`, and forgets what was not found.
    async fn begin_era(&self, namespace: &Active, age: Age) -> Result<(), Error> {
        self.forget_earlier(namespace, age);
        let saved = self.run(Db::SYSTEM, |tx| {
            replica::save_eras(tx, namespace)?;
            if age == Age::Void {
                let note = [VOID_NOTE, &namespace.policy.prefix].concat();
                tx.in_db(namespace.db, |tx| tx.relay(&[b"PING", &note]));
            }
            Ok(())
        });
        saved.await
    }

    fn forget_earlier(&self, namespace: &Active, age: Age) {
        namespace.begin_era(age, self.seconds());
        self.forget_absences(namespace);
        if age == Age::Void {
            self.observer().inspect(|observer| observer.replaced(&[namespace.db]));
        }
    }

    fn forget_absences(&self, namespace: &Active) {
        for shard in &self.shards {
            let space = &mut shard.lock().spaces[namespace.db.index()];
            space.change_nulls(|nulls| nulls.clear_if(|group| group == namespace.null_group));
            space.flights.void_if(|key, _| key.starts_with(&namespace.policy.prefix));
        }
    }

    /// Has the filter of a namespace, or every filter, built afresh in the background.
    pub(crate) fn rebuild_filters(&self, prefix: Option<&[u8]>) -> Result<(), Error> {
        let named = self.namespaces_named(prefix)?;
        if prefix.is_none() || named.iter().any(|namespace| namespace.upstream.is_none()) {
            self.storage.as_ref().inspect(|storage| storage.request_filter_rebuild());
        }
        named.iter().for_each(|namespace| namespace.rebuild_wanted.notify_one());
        Ok(())
    }

    /// Tries each source, and gives each namespace's prefix with the outcome.
    pub(crate) async fn check_sources(
        file: &Path,
    ) -> Result<Vec<(String, Result<(), Error>)>, Error> {
        let mut outcomes = Vec::new();
        for namespace in NamespacesFile::read(file, u64::MAX)?.namespaces() {
            if let Some(source) = &namespace.source {
                let checked =
                    tokio::time::timeout(source.server.bounds.timeout, source.backend.check())
                        .await;
                let silent = |_| {
                    Err(Error::new(ErrorKind::Unavailable, "the source did not answer in time"))
                };
                outcomes.push((namespace.name(), checked.unwrap_or_else(silent)));
            }
        }
        Ok(outcomes)
    }
}

/// Empty when there are no namespaces.
fn layout(active: &[Arc<Active>]) -> Vec<u8> {
    let mut hasher = Xxh3::new();
    for namespace in active {
        hasher.update(&namespace.fingerprint.to_le_bytes());
        hasher.update(format!("{:?}", namespace.policy.ids).as_bytes());
        let mut pins: Vec<_> = namespace.policy.pins.iter().collect();
        pins.sort();
        pins.into_iter().for_each(|id| hasher.update(id));
    }
    if active.is_empty() { Vec::new() } else { hasher.digest().to_le_bytes().into() }
}
