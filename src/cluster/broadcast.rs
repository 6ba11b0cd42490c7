//! Has the primary of every other shard run a purge, an invalidation or a warm-up.

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{Cluster, Directory, Endpoint, Id, node_timeout};
use crate::base::{Error, ErrorKind};

const RETRY: Duration = Duration::from_millis(50);
const PURGE: &[u8] = b"sw.purge";
/// With so many tags waiting for one shard, further purges that cannot wait are refused.
const MAX_OWED_TAGS: usize = 100_000;

/// The tags that each shard has yet to purge. It has an entry while a task is telling it.
#[derive(Default)]
pub(super) struct OwedPurges(Mutex<HashMap<Id, BTreeSet<Vec<u8>>>>);

impl Cluster {
    /// Those that hold keys, or may soon.
    fn other_shards(&self, directory: &Directory) -> Vec<Id> {
        let view = directory.view();
        let others = view.map.shards.iter().filter(|(id, shard)| {
            shard.run != self.run && (view.map.is_in_use(id) || shard.is_up(&view.presences))
        });
        others.map(|(id, _)| id.clone()).collect()
    }

    /// Tries for as long as a failover may take. Work that is longer than a purge may go on for as
    /// long as its node is up.
    async fn tell(&self, directory: &Directory, id: &Id, words: &[Vec<u8>]) -> Result<(), Error> {
        let deadline = Instant::now() + 2 * node_timeout(&self.peers.config.load());
        loop {
            let map = directory.view().map;
            let Some(shard) = map.shards.get(id) else { return Ok(()) };
            let endpoint @ Endpoint { ip, port, .. } = &map.nodes[&shard.primary].endpoint;
            let may_answer = || {
                let view = directory.view();
                view.map.shards.get(id).is_some_and(|it| it.run == shard.run)
                    && (Instant::now() < deadline
                        || (words[0] != PURGE && shard.is_up(&view.presences)))
            };
            let give_up = async {
                while may_answer() {
                    sleep(RETRY).await;
                }
            };
            let reason = tokio::select! {
                answer = self.peers.ask(endpoint, words) => match answer {
                    Ok(_) => return Ok(()),
                    Err(reason) => reason,
                },
                () = give_up => "it does not answer".into(),
            };
            let is_final = ["ERR", "NOPERM", "UNAVAILABLE"].iter().any(|it| reason.starts_with(it));
            if is_final || Instant::now() > deadline {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    format!("the node {ip}:{port} has not done it: {reason}"),
                ));
            }
            sleep(RETRY).await;
        }
    }

    /// The command must bear repeating.
    pub(crate) async fn broadcast(&self, words: &[Vec<u8>]) -> Result<(), Error> {
        let Some(directory) = &self.directory else { return Ok(()) };
        loop {
            let (before, shards) = (directory.view().map, self.other_shards(directory));
            // One that fails must not keep it from the others.
            let told = join_all(shards.iter().map(|id| self.tell(directory, id, words))).await;
            told.into_iter().collect::<Result<(), _>>()?;
            // A copy may have moved from a shard that had not heard yet to one that had.
            if directory.view().map.moves == before.moves {
                return Ok(());
            }
        }
    }

    /// For a purge in a transaction or a script, which cannot wait. Each shard is tried until it
    /// has done it.
    pub(crate) fn purge_soon(self: &Arc<Self>, tags: &[&[u8]]) -> Result<(), Error> {
        let Some(directory) = &self.directory else { return Ok(()) };
        let mut owed = self.owed_purges.0.lock();
        if owed.values().any(|tags| tags.len() >= MAX_OWED_TAGS) {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "too many purges are waiting for a shard",
            ));
        }
        for shard in self.other_shards(directory) {
            let entry = owed.entry(shard);
            if let Entry::Vacant(entry) = &entry {
                tokio::spawn(self.clone().deliver_purges(directory.clone(), entry.key().clone()));
            }
            entry.or_default().extend(tags.iter().map(|tag| tag.to_vec()));
        }
        Ok(())
    }

    async fn deliver_purges(self: Arc<Self>, directory: Arc<Directory>, shard: Id) {
        loop {
            let tags = {
                let mut owed = self.owed_purges.0.lock();
                match owed.get_mut(&shard).map(std::mem::take).filter(|tags| !tags.is_empty()) {
                    Some(tags) => tags,
                    None => return drop(owed.remove(&shard)),
                }
            };
            let words: Vec<_> = [PURGE.to_vec()].into_iter().chain(tags).collect();
            while let Err(error) = self.tell(&directory, &shard, &words).await {
                tracing::warn!("A purge is still owed: {error}");
                sleep(node_timeout(&self.peers.config.load())).await;
            }
        }
    }
}
