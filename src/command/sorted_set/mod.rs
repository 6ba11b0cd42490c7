//! Commands on sorted sets.

mod add;
mod combine;
mod pop;
mod range;

use combine::{DIFFERENCE, INTERSECTION, UNION};
use range::By;

use super::{
    collection::{Sample, signed_count},
    scan::ScanOptions,
};
use crate::{
    base::number::write_float,
    engine::{Event, EventClass, Ttl, Tx},
    resp::Reply,
    session::{Access, Acl, Args, Arity::*, Command, CommandError, Family, Flags, Keys, Outcome},
    value::{Blob, SortedSet},
};
pub(super) use add::{AddOptions, add};

const fn counted_at(at: usize) -> Keys {
    Keys::Counted { at, step: 1 }
}

const RANGE_COST: &str = "O(log members + returned)";
const REMOVAL_COST: &str = "O(log members) a member removed";
const COMBINING_COST: &str = "O(members of all inputs), plus sorting the result";
const INTERSECTING_COST: &str = "O(smallest input * inputs), plus sorting the result";

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("sorted-set", Acl::SORTEDSET, &[
    Command::new("zadd", AtLeast(4), |tx, args, reply| add::zadd(tx, args, reply, AddOptions::empty())).key(Access::Update).grows().fast()
        .docs("1.2.0", "O(log members) a member", "key [NX|XX] [GT|LT] [CH] [INCR] score member [score member ...]", "Adds members or changes their scores."),
    Command::new("zincrby", Exactly(4), |tx, args, reply| add::zadd(tx, args, reply, AddOptions::INCR)).key(Access::ReadUpdate).grows().fast()
        .docs("1.2.0", "O(log members)", "key increment member", "Adds to a member's score; absent means zero."),
    Command::new("zrem", AtLeast(3), zrem).key(Access::Remove).writes().fast()
        .docs("1.2.0", REMOVAL_COST, "key member [member ...]", "Removes members, and counts those that were there."),
    Command::new("zcard", Exactly(2), zcard).key(Access::Inspect).reads().fast()
        .docs("1.2.0", "O(1)", "key", "Counts the members."),
    Command::new("zscore", Exactly(3), zscore).key(Access::Read).reads().fast()
        .docs("1.2.0", "O(1)", "key member", "Returns a member's score."),
    Command::new("zmscore", AtLeast(3), zmscore).key(Access::Read).reads().fast()
        .docs("6.2.0", "O(1) a member", "key member [member ...]", "Returns the scores of members."),
    Command::new("zrank", AtLeast(3), zrank::<false>).key(Access::Read).reads().fast()
        .docs("2.0.0", "O(log members)", "key member [WITHSCORE]", "Counts the members below this one."),
    Command::new("zrevrank", AtLeast(3), zrank::<true>).key(Access::Read).reads().fast()
        .docs("2.0.0", "O(log members)", "key member [WITHSCORE]", "Counts the members above this one."),
    Command::new("zrandmember", AtLeast(2), zrandmember).key(Access::Read).reads()
        .docs("6.2.0", "O(returned)", "key [count [WITHSCORES]]", "Picks members at random; a negative count allows repeats."),
    Command::new("zscan", AtLeast(3), zscan).key(Access::Read).reads()
        .docs("2.8.0", "O(count)", "key cursor [MATCH pattern] [COUNT count]", "Walks the members and scores, a few at a time."),

    Command::new("zcount", Exactly(4), |tx, args, reply| range::count(tx, args, reply, By::Score)).key(Access::Read).reads().fast()
        .docs("2.0.0", "O(log members)", "key min max", "Counts the members in a range of scores."),
    Command::new("zlexcount", Exactly(4), |tx, args, reply| range::count(tx, args, reply, By::Name)).key(Access::Read).reads().fast()
        .docs("2.8.9", "O(log members)", "key min max", "Counts the members in a range of names."),
    Command::new("zrange", AtLeast(4), |tx, args, reply| range::list(tx, args, reply, None)).key(Access::Read).reads()
        .docs("1.2.0", RANGE_COST, "key start stop [BYSCORE|BYLEX] [REV] [LIMIT offset count] [WITHSCORES]", "Returns a range of ranks, scores or names."),
    Command::new("zrevrange", AtLeast(4), |tx, args, reply| range::list(tx, args, reply, Some((By::Rank, true)))).key(Access::Read).reads()
        .docs("1.2.0", RANGE_COST, "key start stop [WITHSCORES]", "Returns a range of ranks, counted from the top."),
    Command::new("zrangebyscore", AtLeast(4), |tx, args, reply| range::list(tx, args, reply, Some((By::Score, false)))).key(Access::Read).reads()
        .docs("1.0.5", RANGE_COST, "key min max [WITHSCORES] [LIMIT offset count]", "Returns a range of scores, lowest first."),
    Command::new("zrevrangebyscore", AtLeast(4), |tx, args, reply| range::list(tx, args, reply, Some((By::Score, true)))).key(Access::Read).reads()
        .docs("2.2.0", RANGE_COST, "key max min [WITHSCORES] [LIMIT offset count]", "Returns a range of scores, highest first."),
    Command::new("zrangebylex", AtLeast(4), |tx, args, reply| range::list(tx, args, reply, Some((By::Name, false)))).key(Access::Read).reads()
        .docs("2.8.9", RANGE_COST, "key min max [LIMIT offset count]", "Returns a range of names from a set whose scores are all equal."),
    Command::new("zrevrangebylex", AtLeast(4), |tx, args, reply| range::list(tx, args, reply, Some((By::Name, true)))).key(Access::Read).reads()
        .docs("2.8.9", RANGE_COST, "key max min [LIMIT offset count]", "Returns a range of names, last first."),
    Command::new("zrangestore", AtLeast(5), range::zrangestore).key(Access::Overwrite).keys(Keys::At(2), Access::Read).grows()
        .docs("6.2.0", "O(log members) a member stored", "dst src min max [BYSCORE|BYLEX] [REV] [LIMIT offset count]", "Stores a range of ranks, scores or names."),
    Command::new("zremrangebyrank", Exactly(4), |tx, args, reply| range::remove(tx, args, reply, By::Rank)).key(Access::Remove).writes()
        .docs("2.0.0", REMOVAL_COST, "key start stop", "Removes a range of ranks."),
    Command::new("zremrangebyscore", Exactly(4), |tx, args, reply| range::remove(tx, args, reply, By::Score)).key(Access::Remove).writes()
        .docs("1.2.0", REMOVAL_COST, "key min max", "Removes a range of scores."),
    Command::new("zremrangebylex", Exactly(4), |tx, args, reply| range::remove(tx, args, reply, By::Name)).key(Access::Remove).writes()
        .docs("2.8.9", REMOVAL_COST, "key min max", "Removes a range of names."),

    Command::new("zpopmin", AtLeast(2), pop::zpop::<false>).key(Access::Take).writes().fast()
        .docs("5.0.0", REMOVAL_COST, "key [count]", "Removes and returns the lowest members."),
    Command::new("zpopmax", AtLeast(2), pop::zpop::<true>).key(Access::Take).writes().fast()
        .docs("5.0.0", REMOVAL_COST, "key [count]", "Removes and returns the highest members."),
    Command::new("zmpop", AtLeast(4), pop::zmpop).keys(counted_at(1), Access::Take).writes()
        .docs("7.0.0", REMOVAL_COST, "numkeys key [key ...] <MIN|MAX> [COUNT count]", "Pops from the first of the sets that exists."),
    Command::new("bzpopmin", AtLeast(3), pop::bzpop::<false>).keys(Keys::BEFORE_TIMEOUT, Access::Take).writes().fast().flags(&[Flags::BLOCKING])
        .docs("5.0.0", "O(log members)", "key [key ...] timeout", "Pops the lowest member of the first set that exists, or waits for one."),
    Command::new("bzpopmax", AtLeast(3), pop::bzpop::<true>).keys(Keys::BEFORE_TIMEOUT, Access::Take).writes().fast().flags(&[Flags::BLOCKING])
        .docs("5.0.0", "O(log members)", "key [key ...] timeout", "Pops the highest member of the first set that exists, or waits for one."),
    Command::new("bzmpop", AtLeast(5), pop::bzmpop).keys(counted_at(2), Access::Take).writes().flags(&[Flags::BLOCKING])
        .docs("7.0.0", REMOVAL_COST, "timeout numkeys key [key ...] <MIN|MAX> [COUNT count]", "Pops from the first of the sets that exists, or waits for one."),

    Command::new("zunion", AtLeast(3), combine::list::<UNION>).keys(counted_at(1), Access::Read).reads()
        .docs("6.2.0", COMBINING_COST, "numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM|MIN|MAX|COUNT>] [WITHSCORES]", "Returns the members of any of the sets."),
    Command::new("zinter", AtLeast(3), combine::list::<INTERSECTION>).keys(counted_at(1), Access::Read).reads()
        .docs("6.2.0", INTERSECTING_COST, "numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM|MIN|MAX|COUNT>] [WITHSCORES]", "Returns the members of all of the sets."),
    Command::new("zdiff", AtLeast(3), combine::list::<DIFFERENCE>).keys(counted_at(1), Access::Read).reads()
        .docs("6.2.0", COMBINING_COST, "numkeys key [key ...] [WITHSCORES]", "Returns the members of the first set that are in no other."),
    Command::new("zunionstore", AtLeast(4), combine::store::<UNION>).key(Access::Overwrite).keys(counted_at(2), Access::Read).grows()
        .docs("2.0.0", COMBINING_COST, "destination numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM|MIN|MAX|COUNT>]", "Stores the members of any of the sets."),
    Command::new("zinterstore", AtLeast(4), combine::store::<INTERSECTION>).key(Access::Overwrite).keys(counted_at(2), Access::Read).grows()
        .docs("2.0.0", INTERSECTING_COST, "destination numkeys key [key ...] [WEIGHTS weight [weight ...]] [AGGREGATE <SUM|MIN|MAX|COUNT>]", "Stores the members of all of the sets."),
    Command::new("zdiffstore", AtLeast(4), combine::store::<DIFFERENCE>).key(Access::Overwrite).keys(counted_at(2), Access::Read).grows()
        .docs("6.2.0", COMBINING_COST, "destination numkeys key [key ...]", "Stores the members of the first set that are in no other."),
    Command::new("zintercard", AtLeast(3), combine::zintercard).keys(counted_at(1), Access::Read).reads()
        .docs("7.0.0", "O(smallest input * inputs)", "numkeys key [key ...] [LIMIT limit]", "Counts the members of all of the sets."),
]);

const fn event(name: &'static str) -> Event {
    EventClass::SortedSet.event(name)
}

/// A member on its way into a result.
#[derive(Clone)]
pub(super) struct Scored {
    pub(super) member: Blob,
    pub(super) score: f64,
}

impl Scored {
    pub(super) fn new(member: &[u8], score: f64) -> Self {
        Self { member: Blob::concat(&[member]), score }
    }

    fn sort(all: &mut [Self]) {
        // Adding zero makes the two zeros equal.
        let by_score = |a: &Self, b: &Self| (a.score + 0.0).total_cmp(&(b.score + 0.0));
        all.sort_unstable_by(|a, b| by_score(a, b).then_with(|| a.member.cmp(&b.member)));
    }
}

/// The set of these members, which are all different.
pub(super) fn collect(mut members: Vec<Scored>) -> SortedSet {
    Scored::sort(&mut members);
    let mut set = SortedSet::default();
    members.into_iter().for_each(|Scored { member, score }| set.push(&member, score));
    set
}

/// Replaces `key` with `set`, and answers with its size.
pub(super) fn store(
    tx: &mut Tx,
    key: &[u8],
    set: SortedSet,
    event: Event,
    reply: &mut Reply,
) -> Outcome {
    reply.count(set.len());
    Ok(tx.put(key, set, Ttl::Clear, event)?)
}

/// How an array shows members.
#[derive(Clone, Copy, PartialEq)]
enum Listing {
    Members,
    /// Members and scores in turn.
    Flat,
    Pairs,
}

impl Listing {
    fn usual(with_scores: bool, reply: &Reply) -> Self {
        match with_scores {
            false => Self::Members,
            true if reply.is_resp3() => Self::Pairs,
            true => Self::Flat,
        }
    }

    /// The elements of the array that each member takes.
    fn width(self) -> usize {
        if self == Self::Flat { 2 } else { 1 }
    }

    fn start(self, reply: &mut Reply, members: usize) {
        reply.array(members * self.width());
    }

    #[inline]
    fn add(self, reply: &mut Reply, member: &[u8], score: f64) {
        if self == Self::Pairs {
            reply.array(2);
        }
        reply.bulk(member);
        if self != Self::Members {
            reply.double(score);
        }
    }
}

fn reply_score(reply: &mut Reply, score: Option<f64>) {
    match score {
        Some(score) => reply.double(score),
        None => reply.null(),
    }
}

fn zrem(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let removed = tx.update(args.key()?, event("zrem"), |set: &mut SortedSet, patch| {
        args.rest().iter().filter(|member| set.remove(member, patch)).count()
    })?;
    reply.count(removed.unwrap_or(0));
    Ok(())
}

fn zcard(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    reply.count(tx.read(args.key()?)?.map_or(0, SortedSet::len));
    Ok(())
}

fn zscore(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let set = tx.read::<SortedSet>(args.key()?)?;
    args.rest().iter().for_each(|member| reply_score(reply, set.and_then(|set| set.score(member))));
    Ok(())
}

fn zmscore(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    reply.array(args.len() - 1);
    zscore(tx, args, reply)
}

fn zrank<const FROM_TOP: bool>(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, member) = (args.key()?, args.bytes()?);
    if args.len() > 1 {
        return Err(args.wrong_arity());
    }
    let with_score = args.eat("withscore");
    args.end()?;
    let found = tx.read::<SortedSet>(key)?.and_then(|set| {
        let (rank, score) = set.rank(member)?;
        Some((if FROM_TOP { set.len() - 1 - rank } else { rank }, score))
    });
    match found {
        Some((rank, score)) if with_score => {
            reply.array(2);
            reply.count(rank);
            reply.double(score);
        }
        Some((rank, _)) => reply.count(rank),
        None if with_score => reply.null_array(),
        None => reply.null(),
    }
    Ok(())
}

fn zrandmember(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    if args.is_empty() {
        match tx.read::<SortedSet>(key)? {
            Some(set) => set.pick(fastrand::usize(..set.len()), |member, _| reply.bulk(member)),
            None => reply.null(),
        }
        return Ok(());
    }
    let (count, with_scores) = (signed_count(&mut args)?, args.eat("withscores"));
    args.end()?;
    if with_scores && count.abs() > i64::MAX / 2 {
        return Err(CommandError::err("value is out of range"));
    }
    let (none, listing) = (SortedSet::default(), Listing::usual(with_scores, reply));
    let set = tx.read(key)?.unwrap_or(&none);
    Sample::of(count).write(set.len(), listing.width(), reply, |index, reply| {
        set.pick(index, |member, score| listing.add(reply, member, score));
    })
}

fn zscan(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, scan) = (args.key()?, ScanOptions::cursor(&mut args)?);
    let Some(set) = tx.read::<SortedSet>(key)? else {
        ScanOptions::write(reply, |_| (0, 0));
        return Ok(());
    };
    let scan = scan.options(&mut args, |_| Ok(false))?;
    ScanOptions::write(reply, |reply| {
        let (mut written, mut text) = (0, Vec::new());
        let next = set.scan(scan.cursor, scan.count, |member, score| {
            if scan.matches(member) {
                text.clear();
                write_float(&mut text, score);
                reply.bulk(member);
                reply.bulk(&text);
                written += 2;
            }
        });
        (next, written)
    });
    Ok(())
}
