//! Clocks, and runtimes that are paused, gone or were never there.

use std::{
    sync::{
        Arc, Barrier,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::{Duration, UNIX_EPOCH},
};

use futures_util::FutureExt;
use seawall::{BoxError, Bytes, Cache, Error, Namespace, Source, SourceBounds, TimeToLive};
use tempfile::TempDir;
use tokio::{
    runtime::{self, Runtime},
    time::{advance, sleep},
};

use super::{HOUR, text};

/// Answers with the id after 10 ms, and counts.
#[derive(Clone, Default)]
struct Echo(Arc<AtomicU64>);

impl Source for Echo {
    async fn load(&self, id: &[u8]) -> Result<Option<Bytes>, BoxError> {
        let is_first = self.0.fetch_add(1, SeqCst) == 0;
        sleep(if id == b"stuck" && is_first { HOUR } else { Duration::from_millis(10) }).await;
        Ok(Some(Bytes::copy_from_slice(id)))
    }
}

fn patient(source: &Echo) -> seawall::Builder {
    let bounds = SourceBounds { timeout: HOUR / 60, ..SourceBounds::default() };
    Cache::builder().namespace(Namespace::new("e:").source_within(source.clone(), bounds))
}

fn test_runtime() -> Runtime {
    runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

#[tokio::test]
async fn ttls_and_sources_follow_a_paused_clock() {
    let source = Echo::default();
    let cache = Cache::builder().namespace(Namespace::new("e:").source(source.clone()));
    let cache = cache.open().await.unwrap();
    tokio::time::pause();
    cache.set_with_ttl("brief", "", Duration::from_millis(1)).await.unwrap();
    cache.set_with_ttl("long", "", HOUR).await.unwrap();
    thread::sleep(Duration::from_millis(150));
    assert!(cache.contains("brief").await.unwrap());
    advance(Duration::from_secs(3)).await;
    assert!(!cache.contains("brief").await.unwrap());
    let left = TimeToLive::Left(HOUR - Duration::from_secs(3));
    assert_eq!(cache.ttl("long").await.unwrap(), Some(left));
    for loads in 1..=2 {
        assert_eq!(text(&cache, "e:1").await.unwrap(), "1");
        assert_eq!(source.0.load(SeqCst), loads);
        advance(HOUR).await;
    }
}

#[tokio::test]
async fn ttls_follow_a_given_clock_from_its_very_start() {
    let seconds = Arc::new(AtomicU64::new(0));
    let clock = seconds.clone();
    let cache =
        Cache::builder().clock(move || UNIX_EPOCH + Duration::from_secs(clock.load(SeqCst)));
    let cache = cache.open().await.unwrap();
    cache.set_with_ttl("key", "", HOUR).await.unwrap();
    seconds.store(3599, SeqCst);
    assert!(cache.contains("key").await.unwrap());
    seconds.store(3601, SeqCst);
    assert!(!cache.contains("key").await.unwrap());
}

#[test]
fn a_cache_outlives_the_runtime_that_opened_it() {
    let (source, first) = (Echo::default(), test_runtime());
    let cache = first.block_on(patient(&source).open()).unwrap();
    let reader = cache.blocking();
    let in_flight = thread::spawn(move || reader.get("e:stuck"));
    first.block_on(async {
        super::eventually("the load has begun", async || source.0.load(SeqCst) == 1).await;
        tokio::time::pause();
    });
    drop(first);
    assert_eq!(in_flight.join().unwrap().unwrap().unwrap(), "stuck");
    for id in ["1", "2"] {
        test_runtime().block_on(async {
            assert_eq!(text(&cache, &format!("e:{id}")).await.unwrap(), id);
            cache.set_with_ttl("brief", "", Duration::from_millis(1)).await.unwrap();
            super::eventually("time goes on", async || !cache.contains("brief").await.unwrap())
                .await;
        });
    }
}

#[test]
fn nothing_needs_a_runtime() {
    let dir = TempDir::new().unwrap();
    let cache = patient(&Echo::default()).dir(&dir).max_memory(1 << 20).open_blocking().unwrap();
    for id in 0..6000u32 {
        cache.set(id.to_le_bytes(), [id as u8; 1000]).unwrap();
    }
    assert_eq!(cache.get(7u32.to_le_bytes()).unwrap().unwrap(), [7; 1000][..]);
    assert_eq!(cache.entries([9, 0, 0]).count(), 1);
    assert_eq!(cache.get("e:1").unwrap().unwrap(), "1");
    cache.invalidate_namespace("e:").unwrap();
    cache.sync_sources(Duration::from_secs(60)).unwrap();
    assert_eq!(cache.command(["SADD", "set", "a"]).unwrap().as_int(), Some(1));

    let mut loading =
        Box::pin(cache.as_async().get_or_load("key", || async { Ok(Some("loaded".into())) }));
    let loaded = std::iter::repeat_with(|| loading.as_mut().now_or_never()).flatten().next();
    assert_eq!(loaded.unwrap().unwrap().unwrap(), "loaded");

    let (typed, loads, together) =
        (cache.typed::<u8, u64>("t:"), AtomicU64::new(0), Barrier::new(8));
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                together.wait();
                let value =
                    typed.get_or_insert_with(&1, || Ok::<_, Error>(loads.fetch_add(1, SeqCst)));
                assert_eq!(value.unwrap(), 0);
            });
        }
    });
    cache.sync().unwrap();
    cache.close().unwrap();
}
