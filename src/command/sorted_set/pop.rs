//! Taking the lowest or highest members, at once or when there are any.

use super::{Listing, event};
use crate::{
    command::collection::{multi_pop_arguments, pop_count},
    engine::Tx,
    resp::Reply,
    session::{
        Args, CommandError, Outcome,
        blocking::{Block, Timeout},
    },
    value::{Kind, SortedSet},
};

#[derive(Clone, Copy)]
struct Pop {
    highest: bool,
    count: usize,
}

impl Pop {
    /// Writes what `header` makes of the number taken, then the members. Says whether there was a set.
    #[inline]
    fn take(
        self,
        tx: &mut Tx<'_>,
        key: &[u8],
        listing: Listing,
        reply: &mut Reply,
        header: impl FnOnce(&mut Reply, usize),
    ) -> Result<bool, CommandError> {
        let event = event(if self.highest { "zpopmax" } else { "zpopmin" });
        let taken = tx.update(key, event, |set: &mut SortedSet, patch| {
            let count = self.count.min(set.len());
            let ranks = if self.highest { set.len() - count..set.len() } else { 0..count };
            header(reply, count);
            set.for_each(ranks.clone(), self.highest, |member, score| {
                listing.add(reply, member, score)
            });
            set.remove_ranks(ranks, patch);
        })?;
        Ok(taken.is_some())
    }

    /// Answers with the first key that exists and what was taken from it.
    fn first_of(
        self,
        tx: &mut Tx<'_>,
        keys: &[&[u8]],
        listing: Listing,
        timeout: Option<&[u8]>,
        reply: &mut Reply,
    ) -> Outcome {
        let timeout = timeout.map(|text| Timeout::seconds(text, tx)).transpose()?;
        for key in keys {
            let header = |reply: &mut Reply, count| {
                reply.array(1 + listing.width());
                reply.bulk(key);
                if listing == Listing::Pairs {
                    reply.array(count);
                }
            };
            if self.take(tx, key, listing, reply, header)? {
                return Ok(());
            }
        }
        let Some(timeout) = timeout else {
            reply.null_array();
            return Ok(());
        };
        Block::on(tx, Kind::SortedSet, keys, timeout, reply)
    }
}

pub(super) fn zpop<const HIGHEST: bool>(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let key = args.key()?;
    if args.len() > 1 {
        return Err(CommandError::Syntax);
    }
    let count = pop_count(&mut args)?;
    let listing = if count.is_some() { Listing::usual(true, reply) } else { Listing::Flat };
    let pop = Pop { highest: HIGHEST, count: count.unwrap_or(1) };
    if !pop.take(tx, key, listing, reply, |reply, count| listing.start(reply, count))? {
        reply.array(0);
    }
    Ok(())
}

pub(super) fn bzpop<const HIGHEST: bool>(
    tx: &mut Tx,
    mut args: Args,
    reply: &mut Reply,
) -> Outcome {
    let (keys, timeout) = (args.take(args.len() - 1)?, args.optional());
    Pop { highest: HIGHEST, count: 1 }.first_of(tx, keys, Listing::Flat, timeout, reply)
}

fn multi_pop(tx: &mut Tx, mut args: Args, timeout: Option<&[u8]>, reply: &mut Reply) -> Outcome {
    let (keys, highest, count) = multi_pop_arguments(&mut args, &[("min", false), ("max", true)])?;
    Pop { highest, count }.first_of(tx, keys, Listing::Pairs, timeout, reply)
}

pub(super) fn zmpop(tx: &mut Tx, args: Args, reply: &mut Reply) -> Outcome {
    multi_pop(tx, args, None, reply)
}

pub(super) fn bzmpop(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let timeout = args.optional();
    multi_pop(tx, args, timeout, reply)
}
