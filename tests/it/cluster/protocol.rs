//! What a client sees of a cluster. Redis in cluster mode is the judge where one node can show it.

use super::QUICK;
use crate::support::{Cluster, Server, Value, cluster_info, node_id, seeded_rng, wait_until};

const ON_ONE_NODE: &str = r##"
    SELECT 0
    SELECT 1
    SWAPDB 0 1
    MOVE a 1
    COPY {a}1 {a}2 DB 1
    COPY {a}1 {a}2 DB 0
    MGET a b
    MSET {a}1 1 {a}2 2 x{a} 3
    MGET {a}1 {a}2 a
    DEL a b
    RENAME {a}1 b
    BLPOP a b 1
    XREAD STREAMS a b 0 0
    WATCH a b
    SSUBSCRIBE a b
    RPUSH {l} 1
    SORT {l} BY w*
    SORT {l} GET w*
    SORT {l} GET {m}*
    SORT {l} GET {l*}
    SORT {l} BY {l}* GET {l}*->f GET #
    SORT {l} BY nosort STORE other
    CLUSTER COUNTKEYSINSLOT 15495
    RENAME {a}1 {a}2
    CLUSTER COUNTKEYSINSLOT 15495
    CLUSTER COUNTKEYSINSLOT 0
    CLUSTER COUNTKEYSINSLOT 16384
    CLUSTER COUNTKEYSINSLOT x
    CLUSTER GETKEYSINSLOT 11562 5
    CLUSTER GETKEYSINSLOT 15495 0
    CLUSTER GETKEYSINSLOT 1 -1
    CLUSTER REPLICAS x
    CLUSTER FAILOVER x
    EVAL "return 1" 2 a b
    EVAL "redis.call('get','a') return redis.call('get','b')" 0
    EVAL "#!lua\nredis.call('get','a') return redis.call('get','b')" 0
    EVAL "#!lua\nreturn redis.call('get','b')" 1 a
    EVAL "#!lua flags=allow-cross-slot-keys\nreturn redis.call('get','b')" 1 a
    EVAL "return redis.call('mget','a','b')" 0
    EVAL "#!lua flags=no-cluster\nreturn 1" 0
    MULTI
    GET a
    GET b
    EXEC
    EXEC
    MULTI
    MGET a b
    EXEC
    MULTI
    INCR {a}1
    PING
    EXEC
    ASKING
    READONLY
    READWRITE"##;

#[test]
fn an_emulated_cluster_answers_as_a_redis_that_has_all_slots() {
    let Some(redis) = Server::redis(&[
        "--cluster-enabled",
        "yes",
        "--cluster-port",
        &crate::support::free_port().to_string(),
    ]) else {
        return;
    };
    let server = Server::seawall(&["--cluster-enabled", "emulated"]);
    let (mut ours, mut theirs, mut rng) = (server.client(), redis.client(), seeded_rng());
    theirs.ok("CLUSTER ADDSLOTSRANGE 0 16383");
    wait_until("Redis is up", || cluster_info(&mut theirs, "state") == "ok");
    for line in ON_ONE_NODE.lines().skip(1) {
        assert_eq!(ours.run(line), theirs.run(line), "{line}");
    }
    let keys =
        (0..2000).map(|_| (0..rng.u8(..24)).map(|_| b"{}{}ab\0\xff:9"[rng.usize(..10)]).collect());
    let requests: Vec<_> =
        keys.map(|key| [b"CLUSTER".to_vec(), b"KEYSLOT".to_vec(), key]).collect();
    assert_eq!(ours.pipeline(&requests), theirs.pipeline(&requests));
    assert_eq!(ours.run("HELLO 2").field("mode"), "cluster");
    let expected =
        format!(r#"[[0, 16383, ["127.0.0.1", {}, "{}", []]]]"#, server.port(), node_id(&server));
    ours.check("CLUSTER SLOTS", &expected);
    let names = |reply: Value| {
        let node = reply.items()[0].field("nodes").items()[0].pairs();
        node.into_iter().map(|(name, _)| name).collect::<Vec<_>>()
    };
    assert_eq!(names(ours.run("CLUSTER SHARDS")), names(theirs.run("CLUSTER SHARDS")));
    assert!(ours.run("CLUSTER MEET 127.0.0.1 1").to_string().contains("cluster-etcd"));
    assert!(ours.run("CLUSTER SETSLOT 1 STABLE").to_string().contains("SW.REBALANCE"));
    assert!(ours.run("SW.REBALANCE").to_string().contains("emulated"));
}

#[test]
fn commands_are_sent_to_their_slots_primary_unless_a_replica_may_read() {
    let Some(mut cluster) = Cluster::start(2, QUICK) else { return };
    let replica = cluster.add_replica(0);
    let (ours, theirs) = (cluster.tag_of(0), cluster.tag_of(1));
    let (mut primary, mut replica) = (cluster.nodes[0].client(), cluster.nodes[replica].client());
    let [to_primary, to_other] = [(&ours, 0), (&theirs, 1)].map(|(tag, node)| {
        let slot = primary.run(&format!("CLUSTER KEYSLOT {tag}"));
        format!("-MOVED {slot} {}", cluster.nodes[node].addr())
    });
    primary.check(&format!("SET {theirs} v"), &to_other);
    primary.check(&format!("SPUBLISH {theirs} m"), &to_other);
    primary.check(&format!("EVAL 'return 1' 1 {theirs}"), &to_other);
    let undeclared = primary.run(&format!(r#"EVAL "return redis.call('get','{theirs}')" 0"#));
    assert!(undeclared.is_error("ERR Script attempted to access a non local key"), "{undeclared}");
    primary.ok("MULTI");
    primary.check(&format!("GET {theirs}"), &to_other);
    assert!(primary.run("EXEC").is_error("EXECABORT"));
    primary.check("REPLICAOF NO ONE", "-ERR REPLICAOF not allowed in cluster mode.");

    primary.ok(&format!("SET {ours} v"));
    primary.check("WAIT 1 0", "1");
    replica.check(&format!("GET {ours}"), &to_primary);
    replica.ok("READONLY");
    wait_until("the replica answers", || replica.run(&format!("GET {ours}")) == "v");
    replica.check(&format!("SET {ours} w"), &to_primary);
    replica.check(&format!("GET {theirs}"), &to_other);
    replica.ok("READWRITE");
    replica.check(&format!("GET {ours}"), &to_primary);
    assert!(replica.run("FLUSHALL").is_error("READONLY"));
}

#[test]
fn a_message_reaches_every_node_once_and_a_shard_message_its_shard() {
    let Some(mut cluster) = Cluster::start(2, QUICK) else { return };
    cluster.add_replica(0);
    let mut listeners: Vec<_> = cluster.nodes.iter().map(Server::client).collect();
    listeners.iter_mut().for_each(|listener| _ = listener.ok("SUBSCRIBE news"));
    for (number, node) in cluster.nodes.iter().enumerate() {
        let messages = || (0..500).map(|n| format!("{number}:{n}"));
        node.client()
            .pipeline(messages().map(|message| ["PUBLISH".into(), "news".into(), message]));
        for listener in &mut listeners {
            messages().for_each(|message| assert_eq!(listener.read().items()[2], &*message));
        }
    }
    let tag = cluster.tag_of(0);
    [0, 2].into_iter().for_each(|node| _ = listeners[node].ok(&format!("SSUBSCRIBE {tag}")));
    cluster.nodes[0].client().check(&format!("SPUBLISH {tag} m"), "1");
    [0, 2].into_iter().for_each(|node| assert_eq!(listeners[node].read().items()[2], "m"));
}

#[test]
fn those_who_wait_on_a_slot_hear_when_it_leaves() {
    let Some(cluster) = Cluster::start(2, &[]) else { return };
    let (tag, node) = (cluster.tag_of(0), &cluster.nodes[0]);
    let [mut blocked, mut subscriber, mut queued] = [(); 3].map(|()| node.client());
    let mut tracker = node.client3();
    blocked.send(&format!("BLPOP {tag} 0"));
    subscriber.ok(&format!("SSUBSCRIBE {tag}"));
    ["MULTI", &format!("SET {tag} v")].into_iter().for_each(|line| _ = queued.ok(line));
    ["CLIENT TRACKING ON", &format!("GET {tag}")].into_iter().for_each(|line| _ = tracker.ok(line));
    wait_until("it blocks", || node.client().info("clients").int("blocked_clients") == 1);

    node.client().check(&format!("SW.DRAIN {}", node_id(node)), "+OK");
    assert!(blocked.read().is_error("MOVED"));
    assert_eq!(subscriber.read().to_string(), format!(r#"["sunsubscribe", "{tag}", 0]"#));
    subscriber.check("ECHO free", r#""free""#);
    assert!(queued.run("EXEC").is_error("MOVED"));
    queued.check("EXEC", "-ERR EXEC without MULTI");
    assert_eq!(tracker.read().items()[0], "invalidate");
}
