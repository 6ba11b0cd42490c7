//! The string commands.

mod counter;
mod increx;
mod lcs;
mod set;

use super::expire::TimeForm;
use crate::{
    engine::{Event, EventClass, Tx},
    keyspace::Entry,
    resp::Reply,
    session::{Access, Acl, Args, Arity::*, Command, CommandError, Family, Keys, Outcome},
    value::{Text, Value},
};

const PAIRS: Keys = Keys::From { first: 1, step: 2, skip_last: 0 };

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("string", Acl::STRING, &[
    Command::new("get", Exactly(2), get).key(Access::Read).reads().fast()
        .docs("1.0.0", "O(1)", "key", "Gives a key's string."),
    Command::new("mget", AtLeast(2), mget).keys(Keys::all_from(1), Access::Read).reads().fast()
        .docs("1.0.0", "O(keys)", "key [key ...]", "Gives the strings of several keys."),
    Command::new("getdel", Exactly(2), getdel).key(Access::Take).writes().fast()
        .docs("6.2.0", "O(1)", "key", "Gives a key's string and deletes the key."),
    Command::new("getex", AtLeast(2), set::getex).key(Access::ReadUpdate).writes().fast()
        .docs("6.2.0", "O(1)", "key [EX seconds|PX milliseconds|EXAT unix-time-seconds|PXAT unix-time-milliseconds|PERSIST]", "Gives a key's string and changes its TTL."),
    Command::new("strlen", Exactly(2), strlen).key(Access::Inspect).reads().fast().needs_no_value()
        .docs("2.2.0", "O(1)", "key", "Gives the length of a string."),
    Command::new("getrange", Exactly(4), getrange).key(Access::Read).reads()
        .docs("2.4.0", "O(result)", "key start end", "Gives part of a string."),
    Command::new("substr", Exactly(4), getrange).key(Access::Read).reads()
        .docs("1.0.0", "O(result)", "key start end", "The same as GETRANGE."),
    Command::new("digest", Exactly(2), digest).key(Access::Read).reads().fast()
        .docs("8.4.0", "O(value)", "key", "Gives the XXH3 digest of a string, for conditional writes."),
    Command::new("set", AtLeast(3), set::set).key(Access::ReadUpdate).grows().needs_no_value()
        .docs("1.0.0", "O(1)", "key value [NX|XX|IFEQ ifeq-value|IFNE ifne-value|IFDEQ ifdeq-digest|IFDNE ifdne-digest] [GET] [EX seconds|PX milliseconds|EXAT unix-time-seconds|PXAT unix-time-milliseconds|KEEPTTL]", "Sets a key to a string, whatever it held."),
    Command::new("setnx", Exactly(3), set::msetnx).key(Access::Overwrite).grows().fast().needs_no_value()
        .docs("1.0.0", "O(1)", "key value", "Sets a key only if it is absent."),
    Command::new("setex", Exactly(4), |tx, args, reply| set::setex(tx, args, reply, TimeForm::SECONDS)).key(Access::Overwrite).grows()
        .docs("2.0.0", "O(1)", "key seconds value", "Sets a key and its TTL in seconds."),
    Command::new("psetex", Exactly(4), |tx, args, reply| set::setex(tx, args, reply, TimeForm::MILLIS)).key(Access::Overwrite).grows()
        .docs("2.6.0", "O(1)", "key milliseconds value", "Sets a key and its TTL in milliseconds."),
    Command::new("getset", Exactly(3), set::getset).key(Access::ReadUpdate).grows().fast()
        .docs("1.0.0", "O(1)", "key value", "Sets a key and gives its former string."),
    Command::new("mset", AtLeast(3), set::mset).keys(PAIRS, Access::Overwrite).grows()
        .docs("1.0.1", "O(keys)", "key value [key value ...]", "Sets several keys at once."),
    Command::new("msetnx", AtLeast(3), set::msetnx).keys(PAIRS, Access::Overwrite).grows().needs_no_value()
        .docs("1.0.1", "O(keys)", "key value [key value ...]", "Sets several keys if all are absent."),
    Command::new("msetex", AtLeast(4), set::msetex).keys(Keys::Counted { at: 1, step: 2 }, Access::Overwrite).grows().needs_no_value()
        .docs("8.4.0", "O(keys)", "numkeys key value [key value ...] [NX|XX] [EX seconds|PX milliseconds|EXAT unix-time-seconds|PXAT unix-time-milliseconds|KEEPTTL]", "Sets several keys with one TTL and one condition."),
    Command::new("delex", AtLeast(2), set::delex).key(Access::Remove).writes().fast()
        .docs("8.4.0", "O(1)", "key [IFEQ ifeq-value|IFNE ifne-value|IFDEQ ifdeq-digest|IFDNE ifdne-digest]", "Deletes a key if its string meets a condition."),
    Command::new("append", Exactly(3), append).key(Access::Insert).grows().fast()
        .docs("2.0.0", "O(1)", "key value", "Adds to the end of a string."),
    Command::new("setrange", Exactly(4), setrange).key(Access::Update).grows()
        .docs("2.2.0", "O(1)", "key offset value", "Overwrites part of a string, padding it with zeros."),
    Command::new("incr", Exactly(2), counter::incr).key(Access::ReadUpdate).grows().fast()
        .docs("1.0.0", "O(1)", "key", "Adds one to a stored integer; absent means zero."),
    Command::new("decr", Exactly(2), counter::decr).key(Access::ReadUpdate).grows().fast()
        .docs("1.0.0", "O(1)", "key", "Takes one from a stored integer."),
    Command::new("incrby", Exactly(3), counter::incrby).key(Access::ReadUpdate).grows().fast()
        .docs("1.0.0", "O(1)", "key increment", "Adds to a stored integer."),
    Command::new("decrby", Exactly(3), counter::decrby).key(Access::ReadUpdate).grows().fast()
        .docs("1.0.0", "O(1)", "key decrement", "Takes from a stored integer."),
    Command::new("incrbyfloat", Exactly(3), counter::incrbyfloat).key(Access::ReadUpdate).grows().fast()
        .docs("2.6.0", "O(1)", "key increment", "Adds to a stored decimal number."),
    Command::new("increx", AtLeast(2), increx::increx).key(Access::ReadUpdate).grows().fast()
        .docs("8.8.0", "O(1)", "key [BYFLOAT float|BYINT integer] [SATURATE] [LBOUND lowerbound] [UBOUND upperbound] [EX seconds|PX milliseconds|EXAT unix-time-seconds|PXAT unix-time-milliseconds|PERSIST] [ENX]", "Adds to a stored number within bounds, and sets its TTL."),
    Command::new("lcs", AtLeast(3), lcs::lcs).key(Access::Read).keys(Keys::At(2), Access::Read).reads()
        .docs("7.0.0", "O(product of the lengths)", "key1 key2 [LEN] [IDX] [MINMATCHLEN min-match-len] [WITHMATCHLEN]", "Finds the longest common subsequence of two strings."),
]);

/// The longest that an edit may make a string.
pub(super) const MAX_STRING_BYTES: usize = 512 << 20;

#[inline(always)]
pub(super) fn reply_string(entry: Option<&Entry>, reply: &mut Reply) -> Outcome {
    match entry.map(|entry| (entry.object(), entry)) {
        None => reply.null(),
        Some((None, entry)) => reply.bulk(entry.text().ok_or(CommandError::WrongType)?),
        Some((Some(Value::String(long)), _)) => reply.bulk_shared(long.shared()),
        Some(_) => return Err(CommandError::WrongType),
    }
    Ok(())
}

fn get(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply_string(tx.get(args.key()?)?, reply)
}

fn mget(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply.array(args.len());
    for key in args.rest() {
        reply_string(tx.get(key)?.filter(|entry| entry.text().is_some()), reply)?;
    }
    Ok(())
}

fn getdel(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    reply_string(tx.get(key)?, reply)?;
    tx.delete(key, Event::DEL)?;
    Ok(())
}

fn strlen(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply.count(tx.string_length(args.key()?)?);
    Ok(())
}

fn getrange(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, start, end) = (args.key()?, args.int()?, args.int()?);
    let text = tx.text(key)?.unwrap_or_default();
    let place =
        |index: i64| if index < 0 { (text.len() as i64 + index).max(0) } else { index } as usize;
    let backwards = start < 0 && end < 0 && start > end;
    reply.bulk(text.part(if backwards { 0..0 } else { place(start)..place(end) + 1 }));
    Ok(())
}

fn digest_of(text: &[u8]) -> String {
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text))
}

fn digest(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply.bulk_or_null(tx.string(args.key()?)?.map(digest_of));
    Ok(())
}

fn write_at(
    tx: &mut Tx,
    key: &[u8],
    offset: usize,
    bytes: &[u8],
    event: &'static str,
) -> Result<usize, CommandError> {
    if offset.saturating_add(bytes.len()) > MAX_STRING_BYTES {
        return Err(CommandError::StringTooLong);
    }
    Ok(tx.write_string_at(key, offset, bytes, EventClass::String.event(event))?)
}

fn append(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, suffix) = (args.key()?, args.bytes()?);
    let length = tx.text(key)?.map_or(0, Text::len);
    reply.count(write_at(tx, key, length, suffix, "append")?);
    Ok(())
}

fn setrange(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, offset, bytes) = (args.key()?, args.int()?, args.bytes()?);
    let offset = offset.try_into().map_err(|_| CommandError::err("offset is out of range"))?;
    let length = tx.text(key)?.map_or(0, Text::len);
    reply.count(if bytes.is_empty() {
        length
    } else {
        write_at(tx, key, offset, bytes, "setrange")?
    });
    Ok(())
}
