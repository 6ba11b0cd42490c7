//! Penetration, breakdown and avalanche, with the queries counted at the database.

use std::{
    thread,
    time::{Duration, Instant},
};

use super::*;
use crate::support::{database::Engine, setting};

on_each_engine!(
    a_flood_of_absent_ids_hardly_reaches_a_database_with_a_feed,
    a_stopped_database_never_reads_as_absent_and_service_resumes,
);

const ABSENT: u64 = 1 << 40;

/// The most queries that `max_qps` allows since `start`, with one second's worth as a burst.
fn allowed(max_qps: u64, start: Instant) -> u64 {
    (max_qps as f64 * (start.elapsed().as_secs_f64() + 1.0)) as u64
}

fn a_flood_of_absent_ids_hardly_reaches_a_database_with_a_feed(engine: Engine) {
    let Some(database) = Database::with_feed(engine) else { return };
    create_users(&database, 20_000);
    let server = shield(&database.url(), &[("user:", NAMES)]);
    let mut client = server.client();
    await_feed(&mut client, "user:");
    let flood = setting("SEAWALL_FLOOD", 50_000);
    // A stalled machine can make the feed miss a heartbeat, and then the filter rightly stands aside.
    let mut first = ABSENT;
    wait_until("a flood costs at most one query in 2,000", || {
        let before = database.lookups();
        assert!(get_all(&mut client, "user:", first..first + flood).iter().all(Value::is_nil));
        first += flood;
        database.lookups() - before <= flood / 2000
    });
    assert!(!get_all(&mut client, "user:", 1..=20_000).iter().any(Value::is_nil));
}

#[test]
fn without_a_feed_a_flood_stays_in_bounds_and_honest_clients_see_no_error() {
    let Some(database) = Database::stock(Engine::Postgres) else { return };
    create_users(&database, 2000);
    let start = Instant::now();
    let bounds = "max_qps = 100 | max_concurrency = 2 | timeout = '10s'";
    let server = builder(&database.url(), bounds, &[("user:", NAMES)]).start();
    let scans = "SELECT count(*) FROM pg_stat_statements WHERE query LIKE '%t(c0)'";
    wait_until("the ids are scanned", || database.session().number(scans) > 0);
    thread::scope(|scope| {
        for attacker in 1..=8 {
            let mut client = server.client();
            scope.spawn(move || {
                let first = ABSENT * attacker;
                let replies = get_all(&mut client, "user:", first..first + 5000);
                assert!(
                    replies.iter().all(|reply| reply.is_nil() || reply.is_error("UNAVAILABLE"))
                );
            });
        }
        let mut honest = server.client();
        for id in 1..=100 {
            assert_eq!(get(&mut honest, &format!("user:{id}")), format!("user {id}").as_str());
        }
    });
    assert!(database.lookups() <= allowed(100, start));
    let connections =
        "SELECT count(*) FROM pg_stat_activity WHERE usename = 'app' AND query LIKE '%ANY($1::pg%'";
    assert!(database.session().number(connections) <= 2);
}

#[test]
fn a_thousand_readers_of_one_key_cost_one_query_and_none_waits_at_its_expiry() {
    let Some(database) = Database::stock(Engine::Postgres) else { return };
    create_users(&database, 1);
    crate::support::raise_open_file_limit();
    let brief = "table = 'users' | value = 'name' | fresh_for = '200ms' | stale_for = '1h'";
    let namespaces = [("user:", NAMES), ("brief:", brief)];
    let server = builder(&database.url(), "timeout = '10m'", &namespaces).start();
    let mut readers: Vec<_> = (0..1000).map(|_| server.client()).collect();
    let mut all_read = |key: &str, between: &mut dyn FnMut()| {
        readers.iter_mut().for_each(|reader| reader.send(&format!("GET {key}")));
        between();
        readers.iter_mut().for_each(|reader| assert_eq!(reader.read(), "user 1"));
    };

    let (mut client, mut locker) = (server.client(), database.session());
    // The check at the start asks for no row, and is counted all the same.
    wait_until("both namespaces are checked", || database.lookups() == 2);
    locker.run("BEGIN; LOCK users");
    all_read("user:1", &mut || {
        wait_until("all wait for one load", || counter(&mut client, "coalesced_waits") >= 999);
        locker.run("COMMIT");
    });
    assert_eq!(database.lookups(), 3);

    client.check("GET brief:1", r#""user 1""#);
    locker.run("BEGIN; LOCK users; UPDATE users SET name = 'new'");
    thread::sleep(Duration::from_millis(250));
    all_read("brief:1", &mut || ());
    locker.run("COMMIT");
    await_value(&mut client, "brief:1", r#""new""#);
}

#[test]
fn keys_that_age_out_together_keep_the_source_within_its_bounds() {
    let Some(database) = Database::stock(Engine::Postgres) else { return };
    let keys = setting("SEAWALL_KEYS", 20_000);
    create_users(&database, keys);
    let brief =
        "table = 'users' | value = 'name' | fresh_for = '1s' | stale_for = '1h' | jitter = 0";
    let bounds = "max_qps = 50 | max_concurrency = 2 | timeout = '30s'";
    let server = builder(&database.url(), bounds, &[("user:", brief)]).start();
    let mut client = server.client();
    let mut all_are = |start: &str| {
        let replies = get_all(&mut client, "user:", 1..=keys);
        assert!(!replies.iter().any(|reply| reply.is_nil() || reply.is_error("")));
        replies.iter().all(|reply| reply.text().starts_with(start))
    };
    assert!(all_are("user"));
    database.run("UPDATE users SET name = 'new'");
    thread::sleep(Duration::from_secs(1));
    let (start, before) = (Instant::now(), database.lookups());
    wait_until("all are reloaded", || all_are("new"));
    assert!(database.lookups() - before <= allowed(50, start));
}

fn a_stopped_database_never_reads_as_absent_and_service_resumes(engine: Engine) {
    let Some(mut database) = Database::with_feed(engine) else { return };
    create_users(&database, 100);
    database.stop();
    let server =
        builder(&database.url(), "breaker_cooldown = '200ms'", &[("user:", NAMES)]).start();
    let mut client = server.client();
    assert_error(&get(&mut client, "user:1"), "UNAVAILABLE user:", "");
    database.start();
    await_feed(&mut client, "user:");
    await_value(&mut client, "user:1", r#""user 1""#);

    database.stop();
    wait_until("the filter stands aside", || !filter_answers(&mut client, "user:"));
    client.check("GET user:1", r#""user 1""#);
    for id in 2..200 {
        assert_error(&get(&mut client, &format!("user:{id}")), "UNAVAILABLE user:", "");
    }
    assert_eq!(counter(&mut client, "breakers_open"), 1);
    database.start();
    database.run("INSERT INTO users VALUES (101, 'late')");
    await_value(&mut client, "user:101", r#""late""#);
    await_feed(&mut client, "user:");
}
