//! What `INFO` and `ROLE` say of replication. Sentinel acts on these fields.

use std::{fmt::Display, sync::atomic::Ordering::Relaxed};

use super::{Replication, upstream::Phase};
use crate::{config::Config, resp::Reply};

pub(crate) type Fields<'a> = &'a mut dyn FnMut(&str, &dyn Display);

/// What metrics say of replication.
pub(crate) struct Standing {
    /// On a replica, whether it is following its primary.
    pub(crate) link_up: Option<bool>,
    pub(crate) offset: u64,
    pub(crate) replicas: usize,
    /// What the replica that is furthest behind has not acknowledged.
    pub(crate) lag_bytes: u64,
}

impl Replication {
    pub(crate) fn standing(&self) -> Standing {
        let link_up = self.primary().map(|it| it.is_up());
        let history = self.history.lock();
        let slowest = history.full_replicas().filter_map(|replica| replica.acknowledged).min();
        Standing {
            link_up,
            offset: history.end(),
            replicas: history.full_replicas().count(),
            lag_bytes: slowest.map_or(0, |offset| history.end().saturating_sub(offset)),
        }
    }

    /// The fields of `INFO replication`.
    pub(crate) fn describe(&self, config: &Config, field: Fields<'_>) {
        // Operators compare offsets before a switchover, so ours must cover every write.
        let _reported_by_the_engine = self.catch_up();
        let failover = self.failover.lock().as_ref().map(|failover| failover.has_stepped_down);
        let primary = self.primary();
        let history = self.history.lock();
        field("role", &if primary.is_some() { "slave" } else { "master" });
        if let Some(primary) = primary {
            let status = primary.status();
            let is_up = primary.is_up();
            let seconds = |since: Option<std::time::Instant>| {
                since.map_or(-1, |at| at.elapsed().as_secs() as i64)
            };
            field("master_host", &primary.host);
            field("master_port", &primary.port);
            field("master_link_status", &if is_up { "up" } else { "down" });
            field("master_last_io_seconds_ago", &seconds(is_up.then_some(status.heard_at)));
            field("master_sync_in_progress", &u8::from(status.phase == Phase::Synchronising));
            field("slave_read_repl_offset", &history.end());
            field("slave_repl_offset", &history.end());
            if !is_up {
                field("master_link_down_since_seconds", &seconds(status.lost_at));
            }
            if let Some(error) = status.last_error {
                field("master_link_error", &error.replace(char::is_control, " "));
            }
            field("slave_priority", &config.replica_priority);
            field("slave_read_only", &u8::from(config.replica_read_only));
            field("replica_announced", &u8::from(config.replica_announced));
        }
        field("connected_slaves", &history.full_replicas().count());
        if config.min_replicas_to_write > 0 {
            field("min_slaves_good_slaves", &super::good_replicas(&history, config));
        }
        for (number, replica) in history.full_replicas().enumerate() {
            let ((ip, port), lag) = (&replica.address, replica.heard_at.elapsed().as_secs());
            let (state, offset) = (
                if replica.online { "online" } else { "send_bulk" },
                replica.acknowledged.unwrap_or(0),
            );
            field(
                &format!("slave{number}"),
                &format_args!("ip={ip},port={port},state={state},offset={offset},lag={lag}"),
            );
        }
        let former = history.former.as_ref();
        field(
            "master_failover_state",
            &match failover {
                None => "no-failover",
                Some(false) => "waiting-for-sync",
                Some(true) => "failover-in-progress",
            },
        );
        field("master_replid", &history.id);
        field("master_replid2", &format_args!("{:0>40}", former.map_or("", |(id, _)| id)));
        field("master_repl_offset", &history.end());
        field("second_repl_offset", &former.map_or(-1, |(_, end)| *end as i64 + 1));
        field("repl_backlog_active", &u8::from(history.recording));
        field("repl_backlog_size", &config.repl_backlog_size);
        field(
            "repl_backlog_first_byte_offset",
            &if history.recording { history.backlog.start() + 1 } else { 0 },
        );
        field("repl_backlog_histlen", &(history.end() - history.backlog.start()));
    }

    /// Its fields of `INFO stats`.
    pub(crate) fn describe_counts(&self, field: Fields<'_>) {
        field("sync_full", &self.counts.full.load(Relaxed));
        field("sync_partial_ok", &self.counts.continued.load(Relaxed));
        field("sync_partial_err", &self.counts.not_continued.load(Relaxed));
        field("unexpected_error_replies", &self.counts.failed_commands.load(Relaxed));
    }

    pub(crate) fn role(&self, reply: &mut Reply) {
        let _reported_by_the_engine = self.catch_up();
        let primary = self.primary();
        let history = self.history.lock();
        let Some(primary) = primary else {
            let online: Vec<_> = history.full_replicas().filter(|replica| replica.online).collect();
            reply.array(3);
            reply.bulk("master");
            reply.int(history.end() as i64);
            reply.array(online.len());
            for replica in online {
                let (ip, port) = replica.address.clone();
                reply.bulks([ip, port.to_string(), replica.acknowledged.unwrap_or(0).to_string()]);
            }
            return;
        };
        let (state, offset) = match primary.status().phase {
            Phase::Connecting => ("connect", -1),
            Phase::Synchronising => ("sync", -1),
            Phase::Following => ("connected", history.end() as i64),
        };
        reply.array(5);
        reply.bulk("slave");
        reply.bulk(&primary.host);
        reply.int(primary.port.into());
        reply.bulk(state);
        reply.int(offset);
    }
}
