//! Commands on streams.

mod add;
mod claim;
mod group;
mod info;
mod read;
mod remove;

use std::{hash::Hash, ops::RangeInclusive};

use super::help;
use crate::{
    base::Millis,
    engine::{Event, Tx},
    resp::Reply,
    session::{Access, Acl, Args, Arity::*, Command, CommandError, Family, Flags, Keys},
    value::{
        Stream,
        stream::{Entry, Group, GroupEdit, References, StreamId},
    },
};

const SUBCOMMAND_KEY: Keys = Keys::At(2);

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("stream", Acl::STREAM, &[
    Command::new("xadd", AtLeast(5), add::xadd).key(Access::Update).grows().fast()
        .docs("5.0.0", "O(1), plus the entries trimmed", "key [NOMKSTREAM] [KEEPREF|DELREF|ACKED] [IDMPAUTO pid|IDMP pid iid] [<MAXLEN|MINID> [=|~] threshold [LIMIT count]] <*|id> field value [field value ...]", "Appends an entry, and may trim the oldest."),
    Command::new("xsetid", AtLeast(3), add::xsetid).key(Access::Update).grows().fast()
        .docs("5.0.0", "O(1)", "key last-id [ENTRIESADDED entries-added] [MAXDELETEDID max-deleted-id]", "Sets the id that new entries must follow."),
    Command::new("xcfgset", AtLeast(2), add::xcfgset).key(Access::Update).writes().fast()
        .docs("8.6.0", "O(tokens)", "key [IDMP-DURATION idmp-duration] [IDMP-MAXSIZE idmp-maxsize]", "Sets how long and how many idempotency tokens are kept, and forgets those held."),
    Command::new("xidmprecord", Exactly(5), add::xidmprecord).key(Access::Update).grows().fast()
        .docs("8.6.2", "O(log entries)", "key pid iid stream-id", "Files an existing entry under an idempotency token."),
    Command::new("xtrim", AtLeast(4), add::xtrim).key(Access::Remove).writes()
        .docs("5.0.0", "O(entries trimmed)", "key <MAXLEN|MINID> [=|~] threshold [LIMIT count] [KEEPREF|DELREF|ACKED]", "Removes the oldest entries."),
    Command::new("xdel", AtLeast(3), remove::xdel).key(Access::Remove).writes().fast()
        .docs("5.0.0", "O(log entries) an id", "key id [id ...]", "Deletes entries, and counts those that existed."),
    Command::new("xdelex", AtLeast(5), remove::xdelex).key(Access::Remove).writes().fast()
        .docs("8.2.0", "O(log entries) an id", "key [KEEPREF|DELREF|ACKED] IDS numids id [id ...]", "Deletes entries, with a choice about groups that still need them."),
    Command::new("xack", AtLeast(4), remove::xack).key(Access::Update).writes().fast()
        .docs("5.0.0", "O(log pending) an id", "key group id [id ...]", "Takes entries off a group's pending list."),
    Command::new("xackdel", AtLeast(6), remove::xackdel).key(Access::Remove).writes().fast()
        .docs("8.2.0", "O(log entries) an id", "key group [KEEPREF|DELREF|ACKED] IDS numids id [id ...]", "Acknowledges pending entries and deletes them."),
    Command::new("xlen", Exactly(2), read::xlen).key(Access::Inspect).reads().fast()
        .docs("5.0.0", "O(1)", "key", "Counts the entries."),
    Command::new("xrange", AtLeast(4), read::xrange::<false>).key(Access::Read).reads()
        .docs("5.0.0", "O(log entries + returned)", "key start end [COUNT count]", "Returns the entries in a range of ids, oldest first."),
    Command::new("xrevrange", AtLeast(4), read::xrange::<true>).key(Access::Read).reads()
        .docs("5.0.0", "O(log entries + returned)", "key end start [COUNT count]", "Returns the entries in a range of ids, newest first."),
    Command::new("xread", AtLeast(4), read::xread).keys(Keys::Find(read::find_keys), Access::Read).reads().flags(&[Flags::BLOCKING])
        .docs("5.0.0", "O(log entries + returned)", "[COUNT count] [BLOCK milliseconds] STREAMS key [key ...] id [id ...]", "Returns the entries after an id in each stream, and may wait for some."),
    Command::new("xreadgroup", AtLeast(7), read::xread).keys(Keys::Find(read::find_keys), Access::Read).writes().flags(&[Flags::BLOCKING])
        .docs("5.0.0", "O(log entries) an entry", "GROUP group consumer [COUNT count] [BLOCK milliseconds] [CLAIM min-idle-time] [NOACK] STREAMS key [key ...] id [id ...]", "Gives a consumer new entries of its group or its own pending ones, and may wait for some."),
    Command::new("xpending", AtLeast(3), claim::xpending).key(Access::Read).reads()
        .docs("5.0.0", "O(pending entries visited)", "key group [[IDLE min-idle-time] start end count [consumer]]", "Sums up or lists a group's unacknowledged entries."),
    Command::new("xclaim", AtLeast(6), claim::xclaim).key(Access::Update).writes().fast()
        .docs("5.0.0", "O(log pending) an id", "key group consumer min-idle-time id [id ...] [IDLE ms] [TIME unix-time-milliseconds] [RETRYCOUNT count] [FORCE] [JUSTID] [LASTID lastid]", "Hands the named pending entries to a consumer."),
    Command::new("xautoclaim", AtLeast(6), claim::xautoclaim).key(Access::Remove).writes().fast()
        .docs("6.2.0", "O(count)", "key group consumer min-idle-time start [COUNT count] [JUSTID]", "Finds idle pending entries and hands them to a consumer."),
    Command::new("xnack", AtLeast(7), claim::xnack).key(Access::Update).writes().fast()
        .docs("8.8.0", "O(log pending) an id", "key group <SILENT|FAIL|FATAL> IDS numids id [id ...] [RETRYCOUNT count] [FORCE]", "Gives pending entries up, so that any consumer can claim them at once."),
    Command::container("xgroup", &[
        Command::new("create", AtLeast(5), group::create).keys(SUBCOMMAND_KEY, Access::Insert).grows()
            .docs("5.0.0", "O(1)", "key group <id|$> [MKSTREAM] [ENTRIESREAD entries-read]", "Makes a group that reads from after an id."),
        Command::new("setid", AtLeast(5), group::setid).keys(SUBCOMMAND_KEY, Access::Update).writes()
            .docs("5.0.0", "O(1)", "key group <id|$> [ENTRIESREAD entries-read]", "Moves a group's place in the stream."),
        Command::new("destroy", Exactly(4), group::destroy).keys(SUBCOMMAND_KEY, Access::Remove).writes()
            .docs("5.0.0", "O(pending)", "key group", "Removes a group."),
        Command::new("createconsumer", Exactly(5), group::create_consumer).keys(SUBCOMMAND_KEY, Access::Insert).grows()
            .docs("6.2.0", "O(1)", "key group consumer", "Adds a consumer to a group."),
        Command::new("delconsumer", Exactly(5), group::delete_consumer).keys(SUBCOMMAND_KEY, Access::Remove).writes()
            .docs("5.0.0", "O(its pending)", "key group consumer", "Removes a consumer with its pending entries."),
        help::ROW,
    ]).docs("5.0.0", "", "", "Manages consumer groups."),
    Command::container("xinfo", &[
        Command::new("stream", AtLeast(3), info::stream).keys(SUBCOMMAND_KEY, Access::Read).reads()
            .docs("5.0.0", "O(1), or O(returned) with FULL", "key [FULL [COUNT count]]", "Describes a stream."),
        Command::new("groups", Exactly(3), info::groups).keys(SUBCOMMAND_KEY, Access::Read).reads()
            .docs("5.0.0", "O(groups)", "key", "Describes a stream's groups."),
        Command::new("consumers", Exactly(4), info::consumers).keys(SUBCOMMAND_KEY, Access::Read).reads()
            .docs("5.0.0", "O(consumers)", "key group", "Describes a group's consumers."),
        help::ROW,
    ]).docs("5.0.0", "", "", "Describes streams, groups and consumers."),
]);

const REFERENCES: &[(&str, References)] = &[
    ("keepref", References::Keep),
    ("delref", References::Delete),
    ("acked", References::Respect),
];

const CONSUMER_CREATED: Event = event("xgroup-createconsumer");

const fn event(name: &'static str) -> Event {
    crate::engine::EventClass::Stream.event(name)
}

fn invalid_id() -> CommandError {
    CommandError::err("Invalid stream ID specified as stream command argument")
}

fn parse_id(text: &[u8]) -> Result<StreamId, CommandError> {
    StreamId::parse(text, 0).ok_or_else(invalid_id)
}

type Ids = smallvec::SmallVec<[StreamId; 8]>;

fn parse_ids(texts: &[&[u8]]) -> Result<Ids, CommandError> {
    texts.iter().map(|text| parse_id(text)).collect()
}

/// An id, or `-` or `+` for the least or the greatest.
fn parse_edge(text: &[u8], missing_seq: u64) -> Result<StreamId, CommandError> {
    match text {
        b"-" => Ok(StreamId::ZERO),
        b"+" => Ok(StreamId::MAX),
        _ => StreamId::parse(text, missing_seq).ok_or_else(invalid_id),
    }
}

fn parse_start(text: &[u8]) -> Result<StreamId, CommandError> {
    let [b'(', excluded @ ..] = text else { return parse_edge(text, 0) };
    parse_id(excluded)?.next().ok_or(CommandError::err("invalid start ID for the interval"))
}

fn parse_range(start: &[u8], end: &[u8]) -> Result<RangeInclusive<StreamId>, CommandError> {
    let start = parse_start(start)?;
    let [b'(', excluded @ ..] = end else { return Ok(start..=parse_edge(end, u64::MAX)?) };
    let end = StreamId::parse(excluded, u64::MAX).ok_or_else(invalid_id)?.previous();
    Ok(start..=end.ok_or(CommandError::err("invalid end ID for the interval"))?)
}

fn are_distinct<T: Hash + Eq>(items: &[T]) -> bool {
    items.len() < 2 || items.iter().collect::<hashbrown::HashSet<_>>().len() == items.len()
}

/// An integer for which negative means zero.
fn at_least_zero(int: i64) -> u64 {
    int.max(0).unsigned_abs()
}

/// A client's word in a message, which as in Redis ends at a zero byte.
fn quoted(word: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(word.split(|byte| *byte == 0).next().unwrap_or_default())
}

fn no_group(key: &[u8], group: &[u8], detail: &str) -> CommandError {
    let [key, group] = [key, group].map(quoted);
    CommandError::coded(format!("NOGROUP No such key '{key}' or consumer group '{group}'{detail}"))
}

fn no_group_in(key: &[u8], group: &[u8]) -> CommandError {
    let [key, group] = [key, group].map(quoted);
    CommandError::coded(format!("NOGROUP No such consumer group '{group}' for key name '{key}'"))
}

fn subcommand_syntax(args: &Args<'_>) -> CommandError {
    CommandError::misused_subcommand(&args.command().to_uppercase())
}

fn find_group<'t>(
    tx: &'t mut Tx<'_>,
    key: &[u8],
    name: &[u8],
) -> Result<Option<&'t Group>, CommandError> {
    Ok(tx.read::<Stream>(key)?.and_then(|stream| stream.groups().get(name)))
}

/// Returns `None` if there is no such key or group.
fn edit_group<R>(
    tx: &mut Tx<'_>,
    (key, group): (&[u8], &[u8]),
    event: Event,
    edit: impl FnOnce(&mut GroupEdit<'_, '_>) -> R,
) -> Result<Option<R>, CommandError> {
    let edit = |stream: &mut Stream, patch: &mut crate::value::Patch<'_>| {
        stream.edit_group(group, patch, edit)
    };
    Ok(tx.update(key, event, edit)?.flatten())
}

/// A consumer, which comes into being when it is first named.
#[derive(Clone, Copy)]
struct Member<'a> {
    group: &'a [u8],
    consumer: &'a [u8],
}

/// The names of a group and a consumer are journalled again with each entry that they are given.
const MAX_NAME_BYTES: usize = 1024;

fn check_new_name(tx: &Tx<'_>, name: &[u8]) -> Result<(), CommandError> {
    let fits = name.len() <= MAX_NAME_BYTES || tx.origin.is_replay();
    fits.then_some(()).ok_or(CommandError::err("a group's or consumer's name is longer than 1 KB"))
}

impl Member<'_> {
    /// A consumer that exists already may have any name.
    fn check_name(self, tx: &mut Tx<'_>, key: &[u8]) -> Result<(), CommandError> {
        let is_new = |group: &Group| !group.consumers().contains_key(self.consumer);
        if self.consumer.len() > MAX_NAME_BYTES
            && find_group(tx, key, self.group)?.is_some_and(is_new)
        {
            check_new_name(tx, self.consumer)?;
        }
        Ok(())
    }

    /// Notes that the consumer was seen, and does `work` for it.
    fn act<R>(
        self,
        tx: &mut Tx<'_>,
        key: &[u8],
        work: impl FnOnce(&mut GroupEdit<'_, '_>, Millis) -> R,
    ) -> Result<R, CommandError> {
        self.act_if(tx, key, |_, _| true, work)
    }

    /// Like [`Self::act`], but the consumer is only noted if `is_seen`.
    fn act_if<R>(
        self,
        tx: &mut Tx<'_>,
        key: &[u8],
        is_seen: impl FnOnce(&mut GroupEdit<'_, '_>, Millis) -> bool,
        work: impl FnOnce(&mut GroupEdit<'_, '_>, Millis) -> R,
    ) -> Result<R, CommandError> {
        self.check_name(tx, key)?;
        let now = tx.now();
        let acted = edit_group(tx, (key, self.group), Event::SILENT, |edit| {
            (is_seen(edit, now) && edit.see(self.consumer, now), work(edit, now))
        })?;
        let (is_new, result) = acted.ok_or_else(|| no_group(key, self.group, ""))?;
        if is_new {
            tx.announce(key, CONSUMER_CREATED);
        }
        Ok(result)
    }
}

fn reply_id(reply: &mut Reply, id: StreamId) {
    reply.bulk(&*id.text());
}

/// Starts an array of the entry's id, its fields, and `extras` more elements.
fn reply_entry(reply: &mut Reply, entry: Entry<'_>, extras: usize) {
    reply.array(2 + extras);
    reply_id(reply, entry.id);
    let fields = entry.fields();
    reply.array(2 * fields.len());
    for (name, value) in fields {
        reply.bulk(name);
        reply.bulk(value);
    }
}

/// An array of what `each` writes for every item.
fn reply_all<T>(
    reply: &mut Reply,
    items: impl Iterator<Item = T>,
    mut each: impl FnMut(&mut Reply, T),
) {
    let (start, mut count) = (reply.mark(), 0);
    items.for_each(|item| {
        each(reply, item);
        count += 1;
    });
    reply.insert_at(start, |reply| reply.array(count));
}

fn reply_entries<'e>(reply: &mut Reply, entries: impl Iterator<Item = Entry<'e>>) {
    reply_all(reply, entries, |reply, entry| reply_entry(reply, entry, 0));
}
