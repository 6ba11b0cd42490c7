//! The hash commands that take `FIELDS numfields ...`: deadlines of fields, and `HGETDEL`.

use super::{Args, CommandError, HDEL, HSET, Outcome};
use crate::{
    base::Millis,
    command::expire::TimeForm,
    engine::{Event, EventClass, Tx},
    resp::Reply,
    value::{Field, Hash, Patch},
};

const HEXPIRE: Event = EventClass::Hash.event("hexpire");
const HPERSIST: Event = EventClass::Hash.event("hpersist");

/// Redis keeps a field's deadline in 46 bits.
const MAX_DEADLINE: Millis = (1 << 46) - 1;

/// Replies for one field.
const NO_FIELD: i64 = -2;
const NO_DEADLINE: i64 = -1;
const NOT_MET: i64 = 0;
const DONE: i64 = 1;
const DELETED: i64 = 2;

type Words<'a> = &'a [&'a [u8]];

fn deadline_argument(tx: &mut Tx, args: &mut Args, time: TimeForm) -> Result<Millis, CommandError> {
    let amount = Some(args.int()?).filter(|&amount| amount >= 0);
    let deadline = time
        .deadline(amount.ok_or(CommandError::err("invalid expire time, must be >= 0"))?, tx.now());
    let deadline = deadline.map(i64::cast_unsigned).filter(|&deadline| deadline <= MAX_DEADLINE);
    deadline.ok_or(CommandError::InvalidExpire(args.command()))
}

/// What a command does to the deadlines of its fields.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Lifetime {
    Keep,
    Clear,
    Until(Millis),
    /// The deadline has passed already.
    Over,
}

impl Lifetime {
    fn until(deadline: Millis, tx: &mut Tx) -> Self {
        if tx.is_past(deadline) { Self::Over } else { Self::Until(deadline) }
    }

    fn event(self) -> Event {
        match self {
            Self::Keep | Self::Clear => HPERSIST,
            Self::Until(_) => HEXPIRE,
            Self::Over => HDEL,
        }
    }

    /// Applies it to a field that exists and has the deadline `old`.
    fn apply(self, hash: &mut Hash, name: &[u8], old: Option<Millis>, patch: &mut Patch) -> i64 {
        match self {
            Self::Keep => return NOT_MET,
            Self::Clear if old.is_none() => return NO_DEADLINE,
            Self::Clear => hash.set_deadline(name, None, patch),
            Self::Until(deadline) => hash.set_deadline(name, Some(deadline), patch),
            Self::Over => _ = hash.remove(name, patch),
        }
        if self == Self::Over { DELETED } else { DONE }
    }
}

/// The rest of a command whose only argument after the key is the list of fields.
fn plain_fields<'a>(args: &mut Args<'a>) -> Result<Words<'a>, CommandError> {
    if !args.eat("fields") {
        return Err(CommandError::err(
            "Mandatory argument FIELDS is missing or not at the right position",
        ));
    }
    if args.int_in(1.., "Number of fields must be a positive integer")? != args.len() as i64 {
        return Err(CommandError::err(
            "The `numfields` parameter must match the number of arguments",
        ));
    }
    Ok(args.rest())
}

/// Reads options, among which the list of fields may stand anywhere. `count` reads the number of
/// words in the list, and `option` says whether it took an option.
fn options_and_fields<'a>(
    args: &mut Args<'a>,
    count: impl Fn(&mut Args<'a>) -> Result<i64, CommandError>,
    mut option: impl FnMut(&mut Args<'a>) -> Result<bool, CommandError>,
) -> Result<Words<'a>, CommandError> {
    let mut fields = None;
    while let Some(word) = args.peek() {
        if args.eat("fields") {
            if fields.is_some() {
                return Err(CommandError::err("FIELDS keyword specified multiple times"));
            }
            let words = count(args)? as usize;
            fields =
                Some(args.take(words).map_err(|_| CommandError::err("wrong number of arguments"))?);
        } else if !option(args)? {
            return Err(CommandError::err(format!(
                "unknown argument: {}",
                String::from_utf8_lossy(word)
            )));
        }
    }
    fields.ok_or(CommandError::err("missing FIELDS argument"))
}

/// The `numfields` of `HGETEX` and `HSETEX`.
fn field_count(args: &mut Args) -> Result<i64, CommandError> {
    if args.is_empty() {
        return Err(args.wrong_arity());
    }
    args.int_in(1..=i32::MAX.into(), "invalid number of fields")
}

/// Takes one of the options that set `lifetime`: the four times, or the command's `own`.
fn lifetime_option(
    tx: &mut Tx,
    args: &mut Args,
    own: (&str, Lifetime),
    lifetime: &mut Option<Lifetime>,
) -> Result<bool, CommandError> {
    let time = args.choice(&TimeForm::OPTIONS);
    if time.is_none() && !args.eat(own.0) {
        return Ok(false);
    }
    if lifetime.is_some() {
        return Err(CommandError::err(format!(
            "Only one of EX, PX, EXAT, PXAT or {} arguments can be specified",
            own.0
        )));
    }
    *lifetime = Some(match time {
        Some(_) if args.is_empty() => return Err(CommandError::err("missing expire time")),
        Some(time) => Lifetime::until(deadline_argument(tx, args, time)?, tx),
        None => own.1,
    });
    Ok(true)
}

/// Answers each field with what became of it. Those that `wanted` accepts get the `lifetime`.
fn set_lifetimes(
    tx: &mut Tx,
    (key, names): (&[u8], Words),
    lifetime: Lifetime,
    wanted: impl Fn(Option<Millis>) -> bool,
    reply: &mut Reply,
) -> Outcome {
    reply.array(names.len());
    let found = tx.update(key, lifetime.event(), |hash: &mut Hash, patch| {
        for name in names {
            reply.int(match hash.field(name).map(|field| field.deadline) {
                None => NO_FIELD,
                Some(old) if wanted(old) => lifetime.apply(hash, name, old, patch),
                Some(_) => NOT_MET,
            });
        }
    })?;
    found.unwrap_or_else(|| names.iter().for_each(|_| reply.int(NO_FIELD)));
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Condition {
    Unset,
    Set,
    Later,
    Sooner,
}

pub(super) fn hexpire(tx: &mut Tx, mut args: Args, reply: &mut Reply, time: TimeForm) -> Outcome {
    use Condition::*;
    let key = args.key()?;
    tx.read::<Hash>(key)?;
    let deadline = deadline_argument(tx, &mut args, time)?;
    let (mut condition, mut conflict) = (None, false);
    let count = |args: &mut Args| match args.len() {
        ..2 => Err(CommandError::err("FIELDS requires at least numfields and one field argument")),
        _ => args.int_in(1..=i32::MAX.into(), "Parameter `numFields` should be greater than 0"),
    };
    let names = options_and_fields(&mut args, count, |args| {
        let given = args.choice(&[("nx", Unset), ("xx", Set), ("gt", Later), ("lt", Sooner)]);
        conflict |= given.is_some_and(|given| *condition.get_or_insert(given) != given);
        Ok(given.is_some())
    })?;
    if conflict {
        return Err(CommandError::err("Multiple condition flags specified"));
    }
    let wanted = |old: Option<Millis>| match condition {
        None => true,
        Some(Unset) => old.is_none(),
        Some(Set) => old.is_some(),
        Some(Later) => old.is_some_and(|old| deadline > old),
        Some(Sooner) => old.is_none_or(|old| deadline < old),
    };
    let lifetime = Lifetime::until(deadline, tx);
    set_lifetimes(tx, (key, names), lifetime, wanted, reply)
}

pub(super) fn hpersist(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    tx.read::<Hash>(key)?;
    set_lifetimes(tx, (key, plain_fields(&mut args)?), Lifetime::Clear, |_| true, reply)
}

pub(super) fn httl(tx: &mut Tx, mut args: Args, reply: &mut Reply, time: TimeForm) -> Outcome {
    let origin = if time.relative { tx.now() } else { 0 };
    let (hash, names) = (tx.read::<Hash>(args.key()?)?, plain_fields(&mut args)?);
    reply.array(names.len());
    for name in names {
        reply.int(match hash.and_then(|hash| hash.field(name)) {
            None => NO_FIELD,
            Some(Field { deadline: None, .. }) => NO_DEADLINE,
            Some(Field { deadline: Some(at), .. }) => {
                at.saturating_sub(origin).div_ceil(time.unit_millis.cast_unsigned()).cast_signed()
            }
        });
    }
    Ok(())
}

/// Answers each field with its value, and then gives it the `lifetime`.
fn read_and_apply(
    tx: &mut Tx,
    key: &[u8],
    names: Words,
    lifetime: Lifetime,
    reply: &mut Reply,
) -> Outcome {
    reply.array(names.len());
    let found = tx.update(key, lifetime.event(), |hash: &mut Hash, patch| {
        // A field that goes is given once, so only one that stays can multiply the reply.
        if lifetime == Lifetime::Over {
            reply.waive_limit()?;
            for name in names {
                reply.bulk_or_null(hash.get(name));
                hash.remove(name, patch);
            }
            return Ok(());
        }
        names.iter().for_each(|name| reply.bulk_or_null(hash.get(name)));
        reply.check_limit()?;
        for name in names {
            if let Some(Field { deadline, .. }) = hash.field(name) {
                lifetime.apply(hash, name, deadline, patch);
            }
        }
        Outcome::Ok(())
    })?;
    if found.transpose()?.is_none() {
        names.iter().for_each(|_| reply.null());
    }
    Ok(())
}

pub(super) fn hgetdel(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    tx.read::<Hash>(key)?;
    read_and_apply(tx, key, plain_fields(&mut args)?, Lifetime::Over, reply)
}

pub(super) fn hgetex(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, mut lifetime) = (args.key()?, None);
    tx.read::<Hash>(key)?;
    let option =
        |args: &mut Args| lifetime_option(tx, args, ("PERSIST", Lifetime::Clear), &mut lifetime);
    let names = options_and_fields(&mut args, field_count, option)?;
    read_and_apply(tx, key, names, lifetime.unwrap_or(Lifetime::Keep), reply)
}

pub(super) fn hsetex(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, mut lifetime, mut must_exist) = (args.key()?, None, None);
    let words = options_and_fields(
        &mut args,
        |args| Ok(field_count(args)? * 2),
        |args| match args.choice(&[("fnx", false), ("fxx", true)]) {
            None => lifetime_option(tx, args, ("KEEPTTL", Lifetime::Keep), &mut lifetime),
            Some(given) if must_exist.replace(given).is_none() => Ok(true),
            Some(_) => Err(CommandError::err("Only one of FXX or FNX arguments can be specified")),
        },
    )?;
    let (pairs, lifetime) = (words.as_chunks().0, lifetime.unwrap_or(Lifetime::Clear));
    let written = tx.upsert(key, HSET, |hash: &mut Hash, patch| {
        if must_exist
            .is_some_and(|must| pairs.iter().any(|[name, _]| hash.get(name).is_some() != must))
        {
            return false;
        }
        for [name, value] in pairs {
            if lifetime == Lifetime::Keep {
                hash.set_keeping_deadline(name, value, patch);
            } else {
                hash.set(name, value, patch);
            }
        }
        true
    })?;
    if written && matches!(lifetime, Lifetime::Until(_) | Lifetime::Over) {
        tx.update(key, lifetime.event(), |hash: &mut Hash, patch| {
            pairs.iter().for_each(|[name, _]| _ = lifetime.apply(hash, name, None, patch));
        })?;
    }
    reply.flag(written);
    Ok(())
}
