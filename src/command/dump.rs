//! `DUMP` and `RESTORE`, in the format of Redis.

use crate::{
    engine::{Event, EventClass, Tx},
    keyspace::Meta,
    rdb,
    rdb::Dialect,
    resp::Reply,
    session::{Access, Acl, Args, Arity::*, Command, CommandError, Family, Outcome, args},
};

const RESTORE: Event = EventClass::Generic.event("restore");

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("generic", Acl::KEYSPACE, &[
    Command::new("dump", Exactly(2), dump).key(Access::Read).reads()
        .docs("2.6.0", "O(N) in the size of the value", "key", "Serialises a value, for RESTORE here or in Redis."),
    Command::new("restore", AtLeast(4), restore).key(Access::Overwrite).grows().acl(Acl::DANGEROUS)
        .docs("2.6.0", "O(N) in the size of the value", "key ttl serialized-value [REPLACE] [ABSTTL] [IDLETIME seconds] [FREQ frequency]",
            "Makes a key from what DUMP gave, here or in Redis or Valkey."),
]);

fn dump(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply.bulk_or_null(tx.get(args.key()?)?.map(|entry| rdb::dump(entry, Dialect::Redis)));
    Ok(())
}

#[derive(Default)]
struct Options {
    replace: bool,
    absolute: bool,
    idle_seconds: Option<i64>,
    frequency: Option<i64>,
}

fn options(mut args: Args) -> Result<Options, CommandError> {
    let mut options = Options::default();
    let within = |int: i64, most, message| {
        (0..=most).contains(&int).then_some(int).ok_or(CommandError::err(message))
    };
    while !args.is_empty() {
        if args.eat("replace") {
            options.replace = true;
        } else if args.eat("absttl") {
            options.absolute = true;
        } else if options.frequency.is_none() && args.eat("idletime") {
            options.idle_seconds =
                Some(within(args.int()?, i64::MAX, "Invalid IDLETIME value, must be >= 0")?);
        } else if options.idle_seconds.is_none() && args.eat("freq") {
            options.frequency =
                Some(within(args.int()?, 255, "Invalid FREQ value, must be >= 0 and <= 255")?);
        } else {
            return Err(CommandError::Syntax);
        }
    }
    Ok(options)
}

fn restore(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, ttl, payload) = (args.key()?, args.bytes()?, args.bytes()?);
    let options = options(args)?;
    if !options.replace && tx.exists(key)? {
        return Err(CommandError::coded("BUSYKEY Target key name already exists."));
    }
    let deadline = match args::int(ttl)? {
        ..0 => return Err(CommandError::err("Invalid TTL value, must be >= 0")),
        0 => None,
        at if options.absolute => Some(at),
        life => Some(
            life.checked_add_unsigned(tx.now()).ok_or(CommandError::InvalidExpire("restore"))?,
        ),
    };
    let meta = Meta { deadline: deadline.map(i64::cast_unsigned), freshness: None };
    let mut entry =
        rdb::restore(payload, key, meta).map_err(|error| CommandError::err(error.to_string()))?;
    if meta.deadline.is_some_and(|deadline| tx.is_past(deadline)) {
        tx.delete(key, Event::DEL)?;
    } else {
        tx.put_body(key, entry.take_body(), meta.deadline.into(), RESTORE)?;
        options
            .idle_seconds
            .inspect(|&seconds| tx.backdate(key, seconds.try_into().unwrap_or(u32::MAX)));
    }
    reply.ok();
    Ok(())
}
