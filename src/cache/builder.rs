use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use tokio::runtime::Handle;

use super::{Blocking, Cache, Owner};
use crate::{
    base::{Clock, Error, ErrorKind, own_runtime, runtime},
    engine::{Engine, EvictionPolicy, Fsync, Limits, Options, STORE_FOLDER},
    keyspace::Db,
    namespace::Namespace,
};

/// The settings of a [`Cache`]. With none it is memory-only and keeps every key.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    dir: Option<PathBuf>,
    limits: Limits,
    eviction: Option<EvictionPolicy>,
    namespaces: Vec<Namespace>,
    namespaces_file: Option<PathBuf>,
    clock: Option<Clock>,
}

impl Builder {
    /// Makes the cache durable, with its store in a folder of its own under `dir`, just as the
    /// server's `dir` does. Data may then be far larger than memory.
    pub fn dir(mut self, dir: impl AsRef<Path>) -> Self {
        self.dir = Some(dir.as_ref().into());
        self
    }

    /// The memory budget in bytes. A durable cache keeps colder keys on disk only, and by default
    /// takes half of the machine's memory.
    pub fn max_memory(mut self, bytes: u64) -> Self {
        self.limits.max_memory = Some(bytes);
        self
    }

    /// The most keys in memory. By default only bytes count.
    pub fn max_entries(mut self, entries: u64) -> Self {
        self.limits.max_entries = Some(entries);
        self
    }

    /// The bound on live stored bytes. By default there is none, or with an eviction policy 10
    /// times the memory budget.
    pub fn max_disk(mut self, bytes: u64) -> Self {
        self.limits.max_disk = Some(bytes);
        self
    }

    /// Which keys may be dropped for room. By default a durable cache drops none, and a
    /// memory-only one that was given a bound drops any.
    pub fn eviction(mut self, policy: EvictionPolicy) -> Self {
        self.eviction = Some(policy);
        self
    }

    /// What a power cut may cost. Default [`Fsync::EverySecond`].
    pub fn fsync(mut self, fsync: Fsync) -> Self {
        self.limits.fsync = fsync;
        self
    }

    /// Adds a namespace.
    pub fn namespace(mut self, namespace: Namespace) -> Self {
        self.namespaces.push(namespace);
        self
    }

    /// Adds the sources and namespaces of a TOML file, as the server reads it. This takes the
    /// `namespaces-file` feature, which the server and each driver bring.
    pub fn namespaces_file(mut self, path: impl AsRef<Path>) -> Self {
        self.namespaces_file = Some(path.as_ref().into());
        self
    }

    /// Where TTLs and lifetimes read the time. By default that is the system's clock, or tokio's
    /// in a test that can pause it.
    ///
    /// ```
    /// # use std::{sync::{Arc, Mutex}, time::{Duration, SystemTime}};
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// let now = Arc::new(Mutex::new(SystemTime::now()));
    /// let clock = now.clone();
    /// let cache = seawall::Cache::builder().clock(move || *clock.lock().unwrap()).open().await?;
    /// cache.set_with_ttl("code", "4711", Duration::from_secs(60)).await?;
    /// *now.lock().unwrap() += Duration::from_secs(61);
    /// assert_eq!(cache.get("code").await?, None);
    /// # Ok(()) }
    /// ```
    pub fn clock(mut self, now: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        self.clock = Some(Clock::Given(Arc::new(now)));
        self
    }

    /// Opens the cache. Its sources are called on the current tokio runtime, which must have timers
    /// enabled. If there is none, or once it has shut down, they are called on a thread of ours.
    pub async fn open(self) -> Result<Cache, Error> {
        let runtime = runtime();
        let opening = runtime.clone().spawn_blocking(move || self.open_on(&runtime));
        opening
            .await
            .map_err(|cause| Error::caused(ErrorKind::Closed, "cannot open the cache", cause))?
    }

    /// Opens the cache from a thread that may block. See [`Blocking`].
    pub fn open_blocking(self) -> Result<Blocking, Error> {
        self.open_on(own_runtime()).map(|cache| cache.blocking())
    }

    fn open_on(self, runtime: &Handle) -> Result<Cache, Error> {
        let Self { dir, limits, eviction, namespaces, namespaces_file, clock } = self;
        let unstated =
            if dir.is_some() { EvictionPolicy::NoEviction } else { EvictionPolicy::AllKeys };
        let options = Options {
            folder: dir.map(|dir| dir.join(STORE_FOLDER)),
            limits: Limits { eviction: eviction.unwrap_or(unstated), ..limits },
            clock: clock.unwrap_or_else(|| Clock::of(runtime)),
            ..Options::default()
        };
        let owner = Owner { engine: Engine::open(options)?, attachment: Default::default() };
        owner.engine.start_shield(namespaces, namespaces_file.as_deref(), runtime)?;
        Ok(Cache { owner: Arc::new(owner), db: Db::FIRST })
    }
}
