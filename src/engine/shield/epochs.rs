//! Makes all of a namespace's copies unwatched or void at once, wherever they are stored, and
//! deletes void copies in the background.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    ActiveNamespace, Earlier, Epochs, is_of_definition, namespace_of, policy::Filler,
    replica::VOID_NOTE,
};
use crate::{
    base::{Error, Throttle},
    engine::{Engine, Event, Intent, Listed, Ttl, Tx, TxError},
    keyspace::Db,
};

/// Sweeps take at most one part in this many of the time.
const SWEEP_REST_FACTOR: u32 = 20;
const MIN_SWEEP_REST: Duration = Duration::from_secs(1);

/// One pass at a time, however often copies are voided.
pub(super) async fn sweep_when_asked(engine: Arc<Engine>) {
    loop {
        engine.shield.sweep_wanted.notified().await;
        let began = Instant::now();
        let sweep =
            engine.off_thread(|engine| engine.databases().try_for_each(|db| engine.sweep(db)));
        let _left_to_lookups = sweep.await;
        sleep((began.elapsed() * SWEEP_REST_FACTOR).max(MIN_SWEEP_REST)).await;
    }
}

impl Engine {
    /// Voids every copy, null entry and load of a namespace.
    pub(crate) async fn invalidate_namespace(self: &Arc<Self>, prefix: &[u8]) -> Result<(), Error> {
        for namespace in self.namespaces_named(Some(prefix))? {
            self.forget_earlier(&namespace, Earlier::Void);
            self.record_epoch(&namespace, Earlier::Void).await?;
            self.off_thread(move |engine| engine.sweep(namespace.db)).await?;
        }
        Ok(())
    }

    /// Saves a namespace's epochs, and tells replicas if earlier copies are void.
    pub(super) async fn record_epoch(
        &self,
        namespace: &ActiveNamespace,
        earlier: Earlier,
    ) -> Result<(), Error> {
        let saved = self.run(Db::SYSTEM, |tx| {
            save_epochs(tx, namespace)?;
            if earlier == Earlier::Void {
                let note = [VOID_NOTE, &namespace.policy.prefix].concat();
                tx.in_db(namespace.db, |tx| tx.relay(&[b"PING", &note]));
            }
            Ok(())
        });
        saved.await
    }

    /// Begins an epoch and forgets what was not found. Returns the epoch.
    pub(super) fn forget_earlier(&self, namespace: &ActiveNamespace, earlier: Earlier) -> u32 {
        if namespace.filler == Filler::Application {
            // The application may be about to set what it read before now.
            let stamp = self.shield.tags.tick(self.now());
            namespace.purge_all(stamp);
            namespace.cache_aside.note_watched(stamp);
            if earlier == Earlier::Void || namespace.watch.lock().was_live {
                namespace.void_earlier_keys();
            }
            self.shield.sweep_wanted.notify_one();
        }
        let epoch = namespace.begin_epoch(earlier, self.seconds());
        self.forget_absences(namespace);
        namespace.reload_pins();
        self.observer.get().inspect(|observer| observer.replaced(&[namespace.db]));
        epoch
    }

    pub(super) fn forget_absences(&self, namespace: &ActiveNamespace) {
        for shard in self.shards.iter() {
            let db_shard = &mut shard.lock().db_shards[namespace.db.index()];
            db_shard.change_nulls(|nulls| nulls.clear_if(|group| group == namespace.null_group));
            db_shard.flights.disown_if(|key| key.starts_with(&namespace.policy.prefix));
        }
    }

    /// Deletes the copies that any lookup would, so that `SCAN` and `DBSIZE` agree. It blocks.
    pub(super) fn sweep(&self, db: Db) -> Result<(), Error> {
        let active = self.shield.active.load_full();
        let is_void = |listed: &Listed| {
            let namespace = namespace_of(&active, db, listed.key).map(Arc::as_ref);
            listed.meta.copy().is_some_and(|copy| {
                !is_of_definition(namespace, listed.key, &listed.meta)
                    || self.is_purged(&listed.meta)
                    || namespace.is_some_and(|it| copy.provenance.began < it.purged_at())
            })
        };
        let mut throttle = Throttle::new();
        self.for_each_key(db, is_void, |key| {
            throttle.yield_now();
            Ok(self.run_blocking(db, |tx| {
                tx.begin(Intent::Write, &[key]).and_then(|()| tx.expire_if_due(key))
            })?)
        })
    }
}

pub(super) fn save_epochs(tx: &mut Tx<'_>, namespace: &ActiveNamespace) -> Result<(), TxError> {
    let key = Epochs::key(&namespace.policy);
    let saved = tx.begin(Intent::Write, &[&key]).and_then(|()| {
        tx.put_string(&key, &namespace.epochs().encode(), Ttl::Clear, Event::SILENT)
    });
    tx.finish();
    saved
}
