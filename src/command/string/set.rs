//! `SET` and its relatives, which share their conditions and TTL options.

use super::{digest_of, reply_string};
use crate::{
    command::expire::{TimeForm, expire_at},
    engine::{Event, Ttl, Tx},
    resp::Reply,
    session::{Args, CommandError, Outcome},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Test {
    Absent,
    Present,
    Value { equal: bool },
    Digest { equal: bool },
}

const EXISTENCE: [(&str, Test); 2] = [("nx", Test::Absent), ("xx", Test::Present)];
const COMPARISONS: [(&str, Test); 4] = [
    ("ifeq", Test::Value { equal: true }),
    ("ifne", Test::Value { equal: false }),
    ("ifdeq", Test::Digest { equal: true }),
    ("ifdne", Test::Digest { equal: false }),
];

impl Test {
    fn holds(self, tx: &mut Tx, key: &[u8], operand: &[u8]) -> Result<bool, CommandError> {
        Ok(match self {
            Self::Absent => !tx.exists(key)?,
            Self::Present => tx.exists(key)?,
            Self::Value { equal } => (tx.string(key)? == Some(operand)) == equal,
            Self::Digest { equal } => match tx.string(key)? {
                None => !equal,
                Some(_) if operand.len() != 16 => {
                    return Err(CommandError::err("must be exactly 16 hexadecimal characters"));
                }
                Some(text) => digest_of(text).as_bytes().eq_ignore_ascii_case(operand) == equal,
            },
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Expiry {
    /// `KEEPTTL`, or for `GETEX` and `INCREX` `PERSIST`.
    Word,
    In(TimeForm),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Dialect {
    Set,
    Msetex,
    Getex,
}

#[derive(Default)]
struct Options<'a> {
    existence: Option<(Test, &'a [u8])>,
    comparison: Option<(Test, &'a [u8])>,
    expiry: Option<(Expiry, &'a [u8])>,
    get: bool,
}

/// An option may be repeated, but not be given along with an alternative to it.
fn choose<'a, T: PartialEq + Copy>(
    chosen: &mut Option<(T, &'a [u8])>,
    choice: T,
    operand: &'a [u8],
) -> Outcome {
    match chosen.replace((choice, operand)) {
        Some((other, _)) if other != choice => Err(CommandError::Syntax),
        _ => Ok(()),
    }
}

impl<'a> Options<'a> {
    #[inline(always)]
    fn parse(args: &mut Args<'a>, dialect: Dialect) -> Result<Self, CommandError> {
        let mut options = Self::default();
        while !args.is_empty() {
            options.parse_one(args, dialect)?;
        }
        Ok(options)
    }

    fn parse_one(&mut self, args: &mut Args<'a>, dialect: Dialect) -> Outcome {
        if let Some(form) = args.choice(&TimeForm::OPTIONS) {
            choose(&mut self.expiry, Expiry::In(form), args.bytes()?)
        } else if args.eat(if dialect == Dialect::Getex { "persist" } else { "keepttl" }) {
            choose(&mut self.expiry, Expiry::Word, b"")
        } else if dialect != Dialect::Getex
            && let Some(test) = args.choice(&EXISTENCE)
        {
            choose(&mut self.existence, test, b"")
        } else if dialect == Dialect::Set
            // Redis takes NX or XX after a comparison, but not before one.
            && self.existence.is_none()
            && let Some(test) = args.choice(&COMPARISONS)
        {
            choose(&mut self.comparison, test, args.bytes()?)
        } else if dialect == Dialect::Set && args.eat("get") {
            self.get = true;
            Ok(())
        } else {
            Err(CommandError::Syntax)
        }
    }

    #[inline(always)]
    fn ttl(&self, tx: &mut Tx, args: &Args) -> Result<Ttl, CommandError> {
        Ok(match self.expiry {
            None => Ttl::Clear,
            Some((Expiry::Word, _)) => Ttl::Keep,
            Some((Expiry::In(form), amount)) => Ttl::At(form.option(amount, tx.now(), args)?),
        })
    }

    #[inline(always)]
    fn allow(&self, tx: &mut Tx, key: &[u8]) -> Result<bool, CommandError> {
        let mut holds = |condition: Option<(Test, &[u8])>| {
            condition.map_or(Ok(true), |(test, operand)| test.holds(tx, key, operand))
        };
        Ok(holds(self.existence)? && holds(self.comparison)?)
    }
}

#[inline(always)]
fn store(tx: &mut Tx, key: &[u8], value: &[u8], ttl: Ttl) -> Outcome {
    if let Ttl::At(deadline) = ttl
        && tx.is_past(deadline)
    {
        tx.delete(key, Event::DEL)?;
        return Ok(());
    }
    tx.put_string(key, value, ttl, Event::SET)?;
    if matches!(ttl, Ttl::At(_)) {
        tx.announce(key, Event::EXPIRE);
    }
    Ok(())
}

pub(super) fn set(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, value) = (args.key()?, args.bytes()?);
    let options = Options::parse(&mut args, Dialect::Set)?;
    let ttl = options.ttl(tx, &args)?;
    if options.get {
        reply.waive_limit()?;
        reply_string(tx.get(key)?, reply)?;
    }
    let allowed = options.allow(tx, key)?;
    if allowed {
        store(tx, key, value, ttl)?;
    }
    match (options.get, allowed) {
        (true, _) => {}
        (false, true) => reply.ok(),
        (false, false) => reply.null(),
    }
    Ok(())
}

pub(super) fn setex(tx: &mut Tx, mut args: Args, reply: &mut Reply, form: TimeForm) -> Outcome {
    let (key, amount, value) = (args.key()?, args.bytes()?, args.bytes()?);
    let deadline = form.option(amount, tx.now(), &args)?;
    store(tx, key, value, Ttl::At(deadline)).map(|()| reply.ok())
}

pub(super) fn getset(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    reply.waive_limit()?;
    reply_string(tx.get(key)?, reply)?;
    store(tx, key, args.bytes()?, Ttl::Clear)
}

/// Sets all the keys if each meets the condition, and says whether it did.
fn store_all(
    tx: &mut Tx,
    pairs: &[[&[u8]; 2]],
    test: Option<Test>,
    ttl: Ttl,
) -> Result<bool, CommandError> {
    for [key, _] in pairs {
        if let Some(test) = test
            && !test.holds(tx, key, b"")?
        {
            return Ok(false);
        }
    }
    pairs.iter().try_for_each(|[key, value]| store(tx, key, value, ttl)).map(|()| true)
}

pub(super) fn mset(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    store_all(tx, args.pairs()?, None, Ttl::Clear).map(|_| reply.ok())
}

pub(super) fn msetnx(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    store_all(tx, args.pairs()?, Some(Test::Absent), Ttl::Clear).map(|stored| reply.flag(stored))
}

pub(super) fn msetex(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let count = args.int_in(1..=i32::MAX.into(), "invalid numkeys value")? as usize;
    let pairs =
        args.take(count * 2).map_err(|_| CommandError::err("wrong number of key-value pairs"))?;
    let options = Options::parse(&mut args, Dialect::Msetex)?;
    let (ttl, test) = (options.ttl(tx, &args)?, options.existence.map(|(test, _)| test));
    store_all(tx, pairs.as_chunks().0, test, ttl).map(|stored| reply.flag(stored))
}

pub(super) fn getex(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    let options = Options::parse(&mut args, Dialect::Getex)?;
    reply.waive_limit()?;
    let entry = tx.get(key)?;
    reply_string(entry, reply)?;
    let Some(had_deadline) = entry.map(|entry| entry.deadline().is_some()) else { return Ok(()) };
    match options.ttl(tx, &args)? {
        Ttl::At(deadline) => expire_at(tx, key, deadline as i64)?,
        Ttl::Keep if had_deadline => drop(tx.set_deadline(key, None, Event::PERSIST)?),
        Ttl::Keep | Ttl::Clear => {}
    }
    Ok(())
}

pub(super) fn delex(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    let allowed = match args.len() {
        0 => true,
        2 => match tx.peek(key)?.map(|entry| entry.kind().type_name() == "string") {
            None => false,
            Some(false) => {
                return Err(CommandError::err(
                    "Key should be of string type if conditions are specified",
                ));
            }
            Some(true) => {
                let invalid =
                    CommandError::err("Invalid condition. Use IFEQ, IFNE, IFDEQ, or IFDNE");
                args.choice(&COMPARISONS).ok_or(invalid)?.holds(tx, key, args.bytes()?)?
            }
        },
        _ => return Err(args.wrong_arity()),
    };
    reply.flag(allowed && tx.delete(key, Event::DEL)?);
    Ok(())
}
