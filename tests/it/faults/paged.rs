//! Collections that are larger than the budget, and so partly on disk.

use std::{fs, path::PathBuf, thread};

use fastrand::Rng;
use tempfile::TempDir;

use super::{
    MIB, STORE,
    damage::{check, flip_a_bit},
    files_in, value,
};
use crate::support::{Builder, Client, Contents, Server, Value, seeded_rng, setting, wait_until};

const BUDGET: &[&str] = &["--maxmemory", "4mb"];
const ELEMENT_BYTES: usize = 1000;

pub(super) fn page_files(server: &Server) -> Vec<(PathBuf, u64)> {
    let mut files = files_in(&server.dir().join(STORE).join("pages"));
    files.retain(|(path, _)| !path.to_string_lossy().contains("/owners"));
    files
}

fn page_bytes(server: &Server) -> u64 {
    page_files(server).iter().map(|(_, bytes)| bytes).sum()
}

/// Makes the next reads wait for the device, and so sends their commands away.
fn forget_cached_pages(server: &Server) {
    for file in page_files(server).into_iter().flat_map(|(path, _)| fs::File::open(path)) {
        rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    }
}

fn used_memory(client: &mut Client) -> u64 {
    client.info("memory").int("used_memory") as u64
}

fn words(line: String) -> Vec<String> {
    line.split(' ').map(str::to_owned).collect()
}

#[track_caller]
fn send(client: &mut Client, lines: impl IntoIterator<Item = String>) -> Vec<Value> {
    let replies = client.pipeline(lines.into_iter().map(words));
    assert_eq!(replies.iter().find(|reply| reply.is_error("")), None);
    replies
}

/// One collection of each type, and a long string.
fn filling(elements: usize) -> impl Iterator<Item = String> {
    (1..=elements).flat_map(|number| {
        let text = value(number, ELEMENT_BYTES);
        [
            format!("RPUSH list {text}"),
            format!("XADD stream {number}-1 f {text}"),
            format!("HSET hash f{number} {text}"),
            format!("SADD set {text}"),
            format!("APPEND string {text}"),
            format!("ZADD zset {} {text}", number % 97),
        ]
    })
}

fn random_command(rng: &mut Rng, elements: usize) -> String {
    let (number, index) = (rng.usize(1..=elements), rng.usize(..elements / 2));
    let text = value(number, ELEMENT_BYTES);
    let (byte, bit) = (rng.usize(..elements * ELEMENT_BYTES), rng.usize(..elements * 8100));
    match rng.u8(..26) {
        0 => format!("LINDEX list {index}"),
        1 => format!("LSET list {index} {number}"),
        2 => "LMOVE list list LEFT RIGHT".to_owned(),
        3 => format!("LRANGE list {index} {}", index + 9),
        4 => format!("XRANGE stream {number} + COUNT 6"),
        5 => format!("XDEL stream {number}-1"),
        6 => "XREADGROUP GROUP g c COUNT 3 STREAMS stream >".to_owned(),
        7 => format!("HGET hash f{number}"),
        8 => format!("HSET hash f{number} {index}"),
        9 => format!("HDEL hash f{number}"),
        10 => format!("HPEXPIREAT hash {} FIELDS 1 f{number}", 4_102_444_800_000 + index),
        11 => format!("SISMEMBER set {text}"),
        12 => format!("SREM set {text}"),
        13 => format!("SADD set {number}"),
        14 => format!("ZRANK zset {text}"),
        15 => format!("ZINCRBY zset 7 {text}"),
        16 => format!("ZRANGE zset {index} {}", index + 3),
        17 => format!("ZREMRANGEBYRANK zset {index} {index}"),
        18 => format!("GETRANGE string {byte} {}", byte + 3 * index),
        19 => format!("SETRANGE string {byte} {}", text.repeat(number % 7 + 1)),
        20 => format!("SETBIT string {bit} {}", number % 2),
        21 => format!("BITCOUNT string {bit} {} BIT", bit + 40 * index),
        22 => format!("BITPOS string {} {bit} -1 BIT", number % 2),
        23 => format!("BITFIELD string INCRBY i33 {} 7 GET u9 {bit}", bit | 32_760),
        24 => "STRLEN string".to_owned(),
        _ => format!("ZCOUNT zset 5 {}", number % 97),
    }
}

#[test]
fn every_type_outgrows_the_budget_through_kills_backups_imports_and_replicas() {
    let (mut rng, elements) = (seeded_rng(), setting("SEAWALL_ELEMENTS", 4500) as usize);
    let Some(redis) = Server::redis(&["--save", ""]) else { return };
    let mut server = Server::seawall(BUDGET);
    let both = |server: &Server, lines: Vec<String>| {
        let mut client = server.client();
        let replies = send(&mut client, lines.clone()).into_iter();
        for ((ours, theirs), line) in
            replies.zip(send(&mut redis.client(), lines.clone())).zip(lines)
        {
            assert!(ours == theirs, "{line:.80}: {ours:.80} is not {theirs:.80}");
        }
        wait_until("it is within its budget", || used_memory(&mut client) <= 4 * MIB);
    };
    both(&server, filling(elements).chain(["XGROUP CREATE stream g 0".to_owned()]).collect());
    for round in 0..3 {
        both(&server, (0..600).map(|_| random_command(&mut rng, elements)).collect());
        let moves = ["RENAME hash moved", "COPY moved hash", "HSET moved only here", "DEL moved"];
        both(&server, moves.map(str::to_owned).into());
        if round == 1 {
            server.stop()
        } else {
            server.kill()
        }
        server.restart();
        forget_cached_pages(&server);
    }
    both(
        &server,
        ["BITOP XOR bits string string", "LTRIM list 700 -700", "XTRIM stream MINID 900"]
            .map(str::to_owned)
            .into(),
    );

    // A backup is of its moment, whatever becomes of the values meanwhile.
    let at_backup = Contents::of(redis.client());
    let mut client = server.client();
    client.ok("BGSAVE");
    both(&server, (0..300).map(|_| random_command(&mut rng, elements)).collect());
    wait_until("it has saved", || client.info("persistence").int("rdb_bgsave_in_progress") == 0);
    let dump = fs::read(server.dir().join("dump.rdb")).unwrap();
    let mut imported = Builder::seawall().file("dump.rdb", dump).args(BUDGET).start();
    imported.restart();
    Contents::of(imported.client()).assert_equals(&at_backup);

    let port = server.port().to_string();
    let replica = Server::seawall(&[BUDGET, &["--replicaof", "127.0.0.1", &port]].concat());
    wait_until("the replica follows", || client.run("WAIT 1 100") == 1);
    both(&server, ["RENAME list queue", "LPOP queue"].map(str::to_owned).into());
    wait_until("it has caught up", || {
        let (mut client, length) = (replica.client(), client.run("LLEN queue"));
        client.try_call(&["LLEN", "queue"]).is_ok_and(|reply| reply == length)
    });
    let expected = Contents::of(redis.client());
    Contents::of(server.client()).assert_equals(&expected);
    Contents::of(replica.client()).assert_equals(&expected);
}

#[test]
fn a_command_costs_memory_and_disk_for_what_it_touches() {
    let mut server = Server::seawall(&[]);
    send(&mut server.client(), filling(2000));
    server.stop();
    server.restart();
    let mut client = server.client();
    assert_eq!(client.run("DBSIZE"), 6);
    let (memory, disk) = (used_memory(&mut client), page_bytes(&server));
    assert!(disk > 10 * MIB && client.run("MEMORY USAGE list").int() > 2_000_000);
    let lines =
        ["LPOP list", "LSET list 1000 x", "XADD stream * f v", "HSET hash f7 x", "SPOP set"];
    send(
        &mut client,
        lines
            .into_iter()
            .chain(["ZPOPMIN zset", "RENAME set s", "SETBIT string 99 1"])
            .map(str::to_owned),
    );
    assert!(used_memory(&mut client) < memory + MIB);
    server.stop();
    assert!(page_bytes(&server) < disk + 100_000);
}

#[test]
fn a_field_expires_while_its_paged_hash_is_on_disk() {
    let mut server = Server::seawall(&[]);
    let fields = (0..1000).map(|number| format!("HSET hash {number} {}", value(number, 100)));
    send(&mut server.client(), fields.chain(["HPEXPIRE hash 1500 FIELDS 1 0".to_owned()]));
    server.stop();
    server.restart();
    let mut client = server.client();
    // Nothing asks for the key, so it is the sweep of the store that finds the field.
    thread::sleep(std::time::Duration::from_secs(2));
    wait_until("the field is gone", || client.run("HLEN hash") == 999);
    assert!(client.run("HGET hash 7") == Value::bulk(value(7, 100)));
}

/// The list lies at the start of the log, and has to move for any space to come back.
#[test]
fn the_space_of_dead_pages_comes_back_and_kills_meanwhile_lose_nothing() {
    const ELEMENTS: usize = 2000;
    let (mut rng, mut server) = (seeded_rng(), Server::seawall(&["--maxmemory", "2mb"]));
    let text = |number| value(number, ELEMENT_BYTES);
    send(&mut server.client(), (0..ELEMENTS).map(|number| format!("RPUSH list {}", text(number))));
    server.stop();
    let first_file = page_files(&server).remove(0).0;
    for round in 0..setting("SEAWALL_ROUNDS", 4) as usize {
        server.restart();
        let overwrite = |number| format!("HSET hash f{number} {}", text(round));
        send(&mut server.client(), (0..ELEMENTS).map(overwrite));
        server.client().ok("BGREWRITEAOF");
        thread::sleep(std::time::Duration::from_millis(rng.u64(..600)));
        server.restart();
        let values = server.client().run("HVALS hash");
        assert!(values == Value::Array(vec![Value::bulk(text(round)); ELEMENTS]));
    }
    let mut client = server.client();
    wait_until("the log is cleaned", || {
        send(&mut client, (0..200).map(|number| format!("HSET hash f{number} {}", text(0))));
        client.run("BGREWRITEAOF");
        !first_file.exists() && page_bytes(&server) < 17 * MIB
    });
    server.restart();
    let mut client = server.client();
    let list = Value::Array((0..ELEMENTS).map(|number| Value::bulk(text(number))).collect());
    assert!(client.run("LRANGE list 0 -1") == list);
    client.check("DEL list hash", "2");
    client.ok("BGREWRITEAOF");
    wait_until("all of it is deleted", || page_bytes(&server) == 0);
}

#[test]
fn damaged_pages_fail_only_the_commands_that_reach_them() {
    const FIELDS: usize = 1500;
    let (mut rng, mut server) = (seeded_rng(), Server::seawall(&[]));
    let text = |number| value(number, ELEMENT_BYTES);
    send(
        &mut server.client(),
        (0..FIELDS).map(|number| format!("HSET hash {number} {}", text(number))),
    );
    server.stop();
    let (file, bytes) = page_files(&server).remove(0);
    server.restart();
    send(&mut server.client(), (0..FIELDS).map(|number| format!("RPUSH list {}", text(number))));
    server.stop();
    assert_eq!(check(server.dir(), None).0, 0);
    // The root comes last.
    (0..3).for_each(|_| flip_a_bit(&file, rng.u64(..bytes / 2)));
    fs::remove_file(file.with_file_name("owners")).unwrap();

    let new_dir = TempDir::new().unwrap();
    let (code, printed) = check(server.dir(), Some(new_dir.path()));
    assert!(code == 2 && printed.contains("checksum"), "{printed}");
    let list = Value::Array((0..FIELDS).map(|number| Value::bulk(text(number))).collect());
    let salvaged = Builder::seawall().in_dir(new_dir.path()).start();
    assert!(salvaged.client().run("LRANGE list 0 -1") == list);

    server.restart();
    let mut client = server.client();
    let mut each = |command: &str| {
        let lines = (0..FIELDS).map(|number| words(command.replace('#', &number.to_string())));
        client.pipeline(lines)
    };
    let (reads, writes) = (each("HGET hash #"), each("HSET hash # new"));
    let mut failures = 0;
    for (number, (read, written)) in reads.iter().zip(writes).enumerate() {
        failures += usize::from(read.is_error("IOERR"));
        let is_sound = *read == Value::bulk(text(number)) && written == 0;
        assert!(is_sound || (read.is_error("IOERR") && written.is_error("IOERR")), "{read:.80}");
    }
    assert!((1..FIELDS / 4).contains(&failures), "{failures}");
    assert!(client.run("SAVE").is_error(""));
    client.check("DEL hash", "1");
    client.ok("BGREWRITEAOF");
    wait_until("the damaged file is deleted", || !file.exists());
    assert!(client.run("LRANGE list 0 -1") == list && !server.log().contains("panicked"));
}
