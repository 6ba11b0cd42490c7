//! A namespace's default TTL and its time to idle.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use seawall::{Cache, Error, Namespace, TimeToLive};
use tempfile::TempDir;
use tokio::time::advance;

use super::HOUR;

const MINUTE: Duration = Duration::from_secs(60);

async fn held<const N: usize>(cache: &Cache, keys: [&'static str; N]) -> Vec<&'static str> {
    let mut held = Vec::new();
    for key in keys {
        held.extend(cache.contains(key).await.unwrap().then_some(key));
    }
    held
}

#[tokio::test(start_paused = true)]
async fn every_way_of_making_a_key_takes_the_default_ttl() {
    let cache = Cache::builder().namespace(Namespace::new("n:").default_ttl(HOUR));
    let cache = cache.open().await.unwrap();
    let typed = cache.typed::<String, u8>("n:");
    cache.set("n:set", "").await.unwrap();
    cache.increment("n:counter", 1).await.unwrap();
    cache.command(["HSET", "n:hash", "a", "1"]).await.unwrap();
    typed.insert("typed", &1).await.unwrap();
    typed.get_or_insert_with("loaded", async || Ok::<_, Error>(1)).await.unwrap();
    cache.set_with_ttl("n:own", "", 2 * HOUR).await.unwrap();
    cache.set("outside", "").await.unwrap();
    let keys = ["n:set", "n:counter", "n:hash", "n:typed", "n:loaded", "n:own", "outside"];
    advance(HOUR - MINUTE).await;
    cache.increment("n:counter", 1).await.unwrap();
    assert_eq!(held(&cache, keys).await, keys);
    advance(2 * MINUTE).await;
    assert_eq!(held(&cache, keys).await, ["n:own", "outside"]);
}

#[tokio::test]
async fn a_key_lives_while_it_is_used_but_never_past_its_ttl() {
    let dir = TempDir::new().unwrap();
    for builder in [Cache::builder(), Cache::builder().dir(&dir)] {
        // A cache that is opened again would start from the real time.
        let (began, paused) = (SystemTime::now(), Arc::new(Mutex::new(Duration::ZERO)));
        let advance = |by| *paused.lock().unwrap() += by;
        let elapsed = paused.clone();
        let builder = builder.clock(move || began + *elapsed.lock().unwrap());
        let builder = builder.namespace(Namespace::new("").time_to_idle(10 * MINUTE));
        let mut cache = builder.clone().open().await.unwrap();
        for key in ["read", "only asked about", "expiring"] {
            cache.set(key, "").await.unwrap();
        }
        cache.expire("expiring", HOUR).await.unwrap();
        cache.set_with_ttl("capped", "", HOUR).await.unwrap();
        cache.typed::<(), u8>("typed").insert(&(), &1).await.unwrap();
        let keys = ["read", "typed", "hash", "counter", "capped", "expiring", "only asked about"];
        for minutes in (0..90).step_by(9) {
            if minutes == 27 && dir.path().read_dir().unwrap().next().is_some() {
                cache.close().await.unwrap();
                cache = builder.clone().open().await.unwrap();
            }
            cache.get_many(["read", "typed", "capped", "expiring"]).await.unwrap();
            let fields = cache.command(["HINCRBY", "hash", "a", "1"]).await.unwrap().as_int();
            assert_eq!(fields, Some(cache.increment("counter", 1).await.unwrap()));
            let alive = [7, 6, 4][usize::from(minutes > 10) + usize::from(minutes > 60)];
            assert_eq!(held(&cache, keys).await, keys[..alive], "after {minutes} minutes");
            advance(9 * MINUTE);
        }
        assert!(
            matches!(cache.ttl("read").await.unwrap(), Some(TimeToLive::Left(left)) if left < 2 * MINUTE)
        );
        advance(2 * MINUTE);
        assert!(held(&cache, keys).await.is_empty());
    }
}
