//! The `MEMORY` command.

use crate::{
    command::help,
    engine::Tx,
    resp::Reply,
    session::{
        Access, Args,
        Arity::*,
        Command, CommandError, Keys, Outcome, Session,
        vitals::{ProcessUsage, human},
    },
    value::Value,
};

#[rustfmt::skip]
pub(super) const ROW: Command = Command::container("memory", &[
    Command::new("doctor", Exactly(2), doctor)
        .docs("4.0.0", "O(1)", "", "Describes the use of memory in words."),
    Command::new("malloc-stats", Exactly(2), malloc_stats)
        .docs("4.0.0", "O(1)", "", "Says that the allocator keeps no statistics."),
    Command::new("purge", Exactly(2), purge)
        .docs("4.0.0", "O(1)", "", "Does nothing: the allocator returns free memory by itself."),
    Command::session("stats", Exactly(2), stats)
        .docs("4.0.0", "O(1)", "", "Gives figures on the use of memory."),
    Command::new("usage", AtLeast(3), usage).keys(Keys::At(2), Access::Inspect).reads()
        .docs("4.0.0", "O(1)", "key [SAMPLES count]", "Tells the bytes that a key takes while in memory."),
    help::ROW,
]).docs("4.0.0", "", "", "Reports on memory.");

fn usage(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    // Sizes are exact, so there is nothing to sample.
    while args.eat("samples") {
        if args.int()? < 0 {
            return Err(CommandError::Syntax);
        }
    }
    args.end()?;
    match tx.peek(key)? {
        Some(entry) => {
            reply.count(entry.footprint() + entry.object().map_or(0, Value::paged_bytes) as usize)
        }
        None => reply.null(),
    }
    Ok(())
}

fn stats(session: &mut Session, tx: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let (memory, statistics) = (tx.engine().memory.report(), tx.engine().shards.statistics());
    let figures = [
        ("peak.allocated", session.shared.vitals.peak_memory(memory.used_bytes)),
        ("total.allocated", memory.used_bytes),
        ("keys.count", statistics.resident_keys),
        (
            "keys.bytes-per-key",
            memory.used_bytes.checked_div(statistics.resident_keys).unwrap_or(0),
        ),
        (
            "dataset.bytes",
            memory.used_bytes.saturating_sub(statistics.filter_bytes + statistics.null_bytes),
        ),
        ("dirty.bytes", memory.dirty_bytes),
        ("filter.bytes", statistics.filter_bytes),
        ("nulls.bytes", statistics.null_bytes),
        ("allocator.resident", ProcessUsage::read().map_or(0, |usage| usage.resident_bytes)),
    ];
    reply.map(figures.len());
    figures.into_iter().for_each(|(name, figure)| reply.field(name).int(figure as i64));
    Ok(())
}

fn doctor(tx: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    let memory = tx.engine().memory.report();
    let beyond = if tx.engine().is_durable() {
        "colder keys leave memory and are read from disk"
    } else {
        "maxmemory-policy decides whether keys are dropped or writes refused"
    };
    let [used, budget, limit] =
        [memory.used_bytes, memory.budget_bytes, memory.limit_bytes].map(human);
    reply.text(format!("Data takes {used} of the {budget} that a limit of {limit} leaves for it. Beyond that, {beyond}.\n"));
    Ok(())
}

fn malloc_stats(_: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.text("Stats not supported for the current allocator");
    Ok(())
}

fn purge(_: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.ok();
    Ok(())
}
