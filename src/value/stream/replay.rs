//! The operations of a stream's patches, and doing them again.
//!
//! Each is a command that Redis accepts from a primary: `XADD` with the id, an exact `XTRIM`,
//! `XCLAIM ... FORCE` for each delivery, `XGROUP SETID`. Two changes have no command of their own: a
//! consumer's seen time travels as a claim of `0-0`, and the count of duplicates as `XTRIM MINID 0`.
//! `XNACK`, `XIDMPRECORD`, `XCFGSET` and `XTRIM ACKED` are recorded only when a client uses those
//! features, and a replica must be recent enough to know them.

use super::{
    Delivery, GroupEdit, History, References, Stream, StreamId, Threshold, TokenLimits, Trim,
};
use crate::{
    base::codec::Corrupt,
    value::{Operand, Operands, Operation, Patch},
};

macro_rules! operations {
    ($($(#[$doc:meta])* $op:ident => $command:literal,)+) => {
        /// The position of each is its stored code.
        #[derive(Clone, Copy)]
        pub(super) enum Op { $($(#[$doc])* $op,)+ }
        const OPS: &[Op] = &[$(Op::$op,)+];
        pub(super) const COMMANDS: &[&str] = &[$($command,)+];
    };
}

operations! {
    Append => "XADD",
    Delete => "XDEL",
    Trim => "XTRIM",
    TrimAcked => "XTRIM",
    SetHistory => "XSETID",
    CreateGroup => "XGROUP CREATE",
    DestroyGroup => "XGROUP DESTROY",
    SetPosition => "XGROUP SETID",
    CreateConsumer => "XGROUP CREATECONSUMER",
    DeleteConsumer => "XGROUP DELCONSUMER",
    See => "XCLAIM",
    Assign => "XCLAIM",
    Redeliver => "XCLAIM",
    Release => "XNACK",
    Acknowledge => "XACK",
    NoteToken => "XIDMPRECORD",
    /// To Redis, a trim that removes nothing.
    CountDuplicate => "XTRIM",
    SetTokenLimits => "XCFGSET",
}

const IMPOSSIBLE: Corrupt = Corrupt("a stream has an impossible patch");

fn id(operands: &mut Operands<'_>) -> Result<StreamId, Corrupt> {
    StreamId::parse(operands.bytes()?, 0).ok_or(IMPOSSIBLE)
}

/// The integer after the name of an option.
fn option<T: TryFrom<i64>>(operands: &mut Operands<'_>) -> Result<T, Corrupt> {
    operands.bytes()?;
    operands.int()
}

fn position(operands: &mut Operands<'_>) -> Result<(StreamId, Option<u64>), Corrupt> {
    Ok((id(operands)?, option::<i64>(operands)?.try_into().ok()))
}

pub(super) fn replay(stream: &mut Stream, operation: Operation<'_>) -> Result<(), Corrupt> {
    let Operation { code, mut operands } = operation;
    let (operands, patch) = (&mut operands, &mut Patch::discarding());
    match *OPS.get(usize::from(code)).ok_or(IMPOSSIBLE)? {
        Op::Append => {
            let id = id(operands)?;
            if id <= stream.history().last_id {
                return Err(IMPOSSIBLE);
            }
            let mut rest = operands.clone();
            let fields = std::iter::from_fn(move || rest.bytes().ok().zip(rest.bytes().ok()));
            stream.append(id, fields, patch);
        }
        Op::Delete => _ = stream.delete(id(operands)?, patch),
        Op::Trim => {
            stream.trim(Trim::exact(Threshold::MaxLen(option(operands)?), References::Keep), patch);
        }
        Op::TrimAcked => {
            let threshold = match operands.nth(1) {
                Some(Operand::Bytes(text)) => {
                    Threshold::MinId(StreamId::parse(text, 0).ok_or(IMPOSSIBLE)?)
                }
                _ => Threshold::MaxLen(0),
            };
            stream.trim(Trim::exact(threshold, References::Respect), patch);
        }
        Op::SetHistory => {
            let (last_id, entries_added) = (id(operands)?, option(operands)?);
            operands.bytes()?;
            let history = History { last_id, entries_added, max_deleted_id: id(operands)? };
            stream.set_history(history, patch)?;
        }
        Op::CreateGroup => {
            let (name, (last_delivered, entries_read)) = (operands.bytes()?, position(operands)?);
            stream.create_group(name, last_delivered, entries_read, patch);
        }
        Op::DestroyGroup => _ = stream.destroy_group(operands.bytes()?, patch),
        Op::NoteToken => {
            stream.note_token(operands.bytes()?, operands.bytes()?, id(operands)?, patch);
        }
        Op::CountDuplicate => stream.count_duplicate(patch),
        Op::SetTokenLimits => {
            let limits = TokenLimits { seconds: option(operands)?, tokens: option(operands)? };
            stream.set_token_limits(limits, patch);
        }
        op => {
            let name = operands.bytes()?;
            let replayed = stream.edit_group(name, patch, |edit| replay_group(edit, op, operands));
            replayed.ok_or(IMPOSSIBLE)??;
        }
    }
    Ok(())
}

fn replay_group(
    edit: &mut GroupEdit<'_, '_>,
    op: Op,
    operands: &mut Operands<'_>,
) -> Result<(), Corrupt> {
    match op {
        Op::SetPosition => {
            let (last_delivered, entries_read) = position(operands)?;
            edit.set_position(last_delivered, entries_read);
        }
        Op::CreateConsumer => _ = edit.see(operands.bytes()?, 0),
        Op::DeleteConsumer => _ = edit.remove_consumer(operands.bytes()?),
        Op::Acknowledge => _ = edit.acknowledge(id(operands)?),
        Op::Release => {
            operands.nth(2);
            edit.release(id(operands)?, option(operands)?);
        }
        _ => {
            let (consumer, _min_idle, id) = (operands.bytes()?, operands.next(), id(operands)?);
            let delivery = Delivery { at: option(operands)?, count: option(operands)? };
            match op {
                Op::Assign => edit.assign(consumer, id, delivery),
                Op::Redeliver => edit.redeliver(consumer, id, delivery),
                _ => _ = edit.see(consumer, delivery.at),
            }
        }
    }
    Ok(())
}
