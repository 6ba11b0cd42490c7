//! Streams in RDB, in all five versions of their encoding.
//!
//! Entries come in nodes: a 16-byte base id, then a listpack with a header (live count, deleted
//! count, field names, 0) and per entry its flags, its id relative to the base, its fields or only
//! its values, and the number of elements that those took.

use std::collections::BTreeMap;

use super::{
    decode::{Overflow, page_if_large},
    encode::Drain,
    error::Result,
    format::{Dialect, NEVER, tag},
    input::Input,
    output::Output,
    packed::{self, Element},
};
use crate::{
    base::codec::Corrupt,
    value::{
        Patch,
        stream::{Delivery, Entry, Group, GroupEdit, History, Stream, StreamId, TokenLimits},
    },
};

const DELETED: i64 = 1;
/// The entry has the header's field names, and so gives only its values.
const SAME_FIELDS: i64 = 2;
const UNKNOWN_COUNT: u64 = u64::MAX;
/// Entries share the names in their node's header, and we may hold a copy for each. No node of the
/// usual hundred entries comes to this many times its size.
const MAX_NODE_EXPANSION: usize = 256;
/// Redis can be set to make vast nodes, so a stream may exceed that by as much as a string can take.
const EXTRA_EXPANSION_BYTES: usize = 512 << 20;
const MALFORMED: Corrupt = Corrupt("a stream's entries are malformed");
const BAD_GROUP: Corrupt = Corrupt("a stream's consumer group contradicts itself");

fn raw_id(bytes: [u8; 16]) -> StreamId {
    let id = u128::from_be_bytes(bytes);
    StreamId { ms: (id >> 64) as u64, seq: id as u64 }
}

fn id_bytes(id: StreamId) -> [u8; 16] {
    (u128::from(id.ms) << 64 | u128::from(id.seq)).to_be_bytes()
}

fn read_id(input: &mut impl Input) -> Result<StreamId> {
    Ok(StreamId { ms: input.number()?, seq: input.number()? })
}

fn write_id(out: &mut Vec<u8>, id: StreamId) {
    out.number(id.ms);
    out.number(id.seq);
}

/// `version` is the value's tag: they grow with each version.
pub(super) fn read(input: &mut impl Input, version: u8, overflow: Overflow<'_>) -> Result<Stream> {
    let (mut stream, patch) = (Stream::default(), &mut Patch::discarding());
    let mut room = EXTRA_EXPANSION_BYTES;
    for _ in 0..input.number()? {
        let base = raw_id(input.string()?.try_into().map_err(|_| MALFORMED)?);
        stream.end_block();
        read_node(&mut stream, base, &input.string()?, &mut room)?;
        page_if_large(&mut stream, overflow);
    }
    let length = input.number()?;
    if length != stream.entries().len() as u64 {
        return Err(MALFORMED.into());
    }
    let mut history =
        History { last_id: read_id(input)?, entries_added: length, ..History::default() };
    if version >= tag::STREAM_2 {
        let _first_id = read_id(input)?;
        history.max_deleted_id = read_id(input)?;
        history.entries_added = input.number()?;
    }
    stream.set_history(history, patch)?;
    for _ in 0..input.number()? {
        let (name, position) = (input.string()?, read_id(input)?);
        let entries_read = match version {
            tag::STREAM_1 => stream.entries_up_to(position),
            _ => Some(input.number()?).filter(|&count| i64::try_from(count).is_ok()),
        };
        if !stream.create_group(&name, position, entries_read, patch) {
            return Err(BAD_GROUP.into());
        }
        stream.edit_group(&name, patch, |group| read_pending(input, version, group)).transpose()?;
    }
    if version >= tag::STREAM_4 {
        read_tokens(input, &mut stream)?;
    }
    Ok(stream)
}

/// The rest of a node's listpack.
struct Node<'e, 'a>(&'e [Element<'a>]);

impl<'e, 'a> Node<'e, 'a> {
    fn int(&mut self) -> Result<i64> {
        Ok(self.0.split_off_first().ok_or(MALFORMED)?.int()?)
    }

    fn take(&mut self, count: usize) -> Result<&'e [Element<'a>]> {
        Ok(self.0.split_off(..count).ok_or(MALFORMED)?)
    }

    /// A count, then that many groups of `width` elements.
    fn counted(&mut self, width: usize) -> Result<&'e [Element<'a>]> {
        let count = usize::try_from(self.int()?).map_err(|_| MALFORMED)?;
        self.take(count.saturating_mul(width))
    }
}

fn read_node(stream: &mut Stream, base: StreamId, listpack: &[u8], room: &mut usize) -> Result<()> {
    let elements = packed::listpack(listpack)?;
    let mut node = Node(&elements);
    *room = room.saturating_add(listpack.len() * MAX_NODE_EXPANSION);
    let _live_and_deleted_counts = node.take(2)?;
    let names = node.counted(1)?;
    node.int()?;
    while !node.0.is_empty() {
        let flags = node.int()?;
        let ms = base.ms.wrapping_add_signed(node.int()?);
        let id = StreamId { ms, seq: base.seq.wrapping_add_signed(node.int()?) };
        let fields: Vec<_> = if flags & SAME_FIELDS != 0 {
            let pairs = names.iter().zip(node.take(names.len())?);
            pairs.map(|(name, value)| (name.bytes(), value.bytes())).collect()
        } else {
            let pairs = packed::grouped(node.counted(2)?)?.iter();
            pairs.map(|[name, value]| (name.bytes(), value.bytes())).collect()
        };
        node.int()?;
        let name_bytes = fields.iter().map(|(name, _)| name.len()).sum();
        *room = room.checked_sub(name_bytes).ok_or(Corrupt("a stream's node is too repetitive"))?;
        if flags & DELETED != 0 {
            continue;
        }
        if id <= stream.history().last_id || fields.is_empty() {
            return Err(MALFORMED.into());
        }
        let fields = fields.iter().map(|(name, value)| (&name[..], &value[..]));
        stream.append(id, fields, &mut Patch::discarding());
    }
    Ok(())
}

/// All pending entries come first; then each is claimed by a consumer or by the released list.
fn read_pending(input: &mut impl Input, version: u8, group: &mut GroupEdit<'_, '_>) -> Result<()> {
    let mut unclaimed = BTreeMap::new();
    for _ in 0..input.number()? {
        let id = raw_id(input.array()?);
        let delivery = Delivery { at: input.moment()?, count: input.number()? };
        if unclaimed.insert(id, delivery).is_some() {
            return Err(BAD_GROUP.into());
        }
    }
    for _ in 0..input.number()? {
        let (name, seen) = (input.string()?, input.moment()?);
        let active = if version >= tag::STREAM_3 { input.moment()? } else { seen };
        group.restore_consumer(&name, seen, None);
        for _ in 0..input.number()? {
            let id = raw_id(input.array()?);
            group.assign(&name, id, unclaimed.remove(&id).ok_or(BAD_GROUP)?);
        }
        group.restore_consumer(&name, seen, (active != 0).then_some(active));
    }
    if version >= tag::STREAM_5 {
        for _ in 0..input.number()? {
            let id = raw_id(input.array()?);
            group.release(id, unclaimed.remove(&id).ok_or(BAD_GROUP)?.count);
        }
    }
    if unclaimed.is_empty() { Ok(()) } else { Err(BAD_GROUP.into()) }
}

fn read_tokens(input: &mut impl Input, stream: &mut Stream) -> Result<()> {
    let patch = &mut Patch::discarding();
    let mut up_to = |most| -> Result<u32> {
        let number = u32::try_from(input.number()?).ok().filter(|number| *number <= most);
        Ok(number.ok_or(Corrupt("a stream's limit is too high"))?)
    };
    let TokenLimits { seconds, tokens } = TokenLimits::MAX;
    let limits = TokenLimits { seconds: up_to(seconds)?, tokens: up_to(tokens)? };
    stream.set_token_limits(limits, patch);
    for _ in 0..input.number()? {
        let producer = input.string()?;
        for _ in 0..input.number()? {
            stream.note_token(&producer, &input.string()?, read_id(input)?, patch);
        }
    }
    stream.restore_token_counts(input.number()?, input.number()?);
    Ok(())
}

/// The oldest version that holds all of `stream`, so that Valkey and older Redis load most streams.
pub(super) fn tag_for(stream: &Stream, dialect: Dialect) -> u8 {
    let producers = stream.producers();
    let has_tokens = producers.added > 0 || producers.limits != TokenLimits::default();
    let has_released = stream.groups().values().any(|group| group.released_count() > 0);
    let mut consumers = stream.groups().values().flat_map(|group| group.consumers().values());
    if has_tokens || has_released {
        tag::STREAM_5
    } else if dialect != Dialect::Redis7 && consumers.any(|it| it.active_at != Some(it.seen_at)) {
        tag::STREAM_3
    } else {
        tag::STREAM_2
    }
}

pub(super) fn write(out: &mut Vec<u8>, stream: &Stream, version: u8, drain: Drain<'_>) {
    let (entries, history) = (stream.entries(), stream.history());
    out.length(entries.block_count());
    entries.for_each_block(|block| {
        write_node(out, block);
        drain(out);
    });
    out.length(entries.len());
    for id in [history.last_id, entries.first_id().unwrap_or_default(), history.max_deleted_id] {
        write_id(out, id);
    }
    out.number(history.entries_added);
    out.length(stream.groups().len());
    for (name, group) in stream.groups() {
        out.string(name);
        write_group(out, group, version);
    }
    if version >= tag::STREAM_4 {
        write_tokens(out, stream);
    }
}

fn write_node(out: &mut Vec<u8>, entries: &[Entry<'_>]) {
    use Element::{Bytes, Int};
    let base = entries[0].id;
    let names = entries[0].fields().map(|(name, _)| name);
    let mut elements = vec![Int(entries.len() as i64), Int(0), Int(names.len() as i64)];
    elements.extend(names.clone().map(Bytes));
    elements.push(Int(0));
    for entry in entries {
        let start = elements.len();
        let same_fields = entry.fields().map(|(name, _)| name).eq(names.clone());
        let (ms, seq) = (entry.id.ms.wrapping_sub(base.ms), entry.id.seq.wrapping_sub(base.seq));
        elements
            .extend([if same_fields { SAME_FIELDS } else { 0 }, ms as i64, seq as i64].map(Int));
        if same_fields {
            elements.extend(entry.fields().map(|(_, value)| Bytes(value)));
        } else {
            elements.push(Int(entry.fields().len() as i64));
            elements.extend(entry.fields().flat_map(|(name, value)| [Bytes(name), Bytes(value)]));
        }
        elements.push(Int((elements.len() - start) as i64));
    }
    out.string(&id_bytes(base));
    out.string(&packed::to_listpack(&elements));
}

fn write_group(out: &mut Vec<u8>, group: &Group, version: u8) {
    write_id(out, group.last_delivered);
    out.number(group.entries_read.unwrap_or(UNKNOWN_COUNT));
    out.length(group.pending().len());
    for (id, pending) in group.pending() {
        out.extend(id_bytes(*id));
        out.moment(pending.delivered_at);
        out.number(pending.deliveries);
    }
    out.length(group.consumers().len());
    for (name, consumer) in group.consumers() {
        out.string(name);
        out.moment(consumer.seen_at);
        if version >= tag::STREAM_3 {
            out.moment(consumer.active_at.unwrap_or(NEVER));
        }
        out.length(consumer.pending.len());
        out.extend(consumer.pending.iter().copied().flat_map(id_bytes));
    }
    if version >= tag::STREAM_5 {
        out.length(group.released_count());
        out.extend(group.released().into_iter().flat_map(id_bytes));
    }
}

fn write_tokens(out: &mut Vec<u8>, stream: &Stream) {
    let producers = stream.producers();
    out.number(producers.limits.seconds.into());
    out.number(producers.limits.tokens.into());
    out.length(producers.tokens(0).count());
    for (producer, tokens) in producers.tokens(0) {
        out.string(producer);
        out.length(tokens.len());
        for (token, id) in tokens {
            out.string(token);
            write_id(out, id);
        }
    }
    out.number(producers.added);
    out.number(producers.duplicates);
}
