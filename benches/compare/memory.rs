//! Resident memory for each key.

use crate::{
    contender::Contender,
    options::Options,
    plan::Suite,
    report::{Better, Report, Row},
};

pub fn measure(suite: &Suite, options: &Options, report: &mut Report) {
    for scene in &suite.scenes {
        let workload = &scene.workloads[0];
        let bytes_per_key = |&kind| {
            let mut contender = Contender::start(kind, scene, options);
            let empty = contender.server.memory("VmRSS");
            contender.fill(scene);
            // Lets a table finish growing, and the allocator return what that freed.
            std::thread::sleep(options.round * 2);
            let grown = contender.server.memory("VmRSS").saturating_sub(empty);
            grown as f64 / scene.keys as f64 - workload.payload_bytes
        };
        let figures: Vec<_> = scene.servers.keys().map(bytes_per_key).collect();
        report.add(Row::of_servers(scene, workload, "bytes", Better::Lower, figures));
    }
}
