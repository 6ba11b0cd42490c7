//! Ranges of ranks, scores and names: counting, listing, storing and removing them.

use std::ops::Range;

use super::{Listing, event, store};
use crate::{
    base::number::parse_float,
    command::collection::index_range,
    engine::Tx,
    resp::Reply,
    session::{Args, CommandError, Outcome, args::int},
    value::SortedSet,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum By {
    Rank,
    Score,
    Name,
}

/// A place between two members.
#[derive(Clone, Copy)]
enum Cut<'a> {
    Start,
    End,
    /// Before the members with this score, or after them.
    Score {
        score: f64,
        after: bool,
    },
    Name {
        name: &'a [u8],
        after: bool,
    },
}

impl<'a> Cut<'a> {
    fn parse(by: By, text: &'a [u8], is_upper: bool) -> Result<Self, CommandError> {
        let excluded = text.strip_prefix(b"(");
        let after = is_upper != excluded.is_some();
        match text {
            _ if by == By::Score => match parse_bound(excluded.unwrap_or(text)) {
                Some(score) => Ok(Self::Score { score, after }),
                None => Err(CommandError::err("min or max is not a float")),
            },
            b"-" => Ok(Self::Start),
            b"+" => Ok(Self::End),
            [b'(' | b'[', name @ ..] => Ok(Self::Name { name, after }),
            _ => Err(CommandError::err("min or max not valid string range item")),
        }
    }

    fn rank_in(self, set: &SortedSet) -> usize {
        match self {
            Self::Start | Self::Score { score: f64::NEG_INFINITY, after: false } => 0,
            Self::End | Self::Score { score: f64::INFINITY, after: true } => set.len(),
            Self::Score { score, after } => {
                set.count_scores(|s| s < score || (after && s == score))
            }
            Self::Name { name, after } => set.count_members(|m| m < name || (after && m == name)),
        }
    }
}

/// Redis is more lenient with a bound than with a score: it may be empty, follow spaces or overflow.
fn parse_bound(text: &[u8]) -> Option<f64> {
    let trimmed = text.trim_ascii_start();
    let overflowing = || str::from_utf8(trimmed).ok()?.parse().ok().filter(|x: &f64| !x.is_nan());
    if text.is_empty() { Some(0.0) } else { parse_float(trimmed).or_else(overflowing) }
}

enum Span<'a> {
    Indexes(i64, i64),
    Between(Cut<'a>, Cut<'a>),
}

impl<'a> Span<'a> {
    fn parse(by: By, low: &'a [u8], high: &'a [u8]) -> Result<Self, CommandError> {
        Ok(match by {
            By::Rank => Self::Indexes(int(low)?, int(high)?),
            _ => Self::Between(Cut::parse(by, low, false)?, Cut::parse(by, high, true)?),
        })
    }

    fn ranks_in(&self, set: &SortedSet) -> Range<usize> {
        match *self {
            Self::Indexes(start, stop) => index_range(start, stop, set.len()),
            Self::Between(low, high) => {
                let start = low.rank_in(set);
                start..high.rank_in(set).max(start)
            }
        }
    }
}

struct Query<'a> {
    span: Span<'a>,
    descending: bool,
    skipped: usize,
    limit: usize,
    with_scores: bool,
}

impl<'a> Query<'a> {
    /// `named` is the kind and direction of a command that has them in its name.
    fn parse(
        mut args: Args<'a>,
        named: Option<(By, bool)>,
        stores: bool,
    ) -> Result<Self, CommandError> {
        let (mut low, mut high) = (args.bytes()?, args.bytes()?);
        let (mut by, mut descending) = named.unzip();
        let (mut offset, mut count, mut with_scores) = (0, -1, false);
        while !args.is_empty() {
            if !stores && args.eat("withscores") {
                with_scores = true;
            } else if args.len() > 2 && args.eat("limit") {
                (offset, count) = (args.int()?, args.int()?);
            } else if descending.is_none() && args.eat("rev") {
                descending = Some(true);
            } else if by.is_none()
                && let Some(given) = args.choice(&[("byscore", By::Score), ("bylex", By::Name)])
            {
                by = Some(given);
            } else {
                return Err(CommandError::Syntax);
            }
        }
        let (by, descending) = (by.unwrap_or(By::Rank), descending.is_some_and(|it| it));
        if by == By::Rank && count != -1 {
            return Err(CommandError::err(
                "syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX",
            ));
        }
        if by == By::Name && with_scores {
            let message = "syntax error, WITHSCORES not supported in combination with BYLEX";
            return Err(CommandError::err(message));
        }
        if descending && by != By::Rank {
            std::mem::swap(&mut low, &mut high);
        }
        let [skipped, limit] = [offset, count].map(|n| n.try_into().unwrap_or(usize::MAX));
        Ok(Self { span: Span::parse(by, low, high)?, descending, skipped, limit, with_scores })
    }

    fn ranks_in(&self, set: &SortedSet) -> Range<usize> {
        let Range { start, end } = self.span.ranks_in(set);
        let skipped = self.skipped.min(end - start);
        let length = self.limit.min(end - start - skipped);
        match (&self.span, self.descending) {
            (Span::Indexes(..), false) => start..end,
            (Span::Indexes(..), true) => set.len() - end..set.len() - start,
            (Span::Between(..), false) => start + skipped..start + skipped + length,
            (Span::Between(..), true) => end - skipped - length..end - skipped,
        }
    }
}

pub(super) fn count(tx: &mut Tx, mut args: Args, reply: &mut Reply, by: By) -> Outcome {
    let (key, span) = (args.key()?, Span::parse(by, args.bytes()?, args.bytes()?)?);
    reply.count(tx.read(key)?.map_or(0, |set| span.ranks_in(set).len()));
    Ok(())
}

pub(super) fn list(
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
    named: Option<(By, bool)>,
) -> Outcome {
    let (key, query) = (args.key()?, Query::parse(args, named, false)?);
    let Some(set) = tx.read(key)? else {
        reply.array(0);
        return Ok(());
    };
    let (ranks, listing) = (query.ranks_in(set), Listing::usual(query.with_scores, reply));
    listing.start(reply, ranks.len());
    set.for_each(ranks, query.descending, |member, score| listing.add(reply, member, score));
    Ok(())
}

pub(super) fn zrangestore(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (destination, source, query) = (args.key()?, args.key()?, Query::parse(args, None, true)?);
    let mut stored = SortedSet::default();
    if let Some(set) = tx.read(source)? {
        let ranks = query.ranks_in(set);
        set.for_each(ranks, false, |member, score| stored.push(member, score));
    }
    store(tx, destination, stored, event("zrangestore"), reply)
}

pub(super) fn remove(tx: &mut Tx, mut args: Args, reply: &mut Reply, by: By) -> Outcome {
    let (key, span) = (args.key()?, Span::parse(by, args.bytes()?, args.bytes()?)?);
    let removed = tx.update(key, event(args.command()), |set: &mut SortedSet, patch| {
        let ranks = span.ranks_in(set);
        set.remove_ranks(ranks.clone(), patch);
        ranks.len()
    })?;
    reply.count(removed.unwrap_or(0));
    Ok(())
}
