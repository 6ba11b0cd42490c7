//! `XINFO`.

use super::{no_group_in, reply_all, reply_entries, reply_entry, reply_id, subcommand_syntax};
use crate::{
    engine::Tx,
    resp::Reply,
    session::{Args, CommandError, Outcome},
    value::{
        Stream,
        stream::{Group, StreamId},
    },
};

const DEFAULT_LISTED: usize = 10;

fn existing<'t>(tx: &'t mut Tx<'_>, key: &[u8]) -> Result<&'t Stream, CommandError> {
    tx.read(key)?.ok_or(CommandError::NoSuchKey)
}

pub(super) fn stream(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let now = tx.now();
    let stream = existing(tx, args.key()?)?;
    let listed = match args.len() {
        0 => None,
        1 if args.eat("full") => Some(DEFAULT_LISTED),
        3 if args.eat("full") && args.eat("count") => match args.int()? {
            0 => Some(usize::MAX),
            count => Some(count.try_into().unwrap_or(DEFAULT_LISTED)),
        },
        _ => return Err(subcommand_syntax(&args)),
    };
    let (entries, history, producers) = (stream.entries(), stream.history(), stream.producers());
    reply.map(if listed.is_some() { 15 } else { 16 });
    reply.field("length").count(entries.len());
    reply.field("radix-tree-keys").count(entries.block_count());
    reply.field("radix-tree-nodes").count(entries.block_count() + 1);
    reply_id(reply.field("last-generated-id"), history.last_id);
    reply_id(reply.field("max-deleted-entry-id"), history.max_deleted_id);
    reply.field("entries-added").int(history.entries_added as i64);
    reply_id(reply.field("recorded-first-entry-id"), entries.first_id().unwrap_or_default());
    reply.field("idmp-duration").int(producers.limits.seconds.into());
    reply.field("idmp-maxsize").int(producers.limits.tokens.into());
    let tokens: Vec<_> = producers.tokens(now).map(|(_, tokens)| tokens.len()).collect();
    reply.field("pids-tracked").count(tokens.len());
    reply.field("iids-tracked").count(tokens.iter().sum());
    reply.field("iids-added").int(producers.added as i64);
    reply.field("iids-duplicates").int(producers.duplicates as i64);
    if let Some(listed) = listed {
        reply_entries(reply.field("entries"), entries.since(StreamId::ZERO).take(listed));
        reply.field("groups").array(stream.groups().len());
        for (name, group) in stream.groups() {
            reply.map(8);
            reply.field("name").bulk(name);
            reply_progress(reply, stream, group);
            reply_members(reply, group, listed);
        }
        return Ok(());
    }
    reply.field("groups").count(stream.groups().len());
    for (name, id) in [("first-entry", entries.first_id()), ("last-entry", entries.last_id())] {
        match id.and_then(|id| entries.get(id)) {
            Some(entry) => reply_entry(reply.field(name), entry, 0),
            None => reply.field(name).null(),
        }
    }
    Ok(())
}

/// Three fields of a group's map.
fn reply_progress(reply: &mut Reply, stream: &Stream, group: &Group) {
    reply_id(reply.field("last-delivered-id"), group.last_delivered);
    let entries_read = group.entries_read.map(|read| read as i64);
    for (name, count) in [("entries-read", entries_read), ("lag", stream.lag(group))] {
        match count {
            Some(count) => reply.field(name).int(count),
            None => reply.field(name).null(),
        }
    }
}

/// Four fields of a group's map, each list cut at `listed` entries.
fn reply_members(reply: &mut Reply, group: &Group, listed: usize) {
    let reply_pending = |reply: &mut Reply, id: &StreamId, with_owner: bool| {
        let pending = &group.pending()[id];
        reply.array(3 + usize::from(with_owner));
        reply_id(reply, *id);
        if with_owner {
            reply.bulk(pending.owner.as_deref().unwrap_or_default());
        }
        reply.int(pending.delivered_at as i64);
        reply.int(pending.deliveries as i64);
    };
    reply.field("pel-count").count(group.pending().len());
    reply.field("nacked-count").count(group.released_count());
    let ids = group.pending().keys().take(listed);
    reply_all(reply.field("pending"), ids, |reply, id| reply_pending(reply, id, true));
    reply.field("consumers").array(group.consumers().len());
    for (name, consumer) in group.consumers() {
        reply.map(5);
        reply.field("name").bulk(name);
        reply.field("seen-time").int(consumer.seen_at as i64);
        reply.field("active-time").int(consumer.active_at.map_or(-1, |at| at as i64));
        reply.field("pel-count").count(consumer.pending.len());
        let ids = consumer.pending.iter().take(listed);
        reply_all(reply.field("pending"), ids, |reply, id| reply_pending(reply, id, false));
    }
}

pub(super) fn groups(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let stream = existing(tx, args.key()?)?;
    reply.array(stream.groups().len());
    for (name, group) in stream.groups() {
        reply.map(6);
        reply.field("name").bulk(name);
        reply.field("consumers").count(group.consumers().len());
        reply.field("pending").count(group.pending().len());
        reply_progress(reply, stream, group);
    }
    Ok(())
}

pub(super) fn consumers(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, name, now) = (args.key()?, args.bytes()?, tx.now());
    let group = existing(tx, key)?.groups().get(name).ok_or_else(|| no_group_in(key, name))?;
    let since = |moment| now.saturating_sub(moment) as i64;
    reply.array(group.consumers().len());
    for (name, consumer) in group.consumers() {
        reply.map(4);
        reply.field("name").bulk(name);
        reply.field("pending").count(consumer.pending.len());
        reply.field("idle").int(since(consumer.seen_at));
        reply.field("inactive").int(consumer.active_at.map_or(-1, since));
    }
    Ok(())
}
