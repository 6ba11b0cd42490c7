//! `redis-benchmark` as it comes, by the clock, against servers that are neither pinned nor configured.

use std::process::Command;

use crate::{
    contender::{Contender, on_all_cores},
    options::Options,
    plan::Suite,
    report::{Better, Report, Row, median},
    support::peer_program,
};

/// Its own default.
const REQUESTS: u64 = 100_000;

pub fn measure(suite: &Suite, options: &Options, report: &mut Report) {
    let program = peer_program("redis", "redis-benchmark").expect("the peers are installed");
    let run = |contender: &Contender| {
        let (port, requests) = (contender.server.port(), options.scaled(REQUESTS));
        let mut command = Command::new(&program);
        command.args(["--csv", "-p", &port.to_string(), "-n", &requests.to_string()]);
        let output = on_all_cores(|| command.output()).expect("redis-benchmark runs");
        assert!(output.status.success(), "redis-benchmark failed");
        rates(&String::from_utf8_lossy(&output.stdout))
    };
    for scene in &suite.scenes {
        let round = |_| {
            let fresh = |&kind| run(&Contender::start(kind, scene, options));
            Vec::from_iter(scene.servers.keys().map(fresh))
        };
        let rounds = Vec::from_iter((0..options.rounds).map(round));
        for (test, (name, _)) in rounds[0][0].iter().enumerate() {
            let figures = scene.servers.keys().enumerate().map(|(server, kind)| {
                (format!("{kind:?}"), median(rounds.iter().map(|round| round[server][test].1)))
            });
            report.add(Row::new(name, "k/s", Better::Higher, figures, scene.workloads[0].target));
        }
    }
}

/// Each test, with its thousands of requests a second.
fn rates(csv: &str) -> Vec<(String, f64)> {
    let rate = |line: &str| {
        let mut cells = line.trim_matches('"').split("\",\"");
        let name = cells.next()?.split(" (").next()?;
        Some((name.to_owned(), cells.next()?.parse::<f64>().ok()? / 1e3))
    };
    csv.lines().filter_map(rate).collect()
}
