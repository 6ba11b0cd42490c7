//! `ZADD`, and the commands that are forms of it.

use smallvec::SmallVec;

use super::{event, reply_score};
use crate::{
    engine::Tx,
    resp::Reply,
    session::{Args, CommandError, Outcome},
    value::SortedSet,
};

bitflags::bitflags! {
    /// The names are the options' own.
    #[derive(Clone, Copy)]
    pub(in crate::command) struct AddOptions: u8 {
        const NX = 1;
        const XX = 1 << 1;
        const CH = 1 << 2;
        const GT = 1 << 3;
        const LT = 1 << 4;
        const INCR = 1 << 5;
    }
}

impl AddOptions {
    pub(in crate::command) const FOR_PLACES: Self = Self::NX.union(Self::XX).union(Self::CH);

    #[inline]
    pub(in crate::command) fn parse(args: &mut Args<'_>, allowed: Self) -> Self {
        let mut options = Self::empty();
        // A score mostly starts with a digit, and then no name need be tried.
        while args.peek().and_then(<[u8]>::first).is_some_and(u8::is_ascii_alphabetic)
            && let Some((_, option)) = allowed.iter_names().find(|(name, _)| args.eat(name))
        {
            options |= option;
        }
        options
    }

    /// The score that a member is to have, unless a condition fails. It may be NaN.
    #[inline]
    fn decide(self, old: Option<f64>, given: f64) -> Option<f64> {
        let Some(old) = old else { return (!self.contains(Self::XX)).then_some(given) };
        let new = if self.contains(Self::INCR) { old + given } else { given };
        let refused = self.contains(Self::NX)
            || (self.contains(Self::GT) && new <= old)
            || (self.contains(Self::LT) && new >= old);
        (!refused).then_some(new)
    }
}

pub(super) fn zadd(tx: &mut Tx, mut args: Args, reply: &mut Reply, implied: AddOptions) -> Outcome {
    let key = args.key()?;
    let options = implied | AddOptions::parse(&mut args, AddOptions::all());
    if args.is_empty() || !args.len().is_multiple_of(2) {
        return Err(CommandError::Syntax);
    }
    if options.contains(AddOptions::NX | AddOptions::XX) {
        return Err(CommandError::err("XX and NX options at the same time are not compatible"));
    }
    if (options & (AddOptions::NX | AddOptions::GT | AddOptions::LT)).bits().count_ones() > 1 {
        let message = "GT, LT, and/or NX options at the same time are not compatible";
        return Err(CommandError::err(message));
    }
    if options.contains(AddOptions::INCR) && args.len() > 2 {
        return Err(CommandError::err("INCR option supports a single increment-element pair"));
    }
    let mut members = SmallVec::<[_; 4]>::new();
    while !args.is_empty() {
        members.push((args.float()?, args.bytes()?));
    }
    add(tx, key, options, &members, reply)
}

#[inline]
pub(in crate::command) fn add(
    tx: &mut Tx<'_>,
    key: &[u8],
    options: AddOptions,
    members: &[(f64, &[u8])],
    reply: &mut Reply,
) -> Outcome {
    let increments = options.contains(AddOptions::INCR);
    let (mut counted, mut new) = (0, None);
    tx.upsert(
        key,
        event(if increments { "zincr" } else { "zadd" }),
        |set: &mut SortedSet, patch| {
            for (score, member) in members {
                let decide = |old| {
                    new = options.decide(old, *score);
                    new.filter(|new| !new.is_nan())
                };
                let old = set.update(member, decide, patch);
                let is_counted = old.is_none() || options.contains(AddOptions::CH);
                counted += usize::from(is_counted && new.is_some() && new != old);
            }
        },
    )?;
    match new {
        Some(new) if new.is_nan() => {
            return Err(CommandError::err("resulting score is not a number (NaN)"));
        }
        _ if increments => reply_score(reply, new),
        _ => reply.count(counted),
    }
    Ok(())
}
