//! Namespaces in front of real SQL servers and an HTTP mock, seen by clients.

/// Runs each named `fn(Engine)` as one test for each of these servers.
macro_rules! on_engines {
    ([$($(#[$mark:meta])* $module:ident: $engine:ident),+], $tests:tt) => {
        $(on_engines!(@one [$(#[$mark])*] $module $engine $tests);)+
    };
    (@one $marks:tt $module:ident $engine:ident [$($test:ident),+ $(,)?]) => {
        mod $module {
            $(on_engines!(@test $marks $engine $test);)+
        }
    };
    (@test [$($mark:tt)*] $engine:ident $test:ident) => {
        #[test] $($mark)* fn $test() { super::$test(super::Engine::$engine) }
    };
}

/// On PostgreSQL 15 and MariaDB, and with `--include-ignored` on PostgreSQL 18 and MySQL too.
macro_rules! on_each_engine {
    ($($test:ident),+ $(,)?) => {
        on_engines!([
            on_postgres: Postgres, #[ignore = "a second server of its kind"] on_postgres18: Postgres18,
            on_mariadb: MariaDb, #[ignore = "a second server of its kind"] on_mysql: MySql
        ], [$($test),+]);
    };
}

/// On all four, always.
macro_rules! on_all_engines {
    ($($test:ident),+ $(,)?) => {
        on_engines!([
            on_postgres: Postgres, on_postgres18: Postgres18, on_mariadb: MariaDb, on_mysql: MySql
        ], [$($test),+]);
    };
}

mod advice;
mod audit;
mod binlog_gaps;
mod cache_aside;
mod consistency;
mod defences;
mod feeds;
mod http;
mod isolation;
mod leases;
mod local_caches;
mod lookups;
mod policies;
mod publication_gaps;
mod queries;
mod shop;
mod tags;
mod topologies;

use crate::support::{
    Builder, Client, Server, Value,
    database::{Database, PASSWORD},
    wait_for, wait_until,
};

/// A namespaces file with the source `shop`. Each of `namespaces` is a prefix and its other fields.
/// Fields are separated by ` | `.
fn namespaces_file(url: &str, source_fields: &str, namespaces: &[(&str, &str)]) -> String {
    let mut file = format!("[sources.shop]\nurl = '{url}'\n{source_fields}\n");
    for (prefix, fields) in namespaces {
        file += &format!("[[namespaces]]\nprefix = '{prefix}'\nsource = 'shop'\n{fields}\n");
    }
    file.replace(" | ", "\n")
}

fn builder(url: &str, source_fields: &str, namespaces: &[(&str, &str)]) -> Builder {
    Builder::seawall()
        .env("SHOP_PASSWORD", PASSWORD)
        .file("namespaces.toml", namespaces_file(url, source_fields, namespaces))
        .args(&["--namespaces", "namespaces.toml"])
}

/// With a timeout that a loaded machine does not reach.
fn shield(url: &str, namespaces: &[(&str, &str)]) -> Server {
    builder(url, "timeout = '30s'", namespaces).start()
}

/// The names in `users`, whose copies and null entries outlast any test unless a feed voids them.
const NAMES: &str = "table = 'users' | value = 'name' | fresh_for = '1h' | null_for = '1h'";

fn create_users(database: &Database, count: u64) {
    database.run("CREATE TABLE users (id bigint PRIMARY KEY, name varchar(40))");
    database.fill("users", "n, concat('user ', n)", count);
}

fn get(client: &mut Client, key: &str) -> Value {
    client.call(&["GET", key])
}

fn get_all(client: &mut Client, prefix: &str, ids: impl Iterator<Item = u64>) -> Vec<Value> {
    client.pipeline(ids.map(|id| ["GET".to_owned(), format!("{prefix}{id}")]))
}

fn counter(client: &mut Client, name: &str) -> i64 {
    client.info("shield").int(name)
}

/// Whether the filter denies an integer id that was never asked for, which takes a live feed.
fn filter_answers(client: &mut Client, prefix: &str) -> bool {
    let before = counter(client, "filter_rejects");
    get(client, &format!("{prefix}{}", fastrand::u32(1 << 30..1 << 31)));
    counter(client, "filter_rejects") > before
}

#[track_caller]
fn await_feed(client: &mut Client, prefix: &str) {
    wait_until("the filter answers", || filter_answers(client, prefix));
}

fn replication_connections(database: &Database) -> Vec<String> {
    database.run(match database.engine {
        engine if engine.is_postgres() => "SELECT pid FROM pg_stat_replication",
        _ => "SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'",
    })
}

fn break_feed(database: &Database) {
    for id in replication_connections(database) {
        database.run(&match database.engine.is_postgres() {
            true => format!("SELECT pg_terminate_backend({id})"),
            false => format!("KILL {id}"),
        });
    }
}

/// Waits until GET gives `expected`, in the notation of [`Value`].
#[track_caller]
fn await_value(client: &mut Client, key: &str, expected: &str) {
    wait_until(&format!("{key} is {expected}"), || expected == format!("{}", get(client, key)));
}

/// The last line of the log that contains `text`, once there is one.
#[track_caller]
fn await_log(server: &Server, text: &str) -> String {
    wait_for(&format!("the log says {text}"), || {
        server.log().lines().rfind(|line| line.contains(text)).map(str::to_owned)
    })
}

#[track_caller]
fn assert_error(reply: &Value, start: &str, part: &str) {
    assert!(reply.is_error(start) && reply.to_string().contains(part), "{reply}");
}
