//! Strings as numbers.

use crate::{
    base::number::{FloatError, add_floats},
    engine::{EventClass, Ttl, Tx},
    resp::Reply,
    session::{Args, CommandError, Outcome, args::int},
};

fn add(tx: &mut Tx, key: &[u8], amount: i64, reply: &mut Reply) -> Outcome {
    let before = tx.string(key)?.map_or(Ok(0), int)?;
    let Some(after) = before.checked_add(amount) else { return Err(CommandError::Overflow) };
    let mut digits = itoa::Buffer::new();
    tx.put_string(
        key,
        digits.format(after).as_bytes(),
        Ttl::Keep,
        EventClass::String.event("incrby"),
    )?;
    reply.int(after);
    Ok(())
}

pub(super) fn incr(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    add(tx, args.key()?, 1, reply)
}

pub(super) fn decr(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    add(tx, args.key()?, -1, reply)
}

pub(super) fn incrby(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    add(tx, args.key()?, args.int()?, reply)
}

pub(super) fn decrby(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, amount) = (args.key()?, args.int()?.checked_neg());
    add(tx, key, amount.ok_or(CommandError::err("decrement would overflow"))?, reply)
}

pub(super) fn incrbyfloat(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, amount) = (args.key()?, args.bytes()?);
    let sum = add_floats(tx.string(key)?.unwrap_or(b"0"), amount).map_err(|error| match error {
        FloatError::Stored | FloatError::Increment => CommandError::NotFloat,
        FloatError::NotFinite => CommandError::err("increment would produce NaN or Infinity"),
    })?;
    tx.put_string(key, &sum, Ttl::Keep, EventClass::String.event("incrbyfloat"))?;
    reply.bulk(sum);
    Ok(())
}
