//! The cluster's members, slots and moves, and every change that can be made to them.
//!
//! These functions only decide. A change counts once etcd has taken it, and may be tried again on a
//! newer map, where it must notice if it has been made already.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    base::slots::SlotSet,
    config::Config,
    replication::{Address, Offset},
};

/// So many finished moves, and so many forgotten nodes, stay on record.
const REMEMBERED: usize = 32;

/// Forty hexadecimal digits. It names a cluster, node, shard or move, or a *run*: one life of a
/// node's process.
pub(crate) type Id = String;

/// Why a change is refused, in Redis's words where it has any.
pub(crate) type Refusal = String;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Map {
    pub(crate) head: Head,
    pub(crate) nodes: BTreeMap<Id, Node>,
    pub(crate) shards: BTreeMap<Id, Shard>,
    pub(crate) moves: BTreeMap<Id, Move>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Head {
    pub(crate) cluster: Id,
    /// Counts the changes. At 0 there is no cluster yet.
    pub(crate) epoch: u64,
    pub(super) forgotten: Vec<Id>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Node {
    pub(crate) shard: Id,
    pub(crate) endpoint: Endpoint,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    /// Empty for the address that a client has used.
    pub(crate) ip: String,
    pub(crate) hostname: Option<String>,
    pub(crate) port: u16,
    pub(crate) tls_port: u16,
}

/// A primary, its replicas and their slots.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shard {
    pub(crate) primary: Id,
    /// The one run of the primary that may serve the slots.
    pub(crate) run: Id,
    /// When the primary or the slots last changed.
    pub(crate) epoch: u64,
    pub(crate) slots: SlotSet,
    /// Slots that are not its own, whose keys it has yet to drop.
    pub(crate) strays: SlotSet,
    /// The replicas that may take over, each with its run. Only the primary adds to them.
    pub(crate) successors: BTreeMap<Id, Id>,
    /// The successor that has asked for a `CLUSTER FAILOVER`.
    pub(super) handover: Option<Id>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Move {
    /// When it was asked for.
    pub(crate) epoch: u64,
    /// Shards.
    pub(crate) from: Id,
    pub(crate) to: Id,
    pub(crate) slots: SlotSet,
    pub(crate) state: MoveState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum MoveState {
    Running,
    Done,
    Cancelled,
    Failed(String),
}

/// What a running node says of itself. It lasts as long as the node's lease.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Presence {
    pub(crate) run: Id,
    pub(super) endpoint: Endpoint,
    pub(super) candidacy: Option<Candidacy>,
    pub(crate) progress: Option<Progress>,
}

/// By node.
pub(crate) type Presences = BTreeMap<Id, Presence>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Candidacy {
    /// The primary's run that has ended.
    pub(super) after: Id,
    /// How much of its stream this node has. `None` if it will not take over.
    pub(super) offset: Option<Offset>,
}

/// Of the move whose slots a node is receiving.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) id: Id,
    pub(crate) keys: u64,
    pub(crate) expected_keys: u64,
}

impl Endpoint {
    /// The other port stands in for one that is not open.
    pub(crate) fn port_for(&self, is_tls: bool) -> u16 {
        if (is_tls && self.tls_port != 0) || self.port == 0 { self.tls_port } else { self.port }
    }

    /// Where other nodes reach it.
    pub(crate) fn address(&self, config: &Config) -> Address {
        (self.ip.clone(), self.port_for(config.replicates_over_tls()))
    }

    fn is_loopback(&self) -> bool {
        self.ip.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
    }
}

impl Shard {
    pub(crate) fn is_up(&self, presences: &Presences) -> bool {
        presences.get(&self.primary).is_some_and(|presence| presence.run == self.run)
    }

    /// Whether the primary's node is back in a new run, which proves that the old one has ended.
    pub(super) fn has_restarted(&self, presences: &Presences) -> bool {
        presences.contains_key(&self.primary) && !self.is_up(presences)
    }

    /// Who follows a primary whose run has ended: the most current of its living successors and its
    /// own next run. `None` until all of them have said how far they are.
    pub(super) fn winner<'a>(&self, presences: &'a Presences) -> Option<&'a Id> {
        let stands = |(node, presence): &(&Id, &Presence)| {
            **node == self.primary || self.successors.get(*node) == Some(&presence.run)
        };
        let mut best = None;
        for (node, presence) in presences.iter().filter(stands) {
            let candidacy = presence.candidacy.as_ref().filter(|it| it.after == self.run)?;
            best = best.max(candidacy.offset.map(|offset| (offset, *node == self.primary, node)));
        }
        best.map(|(_, _, node)| node)
    }
}

impl Map {
    /// Every change is of the next epoch.
    fn next_epoch(&self) -> u64 {
        self.head.epoch + 1
    }

    pub(crate) fn node(&self, id: &str) -> Result<&Node, Refusal> {
        self.nodes.get(id).ok_or_else(|| format!("Unknown node {}", id.escape_debug()))
    }

    pub(crate) fn shard_of(&self, node: &str) -> Option<(&Id, &Shard)> {
        self.shards.get_key_value(&self.nodes.get(node)?.shard)
    }

    /// The shard that `run` is the primary of.
    pub(super) fn led_by(&mut self, run: &str) -> Result<&mut Shard, Refusal> {
        let led = self.shards.values_mut().find(|shard| shard.run == run);
        led.ok_or_else(|| "this node is no longer the primary".into())
    }

    /// The primary first.
    pub(crate) fn members<'a>(&'a self, shard: &Id) -> Vec<(&'a Id, &'a Node)> {
        let mut members: Vec<_> = self.nodes.iter().filter(|(_, it)| it.shard == *shard).collect();
        members.sort_by_key(|(id, _)| self.shards.get(shard).is_none_or(|it| it.primary != **id));
        members
    }

    pub(crate) fn unassigned(&self) -> SlotSet {
        self.shards.values().fold(SlotSet::all(), |rest, shard| rest.without(&shard.slots))
    }

    pub(crate) fn running_moves(&self) -> impl Iterator<Item = (&Id, &Move)> {
        self.moves.iter().filter(|(_, it)| it.state == MoveState::Running)
    }

    /// How far a running move has come, once its target has said.
    pub(crate) fn progress<'a>(&self, id: &Id, presences: &'a Presences) -> Option<&'a Progress> {
        let target = self.shards.get(&self.moves.get(id).filter(|_| self.is_running(id))?.to)?;
        presences.get(&target.primary)?.progress.as_ref().filter(|progress| progress.id == *id)
    }

    pub(super) fn is_running(&self, id: &str) -> bool {
        self.moves.get(id).is_some_and(|it| it.state == MoveState::Running)
    }

    /// Whether it has slots, or is about to.
    pub(super) fn is_in_use(&self, shard: &Id) -> bool {
        self.shards.get(shard).is_some_and(|it| !it.slots.is_empty())
            || self.running_moves().any(|(_, it)| it.to == *shard)
    }

    /// The first node takes all slots, and a later one starts as an empty shard. A member that has
    /// restarted only renews its address. `new_id` names what is founded.
    pub(super) fn join(
        &mut self,
        (id, presence): (&Id, &Presence),
        has_keys: bool,
        new_id: &Id,
    ) -> Result<(), Refusal> {
        let endpoint = presence.endpoint.clone();
        let mut others = self.nodes.iter().filter(|(other, _)| *other != id);
        if let Some((_, other)) =
            others.find(|(_, it)| it.endpoint.is_loopback() != endpoint.is_loopback())
        {
            return Err(format!(
                "this node would announce {} beside a member at {}, and a loopback address cannot \
                 be reached from another machine; set `bind` or `cluster-announce-ip`",
                endpoint.ip, other.endpoint.ip
            ));
        }
        if let Some(node) = self.nodes.get_mut(id) {
            node.endpoint = endpoint;
            return Ok(());
        }
        let is_first = self.nodes.is_empty();
        if has_keys && !is_first {
            return Err(
                "this node has keys, and only a cluster's first node may bring any; start \
                        it with an empty `dir`, or under another `cluster-name`"
                    .into(),
            );
        }
        if self.head.epoch == 0 {
            self.head.cluster = new_id.clone();
        }
        let shard = Shard {
            primary: id.clone(),
            run: presence.run.clone(),
            epoch: self.next_epoch(),
            slots: if is_first { SlotSet::all() } else { SlotSet::default() },
            ..Shard::default()
        };
        self.head.forgotten.retain(|forgotten| forgotten != id);
        self.shards.insert(new_id.clone(), shard);
        self.nodes.insert(id.clone(), Node { shard: new_id.clone(), endpoint });
        Ok(())
    }

    /// Makes that run of `node` its shard's primary, if the run `after` still is.
    pub(super) fn promote(&mut self, (node, run): (&Id, &Id), after: &str) -> Result<(), Refusal> {
        let (epoch, id) = (self.next_epoch(), self.node(node)?.shard.clone());
        let shard = self.shards.get_mut(&id).filter(|shard| shard.run == after);
        let shard = shard.ok_or("another node has taken over")?;
        (shard.primary, shard.run, shard.epoch) = (node.clone(), run.clone(), epoch);
        (shard.successors, shard.handover) = Default::default();
        self.end_moves_of(&id, "one of its two primaries has changed");
        Ok(())
    }

    /// An empty primary brings its own replicas along.
    pub(crate) fn replicate(
        &mut self,
        node: &Id,
        primary: &str,
        has_keys: bool,
    ) -> Result<(), Refusal> {
        let (old, new) = (self.node(node)?.shard.clone(), self.node(primary)?.shard.clone());
        if node == primary {
            return Err("Can't replicate myself".into());
        } else if self.shards[&new].primary != primary {
            return Err("I can only replicate a master, not a replica.".into());
        } else if old == new {
            return Ok(());
        }
        let is_primary = self.shards[&old].primary == *node;
        if is_primary && (has_keys || self.is_in_use(&old)) {
            return Err("To set a master the node must be empty and without assigned slots.".into());
        }
        let leaves = |id: &Id, it: &Node| id == node || (is_primary && it.shard == old);
        let leaving = self.nodes.iter_mut().filter(|(id, it)| leaves(id, it));
        leaving.for_each(|(_, it)| it.shard = new.clone());
        self.leave(node, &old);
        Ok(())
    }

    /// The slots of a lost shard are left to `SW.REBALANCE`, which hands them out empty.
    pub(crate) fn forget(
        &mut self,
        (own, node): (&Id, &Id),
        presences: &Presences,
    ) -> Result<(), Refusal> {
        // Tools tell every node to forget.
        if self.head.forgotten.contains(node) {
            return Ok(());
        }
        let shard = self.node(node)?.shard.clone();
        if own == node {
            return Err("I tried hard but I can't forget myself...".into());
        } else if self.shards[&shard].primary == *node {
            if self.node(own)?.shard == shard {
                return Err("Can't forget my master!".into());
            } else if self.members(&shard).len() > 1 {
                return Err("That node has replicas: fail over to one, or forget them first".into());
            } else if presences.contains_key(node) && self.is_in_use(&shard) {
                return Err("That node serves slots: empty it with SW.DRAIN first".into());
            }
        }
        self.nodes.remove(node);
        self.leave(node, &shard);
        self.head.forgotten.insert(0, node.clone());
        self.head.forgotten.truncate(REMEMBERED);
        Ok(())
    }

    fn leave(&mut self, node: &Id, id: &Id) {
        let Some(shard) = self.shards.get_mut(id) else { return };
        shard.successors.remove(node);
        shard.handover.take_if(|successor| successor == node);
        if shard.primary == *node {
            self.end_moves_of(id, "one of its two primaries has left");
            self.shards.remove(id);
        }
    }

    pub(crate) fn start_move(
        &mut self,
        id: &Id,
        (from, to): (&Id, &Id),
        slots: &SlotSet,
    ) -> Result<(), Refusal> {
        if self.moves.contains_key(id) {
            return Ok(());
        } else if self.shards.get(from).is_none_or(|it| !slots.without(&it.slots).is_empty()) {
            return Err("Slots are not served by this node.".into());
        } else if from == to || !self.shards.contains_key(to) {
            return Err("Slots are already served by the target node.".into());
        } else if self.running_moves().any(|(_, other)| other.slots.overlaps(slots)) {
            return Err("Some of those slots are being moved already.".into());
        }
        let finished = self.moves.iter().filter(|(_, it)| it.state != MoveState::Running);
        let mut finished: Vec<_> = finished.map(|(id, it)| (it.epoch, id.clone())).collect();
        finished.sort_unstable();
        finished.iter().rev().skip(REMEMBERED).for_each(|(_, id)| _ = self.moves.remove(id));
        let (epoch, from, to, slots) = (self.next_epoch(), from.clone(), to.clone(), slots.clone());
        self.moves.insert(id.clone(), Move { epoch, from, to, slots, state: MoveState::Running });
        Ok(())
    }

    /// Ends a move that is still running. Whichever side lacks its slots then is to drop their keys.
    pub(crate) fn end_move(&mut self, id: &str, state: MoveState) {
        let epoch = self.next_epoch();
        let Some(ended) = self.moves.get_mut(id).filter(|it| it.state == MoveState::Running) else {
            return;
        };
        let is_done = state == MoveState::Done;
        ended.state = state;
        let (owner, other) =
            if is_done { (&ended.to, &ended.from) } else { (&ended.from, &ended.to) };
        if let Some(owner) = self.shards.get_mut(owner).filter(|_| is_done) {
            owner.slots = owner.slots.union(&ended.slots);
            (owner.strays, owner.epoch) = (owner.strays.without(&ended.slots), epoch);
        }
        if let Some(other) = self.shards.get_mut(other) {
            other.slots = other.slots.without(&ended.slots);
            other.strays = other.strays.union(&ended.slots);
        }
    }

    fn end_moves_of(&mut self, shard: &Id, reason: &str) {
        let its = self.running_moves().filter(|(_, it)| it.from == *shard || it.to == *shard);
        for id in its.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.end_move(&id, MoveState::Failed(reason.into()));
        }
    }

    /// Gives a shard slots that nobody has.
    pub(super) fn assign(&mut self, to: &Id, slots: &SlotSet) {
        let (epoch, is_free) = (self.next_epoch(), slots.without(&self.unassigned()).is_empty());
        if let Some(shard) =
            self.shards.get_mut(to).filter(|it| is_free && !it.strays.overlaps(slots))
        {
            (shard.slots, shard.epoch) = (shard.slots.union(slots), epoch);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_current_of_those_who_may_stand_wins_once_all_have_spoken() {
        let successors = [("a", "a1"), ("b", "b1")].map(|(node, run)| (node.into(), run.into()));
        let shard = Shard {
            primary: "p".into(),
            run: "p1".into(),
            successors: successors.into(),
            ..Shard::default()
        };
        // Each is a run, whose first letter is its node, and its offset, `-` to abstain or `?` for silence.
        for (present, winner) in [
            ("a1=5 b1=7", Some("b")),
            ("a1=9 b1=7", Some("a")),
            ("a1=9 b1=?", None),
            ("a1=5 b1=-", Some("a")),
            ("a1=5", Some("a")),
            ("a1=5 b2=7 c1=9", Some("a")),
            ("a1=5 p2=5", Some("p")),
            ("a1=5 p2=0", Some("a")),
            ("a1=5 p2=?", None),
            ("a2=5", None),
        ] {
            let presence = |word: &str| {
                let (run, offset) = word.split_once('=').unwrap();
                let candidacy = (offset != "?")
                    .then(|| Candidacy { after: "p1".into(), offset: offset.parse().ok() });
                (
                    run[..1].to_owned(),
                    Presence { run: run.into(), candidacy, ..Presence::default() },
                )
            };
            let presences = present.split(' ').map(presence).collect();
            assert_eq!(shard.winner(&presences).map(String::as_str), winner, "{present}");
        }
    }
}
