//! Penetration, breakdown and avalanche against a real PostgreSQL, each met in three ways.

mod application;
mod chart;
pub mod promises;
pub mod shop;

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use hdrhistogram::Histogram;

use self::application::{Answer, Application, Way};
use crate::{
    contender::on_all_cores,
    options::Options,
    report::figure,
    support::{
        Builder, Client, Kind, Server,
        database::{Database, Engine, PASSWORD},
        wait_until,
    },
};

const BY_ID: &str = "SELECT row_to_json(u)::text FROM users u WHERE id = $1";
const SLOW_BY_ID: &str = "SELECT row_to_json(u)::text FROM users u, pg_sleep(0.05) WHERE id = $1";
const HOUR: Duration = Duration::from_secs(3600);
const FIRST_ABSENT: u64 = 1 << 40;

/// Prints the tables, and gives the chart.
pub fn run(options: &Options) -> String {
    on_all_cores(|| {
        let database = Database::with_feed(Engine::Postgres).expect("PostgreSQL is installed");
        let rows = options.scaled(100_000);
        database.run("CREATE TABLE users (id bigint PRIMARY KEY, name text)");
        database.fill("users", "n, 'user ' || n", rows);
        database.run("VACUUM ANALYZE users");
        let mut drill = Drill { options, database, rows };

        println!(
            "\n| Failure | Way | Reads | Estimate | Queries | Peak a second | Honest p99 ms | Honest errors |"
        );
        println!("|---|---|--:|--:|--:|--:|--:|--:|");
        let penetration =
            Way::ALL.map(|way| drill.penetration(way, true).print("Penetration", way));
        drill.penetration(Way::Seawall, false).print("Penetration, no feed", Way::Seawall);
        let breakdown = Way::ALL.map(|way| drill.breakdown(way).print("Breakdown", way));
        let avalanche = Way::ALL.map(|way| drill.avalanche(way).print("Avalanche", way));
        for way in Way::ALL {
            drill.outage(way).print("Database stopped", way);
        }
        chart::draw(&[
            ("Penetration: a flood of ids that do not exist", penetration),
            ("Breakdown: a hot key expires", breakdown),
            ("Avalanche: all keys expire together", avalanche),
        ])
    })
}

fn program(options: &Options) -> std::path::PathBuf {
    options.server.clone().or(Kind::Seawall.program()).expect("it is built")
}

/// A memory-only server, whose namespaces file goes on with `rest` after the URL of `shop`.
fn shield(options: &Options, database: &Database, rest: &str) -> Server {
    Builder::with_program(Kind::Seawall, program(options))
        .env("SHOP_PASSWORD", PASSWORD)
        .file("namespaces.toml", format!("[sources.shop]\nurl = '{}'\n{rest}", database.url()))
        .args(&["--save", "", "--namespaces", "namespaces.toml"])
        .start()
}

fn await_filter(client: &mut Client, prefix: &str) {
    let before = client.info("shield").int("filter_rejects");
    wait_until("the filter answers", || {
        client.ok(&format!("GET {prefix}-{}", fastrand::u32(1..)));
        client.info("shield").int("filter_rejects") > before
    });
}

struct Drill<'a> {
    options: &'a Options,
    database: Database,
    rows: u64,
}

/// Clients who read existing rows on a timetable.
struct Honest<'a> {
    clients: u64,
    every: Duration,
    /// The ids of one request.
    pick: &'a (dyn Fn() -> Vec<u64> + Sync),
}

pub struct Outcome {
    /// Of honest clients' requests, in microseconds from when each was due.
    latency: Histogram<u64>,
    failed: u64,
    reads: u64,
    /// Requests x miss rate x absent share.
    estimate: u64,
    queries: u64,
    peak_rate: f64,
}

impl Drill<'_> {
    fn start(
        &self,
        way: Way,
        query: &str,
        lifetime: Duration,
        feed: bool,
    ) -> (Server, Application) {
        let application = Application::new(way, &self.database, query, self.rows, lifetime);
        if way != Way::Seawall {
            return (Server::redis(&["--save", ""]).expect("Redis is installed"), application);
        }
        let publication = if feed { "seawall" } else { "none" };
        let lookup = match query {
            BY_ID => "table = 'users'".to_owned(),
            _ => format!("query = '{query}'\nvalue = 'row_to_json'"),
        };
        let fields = format!(
            "publication = '{publication}'\n\
             [[namespaces]]\nprefix = 'user:'\nsource = 'shop'\n{lookup}\nfresh_for = '{}ms'",
            lifetime.as_millis()
        );
        let server = shield(self.options, &self.database, &fields);
        if feed {
            await_filter(&mut server.client(), "user:");
        } else {
            // Time for the key scan.
            sleep(self.options.round);
        }
        (server, application)
    }

    /// With a feed the honest clients read rows that are cached, so that every query counted is the
    /// flood's. Without one they read rows that are not, which must get past the flood.
    fn penetration(&self, way: Way, feed: bool) -> Outcome {
        const ATTACKERS: u64 = 4;
        let (server, application) = self.start(way, BY_ID, HOUR, feed);
        let popular = if feed { self.rows.div_ceil(10) } else { self.rows };
        if feed {
            application.warm(&mut server.client(), &Vec::from_iter(1..=popular));
        }
        let pick = || vec![fastrand::u64(1..=popular)];
        let honest = Honest { clients: 4, every: Duration::from_millis(10), pick: &pick };
        let flood = Vec::from_iter((FIRST_ABSENT..).take(self.options.scaled(1_000_000) as usize));
        let mut outcome = self.observe(&server, &application, &honest, || {
            thread::scope(|scope| {
                for share in flood.chunks(flood.len().div_ceil(ATTACKERS as usize)) {
                    let (mut cache, application) = (server.client(), &application);
                    scope.spawn(move || {
                        share.chunks(200).for_each(|ids| drop(application.read(&mut cache, ids)))
                    });
                }
            });
        });
        outcome.reads += flood.len() as u64;
        // Every absent id is new, so the misses of a plain cache are exactly the flood.
        Outcome { estimate: flood.len() as u64, ..outcome }
    }

    fn breakdown(&self, way: Way) -> Outcome {
        let lifetime = 2 * self.options.round;
        let (server, application) = self.start(way, SLOW_BY_ID, lifetime, false);
        let clients = self.options.scaled(1000);
        let honest = Honest { clients, every: Duration::from_millis(100), pick: &|| vec![1] };
        application.warm(&mut server.client(), &[1]);
        self.observe(&server, &application, &honest, || sleep(2 * lifetime))
    }

    fn avalanche(&self, way: Way) -> Outcome {
        let lifetime = 3 * self.options.round;
        let (server, application) = self.start(way, BY_ID, lifetime, true);
        application.warm(&mut server.client(), &Vec::from_iter(1..=self.rows));
        let pick = || (0..20).map(|_| fastrand::u64(1..=self.rows)).collect();
        let honest = Honest { clients: 20, every: Duration::from_millis(20), pick: &pick };
        self.observe(&server, &application, &honest, || sleep(2 * lifetime))
    }

    /// The database is down while the keys age out.
    fn outage(&mut self, way: Way) -> Outcome {
        let (lifetime, ids) = (self.options.round, self.rows.div_ceil(10));
        let (server, application) = self.start(way, BY_ID, lifetime, true);
        application.warm(&mut server.client(), &Vec::from_iter(1..=ids));
        self.database.stop();
        let pick = || vec![fastrand::u64(1..=ids)];
        let honest = Honest { clients: 20, every: Duration::from_millis(20), pick: &pick };
        let outcome = honest.read_during(&server, &application, || sleep(2 * lifetime));
        self.database.start();
        outcome
    }

    /// Counts the queries at the database while `failure` runs and honest clients read.
    fn observe(
        &self,
        server: &Server,
        application: &Application,
        honest: &Honest<'_>,
        failure: impl FnOnce() + Send,
    ) -> Outcome {
        let mut session = self.database.session();
        let mut count = || (Instant::now(), session.lookups());
        let mut counts = vec![count()];
        let outcome = thread::scope(|scope| {
            let clients = scope.spawn(|| honest.read_during(server, application, failure));
            while !clients.is_finished() {
                sleep(self.options.round / 4);
                counts.push(count());
            }
            clients.join().expect("the clients ran")
        });
        counts.push(count());
        // Over a second, or over the whole of a shorter run.
        let rates = counts.windows(counts.len().min(5)).map(|window| {
            let (first, last) = (window[0], window[window.len() - 1]);
            (last.1 - first.1) as f64 / (last.0 - first.0).as_secs_f64()
        });
        let queries = counts[counts.len() - 1].1 - counts[0].1;
        Outcome { queries, peak_rate: rates.fold(0.0, f64::max), ..outcome }
    }
}

impl Honest<'_> {
    fn read_during(
        &self,
        server: &Server,
        application: &Application,
        failure: impl FnOnce(),
    ) -> Outcome {
        let connections: Vec<_> = (0..self.clients).map(|_| server.client()).collect();
        let over = AtomicBool::new(false);
        let (latency, failed, reads) = (histogram(), 0, 0);
        let outcome = Outcome { latency, failed, reads, estimate: 0, queries: 0, peak_rate: 0.0 };
        let outcome = parking_lot::Mutex::new(outcome);
        thread::scope(|scope| {
            for mut cache in connections {
                let (over, outcome) = (&over, &outcome);
                scope.spawn(move || {
                    let mut due = Instant::now() + self.every.mul_f64(fastrand::f64());
                    while !over.load(Relaxed) {
                        sleep(due.saturating_duration_since(Instant::now()));
                        let answers = application.read(&mut cache, &(self.pick)());
                        let micros = due.elapsed().as_micros() as u64;
                        due += self.every;
                        let mut outcome = outcome.lock();
                        outcome.latency += micros;
                        outcome.reads += answers.len() as u64;
                        outcome.failed += u64::from(answers.iter().any(|it| *it != Answer::Row));
                    }
                });
            }
            failure();
            over.store(true, Relaxed);
        });
        outcome.into_inner()
    }
}

impl Outcome {
    fn p99_ms(&self) -> f64 {
        self.latency.value_at_quantile(0.99) as f64 / 1e3
    }

    fn error_percent(&self) -> f64 {
        100.0 * self.failed as f64 / self.latency.len().max(1) as f64
    }

    fn print(self, failure: &str, way: Way) -> Self {
        let Self { reads, estimate, queries, peak_rate, .. } = self;
        let (way, p99, errors) = (way.name(), figure(self.p99_ms()), self.error_percent());
        println!(
            "| {failure} | {way} | {reads} | {estimate} | {queries} | {peak_rate:.0} | {p99} | {errors:.2}% |"
        );
        self
    }
}

fn histogram() -> Histogram<u64> {
    Histogram::new(3).expect("three digits are allowed")
}
