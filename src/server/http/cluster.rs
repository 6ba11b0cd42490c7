//! The cluster as this node sees it: its nodes, their slots and their moves, and what is wrong.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serde::Serialize;

use super::notices::{Notice, Tone};
use crate::{
    base::slots::{HashSlot, SLOTS, SlotSet},
    cluster::{Cluster, Id, Map, MoveState, Standing},
};

/// A failed move is current for this long, unless its slots are moved again.
const FAILURE_LINGERS: Duration = Duration::from_secs(60);

#[derive(Serialize)]
pub(super) struct Member {
    pub(super) id: Id,
    pub(super) shard: Id,
    address: String,
    is_self: bool,
    pub(super) is_primary: bool,
    pub(super) is_up: bool,
    /// It is a replica that could take over.
    pub(super) is_successor: bool,
    /// Those of its shard.
    pub(super) slots: usize,
    ranges: Vec<(HashSlot, HashSlot)>,
}

#[derive(Serialize)]
pub(super) struct Transfer {
    pub(super) id: Id,
    /// Addresses.
    pub(super) from: String,
    pub(super) to: String,
    slots: usize,
    /// The keys that have come and those that are expected, once the target has said.
    pub(super) progress: Option<(u64, u64)>,
}

#[derive(Serialize)]
pub(super) struct Picture {
    /// Each primary before its replicas, in the order of their slots.
    pub(super) members: Vec<Member>,
    /// Those that are running.
    pub(super) moves: Vec<Transfer>,
    pub(super) epoch: u64,
    pub(super) unassigned_slots: usize,
    /// `None` in an emulated cluster.
    pub(super) etcd_is_up: Option<bool>,
    #[serde(skip)]
    etcd_trouble: Option<String>,
    #[serde(skip)]
    pub(super) hindrance: Option<Hindrance>,
}

/// Why this node answers for no keys.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hindrance {
    Forgotten,
    NoAuthority,
    /// It is a replica, and sends reads to its primary.
    NoData,
}

impl Hindrance {
    pub(super) fn of(cluster: &Cluster) -> Option<Self> {
        let routing = cluster.router.current();
        match routing.standing {
            Standing::Outside => Some(Self::Forgotten),
            Standing::Replica { is_readable: false } => Some(Self::NoData),
            _ => (!cluster.has_authority(&routing)).then_some(Self::NoAuthority),
        }
    }

    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::Forgotten => "not a member of the cluster",
            Self::NoAuthority => "without authority over its slots",
            Self::NoData => "without its shard's data",
        }
    }
}

fn address(map: &Map, node: &Id) -> String {
    match map.nodes.get(node).map(|it| &it.endpoint) {
        Some(endpoint) if endpoint.ip.is_empty() => format!(":{}", endpoint.port_for(false)),
        Some(endpoint) => format!("{}:{}", endpoint.ip, endpoint.port_for(false)),
        None => "a node that has left".into(),
    }
}

fn primary_address(map: &Map, shard: &Id) -> String {
    address(map, map.shards.get(shard).map_or(shard, |it| &it.primary))
}

fn ranges(slots: &SlotSet) -> Vec<(HashSlot, HashSlot)> {
    slots.ranges().map(|range| range.into_inner()).collect()
}

impl Picture {
    pub(super) fn of(cluster: &Cluster) -> Self {
        let (map, presences) = (cluster.router.current().map.clone(), cluster.presences());
        let members = map.nodes.iter().filter_map(|(id, node)| {
            let shard = map.shards.get(&node.shard)?;
            let (is_self, is_primary) = (*id == cluster.id, shard.primary == *id);
            Some(Member {
                id: id.clone(),
                shard: node.shard.clone(),
                address: address(&map, id),
                is_self,
                is_primary,
                is_up: is_self
                    || if is_primary {
                        shard.is_up(&presences)
                    } else {
                        presences.contains_key(id)
                    },
                is_successor: shard.successors.contains_key(id),
                slots: shard.slots.len(),
                ranges: ranges(&shard.slots),
            })
        });
        let mut members: Vec<_> = members.collect();
        members.sort_by_cached_key(|it| {
            (it.slots == 0, it.ranges.first().copied(), it.shard.clone(), !it.is_primary)
        });
        let moves = map.running_moves().map(|(id, it)| Transfer {
            id: id.clone(),
            from: primary_address(&map, &it.from),
            to: primary_address(&map, &it.to),
            slots: it.slots.len(),
            progress: map.progress(id, &presences).map(|it| (it.keys, it.expected_keys)),
        });
        let trouble = cluster.directory.as_ref().map(|it| it.view().trouble);
        Self {
            members,
            moves: moves.collect(),
            epoch: map.head.epoch,
            unassigned_slots: map.unassigned().len(),
            etcd_is_up: trouble.as_ref().map(Option::is_none),
            etcd_trouble: trouble.flatten().map(|error| error.to_string()),
            hindrance: Hindrance::of(cluster),
        }
    }

    pub(super) fn own(&self) -> Option<&Member> {
        self.members.iter().find(|it| it.is_self)
    }

    /// The primaries that are down, and have slots.
    pub(super) fn lost_primaries(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|it| it.is_primary && !it.is_up && it.slots > 0)
    }

    pub(super) fn successors(&self, shard: &Id) -> usize {
        self.members.iter().filter(|it| it.shard == *shard && it.is_successor && it.is_up).count()
    }

    #[rustfmt::skip]
    fn notices(&self) -> Vec<Notice> {
        let etcd = self.etcd_trouble.clone().map(|cause| Notice { cause: Some(cause), ..Notice::new(
            "etcd", Tone::Warn, "etcd does not answer",
            "Slots are served as they are, but none can move and no replica can take over.",
            "What this page says of other nodes may be out of date.") });
        let own = match self.hindrance {
            Some(Hindrance::Forgotten) => Some(Notice::new("forgotten", Tone::Bad, "This node is not in the cluster",
                "CLUSTER FORGET has removed it, and it serves no slots.", "Stop it, or start it with an empty dir to join again.")),
            Some(Hindrance::NoAuthority) => Some(Notice::new("authority", Tone::Bad, "This node may not serve its slots",
                "It cannot rule out that a replica has taken over, so clients get CLUSTERDOWN.",
                "It serves again once it reaches its replicas or etcd.")),
            // Replication has its own notices.
            Some(Hindrance::NoData) | None => None,
        };
        let unassigned = (self.unassigned_slots > 0).then(|| Notice::new("unassigned", Tone::Bad, "Some slots have no node",
            format!("Commands on {} of {SLOTS} slots get CLUSTERDOWN.", self.unassigned_slots), "SW.REBALANCE hands them out, empty."));
        let shards = self.lost_primaries().map(|it| {
            let advice = match self.successors(&it.shard) {
                0 => "No replica can take over by itself. Start the node again, or make sure that it has stopped and send a replica CLUSTER FAILOVER TAKEOVER.",
                _ => "A replica takes over, unless cluster-replica-no-failover forbids it.",
            };
            let text = format!("Its lease in etcd has ended, and it has {} of {SLOTS} slots.", it.slots);
            let notice = Notice::new("shard", Tone::Bad, format!("The primary {} is down", it.address), text, advice);
            Notice { subject: it.shard.clone(), ..notice }
        });
        [own, etcd, unassigned].into_iter().flatten().chain(shards).collect()
    }
}

/// The map does not say when a move failed, so this notes when each failure was first seen.
#[derive(Default)]
pub(super) struct Failures {
    /// Without a time for those that had failed before this node first looked.
    seen: Option<BTreeMap<Id, Option<Instant>>>,
    pub(super) count: u64,
}

impl Failures {
    /// Returns all notices of the cluster.
    pub(super) fn advance(&mut self, cluster: &Cluster, now: Instant) -> Vec<Notice> {
        let (map, mut notices) =
            (cluster.router.current().map.clone(), Picture::of(cluster).notices());
        let mut seen = BTreeMap::new();
        for (id, failed) in &map.moves {
            let MoveState::Failed(reason) = &failed.state else { continue };
            let since = self.seen.as_ref().and_then(|it| it.get(id).copied().unwrap_or(Some(now)));
            seen.insert(id.clone(), since);
            self.count += u64::from(since == Some(now));
            let mut later = map.moves.values().filter(|it| it.epoch > failed.epoch);
            if since.is_none_or(|since| now - since > FAILURE_LINGERS)
                || later.any(|it| it.slots.overlaps(&failed.slots))
            {
                continue;
            }
            let [from, to] = [&failed.from, &failed.to].map(|shard| primary_address(&map, shard));
            let notice = Notice::new(
                "move",
                Tone::Warn,
                format!("A move of slots to {to} has failed"),
                format!("{} slots stay on {from}, with all their keys.", failed.slots.len()),
                "Ask for it again once the cause is gone.",
            );
            notices.push(Notice { subject: id.clone(), cause: Some(reason.clone()), ..notice });
        }
        self.seen = Some(seen);
        notices
    }
}
