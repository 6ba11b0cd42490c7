//! A primary's part in moving slots, and in handing its shard to a replica.
//!
//! The target follows the source for the slots. The source then holds their commands, waits until
//! the target has everything, and switches the owner in etcd. Until that one swap the source has all
//! the data, and after it the target has. Either side ends the move in etcd if anything fails, and
//! keys are dropped only once the map says that they are strays.

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Directory,
    map::{Id, Map, MoveState, Presences, Shard},
    member::Context,
};
use crate::{
    base::slots::SlotSet,
    replication::{Purpose, SlotImport},
};

const POLL: Duration = Duration::from_millis(2);
/// Commands are held for no longer than this while the target catches up. If it cannot, the bound
/// grows a little with each attempt, so that a slow network still gets there.
const FIRST_PAUSE: Duration = Duration::from_millis(40);
const MAX_PAUSE: Duration = Duration::from_secs(2);
const PAUSE_GROWTH: f64 = 1.05;
const BETWEEN_PAUSES: Duration = Duration::from_millis(100);
/// How long a `CLUSTER FAILOVER` may hold commands, as in Redis.
const HANDOVER_PAUSE: Duration = Duration::from_secs(5);

impl Directory {
    pub(super) async fn fail_move(&self, id: &Id, reason: String) {
        let fail = |map: &mut Map, _: &Presences| {
            map.end_move(id, MoveState::Failed(reason.clone()));
            Ok(())
        };
        while self.change(fail).await.is_err() {
            sleep(BETWEEN_PAUSES).await;
        }
    }
}

impl Context {
    /// Resolves when clients are routed by a map that has the outcome of our changes so far.
    async fn until_installed(&self) {
        let epoch = self.directory.view().map.head.epoch;
        self.cluster.router.until(|routing| routing.map.head.epoch >= epoch).await;
    }

    /// Call it before held commands are sent to a shard's primary, which would send them back until
    /// it has our map. Clients give up after a few such rounds.
    async fn until_installed_at(&self, primary: impl FnOnce(&Map) -> Option<&Id>) {
        let map = self.directory.view().map;
        let Some(node) = primary(&map).filter(|it| **it != self.cluster.id) else { return };
        let Some(node) = map.nodes.get(node) else { return };
        let request = ["SW.NODE", "AWAIT", &map.head.epoch.to_string()];
        let patience = super::node_timeout(&self.host.config()) / 4;
        let _sent_there_anyway =
            timeout(patience, self.cluster.peers.ask(&node.endpoint, &request)).await;
    }

    /// The source's side.
    pub(super) async fn export(self, id: Id, slots: SlotSet) {
        let (replication, purpose) = (self.host.replication(), Purpose::Move(id.clone()));
        let is_running = || self.directory.view().map.is_running(&id);
        while is_running() && replication.acknowledged(&purpose).is_none() {
            sleep(POLL).await;
        }
        let mut pause = FIRST_PAUSE;
        while is_running() {
            let asked = Instant::now();
            if !replication.deliver_to(&purpose).await {
                // The target knows why, and is given the time to say so.
                sleep(Duration::from_secs(1)).await;
                self.directory.fail_move(&id, "the link to the target broke".into()).await;
            } else if asked.elapsed() < pause / 2 {
                // With etcd away, the commands would be held until it is back.
                if self.directory.refresh().await.is_ok() {
                    let _frozen = self.cluster.router.freeze(&slots).await;
                    if timeout(pause, replication.deliver_to(&purpose)).await == Ok(true) {
                        let switch = |map: &mut Map, _: &Presences| {
                            map.end_move(&id, MoveState::Done);
                            Ok(())
                        };
                        let _tried_again_if_it_failed = self.directory.change(switch).await;
                        let at_target = self.until_installed_at(|map| {
                            let done =
                                map.moves.get(&id).filter(|it| it.state == MoveState::Done)?;
                            Some(&map.shards.get(&done.to)?.primary)
                        });
                        tokio::join!(self.until_installed(), at_target);
                    }
                }
                sleep(BETWEEN_PAUSES).await;
            }
            pause = pause.mul_f64(PAUSE_GROWTH).min(MAX_PAUSE);
        }
    }

    /// The target's side. `counts` are for the keys that have come, and for those that are expected.
    pub(super) async fn import(
        self,
        (map, id): (Arc<Map>, Id),
        unwanted: CancellationToken,
        counts: [Arc<AtomicU64>; 2],
    ) {
        let (moving, config) = (&map.moves[&id], self.host.config());
        let (from, [received, expected]) = (&map.shards[&moving.from], counts);
        let endpoint = &map.nodes[&from.primary].endpoint;
        tracing::info!("Taking over slots {} from {}:{}", moving.slots, endpoint.ip, endpoint.port);
        let estimate = async {
            let keys = self.cluster.peers.ask(endpoint, &["DBSIZE"]).await;
            let keys: u64 = keys.ok().and_then(|keys| keys.parse().ok()).unwrap_or(0);
            let all_slots = from.slots.union(&from.strays).len().max(1);
            expected.store(
                keys * moving.slots.len() as u64 / all_slots as u64,
                std::sync::atomic::Ordering::Relaxed,
            );
            std::future::pending().await
        };
        let import = SlotImport {
            id: id.clone(),
            slots: moving.slots.clone(),
            source: endpoint.address(&config),
            pairing: self.cluster.pairing_with(&from.run, &map),
            unwanted: unwanted.clone(),
            received,
        };
        let host = self.host.clone();
        let reason = tokio::select! {
            outcome = tokio::task::spawn_blocking(move || import.run(&host)) => match outcome {
                Ok(Err(error)) => error.to_string(),
                Err(panic) => panic.to_string(),
            },
            never = estimate => never,
        };
        let failed = self.directory.fail_move(&id, format!("the target says: {reason}"));
        unwanted.run_until_cancelled(failed).await;
        unwanted.run_until_cancelled(self.until_installed()).await;
    }

    pub(super) async fn drop_strays(self, strays: SlotSet, unwanted: CancellationToken) {
        // A replica must have stopped answering for the slots before it is sent the deletes.
        let epoch = self.cluster.router.current().map.head.epoch;
        while !self.cluster.authority.has_told(epoch) && !unwanted.is_cancelled() {
            sleep(POLL).await;
        }
        let (slots, token) = (strays.clone(), unwanted.clone());
        let dropped = self
            .engine
            .off_thread(move |engine| engine.drop_slots(&slots, || !token.is_cancelled()))
            .await;
        let tidy = async {
            tracing::info!("Dropped {} keys of slots {strays}, which are another node's", dropped?);
            self.host.replication().deliver_to_successors().await;
            let forget = |map: &mut Map, _: &Presences| {
                map.led_by(&self.cluster.run)
                    .map(|shard| shard.strays = shard.strays.without(&strays))
            };
            while self.directory.change(forget).await.is_err() {
                sleep(BETWEEN_PAUSES).await;
            }
            self.until_installed().await;
            Ok::<_, crate::base::Error>(())
        };
        if let Some(Err(error)) = unwanted.run_until_cancelled(tidy).await {
            tracing::warn!("Cannot drop the keys of slots {strays}: {error}");
            unwanted.run_until_cancelled(sleep(HANDOVER_PAUSE)).await;
        }
    }

    /// Holds all commands until the successor has every write, and then makes it the primary.
    pub(super) async fn hand_over(self, successor: Id, run: Option<Id>) {
        let frozen = self.cluster.router.freeze(&SlotSet::all()).await;
        self.host.hold_writes(true);
        let purpose = Purpose::Member(run.clone().unwrap_or_default());
        let delivered = timeout(HANDOVER_PAUSE, self.host.replication().deliver_to(&purpose)).await;
        if let Some(run) = run.as_ref().filter(|_| delivered == Ok(true)) {
            let promote = |map: &mut Map, _: &Presences| match map.led_by(&self.cluster.run)? {
                Shard { successors, .. } if successors.get(&successor) == Some(run) => {
                    map.promote((&successor, run), &self.cluster.run)
                }
                _ => Ok(()),
            };
            let _given_up_below = self.directory.change(promote).await;
            let at_successor =
                self.until_installed_at(|map| Some(&map.shard_of(&self.cluster.id)?.1.primary));
            tokio::join!(self.until_installed(), at_successor);
        }
        self.host.hold_writes(false);
        drop(frozen);
        let give_up = |map: &mut Map, _: &Presences| {
            if let Ok(shard) = map.led_by(&self.cluster.run) {
                tracing::warn!(
                    "The failover to {successor} is given up, as it did not catch up in time"
                );
                shard.handover = None;
            }
            Ok(())
        };
        while self.directory.change(give_up).await.is_err() {
            sleep(BETWEEN_PAUSES).await;
        }
        self.until_installed().await;
    }
}
