//! What the first start makes of the files in `dir`.

use std::fs;

use super::{fill_with_every_type, start_from_dump};
use crate::support::{Builder, Contents, Kind, Server, encode, split_words, wait_until};

fn commands(lines: &[&str]) -> Vec<u8> {
    let mut file = Vec::new();
    lines.iter().for_each(|line| encode(&mut file, &split_words(line)));
    file
}

fn dump_of(lines: &[&str]) -> Option<Vec<u8>> {
    let redis = Server::redis(&[])?;
    lines.iter().chain(&["SAVE"]).for_each(|line| _ = redis.client().ok(line));
    fs::read(redis.dir().join("dump.rdb")).ok()
}

#[test]
fn an_append_only_folder_is_imported_in_preference_to_an_older_dump() {
    for (kind, preamble) in [(Kind::Redis, "yes"), (Kind::Redis, "no"), (Kind::Valkey, "yes")] {
        let Some(peer) = Builder::new(kind) else { return };
        let settings = ["--appendonly", "yes", "--aof-timestamp-enabled", "yes", "--save", ""];
        let mut peer = peer.args(&settings).args(&["--aof-use-rdb-preamble", preamble]).start();
        let client = &mut peer.client();
        client.ok("SAVE");
        fill_with_every_type(&peer);
        client.ok("BGREWRITEAOF");
        wait_until("the rewrite ends", || {
            client.info("persistence").int("aof_rewrite_in_progress") == 0
        });
        client.ok(r#"EVAL "redis.call('INCR', 'small'); redis.call('SPOP', 'set:5text')" 0"#);
        let expected = Contents::of(peer.client());
        peer.stop();

        let mut seawall = Builder::seawall().in_dir(peer.dir()).args(&settings).start();
        assert!(peer.dir().join("appendonlydir.imported/appendonly.aof.manifest").exists());
        seawall.restart();
        Contents::of(seawall.client()).assert_equals(&expected);
    }
}

#[test]
fn an_old_single_file_is_replayed_as_it_happened_up_to_a_cut_transaction() {
    let mut log = commands(&[
        "SET saved v PXAT 1000",
        "PERSIST saved",
        "SET gone 1 PXAT 1000",
        "INCR gone",
        "HSET h f v",
        "HPEXPIREAT h 1000 FIELDS 1 f",
        "HPERSIST h FIELDS 1 f",
        "SELECT 1",
        "SETEX relative 1000 v",
        "MULTI",
        "SET half 1",
        "SET half 2",
        "EXEC",
    ]);
    log.truncate(log.len() - 3);
    let strict =
        Builder::seawall().file("appendonly.aof", &log).args(&["--aof-load-truncated", "no"]);
    assert!(strict.refused().contains("appendonly.aof: it ends early"));

    let seawall = Builder::seawall().file("appendonly.aof", &log).start();
    assert!(seawall.log().contains("ends inside a command or a transaction"));
    let client = &mut seawall.client();
    client.check("MGET saved gone", r#"["v", nil]"#);
    client.check("HGET h f", r#""v""#);
    client.ok("SELECT 1");
    client.check("KEYS *", r#"["relative"]"#);
    assert!(client.run("TTL relative").int() > 900);
}

#[test]
fn what_cannot_be_imported_stops_the_start_and_is_named() {
    let Some(plain) = dump_of(&["SET key 0123456789", "MOVE key 9"]) else { return };
    let mut flipped = plain.clone();
    flipped[plain.len() - 12] ^= 1;
    for (name, file, named) in [
        (
            "dump.rdb",
            dump_of(&["ARSET seats 1 x"]).unwrap(),
            r#"an array (ARSET), which Seawall does not support (key "seats" in database 0)"#,
        ),
        ("dump.rdb", dump_of(&["VADD near VALUES 2 1 1 a"]).unwrap(), "module type vectorset"),
        ("dump.rdb", b"REDIS0016\xff".to_vec(), "version 16"),
        ("dump.rdb", plain[..plain.len() - 15].to_vec(), "ends early"),
        ("dump.rdb", flipped, "checksum is wrong"),
        ("appendonly.aof", commands(&["SET a 1", "TS.ADD t 1 1"]), "TS.ADD"),
        ("appendonly.aof", [&commands(&["SET a 1"])[..], b"junk\r\n"].concat(), "not a command"),
    ] {
        let mut seawall = Builder::seawall().file(name, &file).spawn();
        assert!(!seawall.wait().success());
        assert!(seawall.log().contains(named), "{}", seawall.log());
        assert_eq!(fs::read(seawall.dir().join(name)).unwrap(), file);
        // Nothing of a failed import is ever served.
        fs::remove_file(seawall.dir().join(name)).unwrap();
        seawall.restart();
        seawall.client().check("DBSIZE", "0");
    }
    let log = Builder::seawall().file("dump.rdb", plain).args(&["--databases", "4"]).refused();
    assert!(log.contains("set `databases` to at least 10"), "{log}");
}

#[test]
fn beside_a_store_our_own_dump_is_ignored_and_a_foreign_one_stops_the_start() {
    let mut seawall = Server::seawall(&[]);
    seawall.client().pipeline([vec!["SET", "k", "old"], vec!["SAVE"], vec!["SET", "k", "new"]]);
    seawall.restart();
    seawall.client().check("GET k", r#""new""#);

    let Some(foreign) = dump_of(&["SET k foreign"]) else { return };
    seawall.stop();
    fs::write(seawall.dir().join("dump.rdb"), foreign).unwrap();
    let log = Builder::seawall().in_dir(seawall.dir()).refused();
    assert!(log.contains("dump.rdb was not written by Seawall"), "{log}");
}

#[test]
fn an_import_larger_than_memory_survives_being_killed() {
    const KEYS: usize = 60_000;
    let Some(redis) = Server::redis(&["--enable-debug-command", "yes"]) else { return };
    redis.client().ok(&format!("DEBUG POPULATE {KEYS} key 200"));
    redis.client().ok("SAVE");
    let dump = fs::read(redis.dir().join("dump.rdb")).unwrap();
    let mut seawall =
        Builder::seawall().file("dump.rdb", dump).args(&["--maxmemory", "8mb"]).spawn();
    let journalled = |seawall: &Server| {
        let files =
            fs::read_dir(seawall.dir().join("seawall-data")).into_iter().flatten().flatten();
        let mut journals =
            files.filter(|file| file.file_name().to_string_lossy().starts_with("journal"));
        journals.any(|file| file.metadata().is_ok_and(|facts| facts.len() > 0))
    };
    wait_until("some keys are imported", || journalled(&seawall));
    seawall.restart();
    let client = &mut seawall.client();
    client.check("DBSIZE", &KEYS.to_string());
    assert_eq!(client.run("GET key:7"), redis.client().run("GET key:7"));
    assert!(client.info("shield").int("resident_keys") < KEYS as i64);
}

#[test]
fn a_memory_only_server_loads_its_dump_at_every_start_as_redis_does() {
    let mut seawall = Server::seawall(&["--save", ""]);
    seawall.client().pipeline([vec!["SET", "k", "saved"], vec!["SAVE"], vec!["SET", "k", "lost"]]);
    for _ in 0..2 {
        seawall.restart();
        seawall.client().check("GET k", r#""saved""#);
    }
}

#[test]
fn filters_are_in_a_backup_that_redis_still_loads() {
    let seawall = Server::seawall(&[]);
    for line in
        ["BF.ADD bloom a", "CF.ADD deletable a", "PEXPIREAT bloom 4000000000000", "SET plain v"]
    {
        seawall.client().ok(line);
    }
    let restored = start_from_dump(Kind::Seawall, &seawall).unwrap();
    restored.client().check("BF.EXISTS bloom a", "1");
    Contents::of(restored.client()).assert_equals(&Contents::of(seawall.client()));
    let Some(redis) = start_from_dump(Kind::Redis, &seawall) else { return };
    redis.client().check("KEYS *", r#"["plain"]"#);
}

/// No Redis 8.10 is installed, so these bytes follow the layouts that its own tests spell out.
#[test]
fn hashes_with_the_templates_of_redis_8_10_become_plain_hashes() {
    // Listpacks, each after its length: of `a` and `bb`; and of the template's id, 7 and `x`.
    let names = &b"\x0e\x0e\0\0\0\x02\0\x81a\x02\x82bb\x03\xff"[..];
    let values = &b"\x0e\x0e\0\0\0\x03\0\x05\x01\x07\x01\x81x\x02\xff"[..];
    let (plain_names, plain_values) = (&b"\x02\x01a\x02bb"[..], &b"\xc0\x07\x01x"[..]);
    let unsummed = &[0; 8][..];
    let keys =
        [b"\xfe\0\x1e\x01p", values, b"\x20\x01q\x05", plain_values, b"\xff", unsummed].concat();
    let file = [b"REDIS0015\xf2\x05", plain_names, &keys].concat();
    let seawall = Builder::seawall().file("dump.rdb", file).start();
    let client = &mut seawall.client();
    let mut restore = |key: &str, parts: &[&[u8]]| {
        let payload = [&parts.concat()[..], b"\x0f\0", unsummed].concat();
        client.call(&[b"RESTORE", key.as_bytes(), b"0", &payload])
    };
    assert_eq!(restore("r", &[b"\x1d\0", names, values]), "OK");
    assert_eq!(restore("s", &[b"\x1d\x01", plain_names, values]), "OK");
    assert_eq!(restore("t", &[b"\x1f\0", names, plain_values]), "OK");
    assert_eq!(restore("u", &[b"\x1f\x01", plain_names, plain_values]), "OK");
    assert!(restore("by-id", &[b"\x1e", values]).is_error("ERR Bad data format"));
    assert!(restore("short", &[b"\x1d\x01\x01\x01a", values]).is_error("ERR Bad data format"));
    for key in ["p", "q", "r", "s", "t", "u"] {
        client.check(&format!("HGETALL {key}"), r#"["a", "7", "bb", "x"]"#);
    }
    let log = Builder::seawall().file("dump.rdb", [b"REDIS0015", &keys[..]].concat()).refused();
    assert!(log.contains("unknown template"), "{log}");
}
