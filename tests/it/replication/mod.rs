//! Replication between real processes: Seawall, Redis, Valkey and Sentinel.

mod failover;
mod links;
mod older;
mod pairings;
mod restarts;
mod roles;
mod sentinel;
mod shield;
mod snapshots;

use crate::support::{Builder, Contents, Kind, Server, wait_until};

/// Makes Redis and Valkey start a full synchronisation at once.
const PROMPT: &[&str] = &["--repl-diskless-sync-delay", "0"];

fn start(kind: Kind, args: &[&str]) -> Option<Server> {
    Some(Builder::new(kind)?.args(PROMPT).args(args).start())
}

fn start_replica(kind: Kind, primary_port: u16, args: &[&str]) -> Option<Server> {
    start(kind, &[&["--replicaof", "127.0.0.1", &primary_port.to_string()], args].concat())
}

/// A Seawall that has caught up with `primary`.
fn replica_of(primary: &Server, args: &[&str]) -> Server {
    let replica = start_replica(Kind::Seawall, primary.port(), args).unwrap();
    catch_up(primary, &replica);
    replica
}

fn follow(replica: &Server, primary_port: u16) {
    replica.client().check(&format!("REPLICAOF 127.0.0.1 {primary_port}"), "+OK");
}

#[track_caller]
fn catch_up(primary: &Server, replica: &Server) {
    let (mut primary, mut replica) = (primary.client(), replica.client());
    wait_until("the replica has caught up", || {
        let (ahead, behind) = (primary.info("replication"), replica.info("replication"));
        let same = |field| ahead.text(field) == behind.text(field);
        behind.text("master_link_status") == "up"
            && same("master_replid")
            && same("master_repl_offset")
    });
}

#[track_caller]
fn assert_converges(primary: &Server, replica: &Server) {
    // Keys may expire between the readings of the two servers.
    let mut difference = None;
    for _ in 0..5 {
        catch_up(primary, replica);
        difference = Contents::of(primary.client()).difference(&Contents::of(replica.client()));
        if difference.is_none() {
            return;
        }
    }
    panic!("the replica differs:\n{}", difference.unwrap_or_default());
}

/// How many full and how many partial synchronisations it has served.
fn syncs(primary: &Server) -> (i64, i64) {
    let stats = primary.client().info("stats");
    (stats.int("sync_full"), stats.int("sync_partial_ok"))
}

#[track_caller]
fn await_link_error(replica: &Server, text: &str) {
    wait_until(&format!("the link fails with {text}"), || {
        replica
            .client()
            .info("replication")
            .0
            .get("master_link_error")
            .is_some_and(|error| error.contains(text))
    });
}
