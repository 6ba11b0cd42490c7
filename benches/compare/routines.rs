//! An operator's routines on a server that is being overwritten at a fixed rate.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use serde::Deserialize;

use crate::{
    contender::on_all_cores,
    options::Options,
    plan::{Scene, Suite},
    report::{Better, Report, Row, figure},
    support::{Builder, Client, Kind, Server, Value},
};

const WRITES_PER_SECOND: u64 = 20_000;
const BATCH: u64 = 40;
const BACKUPS: u64 = 20;
/// A replica that has not caught up by then never will.
const PATIENCE: Duration = Duration::from_secs(180);

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Routine {
    /// The mean time of backups in a row.
    Backups,
    /// The time until a new replica has caught up.
    Replica,
    /// Restarts the replica, fails over to it, and does the same the other way.
    Upgrade,
}

/// What the writer saw.
#[derive(Default)]
struct Writes {
    /// Each batch ends by counting itself.
    counted: i64,
    made: u64,
    longest_wait: Duration,
}

struct Outcome {
    seconds: f64,
    result: String,
    writes: Writes,
    elapsed: Duration,
    peak_bytes: u64,
}

pub fn measure(suite: &Suite, options: &Options, report: &mut Report) {
    for scene in &suite.scenes {
        for workload in &scene.workloads {
            let routine = workload.routine.expect("each workload names its routine");
            let run = |&kind| on_all_cores(|| run(routine, kind, scene, options));
            let outcomes: Vec<_> = scene.servers.keys().map(run).collect();
            let each = |cell: fn(&Outcome) -> f64| outcomes.iter().map(cell).map(figure);
            report.add(
                Row::of_servers(
                    scene,
                    workload,
                    "s",
                    Better::Lower,
                    outcomes.iter().map(|it| it.seconds),
                )
                .beside("Result", outcomes.iter().map(|it| it.result.clone()))
                .beside(
                    "Writes k/s",
                    each(|it| it.writes.made as f64 / it.elapsed.as_secs_f64() / 1e3),
                )
                .beside("Longest wait ms", each(|it| it.writes.longest_wait.as_secs_f64() * 1e3))
                .beside("Peak MB", each(|it| it.peak_bytes as f64 / f64::from(1 << 20))),
            );
        }
    }
}

fn run(routine: Routine, kind: Kind, scene: &Scene, options: &Options) -> Outcome {
    let start = || {
        let chosen = options.server.clone().filter(|_| kind == Kind::Seawall);
        let program = chosen.or_else(|| kind.program()).expect("the peers are installed");
        let args: Vec<_> = scene.servers[&kind].split_whitespace().collect();
        Builder::with_program(kind, program).config("").args(&args).start()
    };
    let (mut first, mut second, value) = (start(), start(), "v".repeat(scene.value_bytes));
    let client = &mut first.client();
    for keys in (0..scene.keys).collect::<Vec<_>>().chunks(1000) {
        client.pipeline(
            keys.iter().map(|key| ["SET", &format!("key:{key}"), &value].map(str::to_owned)),
        );
    }
    let follow = format!("REPLICAOF 127.0.0.1 {}", first.port());
    if matches!(routine, Routine::Upgrade) {
        second.client().ok(&follow);
        assert!(catches_up(&first, &second), "an idle primary can be followed");
    }
    let (addresses, done, started) =
        ([first.addr(), second.addr()], AtomicBool::new(false), Instant::now());
    let (mut result, repeats, writes) = thread::scope(|scope| {
        let writer = scope.spawn(|| overwrite(addresses, scene.keys, &value, &done));
        let routine = || match routine {
            Routine::Backups => {
                let backups = options.scaled(BACKUPS);
                let made = (0..backups).filter(|_| backs_up(client)).count();
                (format!("{made} of {backups}"), backups)
            }
            Routine::Replica => {
                second.client().ok(&follow);
                let result =
                    if catches_up(&first, &second) { "caught up" } else { "never caught up" };
                (format!("{result}, {} full", full_syncs(&first)), 1)
            }
            Routine::Upgrade => {
                let full = upgrade(&first, &mut second) + upgrade(&second, &mut first);
                (format!("{full} full"), 1)
            }
        };
        // The writer must be stopped also after a panic, or the scope would never end.
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(routine));
        done.store(true, Relaxed);
        let (result, repeats) = outcome.expect("the routine ends");
        (result, repeats, writer.join().expect("the writer ends"))
    });
    let elapsed = started.elapsed();
    if matches!(routine, Routine::Upgrade) {
        let kept = first.client().run("INCRBY batches 0").int();
        result += &format!(", {} lost", writes.counted - kept);
    }
    let peak_bytes = first.memory("VmHWM").max(second.memory("VmHWM"));
    Outcome { seconds: elapsed.as_secs_f64() / repeats as f64, result, writes, elapsed, peak_bytes }
}

/// Writes on a timetable to whichever server is the primary.
fn overwrite(addresses: [SocketAddr; 2], keys: u64, value: &str, done: &AtomicBool) -> Writes {
    let mut servers = addresses.into_iter().cycle();
    let mut connect = || Client::connect(servers.next().expect("a server")).expect("it runs");
    let (mut client, mut writes, started) = (connect(), Writes::default(), Instant::now());
    while !done.load(Relaxed) {
        let due = Duration::from_secs_f64(writes.made as f64 / WRITES_PER_SECOND as f64);
        thread::sleep(due.saturating_sub(started.elapsed()));
        let set = |_| vec!["SET".into(), format!("key:{}", fastrand::u64(..keys)), value.into()];
        let mut batch: Vec<Vec<String>> = (0..BATCH).map(set).collect();
        batch.push(vec!["INCR".into(), "batches".into()]);
        let sent = Instant::now();
        loop {
            match client.pipeline(&batch).pop() {
                Some(Value::Int(_)) => break,
                Some(refusal) if refusal.is_error("READONLY") => client = connect(),
                other => panic!("a write was answered with {other:?}"),
            }
        }
        writes.longest_wait = writes.longest_wait.max(sent.elapsed());
        (writes.counted, writes.made) = (writes.counted + 1, writes.made + BATCH);
    }
    writes
}

fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !holds() {
        if started.elapsed() > PATIENCE {
            return false;
        }
        thread::sleep(Duration::from_millis(20));
    }
    true
}

fn backs_up(client: &mut Client) -> bool {
    // A peer may be at a save point of its own.
    eventually(|| !client.run("BGSAVE").is_error(""));
    let mut status = String::new();
    eventually(|| {
        let info = client.info("persistence");
        status = info.text("rdb_last_bgsave_status").to_owned();
        info.int("rdb_bgsave_in_progress") == 0
    }) && status == "ok"
}

/// Whether the replica comes within a tenth of a second of the primary.
fn catches_up(primary: &Server, replica: &Server) -> bool {
    let (mut primary, mut replica) = (primary.client(), replica.client());
    eventually(|| {
        let offset = primary.info("replication").int("master_repl_offset");
        thread::sleep(Duration::from_millis(100));
        let info = replica.info("replication");
        info.text("master_link_status") == "up" && info.int("master_repl_offset") >= offset
    })
}

fn full_syncs(server: &Server) -> i64 {
    server.client().info("stats").int("sync_full")
}

/// Restarts the replica and makes it the primary. Returns how many full synchronisations that took.
fn upgrade(primary: &Server, replica: &mut Server) -> i64 {
    let before = full_syncs(primary);
    replica.client().ok("CONFIG REWRITE");
    replica.stop();
    replica.restart();
    assert!(catches_up(primary, replica), "the replica never caught up");
    primary.client().ok("FAILOVER");
    let has_stepped_down = || primary.client().info("replication").text("role") == "slave";
    assert!(eventually(has_stepped_down) && catches_up(replica, primary), "the failover hangs");
    full_syncs(primary) - before + full_syncs(replica)
}
