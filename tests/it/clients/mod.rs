//! Unmodified clients, frameworks and tools doing real work. With `SEAWALL_SUBJECT=redis` they
//! run against Redis, which tells a fault of a script from one of the server.

mod redis_rs;
mod tools;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use crate::support::{Process, Server, peer_program, peers_dir, system_program};

fn subject() -> Server {
    match std::env::var("SEAWALL_SUBJECT").as_deref() {
        Ok("redis") => Server::redis(&[]).expect("Redis is installed"),
        _ => Server::seawall(&[]),
    }
}

pub fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/clients").join(name)
}

/// Runs a program to its successful end, and returns what it printed.
#[track_caller]
pub fn output_of(command: Command, input: &[u8]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let input_file = folder.path().join("input");
    fs::write(&input_file, input).unwrap();
    let input = File::open(input_file).unwrap();
    let mut process = Process::spawn_with_input(command, input, &folder.path().join("output"));
    let status = process.wait();
    assert!(status.success(), "it ended with {status}");
    process.log()
}

/// A script must say that it finished: Node also exits cleanly when a promise never settles.
#[track_caller]
fn assert_finishes(command: Command) {
    let output = output_of(command, b"");
    assert!(output.lines().any(|line| line == "finished"), "it stopped early:\n{output}");
}

fn run_script(peer: &str, name: &str) {
    let Some(interpreter) = peer_program(peer, peer) else { return };
    let server = subject();
    let mut command = Command::new(interpreter);
    command.arg(script(name)).arg(server.port().to_string());
    command.env("NODE_PATH", peers_dir().join("node/node_modules"));
    assert_finishes(command);
}

#[test]
fn django_with_no_invalidation_code_is_never_left_with_an_old_object() {
    use crate::support::database::{Database, Engine, PASSWORD};
    let Some(python) = peer_program("python", "python") else { return };
    let Some(database) = Database::with_feed(Engine::Postgres) else { return };
    database.run("CREATE TABLE users (id int PRIMARY KEY, name text)");
    database.fill("users", "n, 'first'", 5);
    let namespaces = format!(
        "[sources.shop]\nurl = '{}'\n[[namespaces]]\nprefix = ':1:user:'\nsource = 'shop'\n\
         table = 'users'\nfill = 'application'",
        database.url()
    );
    let server = crate::support::Builder::seawall()
        .env("SHOP_PASSWORD", PASSWORD)
        .file("n.toml", namespaces);
    let server = server.args(&["--namespaces", "n.toml"]).start();
    let mut command = Command::new(python);
    command
        .arg(script("django_cache_aside.py"))
        .args([server.port(), database.port].map(|it| it.to_string()));
    assert_finishes(command);
}

#[test]
fn redis_py() {
    run_script("python", "redis_py.py");
}

#[test]
fn django_cache() {
    run_script("python", "django_cache.py");
}

#[test]
fn celery() {
    run_script("python", "celery_tasks.py");
}

#[test]
fn ioredis() {
    run_script("node", "ioredis.cjs");
}

#[test]
fn node_redis() {
    run_script("node", "node_redis.cjs");
}

#[test]
fn bullmq() {
    run_script("node", "bullmq.cjs");
}

#[test]
fn sidekiq() {
    let Some(sidekiq) = system_program("sidekiq") else { return };
    let server = subject();
    let mut command = Command::new(sidekiq);
    command.args(["--concurrency", "3", "--require"]).arg(script("sidekiq_jobs.rb"));
    command.env("REDIS_URL", format!("redis://{}", server.addr())).current_dir(server.dir());
    assert_finishes(command);
}
