//! Rows, ids and mistakes in SQL sources.

use super::*;
use crate::support::{Certificates, database::Engine};

on_each_engine!(
    a_key_names_a_row_only_by_its_exact_id,
    rows_keep_their_types_in_every_shape,
    mistakes_are_named_and_the_password_is_not,
    tls_is_verified_for_lookups_and_feeds,
    a_warm_query_preloads_the_ids_that_it_returns,
    slow_work_is_cancelled_and_holds_up_no_lookup,
);

fn placeholder(engine: Engine) -> &'static str {
    if engine.is_postgres() { "$1" } else { "?" }
}

fn a_key_names_a_row_only_by_its_exact_id(engine: Engine) {
    let Some(database) = Database::stock(engine) else { return };
    create_users(&database, 5000);
    let (odd_table, charset) = match engine {
        Engine::Postgres | Engine::Postgres18 => (r#""Odd; ""name""#, ""),
        _ => ("`Odd; \"name`", "CHARACTER SET latin1"),
    };
    database.run(&format!(
        "CREATE TABLE {odd_table} (code varchar(20) {charset} PRIMARY KEY, v int);
         INSERT INTO {odd_table} VALUES ('é', 1), ('a\",''}}', 2), ('NULL', 3), ('abc', 4);
         CREATE TABLE stock (day date, shelf char(8), item int, v int, PRIMARY KEY (item, shelf, day));
         INSERT INTO stock VALUES ('2024-02-29', 'a:b', 5, 1), ('2024-02-29', 'c', -5, 2);
         CREATE TABLE tenants (tenant varchar(9), name varchar(9), v int, PRIMARY KEY (tenant, name));
         INSERT INTO tenants VALUES ('t1', 'eu:key', 1), ('t1:eu', 'key', 2), ('t2', 'eu:key', 3)"
    ));
    let query = format!(
        "query = 'SELECT name FROM users WHERE id = {};' | value = 'name'",
        placeholder(engine)
    );
    let server = shield(
        &database.url(),
        &[
            ("user:", NAMES),
            ("query:", &query),
            ("odd:", "table = 'Odd; \"name' | value = 'v'"),
            ("tenant:", "table = 'tenants' | value = 'v'"),
            ("stock:", "table = 'stock' | value = 'v'"),
            ("shelf:", "table = 'stock' | key = ['shelf', 'item'] | value = 'v'"),
        ],
    );
    let mut client = server.client();
    for prefix in ["user:", "query:"] {
        let ids =
            ["7", "007", "7.0", "7up", " 7", "+7", "", "7 OR 1=1", "99999999999999999999", "😀"];
        let replies = client.pipeline(ids.map(|id| ["GET".to_owned(), format!("{prefix}{id}")]));
        assert_eq!(replies[0], "user 7");
        assert!(replies[1..].iter().all(Value::is_nil), "{prefix} {replies:?}");
    }
    client.check(
        r#"MGET odd:é "odd:a\",'}" odd:NULL odd:abc odd:ABC "odd:abc " odd:😀 "odd:\xff" "odd:\x00" "odd:\\""#,
        r#"["1", "2", "3", "4", nil, nil, nil, nil, nil, nil]"#,
    );
    client.check(
        "MGET stock:5:a:b:2024-02-29 stock:-5:c:2024-02-29 stock:5:a:b:2023-02-29 stock:5:c:2024-02-29 \
         stock:5:c:infinity stock:5 shelf:a:b:5",
        r#"["1", "2", nil, nil, nil, nil, "1"]"#,
    );

    // Neither tenant gets the other's row, even if its own is not there.
    for ambiguous in ["tenant:t1:eu:key", "tenant:t2:eu:key"] {
        assert_error(&get(&mut client, ambiguous), "UNAVAILABLE", "double quotes");
    }
    let quoted = [r#"tenant:t1:"eu:key""#, r#"tenant:"t1:eu":key"#, r#"tenant:"t2:eu":key"#];
    assert_eq!(client.call(&[&["MGET"], &quoted[..]].concat()).to_string(), r#"["1", "2", nil]"#);

    let before = database.lookups();
    let names = get_all(&mut client, "user:", 1001..=2000);
    assert!(names.iter().zip(1001..).all(|(name, id)| *name == format!("user {id}").as_str()));
    assert!(database.lookups() - before <= 100, "misses were not batched");
    let before = counter(&mut client, "source_loads");
    client.check("MGET user:abc user:08 user:", "[nil, nil, nil]");
    assert_eq!(counter(&mut client, "source_loads"), before);
}

fn rows_keep_their_types_in_every_shape(engine: Engine) {
    let Some(database) = Database::stock(engine) else { return };
    let (moment, bytes, list, list_value) = match engine {
        Engine::Postgres | Engine::Postgres18 => ("timestamptz", "bytea", "int[]", "'{1,2}'"),
        _ => ("timestamp(1) NULL", "blob", "json", "'[1, 2]'"),
    };
    let uuid_type = if engine == Engine::MySql { "char(36)" } else { "uuid" };
    let (utc, raw) = match engine {
        Engine::Postgres | Engine::Postgres18 => ("SET TIME ZONE UTC", r"'\x00ff'"),
        _ => ("SET time_zone = '+00:00'", "X'00ff'"),
    };
    let uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    database.run(&format!(
        "{utc}; CREATE TABLE things (id {uuid_type} PRIMARY KEY, price decimal(30, 2), made {moment},
            doc json, raw {bytes}, list {list}, note text, nothing int);
         INSERT INTO things VALUES ('{uuid}', 1234567890123456789012.50, '2024-02-29 12:00:00.5',
            '{{\"a\": [true]}}', {raw}, {list_value}, 'say \"é\"', NULL)"
    ));
    let server = shield(
        &database.url(),
        &[
            ("all:", "table = 'things'"),
            ("some:", "table = 'things' | columns = ['price', 'nothing']"),
            ("raw:", "table = 'things' | value = 'raw'"),
            ("nothing:", "table = 'things' | value = 'nothing'"),
            ("hash:", "table = 'things' | shape = 'hash' | columns = ['price', 'raw', 'nothing']"),
        ],
    );
    let mut client = server.client();
    let row: serde_json::Value =
        serde_json::from_slice(get(&mut client, &format!("all:{uuid}")).bytes()).unwrap();
    let expected = serde_json::json!({
        "id": uuid, "price": row["price"], "made": "2024-02-29T12:00:00.5+00:00", "doc": {"a": [true]},
        "raw": r"\x00ff", "list": [1, 2], "note": "say \"é\"", "nothing": null,
    });
    assert_eq!(row, expected);
    let some = get(&mut client, &format!("some:{uuid}"));
    assert_eq!(some, r#"{"price":1234567890123456789012.50,"nothing":null}"#);
    client.check(
        &format!("MGET raw:{uuid} nothing:{uuid} raw:{}", uuid.to_uppercase()),
        r#"["\x00\xff", nil, nil]"#,
    );
    client.check(&format!("HMGET hash:{uuid} raw nothing"), r#"["\x00\xff", nil]"#);
    client.check(
        &format!("HGETALL hash:{uuid}"),
        r#"["price", "1234567890123456789012.50", "raw", "\x00\xff"]"#,
    );
    client.check(&format!("TYPE hash:{uuid}"), "+hash");
    client.check("HGETALL hash:none", "[]");
}

fn mistakes_are_named_and_the_password_is_not(engine: Engine) {
    let Some(database) = Database::stock(engine) else { return };
    create_users(&database, 1);
    database.run("CREATE TABLE heap (id int)");
    let mistakes = [
        ("table:", "table = 'usres'", "usres"),
        ("column:", "table = 'users' | columns = ['nmae']", "nmae"),
        ("key:", "table = 'heap'", "no primary key"),
        ("link:", "table = 'users' | depends_on = ['heap.di']", "no column \"di\""),
    ];
    let namespaces = mistakes.map(|(prefix, fields, _)| (prefix, fields));
    let server = shield(&database.url(), &[&namespaces[..], &[("user:", NAMES)]].concat());
    let mut client = server.client();
    for (prefix, _, cause) in mistakes {
        await_log(&server, cause);
        assert_error(
            &get(&mut client, &format!("{prefix}1")),
            &format!("UNAVAILABLE {prefix}"),
            cause,
        );
    }
    // One namespace's mistake does not cut off the others.
    get_all(&mut client, "table:", 1..200);
    client.check("GET user:1", r#""user 1""#);
    database.run("CREATE TABLE usres (id int PRIMARY KEY); INSERT INTO usres VALUES (1)");
    await_value(&mut client, "table:1", r#""{\"id\":1}""#);

    let url = database.url().replace("${SHOP_PASSWORD}", "hunter2-wrong");
    let refused = shield(&url, &[("user:", NAMES)]);
    let reply = get(&mut refused.client(), "user:1");
    assert_error(&reply, "UNAVAILABLE", "password");
    for server in [&server, &refused] {
        let shown = ["INFO everything", "SW.NAMESPACES", "SW.EXPLAIN user:1", "CONFIG GET *"];
        let shown = shown.map(|command| server.client().ok(command).to_string()).concat();
        assert!(!format!("{shown}{reply}{}", server.log()).contains("hunter2"));
    }
}

fn tls_is_verified_for_lookups_and_feeds(engine: Engine) {
    let Some(mut database) = Database::with_feed(engine) else { return };
    create_users(&database, 1);
    let (ours, other) = (Certificates::create(), Certificates::create());
    let trusting = |certificates: &Certificates| {
        format!("timeout = '30s' | tls_ca_file = '{}'", certificates.authority.display())
    };
    let start = |url: &str, fields: &str| builder(url, fields, &[("user:", NAMES)]).start();
    let first_answer = |url: &str, fields: &str| get(&mut start(url, fields).client(), "user:1");
    let url = database.url();
    if engine != Engine::MySql {
        assert_eq!(first_answer(&url, "timeout = '30s' | tls = 'prefer'"), "user 1");
        assert_error(&first_answer(&url, &trusting(&ours)), "UNAVAILABLE", "");
    } else {
        // It has made itself a certificate, which names no host.
        let required = "timeout = '30s' | tls = 'require'";
        assert_error(&first_answer(&url, required), "UNAVAILABLE", "ca.pem in its data folder");
        let folder = database.run("SELECT @@datadir").concat();
        let url = format!("{url}?ssl-mode=VERIFY_CA&ssl-ca={folder}ca.pem");
        assert_eq!(first_answer(&url, "timeout = '30s'"), "user 1");
    }

    database.require_tls(&ours);
    let server = start(&url, &trusting(&ours));
    server.client().check("GET user:1", r#""user 1""#);
    await_feed(&mut server.client(), "user:");
    for (url, fields) in [
        (url.clone(), trusting(&other)),
        (url.clone(), "timeout = '30s' | tls = 'prefer'".into()),
        (url.replace("127.0.0.1", "localhost"), trusting(&ours)),
    ] {
        assert_error(&first_answer(&url, &fields), "UNAVAILABLE", "certificate");
    }

    let nameless = url.replace("127.0.0.1", "localhost");
    let by_chain = |of| format!("{} | tls = 'verify-ca'", trusting(of));
    assert_error(&first_answer(&nameless, &trusting(&ours)), "UNAVAILABLE", "verify-ca");
    assert_error(&first_answer(&nameless, &by_chain(&other)), "UNAVAILABLE", "certificate");
    for fields in [by_chain(&ours), "timeout = '30s' | tls = 'unverified'".into()] {
        await_feed(&mut start(&nameless, &fields).client(), "user:");
    }

    database.require_client_certificates(&ours);
    let showing = |it: &Certificates| {
        let (cert, key) = (it.server_cert.display(), it.server_key.display());
        format!("{} | tls_cert_file = '{cert}' | tls_key_file = '{key}'", trusting(&ours))
    };
    await_feed(&mut start(&url, &showing(&ours)).client(), "user:");
    assert_eq!(first_answer(&url, &showing(&ours)), "user 1");
    for fields in [trusting(&ours), showing(&other)] {
        assert_error(&first_answer(&url, &fields), "UNAVAILABLE", "");
    }
}

fn a_warm_query_preloads_the_ids_that_it_returns(engine: Engine) {
    let Some(database) = Database::stock(engine) else { return };
    create_users(&database, 9);
    let warmed = format!("{NAMES} | warm = 'SELECT id FROM users WHERE id % 4 = 1'");
    let server = shield(&database.url(), &[("user:", &warmed)]);
    let client = &mut server.client();
    wait_until("it is warm", || client.run("DBSIZE").int() == 3);
    client.ok("FLUSHALL");
    client.ok("SW.WARM user:");
    assert_eq!(client.run("KEYS *").sorted().to_string(), r#"["user:1", "user:5", "user:9"]"#);
}

fn slow_work_is_cancelled_and_holds_up_no_lookup(engine: Engine) {
    let Some(database) = Database::stock(engine) else { return };
    create_users(&database, 1);
    let (sleep, running) = match engine {
        Engine::Postgres | Engine::Postgres18 => {
            ("pg_sleep", "pg_stat_activity WHERE usename = 'app' AND state = 'active' AND query")
        }
        _ => ("sleep", "information_schema.processlist WHERE user = 'app' AND info"),
    };
    let by_id = format!("FROM users WHERE id = {}", placeholder(engine));
    let slow_scan =
        format!("query = 'SELECT name {by_id}' | value = 'name' | keys = 'SELECT {sleep}(900)'");
    let slow_lookup = format!("query = 'SELECT {sleep}(800) AS nap {by_id}'");
    let namespaces = [("scan:", slow_scan.as_str()), ("slow:", &slow_lookup)];
    let server =
        builder(&database.url(), "max_concurrency = 1 | timeout = '4s'", &namespaces).start();
    let sleeping = |seconds| {
        database.session().number(&format!("SELECT count(*) FROM {running} LIKE '%({seconds})%'"))
    };

    let mut client = server.client();
    wait_until("the scan runs", || sleeping(900) == 1);
    assert_error(&get(&mut client, "slow:1"), "UNAVAILABLE slow:", "");
    wait_until("the slow query has ended", || sleeping(800) == 0);
    await_value(&mut client, "scan:1", r#""user 1""#);
    assert_eq!(sleeping(900), 1);
}

#[test]
fn an_id_that_only_postgres_can_judge_fails_no_other_and_a_failing_query_is_no_absence() {
    let Some(database) = Database::stock(Engine::Postgres) else { return };
    database.run(
        "CREATE TYPE colour AS ENUM ('red'); CREATE TABLE hosts (c colour, ip inet, up bool, PRIMARY KEY (c, up, ip));
         INSERT INTO hosts VALUES ('red', '::1', true)",
    );
    let server = shield(
        &database.url(),
        &[
            ("host:", "table = 'hosts' | value = 'c'"),
            ("ip:", "query = 'SELECT c FROM hosts WHERE ip = $1' | value = 'c'"),
            ("share:", "query = 'SELECT 6 / $1 AS n' | value = 'n'"),
        ],
    );
    let mut client = server.client();
    client.check(
        "MGET host:blue:true:::1 host:red:true:::1 host:red:true:nonsense host:red:true:0::1 ip:::1 ip:x share:2",
        r#"[nil, "red", nil, nil, "red", nil, "3"]"#,
    );
    assert_error(&get(&mut client, "share:0"), "UNAVAILABLE", "division by zero");
}
