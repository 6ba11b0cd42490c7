//! The ways in which a PostgreSQL feed can look live while it misses changes.

use super::*;
use crate::support::database::Engine;

on_engines!([on_postgres: Postgres, on_postgres18: Postgres18], [
    what_changes_rows_without_a_write_to_them_is_noticed,
]);

fn with_empty_publication() -> Option<Database> {
    let database = Database::with_feed(Engine::Postgres)?;
    database.run("DROP PUBLICATION seawall; CREATE PUBLICATION seawall");
    Some(database)
}

#[test]
fn a_table_that_loses_its_coverage_is_noticed() {
    let Some(database) = with_empty_publication() else { return };
    create_users(&database, 1);
    let publish = "ALTER PUBLICATION seawall ADD TABLE users";
    database.run(publish);
    let server = shield(&database.url(), &[("user:", NAMES)]);
    let mut client = server.client();
    let recreate = "DROP TABLE users; CREATE TABLE users (id bigint PRIMARY KEY, name text)";
    let gaps = [
        ("ALTER PUBLICATION seawall DROP TABLE users", publish, publish),
        (recreate, publish, publish),
        (
            "ALTER PUBLICATION seawall SET TABLE users WHERE (id < 0)",
            "row filter",
            "ALTER PUBLICATION seawall SET TABLE users",
        ),
        (
            "ALTER PUBLICATION seawall SET (publish = 'update')",
            "insert, update, delete, truncate",
            "ALTER PUBLICATION seawall SET (publish = 'insert, update, delete, truncate')",
        ),
        (
            "ALTER TABLE users ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON users USING (true)",
            "row security",
            "ALTER ROLE app BYPASSRLS",
        ),
        (
            "ALTER TABLE users RENAME TO people; CREATE VIEW users AS TABLE people",
            "no primary key",
            "DROP VIEW users; ALTER TABLE people RENAME TO users",
        ),
    ];
    for ((gap, advice, cure), id) in gaps.into_iter().zip(100..) {
        await_feed(&mut client, "user:");
        let logged = server.log().len();
        database.run(&format!("{gap}; INSERT INTO users VALUES ({id}, 'unseen')"));
        wait_until(advice, || server.log()[logged..].contains(advice));
        assert!(!get(&mut client, &format!("user:{id}")).is_nil(), "{gap}");
        database.run(cure);
    }
    await_feed(&mut client, "user:");
}

#[test]
fn partitions_come_go_and_are_truncated() {
    let Some(database) = with_empty_publication() else { return };
    database.run(
        "CREATE TABLE users (id bigint PRIMARY KEY, name text) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF users FOR VALUES FROM (0) TO (10);
         CREATE TABLE high (name text, id bigint PRIMARY KEY); INSERT INTO high VALUES ('high', 10);
         ALTER PUBLICATION seawall ADD TABLE users",
    );
    let server = shield(&database.url(), &[("user:", NAMES)]);
    let mut client = server.client();
    for (change, key, expected) in [
        ("INSERT INTO users VALUES (1, 'low'), (2, 'low')", "user:1", r#""low""#),
        (
            "ALTER TABLE users ATTACH PARTITION high FOR VALUES FROM (10) TO (20)",
            "user:10",
            r#""high""#,
        ),
        ("UPDATE users SET id = 11 WHERE id = 1", "user:11", r#""low""#),
        ("TRUNCATE low", "user:2", "nil"),
        ("ALTER TABLE users DETACH PARTITION high", "user:10", "nil"),
    ] {
        await_feed(&mut client, "user:");
        assert_ne!(get(&mut client, key).to_string(), expected);
        database.run(change);
        await_value(&mut client, key, expected);
    }
    database.run("ALTER PUBLICATION seawall SET (publish_via_partition_root = true)");
    await_log(&server, "publish_via_partition_root = false");
}

#[test]
fn a_key_outside_the_replica_identity_or_a_view_is_not_followed() {
    let Some(database) = Database::with_feed(Engine::Postgres) else { return };
    database.run(
        "CREATE TABLE users (id int PRIMARY KEY, badge int UNIQUE, name text);
         INSERT INTO users VALUES (1, 10, 'one'); CREATE VIEW seen AS TABLE users",
    );
    let by_badge = format!("{NAMES} | key = 'badge'");
    let server =
        shield(&database.url(), &[("badge:", &by_badge), ("seen:", "table = 'seen' | key = 'id'")]);
    let mut client = server.client();
    await_log(&server, "seen is a view");
    await_log(&server, "ALTER TABLE users REPLICA IDENTITY FULL;");
    database.run("ALTER TABLE users REPLICA IDENTITY FULL");
    await_feed(&mut client, "badge:");
    client.check("GET badge:10", r#""one""#);
    database.run("UPDATE users SET badge = NULL");
    await_value(&mut client, "badge:10", "nil");
    database.run("UPDATE users SET badge = 11");
    await_value(&mut client, "badge:11", r#""one""#);
    assert!(!filter_answers(&mut client, "seen:"));
}

#[test]
fn a_transaction_older_than_the_coverage_is_waited_for() {
    let Some(database) = with_empty_publication() else { return };
    create_users(&database, 1);
    database
        .run("CREATE TABLE other (id int PRIMARY KEY); ALTER PUBLICATION seawall ADD TABLE other");
    let server = shield(&database.url(), &[("user:", NAMES), ("other:", "table = 'other'")]);
    let mut client = server.client();
    await_feed(&mut client, "other:");

    let mut early = database.session();
    early.run("BEGIN; INSERT INTO users SELECT n, 'early' FROM generate_series(2, 500) n");
    database.run("ALTER PUBLICATION seawall ADD TABLE users");
    await_log(&server, "write transactions");
    // The open transaction does not starve the other table of heartbeats.
    std::thread::sleep(std::time::Duration::from_millis(1500));
    await_feed(&mut client, "other:");
    early.run("COMMIT");
    await_feed(&mut client, "user:");
    client.check("GET user:2", r#""early""#);
}

/// A commit that waits for a synchronous standby is in the feed, and not yet visible.
#[test]
fn a_change_is_not_acted_on_before_it_is_visible() {
    let Some(mut database) = Database::with_feed(Engine::Postgres) else { return };
    database.restart_with(&["synchronous_standby_names=absent", "synchronous_commit=local"]);
    create_users(&database, 1);
    let server = shield(&database.url(), &[("user:", NAMES)]);
    let mut client = server.client();
    await_feed(&mut client, "user:");
    std::thread::scope(|scope| {
        scope.spawn(|| database.run("SET synchronous_commit = on; UPDATE users SET name = 'new'"));
        let waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
        let writer = wait_for("the commit waits", || database.run(waiting).pop());
        for _ in 0..20 {
            get(&mut client, "user:1");
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        database.run(&format!("SELECT pg_cancel_backend({writer})"));
    });
    await_value(&mut client, "user:1", r#""new""#);
}

fn what_changes_rows_without_a_write_to_them_is_noticed(engine: Engine) {
    let Some(database) = Database::with_feed(engine) else { return };
    database.run(
        "CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE pair AS (a int, moods mood[]);
         CREATE DOMAIN wrapped AS pair;
         CREATE TABLE things (id int PRIMARY KEY, p wrapped); INSERT INTO things VALUES (1, ROW(1, '{sad}'));
         CREATE TABLE odd (n numeric, day date, v int, PRIMARY KEY (n, day));
         CREATE SCHEMA app AUTHORIZATION app; CREATE SCHEMA other AUTHORIZATION app;
         CREATE TABLE other.things (id int PRIMARY KEY, p text); INSERT INTO other.things VALUES (1, 'other')",
    );
    let lasting = "fresh_for = '1h' | null_for = '1h' | audit = false";
    let [things, odd] =
        ["table = 'things'", "table = 'odd' | value = 'v'"].map(|it| format!("{it} | {lasting}"));
    let server = shield(&database.url(), &[("thing:", &things), ("odd:", &odd)]);
    let mut client = server.client();
    for (change, key, expected) in [
        ("INSERT INTO odd VALUES ('Infinity', '12345-01-01', 7)", "odd:Infinity:12345-01-01", "7"),
        (
            "INSERT INTO odd VALUES ('-Infinity', '0044-03-15 BC', 8)",
            "odd:-Infinity:0044-03-15 BC",
            "8",
        ),
        ("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'", "thing:1", "blue"),
        ("ALTER TYPE pair RENAME ATTRIBUTE a TO first", "thing:1", "first"),
        (
            "CREATE FUNCTION shown(mood) RETURNS json AS $$SELECT '\"cast\"'::json$$ LANGUAGE sql;
             CREATE CAST (mood AS json) WITH FUNCTION shown",
            "thing:1",
            "cast",
        ),
        (
            "CREATE TABLE app.things AS SELECT 1 id, 'shadow' p; ALTER TABLE app.things ADD PRIMARY KEY (id)",
            "thing:1",
            "shadow",
        ),
        ("ALTER ROLE app SET search_path = other, public", "thing:1", "other"),
    ] {
        await_feed(&mut client, "thing:");
        assert!(!get(&mut client, key).to_string().contains(expected));
        database.run(change);
        wait_until(change, || get(&mut client, key).to_string().contains(expected));
    }
}
