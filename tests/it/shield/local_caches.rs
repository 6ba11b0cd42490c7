//! Scripts, transactions and clients' own caches in front of a source.

use super::*;
use crate::support::{database::Engine, http_mock::HttpMock};

const INVALIDATED: &str = r#"push["invalidate", ["a:1"]]"#;

fn start(status: u16, fields: &str) -> (HttpMock, Server) {
    let mock = HttpMock::new(move |_| (status, "row".into()));
    let server = shield(&mock.url(), &[("a:", &format!("path = '/{{id}}' | {fields}"))]);
    (mock, server)
}

/// Reads a key as a caching client does, once it is loaded: a load invalidates its own reader too.
fn tracked_get(client: &mut Client, key: &str) -> Value {
    get(client, key);
    client.ok("CLIENT TRACKING ON");
    get(client, key)
}

#[test]
fn a_cached_nil_is_invalidated_when_its_time_is_up() {
    let (mock, server) = start(404, "null_for = '300ms'");
    let mut client = server.client3();
    assert!(tracked_get(&mut client, "a:1").is_nil());
    mock.answer_with(|_| (200, "row".into()));
    assert_eq!(client.read().to_string(), INVALIDATED);
    await_value(&mut server.client(), "a:1", r#""row""#);
}

#[test]
fn a_change_feed_invalidates_a_cached_row_and_a_cached_nil() {
    let Some(database) = Database::with_feed(Engine::Postgres) else { return };
    create_users(&database, 1);
    let server = shield(&database.url(), &[("a:", NAMES)]);
    await_feed(&mut server.client(), "a:");
    let mut client = server.client3();
    assert_eq!(tracked_get(&mut client, "a:1"), "user 1");
    database.run("DELETE FROM users");
    assert_eq!(client.read().to_string(), INVALIDATED);
    let mut client = server.client3();
    assert!(tracked_get(&mut client, "a:1").is_nil());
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
