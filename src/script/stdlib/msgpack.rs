//! The `cmsgpack` library.

use rmp::{
    Marker,
    encode::{self, ByteBuf},
};

use super::MAX_DEPTH;
use crate::script::vm::{Flow, Native, Raise, Slot, Stack, Value};

pub(in crate::script) const FUNCTIONS: &[(&str, Native)] = &[
    ("pack", pack),
    ("unpack", |stack| unpack(stack, 0, 0)),
    ("unpack_one", |stack| unpack(stack, 1, stack.int_arg_or(2, 0)?)),
    ("unpack_limit", |stack| unpack(stack, stack.number_arg(2)? as i64, stack.int_arg_or(3, 0)?)),
];

/// Tables nested deeper than this are packed as nil, which also ends cycles.
const MAX_PACKED_DEPTH: usize = 16;

fn pack(stack: &mut Stack) -> Result<Flow, Raise> {
    if stack.arg_count() == 0 {
        return Err(Raise::Argument(0, "MessagePack pack needs input.".into()));
    }
    let mut out = ByteBuf::new();
    for slot in 1..=stack.arg_count() {
        pack_value(stack, slot, 0, &mut out)?;
    }
    stack.return_bytes(out)
}

/// Writing to a `ByteBuf` cannot fail, so the results of `encode` say nothing.
fn pack_value(stack: &mut Stack, slot: Slot, depth: usize, out: &mut ByteBuf) -> Result<(), Raise> {
    stack.context.check_memory(out.as_slice().len())?;
    match stack.get(slot) {
        Value::Bytes(bytes) => {
            _ = encode::write_str_len(out, bytes.len() as u32);
            out.as_mut_vec().extend_from_slice(bytes);
        }
        Value::Bool(value) => _ = encode::write_bool(out, value),
        Value::Number(value) if value as i64 as f64 == value && value < i64::MAX as f64 => {
            _ = encode::write_sint(out, value as i64);
        }
        Value::Number(value) if f64::from(value as f32) == value => {
            _ = encode::write_f32(out, value as f32)
        }
        Value::Number(value) => _ = encode::write_f64(out, value),
        Value::Table if depth < MAX_PACKED_DEPTH => return pack_table(stack, slot, depth + 1, out),
        _ => _ = encode::write_nil(out),
    }
    Ok(())
}

fn pack_table(
    stack: &mut Stack,
    table: Slot,
    depth: usize,
    out: &mut ByteBuf,
) -> Result<(), Raise> {
    stack.reserve(4)?;
    let shape = stack.shape(table);
    if shape.last_index != Some(shape.entries) {
        _ = encode::write_map_len(out, shape.entries as u32);
        return stack.for_each(table, |stack, key| {
            pack_value(stack, key, depth, out)?;
            pack_value(stack, key + 1, depth, out)
        });
    }
    _ = encode::write_array_len(out, shape.entries as u32);
    for index in 1..=shape.entries {
        stack.push_item(table, index);
        pack_value(stack, stack.height(), depth, out)?;
        stack.pop(1);
    }
    Ok(())
}

/// With a limit or an offset, the first result is the offset to go on from, or -1 at the end.
fn unpack(stack: &mut Stack, limit: i64, offset: i64) -> Result<Flow, Raise> {
    let input = stack.text_arg(1)?;
    if limit < 0 || offset < 0 {
        return Err(Raise::Text(format!(
            "Invalid request to unpack with offset of {offset} and limit of {limit}."
        )));
    }
    let Some(mut rest) = input.get(offset as usize..) else {
        return Err(Raise::Text(format!(
            "Start offset {offset} greater than input length {}.",
            input.len()
        )));
    };
    let whole = limit == 0 && offset == 0;
    while !rest.is_empty() && (whole || stack.pushed() < limit as usize) {
        unpack_value(stack, &mut rest, 0)?;
    }
    if !whole {
        stack.push_number(if rest.is_empty() { -1.0 } else { (input.len() - rest.len()) as f64 });
        stack.sink_top(stack.pushed() - 1);
    }
    stack.return_pushed()
}

fn take<'a>(rest: &mut &'a [u8], count: usize) -> Result<&'a [u8], Raise> {
    Ok(rest.split_off(..count).ok_or("Missing bytes in input.")?)
}

fn take_uint(rest: &mut &[u8], bytes: usize) -> Result<u64, Raise> {
    Ok(take(rest, bytes)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

fn unpack_value(stack: &mut Stack, rest: &mut &[u8], depth: usize) -> Result<(), Raise> {
    stack.reserve(3)?;
    stack.context.check_memory(0)?;
    let marker = Marker::from_u8(take(rest, 1)?[0]);
    // Every marker but the simplest carries a number: the value itself, or a length.
    let number = match marker {
        Marker::FixPos(small)
        | Marker::FixStr(small)
        | Marker::FixArray(small)
        | Marker::FixMap(small) => small.into(),
        Marker::FixNeg(small) => small as u64,
        Marker::U8 | Marker::I8 | Marker::Str8 => take_uint(rest, 1)?,
        Marker::U16 | Marker::I16 | Marker::Str16 | Marker::Array16 | Marker::Map16 => {
            take_uint(rest, 2)?
        }
        Marker::U32
        | Marker::I32
        | Marker::F32
        | Marker::Str32
        | Marker::Array32
        | Marker::Map32 => take_uint(rest, 4)?,
        Marker::U64 | Marker::I64 | Marker::F64 => take_uint(rest, 8)?,
        Marker::Null | Marker::True | Marker::False => 0,
        _ => return Err("Bad data format in input.".into()),
    };
    match marker {
        Marker::Null => stack.push_nil(),
        Marker::True | Marker::False => stack.push_bool(marker == Marker::True),
        Marker::FixNeg(_) | Marker::I8 => stack.push_number((number as i8).into()),
        Marker::I16 => stack.push_number((number as i16).into()),
        Marker::I32 => stack.push_number((number as i32).into()),
        Marker::I64 => stack.push_number(number as i64 as f64),
        Marker::F32 => stack.push_number(f32::from_bits(number as u32).into()),
        Marker::F64 => stack.push_number(f64::from_bits(number)),
        Marker::FixStr(_) | Marker::Str8 | Marker::Str16 | Marker::Str32 => {
            stack.push_bytes(take(rest, number as usize)?)
        }
        Marker::FixArray(_) | Marker::Array16 | Marker::Array32 => {
            unpack_table(stack, rest, number, false, depth)?
        }
        Marker::FixMap(_) | Marker::Map16 | Marker::Map32 => {
            unpack_table(stack, rest, number, true, depth)?
        }
        _ => stack.push_number(number as f64),
    }
    Ok(())
}

fn unpack_table(
    stack: &mut Stack,
    rest: &mut &[u8],
    length: u64,
    has_keys: bool,
    depth: usize,
) -> Result<(), Raise> {
    if depth == MAX_DEPTH {
        return Err("Too many nested data structures in input.".into());
    }
    let table = stack.push_table(0, 0);
    for index in 1..=length {
        if has_keys {
            unpack_value(stack, rest, depth + 1)?
        } else {
            stack.push_number(index as f64)
        }
        unpack_value(stack, rest, depth + 1)?;
        stack.set_entry(table)?;
    }
    Ok(())
}
