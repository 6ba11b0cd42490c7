//! Cluster mode. etcd is the only authority on members and slots; clients get Redis Cluster's protocol.
//!
//! - `map`: members, shards and moves, and their changes as pure functions.
//! - `etcd` and `directory`: the map in etcd, and this node's lease.
//! - `member`: makes this node what the map says, failovers included.
//! - `promises`: why two primaries never serve one slot.
//! - `moves` and `rebalance`: carrying moves out, and planning them.
//! - `routing`: what sessions go by.
//! - `peers` and `broadcast`: messages and commands for other nodes.
//! - `turns`: a source's bounds, when there are more nodes than it allows queries.
//! - `identity`: this node's id and address.

mod broadcast;
mod directory;
mod etcd;
mod identity;
mod map;
mod member;
mod moves;
mod peers;
mod promises;
mod rebalance;
mod routing;
mod turns;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::{sync::Notify, task::JoinHandle, time::sleep};
use tokio_util::sync::CancellationToken;

pub(crate) use directory::{Directory, View};
use identity::Identity;
use map::Presence;
pub(crate) use map::{Endpoint, Id, Map, MoveState, Node, Presences};
use member::{Context, Member};
pub(crate) use routing::{Routing, Standing};

use crate::{
    base::{Error, ErrorKind, slots::SlotSet},
    config::{ClusterMode, Config},
    engine::Engine,
    keyspace::Db,
    replication::{Address, Host, random_id},
};

/// Below this a busy node would be taken for dead.
const MIN_NODE_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_NODE_TIMEOUT: Duration = Duration::from_secs(86_400);
const JOIN_RETRY: Duration = Duration::from_millis(250);

pub(crate) fn node_timeout(config: &Config) -> Duration {
    Duration::from_millis(config.cluster_node_timeout).clamp(MIN_NODE_TIMEOUT, MAX_NODE_TIMEOUT)
}

pub(crate) struct Cluster {
    pub(crate) id: Id,
    pub(crate) run: Id,
    /// An emulated cluster has none.
    pub(crate) directory: Option<Arc<Directory>>,
    pub(crate) router: routing::Router,
    authority: promises::Authority,
    promise: Mutex<promises::Promise>,
    peers: peers::Peers,
    pub(crate) lender: turns::Lender,
    owed_purges: broadcast::OwedPurges,
    /// `CLUSTER FAILOVER FORCE` has told this replica to take over.
    is_forced: AtomicBool,
    /// Has the member take a step.
    attention: Notify,
    stop: CancellationToken,
    task: Mutex<Option<JoinHandle<()>>>,
}

/// The forms of `CLUSTER FAILOVER`.
#[derive(Clone, Copy)]
pub(crate) enum Urgency {
    Planned,
    Force,
    /// The operator vouches that the primary has stopped.
    Takeover,
}

/// A node that is in the map, and has yet to take up its role.
pub(crate) struct Joined {
    pub(crate) cluster: Arc<Cluster>,
    membership: Option<(Identity, String, Presence)>,
}

/// Finds what would stop a node's start.
pub(crate) fn check(config: &Config) -> Result<(), Error> {
    if config.cluster_enabled != ClusterMode::Yes {
        return Ok(());
    } else if config.replicaof.is_some() {
        return Err(Error::config(
            "replicaof is not allowed in cluster mode; use CLUSTER REPLICATE",
        ));
    } else if config.replicates_over_tls() {
        config.tls_client()?;
    }
    if (if config.replicates_over_tls() { config.tls_port } else { config.port }) == 0 {
        return Err(Error::config(
            "nodes reach each other on `port`, or with `tls-cluster yes` on `tls-port`",
        ));
    }
    etcd::Etcd::new(Arc::new(ArcSwap::from_pointee(config.clone()))).map(drop)
}

impl Cluster {
    /// Enters the map, for which it waits until etcd answers.
    pub(crate) async fn join(
        engine: &Arc<Engine>,
        config: Arc<ArcSwap<Config>>,
    ) -> Result<Joined, Error> {
        let used = engine.run(Db::FIRST, |tx| tx.databases_with_keys()).await?;
        if let Some(number) = used.iter().filter_map(|db| db.number()).find(|&number| number > 0) {
            return Err(Error::config(format!(
                "a cluster has only database 0, and database {number} has keys"
            )));
        }
        let (settings, run, new_id) = (config.load_full(), random_id(), random_id());
        let presence = |own_ip| Presence {
            run: run.clone(),
            endpoint: identity::endpoint(&settings, own_ip),
            ..Presence::default()
        };
        if settings.cluster_enabled == ClusterMode::Emulated {
            let mut map = Map::default();
            map.join((&run, &presence("")), true, &new_id).map_err(Error::config)?;
            map.head.epoch = 1;
            let cluster = Self::new(run.clone(), run, (None, new_id), config);
            engine.set_ownership(&SlotSet::all(), None);
            cluster.router.install(&map.into(), &cluster.id, Standing::Primary);
            return Ok(Joined { cluster, membership: None });
        }
        let (identity, known) = Identity::open(&settings)?;
        let directory = Directory::new(config.clone(), known)?;
        let own_ip = identity::own_ip(&settings, &directory.etcd.members);
        let (presence, began, mut told) = (presence(&own_ip), Instant::now(), String::new());
        let attempt = async || {
            let rival = directory.refresh().await?.remove(&identity.id);
            // One at our own address has ended, since we have its port.
            if let Some(Endpoint { ip, port, .. }) =
                rival.map(|it| it.endpoint).filter(|it| *it != presence.endpoint)
            {
                let has_waited =
                    began.elapsed() > 2 * node_timeout(&settings).max(Duration::from_secs(2));
                let kind = if has_waited { ErrorKind::Config } else { ErrorKind::Unavailable };
                return Err(Error::new(
                    kind,
                    format!("a node with this one's id has a lease at {ip}:{port}"),
                ));
            }
            directory
                .change(|map, _| {
                    map.join((&identity.id, &presence), used.contains(&Db::FIRST), &new_id)
                })
                .await?;
            directory.announce(&identity.id, presence.clone()).await
        };
        while let Err(error) = attempt().await {
            if error.kind() != ErrorKind::Unavailable {
                return Err(Error::config(format!("cannot join the cluster: {error}")));
            } else if std::mem::replace(&mut told, error.to_string()) != told {
                tracing::warn!("Waiting to join the cluster: {error}");
            }
            directory.etcd.rotate();
            sleep(JOIN_RETRY).await;
        }
        tracing::info!("Node {} of the cluster {:?}", identity.id, settings.cluster_name);
        let name = directory.view().map.head.cluster.clone();
        let cluster = Self::new(identity.id.clone(), run, (Some(directory.into()), name), config);
        Ok(Joined { cluster, membership: Some((identity, own_ip, presence)) })
    }

    fn new(
        id: Id,
        run: Id,
        (directory, cluster): (Option<Arc<Directory>>, Id),
        config: Arc<ArcSwap<Config>>,
    ) -> Arc<Self> {
        let (promise, owed_purges, is_forced, attention, stop, task) = Default::default();
        Arc::new(Self {
            id,
            run,
            directory,
            router: routing::Router::new(),
            authority: promises::Authority::new(),
            promise,
            peers: peers::Peers::new(cluster, config),
            lender: turns::Lender::default(),
            owed_purges,
            is_forced,
            attention,
            stop,
            task,
        })
    }

    /// Whether this node, if `routing` makes it a primary, may answer what has arrived so far.
    #[inline]
    pub(crate) fn has_authority(&self, routing: &Routing) -> bool {
        match routing.standing {
            Standing::Primary => self.authority.is_held(),
            Standing::Restarted => false,
            Standing::Replica { .. } | Standing::Outside => true,
        }
    }

    /// Who is up, as far as is known here.
    pub(crate) fn presences(&self) -> Arc<Presences> {
        let alone =
            || [(self.id.clone(), Presence { run: self.run.clone(), ..Presence::default() })];
        self.directory.as_ref().map_or_else(|| Arc::new(alone().into()), |it| it.view().presences)
    }

    /// Our run, that of the node which we mean to follow, and the epoch of the map that says so.
    fn pairing_with(&self, run: &Id, map: &Map) -> String {
        format!("{} {run} {}", self.run, map.head.epoch)
    }

    /// For a replica's link to its primary.
    pub(crate) fn pairing(&self) -> Option<String> {
        let map = self.directory.as_ref()?.view().map;
        Some(self.pairing_with(
            &map.shard_of(&self.id).map(|(_, it)| it.run.clone()).unwrap_or_default(),
            &map,
        ))
    }

    /// `CLUSTER FAILOVER` on a replica. With a living primary it is always a handover.
    pub(crate) async fn fail_over(
        &self,
        directory: &Directory,
        urgency: Urgency,
    ) -> Result<(), Error> {
        let ask = |map: &mut Map, presences: &Presences| {
            let id = map.node(&self.id)?.shard.clone();
            let shard = map.shards.get_mut(&id).filter(|shard| shard.primary != self.id);
            let shard = shard.ok_or("You should send CLUSTER FAILOVER to a replica")?;
            let is_successor = shard.successors.get(&self.id) == Some(&self.run);
            match (shard.is_up(presences), urgency) {
                (true, _) if is_successor => shard.handover = Some(self.id.clone()),
                (true, _) => {
                    return Err("This replica has not caught up with its master yet".into());
                }
                (false, Urgency::Planned) => {
                    return Err(
                        "Master is down or failed, please use CLUSTER FAILOVER FORCE".into()
                    );
                }
                (false, Urgency::Force) if !is_successor => {
                    return Err(
                        "This replica may lack writes, and its master may only be cut off \
                                from etcd. Make sure that it has stopped, and then use CLUSTER \
                                FAILOVER TAKEOVER"
                            .into(),
                    );
                }
                (false, _) => self.is_forced.store(true, Relaxed),
            }
            Ok(())
        };
        directory.request(ask).await
    }

    /// Called once no client is served any more.
    pub(crate) async fn stop(&self) {
        self.stop.cancel();
        let task = self.task.lock().take();
        if let Some(task) = task {
            let _ended_either_way = task.await;
        }
    }
}

impl Joined {
    /// Whom replication is to follow from its start.
    pub(crate) fn primary(&self, config: &Config) -> Option<Address> {
        let Some(directory) = &self.cluster.directory else { return config.replicaof.clone() };
        let map = directory.view().map;
        let (_, shard) =
            map.shard_of(&self.cluster.id).filter(|(_, it)| it.primary != self.cluster.id)?;
        Some(map.nodes[&shard.primary].endpoint.address(config))
    }

    /// Takes up the role, once replication has started.
    pub(crate) async fn start(self, host: Arc<dyn Host>, engine: Arc<Engine>) {
        let cluster = self.cluster;
        let (Some(directory), Some((identity, own_ip, presence))) =
            (cluster.directory.clone(), self.membership)
        else {
            return;
        };
        let context =
            Context { cluster: cluster.clone(), directory: directory.clone(), host, engine };
        let (mut member, stop, identity) =
            (Member::new(context, own_ip, presence), cluster.stop.clone(), Arc::new(identity));
        *cluster.task.lock() = Some(tokio::spawn(async move {
            let remember = async {
                let (mut views, mut saved) = (directory.subscribe(), 0);
                while let Ok(map) =
                    views.wait_for(|it| it.map.head.epoch > saved).await.map(|it| it.map.clone())
                {
                    let identity = identity.clone();
                    saved = map.head.epoch;
                    if let Ok(Err(error)) =
                        tokio::task::spawn_blocking(move || identity.save(&map)).await
                    {
                        tracing::warn!("{error}");
                    }
                }
            };
            let work = async {
                // Until the watch has begun nobody seems to be up, which must not look like a failure.
                let _the_sender_is_ours =
                    directory.subscribe().wait_for(|it| !it.presences.is_empty()).await.map(drop);
                tokio::join!(member.run(), remember)
            };
            tokio::select! {
                _ = directory.follow() => {}
                _ = work => {}
                () = stop.cancelled() => {}
            }
            member.stop().await;
            directory.withdraw().await;
        }));
        // A restarted primary mostly has its slots back at once, and then no client sees it without.
        cluster.router.until(|routing| routing.map.head.epoch > 0).await;
        let resumed = cluster.router.until(|routing| routing.standing != Standing::Restarted);
        let _served_as_down_meanwhile = tokio::time::timeout(Duration::from_secs(1), resumed).await;
    }
}
