//! `seawall::Cache`, as a Rust program uses it.

mod commands;
mod lifespans;
mod loaders;
mod runtimes;
mod typed;

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use seawall::{
    BoxError, Bytes, Cache, ErrorKind, EvictionPolicy, FilterSync, Namespace, Source, SourceBounds,
    TimeToLive,
};
use tempfile::TempDir;
use tokio::{
    sync::{Semaphore, oneshot},
    task::JoinSet,
    time::sleep,
};

const HOUR: Duration = Duration::from_secs(3600);

async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    for _ in 0..6000 {
        if holds().await {
            return;
        }
        sleep(Duration::from_millis(10)).await;
    }
    panic!("waited in vain until {what}");
}

async fn text(cache: &Cache, key: &str) -> Option<String> {
    cache.read(key, |value| String::from_utf8_lossy(value).into_owned()).await.unwrap()
}

#[tokio::test]
async fn keys_and_ttls_behave_alike_in_memory_and_on_disk() {
    let dir = TempDir::new().unwrap();
    for cache in [Cache::in_memory().await.unwrap(), Cache::open(&dir).await.unwrap()] {
        let large = vec![7; 100_000];
        cache.set("small", "1").await.unwrap();
        cache.set_with_ttl(b"\xff\0", &large, HOUR).await.unwrap();
        let values = cache.get_many([&b"small"[..], b"none", b"\xff\0"]).await.unwrap();
        assert_eq!(values, [Some("1".into()), None, Some(Bytes::from(large))]);
        assert!(
            matches!(cache.ttl(b"\xff\0").await.unwrap(), Some(TimeToLive::Left(left)) if left > HOUR / 2)
        );
        assert!(cache.persist(b"\xff\0").await.unwrap());
        assert_eq!(cache.ttl(b"\xff\0").await.unwrap(), Some(TimeToLive::Unlimited));
        assert_eq!(cache.select(1).unwrap().get("small").await.unwrap(), None);
        assert_eq!(cache.select(16).unwrap_err().kind(), ErrorKind::Config);

        assert!(cache.expire("small", Duration::from_millis(1)).await.unwrap());
        eventually("it expires unread", async || cache.key_count().await.unwrap() == 1).await;
        assert!(cache.delete(b"\xff\0").await.unwrap() && !cache.delete(b"\xff\0").await.unwrap());
        cache.set_with_ttl("long", "", Duration::MAX).await.unwrap();
        assert!(cache.contains("long").await.unwrap());
        cache.clear().await.unwrap();
        assert_eq!(cache.key_count().await.unwrap(), 0);
    }
}

#[tokio::test]
async fn a_folder_has_one_owner_until_it_is_closed_or_dropped() {
    let dir = TempDir::new().unwrap();
    let first = Cache::open(&dir).await.unwrap();
    first.set("kept", "yes").await.unwrap();
    assert_eq!(Cache::open(&dir).await.unwrap_err().kind(), ErrorKind::Locked);
    first.clone().close().await.unwrap();
    assert_eq!(first.set("late", "no").await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(first.get("kept").await.unwrap_err().kind(), ErrorKind::Closed);

    let second = Cache::open(&dir).await.unwrap();
    second.set("more", "too").await.unwrap();
    drop(second);
    let third = Cache::open(&dir).await.unwrap();
    let values = third.get_many(["kept", "more", "late"]).await.unwrap();
    assert_eq!(values, [Some("yes".into()), Some("too".into()), None]);
}

#[tokio::test]
async fn data_beyond_memory_stays_readable_and_absent_keys_stay_off_the_disk() {
    let dir = TempDir::new().unwrap();
    let cache = Cache::builder().dir(&dir).max_memory(256 << 10).open().await.unwrap();
    let value = |id: u32| Bytes::from(format!("{id:0400}"));
    for id in 0..5000u32 {
        cache.set(id.to_le_bytes(), value(id)).await.unwrap();
    }
    eventually("most keys are on disk only", async || cache.statistics().resident_keys < 1000)
        .await;
    let values = cache.get_many((0..5000u32).map(u32::to_le_bytes)).await.unwrap();
    assert!(values.into_iter().eq((0..5000).map(|id| Some(value(id)))));

    let before = cache.statistics().store_reads;
    assert!(before >= 4000);
    let absent = cache.get_many((5000..25_000u32).map(u32::to_le_bytes)).await.unwrap();
    assert!(absent.iter().all(Option::is_none) && cache.statistics().store_reads - before <= 20);
}

#[tokio::test]
async fn a_bounded_cache_keeps_what_is_used_through_a_scan_or_else_refuses() {
    let cache = Cache::builder().max_entries(1000).open().await.unwrap();
    for round in 0..20_000u32 {
        cache.set(format!("scan {round}"), "").await.unwrap();
        let hot = format!("hot {}", round % 200);
        if cache.get(&hot).await.unwrap().is_none() {
            assert!(round < 4000, "{hot} was evicted in round {round}");
            cache.set(&hot, "").await.unwrap();
        }
    }
    assert!(cache.key_count().await.unwrap() <= 1001);

    let strict = Cache::builder().max_entries(1).eviction(EvictionPolicy::NoEviction);
    let strict = strict.open().await.unwrap();
    for key in ["a", "b"] {
        strict.set(key, "").await.unwrap();
    }
    assert_eq!(strict.set("c", "").await.unwrap_err().kind(), ErrorKind::Full);
}

#[tokio::test]
async fn a_bounded_cache_learns_to_keep_newcomers_that_are_used_once_more() {
    let cache = Cache::builder().max_entries(200).open().await.unwrap();
    let mut late_hits = 0;
    for round in 0..12_000u32 {
        cache.set(round.to_le_bytes(), "").await.unwrap();
        let again = round.wrapping_sub(70).to_le_bytes();
        if cache.get(again).await.unwrap().is_none() {
            cache.set(again, "").await.unwrap();
        } else if round >= 11_000 {
            late_hits += 1;
        }
    }
    assert!(late_hits > 900, "{late_hits} of 1000, where LRU has all");
}

#[tokio::test(flavor = "multi_thread")]
async fn callers_share_one_loader_which_outlives_the_one_who_started_it() {
    let cache = Cache::in_memory().await.unwrap();
    let (release, released) = oneshot::channel();
    let first = cache.get_or_load("key", || async { Ok(released.await.ok()) });
    assert!(tokio::time::timeout(Duration::from_millis(10), first).await.is_err());
    let mut others = JoinSet::new();
    for _ in 0..1000 {
        let cache = cache.clone();
        others.spawn(async move { cache.get_or_load("key", pending).await.unwrap() });
    }
    eventually("all wait", async || cache.statistics().coalesced_waits == 1000).await;
    release.send("loaded".into()).unwrap();
    assert!(others.join_all().await.iter().all(|value| value.as_deref() == Some(b"loaded")));
    assert_eq!(cache.statistics().source_loads, 1);
}

#[tokio::test]
async fn a_loader_that_fails_or_panics_fails_its_waiters_and_stores_nothing() {
    let cache = Cache::in_memory().await.unwrap();
    for panics in [false, true] {
        let loader = move || async move {
            sleep(Duration::from_millis(5)).await;
            assert!(!panics, "on purpose");
            Err("the database is down".into())
        };
        let (first, second) =
            tokio::join!(cache.get_or_load("key", loader), cache.get_or_load("key", pending));
        for error in [first.unwrap_err(), second.unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::Unavailable);
            assert!(
                error.to_string().contains(if panics { "panicked" } else { "is down" }),
                "{error}"
            );
        }
    }
    assert_eq!(cache.get_or_load("key", || async { Ok(None) }).await.unwrap(), None);
    assert_eq!(cache.get_or_load("key", pending).await.unwrap(), None);
    assert_eq!((cache.statistics().null_entries, cache.key_count().await.unwrap()), (1, 0));
}

#[tokio::test]
async fn a_write_beats_a_loader_and_a_stale_value_is_served_while_it_reloads() {
    let brief = Namespace::new("").fresh_for(Duration::from_millis(1)).stale_for(HOUR);
    let cache = Cache::builder().namespace(brief).open().await.unwrap();
    let writer = cache.clone();
    let overtaken = async move {
        writer.set("raced", "written").await?;
        Ok(Some("loaded".into()))
    };
    cache.get_or_load("raced", || overtaken).await.unwrap();
    assert_eq!(text(&cache, "raced").await.unwrap(), "written");

    cache.get_or_load("key", || async { Ok(Some("old".into())) }).await.unwrap();
    sleep(Duration::from_millis(5)).await;
    let (release, released) = oneshot::channel();
    let stale = cache.get_or_load("key", || async { Ok(released.await.ok()) }).await;
    assert_eq!(stale.unwrap().unwrap(), "old");
    assert_eq!(cache.get_or_load("key", pending).await.unwrap().unwrap(), "old");
    release.send("new".into()).unwrap();
    eventually("it is reloaded", async || text(&cache, "key").await.unwrap() == "new").await;
}

/// Ids below 100 exist. Each query takes a permit.
#[derive(Clone)]
struct Numbers {
    queries: Arc<AtomicU64>,
    permits: Arc<Semaphore>,
}

impl Numbers {
    fn answering(queries: usize) -> Self {
        Self { queries: Arc::default(), permits: Arc::new(Semaphore::new(queries)) }
    }
}

impl Source for Numbers {
    async fn load(&self, id: &[u8]) -> Result<Option<Bytes>, BoxError> {
        Ok((id.len() < 3).then(|| Bytes::copy_from_slice(id)))
    }

    fn max_batch(&self) -> usize {
        50
    }

    async fn load_many(&self, ids: &[Bytes]) -> Result<Vec<Option<Bytes>>, BoxError> {
        self.queries.fetch_add(1, SeqCst);
        self.permits.acquire().await?.forget();
        futures_util::future::try_join_all(ids.iter().map(|id| self.load(id))).await
    }

    async fn ids(&self) -> Result<Option<Vec<Bytes>>, BoxError> {
        Ok(Some((0..100).map(|id: u32| id.to_string().into()).collect()))
    }
}

#[tokio::test]
async fn a_source_of_ones_own_is_batched_filtered_and_invalidated() {
    let numbers = Numbers::answering(1000);
    let namespace = Namespace::new("n:").source(numbers.clone()).filter_sync(FilterSync::Announced);
    let cache = Cache::builder().namespace(namespace).open().await.unwrap();
    let values = cache.get_many((0..100).map(|id| format!("n:{id}"))).await.unwrap();
    assert!(values.into_iter().eq((0..100).map(|id: u32| Some(id.to_string().into()))));
    assert_eq!(numbers.queries.load(SeqCst), 2);

    let mut absent = 1000..;
    eventually("the filter answers", async || {
        assert_eq!(text(&cache, &format!("n:{}", absent.next().unwrap())).await, None);
        cache.statistics().filter_rejects > 0
    })
    .await;
    cache.invalidate_namespace("n:").await.unwrap();
    assert_eq!(cache.key_count().await.unwrap(), 0);
    assert_eq!(cache.persist("n:1").await.unwrap_err().kind(), ErrorKind::Refused);
}

#[tokio::test]
async fn a_silent_source_is_unavailable_and_a_wrong_policy_is_named() {
    let bounds = SourceBounds { timeout: Duration::from_millis(50), ..SourceBounds::default() };
    let silent = |prefix| Namespace::new(prefix).source_within(Numbers::answering(0), bounds);
    let cache = Cache::builder().namespace(silent("n:")).namespace(silent("f:").fallback("sorry"));
    let cache = cache.open().await.unwrap();
    assert_eq!(cache.get("n:1").await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(text(&cache, "f:1").await.unwrap(), "sorry");

    for (wrong, named) in
        [(silent("n:").jitter(2.0), "jitter"), (silent("n:").id_pattern("("), "id_pattern")]
    {
        let error = Cache::builder().namespace(wrong).open().await.unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains(named), "{error}");
    }
}

#[tokio::test]
async fn an_owned_key_is_read_again_from_the_store_when_its_freshness_ends() {
    let dir = TempDir::new().unwrap();
    let open = || {
        Cache::builder()
            .dir(&dir)
            .namespace(Namespace::new("a:").fresh_for(Duration::from_millis(1)))
            .open()
    };
    let cache = open().await.unwrap();
    cache.set("a:1", "stored").await.unwrap();
    cache.close().await.unwrap();

    let cache = open().await.unwrap();
    eventually("it is re-read in the background", async || {
        assert_eq!(text(&cache, "a:1").await.unwrap(), "stored");
        cache.statistics().refreshes >= 2
    })
    .await;
    cache.set("a:1", "unsaved").await.unwrap();
    let refreshes = cache.statistics().refreshes;
    for _ in 0..5 {
        sleep(Duration::from_millis(3)).await;
        assert_eq!(text(&cache, "a:1").await.unwrap(), "unsaved");
    }
    assert_eq!(cache.statistics().refreshes, refreshes);
}
