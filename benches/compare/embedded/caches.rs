//! Each cache as its own manual would have it used. Those that can keep a TTL do.

use std::{convert::Infallible, hint::black_box, time::Duration};

use seawall::{Error, Loaded, Typed};

use super::values::Values;

const TTL: Duration = Duration::from_secs(3600);

pub trait Contestant: Sync {
    async fn with_capacity(entries: u64) -> Self;
    async fn insert(&self, key: &str);
    /// Says whether it was a hit.
    async fn get(&self, key: &str) -> bool;
    async fn load(&self, key: &str);

    /// Lets it catch up on evictions, lest it win by holding more than its capacity.
    async fn settle(&self) {}
}

pub struct Seawall<V: Values>(Typed<String, V::Value, V::Codec>);

impl<V: Values> Contestant for Seawall<V> {
    async fn with_capacity(entries: u64) -> Self {
        let cache = seawall::Cache::builder().max_entries(entries).open().await;
        Self(cache.expect("a memory-only cache").typed("").codec(V::CODEC))
    }

    async fn insert(&self, key: &str) {
        self.0.insert_with_ttl(key, &V::make(), TTL).await.expect("room");
    }

    async fn get(&self, key: &str) -> bool {
        black_box(self.0.get(key).await).is_ok_and(|value| value.is_some())
    }

    async fn load(&self, key: &str) {
        let loaded =
            self.0.get_or_load_with(key, async || Ok::<_, Error>(Loaded::new(V::make()).ttl(TTL)));
        black_box(loaded.await.expect("a value"));
    }
}

pub struct Moka<V: Values>(moka::future::Cache<String, V::Shared>);

impl<V: Values> Contestant for Moka<V> {
    async fn with_capacity(entries: u64) -> Self {
        Self(moka::future::Cache::builder().max_capacity(entries).time_to_live(TTL).build())
    }

    async fn insert(&self, key: &str) {
        self.0.insert(key.into(), V::make().into()).await;
    }

    async fn get(&self, key: &str) -> bool {
        black_box(self.0.get(key).await).is_some()
    }

    async fn load(&self, key: &str) {
        let loaded =
            self.0.try_get_with_by_ref(key, async { Ok::<_, Infallible>(V::make().into()) });
        black_box(loaded.await.expect("a value"));
    }

    async fn settle(&self) {
        self.0.run_pending_tasks().await;
    }
}

/// It hands out entries that share the value, so that needs no `Arc`.
pub struct Foyer<V: Values>(foyer::Cache<String, V::Value>);

impl<V: Values> Contestant for Foyer<V> {
    async fn with_capacity(entries: u64) -> Self {
        Self(foyer::CacheBuilder::new(entries as usize).build())
    }

    async fn insert(&self, key: &str) {
        self.0.insert(key.into(), V::make());
    }

    async fn get(&self, key: &str) -> bool {
        black_box(self.0.get(key)).is_some()
    }

    async fn load(&self, key: &str) {
        let loaded = self.0.get_or_fetch(key, || async { Ok::<_, Infallible>(V::make()) });
        black_box(loaded.await.expect("a value"));
    }
}

pub struct Quick<V: Values>(quick_cache::sync::Cache<String, V::Shared>);

impl<V: Values> Contestant for Quick<V> {
    async fn with_capacity(entries: u64) -> Self {
        Self(quick_cache::sync::Cache::new(entries as usize))
    }

    async fn insert(&self, key: &str) {
        self.0.insert(key.into(), V::make().into());
    }

    async fn get(&self, key: &str) -> bool {
        black_box(self.0.get(key)).is_some()
    }

    async fn load(&self, key: &str) {
        let loaded =
            self.0.get_or_insert_async(key, async { Ok::<_, Infallible>(V::make().into()) });
        black_box(loaded.await.expect("a value"));
    }
}
