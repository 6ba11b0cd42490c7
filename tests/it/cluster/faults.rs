//! Random kills, pauses and partitions of nodes and of etcd, while slots move and clients write.
//!
//! Each process has a network namespace of the test's own, on a bridge that reaches nothing else.
//! `SEAWALL_FAULTS` sets how many faults there are.

use std::{
    collections::BTreeSet,
    fs::File,
    net::{Ipv4Addr, SocketAddr},
    os::fd::AsFd,
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use rustix::{
    process::Signal,
    thread::{LinkNameSpaceType, move_into_link_name_space},
};
use tempfile::TempDir;

use crate::support::{
    Client, ClusterClient, Kind, Process, Value, peer_program, seeded_rng, setting, skip,
    system_program, wait_for, wait_until,
};

/// Hosts 0 to 5 are three shards of two nodes, and the rest are etcd.
const NODES: usize = 6;
const HOSTS: usize = NODES + 3;
const NODE_TIMEOUT: Duration = Duration::from_secs(2);
const TAGS: [&str; 6] = ["{a}", "{b}", "{c}", "{d}", "{e}", "{f}"];
const PATIENCE: Duration = Duration::from_millis(300);

fn ip(host: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 77, 0, host as u8 + 1)
}

fn address(node: usize) -> SocketAddr {
    (ip(node), 6379).into()
}

fn ask(node: usize, line: &str) -> Option<Value> {
    let mut client = Client::connect_within(address(node), 10 * NODE_TIMEOUT).ok()?;
    client.try_call(&line.split(' ').collect::<Vec<_>>()).ok()
}

struct Network {
    ip: PathBuf,
    etcd: PathBuf,
    dir: TempDir,
    processes: Vec<Process>,
}

impl Network {
    /// The namespace of a host, or with [`HOSTS`] that of the bridge and the clients.
    fn name(host: usize) -> String {
        format!("seawall-test-{}-{host}", std::process::id())
    }

    fn try_run(&self, line: &str) -> bool {
        Command::new(&self.ip).args(line.split(' ')).status().unwrap().success()
    }

    fn run(&self, host: usize, line: &str) {
        assert!(self.try_run(&format!("-n {} {line}", Self::name(host))), "{line}");
    }

    /// Moves the calling thread in, with the threads that it starts.
    fn start() -> Option<Self> {
        let (ip_program, etcd) = (system_program("ip")?, peer_program("etcd", "etcd")?);
        let mut network =
            Self { ip: ip_program, etcd, dir: TempDir::new().unwrap(), processes: Vec::new() };
        if !(0..=HOSTS).all(|host| network.try_run(&format!("netns add {}", Self::name(host)))) {
            skip("the right to make network namespaces");
            return None;
        }
        for line in
            ["link add hub type bridge", "addr add 10.77.0.100/24 dev hub", "link set hub up"]
        {
            network.run(HOSTS, line);
        }
        for host in 0..HOSTS {
            network.run(
                HOSTS,
                &format!("link add port{host} type veth peer name eth0 netns {}", Self::name(host)),
            );
            network.run(HOSTS, &format!("link set port{host} master hub up"));
            network.run(host, &format!("addr add {}/24 dev eth0", ip(host)));
            ["lo", "eth0"]
                .into_iter()
                .for_each(|link| network.run(host, &format!("link set {link} up")));
            network.processes.push(network.launch(host));
        }
        let hub = File::open(format!("/run/netns/{}", Self::name(HOSTS))).unwrap();
        move_into_link_name_space(hub.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        Some(network)
    }

    fn launch(&self, host: usize) -> Process {
        let (own, dir) = (ip(host), self.dir.path().join(host.to_string()));
        let members = |form: fn(Ipv4Addr) -> String| {
            (NODES..HOSTS).map(|it| form(ip(it))).collect::<Vec<_>>().join(",")
        };
        let (program, args) = match host < NODES {
            true => (
                Kind::Seawall.program().unwrap(),
                format!(
                    "--bind * --protected-mode no --maxmemory 256mb --cluster-enabled yes --cluster-node-timeout {} --cluster-etcd {} --dir",
                    NODE_TIMEOUT.as_millis(),
                    members(|ip| format!("http://{ip}:2379"))
                ),
            ),
            false => (
                self.etcd.clone(),
                format!(
                    "--name {own} --listen-client-urls http://{own}:2379 --advertise-client-urls http://{own}:2379 \
                     --listen-peer-urls http://{own}:2380 --initial-advertise-peer-urls http://{own}:2380 \
                     --initial-cluster {} --pre-vote --data-dir",
                    members(|ip| format!("{ip}=http://{ip}:2380"))
                ),
            ),
        };
        std::fs::create_dir_all(&dir).unwrap();
        let mut command = Command::new(&self.ip);
        command
            .args(["netns", "exec", &Self::name(host)])
            .arg(program)
            .args(args.split(' '))
            .arg(&dir);
        Process::spawn(command, &dir.with_extension("log"))
    }

    /// Packets between `host` and `others` vanish, as they go to a card that does not exist.
    fn cut(&self, host: usize, others: &[usize], is_cut: bool) {
        for (from, to) in others.iter().flat_map(|&other| [(host, other), (other, host)]) {
            self.run(
                from,
                &match is_cut {
                    true => format!(
                        "neigh replace {} dev eth0 lladdr 02:00:00:00:00:01 nud permanent",
                        ip(to)
                    ),
                    false => format!("neigh del {} dev eth0", ip(to)),
                },
            );
        }
    }

    /// Does harm for a while, undoes it, and says what it was.
    fn harm(&mut self, rng: &mut Rng) -> String {
        let duration = Duration::from_millis(if rng.u8(..3) == 0 {
            rng.u64(..2000)
        } else {
            rng.u64(3200..4600)
        });
        let host = if rng.u8(..4) == 0 { rng.usize(NODES..HOSTS) } else { rng.usize(..NODES) };
        let cut_from = |what: &str, others: std::ops::Range<usize>| {
            let others: Vec<_> = others.filter(|&other| other != host).collect();
            self.cut(host, &others, true);
            thread::sleep(duration);
            self.cut(host, &others, false);
            format!("cut from {what}")
        };
        let what = match rng.u8(..7) {
            0 | 1 => cut_from("all", 0..HOSTS),
            2 => cut_from("etcd", NODES..HOSTS),
            3 => cut_from("the nodes", 0..NODES),
            4 => {
                self.processes[host].signal(Signal::STOP);
                thread::sleep(duration);
                self.processes[host].signal(Signal::CONT);
                "paused".into()
            }
            kind => {
                let hosts = if kind == 5 && host >= NODES { NODES..HOSTS } else { host..host + 1 };
                hosts.clone().for_each(|host| self.processes[host].kill());
                thread::sleep(duration);
                hosts.clone().for_each(|host| self.processes[host] = self.launch(host));
                format!("killed with {} others", hosts.len() - 1)
            }
        };
        format!("{} {host} {what} for {duration:?}", if host < NODES { "node" } else { "etcd" })
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.processes.clear();
        (0..=HOSTS).for_each(|host| _ = self.try_run(&format!("netns del {}", Self::name(host))));
    }
}

/// Waits until every node has etcd, and every replica could take over.
fn await_health() {
    let shows = |node, line, text, times| {
        ask(node, line).is_some_and(|it| it.to_string().matches(text).count() == times)
    };
    wait_until("the cluster is whole", || {
        let epochs = (0..NODES).map(|node| ask(node, "CLUSTER SLOTS").map(|it| it.to_string()));
        epochs.collect::<BTreeSet<_>>().len() == 1
            && (0..NODES).all(|node| {
                shows(node, "CLUSTER SHARDS", "online", NODES)
                    && shows(node, "CLUSTER INFO", "cluster_etcd:up", 1)
                    && ask(node, "ROLE")
                        .is_some_and(|it| it.items()[0] == "master" || it.items()[3] == "connected")
            })
    });
}

/// Asks some primary to hand the slot of a tag, and its neighbours, to another.
fn start_move(rng: &mut Rng) -> bool {
    let slot = ask(0, &format!("CLUSTER KEYSLOT {}", rng.choice(TAGS).unwrap())).unwrap().int();
    let mut primaries: Vec<_> =
        (0..NODES).filter(|&node| ask(node, "ROLE").unwrap().items()[0] == "master").collect();
    rng.shuffle(&mut primaries);
    let target = ask(primaries[0], "CLUSTER MYID").unwrap();
    let line = format!("CLUSTER MIGRATESLOTS SLOTSRANGE {slot} {slot} NODE {}", target.text());
    primaries[1..].iter().any(|&node| ask(node, &line).unwrap() == "OK")
}

/// An acknowledged write, with the epoch of the shard as its node had it.
struct Ack {
    tag: usize,
    node: usize,
    epoch: u64,
    sent: Instant,
    answered: Instant,
}

/// Offers one node a write for every tag, whatever it says of itself.
fn probe(node: usize, is_over: &AtomicBool) -> Vec<Ack> {
    let (mut acks, mut link) = (Vec::new(), None);
    while !is_over.load(Relaxed) {
        link = link.or_else(|| Client::connect_within(address(node), PATIENCE).ok()).and_then(
            |mut link| {
                for (tag, name) in TAGS.iter().enumerate() {
                    let sent = Instant::now();
                    link.try_send_raw(
                        format!("MULTI\r\nINCR {name}probe\r\nCLUSTER INFO\r\nEXEC\r\n").as_bytes(),
                    )
                    .ok()?;
                    let replies: Vec<_> =
                        (0..4).map(|_| link.try_read().ok()).collect::<Option<_>>()?;
                    if let Value::Array(done) = &replies[3]
                        && !done[0].is_error("")
                    {
                        let epoch = done[1]
                            .text()
                            .lines()
                            .find_map(|line| line.strip_prefix("cluster_my_epoch:"));
                        acks.push(Ack {
                            tag,
                            node,
                            epoch: epoch?.parse().unwrap(),
                            sent,
                            answered: Instant::now(),
                        });
                    }
                }
                Some(link)
            },
        );
        thread::sleep(Duration::from_millis(40));
    }
    acks
}

/// Appends numbers to a tag's list, and returns those that `WAIT` confirmed.
fn append(tag: &str, is_over: &AtomicBool) -> Vec<i64> {
    let (mut client, mut confirmed) =
        (ClusterClient::new((0..NODES).map(address).collect(), PATIENCE), Vec::new());
    for number in (0..).take_while(|_| !is_over.load(Relaxed)) {
        let outcome = client.with(tag.as_bytes(), |link| {
            match link.try_call(&["RPUSH", tag, &number.to_string()])? {
                refusal if refusal.is_error("") => Ok(refusal),
                _ => link.try_call(&["WAIT", "1", "200"]),
            }
        });
        confirmed.extend(outcome.is_ok_and(|replicas| replicas == 1).then_some(number));
        thread::sleep(Duration::from_millis(15));
    }
    confirmed
}

#[test]
fn no_confirmed_write_is_lost_and_no_slot_has_two_writers() {
    // The thread is left in the namespace, so it must be one of our own.
    thread::scope(|scope| scope.spawn(|| Network::start().map(endure)).join().unwrap());
}

fn endure(mut network: Network) {
    let (mut rng, is_over) = (seeded_rng(), AtomicBool::new(false));
    let ids: Vec<_> =
        (0..NODES).map(|node| wait_for("it starts", || ask(node, "CLUSTER MYID"))).collect();
    let mut nodes: Vec<_> = (0..NODES).collect();
    // Whichever came first has the slots, and cannot be a replica.
    nodes.sort_by_key(|&node| ask(node, "GET a").unwrap().is_error("MOVED"));
    for (&primary, &replica) in nodes[..3].iter().zip(&nodes[3..]) {
        wait_until("it is a replica", || {
            ask(replica, &format!("CLUSTER REPLICATE {}", ids[primary].text())).unwrap() == "OK"
        });
    }
    wait_until("the slots are spread", || ask(0, "SW.REBALANCE").unwrap() == "OK");
    let mut client = ClusterClient::new((0..NODES).map(address).collect(), 10 * NODE_TIMEOUT);
    // So that a move takes a while.
    for tag in TAGS {
        let script = "for n = 1, 4000 do redis.call('set', KEYS[1] .. n, n) end return 1";
        wait_until("it is filled", || {
            client
                .with(tag.as_bytes(), |it| it.try_call(&["EVAL", script, "1", tag]))
                .is_ok_and(|it| it == 1)
        });
    }
    await_health();

    let (mut faults, mut moves) = (Vec::new(), 0);
    let (mut acks, confirmed): (Vec<_>, _) = thread::scope(|scope| {
        let is_over = &is_over;
        let probes: Vec<_> =
            (0..NODES).map(|node| scope.spawn(move || probe(node, is_over))).collect();
        let appenders = TAGS.map(|tag| scope.spawn(move || append(tag, is_over)));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            for _ in 0..setting("SEAWALL_FAULTS", 5) {
                moves += usize::from(rng.bool() && start_move(&mut rng));
                thread::sleep(Duration::from_millis(rng.u64(..150)));
                faults.push((Instant::now(), network.harm(&mut rng)));
                println!("{}", faults.last().unwrap().1);
                await_health();
            }
        }));
        is_over.store(true, Relaxed);
        outcome.unwrap();
        (
            probes.into_iter().flat_map(|it| it.join().unwrap()).collect(),
            appenders.map(|it| it.join().unwrap()),
        )
    });

    for (tag, confirmed) in TAGS.iter().zip(&confirmed) {
        let mut read = |line: String| {
            wait_for("it is served", || {
                Some(
                    client
                        .with(tag.as_bytes(), |it| {
                            it.try_call(&line.split(' ').collect::<Vec<_>>())
                        })
                        .ok()?,
                )
                .filter(|it| !it.is_error(""))
            })
        };
        let kept: Vec<_> =
            read(format!("LRANGE {tag} 0 -1")).items().iter().map(Value::int).collect();
        let distinct: BTreeSet<_> = kept.iter().collect();
        assert_eq!(distinct.len(), kept.len(), "a write to {tag} was doubled");
        assert_eq!(
            confirmed.iter().find(|number| !distinct.contains(number)),
            None,
            "lost in {tag}"
        );
        assert!(!confirmed.is_empty());
        let keys: Vec<_> = (1..=4000).map(|n| format!("{tag}{n}")).collect();
        assert_eq!(read(format!("EXISTS {}", keys.join(" "))), 4000);
    }
    acks.sort_by_key(|ack| (ack.tag, ack.answered));
    let (mut gaps, mut switches) = (Vec::new(), 0);
    for acks in acks.chunk_by(|first, second| first.tag == second.tag) {
        let (mut newest, mut seen) = (&acks[0], 0);
        let mut by_start: Vec<_> = acks.iter().collect();
        by_start.sort_by_key(|ack| ack.sent);
        for ack in by_start {
            while acks[seen].answered < ack.sent {
                newest = std::cmp::max_by_key(newest, &acks[seen], |it| it.epoch);
                seen += 1;
            }
            assert!(
                seen == 0 || ack.node == newest.node || ack.epoch > newest.epoch,
                "nodes {} and {} both wrote {}",
                ack.node,
                newest.node,
                TAGS[ack.tag]
            );
        }
        switches += acks.windows(2).filter(|pair| pair[0].node != pair[1].node).count();
        gaps.extend(
            acks.windows(2).map(|pair| (pair[1].answered - pair[0].answered, pair[0].answered)),
        );
    }
    gaps.sort_unstable();
    println!(
        "{} faults, {moves} moves, {switches} changes of a slot's writer, {} confirmed writes",
        faults.len(),
        confirmed.concat().len()
    );
    for (gap, began) in gaps.iter().rev().take(12) {
        let fault =
            faults.iter().rfind(|(at, _)| *at < *began + *gap).map_or("no fault", |(_, what)| what);
        println!("no write for {gap:?}: {fault}");
    }
}
