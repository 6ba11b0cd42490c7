//! The `cjson` library and its settings. Each instance's functions are bound to a table of them.

use super::{MAX_DEPTH, json_decode, json_encode};
use crate::script::vm::{Flow, Native, Raise, Slot, Stack, Value};

/// Marks, in a metatable, a table that is an array even when empty.
pub(super) const ARRAY_MARK: &str = "__is_cjson_array";

/// A setting's index in the instance's table.
#[derive(Clone, Copy)]
pub(super) enum Setting {
    SparseConvert = 1,
    SparseRatio,
    SparseSafe,
    EncodeMaxDepth,
    DecodeMaxDepth,
    Precision,
    KeepBuffer,
    /// 0 refuses NaN and the infinities, 1 prints them and 2 makes them `null`.
    EncodeInvalidNumbers,
    DecodeInvalidNumbers,
    MarkArrays,
}

const DEFAULTS: [usize; 10] = [0, 2, 10, MAX_DEPTH, MAX_DEPTH, 14, 1, 0, 1, 0];
const ANY: usize = i32::MAX as usize;
const SWITCH: &[&str] = &["off", "on"];

const FUNCTIONS: &[(&str, Native)] = &[
    ("encode", json_encode::encode),
    ("decode", json_decode::decode),
    ("new", |stack| {
        push_instance(stack);
        Ok(Flow::Return(1))
    }),
    ("encode_sparse_array", |stack| {
        choice(stack, Setting::SparseConvert, SWITCH)?;
        integer(stack, 2, Setting::SparseRatio, 0, ANY)?;
        integer(stack, 3, Setting::SparseSafe, 0, ANY)
    }),
    ("encode_max_depth", |stack| integer(stack, 1, Setting::EncodeMaxDepth, 1, ANY)),
    ("decode_max_depth", |stack| integer(stack, 1, Setting::DecodeMaxDepth, 1, ANY)),
    ("encode_number_precision", |stack| integer(stack, 1, Setting::Precision, 1, 14)),
    ("encode_keep_buffer", |stack| choice(stack, Setting::KeepBuffer, SWITCH)),
    ("encode_invalid_numbers", |stack| {
        choice(stack, Setting::EncodeInvalidNumbers, &["off", "on", "null"])
    }),
    ("decode_invalid_numbers", |stack| choice(stack, Setting::DecodeInvalidNumbers, SWITCH)),
    ("decode_array_with_array_mt", |stack| choice(stack, Setting::MarkArrays, SWITCH)),
];

pub(in crate::script) fn push_instance(stack: &mut Stack) {
    let library = stack.push_table(0, 0);
    let settings = stack.push_table(DEFAULTS.len(), 0);
    for (index, default) in DEFAULTS.into_iter().enumerate() {
        stack.push_number(default as f64);
        stack.set_item(settings, index + 1);
    }
    for &(name, function) in FUNCTIONS {
        stack.push_copy(settings);
        stack.bind_native(function);
        stack.set_field(library, name);
    }
    stack.pop(1);
    stack.push_null();
    stack.set_field(library, "null");
    for (name, text) in [("_NAME", "cjson"), ("_VERSION", "2.1.0")] {
        stack.push_bytes(text);
        stack.set_field(library, name);
    }
}

impl Setting {
    /// The value in the instance whose function is running. Takes two free slots.
    pub(super) fn get(self, stack: &mut Stack) -> usize {
        let settings = stack.push_bound();
        let Value::Number(value) = stack.push_item(settings, self as usize) else {
            unreachable!("scripts cannot reach the table of settings")
        };
        stack.pop(2);
        value as usize
    }

    fn set(self, stack: &mut Stack, value: usize) {
        let settings = stack.push_bound();
        stack.push_number(value as f64);
        stack.set_item(settings, self as usize);
        stack.pop(1);
    }
}

pub(super) fn expect_one_argument(stack: &Stack) -> Result<(), Raise> {
    if stack.arg_count() == 1 {
        Ok(())
    } else {
        Err(Raise::Argument(1, "expected 1 argument".into()))
    }
}

/// Changes a setting if the argument is given, and adds its value to the results.
fn integer(
    stack: &mut Stack,
    argument: Slot,
    setting: Setting,
    min: usize,
    max: usize,
) -> Result<Flow, Raise> {
    let current = setting.get(stack);
    let value = stack.int_arg_or(argument, current as i64)? as usize;
    if !(min..=max).contains(&value) {
        return Err(Raise::Argument(1, format!("expected integer between {min} and {max}")));
    }
    setting.set(stack, value);
    stack.push_number(value as f64);
    stack.return_pushed()
}

/// Like [`integer`], for a setting that the first argument gives by name or as a boolean.
fn choice(stack: &mut Stack, setting: Setting, names: &[&str]) -> Result<Flow, Raise> {
    let value = match stack.arg(1) {
        Value::Nil => setting.get(stack),
        Value::Bool(on) => on.into(),
        _ => {
            let given = stack.text_arg(1)?;
            names.iter().position(|name| name.as_bytes() == &*given).ok_or_else(|| {
                Raise::Argument(1, format!("invalid option '{}'", String::from_utf8_lossy(&given)))
            })?
        }
    };
    setting.set(stack, value);
    if value < 2 { stack.return_bool(value == 1) } else { stack.return_bytes(names[value]) }
}
