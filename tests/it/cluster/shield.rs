//! The shield across nodes, and through moves of slots.

use std::{
    ops::RangeInclusive,
    thread,
    time::{Duration, Instant},
};

use super::key_count;
use crate::support::{
    Client, Cluster, ClusterClient, Etcd, PATIENCE, Server, Value,
    database::{Database, Engine, PASSWORD},
    http_mock::HttpMock,
    node_id, wait_until,
};

const ROWS: u64 = 300;
const NAMES: &str = "table = 'users'\nvalue = 'name'\nfresh_for = '1h'\nnull_for = '1h'";

/// The source `name`, with the namespace `name:`.
fn namespace(name: &str, url: &str, source_fields: &str, fields: &str) -> String {
    format!(
        "[sources.{name}]\nurl = '{url}'\ntimeout = '50s'\n{source_fields}\n\
         [[namespaces]]\nprefix = '{name}:'\nsource = '{name}'\n{fields}\n"
    )
}

/// So many nodes, of which the first has all slots.
fn shielding(nodes: usize, namespaces: &str) -> Option<Cluster> {
    let mut cluster = Cluster::on(Etcd::start()?, &["--namespaces", "n.toml"]);
    for _ in 0..nodes {
        let builder = cluster.builder().env("SHOP_PASSWORD", PASSWORD).file("n.toml", namespaces);
        cluster.nodes.push(builder.start());
    }
    Some(cluster)
}

/// Two nodes with `user:` in front of PostgreSQL.
fn on_postgres(fields: &str) -> Option<(Cluster, Database)> {
    let database = Database::with_feed(Engine::Postgres)?;
    database.run("CREATE TABLE users (id bigint PRIMARY KEY, name text)");
    database.fill("users", "n, 'first'", ROWS);
    let fields = format!("{fields}\naudit = false");
    let cluster = shielding(2, &namespace("user", &database.url(), "", &fields))?;
    sync(&cluster);
    Some((cluster, database))
}

fn sync(cluster: &Cluster) {
    for mut client in cluster.nodes.iter().map(Server::client) {
        wait_until("the feed has caught up", || client.run("SW.SYNC TIMEOUT 60000") == "OK");
    }
}

fn spread(cluster: &Cluster) {
    cluster.nodes[0].client().ok("SW.REBALANCE");
    cluster.agree();
}

fn drain(cluster: &Cluster, node: usize) {
    cluster.nodes[0].client().ok(&format!("SW.DRAIN {}", node_id(&cluster.nodes[node])));
    cluster.agree();
}

fn get_all(client: &mut ClusterClient, prefix: &str, ids: RangeInclusive<u64>) -> Vec<Value> {
    ids.map(|id| client.run(&format!("GET {prefix}{id}"))).collect()
}

/// A figure of the first namespace.
fn figure(node: &Server, name: &str) -> i64 {
    node.client().run("SW.NAMESPACES").items()[0].field(name).int()
}

fn total(cluster: &Cluster, name: &str) -> i64 {
    cluster.nodes.iter().map(|node| figure(node, name)).sum()
}

/// Those of the keys that the node serves, found without a load.
fn own_keys(node: &Server, prefix: &str, ids: RangeInclusive<u64>) -> Vec<String> {
    let keys: Vec<_> = ids.map(|id| format!("{prefix}{id}")).collect();
    let replies = node.client().pipeline(keys.iter().map(|key| ["SW.EXPLAIN", key]));
    keys.into_iter().zip(replies).filter(|(_, it)| !it.is_error("MOVED")).map(|it| it.0).collect()
}

#[test]
fn warm_copies_move_with_their_slots_and_each_filter_has_its_own_ids() {
    let Some((cluster, _database)) = on_postgres(NAMES) else { return };
    let mut client = cluster.client();
    let mut read_all =
        || assert!(get_all(&mut client, "user:", 1..=ROWS).iter().all(|it| *it == "first"));
    // A feed that stalls on a busy machine voids copies, as it should, and then it is tried again.
    wait_until("a move costs the source nothing", || {
        drain(&cluster, 1);
        sync(&cluster);
        read_all();
        let loads = total(&cluster, "source_loads");
        spread(&cluster);
        read_all();
        total(&cluster, "source_loads") == loads
    });
    for node in &cluster.nodes {
        let own = own_keys(node, "user:", 1..=ROWS).len() as i64;
        assert!(own < ROWS as i64 && key_count(node) == own);
        // The rest between scans is a multiple of their time, which a busy machine stretches.
        let began = Instant::now();
        while figure(node, "filter_ids") != own {
            assert!(began.elapsed() < 10 * PATIENCE, "its filter has other nodes' ids");
            thread::sleep(Duration::from_millis(50));
        }
        let mut absent = 1000..;
        let rejects = figure(node, "filter_rejects");
        wait_until("its filter answers", || {
            let reply = node.client().run(&format!("GET user:{}", absent.next().unwrap()));
            assert!(reply.is_nil() || reply.is_error("MOVED"), "{reply}");
            figure(node, "filter_rejects") > rejects
        });
    }
}

#[test]
fn no_row_is_old_or_falsely_absent_while_slots_move() {
    let Some((cluster, database)) = on_postgres(NAMES) else { return };
    let (mut client, mut session, mut last) = (cluster.client(), database.session(), ROWS);
    let mut nodes: Vec<_> = cluster.nodes.iter().map(Server::client).collect();
    let [first, second] = [0, 1].map(|node| format!("SW.DRAIN {}", node_id(&cluster.nodes[node])));
    for line in ["SW.REBALANCE", &first, "SW.REBALANCE", &second] {
        let mut operator = cluster.nodes[0].client();
        thread::scope(|scope| {
            let moving = scope.spawn(|| operator.ok(line));
            while !moving.is_finished() {
                last += 1;
                let new = format!("GET user:{last}");
                assert!(client.run(&new).is_nil());
                session.run(&format!("INSERT INTO users VALUES ({last}, 'new')"));
                assert_eq!(client.run(&new), "new");
                // Only one of these is read again before the move has ended.
                let id = last % 29 + 1;
                session.run(&format!("UPDATE users SET name = '{last}' WHERE id % 29 = {id} % 29"));
                nodes.iter_mut().for_each(|node| _ = node.ok("SW.SYNC TIMEOUT 60000"));
                assert_eq!(client.run(&format!("GET user:{id}")), &*last.to_string());
            }
        });
        let names = session.run("SELECT name FROM users ORDER BY id");
        assert_eq!(
            get_all(&mut client, "user:", 1..=last),
            Vec::from_iter(names.iter().map(Value::bulk))
        );
        // These null entries stay behind, and must not answer when their slots come back.
        assert!(get_all(&mut client, "user:", last + 1..=last + 50).iter().all(Value::is_nil));
    }
}

#[test]
fn values_that_the_application_set_survive_a_move_and_still_follow_the_feed() {
    let Some((mut cluster, database)) = on_postgres("table = 'users'\nfill = 'application'") else {
        return;
    };
    // The target's feed is the younger, as when a node is added.
    cluster.nodes[1].restart();
    let mut client = cluster.client();
    // As above, a stalled feed voids them.
    wait_until("they survive a move", || {
        drain(&cluster, 1);
        sync(&cluster);
        for id in 1..=40 {
            client.run(&format!("DEL user:{id}"));
            assert!(client.run(&format!("GET user:{id}")).is_nil());
            assert_eq!(client.run(&format!("SET user:{id} pickled EX 3000")), "OK");
        }
        spread(&cluster);
        get_all(&mut client, "user:", 1..=40).iter().all(|it| *it == "pickled")
    });
    let moved = own_keys(&cluster.nodes[1], "user:", 1..=40);
    assert!((2000..=3000).contains(&client.run(&format!("TTL {}", moved[0])).int()));
    database.run("UPDATE users SET name = 'second'");
    sync(&cluster);
    assert!(get_all(&mut client, "user:", 1..=40).iter().all(Value::is_nil));
}

#[test]
fn a_sources_bounds_hold_for_the_whole_cluster() {
    let [narrow, slow] = [(); 2].map(|()| HttpMock::new(|_| (200, "row".into())));
    let namespaces = namespace("narrow", &narrow.url(), "max_concurrency = 7", "path = '/{id}'")
        + &namespace("slow", &slow.url(), "max_qps = 30", "path = '/{id}'");
    let Some(cluster) = shielding(3, &namespaces) else { return };
    spread(&cluster);
    let ask_each_for_15 = |prefix: &str| -> Vec<Client> {
        let asked = cluster.nodes.iter().flat_map(|node| {
            own_keys(node, prefix, 1..=200).into_iter().take(15).map(|key| {
                let mut client = node.client();
                client.send(&format!("GET {key}"));
                client
            })
        });
        asked.collect()
    };
    narrow.hold(true);
    let readers = ask_each_for_15("narrow:");
    wait_until("the rest wait", || {
        narrow.paths().len() == 7 && total(&cluster, "queued_loads") == 38
    });
    narrow.hold(false);
    readers.into_iter().for_each(|mut reader| assert_eq!(reader.read(), "row"));
    assert_eq!(narrow.most_at_once(), 7);

    // A busy machine only makes it take longer.
    let began = Instant::now();
    ask_each_for_15("slow:").into_iter().for_each(|mut reader| assert_eq!(reader.read(), "row"));
    assert!(began.elapsed() >= Duration::from_secs(1));
}

#[test]
fn purges_and_invalidations_reach_every_node_and_replica() {
    let mock = HttpMock::new(|_| (200, "0".into()));
    let namespaces = namespace("user", &mock.url(), "", "path = '/{id}'\nfresh_for = '1h'");
    let Some(cluster) = shielding(3, &namespaces) else { return };
    let mut nodes: Vec<_> = cluster.nodes.iter().map(Server::client).collect();
    nodes[2].ok(&format!("CLUSTER REPLICATE {}", node_id(&cluster.nodes[1])));
    spread(&cluster);
    cluster.await_successor(1, 2);
    nodes[2].ok("READONLY");
    let (mut client, tags) = (cluster.client(), [0, 1].map(|node| cluster.tag_of(node)));
    let users = [0, 1].map(|node| own_keys(&cluster.nodes[node], "user:", 1..=40).remove(0));
    let reads = |keys: &[String; 2]| [0, 1, 1].map(|shard| format!("GET {}", keys[shard]));
    for asked in 0..3 {
        for key in &tags {
            let lease = client.run(&format!("SW.GET {key}"));
            let token = lease.items()[2].text();
            assert_eq!(
                client.run(&format!("SW.FILL {key} {token} VALUE v FRESH 3600000 TAGS 1 red")),
                1
            );
        }
        wait_until("the replica has it", || nodes[2].run(&reads(&tags)[2]) == "v");
        // A purge is a write, which a replica refuses.
        nodes[asked % 2].ok("SW.PURGE red");
        (0..2).for_each(|node| nodes[node].check(&reads(&tags)[node], "nil"));
        wait_until("the replica has purged", || nodes[2].run(&reads(&tags)[2]).is_nil());

        let (old, new) = (asked.to_string(), (asked + 1).to_string());
        nodes
            .iter_mut()
            .zip(reads(&users))
            .for_each(|(node, get)| assert_eq!(node.run(&get), &*old));
        mock.answer_with(move |_| (200, (asked + 1).to_string()));
        nodes[asked].ok("SW.INVALIDATE user:");
        wait_until("the replica has let go", || nodes[2].run(&reads(&users)[2]) == &*new);
        (0..2).for_each(|node| assert_eq!(nodes[node].run(&reads(&users)[node]), &*new));
    }
}

#[test]
fn pins_and_warm_up_load_only_a_nodes_own_ids() {
    let mock = HttpMock::new(|_| (200, "row".into()));
    let list = |ids: RangeInclusive<u64>| Vec::from_iter(ids);
    let fields = format!(
        "path = '/{{id}}'\nfresh_for = '1h'\npin = {:?}\nwarm = {:?}",
        list(1..=20),
        list(21..=40)
    );
    let Some(mut cluster) = shielding(2, &namespace("user", &mock.url(), "", &fields)) else {
        return;
    };
    wait_until("the first node has them all", || key_count(&cluster.nodes[0]) == 40);
    assert_eq!(figure(&cluster.nodes[1], "source_loads"), 0);
    spread(&cluster);
    cluster.nodes[0].client().ok("SW.WARM user: 41 42 43 44 45 46 47 48 49 50");
    assert!((21..=50).all(|id| mock.count(&format!("/{id}")) == 1), "{:?}", mock.paths());
    // Each owner's first round of pins loads them anew.
    let loads = |key: &String| mock.count(&key.replace("user:", "/"));
    let [kept, moved] = [0, 1].map(|node| own_keys(&cluster.nodes[node], "user:", 1..=20));
    wait_until("the moved pins are kept up", || moved.iter().all(|key| loads(key) == 2));
    assert!(kept.iter().all(|key| loads(key) == 1), "{:?}", mock.paths());

    let own = own_keys(&cluster.nodes[1], "user:", 1..=40);
    cluster.nodes[1].client().ok("FLUSHALL");
    cluster.nodes[1].stop();
    let before = mock.paths().len();
    cluster.nodes[1].restart();
    wait_until("it has loaded its own", || key_count(&cluster.nodes[1]) >= own.len() as i64);
    let own = own_keys(&cluster.nodes[1], "user:", 1..=50);
    for path in &mock.paths()[before..] {
        assert!(own.contains(&path.replace('/', "user:")), "{path}");
    }
}
