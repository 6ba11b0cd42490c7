//! Taking elements off the ends of lists, at once or when there are any.

use std::ops::ControlFlow;

use smallvec::SmallVec;

use super::{Args, CommandError, Outcome, event, push_event};
use crate::{
    command::collection::{multi_pop_arguments, pop_count},
    engine::{Event, Tx},
    resp::Reply,
    session::blocking::{Block, Timeout},
    value::{
        End,
        End::{Left, Right},
        Kind, List,
    },
};

const ENDS: &[(&str, End)] = &[("left", Left), ("right", Right)];

fn pop_event(end: End) -> Event {
    event(if end == Left { "lpop" } else { "rpop" })
}

fn end_argument(args: &mut Args) -> Result<End, CommandError> {
    args.choice(ENDS).ok_or(CommandError::Syntax)
}

/// Answers with one element, or with an array for a `count`. Says whether there was a list.
#[inline]
fn take(
    tx: &mut Tx,
    key: &[u8],
    end: End,
    count: Option<usize>,
    reply: &mut Reply,
) -> Result<bool, CommandError> {
    let taken = tx.update(key, pop_event(end), |list: &mut List, patch| {
        match count {
            Some(count) => {
                reply.array(count.min(list.len()));
                let _ = list.try_for_each(end, count, |element| {
                    reply.bulk(element);
                    ControlFlow::<()>::Continue(())
                });
            }
            None => reply.bulk(list.at_end(end)),
        }
        list.discard(end, count.unwrap_or(1), patch);
    })?;
    Ok(taken.is_some())
}

#[inline]
pub(super) fn pop(tx: &mut Tx, mut args: Args, reply: &mut Reply, end: End) -> Outcome {
    let key = args.key()?;
    if args.len() > 1 {
        return Err(args.wrong_arity());
    }
    let count = pop_count(&mut args)?;
    if !take(tx, key, end, count, reply)? {
        if count.is_some() { reply.null_array() } else { reply.null() }
    }
    Ok(())
}

/// A pop from the first of several lists that exists.
struct FirstOf<'a> {
    keys: &'a [&'a [u8]],
    end: End,
    count: Option<usize>,
}

impl<'a> FirstOf<'a> {
    /// The arguments of `LMPOP`.
    fn parse(args: &mut Args<'a>) -> Result<Self, CommandError> {
        let (keys, end, count) = multi_pop_arguments(args, ENDS)?;
        Ok(Self { keys, end, count: Some(count) })
    }

    /// Answers with the key and what was taken. Says whether there was a list.
    fn take(&self, tx: &mut Tx, reply: &mut Reply) -> Result<bool, CommandError> {
        for key in self.keys {
            if tx.read::<List>(key)?.is_some() {
                reply.array(2);
                reply.bulk(key);
                return take(tx, key, self.end, self.count, reply);
            }
        }
        Ok(false)
    }

    fn take_or_block(&self, tx: &mut Tx, timeout: &[u8], reply: &mut Reply) -> Outcome {
        let timeout = Timeout::seconds(timeout, tx)?;
        if self.take(tx, reply)? {
            Ok(())
        } else {
            Block::on(tx, Kind::List, self.keys, timeout, reply)
        }
    }
}

pub(super) fn lmpop(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    if !FirstOf::parse(&mut args)?.take(tx, reply)? {
        reply.null_array();
    }
    Ok(())
}

pub(super) fn blmpop(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let timeout = args.bytes()?;
    FirstOf::parse(&mut args)?.take_or_block(tx, timeout, reply)
}

pub(super) fn blocking_pop(tx: &mut Tx, mut args: Args, reply: &mut Reply, end: End) -> Outcome {
    FirstOf { keys: args.take(args.len() - 1)?, end, count: None }.take_or_block(
        tx,
        args.bytes()?,
        reply,
    )
}

/// Reads the two keys, the two ends unless they are `given`, and any timeout.
fn move_element(
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
    given: Option<(End, End)>,
) -> Outcome {
    let (source, destination) = (args.key()?, args.key()?);
    let (from, to) = match given {
        Some(ends) => ends,
        None => (end_argument(&mut args)?, end_argument(&mut args)?),
    };
    let timeout = args.optional().map(|text| Timeout::seconds(text, tx)).transpose()?;
    let Some(list) = tx.read::<List>(source)? else {
        if let Some(timeout) = timeout.filter(|_| !tx.is_nested()) {
            return Block::on(tx, Kind::List, &[source], timeout, reply);
        }
        reply.null();
        return Ok(());
    };
    let element = SmallVec::<[u8; 128]>::from_slice(&list.at_end(from));
    // Pushing first keeps a list of one element, and its TTL, through a rotation.
    tx.upsert(destination, push_event(to), |list: &mut List, patch| {
        list.push(to, &element, patch)
    })?;
    tx.update(source, pop_event(from), |list: &mut List, patch| list.discard(from, 1, patch))?;
    reply.bulk(element);
    Ok(())
}

/// `LMOVE` and `BLMOVE`.
pub(super) fn lmove(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    move_element(tx, args, reply, None)
}

/// `RPOPLPUSH` and `BRPOPLPUSH`.
pub(super) fn rpoplpush(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    move_element(tx, args, reply, Some((Right, Left)))
}
