//! The `bit` library: operations on signed 32-bit integers.

use crate::script::vm::{Flow, Native, Raise, Slot, Stack};

pub(in crate::script) const FUNCTIONS: &[(&str, Native)] = &[
    ("tobit", |stack| unary(stack, |bits| bits)),
    ("bnot", |stack| unary(stack, |bits| !bits)),
    ("bswap", |stack| unary(stack, u32::swap_bytes)),
    ("band", |stack| fold(stack, |left, right| left & right)),
    ("bor", |stack| fold(stack, |left, right| left | right)),
    ("bxor", |stack| fold(stack, |left, right| left ^ right)),
    ("lshift", |stack| shift(stack, u32::wrapping_shl)),
    ("rshift", |stack| shift(stack, u32::wrapping_shr)),
    ("arshift", |stack| shift(stack, |bits, by| (bits as i32).wrapping_shr(by) as u32)),
    ("rol", |stack| shift(stack, u32::rotate_left)),
    ("ror", |stack| shift(stack, u32::rotate_right)),
    ("tohex", to_hex),
];

/// Adding 2^52 + 2^51 leaves the rounded number, modulo 2^32, in the low bits of a double.
fn bits(stack: &Stack, number: Slot) -> Result<u32, Raise> {
    Ok((stack.number_arg(number)? + 6_755_399_441_055_744.0).to_bits() as u32)
}

fn unary(stack: &mut Stack, operation: impl FnOnce(u32) -> u32) -> Result<Flow, Raise> {
    let result = operation(bits(stack, 1)?);
    stack.return_number((result as i32).into())
}

fn shift(stack: &mut Stack, operation: fn(u32, u32) -> u32) -> Result<Flow, Raise> {
    let by = bits(stack, 2)?;
    unary(stack, |bits| operation(bits, by))
}

fn fold(stack: &mut Stack, operation: fn(u32, u32) -> u32) -> Result<Flow, Raise> {
    let mut result = bits(stack, 1)?;
    for number in 2..=stack.arg_count() {
        result = operation(result, bits(stack, number)?);
    }
    stack.return_number((result as i32).into())
}

/// A negative width asks for capitals.
fn to_hex(stack: &mut Stack) -> Result<Flow, Raise> {
    let value = bits(stack, 1)?;
    let width = if stack.arg_count() < 2 { 8 } else { bits(stack, 2)? as i32 };
    let digits = if width < 0 { format!("{value:08X}") } else { format!("{value:08x}") };
    stack.return_bytes(&digits[8 - width.unsigned_abs().min(8) as usize..])
}
