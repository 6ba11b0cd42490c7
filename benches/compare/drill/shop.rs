//! A read-mostly shop, whose pages are joins and lists. Time runs 60 times too fast: Redis's TTL of
//! a minute is one round, and Seawall's `fresh_for` of an hour is 60.

use std::{
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use super::shield;
use crate::{
    contender::on_all_cores,
    options::Options,
    plan::Order,
    requests::KeyPicker,
    support::{
        Server,
        database::{Database, Engine},
    },
};

const READERS: u64 = 4;
/// For all readers together, in each round.
const READS: u32 = 6000;
const WRITES: u32 = 30;
const WARM_ROUNDS: u32 = 6;
const ROUNDS: u32 = 10;

const SCHEMA: &str = "
    CREATE TABLE brands (id int PRIMARY KEY, name text);
    CREATE TABLE categories (id int PRIMARY KEY, name text);
    CREATE TABLE products (id int PRIMARY KEY, brand int, category int, price int);
    CREATE TABLE stock (product int PRIMARY KEY, amount int);
    CREATE TABLE orders (id serial PRIMARY KEY, customer int, number int);
    CREATE INDEX ON orders (customer, id);
    ALTER TABLE orders REPLICA IDENTITY FULL";

/// A kind of page. Each write raises the `version` of one, which its query gives.
struct Page {
    prefix: &'static str,
    query: &'static str,
    fields: &'static str,
    write: &'static str,
}

const PAGES: [Page; 2] = [
    Page {
        prefix: "product:",
        query: "SELECT p.price AS version, p.brand, p.category, b.name AS maker, c.name AS shelf, s.amount \
                FROM products p JOIN brands b ON b.id = p.brand JOIN categories c ON c.id = p.category \
                JOIN stock s ON s.product = p.id WHERE p.id = $1",
        fields: "depends_on = ['products.id', 'stock.product', 'brands.id = brand', 'categories.id = category']",
        write: "UPDATE products SET price = $2 WHERE id = $1",
    },
    Page {
        prefix: "orders:",
        query: "SELECT number AS version, id FROM orders WHERE customer = $1 ORDER BY id DESC LIMIT 20",
        fields: "shape = 'rows'\ndepends_on = ['orders.customer']",
        write: "INSERT INTO orders (customer, number) VALUES ($1, $2)",
    },
];

#[derive(Default)]
struct Tally {
    reads: AtomicU64,
    misses: AtomicU64,
    old: AtomicU64,
}

pub fn measure(options: &Options) {
    println!(
        "\n| Way | Reads | Hit ratio | Queries | Other statements | Old answers |\n|---|--:|--:|--:|--:|--:|"
    );
    on_all_cores(|| [false, true].into_iter().for_each(|is_seawall| run(options, is_seawall)));
}

fn run(options: &Options, is_seawall: bool) {
    let database = Database::with_feed(Engine::Postgres).expect("PostgreSQL is installed");
    let ids = options.scaled(1000);
    database.run(SCHEMA);
    ["brands", "categories"]
        .into_iter()
        .for_each(|table| database.fill(table, "n, 'name ' || n", 50));
    database.fill("products", "n, n % 50 + 1, n % 47 + 1, 0", ids);
    database.fill("stock", "n, 10", ids);
    database.fill("orders (customer, number)", &format!("n % {ids} + 1, 0"), 25 * ids);
    database.run("ANALYZE");
    let namespace = |Page { prefix, query, fields, .. }: &Page| {
        let fresh_ms = 60 * options.round.as_millis();
        format!(
            "[[namespaces]]\nprefix = '{prefix}'\nsource = 'shop'\nquery = '{query}'\n{fields}\nfresh_for = '{fresh_ms}ms'\n"
        )
    };
    let server = match is_seawall {
        true => shield(options, &database, &PAGES.iter().map(namespace).collect::<String>()),
        false => Server::redis(&["--save", ""]).expect("Redis is installed"),
    };
    let versions = PAGES.each_ref().map(|_| Vec::from_iter((0..=ids).map(|_| AtomicU64::new(0))));
    let shop = Shop { options, database: &database, server: &server, is_seawall, ids, versions };
    shop.trade(WARM_ROUNDS);

    let counts = || {
        let calls = |which: &str| {
            database.session().number(&format!(
                "SELECT coalesce(sum(calls), 0) FROM pg_stat_statements WHERE {which}"
            ))
        };
        let loads =
            if is_seawall { server.client().info("shield").int("source_loads") as u64 } else { 0 };
        [
            calls("query ~ 'AS version'"),
            calls("userid = 'app'::regrole AND query !~ 'AS version'"),
            loads,
        ]
    };
    let (before, tally, after) = (counts(), shop.trade(ROUNDS), counts());
    let [queries, others, loads] = [0, 1, 2].map(|at| after[at] - before[at]);
    let [reads, misses, old] = [tally.reads, tally.misses, tally.old].map(AtomicU64::into_inner);
    let way = if is_seawall { "Seawall" } else { "Redis, 60 s TTLs" };
    let hits = 100.0 * (1.0 - (misses + loads) as f64 / reads as f64);
    println!("| {way} | {reads} | {hits:.1}% | {queries} | {others} | {old} |");
}

struct Shop<'a> {
    options: &'a Options,
    database: &'a Database,
    server: &'a Server,
    is_seawall: bool,
    ids: u64,
    /// Of each page, the latest write that the application has acknowledged.
    versions: [Vec<AtomicU64>; 2],
}

impl Shop<'_> {
    fn trade(&self, rounds: u32) -> Tally {
        let tally = Tally::default();
        thread::scope(|scope| {
            for _ in 0..READERS {
                scope.spawn(|| self.read(rounds, &tally));
            }
            let (mut session, mut cache) = (self.database.session(), self.server.client());
            self.on_timetable(rounds, WRITES, |page, id| {
                let version = self.versions[page][id as usize].load(SeqCst) + 1;
                session.run(
                    &PAGES[page]
                        .write
                        .replace("$1", &id.to_string())
                        .replace("$2", &version.to_string()),
                );
                if self.is_seawall {
                    cache.ok("SW.SYNC");
                }
                self.versions[page][id as usize].store(version, SeqCst);
            });
        });
        tally
    }

    fn read(&self, rounds: u32, tally: &Tally) {
        let (mut session, mut cache) = (self.database.session(), self.server.client());
        self.on_timetable(rounds, READS / READERS as u32, |page, id| {
            let (key, least) = (
                format!("{}{id}", PAGES[page].prefix),
                self.versions[page][id as usize].load(SeqCst),
            );
            let cached = cache.call(&["GET", &key]);
            let json = if cached.is_nil() && !self.is_seawall {
                let query = PAGES[page].query.replace("$1", &id.to_string());
                let json =
                    session.run(&format!("SELECT json_agg(page) FROM ({query}) page")).remove(0);
                cache.call(&[
                    "SET",
                    &key,
                    &json,
                    "PX",
                    &self.options.round.as_millis().to_string(),
                ]);
                tally.misses.fetch_add(1, SeqCst);
                json
            } else {
                cached.text().to_owned()
            };
            let (_, version) = json.split_once("\"version\":").expect("a page");
            let version: u64 =
                version[..version.find(',').expect("more columns")].parse().expect("a number");
            tally.reads.fetch_add(1, SeqCst);
            tally.old.fetch_add(u64::from(version < least), SeqCst);
        });
    }

    /// Acts on a page and an id of Zipf's distribution, so many times in each round.
    fn on_timetable(&self, rounds: u32, per_round: u32, mut act: impl FnMut(usize, u64)) {
        let per_round = self.options.scaled(per_round.into()) as u32;
        let (start, every): (_, Duration) = (Instant::now(), self.options.round / per_round);
        let mut picker = KeyPicker::new(Order::Zipf, self.ids);
        // Each picker gives the same sequence, so each starts somewhere else in it.
        (0..fastrand::u32(..1_000_000)).for_each(|_| _ = picker.next());
        for turn in 0..rounds * per_round {
            sleep((start + every * turn).saturating_duration_since(Instant::now()));
            act(fastrand::usize(..PAGES.len()), picker.next() + 1);
        }
    }
}
