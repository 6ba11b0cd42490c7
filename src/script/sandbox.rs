//! A Lua state that is safe to give to clients, and runs their code in it.
//!
//! Lua 5.1 has no read-only tables, so scripts get empty views that read through to the real ones,
//! and the functions that bypass metatables are guarded.

use std::{ffi::CStr, sync::LazyLock, time::Instant};

use super::{
    Failure, Flags, Host, Input,
    api::{self, Alias},
    convert::{failure_in, write_result},
    register::{Registration, register_function},
    stdlib::{bit, json, msgpack, random, strings, structs},
    vm::{Ending, Flow, Handle, Native, Raise, Slot, Stack, Value, Vm},
};
use crate::resp::{Protocol, Reply};

/// Less garbage than this is left to Lua's own pace.
const MIN_GARBAGE_BYTES: usize = 8 << 20;

const READ_ONLY: &str = "Attempt to modify a readonly table";

/// What `sandbox.lua` needs from Rust.
const HELPERS: &[(&str, Native)] = &[
    ("refuse_write", |_| Err(READ_ONLY.into())),
    ("refuse_read", |stack| {
        let name = stack.text_arg(2)?;
        let name = String::from_utf8_lossy(&name);
        Err(Raise::Text(format!("Script attempted to access nonexistent global variable '{name}'")))
    }),
    ("is_stopped", |stack| stack.return_bool(stack.context.ending().is_some())),
    ("gsub_with", |stack| {
        stack.push_copy(1);
        stack.bind_native(strings::substitute);
        Ok(Flow::Return(1))
    }),
];

/// Lua's functions that bypass metatables, or trust their arguments too far, each with its guard.
const GUARDS: &[(&str, &str, Native)] = &[
    ("_G", "rawset", refuse_views),
    ("_G", "setmetatable", refuse_views),
    ("_G", "rawget", see_through_views),
    ("_G", "next", see_through_views),
    ("_G", "pairs", see_through_views),
    ("_G", "unpack", limit_unpack),
    ("table", "insert", limit_insert),
];

/// Where a script's keys and arguments go.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Convention {
    /// In the globals `KEYS` and `ARGV`.
    Eval,
    /// In the function's two parameters.
    Fcall,
}

pub(super) struct Sandbox {
    pub(super) vm: Vm,
    globals: Handle,
    switch_globals: Handle,
    /// What the last full collection left.
    live_bytes: usize,
}

impl Sandbox {
    pub(super) fn new() -> Self {
        let mut vm = Vm::new();
        let mut stack = vm.stack();
        replace_builtins(&mut stack);
        assert!(stack.compile(include_bytes!("sandbox.lua"), c"=sandbox"));
        push_helpers(&mut stack);
        assert!(stack.call(1), "{}", String::from_utf8_lossy(&error_text(&stack)));
        let results = stack.height();
        let [globals, switch_globals] = [1, 2].map(|index| {
            stack.push_item(results, index);
            stack.keep()
        });
        Self { vm, globals, switch_globals, live_bytes: 0 }
    }

    /// Compiles a client's code, and keeps the function.
    pub(super) fn compile(
        &mut self,
        code: &[u8],
        name: &CStr,
        complaint: &str,
    ) -> Result<Handle, Failure> {
        let mut stack = self.vm.stack();
        if stack.compile(code, name) {
            Ok(stack.keep())
        } else {
            Err(Failure::about(complaint, &error_text(&stack)))
        }
    }

    /// Whether stored code has taken the half of the memory that running code does not need.
    pub(super) fn is_crowded(&mut self, more_bytes: usize) -> bool {
        let mut stack = self.vm.stack();
        let reserved = stack.context.limit_bytes() / 2 + more_bytes;
        stack.context.check_memory(reserved).is_err() && {
            stack.collect_garbage();
            stack.context.check_memory(reserved).is_err()
        }
    }

    /// Frees what a large run left behind. Lua would keep it until later runs made more garbage,
    /// and would not collect it before reporting a lack of memory.
    fn tidy(&mut self, memory_limit: usize) {
        let room = memory_limit.saturating_sub(self.live_bytes);
        let tolerated = MIN_GARBAGE_BYTES.max(self.live_bytes).min(room / 4);
        if self.vm.used_bytes() <= self.live_bytes + tolerated {
            return;
        }
        let mut stack = self.vm.stack();
        let globals = stack.push_kept(&self.globals);
        for global in ["KEYS", "ARGV"] {
            stack.push_nil();
            stack.set_field(globals, global);
        }
        // Each collection only halves the buffer in which Lua joins strings.
        loop {
            let before = self.vm.used_bytes();
            self.vm.stack().collect_garbage();
            self.live_bytes = self.vm.used_bytes();
            if self.live_bytes + tolerated / 8 >= before {
                break;
            }
        }
    }

    /// Runs the body of a library, which only `timer` can stop, and gives what it registered.
    pub(super) fn register(
        &mut self,
        body: Handle,
        timer: &mut dyn Host,
    ) -> Result<Vec<Registration>, Failure> {
        self.use_loading_globals(true);
        let outcome = self.vm.enter(timer, |stack| {
            stack.context.state.borrow_mut().registrations = Some(Default::default());
            stack.push_kept(&body);
            stack.release(body);
            let succeeded = stack.call(0);
            let registrations =
                stack.context.state.borrow_mut().registrations.take().unwrap_or_default();
            if succeeded {
                return Ok(registrations.into_values().collect());
            }
            let cause = if let Some(Ending::Stopped) = stack.context.ending() {
                Failure::new("FUNCTION LOAD timeout")
            } else {
                raised_failure(stack)
            };
            registrations.into_values().for_each(|function| stack.release(function.callback));
            Err(Failure::about("Error registering functions: ", &cause.text))
        });
        self.use_loading_globals(false);
        outcome
    }

    fn use_loading_globals(&mut self, is_loading: bool) {
        let mut stack = self.vm.stack();
        stack.push_kept(&self.switch_globals);
        stack.push_bool(is_loading);
        assert!(stack.call(1), "the switch allocates nothing, so it cannot fail");
    }
}

/// A script or function that has been looked up.
pub(crate) struct Runnable<'a> {
    pub(super) sandbox: &'a mut Sandbox,
    pub(super) function: &'a Handle,
    pub(super) convention: Convention,
    pub(crate) name: &'a [u8],
    /// `None` for a script without a `#!lua` line, which is checked call by call instead.
    pub(crate) flags: Option<Flags>,
}

impl Runnable<'_> {
    /// Runs it and writes its result.
    pub(crate) fn run(
        self,
        input: Input,
        memory_limit: usize,
        host: &mut dyn Host,
        reply: &mut Reply,
    ) -> Result<(), Failure> {
        let Self { sandbox, function, convention, name, .. } = self;
        sandbox.vm.set_memory_limit(memory_limit);
        let outcome = sandbox.vm.enter(host, |stack| {
            stack.context.state.borrow_mut().protocol = Protocol::Resp2;
            let globals = stack.push_kept(&sandbox.globals);
            stack.push_kept(function);
            for (global, items) in [("KEYS", input.keys), ("ARGV", input.arguments)] {
                push_list(stack, items)?;
                if convention == Convention::Eval {
                    stack.set_field(globals, global);
                }
            }
            if stack.call_script(if convention == Convention::Eval { 0 } else { 2 }) {
                return write_result(stack, reply);
            }
            let command = if convention == Convention::Eval { "SCRIPT" } else { "FUNCTION" };
            let mut failure = match stack.context.ending() {
                None => raised_failure(stack),
                Some(Ending::Broken) => Failure::new("internal error"),
                Some(Ending::Stopped) => {
                    Failure::new(format!("Script killed by user with {command} KILL..."))
                }
            };
            failure.text.extend([b" script: ", name].concat());
            if let Some(position) = stack.context.take_error_position() {
                failure.text.extend(format!(", on {position}.").bytes());
            }
            Err(failure)
        });
        sandbox.tidy(memory_limit);
        outcome
    }
}

fn push_list(stack: &mut Stack, items: &[&[u8]]) -> Result<(), Failure> {
    let table = stack.push_table(items.len(), 0);
    for (index, item) in items.iter().enumerate() {
        let too_large =
            |_| Failure::new("the script's arguments are larger than script-memory-limit");
        stack.context.check_memory(item.len()).map_err(too_large)?;
        stack.push_bytes(item);
        stack.set_item(table, index + 1);
    }
    Ok(())
}

fn error_text(stack: &Stack) -> Vec<u8> {
    match stack.top() {
        Value::Bool(value) => value.to_string().into(),
        other => other.text().map_or(other.type_name().into(), Into::into),
    }
}

/// The error that is on top of the stack.
fn raised_failure(stack: &mut Stack) -> Failure {
    match stack.top() {
        Value::Table => {
            failure_in(stack, stack.height()).unwrap_or_else(|| Failure::new("unknown error"))
        }
        _ => Failure::new(error_text(stack)),
    }
}

fn replace_builtins(stack: &mut Stack) {
    let globals = stack.push_globals();
    let library = globals + 1;
    for &(library_name, name, guard) in GUARDS {
        stack.push_field(globals, library_name);
        stack.push_field(library, name);
        stack.guard_with(guard);
        stack.set_field(library, name);
        stack.pop(1);
    }
    for (library_name, functions) in [("string", strings::FUNCTIONS), ("math", random::FUNCTIONS)] {
        stack.push_field(globals, library_name);
        stack.add_functions(library, functions);
        stack.pop(1);
    }
}

fn push_helpers(stack: &mut Stack) {
    let helpers = stack.push_library(HELPERS);
    stack.push_registry();
    stack.set_field(helpers, "viewed");

    let libraries = stack.push_table(0, 0);
    let loading_libraries = stack.push_table(0, 0);
    for alias in [Alias::Redis, Alias::Server] {
        api::push_table(stack, alias, api::FUNCTIONS);
        stack.set_field(libraries, alias.name());
        api::push_table(stack, alias, &[("register_function", register_function)]);
        stack.set_field(loading_libraries, alias.name());
    }
    stack.set_field(helpers, "loading_libraries");
    let os: &[(&str, Native)] = &[("clock", clock)];
    for (name, functions) in [
        ("bit", bit::FUNCTIONS),
        ("cmsgpack", msgpack::FUNCTIONS),
        ("struct", structs::FUNCTIONS),
        ("os", os),
    ] {
        stack.push_library(functions);
        stack.set_field(libraries, name);
    }
    json::push_instance(stack);
    stack.set_field(libraries, "cjson");
    stack.set_field(helpers, "libraries");
}

/// `os.clock`, for measuring a script. The process's CPU time would count other threads too.
fn clock(stack: &mut Stack) -> Result<Flow, Raise> {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    stack.return_number(START.elapsed().as_secs_f64())
}

/// If the first argument is a view, pushes the table behind it. Lua's registry maps one to the other.
#[inline]
fn viewed_table(stack: &mut Stack) -> Option<Slot> {
    if stack.arg_count() == 0 || !stack.push_metatable(1) {
        return None;
    }
    let registry = stack.push_registry();
    stack.push_copy(1);
    (stack.arg(1) == Value::Table && stack.look_up(registry) == Value::Table)
        .then(|| stack.height())
}

fn refuse_views(stack: &mut Stack) -> Result<Flow, Raise> {
    if viewed_table(stack).is_some() { Err(READ_ONLY.into()) } else { Ok(Flow::Proceed) }
}

/// Puts a copy of the table in place of its view.
fn see_through_views(stack: &mut Stack) -> Result<Flow, Raise> {
    let Some(table) = viewed_table(stack) else { return Ok(Flow::Proceed) };
    let copy = stack.push_table(0, 0);
    stack.for_each(table, |stack, key| {
        stack.push_copy(key);
        stack.push_copy(key + 1);
        stack.set_entry(copy)
    })?;
    Ok(Flow::ProceedWithTop)
}

/// Lua counts the results in a C `int`, which distant bounds overflow.
fn limit_unpack(stack: &mut Stack) -> Result<Flow, Raise> {
    for bound in [2, 3] {
        if stack.int_arg_or(bound, 0)?.unsigned_abs() >= 1 << 30 {
            return Err("too many results to unpack".into());
        }
    }
    Ok(Flow::Proceed)
}

/// Lua steps through every index down to the position, and nothing can interrupt it.
fn limit_insert(stack: &mut Stack) -> Result<Flow, Raise> {
    if stack.arg_count() == 3 && !(-1000..i32::MAX.into()).contains(&stack.int_arg_or(2, 0)?) {
        return Err(Raise::Argument(2, "position out of bounds".into()));
    }
    refuse_views(stack)
}
