//! The functions of Lua's `string` library that take patterns.

use std::ops::Range;

use super::pattern::{Capture, Matcher};
use crate::script::vm::{Flow, Native, Raise, Stack, Value};

/// `gmatch` is only one step here; the sandbox makes the iterator from it.
pub(in crate::script) const FUNCTIONS: &[(&str, Native)] = &[
    ("find", |stack| search(stack, true)),
    ("match", |stack| search(stack, false)),
    ("gmatch", next_match),
];

/// Capture `index` of the match `whole`. In a pattern without captures, the first is all of it.
fn capture<'a>(
    matcher: &Matcher<'a>,
    whole: &Range<usize>,
    index: usize,
) -> Result<Value<'a>, Raise> {
    match matcher.captures.get(index) {
        Some(Capture::Text(range)) => Ok(Value::Bytes(&matcher.subject[range.clone()])),
        Some(Capture::Position(at)) => Ok(Value::Number(*at as f64 + 1.0)),
        Some(Capture::Open(_)) => Err("unfinished capture".into()),
        None if index == 0 => Ok(Value::Bytes(&matcher.subject[whole.clone()])),
        None => Err("invalid capture index".into()),
    }
}

fn push_captures(
    stack: &mut Stack,
    matcher: &Matcher,
    whole: &Range<usize>,
    count: usize,
) -> Result<(), Raise> {
    stack.reserve(count as u8)?;
    for index in 0..count {
        match capture(matcher, whole, index)? {
            Value::Number(position) => stack.push_number(position),
            text => stack.push_bytes(text.text().unwrap_or_default()),
        }
        stack.context.check_memory(0)?;
    }
    Ok(())
}

fn search(stack: &mut Stack, gives_bounds: bool) -> Result<Flow, Raise> {
    let (subject, pattern) = (stack.text_arg(1)?, stack.text_arg(2)?);
    let start = match stack.int_arg_or(3, 1)? {
        from_end @ ..0 => subject.len().saturating_sub(from_end.unsigned_abs() as usize),
        from_start => (from_start as usize).saturating_sub(1).min(subject.len()),
    };
    let mut matcher = Matcher::new(stack.context, &subject, &pattern);
    let is_plain = || {
        let mut before_nul = pattern.iter().take_while(|&&byte| byte != 0);
        stack.arg(4).is_truthy() || !before_nul.any(|byte| b"^$*+?.([%-".contains(byte))
    };
    let found = if gives_bounds && is_plain() {
        memchr::memmem::find(&subject[start..], &pattern)
            .map(|at| start + at..start + at + pattern.len())
    } else {
        let last_start = if matcher.take_anchor() { start } else { subject.len() };
        matcher.find(start..last_start + 1)?
    };
    match found {
        None => stack.push_nil(),
        Some(whole) if gives_bounds => {
            stack.push_number(whole.start as f64 + 1.0);
            stack.push_number(whole.end as f64);
            push_captures(stack, &matcher, &whole, matcher.captures.len())?;
        }
        Some(whole) => push_captures(stack, &matcher, &whole, matcher.captures.len().max(1))?,
    }
    stack.return_pushed()
}

/// Takes a subject, a pattern and an offset. Returns the offset to go on from, then the captures.
fn next_match(stack: &mut Stack) -> Result<Flow, Raise> {
    let (subject, pattern) = (stack.text_arg(1)?, stack.text_arg(2)?);
    let mut matcher = Matcher::new(stack.context, &subject, &pattern);
    if let Some(whole) = matcher.find(stack.number_arg(3)? as usize..subject.len() + 1)? {
        stack.push_number(whole.end.max(whole.start + 1) as f64);
        push_captures(stack, &matcher, &whole, matcher.captures.len().max(1))?;
    }
    stack.return_pushed()
}

/// `string.gsub`. It is bound to a Lua function that indexes a table, metatable and all.
pub(in crate::script) fn substitute(stack: &mut Stack) -> Result<Flow, Raise> {
    let (subject, pattern) = (stack.text_arg(1)?, stack.text_arg(2)?);
    let template = stack.arg(3).text();
    if template.is_none() && !matches!(stack.arg(3), Value::Table | Value::Function) {
        return Err(Raise::Argument(3, "string/function/table expected".into()));
    }
    let mut matcher = Matcher::new(stack.context, &subject, &pattern);
    let last_start = if matcher.take_anchor() { 0 } else { subject.len() };
    let most = stack.int_arg_or(4, i64::MAX)?;
    let (mut out, mut count, mut copied, mut next_start) = (Vec::new(), 0, 0, 0);
    while count < most
        && let Some(whole) = matcher.find(next_start..last_start + 1)?
    {
        out.extend_from_slice(&subject[copied..whole.start]);
        match &template {
            Some(template) => expand(stack, &matcher, &whole, template, &mut out)?,
            None => ask_replacement(stack, &matcher, &whole, &mut out)?,
        }
        stack.context.check_memory(out.len())?;
        count += 1;
        (copied, next_start) = (whole.end, whole.end.max(whole.start + 1));
    }
    out.extend_from_slice(&subject[copied..]);
    stack.push_bytes(out);
    stack.push_number(count as f64);
    stack.return_pushed()
}

fn expand(
    stack: &Stack,
    matcher: &Matcher,
    whole: &Range<usize>,
    template: &[u8],
    out: &mut Vec<u8>,
) -> Result<(), Raise> {
    let mut bytes = template.iter().copied();
    while let Some(byte) = bytes.next() {
        if byte != b'%' {
            out.push(byte);
            continue;
        }
        match bytes.next().unwrap_or(0) {
            b'0' => out.extend_from_slice(&matcher.subject[whole.clone()]),
            digit @ b'1'..=b'9' => {
                let text = capture(matcher, whole, usize::from(digit - b'1'))?.text();
                out.extend_from_slice(&text.unwrap_or_default());
            }
            literal => out.push(literal),
        }
        stack.context.check_memory(out.len())?;
    }
    Ok(())
}

/// Appends what the table or function in the third argument gives for a match.
fn ask_replacement(
    stack: &mut Stack,
    matcher: &Matcher,
    whole: &Range<usize>,
    out: &mut Vec<u8>,
) -> Result<(), Raise> {
    let is_table = stack.arg(3) == Value::Table;
    if is_table {
        stack.push_bound();
    }
    stack.push_copy(3);
    push_captures(stack, matcher, whole, if is_table { 1 } else { matcher.captures.len().max(1) })?;
    // Calls can nest, so what this one holds must count while the next runs.
    if !stack.context.holding(out.len(), || stack.call(stack.pushed() - 1)) {
        return Err(Raise::Top);
    }
    match (stack.top(), stack.top().text()) {
        (_, Some(text)) => out.extend_from_slice(&text),
        (Value::Nil | Value::Bool(false), _) => {
            out.extend_from_slice(&matcher.subject[whole.clone()])
        }
        (other, _) => {
            return Err(Raise::Text(format!(
                "invalid replacement value (a {})",
                other.type_name()
            )));
        }
    }
    stack.pop(1);
    Ok(())
}
