//! A server under measurement: pinned to its cores, with its CPU time on the meter.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    process::Command,
    sync::LazyLock,
    time::Duration,
};

use rustix::process::Signal;

use crate::{
    load::{Load, Pace},
    options::Options,
    plan::{Scene, Workload},
    requests::Requests,
    support::{Builder, Etcd, Kind, Server, cluster_info, free_port, split_words, wait_until},
    tls::Tls,
};

/// The cores that this program was started on. Servers take the first; the generator, the last.
static CORES: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let status = fs::read_to_string("/proc/self/status").expect("the benchmark needs Linux");
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().expect("a core")..=last.parse().expect("a core")
    };
    list.expect("a list of cores").trim().split(',').flat_map(range).collect()
});

/// Longer than the lull after which Seawall saves what is left.
const SETTLING_SECONDS: u64 = 7;

pub fn pin_the_generator() {
    pin_this_process(&CORES[CORES.len() - 1..]);
}

/// Lets `work`, and the servers that it starts, share every core.
pub fn on_all_cores<T>(work: impl FnOnce() -> T) -> T {
    pin_this_process(&CORES);
    let result = work();
    pin_the_generator();
    result
}

/// Confines this program's threads, present and future, to `cores`.
fn pin_this_process(cores: &[usize]) {
    let id = std::process::id().to_string();
    let pinned = Command::new("taskset").args(["-acp", &core_list(cores), &id]).output();
    assert!(pinned.is_ok_and(|output| output.status.success()), "taskset failed");
}

fn core_list(cores: &[usize]) -> String {
    cores.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}

pub struct Contender {
    pub server: Server,
    pub load_addr: SocketAddr,
    pub tls: Option<Tls>,
    replica: Option<Server>,
    _etcd: Option<Etcd>,
    /// The generator runs on a core that this server does not use.
    pub leaves_a_core: bool,
    cpu_seconds_billed: f64,
    settling_seconds: u64,
}

/// What a server did in one round.
#[derive(Clone, Copy, Default)]
pub struct Round {
    pub commands: f64,
    pub cpu_seconds: f64,
    pub elapsed: Duration,
}

impl Contender {
    pub fn start(kind: Kind, scene: &Scene, options: &Options) -> Self {
        let chosen = options.server.clone().filter(|_| kind == Kind::Seawall);
        let program = chosen.or_else(|| kind.program()).expect("the peers are installed");
        let cores = core_list(&CORES[..scene.cores.min(CORES.len())]);
        let mut builder = Builder::with_program(kind, program.clone()).pinned(&cores);
        for word in split_words(&scene.servers[&kind].replace("{port}", &free_port().to_string())) {
            builder = builder.args(&[str::from_utf8(&word).expect("UTF-8")]);
        }
        if let Some(namespaces) = &scene.namespaces {
            let namespaces = namespaces.replace("{port}", &free_port().to_string());
            builder = builder.file("ns.toml", namespaces).args(&["--namespaces", "ns.toml"]);
        }
        let is_node = scene.servers[&kind].contains("--cluster-enabled yes");
        let etcd =
            (is_node && kind == Kind::Seawall).then(|| Etcd::start().expect("etcd is installed"));
        if let Some(etcd) = &etcd {
            builder = builder.args(&["--cluster-etcd", &etcd.url]);
        }
        let mut port = builder.port();
        let tls = scene.tls.then(Tls::create);
        if let Some(tls) = &tls {
            port = free_port();
            builder = builder.args(&["--tls-port", &port.to_string()]).args(&tls.server_args());
        }
        let server = builder.start();
        if is_node && etcd.is_none() {
            server.client().ok("CLUSTER ADDSLOTSRANGE 0 16383");
            wait_until("it serves", || cluster_info(&mut server.client(), "state") == "ok");
        }
        if let Some(script) = &scene.script {
            server.client().call(&["SCRIPT", "LOAD", script]);
        }
        let replica = scene.replica.then(|| {
            let follow = ["--save", "", "--replicaof", "127.0.0.1", &server.port().to_string()];
            Builder::with_program(kind, program).args(&follow).start()
        });
        Self {
            server,
            load_addr: (Ipv4Addr::LOCALHOST, port).into(),
            tls,
            replica,
            _etcd: etcd,
            leaves_a_core: scene.cores < CORES.len() && !scene.replica,
            cpu_seconds_billed: 0.0,
            settling_seconds: if scene.settle { options.scaled(SETTLING_SECONDS) } else { 0 },
        }
    }

    /// Sends the scene's data.
    pub fn fill(&mut self, scene: &Scene) -> Round {
        let filler = Workload { name: "fill".to_owned(), connections: 8, ..Workload::default() };
        let mut round = Round::default();
        if self.server.kind() == Kind::Idle {
            return round;
        }
        let mut load = Load::connect(self, &filler).allowing_refusals(scene.may_refuse);
        self.await_replica();
        self.bill();
        for chunk in Requests::to_fill(scene) {
            let outcome = load.run(&chunk, Pace::Once);
            round.commands += outcome.commands as f64;
            round.elapsed += outcome.elapsed;
        }
        self.await_replica();
        let cpu_seconds = self.bill() + self.settle();
        Round { cpu_seconds, ..round }
    }

    /// Waits until it is idle, if its scene says so, and returns the CPU seconds that took.
    pub fn settle(&mut self) -> f64 {
        const IDLE_CPU_SHARE: f64 = 0.03;
        let (mut used, mut quiet_seconds) = (0.0, 0);
        while quiet_seconds < self.settling_seconds {
            std::thread::sleep(Duration::from_secs(1));
            let share = self.bill();
            (used, quiet_seconds) =
                if share > IDLE_CPU_SHARE { (used + share, 0) } else { (used, quiet_seconds + 1) };
        }
        used
    }

    pub fn written_bytes(&self) -> u64 {
        let io =
            fs::read_to_string(format!("/proc/{}/io", self.server.pid())).expect("its I/O counts");
        io.lines()
            .find_map(|line| line.strip_prefix("write_bytes: ")?.parse().ok())
            .expect("a count")
    }

    pub fn disk_bytes(&self) -> u64 {
        let du = Command::new("du").arg("-sB1").arg(self.server.dir()).output().expect("du runs");
        let bytes = String::from_utf8_lossy(&du.stdout).split('\t').next().map(str::parse);
        bytes.and_then(Result::ok).expect("a size")
    }

    /// Freezes it between its rounds, so that its background work falls in its own time.
    pub fn pause(&mut self) {
        self.server.signal(Signal::STOP);
    }

    pub fn resume(&mut self) {
        self.server.signal(Signal::CONT);
    }

    /// Feeding the replica is part of the work.
    pub fn await_replica(&self) {
        if self.replica.is_some() {
            let mut client = self.server.client();
            client.ok("SET fence 1");
            client.check("WAIT 1 0", "1");
            assert_eq!(client.info("stats").int("sync_full"), 1, "the replica lost its link");
        }
    }

    /// The CPU seconds that it and its children have used since the last call.
    pub fn bill(&mut self) -> f64 {
        let pid = self.server.pid();
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
        let children = children.unwrap_or_default();
        let total = cpu_seconds(&pid.to_string())
            + children.split_whitespace().map(cpu_seconds).sum::<f64>();
        total - std::mem::replace(&mut self.cpu_seconds_billed, total)
    }
}

/// User and system time of a process and of the children that it has reaped.
fn cpu_seconds(pid: &str) -> f64 {
    const TICKS_PER_SECOND: f64 = 100.0;
    let Ok(stat) = fs::read_to_string(format!("/proc/{pid}/stat")) else { return 0.0 };
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let ticks = after_name.split_whitespace().skip(11).take(4);
    ticks.map(|ticks| ticks.parse::<f64>().expect("a tick count")).sum::<f64>() / TICKS_PER_SECOND
}
