//! `LMOVEM` of Redis 8.10, which sends it to its replicas for `BLMOVEM` too.

use crate::{
    engine::{EventClass, Tx},
    resp::Reply,
    session::{Access, Acl, Args, Arity, Command, CommandError, Family, Keys, Outcome},
    value::{End, List},
};

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("list", Acl::LIST, &[
    Command::new("lmovem", Arity::AtLeast(5), lmovem).key(Access::Take).keys(Keys::At(2), Access::Insert).grows()
        .docs("8.10.0", "O(count)", "source destination <LEFT|RIGHT> <LEFT|RIGHT> [<COUNT count|EXACTLY count> <OBO|BULK>]",
            "Moves several elements from an end of one list to an end of another."),
]);

fn required<T: Copy>(args: &mut Args, options: &[(&str, T)]) -> Result<T, CommandError> {
    args.choice(options).ok_or(CommandError::Syntax)
}

fn lmovem(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    const ENDS: &[(&str, End)] = &[("left", End::Left), ("right", End::Right)];
    let (source, destination) = (args.key()?, args.key()?);
    let (from, to) = (required(&mut args, ENDS)?, required(&mut args, ENDS)?);
    let (mut wanted, mut is_exact, mut keeps_order) = (1, false, false);
    if !args.is_empty() {
        is_exact = required(&mut args, &[("count", false), ("exactly", true)])?;
        wanted = args.int_in(1.., "count should be greater than 0")? as usize;
        keeps_order = required(&mut args, &[("obo", false), ("bulk", true)])?;
    }
    args.end()?;
    let Some(list) = tx.read::<List>(source)?.filter(|list| !is_exact || list.len() >= wanted)
    else {
        reply.null_array();
        return Ok(());
    };
    let count = wanted.min(list.len());
    let (start, mut block) = (if from == End::Left { 0 } else { list.len() - count }, Vec::new());
    list.for_each(start..start + count, |element| block.push(element.to_vec()));
    // One by one, each element lands in front of the one before it.
    if from == to && !keeps_order {
        block.reverse();
    }
    reply.bulks(&block);
    reply.check_limit()?;
    let event =
        |end, left, right| EventClass::List.event(if end == End::Left { left } else { right });
    let (pushed, popped) = (event(to, "lpush", "rpush"), event(from, "lpop", "rpop"));
    if source == destination && from == to {
        // The block stays where it is, in its new order.
        tx.update(source, pushed, |list: &mut List, patch| {
            (start..).zip(&block).for_each(|(at, element)| list.set(at, element, patch));
        })?;
        tx.announce(source, popped);
        return Ok(());
    }
    if to == End::Left {
        block.reverse();
    }
    // Pushing first keeps a list, and its TTL, through a rotation of all its elements.
    tx.upsert(destination, pushed, |list: &mut List, patch| {
        block.iter().for_each(|element| list.push(to, element, patch));
    })?;
    tx.update(source, popped, |list: &mut List, patch| list.discard(from, count, patch))?;
    Ok(())
}
