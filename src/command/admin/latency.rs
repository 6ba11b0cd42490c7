//! `LATENCY`: spikes above `latency-monitor-threshold`, and each command's histogram.

use super::ADMIN;
use crate::{
    command::help,
    engine::Tx,
    resp::Reply,
    session::{
        Args, Arity::*, Command, CommandError, Outcome, SPECS, Session,
        observe::statistics::CommandTotals,
    },
};

#[rustfmt::skip]
pub(in crate::command) const ROW: Command = Command::container("latency", &[
    Command::session("doctor", Exactly(2), doctor).flags(ADMIN)
        .docs("2.8.13", "O(1)", "", "Describes the recorded spikes in words."),
    Command::session("graph", Exactly(3), graph).flags(ADMIN)
        .docs("2.8.13", "O(1)", "event", "Draws an event's spikes as text."),
    Command::session("histogram", AtLeast(2), histogram).flags(ADMIN)
        .docs("7.0.0", "O(N)", "[command [command ...]]", "Shows how commands' times are distributed."),
    Command::session("history", Exactly(3), history).flags(ADMIN)
        .docs("2.8.13", "O(1)", "event", "Lists an event's spikes."),
    Command::session("latest", Exactly(2), latest).flags(ADMIN)
        .docs("2.8.13", "O(1)", "", "Shows each event's latest and worst spike."),
    Command::session("reset", AtLeast(2), reset).flags(ADMIN)
        .docs("2.8.13", "O(1)", "[event [event ...]]", "Forgets the spikes of some events, or of all."),
    help::ROW,
]).docs("2.8.13", "", "", "Shows latency spikes and histograms.");

fn latest(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let events = session.shared.observed.latency.lock();
    reply.array(events.0.len());
    for (event, series) in &events.0 {
        let (second, ms) = series.spikes.back().copied().unwrap_or_default();
        reply.array(4);
        reply.bulk(event);
        [second, ms, series.worst_ms].into_iter().for_each(|number| reply.int(number as i64));
    }
    Ok(())
}

fn history(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let events = session.shared.observed.latency.lock();
    let spikes =
        events.0.get(args.bytes()?).map(|series| series.spikes.clone()).unwrap_or_default();
    reply.array(spikes.len());
    for (second, ms) in spikes {
        reply.array(2);
        reply.int(second as i64);
        reply.int(ms as i64);
    }
    Ok(())
}

fn reset(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (mut events, named) = (session.shared.observed.latency.lock(), args.rest());
    reply.count(
        events.0.extract_if(.., |event, _| named.is_empty() || named.contains(event)).count(),
    );
    Ok(())
}

fn graph(session: &mut Session, tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    const WIDTH: u64 = 50;
    let (events, event) = (session.shared.observed.latency.lock(), args.bytes()?);
    let name = String::from_utf8_lossy(event);
    let series = (events.0.get(event))
        .ok_or_else(|| CommandError::err(format!("No samples available for event '{name}'")))?;
    let times = || series.spikes.iter().map(|(_, ms)| *ms);
    let (high, low) = (times().max().unwrap_or(1), times().min().unwrap_or(0));
    let mut text =
        format!("{name} - high {high} ms, low {low} ms (all time high {} ms)\n", series.worst_ms);
    for (second, ms) in &series.spikes {
        let (age, bar) = (
            (tx.now() / 1000).saturating_sub(*second),
            "#".repeat((ms * WIDTH).div_ceil(high) as usize),
        );
        text += &format!("{age:>6}s ago {ms:>6} ms {bar}\n");
    }
    reply.text(text);
    Ok(())
}

fn doctor(session: &mut Session, _: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let mut text = String::new();
    for (event, series) in &session.shared.observed.latency.lock().0 {
        let (event, count, worst) = (event.escape_ascii(), series.spikes.len(), series.worst_ms);
        text += &format!("{event}: {count} latency spikes, the worst of {worst} ms.\n");
    }
    text += match session.shared.config.load().latency_monitor_threshold {
        _ if !text.is_empty() => "SLOWLOG GET shows the commands behind them.\n",
        0 => {
            "Latency monitoring is disabled. CONFIG SET latency-monitor-threshold MILLISECONDS turns it on.\n"
        }
        _ => "No latency spike was observed.\n",
    };
    reply.text(text);
    Ok(())
}

fn histogram(session: &mut Session, _: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (named, is_on) = (args.rest(), session.shared.config.load().latency_tracking);
    let mut commands = session.shared.observed.statistics.totals().commands;
    commands.retain(|id, totals| {
        let name = SPECS[*id].name.as_str();
        let is_named = |wanted: &&[u8]| {
            [Some(name), name.split('|').next()]
                .into_iter()
                .flatten()
                .any(|it| it.as_bytes().eq_ignore_ascii_case(wanted))
        };
        is_on && totals.calls() > 0 && (named.is_empty() || named.iter().any(is_named))
    });
    reply.map(commands.len());
    for (id, totals) in commands {
        reply.field(&SPECS[id].name).map(2);
        reply.field("calls").int(totals.calls() as i64);
        let steps = doubling_steps(&totals);
        reply.field("histogram_usec").map(steps.len());
        steps.into_iter().flatten().for_each(|number| reply.int(number as i64));
    }
    Ok(())
}

/// Microseconds that double from 1, each with the calls that ended within them, where that grew.
fn doubling_steps(totals: &CommandTotals) -> Vec<[u64; 2]> {
    let ends = totals
        .cumulative()
        .filter(|(nanos, calls)| nanos.is_power_of_two() && *nanos >= 1024 && *calls > 0);
    let mut steps: Vec<_> = ends.map(|(nanos, calls)| [nanos / 1024, calls]).collect();
    steps.dedup_by_key(|[_, calls]| *calls);
    steps
}
