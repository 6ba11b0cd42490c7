//! Slots that move while they are served, and moves that fail.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use rustix::process::Signal;

use super::{QUICK, assert_filled, await_moves, fill, key_count};
use crate::support::{
    Cluster, Server, Value, node_id, seeded_rng, setting, split_words, wait_until,
};

/// `K` is a tag and `N` a number. No reply depends on the time or on the order of a table.
const WORKLOAD: &[&str] = &[
    "INCRBY K:n N",
    "APPEND K:s N",
    "GET K:s",
    "SET K:t N PXAT 4102444800000",
    "PERSIST K:t",
    "PEXPIRETIME K:t",
    "SETBIT K:b N 1",
    "BITCOUNT K:b",
    "RPUSH K:l N",
    "RPUSH K:l N N",
    "LPOP K:l",
    "LMOVE K:l K:m LEFT RIGHT",
    "LRANGE K:m 0 -1",
    "HINCRBY K:h N 1",
    "HDEL K:h N",
    "HLEN K:h",
    "HPEXPIREAT K:h 4102444800000 FIELDS 1 N",
    "HPEXPIRETIME K:h FIELDS 1 N",
    "COPY K:h K:i REPLACE",
    "HLEN K:i",
    "SADD K:e N",
    "SREM K:e N",
    "SCARD K:e",
    "ZINCRBY K:z 1 N",
    "ZPOPMIN K:z",
    "ZRANGE K:z 0 -1 WITHSCORES",
    "XADD K:x 1-* f N",
    "XGROUP CREATE K:x g 0",
    "XPENDING K:x g",
    "XREADGROUP GROUP g c COUNT 1 STREAMS K:x >",
    "PFADD K:p N",
    "PFCOUNT K:p",
    "BF.ADD K:f N",
    "JSON.SET K:j $ [] NX",
    "JSON.ARRAPPEND K:j $ N",
    "JSON.GET K:j",
    "RENAME K:s K:r",
    "GET K:r",
    "DEL K:m K:i",
    "EVAL return(redis.call('incr',KEYS[1])) 1 K:n",
];

/// Has `change` run while writers check each reply of the cluster against a server that is alone.
fn under_workload(cluster: &mut Cluster, change: impl FnOnce(&mut Cluster, &dyn Fn())) {
    let (alone, is_over, commands) =
        (Server::seawall(&["--save", ""]), AtomicBool::new(false), AtomicU64::new(0));
    let mut rng = seeded_rng();
    thread::scope(|scope| {
        let writers = [0, 1].map(|writer| {
            let (mut client, mut model, mut rng) = (cluster.client(), alone.client(), rng.fork());
            let (is_over, commands) = (&is_over, &commands);
            scope.spawn(move || {
                while !is_over.load(Relaxed) {
                    let tag = format!("{{{writer}-{}}}", rng.u8(..30));
                    let line =
                        rng.choice(WORKLOAD).unwrap().replace("K:", &tag).replace(" N ", " # ");
                    let line =
                        line.strip_suffix(" N").map_or(line.clone(), |start| format!("{start} #"));
                    let words = split_words(&line.replace('#', &rng.u8(..20).to_string()));
                    let reply = client.with(tag.as_bytes(), |link| link.try_call(&words)).unwrap();
                    assert_eq!(reply, model.call(&words), "{line}");
                    commands.fetch_add(1, Relaxed);
                }
            })
        });
        let go_on = || {
            let goal = commands.load(Relaxed) + 2500;
            wait_until("the writers go on", || {
                commands.load(Relaxed) > goal || writers.iter().any(|it| it.is_finished())
            });
        };
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| change(cluster, &go_on)));
        is_over.store(true, Relaxed);
        outcome.unwrap();
    });
    let primaries = cluster.nodes.iter().filter(|node| super::is_primary(node));
    assert_eq!(primaries.map(key_count).sum::<i64>(), key_count(&alone));
}

#[test]
fn from_three_nodes_to_four_and_back_no_write_is_lost_or_doubled() {
    let Some(mut cluster) = Cluster::start(3, &[]) else { return };
    under_workload(&mut cluster, |cluster, go_on| {
        let new = cluster.add();
        let replica = cluster.add_replica(new);
        for _ in 0..setting("SEAWALL_ROUNDS", 1) {
            go_on();
            cluster.nodes[1].client().check("SW.REBALANCE", "+OK");
            assert!(key_count(&cluster.nodes[new]) > 0);
            go_on();
            // All that has arrived must be on the replica too.
            for (old, successor) in [(new, replica), (replica, new)] {
                cluster.nodes[successor].client().check("CLUSTER FAILOVER", "+OK");
                wait_until("it has taken over", || super::is_primary(&cluster.nodes[successor]));
                cluster.await_successor(successor, old);
                go_on();
            }
            cluster.nodes[0]
                .client()
                .check(&format!("SW.DRAIN {}", node_id(&cluster.nodes[new])), "+OK");
            assert_eq!(key_count(&cluster.nodes[new]), 0);
        }
        go_on();
    });
}

#[test]
fn data_larger_than_memory_moves_and_its_slots_can_be_listed() {
    let Some(mut cluster) = Cluster::start(1, &["--maxmemory", "16mb"]) else { return };
    let mut client = cluster.nodes[0].client();
    fill(&cluster.nodes[0], 12_000, 3000);
    client.pipeline((0..20_000).map(|n| ["RPUSH".into(), "{a}list".into(), format!("{n:0200}")]));
    client.pipeline((0..300).map(|n| ["SET".into(), format!("{{a}}{n}"), "v".repeat(3000)]));
    client.ok("FUNCTION LOAD \"#!lua name=lib\\nredis.register_function('one', function() return 1 end)\"");
    let in_slot = client.run("CLUSTER GETKEYSINSLOT 15495 1000").sorted();
    let new = cluster.add();
    cluster.nodes[new].client().check("SW.REBALANCE", "+OK");

    cluster.nodes.iter_mut().for_each(Server::restart);
    wait_until("both are back", || {
        cluster.nodes.iter().all(|node| !node.client().run("GET a").is_error("CLUSTERDOWN"))
    });
    assert_filled(&cluster.nodes, 12_000, 3000);
    let mut client = cluster.nodes[new].client();
    assert!(in_slot.items().len() > 300);
    assert_eq!(client.run("CLUSTER GETKEYSINSLOT 15495 1000").sorted(), in_slot);
    assert_eq!(client.run("CLUSTER COUNTKEYSINSLOT 15495"), in_slot.items().len() as i64);
    assert_eq!(client.run("LINDEX {a}list 19999"), Value::bulk(format!("{:0200}", 19_999)));
    client.check("FCALL one 0", "1");
    assert_eq!(cluster.nodes.iter().map(key_count).sum::<i64>(), 12_301);
}

#[test]
fn a_move_that_is_killed_or_cancelled_at_any_moment_leaves_one_owner_with_all_keys() {
    const KEYS: usize = 6000;
    let Some(mut cluster) = Cluster::start(1, QUICK) else { return };
    fill(&cluster.nodes[0], KEYS, 100);
    cluster.add();
    let (mut rng, mut outcomes) = (seeded_rng(), Vec::new());
    for round in 0..setting("SEAWALL_KILLS", 8) {
        let from = cluster.owner("a");
        let target = node_id(&cluster.nodes[1 - from]);
        cluster.nodes[from]
            .client()
            .ok(&format!("CLUSTER MIGRATESLOTS SLOTSRANGE 5000 16383 NODE {target}"));
        let longest = 1 << rng.u8(4..10);
        thread::sleep(Duration::from_millis(rng.u64(..longest)));
        match round % 4 {
            0 => cluster.nodes[from].restart(),
            1 => cluster.nodes[1 - from].restart(),
            2 => cluster.nodes.iter_mut().for_each(Server::restart),
            _ => _ = cluster.nodes[from].client().ok("CLUSTER CANCELSLOTMIGRATIONS"),
        }
        outcomes.push(await_moves(&cluster.nodes[from]).field("state"));
        wait_until("the strays are gone", || {
            cluster.nodes.iter().map(key_count).sum::<i64>() == KEYS as i64
        });
        cluster.agree();
        assert_filled(&cluster.nodes, KEYS, 100);
    }
    println!("{outcomes:?}");
}

#[test]
fn a_flush_on_either_side_or_a_lack_of_room_fails_the_move_with_its_reason() {
    let Some(mut cluster) = Cluster::start(1, &[]) else { return };
    fill(&cluster.nodes[0], 12_000, 3000);
    let small = cluster.builder().args(&["--save", "", "--maxmemory", "16mb"]).start();
    let drain = format!("SW.DRAIN {}", node_id(&cluster.nodes[0]));
    let refusal = small.client().run(&drain);
    assert!(refusal.to_string().contains("maxmemory"), "{refusal}");
    wait_until("the strays are gone", || key_count(&small) == 0);
    assert_filled(&cluster.nodes, 12_000, 3000);

    // A stopped replica keeps the target from confirming, so the move stays open.
    let target = cluster.add();
    let replica = cluster.add_replica(target);
    cluster.nodes[0].client().ok("SET a v");
    let start = format!(
        "CLUSTER MIGRATESLOTS SLOTSRANGE 15495 15495 NODE {}",
        node_id(&cluster.nodes[target])
    );
    for (flushed, side) in [(target, "target"), (0, "source")] {
        cluster.nodes[replica].signal(Signal::STOP);
        cluster.nodes[0].client().ok(&start);
        wait_until("the key has arrived", || key_count(&cluster.nodes[target]) > 0);
        cluster.nodes[target].client().check("KEYS *", "[]");
        cluster.nodes[target].client().check("RANDOMKEY", "nil");
        cluster.nodes[flushed].client().ok("FLUSHALL");
        cluster.nodes[replica].signal(Signal::CONT);
        let message = await_moves(&cluster.nodes[0]).field("message");
        assert!(message.text().contains(&format!("the {side} was flushed")), "{message}");
        wait_until("the strays are gone", || key_count(&cluster.nodes[target]) == 0);
        assert_eq!(cluster.nodes[0].client().run("GET a").is_nil(), flushed == 0);
    }
}

#[test]
fn a_key_does_not_expire_on_the_target_while_the_source_may_extend_it() {
    let Some(mut cluster) = Cluster::start(1, &["--cluster-node-timeout", "60000"]) else { return };
    let target = cluster.add();
    let replica = cluster.add_replica(target);
    let mut source = cluster.nodes[0].client();
    cluster.nodes[replica].signal(Signal::STOP);
    source.ok("SET a v PX 3000");
    let deadline = source.run("PEXPIRETIME a").int();
    source.ok(&format!(
        "CLUSTER MIGRATESLOTS SLOTSRANGE 15495 15495 NODE {}",
        node_id(&cluster.nodes[target])
    ));
    wait_until("the key has arrived", || key_count(&cluster.nodes[target]) == 1);
    source.check("PERSIST a", "1");
    wait_until("its old deadline has passed", || {
        source.run("TIME").items()[0].int() * 1000 > deadline + 200
    });
    cluster.nodes[replica].signal(Signal::CONT);
    assert_eq!(await_moves(&cluster.nodes[target]).field("state"), "success");
    assert_eq!(cluster.client().run("GET a"), "v");
}

#[test]
fn one_node_can_feed_more_targets_than_it_makes_snapshots_at_once() {
    let Some(mut cluster) = Cluster::start(1, &["--save", ""]) else { return };
    fill(&cluster.nodes[0], 20_000, 10);
    (0..7).for_each(|_| _ = cluster.add());
    cluster.nodes[3].client().check("SW.REBALANCE", "+OK");
    let counts: Vec<_> = cluster.nodes.iter().map(key_count).collect();
    assert!(counts.iter().all(|&keys| keys > 2000), "{counts:?}");
    assert_eq!(counts.iter().sum::<i64>(), 20_000);
}
