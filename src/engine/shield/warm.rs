//! Loads keys before anyone asks: pinned ids, the `warm` list or query, and what was hot before a
//! restart. All of it goes through the source's queue as background work.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout_at};

use super::ActiveNamespace;
use crate::{
    base::{
        Error,
        codec::{Reader, Write},
    },
    engine::{Engine, TxError, closed},
    flight::Outcome,
    keyspace::Db,
};

const IDS_PER_STEP: usize = 512;
const MAX_WARM_IDS: usize = 1_000_000;
const MAX_HOT_IDS: usize = 10_000;
const MIN_HOT_USES: u8 = 2;
const REMEMBER_EVERY: Duration = Duration::from_secs(60);
const MIN_PIN_INTERVAL: Duration = Duration::from_millis(20);
const FIRST_RETRY: Duration = Duration::from_millis(500);
/// A warm-up is given up once it would have to wait this long for its source.
const MAX_RETRY: Duration = Duration::from_secs(600);

pub(super) async fn keep_warm(engine: Arc<Engine>, namespace: Arc<ActiveNamespace>) {
    engine.until_slots().await;
    tokio::join!(
        keep_pins(&engine, &namespace),
        async {
            let mut retry = FIRST_RETRY;
            while let Err(error) = warm_at_start(&engine, &namespace).await {
                if retry == FIRST_RETRY {
                    tracing::warn!(
                        "namespace {:?} is not warm yet: {error}",
                        namespace.policy.name()
                    );
                }
                if retry > MAX_RETRY {
                    break;
                }
                sleep(retry).await;
                retry *= 2;
            }
        },
        async {
            while engine.is_durable() && namespace.load_queue.is_some() {
                sleep(REMEMBER_EVERY).await;
                let namespace = namespace.clone();
                let _tried_again_soon =
                    engine.off_thread(move |engine| Ok(engine.remember_hot_set(&namespace)?)).await;
            }
        }
    );
}

async fn keep_pins(engine: &Engine, namespace: &Arc<ActiveNamespace>) {
    let pins: Vec<Bytes> = namespace.policy.pins.iter().cloned().collect();
    let lifetimes = namespace.policy.lifetimes;
    // Often enough that neither a copy nor a null entry reaches its end, whatever its jitter.
    let null_for = Some(lifetimes.null_for).filter(|life| !life.is_zero());
    let life = lifetimes.fresh_for.min(null_for.unwrap_or(Duration::MAX));
    let interval = life.mul_f64((1.0 - lifetimes.jitter).max(0.5) * 0.9).max(MIN_PIN_INTERVAL);
    while !pins.is_empty() {
        let next_round = Instant::now() + interval;
        let (mut again, mut retry) = (true, FIRST_RETRY);
        while Instant::now() < next_round {
            // Between rounds only the pins that are missing or stale are loaded.
            let wake = match engine.preload(namespace, &pins, std::mem::take(&mut again)).await {
                Ok(()) => next_round,
                Err(_) => {
                    retry = (retry * 2).min(interval);
                    next_round.min(Instant::now() + retry / 2)
                }
            };
            if timeout_at(wake, namespace.pins_wanted.notified()).await.is_ok() {
                sleep(MIN_PIN_INTERVAL).await;
            }
        }
    }
}

async fn warm_at_start(
    engine: &Arc<Engine>,
    namespace: &Arc<ActiveNamespace>,
) -> Result<(), Error> {
    let key = hot_set_key(namespace);
    let remembered = engine
        .off_thread(move |engine| Ok(engine.read_system_key(&key)?))
        .await?
        .unwrap_or_default();
    let mut input = Reader::new(&remembered);
    let hot: Vec<Bytes> =
        std::iter::from_fn(|| input.counted().ok().map(Bytes::copy_from_slice)).collect();
    let hot = engine.preload(namespace, &hot, false).await;
    engine.preload(namespace, &configured_ids(namespace).await?, false).await.and(hot)
}

async fn configured_ids(namespace: &ActiveNamespace) -> Result<Vec<Bytes>, Error> {
    let mut ids = namespace.policy.warm_ids.clone();
    if let (Some(source), Some(query)) = (&namespace.policy.source, &namespace.policy.warm_query) {
        let found = &mut |id: &[u8]| {
            ids.extend((ids.len() < MAX_WARM_IDS).then(|| Bytes::copy_from_slice(id)))
        };
        source.backend.list(Some(query), found).await?;
    }
    Ok(ids)
}

fn hot_set_key(namespace: &ActiveNamespace) -> Vec<u8> {
    [format!("shield:hot:{}:", namespace.policy.db).as_bytes(), &namespace.policy.prefix].concat()
}

impl Engine {
    /// Loads these ids, or with none the namespace's `warm` ones.
    pub(crate) async fn warm(&self, prefix: &[u8], ids: &[Bytes]) -> Result<(), Error> {
        for namespace in self.namespaces_named(Some(prefix))? {
            let unlisted = |error| namespace.unavailable(error);
            let ids = if ids.is_empty() {
                &configured_ids(&namespace).await.map_err(unlisted)?
            } else {
                ids
            };
            self.preload(&namespace, ids, false).await?;
        }
        Ok(())
    }

    /// With `again`, also those that are fresh. An id that fails does not hold up the rest.
    async fn preload(
        &self,
        namespace: &Arc<ActiveNamespace>,
        ids: &[Bytes],
        again: bool,
    ) -> Result<(), Error> {
        let mut outcome = Ok(());
        for ids in ids.chunks(IDS_PER_STEP) {
            let keys: Vec<Vec<u8>> = ids.iter().map(|id| namespace.key(id)).collect();
            let mut flights = Vec::new();
            for key in &keys {
                flights.extend(
                    self.run_in_background(namespace.db, |tx| {
                        tx.shield().preload(namespace, key, again)
                    })
                    .await?,
                );
            }
            for flight in flights {
                if let Outcome::Failed(error) = flight.completed().await {
                    outcome = outcome.and(Err(error));
                }
            }
            if self.stop.is_signalled() {
                return Err(closed());
            }
        }
        outcome
    }

    pub(in crate::engine) fn reload_pins_in(&self, databases: &[Db]) {
        let active = self.shield.active.load();
        active.iter().filter(|it| databases.contains(&it.db)).for_each(|it| it.reload_pins());
    }

    /// For a clean stop. It blocks.
    pub(in crate::engine) fn remember_hot_sets(&self) {
        let active = self.shield.active.load();
        for namespace in active.iter().filter(|it| self.is_durable() && it.load_queue.is_some()) {
            if namespace.expects_feed() {
                let _only_shortens_stale_windows =
                    self.run_blocking(Db::SYSTEM, |tx| super::epochs::save_epochs(tx, namespace));
            }
            let _only_costs_warmth = self.remember_hot_set(namespace);
        }
    }

    fn remember_hot_set(&self, namespace: &ActiveNamespace) -> Result<(), TxError> {
        let mut encoded = Vec::new();
        for (index, shard) in self.shards.iter().enumerate() {
            let mut room = MAX_HOT_IDS.div_ceil(self.shards.len());
            shard.lock().db_shards[namespace.db.index()].visit(
                &self.shards.layout.hashes(index),
                |_, entry| {
                    if room > 0
                        && entry.uses() >= MIN_HOT_USES
                        && namespace.covers(namespace.db, entry.key())
                    {
                        encoded.counted(namespace.id(entry.key()));
                        room -= 1;
                    }
                },
            );
        }
        // After an outage nothing is hot, and the set from before it is the one worth having.
        if encoded.is_empty() {
            Ok(())
        } else {
            self.write_system_key(&hot_set_key(namespace), &encoded)
        }
    }
}
