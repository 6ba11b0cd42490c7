use bytes::Bytes;

use super::Cache;
use crate::engine::{Listener, Removal};

impl Cache {
    /// Calls `listener` whenever a key that starts with `prefix` loses its value: when that expires,
    /// is evicted, deleted or replaced. Moving to disk is no removal. It hears of each exactly once,
    /// for as long as the cache is open, except of those by a Redis client's `FLUSHDB` or `FLUSHALL`.
    ///
    /// It runs on the thread that removed the key, which may be one of the cache's own, and with no
    /// lock held. So it should be brief, and hand any other work to a channel. If it holds a clone
    /// of the cache, only [`close`](Self::close) closes that.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), seawall::Error> {
    /// # let cache = seawall::Cache::in_memory().await?;
    /// let (sender, mut removals) = tokio::sync::mpsc::unbounded_channel();
    /// cache.on_removal("session:", move |removal| _ = sender.send(removal));
    /// cache.set_with_ttl("session:7", "ada", std::time::Duration::from_millis(1)).await?;
    /// let removal = removals.recv().await.unwrap();
    /// assert_eq!((removal.value.unwrap(), removal.cause), ("ada".into(), seawall::RemovalCause::Expired));
    /// # Ok(()) }
    /// ```
    pub fn on_removal(
        &self,
        prefix: impl AsRef<[u8]>,
        listener: impl Fn(Removal) + Send + Sync + 'static,
    ) {
        let prefix = Bytes::copy_from_slice(prefix.as_ref());
        self.engine().listeners.add(Listener { db: self.db, prefix, call: Box::new(listener) });
    }
}
