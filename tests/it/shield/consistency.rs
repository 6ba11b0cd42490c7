//! What a read promises after a commit. `SEAWALL_COMMITS=10000` runs these at full size.

use std::{
    sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst},
    thread,
};

use porcupine_rs::{Model, Operation, check_operations};

use super::*;
use crate::support::{database::Engine, seeded_rng, setting};

mod everywhere {
    use super::*;

    on_all_engines!(a_read_after_a_commit_is_never_wrong);
}

on_each_engine!(
    strong_reads_are_linearizable_through_broken_feeds_and_restarts,
    a_copy_from_before_a_gap_is_reloaded_before_it_is_served,
    with_the_source_gone_only_what_needs_no_proof_is_answered,
);

fn strong() -> String {
    format!("{NAMES} | consistency = 'strong'")
}

/// Sets its flag when dropped, so that a failed assertion ends a test's other threads.
struct Done<'a>(&'a AtomicBool);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn a_read_after_a_commit_is_never_wrong(engine: Engine) {
    let Some(database) = Database::with_feed(engine) else { return };
    create_users(&database, 1);
    database.run("CREATE TABLE bulk (n bigint PRIMARY KEY, filler varchar(200))");
    let server = shield(&database.url(), &[("user:", NAMES), ("strong:", &strong())]);
    let (mut client, mut session) = (server.client(), database.session());
    await_feed(&mut client, "user:");
    await_feed(&mut client, "strong:");
    let commits = setting("SEAWALL_COMMITS", 120);
    let mut commit_and_read = |id: u64| {
        let (key, name) = (format!("user:{id}"), format!("name {id}"));
        // The filter denies half of these ids, and a null entry the others.
        if id.is_multiple_of(2) {
            client.call(&["DEL", &key]);
            assert!(get(&mut client, &key).is_nil());
        }
        session.run(&format!("INSERT INTO users VALUES ({id}, 'new')"));
        assert_eq!(get(&mut client, &key), "new");
        session.run(&format!("UPDATE users SET name = '{name}' WHERE id = 1"));
        if id.is_multiple_of(3) {
            assert_eq!(get(&mut client, "strong:1"), name.as_str());
        }
        let replies = client.pipeline([&["SW.SYNC", "TIMEOUT", "60000"][..], &["GET", "user:1"]]);
        assert_eq!(replies[0].to_string(), "+OK");
        assert_eq!(replies[1], name.as_str());
    };
    (2..commits / 4 + 2).for_each(&mut commit_and_read);

    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let _done = Done(&done);
        scope.spawn(|| {
            for round in (0..commits / 40).take_while(|_| !done.load(SeqCst)) {
                database.fill("bulk", &format!("n + {round} * 100000, repeat('x', 100)"), 10_000);
            }
        });
        (commits..commits + commits / 4).for_each(&mut commit_and_read);
    });

    // A change of definition is a commit like any other.
    session.run("ALTER TABLE users DROP COLUMN name");
    session.run("ALTER TABLE users ADD COLUMN name varchar(9) DEFAULT 'default'");
    client.ok("SW.SYNC TIMEOUT 60000");
    client.check("GET user:1", r#""default""#);
    assert_eq!(counter(&mut client, "audit_mismatches"), 0);
}

#[derive(Clone)]
struct Register;

#[derive(Clone, Debug)]
enum Call {
    Write(Option<String>),
    Read(Option<String>),
}

impl Model for Register {
    type State = Option<String>;
    type Op = (u64, Call);
    type Metadata = ();

    fn partition_operations(history: &[Operation<Self>]) -> Vec<Vec<Operation<Self>>> {
        (0..ROWS).map(|id| history.iter().filter(|it| it.op.0 == id).cloned().collect()).collect()
    }

    fn init() -> Self::State {
        None
    }

    fn step(state: &Self::State, (_, call): &Self::Op) -> (bool, Self::State) {
        match call {
            Call::Write(value) => (true, value.clone()),
            Call::Read(seen) => (seen == state, state.clone()),
        }
    }
}

const ROWS: u64 = 3;

fn strong_reads_are_linearizable_through_broken_feeds_and_restarts(engine: Engine) {
    let Some(database) = Database::with_feed(engine) else { return };
    database.run("CREATE TABLE users (id bigint PRIMARY KEY, name varchar(40))");
    let mut server = shield(&database.url(), &[("user:", &strong())]);
    let (clock, mut rng, mut history) = (AtomicI64::new(0), seeded_rng(), Vec::new());
    let timed = |id: u64, call: &mut dyn FnMut() -> Call| {
        let (call_time, op, return_time) =
            (clock.fetch_add(1, SeqCst), (id, call()), clock.fetch_add(1, SeqCst));
        Operation::<Register> { client_id: None, call_time, return_time, op, metadata: None }
    };
    let (mut session, mut exists) = (database.session(), [false; ROWS as usize]);
    let mut write = |rng: &mut fastrand::Rng| {
        let (id, name) = (rng.u64(..ROWS), rng.u32(..).to_string());
        let value = (rng.u8(..4) > 0).then_some(name.clone());
        let statement = match (std::mem::replace(&mut exists[id as usize], value.is_some()), &value)
        {
            (_, None) => format!("DELETE FROM users WHERE id = {id}"),
            (false, _) => format!("INSERT INTO users VALUES ({id}, '{name}')"),
            (true, _) => format!("UPDATE users SET name = '{name}' WHERE id = {id}"),
        };
        timed(id, &mut || {
            session.run(&statement);
            Call::Write(value.clone())
        })
    };
    let writes = setting("SEAWALL_COMMITS", 120) / 2;
    for round in 0..3 {
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            let readers = [(); 3].map(|()| {
                let (mut client, mut rng, done, timed) =
                    (server.client(), rng.fork(), &done, &timed);
                scope.spawn(move || {
                    let mut read = |id: u64| {
                        let reply = get(&mut client, &format!("user:{id}"));
                        assert!(!reply.is_error(""), "{reply}");
                        Call::Read((!reply.is_nil()).then(|| reply.text().to_owned()))
                    };
                    let ids = std::iter::from_fn(|| (!done.load(SeqCst)).then(|| rng.u64(..ROWS)));
                    ids.map(|id| timed(id, &mut || read(id))).collect::<Vec<_>>()
                })
            });
            {
                let _done = Done(&done);
                history.extend((0..writes / 4).map(|_| write(&mut rng)));
                await_feed(&mut server.client(), "user:");
                history.extend((0..writes / 2).map(|_| write(&mut rng)));
                break_feed(&database);
                history.extend((0..writes / 4).map(|_| write(&mut rng)));
            }
            history.extend(readers.into_iter().flat_map(|reader| reader.join().unwrap()));
        });
        if round == 0 {
            server.kill()
        } else {
            server.stop()
        }
        history.extend((0..10).map(|_| write(&mut rng)));
        server.restart();
    }
    assert!(history.iter().any(|it| matches!(it.op.1, Call::Read(Some(_)))));
    assert!(check_operations(&history));
}

fn a_copy_from_before_a_gap_is_reloaded_before_it_is_served(engine: Engine) {
    let Some(mut database) = Database::with_feed(engine) else { return };
    create_users(&database, 2000);
    let brief = format!("{NAMES} | stale_for = '0s'");
    let lenient = format!("{NAMES} | stale_for = '1h'");
    let namespaces = [("user:", &*brief), ("lenient:", &lenient)];
    let mut server =
        builder(&database.url(), "timeout = '30s' | max_concurrency = 2", &namespaces).start();
    let await_both = |client: &mut Client| ["user:", "lenient:"].map(|it| await_feed(client, it));
    await_both(&mut server.client());
    get_all(&mut server.client(), "user:", 1..=2000);
    server.client().ok("MGET lenient:1 lenient:3 lenient:4");

    server.stop();
    database.run("DELETE FROM users WHERE id <= 2");
    server.restart();
    let mut client = server.client();
    client.check("GET user:1", "nil");
    await_both(&mut client);
    client.check("MGET user:2 lenient:1", "[nil, nil]");
    let before = database.lookups();
    assert!(!get_all(&mut client, "user:", 10..=2000).iter().any(Value::is_nil));
    assert!(database.lookups() - before < 200, "the reloads go in batches");

    // If the reload fails, only the stale windows let such a copy out.
    database.stop();
    client.check("GET lenient:3", r#""user 3""#);
    assert_error(&get(&mut client, "user:3"), "UNAVAILABLE", "");
    database.start();

    await_both(&mut client);
    await_value(&mut client, "user:5", r#""user 5""#);
    break_feed(&database);
    database.run("DELETE FROM users WHERE id = 5");
    client.ok("SW.SYNC TIMEOUT 60000");
    client.check("GET user:5", "nil");

    // After a sync, not even the stale windows let such a copy out.
    database.stop();
    assert_error(&get(&mut client, "lenient:4"), "UNAVAILABLE", "");
}

fn with_the_source_gone_only_what_needs_no_proof_is_answered(engine: Engine) {
    let Some(mut database) = Database::with_feed(engine) else { return };
    create_users(&database, 1);
    let mut server =
        builder(&database.url(), "", &[("user:", NAMES), ("strong:", &strong())]).start();
    let mut client = server.client();
    await_feed(&mut client, "user:");
    await_feed(&mut client, "strong:");
    client.ok("DEL user:2");
    await_value(&mut client, "user:2", "nil");
    await_value(&mut client, "user:1", r#""user 1""#);
    client.ok("SET strong:1 untrue");
    await_value(&mut client, "strong:1", r#""user 1""#);

    database.stop();
    for _ in 0..2 {
        for key in ["user:2", "user:3", "strong:1"] {
            assert_error(&get(&mut client, key), "UNAVAILABLE", "");
        }
        assert_error(&client.run("SW.SYNC TIMEOUT 50"), "UNAVAILABLE", "change feed");
        client.check("GET user:1", r#""user 1""#);
        server.restart();
        client = server.client();
    }
}

#[test]
fn a_namespace_without_a_feed_is_outside_sync_and_strong_by_asking() {
    let Some(database) = Database::stock(Engine::Postgres) else { return };
    create_users(&database, 1);
    let server = shield(&database.url(), &[("user:", NAMES), ("strong:", &strong())]);
    let mut client = server.client();
    client.ok("SW.SYNC TIMEOUT 60000");
    client.check("MGET user:1 strong:1 strong:2", r#"["user 1", "user 1", nil]"#);
    database.run("UPDATE users SET name = 'new'; INSERT INTO users VALUES (2, 'two')");
    client.check("MGET user:1 strong:1 strong:2", r#"["user 1", "new", "two"]"#);
    client.check(r#"EVAL "return redis.call('get', KEYS[1])" 1 strong:1"#, r#""new""#);
    assert_error(&client.run("SW.SYNC TIMEOUT soon"), "ERR", "milliseconds");
}

#[test]
fn a_row_that_changes_faster_than_it_loads_is_still_answered() {
    let Some(database) = Database::with_feed(Engine::Postgres) else { return };
    create_users(&database, 1);
    // Each load takes long enough for some change to overtake it.
    database.run("ALTER TABLE users ADD pad text; UPDATE users SET pad = repeat('x', 2000000)");
    let server = shield(&database.url(), &[("user:", "table = 'users'")]);
    let (mut client, done) = (server.client(), AtomicBool::new(false));
    await_feed(&mut client, "user:");
    thread::scope(|scope| {
        let _done = Done(&done);
        scope.spawn(|| {
            let mut session = database.session();
            while !done.load(SeqCst) {
                session.run("UPDATE users SET name = random()::text");
            }
        });
        (0..10).for_each(|_| assert!(get(&mut client, "user:1").bytes().len() > 2_000_000));
    });
    assert!(counter(&mut client, "source_loads") <= 25);
}

#[test]
fn a_flood_of_absent_ids_costs_a_bounded_number_of_statements() {
    let Some(database) = Database::with_feed(Engine::Postgres) else { return };
    create_users(&database, 100);
    let server = shield(&database.url(), &[("user:", NAMES)]);
    await_feed(&mut server.client(), "user:");
    let statements = || {
        let all = "SELECT sum(calls) FROM pg_stat_statements WHERE userid = 'app'::regrole";
        database.session().number(all)
    };
    let (start, before) = (std::time::Instant::now(), statements());
    thread::scope(|scope| {
        for first in (1..=8).map(|reader| reader << 32) {
            let mut client = server.client();
            scope.spawn(move || {
                (first..first + 500_u64).all(|id| get(&mut client, &format!("user:{id}")).is_nil())
            });
        }
    });
    let spent = statements() - before;
    assert!(spent as f64 <= 2000.0 * start.elapsed().as_secs_f64() + 100.0, "{spent}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_library_reads_its_own_writes() {
    let started = tokio::task::spawn_blocking(|| {
        Database::with_feed(Engine::Postgres).inspect(|database| create_users(database, 1))
    });
    let Some(database) = started.await.unwrap() else { return };
    let run = |sql: &str| {
        tokio::task::block_in_place(|| {
            thread::scope(|it| it.spawn(|| database.run(sql)).join().unwrap())
        })
    };
    let folder = tempfile::tempdir().unwrap();
    let (file, url) = (
        folder.path().join("namespaces.toml"),
        format!("postgres://postgres@127.0.0.1:{}/shop", database.port),
    );
    std::fs::write(
        &file,
        namespaces_file(&url, "timeout = '30s'", &[("user:", NAMES), ("strong:", &strong())]),
    )
    .unwrap();
    let cache = seawall::Cache::builder().namespaces_file(file).open().await.unwrap();
    for name in ["first", "second", "third"] {
        run(&format!("UPDATE users SET name = '{name}'"));
        assert_eq!(cache.get("strong:1").await.unwrap().unwrap(), name);
        cache.sync_sources(std::time::Duration::from_secs(60)).await.unwrap();
        assert_eq!(cache.get("user:1").await.unwrap().unwrap(), name);
    }
    cache.close().await.unwrap();
}
