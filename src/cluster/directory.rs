//! The map as etcd holds it: following it, changing it, and this node's presence beside it.
//!
//! Each node, shard and move is one key, so a change sends only what differs. Every change also
//! swaps the key `epoch` for the next, which puts all changes in one order.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    etcd::{Etcd, Failure, Record},
    map::{Head, Id, Map, Presence, Presences, Refusal},
    node_timeout,
};
use crate::{
    base::{Error, ErrorKind},
    config::Config,
};

/// etcd takes 128 operations in a transaction, unless it is told otherwise.
const MAX_OPERATIONS: usize = 120;
const RETRY: Duration = Duration::from_millis(50);
const MAX_RETRY: Duration = Duration::from_millis(500);
const RENEWALS_PER_LEASE: u32 = 5;
/// How long a client's request for a change waits for etcd.
const REQUEST_PATIENCE: Duration = Duration::from_secs(10);

/// The latest that this node knows. The map never goes back.
#[derive(Clone, Default)]
pub(crate) struct View {
    pub(crate) map: Arc<Map>,
    pub(crate) presences: Arc<Presences>,
    /// Why etcd cannot be followed now.
    pub(crate) trouble: Option<Error>,
}

pub(crate) struct Directory {
    pub(super) etcd: Etcd,
    prefix: String,
    config: Arc<ArcSwap<Config>>,
    view: watch::Sender<View>,
    registration: Mutex<Registration>,
}

#[derive(Default)]
struct Registration {
    /// This node and its presence, once it has one.
    wanted: Option<(Id, Presence)>,
    is_published: bool,
    /// Its id, and its seconds.
    lease: Option<(i64, u64)>,
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("its keys are text")
}

fn set<T: DeserializeOwned>(
    all: &mut BTreeMap<Id, T>,
    id: &str,
    value: Option<&[u8]>,
) -> serde_json::Result<()> {
    match value {
        Some(value) => drop(all.insert(id.into(), serde_json::from_slice(value)?)),
        None => drop(all.remove(id)),
    }
    Ok(())
}

/// The records that turn `old` into `new`.
fn differences<'a, T: PartialEq + Serialize>(
    folder: String,
    old: &'a BTreeMap<Id, T>,
    new: &'a BTreeMap<Id, T>,
) -> impl Iterator<Item = Record> + 'a {
    let ids = new.keys().chain(old.keys().filter(|id| !new.contains_key(*id)));
    let changed = ids.filter(|id| old.get(*id) != new.get(*id));
    changed.map(move |id| (format!("{folder}/{id}"), new.get(id).map(encode)))
}

impl Directory {
    /// `known` is the map that this node had when it last ran.
    pub(super) fn new(config: Arc<ArcSwap<Config>>, known: Map) -> Result<Self, Error> {
        Ok(Self {
            etcd: Etcd::new(config.clone())?,
            prefix: format!("/seawall/{}/", config.load().cluster_name),
            config,
            view: watch::Sender::new(View { map: known.into(), ..View::default() }),
            registration: Mutex::default(),
        })
    }

    pub(crate) fn view(&self) -> View {
        self.view.borrow().clone()
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<View> {
        self.view.subscribe()
    }

    fn offer(&self, map: &Map) {
        self.view.send_if_modified(|view| {
            let is_newer = map.head.epoch > view.map.head.epoch;
            is_newer.then(|| view.map = map.clone().into()).is_some()
        });
    }

    fn apply(
        &self,
        (map, presences): &mut (Map, Presences),
        records: Vec<Record>,
    ) -> Result<(), Failure> {
        records.iter().try_for_each(|(key, value)| {
            let (name, value) =
                (key.strip_prefix(&self.prefix).unwrap_or_default(), value.as_deref());
            let applied = match name.split_once('/').unwrap_or((name, "")) {
                ("head", _) => value
                    .map(serde_json::from_slice)
                    .transpose()
                    .map(|head| map.head = head.unwrap_or_default()),
                ("nodes", id) => set(&mut map.nodes, id, value),
                ("shards", id) => set(&mut map.shards, id, value),
                ("moves", id) => set(&mut map.moves, id, value),
                ("alive", id) => set(presences, id, value),
                _ => Ok(()),
            };
            applied.map_err(|cause| {
                Failure::Refused(format!("its key {key:?} cannot be read: {cause}"))
            })
        })
    }

    /// Says whether `old` was still what etcd had.
    async fn swap(&self, old: &Map, new: &Map) -> Result<bool, Failure> {
        let key = |name: &str| format!("{}{name}", self.prefix);
        // Unlike the head, this is the same text whichever version has written it.
        let epoch = |Head { cluster, epoch, .. }: &Head| {
            (key("epoch"), (*epoch > 0).then(|| format!("{cluster} {epoch}").into()))
        };
        let records: Vec<_> = differences(key("nodes"), &old.nodes, &new.nodes)
            .chain(differences(key("shards"), &old.shards, &new.shards))
            .chain(differences(key("moves"), &old.moves, &new.moves))
            .chain([(key("head"), Some(encode(&new.head))), epoch(&new.head)])
            .collect();
        // Only the writing back of a whole map takes more than one.
        for records in records.rchunks(MAX_OPERATIONS).rev() {
            if !self.etcd.swap(&epoch(&old.head), records).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Reads everything, with its revision. An etcd that has lost the map, or has an older one from
    /// a backup, is given ours: going back would hand slots to nodes that no longer have their keys.
    async fn read(&self) -> Result<((Map, Presences), i64), Failure> {
        loop {
            let (known, mut stored) = (self.view().map, Default::default());
            let (records, revision) = self.etcd.read(&self.prefix).await?;
            self.apply(&mut stored, records)?;
            let (ours, theirs) = (&known.head, &stored.0.head);
            if ours.epoch > 0 && theirs.epoch > 0 && ours.cluster != theirs.cluster {
                return Err(Failure::Refused(format!(
                    "it has another cluster under {} than the one that this node belongs to",
                    self.prefix
                )));
            } else if theirs.epoch >= ours.epoch {
                self.offer(&stored.0);
                return Ok((stored, revision));
            }
            tracing::warn!(
                "etcd has epoch {} of the cluster's map; writing back {}",
                theirs.epoch,
                ours.epoch
            );
            self.swap(&stored.0, &known).await?;
        }
    }

    /// Makes the view's map as new as etcd's is now, and returns who is present.
    pub(crate) async fn refresh(&self) -> Result<Presences, Error> {
        Ok(self.read().await?.0.1)
    }

    /// Applies `edit` to the latest map. Unless it is dropped, it returns only when the outcome is
    /// certain: a swap that went unanswered is repeated until it or another one has moved the head.
    pub(super) async fn change(
        &self,
        edit: impl Fn(&mut Map, &Presences) -> Result<(), Refusal>,
    ) -> Result<(), Error> {
        loop {
            let View { map: old, presences, .. } = self.view();
            let mut new = Map::clone(&old);
            edit(&mut new, &presences).map_err(|reason| Error::new(ErrorKind::Refused, reason))?;
            if new == *old {
                return Ok(());
            }
            new.head.epoch += 1;
            let mut is_in_doubt = false;
            while self.view.borrow().map.head.epoch == old.head.epoch {
                let failure = match self.swap(&old, &new).await {
                    Ok(true) => {
                        self.offer(&new);
                        return Ok(());
                    }
                    Ok(false) => None,
                    Err(failure) => Some(failure),
                };
                // It may be our own swap that has moved the head.
                let unread = match failure {
                    None | Some(Failure::Refused(_)) => self.read().await.err(),
                    Some(_) => None,
                };
                is_in_doubt |= match (&failure, &unread) {
                    (Some(Failure::Unanswered(_)), _) => true,
                    (Some(Failure::Refused(_)), Some(unread)) => {
                        !matches!(unread, Failure::Refused(_))
                    }
                    _ => false,
                };
                if self.view.borrow().map.head.epoch == old.head.epoch {
                    match failure.or(unread) {
                        Some(failure) if !is_in_doubt => return Err(failure.into()),
                        _ => sleep(RETRY).await,
                    }
                }
            }
        }
    }

    /// [`change`](Self::change) for a client, who does not wait for ever, and may know of a change
    /// that this node has not heard of.
    pub(crate) async fn request(
        &self,
        edit: impl Fn(&mut Map, &Presences) -> Result<(), Refusal>,
    ) -> Result<(), Error> {
        let presences = self.refresh().await?;
        let changed = timeout(REQUEST_PATIENCE, self.change(|map, _| edit(map, &presences))).await;
        changed.map_err(|_| Failure::Unanswered("the change may yet be made".into()))?
    }

    /// Publishes this node's presence. After a failure that is done with the next renewal.
    pub(super) async fn announce(&self, node: &Id, presence: Presence) -> Result<(), Error> {
        let (mut registration, wanted) =
            (self.registration.lock().await, Some((node.clone(), presence)));
        registration.is_published &= registration.wanted == wanted;
        registration.wanted = wanted;
        Ok(self.publish(&mut registration).await?)
    }

    fn lease_seconds(&self) -> u64 {
        node_timeout(&self.config.load()).as_secs().max(1)
    }

    async fn publish(&self, registration: &mut Registration) -> Result<(), Failure> {
        let Some((node, presence)) =
            registration.wanted.as_ref().filter(|_| !registration.is_published)
        else {
            return Ok(());
        };
        let (lease, _) = match registration.lease {
            Some(lease) => lease,
            None => {
                let seconds = self.lease_seconds();
                *registration.lease.insert((self.etcd.grant(seconds).await?, seconds))
            }
        };
        let put =
            self.etcd.put(&format!("{}alive/{node}", self.prefix), &encode(presence), lease).await;
        // The lease may have ended.
        put.inspect_err(|_| registration.lease = None)?;
        registration.is_published = true;
        Ok(())
    }

    async fn keep_lease(&self) -> Result<Infallible, Failure> {
        loop {
            let mut registration = self.registration.lock().await;
            match registration.lease {
                Some((lease, seconds))
                    if seconds == self.lease_seconds() && self.etcd.renew(lease).await? => {}
                _ => (registration.lease, registration.is_published) = (None, false),
            }
            self.publish(&mut registration).await?;
            drop(registration);
            self.view.send_if_modified(|view| {
                view.trouble.take().inspect(|_| tracing::info!("etcd answers again")).is_some()
            });
            sleep(Duration::from_secs(self.lease_seconds()) / RENEWALS_PER_LEASE).await;
        }
    }

    /// Ends the lease, for a node that stops.
    pub(super) async fn withdraw(&self) {
        let registration = std::mem::take(&mut *self.registration.lock().await);
        if let Some((lease, _)) = registration.lease {
            let _ends_by_itself_too = self.etcd.revoke(lease).await;
        }
    }

    async fn watch(&self) -> Result<Infallible, Failure> {
        let (mut stored, revision) = self.read().await?;
        let mut watch = self.etcd.watch(&self.prefix, revision).await?;
        loop {
            let (map, presences) = &stored;
            // One revision of the view has both, so that a new primary is never seen without its presence.
            self.view.send_modify(|view| {
                view.presences = presences.clone().into();
                if map.head.epoch > view.map.head.epoch {
                    view.map = map.clone().into();
                }
            });
            let (epoch, records) = (map.head.epoch, watch.next().await?);
            let own = self.registration.try_lock().ok().and_then(|it| it.wanted.clone());
            let was_present = own.as_ref().is_some_and(|(node, _)| presences.contains_key(node));
            self.apply(&mut stored, records)?;
            if was_present && own.is_some_and(|(node, _)| !stored.1.contains_key(&node)) {
                self.registration.lock().await.is_published = false;
            }
            if stored.0.head.epoch < epoch {
                return Err(Failure::Unanswered("the map was deleted".into()));
            }
        }
    }

    /// Keeps the view and the lease up. A member that is cut off from the others keeps a watch open
    /// in silence, but fails to renew a lease, so both go to one member and move on together.
    pub(super) async fn follow(&self) -> Infallible {
        let mut pause = RETRY;
        loop {
            let began = Instant::now();
            let Err(failure) = tokio::try_join!(self.watch(), self.keep_lease());
            self.view.send_modify(|view| {
                if view.trouble.replace(failure.clone().into()).is_none() {
                    tracing::warn!("Going on with the map as it is, since {failure}");
                }
            });
            self.etcd.rotate();
            pause = if began.elapsed() > MAX_RETRY {
                Duration::ZERO
            } else {
                (pause + RETRY).min(MAX_RETRY)
            };
            sleep(pause).await;
        }
    }
}
