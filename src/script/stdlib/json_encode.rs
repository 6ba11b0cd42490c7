//! `cjson.encode`. Strings are bytes, so any that are not UTF-8 pass through as they are.

use super::{
    MAX_DEPTH,
    json::{ARRAY_MARK, Setting, expect_one_argument},
};
use crate::script::{
    args::write_general,
    vm::{Flow, Raise, Slot, Stack, Value},
};

pub(super) fn encode(stack: &mut Stack) -> Result<Flow, Raise> {
    expect_one_argument(stack)?;
    let mut encoder = Encoder {
        out: Vec::with_capacity(256),
        max_depth: Setting::EncodeMaxDepth.get(stack).min(MAX_DEPTH),
        digits: Setting::Precision.get(stack),
    };
    encoder.value(stack, 1, 0)?;
    stack.return_bytes(encoder.out)
}

struct Encoder {
    out: Vec<u8>,
    max_depth: usize,
    digits: usize,
}

fn refuse(value: Value, reason: &str) -> Raise {
    Raise::Text(format!("Cannot serialise {}: {reason}", value.type_name()))
}

impl Encoder {
    fn value(&mut self, stack: &mut Stack, slot: Slot, depth: usize) -> Result<(), Raise> {
        stack.context.check_memory(self.out.len())?;
        match stack.get(slot) {
            Value::Bytes(bytes) => self.string(stack, bytes)?,
            Value::Number(number) => self.number(stack, number)?,
            Value::Bool(true) => self.out.extend_from_slice(b"true"),
            Value::Bool(false) => self.out.extend_from_slice(b"false"),
            Value::Nil | Value::Null => self.out.extend_from_slice(b"null"),
            Value::Table => self.table(stack, slot, depth + 1)?,
            other => return Err(refuse(other, "type not supported")),
        }
        Ok(())
    }

    fn string(&mut self, stack: &Stack, mut rest: &[u8]) -> Result<(), Raise> {
        self.out.push(b'"');
        while let Some(at) =
            rest.iter().position(|byte| matches!(byte, ..0x20 | b'"' | b'\\' | b'/' | 0x7f))
        {
            self.out.extend_from_slice(&rest[..at]);
            match rest[at] {
                0x08 => self.out.extend_from_slice(b"\\b"),
                0x0c => self.out.extend_from_slice(b"\\f"),
                b'\t' => self.out.extend_from_slice(b"\\t"),
                b'\n' => self.out.extend_from_slice(b"\\n"),
                b'\r' => self.out.extend_from_slice(b"\\r"),
                byte @ (b'"' | b'\\' | b'/') => self.out.extend_from_slice(&[b'\\', byte]),
                byte => self.out.extend_from_slice(format!("\\u{byte:04x}").as_bytes()),
            }
            rest = &rest[at + 1..];
            stack.context.check_memory(self.out.len())?;
        }
        self.out.extend_from_slice(rest);
        self.out.push(b'"');
        Ok(())
    }

    fn number(&mut self, stack: &mut Stack, number: f64) -> Result<(), Raise> {
        let treatment =
            if number.is_finite() { 1 } else { Setting::EncodeInvalidNumbers.get(stack) };
        match treatment {
            0 => return Err(refuse(Value::Number(number), "must not be NaN or Inf")),
            1 => write_general(&mut self.out, number, self.digits),
            _ => self.out.extend_from_slice(b"null"),
        }
        Ok(())
    }

    fn table(&mut self, stack: &mut Stack, table: Slot, depth: usize) -> Result<(), Raise> {
        if depth > self.max_depth {
            return Err(Raise::Text(format!("Cannot serialise, excessive nesting ({depth})")));
        }
        stack.reserve(6)?;
        let length = array_length(stack, table)?;
        let start = self.out.len();
        // Every element is written after a comma, and the first comma then becomes the bracket.
        if let Some(length) = length {
            for index in 1..=length {
                self.out.push(b',');
                stack.push_item(table, index);
                self.value(stack, stack.height(), depth)?;
                stack.pop(1);
            }
        } else {
            stack.for_each(table, |stack, key| {
                self.out.push(b',');
                self.key(stack, key)?;
                self.value(stack, key + 1, depth)
            })?;
        }
        let [open, close] = if length.is_some() { *b"[]" } else { *b"{}" };
        match self.out.get_mut(start) {
            Some(comma) => *comma = open,
            None => self.out.push(open),
        }
        self.out.push(close);
        Ok(())
    }

    fn key(&mut self, stack: &mut Stack, key: Slot) -> Result<(), Raise> {
        match stack.get(key) {
            Value::Bytes(name) => self.string(stack, name)?,
            Value::Number(number) => {
                self.out.push(b'"');
                self.number(stack, number)?;
                self.out.push(b'"');
            }
            other => return Err(refuse(other, "table key must be a number or string")),
        }
        self.out.push(b':');
        Ok(())
    }
}

/// The length of a table that is to be written as an array.
fn array_length(stack: &mut Stack, table: Slot) -> Result<Option<usize>, Raise> {
    let shape = stack.shape(table);
    let Some(length) = shape.last_index else { return Ok(None) };
    if length == 0 {
        if !stack.push_metatable(table) {
            return Ok(None);
        }
        let is_marked = stack.push_field(stack.height(), ARRAY_MARK).is_truthy();
        stack.pop(2);
        return Ok(is_marked.then_some(0));
    }
    if length > shape.entries {
        let ratio = Setting::SparseRatio.get(stack);
        if ratio > 0 && length > shape.entries * ratio && length > Setting::SparseSafe.get(stack) {
            let converts = Setting::SparseConvert.get(stack) == 1;
            return if converts {
                Ok(None)
            } else {
                Err(refuse(Value::Table, "excessively sparse array"))
            };
        }
    }
    Ok(Some(length))
}
