//! Operations per server CPU second, in interleaved rounds.

use std::collections::HashMap;

use hdrhistogram::Histogram;

use crate::{
    contender::{Contender, Round},
    load::{Load, Pace},
    options::Options,
    plan::{Figure, Order, Scene, Suite, Workload},
    report::{Better, Report, Row, figure, median},
    requests::Requests,
};

struct Score {
    per_cpu_second: f64,
    per_second: f64,
    p99_micros: Option<u64>,
}

impl Score {
    fn of(rounds: &[Round], p99_micros: Option<u64>) -> Self {
        // The kernel counts in ticks, and a smoke run may use less than one.
        let per_cpu_second = |round: &Round| round.commands / round.cpu_seconds.max(0.01);
        let per_second = |round: &Round| round.commands / round.elapsed.as_secs_f64();
        Self {
            per_cpu_second: median(rounds.iter().map(per_cpu_second)),
            per_second: median(rounds.iter().map(per_second)),
            p99_micros,
        }
    }
}

pub fn measure(suite: &Suite, options: &Options, report: &mut Report) {
    let mut earlier = HashMap::new();
    for scene in &suite.scenes {
        let start = |&kind| {
            let mut contender = Contender::start(kind, scene, options);
            let fill = contender.fill(scene);
            contender.pause();
            (contender, fill)
        };
        let (mut contenders, fills): (Vec<_>, Vec<_>) = scene.servers.keys().map(start).unzip();

        for workload in &scene.workloads {
            let bytes_of = match workload.figure {
                Figure::Speed => None,
                Figure::Written => Some(Contender::written_bytes as fn(&Contender) -> u64),
                Figure::Disk => Some(Contender::disk_bytes as _),
            };
            if let Some(bytes_of) = bytes_of {
                let figures =
                    contenders.iter().map(|each| bytes_of(each) as f64 / scene.keys as f64);
                report.add(Row::of_servers(scene, workload, "bytes a key", Better::Lower, figures));
                continue;
            }
            let scores = if workload.send.is_empty() {
                fills.iter().map(|&fill| Score::of(&[fill], None)).collect()
            } else {
                compete(&mut contenders, scene, workload, options)
            };
            let ours = scores[0].per_cpu_second;
            earlier.insert(&workload.name, ours);

            let figures = scores.iter().map(|score| score.per_cpu_second / 1e3);
            let peaks = contenders.iter().map(|each| each.server.memory("VmHWM") as f64 / 1e6);
            let p99 = |score: &Score| score.p99_micros.map_or("-".into(), |p99| p99.to_string());
            let mut row = Row::of_servers(scene, workload, "k/CPU s", Better::Higher, figures)
                .beside("Wall k/s", scores.iter().map(|score| figure(score.per_second / 1e3)))
                .beside("p99 µs", scores.iter().map(p99))
                .beside("Peak MB", peaks.map(figure));
            if suite.scenes.iter().flat_map(|scene| &scene.workloads).any(|w| w.baseline.is_some())
            {
                let baseline = workload.baseline.as_ref().and_then(|name| earlier.get(name));
                let cost = baseline.map(|baseline| format!("{:.2}x", baseline / ours));
                row = row.beside("Seawall's cost against the first", cost);
            }
            report.add(row);
        }
    }
}

fn compete(
    contenders: &mut [Contender],
    scene: &Scene,
    workload: &Workload,
    options: &Options,
) -> Vec<Score> {
    let requests = Requests::for_workload(scene, workload);
    // A sequential workload is one pass over every key.
    let (rounds, pace) = match workload.order {
        Order::Sequential => (1, Pace::Once),
        _ => (options.rounds, Pace::Flat(options.round * workload.sustain)),
    };
    let warm_up = |contender: &mut Contender| {
        contender.resume();
        let mut load = Load::connect(contender, workload);
        load.run(&requests, Pace::Flat(options.round / 4));
        contender.await_replica();
        contender.bill();
        contender.pause();
        (load, Vec::new(), Histogram::<u64>::new(3).expect("a histogram"))
    };
    let mut tallies: Vec<_> = contenders.iter_mut().map(warm_up).collect();

    for left in (0..rounds).rev() {
        for (contender, (load, rounds, latency)) in contenders.iter_mut().zip(&mut tallies) {
            contender.resume();
            let outcome = load.run(&requests, pace);
            contender.await_replica();
            let settling = if left == 0 && workload.sustain > 1 { contender.settle() } else { 0.0 };
            contender.pause();
            if workload.sustain == 1 || rounds.is_empty() {
                rounds.push(Round::default());
            }
            let round = rounds.last_mut().expect("just pushed");
            round.commands += outcome.commands as f64;
            round.cpu_seconds += settling + contender.bill();
            round.elapsed += outcome.elapsed;
            latency.add(outcome.latency).expect("the histogram grows");
        }
    }
    let scores = tallies.iter();
    scores.map(|(_, rounds, all)| Score::of(rounds, Some(all.value_at_quantile(0.99)))).collect()
}
