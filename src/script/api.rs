//! The `redis` table, and its twin `server`.
//!
//! `server` is Valkey's name, so its errors are worded as Valkey's are; those of `redis`, as Redis's.

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    Refusal, Sha,
    convert::{push_labelled, push_reply},
    register::Registration,
    stdlib::random::Generator,
    vm::{Flow, Native, Raise, Slot, Stack, Value},
};
use crate::{
    base::{REDIS_VERSION, number::write_float},
    resp::{Protocol, Reply},
};

const KEEP_ANSWER_BYTES: usize = 16 * 1024;
const MAX_LOG_LINE_BYTES: usize = 4096;

/// What native functions remember between calls.
#[derive(Default)]
pub(super) struct State {
    /// In which the script's commands answer.
    pub(super) protocol: Protocol,
    pub(super) random: Generator,
    /// The functions of the library that is being loaded.
    pub(super) registrations: Option<indexmap::IndexMap<String, Registration>>,
    answer: Reply,
}

/// Whether a function was reached through `redis` or `server`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Alias {
    Redis,
    Server,
}

impl Alias {
    pub(super) fn name(self) -> &'static str {
        if self == Self::Redis { "redis" } else { "server" }
    }

    /// That of the running function, which is bound to it. Only errors need to know.
    pub(super) fn of_call(stack: &mut Stack) -> Self {
        stack.push_bound();
        let alias = if stack.top() == Value::Bytes(b"redis") { Self::Redis } else { Self::Server };
        stack.pop(1);
        alias
    }
}

/// What a running script has, beside what [`push_table`] always adds.
pub(super) const FUNCTIONS: &[(&str, Native)] = &[
    ("call", call),
    ("pcall", |stack| match call(stack) {
        Err(Raise::Top) => Ok(Flow::Return(1)),
        other => other,
    }),
    ("error_reply", error_reply),
    ("status_reply", |stack| single_text(stack, |stack, text| push_labelled(stack, "ok", text))),
    ("sha1hex", sha1hex),
    ("setresp", set_protocol),
    ("set_repl", set_replication),
    ("acl_check_cmd", check_permission),
    // Effects are all that is ever replicated, and there is no debugger to address.
    ("replicate_commands", |stack| stack.return_bool(true)),
    ("breakpoint", |stack| stack.return_bool(false)),
    ("debug", |_| Ok(Flow::Return(0))),
];

const CONSTANTS: [(&str, u8); 9] = [
    ("LOG_DEBUG", 0),
    ("LOG_VERBOSE", 1),
    ("LOG_NOTICE", 2),
    ("LOG_WARNING", 3),
    ("REPL_NONE", 0),
    ("REPL_AOF", 1),
    ("REPL_SLAVE", 2),
    ("REPL_REPLICA", 2),
    ("REPL_ALL", 3),
];

/// Pushes a table of `functions`, `log`, the constants and the versions.
pub(super) fn push_table(stack: &mut Stack, alias: Alias, functions: &[(&str, Native)]) -> Slot {
    let table = stack.push_table(0, 0);
    for &(name, function) in functions.iter().chain(&[("log", log as Native)]) {
        stack.push_bytes(alias.name());
        stack.bind_native(function);
        stack.set_field(table, name);
    }
    let parts = REDIS_VERSION.split('.').filter_map(|part| part.parse::<u8>().ok());
    let version = parts.fold(0.0, |version, part| version * 256.0 + f64::from(part));
    for (name, number) in CONSTANTS
        .map(|(name, number)| (name, number.into()))
        .into_iter()
        .chain([("REDIS_VERSION_NUM", version)])
    {
        stack.push_number(number);
        stack.set_field(table, name);
    }
    for (name, text) in [("REDIS_VERSION", REDIS_VERSION), ("SERVER_NAME", "seawall")] {
        stack.push_bytes(text);
        stack.set_field(table, name);
    }
    table
}

/// Raises `{err = "ERR reason"}`, as the API's functions do.
pub(super) fn fail(stack: &mut Stack, reason: &str) -> Raise {
    push_labelled(stack, "err", format!("ERR {reason}").as_bytes());
    Raise::Top
}

fn refuse(stack: &mut Stack, refusal: Refusal) -> Raise {
    let product = if Alias::of_call(stack) == Alias::Redis { "Redis " } else { "" };
    let reason = match refusal {
        Refusal::UnknownCommand => format!("Unknown {product}command called from script"),
        Refusal::WrongArity => format!("Wrong number of args calling {product}command from script"),
        Refusal::NotFromScripts => format!("This {product}command is not allowed from script"),
    };
    fail(stack, &reason)
}

/// Gives `work` the arguments as a request. Numbers are written in full, unlike Lua's 14 digits.
#[inline]
fn with_request<T>(stack: &mut Stack, work: impl FnOnce(&[&[u8]]) -> T) -> Result<T, Raise> {
    if stack.arg_count() == 0 {
        return Err(fail(stack, "Please specify at least one argument for this redis lib call"));
    }
    let mut digits = Vec::new();
    let mut numbers = SmallVec::<[(usize, Range<usize>); 4]>::new();
    let mut request = SmallVec::<[&[u8]; 12]>::new();
    let mut total_bytes = 0;
    for slot in 1..=stack.arg_count() {
        match stack.arg(slot) {
            Value::Bytes(bytes) => {
                total_bytes += bytes.len();
                request.push(bytes);
            }
            Value::Number(number) => {
                let start = digits.len();
                digits.reserve(32);
                write_float(&mut digits, number + 0.0);
                numbers.push((request.len(), start..digits.len()));
                request.push(&[]);
            }
            _ => {
                let subject = if Alias::of_call(stack) == Alias::Redis {
                    "Lua redis lib command"
                } else {
                    "Command"
                };
                return Err(fail(
                    stack,
                    &format!("{subject} arguments must be strings or integers"),
                ));
            }
        }
    }
    // One string may be passed thousands of times.
    if total_bytes > stack.context.limit_bytes() {
        return Err(fail(stack, "the command is larger than script-memory-limit"));
    }
    for (index, range) in numbers {
        request[index] = &digits[range];
    }
    Ok(work(&request))
}

fn call(stack: &mut Stack) -> Result<Flow, Raise> {
    let context = stack.context;
    let state = &mut *context.state.borrow_mut();
    let answer = &mut state.answer;
    answer.clear(KEEP_ANSWER_BYTES);
    answer.protocol = state.protocol;
    let outcome =
        with_request(stack, |request| context.with_host(|host| host.call(request, answer)))?;
    outcome.unwrap_or(Err(Refusal::NotFromScripts)).map_err(|refusal| refuse(stack, refusal))?;
    let mut encoded = answer.contiguous();
    let is_error = encoded.starts_with(b"-");
    let pushed = push_reply(stack, &mut encoded);
    answer.clear(KEEP_ANSWER_BYTES);
    pushed?;
    if is_error { Err(Raise::Top) } else { Ok(Flow::Return(1)) }
}

fn check_permission(stack: &mut Stack) -> Result<Flow, Raise> {
    let context = stack.context;
    match with_request(stack, |request| context.with_host(|host| host.permits(request)))? {
        Some(Ok(is_permitted)) => stack.return_bool(is_permitted),
        refused => {
            let function = format!("{}.acl_check_cmd()", Alias::of_call(stack).name());
            let fault = if matches!(refused, Some(Err(Refusal::WrongArity))) {
                "Wrong number of args for"
            } else {
                "Invalid command passed to"
            };
            Err(fail(stack, &format!("{fault} {function}")))
        }
    }
}

/// These two return their complaint instead of raising it.
fn single_text(stack: &mut Stack, push: impl FnOnce(&mut Stack, &[u8])) -> Result<Flow, Raise> {
    match (stack.arg_count(), stack.arg(1)) {
        (1, Value::Bytes(text)) => push(stack, text),
        _ => _ = fail(stack, "wrong number or type of arguments"),
    }
    Ok(Flow::Return(1))
}

/// The first word is the error's code, unless it is the only one.
fn error_reply(stack: &mut Stack) -> Result<Flow, Raise> {
    single_text(stack, |stack, text| {
        let text = text.strip_prefix(b"-").unwrap_or(text);
        let code: &[u8] = if text.contains(&b' ') { b"" } else { b"ERR " };
        push_labelled(stack, "err", &[code, text].concat());
    })
}

fn sha1hex(stack: &mut Stack) -> Result<Flow, Raise> {
    if stack.arg_count() != 1 {
        return Err(fail(stack, "wrong number of arguments"));
    }
    let sha = Sha::of(&stack.arg(1).text().unwrap_or_default());
    stack.return_bytes(sha)
}

fn only_number(stack: &mut Stack, function: &str) -> Result<i64, Raise> {
    if stack.arg_count() != 1 {
        let alias = Alias::of_call(stack).name();
        return Err(fail(stack, &format!("{alias}.{function}() requires one argument.")));
    }
    Ok(stack.coerce_number(1).unwrap_or(0.0) as i64)
}

fn set_protocol(stack: &mut Stack) -> Result<Flow, Raise> {
    stack.context.state.borrow_mut().protocol = match only_number(stack, "setresp")? {
        2 => Protocol::Resp2,
        3 => Protocol::Resp3,
        _ => return Err(fail(stack, "RESP version must be 2 or 3.")),
    };
    Ok(Flow::Return(0))
}

/// Every write is journalled and replicated whatever a script asks, so this only checks.
fn set_replication(stack: &mut Stack) -> Result<Flow, Raise> {
    match only_number(stack, "set_repl")? {
        0..=3 => Ok(Flow::Return(0)),
        _ => Err(fail(
            stack,
            "Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE.",
        )),
    }
}

fn log(stack: &mut Stack) -> Result<Flow, Raise> {
    if stack.arg_count() < 2 {
        let alias = Alias::of_call(stack).name();
        return Err(fail(stack, &format!("{alias}.log() requires two arguments or more.")));
    }
    let Some(level) = stack.coerce_number(1) else {
        return Err(fail(stack, "First argument must be a number (log level)."));
    };
    // Only evaluated if the level is on. Control characters are escaped, so a line stays one line.
    let line = || {
        let words = (2..=stack.arg_count()).filter_map(|slot| stack.arg(slot).text());
        let bytes =
            words.flat_map(|word| (0..=word.len()).map(move |at| *word.get(at).unwrap_or(&b' ')));
        let bytes: Vec<u8> = bytes.take(MAX_LOG_LINE_BYTES).collect();
        let text = String::from_utf8_lossy(bytes.trim_ascii_end());
        let shown =
            |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
        text.chars().map(shown).collect::<String>()
    };
    match level as i64 {
        0 => tracing::trace!("script: {}", line()),
        1 => tracing::debug!("script: {}", line()),
        2 => tracing::info!("script: {}", line()),
        3 => tracing::warn!("script: {}", line()),
        _ => return Err(fail(stack, "Invalid log level.")),
    }
    Ok(Flow::Return(0))
}
