//! `FAILOVER`, and pauses, under which offsets come to rest.

use std::thread;

use rustix::process::Signal;

use super::*;
use crate::support::Client;

fn state(server: &Server) -> [String; 2] {
    let info = server.client().info("replication");
    ["role", "master_failover_state"].map(|field| info.text(field).to_owned())
}

#[track_caller]
fn await_state(server: &Server, expected: [&str; 2]) {
    wait_until(&format!("it is {expected:?}"), || state(server) == expected);
}

/// Counts until the server has become a replica, and returns the last count that it confirmed.
fn count_until_refused(mut client: Client) -> i64 {
    let mut confirmed = 0;
    loop {
        match client.run("INCR count") {
            refusal if refusal.is_error("READONLY") => return confirmed,
            reply => confirmed = reply.int(),
        }
    }
}

/// Changes places under writes.
fn fail_over(from: &Server, to: &Server, command: &str) {
    let (writer, mut blocked) = (from.client(), from.client());
    blocked.send("BLPOP queue 0");
    wait_until("it is blocked", || from.client().info("clients").int("blocked_clients") == 1);
    let before = from.client().run("INCR count").int();
    let counting = thread::spawn(|| count_until_refused(writer));
    wait_until("it counts", || from.client().run("GET count").int() > before + 10);
    from.client().check(command, "+OK");
    let confirmed = counting.join().unwrap();
    assert!(blocked.read().is_error("UNBLOCKED force unblock") && blocked.is_closed());
    await_state(from, ["slave", "no-failover"]);
    assert_eq!(to.client().run("GET count").int(), confirmed);
    to.client().ok("INCR after");
    assert_converges(to, from);
}

#[test]
fn a_failover_to_and_from_each_kind_loses_no_write_and_copies_nothing() {
    for kind in [Kind::Seawall, Kind::Redis, Kind::Valkey] {
        let ours = Server::seawall(&[]);
        let Some(other) = start_replica(kind, ours.port(), &[]) else { return };
        catch_up(&ours, &other);
        let bystander = replica_of(&ours, &["--save", ""]);
        ours.client().check("WAIT 2 0", "2");
        fail_over(&ours, &other, &format!("FAILOVER TO 127.0.0.1 {} TIMEOUT 60000", other.port()));
        fail_over(&other, &ours, "FAILOVER");
        assert_converges(&ours, &bystander);
        assert_eq!((syncs(&ours).0, syncs(&other).0), (2, 0));
    }
}

#[test]
fn a_rolling_upgrade_needs_no_full_sync() {
    let (mut first, mut second) =
        (Builder::seawall().config("").start(), Builder::seawall().config("").start());
    follow(&second, first.port());
    catch_up(&first, &second);
    for _ in 0..2 {
        second.client().ok("CONFIG REWRITE");
        let full = syncs(&first).0;
        second.stop();
        first.client().ok("INCR missed");
        second.restart();
        catch_up(&first, &second);
        fail_over(&first, &second, "FAILOVER");
        assert_eq!((syncs(&first).0, syncs(&second).0), (full, 0));
        std::mem::swap(&mut first, &mut second);
    }
}

/// Redis runs this too, so the expected replies are its own.
#[test]
fn a_failover_is_refused_aborted_timed_out_and_forced_as_in_redis() {
    for kind in [Kind::Seawall, Kind::Redis] {
        let Some(primary) = start(kind, &[]) else { return };
        let client = &mut primary.client();
        client.check("FAILOVER", "-ERR FAILOVER requires connected replicas.");
        client.check("PSYNC ? -1 FAILOVER", "-ERR PSYNC FAILOVER can't be sent to a master.");
        let mut replica = start_replica(kind, primary.port(), &[]).unwrap();
        catch_up(&primary, &replica);
        client.check("WAIT 1 0", "1");
        let target = format!("TO 127.0.0.1 {}", replica.port());
        for (options, error) in [
            ("ABORT", "No failover in progress."),
            ("ABORT FORCE", "syntax error"),
            ("TIMEOUT", "syntax error"),
            ("TIMEOUT 1 TIMEOUT 1", "syntax error"),
            ("TIMEOUT 0", "FAILOVER timeout must be greater than 0"),
            ("TIMEOUT soon", "value is not an integer or out of range"),
            ("TO 127.0.0.1 1", "FAILOVER target HOST and PORT is not a replica."),
            (
                "FORCE TIMEOUT 1",
                "FAILOVER with force option requires both a timeout and target HOST and IP.",
            ),
        ] {
            client.check(&format!("FAILOVER {options}"), &format!("-ERR {error}"));
        }
        replica.client().check("FAILOVER", "-ERR FAILOVER is not valid when server is a replica.");
        replica
            .client()
            .check("PSYNC other 1 FAILOVER", "-ERR PSYNC FAILOVER replid must match my replid.");

        replica.signal(Signal::STOP);
        client.ok("SET missed v");
        client.ok("FAILOVER TIMEOUT 20");
        await_state(&primary, ["master", "no-failover"]);

        client.ok("FAILOVER");
        client.ok("CLIENT UNPAUSE");
        let mut held = primary.client();
        held.send("SET held v");
        wait_until("the write is held", || client.info("clients").int("blocked_clients") == 1);
        assert_eq!(state(&primary), ["master", "waiting-for-sync"]);
        client.check("FAILOVER", "-ERR FAILOVER already in progress.");
        client.check("REPLICAOF NO ONE", "-ERR REPLICAOF not allowed while failing over.");
        client.ok("FAILOVER ABORT");
        assert_eq!(held.read(), "OK");

        client.ok(&format!("FAILOVER {target} FORCE TIMEOUT 20"));
        await_state(&primary, ["slave", "failover-in-progress"]);
        replica.signal(Signal::CONT);
        await_state(&primary, ["slave", "no-failover"]);
        assert_converges(&replica, &primary);
    }
}

#[test]
fn a_primary_whose_successor_refuses_stays_the_primary() {
    let primary = Server::seawall(&[]);
    let replica = replica_of(&primary, &[]);
    primary.client().check("WAIT 1 0", "1");
    replica.client().ok("ACL SETUSER default -psync");
    primary.client().ok("FAILOVER");
    await_state(&primary, ["master", "no-failover"]);
    primary.client().ok("SET k v");
    assert_converges(&primary, &replica);
    assert_eq!(syncs(&primary).0, 1);
}

#[test]
fn a_primary_follows_a_successor_that_has_taken_over_already() {
    let primary = Server::seawall(&[]);
    let mut replica = replica_of(&primary, &[]);
    primary.client().check("WAIT 1 0", "1");
    let mut operator = replica.client();
    operator.ok("PING");
    replica.signal(Signal::STOP);
    primary.client().ok(&format!("FAILOVER TO 127.0.0.1 {} FORCE TIMEOUT 20", replica.port()));
    await_state(&primary, ["slave", "failover-in-progress"]);
    // As if it had obeyed an earlier request, whose reply was lost.
    operator.send("REPLICAOF NO ONE");
    replica.signal(Signal::CONT);
    await_state(&primary, ["slave", "no-failover"]);
    assert_converges(&replica, &primary);
}

#[test]
fn nothing_expires_during_a_pause() {
    for settings in [&["--save", ""][..], &["--maxmemory", "1"]] {
        let primary = Server::seawall(settings);
        let replica = replica_of(&primary, &[]);
        let client = &mut primary.client();
        let lines = [
            "MULTI",
            "SET k v PX 1",
            "HSETEX h PX 1 FIELDS 1 f v",
            "CLIENT PAUSE 600000 WRITE",
            "EXEC",
        ];
        client.pipeline(lines.map(|line| line.split(' ').collect::<Vec<_>>()));
        let offset = client.info("replication").int("master_repl_offset");
        wait_until("they are hidden", || {
            client.run("GET k").is_nil() && client.run("HGET h f").is_nil()
        });
        // Keys are expired ten times a second.
        thread::sleep(std::time::Duration::from_millis(300));
        client.check("DBSIZE", "2");
        catch_up(&primary, &replica);
        // Only pings may have been added.
        assert_eq!((client.info("replication").int("master_repl_offset") - offset) % 14, 0);
        client.ok("CLIENT UNPAUSE");
        wait_until("they expire", || replica.client().run("DBSIZE") == 0);
    }
}
