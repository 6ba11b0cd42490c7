//! An error of one id fails that id, and one of a table its namespace.

use std::thread;

use super::*;
use crate::support::{database::Engine, http_mock::HttpMock};

on_each_engine!(a_locked_table_holds_up_only_its_own_readers);

fn breaker(client: &mut Client, prefix: &str) -> String {
    let all = client.run("SW.NAMESPACES");
    let named = all.items().iter().find(|it| it.field("prefix") == prefix);
    named.unwrap().field("breaker").text().to_owned()
}

fn a_locked_table_holds_up_only_its_own_readers(engine: Engine) {
    let Some(database) = Database::stock(engine) else { return };
    create_users(&database, 1000);
    database.run("CREATE TABLE locked (id bigint PRIMARY KEY)");
    let namespaces = [("user:", NAMES), ("locked:", "table = 'locked'")];
    let server = builder(&database.url(), "max_concurrency = 8", &namespaces).start();
    let (mut client, mut locker) = (server.client(), database.session());
    await_value(&mut client, "locked:0", "nil");
    locker.run(if engine.is_postgres() {
        "BEGIN; LOCK locked"
    } else {
        "LOCK TABLES locked WRITE"
    });
    thread::scope(|scope| {
        let mut ids = 1..;
        let mut read_a_user = || {
            let id = ids.next().unwrap() % 1000 + 1;
            let key = format!("user:{id}");
            client.call(&["DEL", &key]);
            assert_eq!(get(&mut client, &key), format!("user {id}").as_str());
        };
        for id in 1..=20 {
            let mut reader = server.client();
            scope.spawn(move || {
                assert_error(&get(&mut reader, &format!("locked:{id}")), "UNAVAILABLE", "")
            });
            read_a_user();
        }
        wait_until("the locked table is spared", || {
            read_a_user();
            breaker(&mut server.client(), "locked:") != "closed"
        });
        read_a_user();
    });
    assert_eq!(breaker(&mut client, "user:"), "closed");
}

#[test]
fn ids_that_a_server_refuses_fail_alone() {
    let mock = HttpMock::new(|path| (path[1..4].parse().unwrap(), "row".into()));
    let server = shield(&mock.url(), &[("a:", "path = '/{id}'")]);
    let mut client = server.client();
    for (id, status) in [400, 403].repeat(15).into_iter().enumerate() {
        assert_error(
            &get(&mut client, &format!("a:{status}-{id}")),
            "UNAVAILABLE",
            &status.to_string(),
        );
    }
    client.check("GET a:200", r#""row""#);
}

#[test]
fn a_row_that_cannot_be_read_fails_alone_in_its_batch() {
    let Some(database) = Database::stock(Engine::Postgres) else { return };
    create_users(&database, 100);
    database.run("CREATE VIEW shares AS SELECT id, 100 / (id - 50) AS share FROM users");
    let server = shield(&database.url(), &[("share:", "table = 'shares' | key = 'id'")]);
    let mut client = server.client();
    for _ in 0..6 {
        client.ok("SW.INVALIDATE share:");
        let replies = get_all(&mut client, "share:", 1..=100);
        let failed: Vec<_> =
            (1..).zip(&replies).filter(|(_, it)| it.is_error("") || it.is_nil()).collect();
        assert!(matches!(failed[..], [(50, reply)] if reply.is_error("UNAVAILABLE")), "{failed:?}");
    }
}

#[test]
fn a_refresh_that_keeps_failing_backs_off() {
    let mock = HttpMock::new(|_| (200, "row".into()));
    let server =
        shield(&mock.url(), &[("a:", "path = '/{id}' | fresh_for = '1ms' | stale_for = '1h'")]);
    let mut client = server.client();
    client.ok("GET a:1");
    mock.answer_with(|_| (403, String::new()));
    let start = std::time::Instant::now();
    wait_until("two refreshes have failed", || {
        (0..100).for_each(|_| client.check("GET a:1", r#""row""#));
        counter(&mut client, "source_errors") >= 2
    });
    assert!(mock.count("/1") as u128 <= 3 + start.elapsed().as_millis() / 100);
}

#[test]
fn a_fallback_stands_in_for_each_key_of_a_command() {
    let mock = HttpMock::new(|_| (403, String::new()));
    let server = shield(&mock.url(), &[("a:", "path = '/{id}' | fallback = 'same'")]);
    server.client().check("LCS a:1 a:2", r#""same""#);
}
