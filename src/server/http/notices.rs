//! Says in words what is wrong. It starts from what clients get, so trouble of a kind that nobody
//! foresaw still shows: as errors, as slowness, or as clients that wait or are dropped.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{
    replicas::{MISSED_FOR, Phase, Topology},
    service::{SLOW_NANOS, Served},
    verdict::percent,
};
use crate::session::{observe::statistics::ErrorCount, vitals::human};

/// Clients cause other errors themselves, and some as a matter of course. They count from this share
/// of the commands, and this number.
const NOTABLE_ERROR_SHARE: f64 = 0.05;
const NOTABLE_ERRORS: u64 = 5;
const GRAVE_ERROR_SHARE: f64 = 0.25;
/// A few slow loads are what a cache is for.
const NOTABLE_WAIT_SHARE: f64 = 0.01;
/// Replicas acknowledge once a second.
const NOTABLE_LAG_SECONDS: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Tone {
    /// An attack that neither the source nor the readers feel much of.
    Held,
    Warn,
    Bad,
}

#[derive(Clone, Debug)]
pub(super) struct Notice {
    /// With the subject, what makes it the same trouble from one second to the next.
    pub(super) kind: &'static str,
    pub(super) subject: String,
    /// The namespaces that it concerns.
    pub(super) prefixes: Vec<String>,
    pub(super) tone: Tone,
    pub(super) title: String,
    pub(super) text: String,
    pub(super) advice: &'static str,
    /// An error's own words, which may name keys and addresses.
    pub(super) cause: Option<String>,
    /// Orders the moments of one incident. The heaviest is its peak.
    pub(super) weight: f64,
    /// It is what any start looks like, and not worth remembering.
    pub(super) is_routine: bool,
}

impl Notice {
    pub(super) fn new(
        kind: &'static str,
        tone: Tone,
        title: impl Into<String>,
        text: impl Into<String>,
        advice: &'static str,
    ) -> Self {
        let (subject, prefixes, cause, weight, is_routine) = Default::default();
        let (title, text) = (title.into(), text.into());
        Self { kind, subject, prefixes, tone, title, text, advice, cause, weight, is_routine }
    }
}

pub(super) fn sentence_list(parts: &[String]) -> String {
    match parts {
        [start @ .., last] if !start.is_empty() => format!("{} and {last}", start.join(", ")),
        _ => parts.concat(),
    }
}

/// The server's state, beside what its clients got.
#[derive(Default)]
pub(super) struct State {
    /// Errors that a command would get now, whether or not one has tried, with their texts.
    pub(super) refusals: Vec<(&'static str, String)>,
    pub(super) stuck_clients: u64,
    pub(super) is_paused: bool,
    pub(super) backup_failed: bool,
    pub(super) damage: Option<String>,
    /// Another notice tells why loads fail or take long.
    pub(super) sources_explain: bool,
}

pub(super) fn of_clients(served: &Served, state: &State) -> Vec<Notice> {
    let mut errors = served.errors.clone();
    for (code, latest) in &state.refusals {
        errors.entry((*code).into()).or_insert(ErrorCount { count: 0, latest: latest.clone() });
    }
    if state.sources_explain {
        errors.remove("UNAVAILABLE");
    }
    let is_busy = state.refusals.iter().any(|(code, _)| *code == "BUSY");
    let (own, others): (BTreeMap<_, _>, BTreeMap<_, _>) =
        errors.into_iter().partition(|(code, error)| refusal(code, &error.latest).is_some());
    let refusals = own.into_iter().filter_map(|(code, error)| {
        let (title, advice) = refusal(&code, &error.latest)?;
        let text = match error.count {
            0 => format!("No command has got {code} yet."),
            count => format!("{} got {code}.", share(count, served)),
        };
        let notice = Notice::new("refusals", Tone::Bad, title, text, advice);
        Some(Notice {
            subject: code,
            weight: error.count as f64,
            cause: Some(error.latest),
            ..notice
        })
    });
    let slowness = slowness(served, state).filter(|_| !is_busy);
    refusals
        .chain(mistakes(&others, served))
        .chain(slowness)
        .chain(the_rest(served, state))
        .collect()
}

fn share(count: u64, served: &Served) -> String {
    let all = served.commands.max(count);
    format!("In {:.0} s, {count} of {all} commands ({})", served.seconds, percent(count, all))
}

/// A title and advice, for an error that tells of the server's state.
fn refusal(code: &str, text: &str) -> Option<(&'static str, &'static str)> {
    Some(match code {
        "OOM" if text.contains("maxmemory") => (
            "Writes are refused at maxmemory",
            "Raise maxmemory, delete keys, or choose a maxmemory-policy that evicts.",
        ),
        "OOM" if text.contains("maxdisk") => (
            "Writes are refused at maxdisk",
            "Raise maxdisk, delete keys, or choose a maxmemory-policy that evicts.",
        ),
        "OOM" => ("Writes are refused for lack of room", "Free space on the disk, or delete keys."),
        "NOREPLICAS" => (
            "Writes are refused by min-replicas-to-write",
            "Too few replicas are within min-replicas-max-lag. Bring one back, or lower the setting.",
        ),
        "READONLY" => (
            "Clients write to this replica",
            "replica-read-only refuses them. Point them at the primary.",
        ),
        "BUSY" => (
            "A script is holding up every client",
            "SCRIPT KILL or FUNCTION KILL ends it, unless it has written. See busy-reply-threshold.",
        ),
        "MASTERDOWN" => (
            "Reads are refused by replica-serve-stale-data",
            "This replica is cut off from its primary.",
        ),
        "CLUSTERDOWN" => (
            "Commands are refused while their slots are down",
            "CLUSTER INFO and CLUSTER NODES show what this node knows.",
        ),
        "LOADING" => ("The data is still loading", "Clients are served once it has ended."),
        "IOERR" | "MISCONF" => ("The disk is failing", "INFO persistence and the log say more."),
        "UNAVAILABLE" => (
            "Reads get no answer from their source",
            "SW.NAMESPACES shows each source's state and bounds.",
        ),
        _ => return None,
    })
}

fn mistakes(errors: &BTreeMap<String, ErrorCount>, served: &Served) -> Option<Notice> {
    let count: u64 = errors.values().map(|it| it.count).sum();
    let part = count as f64 / served.commands.max(count) as f64;
    let (code, commonest) = errors.iter().max_by_key(|(_, error)| error.count)?;
    let text = format!("{} got an error, most often {code}.", share(count, served));
    let tone = if part >= GRAVE_ERROR_SHARE { Tone::Bad } else { Tone::Warn };
    let advice = match code.as_str() {
        "NOAUTH" | "WRONGPASS" | "NOPERM" => "ACL LOG shows wrong passwords and denied commands.",
        _ => "INFO commandstats shows which commands fail.",
    };
    let notice = Notice::new("errors", tone, "Clients are getting errors", text, advice);
    (count >= NOTABLE_ERRORS && part >= NOTABLE_ERROR_SHARE).then(|| Notice {
        cause: Some(commonest.latest.clone()),
        weight: count as f64,
        ..notice
    })
}

fn slowness(served: &Served, state: &State) -> Option<Notice> {
    let millis = |nanos: u64| nanos / 1_000_000;
    let slow =
        |count, verb| format!("{} {verb} over {} ms", share(count, served), millis(SLOW_NANOS));
    let waits_count = served.slow_waits as f64 >= served.commands as f64 * NOTABLE_WAIT_SHARE;
    let (kind, nanos, text, advice) = match served.slowest_run {
        Some((name, nanos)) if served.slow_runs > 0 => {
            let (start, name) =
                (slow(served.slow_runs, "ran for"), name.to_uppercase().replace('|', " "));
            let text = format!("{start}. The slowest, {name}, took about {} ms.", millis(nanos));
            (
                "slow",
                nanos,
                text,
                "SLOWLOG GET lists them. Other clients may have to wait for them.",
            )
        }
        _ if served.slow_waits > 0 && waits_count && !state.sources_explain => {
            let (start, nanos) = (slow(served.slow_waits, "waited"), served.longest_wait_nanos);
            let text = format!("{start}, the longest about {} ms.", millis(nanos));
            (
                "waits",
                nanos,
                text,
                "They wait for a source, the disk, or a script or transaction of another client.",
            )
        }
        _ => return None,
    };
    Some(Notice {
        weight: nanos as f64,
        ..Notice::new(kind, Tone::Warn, "Commands are slow", text, advice)
    })
}

#[rustfmt::skip]
fn the_rest(served: &Served, state: &State) -> impl Iterator<Item = Notice> + use<> {
    let counted = |count: u64, kind, title: &str, what: &str, advice| {
        let notice = Notice::new(kind, Tone::Bad, title, format!("{what}: {count}."), advice);
        (count > 0).then_some(Notice { weight: count as f64, ..notice })
    };
    let is_explained = state.sources_explain || state.refusals.iter().any(|(code, _)| *code == "BUSY");
    [
        counted(if is_explained { 0 } else { state.stuck_clients }, "stuck", "Clients are kept waiting",
            "Clients that have waited for over 2 s", "They wait for a source, the disk, or a script or transaction of another client."),
        counted(served.turned_away, "turned away", "Connections are turned away",
            "Connections refused lately", "See maxclients and protected-mode."),
        counted(served.dropped, "dropped", "Clients are being disconnected", "Clients whose buffers grew too large lately",
            "See client-output-buffer-limit, client-query-buffer-limit and maxmemory-clients."),
        state.is_paused.then(|| Notice::new("paused", Tone::Warn, "Clients are paused",
            "CLIENT PAUSE or a failover holds their commands back.", "CLIENT UNPAUSE lets them go on.")),
        state.backup_failed.then(|| Notice::new("backup", Tone::Warn, "The latest backup failed",
            "The file of dbfilename is out of date.", "The log says why.")),
        state.damage.clone().map(|damage| Notice { cause: Some(damage), ..Notice::new("damage", Tone::Bad,
            "The store is damaged", "Some keys cannot be read.", "Stop the server and run seawall check.") }),
    ]
    .into_iter()
    .flatten()
}

/// A primary pings its replicas every `ping_seconds`.
pub(super) fn of_replication(topology: &Topology, ping_seconds: u64) -> Vec<Notice> {
    let upstream = topology.primary.iter().filter_map(|primary| {
        let (address, stale) = (&primary.address, "This replica's data may be old.");
        let (tone, title) = if primary.is_copying {
            (Tone::Warn, format!("This replica is taking a full copy from {address}"))
        } else if !primary.is_up {
            (Tone::Bad, format!("The primary {address} is out of reach"))
        } else if primary.silent_seconds > ping_seconds + NOTABLE_LAG_SECONDS {
            (
                Tone::Warn,
                format!("The primary {address} has been silent for {} s", primary.silent_seconds),
            )
        } else {
            return None;
        };
        let notice = Notice::new("primary", tone, title, stale, "INFO replication says more.");
        Some(Notice {
            cause: primary.error.clone(),
            weight: primary.silent_seconds as f64,
            ..notice
        })
    });
    let downstream = topology.replicas.iter().filter_map(|(address, replica)| {
        let (bytes, seconds) = (human(replica.bytes_behind), replica.seconds_behind);
        let (state, text, advice, weight) = match replica.phase {
            Phase::Following if seconds < NOTABLE_LAG_SECONDS => return None,
            Phase::Following => (
                "is behind",
                format!("It lacks {bytes}, the writes of the last {seconds} s."),
                "A failover to it would lose those. Check its load and its link.",
                seconds as f64,
            ),
            Phase::Copying => (
                "is taking a full copy",
                "It cannot take over until that has ended.".into(),
                "",
                0.0,
            ),
            Phase::Gone => (
                "has left",
                format!("It was last connected {} s ago.", replica.seen.elapsed().as_secs()),
                "If it was retired, this notice goes by itself after ten minutes.",
                MISSED_FOR.as_secs_f64() + replica.seen.elapsed().as_secs_f64(),
            ),
        };
        let notice = Notice::new(
            "replica",
            Tone::Warn,
            format!("The replica {address} {state}"),
            text,
            advice,
        );
        let is_routine = replica.phase == Phase::Copying;
        Some(Notice { subject: address.clone(), weight, is_routine, ..notice })
    });
    upstream.chain(downstream).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn titles(commands: u64, errors: &[(&str, u64)]) -> Vec<String> {
        let mut served = Served::default();
        (served.seconds, served.commands) = (10.0, commands);
        let error = |count| ErrorCount { count, latest: String::new() };
        served.errors =
            errors.iter().map(|(code, count)| ((*code).into(), error(*count))).collect();
        of_clients(&served, &State::default()).into_iter().map(|notice| notice.title).collect()
    }

    #[test]
    fn one_refusal_counts_and_other_errors_do_by_their_share() {
        assert_eq!(titles(1_000_000, &[("IOERR", 1)]), ["The disk is failing"]);
        assert_eq!(titles(100, &[("NOVEL", 3), ("ERR", 3)]), ["Clients are getting errors"]);
        assert_eq!(titles(0, &[("ERR", 9)]), ["Clients are getting errors"]);
        assert!(
            titles(1000, &[("NOSCRIPT", 20)]).is_empty() && titles(2, &[("ERR", 1)]).is_empty()
        );
    }
}
