//! `BGSAVE`, `save` points and `redis-cli --rdb`.

use std::{fs, process::Command};

use crate::support::{Builder, Client, Kind, Server, Value, peer_program, seeded_rng, wait_until};

const KEYS: usize = 20_000;

fn value(key: usize) -> String {
    format!("{key:0300}")
}

/// Changes keys in every way until `done` says so.
fn churn(client: &mut Client, mut done: impl FnMut(&mut Client) -> bool) {
    let mut rng = seeded_rng();
    while !done(client) {
        let change = |_| {
            let key = rng.usize(..KEYS * 5 / 4);
            let line = match rng.u8(..200) {
                0 => "SWAPDB 0 1".to_owned(),
                1..40 => format!("DEL k{key}"),
                40..80 => format!("APPEND k{key} more"),
                80..120 => format!("EXPIRE k{key} 1000"),
                120..140 => format!("RPUSH list {key}"),
                _ => format!("SET k{key} changed"),
            };
            line.split(' ').map(str::to_owned).collect::<Vec<_>>()
        };
        client.pipeline((0..200).map(change));
    }
}

#[test]
fn a_backup_is_of_one_moment_whatever_happens_meanwhile() {
    for settings in [["--maxmemory", "4mb"], ["--save", ""]] {
        let seawall = Server::seawall(&settings);
        let client = &mut seawall.client();
        client.pipeline((0..KEYS).map(|key| ["SET".into(), format!("k{key}"), value(key)]));
        client.pipeline([
            vec!["RPUSH", "list", "a"],
            vec!["SELECT", "2"],
            vec!["SET", "flushed", "v"],
        ]);
        let spilled = client.info("shield").int("resident_keys") < KEYS as i64;
        assert_eq!(spilled, settings[0] == "--maxmemory");
        client.ok("GET flushed");

        let replies = client.pipeline([
            vec!["BGSAVE"],
            vec!["FLUSHDB"],
            vec!["SELECT", "0"],
            vec!["SET", "k0", "late"],
        ]);
        assert_eq!(replies[0], "Background saving started");
        churn(client, |client| client.info("persistence").int("rdb_bgsave_in_progress") == 0);
        assert_eq!(client.info("persistence").text("rdb_last_bgsave_status"), "ok");

        let Some(redis) = Builder::new(Kind::Redis) else { return };
        let redis =
            redis.file("dump.rdb", fs::read(seawall.dir().join("dump.rdb")).unwrap()).start();
        let client = &mut redis.client();
        let counts = client.info("keyspace");
        assert!(
            counts.text("db0").starts_with(&format!("keys={},expires=0,", KEYS + 1)),
            "{counts:?}"
        );
        assert!(counts.text("db2").starts_with("keys=1,") && counts.0.len() == 2, "{counts:?}");
        client.check("LRANGE list 0 -1", r#"["a"]"#);
        let values = client.pipeline((0..KEYS).map(|key| ["GET".into(), format!("k{key}")]));
        assert_eq!((0..KEYS).find(|&key| values[key] != Value::bulk(value(key))), None);
    }
}

#[test]
fn only_explicit_save_points_write_a_dump() {
    let mut plain = Server::seawall(&[]);
    plain.client().ok("SET k v");
    plain.stop();
    assert!(!plain.dir().join("dump.rdb").exists());

    let mut saving = Server::seawall(&["--save", "1 2"]);
    let client = &mut saving.client();
    let started = client.run("LASTSAVE").int();
    client.ok("MSET a 1 b 2");
    wait_until("the save point is reached", || client.run("LASTSAVE").int() > started);
    assert_eq!(client.info("persistence").int("rdb_changes_since_last_save"), 0);
    client.ok("SET last 3");
    saving.stop();
    let restored = Builder::seawall()
        .file("dump.rdb", fs::read(saving.dir().join("dump.rdb")).unwrap())
        .start();
    restored.client().check("MGET a last", r#"["1", "3"]"#);
}

#[test]
fn a_failed_save_says_why_and_keeps_the_last_backup() {
    let seawall = Server::seawall(&[]);
    let client = &mut seawall.client();
    client.check("SAVE", "+OK");
    let last = fs::read(seawall.dir().join("dump.rdb")).unwrap();
    fs::create_dir(seawall.dir().join("dump.rdb.tmp")).unwrap();
    client.ok("SET k v");
    assert!(client.run("SAVE").is_error("ERR the save failed: Is a directory"));
    assert_eq!(client.info("persistence").text("rdb_last_bgsave_status"), "err");
    assert_eq!(fs::read(seawall.dir().join("dump.rdb")).unwrap(), last);
}

#[test]
fn redis_cli_fetches_a_backup_and_leaves_no_backlog() {
    let Some(cli) = peer_program("redis", "redis-cli") else { return };
    let seawall = Server::seawall(&[]);
    super::fill_with_every_type(&seawall);
    let redis = Builder::new(Kind::Redis).unwrap();
    let mut command = Command::new(cli);
    command.args(["-p", &seawall.port().to_string(), "--rdb"]).arg(redis.dir().join("dump.rdb"));
    assert!(command.output().unwrap().status.success());
    let redis = redis.start();
    super::Contents::of(redis.client()).assert_equals(&super::Contents::of(seawall.client()));
    assert_eq!(seawall.client().info("replication").int("repl_backlog_active"), 0);
}

#[test]
fn each_change_of_a_library_costs_its_own_size_and_reaches_disk_replica_and_backup() {
    let mut seawall = Server::seawall(&[]);
    let Some(replica) = Server::redis(&["--replicaof", "127.0.0.1", &seawall.port().to_string()])
    else {
        return;
    };
    let client = &mut seawall.client();
    wait_until("it follows", || {
        replica.client().info("replication").text("master_link_status") == "up"
    });
    let load = |(name, result): (usize, usize)| {
        let source = format!(
            "#!lua name=l{name}\nredis.register_function('f{name}', function() return {result} end)"
        );
        ["FUNCTION".into(), "LOAD".into(), "REPLACE".into(), source]
    };
    client.pipeline((0..600).map(|change| load((change % 200, change))));
    client.pipeline((0..100).map(|name| ["FUNCTION".into(), "DELETE".into(), format!("l{name}")]));
    client.check("WAIT 1 0", "1");
    let sent = client.info("replication").int("master_repl_offset");
    assert!(sent < 700 * 400, "{sent} bytes");

    let libraries = |server: &Server| server.client().run("FUNCTION LIST WITHCODE").sorted();
    let expected = libraries(&replica);
    assert_eq!(expected.items().len(), 100);
    seawall.restart();
    assert_eq!(libraries(&seawall), expected);
    seawall.client().check("FCALL f199 0", "599");
    assert_eq!(libraries(&super::start_from_dump(Kind::Redis, &seawall).unwrap()), expected);
}
