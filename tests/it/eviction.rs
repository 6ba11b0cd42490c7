//! Hit ratios of a bounded cache, against the best that any policy could do.

use seawall::Cache;

const ENTRIES: u64 = 200;

/// The share of hits, after a first part in which the cache learns.
async fn hit_ratio(keys: impl ExactSizeIterator<Item = u64>) -> f64 {
    let cache = Cache::builder().max_entries(ENTRIES).open().await.unwrap();
    let (learning, mut hits) = (keys.len() / 2, 0.0);
    for (at, key) in keys.map(u64::to_le_bytes).enumerate() {
        match cache.get(key).await.unwrap() {
            Some(_) => hits += f64::from(at >= learning),
            None => cache.set(key, "").await.unwrap(),
        }
    }
    hits / learning as f64
}

#[tokio::test]
async fn a_loop_that_is_too_long_keeps_the_part_that_fits() {
    for length in [240, 300, 600] {
        let ratio = hit_ratio((0..20 * length as u32).map(|at| u64::from(at) % length)).await;
        assert!(ratio > 0.85 * ENTRIES as f64 / length as f64, "{ratio} on a loop of {length}");
    }
}

#[tokio::test]
async fn steady_popularity_keeps_the_most_popular() {
    // Zipf's law with an exponent of 1, over 50,000 keys. LRU gets 0.73 of the best.
    let (mut random, span) = (fastrand::Rng::with_seed(1), 50_000f64.ln());
    let ratio = hit_ratio((0..60_000).map(|_| (random.f64() * span).exp() as u64)).await;
    let best = (ENTRIES as f64).ln() / span;
    assert!(ratio > 0.88 * best, "{ratio}, where the best is {best}");
}

#[tokio::test]
async fn a_loop_is_learnt_after_traffic_that_favours_the_latest_keys() {
    let key = |at: u32| match at {
        ..8000 => 1000 + at / 2 + at % 2 * 70,
        _ => at % 400,
    };
    let ratio = hit_ratio((0..50_000).map(key).map(u64::from)).await;
    assert!(ratio > 0.35, "{ratio}, where the best is 0.5");
}
