//! Resident memory for each key.

use crate::{
    contender::Contender,
    options::Options,
    plan::{Scene, Suite, Sweep},
    report::{Better, Report, Row},
    requests::KEY_BYTES,
};

/// A step of a sweep has fewer keys than its scene if their values would take more than this.
const MAX_SWEPT_BYTES: u64 = 400 << 20;

pub fn measure(suite: &Suite, options: &Options, report: &mut Report) {
    for scene in suite.scenes.iter().flat_map(steps) {
        let workload = &scene.workloads[0];
        let payload_bytes = workload.name_bytes.map_or(0, |name_bytes| {
            KEY_BYTES + scene.elements as usize * (name_bytes + scene.value_bytes)
        });
        let bytes_per_key = |&kind| {
            let mut contender = Contender::start(kind, &scene, options);
            let empty = contender.server.memory("VmRSS");
            contender.fill(&scene);
            // Lets a table finish growing, and the allocator return what that freed.
            std::thread::sleep(options.round * 2);
            let grown = contender.server.memory("VmRSS").saturating_sub(empty);
            grown as f64 / scene.keys as f64 - payload_bytes as f64
        };
        let figures: Vec<_> = scene.servers.keys().map(bytes_per_key).collect();
        report.add(Row::of_servers(&scene, workload, "bytes", Better::Lower, figures));
    }
}

/// The number of keys varies too, so that tables are met at all stages of their growth.
fn steps(scene: &Scene) -> Vec<Scene> {
    let Some(Sweep { value_bytes: [least, most], steps, elements }) = scene.sweep else {
        return vec![scene.clone()];
    };
    let step = |(step, elements): (usize, u64)| {
        let way = step as f64 / (steps - 1) as f64;
        let value_bytes = (least as f64 * (most as f64 / least as f64).powf(way)).round() as usize;
        let keys = (scene.keys as f64 * 2f64.powf(-way)) as u64;
        let keys = keys.min(MAX_SWEPT_BYTES / (elements * value_bytes as u64)).max(1);
        let mut scene = Scene { keys, elements, value_bytes, ..scene.clone() };
        scene.workloads[0].name += &match elements {
            1 => format!(" of {value_bytes} B"),
            _ => format!(" of {elements} times {value_bytes} B"),
        };
        scene
    };
    (0..steps).zip((elements[0]..=elements[1]).cycle()).map(step).collect()
}
