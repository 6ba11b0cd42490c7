//! Where the programs that tests run beside Seawall are found.

use std::{env, io::Write, path::PathBuf};

/// The folder that `scripts/setup` fills: `SEAWALL_PEERS`, or `~/.cache/seawall/peers`.
pub fn peers_dir() -> PathBuf {
    env::var_os("SEAWALL_PEERS").map_or_else(
        || env::home_dir().expect("a home folder").join(".cache/seawall/peers"),
        PathBuf::from,
    )
}

/// A program of one peer, such as `("redis", "redis-cli")`, or a loud [`skip`].
pub fn peer_program(peer: &str, program: &str) -> Option<PathBuf> {
    let path = peers_dir().join(peer).join("bin").join(program);
    if !path.is_file() {
        skip(&path.display().to_string());
        return None;
    }
    Some(path)
}

/// A program that `scripts/setup` unpacks from Debian's packages. Failing that, one on `PATH` or in
/// `/usr/sbin`, or a loud [`skip`].
pub fn system_program(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = [peers_dir().join("debian/bin")]
        .into_iter()
        .chain(env::split_paths(&path))
        .chain([PathBuf::from("/usr/sbin")])
        .map(|folder| folder.join(program))
        .find(|candidate| candidate.is_file());
    if found.is_none() {
        skip(program);
    }
    found
}

/// Says that the current test cannot run without `missing`. With `CI` set, that fails it.
pub fn skip(missing: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    let message = format!("SKIPPED {test}: {missing} is not installed; run scripts/setup");
    assert!(env::var_os("CI").is_none(), "{message}");
    // Unlike `eprintln!`, this gets past the test runner's capture.
    writeln!(std::io::stderr(), "{message}").expect("stderr is writable");
}
