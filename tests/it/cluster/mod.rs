//! Cluster mode, on a real etcd.

mod clients;
mod failover;
#[cfg(target_os = "linux")]
mod faults;
mod membership;
mod moves;
mod protocol;
mod security;
#[cfg(all(feature = "postgres", feature = "mysql"))]
mod shield;
#[cfg(feature = "http-source")]
mod turns;

use crate::support::{Server, Value, wait_for};

/// Short, for tests that wait for a failover.
const QUICK: &[&str] = &["--cluster-node-timeout", "2000"];

fn is_primary(node: &Server) -> bool {
    node.client().info("replication").text("role") == "master"
}

fn key_count(node: &Server) -> i64 {
    node.client().run("DBSIZE").int()
}

/// Sets `count` keys, on the node that has all slots.
fn fill(node: &Server, count: usize, value_bytes: usize) {
    let sets = (0..count).map(|n| ["SET".into(), format!("key:{n}"), format!("{n:0value_bytes$}")]);
    assert!(node.client().pipeline(sets).iter().all(|reply| *reply == "OK"));
}

/// Asserts that each key of [`fill`] is served by exactly one of the nodes.
#[track_caller]
fn assert_filled(nodes: &[Server], count: usize, value_bytes: usize) {
    let mut served = vec![0; count];
    for node in nodes {
        let replies =
            node.client().pipeline((0..count).map(|n| ["GET".into(), format!("key:{n}")]));
        for (n, reply) in replies.iter().enumerate().filter(|(_, it)| !it.is_error("MOVED")) {
            assert_eq!(*reply, Value::bulk(format!("{n:0value_bytes$}")), "key:{n}");
            served[n] += 1;
        }
    }
    assert_eq!(served.iter().position(|&times| times != 1), None);
}

/// Waits until no move is running, and returns the latest.
fn await_moves(node: &Server) -> Value {
    wait_for("the moves end", || {
        let moves = node.client().ok("CLUSTER GETSLOTMIGRATIONS");
        let has_ended =
            |it: &Value| ["success", "failed", "cancelled"].contains(&it.field("state").text());
        moves.items().iter().all(has_ended).then(|| moves.items()[0].clone())
    })
}
