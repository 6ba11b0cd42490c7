//! The `CONFIG` command, and putting settings into effect.

use std::sync::Arc;

use super::ADMIN;
use crate::{
    base::glob,
    command::help,
    config::{AppendFsync, Config, MaxmemoryPolicy, Setting, Traits},
    engine::{EvictionPolicy, Fsync, Limits, Tx},
    rdb::Claim,
    resp::Reply,
    session::{Args, Arity::*, Command, CommandError, Next, Outcome, Session, Shared, acl::Users},
    value::stream::{StreamSettings, TokenLimits},
};

#[rustfmt::skip]
pub(super) const ROW: Command = Command::container("config", &[
    Command::session("get", AtLeast(3), get).flags(ADMIN)
        .docs("2.0.0", "O(N)", "parameter [parameter ...]", "Shows the settings whose names match."),
    Command::session("resetstat", Exactly(2), resetstat).flags(ADMIN)
        .docs("2.0.0", "O(1)", "", "Sets the counters of INFO to zero."),
    Command::session("rewrite", Exactly(2), rewrite).flags(ADMIN)
        .docs("2.8.0", "O(N)", "", "Writes changed settings to the configuration file."),
    Command::session("set", AtLeast(4), set).flags(ADMIN)
        .docs("2.0.0", "O(N)", "parameter value [parameter value ...]", "Changes settings, all or none."),
    help::ROW,
]).docs("2.0.0", "", "", "Reads and changes the server's settings.");

pub(crate) fn engine_limits(config: &Config) -> Limits {
    Limits {
        max_memory: Some(config.maxmemory).filter(|&bytes| bytes > 0),
        max_entries: None,
        max_disk: Some(config.maxdisk).filter(|&bytes| bytes > 0),
        eviction: match config.maxmemory_policy {
            MaxmemoryPolicy::NoEviction => EvictionPolicy::NoEviction,
            MaxmemoryPolicy::VolatileTtl => EvictionPolicy::VolatileTtl,
            policy if policy.is_volatile() => EvictionPolicy::Volatile,
            _ => EvictionPolicy::AllKeys,
        },
        fsync: match config.appendfsync {
            AppendFsync::Always => Fsync::Always,
            AppendFsync::EverySec => Fsync::EverySecond,
            AppendFsync::No => Fsync::Never,
        },
        streams: StreamSettings {
            block_entries: config.stream_node_max_entries.try_into().unwrap_or(u32::MAX),
            token_limits: TokenLimits {
                seconds: config.stream_idmp_duration,
                tokens: config.stream_idmp_maxsize,
            },
        },
    }
}

/// Puts `config` into effect, in which the directives `changed` were just set.
pub(crate) fn apply_config(
    shared: &Shared,
    config: Config,
    changed: &[&str],
) -> Result<(), String> {
    if config.tls_port != 0 && changed.iter().any(|name| name.starts_with("tls-")) {
        shared.tls.store(Some(config.tls_server().map_err(|error| error.to_string())?));
    }
    if changed.contains(&"dbfilename") || changed.contains(&"appendonly") {
        Claim::renew(&shared.engine, &config).map_err(|error| error.to_string())?;
    }
    if changed.contains(&"requirepass") {
        shared.users.require_password(config.requirepass.as_deref());
    }
    if changed.iter().any(|name| {
        ["maxmemory", "maxmemory-policy", "maxdisk", "appendfsync"].contains(name)
            || name.starts_with("stream-")
    }) {
        shared.engine.set_limits(Limits {
            max_entries: shared.engine.limits().max_entries,
            ..engine_limits(&config)
        });
    }
    shared.hub.configure(&config, &shared.engine);
    shared.replication.refresh(&config);
    shared.config.store(Arc::new(config));
    shared.touch();
    shared.reconfigured.notify_one();
    Ok(())
}

fn get(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let patterns: Vec<_> = args.rest().iter().map(|pattern| pattern.to_ascii_lowercase()).collect();
    let found: Vec<_> = Setting::all()
        .flat_map(|setting| setting.names().map(move |name| (name, setting)))
        .filter(|(name, _)| patterns.iter().any(|pattern| glob::matches(pattern, name.as_bytes())))
        .collect();
    let config = session.shared.config.load();
    reply.map(found.len());
    found.into_iter().for_each(|(name, setting)| reply.field(name).bulk(config.get(setting)));
    Ok(())
}

fn set(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let failed = |name: &str, reason: &str| {
        CommandError::err(format!(
            "CONFIG SET failed (possibly related to argument '{name}') - {reason}"
        ))
    };
    let shared = &session.shared;
    let _alone = shared.configuring.lock();
    let mut config = Config::clone(&shared.config.load());
    let mut changed = Vec::new();
    for [name, value] in args.pairs().or(Err(CommandError::Syntax))? {
        let (setting, name) = (Setting::find(name), String::from_utf8_lossy(name));
        let setting = setting.ok_or_else(|| {
            CommandError::err(format!(
                "Unknown option or number of arguments for CONFIG SET - '{name}'"
            ))
        })?;
        if changed.contains(&setting.name()) {
            return Err(failed(&name, "duplicate parameter"));
        }
        if setting.is(Traits::PROTECTED)
            && !super::is_among(session, config.enable_protected_configs)
        {
            return Err(failed(&name, "can't set protected config"));
        }
        let value =
            str::from_utf8(value).map_err(|_| failed(&name, "argument must be UTF-8 text"))?;
        config.change(setting, value).map_err(|reason| failed(&name, &reason))?;
        changed.push(setting.name());
    }
    apply_config(shared, config, &changed).map_err(|reason| failed(changed[0], &reason))?;
    reply.ok();
    Ok(())
}

fn rewrite(session: &mut Session, tx: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    write_settings(session, tx, reply, |shared| {
        let describe = |config: &Config| Users::new(config).map(|users| users.lines());
        shared.config.load().rewrite(&shared.users.lines(), &describe).map_err(|it| it.to_string())
    })
}

/// Runs `write`, which syncs a file, off the network thread unless a transaction needs its answer.
pub(in crate::command) fn write_settings(
    session: &mut Session,
    tx: &Tx,
    reply: &mut Reply,
    write: impl FnOnce(&Shared) -> Result<(), String> + Send + 'static,
) -> Outcome {
    let shared = session.shared.clone();
    let write = move || {
        let _alone = shared.configuring.lock();
        write(&shared).map_err(CommandError::err)
    };
    if tx.is_nested() {
        return write().map(|()| reply.ok());
    }
    session.next = Some(Next::ok_after(tokio::task::spawn_blocking(write)));
    Ok(())
}

fn resetstat(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    session.shared.observed.statistics.reset();
    session.shared.engine.shards.reset_statistics();
    reply.ok();
    Ok(())
}
