//! The library beside moka and quick_cache: the speed of hits, and hit ratios on traces.

use std::{
    collections::HashSet,
    hint::black_box,
    num::NonZero,
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use tokio::runtime::Runtime;

use crate::{
    contender::on_all_cores,
    options::Options,
    plan::Order,
    report::{Better, Report, Row, median},
    requests::{KeyPicker, write_key},
    traces,
};

const VALUE: &[u8] = &[b'v'; 64];
const TTL: Duration = Duration::from_secs(3600);
const KEYS_PER_CALL: usize = 32;

type Key = [u8; 16];

/// What the benchmark asks of each cache. Those that can keep a TTL do.
trait Contestant: Sync {
    const NAME: &str;
    async fn with_capacity(entries: u64) -> Self;
    async fn insert(&self, key: &Key);
    async fn hit(&self, key: &Key) -> bool;

    /// A hit that looks at the value where it lies, for a cache that can.
    async fn hit_in_place(&self, key: &Key) -> bool {
        self.hit(key).await
    }

    async fn hit_all(&self, keys: &[Key]) -> bool {
        for key in keys {
            if !self.hit(key).await {
                return false;
            }
        }
        true
    }

    /// Lets it catch up on evictions, lest it win by holding more than its capacity.
    async fn settle(&self) {}
}

impl Contestant for seawall::Cache {
    const NAME: &str = "Seawall";

    async fn with_capacity(entries: u64) -> Self {
        Self::builder().max_entries(entries).open().await.expect("a memory-only cache")
    }

    async fn insert(&self, key: &Key) {
        self.set_with_ttl(key, VALUE, TTL).await.expect("room");
    }

    async fn hit(&self, key: &Key) -> bool {
        black_box(self.get(key).await).is_ok_and(|value| value.is_some())
    }

    async fn hit_in_place(&self, key: &Key) -> bool {
        black_box(self.read(key, <[u8]>::len).await).is_ok_and(|length| length.is_some())
    }

    async fn hit_all(&self, keys: &[Key]) -> bool {
        black_box(self.get_many(keys).await).is_ok_and(|values| values.iter().all(Option::is_some))
    }
}

type Moka = moka::future::Cache<Box<[u8]>, Bytes>;

impl Contestant for Moka {
    const NAME: &str = "moka";

    async fn with_capacity(entries: u64) -> Self {
        Self::builder().max_capacity(entries).time_to_live(TTL).build()
    }

    async fn insert(&self, key: &Key) {
        self.insert(key[..].into(), Bytes::copy_from_slice(VALUE)).await;
    }

    async fn hit(&self, key: &Key) -> bool {
        black_box(self.get(&key[..]).await).is_some()
    }

    async fn settle(&self) {
        self.run_pending_tasks().await;
    }
}

type Quick = quick_cache::sync::Cache<Box<[u8]>, Bytes>;

impl Contestant for Quick {
    const NAME: &str = "quick_cache";

    async fn with_capacity(entries: u64) -> Self {
        Self::new(entries as usize)
    }

    async fn insert(&self, key: &Key) {
        self.insert(key[..].into(), Bytes::copy_from_slice(VALUE));
    }

    async fn hit(&self, key: &Key) -> bool {
        black_box(self.get(&key[..])).is_some()
    }
}

fn key(number: u64) -> Key {
    let mut key = Vec::new();
    write_key(&mut key, number);
    key.try_into().expect("16 bytes")
}

pub fn measure_hits(options: &Options, report: &mut Report) {
    let runtime = Runtime::new().expect("a runtime");
    let count = options.scaled(1_000_000);
    let mut picker = KeyPicker::new(Order::Zipf, count);
    let requests: Vec<_> = (0..4 * count).map(|_| key(picker.next())).collect();
    let ours: seawall::Cache = runtime.block_on(filled(count));
    let moka: Moka = runtime.block_on(filled(count));
    let quick: Quick = runtime.block_on(filled(count));

    for (name, threads, call, target) in [
        ("get, 1 thread", 1, Call::Get, Some(1.0)),
        ("get, 2 threads", 2, Call::Get, Some(1.0)),
        ("read, 1 thread", 1, Call::Read, None),
        ("read, 2 threads", 2, Call::Read, None),
        ("get_many, 1 thread", 1, Call::GetMany, Some(2.0)),
        ("get_many, 2 threads", 2, Call::GetMany, Some(2.0)),
    ] {
        let race = Race { runtime: &runtime, requests: &requests, threads, call, options };
        let round = |_| [race.run(&ours), race.run(&moka), race.run(&quick)];
        let rounds: Vec<_> = on_all_cores(|| (0..options.rounds).map(round).collect());
        let rates = [0, 1, 2].map(|index| median(rounds.iter().map(|round| round[index])));
        let names = [seawall::Cache::NAME, Moka::NAME, Quick::NAME].map(str::to_owned);
        let row = Row::new(name, "M/s", Better::Higher, names.into_iter().zip(rates), target);
        report.add(row.beside("Against moka", [format!("{:.2}x", rates[0] / rates[1])]));
    }
}

async fn filled<C: Contestant>(count: u64) -> C {
    let cache = C::with_capacity(2 * count).await;
    for number in 0..count {
        cache.insert(&key(number)).await;
    }
    cache.settle().await;
    cache
}

enum Call {
    Get,
    Read,
    GetMany,
}

struct Race<'a> {
    runtime: &'a Runtime,
    requests: &'a [Key],
    threads: usize,
    call: Call,
    options: &'a Options,
}

impl Race<'_> {
    /// Millions of hits a second, over all the threads.
    fn run(&self, cache: &impl Contestant) -> f64 {
        let shares = self.requests.chunks(self.requests.len().div_ceil(self.threads));
        thread::scope(|scope| {
            let spawn = |share| scope.spawn(move || self.runtime.block_on(self.read(cache, share)));
            let threads: Vec<_> = shares.map(spawn).collect();
            threads.into_iter().map(|thread| thread.join().expect("only hits")).sum::<f64>() / 1e6
        })
    }

    async fn read(&self, cache: &impl Contestant, requests: &[Key]) -> f64 {
        let (start, mut hits) = (Instant::now(), 0);
        for between_clock_reads in requests.chunks(32 * KEYS_PER_CALL).cycle() {
            let keys_per_call = if matches!(self.call, Call::GetMany) { KEYS_PER_CALL } else { 1 };
            for keys in between_clock_reads.chunks(keys_per_call) {
                assert!(match self.call {
                    Call::Get => cache.hit(&keys[0]).await,
                    Call::Read => cache.hit_in_place(&keys[0]).await,
                    Call::GetMany => cache.hit_all(keys).await,
                });
            }
            hits += between_clock_reads.len();
            if start.elapsed() >= self.options.round {
                break;
            }
        }
        hits as f64 / start.elapsed().as_secs_f64()
    }
}

pub fn measure_hit_ratios(options: &Options, report: &mut Report) {
    let runtime = Runtime::new().expect("a runtime");
    for (name, numbers) in traces::all(options) {
        let distinct = numbers.iter().collect::<HashSet<_>>().len() as u64;
        let trace: Vec<_> = numbers.into_iter().map(key).collect();
        for capacity in [250, 1000, 2500, 10_000].into_iter().filter(|&it| it < distinct) {
            let figures = runtime.block_on(async {
                [
                    hit_ratio::<seawall::Cache>(&trace, capacity).await,
                    hit_ratio::<Lru>(&trace, capacity).await,
                    hit_ratio::<Moka>(&trace, capacity).await,
                    hit_ratio::<Quick>(&trace, capacity).await,
                ]
            });
            let best = figures[1..].iter().map(|(_, ratio)| *ratio).fold(0.0, f64::max);
            let lead = format!("{:+.1}", figures[0].1 - best);
            let name = format!("{name}, {capacity} entries");
            report.add(
                Row::new(&name, "%", Better::Higher, figures, None).beside("Points ahead", [lead]),
            );
        }
    }
}

async fn hit_ratio<C: Contestant>(trace: &[Key], capacity: u64) -> (String, f64) {
    let cache = C::with_capacity(capacity).await;
    let mut hits = 0;
    for key in trace {
        if cache.hit(key).await {
            hits += 1;
        } else {
            cache.insert(key).await;
            cache.settle().await;
        }
    }
    (C::NAME.to_owned(), 100.0 * f64::from(hits) / trace.len() as f64)
}

type Lru = parking_lot::Mutex<lru::LruCache<Key, ()>>;

impl Contestant for Lru {
    const NAME: &str = "LRU";

    async fn with_capacity(entries: u64) -> Self {
        Self::new(lru::LruCache::new(NonZero::new(entries as usize).expect("some room")))
    }

    async fn insert(&self, key: &Key) {
        self.lock().put(*key, ());
    }

    async fn hit(&self, key: &Key) -> bool {
        self.lock().get(key).is_some()
    }
}
