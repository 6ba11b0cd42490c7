//! What the promises of a read cost: the feed's lag, exact nils, strong reads, and tags.

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::Command,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use super::{FIRST_ABSENT, await_filter, histogram, shield};
use crate::{
    contender::on_all_cores,
    options::Options,
    report::{figure, median},
    support::{
        Builder, Server,
        database::{Database, Engine},
        encode, peer_program,
    },
};

const CONNECTIONS: u64 = 4;
const PIPELINE: usize = 500;
const NAMESPACES: &str = "
    [[namespaces]]\nprefix = 'user:'\nsource = 'shop'\ntable = 'users'\nvalue = 'name'\nfresh_for = '1h'
    [[namespaces]]\nprefix = 'strong:'\nsource = 'shop'\ntable = 'users'\nvalue = 'name'\nfresh_for = '1h'\nconsistency = 'strong'";

pub fn measure(options: &Options) {
    println!(
        "\n| Server | Change shows, median ms | p99 ms | Absent ids a second | Looked up | Statements a second | Strong reads a second | PostgreSQL's own |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|");
    let engines = [Engine::Postgres, Engine::Postgres18, Engine::MariaDb, Engine::MySql];
    on_all_cores(|| engines.into_iter().for_each(|engine| measure_source(engine, options)));
}

fn measure_source(engine: Engine, options: &Options) {
    let Some(database) = Database::with_feed(engine) else { return };
    let rows = options.scaled(100_000);
    database.run("CREATE TABLE users (id bigint PRIMARY KEY, name varchar(40))");
    database.fill("users", "n, concat('user ', n)", rows);
    database.run(if engine.is_postgres() { "VACUUM ANALYZE users" } else { "ANALYZE TABLE users" });
    let server = shield(options, &database, NAMESPACES);
    let (mut cache, mut session) = (server.client(), database.session());
    ["user:", "strong:"].into_iter().for_each(|prefix| await_filter(&mut cache, prefix));

    // From the moment at which the commit is acknowledged.
    let mut delays = histogram();
    for change in 0..options.scaled(500) {
        let (id, name) = (fastrand::u64(1..=rows), format!("changed {change}"));
        let read = format!("GET user:{id}");
        cache.ok(&read);
        sleep(Duration::from_millis(2));
        session.run(&format!("UPDATE users SET name = '{name}' WHERE id = {id}"));
        let committed = Instant::now();
        while cache.ok(&read) != name.as_str() {
            // Spinning would take the core that the database needs.
            sleep(Duration::from_micros(100));
        }
        delays += committed.elapsed().as_micros() as u64;
    }
    let [lag, worst_lag] = [0.5, 0.99].map(|at| figure(delays.value_at_quantile(at) as f64 / 1e3));

    let mut spent = || {
        let statements = match engine.is_postgres() {
            true => "SELECT sum(calls) FROM pg_stat_statements WHERE userid = 'app'::regrole",
            false => "SHOW GLOBAL STATUS LIKE 'Questions'",
        };
        let shield = cache.info("shield");
        (shield.int("source_loads") + shield.int("audit_checks"), session.number(statements))
    };
    let flood = options.scaled(1_000_000);
    let requests = gets("user:", FIRST_ABSENT..FIRST_ABSENT + flood);
    let (before, seconds, after) = (spent(), send(&server, &requests, 1), spent());
    let (looked_up, statements) = (after.0 - before.0, (after.1 - before.1) as f64 / seconds);

    let cached = rows.div_ceil(10);
    send(&server, &gets("strong:", 1..cached + 1), 2);
    let strong = flood as f64
        / send(&server, &gets("strong:", (0..flood).map(|_| fastrand::u64(1..=cached))), 2);
    let own = engine.is_postgres().then(|| own_lookups(&database, cached, options)).flatten();
    println!(
        "| {engine:?} | {lag} | {worst_lag} | {:.0} | {looked_up} | {statements:.0} | {strong:.0} | {} |",
        flood as f64 / seconds,
        own.map_or(String::new(), |own| format!("{own:.0} ({:.1}x)", strong / own))
    );
}

/// Pipelines of `GET`s, each with the number of its requests.
fn gets(prefix: &str, ids: impl Iterator<Item = u64>) -> Vec<(Vec<u8>, usize)> {
    let pipeline = |ids: &[u64]| {
        let mut bytes = Vec::new();
        ids.iter().for_each(|id| encode(&mut bytes, &["GET", &format!("{prefix}{id}")]));
        (bytes, ids.len())
    };
    ids.collect::<Vec<_>>().chunks(PIPELINE).map(pipeline).collect()
}

/// Shares the pipelines out among the connections, and gives the seconds that they took. Each reply
/// has so many `lines`.
fn send(server: &Server, pipelines: &[(Vec<u8>, usize)], lines: usize) -> f64 {
    let start = Instant::now();
    thread::scope(|scope| {
        for share in pipelines.chunks(pipelines.len().div_ceil(CONNECTIONS as usize)) {
            scope.spawn(move || {
                let (mut socket, mut buffer) =
                    (TcpStream::connect(server.addr()).unwrap(), vec![0; 64 << 10]);
                socket.set_nodelay(true).unwrap();
                socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
                for (bytes, requests) in share {
                    socket.write_all(bytes).unwrap();
                    let mut missing = requests * lines;
                    while missing > 0 {
                        let read =
                            socket.read(&mut buffer).expect("every reply is of the expected kind");
                        assert!(read > 0 && !buffer[..read].starts_with(b"-UNAVAILABLE"));
                        missing -= buffer[..read].iter().filter(|&&byte| byte == b'\n').count();
                    }
                }
            });
        }
    });
    start.elapsed().as_secs_f64()
}

/// Lookups a second by `pgbench`, prepared and in pipelines as deep as ours.
fn own_lookups(database: &Database, rows: u64, options: &Options) -> Option<f64> {
    let lookup = format!("\\set id random(1, {rows})\nSELECT name FROM users WHERE id = :id;\n");
    let mut script = tempfile::NamedTempFile::new().unwrap();
    write!(script, "\\startpipeline\n{}\\endpipeline\n", lookup.repeat(PIPELINE)).unwrap();
    let (port, clients, pipelines) = (database.port, CONNECTIONS, options.scaled(100));
    let arguments = format!(
        "-h 127.0.0.1 -p {port} -U postgres -n -M prepared -c {clients} -t {pipelines} shop -f"
    );
    let output = Command::new(peer_program("postgres15", "pgbench")?)
        .args(arguments.split(' '))
        .arg(script.path())
        .output();
    let report = String::from_utf8(output.unwrap().stdout).unwrap();
    let rate = report
        .lines()
        .find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse::<f64>().ok());
    Some(rate.expect("pgbench gives a rate") * PIPELINE as f64)
}

fn fill_tagged(server: &Server, prefix: &str, count: u64, value: &str) {
    let mut cache = server.client();
    for first in (0..count).step_by(2000) {
        let ids = first..count.min(first + 2000);
        let leases =
            cache.pipeline(ids.clone().map(|id| ["SW.GET".into(), format!("{prefix}{id}")]));
        let fills = cache.pipeline(ids.zip(&leases).map(|(id, lease)| {
            let token = lease.items()[2].text();
            let fill = format!(
                "SW.FILL {prefix}{id} {token} VALUE {value} FRESH 3600000 TAGS 2 all item{id}"
            );
            fill.split(' ').map(str::to_owned).collect::<Vec<_>>()
        }));
        assert!(fills.iter().all(|filled| *filled == 1));
    }
}

pub fn measure_tags(options: &Options) {
    let start = |args: &[&str]| {
        Builder::with_program(crate::support::Kind::Seawall, super::program(options))
            .args(args)
            .start()
    };
    let (keys, value) = (options.scaled(100_000), "v".repeat(100));
    let server = start(&["--save", "", "--worker-threads", "1"]);
    let mut cache = server.client();
    fill_tagged(&server, "tagged:", keys, &value);
    cache.pipeline((0..keys).map(|id| ["SET".into(), format!("plain::{id}"), value.clone()]));
    // After a purge, every hit must look its tags up. The sweep that follows it is let finish.
    cache.ok("SW.PURGE other");
    sleep(options.round);
    let requests = ["plain::", "tagged:"]
        .map(|prefix| gets(prefix, (0..10 * keys).map(|_| fastrand::u64(..keys))));
    let ratios = (0..options.rounds)
        .map(|_| send(&server, &requests[0], 2) / send(&server, &requests[1], 2));
    println!(
        "\nA pipelined hit on a copy with two tags runs at {:.0}% of a plain GET.",
        100.0 * median(ratios)
    );

    let (server, copies) = (start(&["--maxmemory", "64mb"]), options.scaled(1_000_000));
    fill_tagged(&server, "tagged:", copies, &value);
    let (mut cache, mut bystander) = (server.client(), server.client());
    bystander.ok("SET other 1");
    sleep(3 * options.round);
    let spilled = cache.info("everything").int("spilled_keys");
    let (began, mut waits) = (Instant::now(), histogram());
    cache.ok("SW.PURGE all");
    let purge_ms = began.elapsed().as_secs_f64() * 1e3;
    while began.elapsed() < 5 * options.round {
        let sent = Instant::now();
        bystander.ok("GET other");
        waits += sent.elapsed().as_micros() as u64;
        sleep(Duration::from_micros(200));
    }
    assert!(cache.run(&format!("GET tagged:{}", copies / 2)).is_nil());
    let [p99, worst] = [0.99, 1.0].map(|at| figure(waits.value_at_quantile(at) as f64 / 1e3));
    println!(
        "Purging {copies} copies, {spilled} of them on disk, takes {} ms. While they are swept, another \
         client's GET takes {p99} ms at p99 and {worst} ms at worst.",
        figure(purge_ms)
    );
}
