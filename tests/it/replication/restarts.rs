//! Links that continue after either side has stopped or been killed, and those that must not.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use super::*;
use crate::support::seeded_rng;

/// Pushes show a command that is applied twice, or not at all. They go to database 2.
fn push(primary: &Server, count: usize, bytes: usize) {
    let (mut client, element) = (primary.client(), "e".repeat(bytes));
    client.ok("SELECT 2");
    let pushes = (0..count).map(|n| ["RPUSH".into(), format!("list{}", n % 7), element.clone()]);
    assert!(!client.pipeline(pushes).iter().any(|reply| reply.is_error("")));
}

#[test]
fn a_replica_continues_after_a_stop_although_it_missed_more_than_repl_backlog_size() {
    let primary = Server::seawall(&["--repl-backlog-size", "16kb"]);
    let mut replica = replica_of(&primary, &[]);
    push(&primary, 10, 10);
    primary.client().check("WAIT 1 0", "1");
    replica.stop();
    push(&primary, 100, 120_000);
    replica.restart();
    assert_converges(&primary, &replica);
    assert_eq!(syncs(&primary), (1, 1));
    wait_until("the backlog is freed", || {
        primary.client().info("replication").int("repl_backlog_histlen") < 9 << 20
    });
}

#[test]
fn a_replica_that_is_killed_under_writes_continues_where_its_journal_ends() {
    for kind in [Kind::Seawall, Kind::Redis] {
        let Some(primary) = start(kind, &["--repl-backlog-size", "100mb"]) else { return };
        let mut replica = replica_of(&primary, &["--maxmemory", "1"]);
        let (done, mut rng) = (AtomicBool::new(false), seeded_rng());
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(SeqCst) {
                    push(&primary, 20, 5);
                    primary.client().ok("WAIT 1 20");
                }
            });
            let kills = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                for _ in 0..4 {
                    let offset = |server: &Server| {
                        server.client().info("replication").int("master_repl_offset")
                    };
                    let target = offset(&primary) + rng.i64(1..5000);
                    wait_until("it has moved on", || offset(&replica) > target);
                    replica.restart();
                }
            }));
            done.store(true, SeqCst);
            kills.unwrap();
        });
        assert_converges(&primary, &replica);
        assert_eq!(syncs(&primary).0, 1);
    }
}

#[test]
fn replicas_continue_after_their_primary_has_stopped_or_been_killed() {
    let mut primary = Server::seawall(&[]);
    let relay = crate::support::Relay::to(primary.addr());
    let replicas = [Kind::Seawall, Kind::Redis].map(|kind| start_replica(kind, relay.port, &[]));
    let replicas: Vec<_> = replicas.into_iter().flatten().collect();
    for is_clean in [true, false] {
        push(&primary, 10, 10);
        replicas.iter().for_each(|replica| catch_up(&primary, replica));
        // They lack the last writes, which only the primary's files can give them.
        relay.allow(0);
        relay.cut();
        push(&primary, 300, 10_000);
        if is_clean {
            primary.stop();
        }
        primary.restart();
        relay.allow(u64::MAX);
        push(&primary, 10, 10);
        replicas.iter().for_each(|replica| assert_converges(&primary, replica));
        assert_eq!(syncs(&primary).0, 0);
    }
}

#[test]
fn a_primary_that_stops_hands_over_every_write_and_can_come_back_as_a_replica() {
    let mut old = Server::seawall(&[]);
    let heir = replica_of(&old, &[]);
    old.client().check("WAIT 1 0", "1");
    push(&old, 100, 100_000);
    old.stop();
    heir.client().ok("REPLICAOF NO ONE");
    push(&heir, 7, 1);
    old.restart_with(&["--replicaof", "127.0.0.1", &heir.port().to_string()]);
    assert_converges(&heir, &old);
    assert_eq!(syncs(&heir), (0, 1));
}

#[test]
fn a_replica_expires_nothing_while_it_starts() {
    let primary = Server::seawall(&[]);
    let mut replica = replica_of(&primary, &[]);
    let client = &mut primary.client();
    client.ok("MSET saved v timer v");
    client.pipeline([
        &["PEXPIRE", "saved", "1000"][..],
        &["PEXPIRE", "timer", "1001"],
        &["WAIT", "1", "0"],
    ]);
    replica.kill();
    client.ok("PERSIST saved");
    wait_until("the deadline has passed", || client.run("EXISTS timer") == 0);
    replica.restart();
    assert_converges(&primary, &replica);
    assert_eq!(syncs(&primary).0, 1);
}

#[test]
fn a_replica_that_took_writes_of_its_own_meanwhile_synchronises_in_full() {
    let primary = Server::seawall(&[]);
    let mut replica = replica_of(&primary, &[]);
    push(&primary, 10, 10);
    catch_up(&primary, &replica);
    replica.restart_with(&[]);
    replica.client().ok("SET own v");
    push(&primary, 100, 10);
    replica.restart_with(&["--replicaof", "127.0.0.1", &primary.port().to_string()]);
    assert_converges(&primary, &replica);
    assert_eq!(syncs(&primary), (2, 0));
}

#[test]
fn a_replica_is_not_taken_to_be_in_step_with_a_primary_that_lost_writes() {
    let mut primary = Server::seawall(&[]);
    let replica = replica_of(&primary, &[]);
    push(&primary, 10, 10);
    catch_up(&primary, &replica);
    let store = primary.dir().join("seawall-data");
    let in_store =
        |folder: &str| fs::read_dir(store.join(folder)).unwrap().flatten().map(|it| it.path());
    let journals = in_store("").filter(|path| path.to_string_lossy().contains("journal-"));
    let files: Vec<_> =
        journals.chain(in_store("backlog")).map(|path| (fs::read(&path).unwrap(), path)).collect();
    push(&primary, 10, 10);
    catch_up(&primary, &replica);

    // As after a power cut. It then writes more than it lost, before the replica is back.
    primary.kill();
    files.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
    replica.client().ok("REPLICAOF 127.0.0.1 0");
    primary.restart();
    push(&primary, 30, 11);
    follow(&replica, primary.port());
    assert_converges(&primary, &replica);
    assert_eq!(syncs(&primary), (1, 0));
}
