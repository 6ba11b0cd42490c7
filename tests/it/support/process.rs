//! Child processes that cannot outlive the tests, and ports for them.

use std::{
    fs::{self, File},
    io,
    net::Ipv4Addr,
    ops::Range,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{LazyLock, mpsc},
    thread,
};

use parking_lot::Mutex;
use rustix::process::{Pid, Resource, Signal, WaitId, WaitIdOptions, getrlimit, setrlimit};

use super::wait_for;

/// A child with its output in a log file. Dropping it kills it.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Starts `command`, appending its standard output and error to `log`.
    pub fn spawn(command: Command, log: &Path) -> Self {
        Self::spawn_with_input(command, Stdio::null(), log)
    }

    pub fn spawn_with_input(mut command: Command, input: impl Into<Stdio>, log: &Path) -> Self {
        let output = File::options().create(true).append(true).open(log).expect("a log file");
        command.stdin(input).stdout(output.try_clone().expect("a second handle")).stderr(output);
        let description = format!("{command:?}");
        let child = spawn_tethered(command)
            .unwrap_or_else(|error| panic!("cannot start {description}: {error}"));
        Self { child, log: log.to_owned() }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// All that it has printed so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).expect("the log")).into_owned()
    }

    /// How it ended, or `None` while it runs.
    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("the child's status")
    }

    /// Waits for it to end by itself.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("the process ends", || self.exited())
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once it is reaped, its id may belong to another process.
        if self.exited().is_none() {
            let pid = Pid::from_child(&self.child);
            rustix::process::kill_process(pid, signal).expect("a signal");
            if signal == Signal::STOP {
                // Its other threads run on until one of them has taken the signal.
                let until = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
                rustix::process::waitid(WaitId::Pid(pid), until).expect("it stops");
            }
        }
    }

    /// `kill -9`, returning once it is gone.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.child.wait().expect("the child's status");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking()
            && let Ok(log) = fs::read(&self.log)
        {
            let tail = String::from_utf8_lossy(&log[log.len().saturating_sub(2000)..]);
            eprintln!("--- end of {} ---\n{tail}", self.log.display());
        }
    }
}

/// Spawns a child that Linux kills when this process dies, even by a signal. The kernel ties
/// that to the spawning thread, so one thread that never ends spawns them all.
fn spawn_tethered(mut command: Command) -> io::Result<Child> {
    type Request = (Command, mpsc::Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Request>> = LazyLock::new(|| {
        let (sender, requests) = mpsc::channel::<Request>();
        thread::spawn(move || {
            for (mut command, answer) in requests {
                answer.send(command.spawn()).expect("the caller waits");
            }
        });
        sender
    });

    #[cfg(target_os = "linux")]
    #[allow(unsafe_code)]
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(&mut command, || {
            Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
        });
    }
    let (answer, child) = mpsc::channel();
    SPAWNER.send((command, answer)).expect("the spawner runs");
    child.recv().expect("the spawner answers")
}

/// Lets this process, and children started from now on, hold thousands of connections.
pub fn raise_open_file_limit() {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).expect("the soft limit may rise to the hard one");
}

/// A loopback port that stays ours while its server is down for a restart.
///
/// A port from `bind(0)` can go to any outgoing connection once released. These lie below the
/// ephemeral range, in blocks that concurrent test runs claim with a file lock.
pub fn free_port() -> u16 {
    const BLOCK: u16 = 100;
    static CLAIMED: Mutex<(Range<u16>, Vec<File>)> = Mutex::new((0..0, Vec::new()));

    let (ports, locks) = &mut *CLAIMED.lock();
    wait_for("a port is free", || {
        if ports.start == ports.end {
            let first = fastrand::u16(120..320) * BLOCK;
            let name = format!("seawall-ports-{first}.lock");
            let lock = File::create(std::env::temp_dir().join(name)).ok()?;
            lock.try_lock().ok()?;
            locks.push(lock);
            *ports = first..first + BLOCK;
        }
        ports.find(|&port| is_free(port))
    })
}

/// Binds without listening: a child being forked holds the probe for a moment, and a listener
/// would keep the real server off the port.
fn is_free(port: u16) -> bool {
    let probe = tokio::net::TcpSocket::new_v4().expect("a socket");
    probe.set_reuseaddr(true).and_then(|()| probe.bind((Ipv4Addr::LOCALHOST, port).into())).is_ok()
}
