//! JSON documents on disk, in replicas, and in RedisJSON's files.

use crate::support::{Builder, Client, Contents, Server, Value, encode, split_words, wait_until};

/// About 40 KB.
fn orders() -> String {
    let orders = (0..1000).map(|id| format!(r#"{{"id":{id},"price":1.50,"tags":["a"]}}"#));
    format!(r#"{{"visits":0,"orders":[{}]}}"#, orders.collect::<Vec<_>>().join(","))
}

fn edit(client: &mut Client, key: &str) {
    for (command, rest) in [
        ("NUMINCRBY", "$.visits 99"),
        ("NUMMULTBY", "$.orders[::100].price 1.1"),
        ("SET", r#"$.owner '{"name":"é","on":true}'"#),
        ("MERGE", r#"$.owner '{"age":1}'"#),
        ("TOGGLE", "$..on"),
        ("STRAPPEND", r#".owner.name '"!"'"#),
        ("ARRAPPEND", "$.orders[?(@.id<50)].tags 1 2"),
        ("ARRINSERT", "$.orders 7 null"),
        ("ARRPOP", "$.orders 3"),
        ("ARRTRIM", "$.orders 1 -2"),
        ("CLEAR", "$.orders[20]"),
        ("DEL", "$.orders[30,31]"),
    ] {
        client.ok(&format!("JSON.{command} {key} {rest}"));
    }
}

#[test]
fn edits_survive_spills_and_kills_and_reach_a_replica() {
    let plain = Server::seawall(&["--save", ""]);
    let mut small = Server::seawall(&["--maxmemory", "2mb", "--repl-diskless-sync-delay", "0"]);
    let keys: Vec<_> = (0..80).map(|key| format!("doc:{key}")).collect();
    let orders = orders();
    for mut client in [plain.client(), small.client()] {
        client.pipeline(keys.iter().map(|key| ["JSON.SET", key, "$", &orders]));
        keys.iter().step_by(8).for_each(|key| edit(&mut client, key));
    }
    small.restart();
    let replica = Server::seawall(&["--replicaof", "127.0.0.1", &small.port().to_string()]);
    wait_until("the replica is linked", || {
        replica.client().info("replication").text("master_link_status") == "up"
    });
    for server in [&plain, &small] {
        let mut client = server.client();
        client.ok("JSON.MSET new $ [1] doc:1 $.visits 5");
        keys.iter().step_by(12).for_each(|key| edit(&mut client, key));
        client.ok("JSON.DEL doc:2 $.*");
        client.ok(&format!("WAIT {} 0", u8::from(server.port() == small.port())));
    }
    let expected = Contents::of(plain.client());
    assert_eq!(expected.key_count(), 80);
    Contents::of(replica.client()).assert_equals(&expected);
    small.restart();
    Contents::of(small.client()).assert_equals(&expected);
}

#[test]
fn a_small_change_to_a_large_document_is_small_in_the_journal() {
    let server = Server::seawall(&[]);
    let mut client = server.client();
    client.call(&["JSON.SET", "doc", "$", &orders()]);
    let before = client.info("persistence").int("aof_current_size");
    edit(&mut client, "doc");
    let grown = client.info("persistence").int("aof_current_size") - before;
    assert!(before > 30_000 && grown < 2000, "{before} bytes grew by {grown}");
}

/// A payload of `DUMP`, for this version of RedisJSON's type.
fn payload(version: u8, fields: &[&[u8]]) -> Vec<u8> {
    let id = b"\x07\x81\x45\xe2\x52\x38\xdf\x91\x2c";
    let mut payload = [id, &[version][..], &fields.concat(), b"\0\x09\0"].concat();
    payload.extend(crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Redis, &payload).to_le_bytes());
    payload
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&[5, 0x40, bytes.len() as u8], bytes].concat()
}

#[test]
fn every_version_of_redisjsons_type_is_restored() {
    let server = Server::seawall(&[]);
    let mut client = server.client();
    let mut restore = |payload: Vec<u8>| match client.call(&[
        &b"RESTORE"[..],
        b"doc",
        b"0",
        &payload,
        b"REPLACE",
    ]) {
        done if done == "OK" => client.ok("JSON.GET doc"),
        error => error,
    };
    let tree = [&b"\x02\x20\x02\x01\x02\x40\x80"[..], &string(b"a"), b"\x02\x08\x02\x07"];
    assert_eq!(restore(payload(0, &tree)), r#"{"a":7}"#);
    assert_eq!(restore(payload(2, &[&string(b"[1]"), b"\x02\0"])), "[1]");
    assert_eq!(restore(payload(3, &[&string(b"[2]")])), "[2]");
    let cbor = [
        &b"\xa2\x61z\x86\xf6\xf5\x19\x03\xe8\x38\x63\xf9\x3e\x00\x62\"\n"[..],
        // Arrays of i8, u16, f16, f32 and bfloat16.
        b"\x61a\x85\xd8\x48\x42\xff\x01\xd8\x45\x42\xff\xff\xd8\x54\x42\xcd\x34",
        b"\xd8\x55\x44\x9a\x99\x99\x3e\xda\x00\x01\x00\x00\x42\x20\x40",
    ];
    assert_eq!(
        restore(payload(4, &[&string(&cbor.concat())])),
        r#"{"z":[null,true,1000,-100,1.5,"\"\n"],"a":[[-1,1],[65535],[0.3],[0.3],[2.5]]}"#
    );
    for damaged in [&b"\x9b\xff\xff\xff\xff\xff\xff\xff\xff"[..], b"\xa1\x01\x01", &[0x81; 200]] {
        assert!(restore(payload(4, &[&string(damaged)])).is_error("ERR Bad data format"));
    }
    client.ok("JSON.SET doc $ [2]");
    assert_eq!(client.ok("DUMP doc"), Value::bulk(payload(3, &[b"\x05\x03[2]"])));
}

#[test]
fn an_append_only_file_with_redisjsons_commands_is_imported() {
    let mut log = Vec::new();
    for line in ["JSON.SET a . {} NX", "JSON.MSET a $.n 1 b $ []", "json.numincrby a n 1.5"] {
        encode(&mut log, &split_words(line));
    }
    let server =
        Builder::seawall().file("appendonly.aof", log).args(&["--appendonly", "yes"]).start();
    server.client().check("JSON.MGET a b $.*", r#"["[2.5]", "[]"]"#);
}
