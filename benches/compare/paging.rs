//! One collection of four times the budget: filled, used, killed, restarted and backed up, while
//! another client notes its longest wait.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;

use crate::{
    contender::{Contender, on_all_cores},
    options::Options,
    plan::{Scene, Suite, Workload},
    report::figure,
    support::{Client, Kind, Server, split_words},
};

const BUDGET_MB: f64 = 256.0 * 1.048_576;
const MAX_WAIT_MS: f64 = 50.0;
const PIPELINE: u64 = 128;
/// A workload's use is this share of its fill.
const USE_SHARE: u64 = 10;

pub fn measure(suite: &Suite, options: &Options) {
    println!(
        "\n| Collection | Server | Fill k/s | Use k/s | Restart s | Backup s | Peak MB | Worst wait ms | Target |\n\
         |---|---|--:|--:|--:|--:|--:|--:|---|"
    );
    for scene in &suite.scenes {
        for (workload, &kind) in
            scene.workloads.iter().flat_map(|it| scene.servers.keys().map(move |kind| (it, kind)))
        {
            let mut contender = Contender::start(kind, scene, options);
            let figures = on_all_cores(|| run(&mut contender.server, scene, workload));
            let [.., peak, wait] = figures;
            let verdict = match kind {
                Kind::Seawall if peak <= BUDGET_MB && wait < MAX_WAIT_MS => "met",
                Kind::Seawall => "missed",
                _ => "",
            };
            let cells = figures.map(figure).join(" | ");
            println!("| {} | {kind:?} | {cells} | {verdict} |", workload.name);
        }
    }
}

/// The workload's first line adds element `{element}`, and the others use the collection.
fn run(server: &mut Server, scene: &Scene, workload: &Workload) -> [f64; 6] {
    let (fill, uses) = workload.send.split_at(1);
    let (elements, mut rng) = (scene.elements, Rng::with_seed(1));
    let mut use_it = |client: &mut Client| {
        let turns = (0..elements.div_ceil(USE_SHARE)).map(|_| rng.u64(1..=elements));
        send(client, uses, turns, scene.value_bytes)
    };
    let ((fill_rate, use_rate), first_wait) = beside_a_client(server, |client| {
        (send(client, fill, 1..=elements, scene.value_bytes), use_it(client))
    });
    let first_peak = server.memory("VmHWM");

    let killed = Instant::now();
    server.restart();
    let restart = killed.elapsed();
    let (backup, second_wait) = beside_a_client(server, |client| {
        let started = Instant::now();
        client.ok("BGSAVE");
        use_it(client);
        while is_saving(client) {
            thread::sleep(Duration::from_millis(20));
        }
        started.elapsed()
    });
    let peak = first_peak.max(server.memory("VmHWM")) as f64 / 1e6;
    let wait = first_wait.max(second_wait).as_secs_f64() * 1e3;
    [fill_rate, use_rate, restart.as_secs_f64(), backup.as_secs_f64(), peak, wait]
}

fn is_saving(client: &mut Client) -> bool {
    let info = client.info("persistence");
    let field = |suffix| info.0.iter().find(|(name, _)| name.ends_with(suffix)).map(|it| &it.1[..]);
    assert_eq!(field("last_bgsave_status"), Some("ok"));
    field("bgsave_in_progress") == Some("1")
}

/// Returns thousands of commands a second.
fn send(
    client: &mut Client,
    lines: &[String],
    turns: impl Iterator<Item = u64>,
    bytes: usize,
) -> f64 {
    let templates: Vec<_> = lines.iter().map(|line| split_words(line)).collect();
    let (started, mut sent, mut turns) = (Instant::now(), 0, turns.peekable());
    while turns.peek().is_some() {
        let commands = turns.by_ref().take(PIPELINE as usize).flat_map(|element| {
            let word = move |word: &Vec<u8>| match &word[..] {
                b"{element}" => element.to_string().into_bytes(),
                b"{value}" => {
                    let mut value = vec![0; bytes];
                    Rng::with_seed(element).fill(&mut value);
                    value
                }
                _ => word.clone(),
            };
            templates.iter().map(move |words| words.iter().map(word).collect::<Vec<_>>())
        });
        let replies = client.pipeline(commands.collect::<Vec<_>>());
        assert_eq!(replies.iter().find(|reply| reply.is_error("")), None);
        sent += replies.len();
    }
    sent as f64 / started.elapsed().as_secs_f64() / 1e3
}

/// Also returns the longest wait of a client that sets one key a millisecond, in every shard.
fn beside_a_client<T>(server: &Server, work: impl FnOnce(&mut Client) -> T) -> (T, Duration) {
    let (is_done, mut other) = (AtomicBool::new(false), server.client());
    thread::scope(|scope| {
        let prober = scope.spawn(|| {
            let waits = (0..).take_while(|_| !is_done.load(Relaxed)).map(|number: u64| {
                thread::sleep(Duration::from_millis(1));
                let started = Instant::now();
                other.ok(&format!("SET other:{} value", number % 2000));
                started.elapsed()
            });
            waits.max().unwrap_or_default()
        });
        let mut client = server.client();
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&mut client)));
        is_done.store(true, Relaxed);
        let result = result.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        (result, prober.join().expect("the other client is served"))
    })
}
