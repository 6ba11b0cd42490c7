//! How long slots take to move, what clients wait meanwhile, and how soon many nodes agree.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use crate::{
    contender::on_all_cores,
    options::Options,
    report::{Better, Report, Row, figure, median},
    support::{
        Builder, Cluster, ClusterClient, Etcd, Kind, PATIENCE, Server, cluster_info, free_port,
        node_id, wait_until,
    },
};

const KEYS: u64 = 1_000_000;
const A_THIRD: &str = "0 5460";
const MANY_NODES: u64 = 30;
const MEMORY_ONLY: &[&str] = &["--save", ""];

pub fn measure(options: &Options, report: &mut Report) {
    on_all_cores(|| {
        for (name, ours, theirs) in [
            ("A third of 1M keys, memory-only", MEMORY_ONLY, MEMORY_ONLY),
            ("A third of 1M keys, durable", &[], &["--save", "", "--appendonly", "yes"]),
        ] {
            if options.wants("moves", name) {
                report.add(move_a_third(name, options, ours, theirs));
            }
        }
        let (resizing, agreeing) = ("From 3 nodes to 4 and back, longest wait", "30 nodes agree");
        let alone =
            |name, millis| Row::new(name, "ms", Better::Lower, [("Seawall".into(), millis)], None);
        if options.wants("moves", resizing) {
            report.add(alone(resizing, resize(options)));
        }
        if options.wants("moves", agreeing) {
            report.add(alone(agreeing, agree(options)));
        }
    });
}

fn seawalls(options: &Options, nodes: u64, args: &[&str]) -> Cluster {
    let mut cluster = Cluster::on(Etcd::start().expect("etcd is installed"), args);
    cluster.program = options.server.clone();
    (0..nodes).for_each(|_| _ = cluster.add());
    cluster
}

/// The first has all slots.
fn valkeys(args: &[&str]) -> Vec<Server> {
    let buses = [(); 2].map(|()| free_port().to_string());
    let start = |bus| {
        let builder = Builder::new(Kind::Valkey).expect("Valkey is installed");
        builder.args(args).args(&["--cluster-enabled", "yes", "--cluster-port", bus]).start()
    };
    let nodes: Vec<_> = buses.iter().map(|bus| start(bus)).collect();
    nodes[0].client().ok("CLUSTER ADDSLOTSRANGE 0 16383");
    nodes[0].client().ok(&format!("CLUSTER MEET 127.0.0.1 {} {}", nodes[1].port(), buses[1]));
    wait_until("they have met", || {
        nodes.iter().all(|it| cluster_info(&mut it.client(), "state") == "ok")
    });
    nodes
}

fn fill(node: &Server, keys: u64) {
    let (mut client, value) = (node.client(), "v".repeat(64));
    for keys in (0..keys).collect::<Vec<_>>().chunks(10_000) {
        client.pipeline(
            keys.iter().map(|key| ["SET".into(), format!("key:{key:012}"), value.clone()]),
        );
    }
}

fn move_a_third(name: &str, options: &Options, ours: &[&str], theirs: &[&str]) -> Row {
    let keys = options.scaled(KEYS);
    let time = |nodes: &[Server]| {
        fill(&nodes[0], keys);
        // Checkpoints and rewrites that the fill has caused are not the move's.
        thread::sleep(Duration::from_secs(options.scaled(3)));
        let (mut source, mut target) = (nodes[0].client(), nodes[1].client());
        let started = Instant::now();
        source
            .ok(&format!("CLUSTER MIGRATESLOTS SLOTSRANGE {A_THIRD} NODE {}", node_id(&nodes[1])));
        let until = |holds: &mut dyn FnMut() -> bool| {
            while !holds() {
                assert!(started.elapsed() < PATIENCE, "the move hangs");
                thread::sleep(Duration::from_millis(2));
            }
            started.elapsed().as_secs_f64() * 1e3
        };
        // This key is in slot 3300.
        let served = until(&mut || !target.run("EXISTS b").is_error(""));
        let moved = target.run("DBSIZE").int();
        assert!(moved > keys as i64 / 4);
        [served, until(&mut || source.run("DBSIZE") == keys as i64 - moved)]
    };
    let round = |_| [time(&seawalls(options, 2, ours).nodes), time(&valkeys(theirs))];
    let rounds: Vec<_> = (0..options.rounds).map(round).collect();
    let medians =
        |step: usize| [0, 1].map(|server| median(rounds.iter().map(|it| it[server][step])));
    let figures = ["Seawall", "Valkey"].map(String::from).into_iter().zip(medians(0));
    Row::new(name, "ms", Better::Lower, figures, None)
        .beside("Until the source has dropped them", medians(1).map(figure))
}

/// Writes a key of every type in turn, and returns the longest that one write took.
fn write_until(addresses: Vec<SocketAddr>, done: &AtomicBool) -> Duration {
    const WRITES: [&str; 7] = [
        "INCR n#",
        "RPUSH l# v",
        "HINCRBY h# f 1",
        "SADD s# m",
        "ZINCRBY z# 1 m",
        "XADD x# * f v",
        "JSON.SET j# $ 1",
    ];
    let (mut client, mut longest) = (ClusterClient::new(addresses, PATIENCE), Duration::ZERO);
    for line in WRITES.iter().cycle().take_while(|_| !done.load(Relaxed)) {
        let sent = Instant::now();
        let reply = client.run(&line.replace('#', &fastrand::u16(..1000).to_string()));
        assert!(!reply.is_error(""), "{reply}");
        longest = longest.max(sent.elapsed());
    }
    longest
}

fn resize(options: &Options) -> f64 {
    let mut cluster = seawalls(options, 3, &[]);
    fill(&cluster.nodes[0], options.scaled(KEYS));
    let mut operator = cluster.nodes[0].client();
    operator.ok("SW.REBALANCE");
    let new = cluster.add();
    let (done, addresses) =
        (AtomicBool::new(false), cluster.nodes.iter().map(Server::addr).collect());
    let steps = ["SW.REBALANCE".into(), format!("SW.DRAIN {}", node_id(&cluster.nodes[new]))];
    thread::scope(|scope| {
        let writer = scope.spawn(|| write_until(addresses, &done));
        let replies: Vec<_> =
            steps.iter().cycle().take(2 * options.rounds).map(|step| operator.run(step)).collect();
        done.store(true, Relaxed);
        assert!(replies.iter().all(|reply| *reply == "OK"), "{replies:?}");
        writer.join().expect("the writer ends").as_secs_f64() * 1e3
    })
}

/// The longest time from asking for a move of one slot until every node sends clients to its new owner.
fn agree(options: &Options) -> f64 {
    let cluster = seawalls(options, options.scaled(MANY_NODES).max(2), &["--maxmemory", "16mb"]);
    cluster.nodes[0].client().ok("SW.REBALANCE");
    let mut clients: Vec<_> = cluster.nodes.iter().map(Server::client).collect();
    let round = |_| {
        let from = cluster.owner("b");
        let to = &cluster.nodes[(from + 1) % cluster.nodes.len()];
        let (line, moved) = (
            format!("CLUSTER MIGRATESLOTS SLOTSRANGE 3300 3300 NODE {}", node_id(to)),
            format!("MOVED 3300 {}", to.addr()),
        );
        let started = Instant::now();
        clients[from].ok(&line);
        for (client, node) in clients.iter_mut().zip(&cluster.nodes) {
            wait_until("it knows", || match client.run("EXISTS b") {
                reply if node.port() == to.port() => reply == 0,
                reply => reply.is_error(&moved),
            });
        }
        started.elapsed().as_secs_f64() * 1e3
    };
    (0..4 * options.rounds).map(round).fold(0.0, f64::max)
}
