//! Commands that need no value read none, and so work on a key whose value is damaged.

use std::{fs, os::unix::fs::FileExt};

use super::{STORE, files_in};
use crate::support::{Client, Server, Value};

const VALUE_BYTES: usize = 1 << 20;
const KEYS: usize = 12;

/// A stopped server whose store has long strings `s0`.., a hash `h` and a short string.
fn stopped_with_long_values() -> Server {
    let mut server = Server::seawall(&[]);
    let mut client = server.client();
    for number in 0..KEYS {
        let value = char::from(b'A' + number as u8).to_string().repeat(VALUE_BYTES);
        assert_eq!(client.call(&["SET", &format!("s{number}"), &value, "EX", "9000"]), "OK");
    }
    client.call(&["HSET", "h", "f", &"h".repeat(VALUE_BYTES)]);
    client.ok("SET short 1");
    server.stop();
    server
}

fn run_those_that_need_no_value(client: &mut Client) {
    for (line, expected) in [
        ("EXISTS s0 s1 h absent", "3"),
        ("TOUCH s0 h", "2"),
        ("TYPE s2", "string"),
        ("TYPE h", "hash"),
        ("STRLEN s3", "1048576"),
        ("PERSIST s0", "1"),
        ("TTL s0", "-1"),
        ("PEXPIREAT s1 4102444800000", "1"),
        ("PEXPIRE s4 1", "1"),
        ("UNLINK s5 h", "2"),
        ("SET s6 new KEEPTTL", "OK"),
        ("SETNX s7 new", "0"),
        ("MSET short 2 s8 new", "OK"),
        ("RENAME short s9", "OK"),
    ] {
        assert_eq!(client.run(line).to_string().trim_matches(['"', '+']), expected, "{line}");
    }
    crate::support::wait_until("it expires", || client.run("EXISTS s4") == 0);
    assert!(client.run("TTL s6").int() > 8000);
}

fn assert_outcome(client: &mut Client) {
    client.check("MGET s4 s5 s6 s8 s9", r#"[nil, nil, "new", "new", "2"]"#);
    client.check("PEXPIRETIME s1", "4102444800000");
    client.check("TTL s0", "-1");
    assert_eq!(client.run("DBSIZE"), KEYS as i64 - 2);
}

fn bytes_read(server: &Server) -> u64 {
    let io = fs::read_to_string(format!("/proc/{}/io", server.pid())).unwrap();
    io.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok()).unwrap()
}

#[test]
fn a_cold_value_is_not_read_to_inspect_expire_delete_or_replace_its_key() {
    let mut server = stopped_with_long_values();
    server.restart();
    let (mut client, before) = (server.client(), bytes_read(&server));
    run_those_that_need_no_value(&mut client);
    let read = bytes_read(&server) - before;
    assert!(read < VALUE_BYTES as u64 / 2, "it read {read} bytes");

    // The backup gets a value from the store, and its TTL from the stub.
    client.ok("SAVE");
    let backup = fs::read(server.dir().join("dump.rdb")).unwrap();
    let copy = crate::support::Builder::seawall().file("dump.rdb", backup).start();
    assert_outcome(&mut copy.client());
    for stop in [Server::kill, Server::stop] {
        stop(&mut server);
        server.restart();
        assert_outcome(&mut server.client());
    }
    for (key, letter) in [("s0", "A"), ("s1", "B")] {
        let reply = server.client().run(&format!("GET {key}"));
        assert!(reply == Value::bulk(letter.repeat(VALUE_BYTES)), "{reply:.80}");
    }
}

#[test]
fn a_key_whose_value_is_damaged_can_be_removed_or_replaced() {
    let mut server = stopped_with_long_values();
    for (path, _) in files_in(&server.dir().join(STORE).join("values")) {
        let (bytes, file) = (fs::read(&path).unwrap(), fs::File::options().write(true).open(path));
        let is_of_a_value = |run: &[u8]| run[0].is_ascii_alphabetic() && run == [run[0]; 64];
        for (at, _) in
            bytes.chunks_exact(64).enumerate().step_by(512).filter(|it| is_of_a_value(it.1))
        {
            file.as_ref().unwrap().write_all_at(&[0], at as u64 * 64).unwrap();
        }
    }
    server.restart();
    let mut client = server.client();
    // The failed read is still fresh when the next command runs.
    let replies = client.pipeline([&["GET", "s10"][..], &["SET", "s10", "new"], &["GET", "s10"]]);
    assert!(replies[0].is_error("IOERR") && replies[2] == Value::bulk("new"), "{replies:.80?}");
    run_those_that_need_no_value(&mut client);
    for stop in [Server::kill, Server::stop] {
        stop(&mut server);
        server.restart();
        assert_outcome(&mut server.client());
    }
    assert!(server.client().run("GET s0").is_error("IOERR"));
}

#[test]
fn cold_keys_expire_and_are_evicted_without_a_read_of_their_values() {
    let mut server = Server::seawall(&[]);
    let (mut client, value) = (server.client(), "v".repeat(VALUE_BYTES));
    for number in 0..2 * KEYS {
        assert_eq!(client.call(&["SET", &format!("s{number}"), &value]), "OK");
    }
    server.stop();
    server.restart();
    let mut client = server.client();
    client
        .pipeline((0..KEYS).map(|number| ["PEXPIRE".into(), format!("s{number}"), "1000".into()]));
    server.stop();
    server.restart();

    let mut client = server.client();
    crate::support::wait_until("half have expired", || client.run("DBSIZE") == KEYS as i64);
    client.ok("CONFIG SET maxmemory-policy allkeys-lru maxdisk 100kb");
    crate::support::wait_until("the rest are evicted", || client.run("DBSIZE") == 0);
    // Giving the space of the first half back may move some of the second.
    let read = bytes_read(&server);
    assert!(read < (KEYS * VALUE_BYTES) as u64, "it read {read} bytes");
}
