//! The ways in which a binary log can look live while it misses changes.

use super::*;
use crate::support::database::Engine;

on_engines!([on_mariadb: MariaDb, on_mysql: MySql], [
    changes_that_are_not_logged_as_plain_rows_still_show,
    a_setting_or_a_cascade_that_hides_changes_ends_the_feed,
    every_kind_of_key_reads_the_same_in_the_log_as_in_a_query,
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

fn a_setting_or_a_cascade_that_hides_changes_ends_the_feed(engine: Engine) {
    let Some(database) = Database::with_feed(engine) else { return };
    create_users(&database, 1);
    database.run("CREATE TABLE accounts (id bigint PRIMARY KEY)");
    database.fill("accounts", "n", 200);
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
        (
            "ALTER TABLE users ADD CONSTRAINT owner FOREIGN KEY (id) REFERENCES accounts (id) ON DELETE CASCADE",
            "cascades",
            "ALTER TABLE users DROP FOREIGN KEY owner",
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
        ("binary(2)", "a\0"),
    ];
    let columns: String =
        parts.iter().enumerate().map(|(n, (kind, _))| format!("c{n} {kind} NOT NULL, ")).collect();
    let names: String = (0..parts.len()).map(|n| format!("c{n}, ")).collect();
    database.run(&format!(
        "CREATE TABLE users ({columns} id int, name text, PRIMARY KEY ({names} id))"
    ));
    let server = shield(&database.url(), &[("user:", NAMES)]);
    let mut client = server.client();
    let start = format!("user:{}:", parts.map(|(_, text)| text).join(":"));
    await_feed(&mut client, &start);
    let values = parts.map(|(_, text)| format!("'{text}'")).join(", ");
    database
        .run(&format!("SET time_zone = '+00:00'; INSERT INTO users VALUES ({values}, 1, 'found')"));
    await_value(&mut client, &format!("{start}1"), r#""found""#);
}
