//! The way in and out: imports, `DUMP` payloads and backups, against real Redis and Valkey.

mod backups;
mod import;
mod migrate;
mod way_back;

use std::fs;

use crate::support::{Builder, Client, Contents, Kind, Server, Value};

pub const LIBRARY: &str = "#!lua name=lib\nredis.register_function('one', function() return 1 end)";

/// Every core type, in each of the encodings that Redis picks by size and content.
pub fn fill_with_every_type(server: &Server) {
    let client = &mut server.client();
    let elements = |count: i64, style: &str| -> Vec<String> {
        let element = |n: i64| match style {
            "int" => ((n - count / 2) * 10_i64.pow(n as u32 % 15)).saturating_add(n).to_string(),
            "long" => format!("{n}{}", "x".repeat(n as usize * 67 % 9000)),
            _ => format!("e{n}"),
        };
        (0..count).map(element).collect()
    };
    let mut commands = Vec::new();
    for (count, style) in [(3, "int"), (100, "int"), (5, "text"), (700, "text"), (140, "long")] {
        for (n, element) in elements(count, style).iter().enumerate() {
            let (key, score) =
                (|kind| format!("{kind}:{count}{style}"), (n as f64 / 3.0).to_string());
            let field = if n % 7 == 6 { "other" } else { "field" };
            let mortal = if n % 2 == 0 { element } else { "absent" };
            commands.extend(
                [
                    vec!["RPUSH", &key("list"), element],
                    vec!["SADD", &key("set"), element],
                    vec!["HSET", &key("hash"), element, element],
                    vec!["HSET", &key("expiring"), element, element],
                    vec![
                        "HPEXPIREAT",
                        &key("expiring"),
                        &format!("400000000{n:04}"),
                        "FIELDS",
                        "1",
                        mortal,
                    ],
                    vec!["ZADD", &key("zset"), &score, element],
                    vec![
                        "XADD",
                        &key("stream"),
                        &format!("{}-*", 1 + n / 3 * 1000),
                        field,
                        element,
                    ],
                ]
                .map(|words| words.into_iter().map(str::to_owned).collect::<Vec<_>>()),
            );
        }
    }
    assert_eq!(client.pipeline(commands).into_iter().find(|reply| reply.is_error("")), None);
    client.call(&["SET", "compressible", &"ab".repeat(50_000)]);
    client.call(&["FUNCTION", "LOAD", LIBRARY]);
    for line in [
        r#"MSET empty "" "" nameless small -7 medium 30000 large 2000000000 huge 9000000000 padded 007 binary "\x00\xff\r\n""#,
        "SET mortal v PXAT 4000000000123",
        "PEXPIREAT list:5text 4000000000456",
        "ZADD edges inf a -inf b 1e300 c -5 d",
        "PFADD sketch a b c",
        "GEOADD places 13.36 38.11 palermo",
        "XDEL stream:700text 1-1 5001-0",
        "XGROUP CREATE stream:700text g 0",
        "XREADGROUP GROUP g ann COUNT 5 STREAMS stream:700text >",
        "XREADGROUP GROUP g bob COUNT 2 STREAMS stream:700text >",
        "XGROUP CREATECONSUMER stream:700text g idle",
        "XGROUP CREATE bare g $ MKSTREAM",
        "SELECT 2",
        "SET elsewhere v",
    ] {
        client.ok(line);
    }
}

/// Starts a server on a copy of another's `dump.rdb`.
fn start_from_dump(kind: Kind, source: &Server) -> Option<Server> {
    source.client().check("SAVE", "+OK");
    Some(
        Builder::new(kind)?
            .file("dump.rdb", fs::read(source.dir().join("dump.rdb")).unwrap())
            .start(),
    )
}

/// What `XINFO` says of a stream, apart from how it is laid out in memory.
fn stream_details(client: &mut Client, key: &str) -> Vec<(Value, Value)> {
    let mut details = client.ok(&format!("XINFO STREAM {key} FULL")).pairs();
    details.retain(|(name, _)| !name.text().starts_with("radix-tree"));
    details
}

#[test]
fn every_type_goes_from_redis_to_seawall_and_back() {
    let Some(redis) = Server::redis(&[]) else { return };
    fill_with_every_type(&redis);
    for line in [
        "XNACK stream:700text g FAIL IDS 2 1001-1 1-0",
        "XADD once IDMP producer token * f v",
        "XADD once IDMP producer token * f v",
        "XCFGSET bare IDMP-DURATION 5000",
    ] {
        redis.client().ok(line);
    }
    let original = Contents::of(redis.client());
    assert!(original.key_count() > 45);

    let mut seawall = start_from_dump(Kind::Seawall, &redis).unwrap();
    let [kept, given] =
        [seawall.dir().join("dump.rdb.imported"), redis.dir().join("dump.rdb")].map(fs::read);
    assert!(kept.unwrap() == given.unwrap());
    seawall.restart();
    Contents::of(seawall.client()).assert_equals(&original);
    seawall.client().check("FCALL one 0", "1");

    let back = start_from_dump(Kind::Redis, &seawall).unwrap();
    Contents::of(back.client()).assert_equals(&original);
    for key in ["stream:700text", "once", "bare"] {
        assert_eq!(
            stream_details(&mut back.client(), key),
            stream_details(&mut redis.client(), key)
        );
    }
}

#[test]
fn every_type_goes_from_valkey_to_seawall_and_all_but_field_expiry_back() {
    let Some(valkey) = Server::valkey(&[]) else { return };
    fill_with_every_type(&valkey);
    let seawall = start_from_dump(Kind::Seawall, &valkey).unwrap();
    Contents::of(seawall.client()).assert_equals(&Contents::of(valkey.client()));

    let mut client = seawall.client();
    for key in client.ok("KEYS expiring:*").items() {
        client.call(&[b"DEL", key.bytes()]);
    }
    let back = start_from_dump(Kind::Valkey, &seawall).unwrap();
    Contents::of(back.client()).assert_equals(&Contents::of(seawall.client()));
}

/// Copies database 0 key by key.
fn dump_and_restore(from: &Server, to: &Server) {
    let (mut from, mut to) = (from.client(), to.client());
    for key in from.scan() {
        let (payload, deadline) =
            (from.call(&[b"DUMP", &key[..]]), from.call(&[b"PEXPIRETIME", &key[..]]));
        let deadline = deadline.int().max(0).to_string();
        let restored = to.call(&[
            b"RESTORE",
            &key[..],
            deadline.as_bytes(),
            payload.bytes(),
            b"ABSTTL",
            b"REPLACE",
        ]);
        assert_eq!(restored, "OK", "{}", key.escape_ascii());
    }
    to.call(&[b"FUNCTION", &b"RESTORE"[..], from.ok("FUNCTION DUMP").bytes()]);
}

#[test]
fn payloads_are_interchangeable() {
    for kind in [Kind::Redis, Kind::Valkey] {
        let (Some(peer), Some(redis)) = (Builder::new(kind), Server::redis(&[])) else { return };
        let (peer, seawall) = (peer.start(), Server::seawall(&[]));
        fill_with_every_type(&peer);
        peer.client().pipeline([vec!["SELECT", "2"], vec!["FLUSHDB"]]);
        dump_and_restore(&peer, &seawall);
        dump_and_restore(&seawall, &redis);
        Contents::of(redis.client()).assert_equals(&Contents::of(peer.client()));
    }
}
