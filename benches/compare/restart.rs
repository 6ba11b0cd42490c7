//! The time from starting a server on its data to its first reply to a read.

use std::time::Instant;

use crate::{
    contender::Contender,
    options::Options,
    plan::{Suite, Workload},
    report::{Better, Report, Row},
    support::{Kind, Server},
};

pub fn measure(suite: &Suite, options: &Options, report: &mut Report) {
    for scene in &suite.scenes {
        let times = |&kind| {
            let filled = || {
                let mut contender = Contender::start(kind, scene, options);
                contender.fill(scene);
                if kind != Kind::Seawall {
                    // A snapshot is the fastest thing that a peer can load.
                    contender.server.client().ok("SAVE");
                }
                contender
            };
            let mut contender = None;
            let restart = |workload| {
                // One start of Seawall does work that the next is spared.
                contender.take_if(|_| kind == Kind::Seawall);
                seconds_to_first_reply(&mut contender.get_or_insert_with(filled).server, workload)
            };
            scene.workloads.iter().map(restart).collect::<Vec<_>>()
        };
        let times: Vec<_> = scene.servers.keys().map(times).collect();
        for (index, workload) in scene.workloads.iter().enumerate() {
            let figures = times.iter().map(|seconds| seconds[index]);
            report.add(Row::of_servers(scene, workload, "s", Better::Lower, figures));
        }
    }
}

fn seconds_to_first_reply(server: &mut Server, workload: &Workload) -> f64 {
    if workload.killed {
        server.kill();
    } else {
        server.stop();
    }
    let start = Instant::now();
    server.restart();
    let reply = server.client().ok(&workload.send[0]);
    assert!(!reply.is_nil(), "{:?} lost its data", server.kind());
    start.elapsed().as_secs_f64()
}
