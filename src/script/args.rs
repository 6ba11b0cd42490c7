//! Arguments and results of native functions, with Lua's own coercions and messages.

use std::{borrow::Cow, convert::Infallible, io::Write};

use super::vm::{Flow, Native, Raise, Slot, Stack, Value};

/// The significant digits with which Lua prints a number.
pub(super) const LUA_DIGITS: usize = 14;

impl Value<'_> {
    pub(super) fn type_name(self) -> &'static str {
        match self {
            Self::Nil => "nil",
            Self::Bool(_) => "boolean",
            Self::Number(_) => "number",
            Self::Bytes(_) => "string",
            Self::Table => "table",
            Self::Function => "function",
            Self::Null => "userdata",
            Self::Thread => "thread",
        }
    }

    pub(super) fn is_truthy(self) -> bool {
        !matches!(self, Self::Nil | Self::Bool(false))
    }
}

impl<'a> Value<'a> {
    /// A string, or a number as Lua prints it.
    pub(super) fn text(self) -> Option<Cow<'a, [u8]>> {
        match self {
            Self::Bytes(bytes) => Some(bytes.into()),
            Self::Number(number) => {
                let mut text = Vec::new();
                write_general(&mut text, number, LUA_DIGITS);
                Some(text.into())
            }
            _ => None,
        }
    }
}

/// What the keys of a table are like.
pub(super) struct Shape {
    pub(super) entries: usize,
    /// The greatest key, if all are positive integers. It is 0 for an empty table.
    pub(super) last_index: Option<usize>,
}

impl<'a> Stack<'a> {
    pub(super) fn shape(&mut self, table: Slot) -> Shape {
        let mut shape = Shape { entries: 0, last_index: Some(0) };
        let Ok(()) = self.for_each::<Infallible>(table, |stack, key| {
            shape.entries += 1;
            shape.last_index = shape.last_index.and_then(|last| match stack.get(key) {
                Value::Number(key) if key >= 1.0 && key.fract() == 0.0 => {
                    Some(last.max(key as usize))
                }
                _ => None,
            });
            Ok(())
        });
        shape
    }

    pub(super) fn wrong_type(&self, number: Slot, expected: &str) -> Raise {
        let found =
            if number > self.arg_count() { "no value" } else { self.arg(number).type_name() };
        Raise::Argument(number, format!("{expected} expected, got {found}"))
    }

    pub(super) fn text_arg(&self, number: Slot) -> Result<Cow<'a, [u8]>, Raise> {
        self.arg(number).text().ok_or_else(|| self.wrong_type(number, "string"))
    }

    pub(super) fn number_arg(&self, number: Slot) -> Result<f64, Raise> {
        let value = match self.arg(number) {
            Value::Number(value) => Some(value),
            Value::Bytes(_) => self.coerce_number(number),
            _ => None,
        };
        value.ok_or_else(|| self.wrong_type(number, "number"))
    }

    pub(super) fn int_arg_or(&self, number: Slot, default: i64) -> Result<i64, Raise> {
        if self.arg(number) == Value::Nil {
            Ok(default)
        } else {
            Ok(self.number_arg(number)? as i64)
        }
    }

    pub(super) fn push_field(&mut self, table: Slot, name: &str) -> Value<'_> {
        self.push_bytes(name);
        self.look_up(table)
    }

    /// Pushes a table of native functions.
    pub(super) fn push_library(&mut self, functions: &[(&str, Native)]) -> Slot {
        let table = self.push_table(0, 0);
        self.add_functions(table, functions);
        table
    }

    pub(super) fn add_functions(&mut self, table: Slot, functions: &[(&str, Native)]) {
        for &(name, function) in functions {
            self.push_native(function);
            self.set_field(table, name);
        }
    }

    pub(super) fn return_number(&mut self, value: f64) -> Result<Flow, Raise> {
        self.push_number(value);
        Ok(Flow::Return(1))
    }

    pub(super) fn return_bool(&mut self, value: bool) -> Result<Flow, Raise> {
        self.push_bool(value);
        Ok(Flow::Return(1))
    }

    pub(super) fn return_bytes(&mut self, bytes: impl AsRef<[u8]>) -> Result<Flow, Raise> {
        self.push_bytes(bytes);
        Ok(Flow::Return(1))
    }

    /// Returns everything that was pushed.
    pub(super) fn return_pushed(&self) -> Result<Flow, Raise> {
        Ok(Flow::Return(self.pushed()))
    }
}

/// Appends `value` as C's `%.{digits}g` does.
pub(super) fn write_general(out: &mut Vec<u8>, value: f64, digits: usize) {
    if !value.is_finite() || value == 0.0 {
        return crate::base::number::write_float(out, value);
    }
    if value.fract() == 0.0 && value.abs() < 10f64.powi(digits as i32) {
        return out.extend_from_slice(itoa::Buffer::new().format(value as i64).as_bytes());
    }
    fn trimmed(text: &str) -> &str {
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text }
    }
    let scientific = format!("{value:.*e}", digits - 1);
    let (mantissa, exponent) = scientific.split_once('e').expect("Rust prints an exponent");
    let exponent: i32 = exponent.parse().expect("an exponent is an integer");
    if (-4..digits as i32).contains(&exponent) {
        let plain = format!("{value:.*}", (digits as i32 - 1 - exponent) as usize);
        out.extend_from_slice(trimmed(&plain).as_bytes());
    } else {
        write!(out, "{}e{exponent:+03}", trimmed(mantissa)).expect("a Vec takes any write");
    }
}
