//! The `INFO` command. A field of Redis's that has no true value here is left out.

use std::{env, fmt::Display, process, sync::atomic::Ordering::Relaxed};

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::{ANY_STATE, REDIS_VERSION, since_epoch};
use crate::{
    base::ErrorKind,
    config::{Named, Setting},
    engine::{Counter, Mode, Tx},
    resp::Reply,
    session::{
        Acl, Args, Arity, Command, Outcome, Role, SPECS, Session, Shared,
        clients::ClientState,
        observe::Event,
        vitals::{ProcessUsage, human},
    },
};

pub(super) const ROW: Command = Command::session("info", Arity::AtLeast(1), info)
    .flags(ANY_STATE)
    .acl(Acl::DANGEROUS)
    .docs("1.0.0", "O(N)", "[section [section ...]]", "Reports on the server.");

type Section = fn(&mut Info, &Shared, &mut Tx) -> Outcome;

/// Each with whether plain `INFO` includes it.
const SECTIONS: &[(&str, bool, Section)] = &[
    ("Server", true, server),
    ("Clients", true, clients),
    ("Memory", true, memory),
    ("Persistence", true, persistence),
    ("Stats", true, stats),
    ("Replication", true, replication),
    ("CPU", true, cpu),
    ("Hotkeys", true, hotkeys),
    ("Modules", true, modules),
    ("Shield", true, shield),
    ("Commandstats", false, commandstats),
    ("Errorstats", true, errorstats),
    ("Latencystats", false, latencystats),
    ("Cluster", true, cluster),
    ("Keyspace", true, keyspace),
];

struct Info(String);

impl Info {
    fn add(&mut self, name: impl Display, value: impl Display) {
        self.0 += &format!("{name}:{value}").replace(['\r', '\n'], " ");
        self.0 += "\r\n";
    }

    fn flag(&mut self, name: &str, is_set: bool) {
        self.add(name, u8::from(is_set));
    }

    fn bytes(&mut self, name: &str, bytes: u64) {
        self.add(name, bytes);
        self.add(format_args!("{name}_human"), human(bytes));
    }
}

fn info(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    tx.let_reservations_end()?;
    let asked = args.rest();
    let is_asked = |name: &str| asked.iter().any(|word| word.eq_ignore_ascii_case(name.as_bytes()));
    let (wants_all, wants_usual) =
        (is_asked("all") || is_asked("everything"), asked.is_empty() || is_asked("default"));
    let mut sections = Vec::new();
    for (name, is_usual, write) in SECTIONS {
        if wants_all || wants_usual && *is_usual || is_asked(name) {
            let mut section = Info(format!("# {name}\r\n"));
            write(&mut section, &session.shared, tx)?;
            sections.push(section.0);
        }
    }
    reply.text(sections.join("\r\n"));
    Ok(())
}

fn server(info: &mut Info, shared: &Shared, _: &mut Tx) -> Outcome {
    let (config, uptime) = (shared.config.load(), shared.vitals.started.elapsed().as_secs());
    info.add("redis_version", REDIS_VERSION);
    info.add("server_name", "seawall");
    info.add("seawall_version", env!("CARGO_PKG_VERSION"));
    // As in any Redis that was not built from a Git checkout.
    info.add("redis_git_sha1", "00000000");
    info.flag("redis_git_dirty", false);
    info.add("redis_mode", crate::command::cluster::mode(shared));
    info.add("os", format_args!("{} {}", env::consts::OS, env::consts::ARCH));
    info.add("arch_bits", usize::BITS);
    info.add("multiplexing_api", if cfg!(target_os = "linux") { "epoll" } else { "kqueue" });
    info.add("process_id", process::id());
    info.add("process_supervised", config.supervised.name());
    info.add("run_id", &shared.vitals.run_id);
    info.add("tcp_port", if config.port == 0 { config.tls_port } else { config.port });
    info.add("server_time_usec", since_epoch().as_micros());
    info.add("uptime_in_seconds", uptime);
    info.add("uptime_in_days", uptime / 86_400);
    let hz = Setting::find(b"hz").map(|hz| config.get(hz)).unwrap_or_default();
    info.add("hz", &hz);
    info.add("configured_hz", hz);
    info.add("lru_clock", since_epoch().as_secs() % (1 << 24));
    info.add("executable", env::current_exe().unwrap_or_default().display());
    info.add("config_file", config.file.clone().unwrap_or_default().display());
    Ok(())
}

fn clients(info: &mut Info, shared: &Shared, _: &mut Tx) -> Outcome {
    let clients = shared.clients.all();
    let each = |figure: fn(&ClientState) -> usize| {
        clients.iter().map(move |client| figure(&client.state.lock()))
    };
    let sum = |figure| each(figure).sum::<usize>();
    info.add("connected_clients", sum(|it| (it.role != Role::Replica).into()));
    info.add("cluster_connections", 0);
    info.add("maxclients", shared.config.load().maxclients);
    info.add("client_recent_max_input_buffer", each(|it| it.traffic.unread).max().unwrap_or(0));
    info.add("client_recent_max_output_buffer", each(|it| it.traffic.unsent).max().unwrap_or(0));
    info.add("blocked_clients", sum(|it| it.is_blocked().into()));
    info.add("tracking_clients", sum(|it| it.tracking_redirect.is_some().into()));
    info.add("pubsub_clients", sum(|it| (it.class() == Role::Pubsub).into()));
    info.add("total_blocking_keys", shared.blocking.awaited_keys(false));
    info.add("total_blocking_keys_on_nokey", shared.blocking.awaited_keys(true));
    info.add("watching_clients", sum(|it| (it.watched > 0).into()));
    Ok(())
}

fn memory(info: &mut Info, shared: &Shared, _: &mut Tx) -> Outcome {
    let (config, memory) = (shared.config.load(), shared.engine.memory.report());
    info.bytes("used_memory", memory.used_bytes);
    let (peak, statistics) =
        (shared.vitals.peak_memory(memory.used_bytes), shared.engine.shards.statistics());
    let percent =
        |part: u64, whole: u64| format!("{:.2}%", 100.0 * part as f64 / whole.max(1) as f64);
    let dataset = memory.used_bytes.saturating_sub(statistics.filter_bytes + statistics.null_bytes);
    info.bytes("used_memory_peak", peak);
    info.add("used_memory_peak_perc", percent(memory.used_bytes, peak));
    info.add("used_memory_overhead", memory.used_bytes - dataset);
    info.add("used_memory_dataset", dataset);
    info.add("used_memory_dataset_perc", percent(dataset, memory.used_bytes));
    let ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    if let Ok(system) = System::new_with_specifics(ram) {
        info.bytes("total_system_memory", system.total_memory());
    }
    if let Some(usage) = ProcessUsage::read() {
        info.bytes("used_memory_rss", usage.resident_bytes);
        let ratio = usage.resident_bytes as f64 / memory.used_bytes.max(1) as f64;
        info.add("mem_fragmentation_ratio", format_args!("{ratio:.2}"));
        info.add("mem_fragmentation_bytes", usage.resident_bytes as i64 - memory.used_bytes as i64);
    }
    let clients = shared.clients.all();
    for (name, of_replicas) in [("mem_clients_normal", false), ("mem_clients_slaves", true)] {
        let those =
            clients.iter().filter(|it| (it.state.lock().role == Role::Replica) == of_replicas);
        let buffers = those.map(|it| it.mailbox.own_bytes() + it.state.lock().traffic.held);
        info.add(name, buffers.sum::<usize>());
    }
    info.add("used_memory_dirty", memory.dirty_bytes);
    info.bytes("maxmemory", config.maxmemory);
    info.add("maxmemory_policy", config.maxmemory_policy.name());
    info.bytes("memory_limit", memory.limit_bytes);
    let lua = &shared.scripting.figures;
    let [scripts, functions] =
        [&lua.script_bytes, &lua.function_bytes].map(|bytes| bytes.load(Relaxed) as u64);
    info.bytes("used_memory_lua", scripts);
    info.add("used_memory_vm_eval", scripts);
    info.add("used_memory_vm_functions", functions);
    info.bytes("used_memory_vm_total", scripts + functions);
    info.add("number_of_cached_scripts", lua.scripts.load(Relaxed));
    info.add("number_of_functions", lua.functions.load(Relaxed));
    info.add("number_of_libraries", lua.libraries.load(Relaxed));
    info.flag("active_defrag_running", false);
    info.add("lazyfree_pending_objects", 0);
    Ok(())
}

fn persistence(info: &mut Info, shared: &Shared, _: &mut Tx) -> Outcome {
    let store = shared.engine.storage_report();
    let refusal = store.as_ref().and_then(|store| store.refusal.as_ref());
    info.flag("loading", shared.engine.role.mode().contains(Mode::LOADING));
    info.flag("async_loading", false);
    shared.backups.describe(&mut |name, value| info.add(name, value));
    info.flag("aof_enabled", store.is_some());
    info.flag("aof_rewrite_in_progress", store.as_ref().is_some_and(|it| it.compaction_running));
    info.flag("aof_rewrite_scheduled", false);
    info.add("aof_rewrites", store.as_ref().map_or(0, |it| it.compactions));
    // Checkpoints and compactions are our rewrites, and one that fails leaves this refusal.
    let has_failed =
        refusal.is_some_and(|it| matches!(it.kind(), ErrorKind::Io | ErrorKind::Corrupt));
    info.add("aof_last_bgrewrite_status", if has_failed { "err" } else { "ok" });
    info.add("aof_last_write_status", if refusal.is_some() { "err" } else { "ok" });
    if let Some(store) = &store {
        info.add("aof_current_size", store.journal_bytes);
        info.bytes("store_live_bytes", store.live_bytes);
        info.bytes("store_file_bytes", store.file_bytes);
        info.add("store_unsynced_bytes", store.unsynced_bytes);
        info.add("store_pages", store.pages);
        info.add("store_checkpoints", store.checkpoints);
        info.add("store_compactions", store.compactions);
        info.flag("store_checkpoint_in_progress", store.checkpoint_running);
        info.bytes("maxdisk", store.max_disk_bytes.unwrap_or(0));
        info.add(
            "store_damage",
            store.damage.as_ref().map(ToString::to_string).unwrap_or_default(),
        );
        info.add("store_refusal", refusal.map(ToString::to_string).unwrap_or_default());
    }
    Ok(())
}

fn stats(info: &mut Info, shared: &Shared, _: &mut Tx) -> Outcome {
    let (totals, counters) =
        (shared.observed.statistics.totals(), shared.engine.shards.statistics().counters);
    let [commands, input, output] = shared.vitals.rates();
    info.add("total_commands_processed", totals.calls());
    info.add("instantaneous_ops_per_sec", commands.round());
    info.add("instantaneous_input_kbps", format_args!("{:.2}", input / 1024.0));
    info.add("instantaneous_output_kbps", format_args!("{:.2}", output / 1024.0));
    info.add("expired_keys", counters[Counter::Expired]);
    info.add("evicted_keys", counters[Counter::Evicted]);
    info.add("keyspace_hits", counters[Counter::Hits]);
    info.add("keyspace_misses", counters[Counter::Misses]);
    for never_here in ["latest_fork_usec", "total_forks", "migrate_cached_sockets"] {
        info.add(never_here, 0);
    }
    shared.replication.describe_counts(&mut |name, value| info.add(name, value));
    shared.hub.figures().into_iter().for_each(|(name, figure)| info.add(name, figure));
    for (name, event) in [
        ("evicted_scripts", Event::EvictedScript),
        ("total_connections_received", Event::Connection),
        ("rejected_connections", Event::RejectedConnection),
        ("total_net_input_bytes", Event::InputByte),
        ("total_net_output_bytes", Event::OutputByte),
        ("total_reads_processed", Event::Read),
        ("total_writes_processed", Event::Write),
        ("total_error_replies", Event::ErrorReply),
        ("evicted_clients", Event::EvictedClient),
        ("client_query_buffer_limit_disconnections", Event::QueryBufferDisconnection),
        ("client_output_buffer_limit_disconnections", Event::OutputBufferDisconnection),
        ("acl_access_denied_auth", Event::DeniedAuth),
        ("acl_access_denied_cmd", Event::DeniedCommand),
        ("acl_access_denied_key", Event::DeniedKey),
        ("acl_access_denied_channel", Event::DeniedChannel),
    ] {
        info.add(name, totals.of(event));
    }
    Ok(())
}

fn replication(info: &mut Info, shared: &Shared, _: &mut Tx) -> Outcome {
    shared.replication.describe(&shared.config.load(), &mut |name, value| info.add(name, value));
    Ok(())
}

fn cpu(info: &mut Info, _: &Shared, _: &mut Tx) -> Outcome {
    if let Some(usage) = ProcessUsage::read() {
        info.add("used_cpu_sys", format_args!("{:.6}", usage.system_seconds));
        info.add("used_cpu_user", format_args!("{:.6}", usage.user_seconds));
        info.add("used_cpu_sys_children", "0.000000");
        info.add("used_cpu_user_children", "0.000000");
    }
    Ok(())
}

fn hotkeys(info: &mut Info, shared: &Shared, _: &mut Tx) -> Outcome {
    if let Some(hotkeys) = &*shared.observed.hotkeys.lock() {
        info.flag("hotkeys-tracking-active", hotkeys.is_active());
    }
    Ok(())
}

fn shield(info: &mut Info, shared: &Shared, _: &mut Tx) -> Outcome {
    let statistics = shared.engine.shards.statistics();
    let in_stats = [Counter::Expired, Counter::Evicted];
    for counter in Counter::ALL.iter().filter(|counter| !in_stats.contains(counter)) {
        info.add(counter.name(), statistics.counters[*counter]);
    }
    info.add("breakers_open", shared.engine.breakers_open());
    info.add("resident_keys", statistics.resident_keys);
    info.add("null_entries", statistics.null_entries);
    info.add("null_bytes", statistics.null_bytes);
    info.add("filter_keys", statistics.filter_keys);
    info.add("filter_capacity", statistics.filter_capacity);
    info.add("filter_bytes", statistics.filter_bytes);
    let has_filters = shared.engine.storage_report().is_none_or(|store| store.has_filters);
    info.flag("filter_warming", statistics.filter_warming && has_filters);
    Ok(())
}

fn commandstats(info: &mut Info, shared: &Shared, _: &mut Tx) -> Outcome {
    for (id, totals) in shared.observed.statistics.totals().commands {
        let (calls, micros) = (totals.calls(), totals.nanos as f64 / 1000.0);
        info.add(
            format_args!("cmdstat_{}", SPECS[id].name),
            format_args!(
                "calls={calls},usec={micros:.0},usec_per_call={:.2},rejected_calls={},failed_calls={}",
                micros / calls.max(1) as f64,
                totals.rejected,
                totals.failed
            ),
        );
    }
    Ok(())
}

fn errorstats(info: &mut Info, shared: &Shared, _: &mut Tx) -> Outcome {
    for (code, error) in shared.observed.statistics.errors() {
        info.add(format_args!("errorstat_{code}"), format_args!("count={}", error.count));
    }
    Ok(())
}

fn latencystats(info: &mut Info, shared: &Shared, _: &mut Tx) -> Outcome {
    let (config, commands) = (shared.config.load(), shared.observed.statistics.totals().commands);
    for (id, totals) in
        commands.iter().filter(|(_, totals)| config.latency_tracking && totals.calls() > 0)
    {
        let show = |share: &f64| {
            format!("p{share}={:.3}", totals.percentile_nanos(*share) as f64 / 1000.0)
        };
        let percentiles: Vec<_> = config.latency_percentiles.iter().map(show).collect();
        info.add(
            format_args!("latency_percentiles_usec_{}", SPECS[*id].name),
            percentiles.join(","),
        );
    }
    Ok(())
}

fn modules(info: &mut Info, _: &Shared, _: &mut Tx) -> Outcome {
    let (name, version) = crate::command::json::MODULE;
    let unused = "api=1,filters=0,usedby=[],using=[],options=[]";
    info.add("module", format_args!("name={name},ver={version},{unused}"));
    Ok(())
}

fn cluster(info: &mut Info, shared: &Shared, _: &mut Tx) -> Outcome {
    info.flag("cluster_enabled", shared.cluster.get().is_some());
    Ok(())
}

fn keyspace(info: &mut Info, _: &Shared, tx: &mut Tx) -> Outcome {
    for db in tx.databases_with_keys()? {
        let counts = tx.counts(db)?;
        if counts.keys > 0 {
            let (keys, expires) = (counts.keys, counts.expiring);
            let avg_ttl = if expires > 0 { tx.average_ttl(db)? } else { 0 };
            let line = format!("keys={keys},expires={expires},avg_ttl={avg_ttl}");
            info.add(format_args!("db{}", db.number().unwrap_or_default()), line);
        }
    }
    Ok(())
}
