//! The command line.

use std::{path::PathBuf, str::FromStr, time::Duration};

pub const USAGE: &str = "\
cargo bench [--features bench-peers] -- [SUITE[/WORKLOAD]]... [OPTION]...

With no suite named, all run but `lru`, `routines`, `stock` and those beside Kvrocks. WORKLOAD is a name, or else part of some.
The feature builds moka, foyer and quick_cache, for the suites `library`, `embedded`, `hybrid` and `traces`.

  --quick         3 rounds of 0.4 s in place of 5 of 1 s
  --smoke         tiny sizes and one short round: checks that it all runs
  --rounds N      interleaved rounds of each workload
  --seconds S     length of a round
  --scale F       multiplies the number of keys, and of elements in huge collections
  --alone         leaves the peers out, as for profiling
  --server PATH   measures this Seawall binary
  --traces DIR    folder of *.trace.xz files of big-endian 32-bit keys, which `traces`
                  plays in place of its made-up traffic
  --chart FILE    also draws the ratios as SVG, or the counts of `drill` when it runs alone
  --help          lists the workloads, which are defined in benches/compare/workloads.toml";

pub struct Options {
    /// Suites, each with the lower-case name of a workload or with nothing.
    pub selection: Vec<(String, String)>,
    pub rounds: usize,
    pub round: Duration,
    pub scale: f64,
    pub alone: bool,
    pub list: bool,
    pub server: Option<PathBuf>,
    pub traces: Option<PathBuf>,
    pub chart: Option<PathBuf>,
}

impl Options {
    pub fn parse(mut args: impl Iterator<Item = String>) -> Result<Self, String> {
        let mut options = Self {
            selection: Vec::new(),
            rounds: 5,
            round: Duration::from_secs(1),
            scale: 1.0,
            alone: false,
            list: false,
            server: None,
            traces: None,
            chart: None,
        };
        // `cargo test --all-targets` runs this program too, unoptimised.
        if cfg!(debug_assertions) {
            options.shrink_to_smoke();
        }
        while let Some(arg) = args.next() {
            match arg.as_str() {
                "--bench" => {}
                "--quick" => (options.rounds, options.round) = (3, Duration::from_millis(400)),
                "--smoke" => options.shrink_to_smoke(),
                "--rounds" => options.rounds = value::<usize>(&arg, args.next())?.max(1),
                "--seconds" => options.round = Duration::from_secs_f64(value(&arg, args.next())?),
                "--scale" => options.scale = value(&arg, args.next())?,
                "--alone" => options.alone = true,
                "--server" => {
                    let path: PathBuf = value(&arg, args.next())?;
                    let found = path.canonicalize();
                    options.server = Some(found.map_err(|error| format!("{path:?}: {error}"))?);
                }
                "--traces" => options.traces = Some(value(&arg, args.next())?),
                "--chart" => options.chart = Some(value(&arg, args.next())?),
                "--help" => options.list = true,
                _ if arg.starts_with('-') => return Err(format!("unknown option {arg}")),
                _ => {
                    let (suite, workload) = arg.split_once('/').unwrap_or((&arg, ""));
                    options.selection.push((suite.to_owned(), workload.to_lowercase()));
                }
            }
        }
        Ok(options)
    }

    fn shrink_to_smoke(&mut self) {
        (self.rounds, self.round, self.scale) = (1, Duration::from_millis(20), 0.0005);
    }

    /// Whether a row of a suite that has no scenes is to be measured.
    pub fn wants(&self, suite: &str, row: &str) -> bool {
        let names =
            |(own, part): &(String, String)| own == suite && row.to_lowercase().contains(part);
        self.selection.is_empty() || self.selection.iter().any(names)
    }

    pub fn scaled(&self, count: u64) -> u64 {
        ((count as f64 * self.scale) as u64).max(1)
    }
}

fn value<T: FromStr>(option: &str, text: Option<String>) -> Result<T, String> {
    text.and_then(|text| text.parse().ok()).ok_or_else(|| format!("{option} needs a valid value"))
}
