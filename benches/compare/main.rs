//! Measures Seawall beside its peers and prints Markdown tables. `--help` says how to run it.

#[path = "../../tests/it/support/mod.rs"]
pub mod support;

mod cluster;
mod contender;
mod drill;
#[cfg(feature = "bench-peers")]
mod embedded;
mod growth;
mod idle;
mod latency;
#[cfg(feature = "bench-peers")]
mod library;
mod load;
mod memory;
mod options;
mod paging;
mod plan;
mod report;
mod requests;
mod restart;
mod routines;
mod stock;
mod throughput;
mod tls;
#[cfg(feature = "bench-peers")]
mod traces;

use std::process::ExitCode;

use options::Options;
use plan::{Measure, Plan};
use report::Report;

fn main() -> ExitCode {
    // This is how a server is started, and so how the benchmark starts itself as the idle one.
    if let [option, port, ..] = &Vec::from_iter(std::env::args().skip(1))[..]
        && option == "--port"
    {
        idle::serve(port.parse().expect("a port")).expect("the idle server's sockets work");
    }
    let options = match Options::parse(std::env::args().skip(1)) {
        Ok(options) => options,
        Err(message) => {
            eprintln!("{message}\n\n{}", options::USAGE);
            return ExitCode::FAILURE;
        }
    };
    let plan = Plan::load(&options);
    if options.list {
        println!("{}\n\n{plan}", options::USAGE);
        return ExitCode::SUCCESS;
    }
    if plan.suites.is_empty() {
        eprintln!("no workload matches; --help lists them");
        return ExitCode::FAILURE;
    }

    support::raise_open_file_limit();
    contender::pin_the_generator();
    let mut report = Report::default();
    let mut drill_chart = None;
    for suite in &plan.suites {
        report.open(&suite.title);
        match suite.measure {
            Measure::Throughput => throughput::measure(suite, &options, &mut report),
            Measure::Latency => latency::measure(suite, &options, &mut report),
            Measure::Memory => memory::measure(suite, &options, &mut report),
            Measure::Routines => routines::measure(suite, &options, &mut report),
            Measure::Stock => stock::measure(suite, &options, &mut report),
            Measure::Restart => restart::measure(suite, &options, &mut report),
            #[cfg(feature = "bench-peers")]
            Measure::Library => library::measure_hits(&options, &mut report),
            #[cfg(feature = "bench-peers")]
            Measure::Traces => library::measure_hit_ratios(&options, &mut report),
            #[cfg(feature = "bench-peers")]
            Measure::Embedded => embedded::measure(&options, &mut report),
            #[cfg(feature = "bench-peers")]
            Measure::Hybrid => embedded::hybrid::measure(&options, &mut report),
            #[cfg(not(feature = "bench-peers"))]
            Measure::Embedded | Measure::Hybrid | Measure::Library | Measure::Traces => {
                println!("\nSkipped: this needs `cargo bench --features bench-peers`.");
            }
            Measure::Moves => cluster::measure(&options, &mut report),
            Measure::Paging => paging::measure(suite, &options),
            Measure::Growth => growth::measure(&options),
            Measure::Promises => drill::promises::measure(&options),
            Measure::Tags => drill::promises::measure_tags(&options),
            Measure::Shop => drill::shop::measure(&options),
            Measure::Drill => drill_chart = Some(drill::run(&options)),
        }
        report.close();
    }
    if let Some(path) = &options.chart {
        let chart =
            drill_chart.filter(|_| plan.suites.len() == 1).unwrap_or_else(|| report.chart());
        std::fs::write(path, chart).expect("the chart's file is writable");
    }
    ExitCode::SUCCESS
}
