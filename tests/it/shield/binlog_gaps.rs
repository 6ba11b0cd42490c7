//! The ways in which a binary log can look live while it misses changes.

use super::*;
use crate::support::database::Engine;

on_engines!([on_mariadb: MariaDb, on_mysql: MySql], [
    changes_that_are_not_logged_as_plain_rows_still_show,
    a_setting_that_hides_changes_ends_the_feed,
    every_kind_of_key_reads_the_same_in_the_log_as_in_a_query,
    what_production_does_to_a_log_neither_hides_a_change_nor_voids_the_rest,
]);

fn changes_that_are_not_logged_as_plain_rows_still_show(engine: Engine) {
    let Some(database) = Database::with_feed(engine) else { return };
    database.run(
        "CREATE TABLE users (born year, id int unsigned PRIMARY KEY, name text);
         CREATE VIEW people AS SELECT id, name FROM users",
    );
    let server = shield(&database.url(), &[("user:", NAMES)]);
    let mut client = server.client();
    let changes = [
        "INSERT INTO people VALUES (ID, 'new')",
        "SET binlog_format = STATEMENT; INSERT INTO people VALUES (ID, 'new')",
        "FLUSH BINARY LOGS; INSERT INTO people VALUES (ID, 'new')",
        "SET binlog_row_image = MINIMAL; INSERT INTO people VALUES (ID, ''); UPDATE users SET name = 'new'",
        "XA START 'x'; INSERT INTO people VALUES (ID, 'new'); XA END 'x'; XA PREPARE 'x';
         DO sleep(0.1); XA COMMIT 'x'",
        "/*M! RESET MASTER */ /*!80200 RESET BINARY LOGS AND gtids */; INSERT INTO people VALUES (ID, 'new')",
        "/*M! RESET MASTER */ /*!80200 RESET BINARY LOGS AND gtids */; UPDATE users SET name = repeat('x', 999);
         INSERT INTO people VALUES (ID, 'new')",
        "CREATE TABLE next LIKE users; INSERT INTO next VALUES (NULL, ID, 'new');
         RENAME TABLE users TO old, next TO users",
    ];
    for (change, id) in changes.into_iter().zip(4_000_000_000_u32..) {
        await_feed(&mut client, "user:");
        client.check(&format!("GET user:{id}"), "nil");
        database.run(&change.replace("ID", &id.to_string()));
        await_value(&mut client, &format!("user:{id}"), r#""new""#);
    }
}

fn a_setting_that_hides_changes_ends_the_feed(engine: Engine) {
    let Some(mut database) = Database::with_feed(engine) else { return };
    create_users(&database, 1);
    let server = shield(&database.url(), &[("user:", NAMES)]);
    let mut client = server.client();
    let mut gaps = vec![
        (
            "SET GLOBAL binlog_format = MIXED",
            "binlog_format = ROW",
            "SET GLOBAL binlog_format = ROW",
        ),
        (
            "SET GLOBAL binlog_row_metadata = MINIMAL",
            "binlog_row_metadata = FULL",
            "SET GLOBAL binlog_row_metadata = FULL",
        ),
    ];
    if database.engine == Engine::MariaDb {
        let compress = "SET GLOBAL log_bin_compress = ON, log_bin_compress_min_len = 10";
        gaps.push((compress, "log_bin_compress = OFF", "SET GLOBAL log_bin_compress = OFF"));
    }
    for ((gap, advice, cure), id) in gaps.into_iter().zip(100..) {
        await_feed(&mut client, "user:");
        database.run(gap);
        database.run(&format!("INSERT INTO users VALUES ({id}, 'a name that is long enough')"));
        await_log(&server, advice);
        client.check(&format!("EXISTS user:{id}"), "1");
        database.run(cure);
    }
    await_feed(&mut client, "user:");

    // It would drop a TRUNCATE of any table from a session that uses that database.
    database.restart_with(&["binlog-ignore-db=other"]);
    await_log(&server, "binlog_ignore_db");
    assert!(!filter_answers(&mut client, "user:"));
}

fn every_kind_of_key_reads_the_same_in_the_log_as_in_a_query(engine: Engine) {
    let Some(database) = Database::with_feed(engine) else { return };
    let uuid = if database.engine == Engine::MySql { "char(36)" } else { "uuid" };
    let parts = [
        ("mediumint", "-5"),
        ("bigint unsigned", "18446744073709551615"),
        ("char(4) CHARACTER SET latin1", "ab"),
        (uuid, "a0eebc99-9c0b-1ef8-bb6d-6bb9bd380a00"),
        ("datetime(2)", "2020-01-02 03:04:05.50"),
        ("timestamp(1)", "2020-01-02 03:04:05.0"),
        ("date", "2020-02-29"),
        ("enum('x', 'y')", "y"),
        ("decimal(20, 3)", "-0.500"),
        ("decimal(6, 2) ZEROFILL", "12.50"),
        ("date", "2020-00-00"),
        ("timestamp", "0000-00-00 00:00:00"),
        ("binary(2)", "a\0"),
    ];
    let columns: String =
        parts.iter().enumerate().map(|(n, (kind, _))| format!("c{n} {kind} NOT NULL, ")).collect();
    let names: String = (0..parts.len()).map(|n| format!("c{n}, ")).collect();
    database.run(&format!(
        "SET sql_mode = ''; CREATE TABLE users ({columns} id int, name text, PRIMARY KEY ({names} id))"
    ));
    let server = shield(&database.url(), &[("user:", NAMES)]);
    let mut client = server.client();
    let start = format!("user:{}:", parts.map(|(_, text)| text).join(":"));
    await_feed(&mut client, &start);
    let values = parts.map(|(_, text)| format!("'{text}'")).join(", ");
    database.run(&format!(
        "SET time_zone = '+00:00', sql_mode = ''; INSERT INTO users VALUES ({values}, 1, 'found')"
    ));
    await_value(&mut client, &format!("{start}1"), r#""found""#);

    database.run("CREATE TABLE padded (id int(3) ZEROFILL PRIMARY KEY, name text); INSERT INTO padded VALUES (7, 'old')");
    let fields = "value = 'name' | depends_on = ['padded.id']";
    let by_id = queries::lasting(engine, "SELECT name FROM padded WHERE id = ?", fields);
    let server = shield(&database.url(), &[("padded:", &by_id)]);
    let mut client = server.client();
    queries::sync(&mut client, &["padded:"]);
    client.check("GET padded:007", r#""old""#);
    database.run("UPDATE padded SET name = 'new'");
    await_value(&mut client, "padded:007", r#""new""#);
}

fn what_production_does_to_a_log_neither_hides_a_change_nor_voids_the_rest(engine: Engine) {
    let Some(database) = Database::with_feed(engine) else { return };
    database.run(
        "SET GLOBAL TRANSACTION ISOLATION LEVEL READ UNCOMMITTED;
         CREATE TABLE mysql.rds_heartbeat2 (id int PRIMARY KEY, value bigint);
         CREATE TABLE accounts (id int PRIMARY KEY, visits int); INSERT INTO accounts VALUES (1, 0), (2, 0);
         CREATE TABLE users (id int PRIMARY KEY, note varchar(99) /*M! COMPRESSED */, name text,
             photo longblob /*M! COMPRESSED */, scan longblob,
             FOREIGN KEY (id) REFERENCES accounts (id) ON DELETE CASCADE ON UPDATE CASCADE
         ) /*!80000 TABLESPACE innodb_system */;
         INSERT INTO users (id, name) VALUES (1, 'one'), (2, 'two');
         CREATE TABLE größe (id int PRIMARY KEY, name text); INSERT INTO größe VALUES (1, 'one')",
    );
    if engine == Engine::MySql {
        database.run("SET gtid_next = 'AUTOMATIC:ops'; UPDATE accounts SET visits = 1");
    }
    let server = shield(
        &database.url(),
        &[
            ("user:", &format!("{NAMES} | audit = false")),
            ("size:", &NAMES.replace("users", "größe")),
        ],
    );
    let mut client = server.client();
    await_feed(&mut client, "user:");
    await_feed(&mut client, "size:");
    let mut session = database.session();
    session.run("BEGIN; UPDATE users SET name = 'rolled back'");
    client.check("MGET user:1 user:2 size:1", r#"["one", "two", "one"]"#);
    session.run("ROLLBACK");

    // This change is in no log, so the copy shows whether anything has voided it.
    database.run("SET sql_log_bin = 0; UPDATE users SET name = 'reloaded' WHERE id = 2");
    let changes = [
        "SET binlog_format = STATEMENT; SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ;
         INSERT INTO mysql.rds_heartbeat2(id, value) values (1,17) ON DUPLICATE KEY UPDATE value = 17",
        "UPDATE accounts SET visits = 7",
        "UPDATE users SET note = repeat('n', 99), photo = repeat('p', 9999), scan = repeat('s', 9000000) WHERE id = 1",
        "SET @a = 1 /*!80300 , gtid_next = 'AUTOMATIC:ops' */; UPDATE users SET scan = NULL WHERE id = 1",
    ];
    for (step, change) in changes.into_iter().enumerate() {
        database.run(change);
        database.run(&format!("UPDATE users SET name = '{step}' WHERE id = 1"));
        await_value(&mut client, "user:1", &format!("\"{step}\""));
        assert_eq!(get(&mut client, "user:2"), "two", "{change}");
    }

    for (change, key, expected) in [
        ("UPDATE accounts SET id = 3 WHERE id = 2", "user:3", r#""reloaded""#),
        ("DELETE FROM accounts WHERE id = 3", "user:3", "nil"),
    ] {
        assert_ne!(get(&mut client, key).to_string(), expected);
        database.run(change);
        await_value(&mut client, key, expected);
    }
    client.check("GET size:1", r#""one""#);
    session.run("SET NAMES latin1");
    session.run_bytes(b"TRUNCATE gr\xf6\xdfe");
    await_value(&mut client, "size:1", "nil");
}
