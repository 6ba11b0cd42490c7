//! Reading entries: by range, after an id, and as a member of a group.

use std::time::Duration;

use smallvec::SmallVec;

use super::{
    Member, are_distinct, at_least_zero, find_group, no_group, parse_id, parse_range, reply_all,
    reply_entries, reply_entry, reply_id,
};
use crate::{
    base::Millis,
    engine::Tx,
    resp::Reply,
    session::{
        Args, CommandError, Outcome,
        blocking::{Block, Retry, Timeout},
        row::Positions,
    },
    value::{
        Kind, Stream,
        stream::{Delivery, GroupEdit, StreamId},
    },
};

/// Noting that a consumer was seen is a change, which gives every blocked reader a turn. So one
/// that is itself about to block is noted at most this often.
const WAITING_SEEN_INTERVAL_MS: u64 = 1000;

pub(super) fn xlen(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply.count(tx.read::<Stream>(args.key()?)?.map_or(0, |stream| stream.entries().len()));
    Ok(())
}

pub(super) fn xrange<const NEWEST_FIRST: bool>(
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    let (key, from, to) = (args.key()?, args.bytes()?, args.bytes()?);
    let ids = if NEWEST_FIRST { parse_range(to, from) } else { parse_range(from, to) }?;
    let mut count = usize::MAX;
    while args.eat("count") {
        count = at_least_zero(args.int()?) as usize;
    }
    args.end()?;
    match tx.read(key)?.map(Stream::entries) {
        None => reply.array(0),
        Some(_) if count == 0 => reply.null_array(),
        Some(entries) if NEWEST_FIRST => {
            let entries = entries.back_from(*ids.end()).take(count);
            reply_entries(reply, entries.take_while(|entry| entry.id >= *ids.start()));
        }
        Some(entries) => {
            let entries = entries.since(*ids.start()).take(count);
            reply_entries(reply, entries.take_while(|entry| entry.id <= *ids.end()));
        }
    }
    Ok(())
}

/// The first half of the words after `STREAMS`.
pub(super) fn find_keys(words: &[&[u8]], out: &mut Positions) {
    const WIDTHS: [(&str, usize); 4] = [("group", 3), ("count", 2), ("block", 2), ("claim", 2)];
    let mut at = 1;
    while let Some(word) = words.get(at) {
        let is = |name: &str| word.eq_ignore_ascii_case(name.as_bytes());
        if is("streams") {
            return out.extend((at + 1..).take((words.len() - at - 1) / 2));
        }
        at += WIDTHS.iter().find(|(name, _)| is(name)).map_or(1, |(_, width)| *width);
    }
}

/// Where in one stream a read starts.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    After(StreamId),
    /// `+`.
    LastEntry,
    /// `>`: what the group has not read.
    Undelivered,
}

struct Request<'a> {
    keys: &'a [&'a [u8]],
    ids: &'a [&'a [u8]],
    count: usize,
    timeout: Option<Timeout>,
    member: Option<Member<'a>>,
    needs_acks: bool,
    /// Pending entries that have been idle for this long are delivered before new ones.
    claims_after: Option<u64>,
}

impl<'a> Request<'a> {
    fn parse(tx: &mut Tx<'_>, mut args: Args<'a>) -> Result<Self, CommandError> {
        let in_group = args.command() == "xreadgroup";
        let group_only = |option| {
            let message = || {
                format!(
                    "The {option} option is only supported by XREADGROUP. You called XREAD instead."
                )
            };
            in_group.then_some(()).ok_or_else(|| CommandError::err(message()))
        };
        let (mut count, mut timeout, mut member) = (usize::MAX, None, None);
        let (mut needs_acks, mut claims_after) = (true, None);
        while !(args.len() > 1 && args.eat("streams")) {
            if args.eat("block") {
                timeout = Some(Timeout::millis(args.bytes()?, tx)?);
            } else if args.eat("count") {
                count =
                    args.int()?.try_into().ok().filter(|count| *count > 0).unwrap_or(usize::MAX);
            } else if args.len() > 2 && args.eat("group") {
                group_only("GROUP")?;
                member = Some(Member { group: args.bytes()?, consumer: args.bytes()? });
            } else if args.eat("noack") {
                group_only("NOACK")?;
                needs_acks = false;
            } else if args.len() > 1 && args.eat("claim") {
                group_only("CLAIM")?;
                let idle = args.int_in(.., "min-idle-time is not an integer or out of range")?;
                let negative = CommandError::err("min-idle-time must be a positive integer");
                claims_after = Some(idle.try_into().or(Err(negative))?);
            } else {
                return Err(CommandError::Syntax);
            }
        }
        if !args.len().is_multiple_of(2) {
            return Err(CommandError::err(format!(
                "Unbalanced '{}' list of streams: for each stream key an {} must be specified.",
                args.command(),
                if in_group { "ID or '>'" } else { "ID, '+', or '$'" }
            )));
        }
        if in_group && member.is_none() {
            return Err(CommandError::err("Missing GROUP option for XREADGROUP"));
        }
        let (keys, ids) = (args.take(args.len() / 2)?, args.rest());
        Ok(Self { keys, ids, count, timeout, member, needs_acks, claims_after })
    }

    fn start(&self, tx: &mut Tx<'_>, key: &[u8], id: &[u8]) -> Result<Start, CommandError> {
        let Some(Member { group, .. }) = self.member else {
            let last = tx.read::<Stream>(key)?.map(|stream| stream.history().last_id);
            return match id {
                b"$" => Ok(Start::After(last.unwrap_or_default())),
                b"+" => Ok(Start::LastEntry),
                b">" => Err(CommandError::err(
                    "The > ID can be specified only when calling XREADGROUP using the GROUP \
                     <group> <consumer> option.",
                )),
                _ => parse_id(id).map(Start::After),
            };
        };
        let missing = || no_group(key, group, " in XREADGROUP with GROUP option");
        find_group(tx, key, group)?.ok_or_else(missing)?;
        match id {
            b">" => Ok(Start::Undelivered),
            b"$" | b"+" => Err(CommandError::err(format!(
                "The {id} ID is meaningless in the context of XREADGROUP: you want to read the \
                 history of this consumer by specifying a proper ID, or use the > ID to get new \
                 messages. The {id} ID would just return an empty result set.",
                id = id.escape_ascii()
            ))),
            _ => parse_id(id)
                .map(|id| if id == StreamId::MAX { Start::Undelivered } else { Start::After(id) }),
        }
    }

    /// Writes the stream's entries, if it has any to give.
    fn read(&self, stream: &Stream, start: Start, reply: &mut Reply) -> Option<()> {
        let last = stream.entries().last_id()?;
        let first = if let Start::After(id) = start { id.next()? } else { last };
        (first <= last)
            .then(|| reply_entries(reply, stream.entries().since(first).take(self.count)))
    }

    /// Whether a read that may block is to note that its consumer was seen.
    fn is_worth_noting(
        &self,
        edit: &mut GroupEdit,
        consumer: &[u8],
        start: Start,
        now: Millis,
    ) -> bool {
        let seen_at = edit.group().consumers().get(consumer).map(|it| it.seen_at);
        start != Start::Undelivered
            || edit.entries.last_id() > Some(edit.group().last_delivered)
            || seen_at.is_none_or(|at| now.abs_diff(at) >= WAITING_SEEN_INTERVAL_MS)
            || self.claims_after.is_some_and(|min_idle| {
                let entries = edit.entries;
                let mut idle =
                    edit.longest_idle_first().take_while(|(_, it)| it.is_idle_for(min_idle, now));
                idle.any(|(id, _)| entries.get(id).is_some())
            })
    }

    /// Writes the consumer's own pending entries, with a null for the fields of deleted ones.
    fn read_again(
        &self,
        edit: &mut GroupEdit,
        consumer: &[u8],
        after: StreamId,
        now: Millis,
        reply: &mut Reply,
    ) {
        let own = edit.group().consumers()[consumer].pending.range(after..);
        let ids: Vec<_> = own.copied().filter(|id| *id > after).take(self.count).collect();
        reply_all(reply, ids.into_iter(), |reply, id| match edit.entries.get(id) {
            Some(entry) => {
                edit.redeliver(
                    consumer,
                    id,
                    Delivery::after(edit.group().pending()[&id].deliveries, now),
                );
                reply_entry(reply, entry, 0);
            }
            None => {
                reply.array(2);
                reply_id(reply, id);
                reply.null_array();
            }
        });
    }

    /// Writes claimed entries and then new ones, if there are any. Otherwise it returns how long
    /// it will be until one can be claimed.
    fn deliver(
        &self,
        edit: &mut GroupEdit,
        consumer: &[u8],
        now: Millis,
        reply: &mut Reply,
    ) -> Result<(), Option<u64>> {
        let (start, entries) = (reply.mark(), edit.entries);
        let (mut claimed, mut wait) = (Vec::new(), None);
        if let Some(min_idle) = self.claims_after {
            for (id, pending) in edit.longest_idle_first() {
                let idle = now.saturating_sub(pending.delivered_at);
                if claimed.len() == self.count || !pending.is_idle_for(min_idle, now) {
                    wait = Some(min_idle.saturating_sub(idle));
                    break;
                }
                claimed.extend(entries.get(id).map(|entry| (entry, idle, pending.deliveries)));
            }
        }
        let mut write = |entry, idle: u64, deliveries: u64| {
            reply_entry(reply, entry, if self.claims_after.is_some() { 2 } else { 0 });
            if self.claims_after.is_some() {
                reply.int(idle as i64);
                reply.int(deliveries as i64);
            }
        };
        for &(entry, idle, deliveries) in &claimed {
            edit.assign(consumer, entry.id, Delivery::after(deliveries, now));
            write(entry, idle, deliveries);
        }
        let (owner, room) = (self.needs_acks.then_some(consumer), self.count - claimed.len());
        let count = claimed.len() + edit.read_new(owner, now, room, |entry| write(entry, 0, 0));
        (count > 0).then(|| reply.insert_at(start, |reply| reply.array(count))).ok_or(wait)
    }
}

pub(super) fn xread(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    let request = Request::parse(tx, args)?;
    let starts = request.keys.iter().zip(request.ids).map(|(key, id)| request.start(tx, key, id));
    let starts: SmallVec<[Start; 4]> = starts.collect::<Result<_, _>>()?;
    if let Some(member) = request.member {
        request.keys.iter().try_for_each(|key| member.check_name(tx, key))?;
    }
    let timeout = request.timeout.filter(|_| !tx.is_nested());

    // Each stream gives at most what it holds. Only one that is named again could give more.
    if request.member.is_some() && are_distinct(request.keys) {
        reply.waive_limit()?;
    }
    let (all, mut served, mut next_claim) = (reply.mark(), 0, None::<u64>);
    for (key, start) in request.keys.iter().zip(&starts) {
        reply.check_limit()?;
        let this = reply.mark();
        if !reply.is_resp3() {
            reply.array(2);
        }
        reply.bulk(key);
        let outcome = match (request.member, *start) {
            (None, _) => tx.read(key)?.and_then(|it| request.read(it, *start, reply)).ok_or(None),
            (Some(member), _) => member.act_if(
                tx,
                key,
                |edit, now| {
                    if *start == Start::Undelivered {
                        edit.fetch_new(request.count);
                    }
                    timeout.is_none() || request.is_worth_noting(edit, member.consumer, *start, now)
                },
                |edit, now| {
                    let consumer = member.consumer;
                    if let Start::After(id) = *start {
                        request.read_again(edit, consumer, id, now, reply);
                        return Ok(());
                    }
                    request.deliver(edit, consumer, now, reply)
                },
            )?,
        };
        match outcome {
            Ok(()) => served += 1,
            Err(wait) => {
                reply.rewind(this);
                next_claim = next_claim.into_iter().chain(wait).min();
            }
        }
    }

    match timeout {
        _ if served > 0 && reply.is_resp3() => reply.insert_at(all, |reply| reply.map(served)),
        _ if served > 0 => reply.insert_at(all, |reply| reply.array(served)),
        None => reply.null_array(),
        Some(timeout) => {
            // `$` goes on meaning what was last when the client asked.
            let pinned = request.ids.iter().zip(&starts).rev().enumerate();
            let pinned = pinned.filter_map(|(following, pair)| match pair {
                (&b"$", Start::After(id)) => Some((following, id.text().to_vec())),
                _ => None,
            });
            let retry = Retry {
                replacements: pinned.collect(),
                on_loss: request.member.is_some(),
                after: next_claim.map(Duration::from_millis),
            };
            return Block::with_retry(tx, Kind::Stream, request.keys, timeout, retry, reply);
        }
    }
    Ok(())
}
