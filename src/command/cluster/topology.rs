//! The map, in the shapes that Redis's clients and tools read.

use std::sync::Arc;

use super::cluster;
use crate::{
    base::slots::SLOTS,
    cluster::{Cluster, Id, Map, MoveState, Node, Presences},
    engine::Tx,
    resp::Reply,
    session::{Args, CommandError, Outcome, Session},
};

struct Topology<'a> {
    session: &'a Session,
    cluster: Arc<Cluster>,
    map: Arc<Map>,
    presences: Arc<Presences>,
}

impl<'a> Topology<'a> {
    fn of(session: &'a Session) -> Result<Self, CommandError> {
        let cluster = cluster(session)?;
        let (map, presences) = (cluster.router.current().map.clone(), cluster.presences());
        Ok(Self { session, cluster, map, presences })
    }

    fn is_up(&self, id: &Id) -> bool {
        *id == self.cluster.id || self.presences.contains_key(id)
    }

    /// Whether a replica has its shard's data, as far as can be told from here.
    fn is_online(&self, id: &Id, node: &Node) -> bool {
        let shard = &self.map.shards[&node.shard];
        self.is_up(id) && (shard.primary == *id || shard.successors.contains_key(id))
    }

    /// Its line in `CLUSTER NODES`. There is no bus, so its port stands for that one too.
    fn line(&self, id: &Id, node: &Node) -> String {
        let (shard, endpoint) = (&self.map.shards[&node.shard], &node.endpoint);
        let (ip, (_, port)) = (self.session.ip_of(endpoint), self.session.address_of(endpoint));
        let hostname =
            endpoint.hostname.as_ref().map(|name| format!(",{name}")).unwrap_or_default();
        let myself = if *id == self.cluster.id { "myself," } else { "" };
        let (role, primary) =
            if shard.primary == *id { ("master", "-") } else { ("slave", &*shard.primary) };
        let (fail, link) =
            if self.is_up(id) { ("", "connected") } else { (",fail", "disconnected") };
        let slots = if shard.primary == *id { shard.slots.to_string() } else { String::new() };
        let epoch = shard.epoch;
        let line = format!(
            "{id} {ip}:{port}@{port}{hostname} {myself}{role}{fail} {primary} 0 0 {epoch} {link} {slots}"
        );
        line.trim_end().into()
    }
}

pub(super) fn my_id(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    cluster(session).map(|cluster| reply.bulk(&cluster.id))
}

pub(super) fn my_shard_id(
    session: &mut Session,
    _: &mut Tx,
    _: Args,
    reply: &mut Reply,
) -> Outcome {
    let Topology { cluster, map, .. } = Topology::of(session)?;
    reply.bulk(&map.node(&cluster.id).map_err(CommandError::err)?.shard);
    Ok(())
}

pub(super) fn nodes(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let topology = Topology::of(session)?;
    reply.text(
        topology
            .map
            .nodes
            .iter()
            .map(|(id, node)| topology.line(id, node) + "\n")
            .collect::<String>(),
    );
    Ok(())
}

pub(super) fn replicas(
    session: &mut Session,
    _: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    let (topology, id) = (Topology::of(session)?, String::from_utf8_lossy(args.bytes()?));
    let members = topology.map.members(&topology.map.node(&id).map_err(CommandError::err)?.shard);
    if *members[0].0 != id {
        return Err(CommandError::err("The specified node is not a master"));
    }
    reply.bulks(members[1..].iter().map(|(id, node)| topology.line(id, node)));
    Ok(())
}

pub(super) fn slots(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let topology = Topology::of(session)?;
    let ranges = topology
        .map
        .shards
        .iter()
        .flat_map(|(id, shard)| shard.slots.ranges().map(move |range| (range, id)));
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_by_key(|(range, _)| *range.start());
    reply.array(ranges.len());
    for (range, shard) in ranges {
        let mut members = topology.map.members(shard);
        members.retain(|(id, node)| {
            topology.map.shards[shard].primary == **id || topology.is_online(id, node)
        });
        reply.array(2 + members.len());
        [range.start(), range.end()].into_iter().for_each(|&slot| reply.int(slot.into()));
        for (id, Node { endpoint, .. }) in members {
            let (host, port) = session.address_of(endpoint);
            let names =
                [("ip", Some(session.ip_of(endpoint))), ("hostname", endpoint.hostname.clone())];
            let others: Vec<_> =
                names.into_iter().filter(|(_, name)| name.is_some() && *name != host).collect();
            reply.array(4);
            reply.bulk_or_null(host);
            reply.int(port.into());
            reply.bulk(id);
            reply.map(others.len());
            others.into_iter().for_each(|(kind, name)| reply.field(kind).bulk_or_null(name));
        }
    }
    Ok(())
}

pub(super) fn shards(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let topology = Topology::of(session)?;
    reply.array(topology.map.shards.len());
    for (shard_id, shard) in &topology.map.shards {
        let ends: Vec<_> =
            shard.slots.ranges().flat_map(|range| [*range.start(), *range.end()]).collect();
        reply.map(2);
        reply.field("slots").array(ends.len());
        ends.into_iter().for_each(|slot| reply.int(slot.into()));
        let members = topology.map.members(shard_id);
        reply.field("nodes").array(members.len());
        for (id, node @ Node { endpoint, .. }) in members {
            let ports = [("port", endpoint.port), ("tls-port", endpoint.tls_port)];
            let ports = ports.into_iter().filter(|(_, port)| *port != 0);
            reply.map(6 + ports.clone().count() + endpoint.hostname.iter().len());
            reply.field("id").bulk(id);
            ports.for_each(|(name, port)| reply.field(name).int(port.into()));
            reply.field("ip").bulk(session.ip_of(endpoint));
            reply.field("endpoint").bulk(session.address_of(endpoint).0.unwrap_or_default());
            endpoint.hostname.iter().for_each(|name| reply.field("hostname").bulk(name));
            reply.field("role").bulk(if shard.primary == *id { "master" } else { "replica" });
            let is_own = *id == topology.cluster.id;
            let offset = if is_own { session.shared.replication.standing().offset } else { 0 };
            reply.field("replication-offset").int(offset.cast_signed());
            reply.field("health").bulk(match (topology.is_up(id), topology.is_online(id, node)) {
                (false, _) => "fail",
                (true, false) => "loading",
                (true, true) => "online",
            });
        }
    }
    Ok(())
}

/// The state is this node's own: a shard that is down does not stop the others.
pub(super) fn info(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let Topology { cluster, map, presences, .. } = Topology::of(session)?;
    let (assigned, own) = (SLOTS - map.unassigned().len(), map.shard_of(&cluster.id));
    let down =
        map.shards.values().filter(|shard| !shard.is_up(&presences) && shard.run != cluster.run);
    let failed: usize = down.map(|shard| shard.slots.len()).sum();
    let is_ok = own.is_some() && cluster.has_authority(&cluster.router.current());
    let etcd = cluster
        .directory
        .as_ref()
        .map_or("none", |it| if it.view().trouble.is_some() { "down" } else { "up" });
    let fields: [(&str, &dyn std::fmt::Display); _] = [
        ("state", &if is_ok { "ok" } else { "fail" }),
        ("slots_assigned", &assigned),
        ("slots_ok", &(assigned - failed)),
        ("slots_pfail", &0),
        ("slots_fail", &failed),
        ("known_nodes", &map.nodes.len()),
        ("size", &map.shards.values().filter(|shard| !shard.slots.is_empty()).count()),
        ("current_epoch", &map.head.epoch),
        ("my_epoch", &own.map_or(0, |(_, shard)| shard.epoch)),
        ("stats_messages_sent", &0),
        ("stats_messages_received", &0),
        ("slot_migration_active_tasks", &map.running_moves().count()),
        ("etcd", &etcd),
    ];
    reply.text(fields.map(|(name, value)| format!("cluster_{name}:{value}\r\n")).concat());
    Ok(())
}

pub(super) fn moves(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let Topology { cluster, map, presences, .. } = Topology::of(session)?;
    let mut moves: Vec<_> = map.moves.iter().collect();
    moves.sort_by_key(|(_, it)| std::cmp::Reverse(it.epoch));
    reply.array(moves.len());
    for (id, moving) in moves {
        let [source, target] = [&moving.from, &moving.to]
            .map(|shard| map.shards.get(shard).map_or("", |it| &it.primary));
        let progress = map.progress(id, &presences);
        let (state, message) = match &moving.state {
            MoveState::Running if progress.is_some() => ("replicating", ""),
            MoveState::Running => ("waiting", ""),
            MoveState::Done => ("success", ""),
            MoveState::Cancelled => ("cancelled", ""),
            MoveState::Failed(reason) => ("failed", &**reason),
        };
        let is_import = map.shard_of(&cluster.id).is_some_and(|(own, _)| *own == moving.to);
        let ranges =
            moving.slots.ranges().map(|range| format!("{}-{}", range.start(), range.end()));
        reply.map(9);
        reply.field("name").bulk(id);
        reply.field("operation").bulk(if is_import { "IMPORT" } else { "EXPORT" });
        reply.field("slot_ranges").bulk(ranges.collect::<Vec<_>>().join(" "));
        reply.field("target_node").bulk(target);
        reply.field("source_node").bulk(source);
        reply.field("state").bulk(state);
        reply.field("message").bulk(message);
        reply.field("keys").count(progress.map_or(0, |it| it.keys as usize));
        reply.field("expected_keys").count(progress.map_or(0, |it| it.expected_keys as usize));
    }
    Ok(())
}
