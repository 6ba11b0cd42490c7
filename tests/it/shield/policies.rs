//! What a namespace's fields and commands do, in front of an HTTP mock.

use std::{thread::sleep, time::Duration};

use super::*;
use crate::support::http_mock::HttpMock;

/// Ids that begin with `no` are absent. Every other has the value `row`.
fn rows(path: &str) -> (u16, String) {
    if path.starts_with("/no") { (404, String::new()) } else { (200, "row".into()) }
}

fn failing(_: &str) -> (u16, String) {
    (500, String::new())
}

/// The namespace `a:` with these fields.
fn start(fields: &str) -> (HttpMock, Server, Client) {
    start_with_source("", fields)
}

fn start_with_source(source_fields: &str, fields: &str) -> (HttpMock, Server, Client) {
    let mock = HttpMock::new(rows);
    let (source_fields, fields) =
        (format!("timeout = '30s' | {source_fields}"), format!("path = '/{{id}}' | {fields}"));
    let server = builder(&mock.url(), &source_fields, &[("a:", &fields)]).start();
    let client = server.client();
    (mock, server, client)
}

fn rewrite(server: &Server, mock: &HttpMock, namespaces: &[(&str, &str)]) {
    let file = namespaces_file(&mock.url(), "timeout = '30s'", namespaces);
    std::fs::write(server.dir().join("namespaces.toml"), file).unwrap();
}

#[test]
fn reads_load_and_a_null_entry_is_no_key() {
    let (mock, _server, mut client) = start("");
    for (command, reply) in [
        ("EXISTS a:1 a:no", "1"),
        ("TYPE a:2", "+string"),
        ("STRLEN a:3", "3"),
        ("MGET a:1 a:no a:4 plain", r#"["row", nil, "row", nil]"#),
        ("TYPE a:no", "+none"),
        ("TTL a:no", "-2"),
        ("DBSIZE", "4"),
    ] {
        client.check(command, reply);
    }
    assert_eq!(client.scan().len(), 4);
    assert_eq!((mock.paths().len(), counter(&mut client, "null_entries")), (5, 1));
    assert!(counter(&mut client, "null_hits") >= 3);
    client.ok("SELECT 1");
    client.check("GET a:1", "nil");
}

#[test]
fn a_write_clears_a_null_entry_and_a_delete_or_a_flush_invalidates() {
    let (mock, _server, mut client) = start("");
    client.check("GET a:no", "nil");
    client.check("SET a:no mine", "+OK");
    client.check("GET a:no", r#""mine""#);
    for (invalidation, loads) in
        ["DEL a:1 a:no", "UNLINK a:1 a:no", "SW.INVALIDATE a:", "FLUSHDB", "FLUSHALL"]
            .into_iter()
            .zip(1..)
    {
        client.ok(invalidation);
        client.check("MGET a:1 a:no", r#"["row", nil]"#);
        assert_eq!((mock.count("/1"), mock.count("/no")), (loads, loads + 1), "{invalidation}");
    }
    client.ok("SET a:long mine EX 100000");
    assert!((1..=120).contains(&client.run("TTL a:long").int()));
    client.ok("SET a:short mine EX 5");
    assert!((1..=5).contains(&client.run("TTL a:short").int()));
}

#[test]
fn a_write_or_an_invalidation_beats_a_load_in_flight() {
    let (mock, server, mut client) = start("");
    let changes = [
        ("SET a:0 mine", "mine"),
        ("DEL a:1", "new"),
        ("SW.INVALIDATE a:", "new"),
        ("FLUSHALL", "new"),
    ];
    for (id, (change, expected)) in changes.into_iter().enumerate() {
        mock.answer_with(|_| (200, "old".into()));
        mock.hold(true);
        let mut reader = server.client();
        reader.send(&format!("GET a:{id}"));
        wait_until("the load is in flight", || mock.count(&format!("/{id}")) == 1);
        mock.answer_with(|_| (200, "new".into()));
        client.ok(change);
        mock.hold(false);
        reader.read();
        assert_eq!(get(&mut client, &format!("a:{id}")), expected, "{change}");
    }
}

#[test]
fn a_reader_who_leaves_does_not_cancel_the_load_of_others() {
    let (mock, server, mut client) = start("");
    mock.hold(true);
    let mut first = server.client();
    first.send("GET a:1");
    wait_until("the load is in flight", || mock.count("/1") == 1);
    client.send("GET a:1");
    drop(first);
    wait_until("the second reader waits", || counter(&mut server.client(), "coalesced_waits") == 1);
    mock.hold(false);
    assert_eq!((client.read(), mock.count("/1")), (Value::bulk("row"), 1));
}

#[test]
fn commands_that_would_make_a_copy_differ_from_its_source_are_refused() {
    let (_mock, _server, mut client) = start("");
    client.ok("SET plain 1");
    for command in [
        "INCR a:1",
        "APPEND a:1 x",
        "SETRANGE a:1 0 x",
        "GETSET a:1 x",
        "SETNX a:1 x",
        "SET a:1 x NX",
        "SET a:1 x XX",
        "MSETNX a:1 x",
        "LPUSH a:2 x",
        "HSET a:2 f v",
        "RENAME a:1 other",
        "RENAME plain a:1",
        "COPY plain a:1",
        "MOVE a:1 1",
        "SWAPDB 0 1",
    ] {
        assert_error(&client.run(command), "ERR", "source");
    }
    client.check("MGET a:1 plain", r#"["row", "1"]"#);
}

#[test]
fn transactions_and_scripts_load_the_keys_they_declare_and_no_other() {
    let (_mock, _server, mut client) = start("");
    let replies = client.pipeline([&["MULTI"][..], &["GET", "a:1"], &["GET", "a:no"], &["EXEC"]]);
    assert_eq!(replies[3].to_string(), r#"["row", nil]"#);
    client.check(r#"EVAL "return redis.call('GET', KEYS[1])" 1 a:2"#, r#""row""#);
    client.check(r#"EVAL "return redis.call('GET', 'a:2')" 0"#, r#""row""#);
    assert_error(&client.run(r#"EVAL "return redis.call('GET', 'a:3')" 0"#), "UNAVAILABLE", "a:");
}

#[test]
fn a_copy_is_served_stale_while_it_reloads_and_then_is_gone() {
    let (mock, _server, mut client) =
        start("fresh_for = '50ms' | stale_for = '1h' | null_for = '50ms'");
    client.check("GET a:1", r#""row""#);
    client.check("GET a:no", "nil");
    mock.answer_with(|_| (200, "new".into()));
    sleep(Duration::from_millis(60));
    client.check("GET a:no", r#""new""#);
    // A copy can go stale before the reader that waited for it has seen it.
    let before = counter(&mut client, "stale_served");
    mock.hold(true);
    (0..10).for_each(|_| client.check("GET a:1", r#""row""#));
    wait_until("one reload is in flight", || mock.count("/1") == 2);
    assert_eq!(counter(&mut client, "stale_served") - before, 10);
    mock.hold(false);
    await_value(&mut client, "a:1", r#""new""#);
    mock.answer_with(|_| (404, String::new()));
    await_value(&mut client, "a:1", "nil");

    let (mock, _server, mut client) = start("fresh_for = '20ms' | stale_for = '20ms'");
    client.check("GET a:1", r#""row""#);
    mock.answer_with(failing);
    sleep(Duration::from_millis(50));
    client.check("KEYS *", "[]");
    assert_error(&get(&mut client, "a:1"), "UNAVAILABLE a:", "500");
}

#[test]
fn a_failing_source_is_covered_by_old_copies_and_then_by_the_fallback() {
    let fields =
        "fresh_for = '20ms' | stale_for = '20ms' | stale_if_error = '1h' | fallback = 'sorry'";
    let (mock, _server, mut client) = start(fields);
    client.check("MGET a:1 a:2", r#"["row", "row"]"#);
    mock.answer_with(|_| (200, "new".into()));
    sleep(Duration::from_millis(50));
    client.check("GET a:1", r#""new""#);
    mock.answer_with(failing);
    client.check("MGET a:2 a:3", r#"["row", "sorry"]"#);
    client.check("DBSIZE", "2");
    mock.answer_with(rows);
    await_value(&mut client, "a:3", r#""row""#);
}

#[test]
fn failures_open_the_breaker_and_absences_do_not() {
    let (mock, _server, mut client) = start_with_source("breaker_cooldown = '1h'", "");
    assert!(get_all(&mut client, "a:no", 0..100).iter().all(Value::is_nil));
    assert_eq!(counter(&mut client, "breakers_open"), 0);
    mock.answer_with(failing);
    for id in 0..500 {
        assert_error(&get(&mut client, &format!("a:{id}")), "UNAVAILABLE a:", "");
    }
    assert_eq!(counter(&mut client, "breakers_open"), 1);
    assert!(mock.paths().len() < 300);
}

#[test]
fn a_silent_source_gives_unavailable_and_is_asked_no_more_than_its_bound() {
    let mock = HttpMock::new(rows);
    mock.hold(true);
    let server = builder(&mock.url(), "timeout = '100ms'", &[("a:", "path = '/{id}'")]).start();
    assert_error(&get(&mut server.client(), "a:1"), "UNAVAILABLE a:", "");

    let (mock, _server, mut client) = start_with_source("max_concurrency = 3", "");
    mock.answer_with(|path| {
        sleep(Duration::from_millis(5));
        rows(path)
    });
    assert!(get_all(&mut client, "a:", 0..60).iter().all(|reply| *reply == "row"));
    assert!((2..=3).contains(&mock.most_at_once()));
}

#[test]
fn an_invalid_id_is_absent_without_a_lookup_and_cannot_be_written() {
    let (mock, _server, mut client) =
        start(r"id_pattern = '\d+' | id_range = [1, 5000] | id_max_len = 3 | deny = ['13']");
    client.check("MGET a:x a:1x a:0 a:1000 a:13", "[nil, nil, nil, nil, nil]");
    assert_eq!((mock.paths().len(), counter(&mut client, "validation_rejects")), (0, 5));
    assert_error(&client.run("SET a:13 v"), "ERR", "");
    client.check("GET a:12", r#""row""#);
}

#[test]
fn a_client_that_misses_too_often_is_shed_and_still_gets_hits() {
    let (mock, _server, mut client) = start("client_miss_rate = 5");
    client.check("GET a:1", r#""row""#);
    let replies = get_all(&mut client, "a:no", 0..500);
    let shed = replies.iter().filter(|reply| reply.is_error("UNAVAILABLE a:")).count();
    assert!(shed > 250 && mock.paths().len() == 501 - shed, "{shed}");
    assert!(counter(&mut client, "limiter_sheds") >= shed as i64);
    client.check("GET a:1", r#""row""#);
}

#[test]
fn pinned_and_warm_ids_are_loaded_unasked() {
    let (mock, _server, mut client) = start(
        "fresh_for = '100ms' | stale_for = '0s' | null_for = '100ms' | pin = ['1', 'no'] | warm = ['2']",
    );
    wait_until("the warm id is loaded", || mock.count("/2") >= 1);
    let rounds = mock.count("/1") + 3;
    wait_until("pins are refreshed", || mock.count("/1") >= rounds && mock.count("/no") >= rounds);
    assert_eq!(mock.count("/2"), 1);
    client.ok("SW.WARM a: 3 4");
    wait_until("the named ids are loaded", || mock.count("/3") == 1 && mock.count("/4") == 1);
    mock.answer_with(failing);
    sleep(Duration::from_millis(300));
    client.check("GET a:1", r#""row""#);
}

#[test]
fn announced_ids_enter_the_filter_and_a_flush_keeps_it() {
    let (mock, _server, mut client) = start("keys = '/' | filter_sync = 'announced'");
    await_feed(&mut client, "a:");
    client.check("MGET a:row a:new", r#"["row", nil]"#);
    client.ok("DEL a:new");
    client.ok("FLUSHALL");
    client.check("MGET a:row a:new a:other", r#"["row", "row", nil]"#);
    assert_eq!(mock.count("/other"), 0);
    mock.answer_with(|_| (200, "other".into()));
    client.ok("SW.REBUILD a:");
    await_value(&mut client, "a:other", r#""other""#);
}

#[test]
fn explaining_a_key_changes_nothing() {
    let (mock, _server, mut client) = start("");
    let before = client.info("shield").0;
    client.ok("SW.EXPLAIN a:1");
    assert!(client.ok("SW.NAMESPACES").to_string().contains("a:"));
    assert_eq!((mock.paths().len(), client.info("shield").0), (0, before));
}

#[test]
fn copies_survive_a_restart_but_not_a_new_definition() {
    let (mock, mut server, mut client) = start("fresh_for = '1h'");
    mock.answer_with(|path| (200, path.into()));
    client.check("GET a:1", r#""/1""#);
    server.stop();
    server.restart();
    let mut client = server.client();
    client.check("GET a:1", r#""/1""#);
    assert_eq!(mock.count("/1"), 1);

    rewrite(&server, &mock, &[("a:", "path = '/v2/{id}'"), ("a:b:", "path = '/b/{id}'")]);
    client.ok("SW.RELOAD");
    client.check("MGET a:1 a:b:1", r#"["/v2/1", "/b/1"]"#);
    rewrite(&server, &mock, &[]);
    server.signal(rustix::process::Signal::HUP);
    await_value(&mut client, "a:1", "nil");
    server.restart();
    server.client().check("MGET a:1 a:b:1", "[nil, nil]");
}

#[test]
fn a_bad_file_or_one_that_hides_owned_keys_changes_nothing() {
    let (mock, mut server, mut client) = start("");
    rewrite(&server, &mock, &[("a:", "path = '/{id}' | fresh = '1s'")]);
    let reply = client.run("SW.RELOAD");
    assert_error(&reply, "ERR", "fresh");
    assert_error(&reply, "ERR", "8");

    client.ok("SET b:1 mine");
    rewrite(&server, &mock, &[("b:", "path = '/{id}'")]);
    assert_error(&client.run("SW.RELOAD"), "ERR", "b:");
    client.check("MGET a:1 b:1", r#"["row", "mine"]"#);
    server.stop();
    let again = Builder::seawall().in_dir(server.dir()).args(&["--namespaces", "namespaces.toml"]);
    assert!(again.refused().contains("b:"));
}

#[test]
fn a_namespace_and_its_null_entries_keep_to_their_memory() {
    let (mock, _server, mut client) =
        start_with_source("max_qps = 100000", "max_memory = '200kb' | max_null_memory = '10kb'");
    mock.answer_with(
        |path| if path.starts_with("/no") { rows(path) } else { (200, "x".repeat(10_000)) },
    );
    client.ok("SET plain 1");
    assert!(get_all(&mut client, "a:", 0..200).iter().all(|reply| reply.bytes().len() == 10_000));
    assert!(get_all(&mut client, "a:no", 0..3000).iter().all(Value::is_nil));
    wait_until("null entries are dropped", || counter(&mut client, "null_entries") < 1500);
    client.check("GET plain", r#""1""#);
}

#[test]
fn one_failing_id_holds_up_neither_the_warm_up_nor_the_source() {
    let mock = HttpMock::new(|path| if path == "/bad" { failing(path) } else { rows(path) });
    let warm: String = (0..600).map(|id| format!(", {id}")).collect();
    let warmed = format!("path = '/{{id}}' | warm = ['bad'{warm}]");
    let _server = shield(&mock.url(), &[("a:", &warmed)]);
    wait_until("the last id is loaded", || mock.count("/599") == 1);

    let (mock, _server, mut client) = start("pin = ['bad'] | fresh_for = '30ms'");
    mock.answer_with(failing);
    let before = mock.count("/bad");
    wait_until("the pin keeps failing", || mock.count("/bad") > before + 25);
    assert_eq!(counter(&mut client, "breakers_open"), 0);
}

#[test]
fn warming_may_take_longer_than_one_load_is_allowed() {
    let mock = HttpMock::new(rows);
    let bounds = "max_qps = 10 | timeout = '2s'";
    let server = builder(&mock.url(), bounds, &[("a:", "path = '/{id}'")]).start();
    let ids: String = (0..30).map(|id| format!(" {id}")).collect();
    server.client().check(&format!("SW.WARM a:{ids}"), "+OK");
}

#[test]
fn a_client_that_stops_reading_does_not_freeze_a_copy_for_the_others() {
    let (mock, server, mut client) = start("fresh_for = '50ms' | stale_for = '50ms'");
    client.call(&["SET", "large", &"x".repeat(200_000)]);
    let mut stalled = server.client();
    mock.answer_with(|_| {
        sleep(Duration::from_millis(5));
        (200, "old".into())
    });
    // Each cold key makes the connection send the large reply before it, until the socket is full.
    for id in 0..200 {
        stalled.send("GET large");
        stalled.send(&format!("GET a:{id}"));
        stalled.send("SELECT 0");
    }
    sleep(Duration::from_millis(1500));
    mock.answer_with(|_| (200, "new".into()));
    wait_until("all are new", || get_all(&mut client, "a:", 0..200).iter().all(|it| *it == "new"));
}

#[test]
fn neither_an_id_rule_nor_a_stored_collection_makes_a_key_unreadable() {
    let (mock, server, mut client) = start("");
    client.ok("SADD own:set m");
    assert_error(&client.run("SUNIONSTORE a:1 own:set"), "ERR", "source");
    let file = namespaces_file(&mock.url(), "", &[])
        + "[[namespaces]]\nprefix = 'own:'\nid_range = [1, 9]";
    std::fs::write(server.dir().join("namespaces.toml"), file).unwrap();
    assert_error(&client.run("SW.RELOAD"), "ERR", "own:set");
}

#[test]
fn a_set_where_copies_are_hashes_installs_a_hash_or_invalidates() {
    let (mock, _server, mut client) = start("shape = 'hash'");
    mock.answer_with(|path| (200, if path == "/empty" { "{}" } else { r#"{"n": 1}"# }.into()));
    client.check(r#"SET a:1 '{"n": 2.50, "name": "Ada", "none": null}'"#, "+OK");
    client.check("HGETALL a:1", r#"["n", "2.50", "name", "Ada"]"#);
    assert_eq!(mock.paths().len(), 0);
    client.check("MSET a:1 changed a:2 {}", "+OK");
    client.check("HGET a:1 n", r#""1""#);
    client.check("HGET a:2 n", r#""1""#);
    client.check("EXISTS a:empty", "0");
}

#[test]
fn pins_return_unasked_after_whatever_voids_them() {
    let (mock, _server, mut client) =
        start("fresh_for = '1h' | null_for = '1h' | pin = ['1', 'no']");
    let mut expected = [1, 1];
    for (voiding, loads) in [
        ("PING", [0, 0]),
        ("FLUSHALL", [1, 1]),
        ("SW.INVALIDATE a:", [1, 1]),
        ("DEL a:1", [1, 0]),
        ("DEL a:no", [0, 1]),
    ] {
        client.ok(voiding);
        expected = [expected[0] + loads[0], expected[1] + loads[1]];
        wait_until(&format!("the pins are back after {voiding}"), || {
            client.run("DBSIZE").int() == 1 && counter(&mut client, "null_entries") == 1
        });
        assert_eq!(["/1", "/no"].map(|path| mock.count(path)), expected, "{voiding}");
    }
}

#[test]
fn a_reader_does_not_wait_behind_the_background_work_that_it_joins() {
    let (mock, server, mut client) = start_with_source("max_qps = 2", "");
    let ids: String = (0..500).map(|id| format!(" {id}")).collect();
    let mut operator = server.client();
    operator.send(&format!("SW.WARM a:{ids}"));
    wait_until("the warm-up is under way", || mock.paths().len() >= 2);
    client.check("GET a:499", r#""row""#);
    assert_eq!((mock.count("/499"), mock.count("/498")), (1, 0));
}

#[test]
fn without_a_store_a_full_namespace_refuses_growth_unless_it_may_drop_keys() {
    let file = "[[namespaces]]\nprefix = 'own:'\nmax_memory = '100kb'";
    let arguments = ["--namespaces", "n.toml", "--save", ""];
    let server = Builder::seawall().file("n.toml", file).args(&arguments).start();
    let (client, value) = (&mut server.client(), "x".repeat(1000));
    let refused = |client: &mut Client| {
        let sets = (0..500).map(|id| ["SET".into(), format!("own:{id}"), value.clone()]);
        client.pipeline(sets).iter().filter(|reply| reply.is_error("OOM")).count()
    };
    client.ok("RPUSH own:queue a b");
    // Copies make way for owned keys.
    for id in 0..90 {
        let token = client.run(&format!("SW.GET own:copy{id}")).items()[2].text().to_owned();
        client.check(&format!("SW.FILL own:copy{id} {token} VALUE {value}"), "1");
    }
    let taken = 500 - refused(client);
    assert!((80..=103).contains(&taken), "{taken}");
    let script = r#"EVAL "redis.call('SET', 'plain', 1) redis.call('SET', KEYS[1], 1)" 1 own:a"#;
    for growth in ["MSET plain 1 own:a 1", "LPUSH own:list a", script] {
        assert_error(&client.run(growth), "OOM", "max_memory");
    }
    let replies = client.pipeline([&["MULTI"][..], &["SET", "own:a", "1"], &["EXEC"]]);
    assert!(replies[1].is_error("OOM") && replies[2].is_error("EXECABORT"));
    client.check("SET plain 2 NX", "+OK");
    client.check("LMOVE own:queue work LEFT LEFT", r#""a""#);
    client.check("DEL own:0 own:1", "2");
    client.check("SET own:a 1", "+OK");

    client.ok("CONFIG SET maxmemory-policy allkeys-lru");
    wait_until("keys are dropped instead", || refused(client) == 0);
}

#[test]
fn ttl_jitter_spreads_clients_ttls_and_never_lengthens_one() {
    let file = "[[namespaces]]\nprefix = 'own:'\nttl_jitter = '50%'";
    let server = Builder::seawall().file("n.toml", file).args(&["--namespaces", "n.toml"]).start();
    let client = &mut server.client();
    let mut ttl_after = |command: String, key: &str| {
        client.ok(&command);
        client.run(&format!("TTL {key}")).int()
    };
    for command in ["SET own:a v EX 100000", "EXPIRE own:a 100000"] {
        let ttls: Vec<_> = (0..100).map(|_| ttl_after(command.into(), "own:a")).collect();
        assert!(ttls.iter().all(|ttl| (49_000..=100_000).contains(ttl)), "{ttls:?}");
        assert!(ttls.iter().any(|ttl| *ttl < 70_000) && ttls.iter().any(|ttl| *ttl > 80_000));
        assert!(ttls[99] - ttl_after("SET own:a w KEEPTTL".into(), "own:a") < 100);
    }
    assert!(ttl_after("SET plain v EX 100000".into(), "plain") > 99_900);
}
