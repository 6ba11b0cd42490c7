//! `CLUSTER` and the other commands of cluster mode.

mod keys;
mod nodes;
mod operate;
mod topology;

use std::sync::Arc;

pub(super) use nodes::pair;

use super::{
    admin::{ADMIN, ANY_STATE},
    help,
};
use crate::{
    cluster::Cluster,
    engine::Tx,
    resp::Reply,
    session::{
        Acl, Args,
        Arity::{self, *},
        Command, CommandError, Family, Flags, Outcome, Session, Shared,
    },
};

const OPERATOR: &[Flags] = &[Flags::ADMIN, Flags::NOSCRIPT, Flags::NO_MULTI, Flags::STALE];

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("cluster", Acl::empty(), &[
    Command::session("asking", Exactly(1), asking).fast().acl(Acl::CONNECTION)
        .docs("3.0.0", "O(1)", "", "Has no effect, since slots move whole and no client is sent ASK."),
    Command::container("cluster", &[
        bus("addslots", AtLeast(3)).flags(ADMIN), bus("addslotsrange", AtLeast(4)).flags(ADMIN),
        bus("bumpepoch", Exactly(2)).flags(ADMIN),
        Command::session("cancelslotmigrations", AtLeast(2), operate::cancel_moves).flags(OPERATOR)
            .docs("9.0.0", "O(moves)", "[ALL]", "Ends the moves of slots out of this node."),
        bus("count-failure-reports", Exactly(3)).flags(ADMIN),
        Command::new("countkeysinslot", Exactly(3), keys::count).flags(&[Flags::STALE])
            .docs("3.0.0", "O(all keys)", "slot", "Counts a slot's keys, in memory and on disk."),
        bus("delslots", AtLeast(3)).flags(ADMIN), bus("delslotsrange", AtLeast(4)).flags(ADMIN),
        Command::session("failover", AtLeast(2), operate::failover).flags(OPERATOR)
            .docs("3.0.0", "O(1)", "[FORCE|TAKEOVER]", "Has this replica take its primary's place."),
        bus("flushslots", Exactly(2)).flags(ADMIN),
        Command::session("forget", Exactly(3), operate::forget).flags(OPERATOR)
            .docs("3.0.0", "O(1)", "node-id", "Removes a node from the whole cluster."),
        Command::new("getkeysinslot", Exactly(4), keys::list).flags(&[Flags::STALE])
            .docs("3.0.0", "O(all keys)", "slot count", "Lists some of a slot's keys."),
        Command::session("getslotmigrations", Exactly(2), topology::moves).flags(ADMIN)
            .docs("9.0.0", "O(moves)", "", "Lists the cluster's running and latest moves of slots, with their progress."),
        help::ROW,
        Command::session("info", Exactly(2), topology::info).flags(ANY_STATE)
            .docs("3.0.0", "O(nodes)", "", "Tells the cluster's state as this node sees it."),
        Command::new("keyslot", Exactly(3), keys::slot).flags(ANY_STATE)
            .docs("3.0.0", "O(N) in the key's length", "key", "Gives a key's hash slot."),
        bus("links", Exactly(2)), bus("meet", AtLeast(4)).flags(ADMIN),
        Command::session("migrateslots", AtLeast(7), operate::migrate_slots).flags(OPERATOR)
            .docs("9.0.0", "O(slots)", "SLOTSRANGE start end [start end ...] NODE node-id [SLOTSRANGE start end [start end ...] NODE node-id ...]", "Starts moving slots from this node to others."),
        bus("migration", AtLeast(4)).flags(ADMIN),
        Command::session("myid", Exactly(2), topology::my_id).flags(ANY_STATE)
            .docs("3.0.0", "O(1)", "", "Gives this node's id."),
        Command::session("myshardid", Exactly(2), topology::my_shard_id).flags(ANY_STATE)
            .docs("7.2.0", "O(1)", "", "Gives the id of this node's shard."),
        Command::session("nodes", Exactly(2), topology::nodes).flags(ANY_STATE)
            .docs("3.0.0", "O(nodes)", "", "Lists the nodes, a line each."),
        Command::session("replicas", Exactly(3), topology::replicas).flags(&[Flags::ADMIN, Flags::STALE])
            .docs("5.0.0", "O(nodes)", "node-id", "Lists a primary's replicas."),
        Command::session("replicate", Exactly(3), operate::replicate).flags(OPERATOR)
            .docs("3.0.0", "O(1)", "node-id", "Makes this node a replica of a primary."),
        bus("reset", AtLeast(2)).flags(ADMIN), bus("saveconfig", Exactly(2)).flags(ADMIN),
        bus("set-config-epoch", Exactly(3)).flags(ADMIN), bus("setslot", AtLeast(4)).flags(ADMIN),
        Command::session("shards", Exactly(2), topology::shards).flags(ANY_STATE)
            .docs("7.0.0", "O(nodes)", "", "Lists the shards with their slots and nodes."),
        Command::session("slaves", Exactly(3), topology::replicas).flags(&[Flags::ADMIN, Flags::STALE])
            .docs("3.0.0", "O(nodes)", "node-id", "The old name of CLUSTER REPLICAS."),
        Command::session("slots", Exactly(2), topology::slots).flags(ANY_STATE)
            .docs("3.0.0", "O(nodes)", "", "Lists the ranges of slots with their nodes."),
    ]).docs("3.0.0", "That of the subcommand", "", "Tells of the cluster, and changes it."),
    Command::session("readonly", Exactly(1), read_from).flags(ANY_STATE).fast().acl(Acl::CONNECTION)
        .docs("3.0.0", "O(1)", "", "Lets a replica answer this connection's reads."),
    Command::session("readwrite", Exactly(1), read_from).flags(ANY_STATE).fast().acl(Acl::CONNECTION)
        .docs("3.0.0", "O(1)", "", "Ends READONLY."),
    Command::session("sw.drain", Exactly(2), operate::rebalance).flags(OPERATOR)
        .docs("0.2.0", "O(all keys)", "node-id", "Moves a primary's slots to the others, and answers when that is done."),
    Command::container("sw.node", &[
        Command::session("await", Exactly(3), nodes::await_epoch).flags(ADMIN).flags(&[Flags::ALLOW_BUSY, Flags::SKIP_MONITOR])
            .docs("0.2.0", "O(1)", "epoch", "Answers once this node routes by a map that is so new."),
        Command::session("borrow", Exactly(6), nodes::borrow).flags(ADMIN).flags(&[Flags::ALLOW_BUSY, Flags::SKIP_MONITOR])
            .docs("0.2.0", "O(1)", "source turn shortest-milliseconds longest-milliseconds", "Waits for a turn to ask a source."),
        Command::session("hello", Exactly(3), nodes::hello).flags(ADMIN).flags(&[Flags::ALLOW_BUSY, Flags::SKIP_MONITOR])
            .docs("0.2.0", "O(1)", "cluster-id", "Makes the connection another node's."),
        help::ROW,
        Command::session("promise", Exactly(6), nodes::promise).flags(ADMIN).flags(&[Flags::ALLOW_BUSY, Flags::SKIP_MONITOR])
            .docs("0.2.0", "O(1)", "primary-run replica-run milliseconds epoch", "Has a replica promise not to take over for that long."),
        Command::session("return", Exactly(3), nodes::give_back).flags(ADMIN).flags(&[Flags::ALLOW_BUSY, Flags::SKIP_MONITOR])
            .docs("0.2.0", "O(1)", "turn", "Ends a turn."),
    ]).docs("0.2.0", "O(1)", "", "What nodes say to each other."),
    Command::session("sw.rebalance", Exactly(1), operate::rebalance).flags(OPERATOR)
        .docs("0.2.0", "O(all keys)", "", "Spreads the slots evenly over the primaries, and answers when that is done."),
]);

/// A subcommand that belongs to Redis's own bus.
const fn bus(name: &'static str, arity: Arity) -> Command {
    Command::session(name, arity, refuse_bus).docs(
        "3.0.0",
        "O(1)",
        "",
        "Refused, with what takes its place here.",
    )
}

fn refuse_bus(session: &mut Session, _: &mut Tx, args: Args, _: &mut Reply) -> Outcome {
    cluster(session)?;
    let name = args.spec().row.name;
    let instead = match name {
        "meet" => "a node joins by starting with `cluster-etcd`",
        "reset" => "use SW.DRAIN and CLUSTER FORGET, and start the node with an empty `dir`",
        "links" | "count-failure-reports" => {
            "nodes hold leases in `cluster-etcd`; see CLUSTER NODES"
        }
        "bumpepoch" | "saveconfig" | "set-config-epoch" => {
            "`cluster-etcd` keeps the map and its epoch"
        }
        _ => "slots move by SW.REBALANCE, SW.DRAIN and CLUSTER MIGRATESLOTS",
    };
    Err(CommandError::err(format!(
        "CLUSTER {} belongs to Redis's cluster bus; here {instead}",
        name.to_uppercase()
    )))
}

fn disabled() -> CommandError {
    CommandError::err("This instance has cluster support disabled")
}

fn cluster(session: &Session) -> Result<Arc<Cluster>, CommandError> {
    session.shared.cluster.get().cloned().ok_or_else(disabled)
}

/// As `INFO` and `HELLO` call it.
pub(super) fn mode(shared: &Shared) -> &'static str {
    if shared.cluster.get().is_some() { "cluster" } else { "standalone" }
}

/// Fails in cluster mode.
pub(super) fn refuse(tx: &Tx, message: &'static str) -> Outcome {
    if tx.engine().is_clustered() { Err(CommandError::err(message)) } else { Ok(()) }
}

fn asking(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    cluster(session).map(|_| reply.ok())
}

fn read_from(session: &mut Session, _: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    cluster(session)?;
    session.route.reads_replicas = args.command() == "readonly";
    reply.ok();
    Ok(())
}
