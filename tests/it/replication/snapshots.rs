//! Snapshots whose reader is slow, and keys that they cannot read.

use std::{
    fs,
    io::{BufRead, Read},
};

use super::*;
use crate::support::Client;

const MEGABYTE: usize = 1 << 20;

/// Starts a snapshot, of which nothing is read yet.
fn request_snapshot(server: &Server) -> Client {
    let mut reader = server.client();
    reader.ok("REPLCONF capa eof rdb-only 1");
    reader.send("SYNC");
    wait_until("it has begun", || syncs(server).0 == 1);
    reader
}

/// A server that has loaded the snapshot.
fn load_snapshot(mut reader: Client) -> Server {
    let (mut header, mut file) = (String::new(), Vec::new());
    while header.trim().is_empty() {
        reader.stream().read_line(&mut header).unwrap();
    }
    reader.stream().read_to_end(&mut file).unwrap();
    let mark = header.trim().strip_prefix("$EOF:").unwrap();
    let file = file.strip_suffix(mark.as_bytes()).expect("the snapshot is whole");
    Builder::seawall().args(&["--save", ""]).file("dump.rdb", file).start()
}

fn set_all(server: &Server, keys: usize, value: &str) {
    let mut client = server.client();
    (0..keys).for_each(|key| _ = client.call(&["SET", &format!("k{key}"), value]));
}

#[track_caller]
fn assert_all(server: &Server, keys: usize, value: &str) {
    let mut client = server.client();
    assert_eq!(client.run("DBSIZE"), keys as i64);
    assert!((0..keys).all(|key| client.run(&format!("GET k{key}")) == value));
}

#[test]
fn a_snapshot_that_nobody_reads_outlasts_any_overwriting_and_takes_no_memory() {
    let server = Server::seawall(&["--save", "", "--maxmemory", "200mb"]);
    let (keys, old) = (2000, "o".repeat(MEGABYTE / 20));
    set_all(&server, keys, &old);
    let before = server.memory("VmHWM");
    let reader = request_snapshot(&server);
    set_all(&server, keys, &"n".repeat(old.len()));
    let grown = server.memory("VmHWM").saturating_sub(before) as usize;
    assert!(grown < 32 * MEGABYTE, "100 MB of old values took {grown} bytes");
    assert_all(&load_snapshot(reader), keys, &old);
}

#[test]
fn a_snapshot_has_the_keys_on_disk_of_a_database_that_is_flushed_meanwhile() {
    let server = Server::seawall(&["--maxmemory", "4mb"]);
    let (keys, old, client) = (1500, "o".repeat(20_000), &mut server.client());
    set_all(&server, keys, &old);
    assert!(client.info("shield").int("resident_keys") < keys as i64);
    let reader = request_snapshot(&server);
    client.pipeline([&["DEL", "k1"][..], &["FLUSHALL"], &["SET", "k0", "new"], &["BGREWRITEAOF"]]);
    wait_until("the store is compacted", || {
        client.info("persistence").int("store_compactions") > 0
    });
    assert_all(&load_snapshot(reader), keys, &old);
}

#[test]
fn a_backup_and_a_full_sync_name_the_damaged_key_that_stops_them() {
    let mut server = Server::seawall(&["--maxmemory", "1"]);
    server.client().ok(&format!("MSET sound v victim {}", "x".repeat(5000)));
    server.stop();
    for file in fs::read_dir(server.dir().join("seawall-data/values")).unwrap().flatten() {
        let mut bytes = fs::read(file.path()).unwrap();
        if let Some(at) = memchr::memmem::find(&bytes, b"xxxxxxxx") {
            bytes[at] ^= 1;
            fs::write(file.path(), bytes).unwrap();
        }
    }
    server.restart();
    let complaint = server.client().run("SAVE").to_string();
    assert!(complaint.contains("victim") && complaint.contains("database 0"), "{complaint}");
    let _replica = start_replica(Kind::Seawall, server.port(), &[]);
    wait_until("the full synchronisation names it", || {
        server
            .log()
            .lines()
            .any(|line| line.contains("Lost the replica") && line.contains("victim"))
    });
}
