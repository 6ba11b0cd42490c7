//! Follows replication by what `INFO` says of it: who is behind by how much, and who has left.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use serde::Serialize;

/// How long a replica that has left is missed. It may have been retired.
pub(super) const MISSED_FOR: Duration = Duration::from_secs(600);
/// Moments of the stream that are kept, one a tick. A longer lag counts as this long.
const MAX_OFFSETS: usize = 3600;
const MAX_MISSED: usize = 16;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Phase {
    Following,
    Copying,
    Gone,
}

#[derive(Serialize)]
pub(super) struct Replica {
    pub(super) phase: Phase,
    pub(super) bytes_behind: u64,
    /// The age of the oldest write that it has not acknowledged.
    pub(super) seconds_behind: u64,
    #[serde(skip)]
    pub(super) seen: Instant,
}

/// What a replica knows of its primary.
#[derive(Serialize)]
pub(super) struct Primary {
    pub(super) address: String,
    pub(super) is_up: bool,
    pub(super) is_copying: bool,
    pub(super) silent_seconds: u64,
    #[serde(skip)]
    pub(super) error: Option<String>,
}

#[derive(Default, Serialize)]
pub(super) struct Topology {
    pub(super) primary: Option<Primary>,
    /// By their addresses.
    pub(super) replicas: BTreeMap<String, Replica>,
    #[serde(skip)]
    offsets: VecDeque<(u64, Instant)>,
}

impl Topology {
    /// `info` has the fields of `INFO replication`.
    pub(super) fn advance(&mut self, info: &BTreeMap<String, String>, now: Instant) {
        let text = |name: &str| info.get(name).map_or("", String::as_str);
        let was_replica = self.primary.is_some();
        self.primary = info.get("master_host").map(|host| Primary {
            address: format!("{host}:{}", text("master_port")),
            is_up: text("master_link_status") == "up",
            is_copying: text("master_sync_in_progress") == "1",
            silent_seconds: text("master_last_io_seconds_ago").parse().unwrap_or(0),
            error: info.get("master_link_error").cloned(),
        });
        // After a switchover the replicas have not left: they have a new primary.
        if self.primary.is_some() != was_replica {
            self.replicas.clear();
        }
        let end: u64 = text("master_repl_offset").parse().unwrap_or(0);
        self.offsets.retain(|(offset, _)| *offset <= end);
        self.offsets.drain(..self.offsets.len().saturating_sub(MAX_OFFSETS));
        self.offsets.push_back((end, now));

        self.replicas.values_mut().for_each(|replica| replica.phase = Phase::Gone);
        for line in (0..).map_while(|number| info.get(&format!("slave{number}"))) {
            let parts: BTreeMap<_, _> =
                line.split(',').filter_map(|it| it.split_once('=')).collect();
            let part = |name| parts.get(name).copied().unwrap_or_default();
            // Such as `redis-cli --rdb`, which is no server and soon goes.
            if part("port") == "0" {
                continue;
            }
            let offset = part("offset").parse().unwrap_or(0);
            let is_following = part("state") == "online";
            let unacknowledged = self.offsets.iter().find(|(end, _)| *end > offset);
            let replica = Replica {
                phase: if is_following { Phase::Following } else { Phase::Copying },
                bytes_behind: end.saturating_sub(offset),
                seconds_behind: unacknowledged.map_or(0, |(_, at)| (now - *at).as_secs()),
                seen: now,
            };
            self.replicas.insert(format!("{}:{}", part("ip"), part("port")), replica);
        }
        let mut missed = 0;
        self.replicas.retain(|_, replica| {
            missed += usize::from(replica.phase == Phase::Gone);
            replica.phase != Phase::Gone
                || (now - replica.seen < MISSED_FOR && missed <= MAX_MISSED)
        });
    }
}
