//! A source's bounds hold for a whole cluster, so each node keeps to its part of them.

use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::namespace::SourceServer;

pub(crate) struct Sharing {
    /// This node's place among those that load from sources, and their number.
    pub(crate) place: usize,
    pub(crate) nodes: usize,
    pub(crate) turns: Box<dyn Turns>,
}

/// Lets the nodes of a group ask a source one at a time.
pub(crate) trait Turns: Send + Sync {
    fn take(&self, request: TurnRequest) -> BoxFuture<'static, Turn>;
}

/// Dropping it ends the turn.
pub(crate) type Turn = Box<dyn Send>;

pub(crate) struct TurnRequest {
    pub(crate) source: String,
    /// The place of the group's first node.
    pub(crate) group: usize,
    pub(crate) shortest: Duration,
    pub(crate) longest: Duration,
}

impl Sharing {
    /// With more nodes than the bound it is 1, and each query needs a [turn](Self::turn_for).
    pub(super) fn part_of(&self, bound: usize) -> usize {
        (bound / self.nodes + usize::from(self.place < bound % self.nodes)).max(1)
    }

    /// `None` if the parts alone keep the bounds.
    pub(super) fn turn_for(&self, source: &SourceServer) -> Option<BoxFuture<'static, Turn>> {
        let (bounds, max_qps) = (&source.bounds, source.bounds.max_qps as usize);
        let groups = bounds.max_concurrency.min(max_qps);
        (groups < self.nodes).then(|| {
            self.turns.take(TurnRequest {
                source: source.name.clone(),
                group: self.place % groups,
                shortest: Duration::from_secs((max_qps < self.nodes).into()),
                longest: bounds.timeout,
            })
        })
    }
}
