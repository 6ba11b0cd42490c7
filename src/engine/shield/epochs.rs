//! Makes all of a namespace's copies stale or void at once, wherever they are stored.

use std::sync::Arc;

use super::{ActiveNamespace, Age, Epochs, VOID_NOTE, is_valid_copy, namespace_of};
use crate::{
    base::Error,
    engine::{Engine, Event, Intent, Listed, Ttl, Tx, TxError},
    keyspace::Db,
};

/// Deletes void copies in the background, one pass at a time however often they are voided.
pub(super) async fn purge_when_asked(engine: Arc<Engine>, namespace: Arc<ActiveNamespace>) {
    loop {
        namespace.purge_wanted.notified().await;
        let db = namespace.db;
        let _left_to_lookups = engine.off_thread(move |engine| engine.purge_void_copies(db)).await;
    }
}

impl Engine {
    /// Voids every copy, null entry and load of a namespace.
    pub(crate) async fn invalidate_namespace(self: &Arc<Self>, prefix: &[u8]) -> Result<(), Error> {
        for namespace in self.namespaces_named(Some(prefix))? {
            self.begin_epoch(&namespace, Age::Void).await?;
            self.off_thread(move |engine| engine.purge_void_copies(namespace.db)).await?;
        }
        Ok(())
    }

    /// Makes all that was loaded so far at least `age`, and forgets what was not found.
    pub(super) async fn begin_epoch(
        &self,
        namespace: &ActiveNamespace,
        age: Age,
    ) -> Result<(), Error> {
        self.forget_earlier(namespace, age);
        let saved = self.run(Db::SYSTEM, |tx| {
            save_epochs(tx, namespace)?;
            if age == Age::Void {
                let note = [VOID_NOTE, &namespace.policy.prefix].concat();
                tx.in_db(namespace.db, |tx| tx.relay(&[b"PING", &note]));
            }
            Ok(())
        });
        saved.await
    }

    pub(super) fn forget_earlier(&self, namespace: &ActiveNamespace, age: Age) {
        namespace.begin_epoch(age, self.seconds());
        self.forget_absences(namespace);
        namespace.reload_pins();
        if age == Age::Void {
            self.observer.get().inspect(|observer| observer.replaced(&[namespace.db]));
        }
    }

    pub(super) fn forget_absences(&self, namespace: &ActiveNamespace) {
        for shard in self.shards.iter() {
            let db_shard = &mut shard.lock().db_shards[namespace.db.index()];
            db_shard.change_nulls(|nulls| nulls.clear_if(|group| group == namespace.null_group));
            db_shard.flights.void_if(|key, _| key.starts_with(&namespace.policy.prefix));
        }
    }

    /// Deletes the copies that any lookup would, so that `SCAN` and `DBSIZE` agree. It blocks.
    pub(super) fn purge_void_copies(&self, db: Db) -> Result<(), Error> {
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
}

pub(super) fn save_epochs(tx: &mut Tx<'_>, namespace: &ActiveNamespace) -> Result<(), TxError> {
    let key = Epochs::key(&namespace.policy);
    let saved = tx.begin(Intent::Write, &[&key]).and_then(|()| {
        tx.put_string(&key, &namespace.epochs().encode(), Ttl::Clear, Event::SILENT)
    });
    tx.finish();
    saved
}
