//! The library beside moka, foyer and quick_cache, in operations for each second of the process's
//! CPU time, so that background threads count too.

mod caches;
pub mod hybrid;
mod values;

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Instant,
};

use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::{Builder, Runtime};

use crate::{
    contender::on_all_cores,
    options::Options,
    plan::Order,
    report::{Better, Report, Row, median},
    requests::{KEY_BYTES, KeyPicker, write_key},
};
use caches::{Contestant, Foyer, Moka, Quick, Seawall};
use values::{Blob, User, Values};

const REQUESTS: u64 = 2_000_000;
const OPERATIONS_PER_CLOCK_READ: usize = 250;

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Hit,
    LoaderHit,
    EvictingInsert,
    LoaderMiss,
}

impl Operation {
    fn name(self) -> &'static str {
        match self {
            Self::Hit => "hit",
            Self::LoaderHit => "hit through a loader",
            Self::EvictingInsert => "insert that evicts",
            Self::LoaderMiss => "miss through a loader",
        }
    }
}

/// Keys of equal length, end to end.
struct Keys(String);

impl Keys {
    fn of(numbers: impl Iterator<Item = u64>) -> Self {
        let mut text = Vec::new();
        numbers.for_each(|number| write_key(&mut text, number));
        Self(String::from_utf8(text).expect("keys are text"))
    }

    fn picked(order: Order, among: u64, count: u64) -> Self {
        let mut picker = KeyPicker::new(order, among);
        Self::of((0..count).map(|_| picker.next()))
    }

    /// So many keys from the place `first` on, round and round.
    fn run(&self, first: usize, count: usize) -> impl Iterator<Item = &str> {
        let mut end = first * KEY_BYTES % self.0.len();
        (0..count).map(move |_| {
            end = if end == self.0.len() { KEY_BYTES } else { end + KEY_BYTES };
            &self.0[end - KEY_BYTES..end]
        })
    }
}

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

pub fn measure(options: &Options, report: &mut Report) {
    on_all_cores(|| {
        let runtime = Runtime::new().expect("a runtime");
        measure_values::<Blob<64>>(&runtime, options, report);
        measure_values::<Blob<4096>>(&runtime, options, report);
        measure_values::<User>(&runtime, options, report);
    });
}

fn measure_values<V: Values>(runtime: &Runtime, options: &Options, report: &mut Report) {
    use Operation::*;
    let (held, requests) = (options.scaled(V::KEYS), options.scaled(REQUESTS));
    for operation in [Hit, LoaderHit, EvictingInsert, LoaderMiss] {
        let hits = matches!(operation, Hit | LoaderHit);
        let name = |threads: usize| {
            format!("{}, {}, {threads} thread{}", V::NAME, operation.name(), ["", "s"][threads - 1])
        };
        let rows = Vec::from_iter((1..=2).filter(|&it| options.wants("embedded", &name(it))));
        if rows.is_empty() {
            continue;
        }
        let (keys, capacity, filled) = match hits {
            true => (Keys::picked(Order::Zipf, held, requests), 2 * held, held),
            false => (Keys::of(held..held + requests), held.min(100_000), held.min(100_000)),
        };
        // Opened outside a test's kind of runtime, whose clock Seawall would follow.
        let caches = runtime.block_on(async {
            (
                Entrant::<Seawall<V>>::filled(capacity, filled, operation).await,
                Entrant::<Moka<V>>::filled(capacity, filled, operation).await,
                Entrant::<Foyer<V>>::filled(capacity, filled, operation).await,
                Entrant::<Quick<V>>::filled(capacity, filled, operation).await,
            )
        });
        for threads in rows {
            let race = Race { runtime, keys: &keys, operation, threads, options };
            let round = |_| {
                [race.run(&caches.0), race.run(&caches.1), race.run(&caches.2), race.run(&caches.3)]
            };
            let rounds = Vec::from_iter((0..options.rounds).map(round));
            let [ours, moka, foyer, quick] =
                [0, 1, 2, 3].map(|at| median(rounds.iter().map(|round| round[at])));
            let figures = [("Seawall", ours), ("moka", moka), ("foyer", foyer)];
            let figures = figures.map(|(name, rate)| (name.to_owned(), rate));
            let target = if V::HAS_TARGETS { 2.0 } else { 1.0 };
            let row = Row::new(&name(threads), "M/s", Better::Higher, figures, Some(target));
            let target = V::HAS_TARGETS.then_some(if hits { 1.0 } else { 0.5 });
            let missed = if target.is_some_and(|it| ours / quick < it) { " missed" } else { "" };
            report.add(
                row.beside("quick_cache M/s", [crate::report::figure(quick)])
                    .beside("Ratio to it", [format!("{:.2}x", ours / quick)])
                    .beside("Its target", target.map(|target| format!("{target}x{missed}"))),
            );
        }
    }
}

/// A cache, and how many keys it has been asked for, so that each round goes on from the last.
struct Entrant<C> {
    cache: C,
    asked: AtomicUsize,
}

impl<C: Contestant> Entrant<C> {
    async fn filled(capacity: u64, count: u64, operation: Operation) -> Self {
        let cache = C::with_capacity(capacity).await;
        for key in Keys::of(0..count).run(0, count as usize) {
            match operation {
                Operation::LoaderHit => cache.load(key).await,
                _ => cache.insert(key).await,
            }
        }
        cache.settle().await;
        Self { cache, asked: 0.into() }
    }
}

struct Race<'a> {
    runtime: &'a Runtime,
    keys: &'a Keys,
    operation: Operation,
    threads: usize,
    options: &'a Options,
}

impl Race<'_> {
    /// Millions of operations for each second of CPU time.
    fn run(&self, entrant: &Entrant<impl Contestant>) -> f64 {
        let (asked, started) = (entrant.asked.load(Relaxed), cpu_seconds());
        thread::scope(|scope| {
            for _ in 0..self.threads {
                // A runtime each, so that a cache which spawns its loads pays for no other thread's wake-up.
                let runtime =
                    Builder::new_current_thread().enable_all().build().expect("a runtime");
                scope.spawn(move || runtime.block_on(self.work(entrant)));
            }
        });
        self.runtime.block_on(entrant.cache.settle());
        (entrant.asked.load(Relaxed) - asked) as f64 / (cpu_seconds() - started) / 1e6
    }

    async fn work(&self, Entrant { cache, asked }: &Entrant<impl Contestant>) {
        let started = Instant::now();
        while started.elapsed() < self.options.round {
            let first = asked.fetch_add(OPERATIONS_PER_CLOCK_READ, Relaxed);
            for key in self.keys.run(first, OPERATIONS_PER_CLOCK_READ) {
                match self.operation {
                    Operation::Hit => assert!(cache.get(key).await),
                    Operation::EvictingInsert => cache.insert(key).await,
                    Operation::LoaderHit | Operation::LoaderMiss => cache.load(key).await,
                }
            }
        }
    }
}
