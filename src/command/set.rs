//! Sets.

use std::ops::ControlFlow;

use super::{
    collection::{Sample, pop_count, signed_count},
    scan::ScanOptions,
};
use crate::{
    engine::{Event, EventClass, Ttl, Tx},
    resp::Reply,
    session::{
        Access, Acl, Args, Arity::*, Command, CommandError, Family, Keys, Outcome, row::DataHandler,
    },
    value::{Patch, Set},
};

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("set", Acl::SET, &[
    Command::new("sadd", AtLeast(3), sadd).key(Access::Insert).grows().fast()
        .docs("1.0.0", "O(members)", "key member [member ...]", "Adds members, and counts the new ones."),
    Command::new("srem", AtLeast(3), srem).key(Access::Remove).writes().fast()
        .docs("1.0.0", "O(members)", "key member [member ...]", "Removes members, and counts those that were there."),
    Command::new("scard", Exactly(2), scard).key(Access::Inspect).reads().fast()
        .docs("1.0.0", "O(1)", "key", "Counts the members."),
    Command::new("sismember", Exactly(3), sismember).key(Access::Inspect).reads().fast()
        .docs("1.0.0", "O(1)", "key member", "Says whether something is a member."),
    Command::new("smismember", AtLeast(3), smismember).key(Access::Read).reads().fast()
        .docs("6.2.0", "O(members)", "key member [member ...]", "Says of each whether it is a member."),
    Command::new("smembers", Exactly(2), smembers).key(Access::Read).reads()
        .docs("1.0.0", "O(set)", "key", "Lists all members."),
    Command::new("smove", Exactly(4), smove).key(Access::Take).keys(Keys::At(2), Access::Insert).writes().fast()
        .docs("1.0.0", "O(1)", "source destination member", "Moves a member from one set to another."),
    Command::new("spop", AtLeast(2), spop).key(Access::Take).writes().fast()
        .docs("1.0.0", "O(count)", "key [count]", "Takes members at random."),
    Command::new("srandmember", AtLeast(2), srandmember).key(Access::Read).reads()
        .docs("1.0.0", "O(count)", "key [count]", "Picks members at random; a negative count allows repeats."),
    Command::new("sscan", AtLeast(3), sscan).key(Access::Read).reads()
        .docs("2.8.0", "O(count)", "key cursor [MATCH pattern] [COUNT count]", "Lists members a few at a time."),
    Command::new("sinter", AtLeast(2), sinter).keys(Keys::all_from(1), Access::Read).reads()
        .docs("1.0.0", "O(smallest set x sets)", "key [key ...]", "Lists the members that all the sets have."),
    Command::new("sintercard", AtLeast(3), sintercard).keys(Keys::Counted { at: 1, step: 1 }, Access::Read).reads()
        .docs("7.0.0", "O(smallest set x sets)", "numkeys key [key ...] [LIMIT limit]", "Counts the members that all the sets have."),
    Command::new("sunion", AtLeast(2), |tx, args, reply| answer(tx, args, reply, union)).keys(Keys::all_from(1), Access::Read).reads()
        .docs("1.0.0", "O(all members)", "key [key ...]", "Lists the members that any of the sets has."),
    Command::new("sdiff", AtLeast(2), |tx, args, reply| answer(tx, args, reply, difference)).keys(Keys::all_from(1), Access::Read).reads()
        .docs("1.0.0", "O(all members)", "key [key ...]", "Lists the members that only the first set has."),
    storing("sinterstore", |tx, args, reply| store(tx, args, reply, intersection))
        .docs("1.0.0", "O(smallest set x sets)", "destination key [key ...]", "Stores what SINTER would list."),
    storing("sunionstore", |tx, args, reply| store(tx, args, reply, union))
        .docs("1.0.0", "O(all members)", "destination key [key ...]", "Stores what SUNION would list."),
    storing("sdiffstore", |tx, args, reply| store(tx, args, reply, difference))
        .docs("1.0.0", "O(all members)", "destination key [key ...]", "Stores what SDIFF would list."),
]);

const fn storing(name: &'static str, handler: DataHandler) -> Command {
    Command::new(name, AtLeast(3), handler)
        .key(Access::Overwrite)
        .keys(Keys::all_from(2), Access::Read)
        .grows()
}

const SADD: Event = EventClass::Set.event("sadd");
const SREM: Event = EventClass::Set.event("srem");
const SPOP: Event = EventClass::Set.event("spop");

fn sadd(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply.count(tx.upsert(args.key()?, SADD, |set: &mut Set, patch| {
        args.rest().iter().filter(|member| set.insert(member, patch)).count()
    })?);
    Ok(())
}

fn srem(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let removed = tx.update(args.key()?, SREM, |set: &mut Set, patch| {
        args.rest().iter().filter(|member| set.remove(member, patch)).count()
    })?;
    reply.count(removed.unwrap_or(0));
    Ok(())
}

fn scard(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply.count(tx.read(args.key()?)?.map_or(0, Set::len));
    Ok(())
}

fn sismember(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let set = tx.read::<Set>(args.key()?)?;
    args.rest().iter().for_each(|member| reply.flag(set.is_some_and(|set| set.contains(member))));
    Ok(())
}

fn smismember(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    reply.array(args.len() - 1);
    sismember(tx, args, reply)
}

fn write_members(set: Option<&Set>, reply: &mut Reply) {
    reply.set(set.map_or(0, Set::len));
    set.inspect(|set| set.for_each(|member| reply.bulk(member)));
}

fn smembers(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    write_members(tx.read(args.key()?)?, reply);
    Ok(())
}

fn smove(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (source, destination, member) = (args.key()?, args.key()?, args.bytes()?);
    let has_member = tx.read::<Set>(source)?.map(|set| set.contains(member));
    if has_member.is_some() {
        tx.read::<Set>(destination)?;
    }
    if has_member == Some(true) && source != destination {
        tx.update(source, SREM, |set: &mut Set, patch| set.remove(member, patch))?;
        tx.upsert(destination, SADD, |set: &mut Set, patch| set.insert(member, patch))?;
    }
    reply.flag(has_member == Some(true));
    Ok(())
}

fn spop(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    if args.len() > 1 {
        return Err(CommandError::Syntax);
    }
    let take = |set: &mut Set, patch: &mut Patch| set.take(fastrand::usize(..set.len()), patch);
    let Some(count) = pop_count(&mut args)? else {
        reply.bulk_or_null(tx.update(key, SPOP, take)?.as_deref());
        return Ok(());
    };
    match tx.read::<Set>(key)? {
        Some(set) if count < set.len() => {
            reply.set(count);
            tx.update(key, SPOP, |set, patch| {
                (0..count).for_each(|_| reply.bulk(&*take(set, patch)))
            })?;
        }
        None => reply.set(0),
        whole => {
            write_members(whole, reply);
            tx.announce(key, SPOP);
            tx.delete(key, Event::DEL)?;
        }
    }
    Ok(())
}

fn srandmember(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    let count = match args.len() {
        0 => None,
        1 => Some(signed_count(&mut args)?),
        _ => return Err(CommandError::Syntax),
    };
    match (tx.read::<Set>(key)?, count) {
        (set, None) => reply.bulk_or_null(set.map(|set| set.at(fastrand::usize(..set.len())))),
        (None, Some(_)) => reply.array(0),
        (Some(set), Some(count)) => {
            Sample::of(count)
                .write(set.len(), 1, reply, |index, reply| reply.bulk(set.at(index)))?;
        }
    }
    Ok(())
}

fn sscan(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, scan) = (args.key()?, ScanOptions::cursor(&mut args)?);
    let Some(set) = tx.read::<Set>(key)? else {
        ScanOptions::write(reply, |_| (0, 0));
        return Ok(());
    };
    let scan = scan.options(&mut args, |_| Ok(false))?;
    ScanOptions::write(reply, |reply| {
        let mut written = 0;
        let next = set.scan(scan.cursor, scan.count, |member| {
            if scan.matches(member) {
                reply.bulk(member);
                written += 1;
            }
        });
        (next, written)
    });
    Ok(())
}

/// The sets of some keys, where an absent one counts as empty.
type Sets<'a> = Vec<Option<&'a Set>>;

/// Leaves out absent sets and repeats, which would let one short request cost any amount of work.
fn distinct<'a>(sets: &[Option<&'a Set>]) -> Vec<&'a Set> {
    let mut sets: Vec<&Set> = sets.iter().copied().flatten().collect();
    if sets.len() > 2 {
        let mut seen = hashbrown::HashSet::new();
        sets.retain(|&set| seen.insert(std::ptr::from_ref(set)));
    }
    sets
}

/// Visits the members that all the sets have, until `visit` returns false.
fn visit_common(sets: Sets, mut visit: impl FnMut(&[u8]) -> bool) {
    let mut sets = if sets.iter().all(Option::is_some) { distinct(&sets) } else { Vec::new() };
    sets.sort_by_key(|set| set.len());
    let Some((smallest, others)) = sets.split_first() else { return };
    let _ = smallest.try_for_each(|member| {
        let goes_on = !others.iter().all(|set| set.contains(member)) || visit(member);
        if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
}

fn add(set: &mut Set, member: &[u8]) {
    set.insert(member, &mut Patch::discarding());
}

fn intersection(sets: Sets) -> Set {
    let mut common = Set::default();
    visit_common(sets, |member| common.insert(member, &mut Patch::discarding()));
    common
}

fn union(sets: Sets) -> Set {
    let mut all = Set::default();
    distinct(&sets).into_iter().for_each(|set| set.for_each(|member| add(&mut all, member)));
    all
}

fn difference(sets: Sets) -> Set {
    let mut rest = Set::default();
    let (Some(first), others) = (sets[0], distinct(&sets[1..])) else { return rest };
    // Either look each member up in all the others, or strike out all of theirs.
    if first.len() * others.len() / 2 <= others.iter().map(|set| set.len()).sum() {
        first.for_each(|member| {
            if !others.iter().any(|set| set.contains(member)) {
                add(&mut rest, member);
            }
        });
        return rest;
    }
    rest = first.clone();
    for set in others {
        set.for_each(|member| _ = rest.remove(member, &mut Patch::discarding()));
    }
    rest
}

fn sinter(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (start, mut written) = (reply.mark(), 0);
    visit_common(tx.read_all(args.rest())?, |member| {
        reply.bulk(member);
        written += 1;
        true
    });
    reply.insert_at(start, |reply| reply.set(written));
    Ok(())
}

fn sintercard(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let count = args.int_in(1.., "numkeys should be greater than 0")? as usize;
    let keys = args
        .take(count)
        .map_err(|_| CommandError::err("Number of keys can't be greater than number of args"))?;
    let mut limit = 0;
    while args.eat("limit") {
        limit = args.int_in(0.., "LIMIT can't be negative")? as usize;
    }
    args.end()?;
    let mut found = 0;
    visit_common(tx.read_all(keys)?, |_| {
        found += 1;
        found != limit
    });
    reply.count(found);
    Ok(())
}

fn answer(tx: &mut Tx, mut args: Args, reply: &mut Reply, combine: fn(Sets) -> Set) -> Outcome {
    write_members(Some(&combine(tx.read_all(args.rest())?)), reply);
    Ok(())
}

fn store(tx: &mut Tx, mut args: Args, reply: &mut Reply, combine: fn(Sets) -> Set) -> Outcome {
    let (destination, set) = (args.key()?, combine(tx.read_all(args.rest())?));
    reply.count(set.len());
    Ok(tx.put(destination, set, Ttl::Clear, EventClass::Set.event(args.command()))?)
}
