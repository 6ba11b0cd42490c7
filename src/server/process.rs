//! The server as a process: going into the background, supervisors, the pid file and limits.

use std::{
    env,
    fs::{self, File},
    io,
    path::PathBuf,
    process::{self, Command, ExitCode, Stdio},
};

use rustix::process::{
    Resource, Rlimit, Signal, getpid, getrlimit, kill_process, setrlimit, setsid,
};
use sd_notify::NotifyState;
use tracing::warn;

use crate::{
    config::{Config, Supervised},
    store::OPEN_FILES,
};

/// Set in the copy of the program that runs in the background.
const IS_DAEMON: &str = "SEAWALL_IS_DAEMON";

/// Descriptors kept for the journal and sled, the log, listeners and sources.
const RESERVED_FILES: u64 = 128;

/// Below this, the allocator trades speed for memory.
const SMALL_BUDGET_BYTES: u64 = 1 << 30;

pub(super) fn tune_allocator(config: &Config) {
    if config.is_durable() {
        super::allocator::share_sparse_pages();
    }
    if (1..SMALL_BUDGET_BYTES).contains(&config.maxmemory) {
        super::allocator::return_freed_memory_soon();
    } else {
        super::allocator::allow_huge_pages(true);
    }
}

/// Starts this program again in the background, and waits until it is ready or has failed.
pub(super) fn daemonize(args: &[String]) -> io::Result<ExitCode> {
    let mut daemon = Command::new(env::current_exe()?)
        .args(args)
        .env(IS_DAEMON, "1")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    // The daemon closes this pipe once it is ready, and writes to it only why it cannot start.
    let complaint = daemon.stderr.take().map(io::read_to_string).transpose()?.unwrap_or_default();
    eprint!("{complaint}");
    let has_failed = !complaint.is_empty() || daemon.try_wait()?.is_some();
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

pub(super) struct Process {
    supervisor: Supervised,
    is_daemon: bool,
    written_pidfile: Option<PathBuf>,
}

impl Process {
    pub(super) fn new(config: &Config) -> Self {
        let is_set = |name| env::var_os(name).is_some();
        let supervisor = match config.supervised {
            Supervised::Auto | Supervised::Upstart if is_set("UPSTART_JOB") => Supervised::Upstart,
            Supervised::Auto | Supervised::Systemd if is_set("NOTIFY_SOCKET") => {
                Supervised::Systemd
            }
            _ => Supervised::No,
        };
        let is_daemon = is_set(IS_DAEMON);
        if is_daemon {
            setsid().ok();
        }
        Self { supervisor, is_daemon, written_pidfile: None }
    }

    /// A supervised server stays in the foreground whatever `daemonize` says, as Redis does.
    pub(super) fn must_daemonize(&self, config: &Config) -> bool {
        config.daemonize && !self.is_daemon && self.supervisor == Supervised::No
    }

    pub(super) fn announce_ready(&mut self, config: &Config) -> io::Result<()> {
        if let Some(file) = &config.pidfile {
            // The stock files name a folder that only root can write to, so this is no failure.
            match fs::write(file, format!("{}\n", process::id())) {
                Ok(()) => self.written_pidfile = Some(file.clone()),
                Err(cause) => warn!("cannot write the pid file {}: {cause}", file.display()),
            }
        }
        match self.supervisor {
            Supervised::Systemd => sd_notify::notify(&[NotifyState::Ready])?,
            Supervised::Upstart => kill_process(getpid(), Signal::STOP)?,
            Supervised::Auto | Supervised::No => {}
        }
        if self.is_daemon {
            rustix::stdio::dup2_stderr(File::options().write(true).open("/dev/null")?)?;
        }
        Ok(())
    }

    pub(super) fn announce_stopping(&self) {
        if self.supervisor == Supervised::Systemd {
            sd_notify::notify(&[NotifyState::Stopping]).ok();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(file) = &self.written_pidfile {
            fs::remove_file(file).ok();
        }
    }
}

/// Raises the limit on open files for `clients`, and returns how many clients it then allows.
pub(super) fn make_room_for(clients: usize) -> usize {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = clients as u64 + RESERVED_FILES + OPEN_FILES;
    let wanted = wanted.min(maximum.unwrap_or(u64::MAX));
    let mut files = current.unwrap_or(u64::MAX);
    if files < wanted
        && setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).is_ok()
    {
        files = wanted;
    }
    files.saturating_sub(RESERVED_FILES + OPEN_FILES).clamp(1, clients as u64) as usize
}
