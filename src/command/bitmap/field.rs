//! `BITFIELD`: integers of 1 to 64 bits, at any bit of a string.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Args, CommandError, Outcome, SETBIT, bit_offset};
use crate::{
    base::number::parse_int,
    engine::{Event, Tx},
    resp::Reply,
    value::Text,
};

/// Each step that writes puts the key in the journal again.
const MAX_KEY_BYTES_IN_ALL: usize = 128 << 20;

#[derive(Clone, Copy)]
enum Overflow {
    Wrap,
    Saturate,
    Fail,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Get,
    Set,
    Add,
}

#[derive(Clone, Copy)]
struct Field {
    offset: usize,
    bits: usize,
    signed: bool,
}

struct Step {
    action: Action,
    field: Field,
    operand: i64,
    overflow: Overflow,
}

impl Field {
    fn parse(encoding: &[u8], offset: &[u8]) -> Result<Self, CommandError> {
        let (bits, signed) = match encoding
            .split_first()
            .map(|(sign, bits)| (sign, parse_int(bits)))
        {
            Some((b'i', Some(bits @ 1..=64))) => (bits as usize, true),
            Some((b'u', Some(bits @ 1..=63))) => (bits as usize, false),
            _ => {
                return Err(CommandError::err(
                    "Invalid bitfield type. Use something like i16 u8. Note that u64 is not supported but i64 is.",
                ));
            }
        };
        let offset = match offset {
            [b'#', index @ ..] => bit_offset(index, bits)?,
            _ => bit_offset(offset, 1)?,
        };
        Ok(Self { offset, bits, signed })
    }

    fn bytes(self) -> Range<usize> {
        self.offset / 8..(self.offset + self.bits).div_ceil(8)
    }

    /// The bytes that the field touches, as the high end of a number.
    fn window(self, text: Text<'_>) -> u128 {
        let mut window = [0; 16];
        let stored = text.part(self.bytes());
        window[..stored.len()].copy_from_slice(&stored);
        u128::from_be_bytes(window)
    }

    /// How far the field lies from the low end of its window.
    fn shift(self) -> usize {
        128 - self.offset % 8 - self.bits
    }

    /// The number that the field's width makes of the low bits of `value`.
    fn wrap(self, value: i128) -> i64 {
        let high = value << (128 - self.bits);
        if self.signed {
            (high >> (128 - self.bits)) as i64
        } else {
            (high.cast_unsigned() >> (128 - self.bits)) as i64
        }
    }

    fn fit(self, value: i128, overflow: Overflow) -> Option<i64> {
        let min = if self.signed { -1 << (self.bits - 1) } else { 0 };
        let max = min + (1 << self.bits) - 1;
        match overflow {
            Overflow::Wrap => Some(self.wrap(value)),
            Overflow::Saturate => Some(value.clamp(min, max) as i64),
            Overflow::Fail => (min..=max).contains(&value).then_some(value as i64),
        }
    }
}

fn parse(args: &mut Args) -> Result<SmallVec<[Step; 4]>, CommandError> {
    let (mut steps, mut overflow) = (SmallVec::new(), Overflow::Wrap);
    while !args.is_empty() {
        if args.len() > 1 && args.eat("overflow") {
            let given = args.choice(&[
                ("wrap", Overflow::Wrap),
                ("sat", Overflow::Saturate),
                ("fail", Overflow::Fail),
            ]);
            overflow = given.ok_or(CommandError::err("Invalid OVERFLOW type specified"))?;
            continue;
        }
        let action =
            args.choice(&[("get", Action::Get), ("set", Action::Set), ("incrby", Action::Add)]);
        let has_operand = action != Some(Action::Get);
        let action = action
            .filter(|_| args.len() >= 2 + usize::from(has_operand))
            .ok_or(CommandError::Syntax)?;
        let field = Field::parse(args.bytes()?, args.bytes()?)?;
        steps.push(Step {
            action,
            field,
            operand: if has_operand { args.int()? } else { 0 },
            overflow,
        });
    }
    Ok(steps)
}

pub(super) fn bitfield(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, steps) = (args.key()?, parse(&mut args)?);
    let written = steps.iter().filter(|step| step.action != Action::Get);
    let Some(length) = written.map(|step| step.field.bytes().end).max() else {
        return read_all(tx, key, &steps, reply);
    };
    if steps.len().saturating_mul(key.len()) > MAX_KEY_BYTES_IN_ALL && !tx.origin.is_replay() {
        return Err(CommandError::err("too many BITFIELD operations for a key of this length"));
    }
    let mut changed = false;
    reply.array(steps.len());
    for Step { action, field, operand, overflow } in steps {
        let text = tx.text(key)?.unwrap_or_default();
        let (window, is_beyond) = (field.window(text), field.bytes().end > text.len());
        let old = field.wrap((window >> field.shift()).cast_signed());
        let wanted = match action {
            Action::Get => old.into(),
            Action::Set if field.signed => operand.into(),
            Action::Set => operand.cast_unsigned().into(),
            Action::Add => i128::from(old) + i128::from(operand),
        };
        let Some(new) = field.fit(wanted, overflow) else {
            reply.null();
            continue;
        };
        if new != old || (is_beyond && action != Action::Get) {
            let flipped = u128::from((new ^ old).cast_unsigned()) % (1 << field.bits);
            let bytes = (window ^ flipped << field.shift()).to_be_bytes();
            tx.write_string_at(
                key,
                field.offset / 8,
                &bytes[..field.bytes().len()],
                Event::SILENT,
            )?;
            changed = true;
        }
        reply.int(if action == Action::Add { new } else { old });
    }
    // The string grows even for a write that failed.
    if tx.text(key)?.is_none_or(|text| text.len() < length) {
        tx.write_string_at(key, length - 1, &[0], SETBIT)?;
    } else if changed {
        tx.announce(key, SETBIT);
    }
    Ok(())
}

pub(super) fn bitfield_ro(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, steps) = (args.key()?, parse(&mut args)?);
    if steps.iter().any(|step| step.action != Action::Get) {
        return Err(CommandError::err("BITFIELD_RO only supports the GET subcommand"));
    }
    read_all(tx, key, &steps, reply)
}

fn read_all(tx: &mut Tx, key: &[u8], steps: &[Step], reply: &mut Reply) -> Outcome {
    let text = tx.text(key)?.unwrap_or_default();
    reply.array(steps.len());
    for Step { field, .. } in steps {
        reply.int(field.wrap((field.window(text) >> field.shift()).cast_signed()));
    }
    Ok(())
}
