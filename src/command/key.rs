//! Commands on keys of any type.

use super::{database::db_argument, scan::ScanOptions};
use crate::{
    base::{glob, number::parse_int},
    engine::{Engine, Event, EventClass::Generic, Listed, Tx, TxError},
    keyspace::{Body, Db, Entry},
    resp::Reply,
    session::{
        Access, Acl, Args, Arity::*, Command, CommandError, Family, Keys, Outcome, args::pattern,
        row::DataHandler,
    },
};

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("generic", Acl::KEYSPACE, &[
    Command::new("del", AtLeast(2), del).keys(Keys::all_from(1), Access::Delete).writes()
        .docs("1.0.0", "O(keys)", "key [key ...]", "Deletes keys, and counts those that existed."),
    Command::new("unlink", AtLeast(2), del).keys(Keys::all_from(1), Access::Delete).writes().fast()
        .docs("4.0.0", "O(keys)", "key [key ...]", "The same as DEL, which also frees large values in the background."),
    Command::new("exists", AtLeast(2), exists).keys(Keys::all_from(1), Access::Inspect).reads().fast().needs_no_value()
        .docs("1.0.0", "O(keys)", "key [key ...]", "Counts the keys that exist."),
    Command::new("touch", AtLeast(2), touch).keys(Keys::all_from(1), Access::Inspect).reads().fast().needs_no_value()
        .docs("3.2.1", "O(keys)", "key [key ...]", "Marks keys as used, and counts those that exist."),
    Command::new("type", Exactly(2), type_of).key(Access::Inspect).reads().fast().needs_no_value()
        .docs("1.0.0", "O(1)", "key", "Names the type of a key's value."),
    Command::new("rename", Exactly(3), rename).key(Access::Take).keys(Keys::At(2), Access::Overwrite).writes()
        .docs("1.0.0", "O(value)", "key newkey", "Renames a key, replacing any with the new name."),
    Command::new("renamenx", Exactly(3), renamenx).key(Access::Take).keys(Keys::At(2), Access::Overwrite).writes().fast()
        .docs("1.0.0", "O(value)", "key newkey", "Renames a key unless the new name is taken."),
    Command::new("copy", AtLeast(3), copy).key(Access::Read).keys(Keys::At(2), Access::Overwrite).grows()
        .docs("6.2.0", "O(value)", "source destination [DB destination-db] [REPLACE]", "Copies a value and its TTL to another key."),
    Command::new("move", Exactly(3), move_key).key(Access::ReadUpdate).writes().fast()
        .docs("1.0.0", "O(value)", "key db", "Moves a key to another database, unless it is taken there."),
    Command::new("randomkey", Exactly(1), randomkey).reads()
        .docs("1.0.0", "O(1)", "", "Names a key at random."),
    Command::new("keys", Exactly(2), keys).reads().acl(Acl::DANGEROUS)
        .docs("1.0.0", "O(all keys)", "pattern", "Lists all keys that match a pattern."),
    Command::new("scan", AtLeast(2), scan).reads()
        .docs("2.8.0", "O(count)", "cursor [MATCH pattern] [COUNT count] [TYPE type]", "Lists keys a few at a time."),
    Command::container("object", &[
        object("encoding", |tx, args, reply| inspect(tx, args, reply, |entry, _, reply| reply.bulk(encoding(entry))))
            .docs("2.2.3", "O(1)", "key", "Names the form that a value has in memory, in Redis's terms."),
        object("freq", |tx, args, reply| inspect(tx, args, reply, |entry, now, reply| reply.int(entry.frequency(now).into())))
            .docs("4.0.0", "O(1)", "key", "Rates how often a key was used lately, on a logarithmic scale from 5 to 68."),
        object("idletime", |tx, args, reply| inspect(tx, args, reply, |entry, now, reply| reply.int(entry.idle_seconds(now).into())))
            .docs("2.2.3", "O(1)", "key", "Gives the seconds since a key was used or came into memory."),
        object("refcount", |tx, args, reply| inspect(tx, args, reply, |_, _, reply| reply.int(1)))
            .docs("2.2.3", "O(1)", "key", "Answers 1 for a key that exists: values are never shared."),
        super::help::ROW,
    ]).docs("2.2.3", "", "", "Looks at how a key is held."),
]);

const fn object(name: &'static str, handler: DataHandler) -> Command {
    Command::new(name, Exactly(3), handler).keys(Keys::At(2), Access::Inspect).reads()
}

fn count_keys(
    mut args: Args,
    reply: &mut Reply,
    mut counts: impl FnMut(&[u8]) -> Result<bool, TxError>,
) -> Outcome {
    reply.count(
        args.rest().iter().try_fold(0, |sum, key| counts(key).map(|it| sum + usize::from(it)))?,
    );
    Ok(())
}

fn del(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    count_keys(args, reply, |key| tx.delete(key, Event::DEL))
}

fn exists(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    count_keys(args, reply, |key| tx.exists(key))
}

fn touch(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    count_keys(args, reply, |key| tx.touch(key))
}

fn type_of(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply.status(tx.summary(args.key()?)?.map_or("none", |it| it.kind.type_name()));
    Ok(())
}

/// Moves a key that exists, with its TTL.
fn transfer(tx: &mut Tx, from: &[u8], (db, to): (Db, &[u8]), events: [&'static str; 2]) -> Outcome {
    tx.prepare_to_copy(from)?;
    let mut entry = tx.take(from, Generic.event(events[0]))?.ok_or(CommandError::NoSuchKey)?;
    let body = match entry.take_object() {
        Some(object) => Body::Object(object),
        None => Body::Text(entry.text().unwrap_or_default()),
    };
    Ok(tx
        .in_db(db, |tx| tx.put_body(to, body, entry.deadline().into(), Generic.event(events[1])))?)
}

/// Says whether it renamed.
fn rename_key(tx: &mut Tx, mut args: Args, replace: bool) -> Result<bool, CommandError> {
    let (from, to) = (args.key()?, args.key()?);
    if !tx.exists(from)? {
        return Err(CommandError::NoSuchKey);
    }
    let renames = (!tx.exists(to)? || replace) && from != to;
    if renames {
        transfer(tx, from, (tx.db, to), ["rename_from", "rename_to"])?;
    }
    Ok(renames)
}

fn rename(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    rename_key(tx, args, true).map(|_| reply.ok())
}

fn renamenx(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    rename_key(tx, args, false).map(|renamed| reply.flag(renamed))
}

const SAME_OBJECT: &str = "source and destination objects are the same";

fn move_key(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    super::cluster::refuse(tx, "MOVE is not allowed in cluster mode")?;
    let (key, db) = (args.key()?, db_argument(tx, &mut args)?);
    if db == tx.db {
        return Err(CommandError::err(SAME_OBJECT));
    }
    let taken = tx.in_db(db, |tx| tx.exists(key))?;
    let moves = tx.exists(key)? && !taken;
    if moves {
        transfer(tx, key, (db, key), ["move_from", "move_to"])?;
    }
    reply.flag(moves);
    Ok(())
}

fn copy(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (from, to, mut db, mut replace) = (args.key()?, args.key()?, tx.db, false);
    while !args.is_empty() {
        if args.eat("replace") {
            replace = true;
        } else if args.eat("db") {
            db = db_argument(tx, &mut args)?;
        } else {
            return Err(CommandError::Syntax);
        }
    }
    if (db, to) == (tx.db, from) {
        return Err(CommandError::err(SAME_OBJECT));
    }
    let free = !tx.in_db(db, |tx| tx.exists(to))? || replace;
    tx.prepare_to_copy(from)?;
    let source = tx.get_as_it_is(from)?.filter(|_| free);
    reply.flag(source.is_some());
    let Some(source) = source else { return Ok(()) };
    let (object, deadline) = (source.value().map(|it| it.into_owned()), source.deadline());
    let text =
        if object.is_none() { source.text().unwrap_or_default().to_vec() } else { Vec::new() };
    let body = object.map_or(Body::Text(&text), Body::Object);
    Ok(tx.in_db(db, |tx| tx.put_body(to, body, deadline.into(), Generic.event("copy_to")))?)
}

fn randomkey(tx: &mut Tx, _: Args, reply: &mut Reply) -> Outcome {
    reply.bulk_or_null(tx.random_key()?);
    Ok(())
}

/// Writes an array of the keys that `wanted` accepts, of those that `source` lists.
fn list_keys<R>(
    (engine, reply): (&Engine, &mut Reply),
    wanted: impl Fn(&Listed) -> bool,
    source: impl FnOnce(&mut dyn FnMut(Listed)) -> Result<R, TxError>,
) -> Result<R, CommandError> {
    let (start, mut listed) = (reply.mark(), 0);
    // Keys of slots that are arriving, or have left, are not this node's to show.
    let ownership = engine.ownership();
    let result = source(&mut |found| {
        if wanted(&found) && ownership.as_ref().is_none_or(|it| it.slots.has_key(found.key)) {
            reply.bulk(found.key);
            listed += 1;
        }
    })?;
    reply.insert_at(start, |reply| reply.array(listed));
    Ok(result)
}

fn keys(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let pattern = pattern(args.bytes()?)?;
    list_keys(
        (tx.engine(), reply),
        |found| glob::matches(pattern, found.key),
        |list| tx.list_all(list),
    )
}

fn scan(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let mut type_name = None;
    let scan = ScanOptions::cursor(&mut args)?.options(&mut args, |args| {
        let given = args.eat("type");
        type_name = if given { Some(args.bytes()?) } else { type_name };
        Ok(given)
    })?;
    let start = reply.mark();
    let wanted = |found: &Listed| {
        let of_type = |name: &[u8]| name.eq_ignore_ascii_case(found.kind.type_name().as_bytes());
        type_name.is_none_or(of_type) && scan.matches(found.key)
    };
    let next =
        list_keys((tx.engine(), reply), wanted, |list| tx.scan(scan.cursor, scan.count, list))?;
    reply.insert_at(start, |reply| {
        reply.array(2);
        reply.bulk(itoa::Buffer::new().format(next));
    });
    Ok(())
}

fn inspect(
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
    describe: fn(&Entry, u32, &mut Reply),
) -> Outcome {
    let seconds = tx.engine().seconds();
    match tx.peek(args.key()?)? {
        Some(entry) => describe(entry, seconds, reply),
        None => reply.null(),
    }
    Ok(())
}

fn encoding(entry: &Entry) -> &'static str {
    match (entry.value(), entry.text().unwrap_or_default()) {
        (Some(object), _) => object.encoding(),
        (None, text) if parse_int(text).is_some() => "int",
        (None, text) if text.len() <= 44 => "embstr",
        (None, _) => "raw",
    }
}
