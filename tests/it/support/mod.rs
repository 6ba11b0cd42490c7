//! Fixtures shared by the integration tests and the benchmark.

mod certificates;
mod client;
mod cluster;
mod contents;
#[cfg(all(feature = "postgres", feature = "mysql"))]
pub mod database;
#[cfg(feature = "tls")]
pub mod http_mock;
mod peers;
mod process;
mod relay;
mod server;
mod value;
mod words;

use std::time::{Duration, Instant};

pub use certificates::{Certificates, tls_provider};
pub use client::{Client, Info, encode};
pub use cluster::{Cluster, ClusterClient, Etcd, cluster_info, node_id};
pub use contents::Contents;
pub use peers::{peer_program, peers_dir, skip, system_program};
pub use process::{Process, free_port, raise_open_file_limit};
pub use relay::Relay;
pub use server::{Builder, Kind, Server};
pub use value::Value;
pub use words::{quote, split_words};

/// How long anything may take before a test gives up. Generous, as CI machines stall.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A path from the top of the repository.
pub fn project_file(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Polls until `ready` holds, and panics naming `what` if it never does.
#[track_caller]
pub fn wait_until(what: &str, mut ready: impl FnMut() -> bool) {
    wait_for(what, || ready().then_some(()));
}

/// Polls until `attempt` gives something, and panics naming `what` if it never does.
#[track_caller]
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "timed out waiting until {what}");
        let pause = start.elapsed() / 10;
        std::thread::sleep(pause.clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}

/// A generator seeded from `SEAWALL_SEED`, or else at random. A failing test shows the seed.
pub fn seeded_rng() -> fastrand::Rng {
    let seed = setting("SEAWALL_SEED", fastrand::u64(..));
    println!("SEAWALL_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

/// The number in the environment variable `name`, or `default` when it is unset.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| {
        text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}"))
    })
}
