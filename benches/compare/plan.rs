//! `workloads.toml`, narrowed and scaled by the command line.

use std::{collections::BTreeMap, fmt};

use serde::Deserialize;

use crate::{options::Options, routines::Routine, support::Kind};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    setups: BTreeMap<String, Setup>,
    #[serde(rename = "suite")]
    pub suites: Vec<Suite>,
}

/// The servers that compete, each with its arguments, in which `{port}` stands for a free port.
pub type Setup = BTreeMap<Kind, String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Suite {
    name: String,
    pub title: String,
    #[serde(default)]
    pub measure: Measure,
    /// Whether it runs only when named.
    #[serde(default)]
    optional: bool,
    #[serde(default, rename = "scene")]
    pub scenes: Vec<Scene>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    #[default]
    Throughput,
    Latency,
    Memory,
    Restart,
    Stock,
    Routines,
    Library,
    Embedded,
    Hybrid,
    Traces,
    Moves,
    Paging,
    Growth,
    Drill,
    Promises,
    Tags,
    Shop,
}

/// Fresh servers with the same data, and the workloads that run on them in turn.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scene {
    pub setup: String,
    #[serde(skip)]
    pub servers: Setup,
    pub cores: usize,
    pub tls: bool,
    /// Whether each server feeds a replica of its own kind, which runs on the generator's core.
    pub replica: bool,
    /// Whether the fill and sustained workloads last until the server is idle, so that they pay
    /// for their own checkpoints and merges.
    pub settle: bool,
    /// Whether the fill may be answered with `OOM`, as it is by Redis when eviction falls behind.
    pub may_refuse: bool,
    /// The scene is repeated for sizes of value and numbers of elements.
    pub sweep: Option<Sweep>,
    pub keys: u64,
    pub elements: u64,
    pub value_bytes: usize,
    /// Loaded once; `{sha}` stands for it.
    pub script: Option<String>,
    /// Seawall's namespaces file, in which `{port}` stands for a port that nothing listens on.
    pub namespaces: Option<String>,
    /// Sent for each element of each key.
    pub fill: Vec<String>,
    pub workloads: Vec<Workload>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sweep {
    /// The first and the last, with `steps` in all, each the same multiple of the one before.
    pub value_bytes: [usize; 2],
    pub steps: usize,
    /// The steps go round these.
    pub elements: [u64; 2],
}

impl Default for Scene {
    fn default() -> Self {
        Self {
            setup: "memory".to_owned(),
            servers: Setup::new(),
            cores: 1,
            tls: false,
            replica: false,
            settle: false,
            may_refuse: false,
            sweep: None,
            keys: 1_000_000,
            elements: 1,
            value_bytes: 64,
            script: None,
            namespaces: None,
            fill: vec!["SET {key} {value}".to_owned()],
            workloads: Vec::new(),
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Workload {
    pub name: String,
    /// Commands sent together, on one key. With none, the scene's fill is what is measured.
    pub send: Vec<String>,
    /// What is compared of a fill.
    pub figure: Figure,
    pub order: Order,
    pub connections: usize,
    pub pipeline: usize,
    pub subscribers: usize,
    /// Whether a nil reply is expected. Otherwise one fails the run, as an error does.
    pub misses: bool,
    /// Lengthens the rounds, and totals them, so that work done in bursts is counted.
    pub sustain: u32,
    /// A command sent once, early in a latency run.
    pub during: Option<String>,
    /// An earlier workload of the suite to state Seawall's cost against.
    pub baseline: Option<String>,
    /// Whether a restart follows `kill -9` or a clean stop.
    pub killed: bool,
    pub routine: Option<Routine>,
    /// What an element has beside its value. Keys and elements are left out of the memory that a key is said to take.
    pub name_bytes: Option<usize>,
    /// The least ratio to the best peer that meets the goal.
    pub target: Option<f64>,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            name: String::new(),
            send: Vec::new(),
            figure: Figure::Speed,
            order: Order::Uniform,
            connections: 32,
            pipeline: 32,
            subscribers: 0,
            misses: false,
            sustain: 1,
            during: None,
            baseline: None,
            killed: false,
            routine: None,
            name_bytes: None,
            target: None,
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Figure {
    Speed,
    /// The bytes that the server has written to files.
    Written,
    /// The bytes that its files take.
    Disk,
}

/// How keys are picked.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    Uniform,
    Zipf,
    Sequential,
}

impl Plan {
    pub fn load(options: &Options) -> Self {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/compare/workloads.toml");
        let text = std::fs::read_to_string(path).expect("workloads.toml is readable");
        let mut plan: Self = toml::from_str(&text).unwrap_or_else(|error| panic!("{error}"));
        plan.suites.retain_mut(|suite| suite.narrow(options));
        for scene in plan.suites.iter_mut().flat_map(|suite| &mut suite.scenes) {
            scene.servers = plan.setups[&scene.setup].clone();
            scene.servers.retain(|&kind, _| kind == Kind::Seawall || !options.alone);
            let size = if scene.keys == 1 { &mut scene.elements } else { &mut scene.keys };
            *size = options.scaled(*size);
        }
        plan
    }
}

impl Suite {
    /// Drops the workloads that were not asked for, and says whether the suite was.
    fn narrow(&mut self, options: &Options) -> bool {
        if options.selection.is_empty() {
            return !self.optional || options.list;
        }
        let filters = options.selection.iter().filter(|(suite, _)| *suite == self.name);
        let filters: Vec<_> = filters.map(|(_, workload)| workload).collect();
        if self.scenes.is_empty() {
            return !filters.is_empty();
        }
        let names: Vec<_> = self.workload_names().map(str::to_lowercase).collect();
        for scene in &mut self.scenes {
            scene.workloads.retain(|workload| {
                let name = workload.name.to_lowercase();
                filters.iter().any(|&filter| {
                    if names.contains(filter) { name == *filter } else { name.contains(filter) }
                })
            });
        }
        self.scenes.retain(|scene| !scene.workloads.is_empty());
        !self.scenes.is_empty()
    }

    fn workload_names(&self) -> impl Iterator<Item = &str> {
        self.scenes.iter().flat_map(|scene| &scene.workloads).map(|workload| &workload.name[..])
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.suites.iter().try_for_each(|suite| {
            let names: Vec<_> = suite.workload_names().collect();
            writeln!(f, "{}: {}\n    {}", suite.name, suite.title, names.join("; "))
        })
    }
}
