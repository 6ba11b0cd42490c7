//! Unions, intersections and differences of sorted sets, and of plain sets, whose scores are 1.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    ops::ControlFlow,
};

use hashbrown::HashTable;

use super::{Listing, Scored, collect, event};
use crate::{
    base::number::parse_float,
    engine::Tx,
    resp::Reply,
    session::{Args, CommandError, Outcome},
    value::{Set, SortedSet, Value},
};

pub(super) const UNION: u8 = 0;
pub(super) const INTERSECTION: u8 = 1;
pub(super) const DIFFERENCE: u8 = 2;

#[derive(Clone, Copy)]
enum Members<'a> {
    None,
    Plain(&'a Set),
    Sorted(&'a SortedSet),
}

impl<'a> Members<'a> {
    fn of(found: Option<Option<&'a Value>>) -> Result<Self, CommandError> {
        match found {
            None => Ok(Self::None),
            Some(Some(Value::Set(set))) => Ok(Self::Plain(set)),
            Some(Some(Value::SortedSet(set))) => Ok(Self::Sorted(set)),
            Some(_) => Err(CommandError::WrongType),
        }
    }

    fn len(self) -> usize {
        match self {
            Self::None => 0,
            Self::Plain(set) => set.len(),
            Self::Sorted(set) => set.len(),
        }
    }

    fn score(self, member: &[u8]) -> Option<f64> {
        match self {
            Self::None => None,
            Self::Plain(set) => set.contains(member).then_some(1.0),
            Self::Sorted(set) => set.score(member),
        }
    }

    fn visit_while(self, mut visit: impl FnMut(&[u8], f64) -> bool) {
        let mut visit = |member: &[u8], score| match visit(member, score) {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        };
        let _ = match self {
            Self::None => return,
            Self::Plain(set) => set.try_for_each(|member| visit(member, 1.0)),
            Self::Sorted(set) => set.try_for_each(0..set.len(), false, visit),
        };
    }

    fn visit(self, mut visit: impl FnMut(&[u8], f64)) {
        self.visit_while(|member, score| {
            visit(member, score);
            true
        });
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Aggregate {
    Sum,
    Min,
    Max,
    /// Sums the weights alone.
    Count,
}

impl Aggregate {
    const NAMES: &[(&str, Self)] =
        &[("sum", Self::Sum), ("min", Self::Min), ("max", Self::Max), ("count", Self::Count)];

    fn weigh(self, score: f64, weight: f64) -> f64 {
        if self == Self::Count { weight } else { score * weight }
    }

    fn fold(self, total: f64, next: f64) -> f64 {
        match self {
            Self::Sum | Self::Count => or_zero(total + next),
            Self::Min if next < total => next,
            Self::Max if next > total => next,
            Self::Min | Self::Max => total,
        }
    }
}

/// Opposite infinities add up to zero, and so does infinity times zero.
fn or_zero(score: f64) -> f64 {
    if score.is_nan() { 0.0 } else { score }
}

/// Each mention of a key has its own weight and its own rounding, so repeats cannot be merged.
fn check_repeats(keys: &[&[u8]], inputs: &[(Members<'_>, f64)]) -> Outcome {
    const MAX_REPEATED_MEMBERS: usize = 10_000_000;
    let sizes = inputs.iter().map(|(members, _)| members.len());
    if sizes.clone().sum::<usize>() <= MAX_REPEATED_MEMBERS {
        return Ok(());
    }
    let mut mentions = hashbrown::HashMap::<_, usize>::new();
    let beyond_twice = keys
        .iter()
        .zip(sizes)
        .filter(|(key, _)| *mentions.entry(*key).and_modify(|count| *count += 1).or_insert(1) > 2);
    if beyond_twice.map(|(_, size)| size).sum::<usize>() > MAX_REPEATED_MEMBERS {
        return Err(CommandError::err("the keys that are repeated have over 10 million members"));
    }
    Ok(())
}

struct Combination<'a> {
    /// Each with its weight. There is at least one.
    inputs: Vec<(Members<'a>, f64)>,
    aggregate: Aggregate,
}

impl<'a> Combination<'a> {
    /// `other` takes any option that only this command has, and says whether it did.
    fn parse(
        tx: &'a mut Tx<'_>,
        mut args: Args<'_>,
        weighs: bool,
        mut other: impl FnMut(&mut Args<'_>) -> Result<bool, CommandError>,
    ) -> Result<Self, CommandError> {
        let count @ 1.. = args.int()? else {
            let message =
                format!("at least 1 input key is needed for '{}' command", args.command());
            return Err(CommandError::err(message));
        };
        let keys = args.take(count as usize)?;
        keys.iter().try_for_each(|key| tx.get(key).map(drop))?;
        let is_replay = tx.origin.is_replay();
        let inputs = tx.found_values(keys).map(|found| Ok((Members::of(found)?, 1.0)));
        let mut inputs = inputs.collect::<Result<Vec<_>, CommandError>>()?;
        if !is_replay {
            check_repeats(keys, &inputs)?;
        }
        let mut aggregate = Aggregate::Sum;
        while !args.is_empty() {
            if weighs && args.len() > inputs.len() && args.eat("weights") {
                for (_, weight) in &mut inputs {
                    let given = parse_float(args.bytes()?);
                    *weight = given.ok_or(CommandError::err("weight value is not a float"))?;
                }
            } else if weighs && args.eat("aggregate") {
                aggregate = args.choice(Aggregate::NAMES).ok_or(CommandError::Syntax)?;
            } else if !other(&mut args)? {
                return Err(CommandError::Syntax);
            }
        }
        Ok(Self { inputs, aggregate })
    }

    fn result(mut self, operation: u8) -> Vec<Scored> {
        let mut result = Vec::new();
        match operation {
            UNION => result.extend(self.union()),
            INTERSECTION => self.intersect_while(|member, score| {
                result.push(Scored::new(member, score));
                true
            }),
            _ => self.subtract(|member, score| result.push(Scored::new(member, score))),
        }
        result
    }

    fn union(&mut self) -> HashTable<Scored> {
        // Sums round as Redis's do when they are taken in its order.
        self.inputs.sort_by_key(|(members, _)| members.len());
        let (mut union, hasher) = (HashTable::<Scored>::new(), RandomState::new());
        for (members, weight) in &self.inputs {
            members.visit(|member, score| {
                let score = or_zero(self.aggregate.weigh(score, *weight));
                let rehash = |it: &Scored| hasher.hash_one(&*it.member);
                union
                    .entry(hasher.hash_one(member), |it| *it.member == *member, rehash)
                    .and_modify(|it| it.score = self.aggregate.fold(it.score, score))
                    .or_insert_with(|| Scored::new(member, score));
            });
        }
        union
    }

    fn intersect_while(&mut self, mut visit: impl FnMut(&[u8], f64) -> bool) {
        self.inputs.sort_by_key(|(members, _)| members.len());
        let ((smallest, weight), aggregate) = (self.inputs[0], self.aggregate);
        smallest.visit_while(|member, score| {
            let first = or_zero(aggregate.weigh(score, weight));
            let total = self.inputs[1..].iter().try_fold(first, |total, (members, weight)| {
                Some(aggregate.fold(total, aggregate.weigh(members.score(member)?, *weight)))
            });
            total.is_none_or(|total| visit(member, total))
        });
    }

    fn subtract(&mut self, mut visit: impl FnMut(&[u8], f64)) {
        let (first, _) = self.inputs.remove(0);
        // Asking many small inputs about each member costs more than gathering them once.
        let (small, large) = self.inputs.iter().partition(|(it, _)| it.len() * 4 < first.len());
        let (gathered, large): (_, Vec<_>) = (Self { inputs: small, ..*self }.union(), large);
        let gathered: HashSet<&[u8]> = gathered.iter().map(|it| &*it.member).collect();
        first.visit(|member, score| {
            let is_elsewhere =
                large.iter().any(|(it, _): &(Members, f64)| it.score(member).is_some());
            if !is_elsewhere && !gathered.contains(member) {
                visit(member, score);
            }
        });
    }
}

pub(super) fn list<const OPERATION: u8>(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    let mut with_scores = false;
    let combination = Combination::parse(tx, args, OPERATION != DIFFERENCE, |args| {
        with_scores = args.eat("withscores");
        Ok(with_scores)
    })?;
    let (mut result, listing) = (combination.result(OPERATION), Listing::usual(with_scores, reply));
    Scored::sort(&mut result);
    listing.start(reply, result.len());
    result.iter().for_each(|Scored { member, score }| listing.add(reply, member, *score));
    Ok(())
}

pub(super) fn store<const OPERATION: u8>(
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    let destination = args.key()?;
    let combination = Combination::parse(tx, args, OPERATION != DIFFERENCE, |_| Ok(false))?;
    let set = collect(combination.result(OPERATION));
    super::store(tx, destination, set, event(args.command()), reply)
}

pub(super) fn zintercard(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    let (mut limit, mut count) = (0, 0);
    let mut combination = Combination::parse(tx, args, false, |args| {
        let given = args.eat("limit");
        if given {
            limit = args.int_in(0.., "LIMIT can't be negative")?;
        }
        Ok(given)
    })?;
    combination.intersect_while(|_, _| {
        count += 1;
        count != limit
    });
    reply.int(count);
    Ok(())
}
