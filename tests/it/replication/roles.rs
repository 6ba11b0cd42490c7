//! What primaries and replicas answer, and changes of role.

use std::{thread::sleep, time::Duration};

use rustix::process::Signal;

use super::*;
use crate::support::wait_for;

#[test]
fn a_replica_refuses_writes_by_every_route_and_says_what_it_is() {
    let primary = Server::seawall(&[]);
    let replica = Server::seawall(&[]);
    let mut blocked = replica.client();
    blocked.send("BLPOP queue 0");
    wait_until("it is blocked", || replica.client().info("clients").int("blocked_clients") == 1);
    follow(&replica, primary.port());
    let released = blocked.read();
    assert!(released.is_error("UNBLOCKED force") && blocked.is_closed(), "{released}");
    catch_up(&primary, &replica);

    let client = &mut replica.client();
    for line in ["SET k v", "FLUSHALL", "FUNCTION FLUSH", r#"EVAL "redis.call('DEL', 'k')" 0"#] {
        assert!(client.run(line).is_error("READONLY"), "{line}");
    }
    client.ok("MULTI");
    assert!(client.run("INCR n").is_error("READONLY"));
    assert!(client.run("EXEC").is_error("EXECABORT"));
    assert!(
        client
            .run("ROLE")
            .to_string()
            .starts_with(&format!(r#"["slave", "127.0.0.1", {}, "connected", "#, primary.port()))
    );
    assert_eq!(client.run("HELLO 2").field("role").text(), "replica");
    let listed = wait_for("the primary lists it", || {
        primary.client().run("ROLE").items()[2].items().first().cloned()
    });
    assert_eq!(listed.items()[1].int(), i64::from(replica.port()));

    let mut subscriber = replica.client();
    subscriber.ok("SUBSCRIBE news");
    primary.client().check("PUBLISH news hello", "0");
    assert_eq!(subscriber.read().to_string(), r#"["message", "news", "hello"]"#);
    client.check("CLIENT KILL TYPE master", "1");
    wait_until("the link is made again", || syncs(&primary) == (1, 1));
}

#[test]
fn a_replica_hides_what_has_expired_but_leaves_deleting_to_its_primary() {
    let primary = Server::seawall(&[]);
    let relay = crate::support::Relay::to(primary.addr());
    let replica = start_replica(Kind::Seawall, relay.port, &[]).unwrap();
    catch_up(&primary, &replica);
    let (writer, reader) = (&mut primary.client(), &mut replica.client());
    for line in [
        "SET k v PX 3000",
        "SET doomed v PX 3000",
        "HSET h f v g v",
        "HPEXPIRE h 3000 FIELDS 1 f",
        "WAIT 1 0",
    ] {
        writer.ok(line);
    }
    relay.allow(0);
    relay.cut();
    if writer.run("PERSIST k") != 1 || writer.run("HPERSIST h FIELDS 1 f").items()[0] != 1 {
        return eprintln!("the machine stalled for longer than the keys lived");
    }
    wait_until("the replica hides them", || {
        format!("{}", reader.run("HGETALL h")) == r#"["g", "v"]"#
    });
    sleep(Duration::from_millis(300));
    reader.check("MGET k doomed", "[nil, nil]");
    reader.check("DBSIZE", "3");

    relay.allow(u64::MAX);
    assert_converges(&primary, &replica);
    reader.check("GET k", r#""v""#);
    assert_eq!(syncs(&primary).0, 1);
}

#[test]
fn after_a_promotion_the_others_continue_without_a_full_sync() {
    for kind in [Kind::Seawall, Kind::Redis] {
        let Some(old) = start(kind, &[]) else { return };
        let (heir, sibling) =
            (replica_of(&old, &[]), start_replica(kind, old.port(), &[]).unwrap());
        let writer = &mut old.client();
        writer.ok("SELECT 2");
        writer.ok("RPUSH list a");
        // A replica of a replica joins a stream that has already selected its database.
        catch_up(&old, &heir);
        let grandchild = replica_of(&heir, &[]);
        writer.ok("RPUSH list b");
        writer.ok("CONFIG SET repl-ping-replica-period 1000");
        [&sibling, &heir, &grandchild].iter().for_each(|replica| catch_up(&old, replica));

        heir.client().check("REPLICAOF NO ONE", "+OK");
        heir.client().ok("SET after promotion");
        for other in [&sibling, &old] {
            follow(other, heir.port());
        }
        [&sibling, &old, &grandchild].iter().for_each(|replica| assert_converges(&heir, replica));
        assert_eq!(syncs(&heir), (1, 3));
    }
}

#[test]
fn an_old_primary_that_took_more_writes_loses_them_when_it_rejoins() {
    let old = Server::seawall(&[]);
    let heir = replica_of(&old, &[]);
    heir.client().ok("REPLICAOF NO ONE");
    old.client().ok("SET lost v");
    heir.client().ok("SET kept a-longer-value-than-the-other");
    follow(&old, heir.port());
    assert_converges(&heir, &old);
    assert_eq!(syncs(&heir), (1, 0));
}

#[test]
fn wait_counts_the_replicas_that_have_a_write() {
    let primary = Server::seawall(&["--min-replicas-to-write", "1", "--min-replicas-max-lag", "2"]);
    let client = &mut primary.client();
    assert!(client.run("SET k v").is_error("NOREPLICAS"));
    let (mut durable, mut fleeting) =
        (replica_of(&primary, &[]), replica_of(&primary, &["--save", ""]));
    wait_until("writes are taken", || client.run("SET k v") == "OK");
    client.check("WAIT 2 0", "2");
    client.check("WAITAOF 1 1 0", "[1, 1]");
    client.check("WAITAOF 1 2 100", "[1, 1]");
    assert!(durable.client().run("WAIT 0 0").is_error("ERR WAIT cannot be used with replica"));

    fleeting.signal(Signal::STOP);
    wait_until("writes are taken", || client.run("SET k confirmed") == "OK");
    client.check("WAIT 1 0", "1");
    client.check("WAIT 2 100", "1");
    durable.restart_with(&[]);
    durable.client().check("GET k", r#""confirmed""#);
    wait_until("the stalled one no longer counts", || client.run("SET k v").is_error("NOREPLICAS"));
}

#[test]
fn a_backlog_that_nobody_comes_back_for_is_freed() {
    let primary = Server::seawall(&["--repl-backlog-ttl", "1"]);
    let mut replica = replica_of(&primary, &[]);
    replica.signal(Signal::STOP);
    let client = &mut primary.client();
    client.check("CLIENT KILL TYPE replica", "1");
    wait_until("it is freed", || client.info("replication").int("repl_backlog_active") == 0);
    client.ok("SET unrecorded v");
    replica.signal(Signal::CONT);
    assert_converges(&primary, &replica);
}

#[test]
fn limits_on_clients_do_not_hold_against_a_primary() {
    let Some(primary) = Server::redis(&["--repl-diskless-sync-delay", "0"]) else { return };
    let replica = replica_of(&primary, &["--client-reply-limit", "1mb"]);
    let (client, name) = (&mut primary.client(), "n".repeat(2000));
    client.call(&["RPUSH", "list", &"v".repeat(2 << 20), "w"]);
    client.ok("SORT list ALPHA STORE sorted");
    let create = format!("XGROUP CREATE stream {name} 0 MKSTREAM");
    client.ok(&create);
    catch_up(&primary, &replica);
    replica.client().ok("CONFIG SET client-reply-limit 1gb");
    assert_converges(&primary, &replica);
    replica.client().ok("REPLICAOF NO ONE");
    assert!(replica.client().run(&create).is_error("BUSYGROUP"));
}
