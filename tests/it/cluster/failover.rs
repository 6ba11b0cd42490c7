//! Primaries that are lost, and an etcd that is.

use std::{thread, time::Duration};

use rustix::process::Signal;

use super::{QUICK, assert_filled, fill, is_primary};
use crate::support::{Cluster, cluster_info, node_id, wait_until};

#[test]
fn the_most_current_replica_takes_over_and_the_old_primary_follows_it() {
    let Some(mut cluster) = Cluster::start(1, &["--cluster-node-timeout", "4000"]) else { return };
    let replicas = [cluster.add_replica(0), cluster.add_replica(0)];
    // Ties go to the greater id, so that one is left behind.
    let [ahead, behind] = match replicas.map(|node| node_id(&cluster.nodes[node])) {
        [first, second] if first < second => replicas,
        _ => [replicas[1], replicas[0]],
    };
    cluster.nodes[behind].client().ok("CONFIG SET masterauth wrong");
    cluster.nodes[behind].client().ok("CLIENT KILL TYPE master");
    wait_until("its link is down", || {
        cluster.nodes[behind].client().info("replication").0["master_link_status"] == "down"
    });
    cluster.nodes[0].client().check("SET a v", "+OK");
    wait_until("one has it", || super::key_count(&cluster.nodes[ahead]) == 1);
    cluster.nodes[0].kill();
    cluster.nodes[behind].client().ok("CONFIG SET masterauth ''");
    wait_until("one takes over", || replicas.iter().any(|&node| is_primary(&cluster.nodes[node])));
    assert_eq!(cluster.owner("a"), ahead);
    cluster.nodes[0].restart();
    [0, behind].into_iter().for_each(|node| cluster.await_successor(ahead, node));
    cluster.nodes[ahead].client().check("APPEND a w", "2");
    cluster.nodes[ahead].client().check("WAIT 2 0", "2");
}

#[test]
fn a_primary_that_wakes_up_deposed_acknowledges_nothing() {
    let Some(mut cluster) = Cluster::start(1, QUICK) else { return };
    let replica = cluster.add_replica(0);
    let mut old = cluster.nodes[0].client();
    old.ok("PING");
    cluster.nodes[0].signal(Signal::STOP);
    wait_until("the replica takes writes", || {
        cluster.nodes[replica].client().run("SET a new") == "OK"
    });
    // Without etcd it cannot learn what has happened.
    cluster.etcd.process.kill();
    ["SET a old", "GET a", "FLUSHALL"].into_iter().for_each(|line| old.send(line));
    cluster.nodes[0].signal(Signal::CONT);
    for reply in [(); 3].map(|()| old.read()) {
        assert!(
            ["CLUSTERDOWN", "MOVED", "READONLY"].iter().any(|code| reply.is_error(code)),
            "{reply}"
        );
    }
}

#[test]
fn a_primary_that_restarts_keeps_its_slots_unless_it_has_lost_data() {
    for (args, keeps_them) in [(&[][..], true), (&["--save", ""], false)] {
        let Some(mut cluster) = Cluster::start(1, args) else { return };
        // The replica then has all of it at offset 0, which must not count as nothing.
        fill(&cluster.nodes[0], 500, 10);
        let replica = cluster.add_replica(0);
        cluster.nodes[0].restart();
        let (primary, other) = if keeps_them { (0, replica) } else { (replica, 0) };
        assert_eq!(cluster.owner("a"), primary);
        cluster.await_successor(primary, other);
        assert_filled(&cluster.nodes, 500, 10);
    }
}

#[test]
fn with_etcd_down_all_goes_on_and_an_etcd_that_has_lost_the_map_gets_it_back() {
    let Some(mut cluster) = Cluster::start(2, QUICK) else { return };
    let replica = cluster.add_replica(0);
    let (tag, mut client) = (cluster.tag_of(0), cluster.nodes[0].client());
    cluster.etcd.process.kill();
    wait_until("it notices", || cluster_info(&mut client, "etcd") == "down");
    // Longer than any lease or promise.
    thread::sleep(Duration::from_millis(2500));
    wait_until("a write is taken", || client.run(&format!("SET {tag} v")) == "OK");
    client.check("WAIT 1 0", "1");
    assert!(client.run("SW.REBALANCE").is_error("UNAVAILABLE cannot reach etcd"));

    cluster.etcd.wipe();
    wait_until("it is back", || cluster_info(&mut client, "etcd") == "up");
    cluster.nodes.iter_mut().rev().skip(1).for_each(|node| node.restart());
    let primary = cluster.owner(&tag);
    assert!([0, replica].contains(&primary));
    cluster.nodes[primary].client().check(&format!("GET {tag}"), r#""v""#);
}

#[test]
fn a_replica_that_may_lack_writes_takes_over_only_when_forced() {
    let Some(mut cluster) = Cluster::start(1, QUICK) else { return };
    let replica = cluster.add_replica(0);
    let mut primary = cluster.nodes[0].client();
    primary.ok("SET a v");
    primary.check("WAIT 1 0", "1");
    cluster.nodes[replica].kill();
    wait_until("it does without", || primary.run("CLUSTER SLOTS").items()[0].items().len() == 3);
    primary.ok("SET b v");
    cluster.nodes[0].kill();
    cluster.nodes[replica].restart();
    let mut client = cluster.nodes[replica].client();
    wait_until("the lease has ended", || cluster_info(&mut client, "slots_fail") == "16384");
    client.check(
        "CLUSTER FAILOVER",
        "-ERR Master is down or failed, please use CLUSTER FAILOVER FORCE",
    );
    assert!(client.run("GET a").is_error("MOVED"));
    assert!(client.run("CLUSTER FAILOVER FORCE").to_string().contains("TAKEOVER"));
    client.ok("CLUSTER FAILOVER TAKEOVER");
    wait_until("it has taken over", || client.run("GET a") == "v");
}

#[test]
fn wait_confirms_nothing_that_a_replica_which_may_take_over_lacks() {
    let Some(mut cluster) = Cluster::start(1, &["--cluster-node-timeout", "600000"]) else {
        return;
    };
    let [_, stopped] = [(); 2].map(|()| cluster.add_replica(0));
    let mut client = cluster.nodes[0].client();
    cluster.nodes[stopped].signal(Signal::STOP);
    client.ok("SET a v");
    client.check("WAIT 1 300", "0");
    cluster.nodes[stopped].signal(Signal::CONT);
    client.check("WAIT 1 0", "2");
}
