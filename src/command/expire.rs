//! Setting and reading TTLs.

use crate::{
    base::Millis,
    engine::{Event, Tx},
    resp::Reply,
    session::{
        Access, Acl, Args, Arity::*, Command, CommandError, Family, Outcome, args::int,
        row::DataHandler,
    },
};

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("generic", Acl::KEYSPACE, &[
    setter("expire", |tx, args, reply| expire(tx, args, reply, TimeForm::SECONDS))
        .docs("1.0.0", "O(1)", "key seconds [NX|XX|GT|LT]", "Sets a key's TTL in seconds."),
    setter("pexpire", |tx, args, reply| expire(tx, args, reply, TimeForm::MILLIS))
        .docs("2.6.0", "O(1)", "key milliseconds [NX|XX|GT|LT]", "Sets a key's TTL in milliseconds."),
    setter("expireat", |tx, args, reply| expire(tx, args, reply, TimeForm::UNIX_SECONDS))
        .docs("1.2.0", "O(1)", "key unix-time-seconds [NX|XX|GT|LT]", "Sets the second at which a key expires."),
    setter("pexpireat", |tx, args, reply| expire(tx, args, reply, TimeForm::UNIX_MILLIS))
        .docs("2.6.0", "O(1)", "key unix-time-milliseconds [NX|XX|GT|LT]", "Sets the millisecond at which a key expires."),
    getter("ttl", |tx, args, reply| ttl(tx, args, reply, TimeForm::SECONDS))
        .docs("1.0.0", "O(1)", "key", "Gives a key's TTL in seconds."),
    getter("pttl", |tx, args, reply| ttl(tx, args, reply, TimeForm::MILLIS))
        .docs("2.6.0", "O(1)", "key", "Gives a key's TTL in milliseconds."),
    getter("expiretime", |tx, args, reply| ttl(tx, args, reply, TimeForm::UNIX_SECONDS))
        .docs("7.0.0", "O(1)", "key", "Gives the second at which a key expires."),
    getter("pexpiretime", |tx, args, reply| ttl(tx, args, reply, TimeForm::UNIX_MILLIS))
        .docs("7.0.0", "O(1)", "key", "Gives the millisecond at which a key expires."),
    Command::new("persist", Exactly(2), persist).key(Access::Update).writes().fast().needs_no_value()
        .docs("2.2.0", "O(1)", "key", "Removes a key's TTL."),
]);

const fn setter(name: &'static str, handler: DataHandler) -> Command {
    Command::new(name, AtLeast(3), handler).key(Access::Update).writes().fast().needs_no_value()
}

const fn getter(name: &'static str, handler: DataHandler) -> Command {
    Command::new(name, Exactly(2), handler).key(Access::Read).reads().fast().needs_no_value()
}

/// How a client writes a deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TimeForm {
    pub(super) unit_millis: i64,
    pub(super) relative: bool,
}

impl TimeForm {
    pub(super) const SECONDS: Self = Self { unit_millis: 1000, relative: true };
    pub(super) const MILLIS: Self = Self { unit_millis: 1, relative: true };
    pub(super) const UNIX_SECONDS: Self = Self { unit_millis: 1000, relative: false };
    pub(super) const UNIX_MILLIS: Self = Self { unit_millis: 1, relative: false };
    pub(super) const OPTIONS: [(&str, Self); 4] = [
        ("ex", Self::SECONDS),
        ("px", Self::MILLIS),
        ("exat", Self::UNIX_SECONDS),
        ("pxat", Self::UNIX_MILLIS),
    ];

    /// `None` if it overflows.
    pub(super) fn deadline(self, amount: i64, now: Millis) -> Option<i64> {
        amount.checked_mul(self.unit_millis)?.checked_add(if self.relative {
            now as i64
        } else {
            0
        })
    }

    /// The deadline in an option such as `EX`, whose amount must be positive.
    pub(super) fn option(
        self,
        amount: &[u8],
        now: Millis,
        args: &Args,
    ) -> Result<Millis, CommandError> {
        let deadline =
            Some(int(amount)?).filter(|&amount| amount > 0).and_then(|it| self.deadline(it, now));
        deadline.map(|at| at as Millis).ok_or(CommandError::InvalidExpire(args.command()))
    }
}

/// Gives an existing key a deadline. One that has passed deletes it.
pub(super) fn expire_at(tx: &mut Tx, key: &[u8], deadline: i64) -> Outcome {
    if u64::try_from(deadline).ok().is_none_or(|deadline| tx.is_past(deadline)) {
        tx.delete(key, Event::DEL)?;
    } else {
        tx.set_deadline(key, Some(deadline as Millis), Event::EXPIRE)?;
    }
    Ok(())
}

fn expire(tx: &mut Tx, mut args: Args, reply: &mut Reply, form: TimeForm) -> Outcome {
    let (key, amount) = (args.key()?, args.bytes()?);
    let mut given = [false; 4];
    while let Some(word) = args.peek() {
        let unsupported =
            || CommandError::err(format!("Unsupported option {}", String::from_utf8_lossy(word)));
        given[args
            .choice(&[("nx", 0), ("xx", 1), ("gt", 2), ("lt", 3)])
            .ok_or_else(unsupported)?] = true;
    }
    let [nx, xx, gt, lt] = given;
    if nx && (xx || gt || lt) {
        return Err(CommandError::err(
            "NX and XX, GT or LT options at the same time are not compatible",
        ));
    }
    if gt && lt {
        return Err(CommandError::err("GT and LT options at the same time are not compatible"));
    }
    let deadline =
        form.deadline(int(amount)?, tx.now()).ok_or(CommandError::InvalidExpire(args.command()))?;
    let applies = tx.deadline(key)?.is_some_and(|current| match current.map(|at| at as i64) {
        None => !(xx || gt),
        Some(current) => !(nx || (gt && deadline <= current) || (lt && deadline >= current)),
    });
    if applies {
        expire_at(tx, key, deadline)?;
    }
    reply.flag(applies);
    Ok(())
}

fn ttl(tx: &mut Tx, mut args: Args, reply: &mut Reply, form: TimeForm) -> Outcome {
    let since = if form.relative { tx.now() } else { 0 };
    let unit = form.unit_millis as u64;
    reply.int(match tx.summary(args.key()?)?.map(|it| it.meta.deadline) {
        None => -2,
        Some(None) => -1,
        Some(Some(deadline)) => ((deadline.saturating_sub(since) + unit / 2) / unit) as i64,
    });
    Ok(())
}

fn persist(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    reply
        .flag(tx.deadline(key)?.flatten().is_some() && tx.set_deadline(key, None, Event::PERSIST)?);
    Ok(())
}
