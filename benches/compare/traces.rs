//! Sequences of keys for measuring hit ratios: those in `--traces`, or else made-up ones.

use std::{path::Path, process::Command};

use fastrand::Rng;

use crate::{options::Options, support::system_program};

/// Of a longer trace, only the start is played.
const MAX_REQUESTS: u64 = 1_500_000;
const MADE_UP_REQUESTS: u64 = 600_000;

/// Each with its name.
pub fn all(options: &Options) -> Vec<(String, Vec<u64>)> {
    let Some(folder) = &options.traces else { return made_up(options.scaled(MADE_UP_REQUESTS)) };
    let files = folder.read_dir().expect("the folder of traces");
    let mut files: Vec<_> = files.map(|file| file.expect("a file").file_name()).collect();
    files.sort();
    let trace = |file: &std::ffi::OsString| {
        let name = file.to_str()?.strip_suffix(".trace.xz")?;
        Some((name.to_owned(), read(&folder.join(file), options.scaled(MAX_REQUESTS))))
    };
    files.iter().filter_map(trace).collect()
}

fn read(path: &Path, most: u64) -> Vec<u64> {
    let xz = system_program("xz").expect("xz is installed");
    let unpacked = Command::new(xz).arg("-dc").arg(path).output().expect("xz runs");
    assert!(unpacked.status.success(), "xz cannot unpack {}", path.display());
    let numbers = unpacked.stdout.as_chunks().0.iter().take(most as usize);
    numbers.map(|&bytes| u32::from_be_bytes(bytes).into()).collect()
}

fn made_up(requests: u64) -> Vec<(String, Vec<u64>)> {
    const KEYS: u64 = 100_000;
    let trace = |name: &str, key: &mut dyn FnMut(u64) -> u64| {
        (name.to_owned(), (0..requests).map(key).collect())
    };
    let [mut flat, mut usual, mut steep] = [0.7, 0.9, 1.0].map(|exponent| zipf(KEYS, exponent));
    vec![
        trace("Zipf 0.7", &mut |_| flat()),
        trace("Zipf 1.0", &mut |_| steep()),
        trace("Loop of 3,000", &mut |at| at % 3000),
        trace("Loop of 12,000", &mut |at| at % 12_000),
        trace("Zipf 0.9 with scans", &mut |at| {
            if at % 30_000 < 20_000 { usual() } else { KEYS + at }
        }),
        trace("Zipf 0.9 that moves", &mut |at| at / 100_000 * KEYS + usual()),
    ]
}

fn zipf(keys: u64, exponent: f64) -> impl FnMut() -> u64 {
    let (mut rng, mut total) = (Rng::with_seed(3), 0.0);
    let add = |rank| {
        total += (rank as f64).powf(-exponent);
        total
    };
    let sums: Vec<f64> = (1..=keys).map(add).collect();
    move || {
        let point = rng.f64() * total;
        sums.partition_point(|&sum| sum < point) as u64
    }
}
