//! Seawall and its peers as fixtures, each with a loopback port and a folder of its own.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
};

use rustix::process::Signal;
use tempfile::TempDir;

use super::{Client, Process, free_port, peer_program, wait_for};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
pub enum Kind {
    Seawall,
    Redis,
    /// Redis 7.0, the oldest that may follow us.
    Redis7,
    Valkey,
    /// Needs a [`Builder::config`], which it rewrites.
    Sentinel,
    Kvrocks,
    /// The benchmark itself, as a server that does nothing.
    Idle,
}

impl Kind {
    /// Its binary, or `None` after a loud skip. `SEAWALL_SERVER` names another build of Seawall.
    pub fn program(self) -> Option<PathBuf> {
        match self {
            Self::Seawall => Some(
                std::env::var_os("SEAWALL_SERVER")
                    .unwrap_or(env!("CARGO_BIN_EXE_seawall").into())
                    .into(),
            ),
            Self::Redis => peer_program("redis", "redis-server"),
            Self::Redis7 => peer_program("redis7", "redis-server"),
            Self::Valkey => peer_program("valkey", "valkey-server"),
            Self::Sentinel => peer_program("redis", "redis-sentinel"),
            Self::Kvrocks => peer_program("kvrocks", "kvrocks"),
            Self::Idle => std::env::current_exe().ok(),
        }
    }
}

/// A server not yet started, whose port and folder are already known.
pub struct Builder {
    kind: Kind,
    program: PathBuf,
    config: Option<PathBuf>,
    args: Vec<String>,
    env: Vec<(String, String)>,
    cores: Option<String>,
    port: u16,
    dir: PathBuf,
    root: TempDir,
}

impl Builder {
    pub fn seawall() -> Self {
        Self::new(Kind::Seawall).expect("cargo built the server")
    }

    /// `None`, after a loud skip, when that peer is not installed.
    pub fn new(kind: Kind) -> Option<Self> {
        Some(Self::with_program(kind, kind.program()?))
    }

    pub fn with_program(kind: Kind, program: PathBuf) -> Self {
        let root = TempDir::with_prefix("seawall-test-").expect("a temporary folder");
        let dir = root.path().join("dir");
        fs::create_dir(&dir).expect("the server's folder");
        let (config, args, env, cores) = Default::default();
        Self { kind, program, config, args, env, cores, port: free_port(), dir, root }
    }

    /// Adds arguments, which follow `--port` and `--dir`.
    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|&arg| arg.to_owned()));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Confines it to a list of cores such as `0,1`.
    pub fn pinned(mut self, cores: &str) -> Self {
        self.cores = Some(cores.to_owned());
        self
    }

    /// Writes a file into the server's folder, which is also its working directory.
    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.dir.join(name), contents).expect("a file in the server's folder");
        self
    }

    /// Starts it from a configuration file, `server.conf` in its folder.
    pub fn config(mut self, contents: impl AsRef<[u8]>) -> Self {
        self.config = Some(self.dir.join("server.conf"));
        self.file("server.conf", contents)
    }

    /// Uses the folder of another server, which must outlive this one.
    pub fn in_dir(mut self, dir: &Path) -> Self {
        self.dir = dir.to_owned();
        self
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Starts it and waits until it answers.
    #[track_caller]
    pub fn start(self) -> Server {
        let mut server = self.spawn();
        server.wait_until_ready();
        server
    }

    /// Starts it without waiting.
    pub fn spawn(self) -> Server {
        Server { process: self.launch(), setup: self }
    }

    /// Asserts that it refuses to start, and returns what it printed.
    #[track_caller]
    pub fn refused(self) -> String {
        let mut server = self.spawn();
        assert!(!server.wait().success(), "the start was not refused");
        server.log()
    }

    fn launch(&self) -> Process {
        let mut command = Command::new(&self.program);
        if let Some(cores) = &self.cores {
            command = Command::new("taskset");
            command.args(["-c", cores]).arg(&self.program);
        }
        command.current_dir(&self.dir).envs(self.env.iter().cloned()).args(&self.config);
        command.arg("--port").arg(self.port.to_string()).arg("--dir").arg(&self.dir);
        if self.kind != Kind::Seawall {
            command.args(["--bind", "127.0.0.1"]);
        }
        command.args(&self.args);
        Process::spawn(command, &self.root.path().join(format!("{:?}.log", self.kind)))
    }
}

/// A running server. Dropping it kills it and removes its folder.
pub struct Server {
    process: Process,
    setup: Builder,
}

impl Server {
    #[track_caller]
    pub fn seawall(args: &[&str]) -> Self {
        Builder::seawall().args(args).start()
    }

    /// Redis 8.8, or `None` after a loud skip.
    #[track_caller]
    pub fn redis(args: &[&str]) -> Option<Self> {
        Some(Builder::new(Kind::Redis)?.args(args).start())
    }

    /// Valkey 9.1, or `None` after a loud skip.
    #[track_caller]
    pub fn valkey(args: &[&str]) -> Option<Self> {
        Some(Builder::new(Kind::Valkey)?.args(args).start())
    }

    /// Redis Sentinel on the given configuration, or `None` after a loud skip.
    #[track_caller]
    pub fn sentinel(config: &str) -> Option<Self> {
        Some(Builder::new(Kind::Sentinel)?.config(config).start())
    }

    pub fn kind(&self) -> Kind {
        self.setup.kind
    }

    pub fn port(&self) -> u16 {
        self.setup.port
    }

    pub fn addr(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.port()).into()
    }

    pub fn dir(&self) -> &Path {
        self.setup.dir()
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// All that it has printed, over all its starts.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// A new RESP2 connection.
    #[track_caller]
    pub fn client(&self) -> Client {
        Client::connect(self.addr()).expect("the server accepts a connection")
    }

    /// A new RESP3 connection.
    #[track_caller]
    pub fn client3(&self) -> Client {
        let mut client = self.client();
        client.ok("HELLO 3");
        client
    }

    /// A size in bytes from Linux's status file: `VmRSS` is resident memory, `VmHWM` its peak.
    pub fn memory(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).expect("/proc");
        let line = status.lines().find(|line| line.starts_with(field)).expect("that field");
        line.split_whitespace().nth(1).and_then(|kib| kib.parse::<u64>().ok()).expect("KiB") * 1024
    }

    pub fn signal(&mut self, signal: Signal) {
        self.process.signal(signal);
    }

    /// `kill -9`, returning once it is gone.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// SIGTERM, asserting a clean exit.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        let status = self.wait();
        assert!(status.success(), "{:?} stopped with {status}", self.kind());
    }

    /// Waits for it to end by itself, as after `SHUTDOWN`.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        self.process.wait()
    }

    /// Starts it again on the same port and folder, after `kill -9` if it still runs.
    #[track_caller]
    pub fn restart(&mut self) {
        self.respawn();
        self.wait_until_ready();
    }

    /// [`restart`](Self::restart) without waiting for it to answer.
    pub fn respawn(&mut self) {
        self.kill();
        self.process = self.setup.launch();
    }

    /// [`restart`](Self::restart) with other arguments.
    #[track_caller]
    pub fn restart_with(&mut self, args: &[&str]) {
        self.setup.args = args.iter().map(|&arg| arg.to_owned()).collect();
        self.restart();
    }

    /// Waits until it answers a `PING` with anything but `LOADING`.
    #[track_caller]
    pub fn wait_until_ready(&mut self) {
        wait_for("the server answers", || {
            if let Some(status) = self.process.exited() {
                panic!("{:?} ended with {status} before it was ready", self.kind());
            }
            let reply = Client::connect(self.addr()).ok()?.try_call(&["PING"]).ok()?;
            (!reply.is_error("LOADING")).then_some(())
        });
    }
}
