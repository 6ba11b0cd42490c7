//! Replies as Lua values, and Lua values as replies.

use std::convert::Infallible;

use super::{
    Failure,
    stdlib::MAX_DEPTH,
    vm::{Raise, Slot, Stack, Value},
};
use crate::{
    base::number::parse_int,
    resp::{Protocol, Reply},
};

/// Marks the error of a command, which the statistics have counted.
const RELAYED: &str = "ignore_error_stats_update";

/// Pushes `{name = value}`.
pub(super) fn push_wrapped(
    stack: &mut Stack,
    name: &str,
    push_value: impl FnOnce(&mut Stack) -> Result<(), Raise>,
) -> Result<(), Raise> {
    let table = stack.push_table(0, 1);
    push_value(stack)?;
    stack.set_field(table, name);
    Ok(())
}

/// Pushes `{name = text}`.
pub(super) fn push_labelled(stack: &mut Stack, name: &str, text: &[u8]) {
    let table = stack.push_table(0, 1);
    stack.push_bytes(text);
    stack.set_field(table, name);
}

/// Pushes the first of the encoded replies, and moves past it.
pub(super) fn push_reply(stack: &mut Stack, encoded: &mut &[u8]) -> Result<(), Raise> {
    const MALFORMED: &str = "a command's reply is malformed";
    stack.reserve(6)?;
    stack.context.check_memory(0)?;
    let line_end = encoded.iter().position(|&byte| byte == b'\r').ok_or(MALFORMED)?;
    let line = encoded.split_off(..line_end + 2).ok_or(MALFORMED)?;
    let (kind, text) = (line[0], &line[1..line_end]);
    let number = || parse_int(text).ok_or(MALFORMED);
    match kind {
        b':' => stack.push_number(number()? as f64),
        b'$' | b'*' if text == b"-1" => stack.push_bool(false),
        b'$' | b'=' => {
            let length = number()? as usize;
            stack.context.check_memory(length)?;
            let bytes = &encoded.split_off(..length + 2).ok_or(MALFORMED)?[..length];
            if kind == b'$' {
                stack.push_bytes(bytes);
            } else {
                push_wrapped(stack, "verbatim_string", |stack| {
                    push_labelled(stack, "string", &bytes[4..]);
                    stack.push_bytes(&bytes[..3]);
                    stack.set_field(stack.height() - 1, "format");
                    Ok(())
                })?;
            }
        }
        b'*' | b'>' => {
            let length = number()? as usize;
            let table = stack.push_table(length, 0);
            for index in 1..=length {
                push_reply(stack, encoded)?;
                stack.set_item(table, index);
            }
        }
        b'%' | b'~' => push_wrapped(stack, if kind == b'%' { "map" } else { "set" }, |stack| {
            let table = stack.push_table(0, 0);
            for _ in 0..number()? {
                push_reply(stack, encoded)?;
                if kind == b'%' {
                    push_reply(stack, encoded)?
                } else {
                    stack.push_bool(true)
                }
                stack.set_entry(table)?;
            }
            Ok(())
        })?,
        b'+' => push_labelled(stack, "ok", text),
        b'-' => {
            push_labelled(stack, "err", text);
            stack.push_bool(true);
            stack.set_field(stack.height() - 1, RELAYED);
        }
        b'_' => stack.push_nil(),
        b'#' => stack.push_bool(text == b"t"),
        b',' => push_wrapped(stack, "double", |stack| {
            stack.push_number(String::from_utf8_lossy(text).parse().map_err(|_| MALFORMED)?);
            Ok(())
        })?,
        b'(' => push_labelled(stack, "big_number", text),
        _ => return Err(MALFORMED.into()),
    }
    Ok(())
}

/// The error in a table `{err = text}`.
pub(super) fn failure_in(stack: &mut Stack, table: Slot) -> Option<Failure> {
    let Value::Bytes(text) = stack.push_field(table, "err") else {
        stack.pop(1);
        return None;
    };
    let text = text.trim_ascii_end().to_vec();
    let is_relayed = stack.push_field(table, RELAYED).is_truthy();
    stack.pop(2);
    Some(Failure { text, is_relayed })
}

/// Writes the script's result, which is on top of the stack.
pub(super) fn write_result(stack: &mut Stack, reply: &mut Reply) -> Result<(), Failure> {
    let start = reply.mark();
    let booleans = stack.context.state.borrow().protocol;
    let mut writer = Writer { end: reply.len() + stack.context.limit_bytes(), reply, booleans };
    writer.value(stack, stack.height(), 0).inspect_err(|_| reply.rewind(start))
}

struct Writer<'a> {
    reply: &'a mut Reply,
    /// A table may hold the same value many times, so a small result can make a vast reply.
    end: usize,
    /// Only a script that chose RESP3 returns booleans as such.
    booleans: Protocol,
}

impl Writer<'_> {
    fn value(&mut self, stack: &mut Stack, slot: Slot, depth: usize) -> Result<(), Failure> {
        match stack.get(slot) {
            Value::Bytes(bytes) => self.reply.bulk(bytes),
            // Redis casts in C, where x86 gives the least integer for any number out of range.
            Value::Number(number) => {
                self.reply.int(if number < i64::MAX as f64 { number as i64 } else { i64::MIN })
            }
            Value::Bool(value) if self.booleans == Protocol::Resp3 => self.reply.boolean(value),
            Value::Bool(true) => self.reply.int(1),
            Value::Table => {
                let height = stack.height();
                match stack.reserve(6) {
                    Ok(()) if depth < MAX_DEPTH => self.table(stack, slot, depth)?,
                    _ => self.reply.error("ERR reached lua stack limit"),
                }
                stack.pop(stack.height() - height);
            }
            _ => self.reply.null(),
        }
        if self.reply.len() > self.end {
            return Err(Failure::new("the script's reply is larger than script-memory-limit"));
        }
        let too_large = |_| Failure::new("the reply would be larger than client-reply-limit");
        self.reply.check_limit().map_err(too_large)
    }

    /// May leave values on the stack.
    fn table(&mut self, stack: &mut Stack, table: Slot, depth: usize) -> Result<(), Failure> {
        // One pass finds the length, and spares an ordinary array the search for each label.
        let mut length = 0;
        let mut is_plain = true;
        let Ok(()) = stack.for_each::<Infallible>(table, |stack, key| {
            length += 1;
            is_plain &= stack.get(key) == Value::Number(length as f64);
            Ok(())
        });
        if !is_plain {
            if self.labelled(stack, table, depth)? {
                return Ok(());
            }
            length = (0..)
                .find(|index| {
                    let is_end = stack.push_item(table, index + 1) == Value::Nil;
                    stack.pop(1);
                    is_end
                })
                .unwrap_or_default();
        }
        self.reply.array(length);
        for index in 1..=length {
            stack.push_item(table, index);
            self.value(stack, stack.height(), depth + 1)?;
            stack.pop(1);
        }
        Ok(())
    }

    /// Writes a table that stands for another kind of reply than an array, if this is one.
    fn labelled(&mut self, stack: &mut Stack, table: Slot, depth: usize) -> Result<bool, Failure> {
        match failure_in(stack, table) {
            Some(failure) if depth == 0 => return Err(failure),
            Some(failure) => {
                self.reply.error(failure.text);
                return Ok(true);
            }
            None => {}
        }
        let inner = stack.height() + 1;
        for label in ["ok", "double", "big_number", "verbatim_string", "map", "set"] {
            stack.pop(stack.height() + 1 - inner);
            match (label, stack.push_field(table, label)) {
                ("ok", Value::Bytes(text)) => self.reply.status(text),
                ("double", Value::Number(number)) => self.reply.double(number),
                ("big_number", Value::Bytes(digits)) => self.reply.big_number(digits),
                ("verbatim_string", Value::Table) => {
                    stack.push_field(inner, "format");
                    stack.push_field(inner, "string");
                    let (Value::Bytes(format), Value::Bytes(text)) =
                        (stack.get(inner + 1), stack.top())
                    else {
                        continue;
                    };
                    self.reply
                        .verbatim(std::array::from_fn(|at| *format.get(at).unwrap_or(&b' ')), text);
                }
                ("map" | "set", Value::Table) => {
                    let (entries, is_map) = (stack.shape(inner).entries, label == "map");
                    if is_map {
                        self.reply.map(entries)
                    } else {
                        self.reply.set(entries)
                    }
                    stack.for_each(inner, |stack, key| {
                        (key..=key + usize::from(is_map))
                            .try_for_each(|slot| self.value(stack, slot, depth + 1))
                    })?;
                }
                _ => continue,
            }
            return Ok(true);
        }
        Ok(false)
    }
}
