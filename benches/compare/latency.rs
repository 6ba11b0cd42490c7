//! The 99.9th percentile at a fixed rate: half of what the faster peer can do.

use std::thread;

use crate::{
    contender::Contender,
    load::{Load, Pace},
    options::Options,
    plan::Suite,
    report::{Better, Report, Row, figure},
    requests::Requests,
    support::Kind,
};

pub fn measure(suite: &Suite, options: &Options, report: &mut Report) {
    for scene in &suite.scenes {
        for workload in &scene.workloads {
            let requests = Requests::for_workload(scene, workload);
            let start = |kind| {
                let mut contender = Contender::start(kind, scene, options);
                contender.fill(scene);
                let load = Load::connect(&contender, workload);
                (contender, load)
            };
            let peak = |&kind| {
                let (_contender, mut load) = start(kind);
                let outcome = load.run(&requests, Pace::Flat(options.round));
                outcome.commands as f64 / outcome.elapsed.as_secs_f64()
            };
            let pacers =
                scene.servers.keys().filter(|&&kind| options.alone || kind != Kind::Seawall);
            let commands_per_second = pacers.map(peak).fold(0.0, f64::max) / 2.0;
            let length = options.round * options.rounds as u32 * workload.sustain;

            let run = |&kind| {
                let (contender, mut load) = start(kind);
                thread::scope(|scope| {
                    if let Some(command) = &workload.during {
                        let mut client = contender.server.client();
                        scope.spawn(move || {
                            thread::sleep(length / 5);
                            client.ok(command);
                        });
                    }
                    load.run(&requests, Pace::Fixed { commands_per_second, length }).latency
                })
            };
            let latencies: Vec<_> = scene.servers.keys().map(run).collect();
            let at = |quantile| {
                latencies.iter().map(move |all| all.value_at_quantile(quantile) as f64 / 1e3)
            };
            report.add(
                Row::of_servers(scene, workload, "p99.9 ms", Better::Lower, at(0.999))
                    .beside("Rate k/s", [figure(commands_per_second / 1e3)])
                    .beside("Median ms", at(0.5).map(figure))
                    .beside("Worst ms", at(1.0).map(figure)),
            );
        }
    }
}
