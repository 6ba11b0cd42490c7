//! Stores of earlier format versions, which every later Seawall must open.
//!
//! `stores/format-N.tar.gz` never changes. For a new version, `SEAWALL_RECORD=1` writes the next.

use std::{fs, path::Path, process::Command, thread, time::Instant};

use super::{STORE, assert_kept, compact, fill, stored};
use crate::support::{Builder, Client, Server, seeded_rng, setting, wait_until};

const FORMAT_VERSION: u64 = 4;
/// From version 2 on.
const LAYERED_KEYS: usize = 600;
/// From version 4 on.
const PAGED_ELEMENTS: usize = 400;
const STORES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/faults/stores");
const LIBRARY: &str =
    "#!lua name=kept\nredis.register_function('answer', function() return 42 end)";

/// Every type, small and large, under names that end in `tag`.
fn create(client: &mut Client, tag: &str) {
    let many = |each: &dyn Fn(usize) -> String| (0..1500).map(each).collect::<Vec<_>>().join(" ");
    let lines = [
        "SET string@ value PXAT 4102444800000".into(),
        format!("SET long@ {}", "0123456789".repeat(8000)),
        "HSET hash@ a 1 b 2".into(),
        format!("HSET big-hash@ {}", many(&|at| format!("field{at} value{at}"))),
        "RPUSH list@ a b".into(),
        format!("RPUSH big-list@ {}", many(&|at| format!("element{at}"))),
        "SADD set@ a b".into(),
        "SADD integers@ 1 2".into(),
        format!("SADD big-set@ {}", many(&|at| format!("member{at}"))),
        "ZADD zset@ 1.5 a -inf b".into(),
        format!("ZADD big-zset@ {}", many(&|at| format!("{at} member{at}"))),
        format!("XADD stream@ 1-1 {}", many(&|at| format!("field{at} value"))),
        "XADD stream@ 2-1 a 1".into(),
        "XGROUP CREATE stream@ group 1-1".into(),
        "PFADD sketch@ a b".into(),
        "GEOADD places@ 13.36 38.11 palermo".into(),
        "BF.ADD bloom@ a".into(),
        "CF.ADD cuckoo@ a".into(),
        "SET deleted@ value".into(),
    ];
    lines.iter().for_each(|line: &String| drop(client.ok(&line.replace('@', tag))));
}

fn edit(client: &mut Client, tag: &str) {
    let lines = [
        "APPEND long@ end",
        "HPEXPIREAT hash@ 4102444800001 FIELDS 1 a",
        "HDEL big-hash@ field0",
        "HPEXPIREAT big-hash@ 4102444800002 FIELDS 1 field7",
        "LPUSH list@ first",
        "LPOP big-list@",
        "PEXPIREAT set@ 4102444800003",
        "SREM big-set@ member0",
        "ZINCRBY big-zset@ 0.5 member7",
        "XREADGROUP GROUP group reader STREAMS stream@ >",
        "PFADD sketch@ c",
        "BF.ADD bloom@ b",
        "CF.ADD cuckoo@ b",
        "DEL deleted@",
    ];
    lines.iter().for_each(|line| drop(client.ok(&line.replace('@', tag))));
}

fn verify(client: &mut Client, tag: &str) {
    let expectations = [
        ("GET string@", r#""value""#),
        ("PEXPIRETIME string@", "4102444800000"),
        ("GETRANGE long@ 79998 -1", r#""89end""#),
        ("HMGET hash@ a b", r#"["1", "2"]"#),
        ("HPEXPIRETIME hash@ FIELDS 2 a b", "[4102444800001, -1]"),
        ("HMGET big-hash@ field0 field1499", r#"[nil, "value1499"]"#),
        ("HPEXPIRETIME big-hash@ FIELDS 1 field7", "[4102444800002]"),
        ("LRANGE list@ 0 -1", r#"["first", "a", "b"]"#),
        ("LPOS big-list@ element1499", "1498"),
        ("SMISMEMBER set@ a b c", "[1, 1, 0]"),
        ("PEXPIRETIME set@", "4102444800003"),
        ("SMISMEMBER integers@ 1 2 3", "[1, 1, 0]"),
        ("SCARD big-set@", "1499"),
        ("ZRANGE zset@ 0 -1 WITHSCORES", r#"["b", "-inf", "a", "1.5"]"#),
        ("ZRANGE big-zset@ 7 7 WITHSCORES", r#"["member7", "7.5"]"#),
        ("XRANGE stream@ 2 +", r#"[["2-1", ["a", "1"]]]"#),
        ("XPENDING stream@ group", r#"[1, "2-1", "2-1", [["reader", "1"]]]"#),
        ("PFCOUNT sketch@", "3"),
        ("GEOSEARCH places@ FROMLONLAT 13.36 38.11 BYRADIUS 1 m", r#"["palermo"]"#),
        ("BF.MEXISTS bloom@ a b c", "[1, 1, 0]"),
        ("CF.MEXISTS cuckoo@ a b c", "[1, 1, 0]"),
        ("EXISTS deleted@", "0"),
    ];
    for (line, expected) in expectations {
        client.check(&line.replace('@', tag), expected);
    }
}

/// A document, and values that are large enough to be paged, in database 2.
fn create_new_in_4(client: &mut Client) {
    client.ok("SELECT 2");
    client.call(&["JSON.SET", "document", "$", r#"{"n":1}"#]);
    for line in ["HSET hash @ @", "RPUSH list @", "ZADD zset 1 @", "XADD stream * f @"] {
        let words = |at| line.replace('@', &element(at)).split(' ').map(String::from).collect();
        client.pipeline((0..PAGED_ELEMENTS).map::<Vec<_>, _>(words));
    }
    client.call(&["SET", "string", &"s".repeat(1 << 20)]);
    client.ok("APPEND string end");
    client.ok("SELECT 1");
}

fn element(number: usize) -> String {
    format!("{number:0200}")
}

/// Has checkpoints, and no compaction, save new keys beside others in database 2.
fn save_in_layers(client: &mut Client) {
    client.ok("SELECT 2");
    for first in (0..LAYERED_KEYS).step_by(LAYERED_KEYS / 3) {
        fill(client, first..first + LAYERED_KEYS / 3, 10, &[]);
        client.ok("CONFIG SET maxmemory 1");
        wait_until("all is saved", || stored(client, "aof_current_size") == 0);
        client.ok("CONFIG SET maxmemory 0");
    }
    client.ok("SELECT 1");
}

/// Keys end in where their creation and their edits are: in sled, or still in the journal.
fn record(archive: &Path) {
    let mut server = Server::seawall(&["--databases", "3"]);
    let client = &mut server.client();
    client.call(&["FUNCTION", "LOAD", LIBRARY]);
    client.ok("SELECT 1");
    create(client, ":sled");
    create(client, ":both");
    create_new_in_4(client);
    compact(client);
    edit(client, ":sled");
    compact(client);
    save_in_layers(client);
    edit(client, ":both");
    create(client, ":journal");
    edit(client, ":journal");
    for line in ["SWAPDB 0 1", "SET flushed 1", "FLUSHDB"] {
        client.ok(line);
    }
    wait_until("it has synced", || stored(client, "store_unsynced_bytes") == 0);
    assert!(stored(client, "aof_current_size") > 0);
    server.kill();
    let mut tar = Command::new("tar");
    tar.args(["--exclude=reserve", "--owner=0", "--group=0", "--numeric-owner", "-czf"]);
    assert!(tar.arg(archive).arg("-C").arg(server.dir()).arg(STORE).status().unwrap().success());
}

fn unpacked(version: u64) -> Builder {
    let archive = Path::new(STORES).join(format!("format-{version}.tar.gz"));
    if std::env::var_os("SEAWALL_RECORD").is_some() && !archive.exists() {
        fs::create_dir_all(STORES).unwrap();
        record(&archive);
    }
    let (builder, mut tar) = (Builder::seawall(), Command::new("tar"));
    assert!(tar.arg("-xzf").arg(&archive).arg("-C").arg(builder.dir()).status().unwrap().success());
    builder
}

fn verify_all(client: &mut Client, version: u64) {
    [":sled", ":both", ":journal"].iter().for_each(|tag| verify(client, tag));
    client.check("DBSIZE", "48");
    client.check("FCALL answer 0", "42");
    client.ok("SELECT 1");
    client.check("DBSIZE", "0");
    client.ok("SELECT 2");
    assert_kept(client, 0..if version > 1 { LAYERED_KEYS } else { 0 }, 10);
    if version >= 4 {
        assert_eq!(client.run("JSON.GET document $.n"), "[1]");
        let last = element(PAGED_ELEMENTS - 1);
        assert_eq!(client.call(&["HGET", "hash", &last]), last.as_str());
        assert_eq!(client.run("LINDEX list -1"), last.as_str());
        assert_eq!(client.call(&["ZRANK", "zset", &last]), PAGED_ELEMENTS as i64 - 1);
        assert!(client.run("XREVRANGE stream + - COUNT 1").to_string().contains(&last));
        client.check("GETRANGE string -4 -1", r#""send""#);
    }
}

#[test]
fn a_store_of_every_format_version_opens_with_all_its_types() {
    for version in 1..=FORMAT_VERSION {
        let mut server = unpacked(version).start();
        for state in ["as it was", "saved", "compacted"] {
            let client = &mut server.client();
            verify_all(client, version);
            if state == "saved" {
                compact(client);
            }
            server.stop();
            server.restart();
        }
    }
}

fn format_of(dir: &Path) -> u64 {
    fs::read(dir.join(STORE).join("manifest")).unwrap()[8].into()
}

#[test]
fn check_reads_an_older_store_and_leaves_its_format() {
    let builder = unpacked(3);
    let mut check = Command::new(crate::support::Kind::Seawall.program().unwrap());
    let output = check.arg("check").arg(builder.dir()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(format_of(builder.dir()), 3);
}

#[test]
fn a_migration_that_is_killed_is_done_again() {
    let (mut rng, mut kills, mut unfinished) = (seeded_rng(), 0, 0);
    let has_begun = |server: &Server| server.log().contains("migrating");
    let mut server = unpacked(3).spawn();
    wait_until("it is migrating", || has_begun(&server));
    let started = Instant::now();
    wait_until("it has migrated", || format_of(server.dir()) == FORMAT_VERSION);
    let migration_time = started.elapsed();
    while kills < setting("SEAWALL_KILLS", 20) / 4 || unfinished == 0 {
        server = unpacked(3).spawn();
        wait_until("it is migrating", || has_begun(&server));
        while format_of(server.dir()) < FORMAT_VERSION && rng.u8(..4) > 0 {
            thread::sleep(migration_time.mul_f64(1.2 * rng.f64()));
            server.kill();
            (kills, unfinished) = (kills + 1, unfinished + u64::from(format_of(server.dir()) == 3));
            server.respawn();
        }
        server.wait_until_ready();
        verify_all(&mut server.client(), 3);
    }
    println!("{kills} kills, {unfinished} of them in an unfinished migration");
}
