//! `MIGRATE`.

use std::net::TcpListener;

use super::fill_with_every_type;
use crate::support::{Contents, Server, free_port};

#[test]
fn migrate_moves_every_type_to_redis_and_back_also_from_disk() {
    let Some(redis) = Server::redis(&[]) else { return };
    let mut seawall = Server::seawall(&["--maxmemory", "1mb"]);
    fill_with_every_type(&seawall);
    seawall.client().ok("FUNCTION FLUSH");
    seawall.client().pipeline([vec!["SELECT", "2"], vec!["FLUSHDB"]]);
    // A TTL travels as the time that is left, so its deadline shifts.
    seawall.client().pipeline([["PERSIST", "mortal"], ["PERSIST", "list:5text"]]);
    let expected = Contents::of(seawall.client());
    let move_all = |from: &Server, to: &Server| {
        let (port, keys) = (to.port().to_string(), from.client().scan());
        let start = ["MIGRATE", "127.0.0.1", &port, "", "0", "60000", "KEYS"].map(str::as_bytes);
        let words: Vec<_> = start.into_iter().chain(keys.iter().map(|key| &key[..])).collect();
        assert_eq!(from.client().call(&words), "OK");
    };
    move_all(&seawall, &redis);
    seawall.restart();
    seawall.client().check("DBSIZE", "0");
    Contents::of(redis.client()).assert_equals(&expected);
    move_all(&redis, &seawall);
    Contents::of(seawall.client()).assert_equals(&expected);
}

#[test]
fn migrate_keeps_each_key_that_the_target_did_not_take() {
    let (source, target) = (Server::seawall(&[]), Server::seawall(&["--requirepass", "pw"]));
    let (client, other) = (&mut source.client(), &mut target.client());
    other.pipeline([vec!["AUTH", "pw"], vec!["SET", "taken", "theirs"]]);
    client.pipeline([vec!["MSET", "taken", "ours", "free", "1"], vec!["EXPIRE", "free", "9000"]]);
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let to =
        |port: u16, rest: &str| format!("MIGRATE 127.0.0.1 {port} \"\" {rest} KEYS taken free");
    for (request, error) in [
        (to(free_port(), "0 60000"), "IOERR error or timeout connecting"),
        (to(mute.local_addr().unwrap().port(), "0 50"), "IOERR error or timeout"),
        (to(target.port(), "0 60000"), "ERR Target instance replied with error: NOAUTH"),
        (to(target.port(), "99 60000 AUTH pw"), "ERR Target instance replied with error: ERR DB"),
    ] {
        assert!(client.run(&request).is_error(error), "{request}");
        client.check("DBSIZE", "2");
        other.check("DBSIZE", "1");
    }
    let partly = client.run(&to(target.port(), "0 60000 AUTH2 default pw"));
    assert!(partly.is_error("ERR Target instance replied with error: BUSYKEY"));
    client.check("KEYS *", r#"["taken"]"#);
    assert!(other.run("TTL free").int() > 8000);

    client.ok("MULTI");
    client.ok(&to(target.port(), "0 60000 COPY REPLACE AUTH pw"));
    client.check("EXEC", "[+OK]");
    [client, other].into_iter().for_each(|it| it.check("GET taken", r#""ours""#));
}
