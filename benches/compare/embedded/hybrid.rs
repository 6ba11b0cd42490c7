//! Four times as much data as memory, beside foyer's hybrid cache. Both may drop keys, and read
//! their files through the kernel's page cache.

use std::{hint::black_box, path::Path, time::Instant};

use foyer::{BlockEngineConfig, DeviceBuilder, FsDeviceBuilder, HybridCacheBuilder};
use futures_util::future::join_all;
use seawall::EvictionPolicy;
use tokio::runtime::Runtime;

use super::{Keys, cpu_seconds};
use crate::{
    contender::on_all_cores,
    options::Options,
    plan::Order,
    report::{Better, Report, Row, median},
};

const VALUE_BYTES: usize = 4096;
const DATA_BYTES: u64 = 1 << 30;
const MEMORY_BYTES: u64 = 256 << 20;
const DISK_BYTES: u64 = 4 << 30;
/// Reads in flight at once.
const READERS: usize = 32;
const READS_PER_CLOCK_READ: usize = 16;

trait Hybrid {
    async fn open(dir: &Path, memory_bytes: u64) -> Self;
    async fn insert(&self, key: &str, value: &[u8]);
    async fn hit(&self, key: &str) -> bool;
    /// Waits until the disk has what it was going to get.
    async fn settle(&self);
    async fn close(self);
}

impl Hybrid for seawall::Cache {
    async fn open(dir: &Path, memory_bytes: u64) -> Self {
        let builder = Self::builder().dir(dir).max_memory(memory_bytes).max_disk(DISK_BYTES);
        builder.eviction(EvictionPolicy::AllKeys).open().await.expect("a store")
    }

    async fn insert(&self, key: &str, value: &[u8]) {
        self.set(key, value).await.expect("room");
    }

    async fn hit(&self, key: &str) -> bool {
        black_box(self.get(key).await.expect("a sound store")).is_some()
    }

    async fn settle(&self) {
        self.sync().await.expect("a sound disk");
    }

    async fn close(self) {
        Self::close(&self).await.expect("a sound disk");
    }
}

impl Hybrid for foyer::HybridCache<String, Vec<u8>> {
    async fn open(dir: &Path, memory_bytes: u64) -> Self {
        let device = FsDeviceBuilder::new(dir).with_capacity(DISK_BYTES as usize).build();
        HybridCacheBuilder::new()
            .with_flush_on_close(false)
            .memory(memory_bytes as usize)
            .with_weighter(|key: &String, value: &Vec<u8>| key.len() + value.len())
            .storage()
            .with_engine_config(BlockEngineConfig::new(device.expect("a folder")))
            .build()
            .await
            .expect("a store")
    }

    async fn insert(&self, key: &str, value: &[u8]) {
        Self::insert(self, key.into(), value.into());
    }

    async fn hit(&self, key: &str) -> bool {
        black_box(self.get(key).await.expect("a sound store")).is_some()
    }

    async fn settle(&self) {
        self.storage().wait().await;
    }

    async fn close(self) {
        Self::close(&self).await.expect("a sound disk");
    }
}

/// Thousands of operations for each second of CPU time and of the clock, and the share that was kept or hit.
#[derive(Clone, Copy)]
struct Figures {
    per_cpu_second: f64,
    per_second: f64,
    share: f64,
}

/// `work` says how many operations it did, and how many of them succeeded.
async fn timed(work: impl Future<Output = (usize, usize)>) -> Figures {
    let (started, cpu_started) = (Instant::now(), cpu_seconds());
    let (done, good) = work.await;
    let thousands = done as f64 / 1e3;
    Figures {
        per_cpu_second: thousands / (cpu_seconds() - cpu_started),
        per_second: thousands / started.elapsed().as_secs_f64(),
        share: good as f64 / done as f64,
    }
}

/// The fill, uniform reads and Zipf reads.
async fn run<H: Hybrid>(options: &Options) -> [Figures; 3] {
    let dir = tempfile::tempdir().expect("a temporary folder");
    let cache = H::open(dir.path(), options.scaled(MEMORY_BYTES).max(1 << 20)).await;
    let count = options.scaled(DATA_BYTES / VALUE_BYTES as u64);
    let (all, mut noise) = (Keys::of(0..count), vec![0; 2 * VALUE_BYTES]);
    fastrand::fill(&mut noise);
    let value = || &noise[fastrand::usize(..VALUE_BYTES)..][..VALUE_BYTES];
    let mut fill = timed(async {
        for key in all.run(0, count as usize) {
            cache.insert(key, value()).await;
        }
        cache.settle().await;
        (count as usize, 0)
    })
    .await;
    // A miss costs less than a read from disk, so both get back what they dropped, slowly enough to keep it.
    let mut kept = 0;
    for (number, key) in all.run(0, count as usize).enumerate() {
        match cache.hit(key).await {
            true => kept += 1,
            false => cache.insert(key, value()).await,
        }
        if number % 2048 == 0 {
            cache.settle().await;
        }
    }
    fill.share = f64::from(kept) / count as f64;
    let uniform = read(&cache, &Keys::picked(Order::Uniform, count, 4 * count), options).await;
    let zipf = read(&cache, &Keys::picked(Order::Zipf, count, 16 * count), options).await;
    cache.close().await;
    [fill, uniform, zipf]
}

async fn read(cache: &impl Hybrid, keys: &Keys, options: &Options) -> Figures {
    let asked = std::cell::Cell::new(0);
    let reader = async |started: Instant| {
        let (mut reads, mut hits) = (0, 0);
        while reads == 0 || started.elapsed() < options.round {
            let first = asked.replace(asked.get() + READS_PER_CLOCK_READ);
            for key in keys.run(first, READS_PER_CLOCK_READ) {
                (reads, hits) = (reads + 1, hits + usize::from(cache.hit(key).await));
            }
        }
        (reads, hits)
    };
    let mut rounds = Vec::new();
    // The first round is for memory to take in the hot keys.
    for _ in 0..=options.rounds {
        let readers = join_all((0..READERS).map(|_| reader(Instant::now())));
        let sum = |sum: (usize, usize), (reads, hits)| (sum.0 + reads, sum.1 + hits);
        rounds.push(timed(async { readers.await.into_iter().fold((0, 0), sum) }).await);
    }
    let of = |figure: fn(&Figures) -> f64| median(rounds[1..].iter().map(figure));
    Figures {
        per_cpu_second: of(|it| it.per_cpu_second),
        per_second: of(|it| it.per_second),
        share: of(|it| it.share),
    }
}

pub fn measure(options: &Options, report: &mut Report) {
    let (ours, foyer) = on_all_cores(|| {
        let runtime = Runtime::new().expect("a runtime");
        let ours = runtime.block_on(run::<seawall::Cache>(options));
        (ours, runtime.block_on(run::<foyer::HybridCache<_, _>>(options)))
    });
    let rows = [("fill", 1.0), ("uniform reads", 3.0), ("Zipf reads", 3.0)];
    for (at, (name, target)) in rows.into_iter().enumerate() {
        let both = [ours[at], foyer[at]];
        let figures = ["Seawall", "foyer"]
            .map(str::to_owned)
            .into_iter()
            .zip(both.map(|it| it.per_cpu_second));
        report.add(
            Row::new(name, "k/s", Better::Higher, figures, Some(target))
                .beside("By the clock, k/s", both.map(|it| format!("{:.0}", it.per_second)))
                .beside("Kept or hit, %", both.map(|it| format!("{:.1}", 100.0 * it.share))),
        );
    }
}
