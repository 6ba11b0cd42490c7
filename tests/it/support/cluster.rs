//! A real etcd, a cluster of nodes on it, and a client that follows redirections.

use std::{
    collections::HashMap,
    io,
    net::{SocketAddr, TcpStream},
    path::PathBuf,
    process::Command,
    time::Duration,
};

use tempfile::TempDir;

use super::{
    Builder, Client, Kind, Process, Server, Value, free_port, peer_program, wait_for, wait_until,
};

pub struct Etcd {
    pub process: Process,
    pub url: String,
    program: PathBuf,
    args: Vec<String>,
    dir: TempDir,
}

impl Etcd {
    /// `None` after a loud skip.
    pub fn start() -> Option<Self> {
        Self::start_with("http", &[])
    }

    pub fn start_with(scheme: &str, more: &[&str]) -> Option<Self> {
        let (program, dir) =
            (peer_program("etcd", "etcd")?, TempDir::with_prefix("seawall-etcd-").unwrap());
        let (url, peers) = (
            format!("{scheme}://127.0.0.1:{}", free_port()),
            format!("http://127.0.0.1:{}", free_port()),
        );
        // A short election timeout lets leases be as short as a second.
        let args = format!(
            "--listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls {peers} \
             --initial-advertise-peer-urls {peers} --initial-cluster default={peers} \
             --heartbeat-interval 50 --election-timeout 500"
        );
        let args: Vec<_> = args.split(' ').chain(more.iter().copied()).map(str::to_owned).collect();
        let etcd = Self { process: Self::launch(&program, &args, &dir), url, program, args, dir };
        let address: SocketAddr = etcd.url.split_once("//").unwrap().1.parse().unwrap();
        wait_until("etcd listens", || TcpStream::connect(address).is_ok());
        Some(etcd)
    }

    fn launch(program: &PathBuf, args: &[String], dir: &TempDir) -> Process {
        let mut command = Command::new(program);
        command.args(args).arg("--data-dir").arg(dir.path().join("data"));
        Process::spawn(command, &dir.path().join("etcd.log"))
    }

    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Self::launch(&self.program, &self.args, &self.dir);
    }

    /// Starts it again with nothing.
    pub fn wipe(&mut self) {
        self.process.kill();
        std::fs::remove_dir_all(self.dir.path().join("data")).unwrap();
        self.restart();
    }
}

pub struct Cluster {
    pub nodes: Vec<Server>,
    pub etcd: Etcd,
    /// Another build of Seawall.
    pub program: Option<PathBuf>,
    args: Vec<String>,
}

pub fn node_id(node: &Server) -> String {
    node.client().run("CLUSTER MYID").text().into()
}

/// A field of `CLUSTER INFO`, without its `cluster_`.
pub fn cluster_info(client: &mut Client, field: &str) -> String {
    let (info, start) = (client.run("CLUSTER INFO"), format!("cluster_{field}:"));
    info.text().lines().find_map(|line| line.strip_prefix(&start)).expect("that field").into()
}

impl Cluster {
    /// So many primaries with equal parts, all started with `args`. `None` after a loud skip.
    pub fn start(primaries: usize, args: &[&str]) -> Option<Self> {
        let mut cluster = Self::on(Etcd::start()?, args);
        (0..primaries).for_each(|_| _ = cluster.add());
        cluster.nodes[0].client().check("SW.REBALANCE", "+OK");
        cluster.agree();
        Some(cluster)
    }

    /// With no nodes yet.
    pub fn on(etcd: Etcd, args: &[&str]) -> Self {
        let own = ["--cluster-enabled", "yes", "--cluster-etcd", &etcd.url];
        Self {
            args: own.iter().chain(args).map(|&arg| arg.to_owned()).collect(),
            nodes: Vec::new(),
            program: None,
            etcd,
        }
    }

    /// A node that would join.
    pub fn builder(&self) -> Builder {
        let other = |program| Builder::with_program(Kind::Seawall, program);
        self.program
            .clone()
            .map_or_else(Builder::seawall, other)
            .args(&self.args.iter().map(String::as_str).collect::<Vec<_>>())
    }

    /// Starts an empty primary, and returns its number.
    pub fn add(&mut self) -> usize {
        self.nodes.push(self.builder().start());
        self.nodes.len() - 1
    }

    /// Starts a replica, waits until it could take over, and returns its number.
    pub fn add_replica(&mut self, primary: usize) -> usize {
        let replica = self.add();
        self.nodes[replica]
            .client()
            .check(&format!("CLUSTER REPLICATE {}", node_id(&self.nodes[primary])), "+OK");
        self.await_successor(primary, replica);
        replica
    }

    pub fn await_successor(&self, primary: usize, replica: usize) {
        let id = node_id(&self.nodes[replica]);
        let mut clients = [primary, replica].map(|node| self.nodes[node].client());
        let is_online = |client: &mut Client| {
            let shards = client.run("CLUSTER SHARDS");
            let mut nodes = shards.items().iter().flat_map(|it| it.field("nodes").items().to_vec());
            nodes.any(|it| {
                it.field("id") == &*id
                    && it.field("role") == "replica"
                    && it.field("health") == "online"
            })
        };
        wait_until("the replica could take over", || {
            clients[1].info("replication").0.get("master_link_status").is_some_and(|it| it == "up")
                && clients.iter_mut().all(is_online)
        });
    }

    /// Waits until all nodes go by one map.
    pub fn agree(&self) {
        let mut clients: Vec<_> = self.nodes.iter().map(Server::client).collect();
        wait_until("the nodes agree", || {
            let epochs: Vec<_> =
                clients.iter_mut().map(|it| cluster_info(it, "current_epoch")).collect();
            epochs.iter().all(|epoch| *epoch == epochs[0])
        });
    }

    /// The node that serves a key.
    pub fn owner(&self, key: &str) -> usize {
        wait_for("a node serves the key", || {
            self.nodes.iter().position(|node| {
                let reply =
                    Client::connect(node.addr()).and_then(|mut it| it.try_call(&["TYPE", key]));
                reply.is_ok_and(|reply| !reply.is_error(""))
            })
        })
    }

    /// A hash tag, with its braces, whose slot that node has.
    pub fn tag_of(&self, node: usize) -> String {
        let (mut client, mut tags) =
            (self.nodes[node].client(), (0..100_000).map(|number| format!("{{t{number}}}")));
        tags.find(|tag| !client.call(&["TYPE", tag]).is_error("")).expect("it has a slot")
    }

    pub fn client(&self) -> ClusterClient {
        ClusterClient::new(self.nodes.iter().map(Server::addr).collect(), super::PATIENCE)
    }
}

/// Follows `MOVED`, and retries nothing else.
pub struct ClusterClient {
    seeds: Vec<SocketAddr>,
    patience: Duration,
    owners: HashMap<Vec<u8>, SocketAddr>,
    links: HashMap<SocketAddr, Client>,
}

impl ClusterClient {
    pub fn new(seeds: Vec<SocketAddr>, patience: Duration) -> Self {
        Self { seeds, patience, owners: HashMap::new(), links: HashMap::new() }
    }

    /// Has `talk` use the node that serves `key`, again for as long as it returns a redirection.
    pub fn with(
        &mut self,
        key: &[u8],
        mut talk: impl FnMut(&mut Client) -> io::Result<Value>,
    ) -> io::Result<Value> {
        loop {
            let address = self
                .owners
                .get(key)
                .copied()
                .unwrap_or(self.seeds[fastrand::usize(..self.seeds.len())]);
            let link = self
                .links
                .remove(&address)
                .map_or_else(|| Client::connect_within(address, self.patience), Ok);
            self.owners.remove(key);
            let mut link = link?;
            let reply = talk(&mut link)?;
            self.links.insert(address, link);
            match reply.to_string().strip_prefix("-MOVED ").and_then(|it| it.split_once(' ')) {
                Some((_, owner)) => drop(self.owners.insert(key.to_vec(), owner.parse().unwrap())),
                None => {
                    self.owners
                        .extend((!reply.is_error("CLUSTERDOWN")).then(|| (key.to_vec(), address)));
                    return Ok(reply);
                }
            }
        }
    }

    /// A command whose first argument is its key.
    #[track_caller]
    pub fn run(&mut self, line: &str) -> Value {
        let words = super::split_words(line);
        self.with(&words[1], |link| link.try_call(&words)).expect("the node answers")
    }
}
