//! Lists. The commands that take elements off an end are in `pop`.

mod pop;

use std::ops::ControlFlow;

use pop::{blmpop, blocking_pop, lmove, lmpop, pop, rpoplpush};

use super::collection::{index_range, signed_count};
use crate::{
    engine::{Event, EventClass, Tx},
    resp::Reply,
    session::{Access, Acl, Args, Arity::*, Command, CommandError, Family, Flags, Keys, Outcome},
    value::{
        End::{self, Left, Right},
        List, Patch,
    },
};

const BLOCKS: &[Flags] = &[Flags::BLOCKING];

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("list", Acl::LIST, &[
    Command::new("lpush", AtLeast(3), |tx, args, reply| push(tx, args, reply, Left)).key(Access::Insert).grows().fast()
        .docs("1.0.0", "O(elements)", "key element [element ...]", "Adds elements at the head, and gives the new length."),
    Command::new("rpush", AtLeast(3), |tx, args, reply| push(tx, args, reply, Right)).key(Access::Insert).grows().fast()
        .docs("1.0.0", "O(elements)", "key element [element ...]", "Adds elements at the tail, and gives the new length."),
    Command::new("lpushx", AtLeast(3), |tx, args, reply| push_if_exists(tx, args, reply, Left)).key(Access::Insert).grows().fast()
        .docs("2.2.0", "O(elements)", "key element [element ...]", "Adds elements at the head of a list that exists."),
    Command::new("rpushx", AtLeast(3), |tx, args, reply| push_if_exists(tx, args, reply, Right)).key(Access::Insert).grows().fast()
        .docs("2.2.0", "O(elements)", "key element [element ...]", "Adds elements at the tail of a list that exists."),
    Command::new("llen", Exactly(2), llen).key(Access::Inspect).reads().fast()
        .docs("1.0.0", "O(1)", "key", "Counts the elements."),
    Command::new("lindex", Exactly(3), lindex).key(Access::Read).reads()
        .docs("1.0.0", "O(distance to an end)", "key index", "Reads the element at an index."),
    Command::new("lrange", Exactly(4), lrange).key(Access::Read).reads()
        .docs("1.0.0", "O(distance to an end + range)", "key start stop", "Reads the elements between two indexes."),
    Command::new("lset", Exactly(4), lset).key(Access::Update).grows()
        .docs("1.0.0", "O(distance to an end)", "key index element", "Replaces the element at an index."),
    Command::new("linsert", Exactly(5), linsert).key(Access::Insert).grows()
        .docs("2.2.0", "O(list)", "key <BEFORE|AFTER> pivot element", "Adds an element beside another."),
    Command::new("lrem", Exactly(4), lrem).key(Access::Remove).writes()
        .docs("1.0.0", "O(list)", "key count element", "Removes copies of an element; a negative count starts at the tail, and 0 is all."),
    Command::new("ltrim", Exactly(4), ltrim).key(Access::Remove).writes()
        .docs("1.0.0", "O(removed)", "key start stop", "Keeps only the elements between two indexes."),
    Command::new("lpos", AtLeast(3), lpos).key(Access::Read).reads()
        .docs("6.0.6", "O(list)", "key element [RANK rank] [COUNT num-matches] [MAXLEN len]", "Finds the indexes of an element."),
    Command::new("lpop", AtLeast(2), |tx, args, reply| pop(tx, args, reply, Left)).key(Access::Take).writes().fast()
        .docs("1.0.0", "O(count)", "key [count]", "Takes elements off the head."),
    Command::new("rpop", AtLeast(2), |tx, args, reply| pop(tx, args, reply, Right)).key(Access::Take).writes().fast()
        .docs("1.0.0", "O(count)", "key [count]", "Takes elements off the tail."),
    Command::new("lmpop", AtLeast(4), lmpop).keys(Keys::Counted { at: 1, step: 1 }, Access::Take).writes()
        .docs("7.0.0", "O(keys + count)", "numkeys key [key ...] <LEFT|RIGHT> [COUNT count]", "Takes elements off the first list that exists."),
    Command::new("lmove", Exactly(5), lmove).key(Access::Take).keys(Keys::At(2), Access::Insert).grows()
        .docs("6.2.0", "O(1)", "source destination <LEFT|RIGHT> <LEFT|RIGHT>", "Moves an element from an end of one list to an end of another."),
    Command::new("rpoplpush", Exactly(3), rpoplpush).key(Access::Take).keys(Keys::At(2), Access::Insert).grows()
        .docs("1.2.0", "O(1)", "source destination", "Moves the tail of one list to the head of another."),
    Command::new("blpop", AtLeast(3), |tx, args, reply| blocking_pop(tx, args, reply, Left)).keys(Keys::BEFORE_TIMEOUT, Access::Take).writes().flags(BLOCKS)
        .docs("2.0.0", "O(keys)", "key [key ...] timeout", "Takes the head of the first list that exists, waiting for one if need be."),
    Command::new("brpop", AtLeast(3), |tx, args, reply| blocking_pop(tx, args, reply, Right)).keys(Keys::BEFORE_TIMEOUT, Access::Take).writes().flags(BLOCKS)
        .docs("2.0.0", "O(keys)", "key [key ...] timeout", "Takes the tail of the first list that exists, waiting for one if need be."),
    Command::new("blmpop", AtLeast(5), blmpop).keys(Keys::Counted { at: 2, step: 1 }, Access::Take).writes().flags(BLOCKS)
        .docs("7.0.0", "O(keys + count)", "timeout numkeys key [key ...] <LEFT|RIGHT> [COUNT count]", "LMPOP that waits for a list."),
    Command::new("blmove", Exactly(6), lmove).key(Access::Take).keys(Keys::At(2), Access::Insert).grows().flags(BLOCKS)
        .docs("6.2.0", "O(1)", "source destination <LEFT|RIGHT> <LEFT|RIGHT> timeout", "LMOVE that waits for the source."),
    Command::new("brpoplpush", Exactly(4), rpoplpush).key(Access::Take).keys(Keys::At(2), Access::Insert).grows().flags(BLOCKS)
        .docs("2.2.0", "O(1)", "source destination timeout", "RPOPLPUSH that waits for the source."),
]);

const fn event(name: &'static str) -> Event {
    EventClass::List.event(name)
}

fn push_event(end: End) -> Event {
    event(if end == Left { "lpush" } else { "rpush" })
}

/// Gives the new length.
#[inline]
fn push_all(elements: &[&[u8]], end: End) -> impl FnOnce(&mut List, &mut Patch) -> usize {
    move |list, patch| {
        elements.iter().for_each(|element| list.push(end, element, patch));
        list.len()
    }
}

#[inline]
fn push(tx: &mut Tx, mut args: Args, reply: &mut Reply, end: End) -> Outcome {
    reply.count(tx.upsert(args.key()?, push_event(end), push_all(args.rest(), end))?);
    Ok(())
}

fn push_if_exists(tx: &mut Tx, mut args: Args, reply: &mut Reply, end: End) -> Outcome {
    reply.count(tx.update(args.key()?, push_event(end), push_all(args.rest(), end))?.unwrap_or(0));
    Ok(())
}

fn llen(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply.count(tx.read(args.key()?)?.map_or(0, List::len));
    Ok(())
}

/// The next argument as an index into `list`, if it is within it.
fn index_in(list: &List, args: &mut Args) -> Result<Option<usize>, CommandError> {
    let index = args.int()?;
    Ok(index_range(index, index, list.len()).next())
}

fn lindex(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    match tx.read::<List>(args.key()?)? {
        Some(list) => reply.bulk_or_null(index_in(list, &mut args)?.map(|index| list.at(index))),
        None => reply.null(),
    }
    Ok(())
}

fn lrange(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, start, stop) = (args.key()?, args.int()?, args.int()?);
    let list = tx.read::<List>(key)?;
    let range = index_range(start, stop, list.map_or(0, List::len));
    reply.array(range.len());
    if let Some(list) = list {
        list.for_each(range, |element| reply.bulk(element));
    }
    Ok(())
}

fn lset(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let outcome = tx.update(args.key()?, event("lset"), |list: &mut List, patch| {
        let index = index_in(list, &mut args)?.ok_or(CommandError::err("index out of range"))?;
        list.set(index, args.bytes()?, patch);
        reply.ok();
        Ok(())
    })?;
    outcome.unwrap_or(Err(CommandError::NoSuchKey))
}

fn linsert(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    let side = args.choice(&[("before", Left), ("after", Right)]).ok_or(CommandError::Syntax)?;
    let (pivot, element) = (args.bytes()?, args.bytes()?);
    let length = tx.update(key, event("linsert"), |list: &mut List, patch| {
        if list.insert(side, pivot, element, patch) { list.len() as i64 } else { -1 }
    })?;
    reply.int(length.unwrap_or(0));
    Ok(())
}

/// The end that a count starts from, and its magnitude.
fn direction(count: i64) -> (End, usize) {
    (if count < 0 { Right } else { Left }, count.unsigned_abs() as usize)
}

fn zero_as_all(count: usize) -> usize {
    if count == 0 { usize::MAX } else { count }
}

fn lrem(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, (from, count), element) =
        (args.key()?, direction(signed_count(&mut args)?), args.bytes()?);
    let removed = tx.update(key, event("lrem"), |list: &mut List, patch| {
        list.remove(from, zero_as_all(count), element, patch)
    })?;
    reply.count(removed.unwrap_or(0));
    Ok(())
}

fn ltrim(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, start, stop) = (args.key()?, args.int()?, args.int()?);
    let changed = tx.update(key, event("ltrim"), |list: &mut List, patch| {
        let kept = index_range(start, stop, list.len());
        list.discard(Right, list.len() - kept.end, patch);
        list.discard(Left, kept.start, patch);
        patch.changed()
    })?;
    if changed == Some(false) {
        tx.announce(key, event("ltrim"));
    }
    reply.ok();
    Ok(())
}

fn lpos(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, wanted) = (args.key()?, args.bytes()?);
    let (mut rank, mut count, mut compared) = (1, None, 0);
    while !args.is_empty() {
        if args.eat("rank") {
            rank = signed_count(&mut args)?;
            if rank == 0 {
                return Err(CommandError::err(
                    "RANK can't be zero: use 1 to start from the first match, 2 from the second ... \
                     or use negative to start from the end of the list",
                ));
            }
        } else if args.eat("count") {
            count = Some(args.int_in(0.., "COUNT can't be negative")? as usize);
        } else if args.eat("maxlen") {
            compared = args.int_in(0.., "MAXLEN can't be negative")? as usize;
        } else {
            return Err(CommandError::Syntax);
        }
    }
    let (from, rank) = direction(rank);
    let (mut found, mut step, mut matches) = (Vec::new(), 0, 0);
    if let Some(list) = tx.read::<List>(key)? {
        let _ = list.try_for_each(from, zero_as_all(compared), |element| {
            matches += usize::from(element == wanted);
            if element == wanted && matches >= rank {
                found.push(if from == Left { step } else { list.len() - 1 - step });
            }
            step += 1;
            let is_done = found.len() == count.map_or(1, zero_as_all);
            if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
    }
    match (count, &found[..]) {
        (None, []) => reply.null(),
        (None, _) => {}
        (Some(_), _) => reply.array(found.len()),
    }
    found.into_iter().for_each(|index| reply.count(index));
    Ok(())
}
