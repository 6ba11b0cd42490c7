//! Hashes. The commands that take a `FIELDS` list are in `fields`.

mod fields;

use fields::{hexpire, hgetdel, hgetex, hpersist, hsetex, httl};

use super::{
    collection::{Sample, signed_count},
    expire::TimeForm,
    scan::ScanOptions,
};
use crate::{
    base::number::{FloatError, add_floats, parse_float, parse_int},
    engine::{Event, EventClass, Tx},
    resp::Reply,
    session::{Access, Acl, Args, Arity::*, Command, CommandError, Family, Outcome},
    value::{Field, Hash},
};

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("hash", Acl::HASH, &[
    Command::new("hset", AtLeast(4), hset).key(Access::Update).grows().fast()
        .docs("2.0.0", "O(fields)", "key field value [field value ...]", "Writes fields, and counts the new ones."),
    Command::new("hmset", AtLeast(4), hmset).key(Access::Update).grows().fast()
        .docs("2.0.0", "O(fields)", "key field value [field value ...]", "The same as HSET, but answers OK."),
    Command::new("hsetnx", Exactly(4), hsetnx).key(Access::Insert).grows().fast()
        .docs("2.0.0", "O(1)", "key field value", "Writes a field unless it exists."),
    Command::new("hget", Exactly(3), hget).key(Access::Read).reads().fast()
        .docs("2.0.0", "O(1)", "key field", "Reads a field."),
    Command::new("hmget", AtLeast(3), hmget).key(Access::Read).reads().fast()
        .docs("2.0.0", "O(fields)", "key field [field ...]", "Reads several fields."),
    Command::new("hdel", AtLeast(3), hdel).key(Access::Remove).writes().fast()
        .docs("2.0.0", "O(fields)", "key field [field ...]", "Deletes fields, and counts those that existed."),
    Command::new("hlen", Exactly(2), hlen).key(Access::Inspect).reads().fast()
        .docs("2.0.0", "O(1)", "key", "Counts the fields."),
    Command::new("hstrlen", Exactly(3), hstrlen).key(Access::Inspect).reads().fast()
        .docs("3.2.0", "O(1)", "key field", "Gives the length of a field's value."),
    Command::new("hexists", Exactly(3), hexists).key(Access::Inspect).reads().fast()
        .docs("2.0.0", "O(1)", "key field", "Says whether a field exists."),
    Command::new("hkeys", Exactly(2), |tx, args, reply| list(tx, args, reply, Reply::array, |[name, _], reply| reply.bulk(name)))
        .key(Access::Read).reads().docs("2.0.0", "O(hash)", "key", "Lists the names of all fields."),
    Command::new("hvals", Exactly(2), |tx, args, reply| list(tx, args, reply, Reply::array, |[_, value], reply| reply.bulk(value)))
        .key(Access::Read).reads().docs("2.0.0", "O(hash)", "key", "Lists the values of all fields."),
    Command::new("hgetall", Exactly(2), |tx, args, reply| list(tx, args, reply, Reply::map, |both, reply| both.iter().for_each(|one| reply.bulk(one))))
        .key(Access::Read).reads().docs("2.0.0", "O(hash)", "key", "Reads all fields with their values."),
    Command::new("hincrby", Exactly(4), hincrby).key(Access::ReadUpdate).grows().fast()
        .docs("2.0.0", "O(1)", "key field increment", "Adds to a field's integer; absent means zero."),
    Command::new("hincrbyfloat", Exactly(4), hincrbyfloat).key(Access::ReadUpdate).grows().fast()
        .docs("2.6.0", "O(1)", "key field increment", "Adds to a field's number; absent means zero."),
    Command::new("hrandfield", AtLeast(2), hrandfield).key(Access::Read).reads()
        .docs("6.2.0", "O(count)", "key [count [WITHVALUES]]", "Picks fields at random; a negative count allows repeats."),
    Command::new("hscan", AtLeast(3), hscan).key(Access::Read).reads()
        .docs("2.8.0", "O(count)", "key cursor [MATCH pattern] [COUNT count] [NOVALUES]", "Lists fields a few at a time."),
    Command::new("hexpire", AtLeast(6), |tx, args, reply| hexpire(tx, args, reply, TimeForm::SECONDS)).key(Access::Update).writes().fast()
        .docs("7.4.0", "O(fields)", "key seconds [NX|XX|GT|LT] FIELDS numfields field [field ...]", "Gives fields a lifetime in seconds."),
    Command::new("hpexpire", AtLeast(6), |tx, args, reply| hexpire(tx, args, reply, TimeForm::MILLIS)).key(Access::Update).writes().fast()
        .docs("7.4.0", "O(fields)", "key milliseconds [NX|XX|GT|LT] FIELDS numfields field [field ...]", "Gives fields a lifetime in milliseconds."),
    Command::new("hexpireat", AtLeast(6), |tx, args, reply| hexpire(tx, args, reply, TimeForm::UNIX_SECONDS)).key(Access::Update).writes().fast()
        .docs("7.4.0", "O(fields)", "key unix-time-seconds [NX|XX|GT|LT] FIELDS numfields field [field ...]", "Gives fields a deadline in Unix seconds."),
    Command::new("hpexpireat", AtLeast(6), |tx, args, reply| hexpire(tx, args, reply, TimeForm::UNIX_MILLIS)).key(Access::Update).writes().fast()
        .docs("7.4.0", "O(fields)", "key unix-time-milliseconds [NX|XX|GT|LT] FIELDS numfields field [field ...]", "Gives fields a deadline in Unix milliseconds."),
    Command::new("httl", AtLeast(5), |tx, args, reply| httl(tx, args, reply, TimeForm::SECONDS)).key(Access::Read).reads().fast()
        .docs("7.4.0", "O(fields)", "key FIELDS numfields field [field ...]", "Gives the seconds that fields have left."),
    Command::new("hpttl", AtLeast(5), |tx, args, reply| httl(tx, args, reply, TimeForm::MILLIS)).key(Access::Read).reads().fast()
        .docs("7.4.0", "O(fields)", "key FIELDS numfields field [field ...]", "Gives the milliseconds that fields have left."),
    Command::new("hexpiretime", AtLeast(5), |tx, args, reply| httl(tx, args, reply, TimeForm::UNIX_SECONDS)).key(Access::Read).reads().fast()
        .docs("7.4.0", "O(fields)", "key FIELDS numfields field [field ...]", "Gives the deadlines of fields in Unix seconds."),
    Command::new("hpexpiretime", AtLeast(5), |tx, args, reply| httl(tx, args, reply, TimeForm::UNIX_MILLIS)).key(Access::Read).reads().fast()
        .docs("7.4.0", "O(fields)", "key FIELDS numfields field [field ...]", "Gives the deadlines of fields in Unix milliseconds."),
    Command::new("hpersist", AtLeast(5), hpersist).key(Access::Update).writes().fast()
        .docs("7.4.0", "O(fields)", "key FIELDS numfields field [field ...]", "Takes the deadlines of fields away."),
    Command::new("hgetdel", AtLeast(5), hgetdel).key(Access::Take).writes().fast()
        .docs("8.0.0", "O(fields)", "key FIELDS numfields field [field ...]", "Reads fields and deletes them."),
    Command::new("hgetex", AtLeast(5), hgetex).key(Access::ReadUpdate).writes().fast()
        .docs("8.0.0", "O(fields)", "key [EX seconds|PX milliseconds|EXAT unix-time-seconds|PXAT unix-time-milliseconds|PERSIST] FIELDS numfields field [field ...]", "Reads fields and changes their deadlines."),
    Command::new("hsetex", AtLeast(6), hsetex).key(Access::Update).grows().fast()
        .docs("8.0.0", "O(fields)", "key [FNX|FXX] [EX seconds|PX milliseconds|EXAT unix-time-seconds|PXAT unix-time-milliseconds|KEEPTTL] FIELDS numfields field value [field value ...]", "Writes fields with a deadline, if none or all of them exist."),
]);

const HSET: Event = EventClass::Hash.event("hset");
const HDEL: Event = EventClass::Hash.event("hdel");

/// Counts the new fields.
#[inline]
fn set_all(tx: &mut Tx, mut args: Args) -> Result<usize, CommandError> {
    let (key, pairs) = (args.key()?, args.pairs()?);
    Ok(tx.upsert(key, HSET, |hash: &mut Hash, patch| {
        pairs.iter().filter(|[name, value]| hash.set(name, value, patch)).count()
    })?)
}

fn hset(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    set_all(tx, args).map(|added| reply.count(added))
}

fn hmset(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    set_all(tx, args).map(|_| reply.ok())
}

fn hsetnx(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, name, value) = (args.key()?, args.bytes()?, args.bytes()?);
    reply.flag(tx.upsert(key, HSET, |hash: &mut Hash, patch| {
        hash.get(name).is_none() && hash.set(name, value, patch)
    })?);
    Ok(())
}

fn hget(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (hash, name) = (tx.read::<Hash>(args.key()?)?, args.bytes()?);
    reply.bulk_or_null(hash.and_then(|hash| hash.get(name)));
    Ok(())
}

fn hmget(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let hash = tx.read::<Hash>(args.key()?)?;
    reply.array(args.len());
    args.rest().iter().for_each(|name| reply.bulk_or_null(hash.and_then(|hash| hash.get(name))));
    Ok(())
}

fn hdel(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let removed = tx.update(args.key()?, HDEL, |hash: &mut Hash, patch| {
        args.rest().iter().filter(|name| hash.remove(name, patch)).count()
    })?;
    reply.count(removed.unwrap_or(0));
    Ok(())
}

fn hlen(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply.count(tx.read(args.key()?)?.map_or(0, Hash::len));
    Ok(())
}

fn hstrlen(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (hash, name) = (tx.read::<Hash>(args.key()?)?, args.bytes()?);
    reply.count(hash.and_then(|hash| hash.get(name)).map_or(0, |value| value.len()));
    Ok(())
}

fn hexists(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (hash, name) = (tx.read::<Hash>(args.key()?)?, args.bytes()?);
    reply.flag(hash.is_some_and(|hash| hash.get(name).is_some()));
    Ok(())
}

#[inline]
fn list(
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
    header: fn(&mut Reply, usize),
    write: impl Fn([&[u8]; 2], &mut Reply),
) -> Outcome {
    let hash = tx.read::<Hash>(args.key()?)?;
    header(reply, hash.map_or(0, Hash::len));
    hash.inspect(|hash| hash.for_each(|name, value| write([name, value], reply)));
    Ok(())
}

#[inline]
fn write_field(field: Field, reply: &mut Reply) {
    reply.bulk(field.name);
    reply.bulk(field.value);
}

fn hincrby(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, name, increment) = (args.key()?, args.bytes()?, args.int()?);
    tx.upsert(key, EventClass::Hash.event("hincrby"), |hash: &mut Hash, patch| {
        let stored = hash.get(name).map_or(Some(0), |value| parse_int(&value));
        let stored = stored.ok_or(CommandError::err("hash value is not an integer"))?;
        let sum = stored.checked_add(increment).ok_or(CommandError::Overflow)?;
        hash.set_keeping_deadline(name, itoa::Buffer::new().format(sum).as_bytes(), patch);
        reply.int(sum);
        Ok(())
    })?
}

fn hincrbyfloat(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, name, increment) = (args.key()?, args.bytes()?, args.bytes()?);
    // A finite double is a finite long double, which spares the usual increment a slow parse.
    if !parse_float(increment).is_some_and(f64::is_finite) {
        add_floats(b"0", increment).map_err(|error| match error {
            FloatError::NotFinite => CommandError::err("value is NaN or Infinity"),
            _ => CommandError::NotFloat,
        })?;
    }
    tx.upsert(key, EventClass::Hash.event("hincrbyfloat"), |hash: &mut Hash, patch| {
        let sum = add_floats(hash.get(name).as_deref().unwrap_or(b"0"), increment);
        let sum = sum.map_err(|error| match error {
            FloatError::Stored => CommandError::err("hash value is not a float"),
            FloatError::Increment => CommandError::NotFloat,
            FloatError::NotFinite => CommandError::err("increment would produce NaN or Infinity"),
        })?;
        hash.set_keeping_deadline(name, &sum, patch);
        reply.bulk(sum);
        Ok(())
    })?
}

fn hrandfield(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    if args.is_empty() {
        let hash = tx.read::<Hash>(key)?;
        reply.bulk_or_null(hash.map(|hash| hash.at(fastrand::usize(..hash.len())).name));
        return Ok(());
    }
    let (count, with_values) = (signed_count(&mut args)?, args.eat("withvalues"));
    args.end()?;
    if with_values && count.abs() > i64::MAX / 2 {
        return Err(CommandError::err("value is out of range"));
    }
    let Some(hash) = tx.read::<Hash>(key)? else {
        reply.array(0);
        return Ok(());
    };
    let width = if with_values && !reply.is_resp3() { 2 } else { 1 };
    Sample::of(count).write(hash.len(), width, reply, |index, reply| {
        if !with_values {
            return reply.bulk(hash.at(index).name);
        }
        if width == 1 {
            reply.array(2);
        }
        write_field(hash.at(index), reply);
    })
}

fn hscan(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, scan, mut with_values) = (args.key()?, ScanOptions::cursor(&mut args)?, true);
    let Some(hash) = tx.read::<Hash>(key)? else {
        ScanOptions::write(reply, |_| (0, 0));
        return Ok(());
    };
    let scan = scan.options(&mut args, |args| {
        let given = args.eat("novalues");
        with_values &= !given;
        Ok(given)
    })?;
    ScanOptions::write(reply, |reply| {
        let mut written = 0;
        let next = hash.scan(scan.cursor, scan.count, |field| {
            if scan.matches(&field.name) {
                if with_values {
                    write_field(field, reply)
                } else {
                    reply.bulk(field.name)
                }
                written += 1 + usize::from(with_values);
            }
        });
        (next, written)
    });
    Ok(())
}
