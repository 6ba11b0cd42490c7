//! Puts namespaces in force, at the start and at each reload, unless they would hide owned keys.

use std::{cmp::Reverse, path::Path, sync::Arc};

use futures_util::FutureExt;
use tokio::runtime::Handle;
use xxhash_rust::xxh3::Xxh3;

use super::{
    ActiveNamespace, Earlier, Epochs, Shielded, audit, epochs, follow, load_queue::LoadQueue,
    namespace_of, warm,
};
use crate::{
    base::{Error, keep_running},
    engine::{Engine, Listed, TxError, shards::shard::HeldNamespace},
    flight::Loader,
    keyspace::Db,
    namespace::{Namespace, NamespacesFile},
};

/// In the hidden database: a hash of the namespaces that the stored keys are known to agree with.
const DIGEST_KEY: &[u8] = b"shield:layout";

#[derive(Clone, Default)]
pub(super) struct Declared {
    in_code: Vec<Arc<Namespace>>,
    file: Option<NamespacesFile>,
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
        let memory_limit = self.memory.report().limit_bytes;
        let file = file.map(|path| NamespacesFile::read(path, memory_limit)).transpose()?;
        let next = Declared { in_code: in_code.into_iter().map(Arc::new).collect(), file };
        self.restore_purges()?;
        self.declare(&mut self.shield.declared.lock(), next, runtime)?;
        let engine = self.clone();
        keep_running(runtime, self.stop.token.clone(), move || {
            epochs::sweep_when_asked(engine.clone())
        });
        Ok(())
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
                .read_again(engine.memory.report().limit_bytes)?;
            let next = Declared { file: Some(file), in_code: declared.in_code.clone() };
            engine.declare(&mut declared, next, &runtime)
        })
        .await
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
        let digest = digest(&active);
        let changed = self.read_system_key(DIGEST_KEY)?.unwrap_or_default() != digest;
        if changed {
            self.refuse_to_hide_keys(&active)?;
        }
        let install = |active: &[Arc<ActiveNamespace>]| {
            self.run_blocking(Db::SYSTEM, |tx| tx.shield().install(active))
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
        let is_among = |all: &[Arc<ActiveNamespace>], one: &Arc<ActiveNamespace>| {
            all.iter().any(|it| Arc::ptr_eq(it, one))
        };
        before.iter().filter(|old| !is_among(&active, old)).for_each(|old| old.stop.cancel());
        for fresh in active.iter().filter(|fresh| !is_among(&before, fresh)) {
            let (engine, namespace) = (self.clone(), fresh.clone());
            keep_running(runtime, fresh.stop.clone(), move || {
                futures_util::future::join3(
                    follow::keep_in_step(engine.clone(), namespace.clone()),
                    warm::keep_warm(engine.clone(), namespace.clone()),
                    audit::keep_auditing(engine.clone(), namespace.clone()),
                )
                .map(drop)
            });
            fresh.load_queue.as_ref().inspect(|load_queue| load_queue.start(fresh, self, runtime));
        }
        if changed {
            self.databases().try_for_each(|db| self.sweep(db))?;
            self.write_system_key(DIGEST_KEY, &digest)?;
        }
        Ok(())
    }

    /// The run-time state of each namespace, kept from `before` where it is the very same.
    fn activate(
        &self,
        namespaces: impl Iterator<Item = Arc<Namespace>>,
        before: &[Arc<ActiveNamespace>],
    ) -> Result<Vec<Arc<ActiveNamespace>>, Error> {
        let mut active: Vec<Arc<ActiveNamespace>> = Vec::new();
        let namespaces: Vec<_> = namespaces.collect();
        Namespace::validate_together(&namespaces, self.databases().count())?;
        for policy in namespaces {
            let db = Db::numbered(policy.db);
            if let Some(same) = before.iter().find(|old| Arc::ptr_eq(&old.policy, &policy)) {
                active.push(same.clone());
                continue;
            }
            let load_queue =
                policy.source.as_ref().filter(|_| !policy.is_filled_by_application).map(|source| {
                    let mut known =
                        active.iter().chain(before).filter_map(|other| other.load_queue.as_ref());
                    let shared = known
                        .find(|load_queue| Arc::ptr_eq(&load_queue.server, &source.server))
                        .cloned();
                    shared.unwrap_or_else(|| LoadQueue::new(source.server.clone()))
                });
            let epochs = Epochs::decode(self.read_system_key(&Epochs::key(&policy))?.as_deref());
            active.push(Arc::new(ActiveNamespace::new(
                policy,
                db,
                load_queue,
                epochs,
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

    fn refuse_to_hide_keys(&self, active: &[Arc<ActiveNamespace>]) -> Result<(), Error> {
        let may_hide = |it: &ActiveNamespace| it.load_queue.is_some() || it.policy.ids.any();
        for db in self.databases().filter(|db| active.iter().any(|it| it.db == *db && may_hide(it)))
        {
            let hider = |key: &[u8]| {
                namespace_of(active, db, key)
                    .filter(|it| it.load_queue.is_some() || it.rule_broken_by(key, false).is_some())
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
}

/// Empty when there are no namespaces.
fn digest(active: &[Arc<ActiveNamespace>]) -> Vec<u8> {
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

impl Shielded<'_, '_> {
    /// Gives every shard the new namespaces, as one step.
    fn install(&mut self, active: &[Arc<ActiveNamespace>]) -> Result<(), TxError> {
        self.exclusive()?;
        let engine = self.engine;
        let before: Vec<_> =
            self.lock_only(0)?.namespaces.iter().map(|held| held.active.clone()).collect();
        for new in active.iter().filter(|new| !before.iter().any(|old| Arc::ptr_eq(old, new))) {
            before.iter().filter(|old| old.has_name_of(new)).for_each(|old| new.succeed(old));
            if new.expects_feed() {
                new.begin_epoch(Earlier::Unwatched, engine.seconds());
            }
        }
        for index in 0..engine.shards.len() {
            let shard = self.lock_only(index)?;
            let mut old = std::mem::take(&mut shard.namespaces);
            for active in active {
                let same_name = old.iter_mut().find(|held| held.active.has_name_of(active));
                let counters = same_name.map(|held| std::mem::take(&mut held.counters));
                shard.namespaces.push(HeldNamespace {
                    active: active.clone(),
                    counters: counters.unwrap_or_default(),
                });
            }
            for gone in old {
                shard.counters += &gone.counters;
                if !active.iter().any(|kept| Arc::ptr_eq(kept, &gone.active)) {
                    shard.db_shards[gone.active.db.index()]
                        .change_nulls(|nulls| nulls.clear_if(|_| true));
                }
            }
            for db in engine.databases() {
                shard.recount_quotas(db);
            }
            for db_shard in shard.db_shards.iter_mut() {
                db_shard.flights.void_if(|_, flight| flight.loader != Loader::Store);
            }
        }
        engine.shield.set_in_use(!active.is_empty());
        Ok(())
    }
}
