//! `INCREX`: an increment within bounds, and a TTL, in one step.

use rustc_apfloat::Float;

use super::set::Expiry;
use crate::{
    base::number::{LongDouble, format_long_double, parse_int, parse_long_double},
    command::expire::{TimeForm, expire_at},
    engine::{Event, EventClass, Ttl, Tx},
    resp::Reply,
    session::{Args, CommandError, Outcome},
};

/// What differs between `BYINT` and `BYFLOAT`.
trait Number: Copy + PartialOrd {
    const EVENT: Event;
    const LIMITS: fn() -> [Self; 2];
    /// Finishes an error message about text that is no such number.
    const COMPLAINT: &str;
    const OVERFLOW: &str;

    fn parse(text: &[u8]) -> Option<Self>;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    /// Whether it lies within the limits.
    fn fits(self) -> bool;
    fn text(self) -> Vec<u8>;
    fn reply(self, reply: &mut Reply);
}

/// Wider than what is stored, so that a sum can be seen to overflow.
impl Number for i128 {
    const EVENT: Event = EventClass::String.event("incrby");
    const LIMITS: fn() -> [Self; 2] = || [i64::MIN.into(), i64::MAX.into()];
    const COMPLAINT: &str = "is not an integer or out of range";
    const OVERFLOW: &str = "applied increment would overflow";

    fn parse(text: &[u8]) -> Option<Self> {
        parse_int(text).map(Self::from)
    }

    fn plus(self, other: Self) -> Self {
        self + other
    }

    fn minus(self, other: Self) -> Self {
        self - other
    }

    fn fits(self) -> bool {
        i64::try_from(self).is_ok()
    }

    fn text(self) -> Vec<u8> {
        self.to_string().into()
    }

    fn reply(self, reply: &mut Reply) {
        reply.int(self as i64);
    }
}

impl Number for LongDouble {
    const EVENT: Event = EventClass::String.event("incrbyfloat");
    const LIMITS: fn() -> [Self; 2] = || [-Self::largest(), Self::largest()];
    const COMPLAINT: &str = "is not a valid float";
    const OVERFLOW: &str = "applied increment would be Infinity";

    fn parse(text: &[u8]) -> Option<Self> {
        parse_long_double(text)
    }

    fn plus(self, other: Self) -> Self {
        (self + other).value
    }

    fn minus(self, other: Self) -> Self {
        (self - other).value
    }

    fn fits(self) -> bool {
        self.is_finite()
    }

    fn text(self) -> Vec<u8> {
        format_long_double(self)
    }

    fn reply(self, reply: &mut Reply) {
        if reply.is_resp3() {
            reply.raw(&[b",", &self.text()[..], b"\r\n"].concat());
        } else {
            reply.bulk(self.text());
        }
    }
}

fn number<N: Number>(text: &[u8], role: &str) -> Result<N, CommandError> {
    N::parse(text).ok_or_else(|| CommandError::err(format!("{role} {}", N::COMPLAINT)))
}

#[derive(Clone, Copy)]
enum Increment {
    Int(i128),
    Float(LongDouble),
}

#[derive(Default)]
struct Options<'a> {
    increment: Option<Increment>,
    lower: Option<&'a [u8]>,
    upper: Option<&'a [u8]>,
    saturate: bool,
    expiry: Option<(Expiry, &'a [u8])>,
    /// `ENX`: a TTL that the key has is left alone.
    keep_ttl: bool,
}

impl<'a> Options<'a> {
    /// Unlike `SET`'s, none of these may be repeated.
    fn parse_one(&mut self, args: &mut Args<'a>) -> Outcome {
        let persists = matches!(self.expiry, Some((Expiry::Word, _)));
        if self.increment.is_none() && args.eat("byint") {
            self.increment = Some(Increment::Int(number(args.bytes()?, "Increment")?));
        } else if self.increment.is_none() && args.eat("byfloat") {
            let amount: LongDouble = number(args.bytes()?, "Increment")?;
            if !amount.fits() {
                return Err(CommandError::err("BYFLOAT increment cannot be Infinity"));
            }
            self.increment = Some(Increment::Float(amount));
        } else if self.lower.is_none() && args.eat("lbound") {
            self.lower = Some(args.bytes()?);
        } else if self.upper.is_none() && args.eat("ubound") {
            self.upper = Some(args.bytes()?);
        } else if !self.saturate && args.eat("saturate") {
            self.saturate = true;
        } else if !self.keep_ttl && !persists && args.eat("enx") {
            self.keep_ttl = true;
        } else if self.expiry.is_none() && !self.keep_ttl && args.eat("persist") {
            self.expiry = Some((Expiry::Word, b""));
        } else if self.expiry.is_none()
            && let Some(form) = args.choice(&TimeForm::OPTIONS)
        {
            self.expiry = Some((Expiry::In(form), args.bytes()?));
        } else {
            return Err(CommandError::Syntax);
        }
        Ok(())
    }
}

pub(super) fn increx(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, mut options) = (args.key()?, Options::default());
    while !args.is_empty() {
        options.parse_one(&mut args)?;
    }
    match options.increment.unwrap_or(Increment::Int(1)) {
        Increment::Int(amount) => add(tx, key, amount, &options, &args, reply),
        Increment::Float(amount) => add(tx, key, amount, &options, &args, reply),
    }
}

fn add<N: Number>(
    tx: &mut Tx,
    key: &[u8],
    amount: N,
    options: &Options,
    args: &Args,
    reply: &mut Reply,
) -> Outcome {
    let [least, most] = N::LIMITS();
    let lower = options.lower.map_or(Ok(least), |text| number(text, "LBOUND"))?;
    let upper = options.upper.map_or(Ok(most), |text| number(text, "UBOUND"))?;
    if lower > upper {
        return Err(CommandError::err("LBOUND can't be greater than UBOUND"));
    }
    let ttl = match options.expiry {
        None if options.keep_ttl => {
            return Err(CommandError::err("ENX flag requires an expiration"));
        }
        None => Ttl::Keep,
        Some((Expiry::Word, _)) => Ttl::Clear,
        Some((Expiry::In(form), amount)) => Ttl::At(form.option(amount, tx.now(), args)?),
    };

    let before: N = number(tx.string(key)?.unwrap_or(b"0"), "value")?;
    if !before.fits() {
        return Err(CommandError::err("value cannot be Infinity"));
    }
    let sum = before.plus(amount);
    let bound = if sum > upper { Some(upper) } else { Some(lower).filter(|&lower| sum < lower) };
    let refused = bound.is_some() && !options.saturate;
    let after = if refused { before } else { bound.unwrap_or(sum) };
    let applied = after.minus(before);
    if !applied.fits() {
        return Err(CommandError::err(N::OVERFLOW));
    }
    if !refused {
        store(tx, key, &after.text(), ttl, options.keep_ttl, N::EVENT)?;
    }
    reply.array(2);
    after.reply(reply);
    applied.reply(reply);
    Ok(())
}

fn store(tx: &mut Tx, key: &[u8], text: &[u8], ttl: Ttl, keep_ttl: bool, event: Event) -> Outcome {
    let has_ttl = tx.deadline(key)?.flatten().is_some();
    let ttl = if keep_ttl && has_ttl { Ttl::Keep } else { ttl };
    if !matches!(ttl, Ttl::At(deadline) if tx.is_past(deadline)) {
        tx.put_string(key, text, Ttl::Keep, event)?;
    }
    match ttl {
        Ttl::At(deadline) => expire_at(tx, key, deadline as i64)?,
        Ttl::Clear if has_ttl => drop(tx.set_deadline(key, None, Event::PERSIST)?),
        Ttl::Clear | Ttl::Keep => {}
    }
    Ok(())
}
