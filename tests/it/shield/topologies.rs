//! Sources as production runs them: behind poolers, with replicas, and with several hosts.

use std::{
    io,
    net::{TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering::SeqCst},
    },
    thread,
};

use super::*;
use crate::support::{
    database::{Engine, Pooler},
    free_port,
};

on_each_engine!(a_load_from_a_replica_is_never_older_than_its_cause);

fn with_feed_url(url: &str, primary: &Database, namespaces: &[(&str, &str)]) -> Server {
    builder(url, &format!("timeout = '30s' | feed_url = '{}'", primary.url()), namespaces).start()
}

fn a_load_from_a_replica_is_never_older_than_its_cause(engine: Engine) {
    let Some(primary) = Database::with_feed(engine) else { return };
    create_users(&primary, 5000);
    let replica = primary.replica();
    let server = with_feed_url(&replica.url(), &primary, &[("user:", NAMES)]);
    let mut client = server.client();
    await_feed(&mut client, "user:");
    let (before, mut ids) = (replica.lookups(), 2..);
    wait_until("the replica is read", || {
        assert!(!get(&mut client, &format!("user:{}", ids.next().unwrap())).is_nil());
        replica.lookups() > before + 5
    });

    // A host that is gone, a standby and the primary, which the feed must find.
    let hosts = [free_port(), replica.port, primary.port].map(|port| format!("127.0.0.1:{port}"));
    let url = primary.url().replace(&hosts[2], &hosts.join(","));
    if !engine.is_postgres() {
        replica.run("SET GLOBAL read_only = ON");
    }
    let others = ["", "?target_session_attrs=read-write", "?target_session_attrs=standby"]
        .map(|parameters| shield(&format!("{url}{parameters}"), &[("user:", NAMES)]));
    let mut clients: Vec<_> = others.iter().map(Server::client).chain([client]).collect();
    for client in &mut clients {
        await_feed(client, "user:");
        client.check("MGET user:1 user:0", r#"["user 1", nil]"#);
    }
    replica.hold_replay(true);
    primary.run("UPDATE users SET name = 'new' WHERE id = 1; INSERT INTO users VALUES (0, 'zero')");
    for client in &mut clients {
        client.check("SW.SYNC TIMEOUT 30000", "+OK");
        client.check("MGET user:1 user:0", r#"["new", "zero"]"#);
    }
    // Under another login the primary might show other rows, so it is not read.
    if engine.is_postgres() {
        let fields = format!("feed_url = '{}?options=-csearch_path%3Dpublic'", primary.url());
        let server = builder(&replica.url(), &fields, &[("user:", NAMES)]).start();
        wait_until("the load is refused", || {
            let reply = get(&mut server.client(), "user:1");
            assert!(reply.is_error("UNAVAILABLE"), "{reply}");
            reply.to_string().contains("replica is behind")
        });
    }
    assert_eq!(replica.run("SELECT name FROM users WHERE id <= 1"), ["user 1"]);
}

#[test]
fn a_pooler_in_transaction_mode_serves_loads_and_keeps_nothing_of_ours() {
    let Some(database) = Database::with_feed(Engine::Postgres) else { return };
    database.run(
        "ALTER DATABASE shop SET TimeZone = 'Asia/Tokyo'; CREATE TYPE mood AS ENUM ('sad');
         CREATE TABLE events (at timestamptz, id int, mood mood, PRIMARY KEY (at, id));
         GRANT UPDATE ON events TO app",
    );
    let namespaces = [
        ("event:", "table = 'events' | value = 'mood' | null_for = '1h'"),
        (
            "mood:",
            "query = 'SELECT count(*), max(mood) FROM events WHERE mood = $1' | value = 'count'",
        ),
    ];
    // The first refuses start-up options, and the second drops them.
    for (settings, id) in ["", "ignore_startup_parameters = options"].into_iter().zip(1..) {
        let settings = format!("default_pool_size = 1\n{settings}");
        let Some(pooler) = Pooler::in_front_of(&database, &settings) else { return };
        let server = with_feed_url(&pooler.url(), &database, &namespaces);
        let (mut client, start) = (server.client(), "event:2024-01-01 00:00:00+00:");
        await_feed(&mut client, start);
        database.run(&format!("INSERT INTO events VALUES ('2024-01-01 00:00:00+00', {id}, 'sad')"));
        await_value(&mut client, &format!("{start}{id}"), r#""sad""#);
        client.check("MGET mood:glad mood:sad", &format!(r#"[nil, "{id}"]"#));

        let unfed = shield(&pooler.url(), &namespaces);
        await_log(&unfed, "set `feed_url`");
        assert_eq!(get(&mut unfed.client(), &format!("{start}{id}")), "sad");
        let state = "UPDATE events SET id = id; SHOW TimeZone; SHOW statement_timeout;
                     SELECT count(*) FROM pg_prepared_statements";
        assert_eq!(pooler.session().run(state), ["Asia/Tokyo", "0", "0"]);
    }
}

#[test]
fn a_password_can_come_from_a_file_that_is_rotated_or_from_where_libpq_looks() {
    let Some(database) = Database::with_feed(Engine::Postgres) else { return };
    create_users(&database, 2);
    let url = database.url().replace(":${SHOP_PASSWORD}", "");
    let start = |fields| builder(&url, fields, &[("user:", NAMES)]);
    let line = format!("127.0.0.1:{}:shop:app:{}\n", database.port, PASSWORD.replace(':', "\\:"));
    for builder in [
        start("timeout = '30s'").env("PGPASSWORD", PASSWORD),
        start("timeout = '30s'").env("PGPASSFILE", "pgpass").file("pgpass", line),
    ] {
        await_feed(&mut builder.start().client(), "user:");
    }

    let server = start("timeout = '30s' | password_file = 'secret'")
        .file("secret", format!("{PASSWORD}\r\n"))
        .start();
    await_feed(&mut server.client(), "user:");
    std::fs::write(server.dir().join("secret"), "rotated").unwrap();
    database.run(
        "ALTER ROLE app PASSWORD 'rotated';
         SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'app'",
    );
    await_value(&mut server.client(), "user:2", r#""user 2""#);
}

#[test]
fn after_a_failover_no_session_of_the_new_server_is_killed() {
    let Some(old) = Database::stock(Engine::MariaDb) else { return };
    let Some(new) = Database::stock(Engine::MariaDb) else { return };
    // One address, whose new connections go to whichever server is the primary.
    let (port, primary) = (free_port(), Arc::new(AtomicU16::new(old.port)));
    let (listener, target) = (TcpListener::bind(("127.0.0.1", port)).unwrap(), primary.clone());
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(("127.0.0.1", target.load(SeqCst))) else { return };
            for (mut from, mut to) in
                [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)]
            {
                thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });
    let url = old.url().replace(&old.port.to_string(), &port.to_string());
    let server =
        builder(&url, "timeout = '3s'", &[("slow:", "query = 'SELECT sleep(800), ?'")]).start();
    let mut client = server.client();
    let status =
        |name: &str| new.session().number(&format!("SHOW GLOBAL STATUS LIKE 'Com_{name}'"));
    new.run("SET GLOBAL log_output = 'TABLE', general_log = ON");
    thread::scope(|scope| {
        scope.spawn(|| get(&mut client, "slow:1"));
        let sleepers = "SELECT 1 FROM information_schema.processlist WHERE state = 'User sleep'";
        wait_until("the query runs", || !old.run(sleepers).is_empty());
        primary.store(new.port, SeqCst);
    });
    let ended = "SELECT 1 FROM mysql.general_log WHERE command_type = 'Quit' AND thread_id IN
        (SELECT thread_id FROM mysql.general_log WHERE argument RLIKE '^(KILL|SELECT IS_USED_LOCK)')";
    wait_until("the attempt to cancel it has ended", || !new.run(ended).is_empty());
    assert_eq!(status("kill"), 0);
}
