//! A durable cache in front of a slow "database": `cargo run --example read_through`.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use seawall::{BoxError, Bytes, Cache, FilterSync, Namespace, Source};

static QUERIES: AtomicU64 = AtomicU64::new(0);

/// Users 1 to 100 exist.
struct Users;

impl Source for Users {
    async fn load(&self, id: &[u8]) -> Result<Option<Bytes>, BoxError> {
        QUERIES.fetch_add(1, Ordering::Relaxed);
        tokio::time::sleep(Duration::from_millis(20)).await;
        let id: u32 = str::from_utf8(id)?.parse()?;
        Ok((1..=100).contains(&id).then(|| format!("user {id}").into()))
    }

    async fn ids(&self) -> Result<Option<Vec<Bytes>>, BoxError> {
        Ok(Some((1..=100).map(|id: u32| id.to_string().into()).collect()))
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let dir = tempfile::tempdir()?;
    let users = Namespace::new("user:")
        .source(Users)
        .id_range(1..=1_000_000)
        // We promise to `delete` the key of every user that we create.
        .filter_sync(FilterSync::Announced);
    let cache = Cache::builder().dir(&dir).namespace(users).open().await?;

    let mut stampede = tokio::task::JoinSet::new();
    for _ in 0..1000 {
        let cache = cache.clone();
        stampede.spawn(async move { cache.get("user:42").await });
    }
    for user in stampede.join_all().await {
        assert_eq!(user?.unwrap(), "user 42");
    }
    println!("1,000 readers of one cold key: {} query", QUERIES.swap(0, Ordering::Relaxed));

    let absent = cache.get_many((1000..11_000).map(|id| format!("user:{id}"))).await?;
    assert!(absent.iter().all(Option::is_none));
    println!("10,000 ids that do not exist: {} queries", QUERIES.load(Ordering::Relaxed));

    // Keys outside a source's namespace are the cache's own, and outlive the process.
    cache.set("visits", "1").await?;
    cache.close().await?;
    let reopened = Cache::open(&dir).await?;
    println!("after reopening, visits = {:?}", reopened.get("visits").await?.unwrap());
    Ok(reopened.close().await?)
}
