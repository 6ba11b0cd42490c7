//! The one task that makes this node what the map says, and asks for the changes that are its to ask.
//!
//! Each step looks at the latest view and at nothing that came before, so missed news does no harm.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Cluster, Directory, Standing, View, identity,
    map::{Candidacy, Endpoint, Id, Map, Presence, Presences, Progress, Shard},
    node_timeout, promises,
    turns::Borrower,
};
use crate::{
    base::{Error, slots::SlotSet},
    engine::{Engine, Sharing, Tx},
    keyspace::Db,
    replication::{Address, Host, Offset, Replication},
};

const TICK: Duration = Duration::from_millis(50);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// What the tasks of a node work with.
#[derive(Clone)]
pub(super) struct Context {
    pub(super) cluster: Arc<Cluster>,
    pub(super) directory: Arc<Directory>,
    pub(super) host: Arc<dyn Host>,
    pub(super) engine: Arc<Engine>,
}

type Task = AbortOnDropHandle<()>;

fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Task {
    Task::new(tokio::spawn(work))
}

/// An import, or the dropping of strays. They take turns, as both may concern the same slots.
struct Chore {
    task: Task,
    unwanted: CancellationToken,
    /// An import's move, with the keys that have come and that are expected.
    import: Option<(Id, [Arc<AtomicU64>; 2])>,
}

pub(super) struct Member {
    context: Context,
    own_ip: String,
    /// What clients are routed by.
    installed: (u64, Standing),
    /// The primary that replication has been pointed at, with its run.
    followed: Option<(Address, Id)>,
    /// The shard whose data this node is known to have.
    data_of: Option<Id>,
    /// How far its data was at the start.
    restarted_at: Option<Offset>,
    presence: Presence,
    /// etcd is known to have that presence.
    is_announced: bool,
    progress_at: Instant,
    /// For each run of a replica.
    heartbeats: BTreeMap<(Id, Endpoint), Task>,
    exports: BTreeMap<Id, Task>,
    handover: Option<Task>,
    chore: Option<Chore>,
}

impl Drop for Chore {
    fn drop(&mut self) {
        self.unwanted.cancel();
    }
}

impl Member {
    pub(super) fn new(context: Context, own_ip: String, presence: Presence) -> Self {
        let (followed, data_of, heartbeats, exports, handover, chore) = Default::default();
        Self {
            restarted_at: context.host.replication().position(),
            context,
            own_ip,
            installed: (0, Standing::Outside),
            followed,
            data_of,
            presence,
            is_announced: true,
            progress_at: Instant::now(),
            heartbeats,
            exports,
            handover,
            chore,
        }
    }

    pub(super) async fn run(&mut self) {
        let mut views = self.context.directory.subscribe();
        loop {
            let view = views.borrow_and_update().clone();
            if let Err(error) = self.step(&view).await {
                tracing::debug!("cluster: {error}");
                tokio::time::sleep(TICK).await;
            }
            tokio::select! {
                _ = views.changed() => {}
                () = self.context.cluster.attention.notified() => {}
                () = tokio::time::sleep(TICK) => {}
            }
        }
    }

    /// Ends the threads that use the engine.
    pub(super) async fn stop(mut self) {
        if let Some(chore) = &mut self.chore {
            chore.unwanted.cancel();
            let _ended_either_way = (&mut chore.task).await;
        }
    }

    pub(super) async fn step(&mut self, view: &View) -> Result<(), Error> {
        let Context { cluster, directory, host, .. } = self.context.clone();
        let (map, own) = (&view.map, view.map.shard_of(&cluster.id));
        let standing = self.standing(map, own);
        // Before slots are served or dropped, nothing more may be sent or applied for their move.
        host.replication().end_moves(|id| map.is_running(id));
        if let Some(chore) = &self.chore
            && (standing != Standing::Primary
                || chore.import.as_ref().is_some_and(|(id, _)| !map.is_running(id)))
        {
            chore.unwanted.cancel();
        }
        if self.installed != (map.head.epoch, standing) {
            self.install(map, standing).await?;
        }
        match (own, standing) {
            (Some((id, shard)), Standing::Primary) => self.lead(view, id, shard).await?,
            (Some((_, shard)), _) if !shard.is_up(&view.presences) => {
                self.stand(view, shard).await?
            }
            (Some((_, shard)), _) => self.follow(map, shard).await?,
            (None, _) => {}
        }
        let endpoint = identity::endpoint(&host.config(), &self.own_ip);
        if own.is_some() && endpoint != self.presence.endpoint {
            let presence = Presence { endpoint, ..self.presence.clone() };
            directory
                .change(|map, _| {
                    map.node(&cluster.id)
                        .map(drop)
                        .and_then(|()| map.join((&cluster.id, &presence), false, &cluster.id))
                })
                .await?;
            self.announce(|own| own.endpoint = presence.endpoint).await?;
        }
        Ok(())
    }

    fn standing(&mut self, map: &Map, own: Option<(&Id, &Shard)>) -> Standing {
        let (cluster, host) = (&self.context.cluster, &self.context.host);
        let Some((id, shard)) = own else { return Standing::Outside };
        let follows_it = self.followed.as_ref().is_some_and(|(_, run)| *run == shard.run);
        if shard.run == cluster.run
            || (follows_it && host.replication().standing().link_up == Some(true))
        {
            self.data_of = Some(id.clone());
        }
        if shard.run == cluster.run {
            Standing::Primary
        } else if shard.primary == cluster.id {
            Standing::Restarted
        } else {
            // On a newer map the primary may be dropping slots that this one still gives it.
            let is_current = cluster.promise.lock().primary_epoch <= map.head.epoch;
            Standing::Replica { is_readable: self.data_of.as_ref() == Some(id) && is_current }
        }
    }

    async fn install(&mut self, map: &Arc<Map>, standing: Standing) -> Result<(), Error> {
        let Context { cluster, engine, host, .. } = self.context.clone();
        let (was_primary, is_primary) =
            (self.installed.1 == Standing::Primary, standing == Standing::Primary);
        if is_primary && !was_primary {
            cluster.router.drain().await;
            self.set_primary(None).await?;
            (self.followed, cluster.promise.lock().open_to) = (None, None);
            cluster.authority.require([].iter(), |_| false);
            cluster.is_forced.store(false, Relaxed);
        }
        let own = map.shard_of(&cluster.id).map(|(_, shard)| shard);
        let successors = own
            .filter(|_| is_primary)
            .iter()
            .flat_map(|it| it.successors.values().cloned())
            .collect();
        host.replication().set_successors(successors);
        // Primaries come first, as they have the most use for a share that cannot be equal.
        let mut loaders: Vec<_> =
            map.nodes.iter().filter(|(_, node)| map.is_in_use(&node.shard)).collect();
        loaders.sort_by_key(|(id, node)| map.shards[&node.shard].primary != **id);
        let place = loaders.iter().position(|(id, _)| **id == cluster.id).unwrap_or(loaders.len());
        let slots = own.map(|shard| shard.slots.clone()).unwrap_or_default();
        let nodes: Vec<_> =
            loaders.iter().map(|(id, node)| ((*id).clone(), node.endpoint.clone())).collect();
        let (count, turns) =
            (nodes.len().max(1), Box::new(Borrower { cluster: Arc::downgrade(&cluster), nodes }));
        engine.set_ownership(&slots, Some(Sharing { place, nodes: count, turns }));
        let before = cluster.router.current().slots.clone();
        cluster.router.install(map, &cluster.id, standing);
        cluster.peers.retain(|endpoint| map.nodes.values().any(|node| node.endpoint == *endpoint));
        if before != slots {
            tracing::info!("This node's shard has slots [{slots}]");
        }
        if was_primary && !is_primary {
            self.heartbeats.clear();
            cluster.router.drain().await;
        }
        if standing == Standing::Outside {
            tracing::warn!("This node has been forgotten, and serves no slots");
        }
        self.installed = (map.head.epoch, standing);
        Ok(())
    }

    /// Stops any link, and says whether it could. A replica that is loading has to finish first.
    async fn suspend(&mut self) -> Result<bool, Error> {
        let Context { engine, host, .. } = &self.context;
        let is_suspended =
            engine.run_in_background(Db::FIRST, |tx| Replication::suspend(host, tx)).await?;
        self.followed.take_if(|_| is_suspended);
        Ok(is_suspended)
    }

    async fn set_primary(&mut self, primary: Option<Address>) -> Result<(), Error> {
        if !self.suspend().await? {
            return Err(Error::config("the role cannot change while a snapshot loads"));
        }
        let Context { engine, host, .. } = &self.context;
        let set = |tx: &mut Tx<'_>| Replication::set_primary(host.clone(), tx, primary.clone());
        engine.run_in_background(Db::FIRST, set).await.map(drop)
    }

    async fn announce(&mut self, change: impl FnOnce(&mut Presence)) -> Result<(), Error> {
        let before = self.presence.clone();
        change(&mut self.presence);
        if self.presence != before || !self.is_announced {
            self.is_announced = false;
            self.context
                .directory
                .announce(&self.context.cluster.id, self.presence.clone())
                .await?;
            self.is_announced = true;
        }
        Ok(())
    }

    async fn follow(&mut self, map: &Map, shard: &Shard) -> Result<(), Error> {
        let Context { cluster, host, .. } = self.context.clone();
        cluster.promise.lock().open_to = Some(shard.run.clone());
        cluster.is_forced.store(false, Relaxed);
        // Others must not go by an offset that this node has passed.
        self.announce(|own| (own.candidacy, own.progress) = (None, None)).await?;
        self.point_at(map, shard, &*host).await
    }

    async fn point_at(&mut self, map: &Map, shard: &Shard, host: &dyn Host) -> Result<(), Error> {
        let wanted =
            (map.nodes[&shard.primary].endpoint.address(&host.config()), shard.run.clone());
        if self.followed.as_ref() != Some(&wanted) {
            self.set_primary(Some(wanted.0.clone())).await?;
            self.followed = Some(wanted);
        }
        Ok(())
    }

    /// The primary's run has no lease.
    async fn stand(&mut self, view: &View, shard: &Shard) -> Result<(), Error> {
        let Context { cluster, directory, host, .. } = self.context.clone();
        let (is_restarted, is_forced) =
            (shard.primary == cluster.id, cluster.is_forced.load(Relaxed));
        let is_successor = shard.successors.get(&cluster.id) == Some(&cluster.run);
        let candidacy = |offset| Some(Candidacy { after: shard.run.clone(), offset });
        if !(is_restarted
            || is_forced
            || (is_successor && !host.config().cluster_replica_no_failover))
        {
            // It may only have lost etcd, and still need our promises.
            cluster.promise.lock().open_to = Some(shard.run.clone());
            self.point_at(&view.map, shard, &*host).await?;
            return self.announce(|own| own.candidacy = candidacy(None)).await;
        }
        let promised_until = {
            let promise = &mut *cluster.promise.lock();
            promise.open_to = None;
            promise.until.filter(|_| !shard.has_restarted(&view.presences))
        };
        // Until then the primary may take writes, and this node goes on receiving them.
        if promised_until.is_some_and(|until| Instant::now() < until) {
            return Ok(());
        }
        let offset = if is_restarted {
            self.restarted_at
        } else if self.followed.is_none() || self.suspend().await? {
            host.replication().position()
        } else {
            None
        };
        self.announce(|own| own.candidacy = candidacy(offset)).await?;
        let take_over = |map: &mut Map, presences: &Presences| {
            let current = map.shard_of(&cluster.id).map(|(_, shard)| shard);
            let wins = current.is_some_and(|it| {
                let is_chosen =
                    (is_forced && offset.is_some()) || it.winner(presences) == Some(&cluster.id);
                it.run == shard.run && !it.is_up(presences) && is_chosen
            });
            if wins { map.promote((&cluster.id, &cluster.run), &shard.run) } else { Ok(()) }
        };
        directory.change(take_over).await
    }

    async fn lead(&mut self, view: &View, id: &Id, shard: &Shard) -> Result<(), Error> {
        let (context, map) = (self.context.clone(), &view.map);
        self.exports.retain(|_, task| !task.is_finished());
        for (move_id, moving) in map.running_moves().filter(|(_, it)| it.from == *id) {
            let export = || spawn(context.clone().export(move_id.clone(), moving.slots.clone()));
            self.exports.entry(move_id.clone()).or_insert_with(export);
        }
        self.handover.take_if(|task| task.is_finished());
        if let (Some(successor), None) = (&shard.handover, &self.handover) {
            let run = shard.successors.get(successor).cloned();
            self.handover = Some(spawn(context.clone().hand_over(successor.clone(), run)));
        }
        self.chore.take_if(|chore| chore.task.is_finished());
        if self.chore.is_none() {
            self.chore = self.next_chore(map, id, shard.strays.without(&shard.slots));
        }
        self.review_successors(view, id, shard).await?;
        for (move_id, moving) in
            map.running_moves().filter(|(_, it)| it.from == *id || it.to == *id)
        {
            let other = &map.shards[if moving.from == *id { &moving.to } else { &moving.from }];
            let fail = |map: &mut Map, presences: &Presences| {
                if !other.is_up(presences) {
                    map.end_move(
                        move_id,
                        super::MoveState::Failed(format!("the node {} is down", other.primary)),
                    );
                }
                Ok(())
            };
            if !other.is_up(&view.presences) {
                context.directory.request(fail).await?;
            }
        }
        let import = self.chore.as_ref().and_then(|chore| chore.import.as_ref());
        let progress = import.map(|(id, [keys, expected])| Progress {
            id: id.clone(),
            keys: keys.load(Relaxed),
            expected_keys: expected.load(Relaxed),
        });
        if self.progress_at.elapsed() > PROGRESS_INTERVAL && view.trouble.is_none() {
            self.progress_at = Instant::now();
            self.announce(|own| (own.candidacy, own.progress) = (None, progress)).await?;
        }
        Ok(())
    }

    fn next_chore(&self, map: &Arc<Map>, id: &Id, strays: SlotSet) -> Option<Chore> {
        let (context, unwanted) = (self.context.clone(), CancellationToken::new());
        let arriving = map.running_moves().filter(|(_, it)| it.to == *id);
        let (task, import) = match arriving.min_by_key(|(_, it)| it.epoch) {
            Some((id, _)) => {
                let counts: [Arc<AtomicU64>; 2] = Default::default();
                let work =
                    context.import((map.clone(), id.clone()), unwanted.clone(), counts.clone());
                (self.attend_after(work), Some((id.clone(), counts)))
            }
            None if strays.is_empty() => return None,
            None => (self.attend_after(context.drop_strays(strays, unwanted.clone())), None),
        };
        Some(Chore { task, unwanted, import })
    }

    fn attend_after(&self, work: impl Future<Output = ()> + Send + 'static) -> Task {
        let cluster = self.context.cluster.clone();
        spawn(async move {
            work.await;
            cluster.attention.notify_one();
        })
    }

    /// Makes successors of the replicas that promise and follow, and of no others.
    async fn review_successors(
        &mut self,
        view: &View,
        id: &Id,
        shard: &Shard,
    ) -> Result<(), Error> {
        let Context { cluster, directory, host, .. } = self.context.clone();
        let replicas = view.map.members(id).into_iter().skip(1).filter_map(|(node, it)| {
            let run = view.presences.get(node).map(|it| &it.run).or(shard.successors.get(node))?;
            Some((node.clone(), (run.clone(), it.endpoint.clone())))
        });
        let replicas: BTreeMap<_, _> = replicas.collect();
        self.heartbeats.retain(|key, _| replicas.values().any(|replica| replica == key));
        for (run, endpoint) in replicas.values() {
            let beat = || {
                spawn(promises::keep_in_touch(
                    cluster.clone(),
                    host.clone(),
                    endpoint.clone(),
                    run.clone(),
                ))
            };
            self.heartbeats.entry((run.clone(), endpoint.clone())).or_insert_with(beat);
        }
        let is_known = |run: &Id| {
            replicas.values().any(|it| it.0 == *run)
                || shard.successors.values().any(|it| it == run)
        };
        cluster.authority.require(shard.successors.values(), is_known);
        let period = node_timeout(&host.config());
        let fit = replicas.iter().filter(|(_, (run, _))| cluster.authority.is_fit(run, period));
        let fit: BTreeMap<_, _> = fit.map(|(node, (run, _))| (node.clone(), run.clone())).collect();
        if fit == shard.successors {
            return Ok(());
        }
        // A replica may learn that it is a successor before we do.
        cluster.authority.require(shard.successors.values().chain(fit.values()), is_known);
        let set = |map: &mut Map, _: &Presences| {
            let members = fit
                .iter()
                .filter(|(node, _)| map.nodes.get(*node).is_some_and(|it| it.shard == *id));
            let members = members.map(|(node, run)| (node.clone(), run.clone())).collect();
            map.led_by(&cluster.run).map(|shard| shard.successors = members)
        };
        directory.change(set).await?;
        tracing::info!("{} of {} replicas could take over", fit.len(), replicas.len());
        Ok(())
    }
}
