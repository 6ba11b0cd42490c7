//! A shop's joins, lists, counts and soft deletes, under random changes and a feed that breaks.

use std::{
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use super::{
    queries::{lasting, sync},
    *,
};
use crate::support::{
    database::{Engine, Session},
    seeded_rng, setting,
};

on_each_engine!(after_a_sync_every_key_is_what_the_database_answers);

/// Ids run from 1 to this, and orders have many more.
const IDS: u64 = 8;
const ORDER_IDS: u64 = 300;

/// Each table's columns, which are all numbers.
const TABLES: [(&str, &[&str]); 6] = [
    ("brands", &["name"]),
    ("categories", &["name"]),
    ("products", &["brand", "category", "deleted"]),
    ("prices", &["cents"]),
    ("users", &["name", "deleted"]),
    ("orders", &["buyer", "product"]),
];

/// A prefix, a query and its `depends_on`. All have `shape = "rows"`, but for the first two.
const QUERIES: [(&str, &str, &str); 7] = [
    (
        "page:",
        "SELECT p.brand, p.category, b.name AS b, c.name AS c, r.cents FROM products p
         JOIN brands b ON b.id = p.brand LEFT JOIN categories c ON c.id = p.category
         JOIN prices r ON r.id = p.id WHERE p.id = $1 AND p.deleted < 6",
        "'products.id', 'prices.id', 'brands.id = brand', 'categories.id = category'",
    ),
    ("count:", "SELECT count(*) AS n FROM orders WHERE product = $1", "'orders.product'"),
    (
        "latest:",
        "SELECT o.id, o.product, r.cents FROM orders o LEFT JOIN prices r ON r.id = o.product
         WHERE o.buyer = $1 ORDER BY o.id DESC LIMIT 20",
        "'orders.buyer', 'prices.id = product'",
    ),
    (
        "bought:",
        "SELECT id FROM orders WHERE buyer = $1 AND product = $2 ORDER BY id",
        "'orders.buyer'",
    ),
    ("shelf:", "SELECT id, cents FROM offers WHERE category = $1 ORDER BY cents, id LIMIT 20", ""),
    ("brand:", "SELECT id FROM products WHERE brand = $1 ORDER BY id", "'products.brand'"),
    (
        "top",
        "SELECT product, count(*) AS n FROM orders GROUP BY product ORDER BY n DESC, product LIMIT 20",
        "",
    ),
];

fn after_a_sync_every_key_is_what_the_database_answers(engine: Engine) {
    let Some(database) = Database::with_feed(engine) else { return };
    create_shop(&database);
    let mut namespaces =
        vec![("user:", format!("{NAMES} | where = 'deleted < 6' | audit = false"))];
    // Each key, with the statement that gives its value.
    let user = |id| {
        (format!("user:{id}"), format!("SELECT name FROM users WHERE deleted < 6 AND id = {id}"))
    };
    let mut keys: Vec<_> = (1..=IDS).map(user).collect();
    for (place, (prefix, query, depends_on)) in QUERIES.into_iter().enumerate() {
        let shape = if place < 2 { "json" } else { "rows" };
        namespaces.push((
            prefix,
            lasting(engine, query, &format!("shape = '{shape}' | depends_on = [{depends_on}]")),
        ));
        for id in 1..=IDS {
            let parts = [id, IDS + 1 - id].map(|part| part.to_string());
            let key = format!("{prefix}{}", parts[..query.matches('$').count()].join(":"));
            keys.push((key, query.replace("$1", &parts[0]).replace("$2", &parts[1])));
        }
    }
    let (prefixes, fields): (Vec<_>, Vec<_>) =
        namespaces.iter().map(|it| (it.0, it.1.as_str())).unzip();
    let server = shield(&database.url(), &Vec::from_iter(prefixes.iter().copied().zip(fields)));
    let (mut client, mut session, mut rng) = (server.client(), database.session(), seeded_rng());

    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let (mut reader, mut picks, keys, done) = (server.client(), rng.fork(), &keys, &done);
        scope.spawn(move || {
            while !done.load(SeqCst) {
                reader.pipeline((0..8).map(|_| ["GET", &keys[picks.usize(..keys.len())].0]));
                thread::sleep(std::time::Duration::from_millis(2));
            }
        });
        let writer = scope.spawn(|| {
            // Few changes come between checks, or a coarse one would hide what the others missed.
            for round in 0..10 * setting("SEAWALL_ROUNDS", 4) {
                sync(&mut client, &prefixes);
                if round % 20 == 19 {
                    break_feed(&database);
                }
                (0..rng.u8(1..4)).for_each(|_| change_at_random(&mut session, &mut rng));
                sync(&mut client, &[]);
                let replies = client.pipeline(keys.iter().map(|(key, _)| ["GET", key]));
                for ((key, statement), reply) in keys.iter().zip(replies) {
                    assert_eq!(cells(&reply), session.run(statement), "{key} in round {round}");
                }
            }
        });
        let outcome = writer.join();
        done.store(true, SeqCst);
        assert!(outcome.is_ok());
    });
}

fn create_shop(database: &Database) {
    for (table, columns) in TABLES {
        database.run(&format!(
            "CREATE TABLE {table} (id int PRIMARY KEY, {} int NOT NULL)",
            columns.join(" int NOT NULL, ")
        ));
        let values = (1..).zip(columns).map(|(step, _)| format!(", 1 + n % ({IDS} + 1 - {step})"));
        let count = if table == "orders" { ORDER_IDS * 2 / 3 } else { IDS };
        database.fill(table, &format!("n{}", values.collect::<String>()), count);
    }
    database.run(
        "CREATE VIEW offers AS SELECT id, category, cents FROM products JOIN prices USING (id)",
    );
    // `products` is left without old values, and on MySQL with orders that vanish unlogged.
    database.run(match database.engine.is_postgres() {
        true => "ALTER TABLE orders REPLICA IDENTITY FULL",
        false => {
            "GRANT SHOW VIEW ON shop.* TO app@'%';
             ALTER TABLE orders ADD FOREIGN KEY (buyer) REFERENCES users (id) ON DELETE CASCADE ON UPDATE CASCADE"
        }
    });
}

fn change_at_random(session: &mut Session, rng: &mut fastrand::Rng) {
    let (table, columns) = TABLES[rng.usize(..TABLES.len() + 2).min(TABLES.len() - 1)];
    let [id, other] =
        [(); 2].map(|()| rng.u64(1..=if table == "orders" { ORDER_IDS } else { IDS }));
    let values: Vec<_> = columns.iter().map(|_| rng.u64(1..=IDS).to_string()).collect();
    let column = columns[rng.usize(..columns.len())];
    if table == "orders"
        && session.run(&format!("SELECT 1 FROM users WHERE id = {}", values[0])).is_empty()
    {
        session.run(&format!("INSERT INTO users VALUES ({}, 0, 0)", values[0]));
    }
    let delete = |id| format!("DELETE FROM {table} WHERE id = {id}");
    let insert = format!("INSERT INTO {table} VALUES ({id}, {})", values.join(", "));
    session.run(&match rng.u8(..40) {
        0 if table != "users" => format!("TRUNCATE {table}; {insert}"),
        0..4 => delete(id),
        4..8 => format!(
            "BEGIN; {}; UPDATE {table} SET id = {other} WHERE id = {id}; COMMIT",
            delete(other)
        ),
        8..10 => format!("BEGIN; DELETE FROM {table}; ROLLBACK"),
        10..22 => format!("BEGIN; {}; {insert}; COMMIT", delete(id)),
        _ => format!("UPDATE {table} SET {column} = {} WHERE id = {id}", values[0]),
    });
}

/// The values in a reply, in order, as a session gives them.
fn cells(reply: &Value) -> Vec<String> {
    if reply.is_nil() {
        return Vec::new();
    }
    let values = reply.text().split(|it: char| !it.is_ascii_alphanumeric() && it != '"');
    values.filter(|it| !it.is_empty() && !it.starts_with('"')).map(str::to_uppercase).collect()
}
