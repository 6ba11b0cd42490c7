//! The keys of one slot.

use super::disabled;
use crate::{
    base::slots::{HashSlot, SLOTS, slot_of},
    engine::Tx,
    resp::Reply,
    session::{Args, CommandError, Outcome},
};

pub(super) fn slot(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    tx.engine().ownership().ok_or_else(disabled)?;
    reply.int(slot_of(args.bytes()?).into());
    Ok(())
}

pub(super) fn valid_slot(number: i64) -> Option<HashSlot> {
    HashSlot::try_from(number).ok().filter(|&slot| usize::from(slot) < SLOTS)
}

pub(super) fn count(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    tx.engine().ownership().ok_or_else(disabled)?;
    let slot = valid_slot(args.int()?).ok_or(CommandError::err("Invalid slot"))?;
    reply.int(tx.count_in_slot(slot)?.into());
    Ok(())
}

pub(super) fn list(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    tx.engine().ownership().ok_or_else(disabled)?;
    let wanted = valid_slot(args.int()?).zip(usize::try_from(args.int()?).ok());
    let (slot, most) = wanted.ok_or(CommandError::err("Invalid slot or number of keys"))?;
    let (start, mut listed) = (reply.mark(), 0);
    if most > 0 && tx.engine().ownership().is_some_and(|it| it.slots.contains(slot)) {
        tx.list_all(|found| {
            if listed < most && slot_of(found.key) == slot {
                reply.bulk(found.key);
                listed += 1;
            }
        })?;
    }
    reply.insert_at(start, |reply| reply.array(listed));
    Ok(())
}
