//! Everything that Lua calls: the allocator, the instruction hook and native functions.

use std::{
    alloc::{self, Layout},
    ffi::{CStr, c_int, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

use mlua::ffi::{self, lua_State};

use super::{Context, Ending, Flow, Native, Raise, Stack};

/// The host is asked whether to go on after any of these amounts of work.
const POLL_INSTRUCTIONS: c_int = 2000;
const POLL_NATIVE_CALLS: u32 = 32;
const POLL_ALLOCATION_BYTES: usize = 1 << 20;

/// The upvalues of a native function. The first is also where a guarded function expects its own.
pub(super) const BOUND_VALUE: c_int = ffi::lua_upvalueindex(1);
const RUST_FUNCTION: c_int = ffi::lua_upvalueindex(2);
const GUARDED_FUNCTION: c_int = ffi::lua_upvalueindex(3);

const STOPPED: &str = "the script was stopped";

/// # Safety
/// `raw` is a thread of a live [`super::Vm`].
#[inline]
unsafe fn context_of<'a>(raw: *mut lua_State) -> &'a Context {
    let mut context = ptr::null_mut();
    // SAFETY: the allocator's user data is the context, which outlives the state.
    unsafe {
        ffi::lua_getallocf(raw, &mut context);
        &*context.cast()
    }
}

pub(super) unsafe extern "C" fn allocate(
    context: *mut c_void,
    block: *mut c_void,
    old_size: usize,
    new_size: usize,
) -> *mut c_void {
    // SAFETY: Lua passes back the context it was given, and a block with the size at which it was
    // allocated, or null and 0. A size is at most the limit, or that of a slice Rust already holds.
    unsafe {
        let context = &*context.cast::<Context>();
        let used = (context.used_bytes.get() - old_size).saturating_add(new_size);
        if new_size > old_size && context.in_lua.get() {
            let is_large = new_size >= POLL_ALLOCATION_BYTES;
            if used > context.limit_bytes.get() || (is_large && context.must_stop()) {
                return ptr::null_mut();
            }
        }
        context.used_bytes.set(used);
        // The strictest type in a Lua 5.1 object is a double or a pointer.
        let layout = |size| Layout::from_size_align_unchecked(size, 8);
        if new_size == 0 {
            if !block.is_null() {
                alloc::dealloc(block.cast(), layout(old_size));
            }
            return ptr::null_mut();
        }
        let block = match block.is_null() {
            true => alloc::alloc(layout(new_size)),
            false => alloc::realloc(block.cast(), layout(old_size), new_size),
        };
        if block.is_null() {
            alloc::handle_alloc_error(layout(new_size));
        }
        block.cast()
    }
}

/// A stopped script fails at every instruction, so that `pcall` cannot keep it alive. Coroutines
/// inherit the hook.
///
/// # Safety
/// `raw` is a thread of a live [`super::Vm`].
pub(super) unsafe fn arm_hook(raw: *mut lua_State, stopped: bool) {
    let interval = if stopped { 1 } else { POLL_INSTRUCTIONS };
    // SAFETY: the caller's promise.
    unsafe { ffi::lua_sethook(raw, Some(hook), ffi::LUA_MASKCOUNT, interval) };
}

unsafe extern "C-unwind" fn hook(raw: *mut lua_State, _: *mut ffi::lua_Debug) {
    // SAFETY: a hook has free stack slots, and this frame owns nothing when it raises.
    unsafe {
        let stopped = context_of(raw).must_stop();
        arm_hook(raw, stopped);
        if stopped {
            ffi::lua_pushlstring(raw, STOPPED.as_ptr().cast(), STOPPED.len());
            ffi::lua_error(raw);
        }
    }
}

/// Describes the function `level` calls up from the running one.
///
/// # Safety
/// `raw` is a live thread. The texts in the result last while that function is running.
unsafe fn frame(raw: *mut lua_State, level: c_int) -> Option<ffi::lua_Debug> {
    // SAFETY: all zeros is a valid record, and these options neither push nor allocate.
    unsafe {
        let mut frame = std::mem::zeroed();
        let found = ffi::lua_getstack(raw, level, &mut frame) != 0
            && ffi::lua_getinfo(raw, c"nSl".as_ptr(), &mut frame) != 0;
        found.then_some(frame)
    }
}

/// The error handler: notes the innermost line of a client's code, and passes the error on.
pub(super) unsafe extern "C-unwind" fn note_error_position(raw: *mut lua_State) -> c_int {
    const MAX_LEVELS: c_int = 8;
    // SAFETY: the frames are still on the call stack, and each has a source.
    unsafe {
        let mut frames = (1..=MAX_LEVELS).map_while(|level| frame(raw, level));
        let position = frames.find_map(|frame| {
            let source = CStr::from_ptr(frame.source).to_string_lossy();
            let is_clients = frame.currentline > 0 && !source.starts_with('=');
            is_clients.then(|| format!("{source}:{}", frame.currentline))
        });
        context_of(raw).error_position.set(position);
    }
    1
}

/// The C function behind every native one.
pub(super) unsafe extern "C-unwind" fn enter_native(raw: *mut lua_State) -> c_int {
    // SAFETY: `Stack::push_closure` made this closure, so the upvalues are as named above; scripts
    // have no `debug` library to change them. Whatever raises below leaves only this frame, in
    // which nothing needs dropping.
    unsafe {
        let context = context_of(raw);
        let native =
            std::mem::transmute::<*mut c_void, Native>(ffi::lua_touserdata(raw, RUST_FUNCTION));
        let arguments = ffi::lua_gettop(raw);
        context.in_lua.set(false);
        let flow = run_native(raw, Stack::new(raw, context, true), native);
        context.in_lua.set(true);
        match flow {
            None => ffi::lua_error(raw),
            Some(Flow::Return(results)) => return results as c_int,
            Some(Flow::ProceedWithTop) => ffi::lua_replace(raw, 1),
            Some(Flow::Proceed) => {}
        }
        ffi::lua_settop(raw, arguments);
        ffi::lua_tocfunction(raw, GUARDED_FUNCTION).map_or(0, |guarded| guarded(raw))
    }
}

/// `None` means that the error to raise is on top of the stack.
#[inline]
fn run_native(raw: *mut lua_State, mut stack: Stack, native: Native) -> Option<Flow> {
    let context = stack.context;
    let calls = context.native_calls.get().wrapping_add(1);
    context.native_calls.set(calls);
    if calls.is_multiple_of(POLL_NATIVE_CALLS) {
        context.must_stop();
    }
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let flow = native(&mut stack)?;
        match flow {
            Flow::Return(results) => assert!(results <= stack.height()),
            Flow::ProceedWithTop => assert!(stack.arg_count() > 0 && stack.pushed() > 0),
            Flow::Proceed => {}
        }
        if context.check_memory(0).is_err() {
            stack.collect_garbage();
            context.check_memory(0)?;
        }
        Ok(flow)
    }));
    let text = match outcome {
        Ok(Ok(flow)) => return Some(flow),
        Ok(Err(Raise::Top)) if stack.height() > 0 => return None,
        Ok(Err(Raise::Text(text))) => text,
        Ok(Err(Raise::Argument(number, reason))) => bad_argument(raw, number, &reason),
        Ok(Err(Raise::Top)) | Err(_) => {
            // The host is in an unknown state, so `pcall` must not carry on with it.
            context.ending.set(Some(Ending::Broken));
            "internal error".to_owned()
        }
    };
    // SAFETY: the caller is running, and `short_src` is a C string.
    let position = unsafe {
        frame(raw, 1).filter(|caller| caller.currentline > 0).map(|caller| {
            let source = CStr::from_ptr(caller.short_src.as_ptr()).to_string_lossy();
            format!("{source}:{}: ", caller.currentline)
        })
    };
    stack.pop(stack.pushed());
    stack.push_bytes(position.unwrap_or_default() + &text);
    None
}

fn bad_argument(raw: *mut lua_State, number: usize, reason: &str) -> String {
    // SAFETY: the function is running, and `namewhat` is set whenever `name` is.
    let called = unsafe {
        frame(raw, 0).filter(|frame| !frame.name.is_null()).map(|frame| {
            let is_method = CStr::from_ptr(frame.namewhat) == c"method";
            (CStr::from_ptr(frame.name).to_string_lossy(), is_method)
        })
    };
    let (name, is_method) = called.unwrap_or(("?".into(), false));
    format!("bad argument #{} to '{name}' ({reason})", number.saturating_sub(is_method.into()))
}
