//! Scripts, transactions and clients' own caches in front of a source.

use super::*;
use crate::support::{database::Engine, http_mock::HttpMock, wait_for};

const INVALIDATED: &str = r#"push["invalidate", ["a:1"]]"#;

fn start(status: u16, fields: &str) -> (HttpMock, Server) {
    let mock = HttpMock::new(move |_| (status, "row".into()));
    let server = shield(&mock.url(), &[("a:", &format!("path = '/{{id}}' | {fields}"))]);
    (mock, server)
}

/// Reads a key as a caching client does. `None` if the answer is invalidated at once, and so not kept.
fn cached_get(client: &mut Client, key: &str) -> Option<Value> {
    let is_push = |it: &Value| it.to_string().starts_with("push");
    client.ok("CLIENT TRACKING ON");
    client.send(&format!("GET {key}"));
    let answer = std::iter::repeat_with(|| client.read()).find(|it| !is_push(it));
    answer.filter(|_| !is_push(&client.run("PING")))
}

/// A client that has cached the answer to a read which had to ask the source.
///
/// The load's own invalidation usually comes before the answer. When it follows, the next one that
/// a test sees would prove nothing, so this starts again.
fn cached_cold(server: &Server, key: &str) -> (Client, Value) {
    let mut other = server.client();
    wait_for("a cold read is cached", || {
        other.ok("SW.INVALIDATE a:");
        let (mut client, loads) = (server.client3(), other.info("shield").int("source_loads"));
        let answer = cached_get(&mut client, key)?;
        assert!(other.info("shield").int("source_loads") > loads, "the read was not cold");
        Some((client, answer))
    })
}

#[test]
fn a_cached_nil_is_invalidated_when_its_time_is_up() {
    let (mock, server) = start(404, "null_for = '300ms'");
    let (mut client, answer) = cached_cold(&server, "a:1");
    assert!(answer.is_nil());
    mock.answer_with(|_| (200, "row".into()));
    assert_eq!(client.read().to_string(), INVALIDATED);
    await_value(&mut server.client(), "a:1", r#""row""#);
}

#[test]
fn a_row_cached_by_the_read_that_loaded_it_is_invalidated_by_a_write_or_by_its_age() {
    let (_mock, server) = start(200, "fresh_for = '1h' | null_for = '1h'");
    let (mut client, answer) = cached_cold(&server, "a:1");
    assert_eq!(answer, "row");
    server.client().ok("DEL a:1");
    assert_eq!(client.read().to_string(), INVALIDATED);

    let (_mock, server) = start(200, "fresh_for = '300ms'");
    let (mut client, answer) = cached_cold(&server, "a:1");
    assert_eq!(answer, "row");
    assert_eq!(client.read().to_string(), INVALIDATED);
}

#[test]
fn a_change_feed_invalidates_a_cached_row_and_a_cached_nil() {
    let Some(database) = Database::with_feed(Engine::Postgres) else { return };
    create_users(&database, 1);
    let server = shield(&database.url(), &[("a:", NAMES)]);
    await_feed(&mut server.client(), "a:");
    let (mut cold, answer) = cached_cold(&server, "a:1");
    assert_eq!(answer, "user 1");
    let mut warm = server.client3();
    assert_eq!(cached_get(&mut warm, "a:1"), Some(answer));
    database.run("DELETE FROM users");
    assert_eq!([cold.read(), warm.read()].map(|it| it.to_string()), [INVALIDATED; 2]);
    let mut client = server.client3();
    let answer = wait_for("the nil is cached", || {
        client = server.client3();
        cached_get(&mut client, "a:1")
    });
    assert!(answer.is_nil());
    database.run("INSERT INTO users VALUES (1, 'back')");
    assert_eq!(client.read().to_string(), INVALIDATED);
}

#[test]
fn transactions_and_scripts_wait_only_for_keys_that_they_declare() {
    let (_mock, server) = start(200, "");
    let mut client = server.client();
    client.check(r#"EVAL "return redis.call('get', KEYS[1])" 1 a:1"#, r#""row""#);
    client.ok("MULTI");
    client.ok("MGET a:2 a:3");
    client.ok(r#"EVAL "return redis.call('get', KEYS[1])" 1 a:4"#);
    client.ok("SELECT 1");
    client.ok("GET a:5");
    client.ok("SELECT 0");
    client.ok("GET a:6");
    client.check("EXEC", r#"[["row", "row"], "row", +OK, nil, +OK, "row"]"#);
    assert!(client.run(r#"EVAL "return redis.call('get', 'a:7')" 0"#).is_error("UNAVAILABLE"));
}
