//! The link itself: its security, its failures, and its bounds.

use rustix::process::Signal;

use super::*;
use crate::support::{Certificates, Relay, free_port};

fn fill(server: &Server, keys: usize, value: &str) {
    server
        .client()
        .pipeline((0..keys).map(|key| ["SET".into(), format!("k{key}"), value.to_owned()]));
}

#[test]
fn a_full_sync_that_fails_midway_leaves_the_old_data_whole() {
    let primary = Server::seawall(&["--maxmemory", "4mb"]);
    fill(&primary, 10_000, &"new".repeat(200));
    let relay = Relay::to(primary.addr());
    relay.allow(2_000_000);
    let mut replica = Server::seawall(&["--maxmemory", "4mb"]);
    fill(&replica, 50, "old");
    let old = Contents::of(replica.client());

    follow(&replica, relay.port);
    wait_until("two attempts have failed", || relay.links_cut_short() >= 2);
    Contents::of(replica.client()).assert_equals(&old);
    replica.restart();
    Contents::of(replica.client()).assert_equals(&old);

    // Once the snapshot has arrived, not even a crash leaves a mixture.
    relay.allow(u64::MAX);
    follow(&replica, relay.port);
    wait_until("the load has begun", || replica.log().contains("Loading the primary's snapshot"));
    replica.restart();
    replica.client().check("DBSIZE", "10000");
    assert_eq!(replica.client().run("GET k1"), primary.client().run("GET k1"));
}

#[test]
fn a_snapshot_with_an_unsupported_type_is_refused_by_name() {
    let Some(redis) = start(Kind::Redis, &["--repl-diskless-sync", "no"]) else { return };
    redis.client().ok("VADD near VALUES 2 1 1 a");
    let replica = Server::seawall(&[]);
    replica.client().ok("SET old v");
    follow(&replica, redis.port());
    await_link_error(&replica, r#"vectorset, which Seawall does not support (key "near""#);
    replica.client().check("GET old", r#""v""#);

    redis.client().ok("RENAME near gone");
    redis.client().ok("SET gone plain");
    replica.client().ok("REPLICAOF NO ONE");
    follow(&replica, redis.port());
    assert_converges(&redis, &replica);
    redis.client().ok("VADD near VALUES 2 1 1 a");
    catch_up(&redis, &replica);
    assert_eq!(replica.client().info("stats").int("unexpected_error_replies"), 1);
    assert!(replica.log().contains("now differs from its primary"));
}

#[test]
fn a_stalled_replica_takes_little_memory_and_is_dropped_only_without_a_disk() {
    for (settings, has_dir) in [(&["--save", ""][..], true), (&[], true), (&["--save", ""], false)]
    {
        let primary = start(Kind::Seawall, settings).unwrap();
        primary.client().call(&["CONFIG", "SET", "client-output-buffer-limit", "replica 16mb 0 0"]);
        let mut replica = replica_of(&primary, &["--save", ""]);
        if !has_dir {
            std::fs::remove_dir_all(primary.dir()).unwrap();
        }
        let (before, value) = (primary.memory("VmHWM"), "v".repeat(100_000));
        replica.signal(Signal::STOP);
        primary.client().pipeline((0..2000).map(|_| ["SET", "k", &value]));
        assert_eq!(
            primary.client().info("replication").int("connected_slaves"),
            i64::from(has_dir)
        );
        let grown = primary.memory("VmHWM").saturating_sub(before);
        assert!(grown < 64 << 20, "200 MB of writes took {grown} bytes");
        replica.signal(Signal::CONT);
        assert_converges(&primary, &replica);
        assert_eq!(syncs(&primary).0, if has_dir { 1 } else { 2 });
    }
}

#[test]
fn a_silent_primary_is_given_up_and_stale_data_can_be_refused() {
    let mut primary = Server::seawall(&["--repl-ping-replica-period", "1"]);
    primary.client().ok("SET k v");
    let replica = replica_of(&primary, &["--repl-timeout", "3"]);
    primary.signal(Signal::STOP);
    await_link_error(&replica, "repl-timeout");
    let client = &mut replica.client();
    wait_until("it is down", || client.info("replication").text("master_link_status") == "down");
    client.check("GET k", r#""v""#);
    client.ok("CONFIG SET replica-serve-stale-data no");
    assert!(client.run("GET k").is_error("MASTERDOWN"));
    primary.signal(Signal::CONT);
    wait_until("it is served again", || client.run("GET k") == "v");
}

#[test]
fn the_link_takes_a_user_a_password_and_tls() {
    let certificates = Certificates::create();
    let path = |path: &std::path::Path| path.to_str().unwrap().to_owned();
    let [authority, cert, key] =
        [&certificates.authority, &certificates.server_cert, &certificates.server_key]
            .map(|file| path(file));
    let tls = [
        "--tls-ca-cert-file",
        &authority,
        "--tls-cert-file",
        &cert,
        "--tls-key-file",
        &key,
        "--tls-replication",
        "yes",
    ];
    for kinds in
        [[Kind::Seawall, Kind::Seawall], [Kind::Redis, Kind::Seawall], [Kind::Seawall, Kind::Redis]]
    {
        let port = free_port();
        let Some(primary) =
            start(kinds[0], &[&tls[..], &["--tls-port", &port.to_string()]].concat())
        else {
            return;
        };
        primary.client().ok("ACL SETUSER copier on >secret +psync +replconf +ping");
        primary.client().ok("SET k v");
        let login = ["--masteruser", "copier", "--masterauth", "wrong"];
        let Some(replica) = start_replica(kinds[1], port, &[&tls[..], &login].concat()) else {
            return;
        };
        if kinds[1] == Kind::Seawall {
            await_link_error(&replica, "WRONGPASS");
        }
        replica.client().ok("CONFIG SET masterauth secret");
        catch_up(&primary, &replica);
        primary.client().ok("SET later v");
        assert_converges(&primary, &replica);
    }
}

#[test]
fn what_redis_has_no_command_for_passes_through_it() {
    let primary = Server::seawall(&[]);
    let Some(redis) = start_replica(Kind::Redis, primary.port(), &[]) else { return };
    catch_up(&primary, &redis);
    let last = replica_of(&redis, &[]);
    for line in [
        "BF.ADD bloom a",
        "BF.ADD bloom b",
        "CF.ADD other a",
        "CF.DEL other a",
        "RENAME bloom moved",
        "SET k v",
    ] {
        primary.client().ok(line);
    }
    assert_converges(&primary, &last);
    last.client().check("BF.MEXISTS moved a b c", "[1, 1, 0]");
    redis.client().check("KEYS *", r#"["k"]"#);
    assert_eq!(redis.client().info("stats").int("unexpected_error_replies"), 0);
}

#[test]
fn a_snapshot_between_seawalls_has_what_only_redis_can_encode() {
    let primary = Server::seawall(&["--save", ""]);
    primary.client().ok("XADD once IDMP producer token * f v");
    assert_converges(&primary, &replica_of(&primary, &["--save", ""]));
}

#[test]
fn a_long_transaction_from_the_primary_holds_up_only_the_shards_of_its_keys() {
    use std::io::{BufRead, BufReader, Write};

    // No real primary passes on DEBUG SLEEP, so the test plays one.
    let primary = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let settings = ["--save", "", "--enable-debug-command", "yes"];
    let replica =
        start_replica(Kind::Seawall, primary.local_addr().unwrap().port(), &settings).unwrap();
    let (mut link, _) = primary.accept().unwrap();
    let mut requests = BufReader::new(link.try_clone().unwrap()).lines().map(Result::unwrap);
    while requests.find(|word| word == "REPLCONF" || word == "PSYNC").unwrap() != "PSYNC" {
        link.write_all(b"+OK\r\n").unwrap();
    }
    write!(link, "+FULLRESYNC {} 0\r\n$18\r\nREDIS0009", "a".repeat(40)).unwrap();
    link.write_all(b"\xff\0\0\0\0\0\0\0\0").unwrap();
    requests.find(|word| word == "ACK").unwrap();

    let (mut same, mut others) = (replica.client(), [(); 3].map(|()| replica.client()));
    let mut stream = Vec::new();
    for words in [&["MULTI"][..], &["SET", "held", "1"], &["DEBUG", "SLEEP", "600"], &["EXEC"]] {
        crate::support::encode(&mut stream, words);
    }
    link.write_all(&stream).unwrap();
    let answers_soon = |client: &mut crate::support::Client, key: &str| {
        let patience = Some(std::time::Duration::from_secs(3));
        client.stream().get_ref().set_read_timeout(patience).unwrap();
        client.try_call(&["GET", key]).inspect(|reply| assert!(reply.is_nil(), "{reply}")).is_ok()
    };
    wait_until("the transaction runs", || !answers_soon(&mut same, "held"));
    // One key in 256 shares the shard.
    let served =
        others.iter_mut().zip(["a", "b", "c"]).map(|(client, key)| answers_soon(client, key));
    assert!(served.filter(|&served| served).count() >= 2);
}
