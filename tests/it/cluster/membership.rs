//! Joining and leaving, and the starts that are refused.

use super::{QUICK, assert_filled, fill};
use crate::support::{Builder, Cluster, Etcd, Server, cluster_info, node_id, wait_until};

#[test]
fn a_standalone_store_can_be_the_first_node_and_no_later_one() {
    let Some(etcd) = Etcd::start() else { return };
    let mut cluster = Cluster::on(etcd, &[]);
    let mut stores = ["SELECT 0", "SELECT 0", "SELECT 3"].map(|select| {
        let mut server = Server::seawall(&[]);
        fill(&server, 300, 10);
        let mut client = server.client();
        [select, "SET key:0 0000000000"].into_iter().for_each(|line| _ = client.ok(line));
        server.stop();
        server
    });
    assert!(cluster.builder().in_dir(stores[2].dir()).refused().contains("database 3 has keys"));
    cluster.nodes.push(cluster.builder().in_dir(stores[0].dir()).start());
    assert!(cluster.builder().in_dir(stores[1].dir()).refused().contains("this node has keys"));
    cluster.add();
    cluster.nodes[0].client().ok("SW.REBALANCE");
    cluster.agree();
    assert_filled(&cluster.nodes, 300, 10);
    stores[1].restart();
    assert_filled(&stores[1..2], 300, 10);
    // Under another name it is another cluster.
    stores[1].stop();
    let apart =
        cluster.builder().in_dir(stores[1].dir()).args(&["--cluster-name", "other"]).start();
    assert_filled(&[apart], 300, 10);
}

#[test]
fn a_wrong_configuration_is_named() {
    for (config, complaint) in [
        ("", "needs `cluster-etcd`"),
        ("cluster-etcd ftp://127.0.0.1", "must be like http://host:2379"),
        ("cluster-etcd http://me:secret@127.0.0.1:1", "cluster-etcd-password"),
        ("cluster-etcd 127.0.0.1:1\nreplicaof 127.0.0.1 1", "CLUSTER REPLICATE"),
        ("cluster-etcd 127.0.0.1:1\ntls-cluster yes", "tls-ca-cert-file"),
    ] {
        let log = Builder::seawall().config(format!("cluster-enabled yes\n{config}\n")).refused();
        assert!(log.contains(complaint) && !log.contains("secret"), "{log}");
    }
}

#[test]
fn a_node_leaves_only_when_nothing_depends_on_it_and_lost_slots_are_handed_out_again() {
    let Some(mut cluster) = Cluster::start(3, QUICK) else { return };
    let replica = cluster.add_replica(1);
    let ids: Vec<_> = cluster.nodes.iter().map(node_id).collect();
    let (lost, mut client) = (cluster.tag_of(2), cluster.nodes[0].client());
    for (line, complaint) in [
        (format!("CLUSTER FORGET {}", ids[0]), "forget myself"),
        (format!("CLUSTER FORGET {}", ids[1]), "has replicas"),
        (format!("CLUSTER FORGET {}", ids[2]), "SW.DRAIN"),
        ("CLUSTER FORGET x".into(), "Unknown node x"),
        (format!("CLUSTER REPLICATE {}", ids[1]), "must be empty"),
        (format!("CLUSTER REPLICATE {}", ids[replica]), "not a replica"),
        (format!("SW.DRAIN {}", ids[replica]), "is a replica"),
        (
            format!("CLUSTER MIGRATESLOTS SLOTSRANGE 0 16383 NODE {}", ids[1]),
            "not served by this node",
        ),
        (format!("CLUSTER MIGRATESLOTS SLOTSRANGE 9 1 NODE {}", ids[1]), "greater than"),
        ("CLUSTER FAILOVER".into(), "to a replica"),
    ] {
        let reply = client.run(&line);
        assert!(reply.is_error("ERR") && reply.to_string().contains(complaint), "{line}: {reply}");
    }
    (0..2).for_each(|_| client.check(&format!("CLUSTER FORGET {}", ids[replica]), "+OK"));
    cluster.nodes[2].kill();
    wait_until("its lease has ended", || cluster_info(&mut client, "slots_fail") != "0");
    assert!(client.run("SW.REBALANCE").to_string().contains("is down"));
    client.ok(&format!("CLUSTER FORGET {}", ids[2]));
    client.check(&format!("GET {lost}"), "-CLUSTERDOWN Hash slot not served");
    client.ok("SW.REBALANCE");
    assert_eq!(cluster_info(&mut client, "known_nodes"), "2");
    assert_eq!(cluster_info(&mut client, "slots_ok"), "16384");
    cluster.nodes[cluster.owner(&lost)].client().check(&format!("GET {lost}"), "nil");
}

#[test]
fn a_stranger_at_the_primarys_address_does_not_replace_a_replicas_data() {
    let Some(mut cluster) = Cluster::start(1, &["--cluster-node-timeout", "3000", "--save", ""])
    else {
        return;
    };
    let replica = cluster.add_replica(0);
    fill(&cluster.nodes[0], 100, 10);
    cluster.nodes[0].client().check("WAIT 1 0", "1");
    // As when a container without a volume is replaced.
    cluster.nodes[0].kill();
    std::fs::remove_file(cluster.nodes[0].dir().join("nodes.conf.json")).unwrap();
    cluster.nodes[0].restart();
    assert_eq!(cluster.owner("a"), replica);
    assert_filled(&cluster.nodes[replica..], 100, 10);
}
