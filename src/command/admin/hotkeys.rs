//! The `HOTKEYS` command.

use std::time::Duration;

use crate::{
    command::help,
    engine::Tx,
    resp::Reply,
    session::{
        Args,
        Arity::*,
        Command, CommandError, Flags, Outcome, Session,
        observe::hotkeys::{Hotkeys, Ranking},
    },
};

const FLAGS: &[Flags] = &[Flags::ADMIN, Flags::NOSCRIPT];

#[rustfmt::skip]
pub(super) const ROW: Command = Command::container("hotkeys", &[
    Command::session("get", Exactly(2), get).flags(FLAGS)
        .docs("8.6.0", "O(N log N) in the keys tracked", "", "Gives the keys that took the most time or bytes."),
    Command::session("reset", Exactly(2), reset).flags(FLAGS)
        .docs("8.6.0", "O(1)", "", "Forgets the results of a tracking that has stopped."),
    Command::session("start", AtLeast(2), start).flags(FLAGS)
        .docs("8.6.0", "O(1)", "METRICS count [CPU] [NET] [COUNT k] [DURATION seconds] [SAMPLE ratio]", "Starts tracking which keys cost most."),
    Command::session("stop", Exactly(2), stop).flags(FLAGS)
        .docs("8.6.0", "O(1)", "", "Stops the tracking, and keeps its results."),
    help::ROW,
]).docs("8.6.0", "", "", "Finds the keys that cost most.");

fn choose_metrics(args: &mut Args, hotkeys: &mut Hotkeys) -> Outcome {
    if args.len() < 2 {
        return Err(args.wrong_arity());
    } else if !args.eat("metrics") {
        return Err(CommandError::err("METRICS parameter is required"));
    }
    let count = args.int_in(1..=2, "METRICS count must be > 0 and <= 2")?;
    let mismatch = "METRICS count does not match number of metric types provided";
    for metric in args.take(count as usize).or(Err(CommandError::err(mismatch)))? {
        let (name, ranking) = match &metric.to_ascii_lowercase()[..] {
            b"cpu" => ("CPU", &mut hotkeys.by_nanos),
            b"net" => ("NET", &mut hotkeys.by_bytes),
            _ => continue,
        };
        if ranking.replace(Ranking::default()).is_some() {
            return Err(CommandError::err(format!("METRICS {name} defined more than once!")));
        }
    }
    if hotkeys.by_nanos.is_none() && hotkeys.by_bytes.is_none() {
        return Err(CommandError::err("METRICS no valid metrics passed. Supported: CPU|NET"));
    }
    Ok(())
}

fn start(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let mut current = session.shared.observed.hotkeys.lock();
    if current.as_ref().is_some_and(Hotkeys::is_active) {
        return Err(CommandError::err("hotkey tracking session already in progress"));
    }
    let mut hotkeys = Hotkeys::new(tx.now());
    choose_metrics(&mut args, &mut hotkeys)?;
    while args.len() > 1 {
        if args.eat("count") {
            hotkeys.count = args.int_in(1..=64, "COUNT must be between 1 and 64")? as usize;
        } else if args.eat("duration") {
            let seconds = args.int_in(1..=1_000_000, "DURATION must be between 1 and 1000000")?;
            hotkeys.limit = Some(Duration::from_secs(seconds as u64));
        } else if args.eat("sample") {
            let ratio = args.int_in(1..=i32::MAX.into(), "SAMPLE ratio must be positive")?;
            hotkeys.sample_ratio = ratio as u32;
        } else if args.eat("slots") {
            return Err(CommandError::err("SLOTS parameter cannot be used in non-cluster mode"));
        } else {
            break;
        }
    }
    args.end()?;
    *current = Some(hotkeys);
    session.shared.touch();
    reply.ok();
    Ok(())
}

fn stop(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    if session.shared.observed.hotkeys.lock().as_mut().is_some_and(Hotkeys::stop) {
        session.shared.touch();
        reply.ok();
    } else {
        reply.null();
    }
    Ok(())
}

fn reset(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let mut current = session.shared.observed.hotkeys.lock();
    if current.as_ref().is_some_and(Hotkeys::is_active) {
        return Err(CommandError::err("hotkey tracking session in progress, stop tracking first"));
    }
    *current = None;
    reply.ok();
    Ok(())
}

fn get(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let Some(hotkeys) = &*session.shared.observed.hotkeys.lock() else {
        reply.null();
        return Ok(());
    };
    let (duration, cpu_seconds) = hotkeys.spent();
    let mut totals = vec![
        ("all-commands-all-slots-us", hotkeys.nanos / 1000),
        ("net-bytes-all-commands-all-slots", hotkeys.bytes),
        ("collection-start-time-unix-ms", hotkeys.started_at),
        ("collection-duration-ms", duration.as_millis() as u64),
    ];
    if hotkeys.by_nanos.is_some() {
        let names = ["total-cpu-time-user-ms", "total-cpu-time-sys-ms"];
        totals.extend(names.into_iter().zip(cpu_seconds.map(|it| (it * 1000.0) as u64)));
    }
    totals.extend(hotkeys.by_bytes.as_ref().map(|_| ("total-net-bytes", hotkeys.sampled_bytes)));
    let rankings =
        [("by-cpu-time-us", &hotkeys.by_nanos, 1000), ("by-net-bytes", &hotkeys.by_bytes, 1)];

    reply.array(1);
    reply.map(3 + totals.len() + rankings.iter().filter(|(_, it, _)| it.is_some()).count());
    reply.field("tracking-active").flag(hotkeys.is_active());
    reply.field("sample-ratio").int(hotkeys.sample_ratio.into());
    reply.field("selected-slots").array(1);
    reply.array(2);
    [0, 16383].into_iter().for_each(|slot| reply.int(slot));
    totals.into_iter().for_each(|(name, total)| reply.field(name).int(total.cast_signed()));
    for (name, ranking, unit) in rankings {
        let Some(top) = ranking.as_ref().map(|it| it.top(hotkeys.count)) else { continue };
        reply.field(name).array(2 * top.len());
        for (key, weight) in top {
            reply.bulk(key);
            reply.int(weight.div_ceil(unit).cast_signed());
        }
    }
    Ok(())
}
