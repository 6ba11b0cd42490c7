//! A cluster's nodes, slots, moves and troubles.

use rustix::process::Signal;

use super::{Site, assert_promtool_accepts, browser::Browser, read_often};
use crate::support::{Cluster, Etcd, node_id, wait_until};

impl Site {
    #[track_caller]
    fn await_metric(&self, series: &str, value: f64) {
        wait_until(series, || self.metric(series) == value);
    }
}

#[test]
fn the_page_shows_nodes_and_a_move_and_says_when_it_fails_and_a_shard_is_down() {
    let (Some(mut browser), Some(etcd)) = (Browser::start(), Etcd::start()) else { return };
    let mut cluster = Cluster::on(etcd, &[]);
    let site = Site::start(cluster.builder());
    let (mut client, _) = (site.server.client(), cluster.add());
    client.pipeline((0..3000).map(|number| ["SET".into(), format!("key:{number}"), "v".into()]));
    client.ok("SW.REBALANCE");
    let replica = cluster.add_replica(0);
    browser.open(&format!("http://127.0.0.1:{}/", site.port));
    let nodes = browser.await_text("#cluster", "can take over", || {});
    assert!(nodes.contains("etcd answers") && nodes.matches("8,192 slots").count() == 2, "{nodes}");
    assert_eq!(site.metric("cluster_shard_slots"), 8192.0);
    assert_eq!(site.metric(r#"cluster_nodes{role="primary",state="up"}"#), 2.0);

    assert!(client.run("GET a").is_error("MOVED"));
    let mut redirected = || read_often(&mut client, b"a", 100);
    wait_until("the redirections are counted", || {
        redirected();
        site.overview("")["served"]["ticks"]
            .as_array()
            .unwrap()
            .iter()
            .rev()
            .take(2)
            .all(|tick| tick["commands"].as_f64() > Some(50.0) && tick["errors"] == 0.0)
    });
    assert!(site.notices(true).iter().all(|it| it["pattern"] != "errors"));

    // A move cannot end while the target's replica is silent, and has not been struck off yet.
    let mut target = cluster.nodes[0].client();
    target.ok("CONFIG SET cluster-node-timeout 600000");
    cluster.nodes[replica].signal(Signal::STOP);
    client
        .ok(&format!("CLUSTER MIGRATESLOTS SLOTSRANGE 0 4095 NODE {}", node_id(&cluster.nodes[0])));
    browser.await_text("#moves", "keys", || {});
    assert!(browser.text("#moves").contains("Moving 4,096 slots"));
    assert!(site.get("/metrics").body.contains("seawall_cluster_move_expected_keys{move="));
    assert_promtool_accepts(&site);
    browser.screenshot("cluster-move");

    cluster.nodes[replica].kill();
    cluster.nodes[0].stop();
    browser.await_text("#verdict", &format!("stay on {}", site.server.addr()), || {});
    browser.await_text(
        "#verdict",
        &format!("The primary {} is down", cluster.nodes[0].addr()),
        || {},
    );
    assert_eq!(site.metric("cluster_failed_moves_total"), 1.0);
    assert_eq!(site.metric(r#"cluster_slots{state="down"}"#), 8192.0);
    assert_eq!(site.get("/readyz").status, 200);
    browser.screenshot("cluster-down");
    browser.resize(320);
    browser.screenshot("cluster-phone");
    assert_eq!(browser.run("document.documentElement.scrollWidth"), 320);
    assert_eq!(browser.faults, [""; 0]);
}

#[test]
fn without_etcd_a_primary_is_ready_until_it_loses_its_replica_too() {
    let Some(etcd) = Etcd::start() else { return };
    let mut cluster = Cluster::on(etcd, &["--cluster-node-timeout", "3000"]);
    let (site, mut replica) = (Site::start(cluster.builder()), cluster.builder().start());
    // A stall of the machine must not become a failover.
    replica.client().ok("CONFIG SET cluster-replica-no-failover yes");
    replica.client().ok(&format!("CLUSTER REPLICATE {}", node_id(&site.server)));
    wait_until("etcd stops while the replica could take over", || {
        site.await_metric("cluster_shard_successors", 1.0);
        cluster.etcd.process.kill();
        site.await_metric("cluster_etcd_up", 0.0);
        site.metric("cluster_shard_successors") == 1.0 || {
            cluster.etcd.restart();
            false
        }
    });
    site.await_notice(true, "etcd does not answer", || {});
    wait_until("it is ready", || site.get("/readyz").status == 200);

    replica.kill();
    let mut client = site.server.client();
    site.await_notice(true, "got CLUSTERDOWN", || _ = client.run("GET a"));
    site.await_notice(true, "may not serve its slots", || {});
    assert_eq!(site.get("/readyz").body, "without authority over its slots\n");
    assert_eq!(site.metric("cluster_serving"), 0.0);

    cluster.etcd.restart();
    site.await_notice(false, "may not serve its slots", || {});
    site.await_notice(false, "etcd does not answer", || {});
    assert_eq!(site.get("/readyz").status, 200);
}
