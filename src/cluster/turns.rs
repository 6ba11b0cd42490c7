//! Keeps a source's bounds when they are too small to give each node a part.
//!
//! The nodes then form as many groups as the bound allows queries. The first node of each group lends
//! its members one turn at a time. If it cannot be reached they go ahead, which beats an outage.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{
    sync::{self, OwnedMutexGuard},
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Cluster, Endpoint, Id};
use crate::{
    engine::{Turn, TurnRequest, Turns},
    replication::random_id,
};

/// Other nodes may name sources that this one lacks, but not without end.
const MAX_SOURCES: usize = 4096;

#[derive(Default)]
pub(crate) struct Lender {
    by_source: Mutex<HashMap<Vec<u8>, Arc<sync::Mutex<()>>>>,
    lent: Arc<Mutex<HashMap<Vec<u8>, CancellationToken>>>,
}

impl Lender {
    /// Resolves when the turn named `id` begins. It ends when it is given back, but no sooner and no
    /// later than those times, since its holder may die.
    pub(crate) async fn lend(&self, source: &[u8], id: &[u8], [shortest, longest]: [Duration; 2]) {
        let queue = {
            let mut by_source = self.by_source.lock();
            if by_source.len() > MAX_SOURCES {
                by_source.retain(|_, queue| Arc::strong_count(queue) > 1);
            }
            by_source.entry(source.into()).or_default().clone()
        };
        let turn: OwnedMutexGuard<()> = queue.lock_owned().await;
        let (began, lent, id) = (Instant::now(), self.lent.clone(), id.to_vec());
        let given_back = lent.lock().entry(id.clone()).or_default().clone();
        tokio::spawn(async move {
            let _or_its_holder_is_gone = timeout(longest, given_back.cancelled()).await;
            lent.lock().remove(&id);
            sleep_until(began + shortest).await;
            drop(turn);
        });
    }

    pub(crate) fn take_back(&self, id: &[u8]) {
        self.lent.lock().get(id).inspect(|given_back| given_back.cancel());
    }
}

pub(super) struct Borrower {
    pub(super) cluster: Weak<Cluster>,
    /// All the nodes that share the bounds, in their order.
    pub(super) nodes: Vec<(Id, Endpoint)>,
}

struct Borrowed {
    cluster: Arc<Cluster>,
    /// `None` is this node.
    lender: Option<Endpoint>,
    id: Id,
}

impl Turns for Borrower {
    fn take(&self, request: TurnRequest) -> BoxFuture<'static, Turn> {
        let (cluster, lender) = (self.cluster.upgrade(), self.nodes.get(request.group).cloned());
        let taking = async move {
            let (cluster, (node, endpoint)) = cluster.zip(lender)?;
            let is_up = cluster.presences().contains_key(&node);
            // While its lender is down, a node only takes turns with itself.
            let lender = Some(endpoint).filter(|_| node != cluster.id && is_up);
            let turn = Borrowed { cluster, lender, id: random_id() };
            let TurnRequest { source, shortest, longest, .. } = request;
            match &turn.lender {
                None => {
                    turn.cluster
                        .lender
                        .lend(source.as_bytes(), turn.id.as_bytes(), [shortest, longest])
                        .await
                }
                Some(lender) => {
                    let [shortest_ms, longest_ms] =
                        [shortest, longest].map(|it| it.as_millis().to_string());
                    let words = ["SW.NODE", "BORROW", &source, &turn.id, &shortest_ms, &longest_ms];
                    let _or_we_go_ahead =
                        timeout(2 * longest, turn.cluster.peers.ask(lender, &words)).await;
                }
            }
            Some(turn)
        };
        taking.map(|turn| Box::new(turn) as Turn).boxed()
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let (cluster, id) = (self.cluster.clone(), std::mem::take(&mut self.id));
        let Some(lender) = self.lender.take() else {
            return cluster.lender.take_back(id.as_bytes());
        };
        crate::base::runtime().spawn(async move {
            let (words, patience) =
                (["SW.NODE", "RETURN", &id], super::node_timeout(&cluster.peers.config.load()));
            let _ends_by_itself_too = timeout(patience, cluster.peers.ask(&lender, &words)).await;
        });
    }
}
