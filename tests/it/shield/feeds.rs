//! Changes made behind the cache's back.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use super::*;
use crate::support::{
    database::{Engine, Session},
    seeded_rng, setting,
};

on_each_engine!(
    copies_null_entries_and_the_filter_follow_the_table,
    a_namespace_that_insists_on_a_feed_loads_only_with_one,
    the_advice_in_the_log_brings_a_feed,
    cache_and_table_agree_after_random_changes_and_broken_feeds,
);

fn copies_null_entries_and_the_filter_follow_the_table(engine: Engine) {
    let Some(database) = Database::with_feed(engine) else { return };
    create_users(&database, 3);
    database.run("CREATE TABLE pairs (a varchar(9), b int, v int, PRIMARY KEY (a, b))");
    let pairs = "table = 'pairs' | fresh_for = '1h' | null_for = '1h'";
    let mut server = shield(&database.url(), &[("user:", NAMES), ("pair:", pairs)]);
    let mut client = server.client();
    await_feed(&mut client, "user:");
    await_feed(&mut client, "pair:a:");
    assert_eq!(replication_connections(&database).len(), 1);

    let mut session = database.session();
    for (change, key, expected) in [
        ("UPDATE users SET name = 'new' WHERE id = 1", "user:1", r#""new""#),
        ("INSERT INTO users VALUES (4, 'four')", "user:4", r#""four""#),
        ("UPDATE users SET id = 5 WHERE id = 4", "user:5", r#""four""#),
        ("UPDATE users SET id = 6 WHERE id = 5", "user:5", "nil"),
        ("DELETE FROM users WHERE id = 2", "user:2", "nil"),
        ("UPDATE users SET name = NULL WHERE id = 3", "user:3", "nil"),
        ("UPDATE users SET name = 'back' WHERE id = 3", "user:3", r#""back""#),
        (
            "INSERT INTO pairs VALUES ('é:', -1, 0)",
            "pair:é::-1",
            r#""{\"a\":\"\xc3\xa9:\",\"b\":-1,\"v\":0}""#,
        ),
        ("ALTER TABLE pairs DROP COLUMN v", "pair:é::-1", r#""{\"a\":\"\xc3\xa9:\",\"b\":-1}""#),
        ("TRUNCATE users", "user:1", "nil"),
        ("INSERT INTO users VALUES (1, 'again')", "user:1", r#""again""#),
    ] {
        assert_ne!(get(&mut client, key).to_string(), expected);
        session.run(change);
        await_value(&mut client, key, expected);
    }
    session.run("BEGIN; DELETE FROM users; ROLLBACK; INSERT INTO users VALUES (9, 'last')");
    await_value(&mut client, "user:9", r#""last""#);
    client.check("GET user:1", r#""again""#);

    // A copy from before a restart cannot be vouched for by the new feed.
    server.stop();
    session.run("UPDATE users SET name = 'meanwhile'; INSERT INTO users VALUES (2, 'two')");
    wait_until("nothing of the feed is left on the server", || {
        replication_connections(&database).is_empty()
            && (!engine.is_postgres()
                || session.run("SELECT 1 FROM pg_replication_slots").is_empty())
    });
    server.restart();
    server.client().check("GET user:2", r#""two""#);
    await_value(&mut server.client(), "user:1", r#""meanwhile""#);
}

fn the_advice_in_the_log_brings_a_feed(engine: Engine) {
    let Some(mut database) = Database::stock(engine) else { return };
    database.run("CREATE TABLE users (id bigint, name text); INSERT INTO users VALUES (1, 'one')");
    let server = shield(&database.url(), &[("user:", &format!("{NAMES} | key = 'id'"))]);
    let mut client = server.client();
    let advice = await_log(&server, "needs: ");
    database.run("INSERT INTO users VALUES (2, 'two')");
    client.check("GET user:2", r#""two""#);
    assert!(!filter_answers(&mut client, "user:"));

    let setting = match engine {
        Engine::Postgres | Engine::Postgres18 => "wal_level = logical",
        Engine::MariaDb => "log_bin",
        Engine::MySql => "binlog_row_metadata = FULL",
    };
    assert!(advice.contains(setting), "{advice}");
    let statements =
        regex::Regex::new("(ALTER|CREATE|GRANT|SET GLOBAL|SET PERSIST) [^;]*;").unwrap();
    for statement in statements.find_iter(&advice) {
        database.run(statement.as_str());
        // No step may make the user's own writes fail.
        database.run("UPDATE users SET name = name");
    }
    match engine {
        Engine::Postgres | Engine::Postgres18 => database.restart_with(&[]),
        _ => database.restart_with_feed_settings(),
    }
    await_feed(&mut client, "user:");

    // These ids are not unique, so one row's end is not its id's.
    database.run("INSERT INTO users VALUES (1, 'other'); DELETE FROM users WHERE name = 'one'");
    await_value(&mut client, "user:1", r#""other""#);
}

fn cache_and_table_agree_after_random_changes_and_broken_feeds(engine: Engine) {
    const IDS: u64 = 300;
    let Some(database) = Database::with_feed(engine) else { return };
    create_users(&database, IDS / 2);
    // Rows that nothing touches: no read may ever find one absent.
    database.fill("users", "-n, 'fixed'", 100);
    let server = shield(&database.url(), &[("user:", NAMES)]);
    let (mut client, mut rng) = (server.client(), seeded_rng());

    for round in 0..setting("SEAWALL_ROUNDS", 4) {
        await_feed(&mut client, "user:");
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            for _ in 0..2 {
                let (mut client, mut rng, done) = (server.client(), rng.fork(), &done);
                scope.spawn(move || {
                    while !done.load(SeqCst) {
                        get_all(&mut client, "user:", (0..20).map(|_| rng.u64(1..=IDS)));
                        let fixed = format!("user:-{}", rng.u64(1..=100));
                        client.call(&["DEL", &fixed]);
                        assert_eq!(get(&mut client, &fixed), "fixed");
                    }
                });
            }
            // Each writer has its own ids, so that they never deadlock.
            let writers = [0, 1].map(|parity| {
                let (mut session, rng) = (database.session(), rng.fork());
                scope.spawn(move || change_at_random(&mut session, rng, parity, IDS))
            });
            // Odd rounds test the live feed alone, since a broken one makes every copy stale.
            if round % 2 == 0 {
                thread::sleep(std::time::Duration::from_millis(rng.u64(0..150)));
                break_feed(&database);
            }
            let outcomes = writers.map(|writer| writer.join());
            done.store(true, SeqCst);
            assert!(outcomes.iter().all(Result::is_ok));
        });

        let mut table = vec!["nil".to_owned(); IDS as usize];
        for row in database.run("SELECT id, name FROM users WHERE id > 0").chunks(2) {
            table[row[0].parse::<usize>().unwrap() - 1] = Value::bulk(&row[1]).to_string();
        }
        await_feed(&mut client, "user:");
        wait_until("cache and table agree", || {
            get_all(&mut client, "user:", 1..=IDS)
                .iter()
                .map(Value::to_string)
                .eq(table.iter().cloned())
        });
    }
}

fn change_at_random(session: &mut Session, mut rng: fastrand::Rng, parity: u64, ids: u64) {
    session.run("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED");
    for _ in 0..300 {
        let [id, other] = [(); 2].map(|()| rng.u64(1..=ids / 2) * 2 - parity);
        let name = rng.u32(..);
        let change = match rng.u8(0..4) {
            0 => format!(
                "DELETE FROM users WHERE id = {id}; INSERT INTO users VALUES ({id}, '{name}')"
            ),
            1 => format!("UPDATE users SET name = '{name}' WHERE id = {id}"),
            2 => format!("DELETE FROM users WHERE id = {id}"),
            _ => format!(
                "DELETE FROM users WHERE id = {other}; UPDATE users SET id = {other} WHERE id = {id}"
            ),
        };
        session.run(&format!(
            "BEGIN; {change}; {}",
            if rng.u8(0..10) == 0 { "ROLLBACK" } else { "COMMIT" }
        ));
    }
}

fn a_namespace_that_insists_on_a_feed_loads_only_with_one(engine: Engine) {
    let Some(database) = Database::with_feed(engine) else { return };
    create_users(&database, 3);
    database.run("CREATE VIEW unfollowed AS SELECT * FROM users");
    let insisting = format!("{NAMES} | filter_sync = 'feed'");
    let on_view = insisting.replace("'users'", "'unfollowed' | key = 'id'");
    let namespaces = [("user:", &*insisting), ("view:", &on_view)];
    let server = shield(&database.url(), &namespaces);
    let client = &mut server.client();
    await_feed(client, "user:");
    client.check("GET user:1", r#""user 1""#);
    await_log(&server, "nothing is loaded");
    assert_error(&get(client, "view:1"), "UNAVAILABLE view:", "insists on a change feed");

    let check = builder(&database.url(), "timeout = '30s'", &namespaces).args(&["--check-config"]);
    let said = check.refused();
    assert!(said.contains(r#""user:": ok, with a change feed"#), "{said}");
    assert!(said.contains(r#""view:": failed"#), "{said}");
}
