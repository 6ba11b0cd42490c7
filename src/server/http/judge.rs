//! Gathers each second what the notices are made from, and keeps the incidents.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{
    cluster::Failures,
    history::{History, Scope},
    incidents::Incidents,
    notices::{self, Notice, State, Tone},
    replicas::Topology,
    service::Service,
    sources,
    verdict::{Finding, Pattern},
};
use crate::{
    config::MaxmemoryPolicy,
    engine::{BreakerState, Mode},
    session::{CommandError, Shared},
};

pub(super) struct Judge {
    pub(super) service: Service,
    pub(super) topology: Topology,
    pub(super) incidents: Incidents,
    pub(super) failed_moves: Failures,
}

type Fields = BTreeMap<String, String>;

fn fields(describe: impl FnOnce(&mut dyn FnMut(&str, &dyn std::fmt::Display))) -> Fields {
    let mut fields = Fields::new();
    describe(&mut |name, value| _ = fields.insert(name.into(), value.to_string()));
    fields
}

impl Judge {
    pub(super) fn begin(shared: &Shared) -> Self {
        let service = Service::begin(&shared.observed.statistics);
        let (topology, incidents, failed_moves) = Default::default();
        Self { service, topology, incidents, failed_moves }
    }

    pub(super) fn advance(&mut self, shared: &Shared, history: &History) {
        let (config, now) = (shared.config.load(), Instant::now());
        self.service.advance(&shared.observed.statistics);
        self.topology.advance(&fields(|field| shared.replication.describe(&config, field)), now);

        let served = self.service.judged();
        // A failure explains the errors in that period, and the two ticks are not in step.
        let echo = Duration::from_secs_f64(served.seconds * 1.2 + 1.0);
        let mut all = sources::notices(history);
        let failing: Vec<_> =
            all.iter().filter(|it| it.weight > 0.0).flat_map(|it| it.prefixes.clone()).collect();
        let (mut traffic, mut bursts) = (Vec::new(), Vec::new());
        for (scope, trail) in &history.trails {
            // Stale copies and crowds follow from an outage, which has its own notice.
            let is_spared =
                trail.latest.source.as_ref().is_some_and(|it| it.breaker != BreakerState::Closed);
            let is_own = |it: &&Finding| {
                it.pattern == Pattern::Penetration
                    || !(is_spared || failing.contains(&scope.prefix) || trail.failed_within(echo))
            };
            let current = trail.findings.values().filter(|(_, seen)| *seen == history.taken_at);
            traffic
                .extend(current.map(|(it, _)| it).filter(is_own).map(|it| of_traffic(scope, it)));
            bursts.extend(trail.bursts.iter().filter(is_own).map(|it| of_traffic(scope, it)));
        }
        let state = State {
            stuck_clients: self.service.stuck_clients(),
            sources_explain: history.trails.values().any(|trail| trail.failed_within(echo))
                || !failing.is_empty(),
            backup_failed: history.backup_failed,
            ..state(shared)
        };
        if let Some(cluster) = shared.cluster.get() {
            all.extend(self.failed_moves.advance(cluster, now));
        }
        all.extend(notices::of_clients(&served, &state));
        all.extend(notices::of_replication(&self.topology, config.repl_ping_replica_period));
        all.extend(traffic);
        self.incidents.advance(all, bursts, now);
    }
}

fn state(shared: &Shared) -> State {
    let (engine, store) = (&shared.engine, shared.engine.storage_report());
    let (memory, mode) = (engine.memory.report(), engine.role.mode());
    let is_full = store.is_none()
        && memory.used_bytes > memory.budget_bytes
        && shared.config.load().maxmemory_policy == MaxmemoryPolicy::NoEviction;
    let states = [
        (is_full, "OOM", "used memory has reached maxmemory"),
        (mode.contains(Mode::TOO_FEW_REPLICAS), "NOREPLICAS", "there are too few good replicas"),
        (
            shared.scripting.busy.is_set(),
            "BUSY",
            "a script has run for longer than busy-reply-threshold",
        ),
    ];
    let states = states.into_iter().filter(|(holds, ..)| *holds);
    let of_store = store.as_ref().and_then(|it| it.refusal.clone()).map(|refusal| {
        let text = CommandError::Engine(refusal).to_string();
        (if text.starts_with("OOM") { "OOM" } else { "IOERR" }, text)
    });
    State {
        refusals: states.map(|(_, code, text)| (code, text.into())).chain(of_store).collect(),
        is_paused: shared.pause.is_on(),
        damage: store.and_then(|it| it.damage).map(|damage| damage.to_string()),
        ..State::default()
    }
}

/// What only takes shard locks can tell, and so belongs to the history's tick.
pub(super) fn has_failed_backup(shared: &Shared) -> bool {
    fields(|field| shared.backups.describe(field))["rdb_last_bgsave_status"] != "ok"
}

fn of_traffic(scope: &Scope, finding: &Finding) -> Notice {
    let (name, tone) = (finding.pattern.name(), if finding.held { Tone::Held } else { Tone::Bad });
    Notice {
        subject: format!("{:?} {}", scope.db, scope.prefix),
        prefixes: Vec::from_iter(scope.db.map(|_| scope.prefix.clone())),
        weight: finding.rate,
        is_routine: finding.is_routine,
        ..Notice::new(name, tone, format!("This looks like cache {name}"), &finding.text, "")
    }
}
