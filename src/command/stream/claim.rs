//! Listing pending entries, and moving them between consumers.

use super::{
    Ids, Member, are_distinct, at_least_zero, edit_group, find_group, no_group, parse_id,
    parse_ids, parse_range, parse_start, quoted, reply_all, reply_entry, reply_id,
};
use crate::{
    engine::{Event, Tx},
    resp::Reply,
    session::{Args, CommandError, Outcome},
    value::stream::{Delivery, Entry, Group, Pending, StreamId},
};

pub(super) fn xpending(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, name, now) = (args.key()?, args.bytes()?, tx.now());
    if args.is_empty() {
        summarise(find_group(tx, key, name)?.ok_or_else(|| no_group(key, name, ""))?, reply);
        return Ok(());
    }
    if !(3..=6).contains(&args.len()) {
        return Err(CommandError::Syntax);
    }
    let min_idle = if args.eat("idle") { at_least_zero(args.int()?) } else { 0 };
    let (start, end, count) = (args.bytes()?, args.bytes()?, at_least_zero(args.int()?));
    let (start, end) = parse_range(start, end)?.into_inner();
    let group = find_group(tx, key, name)?.ok_or_else(|| no_group(key, name, ""))?;
    let from_start: &mut dyn Iterator<Item = (&StreamId, &Pending)> = match args.optional() {
        None => &mut group.pending().range(start..),
        Some(consumer) => {
            let owned = group.consumers().get(consumer).map(|owner| owner.pending.range(start..));
            &mut owned.into_iter().flatten().map(|id| (id, &group.pending()[id]))
        }
    };
    let idle =
        from_start.take_while(|(id, _)| **id <= end).filter(|(_, p)| p.is_idle_for(min_idle, now));
    reply_all(reply, idle.take(count as usize), |reply, (id, pending)| {
        reply.array(4);
        reply_id(reply, *id);
        reply.bulk(pending.owner.as_deref().unwrap_or_default());
        let idle = now.saturating_sub(pending.delivered_at) as i64;
        reply.int(if pending.owner.is_some() { idle } else { -1 });
        reply.int(pending.deliveries as i64);
    });
    Ok(())
}

fn summarise(group: &Group, reply: &mut Reply) {
    let pending = group.pending();
    reply.array(4);
    reply.count(pending.len());
    for edge in [pending.first_key_value(), pending.last_key_value()] {
        reply.bulk_or_null(edge.map(|(id, _)| id.text()).as_deref());
    }
    if pending.is_empty() {
        return reply.null_array();
    }
    let owners = group.consumers().iter().filter(|(_, consumer)| !consumer.pending.is_empty());
    reply_all(reply, owners, |reply, (name, consumer)| {
        reply.array(2);
        reply.bulk(name);
        reply.bulk(itoa::Buffer::new().format(consumer.pending.len()));
    });
}

fn reply_claimed(reply: &mut Reply, entry: Entry<'_>, just_id: bool) {
    if just_id { reply_id(reply, entry.id) } else { reply_entry(reply, entry, 0) }
}

/// Asking for ids alone does not count as a delivery.
fn next_delivery(count: u64, at: u64, just_id: bool) -> Delivery {
    if just_id { Delivery { at, count } } else { Delivery::after(count, at) }
}

pub(super) fn xclaim(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, member) = (args.key()?, Member { group: args.bytes()?, consumer: args.bytes()? });
    find_group(tx, key, member.group)?.ok_or_else(|| no_group(key, member.group, ""))?;
    let min_idle = at_least_zero(args.int_in(.., "Invalid min-idle-time argument for XCLAIM")?);
    let mut ids = Ids::new();
    while let Some(id) = args.peek().and_then(|text| StreamId::parse(text, 0)) {
        ids.push(id);
        args.optional();
    }
    let now = tx.now() as i64;
    let (mut at, mut retries, mut last_id) = (now, None, StreamId::ZERO);
    let (mut force, mut just_id) = (false, false);
    while let Some(option) = args.peek() {
        let has_value = args.len() > 1;
        if args.eat("force") {
            force = true;
        } else if args.eat("justid") {
            just_id = true;
        } else if has_value && args.eat("idle") {
            at = now.saturating_sub(args.int_in(.., "Invalid IDLE option argument for XCLAIM")?);
        } else if has_value && args.eat("time") {
            at = args.int_in(.., "Invalid TIME option argument for XCLAIM")?;
        } else if has_value && args.eat("retrycount") {
            let count = args.int_in(.., "Invalid RETRYCOUNT option argument for XCLAIM")?;
            retries = u64::try_from(count).ok();
        } else if has_value && args.eat("lastid") {
            last_id = parse_id(args.bytes()?)?;
        } else {
            let option = quoted(option);
            return Err(CommandError::err(format!("Unrecognized XCLAIM option '{option}'")));
        }
    }
    let at = at_least_zero(if (0..=now).contains(&at) { at } else { now });
    // Only an id that is named again could make the reply larger than the stream.
    if are_distinct(&ids) {
        reply.waive_limit()?;
    }
    member.act(tx, key, |edit, now| {
        if last_id > edit.group().last_delivered {
            edit.set_position(last_id, edit.group().entries_read);
        }
        let claimed = ids.into_iter().filter_map(|id| {
            let Some(entry) = edit.entries.get(id) else {
                edit.acknowledge(id);
                return None;
            };
            let count = match edit.group().pending().get(&id) {
                Some(pending) => {
                    pending.is_idle_for(min_idle, now).then_some(pending.deliveries)?
                }
                None => force.then_some(1)?,
            };
            let delivery =
                next_delivery(retries.unwrap_or(count), at, just_id || retries.is_some());
            edit.assign(member.consumer, id, delivery);
            Some(entry)
        });
        reply_all(reply, claimed, |reply, entry| reply_claimed(reply, entry, just_id));
    })
}

pub(super) fn xautoclaim(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    /// How many pending entries are looked at for each one that was asked for.
    const EFFORT: usize = 10;
    let (key, member) = (args.key()?, Member { group: args.bytes()?, consumer: args.bytes()? });
    reply.waive_limit()?;
    let min_idle = at_least_zero(args.int_in(.., "Invalid min-idle-time argument for XAUTOCLAIM")?);
    let (start, mut count, mut just_id) = (parse_start(args.bytes()?)?, 100, false);
    while !args.is_empty() {
        if args.eat("count") {
            count = args.int_in(1..=i64::MAX / 16, "COUNT must be > 0")? as usize;
        } else if args.eat("justid") {
            just_id = true;
        } else {
            return Err(CommandError::Syntax);
        }
    }
    member.act(tx, key, |edit, now| {
        let (mut claimed, mut gone) = (Vec::new(), Vec::new());
        let mut candidates = edit.group().pending().range(start..);
        for (id, pending) in candidates.by_ref().take(count * EFFORT) {
            match edit.entries.get(*id) {
                None => gone.push(*id),
                Some(entry) if pending.is_idle_for(min_idle, now) => {
                    claimed.push((entry, next_delivery(pending.deliveries, now, just_id)));
                }
                Some(_) => {}
            }
            if claimed.len() + gone.len() == count {
                break;
            }
        }
        reply.array(3);
        reply_id(reply, candidates.next().map_or(StreamId::ZERO, |(id, _)| *id));
        reply.array(claimed.len());
        for (entry, delivery) in claimed {
            edit.assign(member.consumer, entry.id, delivery);
            reply_claimed(reply, entry, just_id);
        }
        reply.array(gone.len());
        for id in gone {
            edit.acknowledge(id);
            reply_id(reply, id);
        }
    })
}

pub(super) fn xnack(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    /// What each mode makes of the count of deliveries.
    type Recount = fn(u64) -> u64;
    const MODES: &[(&str, Recount)] = &[
        ("silent", |count| count.saturating_sub(1)),
        ("fail", |count| count),
        ("fatal", |_| i64::MAX as u64),
    ];
    let (key, name) = (args.key()?, args.bytes()?);
    find_group(tx, key, name)?.ok_or_else(|| no_group(key, name, ""))?;
    let recount =
        args.choice(MODES).ok_or(CommandError::err("mode must be SILENT, FAIL, or FATAL"))?;
    let (mut ids, mut retries, mut force) = (None, None, false);
    while let Some(option) = args.peek() {
        if args.len() > 1 && args.eat("ids") {
            let count = args.int_in(1.., "numids must be a positive integer")?;
            let mismatch = CommandError::err("number of IDs doesn't match numids");
            ids = Some(args.take(count as usize).or(Err(mismatch))?);
        } else if args.len() > 1 && args.eat("retrycount") {
            let negative = CommandError::err("Invalid RETRYCOUNT value, must be >= 0");
            retries = Some(u64::try_from(args.int()?).or(Err(negative))?);
        } else if args.eat("force") {
            force = true;
        } else {
            let option = quoted(option);
            return Err(CommandError::err(format!("Unrecognized XNACK option '{option}'")));
        }
    }
    let ids = parse_ids(ids.ok_or(CommandError::err("syntax error, expected IDS keyword"))?)?;
    let released = edit_group(tx, (key, name), Event::SILENT, |edit| {
        let release = |id: StreamId| {
            let count = match edit.group().pending().get(&id) {
                Some(pending) => pending.deliveries,
                None => edit.entries.get(id).filter(|_| force).map(|_| 0)?,
            };
            edit.release(id, retries.unwrap_or(recount(count)));
            Some(())
        };
        ids.into_iter().filter_map(release).count()
    })?;
    reply.count(released.unwrap_or(0));
    Ok(())
}
