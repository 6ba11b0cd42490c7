//! Changes that no log shows, and the checks that find them.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use super::*;
use crate::support::{database::Engine, http_mock::HttpMock};

#[test]
fn the_audit_finds_an_unlogged_change_and_resets_the_namespace() {
    let Some(database) = Database::with_feed(Engine::MariaDb) else { return };
    create_users(&database, 3);
    let unaudited = format!("{NAMES} | audit = false");
    let server = shield(&database.url(), &[("user:", NAMES), ("quiet:", &unaudited)]);
    let (mut client, mut unlogged) = (server.client(), database.session());
    unlogged.run("SET sql_log_bin = 0");
    await_feed(&mut client, "quiet:");
    client.ok("GET quiet:1");
    for (change, key, expected) in [
        ("UPDATE users SET name = 'new' WHERE id = 1", "user:1", r#""new""#),
        ("INSERT INTO users VALUES (4, 'four')", "user:4", r#""four""#),
    ] {
        await_feed(&mut client, "user:");
        client.ok(&format!("GET {key}"));
        let before = counter(&mut client, "audit_mismatches");
        unlogged.run(change);
        await_value(&mut client, key, expected);
        assert!(counter(&mut client, "audit_mismatches") > before);
        assert!(await_log(&server, "differs from the source").contains(key));
    }

    let verified = client.run("SW.VERIFY quiet:1");
    let fields =
        ["agrees", "answered_by", "cached", "source"].map(|name| verified.field(name).to_string());
    assert_eq!(fields, ["0", r#""copy""#, r#""user 1""#, r#""new""#]);
    assert!(verified.field("loaded_at").int() > 1_600_000_000_000);
    client.check("GET quiet:1", r#""new""#);
    assert_eq!(client.run("SW.VERIFY quiet:1").field("agrees"), 1);
}

#[test]
fn neither_races_nor_values_that_clients_set_trip_it() {
    let Some(database) = Database::with_feed(Engine::Postgres) else { return };
    create_users(&database, 2);
    let hashes = "table = 'users' | shape = 'hash'";
    let server = shield(&database.url(), &[("user:", NAMES), ("hash:", hashes)]);
    let (mut client, done) = (server.client(), AtomicBool::new(false));
    await_feed(&mut client, "user:");
    await_feed(&mut client, "hash:");
    client.ok("SET user:2 mine");
    assert_eq!(client.run("SW.VERIFY user:2").field("agrees"), 0);
    client.ok("HGETALL hash:2");
    assert_eq!(client.run("SW.VERIFY hash:2").field("agrees"), 1);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut session = database.session();
            while !done.load(SeqCst) {
                session.run("UPDATE users SET name = random()::text WHERE id = 1");
                session.run("INSERT INTO users VALUES (3, 'brief')");
                session.run("DELETE FROM users WHERE id = 3");
            }
        });
        for key in ["user:1", "user:3"].repeat(100) {
            get(&mut client, key);
            client.call(&["SW.VERIFY", key]);
        }
        done.store(true, SeqCst);
    });
    assert!(counter(&mut client, "audit_checks") >= 200);
    assert_eq!(counter(&mut client, "audit_mismatches"), 0);
    client.check("GET user:2", r#""mine""#);
}

#[test]
fn without_a_feed_verify_only_compares() {
    let mock = HttpMock::new(|_| (200, "old".into()));
    let server = shield(&mock.url(), &[("a:", "path = '/{id}'")]);
    let mut client = server.client();
    assert_eq!(client.run("SW.VERIFY a:1").field("answered_by"), "source");
    client.ok("GET a:1");
    mock.answer_with(|_| (200, "new".into()));
    assert_eq!(client.run("SW.VERIFY a:1").field("agrees"), 0);
    client.check("GET a:1", r#""old""#);
    assert_error(&client.run("SW.VERIFY other"), "ERR", "not loaded from a source");
}
