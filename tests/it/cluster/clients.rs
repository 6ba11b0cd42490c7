//! Unmodified cluster clients and tools.

use std::{
    net::{SocketAddr, TcpStream},
    process::Command,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use redis::{Commands, RedisResult, Script, cluster::ClusterClientBuilder};
use rustix::process::Signal;

use super::key_count;
use crate::{
    clients::{output_of, script},
    support::{
        Client, Cluster, ClusterClient, Kind, PATIENCE, Process, Server, cluster_info, free_port,
        node_id, peer_program, peers_dir, project_file, wait_until,
    },
};

/// Each one's name, interpreter and script.
const SCRIPTS: [(&str, &str, &str); 4] = [
    ("redis-py", "python", "cluster_redis_py.py"),
    ("ioredis", "node", "cluster.cjs"),
    ("node-redis", "node", "cluster.cjs"),
    ("bullmq", "node", "cluster.cjs"),
];

/// All the libraries at once. Each tries its features, and then counts in rounds, in which it
/// fails on any error and on any write that is lost or doubled.
struct Libraries {
    scripts: Vec<Process>,
    redis_rs: JoinHandle<()>,
    client: ClusterClient,
}

impl Libraries {
    fn start(seed: &Server) -> Option<Self> {
        let start = |(name, peer, file): (&str, &str, &str)| {
            let mut command = Command::new(peer_program(peer, peer)?);
            command.arg(script(file)).args([&seed.port().to_string(), name]);
            command.env("NODE_PATH", peers_dir().join("node/node_modules"));
            Some(Process::spawn(command, &seed.dir().join(name).with_extension("log")))
        };
        let scripts = SCRIPTS.into_iter().map(start).collect::<Option<_>>()?;
        let url = format!("redis://{}", seed.addr());
        let redis_rs = thread::spawn(move || redis_rs(&url).unwrap());
        let client = ClusterClient::new(vec![seed.addr()], PATIENCE);
        let mut libraries = Self { scripts, redis_rs, client };
        libraries.await_rounds();
        Some(libraries)
    }

    /// Waits until each has done a whole round from now.
    fn await_rounds(&mut self) {
        let names = SCRIPTS.map(|(name, ..)| name).into_iter().chain(["redis-rs"]);
        for name in names {
            let mut rounds = || self.client.run(&format!("INCRBY rounds:{name} 0")).int();
            let before = rounds();
            wait_until(&format!("{name} goes on"), || {
                for script in &mut self.scripts {
                    assert!(script.exited().is_none(), "{}", script.log());
                }
                assert!(!self.redis_rs.is_finished());
                rounds() > before + 1
            });
        }
    }

    fn finish(mut self) {
        assert_eq!(self.client.run("SET stop 1"), "OK");
        for mut script in self.scripts {
            let has_finished = script.wait().success() && script.log().ends_with("finished\n");
            assert!(has_finished, "{}", script.log());
        }
        self.redis_rs.join().unwrap();
    }
}

fn redis_rs(url: &str) -> RedisResult<()> {
    let builder = ClusterClientBuilder::new([url]).connection_timeout(PATIENCE);
    let mut redis = builder.response_timeout(PATIENCE).build()?.get_connection()?;
    let keys: Vec<_> = (0..40).map(|number| format!("rs:{number}")).collect();
    let () = redis.mset(&Vec::from_iter(keys.iter().map(|key| (key, key))))?;
    assert_eq!(redis.mget::<_, Vec<String>>(&keys)?, keys);
    let read = Script::new("return redis.call('GET', KEYS[1])");
    assert_eq!(read.key("rs:1").invoke::<String>(&mut redis)?, "rs:1");
    assert_eq!(redis.del::<_, usize>(&keys)?, keys.len());
    let mut count = 0;
    while !redis.exists("stop")? {
        count += 1;
        for key in &keys {
            assert_eq!(redis.incr::<_, _, u64>(key, 1)?, count);
        }
        let () = redis.incr("rounds:redis-rs", 1)?;
        thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

/// What one of Redis's tools prints for `line`, in which `PORT` and `ADDRESS` are the node's.
fn tool(node: &Server, line: &str, input: &str) -> Option<String> {
    let line = line.replace("PORT", &node.port().to_string());
    let line = line.replace("ADDRESS", &node.addr().to_string());
    let (program, args) = line.split_once(' ')?;
    let mut command = Command::new(peer_program("redis", program)?);
    command.args(args.split(' '));
    Some(output_of(command, input.as_bytes()))
}

fn assert_checks_out(node: &Server, primaries: usize) {
    let Some(report) = tool(node, "redis-cli --cluster check ADDRESS", "") else { return };
    for words in ["All nodes agree", "All 16384 slots covered", &format!("in {primaries} masters")]
    {
        assert!(report.contains(words), "{report}");
    }
    assert!(!report.contains("WARNING") && !report.contains("ERR"), "{report}");
}

#[test]
fn libraries_lose_and_double_nothing_from_three_nodes_to_four_and_back() {
    let Some(mut cluster) = Cluster::start(3, &[]) else { return };
    cluster.add_replica(1);
    cluster.agree();
    let Some(mut libraries) = Libraries::start(&cluster.nodes[0]) else { return };
    let fourth = cluster.add();
    cluster.nodes[0].client().ok("SW.REBALANCE");
    assert_eq!(cluster.owner("{a}"), fourth, "BullMQ's queue has moved");
    libraries.await_rounds();
    cluster.nodes[0].client().ok(&format!("SW.DRAIN {}", node_id(&cluster.nodes[fourth])));
    libraries.await_rounds();
    libraries.finish();
    assert_eq!(key_count(&cluster.nodes[fourth]), 0);
}

/// Libraries give up after a few redirections, however short the time that they took.
#[test]
fn the_node_that_moved_names_does_not_send_the_client_back() {
    let Some(mut cluster) = Cluster::start(1, &["--cluster-node-timeout", "240000"]) else {
        return;
    };
    let (target, mut from) = (cluster.add(), 0);
    let replica = cluster.add_replica(0);
    for to in [target, 0, target, 0, replica, 0] {
        let [mut old, mut new] = [from, to].map(|node| cluster.nodes[node].client());
        let mut operator =
            cluster.nodes[if target == from || target == to { from } else { to }].client();
        if target == from || target == to {
            let id = node_id(&cluster.nodes[to]);
            operator.send(&format!("CLUSTER MIGRATESLOTS SLOTSRANGE 15495 15495 NODE {id}"));
        } else {
            cluster.await_successor(from, to);
            operator.send("CLUSTER FAILOVER");
        }
        let began = Instant::now();
        while !old.run("GET a").is_error("MOVED") {
            assert!(began.elapsed() < PATIENCE, "{}", operator.read());
        }
        new.check("GET a", "nil");
        from = to;
    }
}

#[test]
fn libraries_and_the_check_take_an_emulated_cluster() {
    let server = Server::seawall(&["--cluster-enabled", "emulated"]);
    Libraries::start(&server).map(Libraries::finish).unwrap_or_default();
    assert_checks_out(&server, 1);
}

#[test]
fn redis_cli_and_redis_benchmark() {
    let Some(mut cluster) = Cluster::start(3, &[]) else { return };
    let replica = cluster.add_replica(2);
    cluster.agree();
    let lines = "SET a 1\nSET b 2\nSET c 3\nGET a\nGET b\nGET c\n";
    let Some(output) = tool(&cluster.nodes[replica], "redis-cli -c -p PORT", lines) else { return };
    let replies: Vec<_> = output.lines().filter(|line| !line.starts_with("->")).collect();
    assert_eq!(replies, ["OK", "OK", "OK", "1", "2", "3"]);
    assert_checks_out(&cluster.nodes[0], 3);

    let benchmark =
        "redis-benchmark --cluster -p PORT -q -c 6 -n 600 -r 1000 -t set,get,mset,lpush";
    let output = tool(&cluster.nodes[0], benchmark, "").unwrap();
    assert_eq!(output.matches("requests per second").count(), 4, "{output}");
    assert!(!output.contains("Error") && !output.contains("WARN"), "{output}");
    assert!(cluster.nodes[..3].iter().all(|node| key_count(node) > 1));
}

#[test]
fn the_manuals_script_moves_in_from_a_redis_cluster() {
    let start =
        || Server::redis(&["--cluster-enabled", "yes", "--cluster-port", &free_port().to_string()]);
    let Some(old) = (0..3).map(|_| start()).collect::<Option<Vec<_>>>() else { return };
    let addresses: Vec<_> = old.iter().map(|node| node.addr().to_string()).collect();
    tool(&old[0], &format!("redis-cli --cluster create {} --cluster-yes", addresses.join(" ")), "");
    let (Some(new), Some(python)) = (Cluster::start(3, &[]), peer_program("python", "python"))
    else {
        return;
    };
    let library = "#!lua name=old\nredis.register_function('one', function() return 1 end)";
    for mut client in old.iter().map(Server::client) {
        wait_until("Redis's cluster is up", || cluster_info(&mut client, "state") == "ok");
        assert_eq!(client.call(&["FUNCTION", "LOAD", library]), "old");
    }
    let mut from = ClusterClient::new(vec![old[0].addr()], PATIENCE);
    (0..1200).for_each(|number| assert_eq!(from.run(&format!("SET key:{number} v")), "OK"));
    let others = [
        (r#"SET "a\xff\n" "\x00" EX 9000"#, r#"PEXPIRETIME "a\xff\n""#),
        ("HSET hash a 1", "HGETALL hash"),
        ("ZADD zset 1.5 a", "ZSCORE zset a"),
        ("XADD stream * a 1", "XRANGE stream - +"),
    ];
    others.iter().for_each(|(write, _)| assert!(!from.run(write).is_error("")));

    let manual = std::fs::read_to_string(project_file("docs/cluster.md")).unwrap();
    let program = manual.split_once("```python").unwrap().1.split_once("```").unwrap().0;
    let mut command = Command::new(python);
    command.arg("-").args([&old[0], &new.nodes[0]].map(|node| format!("redis://{}", node.addr())));
    output_of(command, program.as_bytes());
    assert_eq!(new.nodes.iter().map(key_count).sum::<i64>(), 1204);
    let mut to = new.client();
    others.iter().for_each(|(_, read)| assert_eq!(to.run(read), from.run(read)));
    new.nodes.iter().for_each(|node| node.client().check("FCALL one 0", "1"));
}

#[test]
fn one_command_runs_three_nodes_and_leaves_nothing() {
    let Some(_) = peer_program("etcd", "etcd") else { return };
    let (ports, folder) = ([(); 6].map(|()| free_port()), tempfile::tempdir().unwrap());
    let mut command = Command::new(project_file("scripts/cluster"));
    command.env("SEAWALL", Kind::Seawall.program().unwrap()).env("TMPDIR", folder.path());
    command.env("SEAWALL_PORTS", ports.map(|port| port.to_string()).join(" "));
    let mut script = Process::spawn(command, &folder.path().join("log"));
    wait_until("it says how to connect", || {
        assert!(script.exited().is_none(), "{}", script.log());
        script.log().contains(&format!("redis-cli -c -p {}", ports[0]))
    });
    let addresses = ports.map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    let mut client = Client::connect(addresses[0]).unwrap();
    assert_eq!(cluster_info(&mut client, "size"), "3");
    script.signal(Signal::TERM);
    assert!(script.wait().success());
    assert!(addresses.iter().all(|address| TcpStream::connect(address).is_err()));
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
