//! The stream of changes that this server has made or followed, and the replicas that read it.

use std::{
    task::Waker,
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;

use super::{
    Safety,
    backlog::{Backlog, Home, Offset},
    resume::Saved,
};
use crate::{
    rdb::{Dialect, Feature},
    store::Bookmark,
};

/// How long the stream is kept for a replica that has left, however much that is.
const MAX_ABSENCE: Duration = Duration::from_secs(600);
const MAX_ABSENT: usize = 64;
const MAX_EARLIER_IDS: usize = 8;

/// A replica's host, and the port that it listens on.
pub(crate) type Address = (String, u16);

pub(super) struct History {
    /// Two servers with the same id and offset hold the same owned keys.
    pub(super) id: String,
    /// The id that it went by before a promotion or a restart, and the offset up to which that holds.
    pub(super) former: Option<(String, Offset)>,
    /// The former ones before that, for a replica that has missed several changes of id.
    earlier: Vec<(String, Offset)>,
    /// Until a first replica comes nothing is recorded, and the id promises nothing.
    pub(super) recording: bool,
    /// The stream comes from a primary, and not from our own log.
    pub(super) is_followed: bool,
    /// The database that such a stream has selected at its end.
    pub(super) db: i64,
    pub(super) backlog: Backlog,
    /// Where the last change ends. Pings may follow it.
    pub(super) last_change: Offset,
    /// For each [`Feature`], where the last command that needs it ends.
    pub(super) last_uses: [Offset; Feature::ALL.len()],
    /// An offset, and the place in the log at which the data was as of that offset.
    pub(super) anchor: (Offset, Bookmark),
    /// Which opening of the store this is.
    pub(super) opening: u64,
    pub(super) replicas: Vec<Replica>,
    absent: Vec<Absent>,
    pub(super) bounds: Bounds,
    /// In a cluster, the runs of the replicas that may take over. Only they count for `WAIT`.
    pub(super) successors: Option<Vec<String>>,
}

/// Why a server reads the stream.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) enum Purpose {
    #[default]
    Copy,
    /// It is a replica in our cluster, and this is the id of its run.
    Member(String),
    /// It takes over the slots of the move with this id.
    Move(String),
}

#[derive(Clone, Copy)]
pub(super) struct Bounds {
    /// How much is kept although no replica is known to need it.
    pub(super) kept_bytes: u64,
    /// How far a replica may fall behind.
    pub(super) lag_bytes: u64,
    /// The same while the backlog cannot be written to files.
    pub(super) lag_in_memory_bytes: u64,
}

pub(super) struct Replica {
    pub(super) client: u64,
    pub(super) address: Address,
    pub(super) dialect: Dialect,
    pub(super) purpose: Purpose,
    /// It has all of its snapshot.
    pub(super) online: bool,
    pub(super) sent: Offset,
    pub(super) acknowledged: Option<Offset>,
    pub(super) synced_to_disk: Option<Offset>,
    pub(super) heard_at: Instant,
    /// Its sender, while that has nothing to send.
    pub(super) waker: Option<Waker>,
    dropped: CancellationToken,
}

/// A replica that may be restarting, and would then continue from `offset`.
struct Absent {
    address: Address,
    offset: Offset,
    since: Instant,
}

impl Replica {
    pub(super) fn new(
        client: u64,
        (address, dialect, purpose): (Address, Dialect, Purpose),
        sent: Offset,
        dropped: CancellationToken,
    ) -> Self {
        let (acknowledged, synced_to_disk, waker) = Default::default();
        let (online, heard_at) = (false, Instant::now());
        Self {
            client,
            address,
            dialect,
            purpose,
            online,
            sent,
            acknowledged,
            synced_to_disk,
            heard_at,
            waker,
            dropped,
        }
    }

    pub(super) fn is_for_move(&self) -> bool {
        matches!(self.purpose, Purpose::Move(_))
    }

    fn give_up(&self, reason: &str) {
        tracing::warn!("Dropping the replica {}:{}: {reason}", self.address.0, self.address.1);
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}

/// Forty hexadecimal digits, as Redis names a history or a run.
pub(crate) fn random_id() -> String {
    std::iter::repeat_with(|| fastrand::digit(16)).take(40).collect()
}

impl History {
    pub(super) fn new(home: Home, opening: u64) -> Self {
        let (former, last_uses, anchor, replicas, absent) = Default::default();
        Self {
            id: random_id(),
            former,
            earlier: Vec::new(),
            recording: false,
            is_followed: false,
            db: 0,
            backlog: Backlog::new(home),
            last_change: 0,
            last_uses,
            anchor,
            opening,
            replicas,
            absent,
            bounds: Bounds { kept_bytes: 0, lag_bytes: u64::MAX, lag_in_memory_bytes: u64::MAX },
            successors: None,
        }
    }

    pub(super) fn end(&self) -> Offset {
        self.backlog.end()
    }

    /// How far replicas may be sent the stream. A killed primary goes on from its anchor, so none
    /// may be ahead of that.
    pub(super) fn sendable(&self) -> Offset {
        if self.is_followed { self.end() } else { self.anchor.0 }
    }

    pub(super) fn replica(&mut self, client: u64) -> Option<&mut Replica> {
        self.replicas.iter_mut().find(|replica| replica.client == client)
    }

    /// The links of replicas proper, which hold all of the data.
    pub(super) fn full_replicas(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.iter().filter(|replica| !replica.is_for_move())
    }

    /// How many replicas have confirmed `offset`. In a cluster any successor may be the only one
    /// left to take over, so none counts until all have.
    pub(super) fn confirmations(&self, offset: Offset, safety: Safety) -> usize {
        let confirming = self.full_replicas().filter(|replica| match safety {
            Safety::Received => replica.acknowledged >= Some(offset),
            Safety::OnDisk => replica.synced_to_disk >= Some(offset),
        });
        let Some(runs) = &self.successors else { return confirming.count() };
        let is_successor =
            |it: &&Replica| matches!(&it.purpose, Purpose::Member(run) if runs.contains(run));
        if confirming.filter(is_successor).count() == runs.len() { runs.len() } else { 0 }
    }

    pub(super) fn admit(&mut self, replica: Replica) {
        self.absent.retain(|absent| absent.address != replica.address);
        // After a partition its old link may linger, and must not count a second time.
        self.replicas.retain(|it| it.purpose == Purpose::Copy || it.purpose != replica.purpose);
        self.replicas.push(replica);
    }

    /// Ends the links of some replicas, and keeps what they need to continue.
    pub(super) fn disconnect(&mut self, mut is_meant: impl FnMut(&Replica) -> bool) {
        let gone: Vec<_> = self.replicas.extract_if(.., |replica| is_meant(replica)).collect();
        for replica in gone.iter().filter(|replica| !replica.is_for_move()) {
            replica.acknowledged.inspect(|&offset| self.expect(replica.address.clone(), offset));
        }
    }

    /// Keeps the stream from `offset` on for a while, where that takes no memory.
    pub(super) fn expect(&mut self, address: Address, offset: Offset) {
        if self.backlog.is_lasting() && self.absent.len() < MAX_ABSENT {
            self.absent.push(Absent { address, offset, since: Instant::now() });
        }
    }

    /// Whether a replica that has `id` up to `offset` can go on from there.
    pub(super) fn continues(&self, id: &[u8], offset: Offset, dialect: Dialect) -> bool {
        let mut formers = self.former.iter().chain(&self.earlier);
        let was_ours = formers.any(|(former, end)| id == former.as_bytes() && offset <= *end);
        let suits = |feature: &Feature| {
            feature.is_in(dialect) || self.last_uses[*feature as usize] <= offset
        };
        self.recording
            && (id == self.id.as_bytes() || was_ours)
            && (self.backlog.start()..=self.end()).contains(&offset)
            && Feature::ALL.iter().all(suits)
    }

    /// Goes on under a new id. Replicas learn it by reconnecting, and then continue.
    pub(super) fn rename(&mut self, id: String) {
        let former = std::mem::replace(&mut self.id, id);
        self.earlier.splice(..0, self.former.take());
        self.earlier.truncate(MAX_EARLIER_IDS);
        self.former = self.recording.then_some((former, self.end()));
        self.disconnect(|_| true);
    }

    /// Breaks with all that came before.
    pub(super) fn restart(&mut self, id: String, offset: Offset) {
        (self.id, self.former, self.last_change) = (id, None, offset);
        self.last_uses = Default::default();
        self.earlier.clear();
        self.backlog.restart(offset);
        self.replicas.clear();
        self.absent.clear();
    }

    /// Notes that the latest commands need `feature`, and drops the replicas that lack it before
    /// they are sent any of them.
    pub(super) fn require(&mut self, feature: Feature) {
        self.last_uses[feature as usize] = self.end();
        let lacking = self.replicas.extract_if(.., |replica| !feature.is_in(replica.dialect));
        lacking.for_each(|replica| replica.give_up(&format!("a write uses {feature}")));
    }

    /// Lets replicas have what was appended. It is saved first, so that none of them is ahead of
    /// what a killed process leaves behind.
    pub(super) fn publish(&mut self) {
        if self.backlog.is_lasting() && self.recording {
            let note = Saved::of(self).encode();
            self.backlog.save(&note);
        }
        self.trim();
        self.replicas.iter_mut().filter_map(|replica| replica.waker.take()).for_each(Waker::wake);
    }

    /// Drops the replicas that are too far behind, and frees what no other needs.
    pub(super) fn trim(&mut self) {
        let (end, bounds) = (self.end(), self.bounds);
        let (bound, reason) = match self.backlog.is_stuck() {
            true => (bounds.lag_in_memory_bytes, "the backlog cannot be written to `dir`"),
            false => (bounds.lag_bytes, "that is more than the backlog may hold"),
        };
        let earliest = end.saturating_sub(bound.max(bounds.kept_bytes));
        for replica in self.replicas.extract_if(.., |replica| replica.sent < earliest) {
            replica.give_up(&format!("it is {} bytes behind, and {reason}", end - replica.sent));
        }
        self.absent.retain(|it| it.offset >= earliest && it.since.elapsed() < MAX_ABSENCE);
        let needed = self.replicas.iter().map(|replica| replica.sent);
        let needed = needed.chain(self.absent.iter().map(|absent| absent.offset));
        self.backlog.discard_before(needed.fold(end.saturating_sub(bounds.kept_bytes), u64::min));
    }

    pub(super) fn drop_silent_replicas(&mut self, timeout: Duration) {
        // One that came with SYNC never acknowledges anything.
        self.disconnect(|replica| {
            let is_silent = replica.acknowledged.is_some() && replica.heard_at.elapsed() > timeout;
            is_silent.then(|| replica.give_up("it timed out")).is_some()
        });
    }
}
